"""A traced log-likelihood as a function of one vector of coordinates, with its derivatives."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.directions import Directions, find_directions
from jaxmle.policy import policy
from jaxmle.tracing.flow_sources import with_flows
from jaxmle.tracing.indexing import in_range
from jaxmle.tracing.kinks import has_kink
from jaxmle.tracing.program import Program
from jaxmle.tracing.rounding import run_rounded
from jaxmle.tracing.substitutes import apply


@immutable()
class Terms:
    """A program to be summed. Its first inputs hold the coordinates in `spans`.

    If it `is_rounded`, the coordinates are followed by a reference point and a share, as `run_rounded` takes them.
    """

    program: Program
    spans: tuple[range, ...]
    is_rounded: bool = False
    first_latent: int | None = None  # the coordinate from which on four derivatives are taken, for Laplace's method
    pieces_given: int = 0  # the inputs after the spans that `given` made, which a caller may differentiate too

    @property
    def differentiable(self) -> Program:
        """The program with a `Flow` for each loop that JAX's own derivatives would make slow."""
        first = math.inf if self.first_latent is None else self.first_latent
        latents = [k for k, span in enumerate(self.spans) if span.start >= first]
        return with_flows(self.program, len(self.spans) + self.pieces_given, latents)

    @cached_property
    def moving(self) -> set[int]:
        """The numbers of the program's values that depend on the coordinates."""
        return self.program.downstream(range(len(self.spans)))

    @cached_property
    def uses(self) -> set[str]:
        """The names of the operations that derivatives pass through."""
        ops = [op for op in self.program.ops if op.outputs[0] in self.moving]
        return {op.name for op in ops} | {inner.name for op in ops for body in op.bodies for inner in body.walk()}

    @cached_property
    def is_kinked(self) -> bool:
        return has_kink(self.program, range(len(self.spans)))

    @cached_property
    def largest(self) -> int:
        """The size of the largest array that depends on the parameters, over all steps of a scan."""
        steps = max((op.params["length"] for op in self.program.ops if op.name == "scan"), default=0)
        return max(1, 16 * steps, *(self.program.slots[k].size for k in self.moving))

    @cached_property
    def directions(self) -> Directions | None:
        """The program cut for differentiation row by row, or None if it does not allow that."""
        has_control_flow = any(op.name in ("cond", "scan", "while") for op in self.program.ops)
        is_opaque = has_control_flow or self.program.has_effects or "custom_vjp_call" in self.uses
        return None if is_opaque or self.is_rounded else find_directions(self.program, self.spans)

    def reads_from(self, first: int) -> set[int]:
        """The pieces that the result depends on, among those of the coordinates from `first` on."""
        needed = self.program.needs(self.program.outputs)[1]
        return {k for k, span in enumerate(self.spans) if span.start >= first and k in needed}

    def given(self, count: int) -> "Terms":
        """The terms as a function of the coordinates from `count` on. The earlier pieces lead the other inputs."""
        order = sorted(range(len(self.spans)), key=lambda k: self.spans[k].start < count)
        spans = tuple(range(span.start - count, span.stop - count) for span in self.spans if span.start >= count)
        program = self.program.part([*order, *range(len(order), self.program.arity)], self.program.outputs)
        return Terms(program, spans, pieces_given=len(order) - len(spans))

    def pieces(self, z: Array) -> list[Array]:
        """The coordinates of each span, in the shape in which the program takes them."""
        return [
            z[span.start : span.stop].reshape(slot.shape)
            for span, slot in zip(self.spans, self.program.slots, strict=False)
        ]

    def output(self, z: Array, inputs: Sequence[Array]) -> Array:
        """The program's result at the coordinates `z`, before it is weighted or summed."""
        return self.program.run([*self.pieces(z), *inputs], apply)[0]

    def up_to(self, value: int) -> "Terms":
        """The same program, with the intermediate value of this number as its result."""
        return Terms(self.program.part(range(self.program.arity), [value]), self.spans)

    def has_valid_indices(self, inputs: Sequence[Array]) -> Array:
        """Whether no index that is out of range reaches the result."""
        return jnp.asarray(in_range(self.program, inputs))


