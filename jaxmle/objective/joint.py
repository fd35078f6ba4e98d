"""The derivatives that Laplace's approximation needs of a joint log-likelihood F(t, u), each a small program.

Here t holds the outer coordinates and u the inner ones. The information N = -F_uu is sparse, and is read from its
products with a vector for each colour; see `hessian`. Each derivative is linear in those vectors and in a direction of
change (dt, du), so colours and directions are taken in batches that keep the arrays small. Directions run along the
first axis.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax

from jaxmle.numerics.arrays import Array, namespace
from jaxmle.objective.hessian import Pattern, index_batches, map_stacked
from jaxmle.policy import policy
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Op, Program


class Joint:
    """The derivatives of F on one dataset.

    `program` takes t, u and `inputs`, and its largest array has `largest` numbers. If `traced`, the derivatives become
    part of the caller's program. Otherwise each is a kernel that the host calls.
    """

    def __init__(self, program: Program, inputs: Sequence[Array], pattern: Pattern, largest: int, traced: bool) -> None:
        self.pattern, self.traced, sizes = pattern, traced, policy()
        self._colours = index_batches(pattern.colours, sizes.side_by_side // largest)
        self._length, size = self._colours.size * pattern.size, largest * self._colours.shape[1]
        is_looped = size * program.slots[0].shape[0] > sizes.side_by_side
        directions = min(sizes.most_changes // self._length, 16 * sizes.most_stored // size)
        self.most_directions = directions * (size <= sizes.most_stored)
        self._is_large = largest > sizes.most_stored and not traced
        self.inputs = jax.device_put(inputs) if self._is_large else inputs
        given = self.inputs
        if largest > sizes.side_by_side and not traced:
            of_data, program = constants_apart(program)  # XLA would compute them in every call.
            given = [*given, *jax.device_put(compiled(Program.run, of_data)(given))]
        static = _Static(program, 1 / len(self._colours), is_looped)

        def bound(function: Callable[..., Any], calls: int = 6) -> Callable[..., Any]:
            return kernel(function, static, given, traced, calls * len(self._colours))

        self._expand = bound(_expand, calls=30)
        self._cross_derivative = bound(_cross_derivative)
        self._change = bound(_change)
        self._slope = bound(_slope)
        self._bend = bound(_bend)

    def expand(self, t: Array, u: Array) -> tuple[Array, Array, Array]:
        """F, F_u and the entries of N = -F_uu."""
        values, gradients, products = self._over_colours(partial(self._expand, t, u))
        return values[0], gradients[0], self.pattern.entries(products.ravel())

    def times(self, t: Array, u: Array, vector: Array) -> Array:
        """F_uu times a vector, without the pattern."""
        count = 1 if self.traced else self._colours.shape[1]  # On the host, by the program at hand.
        return self._expand(t, u, namespace(vector).broadcast_to(vector, (count, len(u))))[2][0]

    def cross_derivative(self, t: Array, u: Array, dt: Array) -> Array:
        """F_ut dt, the changes of F_u at a fixed u, in shape (directions, inner coordinates)."""
        return self._cross_derivative(t, u, dt)

    def change(self, t: Array, u: Array, dt: Array, du: Array) -> Array:
        """The changes of N's entries, in shape (directions, entries)."""
        products = self._over_colours(partial(self._change, t, u, dt, du))
        return self.pattern.entries(products.swapaxes(0, 1).reshape(len(dt), -1))

    def slope(self, t: Array, u: Array, weights: Array) -> tuple[Array, Array]:
        """The gradients in t and in u of F + wᵀn, where n holds N's entries and w the `weights`."""
        return self._sum(self._over_colours(partial(self._slope, t, u), self._by_batch(weights)))

    def bend(
        self, t: Array, u: Array, v: Array, weights: Array, dt: Array, du: Array, dweights: Array
    ) -> tuple[Array, Array]:
        """The changes of the gradients in t and in u of F + vᵀF_u + wᵀn, as t, u and the weights w move."""
        by_batch = self._by_batch(weights), self._by_batch(dweights).swapaxes(0, 1)
        return self._sum(self._over_colours(partial(self._bend, t, u, v, dt, du), *by_batch))

    def _by_batch(self, weights: Array) -> Array:
        """Move weights from N's entries to the products, in shape (..., batches, colours, inner coordinates)."""
        products = self.pattern.to_products(weights, self._length)
        return products.reshape(*weights.shape[:-1], *self._colours.shape, -1)

    def _over_colours(self, function: Callable[..., Any], *items: Array) -> Any:
        """Stack `function(seeds, *items)` over the batches of colours, along which the `items` run."""
        if self.traced or self._length > policy().most_changes:
            return map_stacked(
                lambda colours, *rest: function(self._seeds(colours), *rest), self._colours, *items, traced=self.traced
            )
        return map_stacked(function, self._all_seeds, *items, traced=False)

    def _seeds(self, colours: Array) -> Array:
        """For each colour, the vector that is 1 at its unknowns and 0 elsewhere."""
        return (self.pattern.colour == colours[..., None]).astype(float)

    @cached_property
    def _all_seeds(self) -> list[Array]:
        seeds = list(self._seeds(self._colours))
        return jax.device_put(seeds) if self._is_large else seeds

    def _sum(self, results: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.sum(0) if len(leaf) > 1 else leaf[0], results)


