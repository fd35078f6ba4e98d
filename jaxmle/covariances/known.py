"""A covariance among the levels of a factor that is known up to its scale: a kinship, a pedigree's or a map's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import lapack

from jaxmle.covariances.matrices import read_symmetric, symmetrized
from jaxmle.covariances.precision import KnownPrecision
from jaxmle.covariances.rounding import beyond_rounding
from jaxmle.formula.levels import Grouping, locate, spelled
from jaxmle.formula.predictor import Grouped
from jaxmle.formula.table import read_column
from jaxmle.linalg.cholesky import factorize
from jaxmle.linalg.symbolic import TooLargeError, analyse
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import listing

MOST_DENSE, MOST_INTRINSIC = 12_000, 3000


@immutable()
class Known(ABC):
    """A covariance K among the `labels` of a grouping factor."""

    option: str  # as the user passed it, for messages
    labels: pd.Index
    typical: float  # the mean of K's diagonal
    note: str | None = field(default=None, kw_only=True)  # for the summary, if the matrix had to be mended

    @abstractmethod
    def times(self, vector: np.ndarray) -> np.ndarray:
        """K times a vector over the labels."""

    def matched(self, term: Grouped) -> Grouped:
        """The term with the labels for its levels, including those that have no row."""
        places = locate(pd.Series(term.grouping.labels), self.labels, term.group)
        used = np.unique(term.codes)
        absent = used[places[used] < 0]
        if len(lacking := term.grouping.labels[absent]):
            names = listing([repr(label) for label in lacking.tolist()])
            raise ValueError(f"{self.option} has no row and column for {names}, which the data have.")
        return replace(
            term, codes=places[term.codes], grouping=Grouping((self.labels,), np.arange(len(self.labels))[:, None])
        )


@immutable()
class KnownRoot(Known):
    """K as a dense `matrix`, and a `root` (levels, rank) whose product with its transpose is that."""

    matrix: np.ndarray
    root: np.ndarray

    def times(self, vector: np.ndarray) -> np.ndarray:
        return self.root @ (vector @ self.root)


@immutable()
class KnownSparse(Known):
    """K by its sparse inverse."""

    precision: KnownPrecision

    def times(self, vector: np.ndarray) -> np.ndarray:
        precision = self.precision
        plan = analyse(precision.left, precision.right, len(vector))
        return factorize(plan, precision.values[precision.source]).solve(vector)


def read_known(known_cov: Any, known_precision: Any) -> dict[str, Known]:
    """The two options of that name, checked and factorized, by grouping factor."""
    for option, given in (("known_cov", known_cov), ("known_precision", known_precision)):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{option} is a dict by grouping factor, as in {option}={{'animal': ...}}.")
    if both := (known_cov or {}).keys() & (known_precision or {}).keys():
        raise ValueError(f"{min(both)!r} is in both known_cov and known_precision. Give one.")
    dense = {group: _read_table(f"known_cov[{group!r}]", table) for group, table in (known_cov or {}).items()}
    return dense | {
        group: _read_precision(f"known_precision[{group!r}]", pair) for group, pair in (known_precision or {}).items()
    }


def _labels(option: str, given: Any, count: int) -> pd.Index:
    """The distinct labels of a matrix of `count` rows."""
    labels = pd.Index(np.asarray(read_column(option, given).values))
    if len(labels) != count:
        raise ValueError(f"{option} has {count:,} rows, but {len(labels):,} labels.")
    if not labels.is_unique or labels.hasnans:
        raise ValueError(
            f"{option} needs distinct labels, but has "
            f"{labels[labels.duplicated() | labels.isna()].tolist()[0]!r} again or missing."
        )
    return labels


def _read_table(option: str, table: Any) -> Known:
    """From a square DataFrame, whose columns may be in another order than its rows."""
    if isinstance(table, Known):  # Another model of the same levels has read it.
        return table
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"{option} must be labelled by level: pass pandas.DataFrame(K, index=levels, columns=levels).")
    if table.shape[0] != table.shape[1]:
        raise ValueError(f"{option} must be square, but has shape {table.shape}. Its labels belong in the index.")
    if len(table) > MOST_DENSE:
        raise ValueError(f"{option} has {len(table):,} levels, and the limit is {MOST_DENSE:,}. Use known_precision.")
    labels, columns = (_labels(option, side, len(table)) for side in (table.index, table.columns))
    if ((order := spelled(columns).get_indexer(spelled(labels))) < 0).any():
        raise ValueError(f"{option} has a row {labels[order < 0].tolist()[0]!r}, but no such column.")
    return _from_matrix(option, labels, symmetrized(table.to_numpy(float).take(order, 1), option, labels))


def _from_matrix(option: str, labels: pd.Index, matrix: np.ndarray) -> Known:
    """A pivoted Cholesky factor shows the rank, and where the matrix is not semidefinite."""
    largest = matrix.diagonal().max()
    factor, pivots, rank, _ = lapack.dpstrf(matrix, tol=1e-10 * largest, lower=1)
    root, rest = np.tril(factor[:, :rank])[np.argsort(pivots)], pivots[rank:] - 1
    left = abs(matrix[np.ix_(rest, rest)] - root[rest] @ root[rest].T)
    if rank and left.max(initial=0) <= 1e-9 * largest:
        return KnownRoot(option, labels, matrix.diagonal().mean(), matrix, root)
    values, vectors, note = _spectrum(option, labels, matrix)
    root = vectors[:, values > 1e-10 * largest] * np.sqrt(values[values > 1e-10 * largest])
    return KnownRoot(option, labels, matrix.diagonal().mean(), root @ root.T if note else matrix, root, note=note)


def _spectrum(option: str, labels: pd.Index, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, str | None]:
    """The eigenvalues with their vectors, and a note if rounding has made some negative."""
    values, vectors = np.linalg.eigh(matrix)
    if (wrong := beyond_rounding(matrix, values, vectors)) is not None:
        names = listing([repr(label) for label in labels[np.argsort(-abs(vectors[:, wrong]))[:3]].tolist()])
        raise ValueError(
            f"{option} is not positive semidefinite: it has an eigenvalue of {values[wrong]:.3g}, mostly of {names}, "
            "which is more than rounding of its entries explains."
        )
    if values[-1] <= 0:
        raise ValueError(f"{option} is zero.")
    note = None
    if count := (values < -1e-10 * values[-1]).sum():
        note = (
            f"Eigenvalues of {option} that are negative by rounding count as zero: {count:,} of {len(values):,}, "
            f"down to {values[0]:.2g}."
        )
    return values, vectors, note


def _read_precision(option: str, given: Any) -> Known:
    """From a pair (matrix, labels). A definite matrix stays sparse, and a singular one gives its pseudo-inverse."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"{option} must be a pair (matrix, labels).")
    labels = _labels(option, given[1], np.shape(given[0])[0])
    matrix = sparse.coo_array(read_symmetric(given[0], option, labels))
    try:
        plan = analyse(matrix.row, matrix.col, len(labels))
    except TooLargeError as error:
        raise ValueError(f"{option} is too dense: {error}.") from None
    factor, diagonal = factorize(plan, matrix.data), matrix.row == matrix.col
    if (
        np.isfinite(factor.logdet)
        and ((variances := factor.selected_inverse()[diagonal]) * matrix.data[diagonal]).max() < 1e11
    ):
        entries = np.r_[matrix.data, -factor.logdet], matrix.row.astype(np.intp), matrix.col.astype(np.intp)
        return KnownSparse(option, labels, variances.mean(), KnownPrecision(*entries, np.arange(matrix.nnz)))
    if len(labels) > MOST_INTRINSIC:
        weakest = labels[(2 * matrix.diagonal() - abs(matrix).sum(1)).argmin()]
        raise ValueError(
            f"{option} is not positive definite; its diagonal is weakest at {weakest!r}. A singular one may have at "
            f"most {MOST_INTRINSIC:,} levels. For a larger map, add a little to the diagonal."
        )
    values, vectors, note = _spectrum(option, labels, matrix.toarray())
    free = _nullity(values)  # An intrinsic field is held to zero in its free directions.
    root = vectors[:, free:] / np.sqrt(values[free:])
    return KnownRoot(option, labels, (root**2).sum(1).mean(), root @ root.T, root, note=note)


def _nullity(values: np.ndarray) -> int:
    """How many ascending eigenvalues stand for zero: of the tiny ones, those below the widest gap.

    No fixed cut would do, since the smoothest true ones of a second-order field fall as the length to the power -4.
    """
    noise = max(np.finfo(float).eps * values[-1], -values[0])
    tiny = min(int((values <= max(1e-9 * values[-1], 3 * noise)).sum()), len(values) - 1)
    return int(np.diff(np.log(np.r_[noise, values[: tiny + 1].clip(noise)])).argmax())
