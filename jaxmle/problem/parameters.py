"""Lay `init` out as one vector of unconstrained coordinates, and read values back from it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, Numeric, is_traced, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.problem import trees
from jaxmle.problem.constraints import Constraint, FormulaParameter, Parameter, PositiveDefinite, Setting, Simplex


@immutable(eq=False)
class Entry:
    """One leaf of `init`, with the maps between its values and its `piece` of the vector of coordinates.

    A piece has shape (..., free coordinates). `fixed` is a mask shaped like the leaf. An integrated leaf is latent, or
    else named by `reml`.
    """

    name: str
    constraint: Constraint
    fixed: np.ndarray
    is_latent: bool
    is_integrated: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.fixed.shape

    @cached_property
    def free(self) -> np.ndarray:
        """The flat positions of the entries that have a coordinate."""
        return np.flatnonzero(self.constraint.has_coordinate(self.shape) & ~self.fixed)

    @cached_property
    def tabled(self) -> np.ndarray:
        """The flat positions of the entries that tables list."""
        return np.flatnonzero(self.constraint.has_coordinate(self.shape) & (not self.is_latent))

    @property
    def piece_shape(self) -> tuple[int, ...]:
        """The shape in which the log-likelihood's trace receives the coordinates."""
        return self.shape if len(self.free) == self.fixed.size else (len(self.free),)

    def label(self, position: int) -> str:
        """The name in tables of the entry at a flat position, such as "cov[1,0]"."""
        return trees.indexed(self.name, np.unravel_index(position, self.shape))

    def gather(self, full: Array) -> Array:
        """The piece that holds the free entries of `full`, whose last axes are shaped like the leaf."""
        flat = full.reshape(*full.shape[: full.ndim - len(self.shape)], self.fixed.size)
        return flat if len(self.free) == self.fixed.size else flat[..., self.free]

    def scatter(self, piece: Array, others: Numeric) -> Array:
        """Put flat coordinates in their places, and `others` in the rest."""
        batch = piece.shape[:-1]
        if len(self.free) == self.fixed.size:
            return piece.reshape((*batch, *self.shape))
        xp = namespace(piece, others)
        if not len(self.free):
            return xp.broadcast_to(others, (*batch, *self.shape))
        is_free = np.isin(np.arange(self.fixed.size), self.free).reshape(self.shape)
        source = np.cumsum(is_free).reshape(self.shape) - 1
        return xp.where(is_free, xp.take(piece, source, axis=-1, mode="clip"), others)

    def coordinates(self, piece: Array, setting: Setting) -> Array:
        """The coordinates in the shape of the leaf, including those that fixed entries hold."""
        pinned_by_coordinate = self.fixed.any() and not self.constraint.holds_entries
        return self.scatter(piece, self.constraint.unconstrain(setting) if pinned_by_coordinate else 0.0)

    def value(self, piece: Array, setting: Setting) -> Array:
        """The natural values of the leaf at a piece of the coordinates."""
        if not len(self.free):
            return self.scatter(piece, setting.start)
        return self.constrain(self.coordinates(piece, setting), setting)

    def spread(self, piece: Array, changes: Array, is_pinned: Array, values: Array, setting: Setting) -> Array:
        """The first-order changes of the `values` when the coordinates move from `piece` by `changes`.

        They are NaN for entries on an edge, whose coordinates `is_pinned` marks, and 0 for fixed entries.
        """
        if not len(self.free):
            return self.scatter(changes, 0.0)
        change = self.constraint.push(self.coordinates(piece, setting), self.scatter(changes, 0.0), setting)
        on_edge, xp = self.constraint.on_edge(self.scatter(is_pinned, False), values), namespace(change)
        return xp.where(self.fixed, 0, xp.where(on_edge, np.nan, change))

    def constrain(self, z: Array, setting: Setting) -> Array:
        """The natural values at coordinates `z` that are shaped like the leaf. Fixed entries keep their start."""
        value = self.constraint.constrain(z, setting)
        return namespace(value, setting).where(self.fixed, setting.start, value) if self.fixed.any() else value


