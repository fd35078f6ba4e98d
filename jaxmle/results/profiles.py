"""Profile likelihoods of a fit's parameters, by name."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.inference import delta
from jaxmle.inference.ends import Surfaces, likelihood_ends
from jaxmle.inference.intervals import interval
from jaxmle.inference.profile import HigherPoint, Profiler
from jaxmle.numerics.arrays import Array
from jaxmle.problem import trees
from jaxmle.problem.messages import choose, listing, quietly, warn
from jaxmle.results.errors import HigherMaximumError
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.settings import double_precision

# So many datasets are profiled together.
FEWEST_IN_BATCH = 8


class Profiles:
    """`fit` is the `Fit` whose likelihood is profiled: for a formula model fitted by REML, its refit by ML.

    The entries of any `function` of the parameters take the parameters' place.
    """

    def __init__(self, fit: Any, function: Callable[[Any], Any] | None = None) -> None:
        fit._require_maximum("be profiled")
        _require_modelled_errors(fit)
        self.fit = fit = fit._by_ml()
        self.parameters, self.columns = fit._parameters, fit._columns
        self.names, self.is_integrated = self.parameters.names, self.parameters.is_unprofiled
        self.scales_of: Callable[[int], list[int]] = self.parameters.scales_of
        surface = fit._estimator.surface(fit._solution)
        if function is not None:
            of_tabled, tabled = _of_tabled(fit, function), surface.quantities
            surface = surface._replace(quantities=lambda z: of_tabled(tabled(z)))
            self.names, values, stderr = fit._derived(function)
            self.columns = np.array([values, stderr, np.full(len(values), -np.inf), np.full(len(values), np.inf)])
            self.is_integrated, self.scales_of = np.zeros(len(values), bool), lambda _: []
        self.profiler = Profiler(surface)
        self._known: dict[tuple[int, float], tuple[float, float]] = {}
        self._walked: dict[tuple[int, float], tuple[float, float]] = {}

    def index(self, name: str) -> int:
        index = choose("parameter", name, {known: k for k, known in enumerate(self.names)})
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
        if any(self.interval(scale, level)[0] == 0 for scale in self.scales_of(index)):
            return lower, upper  # Where a standard deviation can be zero, its correlations can be anything.
        if (index, level) not in self._known:
            walked = self._walked.get((index, level), (np.nan, np.nan))
            columns = estimate, stderr, lower, upper
            self._known[index, level] = interval(self.profiler, index, *columns, normal_quantile(level), walked)
        return self._known[index, level]

    def _walk_together(self, indices: Sequence[int], level: float) -> None:
        """Find the plain ends as one batch. An end at a limit, or one that is lost, is left to the tethered search."""
        surface, columns = self.profiler.surface, np.array(self.columns)
        wanted = np.isin(np.arange(columns.shape[1]), indices) & (columns[1] > 0) & ~self.is_integrated
        if not wanted.any() or surface.rounded or surface.conditions or self.fit._solution.is_on_kink:
            return
        surfaces = Surfaces.of(surface, self.profiler.top)
        ends = likelihood_ends(surfaces, columns[:, None], wanted[None], normal_quantile(level), tolerance=1e-6)[0]
        ends = np.where(ends == columns[2:].T, np.nan, ends)
        self._walked |= {(int(index), level): tuple(ends[index]) for index in np.flatnonzero(wanted)}

    def drops(self, indices: Sequence[int], targets: np.ndarray) -> np.ndarray:
        """The joint profile of some parameters at each row of `targets`."""
        ceilings = np.full(len(targets), np.inf)
        for scale in {scale for index in indices for scale in self.parameters.scales_of(index)} - set(indices):
            # Any correlation fits as well as a zero for either of its standard deviations.
            others = [k for k, index in enumerate(indices) if scale not in self.parameters.scales_of(index)]
            rows, places = np.unique(targets[:, others], axis=0, return_inverse=True)
            widths = np.ptp(rows, axis=0) / 1000
            at_zero = [self._without(scale, [indices[k] for k in others], row, widths) for row in rows]
            ceilings = np.minimum(ceilings, np.array(at_zero)[places.ravel()])
        centre = np.clip(self.columns[0][list(indices)], targets.min(0), targets.max(0))
        return self.profiler.drops(indices, targets, centre, ceilings, np.array(self.columns[2:])[:, list(indices)])

    def _without(self, scale: int, indices: list[int], targets: np.ndarray, widths: np.ndarray) -> float:
        """The drop where a standard deviation is zero, or infinity if that cannot be found."""
        width = 1e-4 * self.columns[0][scale]
        if not width:
            return np.inf if indices else 0.0
        point = self.profiler.read([scale, *indices], np.r_[0, targets], np.r_[width, widths], self.profiler.maximum)
        is_found = point.is_sound and point.values[0] < width
        return point.drop + point.slopes[1:] @ (targets - point.values[1:]) if is_found else np.inf

    def intervals(self, indices: Sequence[int], level: float) -> np.ndarray:
        self._walk_together(indices, level)
        ends = np.array([self.interval(index, level) for index in indices]).reshape(-1, 2)
        lacking = [k for k, pair in zip(indices, ends, strict=True) if np.isnan(pair).any() and self.moves(k)]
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
def profiling(fit: Any, function: Callable[[Any], Any] | None = None) -> Iterator[Profiles]:
    """A fit's profiles, in float64. One that rises above the fit raises `HigherMaximumError`."""
    with double_precision():
        profiles = Profiles(fit, function)
        try:
            yield profiles
        except HigherPoint as higher:
            better: Any = profiles.profiler.surface.refit(higher.z)
            raise HigherMaximumError(better, profiles.fit.loglik) from None


