"""Many small datasets in one call."""

import warnings

import numpy as np
from harness import LOOPED_FITS, Result, agree, megabytes, reset_peak_memory, timed, workload


def weibull(xp, shape, scale, x):
    z = xp.log(x) - xp.log(scale)
    return xp.log(shape) - xp.log(x) + shape * z - xp.exp(shape * z)


def weibull_data(count):
    rng = np.random.default_rng(0)
    x = rng.weibull(rng.uniform(0.8, 3, (count, 1)), (count, 50))
    x *= rng.uniform(0.5, 3, (count, 1))
    return x


def fit_weibulls(x):
    import jax.numpy as jnp

    import jaxmle

    init = {"shape": jaxmle.positive(1.0), "scale": jaxmle.positive(1.0)}
    return jaxmle.fit_many(lambda p, x: weibull(jnp, **p, x=x), init, x)


def against_loop(ours, one_by_peer, peer):
    """Time `ours` on all datasets, and the peer, which returns a dataset's estimates, on the first few."""
    fits, first, warm = timed(ours)
    theirs, _, seconds = timed(lambda: [one_by_peer(k) for k in range(LOOPED_FITS)])
    assert fits.converged.all()
    table = fits[:LOOPED_FITS].table()
    agree(table["estimate"], np.ravel(theirs), table["stderr"])
    return Result(first, warm, peer, seconds * len(fits) / LOOPED_FITS)


@workload
def many_weibull():
    """20,000 fits of 50 values."""
    from iminuit import Minuit

    x = weibull_data(20_000)

    def by_minuit(k):
        minuit = Minuit(lambda shape, scale: -weibull(np, shape, scale, x[k]).sum(), 1.0, 1.0)
        minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, (1e-6, None)
        return list(minuit.migrad().hesse().values)

    return against_loop(lambda: fit_weibulls(x), by_minuit, "iminuit")


@workload
def many_extended():
    """2,000 extended likelihoods of a peak on a flat background, each of about 300 events."""
    import jax.numpy as jnp
    from iminuit import Minuit

    import jaxmle

    rng = np.random.default_rng(0)
    toys = [np.r_[rng.normal(0.5, 0.03, rng.poisson(60)), rng.random(rng.poisson(240))] for _ in range(2000)]
    x, labels = np.concatenate(toys), np.repeat(range(len(toys)), [len(toy) for toy in toys])

    def extended(xp, signal, background, place, x):
        peak = xp.exp(-(((x - place) / 0.03) ** 2) / 2) / (0.03 * np.sqrt(2 * np.pi))
        return xp.log(signal * peak + background).sum() - signal - background

    def by_minuit(k):
        minuit = Minuit(
            lambda signal, background, place: -extended(np, signal, background, place, toys[k]), 50, 200, 0.5
        )
        minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, (0, None)
        return list(minuit.migrad().hesse().values)

    init = {"signal": jaxmle.positive(50.0), "background": jaxmle.positive(200.0), "place": 0.5}
    ours = lambda: jaxmle.fit_many(lambda p, x: extended(jnp, **p, x=x), init, x, by=labels)
    return against_loop(ours, by_minuit, "iminuit")


@workload
def many_gamma():
    """20,000 fits of 100 values, written with jax.scipy.stats."""
    from jax.scipy.stats import gamma
    from scipy import stats

    import jaxmle

    rng = np.random.default_rng(0)
    x = rng.gamma(rng.uniform(0.8, 5, (20_000, 1)), rng.uniform(0.5, 3, (20_000, 1)), (20_000, 100))
    init = {"shape": jaxmle.positive(1.0), "scale": jaxmle.positive(1.0)}
    ours = lambda: jaxmle.fit_many(lambda p, x: gamma.logpdf(x, p["shape"], scale=p["scale"]), init, x)
    return against_loop(ours, lambda k: stats.gamma.fit(x[k], floc=0)[::2], "scipy.stats")


