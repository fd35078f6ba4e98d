"""Marginal means that are not linear in the coefficients: with extra zeros, of a level's chance, or over new groups.

Each function gives the means on the scale of a link, with a root of their covariance by the delta method.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.covariances.build import kind_of
from jaxmle.families.links import Link, Logit
from jaxmle.formula.predictor import Predictor
from jaxmle.formula.table import read_column
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.inference.smooths import SmoothErrors
from jaxmle.models.marginal.grid import Grid, GridCells
from jaxmle.models.predictions.expected import averaged
from jaxmle.models.predictions.rows import Combination, Request
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.coded import dense
from jaxmle.problem.messages import quietly
from jaxmle.regression.categories import Categorical
from jaxmle.regression.response import FamilyResponse
from jaxmle.regression.specification import Specification
from jaxmle.tracing.rowwise import rowwise

_MOST_ENTRIES = 2**22  # of a design, at one time


def _inverse_slope(link: Link, eta: Array) -> Array:
    return jax.grad(link.mean)(eta)


def inverse_slope(link: Link, eta: np.ndarray) -> np.ndarray:
    """The derivative of the mean in the linear predictor."""
    return rowwise(_inverse_slope, link)(eta)


def whole_response(fits: Sequence[Fitted], grid: Grid, is_averaged: bool) -> tuple[np.ndarray, np.ndarray]:
    """The expected responses, zeros included, averaged over the cells of the grid, for some fits of one model.

    The results are the links of the means (fits, means), and roots of their covariances (fits, means, errors).
    A categorical response has the means of each level's chance in turn. `is_averaged` also averages over the random
    effects.
    """
    model = fits[0].solver.model
    response: Any = model.response
    names, function, link, count = (
        (list(model.frame.predictors), type(response).probabilities, Logit(), response.count)
        if isinstance(response, Categorical)
        else (response.mean_reads, FamilyResponse.mean, response.link, 1)
    )
    syntaxes = [predictor.syntax for name, predictor in model.frame.predictors.items() if name in names]
    read = {name for syntax in syntaxes for variable in syntax.variables(is_averaged) for name in variable.columns}
    cells, settings = grid.cells([name for name in grid.values if name in read]), _settings(model)
    expected, size = lambda p: rowwise(function, response)(p, settings), count * cells.size
    means, coordinates = np.zeros((len(fits), size)), np.zeros((len(fits), size, model.spans.size))
    effects = None
    for weights, predictors in _in_chunks(model, grid, cells, is_averaged, names):
        for k, fitted in enumerate(fits):
            request = Request(fitted, predictors, None, {}, False)
            values, errors = request.linearized(*(averaged(request, expected) if is_averaged else (expected, {})))
            means[k] += (weights @ values).T.ravel()
            coordinates[k] += np.vstack([weights @ part.coordinates for part in errors])
            if errors[0].effects is not None:  # of a wide factor or a smooth, and so of a single fit
                added = sparse.vstack([weights @ part.effects for part in errors], "csr")
                effects = added if effects is None else effects + added
    places = np.add.outer(cells.size * np.arange(count), cells.group_of_mean).ravel()
    eta = link.apply(np.where(np.tile(grid.exists, count), means[:, places], np.nan))
    roots = np.array([_root(fitted, np.nan_to_num(coordinates[k]), effects) for k, fitted in enumerate(fits)])
    roots = roots[:, places] / inverse_slope(link, eta)[..., None]
    return eta, np.nan_to_num(roots, posinf=0.0, neginf=0.0)


def _in_chunks(
    model: Specification, grid: Grid, cells: GridCells, with_random: bool, names: Sequence[str]
) -> Iterator[tuple[sparse.csr_array, dict[str, Predictor]]]:
    """Yield some of the cells at a time: their weights (groups, cells) in each group, and the predictors `names`."""
    # As in any mean, an offset that fit_many added is taken as zero.
    plain = {name: replace(predictor, has_extra_offset=False) for name, predictor in model.frame.predictors.items()}
    frame, count = replace(model.frame, predictors=plain), len(cells.weights)
    for rows in np.array_split(np.arange(count), 1 + count * model.spans.size // _MOST_ENTRIES):
        table = _table(model, grid, cells, rows, names if with_random else ())
        with quietly():  # The table says what is not estimable.
            predictors, _ = frame.at(table, with_random, names, False)
        places = cells.groups[rows], rows - rows[0]
        yield sparse.csr_array((cells.weights[rows], places), (cells.size, len(rows))), predictors


def _table(model: Specification, grid: Grid, cells: GridCells, rows: np.ndarray, mixed: Sequence[str]) -> pd.DataFrame:
    """Some `rows` of the cells, with the grid's other columns at their first values.

    The structures of the predictors `mixed` get any one time or place, which must then not matter to their variance.
    """
    frame, first = model.frame, 0 * rows
    table = {name: column.values.iloc[first].array for name, column in grid.values.items()}
    table |= {name: column.values.iloc[rows].array for name, column in cells.columns.items()}
    for syntax in (syntax for name, p in frame.predictors.items() if name in mixed for syntax in p.syntax.structured):
        for place, name in ((v, name) for v in syntax.places for name in v.columns if name not in grid.values):
            if place in syntax.by or kind_of(model.kinds, syntax).has_variances:
                raise ValueError(
                    f"The variance of {syntax.source} depends on {name!r}, to which the means give no value. Add it to "
                    "the fixed terms, or use predict with random='average'."
                )
            table[name] = read_column(name, frame.column(name)).values.iloc[first + frame.kept.argmax()].array
    return pd.DataFrame(table, rows)


def _settings(model: Specification) -> dict[str, float]:
    """Under a hurdle, the chance of the zero that the family loses depends on the number of trials."""
    if model.response.zeros != "hurdle" or (trials := model.frame.columns.get("trials")) is None:
        return {}
    if np.ptp(trials):
        raise ValueError(
            "Under a hurdle the mean depends on the trials, which differ by row. Use predict with trials=, "
            "or predictor='mean' for the part without the hurdle."
        )
    return {"trials": trials[0]}


def _root(fitted: Fitted, coordinates: np.ndarray, effects: sparse.csr_array | None) -> np.ndarray:
    """A root of the covariance of some combinations, whose `effects` are weights on wide factors and smooths."""
    loadings = fitted.loadings(coordinates, effects)
    if effects is None:
        return loadings
    values, vectors = np.linalg.eigh(effects @ fitted.times_given(effects.toarray()).T)
    return np.hstack([loadings, vectors * np.sqrt(values.clip(0))])


def over_groups(
    fitted: Fitted, grid: Grid, name: str, link: Link, eta: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Average some means over new groups, and give their links and a root of the covariance of those.

    `eta` holds the predictor `name` with the effects at zero, and `rows` its weights on the coefficients. The variance
    that new groups add is averaged over the other factors, as the predictor is.
    """
    model = fitted.solver.model
    if model.wide_blocks:
        raise ValueError("random='average' is not computed beside a fixed factor of very many levels.")
    syntax = model.frame.predictors[name].syntax
    read = {column for v in replace(syntax, terms=(), offsets=()).variables() for column in v.columns}
    cells = grid.cells([column for column in grid.values if column in read])
    with quietly():  # Only the variances are read, so the cells need not be estimable.
        request = Request.of(
            fitted, _table(model, grid, cells, np.arange(len(cells.weights)), [name]), False, [name], True
        )
    function, extra = averaged(request, lambda p: rowwise(link.mean)(p[name]))
    ((key, of_cells),) = extra.items()
    variance = Combination(cells.average(of_cells.value), cells.average(dense(of_cells.coordinates).T))
    at = lambda eta, added=0.0: link.apply(function({name: eta, key: variance.value + added}))
    slopes, effects = np.nan_to_num((at(eta + 1e-5) - at(eta - 1e-5))[:, None] / 2e-5 * rows), None
    if syntax.smooths:
        slopes, effects = SmoothErrors(fitted, model.spans.thresholds.stop, None, False).split(slopes)
    slopes = np.pad(slopes, ((0, 0), (0, len(fitted.maximum.z) - slopes.shape[1])))
    slopes += (at(eta, 2e-6) - at(eta))[:, None] / 2e-6 * variance.coordinates
    return np.where(np.isnan(rows).any(1), np.nan, at(eta)), _root(fitted, np.nan_to_num(slopes), effects)
