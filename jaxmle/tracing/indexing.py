"""Catch the indices that JAX would clamp, drop or count from the end in silence, where they reach the result.

A label of -1 marks a missing value, so one from the data is at fault too. The faults are followed through the
program beside its values, as masks: a `where` or a factor of zero that does not depend on the parameters stops them.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.lookups import (
    IndexCheck,
    Labels,
    find_indices,
    has_indices,
    has_indices_inside,
    input_labels,
    with_derived_labels,
)
from jaxmle.tracing.loop_parts import LoopParts
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program, body_of, flatten

# Marks a value's faulty elements: a boolean array in a shape that broadcasts to the value's, or None if it has none.
Mask = Any


def in_range(program: Program, inputs: Sequence[Array], only: tuple[int, Array] | None = None) -> Array | bool:
    """Whether no bad index reaches the outputs, given the inputs that follow the parameters.

    `only` is the number of one of `indices`, and how many of its entries to look at.
    """
    if not has_indices(program, parameters := program.arity - len(inputs)):
        return True
    values = dict(enumerate(inputs, parameters))
    masks = _Faults(program, values, {}, input_labels(program, parameters), only).outputs
    is_faulty = _either(*(jnp.any(mask) for mask in masks if mask is not None))
    return True if is_faulty is None else ~is_faulty


class _Faults:
    """Follows the faults of bad indices through a program, and holds a `Mask` for each value.

    A value is *fixed* if it does not depend on the parameters. `values` has the inputs that are fixed, and `masks` the
    faults that the inputs already have. `only` is as for `in_range`.
    """

    def __init__(
        self,
        program: Program,
        values: dict[int, Array],
        masks: dict[int, Mask],
        labels: Labels,
        only: tuple[int, Array | int] | None = None,
    ) -> None:
        self.program = program
        self.values = values | program.literals
        self.masks = dict(masks)
        self.only = only
        self.moving = program.downstream(k for k in range(program.arity) if k not in values)
        self.labels = with_derived_labels(program, labels)
        fixed_indices = [index for index in find_indices(program, labels) if index.value not in self.moving]
        self.checks: dict[int, list[IndexCheck]] = {}
        for index in fixed_indices if only is None else fixed_indices[only[0] : only[0] + 1]:
            self.checks.setdefault(index.user, []).append(index)
        for op in program.ops:
            of_inputs = self._masks_of_inputs(op)
            if not op.is_effect and (_some(of_inputs) or (only is None and has_indices_inside(op))):
                self.masks.update(zip(op.outputs, self._follow(op, of_inputs), strict=True))

    @property
    def outputs(self) -> list[Mask]:
        return [self.masks.get(k) for k in self.program.outputs]

    def value(self, k: int) -> Array | None:
        """The value numbered `k` if it is fixed, and otherwise None."""
        return None if k in self.moving else self._fixed(k)

    def _fixed(self, k: int) -> Array:
        """Compute a value that is known to be fixed."""
        if k not in self.values:
            for op in self.program.needs([k], self.values)[0]:
                self.values.update(zip(op.outputs, op.bind(*(self.values[i] for i in op.inputs)), strict=True))
        return jnp.asarray(self.values[k], self.program.slots[k].dtype)

    def _masks_of_inputs(self, op: Op) -> list[Mask]:
        """The masks of an operation's inputs, with the bad entries of its indices added."""
        masks = [self.masks.get(k) for k in op.inputs]
        for index in self.checks.get(op.outputs[0], ()):
            is_bad = index.is_bad(self._fixed(index.value))
            if self.only is not None:
                is_bad &= jnp.arange(is_bad.size).reshape(is_bad.shape) < self.only[1]
            masks[index.position] = _either(masks[index.position], is_bad)
        return masks

    def _full(self, mask: Mask, k: int) -> Array:
        """Broadcast a mask to the shape of the value numbered `k`."""
        return jnp.broadcast_to(False if mask is None else mask, self.program.slots[k].shape)

    def _is_zero(self, k: int, depth: int = 8) -> Mask:
        """The elements that are zero whatever the parameters."""
        if k not in self.moving:
            return self._fixed(k) == 0
        if (op := self.program.makers.get(k)) is None or not depth:
            return None
        if op.name == "select_n" and op.inputs[0] not in self.moving:
            return _chosen(self._fixed(op.inputs[0]), [self._is_zero(i, depth - 1) for i in op.inputs[1:]])
        if op.name in ("mul", "div", "neg", "convert_element_type"):
            return _either(*(self._is_zero(i, depth - 1) for i in op.inputs[: 1 + (op.name == "mul")]))
        if op.name == "broadcast_in_dim" and (inner := self._is_zero(op.inputs[0], depth - 1)) is not None:
            return op.bind(self._full(inner, op.inputs[0]))[0]
        return None

    def _unless_zero(self, mask: Mask, factor: int) -> Mask:
        """Clear a mask where it is multiplied by a zero of the value numbered `factor`, unless that zero is faulty."""
        if mask is None or factor in self.program.literals or (is_zero := self._is_zero(factor)) is None:
            return mask
        return mask & ~(is_zero if self.masks.get(factor) is None else is_zero & ~self.masks[factor])

    def _follow(self, op: Op, masks: list[Mask]) -> list[Mask]:
        """The masks of an operation's outputs, given those of its inputs. An unknown one spreads a fault to all."""
        kind, inputs = op.facts.kind, op.inputs
        if op.name == "after_effects":
            return masks[:1]
        if op.name == "select_n" and inputs[0] not in self.moving:
            return [_either(masks[0], _chosen(self._fixed(inputs[0]), masks[1:]))]
        if op.name in ("mul", "and"):
            return [_either(*map(self._unless_zero, masks, inputs[::-1]))]
        if kind is OpKind.ELEMENTWISE:
            return [_either(*masks)]
        if kind is OpKind.CALL:
            values = list(map(self.value, inputs))
            return self._enter(body_of(op.params), self._labels_of(inputs), values, masks).outputs
        if op.name == "cond":
            return self._cond(op, masks)
        if op.name in ("scan", "while"):
            return self._loop(op, masks)
        full = list(map(self._full, masks, inputs))
        if kind is OpKind.REDUCTION:
            return [full[0].any(op.params["axes"])]
        if kind is OpKind.ALONG_AXIS:
            return [full[0].any(op.params["axis"], keepdims=True)]
        if kind is OpKind.PRODUCT:
            return [self._product(op, masks, full)]
        if op.name == "triangular_solve":
            along = -2 if op.params["left_side"] else -1
            return [full[0].any((-2, -1), keepdims=True) | full[1].any(along, keepdims=True)]
        if op.name == "cholesky":
            return [full[0].any((-2, -1), keepdims=True)]
        if kind is OpKind.SCATTER and inputs[1] not in self.moving:
            return [self._scatter(op, masks, full)]
        if kind is OpKind.MOVE and self.moving.isdisjoint(inputs[op.facts.operands or len(inputs) :]):
            return self._move(op, masks, full)
        return [_either(*(mask.any() for mask in masks if mask is not None))] * len(op.outputs)

    def _product(self, op: Op, masks: list[Mask], full: list[Array]) -> Mask:
        """An element of a matrix product is faulty if a faulty factor meets one that is not a fixed zero."""

        def through(side: int) -> Array:
            other = op.inputs[1 - side]
            pair = full[side], self._full(self._unless_zero(np.True_, other), other)
            left, right = (factor.astype(np.float32) for factor in pair[:: -1 if side else 1])
            return jax.lax.dot_general(left, right, op.params["dimension_numbers"]) > 0

        return _either(*(through(side) for side in (0, 1) if masks[side] is not None))

    def _move(self, op: Op, masks: list[Mask], full: list[Array]) -> list[Mask]:
        """Move the masks as the operation moves the elements. What a bad index reads is faulty too."""
        count = op.facts.operands or len(masks)
        moved: list[Mask] = [None] * len(op.outputs)
        if _some(masks[:count]):
            params = op.params | ({"fill_value": False} if op.name == "gather" else {})
            moved = op._replace(params=params).bind(*full[:count], *map(self._fixed, op.inputs[count:]))
        if op.name == "gather" and masks[1] is not None:
            return [_either(moved[0], jnp.expand_dims(full[1].any(-1), op.params["dimension_numbers"].offset_dims))]
        return [_either(mask, *masks[count:]) for mask in moved]

    def _scatter(self, op: Op, masks: list[Mask], full: list[Array]) -> Mask:
        """An update with a bad index is missing from its place, which might be any."""
        numbers, lost, placed = op.params["dimension_numbers"], None, None
        if masks[1] is not None:
            lost = jnp.expand_dims(full[1].any(-1), numbers.update_window_dims)
            is_sum = op.name in ("scatter-add", "scatter-sub")
            lost = (self._unless_zero(lost, op.inputs[2]) if is_sum else lost).any()
        if masks[2] is not None:
            zeros, index = jnp.zeros(full[0].shape, np.int32), self.value(op.inputs[1])
            placed = jax.lax.scatter_add(zeros, index, full[2].astype(np.int32), numbers, mode=op.params["mode"]) > 0
        return _either(masks[0], lost, placed)

    def _labels_of(self, inputs: Sequence[int]) -> Labels:
        return {n: self.labels[k] for n, k in enumerate(inputs) if k in self.labels}

    def _enter(
        self, closed: ClosedJaxpr, labels: Labels, values: Sequence[Array | None], masks: Sequence[Mask]
    ) -> "_Faults":
        """Follow the faults through the body of a call, a branch or a loop."""
        body, captured = flatten(closed)
        fixed = {k: value for k, value in enumerate([*values, *captured]) if value is not None}
        return _Faults(body, fixed, dict(enumerate(masks)), labels, None if self.only is None else (-1, 0))

    def _cond(self, op: Op, masks: list[Mask]) -> list[Mask]:
        which, values = self.value(op.inputs[0]), list(map(self.value, op.inputs[1:]))
        labels = self._labels_of(op.inputs[1:])
        cases = [self._enter(case, labels, values, masks[1:]).outputs for case in op.params["branches"]]
        return [
            _either(masks[0], *(by_branch if which is None else [_chosen(which, by_branch)]))
            for by_branch in zip(*cases, strict=True)
        ]

    def _loop(self, op: Op, masks: list[Mask]) -> list[Mask]:
        """The same loop over the masks, and over those carried values that are fixed."""
        is_scan, parts = op.name == "scan", LoopParts.of(op, self.program)
        closed = op.params["jaxpr" if is_scan else "body_jaxpr"]
        (body, skipped, _, count), carried, end = parts, parts.carry, parts.carry.stop
        inputs, masks = op.inputs[skipped:], masks[skipped:]
        unknown = parts.reached_from(n for n, k in enumerate(inputs) if k in self.moving)
        labels = self._labels_of(inputs)
        for _ in carried:
            after = with_derived_labels(body, labels)
            labels |= {
                n: max(after[k], labels.get(n, 0)) for n, k in zip(carried, body.outputs, strict=False) if k in after
            }
        values = [None if n in unknown else self.value(k) for n, k in enumerate(inputs)]
        masks[carried.start :] = [
            self._full(mask, k) if n < end or mask is not None else None
            for n, (mask, k) in enumerate(zip(masks, inputs, strict=True))
            if n >= carried.start
        ]

        def step(carry: Any, row: Any = ((), ())) -> tuple[Any, list[Mask]]:
            now = ([*whole[: carried.start], *a, *b] for whole, a, b in zip((values, masks), carry, row, strict=True))
            inner = self._enter(closed, labels, *now)
            kept = [None if n in unknown else inner.value(k) for n, k in zip(carried, body.outputs, strict=False)]
            faults = list(map(inner._full, inner.outputs, body.outputs))
            return (kept, faults[:count]), faults[count:]

        start = values[carried.start : end], masks[carried.start : end]
        if is_scan:
            last, by_step = jax.lax.scan(
                step, start, (values[end:], masks[end:]), op.params["length"], op.params["reverse"]
            )
            return [*last[1], *by_step]
        test, constants = flatten(op.params["cond_jaxpr"])
        given = list(map(self.value, op.inputs[:skipped]))

        def goes_on(carry: Any) -> Array | None:
            known = {k: value for k, value in enumerate([*given, *carry[0], *constants]) if value is not None}
            return _Faults(test, known, {}, {}, (-1, 0)).value(test.outputs[0])

        # Where the parameters or a row decide how long it runs, only its first step is certain.
        if (answer := goes_on(start)) is None or np.ndim(answer):
            return list(map(_either, start[1], step(start)[0][1]))
        return jax.lax.while_loop(goes_on, lambda carry: step(carry)[0], start)[1]


def _some(masks: Sequence[Mask]) -> bool:
    return any(mask is not None for mask in masks)


def _either(*masks: Mask) -> Mask:
    """The union of some masks."""
    distinct = list({id(mask): mask for mask in masks if mask is not None}.values())
    return reduce(jnp.logical_or, distinct) if distinct else None


def _chosen(which: Array, cases: Sequence[Mask]) -> Mask:
    """The mask of a choice, in which each element comes from the case that `which` names."""
    return _either(*(case & (which == number) for number, case in enumerate(cases) if case is not None))
