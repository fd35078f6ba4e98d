"""How well a regression fits: its residuals, checks by simulation, and the shares of variance."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

from jaxmle.models.coefficients import t_quantile
from jaxmle.models.errors import Fitted
from jaxmle.models.prediction import row_index
from jaxmle.models.rows import Request
from jaxmle.models.simulation import simulate
from jaxmle.numerics.arrays import Array
from jaxmle.regression.categories import Categorical
from jaxmle.regression.response import FamilyResponse, Named
from jaxmle.results.tables import Table
from jaxmle.tracing.rowwise import rowwise

_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


def residual_table(fitted: Fitted, rng: np.random.Generator) -> pd.DataFrame:
    """What a response does not define is NaN: all but the quantile residual of a censored row, for one."""
    model, request = fitted.estimator.model, Request.of(fitted, None, True)
    frame, response, y = model.frame, model.response, np.asarray(model.frame.response)
    if response.name is None:
        raise ValueError("Residuals need the response's distribution, which a log-likelihood alone does not give.")
    p, d = request.values(), frame.row_settings
    found = dict.fromkeys(("response", "pearson", "deviance", "quantile"), np.full(len(y), np.nan))
    if model.is_linear:
        standard = (y - p["mean"]) / np.sqrt(request.residual_variance()[1])
        found = {"response": y - p["mean"], "pearson": standard, "deviance": standard, "quantile": standard}
    elif isinstance(response, Categorical):
        chances, level = rowwise(type(response).probabilities, response)(p, d), y.astype(int)[:, None]
        own, below = np.take_along_axis(chances, level, 1)[:, 0], (chances * (np.arange(response.count) < level)).sum(1)
        found |= {"deviance": np.sqrt(-2 * np.log(own)), "quantile": special.ndtri(below + own * rng.random(len(y)))}
    elif isinstance(response, FamilyResponse):
        trials, upper = d.get("trials", 1.0), frame.columns.get("upper", y)
        gap = np.where(upper == y, y - trials * rowwise(FamilyResponse.mean, response)(p, d), np.nan)
        found |= {"response": gap / trials, "pearson": gap / np.sqrt(rowwise(FamilyResponse.variance, response)(p, d))}
        if not response.zeros:
            best = response.link.apply(y / trials).clip(
                *(-700, 700) if response.link.name in ("log", *_LATENT_VARIANCES) else (None, None)
            )
            found["deviance"] = np.sign(gap) * np.sqrt(_deviance(response, y, best, p, d).clip(0))
        if not response.family.is_quasi:
            found["quantile"] = _quantile_residuals(response, y, upper, frame.columns.get("entry"), p, d, rng)
    return pd.DataFrame(found, row_index(frame, None))


def standard_residuals(fitted: Fitted) -> tuple[str, np.ndarray]:
    """Residuals that are about standard normal if the model holds, and what to call them."""
    table, dispersion = residual_table(fitted, np.random.default_rng(0)), fitted.maximum.dispersion
    if dispersion is not None:
        return "Pearson residual / sigma", table["pearson"].to_numpy() / np.sqrt(dispersion)
    return "residual / sigma" if fitted.estimator.model.is_linear else "quantile residual", table["quantile"].to_numpy()


def _logpdf(response: FamilyResponse, y: Array, eta: Array, p: Named, d: Named) -> Array:
    return response.family.logpdf(y, eta, *response.extra(p, d), trials=d.get("trials"))


def _deviance(response: FamilyResponse, y: np.ndarray, best: np.ndarray, p: Named, d: Named) -> np.ndarray:
    """Twice what each row's density gains at its own best mean, with the other parameters as they are."""
    logpdf = rowwise(_logpdf, response)
    top = logpdf(y, np.where(np.isfinite(best), best, p["mean"]), p, d)
    if response.name in (
        "negative_binomial_1",
        "beta_binomial",
        "beta",
    ):  # Their best mean is near the response, not at it.
        top = np.fmax.reduce([top, *(logpdf(y, best + shift, p, d) for shift in np.linspace(-1, 1, 81))])
    return 2 * (np.fmax(top, logpdf(y, p["mean"], p, d)) - logpdf(y, p["mean"], p, d))


def _quantile_residuals(
    response: FamilyResponse, y: np.ndarray, upper: np.ndarray, entry: Any, p: Named, d: Named, rng: Any
) -> np.ndarray:
    """The normal quantile of each response's place in its distribution, spread evenly over any step or interval."""
    tails, share = rowwise(FamilyResponse.log_tails, response), rng.random(len(y))
    has_step = response.discrete | ((y == 0) & (bool(response.zeros) or response.has_own_zeros))
    below, above = (1 - share) * np.exp(tails(y - has_step, p, d)) + share * np.exp(tails(upper, p, d))
    if entry is not None:
        before, after = np.exp(tails(entry, p, d))
        below, above = (below - before) / after, above / after
    return np.where(below < above, 1, -1) * special.ndtri(np.maximum(np.minimum(below, above), np.finfo(float).tiny))


