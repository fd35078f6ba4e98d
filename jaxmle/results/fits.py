"""The results of fits to many datasets."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from jaxmle.inference.meat import RobustOptions
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.history import recorded
from jaxmle.problem.messages import warn
from jaxmle.results.result import Result, frozen, require_level_first
from jaxmle.results.summary import Summary, summarize
from jaxmle.solver.solution import rows_of
from jaxmle.solver.status import BOUNDARY, Status, reported

if TYPE_CHECKING:
    import pandas as pd

MOST_LISTED = 8


class Last(NamedTuple):
    """Where each dataset's fit ended, whether or not that was a maximum."""

    params: Any
    loglik: Array


@immutable()
class ByLabel:
    """What `Fits.loc` returns: indexing it calls `get`."""

    get: Callable[[Any], Any]

    def __getitem__(self, label: Any) -> Any:
        return self.get(label)


@immutable(eq=False, repr=False)
class Fits(Result):
    """The immutable fits of one model to many datasets, as `fit_many` and `bootstrap` return them.

    Each value of a `Fit` has a first axis of datasets here, and is NaN for a dataset that failed. `fits[k]` is one
    dataset's `Fit`, a slice or a mask gives a smaller `Fits`, and `len(fits)` counts the datasets.
    """

    @property
    def status(self) -> np.ndarray:
        """An array of each dataset's `Status`."""
        return np.array(list(Status), object)[self._codes]

    @property
    def converged(self) -> np.ndarray:
        """Whether a local maximum was verified for each dataset."""
        return self._solution.converged

    @property
    def cov(self) -> np.ndarray:
        """Each dataset's covariance matrix, in the order of the names in `table()`."""
        return self._uncertainty.covariance()

    @property
    def last(self) -> Last:
        """The `params` and `loglik` at which every fit ended, including those that failed.

        A dataset with no finite maximum, as under separation, may be the strongest finding.
        """
        return Last(self._shaped(self._estimates.values), frozen(self._solution.loglik))

    @property
    def labels(self) -> "pd.Index":
        """The datasets' labels, which are those of `by` in sorted order, or else their positions."""
        return self._labels.copy()  # type: ignore[union-attr]

    @property
    def loc(self) -> ByLabel:
        """The fits by label, so that `fits.loc[label]` is that dataset's `Fit`."""
        return ByLabel(lambda label: self[self.labels.get_loc(label)])

    def __len__(self) -> int:
        return len(self._solution.status)

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    @recorded()
    def __getitem__(self, which: Any) -> Any:
        """A `Fit` for a position; `Fits` for a slice, a mask or an array of positions."""
        if isinstance(which, str):
            raise TypeError(f"Fits are indexed by position. For a label, use fits.loc[{which!r}].")
        estimator, solution, estimates = self._estimator.take(self._solution, self._estimates, which)
        sandwich, ends = rows_of((self._sandwich, self._pickled_ends), which)
        return estimator.result(
            solution,
            estimates,
            _sandwich=sandwich,
            _replicate_of=self._replicate_of,
            _is_member=True,
            _pickled_ends=ends,
        )

    def confint(
        self, level: float = 0.95, method: str | None = None, *, names: str | Sequence[str] | None = None
    ) -> "pd.DataFrame":
        """Find each dataset's confidence intervals, or the percentile intervals of the estimates of them all.

        Args:
            level: The coverage of the intervals.
            method: As in `Fit.confint`, or `"percentile"`, which is the default for a bootstrap's replicates.
            names: The parameters to report. The default is all.

        Returns:
            A DataFrame of `lower` and `upper` by dataset and name, or for percentiles by name alone.
        """
        if method != "percentile" and (method or not self._replicate_of):
            return super().confint(level, method, names=names)
        require_level_first(level)
        if failed := (~self.converged).sum():
            warn(f"These intervals leave out the {failed} of {len(self)} replicates that have no verified maximum.")
        ends = self._quantiles({"lower": (1 - level) / 2, "upper": (1 + level) / 2})
        return ends.iloc[self._parameters.chosen(names)]

    @recorded()
    def robust(self, cluster: Any = None, *, strata: Any = None, kind: str = "HC0", lags: int | None = None) -> Self:
        """Return the same fits, each with the sandwich covariance of `Fit.robust`. Those on a kink have none.

        Args:
            cluster: A label for each row of a dataset, or with `by` for each row of the long data.
            strata: The same for strata.
            kind, lags: These are as in `Fit.robust`.
        """
        return self._with_sandwich(RobustOptions.read(cluster, strata, kind, lags))

    def summary(self) -> Summary:
        """Return a report that counts each status, and shows the estimates of a few datasets or the spread of many."""
        import pandas as pd

        title, counts = f"{len(self):,} fits by {self._method}", count_statuses(self._codes)
        if len(self) <= MOST_LISTED and not self._replicate_of:
            return summarize(
                title,
                counts,
                {"": self.table()},
                ["lower and upper are the ends of 95% intervals.", *([self._sandwich.note] if self._sandwich else [])],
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

    @property
    def _codes(self) -> np.ndarray:
        return reported(self._solution.status, self._solution.cause)

    def _of_converged(self, leaves: list[Array]) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._parameters.tabled(leaves)[self.converged], columns=self._parameters.names)

    def _quantiles(self, levels: dict[str, float]) -> "pd.DataFrame":
        values, at = self._of_converged(self._estimates.values), list(levels.values())
        with np.errstate(invalid="ignore"):  # Nothing lies between an estimate and an infinite one.
            quantiles = values.quantile(at).fillna(values.quantile(at, interpolation="nearest"))
        return quantiles.T.set_axis(list(levels), axis=1)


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
