"""The columns that a formula's terms stand for, produced a block of rows at a time."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from jaxmle.formula.curves import MAX_COLUMNS, from_formulaic
from jaxmle.formula.expression import Expression, TruthColumn
from jaxmle.formula.functions import Coding, Levels
from jaxmle.formula.levels import factorize, locate, require_known
from jaxmle.formula.syntax import Product
from jaxmle.numerics.coded import require_room
from jaxmle.numerics.context import assigned
from jaxmle.numerics.immutable import immutable
from jaxmle.policy import policy

MAX_SPARSE_COLUMNS = 5_000_000

Values = Mapping[Expression, Levels | dict[str, np.ndarray]]
Rows = slice | np.ndarray
Fill = Callable[[Rows, np.ndarray], None]  # Writes the given rows of every column into an array (columns, rows).


@immutable()
class Term:
    """The positions of a term's columns, the names of its variables, and which of those are numeric."""

    columns: np.ndarray
    factors: frozenset[str]
    numeric: frozenset[str]


@immutable()
class CodedVariable:
    """A variable within a term, with the `names` of its columns.

    A factor has a column for each level but the first `skipped`, or else the columns of its `contrasts`.
    """

    variable: Expression
    names: tuple[str, ...]
    skipped: int | None = None
    contrasts: np.ndarray | None = None
    has_complement: bool = False  # whether an indicator follows a column for its false rows

    @cached_property
    def coding(self) -> np.ndarray | None:
        """A factor's coding matrix, of shape (columns, levels), or None for numbers."""
        if self.skipped is None:
            return self.contrasts
        return np.eye(len(self.names), len(self.names) + self.skipped, self.skipped)

    @property
    def is_factor(self) -> bool:
        return self.skipped is not None or self.contrasts is not None

    def numbers(self, columns: list[np.ndarray]) -> list[np.ndarray]:
        """The columns of a variable that is not a factor, given those of its values."""
        return [1 - columns[0], *columns] if self.has_complement else columns


Block = tuple[CodedVariable, ...]  # All products of its parts' columns. The first part's columns change fastest.


def width(block: Block) -> int:
    return math.prod(len(part.names) for part in block)


