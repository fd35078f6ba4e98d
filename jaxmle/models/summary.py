"""What a regression's fit says in words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.models.degrees import KENWARD_ROGER, KNAPP_HARTUNG, SATTERTHWAITE, Z
from jaxmle.models.meta import is_meta_analysis
from jaxmle.problem.messages import listing
from jaxmle.regression.components import Component, Point
from jaxmle.regression.response import FamilyResponse
from jaxmle.regression.specification import Specification
from jaxmle.results.summary import Summary, summarize
from jaxmle.solver.status import Status

_TESTS = {
    SATTERTHWAITE: "t tests and 95% intervals use Satterthwaite's degrees of freedom.",
    KENWARD_ROGER: "t tests and 95% intervals use Kenward and Roger's degrees of freedom.",
    KNAPP_HARTUNG: "t tests and 95% intervals are Knapp and Hartung's, with errors no smaller than those of ddf='z'.",
    Z: "The tests and 95% intervals are z: they take the variances as known.",
}


def summary(fit: Any, ddf: str | None) -> Summary:
    fit = fit._tested_by(ddf)
    model, components = fit.model, fit._errors.components
    frame, response, is_mixed = model.frame, model.response, bool(model.effects)
    kind = "Mixed regression" if is_mixed else "Regression"
    kind += (
        f" ({response.name}, {response.link.name} link)"
        if response.link.name != "identity" or isinstance(response, FamilyResponse)
        else f" ({response.name})" * bool(response.name)
    )
    kind = f"Linear {'mixed ' * is_mixed}model" if model.is_linear else kind
    facts = fit._facts() | ({"REML criterion": -2 * fit.loglik} if model.is_linear and fit.reml else {})
    facts |= {} if fit._solution.dispersion is None else {"dispersion": float(fit._solution.dispersion)}

    fixed = fit._errors.coefficients(ddf).table()
    fixed = fixed.rename(columns={"statistic": "t" if "df" in fixed else "z"})
    thresholds = [name for own in components if own.path == ("thresholds",) for name in own.names]
    is_plain = model.is_linear and not model.frame.residual and "sigma" in fit.params
    listed = [
        name
        for own in components
        if own.coordinates is not None and not _is_tabulated(model, own, is_plain)
        for name in own.names
    ]
    heading = (
        "Covariance parameters"
        if model.is_linear
        else "Parameters"
        if not model.is_unstructured or not response.is_ready_made
        else "Family parameters"
    )
    tables = {
        "Random effects" if model.unstructured else "": _variances(model, components, fit.sigma if is_plain else None),
        **(
            {
                heading: fit._table(0.95, [fit._parameters.names.index(name) for name in listed]).drop(
                    columns=["statistic", "pvalue"]
                )
            }
            if listed and model.is_linear
            else {}
        ),
    }
    tables = {name: table for name, table in tables.items() if len(table)}
    tables["Fixed effects" if is_mixed or model.is_linear else ""] = fixed.iloc[: len(fixed) - len(thresholds)]
    tables["Thresholds"] = fixed.tail(len(thresholds)).drop(columns=["z", "t", "pvalue"], errors="ignore")
    if listed and not model.is_linear:
        tables[heading] = fit._table(0.95, [fit._parameters.names.index(name) for name in listed]).drop(
            columns=["statistic", "pvalue"]
        )
    is_simple = (len(model.unstructured) == 1 or not is_mixed) and not model.residual
    if is_meta_analysis(model) and is_simple and fit.converged and frame.nrows > model.estimated_rank:
        found = fit.heterogeneity()
        facts |= ({"tau": found["tau"]} if is_mixed else {}) | {"Q": found["Q"], "I²": f"{100 * found['I2']:.1f}%"}
    title = f"{frame.formula}\n{kind} by {fit._method}: {fit._verdict()}"
    notes = [*_notes(fit, ddf, listed), *frame.notes]
    return summarize(title, facts, {name: table for name, table in tables.items() if len(table)}, notes)


def _is_tabulated(model: Specification, own: Component, is_plain: bool) -> bool:
    """Whether the table of random effects shows it."""
    return any(own.path[1:] == (term.name,) for term, _ in model.unstructured) or (is_plain and own.path == ("sigma",))


def _variances(model: Specification, components: list[Component], sigma: float | None) -> pd.DataFrame:
    """As lme4 prints them: a row per effect, with its correlations with the term's earlier effects."""
    values, labels, rows = {own.path: own.values for own in components}, [], []
    for factor, _ in model.unstructured:
        sds, cors = iter(values["sd", factor.name]), iter(values.get(("cor", factor.name), ()))
        for number, (k, effect) in enumerate(
            pair for bracket in factor.parsed for pair in enumerate(bracket.design.names)
        ):
            sd, earlier = next(sds), [next(cors) for _ in range(k)]
            labels.append("" if number else factor.name)
            shown = " ".join(f"{value:5.2f}" if np.isfinite(value) else "    ." for value in earlier)
            rows.append(["" if number else factor.count, effect, sd**2, sd, shown])
    if sigma is not None:
        labels.append("Residual")
        rows.append(["", "", sigma**2, sigma, ""])
    table = pd.DataFrame(rows, labels, ["levels", "effect", "variance", "sd", "correlation"])
    if not rows:
        return table
    table["correlation"] = table["correlation"].str.ljust(table["correlation"].str.len().max())
    return table.loc[:, (table != "").any()]


