"""Splits a formula in lme4's syntax into its response, fixed terms, offsets and random terms.

Variables become numbered placeholders, and formulaic expands the algebra of terms over those.
"""

import functools
import re
from dataclasses import dataclass

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

from jaxmle.formula.expression import TOKEN, Expression, parse_expression
from jaxmle.formula.table import Table

Product = tuple[Expression, ...]  # A term: the intercept is the empty product.
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_BARS = ("|", "||")


@dataclass(frozen=True)
class RandomSyntax:
    source: str
    terms: tuple[Product, ...]
    group: Product
    correlated: bool


@dataclass(frozen=True)
class PredictorSyntax:
    terms: tuple[Product, ...]
    offsets: tuple[Expression, ...]
    random: tuple[RandomSyntax, ...]

    def variables(self, random: bool = True) -> list[Expression]:
        products = [*self.terms, self.offsets]
        if random:
            products += [product for term in self.random for product in (*term.terms, term.group)]
        return list(dict.fromkeys(variable for product in products for variable in product))


@dataclass(frozen=True)
class _Piece:
    """A token, or a bracket with everything in it. `inside` is None for a token."""

    text: str
    kind: str | None
    start: int
    inside: tuple["_Piece", ...] | None = None


def parse_formula(
    formula: str, table: Table, response: Expression | None = None
) -> tuple[Expression | None, PredictorSyntax]:
    """The response, if there is one, and the right-hand side. A dot stands for every column outside the response."""
    if not isinstance(formula, str):
        raise TypeError(f"A formula is a string such as 'y ~ x', not {type(formula).__name__}.")
    pieces = _nest(formula)
    tildes = [k for k, piece in enumerate(pieces) if piece.text == "~"]
    if len(tildes) != 1:
        raise ValueError(f"The formula {formula!r} needs exactly one '~', as in 'y ~ x'.")
    left = formula[: pieces[tildes[0]].start].strip()
    own = parse_expression(left, table) if left else None
    taken = (own or response or Expression("", ())).columns
    return own, _Splitter(formula, table, taken).split(pieces[tildes[0] + 1 :])


def _nest(formula: str) -> tuple[_Piece, ...]:
    open_brackets: list[tuple[re.Match, list[_Piece]]] = []
    pieces: list[_Piece] = []
    for token in TOKEN.finditer(formula):
        text = token.group()
        if text in _CLOSERS:
            open_brackets.append((token, pieces))
            pieces = []
        elif text in _CLOSERS.values():
            if not open_brackets or _CLOSERS[open_brackets[-1][0].group()] != text:
                raise ValueError(f"The formula has an unmatched {text!r} at the end of {formula[: token.end()]!r}.")
            opener, outer = open_brackets.pop()
            start, kind = opener.start(), opener.group()
            if kind == "(" and outer and outer[-1].kind == "name":
                start, kind = outer.pop().start, "call"
            pieces = [*outer, _Piece(formula[start : token.end()], kind, start, tuple(pieces))]
        elif text in "`'\"":
            raise ValueError(f"The formula has an unclosed quotation at {formula[token.start() :]!r}.")
        else:
            pieces.append(_Piece(text, token.lastgroup, token.start()))
    if open_brackets:
        raise ValueError(f"The formula has an unclosed bracket at {formula[open_brackets[-1][0].start() :]!r}.")
    return tuple(pieces)


