"""The likelihoods of many linear mixed models of one grouping factor, evaluated together.

The notation is that of `regression.linear.reduction` and `regression.linear.gaussian`. A level enters through
its triangle R and the products of the rows of its C = Q'[X y]. Levels with the same R therefore pool into one
*class*, and an evaluation costs as much as there are classes: one, if the design is balanced.

With one effect to a level, the levels' weights are 1 / (1 + ψR²). As a function of log R² that is analytic within π of
the real line, whatever ψ. So a few dozen Chebyshev nodes interpolate it to rounding, and serve as the classes where
every R differs, as a kinship's eigenvalues do.

Arrays have a first axis of members, but for the small matrices of the classes, whose two axes lead.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmle.covariances.unstructured import Triangles
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.linalg import cholesky_on_host, diagonal, identity, inverse_root, matmul, transpose
from jaxmle.numerics.workspace import reserve
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.linear.gaussian import GramExpansion, ProfiledEstimates
from jaxmle.solver.newton import Point

# The interpolation's error falls to the exponential of minus this.
_DIGITS = 38.0


def level_classes(triangle: np.ndarray) -> tuple[np.ndarray, np.ndarray | sparse.csr_array]:
    """Pool levels, given their R in shape (q, levels, q).

    The results are the classes' R (q, q, classes), and each level's share in each class (classes, levels).
    """
    q, count, _ = triangle.shape
    keys = (triangle.transpose(1, 0, 2).reshape(count, -1) / abs(triangle).max()).round(13)
    _, firsts, codes = np.unique(keys if q > 1 else keys[:, 0], True, True, axis=0 if q > 1 else None)
    if q == 1 and len(firsts) > 8:
        logs = 2 * np.log(triangle[0, (is_seen := triangle[0, :, 0] > 0), 0])
        middle, half = (logs.max() + logs.min()) / 2, np.ptp(logs) / 2
        if (size := int(_DIGITS / np.arcsinh(np.pi / half)) + 2) < len(firsts):
            angles, degrees = (np.arange(size) + 0.5) * np.pi / size, np.arange(size)
            polynomials = np.cos(degrees[:, None] * np.arccos(((logs - middle) / half).clip(-1, 1)))
            shares = np.zeros((size, count))
            shares[:, is_seen] = np.cos(angles[:, None] * degrees) * (1 + (degrees > 0)) / size @ polynomials
            return np.exp((middle + half * np.cos(angles)) / 2)[None, None], shares
    shares = sparse.csr_array((np.ones(count), (codes.ravel(), np.arange(count))), (len(firsts), count))
    return triangle[:, firsts].transpose(0, 2, 1), shares.toarray() if len(firsts) <= 8 else shares


def pooled_products(
    shares: np.ndarray | sparse.csr_array, shared: np.ndarray, varying: np.ndarray, is_last: bool = False
) -> np.ndarray:
    """The products of C's rows in each class, in shape (members, q, q, classes, columns, columns).

    C has `shared` columns (q, levels, columns), and `varying` ones (q, levels, members, k), which come first unless
    `is_last`.
    """
    (q, levels, count, k), (classes, _), others = varying.shape, shares.shape, shared.shape[2]
    mine, ours = (slice(others, None), slice(others)) if is_last else (slice(k), slice(k, None))
    products, flat = np.empty((count, q, q, classes, k + others, k + others)), varying.reshape(q, levels, count * k)
    for a, b in np.ndindex(q, q):
        part, pairs = products[:, a, b], (shared[a, :, :, None] * shared[b, :, None]).reshape(levels, -1)
        part[..., ours, ours] = (shares @ pairs).reshape(classes, others, others)
        if sparse.issparse(shares):
            mixed = np.array([shares * column @ flat[a] for column in shared[b].T])
        else:
            mixed = (shares * shared[b].T[:, None]).reshape(-1, levels) @ flat[a]
        part[..., mine, ours] = mixed.reshape(others, classes, count, k).transpose(2, 1, 3, 0)
        products[:, b, a][..., ours, mine] = part[..., mine, ours].mT
        for j in range(k):
            pairs = (varying[a, :, :, j, None] * varying[b]).reshape(levels, -1)
            part[..., mine, mine][..., j, :] = (shares @ pairs).reshape(classes, count, k).swapaxes(0, 1)
    return products


class PooledLevels(NamedTuple):
    """The data of some members. An axis of members has length 1 where they share the array.

    The columns are any `dropped` ones, then X, and lastly y. A dropped column is an indicator of a row that the member
    lacks: integrating its coefficient out gives the density of the other rows.
    """

    triangles: Array  # (q, q, members, classes): R
    counts: Array  # (members, classes): the levels in each class
    products: Array  # (members, q * q * classes, columns²): of rows a and b of C, summed over a class
    corner: Array  # (members, columns, columns): the cross-product of what Q leaves
    repeats: Array | None = None  # (members, classes): how often the `products` count
    dropped: int = 0

    @classmethod
    def without_levels(cls, corner: Array) -> "PooledLevels":
        """The data of least squares."""
        return cls(np.zeros((0, 0, 1, 0)), np.zeros((1, 0)), corner[:1], corner)

    def take(self, members: np.ndarray) -> "PooledLevels":
        if len(members) == len(self.corner) and (np.diff(members) == 1).all():
            return self
        some = lambda array: array if array is None or len(array) == 1 else array[members]
        triangles = self.triangles if self.triangles.shape[2] == 1 else self.triangles[:, :, members]
        return PooledLevels(
            triangles, some(self.counts), some(self.products), self.corner[members], some(self.repeats), self.dropped
        )

    def expand(self, root: Array, root_slopes: Array) -> GramExpansion:
        """log det V and the Gram matrix, for a root of Ψ (members, q, q) with slopes (members, coordinates, q, q)."""
        xp, (count, width, _), q = namespace(root, self.corner), self.corner.shape, len(self.triangles)
        reserve(count * self.products.shape[1] * q * q)
        if not q:
            none = np.zeros((count, 0))
            slopes = none.reshape(count, 0, width, width)
            return GramExpansion(np.zeros(count), self.corner, none, slopes, lambda _: none.reshape(count, 0, 0))
        scaled = matmul(self.triangles, xp.moveaxis(root, 0, -1)[..., None])
        whitener = inverse_root(identity(scaled) + matmul(scaled, transpose(scaled)))
        inverse = matmul(whitener, transpose(whitener))  # M⁻¹
        N = matmul(inverse, self.triangles)  # M⁻¹R, so that U = N'C
        T = xp.moveaxis(matmul(transpose(self.triangles), N).reshape(q * q, count, -1), 1, 0)
        counted = (inverse, N) if self.repeats is None else (inverse * self.repeats, N * self.repeats)
        first, second = (part.transpose(2, 1, 0, 3).copy() for part in (counted[1], N))
        pairs = (first[:, :, None, :, None] * second[:, None, :, None]).reshape(count, q * q, -1)
        gram = self.corner + self.summed(xp.moveaxis(counted[0], 2, 0).reshape(count, 1, -1)).reshape(-1, width, width)
        outer, weighted = self.summed(pairs), T * self.counts[:, None]
        half = root_slopes @ root.mT[:, None]
        changes, totals = (half + half.mT).reshape(count, -1, q * q), weighted.sum(-1, keepdims=True)

        def curvature(weights: Array) -> Array:
            flat = weights.reshape(count, -1, 1)
            squares = (flat[..., 0] @ self.products[0].T) if len(self.products) == 1 else self.products @ flat
            spread = matmul(transpose(counted[1]), matmul(xp.moveaxis(squares.reshape(count, q, q, -1), 0, 2), N))
            hessian = (2 * xp.moveaxis(spread.reshape(q * q, count, -1), 1, 0) - weighted) @ T.mT
            hessian = hessian.reshape(count, q, q, q, q).swapaxes(2, 3).reshape(count, q * q, q * q)
            slope, flat_slopes = (totals - outer @ flat).reshape(count, 1, q, q), root_slopes.reshape(changes.shape)
            return changes @ hessian @ changes.mT + 2 * (slope @ root_slopes).reshape(changes.shape) @ flat_slopes.mT

        logdet = -2 * (xp.log(diagonal(whitener)).sum(0) * self.counts).sum(-1)
        slopes = -(changes @ outer).reshape(count, -1, width, width)
        whole = GramExpansion(logdet, gram, (changes @ totals)[..., 0], slopes, curvature)
        return _integrated_out(whole, self.dropped) if self.dropped else whole

    def summed(self, weights: Array) -> Array:
        """The `products` summed with each row of `weights` (members, k, q * q * classes)."""
        if len(self.products) > 1:
            return weights @ self.products
        return (weights.reshape(-1, weights.shape[-1]) @ self.products[0]).reshape(*weights.shape[:2], -1)


def _integrated_out(whole: GramExpansion, count: int) -> GramExpansion:
    """The expansion once the coefficients of the first `count` columns, E, have been integrated out.

    log det V gains log det G_EE, and the Gram matrix becomes L'GL, where L stacks -G_EE⁻¹ G_E· on the identity.
    """
    xp, (members, width, _) = namespace(whole.gram), whole.gram.shape
    logdet, inverse = _inverted(whole.gram[:, :count, :count])
    eye = xp.broadcast_to(np.eye(width - count), (members, width - count, width - count))
    L, relative = (
        xp.concatenate([-inverse @ whole.gram[:, :count, count:], eye], 1),
        inverse[:, None] @ whole.gram_slopes[..., :count, :count],
    )
    moved = whole.gram_slopes @ L[:, None]

    def curvature(weights: Array) -> Array:
        padded = xp.pad(inverse, ((0, 0), (0, width - count), (0, width - count)))
        coupling = moved[:, :, :count]
        through = _traces(inverse[:, None] @ coupling @ weights[:, None], coupling.mT)
        return whole.curvature(L @ weights @ L.mT + padded) - _traces(relative, relative) - 2 * through

    slopes = whole.logdet_slopes + xp.trace(relative, axis1=2, axis2=3)
    return GramExpansion(whole.logdet + logdet, L.mT @ whole.gram @ L, slopes, L.mT[:, None] @ moved, curvature)


class PooledGaussian(NamedTuple):
    """The log-likelihoods of many members in theta, with the coefficients and sigma profiled out.

    If the effects' covariance is `held`, the one coordinate is instead log sigma, and theta is `held` over sigma.
    Responses are in units of `scale`, and `dof` is as in `LinearLoglik`.
    """

    levels: PooledLevels
    triangles: Triangles
    scale: Array  # (members,)
    dof: Array  # (members,)
    reml: bool
    held: Array | None = None

    def first_aux(self, z: np.ndarray, axes: np.ndarray) -> Aux:
        """What a climb carries before its first evaluation. As in the solver, the axis of members is last."""
        p, zeros = self.levels.corner.shape[1] - self.levels.dropped - 1, lambda *shape: np.zeros((*shape, z.shape[1]))
        profile = ProfiledEstimates(zeros(p), zeros(), zeros(p, p), zeros(self.triangles.count, p + 1, p + 1), zeros())
        return Aux(axes, 0 * z, profile, zeros())

    def heights(self, variances: Array) -> Array:
        """For one effect to a level, each member's log-likelihood at some `variances` Ψ, less a constant of its own."""
        xp, levels, (count, width, _) = namespace(self.levels.corner), self.levels, self.levels.corner.shape
        weights = 1 / (1 + variances[:, None] * levels.triangles[0, 0, :, None] ** 2)
        counted = weights if levels.repeats is None else weights * levels.repeats[:, None]
        gram = levels.corner[:, None] + levels.summed(counted).reshape(count, -1, width, width)
        logs = 2 * xp.log(xp.einsum("...kk->...k", cholesky_on_host(gram) if xp is np else xp.linalg.cholesky(gram)))
        logdet = logs[..., : width - 1 if self.reml else levels.dropped].sum(-1)
        return -(logdet + self.dof[:, None] * logs[..., -1] - (xp.log(weights) * levels.counts[:, None]).sum(-1)) / 2

    def evaluate(self, members: np.ndarray, z: Array, aux: Aux) -> Point:
        """The value, gradient and exact Hessian of some `members`. Here too the axis of members is last."""
        xp, dof, scale = namespace(z, aux), self.dof[members], self.scale[members]
        theta, axes = z.T if self.held is None else self.held * xp.exp(-z.T), xp.moveaxis(aux.axes, -1, 0)
        root_slopes = self.triangles.root(np.eye(self.triangles.count), axes[:, None])
        expansion = self.levels.take(members).expand(self.triangles.root(theta, axes), root_slopes)
        gram, gram_slopes, p = expansion.gram, expansion.gram_slopes, expansion.gram.shape[1] - 1
        fixed_logdet, inverse = _inverted(gram[:, :p, :p])
        coef = (inverse @ gram[:, :p, p:])[..., 0]
        contrast = xp.concatenate([-coef, xp.ones((len(coef), 1))], 1)
        squares = (gram[:, p] * contrast).sum(1)
        variance = squares / dof if self.held is None else xp.exp(2 * z[0]) / scale**2
        score_slopes = (gram_slopes @ contrast[:, None, :, None])[..., 0] / variance[:, None, None]
        squares, squares_slopes = squares / variance, (score_slopes * contrast[:, None]).sum(-1)
        weights = contrast[:, None] * contrast[..., None] / variance[:, None, None]
        weights = weights + self.reml * xp.pad(inverse, ((0, 0), (0, 1), (0, 1)))
        logdet = expansion.logdet + self.reml * fixed_logdet
        value = -(logdet + dof * xp.log(2 * np.pi * variance * scale**2) + squares) / 2
        gradient = -(expansion.logdet_slopes + (gram_slopes * weights[:, None]).sum((2, 3))) / 2
        relative, coupling = inverse[:, None] @ gram_slopes[..., :p, :p], score_slopes[..., :p]
        information = (expansion.curvature(weights) - self.reml * _traces(relative, relative)) / 2
        information = information - variance[:, None, None] * coupling @ inverse @ coupling.mT
        if self.held is None:
            information = information - squares_slopes[:, None] * squares_slopes[..., None] / dof[:, None, None] / 2
        else:  # As log sigma rises, theta changes by -theta, and that in turn by theta.
            along, bend = (gradient * theta).sum(1), (theta[:, None] @ information @ theta[..., None])[:, 0, 0]
            information = (2 * squares + 2 * (squares_slopes * theta).sum(1) + bend - along)[:, None, None]
            gradient = (squares - dof - along)[:, None]
        sizes = xp.einsum("mkk->mk", gram)
        cancelled = (sizes[:, :p] * xp.einsum("mkk->mk", inverse)).sum(1) + (sizes * contrast**2).sum(1) / variance
        profile = ProfiledEstimates(
            *(xp.moveaxis(part, 0, -1) for part in (coef, variance, inverse, gram_slopes, squares))
        )
        fit_gradient = -squares_slopes.T / 2 if self.held is None else 0 * z
        new = Aux(aux.axes, fit_gradient, profile, np.finfo(float).eps * abs(cancelled))
        return Point(value, gradient.T, -xp.moveaxis(information, 0, -1), new)


def _inverted(matrices: Array) -> tuple[Array, Array]:
    """The log-determinants and inverses of symmetric matrices (members, p, p). NaN for one that is not definite."""
    xp = namespace(matrices)
    if not matrices.size:
        return xp.zeros(len(matrices)), matrices
    root = inverse_root(xp.moveaxis(matrices, 0, -1).copy())
    return -2 * xp.log(diagonal(root)).sum(0), xp.moveaxis(matmul(root, transpose(root)), -1, 0).copy()


def _traces(left: Array, right: Array) -> Array:
    """tr(left_k right_l) for each member, from arrays of shapes (members, k, a, b) and (members, l, b, a)."""
    flat = (*left.shape[:2], left.shape[2] * left.shape[3])
    return left.reshape(flat) @ right.mT.reshape(flat).mT
