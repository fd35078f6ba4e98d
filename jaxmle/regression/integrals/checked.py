"""The check of Laplace's approximation for a regression whose effects fall into small independent blocks.

`running.refinement` fits again by quadrature where an estimate depends on the approximation. This module decides
cheaply which responses need that, in stages. First the next term of Laplace's expansion screens out those whose
estimates cannot move far. For the others, rules of more and more nodes take one Newton step from Laplace's maximum,
until a step shows that no estimate would move by its standard error.

It runs on the host, for a whole batch of responses at once, and needs no derivative that the fit did not. Arrays have
the rows or the blocks on their last axis, and the responses just before.
"""

import itertools
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Numeric
from jaxmle.numerics.dual import Dual
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import identity, inverse_root
from jaxmle.objective.derivatives import Derivatives
from jaxmle.objective.quadrature import hermite_grid
from jaxmle.objective.rows import Rows, summed
from jaxmle.regression.coordinates.parameters import ModelPoint, Parameters
from jaxmle.regression.effects.prior import Prior
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.integrals.blocks import EffectBlocks
from jaxmle.regression.integrals.laplace import Modes
from jaxmle.regression.integrals.stacking import StackedRows
from jaxmle.regression.maximum import Responses, Start, observed_response, with_response
from jaxmle.regression.running import Objectives
from jaxmle.running.refinement import TOLERATED_SHIFT, WIDEST_CHECKED, Report, refined, shift
from jaxmle.solver.solution import Solution, rows_of
from jaxmle.solver.status import INVALID, KINK, UNBOUNDED, UNIDENTIFIED, UNKNOWN
from jaxmle.tracing.partials import Index

# The screen's unit is the size of the next term in Laplace's expansion, times the relative error of the variances.
# In simulations, no estimate moves by this many standard errors for each unit.
MOST_SHIFT = 10.0
# The rules that then take a step, each with the most by which it misjudges the shift, for each unit.
CHECKS = ((5, 0.13), (11, 0.04))
# A rule of many points is first tried on a sample of the blocks that costs this many passes over the rows, but holds
# at least the second number. It misjudges the shift by up to the last, over the root of its size, for each unit.
SAMPLED_PASSES, FEWEST_SAMPLED, SAMPLING_ERROR = 6, 50, 0.6
# A step that changes the variances' roots by some share falls short by up to this multiple of that share.
SHORTFALL = 3.0
# Under REML, Laplace's method puts the coefficients at their joint mode with the effects. That biases them by about the
# root of the next term's size, in standard errors. It also overstates their information, by up to this factor.
OVERSTATED = 2.0


class WithModes(NamedTuple):
    """Maxima, with the modes of their effects and the slopes of those in the coordinates."""

    maximum: Solution
    mode: np.ndarray  # (responses, effects)
    path: np.ndarray  # (responses, coordinates, effects)

    @classmethod
    def of(cls, solver: GeneralSolver, maximum: Solution, modes: Modes) -> "WithModes":
        """Leave out the dense coefficients that REML has among the effects. The path has no slopes in those."""
        count = sum(block.width * block.count for block in solver.model.blocks)
        path = np.zeros((*maximum.z.shape, count))
        path[:, solver.free] = np.moveaxis(modes.path[:, :count], -1, 0)
        return cls(maximum, modes.u[:count].T, path)

    def stepped(self, active: np.ndarray, gradient: np.ndarray) -> "WithModes":
        """The fits after one Newton step of the `active` ones, for a `gradient` (active responses, coordinates)."""
        z, root = self.maximum.z.copy(), self.maximum.root[active]
        z[active] += (root @ (root.mT @ gradient[..., None]))[..., 0]
        return self._replace(maximum=self.maximum._replace(z=z))


@immutable(eq=False)
class CheckedSolver(GeneralSolver):
    """A solver that uses Laplace's method, or quadrature for each response whose estimates depend on that choice."""

    def _solve(self, responses: Responses, capacity: int, device: Any, start: Start) -> Solution:
        maximum, modes = self.maximize(responses, capacity, device, start)
        blocks = None if self.dense_blocks else EffectBlocks.of(self.system, len(self.model.effects), WIDEST_CHECKED)
        if blocks is None:
            return maximum
        integration = _EffectIntegration(self, blocks, responses, device, start)
        laplace = WithModes.of(self, maximum, modes)
        return refined(integration, laplace, integration.is_due(laplace)).maximum


