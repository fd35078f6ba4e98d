"""The operators and functions of a formula's expressions, with the meanings that R gives them.

A value is a `Column` of the table, numbers, `Truth`, `Levels`, text, a list of constants, or a dict of columns.
An undefined number or truth value is NaN.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jaxmle.formula import curves
from jaxmle.formula.levels import factorize, group_rows, locate, spelled
from jaxmle.formula.table import Column, read_column
from jaxmle.numerics.immutable import immutable

_LONGEST_RANGE = 100_000


@immutable()
class Levels:
    """A categorical variable, with the coding that the formula asks for."""

    values: pd.Series
    contrasts: Any = None


@immutable()
class Truth:
    """1, 0, or NaN where a test cannot be decided."""

    values: np.ndarray


def is_truth(value: Any) -> bool:
    return isinstance(value, Truth | bool) or (isinstance(value, Column) and value.values.dtype.kind == "b")


def has_levels(value: Any) -> bool:
    return isinstance(value, Levels | str) or (isinstance(value, Column) and value.categorical)


def numbers(value: Any) -> np.ndarray:
    """A value as float64, or a `ValueError` whose text continues "Cannot compute <variable>: "."""
    if isinstance(value, Column):
        return value.numbers()
    if isinstance(value, Truth):
        return value.values
    if isinstance(value, int | float | np.ndarray | np.generic):
        return np.asarray(value, np.float64)
    other = "a list" if isinstance(value, list) else "several columns"
    raise ValueError(
        f"it has {'text or levels' if has_levels(value) else other} where one number for each row is needed."
    )


def plain(value: Any) -> Any:
    """An option or an entry of a list as an ordinary bool, float or array."""
    if isinstance(value, Truth | Column | np.ndarray | np.generic):
        array = numbers(value)
        if array.ndim:
            return array
        return bool(array) if is_truth(value) else float(array)
    return value


def labels(value: Any) -> pd.Series:
    """A value as a Series of labels."""
    if isinstance(value, Column):
        return value.labels(learning=False)
    if isinstance(value, Levels):
        return value.values
    if isinstance(value, str | list):
        return read_column("a list", value if isinstance(value, list) else [value]).values
    values = pd.Series(np.atleast_1d(numbers(value)))
    return values.astype("boolean") if is_truth(value) else values


def _elementwise(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a NumPy function to the values. A test gives a `Truth`, which is NaN where an argument is."""
    arrays = [numbers(value) for value in values]
    result = np.asarray(function(*arrays))
    if result.dtype != bool:
        return result.astype(np.float64, copy=False)
    return Truth(np.where(functools.reduce(np.logical_or, map(np.isnan, arrays)), np.nan, result))


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: _elementwise(function, x)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: _elementwise(function, x, y)


def _logic(decisive: bool, x: Any, y: Any) -> Truth:
    """R's `|` if `decisive` is True, or else `&`. One side equal to `decisive` settles it, even if the other is NaN."""
    x, y = (_elementwise(np.not_equal, side, 0).values for side in (x, y))
    return Truth(np.where((x == decisive) | (y == decisive), decisive, np.maximum(x, y)))


def _equal(x: Any, y: Any) -> Truth:
    """R's `==`, which compares levels by their labels."""
    if not has_levels(x) and not has_levels(y):
        return _elementwise(np.equal, x, y)
    x, y = (y, x) if isinstance(x, str) or not has_levels(x) else (x, y)
    if isinstance(x, str) and not isinstance(y, str):
        raise ValueError(f"it compares numbers with the text {x!r}. Leave out the quotes.")
    if isinstance(y, list):
        raise ValueError("it compares a column with a list. Use %in%.")
    codes, levels = factorize(labels(x))
    is_unknown = (codes < 0) | labels(y).isna().to_numpy()
    return Truth(np.where(is_unknown, np.nan, codes == locate(labels(y), levels)))


def _among(x: Any, choices: Any) -> Truth:
    """R's `%in%`. A missing value is among no choices."""
    if not isinstance(choices, list) and not isinstance(choices := plain(choices), int | float | str):
        raise ValueError("%in% takes a list of constants, such as c(1, 2).")
    choices = choices if isinstance(choices, list) else [choices]
    if has_levels(x):
        codes, levels = factorize(labels(x))
        return Truth(1.0 * ((codes >= 0) & np.isin(codes, locate(labels(choices), levels))))
    if text := [choice for choice in choices if isinstance(choice, str)]:
        raise ValueError(f"it compares numbers with the text {text[0]!r}. Leave out the quotes.")
    return Truth(1.0 * np.isin(numbers(x), choices))