def constants_apart(program: Program) -> tuple[Program, Program]:
    """Take the special functions of the data, such as log y!, out of a program of t, u and further inputs.

    The first result computes them from those inputs. The second is the program with them as its last inputs.
    """
    moving = program.downstream([0, 1])
    fixed = [k for op in program.ops if moving.isdisjoint(op.outputs) and _is_special(op) for k in op.outputs]
    inputs = range(program.arity)
    return program.part(inputs[2:], fixed), program.part([*inputs, *fixed], program.outputs)


def _is_special(op: Op) -> bool:
    return op.name == "special" or any(_is_special(inner) for body in op.bodies for inner in body.ops)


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


class _Static(NamedTuple):
    """What the programs below are compiled for."""

    program: Program
    share: float  # of each batch of colours, in the terms that do not depend on the colours
    is_looped: bool  # whether directions are taken one at a time


def _value_and_slope(static: _Static, inputs: Sequence[Array], t: Array, u: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda u: static.program.run([t, u, *inputs])[0])(u)


def _expand(static: _Static, t: Array, u: Array, seeds: Array, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """F, F_u, and the product of F_uu with each row of `seeds`."""

    def product(seed: Array) -> tuple[Any, Array]:
        plain, moved = jax.jvp(partial(_value_and_slope, static, inputs, t), (u,), (seed,))
        return plain, moved[1]

    plain, products = _over(product, seeds)
    return *plain, products


def _cross_derivative(static: _Static, t: Array, u: Array, dt: Array, inputs: Sequence[Array]) -> Array:
    return changes(lambda t: _value_and_slope(static, inputs, t, u)[1], (t,), (dt,), static.is_looped)


def _change(static: _Static, t: Array, u: Array, dt: Array, du: Array, seeds: Array, inputs: Sequence[Array]) -> Array:
    return changes(lambda t, u: _expand(static, t, u, seeds, inputs)[2], (t, u), (dt, du), static.is_looped)


def _slope(
    static: _Static, t: Array, u: Array, seeds: Array, weights: Array, inputs: Sequence[Array], v: Array | None = None
) -> tuple[Array, Array]:
    def lagrangian(t: Array, u: Array) -> Array:
        value, gradient, products = _expand(static, t, u, seeds, inputs)
        return static.share * (value if v is None else value + (v * gradient).sum()) + (weights * products).sum()

    return jax.grad(lagrangian, (0, 1))(t, u)


def _bend(
    static: _Static,
    t: Array,
    u: Array,
    v: Array,
    dt: Array,
    du: Array,
    seeds: Array,
    weights: Array,
    dweights: Array,
    inputs: Sequence[Array],
) -> tuple[Array, Array]:
    """The changes of `_slope` along the directions `dt`, `du` and `dweights`."""
    slope = lambda t, u, weights: _slope(static, t, u, seeds, weights, inputs, v)
    return changes(slope, (t, u, weights), (dt, du, dweights), static.is_looped)


def _over(function: Callable[..., tuple[Any, Any]], *items: Array) -> tuple[Any, Any]:
    """`vmap` of a function whose first result is the same for all items. One item needs no batching, nor its trace."""
    if len(items[0]) > 1:
        return jax.vmap(function, out_axes=(None, 0))(*items)
    common, result = function(*(item[0] for item in items))
    return common, jax.tree.map(lambda leaf: leaf[None], result)
