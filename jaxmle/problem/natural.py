"""From parameters on their natural scale back to unconstrained coordinates, under a trace."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.problem.constraints import Setting
from jaxmle.problem.parameters import Entry, Layout

# The largest coordinates to try in turn, for a value that rounding can tell from its edge.
_REACHES = (np.inf, 34.0, 30.0, 25.0, 20.0, 15.0, 10.0)


def interior_values(layout: Layout, settings: Sequence[Setting], z: np.ndarray) -> list[np.ndarray]:
    """The value of each leaf at the coordinates `z`, where a climb stopped: just inside any edge that it reached."""
    values = []
    for entry, span, setting in zip(layout.entries, layout.spans, settings, strict=True):
        for reach in _REACHES:
            with np.errstate(all="ignore"):
                value = entry.value(z[span].clip(-reach, reach), setting)
                if np.isfinite(entry.gather(entry.constraint.unconstrain(setting._replace(start=value)))).all():
                    break
        values.append(np.asarray(value, float))
    return values


def off_the_edge(value: Array, estimate: Array, interior: Array) -> Array:
    """`value`, with `interior` in place of entries that are at their `estimate`, and the derivative kept.

    An estimate on an edge has no finite coordinate, and one that is NaN has no meaning. Either stands for the point at
    which the climb stopped, where the fit's log-likelihood was computed.
    """
    is_estimate = (value == estimate) | (jnp.isnan(value) & jnp.isnan(estimate))
    finite = jnp.where(jnp.isfinite(value), value, 0.0)
    return jnp.where(is_estimate, interior + (finite - jax.lax.stop_gradient(finite)), value)


def coordinates_of(entry: Entry, setting: Setting, value: Array) -> Array:
    """The free coordinates of one leaf at a `value`: infinite on an edge of its constraint, and NaN beyond."""
    if not len(entry.free):
        return jnp.zeros(0)
    # The coordinates of fixed entries are dropped, but an infinite slope in one would still reach the gradient.
    if entry.fixed.any() and not entry.constraint.min_ndim:
        value = jnp.where(entry.fixed, jax.lax.stop_gradient(value), value)
    return entry.gather(entry.constraint.unconstrain(setting._replace(start=value)))


def inside_constraint(entry: Entry, value: Array, estimate: Array, interior: Array) -> Array:
    """`off_the_edge` for one leaf. Entries that a constraint ties to one another leave their edge together."""
    return value + (interior - estimate) if entry.constraint.min_ndim else off_the_edge(value, estimate, interior)
