"""Structures made of others: one for each level of a factor, or the product of one along each axis.

The parts' parameters of one name are reported as one vector, so each part reads some of the whole's coordinates.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from itertools import product

import numpy as np
from scipy import sparse

from jaxmle.covariances.entries import Chained, Constant, Multiplied, Picked
from jaxmle.covariances.precision import Entries, Precision
from jaxmle.covariances.structure import MOST_PARAMETERS, Cells, Structure
from jaxmle.numerics.arrays import Array, Numeric, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import Rows, consecutive
from jaxmle.problem.constraints import Constraint, Parameter, Setting
from jaxmle.problem.parameters import Entry


@immutable()
class Piecewise(Constraint):
    """A vector whose consecutive pieces, of these `sizes`, each have a constraint of their own."""

    constraints: tuple[Constraint, ...]
    sizes: tuple[int, ...]

    @property
    def holds_entries(self) -> bool:  # type: ignore[override]
        return all(constraint.holds_entries for constraint in self.constraints)

    def constrain(self, z: Array, setting: Setting) -> Array:
        return self._each(lambda constraint, of_piece, z: constraint.constrain(z, of_piece), setting, z)

    def unconstrain(self, setting: Setting) -> Array:
        return self._each(lambda constraint, of_piece: constraint.unconstrain(of_piece), setting)

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        return self._each(lambda constraint, of_piece, z, dz: constraint.push(z, dz, of_piece), setting, z, dz)

    def edges(self, setting: Setting) -> Numeric:
        return self._each(
            lambda constraint, piece: np.broadcast_to(constraint.edges(piece), piece.start.shape), setting
        )

    def _each(self, function: Callable[..., Array], setting: Setting, *arrays: Array) -> Array:
        results = []
        for constraint, span in zip(self.constraints, consecutive(self.sizes), strict=True):
            pieces = [array[..., span.start : span.stop] for array in (*setting, *arrays)]
            results.append(function(constraint, Setting(*pieces[:4]), *pieces[4:]))
        return namespace(results).concatenate(results, -1)


@immutable()
class CompositeStructure(Structure):
    """What the two share. `titles` tell the `members` apart in the names of their parameters."""

    members: tuple[Structure, ...] = ()
    titles: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if sum(member.size for member in self.members) > 2 * MOST_PARAMETERS:
            raise ValueError(f"{self.term.syntax.source} has over {2 * MOST_PARAMETERS:,} parameters in all its parts.")

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        merged = {}
        for name, pieces in self._pieces.items():
            constraints, sizes = zip(*((entry.constraint, entry.fixed.size) for _, entry, _ in pieces), strict=True)
            start, lower, upper, fixed = map(np.hstack, zip(*(setting for _, _, setting in pieces), strict=True))
            is_alike = not constraints[0].min_ndim and all(repr(each) == repr(constraints[0]) for each in constraints)
            constraint = constraints[0] if is_alike else Piecewise(constraints, sizes)
            merged[name] = Parameter(start, lower, upper, constraint, tuple(fixed.tolist()))
            if len(pieces) == 1 and not self.term.syntax.by:
                merged[name] = self.members[pieces[0][0]].parameters[pieces[0][1].name]
        return merged

    @cached_property
    def parts(self) -> list[tuple[Structure, np.ndarray]]:
        reads = [np.arange(member.size) for member in self.members]  # Any coefficients of the scales stay in front.
        first = self._coefficient_count
        for k, entry, _ in (piece for pieces in self._pieces.values() for piece in pieces):
            member, layout = self.members[k], self.members[k].layout[0]
            own_places = reads[k][member.size - layout.size :]
            own_places[layout.spans[layout.entries.index(entry)]] = range(first, first := first + len(entry.free))
        return list(zip(self.members, reads, strict=True))

    def reported_name(self, entry: Entry) -> str:
        return entry.name

    def labels(self, entry: Entry) -> list[object]:
        labels = list[object]()
        for k, of_member, _ in self._pieces[entry.name] if entry.shape else ():
            labels += [f"{self.titles[k]}:{label}" for label in self.members[k].labels(of_member)] or [self.titles[k]]
        return labels

    def make_definite(self, z: np.ndarray, is_given: np.ndarray) -> None:
        z, is_given = z[:, -self.size :], is_given[-self.size :]
        for member, reads in self.parts:
            member.make_definite(moved := z[:, reads], is_given[reads])
            z[:, reads] = moved

    def never_together(self) -> list[str]:
        pairs = zip(self.titles, self.members, strict=True)
        return [f"{title}:{label}" for title, member in pairs for label in member.never_together()]

    @property
    def mirrored(self) -> list[np.ndarray]:
        return [reads[places] for member, reads in self.parts for places in member.mirrored]

    @cached_property
    def _pieces(self) -> dict[str, list[tuple[int, Entry, Setting]]]:
        """For each name, the members that have such a parameter. The standard deviations come first."""
        pieces: dict[str, list[tuple[int, Entry, Setting]]] = {"sd": []}
        for k, member in enumerate(self.members):
            for entry, setting in zip(member.layout[0].entries, member.layout[1], strict=True):
                pieces.setdefault(member.reported_name(entry), []).append((k, entry, setting))
        return {name: of_name for name, of_name in pieces.items() if of_name}


def level_cells(cells: Cells, level: int, fitted: int) -> tuple[np.ndarray, Cells]:
    """The positions of the cells of one level, and those cells on its places, of which the first `fitted` may be."""
    is_of_level, slots, places = cells.places.of_level(level, fitted)
    rows = np.flatnonzero(is_of_level[cells.slots])
    scales, offset = (None if array is None else array[rows] for array in (cells.scales, cells.offset))
    return rows, Cells(cells.codes[rows], slots[cells.slots[rows]], places, scales, offset)


@immutable()
class LevelStructures(CompositeStructure):
    """A structure for each level of the places' first axis. Cells of different levels are independent."""

    @cached_property
    def precision(self) -> Precision:
        parts = [member.precision for member in self.members]
        firsts = np.cumsum([0, *(part.entries.count for part in parts)])
        pairs = [
            (rows[part.left], rows[part.right], first + part.source)
            for (rows, _), part, first in zip(self._split(self.cells), parts, firsts, strict=False)
        ]
        return Precision(
            Chained([part.entries for part in parts], self._selections),
            tuple(size for part in parts for size in part.sizes),
            [counts for part in parts for counts in part.counts],
            *map(np.concatenate, zip(*pairs, strict=True)),
        )

    @property
    def dense_work(self) -> float:
        return sum(member.dense_work for member in self.members)

    def needed_window(self, z: np.ndarray) -> int:
        return max(member.needed_window(z[reads]) for member, reads in self.parts)

    def entries(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> Entries:
        parts, source = list[Rows | Entries](), np.zeros(len(left), np.intp)
        for member, (rows, one), (others, other) in zip(
            self.members, self._split(first), self._split(second), strict=True
        ):
            i, j = _positions(rows, len(first.slots))[left], _positions(others, len(second.slots))[right]
            pairs = np.flatnonzero((i >= 0) & (j >= 0))
            source[pairs] = 1 + sum(part.count for part in parts) + np.arange(len(pairs))
            parts.append(member.entries(one, i[pairs], other, j[pairs]) if len(pairs) else Constant(np.zeros(0)))
        chained = Chained([Constant(np.zeros(1)), *parts], [np.zeros((0, self.size)), *self._selections])
        return Picked(chained, np.eye(self.size), source)

    def start(self, residuals: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        z = np.zeros((len(variance), self.size))
        for (member, reads), (rows, _) in reversed(list(zip(self.parts, self._split(self.cells), strict=True))):
            z[:, reads] = member.start(None if residuals is None else residuals[:, rows], variance)
        return z

    def krige(self, z: np.ndarray, new: Cells, is_residual: bool) -> tuple[sparse.csr_array, np.ndarray]:
        variance, parts = np.zeros(len(new.codes)), [(np.zeros(0), np.zeros(0, int), np.zeros(0, int))]
        for (member, reads), (fitted, _), (rows, cells) in zip(
            self.parts, self._split(self.cells), self._split(new), strict=True
        ):
            if len(rows):
                cells = cells._replace(codes=np.where(np.isin(cells.codes, member.cells.codes), cells.codes, -1))
                weights, variance[rows] = member.krige(z[reads], cells, is_residual)
                parts.append(((weights := weights.tocoo()).data, rows[weights.row], fitted[weights.col]))
        data, *indices = map(np.concatenate, zip(*parts, strict=True))
        return sparse.csr_array((data, indices), (len(new.codes), len(self.cells.codes))), variance

    @property
    def _selections(self) -> list[np.ndarray]:
        return [np.eye(self.size)[reads] for _, reads in self.parts]

    def _split(self, cells: Cells) -> list[tuple[np.ndarray, Cells]]:
        return [level_cells(cells, k, len(self.cells.places.points)) for k in range(len(self.members))]


def _positions(rows: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` cells, its position among the `rows`, or -1."""
    positions = np.full(count, -1)
    positions[rows] = np.arange(len(rows))
    return positions


def axis_cells(cells: Cells, axis: int, has_scales: bool) -> Cells:
    """The cells as one axis of their places sees them. Only one axis `has_scales`."""
    along = Cells(cells.codes, cells.places.members[cells.slots, axis], cells.places.axes[axis])
    return along._replace(scales=cells.scales, offset=cells.offset) if has_scales else along


@immutable()
class ProductStructure(CompositeStructure):
    """A separable covariance: the product of one structure along each axis. The member `scaled` has the scale."""

    scaled: int = 0

    def entries(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> Entries:
        factors = list[Entries]()
        for k, (member, reads) in enumerate(self.parts):
            one, other = (axis_cells(cells, k, k == self.scaled) for cells in (first, second))
            entries = member.distinct_entries(one, left, other, right)
            factors.append(Picked(entries.inner, np.eye(self.size)[reads], entries.source))
        return reduce(Multiplied, factors)

    def start(self, residuals: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        z = np.zeros((len(variance), self.size))
        for k, (member, reads) in enumerate(self.parts):
            z[:, reads] = member.start(None, variance if k == self.scaled else np.ones(len(variance)))
        return z

    @property
    def dense_work(self) -> float:
        return 0.0 if self._is_lattice else super().dense_work

    @cached_property
    def _is_lattice(self) -> bool:
        """Whether every axis is a Markov chain, and every group has the whole grid."""
        shape = [len(axis.points) for axis in self.cells.places.axes]
        return self.kind.is_lattice(self.cells.places) and bool(np.isin(self._sizes, [0, int(np.prod(shape))]).all())

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray | float]]:
        """On a lattice the precision is the Kronecker product of the chains': their pairs, less their inner nodes."""
        if not self._is_lattice:
            yield from super()._blocks()
            return
        grid = self._order.reshape(-1, *(len(axis.points) for axis in self.cells.places.axes))
        for widths in product((2, 1), repeat=grid.ndim - 1):
            inner = grid[(slice(None), *(slice(None) if width == 2 else slice(1, -1) for width in widths))]
            if inner.size:
                windows = np.lib.stride_tricks.sliding_window_view(inner, (1, *widths))
                yield windows.reshape(-1, np.prod(widths)), (-1.0) ** widths.count(1)
