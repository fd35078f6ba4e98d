"""One variable of a formula, such as `x` or `log(x + 1)`: its name, the columns it reads, and its values."""

import ast
import contextlib
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula import functions
from jaxmle.formula.curves import LearnedState
from jaxmle.formula.functions import CONSTANTS, FUNCTIONS, OPERATORS, Levels
from jaxmle.formula.grammar import TOKEN, Node, parse
from jaxmle.formula.table import Column, InputTable
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import nearest

_INSTEAD = {"&&": "'&'", "||": "'|'", "~": "'!'"}
_ADVICE = {
    "cluster": "Leave it out, and call robust(cluster=...) on the fit.",
    "frailty": "Write (1 | group), in glmm.",
    "lag": "Compute the column beforehand, as by table.groupby(unit)[name].shift().",
    "pspline": "Write s(x).",
    "tt": "For an effect that changes with time, split the rows at some times and write x:strata(period).",
}
_COLUMN_ARGUMENTS = {
    "log": ("x", "base"),
    "np.clip": ("a",),
    **dict.fromkeys(("ifelse", "np.where"), ("test", "yes", "no")),
}


class TruthColumn(dict[str, np.ndarray]):
    """One column of 0 and 1 from truth values. As in R, a term that needs both levels gets both."""


@immutable()
class Expression:
    """A variable of a formula: its `name`, the `columns` of the table that it reads, and its parsed `tree`.

    `memory` keeps what the fitted data decided for each call, such as a mean, so that new data get the same.
    """

    name: str
    columns: tuple[str, ...]
    tree: Node = field(compare=False, repr=False)
    memory: dict[Node, Any] = field(default_factory=dict, compare=False, repr=False)
    is_factor: bool = False  # whether it goes by the name of numbers that it takes as levels

    @property
    def is_column(self) -> bool:
        return self.tree.kind == "name"

    @property
    def is_strata(self) -> bool:
        """Whether it is a Cox model's `strata(...)`, for whose levels the baseline hazards stand."""
        return (self.tree.kind, self.tree.value) == ("call", "strata")

    def learning_calls(self, within: Node | None = None) -> list[Node]:
        """The summaries, scales and curves that numbers decide, each after those in its arguments."""
        learners = (functions.SUMMARIES.keys() | functions.LEARNERS.keys()) - {"relevel"}
        nodes = reversed(list(_walk(within or self.tree)))
        return list(dict.fromkeys(node for node in nodes if node.kind == "call" and node.value in learners))

    def evaluate(
        self, columns: Mapping[str, Column], rows: pd.Index, learning: bool, is_bound: bool = False
    ) -> Levels | dict[str, np.ndarray]:
        """The variable's levels, or its finite float64 columns by name.

        `rows` are the positions of the rows in the user's table, for messages. `learning` is true for the data to be
        fitted, whose text is checked for slips. With `is_bound`, the values may be infinite.
        """
        with self.naming_errors():
            value = self.value(self.tree, columns)
        if learning and isinstance(value, Column):
            value.refuse_disguised_numbers()
        for name in self.columns if learning else ():
            if columns[name].text:
                columns[name].labels(learning)
        result: Levels | dict[str, np.ndarray]
        if functions.has_levels(value):
            result = value if isinstance(value, Levels) else Levels(functions.labels(value))
            usable = result.values.notna().to_numpy()
        elif self.is_column:
            return (TruthColumn if functions.is_truth(value) else dict)({self.name: value.numbers()})
        else:
            with self.naming_errors():
                named = value if isinstance(value, dict) else {None: value}
                result = (TruthColumn if functions.is_truth(value) else dict)(
                    (self.name + f"[{label}]" * (label is not None), np.broadcast_to(functions.numbers(v), len(rows)))
                    for label, v in named.items()
                )
                usable = functools.reduce(
                    np.logical_and, (x == x if is_bound else np.isfinite(x) for x in result.values())
                )
        if len(usable) != len(rows):
            raise ValueError(f"{self.name} has {len(usable)} values for {len(rows)} rows.")
        if not usable.all():
            row = usable.argmin()
            inputs = ", ".join(f"{name} = {columns[name].values.iloc[row]}" for name in self.columns)
            raise ValueError(
                f"{self.name} is infinite or undefined in {(~usable).sum()} of its rows, "
                f"first in row {rows[row]}, where {inputs or 'it reads no column'}."
            )
        return result

    def missing(self, columns: Mapping[str, Column]) -> dict[str, np.ndarray]:
        """For each column that lacks values, the rows that have no value for that reason."""

        def visit(node: Node) -> dict[str, np.ndarray]:
            if node.kind == "name":
                mask = columns[node.value].missing if node.value in self.columns else None
                return {} if mask is None else {node.value: mask}
            masks: dict[str, np.ndarray] = {}
            for name, mask in (item for arg in node.args for item in visit(arg).items()):
                masks[name] = masks.get(name, False) | mask
            if masks and node.value in functions.TOLERATE_MISSING:
                with self.naming_errors():
                    value = self.value(node, columns, dict(self.memory))
                is_unknown = FUNCTIONS["is.na"](value).values > 0
                return {name: mask & is_unknown for name, mask in masks.items()}
            return masks

        return visit(self.tree)

    def value(self, node: Node, columns: Mapping[str, Column], memory: dict[Node, Any] | None = None) -> Any:
        """The value of any `node` of the tree, of one of the types that the module `functions` lists."""
        memory = self.memory if memory is None else memory
        if node.kind == "constant":
            return memory.get(node, node.value) if isinstance(node.value, str) else node.value
        if node.kind == "name":
            return columns[node.value] if node.value in self.columns else CONSTANTS[node.value]
        if node.value in functions.SUMMARIES and node in memory:
            return memory[node]
        args, options = self.arguments(node, columns, memory)
        if node.operator:
            return OPERATORS[node.value](*args)
        if node.value in functions.LEARNERS:
            return FUNCTIONS[node.value](memory.setdefault(node, LearnedState()), *args, **options)
        value = FUNCTIONS[node.value](*args, **options)
        if node.value in functions.SUMMARIES:
            value = memory[node] = value.tolist() if np.ndim(value) else value
        return value

    def arguments(
        self, node: Node, columns: Mapping[str, Column], memory: dict[Node, Any] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The values that an operator or a call is given, by position and by keyword."""
        if node.value in functions.SUMMARIES:
            # A column that the expression may do without is summarized over the rows that have it.
            lacking = [columns[name].missing for name in self.columns if name in _names(node)]
            if lacking := [mask for mask in lacking if mask is not None]:
                columns = {name: columns[name].take(~np.any(lacking, axis=0)) for name in self.columns}
        positional, named = split_arguments(node)
        args = [self.value(arg, columns, memory) for arg in positional]
        # Text beside dates is a date. It is kept as a number, since marginal means set such a column to numbers.
        dates = [arg for arg in args if isinstance(arg, Column) and arg.values.dtype.kind == "M"]
        if dates and (node.operator or node.value in ("pmax", "pmin")):
            for k in (k for k, arg in enumerate(args) if isinstance(arg, str)):
                args[k] = (self.memory if memory is None else memory)[positional[k]] = _days(args[k], dates[0])
        options = {name: self.value(arg, columns, memory) for name, arg in named.items()}
        if not node.operator:
            try:
                state = [None] * (node.value in functions.LEARNERS)
                inspect.signature(FUNCTIONS[node.value]).bind(*state, *args, **options)
            except TypeError as error:
                raise ValueError(f"{node.value} cannot take these arguments ({error}).") from None
        return args, options

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Silence NumPy's warnings, and report an error of the computation with the variable's name."""
        try:
            with np.errstate(all="ignore"):
                yield
        except (ValueError, TypeError, ArithmeticError, LookupError) as error:
            raise ValueError(f"Cannot compute {self.name}: {error}") from error


def _days(text: str, column: Column) -> float:
    """A date that a formula spells out beside a `column` of dates, in days since 1970."""
    if not re.match(r"\d{4}-\d\d-\d\d", text):
        raise ValueError(f"write the date {text!r} as year, month and day, as in '2024-01-31'.")
    if (date := pd.Timestamp(text)).tz is None and column.is_zoned:
        raise ValueError(f"{column.name!r} has a time zone, so the date needs one, as in '2024-01-31 00:00+09:00'.")
    return date.timestamp() / 86_400


def split_arguments(call: Node) -> tuple[list[Node], dict[str, Node]]:
    """A call's positional arguments, including any column passed by name, and its options by keyword.

    A dot in a keyword becomes an underscore, so R's `na.rm` is `na_rm`.
    """
    positional = [arg for arg in call.args if arg.kind != "keyword"]
    named = {arg.value: arg.args[0] for arg in call.args if arg.kind == "keyword"}
    if call.value == "{":
        return positional, named
    for name in _COLUMN_ARGUMENTS.get(call.value, ("x",))[len(positional) :]:
        if name not in named:
            break
        positional.append(named.pop(name))
    return positional, {name.replace(".", "_"): arg for name, arg in named.items()}


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for arg in node.args:
        yield from _walk(arg)


def _names(node: Node) -> list[str]:
    return [part.value for part in _walk(node) if part.kind == "name"]


def read_expression(tree: Node, table: InputTable) -> Expression:
    """Resolve the names in `tree` against the table's columns."""
    if tree.kind == "name":
        table.require(tree.value)
        return Expression(tree.value, (tree.value,), tree)
    for node in _walk(tree):
        if node.operator in _INSTEAD:
            raise ValueError(
                f"{node.value!r} does not work row by row, in {tree.source}. Write {_INSTEAD[node.value]}."
            )
        if node.kind == "call" and node.value not in FUNCTIONS:
            _refuse_function(node)
    columns = tuple(dict.fromkeys(name for name in _names(tree) if name in table or name not in CONSTANTS))
    for name in columns:
        table.require(name)
    return Expression(_spelling(tree, columns), columns, tree)


def _spelling(tree: Node, columns: tuple[str, ...]) -> str:
    """The source in formulaic's spacing, which is Python's, wherever that keeps its meaning."""
    is_braced = tree.source.startswith("{")
    source = tree.source[1:-1] if is_braced else tree.source
    words = [token.group() for token in TOKEN.finditer(source)]
    code = " ".join(
        f"_{words.index(word)}_" if word.strip("`") in columns or word.startswith(("as.", "is.")) else word
        for word in words
    )
    with contextlib.suppress(SyntaxError, ValueError):
        spaced = re.sub(r"\b_(\d+)_\b", lambda match: words[int(match[1])], ast.unparse(ast.parse(code, mode="eval")))
        if parse(spaced) == (tree.args[0] if is_braced else tree):
            return spaced
    return " ".join(source.split())


def _refuse_function(node: Node) -> None:
    if any(arg.operator in ("|", "||") for arg in node.args):
        raise ValueError(
            f"Malformed random term {node.source!r}: add it to the other terms as + (effects | group), or with a "
            "covariance kind as + ar1(time | group)."
        )
    if node.value.startswith("np.") and hasattr(np, node.value[3:]):
        raise ValueError(
            f"A formula takes NumPy's elementwise functions and summaries, which {node.value} is not among. "
            "Compute the column beforehand."
        )
    if node.value in _ADVICE:
        raise ValueError(f"A formula takes no {node.source}. {_ADVICE[node.value]}")
    known = [name for name in FUNCTIONS if name.startswith("np.") == node.value.startswith("np.")]
    raise ValueError(f"The formula calls an unknown function {node.value!r}. {nearest(node.value, known)}")
