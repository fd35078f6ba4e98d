"""The random effects of one fit: their modes, and the normal approximation around them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import linalg

from jaxmle.models.glm.prediction import linear_predictors
from jaxmle.models.glm.response import Named, Response
from jaxmle.models.linear import combine_errors
from jaxmle.models.mixed.effects import Conditional
from jaxmle.models.mixed.factors import Factor
from jaxmle.models.mixed.groups import Groups
from jaxmle.numerics.arrays import to_host
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.settings import double_precision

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
        return Conditional(list(self.model.factors.values()), self.roots, -self._scores[1]["mean"])

    def error_variance(self, fixed: np.ndarray, factors: Mapping[str, Factor], cov: np.ndarray) -> np.ndarray:
        """A fitted group's modes move with every parameter, and so carry the errors of the variances too."""
        if not any((factor.codes >= 0).any() for factor in factors.values()):
            return super().error_variance(fixed, factors, cov)
        report, count = self.report, len(self.report.estimate)
        slopes = self.conditional.design(factors).T @ self._mode_slopes
        slopes[:, report.spans["mean"]] += fixed
        joint = report._cov_of({**report.spans, "root": slice(count, slopes.shape[1])})
        return super().error_variance(fixed, factors, 0 * cov) + combine_errors(slopes, joint) ** 2

    @cached_property
    def _scores(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        frame, response = self.model.frame, self.model.response
        scalars = {name: self.report.inner.params[name] for name in response.scalars}
        point = jax.tree.map(
            lambda x: np.clip(x, -_HUGE, _HUGE), (linear_predictors(self.report, frame.predictors), scalars)
        )
        with double_precision():
            return to_host(compiled(_scores, response)(frame.response, *point, dict(frame.columns)))

    @cached_property
    def _mode_slopes(self) -> np.ndarray:
        """In the coefficients, the scalars and the entries of the roots, from b = Psi Z' score at the modes b."""
        conditional, designs, (scores, slopes) = self.conditional, self.report.designs, self._scores
        working = [
            np.divide(slopes[name], conditional.precision, np.zeros(len(scores)), where=conditional.precision != 0)
            for name in self.report.spans
        ]
        columns = (designs[name].matrix if name in designs else 1.0 for name in self.report.spans)
        of_rows = np.hstack([own[:, None] * design for own, design in zip(working, columns, strict=True)])
        pushes = []
        for entry in np.eye(len(self.model.likelihood.is_diagonal)):
            changes = self._by_factor(self.report._triangles(entry))
            half = {name: linalg.block_diag(*changes[name]) @ root.T for name, root in self.roots.items()}
            pushes.append(conditional.per_level({k: v + v.T for k, v in half.items()}) @ (conditional.rows @ scores))
        push = np.transpose(pushes)
        # A parameter at its limit has no error, and may have no finite slope.
        of_rows = np.nan_to_num(of_rows, posinf=0.0, neginf=0.0)
        return np.hstack([conditional.modes(of_rows), push - conditional.modes(conditional.rows.T @ push)])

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


def _scores(response: Response, y: jax.Array, etas: Named, scalars: Named, columns: Named) -> tuple[jax.Array, Named]:
    """Each row's score for its mean's predictor, and the slopes of that score in each predictor and scalar."""

    def scores(point: Named) -> jax.Array:
        loglik = lambda eta: response.logpdf(y, {**point, "mean": eta}, point, columns)
        return jax.jvp(loglik, (point["mean"],), (jnp.ones_like(point["mean"]),))[1] * columns.get("freq_weights", 1.0)

    values, pull_back = jax.vjp(scores, {k: jnp.broadcast_to(v, y.shape) for k, v in {**etas, **scalars}.items()})
    return values, pull_back(jnp.ones_like(values))[0]
