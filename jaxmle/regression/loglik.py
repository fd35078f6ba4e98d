"""The log-likelihood of a regression as a textbook gives it, in plain JAX.

Each predictor is η = Xβ + offset + ZΛu. The effects u are normal with a sparse precision Q, and Λ repeats a root of
each term's covariance (Bates, Mächler, Bolker and Walker, 2015). The joint log-likelihood and its information in u are

    F = log p(y | η) - u'Qu / 2 + log det Q / 2    and    H = Q + Λ'Z'WZΛ,  where W = -∂² log p(y | η) / ∂η².

Laplace's approximation to the integral over u is F - log det H / 2 at the mode, and for a linear model it is exact.
REML counts β among the effects, with a flat prior. Adaptive quadrature adds a correction for each independent block.

No derivative in the parameters is written here. The routes that fit a model write theirs by hand, for speed, and are
tested against JAX's derivatives of this function.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.covariances.precision import KnownPrecision, Precision
from jaxmle.linalg.differentiable import cholesky_and_inverse
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array, pytree
from jaxmle.numerics.dual import Dual
from jaxmle.objective.integral import Integral, Integrand, laplace_integral
from jaxmle.objective.marginal import map_sparing
from jaxmle.objective.quadrature import hermite_grid
from jaxmle.objective.rows import Rows, consecutive, summed
from jaxmle.problem.natural import off_the_edge
from jaxmle.regression.blocks import EffectBlocks
from jaxmle.regression.natural import CoefficientMap, ConstrainedMap, RootMap
from jaxmle.regression.prior import JITTER
from jaxmle.regression.system import Indexed, System
from jaxmle.tracing.substitutes import apply

Pair = tuple[int, int]


class SparseNormal(NamedTuple):
    """The entries of a precision matrix, and the log-determinant of its inverse."""

    entries: Array
    logdet: Array


@pytree()
class IndependentRows:
    """log p(y | η) for a family or a hand-written density. Its `rows` read the coordinates z."""

    rows: Rows

    def at(self, z: Array) -> tuple[list[Array], None]:
        """Each direction of the density without the effects, and what else the density needs."""
        return [jnp.broadcast_to(eta, self.rows.count) for eta in self.rows.predictors(z)], None

    def terms(self, etas: Sequence[Array], _: None) -> Array:
        return row_values(self.rows, etas)

    def weights(self, etas: Sequence[Array], _: None, directions: Sequence[int]) -> dict[Pair, Array]:
        """The diagonal of W for each pair of the `directions`. Rows do not interact, so all can move at once."""

        def along(k: int, function: Any) -> Any:
            moved = lambda etas: lambda eta: function([*etas[:k], eta, *etas[k + 1 :]])
            return lambda etas: jax.jvp(moved(etas), (etas[k],), (jnp.ones_like(etas[k]),))[1]

        pairs = combinations_with_replacement(directions, 2)
        return {(a, b): -along(a, along(b, lambda etas: row_values(self.rows, etas)))(etas) for a, b in pairs}


@pytree("first")
class NormalResiduals:
    """log p(y | η) for a linear model. The coordinates of its residuals' covariance run from `first` to the end.

    With no `structure`, row i has the standard deviation exp(`log_scale[i]`), times sigma if that is a coordinate.
    """

    y: Array  # less any offset
    X: Array
    log_scale: Array
    structure: Precision | None
    first: int

    def at(self, z: Array) -> tuple[list[Array], SparseNormal]:
        eta = self.X @ z[: self.X.shape[1]]
        if self.structure is not None:
            return [eta], precision_at(self.structure, z[self.first :])
        log_variance = 2 * (self.log_scale + z[self.first :].sum())
        return [eta], SparseNormal(jnp.exp(-log_variance), log_variance.sum())

    def terms(self, etas: Sequence[Array], precision: SparseNormal) -> Array:
        r, structure = self.y - etas[0], self.structure
        products = r * r if structure is None else r[structure.left] * r[structure.right]
        return -((precision.entries * products).sum() + precision.logdet + len(r) * np.log(2 * np.pi)) / 2

    def weights(self, _: Sequence[Array], precision: SparseNormal, directions: Sequence[int]) -> dict[Pair, Array]:
        return {(0, 0): precision.entries}


@pytree("sd", "cor")
class UnstructuredPrior:
    """Of one grouping factor's effects. `sd` and `cor` say which leaves of `params` hold its terms' parameters."""

    sd: int
    cor: int | None
    terms: list[RootMap]
    known: KnownPrecision | None

    def at(self, values: Sequence[Array]) -> tuple[Array, SparseNormal | None]:
        """The root in Λ, and the effects' part of Q unless that is the identity."""
        sd, cor = values[self.sd], jnp.zeros(0) if self.cor is None else values[self.cor]
        sds, cors = (
            consecutive(len(getattr(term, name)) for term in self.terms) for name in ("reported", "correlations")
        )
        parts = zip(self.terms, sds, cors, strict=True)
        root = jax.scipy.linalg.block_diag(*(term(sd[a.start : a.stop], cor[b.start : b.stop]) for term, a, b in parts))
        known = self.known
        return root, None if known is None else SparseNormal(known.values[known.source], known.values[-1])


