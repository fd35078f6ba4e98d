"""The normal density of a term's effects b = Λu as `loglik.py` takes it: in plain JAX, from the arrays of `params`."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.covariances.precision import Entries, KnownPrecision, Precision, values
from jaxmle.linalg.differentiable import cholesky_and_inverse
from jaxmle.numerics.arrays import Array, Numeric, pytree
from jaxmle.objective.rows import Rows, consecutive
from jaxmle.problem.natural import off_the_edge
from jaxmle.regression.effects.prior import JITTER, Covariance
from jaxmle.regression.textbook.natural import ConstrainedMap, RootMap
from jaxmle.tracing.substitutes import apply

Leaves = dict[tuple[str, ...], int]  # the position of each array of `params`, by its path


class SparseNormal(NamedTuple):
    """The entries of a precision matrix, and the log-determinant of its inverse."""

    entries: Array
    logdet: Numeric


class PlainPrior(Protocol):
    """A pytree, so that fits of one shape share a compiled objective."""

    def at(self, values: Sequence[Array]) -> tuple[Array, SparseNormal | None]:
        """From the arrays of `params`: the root in Λ, and the effects' part of Q unless that is the identity."""


@pytree("sd", "cor")
class UnstructuredPrior:
    """The prior of one grouping factor's effects. `sd` and `cor` say which arrays of `params` hold its parameters."""

    sd: int
    cor: int | None
    terms: list[RootMap]
    known: KnownPrecision | None

    def at(self, values: Sequence[Array]) -> tuple[Array, SparseNormal | None]:
        sd, cor = values[self.sd], jnp.zeros(0) if self.cor is None else values[self.cor]
        sds, cors = (
            consecutive(len(getattr(term, name)) for term in self.terms) for name in ("reported", "correlations")
        )
        parts = zip(self.terms, sds, cors, strict=True)
        root = jax.scipy.linalg.block_diag(*(term(sd[a.start : a.stop], cor[b.start : b.stop]) for term, a, b in parts))
        return root, None if self.known is None else plain_precision(self.known, np.zeros(0))


@pytree()
class ScaledPrior:
    """The prior of a term whose coordinates start with logarithms of standard deviations, such as ar1(t | g)."""

    coordinates: ConstrainedMap
    covariance: Covariance

    def at(self, values: Sequence[Array]) -> tuple[Array, SparseNormal | None]:
        """Standard deviations go into Λ where they can, since there zero is an ordinary value."""
        sd, covariance, precision = self.sd(values), self.covariance, self.covariance.precision
        if isinstance(precision, Precision) and len(sd) > 1:
            return jnp.ones((1, 1)), precision_at(precision, self.coordinates(values))
        if covariance.matrix is not None and len(sd) ** 2 not in (1, covariance.matrix.count):  # Those of one axis
            return plain_root(covariance, self.coordinates(values)), None
        z = self.at_unit_sd(values)
        return sd[:, None] * plain_root(covariance, z), None if precision is None else plain_precision(precision, z)

    def sd(self, values: Sequence[Array]) -> Array:
        """NaN if negative. If infinite, as when ar1 tends to a random walk, it is where the climb stopped."""
        given = values[self.coordinates.leaves[0]]
        sd = off_the_edge(given, self.coordinates.estimates[0], self.coordinates.interior[0])
        return jnp.where(jnp.isinf(given), sd, given) * jnp.where(given >= 0, 1.0, np.nan)

    def at_unit_sd(self, values: Sequence[Array]) -> Array:
        """The coordinates, with every standard deviation 1."""
        count = len(values[leaf := self.coordinates.leaves[0]])
        z = self.coordinates([*values[:leaf], jnp.ones(count), *values[leaf + 1 :]])
        return jnp.asarray(z).at[:count].set(0.0)


@pytree()
class RootPrior:
    """The prior of a term whose root is a function of its coordinates, with no standard deviation set apart."""

    coordinates: ConstrainedMap
    covariance: Covariance

    def at(self, values: Sequence[Array]) -> tuple[Array, SparseNormal | None]:
        return plain_root(self.covariance, self.coordinates(values)), None


def plain_root(covariance: Covariance, z: Array) -> Array:
    """The root in Λ of a term that is not unstructured, at its coordinates `z` and before its switch."""
    if covariance.root is not None:
        return covariance.root.value(z)
    if covariance.matrix is None:
        return jnp.ones((1, 1))
    size = round(covariance.matrix.count**0.5)
    matrix = plain_entries(covariance.matrix, z).reshape(size, size)
    return cholesky_and_inverse((matrix * (1 + JITTER * np.eye(size)))[None])[0][0]


def plain_precision(precision: Precision | KnownPrecision, z: Array) -> SparseNormal:
    """A term's part of Q, at its coordinates `z`."""
    if isinstance(precision, Precision):
        return precision_at(precision, z)
    return SparseNormal(precision.values[precision.source], precision.values[-1])


def row_values(rows: Rows, etas: Sequence[Array]) -> Array:
    """The function of each row, at the values of its directions."""
    etas = [jnp.broadcast_to(eta, rows.count) for eta in etas]
    return jax.vmap(lambda *row: rows.program.run([*row, *rows.shared], apply)[0])(*etas, *rows.columns)


def plain_entries(entries: Rows | Entries, z: Array) -> Array:
    """Some entries of a covariance at their coordinates."""
    return values(entries, z, lambda rows, z: row_values(rows, rows.predictors(z)))


def precision_at(precision: Precision, z: Array) -> SparseNormal:
    """A structure's precision at its coordinates, as a signed sum of the inverses of small covariance matrices."""
    covariances = plain_entries(precision.entries, z)
    pairs = list(zip(precision.sizes, precision.counts, strict=True))
    inverses, logdet = [], 0.0
    for (size, counts), span in zip(pairs, consecutive(len(counts) * size**2 for size, counts in pairs), strict=True):
        root = cholesky_and_inverse(covariances[span.start : span.stop].reshape(-1, size, size))[1].mT
        inverses.append((jnp.where(counts < 0, -1.0, 1.0)[:, None, None] * (root @ root.mT)).ravel())
        logdet -= 2 * counts @ jnp.log(root.diagonal(0, -2, -1)).sum(-1)
    return SparseNormal(jnp.concatenate(inverses)[precision.source], logdet)
