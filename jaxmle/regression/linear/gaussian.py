"""The likelihood of a linear mixed model, from log det V and the Gram matrix G = [X y]' V⁻¹ [X y].

The response is normal with mean Xβ and covariance sigma² V(θ), and X has n rows and p columns. With the contrast c =
(-β, 1), the residual sum of squares under V⁻¹ is c'Gc. Let F = X'V⁻¹X be G's leading block. Minus twice the
log-likelihood, or with the terms in brackets the restricted one (Harville, 1977), is

    log det V [+ log det F] + dof log(2π sigma²) + c'Gc / sigma²,    where dof = n [- p].

It is least at β = F⁻¹X'V⁻¹y and sigma² = c'Gc / dof. Write a subscript for a derivative in an entry of θ, and let W =
cc' / sigma² [+ F⁻¹, padded with zeros]. With β and sigma held, the first two derivatives are

    (log det V)_k + sum(W * G_k)    and    (log det V)_kl + sum(W * G_kl) [- tr(F⁻¹ F_k F⁻¹ F_l)].

Profiling leaves the first as it is. From the second it takes 2 s_k' F⁻¹ s_l / sigma² for β, where s_k is the first p
entries of G_k c, and (c'G_k c)(c'G_l c) / (dof sigma⁴) for sigma.

So the model's structure enters only through a `GramSource`. `design.py` lists them, and chooses one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxmle.linalg.cholesky import inverse_root
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import Array, Numeric, namespace, pytree
from jaxmle.regression.effects.prior import Aux, Covariance, Prior, widest_root
from jaxmle.solver.newton import Point


class GramExpansion(NamedTuple):
    """log det V and the Gram matrix G at some coordinates θ, with their first and second derivatives."""

    logdet: Numeric
    gram: Array  # (p + 1, p + 1)
    logdet_slopes: Array  # (coordinates,)
    gram_slopes: Array  # (coordinates, p + 1, p + 1)
    curvature: Callable[[Array], Array]  # takes weights W, and gives the Hessian of log det V + sum(W * G)
    # Takes the contrast c, and gives the products under V⁻¹ of the vectors V_k V⁻¹ [X y] c. Over 2 sigma², they are
    # the average information, which is cheaper than `curvature`.
    guess: Callable[[Array], Array] | None = None
    rounding: Numeric = 0.0  # the likely error of `logdet`


class GramSource(Protocol):
    """A linear mixed model's data, in a form from which log det V and G can be computed at any coordinates."""

    def expand(self, z: Array, prior: Prior) -> GramExpansion: ...


class ProfiledEstimates(NamedTuple):
    """The coefficients and the variance at some coordinates, and what their covariance needs, in the source's units."""

    coef: Array  # β, in shape (p,)
    variance: Array  # sigma², or 1 if V is not relative to it
    inverse: Array  # (X' V⁻¹ X)⁻¹
    gram_slopes: Array  # as in `GramExpansion`
    squares: Array  # r' V⁻¹ r / sigma², where r = y - Xβ


