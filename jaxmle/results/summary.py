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
    text = [f"{title}\n" + "   ".join(f"{name} {value}" for name, value in shown.items())]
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
    rows = [["", *map(str, table.columns)]]
    for label, row in zip(table.index, table.head(MOST_ROWS).to_dict("records"), strict=False):
        name = " ".join(map(str, label)) if isinstance(label, tuple) else str(label)
        rows.append([name, *(_cell(column, row) for column in row)])
    if len(table) > MOST_ROWS:
        rows.append([f"... {len(table) - MOST_ROWS:,} more", *[""] * len(table.columns)])
    return rows


def _cell(column: str, row: Mapping[str, Any]) -> str:
    value = row[column]
    if column == "pvalue":
        return "<1e-16" if value < 1e-16 else number(value, 3)
    if column in ("estimate", "lower", "upper") and row.get("stderr", 0) > 0 and 0 < abs(value) < np.inf:
        # Enough digits to show the uncertainty, however large the offset.
        return number(value, int(np.clip(np.log10(abs(value) / row["stderr"]) + 3, 5, 16)))
    return number(value, 4 if column in ("stderr", "statistic", "df") else 5)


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
