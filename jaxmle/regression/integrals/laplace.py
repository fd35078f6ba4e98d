"""Laplace's approximation to a regression's marginal likelihood, with its exact gradient and Hessian.

Let z be the coordinates, and b = Λu the effects, where u has the precision Q. Write a subscript for a derivative. With
f the log-density of a row, as a function of its linear predictors η = Xβ + ZΛu, let

    F(z, u) = Σ f(η) - u'Qu / 2,    H = -F_uu = Q - Λ'Z' f_ηη ZΛ,    G(z, u) = F + (log det Q - log det H) / 2.

The approximation is G at the mode u(z), where F_u = 0. Differentiating that condition gives the slopes of the mode, u_z
= H⁻¹ F_uz, which are called its path. So with the adjoint v = H⁻¹ G_u, the gradient is (Kristensen, Nielsen, Berg,
Skaug and Bell, 2016)

    G_z + G_u' u_z = A_z,    where A = G + v'F_u, with v held.

A is stationary in both u and v, so the Hessian needs neither the change of v nor the curvature of the path:

    A_zz + A_zu u_z + u_z' (A_uz + A_uu u_z).

JAX differentiates the density of one row, up to the fourth order, and the rest is the product rule on `Dual` numbers.
The derivatives of log det H come from `System.logdet_slopes`.

Fixed effects that are too many for z are appended to u, with a flat prior. REML integrates them out with the rest. For
ML they must maximize G and not F. So a linear term is added to F, and corrected until G's slope in them is zero.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.linalg.indexing import gather
from jaxmle.linalg.iterative import IterativePlan
from jaxmle.linalg.ordering import WIDEST
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import Array, Flag, namespace, pytree
from jaxmle.numerics.dual import Dual, linear
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.derivatives import Derivatives
from jaxmle.objective.rows import Rows, placed
from jaxmle.policy import policy
from jaxmle.regression.effects.prior import Aux, Covariance, Prior, direction_batches, widest_root
from jaxmle.regression.effects.system import System
from jaxmle.solver.mode import CONVERGED, ModeSearch, find_mode, padded
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR
from jaxmle.tracing.partials import Index

# The most searches by which the fixed effects among u move from the joint maximum to the marginal one.
MOST_CORRECTIONS = 100


class Modes(NamedTuple):
    """The mode at `z` and its slopes, which give the next search its start."""

    u: Array  # (effects,)
    z: Array  # (coordinates,)
    path: Array  # the slopes of u in z, in shape (coordinates, effects)
    covariance: Array  # of the dense fixed effects that REML integrates out


def aux_at_zero(z: Array, axes: Array, size: int, dense: int = 0) -> Aux:
    """What a climb carries before its first evaluation: a mode of zero for `size` effects, `dense` of them REML's.

    Any batch axes of `z` come last, and so do those of the result.
    """
    zeros = lambda *shape: np.zeros((*shape, *z.shape[1:]))
    return Aux(axes, 0 * z, Modes(zeros(size), z, zeros(len(z), size), zeros(dense, dense)))


def higher_derivatives(directions: int, random: Sequence[int]) -> tuple[Index, ...]:
    """The rows' derivatives of third and fourth order that Laplace's method needs.

    There are so many `directions`, which are the density's arguments, and those in `random` have effects.
    """
    others = list(combinations_with_replacement(range(directions), 2))
    third = {_index(one, *pair) for one in random for pair in others}
    fourth = {_index(*two, *pair) for two in combinations_with_replacement(random, 2) for pair in others}
    return tuple(sorted(third | fourth))


@pytree("dense", "corrects_fixed")
class RegressionLaplace:
    """The approximate log-likelihood of one response, as an objective for Newton's method."""

    rows: Rows
    system: System
    covariances: Sequence[Covariance]
    dense: int = 0  # how many of the last effects are dense coefficients that REML integrates out
    corrects_fixed: bool = False  # whether u ends with fixed effects, which maximize the marginal likelihood

    def first_aux(self, z: Array, axes: Array) -> Aux:
        return aux_at_zero(z, axes, self.system.size, self.dense)

    def evaluate(self, z: Array, aux: Aux, is_exact: bool = True, is_rough: bool = False) -> Point:
        """The value, gradient and Hessian at `z`. The value is NaN if no mode is found.

        Unless `is_exact`, the Hessian is the cheaper `AtMode.guess`. If `is_rough`, the mode is found less precisely.
        """
        with blas_threads(widest_root(self.covariances)):
            return self._evaluate(z, aux, is_exact, is_rough)

    def approximate(self, z: Array, aux: Aux, is_rough: bool) -> Point:
        return self.evaluate(z, aux, is_exact=False, is_rough=is_rough)

    def _evaluate(self, z: Array, aux: Aux, is_exact: bool, is_rough: bool) -> Point:
        xp, at = namespace(z, aux, self.rows), self.at_mode(z, aux, is_rough)
        if xp is np and at.search.outcome != INTERIOR:
            return Point.undefined(len(z), aux)
        slopes, path = at.slopes(None), at.path
        if is_exact and len(z) and at.volume is not None:  # With nothing integrated out, the guess is exact.
            hessian = at.hessian()
        else:
            hessian = at.guess() if len(z) else np.zeros((0, 0))
        last = np.eye(self.dense, self.system.size, self.system.size - self.dense)
        covariance = at.factor.solve(last)[:, -self.dense :] if self.dense else np.zeros((0, 0))
        value = xp.where(at.search.outcome == INTERIOR, at.value, np.nan)
        new = Aux(aux.axes, at.through_roots, Modes(at.u, z, path, covariance))
        return Point(value, slopes.of_z.value, (hessian + hessian.T) / 2, new)

    def at_mode(
        self, z: Array, aux: Aux, is_rough: bool = False, fixed_slope: Callable[["AtMode"], Array] | None = None
    ) -> "AtMode":
        """Find the mode at `z`, starting from the last one in `aux`, moved along its path.

        `fixed_slope` replaces `AtMode.fixed_gradient`, for fixed effects that maximize some other objective.
        """
        xp, last = namespace(z, aux, self.rows), aux.inner
        prior, etas = Prior.at(self.covariances, z, aux.axes), self.rows.predictors(z)
        shift = xp.clip((z - last.z) @ last.path, -2, 2)
        # On the way to the maximum, the mode need only be close beside how far it has moved.
        tolerance = np.clip(1e-4 * (shift @ shift) ** 2, CONVERGED, 1e-3) if is_rough else CONVERGED
        tolerance = 1e-3 if is_rough and not last.path.any() else tolerance
        at = self._search(z, prior, etas, last.u + shift, None, tolerance, last.path.any())
        for _ in range(MOST_CORRECTIONS * self.corrects_fixed):
            if at.search.outcome != INTERIOR:
                break
            gradient = fixed_slope(at) if fixed_slope else at.fixed_gradient
            if gradient @ at.factor.solve(gradient) < 1e-18 * len(at.u):
                break
            at = self._search(z, prior, etas, at.u, gradient + (0.0 if at.correction is None else at.correction))
        return at

    @cached_property
    def random(self) -> list[int]:
        """The directions that have effects."""
        return self.system.directions

    @cached_property
    def random_pairs(self) -> list[tuple[int, int]]:
        return list(combinations_with_replacement(self.random, 2))

    @cached_property
    def inner(self) -> list[Index]:
        """The rows' derivatives that the search for the mode needs."""
        return [(), *((k,) for k in self.random), *self.random_pairs]

    def with_effects(self, etas: Sequence[Array], roots: Sequence[Dual], u: Array) -> list[Array]:
        """The predictors `etas`, with ZΛu added."""
        added = self.system.to_rows(self.system.scale(roots, Dual(u)))
        return [eta + added[k].value if k in added else eta for k, eta in enumerate(etas)]

    def _search(
        self,
        z: Array,
        prior: Prior,
        etas: Sequence[Array],
        start: Array,
        correction: Array | None,
        tolerance: float = CONVERGED,
        is_warm: Flag = False,
    ) -> "AtMode":
        """Maximize F, plus `correction @ u` if there is one, from u = `start`."""
        system, (roots, links), zeros = self.system, prior.duals(), np.zeros(self.rows.count)
        last: list[Any] = []  # the predictors and the rows' derivatives at the last point tried

        def expand(u: Array) -> tuple[Array, ...]:
            derivatives = self.rows.derivatives(predictors := self.with_effects(etas, roots, u), self.inner)
            last[:] = predictors, derivatives
            shrinkage = system.prior_times(links, Dual(u)).value
            scores = system.from_rows({k: Dual(derivatives.get((k,), zeros)) for k in self.random})
            value = derivatives[()].sum() - (u * shrinkage).sum() / 2
            gradient = system.scale(roots, scores, True).value - shrinkage
            gram = system.gram({pair: Dual(derivatives.get(pair, zeros)) for pair in self.random_pairs})
            entries = system.information([part * -1.0 for part in gram], roots, links).value
            if correction is not None:
                value, gradient = value + correction @ u, gradient + correction
            return value, gradient, entries, system.diagonal_of(entries)

        xp = namespace(z, start, self.rows)
        search = find_mode(expand, system.plan, system.kinds, start, xp, converged=tolerance, is_warm=is_warm)
        if xp is not np:
            last[:] = self.with_effects(etas, roots, search.place.u), {}
        return AtMode(self, z, prior, last[0], last[1], search, correction)