def _notes(fit: Any, ddf: str | None, listed: list[str]) -> Iterator[str]:
    model, response, method = fit.model, fit.model.response, fit._errors.method(ddf)
    if latents := [f"{entry.name} ({entry.fixed.size:,})" for entry in model.response.latents[0].entries]:
        yield f"Latent, and integrated out: {', '.join(latents)}."
    yield from (known.note for known in model.known.values() if known.note)
    if fit.status == Status.BOUNDARY:
        yield from _singularities(fit)
    if not model.is_linear:
        is_weak = (
            fit._intervals.weak(0.95)[[fit._parameters.names.index(name) for name in listed]].any()
            and not fit._sandwich
        )
        if fit._solution.dispersion is not None:
            yield "The dispersion is Pearson's." + (
                " The tests and 95% intervals are t on the residual degrees of freedom."
                * (method != Z and not (fit._sandwich and fit._sandwich.clusters))
            )
        else:
            yield from (
                fit._interval_notes()
                if is_weak or not fit.converged
                else ["lower and upper are the ends of 95% Wald intervals."]
            )
    elif fit._sandwich:
        yield fit._sandwich.note + " Those of sigma, sd and cor are the model's own."
    elif fit.converged:
        yield _TESTS[str(method)]
    if fit._estimator.is_least_squares and fit.reml and fit.converged:
        yield "AIC and BIC are those of least squares, from the unrestricted likelihood."
    if model.frame.residual:
        yield f"The residuals are correlated by {model.frame.residual.syntax.source}."
    if "dispersion" in model.frame.predictors and isinstance(response, FamilyResponse):
        yield f"The dispersion coefficients predict log({response.dispersion_name})."
    if isinstance(response, FamilyResponse) and response.is_truncated:
        yield "The family is truncated at zero."
    elif zeros := response.zeros:
        yield f"The {zeros} coefficients predict the log odds of {'a' if zeros == 'hurdle' else 'an extra'} zero."
    if response.has_predictor_per_level:
        yield f"The coefficients predict the log odds of each level against {model.frame.response_levels[0]!r}."
    if "upper" in model.frame.columns:
        yield from response.sample_of(model.frame).notes(True)
    if fit.status == Status.BOUNDARY:
        names, stderr = np.array(fit._parameters.names, object), fit._columns[1]
        aliased = np.array(fit._errors.parameters.coefficient_names, object)[fit._errors.parameters.aliased]
        shown = {
            name for own in fit._errors.components if _is_tabulated(model, own, model.is_relative) for name in own.names
        }
        if at_limit := [name for name in names[np.isnan(stderr)] if name not in shown and name not in aliased]:
            yield f"At its limit: {listing(at_limit)}. The other standard errors are conditional on that."
    if fit._parameters.is_fixed.any():
        yield f"Fixed: {listing(list(np.array(fit._parameters.names, object)[fit._parameters.is_fixed]))}."
    if not model.is_linear and fit._sandwich:
        yield fit._sandwich.note


def _singularities(fit: Any) -> Iterator[str]:
    model, known = fit.model, dict(zip(fit._parameters.names, fit._columns[0], strict=True))
    for factor, placement in model.unstructured:
        ranks = [
            ((root != 0).any(0).sum(), len(root)) for root, _ in factor.user_roots(Point.of(fit._solution), placement)
        ]
        if (rank := sum(own for own, _ in ranks)) < (width := sum(own for _, own in ranks)):
            own = [
                (name, c.path[0]) for c in fit._errors.components if c.path[1:] == (factor.name,) for name in c.names
            ]
            edges = listing([f"{name} = {known[name]:g}" for name, kind in own if abs(known[name]) == (kind == "cor")])
            what = edges or f"the covariance for {factor.name} has rank {rank} of {width}"
            yield f"Singular fit: {what}. The standard errors are conditional on that."
    if model.is_relative and fit.sigma == 0:
        yield "Singular fit: sigma = 0. The standard errors are conditional on that."
