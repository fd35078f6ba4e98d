"""Log-likelihoods with loops, written in the ways that people write them. Each builder gives (loglik, init, data)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats

import jaxmle

MODELS = {}


def model(builder):
    MODELS[builder.__name__] = builder
    return builder


def returns(rng, n):
    y, variance = rng.normal(size=n), 1.0
    for t in range(n):
        y[t] *= np.sqrt(variance)
        variance = 0.08 + (0.08 + 0.1 * (y[t] < 0)) * y[t] ** 2 + 0.8 * variance
    return y + 0.1


def regimes(rng, n, means=(0.0, 3.0)):
    return np.array(means)[np.cumsum(rng.random(n) < 0.1) % len(means)] + rng.normal(size=n)


def volatility_init():
    return {"mu": 0.0, "w": jaxmle.positive(0.1), "a": jaxmle.bounded(0.1, 0, 1), "b": jaxmle.bounded(0.7, 0, 1)}


@model
def garch(rng, n):
    """The start is the residuals' variance, and the first variance is joined on outside the loop."""

    def loglik(p, y):
        e = y - p["mu"]
        step = lambda h, e: (p["w"] + p["a"] * e**2 + p["b"] * h,) * 2
        h = jnp.concatenate([jnp.var(e)[None], lax.scan(step, jnp.var(e), e[:-1])[1]])
        return stats.norm.logpdf(e, 0, jnp.sqrt(h))

    return loglik, volatility_init(), returns(rng, n)


@model
def egarch(rng, n):
    """The sum is carried, and the loop looks its data up by position."""

    def loglik(p, y):
        def step(carry, t):
            log_h, total = carry
            z = (y[t] - p[0]) * jnp.exp(-log_h / 2)
            return (p[1] + p[2] * (jnp.abs(z) - 0.8) + p[3] * z + p[4] * log_h, total - (log_h + z**2) / 2), None

        return lax.scan(step, (jnp.log(jnp.var(y)), 0.0), jnp.arange(len(y)))[0][1]

    return loglik, np.array([0.05, 0, 0.1, 0, 0.8]), returns(rng, n)


@model
def arma(rng, n):
    """By innovations, with a regression, and with the first terms left out."""

    def loglik(p, d):
        def step(carry, u):
            lags, e = carry
            e = u - p["ar"] @ lags - p["ma"] * e
            return (jnp.roll(lags, 1).at[0].set(u), e), e

        e = lax.scan(step, (jnp.zeros(2), 0.0), d["y"] - d["X"] @ p["beta"])[1]
        return stats.norm.logpdf(e[5:], 0, p["sd"])

    X, e, u = rng.normal(size=(n, 2)), rng.normal(size=n), np.zeros(n)
    for t in range(2, n):
        u[t] = 0.6 * u[t - 1] - 0.3 * u[t - 2] + e[t] + 0.4 * e[t - 1]
    init = {"ar": np.array([0.3, 0]), "ma": 0.1, "beta": np.zeros(2), "sd": jaxmle.positive(1.0)}
    return loglik, init, {"y": u + X @ [1, -1], "X": X}


@model
def seasonal_smoothing(rng, n):
    """Holt and Winters' method, with a multiplicative season that a carried counter picks."""

    def loglik(p, y):
        def step(carry, y):
            level, season, t = carry
            e = y / (level * season[t % 4]) - 1
            return (level * (1 + p["alpha"] * e), season.at[t % 4].multiply(1 + p["gamma"] * e), t + 1), e

        e = lax.scan(step, (y[:4].mean(), y[:4] / y[:4].mean(), 0), y)[1]
        return -len(y) / 2 * jnp.log(jnp.mean(e**2)) - jnp.sum(jnp.log(y / (1 + e)))

    level, season, y = 10.0, np.array([1.2, 0.9, 1.1, 0.8]), np.zeros(n)
    for t, e in enumerate(rng.normal(0, 0.01, n)):
        y[t] = level * season[t % 4] * (1 + e)
        level, season[t % 4] = level * (1 + 0.4 * e), season[t % 4] * (1 + 0.2 * e)
    return loglik, {"alpha": jaxmle.bounded(0.2, 0, 1), "gamma": jaxmle.bounded(0.1, 0, 1)}, y


