"""A mixed model's independent clusters: the sandwich from their scores, and the bootstrap that draws them."""

from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import numpy as np
from scipy import sparse

from jaxmle.inference.bootstrap import Resampling
from jaxmle.inference.sandwich import cluster_root
from jaxmle.models.lmm.maximum import Maximum
from jaxmle.models.lmm.reduction import Reduction
from jaxmle.models.lmm.solve import Solved, solve_one
from jaxmle.models.mixed.factors import Factor
from jaxmle.progress import progress
from jaxmle.solver.status import INVALID

if TYPE_CHECKING:
    from jaxmle.models.lmm.model import Lmm


def with_sandwich(model: "Lmm", maximum: Maximum, residuals: np.ndarray, codes: np.ndarray | None) -> Maximum:
    """The coefficients' robust covariance, on G - 1 degrees of freedom. The variance parameters keep their errors.

    V^-1 times the marginal residuals is the conditional residuals over their variances.
    """
    X, nrows = model.frame.mean.fixed.matrix, model.frame.nrows
    pull = residuals * model.weights / maximum.variance
    if codes is None:
        root, df = maximum.cov @ (X.T * pull), nrows - X.shape[1]
    else:
        root, df = cluster_root(sparse.csr_array((pull, (codes, np.arange(nrows)))) @ X @ maximum.cov), codes.max()
    cov, one_more = root @ root.T, lambda spread: np.concatenate([spread, 0 * spread[:1]])
    return maximum._replace(
        cov=cov,
        cov_spread=np.concatenate([0 * maximum.cov_spread, cov[None] * np.sqrt(2 / df)]),
        variance_spread=one_more(maximum.variance_spread),
        root_spread=one_more(maximum.root_spread),
    )


def resample(
    model: "Lmm", y: np.ndarray, solved: Solved, reml: bool, count: int, entropy: int, codes: np.ndarray | None
) -> Solved:
    """Each replicate has a design of its own, so they are reduced and fitted in turn, by the fit's one program."""
    factors, nrows = list(model.factors.values()), model.frame.nrows
    if factors and (len(factors) > 1 or codes is None or codes.max() + 1 != factors[0].count):
        raise ValueError(
            "A mixed model is resampled by the levels of its one grouping factor. With more factors or other "
            "clusters, each replicate would need a program of its own. Use method='parametric'."
        )
    draws = Resampling(entropy, nrows, None, codes)

    def replicate(counts: np.ndarray) -> Solved:
        rows = np.repeat(np.arange(nrows), counts)
        copy = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        X, weights = model.frame.mean.fixed.matrix[rows], model.weights[rows]
        if np.linalg.matrix_rank(X.T @ X, 1e-9 * nrows, hermitian=True) < X.shape[1]:
            return solved._replace(status=np.array(INVALID), loglik=np.array(np.nan))
        reduction = Reduction(X, [_drawn(factor, rows, copy) for factor in factors], weights)
        found = solve_one(reduction, y[rows], reml, 1000)
        return found._replace(loglik=found.loglik + np.log(weights).sum() / 2 + reml * model.frame.mean.fixed.log_det)

    replicates = []
    with progress(count, " fits") as advance_bar:
        for number in range(count):
            replicates.append(replicate(draws.counts(number)))
            advance_bar(1)
    return jax.tree.map(lambda *parts: np.stack(parts), *replicates)


def _drawn(factor: Factor, rows: np.ndarray, copy: np.ndarray) -> Factor:
    """Each copy of a level is a level of its own."""
    codes = np.unique(copy * factor.count + factor.codes[rows], return_inverse=True)[1].astype(factor.codes.dtype)
    terms = (replace(t, codes=codes, design=replace(t.design, matrix=t.design.matrix[rows])) for t in factor.terms)
    return replace(factor, codes=codes, terms=tuple(terms))
