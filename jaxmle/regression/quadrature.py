"""Adaptive Gauss-Hermite quadrature over each independent block of a regression's effects.

A block's likelihood is the mean of exp f(u) over standard normal effects u, where f is the log-density of its rows. Let
m be the mode of f(u) - u'u / 2, and RR' the inverse of its negative Hessian there. Substitute u = m + Rx, and take
nodes x with weights w for the standard normal distribution (Liu and Pierce, 1994). The likelihood is then about

    det R  Σ w exp(f(u) - u'u / 2 + x'x / 2).

One node gives Laplace's approximation. JAX differentiates the whole rule, with its centre m and its scale R.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.linalg import identity, inverse_root, matvec, transpose
from jaxmle.objective.derivatives import Derivatives
from jaxmle.objective.marginal import map_sparing
from jaxmle.objective.quadrature import hermite_grid
from jaxmle.objective.rows import summed
from jaxmle.regression.blocks import EffectBlocks
from jaxmle.regression.laplace import RegressionLaplace
from jaxmle.regression.prior import Aux, Prior
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.partials import Index


@pytree("nodes")
class RegressionQuadrature:
    """The log-likelihood by a rule of so many `nodes` for each effect. `laplace` finds the modes that centre it."""

    laplace: RegressionLaplace
    blocks: EffectBlocks
    nodes: int

    def first_aux(self, z: Array, axes: Array) -> Aux:
        return self.laplace.first_aux(z, axes)

    def evaluate(self, z: Array, aux: Aux) -> Point:
        """The value, gradient and Hessian at `z`. The value is NaN if no mode is found."""
        at = self.laplace.at_mode(z, aux)
        value, gradient, hessian = compiled(_expand)(z, at.u, aux.axes, self)
        roots, system = at.prior.duals()[0], self.laplace.system
        zeros = np.zeros(self.laplace.rows.count)
        scores = system.from_rows({k: Dual(at.derivatives.get((k,), zeros)) for k in self.laplace.random})
        through_roots = at.prior.gradient(system.outer(scores, Dual(at.u)), None, 0.0, None).value if roots else 0 * z
        value = namespace(value, at.u).where(at.search.outcome == INTERIOR, value, np.nan)
        return Point(value, gradient, hessian, Aux(aux.axes, through_roots, aux.inner._replace(u=at.u, z=z)))

    def scores(self, z: np.ndarray, aux: Aux) -> np.ndarray:
        """The gradient of each block's log-likelihood, in shape (blocks, coordinates)."""
        return compiled(_scores)(z, self.laplace.at_mode(z, aux).u, aux.axes, self)

    def by_block(self, z: Array, mode: Array, axes: Array) -> Array:
        """The log-likelihood of each block, in a form that JAX can differentiate in `z`.

        The `mode` is a constant to JAX. Two Newton steps from it leave it in place, and give it its first three
        derivatives.
        """
        laplace, codes, (width, count) = self.laplace, self.blocks.codes, self.blocks.members.shape
        rows = replace(laplace.rows, higher=())
        etas, roots = rows.predictors(z), Prior.at(laplace.covariances, z, axes).duals()[0]
        loadings = self.blocks.loadings(laplace.system, roots, self.blocks.indicators)
        zeros = np.zeros(rows.count)

        def derivatives(u: Array, wanted: Sequence[Index]) -> Derivatives:
            moved = [eta + (loadings[k] * u[:, codes]).sum(0) if k in loadings else eta for k, eta in enumerate(etas)]
            return rows.derivatives(moved, wanted)

        def newton(u: Array) -> tuple[Array, Array]:
            f = derivatives(u, laplace.inner[1:])
            pairs = [(a, b, f.get((min(a, b), max(a, b)), zeros)) for a in loadings for b in loadings]
            of_pairs = [loadings[a][:, None] * loadings[b] * f_ab for a, b, f_ab in pairs]
            hessian = summed(codes, sum(of_pairs[1:], of_pairs[0]), count)
            root = inverse_root(identity(hessian) - hessian)
            scores = [slopes * f.get((k,), zeros) for k, slopes in loadings.items()]
            gradient = summed(codes, sum(scores[1:], scores[0]), count) - u
            return u + matvec(root, matvec(transpose(root), gradient)), root

        centre = newton(newton(jnp.append(mode, 0.0)[self.blocks.members])[0])[0]
        root = newton(centre)[1]

        def at_node(point: Array) -> Array:
            u = centre + (root * point[:, None]).sum(1)
            return summed(codes, derivatives(u, [()])[()], count) + (point @ point - (u * u).sum(0)) / 2

        points, log_weights = hermite_grid(self.nodes, width)
        terms = map_sparing(at_node, points, rows.count * len(z)) + log_weights[:, None]
        top = jax.lax.stop_gradient(terms.max(0))
        return top + jnp.log(jnp.exp(terms - top).sum(0)) + sum(jnp.log(root[k, k]) for k in range(width))


def _expand(z: Array, mode: Array, axes: Array, rule: RegressionQuadrature) -> tuple[Array, Array, Array]:
    """The log-likelihood, its gradient and its Hessian."""

    def slope(z: Array) -> tuple[Array, tuple[Array, Array]]:
        both = jax.value_and_grad(lambda z: rule.by_block(z, mode, axes).sum())(z)
        return both[1], both

    hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(z)
    return value, gradient, hessian


def _scores(z: Array, mode: Array, axes: Array, rule: RegressionQuadrature) -> Array:
    return jax.jacfwd(rule.by_block)(z, mode, axes)
