"""A table of tests that prints as a summary does."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from jaxmle.results.summary import Summary, summarize


class Table(pd.DataFrame):
    """A DataFrame with a title and notes, in `attrs`. What is computed from it is a plain one."""

    @classmethod
    def of(cls, frame: pd.DataFrame, title: str, notes: Sequence[str] = ()) -> "Table":
        table = cls(frame)
        table.attrs = {"title": title, "notes": list(notes)}
        return table

    def __repr__(self) -> str:
        return str(self._summary())

    def _repr_html_(self) -> str:
        return self._summary().html

    def _summary(self) -> Summary:
        shown: Any = pd.DataFrame(self)
        shown = shown.drop(columns=[name for name in ("note", "boundary") if name in shown and not shown[name].any()])
        notes = list(self.attrs.get("notes", ()))
        if "model" in shown:  # Long texts go beneath, so that the rows fit a screen.
            is_long = shown["model"].str.len().max() > 20
            notes += [f"{k}: {text}" for k, text in shown["model"].items() if is_long and k != text]
            notes += [f"Row {k}: {text}." for k, text in shown.pop("note").items() if text] if "note" in shown else []
            shown = shown.drop(columns="model") if is_long else shown.set_index("model")
            shown = shown.drop(columns="boundary", errors="ignore")
        return summarize(self.attrs.get("title", ""), {}, {"": shown}, notes)
