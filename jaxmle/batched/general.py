"""Fit the members of a batch of any smooth density, without random effects or with one for each level of a factor."""

from functools import cached_property, partial

import numpy as np

from jaxmle.batched.laplace import ScalarLevels, check_laplace
from jaxmle.batched.members import BatchMembers
from jaxmle.batched.responses import row_evaluator
from jaxmle.batched.rows import RowBatch
from jaxmle.batched.shared_start import climb_from_shared
from jaxmle.numerics.arrays import Array, take
from jaxmle.numerics.immutable import immutable
from jaxmle.regression.coordinates.named import named_coordinates, started
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.general.start import LARGEST_START
from jaxmle.regression.integrals.checked import CHECKS, MOST_SHIFT, SHORTFALL
from jaxmle.regression.integrals.laplace import aux_at_zero
from jaxmle.regression.linear.moments import FLOOR
from jaxmle.regression.maximum import Method, Start, from_search
from jaxmle.regression.search.climbs import SearchedVariances, SearchResult
from jaxmle.regression.search.steps import Search
from jaxmle.regression.specification import Specification
from jaxmle.running.refinement import TOLERATED_SHIFT
from jaxmle.running.runner import Runner
from jaxmle.solver.climbing import climb_each
from jaxmle.solver.newton import Climb, Task, new_task
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import INTERIOR
from jaxmle.solver.verdict import judge

# A member that needs more steps is left to the single fit, as is a categorical one whose effects vary this widely.
_MOST_STEPS, _WIDEST = 40, 3.0


def has_scalar_levels(model: Specification, method: Method) -> bool:
    """Whether `batched.laplace` serves a model: by ML, for one factor whose independent levels have one effect each."""
    is_scalar = len(model.terms) == model.triangles.size == 1 and not model.known and not model.response.is_kinked
    is_scalar &= not model.frame.has_smooths
    return is_scalar and method.quadrature == 1 and not method.reml and not model.response.restricts_predictor


def runner_of(batch: RowBatch, levels: ScalarLevels | None) -> Runner:
    """The runner for the members of a `batch`, with the effects of any `levels` integrated out."""
    return Runner(block=partial(climb_each, row_evaluator(batch, levels)))


def _mean_curvature(direction: int, batch: RowBatch, z: Array) -> Array:
    """For each member, the mean size of its rows' second derivatives in one predictor."""
    return abs(batch.derivatives(batch.predictors(z.T), [index := (direction, direction)])[index]).mean(1)


