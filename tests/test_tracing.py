"""Effects are kept or refused, substitutes match JAX, kinks are found, and the caller's compiled code stays."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback
from jax.scipy import special, stats
from likelihoods import NORMAL_INIT, SIX, close, compilations, normal

import jaxmle
from jaxmle.families import Gamma, StudentT
from jaxmle.tracing import snapshot
from jaxmle.tracing.kinks import has_kink
from jaxmle.tracing.program import flatten, smooth
from jaxmle.tracing.substitutes import apply


def program_of(function, *arguments):
    return flatten(jax.make_jaxpr(function)(*arguments))


def in_ref(mu, x):
    total = jax.new_ref(-((x[0] - mu) ** 2))
    total[...] += -((x[1:] - mu) ** 2).sum()
    return total[...]


@pytest.mark.parametrize(
    ("effect", "name"),
    [
        (in_ref, "new_ref"),
        (lambda mu, x: jax.lax.map(lambda mu: in_ref(mu, x), mu[None]), "new_ref"),
        (lambda mu, x: io_callback(print, None, x), "io_callback"),
        (lambda mu, x: checkify.check(mu > 0, "negative"), "checkify.check"),
    ],
)
def test_effects_that_are_refused(effect, name):
    with pytest.raises(ValueError, match=name):
        jaxmle.fit(lambda mu, x: (effect(mu, x), -((x - mu) ** 2))[1], 0.0, SIX)


@pytest.mark.parametrize("where", ["plain", "branch", "weighted", "stream", "many"])
def test_debugging_sees_the_search(where, capsys):
    seen = []

    def show(mu):
        jax.debug.print("mu is {}", mu)
        jax.debug.callback(seen.append, mu)

    def loglik(p, x):
        jax.lax.cond(p["mu"] > 1, show, lambda _: None, p["mu"]) if where == "branch" else show(p["mu"])
        return normal(p, x)

    if where == "many":
        fit = jaxmle.fit_many(loglik, NORMAL_INIT, np.stack([SIX, SIX]))[1]
    else:
        data = jaxmle.stream(lambda: [SIX]) if where == "stream" else SIX
        fit = jaxmle.fit(loglik, NORMAL_INIT, data, freq_weights=np.ones(6) if where == "weighted" else None)
    jax.effects_barrier()
    close(fit.params["mu"], 4.9)
    assert min(abs(np.array(seen, float) - 4.9)) < 1e-5 and "mu is 4." in capsys.readouterr().out


@pytest.mark.parametrize("function", [special.xlogy, special.xlog1py, jnp.logaddexp, jnp.divide])
def test_substitutes_agree_with_jax_at_every_edge(function):
    edges = [-np.inf, -1e300, -2.0, -1.0, -0.0, 0.0, 1e-300, 0.5, 1.0, 800.0, 1e300, np.inf, np.nan]
    x, y = np.array(list(itertools.product(edges, edges))).T
    with jax.enable_x64():
        program = program_of(function, x, y)[0]
        substituted = lambda x, y: program.run([x, y], apply)[0]
        np.testing.assert_allclose(jax.jit(substituted)(x, y), jax.jit(function)(x, y), rtol=1e-14)
        assert program_of(substituted, x, y)[0] != program


def test_a_rule_named_like_one_of_jax_is_left_alone():
    @jax.custom_jvp
    def xlogy(x, mu):
        return -((x - mu) ** 2)

    @xlogy.defjvp
    def _xlogy_jvp(at, change):
        return xlogy(*at), 2 * (at[0] - at[1]) * (change[1] - change[0])

    close(jaxmle.fit(lambda mu, x: xlogy(x, mu), 1.0, SIX).params, 4.9)


@pytest.mark.parametrize(
    ("function", "is_kinked"),
    [
        (lambda p, x: stats.norm.logcdf(x, p) + stats.norm.cdf(x, p) + jnp.sinc(p * x), False),
        (lambda p, x: special.betaln(p, x) + special.betaln(p, 2.0), False),
        (lambda p, x: special.logsumexp(p * x) + special.logsumexp(jnp.outer(x, x) * p, 1, b=x * p), False),
        (lambda p, x: Gamma(p, p).logpdf(x) + StudentT(p, p, p).logcdf(x), False),
        (smooth(lambda p, x: jax.lax.map(lambda x: abs(x - p) ** 3, x)), False),
        (lambda p, x: jax.lax.map(lambda x: abs(x - p), x), True),
        (lambda p, x: stats.norm.cdf(abs(p)), True),
        (lambda p, x: Gamma(abs(p), p).logpdf(x), True),
        (lambda p, x: jax.nn.relu(x - p), True),
        (lambda p, x: (jax.debug.print("{}", abs(p)), p * abs(x))[1], False),
    ],
)
def test_kinks(function, is_kinked):
    for is_double in (True, False):
        with jax.enable_x64(is_double):
            assert has_kink(program_of(function, 1.0, SIX)[0], [0]) == is_kinked


STATE = {"shift": 0.0}


def shifted(_, value):
    return None, value + STATE["shift"]


@jax.jit
def jitted(x):
    return x + STATE["shift"]


def added(_, x):
    return x + STATE["shift"]


CHECKPOINTED = jax.checkpoint(lambda x: x + STATE["shift"])
BOUND = jax.jit(functools.partial(shifted, None))


@pytest.mark.parametrize(
    ("shift", "is_found"),
    [
        (jitted, True),
        (lambda x: jax.lax.scan(shifted, None, x)[1], True),
        (lambda x: jax.lax.fori_loop(0, 1, added, x), True),
        (CHECKPOINTED, True),
        (lambda x: BOUND(x)[1], True),
        (lambda x: globals()["jitted"](x), False),
    ],
)
def test_globals_are_fresh_and_the_callers_code_stays_compiled(shift, is_found, monkeypatch):
    jitted(SIX)
    rounded = SIX + 1e6
    single = jax.jit(lambda mu: rounded * mu)
    single(1.0)
    if is_found:  # JAX keeps for ever what it traces in a new context.
        monkeypatch.setattr(snapshot, "_trace_numbers", None)
    for value in (0.25, 0.75, 1.25):
        monkeypatch.setitem(STATE, "shift", value)
        close(jaxmle.fit(lambda mu, x: -((shift(x) - mu) ** 2), 0.0, SIX).params, 4.9 + value)
    close(jaxmle.fit(lambda mu, _: -((single(1.0) - mu) ** 2), 0.0).params - 1e6, 4.9, rtol=1e-9)
    with compilations() as later:
        jitted(SIX), single(1.0)
    assert not later


def test_callbacks_get_double_precision_on_any_thread():
    kinds = set()

    def on_host(x):
        kinds.add(x.dtype.name)
        return np.exp(x)

    exp = jax.custom_jvp(lambda x: jax.pure_callback(on_host, x, x, vmap_method="expand_dims"))
    exp.defjvps(lambda change, result, _: change * result)

    def loglik(mu, y):
        jax.debug.callback(lambda x: kinds.add(x.dtype.name), mu)
        return y * mu - exp(mu + 0 * y)

    y = np.random.default_rng(0).poisson(3.0, 100_000)
    close(jaxmle.fit(loglik, 0.0, y).params, np.log(y.mean()), rtol=1e-10)
    jax.effects_barrier()
    assert kinds == {"float64"}
