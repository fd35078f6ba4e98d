"""From the estimator's result, in the designs' bases, to the user's coefficients. Any axis of responses is first."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import linalg

from jaxmle.formula.predictor import Predictor
from jaxmle.models.glm.limits import CoefficientsAtLimits, Limits
from jaxmle.models.linear import Coefficients, combine, combine_errors
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.problem.parameters import Layout, read_init
from jaxmle.results.estimates import Estimates
from jaxmle.results.fits import Last
from jaxmle.solver.status import BOUNDARY, INTERIOR

if TYPE_CHECKING:
    from jaxmle.models.glm.model import Glm


@dataclass(frozen=True)
class Report:
    """Vectors here list the basis coefficients of each predictor in turn, and then the family's scalars."""

    model: "Glm"
    inner: Any

    @cached_property
    def designs(self) -> dict[str, Any]:
        return {name: predictor.fixed for name, predictor in self.model.frame.predictors.items()}

    @cached_property
    def layout(self) -> Layout:
        shapes = [(name, np.zeros(len(design.names))) for name, design in self.designs.items()]
        return read_init(OrderedDict(shapes + [(name, 0.0) for name in self.model.response.scalars]), None, float)[0]

    @cached_property
    def spans(self) -> dict[str, slice]:
        sizes = {name: design.rank for name, design in self.designs.items()} | dict.fromkeys(
            self.model.response.scalars, 1
        )
        ends = np.cumsum(list(sizes.values())).tolist()
        return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}

    @cached_property
    def estimate(self) -> np.ndarray:
        return self._vector(self.inner.params)

    @cached_property
    def cov(self) -> np.ndarray:
        cov = self._cov_of(self.spans)
        return self.limits.given(cov) if self.limits else cov

    @cached_property
    def limits(self) -> Limits | None:
        """None if no predictor can reach a limit in some rows only."""
        found = []
        for name, weights in self.model.barrier.items():
            predictor, span = self.model.frame.predictors[name], self.spans[name]
            X, offset = predictor.fixed.matrix, 0.0 if predictor.offset is None else predictor.offset
            with np.errstate(all="ignore"):
                depths = self.model.likelihood.depth(name, self.estimate[..., span] @ X.T + offset, self.inner.params)
            found.append((span, X, weights * self.model.frame.columns.get("freq_weights", 1.0), *depths))
        return Limits.find(self._cov_of(self.spans), found) if found else None

    def random_part(self, predictor: Predictor) -> Any:
        """What the random effects of a mixed model add to a predictor."""
        return 0.0

    def random_draws(self, count: int, rng: np.random.Generator) -> Any:
        """What new random effects would add to the mean's predictor."""
        return 0.0

    def mean_error(self, predictor: Predictor, data: Any, for_response: bool) -> np.ndarray:
        """The standard error of the mean's predictor on the rows `data`, or of that behind a new response."""
        return combine_errors(predictor.fixed.matrix, self.cov[self.spans["mean"], self.spans["mean"]])

    def _cov_of(self, spans: dict[str, slice]) -> np.ndarray:
        """Conditional on any entry at its limit, whose row and column are zero."""
        entries = [entry for entry in self.inner._layout.entries if not entry.is_latent]
        ends = dict(zip((e.name for e in entries), np.cumsum([e.fixed.size for e in entries]), strict=True))
        order = np.concatenate([np.arange(span.start - span.stop, 0) + ends[name] for name, span in spans.items()])
        cov, slope = (
            self.inner._covariance()[..., order[:, None], order],
            np.ones((*np.shape(self.inner.loglik), len(order))),
        )
        with np.errstate(all="ignore"):
            for name in self.model.likelihood.constants:
                slope[..., self.spans[name].start] = 1 / self.inner.params[name]
            cov = cov * slope[..., None] * slope[..., None, :]
        is_limit = np.isnan(np.diagonal(cov, axis1=-2, axis2=-1)) & np.asarray(self.inner.converged)[..., None]
        return np.where(is_limit[..., None] | is_limit[..., None, :], 0.0, cov)

    def coefficients(self, labels: pd.Index | None) -> Coefficients:
        count = sum(design.rank for design in self.designs.values())
        kind = partial(CoefficientsAtLimits, limits=self.limits) if self.limits else Coefficients
        return kind(self.designs, self.estimate[..., :count], self.cov[..., :count, :count], labels=labels)

    def on_edge(self) -> np.ndarray:
        on_edge = (np.diagonal(self.cov, axis1=-2, axis2=-1) == 0) @ (self._transform != 0).T
        return on_edge | (self._marked(0.0) != 0)

    def covariance(self) -> np.ndarray:
        lacking = self.on_edge() | self._aliased
        return np.where(
            lacking[..., None] | lacking[..., None, :], np.nan, self._transform @ self.cov @ self._transform.T
        )

    def estimates(self) -> Estimates:
        values = self._values(self.estimate)
        stderr = np.where(self.on_edge() | self._aliased, np.nan, combine_errors(self._transform, self.cov))
        lower = np.where(
            np.arange(len(self._aliased)) < len(self._aliased) - len(self.model.response.scalars), -np.inf, 0.0
        )
        limits = (np.broadcast_to(limit, values.shape) for limit in (lower, np.inf))
        params, errors, below, above = map(self._leaves, (values, stderr, *limits))
        found = self.inner._estimates
        status = np.where((found.status == INTERIOR) & self.on_edge().any(-1), BOUNDARY, found.status)
        loglik = self.inner.loglik + self._correction
        return found._replace(
            values=params, stderr=errors, lower=below, upper=above, cov=None, loglik=loglik, status=status
        )

    def reported(self, leaves: list[Array]) -> Array:
        """What tables list, as a JAX function of the leaves of the estimator's parameters."""
        return self._transform @ self._vector(self.inner._layout.structure.unflatten(leaves))

    def last(self) -> Last:
        params, loglik = self.inner.last
        return Last(self._leaves(self._values(self._vector(params))), loglik + self._correction)

    @property
    def _correction(self) -> Any:
        """REML's prior is flat in the user's coefficients, not in the basis; and a barrier is no part of the model."""
        prior = self.designs["mean"].log_det if self.inner._layout.count(integrated=True) else 0.0
        return prior + (self.limits.gain if self.limits else 0.0)

    @cached_property
    def _transform(self) -> np.ndarray:
        scalars = np.eye(len(self.model.response.scalars))
        return linalg.block_diag(*(design.transform for design in self.designs.values()), scalars)

    @cached_property
    def _aliased(self) -> np.ndarray:
        return np.count_nonzero(self._transform, axis=1) == 0

    def _vector(self, params: dict[str, Any]) -> np.ndarray:
        xp, batch, constants = namespace(params), np.shape(self.inner.loglik), self.model.likelihood.constants
        with np.errstate(divide="ignore"):
            parts = {name: xp.log(params[name]) if name in constants else params[name] for name in self.spans}
        return xp.concatenate([xp.reshape(parts[n], (*batch, s.stop - s.start)) for n, s in self.spans.items()], -1)

    def _values(self, vector: np.ndarray) -> np.ndarray:
        return np.where(self._aliased, np.nan, self._marked(combine(self._transform, vector)))

    def _marked(self, values: Any) -> Any:
        return self.limits.mark(self._transform, values, self.cov) if self.limits else values

    def _leaves(self, values: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self.layout.entries, self.layout.spans, strict=True)
        return [values[..., span].reshape((*values.shape[:-1], *entry.shape)) for entry, span in pairs]
