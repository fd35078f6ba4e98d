"""A loop as one operation, whose derivatives of every order come from one pass in Taylor arithmetic.

The solution of a differential equation depends on a few numbers, such as one subject's rates, however many steps it
takes. Call the loop, as a function of those *sources*, a *flow*. Let x hold the d sources of each element of its
result y. The operation `flow` of order k gives the derivatives D_α = ∂^α y / ∂x^α for |α| ≤ k, and its own
derivative is read from the next order:

    dD_α = Σ_j D_{α + e_j} dx_j.

So JAX may differentiate the code around it to any order, in reverse too, and never enters the loop. On the host, all
the programs that hold a flow call one compiled loop, and share its results at one point.
"""

import math
from collections.abc import Sequence
from dataclasses import field
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.policy import policy
from jaxmle.progress import checkpoint
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.loop_parts import has_while
from jaxmle.tracing.program import Program, digest
from jaxmle.tracing.taylor import Series, Taylor, monomials, run_on_series

# How many calls a fit is expected to make: of a scan, and of a while loop, whose cost is counted for a single step.
USUAL_CALLS = 50, 1000


@immutable()
class Flow:
    """A `program` that ends in a loop, and whose first inputs are the sources.

    Sources that never meet in an element of the results share a variable of the series. `variables` has that of each
    element of each source, or -1 for none, and there are `count` of them. `key` stands for them in comparisons.
    """

    program: Program
    count: int
    key: tuple[bytes, ...]
    variables: Sequence[np.ndarray] = field(compare=False)
    # The last results on the host, with the digests of their inputs, by order.
    last: dict[int, tuple[Any, np.ndarray]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def sizes(self) -> list[int]:
        """The number of elements in each of the program's results."""
        return [self.program.slots[k].size for k in self.program.outputs]

    def rows(self, order: int) -> int:
        """How many derivatives there are up to this order, with the value."""
        return math.comb(self.count + order, order)

    def run(self, picks: np.ndarray, inputs: Sequence[Array]) -> list[Array]:
        """The program's results, in a form that JAX can differentiate.

        `picks` (variables, elements of the results) says which element of the sources each variable stands for. The
        elements are numbered through all the sources, and the number after the last stands for none.
        """
        sources = inputs[: len(self.variables)]
        x = jnp.concatenate([*map(jnp.ravel, sources), jnp.zeros(1)], dtype=float)[picks]
        values = _flow.bind(x, *map(jnp.asarray, inputs), flow=self, order=0)
        parts = jnp.split(values.ravel(), list(accumulate(self.sizes[:-1])))
        slots = (self.program.slots[k] for k in self.program.outputs)
        return [part.reshape(slot.shape).astype(slot.dtype) for part, slot in zip(parts, slots, strict=True)]

    def on_host(self, order: int, x: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        """The operation on NumPy's arrays, which have a last axis of lanes.

        Only even orders are computed, since whatever needs the first or the third derivatives soon needs the next.
        """
        even, arrays = max(2, order + order % 2), [np.moveaxis(array, -1, 0) for array in inputs]
        key = [(array.shape, digest(array)) for array in arrays]
        if (last := self.last.get(even)) is None or last[0] != key:
            last = self.last[even] = key, _over_batch(partial(self._in_chunks, even), x.ndim - 2, arrays)
        return np.moveaxis(last[1][..., : self.rows(order), :], 0, -1)

    def _in_chunks(self, order: int, mapped: tuple[bool, ...], *inputs: np.ndarray) -> np.ndarray:
        """Run the members of a batch in chunks of one size, so that a program serves for batches of any size."""
        count = max(len(x) if flag else 1 for x, flag in zip(inputs, mapped, strict=True))
        width = policy().flow_lanes if count > 1 and sum(self.sizes) < policy().fewest_alone else 1
        # Every source gets the batch's axis, so that the program also serves whichever of them the members share.
        axes = tuple(width > 1 and (flag or k < len(self.variables)) for k, flag in enumerate(mapped))
        # A first call for second derivatives may be the only one, as when a start is checked.
        calls = 1 if order == 2 and not self.last else USUAL_CALLS[any(map(has_while, self.program.ops))]
        evaluate, results = compiled(_derivatives, self, order, axes).given(calls=calls * -(-count // width)), []
        for first in range(0, count, width):
            checkpoint()
            members = np.arange(first, first + width).clip(0, count - 1) if width > 1 else first
            shared = (
                np.broadcast_to(x, (width, *x.shape)) if flag else x for x, flag in zip(inputs, axes, strict=True)
            )
            chunk = (x[members] if flag else y for x, y, flag in zip(inputs, shared, mapped, strict=True))
            results.append(evaluate(*chunk))
        return np.concatenate(results)[:count] if width > 1 else np.stack(results)


def _derivatives(flow: Flow, order: int, mapped: tuple[bool, ...], *inputs: Array) -> Array:
    """The value and the derivatives, in shape (rows, elements), for each member along the inputs that are `mapped`."""
    if any(mapped):
        return jax.vmap(partial(_derivatives, flow, order, ()), [0 if flag else None for flag in mapped])(*inputs)
    basis, jets = monomials(flow.count, order), [Taylor(x) for x in inputs]
    for k, variables in enumerate(flow.variables if order else ()):
        seeds = jnp.equal(variables[None], jax.lax.expand_dims(np.arange(len(basis.all)), range(1, variables.ndim + 1)))
        jets[k] = Taylor(inputs[k], Series(seeds.astype(inputs[k].dtype), frozenset(variables.ravel().tolist())))

    def table(value: Array, series: Series | None) -> Array:
        shape = len(basis.all), np.size(value)
        rest = series.coefficients.reshape(shape) * basis.factorials[:, None] if series else jnp.zeros(shape)
        return jnp.concatenate([jnp.reshape(value, (1, -1)), rest], dtype=float)

    results = run_on_series(flow.program, jets, basis, [True] * len(flow.sizes))
    return jnp.concatenate([table(*jet) for jet in results], 1)


def _over_batch(function: Any, levels: int, inputs: Sequence[Array]) -> Array:
    """Call `function(mapped, *inputs)` with the inputs' first `levels` axes, which broadcast, merged into one."""
    batch = np.broadcast_shapes(*(x.shape[:levels] for x in inputs))
    mapped = tuple(math.prod(x.shape[:levels]) > 1 for x in inputs)

    def merged(x: Array, is_mapped: bool) -> Array:
        shape = x.shape[levels:]
        return (
            namespace(x).broadcast_to(x, batch + shape).reshape(math.prod(batch), *shape)
            if is_mapped
            else x.reshape(shape)
        )

    result = function(mapped, *map(merged, inputs, mapped))
    return result.reshape(batch + result.shape[-2:])


# The operation takes x, through which the sources' derivatives pass, and then the program's inputs. All have the same
# number of leading axes for batches, of length 1 where the members share an input.
_flow = Primitive("flow")


def _traced(x: Array, *inputs: Array, flow: Flow, order: int) -> Array:
    return _over_batch(partial(_derivatives, flow, order), x.ndim - 2, inputs)


def _type(x: Any, *inputs: Any, flow: Flow, order: int) -> Any:
    batch = np.broadcast_shapes(*(array.shape[: x.ndim - 2] for array in inputs))
    return jax.core.ShapedArray((*batch, flow.rows(order), x.shape[-1]), x.dtype)


def _change(primals: Sequence[Array], tangents: Sequence[Any], flow: Flow, order: int) -> tuple[Array, Array]:
    """The forward derivative of the operation `flow`, which is read from the derivatives of the next order."""
    higher, basis = _flow.bind(*primals, flow=flow, order=order + 1), monomials(flow.count, order + 1)
    result = jax.lax.slice_in_dim(higher, 0, flow.rows(order), axis=-2)
    indices, changes = [(), *basis.indices][: flow.rows(order)], []
    if not isinstance(tangents[0], ad.Zero):
        raised = np.array([[1 + basis.number[tuple(sorted((*a, j)))] for j in range(flow.count)] for a in indices])
        changes.append((higher[..., raised, :] * tangents[0][..., None, :, :]).sum(-2))
    # Another input moves if the data are differentiated too. JAX then differentiates the loop itself.
    if others := [
        k for k, tangent in enumerate(tangents) if k > len(flow.variables) and not isinstance(tangent, ad.Zero)
    ]:

        def of_others(*moved: Array) -> Array:
            inputs = dict(enumerate(primals)) | dict(zip(others, moved, strict=True))
            return _traced(*inputs.values(), flow=flow, order=order)

        changes.append(jax.jvp(of_others, [primals[k] for k in others], [tangents[k] for k in others])[1])
    return result, sum(changes[1:], changes[0])


def _batched(inputs: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    pairs = zip(inputs, axes, strict=True)
    moved = [jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    return _flow.bind(*moved, **params), 0


_flow.def_impl(_traced)
_flow.def_abstract_eval(_type)
ad.primitive_jvps[_flow] = _change
batching.primitive_batchers[_flow] = _batched
mlir.register_lowering(_flow, mlir.lower_fun(_traced, multiple_results=False))
