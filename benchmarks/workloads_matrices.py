"""Hand-written models whose rows each have a vector of predictors, or look their parameters up by label."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import Result, timed, workload
from jax.scipy import special, stats

import jaxmle


def timed_fit(loglik, init, data):
    fit, first, warm = timed(lambda: jaxmle.fit(loglik, init, data), 2)
    return Result(first, warm, holds=fit.status == "interior")


@workload
def hand_softmax():
    """A hand-written softmax regression: 30,000 rows, 25 columns and 8 classes."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 25))
    choice = (X @ rng.normal(0, 0.3, (25, 8)) + rng.gumbel(size=(30_000, 8))).argmax(1)

    def loglik(W, d):
        shares = jax.nn.log_softmax(d["X"] @ jnp.pad(W, ((0, 0), (1, 0))))
        return shares[jnp.arange(len(shares)), d["choice"]]

    return timed_fit(loglik, np.zeros((25, 7)), {"X": X, "choice": choice})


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
