"""Large crossings: iterative algebra, the exact fits that it leads, and `approximate=True`."""

import pickle

import numpy as np
import pandas as pd
import pytest

from jaxmle import glmm, lmm
from jaxmle.linalg import ordering, symbolic
from jaxmle.linalg.conjugate import conjugate_gradients
from jaxmle.policy import using_policy
from jaxmle.regression.effects import posterior
from jaxmle.regression.effects.iterated import Iterated
from jaxmle.regression.effects.system import build_system
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.linear import crossed
from jaxmle.regression.linear import solver as linear
from jaxmle.regression.maximum import Method, observed_response
from jaxmle.tracing.settings import double_precision

ITERATIVE = {"iterative_head_start": 0, "linear_head_start": 0, "laplace_head_start": 0}
PLAIN = "~ x + (1 | user) + (1 | item)"


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """A small model is otherwise climbed again from many starts."""
    monkeypatch.setattr(linear, "CHEAP", 0)


def ratings(seed=0, rows=1500, users=120, items=90, item_sd=0.6):
    """Items are uneven, and nested in 40 shelves. The five days cross everything."""
    rng, shares = np.random.default_rng(seed), 1 / np.arange(5, items + 5)
    user, item = rng.integers(users, size=rows), rng.choice(items, rows, p=shares / shares.sum())
    frame = pd.DataFrame({"user": user, "item": item, "day": rng.integers(5, size=rows), "x": rng.normal(size=rows)})
    eta = 0.4 * frame.x + rng.normal(0, 0.6, users)[user] + rng.normal(0, item_sd, items)[item]
    more = rng.normal(0, 0.8, 40)[item % 40] + rng.normal(0, 0.5, 5)[frame.day]
    more = more + frame.x * (rng.normal(0, 0.4, users)[user] + rng.normal(0, 0.4, items)[item])
    return frame.assign(shelf=item % 40, y=rng.normal(eta), rich=rng.normal(eta + more), count=rng.poisson(np.exp(eta)))


MODELS = {
    "normal": lambda frame, **options: lmm("y" + PLAIN, frame).fit(**options),
    "held": lambda frame, **options: lmm("y" + PLAIN, frame).fit(
        reml=False, fix={"sd(Intercept|user)": 0.5}, **options
    ),
    "dispersion": lambda frame, **options: lmm("y" + PLAIN, frame, dispersion="~ x").fit(**options),
    "slopes": lambda frame, **options: lmm("rich ~ x + (x | user) + (x | item)", frame).fit(**options),
    "nested": lambda frame, **options: lmm("rich" + PLAIN + " + (1 | shelf) + (1 | day)", frame).fit(**options),
    "counts": lambda frame, **options: glmm("count" + PLAIN, frame, "poisson").fit(**options),
    "counts, reml": lambda frame, **options: glmm("count" + PLAIN, frame, "poisson").fit(reml=True, **options),
}


def estimates(fit):
    """All the estimates, and their standard errors."""
    return fit._columns[:2]


def test_conjugate_gradients_give_solves_logarithms_and_roots():
    rng, basis = np.random.default_rng(0), []
    half, sides = rng.normal(size=(30, 60)), rng.normal(size=(30, 3)) * [1, 1e6, 0]
    matrix = half @ half.T
    values, vectors = np.linalg.eigh(matrix)
    run = conjugate_gradients(matrix.__matmul__, np.copy, sides, 1e-12)
    assert run.is_solved
    np.testing.assert_allclose(run.solution, np.linalg.solve(matrix, sides), rtol=1e-8)
    np.testing.assert_allclose(run.log_forms(), np.log(values) @ (vectors.T @ sides) ** 2, rtol=1e-9)
    run = conjugate_gradients(matrix.__matmul__, lambda x: basis.append(x.copy()) or x.copy(), sides[:, :1], 1e-12)
    np.testing.assert_allclose(run.inverse_root_times(basis), vectors / values**0.5 @ vectors.T @ sides[:, :1], 1e-7)
    assert not conjugate_gradients((matrix - 20 * np.eye(30)).__matmul__, np.copy, sides, 1e-12).is_solved


def test_probes_stand_in_for_a_factor():
    """With nesting and slopes, against the dense inverse."""
    model = lmm("rich ~ x + (x | user) + (x | item) + (1 | shelf) + (1 | day)", ratings(users=40, items=40 * 2))
    system, rng = build_system(model.blocks, False, probes=400), np.random.default_rng(1)
    gram = [
        pair[0, 0].scatter(np.ones(1500)) * (1 + (a != b))
        for pair, (a, b) in zip(system.pair_maps, system.pairs, strict=True)
    ]
    entries, matrix = np.concatenate([system.diagonal, *gram]), np.zeros((system.size,) * 2)
    np.add.at(matrix, (system.left, system.right), entries / 2)
    matrix, factor, sides = matrix + matrix.T, system.factor(entries), rng.normal(size=(2, system.size))
    inverse = np.linalg.inv(matrix)
    np.testing.assert_allclose(factor.solve(sides), sides @ inverse, atol=1e-6)
    assert abs(factor.logdet - np.linalg.slogdet(matrix)[1]) < 4 * np.linalg.norm(factor.departures([])) < 2
    np.testing.assert_allclose(factor.selected_inverse(), inverse[system.left, system.right], atol=0.1)
    # A draw x from noise e has x'Hx = e'e, if its covariance is the inverse.
    assert (draw := factor.correlate(sides[0])) @ matrix @ draw == pytest.approx(sides[0] @ sides[0])


