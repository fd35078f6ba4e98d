"""A report that is plain text in a terminal and HTML in a notebook."""

import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS = 60
WIDTH = 88
DIGITS, MOST_DECIMALS, WIDEST_CELL = 4, 7, 15
DECIMALS = {"z": 2, "t": 2, "statistic": 2, "df": 1, "den_df": 1} | dict.fromkeys(
    ["loglik", "aic", "delta_aic", "bic"], 2
)


class Summary(str):
    """The text of a report, which also knows its HTML."""

    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def summarize(
    title: str, facts: Mapping[str, Any], tables: Mapping[str, "pd.DataFrame"], notes: Sequence[str] = ()
) -> Summary:
    """A title, a line of facts, tables under their headings (which may be empty), and notes."""
    shown = {name: number(value, 7) for name, value in facts.items() if value == value}
    text = [(f"{title}\n" + "   ".join(f"{name} {value}" for name, value in shown.items())).rstrip()]
    html = [
        f"<p><b>{escape(title)}</b><br>",
        " &emsp; ".join(f"{escape(k)} <b>{escape(v)}</b>" for k, v in shown.items()),
        "</p>",
    ]
    for heading, table in tables.items():
        rows = _cells(table)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            row[0].ljust(widths[0]) + "".join(c.rjust(w + 2) for c, w in zip(row[1:], widths[1:], strict=True))
            for row in rows
        ]
        text.append("\n".join(line.rstrip() for line in [*filter(None, [heading]), *lines]))
        html.append(_html_table(heading, rows))
    if notes:
        text.append("\n".join(textwrap.fill(note, WIDTH) for note in notes))
        html.extend(f"<p>{escape(note)}</p>" for note in notes)
    summary = Summary("\n\n".join(text))
    # These classes keep Jupyter from reading dollar signs in users' names as mathematics.
    summary.html = f'<div class="tex2jax_ignore mathjax_ignore">{"".join(html)}</div>'
    return summary


def number(value: Any, digits: int = 5) -> str:
    if not isinstance(value, float | np.floating):
        return f"{value:,}" if isinstance(value, int | np.integer) else str(value)
    return "" if np.isnan(value) else f"{value:.{digits}g}"


def _cells(table: "pd.DataFrame") -> list[list[str]]:
    shown = table.head(MOST_ROWS)
    labels = [" ".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in shown.index]
    columns = [[str(name), *_column(name, shown)] for name in shown.columns]
    rows = [list(row) for row in zip(["", *labels], *columns, strict=True)]
    if len(table) > MOST_ROWS:
        rows.append([f"... {len(table) - MOST_ROWS:,} more", *[""] * len(table.columns)])
    return rows


def _column(name: str, table: "pd.DataFrame") -> list[str]:
    """Decimal points line up, unless the rows differ too much in size."""
    if table[name].dtype.kind != "f":
        return [number(value) for value in table[name]]
    values = table[name].to_numpy()
    if name == "pvalue":
        return ["<1e-16" if value < 1e-16 else number(value, 3) for value in values]
    sizes = abs(values)
    if name in ("estimate", "stderr", "lower", "upper") and "stderr" in table:
        # Enough digits to show the uncertainty, however large the offset.
        sizes = np.where(table["stderr"] > 0, table["stderr"], abs(table["estimate"]))
    with np.errstate(all="ignore"):
        places = DIGITS - 1 - np.floor(np.log10(sizes))
        digits = np.clip(np.nan_to_num(places + np.log10(abs(values))), DIGITS, 16)
    decimals = DECIMALS.get(name, int(places.max(initial=0, where=np.isfinite(places))))
    aligned = ["" if np.isnan(value) else f"{value:.{decimals}f}" for value in values]
    if decimals <= MOST_DECIMALS and all(len(cell) <= WIDEST_CELL for cell in aligned):
        return aligned
    return [number(value, int(count)) for value, count in zip(values, digits, strict=True)]


def _html_table(heading: str, rows: list[list[str]]) -> str:
    caption = f'<caption style="text-align:left;caption-side:top">{escape(heading)}</caption>' if heading else ""
    head = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join(
        f'<tr><th style="text-align:left">{escape(row[0])}</th>'
        + "".join(f'<td style="text-align:right">{escape(cell)}</td>' for cell in row[1:])
        + "</tr>"
        for row in rows[1:]
    )
    return f"<table>{caption}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
