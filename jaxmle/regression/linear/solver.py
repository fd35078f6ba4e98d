"""Fit a linear mixed model: set up its objective, search for the maximum, and say what the fit implies of the effects.

The model's coordinates are the coefficients, log sigma if the variances are relative to it, and then those of the
covariances, which end with theta: the entries of the unstructured terms' Cholesky factors.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxmle.numerics.immutable import immutable
from jaxmle.policy import policy
from jaxmle.regression.coordinates.conditions import searched_within
from jaxmle.regression.coordinates.named import named_coordinates, started
from jaxmle.regression.coordinates.penalty import Penalties
from jaxmle.regression.coordinates.restriction import Restriction, needs_sigma
from jaxmle.regression.coordinates.subspace import Subspace
from jaxmle.regression.effects.iterated import Iterated
from jaxmle.regression.effects.posterior import Posterior
from jaxmle.regression.effects.prior import Prior
from jaxmle.regression.effects.stiffness import STIFF
from jaxmle.regression.general.kinked import Kinks
from jaxmle.regression.linear.design import LinearDesign
from jaxmle.regression.linear.equations import SolvedEquations
from jaxmle.regression.linear.errors import linear_solution
from jaxmle.regression.linear.gaussian import LinearLoglik
from jaxmle.regression.linear.information import unidentified
from jaxmle.regression.linear.kronecker import TraitCovariance, TraitPosterior
from jaxmle.regression.linear.start import linear_start
from jaxmle.regression.maximum import Method, Responses, Start
from jaxmle.regression.running import Objectives
from jaxmle.regression.search.climbs import SearchedVariances, SearchResult
from jaxmle.regression.search.first_order import optimized
from jaxmle.regression.search.ranges import ranges_of
from jaxmle.regression.search.steps import Search
from jaxmle.regression.specification import Specification
from jaxmle.running.runner import Runner
from jaxmle.solver import status
from jaxmle.solver.newton import Task
from jaxmle.solver.solution import Solution

# A model is cheap to climb again if a step goes through at most this many numbers.
CHEAP = 200_000
# Past these ratios of a variance to sigma², with one factor and with more, rounding errors show.
_RESOLVED = 2e14, 4e12


@immutable(eq=False)
class LinearSolver:
    """The solver of a linear mixed model. It serves any number of responses, which share its `design`.

    The coefficients and sigma are profiled out, unless a penalty or a held value needs them as coordinates. Held
    coefficients are an offset beside a narrower design. Where the coefficients are coordinates, as `is_full` also asks,
    the design is whole, and a `Restriction` holds them.
    """

    model: Specification
    method: Method
    is_full: bool = False

    def solve(self, responses: Responses, capacity: int, device: Any, start: Start) -> Solution:
        """Maximize the likelihood of each of up to `capacity` responses. The result has a first axis of responses.

        The `start` has both all the coordinates and the axes, or neither.
        """
        model, restriction, y = self.model, self.restriction, self._centred(responses)
        has_scale = "known_variance" not in model.frame.columns and not self._holds_sigma
        is_invalid = ~np.isfinite(y).all(0) | (y == y[:1]).all(0) * has_scale
        objectives, z, axes, is_exact = self._objectives_and_starts(
            np.where(is_invalid, 0.0, y) if is_invalid.any() else y
        )
        z, axes = started(model, z, axes, start) if start.z is None else started(model, start.z, start.axes, start)
        objective, first = objectives.objective, model.spans.size - len(restriction.free)
        objectives = self._iterated(objectives)
        run = restriction.objectives(self._penalized(objectives, restriction)).runner(capacity, device)
        budget = np.where(is_exact | is_invalid, 0, self.method.max_steps).astype(np.int32)
        task = restriction.task(objectives.objective, z, axes)._replace(budget=budget)

        def search(run: Runner, task: Task) -> SearchResult:
            near = optimized(self.method.optimizer, run, task)
            takes_head_start = near is None and self.design.prefers_head_start and not objective.has_sigma
            if takes_head_start and (ahead := run.head_start(task)):
                near = ahead.z
            return Search(run, task, restriction.variances(self._variances(first)), near).finish()

        outcome, with_conditions = searched_within(model, self.method, restriction, run, task, search)
        units = objective.shift, objective.scale, self.dof, self.design.subspace
        maximum = with_conditions(linear_solution(model, restriction.lifted(outcome), z[:, first:], *units))
        code = np.where(is_invalid, status.INVALID, np.where(is_exact, status.UNBOUNDED, maximum.status))
        maximum.root[code > status.BOUNDARY] = np.nan
        loglik = maximum.loglik + self._constant + self.penalties.at(maximum.z, maximum.axes)
        loglik = np.where(is_invalid, np.nan, np.where(is_exact, np.inf, loglik))
        cause = np.where(code == status.UNBOUNDED, status.COLLAPSE, maximum.cause)
        return maximum._replace(loglik=loglik, status=code, cause=cause, moves=maximum.root[:, :, self._width :].mT)

    def surface(self, responses: Responses) -> tuple[Objectives, np.ndarray]:
        """The objective in the coordinates that `surface_restriction` calls free, and the usual start of all."""
        if self._subspace and not self.method.reml:
            return replace(self, is_full=True).surface(responses)
        objectives, z, _, _ = self._objectives_and_starts(self._centred(responses))
        objective = replace(objectives.objective, is_full=not self._subspace, has_sigma=bool(self._subspace))
        objectives = objectives._replace(objective=objective)
        objectives = self._iterated(objectives) if self.method.is_approximate else objectives
        return self._penalized(objectives, self.surface_restriction), z

    @cached_property
    def surface_restriction(self) -> Restriction:
        """The coordinates of `surface`. Sigma is one, and so are the coefficients, unless REML meets held ones."""
        first = self._width if self._subspace and self.method.reml else 0
        return replace(self.restriction, free=np.arange(first, self.model.spans.size))

    @cached_property
    def restriction(self) -> Restriction:
        """Which of the model's coordinates the objective has, with the values that are held among them."""
        model = self.model
        has_sigma = model.is_relative and (bool(self.penalties.terms) or needs_sigma(model))
        first = 0 if self._has_coefficients else self._width + (model.is_relative and not has_sigma)
        return Restriction(model, np.arange(first, model.spans.size), has_sigma)

    @cached_property
    def design(self) -> LinearDesign:
        return LinearDesign(self.model, self.method, self._subspace)

    @property
    def work(self) -> int:
        """The numbers that one step goes through."""
        return self.design.work

    @cached_property
    def penalties(self) -> Penalties:
        return Penalties.of(self.model, self.method)

    def widened(self, rows: np.ndarray) -> np.ndarray:
        """From a row for each direction in which the coefficients are estimated, to one for each of the basis."""
        return rows if self._subspace is None else self._subspace.directions @ rows

    def posterior(self, maximum: Solution) -> Posterior | TraitPosterior | None:
        """The distribution of the effects at one fit, or None if the model has none."""
        if table := self.design.traits:
            z, prior, columns = self._at(maximum, has_design=True)
            coefficients = np.pad(self.widened(np.eye(len(columns) - 1)), ((0, len(maximum.z) - self._width), (0, 0)))
            return TraitPosterior.of(TraitCovariance(table, z, prior), table.rotated(columns), coefficients)
        if self.design.system is None:
            return None
        solved, slopes = self.solved(maximum, has_design=False), np.zeros((len(maximum.z), self.design.system.size))
        if ((is_stiff := solved.entries.max() > STIFF) and self.model.effects) or self.model.residual:
            solved = self.solved(maximum)
            modes = solved.scaled(solved.modes)
        else:  # The modes for the columns of X need no refinement, and so no more than Z'X.
            sides = self.design.system.from_design({0: np.ones(self.model.frame.nrows)}, self.design.X).T
            modes = solved.scaled(np.vstack([solved.factor.solve(solved.scaled(sides, True)), solved.modes]))
        slopes[: self._width] = -self.widened(modes[:-1])
        rounding = float(solved.rounding) if is_stiff else 0.0
        roots, variance = solved.prior.duals()[0], self.variance(maximum)
        return Posterior(self.design.system, solved.factor, roots, modes[-1], slopes, variance, rounding)

    def row_scores(self, maximum: Solution) -> dict[int, np.ndarray]:
        """The log-likelihood's slope in each row's mean, at one fit: the inverse covariance times y - Xβ."""
        if table := self.design.traits:
            z, prior, columns = self._at(maximum, has_design=False)
            return {0: table.to_rows(TraitCovariance(table, z, prior).solve(table.rotated(columns[0])))}
        return {0: self.design.weighted(self.solved(maximum, has_design=False).weighted[-1]) / self.variance(maximum)}

    def variance(self, maximum: Solution) -> float:
        """Sigma² at one fit if the variances are relative to it, and otherwise 1."""
        return float(np.exp(2 * maximum.z[self._width])) if self.model.is_relative else 1.0

    def solved(self, maximum: Solution, has_design: bool = True) -> SolvedEquations:
        """Henderson's equations at one fit, with its marginal residuals y - Xβ in place of the response.

        Unless `has_design`, they are solved for those residuals alone, and not for the columns of X.
        """
        z, prior, columns = self._at(maximum, has_design)
        return self.design.equations(columns).solve(z, prior)

    def _at(self, maximum: Solution, has_design: bool) -> tuple[np.ndarray, Prior, np.ndarray]:
        """At one fit: the covariances' coordinates, their prior, and [X, y - Xβ]' or only its last row."""
        frame, z = self.model.frame, maximum.z[self._width + self.model.is_relative :]
        y = np.zeros(frame.nrows) if frame.response is None else self._centred(Responses(frame.response[None]))[:, 0]
        y = y - frame.mean.fixed.columns @ (maximum.z[: self._width] - (self._subspace.origin if self._subspace else 0))
        assert maximum.axes is not None
        y, prior = self.design.weighted(y), Prior.at(self.model.covariances, z, maximum.axes)
        return z, prior, np.vstack([self.design.dense_X.T, y]) if has_design else y[None]

    @property
    def dof(self) -> float:
        """The number of rows, less that of the coefficients that REML integrates out."""
        return self.model.frame.nrows - bool(self.method.reml) * self.model.estimated_rank

    @property
    def _width(self) -> int:
        return self.model.frame.mean.fixed.width

    @property
    def _has_coefficients(self) -> bool:
        """Whether the coefficients are among the objective's coordinates, and not profiled out."""
        if self.is_full or self.method.penalty is None or self.method.reml:
            return self.is_full
        # Beside held coefficients the penalty is not asked, since predictions need the design and a pickle may lack it.
        return "mean" in self.model.subspaces or "mean" in self.penalties.read

    @property
    def _subspace(self) -> Subspace | None:
        """The space to which held values confine the coefficients, where that narrows the design."""
        return self.model.subspaces["mean"] if "mean" in self.model.subspaces and not self._has_coefficients else None

    @cached_property
    def _holds_sigma(self) -> bool:
        scalars = self.model.spans.scalars
        is_scale = self.model.is_relative or (self.model.residual is not None and self.model.residual.has_scale)
        return is_scale and scalars.start in named_coordinates(self.model, self.model.fix)[0]

    @property
    def _constant(self) -> float:
        """What the objective lacks of the reported log-likelihood.

        That is a density of the unweighted rows, and REML's prior is flat in the user's coefficients, not in the basis.
        """
        weights = 0.0 if self.model.row_scale is None else np.log(self.model.row_scale).sum()
        log_det = self._subspace.log_scales.sum() if self._subspace else self.model.frame.mean.fixed.log_det
        log_det -= self.design.absorption.factor.logdet / 2 if self.design.absorption else 0.0
        return bool(self.method.reml) * log_det + weights

    def _iterated(self, objectives: Objectives) -> Objectives:
        """The objectives with their estimates by iterative algebra, if those were asked for or would save work."""
        objective = objectives.objective
        if self.method.is_approximate:
            iterated = Iterated(None, objective)
        elif source := self.design.estimate_of(objective.source):
            iterated = Iterated(objective, replace(objective, source=source, dense_size=0))
        else:
            return objectives
        return Objectives(iterated, objectives.per_response, objectives.numbers, can_be_traced=False)

    def _penalized(self, objectives: Objectives, restriction: Restriction) -> Objectives:
        return self.penalties.subtracted_from(objectives, self.model.spans.size, restriction.free)

    def _centred(self, responses: Responses) -> np.ndarray:
        """The responses less their offsets and the held part of the mean, in shape (rows, responses)."""
        y = np.asarray(responses.values)
        mean, space = self.model.frame.mean, self._subspace
        for offset in (mean.offset, responses.offsets, space and mean.fixed.columns @ space.origin):
            y = y if offset is None else y - offset
        return y.T

    def _objectives_and_starts(self, y: np.ndarray) -> tuple[Objectives, np.ndarray, np.ndarray, np.ndarray]:
        """Set up the maximization for each column of `y` (rows, responses).

        The results are the objectives, the starts of all the model's coordinates, the axes of the covariances, and
        which responses the model fits exactly, so that they have no maximum.
        """
        model, design, reduced = self.model, self.design, self.design.reduced(y)
        scale, of_variances, axes = linear_start(design, reduced, self._holds_sigma)
        source, per_response = design.source(reduced, scale)
        objective = LinearLoglik(
            source,
            [] if design.dense_blocks or design.is_additive else model.covariances,  # Those sources need no roots.
            reduced.shift,
            scale,
            dof=np.float64(self.dof),
            reml=np.float64(bool(self.method.reml)),
            width=reduced.shift.shape[1],
            is_relative=model.is_relative,
            dense_size=design.dense_size or (max(model.residual.precision.sizes) if model.residual else 0),
            is_full=self._has_coefficients,
            has_sigma=self._has_coefficients or self.restriction.is_absolute,
        )
        is_small = self.work < policy().most_traced_linear
        # One response at a time can use dense cross-products, and pool the rows under a residual structure.
        is_slight = self.work * (3 if model.residual else 1) < policy().most_traced_equations
        can_be_traced, is_simple = model.is_reducible or not design.dense_size, model.is_reducible and is_small
        per_response += [reduced.shift, scale]
        objectives = Objectives(
            objective, per_response, self.work, can_be_traced, is_simple, is_slight or model.is_reducible
        )
        z = np.hstack([self._subspace.at(reduced.shift) if self._subspace else reduced.shift, of_variances])
        return objectives, z, axes, reduced.is_exact & (not model.has_known_scale and not self._holds_sigma)

    def _variances(self, first: int) -> SearchedVariances:
        """Describe the variances to the search, for an objective whose coordinates begin at the model's `first`."""
        model, size, p = self.model, self.model.triangles.size, self._width
        switches, ranges = model.switches_and_ranges(first)
        if model.residual:
            ranges += ranges_of(model.residual, range(p - first, p - first + model.residual.size))
        effects = sum(levels.rank for levels in self.design.levels) + model.estimated_rank
        has_hidden, kinks = model.is_relative and size > 0, Kinks.of(False, None, None, self.penalties.program)
        has_noise = bool(model.residual and model.residual.has_scale and model.residual.scale_count == 1)

        def is_even() -> bool:
            triangles = (np.moveaxis(level.triangle, 1, 0) for level in self.design.levels)
            spectra = (np.linalg.eigvalsh(R.mT @ R) for R in triangles)
            return not model.residual and all(values.max() < 3 * values.min() for values in spectra)

        return SearchedVariances(
            model.triangles,
            self.model.level_counts,
            model.sampling_variances,
            switches,
            ranges,
            self.work <= CHEAP,
            True,
            is_even,
            bool(model.is_relative and effects >= model.frame.nrows),
            _RESOLVED[not model.is_reducible],
            (lambda: self._hidden) if has_hidden else None,
            range(p - first, p - first + has_noise),
            kinks.anywhere,
            kinks.settle,
        )

    @cached_property
    def _hidden(self) -> np.ndarray:
        """Which entries of the effects' covariance, and lastly whether sigma, no response could identify."""
        model = self.model
        effects = slice(model.triangles.size)
        psi = model.axes(np.diag(np.sqrt(model.sampling_variances)), self.design.unit)[effects, effects] ** 2
        return unidentified(self.design.without_response(), model.covariances, psi, self.dof, bool(self.method.reml))