class _Splitter:
    def __init__(self, formula: str, table: Table, taken: tuple[str, ...]) -> None:
        self.formula, self.table, self.taken = formula, table, taken
        self.variables: dict[Expression, int] = {}
        self.specials: list[_Piece] = []

    def split(self, pieces: tuple[_Piece, ...]) -> PredictorSyntax:
        terms = _expand(self._skeleton(pieces, None), True, self.formula)
        offsets, random = [], []
        for k, piece in enumerate(self.specials):
            if [term for term in terms if f"s{k}" in term] != [(f"s{k}",)]:
                raise ValueError(f"{piece.text} must be added to the other terms with '+', and nothing else.")
            if piece.kind == "call":
                offsets.append(parse_expression(piece.text[piece.text.index("(") + 1 : -1], self.table))
            else:
                random += self._random_terms(piece)
        fixed = self._products([term for term in terms if not any(name[0] == "s" for name in term)])
        return PredictorSyntax(fixed, tuple(dict.fromkeys(offsets)), tuple(random))

    def _random_terms(self, piece: _Piece) -> list[RandomSyntax]:
        inside = piece.inside or ()
        bar = next(k for k, part in enumerate(inside) if part.text in _BARS)
        try:
            if bar in (0, len(inside) - 1):
                raise ValueError("It needs effects before the bar and a grouping column after it, as in (1 | g).")
            terms = self._products(_expand(self._skeleton(inside[:bar], piece), True, piece.text))
            groups = self._products(_expand(self._skeleton(inside[bar + 1 :], piece), False, piece.text))
            if not terms:
                raise ValueError("It has no effects.")
            if not groups or () in groups or any(part.kind == "number" for part in inside[bar + 1 :]):
                raise ValueError("What follows the bar must name grouping columns, as in g, a:b or a/b.")
        except ValueError as error:
            raise ValueError(f"Cannot use the random term {piece.text}. {error}") from None
        return [RandomSyntax(piece.text, terms, group, inside[bar].text == "|") for group in groups]

    def _products(self, terms: list[tuple[str, ...]] | tuple[tuple[str, ...], ...]) -> tuple[Product, ...]:
        variables = list(self.variables)
        return tuple(tuple(variables[int(name[1:])] for name in term) for term in terms)

    def _placeholder(self, variable: Expression) -> str:
        return f"v{self.variables.setdefault(variable, len(self.variables))}"

    def _skeleton(self, pieces: tuple[_Piece, ...], random_term: _Piece | None) -> str:
        words = []
        for previous, piece in zip((None, *pieces), pieces, strict=False):
            if previous and previous.kind != "operator" and piece.kind != "operator":
                span = self.formula[previous.start : piece.start + len(piece.text)]
                raise ValueError(f"The formula lacks an operator in {span!r}. A name with spaces needs back-ticks.")
            words.append(self._word(piece, previous, random_term))
        if not pieces or pieces[-1].kind == "operator":
            raise ValueError(f"The formula {self.formula!r} lacks a term. For an intercept alone, write 1.")
        return " ".join(words)

    def _word(self, piece: _Piece, previous: _Piece | None, random_term: _Piece | None) -> str:
        text, inside = piece.text, piece.inside or ()
        if (piece.kind == "(" and any(part.text in _BARS for part in inside)) or re.match(r"offset\s*\(", text):
            if random_term:
                raise ValueError(f"It cannot contain {text}.")
            self.specials.append(piece)
            return f"s{len(self.specials) - 1}"
        if piece.kind == "(":
            return f"({self._skeleton(inside, random_term)})"
        if text == ".":
            others = [Expression(name, (name,)) for name in self.table.names if name not in self.taken]
            return f"({' + '.join(map(self._placeholder, others)) or 1})"
        if piece.kind in ("name", "quoted", "call", "{"):
            return self._placeholder(parse_expression(text[1:-1] if piece.kind == "{" else text, self.table))
        if text in ("^", "**") and previous and previous.kind != "(" and previous.text != ".":
            raise ValueError(f"In a formula, {text} crosses terms. For a power, write I({previous.text}^2).")
        is_exponent = previous and previous.text in ("^", "**") and text in list("23456789")
        if is_exponent or text in ("0", "1", "+", "-", "*", "/", ":", "^", "**", "%in%"):
            return text
        if text in _BARS:
            raise ValueError(
                f"Misplaced {text!r} in {self.formula!r}: a random term is (effects | group), with one bar."
            )
        raise ValueError(
            f"Unexpected {text!r} in the formula {self.formula!r}. "
            "Arithmetic belongs inside I(...), and an unusual column name between back-ticks."
        )


@functools.lru_cache(maxsize=256)
def _expand(skeleton: str, intercept: bool, source: str) -> tuple[tuple[str, ...], ...]:
    """The terms of a formula of placeholders, lower orders first."""
    parser = DefaultFormulaParser(include_intercept=intercept)
    try:
        terms = formulaic.Formula(skeleton, _parser=parser)
    except (FormulaicError, StopIteration, TypeError) as error:
        raise ValueError(f"Cannot read {source!r}: an operator is out of place.") from error
    return tuple(dict.fromkeys(tuple(f.expr for f in term.factors if f.expr != "1") for term in terms))
