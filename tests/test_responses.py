"""The families and what wraps them, as regressions: their densities, their limits, and recovery of their parameters."""

import jax
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxmle
from jaxmle import families, glm, glmm

rng, N = np.random.default_rng(0), 300
DATA = pd.DataFrame({"x": rng.normal(size=N), "g": np.repeat(np.arange(30), 10), "n": rng.integers(5, 20, N)})
ETA = (0.5 + 0.4 * DATA.x + rng.normal(0, 0.5, 30)[DATA.g]).to_numpy()
LATENT, TIME, STOP = ETA + rng.logistic(size=N), np.exp(ETA) * rng.weibull(1.5, N), rng.uniform(0.5, 6, N)
DATA = DATA.assign(
    count=rng.negative_binomial(2, 2 / (2 + np.exp(ETA + 0.5))),
    wins=rng.binomial(DATA.n, rng.beta(5 * special.expit(ETA), 5 * special.expit(-ETA))),
    amount=rng.gamma(2 * rng.poisson(np.exp(ETA / 2)) + 1e-300, 0.7),
    grade=np.digitize(LATENT, [-0.5, 0.5, 2]),
    life=TIME,
    time=np.minimum(TIME, STOP),
    event=TIME < STOP,
)
CASES = {
    "negative_binomial_1": ("count", {}),
    "beta_binomial": ("wins", {"trials": "n"}),
    "tweedie": ("amount", {}),
    "poisson": ("count", {"hurdle": "~ x"}),
    "negative_binomial": ("count", {"hurdle": "~ 1"}),
    "gamma": ("amount", {"hurdle": "~ x"}),
    "ordinal": ("grade", {}),
    "multinomial": ("grade", {}),
    "weibull": ("life", {"dispersion": "~ x"}),
    "lognormal": ("life", {}),
    "loglogistic": ("life", {}),
    "exponential": ("life", {}),
}


def tweedie(y, mean, phi, power):
    rate, shape, scale = (
        mean ** (2 - power) / phi / (2 - power),
        (2 - power) / (power - 1),
        phi * (power - 1) * mean ** (power - 1),
    )
    term = lambda k: mp.exp(
        k * mp.log(rate) - mp.loggamma(k + 1) + k * shape * mp.log(y / scale) - mp.loggamma(k * shape)
    )
    centre = int(y ** (2 - power) / phi / (2 - power))
    reach = 40 + 14 * int(centre**0.5)
    return (
        mp.log(mp.fsum(map(term, range(max(1, centre - reach), centre + reach))) / y) - rate - y / scale if y else -rate
    )


def negative_binomial_1(y, mean, phi):
    size = mean / phi
    return mp.log(mp.binomial(y + size - 1, y)) + y * mp.log(phi) - (y + size) * mp.log1p(phi)


def beta_binomial(y, chance, precision):
    a, b = chance * precision, (1 - chance) * precision
    return mp.log(mp.binomial(40, y) * mp.beta(y + a, 40 - y + b) / mp.beta(a, b))


@pytest.mark.parametrize(
    ("ours", "theirs", "points"),
    [
        (
            families.Tweedie,
            tweedie,
            [(0, 2, 1, 1.5), (1e-4, 2, 1, 1.2), (3, 2, 0.3, 1.02), (900, 5, 2, 1.9), (50, 40, 0.01, 1.6)],
        ),
        (
            families.NegativeBinomial1,
            negative_binomial_1,
            [(0, 3, 2), (7, 3, 1e-9), (5000, 3, 40), (10**6, 1.001e6, 0.5)],
        ),
        (
            lambda *own: families.BetaBinomial(*own, 40.0),
            beta_binomial,
            [(0, 0.3, 2), (13, 0.3, 1e9), (40, 1e-5, 0.01)],
        ),
    ],
)
def test_densities_and_their_slopes_to_high_precision(ours, theirs, points):
    with jax.enable_x64(), mp.workdps(60):
        both = jax.jit(jax.value_and_grad(lambda logs, y: ours(*jax.numpy.exp(logs)).logpdf(y)))
        for y, *params in points:
            value, slopes = both(np.log(params), float(y))
            exact = lambda k, h: theirs(mp.mpf(y), *(mp.mpf(p) * mp.exp(h * (j == k)) for j, p in enumerate(params)))  # noqa: B023
            assert_allclose(value, float(exact(0, 0)), rtol=1e-9)
            h = mp.mpf("1e-20")
            assert_allclose(
                slopes, [float((exact(k, h) - exact(k, -h)) / 2 / h) for k in range(len(params))], 1e-5, 1e-13
            )


@pytest.mark.parametrize("family", CASES)
def test_simulating_and_refitting_covers(family):
    response, options = CASES[family]
    model = glm(f"{response} ~ x", DATA, family, **options)
    fit = model.fit()
    fits = model.fit_many(Y := fit.simulate(200, 0))
    ends, truth = fits.confint(method="wald"), np.tile(fit._columns[0], 200)
    covered = ((ends["lower"] < truth) & (truth < ends["upper"])).groupby(level=1).mean()
    assert fits.converged.all() and covered.between(0.89, 0.995).all()
    alone = glm(f"{response} ~ x", DATA.assign(**{response: Y[3]}), family, **options).fit()
    assert_allclose(fits.table().loc[3], alone.table(), rtol=1e-5, atol=1e-8)
    assert stats.kstest(alone.residual_table()["quantile"], "norm").pvalue > 0.01
    assert np.isfinite(alone.predict(DATA[:3], interval="confidence")).all(axis=None) and alone.summary()


