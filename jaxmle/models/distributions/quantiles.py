"""Likelihood intervals for the quantiles and tail probabilities of a fitted distribution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.families.base import Family
from jaxmle.inference.ends import Canonical, Surfaces
from jaxmle.numerics.arrays import Array
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program
from jaxmle.tracing.snapshot import take_snapshot


def of_points(
    surfaces: Surfaces, family: type[Family], names: list[str], known: Any, what: str, points: Array
) -> Surfaces:
    """`surfaces`, with the family's `"quantile"` or `"survival"` at `points` as the quantities to profile.

    The quantities that come in are the family's parameters, in the order of `names`.
    """

    def quantities(*arguments: Array) -> Array:
        member = family(**dict(zip(names, surfaces.quantities(*arguments), strict=True)), **known)
        return member.quantile(points) if what == "quantile" else jnp.exp(member.logsf(points))

    return surfaces._replace(quantities=quantities)


def canonical(surfaces: Surfaces, family: type[Family], names: list[str], x: Array, weights: Array) -> Canonical:
    """Fraser and Reid's local canonical parameter, for the small-sample correction of a likelihood interval.

    It holds the log-likelihood's slopes in the data, along the directions in which the data would move with each fitted
    coordinate. `x` and `weights` have a row per dataset.
    """
    arguments = [surfaces.task.z[:, 0], *(array[0] for array in surfaces.inputs)]
    program, _, captured = take_snapshot(surfaces.quantities, arguments, len(arguments), "quantities")
    static: tuple[Any, ...] = program, family, tuple(names)
    inputs = [*surfaces.inputs, *captured]
    flags = [True] * len(surfaces.inputs) + [False] * len(captured)
    directions = Batch(compiled(_directions, *static), (x, inputs), (True, flags), calls=1)(
        np.arange(len(x)), surfaces.task.z
    )
    return Batch(compiled(_slopes, *static), (x, directions.T * weights[:, None], inputs), (True, True, flags))


def _members(program: Program, family: type[Family], names: tuple[str, ...], inputs: Any) -> Callable[[Array], Family]:
    return lambda z: family(**dict(zip(names, program.run([z, *inputs])[0], strict=True)))


def _directions(program: Program, family: type[Family], names: tuple[str, ...], z: Array, data: Any) -> Array:
    """How each value moves with each coordinate if it keeps its probability, read from its smaller tail."""
    x, member = data[0], _members(program, family, names, data[1])
    (below, above), (of_below, of_above) = member(z).log_tails(x), jax.jacfwd(lambda z: member(z).log_tails(x))(z)
    ratio = jnp.exp(jnp.minimum(below, above) - member(z).logpdf(x))
    return jnp.where((below < above)[:, None], -of_below, of_above) * ratio[:, None]


def _slopes(program: Program, family: type[Family], names: tuple[str, ...], z: Array, data: Any) -> tuple[Array, Array]:
    """The canonical parameter at `z`, and its Jacobian."""
    (x, directions, _), member = data, _members(program, family, names, data[2])
    slopes = lambda z: (directions @ jax.jvp(member(z).logpdf, (x,), (jnp.ones_like(x),))[1],) * 2
    return jax.jacfwd(slopes, has_aux=True)(z)[::-1]
