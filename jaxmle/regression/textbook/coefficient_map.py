"""From the coefficients that a regression reports back to those that its likelihood reads.

The map is measured from the estimates, so that those are reproduced to rounding however the columns are scaled.
"""

from typing import Self

import numpy as np
from scipy import sparse

from jaxmle.numerics.arrays import Array, pytree
from jaxmle.problem.natural import off_the_edge
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.solver.solution import Solution

# A coefficient that runs to infinity is taken this many factors of e nearer its limit than the climb went.
_TOWARDS_LIMIT = 12.0


@pytree()
class CoefficientMap:
    """Maps the reported coefficients of all predictors, joined in one vector, to those that the likelihood reads.

    The likelihood reads the dense columns in a near-orthonormal basis, and the columns of wide factors (those of very
    many levels) as they are. A call returns these two vectors.
    """

    estimates: Array  # infinite at a limit, and NaN where aliased or undetermined
    finite: Array  # the estimates, with a finite value in place of each of those
    basis: Array  # the basis coefficients at `finite`
    dense_places: Array  # positions of the reported coefficients that the dense basis determines
    inverse: Array  # from those to the dense basis
    wide_places: Array  # positions of the reported coefficients of wide factors

    @classmethod
    def of(cls, parameters: Parameters, maximum: Solution, estimates: np.ndarray) -> Self:
        transform, dense = sparse.csr_array(parameters.transform), parameters.dense
        basis = np.r_[maximum.z[:dense], () if maximum.wide is None else maximum.wide]
        places = np.flatnonzero(abs(transform[:, :dense]).sum(1))
        square, wide = transform[places][:, :dense].toarray(), transform[:, dense:].tocsc().indices
        unread = int(parameters.model.response.has_baseline)  # The intercept.
        inverse = np.pad(np.linalg.inv(square[:, unread:]), ((unread, 0), (0, 0)))
        if maximum.limits is not None:
            drift = np.where(np.isfinite(estimates[places]), 0.0, square @ maximum.limits.drift[:dense])
            basis[:dense] += _TOWARDS_LIMIT * inverse @ drift
        finite = np.where(np.isfinite(estimates), estimates, transform @ basis)
        return cls(estimates, finite, basis, places, inverse, wide)

    def __call__(self, values: Array) -> tuple[Array, Array]:
        change, dense = off_the_edge(values, self.estimates, self.finite) - self.finite, len(self.inverse)
        return (
            self.basis[:dense] + self.inverse @ change[self.dense_places],
            self.basis[dense:] + change[self.wide_places],
        )
