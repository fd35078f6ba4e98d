"""Loops that are differentiated in Taylor arithmetic, against closed forms and JAX's own derivatives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle
from jaxmle import latent, positive
from jaxmle.tracing.flow_sources import with_flows
from jaxmle.tracing.snapshot import take_snapshot
from jaxmle.tracing.taylor import monomials

GROUPS, TIMES = 10, np.array([0, 0.5, 1, 2, 4.0])


def flows_of(function, *point):
    """The function with flows for its loops, and the number of variables in each."""
    program, _, captured = take_snapshot(function, point, len(point), "function")
    program = with_flows(program, len(point), range(len(point)))
    counts = [op.signature["flow"].count for op in program.ops if "flow" in op.signature]
    return (lambda *at: program.run([*at, *captured])[0]), counts


STEPS = {
    "elementwise": lambda x, a: jnp.tanh(a[0] * x) + x ** a[1] / (2 + jnp.logaddexp(x, a[0])),
    "corners": lambda x, a: jnp.where(x > 0.5, jnp.maximum(a[1] * x, 0.1), x * x) + x.max() * a[0],
    "matrices": lambda x, a: jnp.linalg.solve(jnp.outer(x, a) + 2 * jnp.eye(2), x),
    "branches": lambda x, a: jax.lax.cond(x[0] > 0.4, lambda: x * a, lambda: x.at[1].add(a[0] * x[0])),
}


@pytest.mark.parametrize("name", STEPS)
def test_mixed_derivatives_are_those_of_jax(name):
    @jax.enable_x64()
    def check():
        looped = lambda a: jax.lax.scan(lambda x, _: (STEPS[name](x, a), x), 0.9 * a, None, 2)[0].sum()
        point = np.array([0.6, 0.8])
        flowed, counts = flows_of(looped, point)
        third = lambda function: jax.jit(jax.jacfwd(jax.jacfwd(jax.grad(function))))(point)
        assert counts == [2]
        assert_allclose(third(flowed), third(looped), rtol=1e-9)

    check()


def test_the_factors_of_each_monomial_are_all_its_splits():
    basis = monomials(3, 4)
    for index, pairs in zip(basis.indices, basis.factors, strict=True):
        every = [
            (a, b) for a in basis.all for b in basis.all if sorted(basis.indices[a] + basis.indices[b]) == [*index]
        ]
        assert pairs == sorted(every)


def decay(rates, limit):
    return limit + (1 - limit) * jnp.exp(-rates[:, None] * TIMES)


def slope(y, _, rate, limit):
    return rate * (limit - y)


def by_steps(rates, limit):
    step = lambda y, gap: (limit + (y - limit) * jnp.exp(-rates * gap),) * 2
    return jax.lax.scan(step, jnp.ones(GROUPS), np.diff(TIMES, prepend=0))[1].T


SOLVERS = {
    "vmap": lambda rates, limit: jax.vmap(lambda rate: odeint(slope, 1.0, TIMES, rate, limit))(rates),
    "map": lambda rates, limit: jax.lax.map(lambda rate: odeint(slope, 1.0, TIMES, rate, limit), rates),
    "one system": lambda rates, limit: odeint(slope, jnp.ones(GROUPS), TIMES, rates, limit).T,
    "scan": by_steps,
}


def fit_with(solver, **options):
    def loglik(p, y):
        curves = solver(jnp.exp(p["rate"] + p["u"]), p["limit"])
        return norm.logpdf(y, curves, p["noise"]).sum() + norm.logpdf(p["u"], 0, p["spread"]).sum()

    rng = np.random.default_rng(3)
    y = 0.2 + 0.8 * np.exp(-np.exp(rng.normal(0, 0.5, (GROUPS, 1))) * TIMES) + rng.normal(0, 0.03, (GROUPS, 5))
    init = {"rate": 0.0, "limit": 0.1, "noise": positive(0.1), "spread": positive(0.5), "u": latent(np.zeros(GROUPS))}
    return jaxmle.fit(loglik, init, y, **options)


@pytest.mark.parametrize("name", SOLVERS)
def test_groups_stay_independent_and_give_the_closed_form(name):
    """A sandwich and quadrature are both refused unless the blocks of the latents are found."""
    options = {"quadrature": 3} if name == "vmap" else {}
    ours, exact = fit_with(SOLVERS[name], **options), fit_with(decay, **options)
    assert_allclose(ours.loglik, exact.loglik, rtol=1e-6)
    assert_allclose(ours.cov, exact.cov, rtol=1e-3, atol=1e-9)
    assert_allclose(ours.robust().cov, exact.robust().cov, rtol=1e-3, atol=1e-9)


def test_groups_that_exchange_matter_get_a_variable_each():
    def mixed(rates):
        step = lambda y, _: (y * rates + y.mean(), None)
        return jax.lax.scan(step, jnp.ones(5), None, 3)[0]

    with jax.enable_x64():
        point = np.linspace(0.2, 0.9, 5)
        flowed, counts = flows_of(mixed, point)
        assert counts == [5] and flows_of(lambda rates: by_steps(rates, 0.2), np.ones(GROUPS))[1] == [1]
        assert_allclose(jax.jit(jax.hessian(flowed))(point), jax.jit(jax.hessian(mixed))(point), atol=1e-12)


def test_the_data_of_a_flow_are_differentiated_too():
    looped = lambda a, x: jax.lax.scan(lambda y, x: (jnp.sin(a * y) + x, None), a, x)[0]
    with jax.enable_x64():
        a, x = np.array(0.7), np.array([0.1, 0.5, 0.2])
        program = with_flows(take_snapshot(looped, [a, x], 2, "function").program, 1, [0])
        cross = lambda function: jax.jit(jax.hessian(function, (0, 1)))(a, x)
        assert all(op.name != "scan" for op in program.ops)
        jax.tree.map(partial(assert_allclose, rtol=1e-12), cross(lambda *at: program.run(at)[0]), cross(looped))
