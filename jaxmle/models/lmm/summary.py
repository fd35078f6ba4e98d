"""What a mixed model's fit says in words: its summary, and why it failed."""

from typing import TYPE_CHECKING

from jaxmle.models.mixed.components import singularity, variance_table
from jaxmle.results.errors import Diagnosis, FitError
from jaxmle.results.summary import Summary, summarize
from jaxmle.solver import status
from jaxmle.solver.status import Status

if TYPE_CHECKING:
    from jaxmle.models.lmm.results import LmmFit

_FAILURES = {
    status.UNBOUNDED: (
        status.COLLAPSE,
        "Here the terms leave {!r} no residual. If it is constant within groups, keep one row for each.",
    ),
    status.UNIDENTIFIED: (
        status.UNKNOWN,
        "Remove a random term that repeats a fixed one or another's groups, or a random slope of a variable that does "
        "not vary within its groups.",
    ),
    status.MAX_STEPS: (status.UNKNOWN, "Try a larger max_steps, or fewer random effects."),
    status.STALLED: (
        status.UNKNOWN,
        "Check whether the groups of {!r} differ by some 100,000 residual standard deviations or more, which leaves "
        "too few digits. If so, make that factor a fixed effect, or fit the groups' means.",
    ),
}


def summary(fit: "LmmFit", ddf: str) -> Summary:
    frame, terms = fit.model.frame, fit._report.terms
    title = f"{frame.formula}\nLinear {'mixed ' * bool(terms)}model by {fit._method}: {fit._verdict()}"
    facts = fit._facts() | ({"REML criterion": -2 * fit.loglik} if fit.reml else {})
    fixed = fit.table(ddf=ddf).rename(columns={"statistic": "t"})
    method = "Satterthwaite's" if ddf.lower().startswith("s") else "Kenward and Roger's"
    notes = [f"t tests and 95% intervals use {method} degrees of freedom."] if fit.converged else []
    if fit._sandwich_note:
        notes = [fit._sandwich_note + " Those of sigma, sd and cor are the model's own."]
    notes += [note for own in terms if fit.status == Status.BOUNDARY and (note := singularity(own))]
    notes += ["Singular fit: sigma = 0. The standard errors are conditional on that."] * bool(
        fit.converged and fit.sigma == 0
    )
    tables = {"Random effects" if terms else "": variance_table(terms, fit.sigma), "Fixed effects": fixed}
    return summarize(
        title, facts, {name: table for name, table in tables.items() if len(table)}, [*notes, *frame.notes]
    )


def explain_failure(fit: "LmmFit") -> FitError:
    solved, model = fit._solved, fit.model
    rows = model.reduction.layout.entries[0][solved.blamed[:-1]]
    names = [
        name
        for own, (_, span) in zip(fit._report.terms, model.term_spans, strict=True)
        if ((span.start <= rows) & (rows < span.stop)).any()
        for component in own.components()
        for name in component.names
    ]
    code = int(solved.status)
    cause, advice = _FAILURES[code]
    names = ["sigma"] if code == status.UNBOUNDED else names + ["sigma"] * bool(solved.blamed[-1] or not names)
    return FitError(fit, names, Diagnosis(code, cause, int(solved.steps)), advice.format(model.frame.response_name))
