"""The result of one fit."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxmle.inference.bootstrap import generator, resample
from jaxmle.inference.latents import Conditional
from jaxmle.inference.profile import Surface
from jaxmle.inference.sandwich import sandwich_root
from jaxmle.inference.source import Source
from jaxmle.problem.messages import choose, listing
from jaxmle.results.estimated import Estimated
from jaxmle.results.estimates import estimate, with_root
from jaxmle.results.fits import Fits, warn_of_failures
from jaxmle.results.profiles import profiling
from jaxmle.results.summary import Summary, summarize
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.solver.status import BOUNDARY, Status, reported
from jaxmle.tracing.settings import double_precision

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimated):
    """An immutable fit. A pickle of it is transport within one version of jaxmle, not a storage format."""

    _pickled_latents: Conditional | None = field(default=None, kw_only=True)

    @property
    def status(self) -> Status:
        """`interior`, `boundary` or `kink`; on the fit that a `FitError` carries, why there is no maximum."""
        return list(Status)[reported(self._estimates.status, self._estimates.cause)]

    @property
    def converged(self) -> bool:
        """Whether a local maximum was verified."""
        return bool(self._estimates.status <= BOUNDARY)

    @property
    def cov(self) -> "pd.DataFrame":
        """The covariance of the estimates, labelled by parameter name."""
        import pandas as pd

        return pd.DataFrame(self._covariance(), self._index(), self._index())

    def robust(self, cluster: Any = None) -> Self:
        """The same fit with a sandwich covariance, which holds even if the model's variances are wrong.

        Args:
            cluster: A label for each row. Rows with one label may be correlated. The covariance is HC0, times
                G / (G - 1) for G clusters, and tests are t on G - 1 degrees of freedom. A mixed model clusters by its
                outermost grouping factor unless told.
        """
        self._require_maximum("have a sandwich covariance")
        if self.status == Status.KINK:
            raise ValueError("A sandwich needs the likelihood's curvature, which a kink hides. Use bootstrap().")
        with double_precision():
            robust, clusters = self._sandwich(cluster)
        source = "the rows' scores (HC0)" if clusters is None else f"the scores of {clusters:,} clusters"
        note = f"Standard errors are robust: a sandwich from {source}."
        df = None if clusters is None else np.float64(clusters - 1)
        return replace(robust, _sandwich_note=note, _cluster_df=df, _pickled_ends=None)

    def bootstrap(self, n: int, seed: Any = None, *, method: str | None = None, cluster: Any = None) -> Fits:
        """Fit `n` replicates of the data. The result's `confint()` gives percentile intervals.

        A replicate without a verified maximum gets its status and NaN estimates, and one warning counts them.

        Args:
            seed: An integer or a JAX key.
            method: `"resample"` draws rows, or clusters, with replacement. `"parametric"` simulates from a ready-made
                model's fit, and is the default for mixed models.
            cluster: A label for each row, to draw whole clusters.
        """
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"The number of replicates must be a positive whole number, not {n!r}.")
        if method is None:
            method = "resample" if cluster is not None else self._usual_bootstrap
        if method not in ("resample", "parametric") or (method == "parametric" and cluster is not None):
            raise ValueError(f"method must be 'resample', or 'parametric' without a cluster, not {method!r}.")
        self._require_maximum("be bootstrapped")
        entropy = int(generator(seed).integers(2**62))
        with double_precision():
            fits = self._resampled(n, entropy, cluster) if method == "resample" else self._simulated(n, entropy)
        warn_of_failures(fits._estimates.status, what="replicates")
        return replace(fits, _replicate_of=method)

    def refit(self, data: Any = None, fix: Mapping[str, Any] | None = None) -> Self:
        """Fit again from these estimates, with every wrapper and option as it was.

        Args:
            data: Other data, in place of those fitted.
            fix: Values at which to hold some parameters, by their names in tables.
        """
        with double_precision():
            source = self._kept_record.source
        return source.call.again(source, self._estimates.values, data, fix)

    def by_level(self, name: str, column: Any) -> "pd.DataFrame":
        """The estimates and errors of an array that the codes of a categorical `column` index, by label."""
        import pandas as pd

        leaves = zip(self._layout.entries, *self._estimates[:2], strict=True)
        values, stderr = choose("parameter", name, {entry.name: own for entry, *own in leaves})
        labels = choose("categorical column", column, self._levels)
        if np.shape(values) != labels.shape:
            raise ValueError(f"{name} has shape {np.shape(values)}, but {column!r} has {len(labels):,} levels.")
        return pd.DataFrame({"estimate": values, "stderr": stderr}, labels.rename(column))

    def summary(self) -> Summary:
        """A report: text in a terminal, HTML in a notebook."""
        table = self.table()
        if table["statistic"].isna().all():
            table = table.drop(columns=["statistic", "pvalue"])
        table = table.rename(columns={"statistic": "t" if "df" in table else "z"})
        return summarize(f"Fit by {self._method}: {self._verdict()}", self._facts(), {"": table}, self._notes())

    def __repr__(self) -> str:
        return f"<Fit by {self._method}: {self.status}, loglik {self.loglik:.8g}, params {self.params}>"

    def __getstate__(self) -> dict[str, Any]:
        """With the latents' conditional distribution, which `derive` would otherwise take from the log-likelihood."""
        state = super().__getstate__()
        if self._pickled_latents is None and self.converged and any(entry.is_latent for entry in self._layout.entries):
            # If the data have changed, or are in other processes, the copy's `derive` refuses as this one's does.
            with suppress(ValueError), double_precision():
                return state | {"_pickled_latents": Conditional.of(self._source)}
        return state

    # What a ready-made model overrides to report its inference in its own terms.

    def _surface(self) -> Surface:
        return self._source.surface(self._tabled, self._solved_as)

    def _sandwich(self, cluster: Any) -> tuple[Self, int | None]:
        """The fit with the new covariance, and the number of clusters."""
        source = self._source
        root, clusters = sandwich_root(source, cluster)
        found = with_root(self._layout, source.problem.settings, source.solution, source.nobs, root)
        return replace(self, _estimates=self._estimates._replace(stderr=found.stderr, cov=found.cov)), clusters

    def _resampled(self, count: int, entropy: int, cluster: Any) -> Fits:
        found = resample(self._source, count, entropy, cluster, estimate)
        return Fits.of(self._layout, found, self._is_penalized, None, Fit)

    def _simulated(self, count: int, entropy: int) -> Fits:
        raise ValueError(
            "A parametric bootstrap needs a model that can simulate, which a log-likelihood alone cannot. "
            "Simulate datasets from fit.params and pass them to fit_many."
        )

    @property
    def _usual_bootstrap(self) -> str:
        return "resample"

    @property
    def _source(self) -> Source:
        if self._layout.outer > MOST_DENSE:
            raise ValueError(
                f"This needs a dense Hessian, and so at most {MOST_DENSE:,} parameters; the fit has "
                f"{self._layout.outer:,}. For the levels of a factor, use predictor()."
            )
        return self._kept_record.source

    def _derived_with_latents(self, function: Callable[[Any], Any]) -> tuple[list[str], np.ndarray, np.ndarray]:
        self._require_maximum("have errors for its latents")
        return (self._pickled_latents or Conditional.of(self._source)).derive(function)

    def _by_rule(self, nodes: int) -> Self:
        """The same fit with its latents integrated over so many nodes."""
        source = self._kept_record.source
        call = source.call._replace(options={**source.call.options, "quadrature": nodes})
        return call.again(source, self._estimates.values, None, None)

    def _solved_as(self, source: Source) -> Self:
        found = estimate(self._layout, source.problem.settings, source.solution, source.nobs)
        return replace(self, _estimates=found._replace(nodes=self._estimates.nodes), _record=source.record)

    def _profile_ends(self, level: float, chosen: list[int]) -> np.ndarray:
        with profiling(self) as profiles:
            return profiles.intervals(chosen, level)

    def _require_maximum(self, purpose: str) -> None:
        if not self.converged:
            raise ValueError(f"A fit with no maximum ({self.status}) cannot {purpose}.")

    def _verdict(self) -> str:
        if self.converged:
            return "interior maximum" if self.status == Status.INTERIOR else f"maximum on a {self.status}"
        return f"NO MAXIMUM ({self.status})"

    def _facts(self) -> dict[str, Any]:
        nobs = int(self.nobs) if self.nobs % 1 == 0 else self.nobs
        return {"observations": nobs, "log-likelihood": self.loglik, "AIC": self.aic, "BIC": self.bic}

    def _interval_notes(self) -> list[str]:
        if self._weak(0.95).any() and not self._sandwich_note:
            return ["lower and upper are the ends of 95% intervals: Wald's, or near a limit the likelihood's."]
        if self.converged:
            return ["lower and upper are the ends of 95% Wald intervals."]
        return ["Without a maximum there are no standard errors. Fitting these data alone raises the reason."]

    def _notes(self) -> list[str]:
        entries, names = self._layout.entries, np.array(self._names(), object)
        notes = self._interval_notes()
        if self._layout.outer > MOST_DENSE and not self._estimates.is_sparse:
            notes = [f"With more than {MOST_DENSE:,} parameters and no sparse Hessian, there are no standard errors."]
        elif self.status == Status.KINK:
            pinned = listing(list(names[np.isnan(self._tabled(self._estimates.stderr))]))
            notes.append(f"The curvature gives no standard error for {pinned}. Use a profile or the bootstrap.")
        elif self.status == Status.BOUNDARY:
            on_edge = listing(list(names[np.isnan(self._tabled(self._estimates.stderr))]))
            notes.append(f"On the edge of a constraint: {on_edge}. The other standard errors are conditional on that.")
        notes += filter(None, [self._sandwich_note])
        is_fixed = self._tabled([entry.fixed for entry in entries])
        if is_fixed.any():
            notes.append(f"Fixed: {listing(list(names[is_fixed]))}.")
        if effects := [entry.name for entry in entries if entry.is_integrated and not entry.is_latent]:
            notes.append(f"Integrated out by REML, and shown at the conditional mode: {listing(effects)}.")
        if latents := [f"{entry.name} ({entry.fixed.size:,})" for entry in entries if entry.is_latent]:
            notes.append(f"Latent, and integrated out: {listing(latents)}.")
        return notes