@immutable(eq=False)
class Layout:
    """The structure of `init`. In the vector, the maximized coordinates come before the integrated ones."""

    structure: Any
    entries: tuple[Entry, ...]

    @cached_property
    def order(self) -> list[int]:
        """The positions of the leaves in the vector's order: maximized, then integrated by REML, then latent."""
        return sorted(
            range(len(self.entries)), key=lambda k: (self.entries[k].is_integrated, self.entries[k].is_latent)
        )

    @cached_property
    def spans(self) -> list[slice]:
        """For each leaf, in the order of `entries`, its slice of the vector."""
        ends = dict(zip(self.order, np.cumsum([len(self.entries[k].free) for k in self.order]).tolist(), strict=True))
        return [slice(ends[k] - len(entry.free), ends[k]) for k, entry in enumerate(self.entries)]

    @cached_property
    def tabled_places(self) -> np.ndarray:
        """For each entry that tables list, the position of its coordinate in the vector, or -1 if it is fixed."""
        pairs = zip(self.entries, self.spans, strict=True)
        return np.concatenate([e.scatter(np.arange(s.start, s.stop), -1).ravel()[e.tabled] for e, s in pairs])

    def count(self, *, integrated: bool, latent: bool = False) -> int:
        """The number of coordinates of one kind."""
        return sum(len(e.free) for e in self.entries if (e.is_integrated, e.is_latent) == (integrated, latent))

    @property
    def size(self) -> int:
        return sum(len(entry.free) for entry in self.entries)

    @property
    def outer(self) -> int:
        """The number of coordinates that are maximized, which the vector has first."""
        return self.count(integrated=False)

    @property
    def degrees_of_freedom(self) -> int:
        """The number of free parameters, without the latent ones. Each simplex loses one to its sum."""
        sums = sum(int((~e.fixed).any(-1).sum()) for e in self.entries if isinstance(e.constraint, Simplex))
        return self.outer + self.count(integrated=True) - sums

    def labels(self, chosen: np.ndarray) -> list[str]:
        """The names of the coordinates that a mask over the vector selects."""
        pairs = zip(self.entries, self.spans, strict=True)
        return [entry.label(position) for entry, span in pairs for position in entry.free[chosen[span]]]

    def join(self, leaves: Sequence[Array]) -> Array:
        """One vector from arrays shaped like the entries, after any common batch axes."""
        return namespace(leaves).concatenate([self.entries[k].gather(leaves[k]) for k in self.order], -1)

    def shaped(self, vector: Array) -> Any:
        """A pytree like `init` from a vector, with zero for the entries that have no coordinate."""
        pairs = zip(self.entries, self.spans, strict=True)
        return self.structure.unflatten([entry.scatter(vector[span], 0.0) for entry, span in pairs])

    def settings_from(self, arrays: Sequence[Array]) -> list[Setting]:
        """Undo `setting_arrays`. Any further arrays are ignored."""
        return [Setting._make([*arrays[3 * k : 3 * k + 3], entry.fixed]) for k, entry in enumerate(self.entries)]

    def start(self, settings: Sequence[Setting]) -> Array:
        """The vector of coordinates at the starting values in `settings`."""
        with np.errstate(all="ignore"):
            return self.join([e.constraint.unconstrain(s) for e, s in zip(self.entries, settings, strict=True)])

    def edges(self, settings: Sequence[Setting]) -> Array:
        """A vector with each coordinate's code from `Constraint.edges`."""
        xp = namespace(settings)
        pairs = zip(self.entries, settings, strict=True)
        return self.join([xp.broadcast_to(e.constraint.edges(s), s.start.shape) for e, s in pairs])

    def values(self, z: Array, settings: Sequence[Setting]) -> list[Array]:
        """The natural values of each leaf at the vector `z`, which may have leading batch axes."""
        with np.errstate(all="ignore"):
            return [e.value(z[..., span], s) for e, span, s in zip(self.entries, self.spans, settings, strict=True)]


