"""Fitted distributions, and their quantiles and survival probabilities with standard errors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.families.base import Family
from jaxmle.families.censoring import Sample, read_numbers
from jaxmle.families.extremes import GEV, GeneralizedPareto
from jaxmle.families.names import FAMILIES
from jaxmle.inference.bootstrap import Lazy, fit_replicates
from jaxmle.inference.delta import propagate
from jaxmle.inference.ends import Surfaces, likelihood_ends
from jaxmle.inference.members import RecordOfMany
from jaxmle.inference.record import Identity, mark
from jaxmle.models.quantiles import canonical, of_points
from jaxmle.numerics.arrays import Array, to_host
from jaxmle.problem.weights import replace_weightless
from jaxmle.results import estimates
from jaxmle.results.estimated import Estimated
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits
from jaxmle.results.wald import wald_ends
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.settings import double_precision

_MOST_CORRECTED = 10**6  # values in a sample


class Origin(NamedTuple):
    """What a fit remembers of its model."""

    family: str
    trials: np.ndarray | None  # the distinct values
    notes: list[str]
    sample: Sample | None  # None for many datasets
    on_other: Callable[[Any], Any] | None = None  # the model of other values, unless its options are by row


@dataclass(frozen=True, eq=False, repr=False)
class _Fitted(Estimated):
    _origin: Origin = field(kw_only=True)

    @property
    def _vanishing(self) -> tuple[str, ...]:
        return ("df", "size", "precision", *["phi"] * self.family.support.discrete)

    @property
    def family(self) -> type[Family]:
        """The family's class: `fit.family(**fit.params)` is the fitted distribution."""
        return FAMILIES[self._origin.family]

    def quantile(self, p: Any, level: float = 0.95, method: str | None = None) -> pd.DataFrame:
        """Quantiles of the fitted distribution, before any truncation, with delta-method errors.

        The intervals hold the values that a likelihood-ratio test accepts, after a small-sample correction.
        `method="profile"` leaves that out, and `"wald"` uses the standard error.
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
        """P(X > x) under the fitted distribution, before any truncation, with errors and intervals as in `quantile`."""
        x = read_numbers("x", x).ravel()
        log_estimate, relative_error = self._delta_method("logsf", x)
        estimate = np.exp(log_estimate)
        stderr = np.where((estimate == 0) | (estimate == 1), 0.0, estimate * relative_error)
        columns = np.stack(np.broadcast_arrays(estimate, stderr, 0.0, 1.0))
        ends = self._profiled("survival", x, columns, level, method)
        return self._derived_table(pd.Index(x, name="x"), columns, ends, level)

    @property
    def _method(self) -> str:
        return f"{super()._method} ({self._origin.family})"

    @property
    def _family(self) -> str:
        return self._origin.family

    def _why_not_within(self, full: Estimated) -> str | None:
        own, theirs = (any(name.startswith("window_") for name in fit._identity.arrays) for fit in (self, full))
        return "only one is truncated" if own != theirs else None

    @property
    def _identity(self) -> Identity:
        identity, sample = super()._identity, self._origin.sample
        is_censored = "exact" in identity.arrays
        if is_censored and sample is not None:  # The columns of the fit are cut down to the family's support.
            identity = identity._replace(arrays={"lower": mark(sample.bounds[0]), "upper": mark(sample.bounds[1])})
        return identity._replace(is_discrete=self.family.support.discrete, is_censored=is_censored)

    @property
    def _is_plain(self) -> bool:
        return self._kept_record.identity.arrays.keys() == {"x"}

    @property
    def _known(self) -> dict[str, Any]:
        trials = self._origin.trials
        if trials is not None and len(trials) > 1:
            raise ValueError("The rows differ in their trials. Use fit.family(**fit.params, trials=n) for one number.")
        return {} if trials is None else {"trials": trials[0]}

    def _delta_method(self, what: str, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        params = {name: np.asarray(value)[..., None] for name, value in self.params.items()}
        with double_precision():
            value, slopes = to_host(compiled(_with_slopes, self._origin.family, what)(params, self._known, points))
            return value, propagate(np.stack([slopes[name] for name in self._names()], -1), self._covariance())

    def _profiled(self, what: str, points: np.ndarray, columns: np.ndarray, level: float, method: Any) -> np.ndarray:
        if method not in (None, "profile", "wald"):
            raise ValueError(f"method must be 'profile' or 'wald', not {method!r}.")

        def find(from_gumbel: bool, which: np.ndarray, surfaces: Surfaces, **options: Any) -> np.ndarray:
            correction = None
            if from_gumbel:
                z = np.where(np.arange(self._layout.outer)[:, None] == shape[0], 0.0, surfaces.task.z)
                surfaces = surfaces._replace(task=surfaces.task._replace(z=z))
            elif method is None and (sample := self._plain_values(which[surfaces.members])):
                correction = canonical(surfaces, self.family, self._names(), *sample)
            own = of_points(surfaces, self.family, self._names(), self._known, what, points)
            return likelihood_ends(own, canonical=correction, **options)

        entries = zip(self._layout.entries, self._layout.spans, strict=True)
        shape = [span.start for entry, span in entries if entry.name == "shape" and len(entry.free)]
        if method == "wald" or self._layout.count(integrated=True):  # REML's likelihood says nothing of the location.
            return np.full((*columns.shape[1:], 2), np.nan)
        ends = self._likelihood_ends(columns, columns[1] > 0, level, partial(find, False))
        # A value beyond the fitted range may lie within that of another shape. Shape 0 has no end.
        if self.family in (GEV, GeneralizedPareto) and shape:
            is_beyond = (columns[1] == 0) & np.isfinite(points) & (points > self.family.support.lower)
            ends = np.fmin(ends, self._likelihood_ends(columns, is_beyond, level, partial(find, True)))
        return ends

    def _plain_values(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The values and weights of some datasets, if they are continuous, exact, untruncated and not very many."""
        record, sample = self._kept_record, self._origin.sample
        if self._is_penalized or self.family.support.discrete or not self._is_plain:
            return None
        if isinstance(record, RecordOfMany):
            x, weights = record.keeper.column("x", np.atleast_1d(record.members)[which])
        else:
            assert sample is not None
            x = sample.bounds[0][None]
            weights = np.ones(x.shape) if sample.weights is None else np.asarray(sample.weights)[None]
        return (replace_weightless([x], weights)[0], weights) if x.shape[1] <= _MOST_CORRECTED else None

    def _derived_table(self, points: pd.Index, columns: np.ndarray, ends: np.ndarray, level: float) -> pd.DataFrame:
        ends = np.where(np.isnan(ends), wald_ends(columns, level, self._derived_df), ends)
        table = {"estimate": columns[0], "stderr": columns[1], "lower": ends[..., 0], "upper": ends[..., 1]}
        return pd.DataFrame({name: column.ravel() for name, column in table.items()}, self._index(points))


