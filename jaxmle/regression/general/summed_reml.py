"""The restricted likelihood of a regression without effects, from sums over parts of its rows.

Let F be the log-likelihood, β the coefficients that are integrated out, t the other coordinates, and N = -F_ββ.
Laplace's approximation L(t), which is exact for a normal response (Harville, 1974), is G = F - log det N / 2 at the
mode β(t). The mode has the slopes N⁻¹ F_βt. Write a prime for a derivative along the tangent of that path, k and l for
entries of t, and v = N⁻¹ G_β. Then exactly

    L' = G'    and    L''_kl = F''_kl - tr(N⁻¹ N''_kl) / 2 + tr(N⁻¹ N'_k N⁻¹ N'_l) / 2 + v F''_βkl.

The first three terms are G''. The last is G_β times the path's curvature, which is N⁻¹ F''_β because F_β stays zero. F,
N and their derivatives are sums over the rows. So some passes find the mode, and one more gives the rest.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.linalg.threads import one_blas_thread
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.marginal import MOST_INNER_STEPS
from jaxmle.objective.rows import Rows
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.general.independent import IndependentLoglik
from jaxmle.regression.integrals.laplace import Modes, aux_at_zero
from jaxmle.solver.climbing import climb
from jaxmle.solver.newton import Point, has_saturated, new_task
from jaxmle.solver.status import INTERIOR


class _Sums(NamedTuple):
    """The sums over some rows, for m coordinates t and p coefficients β. β is whitened, so that N is the identity."""

    value: np.ndarray  # F
    gradient: np.ndarray  # of G, in all the coordinates
    hessian: np.ndarray  # of F, in all the coordinates
    of_trace: np.ndarray  # -tr(N⁻¹ N'') / 2, in shape (m, m)
    of_score: np.ndarray  # F''_β, in shape (m, p, m)
    change: np.ndarray  # N', in shape (m, p, p)


@immutable()
class SummedReml:
    """The objective in t, at the coordinates `origin + β @ integrated + t @ outer`, without the constant."""

    total: Callable[[Callable[[Rows], Any]], Any]  # adds a function's results over the parts of the rows
    origin: np.ndarray  # (coordinates,)
    integrated: np.ndarray  # (p, coordinates)
    outer: np.ndarray  # (m, coordinates)

    def first_aux(self, t: np.ndarray, axes: np.ndarray) -> Aux:
        return aux_at_zero(t, axes, len(self.integrated), len(self.integrated))

    def evaluate(self, t: np.ndarray, aux: Aux) -> Point:
        """L with its gradient and Hessian at `t`, or NaN if β has no mode there."""
        integrated, base, last = self.integrated, self.origin + t @ self.outer, aux.inner

        def conditional(beta: np.ndarray, _: np.ndarray) -> Point:
            z = base + beta @ integrated
            value, gradient, hessian = self.total(lambda rows: IndependentLoglik(rows).evaluate(z, ())[:3])
            return Point(value, integrated @ gradient, integrated @ hessian @ integrated.T, hessian)

        start = last.u + np.clip((t - last.z) @ last.path, -2, 2)
        inner = climb(conditional, new_task(start, MOST_INNER_STEPS, aux=np.zeros((len(base),) * 2)), True)
        if inner.outcome != INTERIOR or has_saturated(inner):
            return Point.undefined(len(t), aux)

        root = np.linalg.inv(np.linalg.cholesky(-inner.point.hessian))
        covariance, whitened = root.T @ root, root @ integrated
        path = self.outer @ inner.point.aux @ integrated.T @ covariance
        tangent = self.outer + path @ integrated
        sums = self.total(partial(_of_part, base + inner.z @ integrated, whitened, tangent))

        # The last step to the mode has changed N a little since it was whitened.
        logdet = np.linalg.slogdet(-whitened @ sums.hessian @ whitened.T)[1] - 2 * np.log(root.diagonal()).sum()
        hessian = tangent @ sums.hessian @ tangent.T + sums.of_trace + (whitened @ sums.gradient) @ sums.of_score
        hessian += np.einsum("kij,lij->kl", sums.change, sums.change) / 2
        modes = Modes(inner.z, t, path, covariance)
        return Point(
            sums.value - logdet / 2, tangent @ sums.gradient, (hessian + hessian.T) / 2, aux._replace(inner=modes)
        )


def _of_part(z: np.ndarray, whitened: np.ndarray, tangent: np.ndarray, rows: Rows) -> _Sums:
    """The sums over one part of the rows, taken in runs that stay in the cache."""
    with one_blas_thread():
        runs = [_of_run(z, whitened, tangent, run) for run in rows.split(rows.run_length)]
    return jax.tree.map(lambda *terms: sum(terms), *runs)


def _of_run(z: np.ndarray, whitened: np.ndarray, tangent: np.ndarray, rows: Rows) -> _Sums:
    """The sums over a run of rows, at all the coordinates `z`.

    `whitened` (p, coordinates) and `tangent` (m, coordinates) are the directions in which β and t move them.
    """
    derivatives, (p, m) = rows.derivatives(rows.predictors(z)), (len(whitened), len(tangent))
    of_beta, of_t = (_moved_predictors(rows, directions) for directions in (whitened, tangent))
    value, gradient, hessian = rows.totals(derivatives, len(z))
    of_trace, of_score, change = np.zeros((m, m)), np.zeros((m, p, m)), np.zeros((m, p, p))

    def derivative(*index: int) -> np.ndarray | None:
        return derivatives.get(tuple(sorted(index)))

    for (a, left), (b, right) in itertools.product(of_beta.items(), repeat=2):
        leverage = (left * right).sum(0)
        for k in range(len(rows.spans)):
            if (third := derivative(a, b, k)) is not None:
                gradient = gradient + rows.to_gradient(k, leverage * third / 2, len(z))
                for position, moved in enumerate(of_t.get(k, ())):
                    change[position] -= (left * (third * moved)) @ right.T
        for k, j in itertools.product(of_t, repeat=2):
            if (fourth := derivative(a, b, k, j)) is not None:
                of_trace += (of_t[k] * (leverage * fourth / 2)) @ of_t[j].T
    for a, k, j in itertools.product(of_beta, of_t, of_t):
        if (third := derivative(a, k, j)) is not None:
            of_score += np.array([(of_beta[a] * (third * moved)) @ of_t[j].T for moved in of_t[k]])
    return _Sums(value, gradient, hessian, of_trace, of_score, change)


def _moved_predictors(rows: Rows, directions: np.ndarray) -> dict[int, np.ndarray]:
    """The changes of the predictors that these directions move, each in shape (directions, rows)."""
    changes = enumerate(zip(rows.spans, rows.changes(directions), strict=True))
    shape = len(directions), rows.count
    return {k: np.broadcast_to(moved, shape) for k, (span, moved) in changes if directions[:, span].any()}
