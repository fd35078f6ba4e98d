"""The product rule for arrays, so that code for a gradient also gives rows of the Hessian without a trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxmle.numerics.arrays import Array, namespace


@dataclass(slots=True)
class Dual:
    """An array, and its change in some directions along a further first axis. None stands for no change."""

    value: Array
    change: Array | None = None
    __array_ufunc__ = None

    def __add__(self, other: "Dual | int") -> "Dual":
        if isinstance(other, int):  # the zero that starts a sum
            return self
        return Dual(self.value + other.value, _sum([self.change, other.change]))

    __radd__ = __add__

    def __sub__(self, other: "Dual") -> "Dual":
        return self + other * -1.0

    def __mul__(self, other: "Dual | float") -> "Dual":
        return linear(lambda a, b: a * b, self, other) if isinstance(other, Dual) else linear(lambda a: a * other, self)

    def __getitem__(self, span: Any) -> "Dual":
        """Along the last axis."""
        return linear(lambda a: a[..., span], self)


def linear(function: Callable[..., Array], *arguments: Dual) -> Dual:
    """Apply a function that is linear in each argument, and that broadcasts over leading axes."""
    values = [argument.value for argument in arguments]
    moving = [(k, argument.change) for k, argument in enumerate(arguments) if argument.change is not None]
    if not moving:
        return Dual(function(*values))
    return Dual(function(*values), _sum([function(*values[:k], change, *values[k + 1 :]) for k, change in moving]))


def joined(parts: Sequence[Dual]) -> Dual:
    """Along the last axis."""
    if len(parts) == 1:
        return parts[0]
    xp = namespace([(part.value, part.change) for part in parts])
    value, count = (
        xp.concatenate([part.value for part in parts], -1),
        [len(p.change) for p in parts if p.change is not None],
    )
    if not count:
        return Dual(value)
    changes = [xp.zeros((count[0], *p.value.shape)) if p.change is None else p.change for p in parts]
    return Dual(value, xp.concatenate(changes, -1))


def _sum(terms: list[Array | None]) -> Array | None:
    total = None
    for term in terms:
        total = term if total is None else total if term is None else total + term
    return total
