"""The families against SciPy, mpmath and their own limits."""

import pickle

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from family_oracles import differences, logs
from numpy.testing import assert_allclose
from scipy import stats

from jaxmle import families
from jaxmle.families.names import FAMILIES
from jaxmle.regression.response import FamilyResponse

INF = np.inf

# name -> the parameters, and SciPy's version of that distribution
SCIPY = {
    "normal": ((1.0, 2.0), stats.norm(1, 2)),
    "lognormal": ((1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    "logistic": ((1.0, 2.0), stats.logistic(1, 2)),
    "student_t": ((1.0, 2.0, 4.5), stats.t(4.5, 1, 2)),
    "exponential": ((3.0,), stats.expon(scale=3)),
    "gamma": ((2.5, 3.0), stats.gamma(2.5, scale=3)),
    "weibull": ((0.7, 3.0), stats.weibull_min(0.7, scale=3)),
    "beta": ((2.0, 1.0), stats.beta(2, 1)),
    "gumbel": ((1.0, 2.0), stats.gumbel_r(1, 2)),
    "gev": ((1.0, 2.0, 0.3), stats.genextreme(-0.3, 1, 2)),
    "generalized_pareto": ((2.0, -0.3), stats.genpareto(-0.3, scale=2)),
    "poisson": ((4.2,), stats.poisson(4.2)),
    "binomial": ((0.3, 12.0), stats.binom(12, 0.3)),
    "negative_binomial": ((6.0, 2.0), stats.nbinom(2, 0.25)),
}

# name -> rows of (x, *parameters) in the tails and at the special points
HARD = {
    "normal": [(0.3, 0.3, 2), (-1e3, 0, 1), (9, 0, 1)],
    "lognormal": [(1e-30, 1, 0.5), (3, 1, 2)],
    "logistic": [(-900, 1, 1), (60, 1, 1), (1, 1, 2)],
    "student_t": [(1, 1, 2, 3), (1.01, 1, 2, 0.3), (-1e9, 0, 1, 4.5), (2, 0, 1, 1e20), (-12, 0, 1, 300)],
    "exponential": [(1e-30, 2), (900, 1)],
    "gamma": [(800, 2, 1), (1e-30, 3, 1), (0.2, 1e-20, 1), (1.1, 1e-3, 1), (501, 500, 1), (3, 2, 1)],
    "weibull": [(1e-9, 30, 1), (1.2, 30, 1), (2, 0.1, 3)],
    "beta": [(1e-30, 2, 3), (0.999, 2, 300), (0.3, 1e-10, 0.5), (0.5, 40, 40), (0.6, 0.01, 1e-3)],
    "gumbel": [(-3, 1, 1), (900, 1, 1)],
    "gev": [(3, 1, 2, 0), (-4, 1, 2, 1e-9), (5.99, 1, 2, -0.4), (1e9, 1, 2, 1.5), (1, 1, 2, 0.1)],
    "generalized_pareto": [(3, 2, 0), (1e-30, 2, 0.5), (4.99, 2, -0.4), (1e9, 2, 1.5)],
    "poisson": [(0, 1e-20), (0, 900), (300, 2), (5, 5), (400, 400)],
    "binomial": [(0, 1e-12, 5), (199, 0.3, 200), (3, 0.999, 200), (60, 0.3, 200)],
    "negative_binomial": [(0, 0.4, 1e-12), (7, 3, 1e8), (7, 3, 1e20), (900, 2, 3), (2, 1e-10, 0.05), (0, 50, 3)],
}


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("name", SCIPY)
def test_values_quantiles_and_draws_match_scipy(name):
    parameters, theirs = SCIPY[name]
    ours = FAMILIES[name](*parameters)
    x = np.array([-INF, -7, 0, 0.25, 1, 2, 6, 12, 30, INF, np.nan])
    with np.errstate(all="ignore"):
        density = theirs.logpmf(x) if ours.support.discrete else theirs.logpdf(x)
        expected = np.where(np.isinf(x), -INF, density), theirs.logcdf(x), theirs.logsf(x)
    assert_allclose([ours.logpdf(x), *ours.log_tails(x)], expected, rtol=1e-11, atol=1e-15)

    p = np.array([1e-6, 0.1, 0.45, 0.9, 1 - 1e-6, 1])
    assert_allclose(ours.quantile(p), theirs.ppf(p), rtol=1e-9)
    draws = jax.jit(lambda key: ours.sample(key, 4000))(jax.random.key(0))
    cuts = theirs.ppf(np.linspace(0.05, 0.95, 10))
    assert_allclose((np.array(draws)[:, None] <= cuts).mean(0), theirs.cdf(cuts), atol=0.03)


@pytest.mark.parametrize("name", HARD)
def test_derivatives_match_mpmath(name):
    """In the coordinates that a fit uses: logs of positive parameters."""
    family = FAMILIES[name]
    positive = [lower == 0 for lower, _ in family.ranges().values()]
    count = len(positive)

    def moved(row, step, exp):
        free = [v * exp(s) if logged else v + s for v, s, logged in zip(row[1:], step, positive, strict=False)]
        return (*free, *row[1 + count :])

    def ours(row, weights):
        def value(step):
            member = family(*moved(row, step, jnp.exp))
            return jnp.where(weights, jnp.stack([member.logpdf(row[0]), *member.log_tails(row[0])]), 0).sum()

        def gradient(step):
            first = jax.value_and_grad(value)(step)
            return first[1], first

        hessian, first = jax.jacfwd(gradient, has_aux=True)(jnp.zeros(count))
        return *first, hessian

    compiled = jax.jit(ours)
    for row in HARD[name]:
        exact = differences(lambda step, row=row: logs(name, mp.mpf(row[0]), *moved(row, step, mp.exp)), count)
        for which in range(3):
            value, gradient, hessian = compiled(np.array(row, float), np.arange(3) == which)
            assert_allclose(value, exact[0][which], rtol=1e-11, atol=1e-15 * (which == 0), err_msg=str(row))
            assert_allclose(gradient, exact[1][..., which], rtol=1e-10, atol=1e-12, err_msg=str(row))
            assert_allclose(hessian, exact[2][..., which], rtol=1e-9, atol=1e-10, err_msg=str(row))
    for outside in (-INF, INF):
        for which in (1, 2):
            _, gradient, hessian = compiled(np.array([outside, *HARD[name][0][1:]], float), np.arange(3) == which)
            assert not np.any(gradient) and not np.any(hessian)


@pytest.mark.parametrize(
    ("member", "limit", "excess"),
    [
        (lambda size: families.NegativeBinomial(3.0, size), stats.poisson(3).logpmf(7), ((7 - 3) ** 2 - 7) / 2),
        (lambda df: families.StudentT(0.0, 1.0, df), stats.norm.logpdf(7), (7**4 - 2 * 7**2 - 1) / 4),
    ],
)
def test_limits_are_reached_with_the_right_slope(member, limit, excess):
    """The log-density exceeds its limit by excess / parameter, to first order."""
    far = np.array([1e14, 1e20, 1e40, 1e300, INF])
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda v: member(v).logpdf(7.0))))(far)
    assert_allclose(value[1:], limit, rtol=1e-14)
    assert_allclose(slope[:3] * far[:3] ** 2, -excess, rtol=1e-10)
    assert not slope[3:].any()


