"""Write a formula's columns as a `Coded` matrix, in which factors stay as codes, and find its basis by counting."""

import itertools
import math
from dataclasses import replace
from functools import reduce

import numpy as np
from scipy.linalg import lapack

from jaxmle.formula.basis import Basis, basis_from_triangle
from jaxmle.formula.encoding import Block, Encoding, Values, width
from jaxmle.formula.expression import Expression
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.coded import Coded, Part
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import qr_triangle
from jaxmle.policy import policy

# Small factors share one code, of up to so many joint levels. The table of two such codes still fits in the cache.
_JOINT_LEVELS = 256
# A factor with fewer columns is quicker written out, where it interacts with numbers.
_FEWEST_SCALED = 6
# In the columns' correlation matrix, a pivot below the first is taken for zero. One below the second costs too many
# digits for counting, which squares the condition number.
_ZERO_PIVOT, _LEAST_PIVOT = 1e-10, 1e-7
# Beside the size of its columns, a relation among them that the rows meet so closely is exact.
_EXACT = 1e-12


@immutable()
class CodingPlan:
    """Which of an encoding's blocks stay as codes. Blocks go by their positions, and the wide ones are left out.

    Each of the `groups` is some factors that share one code, and the blocks that are made of them. The `written`
    blocks are stored as numbers.
    """

    encoding: Encoding
    groups: list[tuple[tuple[Expression, ...], list[int]]]
    written: list[int]

    @classmethod
    def of(cls, encoding: Encoding, nrows: int) -> "CodingPlan | None":
        """The plan for so many rows, or None if a dense matrix would be as quick."""
        blocks = {k: block for k, block in enumerate(encoding.blocks) if k not in encoding.wide}
        total = sum(map(width, blocks.values()))
        if not encoding.levels or nrows * total**2 <= policy().coded_design_work:
            return None
        cells = lambda factors: math.prod(len(encoding.levels[factor]) for factor in factors)
        groups: list[tuple[tuple[Expression, ...], list[int]]] = []
        written = []
        for k in sorted(blocks, key=lambda k: -cells(_factors(blocks[k]))):
            factors, scales = _factors(blocks[k]), _scale_count(blocks[k])
            is_scaled = len(factors) < len(blocks[k])
            if width(blocks[k]) < _FEWEST_SCALED * scales * is_scaled or not (factors or groups):
                written.append(k)
                continue
            joined = [tuple(dict.fromkeys(others + factors)) for others, _ in groups]
            fits = [g for g, both in enumerate(joined) if cells(both) <= max(_JOINT_LEVELS, cells(groups[g][0]))]
            if fits:
                groups[fits[0]] = joined[fits[0]], [*groups[fits[0]][1], k]
            else:
                groups.append((factors, [k]))
        # The parts of a group are one for its plain blocks, and one for each column of numbers in the others.
        scaled = [block for k, block in blocks.items() if k not in written and len(_factors(block)) < len(block)]
        parts, numbers = len(groups) + sum(map(_scale_count, scaled)), sum(width(blocks[k]) for k in written)
        is_quicker = groups and policy().prefers_counting(total, numbers, parts)
        return cls(encoding, groups, sorted(written)) if is_quicker else None

    def columns(self, values: Values, nrows: int, centre: np.ndarray | None) -> tuple[Coded, np.ndarray, np.ndarray]:
        """The encoding's columns for the variables' `values`, with the numbers less their part of `centre`.

        Returns the matrix, whose rotation is the identity; the place of each of its columns among the encoding's
        columns that are not wide; and what was subtracted from each of those. With no `centre`, that is the mean for
        the numbers of a design with an intercept.
        """
        encoding, place = self.encoding, np.cumsum(self.encoding.is_dense) - 1
        order = [place[encoding.spans[k]] for k in self.written]
        written, shift = np.concatenate([np.zeros(0, int), *order]), np.zeros(place[-1] + 1)
        of_numbers = replace(encoding, blocks=tuple(encoding.blocks[k] for k in self.written), wide=())
        if centre is None:
            of_numbers.require_room(nrows)
        of_numbers.filler(values)(slice(0, nrows), numbers := np.empty((len(written), nrows)))
        if encoding.has_intercept:
            shift[written] = numbers.mean(1) if centre is None else centre[written]
            numbers -= shift[written, None]
        codes, scales, parts = list[np.ndarray](), list[np.ndarray](), []
        for factors, members in self.groups:
            counts = [len(encoding.levels[factor]) for factor in factors]
            joint = np.zeros(nrows, np.min_scalar_type(math.prod(counts)))
            for factor, count in zip(factors, counts, strict=True):
                joint *= count
                np.add(joint, encoding.source(factor, values[factor])[0], joint, casting="unsafe")
            levels = dict(zip(factors, np.indices(counts).reshape(len(counts), -1), strict=True))
            pieces = [piece for k in members for piece in self._pieces(k, values, levels, place)]
            if plain := [piece for piece in pieces if piece[0] is None]:
                parts.append(Part(len(codes), None, np.hstack([coding for _, coding, _ in plain])))
                order += [columns for _, _, columns in plain]
            for scale, coding, columns in pieces:
                if scale is not None:
                    parts.append(Part(len(codes), len(scales), coding))
                    scales.append(scale)
                    order.append(columns)
            codes.append(joint)
        return (
            Coded(numbers, tuple(codes), tuple(scales), tuple(parts), np.eye(len(shift))),
            np.concatenate(order),
            shift,
        )

    def in_basis(self, values: Values, nrows: int, basis: Basis, check_relations: bool) -> Coded:
        """New rows in a fitted `basis`. With `check_relations`, a row that breaks one of its relations is missing."""
        matrix, order, shift = self.columns(values, nrows, basis.centre)
        missing = None
        if check_relations:
            breaks = matrix.products(_unshifted(basis.relations, basis, shift)[order])
            missing = np.concatenate([np.zeros(0, bool), *((abs(block) > basis.slack).any(1) for _, block in breaks)])
        return replace(matrix, rotation=_unshifted(basis.rotation, basis, shift)[order], missing=missing)

    @np.errstate(all="ignore")
    def orthonormalize(
        self, values: Values, nrows: int, dropped: np.ndarray | None = None
    ) -> tuple[Basis, Coded] | None:
        """A basis for the columns, and the rows in that basis; or None if they are too near to dependent for counting.

        The pivoted Cholesky factor of X'X stands in for the triangle of a QR decomposition of X. Columns that the mask
        `dropped` marks count as zero.
        """
        matrix, order, shift = self.columns(values, nrows, None)
        with blas_threads(len(order), False):
            if (root := _root(matrix.unrotated_gram() / nrows, matrix)) is None:
                return None
            root, centre = root[:, np.argsort(order)], shift.copy()
            if self.encoding.has_intercept:
                means = np.r_[0.0, root[:, 0] @ root[:, 1:]]
                root, centre = root - root[:, :1] * means, shift + means
            if dropped is not None:
                root[:, dropped], centre[dropped] = 0, 0
            basis = basis_from_triangle(qr_triangle(root), centre, self.encoding.has_intercept)
        return basis, replace(matrix, rotation=_unshifted(basis.rotation, basis, shift)[order], can_count=True)

    def _pieces(
        self, k: int, values: Values, levels: dict[Expression, np.ndarray], place: np.ndarray
    ) -> list[tuple[np.ndarray | None, np.ndarray, np.ndarray]]:
        """Block k as products of a column of numbers, or None, with a coding (joint levels, columns) of its factors.

        Each comes with the places of its columns. `levels` has each factor's level at each joint level.
        """
        block, coding = self.encoding.blocks[k], np.ones((len(next(iter(levels.values()))), 1))
        for part in block:
            if part.coding is not None:
                coding = (coding[:, :, None] * part.coding.T[levels[part.variable], None]).reshape(len(coding), -1)
        # An axis for each variable, with those of the numbers first.
        places = place[self.encoding.spans[k]].reshape([len(part.names) for part in block[::-1]]).T
        places = places.transpose(np.argsort([part.is_factor for part in block], kind="stable").tolist())
        numeric = [
            part.numbers(self.encoding.source(part.variable, values[part.variable]))
            for part in block
            if not part.is_factor
        ]
        scales = [
            reduce(np.multiply, columns, np.ones(1)) if columns else None for columns in itertools.product(*numeric)
        ]
        return [
            (scale, coding, columns) for scale, columns in zip(scales, places.reshape(len(scales), -1), strict=True)
        ]


