"""The steps of the search that concern structured terms. A field is one whose correlation has a range.

A term may belong at zero, a weak field often has several maxima along its range, and a range may grow without limit.
The conventions are those of `climbs`.
"""

import numpy as np

from jaxmle.numerics.arrays import Array, put, take
from jaxmle.regression.search.climbs import HIGHER, RANGE_STRIDE, TIE, Climbs
from jaxmle.regression.search.ranges import other_peaks
from jaxmle.solver.newton import Task
from jaxmle.solver.status import BOUNDARY, INTERIOR, UNIDENTIFIED

# A field that gains less log-likelihood than the first may well have another maximum; past the second, hardly ever.
_WEAK, _STRONG = 6.0, 15.0
# How far below its start the logarithm of sigma stands for no nugget.
_QUIET = 5.0
# For a range that grows without limit: the most strides, and the gain that may be left at the limit.
_MOST_RANGES, _NEAR_LIMIT = 10, 0.05


def settle_fields(search: Climbs) -> None:
    """Run all the steps of this module, in order."""
    without = _try_without_structures(search)
    _walk_ranges(search, without, search.is_open)
    _try_other_ranges(search)
    has_failed = ~search.best.verdict.converged
    _pin_ranges(search)
    if len(which := np.flatnonzero(~search.best.verdict.converged & search.has_run_off(search.best.verdict.fit))):
        old, task = take(search.best, which), search.restart(which)[0]
        search.keep(which, old._replace(verdict=search.examine(task, task.z)), np.ones(len(which), bool))
    # The height of a climb that ran away was rounding error, and may have hidden a true maximum.
    at_limit = search.best
    _walk_ranges(search, without, has_failed & at_limit.verdict.converged, is_short=True)
    again = np.flatnonzero(at_limit.verdict.converged & ~search.best.verdict.converged)
    search.best = put(search.best, again, take(at_limit, again))


def _try_without_structures(search: Climbs) -> np.ndarray:
    """Fit the model without each structured term in turn, and keep that fit if it is as good.

    With its variance at zero a term's other parameters mean nothing, so it is switched off and they are held.
    Returns the log-likelihoods (terms, responses), with -inf for one that is too low to be worth finding.
    """
    heights = np.full((len(search.variances.structured), len(search.is_open)), -np.inf)
    for k, span in enumerate(search.variances.structured):
        if not len(which := np.flatnonzero(search.is_open)):
            break
        old, place = take(search.best, which), search.triangles.size + k
        task = search.restart(which, is_fresh=True)[0]
        task.aux.axes[place, place], task.held[span] = 0.0, True
        task.z[search.theta] = search.task.z[search.theta, which]
        # The residuals start with the term's share of the variance too, so that one evaluation is often enough.
        if (
            (noise := search.variances.noise)
            and len(search.variances.structured) == 1
            and not search.variances.is_cheap
        ):
            task.z[noise] = np.logaddexp(2 * search.task.z[noise], 2 * search.task.z[span.start])[:, which] / 2
        if old.verdict.converged.all() and (lower := _lower_height(search, which, task)) is not None:
            heights[k, which] = lower
            continue
        new = search.judge(task, task.z)
        gain = new.fit.point.value - old.verdict.fit.point.value
        heights[k, which] = new.fit.point.value
        search.keep(which, old._replace(verdict=new), new.converged & (gain > -10 * TIE))
        # The first climb may have passed a maximum close to zero.
        task = take(search.task, again := which[new.converged & (gain > HIGHER)])
        task.z[span.start] -= 2
        search.climb_again(again, task)
    return heights


def _walk_ranges(search: Climbs, without: np.ndarray, is_due: np.ndarray, is_short: bool = False) -> None:
    """Look for other peaks along the range of each field that gains little over the log-likelihood `without` it.

    `is_due` marks the responses to look at, and `is_short` skips the peaks at long ranges.
    """
    enough = _STRONG if search.variances.is_cheap else _WEAK
    for k, span in enumerate(search.variances.structured):
        for along in (other for other in search.variances.ranges if other.place in span):
            is_weak = search.best.verdict.fit.point.value < without[k] + enough
            if not len(which := np.flatnonzero(is_due & is_weak)):
                continue
            task, (fit, side, code, *_) = take(search.task, which), take(search.best.verdict, which)
            is_peak = search.best.verdict.converged[which] & (side[along.place] == 0) & (search.switch(fit, k) != 0)
            z: Array = np.where(is_peak, fit.z, task.z)
            z[search.theta] = task.z[search.theta]
            # On a ridge, every point of it would pass for a peak.
            plateau = np.where(code == UNIDENTIFIED, fit.point.value + 10 * HIGHER, without[k, which])
            heights, noise = (fit.point.value, plateau), search.variances.noise
            peaks = list(other_peaks(search.run, task, along, z, is_peak, *heights))
            if noise:  # A field without a nugget has maxima of its own.
                quiet, z = task._replace(held=task.held.copy()), z.copy()
                quiet.held[noise] = True
                z[noise] = task.z[noise] - _QUIET
                z[along.scales] = task.z[along.scales] + 0.3
                peaks += other_peaks(search.run, quiet, along, z, is_peak & (side[noise] < 0).all(0), *heights)
            for members, start in peaks:
                is_long = start[along.place] - task.z[along.place, members] > min(along.across, 3.0) - 1
                tried = np.flatnonzero(~(is_long & is_short))
                search.climb_again(*take((which[members], take(task, members)._replace(z=start)), tried))


