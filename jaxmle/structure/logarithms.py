"""Cancel a logarithm against the exponential or the logistic function that made its argument.

`poisson.logpmf(y, exp(η))` is y log(exp η) - exp η + constant, and its derivatives of every order are short once the
first term is y η. Left as it is, the fourth derivative goes through dozens of arrays of the rows' length. The values
are the same, except that they stay finite where the exponential would underflow or the probability round to 1.
"""

from collections.abc import Callable
from functools import cache, lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import logistic_p

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.elementary import softplus
from jaxmle.structure.rewriting import retraced
from jaxmle.tracing.compiled import MOST_PROGRAMS
from jaxmle.tracing.program import Op, Program, flatten
from jaxmle.tracing.substitutes import apply

# Computes an array from the program's values so far, by number.
Computation = Callable[[dict[int, Array]], Array]


@lru_cache(MOST_PROGRAMS)
def with_logarithms_cancelled(program: Program) -> Program:
    """The same function of the parameters, the latents and further inputs, without such logarithms."""
    moving = program.downstream([0, 1])

    def logarithm(value: int, of_sum: bool, sign: int = 1) -> Computation | None:
        """A formula for log(sign × value), or if `of_sum` for log(1 + sign × value), where it cancels something."""
        if value not in moving or (op := program.makers.get(value)) is None:
            return None
        first, fixed = op.inputs[0], [k for k in op.inputs if k not in moving]
        if op.name == "exp" and (of_sum, sign) == (False, 1):
            return lambda values: values[first]
        if op.primitive is logistic_p and sign == (-1 if of_sum else 1):
            return lambda values: -softplus(-sign * values[first])
        if op.name == "neg":
            return logarithm(first, of_sum, -sign)
        plain = lambda k: lambda values: (jnp.log1p if of_sum else jnp.log)(sign * values[k])
        if op.name == "broadcast_in_dim" and (small := logarithm(first, of_sum, sign)):
            return lambda values: op.bind(small(values))[0]
        if op.name == "mul" and len(fixed) == 1 and not of_sum:  # as by an exposure
            inner = logarithm(sum(op.inputs) - fixed[0], False)
            return inner and (lambda values: inner(values) + plain(fixed[0])(values))
        if op.name == "select_n":
            cases = [logarithm(k, of_sum, sign) if k in moving else plain(k) for k in op.inputs[1:]]
            if all(cases) and not moving.isdisjoint(op.inputs[1:]):
                return lambda values: op.bind(values[first], *(case(values) for case in cases if case))[0]
        return None

    logs = [op for op in program.ops if op.rule in _logarithms()]
    formulas = {op.outputs[0]: logarithm(op.inputs[0], _logarithms()[op.rule]) for op in logs}
    if not any(formulas.values()):
        return program

    def run(*inputs: Array) -> Array:
        values = dict(enumerate(inputs)) | program.literals

        def cancelled(op: Op, *operands: Array) -> list[Array]:
            formula = formulas.get(op.outputs[0])
            results = [formula(values)] if formula else op.bind(*operands)
            values.update(zip(op.outputs, results, strict=True))
            return results

        return program.run(inputs, cancelled)[0]

    return retraced(run, *program.input_types).without_repeats()


@cache
def _logarithms() -> dict[object, bool]:
    """The derivative rules of what `apply` runs for `log` and `log1p`, and whether each is the latter's."""
    one = np.ones((), np.float32)
    traced = lambda function: flatten(jax.make_jaxpr(function)(one))[0]
    plain = traced(lambda x: jax.lax.log1p(jax.lax.log(x)))
    return {op.rule: k > 0 for k, op in enumerate(traced(lambda x: plain.run([x], apply)).ops)}
