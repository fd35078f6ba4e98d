"""A linear predictor: its fixed design, its offset and its random terms, on the fitted rows or on new ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxmle.formula.design import Design, build_design, spread_rows
from jaxmle.formula.encoding import Encoding, encode, term_name
from jaxmle.formula.expression import Expression
from jaxmle.formula.functions import Levels
from jaxmle.formula.levels import Grouping, compress, group_rows
from jaxmle.formula.places import LAGGED_KINDS, Places, crossed_places, read_places
from jaxmle.formula.smooths import require_width
from jaxmle.formula.syntax import PredictorSyntax, Product, RandomSyntax, StructureSyntax
from jaxmle.formula.table import Column, InputTable
from jaxmle.numerics.immutable import immutable
from jaxmle.running.workers import in_threads

MAX_EFFECTS = 20
_MANY_ROWS = 200_000

Grouped = TypeVar("Grouped", "GroupedDesign", "GroupedPlaces")


class Variables(dict[Expression, Levels | dict[str, np.ndarray]]):
    """The values of a formula's variables on the kept rows, each computed when first needed."""

    def __init__(
        self, columns: Mapping[str, Column], kept: np.ndarray, learning: bool, bounds: Sequence[str] = ()
    ) -> None:
        """`kept` is a mask of the table's rows. The columns named in `bounds` may be infinite."""
        everything = kept.all()
        self.kept, self.learning = kept, learning
        self.rows = pd.RangeIndex(len(kept)) if everything else pd.Index(np.flatnonzero(kept))
        self.columns = {name: column if everything else column.take(kept) for name, column in columns.items()}
        for name, column in self.columns.items():
            if name not in bounds:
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
    of_variables = [item for variable in variables for item in variable.missing(columns).items()]
    for name, mask in of_variables + [(side.name, side.missing) for side in sides if side.missing is not None]:
        masks[name] = masks.get(name, False) | mask
    complete = np.ones(nrows, bool)
    for mask in masks.values():
        complete &= ~mask
    return complete, {name: int(mask.sum()) for name, mask in masks.items() if mask.any()}


def read_new_rows(data: Any, variables: Sequence[Expression]) -> Variables:
    """The variables of a fitted model on the complete rows of other data."""
    columns, nrows = InputTable(data).read(dict.fromkeys(name for variable in variables for name in variable.columns))
    return Variables(columns, complete_rows(variables, columns, nrows)[0], learning=False)


@immutable()
class GroupedDesign:
    """A bracket such as (1 + x | g) on some rows. Row i is of `levels[codes[i]]`; a code of -1 is an unseen group."""

    design: Design
    codes: np.ndarray
    grouping: Grouping
    factors: Product
    tag: str = ""  # as in (1 | tag | g)

    @property
    def group(self) -> str:
        return term_name(self.factors)

    @property
    def levels(self) -> pd.Index:
        return self.grouping.labels


@immutable()
class GroupedPlaces:
    """`kind(t | g)` on some rows. Row i is of the group `codes[i]`, and its t is `places.points[slots[i]]`."""

    syntax: StructureSyntax
    codes: np.ndarray
    grouping: Grouping
    slots: np.ndarray
    places: Places
    mask: np.ndarray | None = None  # for one level of a `by`: 1 in its rows, and 0 in the others

    @property
    def group(self) -> str:
        return term_name(self.syntax.group) if self.syntax.group else "1"

    @property
    def time(self) -> str:
        return " + ".join(variable.name for variable in self.syntax.places)

    @cached_property
    def first_repeat(self) -> np.ndarray | None:
        """Two rows that are of one group and at one place, or None if there are no such."""
        keys = self.codes.astype(np.int64) * len(self.places.points) + self.slots
        repeats = np.flatnonzero(np.diff(keys[order := np.argsort(keys, kind="stable")]) == 0)
        return order[repeats[0] : repeats[0] + 2] if len(repeats) else None

    def part(self, k: int) -> "GroupedPlaces":
        """One of the parts of its syntax, on the same rows."""
        axis = k + len(self.syntax.by)
        slots, places = self.places.members[self.slots, axis], self.places.axes[axis]
        return replace(self, syntax=self.syntax.parts[k], slots=slots, places=places)

    def of_level(self, level: int, fitted: int) -> "GroupedPlaces":
        """The term for one level of its `by`. The first `fitted` of the places are those of the fit."""
        is_of_level, slots, places = self.places.of_level(level, fitted)
        mask = 1.0 * is_of_level[self.slots]
        return replace(self, syntax=self.syntax.parts[0], slots=slots[self.slots], places=places, mask=mask)

    def at(self, variables: Variables, grouped: bool = True) -> "GroupedPlaces":
        """The term on new rows. New values of t follow the fitted ones, and a code of -1 is an unseen group."""
        codes = np.full(len(variables.rows), 0 if grouped else -1)
        if grouped and self.syntax.group:
            codes = self.grouping.locate({factor.name: variables.labels(factor) for factor in self.syntax.group})
        slots, places = self.places.locate(self.time, [variables.labels(variable) for variable in self.syntax.places])
        kept = variables.kept
        return replace(self, codes=spread_rows(codes, kept, -1), slots=spread_rows(slots, kept, 0), places=places)


