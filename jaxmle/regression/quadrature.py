"""Adaptive Gauss-Hermite quadrature over the effects of each level of one grouping factor."""

import itertools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.linalg import identity, inverse_root, matvec, transpose
from jaxmle.objective.marginal import map_sparing
from jaxmle.objective.rows import summed
from jaxmle.regression.laplace import Laplace
from jaxmle.regression.prior import Aux, Prior
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR
from jaxmle.tracing.compiled import compiled


@pytree("nodes")
class Quadrature:
    """All the blocks of `laplace` have the levels `codes`."""

    laplace: Laplace
    codes: Array
    nodes: int

    def first_aux(self, z: Array, axes: Array) -> Aux:
        return self.laplace.first_aux(z, axes)

    def evaluate(self, z: Array, aux: Aux) -> Point:
        at = self.laplace.at_mode(z, aux)
        value, gradient, hessian = compiled(_expand)(z, at.u, aux.axes, self)
        roots, system = at.prior.duals()[0], self.laplace.system
        scores = system.from_rows({k: Dual(at.found[k,]) for k in self.laplace.random})
        pull = at.prior.pull(system.outer(scores, Dual(at.u)), None, 0.0, None).value if roots else 0 * z
        value = namespace(value, at.u).where(at.search.outcome == INTERIOR, value, np.nan)
        return Point(value, gradient, hessian, Aux(aux.axes, pull, aux.inner._replace(u=at.u, z=z)))

    def scores(self, z: np.ndarray, aux: Aux) -> np.ndarray:
        """The gradient of each level's term."""
        return compiled(_scores)(z, self.laplace.at_mode(z, aux).u, aux.axes, self)

    def by_level(self, z: Array, mode: Array, axes: Array) -> Array:
        """Two Newton steps from the mode give it its first three derivatives in z."""
        laplace, count = self.laplace, self.laplace.system.shapes[0][2]
        system, rows, width = laplace.system, replace(laplace.rows, higher=()), len(mode) // count
        etas, roots = rows.predictors(z), Prior.at(laplace.covariances, z, axes).duals()[0]
        loadings = {
            k: own.value
            for k, own in system.to_rows(system.scale(roots, Dual(jnp.eye(width).repeat(count, 1)))).items()
        }

        def derivatives(u: Array, wanted: Any) -> Any:
            own = [
                eta + (loadings[k] * u[:, self.codes]).sum(0) if k in loadings else eta for k, eta in enumerate(etas)
            ]
            return rows.derivatives(own, wanted)

        def newton(u: Array) -> tuple[Array, Array]:
            found = derivatives(u, laplace.inner[1:])
            pairs = [(a, b, found[key]) for a in loadings for b in loadings if (key := (min(a, b), max(a, b))) in found]
            bend = summed(self.codes, sum(loadings[a][:, None] * loadings[b] * own for a, b, own in pairs), count)
            root = inverse_root(identity(bend) - bend)
            gradient = summed(self.codes, sum(own * found[k,] for k, own in loadings.items()), count) - u
            return u + matvec(root, matvec(transpose(root), gradient)), root

        centre = newton(newton(mode.reshape(width, count))[0])[0]
        root = newton(centre)[1]

        def at_node(point: Array) -> Array:
            u = centre + (root * point[:, None]).sum(1)
            return summed(self.codes, derivatives(u, [()])[()], count) + (point @ point - (u * u).sum(0)) / 2

        nodes, weights = np.polynomial.hermite_e.hermegauss(self.nodes)
        grid = np.array(list(itertools.product(range(self.nodes), repeat=width)))
        terms = (
            map_sparing(at_node, nodes[grid], rows.count * len(z))
            + np.log(weights / weights.sum())[grid].sum(1)[:, None]
        )
        top = jax.lax.stop_gradient(terms.max(0))
        return top + jnp.log(jnp.exp(terms - top).sum(0)) + sum(jnp.log(root[k, k]) for k in range(width))


def _expand(z: Array, mode: Array, axes: Array, rule: Quadrature) -> tuple[Array, Array, Array]:
    def slope(z: Array) -> tuple[Array, Any]:
        both = jax.value_and_grad(lambda z: rule.by_level(z, mode, axes).sum())(z)
        return both[1], both

    hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(z)
    return value, gradient, hessian


def _scores(z: Array, mode: Array, axes: Array, rule: Quadrature) -> Array:
    return jax.jacfwd(rule.by_level)(z, mode, axes)
