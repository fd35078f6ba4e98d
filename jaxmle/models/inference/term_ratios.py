"""Likelihood-ratio tests of a formula's terms, each from the fits with and without it."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.problem.messages import listing
from jaxmle.regression.specification import Specification
from jaxmle.results.comparison import compare
from jaxmle.results.tables import Table

_COLUMNS = ["statistic", "df", "pvalue"]


def ratio_tests(fit: Any) -> pd.DataFrame:
    """Carry out `anova(test="lr")`, for one fit or many.

    A term is left out by holding its coefficients at zero, so that every fit has the same rows and the same quadrature.
    Both fits of a test leave out the terms that contain the tested one, which makes the tests of type II.
    """
    if fit._sandwich or fit._estimator.is_penalized or fit.model.response.is_quasi:
        raise ValueError(
            "A likelihood-ratio test takes the likelihood at its word, which a sandwich, sampling weights, a penalty "
            "and a quasi family do not. Use test='wald'."
        )
    full = fit._by_ml()
    estimator = full._estimator
    model = estimator.model

    @cache
    def without(names: frozenset[str]) -> Any:
        held = replace(model, fix={**model.fix, **dict.fromkeys(sorted(names), 0.0)})
        return replace(estimator, model=held)._refitted(estimator.rule) if names else full

    terms, droppable = _terms(model), _droppable(model)
    tests = np.full((*np.shape(fit.loglik), len(terms), len(_COLUMNS)), np.nan)
    blank = [term for term, (tested, wider) in terms.items() if not (tested and tested | wider <= droppable)]
    for k, (term, (tested, wider)) in enumerate(terms.items()):
        if term not in blank:
            rows = compare(without(frozenset(tested | wider)), without(frozenset(wider)))[_COLUMNS].to_numpy()
            tests[..., k, :] = rows[1] if fit._labels is None else rows
    index = pd.Index(list(terms), name="name")
    if fit._labels is not None:
        index = pd.MultiIndex.from_product([fit._labels.to_flat_index(), index])
    notes = ["The model was refitted by ML."] * (full is not fit)
    if blank:
        notes += [f"A test of {listing(blank)} is blank, since it needs columns that are aliased, fixed or sparse."]
    table = pd.DataFrame(tests.reshape(-1, len(_COLUMNS)), index, _COLUMNS)
    return Table.of(table, "Type II likelihood-ratio tests", notes)


def _terms(model: Specification) -> dict[str, tuple[set[str], set[str]]]:
    """For each fixed term, the names of its coefficients, and those of the terms that contain it."""
    found: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for predictor in model.frame.predictors.values():
        design, smooths = predictor.fixed, {smooth.name for smooth in predictor.syntax.smooths}
        for name, term in design.terms.items():
            if term.factors and name not in smooths:
                # A term of a multinomial has no effect if it has none on any level.
                tested, wider = found[name if model.response.has_predictor_per_level else predictor.prefix + name]
                for other in (other for other in design.terms.values() if term.factors <= other.factors):
                    (tested if other is term else wider).update(
                        predictor.prefix + design.names[k] for k in other.columns
                    )
    return found


def _droppable(model: Specification) -> set[str]:
    """The coefficients that can be held at zero: the free and estimable ones of the dense columns."""
    names = set()
    for predictor in model.frame.predictors.values():
        design = predictor.fixed
        for k in np.flatnonzero(design.encoding.is_dense & ~design.aliased).tolist():
            if not np.isnan(design.of_columns(np.eye(1, len(design.names), k))).any():
                names.add(predictor.prefix + design.names[k])
    return names - model.fix.keys()
