"""Likelihoods built at random from JAX's operations. Each way of evaluating one is right, or refuses it.

A likelihood is a normal regression through the origin, on a covariate that is a random formula in the data. So the
answer is least squares on that covariate, computed by JAX alone. `SEEDS=100 pytest` tries more.
"""

import os
from functools import partial

import jax
import numpy as np
import pytest
from likelihoods import close
from row_steps import ROW_BY_ROW, covariate, random_steps

import jaxmle

ROWS, SIZES = 300, [1, 2, 3, 32, 33, 69, 160]


@pytest.fixture(autouse=True)
def small_chunks(set_policy):
    set_policy(fewest_rows_in_passes=1, chunk_numbers=1)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 4))))
def test_every_route_is_right_or_refuses(seed, set_policy):
    names, rng = random_steps(seed, 2), np.random.default_rng(seed)
    data = {"x": rng.normal(size=ROWS), "g": rng.integers(3, size=ROWS), "y": rng.normal(size=ROWS)}
    counts, ends = rng.integers(3, size=ROWS), np.cumsum(SIZES)[:-1]
    groups = [{name: column[rows] for name, column in data.items()} for rows in np.split(np.arange(ROWS), ends)]

    def loglik(b, d):
        return -((d["y"] - b * covariate(names, d)) ** 2) / 2

    def least_squares(d, weights=1):
        with jax.enable_x64():
            x = np.asarray(jax.jit(partial(covariate, names))(d))
        return [(weights * x) @ d["y"] / ((weights * x) @ x), ((weights * x) @ x) ** -0.5]

    def found(fit):
        return fit.table()[["estimate", "stderr"]].to_numpy()

    expected = [least_squares(data)]
    close(found(jaxmle.fit(loglik, 0.0, data)), expected, 1e-6, 1e-9)
    fits = jaxmle.fit_many(loglik, 0.0, data, by=np.repeat(SIZES, SIZES))
    close(found(fits)[[0, 2, 4]], [least_squares(groups[k]) for k in (0, 2, 4)], 1e-6, 1e-9)
    set_policy(whole_for_newton=0)
    close(found(jaxmle.fit(loglik, 0.0, data)), expected, 1e-6, 1e-9)

    by_predictor = lambda p, d: loglik(p["b"], d)
    for fit, answer in [
        (lambda: jaxmle.fit(loglik, 0.0, jaxmle.stream(lambda: groups)), expected),
        (lambda: jaxmle.fit(loglik, 0.0, data, freq_weights=counts), [least_squares(data, counts)]),
        (lambda: jaxmle.fit(by_predictor, {"b": jaxmle.predictor("~ 1", 0.0)}, data), expected),
    ]:
        try:
            close(found(fit()), answer, 1e-6, 1e-9)
        except ValueError as error:
            assert "a log-likelihood that" in str(error) and not ROW_BY_ROW.keys() >= set(names)
