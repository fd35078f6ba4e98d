"""The factor of a matrix with a large diagonal block, as crossed fixed factors give, by one dense Schur complement.

The unknowns of that block are called the head. With A diagonal, H = [A B; B' C] and the multipliers U = A⁻¹B,

    S = C - B'U,    log det H = log det A + log det S,    H⁻¹ = [A⁻¹ + U S⁻¹ U'   -U S⁻¹;  -S⁻¹ U'   S⁻¹].

B stays sparse, so the memory is that of H's entries and of S. The general factorization would store a place for each
pair of entries in a row of B. It runs on the host, and gives no derivatives of the inverse.
"""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from jaxmle.linalg.symbolic import COPIES, MOST_BYTES
from jaxmle.linalg.threads import blas_threads, one_blas_thread
from jaxmle.numerics.immutable import immutable
from jaxmle.policy import policy
from jaxmle.running.workers import in_threads

# So many multiplications in a dense product take as long as one in a sparse product.
_DENSE_SPEED = 120
# The numbers in a block of rows of B that stays in the cache, and the most strips of B that threads share.
_BLOCK, _STRIPS = 2**17, 4


@immutable(eq=False)
class SchurPlan:
    """Where the given entries of a symmetric matrix fall in A, B and C. It stands in for a `Plan`."""

    head: range
    rest: np.ndarray  # the other unknowns
    places: np.ndarray  # the row of each entry
    of_head: np.ndarray  # the positions of the entries of A
    of_links: sparse.csr_array  # the pattern of B, with the position of each of its entries
    of_rest: np.ndarray  # the positions of the entries of C
    cells: np.ndarray  # and their places in C, flattened

    batches = updates = rows = ()  # There are no fronts.

    @classmethod
    def of(cls, left: np.ndarray, right: np.ndarray, size: int, head: range) -> "SchurPlan | None":
        """The plan for entries at (`left`, `right`), or None where the general factorization would do better.

        The `head` must have entries on its diagonal alone, and each entry of B must be listed once. A small matrix is
        left to the general plan, which can be traced; and so is one whose S would be mostly zeros or too large.
        """
        count = size - len(head)
        if not count or len(left) < policy().most_traced_linear or 8 * COPIES * count**2 > MOST_BYTES:
            return None
        in_left, in_right = ((head.start <= side) & (side < head.stop) for side in (left, right))
        rest, slots = np.r_[: head.start, head.stop : size], np.empty(size, np.int32)
        slots[head.start : head.stop], slots[rest] = np.arange(len(head)), np.arange(count)
        links, of_rest = np.flatnonzero(in_left != in_right), np.flatnonzero(~(in_left | in_right))
        first, second, is_left = slots[left[links]], slots[right[links]], in_left[links]
        ends = np.where(is_left, first, second), np.where(is_left, second, first)
        pattern = sparse.csr_array((links, ends), (len(head), count))
        # The general plan adds each pair's product through a table of places, at several times a sparse product's cost.
        if count**3 > 4 * _DENSE_SPEED * (_pairs(pattern) + 10 * len(left)):
            return None
        cells = slots[left[of_rest]].astype(np.intp) * count + slots[right[of_rest]]
        return cls(head, rest, left, np.flatnonzero(in_left & in_right), pattern, of_rest, cells)

    def factor(self, values: np.ndarray) -> "SchurFactor":
        return SchurFactor(self, values)

    @property
    def length(self) -> int:
        return len(self.head) + len(self.rest)

    @property
    def slots(self) -> range:
        """As long as a vector, like a `Plan`'s."""
        return range(self.length)

    @property
    def storage(self) -> int:
        return len(self.rest) ** 2

    @property
    def widest(self) -> int:
        return len(self.rest)

    @cached_property
    def is_dense(self) -> bool:
        """Whether B is full enough for its rows to be multiplied as dense ones."""
        return len(self.head) * self.storage < _DENSE_SPEED * _pairs(self.of_links)

    @cached_property
    def strips(self) -> list[slice]:
        """Runs of the rows of B for threads to share. Each sums a matrix as large as S, so needs work to pay for it."""
        step = -(-len(self.head) // int(np.clip(_pairs(self.of_links) // (8 * self.storage), 1, _STRIPS)))
        return [slice(first, first + step) for first in range(0, len(self.head), step)]

    @cached_property
    def link_rows(self) -> np.ndarray:
        """The row of each entry of B."""
        return np.repeat(np.arange(len(self.head)), np.diff(self.of_links.indptr))


@immutable(eq=False)
class SchurFactor:
    """The symmetric part of the matrix with `values` at the planned entries, with the methods of a `Factor`.

    `known` are its `numbers`, if those were found before.
    """

    plan: SchurPlan
    values: np.ndarray
    known: np.ndarray | None = None

    @cached_property
    def numbers(self) -> np.ndarray:
        """The Cholesky factor of S, flattened, and then log det H. That is NaN unless H is positive definite."""
        if self.known is not None:
            return self.known
        plan, numbers, count = self.plan, np.full(self.plan.storage + 1, np.nan), self.plan.widest
        if (self._pivots > 0).all():
            whitened = self._links(self._pivots**-0.5)
            half = np.bincount(plan.cells, self.values[plan.of_rest] / 2, plan.storage).reshape(count, count)
            schur = np.add(half, half.T, out=numbers[:-1].reshape(count, count))
            with one_blas_thread():
                for lost in in_threads(lambda rows: _cross_product(whitened[rows], plan.is_dense), plan.strips):
                    schur -= lost
            with blas_threads(count):
                schur.T[:], has_failed = lapack.dpotrf(schur.T, lower=True, overwrite_a=True)
            numbers[-1] = np.nan if has_failed else np.log(self._pivots).sum() + 2 * np.log(schur.diagonal()).sum()
        return numbers

    @property
    def logdet(self) -> np.ndarray:
        return self.numbers[-1]

    def solve(self, sides: np.ndarray) -> np.ndarray:
        """The inverse times each vector along the last axis."""
        head, columns = self._head, np.reshape(sides, (-1, self.plan.length)).T
        of_head = np.ascontiguousarray(columns[head])
        with blas_threads(self.plan.widest), np.errstate(all="ignore"):
            of_rest = lapack.dpotrs(self._root, columns[self.plan.rest] - self._multipliers.T @ of_head, lower=True)[0]
            return self._substituted(of_head / self._pivots[:, None], of_rest).reshape(sides.shape)

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """Turn each vector of standard normals into one whose covariance is the inverse."""
        columns = noise.reshape(-1, self.plan.length).T
        of_rest = lapack.dtrtrs(self._root, columns[self.plan.rest], lower=True, trans=1)[0]
        return self._substituted(columns[self._head] / np.sqrt(self._pivots)[:, None], of_rest).reshape(noise.shape)

    def selected_inverse(self) -> np.ndarray:
        """The inverse at the planned entries."""
        return self._selected

    @cached_property
    def _selected(self) -> np.ndarray:
        plan, multipliers, selected = self.plan, self._multipliers, np.empty(len(self.values))
        with blas_threads(plan.widest):
            inverse = lapack.dpotri(self._root, lower=True)[0].T
        inverse += np.triu(inverse, 1).T
        with one_blas_thread():
            strips = in_threads(lambda rows: _on_pattern(multipliers[rows], inverse, plan.is_dense), plan.strips)
            products = np.concatenate(list(strips))  # of U S⁻¹
        diagonal = 1 / self._pivots + np.bincount(plan.link_rows, products * multipliers.data, len(plan.head))
        selected[plan.of_head] = diagonal[plan.places[plan.of_head] - plan.head.start]
        selected[plan.of_links.data], selected[plan.of_rest] = -products, inverse.take(plan.cells)
        return selected

    @property
    def _head(self) -> slice:
        return slice(self.plan.head.start, self.plan.head.stop)

    @property
    def _root(self) -> np.ndarray:
        return self.numbers[:-1].reshape(self.plan.widest, -1).T

    @cached_property
    def _pivots(self) -> np.ndarray:
        """The diagonal of A."""
        plan = self.plan
        return np.bincount(plan.places[plan.of_head] - plan.head.start, self.values[plan.of_head], len(plan.head))

    @cached_property
    def _multipliers(self) -> sparse.csr_array:
        return self._links(1 / self._pivots)

    def _links(self, scale: np.ndarray) -> sparse.csr_array:
        """B, with each row multiplied by its `scale`. A given entry stands for its mirror image too, so is halved."""
        pattern = self.plan.of_links
        entries = self.values.take(pattern.data)
        entries *= np.repeat(scale / 2, np.diff(pattern.indptr))
        return sparse.csr_array((entries, pattern.indices, pattern.indptr), pattern.shape)

    def _substituted(self, of_head: np.ndarray, of_rest: np.ndarray) -> np.ndarray:
        """Vectors (columns, unknowns) whose rest is `of_rest`, and whose head is `of_head` less U times that."""
        vectors = np.empty((of_rest.shape[1], self.plan.length))
        vectors[:, self._head], vectors[:, self.plan.rest] = (of_head - self._multipliers @ of_rest).T, of_rest.T
        return vectors


def _pairs(matrix: sparse.csr_array) -> int:
    """How many pairs of entries share a row."""
    return int(np.square(np.diff(matrix.indptr), dtype=np.int64).sum())


def _blocks(matrix: sparse.csr_array) -> list[sparse.csr_array]:
    step = max(256, _BLOCK // matrix.shape[1])
    return [matrix[first : first + step] for first in range(0, matrix.shape[0], step)]


def _cross_product(matrix: sparse.csr_array, is_dense: bool) -> np.ndarray:
    """The transpose of a sparse matrix times the matrix, as an array."""
    if not is_dense:
        return (matrix.T.tocsr() @ matrix).toarray()
    total, product = np.zeros((2, matrix.shape[1], matrix.shape[1]))
    for block in _blocks(matrix):
        total += np.matmul((rows := block.toarray()).T, rows, out=product)
    return total


def _on_pattern(matrix: sparse.csr_array, square: np.ndarray, is_dense: bool) -> np.ndarray:
    """A sparse matrix times a dense `square` one, but only where the first has its entries, and in their order."""
    if is_dense:
        return np.concatenate([(block.toarray() @ square)[block.tocoo(False).coords] for block in _blocks(matrix)])
    degrees, products = np.diff(matrix.indptr), np.empty(matrix.nnz)
    order = np.argsort(degrees, kind="stable")
    for alike in np.split(order, np.flatnonzero(np.diff(degrees[order])) + 1):
        degree = int(degrees[alike[0]])
        for rows in np.array_split(alike, min(len(alike), 1 + len(alike) * degree**2 // _BLOCK)):
            places = matrix.indptr[rows, None] + np.arange(degree)
            columns = matrix.indices[places].astype(np.intp)
            picked = square.take((columns * len(square))[:, :, None] + columns[:, None], mode="clip")
            products[places] = (picked @ matrix.data[places][..., None])[..., 0]
    return products
