"""Textbook formulas for each family in mpmath: name -> (log-density, (CDF, survival)), each of (x, *parameters)."""

import mpmath as mp
import numpy as np


def gamma_tails(shape, x):
    return mp.gammainc(shape, 0, x, regularized=True), mp.gammainc(shape, x, mp.inf, regularized=True)


def beta_tails(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True), mp.betainc(b, a, 0, 1 - x, regularized=True)


def from_hazard(hazard):
    return -mp.expm1(-hazard), mp.exp(-hazard)


def reduced(z, shape):
    return mp.log1p(shape * z) / shape if shape else z


def log_choose(n, k):
    return mp.loggamma(n + 1) - mp.loggamma(k + 1) - mp.loggamma(n - k + 1)


def student_tails(x, mu, sigma, df):
    z = (x - mu) / sigma
    if abs(z) < 0.1:
        area = z * sigma * mp.exp(student_density(mu, mu, sigma, df)) * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -z * z / df)
        return 0.5 + area, 0.5 - area
    small = mp.betainc(df / 2, 0.5, 0, df / (df + z * z), regularized=True) / 2
    return (small, 1 - small) if z < 0 else (1 - small, small)


def student_density(x, mu, sigma, df):
    body = (df + 1) / 2 * mp.log1p(((x - mu) / sigma) ** 2 / df)
    return mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(df * mp.pi) / 2 - mp.log(sigma) - body


def gev_density(x, mu, scale, shape):
    y = reduced((x - mu) / scale, shape)
    return -(1 + shape) * y - mp.exp(-y) - mp.log(scale)


def gev_tails(x, mu, scale, shape):
    return from_hazard(mp.exp(-reduced((x - mu) / scale, shape)))[::-1]


def normal_density(x, mu, sigma):
    return mp.log(mp.npdf(x, mu, sigma))


def normal_tails(x, mu, sigma):
    return mp.ncdf(x, mu, sigma), mp.ncdf(-x, -mu, sigma)


ORACLES = {
    "normal": (normal_density, normal_tails),
    "lognormal": (
        lambda x, mu, sigma: normal_density(mp.log(x), mu, sigma) - mp.log(x),
        lambda x, mu, sigma: normal_tails(mp.log(x), mu, sigma),
    ),
    "logistic": (
        lambda x, mu, scale: -mp.log(4 * scale * mp.cosh((x - mu) / scale / 2) ** 2),
        lambda x, mu, scale: (mp.sigmoid((x - mu) / scale), mp.sigmoid((mu - x) / scale)),
    ),
    "student_t": (student_density, student_tails),
    "exponential": (lambda x, scale: -x / scale - mp.log(scale), lambda x, scale: from_hazard(x / scale)),
    "gamma": (
        lambda x, shape, scale: shape * mp.log(x / scale) - x / scale - mp.log(x) - mp.loggamma(shape),
        lambda x, shape, scale: gamma_tails(shape, x / scale),
    ),
    "weibull": (
        lambda x, shape, scale: mp.log(shape / x) + shape * mp.log(x / scale) - (x / scale) ** shape,
        lambda x, shape, scale: from_hazard((x / scale) ** shape),
    ),
    "beta": (
        lambda x, a, b: (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - mp.log(mp.beta(a, b)),
        lambda x, a, b: beta_tails(a, b, x),
    ),
    "gumbel": (lambda x, mu, scale: gev_density(x, mu, scale, 0), lambda x, mu, scale: gev_tails(x, mu, scale, 0)),
    "gev": (gev_density, gev_tails),
    "generalized_pareto": (
        lambda x, scale, shape: -(1 + shape) * reduced(x / scale, shape) - mp.log(scale),
        lambda x, scale, shape: from_hazard(reduced(x / scale, shape)),
    ),
    "poisson": (lambda x, mu: x * mp.log(mu) - mu - mp.loggamma(x + 1), lambda x, mu: gamma_tails(x + 1, mu)[::-1]),
    "binomial": (
        lambda x, p, n: log_choose(n, x) + x * mp.log(p) + (n - x) * mp.log1p(-p),
        lambda x, p, n: beta_tails(x + 1, n - x, p)[::-1],
    ),
    "negative_binomial": (
        lambda x, mu, size: log_choose(x + size - 1, x) - x * mp.log1p(size / mu) - size * mp.log1p(mu / size),
        lambda x, mu, size: beta_tails(x + 1, size, mu / (mu + size))[::-1],
    ),
}


def logs(name, x, *parameters):
    """The log-density, log-CDF and log-survival."""
    density, tails = ORACLES[name]
    below, above = tails(x, *parameters)
    log = lambda p, complement: mp.log(p) if p < 0.5 else mp.log1p(-complement)
    return density(x, *parameters), log(below, above), log(above, below)


@mp.workdps(90)
def differences(function, count):
    """The value, gradient and Hessian at zero of a function with several results, by central differences."""
    h = mp.mpf(10) ** -20
    steps, f = np.eye(count, dtype=object) * h, lambda step: np.array(function(step))
    gradient = [(f(u) - f(-u)) / (2 * h) for u in steps]
    hessian = [[(f(u + v) - f(u - v) - f(v - u) + f(-u - v)) / (4 * h * h) for v in steps] for u in steps]
    return [np.array(part, float) for part in (f(0 * steps[0]), gradient, hessian)]
