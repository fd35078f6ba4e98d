"""Any optax optimizer in a compiled loop. It only finds a start: Newton's method finishes, and judges."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, select
from jaxmle.problem.parameters import Layout
from jaxmle.tracing.snapshot import fingerprint_now

# Steps without a new best value, after which the optimizer has done what it can.
PATIENCE = 100

Slope = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Optimizer:
    """An optax optimizer that compares by what it computes, so that one made anew does not recompile."""

    transformation: Any = field(compare=False)
    structure: Any  # of `init`, which the optimizer sees, so that it can treat parameters by name and by shape
    shapes: tuple[tuple[int, ...], ...]
    key: Hashable = None

    def init(self, z: Array) -> Any:
        return self.transformation.init(self._as_tree(z))

    def _as_tree(self, z: Array) -> Any:
        pieces = jnp.split(z, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1])
        return self.structure.unflatten(map(jnp.reshape, pieces, self.shapes))

    def _as_vector(self, tree: Any) -> Array:
        positions = jax.tree.leaves(self.structure.unflatten(range(len(self.shapes))))  # JAX has sorted any dict.
        leaves = jax.tree.leaves(tree)
        return jnp.concatenate([jnp.ravel(leaves[k]) for k in np.argsort(positions)])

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
        downhill = self._as_tree(-gradient)
        updates, state = self.transformation.update(
            downhill,
            state,
            self._as_tree(z),
            value=-value,
            grad=downhill,
            value_fn=lambda at: loss(self._as_vector(at)),
        )
        return value, (z + self._as_vector(updates)).astype(z.dtype), state


def read_optimizer(optimizer: Any, layout: Layout) -> Optimizer | None:
    if optimizer is None:
        return None
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be None or an optax optimizer such as optax.adam(0.01), not {optimizer!r}.")
    import optax

    shapes = tuple((0,) if entry.is_integrated else entry.piece_shape for entry in layout.entries)
    unkeyed = Optimizer(optax.with_extra_args_support(optimizer), layout.structure, shapes)

    def one_step(z: Array) -> Any:
        return unkeyed.step(lambda z: (z.sum(), z), z, unkeyed.init(z))

    return replace(
        unkeyed, key=fingerprint_now(one_step, jax.ShapeDtypeStruct((layout.outer,), jnp.result_type(float)))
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
