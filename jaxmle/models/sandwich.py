"""A regression's independent clusters, and the sandwich from their scores."""

from functools import reduce
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse

from jaxmle.inference.clusters import labels_of, read_clusters
from jaxmle.inference.sandwich import cluster_factor, sandwich, score_rows
from jaxmle.linalg.indexing import gather
from jaxmle.linalg.threads import blas_threads
from jaxmle.models.errors import Fitted, WideScores
from jaxmle.numerics.coded import Matrix, sums_by
from jaxmle.numerics.dual import Dual
from jaxmle.objective.rows import Derivatives, summed
from jaxmle.policy import policy
from jaxmle.regression.equations import prior_factor
from jaxmle.regression.general import GeneralSolver
from jaxmle.regression.maximum import Method
from jaxmle.regression.solve import wide_effects
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.base import RandomTerm
from jaxmle.regression.terms.groups import nests
from jaxmle.regression.traced import TracedSolver
from jaxmle.running.workers import in_threads
from jaxmle.solver.solution import Solution

# Where the levels of a wide factor cross other effects, each takes a pass over the rows: the most levels times rows.
MOST_INFLUENCES = 2e10


def independent_clusters(model: Specification, cluster: Any) -> np.ndarray | None:
    """Each row's cluster as a code: by `cluster`, or by default the grouping factor with the fewest levels.

    The result is None if the rows themselves are independent. Clusters that cut across a random term are refused.
    """
    (frame := model.frame).require_rows()
    groups = {term.name: _row_groups(term, frame.nrows) for term in model.effects}
    if frame.residual:
        groups.setdefault(frame.residual.group, frame.residual.codes)
    if model.response.latents[0].entries:
        groups["latent()"] = TracedSolver(model, Method()).expanded.row_units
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


def with_sandwich(fitted: Fitted, codes: np.ndarray | None) -> tuple[Solution, WideScores | None]:
    """The fit with a sandwich for its errors, and what a wide factor needs beside that.

    `codes` holds each row's cluster, or is None for independent rows. A linear model's variance parameters keep the
    errors that the model gives them.
    """
    solver, maximum = fitted.solver, fitted.maximum
    model, frame, size = solver.model, solver.model.frame, len(maximum.z)
    is_mixed = model.effects or model.response.latents[0].size
    if isinstance(solver, GeneralSolver) and is_mixed and (solver.method.reml or model.wide_blocks):
        cause = "REML ties" if solver.method.reml else "A fixed factor of many levels ties"
        raise ValueError(
            f"{cause} a glmm's clusters together, so they have no scores. Fit with reml=False, or bootstrap."
        )
    levels = sum(block.count for block in model.wide_blocks)
    if len(model.blocks) > 1 and levels * frame.nrows > MOST_INFLUENCES:
        raise ValueError(
            f"A sandwich for {levels:,} fixed levels beside other groups takes a pass over the {frame.nrows:,} rows "
            f"for each; the limit is {MOST_INFLUENCES:.0e} levels times rows. Bootstrap, or make the factor random."
        )
    units, nunits = (np.arange(frame.nrows), frame.nrows) if codes is None else (codes, int(codes.max()) + 1)
    weights = frame.columns.get("freq_weights", np.ones(1)) ** -0.5 if codes is None else np.ones(1)
    weights = np.broadcast_to(weights, frame.nrows)
    unit = 1.0 if maximum.dispersion is None else maximum.dispersion
    of_rows: dict[int, np.ndarray]  # each row's score in each direction of its density
    if isinstance(solver, TracedSolver):
        scores, of_rows = sums_by(solver.scores(maximum), units, nunits, weights), {}
    elif solver.method.quadrature > 1 and isinstance(solver, GeneralSolver) and codes is not None:
        clusters, of_blocks = nests(solver.blocks.codes, codes), solver.block_scores(maximum)
        scores, of_rows = summed(clusters, of_blocks.T, nunits).T, {}  # type: ignore[arg-type]
    elif isinstance(solver, GeneralSolver) and codes is None and not model.blocks and _is_long(solver, maximum):
        scores, of_rows = _summed_rows(solver, maximum), {}
    else:
        scores, of_rows = np.zeros((nunits, size)), solver.row_scores(maximum)
        rows = solver.observed_rows if isinstance(solver, GeneralSolver) else None
        for k, row_scores in of_rows.items():
            if rows:
                span, X = rows.spans[k], rows.designs[k]
            else:
                span, X = model.spans.coefficients["mean"], frame.mean.fixed.columns
            scores[:, span.start : span.stop] += _totals(
                X, units, nunits, row_scores * weights if codes is None else row_scores
            )
        if isinstance(solver, GeneralSolver) and model.effects and codes is not None:
            scores += _of_variances(solver, maximum, codes)

    of_wide: Any = None  # sparse: each cluster's score for each level of a wide factor
    if model.wide_blocks:
        places = wide_effects(model, fitted.posterior)
        parts = []
        for block in model.wide_blocks:
            entries = of_rows[block.direction] * (1.0 if block.values is None else block.values[0])
            parts.append(sparse.csr_array((entries * weights, (units, block.codes)), (nunits, block.count)))
        of_wide = sparse.hstack([sparse.csr_array((nunits, places[0])), *parts], "csr")
        scores += of_wide @ fitted.posterior.slopes.T
    count, scores, wide_scores = None if codes is None else len(scores), scores @ maximum.root / unit, None
    if of_wide is None:
        root = sandwich(maximum.root, scores, count)
    else:  # The errors of the wide levels need each cluster's place in the root's columns.
        correction = cluster_factor(count)
        basis, triangle = np.linalg.qr(scores @ maximum.root.T * correction)
        root, wide_scores = triangle.T, WideScores(of_wide * correction, basis.T @ of_wide * correction)
    if model.is_linear:
        root = np.hstack([root, maximum.root[:, frame.mean.fixed.width :]])
    robust = maximum._replace(root=root, moves=None, cov_spread=None, residual_squares=None)
    if wide_scores is None:
        return robust, None
    errors = Fitted(solver, robust, wide_scores=wide_scores)
    variances = errors.variances_given(sparse.eye_array(of_wide.shape[1], format="csr")[places])
    return robust._replace(wide_root=errors.effects_root[places], wide_variance=variances), wide_scores


def _totals(design: Matrix | None, units: np.ndarray, count: int, scores: np.ndarray) -> np.ndarray:
    """Each of `count` units' total of its rows of a design, times their `scores`. No design is a column of ones."""
    if design is None:
        return np.bincount(units, scores, count)[:, None]
    length = max(policy().run_numbers, 16 * count)  # Each run of rows fills a table of all the units.
    runs = [slice(first, first + length) for first in range(0, len(units), length)]
    return reduce(np.add, in_threads(lambda rows: sums_by(design[rows], units[rows], count, scores[rows]), runs))


def _is_long(solver: GeneralSolver, maximum: Solution) -> bool:
    """Whether the rows' scores are too many to hold, and no limit makes some far larger than the rest."""
    return solver.observed_rows.count * len(maximum.z) > policy().run_numbers and maximum.limits is None


def _summed_rows(solver: GeneralSolver, maximum: Solution) -> np.ndarray:
    """A square matrix that stands for the scores of independent rows, since it has their cross-product.

    That is X'WX for each pair of directions, with the product of the rows' two slopes in W.
    """
    slopes, counts = solver.row_scores(maximum), solver.model.frame.columns.get("freq_weights", 1.0)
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
