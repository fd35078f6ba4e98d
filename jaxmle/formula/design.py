"""A design matrix in a well-conditioned basis, with the way back to the user's coefficients."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from jaxmle.formula.basis import Basis, orthonormalize
from jaxmle.formula.coding import CodingPlan
from jaxmle.formula.encoding import Encoding, Fill, Rows, Term, Values
from jaxmle.formula.origins import Origins, distant_origin, find_origins
from jaxmle.formula.wide import Indicator, Wide, find_aliases
from jaxmle.numerics.coded import Coded, Matrix, dense
from jaxmle.numerics.immutable import immutable


@immutable()
class Design:
    """A design with its dense columns as `matrix`, in a basis where `matrix.T @ matrix / n` is near the identity.

    The columns of factors with many levels are `wide`, and stay sparse in `indicators`. The basis coefficients are
    those of `matrix`, and then those of the wide columns as they stand. With `origins`, all but `transform` and the
    methods refer to the columns in which one number is measured from those.

    `columns` is the same matrix as it is stored, which for a large design with factors is as their codes. Read that
    where its products or its shape will do, since `matrix` writes it out.
    """

    columns: Matrix
    encoding: Encoding
    basis: Basis
    chosen: tuple[int, ...] | None = None  # The columns of the encoding that are meant, in a term such as (x || g).
    wide: Wide | None = None
    indicators: tuple[Indicator, ...] = ()
    origins: Origins | None = None

    @property
    def matrix(self) -> np.ndarray:
        return dense(self.columns)

    @property
    def for_products(self) -> Matrix:
        """The form of the matrix in which X'WX is quickest to find without losing digits."""
        return self.columns if isinstance(self.columns, Coded) and self.columns.can_count else self.matrix

    @property
    def is_missing(self) -> np.ndarray:
        """A mask of the rows that are NaN."""
        if not isinstance(self.columns, Coded):
            return np.asarray(np.isnan(self.columns).any(axis=1))
        return np.zeros(len(self.columns), bool) if self.columns.missing is None else self.columns.missing

    @property
    def names(self) -> tuple[str, ...]:
        return self.encoding.names if self.chosen is None else tuple(self.encoding.names[k] for k in self.chosen)

    @property
    def terms(self) -> dict[str, Term]:
        return self.encoding.terms

    @property
    def aliased(self) -> np.ndarray:
        return self.wide.aliased if self.wide else self.basis.aliased

    @property
    def width(self) -> int:
        """The number of columns of `matrix`."""
        return self.basis.rotation.shape[1]

    @property
    def rank(self) -> int:
        return self.width + sum(block.count for block in self.indicators)

    @cached_property
    def transform(self) -> np.ndarray | sparse.csr_array:
        """The matrix that takes basis coefficients to the user's, with a row of zeros for each aliased column.

        It is sparse if the design is wide.
        """
        if not self.wide:
            return self.basis.transform
        is_dense, narrow = self.encoding.is_dense, sparse.coo_array(self.basis.transform)
        wide_kept = np.flatnonzero(~is_dense & ~self.aliased)
        rows, columns = (
            np.r_[np.flatnonzero(is_dense)[narrow.row], wide_kept],
            np.r_[narrow.col, self.width : self.rank],
        )
        entries = np.r_[narrow.data, np.ones(len(wide_kept))]
        transform = sparse.csr_array((entries, (rows, columns)), (len(is_dense), self.rank))
        return self.origins.matrix @ transform if self.origins else transform

    @property
    def log_det(self) -> float:
        """What a flat prior on the user's coefficients adds to a log-likelihood integrated over the basis."""
        pivots = self.basis.rotation[~self.basis.aliased].diagonal()
        return float(np.log(abs(pivots)).sum())

    def moved_by(self, direction: np.ndarray) -> list[str]:
        """The user's coefficients that take part in a direction of `matrix`, judged by their effect on the rows."""
        involved = np.abs(self.basis.transform @ direction) * self.basis.spread > 1e-3 * np.linalg.norm(direction)
        places = np.flatnonzero(self.encoding.is_dense)[involved] if self.wide else np.flatnonzero(involved)
        return [self.names[k] for k in places]

    def at(self, values: Values, complete: np.ndarray) -> "Design":
        """The same basis on new rows. Incomplete rows are NaN, and so are those that the fit cannot determine."""
        values = self.origins.measured(self.encoding, values) if self.origins else values
        fill, count = _filler(self.encoding, values, self.chosen), int(complete.sum())
        check_relations, indicators = not self.wide and bool(self.aliased.any()), []
        matrix: Matrix
        if self.chosen is None and (plan := CodingPlan.of(self.encoding, count)):
            matrix = plan.in_basis(values, count, self.basis, check_relations)
            matrix = replace(matrix, can_count=isinstance(self.columns, Coded) and self.columns.can_count)
        else:
            matrix, _ = self.basis.apply(fill, count, check_relations)
        if self.wide:
            raw = [self.encoding.indicator(self.encoding.blocks[k], values) for k in self.encoding.wide]
            matrix = _without(matrix, self.wide.breaks_relation(self.encoding, fill, raw))
            for block in self.wide.indicators(self.encoding, raw):
                indicators.append(
                    Indicator(
                        spread_rows(block.codes, complete, 0), spread_rows(block.values, complete, 0), block.count
                    )
                )
        if isinstance(matrix, Coded) and not complete.all():
            matrix = _without(matrix[(np.cumsum(complete) - 1).clip(0)], ~complete)
        elif not isinstance(matrix, Coded):
            matrix = spread_rows(matrix, complete, np.nan)
        return replace(self, columns=matrix, indicators=tuple(indicators))

    def of_columns(self, rows: np.ndarray) -> np.ndarray:
        """Rows of the user's columns, as weights on the basis coefficients. NaN where the fit cannot determine one."""
        if self.wide:
            is_estimable = self.wide.is_estimable(rows @ self.origins.matrix if self.origins else rows)
            return np.where(is_estimable[:, None], rows @ self.transform, np.nan)
        centred = rows - rows[:, :1] * self.basis.centre
        is_open = (abs(centred @ self.basis.relations) > self.basis.slack).any(1, keepdims=True)
        return np.where(is_open, np.nan, centred @ self.basis.rotation)

    def original(self, name: str) -> np.ndarray:
        """One of the user's dense columns that is not aliased, to within rounding."""
        place, kept = self.encoding.is_dense[: self.names.index(name)].sum(), ~self.basis.aliased
        unit = (np.arange(len(kept)) == place)[kept]
        return self.basis.centre[place] + self.columns @ linalg.solve_triangular(self.basis.rotation[kept], 1.0 * unit)

    def null_space(self) -> tuple[np.ndarray, np.ndarray]:
        """Combinations of the user's columns that are constant, or without an intercept zero; and each column's spread.

        A combination is a column of weights, each in units of that spread. One that is only rounding error is zero.
        Columns of a wide block that are empty are left out.
        """
        if self.wide:
            spread = np.where(self.wide.spread > 0, self.wide.spread, 1.0)
            relations = self.origins.matrix @ self.wide.relations if self.origins else self.wide.relations
            weights = relations.toarray() * spread[:, None]
            weights[: int(self.encoding.has_intercept)] = 0
            weights[abs(weights) < 1e-6 * abs(weights).max(0)] = 0
        else:
            spread = np.where(self.basis.spread > 0, self.basis.spread, 1.0)
            weights = self.basis.relations * self.basis.takes_part * spread[:, None]
            weights[: int(self.encoding.has_intercept)] = 0
        return weights / abs(weights).max(0, initial=np.finfo(float).tiny), spread

    def confounded(self) -> list[str]:
        """The numeric terms' columns that have a coefficient only because some aliased column was left out.

        A number that is constant within the levels of a later factor is one.
        """
        if self.wide:
            takes_part = abs(self.wide.relations).sum(1) * self.wide.spread > 1e-6
        else:
            takes_part = self.null_space()[0].any(1)
        numeric = (term.columns for term in self.terms.values() if term.factors and term.factors == term.numeric)
        return [self.names[k] for columns in numeric for k in columns if takes_part[k] and not self.aliased[k]]

    def take(self, rows: np.ndarray) -> "Design":
        """The same design on some of its rows."""
        indicators = tuple(Indicator(block.codes[rows], block.values[rows], block.count) for block in self.indicators)
        return replace(self, columns=self.columns[rows], indicators=indicators)