@immutable(eq=False)
class GeneralBatch:
    """The work that all members share, for their template `model`."""

    model: Specification
    method: Method

    has_independent_levels = True

    @property
    def is_served(self) -> bool:
        """Whether the density is smooth and has no limits in its predictors, and no coefficient is held."""
        model, response = self.model, self.model.response
        if response.is_traced_whole or response.is_kinked or response.is_quasi or self.method.reml or self.method.firth:
            return False
        if response.has_baseline:
            return False
        has_limits = any(
            response.has_limit(name, bool(model.effects)) for name in model.frame.predictors.keys() - model.constants
        )
        if has_limits or (model.terms and not has_scalar_levels(model, self.method)):
            return False
        return len(self._held) == len(model.fix) and all(model.fix.values())

    def bytes_each(self, columns: int, has_rows: bool) -> int:
        """The memory for a member that has so many `columns` of its own, and perhaps its rows."""
        size, levels = self.model.spans.size, sum(block.count for block in self.model.blocks)
        return 8 * (columns + 4 * has_rows) * self.model.frame.nrows + 64 * size**2 + 32 * size * levels

    @property
    def bytes_drawn(self) -> int:
        """The memory for a bootstrap's replicate."""
        return self.bytes_each(2, False)

    def bytes_with_gaps(self, gaps: int) -> int:
        """The memory for a member that lacks so many of the template's rows."""
        return self.bytes_each(2, False)

    def prepare(self) -> None:
        """Trace the density and find the usual start, before threads would each do so."""
        _ = self._solver.observed_rows.indices, self._usual_start

    def start(self, members: BatchMembers) -> Solution:
        """The fit of one member with its varying columns held at zero, from which all can start."""
        is_varying = np.zeros(self.model.spans.size, bool)
        for name, span in self.model.spans.coefficients.items():
            is_varying[span.start : span.start + members.designs[name].varying.shape[1]] = True
        return self._maximize(members, None, is_varying)[0]

    def solve(self, members: BatchMembers, start: Solution | None) -> tuple[Solution, np.ndarray]:
        """The members' maxima in the template's coordinates, and which of them are beyond doubt.

        `start` is in the members' own coordinates.
        """
        maximum, is_sure = self._maximize(members, start, np.zeros(self.model.spans.size, bool))
        return members.in_template(self.model, maximum), is_sure

    def _maximize(
        self, members: BatchMembers, start: Solution | None, at_zero: np.ndarray
    ) -> tuple[Solution, np.ndarray]:
        """Maximize in the members' own coordinates, with those `at_zero` held there."""
        model, count, size = self.model, members.size, self.model.spans.scalars.stop
        batch = RowBatch.of(self._solver.observed_rows, members._replace(repeats=None) if model.terms else members)
        held, no = at_zero | np.isin(np.arange(len(at_zero)), self._held), np.zeros(count, bool)
        if start is None:
            z = np.linalg.solve(members.to_template(model), self._usual_start.T[None])[..., 0].T * ~at_zero[:, None]
        else:
            z = np.repeat(np.where(start.side[0] == 0, start.z[0], self._usual_start[0])[:, None], count, 1)
        steps = min(self.method.max_steps, _MOST_STEPS)
        task = new_task(z[:size], steps, model.edges[:size, None], (), held[:size, None])
        if not model.terms:
            outcome = SearchResult(
                judge(partial(climb_from_shared, batch, runner_of(batch, None)), task),
                np.zeros((0, count), bool),
                no,
                no,
                no,
            )
        else:
            levels = self._levels(members)
            z, axes = self._with_variance(batch, task, start)
            task = new_task(z, steps, model.edges[:, None], aux_at_zero(z, axes, levels.size), held[:, None])
            counts, run = np.array([levels.size * 1.0]), runner_of(batch, levels)
            sampling = np.minimum(1, counts / batch.shape[1])
            if held[-1] or at_zero.any():
                outcome = SearchResult(judge(run, task), no[None], no, no, no)
            else:
                variances = SearchedVariances(model.triangles, counts, sampling, (), (), True, False, lambda: False)
                outcome = Search(run, task, variances, None).finish()
        maximum = from_search(model, outcome, z.T, np.zeros((count, 0)), np.zeros((count, 0, 0)))
        if not model.terms:
            return maximum, maximum.converged
        is_sure = maximum.converged & ~outcome.is_level & self._has_levels(members, levels)
        is_sure &= (abs(maximum.z[:, -1] * maximum.axes[:, 0, 0]) < _WIDEST) | (not model.response.is_categorical)
        if self.method.checks_laplace and not at_zero.any():
            is_sure &= ~self._may_move(batch, levels, outcome.verdict.fit, is_sure)
        return maximum._replace(nodes=np.ones(count, int)), is_sure

    def _with_variance(self, batch: RowBatch, task: Task, start: Solution | None) -> tuple[np.ndarray, np.ndarray]:
        """The starts with a last coordinate for theta, and their axes (1, 1, members).

        Without a `start`, the others move to their maximum without effects. An axis is one row's error.
        """
        term, count = self.model.unstructured[0][0], batch.shape[0]
        if start is not None:
            z, axis = task.z, np.full(count, start.axes[0, 0, 0])
            theta = np.full(count, max(abs(start.z[0, -1]), np.sqrt(10 * FLOOR * min(1, term.count / batch.shape[1]))))
        else:
            fit = runner_of(batch, None)(task)
            is_clear = (fit.outcome == INTERIOR) & (
                np.where(task.constrained, (fit.root**2).sum(1), 0).max(0, initial=0) < 4
            )
            z = np.where(is_clear, fit.z, task.z)
            axis = batch.in_parts(partial(_mean_curvature, term.direction), np.arange(count), z) ** -0.5
            theta = np.minimum(0.7, np.inf if self.model.response.link.name == "identity" else LARGEST_START / axis)
        if len(task.z) in self._held:
            theta = self.model.fix[self._sd_name] / abs(term.parsed[0].design.transform[0, 0]) / axis
        return np.vstack([z, np.broadcast_to(theta, count)]), axis[None, None]

    def _may_move(self, batch: RowBatch, levels: ScalarLevels, fit: Climb, active: np.ndarray) -> np.ndarray:
        """Whether quadrature may move an estimate by its standard error, as `regression.integrals.checked` asks.

        A step's length in standard errors bounds its move of every estimate.
        """
        stderr, theta, may_move = np.linalg.norm(fit.root, axis=1), abs(fit.z[-1]) + 1e-300, active.copy()
        relative = np.fmax(stderr[-1] / theta, stderr[self.model.spans.scalars].max(0, initial=0))
        relative = np.ones_like(theta) if len(stderr) - 1 in self._held else np.fmin(1, relative)
        for nodes, misjudged in ((0, MOST_SHIFT), *CHECKS):
            if len(which := np.flatnonzero(may_move)):
                z, aux, root = take((fit.z, fit.point.aux, fit.root), which)
                error, gradient = batch.in_parts(partial(check_laplace, nodes, levels), which, which, z, aux)
                whitened = np.einsum("ikm,im->km", root, gradient)
                change = abs((root[-1] * whitened).sum(0)) / theta[which]
                reach = (
                    np.linalg.norm(whitened, axis=0) * (1 + SHORTFALL * change) + misjudged * error * relative[which]
                )
                may_move[which] = ~(reach <= TOLERATED_SHIFT)
        return may_move

    def _levels(self, members: BatchMembers) -> ScalarLevels:
        term, repeats = self.model.unstructured[0][0], members.repeats
        codes, size = members.level_codes(term.codes, term.count)
        loadings = None if (term.columns == 1).all() else members.of_rows(term.columns[0])
        repeats = None if repeats is None else 1.0 * repeats[:, np.unique(term.codes, return_index=True)[1]]
        return ScalarLevels(term.direction, codes[:1] if members.rows is None else codes, size, loadings, repeats)

    def _has_levels(self, members: BatchMembers, levels: ScalarLevels) -> np.ndarray | bool:
        """Whether each member has the two levels that the single fit asks for."""
        if members.present is None:
            return True
        return np.where(members.present, levels.codes, -1).max(1) > np.where(
            members.present, levels.codes, levels.size
        ).min(1)

    @cached_property
    def _solver(self) -> GeneralSolver:
        return GeneralSolver(self.model, self.method)

    @cached_property
    def _usual_start(self) -> np.ndarray:
        return started(self.model, self._solver.usual_start(), None, Start())[0]

    @property
    def _sd_name(self) -> str:
        term = self.model.unstructured[0][0]
        return f"sd({term.effect_names[0]}|{term.name})"

    @cached_property
    def _held(self) -> list[int]:
        """The coordinates that `fix` holds: any of the scalars, and theta."""
        holds_sd = bool(self.model.terms) and self._sd_name in self.model.fix
        return named_coordinates(self.model, self.model.fix)[0] + [self.model.spans.size - 1] * holds_sd
