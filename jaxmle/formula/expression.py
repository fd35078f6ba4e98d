"""One variable of a formula, such as `x` or `log(x + 1)`: its name, the columns it reads, and its values.

Columns enter the code as numbered placeholders, so no column name or level is ever evaluated.
"""

import ast
import contextlib
import functools
import keyword
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from scipy import special

from jaxmle.formula.levels import locate
from jaxmle.formula.table import Column, Table, read_column
from jaxmle.problem.messages import nearest

TOKEN = re.compile(
    r"""(?P<quoted>`[^`]+`)
    |(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.]))
    |(?P<name>(?:[\w.]|[^\x00-\x7f\s])+)
    |(?P<operator>%in%|%/%|%%|\|\||&&|\*\*|//|[=!<>]=|\S)""",
    re.VERBOSE,
)
# R's spellings. As words, the logical operators get R's precedence too.
_FROM_R = {"^": "**", "%%": "%", "%/%": "//", "%in%": "in", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not"}
_CONSTANTS = {"TRUE": True, "FALSE": False, "pi": np.pi}


@dataclass(frozen=True)
class Levels:
    """A categorical variable, with the coding that the formula asks for."""

    values: pd.Series
    contrasts: Any = None


class Indicator(dict[str, np.ndarray]):
    """One column of 0 and 1 from truth values. As in R, a term that needs both levels gets both."""


def _as_levels(values: Any, contrasts: Any = None, *, levels: Any = None) -> Levels:
    inner = values if isinstance(values, Levels) else Levels(read_column("a factor", values).values)
    labels = inner.values
    if levels is not None:
        order = pd.Index(list(levels)).unique()
        codes = locate(labels, order)
        if (codes < 0).any():
            raise ValueError(f"it does not list the levels {labels[codes < 0].unique().tolist()[:5]}.")
        labels = pd.Series(pd.Categorical.from_codes(codes, order))
    return Levels(labels, inner.contrasts if contrasts is None else contrasts)


def _relevel(values: Any, ref: Any) -> Levels:
    return _as_levels(values, TRANSFORMS["Treatment"](ref))


_BORROWED = "np I bs cc cr center scale standardize poly contr Treatment Poly Sum Helmert Diff"
_ELEMENTWISE = "abs sqrt exp expm1 log1p log2 log10 sin cos tan tanh floor round sign mean median min max sum"
_FACTOR_MAKERS = {"C": _as_levels, "factor": _as_levels, "as.factor": _as_levels, "relevel": _relevel}
FUNCTIONS: dict[str, Any] = {
    "log": lambda x, base=np.e: np.log(x) / np.log(base),
    **{name: getattr(np, name) for name in _ELEMENTWISE.split()},
    **{name: TRANSFORMS[name] for name in _BORROWED.split()},
    **_FACTOR_MAKERS,
    "logit": special.logit,
    "sd": functools.partial(np.std, ddof=1),
    "ceiling": np.ceil,
    "pmin": np.minimum,
    "pmax": np.maximum,
    "ifelse": np.where,
    "c": lambda *values: list(values),
    "cbind": lambda *columns: np.column_stack(columns),
}
_NAMESPACE = {name.replace(".", "_"): value for name, value in (FUNCTIONS | _CONSTANTS).items()}


@dataclass(frozen=True)
class Expression:
    """`code` is None for a plain column. `memory` keeps what the fitted data decided, such as a mean, for new data."""

    name: str
    columns: tuple[str, ...]
    code: str | None = None
    memory: dict[int, Any] = field(default_factory=dict, compare=False, repr=False)

    def evaluate(self, columns: Mapping[str, Column], rows: pd.Index, learning: bool) -> Levels | dict[str, np.ndarray]:
        """Levels, or finite float64 columns by name. `rows` are the positions of the rows in the user's table."""
        if self.code is None:
            value = _operand(columns[self.columns[0]], learning)
            if isinstance(value, pd.Categorical):
                return Levels(pd.Series(value))
            return (Indicator if columns[self.columns[0]].values.dtype.kind == "b" else dict)({self.name: value})
        scope = {f"_column{k}": functools.partial(_operand, columns[n], learning) for k, n in enumerate(self.columns)}
        scope |= {f"_labels{k}": functools.partial(columns[n].labels, learning) for k, n in enumerate(self.columns)}
        tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(self.code, mode="eval")))
        call = functools.partial(self._call, len(rows), learning)
        try:
            with np.errstate(all="ignore"):
                value = eval(compile(tree, "<formula>", "eval"), {**_NAMESPACE, **scope, "_call": call})
            if isinstance(value, Levels | pd.Categorical) or _holds_text(value):
                result: Levels | dict[str, np.ndarray] = _as_levels(value)
            else:
                result = (Indicator if _is_a_test(self.code) else dict)(self._split(value, len(rows)))
        except Exception as error:
            raise ValueError(f"Cannot compute {self.name}: {error}") from error
        checks = {self.name: result.values.notna()} if isinstance(result, Levels) else result
        for values in checks.values():
            usable = np.asarray(values) if isinstance(result, Levels) else np.isfinite(values)
            if len(usable) != len(rows):
                raise ValueError(f"{self.name} has {len(usable)} values for {len(rows)} rows.")
            if not usable.all():
                row = usable.argmin()
                inputs = ", ".join(f"{name} = {columns[name].values.iloc[row]}" for name in self.columns)
                raise ValueError(
                    f"{self.name} is infinite or undefined in {(~usable).sum()} of its rows, "
                    f"first in row {rows[row]}, where {inputs}."
                )
        return result

    def _call(self, nrows: int, learning: bool, site: int, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__is_stateful_transform__", False):
            return function(*args, _state=self.memory.setdefault(site, {}), **kwargs)
        if site in self.memory:
            return self.memory[site]
        value = function(*args, **kwargs)
        if learning and isinstance(value, np.generic | np.ndarray) and value.shape[:1] != (nrows,):
            self.memory[site] = value
        return value

    def _split(self, value: Any, nrows: int) -> dict[str, np.ndarray]:
        if not isinstance(value, dict):
            labels = getattr(getattr(value, "__formulaic_metadata__", None), "column_names", None)
            array = np.asarray(value, np.float64)
            if array.ndim < 2:
                return {self.name: np.broadcast_to(array, nrows) if array.ndim == 0 else array}
            value = dict(zip(labels or range(array.shape[1]), array.T, strict=True))
        return {f"{self.name}[{label}]": np.asarray(column, np.float64) for label, column in value.items()}


def _is_a_test(code: str) -> bool:
    match _code(code):
        case ast.Call(func=ast.Name(id="I"), args=[ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not())]):
            return True
    return False