def setting_arrays(settings: Sequence[Setting]) -> list[Array]:
    """The start, the lower bound and the upper bound of each leaf in one list, as traced programs take them."""
    return [array for setting in settings for array in setting[:3]]


def read_init(init: Any, reml: str | Iterable[str] | None, dtype: Any) -> tuple[Layout, list[Setting]]:
    """The layout of `init`, and a setting for each leaf. `require_feasible` checks the starts."""
    names, leaves, structure = trees.flatten_params(init, lambda node: isinstance(node, Parameter))
    if not leaves:
        hint = " Only fit_many takes a function of the data; here, pass init(data)." if callable(init) else ""
        raise ValueError(f"init holds no parameters.{hint}")
    integrated = _reml_names(reml, names)
    entries, settings = [], []
    for name, leaf in zip(names, leaves, strict=True):
        if isinstance(leaf, FormulaParameter):
            raise ValueError(
                f"{name} is a predictor(), which only fit and fit_many take, in an init that is no function."
            )
        parameter = leaf if isinstance(leaf, Parameter) else Parameter(leaf)
        setting = _setting(name, parameter, dtype)
        is_integrated = parameter.is_latent or name in integrated
        entry = Entry(name, parameter.constraint, setting.fixed, parameter.is_latent, is_integrated)
        _require_supported(entry, setting, name in integrated)
        entries.append(entry)
        settings.append(setting)
    return Layout(structure, tuple(entries)), settings


def read_start(start: Any, layout: Layout, settings: Sequence[Setting], count: int | None = None) -> list[Setting]:
    """The settings with the free entries moved to a further start, which is shaped like `params`."""
    known = {entry.name for entry in layout.entries}
    names, leaves = trees.flatten_values(start, lambda node: isinstance(node, Parameter), known)
    given = {
        name: leaf.value if isinstance(leaf, Parameter) else leaf for name, leaf in zip(names, leaves, strict=True)
    }
    if unknown := set(given) - known:
        raise ValueError(f"Each of starts must be shaped like init, which has no {', '.join(sorted(unknown))}.")
    moved = []
    for entry, setting in zip(layout.entries, settings, strict=True):
        if entry.name not in given:
            moved.append(setting)
            continue
        value = _numbers(entry.name, given[entry.name], setting.start.dtype)
        if value.shape not in (entry.shape, (count, *entry.shape)):
            raise ValueError(f"In starts, {entry.name} has shape {value.shape}, but in init it has {entry.shape}.")
        moved.append(setting._replace(start=namespace(value, setting).where(entry.fixed, setting.start, value)))
    pairs = list(zip(layout.entries, moved, strict=True))
    if count is None or all(setting.start.shape == entry.shape for entry, setting in pairs):
        return moved
    return [setting._replace(start=np.broadcast_to(setting.start, (count, *entry.shape))) for entry, setting in pairs]


def require_feasible(layout: Layout, settings: Sequence[Setting], source: str = "init") -> None:
    """Refuse a start that breaks its constraint, unless it is traced. `source` names the option that gave it."""
    for entry, setting in zip(layout.entries, settings, strict=True):
        if is_traced(setting):
            continue
        with np.errstate(all="ignore"):
            z = entry.constraint.unconstrain(setting)
        outside = ~((setting.lower <= setting.start) & (setting.start <= setting.upper))
        bad = np.flatnonzero(np.where(entry.fixed, outside, ~np.isfinite(z)))
        if len(bad):
            whole = entry.constraint.min_ndim > 0
            name = entry.name if whole else entry.label(int(bad[0]))
            value = np.array2string(setting.start, threshold=20) if whole else setting.start.flat[bad[0]]
            raise ValueError(
                f"In {source}, the start of {name} must {entry.constraint.requirement}, but it is {value}."
            )


@contextmanager
def blaming_text(layout: Layout) -> Iterator[None]:
    """Text in `init` passes through to the user's function. If that then raises, say that it may have been a number."""
    try:
        yield
    except TypeError as error:
        names, leaves, _ = trees.flatten(layout.structure.unflatten(layout.entries), "params", lambda _: False)
        for name, leaf in zip(names, leaves, strict=True):
            if isinstance(leaf, str):
                raise ValueError(
                    f"In init, {name} must be a real number if it is a parameter, but it is the text {leaf!r}. The "
                    f"function raised: {error}"
                ) from error
        raise


