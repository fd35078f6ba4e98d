"""The log-likelihood of a regression as a textbook gives it, in plain JAX.

Each predictor is η = Xβ + offset + ZΛu. The effects u are normal with a sparse precision Q, and Λ repeats a root of
each term's covariance (Bates, Mächler, Bolker and Walker, 2015). The joint log-likelihood and its information in u are

    F = log p(y | η) - u'Qu / 2 + log det Q / 2    and    H = Q + Λ'Z'WZΛ,  where W = -∂² log p(y | η) / ∂η².

Laplace's approximation to the integral over u is F - log det H / 2 at the mode, and for a linear model it is exact.
REML counts β among the effects, with a flat prior. Adaptive quadrature adds a correction for each independent block.

No derivative in the parameters is written here. The routes that fit a model write theirs by hand, for speed, and are
tested against JAX's derivatives of this function.
"""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.covariances.precision import Precision
from jaxmle.linalg.cholesky import factorize
from jaxmle.linalg.differentiable import cholesky_and_inverse, log_determinant
from jaxmle.linalg.plan import Plan
from jaxmle.numerics.arrays import Array, Numeric, pytree
from jaxmle.numerics.dual import Dual
from jaxmle.objective.integral import Integrand, laplace_integral
from jaxmle.objective.marginal import map_sparing
from jaxmle.objective.quadrature import hermite_grid
from jaxmle.objective.rows import Rows, consecutive, summed
from jaxmle.regression.effects.design_blocks import Indexed
from jaxmle.regression.effects.system import System
from jaxmle.regression.integrals.blocks import EffectBlocks
from jaxmle.regression.textbook.coefficient_map import CoefficientMap
from jaxmle.regression.textbook.natural import ConstrainedMap
from jaxmle.regression.textbook.plain_priors import PlainPrior, SparseNormal, precision_at, row_values

Pair = tuple[int, int]  # of directions: a density's predictors and scalar parameters, by position
OfDirections = Callable[[Sequence[Array]], Array]


@pytree()
class IndependentRows:
    """log p(y | η) for a family or a hand-written density. Its `rows` read the coordinates z."""

    rows: Rows

    def at(self, z: Array) -> tuple[list[Array], None]:
        """Each direction's value in each row, without the effects. Independent rows have no precision to go with it."""
        return [jnp.broadcast_to(eta, self.rows.count) for eta in self.rows.predictors(z)], None

    def terms(self, etas: Sequence[Array], _: None) -> Array:
        return row_values(self.rows, etas)

    def weights(self, etas: Sequence[Array], _: None, directions: Sequence[int]) -> dict[Pair, Array]:
        """The diagonal of W for each pair of the `directions`. Rows do not interact, so all can move at once."""

        def along(k: int, function: OfDirections) -> OfDirections:
            """The derivative of a function of the rows in direction k."""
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
        """The predictor without the effects, and the precision of the residuals."""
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


