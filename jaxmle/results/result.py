"""What the result of one fit shares with the result of many."""

import os
from collections.abc import Callable, Sequence
from dataclasses import field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxmle.inference import delta
from jaxmle.inference.latents import side_by_side
from jaxmle.inference.meat import RobustOptions, SandwichKind
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import listing
from jaxmle.problem.options import generator, require_flag
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.results.adjustment import adjusted
from jaxmle.results.estimates import Estimates
from jaxmle.results.estimator import Estimator
from jaxmle.results.intervals import Intervals
from jaxmle.results.laplace_check import LaplaceCheck, checked_by_sampling
from jaxmle.results.profiles import derived_ends, profile_ends
from jaxmle.results.sampling import joint_draws, require_draws
from jaxmle.results.uncertainty import Sandwich, Uncertainty
from jaxmle.results.wald import exponentiated, normal_quantile, wald_columns, wald_ends
from jaxmle.solver.solution import Solution, unless_failed
from jaxmle.tracing.settings import double_precision

if TYPE_CHECKING:
    import pandas as pd

_USUAL_LEVEL = 0.95


def frozen(array: Array) -> Array:
    """A read-only view, or a NumPy scalar."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view[()]


def require_level_first(level: Any) -> None:
    """R's `confint` takes the parameters' names where this one takes the level."""
    if isinstance(level, str | list | tuple):
        raise ValueError(
            f"confint's first argument is the level, such as 0.95, not {level!r}. Pass names= or method= by keyword."
        )
    normal_quantile(level)


@immutable(eq=False, repr=False)
class Result:
    """The members of `Fit` and `Fits`; in `Fits` each has a leading dataset axis.

    A result is the `Solution` that an `Estimator` found, and the `Estimates` there. A model's own kind of result only
    adds public methods: whatever else differs between models is asked of the estimator.
    """

    _estimator: Estimator
    _solution: Solution
    _estimates: Estimates
    _sandwich: Sandwich | None = field(default=None, kw_only=True)
    _replicate_of: str = field(default="", kw_only=True)  # the method of the bootstrap that made the data, if any
    _is_member: bool = field(default=False, kw_only=True)  # of many fits, whose estimates are NaN after a failure
    _pickled_ends: np.ndarray | None = field(default=None, kw_only=True)  # the default intervals at the usual level

    @property
    def params(self) -> Any:
        """The estimates, shaped like `init`."""
        return self._shaped(self._values)

    @property
    def stderr(self) -> Any:
        """The standard errors, shaped like `params`. They are 0 for a fixed entry, and NaN for one on an edge."""
        return self._shaped(self._estimates.stderr)

    @property
    def loglik(self) -> Array:
        """The maximized log-likelihood, without any penalty. It is restricted after REML, and marginal with latents."""
        return frozen(self._unless_failed(self._solution.loglik))

    @property
    def nobs(self) -> Array:
        """The number of observations, as BIC counts them.

        It is the length of the vector that `loglik` returns, or else the number of rows. With frequency weights it is
        their sum.
        """
        return frozen(np.round(self._estimates.nobs) if self._estimator.is_sampled else self._estimates.nobs)

    @property
    def aic(self) -> Array:
        """Akaike's information criterion, where lower is better. It is NaN with a penalty or sampling weights."""
        return 2 * self._parameter_count - 2 * self._criterion_loglik

    @property
    def aicc(self) -> Array:
        """AIC with the correction for a small sample, 2k(k + 1) / (n - k - 1) for k parameters and n = `nobs`.

        It is infinite unless n exceeds k + 1.
        """
        count = self._parameter_count
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.aic + 2 * count * (count + 1) / np.maximum(self.nobs - count - 1.0, 0.0)

    @property
    def bic(self) -> Array:
        """Schwarz's Bayesian information criterion. It is NaN with a penalty or sampling weights."""
        with np.errstate(divide="ignore"):
            return np.log(self.nobs) * self._parameter_count - 2 * self._criterion_loglik

    @property
    def steps(self) -> Array:
        """The number of Newton steps tried."""
        return frozen(self._solution.steps)

    def table(self, level: float = 0.95, *, exponentiate: bool = False, adjust: str | None = None) -> "pd.DataFrame":
        """Tabulate the estimates with their standard errors, Wald tests of zero and the default intervals of `confint`.

        Args:
            level: The coverage of the intervals.
            exponentiate: Give the exponentials, such as odds ratios, with their errors and intervals.
            adjust: A correction of the p-values, which is `"fdr"`, `"holm"` or `"bonferroni"`. In many fits, each name
                is corrected across the datasets.

        Returns:
            A DataFrame indexed by name, or by dataset and name, with the columns `estimate`, `stderr`, `statistic`,
            `pvalue`, `lower` and `upper`. Where the tests are t tests, it also has `df`.
        """
        table = self._table(level, self._parameters.chosen(None))
        return adjusted(exponentiated(table, exponentiate), adjust, self._labels)

    def confint(
        self, level: float = 0.95, method: str | None = None, *, names: str | Sequence[str] | None = None
    ) -> "pd.DataFrame":
        """Find a confidence interval for each parameter.

        `"wald"` intervals are formed on the unconstrained scale. `"profile"` intervals hold the values that a
        likelihood-ratio test accepts, and end at a constraint's limit or at infinity if it rejects none. By default, an
        estimate on a limit or near one gets the test's interval, and the others get Wald's.

        Args:
            level: The coverage of the intervals.
            method: `"wald"`, `"profile"`, or None for the default.
            names: The parameters to report. An array's name stands for all its entries. The default is all.

        Returns:
            A DataFrame indexed by name, with the columns `lower` and `upper`.

        Raises:
            HigherMaximumError: A profile rose above the fit. The error carries the better fit.
        """
        import pandas as pd

        require_level_first(level)
        if method not in (None, "wald", "profile"):
            raise ValueError(f"method must be 'wald' or 'profile', or for a bootstrap 'percentile', not {method!r}.")
        chosen = self._parameters.chosen(names)
        if method == "wald":
            ends = wald_ends(self._columns[..., chosen], level, self._df_of(chosen))
        else:
            ends = profile_ends(self, level, chosen) if method else self._default_ends(level, chosen)
        index = self._index([self._parameters.names[k] for k in chosen])
        return pd.DataFrame(ends.reshape(-1, 2), index, ["lower", "upper"])

    def derive(
        self,
        function: Callable[[Any], Any],
        level: float = 0.95,
        *,
        method: str | None = None,
        bias_correct: bool = False,
    ) -> "pd.DataFrame":
        """Estimate any function of the parameters, with standard errors by the delta method.

        Args:
            function: A JAX function of `params` that returns a number, an array, or a dict of them. If it reads
                latents, the errors count both their conditional errors and those of the parameters.
            level: The coverage of the intervals.
            method: `"profile"` gives the intervals that a likelihood-ratio test accepts, as in `confint`.
            bias_correct: Estimate a function of latents by its mean given the data, and not by its value at their mode.

        Returns:
            A DataFrame like that of `table`, with a row for each value of the function.
        """
        import pandas as pd

        if not callable(function):
            raise TypeError(f"derive takes a function of the parameters, such as lambda p: p['mu'], not {function!r}.")
        if method not in (None, "wald", "profile"):
            raise ValueError(f"method must be 'wald' or 'profile', not {method!r}.")
        with double_precision():
            names, values, stderr = self._derived(function, require_flag("bias_correct", bias_correct))
            df = self._derived_df(function)
        columns = wald_columns(values, stderr, np.array(-np.inf), np.array(np.inf), level, df)
        if method == "profile":
            columns["lower"], columns["upper"] = np.moveaxis(derived_ends(self, function, len(names), level), -1, 0)
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, self._index(names))

    def sample(self, n: int, seed: Any = None) -> Any:
        """Return `n` draws of the parameters and latents from their joint normal approximation, shaped like `params`.

        Each array has a further first axis of length `n`. The draws are normal on the unconstrained scale, with the
        covariance of `cov`, and meet every constraint. An estimate on an edge stays there.

        Args:
            n: The number of draws.
            seed: An integer or a JAX key. By default, the draws differ from call to call.
        """
        with double_precision():
            return self._parameters.tree(joint_draws(self, require_draws(n), generator(seed)))

    def check_laplace(self, draws: int = 1000, seed: Any = None) -> LaplaceCheck:
        """Check the integral over the latents or random effects by importance sampling from Laplace's approximation.

        If the weights are too uneven to trust, a warning says so.

        Args:
            draws: The number of draws, at least 20.
            seed: An integer or a JAX key. By default, the draws differ from call to call.

        Returns:
            A `LaplaceCheck`, with the log-likelihood that the draws give and how far that would move each estimate.
        """
        with double_precision():
            return checked_by_sampling(self, draws, int(generator(seed).integers(2**62)))

    def save(self, path: "str | os.PathLike[str]", *, data: bool = True) -> None:
        """Write a file that `jaxmle.load` opens, in this release and in every later one.

        It holds the results, the calls that led to them, and the columns that a formula reads. It holds no function of
        yours, and not the data of a hand-written likelihood.

        Args:
            path: The file's name, as text or a path. The file is a zip, and replaces any that has that name.
            data: False leaves out the rows, and every other array of data.
        """
        from jaxmle.storage.saving import save  # It needs pandas.

        save(self, path, require_flag("data", data))

    def __getstate__(self) -> dict[str, Any]:
        """Where a pickle cannot hold the log-likelihood, it holds the intervals that need it."""
        state = {member.name: getattr(self, member.name) for member in fields(self)}
        state["_estimator"], loses_likelihood = self._estimator.for_pickle(self._solution)
        if loses_likelihood and self._pickled_ends is None and self._intervals.weak(_USUAL_LEVEL).any():
            state["_pickled_ends"] = self._default_ends(_USUAL_LEVEL, self._parameters.chosen(None))
        return state

    @property
    def _parameters(self) -> ParameterMap:
        return self._estimator.parameters

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        return self._estimator.uncertainty(self._solution, self._estimates, self._sandwich)

    @property
    def _intervals(self) -> Intervals:
        has_likelihood = not (self._replicate_of or self._sandwich or self._is_confined)
        return Intervals(self._estimator, self._solution, self._columns, self._uncertainty.parameter_df, has_likelihood)

    @property
    def _is_confined(self) -> bool:
        """Whether the fit has the user's conditions, or lies on a bound of its link."""
        return self._estimator.has_conditions or bool(np.any(self._solution.binding))

    @property
    def _labels(self) -> "pd.Index | None":
        """Of the datasets, if there are many."""
        import pandas as pd

        if not self._solution.status.ndim:
            return None
        labels = self._estimator.labels
        return pd.RangeIndex(len(self._solution.status), name="dataset") if labels is None else labels

    @property
    def _values(self) -> list[Array]:
        return self._unless_failed(self._estimates.values)

    @property
    def _columns(self) -> np.ndarray:
        """The estimates, standard errors, lower limits and upper limits of the entries that tables list."""
        return np.stack([self._parameters.tabled(leaves) for leaves in (self._values, *self._estimates[1:4])])

    @property
    def _parameter_count(self) -> Any:
        redundant = 0 if self._solution.redundant is None else self._solution.redundant[()]
        return (
            np.nan if self._estimator.is_penalized or self._estimator.is_sampled else self._parameters.count - redundant
        )

    @property
    def _criterion_loglik(self) -> Array:
        return self._unless_failed(np.asarray(self._estimator.criterion_loglik(self._solution)))

    @property
    def _method(self) -> str:
        """With the way in which any latents were integrated out."""
        if self._solution.nodes is None:
            return self._estimator.method
        nodes = np.ravel(self._solution.nodes)
        rules = sorted(set(nodes.tolist()) - {1})
        name = f"quadrature with {listing(list(map(str, rules)))} nodes"
        if (nodes == 1).any():
            name = f"Laplace, and for {(nodes > 1).sum():,} {name}" if rules else "Laplace"
        return f"{self._estimator.method} ({name})"

    def _by_ml(self) -> Self:
        """The fit to compare across fixed effects, and to profile: without REML, if the model can be fitted so."""
        by_ml = self._estimator.by_ml()
        return self if by_ml is None else by_ml

    @property
    def _modelled(self) -> Solution:
        """The solution with the model's own errors, which a regression's sandwich replaces."""
        return (self._sandwich and self._sandwich.modelled) or self._solution

    def _by_design(self) -> Self:
        """The fit with the errors that it reports by default: under sampling weights, those of independent rows."""
        if not self._estimator.is_sampled:
            return self
        if self._solution.status.ndim or not self._solution.is_on_kink:
            return self._with_sandwich(RobustOptions())
        # A kink hides the curvature that a sandwich needs, and the model's own errors would be wrong.
        solution, estimates = self._solution, self._estimates
        root, stderr, cov = jax.tree.map(lambda leaf: leaf * np.nan, (solution.root, estimates.stderr, estimates.cov))
        solution, estimates = solution._replace(root=root), estimates._replace(stderr=stderr, cov=cov)
        sandwich = Sandwich(SandwichKind(is_sampled=True))
        return replace(self, _solution=solution, _estimates=estimates, _sandwich=sandwich)

    def _with_sandwich(self, options: RobustOptions) -> Self:
        with double_precision():
            found = self._estimator.with_sandwich(self._modelled, self._estimates, options)
        return replace(self, _solution=found[0], _estimates=found[1], _sandwich=found[2], _pickled_ends=None)

    def _unless_failed(self, tree: Any) -> Any:
        """The fit that a `FitError` carries shows where it ended, but one of many fits does not."""
        is_alone = not (self._is_member or self._solution.status.ndim)
        return tree if is_alone else unless_failed(tree, np.asarray(self._solution.converged))

    def _shaped(self, leaves: Sequence[Array]) -> Any:
        return self._parameters.tree(list(map(frozen, leaves)))

    def _derived(
        self, function: Callable[[Any], Any], bias_correct: bool = False
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The names, values and standard errors of the entries of `function(params)`."""
        parameters, solution = self._parameters, self._solution
        estimate = parameters.tabled(self._values)
        latents = [np.zeros(entry.shape) for entry in parameters.layout.entries if entry.is_latent]
        at = lambda vector, *given: function(parameters.params_at(vector, given or latents))
        if not latents or len(delta.trace_named(at, [np.zeros(estimate.shape[-1]), *latents])[1].used) == 1:
            return delta.derive(at, estimate, self._uncertainty.covariance(), solution.is_on_kink)
        if solution.status.ndim:
            fits: Any = self
            found = {k: fits[k]._derived(function, bias_correct) for k in np.flatnonzero(solution.converged)}
            return side_by_side(found, len(solution.status))
        if not solution.converged:
            raise ValueError("A fit with no maximum cannot have errors for its latents.")
        robust = self._estimates if self._sandwich else None
        return self._estimator.derive_with_latents(solution, robust, function, bias_correct)

    def _derived_df(self, function: Callable[[Any], Any]) -> np.ndarray | None:
        """The degrees of freedom of the entries of `function(params)`. Any latents count as known."""
        if not self._uncertainty.has_contrast_df:
            return self._uncertainty.derived_df
        latents = [np.zeros(entry.shape) for entry in self._parameters.layout.entries if entry.is_latent]
        at = lambda vector: function(self._parameters.params_at(vector, latents))
        slopes = delta.linearized(at, self._parameters.tabled(self._values))[2]
        return self._uncertainty.degrees(np.where(np.isfinite(slopes), slopes, 0.0))

    def _df_of(self, chosen: list[int]) -> np.ndarray | None:
        df = self._uncertainty.parameter_df
        return df if df is None or df.shape[-1] == 1 else df[..., chosen]

    def _table(self, level: float, chosen: list[int]) -> "pd.DataFrame":
        import pandas as pd

        values, stderr, lower, upper = self._columns[..., chosen]
        columns = wald_columns(values, stderr, lower, upper, level, self._df_of(chosen))
        columns["lower"], columns["upper"] = np.moveaxis(self._default_ends(level, chosen), -1, 0)
        index = self._index([self._parameters.names[k] for k in chosen])
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, index)

    def _default_ends(self, level: float, chosen: list[int]) -> np.ndarray:
        if self._pickled_ends is not None and level == _USUAL_LEVEL:
            return self._pickled_ends[..., chosen, :]
        return self._intervals.default(level, chosen)

    def _index(self, names: "Sequence[str] | pd.Index") -> "pd.Index":
        """For a table with a row for each name; of many fits, for each dataset and name."""
        import pandas as pd

        inner = pd.Index(names)
        if (labels := self._labels) is None:
            return inner
        outer = labels.repeat(len(inner))
        levels = [*(outer.get_level_values(k) for k in range(outer.nlevels)), np.tile(inner, len(labels))]
        return pd.MultiIndex.from_arrays(levels, names=[*labels.names, inner.name or "name"])
