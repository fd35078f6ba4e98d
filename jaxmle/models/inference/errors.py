"""Standard errors and degrees of freedom for linear combinations of a regression's coefficients and effects.

The coefficients here are those of the designs' orthonormal bases. `Errors` holds a root of their covariance. A "wide"
factor is a fixed factor of so many levels that its coefficients are solved for with the random effects, and their
covariance is never formed. `WideErrors` takes it from the sparse factorization that `Fitted` holds.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from scipy import sparse

from jaxmle.inference.leverage import MOST_MISSED
from jaxmle.models.inference.t_tests import t_quantile, t_tail
from jaxmle.numerics.coded import dense
from jaxmle.numerics.immutable import immutable
from jaxmle.progress import checkpoint
from jaxmle.regression.effects.posterior import Posterior
from jaxmle.regression.solve import Solver, solver_of, wide_effects
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.base import RandomTerm
from jaxmle.solver.solution import Solution

# The step, in standard errors, of the differences that give degrees of freedom.
STEP = 1e-5

# A NumPy array or a SciPy sparse one, which have no type in common. Each row weights one linear combination.
Weights: TypeAlias = Any


@immutable()
class Errors:
    """The errors of some estimates, whose covariance is `root @ root.T`. Any axis of responses is first.

    Tests are t and F if `df` or `spread` is given, and otherwise z and chi-square.

    Attributes:
        root: Shape (..., estimates, independent errors).
        spread: Shape (..., k, p, p). To first order, the error in the covariance of the first p estimates is the sum of
            these k matrices, each times an independent standard normal.
        df: Degrees of freedom that all tests share, for each response.
        plain: Where `root` has Kenward and Roger's adjustment, the root without it, to which `spread` belongs.
        leverage: Of a sandwich's clusters, where it gives each test degrees of freedom in place of `df`.
        adjusted: Kenward and Roger's errors, if they are to take over a test that Satterthwaite's would get wrong.
    """

    root: np.ndarray
    spread: np.ndarray | None = None
    df: Any = None
    plain: np.ndarray | None = None
    leverage: Any = None
    adjusted: "Errors | None" = None

    @property
    def has_degrees(self) -> bool:
        return self.spread is not None or self.df is not None

    def stderr(self, rows: Weights) -> np.ndarray:
        """The standard error of each combination in `rows`, in shape (..., rows)."""
        if sparse.issparse(rows):
            return np.linalg.norm(rows @ self.root, axis=-1)
        scale = largest(rows)  # Keeps the variance finite in extreme units.
        return scale * np.linalg.norm(rows / scale[..., None] @ self.root, axis=-1)

    def restricted(self, rows: Weights) -> "Errors":
        """The errors of the combinations in `rows`, as if those were the estimates."""
        if self.spread is None:
            return Errors(rows @ self.root, None, self.df, leverage=self.leverage and self.leverage.restricted(rows))
        leading = rows[..., None, :, : self.spread.shape[-1]]
        return Errors(
            rows @ self.root,
            leading @ self.spread @ leading.mT,
            None,
            None if self.plain is None else rows @ self.plain,
            adjusted=self.adjusted and self.adjusted.restricted(rows),
        )

    def widening(self, rows: Weights, df: Any) -> Any:
        """The factor on each combination's error in its test and interval, which have `df` degrees of freedom.

        It is Kenward and Roger's where by their account a plain 95% interval would miss too often, and otherwise 1.
        """
        if self.adjusted is None:
            return 1.0
        with np.errstate(invalid="ignore", divide="ignore"):
            factor = self.adjusted.stderr(rows) / self.stderr(rows)
        return np.where(2 * t_tail(df, t_quantile(df, 0.975) / factor) > MOST_MISSED, factor, 1.0)

    def derived(self, root: np.ndarray) -> "Errors":
        """The errors of functions of the estimates, whose `root` has the same columns.

        Each takes any leverage from the combination of the estimates that errs most like it.
        """
        rows = np.nan_to_num(root) @ np.linalg.pinv(np.nan_to_num(self.root), 1e-10) if self.leverage else None
        return Errors(root, None, self.df, leverage=self.leverage and self.leverage.restricted(rows))

    def degrees(self, rows: Weights) -> Any:
        """The degrees of freedom of each combination: the shared `df`, or else Satterthwaite's, 2 v² / Var(v)."""
        if self.leverage:
            return self.leverage.degrees(rows)
        if self.spread is None:
            return np.asarray(self.df, float)[..., None]
        rows = rows / largest(rows)[..., None]
        variance, leading = np.square(rows @ self._plain).sum(-1), rows[..., None, :, : self.spread.shape[-1]]
        with np.errstate(invalid="ignore", divide="ignore"):
            return 2 / np.square(((leading @ self.spread) * leading).sum(axis=-1) / variance[..., None, :]).sum(axis=-2)

    def joint_degrees(self) -> tuple[Any, Any]:
        """For the F test of all the estimates, the denominator's degrees of freedom and a factor for the statistic."""
        if self.spread is None:
            return self.leverage.joint_degrees() if self.leverage else (self.df, 1.0)
        # The singular vectors of a root stay accurate where the units differ greatly.
        directions, lengths, _ = np.linalg.svd(np.nan_to_num(self._plain), full_matrices=False)
        df, q = self.degrees(directions.mT), lengths.shape[-1]
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.plain is not None and q > 1:
                whitener = (directions / lengths[..., None, :])[..., None, :, :]
                return _kenward_roger(whitener.mT @ self.spread @ whitener, q)
            # Fai and Cornelius: match the mean of F to that of its independent components' t².
            matched, smallest = 2 + q / (1 / (df - 2)).sum(axis=-1), df.min(axis=-1)
            return np.where(df.max(axis=-1) - smallest < 1e-6, smallest, np.where(smallest <= 2, 2.0, matched)), 1.0

    @property
    def _plain(self) -> np.ndarray:
        return self.root if self.plain is None else self.plain