@immutable()
class Encoding:
    """How a formula's terms become named columns, in consecutive `blocks`, with each factor's fitted `levels`.

    The blocks at the positions `wide` have one entry in each row at most, and are never formed densely.
    """

    names: tuple[str, ...]
    terms: dict[str, Term]
    levels: dict[Expression, pd.Index]
    blocks: tuple[Block, ...]
    wide: tuple[int, ...] = ()

    @property
    def has_intercept(self) -> bool:
        return self.blocks[:1] == ((),)

    @cached_property
    def spans(self) -> list[slice]:
        """For each block, its slice of the columns."""
        ends = itertools.accumulate(map(width, self.blocks), initial=0)
        return [slice(*pair) for pair in itertools.pairwise(ends)]

    @cached_property
    def is_dense(self) -> np.ndarray:
        """A mask of the columns that are not in a wide block."""
        flags = np.array([k not in self.wide for k in range(len(self.blocks))], bool)
        return np.repeat(flags, np.array(list(map(width, self.blocks)), int))

    def require_room(self, nrows: int) -> None:
        """Refuse to write out the dense columns of so many rows, if they would take far more memory than the data."""
        widths = (width(block) for k, block in enumerate(self.blocks) if k not in self.wide)
        require_room(nrows, sum(count for count in widths if count > 1))

    def only(self, block: Block) -> "Encoding":
        return replace(self, blocks=(block,), wide=())

    def indicator(self, block: Block, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """For a block that may be wide, each row's column and its value there, which is 0 if it has none."""
        column, value, stride = 0, np.ones(1), 1
        for part in block:
            (source,) = self.source(part.variable, values[part.variable])
            if part.skipped is None:
                value = value * source
            else:
                column, value = column + stride * (source - np.intp(part.skipped)), value * (source >= part.skipped)
                stride *= len(part.names)
        return np.where(value != 0, column, 0), value

    def filler(self, values: Values) -> Fill:
        """A function that writes any rows of the dense columns, given the variables' `values`."""
        blocks = [block for k, block in enumerate(self.blocks) if k not in self.wide]
        variables = dict.fromkeys(part.variable for block in blocks for part in block)
        sources = {variable: self.source(variable, values[variable]) for variable in variables}

        def columns(part: CodedVariable, rows: Rows) -> Sequence[np.ndarray] | np.ndarray:
            if part.coding is None:
                return part.numbers([column[rows] for column in sources[part.variable]])
            return part.coding.take(sources[part.variable][0][rows], axis=1)

        def fill(rows: Rows, out: np.ndarray) -> None:
            products = (itertools.product(*(columns(part, rows) for part in block[::-1])) for block in blocks)
            for target, factors in zip(out, itertools.chain.from_iterable(products), strict=True):
                target[:] = factors[0] if factors else 1.0
                for factor in factors[1:]:
                    target *= factor

        return fill

    def source(self, variable: Expression, value: Levels | dict[str, np.ndarray]) -> list[np.ndarray]:
        """A variable's numeric columns, or a list with the codes of its rows among the fitted levels."""
        if variable not in self.levels:
            if isinstance(value, Levels):
                raise ValueError(f"{variable.name!r} was fitted as numbers, but now holds text or categories.")
            return list(value.values())
        labels = value.values if isinstance(value, Levels) else pd.Series(next(iter(value.values())))
        levels = self.levels[variable]
        is_coded = isinstance(labels.dtype, pd.CategoricalDtype) and labels.cat.categories.identical(levels)
        codes = labels.array.codes if is_coded else locate(labels, levels, variable.name)
        return [require_known(variable.name, labels, codes, levels)]


def encode(terms: Sequence[Product], values: Values, nrows: int, may_be_wide: bool = False) -> Encoding:
    """Choose the levels, the codings and the names of the columns from the data to be fitted.

    With `may_be_wide`, large blocks of plainly coded factors stay sparse where a dense design would cost too much.
    """
    terms = [term for term in terms if not _is_stratum(term)]
    variables = list(dict.fromkeys(variable for term in terms for variable in term))
    levels = {v: _used_levels(v, value) for v in variables if isinstance(value := values[v], Levels)}
    level_counts = {v: len(labels) for v, labels in levels.items()}
    level_counts |= {v: 2 for v in variables if isinstance(values[v], TruthColumn)}
    widths = {v: len(value) for v in variables if isinstance(value := values[v], dict)} | level_counts
    # The variables that a wide block may hold: factors with the default contrasts, and single columns of numbers.
    plain = {v for v in variables if (getattr(values[v], "contrasts", 0) is None or widths[v] == 1) and may_be_wide}

    # Each term spans all its cells, so this bounds the width before the slower search for a coding.
    cells = [math.prod(widths[v] for v in term) for term in terms]
    dense = [
        size * (size > MAX_SPARSE_COLUMNS or not plain.issuperset(t)) for t, size in zip(terms, cells, strict=True)
    ]
    _refuse_too_wide(terms, dense, levels, max)
    _refuse_missing_margin(terms, set(level_counts))

    structure = full_rank_structure(terms, set(level_counts))
    sizes = [[math.prod(widths[v] - reduced for v, reduced in block) for block in blocks] for blocks in structure]
    total = sum(map(sum, sizes))
    is_costly = total > MAX_COLUMNS or nrows * total**2 > policy().dense_design_work
    narrow = policy().wide_columns
    is_wide = [
        [is_costly and plain.issuperset(t) and n > narrow for n in block_sizes]
        for t, block_sizes in zip(terms, sizes, strict=True)
    ]
    dense = [int(np.dot(block_sizes, np.logical_not(flags))) for block_sizes, flags in zip(sizes, is_wide, strict=True)]
    _refuse_too_wide(terms, dense, levels, sum)

    names: list[str] = []
    described, all_blocks = {}, []
    for term, blocks in zip(terms, structure, strict=True):
        first = len(names)
        for block in blocks:
            parts = tuple(_part(variable, values, levels, reduced) for variable, reduced in block)
            products = itertools.product(*(part.names for part in parts[::-1]))
            names += [":".join(product[::-1]) or "Intercept" for product in products]
            all_blocks.append(parts)
        factors, numeric = frozenset(v.name for v in term), frozenset(v.name for v in term if v not in level_counts)
        described[term_name(term)] = Term(np.arange(first, len(names)), factors, numeric)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Two coefficients would both be named {repeated[0]!r}. Rename the column.")
    wide = tuple(k for k, flag in enumerate(itertools.chain(*is_wide)) if flag)
    return Encoding(tuple(names), described, levels, tuple(all_blocks), wide)


def term_name(term: Product) -> str:
    return ":".join(variable.name for variable in term) or "Intercept"


def _is_stratum(term: Collection[Expression]) -> bool:
    """Whether a term is of strata alone, and so has no columns."""
    return bool(term) and all(variable.is_strata for variable in term)


class SingleLevelError(ValueError):
    """A factor that does not vary. The reader of a stream then looks beyond its sample."""

    def __init__(self, variable: Expression, level: object) -> None:
        super().__init__(variable, level)
        self.variable, self.level = variable, level

    def __str__(self) -> str:
        return f"{self.variable.name!r} has only the level {self.level!r} in the complete rows. Leave it out."


_allows_single_levels = ContextVar("allows_single_levels", default=False)


def allowing_single_levels() -> AbstractContextManager[object]:
    """Inside, a factor that does not vary has no contrasts, as one part of a larger table needs. It is not refused."""
    return assigned(_allows_single_levels, True)


def _used_levels(variable: Expression, value: Levels) -> pd.Index:
    levels = factorize(value.values)[1]
    if len(levels) < 2 and not _allows_single_levels.get():
        raise SingleLevelError(variable, levels.tolist()[0])
    return levels


def full_rank_structure(
    terms: Sequence[Product], factors: set[Expression]
) -> list[list[list[tuple[Expression, bool]]]]:
    """For each term, the blocks that code it at full rank, as lists of (variable, whether a level is left out).

    A term spans one contrast for each subset of its factors. Those that earlier terms lack are kept, and joined
    wherever a contrast and its margin make up all the levels of a factor.
    """
    spanned: set[frozenset[Expression]] = set()
    structure = []
    for term in terms:
        choices = itertools.product(*([(v,), ()] if v in factors else [(v,)] for v in term))
        subsets = (sum(choice, ()) for choice in choices)
        fresh = [subset for subset in subsets if frozenset(subset) not in spanned and not _is_stratum(subset)]
        spanned.update(map(frozenset, fresh))
        contrasts = [{v: v in factors for v in subset} for subset in fresh]
        structure.append([list(block.items()) for block in _joined(contrasts)])
    return structure


def _joined(blocks: list[dict[Expression, bool]]) -> list[dict[Expression, bool]]:
    """Merge each block that leaves out a level of a factor with its margin, into a block with all the levels."""
    done: list[dict[Expression, bool]] = []
    for block in sorted(blocks, key=len):
        margins = [({v: flag for v, flag in block.items() if v != factor}, factor) for factor in block if block[factor]]
        if match := next(((margin, f) for other in done for margin, f in margins if margin == other), None):
            margin, factor = match
            done = _joined([*(other for other in done if other != margin), block | {factor: False}])
        else:
            done.append(block)
    return done


def _refuse_missing_margin(terms: Sequence[Product], factors: set[Expression]) -> None:
    """R drops a factor's first level where the rest of its term lies within an earlier term, as x lies within x:z.

    In `x:z + x:a` nothing then stands in for that level's slope, and the fit would depend on which level is first.
    """
    spanned: set[frozenset[Expression]] = set()
    for k, term in enumerate(terms):
        term_factors = [variable for variable in term if variable in factors]
        for factor in term_factors:
            rest = frozenset(term) - {factor}
            is_lacking = rest and rest not in spanned and not _is_stratum(rest)
            if is_lacking and any(rest.issubset(earlier) for earlier in terms[:k]):
                margin = term_name(tuple(variable for variable in term if variable != factor))
                raise ValueError(
                    f"In {term_name(term)}, R would give the first level of {factor.name!r} no effect, since the "
                    f"formula lacks the term {margin}. Add + {margin}."
                )
        for size in range(len(term_factors) + 1):
            spanned |= {frozenset(term) - set(subset) for subset in itertools.combinations(term_factors, size)}


def _refuse_too_wide(
    terms: Sequence[Product],
    sizes: list[int],
    levels: Mapping[Expression, pd.Index],
    total: Callable[[list[int]], int],
) -> None:
    """Refuse terms whose dense `sizes`, combined by `total`, pass the limit on columns."""
    if max(total([0, *sizes]), len(terms)) <= MAX_COLUMNS:
        return
    widest = terms[int(np.argmax(sizes))]
    causes = [f"{variable.name!r} has {len(levels[variable]):,} levels" for variable in widest if variable in levels]
    advice = f" {' and '.join(causes)}: pool them, or use the default contrasts, which stay sparse." if causes else ""
    raise ValueError(f"The design would have {sum(sizes):,} columns, and the limit is {MAX_COLUMNS:,}.{advice}")


def _part(variable: Expression, values: Values, levels: Mapping[Expression, pd.Index], reduced: bool) -> CodedVariable:
    """Code one variable within a block. If `reduced`, a factor has one column fewer than it has levels."""
    value = values[variable]
    if isinstance(value, TruthColumn) and not reduced:
        return CodedVariable(variable, (f"{variable.name}[False]", f"{variable.name}[True]"), has_complement=True)
    if not isinstance(value, Levels):
        return CodedVariable(variable, tuple(value))
    labels, contrasts = levels[variable].tolist(), value.contrasts
    if contrasts is None:
        names = tuple(f"{variable.name}[{'T.' * reduced}{label}]" for label in labels[reduced:])
        return CodedVariable(variable, names, skipped=int(reduced))
    try:
        contrasts = contrasts() if isinstance(contrasts, Coding) else contrasts
        contrasts = contrasts if hasattr(contrasts, "get_coding_matrix") else from_formulaic("contr.custom")(contrasts)
        coding = contrasts.get_coding_matrix(labels, reduced_rank=reduced)
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError(f"Cannot code {variable.name}, whose levels are {labels[:12]}: {error}") from error
    pattern = contrasts.get_factor_format(labels, reduced_rank=reduced)
    fields = contrasts.get_coding_column_names(labels, reduced_rank=reduced)
    names = tuple(pattern.format(name=variable.name, field=field) for field in fields)
    return CodedVariable(variable, names, contrasts=np.ascontiguousarray(coding.to_numpy(np.float64).T))
