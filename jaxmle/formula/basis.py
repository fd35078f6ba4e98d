"""An orthonormal basis for a design's columns, which makes a fit indifferent to their units and origins."""

import numpy as np
from scipy import linalg

from jaxmle.formula.encoding import Fill, Rows
from jaxmle.numerics.arrays import aligned_empty
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import qr_triangle
from jaxmle.running.workers import in_threads

# A column is aliased if what the earlier ones leave of it is this small beside its own spread,
_DEPENDENT = 1e-10
# or beside the uncentred columns that cancel to give it, whose rounding errors it then is.
_ROUNDING = 3e-14
# New rows may break a relation by this many times its tolerance.
_SLACK = 1e4
_BLOCK_ENTRIES = 200_000
# Past these sizes BLAS starts threads, which would go on spinning while the fit runs.
_SERIAL_PRODUCT, _SERIAL_DOT = 2**18, 2**12


@immutable()
class Basis:
    """The map from a design's columns X to the near-orthonormal columns `(X - centre) @ rotation`.

    For p columns of rank r, `rotation` has shape (p, r). `spread` is each column's root mean square about its `centre`,
    and `aliased` marks those that earlier columns determine. Each of the p - r columns of `relations` is one such
    dependence: on the fitted rows, `|(X - centre) @ relations| <= slack`.
    """

    centre: np.ndarray
    spread: np.ndarray
    rotation: np.ndarray
    aliased: np.ndarray
    relations: np.ndarray
    slack: np.ndarray

    @property
    def transform(self) -> np.ndarray:
        """The (p, r) matrix that takes coefficients of the basis to those of X."""
        transform = self.rotation.copy()
        transform[:1] -= self.centre @ self.rotation
        return transform

    def columns_in_basis(self, is_centred: bool = False) -> np.ndarray:
        """The (r, r) matrix whose columns give those of X that are not aliased as combinations of the basis."""
        kept = ~self.aliased
        columns = linalg.solve_triangular(self.rotation[kept], np.eye(kept.sum()))
        if not is_centred:
            columns[:1] += self.centre[kept]  # The first column of the basis is then constant.
        return columns

    @property
    def takes_part(self) -> np.ndarray:
        """For each column and relation, whether the other columns could not meet the relation without it."""
        inverse_residual = np.hypot.reduce(self.rotation, 1, initial=0.0)  # of each column, given the others
        return abs(self.relations) > inverse_residual[:, None] * self.slack / _SLACK

    def apply(self, fill: Fill, nrows: int, check_relations: bool = False) -> tuple[np.ndarray, float]:
        """The rows in this basis, and their mean square. A row that breaks a checked relation is NaN."""
        matrix = aligned_empty((nrows, self.rotation.shape[1]), np.float64)

        def write(rows: slice) -> float:
            block, target = _centred(fill, rows, self.centre).T, matrix[rows]
            _multiply(block, self.rotation, target)
            if check_relations:
                target[(np.abs(block @ self.relations) > self.slack).any(axis=1)] = np.nan
            return _sum_of_squares(target.ravel())

        spans = _spans(nrows, len(self.centre))
        squares = sum((in_threads if len(spans) > 1 else map)(write, spans))
        return matrix, squares / max(matrix.size, 1)


def orthonormalize(fill: Fill, nrows: int, width: int, has_intercept: bool) -> tuple[Basis, np.ndarray]:
    """A basis for the `width` columns that `fill` writes, and their `nrows` rows in that basis.

    A sample of the rows decides the basis, and grows if it finds aliases or leaves the other rows badly scaled.
    """
    size = max(4_000, 50 * width)
    while True:
        sample = np.sort(np.random.default_rng(0).integers(nrows, size=size)) if 5 * size < nrows else None
        basis = _basis_of(fill, nrows if sample is None else sample, width, has_intercept)
        if sample is None or not basis.aliased.any():
            matrix, mean_square = basis.apply(fill, nrows)
            if sample is None or mean_square < 10:
                return basis, matrix
        size *= 8


def _basis_of(fill: Fill, rows: int | np.ndarray, width: int, has_intercept: bool) -> Basis:
    """The basis from a QR decomposition of some `rows`, which are given as their positions or as the count of all."""
    count = rows if isinstance(rows, int) else len(rows)
    spans = [span if isinstance(rows, int) else rows[span] for span in _spans(count, width)]
    centre, triangle = np.zeros(width), np.zeros((0, width))
    if has_intercept:
        centre[1:] = np.sum([_centred(fill, span, centre)[1:].sum(axis=1) for span in spans], axis=0) / count
    for span in spans:
        triangle = _triangle(np.vstack([triangle, _centred(fill, span, centre).T]))
    return basis_from_triangle(triangle / np.sqrt(count), centre, has_intercept)


