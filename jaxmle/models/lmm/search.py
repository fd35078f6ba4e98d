"""What a mixed model adds to the solver's verdict: the highest maximum, exact zeros, and the causes of failure.

Every step is another climb. As in the solver, the axis of responses comes last.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxmle.models.lmm.information import unidentified
from jaxmle.models.lmm.reduction import Reduction
from jaxmle.models.lmm.start import principal_axes
from jaxmle.models.mixed.rivals import CLEAR, margin
from jaxmle.numerics.arrays import put, take
from jaxmle.solver.newton import Climb, Run, Task
from jaxmle.solver.status import BOUNDARY, INTERIOR, INVALID, MAX_STEPS, STALLED, UNBOUNDED, UNIDENTIFIED
from jaxmle.solver.verdict import Verdict, judge

# Log-likelihoods closer than the first are equal, and further apart than the second belong to different maxima.
_TIE, _HIGHER = 1e-7, 1e-4
# A model is cheap to climb again if its reduced data hold at most this many numbers.
_CHEAP = 200_000
# Starting variances: a share of a level's sampling variance, and a multiple of sigma^2.
_SMALL, _LARGE = 0.02, 10.0
# The information about a log variance whose standard deviation is five standard errors from zero.
_SHARP = 6.0
# The most that a climb is taken to gain, in multiples of its first decrement.
_REACH = 10.0
# A variance below this share of a level's sampling variance is tried at zero.
_SUSPECT = 1e-4
# At zero, the likelihood is level if it changes by less than this over such a sampling variance.
_LEVEL = 1e-7
# The ratio of the largest variance to sigma^2 that stands for sigma = 0.
_NOISELESS = 1e8
# Past these ratios to sigma^2, of the first factor's variances and of the others', rounding errors show.
_RESOLVED = 2e14, 3e10


class Found(NamedTuple):
    verdict: Verdict
    pinned: np.ndarray  # which columns of L are zero
    is_level: np.ndarray  # whether the likelihood fails to fall from such a zero
    is_noiseless: np.ndarray


class Search:
    def __init__(self, run: Run, task: Task, reduction: Reduction) -> None:
        self.run, self.task, self.reduction, self.layout = run, task, reduction, reduction.layout
        self.rows, self.columns = self.layout.entries
        self.sampling, effects = reduction.sampling[:, None], np.arange(self.layout.size)
        self.terms = np.array([(span.start <= effects) & (effects < span.stop) for span in self.layout.term_spans])
        self.is_open = (task.budget > 0) & (self.layout.size > 0)
        no = np.zeros(len(task.budget), bool)
        self.found = Found(judge(run, task), np.zeros((self.layout.size, len(no)), bool), no, no)

    def finish(self, reml: bool) -> Found:
        self._find_highest()
        self._pin_sigma()
        self._pin_variances()

        verdict, pinned, is_level, is_noiseless = self.found
        status = np.where(verdict.status == INVALID, STALLED, verdict.status)
        status = np.where((status == INTERIOR) & (pinned.any(axis=0) | is_noiseless), BOUNDARY, status)
        limits = np.where(self.rows < self.reduction.first.factor.width, *_RESOLVED)
        too_large = verdict.fit.z**2 > limits[:, None]
        status = np.where(too_large.any(axis=0) & (status <= BOUNDARY), STALLED, status)
        blamed = np.pad(np.where(too_large.any(axis=0), too_large, verdict.blamed), ((0, 1), (0, 0)))

        # On a ridge, rounding errors decide where a climb ends and why. The design alone tells if there is one.
        is_doubtful = self.is_open & (is_level | (status > BOUNDARY))
        if is_doubtful.any() and (hidden := unidentified(self.reduction, reml)).any():
            status, blamed = np.where(is_doubtful, UNIDENTIFIED, status), np.where(is_doubtful, hidden[:, None], blamed)
        return self.found._replace(verdict=verdict._replace(status=status, blamed=blamed))

    def _find_highest(self) -> None:
        """With uneven groups the likelihood can have several maxima, one of them often at a zero variance."""
        which = np.flatnonzero(self.is_open)
        fronts, links, remainder = self.reduction.matrix
        is_cheap = fronts.size + links.size + remainder.border.size <= _CHEAP
        while len(which):
            before = take(self.found.verdict, which)
            margins, information = self._margins(before.fit)
            is_doubtful = (self.terms @ margins < CLEAR) | ~before.converged
            is_wide = is_doubtful.any(axis=0)
            if (is_unclear := (margins < CLEAR).any(axis=0)).any() and not self.reduction.is_even:
                is_wide |= is_unclear
            if is_cheap:
                is_doubtful |= is_wide
            else:  # A large model tries more only where its groups contradict a sharp maximum.
                is_wide &= ((margins < CLEAR) & (information > _SHARP)).any(axis=0) | ~before.converged
            for term, own in zip(self.terms, is_doubtful, strict=True):
                self._try_without(which[own], term[:, None], is_cheap)
            self._try_starts(which[is_wide], is_cheap)
            which = which[self.found.verdict.fit.point.value[which] > before.fit.point.value + _HIGHER]

    def _margins(self, fit: Climb) -> tuple[np.ndarray, np.ndarray]:
        """Each column of L is one variance: its margin over any rival, and the information about its logarithm."""
        profile, own = fit.point.aux[1], self.columns == np.arange(self.layout.size)[:, None]
        residual = np.pad(-profile.coef, ((0, 1), (0, 0)), constant_values=1.0)
        slopes = np.einsum("iabm,am,bm->im", profile.gram_slopes, residual, residual)
        variances, explained = own @ fit.z**2, own @ (-slopes * fit.z) / profile.variance / 2
        information = variances**2 / 4 / np.square(np.tensordot(own, fit.z[:, None] * fit.root, 1)).sum(axis=1)
        counts = self.sampling * len(self.reduction.fixed)
        return margin(explained, information, counts, variances / self.sampling), information

    def _try_without(self, which: np.ndarray, term: np.ndarray, is_cheap: bool) -> None:
        """Fit the model that lacks one term. A large one gives up if the others are far from making up for it."""
        if not len(which):
            return
        task, variances = self._restart(which)
        z = self._theta(np.where(term, 0.0, np.maximum(variances, 5 * _SMALL * self.sampling)))
        task = task._replace(z=z, held=np.broadcast_to(term[self.columns], z.shape))
        if not is_cheap:
            probe = self.run(task._replace(budget=0 * task.budget))
            gap = self.found.verdict.fit.point.value[which] - probe.point.value
            which, task = take((which, task), np.flatnonzero(~(gap > _REACH * probe.decrement)))
        self._try(which, task)

    def _try_starts(self, which: np.ndarray, is_cheap: bool) -> None:
        """All variances small, middling and large; each small in turn; and where maxima differ, each large in turn."""
        if not len(which):
            return
        (task, variances), small = self._restart(which), _SMALL * self.sampling
        kept, differs = np.maximum(variances, 5 * small), np.zeros(len(which), bool)

        def start(variances: Any, where: Any = True) -> None:
            own = np.flatnonzero(where & np.ones(len(which), bool))
            z = np.broadcast_to(self._theta(variances + 0 * small), task.z.shape)
            differs[own] |= self._try(*take((which, task._replace(z=z)), own))

        for each in (small, self.sampling, _LARGE) if is_cheap else (small,):
            start(each)
        axes = np.eye(self.layout.size, dtype=bool)[..., None] if is_cheap and self.layout.size > 1 else ()
        for axis in axes:
            start(np.where(axis, small, kept), (axis & (variances > small)).any(axis=0))
        for axis in axes:
            start(np.where(axis, _LARGE, kept), differs)
            start(np.where(axis, _LARGE, small), differs)

    def _try(self, which: np.ndarray, task: Task) -> np.ndarray:
        """Climb, and keep what ends higher, free of any hold. Says which climbs ended at another height."""
        if not len(which):
            return np.zeros(0, bool)
        old, new = take(self.found, which), self.run(task)
        gain = new.point.value - old.verdict.fit.point.value
        is_higher = (gain > np.where(old.verdict.converged, _TIE, -_TIE)) & (new.outcome != MAX_STEPS)
        if len(better := np.flatnonzero(is_higher)):
            judged = judge(self.run, self._restart(which[better], take(new, better))[0])
            self._keep(which[better], take(old, better)._replace(verdict=judged), judged.status != INVALID)
        return abs(gain) > _HIGHER

    def _pin_sigma(self) -> None:
        """With as many effects as rows, sigma can belong at zero, which is at infinity in theta."""
        which = np.flatnonzero(self.is_open & ~self.found.verdict.converged)
        if not len(which) or sum(factor.size for factor in self.reduction.factors) + len(self.reduction.gram) < len(
            self.reduction.fixed
        ):
            return
        trial, variances = self._restart(which)
        z = trial.z * np.sqrt(_NOISELESS / variances.max(axis=0))
        trial = trial._replace(z=z, held=z == z.max(axis=0))
        old, new = take(self.found, which), judge(self.run, trial)
        # Toward a finite limit the slope in log theta dies out; toward none it counts the exact rows.
        slope = (new.fit.point.gradient * new.fit.z).sum(axis=0)
        is_limit = (np.abs(slope) < 1e-4) & (new.fit.point.value > old.verdict.fit.point.value - 1e-4)
        new = new._replace(status=np.where(is_limit, new.status, UNBOUNDED))
        self._keep(which, old._replace(verdict=new, is_noiseless=is_limit), is_limit | (slope > 0.5))

    def _pin_variances(self) -> None:
        """Newton's method stops near a zero, not on it. Pin the smallest variance there, refit, compare, and repeat."""
        which, size = np.flatnonzero(self.is_open), self.layout.size
        old = take(self.found, which)
        while len(which):
            trial, variances = self._restart(which, old.verdict.fit)
            unit = self.sampling + _SUSPECT * variances.max(axis=0)
            share = np.where(old.pinned, np.inf, variances / unit)
            # Of equal variances the last goes first, so that the zero columns of each L are its last.
            pinned = old.pinned | (np.arange(size)[:, None] == size - 1 - share[::-1].argmin(axis=0))
            if not len(tried := np.flatnonzero(share.min(axis=0) < _SUSPECT)):
                return
            which, old, trial, pinned, unit = take((which, old, trial, pinned, unit), tried)

            zeros, z = pinned[self.columns], trial.z
            held = zeros | (old.is_noiseless & (z == z.max(axis=0)))
            new = judge(self.run, trial._replace(z=np.where(zeros, 0.0, z), held=held))
            # In the pinned entries the Hessian is twice the slope in the variances themselves.
            scale = np.where(zeros, np.sqrt(unit[self.columns]), 0.0)
            slopes = new.fit.point.hessian * scale * scale[:, None] - np.eye(len(z))[..., None] * ~zeros
            steepest = np.linalg.eigvalsh(np.nan_to_num(slopes, nan=1.0, posinf=1.0, neginf=1.0).T)[:, -1]
            is_zero = (steepest < _LEVEL) & (new.fit.point.value > old.verdict.fit.point.value - 10 * _TIE)
            old = Found(new, pinned, steepest > -_LEVEL, old.is_noiseless)
            # A refit that fails replaces no verified maximum, but the next zero may be all that it lacks.
            self._keep(which, old, is_zero & (new.converged | ~self.found.verdict.converged[which]))
            which, old = take((which, old), np.flatnonzero(is_zero))

    def _theta(self, variances: np.ndarray) -> np.ndarray:
        return np.sqrt(variances)[self.rows] * (self.rows == self.columns)[:, None]

    def _restart(self, which: np.ndarray, fit: Climb | None = None) -> tuple[Task, np.ndarray]:
        """The tasks from where they ended, in their principal axes there; and the variance along each axis."""
        task, fit = take(self.task, which), fit or take(self.found.verdict.fit, which)
        axes, profile = fit.point.aux
        root = self.layout.root(fit.z.T, np.moveaxis(axes, -1, 0))
        axes, theta = principal_axes(self.layout, np.nan_to_num(root @ root.mT), np.zeros(self.layout.size))
        task = task._replace(z=theta.T, aux=(np.moveaxis(axes, 0, -1), profile))
        return task, theta.T[self.rows == self.columns] ** 2

    def _keep(self, which: np.ndarray, new: Found, is_kept: np.ndarray) -> None:
        fit = new.verdict.fit
        fit = fit._replace(steps=fit.steps + self.found.verdict.fit.steps[which])
        new = new._replace(verdict=new.verdict._replace(fit=fit))
        self.found = put(self.found, which[is_kept], take(new, np.flatnonzero(is_kept)))
