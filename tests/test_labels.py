"""A missing label is refused where it reaches the objective, by any route, and passes where it is masked."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import multivariate_normal, norm
from likelihoods import SIX, close

import jaxmle
from jaxmle.tracing.indexing import in_range
from jaxmle.tracing.snapshot import take_snapshot

GOOD, MISSING = np.array([0, 0, 1, 1, 2, 2]), np.array([0, 0, 1, 1, -1, 2])
MEANS = [SIX[:2].mean(), SIX[2:4].mean(), SIX[5]]


def scanned(u, g):
    return jax.lax.scan(lambda _, label: (None, u[label]), None, g)[1]


def looped(u, g):
    step = lambda state: (state[0] + 1, state[1].at[state[0]].set(u[g[state[0]]]))
    return jax.lax.while_loop(lambda state: state[0] < len(g), step, (0, jnp.zeros(len(g))))[1]


ROUTES = {
    "index": lambda u, g: u[g],
    "take": jnp.take,
    "take_along_axis": lambda u, g: jnp.take_along_axis(jnp.tile(u, (6, 1)), g[:, None], 1)[:, 0],
    "columns": lambda u, g: jnp.outer(jnp.ones(2), u)[:, g].sum(0),
    "two axes": lambda u, g: jnp.tile(u, (6, 1))[jnp.arange(6), g],
    "clip": lambda u, g: u.at[g].get(mode="clip"),
    "one_hot": lambda u, g: jax.nn.one_hot(g, 3) @ u,
    "vmap": lambda u, g: jax.vmap(lambda label: u[label])(g),
    "one by one": lambda u, g: jnp.stack([u[label] for label in g]),
    "nested": lambda u, g: u[jnp.arange(3)[g]],
    "floats": lambda u, g: u[(g * 1.0).astype(int)],
    "compared": lambda u, g: jnp.where(u[g] > 0, 1.0, 2.0),
    "custom rule": lambda u, g: jnp.logaddexp(u[g], 0.0),
    "matrix": lambda u, g: multivariate_normal.logpdf(jnp.stack([u[g], u[g]], 1), jnp.zeros(2), jnp.eye(2) * u[0]),
    "scan": scanned,
    "through a scan": lambda u, g: jax.lax.scan(lambda _, x: (None, 2 * x), None, u[g])[1],
    "while": looped,
    "cond": lambda u, g: jax.lax.cond(g[0] == 0, lambda: u[g], lambda: jnp.zeros(6)),
}


def passes(function, g):
    with jax.enable_x64():
        program, used, captured = take_snapshot(function, [np.ones(3), g], 1, "loglik")
        check = lambda *inputs: in_range(program, inputs[1:])
        return bool(jax.jit(check)(*[(np.ones(3), g)[k] for k in used], *captured))


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_every_route(route):
    assert passes(route, GOOD) and not passes(route, MISSING)
    assert passes(lambda u, g: jnp.where(g >= 0, jnp.exp(route(u, g)), 0).sum(), MISSING)
    assert passes(lambda u, g: (g >= 0) @ route(u, g), MISSING)
    assert not passes(lambda u, g: ((g != 1) * route(u, g)).sum(), MISSING)


@pytest.mark.parametrize("add", [lambda x, g: jax.ops.segment_sum(x, g, 3), lambda x, g: jnp.zeros(3).at[g].add(x)])
def test_sums_by_label(add):
    assert not passes(lambda u, g: add(SIX * u[0], g), MISSING)
    assert passes(lambda u, g: add(SIX * u[0] * (g >= 0), g), MISSING)
    assert passes(lambda u, g: add(jnp.where(g < 0, 0, SIX * u[0]), g), MISSING)


def test_a_filter_may_skip_missing_observations():
    def filtered(skips):
        step = lambda u: lambda state, label: (state * jnp.where((label < 0) & skips, 1, u[label]), None)
        return lambda u, g: jax.lax.scan(step(u), u[0], g)[0]

    assert passes(filtered(True), MISSING) and not passes(filtered(False), MISSING)


def test_counting_from_the_end_on_purpose():
    for function in [
        lambda u, g: u[-1] + u[np.array([0, -1])] + u[jnp.array([-2, -1])] + g[-1],
        lambda u, g: u[jnp.arange(3) - 1] + u[np.arange(3) - 1] + scanned(u, np.arange(3) - 1),
        lambda u, g: u[g % 3] + jax.nn.one_hot(abs(g) - 1, 2) @ u[1:],
    ]:
        assert passes(function, MISSING)
    assert not passes(lambda u, g: u[MISSING], GOOD)


def test_every_way_to_fit():
    rows = lambda u, d: norm.logpdf(d["y"], u[d["g"]])
    masked = lambda u, d: jnp.where(d["seen"], rows(u, d), 0)
    data, init = {"y": SIX, "g": MISSING, "seen": MISSING >= 0}, np.zeros(3)
    close(jaxmle.fit(masked, init, data).params, MEANS)
    with pytest.raises(ValueError, match="Index -1 from 'g', row 4,"):
        jaxmle.fit(masked, init, data | {"g": np.r_[-1, MISSING[1:]], "seen": np.arange(6) > 0})
    with pytest.raises(ValueError, match="Index -1 from 'g', batch 1, row 4,"):
        jaxmle.fit(rows, init, jaxmle.stream(lambda: [data | {"g": GOOD}, data]))
    with pytest.raises(ValueError, match=r"inside a scan.*-1"):
        jaxmle.fit(lambda u, d: norm.logpdf(d["y"], scanned(u, d["g"])), init, data)
    with pytest.warns(UserWarning, match="1 invalid"):
        fits = jaxmle.fit_many(rows, init, {"y": SIX, "g": np.stack([GOOD, MISSING])}, in_axes={"y": None})
    assert list(fits.status) == ["interior", "invalid"]
    assert list(jaxmle.Status)[jaxmle.maximize(rows, init, data).status] == "invalid"


@pytest.mark.parametrize("kind", [pd.DataFrame, dict])
@pytest.mark.parametrize("start", [0.0, jaxmle.predictor("~ 1", 0.0)])
def test_a_categorical_compared_with_a_label_is_refused(kind, start):
    data = kind({"arm": pd.Series(["placebo", "drug"] * 3, dtype="category"), "y": pd.Series([1.0, 2, 3, 5, 2, 8])})

    def loglik(p, d, placebo="placebo"):
        arm = d["arm"]
        return -((d["y"] - p["mean"] - jnp.array([0.0, 1.0])[arm]) ** 2) * jnp.where(arm != placebo, 1.0, 3.0)

    with pytest.raises(
        ValueError, match=r"'arm' is categorical.* never equals 'placebo'\. Compare it with its code, 1"
    ):
        jaxmle.fit(loglik, {"mean": start}, data)
    fit = jaxmle.fit(lambda p, d: loglik(p, d, 1), {"mean": start}, data)
    assert fit.table()["estimate"].iloc[0] == pytest.approx((3 * 1 + 5) / 4)