def _range(first: Any, last: Any) -> list[float]:
    first, last = numbers(first), numbers(last)
    if first.ndim or last.ndim or not abs(last - first) < _LONGEST_RANGE:
        raise ValueError(f"inside a call, ':' takes two numbers less than {_LONGEST_RANGE:,} apart, as in 1:5.")
    return (first + np.sign(last - first) * np.arange(int(abs(last - first) + 1e-10) + 1)).tolist()


def _ifelse(test: Any, yes: Any, no: Any) -> Any:
    if not (test := numbers(test)).ndim and any(np.ndim(getattr(side, "values", side)) for side in (yes, no)):
        raise ValueError("the test of ifelse must have a value for each row.")
    if not (has_levels(yes) and has_levels(no)):
        values = np.where(np.isnan(test), np.nan, np.where(test != 0, numbers(yes), numbers(no)))
        return Truth(values) if is_truth(yes) and is_truth(no) else values
    if not any(isinstance(side, str) for side in (yes, no)) and not all(getattr(s, "text", False) for s in (yes, no)):
        raise ValueError("between two factors, R's ifelse would choose their codes. Compute the column beforehand.")
    text = np.where(test != 0, *(labels(side).to_numpy(object) for side in (yes, no)))
    return Levels(read_column("ifelse", np.where(np.isnan(test), None, text)).values)


def _is_missing(x: Any) -> Truth:
    return Truth(1.0 * (labels(x).isna().to_numpy() if has_levels(x) else np.isnan(numbers(x))))


def _log(x: Any, base: Any = np.e) -> np.ndarray:
    x, base = numbers(x), numbers(base)
    exact = None if base.ndim else {np.e: np.log, 2: np.log2, 10: np.log10}.get(float(base))
    return exact(x) if exact else np.log(x) / np.log(base)


def _round(x: Any, digits: Any = 0) -> np.ndarray:
    """R's `round`, to the nearer neighbour as stored, so 0.15 goes down. NumPy scales first, which can make a tie."""
    x, unit = numbers(x), 10 ** np.floor(numbers(digits) + 0.5)
    below, above = np.floor(x * unit), np.ceil(x * unit)
    down, up = x - below / unit, above / unit - x
    return np.where((down < up) | ((down == up) & (below % 2 == 0)), below, above) / unit


def _concatenate(*values: Any) -> list[Any]:
    items = [item for value in values for item in (value if isinstance(value, list) else [plain(value)])]
    return _list(*items)


def _list(*values: Any) -> list[Any]:
    items = [plain(value) for value in values]
    if not all(isinstance(item, int | float | str | list) for item in items):
        raise ValueError("a list can hold only constants and summaries.")
    return items


def _factor(x: Any, contrasts: Any = None, *, levels: Any = None) -> Levels:
    """The function `C`: `x` as a factor, with any `contrasts` and any order of its `levels`."""
    values = labels(x)
    if levels is not None:
        order = pd.Index(list(levels)).unique()
        order = order.astype(int) if order.dtype.kind == "f" and not (order.to_numpy() % 1).any() else order
        codes = locate(values, order)
        if len(unlisted := values[(codes < 0) & values.notna()]):
            raise ValueError(f"it does not list the levels {unlisted.unique().tolist()[:5]}.")
        values = pd.Series(pd.Categorical.from_codes(codes, order))
    return Levels(values, getattr(x, "contrasts", None) if contrasts is None else contrasts)


def _r_factor(x: Any, levels: Any = None, contrasts: Any = None) -> Levels:
    """R's `factor` takes the levels second, where `C` takes the contrasts."""
    return _factor(x, contrasts, levels=levels) if isinstance(levels, list | None) else _factor(x, levels)


def _relevel(state: curves.LearnedState, x: Any, ref: Any) -> Levels:
    """R's `relevel`, which puts the level `ref` first."""
    codes, levels = factorize(labels(x))
    if state:
        return Levels(labels(x))  # New rows are coded by the fitted levels.
    state["is_used"] = True
    # R reads a number as a position, except that it cannot relevel a column of numbers at all.
    is_position = not isinstance(ref, str) and has_levels(x)
    places = [int(k) for k in locate(labels(ref), levels) if k >= 0]
    if is_position and places != [plain(ref) - 1]:
        raise ValueError(f"R would read {plain(ref):g} as a position. Write the level between quotes.")
    if len(places) != 1:
        raise ValueError(f"{plain(ref)!r} is not one of the levels {levels[:12].tolist()}.")
    order = levels[places].append(levels.delete(places))
    return Levels(pd.Series(pd.Categorical.from_codes(codes, levels).reorder_categories(order)))


