"""Choose the engine for a template, and run it on a block of members."""

import numpy as np

from jaxmle.batched.factors import FactorsBatch
from jaxmle.batched.general import GeneralBatch
from jaxmle.batched.linear import LinearBatch
from jaxmle.batched.members import BatchMembers
from jaxmle.policy import policy
from jaxmle.regression.coordinates.restriction import unestimated_count
from jaxmle.regression.maximum import Method
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution, rows_of, stacked

Engine = LinearBatch | FactorsBatch | GeneralBatch


def engine_of(model: Specification, method: Method) -> Engine | None:
    """The engine for batches of which `model` is the template, or None if each member needs the single fit."""
    if (
        model.wide_blocks
        or method.is_approximate
        or method.penalty is not None
        or method.starts
        or method.random_starts
        or method.optimizer is not None
    ):
        return None
    kinds: tuple[type[Engine], ...] = (LinearBatch, FactorsBatch) if model.is_linear else (GeneralBatch,)
    return next((engine for kind in kinds if (engine := kind(model, method)).is_served), None)


def solve_members(
    engine: Engine, members: BatchMembers, is_regular: np.ndarray, start: Solution | None
) -> tuple[Solution | None, np.ndarray]:
    """Fit those `members` that are regular. Return the maxima that are beyond doubt, if any, and whose they are."""
    parts = [(np.flatnonzero(is_regular), members.present is not None)]
    if members.present is not None and members.rows is None:
        # Complete members share the most. The others go in order of their gaps, so many as the memory allows.
        gaps = (~members.present).sum(1)
        lacking = np.flatnonzero(is_regular & (gaps > 0))
        lacking = lacking[np.argsort(gaps[lacking], kind="stable")]
        parts = [(np.flatnonzero(is_regular & (gaps == 0)), False)]
        while len(lacking) and not isinstance(engine, FactorsBatch):
            size = max(1, policy().block_room() // engine.bytes_with_gaps(int(gaps[lacking[-1]])))
            parts, lacking = [*parts, (lacking[-size:], True)], lacking[:-size]
    solutions, fitted = [], [np.zeros(0, int)]
    for which, has_gaps in parts:
        if len(which):
            some = members if np.array_equal(which, np.arange(members.size)) else members.take(which)
            with np.errstate(all="ignore"):
                solution, is_sure = engine.solve(some if has_gaps else some._replace(present=None), start)
            solutions.append(solution if is_sure.all() else rows_of(solution, is_sure))
            fitted.append(which[is_sure])
    places = np.concatenate(fitted)
    if not len(places):
        return None, places
    redundant = np.full(len(places), unestimated_count(engine.model)) if engine.model.fix else None
    return stacked(solutions)._replace(redundant=redundant), places
