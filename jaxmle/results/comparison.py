"""Likelihood-ratio tests and information criteria, with the checks that make them mean something."""

from collections.abc import Sequence, Sized
from itertools import combinations, pairwise, permutations
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmle.families.names import family_nests
from jaxmle.inference.columns import NOT_READ, why_columns_differ
from jaxmle.inference.nesting import same_fixed_design
from jaxmle.inference.record import DataIdentity
from jaxmle.problem.messages import listing, warn
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits
from jaxmle.results.result import Result
from jaxmle.results.rules import mixes_rules, on_one_rule
from jaxmle.results.tables import Table
from jaxmle.running.problem import Problem
from jaxmle.solver.status import BOUNDARY, UNBOUNDED, UNKNOWN
from jaxmle.tracing.settings import double_precision

# Log-likelihoods this close are equal.
_TIE = 1e-6


def compare(*fits: Any, names: Sequence[str] | None = None) -> pd.DataFrame:
    """Compare fits to the same data by AIC and BIC, and test each against the one before by the likelihood ratio.

    The fit with fewer parameters must be a special case of the other; where it is known not to be, there is no
    `pvalue`. `boundary` marks a null that lies on the edge of a constraint, such as a zero variance, where `pvalue` is
    too large. Formula models that were fitted by REML are refitted by ML unless they all have the same fixed effects.
    `note` says what happened.

    Args:
        fits: Two or more fits, or two `Fits` to compare dataset by dataset.
        names: A label for each fit. By default the rows are numbered, and `model` shows each formula or family.

    Returns:
        A table with a row for each fit, or for each dataset of two `Fits`.

    Raises:
        ValueError: The fits are to different data, or their likelihoods cannot be compared.
    """
    is_many = len(fits) == 2 and all(isinstance(fit, Fits) for fit in fits)
    if not is_many and (len(fits) < 2 or not all(isinstance(fit, Fit) for fit in fits)):
        kinds = ", ".join(type(fit).__name__ for fit in fits)
        raise TypeError(f"compare takes two or more of Fit, or two Fits, as separate arguments, not ({kinds}).")
    if any(fit._estimator.is_penalized for fit in fits):
        raise ValueError("A penalized fit does not maximize the likelihood, so it has no likelihood-ratio test or AIC.")
    if any(fit._estimator.is_sampled for fit in fits):
        raise ValueError(
            "With sampling_weights a fit maximizes a pseudo-likelihood, which has no likelihood-ratio test or AIC. "
            "Test terms with anova() or contrast()."
        )
    if is_many and not fits[0].labels.equals(fits[1].labels):
        raise ValueError("These Fits are to different data: their datasets' labels differ.")
    if is_many and names is not None:
        raise ValueError("Two Fits give a row for each dataset, which goes by its label. Leave names out.")
    if names is not None and (isinstance(names, str) or not isinstance(names, Sized) or len(names) != len(fits)):
        raise ValueError(f"names must be a list with a name for each of the {len(fits)} fits.")
    identities = [fit._estimator.identity for fit in fits]
    for first, second in combinations(range(len(fits)), 2):
        if reason := _difference(fits[first], fits[second], identities[first], identities[second]):
            raise ValueError(f"Fits {first} and {second} are to different data: {reason}.")

    with double_precision():
        by_ml = _with_one_method(fits, identities)
        compared, rule_notes = on_one_rule(by_ml)
        tests = [_test(*pair, mixes_rules(*pair)) for pair in pairwise(compared)]
    refitted = [
        _joined("" if new is old else "refitted by ML", note)
        for new, old, note in zip(by_ml, fits, rule_notes, strict=True)
    ]
    if is_many:
        (test,) = tests
        if failed := np.isnan(test["statistic"]).sum():
            warn(f"{failed} of {len(fits[0])} datasets have no likelihood-ratio test. See the column note.")
        test["note"] = _joined(max(refitted), test["note"])
        return Table.of(pd.DataFrame(_describe(compared[1]) | test, fits[0].labels), "Likelihood-ratio tests")
    tests.insert(0, {"statistic": np.nan, "df": np.nan, "pvalue": np.nan, "boundary": False, "note": ""})
    rows = [
        _describe(fit) | test | {"note": _joined(note, test["note"])}
        for fit, test, note in zip(compared, tests, refitted, strict=True)
    ]
    table = pd.DataFrame([{name: np.asarray(value).item() for name, value in row.items()} for row in rows], names)
    table.insert(3, "delta_aic", table["aic"] - table["aic"].min())
    table["model"] = _labels(fits) if names is None else list(names)
    return Table.of(table, "Likelihood-ratio tests, each against the row above")


def _labels(fits: Sequence[Result]) -> list[str]:
    """A text for each fit, made of its formula and whatever else tells it from the others."""
    parts = [fit._estimator.description for fit in fits]
    differing = {key for part in parts for key in part if any(other.get(key) != part[key] for other in parts)}
    labels = [", ".join(text for key, text in part.items() if key in differing | {"formula"}) for part in parts]
    return [label or f"fit {k}" for k, label in enumerate(labels)]


