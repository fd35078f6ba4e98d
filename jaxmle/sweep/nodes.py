"""The kinds of step in a sweep. Each computes its value, hands slopes back, and passes Jacobians on.

Every array is compact, as `sweep.compact` describes. A step's `inputs` are the numbers of its operands in the program,
and `active` the positions of those through which derivatives pass.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxmle.numerics.immutable import immutable
from jaxmle.sweep.compact import ONE, Shape, arranged, compact, laid_out, memory_order, on_axes, times, total
from jaxmle.sweep.jacobians import HessianBlocks, Jacobian, added, of_moved, of_sum
from jaxmle.tracing.densities import derivatives_of
from jaxmle.tracing.host.plan import HostPlan
from jaxmle.tracing.host.shapes import stretch
from jaxmle.tracing.host.translation import UnknownOperation, translate_program
from jaxmle.tracing.partials import Index
from jaxmle.tracing.program import Program

# What a step keeps of its evaluation, for the derivatives. The empty index has its value, and the others
# the derivatives in those operands, or for a copy the `_Sources`.
Saved = dict[Index, Any]


class SweepStep:
    """A step that is one `program` with one output. Plain ones are constant for derivatives, and only evaluated."""

    is_curved = False  # whether it has second derivatives

    def __init__(self, program: Program, inputs: Sequence[int], output: int, active: Sequence[int] = ()) -> None:
        self.program, self.inputs, self.output, self.active = program, inputs, output, active
        self.shapes = [slot.shape for slot in program.slots[: program.arity]]
        self.shape = program.slots[program.outputs[0]].shape

    @cached_property
    def plan(self) -> HostPlan:
        return translate_program(self.program)

    def evaluate(self, operands: list[np.ndarray], order: int) -> Saved:
        """The value, and whatever its derivatives up to this order need."""
        return {(): compact(self.plan(*map(stretch, operands, self.shapes))[0])}

    def slope(self, kept: Saved, adjoint: np.ndarray, k: int) -> np.ndarray | None:
        """The slope of the total in operand k, from the `adjoint`, which is its slope in the value."""
        raise NotImplementedError

    def jacobian(self, kept: Saved, jacobians: dict[int, Jacobian], most: int) -> Jacobian:
        """The value's Jacobian, from those of the active operands by position. It has `most` columns at most."""
        raise NotImplementedError

    def curve(self, kept: Saved, adjoint: np.ndarray, jacobians: dict[int, Jacobian], blocks: HessianBlocks) -> None:
        """Add what the step's second derivatives give to the Hessian."""


class Elementwise(SweepStep):
    """A run of elementwise operations, whose active operands come first. Its derivatives are by JAX's rules."""

    def __init__(self, program: Program, inputs: Sequence[int], output: int, count: int, is_scalar: bool) -> None:
        """It `is_scalar` if a trace of it on single numbers serves for arrays of any shape."""
        super().__init__(program, inputs, output, range(count))
        if is_scalar:
            program = replace(program, slots=tuple(slot._replace(shape=(), row_axis=None) for slot in program.slots))
        kernel, self._is_scalar = derivatives_of(program, count, ()), is_scalar
        if (plan := kernel.plan) is None:
            raise UnknownOperation
        self._indices = [[index for index in kernel.places if len(index) <= order] for order in range(3)]
        self._plans = [plan.part(plan.inputs, [plan.outputs[kernel.places[i]] for i in some]) for some in self._indices]
        self.is_curved = self._indices[2] != self._indices[1]

    def evaluate(self, operands: list[np.ndarray], order: int) -> Saved:
        operands = list(map(arranged, operands))
        results = self._plans[order](*(operands if self._is_scalar else map(stretch, operands, self.shapes)))
        results = [ONE if x.size == 1 and x.item() == 1 else compact(x) for x in results]
        return dict(zip(self._indices[order], results, strict=True))

    def slope(self, kept: Saved, adjoint: np.ndarray, k: int) -> np.ndarray | None:
        if (k,) not in kept:
            return None
        slope = total([adjoint, kept[k,]], (*self.shape, 1), (*self.shapes[k], 1))
        return slope if self.shapes[k] else slope.reshape(1)

    def jacobian(self, kept: Saved, jacobians: dict[int, Jacobian], most: int) -> Jacobian:
        terms = ((k, *term) for k, jacobian in jacobians.items() if (k,) in kept for term in jacobian.items())
        return added((design, times(multiplier, kept[k,])) for k, design, multiplier in terms)

    def curve(self, kept: Saved, adjoint: np.ndarray, jacobians: dict[int, Jacobian], blocks: HessianBlocks) -> None:
        for index, second in kept.items():
            if len(index) == 2:
                other = None if index[0] == index[1] else jacobians[index[1]]
                blocks.add(jacobians[index[0]], other, [times(adjoint, second)], self.shape)


