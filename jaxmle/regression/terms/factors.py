"""Terms such as fa(site | line, rank=2): a group's effects share a few factors, and may have specific variances."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import cast

import numpy as np
from scipy import sparse

from jaxmle.covariances.factors import FactorStructure
from jaxmle.formula.predictor import Predictor
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import summed
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.prior import Covariance
from jaxmle.regression.search.ranges import Range
from jaxmle.regression.terms.base import Placement
from jaxmle.regression.terms.structured import StructuredTerm
from jaxmle.regression.textbook.plain_priors import Leaves, RootPrior, ScaledPrior


@immutable(eq=False)
class FactorTerm(StructuredTerm):
    """Its root in Λ is linear in the coordinates, so it reaches zero without a switch.

    That root is square. Under `fa` each group therefore ends with `rank` further effects, which are always zero.
    """

    @property
    def factors(self) -> FactorStructure:
        return cast(FactorStructure, self.structure)

    @cached_property
    def block(self) -> DesignBlock:
        return super().block._replace(width=self.factors.root.directions.shape[1])

    def loadings(
        self, predictor: Predictor, point: ModelPoint, placement: Placement
    ) -> tuple[sparse.csr_array, np.ndarray]:
        weights, variance = super().loadings(predictor, point, placement)
        return weights @ self.to_user, variance

    @property
    def effect_groups(self) -> np.ndarray:
        return np.tile(np.arange(self.count), self.block.width)

    def require_replicates(self, nrows: int) -> None:
        if self.factors.has_specifics and len(self._occupied[1]) == nrows:
            source = self.parsed.syntax.source
            raise ValueError(
                f"{source} has an effect for each row, so its specific variances cannot be told from the residuals'. "
                f"Pass residual='{source}' instead, or use rr."
            )

    @property
    def axis_count(self) -> int:
        return 0

    def covariance(self, placement: Placement) -> Covariance:
        return Covariance(placement.from_end, root=self.factors.root)

    def plain_prior(
        self, point: ModelPoint, placement: Placement, leaves: Leaves, estimates: Sequence[np.ndarray]
    ) -> RootPrior:
        scaled = cast(ScaledPrior, super().plain_prior(point, placement, leaves, estimates))
        return RootPrior(scaled.coordinates, scaled.covariance)

    def informed_start(
        self, variance: np.ndarray, unit: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """From the cells' effects, as they would be estimated if they were independent."""
        parsed, count = self.parsed, len(self.structure.cells.codes)
        cells, mask = (
            parsed.slots.astype(np.intp) * self.count + parsed.codes,
            1 if parsed.mask is None else parsed.mask,
        )
        total, information = (summed(cells, rows * mask, count) for rows in (scores, weights))
        return self.structure.start(total / (information + 1 / variance.T / 2), variance[0])

    def ranges(self, span: range) -> Iterator[Range]:
        return iter(())

    @property
    def to_user(self) -> sparse.csr_array:
        return sparse.eye_array(len(self.structure.cells.codes), self.block.width * self.count, format="csr")

    @cached_property
    def _has_root(self) -> bool:
        return True
