"""Who is at risk at each event time, laid out so that a sum over every risk set takes one pass and keeps its digits.

The distinct event times of all strata are numbered in order, so a row is at risk over a run of those numbers. Rows join
*chains*: running totals that move in one direction and stop at a fixed time, with a *link* for each time that they
pass.

The quickest layout has one chain for each stratum, running back in time, which adds a row at its exit and takes it away
at its entry. That loses every digit once a far riskier row has passed through. So in the other layout a row is only
ever added. Its run is cut at the roundest binary number within it, and the two halves join the chains that stop at the
cut. A time then has at most one link for each binary digit of the number of times.
"""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from jaxmle.numerics.arrays import Array, pytree

# Times are tied if they differ by less than this share of both their size and their range, as 0.1 + 0.2 and 0.3 do.
_ROUNDING = 1e-9
# Efron's sum over a tie has a term for each event. Past so many, runs of terms that grow by this factor are summed by
# Gauss's two-point rule. Its error is that of rounding, and a frequency weight in the billions then costs nothing.
_SINGLE_TERMS, _GROWTH = 1000, 1.002


class Chains(NamedTuple):
    """The links of all the chains, one chain after another, and the rows that join them."""

    times: Array  # (links,): the event time of each link
    continues: Array  # (links,): whether a link carries on the total of the one before
    rows: Array  # (joins,), in increasing order. A row joins at most twice
    links: Array  # (joins,): where it does
    leaves: Array  # (joins,): whether it is taken away there

    @classmethod
    def by_stratum(cls, first: np.ndarray, last: np.ndarray, opens_stratum: np.ndarray) -> Self:
        """The quick layout, for rows at risk from the event time `first` to `last` inclusive, which may be none."""
        is_present, count = first <= last, len(opens_stratum)
        rows, leaves = np.nonzero(np.column_stack([is_present, is_present & ~np.append(opens_stratum, True)[first]]))
        links = count - 1 - np.where(leaves, first[rows] - 1, last[rows])
        return cls(np.arange(count)[::-1], ~np.roll(opens_stratum, -1)[::-1], rows, links, leaves > 0)

    @classmethod
    def by_halves(cls, first: np.ndarray, last: np.ndarray, opens_stratum: np.ndarray) -> Self:
        """The layout that only adds, for the same. A run from its stratum's first time needs no cut."""
        rows = np.flatnonzero(first <= last)
        starts, stops = last[rows], first[rows]
        is_cut = ~opens_stratum[stops] & (stops < starts)
        is_forward = np.zeros(len(rows), bool)
        if is_cut.any():
            digit = (np.frexp(starts ^ stops)[1] - 1).clip(0)
            cuts = np.where(is_cut, starts >> digit << digit, stops)
            which, is_forward = np.nonzero(np.column_stack([np.ones_like(is_cut), is_cut]))
            rows, starts = rows[which], np.where(is_forward, stops[which], starts[which])
            stops = cuts[which] - is_forward
        chains, distances, lengths = 2 * stops + is_forward, abs(starts - stops), np.zeros(2 * len(opens_stratum), int)
        np.maximum.at(lengths, chains, distances + 1)
        ends, used = np.cumsum(lengths), np.flatnonzero(lengths)
        chain = np.repeat(used, lengths[used])
        remaining = ends[chain] - 1 - np.arange(len(chain))
        times = (chain >> 1) + np.where(chain & 1, -remaining, remaining)
        return cls(times, np.diff(chain, prepend=-1) == 0, rows, ends[chains] - 1 - distances, rows < 0)


class EfronTerms(NamedTuple):
    """The terms of Efron's (1977) approximation. Of m tied events, the jth from last has j / m of them at risk."""

    times: Array  # (terms,): the event time of each
    shares: Array  # j / m
    weights: Array  # which add up to the weight of the time's events

    @classmethod
    def of(cls, counts: np.ndarray, totals: np.ndarray) -> Self:
        """For times with so many tied events, which weigh `totals` together."""
        steps = np.log(max(1, counts.max(initial=1) / _SINGLE_TERMS)) / np.log(_GROWTH)
        edges = np.ceil(_SINGLE_TERMS * _GROWTH ** np.arange(int(steps) + 2))
        lows = np.r_[np.arange(_SINGLE_TERMS), edges[:-1].repeat(2)]
        highs = np.r_[np.arange(_SINGLE_TERMS) + 1, edges[1:].repeat(2)]
        sides = np.r_[np.zeros(_SINGLE_TERMS), np.tile([-1, 1], len(edges) - 1)]
        sizes = np.searchsorted(lows, counts)
        times = np.repeat(np.arange(len(counts)), sizes)
        k, m = np.arange(len(times)) - (np.cumsum(sizes) - sizes)[times], counts[times]
        widths = np.minimum(highs[k], m) - lows[k]
        j = lows[k] + (widths + 1) / 2 + sides[k] * np.sqrt((widths**2 - 1) / 12)
        return cls(times, j / m, totals[times] / m * widths / (1 + abs(sides[k])))