def _try_other_ranges(search: Climbs) -> None:
    """Climb again from other values of each range, after a failure or, in a cheap model, a boundary maximum.

    An interior maximum is challenged only from the long range, in a cheap model, and if that is far from the start.
    """
    is_failure = ~search.best.verdict.converged
    is_boundary = (search.best.verdict.status == BOUNDARY) & search.variances.is_cheap
    for along in search.variances.ranges:
        is_walked = any(along.place in span for span in search.variances.structured)
        is_doubtful = is_failure | (is_boundary & (not is_walked))
        for k, change in enumerate(along.other_starts):
            is_due = search.variances.is_cheap and k == 0 and along.across > np.log(6)
            task = take(search.task, which := np.flatnonzero(search.is_open & (is_doubtful | is_due)))
            task.z[along.place] += change
            search.climb_again(which, task)


def _pin_ranges(search: Climbs) -> None:
    """Follow a range that grows without limit, and report the fit at that limit.

    REML ignores a field's level, so its range and its variance can grow together, toward a random walk.
    The range is held ever further out, until it has nothing left to gain or rounding errors show.
    """
    for along in search.variances.ranges:
        verdict, extent = search.best.verdict, search.task.z[along.place] + along.across
        is_growing = search.is_open & ~verdict.converged
        if np.isinf(along.across):  # A parameter of the user's is taken for a range if the variance grew with it.
            extent = search.task.z[along.place]
            is_growing &= (verdict.fit.z - search.task.z)[along.scales].min(0, initial=np.inf) > RANGE_STRIDE
            is_growing &= search.task.logarithmic[along.place]
        which = np.flatnonzero(is_growing & (verdict.fit.z[along.place] > extent))
        task, last = search.restart(which, is_fresh=True)[0], np.zeros(len(which))
        task.held[along.place] = True
        for step in range(1, _MOST_RANGES):
            if not len(which):
                break
            task.z[along.place] = extent[which] + step * RANGE_STRIDE
            new = search.judge(task, task.z)
            # The slope dies away as the inverse of the range, and so it is what remains to be gained.
            slope, side = new.fit.point.gradient[along.place], new.side.copy()
            # A variance may instead stay finite, as that of one factor of a product does.
            has_grown = (new.fit.z - task.z)[along.scales] > RANGE_STRIDE / 10
            side[along.place], side[along.scales] = 1, np.where(has_grown, 1, side[along.scales])
            point = new.fit.point._replace(value=new.fit.point.value + slope)
            at_limit = new._replace(fit=new.fit._replace(point=point), side=side, status=0 * new.status + BOUNDARY)
            rises = new.converged & (slope > 0)
            is_limit = rises & (slope < last / 2) & (slope < _NEAR_LIMIT)
            search.keep(which, take(search.best, which)._replace(verdict=at_limit), is_limit)
            goes_on = rises & ~(is_limit & (slope < HIGHER)) & (is_limit | ~search.best.verdict.converged[which])
            which, task, last = take((which, task._replace(z=new.fit.z.copy()), slope), np.flatnonzero(goes_on))


def _lower_height(search: Climbs, which: np.ndarray, task: Task) -> float | None:
    """The log-likelihood at which the task would end, if that is clearly below the best maximum; else None."""
    if not search.variances.is_cheap:
        return None if search.may_reach(which, task, _WEAK).any() else -np.inf
    if len(which) > 1:
        return None
    height = search.best.verdict.fit.point.value[which] - 0.1
    end = search.run.challenge(task, height)
    return end.point.value[0] if end.outcome[0] == INTERIOR and end.point.value[0] < height[0] else None
