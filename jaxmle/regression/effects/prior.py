"""The distribution of the effects at some coordinates, and the chain rule back to those.

The effects are b = Λu, where u is normal with a sparse precision Q, and Λ repeats a small root for each level of a
block (Bates, Mächler, Bolker and Walker, 2015). An objective finds its slopes in the entries of those roots and of Q,
and `Prior.gradient` applies the chain rule. Each quantity is a `Dual`, which carries its changes along some directions
`dz` (directions, coordinates), so the same code gives rows of the Hessian.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.covariances.factors import LinearRoot
from jaxmle.covariances.precision import Entries, Jet, KnownPrecision, Precision, expand, root_of
from jaxmle.covariances.unstructured import Triangles
from jaxmle.linalg.indexing import gather
from jaxmle.numerics.arrays import Array, Numeric, namespace, pytree
from jaxmle.numerics.dual import Dual, joined, linear
from jaxmle.objective.rows import Rows, consecutive, placed, summed
from jaxmle.regression.effects.penalized_effects import Roughness
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program

# Keeps a smooth kind's matrix definite: a nugget far too small to matter.
JITTER = 1e-13


class Aux(NamedTuple):
    """What travels with a climb.

    `axes` are those of the unstructured terms, and then on its diagonal 1 or 0 for each structured term that is in
    the model or out of it. `fit_gradient` is the gradient of the log-likelihood without its determinants.
    """

    axes: Array
    fit_gradient: Array
    inner: Any  # what the objective keeps between evaluations, such as the mode of the effects
    rounding: Array | None = None  # the likely error of the log-likelihood, where that is known


class Varying(NamedTuple):
    """A root or a precision, as a function of the coordinates in `span`.

    A root's `jet` lists its entries row by row. A precision's lists its distinct entries, which `source` spreads over
    its pattern, and lastly the log-determinant of its inverse.
    """

    span: range
    jet: Jet
    source: Array | None = None

    def dual(self, dz: np.ndarray | None) -> Dual:
        """The root as a square matrix, or the entries of the precision, with their changes along `dz`."""
        moves = np.zeros(0) if dz is None else dz[:, self.span.start : self.span.stop]
        entries = Dual(self.jet.value, moves @ self.jet.slopes if moves.any() else None)
        if (source := self.source) is None:
            width = int(np.sqrt(len(self.jet.value)))
            return linear(lambda flat: flat.reshape(*flat.shape[:-1], width, width), entries)
        return linear(lambda flat: gather(flat, source), entries)

    def gradient(self, slopes: Dual, logdet: float, dz: np.ndarray | None, size: int) -> Dual:
        """The gradient in all `size` coordinates, from `slopes` shaped like `dual` and that in the log-determinant."""
        if (source := self.source) is None:
            flat = linear(lambda square: square.reshape(*square.shape[:-2], -1), slopes)
            return self.gradient_from_distinct(flat, dz, size)
        distinct = linear(lambda entries: summed(source, entries, len(self.jet.value) - 1), slopes)
        return self.gradient_from_distinct(joined([distinct, Dual(np.array([logdet]))]), dz, size)

    def gradient_from_distinct(self, weights: Dual, dz: np.ndarray | None, size: int) -> Dual:
        """The same from slopes in the entries of `jet`. The gradient changes with those, and by the jet's curvature."""
        total = linear(lambda slopes: slopes @ self.jet.slopes.T, weights)
        if dz is not None and self.jet.curvature and (moves := dz[:, self.span.start : self.span.stop]).any():
            total += Dual(np.zeros(()), moves @ self.jet.curvature(weights.value))
        return linear(lambda gradient: placed(gradient, self.span, size), total)


@pytree("program")
class TracedRoot:
    """A root that a term gives as a JAX function of its coordinates, so that JAX supplies the derivatives."""

    program: Program
    captured: Sequence[Array]

    def value(self, z: Array) -> Array:
        """In shape (width, width)."""
        return compiled(_root, self.program)(z, self.captured)

    def expand(self, z: Array) -> Jet:
        """Its entries, row by row."""
        value, slopes, bends = compiled(_root_derivatives, self.program)(z, self.captured)
        return Jet(value, slopes.T, lambda weights: namespace(weights, bends).tensordot(weights, bends, 1))


