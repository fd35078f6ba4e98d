"""Corrections to the verdict where the approximation to the integral over the random effects misleads.

The approximation can show a maximum where the exact likelihood rises all the way to an infinite variance. It can also
grow without limit where the exact likelihood is bounded.
"""

import numpy as np

from jaxmle.formula.predictor import GroupedDesign
from jaxmle.regression.maximum import Responses
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.tagged import first_bracket
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import COLLAPSE, INNER, INVALID, STALLED, UNBOUNDED, UNKNOWN

# On the scale of a link, a standard deviation so large that the noise of single rows hardly matters.
_HUGE_SD = 4.0
# A gamma shape whose logarithm exceeds this is taken to be on its way to infinity.
_NOISELESS = 14.0


def without_false_maxima(model: Specification, maximum: Solution, responses: Responses) -> Solution:
    """Correct the status of a batch of fits, whose axis of responses is first.

    A collapse that only the approximation has becomes a stall. A fit with an infinite variance becomes unbounded, and
    its log-likelihood and covariance become NaN, since the approximation says nothing about that limit.
    """
    if not model.effects:
        return maximum
    code, cause = maximum.status, maximum.cause
    if model.response.discrete or (model.response.strains_laplace and model.spans.scalars):
        # Only a vanishing noise lets the likelihood itself grow without limit.
        is_false = (code == UNBOUNDED) & (cause == COLLAPSE)
        is_false &= model.response.discrete or maximum.z[:, model.spans.scalars.start] < _NOISELESS
        code, cause = np.where(is_false, STALLED, code), np.where(is_false, INNER, cause)
    blamed = np.zeros_like(maximum.blamed)
    blamed[:, model.spans.theta] = unbounded_entries(model, maximum, responses)
    is_unbounded = blamed.any(1) & (code != INVALID)
    return maximum._replace(
        status=np.where(is_unbounded, UNBOUNDED, code),
        cause=np.where(is_unbounded, UNKNOWN, cause),
        loglik=np.where(is_unbounded, np.nan, maximum.loglik),
        root=np.where(is_unbounded[:, None, None], np.nan, maximum.root),
        blamed=np.where(is_unbounded[:, None], blamed, maximum.blamed),
        direction=np.where(is_unbounded[:, None], blamed, maximum.direction),
    )


def unbounded_entries(model: Specification, maximum: Solution, responses: Responses) -> np.ndarray:
    """Mark the entries of theta whose estimate is infinite, in shape (responses, entries).

    They belong to a term in whose every group all the outcomes agree: all successes, all failures, or all one level.
    Variance moved from the rows to such groups makes their agreement likelier and changes nothing else, so the
    likelihood rises all the way to an infinite variance. Laplace's method and quadrature both fail out there, and
    show a false maximum. An offset or a held value fixes the rows' scale, so then the climb must also have gone far.
    """
    frame, triangles, y = model.frame, model.triangles, np.asarray(responses.values)
    is_unbounded = np.zeros((len(y), triangles.count), bool)
    if not model.response.is_categorical:
        return is_unbounded
    trials = frame.columns.get("trials", 1.0)
    counts, outcome = np.broadcast_to(trials * frame.columns.get("freq_weights", 1.0), frame.nrows), y / trials
    is_discrete = (outcome % 1 == 0).all(-1) & (outcome != outcome[:, :1]).any(-1)
    assert maximum.axes is not None
    root = np.nan_to_num(triangles.root(maximum.z[:, model.spans.theta], maximum.axes), nan=np.inf)
    for (factor, term), span in zip(model.brackets, triangles.term_spans, strict=True):
        has_offset = frame.mean.offset is not None or responses.offsets is not None or any(model.fix.values())
        if factor.is_in_mean or any(f"sd({effect}|{factor.name})" in model.fix for effect in term.design.names):
            continue
        is_far = is_discrete & (not has_offset or np.linalg.norm(root[:, span, span], axis=(1, 2)) > _HUGE_SD)
        if (
            is_far.any()
            and (model.response.has_predictor_per_level or not factor.direction)
            and (cells := _cells(first_bracket(term))) is not None
        ):
            some_row = np.zeros(cells.max() + 1, np.intp)
            some_row[cells] = np.arange(frame.nrows)
            agrees = (outcome == outcome[:, some_row[cells]]).all(-1) & (np.bincount(cells, counts).max() > 1)
            in_term = (span.start <= triangles.entries[0]) & (triangles.entries[0] < span.stop)
            is_unbounded[:, in_term] = (is_far & agrees)[:, None]
    return is_unbounded


def _cells(term: GroupedDesign) -> np.ndarray | None:
    """Code the smallest sets of rows that the term can shift as one, and apart from all others. None if it has none."""
    Z = term.design.matrix
    if Z.shape[1] > 1:
        key = (Z @ np.cos(np.arange(Z.shape[1]))).round(9)  # Equal rows of Z have equal keys.
        if len(patterns := np.unique(key)) == Z.shape[1]:  # The term has an effect for each level of a factor.
            return term.codes.astype(np.intp) * len(patterns) + np.searchsorted(patterns, key)
    return term.codes if np.allclose(Z @ Z.mean(0), 1) else None