def _numbers(name: str, value: Any, dtype: Any) -> Array:
    if is_traced(value):
        return jnp.asarray(value, dtype)
    try:
        if np.asarray(value).dtype.kind not in "biuf":
            raise TypeError
        return np.array(value, dtype)
    except (TypeError, ValueError):
        raise ValueError(f"In init, {name} must be a real number or an array of them, not {value!r}.") from None


def _setting(name: str, parameter: Parameter, dtype: Any) -> Setting:
    """The start, bounds and mask of one leaf, checked and brought to one shape."""
    start, lower, upper = (_numbers(name, v, dtype) for v in (parameter.value, parameter.lower, parameter.upper))
    try:
        lower, upper, held = (
            namespace(v).broadcast_to(v, start.shape) for v in (lower, upper, np.array(parameter.where_fixed))
        )
    except (TypeError, ValueError):
        raise ValueError(f"In init, the bounds and the mask of {name} must match its shape, {start.shape}.") from None
    if isinstance(parameter.constraint, PositiveDefinite):
        if start.ndim < 2 or start.shape[-1] != start.shape[-2]:
            raise ValueError(f"In init, {name} must be a square matrix, but has shape {start.shape}.")
        held = held | held.mT
    if start.ndim < parameter.constraint.min_ndim:
        raise ValueError(f"In init, {name} must be an array, since its entries {parameter.constraint.requirement}.")
    return Setting(start, lower, upper, held)


def _reml_names(reml: str | Iterable[str] | None, names: list[str]) -> set[str]:
    """The names of the leaves that the option `reml` selects."""
    if reml is None or reml is False:
        return set()
    if not isinstance(reml, Iterable):
        raise ValueError(
            f"reml names the fixed effects to integrate out, among {', '.join(names)}; it is not a switch."
        )
    chosen = set()
    for wanted in [reml] if isinstance(reml, str) else reml:
        within = {name for name in names if trees.is_within(name, wanted)}
        if not within:
            raise ValueError(f"reml names {wanted!r}, but the entries of init are {', '.join(names)}.")
        chosen |= within
    return chosen


def _require_supported(entry: Entry, setting: Setting, in_reml: bool) -> None:
    """Refuse a leaf whose wrappers cannot be combined, such as a constraint on what is integrated out."""
    if in_reml and (entry.is_latent or not len(entry.free)):
        raise ValueError(f"reml names {entry.name}, which is {'latent' if entry.is_latent else 'fixed'} already.")
    if entry.is_integrated and entry.constraint != Constraint():
        raise ValueError(
            f"{entry.name} is integrated out ({'reml' if in_reml else 'latent'}), so it must be unconstrained. "
            "Transform it inside the log-likelihood instead."
        )
    if entry.constraint.holds_entries or not entry.fixed.any() or entry.fixed.all():
        return
    # The mask works if, with the fixed coordinates at their start, no other coordinate moves a fixed entry.
    moving = entry.constraint.has_coordinate(entry.shape) & ~entry.fixed
    with np.errstate(all="ignore"):
        held = 1.0 if is_traced(setting) else np.nan_to_num(entry.constraint.unconstrain(setting), posinf=0, neginf=0)
    z = np.where(moving, 1.0, held != 0) * entry.constraint.has_coordinate(entry.shape)
    change = entry.constraint.push(z, 1.0 * moving, Setting(z, 0 * z, 0 * z + 1, entry.fixed))
    if (change[entry.fixed] != 0).any():
        raise ValueError(_PARTLY_FIXED.format(entry.name))


_PARTLY_FIXED = (
    "The mask of {} cannot be held under its constraint. An ordered array can fix its leading entries (under an "
    "upper bound alone, its last), and a covariance or correlation matrix a leading block or the zeros between blocks."
)
