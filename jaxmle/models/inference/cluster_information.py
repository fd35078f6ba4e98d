"""The part of a regression's information about its coefficients that each cluster or row holds.

For independent rows it is X'WX over the cluster, with the rows' curvature in W. Effects follow the coefficients, so
with them it is X'W(X + Z ∂b/∂β), which in a linear model is X'V⁻¹X.
"""

from itertools import combinations, product
from typing import Any, cast

import numpy as np
from scipy import sparse

from jaxmle.cox.solver import CoxSolver
from jaxmle.inference.leverage import MOST_BY_DEFAULT
from jaxmle.inference.meat import SamplingDesign, score_rows
from jaxmle.linalg.threads import one_blas_thread
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.predictions.rows import Request
from jaxmle.numerics.coded import Coded, Matrix, sums_by, weighted_cross
from jaxmle.numerics.dual import Dual
from jaxmle.policy import policy
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.integrals.checked import CheckedSolver
from jaxmle.regression.linear.solver import LinearSolver
from jaxmle.running.workers import in_threads

# For each predictor by its position, its coordinates and its design; and for each pair, the rows' curvature.
Designs = dict[int, tuple[range, Matrix]]
Curvature = dict[tuple[int, int], np.ndarray]


def has_row_information(fitted: Fitted) -> bool:
    """Whether the model's log-likelihood is a function of each row's predictors, given any effects."""
    return type(fitted.solver) in (GeneralSolver, CheckedSolver, LinearSolver)


def written_out(design: Matrix) -> np.ndarray:
    """A design as an array. Unlike `dense`, this leaves no copy on a coded one."""
    return design @ np.eye(design.shape[1]) if isinstance(design, Coded) else design


def cluster_information(fitted: Fitted, codes: np.ndarray, count: int) -> np.ndarray:
    """Each cluster's information about the coefficients, in shape (clusters, coefficients, coefficients)."""
    solver, model = fitted.solver, fitted.solver.model
    designs, curvature = _row_information(fitted)
    size = max((span.stop for span, _ in designs.values()), default=0)
    if not (model.blocks or (model.is_linear and model.residual)):
        information = np.zeros((count, size, size))
        for (a, b), weights in curvature.items():
            (rows, X), (columns, Y) = designs[a], designs[b]
            block = information[:, rows.start : rows.stop, columns.start : columns.stop]
            block += _cross_by(X, weights, Y, codes, count)
        return information

    def widened(k: int) -> np.ndarray:
        span, design = designs[k]
        return np.pad(written_out(design), ((0, 0), (span.start, size - span.stop)))

    left = {k: widened(k) for k in designs}
    right: dict[int, Any]
    if isinstance(solver, LinearSolver):
        scale = 1.0 if model.log_scale is None or model.residual else np.exp(-model.log_scale)
        weighted = solver.widened(solver.solved(fitted.maximum).weighted[:-1])
        right = {0: (weighted * scale).T / solver.variance(fitted.maximum)}
    else:
        changes = fitted.posterior.system.to_rows(Dual(fitted.posterior.slopes[:size]))
        moved = {k: X + changes[k].value.T if k in changes else X for k, X in left.items()}
        right = {a: sum(w[:, None] * moved[b] for (k, b), w in curvature.items() if k == a) for a, _ in curvature}
    for k, name in enumerate(model.frame.predictors):  # Wide factors and smooths are regressed out of the designs.
        if (effects := Request.of(fitted, None, False).combination(name).effects) is not None:
            left[k] += effects @ fitted.posterior.slopes[:size].T
    return np.asarray(sum(_cross_by(left[k], np.ones(len(codes)), right[k], codes, count) for k in right))