@pytest.mark.parametrize(
    ("member", "slope"),
    [
        (families.Poisson, -1),
        (lambda mu: families.NegativeBinomial(mu, 2.0), -1),
        (lambda p: families.Binomial(p, 5), -5),
    ],
)
def test_zero_count_with_zero_mean(member, slope):
    assert_allclose(jax.jit(jax.value_and_grad(lambda mean: member(mean).logpdf(0)))(0.0), [0, slope], atol=1e-14)
    assert member(0.0).logpdf(1) == -INF


def test_huge_counts_do_not_cancel():
    x, mean = 10**12 + 10**6, 10**12
    with mp.workdps(40):
        exact = float(x * mp.log(mean) - mean - mp.loggamma(x + 1))
    assert_allclose(families.Poisson(float(mean)).logpdf(float(x)), exact, atol=1e-8)
    draws = np.array(families.Poisson(1e9).sample(jax.random.key(1), 20_000))
    assert_allclose([draws.mean() / 1e9, draws.var() / 1e9], 1, rtol=0.04)


def test_interval_probabilities():
    lower = np.array([-INF, -INF, 40, -41, 1, 1, -0.5, 2])
    upper = np.array([INF, 0, 41, -40, 1 + 1e-12, 1.0002, 3, 2])
    with mp.workdps(400):
        exact = [float(mp.log(mp.ncdf(b) - mp.ncdf(a))) for a, b in zip(lower, upper, strict=True)]
    between = lambda mu: families.Normal(mu, 1.0).log_between(lower, upper)
    assert_allclose(between(0.0), exact, rtol=1e-13)
    assert np.isfinite(jax.jit(jax.hessian(lambda mu: between(mu)[:-1].sum()))(0.0))
    counts = families.Poisson(3.0).log_between([0, 2, 1.5, 1], [0, 4, 4.5, INF])
    middle = stats.poisson(3).pmf([2, 3, 4]).sum()
    assert_allclose(np.exp(counts), [np.exp(-3), middle, middle, -np.expm1(-3)], rtol=1e-12)


