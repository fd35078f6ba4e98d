"""The check of Laplace's approximation for hand-written latents, on one dataset or on a block of many."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jaxmle.linalg.blocks import Partition, small_blocks
from jaxmle.numerics.arrays import Array, Numeric, is_traced, select
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import matvec, transpose
from jaxmle.objective.expansion import next_term_slopes
from jaxmle.objective.hessian import Pattern
from jaxmle.objective.laplace import LatentStructure
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.running.refinement import TOLERATED_SHIFT, WIDEST_CHECKED, Report, refined, shift
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import INVALID, KINK, UNBOUNDED, UNIDENTIFIED
from jaxmle.tracing.degree import degree

CHECKING_NODES = 7
# In simulations the whole shift is at most the first multiple of one step's. Where Laplace's error e in a block's
# log-likelihood is large, the step can miss more: up to the second multiple of e² √blocks.
STEP_FACTOR, ROUGHNESS = 1.7, 50.0


class Rule(NamedTuple):
    """A model under one rule of quadrature, and the engine that holds its data.

    `slope(z, active)` computes `marginal_slope` for the datasets that `active` marks.
    """

    model: TracedModel
    arguments: Arguments
    engine: Any  # of whatever kind the caller maximizes with
    slope: Callable[[np.ndarray, np.ndarray], tuple[Array, Numeric]]


def by_nodes(solution: Solution, nodes: int) -> Solution:
    """The solution, marked with the rule of quadrature that it maximizes."""
    return solution._replace(nodes=np.full(solution.status.shape, nodes))


def marginal_slope(model: TracedModel, z: Array, arguments: Arguments) -> tuple[Array, Numeric]:
    """The gradient of the marginal log-likelihood, and what quadrature adds to Laplace's value.

    `z` holds the outer coordinates, followed by the latents at their mode.
    """
    laplace = model.laplace(arguments, is_traced(z))
    assert laplace is not None
    return laplace.slope(z[: model.outer], z[model.outer :])


def may_be_checked(model: TracedModel, arguments: Arguments, is_searched: bool) -> bool:
    """False where Laplace's method is exact, or the latents are known not to fall into small blocks.

    `is_searched` says that their structure was looked for, so that having none means that they are dense.
    """
    if not model.latents or model.fixed_effects or not model.outer:
        return False
    if (structure := arguments.structure) is None:
        return not is_searched and not _is_quadratic(model)
    pattern = structure.pattern
    if structure.completion or pattern.colours > WIDEST_CHECKED or degree(structure.joint, 1) <= 2:
        return False
    return _blocks_of(pattern) is not None


def is_clearly_accurate(model: TracedModel, arguments: Arguments, solution: Solution) -> bool:
    """Whether the next term of Laplace's expansion moves one dataset's estimates too little to need the check."""
    if (laplace := model.laplace(arguments)) is None or arguments.structure is None or not solution.converged:
        return False
    pattern = arguments.structure.pattern
    t, u = np.split(solution.z, [model.outer])
    blocks = _blocks_of(pattern)
    assert blocks is not None
    weights = _block_weights(arguments.structure, blocks.members)
    terms, slopes = next_term_slopes(laplace, pattern, blocks, t, u, solution.root)
    error = np.average(abs(terms), weights=weights)
    return bool(_largest_shift(np.linalg.norm(slopes @ weights), error, weights.sum()) < TOLERATED_SHIFT)


def _block_weights(structure: LatentStructure, members: np.ndarray) -> np.ndarray:
    """How often each block counts, along the last axis. `members` has the latents of a block in each column."""
    return np.ones(members.shape[1]) if structure.units is None else structure.units.latent_weights[..., members[0]]


def _largest_shift(step: Numeric, error: Numeric, blocks: Numeric) -> Array:
    """How far quadrature may move an estimate, in standard errors.

    `step` is the shift from one Newton step, and `error` is Laplace's mean error in each of so many `blocks`.
    """
    return STEP_FACTOR * step + ROUGHNESS * error**2 * np.sqrt(blocks)


def _blocks_of(pattern: Pattern) -> Partition | None:
    """The independent blocks of the latents, or None if one is too wide to check."""
    return small_blocks(pattern.sources % pattern.size, pattern.columns, pattern.size, WIDEST_CHECKED)


def _is_quadratic(model: TracedModel) -> bool:
    """Whether the joint log-likelihood is quadratic in the latents, so that Laplace's method is exact."""
    parts = [terms for terms in (model.terms, model.penalty) if terms]
    latents = ([k for k, span in enumerate(terms.spans) if span.start >= model.outer] for terms in parts)
    return all(degree(terms.program, *sources) <= 2 for terms, sources in zip(parts, latents, strict=True))


