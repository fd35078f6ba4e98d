"""A regression's report, continued with standard deviations and correlations. Any axis of responses is first."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxmle.formula.predictor import Predictor
from jaxmle.models.glm.reporting import Report
from jaxmle.models.glmm.effects import Effects
from jaxmle.models.glmm.likelihood import lower_triangle
from jaxmle.models.mixed.components import Component, TermCovariance, by_kind
from jaxmle.models.mixed.factors import group_terms
from jaxmle.numerics.arrays import Array
from jaxmle.problem.parameters import Layout, read_init
from jaxmle.results.estimates import Estimates
from jaxmle.results.fits import Last
from jaxmle.solver.status import BOUNDARY, INTERIOR

if TYPE_CHECKING:
    from jaxmle.models.glmm.model import Glmm

# Newton's method stops near a zero, not on it: within this many standard errors.
_ZERO = 1e-5
# Keeps the slope of a standard deviation finite at zero.
_TINY = 1e-100


@dataclass(frozen=True)
class MixedReport(Report):
    """A component's `spread` is its derivative in each entry of the estimator's `root`."""

    model: "Glmm"

    @cached_property
    def roots(self) -> list[np.ndarray]:
        """Each term's L, with an exact zero for a column that has vanished."""
        values, errors = self._triangles(self.inner.params["root"]), self._triangles(self.inner.stderr["root"])
        pairs = zip(values, errors, strict=True)
        return [np.where((abs(root) <= _ZERO * error).all(-2, keepdims=True), 0.0, root) for root, error in pairs]

    @cached_property
    def terms(self) -> list[TermCovariance]:
        return self._terms(self.roots)

    @cached_property
    def components(self) -> list[Component]:
        return _listed(self.terms)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.model, self)

    @cached_property
    def layout(self) -> Layout:
        plain = self._plain.layout
        shapes = plain.structure.unflatten([np.zeros(entry.shape) for entry in plain.entries])
        for kind, groups in by_kind(self.terms).items():
            shapes[kind] = OrderedDict((group, np.zeros(len(own.names))) for group, own in groups.items())
        return read_init(shapes, None, float)[0]

    @property
    def root_cov(self) -> np.ndarray:
        count, entries = self.estimate.shape[-1], len(self.model.likelihood.is_diagonal)
        return self._cov_of({**self.spans, "root": slice(count, count + entries)})[..., count:, count:]

    def covariance(self) -> np.ndarray:
        count, batch = self.estimate.shape[-1], self.estimate.shape[:-1]
        entries = len(self.model.likelihood.is_diagonal)
        cov = self._cov_of({**self.spans, "root": slice(count, count + entries)})
        plain = np.broadcast_to(self._transform, (*batch, *self._transform.shape))
        rows = [np.pad(plain, [(0, 0)] * (len(batch) + 1) + [(0, entries)])]
        rows += [np.pad(own.spread.mT, [(0, 0)] * (len(batch) + 1) + [(count, 0)]) for own in self.components]
        slopes = np.concatenate(rows, -2)
        slopes[..., : len(self._aliased), :][self.on_edge() | self._aliased] = np.nan
        return slopes @ cov @ slopes.mT

    def estimates(self) -> Estimates:
        found, errors = self._plain.estimates(), np.sqrt(np.diagonal(self.covariance(), axis1=-2, axis2=-1))
        lower, upper = ([np.full_like(own.values, own.limits[end]) for own in self.components] for end in (0, 1))
        is_singular = np.any([own.rank < own.root.shape[-1] for own in self.terms], axis=0)
        weights = self.model.frame.columns.get("freq_weights")
        return found._replace(
            values=[*found.values, *(own.values for own in self.components)],
            stderr=[*found.stderr, *self._leaves(errors)[len(found.stderr) :]],
            lower=[*found.lower, *lower],
            upper=[*found.upper, *upper],
            nobs=np.full(found.status.shape, self.model.frame.nrows if weights is None else weights.sum(), float),
            status=np.where((found.status == INTERIOR) & is_singular, BOUNDARY, found.status),
        )

    def last(self) -> Last:
        params, loglik = self._plain.last()
        terms = self._terms(self._triangles(self.inner.last.params["root"]))
        return Last([*params, *(own.values for own in _listed(terms))], loglik)

    def reported(self, leaves: list[Array]) -> Array:
        triangles = self._triangles(self.inner._layout.structure.unflatten(leaves)["root"])
        sd: dict[str, list[Array]] = {group: [] for group in self.model.factors}
        cor: dict[str, list[Array]] = {group: [] for group in self.model.factors}
        for term, triangle in zip(self.model.frame.mean.random, triangles, strict=True):
            root = term.design.transform @ triangle
            own = jnp.sqrt((root**2).sum(1) + _TINY)
            sd[term.group].append(own)
            cor[term.group].append((root @ root.T / own / own[:, None])[np.tril_indices(len(root), -1)])
        parts = [part for kind in (sd, cor) for group in kind.values() for part in group]
        return jnp.concatenate([super().reported(leaves), *parts])

    def random_part(self, predictor: Predictor) -> Any:
        return self.effects.on_rows(group_terms(predictor.random))

    def random_draws(self, count: int, rng: np.random.Generator) -> Any:
        return self.effects.with_new_effects(np.zeros((count, self.model.frame.nrows)), rng)

    def mean_error(self, predictor: Predictor, data: Any, for_response: bool) -> np.ndarray:
        if not self.inner.converged:
            return np.full(len(predictor.fixed.matrix), np.nan)
        factors, span = group_terms(predictor.random), self.spans["mean"]
        factors = factors or (self.effects.new_groups(data) if for_response else {})
        return np.sqrt(self.effects.error_variance(predictor.fixed.matrix, factors, self.cov[span, span]))

    @cached_property
    def _plain(self) -> Report:
        return Report(self.model, self.inner)

    def _triangles(self, entries: Array) -> list[Array]:
        likelihood = self.model.likelihood
        pairs = zip(likelihood.spans, likelihood.shapes, strict=True)
        return [lower_triangle(entries[..., span], width) for span, (width, _) in pairs]

    def _terms(self, roots: list[np.ndarray]) -> list[TermCovariance]:
        slopes = self._triangles(np.eye(len(self.model.likelihood.is_diagonal)))
        return [
            TermCovariance(term, term.design.transform @ root, term.design.transform @ slope)
            for term, root, slope in zip(self.model.frame.mean.random, roots, slopes, strict=True)
        ]


def _listed(terms: list[TermCovariance]) -> list[Component]:
    return [component for kind in by_kind(terms).values() for component in kind.values()]
