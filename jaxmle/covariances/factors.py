"""Factor-analytic and reduced-rank covariances among some places: ΛΛ', plus in the first a diagonal of variances.

The loadings Λ (places, rank) are zero above their diagonal and not negative on it, which settles their rotation. The
coordinates are the loadings and the specific standard deviations themselves, of either sign. So a root of the
covariance is linear in them, and a factor or a variance of zero is an ordinary point for the solver.
"""

from functools import cached_property

import numpy as np

from jaxmle.covariances.entries import Constant, Multiplied, Picked
from jaxmle.covariances.precision import Entries, Jet, OfRows, values
from jaxmle.covariances.structure import MOST_PARAMETERS, Cells, Structure
from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import Constraint, Parameter, Setting, constrained
from jaxmle.problem.parameters import Entry

# Steps of the alternation that finds a start, and the least share of a place's variance that it leaves specific.
_ALTERNATIONS, _LEAST_SHARE = 10, 0.1


class Signed(Constraint):
    """A loading, which is its coordinate. One that a fit has found to vanish is marked by an infinite coordinate."""

    def constrain(self, z: Array, setting: Setting) -> Array:
        xp = namespace(z)
        return xp.where(xp.isinf(z), 0.0, z)


class Magnitude(Signed):
    """A standard deviation, which is the size of its coordinate."""

    def constrain(self, z: Array, setting: Setting) -> Array:
        return abs(super().constrain(z, setting))

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        return namespace(z).sign(z) * dz


@pytree()
class LinearRoot:
    """A square root that is the sum of the `directions` (coordinates, width, width), each times its coordinate."""

    directions: Array

    def value(self, z: Array) -> Array:
        return namespace(z, self.directions).tensordot(z, self.directions, 1)

    def expand(self, z: Array) -> Jet:
        """Its entries, row by row."""
        slopes = self.directions.reshape(len(z), -1)
        return Jet(z @ slopes, slopes)


@pytree()
class Squared:
    """The entries of RR', row by row, for a `root` R."""

    root: LinearRoot

    @property
    def count(self) -> int:
        return self.root.directions.shape[1] ** 2

    def values(self, z: Array, of_rows: OfRows) -> Array:
        return ((root := self.root.value(z)) @ root.T).ravel()

    def expand(self, z: Array) -> Jet:
        root, directions = self.root.value(z), self.root.directions
        half = directions @ root.T

        def curvature(weights: Array) -> Array:
            square = weights.reshape(root.shape)
            return ((square + square.T) @ directions).reshape(len(z), -1) @ directions.reshape(len(z), -1).T

        return Jet((root @ root.T).ravel(), (half + half.mT).reshape(len(z), -1), curvature)


