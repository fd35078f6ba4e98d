"""The effects given the data, by the normal approximation at their mode: exact in a linear model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.linalg.cholesky import Factor
from jaxmle.numerics.dual import Dual, joined
from jaxmle.regression.system import System

# A combination of more effects than this takes a solve of its own.
_FEW = 24


@dataclass(frozen=True)
class Posterior:
    """The covariance of the effects, given the coordinates, is `variance` times Λ H⁻¹ Λ'."""

    system: System
    factor: Factor
    roots: Sequence[Dual]
    modes: np.ndarray
    slopes: np.ndarray  # of the modes, with a row for each coordinate
    variance: float = 1.0
    rounding: float = 0.0  # the likely relative error of a variance, where the effects dwarf the residuals

    def times(self, rows: np.ndarray) -> np.ndarray:
        """Dense rows, times the covariance."""
        solved = self.factor.solve(self.system.scale(self.roots, Dual(rows), True).value)
        return self.variance * self.system.scale(self.roots, Dual(solved)).value

    def variances(self, rows: Any) -> np.ndarray:
        """Of the combinations in the rows of a CSR array."""
        counts, total = np.diff(rows.indptr), np.zeros(rows.shape[0])
        for own in self._in_turns(np.flatnonzero(counts > _FEW)):
            total[own] = (self.times(dense := rows[own].toarray()) * dense).sum(1)
        for count in np.unique(counts[(counts > 0) & (counts <= _FEW)]):
            for own in np.array_split(alike := np.flatnonzero(counts == count), 1 + len(alike) * count**2 // 2**23):
                places, (a, b) = rows.indptr[own, None] + np.arange(count), np.tril_indices(count)
                index, values = rows.indices[places], rows.data[places]
                total[own] = (values[:, a] * values[:, b] * self._entries(index[:, a], index[:, b])) @ (1.0 + (a != b))
        return total

    @cached_property
    def _selected(self) -> tuple[pd.Index, np.ndarray]:
        system, inverse = self.system, self.factor.selected_inverse()
        values = joined(system.congruent([Dual(inverse[span]) for span in system.pair_spans], self.roots, True)).value
        left, right = system.left[-len(values) :], system.right[-len(values) :]
        return pd.Index((left * system.size + right)[left >= right]), self.variance * values[left >= right]

    def _entries(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Those of effects that meet in no fitted row take a solve for each column."""
        (keys, values), (i, j), size = self._selected, np.sort([i, j], 0).astype(np.int64), self.system.size
        places = keys.get_indexer((j * size + i).ravel()).reshape(i.shape)
        found, is_lacking = values[places], places < 0
        (columns, which), others = min(
            ((np.unique(a[is_lacking], return_inverse=True), b[is_lacking]) for a, b in ((i, j), (j, i))),
            key=lambda pair: len(pair[0][0]),
        )
        solved = np.zeros(len(others))
        for own in self._in_turns(np.arange(len(columns))):
            is_own = (own[0] <= which) & (which <= own[-1])
            solved[is_own] = self.times(1.0 * (columns[own, None] == np.arange(size)))[
                which[is_own] - own[0], others[is_own]
            ]
        found[is_lacking] = solved
        return found

    def _in_turns(self, items: np.ndarray) -> list[np.ndarray]:
        turns = min(len(items), 1 + len(items) * (self.system.size + len(self.system.plan.rows)) // 2**22)
        return np.array_split(items, turns) if turns else []
