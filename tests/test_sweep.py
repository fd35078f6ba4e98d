"""A sweep gives the derivatives that JAX's own autodiff gives, and cheap climbs the verdicts of exact ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxmle
from jaxmle.numerics.linalg import inverse_root
from jaxmle.objective.terms import SumPart
from jaxmle.policy import using_policy
from jaxmle.running.objective import ModelObjective
from jaxmle.running.problem import pose
from jaxmle.running.swept import swept
from jaxmle.running.whole import on_part
from jaxmle.sweep.graph import may_sweep
from jaxmle.tracing.compiled import compiled

RNG, ROWS = np.random.default_rng(3), 60
DATA = {
    "X": RNG.normal(size=(ROWS, 9)),
    "A": RNG.normal(size=(ROWS, 3, 4, 2)),
    "draws": RNG.normal(size=(ROWS, 70, 2)),
    "y": RNG.normal(size=ROWS),
    "k": RNG.integers(3, size=ROWS),
    "i": RNG.integers(9, size=ROWS),
    "j": RNG.integers(9, size=ROWS),
}
INIT = {
    "W": RNG.normal(0, 0.3, (9, 3)),
    "b": RNG.normal(0, 0.3, 9),
    "s": jaxmle.positive([0.7, 1.1, 1.6]),
    "w": jaxmle.simplex([0.2, 0.5, 0.3]),
    "a": 0.4,
}


def chosen(table, k):
    return jnp.take_along_axis(table, k[:, None], axis=1)[:, 0]


def random_tastes(p, d):
    utility = (d["A"] @ p["b"][:2])[..., None] + jnp.einsum("ntjk,nrk->ntjr", d["A"], d["draws"] * p["s"][1:])
    return special.logsumexp(jax.nn.log_softmax(utility, axis=2)[:, :, 0].sum(1), axis=1)


def columns_apart(p, d):
    eta = d["X"] @ p["W"]
    stacked = jnp.stack([eta[:, 0] * eta[:, 2], d["X"] @ p["b"], jnp.zeros(len(eta)) + p["a"]], axis=1)
    return jnp.log(chosen(jax.nn.softmax(jnp.concatenate([stacked, eta[:, ::-1]], axis=1)), d["k"]))


MODELS = {
    "softmax": lambda p, d: chosen(jax.nn.log_softmax(d["X"] @ jnp.c_[jnp.zeros(9), p["W"]]), d["k"]),
    "mixture of regressions": lambda p, d: special.logsumexp(
        stats.norm.logpdf(d["y"][:, None], d["X"] @ p["W"], p["s"]), b=p["w"], axis=1
    ),
    "mixture": lambda p, d: jnp.log(stats.norm.pdf(d["X"][:, :, None], p["W"], 3 * p["s"]).sum(1) @ p["w"]),
    "network": lambda p, d: stats.t.logpdf(d["y"], 3 + p["a"], jnp.tanh(d["X"] @ p["W"] + p["s"]) @ p["w"]),
    "comparisons": lambda p, d: special.log_ndtr((p["b"][d["i"]] - p["b"][d["j"]]) * p["s"][d["k"]] + p["a"]),
    "factors": lambda p, d: -((d["y"] - (p["W"][d["i"]] * p["W"][d["j"]]).sum(1) - d["X"] @ p["b"]) ** 2),
    "random tastes": random_tastes,
    "columns apart": columns_apart,
    "low rank": lambda p, d: -jnp.logaddexp(0, d["X"] @ (p["W"] @ p["W"].T) - p["b"]),
    "rows that interact": lambda p, d: d["X"] @ p["b"] - special.logsumexp(d["X"] @ p["b"] * p["a"]),
    "moved": lambda p, d: jnp.sin(
        d["X"] @ jnp.pad(p["W"].T.reshape(9, 3), ((0, 0), (1, 0))).at[2, 1].set(p["a"] ** 2) * jnp.tile(p["s"][:2], 2)
    ),
    "masked": lambda p, d: special.logsumexp(jnp.where(d["k"][:, None] == jnp.arange(3), -np.inf, d["X"] @ p["W"]), 1),
    "one by one": lambda p, d: jnp.cos(sum(p["b"][k] * d["X"][:, k] for k in range(9)) * jnp.exp(d["X"] @ p["b"])),
    "squares": lambda p, d: jnp.broadcast_to(p["b"] @ p["b"], (4, 5)) * (p["a"] + jnp.ones(5)).sum() * d["y"][0],
}


@pytest.mark.parametrize("name", MODELS)
def test_a_sweep_agrees_with_autodiff(name):
    with jax.enable_x64():
        problem = pose(MODELS[name], INIT, DATA, None, 1, None, None, None)
        terms, inputs, z = problem.traced.terms, problem.arguments().inputs, problem.starts[0]
        is_by_row = terms.program.slots[terms.program.outputs[0]].shape == (ROWS,)
        weights = np.arange(ROWS) % 4 * 1.0 if is_by_row else None
        assert may_sweep(terms.program, len(terms.spans))
        expected = compiled(on_part, terms, SumPart.derivatives)((z,), (inputs, weights))
        for function, count in ((SumPart.derivatives, 3), (SumPart.slope, 2)):
            found = swept(terms, function, z, [(inputs, weights)])
            for result, oracle in zip(found, expected[:count], strict=True):
                assert_allclose(result, oracle, rtol=1e-9, atol=1e-10)


CHEAP = {"sweep_cost": 0, "fewest_swept_columns": 0, "price_of_secants": 0, "price_of_sparing": 0, "tracing_cost": 0}
EXACT = {"sweep_cost": 10**15, "price_of_secants": 10**15}
IN_CHUNKS = {"whole_for_newton": 0, "sweep_numbers": 64}


def outcome(loglik, init, data, **sizes):
    with using_policy(**sizes):
        try:
            return jaxmle.fit(loglik, init, data)
        except jaxmle.FitError as error:
            return error.fit


def regression(mean):
    return lambda p, d: stats.norm.logpdf(d["y"], mean(p["b"], d["X"]), p["s"])


NORMAL = {"b": np.full(3, 0.5), "s": jaxmle.positive(1.0)}
AWKWARD = {
    "interior": (MODELS["softmax"], {"W": np.zeros((9, 3))}),
    "a curved ridge": (regression(lambda b, X: b[0] * b[1] * X[:, 0] + b[2]), NORMAL),
    "on a bound": (regression(lambda b, X: 1 + X[:, :3] ** 2 @ b), NORMAL | {"b": jaxmle.positive(np.ones(3))}),
    "separated": (lambda b, d: -jnp.logaddexp(0, -jnp.sign(d["X"][:, 0]) * (1e7 * d["X"][:, :3] @ b)), np.zeros(3)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_cheap_climb_gets_the_verdict_of_exact_steps(name):
    exact = outcome(*AWKWARD[name], DATA, **EXACT)
    for sizes in (CHEAP, CHEAP | IN_CHUNKS)[: 1 + exact.converged]:
        cheap = outcome(*AWKWARD[name], DATA, **sizes)
        assert cheap.status == exact.status and cheap.converged == (name in ("interior", "on a bound"))
        if exact.converged:
            assert_allclose(cheap.loglik, exact.loglik, rtol=1e-10)
            assert_allclose(*(np.hstack(jax.tree.leaves(fit.stderr)) for fit in (cheap, exact)), rtol=1e-4)


def test_a_large_softmax_takes_two_exact_hessians_at_most(monkeypatch):
    X = RNG.normal(size=(8000, 12))
    k = (X @ RNG.normal(0, 0.3, (12, 6)) + RNG.gumbel(size=(8000, 6))).argmax(1)
    calls, evaluate = [], ModelObjective.evaluate
    monkeypatch.setattr(ModelObjective, "evaluate", lambda *given: calls.append(1) or evaluate(*given))
    loglik = lambda W, d: chosen(jax.nn.log_softmax(d["X"] @ jnp.c_[jnp.zeros(12), W]), d["k"])
    fit = outcome(loglik, np.zeros((12, 5)), {"X": X, "k": k}, sweep_numbers=2**13)
    shares = softmax(X @ np.c_[np.zeros(12), fit.params], axis=1)[:, 1:]
    weights = shares[:, :, None] * (np.eye(5) - shares[:, None])
    information = np.einsum("ni,nj,nab->iajb", X, X, weights, optimize=True).reshape(60, 60)
    assert_allclose(X.T @ (np.eye(6)[k, 1:] - shares), 0, atol=1e-6)
    assert_allclose(fit.stderr.ravel() ** 2, np.linalg.inv(information).diagonal(), rtol=1e-4)
    assert len(calls) <= 2


def test_slopes_that_overflow_are_left_to_autodiff():
    """The curvature of the logarithm underflows here, while the squared slope of its operand overflows."""
    with jax.enable_x64():
        loglik = lambda b, d: jnp.log(jnp.exp(400 + d["X"] * b).sum(1))
        problem = pose(loglik, np.zeros(9), DATA, None, 1, None, None, None)
        chunk = problem.arguments().inputs, None
        assert swept(problem.traced.terms, SumPart.derivatives, problem.starts[0], [chunk]) is None


def test_a_sweep_refuses_a_label_out_of_range():
    loglik = lambda b, d: -((d["y"] - b[d["i"] + 1]) ** 2)
    with pytest.raises(ValueError, match=r"range|index"):
        outcome(loglik, np.zeros(9), DATA, **CHEAP)


def test_a_large_triangle_is_inverted_in_halves():
    X = RNG.normal(size=(2, 200, 150))
    roots = np.moveaxis(inverse_root(np.moveaxis(X.mT @ X, 0, -1)), -1, 0)
    assert_allclose(roots @ roots.mT, np.linalg.inv(X.mT @ X), atol=1e-12)
