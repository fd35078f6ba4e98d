"""Logarithms that cancel an exponential or a logistic function in a joint log-likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import bernoulli, poisson
from numpy.testing import assert_allclose

from jaxmle.structure.logarithms import with_logarithms_cancelled
from jaxmle.structure.rewriting import retraced
from jaxmle.tracing.substitutes import apply

Y, EXPOSURE = np.array([0.0, 1, 1, 0]), np.array([0.0, 2, 0.5, 3])
JOINTS = {
    "counts": lambda t, u, y, _: poisson.logpmf(y, jnp.exp(t + u)).sum(),
    "exposure": lambda t, u, y, exposure: poisson.logpmf(y, exposure * jnp.exp(t * u)).sum(),
    "binary": lambda t, u, y, _: bernoulli.logpmf(y, jax.nn.sigmoid(t * u)).sum(),
    "no inverse": lambda t, u, y, _: (jnp.log1p(jnp.exp(u)) + jnp.log(-u + 3) + jnp.log1p(jax.nn.sigmoid(t))).sum(),
}


def programs(name):
    """The joint log-likelihood as a fit runs it, and with its logarithms cancelled."""
    types = [jax.ShapeDtypeStruct(shape, np.float64) for shape in ((), (4,), (4,), (4,))]
    written = retraced(JOINTS[name], *types)
    program = retraced(lambda *inputs: written.run(inputs, apply)[0], *types)
    return program, with_logarithms_cancelled(program)


@pytest.mark.parametrize("name", JOINTS)
def test_the_function_and_its_derivatives_stay_the_same(name):
    def expansion(program):
        value = lambda z: program.run([z[0], z[1:], Y, EXPOSURE])[0]
        return jax.jit(lambda z: jnp.r_[value(z), jax.grad(value)(z), jax.hessian(value)(z).ravel()])

    with jax.enable_x64():
        (program, cancelled), point = programs(name), np.array([0.7, -1, 0.2, 2, 0.5])
        assert (cancelled is program) == (name == "no inverse")
        assert_allclose(expansion(cancelled)(point), expansion(program)(point), rtol=1e-12, atol=1e-14, equal_nan=False)


def test_a_probability_that_rounds_to_one_keeps_a_finite_logarithm():
    with jax.enable_x64():
        (value,) = programs("binary")[1].run([jnp.array(1.0), jnp.full(4, 50.0), Y, EXPOSURE])
    assert_allclose(value, -100.0)
