"""The structure read from a function must hold its whole Hessian, and be as small as the model's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.scipy.signal import convolve2d
from jax.scipy.stats import multivariate_normal

import jaxmle
from jaxmle import latent
from jaxmle.linalg import symbolic
from jaxmle.linalg.cholesky import factorize
from jaxmle.running.problem import pose
from jaxmle.solver.mode import padded
from jaxmle.tracing.compiled import compiled

RNG = np.random.default_rng(0)
N = 60
DATA = {
    "g": RNG.permutation(np.repeat(np.arange(N), 4)),
    "h": RNG.integers(5, size=4 * N),
    "x": RNG.normal(size=4 * N),
    "parent": RNG.integers(12, size=N),
    "grandparent": RNG.integers(4, size=12),
    "order": RNG.permutation(N),
    "Z": np.eye(N)[RNG.integers(N, size=100)],
    "Q": np.eye(N) + 0.3 * (np.eye(N, k=2) + np.eye(N, k=-2)),
}
EDGES = RNG.integers(200, size=(2, 200))
with jax.enable_x64():
    BAND = sparse.BCOO.fromdense(np.triu(DATA["Q"]))


def curve(x):
    return -jnp.logaddexp(x, -x).sum()


def by_scan(p, d):
    step = lambda carry, state: ((state, carry[1] + curve(state - p["a"] * carry[0])), None)
    return jax.lax.scan(step, (0.0, curve(p["u"][0])), p["u"])[0][1]


def by_counter(p, d):
    return jax.lax.fori_loop(1, N, lambda t, total: total + curve(p["u"][t] - p["u"][t - 1]), 0.0)


def correlated(p, d):
    effects = p["u"][d["g"]]
    prior = multivariate_normal.logpdf(p["u"], jnp.zeros(2), p["a"] + jnp.eye(2)).sum()
    return curve(effects[:, 0] + effects[:, 1] * d["x"]) + prior


def nested(p, d):
    v = d["parent"][d["g"]]
    return curve(p["u"][d["g"]] + p["v"][v] + p["w"][d["grandparent"][v]])


def centred_twice(p, d):
    return curve(p["u"] - jnp.repeat(p["v"], 5)) + curve(p["v"] - jnp.repeat(p["w"], 3))


def by_solve(p, d):
    return -(p["u"].T * jnp.linalg.solve(p["a"] + jnp.eye(2), p["u"].T)).sum()


def trend(p, d):
    return curve(jnp.diff(p["u"]) - p["v"][:-1]) + curve(jnp.diff(p["v"]))


# The terms, the latents' shapes, and the most colours that the pattern may need.
CASES = {
    "groups": (lambda p, d: curve(p["a"] * p["u"][d["g"]] + d["x"]), {"u": N}, 1),
    "two leaves": (lambda p, d: curve(p["u"][d["g"]] + p["v"][d["g"]] * d["x"]), {"u": N, "v": N}, 2),
    "correlated": (correlated, {"u": (N, 2)}, 2),
    "linear solve": (by_solve, {"u": (N, 2)}, 2),
    "loadings": (lambda p, d: curve(p["u"] @ (p["a"] + d["Q"][:3, :7])), {"u": (N, 3)}, 3),
    "indicators": (lambda p, d: curve(d["Z"] @ p["u"]), {"u": N}, 1),
    "segment sum": (lambda p, d: curve(jax.ops.segment_sum(p["u"], np.arange(N) // 3, N // 3)), {"u": N}, 3),
    "nested": (nested, {"u": N, "v": 12, "w": 4}, 4),
    "centred": (lambda p, d: curve(p["u"] - p["v"][d["parent"]]), {"u": N, "v": 12}, 2),
    "centred twice": (centred_twice, {"u": N, "v": 12, "w": 4}, 4),
    "crossed": (lambda p, d: curve(p["u"][d["g"]] + p["v"][d["h"]]), {"u": N, "v": 5}, 6),
    "crossed in one leaf": (lambda p, d: curve(p["u"][d["g"]] + p["u"][N + d["h"]]), {"u": N + 5}, 6),
    "walk": (lambda p, d: curve(jnp.diff(p["u"])), {"u": N}, 3),
    "shuffled walk": (lambda p, d: curve(jnp.diff(p["u"][d["order"]])), {"u": N}, 4),
    "walk and level": (lambda p, d: curve(jnp.diff(p["u"]) - p["v"]), {"u": N, "v": 1}, 4),
    "ring": (lambda p, d: curve(p["u"] - jnp.roll(p["u"], 1)), {"u": N}, 6),
    "vector state": (lambda p, d: curve(p["u"][1:] - p["u"][:-1] @ (p["a"] + jnp.eye(2))), {"u": (N, 2)}, 8),
    "trend": (trend, {"u": N, "v": N}, 9),
    "panel": (lambda p, d: curve(jnp.diff(p["u"], axis=0)), {"u": (N, 3)}, 3),
    "precision": (lambda p, d: -p["u"] @ d["Q"] @ p["u"], {"u": N}, 6),
    "scan": (by_scan, {"u": N}, 3),
    "counter": (by_counter, {"u": N}, 3),
    "lattice": (lambda p, d: curve(jnp.diff(p["u"], axis=0)) + curve(jnp.diff(p["u"], axis=1)), {"u": (15, 15)}, 8),
    "neighbours": (lambda p, d: curve(p["u"][EDGES[0]] - p["u"][EDGES[1]]), {"u": 200}, 10),
    "wide crossing": (lambda p, d: curve(p["u"][EDGES[0]] * p["v"][EDGES[1] // 2]), {"u": 200, "v": 100}, 12),
    "BCOO": (lambda p, d: -p["u"] @ (BAND @ p["u"]), {"u": N}, 5),
    "BCOO on the right": (lambda p, d: curve(p["u"].T @ BAND), {"u": (N, 2)}, 9),
    "BCSR": (lambda p, d: curve(sparse.BCSR.from_bcoo(BAND) @ p["u"]), {"u": N}, 9),
    "scaled and transposed": (lambda p, d: curve((p["a"] * BAND[:50]).T @ p["u"]), {"u": 50}, 9),
    "convolution": (lambda p, d: curve(jnp.convolve(p["u"], p["a"] + d["x"][:3])), {"u": N}, 5),
    "latent filter": (lambda p, d: curve(jnp.convolve(p["u"], p["v"], "valid")), {"u": N, "v": 2}, 5),
    "stencil": (lambda p, d: curve(convolve2d(p["u"], np.array([[0, 1.0], [1, -2]]), "same")), {"u": (15, 15)}, 12),
    "norms of rows": (lambda p, d: curve(jnp.linalg.norm(p["u"] + 3, axis=1)), {"u": (N, 2)}, 2),
    "squared norm": (lambda p, d: -(jnp.linalg.norm(jnp.diff(p["u"])) ** 2), {"u": 200}, 3),
    "norm": (lambda p, d: -jnp.linalg.norm(jnp.diff(p["u"])), {"u": 200}, 7),
    "sum": (lambda p, d: curve(jnp.diff(p["u"])) - p["u"].sum() ** 2, {"u": 200}, 7),
    "standardized": (lambda p, d: curve((p["u"] - p["u"].mean()) / (9 + p["u"].std())), {"u": 200}, 10),
    "softmax": (lambda p, d: d["x"][:200] ** 2 @ jax.nn.log_softmax(p["u"]), {"u": 200}, 4),
    "contrasts": (lambda p, d: curve(p["u"] @ d["Z"].reshape(200, -1)[:, :2] + d["x"][:200] @ p["u"]), {"u": 200}, 10),
    "sums by group": (lambda p, d: curve(jax.ops.segment_sum(p["u"], d["h"], 5)), {"u": 4 * N}, 16),
}


@pytest.mark.parametrize("name", CASES)
def test_the_pattern_reproduces_the_dense_hessian(name):
    terms, shapes, colours = CASES[name]
    joint = lambda p, d: terms(p, d) - sum((p[k] ** 2).sum() for k in shapes)
    init = {"a": 0.0} | {k: latent(np.zeros(shape)) for k, shape in shapes.items()}
    with jax.enable_x64():
        problem = pose(joint, init, DATA, None, 1, None, None, None)
        z, laplace = (
            np.random.default_rng(1).uniform(0.1, 0.6, problem.layout.size),
            problem.model.laplace(problem.arguments()),
        )
        hessian = jax.hessian(lambda z: joint(problem.layout.shaped(z), jax.tree.map(jnp.asarray, DATA)))
        information, pattern = -np.asarray(compiled(hessian)(z))[1:, 1:], problem.structure.pattern
        factor = factorize(pattern.plan, laplace.expand(z[:1], z[1:])[2])
    assert pattern.colours <= colours
    np.testing.assert_allclose(factor.logdet, np.linalg.slogdet(information)[1], rtol=1e-11)
    solved = factor.solve(padded(z[1:], pattern.size))[: len(information)]
    np.testing.assert_allclose(solved, np.linalg.solve(information, z[1:]), atol=1e-11)


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        (lambda u: curve(jnp.cumsum(u)), "many latents"),
        (lambda u: curve(jnp.sort(u)[1:]), "`sort`"),
        (lambda u: curve(jax.lax.scan(lambda x, e: (x / 2 + e, x), 0.0, u)[1]), "a loop carries"),
        (lambda u: curve(u[RNG.integers(len(u), size=(2, 3 * len(u)))].sum(0)), "would need over .* GB"),
    ],
)
def test_many_entangled_latents_are_refused(terms, reason, monkeypatch):
    monkeypatch.setattr(symbolic, "MOST_BYTES", 1e8)
    with pytest.raises(ValueError, match=f"20,000 latent values is too dense.*({reason})"):
        jaxmle.fit(lambda u, _: terms(u), latent(np.zeros(20_000)))
