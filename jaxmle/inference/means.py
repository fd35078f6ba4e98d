"""The conditional mean of a function f of latents, by Laplace's approximation (Tierney, Kass and Kadane, 1989).

The mean is the slope of log ∫ exp(F + εf) du at ε = 0. With Σ the inverse of H = -F_uu at the mode û, it is about

    f(û) + tr(f_uu Σ) / 2 - f_u' Σ (log det H)_u / 2.

The first correction is for the curvature of f, and the second for the skewness of F. F + ε'f is one more joint
log-likelihood, with ε for its parameters, so its structure gives Σ just where the trace needs it, for all f at once.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from scipy import sparse

from jaxmle.linalg.cholesky import factorize
from jaxmle.linalg.symbolic import TooLargeError
from jaxmle.numerics.arrays import Array
from jaxmle.objective.joint import Joint
from jaxmle.objective.laplace import LatentStructure
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.structure.colouring import coloured_pattern
from jaxmle.structure.discovery import structure_of, traced_joint
from jaxmle.structure.rewriting import retraced, simplified
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.links import EntangledError
from jaxmle.tracing.program import Program


def conditional_means(
    model: TracedModel, arguments: Arguments, z: np.ndarray, function: Program, captured: Sequence[Array]
) -> np.ndarray:
    """The means of the vector that `function` gives for all the coordinates and the `captured` arrays.

    `z` holds the model's outer coordinates, and then the inner ones at their mode.
    """
    joint, constants, arrays, _ = traced_joint(
        replace(model, quadrature=None), arguments._replace(structure=None), None
    )
    (t, u), epsilon = np.split(z, [model.outer]), np.zeros(function.slots[function.outputs[0]].shape)

    def perturbed(epsilon: Array, u: Array, t: Array, *given: Array) -> Array:
        values = function.run([jax.numpy.concatenate([t, u]), *given[: len(captured)]])[0]
        return joint.run([t, u, *given[len(captured) :]])[0] + (epsilon * values).sum()

    inputs, largest = [t, *captured, *arrays, *constants], max(model.terms.largest, len(epsilon), len(u))
    program = simplified(retraced(perturbed, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (epsilon, u, *inputs))))
    try:
        structure = structure_of(program, [], inputs, [False] * len(inputs), model.fixed_effects, largest, 1)[1]
    except (EntangledError, TooLargeError) as error:
        if len(u) > MOST_DENSE:
            raise ValueError(
                f"For bias_correct, the function ties the {len(u):,} latents together too densely: {error}. Average it "
                "over the draws of sample() instead."
            ) from None
        full = coloured_pattern(sparse.csr_array(np.ones((len(u),) * 2, bool)), np.arange(0), 0)[0]
        structure = LatentStructure(program, None, [], full, np.zeros((0, 0), np.int32))

    if structure.completion:
        u = compiled(Program.run, structure.completion)([epsilon, u, *inputs])[0]
    derivatives = Joint(structure.joint, inputs, structure.pattern, largest, False)
    factor = factorize(structure.pattern.plan, derivatives.expand(epsilon, u)[2])
    with_trace, of_logdet = derivatives.slope(epsilon, u, factor.selected_inverse() / -2)
    return with_trace + compiled(_along, structure.joint)(epsilon, u, factor.solve(of_logdet), inputs)


def _along(program: Program, epsilon: Array, u: Array, shift: Array, inputs: Sequence[Array]) -> Array:
    """The change in f, which is the slope of the program in ε, as u moves by `shift`."""
    return jax.jvp(lambda u: jax.grad(lambda epsilon: program.run([epsilon, u, *inputs])[0])(epsilon), (u,), (shift,))[
        1
    ]
