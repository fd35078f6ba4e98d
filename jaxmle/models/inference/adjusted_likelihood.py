"""Intervals for random effects and smooths that allow for their variances being estimated.

An interval at the estimated variances is too short where those are too small, and at an estimate of zero it leaves the
effects out altogether. So where a standard deviation is not clear of zero, the intervals come from the maximum of the
*adjusted likelihood*: the likelihood times each standard deviation, or for a covariance matrix the root of its
determinant. That is the mode of the log standard deviations under a flat prior on the standard deviations. It is never
zero, and it nears the usual estimate as the groups grow many. The estimates stay those of the fit.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.numerics.arrays import Array
from jaxmle.problem.constraints import BOTH_EDGES
from jaxmle.problem.messages import quietly
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.coordinates.penalty import Penalty
from jaxmle.regression.maximum import Start
from jaxmle.regression.solve import Solver, solve_one, solver_of
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution, rows_of

# A standard deviation is clear of zero from so many standard errors on. The adjustment would raise it by under 8%,
# and the error of an effect by less.
_CLEAR = 3.5


class _Coordinates(NamedTuple):
    """The positions of the coordinates that the adjustment reads."""

    pivots: tuple[int, ...]  # the diagonals of the roots of unstructured terms
    logarithms: tuple[int, ...]  # of residual standard deviations, each as often as it is a factor
    correlations: tuple[int, ...]  # of the residuals, as arctanh

    @classmethod
    def of(cls, model: Specification) -> "_Coordinates":
        """Related groups can take all the variance, and then have no error. So their residuals are adjusted too."""
        pivots = np.array(model.spans.theta)[np.equal(*model.triangles.entries)].tolist()
        if model.is_relative:  # The roots are over sigma.
            return cls(tuple(pivots), (model.spans.scalars.start,) * (len(pivots) + bool(model.known)), ())
        if not (model.known and model.residual):
            return cls(tuple(pivots), (), ())
        scales = model.spans.scalars[: len(model.spans.scalars) - model.residual.size + model.residual.scale_count]
        return cls(tuple(pivots), tuple(scales), tuple(k for k in model.spans.scalars if model.edges[k] == BOTH_EDGES))


def adjusted_maximum(solver: Solver, maximum: Solution) -> Solution | None:
    """The maximum of the adjusted likelihood for one fit, or None if the fit's own serves.

    That is so where the variances are well determined, where the user has a say in them by a penalty or a held value,
    and where the groups are too few for the adjusted likelihood to have a maximum.
    """
    model, method = solver.model, solver.method
    if not model.triangles.size or not maximum.converged or maximum.is_on_kink or method.penalty is not None:
        return None
    if method.is_approximate or model.fix.keys() - Parameters(model).coefficient_names:
        return None
    read, stderr = _Coordinates.of(model), np.linalg.norm(maximum.root, axis=1)
    pivots, others = list(read.pivots), [*read.logarithms, *read.correlations]
    is_inside = not maximum.side[others].any()
    if is_inside and (abs(maximum.z[pivots]) > _CLEAR * stderr[pivots]).all() and (_CLEAR * stderr[others] < 1).all():
        return None
    z = maximum.z.copy()
    z[pivots] = np.copysign(np.maximum(abs(z[pivots]), np.sqrt(model.sampling_variances) / 2), z[pivots])
    penalty: Any = Penalty(_adjustment, read, [])
    method = method._replace(penalty=penalty, optimizer=None, max_steps=100)
    with quietly(), np.errstate(all="ignore"):
        start = Start() if maximum.side.any() else Start(z[None], maximum.axes[None])
        adjusted = rows_of(solve_one(solver_of(model, method), start), 0)
    return adjusted if adjusted.converged else None


def with_adjusted_errors(table: pd.DataFrame, adjusted: pd.DataFrame) -> pd.DataFrame:
    """The estimates of a `table` with the errors and intervals of the `adjusted` one, which still reach them."""
    levels = map(table.columns.get_level_values, range(table.columns.nlevels))
    names, plain, values = next(level for level in levels if "lower" in level), table.to_numpy(), np.array(adjusted)
    values[:, names == "estimate"] = estimate = plain[:, names == "estimate"]
    for end, is_past in (("lower", np.less), ("upper", np.greater)):
        values[:, names == end] = np.where(
            is_past(estimate, values[:, names == end]), estimate, values[:, names == end]
        )
    return pd.DataFrame(values, table.index, table.columns)


def _adjustment(read: _Coordinates, z: Array, axes: Array) -> Array:
    """Minus the logarithm of the factor on the likelihood. A correlation r has the factor (1 - r²)^½."""
    pivots, logarithms, correlations = (z[np.array(places, int)] for places in read)
    return jnp.logaddexp(correlations, -correlations).sum() - jnp.log(pivots**2).sum() / 2 - logarithms.sum()
