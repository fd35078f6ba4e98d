"""How a fitted predictor changes, row by row, when some of its variables take other values.

Only the terms that hold those variables are evaluated, so the cost does not grow with the rest of the design.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxmle.formula.encoding import Block, Encoding, Values, width
from jaxmle.formula.expression import Expression
from jaxmle.formula.predictor import Predictor, Variables
from jaxmle.formula.smooths import Smooth
from jaxmle.models.inference.coefficients import Coefficients
from jaxmle.models.predictions.rows import Request


class Move(NamedTuple):
    """Other `values` for some variables. The terms that hold them are added at those values, with the `sign`."""

    sign: int
    values: Values
    penalized: Mapping[Smooth, np.ndarray]  # the penalized columns of the smooths among them
    table: Variables | None = None  # all the variables there, if the move is to other levels and not along a slope

    def touches(self, blocks: Iterable[Block]) -> bool:
        return any(part.variable in self.values for block in blocks for part in block)

    def of(self, blocks: Iterable[Block], others: Variables) -> Values:
        """The variables of some blocks: these values, or else the `others`."""
        read = [part.variable for block in blocks for part in block]
        return {e: self.values[e] if e in self.values else others[e] for e in read}


class Change(NamedTuple):
    """A change in one predictor, and its weights on the user's coefficients and on the fit's effects."""

    value: np.ndarray  # (rows,)
    columns: list[tuple[slice, int, Any]]  # some coefficients, a sign, and a matrix (rows, those coefficients)
    effects: sparse.csr_array | None  # (rows, effects)


def products_of(predictor: Predictor, uses_groups: bool) -> list[Sequence[Expression]]:
    """The variables that are evaluated together: those of each fixed term, each offset, and any random term's."""
    syntax = predictor.syntax
    of_random: list[Sequence[Expression]] = [[e for product in term.terms for e in product] for term in syntax.random]
    of_random += [term.places for term in syntax.structured]
    return [*syntax.terms, *([offset] for offset in syntax.offsets), *(of_random if uses_groups else ())]


def change_of(request: Request, fitted: Coefficients, name: str, values: Variables, moves: Sequence[Move]) -> Change:
    """The sum of the `moves` in the predictor `name`, whose variables otherwise have the `values`."""
    predictor, estimate = request.predictors[name], np.nan_to_num(fitted.estimate, posinf=0.0, neginf=0.0)
    encoding, coefficients = (
        predictor.fixed.encoding,
        fitted.parameters.placed(name, predictor.fixed.transform) @ estimate,
    )
    value, columns, effects = np.zeros(request.count), [], []
    for move in moves:
        for k, (block, span) in enumerate(zip(encoding.blocks, encoding.spans, strict=True)):
            if move.touches([block]):
                matrix = _columns(encoding, k, move.of([block], values), request.count)
                value += matrix.dot(move.sign * coefficients[span])
                columns.append((span, move.sign, matrix))
        for offset in (offset for offset in predictor.syntax.offsets if offset in move.values):
            (column,) = move.values[offset].values()  # type: ignore[union-attr]
            value += move.sign * column
        moved = _with_smooths_moved(predictor, move)
        if request.uses_groups:
            moved = _with_random_terms_moved(moved or predictor, move, values) or moved
        if moved:
            effects.append(move.sign * replace(request, predictors={name: moved}).effects(name))  # type: ignore[operator]
    if not effects:
        return Change(value, columns, None)
    total = sum(effects[1:], effects[0])
    return Change(value + total @ request.fitted.posterior.modes, columns, total)


def _with_smooths_moved(predictor: Predictor, move: Move) -> Predictor | None:
    """The predictor with the penalized columns of `move`, and zeros for its other smooths. None if it has no such."""
    smooths = predictor.syntax.smooths
    if predictor.penalized is None or move.penalized.keys().isdisjoint(smooths):
        return None
    nrows = predictor.penalized.shape[1]
    return replace(predictor, penalized=np.vstack([move.penalized.get(s, np.zeros((s.width, nrows))) for s in smooths]))


def _with_random_terms_moved(predictor: Predictor, move: Move, others: Variables) -> Predictor | None:
    """The predictor with its random terms at the values of `move`, or None if they read none. Rows keep their groups.

    A term such as us(arm | g) has another effect for each level, but no slope along its times or places.
    """
    random, structured, is_moved = list(predictor.random), list(predictor.structured), False
    for k, bracket in enumerate(random):
        if move.touches(blocks := bracket.design.encoding.blocks):
            random[k], is_moved = replace(bracket, design=bracket.design.at(move.of(blocks, others), others.kept)), True
    for k, term in enumerate(structured):
        if move.table is not None and not move.values.keys().isdisjoint(term.syntax.places):
            slots, places = term.places.locate(term.time, list(map(move.table.labels, term.syntax.places)))
            structured[k], is_moved = replace(term, slots=slots, places=places), True
    return replace(predictor, random=tuple(random), structured=tuple(structured)) if is_moved else None


def _columns(encoding: Encoding, k: int, values: Values, count: int) -> Any:
    """Block `k` of a design in shape (rows, columns). It is sparse if it has many columns and one entry in each row."""
    block = encoding.blocks[k]
    is_single = all(part.skipped is not None or not (part.is_factor or part.names[1:]) for part in block)
    if k in encoding.wide or (is_single and width(block) > 2):
        places, entries = encoding.indicator(block, values)
        return sparse.csr_array((entries, places, np.arange(count + 1)), (count, width(block)))
    encoding.only(block).filler(values)(slice(0, count), columns := np.empty((width(block), count)))
    return columns.T
