"""A formula's fits to many variants of its table, which may differ in their rows, levels and parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxmle.inference.meat import RobustOptions
from jaxmle.models.fits.many_fits import RegressionFits
from jaxmle.models.inference.t_tests import t_columns
from jaxmle.models.separate.portions import Portion
from jaxmle.models.separate.stacking import MeansOfEach, always, answers, by_label, stacked_tables
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.history import recorded
from jaxmle.problem.options import generator
from jaxmle.results.adjustment import adjusted
from jaxmle.results.result import Result, require_level_first
from jaxmle.results.sampling import Part, gathered, joint_draws, require_draws
from jaxmle.results.wald import exponentiated, normal_quantile


@immutable(eq=False, repr=False)
class SeparateFits(RegressionFits):
    """Fits of one formula to the groups of a table, or to each version of a column.

    Each is the fit made alone. Arrays and tables have every parameter that any fit has, with NaN where one lacks it.
    The estimates, their errors and their tests are kept. Of very many fits nothing else is, so other methods fit again.
    """

    @property
    def coef(self) -> pd.DataFrame:
        """The coefficients of every predictor, with a row for each fit; NaN where one is aliased or absent."""
        return pd.DataFrame(self._of_coefficients(self._values), self._labels, self._coefficient_names, copy=False)

    @property
    def cov(self) -> np.ndarray:
        """Each fit's covariance matrix, in the order of the names in `confint()`."""
        names = self._parameters.names
        return self._matrices(lambda fit: {"": (fit._parameters.names, fit.cov)}, {"": names})[""]

    @property
    def kept(self) -> np.ndarray:
        """This raises an error, since the fits differ in their rows. Ask one of the fits."""
        raise ValueError("These fits differ in their rows. Use fits[k].kept, or fits.nobs for their number.")

    @property
    def random_cov(self) -> dict[str, np.ndarray]:
        """For each grouping factor, each fit's covariance of a level's random effects."""

        def matrices(fit: Any) -> dict[str, tuple[Any, Any]]:
            covariances = fit.random_cov
            return {term.name: (term.effect_names, covariances[term.name]) for term in fit.model.grouped}

        return self._matrices(matrices, {term.name: term.effect_names for term in self.model.grouped})

    @property
    def residual_cov(self) -> np.ndarray:
        """Each fit's covariance of the residuals, among the times or places of the whole table."""
        if not (residual := self.model.frame.residual):
            raise ValueError("residual_cov is for an lmm with residual=. Independent residuals have sigma.")
        matrix = lambda fit: {"": ((cov := fit.residual_cov).index, cov)}
        return self._matrices(matrix, {"": residual.places.labels}, always)[""]

    @recorded()
    def __getitem__(self, which: Any) -> Any:
        """A whole `Fit` for a position; `Fits` for a slice, a mask or an array of positions."""
        if isinstance(which, str | slice) or np.ndim(which):
            return super().__getitem__(which)
        fit, expected = self._estimator.member(position := range(len(self))[which]), self._solution.loglik[which]
        if (self.converged[position] and not fit.converged) or abs(fit.loglik - expected) > 1e-3 + 1e-7 * abs(expected):
            raise ValueError(
                f"Fit {position} is made again from its data, and does not come out as before. Either they have been "
                "changed since, or a pickle lacks the log-likelihood. Fit again."
            )
        return fit

    def table(
        self, level: float = 0.95, *, ddf: str | None = None, exponentiate: bool = False, adjust: str | None = None
    ) -> pd.DataFrame:
        normal_quantile(level)
        if not self.model.response.is_ready_made:
            is_weak = lambda batch: batch._intervals.weak(level).any(-1)
            table = stacked_tables(self, lambda fit: fit.table(level, ddf=ddf), is_weak, self._parameters.names)
        elif ddf is None and not self.model.structures:  # The tests of those may need more than was kept.
            table = self._tests(level)
        else:
            table = stacked_tables(self, lambda fit: fit.table(level, ddf=ddf), _for_ddf(ddf), self._coefficient_names)
        return adjusted(exponentiated(table, exponentiate), adjust, self._labels)

    def confint(
        self,
        level: float = 0.95,
        method: str | None = None,
        *,
        names: str | Sequence[str] | None = None,
        ddf: str | None = None,
    ) -> pd.DataFrame:
        if method == "percentile" or (method is None and self._replicate_of):
            return super().confint(level, method, names=names, ddf=ddf)
        require_level_first(level)
        chosen = [self._parameters.names[k] for k in self._parameters.chosen(names)]

        def intervals(fit: Result) -> pd.DataFrame:
            present = [name for name in chosen if name in fit._parameters.names]
            return fit.confint(level, method, names=present, ddf=ddf)  # type: ignore[call-arg]

        def needs_rows(batch: Result) -> Any:
            if method == "profile" or _for_ddf(ddf)(batch):
                return True
            return batch._intervals.weak(level)[:, np.isin(batch._parameters.names, chosen)].any(-1) & (not method)

        return stacked_tables(self, intervals, needs_rows, chosen)

    def contrast(
        self,
        hypotheses: Any,
        *,
        joint: bool = False,
        level: float = 0.95,
        ddf: str | None = None,
        adjust: str | None = None,
    ) -> pd.DataFrame:
        tests = lambda fit: fit.contrast(hypotheses, joint=joint, level=level, ddf=ddf)
        return adjusted(stacked_tables(self, tests, _for_ddf(ddf)), adjust, self._labels)

    def anova(
        self, type: int = 2, *, test: str = "wald", ddf: str | None = None, adjust: str | None = None
    ) -> pd.DataFrame:

        def needs_rows(batch: Any) -> bool:
            """Satterthwaite's degrees of freedom for several columns at once depend on the rows' own basis."""
            model = batch.model
            has_joint = any(len(term.columns) > 1 for term in model.frame.mean.fixed.terms.values())
            return _for_ddf(ddf)(batch) or bool(has_joint and model.is_linear and model.effects and ddf != "z")

        ask = lambda fit: fit.anova(type, test=test, ddf=ddf)
        return adjusted(stacked_tables(self, ask, always if test == "lr" else needs_rows), adjust, self._labels)

    @wraps(RegressionFits.means)
    def means(self, *arguments: Any, **options: Any) -> Any:
        return MeansOfEach(self, lambda fit: fit.means(*arguments, **options))

    @wraps(RegressionFits.slopes)
    def slopes(self, *arguments: Any, **options: Any) -> Any:
        return MeansOfEach(self, lambda fit: fit.slopes(*arguments, **options))

    @wraps(RegressionFits.derive)
    def derive(self, *arguments: Any, **options: Any) -> pd.DataFrame:
        return stacked_tables(self, lambda fit: fit.derive(*arguments, **options))

    def sample(self, n: int, seed: Any = None) -> Any:
        count, entropy = require_draws(n), int(generator(seed).integers(2**62))

        def draw(portion: Portion) -> list[Part]:
            fit, rng = portion.result, np.random.default_rng([entropy, portion.members[0]])
            has_any = portion.is_fitted and np.any(fit.converged & ~fit._solution.is_on_kink)
            return [(portion.members, fit._parameters, joint_draws(fit, count, rng))] if has_any else []

        parts = (part for found in self._estimator.each(draw, lambda batch: batch._is_confined) for part in found)
        return self._parameters.tree(gathered(self._parameters, len(self), count, parts))

    def robust(self, cluster: Any = None, *, strata: Any = None, kind: str = "HC0", lags: int | None = None) -> Self:
        return replace(self._estimator, robust=RobustOptions.read(cluster, strata, kind, lags), kept=None).fit()

    @property
    def _coefficient_names(self) -> list[str]:
        names = {part.path: part.names for part in self._estimator.components}
        return [name for path in self._estimator.named.coefficients for name in names[path,]]

    def _of_coefficients(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        """Join those of the `leaves` of `params` that are coefficients."""
        by_path = dict(zip((part.path for part in self._estimator.components), leaves, strict=True))
        return np.concatenate([by_path[path,] for path in self._estimator.named.coefficients], -1)

    def _tests(self, level: float) -> pd.DataFrame:
        """The default table, from what was kept of each fit. A held coefficient has no error, and so no test."""
        estimate, stderr = map(self._of_coefficients, (self._values, self._estimates.stderr))
        degrees = self._estimator.degrees
        columns = t_columns(estimate, stderr, np.concatenate([*degrees.values()], -1) if degrees else None, level)
        flat = {name: values.ravel() for name, values in columns.items()}
        return pd.DataFrame(flat, by_label(self.labels, pd.Index(self._coefficient_names, name="name")), copy=False)

    def _matrices(
        self, ask: Callable[[Any], dict[str, tuple[Any, Any]]], names: dict[str, Any], needs_rows: Any = None
    ) -> dict[str, np.ndarray]:
        """Gather square matrices. `ask` gives some by key, each with its rows' names, and `names` has those wanted."""
        wholes = {key: np.full((len(self), len(wanted), len(wanted)), np.nan) for key, wanted in names.items()}
        for members, matrices in answers(self, ask, needs_rows) if names else ():
            for key, (its_names, matrix) in matrices.items():
                places = pd.Index(names[key]).get_indexer(pd.Index(its_names))
                known = np.flatnonzero(places >= 0)
                part = np.asarray(matrix)[..., known[:, None], known]
                wholes[key][np.ix_(members, places[known], places[known])] = part
        return wholes


def _for_ddf(ddf: str | None) -> Callable[[Any], bool]:
    """Whether these tests need Kenward and Roger's covariance, for which a batch lacks its members' designs."""
    return lambda batch: batch._errors.checks_satterthwaite if ddf is None else str(ddf).lower().startswith("kenward")
