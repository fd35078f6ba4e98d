"""Trace one entry of a structure's covariance as a program, from which JAX takes the derivatives of all entries."""

from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.covariances.kinds import Correlation, Kind
from jaxmle.numerics.arrays import Array
from jaxmle.problem.constraints import Constraint, Setting
from jaxmle.problem.parameters import Layout
from jaxmle.tracing.program import Program, smooth
from jaxmle.tracing.snapshot import take_snapshot


def entry_program(kind: Kind, layout: Layout, settings: list[Setting], dimensions: int) -> tuple[Program, list[Array]]:
    """The program for a kind on places of so many `dimensions`, and the arrays that it captured."""
    shapes = []
    for entry, setting in zip(layout.entries, settings, strict=True):
        if entry.name != "sd":
            start, lower, upper = (float(numbers.flat[0]) for numbers in setting[:3])
            shapes.append(_Shape(entry.name, entry.constraint, None if len(entry.free) else start, lower, upper))
    if not kind.is_stationary:  # The user's function may read globals that have changed.
        return _trace.__wrapped__(kind.correlation, False, tuple(shapes), dimensions)
    return _trace(kind.correlation, True, tuple(shapes), dimensions)


class _Shape(NamedTuple):
    """What a trace must know of one of a kind's parameters. It lacks the start, so other data share the trace."""

    name: str
    constraint: Constraint
    held: float | None
    lower: float
    upper: float


@lru_cache(64)
def _trace(
    correlation: Correlation | None, has_unit_diagonal: bool, shapes: tuple[_Shape, ...], dimensions: int
) -> tuple[Program, list[Array]]:
    """One entry, from the logarithm of the standard deviation, the free coordinates, and two places."""

    def entry(log_sd: Array, *rest: Array) -> Array:
        (*coordinates, s, t), params = rest, {}
        for name, constraint, held, lower, upper in shapes:
            setting = Setting(np.zeros(()), np.array(lower), np.array(upper), np.zeros((), bool))
            params[name] = constraint.constrain(coordinates.pop(0), setting) if held is None else np.array(held)
        rho = jnp.asarray(correlation(params, s, t) if correlation else 0.0, float)
        if rho.size != 1:
            raise ValueError(f"A kind's function must return one correlation, but returned shape {rho.shape}.")
        return jnp.exp(2 * log_sd) * (jnp.where((s == t).all(), 1.0, rho) if has_unit_diagonal else rho.reshape(()))

    free = sum(shape.held is None for shape in shapes)
    arguments = [np.zeros(())] * (1 + free) + [np.zeros((dimensions,) * (dimensions > 1))] * 2
    with jax.enable_x64():
        program, _, captured = take_snapshot(smooth(entry), arguments, len(arguments), "A kind's function")
    return program, captured
