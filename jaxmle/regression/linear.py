"""Fit a linear mixed model: choose how to compute its likelihood, find a start, maximize, and attach the errors.

The likelihood is that of `gaussian`, from one of several sources, which give the same numbers. `reduction` serves at
most one grouping factor, `crossed` densely crossed factors with one effect a level, `dense_linear` fields, `kronecker`
several traits with a kinship, and `equations` every other model. The model's coordinates are the coefficients, log
sigma if the variances are relative to it, and then those of the covariances, which end with theta: the entries of the
unstructured terms' Cholesky factors.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.numerics.coded import Coded, Matrix, dense
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.immutable import immutable
from jaxmle.policy import policy
from jaxmle.regression.absorbed import Absorption
from jaxmle.regression.additive import Additive
from jaxmle.regression.conditions import searched_within
from jaxmle.regression.crossed import Crossed, Crossing
from jaxmle.regression.dense_covariance import DenseBlock, dense_blocks, dense_step_work, has_one_variance
from jaxmle.regression.dense_linear import DenseEquations
from jaxmle.regression.design_blocks import DesignBlock
from jaxmle.regression.equations import Equations, Solved
from jaxmle.regression.first_order import optimized
from jaxmle.regression.gaussian import Gaussian, GramSource
from jaxmle.regression.information import unidentified
from jaxmle.regression.iterated import LEADING_PROBES, REPORTED_PROBES, Iterated, climbs_iteratively
from jaxmle.regression.kinked import Kinks
from jaxmle.regression.kronecker import TraitCovariance, TraitEquations, TraitPosterior, TraitTable
from jaxmle.regression.levels import LevelQR, Rotation
from jaxmle.regression.maximum import Method, Responses, Start, from_search
from jaxmle.regression.named import named_coordinates, started
from jaxmle.regression.penalized_effects import DenseQR
from jaxmle.regression.penalty import Penalties
from jaxmle.regression.posterior import Posterior
from jaxmle.regression.prior import Prior
from jaxmle.regression.ranges import ranges_of
from jaxmle.regression.reduction import Reduced, Reduction
from jaxmle.regression.restriction import Restriction, needs_sigma
from jaxmle.regression.running import Objectives
from jaxmle.regression.search import Search, SearchResult, Variances
from jaxmle.regression.specification import Specification
from jaxmle.regression.start import moment_start
from jaxmle.regression.stiffness import STIFF
from jaxmle.regression.subspace import Subspace
from jaxmle.regression.system import System, build_system
from jaxmle.regression.terms.smooth import SmoothTerm
from jaxmle.running.runner import Runner
from jaxmle.solver import status
from jaxmle.solver.newton import Task
from jaxmle.solver.solution import Solution

# A model is cheap to climb again if a step goes through at most this many numbers.
CHEAP = 200_000
# Past these ratios of a variance to sigma², with one factor and with more, rounding errors show.
_RESOLVED = 2e14, 4e12


@immutable(eq=False)
class LinearSolver:
    """The solver of a linear mixed model. It caches what depends on the design alone, for any number of responses.

    The coefficients and sigma are profiled out, unless a penalty or a held value needs them as coordinates. Held
    coefficients are an offset beside a narrower design. Where the coefficients are coordinates, as `is_full` also asks,
    the design is whole, and a `Restriction` holds them.
    """

    model: Specification
    method: Method
    is_full: bool = False

    def solve(self, responses: Responses, capacity: int, device: Any, start: Start) -> Solution:
        """Maximize the likelihood of each of up to `capacity` responses. The result has a first axis of responses.

        The `start` has both all the coordinates and the axes, or neither.
        """
        model, restriction, y = self.model, self.restriction, self._centred(responses)
        has_scale = "known_variance" not in model.frame.columns and not self._holds_sigma
        is_invalid = ~np.isfinite(y).all(0) | (y == y[:1]).all(0) * has_scale
        objectives, z, axes, is_exact = self._objectives_and_starts(
            np.where(is_invalid, 0.0, y) if is_invalid.any() else y
        )
        z, axes = started(model, z, axes, start) if start.z is None else started(model, start.z, start.axes, start)
        objective, first = objectives.objective, model.spans.size - len(restriction.free)
        objectives = self._iterated(objectives)
        run = restriction.objectives(self._penalized(objectives, restriction)).runner(capacity, device)
        budget = np.where(is_exact | is_invalid, 0, self.method.max_steps).astype(np.int32)
        task = restriction.task(objectives.objective, z, axes)._replace(budget=budget)
        is_costly = self.work > policy().linear_head_start and not self._is_reduced and model.is_relative
        is_costly &= bool(model.effects)
        if model.known and model.residual and not (self._traits or self._dense_blocks):
            is_costly = self.work > policy().linear_head_start
        sides = [self._traits.missing_count] if self._traits else [block.size for block in self._dense_blocks]
        is_costly |= any(side >= policy().fewest_for_average_information for side in sides)

        def search(run: Runner, task: Task) -> SearchResult:
            near = optimized(self.method.optimizer, run, task)
            if near is None and is_costly and not objective.has_sigma and (ahead := run.head_start(task)):
                near = ahead.z
            return Search(run, task, restriction.variances(self._variances(first)), near).finish()

        outcome, with_conditions = searched_within(model, self.method, restriction, run, task, search)
        maximum = with_conditions(self._with_errors(objective, restriction.lifted(outcome), z[:, first:]))
        code = np.where(is_invalid, status.INVALID, np.where(is_exact, status.UNBOUNDED, maximum.status))
        maximum.root[code > status.BOUNDARY] = np.nan
        loglik = maximum.loglik + self._constant + self.penalties.at(maximum.z, maximum.axes)
        loglik = np.where(is_invalid, np.nan, np.where(is_exact, np.inf, loglik))
        cause = np.where(code == status.UNBOUNDED, status.COLLAPSE, maximum.cause)
        return maximum._replace(loglik=loglik, status=code, cause=cause, moves=maximum.root[:, :, self._width :].mT)

    def _with_errors(self, objective: Gaussian, outcome: SearchResult, start: np.ndarray) -> Solution:
        """Complete the search's `outcome` with what was profiled out, and with the errors.

        The coefficients' covariance is sigma² (X'V⁻¹X)⁻¹, given the variances, as tests take it. `cov_spread` is its
        change along each column of the variances' root covariance, from which Satterthwaite's degrees of freedom
        follow.
        """
        model, p, k, first = self.model, self._width, objective.width, self.model.spans.size - start.shape[1]
        profile = outcome.verdict.fit.point.aux.inner
        coef, variance, inverse, gram_slopes, squares = (np.moveaxis(array, -1, 0) for array in profile)
        scale, is_found = objective.scale[:, None], outcome.verdict.converged[:, None, None]
        variance = np.maximum(variance, 0)[:, None] * scale**2
        # The coordinates that were profiled out come first, and are called the lead.
        lead = np.hstack([self._in_basis(objective.shift + scale * coef), np.log(variance) / 2])[:, :first]
        cov = np.where(is_found, variance[..., None] * inverse, np.eye(k))
        lead_root = np.zeros((len(lead), first, first))
        if first:
            lead_root[:, :p, :k] = self.widened(np.linalg.cholesky(cov))
            lead_root[:, p:, p:] = np.sqrt(0.5 / objective.dof)
        maximum = from_search(model, outcome, start, lead, lead_root)

        root, of_rows = maximum.root, cov  # The second is the part of the covariance that grows with sigma².
        if objective.is_full:
            root[...] = _block_diagonal(root, p)
            cov = root[:, :p] @ root[:, :p].mT
            unpenalized, inverse = np.where(is_found, inverse, np.eye(p)), cov / variance[..., None]
            of_rows = cov @ np.linalg.solve(unpenalized, inverse)
        gram_spread = np.einsum("mik,miab->mkab", root[:, p + model.is_relative :, p:], gram_slopes)
        cov_spread = -cov[:, None] @ gram_spread[..., :k, :k] @ inverse[:, None]
        if model.is_relative and not objective.has_sigma:  # sigma² follows theta, and has a further error.
            contrast = np.pad(-coef, ((0, 0), (0, 1)), constant_values=1.0)
            squares_spread = np.einsum("mkab,ma,mb->mk", gram_spread, contrast, contrast)
            root[:, p, p:] += squares_spread * scale**2 / variance / objective.dof / 2
            maximum.side[:, p], maximum.blamed[:, p] = -1.0 * outcome.is_noiseless, outcome.blames_sigma
        if model.is_relative:
            cov_spread += 2 * root[:, p, p:, None, None] * of_rows[:, None]
        return maximum._replace(cov_spread=self.widened(self.widened(cov_spread).mT).mT, residual_squares=squares)

    def surface(self, responses: Responses) -> tuple[Objectives, np.ndarray]:
        """The objective in the coordinates that `surface_restriction` calls free, and the usual start of all."""
        if self._subspace and not self.method.reml:
            return replace(self, is_full=True).surface(responses)
        objectives, z, _, _ = self._objectives_and_starts(self._centred(responses))
        objective = replace(objectives.objective, is_full=not self._subspace, has_sigma=bool(self._subspace))
        objectives = objectives._replace(objective=objective)
        objectives = self._iterated(objectives) if self.method.is_approximate else objectives
        return self._penalized(objectives, self.surface_restriction), z

    @cached_property
    def surface_restriction(self) -> Restriction:
        """The coordinates of `surface`. Sigma is one, and so are the coefficients, unless REML meets held ones."""
        first = self._width if self._subspace and self.method.reml else 0
        return replace(self.restriction, free=np.arange(first, self.model.spans.size))

    @cached_property
    def restriction(self) -> Restriction:
        """Which of the model's coordinates the objective has, with the values that are held among them."""
        model = self.model
        has_sigma = model.is_relative and (bool(self.penalties.terms) or needs_sigma(model))
        first = 0 if self._has_coefficients else self._width + (model.is_relative and not has_sigma)
        return Restriction(model, np.arange(first, model.spans.size), has_sigma)

    @cached_property
    def penalties(self) -> Penalties:
        return Penalties.of(self.model, self.method)

    def widened(self, rows: np.ndarray) -> np.ndarray:
        """From a row for each direction in which the coefficients are estimated, to one for each of the basis."""
        return rows if self._subspace is None else self._subspace.directions @ rows

    def posterior(self, maximum: Solution) -> Posterior | TraitPosterior | None:
        """The distribution of the effects at one fit, or None if the model has none."""
        if table := self._traits:
            z, prior, columns = self._at(maximum, has_design=True)
            coefficients = np.pad(self.widened(np.eye(len(columns) - 1)), ((0, len(maximum.z) - self._width), (0, 0)))
            return TraitPosterior.of(TraitCovariance(table, z, prior), table.rotated(columns), coefficients)
        if self.system is None:
            return None
        solved, slopes = self.solved(maximum, has_design=False), np.zeros((len(maximum.z), self.system.size))
        if ((is_stiff := solved.entries.max() > STIFF) and self.model.effects) or self.model.residual:
            solved = self.solved(maximum)
            modes = solved.scaled(solved.modes)
        else:  # The modes for the columns of X need no refinement, and so no more than Z'X.
            sides = self.system.from_design({0: np.ones(self.model.frame.nrows)}, self._design).T
            modes = solved.scaled(np.vstack([solved.factor.solve(solved.scaled(sides, True)), solved.modes]))
        slopes[: self._width] = -self.widened(modes[:-1])
        rounding = float(solved.rounding) if is_stiff else 0.0
        roots, variance = solved.prior.duals()[0], self.variance(maximum)
        return Posterior(self.system, solved.factor, roots, modes[-1], slopes, variance, rounding)

    def row_scores(self, maximum: Solution) -> dict[int, np.ndarray]:
        """The log-likelihood's slope in each row's mean, at one fit: the inverse covariance times y - Xβ."""
        if table := self._traits:
            z, prior, columns = self._at(maximum, has_design=False)
            return {0: table.to_rows(TraitCovariance(table, z, prior).solve(table.rotated(columns[0])))}
        return {0: self._weighted(self.solved(maximum, has_design=False).weighted[-1]) / self.variance(maximum)}

    def variance(self, maximum: Solution) -> float:
        """Sigma² at one fit if the variances are relative to it, and otherwise 1."""
        return float(np.exp(2 * maximum.z[self._width])) if self.model.is_relative else 1.0

    def solved(self, maximum: Solution, has_design: bool = True) -> Solved:
        """Henderson's equations at one fit, with its marginal residuals y - Xβ in place of the response.

        Unless `has_design`, they are solved for those residuals alone, and not for the columns of X.
        """
        z, prior, columns = self._at(maximum, has_design)
        return self._equations(columns).solve(z, prior)

    def _at(self, maximum: Solution, has_design: bool) -> tuple[np.ndarray, Prior, np.ndarray]:
        """At one fit: the covariances' coordinates, their prior, and [X, y - Xβ]' or only its last row."""
        frame, z = self.model.frame, maximum.z[self._width + self.model.is_relative :]
        y = np.zeros(frame.nrows) if frame.response is None else self._centred(Responses(frame.response[None]))[:, 0]
        y = y - frame.mean.fixed.columns @ (maximum.z[: self._width] - (self._subspace.origin if self._subspace else 0))
        assert maximum.axes is not None
        columns = np.vstack([self._fixed.T, self._weighted(y)]) if has_design else self._weighted(y)[None]
        return z, Prior.at(self.model.covariances, z, maximum.axes), columns

    def without_response(self) -> Reduced | Equations:
        """A source whose Gram matrix is X'V⁻¹X alone."""
        if self._is_reduced:
            zeros = self._reduction.responses(np.zeros((self.model.frame.nrows, 1)))
            reduced = self._reduction.reduced(zeros, np.ones(1))
            return replace(reduced, fronts=reduced.fronts[0, :, :-1], corner=reduced.corner[0, :-1, :-1])
        return self._equations(self._fixed.T)

    @cached_property
    def system(self) -> System | None:
        """The sparse pattern of Henderson's equations, or None if the model has no effects."""
        residual = self.model.residual
        pairs = (residual.precision.left, residual.precision.right) if residual else (None, None)
        probes = REPORTED_PROBES * self.method.is_approximate
        has_variances = bool(self.model.effects or residual)
        return (
            build_system(self._blocks, bool(self.method.reml), pairs, probes, has_variances) if self._blocks else None
        )

    @cached_property
    def work(self) -> int:
        """The numbers that one step goes through."""
        if self._is_reduced or self._is_additive:
            return self._reduction.fronts.size + self._width**2
        if table := self._traits:
            return (self.model.spans.size + table.missing_count) * self.model.frame.nrows
        if self._dense_blocks:
            return dense_step_work(self._dense_blocks)
        if self._crossing:
            return self._crossing.work + self._design.size // 4
        residual = self.model.residual
        entries = len(residual.precision.left) if residual else 0
        return (self.system.work if self.system else 0) + entries + self._design.size // 4

    @cached_property
    def sampling(self) -> np.ndarray:
        """For each unstructured effect, about the variance with which an average level measures it, over sigma²."""
        return np.minimum(1, self.model.level_counts / self.model.frame.nrows)

    @property
    def dof(self) -> float:
        """The number of rows, less that of the coefficients that REML integrates out."""
        return self.model.frame.nrows - bool(self.method.reml) * self.model.estimated_rank

    @property
    def _width(self) -> int:
        return self.model.frame.mean.fixed.width

    @property
    def _has_coefficients(self) -> bool:
        """Whether the coefficients are among the objective's coordinates, and not profiled out."""
        if self.is_full or self.method.penalty is None or self.method.reml:
            return self.is_full
        # Beside held coefficients the penalty is not asked, since predictions need the design and a pickle may lack it.
        return "mean" in self.model.subspaces or "mean" in self.penalties.read

    @property
    def _subspace(self) -> Subspace | None:
        """The space to which held values confine the coefficients, where that narrows the design."""
        return self.model.subspaces["mean"] if "mean" in self.model.subspaces and not self._has_coefficients else None

    @cached_property
    def _holds_sigma(self) -> bool:
        scalars = self.model.spans.scalars
        is_scale = self.model.is_relative or (self.model.residual is not None and self.model.residual.has_scale)
        return is_scale and scalars.start in named_coordinates(self.model, self.model.fix)[0]

    @cached_property
    def _is_reduced(self) -> bool:
        """Whether the model has at most one factor and independent residuals, so that `reduction` serves it."""
        model = self.model
        return len(model.terms) <= 1 and not model.residual and all(term.is_reducible for term in model.terms)

    @property
    def _is_additive(self) -> bool:
        """Whether the only effects are those of smooths, with independent residuals, so that `additive` serves it."""
        return len(self.model.terms) == 1 and self.model.frame.has_smooths and not self.model.residual

    @cached_property
    def _dense_blocks(self) -> list[DenseBlock]:
        return [] if self._is_reduced or self._traits or self.method.is_approximate else dense_blocks(self.model)

    @cached_property
    def _traits(self) -> TraitTable | None:
        return TraitTable.of(self.model)

    @cached_property
    def _crossing(self) -> Crossing | None:
        is_plain = self.model.is_unstructured and not self.model.residual and not self.method.is_approximate
        return Crossing.of(self._blocks) if is_plain and not (self._is_reduced or self._dense_blocks) else None

    @cached_property
    def _blocks(self) -> list[DesignBlock]:
        """The blocks of Z, with weighted rows."""
        if (scale := self._row_scale) is None:
            return self.model.blocks
        return [
            block._replace(values=scale[None] if block.values is None else scale * block.values)
            for block in self.model.blocks
        ]

    @cached_property
    def _row_scale(self) -> np.ndarray | None:
        """The factor that gives each row's residual the same variance, or None if no weighting is needed."""
        log_scale = self.model.log_scale
        return None if log_scale is None or self.model.residual else np.exp(-log_scale)

    @cached_property
    def _unit(self) -> float:
        """A typical row's standard deviation over sigma."""
        return 1.0 if self._row_scale is None else float(np.mean(self._row_scale**2) ** -0.5)

    @cached_property
    def _design(self) -> Matrix:
        """X (rows, estimated directions), with weighted rows. Its factors may be codes."""
        matrix, space = self.model.frame.mean.fixed.for_products, self._subspace
        if not isinstance(matrix, Coded):
            return self._weighted((matrix @ space.directions if space else matrix).T).T
        matrix = replace(matrix, rotation=matrix.rotation @ space.directions) if space else matrix
        return matrix if self._row_scale is None else matrix.scaled_rows(self._row_scale)

    @property
    def _fixed(self) -> np.ndarray:
        """The `_design`, written out."""
        return dense(self._design)

    @cached_property
    def _levels(self) -> list[LevelQR | Rotation | DenseQR]:
        """The QR decomposition of each unstructured term within its levels.

        It is in units in which a typical row has a weight of 1, and a known covariance a typical variance of 1.
        """
        levels = list[LevelQR | Rotation | DenseQR]()
        for term, _ in self.model.unstructured:
            if isinstance(term, SmoothTerm):
                levels.append(DenseQR(self._weighted(term.columns, self._unit), term.penalties))
                continue
            by_level = LevelQR(term.codes, term.count, self._weighted(term.columns, self._unit))
            levels.append(term.decoupled(by_level) if self._is_reduced else by_level)
        return levels

    @cached_property
    def _reduction(self) -> Reduction:
        """The reduction by the factor with the most effects. Every source takes its start from it."""
        count = self.model.frame.nrows
        levels = self._levels or [LevelQR(np.zeros(count, np.int32), 1, np.zeros((0, count)))]
        reduction = Reduction(self._design, max(levels, key=lambda factor: factor.rank))
        typical = next((term.typical_variance for term, _ in self.model.unstructured), 1.0)
        reduction.fronts[:, : len(reduction.fronts)] *= np.sqrt(typical) / self._unit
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
        ones = [Dual(np.ones((1, 1)))] * len(self._blocks)
        return self.system.factor(self.system.information(list(map(Dual, self._gram)), ones, None).value)

    @cached_property
    def _absorption(self) -> Absorption | None:
        """The cross-products given the wide factors, where those are all of Z and that is accurate."""
        if self._fixed_factor is None or self.system is None:
            return None
        return Absorption.of(self._design, self._reduction.gram, self.system, self._fixed_factor)

    @property
    def _constant(self) -> float:
        """What the objective lacks of the reported log-likelihood.

        That is a density of the unweighted rows, and REML's prior is flat in the user's coefficients, not in the basis.
        """
        weights = 0.0 if self._row_scale is None else np.log(self._row_scale).sum()
        log_det = self._subspace.log_scales.sum() if self._subspace else self.model.frame.mean.fixed.log_det
        log_det -= self._absorption.factor.logdet / 2 if self._absorption else 0.0
        return bool(self.method.reml) * log_det + weights

    def _in_basis(self, coef: np.ndarray) -> np.ndarray:
        """Take coefficients (responses, estimated directions) to the whole basis of the design."""
        return self._subspace.origin + coef @ self._subspace.directions.T if self._subspace else coef

    def _iterated(self, objectives: Objectives) -> Objectives:
        """The objectives with their estimates by iterative algebra, if those were asked for or would save work."""
        objective = objectives.objective
        if self.method.is_approximate:
            iterated = Iterated(None, objective)
        elif isinstance(objective.source, Crossed | Equations) and (system := self._leading_system):
            gram = [] if self.model.residual else _gram_of(system, self.model.frame.nrows)
            exact = objective.source
            plain = Equations(exact.columns, None, [], None, 0) if isinstance(exact, Crossed) else exact
            source = replace(plain, system=system, gram=gram)
            iterated = Iterated(objective, replace(objective, source=source, dense_size=0))
        else:
            return objectives
        return Objectives(iterated, objectives.per_response, objectives.numbers, can_be_traced=False)

    @cached_property
    def _leading_system(self) -> System | None:
        """The iterative system that leads the climb of an exact fit, or None if that would not pay."""
        if crossing := self._crossing:
            is_worthwhile = climbs_iteratively(self.model, crossing.size, crossing.gram.nnz // 2)
            return build_system(self._blocks, False, probes=LEADING_PROBES) if is_worthwhile else None
        system = None if self._is_reduced else self.system
        is_worthwhile = system is not None and climbs_iteratively(self.model, system.plan.widest, len(system.left))
        return system.iterative(LEADING_PROBES) if system and is_worthwhile else None

    def _penalized(self, objectives: Objectives, restriction: Restriction) -> Objectives:
        return self.penalties.subtracted_from(objectives, self.model.spans.size, restriction.free)

    def _weighted(self, rows: np.ndarray, factor: float = 1.0) -> np.ndarray:
        return rows if self._row_scale is None else rows * (factor * self._row_scale)

    def _centred(self, responses: Responses) -> np.ndarray:
        """The responses less their offsets and the held part of the mean, in shape (rows, responses)."""
        y = np.asarray(responses.values)
        mean, space = self.model.frame.mean, self._subspace
        for offset in (mean.offset, responses.offsets, space and mean.fixed.columns @ space.origin):
            y = y if offset is None else y - offset
        return y.T

    def _equations(self, columns: np.ndarray) -> Equations:
        residual = self.model.residual
        precision, size = (residual.precision, residual.size) if residual else (None, 0)
        return Equations(columns, self.system, self._gram, precision, size, self._fixed_factor)

    def _dense_equations(self, columns: np.ndarray) -> DenseEquations:
        model, log_scale = self.model, 0.0 if self.model.log_scale is None else self.model.log_scale
        if model.residual and not has_one_variance(model.residual):
            return DenseEquations(columns, self._dense_blocks, None, False)
        weights = np.exp(np.zeros(model.frame.nrows) - 2 * log_scale)
        return DenseEquations(columns, self._dense_blocks, weights, bool(model.residual))

    def _objectives_and_starts(self, y: np.ndarray) -> tuple[Objectives, np.ndarray, np.ndarray, np.ndarray]:
        """Set up the maximization for each column of `y` (rows, responses).

        The results are the objectives, the starts of all the model's coordinates, the axes of the covariances, and
        which responses the model fits exactly, so that they have no maximum.
        """
        model, reduction = self.model, self._reduction
        reduced, count = reduction.responses(self._weighted(y.T).T), y.shape[1]
        indicators = model.frame.mean.fixed.indicators
        if absorption := self._absorption:
            reduced, indicators = absorption.responses(reduced, self._weighted(y.T).T), ()
        swept = [LevelQR(factor.codes, factor.count, self._weighted(factor.values[None])) for factor in indicators]
        variance, rotation, theta, left = moment_start(
            model.triangles, self._levels, reduced, swept, len(reduction.within_values)
        )
        if self._holds_sigma and reduced.is_exact.any():  # Such a response still has a maximum, but suggests no start.
            variance = np.where(reduced.is_exact, 1.0, variance)
            theta = np.where(reduced.is_exact[:, None], np.equal(*model.triangles.entries), theta)
        is_known = "known_variance" in model.frame.columns and not model.frame.predictors.get("dispersion")
        scale = np.sqrt(variance) if model.is_relative else np.ones(count)
        is_absolute = is_known and not model.residual  # The known variances set the scale of theta.
        units = self._unit * (np.ones(count) if model.is_relative or is_absolute else np.sqrt(variance))
        if is_absolute:
            least = np.sqrt(self.sampling.min(initial=1)) / 5
            theta = np.where(theta > 0, np.maximum(theta * np.sqrt(variance)[:, None], least), 0)
        # The structured terms and the residuals start with equal shares of the variance that is left.
        scaled = [term for term in model.effects if not term.is_unstructured]
        shared = variance * self._unit**2 / (len(scaled) + 1)
        weights = np.broadcast_to(1 / shared[:, None], y.T.shape)
        parts = [term.informed_start(shared[None], units, weights * left.T, weights) for term in scaled]
        if model.residual:
            if len(self._levels) + len(swept) == 1 and self._levels and self._levels[0].rank < len(y) / 2:
                left = self._levels[0].split(left)[1]
            parts.insert(0, model.residual.start(left.T / np.sqrt(len(scaled) + 1), shared))

        source: GramSource
        if self._is_reduced or self._is_additive or absorption:
            source = one_factor = reduction.reduced(reduced, scale, absorption.within if absorption else None)
            per_response = [one_factor.fronts, one_factor.corner]
            if self._is_additive and (roughness := model.covariances[0].roughness):
                source = Additive(one_factor.fronts, one_factor.corner, roughness)
        else:
            columns = np.empty((count, self._fixed.shape[1] + 1, len(y)))
            columns[:, :-1], columns[:, -1] = self._fixed.T, (reduced.residuals / scale).T
            equations = self._dense_equations if self._dense_blocks else self._equations
            if self._traits:
                source = TraitEquations(columns := self._traits.rotated(columns), self._traits)
            else:
                source = Crossed(columns, self._crossing) if self._crossing else equations(columns)
            per_response = [columns]
        dof, reml = np.float64(self.dof), np.float64(bool(self.method.reml))
        widest = max((block.size for block in self._dense_blocks), default=self._crossing.size if self._crossing else 0)
        widest = self._traits.shape[1] if self._traits else widest
        shape = self._design.shape[1], model.is_relative, widest
        covariances = [] if self._dense_blocks or self._is_additive else model.covariances  # Those need no roots.
        explicit = self._has_coefficients, self._has_coefficients or self.restriction.is_absolute
        objective = Gaussian(source, covariances, reduced.shift, scale, dof, reml, *shape, *explicit)
        is_small = self.work < policy().most_traced_linear
        per_response += [objective.shift, scale]
        can_be_traced = self._is_reduced or ((is_small or policy().is_accelerated()) and not widest)
        objectives = Objectives(objective, per_response, self.work, can_be_traced, self._is_reduced and is_small)
        is_exact = reduced.is_exact & ("known_variance" not in model.frame.columns or not is_known)
        z = np.hstack([self._in_basis(reduced.shift), np.log(scale)[:, None][:, : model.is_relative], *parts, theta])
        lengths = np.tile(units[:, None], model.triangles.size)
        if model.known and model.residual and model.residual.kind.has_variances:
            self._in_trait_units(z, rotation, lengths, reduced.residuals.T)
        return objectives, z, model.axes(rotation, lengths), is_exact & (not self._holds_sigma)

    def _in_trait_units(self, z: np.ndarray, rotation: np.ndarray, lengths: np.ndarray, residuals: np.ndarray) -> None:
        """Restart each effect in the units of the rows that it reaches, since traits may differ by orders of magnitude.

        The start `z`, and the `rotation` and the `lengths` of its axes, are changed in place. Each effect is given an
        equal share of the variance of its rows' `residuals` (responses, rows).
        """
        model = self.model
        for term, placement in model.unstructured:
            if term.is_in_mean:
                continue
            shares = term.columns**2 / (term.columns**2).sum(1, keepdims=True)
            variances = residuals**2 @ shares.T / (len(model.effects) + 1)
            lengths[:, placement.axes] = np.sqrt(np.where(variances > 0, variances, 1.0))
            rotation[:, placement.axes, placement.axes] = np.eye(term.axis_count)
            z[:, placement.span] = np.equal(*term.triangles.entries) / np.sqrt(term.axis_count)

    def _variances(self, first: int) -> Variances:
        """Describe the variances to the search, for an objective whose coordinates begin at the model's `first`."""
        model, size, p = self.model, self.model.triangles.size, self._width
        switches, ranges = model.switches_and_ranges(first)
        if model.residual:
            ranges += ranges_of(model.residual, range(p - first, p - first + model.residual.size))
        effects = sum(levels.rank for levels in self._levels) + model.estimated_rank
        has_hidden, kinks = model.is_relative and size > 0, Kinks.of(False, None, None, self.penalties.program)
        has_noise = bool(model.residual and model.residual.has_scale and model.residual.scale_count == 1)

        def is_even() -> bool:
            triangles = (np.moveaxis(level.triangle, 1, 0) for level in self._levels)
            spectra = (np.linalg.eigvalsh(R.mT @ R) for R in triangles)
            return not model.residual and all(values.max() < 3 * values.min() for values in spectra)

        return Variances(
            model.triangles,
            self.model.level_counts,
            self.sampling,
            switches,
            ranges,
            self.work <= CHEAP,
            True,
            is_even,
            bool(model.is_relative and effects >= model.frame.nrows),
            _RESOLVED[not self._is_reduced],
            (lambda: self._hidden) if has_hidden else None,
            range(p - first, p - first + has_noise),
            kinks.anywhere,
            kinks.settle,
        )

    @cached_property
    def _hidden(self) -> np.ndarray:
        """Which entries of the effects' covariance, and lastly whether sigma, no response could identify."""
        model = self.model
        effects = slice(model.triangles.size)
        psi = model.axes(np.diag(np.sqrt(self.sampling)), self._unit)[effects, effects] ** 2
        return unidentified(self.without_response(), model.covariances, psi, self.dof, bool(self.method.reml))


def _gram_of(system: System, rows: int) -> list[np.ndarray]:
    """Z'Z, for each pair of blocks."""
    return [of_pair.value for of_pair in system.gram({(0, 0): Dual(np.ones(rows))})]


def _block_diagonal(root: np.ndarray, p: int) -> np.ndarray:
    """Replace roots of covariances (responses, size, size) by block-diagonal ones.

    One block is for the first p coordinates given the rest, and the other for the rest. A row with NaN stays NaN.
    """
    is_lost, apart = np.isnan(root).any(-1, keepdims=True), np.zeros_like(root)
    first, rest = np.split(np.where(is_lost, 0.0, root), [p], axis=1)
    apart[:, :p, :p] = np.linalg.qr((first - first @ np.linalg.pinv(rest, 1e-12) @ rest).mT).R.mT
    apart[:, p:, p:] = np.linalg.qr(rest.mT).R.mT
    return np.where(is_lost, np.nan, apart)
