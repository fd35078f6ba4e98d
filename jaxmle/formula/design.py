"""A design matrix in a well-conditioned basis, with the way back to the user's coefficients."""

from dataclasses import dataclass, replace

import numpy as np

from jaxmle.formula.basis import Basis, orthonormalize
from jaxmle.formula.encoding import Encoding, Fill, Rows, Term, Values


@dataclass(frozen=True)
class Design:
    """`matrix` is the user's design times `transform`; `matrix.T @ matrix / n` is near the identity."""

    matrix: np.ndarray
    encoding: Encoding
    basis: Basis
    column: int | None = None  # The one column of the encoding that is meant, in a term such as (x || g).

    @property
    def names(self) -> tuple[str, ...]:
        return self.encoding.names if self.column is None else (self.encoding.names[self.column],)

    @property
    def terms(self) -> dict[str, Term]:
        return self.encoding.terms

    @property
    def aliased(self) -> np.ndarray:
        return self.basis.aliased

    @property
    def rank(self) -> int:
        return self.basis.rotation.shape[1]

    @property
    def transform(self) -> np.ndarray:
        """Takes coefficients of `matrix` to the user's. The rows of aliased columns are zero."""
        transform = self.basis.rotation.copy()
        transform[:1] -= self.basis.centre @ self.basis.rotation
        return transform

    @property
    def log_det(self) -> float:
        """What a flat prior on the user's coefficients adds to a log-likelihood integrated over the basis."""
        return float(np.log(np.abs(np.diag(self.basis.rotation[~self.aliased]))).sum())

    def moved_by(self, direction: np.ndarray) -> list[str]:
        """The user's coefficients that take part in a direction of the basis, judged by their effect on the rows."""
        effect = np.abs(self.transform @ direction) * self.basis.spread
        involved = effect > 1e-3 * np.linalg.norm(direction)
        return [name for name, flag in zip(self.names, involved, strict=True) if flag]

    def at(self, values: Values, complete: np.ndarray) -> "Design":
        """The same basis on new rows. Incomplete rows are NaN, and so are those that the fit cannot determine."""
        fill = _filler(self.encoding, values, self.column)
        matrix, _ = self.basis.apply(fill, int(complete.sum()), check_relations=bool(self.aliased.any()))
        return replace(self, matrix=spread_rows(matrix, complete, np.nan))


def build_design(encoding: Encoding, values: Values, nrows: int, column: int | None = None) -> Design:
    width = len(encoding.names) if column is None else 1
    has_intercept = encoding.has_intercept and not column
    basis, matrix = orthonormalize(_filler(encoding, values, column), nrows, width, has_intercept)
    return Design(matrix, encoding, basis, column)


def spread_rows(values: np.ndarray, present: np.ndarray, absent: float) -> np.ndarray:
    if present.all():
        return values
    spread = np.full((len(present), *values.shape[1:]), absent, values.dtype)
    spread[present] = values
    return spread


def _filler(encoding: Encoding, values: Values, column: int | None) -> Fill:
    fill = encoding.filler(values)

    def fill_one(rows: Rows, out: np.ndarray) -> None:
        every = np.empty((len(encoding.names), out.shape[1]))
        fill(rows, every)
        out[0] = every[column]

    return fill if column is None else fill_one
