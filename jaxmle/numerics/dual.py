"""The product rule for arrays, so that code for a gradient also gives rows of the Hessian without a trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxmle.numerics.arrays import Array, Integer, namespace


@dataclass(slots=True)
class Dual:
    """An array, and its derivatives in some directions along a further first axis. A `change` of None is zero."""

    value: Array
    change: Array | None = None
    __array_ufunc__ = None  # NumPy then leaves arithmetic to this class.

    def __add__(self, other: "Dual | int") -> "Dual":
        if isinstance(other, int):  # the zero that starts a sum
            return self
        return Dual(self.value + other.value, _sum([self.change, other.change]))

    __radd__ = __add__

    def __sub__(self, other: "Dual") -> "Dual":
        return self + other * -1.0

    def __mul__(self, other: "Dual | float") -> "Dual":
        return linear(lambda a, b: a * b, self, other) if isinstance(other, Dual) else linear(lambda a: a * other, self)

    def __getitem__(self, span: Integer | slice) -> "Dual":
        """Index the last axis."""
        return linear(lambda a: a[..., span], self)


def linear(function: Callable[..., Array], *arguments: Dual) -> Dual:
    """Apply a function that is linear in each argument, and that broadcasts over leading axes."""
    values = [argument.value for argument in arguments]
    moving = [(k, argument.change) for k, argument in enumerate(arguments) if argument.change is not None]
    if not moving:
        return Dual(function(*values))
    return Dual(function(*values), _sum([function(*values[:k], change, *values[k + 1 :]) for k, change in moving]))


def joined(parts: Sequence[Dual]) -> Dual:
    """Concatenate along the last axis."""
    if len(parts) == 1:
        return parts[0]
    xp = namespace([(part.value, part.change) for part in parts])
    value = xp.concatenate([part.value for part in parts], -1)
    directions = [len(part.change) for part in parts if part.change is not None]
    if not directions:
        return Dual(value)
    changes = [xp.zeros((directions[0], *part.value.shape)) if part.change is None else part.change for part in parts]
    return Dual(value, xp.concatenate(changes, -1))


def _sum(terms: list[Array | None]) -> Array | None:
    total = None
    for term in terms:
        if term is not None:
            total = term if total is None else total + term
    return total
