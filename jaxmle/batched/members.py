"""How the members of a batch differ from the model that stands for them all, which is called their template.

Each member is fitted in a near-orthonormal basis of its own design, and its solution is then carried to the template's
coordinates, where the user's coefficients are read as for any other fit. Arrays have a first axis of members.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from jaxmle.formula.design import Design
from jaxmle.numerics.linalg import cholesky_on_host
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution

# A column that keeps less than this share of its squared length beside the others may be aliased. The single fit
# decides that, as it does for a member whose scale is further from the template's than the second number.
_INDEPENDENT, _FAR = 1e-9, 1e6


class MemberDesign(NamedTuple):
    """One predictor's columns in each member: first those that are `varying`, and then those that are `shared`."""

    varying: np.ndarray  # (members, k, rows)
    shared: np.ndarray  # (rows, p - k)
    to_template: np.ndarray  # (members, p, p): takes coefficients of these columns to those of the template's basis

    @classmethod
    def of(cls, columns: np.ndarray, fixed: "FixedColumns", present: np.ndarray | None) -> tuple[Self, np.ndarray]:
        """Make `columns` (members, k, rows) orthonormal to the `fixed` ones and to each other.

        Beside fixed columns, rows that are not `present` hold zeros.
        The second result marks the members that are clearly of full rank.
        """
        (count, k, nrows), shared = columns.shape, fixed.matrix
        if present is not None and shared.size:  # A gap takes the mean, so that it does not stand out.
            columns = np.where(present[:, None], columns, columns.sum(2, keepdims=True) / present.sum(1)[:, None, None])
        overlap = (columns.reshape(-1, nrows) @ shared / nrows).reshape(count, k, shared.shape[1])
        if shared.size:
            explained = (overlap.reshape(-1, shared.shape[1]) @ shared.T).reshape(columns.shape)
            columns = np.subtract(columns, explained, out=explained)
        left = (columns if present is None else columns * present[:, None]) @ columns.mT / nrows
        lower = cholesky_on_host(left)
        squares = left.diagonal(0, 1, 2) + (overlap**2).sum(2)
        is_regular = (lower.diagonal(0, 1, 2) ** 2 > _INDEPENDENT * squares).all(1)
        whitener = np.linalg.inv(np.where(is_regular[:, None, None], lower, np.eye(k)))
        varying = columns * whitener if k == 1 else whitener @ columns
        moved = (fixed.changing - fixed.directions @ overlap.mT) @ whitener.mT
        to_template = np.concatenate([moved, np.broadcast_to(fixed.directions, (count, *fixed.directions.shape))], 2)
        is_regular &= (abs(np.log(np.linalg.norm(moved, axis=1) + 1e-300)) < np.log(_FAR)).all(1)
        if present is not None and shared.size:  # The rows that are left may lack a level.
            for member in np.flatnonzero(is_regular & ~present.all(1)):
                lost = np.hstack([varying[member].T[~present[member]], shared[~present[member]]])
                gram = linalg.block_diag(np.eye(k) + lost[:, :k].T @ lost[:, :k] / nrows, np.eye(shared.shape[1]))
                is_regular[member] = np.linalg.eigvalsh(gram - lost.T @ lost / nrows)[0] > 1e3 * _INDEPENDENT
        return cls(varying, shared, to_template), is_regular

    @classmethod
    def same(cls, matrix: np.ndarray, count: int) -> Self:
        """For `count` members that all have the template's `matrix`."""
        nrows, width = matrix.shape
        return cls(np.zeros((count, 0, nrows)), matrix, np.broadcast_to(np.eye(width), (count, width, width)))

    def take(self, which: np.ndarray | slice) -> Self:
        return self._replace(varying=self.varying[which], to_template=self.to_template[which])


