"""The delta method. Any axis of datasets comes first."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, to_host
from jaxmle.problem import trees
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.loop_parts import has_while
from jaxmle.tracing.snapshot import Snapshot, take_snapshot


def derive(
    function: Callable[[Array], Any], estimate: np.ndarray, cov: np.ndarray, is_on_kink: Any = False
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The names, values and standard errors of the entries of `function(estimate)`, a pytree of arrays."""
    names, values, slopes = linearized(function, estimate)
    is_pinned = np.isnan(np.diagonal(cov, 0, -2, -1)) & np.asarray(is_on_kink)[..., None]
    return names, values, np.where(((slopes != 0) & is_pinned[..., None, :]).any(-1), np.nan, propagate(slopes, cov))


def linearized(function: Callable[[Array], Any], estimate: np.ndarray) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The names and values of the entries of `function(estimate)`, and their slopes (..., entries, parameters)."""
    *batch, size = estimate.shape
    names, (program, _, captured) = trace_named(function, [np.zeros(size)])
    values, slopes = to_host(compiled(_with_slopes, program)(estimate.reshape(-1, size), captured))
    return names, values.reshape(*batch, -1), slopes.reshape(*batch, -1, size)


def trace_named(function: Callable[..., Any], arguments: list[np.ndarray]) -> tuple[list[str], Snapshot]:
    """The program for one vector of all the results, and their names."""
    names: list[str] = []

    def flat(*arrays: Array) -> Array:
        labels, leaves, _ = trees.flatten(function(*arrays), "value", lambda _: False)
        if not leaves:
            raise ValueError("The function given to derive must return a number, an array, or a dict of them.")
        leaves = [jnp.asarray(leaf, float) for leaf in leaves]
        names[:] = [
            trees.indexed(label, index)
            for label, leaf in zip(labels, leaves, strict=True)
            for index in np.ndindex(leaf.shape)
        ]
        return jnp.concatenate([leaf.ravel() for leaf in leaves])

    return names, take_snapshot(flat, arguments, 1, "The function given to derive")


def propagate(slopes: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """Standard errors, conditional on the entries that have none; NaN where nothing else contributes."""
    variances = np.diagonal(cov, 0, -2, -1)[..., None, :]
    slopes = np.where(variances > 0, slopes, 0.0)
    variance = np.maximum(0, (slopes @ np.nan_to_num(cov) * slopes).sum(-1))
    return np.sqrt(np.where((variance == 0) & np.isnan(variances).any(-1), np.nan, variance))


def _with_slopes(program: Any, estimates: Array, captured: list[Array]) -> tuple[Array, Array]:
    """The program's values (datasets, entries) and their Jacobians (datasets, entries, parameters)."""
    # In reverse mode, an infinite slope in an entry on its edge leaves the other slopes alone.
    differentiate = jax.jacfwd if any(map(has_while, program.ops)) else jax.jacrev
    both = differentiate(lambda vector: (program.run([vector, *captured])[0],) * 2, has_aux=True)
    return jax.vmap(both)(estimates)[::-1]
