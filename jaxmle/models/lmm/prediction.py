"""Random effects, predictions with their intervals, and simulated responses, for one fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse, special

from jaxmle.formula.predictor import Predictor, Variables, complete_rows
from jaxmle.formula.table import Table
from jaxmle.models.linear import combine_errors
from jaxmle.models.lmm.effects import Conditional
from jaxmle.models.lmm.factors import Factor, group_terms
from jaxmle.models.lmm.maximum import Maximum
from jaxmle.models.requests import check_interval, interval_table, side_column
from jaxmle.results.wald import normal_quantile

if TYPE_CHECKING:
    from jaxmle.models.lmm.model import Lmm

# The step, in standard errors, of the differences that give an interval's degrees of freedom.
_STEP = 1e-5


@dataclass(frozen=True)
class Predictions:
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

    def effect_errors(self) -> dict[str, pd.DataFrame]:
        return self._tables(lambda: np.sqrt(self.conditional.variance(self._to_user.T)))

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
            factors = factors or self._new_groups(data)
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
        for name, factor in self.model.factors.items():
            effects = self.roots[name] @ rng.standard_normal((count, factor.width, factor.count))
            responses += effects.reshape(count, -1) @ factor.spread(factor.columns())
        return responses

    @property
    def _is_known(self) -> bool:
        return bool(self.maximum.variance > 0 and np.isfinite(self.maximum.root).all())

    def _fixed_part(self, predictor: Predictor) -> np.ndarray:
        return predictor.fixed.matrix @ self.maximum.coef + (0.0 if predictor.offset is None else predictor.offset)

    def _variance(self, fixed: np.ndarray, factors: Mapping[str, Factor], noise: np.ndarray) -> np.ndarray:
        """Of the prediction's error. A fitted group's effects offset part of the coefficients' error."""
        total = noise * self.maximum.variance
        for name, factor in factors.items():
            total += np.where(factor.codes < 0, np.square(self.roots[name].T @ factor.columns()).sum(axis=0), 0.0)
        if any((factor.codes >= 0).any() for factor in factors.values()):
            rows = self.conditional.design(factors)
            fixed = fixed - rows.T @ self.conditional.modes(self.model.frame.mean.fixed.matrix)
            total += self.conditional.variance(rows)
        return total + combine_errors(fixed, self.maximum.cov) ** 2

    def _new_groups(self, data: Any) -> dict[str, Factor]:
        """The random terms for rows that each come from a new group, and so need no grouping column."""
        terms = list(self.model.frame.mean.random)
        if data is not None and terms:
            syntax = self.model.frame.mean.syntax
            variables = [*syntax.variables(False), *(v for term in syntax.random for part in term.terms for v in part)]
            columns, nrows = Table(data).read(dict.fromkeys(name for v in variables for name in v.columns))
            values = Variables(columns, complete_rows(columns.values(), nrows)[0], learning=False)
            terms = [replace(term, design=term.design.at(values, values.kept)) for term in terms]
        return group_terms([replace(term, codes=np.full(len(term.design.matrix), -1)) for term in terms])

    @cached_property
    def _to_user(self) -> sparse.csr_array:
        return self.conditional.per_level(
            {name: linalg.block_diag(*(t.design.transform for t in f.terms)) for name, f in self.model.factors.items()}
        )

    def _tables(self, compute: Any) -> dict[str, pd.DataFrame]:
        values = self.conditional.effects(compute()) if self.model.factors and self._is_known else {}
        return {
            name: pd.DataFrame(values.get(name, np.nan), factor.terms[0].levels, factor.effects)
            for name, factor in self.model.factors.items()
        }