def _summary(function: Callable[..., Any], most: int | None = 1) -> Callable[..., Any]:
    """A NumPy summary as R's, with `na_rm`. It pools at most `most` columns, or any number if that is None."""

    def summarize(*values: Any, na_rm: bool = False) -> Any:
        if len(values) > (most or len(values)):
            raise ValueError("a summary such as mean or sd takes one column.")
        pooled = np.concatenate([np.ravel(numbers(value)) for value in values])
        return function(pooled[~np.isnan(pooled)] if plain(na_rm) else pooled)

    return summarize


def _of_numpy(function: Callable[..., Any], arity: int) -> Callable[..., Any]:
    """A NumPy function for formulas. Its first `arity` arguments are columns, and the rest are options."""

    def call(*args: Any, **options: Any) -> Any:
        if isinstance(function, np.ufunc) and (len(args) != arity or options):
            raise ValueError(f"np.{function.__name__} takes {arity} argument(s) here, and no options.")
        rest, options = map(plain, args[arity:]), {name: plain(value) for name, value in options.items()}
        return _elementwise(lambda *columns: function(*columns, *rest, **options), *args[:arity])

    return call


def _curve(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `curves` for formulas. It receives its column as numbers and its options as plain values."""

    @functools.wraps(function)
    def call(state: curves.LearnedState, x: Any, *args: Any, **options: Any) -> Any:
        if not (x := numbers(x)).ndim:
            raise ValueError("it needs a column.")
        return function(state, x, *map(plain, args), **{name: plain(value) for name, value in options.items()})

    return call


class Coding(NamedTuple):
    """One of formulaic's contrasts, by name."""

    name: str

    def __call__(self, *args: Any, **options: Any) -> Any:
        return curves.from_formulaic(self.name)(*map(plain, args), **{k: plain(v) for k, v in options.items()})


def _cut(
    state: curves.LearnedState,
    x: np.ndarray,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
) -> Levels:
    """R's `cut`. A value outside the breaks is refused, where R would drop its row."""
    if not state:
        if np.ndim(breaks) == 0:
            *_, low, high = state.statistics(x).moments()
            if breaks < 2 or breaks % 1 or breaks > curves.MAX_COLUMNS or not low < high:
                raise ValueError("it takes the breaks, or a number of intervals from 2 for a column that varies.")
            breaks = np.linspace(low, high, int(breaks) + 1)
            breaks[[0, -1]] += (high - low) / 1000 * np.array([-1, 1])
        if (np.diff(breaks := np.sort(breaks)) <= 0).any() or len(breaks) < 2:
            raise ValueError("its breaks must be two or more distinct numbers.")
        state["breaks"] = breaks
    breaks = state["breaks"]
    codes = np.searchsorted(breaks, x, "left" if right else "right") - 1
    if include_lowest:
        codes[x == breaks[0 if right else -1]] = 0 if right else len(breaks) - 2
    codes[(codes >= len(breaks) - 1) | np.isnan(x)] = -1
    if labels is None:
        spellings = ([f"{end:.{digits}g}".replace("inf", "Inf") for end in breaks] for digits in range(3, 18))
        ends = next(spelling for spelling in spellings if len(set(spelling)) == len(spelling))
        labels = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in itertools.pairwise(ends)]
        if include_lowest:
            labels[0 if right else -1] = f"[{labels[0 if right else -1][1:-1]}]"
    if not isinstance(labels, list) or len(labels) != len(breaks) - 1:
        raise ValueError(f"it needs a label for each of its {len(breaks) - 1} intervals.")
    return Levels(pd.Series(pd.Categorical.from_codes(codes, labels, ordered=True)))


def _interaction(*factors: Any, sep: str = ".", drop: bool = True) -> Levels:
    """R's `interaction`, with a level for each combination that occurs. The first factor changes fastest."""
    codes, grouping = group_rows([labels(factor) for factor in factors[::-1]])
    parts = (spelled(part)[members] for part, members in zip(grouping.parts, grouping.members.T, strict=True))
    names = functools.reduce(lambda later, earlier: earlier + sep + later, parts)
    if not names.is_unique:
        raise ValueError(f"two combinations would both be named {names[names.duplicated()][0]!r}. Pass another sep=.")
    return Levels(pd.Series(pd.Categorical.from_codes(codes, names)))


