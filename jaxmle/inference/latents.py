"""The delta method for functions of latents, which err by their own conditional error and by the parameters'."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmle.inference.delta import trace_named
from jaxmle.inference.source import Source
from jaxmle.numerics.arrays import Array
from jaxmle.objective.model import Arguments, Sums, TracedModel
from jaxmle.objective.terms import SumPart
from jaxmle.problem.constraints import Setting
from jaxmle.problem.parameters import Layout
from jaxmle.progress import checkpoint
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program

# The most for the number of values times the number of latents, in all and at once.
MOST_SLOPES, SLOPES_AT_ONCE = 4e9, 2**21


@dataclass(frozen=True)
class NormalApproximation:
    """The normal approximation of a fit's parameters and latents together. It holds numbers only, and so pickles."""

    layout: Layout
    settings: Sequence[Setting]
    z: np.ndarray
    root: np.ndarray  # of the parameters' covariance
    solve: Callable[[np.ndarray], np.ndarray]  # rows, times the latents' covariance given the parameters
    path: np.ndarray  # the slopes of the latents' mode, with a row for each parameter

    @classmethod
    def of(cls, source: Source) -> "NormalApproximation":
        problem, z = source.problem, np.asarray(source.solution.z)
        given = given_parameters(problem.model, problem.arguments(), source.engine, z)
        return cls(problem.layout, problem.settings, z, np.asarray(source.solution.root), *given)

    def derive(self, function: Callable[[Any], Any]) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The names, values and standard errors of `function(params)`. Parameters on an edge are taken as known."""
        layout, z, outer = self.layout, self.z, self.layout.outer
        names, (program, _, captured) = trace_named(
            lambda z: function(layout.structure.unflatten(layout.values(z, self.settings))), [z]
        )
        if len(names) * len(z) > MOST_SLOPES:
            raise ValueError(f"{len(names):,} functions of {len(z):,} unknowns are too many. Derive fewer at a time.")
        at_once = min(len(names), max(1, SLOPES_AT_ONCE // len(z)))
        slopes_of, variances = compiled(_slopes, program).given(z, captured, calls=1), []
        for first in range(0, len(names), at_once):
            checkpoint()
            values, slopes = slopes_of(np.arange(first, first + at_once))
            of_latents = slopes[:, outer:]
            passed_on = (slopes[:, :outer] + of_latents @ self.path.T) @ self.root
            variances.append((self.solve(of_latents) * of_latents).sum(1) + np.square(passed_on).sum(1))
        return names, np.array(values), np.sqrt(np.concatenate(variances)[: len(names)])


def given_parameters(
    model: TracedModel, arguments: Arguments, sums: Sums, z: np.ndarray
) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    """The `solve` and `path` of a `NormalApproximation`, at coordinates `z` whose inner ones are at their mode."""
    t, u = z[: model.outer], z[model.outer :]
    if laplace := model.laplace(arguments):
        return laplace.conditional(t, u)
    information = -model.total(sums, SumPart.derivatives, z)[2][len(t) :]
    cov = np.linalg.inv(information[:, len(t) :])
    return partial(_times, cov), -information[:, : len(t)].T @ cov


def side_by_side(derived: Mapping[Any, tuple[Any, ...]], count: int) -> tuple[list[str], np.ndarray, np.ndarray]:
    """What `derive` has found for some of `count` datasets, by position, with a row for each; NaN for the others."""
    names = next(iter(derived.values()))[0] if derived else []
    columns = np.full((2, count, len(names)), np.nan)
    for k, (_, *values_and_errors) in derived.items():
        columns[:, k] = values_and_errors
    return names, columns[0], columns[1]


def _times(cov: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return rows @ cov


def _slopes(program: Program, which: Array, z: Array, captured: list[Array]) -> tuple[Array, Array]:
    values, transposed = jax.vjp(lambda z: program.run([z, *captured])[0], z)
    return values, jax.vmap(transposed)(1.0 * (which[:, None] == np.arange(len(values))))[0]
