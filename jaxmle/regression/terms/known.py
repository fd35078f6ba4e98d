"""Terms whose groups are related by a known matrix K, as in (1 | animal) or us(trait | animal) with a kinship.

If one group's effects have the covariance G, then all the effects have G ⊗ K. The root in Λ is still that of G, so any
term can be related in this way. K enters through the design if it is dense, and through Q if its inverse is sparse.
"""

from dataclasses import field, fields, replace
from functools import cache, cached_property

import numpy as np
from scipy import sparse

from jaxmle.covariances.known import Known, KnownRoot, KnownSparse
from jaxmle.covariances.precision import KnownPrecision
from jaxmle.formula.predictor import Predictor
from jaxmle.numerics.immutable import immutable
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.levels import LevelQR, Rotation
from jaxmle.regression.effects.prior import Covariance
from jaxmle.regression.terms.base import Placement, RandomTerm
from jaxmle.regression.terms.unstructured import UnstructuredTerm


@immutable(eq=False)
class RelatedTerm(RandomTerm):
    """What K changes in a term. `related` combines this class with the term's, which supplies all the rest.

    For a dense K = RR', the levels' effects are R times independent ones, and the block holds those.
    """

    unrelated: RandomTerm = field(kw_only=True)  # the same term with independent groups
    known: Known = field(kw_only=True)

    @property
    def typical_variance(self) -> float:
        return self.known.typical

    @cached_property
    def block(self) -> DesignBlock:
        block, known = self.unrelated.block, self.known
        if not isinstance(known, KnownRoot):
            assert self._precision is not None
            return block._replace(links=(self._precision.left, self._precision.right))
        if block.width > 1:
            return block._replace(count=known.root.shape[1], mixing=known.root)
        values = known.root[block.codes].T * (1.0 if block.values is None else block.values)
        return DesignBlock(self.direction, known.root.shape[1], 1, None, values)

    def loadings(
        self, predictor: Predictor, point: ModelPoint, placement: Placement
    ) -> tuple[sparse.csr_array, np.ndarray]:
        rows, variance = self.unrelated.loadings(predictor, point, placement)
        return self._on_block(rows), variance * self.known.typical

    @property
    def groups(self) -> None:
        return None

    @property
    def effect_groups(self) -> np.ndarray:
        return np.zeros(self.block.width * self.block.count, int)

    def require_replicates(self, nrows: int) -> None:
        """K tells the effects from the residuals even with one row to each."""

    def covariance(self, placement: Placement) -> Covariance:
        return replace(self.unrelated.covariance(placement), precision=self._precision)

    def level_scores(self, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.unrelated.level_scores(scores, weights)

    def start(self, variance: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """The axes of an unstructured term already allow for the scale of K."""
        return self.unrelated.start(variance / (1.0 if self.is_unstructured else self.known.typical), unit)

    @cached_property
    def to_user(self) -> sparse.csr_array:
        return self._on_block(self.unrelated.to_user)

    @cached_property
    def _precision(self) -> KnownPrecision | None:
        """Q for a sparse K⁻¹, which it repeats for each effect."""
        if not isinstance(self.known, KnownSparse):
            return None
        once, width = self.known.precision, self.unrelated.block.width
        firsts = len(self.known.labels) * np.arange(width)[:, None]
        values = np.r_[once.values[:-1], width * once.values[-1]]
        return KnownPrecision(
            values, (firsts + once.left).ravel(), (firsts + once.right).ravel(), np.tile(once.source, width)
        )

    def _on_block(self, rows: sparse.csr_array) -> sparse.csr_array:
        """Weights on the levels' effects, as weights on those of the block."""
        if not isinstance(self.known, KnownRoot):
            return rows
        count, root = len(self.known.labels), sparse.csr_array(self.known.root)
        return sparse.hstack([rows[:, first : first + count] @ root for first in range(0, rows.shape[1], count)], "csr")


@immutable(eq=False)
class KnownRootTerm(RelatedTerm, UnstructuredTerm):
    """An unstructured term with a dense K, for which there are quicker routes than the sparse equations."""

    known: KnownRoot = field(kw_only=True)

    @property
    def is_reducible(self) -> bool:  # type: ignore[override]
        return self.axis_count == 1

    def decoupled(self, levels: LevelQR) -> Rotation:
        return Rotation(levels, self.known.matrix / self.known.typical)


def related(term: RandomTerm, known: Known | None) -> RandomTerm:
    """The term with its groups related by any `known` matrix, whose labels must already be its levels."""
    if known is None:
        return term
    if (block := term.block).codes is None or block.links or block.count != len(known.labels):
        raise ValueError(f"{known.option} needs the same effects in every group, which the term {term.name} lacks.")
    is_plain = type(term) is UnstructuredTerm and isinstance(known, KnownRoot)
    given = {entry.name: getattr(term, entry.name) for entry in fields(term)}
    return (KnownRootTerm if is_plain else _related_class(type(term)))(**given, unrelated=term, known=known)


@cache
def _related_class(kind: type) -> type:
    combined = type(f"Related{kind.__name__}", (RelatedTerm, kind), {"is_reducible": False})
    return immutable(eq=False)(combined)
