"""What is particular to a meta-analysis: Knapp and Hartung's errors, and the heterogeneity of the studies."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse, special

from jaxmle.models.inference.errors import Fitted
from jaxmle.models.predictions.rows import Request
from jaxmle.regression.maximum import Method
from jaxmle.regression.solve import residual_df, solve_one, solver_of
from jaxmle.regression.specification import Specification
from jaxmle.results.wald import half_width
from jaxmle.solver.solution import Solution, rows_of


def is_meta_analysis(model: Specification) -> bool:
    return "known_variance" in model.frame.columns


def knapp_hartung(model: Specification, maximum: Solution) -> tuple[Solution, np.ndarray]:
    """The maximum with Knapp and Hartung's (2003) errors, and the factor by which they multiply the covariance.

    The factor is max(1, r'V⁻¹r / (rows - free coefficients)), for the residuals r and their covariance V.
    """
    assert maximum.residual_squares is not None
    fixed = model.frame.mean.fixed
    factor = np.fmax(1.0, maximum.residual_squares / max(1, residual_df(model, maximum)))
    root = maximum.root.copy()
    root[..., : fixed.width, :] *= np.sqrt(factor)[..., None, None]
    if maximum.wide_root is None or maximum.wide_variance is None:
        return maximum._replace(root=root), factor
    wide_root, wide_variance = maximum.wide_root * np.sqrt(factor)[..., None, None], maximum.wide_variance
    return maximum._replace(root=root, wide_root=wide_root, wide_variance=wide_variance * factor[..., None]), factor


def heterogeneity(fitted: Fitted, level: float) -> pd.Series:
    """The variance between studies, Cochran's Q with its test, I², and the prediction interval for a new study.

    I² is tau² / (tau² + s²), for the typical sampling variance s² of Higgins and Thompson (2002). Without a random term
    it is 1 - df / Q.
    """
    model, request = fitted.solver.model, Request.of(fitted, None, False)
    if not is_meta_analysis(model) or model.residual:
        raise ValueError("heterogeneity is for a meta-analysis: an lmm with known_variance= and independent residuals.")
    if model.frame.has_smooths:
        raise ValueError("Cochran's Q needs a mean with a set number of coefficients. For the smooth, write ns(x, 4).")
    if not (df := model.frame.nrows - model.estimated_rank):
        raise ValueError("heterogeneity needs more rows than coefficients.")
    (q, information), tau2 = _common_effect(model), float(np.mean(request.group_variance("mean")))
    rows, shares = request.combination("mean"), np.full((1, request.count), 1 / request.count)
    effects = None if rows.effects is None else sparse.csr_array(shares) @ rows.effects
    variance, centre = tau2 + fitted.variances(shares @ rows.coordinates, effects)[0], rows.value.mean()
    margin = half_width(level, max(1, df - 1) if model.grouped else None) * np.sqrt(variance)
    i2 = tau2 / (tau2 + df / information) if model.grouped else 1 - df / max(q, df)
    statistics = {"tau": tau2**0.5, "tau2": tau2, "Q": q, "df": df, "pvalue": special.chdtrc(df, q), "I2": i2}
    return pd.Series(statistics | {"estimate": centre, "lower": centre - margin, "upper": centre + margin})


def _common_effect(model: Specification) -> tuple[float, float]:
    """Fit without the random terms, for Cochran's Q and the sum of the rows' weights, each times 1 - leverage."""
    mean = replace(model.frame.mean, random=(), structured=())
    solver = solver_of(replace(model, frame=replace(model.frame, predictors={"mean": mean})), Method())
    fitted = Fitted(solver, rows_of(solve_one(solver), 0))
    request = Request.of(fitted, None, False)
    rows, weights = request.combination("mean"), 1 / request.residual_variance()[1]
    return weights @ np.square(model.frame.response - rows.value), weights @ (1 - weights * rows.variance(fitted))
