"""Keep a Hessian sparse where a few sums of many latents, such as their mean, enter a nonlinear function.

Each such sum g(u) becomes an unknown x, tied to it by a multiplier: F(u) = f(u, g(u)) gives way to the Lagrangian
f(u, x) + λ'(g(u) - x). Its Hessian is sparse but for the rows of x and λ. That Hessian has the determinant of F's up
to its sign, and the inverse of F's as a block of its own, so Laplace's formulas hold for it as they stand.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.structure.rewriting import retraced
from jaxmle.tracing.compiled import MOST_PROGRAMS
from jaxmle.tracing.program import Op, Program

# A sum of fewer terms is cheaper as a dense block. So is a whole model of fewer latents.
FEWEST_TERMS, FEWEST_LATENTS = 32, 100
MOST_SUMS = 256


class Lagrangian(NamedTuple):
    """A joint objective in which `sums` long sums of the latents have become further unknowns."""

    joint: Program  # takes the latents, then the sums and then their multipliers
    completion: Program | None  # gives those from the latents
    sums: int


@lru_cache(MOST_PROGRAMS)
def lagrangian(program: Program) -> Lagrangian:
    """Rewrite a program of the parameters, the latents and further inputs. It stays as it is unless that pays."""
    (latents,), cuts = program.slots[1].shape, _wide_sums(program)
    shapes = [program.slots[k].shape for k in cuts]
    ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    if not (count := ends[-1]) or count > min(MOST_SUMS, latents / 4) or latents < FEWEST_LATENTS:
        return Lagrangian(program, None, 0)

    def run(inputs: Sequence[Array], x: Array, merge: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
        """Return the objective, with `merge(sum, x)` in the place of each sum, and the sums as one vector."""
        sums = []

        def apply(op: Op, *values: Array) -> list[Array]:
            results = op.bind(*values)
            if op.outputs[0] not in cuts:
                return results
            sums.append(results[0].ravel())
            return [merge(results[0], x[ends[len(sums) - 1] : ends[len(sums)]].reshape(results[0].shape))]

        return program.run(inputs, apply)[0], jnp.concatenate(sums)

    def joint(t: Array, w: Array, *inputs: Array) -> Array:
        u, x, multipliers = w[:latents], w[latents:-count], w[-count:]
        value, sums = run([t, u, *inputs], x, lambda _, unknown: unknown)
        return value + (multipliers * (sums - x)).sum()

    def completion(*inputs: Array) -> Array:
        multipliers, sums = jax.grad(lambda x: run(inputs, x, jnp.add), has_aux=True)(jnp.zeros(count))
        return jnp.concatenate([inputs[1], sums, multipliers])

    t, u, *rest = program.input_types
    extended = u.update(shape=(latents + 2 * count,))
    return Lagrangian(retraced(joint, t, extended, *rest), retraced(completion, t, u, *rest), count)


def _wide_sums(program: Program) -> list[int]:
    """The short arrays of long sums of the latents, where they go on into an operation that is not linear."""
    moving = program.downstream([1], blocked_by=["stop_gradient"])
    curving: set[int] = set()  # the values that go on into an operation that is not linear
    sums = []
    for op in reversed(program.ops):
        flags = [k in moving for k in op.inputs]
        if op.name == "stop_gradient" or not any(flags):
            continue
        if op.name in ("reduce_sum", "dot_general", "scatter-add") and op.outputs[0] in curving:
            size, shapes = program.slots[op.outputs[0]].size, [program.slots[k].shape for k in op.inputs]
            summed = op.params["dimension_numbers"][0][0] if op.name == "dot_general" else None
            terms = math.prod(shapes[-1]) / size if summed is None else math.prod(shapes[0][axis] for axis in summed)
            if terms > max(FEWEST_TERMS, 2 * size):
                sums.append(op.outputs[0])
        if not curving.isdisjoint(op.outputs) or _curves(op, flags):
            curving.update(op.inputs)
    return sums[::-1]


def _curves(op: Op, is_moving: Sequence[bool]) -> bool:
    """Whether an operation is nonlinear in the inputs that `is_moving` marks."""
    if op.name != "custom_jvp_call":
        return any(is_moving) and not op.facts.is_linear([k for k, flag in enumerate(is_moving) if flag])
    moving = op.bodies[0].downstream(k for k, flag in enumerate(is_moving) if flag)
    return any(_curves(inner, [k in moving for k in inner.inputs]) for inner in op.bodies[0].ops)
