"""The columns that a formula's terms stand for, produced a block of rows at a time."""

import functools
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import formulaic
import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from jaxmle.formula.curves import MAX_BYTES, MAX_COLUMNS
from jaxmle.formula.expression import Expression, Indicator
from jaxmle.formula.functions import Levels
from jaxmle.formula.levels import factorize, locate
from jaxmle.formula.syntax import Product

Values = Mapping[Expression, Levels | dict[str, np.ndarray]]
Rows = slice | np.ndarray
Fill = Callable[[Rows, np.ndarray], None]  # Writes the given rows of every column into an array (columns, rows).


@dataclass(frozen=True)
class Term:
    """The positions of a term's columns, the names of its variables, and which of those are numeric."""

    columns: np.ndarray
    factors: frozenset[str]
    numeric: frozenset[str]


@dataclass(frozen=True)
class _Part:
    """A variable within a term. `coding` has a row per column and an entry per level; it is None for numbers."""

    variable: Expression
    names: tuple[str, ...]
    coding: np.ndarray | None = None
    has_complement: bool = False  # whether an indicator follows a column for its false rows


@dataclass(frozen=True)
class Encoding:
    names: tuple[str, ...]
    terms: dict[str, Term]
    levels: dict[Expression, pd.Index]
    blocks: tuple[tuple[_Part, ...], ...]

    @property
    def has_intercept(self) -> bool:
        return self.blocks[:1] == ((),)

    def filler(self, values: Values) -> Fill:
        variables = dict.fromkeys(part.variable for block in self.blocks for part in block)
        sources = {variable: self._source(variable, values[variable]) for variable in variables}

        def columns(part: _Part, rows: Rows) -> Sequence[np.ndarray] | np.ndarray:
            if part.coding is None:
                own = [column[rows] for column in sources[part.variable]]
                return [1 - own[0], *own] if part.has_complement else own
            return part.coding.take(sources[part.variable][0][rows], axis=1)

        def fill(rows: Rows, out: np.ndarray) -> None:
            products = (itertools.product(*(columns(part, rows) for part in block[::-1])) for block in self.blocks)
            for target, factors in zip(out, itertools.chain.from_iterable(products), strict=True):
                target[:] = factors[0] if factors else 1.0
                for factor in factors[1:]:
                    target *= factor

        return fill

    def _source(self, variable: Expression, value: Levels | dict[str, np.ndarray]) -> list[np.ndarray]:
        if variable not in self.levels:
            if isinstance(value, Levels):
                raise ValueError(f"{variable.name!r} was fitted as numbers, but now holds text or categories.")
            return list(value.values())
        labels = value.values if isinstance(value, Levels) else pd.Series(next(iter(value.values())))
        codes = locate(labels, self.levels[variable], variable.name)
        if codes.min(initial=0) < 0:
            unseen, known = labels[codes < 0].unique().tolist()[:5], self.levels[variable][:12].tolist()
            raise ValueError(f"{variable.name!r} has the levels {unseen}, which are not among those fitted: {known}.")
        return [codes]


def encode(terms: Sequence[Product], values: Values, nrows: int) -> Encoding:
    """Choose levels, codings and names from the data to be fitted."""
    variables = list(dict.fromkeys(variable for term in terms for variable in term))
    levels = {v: _used_levels(v, value) for v in variables if isinstance(value := values[v], Levels)}
    counts = {v: len(own) for v, own in levels.items()} | {v: 2 for v in variables if isinstance(values[v], Indicator)}
    widths = {v: len(value) for v in variables if isinstance(value := values[v], dict)} | counts
    # Each term spans all its cells, so this bounds the width before the slower search for a coding.
    _refuse_too_wide(terms, [math.prod(widths[v] for v in term) for term in terms], levels, nrows, max)
    _refuse_missing_margin(terms, set(counts))
    positions = {variable: k for k, variable in enumerate(variables)}
    numbered = tuple(tuple(positions[variable] for variable in term) for term in terms)
    structure = _full_rank_structure(numbered, tuple(variable in counts for variable in variables))
    sizes = [
        sum(math.prod(widths[variables[k]] - reduced for k, reduced in block) for block in blocks)
        for blocks in structure
    ]
    _refuse_too_wide(terms, sizes, levels, nrows, sum)

    names: list[str] = []
    described, all_blocks = {}, []
    for term, blocks in zip(terms, structure, strict=True):
        first = len(names)
        for block in blocks:
            parts = tuple(_part(variables[k], values, levels, reduced) for k, reduced in block)
            products = itertools.product(*(part.names for part in parts[::-1]))
            names += [":".join(product[::-1]) or "Intercept" for product in products]
            all_blocks.append(parts)
        factors, numeric = frozenset(v.name for v in term), frozenset(v.name for v in term if v not in counts)
        described[term_name(term)] = Term(np.arange(first, len(names)), factors, numeric)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Two coefficients would both be named {repeated[0]!r}. Rename the column.")
    return Encoding(tuple(names), described, levels, tuple(all_blocks))