class FixedColumns(NamedTuple):
    """The columns of a template's design that its members share, and the place in its basis of those that change."""

    matrix: np.ndarray  # (rows, p - k), with matrix.T @ matrix equal to the rows times the identity
    directions: np.ndarray  # (p, p - k): those columns in the template's basis
    changing: np.ndarray  # (p, k): the template's version of the changing columns, in its basis

    @classmethod
    def beside(cls, design: Design, is_changing: np.ndarray) -> Self:
        """For a `design` in which a mask marks the user's columns that change. None of those is aliased."""
        kept, nrows = ~design.basis.aliased, len(design.matrix)
        in_basis = design.basis.columns_in_basis()
        directions, triangle = np.linalg.qr(in_basis[:, ~is_changing[kept]])
        directions = directions * np.sign(triangle.diagonal())  # An intercept at a limit keeps its side.
        matrix = design.matrix @ directions
        whitener = np.linalg.inv(np.linalg.cholesky(matrix.T @ matrix / nrows)).T
        return cls(matrix @ whitener, directions @ whitener, in_basis[:, is_changing[kept]])

    @classmethod
    def none(cls, width: int, nrows: int) -> Self:
        """For members that have rows of their own, so that every column of the template's basis changes."""
        return cls(np.zeros((nrows, 0)), np.zeros((width, 0)), np.eye(width))


class BatchMembers(NamedTuple):
    """Some members of a batch."""

    designs: dict[str, MemberDesign]  # by predictor
    present: np.ndarray | None = None  # (members, rows): which rows each has, unless all have all
    rows: np.ndarray | None = None  # (members, rows): where those stand among the template's, unless they are the same
    repeats: np.ndarray | None = None  # (members, rows): how often each row's cluster was drawn, in a bootstrap

    @property
    def size(self) -> int:
        return len(next(iter(self.designs.values())).varying)

    def take(self, which: np.ndarray | slice) -> "BatchMembers":
        designs = {name: design.take(which) for name, design in self.designs.items()}
        return BatchMembers(designs, *(None if part is None else part[which] for part in self[1:]))

    def of_rows(self, values: np.ndarray) -> np.ndarray:
        """From an array over the template's rows to one of shape (members or 1, rows)."""
        return values[None] if self.rows is None else values[self.rows]

    def total(self, values: np.ndarray) -> np.ndarray:
        """For each member, the sum of an array over those of the template's rows that it has."""
        weights = self.present if self.repeats is None else self.repeats
        return np.broadcast_to((self.of_rows(values) * (1 if weights is None else weights)).sum(1), self.size)

    def level_codes(self, codes: np.ndarray, count: int) -> tuple[np.ndarray, int]:
        """Number each member's levels of a factor from 0, given the template's. Also return the most that one has."""
        if self.rows is None:
            return np.broadcast_to(codes, (self.size, len(codes))), count
        order = np.argsort(of_members := codes[self.rows], 1)
        ranks = np.cumsum(np.diff(np.take_along_axis(of_members, order, 1), axis=1, prepend=-1) > 0, 1) - 1
        np.put_along_axis(renumbered := np.empty_like(ranks), order, ranks, 1)
        return renumbered, int(ranks.max()) + 1

    def to_template(self, model: Specification) -> np.ndarray:
        """The matrices (members, size, size) that take each member's coordinates to the template's."""
        matrices = np.tile(np.eye(model.spans.size), (self.size, 1, 1))
        for name, span in model.spans.coefficients.items():
            matrices[:, span.start : span.stop, span.start : span.stop] = self.designs[name].to_template
        return matrices

    def in_template(self, model: Specification, solution: Solution) -> Solution:
        """The members' solutions in the coordinates of their template `model`."""
        matrices = self.to_template(model)
        solution = solution._replace(z=(matrices @ solution.z[..., None])[..., 0], root=matrices @ solution.root)
        if solution.cov_spread is None:
            return solution
        width = solution.cov_spread.shape[-1]
        of_mean = matrices[:, None, :width, :width]
        return solution._replace(
            cov_spread=of_mean @ solution.cov_spread @ of_mean.mT, moves=solution.root[..., width:].mT
        )
