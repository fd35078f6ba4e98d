"""A kind of covariance on the times or places of some data: its parameters, its entries, and what it predicts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.covariances.entries import Picked
from jaxmle.covariances.entry import entry_program
from jaxmle.covariances.kinds import KINDS, Extent, Kind
from jaxmle.covariances.precision import Entries, Precision, values
from jaxmle.covariances.starts import completed_correlations, log_scale_start, moment_correlations
from jaxmle.formula.levels import compress
from jaxmle.formula.places import Places
from jaxmle.formula.predictor import GroupedPlaces
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import Rows, consecutive
from jaxmle.problem.constraints import Parameter, Setting, positive
from jaxmle.problem.parameters import Entry, Layout, read_init, require_feasible
from jaxmle.tracing.program import Program

# The most values in one dense matrix, and the most work for the derivatives of all that differ.
MOST_DENSE, MOST_ENTRIES = 3000, 2e8
MOST_PARAMETERS = 500
# A Markov chain of more values than this is cheaper by pairs.
SHORT = 6


class Cells(NamedTuple):
    """The values that a structure covers: residuals, or effects. Each has a group, and a place among `places`.

    The logarithm of its standard deviation gains `scales` times some further coefficients, and `offset`.
    """

    codes: np.ndarray
    slots: np.ndarray
    places: Places
    scales: np.ndarray | None = None
    offset: np.ndarray | None = None


@immutable()
class Structure:
    """The covariance of some `cells`: zero between groups, and sd(s) sd(t) correlation(s, t) within one.

    Its coordinates are the coefficients of `cells.scales`, then those of `parameters`. With `has_scale` these begin
    with a standard deviation, or one for each place. Without it, the first place's is 1.
    """

    kind: Kind
    term: GroupedPlaces
    cells: Cells
    has_scale: bool = True

    def __post_init__(self) -> None:
        kind, places, source = self.kind, self.cells.places, self.term.syntax.source
        if kind.reads != "levels" and places.is_text:
            raise ValueError(
                f"In {source}, {self.term.time!r} is text, and sorted text is not an order in time. Give it as "
                "numbers, or as a categorical with its levels in order."
            )
        if kind.reads != "distances" and places.points.shape[1] > 1:
            raise ValueError(f"{source} takes one time. For places in the plane, use exp, matern32 or matern52.")
        if kind.reads == "lags" and (fractions := places.labels[places.points[:, 0] % 1 != 0]).size:
            raise ValueError(
                f"{source} counts whole lags, but {self.term.time!r} is {fractions[0]}. For continuous time, use "
                f"exp({self.term.time} | {self.term.group})."
            )
        if kind.reads == "distances" and places.declared is not None:
            raise ValueError(f"{source} needs distances, but {self.term.time!r} holds levels. Give it as numbers.")
        count = len(places.points)
        if kind.per and count == 1:  # One place has no pair and no lag.
            object.__setattr__(self, "kind", replace(KINDS["diag"], has_variances=kind.has_variances))
        if (count if kind.per or kind.has_variances else 0) ** (2 if kind.per == "pair" else 1) > 2 * MOST_PARAMETERS:
            raise ValueError(
                f"{source} has {count:,} values of {self.term.time!r}, and so over {MOST_PARAMETERS} parameters. "
                "Number the visits, or use a kind with few parameters, such as ar1 or exp."
            )

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Any standard deviations, and then the kind's parameters, with their starts and limits."""
        count, kind = len(self.cells.places.points), self.kind
        sd = np.ones(count - (not self.has_scale)) if kind.has_variances else 1.0
        return ({"sd": positive(sd)} if self.has_scale or kind.has_variances else {}) | self._shapes()

    @property
    def parts(self) -> list[tuple["Structure", np.ndarray]]:
        """Any structures that this is made of, each with the positions of its coordinates."""
        return []

    @property
    def mirrored(self) -> list[np.ndarray]:
        """The sets of its coordinates whose signs can be changed together without changing the covariance."""
        return []

    def other_starts(self, z: np.ndarray, stderr: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield starts from which to challenge maxima at `z` (responses, size), which has the errors `stderr`.

        Each is a mask of the responses that need it, some of the coordinates, and their values.
        """
        for member, reads in self.parts:
            for is_due, places, start in member.other_starts(z[:, reads], stderr[:, reads]):
                yield is_due, reads[places], start

    def needed_window(self, z: np.ndarray) -> int:
        """The `window` that its kind needs at the coordinates `z`."""
        return self.kind.window

    @cached_property
    def layout(self) -> tuple[Layout, list[Setting]]:
        """The map from coordinates to `parameters`."""
        if not self.parameters:
            return Layout(jax.tree.structure({}), ()), []
        read = read_init(self.parameters, None, np.float64)
        require_feasible(*read, f"the kind of {self.term.syntax.source}")
        return read

    @property
    def scale_count(self) -> int:
        """How many of the first coordinates add to the logarithm of a standard deviation."""
        return self._coefficient_count + np.size(self.parameters["sd"].value if "sd" in self.parameters else [])

    @property
    def size(self) -> int:
        """The number of its coordinates."""
        return self.layout[0].size + self._coefficient_count

    @cached_property
    def entry_labels(self) -> list[str]:
        """The labels of the entries of a parameter that has one for each lag or pair."""
        if self.kind.per == "lag":
            return [f"lag {lag:g}" for lag in self._lags]
        labels = self.cells.places.labels
        return [f"{labels[a]},{labels[b]}" for b, a in zip(*np.tril_indices(len(labels), -1), strict=True)]

    @cached_property
    def distances(self) -> tuple[float, float]:
        """The typical distance between neighbours, and that across a group."""
        points, codes = self.cells.places.points[self.cells.slots[self._order]], self.cells.codes[self._order]
        steps = np.linalg.norm(np.diff(points, axis=0), axis=1)[np.diff(codes) == 0]
        steps = steps[steps > 0]  # A table that is fitted by groups may repeat its places.
        if points.shape[1] > 1:
            across = float(np.linalg.norm(np.ptp(points, axis=0)))
            return across / self._sizes.mean() ** (1 / points.shape[1]), across
        return (float(np.median(steps)), steps.sum() / (self._sizes > 1).sum()) if len(steps) else (1.0, 1.0)

    @cached_property
    def precision(self) -> Precision:
        """The sparse inverse of the cells' covariance. Groups at the same places share one small matrix."""
        sizes, counts, pairs, first = [], [], [], 0
        distinct: list[np.ndarray] = []
        blocks = [(members, sign, *self._alike(members, sign)) for members, sign in self._blocks()]
        if self.kind.per == "pair" and self._sizes.max() < len(self.cells.places.points):
            blocks += self._whole_matrix()
        entry_count = sum(len(examples) * members.shape[1] ** 2 for members, _, examples, _ in blocks)
        if (work := entry_count * (1 + self.size)) > MOST_ENTRIES:
            raise ValueError(
                f"{self.term.syntax.source} has too many large groups of differing places: its derivatives would "
                f"hold {work:.1e} numbers, and the limit is {MOST_ENTRIES:.0e}. On a line, ar1 and exp have no limit."
            )
        for members, sign, examples, which in blocks:
            size = members.shape[1]
            sizes.append(size)
            counts.append(np.bincount(which, sign * np.ones(len(which)), len(examples)).astype(float))
            distinct.append(members[examples])
            source = first + which[:, None] * size**2 + np.arange(size**2)
            pairs.append((*_pairs(members[: len(which)]), source.ravel()))
            first += len(examples) * size**2
        left, right = (np.concatenate(side) for side in zip(*map(_pairs, distinct), strict=True))
        entries = self.entries(self.cells, left, self.cells, right)
        return Precision(entries, tuple(sizes), counts, *(np.concatenate(part) for part in zip(*pairs, strict=True)))

    @property
    def dense_work(self) -> float:
        """The sum of the cubes of the sides of the groups' matrices, or 0 if `precision` needs none of them."""
        return 0.0 if self.kind.correlation is None or self._is_chain else float((self._sizes.astype(float) ** 3).sum())

    @cached_property
    def every_place(self) -> Cells:
        """One group with each place once, and no further scale."""
        count, scales = len(self.cells.places.points), self.cells.scales
        self.require_dense(count)
        typical = None if scales is None else np.tile(scales.mean(0), (count, 1))
        return Cells(np.zeros(count, int), np.arange(count), self.cells.places, typical)

    @cached_property
    def matrix(self) -> Rows | Entries:
        """The covariance among all places, row by row."""
        left, right = _pairs(self.every_place.slots[None])
        return self.entries(self.every_place, left, self.every_place, right)

    def entries(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> Rows | Entries:
        """The covariances of the cells `left` of `first` with the cells `right` of `second`, pair by pair.

        Each pair counts as being of one group. The result is a function of the coordinates, with a row for each pair.
        """
        i, j = first.slots[left], second.slots[right]
        s, t = first.places.points.take(i, 0), second.places.points.take(j, 0)
        if self.kind.per == "pair" or self.kind.has_variances:
            self.require_fitted(first, left, second, right)
        of_left, of_right = self._scale_design(first, left), self._scale_design(second, right)
        designs = [None if of_left is None or of_right is None else (of_left + of_right) / 2]
        known = [cells.offset[rows] for cells, rows in ((first, left), (second, right)) if cells.offset is not None]
        offset = 0.5 * np.sum(known, 0) if known else None
        shapes = [entry for entry in self.layout[0].entries if entry.name != "sd" and len(entry.free)]
        designs += [self._picks(i, j, s, t) for _ in shapes]
        program, shared = self._program
        return Rows(
            program,
            consecutive([self.scale_count, *(len(entry.free) for entry in shapes)]),
            len(i),
            designs,
            [offset, *[None] * len(shapes)],
            [points if points.shape[1] > 1 else points[:, 0] for points in (s, t)],
            shared,
        )

    def distinct_entries(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> Picked:
        """The same as `entries`. Where only their places tell the cells apart, each pair of those is computed once."""
        source = np.arange(len(left))
        if all(cells.scales is None and cells.offset is None for cells in (first, second)):
            source, pairs = compress(
                first.slots[left].astype(np.int64) * len(second.places.points) + second.slots[right]
            )
            examples = np.zeros(len(pairs), np.intp)
            examples[source] = np.arange(len(source))
            left, right = left[examples], right[examples]
        return Picked(self.entries(first, left, second, right), np.eye(self.size), source.astype(np.intp))

    def require_fitted(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> None:
        """Refuse cells at new places, for a kind that has parameters for each place."""
        for cells, rows in (first, left), (second, right):
            if (slot := cells.slots[rows].max(initial=0)) >= len(self.cells.places.points):
                where = f"{self.term.time} = {cells.places.labels[slot]}"
                raise ValueError(f"{self.term.syntax.source} has no variance for {where}, which was not fitted.")

    def covariance(self, z: np.ndarray, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> np.ndarray:
        """The values of `entries` at the coordinates `z`."""
        return values(self.entries(first, left, second, right), z)

    def fitted_matrix(self, z: np.ndarray, side: np.ndarray) -> np.ndarray:
        """The covariance among all places. It is zero if every scale's `side` is negative, which means at its edge."""
        is_zero = bool(self.scale_count) and not (side[: self.scale_count] >= 0).any()
        return values(self.matrix, z).reshape(2 * [len(self.every_place.slots)]) * (not is_zero)

    def reported_name(self, entry: Entry) -> str:
        """What `params` calls one of its parameters."""
        return "cor" if self.kind.per == "pair" and entry.name != "sd" else entry.name

    def labels(self, entry: Entry) -> list[object]:
        """The places, lags or pairs that the numbers of one of its parameters belong to. A scalar has none."""
        if not entry.shape:
            return []
        return self.cells.places.labels[not self.has_scale :].tolist() if entry.name == "sd" else [*self.entry_labels]

    def make_definite(self, z: np.ndarray, is_given: np.ndarray) -> None:
        """Move the other correlations, one for each lag or pair, until they agree with those that are given.

        They are the last columns of `z` (responses, coordinates), which is changed in place.
        """
        if not self.kind.per or not (is_given := is_given[-len(self.entry_labels) :]).any():
            return
        for row in z[:, -len(is_given) :]:
            rho = completed_correlations(np.tanh(row / 2), is_given, self._pair_picks)
            if rho is None:
                raise ValueError(f"No correlation matrix of {self.term.syntax.source} has all the values given.")
            row[~is_given] = 2 * np.arctanh(rho[~is_given])

    def start(self, residuals: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        """Coordinates (responses, size) at which a cell has about `variance` (responses,).

        Where there are `residuals` (responses, cells), their moments improve on that.
        """
        layout, settings = self.layout
        shape = np.tile(layout.start(settings) if settings else np.zeros(0), (len(variance), 1))
        shape = shape[:, shape.shape[1] - (self.size - self.scale_count) :]
        everyone = np.arange(len(self.cells.slots))
        design = self._scale_design(self.cells, everyone)
        design = np.ones((len(everyone), 1)) if design is None else design
        offset = np.zeros(len(everyone)) if self.cells.offset is None else self.cells.offset
        scales = log_scale_start(design, offset, variance, residuals)
        if residuals is not None and self.kind.per:
            standard = residuals * np.exp(-offset - scales @ design.T)
            rho = [moment_correlations(self._by_group_and_place(row), self._pair_picks) for row in standard]
            shape = 2 * np.arctanh(rho)
        return np.hstack([scales, shape])

    def krige(self, z: np.ndarray, new: Cells, is_residual: bool) -> tuple[sparse.csr_array, np.ndarray]:
        """For each new cell, the weights on the fitted cells that predict it best, and the variance that is left.

        This is simple kriging: with K among a group's fitted cells and k between those and a new one, the weights are
        K⁻¹k, in shape (new, fitted), and k'K⁻¹k comes off the variance.

        A residual at a place that was fitted is taken for another draw, of which the fitted ones say nothing.
        """
        everyone, cells = np.arange(len(new.codes)), self.cells
        variance, count = self.covariance(z, new, everyone, new, everyone).copy(), len(new.places.points)
        known = pd.Index(cells.codes.astype(np.int64) * count + cells.slots)
        same = known.get_indexer(np.where(new.codes < 0, -1, new.codes.astype(np.int64) * count + new.slots))
        repeats = np.flatnonzero((same >= 0) & (not is_residual))
        variance[repeats], parts = 0.0, [(repeats, same[repeats], np.ones(len(repeats)))]
        for rows, members in self._neighbours(new, np.flatnonzero((same < 0) & (new.codes >= 0))):
            size, sets = members.shape[1], np.broadcast_to(members, (len(rows), members.shape[1]))
            left, right = _pairs(members)
            among = self.covariance(z, cells, left, cells, right).reshape(-1, size, size)
            across = self.covariance(z, new, rows.repeat(size), cells, sets.ravel()).reshape(len(among), -1, size)
            weights = np.linalg.solve(among * (1 + 1e-12 * np.eye(size)), across.mT).mT
            variance[rows] -= (weights * across).sum(-1).ravel()
            parts.append((rows.repeat(size), sets.ravel(), weights.ravel()))
        rows, columns, weights = map(np.concatenate, zip(*parts, strict=True))
        return sparse.csr_array((weights, (rows, columns)), (len(everyone), len(cells.codes))), variance.clip(0)

    def never_together(self) -> list[str]:
        """The pairs of places that no group holds, of those that have a correlation of their own."""
        if self.kind.per != "pair":
            return []
        seen = sparse.csr_array((np.ones(len(self.cells.codes)), (self.cells.codes, self.cells.slots)))
        together = (seen.T @ seen).toarray()[np.tril_indices(seen.shape[1], -1)]
        return [label for label, count in zip(self.entry_labels, together, strict=True) if not count]

    def _shapes(self) -> dict[str, Parameter]:
        """The kind's parameters."""
        count, kind = len(self.cells.places.points), self.kind
        shapes = dict(kind.init(Extent(count if kind.has_variances else self._sizes.max(), self.distances[0])))
        if kind.per:
            shapes = {name: replace(p, value=np.full(len(self.entry_labels), p.value)) for name, p in shapes.items()}
        return shapes

    @property
    def _pair_picks(self) -> np.ndarray:
        """The `_picks` of every pair of places, row by row."""
        assert isinstance(self.matrix, Rows)
        return np.asarray(self.matrix.designs[1])

    @property
    def _coefficient_count(self) -> int:
        return 0 if self.cells.scales is None else self.cells.scales.shape[1]

    @cached_property
    def _order(self) -> np.ndarray:
        """Sorts the cells by group, and then by place."""
        return np.argsort(self.cells.codes.astype(np.int64) * len(self.cells.places.points) + self.cells.slots)

    @cached_property
    def _sizes(self) -> np.ndarray:
        """The number of cells in each group."""
        return np.bincount(self.cells.codes)

    @property
    def _is_chain(self) -> bool:
        """Whether each cell need only be paired with its neighbours."""
        return self.kind.is_markov and self.cells.places.points.shape[1] == 1 and self._sizes.max() > SHORT

    @cached_property
    def _lags(self) -> np.ndarray:
        """The distinct lags between any two places, ascending."""
        points = self.cells.places.points[:, 0]
        lags = abs(points - points[:, None])
        return np.unique(lags)[1:]

    @cached_property
    def _program(self) -> tuple[Program, list[Array]]:
        """One entry of the covariance, traced; and the arrays that it captured."""
        return entry_program(self.kind, *self.layout, self.cells.places.points.shape[1])

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray | float]]:
        """For each size of matrix in `Precision`: the cells of each, (matrices, size), and the matrices' signs."""
        order, sizes = self._order, self._sizes
        if self.kind.correlation is None:
            yield order[:, None], 1.0
        elif self._is_chain:
            is_linked = np.diff(self.cells.codes[order]) == 0
            yield np.column_stack([order[:-1][is_linked], order[1:][is_linked]]), 1.0
            signs = 1.0 - np.r_[is_linked, 0] - np.r_[0, is_linked]
            yield order[signs != 0, None], signs[signs != 0]
        else:
            self.require_dense(sizes.max())
            for size in np.unique(sizes[sizes > 0]):
                yield order[(np.cumsum(sizes) - sizes)[sizes == size, None] + np.arange(size)], 1.0

    def _whole_matrix(self) -> list[tuple[np.ndarray, np.ndarray | float, np.ndarray, np.ndarray]]:
        """Though no group has every place, their matrix must be definite. It is computed, and never added."""
        return [(np.unique(self.cells.slots, return_index=True)[1][None], 1.0, np.zeros(1, int), np.zeros(0, int))]

    def _alike(self, members: np.ndarray, sign: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """One example of each distinct matrix, and which one each is. They are told by a 64-bit hash."""
        cells, rng = self.cells, np.random.default_rng(0)
        points = cells.places.points[cells.slots[members]]
        if self.kind.is_stationary and not self.kind.has_variances:
            points = (points - points[:, :1]) * (self.kind.reads != "levels")
        parts = [points, *(array[members] for array in (cells.scales, cells.offset) if array is not None)]
        features = np.hstack(
            [*(part.reshape(len(members), -1) for part in parts), (sign * np.ones(len(members)))[:, None]]
        )
        bits = (features + 0.0).view(np.uint64)
        bits = (bits ^ (bits >> np.uint64(32))) * (rng.bit_generator.random_raw(bits.shape[1]) | np.uint64(1))
        which = pd.factorize((bits ^ (bits >> np.uint64(29))).sum(1))[0]
        examples = np.zeros(which.max(initial=-1) + 1, int)
        examples[which] = np.arange(len(which))
        return examples, which

    def _scale_design(self, cells: Cells, rows: np.ndarray) -> np.ndarray | None:
        """The design (rows, scale_count) of some cells' log standard deviations. None if one serves all."""
        if self.has_scale and not self.kind.has_variances:
            return None if cells.scales is None else np.column_stack([cells.scales[rows], np.ones(len(rows))])
        parts = [np.zeros((len(rows), 0)) if cells.scales is None else cells.scales[rows]]
        if self.kind.has_variances:
            parts.append(cells.slots[rows, None] == np.arange(not self.has_scale, len(self.cells.places.points)))
        return np.hstack(parts, dtype=float)

    def _picks(self, i: np.ndarray, j: np.ndarray, s: np.ndarray, t: np.ndarray) -> np.ndarray | None:
        """For pairs of places i and j, at s and t: a row with 1 for the entry of `entry_labels` that each reads."""
        if self.kind.per is None:
            return None
        if self.kind.per == "pair":
            later = np.maximum(i, j)
            return 1.0 * (
                np.where(i == j, -1, later * (later - 1) // 2 + np.minimum(i, j))[:, None]
                == np.arange(len(self.entry_labels))
            )
        picks = abs(s - t) == self._lags
        if (is_new := (s != t)[:, 0] & ~picks.any(1)).any():
            lag = abs(s - t)[is_new.argmax(), 0]
            raise ValueError(
                f"{self.term.syntax.source} has no correlation for a lag of {lag:g}, which was not fitted."
            )
        return 1.0 * picks

    def _by_group_and_place(self, values: np.ndarray) -> np.ndarray:
        """The cells' `values` as a table (groups, places), with zero where a group lacks a place."""
        shape = len(self._sizes), len(self.cells.places.points)
        return sparse.csr_array((values, (self.cells.codes, self.cells.slots)), shape).toarray()

    def _neighbours(self, new: Cells, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """New cells with the fitted ones that bear on them: a row of those for each, or one for all."""
        order, sizes, codes = self._order, self._sizes, new.codes[rows]
        firsts = np.cumsum(sizes) - sizes
        if self.kind.correlation is None or not len(rows):
            return
        if not self._is_chain:
            by_group = np.split(
                rows[np.argsort(codes, kind="stable")], np.cumsum(np.unique(codes, return_counts=True)[1])[:-1]
            )
            for of_group in by_group:
                group = int(new.codes[of_group[0]])
                first, size = int(firsts[group]), int(sizes[group])
                members = order[first : first + size]
                for part in np.array_split(of_group, 1 + len(of_group) * len(members) // 2**22):
                    yield part, members[None]
            return
        after = self._following(new, rows)
        is_first, is_last = after == firsts[codes], after == firsts[codes] + sizes[codes]
        if (is_end := is_first | is_last).any():
            yield rows[is_end], order[(after - is_last)[is_end], None]
        if not is_end.all():
            yield rows[~is_end], order[after[~is_end, None] + np.array([-1, 0])]

    def _following(self, new: Cells, rows: np.ndarray) -> np.ndarray:
        """For some new cells on a line, the position in `_order` of the next fitted cell."""
        fitted = self.cells.codes[self._order] + 1j * self.cells.places.points[self.cells.slots[self._order], 0]
        return np.searchsorted(fitted, new.codes[rows] + 1j * new.places.points[new.slots[rows], 0])

    def require_dense(self, count: int) -> None:
        """Refuse a dense matrix of more places than the limit."""
        if count > MOST_DENSE:
            raise ValueError(
                f"{self.term.syntax.source} would need a dense matrix of {count:,} places, and the limit is "
                f"{MOST_DENSE:,}. On a line, ar1 and exp are fitted without one. For a large map, use known_precision."
            )


def _pairs(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sets of cells (sets, size), the row and the column of every entry of each set's matrix, row by row."""
    size = members.shape[1]
    return members.repeat(size, 1).ravel(), np.tile(members, size).ravel()
