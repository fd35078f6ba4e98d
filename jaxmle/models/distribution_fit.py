"""Fitted distributions, and their quantiles and survival probabilities with standard errors."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.families.base import Family
from jaxmle.families.names import FAMILIES
from jaxmle.models.censoring import read_numbers
from jaxmle.numerics.arrays import Array, to_host
from jaxmle.results.fit import Estimated, Fit
from jaxmle.results.fits import Fits
from jaxmle.results.wald import wald_columns
from jaxmle.running.compiled import compiled, double_precision


class Origin(NamedTuple):
    """What a fit remembers of its model."""

    family: str
    trials: np.ndarray | None  # the distinct values
    notes: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class _Fitted(Estimated):
    _origin: Origin = field(kw_only=True)

    @property
    def family(self) -> type[Family]:
        """The family's class: `fit.family(**fit.params)` is the fitted distribution."""
        return FAMILIES[self._origin.family]

    def quantile(self, p: Any, level: float = 0.95) -> pd.DataFrame:
        """Quantiles of the fitted distribution, before any truncation, with delta-method errors and intervals."""
        p = read_numbers("p", p).ravel()
        if not (is_valid := (p > 0) & (p < 1)).all():
            raise ValueError(f"p must lie strictly between 0 and 1, as 0.99 does, but is {p[is_valid.argmin()]}.")
        support = self.family.support
        estimate, stderr = self._delta_method("quantile", p)
        stderr = np.full_like(stderr, np.nan) if support.discrete else stderr
        return self._derived_table(pd.Index(p, name="p"), estimate, stderr, support.lower, support.upper, level)

    def survival(self, x: Any, level: float = 0.95) -> pd.DataFrame:
        """P(X > x) under the fitted distribution, before any truncation, with delta-method errors and intervals."""
        x = read_numbers("x", x).ravel()
        log_estimate, relative_error = self._delta_method("logsf", x)
        estimate = np.exp(log_estimate)
        stderr = np.where((estimate == 0) | (estimate == 1), 0.0, estimate * relative_error)
        return self._derived_table(pd.Index(x, name="x"), estimate, stderr, 0.0, 1.0, level)

    @property
    def _method(self) -> str:
        return f"{super()._method} ({self._origin.family})"

    def _delta_method(self, method: str, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        trials = self._origin.trials
        if trials is not None and len(trials) > 1:
            raise ValueError("The rows differ in their trials. Use fit.family(**fit.params, trials=n) for one number.")
        params = {name: np.asarray(value)[..., None] for name, value in self.params.items()}
        with double_precision():
            known = {} if trials is None else {"trials": trials[0]}
            value, slopes = to_host(compiled(_with_slopes, self._origin.family, method)(params, known, points))
            # An entry that is fixed or on an edge adds no error: the others' errors are conditional on it.
            cov = np.nan_to_num(self._covariance())
            slope = np.stack([slopes[name] for name in self._names()], -1)
            slope = np.where(np.diagonal(cov, 0, -2, -1)[..., None, :] > 0, slope, 0.0)
            variance = (slope @ cov * slope).sum(-1)
            return value, np.sqrt(np.where(cov.any((-2, -1))[..., None], variance, np.nan))

    def _derived_table(
        self, points: pd.Index, estimate: np.ndarray, stderr: np.ndarray, lower: float, upper: float, level: float
    ) -> pd.DataFrame:
        columns = wald_columns(estimate, stderr, np.array(lower), np.array(upper), level)
        table = {name: columns[name].ravel() for name in ("estimate", "stderr", "lower", "upper")}
        return pd.DataFrame(table, self._derived_index(points))

    def _derived_index(self, points: pd.Index) -> pd.Index:
        return points


def _with_slopes(family: str, method: str, params: Any, known: Any, points: Array) -> tuple[Array, Any]:
    """A method of the family at each point, and its derivative in each parameter."""

    def evaluate(steps: Any) -> tuple[Array, Array]:
        value = getattr(FAMILIES[family](**jax.tree.map(jnp.add, params, steps), **known), method)(points)
        return value, value

    slopes, value = jax.jacfwd(evaluate, has_aux=True)(dict.fromkeys(params, 0.0))
    return value, slopes


@dataclass(frozen=True, eq=False, repr=False)
class DistributionFit(_Fitted, Fit):
    """A `Fit` with `quantile`, `survival` and `family`."""

    def _notes(self) -> list[str]:
        return [*super()._notes(), *self._origin.notes, *self.family.caveats(self.params)]


@dataclass(frozen=True, eq=False, repr=False)
class DistributionFits(_Fitted, Fits):
    """`Fits` with `quantile`, `survival` and `family`. Tables have a block of rows for each dataset."""

    def __getitem__(self, which: Any) -> Any:
        result = super().__getitem__(which)
        return result if isinstance(result, Fits) else DistributionFit(**vars(result), _origin=self._origin)

    def _derived_index(self, points: pd.Index) -> pd.Index:
        labels = self.labels.repeat(len(points))
        levels = [labels.get_level_values(k) for k in range(labels.nlevels)]
        return pd.MultiIndex.from_arrays([*levels, np.tile(points, len(self))], names=[*labels.names, points.name])
