"""Henderson's mixed-model equations on a sparse factorization, which serve any linear mixed model.

The effects are b = Λu, where u has the precision Q, and the residuals have the precision P. So V = P⁻¹ + ZΛQ⁻¹Λ'Z'. The
equations for u have the matrix H = Q + Λ'Z'PZΛ, which stays definite when a variance is zero (Bates, Mächler, Bolker
and Walker, 2015). Solved for each column of D = [X y], they give modes M, which leave errors E:

    M = H⁻¹Λ'Z'PD,    E = D - ZΛM,    V⁻¹D = PE,
    log det V = log det H - log det Q - log det P,    G = D'V⁻¹D = E'PE + M'QM.

Nothing cancels in this form of the Gram matrix G, and it is stationary in M. So its first derivative holds M fixed.
With the scores S = Z'PE, and with G made symmetric afterwards,

    dG = E' dP E + M' dQ M - 2 (dΛ M)' S.

Its second derivative also needs the change of the modes,

    dM = H⁻¹ (dΛ' S - dQ M + Λ'Z' (dP E - PZ dΛ M)).

`System.logdet_slopes` differentiates log det H. In the code, L stands for Λ, and vectors run along the last axis, so
that D, E, M and S are held transposed.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
from scipy import sparse

from jaxmle.covariances.precision import Precision
from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.indexing import gather
from jaxmle.linalg.iterative import IterativePlan
from jaxmle.linalg.symbolic import analyse
from jaxmle.numerics.arrays import Array, Numeric, is_traced, namespace, pytree, repeat
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import Rows
from jaxmle.policy import policy
from jaxmle.regression.effects.prior import Prior, Varying, direction_batches
from jaxmle.regression.effects.stiffness import STIFF
from jaxmle.regression.effects.system import System, times
from jaxmle.regression.linear.cross_products import CrossProducts, suits_cross_products
from jaxmle.regression.linear.gaussian import GramExpansion

# The entries of H from which a solution needs each further refinement. The larger, the fewer digits one gains.
REFINED_FROM = np.array([STIFF, 1e8, 1e10, 1e11, 1e12, 3e12, 1e13])

Unknowns = TypeVar("Unknowns")


@pytree("residual_size")
class Equations:
    """A `GramSource` for one response. `columns` (p + 1, rows) is D', and without effects there is no `system`.

    The first `residual_size` coordinates are those of P. With no `residual`, P is the identity, and `gram` holds Z'Z.
    """

    columns: Array
    system: System | None
    gram: Sequence[Array]
    residual: Precision | None
    residual_size: int
    factor: Factor | None = None  # of H, where that is known and no coordinate changes it

    def solve(self, z: Array, prior: Prior) -> "SolvedEquations":
        """The equations at the coordinates `z`, at which the effects have this `prior`."""
        if self.residual is None:
            return SolvedEquations(self, prior, None)
        jet = self.residual.expand(z[: self.residual_size])
        return SolvedEquations(self, prior, Varying(range(self.residual_size), jet, self.residual.source))

    def expand(self, z: Array, prior: Prior) -> GramExpansion:
        """log det V and the Gram matrix, with their derivatives in the coordinates `z`."""
        solved = self.solve(z, prior)
        # Beside a free sigma, they pay only where the Hessian has many rows.
        is_worthwhile = solved.residual is None or len(z) >= policy().fewest_for_cheap_curvature
        if is_worthwhile and not is_traced(z, self) and (dense := self._dense):
            if solved.residual is None:
                found = dense.expand(prior)
            else:
                found = dense.expand_scaled(prior, z[0], solved.residual.jet.value[-1], self.columns.shape[1])
            if found:
                return found
        return solved.expansion()

    @cached_property
    def _dense(self) -> CrossProducts | None:
        """The dense cross-products of the effects and the data, where a step is quicker on those."""
        system, residual = self.system, self.residual
        if system is None or not suits_cross_products(system, self.columns.size):
            return None
        if residual is None:  # The route must not change an approximate fit.
            is_served = len(system.shapes) > 1 and not isinstance(system.plan, IterativePlan)
            return CrossProducts(system, self.gram, self.columns) if is_served else None
        if residual.sizes != (1,) or not isinstance(residual.entries, Rows) or residual.entries.designs[0] is not None:
            return None
        if self.residual_size > 1 or (len(self.columns) * max(system.shapes)[0]) ** 2 > 16 * policy().cross_products:
            return None
        weights = residual.expand(np.zeros(1)).value[residual.source]
        gram = [of_pair.value for of_pair in system.gram({(0, 0): Dual(weights)})]
        return CrossProducts(system, gram, self.columns, np.bincount(residual.left, weights))

    @cached_property
    def products(self) -> np.ndarray | None:
        """For each distinct entry of P, the sum of the products of rows of D that it weighs, flattened.

        Subjects with the same visits share their entries, so a step need not go through the rows. It is None where the
        entries are too many for that to pay.
        """
        assert self.residual is not None
        source, (width, count) = self.residual.source, self.columns.shape
        distinct = self.residual.entries.count
        if distinct * width**2 > policy().residual_products or 2 * distinct > len(source):
            return None
        left, places, rows = self.residual.left, (source, self.residual.right), self.columns.T.copy()
        return np.hstack(
            [sparse.coo_array((column[left], places), (distinct, count)) @ rows for column in self.columns]
        )


def _from_products(residual: Varying, products: np.ndarray, width: int) -> GramExpansion:
    """The expansion of a model without effects, whose Gram matrix D'PD is linear in the distinct entries of P."""
    value, slopes, curvature = residual.jet
    assert curvature is not None
    return GramExpansion(
        value[-1],
        (value[:-1] @ products).reshape(width, width),
        slopes[:, -1],
        (slopes[:, :-1] @ products).reshape(-1, width, width),
        lambda weights: curvature(np.r_[products @ weights.ravel(), 1.0]),
    )