def cox_information(fitted: Fitted, codes: np.ndarray, count: int) -> np.ndarray:
    """Each cluster's information in a Cox model. The first coordinate stands for the log of the baseline hazard.

    In the notation of `cox/partial.py`, that is Σ_i Σ_k c p v v' over the cluster's rows, where v = (1, x - m). The
    part in m m' would take a pass for each pair of columns. So the spread of m around the cluster's own mean of it is
    shared out by the clusters' expected events.
    """
    solver = cast(CoxSolver, fitted.solver)
    at, X, ones = solver.likelihood_at(fitted.maximum), solver.partial.cohort.X, np.ones(len(codes))
    means = np.hstack([at.expected_means(*at.sums(X[:, block])) for block in at.column_blocks(X.shape[1])])
    events, totals = np.bincount(codes, at.expected, count), sums_by(means, codes, count, ones)
    information = _cross_by(X, ones, at.expected[:, None] * X - 2 * means, codes, count)
    information += totals[:, :, None] * totals[:, None] / events.clip(1e-300)[:, None, None]
    information = (information + information.mT) / 2
    information += (at.information(X) - information.sum(0)) * (events / events.sum())[:, None, None]
    information[:, 0] = information[:, :, 0] = sums_by(X, codes, count, at.expected) - totals
    information[:, 0, 0] = events
    return information


def root_with_levels(fitted: Fitted, design: SamplingDesign) -> np.ndarray | None:
    """A root of the covariance of the coordinates and then the levels of the wide factors, as a dense design has it.

    It is None where those are too many, or the rows are not independent. Then the levels are only regressed out.
    """
    model, root = fitted.solver.model, fitted.maximum.root
    levels = model.wide_count
    if not levels or design.codes is None or model.effects or model.frame.residual:
        return None
    if max(way.count for way, _ in design.each_way()) * (len(root) + levels) ** 2 > MOST_BY_DEFAULT:
        return None
    given = score_rows(fitted.times_given(np.eye(levels))).T
    return np.block([[root, np.zeros((len(root), levels))], [fitted.effects_root, given]])


def information_with_levels(fitted: Fitted, codes: np.ndarray, count: int) -> np.ndarray:
    """`cluster_information` about the coordinates and then the levels of the wide factors."""
    model = fitted.solver.model
    size = len(fitted.maximum.z) + (levels := model.wide_count)
    request, designs = Request.of(fitted, None, False), []
    for combination in map(request.combination, model.frame.predictors):
        of_levels = sparse.csr_array((len(codes), levels)) if combination.effects is None else combination.effects
        designs.append(sparse.hstack([sparse.csr_array(written_out(combination.coordinates)), of_levels], "csr"))
    information, (dense_designs, curvature) = np.zeros((count, size, size)), _row_information(fitted)
    for span, picks in list(dense_designs.values())[len(designs) :]:  # These pick an ordinal response's thresholds.
        designs.append(sparse.csr_array(picks) @ sparse.eye_array(len(span), size, k=span.start))
    for cluster, rows in enumerate(np.split(np.argsort(codes), np.cumsum(np.bincount(codes))[:-1])):
        for (a, b), weights in curvature.items():
            information[cluster] += (designs[a][rows].T * weights[rows] @ designs[b][rows]).toarray()
    return information


def row_leverage(fitted: Fitted, repeats: np.ndarray | None) -> tuple[Designs, np.ndarray]:
    """The designs, with the effects following the coefficients; and each row's W Cov(predictors), for one repeat.

    That has the shape (rows, predictors, predictors). For one predictor it is the diagonal of the hat matrix.
    """
    (designs, curvature), root, model = _row_information(fitted), fitted.maximum.root, fitted.solver.model
    places, count = {k: place for place, k in enumerate(designs)}, model.frame.nrows
    weights, variances = np.zeros((2, count, len(places), len(places)))
    for (a, b), values in curvature.items():
        weights[:, places[a], places[b]] = values if repeats is None else values / repeats
    size, effects = max((span.stop for span, _ in designs.values()), default=0), {}
    for k, name in enumerate(model.frame.predictors if model.blocks else ()):
        if (combination := Request.of(fitted, None, True).combination(name)).effects is not None:
            moved = (
                written_out(combination.coordinates)[:, :size] + combination.effects @ fitted.posterior.slopes[:size].T
            )
            designs[k], effects[places[k]] = (range(size), moved), combination.effects
            variances[:, places[k], places[k]] = fitted.variances_given(combination.effects)
    for a, b in combinations(effects, 2):  # The variance of a sum gives the covariance of its parts.
        of_sum = fitted.variances_given(effects[a] + effects[b])
        variances[:, a, b] = variances[:, b, a] = (of_sum - variances[:, a, a] - variances[:, b, b]) / 2

    def fill(rows: slice) -> None:
        loadings = [X[rows] @ root[span.start : span.stop] for span, X in designs.values()]
        for a, b in product(places.values(), repeat=2):
            variances[rows, a, b] += np.einsum("ij,ij->i", loadings[a], loadings[b])

    length = policy().run_rows(len(root))
    with one_blas_thread():
        list(in_threads(fill, [slice(first, first + length) for first in range(0, count, length)]))
    return designs, weights * variances if len(places) == 1 else weights @ variances


