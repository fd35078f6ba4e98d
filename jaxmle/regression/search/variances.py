"""The steps of the search that concern unstructured terms such as (1 + x | g): other maxima, and exact zeros.

The conventions are those of `climbs`.
"""

import numpy as np

from jaxmle.numerics.arrays import Flag, Numeric, take
from jaxmle.regression.search.climbs import HIGHER, TIE, Climbs
from jaxmle.regression.search.variance_margin import CLEAR, margin
from jaxmle.solver.newton import Climb, rounding_error
from jaxmle.solver.status import UNBOUNDED
from jaxmle.solver.verdict import judge

# Starting variances: a share of a level's sampling variance, and a multiple of a row's.
_SMALL, _LARGE = 0.02, 10.0
# The information about a log variance whose standard deviation is five standard errors from zero.
_SHARP = 6.0
# A variance below this share of a level's sampling variance is tried at zero.
_SUSPECT = 1e-4
# At zero, the likelihood is level if it changes by less than this over such a sampling variance.
_LEVEL = 1e-7
# A slope below this leads to a maximum too near zero to verify, and no higher than a tie.
_SLIGHT = 1e-3
# The ratio of the largest variance to sigma² that stands for sigma = 0.
_NOISELESS = 1e8


def find_highest(search: Climbs) -> None:
    """Climb from other variances wherever a margin leaves room for a higher maximum, until none is found.

    With uneven groups the likelihood can have several maxima, one of them often at a zero variance.
    """
    which, is_cheap = np.flatnonzero(search.is_open), search.variances.is_cheap
    while len(which):
        before = take(search.best.verdict, which)
        margins, information = _margins(search, before.fit)
        is_doubtful = (search.terms @ margins < CLEAR) | ~before.converged
        is_wide = is_doubtful.any(axis=0)
        if (is_unclear := (margins < CLEAR).any(axis=0)).any() and not search.variances.is_even():
            is_wide |= is_unclear
        if is_cheap:
            is_doubtful |= is_wide
        if not (is_cheap and search.variances.is_exact):  # Try more only where the groups contradict a sharp maximum.
            is_wide &= ((margins < CLEAR) & (information > _SHARP)).any(axis=0) | ~before.converged
        for term, is_in_doubt in zip(search.terms, is_doubtful, strict=True):
            _try_without(search, which[is_in_doubt], term[:, None])
        _try_starts(search, which[is_wide])
        which = which[search.best.verdict.fit.point.value[which] > before.fit.point.value + HIGHER]


def _margins(search: Climbs, fit: Climb) -> tuple[np.ndarray, np.ndarray]:
    """For each variance and response, its `margin` and the information about its logarithm."""
    theta, in_column = fit.z[search.theta], search.columns == np.arange(search.triangles.size)[:, None]
    variances, explained = in_column @ theta**2, in_column @ (fit.point.aux.fit_gradient[search.theta] * theta)
    spread = np.tensordot(in_column, theta[:, None] * fit.root[search.theta], 1)
    information = variances**2 / 4 / np.square(spread).sum(axis=1)
    return margin(explained, information, search.variances.counts[:, None], variances / search.sampling), information


def _try_without(search: Climbs, which: np.ndarray, term: np.ndarray) -> None:
    """Try the model without one term, whose effects `term` marks. A costly fit is skipped if it has no chance."""
    if not len(which):
        return
    task, variances = search.restart(which, is_fresh=True)
    task.z[search.theta] = search.diagonal(np.where(term, 0.0, np.maximum(variances, 5 * _SMALL * search.sampling)))
    task.held[search.theta] = term[search.columns]
    if not search.variances.is_cheap:
        which, task = take((which, task), np.flatnonzero(search.may_reach(which, task)))
    search.climb_again(which, task)


