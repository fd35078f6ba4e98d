"""Draws of a result's parameters and latents. The axis of draws comes first, and then any axis of datasets."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmle.inference.draws import Draws
from jaxmle.inference.profile import Surface
from jaxmle.numerics.arrays import Array
from jaxmle.problem.options import is_count
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.solver.confined import nearest_feasible
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program
from jaxmle.tracing.snapshot import take_snapshot


def require_draws(n: Any) -> int:
    if not is_count(n, 1):
        raise ValueError(f"The number of draws must be a positive whole number, not {n!r}.")
    return int(n)


def joint_draws(result: Any, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The leaves of `params`, for one fit or many. Those of a dataset without a smooth maximum are NaN."""
    solution, parameters = result._solution, result._parameters
    is_smooth = np.asarray(solution.converged & ~solution.is_on_kink)
    if not is_smooth.ndim:
        result._require_maximum("be drawn from")
        if not is_smooth:
            raise ValueError("Draws need the likelihood's curvature, which a kink hides. Use bootstrap().")
    elif result._is_confined or any(entry.is_latent for entry in parameters.layout.entries):
        return gathered(parameters, len(is_smooth), count, _of_members(result, is_smooth, count, rng))
    draws = result._estimator.draws(solution, result._estimates, result._uncertainty, count, rng)
    leaves = draws.leaves
    if result._is_confined:
        leaves = _confined(draws, parameters, result._estimator.surface(solution), result._columns[1])
    if is_smooth.all():
        return leaves
    return [np.where(is_smooth.reshape(-1, *[1] * (leaf.ndim - 2)), leaf, np.nan) for leaf in leaves]


Part = tuple[np.ndarray, ParameterMap, list[np.ndarray]]  # some datasets, their parameters, and the draws of those


def gathered(parameters: ParameterMap, datasets: int, count: int, parts: Iterator[Part]) -> list[np.ndarray]:
    """Join the draws of some datasets at a time, with NaN for a parameter or a latent that one lacks."""
    entries, places = parameters.layout.entries, {name: k for k, name in enumerate(parameters.names)}
    tabled = np.full((count, datasets, len(places)), np.nan)
    latents = [np.full((count, datasets, *entry.shape), np.nan) for entry in entries if entry.is_latent]
    for members, its_parameters, leaves in parts:
        values = its_parameters.tabled(leaves).reshape(count, len(members), -1)
        tabled[:, members[:, None], [places[name] for name in its_parameters.names]] = values
        found = [pair for pair in zip(its_parameters.layout.entries, leaves, strict=True) if pair[0].is_latent]
        for whole, (entry, leaf) in zip(latents, found, strict=True):
            within = whole[tuple(map(slice, (count, datasets, *entry.shape)))]
            within[:, members] = leaf.reshape(count, len(members), *entry.shape)
    return parameters.leaves_at(tabled, latents)


def _of_members(fits: Any, is_wanted: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[Part]:
    for k in np.flatnonzero(is_wanted):
        yield np.array([k]), (fit := fits[k])._parameters, joint_draws(fit, count, rng)


def _confined(draws: Draws, parameters: ParameterMap, surface: Surface, stderr: np.ndarray) -> list[np.ndarray]:
    """Move each draw to the nearest point that meets the fit's conditions, as an estimate from other data would be.

    The draws keep to the conditions that bind only to first order, and know nothing of the others.
    """
    if surface.conditions is None or draws.changes is None:
        return draws.leaves
    program, _, captured = take_snapshot(surface.quantities, [surface.z], 1, "The parameters")
    # The surface has coordinates of its own. Find the moves in those that change the parameters as the draws do.
    slopes = np.nan_to_num(compiled(_slopes, program)(surface.z, captured), posinf=0, neginf=0)
    slopes, has_error = slopes * ~parameters.is_unprofiled[:, None], stderr > 0
    slopes = slopes / (columns := _lengths((slopes[has_error] / stderr[has_error, None]).T))
    rows = _lengths(slopes)
    moves = draws.changes() / rows @ np.linalg.pinv(slopes / rows[:, None], 1e-9).T / columns
    point = surface.evaluate(surface.z, surface.task.aux)
    z = nearest_feasible(surface.conditions, surface.task, point, surface.z, surface.z + moves)
    is_kept = parameters.is_unprofiled | parameters.is_fixed | ~np.isfinite(tabled := parameters.tabled(draws.leaves))
    latents = [leaf for entry, leaf in zip(parameters.layout.entries, draws.leaves, strict=True) if entry.is_latent]
    return parameters.leaves_at(np.where(is_kept, tabled, compiled(_values, program)(z, captured)), latents)


def _lengths(rows: np.ndarray) -> np.ndarray:
    """What to divide each row by, for a length of 1 unless it is zero."""
    return np.where(rows.any(1), np.linalg.norm(rows, axis=1), 1)


def _slopes(program: Program, z: Array, captured: list[Array]) -> Array:
    return jax.jacfwd(lambda z: program.run([z, *captured])[0])(z)


def _values(program: Program, points: Array, captured: list[Array]) -> Array:
    return jax.vmap(lambda z: program.run([z, *captured])[0])(points)
