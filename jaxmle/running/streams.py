"""Data that are read batch by batch on every pass, and what every reader of such a stream must do."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxmle.numerics.immutable import immutable
from jaxmle.problem.data import is_table

RowData = TypeVar("RowData")

_SAME_BATCHES = "make_batches() must start afresh and yield the same batches on every call, so open any reader in it."


@immutable()
class Stream:
    """Data that come in batches; see `stream`."""

    make_batches: Callable[[], Iterable[Any]]

    def batches(self) -> Iterator[tuple[int, Any]]:
        """The batches that have rows, with their numbers."""
        batches = self.make_batches()
        if is_table(batches) or isinstance(batches, dict) or not isinstance(batches, Iterable):
            raise TypeError(f"A stream's make_batches() must yield batches, but returned a {type(batches).__name__}.")
        return ((number, batch) for number, batch in enumerate(batches) if not _is_empty(batch))


def stream(make_batches: Callable[[], Iterable[Any]]) -> Stream:
    """Wrap a reader of batches as data for `fit` or `glm`, so that the rows are never all in memory.

    The fit is exact. A hand-written likelihood must return one value per row, from rows that do not interact. It may
    use `reml` but not latents, and its `freq_weights` must name a column.

    Args:
        make_batches: A function without arguments that yields the same batches on every call. They may be arrays,
            pytrees of arrays, or pandas, polars or Arrow tables, of any sizes.

    Returns:
        An object to pass as `data`.
    """
    if not callable(make_batches):
        raise TypeError(
            "stream takes a function that yields the batches afresh at each call, such as lambda: read_batches(path)."
        )
    return Stream(make_batches)


def first_pass(
    batches: Iterable[tuple[int, Any]], options: Mapping[str, Any]
) -> tuple[tuple[int, Any], Iterator[tuple[int, Any]]]:
    """The first of the numbered batches, and all of them. The `options`, such as weights, may only name columns."""
    if arrays := [option for option, value in options.items() if not isinstance(value, str | None)]:
        raise ValueError(f"With a stream, {arrays[0]} must name a column of the batches.")
    if (first := next(rest := iter(batches), None)) is None:
        raise ValueError("The stream is empty: make_batches() yielded no rows. It must start afresh on every call.")
    return first, itertools.chain([first], rest)


def repeating(read: Iterable[tuple[str, bytes, RowData]], digests: Sequence[bytes]) -> Iterator[RowData]:
    """Yield the rows of a later pass, and raise an error if they are not those of the first.

    `read` gives each batch's place, hash and rows, and `digests` are the hashes from the first pass.
    """
    for batch, expected in itertools.zip_longest(read, digests):
        if batch is None:
            raise ValueError(f"The stream ran dry: it gave fewer batches than on the first pass. {_SAME_BATCHES}")
        place, digest, rows = batch
        if digest != expected:
            raise ValueError(f"The stream changed between passes, at {place}. {_SAME_BATCHES}")
        yield rows


def batch_place(number: int) -> str:
    return f"batch {number} of the stream"


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Say where in the stream an error in the data lies."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {place}: {error}") from None


class RandomSample(Generic[RowData]):
    """A sample that keeps each row of a stream with the same chance, `share`, which falls as the stream goes on.

    `take(rows, positions)` must copy some of a batch's rows.
    """

    def __init__(self, take: Callable[[RowData, np.ndarray], RowData], shrink_to: float) -> None:
        """A sample that outgrows its limit is thinned to the fraction `shrink_to` of it."""
        self._take, self._shrink_to, self._rng = take, shrink_to, np.random.default_rng(0)
        self._kept: list[tuple[RowData, int]] = []
        self.share, self.seen = 1.0, 0

    @property
    def parts(self) -> list[RowData]:
        return [rows for rows, _ in self._kept]

    def add(self, rows: RowData, count: int, most: float) -> None:
        """Offer the next `count` rows to the sample, which should hold at most about `most`."""
        self.seen += count
        if self.share * self.seen > most:
            thinning = self._shrink_to * most / (self.share * self.seen)
            self._kept, self.share = [self._thinned(*kept, thinning) for kept in self._kept], self.share * thinning
        self._kept.append(self._thinned(rows, count, self.share))

    def _thinned(self, rows: RowData, count: int, share: float) -> tuple[RowData, int]:
        """The rows that are left when each is kept with the chance `share`, and their number."""
        chosen = self._rng.choice(count, self._rng.binomial(count, share), replace=False, shuffle=False)
        return self._take(rows, np.sort(chosen)), len(chosen)


def _is_empty(batch: Any) -> bool:
    leaves: Sequence[Any] = jax.tree.leaves(
        batch, is_leaf=lambda node: is_table(node) or (node is not batch and isinstance(node, list))
    )
    lengths = [len(leaf) for leaf in leaves if isinstance(leaf, list) or len(getattr(leaf, "shape", ()))]
    return not leaves or (bool(lengths) and not any(lengths))
