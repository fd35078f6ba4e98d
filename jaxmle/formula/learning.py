"""Give a formula's summaries, scales and knots the values that all the rows of a stream decide.

Each such call is tried on a sample. Where it needs a statistic of the whole column it stops, the next pass gathers
that statistic, and it is tried again. All the calls share their passes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from jaxmle.formula.curves import LearnedState
from jaxmle.formula.expression import Expression
from jaxmle.formula.functions import LEARNERS, SUMMARIES, numbers, plain
from jaxmle.formula.grammar import Node
from jaxmle.formula.statistics import Moments, PassNeededError, RunningStatistic, StreamStatistics
from jaxmle.formula.table import Column
from jaxmle.running.peers import Peers

Columns = Mapping[str, Column]
# The options that a summary takes on a stream, in NumPy's order after the column.
_OPTIONS = {"quantile": ("q",), "percentile": ("q",), "std": ("axis", "dtype", "out", "ddof")}
_OPTIONS["var"] = _OPTIONS["std"]


@dataclass
class _Call:
    """A call within an expression. `reductions` holds what it has asked of each of its arguments."""

    expression: Expression
    node: Node
    reductions: dict[int, dict[Hashable, RunningStatistic]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def unfinished(self) -> list[tuple[int, RunningStatistic]]:
        """The statistics that still need a pass, each with the position of its argument."""
        return [
            (k, reduction)
            for k, asked in self.reductions.items()
            for reduction in asked.values()
            if not reduction.is_finished
        ]

    def see(self, columns: Columns) -> None:
        """Add one part of the stream to the unfinished statistics."""
        with self.expression.naming_errors():
            args, _ = self.expression.arguments(self.node, columns)
            for k, reduction in self.unfinished:
                reduction.add(numbers(args[k]))

    def attempt(self, sample: Columns) -> None:
        """Try the call on `sample`, and remember its result. It stops at the first statistic that needs a pass."""
        with self.expression.naming_errors(), suppress(PassNeededError):
            args, options = self.expression.arguments(self.node, sample)
            if self.node.value in SUMMARIES:
                self.expression.memory[self.node] = np.asarray(self._summary(args, options)).tolist()
            else:
                state = LearnedState(StreamStatistics(numbers(args[0]), self.reductions[0]))
                LEARNERS[self.node.value](state, *args, **options)
                state.stream = None
                self.expression.memory[self.node] = state

    def _summary(self, args: list[Any], options: dict[str, Any]) -> Any:
        """The value that a summary such as `mean` or `np.quantile` has over the whole stream."""
        is_numpy, name = self.node.value.startswith("np."), self.node.value.removeprefix("np.")
        values = [numbers(arg) for arg in (args[:1] if is_numpy else args)]
        if not any(x.ndim for x in values) or (len(values) > 1 and name not in ("min", "max", "sum")):
            return SUMMARIES[self.node.value](*args, **options)  # No rows are read, or the call is refused.
        columns = [StreamStatistics(x, self.reductions[k]) for k, x in enumerate(values) if x.ndim]
        constants = Moments.of(np.array([x for x in values if not x.ndim]))
        moments = reduce(Moments.pooled, [column.moments() for column in columns], constants)
        skips_nan, name = plain(options.pop("na_rm", name.startswith("nan"))), name.removeprefix("nan")
        options |= zip(_OPTIONS.get(name, ("axis",)), args[len(values) :], strict=False)
        options = {key: plain(value) for key, value in options.items() if value is not None}
        if options.keys() - {"q", "ddof"}:
            instead = "sum(w * x) / sum(w)" if "weights" in options else "the default, or the value as a number"
            raise ValueError(f"a long stream does not take {min(options.keys() - {'q', 'ddof'})}=. Write {instead}.")
        if moments.missing and not skips_nan:
            return np.nan
        if name in ("median", "quantile", "percentile"):
            SUMMARIES[self.node.value](0.0, **options)  # NumPy checks the probabilities.
            return columns[0].quantiles(np.divide(options.get("q", 0.5), 100 if name == "percentile" else 1))
        variance = np.divide(moments.squares, moments.size - options.get("ddof", name == "sd"))
        return {
            **dict.fromkeys(("min", "amin"), moments.low),
            **dict.fromkeys(("max", "amax"), moments.high),
            **dict.fromkeys(("mean", "average"), moments.mean),
            **dict.fromkeys(("sd", "std"), np.sqrt(variance)),
            "ptp": moments.high - moments.low,
            "sum": moments.total,
            "var": variance,
        }[name]


class Learning:
    """Fills the expressions' memories. Show `see` the usable rows of every part, and then call `end_pass`."""

    def __init__(self, expressions: Iterable[Expression]) -> None:
        self._calls = [_Call(expression, node) for expression in expressions for node in expression.learning_calls()]
        self._has_begun = False

    @property
    def is_done(self) -> bool:
        return not self._calls

    def see(self, columns: Columns) -> None:
        if not self._has_begun:  # No sample exists yet, but any rows show what the first pass must gather.
            self._has_begun = True
            self._attempt(columns)
        for call in self._calls:
            if call.unfinished:
                call.see(columns)

    def end_pass(self, sample: Columns, peers: Peers) -> None:
        """Merge what the `peers` gathered from their rows, and try the calls again. All must pass the same `sample`."""
        for call in self._calls:
            for _, reduction in call.unfinished:
                gathered = [value for value in peers.share(reduction.value) if value is not None]
                reduction.value, reduction.is_finished = reduce(reduction.merge, gathered), True
        self._attempt(sample)

    def _attempt(self, sample: Columns) -> None:
        """Try each call whose inner calls have been learned, and forget those that succeed."""
        for call in self._calls:
            if all(inner in call.expression.memory for inner in call.expression.learning_calls(call.node)[:-1]):
                call.attempt(sample)
        self._calls = [call for call in self._calls if call.node not in call.expression.memory]
