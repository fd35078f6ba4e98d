"""How well a regression fits: its residuals, checks by simulation, and the shares of variance.

Throughout, `p` maps names to the predictors and scalar parameters, and `d` to the rows' trials and weights.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

from jaxmle.formula.frame import ModelFrame
from jaxmle.models.checks.draws import conditional_draws
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.predictions.expected import row_index
from jaxmle.models.predictions.hazards import hazard_residuals
from jaxmle.models.predictions.rows import Request
from jaxmle.models.predictions.simulation import simulate
from jaxmle.numerics.arrays import Array
from jaxmle.problem.options import is_count
from jaxmle.regression.categories import Categorical
from jaxmle.regression.response import FamilyResponse, Named
from jaxmle.regression.specification import Specification
from jaxmle.results.tables import Table
from jaxmle.tracing.rowwise import rowwise

# The number of draws of the effects that a check averages over.
DRAWS = 40
# A misfit widens the draws too, so the simulations keep at least this share of their variance.
_LEAST_KEPT = 0.2
# The variance of the latent variable that each link implies for a categorical response.
_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


def residual_table(fitted: Fitted, rng: np.random.Generator) -> pd.DataFrame:
    """Each row's response, Pearson, deviance and quantile residuals.

    Those that a response does not define are NaN: a censored row, for one, has only a quantile residual.
    """
    model, request = fitted.solver.model, Request.of(fitted, None, True)
    frame, response, y = model.frame, model.response, np.asarray(model.frame.response)
    if response.has_baseline:
        return hazard_residuals(fitted, rng)
    if not response.is_ready_made:
        raise ValueError("Residuals need the response's distribution, which a log-likelihood alone does not give.")
    p, d = request.values(), frame.row_settings
    is_drawn = model.effects and not model.is_linear and fitted.maximum.converged
    drawn = next(conditional_draws(fitted, rng)) if is_drawn else p
    residuals = dict.fromkeys(("response", "pearson", "deviance", "quantile"), np.full(len(y), np.nan))
    if model.is_linear:
        standard = (y - p["mean"]) / np.sqrt(request.residual_variance()[1])
        residuals = {"response": y - p["mean"], "pearson": standard, "deviance": standard, "quantile": standard}
        if model.effects:  # A residual lacks the variance by which its fitted value errs.
            variance = request.residual_variance()[1]
            remaining = variance - request.combination("mean").variance(fitted)
            residuals["quantile"] = (y - p["mean"]) / np.sqrt(np.where(remaining > 1e-8 * variance, remaining, np.inf))
    elif isinstance(response, Categorical):
        probabilities, level = rowwise(type(response).probabilities, response), y.astype(int)[:, None]
        shares = (level - np.arange(response.count) + rng.random(level.shape)).clip(0, 1)
        residuals["deviance"] = np.sqrt(-2 * np.log(np.take_along_axis(probabilities(p, d), level, 1)[:, 0]))
        residuals["quantile"] = special.ndtri((probabilities(drawn, d) * shares).sum(1))
    elif isinstance(response, FamilyResponse):
        trials, upper = d.get("trials", 1.0), frame.columns.get("upper", y)
        gap = np.where(upper == y, y - trials * rowwise(FamilyResponse.mean, response)(p, d), np.nan)
        residuals |= {
            "response": gap / trials,
            "pearson": gap / np.sqrt(rowwise(FamilyResponse.variance, response)(p, d)),
        }
        if not response.zeros:
            reach = 700 if response.link.name in ("log", *_LATENT_VARIANCES) else np.inf  # exp(700) is still finite
            best = response.link.apply(y / trials).clip(-reach, reach)
            residuals["deviance"] = np.sign(gap) * np.sqrt(_deviance(response, y, best, p, d).clip(0))
        if not response.is_quasi:
            residuals["quantile"] = _quantile_residuals(response, y, upper, frame.columns.get("entry"), drawn, d, rng)
    return pd.DataFrame(residuals, row_index(frame, None))


def standard_residuals(fitted: Fitted) -> tuple[str, np.ndarray]:
    """Residuals that are about standard normal if the model holds, and what to call them."""
    table, dispersion = residual_table(fitted, np.random.default_rng(0)), fitted.maximum.dispersion
    if dispersion is not None:
        return "Pearson residual / sigma", table["pearson"].to_numpy() / np.sqrt(dispersion)
    if fitted.solver.model.is_linear:
        return "residual / sigma", table["pearson"].to_numpy()
    return "quantile residual", table["quantile"].to_numpy()


def _logpdf(response: FamilyResponse, y: Array, eta: Array, p: Named, d: Named) -> Array:
    return response.logpdf({**p, "mean": eta}, {**d, "y": y})


def _deviance(response: FamilyResponse, y: np.ndarray, best: np.ndarray, p: Named, d: Named) -> np.ndarray:
    """Twice what each row's log-density gains at its best mean, with the other parameters as they are.

    `best` is the link of the response. Where the density does not peak there, a grid around it is searched.
    """
    logpdf = rowwise(_logpdf, response)
    top = logpdf(y, np.where(np.isfinite(best), best, p["mean"]), p, d)
    if not response.peaks_at_response:
        unit = rowwise(_information, response)(p, d) ** -0.5 if response.link.name == "identity" else 1.0
        top = np.fmax.reduce([top, *(logpdf(y, best + unit * shift, p, d) for shift in np.linspace(-1, 1, 81))])
    return 2 * (np.fmax(top, logpdf(y, p["mean"], p, d)) - logpdf(y, p["mean"], p, d))


def _quantile_residuals(
    response: FamilyResponse,
    y: np.ndarray,
    upper: np.ndarray,
    entry: np.ndarray | None,
    p: Named,
    d: Named,
    rng: np.random.Generator,
) -> np.ndarray:
    """The randomized quantile residuals of Dunn and Smyth (1996).

    Each is the normal quantile of the response's place in its distribution, drawn evenly over any step or interval of
    censoring, from `y` to `upper`. The distribution is conditional on survival to any `entry`.
    """
    tails, share = rowwise(FamilyResponse.log_tails, response), rng.random(len(y))
    has_step = response.discrete | ((y == 0) & (bool(response.zeros) or response.family_has_zeros))
    below, above = (1 - share) * np.exp(tails(y - has_step, p, d)) + share * np.exp(tails(upper, p, d))
    if entry is not None:
        before, after = np.exp(tails(entry, p, d))
        below, above = (below - before) / after, above / after
    return np.where(below < above, 1, -1) * special.ndtri(np.maximum(np.minimum(below, above), np.finfo(float).tiny))


def check(fitted: Fitted, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Test the mean squared Pearson residual and the number of zeros, each against `count` simulations."""
    model = fitted.solver.model
    frame, response = model.frame, model.response
    if not is_count(count, 20):
        raise ValueError(f"check needs at least 20 simulations, not {count!r}.")
    if not isinstance(response, FamilyResponse) or "upper" in frame.columns:
        raise ValueError("check needs a numeric response that is not censored.")
    if frame.is_sampled:
        raise ValueError("check simulates the rows from the model, but with sampling_weights they need not follow it.")
    observed, simulated = (_given_draws if model.effects else _given_estimates)(fitted, count, rng)
    pvalue = 2 * (1 + np.minimum((simulated >= observed).sum(0), (simulated <= observed).sum(0))) / (count + 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = np.where(observed == simulated.mean(0), 1.0, observed / simulated.mean(0))
    columns = {"observed": observed, "expected": simulated.mean(0), "ratio": ratio, "pvalue": np.minimum(pvalue, 1)}
    table = pd.DataFrame(columns, ["dispersion", "zeros"]).iloc[
        : 1 + (response.family_has_zeros or bool(response.zeros))
    ]
    return Table.of(
        table, f"Checks against {count:,} simulations", ["A ratio above 1 is overdispersion, or an excess of zeros."]
    )


def _given_estimates(fitted: Fitted, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The observed statistics, and a row of them for each simulation, where there are no random effects."""
    model, request = fitted.solver.model, Request.of(fitted, None, True)
    frame, p = model.frame, request.values()
    observed, simulated = _statistics(request, p, count, rng)
    # The fit has taken its share of the rows' variation: each row's leverage.
    if model.is_linear:
        information = 1 / request.residual_variance()[1]
    else:
        information = rowwise(_information, model.response)(p, frame.row_settings)
    leverage = request.combination("mean").variance(fitted) * information
    share = np.average(leverage, weights=frame.columns.get("freq_weights"))
    return observed / [1 - min(0.9, share), 1], simulated


def _given_draws(fitted: Fitted, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The observed and simulated statistics of a mixed model, averaged over draws of the effects given the data.

    The variation of new effects would hide that of the rows. Given one draw, a true model's statistic is distributed as
    the simulated ones are. Its average over the draws lacks their variance, so the simulations are shrunk by that.
    """
    request, response = Request.of(fitted, None, True), fitted.solver.model.response
    sizes, frame = list(map(len, np.array_split(np.arange(count), min(count, DRAWS)))), fitted.solver.model.frame
    observed, simulated, expected = [], [], np.tile([1.0, 0.0], (len(sizes), 1))
    for k, (size, p) in enumerate(zip(sizes, conditional_draws(fitted, rng), strict=False)):
        of_data, of_simulations = _statistics(request, p, size, rng)
        if response.family_has_zeros or response.zeros:  # type: ignore[attr-defined]
            chances = rowwise(_chance_of_zero, response)(p, frame.row_settings)
            expected[k, 1] = (chances * frame.columns.get("freq_weights", 1.0)).sum()
        observed.append(of_data - expected[k])
        simulated.append(of_simulations - expected[k])
    gaps, among_draws = np.concatenate(simulated), np.var(observed, 0, ddof=1) * (1 - 1 / len(sizes))
    kept = np.maximum(1 - among_draws / np.maximum(gaps.var(0, ddof=1), np.finfo(float).tiny), _LEAST_KEPT)
    return expected.mean(0) + np.mean(observed, 0), expected.mean(0) + gaps * np.sqrt(kept)


def _statistics(request: Request, p: Named, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The mean squared Pearson residual and the number of zeros, given the predictors `p`.

    The first result is of the data, in shape (2,), and the second is of simulations, in shape (count, 2).
    """
    model = request.model
    frame, response, d = model.frame, model.response, model.frame.row_settings
    mean = p["mean"] if model.is_linear else d.get("trials", 1.0) * rowwise(FamilyResponse.mean, response)(p, d)
    variance = request.residual_variance()[1] if model.is_linear else rowwise(FamilyResponse.variance, response)(p, d)
    if not np.isfinite(variance).all():
        raise ValueError("check needs the response's variance, which this fit's tails make infinite. Use plots.qq.")
    repeats = frame.columns.get("freq_weights", np.ones(frame.nrows)).astype(int)
    y, mean, variance = (np.repeat(values, repeats) for values in (np.asarray(frame.response), mean, variance))

    def of_responses(Y: np.ndarray) -> np.ndarray:
        return np.stack([((Y - mean) ** 2 / np.maximum(variance, np.finfo(float).tiny)).mean(-1), (Y == 0).sum(-1)], -1)

    chunk = max(1, min(count, 2**22 // max(1, len(y))))
    simulated = [of_responses(simulate(request.fitted, chunk, rng, p)) for _ in range(-(-count // chunk))]
    return of_responses(y), np.concatenate(simulated)[:count]


def _chance_of_zero(response: FamilyResponse, p: Named, d: Named) -> Array:
    return jnp.zeros(()) if response.is_truncated else jnp.exp(_logpdf(response, jnp.zeros(()), p["mean"], p, d))


def _information(response: FamilyResponse, p: Named, d: Named) -> Array:
    return response.information(p, d) * jnp.minimum(response.share(p, d), 1)


def explained_shares(fitted: Fitted) -> pd.Series:
    """Nakagawa's marginal and conditional R², and the intraclass correlation, on the scale of the link."""
    model, request = fitted.solver.model, Request.of(fitted, None, False)
    frame, response, link = model.frame, model.response, model.response.link.name
    if not response.is_ready_made or response.has_predictor_per_level or link in ("inverse", "sqrt"):
        raise ValueError(
            "r2 needs a ready-made family with one mean, under an identity, log, logit, probit or cloglog link."
        )
    weights, p = frame.columns.get("freq_weights", np.ones(frame.nrows)), request.values()
    eta = p["mean"] - (0.0 if frame.mean.offset is None else frame.mean.offset)
    if _is_least_squares(model):
        share = _least_squares_r2(frame, eta, np.asarray(frame.response) - p["mean"])
        return pd.Series({"marginal": share, "conditional": share, "icc": 0.0})
    fixed = np.cov(eta, aweights=weights, ddof=0) * frame.nobs / (frame.nobs - 1)
    random = np.average(request.group_variance("mean") + 0 * eta, weights=weights)
    residual = _variance_on_link_scale(request, p, weights)
    if not np.isfinite(total := fixed + random + residual):
        raise ValueError("r2 needs finite variances, but this fit's response has too heavy a tail, or no finite mean.")
    return pd.Series(
        {"marginal": fixed / total, "conditional": (fixed + random) / total, "icc": random / (random + residual)}
    )


def _variance_on_link_scale(request: Request, p: Named, weights: np.ndarray) -> float:
    """The rows' mean variance about their predictor: that of a latent variable, or of a lognormal under the log."""
    model, dispersion = request.model, request.fitted.maximum.dispersion
    frame, response, link, d = model.frame, model.response, model.response.link.name, model.frame.row_settings
    if model.is_linear:
        return np.average(request.residual_variance()[1], weights=weights)
    if link in _LATENT_VARIANCES and response.is_categorical:
        return _LATENT_VARIANCES[link]
    if response.is_log_linear and not response.zeros:
        return np.average(rowwise(FamilyResponse.variance_of_log, response)(p, d), weights=weights)
    if "upper" not in frame.columns:  # The bounds of a censored response say little of its mean.
        typical = np.average(np.asarray(frame.response) / d.get("trials", 1.0), weights=weights)
        p = {**p, "mean": response.link.apply(typical) + 0 * p["mean"]}
    variance = rowwise(FamilyResponse.variance, response)(p, d) * (1.0 if dispersion is None else dispersion)
    if link == "log":
        variance = np.log1p(variance / rowwise(FamilyResponse.mean, response)(p, d) ** 2)
    elif link != "identity":
        variance = 1 / rowwise(_information, response)(p, d)
    return np.average(variance, weights=weights)


def _is_least_squares(model: Specification) -> bool:
    """Whether the rows are normal about fixed effects alone, with one variance up to their weights, and uncensored."""
    frame, response = model.frame, model.response
    is_normal = response.is_normal and response.link.name == "identity"
    is_plain = len(frame.predictors) == 1 and frame.columns.keys() <= {"var_weights", "freq_weights"}
    return is_normal and is_plain and not (model.effects or frame.residual)


def _least_squares_r2(frame: ModelFrame, fitted: np.ndarray, residuals: np.ndarray) -> float:
    """The explained share of the weighted sum of squares: about the mean, or without an intercept about zero."""
    weights = frame.columns.get("var_weights", np.ones(frame.nrows)) * frame.columns.get("freq_weights", 1.0)
    centre = np.average(fitted, weights=weights) if frame.mean.fixed.encoding.has_intercept else 0.0
    explained = weights @ np.square(fitted - centre)
    return explained / (explained + weights @ np.square(residuals))