@pytree("width", "is_relative", "dense_size", "is_full", "has_sigma")
class LinearLoglik:
    """The log-likelihood of one response, as an objective for Newton's method.

    The source holds the response as `(y - X @ shift) / scale`. The coordinates z end with θ, those of the
    `covariances`. By default β and sigma are profiled out, and there are no others. If `is_full`, z begins with β and
    log sigma, and if only `has_sigma`, with log sigma. Sigma is there only if `is_relative`. Each point carries
    `ProfiledEstimates`, unless the objective `is_full` without `has_sigma`.
    """

    source: GramSource
    covariances: Sequence[Covariance]
    shift: Array
    scale: Array
    dof: Numeric  # the rows, less the coefficients that REML integrates out
    reml: Numeric  # 1 or 0. It is a number, so that REML and ML share a compiled program.
    width: int  # p, the columns of X
    is_relative: bool  # whether the covariance of y is sigma² V, and not V itself
    dense_size: int = 0  # the side of a dense matrix that the source inverts, which sets the BLAS threads
    is_full: bool = False
    has_sigma: bool = False

    @property
    def leading(self) -> int:
        """How many coordinates come before those of the covariances."""
        return self.width * self.is_full + (self.is_relative and (self.is_full or self.has_sigma))

    def first_aux(self, z: Array, axes: Array) -> Aux:
        """What a climb carries before its first evaluation. Batch axes come last."""
        p, zeros = self.width, lambda *shape: np.zeros((*shape, *z.shape[1:]))
        profile = ProfiledEstimates(zeros(p), zeros(), zeros(p, p), zeros(len(z) - self.leading, p + 1, p + 1), zeros())
        return Aux(axes, 0 * z, () if self.is_full and not self.has_sigma else profile, zeros())

    def evaluate(self, z: Array, aux: Aux, is_exact: bool = True, is_rough: bool = False) -> Point:
        with blas_threads(max(self.dense_size, widest_root(self.covariances))):
            return self._evaluate(z, aux, is_exact)

    def approximate(self, z: Array, aux: Aux, is_rough: bool) -> Point:
        """Evaluate with the average information for a Hessian, where the source offers it.

        `is_rough` changes nothing, since there is no inner search to cut short.
        """
        return self.evaluate(z, aux, is_exact=False)

    def _evaluate(self, z: Array, aux: Aux, is_exact: bool) -> Point:
        xp, p, dof = namespace(z, aux, self.shift), self.width, self.dof
        theta, is_profiled = z[self.leading :], not (self.is_full or self.has_sigma)
        expansion = self.source.expand(theta, Prior.at(self.covariances, theta, aux.axes))
        gram, gram_slopes = expansion.gram, expansion.gram_slopes
        fixed_logdet, inverse = invert(gram[:p, :p])
        coef = (z[:p] - self.shift) / self.scale if self.is_full else inverse @ gram[:p, p]
        contrast = xp.concatenate([-coef, xp.ones(1)])
        variance = contrast @ gram @ contrast / dof if self.is_relative else xp.ones(())
        if self.is_relative and not is_profiled:
            variance = xp.exp(2 * z[self.leading - 1]) / self.scale**2
        # Columns that V weighs very differently cancel in the Gram matrix.
        sizes = xp.sqrt(abs(gram.diagonal()))
        cancelled = self.reml * sizes[:p] ** 2 @ inverse.diagonal() + sizes**2 @ contrast**2 / variance
        rounding = expansion.rounding + np.finfo(float).eps * cancelled

        # The first p entries of Gc / sigma² are the score of β.
        score, score_slopes = gram @ contrast / variance, gram_slopes @ contrast / variance
        squares, squares_slopes = score @ contrast, score_slopes @ contrast
        relative_slopes = inverse @ gram_slopes[:, :p, :p]
        logdet = expansion.logdet + self.reml * fixed_logdet
        deviance = logdet + dof * xp.log(2 * np.pi * variance * self.scale**2) + squares
        reml_weights = np.eye(p + 1, p) @ inverse @ np.eye(p, p + 1) * self.reml
        weights = reml_weights + contrast[:, None] * contrast / variance
        gradient = -(expansion.logdet_slopes + (gram_slopes * weights).sum((1, 2))) / 2
        if is_exact or expansion.guess is None:
            flat, curvature = (len(theta), p * p), expansion.curvature(weights)
            traces = self.reml * relative_slopes.reshape(flat) @ relative_slopes.mT.reshape(flat).T
            information, coupling = (curvature - traces) / 2, score_slopes[:, :p]
            information = information - (not self.is_full) * variance * coupling @ inverse @ coupling.T
        else:
            information = expansion.guess(contrast) / variance / 2
        profile = ProfiledEstimates(coef, variance, inverse, gram_slopes, squares)
        if is_profiled:
            information = information - self.is_relative * squares_slopes[:, None] * squares_slopes / dof / 2
            return Point(-deviance / 2, gradient, -information, Aux(aux.axes, -squares_slopes / 2, profile, rounding))

        # At their best values the coefficients share no curvature with sigma, so profiling them only drops their rows.
        score, score_slopes = score[:p] / self.scale, score_slopes[:, :p] / self.scale
        kept = np.r_[p * (not self.is_full) : p + self.is_relative, p + 1 : p + 1 + len(theta)]
        blocks = [  # of the information in β, log sigma and θ
            [gram[:p, :p] / variance / self.scale**2, 2 * score[:, None], -score_slopes.T],
            [2 * score[None], 2 * squares[None, None], -squares_slopes[None]],
            [-score_slopes, -squares_slopes[:, None], information],
        ]
        if self.has_sigma:
            aux = Aux(aux.axes, xp.concatenate([xp.zeros(self.leading), -squares_slopes / 2]), profile, rounding)
        else:
            aux = aux._replace(rounding=rounding)
        gradient = xp.hstack([score, squares - dof, gradient])[kept]
        return Point(-deviance / 2, gradient, -xp.block(blocks)[kept][:, kept], aux)


def invert(matrix: Array) -> tuple[Array, Array]:
    """The log-determinant and the inverse of a symmetric matrix. They are NaN unless it is positive definite."""
    root = inverse_root(matrix[None])[0] if len(matrix) else matrix
    return -2 * namespace(root).log(root.diagonal()).sum(), root @ root.T
