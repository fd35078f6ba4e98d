"""The arguments of `predict` and `simulate`, which every formula model reads alike."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula.frame import ModelFrame
from jaxmle.results.fit import Fit


def check_interval(interval: str | None) -> None:
    if interval not in (None, "confidence", "prediction"):
        raise ValueError(f"interval must be None, 'confidence' or 'prediction', not {interval!r}.")


def side_column(frame: ModelFrame, name: str, values: Any, data: Any, nrows: int) -> np.ndarray | None:
    """The weights or trials of the rows to predict: those given, or else those of the fitted rows."""
    if name not in frame.columns and values is None:
        return None
    if values is None and data is not None:
        raise ValueError(f"A prediction interval depends on the new rows' {name}. Pass {name}= to predict.")
    values = np.asarray(frame.columns[name] if values is None else values, np.float64)
    if values.shape not in ((), (nrows,)) or (values <= 0).any():
        raise ValueError(f"{name} must be a positive number, or one for each of the {nrows} rows.")
    return np.broadcast_to(values, nrows)


def interval_table(frame: ModelFrame, data: Any, estimate: np.ndarray, ends: np.ndarray) -> pd.DataFrame:
    index = data.index if isinstance(data, pd.DataFrame) else None
    if data is None and frame.index is not None:
        index = frame.index[frame.kept]
    return pd.DataFrame({"estimate": estimate, "lower": ends[0], "upper": ends[1]}, index)


def check_simulation(fit: Fit, count: Any) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"The number of simulations must be a positive whole number, not {count!r}.")
    if not fit.converged:
        raise ValueError(f"A fit with no maximum ({fit.status}) cannot simulate.")
