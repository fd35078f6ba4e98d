"""Whether a program is a polynomial of low degree in some of its inputs."""

import math

from jaxmle.tracing.program import Program


def degree(program: Program, *sources: int) -> float:
    """Bound the degree of the first output in the inputs numbered `sources`; infinity unless it is a polynomial."""
    degrees = dict.fromkeys(sources, 1.0)
    for op in program.ops:
        if not (moving := [k for k, value in enumerate(op.inputs) if value in degrees]):
            continue
        of_inputs = [degrees[op.inputs[k]] for k in moving]
        if op.facts.is_linear(moving):
            of_result = max(of_inputs)
        elif all(op.facts.is_linear([k]) for k in moving):
            of_result = sum(of_inputs)
        elif op.name in ("square", "integer_pow") and (power := op.params.get("y", 2)) > 0:
            of_result = power * of_inputs[0]
        else:
            of_result = math.inf
        degrees |= dict.fromkeys(op.outputs, of_result)
    return degrees.get(program.outputs[0], 0.0)
