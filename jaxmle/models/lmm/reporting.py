"""From the designs' bases to the user's coefficients, standard deviations and correlations."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmle.models.linear import combine_errors
from jaxmle.models.lmm.maximum import Maximum
from jaxmle.models.mixed.components import Component, TermCovariance, by_kind, group_covariance
from jaxmle.problem.parameters import Layout, read_init
from jaxmle.results.estimates import Estimates

if TYPE_CHECKING:
    from jaxmle.models.lmm.model import Lmm
    from jaxmle.models.lmm.solve import Solved

# In a singular covariance, a standard deviation this small beside the others is the rounding error of a zero.
_ZERO = 1e-7


@dataclass(frozen=True)
class Report:
    """The parameters are the coefficients, sigma, each factor's standard deviations, then each one's correlations."""

    model: "Lmm"
    maximum: Maximum

    @cached_property
    def terms(self) -> list[TermCovariance]:
        return list(self._terms())

    def _terms(self) -> Iterator[TermCovariance]:
        for term, span in self.model.term_spans:
            root, transform = self.maximum.root[..., span, span], term.design.transform
            own = transform @ root
            floor = _ZERO * np.linalg.norm(transform, axis=1) * np.linalg.norm(root, axis=(-2, -1))[..., None]
            is_zero = (np.linalg.norm(own, axis=-1) < floor) & (root == 0).all(axis=-2).any(axis=-1, keepdims=True)
            spread = transform @ self.maximum.root_spread[..., span, span]
            yield TermCovariance(term, np.where(is_zero[..., None], 0.0, own), spread)

    @cached_property
    def components(self) -> OrderedDict[str, Any]:
        maximum = self.maximum
        variance = np.where(maximum.is_noiseless == 1, 0.0, maximum.variance)[..., None]
        sigma = np.sqrt(variance * self.model.mean_weight)
        with np.errstate(all="ignore"):
            spread = (sigma * (maximum.variance_spread / variance) / 2)[..., None]
        return OrderedDict(sigma=Component(["sigma"], sigma, spread, (0.0, np.inf)), **by_kind(self.terms))

    @cached_property
    def listed(self) -> list[Component]:
        sigma, *kinds = self.components.values()
        return [sigma, *(component for kind in kinds for component in kind.values())]

    @property
    def names(self) -> list[str]:
        return [*self.model.frame.mean.fixed.names, *(name for component in self.listed for name in component.names)]

    def layout(self) -> Layout:
        shapes = OrderedDict[str, Any](mean=np.zeros(len(self.model.frame.mean.fixed.names)), sigma=0.0)
        for kind, groups in list(self.components.items())[1:]:
            shapes[kind] = OrderedDict((group, np.zeros(len(own.names))) for group, own in groups.items())
        return read_init(shapes, None, float)[0]

    def estimates(self, solved: "Solved") -> Estimates:
        fixed, maximum = self.model.frame.mean.fixed, self.maximum
        coef = np.where(fixed.aliased, np.nan, maximum.coef @ fixed.transform.T)
        stderr = np.where(fixed.aliased, np.nan, combine_errors(fixed.transform, maximum.cov))
        rows = [(coef, stderr, -np.inf, np.inf)]
        rows += [(own.values, np.linalg.norm(own.spread, axis=-2), *own.limits) for own in self.listed]
        values, errors, lower, upper = ([np.broadcast_to(row[k], row[0].shape) for row in rows] for k in range(4))
        for column in (values, errors, lower, upper):
            column[1] = column[1][..., 0]
        nobs = np.full(solved.status.shape, float(self.model.frame.nrows))
        return Estimates(values, errors, lower, upper, None, solved.loglik, nobs, solved.status, solved.steps)

    def covariance(self) -> np.ndarray:
        """The coefficients are asymptotically independent of the variance parameters."""
        fixed, spread = self.model.frame.mean.fixed, np.concatenate([own.spread for own in self.listed], -1)
        transform, p = np.where(fixed.aliased[:, None], np.nan, fixed.transform), len(fixed.names)
        cov = np.zeros((*spread.shape[:-2], len(self.names), len(self.names)))
        cov[..., :p, :p], cov[..., p:, p:] = transform @ self.maximum.cov @ transform.T, spread.mT @ spread
        lacking = np.isnan(np.diagonal(cov, axis1=-2, axis2=-1))
        return np.where(lacking[..., None] | lacking[..., None, :], np.nan, cov)

    def random_cov(self, group: str) -> np.ndarray:
        return np.where(np.isnan(self.maximum.variance)[..., None, None], np.nan, group_covariance(self.terms, group))
