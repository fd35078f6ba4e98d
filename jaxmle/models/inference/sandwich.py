"""A regression's independent clusters, and the sandwich from their scores."""

from functools import partial, reduce
from itertools import combinations_with_replacement
from typing import Any, cast

import numpy as np
from scipy import sparse

from jaxmle.cox.solver import CoxSolver
from jaxmle.inference.clusters import labels_of, read_clusters
from jaxmle.inference.leverage import ClusterLeverage, information_by_differences, shares_along
from jaxmle.inference.meat import LabelledRows, RobustOptions, SamplingDesign, read_design, score_rows
from jaxmle.linalg.indexing import gather
from jaxmle.linalg.threads import blas_threads
from jaxmle.models.inference.cluster_information import (
    cluster_information,
    cox_information,
    has_row_information,
    information_with_levels,
    left_out_slopes,
    root_with_levels,
    row_leverage,
    written_out,
)
from jaxmle.models.inference.errors import Fitted, WideScores
from jaxmle.models.inference.smooths import curves_of, root_given
from jaxmle.numerics.coded import Matrix, sums_by
from jaxmle.numerics.dual import Dual
from jaxmle.objective.rows import Derivatives, summed
from jaxmle.policy import policy
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.linear.equations import prior_factor
from jaxmle.regression.maximum import Method
from jaxmle.regression.solve import Solver, coefficient_equalities, wide_effects, wide_weights
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.base import RandomTerm
from jaxmle.regression.terms.groups import nests
from jaxmle.regression.traced.solver import TracedSolver
from jaxmle.results.uncertainty import Sandwich
from jaxmle.running.workers import in_threads
from jaxmle.solver.solution import Solution

# Where the levels of a wide factor cross other effects, each takes a pass over the rows: the most levels times rows.
MOST_INFLUENCES = 2e10


def independent_clusters(model: Specification, cluster: Any) -> np.ndarray | None:
    """Each row's cluster as a code: by `cluster`, or by default the grouping factor with the fewest levels.

    The result is None if the rows themselves are independent. Clusters that cut across a random term are refused.
    """
    (frame := model.frame).require_rows()
    groups = _tied_rows(model)
    if cluster is None and not groups:
        return None
    if cluster is None or (isinstance(cluster, str) and cluster in groups):
        outer = min(groups, key=lambda name: groups[name].max()) if cluster is None else cluster
        if not (codes := groups[outer]).any():
            raise ValueError(
                f"The covariance of {outer!r} ties all the rows together, so they have no independent clusters."
            )
    else:
        outer, codes = "cluster", read_clusters(labels_of(cluster, frame), frame.nrows, frame.index, frame.kept)
    for name, group_codes in groups.items():
        if nests(group_codes, codes) is None:
            raise ValueError(
                f"Clusters must be independent, but levels of {name!r} span several levels of {outer!r}. "
                "Pass clusters that hold whole levels of every grouping factor, or use a parametric bootstrap."
            )
    return codes


def design_of(model: Specification, maximum: Solution, options: RobustOptions) -> SamplingDesign:
    """The design that `robust`'s options give a regression. A mixed model's units are whole groups."""
    frame, ranks = model.frame, sum(predictor.fixed.rank for predictor in model.frame.predictors.values())
    held = sum(len(model.column_values(name, model.fix)) for name in frame.predictors)
    estimated = ranks - held - coefficient_equalities(model, maximum) + len(model.spans.thresholds)
    if frame.batches:
        return SamplingDesign.of_stream(options, int(frame.nobs)).corrected(frame.nobs, estimated)
    groups = _tied_rows(model)
    if groups and options.lags is not None:
        raise ValueError(f"lags needs a score for each row, but {next(iter(groups))!r} ties rows together.")
    if groups and (not options.clusters or options.strata is not None or len(options.clusters) == 2):
        is_group = lambda way: way is None or (isinstance(way, str) and way in groups)
        ways = [independent_clusters(model, way) if is_group(way) else way for way in options.clusters or [None]]
        options = options._replace(clusters=tuple(ways))
    rows = LabelledRows(frame, frame.index, frame.kept, frame.columns.get("freq_weights"), frame.is_sampled)
    return read_design(options, rows, partial(independent_clusters, model)).corrected(frame.nobs, estimated)  # type: ignore[arg-type]


