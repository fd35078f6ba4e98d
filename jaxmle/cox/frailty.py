"""Normal frailties: Laplace's approximation to the integral of the partial likelihood (Ripatti and Palmgren, 2000).

The notation is that of `regression/integrals/laplace.py`, with the log partial likelihood l for the sum over rows:

    F = l(η) - u'Qu / 2,    η = Xβ + ZΛu,    H = Q + Λ'Z'WZΛ,    G = F + (log det Q - log det H) / 2.

Here W = -l_ηη joins all rows that share a risk set, so H is dense. W is never formed: a product with it takes one pass
over the rows and back. With Σ = ΛH⁻¹Λ', and c, p and m as in `partial.py` for the columns of Z, the slope of log det H
in the predictor of a row whose part of Z is z is

    (W s)_row - 2 Σ_k c p z'Σm + 2 Σ_k c p m'Σm,    where s holds z'Σz for each row.

That gives the gradient. The Hessian is the gradient's derivative by a complex step (Squire and Trapp, 1998): for real
analytic f and tiny h, f(z + ih dz) is f(z) + ih f'(z) dz to rounding, since nothing is subtracted.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from jaxmle.cox.objective import CoxObjective
from jaxmle.cox.partial import PartialLikelihood
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.arrays import Array, pytree
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.immutable import immutable
from jaxmle.regression.effects.design_blocks import Dense, DesignBlock, rows_map
from jaxmle.regression.effects.prior import Aux, Covariance, Prior
from jaxmle.regression.effects.system import System
from jaxmle.regression.integrals.laplace import Modes, aux_at_zero
from jaxmle.solver.mode import CONVERGED, UNREADABLE
from jaxmle.solver.newton import Point

# The most effects, and the most rows times effects.
MOST_FRAILTIES, MOST_FRAILTY_WORK = 3000, 2e8
_STEP, _MOST_STEPS = 1e-30, 200
# The columns of Z are written out so many numbers at a time.
_IN_CACHE = 2**18


def require_few_frailties(blocks: Sequence[DesignBlock], nrows: int) -> None:
    """Refuse random terms that are too large for dense algebra."""
    count = sum(block.width * block.count for block in blocks)
    if count > MOST_FRAILTIES or count * nrows > MOST_FRAILTY_WORK:
        raise ValueError(
            f"This Cox model has {count:,} frailties for {nrows:,} rows. The limits are {MOST_FRAILTIES:,} frailties, "
            f"and {MOST_FRAILTY_WORK:.0e} frailties times rows. Use glm with strata() or robust(cluster=), or glmm "
            "with the weibull family."
        )


class Frailties:
    """The random terms of a Cox model: their design Z, the layout of Λ and Q, and their covariances."""

    def __init__(self, blocks: Sequence[DesignBlock], system: System, covariances: Sequence[Covariance]) -> None:
        self.Z = sparse.hstack([_design(block) for block in blocks], "csc")
        self.system, self.covariances = system, covariances


@immutable()
class FrailtyPrior:
    """Λ and Q at some coordinates, which may be complex."""

    system: System
    roots: list[Dual]
    precision: sparse.csr_array

    @classmethod
    def of(cls, system: System, prior: Prior, dz: np.ndarray | None = None) -> "FrailtyPrior":
        """At the coordinates of `prior`, after any complex step along `dz`."""
        roots, links = prior.duals(None if dz is None else dz[None])
        stepped = lambda dual: dual.value if dual.change is None else dual.value + 1j * _STEP * dual.change[0]
        entries = np.r_[system.diagonal, () if links is None else stepped(links)]
        places = system.left[: len(entries)], system.right[: len(entries)]
        return cls(system, [Dual(stepped(root)) for root in roots], sparse.csr_array((entries, places)))

    def scale(self, effects: np.ndarray, is_transposed: bool = False) -> np.ndarray:
        """Λ or Λ' times vectors along the last axis."""
        return self.system.scale(self.roots, Dual(effects), is_transposed).value

    def information(self, gram: np.ndarray) -> np.ndarray:
        """H, from Z'WZ."""
        return self.scale(self.scale(gram, True).T, True) + self.precision


