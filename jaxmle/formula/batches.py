"""A formula over tables that come in batches. A sample of their rows stands for them, with all their levels."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.formula.encoding import SingleLevelError
from jaxmle.formula.expression import Expression
from jaxmle.formula.frame import ModelFrame, rows_to_keep
from jaxmle.formula.learning import Learning
from jaxmle.formula.levels import UnseenLevelsError
from jaxmle.formula.parts import DeclaredLevels, LastRows, MakeBatches, TablePart, read_parts, reread_parts
from jaxmle.formula.predictor import Variables
from jaxmle.formula.sketch import Sketch
from jaxmle.formula.smooths import Smooth
from jaxmle.formula.syntax import FormulaReader
from jaxmle.formula.table import Column, InputTable, refuse_totals
from jaxmle.numerics.hashing import content_hash, running_hash
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.table_reference import TableReference
from jaxmle.progress import progress
from jaxmle.running.peers import Peers, together
from jaxmle.running.streams import RandomSample, first_pass, naming

# The most values that are kept at once, and the most distinct ones that a column of levels may have.
MOST_SAMPLED, MOST_LEVELS = 2**21, 2000
_MOST_ADDED = 100  # rows from one part, and parts, that a pass adds to the sample


@immutable()
class Batches:
    """All the rows behind a frame that holds a sample.

    `digests` has a hash of each part, and `column_hashes` the `content_hash` of the whole `"response"` and of each
    of the frame's `columns`. If the rows are spread over processes, `make` and `digests` are of this one's, and the
    rest are of all.
    """

    make: MakeBatches | None
    names: Sequence[str]
    digests: Sequence[bytes]
    nrows: int
    nobs: float
    column_hashes: Mapping[str, bytes]
    is_censored: bool
    sketch: Sketch
    is_spread: bool

    def require_one_process(self) -> None:
        if self.is_spread:
            raise ValueError("This needs the data, which are spread over processes.")

    def parts(self) -> Iterator[TablePart]:
        """Read the stream again, part by part. It must not be spread over processes."""
        self.require_one_process()
        return self._local_parts()

    def _local_parts(self) -> Iterator[TablePart]:
        if self.make is None:
            raise ValueError("This needs the stream, which a pickle of a fit does not hold. Fit again.")
        return reread_parts(self.make, self.names, self.digests)

    def frames(self, sample: ModelFrame) -> Iterator[ModelFrame]:
        """A frame for each part of this process's rows, in the levels and bases of `sample`."""
        for part in self._local_parts():
            with naming(part.place):
                frame = sample.like(part.columns, part.nrows)
            if frame:
                yield frame

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"make": None}


class _ModelInputs(NamedTuple):
    """What a model reads: its expressions, and the name of the column for each option such as `trials`."""

    expressions: list[Expression]
    sides: dict[str, str]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*(name for v in self.expressions for name in v.columns), *self.sides.values()]))

    def usable(self, columns: Mapping[str, Column], nrows: int) -> np.ndarray:
        """A mask of the rows that are complete and have weight."""
        sides = {option: columns[name] for option, name in self.sides.items()}
        return rows_to_keep(self.expressions, columns, sides, nrows)[0]


class _Survey(NamedTuple):
    """What the first pass found. `nrows` counts the usable rows among the `total`."""

    tables: list[pd.DataFrame]
    levels: DeclaredLevels
    digests: list[bytes]
    total: int
    nrows: int
    is_whole: bool


def streamed_frame(
    make: MakeBatches,
    formulas: Mapping[str, str | None],
    sides: Mapping[str, Any],
    build: Callable[..., ModelFrame],
    check: Callable[[ModelFrame], Any],
) -> ModelFrame:
    """What `build` makes of all the rows, if they are few, or else of a sample. `check` sees each batch.

    Under `jax.distributed` every process calls this with its own stream. All build the same frame, from the same
    sample of all their rows, and so agree on levels and bases.
    """
    with together(is_local=False) as peers:
        (_, first), batches = first_pass(make(), sides)
        inputs = _ModelInputs(_expressions(first, formulas), {key: name for key, name in sides.items() if name})
        if any(isinstance(variable, Smooth) for variable in inputs.expressions):
            raise ValueError(
                "A stream takes no smooth, whose effects need all the rows. Pass one table, or use ns(x, 5)."
            )
        if any(names != inputs.names for names in peers.share(inputs.names)):
            raise ValueError("The processes of one fit must pass the same formula, and batches with the same columns.")
        # Among several processes, a statistic must wait for the sample that they have in common.
        learning = Learning(inputs.expressions)
        survey = _survey(read_parts(batches, inputs.names), inputs, learning if peers.count == 1 else Learning([]))
        holders = peers.unless_replicated(content_hash(np.frombuffer(b"".join(survey.digests), np.uint8)))
        return _surveyed_frame(make, inputs, _pooled(survey, holders), learning, build, check, holders)


