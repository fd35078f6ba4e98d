"""A model's random terms as blocks of effects, and how any rows load on those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from jaxmle.covariances.kinds import Kind
from jaxmle.covariances.known import Known
from jaxmle.covariances.structure import Cells, Structure
from jaxmle.formula.levels import compress
from jaxmle.formula.predictor import Predictor, RandomTerm, StructuredTerm
from jaxmle.regression.system import Block


@dataclass(frozen=True)
class Factor:
    """The unstructured terms of one predictor that share a grouping factor. Their effects stand side by side."""

    name: str
    predictor: str
    direction: int
    terms: tuple[RandomTerm, ...]
    known: Known | None

    @property
    def codes(self) -> np.ndarray:
        return self.terms[0].codes

    @property
    def count(self) -> int:
        return len(self.terms[0].grouping.members)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(term.design.rank for term in self.terms)

    @property
    def effects(self) -> list[str]:
        return [name for term in self.terms for name in term.design.names]

    @cached_property
    def columns(self) -> np.ndarray:
        return _columns(self.terms)

    @cached_property
    def block(self) -> Block:
        if self.known and self.known.root is not None:
            return Block(
                self.direction, self.known.root.shape[1], 1, None, self.known.root[self.codes].T * self.columns
            )
        precision = self.known.precision if self.known else None
        links = (precision.left, precision.right) if precision else None
        is_intercept = len(self.columns) == 1 and (self.columns == 1).all()
        values = None if is_intercept else np.ascontiguousarray(self.columns)
        return Block(self.direction, self.count, len(self.columns), self.codes, values, links=links)

    def loadings(self, predictor: Predictor, root: np.ndarray) -> tuple[Any, np.ndarray]:
        """Some rows' weights on the effects, and the variance that an unseen level adds under this root."""
        terms = [term for term in predictor.random if term.group == self.terms[0].group]
        columns, codes = _columns(terms).T, terms[0].codes
        index = np.arange(columns.shape[1]) * self.count + codes.clip(0)[:, None]
        values, starts = (
            np.where(codes[:, None] < 0, 0 * columns, columns),
            np.arange(len(codes) + 1) * columns.shape[1],
        )
        rows = sparse.csr_array((values.ravel(), index.ravel(), starts), (len(codes), self.count * columns.shape[1]))
        variance = np.where(codes < 0, np.square(columns @ root).sum(1), 0.0) * (
            self.known.typical if self.known else 1
        )
        return self._on_block(rows), variance

    @cached_property
    def to_user(self) -> Any:
        """From the effects to the entries of their table, column by column."""
        transform = linalg.block_diag(*(term.design.transform for term in self.terms))
        return self._on_block(sparse.kron(transform, sparse.eye_array(self.count), "csr"))

    def table(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values.reshape(-1, self.count).T, self.terms[0].levels, self.effects)

    def _on_block(self, rows: Any) -> Any:
        return sparse.csr_array(rows @ self.known.root) if self.known and self.known.root is not None else rows


@dataclass(frozen=True)
class Field:
    """A structured term, the predictor's `number`th.

    Where the groups share few places, each has an effect at all of them, under a root that may be near singular.
    Otherwise it has effects where it has rows, under a sparse precision.
    """

    name: str
    predictor: str
    direction: int
    term: StructuredTerm
    number: int
    kind: Kind

    @property
    def codes(self) -> np.ndarray:
        return self.term.codes

    @property
    def count(self) -> int:
        return len(self.term.grouping.members)

    @cached_property
    def has_root(self) -> bool:
        places, dimensions = self.term.places.points.shape
        is_long = self.kind.is_markov and dimensions == 1 and places > 40
        return not is_long and self.count * places <= 4 * len(self.cells[1]) + 400 and self.count * places**2 < 2e7

    @cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's pair of a place and a group, among those that occur; and those."""
        return compress(self.term.slots.astype(np.int64) * self.count + self.codes)

    @cached_property
    def structure(self) -> Structure:
        cells = np.arange(self.count * len(self.term.places.points)) if self.has_root else self.cells[1]
        return Structure(self.kind, self.term, Cells(cells % self.count, cells // self.count, self.term.places))

    @cached_property
    def block(self) -> Block:
        if self.has_root:
            return Block(self.direction, self.count, len(self.term.places.points), self.codes, slots=self.term.slots)
        precision = self.structure.precision
        return Block(self.direction, len(self.cells[1]), 1, self.cells[0], links=(precision.left, precision.right))

    def loadings(self, predictor: Predictor, z: np.ndarray) -> tuple[Any, np.ndarray]:
        """Some rows' weights on the effects, and the variance that those leave, given the term's coordinates."""
        term = predictor.structured[self.number]
        return self.structure.krige(z, Cells(term.codes, term.slots, term.places), False)

    @property
    def to_user(self) -> Any:
        return sparse.eye_array(len(self.structure.cells.codes), format="csr")

    def table(self, values: np.ndarray) -> pd.DataFrame:
        """A column for each place; or where those are many, a row for each effect."""
        levels, places, cells = self.term.grouping.labels, self.term.places.labels, self.structure.cells
        if self.has_root and self.count > 1:
            return pd.DataFrame(values.reshape(-1, self.count).T, levels, places)
        index = places[cells.slots].set_names([variable.name for variable in self.term.syntax.places])
        if self.count > 1:
            index = pd.MultiIndex.from_arrays(
                [levels[cells.codes], index.to_flat_index()], names=[self.term.group, self.term.time]
            )
        return pd.DataFrame({"effect": values}, index).sort_index()


Effects = Factor | Field


def nests(inner: np.ndarray, outer: np.ndarray) -> np.ndarray | None:
    """The outer code of each inner one, unless some has several."""
    parent = np.zeros(inner.max() + 1, outer.dtype)
    parent[inner] = outer
    return parent if np.array_equal(parent[inner], outer) else None


def _columns(terms: Sequence[RandomTerm]) -> np.ndarray:
    """In shape (width, rows). It may be a view of a term's."""
    return terms[0].design.matrix.T if len(terms) == 1 else np.vstack([term.design.matrix.T for term in terms])
