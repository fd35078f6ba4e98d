"""Leaves of `init` that are no numbers pass through, as those of a neural network's module must."""

import pickle
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm
from likelihoods import close

import jaxmle

X = np.linspace(-2, 2, 50)
Y = 3 * np.tanh(X) + np.random.default_rng(0).normal(size=(2, 50))
SLOPES = Y @ np.tanh(X) / (np.tanh(X) ** 2).sum()


@jax.tree_util.register_dataclass
@dataclass
class Layer:
    weight: Any
    activation: Any
    is_active: Any
    name: Any

    def __call__(self, x):
        return self.weight * self.activation(x) if self.is_active and self.name == "out" else x


LAYER = Layer(1.0, jnp.tanh, True, "out")


def loglik(layer, y):
    return norm.logpdf(y, layer(X))


def test_a_module_is_an_init():
    fit = jaxmle.fit(loglik, LAYER, Y[0], optimizer=optax.adam(0.1), max_steps=20)
    assert fit.params.activation is jnp.tanh and list(fit.table().index) == ["weight"]
    close(fit.params.weight, SLOPES[0])
    close(fit.derive(lambda layer: layer(1.0)).estimate, SLOPES[0] * np.tanh(1))
    close([fit.objective(fit.params), fit.refit(fix={"weight": SLOPES[0]}).loglik], [fit.loglik] * 2)
    close(pickle.loads(pickle.dumps(fit)).params.weight, SLOPES[0])


def test_a_module_is_not_taken_for_a_function_of_the_dataset():
    close(jaxmle.fit_many(loglik, LAYER, Y, starts=[LAYER]).params.weight, SLOPES)
