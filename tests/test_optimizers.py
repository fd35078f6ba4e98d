"""Optimizers that pause run on, and those with their own conventions work or are refused."""

import numpy as np
import optax
import pytest
from likelihoods import SIX, close

import jaxmle

SGD, NUDGE = optax.sgd(0.05), optax.chain(optax.contrib.normalize(), optax.sgd(1e-6))
OPTIMIZERS = {
    "MultiSteps": optax.MultiSteps(SGD, 20),
    "apply_every": optax.chain(optax.apply_every(20), optax.sgd(0.05 / 20)),
    "delayed": optax.sgd(optax.linear_schedule(0.0, 0.05, 10, transition_begin=300)),
    "warming": optax.sgd(optax.exponential_decay(1e-18, 10, 10.0, end_value=0.05)),
    "lookahead": optax.lookahead(SGD, 5, 0.5),
    "sam": optax.contrib.sam(SGD, NUDGE),
    "opaque sam": optax.chain(optax.clip(100.0), optax.contrib.sam(SGD, NUDGE, opaque_mode=True)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_optimizer_does_the_work(optimizer):
    fit = jaxmle.fit(lambda mu, x: -np.e * (1 + (x - mu) ** 2) ** 0.5, -10.0, SIX / 10, optimizer=optimizer)
    close(((SIX / 10 - fit.params) / np.hypot(1, SIX / 10 - fit.params)).sum(), 0, atol=1e-6)
    assert fit.steps <= 2


def test_an_optimizer_that_cannot_be_served_is_refused():
    with pytest.raises(ValueError, match="outermost"):
        jaxmle.fit(lambda mu, x: -((x - mu) ** 2), 0.0, SIX, optimizer=optax.chain(OPTIMIZERS["lookahead"]))
