"""Marginal means that are not linear in the coefficients, as coefficients of their own on the scale of a link."""

import warnings
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.families.links import Link
from jaxmle.models.errors import Fitted
from jaxmle.models.grid import Cells, Grid
from jaxmle.models.prediction import averaged
from jaxmle.models.rows import Request
from jaxmle.numerics.arrays import Array
from jaxmle.regression.response import FamilyResponse
from jaxmle.tracing.rowwise import rowwise

_MOST_ENTRIES = 2**22  # of a design, at one time


def _inverse_slope(link: Link, eta: Array) -> Array:
    return jax.grad(link.mean)(eta)


def inverse_slope(link: Link, eta: np.ndarray) -> np.ndarray:
    """The derivative of the mean in the linear predictor."""
    return rowwise(_inverse_slope, link)(eta)


def whole_response(fitted: Fitted, grid: Grid, is_averaged: bool) -> tuple[np.ndarray, np.ndarray]:
    """The links of the expected responses, zeros included, averaged over the cells; and a root of their covariance."""
    model = fitted.estimator.model
    response: Any = model.response
    syntaxes = [each.syntax for name, each in model.frame.predictors.items() if name in response.mean_reads]
    read = {name for syntax in syntaxes for variable in syntax.variables(is_averaged) for name in variable.columns}
    cells, settings = grid.cells([name for name in grid.values if name in read]), _settings(model)
    expected = lambda p: rowwise(FamilyResponse.mean, response)(p, settings)
    means, coordinates, effects = 0.0, 0.0, None
    for rows in np.array_split(np.arange(count := len(cells.weights)), 1 + count * model.spans.size // _MOST_ENTRIES):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The table says what is not estimable.
            request = Request.of(fitted, _table(cells, rows), False, response.mean_reads, is_averaged)
        values, (errors,) = request.linearized(*(averaged(request, expected) if is_averaged else (expected, {})))
        weights = sparse.csr_array(
            (cells.weights[rows], (cells.groups[rows], rows - rows[0])), (cells.count, len(rows))
        )
        means, coordinates = means + weights @ values, coordinates + weights @ errors.coordinates
        if errors.effects is not None:
            effects = weights @ errors.effects + (0 if effects is None else effects)
    eta = response.link.apply(np.where(grid.exists, np.take(means, cells.group_of_mean), np.nan))
    root = _root(fitted, np.nan_to_num(coordinates), effects)[cells.group_of_mean]
    return eta, np.nan_to_num(root / inverse_slope(response.link, eta)[:, None], posinf=0.0, neginf=0.0)


def _table(cells: Cells, rows: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({name: column.values.iloc[rows] for name, column in cells.columns.items()}, rows)


def _settings(model: Any) -> dict[str, float]:
    """Under a hurdle, the chance of the zero that the family loses depends on the number of trials."""
    if model.response.zeros != "hurdle" or (trials := model.frame.columns.get("trials")) is None:
        return {}
    if np.ptp(trials):
        raise ValueError(
            "Under a hurdle the mean depends on the trials, which differ by row. Use predict with trials=, "
            "or predictor='mean' for the part without the hurdle."
        )
    return {"trials": trials[0]}


def _root(fitted: Fitted, coordinates: np.ndarray, effects: Any) -> np.ndarray:
    """The `effects` are the weights on the levels of a wide factor."""
    loadings = fitted.loadings(coordinates, effects)
    if effects is None:
        return loadings
    values, vectors = np.linalg.eigh(effects @ fitted.posterior.times(effects.toarray()).T)
    return np.hstack([loadings, vectors * np.sqrt(values.clip(0))])


def over_groups(
    fitted: Fitted, grid: Grid, name: str, link: Link, eta: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The means at `eta`, which has the weights `rows`, over new groups: their link, and a root of their covariance."""
    if fitted.estimator.model.wide_blocks:
        raise ValueError("random='average' is not computed beside a fixed factor of very many levels.")
    function, extra = averaged(
        Request.of(fitted, grid.table(), False, [name], True), lambda p: rowwise(link.mean)(p[name])
    )
    ((key, variance),) = extra.items()
    at = lambda eta, more=0.0: link.apply(function({name: eta, key: variance.value + more}))
    rows = np.pad(rows, ((0, 0), (0, len(fitted.maximum.z) - rows.shape[1])))
    slopes = (at(eta + 1e-5) - at(eta - 1e-5))[:, None] / 2e-5 * rows
    slopes += (at(eta, 2e-6) - at(eta))[:, None] / 2e-6 * variance.coordinates
    return np.where(np.isnan(rows).any(1), np.nan, at(eta)), np.nan_to_num(slopes) @ fitted.maximum.root