@immutable()
class Predictor:
    """One linear predictor on some rows: its fixed design, its offset, and its random and structured terms."""

    fixed: Design
    offset: np.ndarray | None
    random: tuple[GroupedDesign, ...]
    structured: tuple[GroupedPlaces, ...]
    syntax: PredictorSyntax
    prefix: str = ""  # of its coefficients' names
    has_extra_offset: bool = False  # from fit_many, beyond the formula's
    penalized: np.ndarray | None = None  # the penalized columns of all its smooths, in shape (columns, rows)

    @property
    def is_mixed(self) -> bool:
        """Whether it has effects that belong to groups. A smooth's are part of the mean."""
        return bool(self.random or self.structured)

    @property
    def is_empty(self) -> bool:
        return not (self.fixed.names or self.is_mixed) and self.offset is None and self.penalized is None

    def at(self, variables: Variables, random: bool, grouped: bool = True) -> "Predictor":
        """The predictor on new rows, with NaN in the incomplete ones. Unless `grouped`, all are of unseen groups."""
        if self.has_extra_offset:
            raise ValueError("The offset= of fit_many is unknown for new data. To predict, put it in the formula.")
        kept, offset = variables.kept, _offset(self.syntax, variables)
        terms = []
        for term in self.random if random else ():
            codes = np.full(len(kept), -1)
            if grouped:
                codes[kept] = term.grouping.locate({factor.name: variables.labels(factor) for factor in term.factors})
            terms.append(replace(term, design=term.design.at(variables, kept), codes=codes))
        curves = [smooth.penalized(smooth.inputs(variables.columns, variables.rows)) for smooth in self.syntax.smooths]
        return replace(
            self,
            penalized=spread_rows(np.vstack(curves).T, kept, np.nan).T if curves else None,
            fixed=self.fixed.at(variables, kept),
            offset=None if offset is None else spread_rows(offset, kept, np.nan),
            random=tuple(terms),
            structured=tuple(term.at(variables, grouped) for term in self.structured if random),
        )

    def ungrouped(self) -> "Predictor":
        """The same predictor with each row in unseen groups."""
        return replace(self, random=tuple(map(_unseen, self.random)), structured=tuple(map(_unseen, self.structured)))

    def take(self, rows: np.ndarray, copies: np.ndarray) -> "Predictor":
        """The predictor on some `rows`. Rows with different values of `copies` belong to different groups."""
        return replace(
            self,
            fixed=self.fixed.take(rows),
            penalized=None if self.penalized is None else self.penalized[:, rows],
            offset=None if self.offset is None else self.offset[rows],
            random=tuple(replace(regrouped(t, rows, copies), design=t.design.take(rows)) for t in self.random),
            structured=tuple(regrouped(term, rows, copies) for term in self.structured),
        )


def _unseen(term: Grouped) -> Grouped:
    return replace(term, codes=np.full_like(term.codes, -1))


def regrouped(term: Grouped, rows: np.ndarray, copies: np.ndarray) -> Grouped:
    """A term's groups on some `rows`. Rows with different values of `copies` belong to different groups."""
    count = len(term.grouping.members)
    codes, used = compress(copies.astype(np.int64) * count + term.codes[rows])
    term = replace(term, codes=codes, grouping=term.grouping.take(used % count))
    return replace(term, slots=term.slots[rows]) if isinstance(term, GroupedPlaces) else term  # type: ignore[call-arg]


