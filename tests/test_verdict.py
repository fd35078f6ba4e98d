"""Boundaries, runaways, flat directions and kinks: each gets its status, in any units."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats
from jax.scipy.special import gammaln
from likelihoods import NORMAL_INIT, SIX, close, logistic, logistic_data, meta_analysis, normal

import jaxmle
from jaxmle import bounded, positive

UNITS = [1e-8, 1.0, 1e8]
norm = stats.norm


def failure(*arguments, **options):
    with pytest.raises(jaxmle.FitError) as caught:
        jaxmle.fit(*arguments, **options)
    error = caught.value
    assert not error.fit.converged and np.isnan(error.fit.table()["stderr"]).all()
    return error.fit.status, error.parameters, str(error)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("excess", [-0.5, -1e-4, 1e-4, 0.5])
def test_a_variance_at_or_near_zero(unit, excess):
    y = (SIX - SIX.mean()) / SIX.std() * np.sqrt(1 + excess) * unit
    fit = jaxmle.fit(meta_analysis, {"mu": 0.0, "tau2": positive(1.0)}, {"y": y, "v": np.full(6, unit**2)})
    assert fit.status == ("interior" if excess > 0 else "boundary")
    close(fit.params["tau2"] / unit**2, max(excess, 0), rtol=1e-3)
    close(fit.stderr["mu"] / unit, np.sqrt((1 + max(excess, 0)) / 6), rtol=1e-6)
    assert np.isnan(fit.stderr["tau2"]) == (excess < 0)


@pytest.mark.parametrize("start", [1e-40, 1e-15, 1e15])
def test_a_start_at_a_false_edge_is_left(start):
    fit = jaxmle.fit(meta_analysis, {"mu": 0.0, "tau2": positive(start)}, {"y": SIX, "v": np.full(6, 0.1)})
    close(fit.params["tau2"], SIX.var() - 0.1)


@pytest.mark.parametrize("seed", range(4))
def test_infinite_degrees_of_freedom(seed):
    x = np.random.default_rng(seed).uniform(size=300)
    loglik = lambda p, x: stats.t.logpdf(x, p["df"], p["mu"], p["sigma"])
    fit = jaxmle.fit(loglik, NORMAL_INIT | {"df": positive(5.0)}, x)
    assert fit.status == "boundary" and fit.params["df"] == np.inf
    close([fit.params["sigma"], fit.stderr["mu"]], [x.std(), x.std() / 300**0.5], rtol=1e-5)
    close(fit.loglik, -150 * np.log(2 * np.pi * np.e * x.var()), atol=1e-3)


def test_the_poisson_limit_of_a_hand_written_negative_binomial():
    def loglik(p, y):
        size, mu = p["size"], p["mu"]
        return gammaln(y + size) - gammaln(size) + size * jnp.log(size / (size + mu)) + y * jnp.log(mu / (size + mu))

    fit = jaxmle.fit(loglik, {"mu": positive(1.0), "size": positive(1.0)}, np.array([2, 3, 4] * 20))
    assert fit.status == "boundary" and fit.params["size"] == np.inf
    close([fit.params["mu"], fit.stderr["mu"]], [3, np.sqrt(3 / 60)], rtol=1e-5)


def test_bounds_on_either_side():
    init = bounded([0.5, 0.5, 0.5, 0.5], [0, 0, 0, -np.inf], [1, 1, np.inf, 2])
    fit = jaxmle.fit(lambda mu, x: norm.logpdf(x, mu), init, np.array([[-1, 3, 4, 5.0]] * 4))
    assert fit.status == "boundary"
    close(fit.params, [0, 1, 4, 2])
    close(np.nan_to_num(fit.stderr, nan=-1), [-1, -1, 0.5, -1])


@pytest.mark.parametrize("counts", [[3, 0, 5, 2], [3, 7, 0, 0], [0, 0, 10, 0]])
def test_empty_cells_of_a_simplex(counts):
    fit = jaxmle.fit(lambda w, k: k * jnp.log(w), jaxmle.simplex(np.full(4, 0.25)), counts)
    share = np.array(counts) / 10
    assert fit.status == "boundary"
    close(fit.params, share)
    close(np.nan_to_num(fit.stderr, nan=-1), np.where(share % 1 > 0, np.sqrt(share * (1 - share) / 10), -1))


def test_a_tie_in_an_ordered_array_is_isotonic_regression():
    fit = jaxmle.fit(lambda mu, y: norm.logpdf(y, mu), jaxmle.ordered([0.0, 1, 2, 3]), [1.0, 3, 2, 5])
    assert fit.status == "boundary"
    close(fit.params, [1, 2.5, 2.5, 5])


@pytest.mark.parametrize("variances", [[4, 0.5, 2], [4, 0.5, 0.2], [0.7, 0.5, 0.2]])
def test_a_singular_covariance(variances):
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    y = np.linalg.qr(rng.normal(size=(40, 3)))[0] * np.sqrt(40 * np.array(variances)) @ axes.T
    loglik = lambda cov, y: stats.multivariate_normal.logpdf(y, jnp.zeros(3), cov + jnp.eye(3))
    fit = jaxmle.fit(loglik, jaxmle.covariance(np.eye(3)), y)
    assert fit.status == "boundary"
    close(fit.params, axes * np.maximum(np.array(variances) - 1, 0) @ axes.T, atol=1e-6)


@pytest.mark.parametrize("unit", UNITS)
def test_separation_names_only_the_separated(unit):
    data = logistic_data(60, 3)
    data["X"][:, 2] = (data["y"] == 1) * (np.arange(60) % 3 == 0) * unit
    assert failure(logistic, np.zeros(3), data)[:2] == ("unbounded", ["params[2]"])


def test_separation_along_a_combination():
    data = logistic_data(60, 3)
    data["X"][:, 2] = 1 - (data["y"] == 1) * (np.arange(60) % 3 == 0)
    assert failure(logistic, np.zeros(3), data)[:2] == ("unbounded", ["params[0]", "params[2]"])


@pytest.mark.parametrize(
    "loglik",
    [
        logistic,
        lambda b, d: stats.bernoulli.logpmf(d["y"], jax.nn.sigmoid(d["X"] @ b)),
        lambda b, d: norm.logcdf((2 * d["y"] - 1) * (d["X"] @ b)),
    ],
)
def test_complete_separation_however_it_is_written(loglik):
    data = logistic_data(60, 3)
    data["y"] = (data["X"][:, 1] > 0.1) * 1.0
    status, names, _ = failure(loglik, np.zeros(3), data)
    assert status == "unbounded" and "params[1]" in names


def test_a_naive_logistic_keeps_its_curvature_where_a_denominator_squared_overflows():
    naive = lambda b, d: d["y"] * (d["X"] @ b) - jnp.log(1 + jnp.exp(d["X"] @ b))
    data = logistic_data(60, 3)
    data["X"][0, 1:], data["y"][0] = 0, 1
    beta = jaxmle.fit(logistic, np.zeros(3), {name: array[1:] for name, array in data.items()}).params
    data["X"][0, 1] = 500 / beta[1]
    close(jaxmle.fit(naive, beta, data).stderr, jaxmle.fit(logistic, beta, data).stderr)
    data["y"] = (data["X"][:, 2] > 0.1) * 1.0
    assert "separation" in failure(naive, np.zeros(3), data)[2]


def test_a_wrong_second_derivative_gives_no_standard_error():
    frozen_slope = jax.custom_jvp(lambda r: r**2)
    frozen_slope.defjvp(lambda r, dr: (r[0] ** 2, 2 * jax.lax.stop_gradient(r[0]) * dr[0]))
    loglik = lambda mu, x: -0.35 * (x - mu) ** 2 - 0.15 * frozen_slope(x - mu)
    assert "derivative" in failure(loglik, 0.0, SIX)[2]


@pytest.mark.parametrize("options", [{"init": [0, 0, 45.0]}, {"init": np.zeros(3), "optimizer": optax.lbfgs()}])
def test_separation_that_is_saturated_before_newton_starts(options):
    data = logistic_data(60, 3)
    data["X"][:, 2] = (data["y"] == 1) * (np.arange(60) % 3 == 0)
    assert failure(logistic, data=data, **options)[:2] == ("unbounded", ["params[2]"])


@pytest.mark.parametrize("value", [0.0, 2.0, 0.1, 1e9, 1e-9])
@pytest.mark.parametrize("reml", [None, "mu"])
def test_constant_data(value, reml):
    assert failure(normal, NORMAL_INIT, np.full(6, value), reml=reml)[:2] == ("unbounded", ["sigma"])


def test_other_collapses():
    x = np.linspace(0, 1, 9)
    line = lambda p, y: norm.logpdf(y, p["a"] + p["b"] * x, jnp.exp(p["log_sd"]))
    assert failure(line, {"a": 0.0, "b": 0.0, "log_sd": 0.0}, 0.3 + 1.7 * x)[:2] == ("unbounded", ["log_sd"])
    gamma = lambda p, x: stats.gamma.logpdf(x, p["shape"], scale=p["scale"])
    for value in (0.3, 7.0):
        status, names, _ = failure(gamma, {"shape": positive(1.0), "scale": positive(1.0)}, np.full(6, value))
        assert status == "unbounded" and "shape" in names
    on_a_line = lambda cov, y: stats.multivariate_normal.logpdf(y, jnp.zeros(2), cov)
    assert (
        failure(on_a_line, jaxmle.covariance(np.eye(2)), np.c_[SIX, 2 * SIX] - 7.0 * np.array([1, 2]))[0] == "unbounded"
    )
    assert failure(lambda p, x: p * x, 0.0, SIX)[0] == "unbounded"


@pytest.mark.parametrize("unit", UNITS)
def test_collinear_columns(unit):
    data = logistic_data(60, 5)
    data["X"][:, 4] = (data["X"][:, 1] - 0.3 * data["X"][:, 3]) * unit
    assert failure(logistic, np.zeros(5), data)[:2] == ("unidentified", ["params[1]", "params[3]", "params[4]"])


@pytest.mark.parametrize("unit", UNITS)
def test_curved_ridges(unit):
    product = lambda p, x: norm.logpdf(x, p["a"] * p["b"], p["sigma"])
    init = {"a": 1.0, "b": 2.0 * unit, "sigma": positive(unit)}
    assert failure(product, init, SIX * unit)[:2] == ("unidentified", ["a", "b"])
    variances = lambda p, x: norm.logpdf(x, p["mu"], jnp.sqrt(p["s"] + p["t"]))
    init = {"mu": 0.0, "s": positive(unit**2), "t": positive(2 * unit**2)}
    assert failure(variances, init, SIX * unit)[:2] == ("unidentified", ["s", "t"])


@pytest.mark.parametrize("unused", [0.0, positive(1.0)])
def test_an_unused_parameter(unused):
    assert failure(normal, NORMAL_INIT | {"spare": unused}, SIX)[:2] == ("unidentified", ["spare"])


def test_aliased_fixed_effects_under_reml():
    loglik = lambda p, x: norm.logpdf(x, p["beta"][0] + 3 * p["beta"][1], p["sigma"])
    init = {"beta": np.zeros(2), "sigma": positive(1.0)}
    assert failure(loglik, init, SIX, reml="beta")[:2] == ("unidentified", ["beta[0]", "beta[1]"])


def test_ill_conditioning_is_not_unidentified():
    year = np.arange(1990.0, 2020.0)
    X, y = np.vander(year, 3), np.random.default_rng(0).normal(size=30)
    fit = jaxmle.fit(lambda b, y: norm.logpdf(y, X @ b), np.zeros(3), y)
    close(X @ fit.params, np.polynomial.Polynomial.fit(year, y, 2)(year), atol=1e-6)


@pytest.mark.parametrize("rows", [5, 6, 201])
@pytest.mark.parametrize("mu", [0.0, positive(1.0)])
def test_a_kink_is_named(rows, mu):
    x = np.random.default_rng(rows).laplace(5, 1, rows)
    loglik = lambda p, x: stats.laplace.logpdf(x, p["mu"], p["b"])
    fit = jaxmle.fit(loglik, {"mu": mu, "b": positive(1.0)}, x)
    assert fit.status == "kink" and np.isnan(fit.stderr["mu"])
    close(fit.params["b"], abs(x - np.median(x)).mean(), rtol=1e-5)


def test_a_kink_behind_a_weak_curvature_gives_no_standard_error():
    fit = jaxmle.fit(lambda mu, x: -abs(x - mu), 0.0, SIX, penalty=lambda mu: 0.01 * mu**2)
    assert fit.status == "kink" and np.isnan(fit.stderr)
    close(fit.params, np.sort(SIX)[2])


def test_a_lasso_at_zero_is_named():
    fit = jaxmle.fit(lambda mu, x: norm.logpdf(x, mu), 1.0, SIX, penalty=lambda mu: 50 * abs(mu))
    assert fit.status == "kink" and np.isnan(fit.stderr) and abs(fit.params) < 1e-8


def test_kinks_that_do_no_harm():
    x = np.r_[np.random.default_rng(0).normal(size=200), 50]
    fit = jaxmle.fit(lambda mu, x: -optax.huber_loss(x, mu, delta=1.5), 0.0, x)
    close(np.clip(x - fit.params, -1.5, 1.5).sum(), 0, atol=1e-8)
    close(fit.stderr, (abs(x - fit.params) < 1.5).sum() ** -0.5)


def test_a_support_that_depends_on_a_parameter():
    loglik = lambda top, x: stats.uniform.logpdf(x, 0, top)
    assert "support" in failure(loglik, positive(10.0), SIX)[2]
    fit = jaxmle.fit(loglik, bounded(10.0, SIX.max(), np.inf), SIX)
    assert fit.status == "boundary" and fit.params == SIX.max() and np.isnan(fit.stderr)
    shifted = lambda p, x: stats.expon.logpdf(x, p["shift"], p["scale"])
    _, names, message = failure(shifted, {"shift": 0.0, "scale": positive(1.0)}, SIX)
    assert "shift" in names and "support" in message


def test_max_steps_and_the_error_survives_pickle():
    with pytest.raises(jaxmle.FitError, match="2 steps") as caught:
        jaxmle.fit(normal, NORMAL_INIT, SIX, max_steps=2)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.fit.status, copy.fit.params) == (str(caught.value), "max_steps", caught.value.fit.params)


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_latents_with_a_correlation_of_one(seed):
    """The oracle has one latent per group, so it never factors a singular matrix."""
    rng, t = np.random.default_rng(seed), np.arange(6.0)
    y = rng.normal(size=(8, 1)) * (1 + 0.5 * t) + rng.normal(size=(8, 6))

    def joint(p, y):
        rows = norm.logpdf(y, p["u"][:, :1] + p["u"][:, 1:] * t)
        return rows.sum() + stats.multivariate_normal.logpdf(p["u"], jnp.zeros(2), p["cov"]).sum()

    def rank_one(root, y):
        line = root[0] + root[1] * t
        return stats.multivariate_normal.logpdf(y, jnp.zeros(6), jnp.eye(6) + jnp.outer(line, line))

    fit = jaxmle.fit(joint, {"u": jaxmle.latent(np.zeros((8, 2))), "cov": jaxmle.covariance(np.eye(2))}, y)
    oracle = jaxmle.fit(rank_one, [1.0, 1.0], y)
    assert fit.status == "boundary"
    close(
        [fit.loglik, *fit.params["cov"].ravel()], [oracle.loglik, *np.outer(oracle.params, oracle.params).ravel()], 1e-4
    )
    close(fit.stderr["cov"][0, 0], 2 * oracle.params[0] * oracle.stderr[0], rtol=1e-3)


def test_integrated_coefficients_get_the_same_verdicts():
    for treated, others in [(8, 12), (5, 9), (3, 17), (11, 9)]:
        x = 1.0 * (np.arange(20) < treated)
        data = {"X": np.c_[np.ones(20), x], "y": np.maximum(x, np.arange(20) < others + treated // 2 - 4)}
        data["y"][-2:] = [1, 0]
        assert failure(logistic, np.zeros(2), data, reml="params")[:2] == ("unbounded", ["params[1]"])
    laplace = lambda p, x: stats.laplace.logpdf(x, p["mu"], p["sigma"])
    x = np.random.default_rng(7).laplace(size=100)
    assert "kink" in failure(laplace, NORMAL_INIT, x, reml="mu", penalty=lambda p: p["mu"] ** 2 / 2)[2]


def test_rounding_noise_near_an_edge_is_no_maximum():
    x = np.random.default_rng(5).standard_t(30, (300, 40))
    loglik = lambda p, x: stats.t.logpdf(x, p["df"], p["mu"], p["sigma"])
    fits = jaxmle.fit_many(loglik, NORMAL_INIT | {"df": positive(5.0)}, x)
    kurtosis = ((x - x.mean(1, keepdims=True)) ** 4).mean(1) / x.var(1) ** 2
    is_light = kurtosis < 3
    assert (fits.status[is_light] == "boundary").all() and (fits.status[kurtosis > 3.01] == "interior").all()
    close(fits.loglik[is_light], -20 * np.log(2 * np.pi * np.e * x.var(1))[is_light], atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*no verified maximum")
@pytest.mark.parametrize("coding", [(0, 1), (1, 0), (-1, 1)])
def test_every_small_two_by_two_table(coding):
    tables = np.array([(n, a, b) for n in range(1, 20) for a in range(n + 1) for b in range(21 - n)])
    (size, first, second), row = tables.T[..., None], np.arange(20)
    x = np.where(row < size, *coding)
    data = {
        "X": np.stack([np.ones_like(x), x], -1) * 1.0,
        "y": 1.0 * np.where(row < size, row < first, row - size < second),
    }
    is_separated = ((first % size == 0) | (second % (20 - size) == 0))[:, 0]
    assert (
        jaxmle.fit_many(logistic, np.zeros(2), data).status == np.where(is_separated, "unbounded", "interior")
    ).all()


@pytest.mark.parametrize("start", [0.0, 4.69, 5.3])
def test_a_plateau_between_kinks_is_not_separation(start):
    loglik = lambda p, x: jax.scipy.stats.laplace.logpdf(x, p["mu"], p["sigma"])
    fit = jaxmle.fit(loglik, {"mu": start, "sigma": jaxmle.positive(1.0)}, SIX)
    assert fit.status == "kink" and np.sort(SIX)[2] <= fit.params["mu"] <= np.sort(SIX)[3]
