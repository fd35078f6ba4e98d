"""Smooths, against mgcv's figures, SciPy's splines and dense algebra."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline

import jaxmle
from jaxmle import glm, lmm, plots
from jaxmle.formula import splines
from jaxmle.regression.effects.penalized_effects import Roughness


def table(n=150):
    rng = np.random.default_rng(0)
    (x, z, w), g, h = rng.random((3, n)), np.arange(n) % 2, np.arange(n) % 15
    eta = np.sin(5 * x) + 3 * (z - 0.5) ** 2 + x * z * g
    y = eta + rng.normal(0, 0.4, 15)[h] + rng.normal(0, 0.4, n)
    columns = {"x": x, "z": z, "w": w, "g": np.array(["a", "b"])[g], "h": h, "y": y}
    return pd.DataFrame(columns | {"count": rng.poisson(np.exp(eta)), "repeats": rng.integers(1, 4, n)})


DATA, NEW = table(), pd.DataFrame({"x": [-0.2, 0.4], "z": [0.2, 0.9], "w": 0.3, "g": "b"})
# From gam(formula, family, DATA, method = "REML"): the predictions at NEW, each edf, and the first statistic.
BY_MGCV = [
    ("y ~ s(x) + s(z, bs='cr')", [0.26883, 1.7672], [4.9175, 3.1938], [36.207]),
    ("y ~ s(x, z, k=15)", [0.64613, 1.7026], [11.886], [18.772]),
    ("y ~ te(x, z, bs=c('tp', 'cc'))", [-0.16895, 1.7], [11.951], [18.019]),
    ("y ~ s(x, by=g) + s(z, by=w, k=5)", [-0.073183, 1.5317], [4.0594, 4.2242, 3.3863], [28.122]),
    ("count ~ s(x) + s(z, bs='cc')", [-0.14551, 1.44], [4.0161, 2.3688], [82.833]),
]


@pytest.fixture(scope="module")
def mixed():
    return lmm("y ~ g + s(x) + (1 | h)", DATA).fit()


@pytest.mark.parametrize(("formula", "predicted", "edf", "statistic"), BY_MGCV)
def test_mgcv(formula, predicted, edf, statistic):
    fit = (lmm(formula, DATA) if formula[0] == "y" else glm(formula, DATA, "poisson")).fit(reml=True)
    assert_allclose(fit.predict(NEW, scale="link"), predicted, atol=2e-3)
    assert_allclose(fit.smooths()["edf"], edf, rtol=2e-3)
    assert_allclose(fit.smooths()["statistic"].iloc[:1], statistic, rtol=0.03)


@pytest.mark.parametrize("is_cyclic", [False, True])
def test_cubic_splines_interpolate_and_know_their_roughness(is_cyclic):
    knots, heights = np.array([0, 0.1, 0.15, 0.6, 1.0]), np.array([1, -1, 0.5, 2, 1.0])
    oracle, x = CubicSpline(knots, heights, bc_type="periodic" if is_cyclic else "natural"), np.linspace(0, 1, 4001)
    curves, values = splines.cubic(knots, is_cyclic), heights[: 5 - is_cyclic]
    assert_allclose(curves(x[:, None]) @ values, oracle(x), atol=1e-12)
    beyond = oracle(0.5) if is_cyclic else oracle(1) + 2.5 * oracle(1, 1)
    assert_allclose(curves(np.array([[3.5]])) @ values, beyond)
    spline = splines.tensor_product([curves])
    coefficients = values @ spline(knots[: len(values), None])
    assert_allclose(spline.roughness @ coefficients**2, np.trapezoid(oracle(x, 2) ** 2, x), rtol=1e-4)


def test_likelihood_predictions_and_freedom_by_dense_algebra():
    fit = lmm("y ~ g + te(x, z, k=4)", DATA, var_weights="repeats").fit()
    (term,), X, y = fit.model.effects, fit.model.frame.mean.fixed, DATA["y"].to_numpy()
    X, noise = np.array([X.original(name) for name in X.names]).T, fit.sigma**2 / DATA["repeats"].to_numpy()
    V = term.columns.T / (fit.params["sd"]["smooths"] ** -2 @ term.penalties) @ term.columns + np.diag(noise)
    inverse = np.linalg.inv(V)
    P = inverse - inverse @ X @ np.linalg.solve(X.T @ inverse @ X, X.T @ inverse)
    logdet = np.linalg.slogdet(V)[1] + np.linalg.slogdet(X.T @ inverse @ X)[1]
    assert_allclose(-2 * fit.loglik, logdet + y @ P @ y + (len(y) - 5) * np.log(2 * np.pi))
    assert_allclose(fit.fitted, y - noise * (P @ y), atol=1e-8)
    assert_allclose(fit.smooths()["edf"], len(y) - noise @ P.diagonal() - 2, rtol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_objective_has_the_same_maximum_and_curvature(family):
    formula = " ~ te(x, z, k=4)"
    model = lmm("y" + formula, DATA) if family == "gaussian" else glm("count" + formula, DATA, family)
    fit, names = model.fit(reml=True), ["sd(te(x, z)[x]|smooths)", "sd(te(x, z)[z]|smooths)"]
    sd, names = fit.params["sd"]["smooths"], names + ["sigma"] * model.is_linear
    at = np.r_[sd, [fit.sigma] * model.is_linear]
    with jax.enable_x64():
        value = lambda move: float(fit.objective(dict(zip(names, at + move, strict=True))))
        steps = 1e-3 * np.linalg.cholesky(fit.cov.loc[names, names]).T
        falls = np.array([[value(step), value(-step)] for step in steps]) - fit.loglik
    assert_allclose(falls, -0.5e-6, rtol=0.02)


def test_a_straight_line_is_an_answer():
    frame = DATA.assign(y=2 * DATA["x"] + 0.3 * (-1) ** DATA["x"].rank())
    fit, line = lmm("y ~ s(x)", frame).fit(), lmm("y ~ x", frame).fit()
    assert fit.status == jaxmle.Status.BOUNDARY and fit.params["sd"]["smooths"] == 0
    assert_allclose([fit.loglik, fit.coef.iloc[1]], [line.loglik, line.coef.iloc[1]])
    assert_allclose(fit.smooths().iloc[0], [1, 1, *line.anova().iloc[0][["statistic", "pvalue"]]], rtol=0.02, atol=1e-9)


def test_a_model_with_no_coefficient_has_the_freedom_of_its_effects():
    fit = lmm("y ~ 0 + s(x, bs='cc')", DATA).fit()
    (term,) = fit.model.effects
    gram, ridge = term.columns @ term.columns.T, term.penalties[0] * (fit.sigma / fit.params["sd"]["smooths"]) ** 2
    assert_allclose(fit.smooths()["edf"], np.trace(np.linalg.solve(gram + np.diag(ridge), gram)))


def test_a_tensor_product_of_no_signal_converges():
    rng, model = np.random.default_rng(1), glm("~ s(x, k=5) + te(z, w, k=4)", DATA[:60], "poisson")
    fits = model.fit_many(rng.poisson(2.0, (12, 60)), reml=True)
    assert fits.converged.all() and (fits.params["sd"]["smooths"][:, 1:] == 0).all(1).any()


def test_the_derivatives_of_the_effects_scales():
    roughness, weights = Roughness(np.array([[1.0, 0, 2], [0, 3, 5]]), np.float64(0.3)), np.array([1, -2, 0.5])
    scales = roughness.scales(sd := np.array([0.7, -1.3]), 1.5)
    with jax.enable_x64():
        value = lambda sd: roughness.scales(sd, 1.5).value
        assert_allclose(scales.slopes.T, jax.jit(jax.jacfwd(value))(sd))
        assert_allclose(scales.curvature(weights), jax.jit(jax.hessian(lambda sd: weights @ value(sd)))(sd))


def test_units_row_order_and_repeats_change_nothing():
    formula = "count ~ s(x) + te(z, w, k=3)"
    weighted = glm(formula, DATA, "poisson", freq_weights="repeats").fit()
    repeated = DATA.loc[DATA.index.repeat(DATA["repeats"])].sample(frac=1, random_state=0)
    moved = glm(formula, repeated.assign(x=1e30 * (repeated["x"] + 50), z=1e-30 * repeated["z"]), "poisson").fit()
    assert_allclose(moved.loglik, weighted.loglik, rtol=1e-8)
    assert_allclose(moved.smooths(), weighted.smooths(), rtol=1e-3, atol=1e-9)


def test_a_smooth_is_part_of_the_mean(mixed):
    mean = mixed.predict(random=False)
    assert_allclose(mixed.fitted - mean, mixed.random_effects["h"]["Intercept"].to_numpy()[DATA["h"]], atol=1e-10)
    assert list(mixed.random_effects) == list(mixed.random_cov) == ["h"] and list(mixed.anova().index) == ["g"]
    draws = mixed.simulate(2000, seed=0)
    assert_allclose(draws.mean(0), mean, atol=0.06)
    assert_allclose(draws.var(0).mean(), mixed.sigma**2 + mixed.random_cov["h"].iloc[0, 0], rtol=0.03)


def test_means_and_slopes_follow_the_curve(mixed):
    new = pd.DataFrame({"g": ["a", "b"], "x": 0.3})
    means, predicted = mixed.means("g", at={"x": 0.3}).table(), mixed.predict(new, False, interval="confidence")
    assert_allclose(means["estimate"], predicted["estimate"], rtol=1e-4)
    assert_allclose(means[list(predicted)], predicted, rtol=0.01)  # Only predict takes the adjusted likelihood.
    rise = mixed.predict(new.assign(x=0.3001), False) - mixed.predict(new.assign(x=0.2999), False)
    assert_allclose(mixed.slopes("x", "g", at={"x": 0.3}).table()["estimate"], rise / 2e-4, rtol=1e-5)


def test_many_fits_equal_single_ones():
    model = lmm("y ~ s(x) + s(w, k=5)", DATA)
    responses = np.array([DATA["y"], DATA["count"], 0 * DATA["y"]])
    with pytest.warns(match="1 of 3"):
        fits = model.fit_many(responses)
    alone = lmm("count ~ s(x) + s(w, k=5)", DATA).fit()
    assert_allclose(fits.smooths().loc[1], alone.smooths(), rtol=1e-4)
    assert_allclose(fits.means().table().loc[1], alone.means().table(), rtol=1e-4)
    assert fits.smooths().loc[2].isna().all(axis=None)
    assert_allclose(model.fit_many(by="g").smooths().loc["b"], lmm(model.frame.formula, DATA[1::2]).fit().smooths())


def test_a_sandwich_allows_for_the_smooth():
    frame = DATA.assign(v=np.sin(5 * DATA["x"]) + 0.3 * DATA["w"])
    fit = lmm("y ~ v + s(x)", frame).fit()
    (term,), X = fit.model.effects, fit.model.frame.mean.fixed
    columns = np.vstack([*map(X.original, X.names), term.columns])
    ridge = np.r_[0, 0, 0, term.penalties[0] * (fit.sigma / fit.params["sd"]["smooths"]) ** 2]
    influence = np.linalg.solve(columns @ columns.T + np.diag(ridge), columns * fit.residuals)
    assert_allclose(fit.robust().table()["stderr"], np.linalg.norm(influence[:3], axis=1), rtol=1e-6)


def test_summary_saving_and_plot(mixed, tmp_path):
    assert "Smooths" in str(mixed.summary()) and "smooths" not in str(mixed.summary())
    mixed.save(tmp_path / "fit.zip")
    assert_allclose(jaxmle.load(tmp_path / "fit.zip").smooths(), mixed.smooths())
    (ax,) = plots.smooths(mixed)
    x, curve = ax.lines[1].get_data()
    assert np.ptp(mixed.predict({"x": x, "g": "a"}, False) - curve) < 1e-10
    assert len(plots.smooths(lmm("y ~ s(w, by=g) + te(x, z, k=3)", DATA).fit())) == 3
    plt.close("all")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(repeats)", "needs k = 10 distinct values of repeats, but the data have 3. Lower k to at most 3"),
        ("te(x, repeats)", "k = 5 distinct values of repeats"),
        ("s(g)", "must be one column of numbers"),
        ("s(0 * x)", "only one value"),
        ("s(x, k=2)", "whole number from 3"),
        ("s(x, sp=1)", "no option sp="),
        ("s(h, bs='re')", r"write \(1 \| g\)"),
        ("s(x, z, bs='cr')", "use te"),
        ("s(x, bs='cc', knots=c(0, 0.5))", "between the two ends"),
        ("g * s(x)", "by=g"),
        ("(s(x) | h)", "must be added"),
        ("s(x) + s(x, k=5)", "twice"),
        ("te(x, z, w, k=20)", "limit is 2,000"),
    ],
)
def test_refusals(terms, message):
    with pytest.raises(ValueError, match=message):
        lmm(f"y ~ {terms}", DATA)


def test_models_that_take_no_smooth():
    with pytest.raises(ValueError, match="quasi family has no likelihood"):
        glm("count ~ s(x)", DATA, "quasi_poisson")
    with pytest.raises(ValueError, match="stream takes no smooth"):
        glm("count ~ s(x)", jaxmle.stream(lambda: [DATA]), "poisson")
    with pytest.raises(ValueError, match="has no smooth"):
        lmm("y ~ x", DATA).fit().smooths()
