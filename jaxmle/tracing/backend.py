"""Where programs run, and what XLA's compiler for the CPU needs to be told about each."""

import math
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

# Up to this many numbers for an average operation, calling the operations costs more than their arithmetic.
MOST_UNOPTIMIZED = 200
# Optimizing takes longer for each operation past this many, so a longer program needs more numbers to repay it.
SHORT_PROGRAM = 1000


def devices() -> list[Any]:
    """This process's devices, or the one that the user chose with `jax.default_device`."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen) if chosen is None or isinstance(chosen, str) else [chosen]


def on_cpu() -> bool:
    return devices()[0].platform == "cpu"


def cpu_options(jaxpr: Jaxpr, is_hot: bool) -> dict[str, Any]:
    """Choose the compiler's options for a program, which `is_hot` if it loops over much data.

    Without optimization, a program of small arrays compiles several times faster and runs little slower.
    """
    if is_hot:
        return {"xla_cpu_prefer_vector_width": 512}
    operations, numbers = _size(jaxpr)
    if numbers > MOST_UNOPTIMIZED * operations * max(1, operations / SHORT_PROGRAM) ** 2:
        return {}
    # JAX 0.10 also has an older code generator, which is quicker still.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 0, **older}


def _size(jaxpr: Jaxpr) -> tuple[int, int]:
    """Count the operations to compile, and the numbers that they touch. A while loop counts as one iteration."""
    operations = numbers = 0
    for equation in jaxpr.eqns:
        sizes = [_size(body) for body in jaxprs_in_params(equation.params)]
        atoms = (*equation.invars, *equation.outvars)
        sizes = sizes or [(1, max((math.prod(getattr(atom.aval, "shape", ())) for atom in atoms), default=0))]
        operations += sum(count for count, _ in sizes)
        numbers += sum(touched for _, touched in sizes) * equation.params.get("length", 1)
    return operations, numbers