def term_name(term: Product) -> str:
    return ":".join(variable.name for variable in term) or "Intercept"


def _used_levels(variable: Expression, value: Levels) -> pd.Index:
    levels = factorize(value.values)[1]
    if len(levels) < 2:
        raise ValueError(
            f"{variable.name!r} has only the level {levels.tolist()[0]!r} in the complete rows. Leave it out."
        )
    return levels


@functools.lru_cache(maxsize=256)
def _full_rank_structure(
    terms: tuple[tuple[int, ...], ...], categorical: tuple[bool, ...]
) -> list[list[list[tuple[int, bool]]]]:
    """For each term, its blocks of (variable, whether a level is left out), as formulaic decides on a toy table."""
    toy = {f"v{k}": pd.Categorical(["a", "b"]) if flag else [0.0, 1.0] for k, flag in enumerate(categorical)}
    formula = formulaic.Formula([":".join(f"v{k}" for k in term) or "1" for term in terms], _ordering="none")
    spec = formula.get_model_matrix(pd.DataFrame(toy, index=[0, 1]), output="numpy").model_spec
    return [
        [[(int(part.factor.expr[1:]), part.reduced) for part in block.factors] for block in term.scoped_terms]
        for term in spec.structure
    ]


def _refuse_missing_margin(terms: Sequence[Product], factors: set[Expression]) -> None:
    """R drops a factor's first level where the rest of its term lies within an earlier term, as x lies within x:z.

    In `x:z + x:a` nothing then stands in for that level's slope, and the fit would depend on which level is first.
    """
    spanned: set[frozenset[Expression]] = set()
    for k, term in enumerate(terms):
        own = [variable for variable in term if variable in factors]
        for factor in own:
            rest = frozenset(term) - {factor}
            if rest and rest not in spanned and any(rest.issubset(earlier) for earlier in terms[:k]):
                margin = term_name(tuple(variable for variable in term if variable != factor))
                raise ValueError(
                    f"In {term_name(term)}, R would give the first level of {factor.name!r} no effect, since the "
                    f"formula lacks the term {margin}. Add + {margin}."
                )
        spanned |= {frozenset(term) - set(some) for r in range(len(own) + 1) for some in itertools.combinations(own, r)}


def _refuse_too_wide(
    terms: Sequence[Product], sizes: list[int], levels: Mapping[Expression, pd.Index], nrows: int, total: Callable
) -> None:
    width, expanded = total([0, *sizes]), total([0, *(size for size in sizes if size > 1)])
    if max(width, len(terms)) <= MAX_COLUMNS and 8 * nrows * expanded <= MAX_BYTES:
        return
    widest = terms[int(np.argmax(sizes))]
    causes = [f"{variable.name!r} has {len(levels[variable]):,} levels" for variable in widest if variable in levels]
    advice = f" {' and '.join(causes)}: pool them, or make it the group of a random term." if causes else ""
    raise ValueError(
        f"The design would have {sum(sizes):,} columns and take {8e-9 * nrows * sum(sizes):,.1f} GB; the limits are "
        f"{MAX_COLUMNS:,} columns, and {MAX_BYTES / 1e9:g} GB for those of categorical terms and curves.{advice}"
    )


def _part(variable: Expression, values: Values, levels: Mapping[Expression, pd.Index], reduced: bool) -> _Part:
    value = values[variable]
    if isinstance(value, Indicator) and not reduced:
        return _Part(variable, (f"{variable.name}[False]", f"{variable.name}[True]"), has_complement=True)
    if not isinstance(value, Levels):
        return _Part(variable, tuple(value))
    contrasts = TreatmentContrasts if value.contrasts is None else value.contrasts
    labels = levels[variable].tolist()
    try:
        contrasts = contrasts() if inspect.isclass(contrasts) else contrasts
        contrasts = contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
        coding = contrasts.get_coding_matrix(labels, reduced_rank=reduced)
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError(f"Cannot code {variable.name}, whose levels are {labels[:12]}: {error}") from error
    pattern = contrasts.get_factor_format(labels, reduced_rank=reduced)
    fields = contrasts.get_coding_column_names(labels, reduced_rank=reduced)
    names = tuple(pattern.format(name=variable.name, field=field) for field in fields)
    return _Part(variable, names, np.ascontiguousarray(coding.to_numpy(np.float64).T))
