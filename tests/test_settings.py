"""A fit works under the caller's settings, and leaves the process as it found it."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

import jaxmle
from jaxmle.linalg.threads import one_blas_thread

Y = np.random.default_rng(2).gamma(3, size=23)


@pytest.fixture
def strictest():
    with ExitStack() as stack:
        for setting in (
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
            jax.debug_nans(),
            jax.debug_infs(),
            jax.disable_jit(),
            jax.transfer_guard("disallow"),
            np.errstate(all="raise"),
        ):
            stack.enter_context(setting)
        yield


def test_hand_written_fits_under_the_strictest_settings(strictest):
    init = {"mean": jaxmle.bounded(1.0, 0, 20), "sd": jaxmle.positive(1.0)}
    loglik = lambda p, y: norm.logpdf(y, p["mean"], p["sd"])
    assert_allclose(jaxmle.fit(loglik, init, Y).params["sd"], Y.std())
    assert_allclose(jaxmle.fit_many(loglik, init, np.stack([Y, 2 * Y])).params["mean"], [Y.mean(), 2 * Y.mean()])


def test_ready_made_models_under_the_strictest_settings(strictest):
    fit = jaxmle.distribution("exponential", jaxmle.censored(Y, np.where(Y > 4, np.inf, Y))).fit()
    assert_allclose(fit.params["scale"], Y.sum() / (Y <= 4).sum())
    assert_allclose(jaxmle.glm("y ~ 1", {"y": Y}, "gamma").fit().predict(), Y.mean())


def test_a_family_alone_under_the_strictest_settings(strictest):
    with jax.transfer_guard("allow"):
        assert_allclose(jaxmle.families.Gamma(2.0, 1.5).logsf(np.arange(3)), np.log([1, 0.855695, 0.615060]), atol=1e-5)


def test_a_differential_equation_with_jit_disabled():
    times = np.arange(4.0)
    loglik = lambda rate, y: norm.logpdf(y, odeint(lambda size, _: rate * size, 1.0, times))
    with jax.disable_jit():
        assert_allclose(jaxmle.fit(loglik, 0.1, np.exp(0.3 * times)).params, 0.3, rtol=1e-6)


def test_strict_promotion_still_catches_a_mistake_in_the_likelihood():
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        jaxmle.fit(lambda mean, y: norm.logpdf(y[:, None] - jnp.ones(2), mean), 0.0, Y)


def test_blas_is_restored_when_the_first_thread_to_limit_it_leaves_first():
    counts = lambda: [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
    first_in, second_in = threading.Event(), threading.Event()

    def first():
        with one_blas_thread():
            first_in.set()
            second_in.wait(60)

    before = counts()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(first)
        first_in.wait(60)
        with one_blas_thread():
            assert set(counts()) <= {1}
            second_in.set()
            future.result()
        assert counts() == before


def test_importing_and_fitting_leave_the_process_as_it_was():
    code = """
import multiprocessing, os, random, threading, tracemalloc, warnings
import jax, jax.scipy.special, numpy as np, pandas, scipy.sparse.linalg, scipy.stats

def state():
    return [dict(os.environ), list(warnings.filters), dict(jax.config.values), np.geterr(), random.getstate(),
            np.random.get_state()[1].tolist(), multiprocessing.get_start_method(allow_none=True)]

jax.devices()
before = state()
tracemalloc.start()
import jaxmle
assert tracemalloc.get_traced_memory()[1] < 2**24  # Freeing a large block would move glibc's thresholds.
tracemalloc.stop()
jaxmle.progress.QUIET_SECONDS = 0
counts = np.random.default_rng(0).poisson(3, 100_000)
jaxmle.glm("y ~ x", {"y": counts, "x": counts[::-1]}, "poisson").fit().summary()
assert state() == before
assert not [thread for thread in threading.enumerate() if "tqdm" in type(thread).__module__]
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
