"""Laplace's approximation for a regression, with its exact gradient and Hessian.

With F the joint log-likelihood and G = F - log det H / 2, the objective is G at the mode u(z). Let v = H⁻¹ G_u. Then
its gradient is that of G + v'F_u, and its Hessian is that function's along the path of the mode, with v held. JAX
differentiates the density of one row, and the rest is the product rule.

Fixed effects that are too many for z are found with the mode. Where they are not integrated out, a tilt moves them
from the joint maximum to the marginal one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.linalg.indexing import gather
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.numerics.dual import Dual, linear
from jaxmle.objective.derivatives import Derivatives
from jaxmle.objective.rows import Rows, placed
from jaxmle.regression.prior import Aux, Covariance, Prior, in_turns, widest_root
from jaxmle.regression.system import System
from jaxmle.solver.mode import CONVERGED, Search, find_mode, padded
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR
from jaxmle.tracing.partials import Index

MOST_TILTS = 100


class Modes(NamedTuple):
    """The mode at `z` and its slopes, which give the next search its start."""

    u: Array
    z: Array
    path: Array
    covariance: Array  # of the dense fixed effects that REML integrates out


def higher_derivatives(directions: int, random: Sequence[int]) -> tuple[Index, ...]:
    """Those of third and fourth order that Laplace's method needs, where some directions have effects."""
    others = list(combinations_with_replacement(range(directions), 2))
    third = {_index(one, *pair) for one in random for pair in others}
    return tuple(
        sorted(third | {_index(*pair, *own) for pair in combinations_with_replacement(random, 2) for own in others})
    )


@pytree("dense", "tilts")
class Laplace:
    """The last `dense` effects are the dense coefficients that REML integrates out."""

    rows: Rows
    system: System
    covariances: Sequence[Covariance]
    dense: int = 0
    tilts: bool = False

    def first_aux(self, z: Array, axes: Array) -> Aux:
        """Batch axes come last."""
        zeros = lambda *shape: np.zeros((*shape, *z.shape[1:]))
        size = self.system.size
        return Aux(axes, 0 * z, Modes(zeros(size), z, zeros(len(z), size), zeros(self.dense, self.dense)))

    def evaluate(self, z: Array, aux: Aux, is_exact: bool = True, is_rough: bool = False) -> Point:
        """Unless `is_exact`, the Hessian is Gauss and Newton's guess. If `is_rough`, so is the mode's last digits."""
        with blas_threads(widest_root(self.covariances)):
            return self._evaluate(z, aux, is_exact, is_rough)

    def approximate(self, z: Array, aux: Aux, is_rough: bool) -> Point:
        return self.evaluate(z, aux, is_exact=False, is_rough=is_rough)

    def _evaluate(self, z: Array, aux: Aux, is_exact: bool, is_rough: bool) -> Point:
        xp, at = namespace(z, aux, self.rows), self.at_mode(z, aux, is_rough)
        if xp is np and at.search.outcome != INTERIOR:
            return Point(np.float64(np.nan), np.full(len(z), np.nan), np.full((len(z), len(z)), np.nan), aux)
        slopes, path = at.slopes(None), at.path
        if is_exact and len(z) and at.volume is not None:  # With nothing integrated out, the guess is exact.
            hessian = xp.concatenate([at.hessian_rows(dz) for dz in at.turns])
        else:
            hessian = at.guess() if len(z) else np.zeros((0, 0))
        last = np.eye(self.dense, self.system.size, self.system.size - self.dense)
        covariance = at.factor.solve(last)[:, -self.dense :] if self.dense else np.zeros((0, 0))
        value = xp.where(at.search.outcome == INTERIOR, at.value, np.nan)
        new = Aux(aux.axes, slopes.pull, Modes(at.u, z, path, covariance))
        return Point(value, slopes.of_z.value, (hessian + hessian.T) / 2, new)

    def at_mode(self, z: Array, aux: Aux, is_rough: bool = False) -> "AtMode":
        xp, last = namespace(z, aux, self.rows), aux.inner
        prior, etas = Prior.at(self.covariances, z, aux.axes), self.rows.predictors(z)
        shift = xp.clip((z - last.z) @ last.path, -2, 2)
        # On the way to the maximum, the mode need only be close beside how far it has moved.
        tolerance = np.clip(1e-4 * (shift @ shift) ** 2, CONVERGED, 1e-3) if is_rough else CONVERGED
        tolerance = 1e-3 if is_rough and not last.path.any() else tolerance
        at = self._search(z, prior, etas, last.u + shift, None, tolerance, last.path.any())
        for _ in range(MOST_TILTS * self.tilts):
            if at.search.outcome != INTERIOR or at.gap @ at.factor.solve(at.gap) < 1e-18 * len(at.u):
                break
            at = self._search(z, prior, etas, at.u, at.gap + (0.0 if at.tilt is None else at.tilt))
        return at

    @cached_property
    def random(self) -> list[int]:
        return sorted({direction for direction, _, _ in self.system.shapes})

    @cached_property
    def inner(self) -> list[Index]:
        return [(), *((k,) for k in self.random), *combinations_with_replacement(self.random, 2)]

    def with_effects(self, etas: Sequence[Array], roots: Sequence[Dual], u: Array) -> list[Array]:
        added = self.system.to_rows(self.system.scale(roots, Dual(u)))
        return [eta + added[k].value if k in added else eta for k, eta in enumerate(etas)]

    def _search(
        self,
        z: Array,
        prior: Prior,
        etas: Sequence[Array],
        start: Array,
        tilt: Array | None,
        tolerance: float = CONVERGED,
        is_warm: Array = False,
    ) -> "AtMode":
        system, (roots, links), zeros = self.system, prior.duals(), np.zeros(self.rows.count)
        last: list[Any] = []

        def expand(u: Array) -> tuple[Array, ...]:
            found = self.rows.derivatives(whole := self.with_effects(etas, roots, u), self.inner)
            last[:] = whole, found
            shrinkage = system.prior_times(links, Dual(u)).value
            scores = system.from_rows({k: Dual(found.get((k,), zeros)) for k in self.random})
            value, gradient = (
                found[()].sum() - (u * shrinkage).sum() / 2,
                system.scale(roots, scores, True).value - shrinkage,
            )
            gram = system.gram({pair: Dual(found.get(pair, zeros)) for pair in self.inner if len(pair) == 2})  # type: ignore[misc]
            entries = system.information([own * -1.0 for own in gram], roots, links).value
            if tilt is not None:
                value, gradient = value + tilt @ u, gradient + tilt
            return value, gradient, entries, system.diagonal_of(entries)

        xp = namespace(z, start, self.rows)
        search = find_mode(expand, system.plan, system.kinds, start, xp, converged=tolerance, is_warm=is_warm)
        if xp is not np:
            last[:] = self.with_effects(etas, roots, search.place.u), {}
        return AtMode(self, z, prior, last[0], last[1], search, tilt)


