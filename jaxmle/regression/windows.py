"""Fit a model with long ARMA series again with wider windows, until what those leave out is negligible."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from jaxmle.covariances.kinds import Kind
from jaxmle.regression.maximum import Method
from jaxmle.regression.solve import Solver, solver_of
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution

Model = TypeVar("Model", bound=Specification)


def solved_in_windows(
    model: Model, method: Method, solve: Callable[[Solver], Solution]
) -> tuple[Model, Solver, Solution]:
    """The model whose windows suffice for all the maxima that `solve` finds, its solver, and those maxima."""
    solution = solve(solver := solver_of(model, method))
    windowed = [(structure, span) for structure, span in model.structures if structure.kind.window]
    points = [z for z in np.atleast_2d(solution.z) if np.isfinite(z).all()] if windowed else []
    needed = max((structure.needed_window(z[span]) for structure, span in windowed for z in points), default=0)
    if all(needed <= structure.kind.window for structure, _ in windowed):
        return model, solver, solution
    wider = {name: replace(k, window=needed) for name, k in model.kinds.items() if isinstance(k, Kind) and k.window}
    return solved_in_windows(replace(model, kinds={**model.kinds, **wider}), method, solve)