@pytree()
class StructuredPrior:
    """Of a term such as ar1(t | g): the `matrix` among a group's places, or else a sparse `precision`."""

    coordinates: ConstrainedMap  # which start with the standard deviations
    matrix: Rows | None
    precision: Precision | None

    def at(self, values: Sequence[Array]) -> tuple[Array, SparseNormal | None]:
        """Standard deviations go into Λ where they can, since there zero is an ordinary value."""
        leaf = self.coordinates.leaves[0]
        # At an infinite estimate, as when ar1 tends to a random walk, it is where the climb stopped.
        sd = off_the_edge(values[leaf], self.coordinates.estimates[0], self.coordinates.interior[0])
        sd = jnp.where(jnp.isinf(values[leaf]), sd, values[leaf]) * jnp.where(values[leaf] >= 0, 1.0, np.nan)
        if self.precision is not None and len(sd) > 1:
            return jnp.ones((1, 1)), precision_at(self.precision, self.coordinates(values))
        z = self.coordinates([*values[:leaf], jnp.ones(sd.shape), *values[leaf + 1 :]]).at[: len(sd)].set(0.0)
        if self.precision is not None:
            return sd[:, None], precision_at(self.precision, z)
        assert self.matrix is not None
        size = round(self.matrix.count**0.5)
        correlation = row_values(self.matrix, self.matrix.predictors(z)).reshape(size, size)
        return sd[:, None] * cholesky_and_inverse((correlation * (1 + JITTER * np.eye(size)))[None])[0][0], None


