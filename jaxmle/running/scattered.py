"""Climb a hand-written model from random starts, to find where its fit should begin. Batch axes come last."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmle.policy import policy
from jaxmle.problem.constraints import AROUND_ZERO, NO_EDGE
from jaxmle.running.blocks import BlockEngine, block_capacity, in_slices
from jaxmle.running.problem import Problem, sparse_cost
from jaxmle.running.solve import solve
from jaxmle.solver.scattering import RandomStarts, tally
from jaxmle.solver.solution import Solution

Heights = tuple[np.ndarray, np.ndarray]  # of some climbs, and which of those ended at a verified maximum


def best_start(
    random: RandomStarts,
    first: Solution,
    start: np.ndarray,
    edges: np.ndarray,
    nobs: Any,
    climb_from: Callable[[np.ndarray], Heights],
) -> tuple[np.ndarray, np.ndarray]:
    """The start that leads highest, and the `tally` of all the climbs.

    `first` is the solution from `start`. Only its outer coordinates are drawn again. `climb_from` takes all the starts,
    along a first axis.
    """
    outer = len(first.side)
    root = np.full((outer, 1), np.nan) if first.root is None else np.where(first.converged, first.root, np.nan)
    is_logarithmic = (edges[:outer] != NO_EDGE) & (edges[:outer] != AROUND_ZERO)
    starts = np.repeat(start[None], random.count, 0)
    starts[:, :outer] = random.around(start[:outer], first.z[:outer], root, nobs, is_logarithmic)
    heights, converged = climb_from(starts)
    heights, converged = np.concatenate([[first.objective], heights]), np.concatenate([[first.converged], converged])
    best = np.where(converged, heights, -np.inf).argmax(0)
    return np.take_along_axis(np.concatenate([[start], starts]), best[None, None], 0)[0], tally(heights, converged)


def in_turn(solve_from: Callable[..., Solution], starts: np.ndarray) -> Heights:
    """Climb from one start after another, as suits a batch of datasets, or data that are read in passes."""
    ends = [(end.objective, end.converged) for end in (solve_from(starts=[start]) for start in starts)]
    return np.array([height for height, _ in ends]), np.array([converged for _, converged in ends])


def is_worth_a_batch(problem: Problem) -> bool:
    """Whether one climb is so small that its steps, and not its arithmetic, take the time."""
    model = problem.model
    return not model.inner and model.outer * model.terms.largest <= policy().working_numbers // 16


def as_a_batch(problem: Problem, max_steps: int, starts: np.ndarray) -> Heights:
    """Climb from all the starts as if each were a dataset. They share the problem's data."""
    layout, model, arguments = problem.layout, problem.model, problem.arguments()
    bytes_each, work_each = sparse_cost(layout, model.terms, problem.quadrature)
    capacity = block_capacity(len(starts), bytes_each, work_each)
    mapped = jax.tree.map(lambda _: False, arguments)

    def climb_block(block: slice, device: Any) -> Heights:
        edges = np.tile(layout.edges(problem.settings), (len(starts[block]), 1)).T
        engine = BlockEngine(arguments, mapped, device)
        end = solve(engine, model, [starts[block].T], edges, None, max_steps, problem.conditions)
        return end.objective, end.converged

    return in_slices(len(starts), capacity, work_each, climb_block)