def with_sandwich(fitted: Fitted, design: SamplingDesign) -> tuple[Solution, Sandwich]:
    """The fit with a sandwich for its errors, and the record of that sandwich.

    The variance parameters of a linear model, and of any with a smooth, keep the errors that the model gives them.
    """
    solver, maximum = fitted.solver, fitted.maximum
    model, frame = solver.model, solver.model.frame
    is_mixed = model.grouped or model.response.latents[0].size
    if frame.has_smooths and (model.wide_blocks or isinstance(solver, TracedSolver)):
        raise ValueError("A smooth has no sandwich beside latents or a fixed factor of very many levels. Bootstrap.")
    of_variances = maximum.root[:, frame.mean.fixed.width :] if model.is_linear else None
    if frame.has_smooths and not model.is_linear:  # A smooth's variance has no score for each unit.
        given = root_given(maximum.root, model.spans.scaled.start)
        maximum, of_variances = maximum._replace(root=given), maximum.root - given
    if isinstance(solver, GeneralSolver) and is_mixed and (solver.method.reml or model.wide_blocks):
        cause = "REML ties" if solver.method.reml else "A fixed factor of many levels ties"
        raise ValueError(
            f"{cause} a glmm's clusters together, so they have no scores. Fit with reml=False, or bootstrap."
        )
    levels = model.wide_count
    if len(model.blocks) > 1 and levels * frame.nrows > MOST_INFLUENCES:
        raise ValueError(
            f"A sandwich for {levels:,} fixed levels beside other groups takes a pass over the {frame.nrows:,} rows "
            f"for each; the limit is {MOST_INFLUENCES:.0e} levels times rows. Bootstrap, or make the factor random."
        )
    if design.power and model.wide_blocks:
        raise ValueError(f"{design.kind.name} needs the leverage of each of {levels:,} fixed levels. Use HC1.")
    if design.power and frame.has_smooths and (design.codes is not None or design.kind.name == "CR2"):
        raise ValueError(f"{design.kind.name} needs each cluster's leverage, but a smooth ties them together. Use HC1.")
    if design.power and not has_row_information(fitted):
        raise ValueError(f"{design.kind.name} needs the leverage of rows, which this model ties together. Use HC1.")
    whitening, leverage = maximum.root / (1.0 if maximum.dispersion is None else maximum.dispersion), None
    units = np.arange(frame.nrows) if design.codes is None else design.codes
    if not (design.needs_units or design.power or model.blocks) and _is_long(solver, maximum):
        rows = _summed_rows(cast(GeneralSolver, solver), maximum, design) @ whitening
        meat, of_wide = rows * np.sqrt(design.factor), None
    else:
        scores, of_wide = unit_scores(fitted, design, units)
        if design.codes is not None or design.kind.name == "CR2":
            leverage = _leverage(fitted, design, units, whitened := scores @ whitening)
        if leverage and design.power:
            meat = design.meat(leverage.ways[0].adjusted(whitened))
        else:  # At a limit some scores are far larger than the rest, and must not be multiplied as they are.
            meat = design.meat(scores, whitening) if maximum.limits is None else design.meat(scores @ whitening)
    root = maximum.root @ meat.T
    root = root if of_variances is None else np.hstack([root, of_variances])
    robust = maximum._replace(root=root, moves=None, cov_spread=None, residual_squares=None)
    if of_wide is None:
        return robust, Sandwich.of(design, leverage)
    wide_scores, places = _wide_scores(design, scores @ whitening, of_wide, meat), wide_effects(model, fitted.posterior)
    errors = Fitted(solver, robust, wide_scores=wide_scores)
    variances = errors.variances_given(wide_weights(Parameters(model), of_wide.shape[1]))
    robust = robust._replace(wide_root=errors.effects_root[places], wide_variance=variances)
    return robust, Sandwich.of(design, leverage, wide_scores)


