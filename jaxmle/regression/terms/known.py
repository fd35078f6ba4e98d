"""Terms such as (1 | animal) whose levels have a known covariance K, up to a fitted variance."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from scipy import sparse

from jaxmle.covariances.known import Known, KnownRoot, KnownSparse
from jaxmle.regression.levels import LevelQR, Rotation
from jaxmle.regression.prior import Covariance
from jaxmle.regression.system import DesignBlock
from jaxmle.regression.terms.base import Placement
from jaxmle.regression.terms.unstructured import UnstructuredTerm


@dataclass(frozen=True, eq=False)
class KnownTerm(UnstructuredTerm):
    """What the two ways of holding K share."""

    known: Known

    def __post_init__(self) -> None:
        if sum(self.widths) > 1:
            raise ValueError(
                f"{self.known.option} is for one effect at each level, as in (1 | {self.parsed[0].group})."
            )

    @property
    def typical_variance(self) -> float:
        return self.known.typical

    def require_replicates(self, nrows: int) -> None:
        """K tells the effects from the residuals even with one row to a level."""


@dataclass(frozen=True, eq=False)
class KnownRootTerm(KnownTerm):
    """K = RR' for a dense R. The levels' effects are R times independent ones, and the block holds those."""

    known: KnownRoot

    @cached_property
    def block(self) -> DesignBlock:
        root = self.known.root
        return DesignBlock(self.direction, root.shape[1], 1, None, root[self.codes].T * self.columns)

    def decoupled(self, levels: LevelQR) -> Rotation:
        return Rotation(levels, self.known.matrix / self.known.typical)

    def _on_block(self, rows: sparse.csr_array) -> sparse.csr_array:
        return sparse.csr_array(rows @ self.known.root)


@dataclass(frozen=True, eq=False)
class KnownPrecisionTerm(KnownTerm):
    """K⁻¹ is sparse, and is the precision Q of the block's effects."""

    known: KnownSparse

    is_reducible: ClassVar[bool] = False

    @cached_property
    def block(self) -> DesignBlock:
        return self._block_by_level()._replace(links=(self.known.precision.left, self.known.precision.right))

    def covariance(self, placement: Placement) -> Covariance:
        return replace(super().covariance(placement), precision=self.known.precision)
