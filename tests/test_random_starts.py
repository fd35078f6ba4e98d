"""Starts drawn at random, for every kind of model."""

import jax
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import cauchy
from likelihoods import close

import jaxmle

X = np.array([-2.1, -2.0, -1.9, 1.8, 1.9, 2.0, 2.1, 2.2])
GRID = np.linspace(1, 3, 20_001)
HIGHEST = (-np.log(np.pi * 0.3 * (1 + ((X - GRID[:, None]) / 0.3) ** 2))).sum(1).max()


def two_peaks(centre, x):
    return cauchy.logpdf(x, centre, 0.3)


@pytest.mark.parametrize("unit", [1.0, 1e6])
def test_they_leave_a_poor_maximum_and_are_counted(unit):
    loglik = lambda centre, x: two_peaks(centre / unit, x)
    assert jaxmle.fit(loglik, -2 * unit, X).params < 0
    fit, again = (jaxmle.fit(loglik, -2 * unit, X, starts=30, seed=jax.random.key(1)) for _ in range(2))
    close(fit.loglik, HIGHEST, 1e-7)
    assert "from 31 starts found 2 maxima" in str(fit.summary()) and str(fit.summary()) == str(again.summary())


def test_a_batch_and_a_stream_have_the_same_draws():
    alone, fits = (
        jaxmle.fit(two_peaks, -2.0, X, starts=12),
        jaxmle.fit_many(two_peaks, -2.0, np.array([X, -X]), starts=12),
    )
    streamed = jaxmle.fit(two_peaks, -2.0, jaxmle.stream(lambda: iter([X[:4], X[4:]])), starts=12)
    close([*fits.loglik, streamed.loglik], np.full(3, HIGHEST), 1e-7)
    assert alone._search_notes() == fits[0]._search_notes() == streamed._search_notes()


def test_a_predictor_and_a_formula():
    table = pd.DataFrame({"x": X, "g": np.arange(8) % 2})
    loglik, init = lambda p, d: two_peaks(p["m"], d["x"]), {"m": jaxmle.predictor("~ 1", -2.0)}
    assert jaxmle.fit(loglik, init, table).loglik < HIGHEST - 1
    close(jaxmle.fit(loglik, init, table, starts=12).loglik, HIGHEST, 1e-7)
    model = jaxmle.lmm("x ~ (1 | g)", table)
    fit = model.fit(starts=3)
    close([fit.loglik, fit.refit().loglik], [model.fit().loglik] * 2)
    assert "from 4 starts found one maximum, and 4" in str(fit.refit().summary())


@pytest.mark.parametrize("starts", [0, 2.5, True, 10**6])
def test_a_bad_count(starts):
    with pytest.raises(ValueError, match="how many to draw"):
        jaxmle.fit(two_peaks, 0.0, X, starts=starts)