def _kenward_roger(errors: np.ndarray, q: int) -> tuple[Any, Any]:
    """The denominator's degrees of freedom and the scale of an F test of q hypotheses (Kenward and Roger, 1997).

    `errors` (..., k, q, q) is the spread of the hypotheses' covariance, in units where that covariance is the identity.
    """
    a1, a2 = np.square(np.linalg.trace(errors)).sum(axis=-1), np.square(errors).sum(axis=(-3, -2, -1))
    g = ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
    b = (a1 + 6 * a2) / (2 * q) / (3 * q + 2 * (1 - g))
    inverse_mean, rest = 1 - a2 / q, 1 - (q + 2 - g) * b
    ratio = (1 + g * b) * (inverse_mean / (1 - (q - g) * b)) ** 2
    df = 4 + (q + 2) * rest / (ratio - rest)
    # An exact F on 2 or 4 degrees of freedom has no mean or variance to match: the formulas are 0 / 0.
    is_exact = np.abs(a1 - q * a2) <= 1e-6 * a1
    return np.where(is_exact, 2 * q / a2, df), np.where(is_exact, 1.0, df * inverse_mean / (df - 2))


def largest(rows: np.ndarray) -> np.ndarray:
    """The largest absolute entry of each row. It is never zero, so that the row can be divided by it."""
    return np.abs(rows).max(axis=-1, initial=np.finfo(float).tiny)


class WideScores(NamedTuple):
    """What a sandwich needs beside a fixed factor of many levels, whose covariance is never formed.

    The meat of the effects is S' J S, for the `scores` S and the diagonal J of the `signs`.
    """

    scores: sparse.csr_array  # of each cluster, or of a sum of some, for each effect; zero for a random effect
    signs: np.ndarray
    projected: np.ndarray  # the covariance of each independent error of the coordinates with the effects' scores


