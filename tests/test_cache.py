"""What recompiles and what does not; nothing is stale, and the caller's JAX is left alone."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from likelihoods import NORMAL_INIT, SIX, close, compilations, normal

import jaxmle
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.xla import MOST_PROGRAMS


@pytest.mark.parametrize("tier", ["xla"], indirect=True)
def test_new_data_lambdas_numbers_and_optimizers_do_not_recompile(tier):
    def fit(k):
        offsets = np.full(6, k)
        loglik = lambda p, x: normal(p, x + jax.jit(lambda: jnp.sqrt(offsets))())
        init = {"mu": k, "sigma": jaxmle.bounded(1.0, 0, 10 + k)}
        return jaxmle.fit(loglik, init, SIX * k, penalty=lambda p: 1e-20 * k * p["mu"], optimizer=optax.adam(0.1))

    with compilations() as first:
        fit(1.0)
    with compilations() as later:
        close([fit(k).params["mu"] for k in (4.0, 9.0)], [4 * 4.9 + 2, 9 * 4.9 + 3])
    assert first and not later


@pytest.mark.parametrize("tier", ["xla"], indirect=True)
def test_a_verdict_compiles_nothing_more(tier):
    init = {"mu": jaxmle.positive(1.0), "sigma": jaxmle.positive(1.0)}
    jaxmle.fit(normal, init, SIX)
    with compilations() as later:
        assert jaxmle.fit(normal, init, -SIX).status == "boundary"
    assert not later


def test_globals_are_never_stale_even_behind_jit_and_scan():
    state = {"shift": 0.0, "scale": np.ones(6)}
    scaled = jax.jit(lambda x: x * state["scale"])
    step = lambda _, value: (None, value + state["shift"])
    loglik = lambda p, x: normal(p, jax.lax.scan(step, None, scaled(x))[1])
    close(jaxmle.fit(loglik, NORMAL_INIT, SIX).params["mu"], 4.9)
    state["shift"] = 1.0
    close(jaxmle.fit(loglik, NORMAL_INIT, SIX).params["mu"], 5.9)
    state["scale"] = 2 * state["scale"]
    close(jaxmle.fit(loglik, NORMAL_INIT, SIX).params["mu"], 10.8)


def test_a_derivative_rule_is_part_of_the_function():
    state = {"factor": 2.0}
    square = jax.custom_jvp(lambda x: x * x)
    square.defjvp(lambda x, dx: (square(x[0]), state["factor"] * x[0] * dx[0]))
    loglik = lambda mu, x: -square(x - mu) / 2
    close(jaxmle.fit(loglik, 0.0, SIX).stderr, 6**-0.5)
    state["factor"] = 2.2
    close(jaxmle.fit(loglik, 0.0, SIX).stderr, 6.6**-0.5)


def test_arrays_that_a_float32_jit_holds_keep_their_digits():
    x = SIX + 1e6
    single = jax.jit(lambda mu: norm.logpdf(x, mu).sum() + (x * mu).sum())
    single(0.0)
    close(jaxmle.fit(lambda mu, x: norm.logpdf(x, mu), 0.0, x).params - 1e6, 4.9)
    close(jaxmle.fit(lambda mu, _: -((x - mu) ** 2), 0.0).params - 1e6, 4.9)


def test_a_captured_float32_array_does_not_recompile():
    x = SIX.astype(np.float32)
    fit = lambda: jaxmle.fit(lambda mu, _: -((x - mu) ** 2) * np.ones(6, np.float32), 0.0)
    fit()
    with compilations() as later:
        close(fit().params, x.astype(float).mean())
    assert not later


def test_the_cache_is_bounded_and_holds_no_data():
    data, captured = SIX.copy(), SIX.copy()
    jaxmle.fit(lambda p, x: normal(p, x + captured), NORMAL_INIT, data)
    alive = [weakref.ref(data), weakref.ref(captured)]
    del data
    captured = None
    gc.collect()
    assert [reference() for reference in alive] == [None, None]
    for k in range(2 * MOST_PROGRAMS):
        compiled(jnp.add, k)
    assert compiled.cache_info().currsize == MOST_PROGRAMS


def test_fits_from_several_threads_under_strict_settings():
    def fit(k):
        with jax.numpy_rank_promotion("raise"), jax.debug_nans():
            return jaxmle.fit(normal, NORMAL_INIT, SIX[:5] + k).params["mu"]

    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(fit, range(12))), SIX[:5].mean() + np.arange(12))


def test_a_first_fit_leaves_precision_alone_and_imports_little():
    code = """
import sys, jax.numpy as jnp, jaxmle
fit = jaxmle.fit(lambda mu, x: -(x - mu) ** 2, 0.0, [1.0, 2.0])
slow = {"pandas", "optax", "formulaic", "scipy.sparse", "scipy.linalg"}
print(jnp.ones(1).dtype, fit.params.dtype, *slow & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], encoding="utf-8").split() == ["float32", "float64"]
