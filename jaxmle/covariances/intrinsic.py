"""The directions that an intrinsic field leaves free: the null space that its sparse precisions share.

Let the columns of N span it, and let S be as many nodes, at which N is invertible. The product of the nonzero
eigenvalues of a precision Q is then det Q[-S, -S] times det N'N / (det N[S])². So holding the nodes S leaves an
ordinary determinant, and a constant that does not depend on the weights.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.symbolic import analyse

# As a share of the diagonal: well above the rounding error of a zero eigenvalue.
SHIFT = 2e-14
# SHIFT / (eigenvalue + SHIFT) is above the second for a zero eigenvalue, and must be below the first for the rest.
NONZERO, ZERO = 0.1, 0.7
# The most numbers in a basis of the null space.
MOST_NUMBERS = 2**27


class NullSpace(NamedTuple):
    held: np.ndarray  # the nodes S
    log_volume: float  # log det N'N - 2 log |det N[S]|


def null_space(matrices: list[sparse.csr_array]) -> NullSpace:
    """The null space that all the symmetric `matrices` share, found for each connected part of their graph."""
    count, part = sparse.csgraph.connected_components(sum(map(abs, matrices)), directed=False)
    is_open, is_laplacian = np.ones(len(part), bool), np.ones(count, bool)
    for matrix in matrices:
        links = matrix - sparse.diags_array(matrix.diagonal())
        is_open &= (abs(links).sum(1) > 0) | (matrix.diagonal() == 0)  # A diagonal row ties its node to zero.
        is_other = (abs(matrix.sum(1)) > 1e-12 * abs(matrix).sum(1)) | ((links > 0).sum(1) > 0)
        is_laplacian[part[is_other]] = False
    # Graph Laplacians leave the level of a part free, and nothing else.
    held = np.unique(part, return_index=True)[1][is_laplacian]
    log_volume = np.log(np.bincount(part)[is_laplacian]).sum()
    if not len(nodes := np.flatnonzero(is_open & ~is_laplacian[part])):
        return NullSpace(held, log_volume)
    rest = _by_inverse_iteration([matrix[:, nodes] for matrix in matrices], nodes)
    return NullSpace(np.r_[held, nodes[rest.held]], log_volume + rest.log_volume)


def random_walk(matrix: sparse.csr_array) -> tuple[int, float] | None:
    """The rank and the log of the product of the nonzero eigenvalues, if the matrix is D'WD.

    D takes differences of some order k, and W is diagonal. Rounding hides the least eigenvalues of a long walk from any
    factorization, but det DD' is the product over j < k of C(n + j, 2j + 1) / C(2j, j).
    """
    entries, size = matrix.tocoo(), matrix.shape[0]
    order = int(abs(entries.row - entries.col).max(initial=0))
    if not 0 < order <= 8 or not ((weights := (-1) ** order * matrix.diagonal(order)) > 0).all():
        return None
    stencil = [(-1.0) ** j * math.comb(order, j) for j in range(order + 1)]
    differences = sparse.diags_array(stencil, offsets=range(order + 1), shape=(size - order, size))
    gap = matrix - differences.T @ sparse.diags_array(weights) @ differences
    if (abs(gap).sum(1) > SHIFT * matrix.diagonal()).any():
        return None
    volume = sum(math.log(math.comb(size + j, 2 * j + 1)) - math.log(math.comb(2 * j, j)) for j in range(order))
    return size - order, np.log(weights).sum() + volume


def _by_inverse_iteration(columns: list[sparse.csr_array], nodes: np.ndarray) -> NullSpace:
    """The vectors on these `nodes` that the matrices' `columns` send to zero."""
    squares = [_semidefinite(matrix, nodes) for matrix in columns if matrix.count_nonzero()]
    total = sum(squares[1:], squares[0])
    scale = np.sqrt(np.where(total.diagonal() > 0, total.diagonal(), 1.0))
    factor, size = _shifted(total), len(nodes)
    count, part = sparse.csgraph.connected_components(total, directed=False)
    # The trace of SHIFT (A + SHIFT)⁻¹ counts the zero eigenvalues of each part.
    nullities = np.bincount(part, SHIFT * factor.selected_inverse()[-size:], count)
    if not np.isfinite(nullities).all() or nullities.max() < NONZERO:
        return NullSpace(np.zeros(0, int), 0.0)
    widths = np.minimum(np.bincount(part), 1.1 * nullities + 3).astype(int)
    if size * widths.max() > MOST_NUMBERS:
        raise ValueError(
            f"The matrices of gmrf leave some {nullities.max():,.0f} directions of {size:,} values free, and the limit "
            f"of that product is {MOST_NUMBERS:,}. Add the identity as a further matrix, with a small weight."
        )
    members = np.split(np.argsort(part, kind="stable"), np.cumsum(np.bincount(part))[:-1])
    parts = [(piece, widths[k]) for k, piece in enumerate(members) if nullities[k] >= NONZERO]
    before = SHIFT * factor.solve(np.random.default_rng(0).standard_normal((widths.max(), size))).T
    for piece, width in parts:
        before[piece, :width] = np.linalg.qr(before[piece, :width])[0]
    after, held, log_volume = SHIFT * factor.solve(before.T).T, [], 0.0
    for piece, width in parts:
        values, vectors = np.linalg.eigh(before[piece, :width].T @ after[piece, :width])
        if ((values > NONZERO) & (values < ZERO)).any():
            raise ValueError(
                "The matrices of gmrf have eigenvalues that rounding cannot tell from zero, so the field's rank is "
                "unknown. Write its density in its differences, or use fewer nodes."
            )
        if (is_zero := values >= ZERO).any():
            basis = np.linalg.qr(after[piece, :width] @ vectors[:, is_zero] / scale[piece, None])[0]
            places, _, upper = linalg.lu(basis, p_indices=True)  # Pivoting picks nodes that are far apart.
            held.append(piece[places < len(upper)])
            log_volume -= 2 * np.log(abs(upper.diagonal())).sum()
    return NullSpace(np.concatenate([np.zeros(0, int), *held]), log_volume)


def _semidefinite(columns: sparse.csr_array, nodes: np.ndarray) -> sparse.csr_array:
    """A positive semidefinite matrix on the `nodes` with the null space of the `columns`, and entries up to 1."""
    if len(nodes) == columns.shape[0] or not np.delete(abs(columns).sum(1), nodes).any():
        square = columns[nodes] * np.sign(columns[nodes].trace())
        if (square.diagonal() > 0)[abs(columns).sum(0) > 0].all() and np.isfinite(_shifted(square).logdet):
            return square / square.max()
    square = columns.T @ columns
    return square / square.max()


def _shifted(matrix: sparse.csr_array) -> Factor:
    """Factorize the matrix scaled to a unit diagonal, plus SHIFT. The last of its entries are the diagonal."""
    entries, diagonal = sparse.tril(matrix, -1).tocoo(), matrix.diagonal()
    scale, everyone = np.sqrt(np.where(diagonal > 0, diagonal, 1.0)), np.arange(len(diagonal))
    plan = analyse(np.r_[entries.row, everyone], np.r_[entries.col, everyone], len(diagonal))
    return factorize(plan, np.r_[2 * entries.data / scale[entries.row] / scale[entries.col], (diagonal > 0) + SHIFT])
