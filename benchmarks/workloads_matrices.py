"""Hand-written models whose rows each have a vector of predictors, or look their parameters up by label."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import Result, agree, timed, workload
from jax.scipy import special, stats

import jaxmle


def timed_fit(loglik, init, data):
    fit, first, warm = timed(lambda: jaxmle.fit(loglik, init, data), 2)
    return Result(first, warm, holds=fit.status == "interior")


@workload
def hand_softmax():
    """A hand-written softmax regression: 30,000 rows, 25 columns and 8 classes. The peer gives no standard errors."""
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 25))
    choice = (X @ rng.normal(0, 0.3, (25, 8)) + rng.gumbel(size=(30_000, 8))).argmax(1)

    def loglik(W, d):
        shares = jax.nn.log_softmax(d["X"] @ jnp.pad(W, ((0, 0), (1, 0))))
        return shares[jnp.arange(len(shares)), d["choice"]]

    fit, first, warm = timed(lambda: jaxmle.fit(loglik, np.zeros((25, 7)), {"X": X, "choice": choice}))
    W, _, seconds = timed(lambda: LogisticRegression(C=np.inf, tol=1e-7, fit_intercept=False).fit(X, choice).coef_.T)
    agree(fit.params, W[:, 1:] - W[:, :1], fit.stderr)
    return Result(first, warm, "scikit-learn", seconds)


@workload
def normal_mixture():
    """A mixture of three normals in four independent columns, with 60,000 rows. The peer gives no standard errors."""
    from sklearn.mixture import GaussianMixture

    rng = np.random.default_rng(0)
    centres, share = rng.normal(0, 1.2, (3, 4)), np.full(3, 1 / 3)
    X = rng.normal(centres[rng.choice(3, 60_000, p=[0.5, 0.3, 0.2])])

    def loglik(p, X):
        return special.logsumexp(jnp.log(p["share"]) + stats.norm.logpdf(X[:, None], p["mean"], p["sd"]).sum(2), 1)

    init = {"mean": centres / 2, "sd": jaxmle.positive(np.ones((3, 4))), "share": jaxmle.simplex(share)}
    start = {"means_init": centres / 2, "precisions_init": np.ones((3, 4)), "weights_init": share}
    peer = GaussianMixture(3, covariance_type="diag", tol=1e-9, max_iter=2000, init_params="random", **start)
    fit, first, warm = timed(lambda: jaxmle.fit(loglik, init, X))
    theirs, _, seconds = timed(lambda: peer.fit(X).means_)
    agree(fit.params["mean"], theirs, fit.stderr["mean"])
    return Result(first, warm, "scikit-learn", seconds)


@workload
def mixed_logit():
    """Choices among three goods, eight by each of 800 people whose tastes vary, simulated with 100 draws."""
    rng = np.random.default_rng(0)
    X, draws = rng.normal(size=(800, 8, 3, 4)), rng.normal(size=(800, 100, 4))
    utility = np.einsum("ptgk,pk->ptg", X, rng.normal([1, -0.5, 0.3, 0], 0.7, (800, 4)))
    chosen = np.eye(3)[(utility + rng.gumbel(size=utility.shape)).argmax(2)]

    def loglik(p, d):
        shares = jax.nn.log_softmax(jnp.einsum("ptgk,pdk->pdtg", d["X"], p["mean"] + p["sd"] * d["draws"]))
        return special.logsumexp((shares * d["chosen"][:, None]).sum((2, 3)), 1)

    init = {"mean": np.zeros(4), "sd": jaxmle.positive(np.full(4, 0.5))}
    return timed_fit(loglik, init, {"X": X, "draws": draws, "chosen": chosen})


@workload
def mixed_regressions():
    """A mixture of three regressions on 10 columns, with 50,000 rows."""
    rng = np.random.default_rng(0)
    X, B = rng.normal(size=(50_000, 10)), rng.normal(size=(10, 3))
    y = (X * B.T[rng.integers(3, size=len(X))]).sum(1) + rng.normal(size=len(X))

    def loglik(p, d):
        return special.logsumexp(jnp.log(p["share"]) + stats.norm.logpdf(d["y"][:, None], d["X"] @ p["B"], p["sd"]), 1)

    init = {"B": B / 2, "sd": jaxmle.positive(np.full(3, 2.0)), "share": jaxmle.simplex(np.full(3, 1 / 3))}
    return timed_fit(loglik, init, {"X": X, "y": y})


@workload
def paired_comparisons():
    """Bradley and Terry's model for 2,000 players and 400,000 games, with a dense covariance."""
    rng = np.random.default_rng(0)
    strength, home = rng.normal(0, 0.5, 2000), rng.integers(2000, size=400_000)
    away = (home + rng.integers(1, 2000, len(home))) % 2000
    won = 1.0 * (rng.logistic(size=len(home)) < strength[home] - strength[away])

    def loglik(others, d):
        strength = jnp.append(0.0, others)
        lead = strength[d["home"]] - strength[d["away"]]
        return d["won"] * lead - jnp.logaddexp(0.0, lead)

    return timed_fit(loglik, np.zeros(1999), {"home": home, "away": away, "won": won})