@workload
def many_logistic():
    """10,000 logistic regressions of 200 rows and 5 columns."""
    import jax.numpy as jnp
    from statsmodels.api import Logit

    import jaxmle

    rng = np.random.default_rng(0)
    X = rng.normal(size=(10_000, 200, 5))
    X[..., 0] = 1
    y = (rng.logistic(size=X.shape[:2]) < X @ [0.2, 0.5, -0.5, 0.3, 0]).astype(float)

    def loglik(beta, d):
        eta = d["X"] @ beta
        return d["y"] * eta - jnp.logaddexp(0.0, eta)

    def by_statsmodels(k):
        result = Logit(y[k], X[k]).fit(disp=0)
        return result.params + 0 * result.bse

    ours = lambda: jaxmle.fit_many(loglik, np.zeros(5), {"X": X, "y": y})
    return against_loop(ours, by_statsmodels, "statsmodels")


@workload
def many_million():
    """A million Weibull fits: time against 20,000, and memory beyond the inputs and results."""
    x = weibull_data(1_000_000)
    few = timed(lambda: fit_weibulls(x[:20_000]))[2]
    before = reset_peak_memory()
    first = timed(lambda: fit_weibulls(x), 0)[1]
    extra = megabytes() - before
    warm = timed(lambda: fit_weibulls(x), 1)[2]
    note = f"{warm / few:.0f} times the time of 20,000; {extra:.0f} MB beyond the input, results included"
    return Result(first, warm, note=note, holds=warm / few < 65 and extra < 500)


@workload
def many_hard():
    """20,000 meta-analyses, of which about half end on a boundary and a tenth have no maximum."""
    from jax.scipy.stats import norm

    import jaxmle

    rng = np.random.default_rng(0)
    v = rng.uniform(0.5, 1.5, (20_000, 20))
    noise = rng.normal(size=v.shape)
    easy, hard = {"y": noise * np.sqrt(v + 25), "v": v}, {"y": noise * np.sqrt(v + 0.05), "v": v.copy()}
    hard["y"][::10], hard["v"][::10] = 2.0, 0.0
    loglik = lambda p, d: norm.logpdf(d["y"], p["mu"], (d["v"] + p["tau2"]) ** 0.5)
    init = {"mu": 0.0, "tau2": jaxmle.positive(1.0)}
    with warnings.catch_warnings(action="ignore"):
        fits, first, warm = timed(lambda: jaxmle.fit_many(loglik, init, hard))
    seconds = timed(lambda: jaxmle.fit_many(loglik, init, easy))[2]
    shares = f"{np.mean(fits.status == 'boundary'):.0%} on a boundary, {np.mean(~fits.converged):.0%} failed"
    return Result(first, warm, note=f"{shares}; {warm / seconds:.1f} times the time of interior fits")


@workload
def many_ragged():
    """1,000 decay curves of 8 to 200 rows, in one long table."""
    import jax.numpy as jnp
    import pandas as pd
    from jax.scipy.stats import norm
    from scipy.optimize import curve_fit

    import jaxmle

    rng = np.random.default_rng(0)
    curve = np.repeat(np.arange(1000), rng.integers(8, 201, 1000))
    t = rng.uniform(0, 4, len(curve))
    frame = pd.DataFrame({"curve": curve, "t": t, "y": 2 * np.exp(-0.8 * t) + rng.normal(0, 0.1, len(t))})
    loglik = lambda p, d: norm.logpdf(d["y"], p[0] * jnp.exp(-p[1] * d["t"]), p[2])
    one = lambda d: curve_fit(lambda t, a, k: a * np.exp(-k * t), d["t"].to_numpy(), d["y"].to_numpy())[0]
    fits, first, warm = timed(lambda: jaxmle.fit_many(loglik, jaxmle.positive(np.ones(3)), frame, by="curve"))
    theirs, _, seconds = timed(lambda: [one(rows) for _, rows in frame.groupby("curve")])
    agree(fits.params[:, :2], theirs, fits.stderr[:, :2])
    return Result(first, warm, "curve_fit", seconds)


