"""How well a fit's parameters are known: their covariance, and the degrees of freedom of their tests."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from jaxmle.inference.leverage import LeverageOfMany
from jaxmle.inference.meat import SamplingDesign, SandwichKind
from jaxmle.numerics.immutable import immutable

# The most parameters whose full covariance is formed.
MOST_IN_COV = 10_000


class Sandwich(NamedTuple):
    """Marks errors that come from the scores of independent units, and not from the likelihood's curvature."""

    kind: SandwichKind
    clusters: Any = None  # their number G for each dataset, or None where the units are rows
    cluster_df: Any = None  # the design's degrees of freedom, such as G - 1; None where the tests are the model's or z
    leverage: Any = None  # a `ClusterLeverage` or `LeverageOfMany`, where the degrees of freedom differ by contrast
    wide_scores: Any = None  # the `WideScores`, beside a fixed factor of many levels
    modelled: Any = None  # a regression's `Solution` before the sandwich replaced its errors

    @classmethod
    def of(cls, design: SamplingDesign, leverage: Any = None, wide_scores: Any = None) -> "Sandwich":
        df = None if design.df is None else np.float64(design.df)
        return cls(design.kind, design.clusters, df, None if df is None else leverage, wide_scores)

    @classmethod
    def of_many(cls, kind: SandwichKind, members: dict[Any, "Sandwich"], count: int) -> "Sandwich":
        """For `count` datasets, of which the `members` have a sandwich, by their positions."""
        numbers = np.full((2, count), np.nan)
        for k, member in members.items():
            numbers[:, k] = np.array([member.clusters, member.cluster_df], float)
        clusters, df = (None if np.isnan(row).all() else row for row in numbers)
        return cls(kind, clusters, df, LeverageOfMany.of({k: one.leverage for k, one in members.items()}, numbers[1]))

    @property
    def note(self) -> str:
        kind, source = self.kind, "the rows' scores"
        if kind.ways == 2:
            source = "the scores of clusters in two ways"
        elif kind.ways or self.clusters is not None:
            is_counted = self.clusters is not None and not np.ndim(self.clusters)
            source = f"the scores of {f'{self.clusters:,.0f}' if is_counted else 'the'} clusters"
        details = [kind.name] * (kind.name != "HC0" or source == "the rows' scores")
        details += [f"Newey and West's, with {kind.lags} lags"] * (kind.lags is not None)
        source += " within strata" * kind.has_strata + f" ({', '.join(details)})" * bool(details)
        if kind.is_sampled:
            return f"The rows have sampling weights. Standard errors are the design's: a sandwich from {source}."
        return f"Standard errors are robust: a sandwich from {source}."


@immutable(eq=False)
class Uncertainty(ABC):
    """The covariance and the degrees of freedom of the parameters in tables. Any axis of datasets comes first."""

    sandwich: Sandwich | None

    @abstractmethod
    def covariance(self) -> np.ndarray:
        """In shape (..., parameters, parameters); NaN for a parameter on an edge, and 0 for a fixed one."""

    @property
    def derived_df(self) -> np.ndarray | None:
        """The degrees of freedom that functions of the parameters share, along a last axis; None for z tests."""
        df = self.sandwich and self.sandwich.cluster_df
        return None if df is None else np.asarray(df, float)[..., None]

    @property
    def parameter_df(self) -> np.ndarray | None:
        """Those of the parameters themselves: one number for all, or with `has_contrast_df` one for each."""
        return self.degrees(None)

    @property
    def has_contrast_df(self) -> bool:
        """Whether the degrees of freedom differ by contrast, as they may with few clusters or in a linear model."""
        return bool(self.sandwich and self.sandwich.leverage)

    def degrees(self, slopes: np.ndarray | None) -> np.ndarray | None:
        """Those of the functions with these `slopes` (..., functions, parameters), or of each parameter."""
        if not (self.sandwich and (leverage := self.sandwich.leverage)):
            return self.derived_df
        return leverage.degrees(np.eye(leverage.size) if slopes is None else slopes)
