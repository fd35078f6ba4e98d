"""The result of one fit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxmle.inference.meat import RobustOptions, SandwichKind
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.history import after_refit, history_of, recorded
from jaxmle.problem.messages import choose, listing, warn
from jaxmle.problem.options import generator, is_count
from jaxmle.results.fits import Fits, warn_of_failures
from jaxmle.results.result import Result
from jaxmle.results.summary import Summary, summarize
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.solver.status import Status, reported
from jaxmle.tracing.settings import double_precision

if TYPE_CHECKING:
    import pandas as pd


@immutable(eq=False, repr=False)
class Fit(Result):
    """The result of a fit, with its estimates, their errors, and the methods for inference.

    It is immutable, so a method such as `robust` returns a new fit. Keep it with `save`. A pickle only carries it
    between processes that run the same version of jaxmle.
    """

    @property
    def status(self) -> Status:
        """The kind of maximum, which is `interior`, `boundary` or `kink`. In a `FitError`, it says what failed."""
        return list(Status)[reported(self._solution.status, self._solution.cause)]

    @property
    def converged(self) -> bool:
        """Whether a local maximum was verified."""
        return bool(self._solution.converged)

    @property
    def cov(self) -> "pd.DataFrame":
        """The covariance of the estimates, labelled by parameter name."""
        import pandas as pd

        index = self._index(self._parameters.names)
        return pd.DataFrame(self._uncertainty.covariance(), index, index)

    def objective(self, values: Any = None) -> Array:
        """Return the log-likelihood that was maximized, without any penalty, as a pure JAX function of `values`.

        It is marginal where there are latents, and restricted after REML. It works under `jit`, `grad`, `hessian` and
        `vmap`, in the caller's precision: enable `jax.enable_x64()` to get the fit's digits.

        Args:
            values: A dict from some of the names in `cov` to values, or a tree shaped like `params`. The other
                parameters stay at their estimates.
        """
        return self._objective(values)

    @recorded()
    def robust(self, cluster: Any = None, *, strata: Any = None, kind: str = "HC0", lags: int | None = None) -> Self:
        """Return the same fit with a sandwich covariance, which holds even if the model's variances are wrong.

        Args:
            cluster: A label for each row, or a column's name. Rows with one label may be correlated. A list of two
                clusters both ways. A mixed model clusters by its outermost grouping factor unless told. The covariance
                of G clusters has the factor G / (G - 1). Tests are t on G - 1 degrees of freedom, or on fewer where the
                clusters' leverage would make the interval too short.
            strata: The same for the strata of a survey, within each of which the clusters or rows were drawn.
            kind: `"HC0"`; `"HC1"`, which allows for the number of estimates; `"HC3"`, which leaves out each row or
                cluster in turn; or `"CR2"`, which is unbiased, with Satterthwaite's degrees of freedom.
            lags: For one series in the order of its rows, Newey and West's errors with so many lags.
        """
        return self._robust(RobustOptions.read(cluster, strata, kind, lags))

    def bootstrap(
        self,
        n: int,
        seed: Any = None,
        *,
        method: str | None = None,
        cluster: Any = None,
        simulate: Callable[[Array, Any, Any], Any] | None = None,
    ) -> Fits:
        """Fit the model again to many replicates of the data, to see how the estimates vary.

        A replicate without a verified maximum gets its status and NaN estimates, and one warning counts them.

        Args:
            n: The number of replicates.
            seed: An integer or a JAX key.
            method: `"resample"` draws rows, or clusters, with replacement. `"parametric"` simulates from a ready-made
                model's fit, and is the default for mixed models.
            cluster: A label for each row or a column's name, to draw whole clusters.
            simulate: For a parametric bootstrap of any model, a JAX function of `(key, params, data)` that returns new
                data in the same shapes.

        Returns:
            A `Fits` with a member for each replicate. Its `confint()` gives percentile intervals.
        """
        if not is_count(n, 1):
            raise ValueError(f"The number of replicates must be a positive whole number, not {n!r}.")
        if simulate is not None and (cluster is not None or method not in (None, "parametric")):
            raise ValueError("simulate makes a parametric bootstrap, which draws no rows or clusters.")
        if simulate is not None:
            method = "parametric"
        elif method is None:
            method = "resample" if cluster is not None else self._estimator.usual_bootstrap()
        if method not in ("resample", "parametric") or (method == "parametric" and cluster is not None):
            raise ValueError(f"method must be 'resample', or 'parametric' without a cluster, not {method!r}.")
        self._require_maximum("be bootstrapped")
        entropy = int(generator(seed).integers(2**62))
        with double_precision():
            if simulate is not None:
                fits = self._estimator.simulated_by(simulate, self.params, n, entropy)
            elif method == "resample":
                fits = self._estimator.resampled(self._modelled, n, entropy, cluster)
            else:
                fits = self._estimator.simulated(self._solution, self._estimates, n, entropy)
        warn_of_failures(fits._solution.status, what="replicates")
        return replace(fits, _replicate_of=method)

    def refit(self, data: Any = None, fix: Mapping[str, Any] | None = None) -> Self:
        """Return a new fit of the same model, started from these estimates, with every wrapper and option as it was.

        After `robust`, the new fit has the same kind of sandwich. For other data, its labels must be columns' names.

        Args:
            data: Other data, in place of those fitted.
            fix: Values at which to hold some parameters, by their names in tables.
        """
        fit = self._estimator.refit(self._solution, self._estimates, data, fix)
        if self._sandwich and fit.status != Status.KINK and (options := self._options_to_repeat(data is not None)):
            fit = fit._robust(options)
        return after_refit(fit, self, data, fix)

    def by_level(self, name: str, column: Any) -> "pd.DataFrame":
        """Return a table of an array's estimates and errors, labelled by the levels whose codes index that array.

        Args:
            name: The array's name in `init`.
            column: The name of the categorical column of the data that indexes it.
        """
        import pandas as pd

        leaves = zip(self._parameters.layout.entries, self._values, self._estimates.stderr, strict=True)
        values, stderr = choose("parameter", name, {entry.name: pair for entry, *pair in leaves})
        labels = choose("categorical column", column, self._estimator.levels or {})
        if np.shape(values) != labels.shape:
            raise ValueError(f"{name} has shape {np.shape(values)}, but {column!r} has {len(labels):,} levels.")
        return pd.DataFrame({"estimate": values, "stderr": stderr}, labels.rename(column))

    def summary(self) -> Summary:
        """Return a report of the fit, which shows as text in a terminal and as HTML in a notebook."""
        table = self.table()
        if table["statistic"].isna().all():
            table = table.drop(columns=["statistic", "pvalue"])
        table = table.rename(columns={"statistic": "t" if "df" in table else "z"})
        return summarize(f"Fit by {self._method}: {self._verdict()}", self._facts(), {"": table}, self._notes())

    def __repr__(self) -> str:
        return f"<Fit by {self._method}: {self.status}, loglik {self.loglik:.8g}, params {self.params}>"

    @cached_property
    def _objective(self) -> Callable[[Any], Array]:
        self._require_maximum("have an objective")
        with jax.core.eval_context(), double_precision():  # The first call may come from inside a trace.
            return self._estimator.objective(self._solution, self._estimates)

    def _options_to_repeat(self, has_other_rows: bool) -> RobustOptions | None:
        """The options of the last call of `robust`, for a refit. None if they are lost, or do not suit its rows."""
        calls = history_of(self)
        if last := [call.arguments for call in calls if call.name == "robust"][-1:]:
            options = RobustOptions.read(**{"cluster": None, "strata": None, "kind": "HC0", "lags": None, **last[0]})
            is_by_name = all(isinstance(labels, str | None) for labels in (*options.clusters, options.strata))
            if is_by_name or not (has_other_rows or any(call.name == "__getitem__" for call in calls)):
                return options
        if self._sandwich and self._sandwich.kind != SandwichKind(is_sampled=self._estimator.is_sampled):
            warn("The options of robust() cannot be carried over to this refit, so call robust() on it again.")
            return None
        return RobustOptions()

    def _robust(self, options: RobustOptions) -> Self:
        self._require_maximum("have a sandwich covariance")
        if self.status == Status.KINK:
            raise ValueError("A sandwich needs the likelihood's curvature, which a kink hides. Use bootstrap().")
        return self._with_sandwich(options)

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
        if self._intervals.weak(0.95).any() and not (self._sandwich or self._is_confined):
            return ["lower and upper are the ends of 95% intervals: Wald's, or near a limit the likelihood's."]
        if self.converged:
            return ["lower and upper are the ends of 95% Wald intervals."]
        return ["Without a maximum there are no standard errors. Fitting these data alone raises the reason."]

    def _search_notes(self, bounds: str = "Rows whose mean is at its bound") -> list[str]:
        """What there is to say of any random starts, and of inequalities that bind: the user's, or else `bounds`."""
        notes = []
        if self._solution.starts is not None:
            climbs, maxima, highest = self._solution.starts
            found = "one maximum" if maxima == 1 else f"{maxima:,} maxima of distinct heights"
            notes.append(f"The climbs from {climbs:,} starts found {found}, and {highest:,} of them reached this one.")
            notes[-1] += " The others reached none." * bool(maxima == 1 and highest < climbs)
        if not (count := self._solution.binding):
            return notes
        what = "Inequalities that bind" if self._estimator.has_conditions else bounds
        return [
            *notes,
            f"{what}: {count:,}. The standard errors take that as given, and confint(method='profile') does not.",
        ]

    def _notes(self) -> list[str]:
        parameters, notes = self._parameters, self._interval_notes()
        entries, names = parameters.layout.entries, np.array(parameters.names, object)
        without_errors = listing(list(names[np.isnan(self._columns[1])]))
        if parameters.dimension > MOST_DENSE and not self._estimates.is_sparse:
            notes = [f"With more than {MOST_DENSE:,} parameters and no sparse Hessian, there are no standard errors."]
        elif self.status == Status.KINK:
            notes.append(f"The curvature gives no standard error for {without_errors}. Use a profile or the bootstrap.")
        elif self.status == Status.BOUNDARY and without_errors:
            notes.append(
                f"On the edge of a constraint: {without_errors}. The other standard errors are conditional on that."
            )
        notes += self._search_notes()
        if self._sandwich:
            notes.append(self._sandwich.note)
        if parameters.is_fixed.any():
            notes.append(f"Fixed: {listing(list(names[parameters.is_fixed]))}.")
        if effects := [entry.name for entry in entries if entry.is_integrated and not entry.is_latent]:
            notes.append(f"Integrated out by REML, and shown at the conditional mode: {listing(effects)}.")
        if latents := [f"{entry.name} ({entry.fixed.size:,})" for entry in entries if entry.is_latent]:
            notes.append(f"Latent, and integrated out: {listing(latents)}.")
        return notes + self._estimator.notes(self.params)