def build_predictor(
    syntax: PredictorSyntax, variables: Variables, prefix: str, may_be_wide: bool, weights: np.ndarray | None
) -> Predictor:
    """The predictor on the rows to be fitted, which have these frequency `weights`.

    With `may_be_wide`, factors of many levels may stay sparse.
    """
    nrows, penalized = len(variables.rows), _learn_smooths(syntax, variables, weights)
    fixed = build_design(encode(syntax.terms, variables, nrows, may_be_wide), variables, nrows)
    structured = tuple(build_structured(term, variables) for term in syntax.structured)
    parts = fixed, _offset(syntax, variables), _random_terms(syntax, variables), structured
    return Predictor(*parts, syntax, prefix, penalized=penalized)


def _learn_smooths(syntax: PredictorSyntax, variables: Variables, weights: np.ndarray | None) -> np.ndarray | None:
    """Build the basis of each smooth, and return all their penalized columns, or None if there is no smooth."""
    names, curves = [smooth.name for smooth in syntax.smooths], list[np.ndarray]()
    for smooth in syntax.smooths:
        if names.count(smooth.name) > 1:
            raise ValueError(f"The formula has {smooth.name} twice, with different options. Keep one.")
        curves.append(smooth.learn(variables.columns, variables.rows, weights))
        require_width("The smooths", sum(map(len, curves)), len(variables.rows))
    return np.vstack(curves) if curves else None


def build_structured(syntax: StructureSyntax, variables: Variables) -> GroupedPlaces:
    """The groups and the places of a covariance structure on the rows to be fitted."""
    codes, grouping = np.zeros(len(variables.rows), np.int32), Grouping((), np.zeros((1, 0), int))
    if syntax.group:
        codes, grouping = group_rows([variables.labels(factor) for factor in syntax.group])
    return GroupedPlaces(syntax, codes, grouping, *_places(syntax, variables))


def _places(syntax: StructureSyntax, variables: Variables) -> tuple[np.ndarray, Places]:
    """The index of each row's place, and the places."""
    if syntax.parts:
        levels = [read_places(syntax.source, [variables.labels(factor)], False) for factor in syntax.by]
        return crossed_places(levels + [_places(part, variables) for part in syntax.parts], not syntax.by)
    sorted_columns = [name for variable in syntax.places if _sorts(variable) for name in variable.columns]
    is_text = any(variables.columns[name].text for name in sorted_columns)
    columns = [variables.labels(variable) for variable in syntax.places]
    return read_places(syntax.source, columns, is_text, syntax.kind.startswith(LAGGED_KINDS))


def _sorts(variable: Expression) -> bool:
    """Whether text in this variable would be put in alphabetical order: no levels are listed."""
    return variable.is_column or len(variable.tree.args) == 1


def _offset(syntax: PredictorSyntax, variables: Variables) -> np.ndarray | None:
    return np.sum([variables.numbers(offset) for offset in syntax.offsets], axis=0) if syntax.offsets else None


def _brackets(term: RandomSyntax, encoding: Encoding, variables: Variables) -> list[tuple[int, ...] | None]:
    """The sets of a term's columns whose effects are correlated. None stands for all. `by` drops those with no row."""
    if not term.by:
        return [None] if term.correlated else [(k,) for k in range(len(encoding.names))]
    columns = np.unique(encoding.indicator(encoding.blocks[0], variables)[0])
    sets = columns // len(encoding.levels[term.terms[0][0]]) if term.correlated else columns
    return [tuple(columns[sets == k].tolist()) for k in np.unique(sets)]


def _random_terms(syntax: PredictorSyntax, variables: Variables) -> tuple[GroupedDesign, ...]:
    """A design for each random term, or with `||` for each of its effects. Terms of one factor share their codes."""
    nrows = len(variables.rows)
    groups: dict[frozenset[Expression], tuple[np.ndarray, Grouping, Product]] = {}
    terms: list[GroupedDesign] = []
    for term in syntax.random:
        key, name = frozenset(term.group), term_name(term.group)
        if not term.group:
            raise ValueError(f"{term.source} has one effect for each variance. Name the groups after the bar.")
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
        for chosen in _brackets(term, encoding, variables):
            design = build_design(encoding, variables, nrows, chosen)
            if design.aliased.any():
                effect = design.names[design.aliased.argmax()]
                raise ValueError(f"In the random term {term.source}, {effect!r} is zero or aliased with other effects.")
            terms.append(GroupedDesign(design, codes, grouping, factors, term.tag))
    return tuple(terms)
