"""A maximum on a kink, for a hand-written density of predictors without effects."""

from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, take
from jaxmle.objective.model import Arguments, Model
from jaxmle.objective.rows import Rows
from jaxmle.objective.terms import Terms
from jaxmle.running.whole import run_compiled
from jaxmle.solver.kinks import settle_kinks
from jaxmle.solver.newton import Task
from jaxmle.solver.verdict import Verdict
from jaxmle.tracing.snapshot import take_snapshot


def on_kinks(rows: Rows, task: Task, verdict: Verdict) -> Verdict:
    """For a batch of one. A corner's unit comes from all the rows, so they are traced as one function."""

    def terms(z: Array) -> Array:
        moving = [jax.numpy.broadcast_to(eta, rows.count) for eta in rows.predictors(z)]
        return jax.vmap(lambda *own: rows.program.run([*own, *rows.shared])[0])(*moving, *rows.columns)

    def with_aux(verdict: Verdict, aux: Any) -> Verdict:
        return verdict._replace(fit=verdict.fit._replace(point=verdict.fit.point._replace(aux=aux)))

    program, _, captured, rules = take_snapshot(terms, [task.z[:, 0]], 1, "loglik")
    model = Model(Terms(program, (range(len(task.z)),), rules), None, len(task.z), 0, 0)
    runs, aux = (
        [run_compiled(own, Arguments(captured, None, [])) for own in (model, model.rounded)],
        model.first_extras(np.zeros(0)),
    )
    found = settle_kinks(runs[0], runs[1], take(task, 0)._replace(aux=aux), with_aux(take(verdict, 0), aux))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[..., None], with_aux(found, ()))