def _leverage(fitted: Fitted, design: SamplingDesign, units: np.ndarray, scores: np.ndarray) -> ClusterLeverage | None:
    """The leverage of the design's clusters, from each row's unit and the units' `scores` along the fit's root."""
    solver, maximum, model = fitted.solver, fitted.maximum, fitted.solver.model
    root, rows, information = maximum.root, model.frame.columns.get("freq_weights"), cluster_information
    if isinstance(solver, CoxSolver):  # Expected events, unlike rows, do not change when a follow-up is split.
        rows, information = solver.likelihood_at(maximum).expected, cox_information
    elif (joint := root_with_levels(fitted, design)) is not None:
        root, information = joint, information_with_levels

    def shares(way: SamplingDesign) -> np.ndarray:
        codes, ones = units if way.codes is None else way.codes, np.ones(len(units))
        if not isinstance(solver, TracedSolver):
            return shares_along(root, information(fitted, codes, way.count))
        totals = lambda step: sums_by(solver.scores(maximum._replace(z=maximum.z + step)), codes, way.count, ones)
        return shares_along(root, information_by_differences(totals, root))

    sizes = None if _tied_rows(model) else np.bincount(units, rows, design.count)
    return ClusterLeverage.of(design, root, scores, shares, sizes)


def _tied_rows(model: Specification) -> dict[str, np.ndarray]:
    """For each part of the model that ties rows together, each row's group."""
    groups = {term.name: _row_groups(term, model.frame.nrows) for term in model.grouped}
    if model.frame.residual:
        groups.setdefault(model.frame.residual.group, model.frame.residual.codes)
    if model.response.latents[0].entries:
        groups["latent()"] = TracedSolver(model, Method()).expanded.row_units
    return groups


def unit_scores(fitted: Fitted, design: SamplingDesign, units: np.ndarray) -> tuple[np.ndarray, Any]:
    """Each unit's score in the coordinates, and a sparse matrix of its scores in the levels of any wide factors."""
    solver, maximum, codes, count = fitted.solver, fitted.maximum, design.codes, design.count
    model, frame = solver.model, solver.model.frame
    of_rows: dict[int, np.ndarray] = {}  # each row's score in each direction of its density
    if isinstance(solver, TracedSolver | CoxSolver):
        scores = sums_by(solver.scores(maximum), units, count, np.ones(frame.nrows))
    elif solver.method.quadrature > 1 and isinstance(solver, GeneralSolver) and codes is not None:
        clusters, of_blocks = nests(solver.blocks.codes, codes), solver.block_scores(maximum)
        scores = summed(clusters, of_blocks.T, count).T  # type: ignore[arg-type]
    else:
        scores, of_rows = np.zeros((count, len(maximum.z))), solver.row_scores(maximum)
        if codes is None and design.kind.name == "HC3":
            designs, hat = row_leverage(fitted, design.repeats)
            of_rows = left_out_slopes(of_rows, list(designs), hat)
        rows = solver.observed_rows if isinstance(solver, GeneralSolver) else None
        for k, row_scores in of_rows.items():
            if rows:
                span, X = rows.spans[k], rows.designs[k]
            else:
                span, X = model.spans.coefficients["mean"], frame.mean.fixed.columns
            scores[:, span.start : span.stop] += _totals(X, codes, count, row_scores)
        for curve in curves_of(model):  # The coefficients allow for the smooths that move with them.
            columns = cast(np.ndarray, frame.predictors[curve.predictor].penalized)[curve.columns].T
            totals = _totals(columns, codes, count, of_rows[list(frame.predictors).index(curve.predictor)])
            scores += totals @ fitted.posterior.slopes[:, curve.effects].T
        if isinstance(solver, GeneralSolver) and model.effects and codes is not None and not frame.has_smooths:
            scores += _of_variances(solver, maximum, codes)
    if not model.wide_blocks:
        return scores, None
    parts = [sparse.csr_array((count, wide_effects(model, fitted.posterior)[0]))]
    for block in model.wide_blocks:
        entries = of_rows[block.directions[0]] * (1.0 if block.values is None else block.values[0])
        parts.append(sparse.csr_array((entries, (units, block.codes)), (count, block.count)))
    of_wide = sparse.hstack(parts, "csr")
    return scores + of_wide @ fitted.posterior.slopes.T, of_wide


def _wide_scores(design: SamplingDesign, scores: np.ndarray, of_wide: Any, meat: np.ndarray) -> WideScores:
    """The wide levels' side of the sandwich whose meat for the units' `scores` is `meat.T @ meat`."""
    parts, between = [], np.zeros((scores.shape[1], of_wide.shape[1]))
    for (weight, of_coordinates), (_, of_levels) in zip(design.parts(scores), design.parts(of_wide), strict=True):
        parts.append((sparse.csr_array(of_levels) * abs(weight) ** 0.5, np.full(of_levels.shape[0], np.sign(weight))))
        between += weight * (of_levels.T @ of_coordinates).T
    matrices, signs = zip(*parts, strict=True)
    return WideScores(sparse.vstack(matrices, "csr"), np.concatenate(signs), np.linalg.pinv(meat.T, 1e-7) @ between)


