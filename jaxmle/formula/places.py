"""The times or places that a covariance structure runs over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from jaxmle.formula.levels import factorize, locate
from jaxmle.formula.table import Column


@dataclass(frozen=True)
class Places:
    """The distinct times or places in order, with their `points` of shape (places, coordinates).

    A factor's coordinate is the position among its `declared` levels, so that a level with no row is still a gap.
    """

    labels: pd.Index
    points: np.ndarray
    declared: pd.Index | None
    is_text: bool  # whether those levels are merely sorted

    def locate(self, name: str, columns: Sequence[pd.Series]) -> tuple[np.ndarray, "Places"]:
        """The index of each new row's place, and these places extended by any that only the new rows have."""
        if self.declared is None:
            points = np.column_stack([Column(name, column).numbers() for column in columns])
        elif (points := locate(columns[0], self.declared, name)[:, None]).min(initial=0) < 0:
            unseen = columns[0][points[:, 0] < 0].tolist()[0]
            raise ValueError(f"{name!r} has the level {unseen!r}, which is not among {self.declared[:12].tolist()}.")
        both = np.vstack([self.points, points])
        slots = pd.factorize(_distinct(both)[0])[0]
        points = both[np.unique(slots, return_index=True)[1]]
        labels = _labels(points) if self.declared is None else self.declared[points[:, 0].astype(int)]
        return slots[len(self.points) :], replace(self, labels=labels, points=points)


def read_places(source: str, columns: Sequence[pd.Series], is_text: bool) -> tuple[np.ndarray, Places]:
    """The index of each row's place, and the places. `source` is the term's text, for messages."""
    if not any(isinstance(column.dtype, pd.CategoricalDtype) for column in columns):
        slots, points = _distinct(np.column_stack([Column(source, column).numbers() for column in columns]))
        if len(columns) == 1 and columns[0].dtype.kind != "f":
            return slots, Places(factorize(columns[0])[1], points, None, False)
        return slots, Places(_labels(points), points, None, False)
    if len(columns) > 1:
        raise ValueError(f"In {source}, the coordinates must be numbers.")
    (slots, labels), declared = factorize(columns[0]), columns[0].cat.categories
    return slots, Places(labels, declared.get_indexer(labels)[:, None].astype(float), declared, is_text)


def _distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each row among the distinct rows of `points`, and those rows in sorted order."""
    slots = np.zeros(len(points), np.int64)
    for column in points.T:
        codes, levels = factorize(pd.Series(column))
        if slots.any():
            slots = np.unique(slots * len(levels) + codes, return_inverse=True)[1]
        else:
            slots = codes.astype(np.int64)
    distinct = np.empty((slots.max(initial=-1) + 1, points.shape[1]))
    distinct[slots] = points
    return slots, distinct


def _labels(points: np.ndarray) -> pd.Index:
    return pd.Index(points[:, 0]) if points.shape[1] == 1 else pd.MultiIndex.from_arrays(list(points.T))
