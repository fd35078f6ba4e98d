"""The rows of a stream, as a hand-written likelihood reads them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.hashing import content_hash
from jaxmle.policy import policy
from jaxmle.problem.data import read_like
from jaxmle.problem.weights import read_weights, require_weights
from jaxmle.running.problem import Problem
from jaxmle.running.slabs import RowBlock
from jaxmle.running.streams import RandomSample, Stream, batch_place, naming, repeating


class StreamSource:
    """The `RowSource` of a stream. Its first pass is a survey, against which every later pass is checked.

    The survey runs on construction. It counts the rows, finds each array's widest dtype, and keeps a random sample.
    """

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
        self._sample = RandomSample(RowBlock.rows, shrink_to=0.5)
        self.count, self.nobs = 0, 0.0
        self.lengths: set[int] = set()  # of the batches
        self.dtypes = [problem.data.arrays[k].dtype for k in problem.traced.row_arrays]
        self.first_floats = ""  # where a column of integers stops being one
        for number, batch in batches:
            block = self._read(number, batch)
            self._hashes.append(content_hash(block[:2]))
            self.lengths.add(block.size)
            self.count += block.size
            self.nobs += block.nobs
            # A reader of CSV files may see integers in one batch and fractions in the next.
            for k, dtype, array in zip(problem.traced.row_arrays, self.dtypes, block.arrays, strict=True):
                if dtype.kind != array.dtype.kind == "f" and not self.first_floats:
                    place = block.place(int(np.argwhere(array % 1 != 0)[:1, 0].sum()))
                    self.first_floats = f"{problem.data.names[k]!r} holds floats from {place} of the stream"
            self.dtypes = [
                np.result_type(dtype, array.dtype) for dtype, array in zip(self.dtypes, block.arrays, strict=True)
            ]
            self._sample.add(block, block.size, policy().sample_bytes / block.row_bytes)
            advance_bar(block.size)
        self.longest = max(self.lengths)

    @property
    def checksum(self) -> bytes:
        """A hash of all the rows, in order."""
        return content_hash(np.frombuffer(b"".join(self._hashes), np.uint8))

    def blocks(self) -> Iterator[RowBlock]:
        return repeating(itertools.starmap(self._copied, self._stream.batches()), self._hashes)

    def sample(self, parameters: int) -> RowBlock | None:
        arrays, weights = jax.tree.map(
            lambda *parts: np.concatenate(parts), *((block.arrays, block.weights) for block in self._sample.parts)
        )
        return RowBlock(arrays, weights)

    def _copied(self, number: int, batch: Any) -> tuple[str, bytes, RowBlock]:
        """A batch's place, hash and rows.

        The workers may still need these rows when a reader that reuses its buffer has moved on. A read-only array is
        no safer: Arrow, polars and pandas give such views of memory that their owner can write to.
        """
        block = self._read(number, batch)
        arrays, weights = jax.tree.map(np.ndarray.copy, (block.arrays, block.weights))
        return batch_place(number), content_hash((arrays, weights)), block._replace(arrays=arrays, weights=weights)

    def _read(self, number: int, batch: Any) -> RowBlock:
        """The rows of one batch, after checking its arrays against those of the first."""
        data, traced = self._problem.data, self._problem.traced
        with naming(batch_place(number)):
            arrays = read_like(batch, data, traced.data_used)
            read = dict(zip(traced.data_used, map(np.asarray, arrays), strict=True))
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
        return RowBlock([read[k] for k in traced.row_arrays], weights, batch=number)
