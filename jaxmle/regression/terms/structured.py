"""Terms such as ar1(t | g): independent groups, with an effect at each time or place and a kind of covariance."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.covariances.build import structure_of
from jaxmle.covariances.kinds import Kind
from jaxmle.covariances.structure import Cells, Structure
from jaxmle.formula.levels import compress
from jaxmle.formula.predictor import GroupedPlaces, Predictor
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import Setting
from jaxmle.problem.parameters import Entry, Layout
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.prior import Covariance
from jaxmle.regression.search.ranges import Range, ranges_of
from jaxmle.regression.terms.base import Placement, RandomTerm, totals_by_level


@immutable(eq=False)
class StructuredTerm(RandomTerm[GroupedPlaces]):
    """Its `structure` does the mathematics of the `kind`, as it does for residuals. A cell is one group at one place.

    Where the groups share few places, every cell has an effect, under a root in Λ that may be near singular.
    Otherwise only the cells with rows have one, under a sparse precision Q.
    """

    kind: Kind
    has_every_cell: bool = False  # whatever that costs, as a known matrix among the groups needs
    level: tuple[int, int] | None = None  # under `by=`: its level, and the number of the places of all the levels

    @property
    def count(self) -> int:
        """The number of groups."""
        return len(self.parsed.grouping.members)

    @cached_property
    def structure(self) -> Structure:
        places = self.parsed.places
        cells = np.arange(self.count * len(places.points)) if self._has_root else self._occupied[1]
        return structure_of(self.kind, self.parsed, Cells(cells % self.count, cells // self.count, places))

    @cached_property
    def block(self) -> DesignBlock:
        parsed, (of_rows, cells) = self.parsed, self._occupied
        values = None if parsed.mask is None else parsed.mask[None]
        if self._has_root:
            width = len(parsed.places.points)
            return DesignBlock(self.direction, self.count, width, parsed.codes, values, parsed.slots)
        precision = self.structure.precision
        return DesignBlock(self.direction, len(cells), 1, of_rows, values, links=(precision.left, precision.right))

    def loadings(
        self, predictor: Predictor, point: ModelPoint, placement: Placement
    ) -> tuple[sparse.csr_array, np.ndarray]:
        new = predictor.structured[self.number]
        new = new.of_level(*self.level) if self.level else new
        weights, variance = self.structure.krige(
            point.z[placement.span], Cells(new.codes, new.slots, new.places), False
        )
        return (
            (weights, variance) if new.mask is None else (sparse.diags_array(new.mask) @ weights, new.mask * variance)
        )

    @property
    def groups(self) -> np.ndarray:
        return self.parsed.codes

    @property
    def effect_groups(self) -> np.ndarray:
        return self.structure.cells.codes

    def require_replicates(self, nrows: int) -> None:
        syntax = self.parsed.syntax
        if syntax.kind in ("cs", "toep") and len(self._occupied[1]) == nrows:
            raise ValueError(
                f"{syntax.source} has an effect for each row, so it cannot be told from the residuals. "
                f"Pass residual='{syntax.source}' instead."
            )

    @cached_property
    def layout(self) -> tuple[Layout, list[Setting]]:
        return self.structure.layout

    @property
    def scale_count(self) -> int:
        return self.structure.scale_count

    def covariance(self, placement: Placement) -> Covariance:
        if self._has_root:
            return Covariance(placement.from_end, placement.axes.start, matrix=self.structure.matrix)
        return Covariance(placement.from_end, placement.axes.start, precision=self.structure.precision)

    def level_scores(self, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All the cells count as levels of one effect."""
        return totals_by_level(
            self._occupied[0], np.atleast_2d(1.0 if self.parsed.mask is None else self.parsed.mask), scores, weights
        )

    def start(self, variance: np.ndarray, unit: np.ndarray) -> np.ndarray:
        return self.structure.start(None, variance[0])

    def make_definite(self, z: np.ndarray, is_given: np.ndarray) -> None:
        self.structure.make_definite(z, is_given)

    def ranges(self, span: range) -> Iterator[Range]:
        return ranges_of(self.structure, span)

    def idle(self, is_zero: np.ndarray) -> np.ndarray:
        """A correlation of one pair of places means nothing once either has no variance."""
        if self.structure.kind.per != "pair":
            return super().idle(is_zero)
        later, earlier = np.tril_indices(len(is_zero), -1)
        return is_zero[later] | is_zero[earlier]

    def reported_name(self, entry: Entry) -> str:
        return self.structure.reported_name(entry)

    def labels(self, entry: Entry) -> Sequence[object]:
        return self.structure.labels(entry) or [self.parsed.time]

    @property
    def effect_names(self) -> pd.Index:
        return self.parsed.places.labels

    def covariance_matrix(self, point: ModelPoint, placement: Placement) -> np.ndarray:
        return self.structure.fitted_matrix(point.z[placement.span], point.side[placement.span])  # type: ignore[index]

    @property
    def to_user(self) -> sparse.csr_array:
        return sparse.eye_array(len(self.structure.cells.codes), format="csr")

    def table(self, values: np.ndarray) -> pd.DataFrame:
        """A column for each place; or where those are many, a row for each cell."""
        parsed, cells = self.parsed, self.structure.cells
        if self._has_root and self.count > 1:
            return super().table(values).set_axis(parsed.grouping.labels)
        index = parsed.places.labels[cells.slots].set_names([variable.name for variable in parsed.syntax.places])
        if self.count > 1:
            parts = [parsed.grouping.labels[cells.codes], index.to_flat_index()]
            index = pd.MultiIndex.from_arrays(parts, names=[parsed.group, parsed.time])
        return pd.DataFrame({"effect": values}, index).sort_index()

    @cached_property
    def _occupied(self) -> tuple[np.ndarray, np.ndarray]:
        """The position of each row's cell among the cells with rows; and those, numbered with the groups fastest.

        A lattice keeps its empty cells, since only the whole of it has a sparse precision.
        """
        cells, count = (
            self.parsed.slots.astype(np.int64) * self.count + self.parsed.codes,
            len(self.parsed.places.points),
        )
        if self.kind.is_lattice(self.parsed.places) and self.count * count <= 4 * len(cells):
            return cells, np.arange(self.count * count)
        return compress(cells)

    @cached_property
    def _has_root(self) -> bool:
        places, dimensions = self.parsed.places.points.shape
        is_chain = (
            (self.kind.is_markov and dimensions == 1) or self.kind.window or self.kind.is_lattice(self.parsed.places)
        )
        is_long_chain = is_chain and places > 40
        is_well_filled = self.count * places <= 4 * len(self._occupied[1]) + 400
        return self.has_every_cell or (not is_long_chain and is_well_filled and self.count * places**2 < 2e7)