def _difference(first: Result, second: Result, one: DataIdentity, other: DataIdentity) -> str | None:
    """Why two fits are to different data, or None if they are not known to be.

    Models may read different covariates, but must agree on what they both read, and must share a response.
    """
    if (np.abs(first.nobs - second.nobs) > 1e-9 * first.nobs).any():
        return f"they have {np.sum(first.nobs):,.12g} and {np.sum(second.nobs):,.12g} observations"
    if one.weights != other.weights:
        return "their rows have different freq_weights, trials or groups"
    if one.risk_sets != other.risk_sets:
        return "a Cox model's partial likelihood compares only with another that has the same strata and times of entry"
    if {one.is_discrete, other.is_discrete} == {True, False}:
        return "one takes the response as counts and the other as continuous, and a probability is not a density"
    if {one.is_censored, other.is_censored} == {True, False}:
        return "one takes some values as censored, and the other takes all as exact"
    for name in one.arrays.keys() & other.arrays.keys():
        a, b = one.arrays[name], other.arrays[name]
        if a.shape == b.shape and a != b and not (a.is_design or b.is_design):
            return f"{name!r} has other values, or the same in another order"
    if one.stream is not None or other.stream is not None:  # Batches of other sizes cannot be matched.
        is_alike = one.arrays == other.arrays and None not in (one.stream, other.stream)
        return "the streams differ after their first batch" if is_alike and one.stream != other.stream else None
    ones, others = ({mark for mark in identity.arrays.values() if not mark.is_design} for identity in (one, other))
    return "no array is read by both" if ones and others and ones.isdisjoint(others) else None


def _with_one_method(fits: Sequence[Result], identities: Sequence[DataIdentity]) -> Sequence[Result]:
    """The fits as they are if their likelihoods can be compared, and otherwise refitted by ML.

    REML's likelihood is that of the residuals from the fixed effects, so other fixed effects make other data.
    """
    if all(fit._estimator.is_least_squares for fit in fits):  # Their AIC is of the unrestricted likelihood.
        return [fit._by_ml() for fit in fits]
    if len(kinds := {identity.fixed_effects for identity in identities}) == 1 and (
        kinds == {None}
        or all(same_fixed_design(*problems) for pair in pairwise(fits) if (problems := _problems(*pair)))
    ):
        return fits
    by_ml = [fit._by_ml() for fit in fits]
    if any(fit._estimator.identity.fixed_effects is not None for fit in by_ml):
        raise ValueError(
            "A REML fit can be compared only with REML fits that have the same fixed effects. Fit without reml."
        )
    return by_ml


def _problems(one: Result, other: Result) -> list[Problem]:
    """The problems of two hand-written fits, or of one of their datasets, or of their streams' first batches.

    Empty if either was not kept, or if they do not hold the same rows.
    """
    if _batches_differ(one, other):
        return []
    member = int(np.argmax(one._solution.converged & other._solution.converged)) if isinstance(one, Fits) else None
    problems = [fit._estimator.problem(member) for fit in (one, other)]
    return problems if all(problems) else []


def _batches_differ(one: Result, other: Result) -> bool:
    """Whether a stream's first batch, by which it is known, is of another length than the other fit's arrays."""
    identities = [fit._estimator.identity for fit in (one, other)]
    lengths = {
        max((n for mark in identity.arrays.values() for n in mark.shape[:1]), default=0) for identity in identities
    }
    return len(lengths) > 1 and any(identity.stream is not None for identity in identities)


def _why_not_nested(null: Result, full: Result) -> str | None:
    if null._estimator.description and full._estimator.description:
        if (
            null._estimator.family
            and full._estimator.family
            and not family_nests(null._estimator.family, full._estimator.family)
        ):
            return f"the {full._estimator.family} family does not hold the {null._estimator.family}"
        if reason := null._estimator.why_not_within(full._estimator):
            return reason
    elif not (null._estimator.family or full._estimator.family) and (reason := _why_data_differ(null, full)):
        return reason
    held_in_null, held_in_full = _fixed_values(null), _fixed_values(full)
    for name in (
        held_in_full.keys() & null._parameters.names if null._estimator.family == full._estimator.family else ()
    ):
        if name not in held_in_null or not np.allclose(
            held_in_null[name], held_in_full[name], 1e-12, 0, equal_nan=True
        ):
            return f"the larger model fixes {name} where the smaller does not"
    return None