@pytree("frailties")
class FrailtyLaplace:
    """The approximate integrated partial likelihood, as an objective for Newton's method."""

    partial: CoxObjective
    frailties: Frailties

    def first_aux(self, z: Array, axes: Array) -> Aux:
        return aux_at_zero(z, axes, self.frailties.system.size)

    def evaluate(self, z: Array, aux: Aux, is_exact: bool = True) -> Point:
        """The value, gradient and Hessian at `z`, or unless `is_exact` a cheap guess at it. NaN if there is no mode."""
        with blas_threads(self.frailties.system.size):
            try:
                at = self.at_mode(z, aux)
            except linalg.LinAlgError:
                return Point.undefined(len(z), aux)
            slopes, of_variances = at.gradient(None)
            hessian = np.array([at.hessian_row(dz) for dz in np.eye(len(z))]) if is_exact else at.guess()
        point, system = self.partial.point(z, at.value, slopes, -hessian), self.frailties.system
        scores = Dual((at.likelihood.observed - at.likelihood.expected) @ self.frailties.Z)
        through_roots = at.prior.gradient(system.outer(scores, Dual(at.u)), None, 0.0, None).value
        modes = Modes(at.u, z, at.path, np.zeros((0, 0)))
        return point._replace(gradient=point.gradient + of_variances.value, aux=Aux(aux.axes, through_roots, modes))

    def approximate(self, z: Array, aux: Aux, is_rough: bool) -> Point:
        return self.evaluate(z, aux, is_exact=False)

    def at_mode(self, z: np.ndarray, aux: Aux) -> "FrailtyMode":
        """Find the mode from the last one in `aux`, or raise `LinAlgError`.

        F is concave, so Newton's steps need only be cut until they rise. A factor of H serves while they shrink fast.
        """
        Z, last, prior = self.frailties.Z, aux.inner, Prior.at(self.frailties.covariances, z, aux.axes)
        law = FrailtyPrior.of(self.frailties.system, prior)
        point = lambda u: FrailtyMode(self, z, prior, law, u, self.partial.at(z, Z @ law.scale(u)))
        warm, cold = point(last.u + np.clip((z - last.z) @ last.path, -2, 2)), point(0 * last.u)
        factored = at = warm if warm.joint > cold.joint else cold
        before = np.inf
        for _ in range(_MOST_STEPS):
            decrement = at.slope @ (step := factored.solve(at.slope))
            if decrement < CONVERGED or (before < 1e-14 and decrement > before / 2):
                return at
            if decrement > before / 20 and factored is not at:
                factored, before = at, np.inf
                continue
            fraction, before = 1.0, decrement
            while not (new := point(at.u + fraction * step)).joint > at.joint - UNREADABLE and fraction > 1e-12:
                fraction /= 4
            at = new
        raise linalg.LinAlgError


