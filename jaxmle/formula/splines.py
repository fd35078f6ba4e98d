"""Penalized regression splines: functions that span a space of curves, and the roughness of each.

A curve is a sum of a spline's functions, f = Σ β_i b_i, and its roughness is Σ d_i β_i². Those with d_i = 0 span the
polynomials that the roughness ignores. The constructions are those of Wood (2003) for thin plates, and of Wood (2017)
for cubic splines and tensor products.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
from scipy import linalg, sparse

from jaxmle.numerics.immutable import immutable

# A thin plate is built on at most this many of the distinct points.
MOST_KNOTS = 2_000
# Beside the largest, a thin plate's roughness below this is rounding error.
_LEAST_ROUGHNESS = 3e-15
# Each round of subspace iteration gains about a digit in the last eigenvector, and more in the others.
_ROUNDS = 4
_BLOCK = 2**16  # numbers in the cache


@immutable()
class Cubic:
    """Cubic splines of one variable, which go on straight past the end knots, or else repeat.

    `table` (2 * knots, functions) has their values at the `knots`, and below those their second derivatives.
    """

    knots: np.ndarray
    table: np.ndarray
    is_cyclic: bool = False

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The functions at the points `x` (rows, 1), in shape (rows, functions)."""
        knots, x, count = self.knots, x[:, 0], len(self.knots)
        x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0]) if self.is_cyclic else x
        left = np.searchsorted(knots[1:-1], x).astype(np.int32)
        gap = np.diff(knots)[left]
        after = (x - knots[left]) / gap
        before, bend = 1 - after, after * (after - 1) * gap * gap / 6
        weights = np.column_stack([before, after, bend * (1 + before), bend * (1 + after)])
        index = left[:, None] + np.array([0, 1, count, count + 1], np.int32)
        starts = np.arange(0, index.size + 1, 4, dtype=np.int32)
        return sparse.csr_array((weights.ravel(), index.ravel(), starts), (len(x), 2 * count)) @ self.table


@immutable()
class Radial:
    """Sums of a thin plate's radial functions, which are centred at the `knots` and weighted by the `table`."""

    knots: np.ndarray  # (knots, dimensions)
    table: np.ndarray  # (knots, functions)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The functions at the points `x` (rows, dimensions), in shape (rows, functions)."""
        return np.concatenate([_radial(part, self.knots) @ self.table for part in _blocks(x, len(self.knots))])


