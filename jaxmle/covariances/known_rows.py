"""A known covariance matrix of the rows, as the estimates of a multivariate meta-analysis have.

Its diagonal is each row's `known_variance`. The rest becomes a structure of the residuals, which has no parameters and
whose groups are the sets of rows that the matrix links.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.covariances.entries import Constant
from jaxmle.covariances.kinds import SCALES_ONLY, Kind
from jaxmle.covariances.matrices import symmetrized
from jaxmle.covariances.precision import Entries
from jaxmle.covariances.serial import TabledStructure
from jaxmle.covariances.structure import MOST_DENSE, Cells
from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.levels import Grouping
from jaxmle.formula.places import Places
from jaxmle.formula.predictor import GroupedPlaces
from jaxmle.formula.syntax import StructureSyntax
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import listing

NAME = "known_variance"
# A block of correlations with an eigenvalue below this is singular.
_SINGULAR = 1e-10


@immutable()
class KnownRows(TabledStructure):
    """Each fitted row is a place, and `kind.known` has the correlations among those."""

    def _table(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> tuple[Entries, np.ndarray]:
        assert self.kind.known is not None
        return Constant(self.kind.known[first.slots[left], second.slots[right]]), np.arange(len(left))

    def _alike(self, members: np.ndarray, sign: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(members)), np.arange(len(members))


def variances_of(given: Any) -> Any:
    """The option `known_variance` as a side column: the diagonal of a matrix, and anything else as it is."""
    if not is_matrix(given):
        return given
    if (shape := np.shape(given))[0] != shape[1]:
        raise ValueError(f"{NAME} must have a value for each row, or be a square matrix, but has shape {shape}.")
    diagonal = (given if sparse.issparse(given) else np.asarray(given)).diagonal()
    if not isinstance(given, pd.DataFrame):
        return diagonal
    if not given.index.equals(given.columns) and set(given.index) == set(given.columns):
        raise ValueError(f"The columns of {NAME} must be in the order of its rows.")
    return pd.Series(diagonal, given.index)


def is_matrix(given: Any) -> bool:
    return np.ndim(given) == 2 and np.shape(given)[1] > 1


def among(matrix: Any, rows: np.ndarray) -> sparse.csr_array:
    """The part of a dense or sparse matrix that is among some rows."""
    return sparse.csr_array(matrix if sparse.issparse(matrix) else np.asarray(matrix, float), dtype=float)[rows][
        :, rows
    ]


def with_known_rows(frame: ModelFrame, given: Any) -> tuple[ModelFrame, dict[str, Kind]]:
    """The frame with the structure of a matrix `given` as its residuals', and the kind of that by name.

    Nothing changes if the option is no matrix, or a diagonal one.
    """
    if not is_matrix(given):
        return frame, {}
    rows = pd.Index(np.flatnonzero(frame.kept))
    scale = sparse.diags_array(frame.columns[NAME] ** -0.5)
    symmetrized(matrix := among(given, rows.to_numpy()), NAME, rows)  # Its errors quote the user's numbers.
    correlations = sparse.csr_array(symmetrized(scale @ matrix @ scale, f"The correlation in {NAME}", rows))
    correlations.eliminate_zeros()
    count, codes = sparse.csgraph.connected_components(correlations, directed=False)
    if count == len(rows):
        return frame, {}
    if frame.residual:
        raise ValueError(
            f"A matrix as {NAME} is the residuals' whole covariance. Put {frame.residual.syntax.source} in the formula."
        )
    _require_definite(correlations, codes, rows)
    grouping = Grouping((pd.RangeIndex(count),), np.arange(count)[:, None])
    places = Places(rows, rows.to_numpy(float)[:, None], None, False)
    term = GroupedPlaces(StructureSyntax(NAME, NAME, (), ()), codes, grouping, np.arange(len(rows)), places)
    return replace(frame, residual=term), {NAME: replace(SCALES_ONLY, reads="levels", form=NAME, known=correlations)}


def _require_definite(correlations: sparse.csr_array, codes: np.ndarray, rows: pd.Index) -> None:
    """Check the block of each set of linked rows."""
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    if sizes.max() > MOST_DENSE:
        raise ValueError(f"{NAME} links {sizes.max():,} rows to one another, and the limit is {MOST_DENSE:,}.")
    for size in np.unique(sizes[sizes > 1]):
        members = order[(np.cumsum(sizes) - sizes)[sizes == size, None] + np.arange(size)]
        blocks = correlations[members.repeat(size, 1).ravel(), np.tile(members, size).ravel()].reshape(-1, size, size)
        if (least := np.linalg.eigvalsh(blocks)[:, 0]).min() < _SINGULAR:
            names = listing([str(row) for row in rows[members[least.argmin()]]])
            raise ValueError(f"{NAME} is not positive definite among the rows {names}.")
