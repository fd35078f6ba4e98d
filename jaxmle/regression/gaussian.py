"""The likelihood of a linear mixed model, from log det V and the Gram matrix [X y]' V⁻¹ [X y]."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxmle.linalg.cholesky import inverse_root
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.regression.prior import Aux, Covariance, Prior, widest_root
from jaxmle.solver.newton import Point


class Expansion(NamedTuple):
    """`curvature(weights)` is the Hessian of log det + sum(weights * Gram)."""

    logdet: Array
    gram: Array
    logdet_slopes: Array
    gram_slopes: Array
    curvature: Callable[[Array], Array]
    # For a residual's weights on [X y], the average information; a guess that costs no change of the inverse.
    guess: Callable[[Array], Array] | None = None
    rounding: Array = 0.0  # the likely error of the log det


class Source(Protocol):
    def expand(self, z: Array, prior: Prior) -> Expansion: ...


class Profile(NamedTuple):
    """The coefficients and the variance that are best at some coordinates, and what their covariance needs."""

    coef: Array
    variance: Array
    inverse: Array  # (X' V⁻¹ X)⁻¹
    gram_slopes: Array
    squares: Array  # r' V⁻¹ r


@pytree("width", "is_relative", "dense_size", "is_full", "has_sigma")
class Gaussian:
    """The source holds the response as `(y - X @ shift) / scale`, and X has `width` columns.

    The coordinates are those of the covariances. If `is_relative`, V is their matrix times sigma², which is profiled
    out as the coefficients are. If `is_full`, nothing is: the coordinates begin with the coefficients and log sigma.
    If only `has_sigma`, they begin with log sigma. A full objective returns a `Profile` only with that too.
    The method is a number, so that REML and ML share a program.
    """

    source: Source
    covariances: Sequence[Covariance]
    shift: Array
    scale: Array
    dof: Array
    reml: Array
    width: int
    is_relative: bool
    dense_size: int = 0  # of a matrix that the source inverts
    is_full: bool = False
    has_sigma: bool = False

    @property
    def leading(self) -> int:
        """How many coordinates come before those of the covariances."""
        return self.width * self.is_full + (self.is_relative and (self.is_full or self.has_sigma))

    def first_aux(self, z: Array, axes: Array) -> Aux:
        p, zeros = self.width, lambda *shape: np.zeros((*shape, *z.shape[1:]))
        profile = Profile(zeros(p), zeros(), zeros(p, p), zeros(len(z) - self.leading, p + 1, p + 1), zeros())
        return Aux(axes, 0 * z, () if self.is_full and not self.has_sigma else profile, zeros())

    def evaluate(self, z: Array, aux: Aux, is_exact: bool = True, is_rough: bool = False) -> Point:
        with blas_threads(max(self.dense_size, widest_root(self.covariances))):
            return self._evaluate(z, aux, is_exact)

    def approximate(self, z: Array, aux: Aux, is_rough: bool) -> Point:
        """With the average information, where the source offers it. There is no inner search to cut short."""
        return self.evaluate(z, aux, is_exact=False)

    def _evaluate(self, z: Array, aux: Aux, is_exact: bool) -> Point:
        xp, p, dof = namespace(z, aux, self.shift), self.width, self.dof
        own, is_profiled = z[self.leading :], not (self.is_full or self.has_sigma)
        logdet, gram, logdet_slopes, slopes, curvature, guess, rounding = self.source.expand(
            own, Prior.at(self.covariances, own, aux.axes)
        )
        fixed_logdet, inverse = invert(gram[:p, :p])
        coef = (z[:p] - self.shift) / self.scale if self.is_full else inverse @ gram[:p, p]
        residual = xp.concatenate([-coef, xp.ones(1)])
        variance = residual @ gram @ residual / dof if self.is_relative else xp.ones(())
        if self.is_relative and not is_profiled:
            variance = xp.exp(2 * z[self.leading - 1]) / self.scale**2
        # Columns that V weighs very differently cancel in the Gram matrix.
        sizes = xp.sqrt(abs(gram.diagonal()))
        cancelled = self.reml * sizes[:p] ** 2 @ inverse.diagonal() + sizes**2 @ residual**2 / variance
        rounding = rounding + np.finfo(float).eps * cancelled
        pull, pulls = gram @ residual / variance, slopes @ residual / variance
        squares, growth, moved = pull @ residual, pulls @ residual, inverse @ slopes[:, :p, :p]
        deviance = logdet + self.reml * fixed_logdet + dof * xp.log(2 * np.pi * variance * self.scale**2) + squares
        of_fixed = np.eye(p + 1, p) @ inverse @ np.eye(p, p + 1) * self.reml
        weights = of_fixed + residual[:, None] * residual / variance
        gradient = -(logdet_slopes + (slopes * weights).sum((1, 2))) / 2
        if is_exact or guess is None:
            flat = (len(own), p * p)
            information = (curvature(weights) - self.reml * moved.reshape(flat) @ moved.mT.reshape(flat).T) / 2
            information = information - (not self.is_full) * variance * pulls[:, :p] @ inverse @ pulls[:, :p].T
        else:
            information = guess(residual) / variance / 2
        profile = Profile(coef, variance, inverse, slopes, squares)
        if is_profiled:
            information = information - self.is_relative * growth[:, None] * growth / dof / 2
            return Point(-deviance / 2, gradient, -information, Aux(aux.axes, -growth / 2, profile, rounding))

        # At their best values the coefficients share no curvature with sigma, so profiling them only drops their rows.
        pull, pulls = pull[:p] / self.scale, pulls[:, :p] / self.scale
        kept = np.r_[p * (not self.is_full) : p + self.is_relative, p + 1 : p + 1 + len(own)]
        rows: list[Any] = [
            [gram[:p, :p] / variance / self.scale**2, 2 * pull[:, None], -pulls.T],
            [2 * pull[None], 2 * squares[None, None], -growth[None]],
            [-pulls, -growth[:, None], information],
        ]
        aux = aux._replace(rounding=rounding)
        if self.has_sigma:
            aux = aux._replace(pull=xp.concatenate([xp.zeros(self.leading), -growth / 2]), inner=profile)
        return Point(
            -deviance / 2, xp.hstack([pull, squares - dof, gradient])[kept], -xp.block(rows)[kept][:, kept], aux
        )


def invert(matrix: Array) -> tuple[Array, Array]:
    """The log-determinant and the inverse, or NaN."""
    root = inverse_root(matrix[None])[0] if len(matrix) else matrix
    return -2 * namespace(root).log(root.diagonal()).sum(), root @ root.T
