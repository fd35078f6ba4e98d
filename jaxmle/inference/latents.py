"""The delta method for functions of latents, which err by their own conditional error and by the parameters'."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.inference.delta import trace_named
from jaxmle.inference.source import Source
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.laplace import InnerCovariance
from jaxmle.objective.model import Arguments, Sums, TracedModel
from jaxmle.objective.terms import SumPart
from jaxmle.problem.constraints import Setting
from jaxmle.problem.parameters import Layout
from jaxmle.progress import checkpoint
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program

# The most for the number of values times the number of latents, in all and at once.
MOST_SLOPES, SLOPES_AT_ONCE = 4e9, 2**21


@immutable()
class NormalApproximation:
    """The normal approximation of a fit's parameters and latents together. It can be pickled."""

    layout: Layout
    settings: Sequence[Setting]
    z: np.ndarray
    root: np.ndarray  # of the parameters' covariance
    covariance: "InnerCovariance | DenseCovariance"  # of the latents, given the parameters
    path: np.ndarray  # the slopes of the latents' mode, with a row for each parameter
    joint: tuple[TracedModel, Arguments] | None = None  # the log-likelihood, which a pickle leaves out

    @classmethod
    def of(cls, source: Source) -> "NormalApproximation":
        problem, z = source.problem, np.asarray(source.solution.z)
        given = given_parameters(*(joint := (problem.model, problem.arguments())), source.engine, z)
        return cls(problem.layout, problem.settings, z, np.asarray(source.solution.root), *given, joint)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"joint": None}

    def draws(self, moves: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """All the coordinates, with the outer ones moved by each row of `moves`, and the inner drawn given those."""
        z, outer = np.empty((len(moves), len(self.z))), self.layout.outer
        z[:, :outer], step = self.z[:outer] + moves, max(16, SLOPES_AT_ONCE // len(self.z))
        for rows in (slice(first, first + step) for first in range(0, len(moves), step)):
            z[rows, outer:] = self.covariance.draws(rng, len(moves[rows])) + moves[rows] @ self.path + self.z[outer:]
        return z

    def derive(
        self, function: Callable[[Any], Any], bias_correct: bool = False
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The names, values and standard errors of `function(params)`. Parameters on an edge are taken as known.

        The values are at the latents' mode, or with `bias_correct` the conditional means.
        """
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
            variances.append((self.covariance(of_latents) * of_latents).sum(1) + np.square(passed_on).sum(1))
        if bias_correct:
            from jaxmle.inference.means import conditional_means  # SciPy's sparse matrices are slow to import.

            if self.joint is None:
                raise ValueError("bias_correct needs the log-likelihood, which a pickle does not hold. Fit again.")
            values = conditional_means(*self.joint, z, program, captured)
        return names, np.array(values), np.sqrt(np.concatenate(variances)[: len(names)])


class DenseCovariance(NamedTuple):
    """The counterpart of `InnerCovariance` for inner coordinates that are few, or have no structure."""

    matrix: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.matrix

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.standard_normal((count, len(self.matrix))) @ np.linalg.cholesky(self.matrix).T


def given_parameters(
    model: TracedModel, arguments: Arguments, sums: Sums, z: np.ndarray
) -> tuple[InnerCovariance | DenseCovariance, np.ndarray]:
    """The `covariance` and `path` of a `NormalApproximation`, at coordinates `z` whose inner ones are at their mode."""
    t, u = z[: model.outer], z[model.outer :]
    if laplace := model.laplace(arguments):
        return laplace.conditional(t, u)
    information = -model.total(sums, SumPart.derivatives, z)[2][len(t) :]
    cov = np.linalg.inv(information[:, len(t) :])
    return DenseCovariance(cov), -information[:, : len(t)].T @ cov


def side_by_side(derived: Mapping[Any, tuple[Any, ...]], count: int) -> tuple[list[str], np.ndarray, np.ndarray]:
    """What `derive` has found for some of `count` datasets, by position, a row for each; NaN for what one lacks."""
    fullest_first = sorted((names for names, _, _ in derived.values()), key=len, reverse=True)
    places = {name: k for k, name in enumerate(dict.fromkeys(name for names in fullest_first for name in names))}
    columns = np.full((2, count, len(places)), np.nan)
    for k, (names, *values_and_errors) in derived.items():
        columns[:, k, [places[name] for name in names]] = values_and_errors
    return list(places), columns[0], columns[1]


def _slopes(program: Program, which: Array, z: Array, captured: list[Array]) -> tuple[Array, Array]:
    values, transposed = jax.vjp(lambda z: program.run([z, *captured])[0], z)
    return values, jax.vmap(transposed)(1.0 * (which[:, None] == np.arange(len(values))))[0]
