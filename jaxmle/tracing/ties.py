"""Give a smooth function its true derivatives where the pieces that spell it meet.

At u = 0, JAX differentiates `abs(u)` from the right, `where(u > 0, u, 0)` from the left, and `maximum(u, 0)` halfway.
So `maximum(u, 0) + log1p(exp(-abs(u)))` has the slope 0 there, for 1/2. Here all the operations that switch on the
sign of one value take the same side of its zero. No value changes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.kinks import wraps_corner
from jaxmle.tracing.program import Op, Program, digest

# The side of a - b = 0 whose formula a comparison of a with b chooses there.
_SIDE_OF_COMPARISON = {"ge": 1, "lt": 1, "gt": -1, "le": -1}
_KEEPS_SIGN = frozenset({"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"})
_ZERO = -1


class _OneSided(Primitive):
    """`abs`, `max` or `min`, differentiated at a tie as it is just above (side 1) or below (-1) a - b = 0."""

    def __init__(self, name: str, side: int) -> None:
        super().__init__(name)
        self._side = side

    def bind(self, a: Array, b: Array = 0.0, **_: object) -> Array:  # type: ignore[override]
        is_above = a >= b if self._side > 0 else a > b
        if self.name == "abs":
            return jnp.where(is_above, a, 0 - a)
        # A NaN in either argument must reach the result.
        takes_a = (is_above if self.name == "max" else a < b if self._side > 0 else a <= b) | jnp.isnan(a)
        return jnp.where(takes_a, a, b)


_ONE_SIDED = {(name, side): _OneSided(name, side) for name in ("abs", "max", "min") for side in (-1, 1)}


class _Signed(NamedTuple):
    """A value as a sign times an expression. Two values of one `expression` are zero together."""

    expression: int
    sign: int


def with_consistent_ties(program: Program, sources: Iterable[int]) -> Program:
    """The same function, in which the corners that `sources` reach agree on their side of each tie."""
    if sum(op.is_corner or wraps_corner(op) for op in program.ops) < 2:
        return program
    moving, ops = program.downstream(sources, blocked_by=["stop_gradient"]), list(program.ops)
    sharing = defaultdict[int, dict[int, int]](dict)
    for place, switch in _switches(program).items():
        if not moving.isdisjoint(ops[place].inputs):
            sharing[switch.expression][place] = switch.sign
    for signs in sharing.values():
        if len({(ops[place].name, sign) for place, sign in signs.items()}) < 2:
            continue
        # A comparison cannot change its side without changing a value, so the others follow the first.
        sides = [sign * side for place, sign in signs.items() if (side := _fixed_side(ops[place]))]
        for place, sign in signs.items():
            if primitive := _ONE_SIDED.get((ops[place].name, sign * (sides or [1])[0])):
                ops[place] = ops[place]._replace(primitive=primitive)
    return program if all(a is b for a, b in zip(ops, program.ops, strict=True)) else replace(program, ops=tuple(ops))


def _fixed_side(op: Op) -> int:
    """0 for an operation that can take either. The one custom derivative among the switches is relu's."""
    return -1 if op.name == "custom_jvp_call" else _SIDE_OF_COMPARISON.get(op.name, 0)


def _switches(program: Program) -> dict[int, _Signed]:
    """For the place of each operation that chooses by the sign of a real value, that value."""
    expressions: dict[Hashable, int] = {}
    values: dict[int, _Signed] = {}
    switches: dict[int, _Signed] = {}

    def numbered(*key: Hashable, sign: int = 1) -> _Signed:
        return _Signed(expressions.setdefault(key, len(expressions)), sign)

    def read(k: int) -> _Signed:
        if k in values:
            return values[k]
        if k not in program.literals or program.slots[k].shape or not np.isrealobj(program.literals[k]):
            return numbered("input", k)
        number = float(program.literals[k])
        return numbered("number", digest(abs(number)), sign=-1 if number < 0 else 1) if number else _Signed(_ZERO, 1)

    def plus(a: _Signed, b: _Signed, sign: int) -> _Signed:
        first, second = sorted([a, b._replace(sign=sign * b.sign)])
        if first.expression == _ZERO:
            return second
        return numbered("sum", first.expression, second.expression, first.sign * second.sign, sign=first.sign)

    for place, op in enumerate(program.ops):
        given = [read(k) for k in op.inputs]
        is_real = bool(given) and jnp.issubdtype(program.slots[op.inputs[0]].dtype, np.floating)
        if is_real and op.is_corner and (op.name in ("max", "min") or op.name in _SIDE_OF_COMPARISON):
            switches[place] = plus(given[0], given[1], -1)
        elif is_real and len(given) == 1 and ((op.is_corner and op.name == "abs") or wraps_corner(op)):
            switches[place] = given[0]

        if op.name in _KEEPS_SIGN or op.name == "neg":
            results = [given[0]._replace(sign=-given[0].sign if op.name == "neg" else given[0].sign)]
        elif op.name in ("add", "sub"):
            results = [plus(given[0], given[1], 1 if op.name == "add" else -1)]
        elif op.name in ("mul", "div"):
            factors = [x.expression for k, x in zip(op.inputs, given, strict=True) if k not in program.literals]
            sign = given[0].sign * given[1].sign
            results = [
                _Signed(factors[0], sign) if len(factors) == 1 else numbered("product", *sorted(factors), sign=sign)
            ]
        else:
            results = [numbered(op.primitive, k, *op.signature.items(), *given) for k in range(len(op.outputs))]
        values.update(zip(op.outputs, results, strict=True))
    return switches
