"""What a mixed model adds to the solver's verdict: a second maximum, exact zeros, and the causes of failure.

Every step is another climb by the same compiled loop. As in the solver, the axis of responses comes last.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.models.lmm.information import unidentified
from jaxmle.models.lmm.reduction import Reduction
from jaxmle.models.lmm.start import principal_axes
from jaxmle.numerics.arrays import put, take
from jaxmle.solver.newton import Run, Task
from jaxmle.solver.status import BOUNDARY, INTERIOR, INVALID, MAX_STEPS, STALLED, UNBOUNDED, UNIDENTIFIED
from jaxmle.solver.verdict import Verdict, judge

# Log-likelihoods this close are equal.
_TIE = 1e-6
# Further starts are for standard deviations within this many standard errors of zero,
_WEAK = 2.5
# in a model whose reduced data hold at most this many numbers.
_CHEAP = 200_000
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
        self.is_open = (task.budget > 0) & (self.layout.size > 0)
        no = np.zeros(len(task.budget), bool)
        self.found = Found(judge(run, task), np.zeros((self.layout.size, len(no)), bool), no, no)

    def finish(self, reml: bool) -> Found:
        fronts, links, remainder = self.reduction.matrix
        if fronts.size + links.size + remainder.border.size <= _CHEAP:
            self._try_other_starts()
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

    def _try_other_starts(self) -> None:
        """With few and uneven groups the likelihood can have two maxima, one of them often at zero."""
        verdict, diagonal = self.found.verdict, self.rows == self.columns
        is_weak = (verdict.fit.z**2 < _WEAK**2 * np.square(verdict.fit.root).sum(axis=1))[diagonal].any(axis=0)
        if not len(which := np.flatnonzero(self.is_open & (is_weak | ~verdict.converged))):
            return
        for variances in (0.02 * self.reduction.sampling[self.rows], 10.0):
            old, trial = take((verdict, self.task), which)
            new = self.run(trial._replace(z=np.broadcast_to((np.sqrt(variances) * diagonal)[:, None], trial.z.shape)))
            is_higher = new.point.value > old.fit.point.value + np.where(old.converged, _TIE, -_TIE)
            if len(better := np.flatnonzero(is_higher & (new.outcome != MAX_STEPS))):
                judged = judge(self.run, take(trial, better), head_start=take(new.z, better))
                verdict = put(verdict, which[better], judged)
        self.found = self.found._replace(verdict=verdict)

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
        while len(which):
            old, (trial, variances) = take(self.found, which), self._restart(which)
            unit = self.reduction.sampling[:, None] + _SUSPECT * variances.max(axis=0)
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
            is_kept = (steepest < _LEVEL) & (new.fit.point.value > old.verdict.fit.point.value - _TIE)
            self._keep(which, Found(new, pinned, steepest > -_LEVEL, old.is_noiseless), is_kept)
            which = which[is_kept]

    def _restart(self, which: np.ndarray) -> tuple[Task, np.ndarray]:
        """The tasks from where they ended, in their principal axes there; and the variance along each axis."""
        task, fit = take((self.task, self.found.verdict.fit), which)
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
