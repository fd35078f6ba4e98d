"""The result of one fit, and what it shares with the result of many."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.problem.parameters import Entry, Layout
from jaxmle.results.estimates import Estimates
from jaxmle.results.summary import Summary, summarize
from jaxmle.results.wald import wald_columns
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.solver.status import BOUNDARY, Status

if TYPE_CHECKING:
    import pandas as pd


def frozen(array: Array) -> Array:
    """A read-only view, or a NumPy scalar."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view[()]


def listing(names: list[str], most: int = 8) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


@dataclass(frozen=True, eq=False, repr=False)
class Estimated:
    """The members of `Fit` and `Fits`; in `Fits` each has a leading dataset axis."""

    _layout: Layout
    _estimates: Estimates
    _is_penalized: bool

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

    def confint(self, level: float = 0.95, method: str = "wald") -> "pd.DataFrame":
        """Confidence intervals by parameter name, formed on the unconstrained scale."""
        if method != "wald":
            raise ValueError(f"method must be 'wald', not {method!r}.")
        return self.table(level)[["lower", "upper"]]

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

    def _index(self) -> "pd.Index":
        import pandas as pd

        return pd.Index(self._names())

    def _tabled(self, leaves: list[Array]) -> np.ndarray:
        """The entries that tables list, along the last axis."""
        batch, pairs = self._estimates.status.shape, zip(self._layout.entries, leaves, strict=True)
        return np.concatenate([leaf.reshape(*batch, e.fixed.size)[..., self._positions(e)] for e, leaf in pairs], -1)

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


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimated):
    """An immutable fit. A pickle of it is transport within one version of jaxmle, not a storage format."""

    @property
    def status(self) -> Status:
        """`interior` or `boundary`; on the fit that a `FitError` carries, why there is no maximum."""
        return list(Status)[self._estimates.status]

    @property
    def converged(self) -> bool:
        """Whether a local maximum was verified."""
        return bool(self._estimates.status <= BOUNDARY)

    @property
    def cov(self) -> "pd.DataFrame":
        """The covariance of the estimates, labelled by parameter name."""
        import pandas as pd

        return pd.DataFrame(self._covariance(), self._index(), self._index())

    def summary(self) -> Summary:
        """A report: text in a terminal, HTML in a notebook."""
        table = self.table().rename(columns={"statistic": "z"})
        if table["z"].isna().all():
            table = table.drop(columns=["z", "pvalue"])
        return summarize(f"Fit by {self._method}: {self._verdict()}", self._facts(), {"": table}, self._notes())

    def __repr__(self) -> str:
        return f"<Fit by {self._method}: {self.status}, loglik {self.loglik:.8g}, params {self.params}>"

    def _verdict(self) -> str:
        if self.converged:
            return "interior maximum" if self.status == Status.INTERIOR else "maximum on a boundary"
        return f"NO MAXIMUM ({self.status})"

    def _facts(self) -> dict[str, Any]:
        nobs = int(self.nobs) if self.nobs % 1 == 0 else self.nobs
        return {"observations": nobs, "log-likelihood": self.loglik, "AIC": self.aic, "BIC": self.bic}

    def _notes(self) -> list[str]:
        entries, names = self._layout.entries, np.array(self._names(), object)
        notes = ["lower and upper are the ends of 95% Wald intervals."] if self.converged else []
        if self._estimates.cov is None:
            notes = [f"With more than {MOST_DENSE:,} parameters, standard errors are not computed."]
        elif self.status == Status.BOUNDARY:
            on_edge = listing(list(names[np.isnan(self._tabled(self._estimates.stderr))]))
            notes.append(f"On the edge of a constraint: {on_edge}. The other standard errors are conditional on that.")
        is_fixed = self._tabled([entry.fixed for entry in entries])
        if is_fixed.any():
            notes.append(f"Fixed: {listing(list(names[is_fixed]))}.")
        if effects := [entry.name for entry in entries if entry.is_integrated and not entry.is_latent]:
            notes.append(f"Integrated out by REML, and shown at the conditional mode: {listing(effects)}.")
        if latents := [f"{entry.name} ({entry.fixed.size:,})" for entry in entries if entry.is_latent]:
            notes.append(f"Latent, and integrated out: {listing(latents)}.")
        return notes
