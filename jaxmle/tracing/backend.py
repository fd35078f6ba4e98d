"""Where programs run, how much work each is, and what XLA's compiler for the CPU needs to be told about it."""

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


def platform_of(device: Any) -> str:
    return str(device.platform)


def on_cpu(device: Any = None) -> bool:
    """Whether a device, or else the default one, is a CPU."""
    return platform_of(device or devices()[0]) == "cpu"


def host_devices() -> list[Any]:
    """The devices for work that stays on the host. If JAX was started without its CPU, they are the accelerators."""
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.local_devices(backend="cpu")[:1] if has_cpu and not on_cpu() else devices()


def free_bytes() -> int | None:
    """The free memory of the fullest device, or None if the devices do not report it."""
    reports = (device.memory_stats() or {} for device in devices())
    return min((r["bytes_limit"] - r["bytes_in_use"] for r in reports if "bytes_limit" in r), default=None)


def cpu_options(jaxpr: Jaxpr, is_hot: bool) -> dict[str, Any]:
    """Choose the compiler's options for a program, which `is_hot` if it loops over much data.

    Without optimization, a program of small arrays compiles several times faster and runs little slower.
    """
    if is_hot:
        return {"xla_cpu_prefer_vector_width": 512}
    operations, _, numbers = program_size(jaxpr)
    if numbers > MOST_UNOPTIMIZED * operations * max(1, operations / SHORT_PROGRAM) ** 2:
        return {}
    # JAX 0.10 also has an older code generator, which is quicker still.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 0, **older}


def program_size(jaxpr: Jaxpr) -> tuple[int, int, int]:
    """Count the operations to compile, those to run, and the numbers that they touch.

    A while loop counts as one iteration.
    """
    operations = launches = numbers = 0
    for equation in jaxpr.eqns:
        sizes = [program_size(body) for body in jaxprs_in_params(equation.params)]
        atoms = (*equation.invars, *equation.outvars)
        sizes = sizes or [(1, 1, max((math.prod(getattr(atom.aval, "shape", ())) for atom in atoms), default=0))]
        (compiled, run, touched), length = map(sum, zip(*sizes, strict=True)), equation.params.get("length", 1)
        operations, launches, numbers = operations + compiled, launches + run * length, numbers + touched * length
    return operations, launches, numbers
