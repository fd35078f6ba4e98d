"""The derivatives that `Partials` builds from its own rules for sums, products and unpacking, against JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from jaxmle.objective.terms import SumPart, Terms
from jaxmle.tracing.host.translation import translate
from jaxmle.tracing.program import flatten
from jaxmle.tracing.settings import double_precision

X = np.linspace(0.2, 2, 7)


def unpacked(p, x):
    a, b, c = p
    return -((x - a / (1 + jnp.exp(b * (c - x)))) ** 2)


def unpacked_late(p, x):
    a, b, c = jnp.exp(p)
    return a * (b * x) - c * (b * jnp.log(x)) - (a - x * x * c)


def split(p, x):
    first, rest = jnp.split(p**2, [1])
    return -(first[0] * x) * rest.reshape(1, 2).T[1, 0] + rest[::-1][1] * x


def chosen(p, x):
    return p[0] * jnp.where(x > 1, p[1] * x, -p[2] * p[2]) - p[::2][1] * p[0]


def derivatives(function, z, weights=None):
    program, captured = flatten(jax.make_jaxpr(function)(z, X))
    terms = Terms(program, (range(3),))
    assert terms.directions is not None
    return SumPart(terms, [X, *captured], weights).derivatives(z)


@pytest.mark.parametrize("function", [unpacked, unpacked_late, split, chosen])
@double_precision()
def test_the_weighted_hessian_is_jaxs(function):
    z, weights = np.array([0.7, -0.4, 1.2]), np.arange(7.0)
    total = lambda p: weights @ function(p, X)
    expected = jax.jit(lambda p: (total(p), jax.grad(total)(p), jax.hessian(total)(p)))(z)
    with np.errstate(all="ignore"):
        found = translate(jax.make_jaxpr(lambda z: derivatives(function, z, weights))(z))(z[:, None])
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours[..., 0], theirs, rtol=1e-12, atol=1e-13)


@double_precision()
def test_unpacking_parameters_costs_no_more_than_indexing_them():
    indexed = lambda p, x: unpacked([p[0], p[1], p[2]], x)
    works = [translate(jax.make_jaxpr(lambda z, f=f: derivatives(f, z))(np.ones(3))).work for f in (unpacked, indexed)]
    assert works[0] <= 1.1 * works[1]


@pytest.mark.parametrize("odd_one", [3.0, 2.5, 0.0, -1.5, np.nan, 1e6])
@double_precision()
def test_log_factorials_of_many_counts(odd_one):
    x = np.random.default_rng(0).poisson(20, 5000) + 1.0
    x[100] = odd_one
    assert_allclose(translate(jax.make_jaxpr(jax.lax.lgamma)(x))(x[:, None])[0][:, 0], special.gammaln(x), rtol=1e-13)
