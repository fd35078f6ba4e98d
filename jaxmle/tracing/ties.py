"""Give a smooth function its true derivatives where the pieces that spell it meet.

At u = 0, JAX differentiates `abs(u)` from the right, `where(u > 0, u, 0)` from the left, and `maximum(u, 0)` halfway.
So `maximum(u, 0) + log1p(exp(-abs(u)))` has the slope 0 there, for 1/2. Here the operations that switch on the sign
of one value all take the same side of its zero. No value changes.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.tracing.kinks import corners, has_kink, wraps_corner
from jaxmle.tracing.program import Op, Program

# The side of a - b = 0 whose formula a comparison of a with b chooses there.
_SIDE_OF_COMPARISON = {"ge": 1, "lt": 1, "gt": -1, "le": -1}
_SAME_VALUES = frozenset({"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"})
# The expression of which every number is a multiple.
_ONE = -1


class _Multiple(NamedTuple):
    """A value as a number times an expression. All multiples of one expression are zero together."""

    expression: int
    factor: float


class _OneSided(Primitive):
    """An operation on a and b that is differentiated at a tie as it is just above a - b = 0, or below.

    A product has a multiple of a sign as its operand number `place`, whose value on that side is `limit`.
    """

    def __init__(self, name: str, is_above: bool, place: int, limit: float) -> None:
        super().__init__(name)
        self._is_above, self._place, self._limit = is_above, place, limit

    def bind(self, a: Array, b: Numeric = 0.0, **_: object) -> Array:  # type: ignore[override]
        if self.name == "mul":
            sign, other = (b, a) if self._place else (a, b)
            return jnp.where((sign == 0) & (other == 0), self._limit, sign) * other
        is_greater, is_less = (a >= b, a < b) if self._is_above else (a > b, a <= b)
        if self.name == "abs":
            return jnp.where(is_greater, a, 0 - a)
        # The larger of the two, or relu's result, unless it is `min`. A NaN in either must reach the result.
        return jnp.where((is_less if self.name == "min" else is_greater) | jnp.isnan(a), a, b)


# Programs compare their primitives by identity.
_one_sided = lru_cache(256)(_OneSided)


class _Switch(NamedTuple):
    """The value by whose sign an operation chooses. A product has the operand `place` that is `times` that sign."""

    value: _Multiple
    place: int = 0
    times: float = 0.0


def with_consistent_ties(program: Program, sources: Sequence[int]) -> Program:
    """The same function, in which the corners that `sources` reach agree on their side of each tie."""
    if not any(op.is_corner or wraps_corner(op) for op in program.ops) or not has_kink(program, sources):
        return program
    moving = program.downstream(sources)
    chosen = corners(program, sources)
    ops = list(program.ops)
    sharing = defaultdict[int, dict[int, _Switch]](dict)
    for k, switch in _switches(program).items():
        is_reached = ops[k].outputs in chosen if ops[k].is_corner else not moving.isdisjoint(ops[k].inputs)
        if is_reached:
            sharing[switch.value.expression][k] = switch
    for switches in sharing.values():
        signs = {k: 1 if switch.value.factor > 0 else -1 for k, switch in switches.items()}
        (name, _), *others = {(ops[k].name, sign) for k, sign in signs.items()}
        if not others and name not in ("max", "min", "mul"):  # JAX takes one side for these already.
            continue
        # A comparison cannot change its side without changing a value, so the others follow the first.
        sides = {k: sign * _SIDE_OF_COMPARISON[ops[k].name] for k, sign in signs.items() if _compares(ops[k])}
        for k in switches.keys() - sides.keys():
            side = signs[k] * next(iter(sides.values()), 1)
            _, place, times = switches[k]
            ops[k] = ops[k]._replace(primitive=_one_sided(ops[k].name, side > 0, place, side * times))
    return program if all(a is b for a, b in zip(ops, program.ops, strict=True)) else replace(program, ops=tuple(ops))


def _compares(op: Op) -> bool:
    return op.name in _SIDE_OF_COMPARISON


def _is_relu(op: Op) -> bool:
    if not wraps_corner(op) or len(op.inputs) != 1 or [inner.name for inner in op.bodies[0].ops] != ["max"]:
        return False
    return [np.any(number) for number in op.bodies[0].literals.values()] == [False]


def _switches(program: Program) -> dict[int, _Switch]:
    """Find the operations that choose by the sign of a real value, keyed by their positions in the program.

    Every value is written as a `_Multiple`, so that `a - b` and `2 * (b - a)` are seen to be zero together.
    """
    expressions: dict[Hashable, int] = {}
    values: dict[int, _Multiple] = {}
    signs_of: dict[int, _Multiple] = {}  # for each expression that is a sign, its argument
    switches: dict[int, _Switch] = {}

    def numbered(*key: Hashable, factor: float = 1.0) -> _Multiple:
        return _Multiple(expressions.setdefault(key, len(expressions)), factor)

    def is_real(k: int) -> bool:
        return jnp.issubdtype(program.slots[k].dtype, np.floating)

    def read(k: int) -> _Multiple:
        if k in program.literals and not program.slots[k].shape and (is_real(k) or program.slots[k].dtype == int):
            return _Multiple(_ONE, float(program.literals[k]))
        return values[k] if k in values else numbered("input", k)

    def plus(a: _Multiple, b: _Multiple, sign: int) -> _Multiple:
        a, b = sorted([a, b._replace(factor=sign * b.factor)])
        if not (a.factor and b.factor):
            return a if a.factor else b
        if a.expression == b.expression:
            return a._replace(factor=a.factor + b.factor)
        return numbered("sum", a.expression, b.expression, b.factor / a.factor, factor=a.factor)

    def times(a: _Multiple, b: _Multiple) -> _Multiple:
        a, b = sorted([a, b])
        product = b if a.expression == _ONE else numbered("product", a.expression, b.expression)
        return product._replace(factor=a.factor * b.factor)

    for k, op in enumerate(program.ops):
        given = [read(value) for value in op.inputs]
        if op.name in _SAME_VALUES or op.name == "neg":
            results = [given[0]._replace(factor=-given[0].factor if op.name == "neg" else given[0].factor)]
        elif op.name in ("add", "sub"):
            results = [plus(given[0], given[1], 1 if op.name == "add" else -1)]
        elif op.name == "mul":
            results = [times(*given)]
        elif op.name == "div" and is_real(op.inputs[0]) and given[1].factor:
            divisor = given[1] if given[1].expression == _ONE else numbered("inverse", given[1].expression)
            results = [times(given[0], divisor._replace(factor=1 / given[1].factor))]
        else:
            results = [numbered(op.primitive, place, *op.signature.items(), *given) for place in range(len(op.outputs))]
        values.update(zip(op.outputs, results, strict=True))

        if not (op.inputs and is_real(op.inputs[0])):
            continue
        if op.is_corner and (op.name in ("max", "min") or _compares(op)):
            switches[k] = _Switch(plus(given[0], given[1], -1))
        elif (op.is_corner and op.name == "abs") or _is_relu(op):
            switches[k] = _Switch(given[0])
        elif op.is_corner and op.name == "sign":
            signs_of[results[0].expression] = given[0]
        elif op.name == "mul" and all(value.expression != _ONE for value in given):
            for place in (place for place, value in enumerate(given) if value.expression in signs_of):
                switches[k] = _Switch(signs_of[given[place].expression], place, given[place].factor)
    return switches
