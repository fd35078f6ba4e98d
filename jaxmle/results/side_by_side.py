"""Several fits in one table, as a paper prints them."""

import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.problem.messages import choose
from jaxmle.problem.options import require_flag
from jaxmle.results.fit import Fit

_FACTS = ["observations", "log-likelihood", "AIC", "BIC"]
_IN_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_IN_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
_IN_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


class ModelTable(pd.DataFrame):
    """The result of `jaxmle.table`. It is a DataFrame of text, with a column for each fit."""

    def to_latex(self) -> str:  # type: ignore[override]
        """Return the table as a LaTeX `tabular` that needs no package, with its special characters escaped."""
        head, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in self._rows())
        last = len(rows) - self._fact_count
        lines = [r"\hline", head, r"\hline", *rows[:last], r"\hline", *rows[last:], *[r"\hline"] * (last < len(rows))]
        return "\n".join([rf"\begin{{tabular}}{{l{'r' * self.shape[1]}}}", *lines, r"\end{tabular}", ""])

    def to_html(self) -> str:  # type: ignore[override]
        """Return the table as an HTML `table`, with its special characters escaped."""
        head, *rows = ([escape(cell) for cell in row] for row in self._rows())
        body = "".join(
            f'<tr><th style="text-align:left">{name}</th>{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>\n'
            for name, *cells in rows
        )
        columns = "".join(f"<th>{cell}</th>" for cell in head)
        # These classes keep Jupyter from reading dollar signs in users' names as mathematics.
        opening = '<table class="tex2jax_ignore mathjax_ignore" style="text-align:right">'
        return f"{opening}\n<thead><tr>{columns}</tr></thead>\n<tbody>\n{body}</tbody></table>\n"

    def __repr__(self) -> str:
        return pd.DataFrame(self).to_string()

    def _repr_html_(self) -> str:
        return self.to_html()

    @property
    def _fact_count(self) -> int:
        return len(_FACTS) * (list(self.index[-len(_FACTS) :]) == _FACTS)

    def _rows(self) -> list[list[str]]:
        return [["", *map(str, self.columns)], *([str(cell) for cell in row] for row in self.itertuples())]


def table(
    fits: Mapping[Any, Fit] | Sequence[Fit],
    *,
    digits: int = 3,
    names: Sequence[str] | Mapping[str, str] | None = None,
    exponentiate: bool = False,
    stars: bool = False,
) -> ModelTable:
    """Set fits side by side for a paper, with their estimates, standard errors, sizes and criteria.

    Args:
        fits: A dict from the columns' titles to fits, or a list of fits, which are then numbered.
        digits: The number of decimals. An estimate that would vanish with its error, or is huge, gets an exponent.
        names: The parameters to show, in order; or a dict from those to the labels of their rows. By default, all.
        exponentiate: Show the exponentials of a regression's coefficients, such as odds ratios.
        stars: Mark the p-values of each fit's `table()` that are below 0.05, 0.01 and 0.001 with 1, 2 and 3 stars.

    Returns:
        A `ModelTable`, which has a column for each fit.
    """
    titled = dict(fits) if isinstance(fits, Mapping) else {f"({k})": fit for k, fit in enumerate(_listed(fits), 1)}
    if not titled or not all(isinstance(fit, Fit) for fit in titled.values()):
        raise TypeError("table takes a dict or a list of single fits. For many fits, use fits.table().")
    if isinstance(digits, bool) or not isinstance(digits, int | np.integer) or not 0 <= digits <= 15:
        raise ValueError(f"digits must be a whole number from 0 to 15, not {digits!r}.")
    parts = [
        _parts(fit, digits, require_flag("exponentiate", exponentiate), require_flag("stars", stars))
        for fit in titled.values()
    ]
    # Every fit's coefficients come before any fit's variances.
    known = {name: name for group in (0, 1) for part in parts for name in part[group]}
    chosen = known if names is None else [names] if isinstance(names, str) else names
    labels = {
        choose("parameter", name, known): chosen[name] if isinstance(chosen, Mapping) else name for name in chosen
    }
    columns = [[(first | rest).get(name, "") for name in labels] + facts for first, rest, facts in parts]
    return ModelTable(np.array(columns, object).T, [*labels.values(), *_FACTS], list(titled))


def _listed(fits: Any) -> list[Any]:
    return list(fits) if isinstance(fits, list | tuple) else [fits]


def _parts(fit: Any, digits: int, exponentiate: bool, stars: bool) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """One fit's cells: of its coefficients, or of all its parameters if it has none; of the others; and its facts."""
    if not fit.converged:
        raise ValueError(f"A fit with no maximum ({fit.status}) has no estimates to report.")
    report = vars(fit).get("_report")  # A saved fit need not be made again for this.
    names, (values, stderr, *_) = (
        (report["names"], report["columns"]) if report else (fit._parameters.names, fit._columns)
    )
    is_regression = "coef" in report if report else hasattr(fit, "coef")
    coefficients = set(fit.coef.index if is_regression else names)
    cells: list[dict[str, str]] = [{}, {}]
    pvalues = fit.table()["pvalue"] if stars else {}
    for name, value, error in zip(names, values, stderr, strict=True):
        if exponentiate and name in coefficients:
            value, error = np.exp(value), np.exp(value) * error
        size = np.fmax(abs(value), error)
        shown = _scientific if 0 < size < 0.5 * 10.0**-digits or 1e9 < size < np.inf else _decimal
        bracket = f" ({shown(error, digits)})" if error > 0 else " (fixed)" * bool(error == 0 and value == value)
        marks = "*" * sum(int(pvalues.get(name, 1.0) < size) for size in (0.05, 0.01, 0.001))
        cells[name not in coefficients][name] = shown(value, digits) + marks + bracket
    nobs = f"{int(fit.nobs):,}" if fit.nobs % 1 == 0 else _decimal(fit.nobs, digits)
    return cells[0], cells[1], [nobs, *(_decimal(value, digits) for value in (fit.loglik, fit.aic, fit.bic))]


def _decimal(value: float, digits: int) -> str:
    return "" if np.isnan(value) else f"{value:z.{digits}f}"


def _scientific(value: float, digits: int) -> str:
    return f"{value:z.{max(0, digits - 1)}e}"


def _as_latex(text: str) -> str:
    """Text with its special characters escaped. The sign of a number is a true minus."""
    return re.sub(r"^-(?=\d)", "$-$", "".join(_IN_LATEX.get(character, character) for character in text))
