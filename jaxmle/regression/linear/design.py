"""What a linear mixed model's design gives to every response: its weighted columns, and a way to its likelihood.

The likelihood is that of `gaussian`, from one of several sources, which give the same numbers:

    reduction       at most one grouping factor, with independent residuals
    absorbed        fixed factors of very many levels, and no random term
    additive        smooths alone
    kronecker       several traits with a kinship
    dense           fields, and other terms whose covariance is dense
    crossed         densely crossed factors with one effect a level
    equations       any other model
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.numerics.coded import Coded, Matrix, dense
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.immutable import immutable
from jaxmle.policy import policy
from jaxmle.regression.coordinates.subspace import Subspace
from jaxmle.regression.effects.dense_covariance import DenseBlock, dense_blocks, dense_step_work, has_one_variance
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.iterated import LEADING_PROBES, REPORTED_PROBES, climbs_iteratively
from jaxmle.regression.effects.levels import LevelQR, Rotation
from jaxmle.regression.effects.penalized_effects import DenseQR
from jaxmle.regression.effects.system import System, build_system
from jaxmle.regression.linear.absorbed import Absorption
from jaxmle.regression.linear.additive import AdditiveEquations
from jaxmle.regression.linear.crossed import CrossedEquations, Crossing
from jaxmle.regression.linear.dense import DenseEquations
from jaxmle.regression.linear.equations import Equations
from jaxmle.regression.linear.gaussian import GramSource
from jaxmle.regression.linear.kronecker import TraitEquations, TraitTable
from jaxmle.regression.linear.reduction import Reduced, ReducedResponses, Reduction
from jaxmle.regression.maximum import Method
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.smooth import SmoothTerm


@immutable(eq=False)
class LinearDesign:
    """The work that all responses share. Each part is computed when it is first needed.

    With a `subspace`, some coefficients are held, and X has only the directions that are estimated.
    """

    model: Specification
    method: Method
    subspace: Subspace | None

    def reduced(self, y: np.ndarray) -> ReducedResponses:
        """The responses `y` (rows, responses), weighted, with a rough fit and the largest factor taken out."""
        reduced = self.reduction.responses(y := self.weighted(y.T).T)
        return self.absorption.responses(reduced, y) if self.absorption else reduced

    def source(self, responses: ReducedResponses, scale: np.ndarray) -> tuple[GramSource, list[np.ndarray]]:
        """The source for responses that are each divided by a `scale`, and its arrays that have a row for each."""
        if self.model.is_reducible or self.is_additive or self.absorption:
            reduced = self.reduction.reduced(responses, scale, self.absorption.within if self.absorption else None)
            roughness = self.model.covariances[0].roughness if self.is_additive else None
            source = AdditiveEquations(reduced.fronts, reduced.corner, roughness) if roughness else reduced
            return source, [reduced.fronts, reduced.corner]
        columns = np.empty((len(scale), self.X.shape[1] + 1, len(responses.residuals)))
        columns[:, :-1], columns[:, -1] = self.dense_X.T, (responses.residuals / scale).T
        if self.traits:
            return TraitEquations(columns := self.traits.rotated(columns), self.traits), [columns]
        if self.dense_blocks:
            return self._dense_equations(columns), [columns]
        return CrossedEquations(columns, self.crossing) if self.crossing else self.equations(columns), [columns]

    def estimate_of(self, source: GramSource) -> Equations | None:
        """The same source by iterative algebra, if it would pay to let that lead the climb."""
        if not isinstance(source, CrossedEquations | Equations) or not (system := self._leading_system):
            return None
        plain = Equations(source.columns, None, [], None, 0) if isinstance(source, CrossedEquations) else source
        return replace(
            plain, system=system, gram=[] if self.model.residual else _gram_of(system, self.model.frame.nrows)
        )

    @property
    def dense_size(self) -> int:
        """The side of the largest dense matrix that a source inverts on the host, or 0 if there is none."""
        if self.traits:
            return self.traits.shape[1]
        return self.crossing.size if self.crossing else max((block.size for block in self.dense_blocks), default=0)

    @property
    def prefers_head_start(self) -> bool:
        """Whether exact Hessians are so dear that a climb should first go by the average information."""
        model, is_large = self.model, self.work > policy().linear_head_start
        if sides := [self.traits.missing_count] if self.traits else [block.size for block in self.dense_blocks]:
            if max(sides) >= policy().fewest_for_average_information:
                return True
        elif model.known and model.residual:
            return is_large
        return is_large and model.is_relative and bool(model.effects) and not model.is_reducible

    @cached_property
    def system(self) -> System | None:
        """The sparse pattern of Henderson's equations, or None if the model has no effects."""
        residual = self.model.residual
        pairs = (residual.precision.left, residual.precision.right) if residual else (None, None)
        probes = REPORTED_PROBES * self.method.is_approximate
        has_variances = bool(self.model.effects or residual)
        return build_system(self.blocks, bool(self.method.reml), pairs, probes, has_variances) if self.blocks else None

    @cached_property
    def work(self) -> int:
        """The numbers that one step goes through."""
        if self.model.is_reducible or self.is_additive:
            return self.reduction.fronts.size + self.model.frame.mean.fixed.width**2
        if table := self.traits:
            return (self.model.spans.size + table.missing_count) * self.model.frame.nrows
        if self.dense_blocks:
            return dense_step_work(self.dense_blocks)
        if self.crossing:
            return self.crossing.work + self.X.size // 4
        residual = self.model.residual
        entries = len(residual.precision.left) if residual else 0
        return (self.system.work if self.system else 0) + entries + self.X.size // 4

    @property
    def is_additive(self) -> bool:
        """Whether the only effects are those of smooths, with independent residuals, so that `additive` serves it."""
        return len(self.model.terms) == 1 and self.model.frame.has_smooths and not self.model.residual

    @cached_property
    def dense_blocks(self) -> list[DenseBlock]:
        """The blocks of a dense covariance, as a field has, if `dense` serves the model; or else none."""
        return [] if self.model.is_reducible or self.traits or self.method.is_approximate else dense_blocks(self.model)

    @cached_property
    def traits(self) -> TraitTable | None:
        """The table of traits by related animals, if `kronecker` serves the model."""
        return TraitTable.of(self.model)

    @cached_property
    def crossing(self) -> Crossing | None:
        """The cross-products of densely crossed factors, if `crossed` serves the model."""
        is_plain = self.model.is_unstructured and not self.model.residual and not self.method.is_approximate
        return Crossing.of(self.blocks) if is_plain and not (self.model.is_reducible or self.dense_blocks) else None

    @cached_property
    def _leading_system(self) -> System | None:
        """The iterative system that leads the climb of an exact fit, or None if that would not pay."""
        if crossing := self.crossing:
            is_worthwhile = climbs_iteratively(self.model, crossing.size, crossing.gram.nnz // 2)
            return build_system(self.blocks, False, probes=LEADING_PROBES) if is_worthwhile else None
        system = None if self.model.is_reducible else self.system
        is_worthwhile = system is not None and climbs_iteratively(self.model, system.plan.widest, len(system.left))
        return system.iterative(LEADING_PROBES) if system and is_worthwhile else None

    @cached_property
    def absorption(self) -> Absorption | None:
        """The cross-products given the wide factors, where those are all of Z and that is accurate."""
        if self._fixed_factor is None or self.system is None:
            return None
        return Absorption.of(self.X, self.reduction.gram, self.system, self._fixed_factor)

    @cached_property
    def blocks(self) -> list[DesignBlock]:
        """The blocks of Z, with weighted rows."""
        if (scale := self.model.row_scale) is None:
            return self.model.blocks
        return [
            block._replace(values=scale[None] if block.values is None else scale * block.values)
            for block in self.model.blocks
        ]

    @cached_property
    def unit(self) -> float:
        """A typical row's standard deviation over sigma."""
        return 1.0 if self.model.row_scale is None else float(np.mean(self.model.row_scale**2) ** -0.5)

    @cached_property
    def X(self) -> Matrix:
        """X (rows, estimated directions), with weighted rows. Its factors may be codes."""
        matrix, space = self.model.frame.mean.fixed.for_products, self.subspace
        if not isinstance(matrix, Coded):
            return self.weighted((matrix @ space.directions if space else matrix).T).T
        matrix = replace(matrix, rotation=matrix.rotation @ space.directions) if space else matrix
        return matrix if self.model.row_scale is None else matrix.scaled_rows(self.model.row_scale)

    @property
    def dense_X(self) -> np.ndarray:
        """X, written out."""
        return dense(self.X)

    @cached_property
    def levels(self) -> list[LevelQR | Rotation | DenseQR]:
        """The QR decomposition of each unstructured term within its levels.

        It is in units in which a typical row has a weight of 1, and a known covariance a typical variance of 1.
        """
        levels = list[LevelQR | Rotation | DenseQR]()
        for term, _ in self.model.unstructured:
            if isinstance(term, SmoothTerm):
                levels.append(DenseQR(self.weighted(term.columns, self.unit), term.penalties))
                continue
            by_level = LevelQR(term.codes, term.count, self.weighted(term.columns, self.unit))
            levels.append(term.decoupled(by_level) if self.model.is_reducible else by_level)
        return levels

    @cached_property
    def reduction(self) -> Reduction:
        """The reduction by the factor with the most effects. Every source takes its start from it."""
        count = self.model.frame.nrows
        levels = self.levels or [LevelQR(np.zeros(count, np.int32), 1, np.zeros((0, count)))]
        reduction = Reduction(self.X, max(levels, key=lambda factor: factor.rank))
        typical = next((term.typical_variance for term, _ in self.model.unstructured), 1.0)
        reduction.fronts[:, : len(reduction.fronts)] *= np.sqrt(typical) / self.unit
        return reduction

    @cached_property
    def _gram(self) -> list[np.ndarray]:
        """Z'Z, where the residuals are independent, so that it never changes."""
        return [] if self.system is None or self.model.residual else _gram_of(self.system, self.model.frame.nrows)

    @cached_property
    def _fixed_factor(self) -> Factor | None:
        """The factor of Z'Z where Z holds wide factors alone, so that one serves every response and its errors."""
        if self.model.effects or self.model.residual or self.system is None or self.work < policy().most_traced_linear:
            return None
        ones = [Dual(np.ones((1, 1)))] * len(self.blocks)
        return self.system.factor(self.system.information(list(map(Dual, self._gram)), ones, None).value)

    def weighted(self, rows: np.ndarray, factor: float = 1.0) -> np.ndarray:
        """Vectors (..., rows), scaled so that every row's residual has the same variance, and then by any `factor`."""
        return rows if self.model.row_scale is None else rows * (factor * self.model.row_scale)

    def equations(self, columns: np.ndarray) -> Equations:
        """Henderson's equations for the weighted `columns` (p + 1, rows), which serve every model."""
        residual = self.model.residual
        precision, size = (residual.precision, residual.size) if residual else (None, 0)
        return Equations(columns, self.system, self._gram, precision, size, self._fixed_factor)

    def _dense_equations(self, columns: np.ndarray) -> DenseEquations:
        model, log_scale = self.model, 0.0 if self.model.log_scale is None else self.model.log_scale
        if model.residual and not has_one_variance(model.residual):
            return DenseEquations(columns, self.dense_blocks, None, False)
        weights = np.exp(np.zeros(model.frame.nrows) - 2 * log_scale)
        return DenseEquations(columns, self.dense_blocks, weights, bool(model.residual))

    def without_response(self) -> Reduced | Equations:
        """A source whose Gram matrix is X'V⁻¹X alone."""
        if self.model.is_reducible:
            zeros = self.reduction.responses(np.zeros((self.model.frame.nrows, 1)))
            reduced = self.reduction.reduced(zeros, np.ones(1))
            return replace(reduced, fronts=reduced.fronts[0, :, :-1], corner=reduced.corner[0, :-1, :-1])
        return self.equations(self.dense_X.T)


def _gram_of(system: System, rows: int) -> list[np.ndarray]:
    """Z'Z, for each pair of blocks."""
    return [of_pair.value for of_pair in system.gram({(0, 0): Dual(np.ones(rows))})]
