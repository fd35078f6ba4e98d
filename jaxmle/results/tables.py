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
        return summarize(self.attrs.get("title", ""), {}, {"": shown}, self.attrs.get("notes", ()))
