"""Fits of a generalized linear mixed model, to one response or to many."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from jaxmle.inference.profile import Surface
from jaxmle.models.glm.results import GlmFit, GlmFits, RegressionResult
from jaxmle.models.glmm.clusters import with_sandwich
from jaxmle.models.mixed.components import group_covariance, singularity, variance_table
from jaxmle.models.mixed.groups import independent_clusters
from jaxmle.results.fits import Fits
from jaxmle.solver.status import Status

if TYPE_CHECKING:
    from jaxmle.models.glmm.model import Glmm


class _Mixed(RegressionResult):
    model: Any
    _report: Any

    @property
    def sigma(self) -> Any:
        """The family's dispersion: `sigma`, `size` or `precision`, or for a gamma the coefficient of variation.

        It is 1 for a family that has none, and NaN where `dispersion=` makes it differ by row.
        """
        response, ones = self.model.response, np.ones_like(self.loglik)
        if response.models_dispersion or not response.scalars:
            return ones * (np.nan if response.models_dispersion else 1.0)
        name = response.scalars[0]
        return self.params[name] ** (-0.5 if name == "shape" else 1)

    @property
    def _method(self) -> str:
        nodes = self.model.quadrature
        return f"{super()._method} ({f'{nodes} Gauss-Hermite nodes' if nodes > 1 else 'Laplace'})"

    @property
    def _options(self) -> dict[str, Any]:
        return {"reml": super()._options["reml"], "quadrature": self.model.quadrature}

    def _names(self) -> list[str]:
        return [*super()._names(), *(name for own in self._report.components for name in own.names)]


@dataclass(frozen=True, eq=False, repr=False)
class GlmmFit(_Mixed, GlmFit):
    """A fitted mixed model. `params` has what a regression's has, and `sd` and `cor` by grouping factor."""

    model: "Glmm"

    @property
    def random_cov(self) -> dict[str, pd.DataFrame]:
        """The covariance of a level's random effects, for each grouping factor."""
        terms, factors = self._report.terms, self.model.factors.items()
        return {name: pd.DataFrame(group_covariance(terms, name), f.effects, f.effects) for name, f in factors}

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """The conditional modes, for each grouping factor: a row per level and a column per effect."""
        return self._report.effects.tables()

    @property
    def random_stderr(self) -> dict[str, pd.DataFrame]:
        """The standard deviations of the random effects given the data and the parameters, by Laplace's method."""
        return self._report.effects.effect_errors()

    def _tables(self) -> dict[str, pd.DataFrame]:
        fixed, *others = super()._tables().items()
        random = {"Random effects": variance_table(self._report.terms, None)}
        return random | {"Fixed effects": fixed[1]} | dict(others)

    def _notes(self) -> list[str]:
        singular = [singularity(own) for own in self._report.terms if self.status == Status.BOUNDARY]
        return [*filter(None, singular), *super()._notes()]

    @property
    def _usual_bootstrap(self) -> str:
        return "parametric"

    def _surface(self) -> Surface:
        """A zero in a root is always stationary, so no climb may start there."""
        surface, layout = super()._surface(), self._inner._layout
        errors = self._inner.stderr["root"] * self.model.likelihood.is_diagonal
        floor = layout.join([errors / 20 if e.name == "root" else np.zeros(e.shape) for e in layout.entries])
        floor, start = floor[: layout.outer], surface.task.z
        return surface._replace(floor=floor, task=surface.task._replace(z=np.where(abs(start) < floor, floor, start)))

    def _sandwich(self, cluster: Any) -> tuple[Self, int | None]:
        codes = independent_clusters(self.model.frame, list(self.model.factors.values()), cluster)
        assert codes is not None
        return self.of(self.model, with_sandwich(self.model, self._with_problem, codes)), codes.max() + 1

    def _resampled(self, count: int, entropy: int, cluster: Any) -> Fits:
        raise ValueError("The bootstrap of a glmm simulates from the fit. Use method='parametric', without a cluster.")


@dataclass(frozen=True, eq=False, repr=False)
class GlmmFits(_Mixed, GlmFits):
    """Fits of one mixed model to many responses. `fits[k]` and `fits.loc[label]` are whole `GlmmFit`s."""

    model: "Glmm"

    @property
    def random_cov(self) -> dict[str, np.ndarray]:
        """For each grouping factor, each response's covariance of a level's random effects."""
        return {name: group_covariance(self._report.terms, name) for name in self.model.factors}
