"""Coordinates for an unstructured term, such as (1 + x | g), when some of its sds or correlations are held.

The term's effects fall into three sets. Those whose standard deviation is held at zero leave the model. Those that a
held value involves are *tied*, and the rest are *free*. With the tied effects first, the covariance has the root

    [M  0]      M: the tied effects' standard deviations times a root of their correlations
    [B  L]      B: any matrix

L L' is the covariance of the free effects given the tied ones. Nothing constrains it, so it is an ordinary
unstructured term, with the usual search for its highest maximum and its exact zeros. A tied standard deviation that
is not held has its logarithm for a coordinate, and a correlation the inverse hyperbolic tangent of a partial
correlation (Lewandowski, Kurowicka and Joe, 2009).
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from jaxmle.formula.design import Design
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import BOTH_EDGES, NO_EDGE
from jaxmle.regression.coordinates.named import term_values

# Added to a variance that may be zero, in units of the term's axes, before it is divided by.
_RIDGE = 1e-14
# The largest partial correlation of a start, and of a point that stands for a maximum on the edge.
_INSIDE, _ON_EDGE = 0.95, 1 - 1e-12


@immutable(eq=False)
class HeldTerm:
    """An unstructured term of k effects, split into the tied and the free ones.

    The *tied coordinates* are those of M and B. In order, they are the tied effects' log standard deviations and
    partial correlations, where those are not held, and then B by rows.
    """

    transform: np.ndarray  # (k, k): from the term's basis to the user's effects
    tied: list[int]  # positions among the user's effects
    free: list[int]  # likewise
    sd: np.ndarray  # of the tied effects, NaN where it is not held
    cor: np.ndarray  # among them, likewise
    names: list[str]  # of their standard deviations

    @classmethod
    def of(cls, group: str, design: Design, fix: Mapping[str, float]) -> "HeldTerm":
        """Split the effects of a `design`, whose grouping factor is named `group`, by the values in `fix`."""
        sd, cor = term_values(group, design.names, fix)
        partners = (~np.isnan(cor) & (sd != 0) & (sd != 0)[:, None]).sum(1)
        is_tied = (sd > 0) | (partners > 0)
        # With the most entangled effects first, more patterns of held correlations are feasible at any coordinates.
        tied = [int(k) for k in np.argsort(-partners, kind="stable") if is_tied[k]]
        free, names = np.flatnonzero(~is_tied & (sd != 0)).tolist(), [f"sd({design.names[k]}|{group})" for k in tied]
        term = cls(design.transform, tied, free, sd[tied], cor[np.ix_(tied, tied)], names)
        with np.errstate(all="ignore"):
            if not np.isfinite(term._correlation_root(np.zeros(len(term._open_pairs)))).all():
                raise ValueError(
                    f"The correlations that fix holds for {group!r} are not those of a positive definite matrix, "
                    "with the other partial correlations at zero."
                )
        return term

    @cached_property
    def edges(self) -> np.ndarray:
        """For each tied coordinate, at which of its infinities a parameter reaches a limit."""
        bounded = np.isnan(self.sd).sum() + len(self._open_pairs)
        return np.repeat([BOTH_EDGES, NO_EDGE], [bounded, len(self.tied) * len(self.free)])

    @property
    def is_log(self) -> np.ndarray:
        """Which of the tied coordinates are the logarithms of standard deviations."""
        return np.arange(len(self.edges)) < np.isnan(self.sd).sum()

    @cached_property
    def directions(self) -> np.ndarray:
        """Axes of length 1 in the term's basis (k, k): for the tied effects, the free ones, and those left out.

        The free axes are orthonormal, and move only free effects. Any other axis moves one more effect besides those.
        """
        count = len(self.transform)
        if len(self.free) == count:
            return np.eye(count)
        columns = np.linalg.inv(self.transform)
        within = np.linalg.qr(columns[:, self.free])[0]
        others = columns[:, [*self.tied, *(k for k in range(count) if k not in self.tied + self.free)]]
        others = others - within @ (within.T @ others)
        others /= np.linalg.norm(others, axis=0)
        return np.hstack([others[:, : len(self.tied)], within, others[:, len(self.tied) :]])

    @property
    def within(self) -> slice:
        """Where the free effects stand among `directions`."""
        return slice(len(self.tied), len(self.tied) + len(self.free))

    def first_columns(self, coordinates: Array, rotation: Array, unit: Array) -> Array:
        """The first columns of the root, M stacked above B, in the term's axes and for one response.

        Args:
            coordinates: The tied coordinates.
            rotation: (free, free): the axes of L, in terms of `directions`.
            unit: The standard deviation that a step of 1 along an axis stands for.
        """
        xp, is_open = namespace(coordinates, rotation, unit), np.isnan(self.sd)
        logs, partials, slopes = self._split(coordinates)
        gains = (self.transform @ self.directions)[self.tied, np.arange(len(self.tied))]
        sd = np.eye(len(self.tied))[:, is_open] @ xp.exp(logs) + np.where(is_open, 0.0, self.sd) / gains / unit
        below = rotation.T @ slopes.reshape(len(self.free), len(self.tied))
        return xp.concatenate([sd[:, None] * self._correlation_root(xp.tanh(partials)), below])

    def nearest(self, root: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray]:
        """Find the tied coordinates (responses, count) and L L' (responses, free, free) for given covariances.

        They reproduce the covariance exactly if it has the held values.

        Args:
            root: (responses, k, k): roots of the covariances, in the term's basis and in the units of its axes.
            floor: Zero, or for a start the least variance. A start's correlations are also kept well inside (-1, 1).
        """
        root = np.linalg.solve(self.directions, np.nan_to_num(root))
        cov, count, kept = root @ root.mT, len(self.tied), self.within.stop
        dropped = cov[:, kept:, kept:] + 1e4 * _RIDGE * np.eye(cov.shape[1] - kept)
        cov = cov[:, :kept, :kept] - cov[:, :kept, kept:] @ np.linalg.solve(dropped, cov[:, kept:, :kept])
        if not count:
            return np.zeros((len(cov), 0)), cov
        sd = np.sqrt(np.diagonal(cov, 0, 1, 2)[:, :count].clip(floor + _RIDGE**2))
        cor = np.where(np.eye(count), 1.0, (1 - 1e-12) * cov[:, :count, :count] / sd[:, None] / sd[..., None])
        partials, largest = np.zeros((len(cov), len(self._open_pairs))), _INSIDE if floor else _ON_EDGE
        for k, (row, earlier) in enumerate(self._open_pairs):
            order = self._order(row)
            chosen = [*order[: order.index(earlier) + 1], row]
            precision = np.linalg.inv(cor[:, chosen][:, :, chosen])
            partials[:, k] = -precision[:, -1, -2] / np.sqrt(abs(precision[:, -1, -1] * precision[:, -2, -2]))
        partials = partials.clip(-largest, largest)
        with np.errstate(invalid="ignore"):
            above = np.array([self._correlation_root(values) for values in partials])
        if (is_infeasible := ~np.isfinite(above).all((1, 2))).any():
            partials[is_infeasible], above[is_infeasible] = 0.0, self._correlation_root(0 * partials[0])
        slopes = cov[:, count:, :count] @ np.linalg.pinv(sd[..., None] * above, 1e-8).mT
        coordinates = [np.log(sd[:, np.isnan(self.sd)]), np.arctanh(partials), slopes.reshape(len(cov), -1)]
        return np.hstack(coordinates), cov[:, count:, count:] - slopes @ slopes.mT

    def _split(self, coordinates: Array) -> tuple[Array, Array, Array]:
        """Split the tied coordinates into log standard deviations, transformed partial correlations, and B."""
        first = int(np.isnan(self.sd).sum())
        second = first + len(self._open_pairs)
        return coordinates[:first], coordinates[first:second], coordinates[second:]

    def _order(self, row: int) -> list[int]:
        """List the tied effects before `row`, beginning with those whose correlation with it is held."""
        return sorted(range(row), key=lambda earlier: np.isnan(self.cor[row, earlier]))

    @cached_property
    def _open_pairs(self) -> list[tuple[int, int]]:
        """The pairs of tied effects whose correlation is not held, in the order of their coordinates."""
        return [(i, j) for i in range(len(self.tied)) for j in self._order(i) if np.isnan(self.cor[i, j])]

    def _correlation_root(self, partials: Array) -> Array:
        """The Cholesky factor of the tied effects' correlations, from the partial correlations that are free.

        A row is a unit vector. It takes a share of each earlier row that the ones before do not explain: the share that
        gives a held correlation, or a free partial correlation times the length that is left.
        """
        count, rows, remaining = len(self.tied), list[Array](), iter(range(len(partials)))
        sqrt = lambda square: namespace(square).sqrt(square)
        for i in range(count):
            row, left, explained = np.zeros(count), np.float64(1.0), list[Array]()
            for j in (order := self._order(i)):
                axis = np.eye(count)[j]
                if order != sorted(order):
                    axis = rows[j] - sum((rows[j] @ other) * other for other in explained)
                    explained.append(axis := axis / sqrt(axis @ axis))
                if np.isnan(self.cor[i, j]):
                    share = (partial := partials[next(remaining)]) * sqrt(left)
                    left = left * (1 - partial**2)
                else:
                    share = (self.cor[i, j] - row @ rows[j]) / (axis @ rows[j])
                    left = left - share**2
                row = row + share * axis
            rows.append(row + sqrt(left) * np.eye(count)[i])
        return namespace(rows).stack(rows) if rows else np.zeros((0, 0))