_ARITHMETIC = {"*": np.multiply, "/": np.divide, "^": np.power, "%%": np.mod, "%/%": np.floor_divide}
_ORDERINGS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_SAME_IN_NUMPY = "abs sqrt exp expm1 log1p log2 log10 sin cos tan tanh floor sign"
_CODINGS = ("treatment", "SAS", "sum", "helmert", "diff", "poly", "custom")
_CONTRASTS = {name: Coding(name) for name in ("Treatment", "Poly", "Sum", "Helmert", "Diff")}
_CONTRASTS |= {f"contr.{name}": Coding(f"contr.{name}") for name in _CODINGS}

CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(("TRUE", "T", "True"), True),
    **dict.fromkeys(("FALSE", "F", "False"), False),
    **{"NULL": None, "None": None, "pi": np.pi, "Inf": np.inf},
    **{f"np.{name}": getattr(np, name) for name in ("pi", "e", "inf", "nan", "euler_gamma")},
    **_CONTRASTS,  # type: ignore[dict-item]
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _binary(function) for name, function in (_ARITHMETIC | _ORDERINGS).items()},
    "+": lambda x, y=0.0: numbers(x) + numbers(y),
    "-": lambda x, y=None: -numbers(x) if y is None else numbers(x) - numbers(y),
    "!": _unary(np.logical_not),
    "&": functools.partial(_logic, False),
    "|": functools.partial(_logic, True),
    "==": _equal,
    "!=": lambda x, y: Truth(1 - _equal(x, y).values),
    "%in%": _among,
    ":": _range,
}
# These are computed once, from the fitted rows.
SUMMARIES: dict[str, Callable[..., Any]] = {
    **{name: _summary(getattr(np, name), None) for name in ("min", "max", "sum")},
    **{name: _summary(getattr(np, name)) for name in ("mean", "median")},
    "sd": _summary(functools.partial(np.std, ddof=1)),
    **{
        f"np.{prefix}{name}": _of_numpy(getattr(np, prefix + name), 1)
        for name in ("min", "max", "sum", "mean", "median", "std", "var", "quantile", "percentile")
        for prefix in ("", "nan")
    },
    **{f"np.{name}": _of_numpy(getattr(np, name), 1) for name in ("amin", "amax", "ptp", "average")},
}
# These take a `LearnedState` first, in which they keep what the fitted rows decided.
LEARNERS: dict[str, Callable[..., Any]] = {
    "scale": _curve(curves.scale),
    "center": _curve(lambda state, x: curves.scale(state, x, scale=False)),
    "standardize": _curve(
        lambda state, x, center=True, rescale=True, ddof=0: curves.scale(state, x, center, rescale, ddof=ddof)
    ),
    "poly": _curve(curves.poly),
    "bs": _curve(curves.b_spline),
    **{name: _curve(functools.partial(curves.cubic_spline, name)) for name in ("cr", "cc")},
    "ns": _curve(curves.natural_spline),
    "cut": _curve(_cut),
    "relevel": _relevel,
}
FUNCTIONS: dict[str, Any] = {
    **{name: _unary(getattr(np, name)) for name in _SAME_IN_NUMPY.split()},
    **{
        f"np.{name}": _of_numpy(function, function.nin)
        for name, function in vars(np).items()
        if isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    },
    **{f"np.{name}": _of_numpy(getattr(np, name), 1) for name in ("clip", "round", "around", "sinc", "interp")},
    **_CONTRASTS,
    **SUMMARIES,
    **LEARNERS,
    "I": lambda x: x,
    "as.numeric": lambda x: numbers(x),
    "log": _log,
    "logit": _unary(special.logit),
    "ceiling": _unary(np.ceil),
    "round": _round,
    "pmin": lambda x, *others: functools.reduce(np.minimum, map(numbers, (x, *others))),
    "pmax": lambda x, *others: functools.reduce(np.maximum, map(numbers, (x, *others))),
    **dict.fromkeys(("ifelse", "np.where"), _ifelse),
    **dict.fromkeys(("is.na", "np.isnan"), _is_missing),
    "np.isin": _among,
    "c": _concatenate,
    "[": _list,
    "{": lambda **columns: columns,
    "cbind": lambda *columns: dict(enumerate(np.broadcast_arrays(*map(numbers, columns)))),
    "C": _factor,
    "interaction": _interaction,
    "strata": lambda factor, *others: _interaction(factor, *others, sep=", ") if others else _factor(factor),
    **dict.fromkeys(("factor", "as.factor"), _r_factor),
}
FACTORS = ("C", "factor", "as.factor", "relevel", "interaction", "strata")
# These can have a value in a row where an argument has none.
TOLERATE_MISSING = ("&", "|", "^", "%in%", "np.isin", "ifelse", "np.where", "is.na", "np.isnan")