@workload
def maximize_vmap():
    """2,000 Weibull fits by `maximize` under the caller's `jit` and `vmap`. The peer is `fit_many`."""
    import jax
    import jax.numpy as jnp

    import jaxmle

    x, init = weibull_data(2000), {"shape": jaxmle.positive(1.0), "scale": jaxmle.positive(1.0)}
    with jax.enable_x64():
        shapes = jax.jit(jax.vmap(lambda x: jaxmle.maximize(lambda p, x: weibull(jnp, **p, x=x), init, x).params))
        ours, first, warm = timed(lambda: np.asarray(shapes(x)["shape"]))
    fits, _, seconds = timed(lambda: fit_weibulls(x))
    agree(ours, fits.params["shape"], fits.stderr["shape"])
    return Result(first, warm, "fit_many", seconds)


@workload
def many_screened():
    """300 bounded dose-response curves, of which a third are flat, so that their verdicts take most of the time."""
    from jax.scipy.stats import norm
    from scipy import optimize

    import jaxmle

    rng, dose = np.random.default_rng(0), np.tile(np.r_[0, 10 ** np.arange(-3, 1.6, 0.5)], 2)
    curve = lambda x, low, high, middle, slope: low + (high - low) / (1 + (x / middle) ** slope)
    low = np.where(rng.random((300, 1)) < 1 / 3, 100.0, 10.0)
    y = rng.normal(curve(dose, low, 100, 10 ** rng.uniform(-3, 2, low.shape), 1.0), 6)
    limits = {"low": (10.0, -20, 120), "high": (100.0, 50, 150), "middle": (0.1, 1e-4, 1e3), "slope": (1.0, 0.3, 5)}
    init = {name: jaxmle.bounded(*values) for name, values in limits.items()} | {"sd": jaxmle.positive(5.0)}
    loglik = lambda p, y: norm.logpdf(y, curve(dose, *(p[name] for name in limits)), p["sd"])
    start, *bounds = np.transpose(list(limits.values()))
    with warnings.catch_warnings(action="ignore"):
        fits, first, warm = timed(lambda: jaxmle.fit_many(loglik, init, y), 1)
        by_peer = lambda: [optimize.curve_fit(curve, dose, row, start, bounds=bounds, max_nfev=10**4)[0] for row in y]
        theirs, seconds, _ = timed(by_peer, 0)
    is_clear = (fits.status == "interior") & (low[:, 0] < 100)
    agree(fits.params["low"][is_clear], np.array(theirs)[is_clear, 0], fits.stderr["low"][is_clear])
    return Result(
        first, warm, "curve_fit, which gives no verdict", seconds, f"{(~fits.converged).sum()} have no maximum"
    )


@workload
def many_dose_responses():
    """40 four-parameter logistic curves without bounds. A quarter are flat, and most of those have no maximum."""
    from jax.scipy.stats import norm

    import jaxmle

    def loglik(p, d):
        return norm.logpdf(d["y"], p["low"] + (p["high"] - p["low"]) / (1 + (dose / p["ec50"]) ** p["slope"]), p["sd"])

    rng, dose = np.random.default_rng(0), np.tile(np.r_[0, np.logspace(-9, -4.5, 10)], 2)
    is_active, ec50 = np.arange(40) % 4 > 0, 10 ** rng.uniform(-7.5, -6, (40, 1))
    y = rng.normal(100 - 90 * is_active[:, None] * dose / (dose + ec50), 6)
    positive = {"ec50": 1e-7, "slope": 1.0, "sd": 5.0}
    init = {"low": 0.0, "high": 100.0} | {name: jaxmle.positive(value) for name, value in positive.items()}
    with warnings.catch_warnings(action="ignore"):
        fits, first, warm = timed(lambda: jaxmle.fit_many(loglik, init, {"y": y}))
    assert fits.converged[is_active].all()
    return Result(first, warm)
