"""A fixed factor of very many levels. Its coefficients are solved for with the random effects, under a flat prior."""

from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import sparse

from jaxmle.formula.predictor import Predictor
from jaxmle.formula.wide import Indicator
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import Setting
from jaxmle.problem.parameters import Layout
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.prior import Covariance
from jaxmle.regression.terms.base import Placement, RandomTerm


@immutable(eq=False)
class WideFactor(RandomTerm[Indicator]):
    """It has a design and no parameters. Its levels are reported among the coefficients, and not as effects."""

    is_flat: ClassVar[bool] = True
    is_in_mean: ClassVar[bool] = True

    @cached_property
    def block(self) -> DesignBlock:
        codes, values, count = self.parsed
        return DesignBlock(self.direction, count, 1, codes, None if (values == 1).all() else values[None], is_flat=True)

    def loadings(
        self, predictor: Predictor, point: ModelPoint, placement: Placement
    ) -> tuple[sparse.csr_array, np.ndarray]:
        codes, values, count = predictor.fixed.indicators[self.number]
        return sparse.csr_array((values, codes, np.arange(len(codes) + 1)), (len(codes), count)), np.zeros(len(codes))

    @cached_property
    def layout(self) -> tuple[Layout, list[Setting]]:
        return Layout(None, ()), []

    @property
    def scale_count(self) -> int:
        return 0

    @property
    def axis_count(self) -> int:
        return 0

    def covariance(self, placement: Placement) -> Covariance:
        return Covariance()
