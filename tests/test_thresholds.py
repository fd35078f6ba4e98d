"""A size threshold may change the route of a fit, and never its answer or the shape of its table."""

import importlib
import sys
from dataclasses import fields
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy.stats import multivariate_normal, norm, poisson
from numpy.testing import assert_allclose, assert_array_equal

import jaxmle
from jaxmle import glm, glmm, latent, lmm, positive
from jaxmle.policy import Policy, policy, using_policy
from jaxmle.running.workers import in_threads

NEVER = 10**15
RNG, ROWS = np.random.default_rng(0), 1200
DATA = pd.DataFrame({"x": RNG.normal(size=ROWS), "g": np.arange(ROWS) // 100, "h": RNG.integers(8, size=ROWS)})
MEAN = 0.3 * DATA.x + 0.5 * RNG.normal(size=12)[DATA.g] + 0.4 * RNG.normal(size=8)[DATA.h]
DATA = DATA.assign(y=MEAN + RNG.normal(size=ROWS), count=RNG.poisson(np.exp(MEAN)), t=np.arange(ROWS) % 5)
DATA = DATA.assign(
    series=np.arange(ROWS) // 5, site="s" + DATA.g.astype(str), size=np.sqrt(np.arange(ROWS)).astype(int) // 7
)
DESIGN = np.c_[np.ones(ROWS), DATA.x, RNG.normal(size=(ROWS, 2))]
COUNTS = RNG.poisson(np.exp(MEAN), (2, ROWS))
NORMAL = {"m": 0.0, "s": positive(1.0)}


def regression(p, d):
    return norm.logpdf(d["y"], d["X"] @ p["b"], 1.7 * p["s"])


def by_design(data=None, **options):
    data = data or {"X": DESIGN, "y": DATA.y.to_numpy()}
    return jaxmle.fit(regression, {"b": np.zeros(4), "s": positive(1.0)}, data, **options)


def in_batches():
    parts = np.array_split(np.arange(ROWS), 3)
    return by_design(jaxmle.stream(lambda: ({"X": DESIGN[rows], "y": DATA.y.to_numpy()[rows]} for rows in parts)))


def group_means():
    loglik = lambda p, d: norm.logpdf(d["y"], p["m"][d["g"]], p["s"])
    return jaxmle.fit(loglik, NORMAL | {"m": np.zeros(12)}, DATA)


def recursion():
    def loglik(p, y):
        level = jax.lax.scan(lambda last, now: (last + p["rate"] * (now - last), last), 0.0, y)[1]
        return norm.logpdf(y, level, p["s"])

    return jaxmle.fit(loglik, {"rate": jaxmle.bounded(0.2, 0, 1), "s": positive(1.0)}, DATA.y.to_numpy()[:300])


def with_latents():
    def loglik(p, d):
        rows = poisson.logpmf(d["count"], jnp.exp(p["m"] + p["u"][d["g"]]))
        return rows.sum() + norm.logpdf(p["u"], 0, p["s"]).sum()

    return jaxmle.fit(loglik, NORMAL | {"u": latent(np.zeros(12))}, DATA, quadrature=1)


def by_steps(is_predictor=False):
    """A mean that a loop computes from each row's effect."""

    def rows(effect, p, d):
        mean = jax.lax.scan(lambda x, _: (x / 2 + effect * (1 + jnp.tanh(x) / 20), None), 0 * effect, None, 3)[0]
        return norm.logpdf(d["y"], mean, p["s"])

    if is_predictor:
        return jaxmle.fit(lambda p, d: rows(p["m"], p, d), NORMAL | {"m": jaxmle.predictor("~ x")}, DATA)
    joint = lambda p, d: rows(p["m"] + p["u"][d["g"]], p, d).sum() + norm.logpdf(p["u"]).sum()
    return jaxmle.fit(joint, NORMAL | {"u": latent(np.zeros(12))}, DATA, quadrature=1)


def on_a_bound():
    return jaxmle.fit(lambda p, y: norm.logpdf(y, p["m"], p["s"]), NORMAL | {"m": positive(1.0)}, DATA.y.to_numpy() - 2)


def median():
    return jaxmle.fit(lambda m, y: -abs(y - m), 0.0, DATA.y.to_numpy()[1:])


def separated():
    """One group has no events."""
    loglik = lambda m, d: poisson.logpmf(d["count"] * (d["g"] != 3), jnp.exp(m[d["g"]]))
    return jaxmle.fit(loglik, np.zeros(12), DATA)


def latent_without_prior():
    def loglik(p, d):
        return norm.logpdf(d["y"], p["u"][d["g"]], p["s"]).sum() + norm.logpdf(p["u"][:12]).sum()

    return jaxmle.fit(loglik, {"s": positive(1.0), "u": latent(np.zeros(13))}, DATA, quadrature=1)


def groups():
    init = lambda d: {"m": d["y"].mean() + 0.1, "s": positive(1.0)}
    return jaxmle.fit_many(lambda p, d: norm.logpdf(d["y"], p["m"], p["s"]), init, DATA, by="size")


def process():
    """Each series has a level and a slope in x, under one exponential covariance."""
    gaps, rows = abs(np.arange(5.0)[:, None] - np.arange(5)), DATA[["y", "x"]].to_numpy().T.reshape(2, -1, 5)
    cov = lambda p: p["s"] * jnp.exp(-gaps / p["range"])
    loglik = lambda p, d: multivariate_normal.logpdf(d[0], p["m"] * d[1], cov(p))
    return jaxmle.fit(loglik, NORMAL | {"range": positive(1.0)}, tuple(rows))


def field():
    return lmm("y ~ x + matern32(place | 1)", DATA.assign(place=np.arange(ROWS) // 20)).fit()


MODELS = {
    "process": process,
    "field": field,
    "predictor": lambda: jaxmle.fit(
        lambda p, d: norm.logpdf(d["y"], p["m"], p["s"]), NORMAL | {"m": jaxmle.predictor("~ x + (1 | g)")}, DATA
    ),
    "design": by_design,
    "optax": lambda: by_design(optimizer=optax.adam(0.1), max_steps=30),
    "restricted": lambda: by_design(reml="b"),
    "stream": in_batches,
    "means": group_means,
    "recursion": recursion,
    "latents": with_latents,
    "loop of latents": by_steps,
    "loop of a predictor": lambda: by_steps(is_predictor=True),
    "bound": on_a_bound,
    "median": median,
    "separated": separated,
    "flat latent": latent_without_prior,
    "groups": groups,
    "gamma": lambda: jaxmle.distribution("gamma", np.exp(DATA.y.to_numpy() / 3)).fit(),
    "glm": lambda: glm("count ~ x + site", DATA, "poisson").fit(),
    "clustered glm": lambda: glm("count ~ x + site", DATA, "poisson").fit().robust(cluster=DATA.series),
    "streamed glm": lambda: glm("count ~ x + site", jaxmle.stream(lambda: (DATA[::2], DATA[1::2])), "poisson").fit(),
    "aliased glm": lambda: glm("count ~ x + site + I(g > 5)", DATA, "poisson").fit(),
    "separated glm": lambda: glm("I(count * (g != 3)) ~ x + site", DATA, "poisson").fit(),
    "least squares": lambda: lmm("y ~ x + site", DATA).fit(),
    "lmm": lambda: lmm("y ~ x + (1 | g) + (1 | h)", DATA).fit(),
    "simple lmm": lambda: lmm("y ~ x + (1 | g)", DATA).fit(),
    "many lmm": lambda: lmm("y ~ x + (1 | g)", DATA).fit_many(DATA.y.to_numpy() + DESIGN.T[1:]),
    "many glm": lambda: glm("~ x", DATA, "poisson").fit_many(COUNTS),
    "many glmm": lambda: glmm("~ x + (1 | g)", DATA, "poisson").fit_many(COUNTS, quadrature=1),
    "ar1": lambda: lmm("y ~ x", DATA, residual="ar1(t | series)").fit(),
    "simple glmm": lambda: glmm("count ~ x + (1 | g)", DATA, "poisson").fit(quadrature=1),
    "glmm": lambda: glmm("count ~ x + (1 | g) + (1 | h)", DATA, "poisson").fit(quadrature=1),
}

SECANTS = {"price_of_secants": 0, "price_of_sparing": 0, "tracing_cost": 0}
PASSES = {"whole_for_newton": 0, "chunk_numbers": 1}
COMPILED = {"program_cost": -1, "operation_cost": 0}
WIDE = {"wide_columns": 5, "dense_design_work": 0}
ACCELERATED = {"accelerated": True}
# Each model, and the thresholds to move so that it falls on their other side. The last one names the case. A plain
# name is a field of the policy, and a path leads to a limit or a size that stays with its algorithm.
CASES = [
    ("design", PASSES),
    ("design", PASSES | {"kept_bytes": 0, "slab_bytes": 1}),
    ("design", PASSES | {"running.crosscheck.MOST_UNSPLIT": 0}),
    ("design", PASSES | COMPILED),
    ("design", PASSES | {"sample_divisor": 1.1, "sample_bytes": NEVER} | SECANTS),
    ("design", SECANTS),
    ("design", {"sweep_cost": 0, "fewest_swept_columns": 0}),
    ("means", SECANTS | {"whole_for_newton": 0, "sweep_cost": 0, "sweep_numbers": 500}),
    ("design", SECANTS | {"price_of_sparing": NEVER}),
    ("design", {"whole_for_newton": 0} | ACCELERATED | {"fewest_to_send": 0, "kept_share": 0}),
    ("design", COMPILED | ACCELERATED | {"fewest_to_send": 0, "launch_numbers": 0}),
    ("design", {"most_row_directions": 0}),
    ("design", {"tracing.program.MOST_LIFTED_NUMBERS": 0}),
    ("optax", {"whole_for_gradients": 0, "minibatch_rows": 256}),
    *((model, PASSES) for model in ("restricted", "bound", "median", "separated")),
    ("separated", {"solver.newton.MOST_DENSE": 5}),
    ("flat latent", {"most_dense_latents": NEVER}),
    ("flat latent", {"running.inner_failures.MOST_TO_DIAGNOSE": 0}),
    ("median", {"solver.newton.MOST_DENSE": 1}),
    ("stream", {"sample_bytes": 8000}),
    ("means", {"working_numbers": 5000}),
    ("means", {"solver.newton.MOST_DENSE": 5}),
    ("recursion", {"program_cost": -1, "operation_cost": 0, "most_forward_in_scans": 0}),
    ("latents", {"most_dense_latents": NEVER}),
    ("latents", {"side_by_side": 1, "most_stored": 1}),
    ("latents", {"most_changes": 1}),
    ("loop of latents", {"most_flow_variables": 0, "most_flow_numbers": 0}),
    ("loop of a predictor", {"flow_lanes": 50, "fewest_alone": 2}),
    ("groups", {"running.cohorts.MOST_EXACT_SIZES": 0}),
    ("groups", {"most_padding": 2, "tile_rows": 8}),
    ("groups", {"block_bytes": 1, "block_work": 1, "least_share": 1}),
    ("groups", COMPILED | {"call_numbers": 1}),
    ("groups", ACCELERATED | {"fewest_to_send": 0, "device_bytes": 2**22}),
    ("groups", {"loop_cost": 0, "lane_numbers": NEVER, "most_lanes": 8}),
    ("predictor", {"most_density_directions": 0}),
    ("gamma", {"models.distributions.builder.START_ROWS": 2048}),
    ("gamma", {"fewest_rows_in_passes": 1, "whole_for_newton": 0}),
    ("glm", WIDE),
    ("glm", {"coded_design_work": 0, "counting_cost": 0}),
    ("glm", {"run_numbers": 1000}),
    ("glm", ACCELERATED | {"fewest_to_send": 0}),
    ("glm", {"formula.predictor._MANY_ROWS": 0}),
    ("glm", {"fewest_for_cheap_curvature": 0, "start_rows": 10}),
    ("simple glmm", {"fewest_sampled": 0}),
    *((model, WIDE) for model in ("clustered glm", "aliased glm", "separated glm")),
    ("streamed glm", {"formula.batches.MOST_SAMPLED": 900}),
    ("least squares", WIDE),
    ("lmm", {"crossed_fill": 0, "crossed_pairs": NEVER, "crossed_effects": (0, NEVER)}),
    ("lmm", {"iterative_head_start": 0, "linear_head_start": 0}),
    ("glmm", {"iterative_head_start": 0, "laplace_head_start": 0}),
    ("lmm", {"cross_products": 0, "linear_head_start": 0, "regression.linear.solver.CHEAP": 0}),
    ("lmm", {"cross_products": 0, "linalg.symbolic.WIDE_INDICES": 0, "linalg.cholesky.LARGEST_INVERTED": 1}),
    ("lmm", {"cross_products": 0}),
    ("lmm", {"cross_products": 0, "linalg.symbolic.MOST_UNDIVIDED": 0, "linalg.ordering.FEW": 0}),
    ("glmm", {"regression.integrals.laplace.WIDEST": 1, "inverse_products": NEVER}),
    ("simple lmm", {"most_compiled_numbers": NEVER, "regression_cost": 0}),
    ("many lmm", {"fewest_traced": 1}),
    ("ar1", {"covariances.structure.SHORT": 2}),
    ("ar1", {"residual_products": 0}),
    ("process", {"fewest_normal_entries": NEVER}),
    ("process", {"most_normal_slopes": 0}),
    ("field", {"fewest_for_average_information": 0}),
    ("field", {"fewest_dense_cells": 1, "most_dense_cells": NEVER, "dense_products": 0}),
    ("glmm", {"laplace_head_start": 0, "regression.general.solver.CHEAP": 0}),
    ("glmm", {"regression.effects.posterior._FEW": 0, "most_compiled_batches": 0}),
    ("many glm", {"fewest_traced": 2, "fewest_batched_rows": 1}),
    ("many glmm", {"fewest_traced": 1, "most_traced_laplace": 0}),
    ("lmm", {"fewest_traced": 1, "most_traced_linear": 0, "most_traced_equations": 0}),
]


def modules():
    return [module for name, module in sys.modules.items() if name.startswith("jaxmle.")]


def move(monkeypatch, path, value):
    """In the module that defines a threshold, and in those that import it."""
    home, name = path.rsplit(".", 1)
    before = getattr(importlib.import_module(f"jaxmle.{home}"), name)
    for module in modules():
        if vars(module).get(name) is before:
            monkeypatch.setattr(module, name, value)


def forget_programs():
    """They were traced for one side of a threshold."""
    for module in modules():
        for value in list(vars(module).values()):
            if hasattr(value, "cache_clear") and value.cache_parameters()["maxsize"]:
                value.cache_clear()


def report(model):
    """Of a fit that fails, the status and the parameters at fault."""
    try:
        fit = MODELS[model]()
    except jaxmle.FitError as error:
        return [error.fit.status, *error.parameters], 0, pd.DataFrame()
    return fit.status, fit.loglik, fit.table()


usual_report = cache(report)


@pytest.mark.parametrize(("model", "moved"), CASES, ids=[f"{model}-{[*moved][-1]}" for model, moved in CASES])
def test_both_sides_of_a_threshold_agree(model, moved, monkeypatch, set_policy, request):
    status, loglik, table = usual_report(model)
    changes, read = {name: value for name, value in moved.items() if "." not in name}, set()
    set_policy(**changes)
    for path in moved.keys() - changes.keys():
        move(monkeypatch, path, moved[path])
    monkeypatch.setattr(
        Policy, "__getattribute__", lambda *given: read.add(given[1]) or object.__getattribute__(*given)
    )
    forget_programs()
    request.addfinalizer(forget_programs)
    other_status, other_loglik, other_table = report(model)
    assert_array_equal(other_status, status)
    assert_allclose(other_loglik, loglik, rtol=1e-9)
    pd.testing.assert_frame_equal(other_table, table, rtol=1e-4, atol=1e-6)
    assert read >= changes.keys()  # Or the case would test nothing.


def test_every_field_of_the_policy_has_a_case():
    in_cases = {name for _, moved in CASES for name in moved if "." not in name}
    assert {field.name for field in fields(Policy)} == in_cases | {"fewest_for_host_steps"}  # See test_maximize.


def test_a_change_of_policy_reaches_the_workers_and_then_ends():
    before = policy()
    with using_policy(tile_rows=5):
        assert list(in_threads(lambda _: policy().tile_rows, range(9), 2)) == [5] * 9
    assert list(in_threads(lambda _: policy(), range(9), 2)) == [before] * 9