def profile_ends(result: Any, level: float, chosen: list[int]) -> np.ndarray:
    """The likelihood's intervals for the parameters at `chosen`, of a `Fit` or of each of some `Fits`."""
    if not result._solution.status.ndim:
        with profiling(result) as profiles:
            return profiles.intervals(chosen, level)
    _require_modelled_errors(result)
    fits, ends = result._by_ml(), np.full((len(result), len(chosen), 2), np.nan)
    if len(fits) >= FEWEST_IN_BATCH and not fits._parameters.is_unprofiled[chosen].any():
        estimate, stderr = fits._columns[:2]
        wanted = (fits.converged & ~fits._solution.is_on_kink)[:, None] & np.isin(np.arange(stderr.shape[-1]), chosen)
        with quietly():  # What the batch loses is tried again alone.
            ends = fits._intervals.profiled(level, chosen, wanted & (stderr != 0) & ~np.isnan(estimate))
        ends = np.where(stderr[:, chosen, None] == 0, estimate[:, chosen, None], ends)
    return _completed(result, ends, lambda fit: profile_ends(fit, level, chosen))


def _completed(result: Any, ends: np.ndarray, alone: Callable[[Any], np.ndarray]) -> np.ndarray:
    """The `ends` of many fits, with those of each fit that lacks any found `alone`."""
    outdone = []
    for k in np.flatnonzero(result.converged & np.isnan(ends).any((1, 2))):
        try:
            ends[k] = alone(result[k])
        except HigherMaximumError:
            ends[k] = np.nan
            outdone.append(str(result.labels[k]))
    if outdone:
        warn(f"Profiling found higher maxima for {listing(outdone)}, so those are NaN. Profile one alone to get it.")
    return ends


def derived_ends(result: Any, function: Callable[[Any], Any], count: int, level: float) -> np.ndarray:
    """The likelihood's intervals for the `count` entries of `function(params)`, of one fit or of each of many."""
    if not result._solution.status.ndim:
        with profiling(result, function) as profiles:
            return profiles.intervals(range(count), level)
    _require_modelled_errors(result)
    fits, ends = result._by_ml(), np.full((len(result), count, 2), np.nan)
    with double_precision(), quietly():  # What the batch loses is tried again alone.
        of_tabled, (_, values, stderr) = _of_tabled(fits, function), fits._derived(function)

        def find(_: np.ndarray, surfaces: Surfaces, **options: Any) -> np.ndarray:
            derived = surfaces._replace(quantities=lambda *arrays: of_tabled(surfaces.quantities(*arrays)))
            return likelihood_ends(derived, tolerance=1e-6, **options)

        if len(fits) >= FEWEST_IN_BATCH:
            columns = np.stack(np.broadcast_arrays(values, stderr, -np.inf, np.inf))
            ends = fits._intervals.of_likelihood(
                columns, (stderr > 0) & ~fits._solution.is_on_kink[:, None], level, find
            )
    return _completed(
        result, np.where(np.isfinite(ends), ends, np.nan), lambda fit: derived_ends(fit, function, count, level)
    )


def _of_tabled(fit: Any, function: Callable[[Any], Any]) -> Callable[[Array], Array]:
    """The entries of `function(params)` as one vector, from the vector of the parameters that tables list."""
    parameters, size = fit._parameters, len(fit._parameters.names)
    latents = [np.full(entry.shape, np.nan) for entry in parameters.layout.entries if entry.is_latent]

    def of_tabled(vector: Array) -> Array:
        leaves = trees.flatten(function(parameters.params_at(vector, latents)), "value", lambda _: False)[1]
        return jnp.concatenate([jnp.ravel(jnp.asarray(leaf, float)) for leaf in leaves])

    # NaN in place of what has no profile shows whether the function reads it.
    estimates = fit._columns[0].reshape(-1, size)[np.argmax(fit._solution.converged)]
    at_marked = delta.derive(of_tabled, np.where(parameters.is_unprofiled, np.nan, estimates), np.zeros((size, size)))[
        1
    ]
    at_estimates = fit._derived(function)[1].reshape(-1, len(at_marked))[np.argmax(fit._solution.converged)]
    if (np.isnan(at_marked) & ~np.isnan(at_estimates)).any():
        raise ValueError(
            "The function reads a latent, an effect that REML integrates out, or one of very many levels. Those have "
            "no profile, so leave method out."
        )
    return of_tabled


def _require_modelled_errors(result: Any) -> None:
    if result._estimator.is_sampled:
        raise ValueError("With sampling_weights there is no likelihood to profile. Use the default intervals.")
    if result._sandwich:
        raise ValueError("A profile takes the model at its word, which robust() does not. Profile the original fit.")
