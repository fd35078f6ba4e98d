"""The effects given the data, by the normal approximation at their mode: exact in a linear model."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.linalg.cholesky import Factor
from jaxmle.linalg.iterative import IterativePlan
from jaxmle.numerics.dual import Dual, joined
from jaxmle.numerics.immutable import immutable
from jaxmle.regression.effects.system import System

# A combination of more effects than this is solved for, and not summed from entries of the covariance.
_FEW = 24
# Without a factor each variance takes an iterative solve. This is the most of those, times the entries of H.
_MOST_ITERATED = 2e9


@immutable()
class Posterior:
    """The effects' distribution given the data and the coordinates. Its covariance is `variance` times Λ H⁻¹ Λ'.

    H = Q + Λ'Z'WZΛ is the matrix of `system`. The covariance is dense, so it is never formed.
    """

    system: System
    factor: Factor  # of H
    roots: Sequence[Dual]  # each block's root in Λ
    modes: np.ndarray  # of the effects b = Λu
    slopes: np.ndarray  # of the modes, with a row for each coordinate
    variance: float = 1.0
    rounding: float = 0.0  # the likely relative error of a variance, where the effects dwarf the residuals

    def times(self, rows: np.ndarray) -> np.ndarray:
        """Multiply dense `rows` (combinations, effects) by the covariance."""
        solved = self.factor.solve(self.system.scale(self.roots, Dual(rows), True).value)
        return self.variance * self.system.scale(self.roots, Dual(solved)).value

    def departure(self, rng: np.random.Generator) -> np.ndarray:
        """A draw of the effects less their mode."""
        standard = self.factor.correlate(rng.standard_normal(self.factor.plan.length))
        return np.sqrt(self.variance) * self.system.scale(self.roots, Dual(standard)).value

    def variances(self, rows: sparse.csr_array) -> np.ndarray:
        """The variance of the combination of effects in each of the `rows` (combinations, effects)."""
        counts, total = np.diff(rows.indptr), np.zeros(rows.shape[0])
        for batch in self._batches(np.flatnonzero(counts > _FEW)):
            dense = rows[batch].toarray()
            total[batch] = (self.times(dense) * dense).sum(1)
        for count in np.unique(counts[(counts > 0) & (counts <= _FEW)]):
            alike, (a, b) = np.flatnonzero(counts == count), np.tril_indices(count)
            for batch in np.array_split(alike, 1 + len(alike) * count**2 // 2**23):
                places = rows.indptr[batch, None] + np.arange(count)
                index, values = rows.indices[places], rows.data[places]
                terms = values[:, a] * values[:, b] * self._entries(index[:, a], index[:, b])
                total[batch] = terms @ (1.0 + (a != b))
        return total

    @cached_property
    def _known(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The covariances of effects that meet in a fitted row: their rows, their columns and their values."""
        if isinstance(self.system.plan, IterativePlan):  # Its probes are too few to tell one effect's variance.
            return np.zeros(0, int), np.zeros(0, int), np.zeros(0)
        system, inverse = self.system, self.factor.selected_inverse()
        values = joined(system.congruent([Dual(inverse[span]) for span in system.pair_spans], self.roots, True)).value
        return system.left[-len(values) :], system.right[-len(values) :], self.variance * values

    @cached_property
    def _selected(self) -> tuple[pd.Index, np.ndarray]:
        """The known covariances by their flat positions in the lower triangle, and a last one that stands for none."""
        left, right, values = self._known
        return pd.Index((left * self.system.size + right)[left >= right]), np.append(values[left >= right], 0.0)

    @cached_property
    def _diagonal(self) -> np.ndarray:
        """Each effect's variance, or NaN where that is not among the known covariances."""
        (left, right, values), diagonal = self._known, np.full(self.system.size, np.nan)
        diagonal[left[left == right]] = values[left == right]
        return diagonal

    def _entries(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """The covariances of the effects `i` and `j`. Those that meet in no fitted row take a solve for each column."""
        if (i == j).all() and not np.isnan(self._diagonal[i]).any():
            return self._diagonal[i]
        (keys, values), (i, j), size = self._selected, np.sort([i, j], 0).astype(np.int64), self.system.size
        places = keys.get_indexer((j * size + i).ravel()).reshape(i.shape)
        entries, is_lacking = values[places], places < 0
        # The covariance is symmetric, so solve for whichever side has fewer distinct effects.
        (columns, which), others = min(
            ((np.unique(a[is_lacking], return_inverse=True), b[is_lacking]) for a, b in ((i, j), (j, i))),
            key=lambda pair: len(pair[0][0]),
        )
        solved = np.zeros(len(others))
        for batch in self._batches(np.arange(len(columns))):
            in_batch = (batch[0] <= which) & (which <= batch[-1])
            covariances = self.times(1.0 * (columns[batch, None] == np.arange(size)))
            solved[in_batch] = covariances[which[in_batch] - batch[0], others[in_batch]]
        entries[is_lacking] = solved
        return entries

    def _batches(self, items: np.ndarray) -> list[np.ndarray]:
        """Split items that take one solve each into batches that bound the memory."""
        if isinstance(self.system.plan, IterativePlan) and len(items) > (
            most := _MOST_ITERATED // len(self.system.left)
        ):
            raise ValueError(
                f"After approximate=True each random effect's variance takes an iterative solve. This needs "
                f"{len(items):,}, and the limit for this model is {most:,.0f}. Ask predict for the errors of fewer "
                "rows, or leave out the random effects."
            )
        count = min(len(items), 1 + len(items) * (self.system.size + len(self.system.plan.rows)) // 2**22)
        return np.array_split(items, count) if count else []
