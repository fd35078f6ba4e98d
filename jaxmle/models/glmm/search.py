"""What a `glmm` adds to the estimator's verdict: no maximum below a smaller model's, and none that the data deny.

Any axis of responses is first.
"""

from itertools import combinations
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxmle.formula.predictor import RandomTerm
from jaxmle.models.glmm.reporting import MixedReport
from jaxmle.models.mixed.rivals import CLEAR, margin
from jaxmle.results.estimates import Estimates, unless_failed
from jaxmle.solver.status import (
    BOUNDARY,
    COLLAPSE,
    INNER,
    INVALID,
    MAX_STEPS,
    STALLED,
    UNBOUNDED,
    UNIDENTIFIED,
    UNKNOWN,
)

if TYPE_CHECKING:
    from jaxmle.models.glmm.model import Glmm

# Log-likelihoods this close are equal.
_TIE = 1e-6
# Up to this many rows, one doubtful variance in a term is reason to climb again.
_CHEAP = 20_000
# Multiples of the starting standard deviations.
_AFTER_FAILURE = (0.3, 3.0)
# On a link's scale, a standard deviation that drowns the rows' own noise.
_DROWNING = 4.0
# A gamma's shape on the way to infinity.
_NOISELESS = 1e6


def other_starts(report: MixedReport) -> tuple[np.ndarray, np.ndarray]:
    """Factors for the entries of the starting `root`, and for each row of them, whether a response needs it.

    A zero in a root is stationary. So a climb from there fits the smaller model first, and goes on only if that gains.
    """
    found, spans = report.inner._estimates, report.model.likelihood.spans
    # Separation is there for any start. A collapse may be that of Laplace's method, at a mode that loses its curvature.
    is_settled = np.isin(found.status, (MAX_STEPS, INVALID)) | ((found.status == UNBOUNDED) & (found.cause == UNKNOWN))
    has_failed, doubtful = (found.status > BOUNDARY) & ~is_settled, _doubtful_terms(report) & ~is_settled[..., None]
    sizes = range(1, len(spans) + 1) if len(spans) <= 3 else (1, len(spans))
    subsets = [terms for size in sizes for terms in combinations(range(len(spans)), size)]
    factors = [[float(k not in terms) for k in range(len(spans))] for terms in subsets]
    factors += [[factor] * len(spans) for factor in _AFTER_FAILURE]
    needs = [doubtful[..., terms].all(-1) for terms in subsets] + [has_failed] * len(_AFTER_FAILURE)
    return np.repeat(factors, [span.stop - span.start for span in spans], axis=1), np.stack(needs, -1)


def is_better(new: Estimates, old: Estimates, model: "Glmm") -> np.ndarray:
    """A verified maximum replaces a lower one or a failure. Another point of the same ridge is no improvement."""
    is_known = (old.status <= BOUNDARY) | ((old.status == UNIDENTIFIED) & (not model.response.restricts_predictor))
    return (new.status <= BOUNDARY) & (~is_known | (new.loglik > old.loglik + _TIE))


def with_best(
    found: Estimates, others: Estimates, responses: np.ndarray, starts: np.ndarray, model: "Glmm"
) -> Estimates:
    """`others` are further fits of some `responses`, at most one of each from each of the `starts`."""
    found = jax.tree.map(np.array, found)
    for start in np.unique(starts):
        own = np.flatnonzero(starts == start)
        better = own[is_better(_rows(others, own), _rows(found, responses[own]), model)]
        for whole, part in zip(*map(jax.tree.leaves, (found, others)), strict=True):
            whole[responses[better]] = part[better]
    return found


def _rows(found: Estimates, which: np.ndarray) -> Estimates:
    return jax.tree.map(lambda leaf: leaf[which], found)


