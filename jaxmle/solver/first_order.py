"""Any optax optimizer in a compiled loop. It only finds a start: Newton's method finishes, and judges."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmle.numerics.arrays import Array, select
from jaxmle.problem.snapshot import fingerprint_now

# Steps without a new best value, after which the optimizer has done what it can.
PATIENCE = 100

Slope = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Optimizer:
    """An optax optimizer that compares by what it computes, so that one made anew does not recompile."""

    transformation: Any = field(compare=False)
    key: Hashable

    def init(self, z: Array) -> Any:
        return self.transformation.init(z)

    def step(self, slope: Slope, z: Array, state: Any) -> tuple[Array, Array, Any]:
        """The objective at `z`, and the next point and state."""

        @jax.custom_jvp
        def loss(z: Array) -> Array:
            return -slope(z)[0]

        @loss.defjvp
        def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            value, gradient = slope(*primals)
            return -value, -gradient @ tangents[0]

        value, gradient = slope(z)
        updates, state = self.transformation.update(-gradient, state, z, value=-value, grad=-gradient, value_fn=loss)
        return value, (z + updates).astype(z.dtype), state


def read_optimizer(optimizer: Any, size: int) -> Optimizer | None:
    if optimizer is None:
        return None
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be None for Newton's method, or one such as optax.adam(0.01), not {optimizer!r}."
        )
    import optax

    unkeyed = Optimizer(optax.with_extra_args_support(optimizer), None)

    def one_step(z: Array) -> Any:
        return unkeyed.step(lambda z: (z.sum(), z), z, unkeyed.init(z))

    return Optimizer(
        unkeyed.transformation, fingerprint_now(one_step, jax.ShapeDtypeStruct((size,), jnp.result_type(float)))
    )


class _Descent(NamedTuple):
    z: Array
    state: Any
    best_z: Array
    best: Array
    steps: Array
    idle: Array


def ascend(optimizer: Optimizer, slope: Slope, z: Array, budget: Array) -> Array:
    """The best point that the optimizer visits."""

    def iterate(now: _Descent) -> _Descent:
        value, z, state = optimizer.step(slope, now.z, now.state)
        improves = (value > now.best) & jnp.isfinite(value) & jnp.isfinite(z).all()
        best_z, best = select(improves, (now.z, value), (now.best_z, now.best))
        is_over = ~jnp.isfinite(z).all() | ((abs(value - now.best) < 1e-10) & (now.steps > 10))
        idle = jnp.where(is_over, PATIENCE, jnp.where(improves, 0, now.idle + 1))
        return _Descent(z, state, best_z, best, now.steps + 1, idle)

    first = _Descent(z, optimizer.init(z), z, jnp.array(-jnp.inf, z.dtype), jnp.int32(0), jnp.int32(0))
    return jax.lax.while_loop(lambda now: (now.steps < budget) & (now.idle < PATIENCE), iterate, first).best_z
