"""Data that are read batch by batch on every pass, and never sit in memory at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.hashing import content_hash
from jaxmle.policy import policy
from jaxmle.problem.data import is_table, read_like
from jaxmle.problem.weights import read_weights, require_weights
from jaxmle.running.problem import Problem
from jaxmle.running.slabs import Block

_SAME_BATCHES = "make_batches() must start afresh and yield the same batches on every call."


@dataclass(frozen=True)
class Stream:
    """Data for `fit` that come in batches; see `stream`."""

    make_batches: Callable[[], Iterable[Any]]

    def batches(self) -> Iterator[tuple[int, Any]]:
        """The batches that have rows, with their numbers."""
        batches = self.make_batches()
        if is_table(batches) or isinstance(batches, dict) or not isinstance(batches, Iterable):
            raise TypeError(f"A stream's make_batches() must yield batches, but returned a {type(batches).__name__}.")
        return ((number, batch) for number, batch in enumerate(batches) if not _is_empty(batch))


def stream(make_batches: Callable[[], Iterable[Any]]) -> Stream:
    """Data for `fit` that never sit in memory at once.

    `make_batches()` must yield the same batches on every call: arrays, pytrees of arrays, or pandas, polars or
    Arrow tables, of any sizes. The fit is exact. It needs one value per row from rows that do not interact, and
    takes `reml` but no latents; `freq_weights` names a column.
    """
    if not callable(make_batches):
        raise TypeError(
            "stream takes a function that yields the batches afresh at each call, such as lambda: read_batches(path)."
        )
    return Stream(make_batches)


class StreamSource:
    """Reads a stream's rows. Its first pass is a survey, against which every later pass is checked."""

    is_stable = False

    def __init__(
        self,
        batches: Iterator[tuple[int, Any]],
        stream: Stream,
        problem: Problem,
        weights: str | None,
        advance_bar: Callable[[int], Any],
    ) -> None:
        self._stream, self._problem, self._weights = stream, problem, weights
        self._hashes: list[bytes] = []
        self._sample: list[Block] = []
        self.count, self.nobs = 0, 0.0
        self.lengths: set[int] = set()  # of the batches
        self.dtypes = [problem.data.arrays[k].dtype for k in problem.traced.row_arrays]
        self.first_floats = ""  # where a column of integers stops being one
        share, rng = 1.0, np.random.default_rng(0)
        for number, batch in batches:
            block = self._read(number, batch)
            self._hashes.append(content_hash(block[:2]))
            self.lengths.add(block.size)
            self.count += block.size
            self.nobs += block.size if block.weights is None else block.weights.sum(dtype=float)
            # A reader of CSV files may see integers in one batch and fractions in the next.
            for k, dtype, array in zip(problem.traced.row_arrays, self.dtypes, block.arrays, strict=True):
                if dtype.kind != array.dtype.kind == "f" and not self.first_floats:
                    place = block.place(int(np.argwhere(array % 1 != 0)[:1, 0].sum()))
                    self.first_floats = f"{problem.data.names[k]!r} holds floats from {place} of the stream"
            self.dtypes = [
                np.result_type(dtype, array.dtype) for dtype, array in zip(self.dtypes, block.arrays, strict=True)
            ]
            if (sampled := share * self.count * block.row_bytes) > policy().sample_bytes:
                thinning = policy().sample_bytes / (2 * sampled)
                self._sample, share = [_thinned(kept, thinning, rng) for kept in self._sample], share * thinning
            self._sample.append(_thinned(block, share, rng))
            advance_bar(block.size)

    @property
    def checksum(self) -> bytes:
        return content_hash(np.frombuffer(b"".join(self._hashes), np.uint8))

    def blocks(self) -> Iterator[Block]:
        seen = 0
        for seen, (number, batch) in enumerate(self._stream.batches(), 1):
            # The workers may still need these rows when a reader that reuses its buffer has moved on. A read-only
            # array is no safer: Arrow, polars and pandas give such views of memory that their owner can write to.
            block = self._read(number, batch)
            arrays, weights = jax.tree.map(np.ndarray.copy, (block.arrays, block.weights))
            if seen > len(self._hashes) or content_hash((arrays, weights)) != self._hashes[seen - 1]:
                raise ValueError(f"The stream changed between passes, at batch {number}. {_SAME_BATCHES}")
            yield block._replace(arrays=arrays, weights=weights)
        if seen < len(self._hashes):
            raise ValueError(f"The stream ran dry: it gave {len(self._hashes)} batches, then {seen}. {_SAME_BATCHES}")

    def sample(self, parameters: int) -> Block | None:
        arrays, weights = jax.tree.map(
            lambda *parts: np.concatenate(parts), *((block.arrays, block.weights) for block in self._sample)
        )
        return Block(arrays, weights)

    def _read(self, number: int, batch: Any) -> Block:
        data, traced = self._problem.data, self._problem.traced
        try:
            read = dict(
                zip(
                    traced.data_used,
                    map(np.asarray, read_like(batch, data, traced.data_used)),
                    strict=True,
                )
            )
            rows = read[traced.row_arrays[0]].shape[:1]
            for k, array in read.items():
                first = data.arrays[k]
                if k in traced.row_arrays and array.shape != (*rows, *first.shape[1:]):
                    raise ValueError(
                        f"{data.names[k]!r} has shape {array.shape}, where {(*rows, *first.shape[1:])} was expected."
                    )
                if k not in traced.row_arrays and not np.array_equal(array, first, equal_nan=True):
                    raise ValueError(f"{data.names[k]!r} has no value per row, so it must be the same in every batch.")
            weights = None if self._weights is None else np.asarray(read_weights(self._weights, batch))
            if weights is not None:
                require_weights(weights, rows[0])
        except ValueError as error:
            raise ValueError(f"In batch {number} of the stream: {error}") from None
        return Block([read[k] for k in traced.row_arrays], weights, batch=number)


def _thinned(block: Block, share: float, rng: np.random.Generator) -> Block:
    return block.rows(np.sort(rng.choice(block.size, rng.binomial(block.size, share), replace=False, shuffle=False)))


def _is_empty(batch: Any) -> bool:
    leaves: Sequence[Any] = jax.tree.leaves(
        batch, is_leaf=lambda node: is_table(node) or (node is not batch and isinstance(node, list))
    )
    lengths = [len(leaf) for leaf in leaves if isinstance(leaf, list) or len(getattr(leaf, "shape", ()))]
    return not leaves or (bool(lengths) and not any(lengths))
