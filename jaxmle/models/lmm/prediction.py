"""Random effects, predictions with their intervals, and simulated responses, for one fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmle.formula.predictor import Predictor
from jaxmle.models.lmm.maximum import Maximum
from jaxmle.models.mixed.effects import Conditional
from jaxmle.models.mixed.factors import Factor, group_terms
from jaxmle.models.mixed.groups import Groups
from jaxmle.models.requests import check_interval, interval_table, side_column
from jaxmle.results.wald import normal_quantile

if TYPE_CHECKING:
    from jaxmle.models.lmm.model import Lmm

# The step, in standard errors, of the differences that give an interval's degrees of freedom.
_STEP = 1e-5


@dataclass(frozen=True)
class Predictions(Groups):
    model: "Lmm"
    maximum: Maximum

    @cached_property
    def roots(self) -> dict[str, np.ndarray]:
        reduction = self.model.reduction
        pairs = zip(reduction.factors, reduction.layout.spans, strict=True)
        return {factor.name: self.maximum.root[span, span] for factor, span in pairs}

    @cached_property
    def conditional(self) -> Conditional:
        return Conditional(self.model.reduction.factors, self.roots, self.model.weights / self.maximum.variance)

    @cached_property
    def modes(self) -> np.ndarray:
        frame = self.model.frame
        return self.conditional.modes((frame.response - self._fixed_part(frame.mean))[:, None])[:, 0]

    def effects(self) -> dict[str, pd.DataFrame]:
        return self._tables(lambda: self._to_user @ self.modes)

    def predict(self, data: Any, random: bool, interval: str | None, level: float, var_weights: Any) -> Any:
        check_interval(interval)
        frame = self.model.frame
        predictor = frame.mean if data is None else frame.at(data, random)["mean"]
        factors = group_terms(predictor.random) if random else {}
        estimate = self._fixed_part(predictor)
        if factors:
            estimate += self.conditional.design(factors).T @ self.modes if self._is_known else np.nan
        if interval is None:
            return estimate

        normal_quantile(level)
        noise = np.zeros(len(estimate))
        if interval == "prediction":
            weights = side_column(frame, "var_weights", var_weights, data, len(estimate))
            noise += self.model.mean_weight / (1.0 if weights is None else weights)
            factors = factors or self.new_groups(data)
        ends = np.full((2, len(estimate)), np.nan)
        if self._is_known and np.isfinite(self.maximum.cov).all():
            variance = self._variance(predictor.fixed.matrix, factors, noise)
            others = (replace(self, maximum=self.maximum.moved(k, _STEP)) for k in range(len(self.maximum.cov_spread)))
            errors = [(other._variance(predictor.fixed.matrix, factors, noise) - variance) / _STEP for other in others]
            with np.errstate(invalid="ignore"):
                quantile = special.stdtrit(2 / np.square(errors / variance).sum(axis=0), (1 + level) / 2)
            ends = estimate + np.where(variance == 0, 0.0, quantile * np.sqrt(variance)) * np.array([[-1.0], [1.0]])
        return interval_table(frame, data, estimate, ends)

    def simulate(self, count: int, rng: np.random.Generator) -> np.ndarray:
        frame = self.model.frame
        responses = rng.standard_normal((count, frame.nrows))
        responses *= np.sqrt(self.maximum.variance / self.model.weights)
        responses += self._fixed_part(frame.mean)
        return self.with_new_effects(responses, rng)

    @property
    def _is_known(self) -> bool:
        return bool(self.maximum.variance > 0 and np.isfinite(self.maximum.root).all())

    def _fixed_part(self, predictor: Predictor) -> np.ndarray:
        return predictor.fixed.matrix @ self.maximum.coef + (0.0 if predictor.offset is None else predictor.offset)

    def _variance(self, fixed: np.ndarray, factors: Mapping[str, Factor], noise: np.ndarray) -> np.ndarray:
        return noise * self.maximum.variance + self.error_variance(fixed, factors, self.maximum.cov)