def _why_data_differ(null: Result, full: Result) -> str | None:
    """Why two hand-written fits cannot have the same response, or None if they may."""
    if problems := _problems(null, full):
        return why_columns_differ(*problems)
    # Without the values, a matrix may hold the columns of any other array, unless a new column may be the response.
    by_name = _batches_differ(null, full)
    smaller, larger = (
        {
            ((0, *mark.shape[1:]), name) if by_name else (mark.shape, mark.digest)
            for name, mark in fit._estimator.identity.arrays.items()
        }
        for fit in (null, full)
    )
    lacks_column, adds_column = (any(len(shape) == 1 for shape, _ in a - b) for a, b in permutations((smaller, larger)))
    has_design = any(mark.is_design for mark in full._estimator.identity.arrays.values())
    has_design |= bool(full._estimator.description)  # A predictor's formula may read the column.
    return NOT_READ if lacks_column and (adds_column or not has_design) else None


def _fixed_values(fit: Result) -> dict[str, np.ndarray]:
    parameters = fit._parameters
    values = parameters.tabled(fit._estimates.values)
    return {parameters.names[k]: values[..., k].ravel() for k in np.flatnonzero(parameters.is_fixed)}


def _loglik(fit: Result) -> np.ndarray:
    """The highest value, which separated data reach in the limit; NaN where that is unknown."""
    solution = fit._solution
    is_known = (solution.status <= BOUNDARY) | ((solution.status == UNBOUNDED) & (solution.cause == UNKNOWN))
    return np.where(is_known, solution.loglik, np.nan)


def _describe(fit: Result) -> dict[str, Any]:
    count, loglik = fit._parameter_count, _loglik(fit)
    with np.errstate(divide="ignore"):
        bic = np.log(fit.nobs) * count - 2 * loglik
    return {"parameters": count, "loglik": loglik, "aic": 2 * count - 2 * loglik, "bic": bic}


def _test(before: Result, after: Result, is_mixed: bool) -> dict[str, Any]:
    """The columns of one likelihood-ratio test. There is none if the fits' rules of quadrature are mixed."""
    null, full = sorted((before, after), key=lambda fit: np.max(fit._parameter_count))
    df, gain = full._parameter_count - null._parameter_count, _loglik(full) - _loglik(null)
    is_worse = gain < -(_TIE + 1e-12 * np.abs(_loglik(null)))
    statistic = (np.nan if is_mixed else 2) * np.where(is_worse, gain, np.maximum(gain, 0))
    reason = _why_not_nested(null, full) if np.any(df) else None
    is_nested = bool(np.any(df)) and reason is None
    edges, dropped = _edges(null, full) if is_nested else ([], [])
    caution = "pvalue is conservative"
    if edges and not full._estimator.description and np.max(df) > len(edges) and edges[0] in full._parameters.names:
        # A signal of no size has no place or width, and a search over those gains more than chi-square allows.
        caution = "if other parameters lose their meaning there, pvalue can be too small"
    failed = (before._solution.status > BOUNDARY) | (after._solution.status > BOUNDARY)
    note = _joined(
        "no test: fit both with the same quadrature" if is_mixed else np.where(df > 0, "", "not nested"),
        f"not nested: {reason}" if reason else "",
        np.where(is_worse & is_nested, "the larger model is worse: not nested, or at a local maximum", ""),
        np.where(np.isnan(gain), "no maximum", np.where(failed, "unbounded: the likelihood's limit is used", "")),
        f"null on a boundary ({listing(edges)}): {caution}" if edges else "",
        f"null on a boundary if it puts {listing(dropped)} at a limit" if dropped else "",
        "ignores the sandwich" if any(fit._sandwich for fit in (null, full)) else "",
    )
    pvalue = np.where(
        is_worse | (df < 1) | (not is_nested), np.nan, special.chdtrc(np.maximum(df, 1), np.abs(statistic))
    )
    return {"statistic": statistic, "df": df, "pvalue": pvalue, "boundary": bool(edges), "note": note}


def _edges(null: Result, full: Result) -> tuple[list[str], list[str]]:
    """What the null is known to put on the edge of a constraint, and the other constrained parameters that it lacks."""
    values, fixed = dict(zip(null._parameters.names, null._columns[0].T, strict=True)), _fixed_values(null)
    edges, dropped = [], []
    for name, stderr, *limits in zip(full._parameters.names, *(column.T for column in full._columns[1:]), strict=True):
        if np.all(stderr == 0):
            continue
        if name in fixed:
            edges += [name] * any(np.all(values[name] == limit) for limit in limits)
        elif name not in values and (np.isfinite(limits).any() or name in full._parameters.vanishing):
            edges += [name] * (name in full._parameters.vanishing)
            dropped += [name] * (not full._estimator.family)
    integrated, fewer = (fit._parameters.layout.count(integrated=True, latent=True) for fit in (full, null))
    if edges:
        return edges, []
    return (["a variance of the latents"], []) if integrated > fewer else ([], dropped)


def _joined(*notes: Any) -> Any:
    """Join the notes that are not empty. Each is a text, or an array with one for each dataset."""
    return np.frompyfunc(lambda *texts: "; ".join(filter(None, texts)), len(notes), 1)(*notes)
