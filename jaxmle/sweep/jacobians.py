"""The Jacobian of an array in the parameters, held as a few designs, and the blocks X'WX that pairs of them give."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from jaxmle.numerics.immutable import immutable
from jaxmle.sweep.compact import ONE, Shape, arranged, joint_shape, laid_out, lifted, memory_order, times, total

# From so many columns on, half of a symmetric product is worth a square root of its weights.
FEWEST_FOR_SYMMETRY = 24
# The most designs of a Jacobian that are left apart where they could be merged, and the most in all.
MOST_APART, MOST_DESIGNS = 4, 16
# In a design that has to be computed. Only rows that cannot be split into chunks come near this.
MOST_NUMBERS = 2**24


class SweepError(ArithmeticError):
    """The sweep cannot give these derivatives well, so ordinary autodiff must."""


@immutable(eq=False)
class SlopeDesign:
    """Slopes of each element of an array in a few parameters, which the last axis runs over.

    An element has the slope `values * gains` in the parameter numbered `index`. All three are compact, and the gains
    vary only where the index does. For X @ W, the values are X, and the index holds the numbers of W's entries.
    """

    index: np.ndarray
    values: np.ndarray
    gains: np.ndarray

    @cached_property
    def shape(self) -> Shape:
        return joint_shape(self.index.shape, self.values.shape)

    @cached_property
    def arranged_values(self) -> np.ndarray:
        return arranged(self.values)

    def map(self, move: Callable[[np.ndarray], np.ndarray]) -> "SlopeDesign":
        """The design of an array whose elements have been moved."""
        return SlopeDesign(*(x if x is ONE else move(x) for x in (self.index, self.values, self.gains)))


# The sum of some designs, each times a compact array of multipliers.
Jacobian = dict[SlopeDesign, np.ndarray]


def added(terms: Iterable[tuple[SlopeDesign, np.ndarray]]) -> Jacobian:
    """The Jacobian that is the sum of these designs times their multipliers."""
    jacobian: Jacobian = {}
    for design, multiplier in terms:
        jacobian[design] = jacobian[design] + multiplier if design in jacobian else multiplier
    return jacobian


def merged(jacobian: Jacobian) -> Jacobian:
    """The same Jacobian in few designs, since each pair of them costs a block; or else raise `SweepError`.

    Designs whose elements all have the same parameters, as single coefficients do, become columns of one.
    """
    plain = [design for design in jacobian if design.index.size == design.index.shape[-1]]
    rest = {design: multiplier for design, multiplier in jacobian.items() if design not in plain}
    if len(plain) > MOST_APART:
        index = np.unique(np.concatenate([design.index.ravel() for design in plain]))
        shape = (*joint_shape(*(x.shape for design in plain for x in (design, jacobian[design])))[:-1], len(index))
        values = laid_out(np.zeros(_affordable(shape)), shape)
        for design in plain:
            slopes = times(times(jacobian[design], design.gains), design.values)
            for k, column in enumerate(index.searchsorted(design.index.ravel())):
                values[..., column] += slopes[..., k % slopes.shape[-1]]
        jacobian = rest | {SlopeDesign(index, values, ONE): ONE}
    if len(jacobian) > MOST_DESIGNS:
        raise SweepError
    return jacobian


def _affordable(shape: Shape) -> int:
    """The size of a new design, or `SweepError` if autodiff would need less memory."""
    if (size := math.prod(shape)) > MOST_NUMBERS:
        raise SweepError
    return size


def of_moved(jacobian: Jacobian, move: Callable[[np.ndarray], np.ndarray]) -> Jacobian:
    """The Jacobian of an array whose elements have been moved, as `move` moves those of a compact array."""
    return {design.map(move): x if x is ONE else move(x) for design, x in jacobian.items()}


def of_sum(jacobian: Jacobian, factor: np.ndarray, full: Shape, kept: Shape, most: int) -> Jacobian:
    """The Jacobian of the sum of an array times a constant `factor`, over the axes of `full` where `kept` has 1.

    Where the elements along such an axis have different parameters, their columns are put side by side instead. Past
    `most` columns, this raises `SweepError`.
    """
    result: Jacobian = {}
    for design, multiplier in jacobian.items():
        index, gains = lifted(design.index, len(full) + 1), design.gains
        if joint_shape(multiplier.shape, index.shape) == index.shape:
            gains, multiplier = times(gains, multiplier), ONE
        apart = [axis for axis, length in enumerate(kept) if length == 1 < index.shape[axis]]
        if math.prod(index.shape[axis] for axis in (*apart, -1)) > most:
            raise SweepError
        if (
            all(length <= left for length, left in zip(lifted(design.values, index.ndim).shape, kept, strict=False))
            and not apart
        ):
            result[SlopeDesign(index, design.values, gains)] = total([multiplier, factor], (*full, 1), (*kept, 1))
            continue
        factors = [multiplier, factor, design.arranged_values]
        if sum(x is not ONE for x in factors) > 1:  # Otherwise the factor is the new design, as it stands.
            _affordable(joint_shape((*kept, 1), index.shape))
            factors[1] = arranged(factor)
        values = total(factors, (*full, index.shape[-1]), joint_shape((*kept, 1), index.shape))
        parts = (x if x is ONE else _side_by_side(x, apart, index.shape) for x in (index, values, gains))
        result[SlopeDesign(*parts)] = ONE
    return result


def _side_by_side(x: np.ndarray, axes: list[int], lengths: Shape) -> np.ndarray:
    """Merge some axes into the columns. They and the columns are first stretched to their `lengths`."""
    merged = [len(lengths) - 1, *axes]
    x = lifted(x, len(lengths))
    x = np.broadcast_to(x, [lengths[axis] if axis in merged else length for axis, length in enumerate(x.shape)])
    shape = [1 if axis in merged else length for axis, length in enumerate(x.shape[:-1])]
    rest = list(memory_order(tuple(shape))[0])
    order = [*merged, *(axis for axis in rest if axis not in axes)]
    return x.transpose(order).reshape(-1, *(shape[axis] for axis in rest)).transpose(*np.argsort(rest) + 1, 0)


class HessianBlocks:
    """Collects the weights W of each pair of designs, and then adds up their blocks X'WX."""

    def __init__(self) -> None:
        self._weights: dict[tuple[SlopeDesign, SlopeDesign], np.ndarray] = {}
        self._numbers: dict[SlopeDesign, int] = {}

    def add(self, left: Jacobian, right: Jacobian | None, factors: list[np.ndarray], full: Shape) -> None:
        """Add L'WR + R'WL, where W is the product of the factors over an array of shape `full`; or L'WL without R."""
        terms = list(left.items())
        for k, (a, a_multiplier) in enumerate(terms):
            _require_moderate(a_multiplier)
            for b, b_multiplier in terms[: k + 1] if right is None else right.items():
                _require_moderate(b_multiplier)
                kept = (*joint_shape(a.shape, b.shape)[:-1], 1)
                weights = total([*factors, a_multiplier, b_multiplier], (*full, 1), kept)
                weights = 2 * weights if a is b and right is not None else weights
                first, second = (self._numbers.setdefault(design, len(self._numbers)) for design in (a, b))
                pair = (a, b) if first <= second else (b, a)
                self._weights[pair] = self._weights[pair] + weights if pair in self._weights else weights

    def add_to(self, half: np.ndarray) -> None:
        """Add the blocks to a matrix whose sum with its transpose is the Hessian."""
        for design in self._numbers:
            _require_moderate(design.values)
        while self._weights:
            (a, b), weights = self._weights.popitem()
            places = a.index[..., None] * len(half) + b.index[..., None, :]
            block = _block(a, weights, b, places.shape)
            block = block * ((0.5 if a is b else 1.0) * a.gains[..., None] * b.gains[..., None, :])
            np.add.at(
                half.reshape(-1), places.ravel(), np.broadcast_to(block, joint_shape(block.shape, places.shape)).ravel()
            )


