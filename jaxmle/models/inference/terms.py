"""What it means for a term of a formula to have no effect, as rows of weights on the design's coefficients."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from scipy import linalg, sparse

from jaxmle.formula.design import Design

Effect = tuple[str, ...]  # the names of the variables that interact, sorted


def type_two(design: Design) -> Iterator[tuple[str, Any, list[Any]]]:
    """Yield each term's name, what it adds to the terms that do not contain it, and what those that do add after it.

    Both are rows of weights on the basis coefficients. Without aliasing, they pick the terms' coefficients. With it,
    they are the combinations of those that can be estimated, so a term that the others span has none.
    """
    null, spread = design.null_space()
    is_empty = design.wide.empty if design.wide else np.zeros(len(null), bool)
    for name, term in design.terms.items():
        if term.factors:
            wider = [other.columns for other in design.terms.values() if term.factors < other.factors]
            groups = [
                columns[~is_empty[columns]] for columns in (np.concatenate([term.columns[:0], *wider]), term.columns)
            ]
            containing, tested = (weights @ design.transform for weights in _estimable(groups, null, spread))
            if design.origins:  # An intercept's huge weight on a slope that is among the others would drown the rest.
                slopes = containing[np.diff(containing.indptr) == 1].indices
                tested = tested @ sparse.diags_array(1.0 * ~np.isin(np.arange(design.rank), slopes))
            yield name, tested, [containing]


def _estimable(groups: list[np.ndarray], null: np.ndarray, spread: np.ndarray) -> Iterator[Any]:
    """For each group of columns, the further estimable combinations of its coefficients and the earlier groups'.

    A combination is estimable if it is orthogonal to the null space. So as many columns as that has dimensions among
    them serve as pivots, and each other column gives one combination: itself, less its share of the pivots.
    """
    pivots = np.zeros(0, int)
    for columns in groups:
        if len(involved := columns[null[columns].any(1)]):
            spanned = np.linalg.qr(null[pivots].T)[0]
            triangle, order = linalg.qr(
                null[involved].T - spanned @ (spanned.T @ null[involved].T), mode="r", pivoting=True
            )
            lengths = np.linalg.norm(null[involved], axis=1)[order]
            is_new = abs(triangle.diagonal()) > 1e-7 * lengths[: min(triangle.shape)]
            pivots = np.r_[pivots, involved[order[: len(is_new)][is_new]]]
        free = np.setdiff1d(columns, pivots)
        scale = np.linalg.norm(null[pivots], axis=1, keepdims=True)
        shares = np.linalg.lstsq((null[pivots] / scale).T, null[free].T)[0] / scale
        shares = sparse.csr_array(np.where(abs(shares) > 1e-12, shares, 0.0).T * spread[pivots] / spread[free, None])
        unit = sparse.eye_array(len(null), format="csr")
        yield unit[free] - shares @ unit[pivots]


def type_three(design: Design) -> Iterator[tuple[str, np.ndarray, list[np.ndarray]]]:
    """As `type_two`, but for the coefficients that each term would have if every factor's contrasts summed to zero."""
    if design.aliased.any():
        raise ValueError(
            f"Type III tests average over every cell, but {design.names[design.aliased.argmax()]!r} is aliased, as "
            "when a cell is empty. Use type=2."
        )
    if design.wide:
        raise ValueError("Type III tests are not computed beside a factor of very many levels. Use type=2.")
    numeric = {name for term in design.terms.values() for name in term.numeric}
    weights: dict[Effect, Any] = defaultdict(float)
    owners: dict[Effect, int] = {}  # the first column that brings in each effect
    transform, first = design.transform, 0
    for block in design.encoding.blocks:
        width = int(np.prod([len(part.names) for part in block]))
        for effect, of_effect, is_spanned in _effects(block, numeric):
            weights[effect] += of_effect @ transform[first : first + width]
            if is_spanned:
                owners.setdefault(effect, first)
        first += width
    for name, term in design.terms.items():
        if term.factors:
            rows = [weights[effect] for effect, column in owners.items() if column in term.columns]
            yield name, np.vstack([transform[:0], *rows]), []


def _effects(block: Any, numeric: set[str]) -> Iterator[tuple[Effect, np.ndarray, bool]]:
    """Split a block's columns into effects, in which each of its factors is either averaged over or contrasted.

    This yields each effect, its weights on the block's columns, and whether the block spans it.
    """
    choices = []
    for part in block[::-1]:  # The first variable's columns change fastest.
        name, count = part.variable.name, len(part.names)
        if name in numeric:
            choices.append([(name, np.eye(count), True)])
            continue
        coding = np.eye(2)[-count:] if part.coding is None else part.coding
        mean = coding.mean(1)
        contrasts = linalg.orth(coding.T - mean, 1e-9).T @ (coding.T - mean)
        contrasts = (coding.T - mean)[:-1] if len(contrasts) == coding.shape[1] - 1 else contrasts
        choices.append([(name, contrasts, True), ("", mean[None], len(contrasts) < count)])
    for choice in product(*choices):
        names, matrices = [name for name, _, _ in choice], [matrix for _, matrix, _ in choice]
        weights: Any = np.ones((1, 1))
        for matrix in matrices:
            weights = np.kron(weights, matrix)
        order = (
            np.arange(len(weights)).reshape([len(matrix) for matrix in matrices]).transpose(np.argsort(names).tolist())
        )
        yield tuple(sorted(filter(None, names))), weights[order.ravel()], all(spans for _, _, spans in choice)