@pytree()
class RegressionJoint(Integrand):
    """F at some parameters, without the normal effects' 2π, which the integral cancels."""

    response: Any  # `IndependentRows` or `NormalResiduals`
    etas: list[Array]  # without the effects
    residuals: SparseNormal | None
    system: System
    roots: list[Array]  # of each block of effects
    precisions: list[SparseNormal]  # of the blocks whose part of Q is not the identity

    @property
    def is_quadratic(self) -> bool:  # type: ignore[override]
        return isinstance(self.response, NormalResiduals)

    def value(self, u: Array) -> Array:
        squares = (u * self.system.prior_times(self._links(), Dual(u)).value).sum()
        return self._terms(u).sum() - (squares + sum(precision.logdet for precision in self.precisions)) / 2

    def slope(self, u: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(self.value)(u)

    def information(self, u: Array) -> Array:
        directions = sorted({direction for direction, _, _ in self.system.shapes})
        weights = self.response.weights(self._predictors(u), self.residuals, directions)
        gram = self.system.gram({pair: Dual(rows) for pair, rows in weights.items()})
        return self.system.information(gram, [Dual(root) for root in self.roots], self._links()).value

    def pattern(self) -> tuple[Plan, Array]:
        return self.system.plan, self.system.kinds

    def diagonal(self, entries: Array) -> Array:
        return self.system.diagonal_of(entries)

    def quadrature(self, integral: Integral, blocks: EffectBlocks, nodes: int) -> Array:
        """The log of the integral over Laplace's value, by Gauss-Hermite nodes about the mode (Liu and Pierce, 1994).

        With S S' the inverse of a block's H, that is log E exp(F(û + Sx) - F(û) + x'x / 2) for a standard normal x.
        """
        left, right, mode = self.system.left, self.system.right, integral.mode
        (width, count), (block, place) = blocks.members.shape, blocks.partition
        matrices = jnp.zeros((width, width, count)).at[place[left], place[right], block[left]].add(integral.entries)
        is_padding = blocks.members >= len(mode)
        matrices = (matrices + matrices.swapaxes(0, 1)) / 2 + np.eye(width)[..., None] * is_padding
        roots = cholesky_and_inverse(jnp.moveaxis(matrices, -1, 0))[1].mT

        def by_block(u: Array) -> Array:
            return summed(blocks.codes, self._terms(u), count) - summed(block, u * u, count) / 2

        def at_node(x: Array) -> Array:
            return by_block(mode + (roots @ x)[block, place]) + x**2 @ jnp.where(is_padding, 0.0, 0.5)

        points, log_weights = hermite_grid(nodes, width)
        terms = map_sparing(at_node, points, len(blocks.codes)) + log_weights[:, None]
        return (jax.nn.logsumexp(terms, axis=0) - by_block(mode)).sum()

    def _predictors(self, u: Array) -> list[Array]:
        added = self.system.to_rows(self.system.scale([Dual(root) for root in self.roots], Dual(u)))
        return [eta + added[k].value if k in added else eta for k, eta in enumerate(self.etas)]

    def _terms(self, u: Array) -> Array:
        """Those of log p(y | η)."""
        return self.response.terms(self._predictors(u), self.residuals)

    def _links(self) -> Dual | None:
        """The entries of Q beside its constant diagonal."""
        return Dual(jnp.concatenate([precision.entries for precision in self.precisions])) if self.precisions else None


@pytree("coefficient_leaves", "wide_directions", "nodes")
class RegressionLoglik:
    """The log-likelihood as a function of the leaves of `params`. `system` holds Z and the pattern of H."""

    coefficient_leaves: tuple[int, ...]
    coefficients: CoefficientMap
    scalars: ConstrainedMap
    response: IndependentRows | NormalResiduals
    wide_directions: tuple[int, ...]
    wide_columns: list[Indexed]
    priors: list[UnstructuredPrior | StructuredPrior]
    system: System | None
    constant: Array  # of REML's flat prior
    blocks: EffectBlocks | None
    nodes: int

    def __call__(self, values: list[Array]) -> Array:
        dense, wide = self.coefficients(jnp.concatenate([values[k] for k in self.coefficient_leaves]))
        etas, residuals = self.response.at(jnp.concatenate([dense, self.scalars(values)]))
        spans = consecutive(columns.size for columns in self.wide_columns)
        for k, columns, span in zip(self.wide_directions, self.wide_columns, spans, strict=True):
            etas[k] = etas[k] + columns.gather(wide[span.start : span.stop])
        if self.system is None:
            return self.response.terms(etas, residuals).sum()  # type: ignore[arg-type]

        priors = [prior.at(values) for prior in self.priors]
        roots = [root for root, _ in priors] + [jnp.ones((1, 1))] * (len(self.system.shapes) - len(priors))
        precisions = [precision for _, precision in priors if precision is not None]
        joint = RegressionJoint(self.response, etas, residuals, self.system, roots, precisions)
        integral = laplace_integral(joint, jnp.zeros(self.system.size))
        correction = 0.0 if self.blocks is None else joint.quadrature(integral, self.blocks, self.nodes)
        return integral.value + correction + self.constant


def row_values(rows: Rows, etas: Sequence[Array]) -> Array:
    """The function of each row, at the values of its directions."""
    etas = [jnp.broadcast_to(eta, rows.count) for eta in etas]
    return jax.vmap(lambda *row: rows.program.run([*row, *rows.shared], apply)[0])(*etas, *rows.columns)


def precision_at(precision: Precision, z: Array) -> SparseNormal:
    """A structure's precision at its coordinates, as a signed sum of the inverses of small covariance matrices."""
    covariances = row_values(precision.entries, precision.entries.predictors(z))
    pairs = list(zip(precision.sizes, precision.counts, strict=True))
    inverses, logdet = [], 0.0
    for (size, counts), span in zip(pairs, consecutive(len(counts) * size**2 for size, counts in pairs), strict=True):
        root = cholesky_and_inverse(covariances[span.start : span.stop].reshape(-1, size, size))[1].mT
        inverses.append((jnp.where(counts < 0, -1.0, 1.0)[:, None, None] * (root @ root.mT)).ravel())
        logdet -= 2 * counts @ jnp.log(root.diagonal(0, -2, -1)).sum(-1)
    return SparseNormal(jnp.concatenate(inverses)[precision.source], logdet)
