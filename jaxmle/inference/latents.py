"""The delta method for functions of latents, which err by their own conditional error and by the parameters'."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmle.inference.delta import trace_named
from jaxmle.inference.source import Source
from jaxmle.numerics.arrays import Array
from jaxmle.objective.terms import Part
from jaxmle.progress import checkpoint
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program

# The most for the number of values times the number of latents, in all and at once.
MOST_SLOPES, SLOPES_AT_ONCE = 4e9, 2**21


def derive_with_latents(source: Source, function: Callable[[Any], Any]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The names, values and standard errors. Parameters on an edge are taken as known."""
    layout, settings, solution = source.problem.layout, source.problem.settings, source.solution
    z, outer = np.asarray(solution.z), layout.outer
    names, (program, _, captured, rules) = trace_named(
        lambda z: function(layout.structure.unflatten(layout.values(z, settings))), [z]
    )
    if len(names) * len(z) > MOST_SLOPES:
        raise ValueError(f"{len(names):,} functions of {len(z):,} unknowns are too many. Derive fewer at a time.")
    (solve, path), turn = _conditional(source), min(len(names), max(1, SLOPES_AT_ONCE // len(z)))
    slopes_of, variances = compiled(_slopes, program, rules).given(z, captured, calls=1), []
    for first in range(0, len(names), turn):
        checkpoint()
        values, slopes = slopes_of(np.arange(first, first + turn))
        passed_on = (slopes[:, :outer] + slopes[:, outer:] @ path.T) @ solution.root
        variances.append((solve(slopes[:, outer:]) * slopes[:, outer:]).sum(1) + np.square(passed_on).sum(1))
    return names, np.array(values), np.sqrt(np.concatenate(variances)[: len(names)])


def _conditional(source: Source) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    """A product with the inner coordinates' conditional covariance, and the slopes of their mode."""
    model, z = source.problem.model, source.solution.z
    t, u = z[: model.outer], z[model.outer :]
    if laplace := model.laplace(source.problem.arguments()):
        return laplace.conditional(t, u)
    information = -model.total(source.engine, Part.derivatives, z)[2][len(t) :]
    cov = np.linalg.inv(information[:, len(t) :])
    return lambda rows: rows @ cov, -information[:, : len(t)].T @ cov


def _slopes(program: Program, _: Any, which: Array, z: Array, captured: list[Array]) -> tuple[Array, Array]:
    values, pull_back = jax.vjp(lambda z: program.run([z, *captured])[0], z)
    return values, jax.vmap(pull_back)(1.0 * (which[:, None] == np.arange(len(values))))[0]
