"""The constraint of a correlation matrix, in the coordinates of its partial correlations.

Entry (i, j) below the diagonal has the coordinate z, where tanh(z) is the correlation of i and j given the variables
before j. Row i of the Cholesky factor L then has length 1:

    L[i, j] = tanh(z[i, j]) ∏ sech(z[i, k])    and    L[i, i] = ∏ sech(z[i, k]),    over k < j and k < i.

Any coordinates give a positive definite L L', which turns singular as one of them goes to infinity.
"""

import numpy as np

from jaxmle.numerics.arrays import Array, Numeric, namespace
from jaxmle.problem.constraints import BOTH_EDGES, Parameter, PositiveDefinite, Setting, constrained


class Correlation(PositiveDefinite):
    """A positive definite matrix with ones on its diagonal."""

    requirement = "be a symmetric positive definite matrix with ones on its diagonal"

    def constrain(self, z: Array, setting: Setting) -> Array:
        xp, factor = namespace(z), self._factor(z)
        return xp.where(self._eye(z), 1.0, xp.clip(factor @ factor.mT, -1, 1) if xp is np else factor @ factor.mT)

    def unconstrain(self, setting: Setting) -> Array:
        xp, eye = namespace(setting), self._eye(setting.start)
        factor = super()._factor(super().unconstrain(setting))
        # What is left of a row's length after entry j, over that entry, is 1 / sinh(z).
        squares = xp.tril(factor) ** 2
        after = squares @ np.tri(len(eye), k=-1)
        z = xp.arcsinh(factor / xp.sqrt(xp.where(np.tri(len(eye), k=-1, dtype=bool), after, 1)))
        has_ones = xp.all(abs(xp.where(eye, setting.start, 1) - 1) < 1e-5, (-2, -1), keepdims=True)
        return xp.where(has_ones, xp.tril(z, -1), np.nan)

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        xp, factor, eye = namespace(z, dz), self._factor(z), self._eye(z)
        z, dz = xp.tril(z, -1), xp.tril(dz, -1)
        change = self._left(z) * dz / xp.cosh(z) ** 2 - factor * _before(xp.tanh(z) * dz)
        half = change @ factor.mT
        return xp.where(eye, 0.0, half + half.mT)

    def edges(self, setting: Setting) -> Numeric:
        return BOTH_EDGES

    def limits(self, setting: Setting) -> tuple[Array, Array]:
        return setting.lower, setting.upper

    def has_coordinate(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.tril(np.ones(shape, bool), -1)

    def completed(self, places: np.ndarray, vector: Array) -> Array:
        return namespace(vector).where(self._eye(places), 1.0, super().completed(places, vector))

    def _factor(self, z: Array) -> Array:
        xp = namespace(z)
        return self._left(z := xp.tril(z, -1)) * (xp.tanh(z) + self._eye(z))

    def _left(self, z: Array) -> Array:
        """The length that each row has left before each of its entries."""
        xp = namespace(z)
        return xp.exp(_before(np.log(2) - xp.logaddexp(z, -z)))


def _before(terms: Array) -> Array:
    """The sum of the terms to the left of each entry. A product with zeros would turn an infinite one into NaN."""
    xp = namespace(terms)
    return xp.concatenate([xp.zeros_like(terms[..., :1]), xp.cumsum(terms[..., :-1], -1)], -1)


def correlation(value: object) -> Parameter:
    """Mark an entry of `init` as a correlation matrix, or a stack of them. It starts at `value`, often the identity."""
    return constrained(value, Correlation(), -1.0, 1.0)
