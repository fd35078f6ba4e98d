"""Henderson's equations on the sparse factorization: the expansion of any linear mixed model.

With P the residuals' precision and D = [X y], the modes M = H⁻¹Λ'Z'PD leave E = D - ZΛM. The Gram matrix is then
E'PE + M'QM, in which nothing cancels, and it is stationary in M.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from jaxmle.covariances.precision import Precision
from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.indexing import gather
from jaxmle.linalg.symbolic import analyse
from jaxmle.numerics.arrays import Array, is_traced, namespace, pytree, repeat
from jaxmle.numerics.dual import Dual
from jaxmle.policy import policy
from jaxmle.regression.gaussian import Expansion
from jaxmle.regression.prior import Prior, Varying, in_turns
from jaxmle.regression.stiffness import STIFF
from jaxmle.regression.system import System, times

# The entries of H from which a solution needs each further refinement. The larger, the fewer digits one gains.
REFINED_FROM = np.array([STIFF, 1e8, 1e10, 1e11, 1e12, 3e12, 1e13])


@pytree("residual_size")
class Equations:
    """`columns` is D'. The first `residual_size` coordinates are P's; with no P, Z'Z is `gram`."""

    columns: Array
    system: System | None
    gram: Sequence[Array]
    residual: Precision | None
    residual_size: int

    def solve(self, z: Array, prior: Prior) -> "Solved":
        own = None if self.residual is None else self.residual.expand(z[: self.residual_size])
        return Solved(self, prior, own and Varying(range(self.residual_size), own, self.residual.source))  # type: ignore[union-attr]

    def expand(self, z: Array, prior: Prior) -> Expansion:
        solved = self.solve(z, prior)
        if self.system is None and solved.residual and not is_traced(z, self) and self._products is not None:
            return _from_products(solved.residual, self._products, len(self.columns))
        return solved.expansion()

    @cached_property
    def _products(self) -> np.ndarray | None:
        """Subjects with the same visits share the entries of P, so a step need not go through the rows."""
        assert self.residual is not None
        source, (width, count) = self.residual.source, self.columns.shape
        distinct = self.residual.entries.count
        if distinct * width**2 > policy().residual_products or 2 * distinct > len(source):
            return None
        order = np.argsort(source, kind="stable")
        starts, rows = np.r_[0, np.cumsum(np.bincount(source, minlength=distinct))], self.columns.T.copy()
        left, right = self.residual.left[order], self.residual.right[order]
        parts = [sparse.csr_array((own[left], right, starts), (distinct, count)) @ rows for own in self.columns]
        return np.hstack(parts)


def _from_products(residual: Varying, products: np.ndarray, width: int) -> Expansion:
    value, slopes, curvature = residual.jet
    assert curvature is not None
    return Expansion(
        value[-1],
        (value[:-1] @ products).reshape(width, width),
        slopes[:, -1],
        (slopes[:, :-1] @ products).reshape(-1, width, width),
        lambda weights: curvature(np.r_[products @ weights.ravel(), 1.0]),
    )


