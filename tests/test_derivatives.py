"""Likelihoods whose derivatives JAX gives in one mode only, or as 0 times infinity, against plain equivalents."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from jax.scipy import special
from jax.scipy.stats import gamma, norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle
from jaxmle import latent, positive, predictor

rng = np.random.default_rng(0)
TIMES = np.linspace(0.3, 2, 6)
DECAY = pd.DataFrame({"t": np.tile(TIMES, 4), "g": np.repeat(np.arange(4), 6)})
DECAY["y"] = np.exp(-np.array([0.4, 0.6, 0.9, 1.3])[DECAY.g] * DECAY.t) + rng.normal(0, 0.02, 24)


def same(one, other, rtol=1e-5):
    assert_allclose(one.loglik, other.loglik, rtol=rtol)
    assert_allclose(*(fit.table()[["estimate", "stderr"]] for fit in (one, other)), rtol=10 * rtol)


def solved(k, t):
    return odeint(lambda y, _, k: -k * y, 1.0, jnp.stack([0.0, t]), k)[1]


@pytest.mark.parametrize("kind", ["plain", "latent", "predictor"])
def test_odeint(kind):
    def loglik(curve, p, d):
        rate = jnp.exp(p["k"] + (p["sd"] * p["u"][d["g"]] if kind == "latent" else 0 * d["t"]))
        rows = norm.logpdf(d["y"], curve(rate, d["t"]), 0.02)
        return rows.sum() + norm.logpdf(p["u"]).sum() if kind == "latent" else rows

    init = {"k": predictor("~ (1 | g)") if kind == "predictor" else 0.0}
    init |= {"sd": positive(0.5), "u": latent(np.zeros(4))} if kind == "latent" else {}
    same(*(jaxmle.fit(partial(loglik, own), init, DECAY) for own in (jax.vmap(solved), lambda k, t: jnp.exp(-k * t))))


@jax.custom_vjp
def cube_root(x):
    """By bisection, whose own derivative is zero."""
    halve = lambda s: (s[0] + jnp.where((s[0] + s[1]) ** 3 < x, s[1], 0), s[1] / 2)
    return jax.lax.while_loop(lambda s: s[1] > 1e-17, halve, (0 * x, 8.0))[0]


cube_root.defvjp(lambda x: (cube_root(x),) * 2, lambda root, slope: (slope / (3 * root**2),))


def looped_root(x):
    return jax.lax.while_loop(lambda s: s[1] < 30, lambda s: ((s[0] + x / s[0]) / 2, s[1] + 1), (x, 0))[0]


@pytest.mark.parametrize("square_root", [jnp.sqrt, looped_root])
def test_a_reverse_rule_that_calls_itself(square_root):
    loglik = lambda roots, p, y: norm.logpdf(y, roots[0](p[0]), roots[1](p[1]))
    pairs = (cube_root, square_root), (jnp.cbrt, jnp.sqrt)
    same(*(jaxmle.fit(partial(loglik, roots), positive([1.0, 1.0]), DECAY.y.to_numpy()) for roots in pairs))


def test_tails_in_their_shapes():
    x = np.minimum(rng.standard_t(3, 300), 2)

    def loglik(df, x):
        tail = special.betainc(df / 2, 0.5, df / (df + 4)) / 2
        return jnp.where(x == 2, jnp.log(tail), jax.scipy.stats.t.logpdf(x, df))

    fit = jaxmle.fit(loglik, positive(5.0), x)
    exact = lambda df: np.where(x == 2, stats.t.logsf(2, df), stats.t.logpdf(x, df)).sum()
    low, top, high = (exact(fit.params + step) for step in (-1e-3, 0, 1e-3))
    assert_allclose([fit.loglik, fit.stderr, low], [top, 1e-3 / (2 * top - low - high) ** 0.5, high], rtol=1e-5)
    x = np.linspace(0, 3, 7)
    binned = lambda p, counts: counts * jnp.log(jnp.diff(gamma.cdf(np.r_[x, np.inf], p)))
    fit = jaxmle.fit(binned, positive(1.0), 100 * np.diff(stats.gamma.cdf(np.r_[x, np.inf], 1.7)))
    assert_allclose(fit.params, 1.7, rtol=1e-8)


DOSES = pd.DataFrame({"dose": np.tile([0, 0.1, 0.3, 1, 3, 10, 30], 4), "g": np.repeat(np.arange(4), 7)})
DOSES["y"] = (100 + 5 * DOSES.g) / (1 + DOSES.dose**1.2) + rng.normal(0, 3, 28)
NUDGED = DOSES.assign(dose=DOSES.dose + 1e-40)
HILL = {"top": 90.0, "half": positive(2.0), "h": positive(2.0), "s": positive(5.0)}
CURVES = {
    "power": lambda p, x: 1 / (1 + (x / p["half"]) ** p["h"]),
    "logistic": lambda p, x: jax.nn.sigmoid(p["h"] * (jnp.log(p["half"]) - jnp.log(x))),
    "inverse": lambda p, x: 1 - 1 / (1 + (p["half"] / x) ** p["h"]),
}


@pytest.mark.parametrize("curve", CURVES)
def test_a_dose_of_zero(curve):
    loglik = lambda p, d: norm.logpdf(d["y"], p["top"] * CURVES[curve](p, d["dose"]), p["s"])
    exact, nudged = (jaxmle.fit(loglik, HILL, own) for own in (DOSES, NUDGED))
    same(exact.robust(), nudged.robust())
    same(*(jaxmle.fit_many(loglik, HILL, own, by="g") for own in (DOSES, NUDGED)))
    same(*(jaxmle.fit(loglik, HILL | {"top": predictor("~ (1 | g)", 90.0)}, own) for own in (DOSES, NUDGED)))


def test_a_distance_of_zero():
    places, y = rng.uniform(0, 5, (30, 2)), rng.normal(size=30)
    y = np.linalg.cholesky(np.exp(-np.linalg.norm(places - places[:, None], axis=-1))) @ y

    def loglik(nudge, lengths, y):
        scaled = places / lengths
        distance = jnp.sqrt(((scaled - scaled[:, None]) ** 2).sum(-1) + nudge)
        return jax.scipy.stats.multivariate_normal.logpdf(y, 0 * y, jnp.exp(-distance))

    same(*(jaxmle.fit(partial(loglik, nudge), positive([1.0, 1.0]), y) for nudge in (0.0, 1e-30)))


def test_a_true_singularity_is_named_with_its_row():
    with pytest.raises(ValueError, match="`sqrt` in row 2"):
        jaxmle.fit(lambda p, x: -jnp.sqrt(x - p) - p**2, 0.0, np.array([1.0, 2, 0, 3]))


def test_an_operation_without_derivatives_is_named():
    opaque = lambda p: jax.pure_callback(np.exp, jax.ShapeDtypeStruct((), p.dtype), p, vmap_method="sequential")
    for fit in (jaxmle.fit, jaxmle.fit_many):
        with pytest.raises(TypeError, match="`pure_callback`"):
            fit(lambda p, x: norm.logpdf(x, opaque(p)), 0.0, np.eye(3))