@pytest.mark.parametrize("family", ["negative_binomial_1", "beta_binomial", "tweedie", "ordinal", "weibull"])
def test_random_terms_and_quadrature(family):
    response, options = CASES[family]
    model = glmm(f"{'Surv(time, event)' if family == 'weibull' else response} ~ x + (1 | g)", DATA, family, **options)
    laplace, nodes = model.fit(), model.fit(quadrature=9)
    assert abs(laplace.loglik - nodes.loglik) < 0.3
    assert_allclose(laplace.coef, nodes.coef, atol=0.02)
    assert np.isfinite(nodes.predict(DATA[:3], random="average")).all(axis=None) and nodes.summary()


def test_censoring_and_late_entry():
    late = DATA[DATA.time > 0.3].assign(entry=0.3)
    fit = glm("Surv(entry, time, event) ~ x", late, "weibull").fit()
    at = lambda x: stats.weibull_min(fit.params["shape"], scale=np.exp(fit.coef.iloc[0] + fit.coef.iloc[1] * x))
    rows = at(late.x)
    assert_allclose(
        fit.loglik, (np.where(late.event, rows.logpdf(late.time), rows.logsf(late.time)) - rows.logsf(0.3)).sum()
    )
    assert_allclose(fit.quantile([0.5, 0.9], {"x": [1.0]})["estimate"], at(1).ppf([0.5, 0.9]))
    assert_allclose(fit.survival([1, 3], {"x": [1.0]})["estimate"], at(1).sf([1, 3]))
    binned = DATA.assign(low=np.floor(DATA.life), high=np.ceil(DATA.life))
    ours = glm("censored(low, high) ~ 1", binned, "gamma").fit()
    assert_allclose(ours.loglik, jaxmle.distribution("gamma", jaxmle.censored(binned.low, binned.high)).fit().loglik)


def test_probabilities_of_levels_and_quasi_errors():
    for family in ("ordinal", "multinomial"):
        named = DATA.assign(grade=pd.Categorical.from_codes(DATA.grade, list("dcba"), ordered=True))
        chances = glm("grade ~ 1", named, family).fit().predict(DATA[:1])
        assert_allclose(chances.iloc[0], named.grade.value_counts(normalize=True)[chances.columns])
    quasi, plain = (glm("count ~ x", DATA, family).fit() for family in ("quasi_poisson", "poisson"))
    dispersion = (plain.residuals**2 / plain.fitted).sum() / (N - 2)
    assert_allclose(quasi.table()["stderr"], plain.table()["stderr"] * dispersion**0.5)
    assert np.isnan(quasi.aic) and quasi.table()["df"].eq(N - 2).all()


@pytest.mark.parametrize(("family", "plain"), [("negative_binomial_1", "poisson"), ("beta_binomial", "binomial")])
def test_no_overdispersion_is_a_boundary(family, plain):
    even, options = DATA.assign(y=2 + DATA.index % 2), {"trials": 6} if plain == "binomial" else {}
    ours, theirs = (glm("y ~ x", even, own, **options).fit() for own in (family, plain))
    assert ours.status == "boundary"
    assert_allclose(ours.table(), theirs.table(), rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("I(grade * (x < 1)) ~ I(x > 1)", "ordinal"),
        ("I(grade * (x < 1)) ~ I(x > 1)", "multinomial"),
        ("Surv(time, event & x < 1) ~ I(x > 1)", "weibull"),
        ("I(amount * (x < 1)) ~ I(x > 1)", "tweedie"),
    ],
)
def test_separation(formula, family):
    with pytest.raises(jaxmle.FitError, match=r"no finite maximum.*x > 1"):
        glm(formula, DATA, family).fit()


def test_refusals():
    for formula, family, message in [
        ("Surv(time, n) ~ x", "weibull", r"row 0 of Surv\(time, n\)"),
        ("censored(life, time) ~ x", "lognormal", f"row {DATA.event.argmin()}"),
        ("count ~ x", "nbinom2", "negative_binomial"),
    ]:
        with pytest.raises(ValueError, match=message):
            glm(formula, DATA, family)


def test_small_blocks_of_long_responses_share_the_threads():
    """Each block would itself hand its rows to the threads that the blocks occupy."""
    Y = np.random.default_rng(0).poisson(3.0, (40, 40_000))
    fits = glm("y ~ 1", pd.DataFrame({"y": Y[0]}), "poisson").fit_many(Y, batch_size=2)
    assert_allclose(fits.coef.iloc[:, 0], np.log(Y.mean(1)))


@pytest.mark.parametrize("largest", [1023, 1024, 10**9])
def test_poisson_counts_on_either_side_of_the_short_formula(largest):
    y = largest - np.array([0, 3, 40, 11, 25])
    fit = glm("y ~ 1", pd.DataFrame({"y": y}), "poisson").fit()
    mean = mp.mpf(int(y.sum())) / len(y)
    with mp.workdps(40):
        expected = sum(int(k) * mp.log(mean) - mean - mp.loggamma(int(k) + 1) for k in y)
    assert_allclose([fit.loglik, fit.coef.iloc[0]], [float(expected), np.log(y.mean())], rtol=1e-11)