def basis_from_triangle(triangle: np.ndarray, centre: np.ndarray, has_intercept: bool) -> Basis:
    """The basis for columns X, given an upper `triangle` R for which R'R is the mean square of X - `centre`."""
    columns, width = np.ascontiguousarray(triangle.T), len(centre)
    spread = np.array([linalg.norm(column, check_finite=False) for column in columns])
    magnitude = np.hypot(spread, centre)
    if width and len(triangle) == width and (abs(lengths := triangle.diagonal()) > _DEPENDENT * spread).all():
        rotation = linalg.lapack.dtrtri(triangle * np.sign(lengths)[:, None])[0].copy()
        if (_ROUNDING * (magnitude @ abs(rotation)) < 1).all():  # No column is aliased.
            rotation[0, 0] = 1.0 if has_intercept else rotation[0, 0]
            return Basis(centre, spread, rotation, np.zeros(width, bool), np.zeros((width, 0)), np.zeros(0))

    # Gram-Schmidt in the formula's order, so that of two aliased columns the later one goes. A second pass restores
    # the orthogonality that rounding loses. Row j of `combinations` gives direction j in terms of the columns.
    directions, combinations = np.zeros_like(columns), np.eye(width)
    aliased, tolerance = np.zeros(width, bool), np.zeros(width)
    for j, rest in enumerate(columns):
        for _ in range(2):
            overlap = directions[:j] @ rest
            rest = rest - overlap @ directions[:j]
            combinations[j, :j] -= overlap @ combinations[:j, :j]
        length = linalg.norm(rest, check_finite=False)
        tolerance[j] = max(_DEPENDENT * spread[j], _ROUNDING * (np.abs(combinations[j]) @ magnitude))
        aliased[j] = length <= tolerance[j]
        if not aliased[j]:
            directions[j], combinations[j] = rest / length, combinations[j] / length
    if has_intercept:
        combinations[0, 0] = 1.0
    return Basis(
        centre, spread, combinations[~aliased].T.copy(), aliased, combinations[aliased].T, _SLACK * tolerance[aliased]
    )


def _spans(count: int, width: int) -> list[slice]:
    """Blocks of rows small enough to stay in cache."""
    step = max(_BLOCK_ENTRIES // max(width, 4), 4 * width, 4_000)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _centred(fill: Fill, rows: Rows, centre: np.ndarray) -> np.ndarray:
    """Some rows of the design less its `centre`, transposed to shape (columns, rows)."""
    block = np.empty((len(centre), rows.stop - rows.start if isinstance(rows, slice) else len(rows)))
    fill(rows, block)
    block -= centre[:, None]
    return block


def _triangle(rows: np.ndarray) -> np.ndarray:
    """The R of a QR decomposition. A narrow matrix is reduced in small pieces first."""
    width = rows.shape[1]
    step = 2 * _SERIAL_DOT // max(width, 1)
    while width and len(rows) > step >= 3 * width:
        whole = len(rows) // step * step
        pieces = qr_triangle(rows[:whole].reshape(-1, step, width))
        rows = np.vstack([pieces.reshape(-1, width), rows[whole:]])
    return qr_triangle(rows)


def _multiply(rows: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """Write `rows @ matrix` to `out`, in products small enough for BLAS to keep to one thread."""
    step = max(64, _SERIAL_PRODUCT // max(matrix.size, 1))
    count = len(rows) // step
    whole = count * step
    np.matmul(
        rows[:whole].reshape(count, step, len(matrix)), matrix, out=out[:whole].reshape(count, step, out.shape[1])
    )
    np.matmul(rows[whole:], matrix, out=out[whole:])


def _sum_of_squares(values: np.ndarray) -> float:
    """The sum of squares of a vector, in pieces small enough for BLAS to keep to one thread."""
    pieces = values[: len(values) // _SERIAL_DOT * _SERIAL_DOT].reshape(-1, _SERIAL_DOT)
    return np.vecdot(pieces, pieces).sum() + np.square(values[pieces.size :]).sum()