def _factors(block: Block) -> tuple[Expression, ...]:
    return tuple(part.variable for part in block if part.is_factor)


def _scale_count(block: Block) -> int:
    """How many columns of numbers the block's factors are multiplied by."""
    return math.prod(len(part.names) for part in block if not part.is_factor)


def _unshifted(weights: np.ndarray, basis: Basis, shift: np.ndarray) -> np.ndarray:
    """From `weights` on the columns less the basis's centre, to those on the columns less `shift`."""
    weights = weights.copy()
    weights[:1] -= (basis.centre - shift) @ weights
    return weights


def _root(gram: np.ndarray, matrix: Coded) -> np.ndarray | None:
    """S (rank, columns) with S'S = `gram`, the mean square of `matrix`; or None if the rank is not clear.

    Rounding cannot tell a pivot of zero from a small one, so the relations that they imply are checked on the rows.
    """
    is_empty = gram.diagonal() < 1e-250
    scale = np.sqrt(np.where(is_empty, 1.0, gram.diagonal()))
    if not np.isfinite(gram).all():
        return None
    upper, pivots, rank, _ = lapack.dpstrf(gram / scale / scale[:, None], _ZERO_PIVOT)
    upper, back = np.triu(upper[:rank]), np.argsort(pivots)
    if not rank or upper.diagonal().min() ** 2 < _LEAST_PIVOT:
        return None
    if rank < len(gram):
        mixture = np.random.default_rng(0).uniform(1, 2, len(gram) - rank)
        relation = np.r_[-lapack.dtrtrs(upper[:, :rank], upper[:, rank:] @ mixture)[0], mixture][back]
        # A column that only seems empty, because its squares underflow, shows when it is magnified.
        residuals = matrix @ (relation / np.where(is_empty, 1e-290, scale))
        if not np.sqrt(residuals @ residuals / len(residuals)) <= _EXACT * np.linalg.norm(relation):
            return None
    return upper[:, back] * scale
