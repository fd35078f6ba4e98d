"""Grouping factors: their rows, which of them nest, and the order in which they are eliminated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from jaxmle.formula.predictor import RandomTerm

MAX_CROSSED_EFFECTS = 6_000


@dataclass(frozen=True)
class Factor:
    """The random terms that share a grouping factor. Their effects stand side by side, `width` for each level."""

    name: str
    codes: np.ndarray
    count: int
    terms: tuple[RandomTerm, ...]

    @property
    def effects(self) -> list[str]:
        return [name for term in self.terms for name in term.design.names]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(term.design.rank for term in self.terms)

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def size(self) -> int:
        return self.count * self.width

    def columns(self, scale: np.ndarray | None = None) -> np.ndarray:
        """The design (width, rows), each row times its `scale`. It may be a view of a term's."""
        parts = [term.design.matrix for term in self.terms]
        matrix = parts[0] if len(parts) == 1 else np.hstack([np.empty((len(self.codes), 0)), *parts])
        return matrix.T if scale is None else matrix.T * scale

    def spread(self, columns: np.ndarray) -> sparse.csc_array:
        """Z': each of `columns` (k, rows) split into a row for each level. Rows of an unseen level get nothing."""
        (k, nrows), codes, values = columns.shape, self.codes, columns.T
        if not k:
            return sparse.csc_array((0, nrows))
        if codes.min(initial=0) < 0:
            codes, values = np.maximum(codes, 0), np.where(codes[:, None] < 0, 0.0, values)
        rows = np.empty((nrows, k), np.int32)
        for j in range(k):
            np.add(codes, j * self.count, out=rows[:, j])
        starts = np.arange(0, k * nrows + 1, k, dtype=np.int32)
        return sparse.csc_array((values.ravel(), rows.ravel(), starts), shape=(k * self.count, nrows))


def group_terms(terms: Sequence[RandomTerm]) -> dict[str, Factor]:
    """The factors by name, in the formula's order."""
    return {
        first.group: Factor(
            first.group, first.codes, len(first.levels), tuple(t for t in terms if t.group == first.group)
        )
        for first in terms
    }


def spread_all(factors: Sequence[Factor], nrows: int, scale: np.ndarray | None = None) -> sparse.csr_array:
    """Z' of all the factors, one below another."""
    parts = [factor.spread(factor.columns(scale)).tocsr() for factor in factors]
    return sparse.vstack([sparse.csr_array((0, nrows)), *parts], format="csr")


def parents(inner: Factor, outer: Factor) -> np.ndarray:
    """For each level of `inner`, the level of `outer` in one of its rows. If they are nested, it is in all."""
    parent = np.empty(inner.count, outer.codes.dtype)
    parent[inner.codes] = outer.codes
    return parent


def arrange(factors: Sequence[Factor]) -> tuple[list[Factor], list[Factor]]:
    """The chain of nested factors with the most effects, finest first, and the factors that cross it."""
    chains: list[list[Factor]] = []
    effects = lambda chain: sum(factor.size for factor in chain)
    for factor in sorted(factors, key=lambda factor: factor.count):
        holders = [chain for chain in chains if (parents(factor, chain[0])[factor.codes] == chain[0].codes).all()]
        chains.append([factor, *max(holders, key=effects, default=[])])
    nested = max(chains, key=effects, default=[])
    crossed = [factor for factor in factors if all(factor is not other for other in nested)]
    if effects(crossed) > MAX_CROSSED_EFFECTS:
        names = ", ".join(repr(factor.name) for factor in crossed)
        raise ValueError(
            f"The factors that cross {nested[0].name!r} ({names}) have {effects(crossed):,} random effects, which need "
            f"a dense matrix. The limit is {MAX_CROSSED_EFFECTS:,}. Nested factors have no limit."
        )
    return nested, crossed


def check_identifiable(factor: Factor) -> None:
    nrows = len(factor.codes)
    if factor.count == nrows:
        raise ValueError(
            f"The grouping factor {factor.name!r} has one row per level, "
            "so its variance cannot be told from the residual variance."
        )
    if (effects := factor.count * max(factor.widths)) >= nrows:
        raise ValueError(
            f"The grouping factor {factor.name!r} has {effects:,} random effects for {nrows:,} rows, "
            "so their covariance cannot be told from the residual variance. Drop a random slope."
        )