@pytree()
class RiskSets:
    """The event times of all strata, with the rows that fail at each and the other rows at risk there."""

    times: Array  # (times,), increasing within each stratum
    strata: Array  # (times,), in increasing order
    weights: Array  # (rows,)
    events: Array  # the rows that end in an event, in increasing order
    event_times: Array  # and the position of each among the `times`
    first: Array  # (rows,): the first event time at which each row is at risk
    last: Array  # and the last, leaving out that of its own event
    terms: EfronTerms

    @classmethod
    def of(
        cls,
        time: np.ndarray,
        is_event: np.ndarray,
        entry: np.ndarray | None,
        strata: np.ndarray | None,
        weights: np.ndarray | None,
        are_repeats: bool,
    ) -> Self:
        """For rows that are at risk after any `entry`, up to and including their `time`. `strata` are codes from 0.

        If whole `weights` `are_repeats`, each repeat of an event is one more tied event. Otherwise the rows are
        counted, and the scale of the weights is immaterial.
        """
        count, weights = len(time), np.ones(len(time)) if weights is None else weights
        values = time if entry is None else np.r_[time, entry]
        strata = np.zeros(count, np.uint8) if strata is None else strata.astype(np.min_scalar_type(int(strata.max())))
        order = np.argsort(values)
        ordered, codes = values[order], strata[order % count] if strata.any() else np.zeros(len(order), np.uint8)
        with np.errstate(invalid="ignore"):  # An entry may be at minus infinity.
            is_new = np.diff(ordered) > _ROUNDING * np.minimum(abs(ordered[1:]), ordered[-1] - ordered[0])
        ordered = ordered[np.maximum.accumulate(np.r_[0, np.arange(1, len(order)) * is_new])]
        if strata.any():
            by_stratum = np.argsort(codes, kind="stable")
            order, ordered, codes = order[by_stratum], ordered[by_stratum], codes[by_stratum]
        is_new = np.r_[True, (ordered[1:] != ordered[:-1]) | (codes[1:] != codes[:-1])]
        distinct, is_event = np.cumsum(is_new) - 1, is_event & (weights > 0)
        has_event = np.zeros(distinct[-1] + 1, bool)
        has_event[distinct[np.pad(is_event, (0, len(order) - count))[order]]] = True
        times, of_times = ordered[is_new][has_event], codes[is_new][has_event].astype(np.intp)

        passed = np.empty(len(order), np.intp)  # how many event times come up to and including each value
        passed[order] = np.cumsum(has_event)[distinct]
        openings = np.searchsorted(of_times, np.arange(int(strata.max()) + 1))
        first = openings[strata] if entry is None else passed[count:]
        last = np.where(weights > 0, passed[:count] - 1 - is_event, -1)

        event_times = passed[events := np.flatnonzero(is_event)] - 1
        totals = np.bincount(event_times, weights[events], len(times))
        counts = totals if are_repeats and not (weights % 1).any() else np.bincount(event_times, None, len(times))
        return cls(times, of_times, weights, events, event_times, first, last, EfronTerms.of(counts, totals))

    @cached_property
    def quick_chains(self) -> Chains:
        return Chains.by_stratum(self.first, self.last, np.diff(self.strata, prepend=-1) > 0)

    @cached_property
    def adding_chains(self) -> Chains:
        return Chains.by_halves(self.first, self.last, np.diff(self.strata, prepend=-1) > 0)


def running(carried: np.ndarray, values: np.ndarray, add: np.ufunc = np.add, times: np.ufunc = np.multiply) -> None:
    """Overwrite `values` with the running totals x[k] = values[k] + carried[k] x[k - 1], along the first axis.

    Neighbours are paired, and the pairs in turn, so the work is linear and all of it is on whole arrays. Other
    operations may stand in for addition and multiplication.
    """
    if len(values) > 1:
        odd, even = values[1::2], values[2::2]
        add(odd, times(carried[1::2], values[:-1:2]), out=odd)
        running(times(carried[1::2], carried[:-1:2]), odd, add, times)
        add(even, times(carried[2::2], values[1:-1:2]), out=even)


def running_scale(continues: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For running totals of exp(`logs`): the largest of the logs so far, and the `carried` factors in those units."""
    largest = logs.copy()
    running(np.where(continues, 0.0, -np.inf), largest, np.maximum, np.add)
    return largest, np.exp(np.where(continues, -np.diff(largest, prepend=0.0), -np.inf))