@dataclass(frozen=True)
class Solved:
    equations: Equations
    prior: Prior
    residual: Varying | None

    @property
    def system(self) -> System:
        assert self.equations.system is not None
        return self.equations.system

    def precise(self, x: Array, entries: Array | None = None) -> Array:
        """P times vectors, or a matrix of the same pattern."""
        if (own := self.equations.residual) is None or self.residual is None:
            return x
        return times(own.left, own.right, self.residual.dual(None).value if entries is None else entries, x)

    @cached_property
    def gram(self) -> list[Dual]:
        return self._gram(None)

    @cached_property
    def entries(self) -> Array:
        return self.system.information(self.gram, *self.prior.duals()).value

    @cached_property
    def factor(self) -> Factor:
        return factorize(self.system.plan, self.entries)

    @cached_property
    def volume(self) -> Factor | None:
        return self.system.volume_of(self.entries, self.factor) if self.equations.system else None

    @property
    def modes(self) -> Array:
        return self._split[0]

    @property
    def errors(self) -> Array:
        return self.equations.columns if self.equations.system is None else self._split[1]

    @cached_property
    def _split(self) -> tuple[Array, ...]:
        """M and E. Where the effects dwarf the residuals, what rounding left of M in E is solved for again."""
        system, links = self.system, self.prior.duals()[1]

        def moved(errors: Array, shrinkage: Array) -> tuple[Array, Array]:
            step = self.factor.solve(self.scaled(self.to_effects(self.precise(errors)), True) - shrinkage)
            return step, errors - system.to_rows(Dual(self.scaled(step)))[0].value

        def refined(state: tuple[Array, ...]) -> tuple[Array, ...]:
            step, errors = moved(state[1], system.prior_times(links, Dual(state[0])).value)
            return state[0] + step, errors

        return self._refined(refined, moved(self.equations.columns, 0.0), REFINED_FROM)

    def _refined(self, refine: Callable[[Any], Any], solution: Any, thresholds: np.ndarray) -> Any:
        """Refine it once for each threshold that the largest entry of H exceeds."""
        count = (self.entries.max() > thresholds).sum()
        return repeat(lambda state: state[0] > 0, lambda state: (state[0] - 1, refine(state[1])), (count, solution))[1]

    @cached_property
    def weighted(self) -> Array:
        """V⁻¹ D."""
        return self.precise(self.errors)

    @cached_property
    def scores(self) -> Array:
        return self.to_effects(self.weighted)

    def scaled(self, effects: Array, is_transposed: bool = False) -> Array:
        return self.system.scale(self.prior.duals()[0], Dual(effects), is_transposed).value

    def to_effects(self, rows: Array) -> Array:
        return self.system.from_rows({0: Dual(rows)}).value

    def expansion(self) -> Expansion:
        xp, size, has_effects = (
            namespace(self.equations, self.prior.roots, self.residual),
            self.prior.size,
            bool(self.equations.system),
        )
        logdet, gram = 0.0 if self.residual is None else self.residual.jet.value[-1], self.errors @ self.weighted.T
        if has_effects:
            gram = gram + self.modes @ self.system.prior_times(self.prior.duals()[1], Dual(self.modes)).value.T
            logdet = logdet + self.prior.logdet + self._logdet
        if not size:
            return Expansion(logdet, gram, np.zeros(0), np.zeros((0, *gram.shape)), lambda _: np.zeros((0, 0)))
        slopes, across = self._of_residual
        if has_effects:
            moved, _, shrunk = self._of_prior
            slopes = slopes + shrunk @ self.modes.T - 2 * moved @ self.scores.T

        def curvature(weights: Array) -> Array:
            total = xp.concatenate([self._slopes(dz, weights).change for dz in self._turns])
            if has_effects:
                moved, turned, shrunk = self._of_prior
                # The changes of M and ΛM. The curvature is stationary in the first, so its errors count only squared.
                of_modes = self._modes_for(moved, across, turned - shrunk)
                of_effects = moved + self.scaled(of_modes)
                shrinkage = self.system.prior_times(self.prior.duals()[1], Dual(of_modes)).value
                inner = lambda a, b: (weights @ a).reshape(size, -1) @ b.reshape(size, -1).T
                total += 2 * inner(of_effects, self.system.gram_times(self.gram, of_effects) - 2 * across)
                total += 2 * inner(of_modes, shrinkage + 2 * (shrunk - turned))
            return (total + total.T) / 2

        is_plain = has_effects and self.residual is None and not self.prior.precisions
        guess = (
            (lambda residual: self.products(residual @ self.covariance_times(np.eye(size)), None)) if is_plain else None
        )
        logdet_slopes = self._slopes(None, None).value
        return Expansion(logdet, gram, logdet_slopes, (slopes + slopes.mT) / 2, curvature, guess, self.rounding)

    def covariance_times(self, dz: np.ndarray) -> Array:
        """The changes of the effects' covariance, times Z'V⁻¹D."""
        moved, turned, shrunk = (namespace(own).tensordot(dz, own, 1) for own in self._of_prior)
        if self.prior.precisions:
            turned = self._prior_factor.solve(turned - shrunk)
        return moved + self.scaled(turned)

    def products(self, effects: Array | None, rows: Array | None) -> Array:
        """The inner products under V⁻¹ of the vectors Z effects - P⁻¹ rows. It runs on the host."""
        total = 0.0 if rows is None else rows @ self._residual_factor.solve(rows).T
        if effects is None:
            return total
        # As in the Gram matrix, what the modes leave is squared, so nothing cancels.
        across = 0 * effects if rows is None else self.to_effects(rows)
        modes = self._modes_for(-effects, -across, 0.0)
        left, shrinkage = effects - self.scaled(modes), self.system.prior_times(self.prior.duals()[1], Dual(modes))
        total = total + left @ (self.system.gram_times(self.gram, left) - across).T - across @ left.T
        return total + modes @ shrinkage.value.T

    @property
    def _logdet(self) -> Array:
        """Of H, rounded up by its likely error. Far toward an edge, noise would otherwise pass for a higher maximum."""
        return 0 * self.factor.logdet if self.volume is None else self.volume.logdet + self.rounding

    @cached_property
    def rounding(self) -> Array:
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
    def _turns(self) -> list[np.ndarray]:
        residual, system = self.equations.residual, self.equations.system
        return in_turns(
            self.prior.size, (0 if residual is None else len(residual.left)) + (system.work if system else 0)
        )

    @cached_property
    def _of_residual(self) -> tuple[Array, Array]:
        """E' dP E, and Z' dP E."""
        width, has_effects, parts = len(self.errors), bool(self.equations.system), []
        for dz in in_turns(self.prior.size, self.errors.size * bool(self.residual)):
            if self.residual is None or (change := self.residual.dual(dz).change) is None:
                parts.append(
                    (
                        np.zeros((len(dz), width, width)),
                        np.zeros((len(dz), 1, 1)) + (0 * self.scores if has_effects else 0),
                    )
                )
            else:
                moved = self.precise(self.errors, change[:, None])
                parts.append(
                    (moved @ self.errors.T, self.to_effects(moved) if has_effects else np.zeros((len(dz), 1, 1)))
                )
        slopes, across = (namespace(parts).concatenate(own) for own in zip(*parts, strict=True))
        return slopes, across

    @cached_property
    def _of_prior(self) -> list[Array]:
        """dΛ M, dΛ' Z'V⁻¹D and dQ M."""
        roots, links = self.prior.duals(np.eye(self.prior.size))
        widened = lambda own: Dual(own.value, None if own.change is None else own.change[:, None])
        roots, modes = list(map(widened, roots)), Dual(self.modes)
        parts = [
            self.system.scale(roots, modes),
            self.system.scale(roots, Dual(self.scores), True),
            self.system.prior_times(links and widened(links), modes),
        ]
        return [np.zeros((self.prior.size, *self.modes.shape)) if own.change is None else own.change for own in parts]

    def _modes_for(self, effects: Array, scores: Array, pull: Array) -> Array:
        """H⁻¹ (pull + Λ'(scores - Z'PZ effects)). It is refined as M is, though its errors show only much later."""
        links = self.prior.duals()[1]

        def step(whole: Array, shrinkage: Array) -> Array:
            pulled = self.scaled(scores - self.system.gram_times(self.gram, whole), True)
            return self.factor.solve(pull + pulled - shrinkage)

        def refined(modes: Array) -> Array:
            return modes + step(effects + self.scaled(modes), self.system.prior_times(links, Dual(modes)).value)

        return self._refined(refined, step(effects, 0.0), REFINED_FROM[1:])

    def _gram(self, dz: np.ndarray | None) -> list[Dual]:
        if self.residual is None:
            return list(map(Dual, self.equations.gram))
        return self.system.gram({(0, 0): self.residual.dual(dz)})

    def _slopes(self, dz: np.ndarray | None, weights: Array | None) -> Dual:
        """The log-determinant's gradient. Its change also has what the curvature of Λ, Q and P does to the Gram."""
        size = self.prior.size
        total, of_rows = Dual(np.zeros(size), None if dz is None else 0 * dz), None
        pairs = lambda x, left, right: Dual((gather(weights @ x, left) * gather(x, right)).sum(0))
        if self.volume is not None:
            (roots, links), gram = self.prior.duals(dz), self.gram if dz is None else self._gram(dz)
            inverse, of_roots, of_links = self.system.logdet_slopes(self.volume, self.entries, gram, roots, links)
            if weights is not None and any(own.jet.curvature for own in (*self.prior.roots, *self.prior.precisions)):
                outer = self.system.outer(Dual(weights @ self.scores), Dual(self.modes))
                of_roots = [own + Dual(-2 * more.value.sum(0)) for own, more in zip(of_roots, outer, strict=True)]
                of_links = of_links + pairs(self.modes, *self.system.links)
            total += self.prior.pull(of_roots, of_links, 1.0, dz)
            of_rows = self.residual and self.system.gram_slopes(inverse)[0, 0]
        if (own := self.equations.residual) is not None and self.residual is not None:
            plain = Dual(np.zeros(len(own.left))) if weights is None else pairs(self.errors, own.left, own.right)
            total += self.residual.pull(plain + (of_rows or 0), 1.0, dz, size)
        return total


def factor_of(left: np.ndarray, right: np.ndarray, values: np.ndarray) -> Factor:
    return factorize(analyse(left, right, left.max() + 1), values)


def prior_factor(system: System, prior: Prior) -> Factor:
    """Of Q, with 1 for a flat effect."""
    links, count = prior.duals()[1], system.pair_spans[0].start
    has_links = np.bincount(system.links[0], minlength=system.size) > 0
    return factor_of(
        system.left[:count], system.right[:count], np.r_[1.0 * ~has_links, [] if links is None else links.value]
    )
