"""Correlations along a series that are worked out for all lags or visits at once: ARMA and ante-dependence."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product

import numpy as np
import pandas as pd

from jaxmle.covariances.entries import LogLinear, Multiplied, Picked
from jaxmle.covariances.precision import Entries, Jet, OfRows
from jaxmle.covariances.structure import MOST_DENSE, Cells, Structure
from jaxmle.linalg.indexing import gather
from jaxmle.numerics.arrays import Array, Numeric, namespace, pytree
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import BOTH_EDGES, Constraint, Parameter, Setting, constrained, within
from jaxmle.problem.parameters import Entry

MOST_ORDER = 12
# The most that a window may leave out of a series' log-likelihood.
_NEGLIGIBLE = 1e-5
# A fit is tried from other starts if a partial autocorrelation's standard error is above the first, or if the first
# lags' coefficients cancel to within the second.
_VAGUE, _CANCELLED = 0.1, 0.3
# A series of up to so many values is never cut; and the most entries in the precision of those that are.
_WHOLE, _MOST_LINKS = 96, 1e8
# The first autoregressive and moving-average coefficients of those starts: near where the two cancel, and the edges.
_OTHER_STARTS = (0.9, -0.8), (-0.9, 0.8), (0.7, -0.98), (-0.7, 0.98)


@immutable()
class TabledStructure(Structure):
    """A structure whose correlations are looked up in a table, which a subclass gives by `_table`."""

    def entries(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> Entries:
        if self.kind.has_variances:
            self.require_fitted(first, left, second, right)
        (table, source), every = self._table(first, left, second, right), np.eye(self.size)
        correlations = Picked(table, every[self.scale_count :], np.arange(table.count))
        if any(cells.scales is not None or cells.offset is not None for cells in (first, second)):
            return Multiplied(self._scales(first, left, second, right), replace(correlations, source=source))
        examples = np.zeros(table.count, np.intp)  # Pairs with one correlation then have one covariance too.
        examples[source] = np.arange(len(source))
        return Picked(
            Multiplied(self._scales(first, left[examples], second, right[examples]), correlations), every, source
        )

    def _table(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> tuple[Entries, np.ndarray]:
        """Correlations in the coordinates that follow the scales, and which of them each pair of cells has."""
        raise NotImplementedError

    def _scales(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> LogLinear:
        """For each pair, the product of its standard deviations."""
        design, offset = np.zeros((len(left), self.size)), np.zeros(len(left))
        for cells, rows in (first, left), (second, right):
            of_cells = self._scale_design(cells, rows)
            design[:, : self.scale_count] += 1.0 if of_cells is None else of_cells
            offset += 0.0 if cells.offset is None else cells.offset[rows]
        return LogLinear(design.T.copy(), offset)


@pytree("places")
class AdjacentProducts:
    """The correlations among all `places`, row by row, where each is the product of those of the neighbours between.

    The upper triangle is U = (I - N)⁻¹, where N has the neighbours' correlations tanh(z / 2) above its diagonal. So
    dU = U dN U.
    """

    places: int

    @property
    def count(self) -> int:
        return self.places**2

    def values(self, z: Array, of_rows: OfRows) -> Array:
        upper = self._upper(z)
        return (upper + upper.T - np.eye(self.places)).ravel()

    def expand(self, z: Array) -> Jet:
        upper, rho = self._upper(z), namespace(z).tanh(z / 2)
        slope = (1 - rho**2) / 2
        half = slope[:, None, None] * upper.T[:-1, :, None] * upper[1:, None]

        def curvature(weights: Array) -> Array:
            square = weights.reshape(upper.shape)
            inner = (upper.T @ (square + square.T) @ upper.T)[:-1, 1:]
            across = slope[:, None] * inner * upper[1:, :-1] * slope
            return across + across.T - np.eye(len(z)) * inner * rho * slope

        value = (upper + upper.T - np.eye(self.places)).ravel()
        return Jet(value, (half + half.mT).reshape(len(z), self.count), curvature)

    def _upper(self, z: Array) -> Array:
        xp, is_later = namespace(z), np.triu(np.ones((self.places, self.places), bool), 1)
        steps = xp.where(is_later, xp.concatenate([np.ones(1), xp.tanh(z / 2)]), 1.0)
        return xp.cumprod(steps, axis=1) * ~is_later.T


@immutable()
class AnteStructure(TabledStructure):
    """First-order ante-dependence: a standard deviation for each visit, and a correlation for each adjacent pair."""

    @cached_property
    def entry_labels(self) -> list[str]:
        return [f"{a},{b}" for a, b in pairwise(self.cells.places.labels)]

    def _shapes(self) -> dict[str, Parameter]:
        return {"rho": within(np.full(len(self.entry_labels), 0.3), -1.0, 1.0)}

    def _table(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> tuple[Entries, np.ndarray]:
        count = len(self.cells.places.points)
        return AdjacentProducts(count), first.slots[left].astype(np.intp) * count + second.slots[right]


@immutable()
class Stationary(Constraint):
    """The coefficients of a stationary autoregression, or with a `sign` of -1 those of an invertible moving average.

    The partial autocorrelations are tanh(z / 2), and Durbin and Levinson's recursion gives the coefficients.
    """

    sign: int
    requirement = "be the coefficients of a stationary and invertible process"
    min_ndim = 1
    holds_entries = False

    def constrain(self, z: Array, setting: Setting) -> Array:
        xp = namespace(z)
        partial = self.sign * xp.tanh(z / 2)
        coefficients = partial[..., :0]
        for k in range(z.shape[-1]):
            last = partial[..., k : k + 1]
            coefficients = xp.concatenate([coefficients - last * coefficients[..., ::-1], last], -1)
        return self.sign * coefficients

    def unconstrain(self, setting: Setting) -> Array:
        xp, coefficients, partial = namespace(setting), self.sign * setting.start, list[Array]()
        while coefficients.shape[-1]:
            rest, last = coefficients[..., :-1], coefficients[..., -1:]
            coefficients, partial = (rest + last * rest[..., ::-1]) / (1 - last**2), [last, *partial]
        return 2 * xp.arctanh(self.sign * xp.concatenate(partial, -1))

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        return self.constrain(z + 1e-100j * dz, setting).imag * 1e100  # A complex step, which is exact to rounding.

    def edges(self, setting: Setting) -> Numeric:
        return BOTH_EDGES

    def on_edge(self, pinned: Array, values: Array) -> Array:
        return pinned | pinned.any(-1, keepdims=True)


@pytree("p")
class Autocorrelations:
    """Those of an ARMA process at some lags, the first of which is 0. Its coordinates are as in `Stationary`.

    The process is Σ θ_j x(t - j) with θ_0 = 1, for an autoregression x with coefficients φ and autocorrelations r. So
    its autocovariance at lag h is proportional to Σ_d c_d r(|h + d|) for d from -q to q, where c_d = Σ_j θ_j θ_(j+|d|).
    With A the companion matrix of φ, r(h) is the first entry of Aʰ (r(0), ..., r(p - 1)), which squaring reaches in
    log h steps.

    The arithmetic is on hyper-dual numbers. A first axis holds a value, its derivatives in z_a and in z_b, and the
    mixed one; and the next two run over a and b.
    """

    p: int
    bits: Array  # (digits, lags of x): those lags in binary, the lowest digit first
    shifted: Array  # (2q + 1, lags): which of the lags of x is |h + d|

    @property
    def count(self) -> int:
        return self.shifted.shape[1]

    def values(self, z: Array, of_rows: OfRows) -> Array:
        return self._hyper_dual(z, np.zeros((1, len(z))))[0, 0, 0]

    def expand(self, z: Array) -> Jet:
        table = self._hyper_dual(z, np.eye(len(z)))
        return Jet(table[0, 0, 0], table[1, :, 0], lambda weights: table[3] @ weights)

    def _hyper_dual(self, z: Array, directions: np.ndarray) -> Array:
        xp, p, a, b = namespace(z, self), self.p, directions[:, None], directions[None]
        slope = (1 - (rho := xp.tanh(z / 2)) ** 2) / 2
        partial = xp.stack(xp.broadcast_arrays(rho, slope * a, slope * b, -rho * slope * a * b))
        one = np.eye(4, 1)[..., None, None] * np.ones((*partial.shape[1:3], 1))
        phi, r = _levinson(partial[..., :p], one)
        theta = xp.concatenate([one, -_levinson(-partial[..., p:], one)[0]], -1)

        of_x = one * ~self.bits.any(0)
        if p:
            power = xp.concatenate([phi[..., None, :], one[..., None] * np.eye(p - 1, p)], -2).mT
            states = r[..., None, :p]
            for digit in self.bits:
                states = xp.where(digit[:, None], _times(states, power, operator.matmul), states)
                power = _times(power, power, operator.matmul)
            of_x = states[..., 0]
        q, covariance = theta.shape[-1] - 1, 0 * one
        for d in range(-q, q + 1):
            weight = _times(theta[..., abs(d) :], theta[..., : q + 1 - abs(d)]).sum(-1, keepdims=True)
            covariance = covariance + _times(weight, gather(of_x, self.shifted[q + d]))
        v, va, vb, vab = covariance[..., :1]
        return _times(covariance, xp.stack([1 / v, -va / v**2, -vb / v**2, 2 * va * vb / v**3 - vab / v**2]))


def _times(x: Array, y: Array, product: Callable[[Array, Array], Array] = operator.mul) -> Array:
    """A bilinear `product` of two hyper-dual arrays."""
    parts = product(x[0], y)
    mixed = parts[3] + product(x[1], y[2]) + product(x[2], y[1]) + product(x[3], y[0])
    return namespace(x, y).stack([parts[0], parts[1] + product(x[1], y[0]), parts[2] + product(x[2], y[0]), mixed])


def _levinson(partial: Array, one: Array) -> tuple[Array, Array]:
    """From hyper-dual partial autocorrelations, an autoregression's coefficients and autocorrelations from lag 0."""
    xp, phi, r, variance = namespace(partial), partial[..., :0], one, one
    for k in range(partial.shape[-1]):
        last = partial[..., k : k + 1]
        following = _times(last, variance) + _times(phi, r[..., :0:-1]).sum(-1, keepdims=True)
        phi, r = xp.concatenate([phi - _times(last, phi[..., ::-1]), last], -1), xp.concatenate([r, following], -1)
        variance = _times(variance, one - _times(last, last))
    return phi, r


