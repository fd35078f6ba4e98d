"""`fit.objective` as a user calls it, against closed forms and dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from fit_kinds import KINDS, table
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxmle
from jaxmle import covariance, fixed, glm, latent, lmm, positive, simplex

DATA = table()


def one_way(y, groups, mean, sd, sigma):
    """The log-likelihood of random intercepts, from each group's mean and sum of squares."""
    sizes = np.bincount(groups)
    means = np.bincount(groups, y) / sizes
    total = sigma**2 + sizes * sd**2
    within = ((y - means[groups]) ** 2).sum() / sigma**2 + (len(y) - len(sizes)) * jnp.log(sigma**2)
    return -(within + (sizes * (means - mean) ** 2 / total + jnp.log(total)).sum() + len(y) * np.log(2 * np.pi)) / 2


def test_a_mixed_model_has_its_dense_density_up_to_the_edge_of_its_range():
    fit = lmm("y ~ x + (x | g)", DATA).fit(reml=False)
    X, same = np.c_[np.ones(len(DATA)), DATA.x], DATA.g.to_numpy()[:, None] == DATA.g.to_numpy()
    for sd, cor in ((0.3, -0.5), (0.0, 0.2), (0.3, 1.0)):
        V = same * (X @ np.array([[1, sd * cor], [sd * cor, sd**2]]) @ X.T) + fit.sigma**2 * np.eye(len(X))
        values = {"x": 0.1, "sd": {"g": [1.0, sd]}, "cor(Intercept,x|g)": cor}
        exact = stats.multivariate_normal.logpdf(DATA.y, X @ [fit.coef["Intercept"], 0.1], V)
        assert_allclose(fit.objective(values), exact, rtol=1e-10)
    assert np.isnan(fit.objective(values | {"cor(Intercept,x|g)": 1.1}))


def test_a_variance_of_zero_has_its_derivatives():
    y = (DATA.y - DATA.groupby("g").y.transform("mean")).to_numpy()
    fit = lmm("y ~ 1 + (1 | g)", DATA.assign(y=y)).fit(reml=False)
    assert fit.status == "boundary"
    with jax.enable_x64():
        ours = jax.jit(jax.hessian(lambda sd: fit.objective({"sd(Intercept|g)": sd})))(0.0)
        exact = jax.jit(jax.hessian(lambda sd: one_way(y, DATA.g.to_numpy(), 0.0, sd, fit.sigma)))(0.0)
    assert_allclose(ours, exact, rtol=1e-6)


@pytest.mark.parametrize("kind", ["formula", "latent"])
def test_many_groups_stay_sparse(kind):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(10_000), 2)
    y = rng.normal(size=10_000)[g] + rng.normal(size=len(g))
    if kind == "formula":
        fit, name = lmm("y ~ 0 + (1 | g)", pd.DataFrame({"y": y, "g": g})).fit(), "sd(Intercept|g)"
    else:
        joint = lambda p, _: norm.logpdf(y, p["u"][g], p["sigma"]).sum() + norm.logpdf(p["u"], 0, p["sd"]).sum()
        init = {"sigma": positive(1.0), "sd": positive(1.0), "u": latent(np.zeros(10_000))}
        fit, name = jaxmle.fit(joint, init), "sd"
    with jax.enable_x64():
        program = jax.jit(jax.value_and_grad(lambda sd: fit.objective({name: sd}))).lower(0.7).compile()
        exact = jax.jit(jax.value_and_grad(lambda sd: one_way(y, g, 0.0, sd, fit.params["sigma"])))(0.7)
        assert_allclose(program(0.7), exact, rtol=1e-9)
    assert program.memory_analysis().temp_size_in_bytes < 8 * 100 * len(y)


def test_a_caller_in_float32_gets_float64_inside():
    fit = glm("count ~ x", DATA, "poisson").fit()
    slopes = fit.coef["x"] + np.array([0.0, 0.1], np.float32)
    means = np.exp(fit.coef["Intercept"] + np.outer(slopes, DATA.x))
    along = lambda slope: fit.objective({"x": slope})
    assert_allclose(jax.jit(jax.vmap(along))(slopes), stats.poisson.logpmf(DATA["count"], means).sum(1), rtol=2e-7)
    assert_allclose(jax.vmap(jax.hessian(along))(slopes), -means @ DATA.x**2, rtol=2e-7)
    assert_allclose(fit.objective(fit.params), fit.loglik, rtol=1e-13)


def test_tied_and_fixed_entries_are_on_their_natural_scale():
    points = DATA[["x", "y"]].to_numpy()
    fit = jaxmle.fit(
        lambda p, d: multivariate_normal.logpdf(d, p["m"], p["S"]),
        {"m": fixed(np.zeros(2)), "S": covariance(np.eye(2))},
        points,
    )
    exact = stats.multivariate_normal.logpdf(points, [0, 0.2], fit.params["S"] * np.eye(2) + 0.1 * np.eye(2)[::-1])
    assert_allclose(fit.objective({"m[1]": 0.2, "S[1,0]": 0.1}), exact.sum(), rtol=1e-12)

    counts = np.array([2.0, 3.0, 9.0])
    fit = jaxmle.fit(lambda p, d: d * jnp.log(p["w"]), {"w": simplex(np.ones(3) / 3)}, counts)
    assert_allclose(fit.objective({"w[0]": 0.2}), special.xlogy(counts, [0.2, 0.2, 0.6]).sum(), rtol=1e-8)


@pytest.mark.parametrize("kind", ["likelihood, reml", "likelihood, penalty", "latent, quadrature", "glm, ordinal"])
def test_it_is_the_loglik_at_the_estimates(kind):
    fit = KINDS[kind](DATA)
    assert_allclose(fit.objective(fit.params), fit.loglik, rtol=1e-12)


def test_a_wide_factor_and_an_aliased_column(set_policy):
    set_policy(dense_design_work=10)
    rng, level = np.random.default_rng(0), np.repeat(np.arange(400), 2)
    frame = pd.DataFrame({"f": pd.Categorical(level), "x": rng.normal(size=800), "y": rng.normal(size=800)})
    fit = glm("y ~ x + I(2 * x) + f", frame).fit()
    name = fit.coef.index[-1]
    exact = stats.norm.logpdf(fit.residuals - (level == 399), 0, fit.params["sigma"]).sum()
    assert fit.model.wide_blocks
    assert_allclose(fit.objective({name: fit.coef[name] + 1}), exact, rtol=1e-10)
    with pytest.raises(ValueError, match="aliased"):
        fit.objective({fit.coef.index[2]: 0.0})


def test_what_it_cannot_take_is_refused():
    fit = lmm("y ~ x + (1 | g)", DATA).fit()
    for values, message in (
        ({"x": 0.0}, "x is integrated out"),
        ({"sigmo": 1.0}, "no parameter named 'sigmo'"),
        ({"sigma": np.ones(2)}, "must have shape"),
        ({"sd": {"g": [1.0]}, "sd(Intercept|g)": 1.0}, "two values"),
        ({"sigma": "1"}, "given as numbers"),
        (np.ones(4), "takes a dict"),
    ):
        with pytest.raises(ValueError, match=message):
            fit.objective(values)
    with jax.enable_x64(), pytest.raises(TypeError, match="two derivatives"):
        jax.eval_shape(jax.jacfwd(jax.hessian(lambda sigma: fit.objective({"sigma": sigma}))), 1.0)
    for kind, message in (("glm, quasi", "no likelihood"), ("likelihood, stream", "stream")):
        with pytest.raises(ValueError, match=message):
            KINDS[kind](DATA).objective()