@immutable()
class Spline:
    """The rough functions of a smooth, as products of one function from each of its `margins`.

    `roughness` (margins, functions) has the d_i along each margin, and `powers` (polynomials, variables) the exponents
    of the polynomials that have none. The mask `is_rough` picks the functions from all the products.
    """

    margins: tuple[Cubic | Radial, ...]
    roughness: np.ndarray
    is_rough: np.ndarray
    powers: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The functions at the points `x` (rows, variables), in shape (rows, functions)."""
        parts = (margin(part) for margin, part in zip(self.margins, np.hsplit(x, len(self.margins)), strict=True))
        products = reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(x), a.shape[1] * b.shape[1]), parts)
        return products if self.is_rough.all() else products[:, self.is_rough]


def tensor_product(margins: Sequence[Cubic]) -> Spline:
    """The products of cubic splines, each of which is given by its values at its knots.

    Along one variable, the roughness is the sum of those of the curves through the other variables' knots. An
    orthogonal rotation makes each margin's roughness diagonal, and so all the sums at once.
    """
    rotated, diagonals = zip(*map(_with_diagonal_roughness, margins), strict=True)
    roughness = np.array(np.meshgrid(*diagonals, indexing="ij")).reshape(len(margins), -1)
    powers = np.array(list(itertools.product(*(range(2 - margin.is_cyclic) for margin in margins))))
    is_rough = roughness.sum(0) > 0
    return Spline(rotated, roughness[:, is_rough], is_rough, powers)


def cubic(knots: np.ndarray, is_cyclic: bool) -> Cubic:
    """The natural or cyclic cubic splines that are 1 at one knot and 0 at the others.

    With gaps h, values f and second derivatives s, the slope is continuous at a knot j between i and k if

        h_i s_i / 6 + (h_i + h_j) s_j / 3 + h_j s_k / 6 = (f_k - f_j) / h_j - (f_j - f_i) / h_i.
    """
    gaps, count = np.diff(knots), len(knots)
    values = np.eye(count - is_cyclic)[np.arange(count) % (count - is_cyclic)]
    free = values if is_cyclic else values[:, 1:-1]  # the second derivatives that are not zero
    jumps = -np.diff(free, axis=0).T @ (np.diff(values, axis=0) / gaps[:, None])
    bends = free @ np.linalg.solve(_mass(gaps, free), jumps)
    if is_cyclic:
        return Cubic(knots, np.vstack([values, bends]), True)
    first = values[0] - (values[1] - values[0]) / gaps[0] + gaps[0] * bends[1] / 6
    last = values[-1] + (values[-1] - values[-2]) / gaps[-1] + gaps[-1] * bends[-2] / 6
    return _natural(knots, np.vstack([first, values, last]), bends)


def thin_plate(points: np.ndarray, rank: int) -> Spline:
    """The thin-plate regression spline of this `rank`, on distinct, sorted `points` (count, dimensions).

    The full spline is Σ δ_j η(|x - x_j|) plus a polynomial, where δ is orthogonal to the polynomials at the points. Its
    roughness is δ'Eδ, with E_ij = η(|x_i - x_j|). Here δ is confined to E's `rank` eigenvectors of largest eigenvalue.
    """
    knots = points[np.linspace(0, len(points) - 1, min(len(points), max(MOST_KNOTS, rank))).round().astype(int)]
    x, powers = knots[:, 0], plate_powers(knots.shape[1])
    if is_line := knots.shape[1] == 1:
        values, vectors = _leading_eigenvectors(lambda v: _distance_sums(x, v, 3), len(x), rank, 2 * rank + 4)
    else:
        kernel = np.empty((len(x), len(x)))
        for rows in _blocks(np.arange(len(x)), len(x)):
            kernel[rows] = _radial(knots[rows], knots)
        values, vectors = _leading_eigenvectors(lambda v: kernel @ v, len(x), rank, 3 * rank)
    allowed = np.linalg.qr(vectors.T @ monomials(knots, powers), "complete")[0][:, len(powers) :]
    roughness, rotation = np.linalg.eigh(allowed.T * values @ allowed)
    is_kept = roughness > _LEAST_ROUGHNESS * abs(values).max()
    weights = vectors @ (allowed @ rotation[:, is_kept])
    functions: Cubic | Radial = Radial(knots, weights)
    if is_line:  # They are natural cubic splines, which are far quicker to evaluate from their knots.
        at_knots = _distance_sums(np.r_[x[0] - 1, x, x[-1] + 1], np.pad(weights, ((1, 1), (0, 0))), 3)
        functions = _natural(x, at_knots, 6 * _distance_sums(x, weights, 1))
    return Spline((functions,), roughness[None, is_kept], np.ones(is_kept.sum(), bool), powers)


def plate_margin(points: np.ndarray, rank: int) -> Cubic:
    """The thin plate of one variable as a margin: its curves that are 1 at one of `rank` evenly spaced places."""
    (curves,) = thin_plate(points, rank).margins
    assert isinstance(curves, Cubic)
    lines = np.pad(monomials(curves.knots[:, None], plate_powers(1)), ((0, len(curves.knots)), (0, 0)))
    whole = replace(curves, table=np.hstack([lines, curves.table]))
    places = np.linspace(points[0], points[-1], whole.table.shape[1])
    return replace(whole, table=np.linalg.solve(whole(places).T, whole.table.T).T)


def plate_powers(dimensions: int) -> np.ndarray:
    """The exponents of the polynomials that a thin plate leaves alone: lines and planes, or quadratics in space."""
    order = max(2, dimensions)
    return np.array([p[::-1] for p in itertools.product(range(order), repeat=dimensions) if sum(p) < order])


def monomials(x: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """The products of `powers` (monomials, variables) of the points `x` (rows, variables): (rows, monomials)."""
    columns = np.ones((len(powers), len(x)))
    for k, variable in zip(*np.nonzero(powers), strict=True):
        columns[k] *= x[:, variable] ** int(powers[k, variable])
    return columns.T


def _natural(knots: np.ndarray, values: np.ndarray, bends: np.ndarray) -> Cubic:
    """Splines with a straight piece at each end. `values` has a row for a point at distance 1 past each end knot."""
    return Cubic(np.r_[knots[0] - 1, knots, knots[-1] + 1], np.vstack([values, np.pad(bends[1:-1], ((2, 2), (0, 0)))]))


def _mass(gaps: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The integrals of the products of functions that are straight between their `heights` (knots, functions)."""
    root = _mass_root(gaps, heights)
    return root.T @ root


