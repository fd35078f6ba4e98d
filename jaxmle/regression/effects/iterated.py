"""The likelihood of large crossed factors, climbed by iterative algebra and finished exactly, where that can be done.

The exact objective needs a dense Cholesky factor at every point. Its *estimate* is the same code on an `IterativePlan`,
and differs only by the Monte Carlo error of the log-determinant, which moves the maximum by a small fraction of a
standard error. So the estimate leads the climb, and one exact evaluation at its end z₀, the *anchor*, gives the last
step. Since the probes are fixed, the estimate's error is smooth, and over so short a step it does not change:

    exact(z) = exact(z₀) + estimate(z) - estimate(z₀),

for the gradient and the Hessian, to within about 1e-5 of a standard error. Any point further from the
anchor is evaluated exactly, and becomes the next.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.linalg.iterative import SMALL_BLOCK, IterativePlan
from jaxmle.linalg.threads import one_blas_thread
from jaxmle.numerics.arrays import Array, pytree
from jaxmle.policy import policy
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.specification import Specification
from jaxmle.solver.newton import MOST_ROUNDING, Point

# The random probes of an estimate that only leads the climb, and of one that is reported.
LEADING_PROBES, REPORTED_PROBES = 6, 16
# The tolerance of conjugate gradients on the way to the maximum.
ROUGH = 1e-5
# An anchor serves within this relative step and so many standard errors, if the estimate's error changes by less than
# the last number of standard errors on the way. The error of its Hessian at the anchor tells.
SHORT, REACH, DRIFT = 1e-3, 0.03, 1e-5


def why_not_iterable(model: Specification) -> str | None:
    """What keeps a model from iterative algebra, as the end of a sentence; or None if nothing does."""
    if model.frame.has_smooths:
        return "it has a smooth"
    if len(model.effects) < 2:
        return "it has fewer than two grouping factors, so its exact fit is as quick"
    if not model.is_unstructured or model.frame.residual or model.known:
        return "it has a structured or known covariance"
    return "it has a fixed factor of very many levels, which could be a random one" if model.wide_blocks else None


def climbs_iteratively(model: Specification, dense_size: int, entries: int) -> bool:
    """Whether an estimate should lead an exact fit, whose matrix has so many `entries` and a dense factor so large."""
    small = sum(size for block in model.blocks if (size := block.width * block.count) <= SMALL_BLOCK)
    cost = entries * (1 + small / LEADING_PROBES)  # Each effect of a small factor adds a probe.
    return float(dense_size) ** 3 > policy().iterative_head_start * cost and not why_not_iterable(model)


class _Anchor(NamedTuple):
    z: np.ndarray
    exact: Point
    estimate: Point

    def serves(self, z: np.ndarray, aux: Aux) -> bool:
        """Whether the estimate's error at `z` is the same as here."""
        step, information = z - self.z, abs(self.exact.hessian.diagonal())
        drift = (self.exact.hessian - self.estimate.hessian) @ step
        is_short = (abs(step) <= SHORT * (1 + abs(z))).all() and step**2 @ information <= REACH**2
        is_steady = (drift**2 <= DRIFT**2 * information).all()
        return bool(is_short and is_steady) and np.array_equal(aux.axes, self.exact.aux.axes)

    def corrected(self, z: np.ndarray, estimate: Point) -> Point:
        """The exact objective at `z`, from its estimate there. The value is the gradient's integral."""
        gradient = estimate.gradient + (self.exact.gradient - self.estimate.gradient)
        hessian = estimate.hessian + (self.exact.hessian - self.estimate.hessian)
        value = self.exact.value + (z - self.z) @ (self.exact.gradient + gradient) / 2
        return Point(value, gradient, hessian, estimate.aux._replace(rounding=self.exact.aux.rounding))


@pytree()
class Iterated:
    """An objective with its `estimate`. With no `exact` one the estimate stands, and anchors spare Hessians."""

    exact: Any
    estimate: Any

    def first_aux(self, z: Array, axes: Array) -> Aux:
        return self.estimate.first_aux(z, axes)._replace(rounding=np.zeros(z.shape[1:]))

    def evaluate(self, z: np.ndarray, aux: Aux) -> Point:
        if self.exact is None and self._anchors and self._anchors[0].serves(z, aux):
            return self.approximate(z, aux, False)._replace(hessian=self._anchors[0].estimate.hessian)
        estimate = _estimated(self.estimate.evaluate, z, aux)
        is_finite = np.isfinite(estimate.value + estimate.hessian.sum())
        if is_finite and self._anchors and self._anchors[0].serves(z, aux):
            return self._anchors[0].corrected(z, estimate)
        # The estimate has found any mode, so that one factorization confirms it.
        exact = _declared(self.exact.evaluate(z, estimate.aux if is_finite else aux)) if self.exact else estimate
        self._anchors[:] = [_Anchor(z, exact, estimate)] if is_finite else []
        return exact

    def approximate(self, z: np.ndarray, aux: Aux, is_rough: bool) -> Point:
        if is_rough:
            return _estimated(self._rough.approximate, z, aux, True)
        if self.exact is None:
            return _estimated(self.estimate.approximate, z, aux, False)
        if self._anchors and self._anchors[0].serves(z, aux):
            estimate = _estimated(self.estimate.approximate, z, aux, False)
            return self._anchors[0].corrected(z, estimate)._replace(hessian=estimate.hessian)
        return _declared(self.exact.approximate(z, aux, False))

    @cached_property
    def _anchors(self) -> list[_Anchor]:
        """The last exact evaluation, if there has been one."""
        return []

    @cached_property
    def _rough(self) -> Any:
        """The estimate with a looser tolerance."""
        loosened = lambda leaf: replace(leaf, tolerance=ROUGH) if isinstance(leaf, IterativePlan) else leaf
        return jax.tree.map(loosened, self.estimate)


def _estimated(evaluate: Callable[..., Point], *arguments: Any) -> Point:
    """Evaluate an estimate. Its value is declared too uncertain to judge short steps by, so the gradient does that."""
    with one_blas_thread():  # Its dense products are too thin to share.
        point = evaluate(*arguments)
    return point._replace(aux=point.aux._replace(rounding=np.float64(MOST_ROUNDING)))


def _declared(point: Point) -> Point:
    """The same point with a rounding error of zero if it declares none, since all points must have one form."""
    return point if point.aux.rounding is not None else point._replace(aux=point.aux._replace(rounding=np.float64(0)))