@pytree("from_end", "axis", "triangles")
class Covariance:
    """The root in Λ and the precision Q of one block's effects, as functions of the model's coordinates and axes.

    At most one of `triangles`, `matrix` and `root` is given; with none the root is 1. Unless it comes from `triangles`,
    it is multiplied by any switch of the term's, which stands on the diagonal of the axes.
    """

    from_end: range = range(0)  # its coordinates, as negative indices
    axis: int | None = None  # the first of its axes
    triangles: Triangles | None = None  # whose entries the coordinates are
    matrix: Rows | Entries | None = None  # the entries of a covariance, of which any root serves
    root: TracedRoot | LinearRoot | None = None
    precision: Precision | KnownPrecision | None = None  # with none, Q is the identity
    roughness: Roughness | None = None  # of smooths, whose effects' root follows from that of the `triangles`

    def at(self, z: Array, axes: Array) -> tuple[Varying, Varying | None]:
        """The root, and the precision if it has one, for one response."""
        span = range(len(z) + self.from_end.start, len(z) + self.from_end.stop)
        coordinates, first = z[span.start : span.stop], self.axis
        if self.triangles and first is not None:
            axes = axes[first : first + self.triangles.size, first : first + self.triangles.size]
            slopes = self.triangles.root(np.eye(len(span)), axes).reshape(len(span), -1)
            root = Varying(span, self.of_effects(Jet(coordinates @ slopes, slopes), axes[0, 0]))
        elif self.matrix is not None:
            jet = root_of(expand(self.matrix, coordinates), int(np.sqrt(self.matrix.count)), JITTER)
            root = Varying(span, _times(axes[first, first], jet))
        elif self.root is not None:
            jet = self.root.expand(coordinates)
            root = Varying(span, jet if first is None else _times(axes[first, first], jet))
        else:
            switch = namespace(z, axes).reshape(1.0 if first is None else axes[first, first], 1)
            root = Varying(range(0), Jet(switch, np.zeros((0, 1))))
        if self.precision is None:
            return root, None
        span = range(0) if isinstance(self.precision, KnownPrecision) else span
        return root, Varying(span, self.precision.expand(coordinates), self.precision.source)

    def of_effects(self, of_triangles: Jet, unit: Numeric) -> Jet:
        """The root in Λ, given that of the `triangles` and the length of an axis."""
        return of_triangles if self.roughness is None else self.roughness.expand(of_triangles, unit)


class Prior(NamedTuple):
    """All the blocks' roots and precisions, for one response."""

    roots: Sequence[Varying]  # of every block
    precisions: Sequence[Varying]  # of the blocks whose part of Q is not the identity
    size: int  # of the coordinates
    axes: Array  # as in `Aux`

    @classmethod
    def at(cls, covariances: Sequence[Covariance], z: Array, axes: Array) -> "Prior":
        pairs = [covariance.at(z, axes) for covariance in covariances]
        precisions = [precision for _, precision in pairs if precision is not None]
        return cls([root for root, _ in pairs], precisions, len(z), axes)

    @property
    def logdet(self) -> Numeric:
        """The log-determinant of the covariance of u."""
        return sum(precision.jet.value[-1] for precision in self.precisions)

    def duals(self, dz: np.ndarray | None = None) -> tuple[list[Dual], Dual | None]:
        """The roots, and the entries of all the `precisions` end to end, with their changes along `dz`."""
        links = [precision.dual(dz) for precision in self.precisions]
        return [root.dual(dz) for root in self.roots], joined(links) if links else None

    def gradient(self, of_roots: Sequence[Dual], of_links: Dual | None, logdet: float, dz: np.ndarray | None) -> Dual:
        """The gradient in the coordinates of a function with these slopes in the two `duals` and in `logdet`."""
        total = Dual(np.zeros(self.size))
        for root, slopes in zip(self.roots, of_roots, strict=True):
            total += root.gradient(slopes, 0.0, dz, self.size) if root.span else 0
        spans = consecutive(len(precision.source) for precision in self.precisions)  # type: ignore[arg-type]
        for precision, span in zip(self.precisions, spans, strict=True):
            if precision.span and of_links is not None:
                total += precision.gradient(of_links[span.start : span.stop], logdet, dz, self.size)
        return total


def widest_root(covariances: Sequence[Covariance]) -> float:
    """The side of the largest dense matrix that is factorized for a root."""
    return max((each.matrix.count**0.5 for each in covariances if each.matrix is not None), default=0)


def direction_batches(size: int, numbers: int) -> list[np.ndarray]:
    """The unit vectors of `size` coordinates, in batches `dz` that keep arrays of so many `numbers` for each small."""
    return np.array_split(np.eye(size), min(size, 1 + size * numbers // 2**20)) if size else []


def _times(factor: Array, jet: Jet) -> Jet:
    return Jet(factor * jet.value, factor * jet.slopes, lambda weights: jet.curvature(factor * weights))  # type: ignore[misc]


def _root(program: Program, z: Array, captured: Sequence[Array]) -> Array:
    return program.run([z, *captured])[0]


def _root_derivatives(program: Program, z: Array, captured: Sequence[Array]) -> tuple[Array, Array, Array]:
    """In shapes (entries,), (entries, size) and (entries, size, size)."""

    def entries(z: Array) -> Array:
        return _root(program, z, captured).ravel()

    return entries(z), jax.jacfwd(entries)(z), jax.jacfwd(jax.jacfwd(entries))(z)
