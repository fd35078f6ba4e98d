"""Wald inference on the coefficients of a formula: tables, contrasts, tests of terms and intervals.

Everything is computed in the designs' orthonormal bases, where nothing cancels, and named in the user's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy import linalg, special

from jaxmle.formula.design import Design
from jaxmle.formula.frame import coefficient_name
from jaxmle.formula.hypotheses import read_hypotheses
from jaxmle.models.anova import type_three, type_two
from jaxmle.numerics.linalg import qr_triangle
from jaxmle.results.wald import normal_quantile


class DenominatorDf(Protocol):
    """Small-sample degrees of freedom for rows (m, k) of weights on the basis coefficients."""

    def each(self, rows: np.ndarray) -> np.ndarray:
        """One for each row: shape (m,), or (responses, m)."""

    def joint(self, rows: np.ndarray) -> tuple[Any, Any]:
        """The denominator degrees of freedom of their joint F test, and the factor that scales F."""


@dataclass(frozen=True)
class Coefficients:
    """Basis coefficients of the designs, one after another. With `labels`, arrays have a leading axis of responses.

    Without `ddf`, tests are z and chi-square; with it, t and F.
    """

    designs: Mapping[str, Design]
    estimate: np.ndarray
    cov: np.ndarray
    ddf: DenominatorDf | None = None
    labels: pd.Index | None = None

    @cached_property
    def names(self) -> list[str]:
        return [coefficient_name(name, column) for name, design in self.designs.items() for column in design.names]

    @cached_property
    def aliased(self) -> np.ndarray:
        return np.concatenate([design.aliased for design in self.designs.values()])

    @cached_property
    def transform(self) -> np.ndarray:
        return linalg.block_diag(*(design.transform for design in self.designs.values()))

    def series(self) -> pd.Series | pd.DataFrame:
        """The user's coefficients, NaN where aliased; a row per response if there are several."""
        values = np.where(self.aliased, np.nan, combine(self.transform, self.estimate))
        return pd.Series(values, self.names) if self.labels is None else pd.DataFrame(values, self.labels, self.names)

    def table(self, level: float = 0.95) -> pd.DataFrame:
        tests = self.tests(self.transform[~self.aliased], level)
        columns = {name: np.full((*self.estimate.shape[:-1], len(self.names)), np.nan) for name in tests}
        for name, values in tests.items():
            columns[name][..., ~self.aliased] = values
        return self._frame(columns, self.names)

    def tests(self, rows: np.ndarray, level: float = 0.95, null: Any = 0.0) -> dict[str, np.ndarray]:
        """The columns of a table for `rows @ estimate`, each tested against `null`."""
        quantile = normal_quantile(level)
        estimate = combine(rows, self.estimate)
        stderr = np.where(np.isinf(estimate), np.nan, combine_errors(rows, self.cov))
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = (estimate - null) / stderr
        extra, tail = {}, special.ndtr(-np.abs(statistic))
        if self.ddf is not None:
            extra["df"] = df = np.broadcast_to(self.ddf.each(rows / _largest(rows)[:, None]), estimate.shape)
            tail, quantile = special.stdtr(df, -np.abs(statistic)), special.stdtrit(df, (1 + level) / 2)
        lower, upper = estimate - quantile * stderr, estimate + quantile * stderr
        return dict(
            estimate=estimate, stderr=stderr, **extra, statistic=statistic, pvalue=2 * tail, lower=lower, upper=upper
        )

    def interval(self, rows: np.ndarray, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        tests = self.tests(rows, level)
        return tests["lower"], tests["upper"]

    def contrast(self, hypotheses: Any, joint: bool = False, level: float = 0.95) -> pd.DataFrame:
        labels, weights, null = read_hypotheses(hypotheses, self.names)
        if (needed := self.aliased & weights.any(axis=0)).any():
            raise ValueError(f"The coefficient {self.names[needed.argmax()]!r} is aliased, so it cannot be tested.")
        if not joint:
            return self._frame(self.tests(weights @ self.transform, level, null), labels)
        independent = _independent(weights, null)
        return self._frame(self._joint_tests([(weights[independent] @ self.transform, null[independent])]), ["joint"])

    def anova(self, type: int = 2) -> pd.DataFrame:
        """A test of each term, given the others that do not contain it (type 2), or given all the others (type 3)."""
        if type not in (2, 3):
            raise ValueError(f"type must be 2 or 3, not {type!r}.")
        names, hypotheses, first = [], [], 0
        for predictor, design in self.designs.items():
            place = np.eye(design.rank, self.estimate.shape[-1], first)
            for name, own, containing in (type_two if type == 2 else type_three)(design):
                names.append(coefficient_name(predictor, name))
                hypotheses.append((_adjusted(own @ place, [rows @ place for rows in containing], self.cov), 0.0))
            first += design.rank
        return self._frame(self._joint_tests(hypotheses), names)

    def _joint_tests(self, hypotheses: list[tuple[np.ndarray, Any]]) -> dict[str, np.ndarray]:
        statistic, df, den_df = np.full((3, *self.estimate.shape[:-1], len(hypotheses)), np.nan)
        at_limit = np.isinf(self.estimate)
        finite = np.where(at_limit, 0.0, self.estimate)
        for k, (rows, null) in enumerate(hypotheses):
            df[..., k] = rows.shape[-2]
            if not rows.shape[-2]:
                continue
            directions, mixing = np.linalg.qr(rows.mT)
            gap = np.linalg.solve(mixing.mT, rows @ finite[..., None] - np.reshape(null, (-1, 1)))
            root = qr_triangle(_cholesky(self.cov).mT @ directions)
            # A sandwich from few clusters is singular, and cannot test as many hypotheses as it has coefficients.
            singular = np.abs(np.diagonal(root, axis1=-2, axis2=-1)) < 1e-6 * np.linalg.norm(root, axis=-2)
            wald = np.square(np.linalg.solve(root.mT, gap)).sum(axis=(-2, -1))
            statistic[..., k] = np.where(singular.any(-1) | (at_limit & rows.any(-2)).any(-1), np.nan, wald)
            if self.ddf is not None:
                den_df[..., k], scale = self.ddf.joint(rows)
                statistic[..., k] *= scale / df[..., k]
        statistic[np.isnan(self.cov).any(axis=(-2, -1))] = np.nan
        if self.ddf is None:
            return {"statistic": statistic, "df": df, "pvalue": special.chdtrc(df, statistic)}
        return {"statistic": statistic, "df": df, "den_df": den_df, "pvalue": special.fdtrc(df, den_df, statistic)}

    def _frame(self, columns: Mapping[str, np.ndarray], names: list[Any]) -> pd.DataFrame:
        index = pd.Index(names, name="name")
        if self.labels is not None:
            index = pd.MultiIndex.from_product([self.labels.to_flat_index(), index])
        return pd.DataFrame({name: np.ravel(values) for name, values in columns.items()}, index)


def combine(rows: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """`rows @ estimate`, where an infinite entry matters only to the rows that use it."""
    at_limit = np.isinf(estimate)
    finite = np.where(at_limit, 0.0, estimate) @ rows.T
    if not at_limit.any():
        return finite
    pull = (np.sign(estimate) * at_limit) @ rows.T
    return np.where(at_limit @ (rows != 0).T, np.copysign(np.inf, pull), finite)


def combine_errors(rows: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """The standard errors of `rows @ estimate`."""
    scale = _largest(rows)  # Keeps the variance finite in extreme units.
    rows = rows / scale[:, None]
    return scale * np.sqrt(np.einsum("...mk,mk->...m", rows @ cov, rows))


def _largest(rows: np.ndarray) -> np.ndarray:
    return np.abs(rows).max(axis=1, initial=np.finfo(float).tiny)


def _cholesky(cov: np.ndarray) -> np.ndarray:
    """A square root of each matrix, lifted by rounding where singular. What has no variance stands apart with 1."""
    identity = np.eye(cov.shape[-1])
    cov = np.where(np.isnan(cov).any(axis=(-2, -1), keepdims=True), 0.0, cov)
    return np.linalg.cholesky(cov * (1 + 1e-14 * identity) + identity * (cov == 0))


def _adjusted(rows: np.ndarray, containing: list[np.ndarray], cov: np.ndarray) -> np.ndarray:
    """The combinations of all these rows whose estimates are uncorrelated with those of the containing terms.

    They are orthonormal, since Satterthwaite's joint degrees of freedom would otherwise depend on the contrasts.
    """
    if len(rows) and containing:
        root = _cholesky(cov)
        directions = np.linalg.qr((np.vstack([*containing, rows]) @ root).mT)[0]
        rows = np.linalg.solve(root.mT, directions[..., -len(rows) :]).mT
    return np.linalg.qr(rows.mT)[0].mT


def _independent(weights: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Which hypotheses to keep so that none follows from the others."""
    scale = np.abs(weights).max(axis=1, keepdims=True)
    rank = np.linalg.matrix_rank(weights / scale)
    values = null[:, None] / scale
    if np.linalg.matrix_rank(np.hstack([weights / scale, values / (np.abs(values).max() or 1.0)])) > rank:
        raise ValueError("The hypotheses contradict each other.")
    return np.sort(linalg.qr((weights / scale).T, mode="r", pivoting=True)[1][:rank])