def _surveyed_frame(
    make: MakeBatches,
    inputs: _ModelInputs,
    survey: _Survey,
    learning: Learning,
    build: Callable[..., ModelFrame],
    check: Callable[[ModelFrame], Any],
    peers: Peers,
) -> ModelFrame:
    """Make the passes that follow the first: learn the formula's summaries, build the frame, and total the rows.

    Where the sample turns out to lack a level or a cell, rows that have it are added and the frame is built again.
    """
    if not survey.nrows:
        raise ValueError(f"The stream has no rows to fit: all {survey.total:,} are incomplete or have no weight.")
    parts = lambda: reread_parts(make, inputs.names, survey.digests)
    tables = survey.tables
    if survey.is_whole:
        next(parts())  # A reader that cannot restart may have lost rows before this pass began.
        return build(survey.levels.joined(tables))
    if not learning.is_done:
        _finish_learning(learning, inputs, survey.levels.joined(tables), parts, peers)
    varied: list[Expression] = []
    while True:
        try:
            frame = build(survey.levels.joined(tables), learned=inputs.expressions)
        except SingleLevelError as error:
            others = [table for shared in peers.share(_other_level(error, inputs, parts())) for table in shared]
            if not others or error.variable in varied:
                raise
            tables, varied = [*others, *tables], [*varied, error.variable]
            continue
        if any(predictor.is_mixed or predictor.fixed.wide for predictor in frame.predictors.values()):
            raise ValueError("A stream takes no random term, and no factor of very many levels. Pass one table.")
        totals = _Totals(frame, survey.nrows, peers.position)
        if not (
            lacking := [table for shared in peers.share(_count(frame, parts(), check, totals)) for table in shared]
        ):
            break
        tables = [*lacking, *tables]
    hashes = totals.pool(peers)
    if (nrows := totals.sketch.nrows) != survey.nrows:
        raise ValueError(
            "Which rows of this long stream are complete depends on a summary in the formula. Write its value instead."
        )
    notes = [note for note in frame.notes if not note.startswith("Dropped")]
    if nrows < survey.total:
        notes.append(
            f"Dropped {survey.total - nrows:,} of {survey.total:,} rows that are incomplete or have no weight."
        )
    of_all = nrows, totals.nobs, hashes, totals.is_censored, totals.sketch
    rest = Batches(make, inputs.names, survey.digests, *of_all, is_spread=peers.count > 1)
    means = {
        name: frame.covariates[name]._replace(mean=total / weight) for name, (total, weight) in totals.sums.items()
    }
    return replace(
        frame, covariates=frame.covariates | means, notes=tuple(notes), index=None, batches=rest, table=TableReference()
    )


def _expressions(batch: Any, formulas: Mapping[str, str | None]) -> list[Expression]:
    """The distinct variables of the formulas, the response's first, resolved against the columns of one batch."""
    reader = FormulaReader(InputTable(batch), (), ())
    syntaxes = [
        reader.read(text, None if name == "mean" else name) for name, text in formulas.items() if text is not None
    ]
    of_response = reader.bounds or filter(None, [reader.response])
    return list(dict.fromkeys([*of_response, *(v for syntax in syntaxes for v in syntax.variables())]))


