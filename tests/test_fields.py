"""Fields reach their highest maximum, against a dense search of the range and the field's share of the variance."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxmle

CORRELATIONS = {
    "exp": lambda r: np.exp(-r),
    "matern52": lambda r: (1 + r + r * r / 3) * np.exp(-r),
    "gauss": lambda r: np.exp(-r * r),
}
GAUSS = jaxmle.kind(lambda p, s, t: jnp.exp(-((s - t) ** 2).sum() / p["range"] ** 2), {"range": jaxmle.positive(0.2)})


def simulated(kind, dimensions, seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([30, 60, 60, 100])
    places, x = rng.uniform(size=(count, dimensions)), rng.normal(size=count)
    cov = CORRELATIONS[kind](cdist(places, places) / rng.choice([0.02, 0.05, 0.1, 0.3])) + 1e-9 * np.eye(count)
    field = np.linalg.cholesky(cov) @ rng.normal(size=count)
    return places, x, x + field + rng.choice([0.5, 1, 1.5, 2.5]) * rng.normal(size=count)


def highest_on_a_grid(kind, places, x, y, reml):
    """The coefficients and the total variance are profiled out, in the eigenvectors of each correlation matrix."""
    shares, dof, heights = 1 - np.geomspace(1e-6, 1, 120)[:, None], len(y) - 2 * reml, []
    for reach in np.geomspace(2e-3, 3, 50):
        values, vectors = np.linalg.eigh(CORRELATIONS[kind](cdist(places, places) / reach))
        rotated, variances = vectors.T @ np.c_[np.ones(len(y)), x, y], shares * values + 1 - shares
        logs = np.log(np.linalg.cholesky(rotated.T / variances[:, None] @ rotated).diagonal(0, 1, 2) ** 2)
        logdet = np.log(variances).sum(1) + reml * logs[:, :2].sum(1)
        heights.append(-(logdet + dof * (1 + np.log(2 * np.pi / dof) + logs[:, 2])) / 2)
    return np.max(heights)


@pytest.mark.parametrize(
    ("kind", "dimensions", "seed", "reml"),
    [
        pytest.param("matern52", 2, 2033, True, id="a short range"),
        pytest.param("gauss", 2, 6009, False, id="no nugget at a shorter range"),
        pytest.param("gauss", 2, 6035, True, id="no nugget at a like range"),
        pytest.param("gauss", 2, 6032, True, id="a long range beside an edge"),
        pytest.param("gauss", 2, 6019, True, id="a first climb that runs away"),
        pytest.param("matern52", 1, 4029, False, id="a matrix that is singular to rounding"),
    ],
)
def test_the_highest_maximum_is_found(kind, dimensions, seed, reml):
    places, x, y = simulated(kind, dimensions, seed)
    formula = f"y ~ x + {kind}({' + '.join('ab'[:dimensions])} | 1)"
    model = jaxmle.lmm(formula, {"y": y, "x": x, "a": places[:, 0], "b": places[:, -1]}, kinds={"gauss": GAUSS})
    assert 0 <= model.fit(reml=reml).loglik - highest_on_a_grid(kind, places, x, y, reml) < 0.1


def test_each_of_many_responses_is_searched():
    places, x, y = simulated("matern52", 2, 2033)
    responses = np.array([y + np.sin(9 * places[:, 0]), y, 2 * y - x])
    fits = jaxmle.lmm("~ x + matern52(a + b | 1)", {"x": x, "a": places[:, 0], "b": places[:, 1]}).fit_many(responses)
    assert (fits.loglik >= [highest_on_a_grid("matern52", places, x, own, True) for own in responses]).all()
