"""A regression's independent clusters, and the sandwich from their scores."""

from typing import Any

import numpy as np
from scipy import sparse

from jaxmle.inference.clusters import labels_of, read_clusters
from jaxmle.inference.sandwich import cluster_factor, sandwich
from jaxmle.linalg.indexing import gather
from jaxmle.models.errors import Fitted, WideScores
from jaxmle.numerics.dual import Dual
from jaxmle.objective.rows import summed
from jaxmle.regression.equations import prior_factor
from jaxmle.regression.general import GeneralEstimator
from jaxmle.regression.maximum import Maximum, Method
from jaxmle.regression.solve import wide_effects
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.base import RandomTerm
from jaxmle.regression.terms.groups import nests
from jaxmle.regression.traced import TracedEstimator

# Where the levels of a wide factor cross other effects, each takes a pass over the rows: the most levels times rows.
MOST_INFLUENCES = 2e10


def independent_clusters(model: Specification, cluster: Any) -> np.ndarray | None:
    """The codes of the given clusters, or of the outermost factor. None if the rows are independent."""
    (frame := model.frame).require_rows()
    groups = {term.name: _row_groups(term, frame.nrows) for term in model.effects}
    if frame.residual:
        groups.setdefault(frame.residual.group, frame.residual.codes)
    if model.response.latents[0].entries:
        groups["latent()"] = TracedEstimator(model, Method()).expanded.row_units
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
    for name, own in groups.items():
        if nests(own, codes) is None:
            raise ValueError(
                f"Clusters must be independent, but levels of {name!r} span several levels of {outer!r}. "
                "Pass clusters that hold whole levels of every grouping factor, or use a parametric bootstrap."
            )
    return codes


def with_sandwich(fitted: Fitted, codes: np.ndarray | None) -> tuple[Maximum, WideScores | None]:
    """The fit with a sandwich for its errors, from clusters or else rows. A linear model's variances keep theirs."""
    estimator, maximum = fitted.estimator, fitted.maximum
    model, frame, size = estimator.model, estimator.model.frame, len(maximum.z)
    is_mixed = model.effects or model.response.latents[0].size
    if isinstance(estimator, GeneralEstimator) and is_mixed and (estimator.method.reml or model.wide_blocks):
        cause = "REML ties" if estimator.method.reml else "A fixed factor of many levels ties"
        raise ValueError(
            f"{cause} a glmm's clusters together, so they have no scores. Fit with reml=False, or bootstrap."
        )
    levels = sum(block.count for block in model.wide_blocks)
    if len(model.blocks) > 1 and levels * frame.nrows > MOST_INFLUENCES:
        raise ValueError(
            f"A sandwich for {levels:,} fixed levels beside other groups takes a pass over the {frame.nrows:,} rows "
            f"for each; the limit is {MOST_INFLUENCES:.0e} levels times rows. Bootstrap, or make the factor random."
        )
    weights = frame.columns.get("freq_weights", np.ones(frame.nrows)) ** -0.5 if codes is None else np.ones(frame.nrows)
    adds = sparse.csr_array((weights, (np.arange(frame.nrows) if codes is None else codes, np.arange(frame.nrows))))
    unit = 1.0 if maximum.dispersion is None else maximum.dispersion
    if isinstance(estimator, TracedEstimator):
        scores, of_rows = adds @ estimator.scores(maximum), {}
    elif estimator.method.quadrature > 1 and isinstance(estimator, GeneralEstimator) and codes is not None:
        clusters, of_blocks = nests(estimator.blocks.codes, codes), estimator.block_scores(maximum)
        scores, of_rows = summed(clusters, of_blocks.T, adds.shape[0]).T, {}  # type: ignore[arg-type]
    else:
        scores, of_rows = np.zeros((adds.shape[0], size)), estimator.row_scores(maximum)
        rows = estimator.own_rows if isinstance(estimator, GeneralEstimator) else None
        for k, own in of_rows.items():
            span, X = (
                (rows.spans[k], rows.designs[k])
                if rows
                else (model.spans.coefficients["mean"], frame.mean.fixed.matrix)
            )
            scores[:, span.start : span.stop] += (adds * own) @ (np.ones((frame.nrows, 1)) if X is None else X)
        if isinstance(estimator, GeneralEstimator) and model.effects and codes is not None:
            scores += _of_variances(estimator, maximum, codes)

    of_wide: Any = None
    if model.wide_blocks:
        places = wide_effects(model, fitted.posterior)
        parts = [
            sparse.csr_array(
                (
                    of_rows[own.direction] * (1.0 if own.values is None else own.values[0]),
                    (np.arange(frame.nrows), own.codes),
                ),
                (frame.nrows, own.count),
            )
            for own in model.wide_blocks
        ]  # type: ignore[index]
        of_wide = adds @ sparse.hstack([sparse.csr_array((frame.nrows, places[0])), *parts], "csr")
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
    errors = Fitted(estimator, robust, wide_scores=wide_scores)
    variances = errors.variances_given(sparse.eye_array(of_wide.shape[1], format="csr")[places])
    return robust._replace(wide_root=errors.effects_root[places], wide_variance=variances), wide_scores


def _row_groups(term: RandomTerm, nrows: int) -> np.ndarray:
    return np.zeros(nrows, int) if term.groups is None else term.groups


def _of_variances(estimator: GeneralEstimator, maximum: Maximum, codes: np.ndarray) -> np.ndarray:
    """Each term of the gradient in the covariances' coordinates belongs to one cluster's effects."""
    at, model, count = estimator.at_mode(maximum), estimator.model, codes.max() + 1
    system, slopes, (roots, links) = at.objective.system, at.slopes(None), at.prior.duals(np.eye(len(at.z)))
    owners = [nests(_row_groups(term, len(codes)), codes)[term.effect_groups] for term in model.effects]  # type: ignore[index]
    owner, zeros, u, v = np.concatenate(owners), np.zeros(estimator.model.frame.nrows), at.u, slopes.adjoint
    scores = system.from_rows({k: Dual(at.found.get((k,), zeros)) for k in at.objective.random}).value
    pulled, total = system.from_rows(dict(enumerate(slopes.of_rows))).value, np.zeros((len(at.z), count))
    for rows, effects in ((pulled, u), (scores, v)):
        if (change := system.scale(roots, Dual(effects)).change) is not None:
            total += summed(owner, rows * change, count)
    gram = system.gram({pair: Dual(-at.found.get(pair, zeros)) for pair in at.objective.inner if len(pair) == 2})  # type: ignore[misc]
    weights = -at.factor.selected_inverse() / 2
    if links is not None:
        (left, right), span = system.links, slice(system.size, system.pair_spans[0].start)
        weights[span] += (
            prior_factor(system, at.prior).selected_inverse()[span] - gather(u, left) * gather(u + 2 * v, right)
        ) / 2
    return (total + summed(owner[system.left], weights * system.information(gram, roots, links).change, count)).T