def _method_of(family: str, method: str, params: Any, points: Array) -> Array:
    return getattr(FAMILIES[family](**params), method)(points)


def _with_slopes(family: str, method: str, params: Any, known: Any, points: Array) -> tuple[Array, Any]:
    """A method of the family at each point, and its derivative in each parameter."""

    def evaluate(steps: Any) -> tuple[Array, Array]:
        value = _method_of(family, method, jax.tree.map(jnp.add, params, steps) | known, points)
        return value, value

    slopes, value = jax.jacfwd(evaluate, has_aux=True)(dict.fromkeys(params, 0.0))
    return value, slopes


@dataclass(frozen=True, eq=False, repr=False)
class DistributionFit(_Fitted, Fit):
    """A `Fit` with `quantile`, `survival` and `family`."""

    def refit(self, data: Any = None, fix: Mapping[str, Any] | None = None) -> "DistributionFit":
        """Fit again from these estimates: to other values, or with some parameters held by `fix`."""
        origin = self._origin
        if data is not None:
            if origin.on_other is None:
                raise ValueError(
                    "The weights, trials or truncation belong to the old values. Call distribution() anew."
                )
            origin = origin.on_other(data)._origin()
            assert origin.sample is not None
            origin.sample.check(origin.family)
            data = origin.sample.columns()
        return DistributionFit(**vars(super().refit(data, fix)), _origin=origin)

    def _notes(self) -> list[str]:
        return [*super()._notes(), *self._origin.notes, *self.family.caveats(self.params)]

    def _resampled(self, count: int, entropy: int, cluster: Any) -> Fits:
        return self._as_many(super()._resampled(count, entropy, cluster))

    def _simulated(self, count: int, entropy: int) -> Fits:
        source = self._source
        problem = source.problem
        columns = dict(zip(problem.data.names, problem.data.arrays, strict=True))
        if "exact" in columns or problem.weights is not None:
            raise ValueError(
                "A parametric bootstrap needs a row for each value, and has no model of censoring. "
                "Use method='resample'."
            )
        member, below, above = self._within_window()

        def draw(replicate: int) -> np.ndarray:
            shares = np.random.default_rng([entropy, replicate]).uniform(below, above, len(columns["x"]))
            return member("quantile", shares)

        arrays = {problem.data.names.index("x"): Lazy(draw)}
        found = fit_replicates(source, problem.traced, arrays, None, count, estimates.estimate)
        return self._as_many(Fits.of(self._layout, found, self._is_penalized, None, Fit))

    @property
    def _sample(self) -> Sample:
        if self._origin.sample is None:
            raise ValueError("This needs the sample, which one of many fits does not keep. Fit that dataset alone.")
        return self._origin.sample

    def _within_window(self) -> tuple[Callable[[str, Any], np.ndarray], np.ndarray, np.ndarray]:
        """The fitted distribution's methods by name, and its probability up to each end of the recorded range."""
        (lower, upper), trials = self._sample.window, self._sample.trials
        params = self.params | ({} if trials is None else {"trials": trials if np.ptp(trials) else np.ravel(trials)[0]})

        def member(method: str, points: Any) -> np.ndarray:
            return np.asarray(compiled(_method_of, self._origin.family, method)(params, points))

        lower = np.ceil(lower) - 1 if self.family.support.discrete else lower
        return member, np.exp(member("logcdf", lower)), np.exp(member("logcdf", upper))

    def _as_many(self, fits: Fits) -> "DistributionFits":
        return DistributionFits(**vars(fits), _origin=self._origin._replace(sample=None))


@dataclass(frozen=True, eq=False, repr=False)
class DistributionFits(_Fitted, Fits):
    """`Fits` with `quantile`, `survival` and `family`. Tables have a block of rows for each dataset."""

    def __getitem__(self, which: Any) -> Any:
        result = super().__getitem__(which)
        return result if isinstance(result, Fits) else DistributionFit(**vars(result), _origin=self._origin)