def left_out_slopes(slopes: dict[int, np.ndarray], predictors: list[int], hat: np.ndarray) -> dict[int, np.ndarray]:
    """The rows' slopes in the `predictors`, each as it would be if the fit had left that row out: (I - hat)⁻¹ times it.

    A row that is fitted exactly has no residual, and its slope stays at zero.
    """
    plain = np.array([slopes.get(k, np.zeros(len(hat))) for k in predictors]).T.reshape(len(hat), -1, 1)
    if len(predictors) == 1:
        adjusted = plain / np.where(hat < 1 - 1e-8, 1 - hat, np.inf)
    else:
        adjusted = np.linalg.solve((1 + 1e-9) * np.eye(len(predictors)) - hat, plain)
    return slopes | {k: adjusted[:, place, 0] for place, k in enumerate(predictors)}


def _row_information(fitted: Fitted) -> tuple[Designs, Curvature]:
    solver, maximum, model = fitted.solver, fitted.maximum, fitted.solver.model
    if isinstance(solver, LinearSolver):
        if (structure := model.residual) and not model.frame.residual:  # It holds sigma, dispersion and weights.
            every, cells = np.arange(model.frame.nrows), structure.cells
            weights = 1 / structure.covariance(maximum.z[model.residual_span], cells, every, cells, every)
        else:
            log_scale = np.zeros(model.frame.nrows) if model.log_scale is None else model.log_scale
            weights = np.exp(-2 * log_scale) / solver.variance(maximum)
        return {0: (model.spans.coefficients["mean"], model.frame.mean.fixed.for_products)}, {(0, 0): weights}
    rows = cast(GeneralSolver, solver).observed_rows
    designs = {k: (rows.spans[k], X) for k, X in enumerate(rows.designs) if X is not None}
    pairs = [(a, b) for a, b in product(designs, repeat=2) if a <= b and (a, b) not in rows.zeros]
    if model.blocks:
        second = cast(GeneralSolver, solver).at_mode(maximum).derivatives
    else:
        second = rows.derivatives(rows.predictors(maximum.z), pairs)
    unit = 1.0 if maximum.dispersion is None else maximum.dispersion
    upper = {pair: -np.broadcast_to(second[pair], rows.count) / unit for pair in pairs}
    return designs, upper | {(b, a): values for (a, b), values in upper.items()}


def _cross_by(left: Matrix, weights: np.ndarray, right: Matrix, codes: np.ndarray, count: int) -> np.ndarray:
    """X'WY over the rows of each cluster. Small clusters of one size are multiplied together."""
    order, sizes = np.argsort(codes.astype(np.min_scalar_type(count)), kind="stable"), np.bincount(codes, None, count)
    starts, products = np.cumsum(sizes) - sizes, np.zeros((count, left.shape[1], right.shape[1]))
    length = policy().run_rows(left.shape[1] + right.shape[1])

    def add(clusters: np.ndarray) -> None:
        places = order[starts[clusters, None] + np.arange(sizes[clusters[0]])]
        for first in range(0, places.shape[1], step := 16 * length):
            X = left[rows := places[:, first : first + step].ravel()]
            Y = X if right is left else right[rows]
            if len(clusters) == 1:
                products[clusters[0]] += weighted_cross(X, weights[rows], Y)
            else:
                weighted = (written_out(X) * weights[rows, None]).reshape(*places.shape, left.shape[1])
                products[clusters] = weighted.mT @ written_out(Y).reshape(*places.shape, right.shape[1])

    alike = (np.flatnonzero(sizes == size) for size in np.unique(sizes[sizes > 0]))
    runs = [run for same in alike for run in np.array_split(same, min(len(same), 1 + sizes[same].sum() // length))]
    with one_blas_thread():
        list(in_threads(add, runs))
    return products