@immutable()
class ArmaStructure(TabledStructure):
    """A stationary, invertible ARMA(p, q) process, with `sd` as the standard deviation of the process itself.

    A long series is cut into runs of `kind.window` values, and each run depends on the past through the one before.
    What that leaves out dies away geometrically with the window, and `needed_window` says when it is negligible.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        p, q = self.kind.options["p"], self.kind.options["q"]
        if not 0 < p + q <= MOST_ORDER:
            raise ValueError(f"In {self.term.syntax.source}, p + q must be from 1 to {MOST_ORDER}.")

    def labels(self, entry: Entry) -> list[object]:
        return [f"lag {k + 1}" for k in range(entry.fixed.size)] if entry.shape else []

    @property
    def dense_work(self) -> float:
        return 0.0

    def needed_window(self, z: np.ndarray) -> int:
        """The partial correlations of values more than a window apart measure what that window leaves out."""
        structure = self
        while self._sizes.max() > max(_WHOLE, 3 * (window := structure.kind.window)):
            precision = structure.precision
            inverses, first, squares = precision.expand(z).value, 0, 0.0
            for size, counts in zip(precision.sizes, precision.counts, strict=True):
                matrices = inverses[first : (first := first + len(counts) * size**2)].reshape(-1, size, size)
                diagonal = matrices.diagonal(0, 1, 2)
                if window < size <= 2 * window:
                    squares += counts @ (np.triu(matrices, window) ** 2 / diagonal[:, None] / diagonal[..., None]).sum(
                        (1, 2)
                    )
            if not squares > _NEGLIGIBLE**2:
                break
            if 3 * window >= MOST_DENSE:
                raise ValueError(
                    f"In {self.term.syntax.source}, the moving average has a root too near 1 for a series of over "
                    f"{MOST_DENSE:,} values. Was the series differenced once too often?"
                )
            structure = replace(self, kind=replace(self.kind, window=min(3 * window // 2, MOST_DENSE // 3)))
        return window

    def start(self, residuals: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        """The first coefficients are the best on a grid, by the errors with which they predict the first residuals."""
        z, grid = super().start(residuals, variance), np.linspace(-0.84, 0.84, 8)
        if residuals is None:
            return z
        has = [self.kind.options[order] > 0 for order in "pq"]
        pairs = np.array(list(product(*(grid if is_used else [0.0] for is_used in has))))
        series, length = np.pad(residuals[:, self._order[:3000]], ((0, 0), (1, 0))), 40
        # Each pair's filter (1 - φB) / (1 + θB), and the lagged products that its squared errors are made of.
        filters = np.c_[np.ones(len(pairs)), -pairs.sum(1)[:, None] * (-pairs[:, 1:]) ** np.arange(length - 1)]
        codes, lags = np.r_[-1, self.cells.codes[self._order[:3000]]], np.arange(length)
        products = [(series[:, k:] * np.roll(series, k, 1)[:, k:]) @ (codes == np.roll(codes, k))[k:] for k in lags]
        squares = ((filters @ np.transpose(products)[:, abs(lags - lags[:, None])]) * filters).sum(-1)
        z[:, self._firsts] = 2 * np.arctanh(pairs[squares.argmin(1)][:, has])
        return z

    def other_starts(self, z: np.ndarray, stderr: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        partial, has = np.tanh(z / 2), [self.kind.options[order] > 0 for order in "pq"]
        is_vague = ~(stderr < 2 * _VAGUE / (1 - partial**2).clip(1e-12))[:, self.scale_count :].all(1)
        is_vague |= all(has) & (abs(partial[:, self._firsts].sum(1)) < _CANCELLED)
        for pair in np.array(_OTHER_STARTS)[:, has] if has[1] else ():
            start = np.zeros(self.size)
            start[self._firsts] = 2 * np.arctanh(pair)
            yield is_vague, np.arange(self.scale_count, self.size), start[self.scale_count :]

    @property
    def _firsts(self) -> list[int]:
        """The coordinates of the first autoregressive and the first moving-average lag, where it has those."""
        p, q = self.kind.options["p"], self.kind.options["q"]
        return [self.scale_count] * (p > 0) + [self.scale_count + p] * (q > 0)

    def _shapes(self) -> dict[str, Parameter]:
        shapes = {}
        for name, order, sign, first in ("ar", "p", 1, 0.3), ("ma", "q", -1, 0.1):
            if (count := self.kind.options[order]) == 1:
                shapes[name] = within(first, -1.0, 1.0)
            elif count:
                shapes[name] = constrained(first * np.eye(count)[0], Stationary(sign))
        return shapes

    def _table(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> tuple[Entries, np.ndarray]:
        s, t = (cells.places.points[cells.slots, 0][rows] for cells, rows in ((first, left), (second, right)))
        if (fractions := np.r_[s, t] % 1).any():
            raise ValueError(f"{self.term.syntax.source} counts whole lags, but has {np.r_[s, t][fractions.argmax()]}.")
        source, lags = pd.factorize(np.r_[0, abs(s - t).astype(np.int64)])
        q = self.kind.options["q"]
        of_x, shifted = np.unique(abs(lags + np.arange(-q, q + 1)[:, None]), return_inverse=True)
        bits = (of_x >> np.arange(max(1, int(of_x[-1]).bit_length()))[:, None]) % 2 == 1
        return Autocorrelations(self.kind.options["p"], bits, shifted.reshape(-1, len(lags))), source[1:]

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray | float]]:
        """A short series is whole. A long one is its pairs of adjacent runs, less the runs that two pairs share."""
        sizes, window = self._sizes, self.kind.window
        if 5 * window * sizes.sum() > _MOST_LINKS and sizes.max() > _WHOLE:
            raise ValueError(
                f"{self.term.syntax.source} has {sizes.sum():,} values, and with a window of {window} the limit is "
                f"{_MOST_LINKS / 5 / window:,.0f}. ar1 and exp have no limit."
            )
        counts = np.where(sizes > max(_WHOLE, 3 * window), (sizes - 1) // window, sizes > 0)
        groups = np.arange(len(sizes)).repeat(counts)
        skipped = window * (np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups])
        starts, left = (np.cumsum(sizes) - sizes)[groups] + skipped, sizes[groups] - skipped
        lengths = np.where(counts[groups] > 1, left.clip(max=2 * window), left)
        for length in np.unique(lengths):
            yield self._order[starts[lengths == length, None] + np.arange(length)], 1.0
        if skipped.any():
            yield self._order[starts[skipped > 0, None] + np.arange(window)], -1.0

    def _neighbours(self, new: Cells, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A new value is predicted from at least a window of fitted ones on each side, where there are so many."""
        sizes, window, codes = self._sizes, self.kind.window, new.codes[rows]
        firsts, lengths = (np.cumsum(sizes) - sizes)[codes], sizes[codes].clip(max=max(_WHOLE, 3 * window))
        runs = (self._following(new, rows) - firsts) // window
        starts = firsts + ((runs - 1) * window).clip(0, sizes[codes] - lengths)
        for start, alike in pd.Series(starts).groupby(starts).indices.items():
            yield rows[alike], self._order[None, start : start + lengths[alike[0]]]
