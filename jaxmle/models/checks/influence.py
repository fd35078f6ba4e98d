"""The leverage of each row or group of a regression, and what leaving it out would do to the coefficients.

A unit with the score s and the share H of the information moves the coefficients by V (I - H)⁻¹ s, where V is their
covariance. That is one Newton step from the fit with the other parameters held, and so exact in a linear model.
"""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.inference.leverage import ClusterShares, require_room_for_leverage, shares_along
from jaxmle.inference.meat import LabelledRows, SamplingDesign, SandwichKind
from jaxmle.models.inference.cluster_information import (
    cluster_information,
    has_row_information,
    left_out_slopes,
    row_leverage,
)
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.inference.sandwich import independent_clusters, unit_scores
from jaxmle.models.inference.smooths import root_given
from jaxmle.models.predictions.expected import row_index
from jaxmle.models.predictions.rows import Request
from jaxmle.numerics.coded import dense
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.terms.groups import nests


def influence(fitted: Fitted, by: Any) -> pd.DataFrame:
    """Carry out `RegressionFit.influence`, for a fit with the model's own errors."""
    model = fitted.solver.model
    model.frame.require_rows()
    parameters = Parameters(model)
    root = root_given(fitted.maximum.root, parameters.dense)
    fitted = replace(fitted, maximum=fitted.maximum._replace(root=root))
    index, leverage, steps, of_levels = _of_rows(fitted) if by is None else (*_of_groups(fitted, by), 0.0)
    # Cook's distance is the length of the change, in the metric of the coefficients' covariance.
    _, lengths, directions = np.linalg.svd(root[: parameters.dense], full_matrices=False)
    directions = directions[lengths > 1e-10 * lengths.max(initial=0)]
    along = steps if len(directions) == steps.shape[1] else steps @ directions.T
    rank = len(directions) + model.wide_count
    if model.is_linear and "dispersion" in model.frame.predictors:  # Its coefficients are held, as variances are.
        rank = model.estimated_rank
    # The levels of a wide factor would take a column each.
    listed = np.flatnonzero(np.ravel(abs(parameters.transform[:, parameters.dense :]).sum(1)) == 0)
    weights = np.where(parameters.aliased[:, None], np.nan, parameters.dense_transform)[listed]
    table = np.empty((2 + len(listed), len(steps)))
    table[0], table[1] = leverage, (np.einsum("ij,ij->i", along, along) + of_levels) / max(rank, 1)
    np.matmul(weights @ root[: parameters.dense], steps.T, out=table[2:])
    if by is None:  # Without such a row, some coefficient has no estimate.
        table[1:, leverage > 1 - 1e-8] = np.nan
    names = ["leverage", "cooks_distance", *np.array(parameters.coefficient_names, object)[listed]]
    return pd.DataFrame(table.T, index, names, copy=False)


def _of_rows(fitted: Fitted) -> tuple[Any, np.ndarray, np.ndarray, Any]:
    """The rows' labels and leverages, and their changes of the coordinates along the columns of the fit's root.

    Last comes the squared length of what each changes in the levels of wide factors, beyond following the coordinates.
    """
    solver, maximum, frame = fitted.solver, fitted.maximum, fitted.solver.model.frame
    index, unit = row_index(frame, None), 1.0 if maximum.dispersion is None else maximum.dispersion
    if frame.residual or solver.model.response.latents[0].entries:
        raise ValueError("This model's rows are tied by residual= or latent(), so leave out whole groups, with by=.")
    if not has_row_information(fitted):
        scores = unit_scores(fitted, SamplingDesign(SandwichKind(), None, frame.nrows), np.arange(frame.nrows))[0]
        return index, np.full(frame.nrows, np.nan), scores @ maximum.root, 0.0
    if isinstance(solver, GeneralSolver) and solver.model.blocks:  # Given the effects, the rows are independent.
        slopes = {key[0]: values for key, values in solver.at_mode(maximum).derivatives.items() if len(key) == 1}
    else:
        slopes = solver.row_scores(maximum)
    designs, hat = row_leverage(fitted, None)
    slopes = left_out_slopes(slopes, list(designs), hat)
    steps = np.zeros((frame.nrows, maximum.root.shape[1]))
    for k, (span, X) in designs.items():
        loadings = dense(X @ (maximum.root[span.start : span.stop] / unit))
        steps += np.multiply(loadings, slopes[k][:, None], out=loadings)
    return index, np.linalg.trace(hat), steps, _of_levels(fitted, slopes) / unit**2 if solver.model.wide_blocks else 0.0


def _of_levels(fitted: Fitted, slopes: dict[int, np.ndarray]) -> Any:
    """For each row, s'Cs, with s its score for the effects and C the part of their covariance due to wide levels."""
    model, request = fitted.solver.model, Request.of(fitted, None, True)
    parts = [
        sparse.diags_array(slopes[k]) @ effects
        for k, name in enumerate(model.frame.predictors)
        if (effects := request.combination(name).effects) is not None
    ]
    scores = sparse.csr_array(sum(parts[1:], parts[0]))
    if not model.effects:
        return fitted.variances_given(scores)
    if not model.is_linear:  # The random effects' covariance given the levels would need its own factorization.
        return np.nan
    return fitted.variances_given(scores) - fitted.variances_given_wide(scores)


def _of_groups(fitted: Fitted, by: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """The same for the groups that `by` labels. They must hold whole levels of any effects."""
    model, maximum = fitted.solver.model, fitted.maximum
    frame, unit = model.frame, 1.0 if maximum.dispersion is None else maximum.dispersion
    codes, labels = LabelledRows(frame, frame.index, frame.kept, None, False).codes("by", by)
    codes, present = pd.factorize(codes[frame.kept])
    independent_clusters(model, codes)
    if frame.has_smooths:
        raise ValueError("A smooth ties the groups together, so influence takes only its rows. Leave by= out.")
    holders: list[Any] = [nests(cast(np.ndarray, block.codes), codes) for block in model.wide_blocks]
    if any(of_levels is None for of_levels in holders):
        raise ValueError("by must hold whole levels of a fixed factor that has very many.")
    design = SamplingDesign(SandwichKind(), codes, len(present))
    steps = unit_scores(fitted, design, codes)[0] @ maximum.root / unit
    leverage = np.full(design.count, np.nan)
    if has_row_information(fitted):
        require_room_for_leverage("influence", *steps.shape)
        shares = shares_along(maximum.root, cluster_information(fitted, codes, design.count))
        leverage = np.linalg.trace(shares)
        leverage += sum(np.bincount(of_levels, None, design.count) for of_levels in holders)
        steps = ClusterShares.of(replace(design, kind=SandwichKind("HC3")), shares).adjusted(steps)
    index, order = pd.Index(labels[present], name=by if isinstance(by, str) else None).sort_values(return_indexer=True)
    return index, leverage[order], steps[order]
