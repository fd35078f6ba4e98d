"""The `Estimator` of a named distribution: a hand-written likelihood that also knows its family and its sample."""

from collections.abc import Callable, Mapping
from dataclasses import field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmle.families.censoring import Sample
from jaxmle.families.names import FAMILIES
from jaxmle.fitting.estimator import LikelihoodEstimator
from jaxmle.inference.bootstrap import Lazy, fit_replicates
from jaxmle.inference.record import DataIdentity, mark
from jaxmle.models.distributions.fits import DistributionFit, DistributionFits, method_of
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.results.estimates import Estimates, report
from jaxmle.results.estimator import Estimator
from jaxmle.results.result import Result
from jaxmle.solver.solution import Solution
from jaxmle.tracing.compiled import compiled


class Origin(NamedTuple):
    """What a fit remembers of its model."""

    family: str
    trials: np.ndarray | None  # the distinct values
    notes: list[str]
    sample: Sample | None  # None for many datasets
    on_other: Callable[[Any], Any] | None = None  # the model of other values, unless its options are by row


def as_distribution(result: Result, origin: Origin, **changes: Any) -> Any:
    """Convert a result of `fit` or `fit_many` on a family's likelihood to a `DistributionFit` or `DistributionFits`.

    `changes` replace fields of its estimator.
    """
    plain = {member.name: getattr(result._estimator, member.name) for member in fields(LikelihoodEstimator)}
    estimator = DistributionEstimator(**plain | changes, origin=origin)
    return estimator.result(result._solution, result._estimates, _sandwich=result._sandwich)


@immutable(eq=False)
class DistributionEstimator(LikelihoodEstimator):
    """Refits, simulates and compares the fits of one family to a sample."""

    origin: Origin = field(kw_only=True)

    @cached_property
    def parameters(self) -> ParameterMap:
        return ParameterMap.of(self.layout, FAMILIES[self.family].vanishing)

    @property
    def method(self) -> str:
        return f"{super().method} ({self.family})"

    @property
    def family(self) -> str:
        return self.origin.family

    @property
    def sample(self) -> Sample:
        if self.origin.sample is None:
            raise ValueError("This needs the sample, which one of many fits does not keep. Fit that dataset alone.")
        return self.origin.sample

    def notes(self, params: Any) -> list[str]:
        return [*self.origin.notes, *FAMILIES[self.family].caveats(params)]

    def result(self, solution: Solution, estimates: Estimates, **fields: Any) -> Any:
        return (DistributionFits if solution.status.ndim else DistributionFit)(self, solution, estimates, **fields)

    @property
    def identity(self) -> DataIdentity:
        identity, sample = super().identity, self.origin.sample
        is_censored = "exact" in identity.arrays
        if is_censored and sample is not None:  # The columns of the fit are cut down to the family's support.
            identity = identity._replace(arrays={"lower": mark(sample.bounds[0]), "upper": mark(sample.bounds[1])})
        return identity._replace(is_discrete=FAMILIES[self.family].support.discrete, is_censored=is_censored)

    def why_not_within(self, full: Estimator) -> str | None:
        ours, theirs = (any(name.startswith("window_") for name in fit.identity.arrays) for fit in (self, full))
        return "only one is truncated" if ours != theirs else None

    def problem(self, member: int | None) -> None:
        """There is none to show, since the likelihood is no function of the user's."""

    def refit(self, solution: Solution, estimates: Estimates, data: Any, fix: Mapping[str, Any] | None) -> Any:
        origin = self.origin
        if data is not None:
            if origin.on_other is None:
                raise ValueError(
                    "The weights, trials or truncation belong to the old values. Call distribution() anew."
                )
            origin = origin.on_other(data)._origin()
            assert origin.sample is not None
            origin.sample.check(origin.family)
            data = origin.sample.columns()
        return as_distribution(super().refit(solution, estimates, data, fix), origin)

    def simulated(self, solution: Solution, estimates: Estimates, count: int, entropy: int) -> Any:
        """Fits to `count` samples drawn from the fitted distribution, within any range of truncation."""
        source = self.dense_source
        problem = source.problem
        columns = dict(zip(problem.data.names, problem.data.arrays, strict=True))
        if "exact" in columns or problem.weights is not None:
            raise ValueError(
                "A parametric bootstrap needs a row for each value, and has no model of censoring. "
                "Use method='resample'."
            )
        member, below, above = self.within_window(self.parameters.tree(estimates.values))

        def draw(replicate: int) -> np.ndarray:
            shares = np.random.default_rng([entropy, replicate]).uniform(below, above, len(columns["x"]))
            return member("quantile", shares)

        arrays = {problem.data.names.index("x"): Lazy(draw)}
        replicates = fit_replicates(source, problem.traced, arrays, None, count, report)
        return self.of_replicates().result(*replicates)

    def of_replicates(self) -> Self:
        return replace(super().of_replicates(), origin=self.origin._replace(sample=None))

    def within_window(self, params: Any) -> tuple[Callable[[str, Any], np.ndarray], np.ndarray, np.ndarray]:
        """The fitted distribution's methods by name, and its probability up to each end of the recorded range."""
        (lower, upper), trials = self.sample.window, self.sample.trials
        params = params | ({} if trials is None else {"trials": trials if np.ptp(trials) else np.ravel(trials)[0]})

        def member(method: str, points: Any) -> np.ndarray:
            return np.asarray(compiled(method_of, self.family, method)(params, points))

        lower = np.ceil(lower) - 1 if FAMILIES[self.family].support.discrete else lower
        return member, np.exp(member("logcdf", lower)), np.exp(member("logcdf", upper))
