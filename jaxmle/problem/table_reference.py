"""A model's reference to its whole table, so that a later option can name a column that the model does not read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmle.numerics.immutable import immutable
from jaxmle.problem.labels import as_labels


@immutable(eq=False)
class TableReference:
    """`read` gives a column by its name. No column is copied or converted before that, and a pickle holds none."""

    read: Callable[[str], Any] | None = None
    is_pickled: bool = False
    data: Any = None  # the table itself

    @classmethod
    def of(cls, data: Any, column_of: Callable[[Any, str], Any]) -> "TableReference":
        """Refer to a shallow copy of `data`, which keeps the rows' order if the caller later sorts them in place."""
        if isinstance(data, dict):
            data = dict(data)
        elif hasattr(data, "iloc"):
            data = data.copy(deep=False)
        return cls(lambda name: column_of(data, name), data=data)

    @property
    def whole(self) -> Any:
        """The table, for building the model again on some of its rows or with other columns."""
        if self.data is None:
            raise ValueError("This needs the model's table, which a pickle does not keep. Build the model again.")
        return self.data

    def column(self, name: str) -> Any:
        if self.read is None:
            reason = "a pickle keeps only the columns in use" if self.is_pickled else "this fit has no table"
            raise ValueError(f"{name!r} names a column, but {reason}. Pass the labels themselves.")
        return self.read(name)

    def of_rows(self, rows: np.ndarray) -> "TableReference":
        """The reference for one group of long data, which has these `rows`."""
        return replace(self, read=lambda name: as_labels(repr(name), self.column(name)).iloc[rows])

    def of_dataset(self, member: int) -> "TableReference":
        """The reference for one of the datasets stacked along the first axis. A vector is common to all."""
        return replace(
            self, read=lambda name: stacked[member] if np.ndim(stacked := self.column(name)) > 1 else stacked
        )

    def __deepcopy__(self, _: Any) -> "TableReference":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return TableReference, (None, True)
