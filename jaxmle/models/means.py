"""Marginal means and slopes, and their adjusted comparisons."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.families.links import Identity, Link, Log, Logit
from jaxmle.formula.levels import locate
from jaxmle.models.coefficients import Coefficients, t_quantile, t_tail
from jaxmle.models.errors import Errors, Fitted
from jaxmle.models.grid import Grid
from jaxmle.models.prediction import AVERAGE
from jaxmle.models.response_means import inverse_slope, over_groups, whole_response
from jaxmle.models.simultaneous import dunnett, studentized, tukey
from jaxmle.models.uncertainty import RegressionUncertainty
from jaxmle.problem.messages import choose, nearest
from jaxmle.regression.maximum import rows_of
from jaxmle.results.adjustment import METHODS, adjust
from jaxmle.results.tables import Table
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.rowwise import rowwise
from jaxmle.tracing.settings import double_precision

MOST_COMPARISONS = 50_000
_NOT_ESTIMABLE = "A blank row needs a coefficient that is aliased, as when a combination of levels never occurs."


@dataclass(frozen=True, repr=False)
class Means:
    """Marginal means or slopes: `rows @ coefficients + offset` on the scale of a link.

    The first `by` levels of the index part them into families. Tables show only the means that exist, which under
    nested factors are not all.
    """

    _coefficients: Coefficients
    _rows: np.ndarray
    _offset: np.ndarray
    _index: pd.Index
    _by: int
    _exists: np.ndarray
    _link: Link
    _title: str
    _notes: Sequence[str]

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """The estimates with their errors and intervals. What the design cannot estimate is NaN."""
        found = self._tests(self._rows, self._offset, level)
        del found["statistic"], found["pvalue"]
        if self._link.name != "identity":
            with double_precision():
                undo, slope = rowwise(self._link.mean), abs(inverse_slope(self._link, found["estimate"]))
                lower, upper = np.sort([undo(found["lower"]), undo(found["upper"])], 0)
                found |= {"estimate": undo(found["estimate"]), "stderr": slope * found["stderr"]}
                found |= {"lower": lower, "upper": upper}
        return self._table(found, self._index, self._exists, f"{self._title}, with {100 * level:g}% intervals")

    def pairs(self, adjust: str | None = "tukey", level: float = 0.95) -> pd.DataFrame:
        """Every pair within each level of `by`, as a difference, or under a log or logit link as a ratio.

        `adjust` is `"tukey"`, `"dunnett"`, `"holm"`, `"bonferroni"`, `"fdr"` or None. Intervals under `"holm"` and
        `"fdr"` are Bonferroni's.
        """
        count = len(self._levels)
        if count * (count - 1) / 2 * len(self._index) / count > MOST_COMPARISONS:
            raise ValueError(
                f"{count:,} means have over {MOST_COMPARISONS:,} pairs. Use versus, or choose levels with at=."
            )
        return self._compared(np.array(list(combinations(range(count), 2)), int).reshape(-1, 2), adjust, level, True)

    def versus(self, control: Any, adjust: str | None = "dunnett", level: float = 0.95) -> pd.DataFrame:
        """Every other level against `control`, within each level of `by`. See `pairs`."""
        levels = self._levels
        place = levels.get_indexer([control])[0] if levels.nlevels > 1 else locate(pd.Series([control]), levels)[0]
        if place < 0:
            raise ValueError(f"There is no level {control!r}. {nearest(control, levels.tolist())}")
        others = np.delete(np.arange(len(levels)), place)
        return self._compared(np.column_stack([others, np.full_like(others, place)]), adjust, level, False)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    @property
    def _levels(self) -> pd.Index:
        return (
            self._index.droplevel(list(range(self._by))) if self._by < self._index.nlevels else self._index[:1]
        ).unique()

    def _table(self, columns: dict[str, np.ndarray], index: pd.Index, exists: np.ndarray, title: str) -> pd.DataFrame:
        columns = {name: np.reshape(values, (-1, len(index)))[:, exists] for name, values in columns.items()}
        notes = [*self._notes, *[_NOT_ESTIMABLE] * bool(np.isnan(self._rows[self._exists]).any())]
        return Table.of(self._coefficients.frame(columns, index[exists]), title, notes)

    def _tests(self, rows: np.ndarray, offset: np.ndarray, level: float) -> dict[str, np.ndarray]:
        is_open = np.isnan(rows).any(1)
        with double_precision():
            found = self._coefficients.tests(np.nan_to_num(rows), level, -offset)
        found |= {name: found[name] + offset for name in ("estimate", "lower", "upper")}
        return {name: np.where(is_open, np.nan, values) for name, values in found.items()}

    def _compared(self, pairs: np.ndarray, method: str | None, level: float, is_all: bool) -> pd.DataFrame:
        if method not in ("tukey", "dunnett", *METHODS, None):
            raise ValueError(f"adjust must be 'tukey', 'dunnett', 'holm', 'bonferroni', 'fdr' or None, not {method!r}.")
        if not len(pairs):
            raise ValueError("There is one mean in each group, and so nothing to compare. Name a factor in means().")
        if method == "dunnett" and is_all and len(pairs) > 1:
            raise ValueError("Dunnett's method compares with one control. Use versus, or adjust='tukey'.")
        levels, reach = self._levels, normal_quantile(level)
        first, second = (own + np.arange(0, len(self._index), len(levels))[:, None] for own in pairs.T)
        rows = (self._rows[first] - self._rows[second]).reshape(first.size, -1)
        found = self._tests(rows, (self._offset[first] - self._offset[second]).ravel(), level)
        found = {name: values.reshape(*values.shape[:-1], *first.shape) for name, values in found.items()}
        df, counts = (
            found.get("df", np.full(found["pvalue"].shape, np.inf)),
            np.isfinite(found["statistic"]).sum(-1, keepdims=True),
        )
        reach = t_quantile(df, 1 - (1 - level) / 2 / (np.maximum(counts, 1) if method else 1))
        if method in ("tukey", "dunnett"):
            for family, own in enumerate(rows.reshape(*first.shape, -1)):
                if (is_known := ~np.isnan(own).any(1)).sum() > 1:
                    tail = (
                        tukey(len(np.unique(pairs[is_known])))
                        if method == "tukey"
                        else dunnett(self._correlation(own[is_known]))
                    )
                    found["pvalue"][..., family, :], reach[..., family, :] = studentized(
                        tail, found["statistic"][..., family, :], df[..., family, :], level
                    )
        else:
            found["pvalue"] = adjust(2 * t_tail(df, abs(found["statistic"])), method)
        found |= {
            "lower": found["estimate"] - reach * found["stderr"],
            "upper": found["estimate"] + reach * found["stderr"],
        }
        if is_ratio := self._link.name in ("log", "logit"):
            found |= {name: np.exp(found[name]) for name in ("estimate", "lower", "upper")}
            found["stderr"] = found["stderr"] * found["estimate"]
        spelled = [" ".join(map(str, own)) if isinstance(own, tuple) else str(own) for own in levels.tolist()]
        labels = pd.Index(
            [f"{spelled[a]} {'/' if is_ratio else '-'} {spelled[b]}" for a, b in pairs] * len(first), name="contrast"
        )
        if self._by:
            labels = pd.MultiIndex.from_arrays(
                [*(self._index.get_level_values(k)[first.ravel()] for k in range(self._by)), labels]
            )
        what = {"log": "Ratios", "logit": "Odds ratios", "identity": "Differences"}.get(
            self._link.name, f"Differences on the {self._link.name} scale"
        )
        title = f"{what}, with {100 * level:g}% intervals" + f", adjusted by {method}" * bool(method)
        return self._table(found, labels, (self._exists[first] & self._exists[second]).ravel(), title)

    def _correlation(self, rows: np.ndarray) -> np.ndarray:
        """Of many fits, the mean."""
        root = self._coefficients.errors.restricted(rows).root
        unit = (root / np.linalg.norm(root, axis=-1, keepdims=True)).reshape(-1, *root.shape[-2:])
        unit = unit[np.isfinite(unit).all((1, 2))]
        return (unit @ unit.mT).mean(0) if len(unit) else np.eye(len(rows))


def marginal_means(
    errors: RegressionUncertainty,
    ddf: str | None,
    factors: Any,
    by: Any,
    at: Any,
    weights: str,
    scale: str,
    random: Any,
    name: str | None,
    slope_of: str | None,
) -> Means:
    model, frame = errors.model, errors.model.frame
    if weights not in ("equal", "proportional") or scale not in ("response", "link") or random not in (False, AVERAGE):
        raise ValueError(
            "weights is 'equal' or 'proportional', scale is 'response' or 'link', and random is False or 'average'."
        )
    if name is None and len(frame.predictors) > 1 and not model.response.is_numeric:
        raise ValueError(f"Say which predictor, as in predictor={next(iter(frame.predictors))!r}.")
    if errors.labels is not None and (model.wide_blocks or (random and not model.is_linear)):
        raise ValueError("These means are computed for one fit at a time. Use fits[k].")
    counts_zeros = name is None and scale == "response" and bool(model.response.zeros)
    name = next(iter(frame.predictors)) if name is None else name
    predictor = choose("predictor", name, frame.predictors)
    factors, by = ([given] if isinstance(given, str) else list(given or ()) for given in (factors, by))
    if len({*factors, *by}) < len(factors) + len(by):
        raise ValueError("A column can be named only once among the factors and by.")
    if slope_of is not None and choose("column of the formula's fixed terms", slope_of, frame.covariates).mean is None:
        raise ValueError(f"{slope_of!r} is a factor, which has no slope. Use means({slope_of!r}).")
    grid, coefficients = (
        Grid(frame, [*by, *factors], dict(at or {}), weights == "proportional"),
        errors.coefficients(ddf),
    )
    link: Link = Identity()
    if scale == "response" and model.response.is_numeric:
        link = {"mean": model.response.link, "dispersion": Log()}.get(name, Logit())
    title = "Marginal means" if slope_of is None else f"Slopes in {slope_of}"
    notes = [f"{inner} is nested in {' and '.join(outers)}." for inner, outers in grid.nests.items()]
    if counts_zeros:
        with double_precision():
            coefficients, rows, offset = _as_coefficients(coefficients, *_with_zeros(errors, grid, bool(random)))
        title += " of the whole response"
        is_averaged = random and frame.is_mixed
    else:
        rows, offset = _weights(errors, grid, name, slope_of)
        if is_averaged := random and link.name != "identity" and predictor.is_mixed:
            eta = coefficients.values(np.nan_to_num(rows)) + offset
            with double_precision():
                found = over_groups(errors.fitted(), grid, name, link, eta, rows)
            coefficients, rows, offset = _as_coefficients(coefficients, *found)
    title += ", averaged over the random effects" * bool(is_averaged)
    return Means(coefficients, rows, offset, grid.index, len(by), grid.exists, link, title, notes)


def _weights(
    errors: RegressionUncertainty, grid: Grid, name: str, slope_of: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Of each mean or slope of a predictor on the basis coefficients, NaN if it is not estimable; and its offset."""
    model, predictor = errors.model, errors.model.frame.predictors[name]
    columns, offset = grid.rows(predictor, slope_of)
    weights = predictor.fixed.of_columns(columns)
    rows = errors.parameters.placed(name, np.nan_to_num(weights))
    rows = rows if isinstance(rows, np.ndarray) else rows.toarray()
    if model.response.has_thresholds and slope_of is None:  # The latent scale, from the mean of the thresholds.
        rows[:, model.spans.thresholds] = -1 / (model.response.thresholds + 1)
    rows[np.isnan(weights).any(1) | ~grid.exists] = np.nan
    return rows, offset


def _with_zeros(errors: RegressionUncertainty, grid: Grid, is_averaged: bool) -> tuple[np.ndarray, np.ndarray]:
    if errors.labels is None:
        (eta,), (root,) = whole_response([errors.fitted()], grid, is_averaged)
        return eta, root
    members = [Fitted(errors.solver(), rows_of(errors.solution, k)) for k in range(len(errors.labels))]
    eta, root = whole_response(members, grid, is_averaged)
    return np.where(errors.solution.converged[:, None], eta, np.nan), root


def _as_coefficients(
    plain: Coefficients, estimate: np.ndarray, root: np.ndarray
) -> tuple[Coefficients, np.ndarray, np.ndarray]:
    """Estimates with the covariance `root @ root.T`, and the rows and offsets that pick each of them."""
    count = estimate.shape[-1]
    is_open = np.isnan(estimate).reshape(-1, count).all(0)
    errors = Errors(root, None, plain.errors.df)
    coefficients = Coefficients(plain.parameters, np.where(is_open, 0.0, estimate), errors, None, plain.labels)
    return coefficients, np.where(is_open[:, None], np.nan, np.eye(count)), np.zeros(count)
