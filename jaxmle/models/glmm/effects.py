"""The random effects of one fit: their modes, and the normal approximation around them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
from scipy import linalg

from jaxmle.models.glm.prediction import linear_predictors
from jaxmle.models.glm.response import Named, Response
from jaxmle.models.mixed.effects import Conditional
from jaxmle.models.mixed.factors import Factor
from jaxmle.models.mixed.groups import Groups
from jaxmle.tracing.compiled import compiled, double_precision

if TYPE_CHECKING:
    from jaxmle.models.glmm.model import Glmm
    from jaxmle.models.glmm.reporting import MixedReport

# A size or degrees of freedom at infinity, as the log-density can take it.
_HUGE = 1e100


@dataclass(frozen=True)
class Effects(Groups):
    model: "Glmm"
    report: "MixedReport"

    @cached_property
    def roots(self) -> dict[str, np.ndarray]:
        return {name: linalg.block_diag(*parts) for name, parts in self._by_factor(self.report.roots).items()}

    @cached_property
    def modes(self) -> dict[str, np.ndarray]:
        """For each factor, in shape (width, levels)."""
        standard = self._by_factor(self.report.inner.params["effects"])
        return {name: root @ np.concatenate(standard[name]) for name, root in self.roots.items()}

    @cached_property
    def conditional(self) -> Conditional:
        frame, response = self.model.frame, self.model.response
        scalars = {name: self.report.inner.params[name] for name in response.scalars}
        point = jax.tree.map(
            lambda x: np.clip(x, -_HUGE, _HUGE), (linear_predictors(self.report, frame.predictors), scalars)
        )
        with double_precision():
            precision = np.asarray(compiled(_curvature, response)(frame.response, *point, dict(frame.columns)))
        return Conditional(list(self.model.factors.values()), self.roots, precision)

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {}
        for name, factor in self.model.factors.items():
            to_user = linalg.block_diag(*(term.design.transform for term in factor.terms))
            tables[name] = pd.DataFrame((to_user @ self.modes[name]).T, factor.terms[0].levels, factor.effects)
        return tables

    def on_rows(self, factors: Mapping[str, Factor]) -> Any:
        """What the effects add to the predictor of each row. Those of an unseen level are zero."""
        return sum(
            (factor.columns() * np.where(factor.codes < 0, 0.0, self.modes[name][:, factor.codes])).sum(0)
            for name, factor in factors.items()
        )

    @property
    def _is_known(self) -> bool:
        return self.report.inner.converged

    def _by_factor(self, of_terms: list[np.ndarray]) -> dict[str, list[np.ndarray]]:
        pairs = list(zip(self.model.frame.mean.random, of_terms, strict=True))
        return {name: [own for term, own in pairs if term.group == name] for name in self.model.factors}


def _curvature(response: Response, y: jax.Array, etas: Named, scalars: Named, columns: Named) -> jax.Array:
    """The observed information that each row has about its mean's predictor."""

    def loglik(eta: jax.Array) -> jax.Array:
        return (response.logpdf(y, {**etas, "mean": eta}, scalars, columns) * columns.get("freq_weights", 1.0)).sum()

    return -jax.grad(lambda eta: jax.grad(loglik)(eta).sum())(etas["mean"])
