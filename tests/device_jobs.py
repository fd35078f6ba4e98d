"""Run jobs on an accelerator, and print as JSON what travelled and what ran: python tests/device_jobs.py [NAME ...].

The accelerator is a virtual one, unless JAXMLE_TEST_DEVICE is "real". `test_accelerators.py` judges the measurements.
"""

import json
import math
import os
import re
import sys
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"  # JAX's transfer guard logs each array that leaves the host.

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import virtual_accelerator
from jax.scipy import stats

import jaxmle
from jaxmle.policy import using_policy
from jaxmle.tracing.backend import on_cpu
from jaxmle.tracing.xla import Executable

# A small accelerator, on which these small jobs are large ones.
DEVICE_BYTES = 2**26
SMALL_DEVICE = {"device_bytes": DEVICE_BYTES, "fewest_to_send": 2**14, "launch_numbers": 0}
COMPILED = {"program_cost": -1, "operation_cost": 0}
JOBS = {}


def job(**fields):
    """Register a function that returns a fit to call and the numbers in its data, with changes to the policy."""
    return lambda function: JOBS.setdefault(function.__name__, (function, fields))[0]


def logistic(beta, d):
    eta = d["X"] @ beta
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def logistic_rows(rng, *shape):
    X = rng.normal(size=(*shape, 3))
    return {"X": X, "y": 1.0 * (rng.logistic(size=shape) < X @ [0.5, -1, 0.3])}


def mixed_normals(p, x):
    return jax.nn.logsumexp(stats.norm.logpdf(x[:, None], p[:4], jnp.exp(p[4:])), 1)


MIXTURE_START = np.r_[6.0 * np.arange(4), np.zeros(4)] + 0.2


@job(**COMPILED)
def rows(rng):
    data = logistic_rows(rng, 40_000)
    return lambda: jaxmle.fit(logistic, np.zeros(3), data), 160_000


@job(**COMPILED)
def sharded(rng):
    """Nothing is to be sent, since the rows are on two devices already."""
    devices = [device for device in jax.devices() if not on_cpu(device)][:2]
    with jax.enable_x64():
        by_row = jax.NamedSharding(jax.sharding.Mesh(devices, "rows"), jax.P("rows"))
        x = jax.device_put(rng.normal(3, 1, 100_000), by_row)
    return lambda: jaxmle.fit(lambda mean, x: stats.norm.logpdf(x, mean), 0.0, x), 100_000


@job(**COMPILED, fewest_to_send=0)
def stream(rng):
    batches = [logistic_rows(rng, 500) for _ in range(8)]
    return lambda: jaxmle.fit(logistic, np.zeros(3), jaxmle.stream(lambda: iter(batches))), 16_000


@job(**COMPILED)
def mixture(rng):
    x = rng.normal(6.0 * rng.integers(4, size=100_000))
    return lambda: jaxmle.fit(mixed_normals, MIXTURE_START, x), x.size


@job(**COMPILED)
def many(rng):
    """Newton's steps are taken on the host."""
    data = logistic_rows(rng, 200, 400)
    return lambda: jaxmle.fit_many(logistic, np.zeros(3), data), 320_000


@job(**COMPILED, loop_cost=0)
def many_mixtures(rng):
    """Newton's whole loop is compiled."""
    x = rng.normal(6.0 * (np.arange(100) % 4), size=(400, 100))
    return lambda: jaxmle.fit_many(mixed_normals, MIXTURE_START, x), x.size


@job()
def glm(rng):
    data = logistic_rows(rng, 40_000)
    table = pd.DataFrame(data["X"], columns=list("abc")).assign(y=data["y"])
    return lambda: jaxmle.glm("y ~ a + b + c", table, "binomial").fit(), 200_000


@job(coded_design_work=0, counting_cost=0)
def glm_of_factors(rng):
    table = pd.DataFrame({"y": rng.poisson(2, 10_000), "site": rng.choice(list("abcdefgh"), 10_000)})
    return lambda: jaxmle.glm("y ~ site", table, "poisson").fit(), 90_000


