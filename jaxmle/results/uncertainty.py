"""How well a fit's parameters are known: their covariance, and the degrees of freedom of their tests."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Numeric

# The most parameters whose full covariance is formed.
MOST_IN_COV = 10_000


class Sandwich(NamedTuple):
    """Marks errors that come from the scores of independent units, and not from the likelihood's curvature."""

    clusters: Any  # their number G for each dataset, or None where the units are rows
    cluster_df: Any  # G - 1, unless the tests are z
    wide_scores: Any  # the `WideScores`, beside a fixed factor of many levels

    @classmethod
    def of(cls, clusters: Numeric | None, wide_scores: Any = None) -> "Sandwich":
        return cls(clusters, None if clusters is None else clusters - np.float64(1), wide_scores)

    @property
    def note(self) -> str:
        source = "the rows' scores (HC0)"
        if self.clusters is not None:
            source = f"the scores of {'the' if np.ndim(self.clusters) else f'{self.clusters:,.0f}'} clusters"
        return f"Standard errors are robust: a sandwich from {source}."


@dataclass(frozen=True, eq=False)
class Uncertainty(ABC):
    """Of the entries that tables list, for one dataset or with a first axis of many."""

    sandwich: Sandwich | None

    @abstractmethod
    def covariance(self) -> np.ndarray:
        """In shape (..., parameters, parameters); NaN for a parameter on an edge, and 0 for a fixed one."""

    @property
    def derived_df(self) -> np.ndarray | None:
        """The degrees of freedom of any function of the parameters, along a last axis; None for z tests."""
        df = self.sandwich and self.sandwich.cluster_df
        return None if df is None else np.asarray(df, float)[..., None]

    @property
    def parameter_df(self) -> np.ndarray | None:
        """Those of the parameters themselves."""
        return self.derived_df
