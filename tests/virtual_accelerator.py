"""Let CPU devices stand in for accelerators, in a process that has not yet started JAX's backend."""

import jax

from jaxmle.tracing import backend, lapack


def install():
    """Device 0 stays the host. Devices 1 and 2 pass for GPUs, and device 1 is the default."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 3)
    jax.config.update("jax_default_device", jax.devices()[1])
    backend.platform_of = lambda device: "gpu" if device.id else "cpu"
    lapack.on_cpu = lambda: True  # The CPU's LAPACK still runs, and needs its batches made safe.
