"""Find a maximum that lies on a kink of a hand-written density of predictors, or of a penalty."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, take
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.objective.rows import Rows
from jaxmle.objective.terms import Terms
from jaxmle.regression.effects.system import System
from jaxmle.running.whole import run_compiled
from jaxmle.solver import status
from jaxmle.solver.bundle import settle_by_bundle
from jaxmle.solver.kinks import settle_kinks
from jaxmle.solver.newton import Run, Task
from jaxmle.solver.verdict import Verdict
from jaxmle.tracing.kinks import has_kink
from jaxmle.tracing.program import Program
from jaxmle.tracing.rounding import is_roundable
from jaxmle.tracing.snapshot import take_snapshot


class Kinks(NamedTuple):
    """Where a regression's objective may have kinks, and so how to look for a maximum on one."""

    anywhere: bool = False
    in_effects: bool = False  # Laplace's approximation does not see these, so no maximum on a kink is sought
    rows: Rows | None = None  # where the objective is their plain sum, whose corners can be rounded
    whole: tuple[TracedModel, Arguments] | None = None  # the same, for an objective that is one program already

    @classmethod
    def of(cls, is_kinked: bool, rows: Rows | None, system: System | None, penalty: Program | None) -> "Kinks":
        """Locate the kinks, given whether the density of the `rows` has any, the effects' `system`, and the penalty."""
        if not (is_kinked or (penalty and has_kink(penalty, [0]))):
            return cls()
        in_effects = bool(is_kinked and rows and kinked_effects(rows, system))
        return cls(True, in_effects, None if system or penalty else rows)

    def settle(self, run: Run, task: Task, verdict: Verdict) -> Verdict:
        """Replace the failures of a batch by verified maxima on kinks, where there are any."""
        if not self.anywhere or verdict.converged.all():
            return verdict
        if self.in_effects:  # The objective is not finite wherever the effects' mode lies on a kink.
            return verdict._replace(cause=np.where(verdict.cause == status.SUPPORT, status.KINK, verdict.cause))
        summed: Rows | Terms | None = None  # Corners are rounded only for a single response.
        if len(task.budget) == 1:
            summed = self.whole[0].terms if self.whole and not self.rows else self.rows
        if not summed or not is_roundable(summed.program, range(len(summed.spans))):
            verdict = settle_by_bundle(run, task, verdict)
        if not summed or verdict.converged[0]:
            return verdict
        if self.whole:
            return _by_rounding(*self.whole, task, verdict)
        assert self.rows is not None
        return _by_rounding(*_as_one_program(self.rows, task), task, verdict)


def kinked_effects(rows: Rows, system: System | None) -> list[int]:
    """The predictors, by position, that have effects and reach a corner of the density."""
    return [k for k in system.directions if has_kink(rows.program, [k])] if system else []


def _as_one_program(rows: Rows, task: Task) -> tuple[TracedModel, Arguments]:
    """Trace all the rows as one function of z, since the scale on which a corner is rounded depends on them all."""

    def terms(z: Array) -> Array:
        moving = [jax.numpy.broadcast_to(eta, rows.count) for eta in rows.predictors(z)]
        return jax.vmap(lambda *row: rows.program.run([*row, *rows.shared])[0])(*moving, *rows.columns)

    program, _, captured = take_snapshot(terms, [task.z[:, 0]], 1, "loglik")
    return TracedModel(Terms(program, (range(len(task.z)),)), None, len(task.z), 0, 0), Arguments(captured, None, [])


def _by_rounding(model: TracedModel, arguments: Arguments, task: Task, verdict: Verdict) -> Verdict:
    """Look for the maximum on a kink by rounding the corners of `model`, for a batch of one response."""

    def with_aux(verdict: Verdict, aux: Any) -> Verdict:
        return verdict._replace(fit=verdict.fit._replace(point=verdict.fit.point._replace(aux=aux)))

    runs, aux = (
        [run_compiled(version, arguments) for version in (model, model.rounded)],
        model.first_extras(np.zeros(0)),
    )
    settled = settle_kinks(runs[0], runs[1], take(task, 0)._replace(aux=aux), with_aux(take(verdict, 0), aux))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[..., None], with_aux(settled, take(verdict.fit.point.aux, 0)))