@immutable()
class FrailtyMode:
    """F and the approximation at the coordinates `z` and effects `u`, with what is asked for of their derivatives."""

    objective: FrailtyLaplace
    z: np.ndarray
    prior: Prior
    law: FrailtyPrior
    u: np.ndarray
    likelihood: PartialLikelihood

    @cached_property
    def joint(self) -> float:
        """F."""
        return float(self.likelihood.value - self.u @ self.law.precision @ self.u / 2)

    @cached_property
    def slope(self) -> np.ndarray:
        """F_u."""
        scores = (self.likelihood.observed - self.likelihood.expected) @ self._Z
        return self.law.scale(scores, True) - self.law.precision @ self.u

    @property
    def value(self) -> np.ndarray:
        """G."""
        return np.asarray(self.joint - np.log(self._cholesky.diagonal()).sum() - self.prior.logdet / 2)

    @cached_property
    def path(self) -> np.ndarray:
        """The slopes of the mode, H⁻¹ F_uz, with a row for each coordinate."""
        return self.solve(np.array([self._stepped(dz, 0.0).slope.imag / _STEP for dz in np.eye(len(self.z))]))

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """Rows times H⁻¹."""
        return linalg.cho_solve((self._cholesky, True), rows.T, check_finite=False).T

    def selected_inverse(self) -> np.ndarray:
        """H⁻¹ at the entries of the sparse system, as a `Posterior` asks of a factor."""
        return self._inverse[self.law.system.left, self.law.system.right]

    def guess(self) -> np.ndarray:
        """A Gauss-Newton approximation to the Hessian, in which a variance's information is doubled as on average."""
        X, roots = self.objective.partial.cohort.X, self.prior.duals(np.eye(len(self.z)))[0]
        effects = self.law.system.scale(roots, Dual(self.u)).change
        changes = np.pad(X, ((0, 0), (0, len(self.z) - X.shape[1]))) + (0 if effects is None else self._Z @ effects.T)
        weighted = self.likelihood.times(changes)
        mixed, is_variance = self.law.scale(weighted.T @ self._Z, True), np.arange(len(self.z)) >= X.shape[1]
        return (mixed @ self.solve(mixed).T - changes.T @ weighted) * (1 + np.outer(is_variance, is_variance))

    def hessian_row(self, dz: np.ndarray) -> np.ndarray:
        """The exact Hessian times `dz`. The row of the intercept is left to `CoxObjective.point`."""
        if dz[0]:
            return 0 * dz
        X, moved = self.objective.partial.cohort.X, self._stepped(dz, dz @ self.path)
        change = moved._information.imag
        vars(moved)["_inverse"] = self._inverse - 1j * (self._inverse @ change @ self._inverse)
        slopes, of_variances = moved.gradient(dz)
        row = np.pad(slopes.imag / _STEP @ X, (0, len(dz) - X.shape[1]))
        return row if of_variances.change is None else row + of_variances.change[0]

    def gradient(self, dz: np.ndarray | None) -> tuple[np.ndarray, Dual]:
        """The slopes of G + v'F_u in the rows' predictors, and its gradient through Λ and Q.

        After a complex step along `dz`, that gradient has its change.
        """
        at, law, system, Z = self.likelihood, self.law, self.law.system, self._Z
        half = law.scale(self._inverse).T  # ΛH⁻¹
        of_logdet, scores = -_logdet_slopes(at, Z, law.scale(half)) / 2, at.observed - at.expected
        v = self._inverse @ law.scale(of_logdet @ Z, True)
        slopes = scores + of_logdet - at.times(Z @ law.scale(v)[:, None])[:, 0]
        by_rows, by_scores = system.outer(Dual(slopes @ Z), Dual(self.u)), system.outer(Dual(scores @ Z), Dual(v))
        by_logdet = system.outer(Dual(self._gram), Dual(half))
        of_roots = [a.value + b.value - c.value.sum(0) for a, b, c in zip(by_rows, by_scores, by_logdet, strict=True)]
        left, right = system.links
        of_links = -(self._inverse[left, right] + self.u[left] * (self.u + 2 * v)[right]) / 2
        dual = lambda x: Dual(x.real, None if dz is None else x.imag[None] / _STEP)
        directions = None if dz is None else dz[None]
        return slopes, self.prior.gradient(list(map(dual, of_roots)), dual(of_links), -0.5, directions)

    @property
    def _Z(self) -> sparse.csc_array:
        return self.objective.frailties.Z

    @cached_property
    def _gram(self) -> np.ndarray:
        """Z'WZ."""
        Z, at = self._Z, self.likelihood
        return np.hstack(
            [Z.T @ at.times(Z[:, block].toarray("C")) for block in at.column_blocks(Z.shape[1], _IN_CACHE)]
        )

    @cached_property
    def _information(self) -> np.ndarray:
        return self.law.information(self._gram)

    @cached_property
    def _cholesky(self) -> np.ndarray:
        if not np.isfinite(self._information).all():
            raise linalg.LinAlgError
        return np.linalg.cholesky(self._information)

    @cached_property
    def _inverse(self) -> np.ndarray:
        return self.solve(np.eye(len(self.u)))

    def _stepped(self, dz: np.ndarray, du: np.ndarray | float) -> "FrailtyMode":
        """The same after a complex step of the coordinates along `dz`, and of the effects along `du`."""
        law, u = FrailtyPrior.of(self.law.system, self.prior, dz), self.u + 1j * _STEP * du
        X, partial = self.objective.partial.cohort.X, self.objective.partial
        likelihood = partial.at(self.z, self._Z @ law.scale(u) + 1j * _STEP * (X @ dz[: X.shape[1]]))
        return FrailtyMode(self.objective, self.z, self.prior, law, u, likelihood)


def _design(block: DesignBlock) -> sparse.csc_array:
    """A block's columns of Z."""
    if isinstance(part := rows_map(block.unmixed), Dense):
        return sparse.csc_array(part.left.T)
    index, values = np.broadcast_arrays(part.index, 1.0 if part.values is None else part.values)
    Z = sparse.csc_array(
        (values.ravel(), (np.indices(index.shape)[1].ravel(), index.ravel())), (index.shape[1], part.size)
    )
    return Z if block.mixing is None else Z @ sparse.block_diag([sparse.csc_array(block.mixing)] * block.width)


def _logdet_slopes(at: PartialLikelihood, Z: sparse.csc_array, covariance: np.ndarray) -> np.ndarray:
    """The slope of tr(Σ Z'WZ) in each row's predictor, with the `covariance` Σ held."""
    variances = crossed = np.zeros(Z.shape[0])  # z'Σz, and Σ_k c p z'Σm
    forms = np.zeros((3, len(at.sets.times)))  # R'ΣR, R'ΣT and T'ΣT, for the `sums` R and T of Z
    for block in at.column_blocks(Z.shape[1], _IN_CACHE):
        columns, weighted = Z[:, block], Z @ covariance[:, block]
        (others, failing), (of_others, of_failing) = at.sums(columns.toarray("C")), at.sums(weighted)
        variances = variances + columns.multiply(weighted).sum(1)
        crossed = crossed + columns.multiply(at.expected_means(of_others, of_failing)).sum(1)
        pairs = (others, of_others), (others, of_failing), (failing, of_failing)
        forms = forms + [np.einsum("tk,tk->t", *pair) for pair in pairs]
    times, shares = at.sets.terms.times, at.sets.terms.shares
    squares = (forms[0, times] + shares * (2 * forms[1, times] + shares * forms[2, times])) / at.denominators**2
    return at.times(variances[:, None])[:, 0] - 2 * crossed + 2 * at.over_terms(squares)