def check(fitted: Fitted, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """The simulations keep the fitted effects, since the variation of new ones would hide that of the rows."""
    model, request = fitted.estimator.model, Request.of(fitted, None, True)
    frame, response, y = model.frame, model.response, np.asarray(model.frame.response)
    if not isinstance(count, int | np.integer) or count < 20:
        raise ValueError(f"check needs at least 20 simulations, not {count!r}.")
    if not isinstance(response, FamilyResponse) or "upper" in frame.columns:
        raise ValueError("check needs a numeric response that is not censored.")
    p, d = request.values(), frame.row_settings
    mean = p["mean"] if model.is_linear else d.get("trials", 1.0) * rowwise(FamilyResponse.mean, response)(p, d)
    variance = request.residual_variance()[1] if model.is_linear else rowwise(FamilyResponse.variance, response)(p, d)
    repeats = frame.columns.get("freq_weights", np.ones(len(y))).astype(int)
    y, mean, variance = (np.repeat(own, repeats) for own in (y, mean, variance))

    def statistics(Y: np.ndarray) -> np.ndarray:
        return np.stack([((Y - mean) ** 2 / variance).mean(-1), (Y == 0).sum(-1)], -1)

    turn = max(1, min(count, 2**22 // len(y)))
    simulated = np.concatenate([statistics(simulate(fitted, turn, rng, True)) for _ in range(-(-count // turn))])[
        :count
    ]
    # The fit has taken its share of the rows' own variation: each row's leverage.
    leverage = request.combination("mean").variance(fitted) * (
        1 / variance[np.cumsum(repeats) - 1] if model.is_linear else rowwise(_information, response)(p, d)
    )
    observed = statistics(y) / [1 - min(0.9, leverage @ repeats / len(y)), 1]
    pvalue = 2 * (1 + np.minimum((simulated >= observed).sum(0), (simulated <= observed).sum(0))) / (count + 1)
    columns = {
        "observed": observed,
        "expected": simulated.mean(0),
        "ratio": observed / simulated.mean(0),
        "pvalue": np.minimum(pvalue, 1),
    }
    table = pd.DataFrame(columns, ["dispersion", "zeros"]).iloc[: 1 + (response.has_own_zeros or bool(response.zeros))]
    return Table.of(
        table, f"Checks against {count:,} simulations", ["A ratio above 1 is overdispersion, or an excess of zeros."]
    )


def _information(response: FamilyResponse, p: Named, d: Named) -> Array:
    return response.family.information(p["mean"], *response.extra(p, d), trials=d.get("trials")) * jnp.minimum(
        response.share(p, d), 1
    )


def explained_shares(fitted: Fitted) -> pd.Series:
    """On the link's scale. The rows' own variance is that of a latent variable, or of a lognormal under the log."""
    model, request = fitted.estimator.model, Request.of(fitted, None, False)
    frame, response, link = model.frame, model.response, model.response.link.name
    if (
        not isinstance(response, FamilyResponse | Categorical)
        or response.name == "multinomial"
        or link in ("inverse", "sqrt")
    ):
        raise ValueError(
            "r2 needs a ready-made family with one mean, under an identity, log, logit, probit or cloglog link."
        )
    weights, p = frame.columns.get("freq_weights", np.ones(frame.nrows)), request.values()
    eta = p["mean"] - (0.0 if frame.mean.offset is None else frame.mean.offset)
    fixed = np.cov(eta, aweights=weights, ddof=0) * frame.nobs / (frame.nobs - 1)
    random = np.average(request.group_variance("mean") + 0 * eta, weights=weights)
    if model.is_linear:
        own = np.average(request.residual_variance()[1], weights=weights)
    elif link in _LATENT_VARIANCES and response.name != "beta":
        own = _LATENT_VARIANCES[link]
    else:
        d = frame.row_settings
        p["mean"] = (
            response.link.apply(np.average(np.asarray(frame.response) / d.get("trials", 1.0), weights=weights))
            + 0 * eta
        )
        variance, mean = (
            rowwise(function, response)(p, d) for function in (FamilyResponse.variance, FamilyResponse.mean)
        )
        variance = variance * (1.0 if fitted.maximum.dispersion is None else fitted.maximum.dispersion)
        own = np.average(
            np.log1p(variance / mean**2)
            if link == "log"
            else variance
            if link == "identity"
            else 1 / rowwise(_information, response)(p, d),
            weights=weights,
        )
    total = fixed + random + own
    return pd.Series(
        {"marginal": fixed / total, "conditional": (fixed + random) / total, "icc": random / (random + own)}
    )


def heterogeneity(fitted: Fitted, level: float) -> pd.Series:
    """I² is tau² over itself and Higgins and Thompson's typical sampling variance, as in metafor."""
    model, request = fitted.estimator.model, Request.of(fitted, None, False)
    frame = model.frame
    if "known_variance" not in frame.columns or model.residual or model.wide_blocks:
        raise ValueError("heterogeneity is for a meta-analysis: an lmm with known_variance= and independent residuals.")
    scale, X = request.residual_variance()[1] ** -0.5, frame.mean.fixed.matrix
    basis = np.linalg.qr(X * scale[:, None])[0]
    y = (np.asarray(frame.response) - (0.0 if frame.mean.offset is None else frame.mean.offset)) * scale
    q, df = np.square(y - basis @ (basis.T @ y)).sum(), len(y) - X.shape[1]
    variance, typical = float(np.mean(request.group_variance("mean"))), df / (scale**2 @ (1 - (basis**2).sum(1)))
    row = request.combination("mean").coordinates.mean(0, keepdims=True)
    centre, reach = (
        request.value("mean").mean(),
        t_quantile(max(1, df - 1), (1 + level) / 2) * np.sqrt(variance + fitted.variances(row, None)[0]),
    )
    found = {
        "tau": variance**0.5,
        "tau2": variance,
        "Q": q,
        "df": df,
        "pvalue": special.chdtrc(df, q),
        "I2": variance / (variance + typical),
    }
    return pd.Series(found | {"estimate": centre, "lower": centre - reach, "upper": centre + reach})