def _survey(parts: Iterable[TablePart], inputs: _ModelInputs, learning: Learning) -> _Survey:
    """Make the first pass. It keeps rows at random, and also those that bring a new level or a new extreme."""
    sample: RandomSample[Any] = RandomSample(_copied_rows, shrink_to=0.7)
    levels, digests, nrows = DeclaredLevels(), [], 0
    last_rows = LastRows(name for expression in inputs.expressions for name in expression.columns)
    rare: list[pd.DataFrame] = []
    with progress(None, " rows", "Reading the stream") as advance_bar:
        for part in parts:
            digests.append(part.digest)
            levels.see(part)
            last_rows.see(part)
            sample.add(part, part.nrows, MOST_SAMPLED // len(inputs.names))
            with naming(part.place):
                usable = inputs.usable(part.columns, part.nrows)
                if usable.any():
                    learning.see(columns := _taken(part.columns, usable))
                    telling = _telling_rows(column.values for column in columns.values())
                    table = pd.concat([*rare, part.table(np.flatnonzero(usable)[telling])], ignore_index=True)
                    rare = [table.iloc[_telling_rows(values for _, values in table.items())]]
            nrows += int(usable.sum())
            advance_bar(part.nrows)
    refuse_totals(last_rows.totals() if usable[-1] else ())
    is_whole = sample.share == 1
    return _Survey(sample.parts if is_whole else rare + sample.parts, levels, digests, sample.seen, nrows, is_whole)


def _copied_rows(rows: TablePart | pd.DataFrame, positions: np.ndarray) -> pd.DataFrame:
    return rows.table(positions) if isinstance(rows, TablePart) else rows.iloc[positions]


def _pooled(survey: _Survey, peers: Peers) -> _Survey:
    """The survey of the rows of all processes, with the `digests` of this one."""
    if peers.count == 1:
        return survey
    surveys = peers.share(survey._replace(digests=[]))
    return _Survey(
        [table for part in surveys for table in part.tables],
        DeclaredLevels.of_all([part.levels for part in surveys]),
        survey.digests,
        sum(part.total for part in surveys),
        sum(part.nrows for part in surveys),
        all(part.is_whole for part in surveys),
    )


def _taken(columns: Mapping[str, Column], rows: np.ndarray) -> Mapping[str, Column]:
    return columns if rows.all() else {name: column.take(rows) for name, column in columns.items()}


def _telling_rows(columns: Iterable[pd.Series]) -> np.ndarray:
    """The positions of a row for each value of a column that has few, and of the extremes of the other columns."""
    rows = [np.zeros(1, int)]
    for column in columns:
        if (
            column.head(2 * MOST_LEVELS).nunique() <= MOST_LEVELS
            and len(firsts := np.flatnonzero(~column.duplicated())) <= MOST_LEVELS
        ):
            rows.append(firsts)
        elif column.dtype.kind in "iufmM":
            rows.append(np.array([column.argmin(), column.argmax()]))
    return np.unique(np.concatenate(rows))


def _finish_learning(
    learning: Learning,
    inputs: _ModelInputs,
    table: pd.DataFrame,
    parts: Callable[[], Iterable[TablePart]],
    peers: Peers,
) -> None:
    """Read the stream until every summary, scale and knot is learned. `table` is the sample."""
    columns, nrows = InputTable(table).read(inputs.names)
    learning.end_pass(sample := _taken(columns, inputs.usable(columns, nrows)), peers)
    while not learning.is_done:
        for part in parts():
            with naming(part.place):
                if (usable := inputs.usable(part.columns, part.nrows)).any():
                    learning.see(_taken(part.columns, usable))
        learning.end_pass(sample, peers)


def _other_level(error: SingleLevelError, inputs: _ModelInputs, parts: Iterable[TablePart]) -> list[pd.DataFrame]:
    """A row, if there is one, in which a factor that the formula computes has a level that the sample lacks."""
    for part in parts:
        with naming(part.place):
            if (usable := inputs.usable(part.columns, part.nrows)).any():
                labels = Variables(
                    {name: part.columns[name] for name in error.variable.columns}, usable, learning=False
                ).labels(error.variable)
                if len(rows := np.flatnonzero(usable)[labels.to_numpy(object) != error.level]):
                    return [part.table(rows[:1])]
    return []


class _Totals:
    """What a frame must know of all its rows. `sums` has each numeric covariate's weighted total, and its weight."""

    def __init__(self, sample: ModelFrame, nrows: int, process: int) -> None:
        self.nobs, self.is_censored, self.sketch = 0.0, False, Sketch(process)
        self.sums = {name: np.zeros(2) for name, covariate in sample.covariates.items() if covariate.mean is not None}
        self.hashes: dict[str, Any] = defaultdict(lambda: running_hash((nrows,), float))

    def pool(self, peers: Peers) -> dict[str, bytes]:
        """Take in the totals of the other processes, and return a hash of each whole column."""
        digests = {name: state.digest() for name, state in self.hashes.items()}
        shared = peers.share((self.nobs, self.is_censored, self.sketch, self.sums, digests))
        nobs, is_censored, sketches, sums, by_process = zip(*shared, strict=True)
        self.nobs, self.is_censored, self.sketch = sum(nobs), any(is_censored), Sketch.of_all(sketches)
        self.sums = {name: np.sum([local[name] for local in sums], 0) for name in self.sums}
        return {name: b"".join(local.get(name, b"") for local in by_process) for name in set().union(*by_process)}

    def add(self, frame: ModelFrame, part: TablePart) -> None:
        self.nobs += frame.nobs
        self.is_censored |= "upper" in frame.columns and bool((frame.columns["upper"] != frame.response).any())
        self.sketch.add(frame)
        for name, values in ({"response": frame.response} | frame.columns).items():
            self.hashes[name].update(np.ascontiguousarray(values, float).data)
        weights = frame.columns.get("freq_weights", 1.0)
        for name, column in _taken({name: part.columns[name] for name in self.sums}, frame.kept).items():
            values = column.numbers()
            self.sums[name] += np.nansum(weights * values), np.sum(weights * ~np.isnan(values))


def _count(
    sample: ModelFrame, parts: Iterable[TablePart], check: Callable[[ModelFrame], Any], totals: _Totals
) -> list[pd.DataFrame]:
    """Add the parts to `totals`. Returns any rows that the sample cannot describe, for want of a level or a cell."""
    lacking = []
    for part in parts:
        with naming(part.place):
            try:
                frame = sample.like(part.columns, part.nrows)
            except UnseenLevelsError as error:
                rows = np.flatnonzero(sample.usable_rows(part.columns, part.nrows))[error.rows]
            else:
                if frame is None:
                    continue
                check(frame)
                totals.add(frame, part)
                is_open = np.any([np.isnan(p.fixed.matrix).any(1) for p in frame.predictors.values()], 0)
                rows = np.flatnonzero(frame.kept)[is_open][:_MOST_ADDED]
        if len(rows):
            lacking.append(part.table(rows))
            if len(lacking) == _MOST_ADDED:
                break
    return lacking