def checked(
    laplace: Solution,
    rule_with: Callable[[int], Rule],
    solve_by: Callable[[Rule, np.ndarray], Solution],
    estimate: Callable[[Solution], Any],
) -> Solution:
    """Laplace's solution, or one by quadrature for each dataset whose estimates depend on that.

    Args:
        laplace: The solution by Laplace's method, with any axis of datasets last.
        rule_with: Builds the rule with some number of nodes. It raises `ValueError` if the latents do not allow one.
        solve_by: Maximizes by a rule, for the datasets that a mask marks.
        estimate: Computes a solution's `Estimates`.
    """
    rule_with = cache(rule_with)
    try:
        structure = rule_with(CHECKING_NODES).arguments.structure
    except ValueError:
        return laplace
    assert structure is not None and structure.blocks is not None
    if (width := len(structure.blocks.members)) > WIDEST_CHECKED:
        return laplace
    blocks = _block_weights(structure, structure.blocks.members).sum(-1)
    blocks = blocks[: laplace.status.size] if blocks.ndim else blocks  # A block of datasets may be padded.
    latents = _Latents(width, rule_with, solve_by, estimate)
    is_due = ~laplace.converged & ~np.isin(laplace.status, (INVALID, UNIDENTIFIED)) & (laplace.cause != KINK)
    if laplace.converged.any():
        gradient, correction = rule_with(CHECKING_NODES).slope(laplace.z, laplace.converged)
        step = shift(latents.report(laplace), latents.report(_stepped(laplace, gradient)))
        is_due = is_due | laplace.converged & (_largest_shift(step, correction / blocks, blocks) > TOLERATED_SHIFT)
    return refined(latents, laplace, is_due)


@immutable()
class _Latents:
    """The latents of a hand-written model, as the `Integration` that `refinement` works on."""

    width: int
    rule_with: Callable[[int], Rule]
    solve_by: Callable[[Rule, np.ndarray], Solution]
    estimate: Callable[[Solution], Any]

    def report(self, fit: Solution) -> Report:
        code, outer = fit.status, len(fit.side)
        with np.errstate(all="ignore"):  # The latents are no estimates, so they are left without errors.
            estimates = self.estimate(fit._replace(inner_variance=np.nan * fit.z[outer:]))
        values, stderr = (_side_by_side(leaves, code.shape) for leaves in estimates[:2])
        return Report(values, stderr, fit.converged, np.isin(code, (UNBOUNDED, UNIDENTIFIED)))

    def step(self, fit: Solution, nodes: int, active: np.ndarray) -> Solution:
        return _stepped(fit, self.rule_with(nodes).slope(fit.z, active)[0])

    def solve(self, nodes: int, active: np.ndarray) -> Solution:
        return by_nodes(self.solve_by(self.rule_with(nodes), active), nodes)

    def select(self, condition: np.ndarray, chosen: Solution, otherwise: Solution) -> Solution:
        return select(condition, chosen, otherwise)


def _stepped(fit: Solution, gradient: np.ndarray) -> Solution:
    """The fit after one Newton step, with its present covariance and a new `gradient`."""
    z, root = fit.z.copy(), np.asarray(fit.root)
    z[: len(root)] += matvec(root, matvec(transpose(root), gradient))
    return fit._replace(z=z)


def _side_by_side(leaves: Sequence[Array], batch: tuple[int, ...]) -> np.ndarray:
    """The entries of all the leaves, in shape (*batch, entries)."""
    return np.concatenate([np.reshape(leaf, (*batch, -1)) for leaf in leaves], -1)
