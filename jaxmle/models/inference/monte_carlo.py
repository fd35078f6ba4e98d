"""The Monte Carlo error of a fit with `approximate=True`: how far it is likely to lie from the exact one.

The log-likelihood holds -log det H / 2, which is a sum over random probes. Their spread gives its error, and the errors
e of its slopes along the columns of W, where W W' is the covariance of the coordinates. The maximum moves by W e.
"""

from typing import cast

import numpy as np
import pandas as pd

from jaxmle.linalg.iterative import Probed
from jaxmle.models.fits.estimates import components_of
from jaxmle.models.inference.errors import Fitted
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.linear.solver import LinearSolver
from jaxmle.solver.solution import Solution

# About how far the height at which a climb of the estimate ends may lie from its maximum.
CLIMB_ERROR = 1e-5


def monte_carlo_error(fitted: Fitted, parameters: Parameters, reported: ParameterMap) -> pd.Series:
    """The standard deviation over the probes of each reported parameter's estimate, and lastly of `loglik`."""
    solver, maximum = fitted.solver, fitted.maximum
    root = np.nan_to_num(maximum.root, posinf=0.0, neginf=0.0)
    if isinstance(solver, LinearSolver):
        of_height, moves = _of_linear(solver, maximum, root)
    else:
        of_height, moves = _of_laplace(cast(GeneralSolver, solver), maximum, root)
    components = components_of(parameters, maximum._replace(root=moves))[0]
    spreads = reported.tabled([cast(np.ndarray, part.spread) for part in components])
    values = np.r_[np.linalg.norm(spreads, axis=0), of_height]
    return pd.Series(values, [*reported.names, "loglik"], name="monte_carlo_error")


def _of_linear(solver: LinearSolver, maximum: Solution, root: np.ndarray) -> tuple[float, np.ndarray]:
    """The Monte Carlo error of the log-likelihood, and a root (size, groups of probes) of that covariance of z."""
    solved, p = solver.solved(maximum), solver.model.frame.mean.fixed.width
    theta = slice(len(root) - solved.prior.size, None)
    is_felt = root[theta].any(0)
    errors = cast(Probed, solved.factor).departures(map(solved.entry_change, root[theta, is_felt].T)) / -2
    moves, expansion = root[:, is_felt] @ errors[1:], solved.expansion()
    # The coefficients are those of generalized least squares, and so follow the variances.
    moves[:p] += (
        solver.widened(np.linalg.solve(expansion.gram[:-1, :-1], expansion.gram_slopes[:, :-1, -1].T)) @ moves[theta]
    )
    return _of_height(errors), moves


def _of_laplace(solver: GeneralSolver, maximum: Solution, root: np.ndarray) -> tuple[float, np.ndarray]:
    """The same for Laplace's approximation."""
    at = solver.at_mode(maximum)
    is_felt = root[solver.free].any(0)
    directions, integrated = root[:, is_felt].T, root[:, ~is_felt]
    errors = cast(Probed, at.factor).departures(map(at.entry_change, directions)) / -2
    if integrated.any() and len(directions):  # REML's coefficients follow the other coordinates.
        directions = directions + at.hessian_rows(directions) @ integrated @ integrated.T
    return _of_height(errors), directions.T @ errors[1:]


def _of_height(errors: np.ndarray) -> float:
    """The error of the maximum's height, from the `errors` of the value and then of its slopes.

    To move the maximum by e changes its height by |e|² / 2, and the climb itself stops within a tolerance.
    """
    return float(np.linalg.norm([*errors[0], np.square(errors[1:]).sum() / 2, CLIMB_ERROR]))


def monte_carlo_note(errors: pd.Series, stderr: np.ndarray) -> str:
    """What a summary says of these `errors`, given the parameters' standard errors."""
    with np.errstate(all="ignore"):
        share = np.nan_to_num(errors.to_numpy()[:-1] / stderr, posinf=0.0).max(initial=0)
    return (
        f"Approximate fit: the Monte Carlo error is {errors.iloc[-1]:.2g} in the log-likelihood, and at most "
        f"{share:.2g} of a standard error in an estimate. See monte_carlo_error."
    )
