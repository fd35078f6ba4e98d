"""Draws from the normal approximation of a hand-written fit, on the scale of its unconstrained coordinates.

The axis of draws comes first, and then any axis of datasets.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmle.inference.latents import NormalApproximation
from jaxmle.problem.constraints import Setting
from jaxmle.problem.parameters import Layout
from jaxmle.results.estimates import Estimates
from jaxmle.solver.solution import Solution


class Draws(NamedTuple):
    """Draws of the leaves of `params`. `changes()` gives their first-order departures, in the order of tables."""

    leaves: list[np.ndarray]
    changes: Callable[[], np.ndarray] | None  # None for very many parameters, which have no conditions


def likelihood_draws(
    layout: Layout,
    solution: Solution,
    estimates: Estimates,
    latents: NormalApproximation | None,
    count: int,
    rng: np.random.Generator,
) -> Draws:
    """From the covariance that the `estimates` hold. With `latents`, the inner coordinates follow the outer ones."""
    assert estimates.cov is not None
    root = semidefinite_root(estimates.cov)
    noise = rng.standard_normal((*root.shape[:-1], count))
    moves = np.moveaxis(in_coordinates(layout, solution, estimates, root) @ noise, -1, 0)
    if latents is None:
        z = solution.at_edges + np.pad(moves, [(0, 0)] * (moves.ndim - 1) + [(0, layout.size - moves.shape[-1])])
    else:
        z = latents.draws(moves[:, : layout.outer], rng)
        z[:, : layout.outer] += solution.at_edges[: layout.outer] - latents.z[: layout.outer]
    changes = lambda: np.moveaxis(np.insert(root @ noise, root.shape[-1], 0, -2)[..., layout.tabled_places, :], -1, 0)
    return Draws(layout.values(z, settings_at(layout, estimates)), changes)


def semidefinite_root(cov: np.ndarray) -> np.ndarray:
    """A root of each covariance, whatever its units and its rank. An entry without a variance gets a row of zeros."""
    cov = np.nan_to_num(cov)
    scale = np.sqrt(np.diagonal(cov, 0, -2, -1).clip(0))[..., None]
    unit = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(cov / unit / unit.mT)
    # The symmetric root does not depend on the signs or the order of the eigenvectors.
    return scale * (vectors * np.sqrt(np.where(values > 1e-13, values, 0))[..., None, :]) @ vectors.mT


def in_coordinates(layout: Layout, solution: Solution, estimates: Estimates, root: np.ndarray) -> np.ndarray:
    """Take a `root` of the estimates' covariance to one of their coordinates'. Those on an edge do not move."""
    assert estimates.cov is not None
    root, is_known = root.copy(), ~np.isnan(np.diagonal(estimates.cov, 0, -2, -1))
    for entry, span, setting in zip(layout.entries, layout.spans, settings_at(layout, estimates), strict=True):
        if entry.is_integrated or not (size := len(entry.free)):
            continue
        is_tied, batch = entry.constraint.min_ndim > 0, solution.status.shape
        units = (np.eye(size) if is_tied else np.ones((1, size))).reshape(-1, *[1] * len(batch), size)
        with np.errstate(all="ignore"):
            at = entry.coordinates(solution.z[..., span], setting)
            slopes = entry.gather(entry.constraint.push(at, entry.scatter(units + np.zeros((*batch, 1)), 0.0), setting))
        slopes = np.moveaxis(np.nan_to_num(slopes), 0, -1) * is_known[..., span, None]  # (..., values, coordinates)
        slopes = slopes * (solution.side[..., None, span] == 0) if is_tied else slopes
        scale = np.where(slopes.any(-1), np.linalg.norm(slopes, axis=-1), np.inf)[..., None]
        slopes, rows = slopes / scale, root[..., span, :] / scale
        root[..., span, :] = np.linalg.pinv(slopes, 1e-13) @ rows if is_tied else slopes * rows
    return root


def settings_at(layout: Layout, estimates: Estimates) -> list[Setting]:
    """Settings that start at the estimates. They give the same map from coordinates to values as those of `init`."""
    arrays = zip(layout.entries, estimates.values, estimates.lower, estimates.upper, strict=True)
    return [Setting(value, lower, upper, entry.fixed) for entry, value, lower, upper in arrays]