@immutable()
class SolvedEquations:
    """The equations at one set of coordinates. Each quantity is computed when it is first asked for."""

    equations: Equations
    prior: Prior
    residual: Varying | None

    @property
    def system(self) -> System:
        assert self.equations.system is not None
        return self.equations.system

    def precise(self, x: Array, entries: Array | None = None) -> Array:
        """P times the vectors `x`, or else a matrix that has P's pattern and these `entries` times them."""
        if (precision := self.equations.residual) is None or self.residual is None:
            return x
        return times(precision.left, precision.right, self.residual.dual(None).value if entries is None else entries, x)

    @cached_property
    def gram(self) -> list[Dual]:
        """Z'PZ, for each pair of blocks."""
        return self._gram(None)

    @cached_property
    def entries(self) -> Array:
        """The entries of H."""
        return self.system.information(self.gram, *self.prior.duals()).value

    def entry_change(self, dz: np.ndarray) -> Array:
        """The change in the entries of H along the one direction `dz`."""
        return self.system.entry_change(self._gram(dz[None]), *self.prior.duals(dz[None]))

    @cached_property
    def factor(self) -> Factor:
        return self.equations.factor or self.system.factor(self.entries)

    @cached_property
    def volume(self) -> Factor | None:
        """The factor of the part of H whose effects are integrated out, or None if there are none."""
        return self.system.volume_of(self.entries, self.factor) if self.equations.system else None

    @property
    def modes(self) -> Array:
        """M, in shape (p + 1, effects)."""
        return self._modes_and_errors[0]

    @property
    def errors(self) -> Array:
        """E, in shape (p + 1, rows)."""
        return self.equations.columns if self.equations.system is None else self._modes_and_errors[1]

    @cached_property
    def _modes_and_errors(self) -> tuple[Array, ...]:
        """M and E. Where the effects dwarf the residuals, what rounding left of M in E is solved for again."""
        system, links = self.system, self.prior.duals()[1]

        def correction(errors: Array, shrinkage: Numeric) -> tuple[Array, Array]:
            step = self.factor.solve(self.scaled(self.to_effects(self.precise(errors)), True) - shrinkage)
            return step, errors - system.to_rows(Dual(self.scaled(step)))[0].value

        def refined(state: tuple[Array, ...]) -> tuple[Array, ...]:
            step, errors = correction(state[1], system.prior_times(links, Dual(state[0])).value)
            return state[0] + step, errors

        return self._refined(refined, correction(self.equations.columns, 0.0), REFINED_FROM)

    def _refined(self, refine: Callable[[Unknowns], Unknowns], solution: Unknowns, thresholds: Array) -> Unknowns:
        """Apply iterative refinement to a solution, once for each threshold that the largest entry of H exceeds."""
        count = (self.entries.max() > thresholds).sum()
        return repeat(lambda state: state[0] > 0, lambda state: (state[0] - 1, refine(state[1])), (count, solution))[1]

    @cached_property
    def weighted(self) -> Array:
        """V⁻¹D, in shape (p + 1, rows)."""
        return self.precise(self.errors)

    @cached_property
    def scores(self) -> Array:
        """S = Z'V⁻¹D, in shape (p + 1, effects)."""
        return self.to_effects(self.weighted)

    def scaled(self, effects: Array, is_transposed: bool = False) -> Array:
        """Λ or Λ' times vectors of effects."""
        return self.system.scale(self.prior.duals()[0], Dual(effects), is_transposed).value

    def to_effects(self, rows: Array) -> Array:
        """Z' times vectors with an entry for each row."""
        return self.system.from_rows({0: Dual(rows)}).value

    def expansion(self) -> GramExpansion:
        """log det V and the Gram matrix, with their derivatives in the coordinates."""
        xp = namespace(self.equations, self.prior.roots, self.residual)
        size, has_effects = self.prior.size, bool(self.equations.system)
        if xp is np and self.residual and not has_effects and (products := self.equations.products) is not None:
            return _from_products(self.residual, products, len(self.errors))
        logdet = 0.0 if self.residual is None else self.residual.jet.value[-1]
        gram = self.errors @ self.weighted.T
        if has_effects:
            gram = gram + self.modes @ self.system.prior_times(self.prior.duals()[1], Dual(self.modes)).value.T
            logdet = logdet + self.prior.logdet + self._logdet
        if not size:
            return GramExpansion(logdet, gram, np.zeros(0), np.zeros((0, *gram.shape)), lambda _: np.zeros((0, 0)))
        slopes, across = self._of_residual
        if has_effects:
            dL_M, _, dQ_M = self._of_prior
            slopes = slopes + dQ_M @ self.modes.T - 2 * dL_M @ self.scores.T

        def curvature(weights: Array) -> Array:
            total = xp.concatenate([self._slopes(dz, weights).change for dz in self._direction_batches])
            if has_effects:
                dL_M, dL_scores, dQ_M = self._of_prior
                # The changes of M and ΛM. The curvature is stationary in the first, so its errors count only squared.
                of_modes = self._modes_for(dL_M, across, dL_scores - dQ_M)
                of_effects = dL_M + self.scaled(of_modes)
                shrinkage = self.system.prior_times(self.prior.duals()[1], Dual(of_modes)).value
                inner = lambda a, b: (weights @ a).reshape(size, -1) @ b.reshape(size, -1).T
                total += 2 * inner(of_effects, self.system.gram_times(self.gram, of_effects) - 2 * across)
                total += 2 * inner(of_modes, shrinkage + 2 * (dQ_M - dL_scores))
            return (total + total.T) / 2

        def average_information(contrast: Array) -> Array:
            changes = self.residual and self.residual.dual(np.eye(size)).change
            rows = None if changes is None else self.precise(contrast @ self.errors, changes)
            return self.products(contrast @ self.covariance_times(np.eye(size)), rows)

        # Q and P need factors of their own for it, which pays only for the many coordinates of a pedigree's traits.
        guess = average_information if has_effects and bool(self.residual) == bool(self.prior.precisions) else None
        logdet_slopes = self._slopes(None, None).value
        return GramExpansion(logdet, gram, logdet_slopes, (slopes + slopes.mT) / 2, curvature, guess, self.rounding)

    def covariance_times(self, dz: np.ndarray) -> Array:
        """The change of the effects' covariance ΛQ⁻¹Λ' along `dz`, times the scores S."""
        dL_M, dL_scores, dQ_M = (namespace(slopes).tensordot(dz, slopes, 1) for slopes in self._of_prior)
        if self.prior.precisions:
            return dL_M + self.scaled(self._prior_factor.solve(dL_scores - dQ_M))
        return dL_M + self.scaled(dL_scores)

    def products(self, effects: Array | None, rows: Array | None) -> Array:
        """The inner products under V⁻¹ of the vectors Z `effects` - P⁻¹ `rows`. It runs on the host.

        Each argument has a row for each vector. One of them may be None, which stands for zeros.
        """
        total = np.zeros(()) if rows is None else rows @ self._residual_factor.solve(rows).T
        if effects is None:
            return total
        # As in the Gram matrix, what the modes leave is squared, so nothing cancels.
        across = 0 * effects if rows is None else self.to_effects(rows)
        modes = self._modes_for(-effects, -across, 0.0)
        left, shrinkage = effects - self.scaled(modes), self.system.prior_times(self.prior.duals()[1], Dual(modes))
        total = total + left @ (self.system.gram_times(self.gram, left) - across).T - across @ left.T
        return total + modes @ shrinkage.value.T

    @property
    def _logdet(self) -> Numeric:
        """log det H, rounded up by its likely error, so that noise far toward an edge does not pass for a maximum."""
        return 0 * self.factor.logdet if self.volume is None else self.volume.logdet + self.rounding

    @cached_property
    def rounding(self) -> Numeric:
        """The likely error of log det H."""
        if self.volume is None:
            return 0.0
        entries = self.entries if self.system.volume is None else gather(self.entries, self.system.volume[1])
        return np.finfo(float).eps * abs(entries * self.volume.selected_inverse()).sum()

    @cached_property
    def _prior_factor(self) -> Factor:
        return prior_factor(self.system, self.prior)

    @cached_property
    def _residual_factor(self) -> Factor:
        assert self.equations.residual is not None and self.residual is not None
        return factor_of(self.equations.residual.left, self.equations.residual.right, self.residual.dual(None).value)

    @property
    def _direction_batches(self) -> list[np.ndarray]:
        """The coordinates' unit vectors, in batches that bound the memory for rows of the Hessian."""
        residual, system = self.equations.residual, self.equations.system
        numbers = (0 if residual is None else len(residual.left)) + (system.work if system else 0)
        return direction_batches(self.prior.size, numbers)

    @cached_property
    def _of_residual(self) -> tuple[Array, Array]:
        """E' dP E and Z' dP E, each with a first axis of coordinates."""
        width, has_effects = len(self.errors), bool(self.equations.system)
        slopes, across = [], []
        for dz in direction_batches(self.prior.size, self.errors.size * bool(self.residual)):
            zeros = np.zeros((len(dz), 1, 1))
            if self.residual is None or (change := self.residual.dual(dz).change) is None:
                slopes.append(np.zeros((len(dz), width, width)))
                across.append(zeros + (0 * self.scores if has_effects else 0))
            else:
                reweighted = self.precise(self.errors, change[:, None])
                slopes.append(reweighted @ self.errors.T)
                across.append(self.to_effects(reweighted) if has_effects else zeros)
        xp = namespace(slopes, across)
        return xp.concatenate(slopes), xp.concatenate(across)

    @cached_property
    def _of_prior(self) -> list[Array]:
        """dΛ M, dΛ' S and dQ M, each in shape (coordinates, p + 1, effects)."""
        roots, links = self.prior.duals(np.eye(self.prior.size))
        widened = lambda dual: Dual(dual.value, None if dual.change is None else dual.change[:, None])
        roots, modes = list(map(widened, roots)), Dual(self.modes)
        parts = [
            self.system.scale(roots, modes),
            self.system.scale(roots, Dual(self.scores), True),
            self.system.prior_times(links and widened(links), modes),
        ]
        return [
            np.zeros((self.prior.size, *self.modes.shape)) if part.change is None else part.change for part in parts
        ]

    def _modes_for(self, effects: Array, scores: Array, side: Numeric) -> Array:
        """H⁻¹ (side + Λ'(scores - Z'PZ effects)). It is refined as M is, though its errors show only much later."""
        links = self.prior.duals()[1]

        def step(whole: Array, shrinkage: Numeric) -> Array:
            from_rows = self.scaled(scores - self.system.gram_times(self.gram, whole), True)
            return self.factor.solve(side + from_rows - shrinkage)

        def refined(modes: Array) -> Array:
            return modes + step(effects + self.scaled(modes), self.system.prior_times(links, Dual(modes)).value)

        return self._refined(refined, step(effects, 0.0), REFINED_FROM[1:])

    def _gram(self, dz: np.ndarray | None) -> list[Dual]:
        """Z'PZ, with its changes along `dz`."""
        if self.residual is None:
            return list(map(Dual, self.equations.gram))
        return self.system.gram({(0, 0): self.residual.dual(dz)})

    def _slopes(self, dz: np.ndarray | None, weights: Array | None) -> Dual:
        """The gradient of log det V, with its changes along the directions `dz` (directions, coordinates).

        Given `weights` W, only the changes are of use. They then include the terms of the Hessian of sum(W * G) that
        come from the second derivatives of Λ, Q and P.
        """
        size = self.prior.size
        total, of_rows = Dual(np.zeros(size), None if dz is None else 0 * dz), None
        pairs = lambda x, left, right: Dual((gather(weights @ x, left) * gather(x, right)).sum(0))
        if self.volume is not None:
            (roots, links), gram = self.prior.duals(dz), self.gram if dz is None else self._gram(dz)
            inverse, of_roots, of_links = self.system.logdet_slopes(self.volume, self.entries, gram, roots, links)
            if weights is not None and any(part.jet.curvature for part in (*self.prior.roots, *self.prior.precisions)):
                outer = self.system.outer(Dual(weights @ self.scores), Dual(self.modes))
                of_roots = [slope + Dual(-2 * term.value.sum(0)) for slope, term in zip(of_roots, outer, strict=True)]
                of_links = of_links + pairs(self.modes, *self.system.links)
            total += self.prior.gradient(of_roots, of_links, 1.0, dz)
            of_rows = self.residual and self.system.gram_slopes(inverse)[0, 0]
        if (precision := self.equations.residual) is not None and self.residual is not None:
            plain = (
                Dual(np.zeros(len(precision.left)))
                if weights is None
                else pairs(self.errors, precision.left, precision.right)
            )
            total += self.residual.gradient(plain + (of_rows or 0), 1.0, dz, size)
        return total


def factor_of(left: np.ndarray, right: np.ndarray, values: np.ndarray) -> Factor:
    """Factorize the sparse definite matrix that has these `values` in the rows `left` and the columns `right`."""
    return factorize(analyse(left, right, left.max() + 1), values)


def prior_factor(system: System, prior: Prior) -> Factor:
    """Factorize Q. An effect with a flat prior gets 1 on the diagonal."""
    links, count = prior.duals()[1], system.pair_spans[0].start
    has_links = np.bincount(system.links[0], minlength=system.size) > 0
    return factor_of(
        system.left[:count], system.right[:count], np.r_[1.0 * ~has_links, [] if links is None else links.value]
    )