@pytree("nodes")
class RegressionJoint(Integrand):
    """The joint log-likelihood F as a function of u. It omits the effects' log 2π, which the integral cancels."""

    response: Any  # `IndependentRows` or `NormalResiduals`
    etas: list[Array]  # without the effects
    residuals: SparseNormal | None
    system: System
    roots: list[Array]  # of each block of effects
    precisions: list[SparseNormal]  # of the blocks whose part of Q is not the identity
    blocks: EffectBlocks | None  # for quadrature
    nodes: int

    @property
    def is_quadratic(self) -> bool:  # type: ignore[override]
        return isinstance(self.response, NormalResiduals)

    def value(self, u: Array) -> Array:
        squares = (u * self.system.prior_times(self._links(), Dual(u)).value).sum()
        return self._terms(u).sum() - (squares + sum(precision.logdet for precision in self.precisions)) / 2

    def slope(self, u: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(self.value)(u)

    def information(self, u: Array) -> Array:
        """The entries of H at u, in the order of the system's sparse pattern."""
        weights = self.response.weights(self._predictors(u), self.residuals, self.system.directions)
        gram = self.system.gram({pair: Dual(rows) for pair, rows in weights.items()})
        return self.system.information(gram, [Dual(root) for root in self.roots], self._links()).value

    def pattern(self) -> tuple[Plan, Array]:
        return cast(Plan, self.system.plan), self.system.kinds

    def diagonal(self, entries: Array) -> Array:
        return self.system.diagonal_of(entries)

    def places(self) -> tuple[Array, Array]:
        return self.system.left, self.system.right

    def refinement(self, mode: Array, entries: Array) -> Numeric:
        """The log of the integral over Laplace's value, by Gauss-Hermite nodes about the mode (Liu and Pierce, 1994).

        With S S' the inverse of a block's H, that is log E exp(F(û + Sx) - F(û) + x'x / 2) for a standard normal x.
        """
        if (blocks := self.blocks) is None:
            return 0.0
        left, right = self.places()
        (width, count), (block, place) = blocks.members.shape, blocks.partition
        matrices = jnp.zeros((width, width, count)).at[place[left], place[right], block[left]].add(entries)
        is_padding = blocks.members >= len(mode)
        matrices = (matrices + matrices.swapaxes(0, 1)) / 2 + np.eye(width)[..., None] * is_padding
        roots = cholesky_and_inverse(jnp.moveaxis(matrices, -1, 0))[1].mT

        def by_block(u: Array) -> Array:
            return summed(blocks.codes, self._terms(u), count) - summed(block, u * u, count) / 2

        def at_node(x: Array) -> Array:
            return by_block(mode + (roots @ x)[block, place]) + x**2 @ jnp.where(is_padding, 0.0, 0.5)

        points, log_weights = hermite_grid(self.nodes, width)
        terms = map_sparing(at_node, points, len(blocks.codes)) + log_weights[:, None]
        return (jax.nn.logsumexp(terms, axis=0) - by_block(mode)).sum()

    def _predictors(self, u: Array) -> list[Array]:
        """Each direction's value in each row, with the effects u added."""
        added = self.system.to_rows(self.system.scale([Dual(root) for root in self.roots], Dual(u)))
        return [eta + added[k].value if k in added else eta for k, eta in enumerate(self.etas)]

    def _terms(self, u: Array) -> Array:
        """log p(y | η) at u: a term for each row, or a single one for a linear model."""
        return self.response.terms(self._predictors(u), self.residuals)

    def _links(self) -> Dual | None:
        """The entries of Q other than its constant diagonal, or None if there are none."""
        return Dual(jnp.concatenate([precision.entries for precision in self.precisions])) if self.precisions else None


@pytree("coefficient_leaves", "wide_directions", "nodes")
class RegressionLoglik:
    """The log-likelihood as a function of the leaves of `params`. `system` holds Z and the pattern of H."""

    coefficient_leaves: tuple[int, ...]
    coefficients: CoefficientMap
    scalars: ConstrainedMap
    response: Any  # `IndependentRows`, `NormalResiduals`, or a Cox model's `PartialRows`
    wide_directions: tuple[int, ...]
    wide_columns: list[Indexed]
    priors: list[PlainPrior]
    system: System | None
    constant: Numeric  # of REML's flat prior
    blocks: EffectBlocks | None
    nodes: int

    @property
    def has_integral(self) -> bool:
        return self.system is not None

    def __call__(self, values: list[Array]) -> Array:
        if self.system is None:
            return self.response.terms(*self._without_effects(values)).sum()
        joint, start = self.joint(values)
        integral = laplace_integral(joint, start)
        return integral.value + joint.refinement(integral.mode, integral.entries) + self.constant

    def _without_effects(self, values: list[Array]) -> tuple[list[Array], Any]:
        """Each direction's value in each row, and the precision of any residuals."""
        dense, wide = self.coefficients(jnp.concatenate([values[k] for k in self.coefficient_leaves]))
        etas, residuals = self.response.at(jnp.concatenate([dense, self.scalars(values)]))
        spans = consecutive(columns.size for columns in self.wide_columns)
        for k, columns, span in zip(self.wide_directions, self.wide_columns, spans, strict=True):
            etas[k] = etas[k] + columns.gather(wide[span.start : span.stop])
        return etas, residuals

    def joint(self, values: list[Array]) -> tuple[Integrand, Array]:
        assert self.system is not None
        etas, residuals = self._without_effects(values)
        priors = [prior.at(values) for prior in self.priors]
        roots = [root for root, _ in priors] + [jnp.ones((1, 1))] * (len(self.system.shapes) - len(priors))
        precisions = [precision for _, precision in priors if precision is not None]
        joint = RegressionJoint(self.response, etas, residuals, self.system, roots, precisions, self.blocks, self.nodes)
        # A response whose rows interact has its own information in the effects.
        integrand = self.response.integrand(joint) if hasattr(self.response, "integrand") else joint
        return integrand, jnp.zeros(self.system.size)


@pytree()
class RestrictedLoglik:
    """REML by quadrature: the rule's log-likelihood, less half the log-determinant of the information in β.

    That is taken at the joint mode of `with_coefficients`, which has β among its effects. The fit maximizes over β.
    """

    rule: RegressionLoglik
    with_coefficients: RegressionLoglik
    has_integral = True

    def __call__(self, values: list[Array]) -> Array:
        both = self.with_coefficients
        assert both.system is not None
        if both.system.volume is None:  # There is no β.
            return self.rule(values)
        (plan, inside), integral = both.system.volume, laplace_integral(*both.joint(values))
        entries = integral.entries[inside]
        of_effects = log_determinant(factorize(plan, jax.lax.stop_gradient(entries)), entries)
        return self.rule(values) + (of_effects - log_determinant(integral.factor, integral.entries)) / 2 + both.constant

    def joint(self, values: list[Array]) -> tuple[Integrand, Array]:
        return self.rule.joint(values)
