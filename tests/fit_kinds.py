"""One small model of every kind, on seeded data. Each has a parameter or a coefficient that `SLOPES` names."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import laplace, norm, poisson

import jaxmle
from jaxmle import glm, glmm, latent, lmm, positive, predictor

GROUPS, SIZE = 20, 5


def table(seed=0):
    rng, g, t = np.random.default_rng(seed), np.repeat(np.arange(GROUPS), SIZE), np.tile(np.arange(SIZE), GROUPS)
    x, arm, h = rng.normal(size=len(g)), np.where(g % 2, "new", "old"), rng.integers(6, size=len(g))
    eta = 0.5 * x + 0.4 * (g % 2) + rng.normal(0, 0.7, GROUPS)[g] + rng.normal(0, 0.5, 6)[h]
    y = eta + rng.normal(0, 0.6, GROUPS)[g] * x + rng.normal(size=len(g))
    frame = pd.DataFrame({"g": g, "t": t, "h": h, "x": x, "arm": arm, "y": y, "w": rng.integers(1, 4, len(g))})
    return frame.assign(
        count=rng.negative_binomial(3, 3 / (3 + np.exp(0.7 + eta))) * (rng.random(len(g)) > 0.15),
        hits=rng.binomial(8, 1 / (1 + np.exp(-eta))),
        tries=8,
        amount=np.exp(eta) * rng.weibull(2, len(g)),
        event=rng.random(len(g)) < 0.8,
        grade=np.digitize(y, [-0.6, 0.8]),
        v=rng.uniform(0.5, 1.5, len(g)),
    )


def line(p, d):
    return norm.logpdf(d["y"], p["a"] + p["x"] * d["x"], p["sigma"])


def counts(p, d):
    rows = poisson.logpmf(d["count"], jnp.exp(p["a"] + p["x"] * d["x"] + p["u"][d["g"]]))
    return rows.sum() + norm.logpdf(p["u"], 0, p["tau"]).sum()


def walk(p, d):
    rows = norm.logpdf(d["y"], p["level"] + p["x"] * d["x"], p["sigma"])
    return rows.sum() + norm.logpdf(jnp.diff(p["level"]), 0, p["step"]).sum()


def line_start():
    return {"a": 0.0, "x": 0.0, "sigma": positive(1.0)}


def counts_start():
    return {"a": 0.0, "x": 0.0, "tau": positive(1.0), "u": latent(np.zeros(GROUPS))}


def curve_start():
    return {"a": predictor("~ arm + (1 | g)", 0.0), "x": 0.0, "sigma": positive(1.0)}


def batches(frame):
    return jaxmle.stream(lambda: (frame[k : k + 40] for k in range(0, len(frame), 40)))


def formula(builder, text, *family, fitting=None, **options):
    """The fit to a table, and the fits to some responses or to none."""

    def make(frame, Y=None, **more):
        model, more = builder(text, frame, *family, **options), (fitting or {}) | more
        return model.fit(**more) if Y is None else model.fit_many(Y, **more)

    make.response = text.split()[0]
    return make


def by_hand(loglik, start, **options):
    def make(frame, by=None, **more):
        init, more = start(), options | more
        return (
            jaxmle.fit(loglik, init, frame, **more)
            if by is None
            else jaxmle.fit_many(loglik, init, frame, by=by, **more)
        )

    return make


KINDS = {
    "likelihood": by_hand(line, line_start),
    "likelihood, reml": by_hand(line, line_start, reml="a"),
    "likelihood, weights": by_hand(line, line_start, freq_weights="w"),
    "likelihood, survey": by_hand(line, line_start, sampling_weights="w"),
    "likelihood, penalty": by_hand(line, line_start, penalty=lambda p: p["x"] ** 2),
    "likelihood, kink": by_hand(lambda p, d: laplace.logpdf(d["y"], p["a"] + p["x"] * d["x"], p["sigma"]), line_start),
    "likelihood, stream": lambda frame, **more: jaxmle.fit(line, line_start(), batches(frame), **more),
    "latent": by_hand(counts, counts_start),
    "latent, quadrature": by_hand(counts, counts_start, quadrature=5),
    "latent, series": by_hand(
        walk,
        lambda: {"x": 0.0, "sigma": positive(1.0), "step": positive(1.0), "level": latent(np.zeros(GROUPS * SIZE))},
    ),
    "predictor": by_hand(line, curve_start),
    "predictor, fixed": by_hand(line, lambda: curve_start() | {"a": predictor("~ arm", 0.0)}),
    "predictor, latent": by_hand(counts, lambda: counts_start() | {"a": predictor("~ arm", 0.0)}),
    "distribution": lambda frame, **more: jaxmle.distribution("weibull", frame["amount"]).fit(**more),
    "least squares": formula(lmm, "y ~ x + arm"),
    "lmm": formula(lmm, "y ~ x + arm + (x | g)"),
    "lmm, ml": formula(lmm, "y ~ x + arm + (1 | g)", var_weights="w", fitting={"reml": False}),
    "lmm, crossed": formula(lmm, "y ~ x + arm + (1 | g) + (1 | h)"),
    "lmm, crossed, approximate": formula(lmm, "y ~ x + arm + (1 | g) + (1 | h)", fitting={"approximate": True}),
    "lmm, series": formula(lmm, "y ~ x + arm", residual="ar1(t | g)"),
    "lmm, series, by level": formula(lmm, "y ~ x + arm + rr(t | g, rank=1)", residual="arma(t | g, p=2, by=arm)"),
    "lmm, series, factors": formula(lmm, "y ~ x + arm", residual="fa(t | g, rank=1)"),
    "lmm, series, product": formula(lmm, "y ~ x + arm", residual="ar1(t | 1) * ar1(g | 1)"),
    "lmm, dispersion": formula(lmm, "y ~ x + arm + cs(t | h)", dispersion="~ arm"),
    "meta-analysis": formula(lmm, "y ~ x + arm + (1 | g)", known_variance="v"),
    "glm": formula(glm, "count ~ x + arm", "negative_binomial"),
    "glm, binomial": formula(glm, "hits ~ x + arm", "binomial", trials="tries", freq_weights="w"),
    "glm, firth": formula(glm, "hits ~ x + arm", "binomial", trials="tries", fitting={"firth": True}),
    "glm, survey": formula(glm, "count ~ x + arm", "poisson", sampling_weights="w"),
    "glm, quasi": formula(glm, "count ~ x + arm", "quasi_poisson"),
    "glm, hurdle": formula(glm, "count ~ x + arm", "poisson", hurdle="~ arm"),
    "glm, zeros": formula(glm, "count ~ x + arm", "poisson", zero_inflation="~ 1"),
    "glm, gamma": formula(glm, "amount ~ x + arm", "gamma", dispersion="~ arm"),
    "glm, lifetimes": formula(glm, "Surv(amount,event) ~ x + arm", "weibull"),
    "glm, maxima": formula(glm, "y ~ x + arm", "gev"),
    "glm, cox": formula(glm, "Surv(amount,event) ~ x + arm + strata(t)", "cox"),
    "glm, ordinal": formula(glm, "grade ~ x + arm", "ordinal"),
    "glm, multinomial": formula(glm, "grade ~ x + arm", "multinomial"),
    "glm, stream": lambda frame, **more: glm("count ~ x + arm", batches(frame), "poisson").fit(**more),
    "glmm": formula(glmm, "count ~ x + arm + (1 | g)", "poisson"),
    "glmm, quadrature": formula(
        glmm, "hits ~ x + arm + (1 | g)", "binomial", trials="tries", fitting={"quadrature": 5}
    ),
    "glmm, crossed": formula(glmm, "amount ~ x + arm + (1 | g) + (1 | h)", "gamma", fitting={"reml": True}),
    "glmm, tag": formula(glmm, "y ~ x + arm + (1 | a | g)", dispersion="~ (1 | a | g)", fitting={"quadrature": 1}),
    "glmm, cox": formula(glmm, "Surv(amount,event) ~ x + arm + (1 | g)", "cox"),
    "lmm, smooth": formula(lmm, "y ~ x + arm + s(v, k=5) + (1 | g)"),
    "glm, smooth": formula(glm, "count ~ x + arm + s(y, k=5)", "poisson"),
    "glmm, series": formula(glmm, "count ~ x + arm + ar1(t | g)", "poisson"),
}
SLOPES = dict.fromkeys(KINDS, "x") | {"distribution": "shape", "glm, multinomial": "1:x"}