def _block(a: SlopeDesign, weights: np.ndarray, b: SlopeDesign, kept: Shape) -> np.ndarray:
    """X'WX for the values of two designs, summed to the shape `kept`, which ends in the columns of each."""
    shape = a.values.shape
    is_wide = a is b and shape[-1] >= FEWEST_FOR_SYMMETRY and joint_shape(shape, weights.shape) == shape
    if is_wide and not weights.min() < 0 < weights.max():
        root = a.values * np.sqrt(abs(weights))
        block = total([root[..., None], root[..., None, :]], joint_shape((*shape, 1), kept), kept)
        return -block if weights.min() < 0 else block
    # The weights go with the design that leaves the smaller array, once the axes of that one alone are summed.
    first, second = sorted([a.arranged_values[..., None], b.arranged_values[..., None, :]], key=np.size)
    if weights is not ONE:
        weights = weights[..., None]
        if joint_shape(second.shape, first.shape)[:-2] != lifted(first, max(first.ndim, second.ndim)).shape[:-2]:
            first, second = second, first
        columns = (*second.shape[:-2], *first.shape[-2:])
        first = total(
            [first, weights], joint_shape(first.shape, weights.shape), joint_shape(columns, (*kept[:-2], 1, 1))
        )
    return total([first, second], joint_shape(first.shape, second.shape, kept), kept)


def _require_moderate(x: np.ndarray) -> None:
    """Refuse slopes whose squares overflow, since a second derivative that they multiply may have underflowed."""
    if not np.isfinite((flat := x.ravel("K")) @ flat):
        raise SweepError
