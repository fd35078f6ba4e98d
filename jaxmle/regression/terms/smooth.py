"""Terms such as s(x) and te(x, z): curves whose penalized coefficients are random effects."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from scipy import linalg, sparse

from jaxmle.formula.design import build_design
from jaxmle.formula.encoding import encode
from jaxmle.formula.levels import Grouping
from jaxmle.formula.predictor import GroupedDesign, Predictor
from jaxmle.numerics.arrays import Array, pytree
from jaxmle.numerics.immutable import immutable
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.effects.design_blocks import Dense, DesignBlock
from jaxmle.regression.effects.penalized_effects import Roughness, likely_variances
from jaxmle.regression.effects.prior import Covariance
from jaxmle.regression.linear.moments import FLOOR
from jaxmle.regression.terms.base import Placement
from jaxmle.regression.terms.unstructured import UnstructuredTerm
from jaxmle.regression.textbook.plain_priors import Leaves, PlainPrior, SparseNormal


@immutable(eq=False)
class SmoothTerm(UnstructuredTerm):
    """All the smooths of one predictor, as one dense block with a diagonal root.

    Each variance has a bracket of one effect, so it is searched for, held and reported as that of (1 | g) is, and zero
    is an ordinary value. The `penalties` spread those few standard deviations over the effects.
    """

    owner: Predictor

    is_reducible: ClassVar[bool] = False
    is_in_mean: ClassVar[bool] = True

    @classmethod
    def of(cls, key: str, direction: int, predictor: Predictor) -> Self:
        """The term of a predictor, which has this name and position in its model."""
        one, level = build_design(encode([()], {}, 1), {}, 1), Grouping((), np.zeros((1, 0), int))
        names = [name for smooth in predictor.syntax.smooths for name in smooth.variance_names]
        designs = (replace(one, encoding=replace(one.encoding, names=(name,))) for name in names)
        brackets = tuple(GroupedDesign(design, np.arange(0), level, ()) for design in designs)
        return cls(predictor.prefix + "smooths", key, direction, brackets, 0, predictor)

    @cached_property
    def penalties(self) -> np.ndarray:
        """In shape (variances, effects), as in `regression/effects/penalized_effects.py`."""
        return linalg.block_diag(
            *(smooth.basis.penalties for smooth in self.owner.syntax.smooths for _ in smooth.curves)
        )

    @property
    def directions(self) -> tuple[int, ...]:
        return (self.direction,)

    @property
    def count(self) -> int:
        """How many effects an average variance has."""
        return round(np.count_nonzero(self.penalties) / len(self.penalties))

    @cached_property
    def columns(self) -> np.ndarray:
        assert self.owner.penalized is not None
        return self.owner.penalized

    @cached_property
    def block(self) -> DesignBlock:
        return DesignBlock(self.direction, 1, len(self.columns), None, self.columns)

    def loadings(
        self, predictor: Predictor, point: ModelPoint, placement: Placement
    ) -> tuple[sparse.csr_array, np.ndarray]:
        assert predictor.penalized is not None
        width, nrows = predictor.penalized.shape
        index, starts = np.tile(np.arange(width, dtype=np.int32), nrows), np.arange(nrows + 1, dtype=np.int32) * width
        return sparse.csr_array((predictor.penalized.T.ravel(), index, starts), (nrows, width)), np.zeros(nrows)

    def require_replicates(self, nrows: int) -> None:
        """Their smoothness tells the effects from the residuals."""

    def covariance(self, placement: Placement) -> Covariance:
        return replace(super().covariance(placement), roughness=self._roughness)

    def plain_prior(  # type: ignore[override]
        self, point: ModelPoint, placement: Placement, leaves: Leaves, estimates: Sequence[np.ndarray]
    ) -> PlainPrior:
        unit = point.axes[placement.axes.start, placement.axes.start]
        unit = unit if placement.log_sigma is None else unit * np.exp(point.z[placement.log_sigma])
        return SmoothPrior(super().plain_prior(point, placement, leaves, estimates), self._roughness, unit)

    def level_scores(self, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each variance is represented by its smoothest effect."""
        columns = self.columns[np.where(self.penalties > 0, self.penalties.sum(0), np.inf).argmin(1)]
        return (columns @ scores.T)[..., None], (np.square(columns) @ weights.T)[..., None]

    def informed_start(
        self, variance: np.ndarray, unit: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """The variances that suit the working linear model, whose rows have these scores and weights."""
        gram = Dense(self.columns, self.columns).scatter((weights * unit[:, None] ** 2).mean(0))
        totals = scores @ self.columns.T * unit[:, None]
        relative = likely_variances(gram.reshape(len(self.columns), -1), totals, self.penalties)
        return np.sqrt(np.fmax(relative, FLOOR / scores.shape[1]))

    @property
    def _roughness(self) -> Roughness:
        return Roughness.of(self.penalties, self.columns.shape[1])


@pytree()
class SmoothPrior:
    """The prior of a `SmoothTerm`'s effects, from that of its standard deviations."""

    of_triangles: PlainPrior
    roughness: Roughness
    unit: Array

    def at(self, values: Sequence[Array]) -> tuple[Array, SparseNormal | None]:
        return self.roughness.root(self.of_triangles.at(values)[0], self.unit), None
