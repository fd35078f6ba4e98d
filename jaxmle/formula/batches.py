"""A formula over tables that come in batches. A sample of their rows stands for them, with all their levels."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula.frame import Covariate, ModelFrame
from jaxmle.formula.syntax import FormulaReader
from jaxmle.formula.table import Column, Table
from jaxmle.numerics.hashing import content_hash
from jaxmle.progress import checkpoint, progress

# The most values that are kept at once, and the most distinct ones that a column of levels may have.
MOST_SAMPLED, MOST_LEVELS = 2**21, 2000
# A longer batch is read in parts, so that its design stays small.
MOST_ROWS = 2**17

MakeBatches = Callable[[], Iterable[tuple[int, Any]]]


@dataclass(frozen=True)
class Batches:
    """All the rows behind a frame that holds a sample. `hashes` has one for each part."""

    make: MakeBatches | None
    names: Sequence[str]
    nrows: int
    nobs: float
    hashes: Sequence[bytes]
    response_hash: bytes

    def frames(self, sample: ModelFrame) -> Iterator[ModelFrame]:
        if self.make is None:
            raise ValueError("This needs the stream, which a pickle of a fit does not hold. Fit again.")
        for part, known in itertools.zip_longest(_parts(self.make, self.names), self.hashes):
            if part is None or _hash(part[1]) != known:
                raise ValueError("The stream changed between passes. make_batches() must yield the same batches.")
            if frame := _like(sample, *part):
                yield frame

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"make": None}


def streamed_frame(
    make: MakeBatches,
    formulas: Mapping[str, str | None],
    sides: Mapping[str, Any],
    build: Callable[[Any], ModelFrame],
    check: Callable[[ModelFrame], Any],
) -> ModelFrame:
    """What `build` makes of all the rows, if they are few, or else of a sample. `check` sees each batch."""
    names = _columns_read(make, formulas, sides)
    sample, hashes, count, is_whole = _survey(make, names)
    if is_whole:
        return build(sample)
    while True:
        frame, lacking, nrows, nobs, responses = build(sample), list[pd.DataFrame](), 0, 0.0, 0.0
        scales = {
            v: np.zeros(3) for p in frame.predictors.values() for v in p.syntax.variables(False) if v.is_plain_scale
        }
        sums = {name: 0.0 for name, own in frame.covariates.items() if own.mean is not None}
        if any(own.is_mixed or own.fixed.wide for own in frame.predictors.values()):
            raise ValueError("A stream takes no random term, and no factor of very many levels. Pass one table.")
        for place, table in _parts(make, names):
            if own := _like(frame, place, table, scales, sums):
                with _naming(place):
                    check(own)
                nrows, nobs, responses = (
                    nrows + own.nrows,
                    nobs + own.nobs,
                    responses + np.asarray(own.response, float).sum(),
                )
                is_open = np.any([np.isnan(p.fixed.matrix).any(1) for p in own.predictors.values()], 0)
                lacking += [table[own.kept][is_open].head(100)] * bool(is_open.any() and len(lacking) < 100)
        if not lacking:  # Or else the sample missed a rare cell, and took its column for aliased.
            break
        sample = pd.concat([*lacking, sample], ignore_index=True)
    for variable, moments in scales.items():
        variable.rescale(*moments)
    if scales and (found := frame.like(sample)):
        frame = replace(frame, predictors=found[0].predictors)
    means = {name: Covariate(None, Column(name, pd.Series([total / nobs]))) for name, total in sums.items()}
    notes = [note for note in frame.notes if not note.startswith("Dropped")]
    notes += [f"Dropped {count - nrows:,} of {count:,} rows that are incomplete or have no weight."] * (nrows < count)
    batches = Batches(make, names, nrows, nobs, hashes, content_hash(np.array([nrows, np.float32(responses)])))
    return replace(frame, covariates=frame.covariates | means, notes=tuple(notes), index=None, batches=batches)


def _columns_read(make: MakeBatches, formulas: Mapping[str, str | None], sides: Mapping[str, Any]) -> list[str]:
    if arrays := [option for option, value in sides.items() if not isinstance(value, str | None)]:
        raise ValueError(f"With a stream, {arrays[0]} must name a column of the batches.")
    if (first := next(iter(make()), None)) is None:
        raise ValueError("The stream is empty: make_batches() yielded no rows.")
    reader = FormulaReader(Table(first[1]), (), ())
    syntaxes = [reader.read(text, *[name] * (name != "mean")) for name, text in formulas.items() if text is not None]
    used = [*filter(None, [reader.response]), *reader.bounds, *(v for own in syntaxes for v in own.variables())]
    return list(dict.fromkeys([*(name for v in used for name in v.columns), *filter(None, sides.values())]))


def _parts(make: MakeBatches, names: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    for number, batch in make():
        with _naming(f"batch {number} of the stream"):
            columns, count = Table(batch).read(names)
        table = pd.DataFrame({name: own.values for name, own in columns.items()}, copy=False)
        table.attrs = {"text": [name for name, own in columns.items() if own.text]}
        for first in range(0, count, MOST_ROWS):
            checkpoint()
            yield (
                f"batch {number} of the stream" + f", counting from its row {first}" * bool(first),
                table.iloc[first : first + MOST_ROWS],
            )


def _hash(table: pd.DataFrame) -> bytes:
    return content_hash(
        [np.asarray(own) if own.dtype in (float, int) else pd.util.hash_array(own.array) for _, own in table.items()]
    )


def _survey(make: MakeBatches, names: Sequence[str]) -> tuple[pd.DataFrame, list[bytes], int, bool]:
    """Rows at random, and those that bring a new level or a new extreme. Also the parts' hashes and their rows."""
    rng, most, share, hashes, count = np.random.default_rng(0), MOST_SAMPLED // len(names), 1.0, [], 0
    sampled: list[pd.DataFrame] = []
    rare = None
    with progress(None, " rows", "Reading the stream") as advance_bar:
        for _, table in _parts(make, names):
            hashes.append(_hash(table))
            if share * (count := count + len(table)) > most:
                thinning = 0.7 * most / (share * count)
                sampled, share = [own[rng.random(len(own)) < thinning] for own in sampled], share * thinning
            as_text = dict.fromkeys(table.attrs["text"], object)
            sampled.append(table[rng.random(len(table)) < share].astype(as_text).copy())
            rare = _telling_rows(pd.concat([rare, _telling_rows(table).astype(as_text)], ignore_index=True))
            advance_bar(len(table))
    return pd.concat([None if share == 1 else rare, *sampled], ignore_index=True), hashes, count, share == 1


def _telling_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Of the complete rows, one for each value of a column that has few, and those at the ends of the others."""
    table, rows = table.dropna(), [np.zeros(0, int)]
    for _, column in table.items() if len(table) else ():
        if (
            column.head(2 * MOST_LEVELS).nunique() <= MOST_LEVELS
            and len(firsts := np.flatnonzero(~column.duplicated())) <= MOST_LEVELS
        ):
            rows.append(firsts)
        elif column.dtype.kind in "iufmM":
            rows.append(np.array([column.argmin(), column.argmax()]))
    return table.iloc[np.unique(np.concatenate(rows))]


def _like(
    sample: ModelFrame, place: str, table: pd.DataFrame, scales: Any = None, sums: Any = None
) -> ModelFrame | None:
    """Adds the rows' moments to any `scales`, and their weighted totals to any `sums`."""
    with _naming(place):
        if (found := sample.like(table)) is None:
            return None
    frame, variables = found
    for variable in scales or ():
        values = variables.numbers(variable)
        scales[variable] += len(values), values.sum(), values @ values
    for name in sums or ():
        sums[name] += np.nansum(variables.columns[name].numbers() * frame.columns.get("freq_weights", 1.0))
    return frame


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {place}: {error}") from None
