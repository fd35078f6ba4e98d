"""A linear mixed model of a few hundred crossed or nested effects, by dense algebra on their cross-products.

A step then never sees the rows, and its exact Hessian costs about two factorizations, however many coordinates there
are. It runs on the host. The differences below cancel where the effects dwarf the residuals, so there it gives way to
the sparse `equations`.

Each level of a block has effects of covariance Ψ = ΛΛ', and V = I + ZΨZ'. The blocks are integrated out in two stages:
first the largest, whose levels are independent, and then all the others at once. If A holds the cross-products of some
columns, and K K' = Λ(I + Λ'A_zz Λ)⁻¹Λ' for the effects z of one stage, then after that stage they are

    A - (K'A_z)'(K'A_z),    and log det V has gained log det(I + Λ'A_zz Λ).

The result is the Gram matrix G = D'V⁻¹D for D = [X y], with T = Z'V⁻¹Z and U = Z'V⁻¹D. For weights W, and changes Ψ_k
and Ψ_l along two coordinates, log det V + sum(W * G) has the first and second derivatives

    tr Ψ_k (T - UWU')    and    tr Ψ_k T Ψ_l (2 UWU' - T) + tr Ψ_kl (T - UWU').

A block's effects are in the order (width, levels).
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import combinations_with_replacement

import numpy as np
from scipy import linalg, sparse

from jaxmle.covariances.precision import Jet
from jaxmle.linalg.cholesky import NEVER_THREADED
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.linalg import diagonal, identity, inverse_root
from jaxmle.objective.rows import consecutive
from jaxmle.policy import policy
from jaxmle.regression.effects.prior import Prior, Varying
from jaxmle.regression.effects.system import System
from jaxmle.regression.linear.gaussian import GramExpansion

# The largest entry of Λ'Z'ZΛ that is served. It is the factor by which the differences magnify rounding errors.
MOST_CANCELLED = 1e6


def suits_cross_products(system: System, data: int) -> bool:
    """Whether they serve this system, and cost less than its sparse factor and so many numbers of `data` in a step."""
    widest = max(width for width, _ in system.shapes)
    if not system.diagonal.all() or widest**4 > 32 * policy().cross_products:
        return False
    if not all(system.indexed):  # A kinship's levels share their rows.
        return False
    first = max(span.stop - span.start for span in system.spans)
    rest, batches = system.size - first, system.plan.batches
    factor = sum(batch.fronts * batch.width * (batch.width + batch.reach + batch.border) ** 2 for batch in batches)
    directions = sum(width for width, _ in system.shapes)  # The Hessian has at least so many rows.
    return policy().prefers_cross_products(first, rest, directions * factor, directions * system.work + data)


class CrossProducts:
    """The cross-products of Z and of `columns` (p + 1, rows). `gram` holds Z'Z, as `System.gram` gives it.

    Any `weights` of the rows must be in `gram` already.
    """

    def __init__(
        self, system: System, gram: Sequence[np.ndarray], columns: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        weighted = columns if weights is None else columns * weights
        sizes = [span.stop - span.start for span in system.spans]
        self.order = sorted(range(len(sizes)), key=lambda k: -sizes[k])
        self.shapes = [system.shapes[k] for k in self.order]  # each block's width and levels
        # The places of the blocks after the first, among their own effects.
        self.spans = [slice(span.start, span.stop) for span in consecutive(sizes[k] for k in self.order[1:])]
        self.size = system.size - max(sizes)  # of the later blocks
        effects = np.concatenate([np.arange(system.size)[system.spans[k]] for k in self.order])
        (width, levels), place, start = self.shapes[0], np.argsort(effects), system.pair_spans[0].start
        first, left, right = width * levels, place[system.left[start:]], place[system.right[start:]]
        values, is_first = np.concatenate(gram) / 2, np.maximum(left, right) < first
        half = sparse.csc_array((values, (left, right)), (system.size, system.size))
        with_data = system.from_rows({0: Dual(weighted)}).value.T[effects]
        later = np.hstack([(half + half.T)[:, first:].toarray(), with_data])

        self.within = np.zeros((levels, width, width))  # the first block's Z'Z, in each level
        left, right = left[is_first], right[is_first]
        self.within[left % levels, left // levels, right // levels] = 2 * values[is_first]
        self.across = later[:first].reshape(width, levels, -1)  # its products with the other blocks and with D
        self.rest = np.vstack([later[first:], np.hstack([with_data[first:].T, weighted @ columns.T])])

    def expand(self, prior: Prior) -> GramExpansion | None:
        """log det V and the Gram matrix with their derivatives, or None where too many digits would cancel."""
        with self.threads():
            return self._expand(prior)

    def expand_scaled(self, prior: Prior, log_sigma: float, residual_logdet: float, rows: int) -> GramExpansion | None:
        """The same where V = σ²(W⁻¹ + ZΨZ' / σ²), and log σ is the first coordinate.

        `residual_logdet` is that of σ²W⁻¹, which has so many `rows`.
        """
        found = self.expand(prior._replace(roots=[_over_sigma(root, log_sigma, prior.size) for root in prior.roots]))
        if found is None:
            return None
        precision, first = np.exp(-2 * log_sigma), np.eye(prior.size)[0]
        gram, slopes = precision * found.gram, precision * found.gram_slopes

        def curvature(weights: np.ndarray) -> np.ndarray:
            across = np.outer(first, 2 * np.vdot(weights, gram) * first - 2 * (slopes * weights).sum((1, 2)))
            return found.curvature(precision * weights) + across + across.T

        logdet, logdet_slopes = found.logdet + residual_logdet, found.logdet_slopes + 2 * rows * first
        gram_slopes = slopes - 2 * first[:, None, None] * gram
        rounding = np.finfo(float).eps * (precision - 1) * self.rest[-1, -1] + found.rounding
        return GramExpansion(logdet, gram, logdet_slopes, gram_slopes, curvature, None, abs(rounding))

    def threads(self) -> AbstractContextManager[None]:
        """The limit on BLAS's threads that suits products of this size."""
        return blas_threads(len(self.rest), self.across.size < NEVER_THREADED // 2)

    def _expand(self, prior: Prior) -> GramExpansion | None:
        parts, size = [prior.roots[k] for k in self.order], self.size
        roots = [part.dual(None).value for part in parts]
        information = np.moveaxis(roots[0].T @ self.within @ roots[0], 0, -1)
        counts = [self.rest.diagonal()[span].reshape(len(root), -1) for root, span in self._later(roots)]
        largest = [(root.T**2 @ count).max() for root, count in zip(roots[1:], counts, strict=True)]
        if not (stiffness := np.max([information.max(), *largest])) <= MOST_CANCELLED:
            return None

        root = inverse_root(identity(information) + information)
        logdet, K = -2 * np.log(diagonal(root)).sum(), roots[0] @ np.moveaxis(root, -1, 0)
        whitened, explained = _by_level(K.mT, self.across), self.within @ K
        within, across = self.within - explained @ explained.mT, self.across - _by_level(explained, whitened)
        across, whitened = (array.reshape(-1, len(self.rest)) for array in (across, whitened))
        rest = self.rest - whitened.T @ whitened
        rounding = np.finfo(float).eps * (stiffness * len(self.shapes) + self.rest[-1, -1])
        if not size:
            return _Differentiated(self, parts, prior.size, within, across[:, :0], across, rest).of(logdet, rounding)

        information = self._scaled([root.T for root in roots], rest[:size, :size])
        information = self._scaled([root.T for root in roots], information.T) + np.eye(size)
        lower, failed = linalg.lapack.dpotrf(information.T, lower=True, overwrite_a=True)
        if failed:
            return None
        logdet += 2 * np.log(lower.diagonal()).sum()
        K = self._scaled(roots, linalg.lapack.dtrtri(lower, lower=True, overwrite_c=True)[0].T)
        whitened, shared = K.T @ rest[:size], across[:, :size] @ K
        across, rest = across - shared @ whitened, rest - whitened.T @ whitened
        return _Differentiated(self, parts, prior.size, within, shared, across, rest).of(logdet, rounding)

    def _later(self, of_blocks: Sequence[np.ndarray]) -> list[tuple[np.ndarray, slice]]:
        return list(zip(of_blocks[1:], self.spans, strict=True))

    def _scaled(self, roots: Sequence[np.ndarray], matrix: np.ndarray) -> np.ndarray:
        """Λ times a matrix with a row for each effect after the first block's."""
        parts = [root @ matrix[span].reshape(len(root), -1) for root, span in self._later(roots)]
        return np.concatenate([part.reshape(-1, matrix.shape[1]) for part in parts])


class _Differentiated:
    """The derivatives, from the cross-products under V⁻¹.

    `across` has the first block's rows of T and U, and `rest` the later rows and those of G, both without the first
    block's columns. Its own part of T is `within` in each level, less `shared` times its transpose.
    """

    def __init__(
        self,
        products: CrossProducts,
        roots: Sequence[Varying],
        coordinates: int,
        within: np.ndarray,
        shared: np.ndarray,
        across: np.ndarray,
        rest: np.ndarray,
    ) -> None:
        self.shapes, self.spans, self.roots, self.coordinates = products.shapes, products.spans, roots, coordinates
        self.threads = products.threads
        self.within, self.shared, size = within, shared, products.size
        rows = [across, *(rest[span] for span in self.spans)]
        self.T, self.U, self.gram = [row[:, :size] for row in rows], [row[:, size:] for row in rows], rest[size:, size:]
        self.places = [slice(root.span.start, root.span.stop) for root in roots]
        # For each block: Ψ_k, flattened; and the sums over its levels of T, and of U with U.
        self.changes, self.traces, self.squares = [], [], []
        for k, (root, (width, levels)) in enumerate(zip(roots, self.shapes, strict=True)):
            half = root.jet.slopes.reshape(-1, width, width) @ root.dual(None).value.T
            self.changes.append((half + half.mT).reshape(-1, width**2))
            if k:
                self.traces.append(self.T[k][:, self.spans[k - 1]].reshape(width, levels, width, levels).trace(0, 1, 3))
            else:
                self.traces.append(within.sum(0) - (flat := shared.reshape(width, -1)) @ flat.T)
            U = self.U[k].reshape(width, levels, -1)
            self.squares.append((U.mT[:, None] @ U).reshape(width**2, -1))

    def of(self, logdet: float, rounding: float) -> GramExpansion:
        slopes, gram_slopes = np.zeros(self.coordinates), np.zeros((self.coordinates, self.gram.size))
        for place, changes, trace, squares in zip(self.places, self.changes, self.traces, self.squares, strict=True):
            slopes[place] += changes @ trace.ravel()
            gram_slopes[place] -= changes @ squares
        gram_slopes = gram_slopes.reshape(-1, *self.gram.shape)
        return GramExpansion(logdet, self.gram, slopes, gram_slopes, self.curvature, None, rounding)

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        """The Hessian of log det V + sum(weights * G)."""
        with self.threads():
            return self._curvature(weights)

    def _curvature(self, weights: np.ndarray) -> np.ndarray:
        half = np.zeros((self.coordinates, self.coordinates))  # which is added to its transpose
        for a, b in combinations_with_replacement(range(len(self.shapes)), 2):
            if b:
                T = self.T[a][:, self.spans[b - 1]]
                pair = self._traces(a, b, T, self.U[a] @ (2 * weights) @ self.U[b].T - T)
            else:
                pair = self._of_first(2 * weights)
            half[self.places[a], self.places[b]] += pair / (1 + (a == b))
        for root, place, trace, squares in zip(self.roots, self.places, self.traces, self.squares, strict=True):
            # Ψ is quadratic in Λ, and Λ may be curved in the coordinates.
            slope, flat = trace - (squares @ weights.ravel()).reshape(trace.shape), root.jet.slopes
            half[place, place] += (slope @ flat.reshape(-1, *trace.shape)).reshape(flat.shape) @ flat.T
            if root.jet.curvature:
                half[place, place] += root.jet.curvature((slope @ root.dual(None).value).ravel())
        return half + half.T

    def _traces(self, a: int, b: int, T: np.ndarray, S: np.ndarray) -> np.ndarray:
        """tr Ψ_k T Ψ_l S', for the coordinates k of block `a` and l of block `b`, where T and S join those blocks."""
        shape = (*self.shapes[a], *self.shapes[b])
        T, S = (matrix.reshape(shape).swapaxes(1, 2).reshape(shape[0] * shape[2], -1) for matrix in (T, S))
        return self._contracted(a, b, T, S)

    def _contracted(self, a: int, b: int, T: np.ndarray, S: np.ndarray) -> np.ndarray:
        """The same, where T and S have a row for each pair of effects, and a column for each pair of levels."""
        first, second = self.shapes[a][0], self.shapes[b][0]
        sums = (T @ S.T).reshape(first, second, first, second).swapaxes(1, 2).reshape(first**2, second**2)
        return self.changes[a] @ sums @ self.changes[b].T

    def _of_first(self, weights: np.ndarray) -> np.ndarray:
        """`_traces` of the first block with itself. If its levels are many, its part of T is never formed."""
        (width, levels), shared, U = self.shapes[0], self.shared, self.U[0]
        if not len(self.changes[0]):
            return np.zeros((0, 0))
        by_level = lambda matrix: matrix.reshape(width, levels, matrix.shape[-1]).swapaxes(0, 1)
        if len(shared) <= 2 * len(self.changes[0]) * shared.shape[1]:
            T, each = -(shared @ shared.T), np.arange(levels)
            T.reshape(width, levels, width, levels)[:, each, :, each] += self.within
            return self._traces(0, 0, T, U @ weights @ U.T - T)
        # With B for `within` and F for `shared`, T = B - FF' and S = FF' + UWU' - B.
        flat = lambda blocks: blocks.reshape(levels, -1).T
        FF, UU = by_level(shared) @ by_level(shared).mT, by_level(U @ weights) @ by_level(U).mT
        total = self._contracted(0, 0, flat(self.within), flat(2 * FF + UU - self.within))
        if not shared.size:
            return total
        moved = (
            (change.reshape(width, width) @ shared.reshape(width, -1)).reshape(shared.shape)
            for change in self.changes[0]
        )
        FF, FU = map(np.array, zip(*((each.T @ shared, each.T @ U) for each in moved), strict=True))
        FF, count = FF.reshape(len(FF), -1), len(FF)
        return total - FF @ FF.T - (FU @ weights).reshape(count, -1) @ FU.reshape(count, -1).T


def _over_sigma(root: Varying, log_sigma: float, size: int) -> Varying:
    """A root divided by σ, as a function of all `size` coordinates, of which log σ is the first."""
    scale, span, slopes = (
        np.exp(-log_sigma),
        slice(root.span.start, root.span.stop),
        np.zeros((size, len(root.jet.value))),
    )
    slopes[span], slopes[0] = scale * root.jet.slopes, -scale * root.jet.value

    def curvature(weights: np.ndarray) -> np.ndarray:
        hessian = np.zeros((size, size))
        hessian[span, span] = root.jet.hessian(scale * weights)
        hessian[0] = hessian[:, 0] = -slopes @ weights
        return hessian

    return Varying(range(size), Jet(-slopes[0], slopes, curvature))


def _by_level(matrices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each level's matrix (levels, width, width) times its `rows` (width, levels, columns)."""
    if len(rows) == 1:
        return matrices[:, 0] * rows
    product = np.empty(rows.shape)
    np.matmul(matrices, rows.swapaxes(0, 1), out=product.swapaxes(0, 1))
    return product