@immutable()
class _EffectIntegration:
    """The `Integration` that `refined` needs, for a batch of responses. `active` marks those on which to work."""

    solver: GeneralSolver
    blocks: EffectBlocks
    responses: Responses
    device: Any
    start: Start

    @property
    def width(self) -> int:
        return len(self.blocks.members)

    def is_due(self, fit: WithModes) -> np.ndarray:
        """Whether quadrature may move an estimate by its standard error, or find a maximum that Laplace's lacks."""
        maximum, model = fit.maximum, self.solver.model
        # A family's separation, or a group's, is there by any rule.
        is_final = np.isin(maximum.status, (INVALID, UNIDENTIFIED)) | (~maximum.converged & (maximum.cause == KINK))
        is_final |= (maximum.status == UNBOUNDED) & (maximum.cause == UNKNOWN) & model.response.is_ready_made
        if is_final.all():
            return ~is_final
        error, theta = self._posterior(fit, np.ones_like(is_final)).error_size().sum(-1), model.spans.theta
        # The screen's unit: the error, times the larger relative standard error of theta or of a scalar, up to 1.
        size = np.linalg.norm(maximum.z[:, theta], axis=1)
        of_scales = np.linalg.norm(maximum.root[:, model.spans.scalars.start : theta.start], axis=2).max(1, initial=0)
        units = error * np.fmin(1, np.fmax(np.linalg.norm(maximum.root[:, theta], axis=(1, 2)) / size, of_scales))
        if any(name.startswith("sd(") and value for name, value in model.fix.items()):
            units = error  # A held variance cannot absorb the error, and the coefficients take it.
        overstated = OVERSTATED if (is_reml := bool(self.solver.method.reml)) else 1.0
        most = MOST_SHIFT * units + is_reml * overstated * np.sqrt(error)
        may_move = maximum.converged & (most > TOLERATED_SHIFT)
        steps = [(partial(self.step, fit, nodes), misjudged) for nodes, misjudged in CHECKS]
        (nodes, misjudged), blocks = CHECKS[0], self.blocks.members.shape[1]
        count = max(FEWEST_SAMPLED, blocks * SAMPLED_PASSES // nodes**self.width)
        if count < blocks // 2 and not (is_reml or model.wide_blocks):
            steps.insert(0, (partial(self._sampled_step, fit, nodes, count), misjudged + SAMPLING_ERROR / count**0.5))
        for step, misjudged in steps:
            if may_move.any():
                stepped = step(may_move)
                change = np.nan_to_num(np.linalg.norm((stepped.maximum.z - maximum.z)[:, theta], axis=1) / size)
                moved = overstated * shift(self.report(fit), self.report(stepped))
                may_move &= moved * (1 + SHORTFALL * change) + misjudged * units > TOLERATED_SHIFT
        return may_move | (~maximum.converged & ~is_final & (error != 0))

    def report(self, fit: WithModes) -> Report:
        """The reported parameters and their standard errors, by which a shift is measured."""
        maximum, parameters = fit.maximum, Parameters(self.solver.model)
        point, dense = ModelPoint.of(maximum), slice(parameters.dense)
        assert point.changes is not None
        values, spread = (array[..., dense] @ parameters.dense_transform.T for array in (point.z, point.changes))
        components = parameters.components(point, values, spread)
        estimates = [part.values.reshape(len(maximum.z), -1) for part in components]
        spreads = [part.spread for part in components if part.spread is not None]
        errors = [np.linalg.norm(spread, axis=0).reshape(len(maximum.z), -1) for spread in spreads]
        has_no_maximum = np.isin(maximum.status, (UNBOUNDED, UNIDENTIFIED))
        return Report(np.hstack(estimates), np.hstack(errors), maximum.converged, has_no_maximum)

    def step(self, fit: WithModes, nodes: int, active: np.ndarray) -> WithModes:
        """The fits after one Newton step on the likelihood by a rule of so many `nodes`."""
        posterior = self._posterior(fit, active)
        maximum, gradient = posterior.fit.maximum, posterior.marginal_slope(nodes)
        if self.solver.method.reml:
            adjustments = Objectives(self.solver.adjustment(posterior.rows), posterior.per_response, 0)
            points = enumerate(zip(maximum.z, maximum.axes, posterior.fit.mode, strict=True))
            gradient += [adjustments.member(k).expand(*point)[1] for k, point in points]
        return fit.stepped(active, gradient - self.solver.penalties.at(maximum.z, maximum.axes, order=1))

    def solve(self, nodes: int, active: np.ndarray) -> WithModes:
        """Fit the active responses by this rule. The rows of the others are filled with copies, and mean nothing."""
        solver = GeneralSolver(self.solver.model, self.solver.method.by_rule(nodes))
        responses, start = rows_of((self.responses, self.start), active)
        fits = WithModes.of(solver, *solver.maximize(responses, active.sum(), self.device, start))
        return rows_of(fits, np.cumsum(active) - 1)

    def select(self, condition: np.ndarray, chosen: WithModes, otherwise: WithModes) -> WithModes:
        return jax.tree.map(lambda a, b: np.where(condition, a.T, b.T).T, chosen, otherwise)

    def _sampled_step(self, fit: WithModes, nodes: int, count: int, active: np.ndarray) -> WithModes:
        """Estimate `step` from what the rule adds to Laplace's gradient in a random sample of `count` blocks."""
        model, blocks, gradients = self.solver.model, self.blocks.members.shape[1], []
        rows = np.flatnonzero((np.random.default_rng(0).permutation(blocks) < count)[self.blocks.codes])
        for k in np.flatnonzero(active):
            alone = with_response(model, rows_of(self.responses, k)).take(rows, 0 * rows)
            part, maximum = GeneralSolver(alone, self.solver.method), rows_of(fit.maximum, k)
            at, its_blocks = part.at_mode(maximum), EffectBlocks.of(part.system, len(model.effects), WIDEST_CHECKED)
            assert its_blocks is not None
            sample = _EffectIntegration(part, its_blocks, observed_response(alone), None, Start())
            posterior = sample._posterior(rows_of(WithModes(maximum, at.u, at.path), None), np.ones(1, bool))
            gradients.append(posterior.marginal_slope(nodes)[0] - at.slopes(None).of_z.value)
        return fit.stepped(active, np.array(gradients) * blocks / count)

    def _posterior(self, fit: WithModes, active: np.ndarray) -> "_BlockPosterior":
        rows, per_response, _ = self.solver.rows_for(rows_of(self.responses, active))
        return _BlockPosterior(self.solver, self.blocks, rows, per_response, rows_of(fit, active))


@immutable()
class _BlockPosterior:
    """The effects given the data, block by block.

    A block's effects are written as u = mode + root @ x, so that Laplace's approximation makes x standard normal.
    """

    solver: GeneralSolver
    blocks: EffectBlocks
    rows: Rows
    per_response: list[np.ndarray]
    fit: WithModes

    @cached_property
    def stacked(self) -> StackedRows:
        return StackedRows(self.rows, self.per_response, len(self.fit.mode))

    def error_size(self) -> np.ndarray:
        """For each block, the sizes of the terms that follow Laplace's in the expansion of its log-likelihood.

        With f the log-density's derivatives in x, those are f_iijj / 8, f_iik f_jjk / 8 and f_ijk f_ijk / 12, summed
        over the indices (Shun and McCullagh, 1995). The last is counted like the second, as it is for one effect.
        """
        loadings, directions = self._whitened, list(self._loadings)
        pairs = {(a, b): (loadings[a] * loadings[b]).sum(0) for a in directions for b in directions}
        wanted = [index for order in (3, 4) for index in itertools.combinations_with_replacement(directions, order)]
        f = self.stacked.derivatives(self._etas, wanted)
        contracted = lambda *index: sum(f.get(tuple(sorted((*pair, *index))), 0.0) * v for pair, v in pairs.items())
        third = self._by_block(sum(contracted(k) * loadings[k] for k in directions))
        fourth = self._by_block(sum(contracted(*pair) * variance for pair, variance in pairs.items()))
        return abs(fourth) / 8 + 5 / 24 * (third**2).sum(0)

    def marginal_slope(self, nodes: int) -> np.ndarray:
        """The gradient of the marginal log-likelihood by quadrature, in shape (responses, coordinates).

        By Fisher's identity it is the posterior mean of the joint log-likelihood's gradient. The posterior mean of the
        slope in the effects is zero, and adding that along the mode's path cancels most of the rule's error.
        """
        system, codes, loadings = self.solver.random_system, self.blocks.codes, self._whitened
        first = [index for index in self.rows.indices if len(index) == 1]
        # Sums over the nodes, each with its weight: of 1, of x, of the rows' scores, and of those times x.
        mass = mean = np.zeros(())
        scores: dict[Index, Numeric] = dict.fromkeys(first, 0.0)
        moments: dict[int, Numeric] = dict.fromkeys(loadings, 0.0)
        height = self._by_block(self._at_mode[()])
        for x, log_weight in zip(*hermite_grid(nodes, len(self._centre)), strict=True):
            moved = [
                eta + np.tensordot(x, loadings[k], 1) if k in loadings else eta for k, eta in enumerate(self._etas)
            ]
            f, from_mode = self.stacked.derivatives(moved, [(), *first]), np.tensordot(self._root, x, (1, 0))
            prior = (x @ x - (from_mode * (2 * self._centre + from_mode)).sum(0)) / 2
            weight = np.exp(self._by_block(f[()]) - height + prior + log_weight)
            mass, mean, of_rows = mass + weight, mean + x[:, None, None] * weight, weight.take(codes, -1)
            for index in first:
                weighted = np.where(of_rows > 0, of_rows * f[index], 0.0)  # A node may lie outside the support.
                scores[index] += weighted
                if index[0] in loadings:
                    moments[index[0]] += x[:, None, None] * weighted
        total, size = np.take(mass, codes, -1), self.fit.maximum.z.shape[1]
        means = {k: score / total for (k,), score in scores.items()}
        root, centre = self._root.take(codes, -1), self._centre.take(codes, -1)
        # The posterior mean of each row's score times each effect of its block.
        products = {k: means[k] * centre + (root * (moments[k] / total)).sum(1) for k in loadings}

        gradient = np.zeros(self.fit.maximum.z.shape)
        for k, score in means.items():
            span, X = self.rows.spans[k], self.rows.designs[k]
            part = score.sum(-1)[:, None] if X is None else (score[:, None] @ X)[:, 0]
            gradient[:, span.start : span.stop] += part
        of_roots = system.outer(
            system.from_rows({k: Dual(product) for k, product in products.items()}),
            Dual(self.blocks.indicators[:, None]),
        )
        for member, prior in enumerate(self._priors):
            slopes = [Dual(of_root.value[:, member].sum(0)) for of_root in of_roots]
            gradient[member] += prior.gradient(slopes, None, 0.0, None).value[:size]
        # The posterior mean of the joint log-likelihood's slope in u, which an exact rule would find to be zero.
        in_effects = self._by_block(sum(means[k] * loading for k, loading in self._loadings.items()))
        in_effects -= self._centre + (self._root * (mean / mass)).sum(1)
        in_effects = in_effects[self.blocks.partition.place, :, self.blocks.partition.block]
        if self.solver.model.wide_blocks:  # They move along the path too.
            in_wide = self.solver.plain_system.from_rows({k: Dual(score) for k, score in means.items()}).value
            in_effects = np.vstack([in_effects, in_wide.T[system.size :]])
        return gradient + np.einsum("mpe,em->mp", self.fit.path, in_effects)

    @cached_property
    def _priors(self) -> list[Prior]:
        maximum, covariances = self.fit.maximum, self.solver.model.covariances[: len(self.solver.model.effects)]
        return [Prior.at(covariances, z, axes) for z, axes in zip(maximum.z, maximum.axes, strict=True)]

    @cached_property
    def _loadings(self) -> dict[int, np.ndarray]:
        """For each predictor that has effects, its slopes in the u of the row's block: (width, responses, rows)."""
        by_term = zip(*(prior.duals()[0] for prior in self._priors), strict=True)
        roots = [Dual(np.stack([root.value for root in of_term])) for of_term in by_term]
        return self.blocks.loadings(self.solver.random_system, roots, self.blocks.indicators[:, None])

    @cached_property
    def _centre(self) -> np.ndarray:
        """The mode, in shape (width, responses, blocks)."""
        mode = self.fit.mode[:, : self.solver.random_system.size]
        return np.pad(mode, ((0, 0), (0, 1))).take(self.blocks.members, -1).swapaxes(0, 1)

    @cached_property
    def _etas(self) -> list[np.ndarray]:
        """The predictors at the mode."""
        etas, centre = self.stacked.predictors(self.fit.maximum.z), self._centre.take(self.blocks.codes, -1)
        if self.solver.model.wide_blocks:
            wide = self.fit.mode * (np.arange(self.fit.mode.shape[1]) >= self.solver.random_system.size)
            for k, added in self.solver.plain_system.to_rows(Dual(wide)).items():
                etas[k] = etas[k] + added.value
        return [eta + (self._loadings[k] * centre).sum(0) if k in self._loadings else eta for k, eta in enumerate(etas)]

    @cached_property
    def _at_mode(self) -> Derivatives:
        """The rows' log-density at the mode, and its second derivatives in the predictors that have effects."""
        return self.stacked.derivatives(self._etas, [(), *itertools.combinations_with_replacement(self._loadings, 2)])

    @cached_property
    def _root(self) -> np.ndarray:
        """Takes x to the effects' change from their mode, in shape (width, width, responses, blocks)."""
        loadings, f = self._loadings, self._at_mode
        pairs = itertools.product(loadings, repeat=2)
        hessian = self._by_block(
            sum(loadings[a][:, None] * (loadings[b] * f.get((min(a, b), max(a, b)), 0.0)) for a, b in pairs)
        )
        return inverse_root(identity(hessian) - hessian)

    @cached_property
    def _whitened(self) -> dict[int, np.ndarray]:
        """The slopes of the predictors in x."""
        root = self._root.take(self.blocks.codes, -1)
        return {k: np.einsum("imn,ijmn->jmn", slopes, root) for k, slopes in self._loadings.items()}

    def _by_block(self, of_rows: Any) -> np.ndarray:
        """Sum over the rows of each block."""
        return summed(self.blocks.codes, of_rows, self.blocks.members.shape[1])
