"""Fitted distributions, and their quantiles and survival probabilities with standard errors."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.families.base import Family
from jaxmle.families.censoring import read_numbers
from jaxmle.families.names import FAMILIES
from jaxmle.inference.delta import propagate
from jaxmle.inference.ends import Surfaces, likelihood_ends
from jaxmle.inference.members import RecordOfMany
from jaxmle.models.distributions.quantiles import canonical, of_points
from jaxmle.numerics.arrays import Array, to_host
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.weights import replace_weightless
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits
from jaxmle.results.result import Result
from jaxmle.results.wald import wald_ends
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.settings import double_precision

# A sample of more values than this gets no small-sample correction.
_MOST_CORRECTED = 10**6


@immutable(eq=False, repr=False)
class DistributionResult(Result):
    """The members that the fits of a `distribution` share, whether there is one or many."""

    _estimator: Any  # a `DistributionEstimator`

    @property
    def family(self) -> type[Family]:
        """The family's class, so that `fit.family(**fit.params)` is the fitted distribution."""
        return FAMILIES[self._estimator.origin.family]

    def quantile(self, p: Any, level: float = 0.95, method: str | None = None) -> pd.DataFrame:
        """Estimate quantiles of the fitted distribution, before any truncation, with errors and intervals.

        Args:
            p: A probability strictly between 0 and 1, or several.
            level: The coverage of the intervals.
            method: By default, an interval holds the values that a likelihood-ratio test accepts, after a small-sample
                correction. `"profile"` leaves that correction out, and `"wald"` uses the standard error.

        Returns:
            A table with a row for each `p`, and the columns `estimate`, `stderr`, `lower` and `upper`.
        """
        p = read_numbers("p", p).ravel()
        if not (is_valid := (p > 0) & (p < 1)).all():
            raise ValueError(f"p must lie strictly between 0 and 1, as 0.99 does, but is {p[is_valid.argmin()]}.")
        support = self.family.support
        estimate, stderr = self._delta_method("quantile", p)
        stderr = np.full_like(stderr, np.nan) if support.discrete else stderr
        columns = np.stack(np.broadcast_arrays(estimate, stderr, support.lower, support.upper))
        ends = self._profiled("quantile", p, columns, level, method)
        return self._derived_table(pd.Index(p, name="p"), columns, ends, level)

    def survival(self, x: Any, level: float = 0.95, method: str | None = None) -> pd.DataFrame:
        """Estimate the chance of a value above `x`, before any truncation, with errors and intervals.

        Args:
            x: A value, or several.
            level: The coverage of the intervals.
            method: How the intervals are found, as in `quantile`.

        Returns:
            A table with a row for each `x`, and the columns `estimate`, `stderr`, `lower` and `upper`.
        """
        x = read_numbers("x", x).ravel()
        log_estimate, relative_error = self._delta_method("logsf", x)
        estimate = np.exp(log_estimate)
        stderr = np.where((estimate == 0) | (estimate == 1), 0.0, estimate * relative_error)
        columns = np.stack(np.broadcast_arrays(estimate, stderr, 0.0, 1.0))
        ends = self._profiled("survival", x, columns, level, method)
        return self._derived_table(pd.Index(x, name="x"), columns, ends, level)

    @property
    def _known(self) -> dict[str, Any]:
        trials = self._estimator.origin.trials
        if trials is not None and len(trials) > 1:
            raise ValueError("The rows differ in their trials. Use fit.family(**fit.params, trials=n) for one number.")
        return {} if trials is None else {"trials": trials[0]}

    def _delta_method(self, what: str, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The family's method `what` at each point, and its standard errors, both in shape (..., points)."""
        params = {name: np.asarray(value)[..., None] for name, value in self.params.items()}
        with double_precision():
            value, slopes = to_host(
                compiled(_with_slopes, self._estimator.origin.family, what)(params, self._known, points)
            )
            return value, propagate(
                np.stack([slopes[name] for name in self._parameters.names], -1), self._uncertainty.covariance()
            )

    def _profiled(self, what: str, points: np.ndarray, columns: np.ndarray, level: float, method: Any) -> np.ndarray:
        """The ends of the likelihood intervals, in shape (..., points, 2). They are NaN where Wald's must serve.

        `columns` stacks the estimates, their errors, and their lower and upper limits.
        """
        if method not in (None, "profile", "wald"):
            raise ValueError(f"method must be 'profile' or 'wald', not {method!r}.")

        def find(from_gumbel: bool, which: np.ndarray, surfaces: Surfaces, **options: Any) -> np.ndarray:
            correction = None
            if from_gumbel:
                z = np.where(np.arange(self._parameters.layout.outer)[:, None] == shape[0], 0.0, surfaces.task.z)
                surfaces = surfaces._replace(task=surfaces.task._replace(z=z))
            elif method is None and (sample := self._plain_values(which[surfaces.members])):
                correction = canonical(surfaces, self.family, self._parameters.names, *sample)
            at_points = of_points(surfaces, self.family, self._parameters.names, self._known, what, points)
            return likelihood_ends(at_points, canonical=correction, **options)

        entries = zip(self._parameters.layout.entries, self._parameters.layout.spans, strict=True)
        shape = [span.start for entry, span in entries if entry.name == "shape" and len(entry.free)]
        is_reml = self._parameters.layout.count(integrated=True)  # Its likelihood says nothing of the location.
        if method == "wald" or is_reml:
            return np.full((*columns.shape[1:], 2), np.nan)
        ends = self._intervals.of_likelihood(columns, columns[1] > 0, level, partial(find, False))
        # A value beyond the fitted range may lie within that of another shape. Shape 0 has no end.
        if self.family.has_moving_end and shape:
            is_beyond = (columns[1] == 0) & np.isfinite(points) & (points > self.family.support.lower)
            ends = np.fmin(ends, self._intervals.of_likelihood(columns, is_beyond, level, partial(find, True)))
        return ends

    def _plain_values(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The values and weights of some datasets, if they are continuous, exact, untruncated and not very many."""
        record, sample = self._estimator.kept_record, self._estimator.origin.sample
        if self._estimator.is_penalized or self.family.support.discrete or record.identity.arrays.keys() != {"x"}:
            return None
        if isinstance(record, RecordOfMany):
            x, weights = record.keeper.column("x", np.atleast_1d(record.members)[which])
        else:
            assert sample is not None
            x = sample.bounds[0][None]
            weights = np.ones(x.shape) if sample.weights is None else np.asarray(sample.weights)[None]
        return (replace_weightless([x], weights)[0], weights) if x.shape[1] <= _MOST_CORRECTED else None

    def _derived_table(self, points: pd.Index, columns: np.ndarray, ends: np.ndarray, level: float) -> pd.DataFrame:
        ends = np.where(np.isnan(ends), wald_ends(columns, level, self._uncertainty.derived_df), ends)
        table = {"estimate": columns[0], "stderr": columns[1], "lower": ends[..., 0], "upper": ends[..., 1]}
        return pd.DataFrame({name: column.ravel() for name, column in table.items()}, self._index(points))


def method_of(family: str, method: str, params: Any, points: Array) -> Array:
    return getattr(FAMILIES[family](**params), method)(points)


def _with_slopes(family: str, method: str, params: Any, known: Any, points: Array) -> tuple[Array, Any]:
    """A method of the family at each point, and its derivative in each parameter."""

    def evaluate(steps: Any) -> tuple[Array, Array]:
        value = method_of(family, method, jax.tree.map(jnp.add, params, steps) | known, points)
        return value, value

    slopes, value = jax.jacfwd(evaluate, has_aux=True)(dict.fromkeys(params, 0.0))
    return value, slopes


@immutable(eq=False, repr=False)
class DistributionFit(DistributionResult, Fit):
    """A `Fit` with `quantile`, `survival` and `family`."""


@immutable(eq=False, repr=False)
class DistributionFits(DistributionResult, Fits):
    """`Fits` with `quantile`, `survival` and `family`. Tables have a block of rows for each dataset."""