class Contraction(SweepStep):
    """A sum of products of one or two operands: a matrix product, a sum, a broadcast or a transposition.

    The operands' `axes` have places among those of the product, whose shape is `full`. The value has the first of
    these, and the rest are summed. An axis of length 1 may have the place None.
    """

    def __init__(self, node: SweepStep, axes: Sequence[Sequence[int | None]], summed: Shape) -> None:
        super().__init__(node.program, node.inputs, node.output, node.active)
        self._axes, self._full, self._kept = axes, (*self.shape, *summed), (*self.shape, *[1] * len(summed))
        self._place = [partial(on_axes, axes=places, rank=len(self._full)) for places in axes]
        self._from_value = partial(on_axes, axes=range(len(self.shape)), rank=len(self._full))
        self._to_value = partial(on_axes, axes=[*range(len(self.shape)), *[None] * len(summed)], rank=len(self.shape))
        self.is_curved = len(self.active) == 2

    def evaluate(self, operands: list[np.ndarray], order: int) -> Saved:
        factors = [place(x) for place, x in zip(self._place, operands, strict=True)]
        value = self._to_value(total(factors, (*self._full, 1), (*self._kept, 1)))
        return {(): value, (0,): factors[1] if len(factors) > 1 else ONE, (1,): factors[0]}

    def slope(self, kept: Saved, adjoint: np.ndarray, k: int) -> np.ndarray | None:
        lengths = dict(zip(self._axes[k], self.shapes[k], strict=True))
        shape = (*(lengths.get(place, 1) for place in range(len(self._full))), 1)
        slope = total([adjoint if adjoint is ONE else self._from_value(adjoint), kept[k,]], (*self._full, 1), shape)
        origins = {place: axis for axis, place in enumerate(self._axes[k])}
        return on_axes(slope, [origins.get(place) for place in range(len(self._full))], len(self.shapes[k]))

    def jacobian(self, kept: Saved, jacobians: dict[int, Jacobian], most: int) -> Jacobian:
        result: Jacobian = {}
        for k, jacobian in jacobians.items():
            jacobian = of_moved(jacobian, self._place[k])
            if self._full != self.shape or len(self._axes) > 1:
                jacobian = of_moved(of_sum(jacobian, kept[k,], self._full, self._kept, most), self._to_value)
            result |= jacobian
        return result

    def curve(self, kept: Saved, adjoint: np.ndarray, jacobians: dict[int, Jacobian], blocks: HessianBlocks) -> None:
        left, right = (of_moved(jacobians[k], self._place[k]) for k in range(2))
        blocks.add(left, right, [self._from_value(adjoint)], self._full)


@immutable()
class _Sources:
    """For each element of a copy, its `position` from 1 in an operand of this `shape`, or 0 if it is not from there."""

    position: np.ndarray
    shape: Shape

    @cached_property
    def mask(self) -> np.ndarray:
        """1 for the elements that come from the operand, and else 0."""
        return ONE if self.position.all() else 1.0 * _without_repeats(np.minimum(self.position, 1))

    @cached_property
    def _coordinates(self) -> list[np.ndarray]:
        order, inverse = memory_order(self.shape)
        lengths = [self.shape[axis] for axis in order]
        flat, is_absent = self.position - 1, self.position == 0
        found = [flat // math.prod(lengths[k + 1 :]) % lengths[k] for k in inverse[:-1]]
        return [_without_repeats(np.where(is_absent, -1, x)).clip(0)[..., 0] for x in found]

    def copy(self, x: np.ndarray) -> np.ndarray:
        """The same copy of a compact array like the operand. It varies on as few axes as it can."""
        x = x.reshape((1,) * (len(self.shape) - x.ndim) + x.shape)
        pairs = zip(x.shape, self._coordinates, strict=False)
        return x[tuple(coordinate if length > 1 else 0 for length, coordinate in pairs)]


def _without_repeats(x: np.ndarray) -> np.ndarray:
    """Shorten each axis along which whole numbers do not vary. A negative one matches any other."""
    for axis in range(x.ndim):
        if x.shape[axis] > 1:
            largest = x.max(axis, keepdims=True)
            x = largest if ((x == largest) | (x < 0)).all() else x
    return x


class Copy(SweepStep):
    """An operation that only copies elements, such as a slice, a concatenation or a lookup by labels.

    Running it on the positions of an operand's elements shows where each one goes.
    """

    def __init__(self, node: SweepStep) -> None:
        super().__init__(node.program, node.inputs, node.output, node.active)
        self._is_real = [slot.dtype.kind == "f" for slot in self.program.slots[: self.program.arity]]
        self._known: dict[int, _Sources] = {}
        self._positions: dict[int, np.ndarray] = {}

    def evaluate(self, operands: list[np.ndarray], order: int) -> Saved:
        sources = {k: self._known.get(k) or self._sources(operands, k) for k in self.active}
        k, first = self.active[0], sources[self.active[0]]
        if first.mask is ONE and operands[k].shape == first.shape:
            value = operands[k].transpose(memory_order(first.shape)[0]).ravel().take(first.position - 1)
        else:
            value = super().evaluate(operands, order)[()]
        return {(): value} | {(k,): found for k, found in sources.items()}

    def slope(self, kept: Saved, adjoint: np.ndarray, k: int) -> np.ndarray | None:
        position, shape = kept[k,].position, (*self.shapes[k], 1)
        adjoint, order = np.broadcast_to(adjoint, position.shape), memory_order(position.shape)[0]
        sums = np.bincount(position.transpose(order).ravel(), adjoint.transpose(order).ravel(), math.prod(shape) + 1)
        return laid_out(sums[1:], shape)

    def jacobian(self, kept: Saved, jacobians: dict[int, Jacobian], most: int) -> Jacobian:
        result: Jacobian = {}
        for k, jacobian in jacobians.items():
            sources: _Sources = kept[k,]
            result |= {design: times(x, sources.mask) for design, x in of_moved(jacobian, sources.copy).items()}
        return result

    def _sources(self, operands: list[np.ndarray], k: int) -> _Sources:
        shape = (*self.shapes[k], 1)
        marks = [np.zeros(1) if is_real else x for x, is_real in zip(operands, self._is_real, strict=True)]
        if k not in self._positions:
            self._positions[k] = laid_out(np.arange(1.0, math.prod(shape) + 1), shape).copy()
        marks[k] = self._positions[k]
        position = np.fmax(self.plan(*map(stretch, marks, self.shapes))[0], 0).astype(np.intp)
        sources = _Sources(arranged(position), shape)
        if all(self._is_real):  # No index is read, so every evaluation moves the elements alike.
            self._known[k] = sources
        return sources
