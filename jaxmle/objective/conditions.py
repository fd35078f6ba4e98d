"""Evaluate traced conditions on the parameters, with their derivatives, for the members of a batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.problem.constraints import Setting
from jaxmle.problem.parameters import Layout
from jaxmle.problem.restraints import Restraints, count_equalities
from jaxmle.solver.feasible import Conditions, ConditionValues
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program
from jaxmle.tracing.snapshot import take_snapshot

# About how often a fit evaluates its conditions.
_USUAL_CALLS = 40


class TracedConditions(NamedTuple):
    """A program from the coordinates, some arrays of each dataset's, and `captured` ones, to the conditions' values."""

    program: Program
    captured: list[Array]
    names: Sequence[str]

    @classmethod
    def of(cls, function: Callable[..., Array], arguments: Sequence[Any], names: Sequence[str]) -> "TracedConditions":
        """Trace `function(z, *arrays)` at such `arguments`. It may fill in the `names`."""
        program, _, captured = take_snapshot(function, arguments, len(arguments), "equal or nonnegative")
        return cls(program, [np.array(array) for array in captured], names)

    def given(self, arrays_of: Callable[[np.ndarray, Any], Sequence[Array]]) -> Conditions:
        """For the solver. `arrays_of(datasets, aux)` gives the program's further arrays, with the datasets last."""
        batch = Batch(compiled(_expand, self.program), self.captured, [False] * len(self.captured), None, _USUAL_CALLS)

        def expand(datasets: np.ndarray, z: np.ndarray, aux: Any, multipliers: np.ndarray) -> ConditionValues:
            results = batch(np.arange(len(z)), z.T, multipliers.T, list(arrays_of(datasets, aux)))
            return ConditionValues(*(np.moveaxis(result, -1, 0) for result in results))

        return Conditions(expand, count_equalities(self.names), len(self.names), self.names.__getitem__)

    def at_settings(self, layout: Layout, settings: Sequence[Setting]) -> Conditions:
        """For a hand-written model, whose `settings` may have a first axis of datasets."""
        return self.given(partial(_settings_of, layout, settings))


def trace_conditions(restraints: Restraints, layout: Layout) -> TracedConditions:
    """Trace a hand-written model's conditions from its outer coordinates and its parameters' settings."""
    names: list[str] = []

    def of_coordinates(z: Array, *arrays: Array) -> Array:
        settings = layout.settings_from(arrays)
        values = layout.values(jnp.concatenate([z, *arrays[3 * len(settings) :]]), settings)
        return restraints.conditions(layout.structure.unflatten(values), names)

    arguments = [np.zeros(layout.outer), *(np.zeros(entry.shape) for entry in layout.entries for _ in range(3))]
    inner = np.zeros(layout.size - layout.outer)
    traced = TracedConditions.of(lambda *given: of_coordinates(*given, inner), arguments, names)
    if len(inner) and _reads_inner(restraints, layout):
        raise ValueError(
            "equal and nonnegative cannot read latent() values, or those that reml integrates out: these have no "
            "estimate to constrain. Drop reml, or build the constraint into loglik."
        )
    return traced


def _reads_inner(restraints: Restraints, layout: Layout) -> bool:
    of_leaves = lambda *leaves: restraints.conditions(layout.structure.unflatten(leaves), [])
    used = take_snapshot(of_leaves, [np.zeros(entry.shape) for entry in layout.entries], 0, "equal or nonnegative")[1]
    return any(layout.entries[k].is_integrated for k in used)


def _settings_of(layout: Layout, settings: Sequence[Setting], datasets: np.ndarray, _: Any) -> list[Array]:
    """The start and the bounds of each parameter, with a last axis for the `datasets`."""
    return [
        np.moveaxis(array[datasets], 0, -1)
        if np.ndim(array) > len(entry.shape)
        else np.broadcast_to(np.asarray(array)[..., None], (*entry.shape, len(datasets)))
        for entry, setting in zip(layout.entries, settings, strict=True)
        for array in setting[:3]
    ]


def _expand(
    program: Program, z: Array, multipliers: Array, arrays: list[Array], captured: list[Array]
) -> ConditionValues:
    def with_slopes(z: Array) -> tuple[tuple[Array, Array], Array]:
        values, transposed = jax.vjp(lambda z: program.run([z, *arrays, *captured])[0], z)
        return (values, transposed(multipliers)[0]), values

    (slopes, curvature), values = jax.jacfwd(with_slopes, has_aux=True)(z)
    return ConditionValues(values, slopes, curvature)
