"""What a regression's fit says in words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.models.fits.meta import is_meta_analysis
from jaxmle.models.inference.degrees import KENWARD_ROGER, KNAPP_HARTUNG, SATTERTHWAITE, Z
from jaxmle.models.inference.monte_carlo import monte_carlo_note
from jaxmle.problem.messages import listing
from jaxmle.regression.coordinates.components import Component, ModelPoint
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
    """The title, facts, tables and notes that `RegressionFit.summary` shows."""
    fit = fit._tested_by(ddf)
    model, components = fit.model, fit._errors.components
    frame, is_mixed = model.frame, bool(model.grouped)
    facts = fit._facts() | ({"REML criterion": -2 * fit.loglik} if model.is_linear and fit.reml else {})
    facts |= {} if fit._solution.dispersion is None else {"dispersion": float(fit._solution.dispersion)}

    fixed = fit._errors.coefficients(ddf).table()
    fixed = fixed.rename(columns={"statistic": "t" if "df" in fixed else "z"})
    thresholds = [name for part in components if part.path == ("thresholds",) for name in part.names]
    is_plain = model.is_linear and not model.frame.residual and "sigma" in fit.params
    listed = [
        name
        for part in components
        if part.coordinates is not None and not _is_tabulated(model, part, is_plain)
        for name in part.names
    ]
    others = None
    if listed:
        places = [fit._parameters.names.index(name) for name in listed]
        others = fit._table(0.95, places).drop(columns=["statistic", "pvalue"])
    variances = _variances(model, components, fit.sigma if is_plain else None)
    tables = {"Random effects" if "levels" in variances else "": variances} if len(variances) else {}
    if others is not None and model.is_linear:
        tables["Covariance parameters"] = others
    tables["Fixed effects" if is_mixed or model.is_linear else ""] = fixed.iloc[: len(fixed) - len(thresholds)]
    tables["Thresholds"] = fixed.tail(len(thresholds)).drop(columns=["z", "t", "pvalue"], errors="ignore")
    if frame.has_smooths and fit.converged:
        tables["Smooths"] = pd.DataFrame(fit.smooths())
    if others is not None and not model.is_linear:
        is_family = model.is_unstructured and model.response.is_ready_made
        tables["Family parameters" if is_family else "Parameters"] = others
    is_simple = (len(model.unstructured) == 1 or not is_mixed) and not (model.residual or frame.has_smooths)
    if is_meta_analysis(model) and is_simple and fit.converged and frame.nrows > model.estimated_rank:
        heterogeneity = fit.heterogeneity()
        facts |= ({"tau": heterogeneity["tau"]} if is_mixed else {}) | {
            "Q": heterogeneity["Q"],
            "I²": f"{100 * heterogeneity['I2']:.1f}%",
        }
    title = f"{frame.formula}\n{_kind(model)} by {fit._method}: {fit._verdict()}"
    notes = [*_notes(fit, ddf, listed), *frame.notes]
    return summarize(title, facts, {name: table for name, table in tables.items() if len(table)}, notes)


def _kind(model: Specification) -> str:
    """What the title calls the model."""
    response, is_mixed = model.response, bool(model.grouped)
    if model.is_linear:
        return "Linear mixed model" if is_mixed else "Linear model"
    if response.has_baseline:
        return "Cox regression" + " with frailties" * is_mixed
    kind = "Mixed regression" if is_mixed else "Regression"
    if response.link.name != "identity" or isinstance(response, FamilyResponse):
        return f"{kind} ({response.name}, {response.link.name} link)"
    return f"{kind} ({response.name})" if response.name else kind


def _is_tabulated(model: Specification, part: Component, is_plain: bool) -> bool:
    """Whether the table of random effects shows this component. With `is_plain`, that table includes sigma."""
    return any(part.path[1:] == (term.name,) for term, _ in model.unstructured) or (
        is_plain and part.path == ("sigma",)
    )


def _variances(model: Specification, components: list[Component], sigma: float | None) -> pd.DataFrame:
    """The table of random effects: a row per effect, with its correlations with the term's earlier effects."""
    values, labels, rows = {part.path: part.values for part in components}, [], []
    for factor in (term for term, _ in model.unstructured if not term.is_in_mean):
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
    """The sentences under the tables. `listed` names the parameters that are shown apart from the coefficients."""
    model, response, method = fit.model, fit.model.response, fit._errors.method(ddf)
    if latents := [f"{entry.name} ({entry.fixed.size:,})" for entry in model.response.latents[0].entries]:
        yield f"Latent, and integrated out: {', '.join(latents)}."
    yield from (known.note for known in model.known.values() if known.note)
    if fit._estimator.options.is_approximate and fit.converged:
        yield monte_carlo_note(fit.monte_carlo_error, fit._columns[1])
    if fit.status == Status.BOUNDARY:
        yield from _singularities(fit)
    if not model.is_linear:
        places = [fit._parameters.names.index(name) for name in listed]
        is_weak = fit._intervals.weak(0.95)[places].any() and not (fit._sandwich or fit._is_confined)
        if fit._solution.dispersion is not None:
            note = "The dispersion is Pearson's."
            if method != Z and not (fit._sandwich and fit._sandwich.cluster_df):
                note += " The tests and 95% intervals are t on the residual degrees of freedom."
            yield note
        elif is_weak or not fit.converged:
            yield from fit._interval_notes()
        else:
            yield "lower and upper are the ends of 95% Wald intervals."
    elif fit._sandwich:
        yield fit._sandwich.note + " Those of sigma, sd and cor are the model's own."
    elif fit.converged:
        yield _TESTS[str(method)]
        if ddf is None and fit._errors.checks_satterthwaite:
            table = fit._errors.coefficients().table()
            if len(names := table.index[abs(table["statistic"] * table["stderr"]) < 0.999 * abs(table["estimate"])]):
                yield (
                    f"Those of {listing(list(names))} also take Kenward and Roger's larger errors, since so few rows "
                    "estimate the covariance. ddf='satterthwaite' leaves that out."
                )
    if fit._estimator.is_least_squares and fit.reml and fit.converged:
        yield "AIC and BIC are those of least squares, from the unrestricted likelihood."
    if model.frame.residual:
        yield f"The residuals are correlated by {model.frame.residual.syntax.source}."
    if "dispersion" in model.frame.predictors and isinstance(response, FamilyResponse):
        yield f"The dispersion coefficients predict log({response.dispersion_name})."
    if isinstance(response, FamilyResponse) and fit.converged:
        yield from response.family.caveats(fit.params)
    if isinstance(response, FamilyResponse) and response.is_truncated:
        yield "The family is truncated at zero."
    elif zeros := response.zeros:
        yield f"The {zeros} coefficients predict the log odds of {'a' if zeros == 'hurdle' else 'an extra'} zero."
    if response.has_predictor_per_level:
        yield f"The coefficients predict the log odds of each level against {model.frame.response_levels[0]!r}."
    if response.has_baseline:
        yield response.note(model.frame)
    elif "upper" in model.frame.columns:
        yield from response.sample_of(model.frame).notes(True)
    if fit.status == Status.BOUNDARY:
        names, stderr = np.array(fit._parameters.names, object), fit._columns[1]
        aliased = np.array(fit._errors.parameters.coefficient_names, object)[fit._errors.parameters.aliased]
        shown = {
            name
            for part in fit._errors.components
            if _is_tabulated(model, part, model.is_relative)
            for name in part.names
        }
        if at_limit := [name for name in names[np.isnan(stderr)] if name not in shown and name not in aliased]:
            yield f"At its limit: {listing(at_limit)}. The other standard errors are conditional on that."
    yield from (
        fit._search_notes("Combinations of traits with no residual variance")
        if fit.model.is_linear
        else fit._search_notes()
    )
    if fit._parameters.is_fixed.any():
        yield f"Fixed: {listing(list(np.array(fit._parameters.names, object)[fit._parameters.is_fixed]))}."
    if not model.is_linear and fit._sandwich:
        yield fit._sandwich.note


