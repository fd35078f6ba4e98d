"""What travels to an accelerator, what is asked of it, and that it gives the host's answers.

`device_jobs.py` runs the jobs, on virtual devices unless `benchmarks/accelerator.py` asks for real ones.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmle
from jaxmle.policy import policy, using_policy
from jaxmle.running import passes, schedule
from jaxmle.tracing.xla import Executable

# For each job, the most that may be sent in all, and the largest array that may come back, as shares of its data.
LIMITS = {
    "rows": (1.3, 0.001),
    "sharded": (0.02, 0.005),
    "stream": (6, 0.001),  # It is sent on each of five passes.
    "mixture": (1.3, 0.05),  # One chunk's terms come back, to be checked against the rows in one piece.
    "many": (1.4, 0.01),
    "many_mixtures": (1.4, 0.4),  # Each dataset has 100 values, and a Hessian of 64.
    "glm": (1.1, 0.001),
    "glm_of_factors": (1.2, 0.001),
    "many_lmm": (0.4, 0.02),  # The host reduces the responses.
    "many_glmm": (7, 0.02),  # Two padded arrays for each response, once for the start and once for the fit.
    "scan": (1.2, 0.01),
    "mixed_scan": (1.4, 0.01),
    "gaussian_process": (1.1, 0.01),
    "spatial_lmm": (1.7, 0.03),
    "spatial_glmm": (1.7, 0.03),
    "kinship": (1.1, 0.03),
    "kinship_scan": (0.4, 0.5),  # The eigenvectors go once, and a block's rotated markers come back.
}
each_job = pytest.mark.parametrize("name", LIMITS)

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(40_000), rng.normal(size=(40_000, 2))])
ROWS = {"X": X, "y": 1.0 * (rng.logistic(size=len(X)) < X @ [0.5, -1, 0.3])}
TABLE = pd.DataFrame({"y": ROWS["y"], "a": X[:, 1], "b": X[:, 2]})
STACKED = {name: values.reshape(100, 400, *values.shape[1:]) for name, values in ROWS.items()}


def logistic(beta, d):
    eta = d["X"] @ beta
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


@pytest.fixture(scope="module")
def measured():
    script = Path(__file__).with_name("device_jobs.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert not run.returncode, run.stderr[-3000:]
    return {name: SimpleNamespace(**job) for name, job in json.loads(run.stdout).items()}


def test_every_job_has_its_limits(measured):
    assert measured.keys() == {*LIMITS, "small"}


@each_job
def test_answers_equal_the_hosts(name, measured):
    assert measured[name].converged
    assert_allclose(measured[name].found, measured[name].expected, rtol=1e-5, atol=1e-7)


@each_job
def test_data_are_sent_once_and_only_sums_come_back(name, measured):
    job, (most_sent, most_returned) = measured[name], LIMITS[name]
    assert (name != "sharded") * job.data / 8 < job.sent <= most_sent * job.data
    assert 0 < job.returned <= most_returned * job.data


@each_job
def test_a_step_takes_few_transfers(name, measured):
    """A step sends its point, and for a batch what travels with each climb."""
    assert measured[name].transfers <= 20 + (8 if "many_" in name or "mixed" in name else 3) * measured[name].calls


@each_job
def test_temporaries_leave_room_for_the_data(name, measured):
    """Two programs run at once, in the quarter of the memory that the data may not fill."""
    assert measured[name].temporaries <= measured[name].memory / 8


@each_job
def test_programs_lower_for_cuda_and_ask_nothing_of_the_host(name, measured):
    assert measured[name].options == []
    assert [function for function in measured[name].external if not function.startswith("cu")] == []


def test_small_fits_stay_on_the_host_even_when_compiled(measured):
    assert (measured["small"].calls, measured["small"].sent) == (0, 0)


def test_a_small_fit_does_not_start_the_device(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda *_, **__: pytest.fail("JAX was asked for its devices"))
    with using_policy(program_cost=10**18):
        assert jaxmle.fit(lambda p, x: -0.5 * (x - p) ** 2, 0.0, [1.0, 2.0, 6.0]).params == pytest.approx(3)


def test_sizes_follow_the_free_memory(monkeypatch):
    def sizes(in_use):
        memory = {"bytes_limit": 2**36, "bytes_in_use": in_use}
        card = SimpleNamespace(platform="gpu", memory_stats=lambda: memory)
        monkeypatch.setattr(jax, "local_devices", lambda backend: [card])
        chosen = policy()
        blocks = chosen.block_size(2**30, 4096, 1, 2), chosen.block_size(2**30, 4096, 1, 2, most=2**29)
        return np.array([*blocks, chosen.chunk_rows(16, 2**30), chosen.loop_lanes(256)]), chosen.keeps_slabs(2**33)

    (of_empty, keeps), (of_busy, keeps_when_busy) = sizes(0), sizes(2**36 - 2**33)
    assert of_empty.tolist() == (8 * of_busy).tolist() and keeps and not keeps_when_busy


FITS = {
    "fit": lambda: jaxmle.fit(logistic, np.zeros(3), ROWS),
    "fit_many": lambda: jaxmle.fit_many(logistic, np.zeros(3), STACKED),
    "glm": lambda: jaxmle.glm("y ~ a + b", TABLE, "binomial").fit(),
    "responses": lambda: jaxmle.glm("~ a", TABLE[:400], "binomial").fit_many(STACKED["y"]),
    "scan": lambda: jaxmle.glm("y ~ a", TABLE[:400], "binomial").fit_many(columns={"a": STACKED["X"][..., 1]}),
}


@pytest.mark.parametrize(("name", "most_bytes"), [*((name, 100_000) for name in FITS), ("fit", 0)])
def test_running_out_of_memory_shrinks_the_blocks(name, most_bytes, monkeypatch):
    """The device refuses any program with a larger argument. If it refuses all, the host takes over."""
    expected, call, refused, accepted = FITS[name](), Executable.__call__, [], []

    def within_limit(self, *arguments):
        if policy().is_accelerated():
            if (size := max(leaf.nbytes for leaf in jax.tree.leaves(arguments))) > most_bytes:
                refused.append(size)
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate.")
            accepted.append(size)
        return call(self, *arguments)

    monkeypatch.setattr(Executable, "__call__", within_limit)
    with using_policy(accelerated=True, fewest_to_send=100, device_bytes=2**28, program_cost=-1, operation_cost=0):
        found = FITS[name]()
    assert refused and bool(accepted) == bool(most_bytes)
    assert_allclose(found.table()[["estimate", "stderr"]], expected.table()[["estimate", "stderr"]], 1e-5, 1e-7)


def test_chunks_follow_the_rows_and_minibatches_stay_small(monkeypatch, set_policy):
    set_policy(accelerated=True, fewest_to_send=0, minibatch_rows=512)
    chunks, minibatches, chunk_rows, step = [], set(), schedule.chunk_rows, passes.minibatch_step

    def counted_step(model, optimizer, types, *rest):
        minibatches.add(types[0].shape[0])
        return step(model, optimizer, types, *rest)

    monkeypatch.setattr(schedule, "chunk_rows", lambda *given: chunks.append(chunk_rows(*given)) or chunks[-1])
    monkeypatch.setattr(passes, "minibatch_step", counted_step)
    data = jaxmle.stream(lambda: ({name: values[k::4] for name, values in ROWS.items()} for k in range(4)))
    assert jaxmle.fit(lambda p, d: logistic(p, d), np.zeros(3), data, optimizer=optax.adam(0.1), max_steps=20).converged
    assert 1024 <= max(chunks) <= len(X) / 4 and minibatches == {512}


def test_maximize_and_its_gradient_keep_their_verdict_and_precision_on_cuda():
    """Unless told otherwise, an accelerator multiplies float32 matrices with ten bits."""

    def estimate(y):
        return jaxmle.maximize(logistic, jnp.zeros(3), {"X": X[:50].astype(np.float32), "y": y}).params[0]

    with jax.enable_x64(False):
        traced = jax.jit(jax.value_and_grad(jax.jit(estimate))).trace(np.ones(50, np.float32))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*f32.*", text)
    assert len(products) > 3 and [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
    assert "callback" not in text