def _holds_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OUS"


def _operand(column: Column, learning: bool) -> np.ndarray | pd.Categorical:
    if not column.categorical:
        return column.numbers()
    if learning:
        column.refuse_disguised_numbers()
    return column.labels(learning).array


class _Rewriter(ast.NodeTransformer):
    """Makes logic elementwise, and routes calls through `Expression._call`."""

    def __init__(self) -> None:
        self.sites = 0

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Call(node, [], []) if node.id.startswith(("_column", "_labels")) else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        makes_levels = isinstance(node.func, ast.Name) and node.func.id.replace("_", ".") in _FACTOR_MAKERS
        if makes_levels and node.args and isinstance(node.args[0], ast.Name):
            node.args[0].id = node.args[0].id.replace("_column", "_labels")
        self.generic_visit(node)
        self.sites += 1
        return ast.Call(_code("_call"), [ast.Constant(self.sites), node.func, *node.args], node.keywords)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        function = _code("np.logical_and" if isinstance(node.op, ast.And) else "np.logical_or")
        return functools.reduce(lambda a, b: ast.Call(function, [a, b], []), map(self.visit, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return (
            ast.Call(_code("np.logical_not"), [node.operand], []) if isinstance(node.op, ast.Not | ast.Invert) else node
        )

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        test = ast.Call(_code("np.isin"), [node.left, *node.comparators], [])
        # As 0 and 1, since NumPy adds booleans as a logical or.
        return ast.BinOp(test if isinstance(node.ops[0], ast.In) else node, ast.Mult(), ast.Constant(1))


def _code(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def parse_expression(source: str, table: Table) -> Expression:
    """Resolve the names in `source` against the table's columns."""
    tokens = list(TOKEN.finditer(source))
    if len(tokens) == 1 and tokens[0].lastgroup in ("name", "quoted"):
        name = tokens[0].group().strip("`")
        table.require(name)
        return Expression(name, (name,))
    spellings: dict[str, str] = {}
    words = list(_with_placeholders(tokens, table, spellings))
    code = " ".join(_FROM_R.get(word, word) for word in words)
    try:
        tree = _code(code)
    except SyntaxError as error:
        raise ValueError(f"Cannot read {source!r} in the formula: {error.msg}.") from None
    if {"%%", "%/%"} & set(words) and any(map(_divides_a_bare_product, ast.walk(tree))):
        raise ValueError(f"R and Python would read {source!r} in different orders. Add brackets.")
    name = " ".join(source.split())
    with contextlib.suppress(SyntaxError):  # formulaic's spacing, wherever Python can read the user's spelling
        spaced = ast.unparse(ast.parse(" ".join(words), mode="eval")).replace("as_factor(", "as.factor(")
        name = re.sub(r"\b_column(\d+)\b", lambda match: list(spellings.values())[int(match[1])], spaced)
    return Expression(name, tuple(spellings), code)


def _divides_a_bare_product(node: ast.AST) -> bool:
    match node:
        case ast.BinOp(op=ast.Mod() | ast.FloorDiv(), left=ast.BinOp(op=ast.Mult() | ast.Div())):
            return node.col_offset == node.left.col_offset
    return False


def _with_placeholders(tokens: list[re.Match], table: Table, spellings: dict[str, str]) -> Iterator[str]:
    for token, following in zip(tokens, [token.group() for token in tokens[1:]] + [""], strict=True):
        word = token.group()
        name, attribute = word.strip("`"), ""
        if token.lastgroup not in ("name", "quoted") or following == "=":
            yield word
            continue
        if token.lastgroup == "name":
            head = word.partition(".")[0]
            if following == "(" and word in FUNCTIONS:
                yield word.replace(".", "_")
                continue
            if following == "(" or word not in table:
                if not head or keyword.iskeyword(word) or word in _CONSTANTS or _is_namespace_member(word):
                    yield word
                    continue
                if following == "(":
                    name, _, attribute = word.rpartition(".")
                    if name not in table or not name:
                        _refuse_function(word, token.string)
        table.require(name)
        spellings.setdefault(name, word.removesuffix("." + attribute) if attribute else word)
        yield f"_column{list(spellings).index(name)}" + (f".{attribute}" if attribute else "")


def _is_namespace_member(word: str) -> bool:
    return word.startswith(("np.", "contr.")) or word in ("Treatment", "Poly", "Sum", "Helmert", "Diff")


def _refuse_function(name: str, source: str) -> None:
    if "|" in source:
        raise ValueError(f"Malformed random term {source!r}: add it to the other terms as + (effects | group).")
    raise ValueError(f"The formula calls an unknown function {name!r}. {nearest(name, FUNCTIONS)}")
