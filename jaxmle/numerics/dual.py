"""The product rule for arrays, so that code for a gradient also gives rows of the Hessian without a trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import mul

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
        return Dual(self.value + other.value, _sum(self.change, other.change))

    __radd__ = __add__

    def __sub__(self, other: "Dual") -> "Dual":
        return self + other * -1.0

    def __mul__(self, other: "Dual | float") -> "Dual":
        if not isinstance(other, Dual):
            return Dual(self.value * other, None if self.change is None else self.change * other)
        if self.change is None or other.change is None:
            return linear(mul, self, other)
        # In one expression, NumPy adds into a large temporary and spares the pages of a third.
        return Dual(self.value * other.value, self.change * other.value + self.value * other.change)

    def __getitem__(self, span: Integer | slice) -> "Dual":
        """Index the last axis."""
        return Dual(self.value[..., span], None if self.change is None else self.change[..., span])


def linear(function: Callable[..., Array], first: Dual, second: Dual | None = None) -> Dual:
    """Apply a function that is linear in each of its one or two arguments, and that broadcasts over leading axes."""
    if second is None:
        return Dual(function(first.value), None if first.change is None else function(first.change))
    by_first = None if first.change is None else function(first.change, second.value)
    by_second = None if second.change is None else function(first.value, second.change)
    return Dual(function(first.value, second.value), _sum(by_first, by_second))


def joined(parts: Sequence[Dual]) -> Dual:
    """Concatenate along the last axis."""
    if len(parts) == 1:
        return parts[0]
    xp = namespace(*[part.value for part in parts], *[part.change for part in parts])
    value = xp.concatenate([part.value for part in parts], -1)
    directions = [len(part.change) for part in parts if part.change is not None]
    if not directions:
        return Dual(value)
    changes = [xp.zeros((directions[0], *part.value.shape)) if part.change is None else part.change for part in parts]
    return Dual(value, xp.concatenate(changes, -1))


def _sum(first: Array | None, second: Array | None) -> Array | None:
    return second if first is None else first if second is None else first + second
