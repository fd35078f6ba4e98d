"""A sweep gives the derivatives that JAX's own autodiff gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose

import jaxmle
from jaxmle.objective.terms import SumPart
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