def _try_starts(search: Climbs, which: np.ndarray) -> None:
    """Climb from a set of starting variances. A costly model tries only the first.

    All are made small, middling and large; then each is made small in turn; and where those climbs end at different
    heights, each is made large in turn.
    """
    if not len(which):
        return
    task, variances = search.restart(which, is_fresh=True)
    small, is_cheap = _SMALL * search.sampling, search.variances.is_cheap
    kept, differs = np.maximum(variances, 5 * small), np.zeros(len(which), bool)

    def start(variances: Numeric, where: Flag = True) -> None:
        tried = np.flatnonzero(where & np.ones(len(which), bool))
        task.z[search.theta] = search.diagonal(variances + 0 * small)
        differs[tried] |= search.climb_again(*take((which, task), tried))

    start(small)
    if is_cheap:
        start(search.sampling)
        start(_LARGE if search.variances.is_exact else 1.0)
    size = search.triangles.size
    axes = np.eye(size, dtype=bool)[..., None] if is_cheap and size > 1 else ()
    for axis in axes:
        start(np.where(axis, small, kept), (axis & (variances > small)).any(axis=0))
    for axis in axes if search.variances.is_exact else ():
        start(np.where(axis, _LARGE, kept), differs)
        start(np.where(axis, _LARGE, small), differs)


def pin_sigma(search: Climbs) -> None:
    """After a failure, try sigma at zero, where it can belong if there are as many effects as rows.

    Since theta is relative to sigma, that limit is at infinity, and a very large theta stands for it.
    """
    which = np.flatnonzero(search.is_open & ~search.best.verdict.converged & search.variances.can_be_noiseless)
    if not len(which):
        return
    trial, variances = search.restart(which)
    z = trial.z * np.sqrt(_NOISELESS / variances.max(axis=0))
    old, new = take(search.best, which), judge(search.run, trial._replace(z=z, held=z == z.max(axis=0)))
    # Toward a finite limit the slope in log theta dies out; toward none it counts the exact rows.
    slope = (new.fit.point.gradient * new.fit.z).sum(axis=0)
    is_limit = (np.abs(slope) < 1e-4) & (new.fit.point.value > old.verdict.fit.point.value - 1e-4)
    new = new._replace(status=np.where(is_limit, new.status, UNBOUNDED))
    search.keep(which, old._replace(verdict=new, is_noiseless=is_limit), is_limit | (slope > 0.5))


def pin_variances(search: Climbs) -> None:
    """Put at exactly zero the variances that belong there, since Newton's method only stops near a zero.

    The smallest variance is held at zero and the model refitted. If that is no worse, the next is tried.
    """
    which, size = np.flatnonzero(search.is_open), search.triangles.size
    old = take(search.best, which)
    while len(which):
        trial, variances = search.restart(which, old.verdict.fit)
        unit = search.sampling + _SUSPECT * variances.max(axis=0)
        share = np.where(old.pinned, np.inf, variances / unit)
        # Of equal variances the last goes first, so that the zero columns of each L are its last.
        pinned = old.pinned | (np.arange(size)[:, None] == size - 1 - share[::-1].argmin(axis=0))
        if not len(tried := np.flatnonzero(share.min(axis=0) < _SUSPECT)):
            return
        which, old, trial, pinned, unit = take((which, old, trial, pinned, unit), tried)

        zeros, theta = pinned[search.columns], trial.z[search.theta]
        trial.held[search.theta] = zeros | (old.is_noiseless & (theta == theta.max(axis=0)))
        theta[zeros] = 0.0
        new = search.judge(trial, trial.z)
        # In the pinned entries the Hessian is twice the slope in the variances themselves.
        scale = np.where(zeros, np.sqrt(unit[search.columns]), 0.0)
        slopes = (
            new.fit.point.hessian[search.theta, search.theta] * scale * scale[:, None]
            - np.eye(len(theta))[..., None] * ~zeros
        )
        steepest = np.linalg.eigvalsh(np.nan_to_num(slopes, nan=1.0, posinf=1.0, neginf=1.0).T)[:, -1]
        tie = 10 * TIE + rounding_error(new.fit.point)
        is_flat = steepest < np.where(old.verdict.converged, _LEVEL, _SLIGHT)
        is_zero = is_flat & (new.fit.point.value > old.verdict.fit.point.value - tie)
        old = old._replace(verdict=new, pinned=pinned, is_level=steepest > -_LEVEL)
        # A refit that fails replaces no verified maximum, but the next zero may be all that it lacks.
        search.keep(which, old, is_zero & (new.converged | ~search.best.verdict.converged[which]))
        which, old = take((which, old), np.flatnonzero(is_zero))
