"""Starts drawn at random around the user's, and the count of the maxima that they reach. Batch axes come last."""

from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np

from jaxmle.numerics.immutable import immutable
from jaxmle.problem.options import generator, is_count

MOST_STARTS = 10_000
# The shortest and the longest usual move, in a coordinate's unit.
NEAR, FAR = 0.3, 3.0
# Log-likelihoods closer than this belong to one maximum, or to copies of it with their labels exchanged.
SAME_HEIGHT = 1e-5


@immutable()
class RandomStarts:
    """The option `starts=` as a count, with the `entropy` of its seed. It lists no start of the user's."""

    count: int
    entropy: int

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def around(
        self, start: np.ndarray, end: np.ndarray, root: np.ndarray, nobs: Any, is_logarithmic: np.ndarray
    ) -> np.ndarray:
        """Draw starts, in shape (count, p, *batch). Each dataset gets the same draws, in its own units.

        A logarithm's unit is 1. Any other coordinate has two, which the draws take in turn: its size, at the `start` or
        at the `end` of the climb from there; and the standard error that one of the `nobs` observations would leave.
        """
        rng, batch = np.random.default_rng(self.entropy), (1,) * (start.ndim - 1)
        moves = rng.normal(size=(self.count, len(start))) * np.geomspace(NEAR, FAR, self.count)[:, None]
        size = np.fmax(abs(start), np.where(np.isfinite(root).all(1), abs(end), 0))
        size = np.where(size > 0, size, 1.0)
        spread = np.sqrt((root**2).sum(1) * np.nan_to_num(nobs, nan=1.0))
        spread = np.where(spread > 0, spread, size)
        units = np.where(is_logarithmic, 1.0, np.stack([size, spread]))[np.arange(self.count) % 2]
        return start + units * moves.reshape(*moves.shape, *batch)


def with_seed(starts: Any, seed: Any) -> Any:
    """The option `starts`, with a count turned into `RandomStarts`."""
    rng = generator(seed)
    if not isinstance(starts, Number):
        return starts
    if not is_count(starts, 1, MOST_STARTS):
        raise ValueError(f"starts must be a list of starts, or how many to draw: 1 to {MOST_STARTS:,}, not {starts!r}.")
    return RandomStarts(int(starts), int(rng.integers(2**62)))


def random_starts(starts: Any) -> RandomStarts | None:
    """The result of `with_seed`, if that asks for random starts."""
    return starts if isinstance(starts, RandomStarts) else None


def tally(heights: np.ndarray, converged: np.ndarray) -> np.ndarray:
    """From climbs along the first axis: their number, the distinct maxima, and the climbs that reached the highest."""
    ordered = np.sort(np.where(converged, -heights, np.nan), 0)
    distinct = np.isfinite(ordered[0]) + (np.diff(ordered, axis=0) > SAME_HEIGHT).sum(0)
    return np.stack([np.full(distinct.shape, len(heights)), distinct, (ordered - ordered[0] <= SAME_HEIGHT).sum(0)])