@model
def hawkes(rng, n):
    def loglik(p, times):
        mu, share, rate = p
        step = lambda past, gap: ((1 + past) * jnp.exp(-rate * gap),) * 2
        past = jnp.append(0.0, lax.scan(step, 0.0, jnp.diff(times))[1])
        expected = mu * times[-1] + share * jnp.sum(1 - jnp.exp(-rate * (times[-1] - times)))
        return jnp.log(mu + share * rate * past).sum() - expected

    events = parents = rng.uniform(0, n, n // 2 + 20)
    while len(parents := parents.repeat(rng.poisson(0.6, len(parents)))):
        events = np.append(events, parents := parents + rng.exponential(0.3, len(parents)))
    return loglik, jaxmle.positive([1.0, 0.3, 1.0]), np.sort(events)[:n]


@model
def q_learning(rng, n):
    """Subjects of 40 choices, under `vmap`, whose learning rates depend on a covariate."""

    def loglik(p, d):
        def subject(choices, rewards, age):
            def step(q, trial):
                choice, reward = trial
                rate = jax.nn.sigmoid(p["rate"] + p["age"] * age)
                return q.at[choice].add(rate * (reward - q[choice])), jax.nn.log_softmax(p["beta"] * q)[choice]

            return lax.scan(step, jnp.zeros(2), (choices, rewards))[1].sum()

        return jax.vmap(subject)(d["choice"], d["reward"], d["age"])

    count = max(9, n // 40)
    q, choices, rewards, rows = np.zeros((count, 2)), [], [], np.arange(count)
    for _ in range(40):
        choices.append(choice := (rng.logistic(size=count) < 3 * (q[:, 1] - q[:, 0])).astype(int))
        rewards.append(reward := 1.0 * (rng.random(count) < 0.3 + 0.4 * choice))
        q[rows, choice] += 0.3 * (reward - q[rows, choice])
    data = {"choice": np.array(choices).T, "reward": np.array(rewards).T, "age": rng.normal(size=count)}
    return loglik, {"rate": 0.0, "age": 0.0, "beta": jaxmle.positive(1.0)}, data


@model
def recapture(rng, n):
    """Cormack, Jolly and Seber's model on ten occasions. The loop carries all the animals, and sums over them."""

    def loglik(p, seen):
        def step(alive, seen):
            alive = alive * p["survival"]
            chance = jnp.where(seen, alive * p["capture"], 1 - alive * p["capture"])
            return jnp.where(seen, 1.0, alive * (1 - p["capture"]) / chance), jnp.log(chance).sum()

        return lax.scan(step, jnp.ones(len(seen)), seen.T)[1].sum()

    shape = max(11, n // 10), 10
    seen = (rng.random(shape) < 0.85).cumprod(1) * (rng.random(shape) < 0.5) > 0
    return loglik, {"survival": jaxmle.bounded(0.5, 0, 1), "capture": jaxmle.bounded(0.3, 0, 1)}, seen


@model
def switching(rng, n):
    """Regimes whose transitions depend on a covariate."""

    def loglik(p, d):
        def step(belief, row):
            y, x = row
            stay = jax.nn.sigmoid(p["stay"] + p["slope"] * x)
            P = jnp.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]])
            joint = belief @ P * stats.norm.pdf(y, p["mean"], p["sd"])
            return joint / joint.sum(), jnp.log(joint.sum())

        return lax.scan(step, jnp.array([0.5, 0.5]), (d["y"], d["x"]))[1]

    init = {"stay": np.ones(2), "slope": np.zeros(2), "mean": np.array([-0.5, 2]), "sd": jaxmle.positive(1.5)}
    return loglik, init, {"y": regimes(rng, n), "x": rng.normal(size=n)}


@model
def log_forward(rng, n):
    """A hidden Markov model on the log scale, whose carry never forgets and is only used at the end."""

    def loglik(p, y):
        emitted = stats.norm.logpdf(y[:, None], p["mean"], 1.0)
        step = lambda alpha, row: (jax.nn.logsumexp(alpha[:, None] + jnp.log(p["P"]), axis=0) + row, None)
        return jax.nn.logsumexp(lax.scan(step, emitted[0] - jnp.log(2), emitted[1:])[0])

    return loglik, {"P": jaxmle.simplex([[0.8, 0.2], [0.2, 0.8]]), "mean": np.array([-0.5, 2])}, regimes(rng, n)


@model
def slow_level(rng, n):
    """A local level that hardly moves, so that the filter forgets slowly. A tenth of the values are missing."""

    def loglik(p, y):
        def step(carry, y):
            mean, variance = carry
            total = variance + p[0]
            updated = mean + variance / total * (y - mean), variance * p[0] / total
            mean, variance = lax.cond(jnp.isnan(y), lambda: carry, lambda: updated)
            term = jnp.where(jnp.isnan(y), 0, stats.norm.logpdf(y, carry[0], jnp.sqrt(total)))
            return (mean, variance + p[1]), term

        return lax.scan(step, (0.0, 10.0), y)[1]

    y = np.cumsum(rng.normal(0, 3 / n**0.5, n)) + rng.normal(size=n)
    return loglik, jaxmle.positive([2.0, 0.1]), np.where(rng.random(n) < 0.1, np.nan, y)


@model
def stationary_start(rng, n):
    """A hidden Markov model of symbols, which starts from the solution of a linear system."""

    def loglik(p, y):
        start = jnp.linalg.solve((jnp.eye(2) - p["P"] + 1).T, jnp.ones(2))

        def step(belief, symbol):
            joint = belief * p["B"][:, symbol]
            return joint / joint.sum() @ p["P"], jnp.log(joint.sum())

        return lax.scan(step, start, y)[1]

    init = {"P": jaxmle.simplex([[0.8, 0.2], [0.3, 0.7]]), "B": jaxmle.simplex([[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]])}
    return loglik, init, np.digitize(regimes(rng, n, (0.0, 2.0)), [0.5, 1.5])


@model
def common_factor(rng, n):
    """A Kalman filter of two series with one factor, whose step solves a system and takes a normal density."""

    def loglik(p, y):
        def step(carry, y):
            mean, variance = carry
            cov = variance * jnp.outer(p["load"], p["load"]) + jnp.diag(p["noise"])
            gain = jnp.linalg.solve(cov, variance * p["load"])
            term = stats.multivariate_normal.logpdf(y, p["load"] * mean, cov)
            mean, variance = mean + gain @ (y - p["load"] * mean), variance * (1 - gain @ p["load"])
            return (p["phi"] * mean, p["phi"] ** 2 * variance + 1), term

        return lax.scan(step, (0.0, 1 / (1 - p["phi"] ** 2)), y)[1]

    factor = rng.normal(size=n)
    for t in range(1, n):
        factor[t] += 0.7 * factor[t - 1]
    init = {"load": np.ones(2), "noise": jaxmle.positive([1.0, 1.0]), "phi": jaxmle.bounded(0.5, -1, 1)}
    return loglik, init, np.outer(factor, [1, 0.6]) + rng.normal(size=(n, 2))