@immutable()
class FactorStructure(Structure):
    """Its coordinates are the loadings, factor by factor, and then any specific standard deviations."""

    def __post_init__(self) -> None:
        source, count, rank = self.term.syntax.source, len(self.cells.places.points), self.kind.options["rank"]
        if self.cells.places.points.shape[1] > 1:
            raise ValueError(f"{source} takes one factor before the bar. For the combinations of two, make a column.")
        if not self.has_scale:
            raise ValueError(f"{source} has a variance for each {self.term.time}, so it takes no dispersion=.")
        most = max(k for k in range(count + 1) if not self.has_specifics or (count - k) ** 2 >= count + k)
        if not 0 < rank <= most:
            advice = f"the rank must be from 1 to {most}" if most else "no factor is identified: use us"
            raise ValueError(f"In {source}, {self.term.time!r} has {count} values, so {advice}.")
        if count * (rank + self.has_specifics) - rank * (rank - 1) // 2 > MOST_PARAMETERS:
            raise ValueError(
                f"{source} has {count:,} values of {self.term.time!r}, and so over {MOST_PARAMETERS} parameters."
            )

    @property
    def has_specifics(self) -> bool:
        return self.kind.form == "fa"

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        specific = constrained(np.ones(len(self.cells.places.points)), Magnitude(), 0.0)
        loadings = constrained(np.ones(len(self._free[0])), Signed())
        return {"loadings": loadings} | ({"specific_sd": specific} if self.has_specifics else {})

    @cached_property
    def root(self) -> LinearRoot:
        """The loadings beside any specific standard deviations, with rows or columns of zeros to make it square."""
        (factors, places), count, rank = self._free, len(self.cells.places.points), self.kind.options["rank"]
        width, specific = count + rank * self.has_specifics, np.arange(count * self.has_specifics)
        directions = np.zeros((self.size, width, width))
        directions[np.arange(self.size), np.r_[places, specific], np.r_[factors, rank + specific]] = 1.0
        return LinearRoot(directions)

    @property
    def mirrored(self) -> list[np.ndarray]:
        factors = self._free[0]
        of_factors = [np.flatnonzero(factors == k) for k in range(self.kind.options["rank"])]
        return of_factors + list(np.arange(len(factors), self.size)[:, None])

    def labels(self, entry: Entry) -> list[object]:
        labels = self.cells.places.labels.tolist()
        return (
            [f"{labels[i]},{k + 1}" for k, i in zip(*self._free, strict=True)] if entry.name == "loadings" else labels
        )

    def entries(self, first: Cells, left: np.ndarray, second: Cells, right: np.ndarray) -> Entries:
        self.require_fitted(first, left, second, right)
        source = first.slots[left].astype(np.intp) * self.root.directions.shape[1] + second.slots[right]
        entries = Picked(Squared(self.root), np.eye(self.size), source)
        offsets = [cells.offset[rows] for cells, rows in ((first, left), (second, right)) if cells.offset is not None]
        return Multiplied(entries, Constant(np.exp(np.sum(offsets, 0)))) if offsets else entries

    def fitted_matrix(self, z: np.ndarray, side: np.ndarray) -> np.ndarray:
        return values(self.matrix, z).reshape(2 * [len(self.every_place.slots)])

    def start(self, residuals: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        """From the leading principal components of the `residuals`, where there are any."""
        cells, count = self.cells, len(self.cells.places.points)
        plain = 0.5 ** abs(np.arange(count) - np.arange(count)[:, None])
        if residuals is None:
            return np.array([self._nearest(each * plain) for each in variance])
        residuals = residuals if cells.offset is None else residuals * np.exp(-cells.offset)
        starts = []
        for row, typical in zip(residuals, variance, strict=True):
            table = self._by_group_and_place(row)
            seen = np.sqrt((table != 0).sum(0).clip(1))
            starts.append(self._nearest(table.T @ table / seen / seen[:, None] + 0.01 * typical * plain))
        return np.array(starts)

    def _nearest(self, cov: np.ndarray) -> np.ndarray:
        """The coordinates of a covariance near `cov`, by alternating between loadings and specific variances."""
        rank, variances = self.kind.options["rank"], cov.diagonal()
        specific = np.sqrt(variances / 2 if self.has_specifics else np.full(len(cov), np.linalg.eigvalsh(cov)[0]))
        for _ in range(_ALTERNATIONS if self.has_specifics else 1):
            spectrum, vectors = np.linalg.eigh(cov / specific / specific[:, None])
            loadings = specific[:, None] * vectors[:, ::-1][:, :rank] * np.sqrt((spectrum[::-1][:rank] - 1).clip(0.1))
            specific = np.sqrt(np.maximum(variances - (loadings**2).sum(1), _LEAST_SHARE * variances))
        triangle = np.linalg.qr(loadings.T).R
        triangle *= np.where(triangle.diagonal() < 0, -1.0, 1.0)[:, None]
        return np.r_[triangle[self._free], specific[: len(cov) * self.has_specifics]]

    @cached_property
    def _free(self) -> tuple[np.ndarray, ...]:
        """The factor and the place of each loading."""
        return np.triu_indices(self.kind.options["rank"], 0, len(self.cells.places.points))
