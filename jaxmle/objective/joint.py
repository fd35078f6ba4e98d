"""The derivatives that Laplace's approximation needs of a joint log-likelihood F(t, u), each a small program.

Each is linear in the colours' vectors, and in a direction of change. So many colours or directions go in turns, of
which none is long or wide.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax

from jaxmle.numerics.arrays import Array, namespace
from jaxmle.objective.hessian import Pattern, each, turns
from jaxmle.policy import policy
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program


class Joint:
    """`program` takes t, u and `inputs`, and its largest array has `largest` numbers."""

    def __init__(self, program: Program, inputs: Sequence[Array], pattern: Pattern, largest: int, traced: bool) -> None:
        self.pattern, self.traced, sizes = pattern, traced, policy()
        self._colours = turns(pattern.colours, sizes.side_by_side // largest)
        self._length, size = self._colours.size * pattern.size, largest * self._colours.shape[1]
        is_looped = size * program.slots[0].shape[0] > sizes.side_by_side
        directions = min(sizes.most_changes // self._length, 16 * sizes.most_stored // size)
        self.most_directions = directions * (size <= sizes.most_stored)
        self._is_large = largest > sizes.most_stored and not traced
        self.inputs = jax.device_put(inputs) if self._is_large else inputs
        static = _Kernels(program, 1 / len(self._colours), is_looped)
        calls_of: dict[Callable[..., Any], int] = {_expand: 30, _pull: 6, _change: 6, _slope: 6, _bend: 6}
        self._expand, self._pull, self._change, self._slope, self._bend = (
            kernel(function, static, self.inputs, traced, calls * len(self._colours))
            for function, calls in calls_of.items()
        )

    def expand(self, t: Array, u: Array) -> tuple[Array, Array, Array]:
        """F, F_u and the entries of N = -F_uu."""
        values, gradients, products = self._each(partial(self._expand, t, u))
        return values[0], gradients[0], self.pattern.entries(products.ravel())

    def times(self, t: Array, u: Array, vector: Array) -> Array:
        """F_uu times a vector, without the pattern."""
        count = 1 if self.traced else self._colours.shape[1]  # On the host, by the program at hand.
        return self._expand(t, u, namespace(vector).broadcast_to(vector, (count, len(u))))[2][0]

    def pull(self, t: Array, u: Array, dt: Array) -> Array:
        """The changes of F_u at a fixed u, with a row for each direction."""
        return self._pull(t, u, dt)

    def change(self, t: Array, u: Array, dt: Array, du: Array) -> Array:
        """The changes of N's entries."""
        products = self._each(partial(self._change, t, u, dt, du))
        return self.pattern.entries(products.swapaxes(0, 1).reshape(len(dt), -1))

    def slope(self, t: Array, u: Array, weights: Array) -> tuple[Array, Array]:
        """The gradient of F + weights' entries."""
        return self._sum(self._each(partial(self._slope, t, u), self._by_turn(weights)))

    def bend(self, t: Array, u: Array, v: Array, weights: Array, dt: Array, du: Array, dweights: Array) -> Any:
        """The changes of the gradient of F + v' F_u + weights' entries."""
        by_turn = self._by_turn(weights), self._by_turn(dweights).swapaxes(0, 1)
        return self._sum(self._each(partial(self._bend, t, u, v, dt, du), *by_turn))

    def _by_turn(self, weights: Array) -> Array:
        products = self.pattern.to_products(weights, self._length)
        return products.reshape(*weights.shape[:-1], *self._colours.shape, -1)

    def _each(self, function: Callable[..., Any], *items: Array) -> Any:
        if self.traced or self._length > policy().most_changes:
            return each(lambda own, *rest: function(self._seeds(own), *rest), self._colours, *items, traced=self.traced)
        return each(function, self._all_seeds, *items, traced=False)

    def _seeds(self, colours: Array) -> Array:
        return (self.pattern.colour == colours[..., None]).astype(float)

    @cached_property
    def _all_seeds(self) -> list[Array]:
        seeds = list(self._seeds(self._colours))
        return jax.device_put(seeds) if self._is_large else seeds

    def _sum(self, results: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.sum(0) if len(leaf) > 1 else leaf[0], results)


def kernel(function: Callable[..., Any], static: Any, given: Any, traced: bool, calls: int = 6) -> Callable[..., Any]:
    """`function(static, *moving, given)` as a function of the moving arguments, for about so many calls."""
    if traced:
        return lambda *moving: function(static, *moving, given)
    return compiled(function, static).given(given, calls=calls)


def changes(function: Callable[..., Any], at: Sequence[Array], directions: Sequence[Array], is_looped: bool) -> Any:
    """The derivatives of `function` along the directions, which run along the first axes."""
    if is_looped and len(directions[0]) > 1:
        linear = jax.linearize(function, *at)[1]
        return jax.lax.map(lambda direction: linear(*direction), directions)
    return _over(lambda *direction: (None, jax.jvp(function, at, direction)[1]), *directions)[1]


class _Kernels(NamedTuple):
    program: Program
    share: float  # of each turn of colours, in what does not depend on them
    is_looped: bool


def _value_and_slope(own: _Kernels, inputs: Any, t: Array, u: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda u: own.program.run([t, u, *inputs])[0])(u)


def _expand(own: _Kernels, t: Array, u: Array, seeds: Array, inputs: Any) -> tuple[Array, ...]:
    def product(seed: Array) -> tuple[Any, Array]:
        plain, moved = jax.jvp(partial(_value_and_slope, own, inputs, t), (u,), (seed,))
        return plain, moved[1]

    plain, products = _over(product, seeds)
    return *plain, products


def _pull(own: _Kernels, t: Array, u: Array, dt: Array, inputs: Any) -> Array:
    return changes(lambda t: _value_and_slope(own, inputs, t, u)[1], (t,), (dt,), own.is_looped)


def _change(own: _Kernels, t: Array, u: Array, dt: Array, du: Array, seeds: Array, inputs: Any) -> Array:
    return changes(lambda t, u: _expand(own, t, u, seeds, inputs)[2], (t, u), (dt, du), own.is_looped)


def _slope(own: _Kernels, t: Array, u: Array, seeds: Array, weights: Array, inputs: Any, v: Array | None = None) -> Any:
    def lagrangian(t: Array, u: Array) -> Array:
        value, gradient, products = _expand(own, t, u, seeds, inputs)
        return own.share * (value if v is None else value + (v * gradient).sum()) + (weights * products).sum()

    return jax.grad(lagrangian, (0, 1))(t, u)


def _bend(own: _Kernels, t: Array, u: Array, v: Array, dt: Array, du: Array, seeds: Array, *rest: Any) -> Any:
    weights, dweights, inputs = rest
    slope = lambda t, u, weights: _slope(own, t, u, seeds, weights, inputs, v)
    return changes(slope, (t, u, weights), (dt, du, dweights), own.is_looped)


def _over(function: Callable[..., tuple[Any, Any]], *items: Array) -> tuple[Any, Any]:
    """`vmap` of a function whose first result is the same for all items. One item needs no batching, nor its trace."""
    if len(items[0]) > 1:
        return jax.vmap(function, out_axes=(None, 0))(*items)
    common, own = function(*(item[0] for item in items))
    return common, jax.tree.map(lambda leaf: leaf[None], own)