def _totals(design: Matrix | None, units: np.ndarray | None, count: int, scores: np.ndarray) -> np.ndarray:
    """Each of `count` units' total of its rows of a design, times their `scores`. No design is a column of ones."""
    if units is None:  # Each row is one.
        return scores[:, None] if design is None else written_out(design) * scores[:, None]
    if design is None:
        return np.bincount(units, scores, count)[:, None]
    length = max(policy().run_numbers, 16 * count)  # Each run of rows fills a table of all the units.
    runs = [slice(first, first + length) for first in range(0, len(units), length)]
    return reduce(np.add, in_threads(lambda rows: sums_by(design[rows], units[rows], count, scores[rows]), runs))


def _is_long(solver: Solver, maximum: Solution) -> bool:
    """Whether the rows' scores are too many to hold, and no limit makes some far larger than the rest."""
    is_long = solver.model.frame.nrows * len(maximum.z) > policy().run_numbers
    return is_long and type(solver) is GeneralSolver and maximum.limits is None


def _summed_rows(solver: GeneralSolver, maximum: Solution, design: SamplingDesign) -> np.ndarray:
    """A square matrix that stands for the scores of independent rows, since it has their cross-product.

    That is X'WX for each pair of directions, with the product of the rows' two slopes in W.
    """
    slopes, counts = solver.row_scores(maximum), 1.0 if design.repeats is None else design.repeats
    pairs = list(combinations_with_replacement(range(len(solver.observed_rows.spans)), 2))
    products: dict[tuple[int, ...], np.ndarray]
    products = {(a, b): slopes[a] * slopes[b] / counts for a, b in pairs if a in slopes and b in slopes}
    with blas_threads(len(maximum.z), False):
        cross = solver.observed_rows.hessian(Derivatives(products, frozenset(pairs) - products.keys()), len(maximum.z))
    scale = np.sqrt(cross.diagonal() + (cross.diagonal() == 0))
    return score_rows(cross / scale / scale[:, None]) * scale


def _row_groups(term: RandomTerm, nrows: int) -> np.ndarray:
    return np.zeros(nrows, int) if term.groups is None else term.groups


def _of_variances(solver: GeneralSolver, maximum: Solution, codes: np.ndarray) -> np.ndarray:
    """Each cluster's score in the covariances' coordinates under Laplace's method, in shape (clusters, coordinates).

    Every term of that gradient belongs to the effects of one cluster, so the terms are summed by their `owner`.
    """
    at, model, count = solver.at_mode(maximum), solver.model, codes.max() + 1
    system, slopes, (roots, links) = at.objective.system, at.slopes(None), at.prior.duals(np.eye(len(at.z)))
    owners = [nests(_row_groups(term, len(codes)), codes)[term.effect_groups] for term in model.effects]  # type: ignore[index]
    owner, zeros, u, v = np.concatenate(owners), np.zeros(solver.model.frame.nrows), at.u, slopes.adjoint
    scores = system.from_rows({k: Dual(at.derivatives.get((k,), zeros)) for k in at.objective.random}).value
    through_rows, total = system.from_rows(dict(enumerate(slopes.of_rows))).value, np.zeros((len(at.z), count))
    for rows, effects in ((through_rows, u), (scores, v)):
        if (change := system.scale(roots, Dual(effects)).change) is not None:
            total += summed(owner, rows * change, count)
    gram = system.gram({pair: Dual(-at.derivatives.get(pair, zeros)) for pair in at.objective.random_pairs})
    weights = -at.factor.selected_inverse() / 2
    if links is not None:
        (left, right), span = system.links, slice(system.size, system.pair_spans[0].start)
        weights[span] += (
            prior_factor(system, at.prior).selected_inverse()[span] - gather(u, left) * gather(u + 2 * v, right)
        ) / 2
    return (total + summed(owner[system.left], weights * system.information(gram, roots, links).change, count)).T
