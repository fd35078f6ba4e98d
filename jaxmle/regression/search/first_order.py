"""Run an optax optimizer to find a start for a regression. Newton's method then finishes the fit and checks it."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, select
from jaxmle.problem.parameters import read_init
from jaxmle.solver.first_order import PATIENCE, Optimizer, read_optimizer
from jaxmle.solver.newton import Run, Task

# The optimizer stops once the Newton decrement, which measures what is left to gain, is below this.
_ARRIVED = 1e-4


def require_optimizer(transformation: Any) -> None:
    """Raise an error unless this is None or an optax optimizer, even if the model would never run it."""
    if transformation is not None:
        _for_vector(transformation, 1)


def optimized(transformation: Any, run: Run, task: Task) -> np.ndarray | None:
    """The best point (coordinates, responses) that an optax optimizer visits, within each task's budget.

    The objective is evaluated by `run`, which need not be traceable. So an optimizer that evaluates further points
    within a step, as a line search does, sees the quadratic model of the objective there. Returns None if there is no
    optimizer, or no coordinate.
    """
    if transformation is None or not len(task.z):
        return None
    optimizer = _for_vector(transformation, len(task.z))
    z, state, is_open = task.z, _first_state(optimizer, task.z.T), task.budget > 0
    best_z, best, idle, aux = z, np.full(len(is_open), -np.inf), np.zeros(len(is_open), int), task.aux
    for _ in range(task.budget.max()):
        here = run(task._replace(z=z, aux=aux, budget=np.where(is_open, 0, -1).astype(np.int32)))
        value, gradient, hessian, new_aux = here.point
        is_open = is_open & np.isfinite(value + gradient.sum(0))
        improves, aux = is_open & (value > best), select(is_open, new_aux, aux)
        best_z, best = select(improves, (z, value), (best_z, best))
        moved, state = _advance(optimizer, z.T, value, gradient.T, hessian.T, state)
        moved = np.asarray(moved).T
        # A step that leaves z where it is does not count as idle, since the optimizer may only be pausing.
        idle = np.where(improves, 0, idle + (moved != z).any(0))
        is_open &= (idle < PATIENCE) & np.isfinite(moved).all(0) & ~(here.decrement < _ARRIVED)
        if not is_open.any():
            break
        z = np.where(is_open, moved, best_z)
    return best_z


def _for_vector(transformation: Any, size: int) -> Optimizer | None:
    return read_optimizer(transformation, read_init(np.zeros(size), None, np.float64)[0])


@partial(jax.jit, static_argnums=0)
def _first_state(optimizer: Optimizer, z: Array) -> Any:
    return jax.vmap(optimizer.init)(z)


@partial(jax.jit, static_argnums=0)
def _advance(optimizer: Optimizer, *batch: Any) -> tuple[Array, Any]:
    """Take one step of the optimizer for each response. The arguments of `step` come with a first axis of responses."""

    def step(z: Array, value: Array, gradient: Array, hessian: Array, state: Any) -> tuple[Array, Any]:
        def model(at: Array) -> tuple[Array, Array]:
            change = hessian @ (at - z)
            return value + (gradient + change / 2) @ (at - z), gradient + change

        return optimizer.advance(model, z, value, gradient, state)

    return jax.vmap(step)(*batch)
