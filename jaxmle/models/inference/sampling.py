"""Draws of a regression's parameters from their normal approximation, on the scale of the solver's coordinates."""

from collections.abc import Callable

import numpy as np

from jaxmle.inference.draws import Draws, semidefinite_root
from jaxmle.inference.latents import NormalApproximation
from jaxmle.models.fits.estimates import basis_coefficients
from jaxmle.models.inference.degrees import with_errors
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.inference.uncertainty import RegressionUncertainty
from jaxmle.progress import checkpoint
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.solve import wide_effects
from jaxmle.solver.newton import MOST_DENSE


def regression_draws(
    uncertainty: RegressionUncertainty,
    latents: Callable[[], NormalApproximation],
    count: int,
    rng: np.random.Generator,
) -> Draws:
    """For one response or many. An estimate that is infinite or undetermined stays so in every draw."""
    parameters, maximum = uncertainty.parameters, with_errors(uncertainty.model, uncertainty.solution)[0]
    noise = rng.standard_normal((*maximum.status.shape, maximum.root.shape[-1], count))
    moved = lambda root: np.moveaxis(np.nan_to_num(root, posinf=0.0, neginf=0.0) @ noise, -1, 0)
    fitted = [np.asarray(part.values) for part in uncertainty.components]
    moves, of_basis = moved(maximum.root), moved(basis_coefficients(parameters, maximum)[1])
    if maximum.wide is not None:
        of_basis[:, parameters.dense :] += _wide_draws(uncertainty.fitted(), count, rng)
    change = (parameters.transform @ of_basis.reshape(count * maximum.status.size, -1).T).T
    by_path = {part.path: values for part, values in zip(uncertainty.components, fitted, strict=True)}
    coefficients = np.concatenate([by_path[path,] for path in parameters.coefficients], -1)
    modes = None if maximum.latents is None else latents().draws(moves, rng)[:, -len(maximum.latents) :]
    z = maximum.z + moves
    assert maximum.axes is not None
    # No errors are wanted, but a point that has some knows its edges.
    point = ModelPoint(z, maximum.axes, maximum.side + 0 * z, np.zeros((0, *z.shape)), modes)
    with np.errstate(all="ignore"):
        parts = parameters.components(point, coefficients + change.reshape(count, *coefficients.shape), None)
    leaves = [np.where(np.isfinite(value), part.values, value) for part, value in zip(parts, fitted, strict=True)]
    spreads = lambda: uncertainty.reported.tabled([np.asarray(part.spread) for part in uncertainty.components])
    return Draws(leaves, lambda: moved(np.moveaxis(spreads(), 0, -1)))


def _wide_draws(fitted: Fitted, count: int, rng: np.random.Generator) -> np.ndarray:
    """Departures of the coefficients of factors with very many levels, given the coordinates."""
    posterior, wide = fitted.posterior, wide_effects(fitted.solver.model, fitted.posterior)
    if fitted.wide_scores is not None:  # A sandwich has no sparse root.
        if len(wide) > MOST_DENSE:
            raise ValueError(f"After robust(), sample takes fixed factors of at most {MOST_DENSE:,} levels in all.")
        cov = fitted.times_given(1.0 * (wide[:, None] == np.arange(posterior.system.size)))[:, wide]
        return rng.standard_normal((count, len(wide))) @ semidefinite_root(cov).T
    draws = np.empty((count, len(wide)))
    for draw in draws:
        checkpoint()
        draw[:] = posterior.departure(rng)[wide]
    return np.sqrt(fitted.scale) * draws
