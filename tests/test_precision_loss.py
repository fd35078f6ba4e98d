"""Fits whose input was rounded, or whose scales lie so far apart that rounding shows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from jaxmle import FitError, glm, lmm
from jaxmle.linalg import ordering, symbolic

MARKERS = np.random.default_rng(4).normal(size=(80, 30)) / 30**0.5
KINSHIP = MARKERS @ MARKERS.T
ANIMALS = {
    "y": MARKERS.sum(1) + np.random.default_rng(5).normal(size=80),
    "id": np.arange(80),
    "pen": np.arange(80) % 5,
}


def animal_model(matrix, others=""):
    return lmm(f"y ~ (1 | id){others}", ANIMALS, known_cov={"id": pd.DataFrame(matrix)}).fit()


@pytest.mark.parametrize(
    ("rounded", "others"),
    [
        (KINSHIP.round(2), ""),
        (KINSHIP.round(3).astype(np.float32), " + (1 | pen)"),
        (KINSHIP.round(3) / 1.0371, ""),
        (KINSHIP.round(3) + 3e-5 * np.eye(80), ""),
        (KINSHIP.astype(np.float16), ""),
        (np.char.mod("%.3g", KINSHIP).astype(float), ""),
    ],
)
def test_a_rounded_kinship_is_the_nearest_semidefinite_one(rounded, others):
    values, vectors = np.linalg.eigh(rounded.astype(float))
    fit, nearest = animal_model(rounded, others), animal_model(vectors * values.clip(0) @ vectors.T, others)
    assert_allclose(fit.loglik, nearest.loglik, rtol=1e-9)
    assert "negative by rounding" in str(fit.summary()) and "rounding" not in str(nearest.summary())


def test_rounding_does_not_excuse_a_wrong_kinship():
    contradictory = np.eye(80)
    contradictory[:3, :3] = [[1, 0.52, 0.52], [0.52, 1, -0.52], [0.52, -0.52, 1]]
    for wrong in (KINSHIP - 0.003 * np.eye(80), KINSHIP.round(3) - 0.1 * np.eye(80), contradictory, KINSHIP > 0.1):
        with pytest.raises(ValueError, match="not positive semidefinite"):
            animal_model(wrong)


def test_a_known_second_order_precision_keeps_its_smoothest_directions():
    bends, t = np.diff(np.eye(500), 2, axis=0), np.arange(500)
    data = {"t": t, "node": t, "y": np.sin(t / 80) + np.random.default_rng(0).normal(size=500)}
    root = np.linalg.pinv(bends)
    by_precision = lmm("y ~ t + (1 | node)", data, known_precision={"node": (sparse.csr_array(bends.T @ bends), t)})
    by_cov = lmm("y ~ t + (1 | node)", data, known_cov={"node": pd.DataFrame(root @ root.T)})
    assert_allclose(by_precision.fit().loglik, by_cov.fit().loglik, atol=1e-4)


@pytest.mark.parametrize("kind", ["us", "toep", "toeph"])
def test_one_visit_has_no_correlation(kind):
    data = ANIMALS | {"visit": np.full(80, 3)}
    assert_allclose(lmm("y ~ 1", data, residual=f"{kind}(visit | id)").fit().loglik, lmm("y ~ 1", data).fit().loglik)


@pytest.mark.parametrize("kind", ["us", "csh", "ar1h"])
def test_the_units_of_each_visit_change_only_its_scale(kind):
    rng, units = np.random.default_rng(1), np.array([1, 3e4, 20, 700])
    y = 2 * rng.normal(size=(40, 1)) + rng.normal(size=(40, 4))
    frame = pd.DataFrame({"id": np.arange(160) // 4, "visit": np.arange(160) % 4, "y": y.ravel()})
    frame = frame.assign(scaled=(y * units).ravel())[rng.random(160) > 0.2]
    plain, scaled = (lmm(f"{y} ~ C(visit)", frame, residual=f"{kind}(visit | id)").fit() for y in ("y", "scaled"))
    assert_allclose(scaled.residual_cov, plain.residual_cov * np.outer(units, units), rtol=1e-4)


@pytest.mark.parametrize("spread", [5e4, 5e5])
@pytest.mark.parametrize("is_nested", [True, False])
def test_effects_that_dwarf_the_residuals_have_the_estimates_of_anova(spread, is_nested):
    rng, (a, b, _) = np.random.default_rng(2), np.indices((10, 6, 2)).reshape(3, -1)
    y = spread * (rng.normal(size=(10, 1, 1)) + rng.normal(size=(10 if is_nested else 1, 6, 1)))
    y = y + rng.normal(size=(10, 6, 2))
    if is_nested:
        noise, inner = y.var(2, ddof=1).mean(), y.mean(2).var(1, ddof=1).mean()
        expected = [noise, y.mean((1, 2)).var(ddof=1) - inner / 6, inner - noise / 2]
    else:
        noise = np.square(y - y.mean((1, 2), keepdims=True) - y.mean((0, 2), keepdims=True) + y.mean()).sum() / 105
        expected = [noise, y.mean((1, 2)).var(ddof=1) - noise / 12, y.mean((0, 2)).var(ddof=1) - noise / 20]
    fit = lmm("y ~ (1 | a) + (1 | b)", {"y": y.ravel(), "a": a, "b": b + 6 * a * is_nested}).fit()
    assert_allclose([fit.sigma**2, *(fit.random_cov[name].iloc[0, 0] for name in "ab")], expected, rtol=5e-4)


@pytest.mark.parametrize(("link", "carriers"), [("logit", 2), ("probit", 20), ("cloglog", 5)])
def test_a_rare_indicator_that_separates_is_named(link, carriers):
    rng, rare = np.random.default_rng(0), np.arange(2000) < carriers
    data = {"y": 1.0 * (rare | (rng.random(2000) < 0.2)), "x": rng.normal(size=2000), "rare": 1.0 * rare}
    with pytest.raises(FitError, match=r"values of rare\..*separation"):
        glm("y ~ x + rare", data, "binomial", link=link).fit()


def test_a_dense_front_is_foreseen_only_where_it_comes(monkeypatch):
    monkeypatch.setattr(ordering, "MANY_UNKNOWNS", 0)
    monkeypatch.setattr(ordering, "MANY_ENTRIES", 0)

    def foreseen(a, b):
        graph, fronts = symbolic.incidence(a, 1500 + b, (3000, 3000)), [0.0]
        graph = graph + graph.T + sparse.eye_array(3000, dtype=bool, format="csr")
        rounds = ordering.rounds(graph, np.arange(3000) < 1500, lambda front, _: fronts.append(front))
        largest = max((np.diff(each.pivots.indptr) + np.diff(each.reach.indptr)).max() for each in rounds)
        return max(fronts) / largest

    a, b = np.random.default_rng(0).integers(1500, size=(2, 15_000))
    assert 0.8 < foreseen(a, b) < 1.05
    assert foreseen(a, b % 300 + a // 300 * 300) < 0.3 and foreseen(a, (a + b % 40) % 1500) < 1


def test_kenward_roger_keeps_its_digits_beside_vast_effects():
    """The layout is balanced, so the adjustment is nil."""
    rng, (a, b) = np.random.default_rng(0), np.indices((10, 8)).reshape(2, -1)
    y = 2e5 * (rng.normal(size=10)[a] + rng.normal(size=8)[b]) + rng.normal(size=80)
    fit = lmm("y ~ z + (1 | a) + (1 | b)", {"y": y, "a": a, "b": b, "z": a % 2}).fit()
    assert_allclose(fit.table(ddf="kenward-roger")["stderr"], fit.table()["stderr"], rtol=1e-3)
