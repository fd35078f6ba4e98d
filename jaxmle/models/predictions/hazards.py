"""A Cox model's survival curves from its estimated baseline hazards, its residuals and its test of proportionality."""

from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import linalg, sparse, special

from jaxmle.cox.partial import PartialLikelihood
from jaxmle.cox.response import risk_sets, strata_of
from jaxmle.cox.risk_sets import running, running_scale
from jaxmle.cox.solver import CoxSolver
from jaxmle.formula.frame import ModelFrame
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.predictions.expected import AVERAGE, group_variances, over_groups, read_random, row_index
from jaxmle.models.predictions.rows import Combination, Request
from jaxmle.numerics.coded import dense
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.results.tables import Table
from jaxmle.results.wald import half_width


class Curves:
    """The survival curves of some rows. Each steps down at the event times of the row's stratum.

    In the notation of `cox/partial.py`, a stratum's cumulative hazard is H = Σ c / D over the terms so far, and a row's
    is exp(η) H. Its logarithm errs by (x - x̄)' times the error of the coefficients and effects, where x̄ is the mean
    of m with those weights, and independently with the variance Σ c / D² / H² (Tsiatis, 1981).
    """

    def __init__(self, fitted: Fitted, data: Any, random: Any) -> None:
        solver, random = cast(CoxSolver, fitted.solver), read_random(random)
        frame, X = solver.model.frame, solver.partial.cohort.X
        request = Request.of(fitted, data, random is True, None, random == AVERAGE)
        self.fitted, self.index, self._rows = fitted, row_index(frame, data), request.combination("mean")
        self._variances = group_variances(request) if random == AVERAGE else {}
        strata = frame.columns.get("strata") if data is None else strata_of(frame, data)
        self._strata = np.zeros(request.count, int) if strata is None else strata.astype(np.int64)
        self._at = at = solver.likelihood_at(fitted.maximum)

        continues = np.diff(at.sets.strata, prepend=-1) == 0
        log_unit, carried = running_scale(continues, -at.log_unit)
        units, (plain, shared, _) = np.exp(-at.log_unit - log_unit), at.second
        others, failing = at.sums(np.hstack([X, solver.frailties.Z.toarray()]) if solver.model.effects else X)
        running(carried[:, None], totals := (plain * others.T + shared * failing.T).T * units[:, None])
        if frame.is_sampled:  # A weight then multiplies its event's error, where repeats would each bring their own.
            weights = at.sets.weights[at.sets.events]
            plain = plain * np.bincount(at.sets.event_times, weights**2) / np.bincount(at.sets.event_times, weights)
        running(carried**2, squares := plain * units**2)
        hazard = totals[:, 0]  # The first column is the intercept.
        # The rows' predictors leave out the intercept that the centred basis implies.
        origin = Parameters(solver.model).origin
        self._log_hazards = np.log(hazard) + log_unit + origin @ fitted.maximum.z
        self._means, self._noise = totals / hazard[:, None], squares / hazard**2
        self._means[:, : X.shape[1]] -= origin[: X.shape[1]]

    def survival(self, times: np.ndarray, level: float) -> np.ndarray:
        """The estimates, their errors and the ends of their intervals, in shape (4, rows, times)."""
        found = np.empty((4, len(self._strata), len(times)))
        for k, steps in enumerate(self._last_steps(slice(None), times).T):
            found[..., k] = self._after(steps, level)
        return found

    def estimates(self, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The curves of some `rows` without their errors, in shape (rows, times)."""
        steps = self._last_steps(rows, times)
        return np.where(steps < 0, 1.0, np.exp(-np.exp(self._rows.value[rows, None] + self._log_hazards[steps])))

    def quantiles(self, chances: np.ndarray, level: float) -> np.ndarray:
        """The first times at which the curves, and the ends of their intervals, fall to 1 - chance, or else NaN.

        They are found by bisection, and have no standard error. The shape is (4, rows, chances).
        """
        first, stop = np.searchsorted(self._at.sets.strata, [self._strata, self._strata + 1])
        times = np.append(self._at.sets.times, np.nan)
        found = np.full((4, len(first), len(chances)), np.nan)
        for column, k in np.ndindex(3, len(chances)):
            low, high, column = first, stop, column + (column > 0)
            while (is_open := low < high).any():
                middle = (low + high) // 2
                is_reached = self._after(np.where(is_open, middle, -1), level)[column] <= 1 - chances[k]
                low, high = np.where(is_open & ~is_reached, middle + 1, low), np.where(is_reached, middle, high)
            found[column, :, k] = times[np.where(low < stop, low, -1)]
        return found

    def table(self, points: pd.Index, columns: np.ndarray) -> pd.DataFrame:
        """A table indexed by row and point, from the result of `survival` or `quantiles`."""
        rows = range(len(self._strata)) if self.index is None else self.index.to_flat_index()
        index = pd.MultiIndex.from_product([rows, points], names=["row", points.name])
        return pd.DataFrame(columns.reshape(4, -1).T, index, ["estimate", "stderr", "lower", "upper"])

    def _last_steps(self, rows: np.ndarray | slice, times: np.ndarray) -> np.ndarray:
        """For some rows and times, the last event time of the row's stratum by then, or -1. Rounding is forgiven."""
        sets, strata = self._at.sets, self._strata[rows, None]
        distinct, ranks = np.unique(sets.times, return_inverse=True)
        passed = np.searchsorted(distinct, times * (1 + 1e-14 * np.sign(times)), "right")
        steps = np.searchsorted(sets.strata * len(distinct) + ranks, strata * len(distinct) + passed) - 1
        return np.where(sets.strata[steps] == strata, steps, -1)

    def _after(self, steps: np.ndarray, level: float) -> np.ndarray:
        """The four columns (4, rows) just after each row's event time `steps`, where -1 is before the first.

        The interval is symmetric in the logarithm of the survival, and is cut off at 1.
        """
        rows, fitted, width = self._rows, self.fitted, self.fitted.solver.model.frame.mean.fixed.width
        values = {"mean": rows.value + self._log_hazards[steps]} | {k: v.value for k, v in self._variances.items()}
        means, coordinates, effects = self._means[steps], np.array(dense(rows.coordinates)), None
        coordinates[:, :width] -= means[:, :width]
        if means.shape[1] > width:
            effects = sparse.csr_array((0 if rows.effects is None else rows.effects.toarray()) - means[:, width:])
        with np.errstate(all="ignore"):
            mean = lambda function: over_groups(lambda p: function(np.exp(np.minimum(p["mean"], 100))), values)
            estimate, slope = mean(lambda H: np.exp(-H)), mean(lambda H: -H * np.exp(-H))
            coordinates *= slope[:, None]
            for variance in self._variances.values():  # A normal mean's slope in the variance is half its curvature.
                coordinates += mean(lambda H: H * (H - 1) * np.exp(-H) / 2)[:, None] * variance.coordinates
            effects = None if effects is None else sparse.csr_array(sparse.diags_array(slope) @ effects)
            stderr = np.sqrt(
                Combination(estimate, coordinates, effects, slope**2 * self._noise[steps]).variance(fitted)
            )
            factor = np.exp(half_width(level, fitted.df) * np.where(estimate > 0, stderr / estimate, 0.0))
            columns = np.array([estimate, stderr, estimate / factor, np.minimum(estimate * factor, 1.0)])
        columns = np.where(steps < 0, np.array([[1.0], [0.0], [1.0], [1.0]]), columns)
        return np.where(np.isnan(rows.value) | (self._strata < 0), np.nan, columns)


def hazard_residuals(fitted: Fitted, rng: np.random.Generator) -> pd.DataFrame:
    """Each row's martingale, deviance and quantile residuals, from its cumulative hazard while it was at risk.

    Up to the event that hazard is a unit exponential, so a censored row's quantile residual draws the rest of one.
    """
    at = cast(CoxSolver, fitted.solver).likelihood_at(fitted.maximum)
    event, hazard = at.observed / at.sets.weights, at.expected / at.sets.weights
    deviance = np.sign(event - hazard) * np.sqrt((2 * (hazard - event - special.xlogy(event, hazard))).clip(0))
    quantile = -special.ndtri_exp(-hazard - (1 - event) * rng.exponential(size=len(event)))
    residuals = {"martingale": event - hazard, "deviance": deviance, "quantile": quantile}
    return pd.DataFrame(residuals, row_index(fitted.solver.model.frame, None))


def proportionality(fitted: Fitted) -> pd.DataFrame:
    """Score tests that each term's coefficients, and then all, do not change with time (Grambsch and Therneau, 1994).

    The alternative adds the columns x g(t), where g is Kaplan and Meier's share of all rows that have failed before t.
    Any frailties stay at their modes. A held coefficient is not tested.
    """
    solver = cast(CoxSolver, fitted.solver)
    model, at, X = solver.model, solver.likelihood_at(fitted.maximum), solver.partial.cohort.X
    design, sets = model.frame.mean.fixed, at.sets
    if model.frame.is_sampled:
        raise ValueError("The test of proportional hazards needs a likelihood. Check the fit without sampling_weights.")
    held, kept = model.column_values("mean", model.fix), np.flatnonzero(~design.aliased)
    free = [k for k in kept[1:] if k not in held]
    if not free:
        raise ValueError("This Cox model estimates no coefficient, so there is no proportionality to test.")
    columns = design.basis.columns_in_basis(is_centred=True)[1:, np.isin(kept, free)]
    basis = np.linalg.qr(columns)[0]
    X, columns = X[:, 1:] @ basis, basis.T @ columns

    g = _failed_before(model.frame, sets.times)
    schoenfeld = at.schoenfeld_residuals(X) * sets.weights[sets.events, None]
    plain, mixed, squared = (at.information(X, g**power) for power in range(3))
    slopes = np.linalg.solve(plain, mixed)
    score, variance = g[sets.event_times] @ schoenfeld - schoenfeld.sum(0) @ slopes, squared - mixed @ slopes
    tests = {}
    terms = {name: np.isin(free, term.columns) for name, term in design.terms.items()}
    for name, is_tested in (terms | {"GLOBAL": np.ones(len(free), bool)}).items():
        if is_tested.any():
            tested = np.linalg.qr(columns[:, is_tested])[0]
            # A direction whose information all comes at one time cannot change with time.
            values, vectors = linalg.eigh(tested.T @ variance @ tested, tested.T @ plain @ tested)
            parts = (score @ tested @ vectors)[values > 1e-10] ** 2 / values[values > 1e-10]
            statistic = parts.sum() if len(parts) else np.nan
            tests[name] = statistic, float(len(parts)), special.chdtrc(len(parts), statistic)
    table = pd.DataFrame.from_dict(tests, "index", columns=["statistic", "df", "pvalue"]).rename_axis("name")
    return Table.of(
        table, "Score tests of proportional hazards", ["A small p-value says that an effect changes with time."]
    )


def _failed_before(frame: ModelFrame, times: np.ndarray) -> np.ndarray:
    """One less Kaplan and Meier's estimate just before some event `times`, with all the strata pooled."""
    pooled = risk_sets(frame.with_columns(strata=np.zeros(frame.nrows, int)))
    others, failing = PartialLikelihood(pooled, np.zeros(frame.nrows)).sums(np.ones((frame.nrows, 1)))
    return 1 - np.r_[1.0, np.cumprod(others / (others + failing))][np.searchsorted(pooled.times, times)]
