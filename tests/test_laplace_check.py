"""The default check of Laplace's approximation, against the likelihood integrated on a fixed, fine grid."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy import optimize, special

import jaxmle
from jaxmle import glmm, latent, positive, predictor
from jaxmle.linalg.blocks import Partition, small_blocks
from jaxmle.objective.expansion import next_term
from jaxmle.running.refinement import shift

close = np.testing.assert_allclose
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


def answers(seed, groups=500, size=2, sd=2.0):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(groups), size)
    x = np.tile(np.linspace(-1, 1, size), groups)
    y = rng.logistic(size=len(g)) < 0.3 + 0.8 * x + rng.normal(0, sd, groups)[g]
    return pd.DataFrame({"y": 1.0 * y, "x": x, "g": g})


def exact_loglik(frame, a, b, sd):
    eta = (a + b * frame["x"].to_numpy())[:, None] + sd * NODES
    rows = frame["y"].to_numpy()[:, None] * eta - np.logaddexp(0, eta)
    groups = rows.reshape(frame["g"].max() + 1, -1, len(NODES)).sum(1)
    return special.logsumexp(groups, b=WEIGHTS / WEIGHTS.sum(), axis=1).sum()


def exact(frame):
    return optimize.minimize(lambda z: -exact_loglik(frame, *z), [0, 0, 1]).x


def bernoulli(y, eta):
    return y * eta - jnp.logaddexp(0, eta)


def joint(p, d):
    return bernoulli(d["y"], p["a"] + p["b"] * d["x"] + p["u"][d["g"]]).sum() + norm.logpdf(p["u"], 0, p["sd"]).sum()


def start(groups):
    return {"a": 0.0, "b": 0.0, "sd": positive(1.0), "u": latent(np.zeros(groups))}


FITS = {
    "glmm": lambda frame, **options: glmm("y ~ x + (1 | g)", frame, "binomial").fit(**options),
    "latent": lambda frame, **options: jaxmle.fit(joint, start(frame["g"].max() + 1), frame, **options),
    "predictor": lambda frame, **options: jaxmle.fit(
        lambda p, d: bernoulli(d["y"], p["eta"]), {"eta": predictor("~ x + (1 | g)", 0.0)}, frame, **options
    ),
}


def values(fit):
    return fit.derive(lambda p: p)["estimate"].to_numpy()[:3] if "u" not in fit.params else fit.table()["estimate"]


@pytest.mark.parametrize("make", FITS.values(), ids=FITS)
def test_quadrature_takes_over_where_it_matters(make):
    frame = answers(0)
    fit, laplace, best = make(frame), make(frame, quadrature=1), exact(frame)
    assert max(abs(values(laplace) - best) / np.sqrt(np.diag(laplace.cov))) > 1
    assert max(abs(values(fit) - best) / np.sqrt(np.diag(fit.cov))) < 0.1
    assert "quadrature" in str(fit.summary()) and "Laplace" in str(laplace.summary())


@pytest.mark.parametrize("make", FITS.values(), ids=FITS)
def test_a_small_shift_keeps_laplace(make):
    frame = answers(1, 60, 6, 1.0)
    fit = make(frame)
    assert fit.loglik == make(frame, quadrature=1).loglik and "(Laplace)" in str(fit.summary())
    assert abs(fit.loglik - exact_loglik(frame, *exact(frame))) > 0.1


def test_later_inference_follows_the_rule():
    frame = answers(0)
    fit = FITS["glmm"](frame)
    sd = fit.confint(method="profile", names=["sd(Intercept|g)"]).iloc[0, 1]
    held = -optimize.minimize(lambda z: -exact_loglik(frame, *z, sd), [0, 0]).fun
    close(2 * (exact_loglik(frame, *exact(frame)) - held), 3.841459, rtol=0.1)
    close(fit.robust().table()["stderr"], fit.table()["stderr"], rtol=0.05)
    assert "(Laplace)" in str(pickle.loads(pickle.dumps(fit)).refit(answers(1, 60, 6, 1.0)).summary())


def test_each_of_many_datasets_gets_its_own_rule():
    frames = [answers(0), answers(2, sd=0.0)]
    Y, alone = np.array([frame["y"] for frame in frames]), [FITS["glmm"](frame) for frame in frames]
    data = {"y": Y, "x": frames[0]["x"].to_numpy(), "g": frames[0]["g"].to_numpy()}
    formula = glmm("~ x + (1 | g)", frames[0], "binomial").fit_many(Y)
    by_hand = jaxmle.fit_many(joint, start(500), data, in_axes={"y": 0, "x": None, "g": None})
    for fits in (formula, by_hand):
        close(fits.loglik, [fit.loglik for fit in alone], atol=1e-5)
        assert "Laplace, and for 1 quadrature" in repr(fits)
        ends = fits.confint().iloc[[2, 5]]
        close(ends, [fit.confint().iloc[2] for fit in alone], rtol=1e-2, atol=1e-6)


def test_compare_puts_fits_on_one_rule():
    frame = answers(0)
    null, full = glmm("y ~ 1 + (1 | g)", frame, "binomial").fit(quadrature=1), FITS["glmm"](frame)
    table = jaxmle.compare(null, full)
    lower = -optimize.minimize(lambda z: -exact_loglik(frame, z[0], 0, z[1]), [0, 1]).fun
    close(table["statistic"][1], 2 * (exact_loglik(frame, *exact(frame)) - lower), rtol=5e-3)
    assert "refitted by quadrature" in table["note"][0]

    crossed = glmm("y ~ x + (1 | g) + (1 | h)", frame.assign(h=np.arange(1000) % 7), "binomial").fit()
    table = jaxmle.compare(full, crossed)
    close(table["loglik"][0], FITS["glmm"](frame, quadrature=1).loglik)
    assert table["pvalue"][1] > 0 and "refitted by Laplace" in table["note"][0]


def test_nested_factors_make_blocks_too():
    """Families of one or two children, who give two answers each."""
    rng, child = np.random.default_rng(3), np.repeat(np.arange(90), 2)
    family = child * 2 // 3
    y = 1.0 * (rng.logistic(size=180) < 1.5 * rng.normal(size=60)[family] + 1.5 * rng.normal(size=90)[child])
    fit = glmm("y ~ (1 | family) + (1 | child)", {"y": y, "family": family, "child": child}, "binomial").fit(
        quadrature=7
    )
    eta = fit.coef.iloc[0] + fit.params["sd"]["family"] * NODES[:, None] + fit.params["sd"]["child"] * NODES
    ones = np.bincount(child, y)[:, None, None]
    children = np.log(np.exp(ones * eta - 2 * np.logaddexp(0, eta)) @ WEIGHTS / WEIGHTS.sum())
    families = pd.DataFrame(children).groupby(family[::2]).sum().to_numpy()
    close(fit.loglik, special.logsumexp(families, b=WEIGHTS / WEIGHTS.sum(), axis=1).sum(), atol=2e-2)


def test_small_blocks():
    rows, columns = np.array([4, 2, 5]), np.array([2, 0, 3])
    found = small_blocks(rows, columns, 6, 3)
    assert found.members.T.tolist() == [[0, 2, 4], [1, 6, 6], [3, 5, 6]]
    assert small_blocks(rows, columns, 6, 2) is None
    assert small_blocks(np.arange(99), np.arange(1, 100), 100, 3) is None


def test_the_screens_agree_with_quadrature(monkeypatch):
    """Correlated slopes on few rows each. The steps are from a sample of the groups, and from all by two rules."""
    rng, g = np.random.default_rng(4), np.repeat(np.arange(200), 8)
    x, u = rng.normal(size=1600), rng.normal(size=(200, 2)) @ [[1.0, 0.3], [0, 0.8]]
    data = {"y": 1.0 * (rng.logistic(size=1600) < u[g, 0] + u[g, 1] * x), "x": x, "g": g}
    model, seen = glmm("y ~ x + (x | g)", data, "binomial"), []
    monkeypatch.setattr(
        "jaxmle.regression.integrals.checked.shift", lambda *pair: seen.append(shift(*pair)) or np.full(1, 9.0)
    )
    monkeypatch.setattr("jaxmle.regression.integrals.checked.refined", lambda _, laplace, __: laplace)
    laplace, fine = model.fit(), model.fit(quadrature=9)
    sds = abs(fine.params["sd"]["g"] - laplace.params["sd"]["g"]) / laplace.stderr["sd"]["g"]
    assert len(seen) == 3
    close(np.ravel(seen), max(sds), rtol=0.15)


def test_the_next_term_of_the_expansion():
    """A Poisson count under a flat prior on its logarithm integrates to a gamma function: Stirling's 1 / (12 y)."""
    counts = np.arange(20.0, 30)
    joint = lambda p, y: (y * p["u"] - jnp.exp(p["u"])).sum() - p["mu"] ** 2
    problem = jaxmle.fit(joint, {"mu": 1.0, "u": latent(np.zeros(10))}, counts)._estimator.source.problem
    with jax.enable_x64():
        pattern, laplace = problem.structure.pattern, problem.model.laplace(problem.arguments())
        terms = next_term(laplace, pattern, Partition.of(np.arange(10)), np.zeros(1), np.log(counts))
    close(terms, 1 / (12 * counts), rtol=0.05)


def test_quadrature_does_not_follow_a_false_maximum_of_laplaces():
    """With few items, Laplace's approximation rewards one very steep item. So does any rule that starts there."""
    rng = np.random.default_rng(2)
    answers = 1.0 * (rng.normal(size=(300, 1)) + rng.logistic(size=(300, 4)) > [-2, -1, 0, 1])

    def joint(p, answers):
        logit = p["ease"] + p["slope"] * p["ability"][:, None]
        return (answers * logit - jnp.logaddexp(0, logit)).sum(1) + norm.logpdf(p["ability"])

    init = {"ease": np.zeros(4), "slope": np.ones(4), "ability": latent(np.zeros(300))}
    assert abs(jaxmle.fit(joint, init, answers, quadrature=1).params["slope"]).max() > 10
    exact = jaxmle.fit(joint, init, answers, quadrature=41)
    np.testing.assert_allclose(jaxmle.fit(joint, init, answers).params["slope"], exact.params["slope"], atol=0.05)
