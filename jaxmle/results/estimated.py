"""What the result of one fit shares with the result of many."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from jaxmle.inference import delta
from jaxmle.inference.record import Identity, Record
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.problem.constraints import Covariance
from jaxmle.problem.data import Unreadable
from jaxmle.problem.messages import listing
from jaxmle.problem.parameters import Entry, Layout
from jaxmle.problem.trees import is_within
from jaxmle.results.estimates import Estimates
from jaxmle.results.wald import normal_quantile, wald_columns
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.tracing.compiled import double_precision

if TYPE_CHECKING:
    import pandas as pd

_NO_DATA = "This needs the data, which a bootstrap's replicates do not keep. Use the original fit."
_LATENT = "{} is latent, and has no covariance with the parameters, so derive cannot use it."


def frozen(array: Array) -> Array:
    """A read-only view, or a NumPy scalar."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view[()]


@dataclass(frozen=True, eq=False, repr=False)
class Estimated:
    """The members of `Fit` and `Fits`; in `Fits` each has a leading dataset axis."""

    _layout: Layout
    _estimates: Estimates
    _is_penalized: bool
    _record: Record | None = field(default=None, kw_only=True)
    _replicate_of: str = field(default="", kw_only=True)  # the method of the bootstrap that made the data, if any
    # How the names begin of parameters that a smaller model leaves out by putting them at a limit.
    _vanishing: ClassVar[tuple[str, ...]] = ()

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
        """The number of rows, or the sum of `freq_weights`; NaN where the data have no one number of rows."""
        return frozen(self._estimates.nobs)

    @property
    def aic(self) -> Array:
        """Akaike's criterion; NaN with a penalty."""
        return 2 * self._parameter_count - 2 * self.loglik

    @property
    def bic(self) -> Array:
        """Schwarz's criterion; NaN with a penalty."""
        with np.errstate(divide="ignore"):
            return np.log(self.nobs) * self._parameter_count - 2 * self.loglik

    @property
    def steps(self) -> Array:
        """The number of Newton steps tried."""
        return frozen(self._estimates.steps)

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Estimates, standard errors, Wald tests of zero and Wald intervals, by parameter name."""
        import pandas as pd

        found = self._estimates
        values, stderr, lower, upper = map(self._tabled, (found.values, found.stderr, found.lower, found.upper))
        columns = wald_columns(values, stderr, lower, upper, level)
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, self._index())

    def confint(
        self, level: float = 0.95, method: str | None = None, *, names: str | Sequence[str] | None = None
    ) -> "pd.DataFrame":
        """Confidence intervals for all the parameters, or for those in `names`.

        `"wald"` intervals, the default, are formed on the unconstrained scale. `"profile"` intervals hold the values
        that a likelihood-ratio test accepts, and end at a constraint's limit or at infinity if it rejects none.

        Raises:
            HigherMaximumError: A profile rose above the fit. The error carries the better fit.
        """
        import pandas as pd

        if (method := method or self._usual_intervals) not in ("wald", "profile"):
            raise ValueError(f"method must be 'wald' or 'profile', or for a bootstrap 'percentile', not {method!r}.")
        normal_quantile(level)
        chosen = self._chosen(names)
        ends = self._profile_ends(level, chosen) if method == "profile" else self._wald_ends(level)[..., chosen, :]
        return pd.DataFrame(ends.reshape(-1, 2), self._index([self._names()[k] for k in chosen]), ["lower", "upper"])

    def derive(self, function: Callable[[Any], Any], level: float = 0.95) -> "pd.DataFrame":
        """A `table()` of `function(params)`, by the delta method.

        `function` is written with `jax.numpy`, and returns a number, an array, or a dict of them.
        """
        import pandas as pd

        with double_precision():
            names, values, stderr = delta.derive(
                lambda vector: function(self._params_at(vector)),
                self._tabled(self._estimates.values),
                self._covariance(),
            )
        columns = wald_columns(values, stderr, np.array(-np.inf), np.array(np.inf), level)
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, self._index(names))

    def _chosen(self, names: str | Sequence[str] | None) -> list[int]:
        """Where some parameters stand in tables. The name of an array stands for its entries."""
        listed = self._names()
        if names is None:
            return list(range(len(listed)))
        chosen = []
        for name in [names] if isinstance(names, str) else names:
            if not (own := [k for k, each in enumerate(listed) if is_within(each, name)]):
                raise ValueError(f"There is no parameter {name!r}. The parameters are {listing(listed)}.")
            chosen += [listed.index(name)] if name in listed else own
        return chosen

    @property
    def _usual_intervals(self) -> str:
        return "wald"

    def _wald_ends(self, level: float) -> np.ndarray:
        values, stderr, lower, upper = map(self._tabled, self._estimates[:4])
        columns = wald_columns(values, stderr, lower, upper, level)
        return np.stack([columns["lower"], columns["upper"]], -1)

    def _profile_ends(self, level: float, chosen: list[int]) -> np.ndarray:
        raise NotImplementedError

    def _params_at(self, vector: Array) -> Any:
        """`params` with the values that tables list taken from a vector."""
        leaves, first = [], 0
        for entry in self._layout.entries:
            places, positions = np.full(entry.shape, -1), self._positions(entry)
            places.flat[positions] = np.arange(first, first := first + len(positions))
            places = np.maximum(places, places.mT) if isinstance(entry.constraint, Covariance) else places
            leaves.append(Unreadable(_LATENT.format(entry.name)) if entry.is_latent else vector[places])
        return self._layout.structure.unflatten(leaves)

    def _by_ml(self) -> Self:
        """The fit to compare across fixed effects, if the model can be refitted without REML."""
        return self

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
    def _parameter_count(self) -> float:
        return np.nan if self._is_penalized else self._layout.degrees_of_freedom

    @property
    def _method(self) -> str:
        name = "REML" if self._layout.count(integrated=True) else "maximum likelihood"
        return f"penalized {name}" if self._is_penalized else name

    def _shaped(self, leaves: list[Array]) -> Any:
        return self._layout.structure.unflatten(map(frozen, leaves))

    def _positions(self, entry: Entry) -> np.ndarray:
        return np.flatnonzero(entry.constraint.has_coordinate(entry.shape) & (not entry.is_latent))

    def _names(self) -> list[str]:
        return [entry.label(position) for entry in self._layout.entries for position in self._positions(entry)]

    def _index(self, names: "list[str] | pd.Index | None" = None) -> "pd.Index":
        import pandas as pd

        return pd.Index(self._names() if names is None else names)

    def _tabled(self, leaves: list[Array]) -> np.ndarray:
        """The entries that tables list, along the last axis."""
        batch, pairs = self._estimates.status.shape, zip(self._layout.entries, leaves, strict=True)
        parts = [leaf.reshape(*batch, e.fixed.size)[..., self._positions(e)] for e, leaf in pairs]
        return namespace(parts).concatenate(parts, -1)

    def _covariance(self) -> np.ndarray:
        """The covariance of the entries that tables list."""
        layout, cov = self._layout, self._estimates.cov
        if cov is None:
            raise ValueError(
                f"This fit has {layout.outer:,} parameters, too many for a full covariance (at most {MOST_DENSE:,})."
            )
        # Fixed entries take their zeros from one more row and column.
        pairs = zip(layout.entries, layout.spans, strict=True)
        source = [e.scatter(np.arange(s.start, s.stop), -1).ravel()[self._positions(e)] for e, s in pairs]
        rows = np.concatenate(source)
        return np.pad(cov, [(0, 0)] * (cov.ndim - 2) + [(0, 1)] * 2)[..., rows[:, None], rows]