def build_design(encoding: Encoding, values: Values, nrows: int, chosen: tuple[int, ...] | None = None) -> Design:
    """The design of `encoding` on the fitted rows, or that of its `chosen` columns, with any aliased columns found."""
    if origins := find_origins(encoding, values):
        values = origins.measured(encoding, values)
    width = int(encoding.is_dense.sum()) if chosen is None else len(chosen)
    has_intercept, fill = encoding.has_intercept and not (chosen and chosen[0]), _filler(encoding, values, chosen)
    plan = CodingPlan.of(encoding, nrows) if chosen is None else None
    matrix: Matrix
    if not (counted := plan and plan.orthonormalize(values, nrows)):
        encoding.require_room(nrows)
    basis, matrix = counted or orthonormalize(fill, nrows, width, has_intercept)
    if not encoding.wide:
        return Design(matrix, encoding, basis, chosen)
    raw = [encoding.indicator(encoding.blocks[k], values) for k in encoding.wide]
    wide = find_aliases(encoding, basis, matrix, raw)
    if origins and (wide.aliased & origins.intercepts).any():
        raise distant_origin(origins.number.name)
    if ((dropped := wide.aliased[encoding.is_dense]) != basis.aliased).any():

        def without_dropped(rows: Rows, out: np.ndarray) -> None:
            fill(rows, out)
            out[dropped] = 0

        counted = plan and counted and plan.orthonormalize(values, nrows, dropped)
        basis, matrix = counted or orthonormalize(without_dropped, nrows, width, has_intercept)
    return Design(matrix, encoding, basis, None, wide, tuple(wide.indicators(encoding, raw)), origins)


def _without(matrix: Matrix, rows: np.ndarray) -> Matrix:
    """The matrix with NaN in the `rows` that a mask marks. An array is overwritten."""
    if isinstance(matrix, Coded):
        return replace(matrix, missing=rows if matrix.missing is None else rows | matrix.missing)
    matrix[rows] = np.nan
    return matrix


def spread_rows(values: np.ndarray, present: np.ndarray, absent: float) -> np.ndarray:
    """Put `values` in the rows that the mask `present` marks, and `absent` in the others."""
    if present.all():
        return values
    spread = np.full((len(present), *values.shape[1:]), absent, values.dtype)
    spread[present] = values
    return spread


def _filler(encoding: Encoding, values: Values, chosen: tuple[int, ...] | None) -> Fill:
    """The function that writes the encoding's dense columns, or only the `chosen` ones."""
    fill = encoding.filler(values)

    def fill_chosen(rows: Rows, out: np.ndarray) -> None:
        every = np.empty((len(encoding.names), out.shape[1]))
        fill(rows, every)
        out[:] = every[list(chosen or ())]

    return fill if chosen is None else fill_chosen