def grouped(rng, groups, size):
    return pd.DataFrame({"x": rng.normal(size=groups * size), "g": np.arange(groups * size) // size})


@job(**COMPILED)
def many_lmm(rng):
    table = grouped(rng, 20, 40)
    Y = rng.normal(size=(100, 20))[:, table.g] + rng.normal(size=(100, 800))
    return lambda: jaxmle.lmm("~ x + (1 | g)", table).fit_many(Y), Y.size


@job(**COMPILED)
def many_glmm(rng):
    table = grouped(rng, 8, 100)
    Y = rng.poisson(np.exp(1 + 0.7 * rng.normal(size=(24, 8))[:, table.g]))
    return lambda: jaxmle.glmm("~ x + (1 | g)", table, "poisson").fit_many(Y, quadrature=1), Y.size


@job()
def scan(rng):
    table, markers = grouped(rng, 10, 200), 1.0 * rng.binomial(2, 0.3, (60, 2000))
    table = table.assign(y=rng.binomial(1, 0.4, 2000), m=markers[0])
    return lambda: jaxmle.glm("y ~ x + m", table, "binomial").fit_many(columns={"m": markers}), markers.size


@job()
def mixed_scan(rng):
    table, markers = grouped(rng, 10, 200), 1.0 * rng.binomial(2, 0.3, (30, 2000))
    table = table.assign(y=rng.poisson(np.exp(rng.normal(size=10)[table.g])), m=markers[0])
    return lambda: jaxmle.glmm("y ~ m + (1 | g)", table, "poisson").fit_many(columns={"m": markers}), markers.size


def field(rng, count=250):
    """A table with a draw `f` of an exponential field, and the distances."""
    at = rng.uniform(size=(count, 2))
    distance = np.linalg.norm(at[:, None] - at, axis=-1)
    f = np.linalg.cholesky(np.exp(-distance / 0.2)) @ rng.normal(size=count)
    return pd.DataFrame({"u": at[:, 0], "v": at[:, 1], "f": f, "y": f + rng.normal(0, 0.5, count), "g": 0}), distance


@job(**COMPILED)
def gaussian_process(rng):
    table, distance = field(rng, 100)

    def loglik(p, d):
        covariance = p[0] * jnp.exp(-d["distance"] / p[1]) + p[2] * jnp.eye(100)
        return stats.multivariate_normal.logpdf(d["y"], jnp.zeros(100), covariance)

    data = {"distance": distance, "y": table.y.to_numpy()}
    return lambda: jaxmle.fit(loglik, jaxmle.positive(np.array([0.5, 0.1, 0.5])), data), distance.size


@job()
def spatial_lmm(rng):
    table, distance = field(rng)
    return lambda: jaxmle.lmm("y ~ 1 + exp(u + v | g)", table).fit(), 2 * distance.size


@job()
def spatial_glmm(rng):
    table, distance = field(rng)
    table = table.assign(y=rng.poisson(np.exp(2 + table.f)))
    return lambda: jaxmle.glmm("y ~ 1 + exp(u + v | g)", table, "poisson").fit(), 2 * distance.size


@job()
def kinship(rng):
    table, distance = field(rng)
    table, known = table.assign(y=rng.poisson(np.exp(2 + table.f)), id=range(250)), np.exp(-distance / 0.2)
    return lambda: jaxmle.glmm(
        "y ~ 1 + (1 | id)", table, "poisson", known_cov={"id": pd.DataFrame(known)}
    ).fit(), known.size


@job()
def kinship_scan(rng):
    table, distance = field(rng)
    known, markers = pd.DataFrame(np.exp(-distance / 0.2)), 1.0 * rng.binomial(2, 0.3, (1500, 250))
    model = jaxmle.lmm("y ~ m + (1 | id)", table.assign(id=range(250), m=markers[0]), known_cov={"id": known})
    return lambda: model.fit_many(columns={"m": markers}), markers.size + known.size


@job(**COMPILED, fewest_to_send=2**22)
def small(rng):
    """Fits that are compiled, but for the host. The rows of one are on the device, and many enough for passes."""
    with jax.enable_x64():
        rows = jax.device_put(logistic_rows(rng, 40_000), jax.devices()[-1])
    data, table = logistic_rows(rng, 12, 100), grouped(rng, 5, 10).assign(y=rng.poisson(3, 50))

    def fits():
        jaxmle.glm("y ~ x", table, "poisson").fit()
        jaxmle.fit(logistic, np.zeros(3), jax.tree.map(lambda leaf: leaf[0], data))
        jaxmle.fit(logistic, np.zeros(3), rows)
        return jaxmle.fit_many(logistic, np.zeros(3), data)

    return fits, 4800


@contextmanager
def watching(seen):
    """Record in `seen` the bytes of each array sent to an accelerator or read back, and the programs that run there."""
    run, jit, asarray = Executable._run, jax.jit, np.asarray

    def watched_run(self, is_cpu, arguments):
        if not is_cpu:  # The guard does not log the arguments of a program's later calls, so they are sent here.
            (device,) = next(x for x in jax.tree.leaves(arguments) if getattr(x, "committed", False)).devices()
            seen["calls"].append((self, arguments := jax.device_put(arguments, device)))
        return run(self, is_cpu, arguments)

    def watched_jit(*given, **options):
        seen["options"] += [] if on_cpu() else list(options.get("compiler_options") or ())
        return jit(*given, **options)

    def watched_asarray(x, *given, **options):
        is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        seen["returned"] += [x.nbytes] if is_concrete and not any(map(on_cpu, x.devices())) else []
        return asarray(x, *given, **options)

    stderr = os.dup(2)
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log, patch.object(Executable, "_run", watched_run):
        os.dup2(log.fileno(), 2)
        jax.config.update("jax_transfer_guard_host_to_device", "log_explicit")
        try:
            with patch.object(jax, "jit", watched_jit), patch.object(np, "asarray", watched_asarray):
                yield
        finally:
            jax.config.update("jax_transfer_guard_host_to_device", "allow")
            os.dup2(stderr, 2)
        log.seek(0)
        for kind, shape, target in re.findall(r"host-to-device transfer: aval=\w+\((\w+)\[([\d,]*)(.*)", log.read()):
            if "CpuDevice(id=0)" not in target:
                seen["sent"].append(np.dtype(kind).itemsize * math.prod(map(int, re.findall(r"\d+", shape))))


def inspected(executable, arguments):
    """The bytes of a program's temporaries, and the external functions that it calls once lowered for CUDA."""
    program = executable._jitted[False]
    with jax.enable_x64():
        temporaries = program.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        text = program.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return temporaries, re.findall(r"custom_call @(\w+)", text)


def answers(fit):
    table = fit.table()
    return np.r_[np.ravel(fit.loglik), table["estimate"], table["stderr"]].tolist()


def measure(name):
    (make, fields), seen = JOBS[name], {"sent": [], "returned": [], "calls": [], "options": []}
    call, numbers = make(np.random.default_rng(0))
    with using_policy(**SMALL_DEVICE | fields), watching(seen):
        fit = call()
    programs = [inspected(*pair) for pair in dict(seen["calls"]).items()]
    with using_policy(accelerated=False):
        expected = call()
    return {
        "data": 8 * numbers,
        "sent": sum(seen["sent"]),
        "transfers": len(seen["sent"]),
        "returned": max(seen["returned"], default=0),
        "calls": len(seen["calls"]),
        "memory": DEVICE_BYTES,
        "options": seen["options"],
        "temporaries": max((size for size, _ in programs), default=0),
        "external": sorted({name for _, names in programs for name in names}),
        "converged": bool(np.all(fit.converged)),
        "found": answers(fit),
        "expected": answers(expected),
    }


if __name__ == "__main__":
    if os.environ.get("JAXMLE_TEST_DEVICE") != "real":
        virtual_accelerator.install()
    assert not on_cpu(), "JAX has no accelerator."
    print(json.dumps({name: measure(name) for name in sys.argv[1:] or JOBS}))