def _singularities(fit: Any) -> Iterator[str]:
    """A note for each grouping factor whose covariance is singular, and for a sigma of zero."""
    model, known = fit.model, dict(zip(fit._parameters.names, fit._columns[0], strict=True))
    for factor, placement in model.unstructured:
        if factor.is_in_mean:
            names = [name for name in factor.effect_names if known[f"sd({name}|{factor.name})"] == 0]
            yield from [f"As smooth as can be, with a variance of 0: {listing(names)}."] * bool(names)
            continue
        roots = [root for root, _ in factor.user_roots(ModelPoint.of(fit._solution), placement)]
        rank, width = sum((root != 0).any(0).sum() for root in roots), sum(map(len, roots))
        if rank < width:
            parts = [part for part in fit._errors.components if part.path[1:] == (factor.name,)]
            kinds = [(name, part.path[0]) for part in parts for name in part.names]
            # A standard deviation's edge is 0, and a correlation's is -1 or 1.
            edges = listing(
                [f"{name} = {known[name]:g}" for name, kind in kinds if abs(known[name]) == (kind == "cor")]
            )
            what = edges or f"the covariance for {factor.name} has rank {rank} of {width}"
            yield f"Singular fit: {what}. The standard errors are conditional on that."
    if model.is_relative and fit.sigma == 0:
        yield "Singular fit: sigma = 0. The standard errors are conditional on that."
