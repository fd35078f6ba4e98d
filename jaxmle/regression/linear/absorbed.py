"""Least squares beside fixed factors of very many levels, from cross-products.

With Z the design of those factors, what they leave of the dense columns X has the cross-product

    X'X - X'Z (Z'Z)⁻¹ Z'X.

That serves every response, and needs no residuals of X, so X may stay coded. It cancels where the factors nearly
determine a column, and `equations` then serves instead. A response's residuals are always formed, since they may be
any share of it.
"""

import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.numerics.coded import Matrix
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.immutable import immutable
from jaxmle.regression.effects.system import System
from jaxmle.regression.linear.reduction import ReducedResponses, is_rounding

# The least share of its sum of squares that the factors may leave of any combination of the dense columns.
_LEAST_LEFT = 1e-6
_MOST_FITS = 4


@immutable(eq=False)
class Absorption:
    """What all responses share: the `design` X, the `system` of Z, the `factor` of Z'Z, and the cross-product."""

    design: Matrix
    system: System
    factor: Factor
    within: np.ndarray

    @classmethod
    def of(cls, design: Matrix, gram: np.ndarray, system: System, factor: Factor) -> "Absorption | None":
        """The absorption for a design whose X'X is `gram`, or None if it would lose too many digits."""
        across = system.from_design({0: np.ones(len(design))}, design).T
        within = gram - across @ factor.solve(across).T
        is_accurate = np.isfinite(within).all() and (np.linalg.eigvalsh(within - _LEAST_LEFT * gram) > 0).all()
        return cls(design, system, factor, (within + within.T) / 2) if is_accurate else None

    def responses(self, rough: ReducedResponses, y: np.ndarray) -> ReducedResponses:
        """Take the factors out of the responses `y` (rows, responses), which are reduced as `rough` without them."""
        shift, cross, squares = rough.shift.copy(), np.empty(rough.cross.shape), np.empty(y.shape[1])
        for k, residuals in enumerate(rough.residuals.T):
            # Where the fit leaves little of a response, its rounding errors are much of that, so it is fitted again.
            for attempt in range(_MOST_FITS):
                effects, before = self.factor.solve(self.system.from_rows({0: Dual(residuals)}).value), _dot(residuals)
                residuals = residuals - self.system.to_rows(Dual(effects))[0].value
                cross[:, k], squares[k] = residuals @ self.design, _dot(residuals)
                step = np.linalg.solve(self.within, cross[:, k])
                if squares[k] - step @ cross[:, k] > 1e-3 * before or attempt == _MOST_FITS - 1:
                    break
                shift[k], residuals = shift[k] + step, residuals - self.design @ step
        is_exact = is_rounding(squares, np.einsum("nm,nm->m", y, y), len(y))
        return rough._replace(shift=shift, cross=cross, squares=squares, is_exact=is_exact)


def _dot(vector: np.ndarray) -> float:
    return float(np.einsum("n,n", vector, vector))
