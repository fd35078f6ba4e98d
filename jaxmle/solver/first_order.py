"""Any optax optimizer in a compiled loop. It only finds a start: Newton's method finishes, and judges."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, select
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.parameters import Layout
from jaxmle.problem.trees import passes_through
from jaxmle.tracing.snapshot import fingerprint_now

if TYPE_CHECKING:
    import optax

# Moves without a new best value, after which the optimizer has done what it can.
PATIENCE = 100

Slope = Callable[[Array], tuple[Array, Array]]  # the value and the gradient at a point


@immutable()
class Optimizer:
    """An optax optimizer that compares by what it computes, so that one made anew does not recompile."""

    transformation: "optax.GradientTransformationExtraArgs" = field(compare=False)
    structure: (
        jax.tree_util.PyTreeDef
    )  # of `init`, which the optimizer sees, so that it can treat parameters by name and by shape
    shapes: tuple[tuple[int, ...], ...]
    key: Hashable = None  # a fingerprint of the program of one step

    def init(self, z: Array) -> Any:
        """The state at the start `z`: the slow weights of `optax.lookahead` or else None, and optax's state."""
        import optax

        tree = self._as_tree(z)
        if getattr(self.transformation.init, "__module__", None) == optax.lookahead.__module__:
            return z, self.transformation.init(optax.LookaheadParams(tree, tree))
        return None, self.transformation.init(tree)

    def _as_tree(self, z: Array) -> Any:
        pieces = jnp.split(z, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1])
        return self._shaped(map(jnp.reshape, pieces, self.shapes))

    def _shaped(self, leaves: Iterable[Any]) -> Any:
        """The tree of `init`, with None for any leaf that is no number."""
        return jax.tree.map(lambda leaf: None if passes_through(leaf) else leaf, self.structure.unflatten(leaves))

    def _as_vector(self, tree: Any) -> Array:
        positions = jax.tree.leaves(self._shaped(range(len(self.shapes))))  # JAX has sorted any dict.
        leaves = jax.tree.leaves(tree)
        return jnp.concatenate([jnp.ravel(leaves[k]) for k in np.argsort(positions)])

    def step(self, slope: Slope, z: Array, state: Any) -> tuple[Array, Array, Any]:
        """The objective at `z`, and the next point and state."""
        value, gradient = slope(z)
        return value, *self.advance(slope, z, value, gradient, state)

    def advance(self, slope: Slope, z: Array, value: Array, gradient: Array, state: Any) -> tuple[Array, Any]:
        """The next point and state, from the `value` and `gradient` at `z`. optax sees them negated, as a loss."""
        import optax

        @jax.custom_jvp
        def loss(z: Array) -> Array:
            return -slope(z)[0]

        @loss.defjvp
        def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            value, gradient = slope(*primals)
            return -value, -gradient @ tangents[0]

        slow, state = state
        loss_gradient, params = self._as_tree(-gradient), self._as_tree(z)
        extras = {"value": -value, "grad": loss_gradient, "value_fn": lambda at: loss(self._as_vector(at))}
        is_sam = lambda node: isinstance(node, optax.contrib.SAMState)
        if any(map(is_sam, jax.tree.leaves(state, is_sam))):  # It takes no other argument.
            extras = {"grad_fn": lambda at, _: self._as_tree(-slope(self._as_vector(at))[1])}
        if slow is not None:
            params = optax.LookaheadParams(params, self._as_tree(slow))
        updates, state = self.transformation.update(loss_gradient, state, params, **extras)
        if slow is not None:
            updates, slow = updates.fast, (slow + self._as_vector(updates.slow)).astype(z.dtype)
        return (z + self._as_vector(updates)).astype(z.dtype), (slow, state)


def read_optimizer(optimizer: Any, layout: Layout) -> Optimizer | None:
    """Check a user's `optimizer=` by tracing one step of it, and wrap it for the parameters of `layout`."""
    if optimizer is None:
        return None
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be None or an optax optimizer such as optax.adam(0.01), not {optimizer!r}.")
    import optax

    shapes = tuple((0,) if entry.is_integrated else entry.piece_shape for entry in layout.entries)
    unkeyed = Optimizer(optax.with_extra_args_support(optimizer), layout.structure, shapes)

    def one_step(z: Array) -> Any:
        return unkeyed.step(lambda z: (z.sum(), z), z, unkeyed.init(z))

    try:
        key = fingerprint_now(one_step, jax.ShapeDtypeStruct((layout.outer,), jnp.result_type(float)))
    except (AttributeError, TypeError) as error:
        raise ValueError(
            "The optimizer needs more than a fit gives it: the gradient, the parameters, and value, grad and value_fn "
            f"(grad_fn for sam). optax.lookahead must be the outermost transformation. It said: {error}"
        ) from error
    return replace(unkeyed, key=key)


class _Ascent(NamedTuple):
    """The state of `ascend`."""

    z: Array
    state: Any
    best_z: Array
    best: Array
    first_slope: Array  # the steepest at the start, or 1 if that is more
    steps: Array
    idle: Array  # moves since the last new best value


def ascend(optimizer: Optimizer, slope: Slope, z: Array, budget: Array) -> Array:
    """The best point that the optimizer visits. One that stands still on a slope is pausing, and runs on."""
    flat = 30 * np.sqrt(jnp.finfo(z.dtype).eps)  # about where rounding hides any further gain

    def iterate(now: _Ascent) -> _Ascent:
        value, gradient = slope(now.z)
        z, state = optimizer.advance(slope, now.z, value, gradient, now.state)
        improves = (value > now.best) & jnp.isfinite(value) & jnp.isfinite(z).all()
        best_z, best = select(improves, (now.z, value), (now.best_z, now.best))
        steepest = abs(gradient).max(initial=0).astype(z.dtype)
        first_slope = jnp.where(now.steps == 0, jnp.maximum(steepest, 1), now.first_slope)
        is_level = abs(value - now.best) < 1e-10
        is_over = ~jnp.isfinite(z).all() | (is_level & (steepest <= flat * first_slope))
        is_pausing = is_level | (z == now.z).all()
        idle = jnp.where(is_over, PATIENCE, jnp.where(improves, 0, now.idle + ~is_pausing))
        return _Ascent(z, state, best_z, best, first_slope, now.steps + 1, idle)

    lowest, zero = jnp.array(-jnp.inf, z.dtype), jnp.int32(0)
    first = _Ascent(z, optimizer.init(z), z, lowest, lowest, zero, zero)
    return jax.lax.while_loop(lambda now: (now.steps < budget) & (now.idle < PATIENCE), iterate, first).best_z
