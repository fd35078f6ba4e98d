"""The results of fits to many datasets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import jax
import numpy as np

from jaxmle.inference.members import RecordOfMany
from jaxmle.numerics.arrays import Array
from jaxmle.problem.labels import as_labels
from jaxmle.problem.messages import listing, quietly, warn
from jaxmle.problem.parameters import Layout
from jaxmle.results.errors import HigherMaximumError
from jaxmle.results.estimated import Estimated, frozen, require_level_first
from jaxmle.results.estimates import Estimates, estimate, unless_failed
from jaxmle.results.summary import Summary, summarize
from jaxmle.solver.status import BOUNDARY, Status, reported
from jaxmle.tracing.settings import double_precision

if TYPE_CHECKING:
    import pandas as pd

MOST_LISTED, FEWEST_IN_BATCH = 8, 8


class Last(NamedTuple):
    """Where each dataset's fit ended, whether or not that was a maximum."""

    params: Any
    loglik: Array


@dataclass(frozen=True)
class _ByLabel:
    get: Callable[[Any], Any]

    def __getitem__(self, label: Any) -> Any:
        return self.get(label)


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Estimated):
    """Immutable fits, with the values of `Fit` along a leading dataset axis. Those of a failed dataset are NaN."""

    _last: Last
    _labels: "pd.Index | None"
    _kind: type  # of one fit

    @classmethod
    def of(cls, layout: Layout, found: Estimates, is_penalized: bool, labels: "pd.Index | None", kind: type) -> Self:
        last, converged = Last(found.values, found.loglik), found.status <= BOUNDARY
        if not converged.all():
            values, loglik = unless_failed(last, converged)
            found = found._replace(values=values, loglik=loglik)
        return cls(layout, found, is_penalized, last, labels, kind)

    @property
    def status(self) -> np.ndarray:
        """Each dataset's `Status`."""
        return np.array(list(Status), object)[self._codes]

    @property
    def converged(self) -> np.ndarray:
        """Whether a local maximum was verified for each dataset."""
        return self._estimates.status <= BOUNDARY

    @property
    def cov(self) -> np.ndarray:
        """Each dataset's covariance matrix, in the order of the names in `table()`."""
        return self._covariance()

    @property
    def last(self) -> Last:
        """Every dataset's last `params` and `loglik`: a separated dataset may be the strongest finding."""
        return Last(self._shaped(self._last.params), frozen(self._last.loglik))

    @property
    def labels(self) -> "pd.Index":
        """The sorted labels of `by`, or else the positions."""
        import pandas as pd

        return pd.RangeIndex(len(self), name="dataset") if self._labels is None else self._labels.copy()

    @property
    def loc(self) -> _ByLabel:
        """`fits.loc[label]` is that dataset's `Fit`."""
        return _ByLabel(lambda label: self[self.labels.get_loc(label)])

    def __len__(self) -> int:
        return len(self._estimates.status)

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, which: Any) -> Any:
        """A `Fit` for a position; `Fits` for a slice, a mask or an array of positions."""
        if isinstance(which, str):
            raise TypeError(f"Fits are indexed by position. For a label, use fits.loc[{which!r}].")
        parts = self._estimates, self._last, self._pickled_ends, self._cluster_df
        found, last, ends, df = jax.tree.map(lambda leaf: leaf[which], parts)
        own: dict[str, Any] = {"_record": self._record and self._record[which], "_pickled_ends": ends}
        own |= {"_sandwich_note": self._sandwich_note, "_cluster_df": df, "_levels": self._levels}
        if not found.status.ndim:
            return self._kind(self._layout, found, self._is_penalized, _replicate_of=self._replicate_of, **own)
        return replace(self, _estimates=found, _last=last, _labels=self.labels[which], **own)

    def confint(
        self, level: float = 0.95, method: str | None = None, *, names: str | Sequence[str] | None = None
    ) -> "pd.DataFrame":
        """Each dataset's intervals, as for one fit; or the `"percentile"` intervals of all, a bootstrap's default."""
        if method != "percentile" and (method or not self._replicate_of):
            return super().confint(level, method, names=names)
        require_level_first(level)
        if failed := (~self.converged).sum():
            warn(f"These intervals leave out the {failed} of {len(self)} replicates that have no verified maximum.")
        ends = self._quantiles({"lower": (1 - level) / 2, "upper": (1 + level) / 2})
        return ends.iloc[self._chosen(names)]

    def robust(self, cluster: Any = None) -> Self:
        """The same fits, each with the sandwich covariance of `Fit.robust`. Those on a kink have none.

        Args:
            cluster: A label for each row of a dataset, or with `by` for each row of the long data.
        """
        with double_precision():
            robust = self._sandwiches(np.flatnonzero(self.converged & ~self._estimates.is_on_kink), cluster)
        source = "the rows' scores (HC0)" if robust._cluster_df is None else "the scores of the clusters"
        return replace(robust, _sandwich_note=f"Standard errors are robust: a sandwich from {source}.")

    def summary(self) -> Summary:
        """The count of each status, and the estimates of a few datasets or the spread of many."""
        import pandas as pd

        title, counts = f"{len(self):,} fits by {self._method}", count_statuses(self._codes)
        if len(self) <= MOST_LISTED and not self._replicate_of:
            return summarize(
                title,
                counts,
                {"": self.table()},
                ["lower and upper are the ends of 95% intervals.", *filter(None, [self._sandwich_note])],
            )
        values, stderr = map(self._of_converged, self._estimates[:2])
        quantiles = self._quantiles({"2.5%": 0.025, "median": 0.5, "97.5%": 0.975})
        with np.errstate(invalid="ignore"):
            table = pd.DataFrame(
                {"mean": values.mean(), "sd": values.std(), **quantiles, "median stderr": stderr.median()}
            )
        note = f"The table describes the estimates of the {self.converged.sum():,} datasets with a verified maximum."
        return summarize(title, counts, {"": table}, [note])

    def __repr__(self) -> str:
        return f"<Fits of {len(self):,} datasets by {self._method}: {_spell(count_statuses(self._codes))}>"

    def _sandwiches(self, which: np.ndarray, cluster: Any) -> Self:
        found, record = self._estimates, cast(RecordOfMany, self._kept_record)
        stderr, cov = jax.tree.map(lambda leaf: np.where(leaf == 0, 0, np.nan), (found.stderr, found.cov))
        df = None if cluster is None else np.full(len(self), np.nan)

        def store(places: Any, own: Estimates) -> None:
            for whole, part in zip([*stderr, cov], [*own.stderr, own.cov], strict=True):
                whole[places] = part

        if cluster is None and self._layout.size == self._layout.outer and len(which):
            store(which, record.keeper.sandwiches(record.members[which], np.asarray(found.z)[which], estimate))
        else:
            for k in which:
                rows = record.keeper.rows_of(record.members[k])
                own = cluster if cluster is None or rows is None else as_labels("cluster", cluster).to_numpy()[rows]
                store(k, (robust := self[k].robust(own))._estimates)
                if df is not None:
                    df[k] = robust._cluster_df
        return replace(self, _estimates=found._replace(stderr=stderr, cov=cov), _pickled_ends=None, _cluster_df=df)

    def _derived_with_latents(self, function: Callable[[Any], Any]) -> tuple[list[str], np.ndarray, np.ndarray]:
        found = {k: self[k]._derived_with_latents(function) for k in np.flatnonzero(self.converged)}
        names = next(iter(found.values()))[0] if found else []
        columns = np.full((2, len(self), len(names)), np.nan)
        for k, (_, *own) in found.items():
            columns[:, k] = own
        return names, columns[0], columns[1]

    @property
    def _codes(self) -> np.ndarray:
        return reported(self._estimates.status, self._estimates.cause)

    def _of_converged(self, leaves: list[Array]) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._tabled(leaves)[self.converged], columns=self._names())

    def _quantiles(self, levels: dict[str, float]) -> "pd.DataFrame":
        values, at = self._of_converged(self._estimates.values), list(levels.values())
        with np.errstate(invalid="ignore"):  # Nothing lies between an estimate and an infinite one.
            quantiles = values.quantile(at).fillna(values.quantile(at, interpolation="nearest"))
        return quantiles.T.set_axis(list(levels), axis=1)

    def _profile_ends(self, level: float, chosen: list[int]) -> np.ndarray:
        ends, outdone = np.full((len(self), len(chosen), 2), np.nan), []
        if self._sandwich_note:
            raise ValueError(
                "A profile takes the model at its word, which robust() does not. Profile the original fits."
            )
        fits = self._by_ml()
        columns = fits._columns()
        wanted = (fits.converged & ~fits._estimates.is_on_kink)[:, None] & np.isin(np.arange(columns.shape[-1]), chosen)
        if len(self) >= FEWEST_IN_BATCH and not fits._unprofiled()[chosen].any():
            with quietly():  # What the batch loses is tried again alone.
                ends = fits._profiled_ends(level, chosen, wanted & (columns[1] != 0) & ~np.isnan(columns[0]))
            ends = np.where(columns[1][:, chosen, None] == 0, columns[0][:, chosen, None], ends)
        for k in np.flatnonzero(self.converged & np.isnan(ends).any((1, 2))):
            try:
                ends[k] = self[k]._profile_ends(level, chosen)
            except HigherMaximumError:
                ends[k] = np.nan
                outdone.append(str(self.labels[k]))
        if outdone:
            warn(
                f"Profiling found higher maxima for {listing(outdone)}, so those are NaN. Profile one alone to get it."
            )
        return ends

    def _index(self, names: "list[str] | pd.Index | None" = None) -> "pd.Index":
        import pandas as pd

        own = super()._index(names)
        labels = self.labels.repeat(len(own))
        levels = [labels.get_level_values(k) for k in range(labels.nlevels)]
        return pd.MultiIndex.from_arrays([*levels, np.tile(own, len(self))], names=[*labels.names, own.name or "name"])


def count_statuses(codes: np.ndarray) -> dict[str, int]:
    return {str(status): int(count) for status, count in zip(Status, np.bincount(codes), strict=False) if count}


def warn_of_failures(codes: np.ndarray, what: str = "datasets") -> None:
    """One warning for all failed datasets."""
    if len(failed := codes[codes > BOUNDARY]):
        warn(
            f"{len(failed)} of {len(codes)} {what} have no verified maximum ({_spell(count_statuses(failed))}). "
            "Their estimates are NaN: see .status and .last, or fit one alone for the reason."
        )


def _spell(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())
