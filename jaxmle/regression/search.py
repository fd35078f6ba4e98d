"""Search for the highest maximum of a model with random effects, and put variances that belong at zero exactly there.

The solver climbs to one local maximum. Each step here is another climb: from other variances, without a term, or with
a coordinate held. An unstructured term's covariance is L L', and theta lists the entries of the triangles L. In
principal axes, each column of L is one variance. A field is a structured term whose correlation has a range.

As in the solver, the axis of responses comes last. `which` lists the responses that a step applies to.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmle.covariances.unstructured import Triangles
from jaxmle.numerics.arrays import Array, Flag, Numeric, put, take
from jaxmle.regression.ranges import Range, other_peaks
from jaxmle.regression.variance_margin import CLEAR, margin
from jaxmle.running.runner import Runner
from jaxmle.running.solution import retreat
from jaxmle.solver import status
from jaxmle.solver import verdict as verdicts
from jaxmle.solver.newton import Climb, Task, rounding_error
from jaxmle.solver.shortcuts import CLOSE
from jaxmle.solver.status import BOUNDARY, INTERIOR, INVALID, MAX_STEPS, STALLED, UNBOUNDED, UNIDENTIFIED
from jaxmle.solver.verdict import Verdict, as_it_ended, judge

# Log-likelihoods closer than the first are equal, and further apart than the second belong to different maxima.
_TIE, _HIGHER = 1e-7, 1e-4
# Starting variances: a share of a level's sampling variance, and a multiple of a row's.
_SMALL, _LARGE = 0.02, 10.0
# The information about a log variance whose standard deviation is five standard errors from zero.
_SHARP = 6.0
# The most that a climb is taken to gain, in multiples of its first decrement.
_REACH = 10.0
# A variance below this share of a level's sampling variance is tried at zero.
_SUSPECT = 1e-4
# At zero, the likelihood is level if it changes by less than this over such a sampling variance.
_LEVEL = 1e-7
# A slope below this leads to a maximum too near zero to verify, and no higher than a tie.
_SLIGHT = 1e-3
# The ratio of the largest variance to sigma² that stands for sigma = 0.
_NOISELESS = 1e8
# A field that gains less log-likelihood than the first may well have another maximum; past the second, hardly ever.
_WEAK, _STRONG = 6.0, 15.0
# How far below its start the logarithm of sigma stands for no nugget.
_QUIET = 5.0
# And how far that of a structured term's standard deviation stands for no term.
_VANISHED = 8.0
# For a range that grows without limit: the stride in its logarithm, the most strides, and the gain left at the limit.
_RANGE_STRIDE, _MOST_RANGES, _NEAR_LIMIT = 1.5, 10, 0.05
# How far past the extent of the data, in its logarithm, a range has run off.
_RUN_OFF = 5.0


class Variances(NamedTuple):
    """What the search must know of a model. theta is the last of its coordinates."""

    triangles: Triangles
    counts: np.ndarray  # for each effect, its levels
    sampling: np.ndarray  # and the variance with which an average level measures it, along its axis
    structured: Sequence[range]  # the coordinates of each structured term
    ranges: Sequence[Range]
    is_cheap: bool  # whether another climb costs little
    is_exact: bool  # whether the objective is the likelihood itself, and no approximation
    is_even: Callable[[], bool]  # whether all levels of each factor measure their effects about equally well
    can_be_noiseless: bool = False  # whether sigma may belong at zero
    resolved: Numeric = np.inf  # for each entry of theta, the square past which rounding errors show
    hidden: Callable[[], np.ndarray] | None = None  # which entries, and lastly whether sigma, no response identifies
    noise: range = range(0)  # the coordinate of log sigma beside a field, if it has one
    is_kinked: bool = False
    settle_kinks: Callable[[Runner, Task, Verdict], Verdict] | None = None  # looks on the kinks after a failure


class SearchResult(NamedTuple):
    """The best maximum that the search has found for each response."""

    verdict: Verdict
    pinned: np.ndarray  # (effects, responses): which columns of L are zero
    is_level: np.ndarray  # whether the likelihood fails to fall from such a zero
    is_noiseless: np.ndarray  # whether sigma belongs at zero
    blames_sigma: np.ndarray  # whether sigma is among the parameters that are not identified


class Search:
    """Makes the first climb when it is constructed, from any `head_start`. `finish` then makes all the others."""

    def __init__(self, run: Runner, task: Task, variances: Variances, head_start: np.ndarray | None) -> None:
        self.run, self.task, self.variances, self.triangles = run, task, variances, variances.triangles
        self.rows, self.columns = self.triangles.entries
        self.theta = slice(len(task.z) - len(self.rows), None)
        self.sampling, effects = variances.sampling[:, None], np.arange(self.triangles.size)
        terms = [(span.start <= effects) & (effects < span.stop) for span in self.triangles.term_spans]
        self.terms = np.array(terms, bool).reshape(len(terms), len(effects))
        no, verdict = np.zeros(len(task.budget), bool), self._first(task, task.z if head_start is None else head_start)
        self.best = SearchResult(verdict, np.zeros((len(effects), len(no)), bool), no, no, no)
        # Separation is there for any start. A collapse may be Laplace's, at a mode that loses its curvature.
        is_settled = np.isin(verdict.status, (MAX_STEPS, INVALID)) | (
            (verdict.status == UNBOUNDED) & (verdict.cause == status.UNKNOWN)
        )
        self.is_open = (task.budget > 0) & (variances.is_exact | ~is_settled)

    def _first(self, task: Task, z: np.ndarray) -> Verdict:
        """The verdict on the first climb. A structured term that has come to nothing on it is switched off.

        Its correlation no longer matters by then, so judging the edges would take many evaluations, only for
        `_try_without_structures` to replace that verdict.
        """
        if not self.variances.structured:
            return self._judge(task, z)
        fit = self.run(task._replace(z=z))
        off = task._replace(held=task.held.copy(), aux=task.aux._replace(axes=task.aux.axes.copy()))
        z_off, has_faded = fit.z.copy(), np.zeros(len(task.budget), bool)
        for place, span in enumerate(self.variances.structured, self.triangles.size):
            scale = span.start
            faded = (fit.z[scale] < task.z[scale] - _VANISHED) & (abs(fit.point.gradient[scale]) < _TIE)
            off.aux.axes[place, place, faded] = 0.0
            off.held[span] |= faded
            z_off[span], has_faded = np.where(faded, task.z[span], fit.z[span]), has_faded | faded
        # A cheap model is worth those evaluations, since they sometimes find a slight peak beside the plateau.
        may_be_idle = len(self.variances.structured) == 1 and not (self.variances.is_cheap or has_faded.any())
        if may_be_idle and verdicts.is_doubtful(task, fit, False).all():
            # It may have become white noise or a constant, of which the residuals or the intercept can take the place.
            off.aux.axes[place, place], off.held[span], has_faded = 0.0, True, ~has_faded
            z_off[: self.theta.start] = task.z[: self.theta.start]
        if has_faded.all():
            verdict = self._judge(off, z_off)
            if (verdict.converged & (verdict.fit.point.value > fit.point.value - 10 * _TIE)).all():
                return verdict._replace(fit=verdict.fit._replace(steps=verdict.fit.steps + fit.steps))
        return self._judge(task, z, fit)

    def finish(self) -> SearchResult:
        """Run every step of the search, and return the best maxima with their final status."""
        without = self._try_without_structures()
        self._walk_ranges(without, self.is_open)
        self._try_other_starts()
        has_failed = ~self.best.verdict.converged
        self._pin_ranges()
        if len(which := np.flatnonzero(~self.best.verdict.converged & self._has_run_off(self.best.verdict.fit))):
            old, task = take(self.best, which), self._restart(which)[0]
            self._keep(which, old._replace(verdict=self._examine(task, task.z)), np.ones(len(which), bool))
        # The height of a climb that ran away was rounding error, and may have hidden a true maximum.
        at_limit = self.best
        self._walk_ranges(without, has_failed & at_limit.verdict.converged, is_short=True)
        again = np.flatnonzero(at_limit.verdict.converged & ~self.best.verdict.converged)
        self.best = put(self.best, again, take(at_limit, again))
        if self.triangles.size:
            self._find_highest()
            self._pin_sigma()
            self._pin_variances()

        verdict, pinned, is_level, is_noiseless, _ = self.best
        code = np.where((verdict.status == INVALID) & self.variances.is_exact, STALLED, verdict.status)
        is_off = np.any([self._switch(verdict.fit, k) == 0 for k in range(len(self.variances.structured))], axis=0)
        code = np.where((code == INTERIOR) & (pinned.any(axis=0) | is_noiseless | is_off), BOUNDARY, code)
        too_large = verdict.fit.z[self.theta] ** 2 > np.reshape(self.variances.resolved, (-1, 1))
        blamed = verdict.blamed.copy()
        code = np.where(too_large.any(axis=0) & (code <= BOUNDARY), STALLED, code)
        blamed[self.theta] = np.where(too_large.any(axis=0), too_large, blamed[self.theta])

        # On a ridge, rounding errors decide where a climb ends and why. The design alone tells if there is one.
        is_doubtful = self.is_open & (is_level | (code > BOUNDARY))
        if is_doubtful.any() and self.variances.hidden and (hidden := self.variances.hidden()).any():
            code, blamed = np.where(is_doubtful, UNIDENTIFIED, code), np.where(is_doubtful, hidden[:-1, None], blamed)
            self.best = self.best._replace(blames_sigma=is_doubtful & hidden[-1])
        return self.best._replace(verdict=verdict._replace(status=code, blamed=blamed))

    def _try_other_starts(self) -> None:
        """Climb again from other values of each range, after a failure or, in a cheap model, a boundary maximum.

        An interior maximum is challenged only from the long range, in a cheap model, and if that is far from the start.
        """
        is_failure = ~self.best.verdict.converged
        is_boundary = (self.best.verdict.status == BOUNDARY) & self.variances.is_cheap
        for along in self.variances.ranges:
            is_walked = any(along.place in span for span in self.variances.structured)
            is_doubtful = is_failure | (is_boundary & (not is_walked))
            for k, change in enumerate(along.other_starts):
                is_due = self.variances.is_cheap and k == 0 and along.across > np.log(6)
                task = take(self.task, which := np.flatnonzero(self.is_open & (is_doubtful | is_due)))
                task.z[along.place] += change
                self._try(which, task)

    def _pin_ranges(self) -> None:
        """Follow a range that grows without limit, and report the fit at that limit.

        REML ignores a field's level, so its range and its variance can grow together, toward a random walk.
        The range is held ever further out, until it has nothing left to gain or rounding errors show.
        """
        for along in self.variances.ranges:
            verdict, extent = self.best.verdict, self.task.z[along.place] + along.across
            is_growing = self.is_open & ~verdict.converged
            if np.isinf(along.across):  # A parameter of the user's is taken for a range if the variance grew with it.
                extent = self.task.z[along.place]
                is_growing &= (verdict.fit.z - self.task.z)[along.scales].min(0, initial=np.inf) > _RANGE_STRIDE
                is_growing &= self.task.logarithmic[along.place]
            which = np.flatnonzero(is_growing & (verdict.fit.z[along.place] > extent))
            task, last = self._restart(which, is_fresh=True)[0], np.zeros(len(which))
            task.held[along.place] = True
            for step in range(1, _MOST_RANGES):
                if not len(which):
                    break
                task.z[along.place] = extent[which] + step * _RANGE_STRIDE
                new = self._judge(task, task.z)
                # The slope dies away as the inverse of the range, and so it is what remains to be gained.
                slope, side = new.fit.point.gradient[along.place], new.side.copy()
                # A variance may instead stay finite, as that of one factor of a product does.
                has_grown = (new.fit.z - task.z)[along.scales] > _RANGE_STRIDE / 10
                side[along.place], side[along.scales] = 1, np.where(has_grown, 1, side[along.scales])
                point = new.fit.point._replace(value=new.fit.point.value + slope)
                at_limit = new._replace(fit=new.fit._replace(point=point), side=side, status=0 * new.status + BOUNDARY)
                rises = new.converged & (slope > 0)
                is_limit = rises & (slope < last / 2) & (slope < _NEAR_LIMIT)
                self._keep(which, take(self.best, which)._replace(verdict=at_limit), is_limit)
                goes_on = rises & ~(is_limit & (slope < _HIGHER)) & (is_limit | ~self.best.verdict.converged[which])
                which, task, last = take((which, task._replace(z=new.fit.z.copy()), slope), np.flatnonzero(goes_on))

    def _try_without_structures(self) -> np.ndarray:
        """Fit the model without each structured term in turn, and keep that fit if it is as good.

        With its variance at zero a term's other parameters mean nothing, so it is switched off and they are held.
        Returns the log-likelihoods (terms, responses), with -inf for one that is too low to be worth finding.
        """
        heights = np.full((len(self.variances.structured), len(self.is_open)), -np.inf)
        for k, span in enumerate(self.variances.structured):
            if not len(which := np.flatnonzero(self.is_open)):
                break
            old, place = take(self.best, which), self.triangles.size + k
            task = self._restart(which, is_fresh=True)[0]
            task.aux.axes[place, place], task.held[span] = 0.0, True
            task.z[self.theta] = self.task.z[self.theta, which]
            # The residuals start with the term's share of the variance too, so that one evaluation is often enough.
            if (noise := self.variances.noise) and len(self.variances.structured) == 1 and not self.variances.is_cheap:
                task.z[noise] = np.logaddexp(2 * self.task.z[noise], 2 * self.task.z[span.start])[:, which] / 2
            if old.verdict.converged.all() and (lower := self._lower_height(which, task)) is not None:
                heights[k, which] = lower
                continue
            new = self._judge(task, task.z)
            gain = new.fit.point.value - old.verdict.fit.point.value
            heights[k, which] = new.fit.point.value
            self._keep(which, old._replace(verdict=new), new.converged & (gain > -10 * _TIE))
            # The first climb may have passed a maximum close to zero.
            task = take(self.task, again := which[new.converged & (gain > _HIGHER)])
            task.z[span.start] -= 2
            self._try(again, task)
        return heights

    def _walk_ranges(self, without: np.ndarray, is_due: np.ndarray, is_short: bool = False) -> None:
        """Look for other peaks along the range of each field that gains little over the log-likelihood `without` it.

        `is_due` marks the responses to look at, and `is_short` skips the peaks at long ranges.
        """
        enough = _STRONG if self.variances.is_cheap else _WEAK
        for k, span in enumerate(self.variances.structured):
            for along in (other for other in self.variances.ranges if other.place in span):
                is_weak = self.best.verdict.fit.point.value < without[k] + enough
                if not len(which := np.flatnonzero(is_due & is_weak)):
                    continue
                task, (fit, side, code, *_) = take(self.task, which), take(self.best.verdict, which)
                is_peak = self.best.verdict.converged[which] & (side[along.place] == 0) & (self._switch(fit, k) != 0)
                z: Array = np.where(is_peak, fit.z, task.z)
                z[self.theta] = task.z[self.theta]
                # On a ridge, every point of it would pass for a peak.
                plateau = np.where(code == UNIDENTIFIED, fit.point.value + 10 * _HIGHER, without[k, which])
                heights, noise = (fit.point.value, plateau), self.variances.noise
                peaks = list(other_peaks(self.run, task, along, z, is_peak, *heights))
                if noise:  # A field without a nugget has maxima of its own.
                    quiet, z = task._replace(held=task.held.copy()), z.copy()
                    quiet.held[noise] = True
                    z[noise] = task.z[noise] - _QUIET
                    z[along.scales] = task.z[along.scales] + 0.3
                    peaks += other_peaks(self.run, quiet, along, z, is_peak & (side[noise] < 0).all(0), *heights)
                for members, start in peaks:
                    is_long = start[along.place] - task.z[along.place, members] > min(along.across, 3.0) - 1
                    tried = np.flatnonzero(~(is_long & is_short))
                    self._try(*take((which[members], take(task, members)._replace(z=start)), tried))

    def _find_highest(self) -> None:
        """Climb from other variances wherever a margin leaves room for a higher maximum, until none is found.

        With uneven groups the likelihood can have several maxima, one of them often at a zero variance.
        """
        which, is_cheap = np.flatnonzero(self.is_open), self.variances.is_cheap
        while len(which):
            before = take(self.best.verdict, which)
            margins, information = self._margins(before.fit)
            is_doubtful = (self.terms @ margins < CLEAR) | ~before.converged
            is_wide = is_doubtful.any(axis=0)
            if (is_unclear := (margins < CLEAR).any(axis=0)).any() and not self.variances.is_even():
                is_wide |= is_unclear
            if is_cheap:
                is_doubtful |= is_wide
            if not (is_cheap and self.variances.is_exact):  # Try more only where the groups contradict a sharp maximum.
                is_wide &= ((margins < CLEAR) & (information > _SHARP)).any(axis=0) | ~before.converged
            for term, is_in_doubt in zip(self.terms, is_doubtful, strict=True):
                self._try_without(which[is_in_doubt], term[:, None])
            self._try_starts(which[is_wide])
            which = which[self.best.verdict.fit.point.value[which] > before.fit.point.value + _HIGHER]

    def _margins(self, fit: Climb) -> tuple[np.ndarray, np.ndarray]:
        """For each variance and response, its `margin` and the information about its logarithm."""
        theta, in_column = fit.z[self.theta], self.columns == np.arange(self.triangles.size)[:, None]
        variances, explained = in_column @ theta**2, in_column @ (fit.point.aux.fit_gradient[self.theta] * theta)
        spread = np.tensordot(in_column, theta[:, None] * fit.root[self.theta], 1)
        information = variances**2 / 4 / np.square(spread).sum(axis=1)
        return margin(explained, information, self.variances.counts[:, None], variances / self.sampling), information

    def _try_without(self, which: np.ndarray, term: np.ndarray) -> None:
        """Try the model without one term, whose effects `term` marks. A costly fit is skipped if it has no chance."""
        if not len(which):
            return
        task, variances = self._restart(which, is_fresh=True)
        task.z[self.theta] = self._diagonal(np.where(term, 0.0, np.maximum(variances, 5 * _SMALL * self.sampling)))
        task.held[self.theta] = term[self.columns]
        if not self.variances.is_cheap:
            which, task = take((which, task), np.flatnonzero(self._may_reach(which, task)))
        self._try(which, task)

    def _lower_height(self, which: np.ndarray, task: Task) -> float | None:
        """The log-likelihood at which the task would end, if that is clearly below the best maximum; else None."""
        if not self.variances.is_cheap:
            return None if self._may_reach(which, task, _WEAK).any() else -np.inf
        if len(which) > 1:
            return None
        height = self.best.verdict.fit.point.value[which] - 0.1
        end = self.run.challenge(task, height)
        return end.point.value[0] if end.outcome[0] == INTERIOR and end.point.value[0] < height[0] else None

    def _may_reach(self, which: np.ndarray, task: Task, within: float = 0.0) -> np.ndarray:
        """Whether each task could climb to `within` so much of the best maximum, judging by one evaluation."""
        probe = self.run.probe(task)
        return ~(self.best.verdict.fit.point.value[which] - probe.point.value > _REACH * probe.decrement + within)

    def _try_starts(self, which: np.ndarray) -> None:
        """Climb from a set of starting variances. A costly model tries only the first.

        All are made small, middling and large; then each is made small in turn; and where those climbs end at different
        heights, each is made large in turn.
        """
        if not len(which):
            return
        task, variances = self._restart(which, is_fresh=True)
        small, is_cheap = _SMALL * self.sampling, self.variances.is_cheap
        kept, differs = np.maximum(variances, 5 * small), np.zeros(len(which), bool)

        def start(variances: Numeric, where: Flag = True) -> None:
            tried = np.flatnonzero(where & np.ones(len(which), bool))
            task.z[self.theta] = self._diagonal(variances + 0 * small)
            differs[tried] |= self._try(*take((which, task), tried))

        start(small)
        if is_cheap:
            start(self.sampling)
            start(_LARGE if self.variances.is_exact else 1.0)
        size = self.triangles.size
        axes = np.eye(size, dtype=bool)[..., None] if is_cheap and size > 1 else ()
        for axis in axes:
            start(np.where(axis, small, kept), (axis & (variances > small)).any(axis=0))
        for axis in axes if self.variances.is_exact else ():
            start(np.where(axis, _LARGE, kept), differs)
            start(np.where(axis, _LARGE, small), differs)

    def _try(self, which: np.ndarray, task: Task) -> np.ndarray:
        """Climb, and keep what ends higher after releasing any hold. Returns which climbs ended at another height."""
        if not len(which):
            return np.zeros(0, bool)
        old = take(self.best, which)
        new = self.run.challenge(task, np.where(old.verdict.converged, old.verdict.fit.point.value, -np.inf))
        gain = new.point.value - old.verdict.fit.point.value
        gain = np.where(old.verdict.converged & (abs(gain) < rounding_error(old.verdict.fit.point)), 0.0, gain)
        is_higher = (gain > np.where(old.verdict.converged, _TIE, -_TIE)) & (new.outcome != MAX_STEPS)
        # Where an approximation has broken down, its height means nothing.
        is_broken = ~old.verdict.converged & (old.verdict.status != UNIDENTIFIED) & (not self.variances.is_exact)
        if len(better := np.flatnonzero(is_higher | (is_broken & (new.outcome == INTERIOR)))):
            task = self._restart(which[better], take(new, better))[0]
            judged = self._judge(task, task.z)
            is_kept = np.where(is_higher[better], judged.status != INVALID, judged.converged)
            is_kept &= judged.converged | ~old.verdict.converged[better] | self.variances.is_exact
            self._keep(which[better], take(old, better)._replace(verdict=judged), is_kept)
        # A climb that was cut short knows its height only to within its decrement.
        return abs(gain) > _HIGHER + np.fmin(new.decrement, CLOSE)

    def _pin_sigma(self) -> None:
        """After a failure, try sigma at zero, where it can belong if there are as many effects as rows.

        Since theta is relative to sigma, that limit is at infinity, and a very large theta stands for it.
        """
        which = np.flatnonzero(self.is_open & ~self.best.verdict.converged & self.variances.can_be_noiseless)
        if not len(which):
            return
        trial, variances = self._restart(which)
        z = trial.z * np.sqrt(_NOISELESS / variances.max(axis=0))
        old, new = take(self.best, which), judge(self.run, trial._replace(z=z, held=z == z.max(axis=0)))
        # Toward a finite limit the slope in log theta dies out; toward none it counts the exact rows.
        slope = (new.fit.point.gradient * new.fit.z).sum(axis=0)
        is_limit = (np.abs(slope) < 1e-4) & (new.fit.point.value > old.verdict.fit.point.value - 1e-4)
        new = new._replace(status=np.where(is_limit, new.status, UNBOUNDED))
        self._keep(which, old._replace(verdict=new, is_noiseless=is_limit), is_limit | (slope > 0.5))

    def _pin_variances(self) -> None:
        """Put at exactly zero the variances that belong there, since Newton's method only stops near a zero.

        The smallest variance is held at zero and the model refitted. If that is no worse, the next is tried.
        """
        which, size = np.flatnonzero(self.is_open), self.triangles.size
        old = take(self.best, which)
        while len(which):
            trial, variances = self._restart(which, old.verdict.fit)
            unit = self.sampling + _SUSPECT * variances.max(axis=0)
            share = np.where(old.pinned, np.inf, variances / unit)
            # Of equal variances the last goes first, so that the zero columns of each L are its last.
            pinned = old.pinned | (np.arange(size)[:, None] == size - 1 - share[::-1].argmin(axis=0))
            if not len(tried := np.flatnonzero(share.min(axis=0) < _SUSPECT)):
                return
            which, old, trial, pinned, unit = take((which, old, trial, pinned, unit), tried)

            zeros, theta = pinned[self.columns], trial.z[self.theta]
            trial.held[self.theta] = zeros | (old.is_noiseless & (theta == theta.max(axis=0)))
            theta[zeros] = 0.0
            new = self._judge(trial, trial.z)
            # In the pinned entries the Hessian is twice the slope in the variances themselves.
            scale = np.where(zeros, np.sqrt(unit[self.columns]), 0.0)
            slopes = (
                new.fit.point.hessian[self.theta, self.theta] * scale * scale[:, None]
                - np.eye(len(theta))[..., None] * ~zeros
            )
            steepest = np.linalg.eigvalsh(np.nan_to_num(slopes, nan=1.0, posinf=1.0, neginf=1.0).T)[:, -1]
            tie = 10 * _TIE + rounding_error(new.fit.point)
            is_flat = steepest < np.where(old.verdict.converged, _LEVEL, _SLIGHT)
            is_zero = is_flat & (new.fit.point.value > old.verdict.fit.point.value - tie)
            old = old._replace(verdict=new, pinned=pinned, is_level=steepest > -_LEVEL)
            # A refit that fails replaces no verified maximum, but the next zero may be all that it lacks.
            self._keep(which, old, is_zero & (new.converged | ~self.best.verdict.converged[which]))
            which, old = take((which, old), np.flatnonzero(is_zero))

    def _judge(self, task: Task, z: np.ndarray, made: Climb | None = None) -> Verdict:
        """Climb from `z`, unless that climb has been `made`, and classify the end.

        A range that has run off counts as a failure for now. Examining it takes hundreds of evaluations in rounding
        errors, and `_pin_ranges` seldom leaves any need for that.
        """
        if self.variances.ranges and not task.held[[along.place for along in self.variances.ranges]].any():
            made = made or self.run(task._replace(z=z))
            if (self._has_run_off(made, task.dataset) & verdicts.is_doubtful(task, made, False)).all():
                return as_it_ended(made)._replace(status=np.full_like(made.outcome, STALLED))
        return self._examine(task, z, made)

    def _has_run_off(self, fit: Climb, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Whether a range has grown far past the extent of the data, and its variance with it."""
        travel, result = fit.z - self.task.z[:, which], np.zeros(len(fit.outcome), bool)
        for along in self.variances.ranges:
            has_grown = (travel[along.scales] > _RANGE_STRIDE).all(0) & bool(along.scales)
            result |= has_grown & (travel[along.place] > along.across + _RUN_OFF)
        return result

    def _examine(self, task: Task, z: np.ndarray, made: Climb | None = None) -> Verdict:
        """The solver's verdict. The first start tells which way coordinates outside theta came."""
        origin = task.z.copy()
        origin[: self.theta.start] = self.task.z[: self.theta.start, task.dataset]
        task = task._replace(z=origin)
        waiting = [] if made is None else [made]
        verdict = judge(lambda task: waiting.pop() if waiting else self.run(task), task, self.variances.is_kinked, z)
        verdict = retreat(self.run, task, verdict, self.variances.is_kinked) or verdict
        return self.variances.settle_kinks(self.run, task, verdict) if self.variances.settle_kinks else verdict

    def _diagonal(self, variances: np.ndarray) -> np.ndarray:
        """The theta of uncorrelated effects with these variances (effects, responses) along the axes."""
        return np.sqrt(variances)[self.rows] * (self.rows == self.columns)[:, None]

    def _switch(self, fit: Climb, term: int) -> np.ndarray:
        """For each response, 1 if this structured term is in the model and 0 if it is switched off."""
        return fit.point.aux.axes[self.triangles.size + term, self.triangles.size + term]

    def _restart(self, which: np.ndarray, fit: Climb | None = None, is_fresh: bool = False) -> tuple[Task, np.ndarray]:
        """New tasks from where some ended, in their principal axes there; and the variance along each axis.

        If `is_fresh`, coordinates on an edge or after a failure go back to their start.
        """
        task, verdict = take(self.task, which), take(self.best.verdict, which)
        fit, held = fit or verdict.fit, np.array(task.held)
        z: Array = np.where(is_fresh & ((verdict.side != 0) | ~verdict.converged), task.z, fit.z)
        axes, theta = self.triangles.in_principal_axes(fit.z[self.theta].T, np.moveaxis(fit.point.aux.axes, -1, 0))
        z[self.theta] = theta.T
        for k, span in enumerate(self.variances.structured):
            held[span] = self._switch(fit, k) == 0
        task = task._replace(z=z, held=held, aux=task.aux._replace(axes=np.moveaxis(axes, 0, -1)))
        return task, theta.T[self.rows == self.columns] ** 2

    def _keep(self, which: np.ndarray, new: SearchResult, is_kept: np.ndarray) -> None:
        """Make `new` the best fit of those responses where `is_kept`, and add up the steps taken."""
        fit = new.verdict.fit
        fit = fit._replace(steps=fit.steps + self.best.verdict.fit.steps[which])
        new = new._replace(verdict=new.verdict._replace(fit=fit))
        self.best = put(self.best, which[is_kept], take(new, np.flatnonzero(is_kept)))
