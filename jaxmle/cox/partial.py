"""Cox's (1972) partial likelihood with Efron's ties, and its derivatives, at given linear predictors.

Row i has the predictor η, the weight w, the risk r = w exp(η), and δ = 1 if it ends in an event. At an event time, let
T be the sum of r over the rows that fail then, and R that over the others at risk. Each of Efron's terms k has a share
g and a weight c, and D = R + gT. The log partial likelihood is

    Σ_i w δ η  -  Σ_k c log D.

Term k gives a row at risk the chance p = r / D, or g r / D if it fails then. With e = Σ_k c p a row's expected events,
and m = Σ_i p x the mean of some columns x under term k, the score and the information in those columns are

    Σ_i (w δ - e) x    and    Σ_i e x x'  -  Σ_k c m m'.

Since m = (R_x + g T_x) / D, where R_x and T_x sum r x, the terms of one time are combined before any column is read.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmle.cox.risk_sets import Chains, RiskSets, running, running_scale
from jaxmle.linalg.threads import one_blas_thread
from jaxmle.running.workers import in_threads

# Log risks that all lie within this range share one unit. The cube of its exponential is still a number.
_NARROW = 100.0
# The most by which subtraction may magnify the rounding error of a risk set's sum, and of all on average.
_MOST_LOSS, _MEAN_LOSS = 1e7, 1e3
# The most numbers in the running totals of the columns that are summed at once, and in a run of rows in the cache.
_AT_ONCE, _IN_CACHE = 2**25, 2**17


class TermSums(NamedTuple):
    """For each event time, the sums over its terms of c gʲ / Dⁿ for j = 0, 1, 2 and some power n."""

    plain: np.ndarray
    shared: np.ndarray
    squared: np.ndarray


class PartialLikelihood:
    """The partial likelihood at the predictors `eta`, which may be complex so as to carry a derivative.

    Risks at an event time are in units of exp(`log_unit`), which keeps them finite however far apart the predictors.
    """

    def __init__(self, sets: RiskSets, eta: np.ndarray) -> None:
        self.sets, self.eta = sets, eta
        with np.errstate(divide="ignore"):
            log_risks = eta + np.log(sets.weights)
        present = log_risks.real[sets.weights > 0]
        if len(present) and present.max() - present.min() < _NARROW:
            chains, risks = sets.quick_chains, np.exp(log_risks - present.max())
            self.log_unit = np.full(len(sets.times), present.max())
            joining = np.where(chains.leaves, -1.0, 1.0) * risks[chains.rows]
            self._connect(chains, joining, 1.0 * chains.continues, np.ones(len(chains.times)), risks[sets.events])
            if not chains.leaves.any() or self._keeps_digits():
                return
        chains = sets.adding_chains
        joining, failing = log_risks[chains.rows], log_risks[sets.events]
        self.log_unit, units = np.full(len(sets.times), -np.inf), np.full(len(chains.times), -np.inf)
        np.maximum.at(units, chains.links, joining.real)
        units, carried = running_scale(chains.continues, units)
        np.maximum.at(self.log_unit, np.r_[chains.times, sets.event_times], np.r_[units, failing.real])
        joining, failing = np.exp(joining - units[chains.links]), np.exp(failing - self.log_unit[sets.event_times])
        self._connect(chains, joining, carried, np.exp(units - self.log_unit[chains.times]), failing)

    def _connect(
        self, chains: Chains, joining: np.ndarray, carried: np.ndarray, passing: np.ndarray, failing: np.ndarray
    ) -> None:
        """Store the factors from rows to links, from link to link, from links to times and from events to times."""
        sets, count, links = self.sets, len(self.eta), len(carried)
        self._carried = carried[:, None]
        self._joining = _matrix(joining, chains.links, chains.rows, (links, count))
        self._passing = sparse.csc_array((passing, chains.times, np.arange(links + 1)), (len(sets.times), links))
        self._failing = _matrix(failing, sets.event_times, sets.events, (len(sets.times), count))
        self.denominators = self.term_sums(*self.sums(np.ones((count, 1))))

    def _keeps_digits(self) -> bool:
        """Whether the risks that have passed through the chains are not too large beside those that remain."""
        running(self._carried, gross := abs(self._joining) @ np.ones((len(self.eta), 1)))
        with np.errstate(all="ignore"):
            losses = (self._passing @ gross)[self.sets.terms.times, 0] / abs(self.denominators)
        return bool((losses < _MOST_LOSS).all() and losses.sum() < _MEAN_LOSS * len(losses))

    @cached_property
    def value(self) -> np.ndarray:
        sets = self.sets
        of_events = sets.weights[sets.events] * (self.eta[sets.events] - self.log_unit[sets.event_times])
        return np.asarray(of_events.sum() - (sets.terms.weights * np.log(self.denominators)).sum())

    @cached_property
    def observed(self) -> np.ndarray:
        """w δ for each row."""
        return np.bincount(self.sets.events, self.sets.weights[self.sets.events], len(self.eta))

    @cached_property
    def expected(self) -> np.ndarray:
        """e for each row."""
        return self.over_terms(1.0)

    @cached_property
    def first(self) -> TermSums:
        """With 1 / D. Its `plain` is the step of the cumulative hazard."""
        return self.moments(1 / self.denominators)

    @cached_property
    def second(self) -> TermSums:
        """With 1 / D². Its `plain` is the variance of that step."""
        return self.moments(self.denominators**-2)

    def moments(self, of_terms: np.ndarray) -> TermSums:
        """For each event time, the sums of c gʲ times a number for each term."""
        terms, values = self.sets.terms, self.sets.terms.weights * of_terms
        if len(values) == len(self.sets.times):  # There are no ties, so g = 1.
            return TermSums(values, values, values)
        starts = np.flatnonzero(np.diff(terms.times, prepend=-1))
        return TermSums(*(np.add.reduceat(values * terms.shares**j, starts) for j in range(3)))

    def sums(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """R_x and T_x, each in shape (times, columns), for `columns` with a row for each row of the data."""
        columns = np.ascontiguousarray(columns)
        running(self._carried, totals := self._joining @ columns)
        return self._passing @ totals, self._failing @ columns

    def spread(self, to_others: np.ndarray, to_failing: np.ndarray) -> np.ndarray:
        """The transpose of `sums`: each row's risk times its total over the times at which it is at risk."""
        running(np.roll(self._carried, -1, 0)[::-1], (totals := self._passing.T @ to_others)[::-1])
        return self._joining.T @ totals + self._failing.T @ to_failing

    def term_sums(self, others: np.ndarray, failing: np.ndarray) -> np.ndarray:
        """R_x + g T_x for each term, from the `sums` of one column."""
        terms = self.sets.terms
        return others[terms.times, 0] + terms.shares * failing[terms.times, 0]

    def over_terms(self, of_terms: np.ndarray | float) -> np.ndarray:
        """For each row, Σ_k c p times a number for each term."""
        plain, shared, _ = self.moments(of_terms / self.denominators)
        return self.spread(plain[:, None], shared[:, None])[:, 0]

    def expected_means(self, others: np.ndarray, failing: np.ndarray) -> np.ndarray:
        """For each row, Σ_k c p m, from the `sums` of some columns."""
        plain, shared, squared = (moment[:, None] for moment in self.second)
        return self.spread(plain * others + shared * failing, shared * others + squared * failing)

    def times(self, columns: np.ndarray) -> np.ndarray:
        """W times some columns, where W is minus the Hessian in the predictors."""
        return self.expected[:, None] * columns - self.expected_means(*self.sums(columns))

    def event_means(self, others: np.ndarray, failing: np.ndarray) -> np.ndarray:
        """For each event time, the mean of m over its terms, from the `sums` of some columns."""
        totals = np.bincount(self.sets.terms.times, self.sets.terms.weights)
        return (self.first.plain / totals)[:, None] * others + (self.first.shared / totals)[:, None] * failing

    def column_blocks(self, width: int, numbers: int = _AT_ONCE) -> Iterator[slice]:
        """Slices of `width` columns, each of whose running totals hold about so many `numbers`."""
        step = max(4, numbers // max(len(self._carried), len(self.eta)))
        return (slice(first, first + step) for first in range(0, width, step))

    def information(self, X: np.ndarray, emphasis: np.ndarray | None = None) -> np.ndarray:
        """The information in the columns of X. Each event time's part is multiplied by any `emphasis`."""
        by_term = 1.0 if emphasis is None else emphasis[self.sets.terms.times]
        expected = self.expected if emphasis is None else self.over_terms(by_term)
        # Completing the square in Σ_k c m m' leaves a remainder in T_x only where events are tied.
        plain, shared, squared = self.second
        ratio, means = shared / plain, np.empty((len(plain), X.shape[1]))
        tied = np.flatnonzero(np.bincount(self.sets.terms.times) > 1)
        remainders = np.empty((len(tied), X.shape[1]))
        for block in self.column_blocks(X.shape[1]):
            others, failing = self.sums(X[:, block])
            remainders[:, block] = failing[tied]
            np.add(others, np.multiply(failing, ratio[:, None], failing), means[:, block])
        by_time = 1.0 if emphasis is None else emphasis
        of_ties = _squares(remainders, (by_time * (squared - ratio * shared))[tied])
        return _squares(X, expected) - _squares(means, by_time * plain) - of_ties

    def schoenfeld_residuals(self, X: np.ndarray) -> np.ndarray:
        """For each event, its row of X less the mean of m at its time."""
        return X[self.sets.events] - self.event_means(*self.sums(X))[self.sets.event_times]

    def score_residuals(self, X: np.ndarray) -> np.ndarray:
        """Each row's part of the score in the columns of X, which is the score's slope in the log of its weight.

        That is w δ (x - the mean of m at its time) - Σ_k c p (x - m), as in Lin and Wei (1989).
        """
        sets, residuals = self.sets, X * (self.observed - self.expected)[:, None]
        for block in self.column_blocks(X.shape[1]):
            sums = self.sums(X[:, block])
            residuals[:, block] += self.expected_means(*sums)
            residuals[sets.events, block] -= sets.weights[sets.events, None] * self.event_means(*sums)[sets.event_times]
        return residuals


def _matrix(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csc_array:
    """The sparse matrix with these entries, whose `columns` are in increasing order."""
    return sparse.csc_array((values, rows, np.r_[0, np.cumsum(np.bincount(columns, None, shape[1]))]), shape)


def _squares(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """X'WX for the diagonal W of the `weights`, over runs of rows that stay in the cache."""
    step = max(1024, _IN_CACHE // X.shape[1])
    runs = (slice(first, first + step) for first in range(0, len(X), step))
    with one_blas_thread():
        return sum(in_threads(lambda rows: X[rows].T * weights[rows] @ X[rows], runs), np.zeros((X.shape[1],) * 2))