@immutable()
class Fitted:
    """One fit with its solver, from which the distribution of its effects given the data is computed on demand.

    A combination of parameters has dense weights `coordinates` (rows, size of z) on the solver's coordinates, and
    sparse weights `effects` (rows, effects), or None, on the random effects and then the wide coefficients.

    `df` are the degrees of freedom of every test, where those are one number. `scale` multiplies the effects'
    covariance, as a dispersion has multiplied that of the coordinates.
    """

    solver: Solver
    maximum: Solution
    df: float | None = None
    scale: Any = 1.0
    wide_scores: WideScores | None = None
    leverage: Any = None  # of a sandwich's clusters
    widening: Callable[[Weights, Any], Any] = lambda rows, df: 1.0  # that of the dense coefficients' `Errors`
    # Only a linear model at the maximum of its adjusted likelihood has this: how far the effects' modes move with each
    # error of the variances (Kass and Steffey's term). In other models, the posterior's slopes hold it.
    drift: np.ndarray | None = None

    @cached_property
    def posterior(self) -> Posterior:
        posterior = self.solver.posterior(self.maximum)
        assert posterior is not None
        return cast(Posterior, posterior)  # That of several traits has the same methods.

    @property
    def step(self) -> float:
        """The step of `moved`, in standard errors. It is longer where rounding errors would swamp a short one."""
        return max(STEP, self.posterior.rounding**0.5) if self.solver.model.blocks else STEP

    @cached_property
    def moved(self) -> list["Fitted"]:
        """The fit after a small step along each independent error of a linear model's variance parameters."""
        maximum, fits = self.maximum, []
        assert maximum.moves is not None and maximum.cov_spread is not None
        p = maximum.cov_spread.shape[-1]
        cov = np.nan_to_num(maximum.root[:p] @ maximum.root[:p].T)  # It is NaN at a kink, and the roots stay so.
        for move, spread in zip(maximum.moves, maximum.cov_spread, strict=True):
            root = maximum.root.copy()
            root[:p] += self.step * spread @ np.linalg.pinv(cov, hermitian=True) @ root[:p] / 2
            fits.append(
                Fitted(self.solver, maximum._replace(z=maximum.z + self.step * move, root=root), drift=self.drift)
            )
        return fits

    def loadings(self, coordinates: np.ndarray, effects: sparse.csr_array | None) -> np.ndarray:
        """How much each combination moves with each independent error of the coordinates, in shape (rows, errors)."""
        if effects is None:
            return coordinates @ self.maximum.root
        return coordinates @ self.maximum.root + effects @ self.effects_root

    @cached_property
    def effects_root(self) -> np.ndarray:
        """The effects' share of the errors of the coordinates, with a row for each effect."""
        root = self.posterior.slopes.T @ self.maximum.root
        if self.drift is not None:
            root[:, -self.drift.shape[1] :] += self.drift
        if self.wide_scores is not None:
            root[:, : len(self.wide_scores.projected)] += self._projected_influence.T
        return root

    def variances(self, coordinates: np.ndarray, effects: sparse.csr_array | None) -> np.ndarray:
        """The variance of each combination of the coordinates and the effects."""
        given = 0.0 if effects is None else self.variances_given(effects)
        return np.square(self.loadings(coordinates, effects)).sum(-1) + given

    def variances_given(self, effects: sparse.csr_array) -> np.ndarray:
        """The part of the variance of combinations of the effects that the coordinates' errors do not explain."""
        if self.wide_scores is None:
            return self.posterior.variances(effects) * self.scale
        (scores, signs, _), size = self.wide_scores, self.posterior.system.size
        total, chunk = np.zeros(effects.shape[0]), max(1, 2**22 // max(size, scores.shape[0]))
        if len(self.posterior.system.shapes) == 1:  # The information is diagonal, so the products stay sparse.
            influence = sparse.csr_array((scores * self.posterior.times(np.ones(size))).T)
            chunk = max(1, 2**22 // np.diff(influence.indptr).max())
            squares = lambda rows: (rows @ influence).power(2) @ signs
        else:
            squares = lambda rows: signs @ np.square(scores @ self.posterior.times(rows.toarray()).T)
        for first in range(0, len(total), chunk):
            checkpoint()
            total[first : first + chunk] = squares(effects[first : first + chunk])
        total = (total - np.square(effects @ self._projected_influence.T).sum(1)).clip(0)
        return total + self.variances_given_wide(effects)

    def variances_given_wide(self, effects: sparse.csr_array) -> Any:
        """In a linear model, what would be left of `variances_given` if the wide coefficients were known too."""
        random = effects[:, : wide_effects(self.solver.model, self.posterior)[0]]
        return self._given_wide.variances(random) if random.nnz else 0.0

    def times_given(self, effects: np.ndarray) -> np.ndarray:
        """Dense rows of weights on the wide coefficients, times the covariance whose diagonal is `variances_given`."""
        if self.wide_scores is None:
            return self.posterior.times(effects) * self.scale
        (scores, signs, _), influence = self.wide_scores, self._projected_influence
        meat = (scores.T @ (signs[:, None] * (scores @ self.posterior.times(effects).T))).T
        return self.posterior.times(meat) - effects @ influence.T @ influence

    def cluster_degrees(self, coordinates: Any, effects: sparse.csr_array | None) -> Any:
        """`df`, or by any `leverage` a number for each combination. One that reads an effect outside it keeps `df`."""
        if not self.leverage:
            return self.df
        rows, is_outside = self.within_leverage(coordinates, effects)
        return np.where(is_outside, self.df, self.leverage.degrees(rows))

    def within_leverage(self, coordinates: Any, effects: sparse.csr_array | None) -> tuple[Any, Any]:
        """Some combinations as weights on the estimates of `leverage`, and whether each also reads other effects."""
        if effects is not None and self.leverage.size > coordinates.shape[1]:
            return sparse.hstack([sparse.csr_array(dense(coordinates)), effects], "csr"), False
        return coordinates, effects is not None and abs(effects).sum(1) > 0

    def degrees(self, variances: Callable[["Fitted"], np.ndarray], here: np.ndarray) -> Any:
        """`df` if it is set, or else Satterthwaite's degrees of freedom by differences.

        `variances` computes some variances from a fit, and `here` is what it gives for this one.
        """
        if self.df is not None:
            return self.df
        with np.errstate(invalid="ignore", divide="ignore"):
            return 2 / sum((np.square((variances(other) / here - 1) / self.step) for other in self.moved), 0 * here)

    @property
    def effects_df(self) -> float | None:
        """Those of a fitted group's value. The adjusted likelihood has allowed for all variances but the residuals'."""
        model = self.solver.model
        return self.df if self.drift is None or self.df else model.frame.nobs - model.estimated_rank

    def with_drift(self) -> "Fitted":
        """A linear model's fit with its `drift`, and with coefficients that follow the variances too."""
        root, X = self.maximum.root.copy(), self.solver.model.frame.mean.fixed.columns

        def changes(of: Callable[[Fitted], np.ndarray]) -> np.ndarray:
            return (np.array([of(other) for other in self.moved]) - of(self)).T / self.step

        p, scores = X.shape[1], changes(lambda at: dense(at.solver.row_scores(at.maximum)[0] @ X))
        root[:p, -len(self.moved) :] += root[:p] @ root[:p].T @ scores
        return replace(self, maximum=self.maximum._replace(root=root), drift=changes(lambda at: at.posterior.modes))

    @cached_property
    def _projected_influence(self) -> np.ndarray:
        assert self.wide_scores is not None
        return self.posterior.times(self.wide_scores.projected)

    @cached_property
    def _given_wide(self) -> Posterior:
        """The random effects' distribution if the wide coefficients were known. A sandwich leaves this part alone."""
        model = self.solver.model
        narrow = _WithoutWide(model.frame, model.response, model.is_linear, model.kinds, model.known)
        return Fitted(solver_of(narrow, self.solver.method), self.maximum).posterior


class _WithoutWide(Specification):
    """A model whose sparse system holds its random effects alone."""

    @cached_property
    def terms(self) -> list[RandomTerm]:
        return self.effects


class WideErrors(NamedTuple):
    """The counterpart of `Errors` for one fit with a wide factor, whose coefficients follow the first `dense`."""

    fitted: Fitted
    dense: int
    df: float | None
    is_satterthwaite: bool

    @property
    def has_degrees(self) -> bool:
        return self.is_satterthwaite or self.df is not None

    def stderr(self, rows: Weights) -> np.ndarray:
        return np.sqrt(self.fitted.variances(*self.split(rows)))

    def widening(self, rows: Weights, df: Any) -> Any:
        return 1.0

    def degrees(self, rows: Weights) -> Any:
        if not self.is_satterthwaite:
            return self.fitted.cluster_degrees(*self.split(rows)) if self.fitted.leverage else self.df
        parts = self.split(rows)
        return self.fitted.degrees(lambda fitted: fitted.variances(*parts), self.fitted.variances(*parts))

    def restricted(self, rows: Weights) -> Errors:
        """The dense errors of the combinations in `rows`, as if those were the estimates."""
        cov = self.among(rows, self.fitted)
        others: Sequence[Fitted] = self.fitted.moved if self.is_satterthwaite else ()
        spread = np.array([(self.among(rows, moved) - cov) / self.fitted.step for moved in others]) if others else None
        values, vectors = np.linalg.eigh(cov)
        if leverage := self.fitted.leverage:
            weights, is_outside = self.fitted.within_leverage(*self.split(rows))
            leverage = None if np.any(is_outside) else leverage.restricted(weights)
        return Errors(vectors * np.sqrt(values.clip(0)), spread, self.df, leverage=leverage)

    def among(self, rows: Weights, fitted: Fitted) -> np.ndarray:
        """The covariance of the combinations in `rows` at `fitted`, computed a few columns at a time."""
        coordinates, effects = self.split(rows)
        width = max(effects.shape[1], fitted.wide_scores.scores.shape[0] if fitted.wide_scores else 0)
        loadings, chunks = fitted.loadings(coordinates, effects), 1 + effects.shape[0] * width // 2**22
        parts = (
            effects @ fitted.times_given(effects[chunk].toarray()).T
            for chunk in np.array_split(np.arange(len(loadings)), chunks)
        )
        return loadings @ loadings.T + np.hstack(list(parts))

    def split(self, rows: Weights) -> tuple[np.ndarray, sparse.csr_array]:
        """Weights on the coefficients as the weights on coordinates and on effects that `Fitted` takes."""
        rows, posterior = sparse.csr_array(rows), self.fitted.posterior
        first = wide_effects(self.fitted.solver.model, posterior)[0]
        coordinates = np.pad(rows[:, : self.dense].toarray(), ((0, 0), (0, len(self.fitted.maximum.z) - self.dense)))
        return coordinates, sparse.hstack([sparse.csr_array((rows.shape[0], first)), rows[:, self.dense :]], "csr")
