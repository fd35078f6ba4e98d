"""The constraint of increasing values, which may have a lower bound, an upper one, or both.

| bounds | the coordinates |
| none | the first value, and then the logarithms of the gaps |
| one | the logarithms of the gaps, from that bound on |
| both | the logit of each gap's share of what is left up to the upper bound |
"""

from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array, Numeric, is_traced, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import (
    BOTH_EDGES,
    CHAINED,
    LOWER_EDGE,
    NO_EDGE,
    Constraint,
    Parameter,
    Setting,
    constrained,
)


class Ordered(Constraint):
    """Increasing values without bounds."""

    requirement = "increase strictly along the last axis"
    min_ndim = 1
    holds_entries = False

    def constrain(self, z: Array, setting: Setting) -> Array:
        xp = namespace(z)
        return xp.cumsum(xp.concatenate([z[..., :1], xp.exp(z[..., 1:])], -1), -1)

    def unconstrain(self, setting: Setting) -> Array:
        xp = namespace(setting)
        return xp.concatenate([setting.start[..., :1], xp.log(xp.diff(setting.start))], -1)

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        xp = namespace(z, dz)
        return xp.cumsum(xp.concatenate([dz[..., :1], xp.exp(z[..., 1:]) * dz[..., 1:]], -1), -1)

    def edges(self, setting: Setting) -> Numeric:
        return np.where(np.arange(setting.start.shape[-1]) > 0, LOWER_EDGE, NO_EDGE)


@immutable()
class OrderedFromBound(Ordered):
    """Increasing values above a lower bound if `sign` is 1, and below an upper one if it is -1."""

    sign: int
    requirement = "increase strictly along the last axis, within its bounds"

    def constrain(self, z: Array, setting: Setting) -> Array:
        return self._bound(setting) + self._from_bound(namespace(z).exp(z))

    def unconstrain(self, setting: Setting) -> Array:
        xp, distance = namespace(setting), self.sign * (setting.start - self._bound(setting))[..., :: self.sign]
        return xp.log(xp.diff(distance, prepend=0.0))[..., :: self.sign]

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        return self._from_bound(namespace(z).exp(z) * dz)

    def edges(self, setting: Setting) -> Numeric:
        return LOWER_EDGE

    def _bound(self, setting: Setting) -> Array:
        return setting.lower if self.sign > 0 else setting.upper

    def _from_bound(self, gaps: Array) -> Array:
        return self.sign * namespace(gaps).cumsum(gaps[..., :: self.sign], -1)[..., :: self.sign]


class OrderedBetween(Ordered):
    """Increasing values between two bounds."""

    requirement = "increase strictly along the last axis, within its bounds"

    def constrain(self, z: Array, setting: Setting) -> Array:
        xp = namespace(z, setting)
        return setting.lower - (setting.upper - setting.lower) * xp.expm1(self._log_left(z))

    def unconstrain(self, setting: Setting) -> Array:
        xp = namespace(setting)
        gaps = xp.diff(setting.start - setting.lower, prepend=0.0)
        return xp.log(gaps) - xp.log(setting.upper - setting.start)

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        xp = namespace(z, dz, setting)
        shares = xp.exp(-xp.logaddexp(0.0, -z))
        return (setting.upper - setting.lower) * xp.exp(self._log_left(z)) * xp.cumsum(shares * dz, -1)

    def edges(self, setting: Setting) -> Numeric:
        is_first = np.cumsum(~setting.fixed, -1) <= 1
        return np.where(is_first, BOTH_EDGES, CHAINED)

    def _log_left(self, z: Array) -> Array:
        """The logarithm of the share of the whole range that lies above each value."""
        xp = namespace(z)
        return -xp.cumsum(xp.logaddexp(0.0, z), -1)


def ordered(value: Any, lower: Any = None, upper: Any = None) -> Parameter:
    """Mark an entry of `init` as increasing along its last axis, as the thresholds of an ordinal model are.

    It starts at `value`. `lower` and `upper` are optional bounds on all its entries. For a stack of such vectors, a
    bound may have a last axis of length 1.
    """
    has_bounds = []
    for name, bound in (("lower", lower), ("upper", upper)):
        if np.shape(bound)[-1:] not in ((), (1,)):
            raise ValueError(f"In ordered, {name} is one bound for all the values, but it has shape {np.shape(bound)}.")
        is_finite = np.array(bound is not None) if bound is None or is_traced(bound) else np.isfinite(bound)
        if is_finite.any() and not is_finite.all():
            raise ValueError(f"In ordered, {name} must be finite for all the vectors of a stack, or for none.")
        has_bounds.append(bool(is_finite.all()))
    has_lower, has_upper = has_bounds
    constraint = OrderedBetween() if has_lower and has_upper else Ordered()
    if has_lower != has_upper:
        constraint = OrderedFromBound(1 if has_lower else -1)
    return constrained(value, constraint, -np.inf if lower is None else lower, np.inf if upper is None else upper)
