"""A linear predictor: its fixed design, its offset and its random terms, on the fitted rows or on new ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula.design import Design, build_design, spread_rows
from jaxmle.formula.encoding import encode, term_name
from jaxmle.formula.expression import Expression
from jaxmle.formula.functions import Levels
from jaxmle.formula.levels import Grouping, group_rows
from jaxmle.formula.syntax import PredictorSyntax, Product
from jaxmle.formula.table import Column, Table
from jaxmle.running.workers import in_threads

MAX_EFFECTS = 20
_MANY_ROWS = 200_000


class Variables(dict[Expression, Levels | dict[str, np.ndarray]]):
    """The values of a formula's variables on the kept rows, each computed when first needed."""

    def __init__(self, columns: Mapping[str, Column], kept: np.ndarray, learning: bool) -> None:
        everything = kept.all()
        self.kept, self.learning = kept, learning
        self.rows = pd.RangeIndex(len(kept)) if everything else pd.Index(np.flatnonzero(kept))
        self.columns = {name: column if everything else column.take(kept) for name, column in columns.items()}
        for column in self.columns.values():
            column.refuse_infinite()

    def __missing__(self, variable: Expression) -> Levels | dict[str, np.ndarray]:
        self[variable] = variable.evaluate(self.columns, self.rows, self.learning)
        return self[variable]

    def numbers(self, variable: Expression) -> np.ndarray:
        if variable.is_column:
            return self.columns[variable.columns[0]].numbers()
        value = self[variable]
        if isinstance(value, Levels) or len(value) != 1:
            raise ValueError(f"{variable.name} must be one column of numbers.")
        return next(iter(value.values()))

    def labels(self, variable: Expression) -> pd.Series:
        if variable.is_column:
            return self.columns[variable.columns[0]].labels(self.learning)
        value = self[variable]
        return value.values if isinstance(value, Levels) else pd.Series(self.numbers(variable))


def complete_rows(
    variables: Iterable[Expression], columns: Mapping[str, Column], nrows: int, sides: Iterable[Column] = ()
) -> tuple[np.ndarray, dict[str, int]]:
    """A mask of the rows in which every variable and side column has a value, and how many each column costs."""
    if nrows > _MANY_ROWS:
        list(in_threads(lambda column: column.missing, list(columns.values())))
    masks: dict[str, np.ndarray] = {}
    found = [item for variable in variables for item in variable.missing(columns).items()]
    for name, mask in found + [(side.name, side.missing) for side in sides if side.missing is not None]:
        masks[name] = masks.get(name, False) | mask
    complete = np.ones(nrows, bool)
    for mask in masks.values():
        complete &= ~mask
    return complete, {name: int(mask.sum()) for name, mask in masks.items() if mask.any()}


def read_new_rows(data: Any, variables: Sequence[Expression]) -> Variables:
    """The variables of a fitted model on the complete rows of other data."""
    columns, nrows = Table(data).read(dict.fromkeys(name for variable in variables for name in variable.columns))
    return Variables(columns, complete_rows(variables, columns, nrows)[0], learning=False)


@dataclass(frozen=True)
class RandomTerm:
    """Effects with one covariance matrix. Row i belongs to `levels[codes[i]]`; a code of -1 is an unseen group."""

    design: Design
    codes: np.ndarray
    grouping: Grouping
    factors: Product

    @property
    def group(self) -> str:
        return term_name(self.factors)

    @property
    def levels(self) -> pd.Index:
        return self.grouping.labels


@dataclass(frozen=True)
class Predictor:
    fixed: Design
    offset: np.ndarray | None
    random: tuple[RandomTerm, ...]
    syntax: PredictorSyntax
    has_extra_offset: bool = False  # from fit_many, beyond the formula's

    def at(self, variables: Variables, random: bool) -> "Predictor":
        """The predictor on new rows, with NaN in the incomplete ones."""
        if self.has_extra_offset:
            raise ValueError("The offset= of fit_many is unknown for new data. To predict, put it in the formula.")
        kept, offset = variables.kept, _offset(self.syntax, variables)
        terms = []
        for term in self.random if random else ():
            codes = term.grouping.locate({factor.name: variables.labels(factor) for factor in term.factors})
            terms.append(replace(term, design=term.design.at(variables, kept), codes=spread_rows(codes, kept, -1)))
        offset = None if offset is None else spread_rows(offset, kept, np.nan)
        return Predictor(self.fixed.at(variables, kept), offset, tuple(terms), self.syntax)


def build_predictor(syntax: PredictorSyntax, variables: Variables) -> Predictor:
    nrows = len(variables.rows)
    fixed = encode(syntax.terms, variables, nrows)
    random = _random_terms(syntax, variables)
    return Predictor(build_design(fixed, variables, nrows), _offset(syntax, variables), random, syntax)


def _offset(syntax: PredictorSyntax, variables: Variables) -> np.ndarray | None:
    return np.sum([variables.numbers(offset) for offset in syntax.offsets], axis=0) if syntax.offsets else None


def _random_terms(syntax: PredictorSyntax, variables: Variables) -> tuple[RandomTerm, ...]:
    nrows = len(variables.rows)
    groups: dict[frozenset[Expression], tuple[np.ndarray, Grouping, Product]] = {}
    terms: list[RandomTerm] = []
    for term in syntax.random:
        key, name = frozenset(term.group), term_name(term.group)
        if key not in groups:
            groups[key] = (*group_rows([variables.labels(factor) for factor in term.group]), term.group)
        codes, grouping, factors = groups[key]
        if len(grouping.members) < 2:
            raise ValueError(f"The grouping factor {name!r} has only one level, so its variance cannot be estimated.")
        encoding = encode(term.terms, variables, nrows)
        width = len(encoding.names) + sum(other.design.rank for other in terms if other.codes is codes)
        if width > MAX_EFFECTS:
            raise ValueError(
                f"The random term {term.source} gives each level of {name!r} {width:,} effects, and the limit is "
                f"{MAX_EFFECTS}. The grouping factor belongs after the bar; for many levels before it, write (1 | a:b)."
            )
        earlier = {effect for other in terms if other.codes is codes for effect in other.design.names}
        if repeated := earlier.intersection(encoding.names):
            raise ValueError(
                f"The random term {term.source} repeats the effect {min(repeated)!r} of {name!r}. "
                "A slope without an intercept is written (0 + x | g)."
            )
        for column in [None] if term.correlated else range(len(encoding.names)):
            design = build_design(encoding, variables, nrows, column)
            if design.aliased.any():
                effect = design.names[design.aliased.argmax()]
                raise ValueError(f"In the random term {term.source}, {effect!r} is zero or aliased with other effects.")
            terms.append(RandomTerm(design, codes, grouping, factors))
    return tuple(terms)
