"""Profile likelihoods of a fit's parameters, by name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxmle.inference.intervals import interval
from jaxmle.inference.profile import HigherPoint, Profiler
from jaxmle.problem.messages import choose, listing, warn
from jaxmle.results.errors import HigherMaximumError
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.settings import double_precision


class Profiles:
    """`fit` is the `Fit` whose likelihood is profiled: for a formula model fitted by REML, its refit by ML."""

    def __init__(self, fit: Any) -> None:
        fit._require_maximum("be profiled")
        if fit._sandwich_note:
            raise ValueError(
                "A profile takes the model at its word, which robust() does not. Profile the original fit."
            )
        self.fit = fit = fit._by_ml()
        self.names, self.columns = fit._names(), [fit._tabled(leaves) for leaves in fit._estimates[:4]]
        self.is_integrated = fit._unprofiled()
        self.profiler = Profiler(fit._surface())
        self._known: dict[tuple[int, float], tuple[float, float]] = {}

    def index(self, name: str) -> int:
        index = choose("parameter", name, {each: k for k, each in enumerate(self.names)})
        if self.is_integrated[index]:
            raise ValueError(_INTEGRATED.format(name))
        if self.columns[1][index] == 0 or not self.moves(index):
            raise ValueError(f"{name} is fixed or aliased, so it has no profile.")
        return index

    def moves(self, index: int) -> bool:
        estimate, _, lower, _ = (column[index] for column in self.columns)
        return not (np.isnan(estimate) and lower == -np.inf)

    def interval(self, index: int, level: float) -> tuple[float, float]:
        estimate, stderr, lower, upper = (column[index] for column in self.columns)
        if stderr == 0:
            return estimate, estimate
        if self.is_integrated[index] or not self.moves(index):
            return np.nan, np.nan
        if any(self.interval(scale, level)[0] == 0 for scale in self.fit._scales_of(index)):
            return lower, upper  # Where a standard deviation can be zero, its correlations can be anything.
        if (index, level) not in self._known:
            reach = normal_quantile(level)
            self._known[index, level] = interval(self.profiler, index, estimate, stderr, lower, upper, reach)
        return self._known[index, level]

    def drops(self, index: int, grid: np.ndarray) -> np.ndarray:
        """The profile along a grid. Any correlation fits as well as a zero for either of its standard deviations."""
        estimates, profiler = self.columns[0], self.profiler
        drops = profiler.drops([index], grid[:, None], np.clip(estimates[index], grid[0], grid[-1]))
        for scale in self.fit._scales_of(index):
            width = 1e-4 * estimates[[scale]]
            if not width.all():
                return np.zeros_like(drops)
            at_zero = profiler.read([scale], np.zeros(1), width, profiler.maximum)
            drops = np.minimum(drops, at_zero.drop) if at_zero.is_sound and at_zero.values < width else drops
        return drops

    def intervals(self, indices: Sequence[int], level: float) -> np.ndarray:
        ends = np.array([self.interval(index, level) for index in indices]).reshape(-1, 2)
        lacking = [k for k, own in zip(indices, ends, strict=True) if np.isnan(own).any() and self.moves(k)]
        if integrated := [self.names[k] for k in lacking if self.is_integrated[k]]:
            warn(_INTEGRATED.format(listing(integrated)))
        if lost := [self.names[k] for k in lacking if not self.is_integrated[k]]:
            warn(
                f"An end of the interval for {listing(lost)} is NaN: on the way there, the likelihood stopped being "
                "finite or smooth, or the other parameters reached no maximum."
            )
        return ends


_INTEGRATED = "REML integrates {} out, or it is one of very many levels, so it has no profile. Use the Wald interval."


@contextmanager
def profiling(fit: Any) -> Iterator[Profiles]:
    """A fit's profiles, in float64. One that rises above the fit raises `HigherMaximumError`."""
    with double_precision():
        profiles = Profiles(fit)
        try:
            yield profiles
        except HigherPoint as higher:
            better: Any = profiles.profiler.surface.refit(higher.z)
            raise HigherMaximumError(better, profiles.fit.loglik) from None