def _mass_root(gaps: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """R with R'R = `_mass`. The square of a line from a to b has the mean (a + b)² / 4 + (a - b)² / 12."""
    parts = (heights[1:] + heights[:-1]) / 2, np.diff(heights, axis=0) / 12**0.5
    return np.vstack([np.sqrt(gaps)[:, None] * part for part in parts])


def _with_diagonal_roughness(curves: Cubic) -> tuple[Cubic, np.ndarray]:
    """An orthogonal rotation of the functions that makes the integral of f''² diagonal, and that diagonal."""
    root = _mass_root(np.diff(curves.knots), curves.table[len(curves.knots) :])
    _, lengths, rotation = np.linalg.svd(root, full_matrices=False)
    lengths[curves.is_cyclic - 2 :] = 0.0
    return replace(curves, table=curves.table @ rotation.T), lengths**2


def _leading_eigenvectors(
    times: Callable[[np.ndarray], np.ndarray], size: int, count: int, searched: int
) -> tuple[np.ndarray, np.ndarray]:
    """The `count` eigenvalues of largest size, with their vectors, of the symmetric matrix that `times` applies.

    They come from subspace iteration on `searched` vectors.
    """
    if size > 2 * searched:
        basis = np.random.default_rng(0).uniform(-1, 1, (size, searched))
        for _ in range(_ROUNDS - 1):  # An LU decomposition keeps the vectors apart for a fifth of the work of a QR.
            basis = linalg.lu(times(basis), permute_l=True, check_finite=False)[0]
        basis = linalg.qr(times(basis), mode="economic", check_finite=False)[0]
    else:
        basis = np.eye(size)
    values, rotation = np.linalg.eigh(basis.T @ times(basis))
    largest = np.argsort(-abs(values))[:count]
    return values[largest], basis @ rotation[:, largest]


def _distance_sums(x: np.ndarray, weights: np.ndarray, power: int) -> np.ndarray:
    """Σ_j |x_i - x_j|^power w_j at each of the sorted `x`, for an odd power and each column w of `weights`.

    The binomial theorem turns that into running sums, so the work grows only with the number of points.
    """
    total, moved = np.zeros(weights.shape[::-1]), weights.T.copy()
    for k in range(power + 1):
        running = np.cumsum(moved, 1)
        running -= running[:, -1:] / 2
        total *= x
        total += 2 * math.comb(power, k) * running
        moved *= -x
    return total.T


def _radial(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """η of each point's distance r from each knot, up to a factor: r² log r in the plane, and r³ in space."""
    left = np.column_stack([-2 * x, np.vecdot(x, x), np.ones(len(x))])
    squares = left @ np.vstack([knots.T, np.ones(len(knots)), np.vecdot(knots, knots)])
    np.maximum(squares, np.finfo(float).tiny, out=squares)
    squares *= np.log(squares) if x.shape[1] == 2 else np.sqrt(squares)
    return squares


def _blocks(x: np.ndarray, width: int) -> list[np.ndarray]:
    return np.array_split(x, 1 + len(x) * width // _BLOCK)