class Slopes(NamedTuple):
    """Of G + v'F_u."""

    of_z: Dual
    of_u: Dual
    of_rows: list[Dual]  # in each predictor
    adjoint: Array
    pull: Array


@dataclass(frozen=True)
class AtMode:
    objective: Laplace
    z: Array
    prior: Prior
    etas: Sequence[Array]
    known: dict[Index, Array]  # from the search
    search: Search
    tilt: Array | None

    @property
    def u(self) -> Array:
        return self.search.place.u

    @cached_property
    def factor(self) -> Factor:
        return Factor(self.objective.system.plan, self.search.factor)

    @cached_property
    def volume(self) -> Factor | None:
        return self.objective.system.volume_of(self.search.entries, self.factor)

    @cached_property
    def found(self) -> Derivatives:
        rows = self.objective.rows
        lacking = [index for index in rows.indices if index not in self.known]
        return Derivatives(self.known | (rows.derivatives(self.etas, lacking) if lacking else {}), rows.zeros)

    @property
    def value(self) -> Array:
        """Without the constant of the flat effects."""
        value = self.search.place.value - (0.0 if self.tilt is None else self.tilt @ self.u)
        return value if self.volume is None else value - (self.volume.logdet + self.prior.logdet) / 2

    @property
    def turns(self) -> list[np.ndarray]:
        return in_turns(len(self.z), self.objective.rows.count + self.objective.system.work)

    @cached_property
    def gap(self) -> Array:
        """The objective's slope in the effects that are maximized."""
        return self.slopes(None).of_u.value * (np.arange(len(self.u)) >= self.objective.system.integrated)

    @cached_property
    def path(self) -> Array:
        """The slopes of the mode, with a row for each coordinate."""
        if not len(self.z):
            return np.zeros((0, len(self.u)))
        system, (roots, links) = self.objective.system, self.prior.duals(np.eye(len(self.z)))
        scores = Dual(self._scores.value, self._coupling[0] + self._coupling[2])
        return self.factor.solve((system.scale(roots, scores, True) - system.prior_times(links, Dual(self.u))).change)

    def hessian_rows(self, dz: np.ndarray) -> Array:
        slopes = self.slopes(dz)
        return slopes.of_z.change + slopes.of_u.change @ self.path.T

    def guess(self) -> Array:
        """From the joint's second derivatives through the predictors alone."""
        across, moved, stiff = self._coupling
        direct = self.objective.rows.hessian(self.found, len(self.z)) + across @ moved.T + moved @ (across + stiff).T
        pulls = self.objective.system.scale(self.prior.duals()[0], Dual(across + stiff), True).value
        # A variance also acts through the determinant, which on average doubles its information.
        return (direct + pulls @ self.factor.solve(pulls).T) * (1 + np.outer(self._is_variance, self._is_variance))

    @cached_property
    def _is_variance(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.z)), [k for span in self.objective.rows.spans for k in span])

    @cached_property
    def _scores(self) -> Dual:
        row = self._rows([])
        return self.objective.system.from_rows({k: row(k) for k in self.objective.random})

    @cached_property
    def _weights(self) -> list[Dual]:
        return self._gram(self._rows([]))

    def _gram(self, row: Any) -> list[Dual]:
        """Z'WZ, where W is the density's second derivative."""
        return self.objective.system.gram({own: row(*own) for own in self.objective.inner if len(own) == 2})  # type: ignore[misc]

    @cached_property
    def _coupling(self) -> tuple[Array, Array, Array]:
        """With a row for each coordinate: Z'WX, the change of Λu with u held, and Z'WZ times that."""
        system, rows, size = self.objective.system, self.objective.rows, len(self.z)
        zeros = across = np.zeros((size, len(self.u)))
        for k, (span, X) in enumerate(zip(rows.spans, rows.designs, strict=True)):
            if span:
                weights = {a: self.found.get(_index(a, k)) for a in self.objective.random}
                across = across + placed(system.from_design(weights, X), span, size).T
        dz = np.eye(size)[self._is_variance]
        if (moved := system.scale(self.prior.duals(dz)[0], Dual(self.u)).change) is None:
            return across, zeros, zeros
        return across, dz.T @ moved, dz.T @ system.gram_times(self._weights, moved)

    def slopes(self, dz: np.ndarray | None) -> Slopes:
        """With their changes along the path, for changes `dz` of the coordinates."""
        if dz is None:
            return self._plain_slopes
        return self._slopes(dz, Dual(self.u, dz @ self.path), self._plain_slopes.adjoint)

    @cached_property
    def _plain_slopes(self) -> Slopes:
        return self._slopes(None, Dual(self.u), None)

    def _slopes(self, dz: np.ndarray | None, u: Dual, adjoint: Array | None) -> Slopes:
        system, rows, random = self.objective.system, self.objective.rows, self.objective.random
        roots, links = self.prior.duals(dz)
        row, directions = self._rows([] if dz is None else self._changes(dz, roots, u)), range(len(rows.spans))
        totals, pull = [row(k) for k in directions], np.zeros(len(self.z))
        scores = self._scores if dz is None else system.from_rows(dict(enumerate(totals)))
        if self.volume is None:
            of_z, of_u, adjoint = Dual(pull), scores, 0 * self.u
        else:
            gram = [own * -1.0 for own in (self._weights if dz is None else self._gram(row))]
            inverse, of_roots, of_links = system.logdet_slopes(self.volume, self.search.entries, gram, roots, links)
            variances = system.gram_slopes([own * 0.5 for own in inverse])
            bends: list[Any] = [sum(own * row(*pair, k) for pair, own in variances.items()) for k in directions]
            if adjoint is None:
                moved = system.scale(roots, system.from_rows(dict(enumerate(bends))), True).value
                adjoint = padded(self.volume.solve(moved[: system.integrated]), system.size)
                pull = self.prior.pull(system.outer(scores, u), None, 0.0, None).value
            v = Dual(adjoint)
            shifts = system.to_rows(system.scale(roots, v))
            totals = [totals[k] + bends[k] + sum(row(a, k) * shifts[a] for a in random) for k in directions]
            pulled = system.from_rows(dict(enumerate(totals)))
            parts = zip(system.outer(pulled, u), system.outer(scores, v), of_roots, strict=True)
            if links is not None:
                left, right = (
                    linear(lambda x, at=at: gather(x, at), w)
                    for at, w in zip(system.links, (u, u + v * 2.0), strict=True)
                )  # type: ignore[misc]
                of_links = (of_links + left * right) * -0.5
            of_z = self.prior.pull([a + b + c * -0.5 for a, b, c in parts], of_links, -0.5, dz)
            of_u = system.scale(roots, pulled, True) - system.prior_times(links, u + v)
        for k in directions:
            of_z += linear(lambda own, k=k: rows.pull(k, own, len(self.z)), totals[k]) if rows.spans[k] else 0  # type: ignore[misc]
        if dz is not None:
            of_z, of_u = (own + Dual(0.0, np.zeros((len(dz), len(own.value)))) for own in (of_z, of_u))
        return Slopes(of_z, of_u, totals, adjoint, pull)

    def _changes(self, dz: np.ndarray, roots: Sequence[Dual], u: Dual) -> list[Array]:
        system = self.objective.system
        change = system.scale(roots, u).change
        added = {} if change is None else system.to_rows(Dual(change))
        return [own + added[k].value if k in added else own for k, own in enumerate(self.objective.rows.changes(dz))]

    def _rows(self, changes: Sequence[Array]) -> Any:
        """A function that gives a derivative of the rows' density, with its change."""
        known: dict[Index, Dual] = {}

        def row(*index: int) -> Dual:
            if (index := _index(*index)) not in known:
                higher = ((self.found.get(_index(*index, k)), change) for k, change in enumerate(changes))
                terms = [own * change for own, change in higher if own is not None]
                value = self.found.get(index, np.zeros(self.objective.rows.count))
                known[index] = Dual(value, sum(terms[1:], terms[0]) if terms else None)
            return known[index]

        return row


def _index(*directions: int) -> Index:
    return tuple(sorted(directions))
