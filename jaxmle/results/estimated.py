"""What the result of one fit shares with the result of many."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxmle.inference import delta
from jaxmle.inference.ends import Surfaces, Work, likelihood_ends
from jaxmle.inference.members import RecordOfMany
from jaxmle.inference.record import Identity, Record
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.problem.constraints import Covariance
from jaxmle.problem.messages import listing, warn
from jaxmle.problem.parameters import Layout
from jaxmle.problem.trees import is_within
from jaxmle.results.adjustment import adjusted
from jaxmle.results.estimates import Estimates, estimate, inverse_block
from jaxmle.results.wald import cautious_ends, exponentiated, is_weak, normal_quantile, wald_columns, wald_ends
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.solver.status import BOUNDARY
from jaxmle.tracing.settings import double_precision

if TYPE_CHECKING:
    import pandas as pd

_NO_DATA = "This needs the data, which a bootstrap's replicates do not keep. Use the original fit."
_USUAL_LEVEL = 0.95
MOST_IN_COV = 10_000
# The most for the number of likelihood intervals times the square of the number of parameters.
_MOST_WORK = 10**6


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


@dataclass(frozen=True, eq=False, repr=False)
class Estimated:
    """The members of `Fit` and `Fits`; in `Fits` each has a leading dataset axis."""

    _layout: Layout
    _estimates: Estimates
    _is_penalized: bool
    _record: Record | None = field(default=None, kw_only=True)
    _replicate_of: str = field(default="", kw_only=True)  # the method of the bootstrap that made the data, if any
    _pickled_ends: np.ndarray | None = field(default=None, kw_only=True)  # the default intervals at the usual level
    _sandwich_note: str = field(default="", kw_only=True)
    _cluster_df: Any = field(default=None, kw_only=True)  # G - 1 for each dataset, after a sandwich of G clusters
    _levels: Mapping[str, "pd.Index"] = field(default_factory=dict, kw_only=True)  # of the categorical columns

    @property
    def params(self) -> Any:
        """The estimates, shaped like `init`."""
        return self._shaped(self._estimates.values)

    @property
    def stderr(self) -> Any:
        """Standard errors from the observed information: 0 for a fixed entry, NaN for one on an edge."""
        return self._shaped(self._estimates.stderr)

    @property
    def loglik(self) -> Array:
        """The maximized log-likelihood, or REML or marginal log-likelihood, without any penalty."""
        return frozen(self._estimates.loglik)

    @property
    def nobs(self) -> Array:
        """The length of the vector that `loglik` returns, or else the number of rows; or the sum of the weights."""
        return frozen(self._estimates.nobs)

    @property
    def aic(self) -> Array:
        """Akaike's criterion; NaN with a penalty."""
        return 2 * self._parameter_count - 2 * self._criterion_loglik

    @property
    def bic(self) -> Array:
        """Schwarz's criterion; NaN with a penalty."""
        with np.errstate(divide="ignore"):
            return np.log(self.nobs) * self._parameter_count - 2 * self._criterion_loglik

    @property
    def steps(self) -> Array:
        """The number of Newton steps tried."""
        return frozen(self._estimates.steps)

    def table(self, level: float = 0.95, *, exponentiate: bool = False, adjust: str | None = None) -> "pd.DataFrame":
        """Estimates, standard errors, Wald tests of zero and the default intervals of `confint`, by name.

        Args:
            exponentiate: Give the exponentials, such as odds ratios, with their errors and intervals.
            adjust: Correct the p-values by `"fdr"`, `"holm"` or `"bonferroni"`: of many fits, across the datasets.
        """
        table = self._table(level, self._chosen(None))
        return adjusted(exponentiated(table, exponentiate), adjust, getattr(self, "labels", None))

    def confint(
        self, level: float = 0.95, method: str | None = None, *, names: str | Sequence[str] | None = None
    ) -> "pd.DataFrame":
        """Confidence intervals for all the parameters, or for those in `names`.

        `"wald"` intervals are formed on the unconstrained scale. `"profile"` intervals hold the values that a
        likelihood-ratio test accepts, and end at a constraint's limit or at infinity if it rejects none. By default,
        an estimate on a limit or near one gets the test's interval, and the others get Wald's.

        Raises:
            HigherMaximumError: A profile rose above the fit. The error carries the better fit.
        """
        import pandas as pd

        require_level_first(level)
        if method not in (None, "wald", "profile"):
            raise ValueError(f"method must be 'wald' or 'profile', or for a bootstrap 'percentile', not {method!r}.")
        chosen = self._chosen(names)
        if method == "wald":
            ends = wald_ends(self._columns()[..., chosen], level, self._parameter_df)
        else:
            ends = self._profile_ends(level, chosen) if method else self._default_ends(level, chosen)
        return pd.DataFrame(ends.reshape(-1, 2), self._index([self._names()[k] for k in chosen]), ["lower", "upper"])

    def derive(self, function: Callable[[Any], Any], level: float = 0.95) -> "pd.DataFrame":
        """A `table()` of `function(params)`, by the delta method.

        `function` is written with `jax.numpy`, and returns a number, an array, or a dict of them. It may read
        latents, and then counts both their conditional errors and those of the parameters.
        """
        import pandas as pd

        if not callable(function):
            raise TypeError(f"derive takes a function of the parameters, such as lambda p: p['mu'], not {function!r}.")
        with double_precision():
            names, values, stderr = self._derived(function)
        columns = wald_columns(values, stderr, np.array(-np.inf), np.array(np.inf), level, self._derived_df)
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, self._index(names))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({} if self._record is None else self._intervals_to_pickle())

    def _intervals_to_pickle(self) -> dict[str, np.ndarray]:
        """A pickle cannot hold the log-likelihood, so it holds the intervals that need it."""
        if self._pickled_ends is not None or not self._weak(_USUAL_LEVEL).any():
            return {}
        return {"_pickled_ends": self._default_ends(_USUAL_LEVEL, self._chosen(None))}

    @property
    def _derived_df(self) -> np.ndarray | None:
        """The degrees of freedom of any function of the parameters, along a last axis; None for z tests."""
        return None if self._cluster_df is None else np.asarray(self._cluster_df, float)[..., None]

    @property
    def _parameter_df(self) -> np.ndarray | None:
        """Those of the parameters themselves."""
        return self._derived_df

    def _derived(self, function: Callable[[Any], Any]) -> tuple[list[str], np.ndarray, np.ndarray]:
        estimate, entries = self._tabled(self._estimates.values), self._layout.entries
        latents = [np.zeros(entry.shape) for entry in entries if entry.is_latent]
        at = lambda vector, *own: function(self._params_at(vector, own or latents))
        if latents and len(delta.trace_named(at, [np.zeros(estimate.shape[-1]), *latents])[1].used) > 1:
            return self._derived_with_latents(function)
        return delta.derive(at, estimate, self._covariance(), self._estimates.is_on_kink)

    def _derived_with_latents(self, function: Callable[[Any], Any]) -> tuple[list[str], np.ndarray, np.ndarray]:
        raise NotImplementedError

    def _table(self, level: float, chosen: list[int]) -> "pd.DataFrame":
        import pandas as pd

        values, stderr, lower, upper = self._columns()[..., chosen]
        columns = wald_columns(values, stderr, lower, upper, level, self._parameter_df)
        columns["lower"], columns["upper"] = np.moveaxis(self._default_ends(level, chosen), -1, 0)
        index = self._index(np.array(self._names(), object)[chosen].tolist())
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, index)

    def _chosen(self, names: str | Sequence[str] | None) -> list[int]:
        """Where some parameters stand in tables. The name of an array stands for its entries."""
        listed = self._names()
        if names is None:
            return list(range(len(listed)))
        chosen = []
        for name in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
            if not (own := [k for k, each in enumerate(listed) if isinstance(name, str) and is_within(each, name)]):
                raise ValueError(f"There is no parameter {name!r}. The parameters are {listing(listed)}.")
            chosen += [listed.index(name)] if name in listed else own
        return chosen

    def _columns(self) -> np.ndarray:
        """The estimates, standard errors, lower limits and upper limits of the entries that tables list."""
        return np.stack([self._tabled(leaves) for leaves in self._estimates[:4]])

    def _weak(self, level: float) -> np.ndarray:
        estimate, stderr, lower, upper = self._columns()
        has_errors = ((self._estimates.status <= BOUNDARY) & ~self._estimates.is_on_kink)[..., None] & (
            self._dimension <= MOST_DENSE
        )
        return is_weak(estimate, stderr, lower, upper, level) & has_errors

    def _default_ends(self, level: float, chosen: list[int]) -> np.ndarray:
        if self._pickled_ends is not None and level == _USUAL_LEVEL:
            return self._pickled_ends[..., chosen, :]
        return self._profiled_ends(level, chosen, self._weak(level), True)

    def _profiled_ends(self, level: float, chosen: list[int], weak: np.ndarray, is_default: bool = False) -> np.ndarray:
        """The likelihood's intervals where `weak`. Any other, or one that is lost, is NaN unless `is_default`."""
        columns, scales = self._columns(), {k: own for k in chosen if (own := self._scales_of(k))}
        ends, fallback = (
            find(columns, level, self._parameter_df) * (1 if is_default else np.nan)
            for find in (wald_ends, cautious_ends)
        )

        def profile(indices: list[int]) -> None:
            if (wanted := weak & np.isin(np.arange(weak.shape[-1]), indices)).any():
                found = self._likelihood_ends(columns, wanted, level)
                ends[wanted] = np.where(np.isnan(found), fallback, found)[wanted]

        profile([own for k in chosen for own in scales.get(k, [k])])
        for k, own in scales.items():  # Where a standard deviation can be zero, its correlations can be anything.
            is_free = (ends[..., own, 0] == 0).any(-1)
            ends[..., k, :] = np.where(is_free[..., None], np.moveaxis(columns[2:, ..., k], 0, -1), ends[..., k, :])
            weak[..., k] &= ~is_free
        profile(list(scales))
        return ends[..., chosen, :]

    def _likelihood_ends(
        self, columns: np.ndarray, wanted: np.ndarray, level: float, find: Callable[..., np.ndarray] | None = None
    ) -> np.ndarray:
        """NaN where they are not to be had. `find` replaces `likelihood_ends`, and is first told the datasets."""
        shape, wanted = (*wanted.shape, 2), wanted.reshape(-1, wanted.shape[-1])
        ends, which = np.full((*wanted.shape, 2), np.nan), np.flatnonzero(wanted.any(1))
        if not len(which) or self._replicate_of or self._sandwich_note:
            return ends.reshape(shape)
        columns, reach = columns.reshape(4, *wanted.shape)[:, which], normal_quantile(level)
        if wanted.sum(1).max() * self._dimension**2 > _MOST_WORK:
            warn("Too many estimates lie near a limit to profile them all, so their intervals are rough. Pass names=.")
            return ends.reshape(shape)
        try:
            with double_precision():
                work = partial(
                    partial(find, which) if find else likelihood_ends,
                    columns=columns,
                    wanted=wanted[which],
                    reach=reach,
                )
                ends[which] = self._on_surfaces(which, work)
        except ValueError as error:
            warn(f"These intervals come from the standard errors alone, and are rough. {error}")
        return ends.reshape(shape)

    def _on_surfaces(self, which: np.ndarray, work: Work, quantities: Callable[..., Array] | None = None) -> np.ndarray:
        """What `work` gives for some of the datasets, on the objective that was maximized."""
        record, found = self._kept_record, self._estimates
        quantities = quantities or partial(self._tabled, batch=())
        if not isinstance(record, RecordOfMany):
            return work(Surfaces.of(record.source.surface(quantities, lambda _: None), found.objective))
        assert found.z is not None and found.objective is not None
        members, z, top = np.atleast_1d(record.members), np.atleast_2d(found.z), np.atleast_1d(found.objective)
        return record.keeper.on_surfaces(members[which], z[which], top[which], quantities, work)

    def _scales_of(self, index: int) -> list[int]:
        """Where the standard deviations of the two effects stand, if this is a mixed model's correlation."""
        return []

    def _profile_ends(self, level: float, chosen: list[int]) -> np.ndarray:
        raise NotImplementedError

    def _params_at(self, vector: Array, latents: Sequence[Array] = ()) -> Any:
        """`params` with the values that tables list taken from a vector."""
        leaves, first, remaining = [], 0, iter(latents)
        for entry in self._layout.entries:
            places, positions = np.full(entry.shape, -1), entry.tabled
            places.flat[positions] = np.arange(first, first := first + len(positions))
            places = np.maximum(places, places.mT) if isinstance(entry.constraint, Covariance) else places
            leaves.append(next(remaining, None) if entry.is_latent else vector[places])
        return self._tree(leaves)

    def _by_ml(self) -> Self:
        """The fit to compare across fixed effects, if the model can be refitted without REML."""
        return self

    @property
    def _vanishing(self) -> Collection[str]:
        """The names of the parameters that a smaller ready-made model leaves out by putting them at a limit."""
        return ()

    @property
    def _dimension(self) -> int:
        """Of the objective."""
        return self._layout.outer

    @property
    def _description(self) -> dict[str, str]:
        """What may tell a ready-made model from others in a comparison."""
        return {"family": self._family} if self._family else {}

    def _unprofiled(self) -> np.ndarray:
        """Which entries of the tables are no coordinates of the objective."""
        return self._tabled([np.full(entry.shape, entry.is_integrated) for entry in self._layout.entries], ())

    def _tree(self, leaves: Sequence[Any]) -> Any:
        return self._layout.structure.unflatten(leaves)

    @property
    def _family(self) -> str | None:
        """The name of a ready-made model's family."""
        return None

    def _why_not_within(self, full: "Estimated") -> str | None:
        """What shows that a larger ready-made model does not hold this one, though its family does."""
        return None

    @property
    def _identity(self) -> Identity:
        return self._kept_record.identity

    @property
    def _kept_record(self) -> Record:
        if self._record is None:
            raise ValueError(_NO_DATA)
        return self._record

    def _require_own_data(self) -> None:
        if self._replicate_of == "resample":
            raise ValueError(_NO_DATA)

    @property
    def _criterion_loglik(self) -> Array:
        """The log-likelihood that AIC and BIC are of."""
        return self.loglik

    @property
    def _is_least_squares(self) -> bool:
        return False

    @property
    def _parameter_count(self) -> Array:
        return np.nan if self._is_penalized else self._layout.degrees_of_freedom

    @property
    def _method(self) -> str:
        name = "REML" if self._layout.count(integrated=True) else "maximum likelihood"
        return (f"penalized {name}" if self._is_penalized else name) + self._integration

    @property
    def _integration(self) -> str:
        """How any latents were integrated out, to follow the name of the method."""
        if self._estimates.nodes is None:
            return ""
        nodes = np.ravel(self._estimates.nodes)
        rules = sorted(set(nodes.tolist()) - {1})
        name = f"quadrature with {listing(list(map(str, rules)))} nodes"
        if (nodes == 1).any():
            name = f"Laplace, and for {(nodes > 1).sum():,} {name}" if rules else "Laplace"
        return f" ({name})"

    def _shaped(self, leaves: list[Array]) -> Any:
        return self._tree(list(map(frozen, leaves)))

    def _names(self) -> list[str]:
        return [entry.label(position) for entry in self._layout.entries for position in entry.tabled]

    def _index(self, names: "list[str] | pd.Index | None" = None) -> "pd.Index":
        import pandas as pd

        return pd.Index(self._names() if names is None else names)

    def _tabled(self, leaves: list[Array], batch: tuple[int, ...] | None = None) -> np.ndarray:
        """The entries that tables list, along the last axis."""
        batch = self._estimates.status.shape if batch is None else batch
        pairs = zip(self._layout.entries, leaves, strict=True)
        parts = [leaf.reshape(*batch, e.fixed.size)[..., e.tabled] for e, leaf in pairs]
        return namespace(parts).concatenate(parts, -1)

    def _covariance(self) -> np.ndarray:
        """The covariance of the entries that tables list."""
        layout, cov = self._layout, self._estimates.cov
        if cov is None:
            most = MOST_IN_COV if self._estimates.is_sparse else MOST_DENSE
            if layout.outer > most:
                size = f"{8e-9 * layout.outer**2:,.1f} GB"
                raise ValueError(
                    f"This fit has {layout.outer:,} parameters, too many for a full covariance (at most {most:,})."
                    + f" It would take {size}. Use stderr, or derive." * bool(self._estimates.is_sparse)
                )
            source = self._kept_record.source
            assert source.solution.factor is not None
            root = np.linalg.cholesky(inverse_block(source.solution.factor, np.arange(layout.outer)))
            root[source.solution.blamed] = np.nan  # A kink pins them.
            dense = source.solution._replace(root=root * (source.solution.side == 0)[:, None])
            cov = estimate(layout, source.problem.settings, dense, source.nobs).cov
        # Fixed entries take their zeros from one more row and column.
        pairs = zip(layout.entries, layout.spans, strict=True)
        places = [e.scatter(np.arange(s.start, s.stop), -1).ravel()[e.tabled] for e, s in pairs]
        rows = np.concatenate(places)
        assert cov is not None
        return np.pad(cov, [(0, 0)] * (cov.ndim - 2) + [(0, 1)] * 2)[..., rows[:, None], rows]
