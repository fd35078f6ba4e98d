"""What the solver asks of anything that it maximizes, be it a hand-written likelihood or a regression."""

from collections.abc import Callable
from typing import Any, Protocol, TypeGuard

from jaxmle.numerics.arrays import Array
from jaxmle.solver.newton import Point


class Objective(Protocol):
    """A function to maximize over p coordinates, with its data.

    `aux` is the warm start: whatever else an evaluation finds and the next can start from, such as the mode of the
    latents. A `Task` holds the first, and each `Point` the next.
    """

    def evaluate(self, z: Array, aux: Any) -> Point:
        """The value, the gradient (p,) and the exact Hessian (p, p) at `z` (p,). Every verdict rests on these."""


class CheaplyCurved(Objective, Protocol):
    """An objective that also has a stand-in for its Hessian. Having this one method earns it a head start."""

    def approximate(self, z: Array, aux: Any, is_rough: bool) -> Point:
        """As `evaluate`, with a cheap negative definite matrix in place of the Hessian.

        The average information, Gauss-Newton curvature or a sample's Hessian will do. If `is_rough`, the point is
        only on the way to the maximum, and an inner search may stop early; otherwise value and gradient are exact.
        """


class Sloped(Objective, Protocol):
    """An objective whose gradient can be had alone. It earns a head start by secants if its Hessian is costly."""

    @property
    def hessian_price(self) -> float:
        """How many gradients cost as much as `evaluate`; or 0 if sparing exact Hessians would not pay."""

    @property
    def rough_price(self) -> float:
        """How many gradients cost as much as `rough_hessian`."""

    def slope(self, z: Array, aux: Any) -> Point:
        """As `evaluate`, but with an empty array for the Hessian."""

    def rough_hessian(self, z: Array, aux: Any) -> Array:
        """The Hessian, or that of a sample of the rows, from which secants start."""


def has_cheap_curvature(objective: Objective) -> TypeGuard[CheaplyCurved]:
    return getattr(objective, "approximate", None) is not None


def has_costly_hessian(objective: Objective) -> TypeGuard[Sloped]:
    return getattr(objective, "hessian_price", 0) > 0


# An objective as it is compiled: `function(z, aux, data)` is pure JAX. It keys the caches, so it is hashable and holds
# no data.
PureObjective = Callable[[Array, Any, Any], Point]
