"""The arrays of a regression's `params`, and the point among its coordinates at which they are read.

Any axis of responses is first. A `spread` has a further first axis: it is the change in the values that each
independent error makes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.problem.constraints import Constraint, Setting
from jaxmle.problem.parameters import Entry, Layout
from jaxmle.solver.solution import Solution


class Component(NamedTuple):
    """One leaf of `params`. `names` are those of its entries that tables list."""

    path: tuple[str, ...]
    entry: Entry
    names: list[str]
    values: Array
    spread: Array | None
    limits: tuple[Numeric, Numeric] = (-np.inf, np.inf)
    coordinates: list[list[int]] | None = None  # for each name, the coordinates that move it
    vanishes: bool = False  # whether a smaller model leaves it out by putting it at a limit
    scales: list[list[str]] | None = None  # for each name, the standard deviations without which it means nothing
    setting: Setting | None = None  # its start and bounds, if each entry has one coordinate


class ModelPoint(NamedTuple):
    """A point among a model's coordinates. A fitted one also has its edges and its errors."""

    z: Array  # (size,)
    axes: Array  # of the random terms, as in `Specification.axes`
    side: Array | None = None  # (size,): -1 or 1 for a coordinate at that infinity, NaN for one that means nothing
    changes: Array | None = None  # (errors, size): the spread of z
    latents: Array | None = None  # the modes of any latent() values beside predictors
    latent_variance: Array | None = None  # of each of those, given z

    @classmethod
    def of(cls, maximum: Solution) -> "ModelPoint":
        """The point at which a fit ended."""
        assert maximum.axes is not None
        changes = np.moveaxis(maximum.root, -1, 0)
        return cls(maximum.z, maximum.axes, maximum.side, changes, maximum.latents, maximum.inner_variance)


def plain_entry(name: str, count: int) -> Entry:
    """The entry for a vector that is derived from other coordinates, and of which nothing is held."""
    return Entry(name, Constraint(), np.zeros(count, bool), False, False)


def of_latents(point: ModelPoint, layout: Layout, settings: list[Setting]) -> Iterator[Component]:
    """Yield a component for each latent() parameter, with NaN where the point has no modes.

    Tables list no latent, so its spread only serves to carry the conditional standard error.
    """
    unknown = np.full((*point.z.shape[:-1], layout.size), np.nan)
    modes = unknown if point.latents is None else point.latents
    variance = unknown if point.latent_variance is None else point.latent_variance
    for entry, span, setting in zip(layout.entries, layout.spans, settings, strict=True):
        values, spread = entry.value(modes[..., span], setting), None
        if point.changes is not None:
            share = entry.scatter(np.sqrt(variance[..., span] / len(point.changes)), 0.0)
            spread = np.broadcast_to(share, (len(point.changes), *values.shape))
        yield Component((entry.name,), entry, [], values, spread, coordinates=[])


def of_layout(point: ModelPoint, layout: Layout, settings: list[Setting], span: range) -> Iterator[Component]:
    """A component for each parameter of a layout whose coordinates are in `span`."""
    for entry, within, setting in zip(layout.entries, layout.spans, settings, strict=True):
        part = slice(span.start + within.start, span.start + within.stop)
        z, spread = point.z[..., part], None
        at_edges = z if point.side is None else np.where(point.side[..., part] == 0, z, point.side[..., part] * np.inf)
        values = entry.value(at_edges, setting)
        if point.changes is not None and point.side is not None:
            spread = entry.spread(z, point.changes[..., part], point.side[..., part] != 0, values, setting)
        places = dict(zip(entry.free, range(part.start, part.stop), strict=True))
        coordinates = [[places[k]] if k in places else [] for k in entry.tabled]
        names, limits = list(map(entry.label, entry.tabled)), entry.constraint.limits(setting)
        yield Component((entry.name,), entry, names, values, spread, limits, coordinates, setting=setting)