@pytest.mark.parametrize("name", MODELS)
def test_an_iterative_climb_ends_at_the_exact_fit(name):
    plain = MODELS[name](ratings())
    with using_policy(**ITERATIVE):
        led = MODELS[name](ratings())
    (values, stderr), (expected, expected_stderr) = estimates(led), estimates(plain)
    assert led.status == plain.status and led.loglik == pytest.approx(plain.loglik, abs=1e-6)
    assert np.nanmax(abs(values - expected) / np.where(stderr > 0, stderr, np.nan)) < 1e-4
    np.testing.assert_allclose(stderr, expected_stderr, rtol=1e-4)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("scale", [1, 3000])
def test_the_hessian_is_the_same_by_traces_as_by_rows(approximate, scale):
    """With slopes, panels and a border; the larger counts make the information stiff."""
    frame = ratings(rows=4000, users=220, items=200).eval(f"count = count * {scale}")
    model = glmm("count ~ x + (1 | user) + (x | item) + (1 | day)", frame, "poisson")
    solver = GeneralSolver(model, Method(is_approximate=approximate))
    with double_precision():
        objectives, z = solver.surface(observed_response(model))
        objective, aux = objectives.member(0), objectives.objective.first_aux(z[0], np.eye(4) / 2)
        objective = objective.estimate if isinstance(objective, Iterated) else objective
        at = objective.at_mode(z[0], aux)
        rows, scales = at.hessian_rows(np.eye(z.size)), abs(at.hessian().diagonal()) ** 0.5
        assert abs((at.hessian() - rows) / scales / scales[:, None]).max() < 1e-6
    assert approximate or solver.system.plan.widest > ordering.WIDEST


def test_one_dense_factorization_finishes_the_climb(monkeypatch):
    calls, expand = [], crossed.CrossedEquations.expand
    monkeypatch.setattr(crossed.CrossedEquations, "expand", lambda *arguments: calls.append(1) or expand(*arguments))
    rng = np.random.default_rng(0)
    user, item = rng.integers(1500, size=30_000), rng.integers(1200, size=30_000)
    y = rng.normal(rng.normal(size=1500)[user] + rng.normal(size=1200)[item])
    assert lmm("y ~ (1 | user) + (1 | item)", {"y": y, "user": user, "item": item}).fit().converged
    assert len(calls) == 1


@pytest.mark.parametrize(("name", "seeds"), [("normal", 8), ("nested", 3), ("counts", 5), ("counts, reml", 3)])
def test_the_monte_carlo_error_is_the_distance_from_the_exact_fit(name, seeds):
    ratios = []
    for frame in map(ratings, range(seeds)):
        exact, fit = MODELS[name](frame), MODELS[name](frame, approximate=True)
        errors = np.r_[estimates(fit)[0] - estimates(exact)[0], fit.loglik - exact.loglik]
        ratios.append(errors / fit.monte_carlo_error.to_numpy())
        assert (fit.monte_carlo_error.iloc[:-1] < 0.1 * estimates(exact)[1]).all()
        np.testing.assert_allclose(estimates(fit)[1], estimates(exact)[1], rtol=0.02)
    assert 0.5 < np.sqrt(np.mean(np.square(ratios))) < 1.8


def test_an_approximate_fit_finds_a_zero_variance():
    frames = [ratings(seed, item_sd=0) for seed in range(4)]
    exact, fits = ([MODELS["normal"](frame, approximate=flag).status for frame in frames] for flag in (False, True))
    assert fits == exact and "boundary" in exact


def test_an_approximate_fit_has_its_methods(monkeypatch):
    frame = ratings()
    exact, fit = MODELS["normal"](frame), MODELS["normal"](frame, approximate=True)
    assert "Monte Carlo error" in str(fit.summary()) and "Monte Carlo" not in str(exact.summary())
    for report in (
        lambda fit: fit.random_effects["item"],
        lambda fit: fit.random_stderr["user"],
        lambda fit: fit.predict(frame[:4], interval="prediction"),
        lambda fit: fit.table(ddf="kenward-roger")[["estimate", "stderr"]],
        lambda fit: fit.confint(names=["sd(Intercept|item)"], method="profile"),
    ):
        np.testing.assert_allclose(report(fit), report(exact), rtol=2e-3, atol=2e-3)
    assert fit.refit(frame).loglik == fit.loglik != exact.loglik
    assert pickle.loads(pickle.dumps(fit)).monte_carlo_error.equals(fit.monte_carlo_error)
    many = lmm(PLAIN, frame).fit_many(frame[["y", "rich"]].T, approximate=True)
    assert many[0].loglik == pytest.approx(fit.loglik, abs=1e-6)
    monkeypatch.setattr(posterior, "_MOST_ITERATED", 1e4)
    with pytest.raises(ValueError, match="each random effect's variance takes an iterative solve"):
        fit.random_stderr  # noqa: B018
    assert not exact.monte_carlo_error.any()


def test_the_refusal_of_a_crossing_names_the_way_past_it(monkeypatch):
    monkeypatch.setattr(symbolic, "MOST_BYTES", 1e4)
    for name in ("normal", "counts"):
        with pytest.raises(ValueError, match=r"cross too densely.*approximate=True"):
            MODELS[name](ratings())
        assert MODELS[name](ratings(), approximate=True).converged


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("count ~ x + (1 | user)", {}, "fewer than two grouping factors"),
        ("count ~ (1 | user) + ar1(day | item)", {}, "structured or known covariance"),
        ("count ~ (1 | shelf) + (1 | item)", {"quadrature": 3}, "no quadrature"),
        ("count" + PLAIN, {"approximate": "yes"}, "approximate"),
    ],
)
def test_approximate_is_refused_where_it_means_nothing(formula, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        glmm(formula, ratings(), "poisson").fit(**{"approximate": True} | options)