class Slopes(NamedTuple):
    """The gradients of A = G + v'F_u, each with its changes along some directions if those were asked for."""

    of_z: Dual
    of_u: Dual
    of_rows: list[Dual]  # in each row's predictors
    adjoint: Array  # v


@immutable()
class AtMode:
    """The approximation and its derivatives at the coordinates `z`, each computed when it is first asked for."""

    objective: RegressionLaplace
    z: Array
    prior: Prior
    etas: Sequence[Array]  # the predictors, with the effects
    known: dict[Index, Array]  # the rows' derivatives that the search has computed
    search: ModeSearch
    correction: Array | None  # the slope of the linear term that the search added to F

    @property
    def u(self) -> Array:
        return self.search.place.u

    @cached_property
    def factor(self) -> Factor:
        """The factor of H."""
        return self.objective.system.factor(self.search.entries, self.search.factor)

    @cached_property
    def volume(self) -> Factor | None:
        """The factor of the part of H whose effects are integrated out, or None if there are none."""
        return self.objective.system.volume_of(self.search.entries, self.factor)

    @cached_property
    def derivatives(self) -> Derivatives:
        """All the derivatives of the rows' log-density, at the mode."""
        rows = self.objective.rows
        lacking = [index for index in rows.indices if index not in self.known]
        return Derivatives(self.known | (rows.derivatives(self.etas, lacking) if lacking else {}), rows.zeros)

    @property
    def value(self) -> Array:
        """G, without the constant that integrating out flat effects adds."""
        value = self.search.place.value - (0.0 if self.correction is None else self.correction @ self.u)
        return value if self.volume is None else value - (self.volume.logdet + self.prior.logdet) / 2

    @property
    def direction_batches(self) -> list[np.ndarray]:
        """The coordinates' unit vectors, in batches that bound the memory for rows of the Hessian."""
        # A direction holds many more temporaries with a number for each row than with one for each entry of the factor.
        return direction_batches(len(self.z), 4 * self.objective.rows.count + self.objective.system.work)

    @cached_property
    def fixed_gradient(self) -> Array:
        """The objective's slope in the effects that are maximized, and zero for those that are integrated out."""
        return self.slopes(None).of_u.value * (np.arange(len(self.u)) >= self.objective.system.integrated)

    @cached_property
    def path(self) -> Array:
        """The slopes of the mode, with a row for each coordinate."""
        if not len(self.z):
            return np.zeros((0, len(self.u)))
        system, (roots, links) = self.objective.system, self.prior.duals(np.eye(len(self.z)))
        scores = Dual(self._scores.value, self._coupling[0] + self._coupling[2])
        mixed = (system.scale(roots, scores, True) - system.prior_times(links, Dual(self.u))).change  # F_uz
        assert mixed is not None
        return self.factor.solve(mixed)

    @property
    def through_roots(self) -> Array:
        """The part of the gradient of F in z that acts through Λ."""
        return self.prior.gradient(self.objective.system.outer(self._scores, Dual(self.u)), None, 0.0, None).value

    def entry_change(self, dz: np.ndarray) -> Array:
        """The change in the entries of H as z moves along the one direction `dz`, and the mode with it."""
        roots, links = self.prior.duals(dz := dz[None])
        row = self.row_derivatives(self.predictor_changes(dz, roots, Dual(self.u, dz @ self.path)))
        return self.objective.system.entry_change([part * -1.0 for part in self._gram(row)], roots, links)

    def hessian(self) -> Array:
        """The exact Hessian.

        The changes of H⁻¹ add tr(H⁻¹ dH_k H⁻¹ dH_l) / 2 to it. With crossed factors they are most of its cost, and
        those traces are quicker to find all at once, if the memory allows.
        """
        system, batches, xp = self.objective.system, self.direction_batches, namespace(self.z, self.u)
        has_room = len(self.z) * (system.plan.storage + len(system.left)) <= policy().inverse_products
        is_crossed = system.plan.widest > WIDEST or isinstance(system.plan, IterativePlan)
        if xp is not np or self.volume is None or system.volume is not None or not (is_crossed and has_room):
            return xp.concatenate([self.hessian_rows(dz) for dz in batches])
        changes = np.zeros((len(self.z), len(system.left)))
        parts = zip(batches, np.array_split(changes, len(batches)), strict=True)
        rows = np.concatenate([self.hessian_rows(dz, deferred) for dz, deferred in parts])
        return rows + self.volume.inverse_products(changes) / 2

    def hessian_rows(self, dz: np.ndarray, deferred: np.ndarray | None = None) -> Array:
        """The Hessian times each row of `dz` (directions, coordinates). `deferred` is as in `System.logdet_slopes`."""
        slopes = self.slopes(dz, deferred)
        assert slopes.of_z.change is not None and slopes.of_u.change is not None
        return slopes.of_z.change + slopes.of_u.change @ self.path.T

    def guess(self) -> Array:
        """A Gauss-Newton approximation to the Hessian: F_zz + F_zu H⁻¹ F_uz, as if the predictors were linear."""
        from_fixed, effect_slopes, weighted = self._coupling
        direct = (
            self.objective.rows.hessian(self.derivatives, len(self.z))
            + from_fixed @ effect_slopes.T
            + effect_slopes @ (from_fixed + weighted).T
        )
        mixed = self.objective.system.scale(self.prior.duals()[0], Dual(from_fixed + weighted), True).value
        # A variance also acts through the determinant, which on average doubles its information.
        guess = (direct + mixed @ self.factor.solve(mixed).T) * (1 + np.outer(self._is_variance, self._is_variance))
        if not (places := [k for each in self.objective.covariances if each.roughness for k in each.from_end]):
            return guess
        # A smooth's t often heads for zero, where that vanishes. The curvature of t² then adds the slope over t.
        xp, is_smooth = namespace(self.z, self.u), np.isin(np.arange(-len(self.z), 0), places)
        bends = self.slopes(None).of_z.value / xp.where(self.z == 0, 1.0, self.z)
        return guess + np.diag(is_smooth) * xp.minimum(bends, 0.0)

    @cached_property
    def _is_variance(self) -> np.ndarray:
        """Marks the coordinates that belong to no predictor, and so to the covariances."""
        return ~np.isin(np.arange(len(self.z)), [k for span in self.objective.rows.spans for k in span])

    @cached_property
    def _scores(self) -> Dual:
        """Z'f_η, the slope of the rows' log-density in the effects b."""
        row = self.row_derivatives([])
        return self.objective.system.from_rows({k: row(k) for k in self.objective.random})

    @cached_property
    def _weights(self) -> list[Dual]:
        """Z'WZ at the mode."""
        return self._gram(self.row_derivatives([]))

    def _gram(self, row: Callable[..., Dual]) -> list[Dual]:
        """Z'WZ, where W = f_ηη comes from `row`, a function from `row_derivatives`."""
        return self.objective.system.gram({pair: row(*pair) for pair in self.objective.random_pairs})

    @cached_property
    def _coupling(self) -> tuple[Array, Array, Array]:
        """With a row for each coordinate: Z'WX, the change of Λu with u held, and Z'WZ times that."""
        system, rows, size = self.objective.system, self.objective.rows, len(self.z)
        zeros = from_fixed = np.zeros((size, len(self.u)))
        for k, (span, X) in enumerate(zip(rows.spans, rows.designs, strict=True)):
            if span:
                weights = {a: self.derivatives.get(_index(a, k)) for a in self.objective.random}
                from_fixed = from_fixed + placed(system.from_design(weights, X), span, size).T
        dz = np.eye(size)[self._is_variance]
        if (effect_slopes := system.scale(self.prior.duals(dz)[0], Dual(self.u)).change) is None:
            return from_fixed, zeros, zeros
        return from_fixed, dz.T @ effect_slopes, dz.T @ system.gram_times(self._weights, effect_slopes)

    def slopes(self, dz: np.ndarray | None, deferred: np.ndarray | None = None) -> Slopes:
        """The gradients of A. Given directions `dz`, they have their changes as z and the mode move along those."""
        if dz is None:
            return self._plain_slopes
        return self._slopes(dz, Dual(self.u, dz @ self.path), self._plain_slopes.adjoint, deferred)

    @cached_property
    def _plain_slopes(self) -> Slopes:
        return self._slopes(None, Dual(self.u), None)

    def _slopes(
        self, dz: np.ndarray | None, u: Dual, adjoint: Array | None, deferred: np.ndarray | None = None
    ) -> Slopes:
        """The gradients of A, by the chain rule from the rows back to z. Without an `adjoint`, it is solved for."""
        system, rows, random = self.objective.system, self.objective.rows, self.objective.random
        roots, links = self.prior.duals(dz)
        row, directions = (
            self.row_derivatives([] if dz is None else self.predictor_changes(dz, roots, u)),
            range(len(rows.spans)),
        )
        totals = [row(k) for k in directions]
        scores = self._scores if dz is None else system.from_rows(dict(enumerate(totals)))
        if self.volume is None:
            of_z, of_u, adjoint = Dual(np.zeros(len(self.z))), scores, 0 * self.u
        else:
            gram = [part * -1.0 for part in (self._weights if dz is None else self._gram(row))]
            inverse, of_roots, of_links = system.logdet_slopes(
                self.volume, self.search.entries, gram, roots, links, deferred
            )
            # Half the covariances of a row's predictors, and then the slopes of -log det H / 2 in the predictors.
            variances = system.gram_slopes([part * 0.5 for part in inverse])
            of_logdet: list[Any] = [sum(half * row(*pair, k) for pair, half in variances.items()) for k in directions]
            if adjoint is None:
                G_u = system.scale(roots, system.from_rows(dict(enumerate(of_logdet))), True).value
                adjoint = padded(self.volume.solve(G_u[: system.integrated]), system.size)
            v = Dual(adjoint)
            shifts = system.to_rows(system.scale(roots, v))
            totals = [totals[k] + of_logdet[k] + sum(row(a, k) * shifts[a] for a in random) for k in directions]
            of_effects = system.from_rows(dict(enumerate(totals)))
            parts = zip(system.outer(of_effects, u), system.outer(scores, v), of_roots, strict=True)
            if links is not None:
                left, right = _gathered(u, system.links[0]), _gathered(u + v * 2.0, system.links[1])
                of_links = (of_links + left * right) * -0.5
            of_z = self.prior.gradient([a + b + c * -0.5 for a, b, c in parts], of_links, -0.5, dz)
            of_u = system.scale(roots, of_effects, True) - system.prior_times(links, u + v)
        for k in directions:
            if rows.spans[k]:
                of_z += linear(partial(rows.to_gradient, k, size=len(self.z)), totals[k])
        if dz is not None:
            of_z, of_u = _with_change(of_z, len(dz)), _with_change(of_u, len(dz))
        return Slopes(of_z, of_u, totals, adjoint)

    def predictor_changes(self, dz: np.ndarray, roots: Sequence[Dual], u: Dual) -> list[Array]:
        """The changes of each predictor as z moves along `dz`, and u along its `change`."""
        system = self.objective.system
        change = system.scale(roots, u).change
        added = {} if change is None else system.to_rows(Dual(change))
        return [
            fixed + added[k].value if k in added else fixed for k, fixed in enumerate(self.objective.rows.changes(dz))
        ]

    def row_derivatives(self, changes: Sequence[Array]) -> Callable[..., Dual]:
        """A function from some directions to the rows' derivative in them, which follows the predictors' `changes`."""
        known: dict[Index, Dual] = {}

        def row(*index: int) -> Dual:
            if (index := _index(*index)) not in known:
                higher = ((self.derivatives.get(_index(*index, k)), change) for k, change in enumerate(changes))
                terms = [derivative * change for derivative, change in higher if derivative is not None]
                value = self.derivatives.get(index, np.zeros(self.objective.rows.count))
                known[index] = Dual(value, sum(terms[1:], terms[0]) if terms else None)
            return known[index]

        return row


def _gathered(effects: Dual, index: Array) -> Dual:
    return linear(lambda x: gather(x, index), effects)


def _with_change(vector: Dual, directions: int) -> Dual:
    """The same, with a change of None written out as zeros."""
    return vector + Dual(np.zeros(()), np.zeros((directions, len(vector.value))))


def _index(*directions: int) -> Index:
    return tuple(sorted(directions))
