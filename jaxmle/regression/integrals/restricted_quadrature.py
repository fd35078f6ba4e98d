"""REML by quadrature: the random effects are integrated by the rule, and the coefficients by Laplace's method.

With Q(β, t) the log-likelihood by the rule and S the information in β, the restricted log-likelihood is

    max over β of Q(β, t) + a(t),    where a = -log det S / 2.

S is taken as under Laplace's method, at the joint mode of β and the effects u, where log det S is the difference
between the log-determinants of the information in both and in u alone. So a does not depend on β, which stays among
the coordinates. Q grows with the rows and a does not. Q has exact derivatives, and those of a are central differences.
"""

import itertools
from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array, pytree
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.integrals.laplace import AtMode, RegressionLaplace
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR

# The step of the differences, in standard errors; and at most, as a share of a coordinate's size or of 1.
_STEP, _LONGEST_STEP = 0.05, 0.005


@pytree("coordinates")
class RemlAdjustment:
    """The function a, which depends only on some `coordinates`."""

    laplace: RegressionLaplace  # its effects end with the coefficients, which its determinant leaves out
    coordinates: tuple[int, ...]

    @np.errstate(all="ignore")
    def expand(self, z: np.ndarray, axes: Array, effects: Array) -> tuple[float, np.ndarray, np.ndarray]:
        """The value, gradient and Hessian at `z`, given the modes of the first `effects` for a start."""
        aux, gradient, hessian = self.laplace.first_aux(z, axes), np.zeros(len(z)), np.zeros((len(z), len(z)))
        aux.inner.u[: len(effects)] = effects
        if np.isnan(value := _adjustment(at := self.laplace.at_mode(z, aux))):
            return value, gradient, hessian
        aux = aux._replace(inner=aux.inner._replace(u=at.u, path=at.path))
        lengths = np.fmin(_STEP / np.sqrt(abs(at.guess().diagonal())), _LONGEST_STEP * np.maximum(abs(z), 1))
        steps, bends = np.diag(lengths), {}
        for i, j in sorted(itertools.combinations_with_replacement(self.coordinates, 2), key=np.ptp):
            step = steps[i] + steps[j] * (i != j)
            up, down = (_adjustment(self.laplace.at_mode(z + sign * step, aux)) for sign in (1, -1))
            bend = up + down - 2 * value
            if i == j:
                gradient[i], bends[i] = (up - down) / (2 * lengths[i]), bend
            hessian[i, j] = hessian[j, i] = bend if i == j else (bend - bends[i] - bends[j]) / 2
        return value, gradient, hessian / lengths / lengths[:, None]


def _adjustment(at: AtMode) -> float:
    if at.search.outcome != INTERIOR or at.volume is None:
        return np.nan
    return float(at.volume.logdet - at.factor.logdet) / 2


@pytree()
class RestrictedQuadrature:
    """The objective Q + a, in all the coordinates. It runs on the host."""

    rule: Any  # a `RegressionQuadrature` or a `WideQuadrature`
    adjustment: RemlAdjustment

    def first_aux(self, z: Array, axes: Array) -> Aux:
        return self.rule.first_aux(z, axes)

    def evaluate(self, z: np.ndarray, aux: Aux) -> Point:
        point = self.rule.evaluate(z, aux)
        if np.isnan(point.value):
            return point
        value, gradient, hessian = self.adjustment.expand(z, aux.axes, point.aux.inner.u)
        return Point(point.value + value, point.gradient + gradient, point.hessian + hessian, point.aux)