def test_quantiles_are_differentiable():
    p = np.array([1e-4, 0.7, 1 - 1e-4])
    slope = jax.jit(jax.jacrev(lambda shape: families.Gamma(shape, 2.0).quantile(p)))(3.0)
    assert_allclose(slope, (stats.gamma.ppf(p, 3 + 1e-5) - stats.gamma.ppf(p, 3 - 1e-5)) / 1e-5, rtol=1e-7)
    slope = jax.grad(lambda shape: families.GEV(0.0, 1.0, shape).quantile(0.99))(0.0)
    assert_allclose(slope, stats.gumbel_r.ppf(0.99) ** 2 / 2, rtol=1e-13)


def test_impossible_parameters_give_nan():
    assert np.isnan(families.Weibull(-1.0, 1.0).logsf(2.0))
    assert np.isnan(families.Normal(0.0, 1.0).quantile(1.5))


def test_single_precision_stays_single():
    with jax.enable_x64(False):
        value = families.Gamma(2.0, 1.0).logsf(800.0)
    assert value.dtype == np.float32
    assert_allclose(value, np.log(801) - 800, rtol=1e-5)


MEAN, Y = 0.3, np.array([0.0, 1.0, 4.0])


@pytest.mark.parametrize(
    ("name", "link", "extra", "trials", "theirs"),
    [
        ("gaussian", "log", (2.0,), None, stats.norm(MEAN, 2)),
        ("student_t", None, (2.0, 5.0), None, stats.t(5, MEAN, 2)),
        ("gamma", "inverse", (3.0,), None, stats.gamma(3, scale=MEAN / 3)),
        ("beta", "cloglog", (10.0,), None, stats.beta(3, 7)),
        ("poisson", "sqrt", (), None, stats.poisson(MEAN)),
        ("negative_binomial", None, (2.0,), None, stats.nbinom(2, 2 / 2.3)),
        ("binomial", None, (), None, stats.bernoulli(MEAN)),
        ("binomial", "cloglog", (), None, stats.bernoulli(MEAN)),
        ("binomial", "probit", (), 4.0, stats.binom(4, MEAN)),
        ("exponential", None, (), None, stats.expon(scale=MEAN)),
        ("weibull", None, (2.0,), None, stats.weibull_min(2, scale=MEAN)),
        ("lognormal", None, (0.5,), None, stats.lognorm(0.5, scale=MEAN)),
        ("loglogistic", None, (4.0,), None, stats.fisk(4, scale=MEAN)),
    ],
)
def test_regression_forms(name, link, extra, trials, theirs):
    response = pickle.loads(pickle.dumps(FamilyResponse.of(name, link)))
    scalars, d = dict(zip(response.scalars, extra, strict=True)), {"trials": trials} if trials else {}
    if response.discrete:
        y = np.arange(min(theirs.support()[1], 40) + 1.0)
        weights, expected = theirs.pmf(y), theirs.logpmf(y)
    else:
        nodes, weights = np.polynomial.hermite_e.hermegauss(24)
        y, weights = theirs.ppf(stats.norm.cdf(nodes).clip(1e-15, 1 - 1e-15)), weights / weights.sum()
        expected = theirs.logpdf(y)

    @jax.jit
    def evaluate(eta):
        p = scalars | {"mean": eta}
        logpdf, score = jax.jvp(lambda eta: response.logpdf(p | {"mean": eta}, d | {"y": y}), (eta,), (1.0,))
        moments = response.mean(p, d) * (trials or 1), response.variance(p, d)
        return logpdf, response.member(p, d).logpdf(y), moments, weights @ score**2, response.information(p, d)

    logpdf, whole, moments, score_variance, information = evaluate(response.link.apply(MEAN))
    assert_allclose(moments, theirs.stats(), rtol=1e-11)
    assert_allclose([logpdf, whole], [expected, expected], rtol=1e-11, atol=1e-13)
    assert_allclose(information, score_variance, rtol=1e-3)


def test_a_saturated_bernoulli_keeps_its_curvature():
    logpdf = lambda eta: FamilyResponse.of("binomial").logpdf({"mean": eta}, {"y": 1.0})
    assert_allclose([logpdf(50.0), jax.grad(logpdf)(50.0), jax.hessian(logpdf)(50.0)], np.exp(-50) * np.r_[-1, 1, -1])


def test_regression_errors_name_the_cause():
    with pytest.raises(ValueError, match="Did you mean 'negative_binomial'"):
        FamilyResponse.of("nbinom2")
    with pytest.raises(ValueError, match=r"link of the poisson family named 'probit'.*'log', 'identity' and 'sqrt'"):
        FamilyResponse.of("poisson", "probit")
    with pytest.raises(ValueError, match="'dead' is 4 out of 3 in row c"):
        families.Binomial.require_support(Y, "dead", "binomial", trials=np.full(3, 3.0), rows=list("abc"))


def test_a_start_refuses_a_parameter_that_its_family_lacks():
    with pytest.raises(ValueError, match="Did you mean 'shape'"):
        families.Gamma.start(np.arange(1.0, 5), shpae=2)
    assert families.NegativeBinomial.start(np.arange(5.0), size=2).size == 2