class SumPart(NamedTuple):
    """Terms with their inputs: some rows of the data, or a penalty."""

    terms: Terms
    inputs: Sequence[Array]
    weights: Array | None = None

    def given(self, first: Array) -> "SumPart":
        """The part as a function of the coordinates after `first`. What depends on `first` alone is held fixed."""
        pairs = zip(self.terms.spans, self.terms.program.slots, strict=False)
        pieces = [first[span.start : span.stop].reshape(slot.shape) for span, slot in pairs if span.start < len(first)]
        return SumPart(self.terms.given(len(first)), [*pieces, *self.inputs], self.weights)

    def value(self, z: Array) -> Array:
        """The weighted sum of the terms at the coordinates `z`."""
        terms, inputs = self.terms, [*self.terms.pieces(z), *self.inputs]
        if terms.is_rounded:
            tail = jax.lax.stop_gradient(z[len(z) // 2 :])
            (output,) = run_rounded(
                terms.program, inputs, [*terms.pieces(tail), *self.inputs], len(terms.spans), tail[-1]
            )
        else:
            (output,) = terms.differentiable.run(inputs, apply)
        return self._checked(self._weigh(output).sum())

    def slope(self, z: Array) -> tuple[Array, Array]:
        """The value and the gradient."""
        return self.gradient(lambda z: (self.value(z),) * 2, z)[::-1]

    def gradient(self, function: Callable[[Array], tuple[Array, Any]], z: Array) -> tuple[Array, Any]:
        """The gradient of a function of these terms, in the mode that suits them, and the function's second result.

        Forward mode is slower in a scan. But it stores no steps, and ignores a NaN that a `where` leaves out, as a
        filter with missing values has.
        """
        uses, is_few = self.terms.uses, len(z) <= policy().most_forward_in_scans
        if "while" in uses or ("scan" in uses and "custom_vjp_call" not in uses and is_few):
            return jax.jacfwd(function, has_aux=True)(z)
        return jax.grad(function, has_aux=True)(z)

    def curvature(self, z: Array, vector: Array) -> Array:
        """The product of the Hessian and a vector."""
        return jax.jvp(self.slope, (z,), (vector,))[1][1]

    def derivatives(self, z: Array) -> tuple[Array, Array, Array]:
        """The value, the gradient (p,) and the Hessian (p, p) at `z` (p,)."""
        if directions := self.terms.directions:
            value, gradient, hessian = directions.derivatives(z, self.inputs, self._weigh)
            return self._checked(value), gradient, hessian
        if len(z) * self.terms.largest <= policy().working_numbers:  # One trace, where `linearize` takes two.
            value, gradient, hessian = with_hessian(self.slope, z)
        else:
            (value, gradient), change = jax.linearize(self.slope, z)
            hessian = map_within(lambda vector: change(vector)[1], jnp.eye(len(z), dtype=z.dtype), self.terms.largest)
        return value, gradient, (hessian + hessian.T) / 2

    def _checked(self, value: Array) -> Array:
        """The value, or NaN if an index that is out of range reaches it."""
        is_valid = in_range(self.terms.program, self.inputs)
        return value if is_valid is True else value + jnp.where(is_valid, 0, np.nan)

    def _weigh(self, output: Array) -> Array:
        """The program's output, summed within each row where rows are marked, and multiplied by any weights."""
        axis = self.terms.program.slots[self.terms.program.outputs[0]].row_axis
        if axis is not None and output.ndim > 1:
            output = output.sum([k for k in range(output.ndim) if k != axis])
        return output if self.weights is None else output * self.weights


def with_hessian(slope: Callable[[Array], tuple[Array, Array]], z: Array) -> tuple[Array, Array, Array]:
    """The value and the gradient that `slope` gives at `z`, and the Hessian by differentiating it in forward mode."""
    hessian, (value, gradient) = jax.jacfwd(lambda z: ((both := slope(z))[1], both), has_aux=True)(z)
    return value, gradient, hessian


def map_within(function: Callable[[Array], Array], items: Array, size_of_each: int) -> Array:
    """Apply `jax.vmap` in as many batches as keep the intermediate arrays within the working size.

    `size_of_each` is the number of values that one item needs.
    """
    count = len(jax.tree.leaves(items)[0])
    batches = min(count, -(-count * size_of_each // policy().working_numbers))
    if batches <= 1:
        return jax.vmap(function)(items)
    width = -(-count // batches)
    batches = -(-count // width)
    padded = jax.tree.map(lambda leaf: leaf[np.arange(batches * width).reshape(batches, width) % count], items)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], jax.lax.map(jax.vmap(function), padded))