def _doubtful_terms(report: MixedReport) -> np.ndarray:
    inner, likelihood = report.inner, report.model.likelihood
    cov, doubtful = report.root_cov, []
    parts = zip(likelihood.spans, inner.params["effects"], inner.stderr["effects"], strict=True)
    with np.errstate(all="ignore"):
        for span, modes, errors in parts:
            width, count = modes.shape[-2:]
            columns = inner.params["root"][..., None, span] * (np.tril_indices(width)[1] == np.arange(width)[:, None])
            information = (columns**2).sum(-1) ** 2 / 4 / (columns @ cov[..., span, span] * columns).sum(-1)
            margins = margin((modes**2).sum(-1), information, count, np.expm1(-2 * np.log(errors).mean(-1)))
            doubtful.append((margins.min(-1) if report.model.frame.nrows <= _CHEAP else margins.sum(-1)) < CLEAR)
    return np.stack(doubtful, -1)


def endless_terms(report: MixedReport, y: np.ndarray, has_offset: bool) -> np.ndarray:
    """Which terms of a binomial model have groups that each hold only successes or only failures.

    Variance moved from the rows to such groups makes their agreement likelier and changes nothing else, so the
    likelihood rises all the way to an infinite variance. Laplace's method and quadrature both fail out there, and
    show a false maximum. An offset does fix the rows' scale, so with one the climb must have gone far as well.
    """
    model, frame = report.model, report.model.frame
    endless = np.zeros((*y.shape[:-1], len(frame.mean.random)), bool)
    if not model.response.family.takes_trials:
        return endless
    trials, success = frame.columns.get("trials", 1.0), y > 0
    counts = np.broadcast_to(trials * frame.columns.get("freq_weights", 1.0), frame.nrows)
    is_open = (y == success * trials).all(-1) & success.any(-1) & ~success.all(-1)
    root = np.nan_to_num(report.inner.params["root"], nan=np.inf)
    for k, (term, span) in enumerate(zip(frame.mean.random, model.likelihood.spans, strict=True)):
        has_gone_far = not has_offset or np.linalg.norm(root[..., span], axis=-1) > _DROWNING
        if np.any(is_open & has_gone_far) and (cells := _cells(term)) is not None:
            some_row = np.zeros(cells.max() + 1, np.intp)
            some_row[cells] = np.arange(frame.nrows)
            agrees = (success == success[..., some_row[cells]]).all(-1)
            endless[..., k] = is_open & has_gone_far & agrees & (np.bincount(cells, counts).max() > 1)
    return endless


def _cells(term: RandomTerm) -> np.ndarray | None:
    """Codes for the smallest sets of rows that the term can shift as one, and apart from all others."""
    Z = term.design.matrix
    key = (Z @ np.cos(np.arange(Z.shape[1]))).round(9)
    if Z.shape[1] > 1 and len(kinds := np.unique(key)) == Z.shape[1]:
        return term.codes.astype(np.intp) * len(kinds) + np.searchsorted(kinds, key)  # An effect per level of a factor.
    return term.codes if np.allclose(Z @ Z.mean(0), 1) else None


def conclude(report: MixedReport, found: Estimates, is_endless: np.ndarray) -> Estimates:
    """An endless fit's approximate likelihood says nothing of the limit, so it is withheld."""
    stderr, cov, loglik = unless_failed((found.stderr, found.cov, found.loglik), np.asarray(~is_endless))
    status, cause = np.where(is_endless, UNBOUNDED, found.status), np.where(is_endless, UNKNOWN, found.cause)
    # Only a vanishing noise lets the likelihood itself grow without limit.
    if "shape" in report.spans or report.model.response.family.discrete:
        shape = report.inner._layout.structure.unflatten(found.values).get("shape", 0.0)
        is_false = (status == UNBOUNDED) & (cause == COLLAPSE) & (shape < _NOISELESS)
        status, cause = np.where(is_false, STALLED, status), np.where(is_false, INNER, cause)
    return found._replace(stderr=stderr, cov=cov, loglik=loglik, status=status, cause=cause)
