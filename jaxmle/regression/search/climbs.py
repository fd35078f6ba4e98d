"""The state of a search for the highest maximum, and the climbs that its steps are made of.

An unstructured term's covariance is L L', and theta lists the entries of the triangles L. In principal axes, each
column of L is one variance. As in the solver, the axis of responses comes last. `which` lists the responses that a step
applies to.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmle.covariances.unstructured import Triangles
from jaxmle.numerics.arrays import Array, Numeric, put, take
from jaxmle.regression.search.ranges import Range
from jaxmle.running.runner import Runner
from jaxmle.solver import status
from jaxmle.solver import verdict as verdicts
from jaxmle.solver.newton import Climb, Task, rounding_error
from jaxmle.solver.noise import retreat
from jaxmle.solver.shortcuts import CLOSE
from jaxmle.solver.status import INTERIOR, INVALID, MAX_STEPS, STALLED, UNBOUNDED, UNIDENTIFIED
from jaxmle.solver.verdict import Verdict, as_it_ended, judge

# Log-likelihoods closer than the first are equal, and further apart than the second belong to different maxima.
TIE, HIGHER = 1e-7, 1e-4
# The most that a climb is taken to gain, in multiples of its first decrement.
_REACH = 10.0
# How far below its start the logarithm of a structured term's standard deviation stands for no term.
_VANISHED = 8.0
# The stride in the logarithm of a range that grows without limit.
RANGE_STRIDE = 1.5
# How far past the extent of the data, in its logarithm, a range has run off.
_RUN_OFF = 5.0


class SearchedVariances(NamedTuple):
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


class Climbs:
    """The climbs of one search, and the `best` maxima that they have found.

    The first climb is made when this is constructed, from any `head_start`. `is_open` marks the responses for which
    further climbs may find something better.
    """

    def __init__(self, run: Runner, task: Task, variances: SearchedVariances, head_start: np.ndarray | None) -> None:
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
        `fields.py` to replace that verdict.
        """
        if not self.variances.structured:
            return self.judge(task, z)
        fit = self.run(task._replace(z=z))
        off = task._replace(held=task.held.copy(), aux=task.aux._replace(axes=task.aux.axes.copy()))
        z_off, has_faded = fit.z.copy(), np.zeros(len(task.budget), bool)
        for place, span in enumerate(self.variances.structured, self.triangles.size):
            scale = span.start
            faded = (fit.z[scale] < task.z[scale] - _VANISHED) & (abs(fit.point.gradient[scale]) < TIE)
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
            verdict = self.judge(off, z_off)
            if (verdict.converged & (verdict.fit.point.value > fit.point.value - 10 * TIE)).all():
                return verdict._replace(fit=verdict.fit._replace(steps=verdict.fit.steps + fit.steps))
        return self.judge(task, z, fit)

    def may_reach(self, which: np.ndarray, task: Task, within: float = 0.0) -> np.ndarray:
        """Whether each task could climb to `within` so much of the best maximum, judging by one evaluation."""
        probe = self.run.probe(task)
        return ~(self.best.verdict.fit.point.value[which] - probe.point.value > _REACH * probe.decrement + within)

    def climb_again(self, which: np.ndarray, task: Task) -> np.ndarray:
        """Climb, and keep what ends higher after releasing any hold. Returns which climbs ended at another height."""
        if not len(which):
            return np.zeros(0, bool)
        old = take(self.best, which)
        new = self.run.challenge(task, np.where(old.verdict.converged, old.verdict.fit.point.value, -np.inf))
        gain = new.point.value - old.verdict.fit.point.value
        gain = np.where(old.verdict.converged & (abs(gain) < rounding_error(old.verdict.fit.point)), 0.0, gain)
        is_higher = (gain > np.where(old.verdict.converged, TIE, -TIE)) & (new.outcome != MAX_STEPS)
        # Where an approximation has broken down, its height means nothing.
        is_broken = ~old.verdict.converged & (old.verdict.status != UNIDENTIFIED) & (not self.variances.is_exact)
        if len(better := np.flatnonzero(is_higher | (is_broken & (new.outcome == INTERIOR)))):
            task = self.restart(which[better], take(new, better))[0]
            judged = self.judge(task, task.z)
            is_kept = np.where(is_higher[better], judged.status != INVALID, judged.converged)
            is_kept &= judged.converged | ~old.verdict.converged[better] | self.variances.is_exact
            self.keep(which[better], take(old, better)._replace(verdict=judged), is_kept)
        # A climb that was cut short knows its height only to within its decrement.
        return abs(gain) > HIGHER + np.fmin(new.decrement, CLOSE)

    def judge(self, task: Task, z: np.ndarray, made: Climb | None = None) -> Verdict:
        """Climb from `z`, unless that climb has been `made`, and classify the end.

        A range that has run off counts as a failure for now. Examining it takes hundreds of evaluations in rounding
        errors, and following it to its limit seldom leaves any need for that.
        """
        if self.variances.ranges and not task.held[[along.place for along in self.variances.ranges]].any():
            made = made or self.run(task._replace(z=z))
            if (self.has_run_off(made, task.dataset) & verdicts.is_doubtful(task, made, False)).all():
                return as_it_ended(made)._replace(status=np.full_like(made.outcome, STALLED))
        return self.examine(task, z, made)

    def has_run_off(self, fit: Climb, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Whether a range has grown far past the extent of the data, and its variance with it."""
        travel, result = fit.z - self.task.z[:, which], np.zeros(len(fit.outcome), bool)
        for along in self.variances.ranges:
            has_grown = (travel[along.scales] > RANGE_STRIDE).all(0) & bool(along.scales)
            result |= has_grown & (travel[along.place] > along.across + _RUN_OFF)
        return result

    def examine(self, task: Task, z: np.ndarray, made: Climb | None = None) -> Verdict:
        """The solver's verdict. The first start tells which way coordinates outside theta came."""
        origin = task.z.copy()
        origin[: self.theta.start] = self.task.z[: self.theta.start, task.dataset]
        task = task._replace(z=origin)
        waiting = [] if made is None else [made]
        verdict = judge(lambda task: waiting.pop() if waiting else self.run(task), task, self.variances.is_kinked, z)
        verdict = retreat(self.run, task, verdict, self.variances.is_kinked) or verdict
        return self.variances.settle_kinks(self.run, task, verdict) if self.variances.settle_kinks else verdict

    def diagonal(self, variances: np.ndarray) -> np.ndarray:
        """The theta of uncorrelated effects with these variances (effects, responses) along the axes."""
        return np.sqrt(variances)[self.rows] * (self.rows == self.columns)[:, None]

    def switch(self, fit: Climb, term: int) -> np.ndarray:
        """For each response, 1 if this structured term is in the model and 0 if it is switched off."""
        return fit.point.aux.axes[self.triangles.size + term, self.triangles.size + term]

    def restart(self, which: np.ndarray, fit: Climb | None = None, is_fresh: bool = False) -> tuple[Task, np.ndarray]:
        """New tasks from where some ended, in their principal axes there; and the variance along each axis.

        If `is_fresh`, coordinates on an edge or after a failure go back to their start.
        """
        task, verdict = take(self.task, which), take(self.best.verdict, which)
        fit, held = fit or verdict.fit, np.array(task.held)
        z: Array = np.where(is_fresh & ((verdict.side != 0) | ~verdict.converged), task.z, fit.z)
        axes, theta = self.triangles.in_principal_axes(fit.z[self.theta].T, np.moveaxis(fit.point.aux.axes, -1, 0))
        z[self.theta] = theta.T
        for k, span in enumerate(self.variances.structured):
            held[span] = self.switch(fit, k) == 0
        task = task._replace(z=z, held=held, aux=task.aux._replace(axes=np.moveaxis(axes, 0, -1)))
        return task, theta.T[self.rows == self.columns] ** 2

    def keep(self, which: np.ndarray, new: SearchResult, is_kept: np.ndarray) -> None:
        """Make `new` the best fit of those responses where `is_kept`, and add up the steps taken."""
        fit = new.verdict.fit
        fit = fit._replace(steps=fit.steps + self.best.verdict.fit.steps[which])
        new = new._replace(verdict=new.verdict._replace(fit=fit))
        self.best = put(self.best, which[is_kept], take(new, np.flatnonzero(is_kept)))
