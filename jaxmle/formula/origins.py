"""Measure a number from an origin in each level of a factor, where each level has an intercept and a slope in it.

Sparse columns are not orthogonalized. So if the number lies far from zero, as a time stamp does, their cross-product
loses the digits that tell a level's slope from its intercept. Moving the origins mends that, and changes only the
meaning of the intercepts: with X the user's columns, those that are fitted are XM, for a unit triangular M.
"""

from collections import ChainMap
from typing import NamedTuple, cast

import numpy as np
from scipy import sparse

from jaxmle.formula.encoding import Encoding, Values
from jaxmle.formula.expression import Expression

# The origins move if a number varies within levels by less than this share of its size.
_LEAST = 2e-5


class Origins(NamedTuple):
    """The value of a `number` that counts as zero in each level of a `factor`, and the `matrix` M."""

    number: Expression
    factor: Expression
    places: np.ndarray
    matrix: sparse.csr_array

    def measured(self, encoding: Encoding, values: Values) -> Values:
        """The variables' values, with the number measured from its origins."""
        (column,), (codes,) = (encoding.source(variable, values[variable]) for variable in (self.number, self.factor))
        return ChainMap({self.number: {self.number.name: column - self.places[codes]}}, cast(dict, values))

    @property
    def intercepts(self) -> np.ndarray:
        """A mask of the user's coefficients whose meaning M changes."""
        return np.diff(self.matrix.indptr) > 1


def find_origins(encoding: Encoding, values: Values) -> Origins | None:
    """The origins for a wide block of slopes that needs them, or None if there is none.

    Raises:
        ValueError: A block needs them, but the formula's other terms would change with them.
    """
    found = None
    for block in (encoding.blocks[k] for k in encoding.wide):
        numbers = [part.variable for part in block if not part.is_factor]
        factors = {part.variable for part in block if part.is_factor}
        if not numbers or sum({p.variable for p in other if p.is_factor} == factors for other in encoding.blocks) < 2:
            continue
        codes, column = encoding.indicator(block, values)
        codes, column, one_of_each = codes[column != 0], column[column != 0], np.zeros(codes.max() + 1)
        one_of_each[codes] = column
        if not 1e-14 * (size := np.linalg.norm(column)) < np.linalg.norm(column - one_of_each[codes]) < _LEAST * size:
            continue
        if found or len(block) > 2 or not (found := _origins_of(encoding, values, numbers[0], *factors)):
            raise distant_origin(":".join(number.name for number in numbers))
    return found


def distant_origin(name: str, reason: str = "other terms depend on its origin") -> ValueError:
    """The error for a number whose origins cannot be moved."""
    return ValueError(
        f"{name} has a slope for each of very many levels, but varies within them by under {_LEAST:g} of its size, and "
        f"{reason}. Measure it from an origin near its values, if need be in each level."
    )


def _origins_of(encoding: Encoding, values: Values, number: Expression, factor: Expression) -> Origins | None:
    """None unless the number occurs only alone and with the factor, and the design has a column for each level."""
    spans: dict[frozenset[Expression], slice] = {}
    for block, span in zip(encoding.blocks, encoding.spans, strict=True):
        spans[frozenset(part.variable for part in block)] = span
    (column,), (codes,) = (encoding.source(variable, values[variable]) for variable in (number, factor))
    places, eye = np.zeros(len(encoding.levels[factor])), sparse.eye_array(len(encoding.names), format="csr")
    places[codes] = column  # A value that occurs, so that a level with only one has a column of exact zeros.
    if any(number in key and not key <= {number, factor} for key in spans) or frozenset({factor}) not in spans:
        return None

    # Each level's indicator, and the origin that it takes from each column, both as rows over the columns.
    indicators, slopes = eye[spans[frozenset({factor})]], eye[spans[frozenset({number, factor})]]
    if indicators.shape[0] < len(places):
        if not encoding.has_intercept:
            return None
        indicators = sparse.vstack([eye[[0]] - sparse.csr_array(indicators.sum(0)[None]), indicators])
    slopes = sparse.vstack([sparse.csr_array((len(places) - slopes.shape[0], len(encoding.names))), slopes])
    if (alone := spans.get(frozenset({number}))) is not None:
        slopes = slopes + eye[np.full(len(places), alone.start)]
    return Origins(number, factor, places, sparse.csr_array(eye - indicators.T @ sparse.diags_array(places) @ slopes))
