"""Marginal means and slopes, and their adjusted comparisons."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmle.formula.levels import locate
from jaxmle.models.coefficients import Coefficients, t_quantile, t_tail
from jaxmle.models.errors import Errors, Fitted
from jaxmle.models.grid import Grid
from jaxmle.models.prediction import AVERAGE, averaged, inverse_link
from jaxmle.models.rows import Request
from jaxmle.models.simultaneous import dunnett, studentized, tukey
from jaxmle.problem.messages import choose, nearest
from jaxmle.results.adjustment import METHODS, adjust
from jaxmle.results.tables import Table
from jaxmle.results.wald import normal_quantile
from jaxmle.tracing.settings import double_precision

MOST_COMPARISONS = 50_000


@dataclass(frozen=True, repr=False)
class Means:
    """Marginal means or slopes: `rows @ coefficients + offset` on the scale of a link, which `undo` undoes.

    The first `by` levels of the index part them into families.
    """

    _coefficients: Coefficients
    _rows: np.ndarray
    _offset: np.ndarray
    _index: pd.Index
    _by: int
    _link: str
    _undo: Any
    _title: str

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """The estimates with their errors and intervals. What the design cannot estimate is NaN."""
        found = self._tests(self._rows, self._offset, level)
        del found["statistic"], found["pvalue"]
        with double_precision():
            step = 1e-4 * np.minimum(1, found["stderr"])
            slope = abs(self._undo(found["estimate"] + step) - self._undo(found["estimate"] - step)) / (2 * step)
            ends = np.sort([self._undo(found["lower"]), self._undo(found["upper"])], 0)
            if self._link != "identity":
                found |= {
                    "estimate": self._undo(found["estimate"]),
                    "stderr": slope * found["stderr"],
                    "lower": ends[0],
                    "upper": ends[1],
                }
        return Table.of(self._coefficients.frame(found, self._index), f"{self._title}, with {100 * level:g}% intervals")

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
        if is_ratio := self._link in ("log", "logit"):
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
            self._link, f"Differences on the {self._link} scale"
        )
        title = f"{what}, with {100 * level:g}% intervals" + f", adjusted by {method}" * bool(method)
        return Table.of(self._coefficients.frame(found, labels), title)

    def _correlation(self, rows: np.ndarray) -> np.ndarray:
        """Of many fits, the mean."""
        root = self._coefficients.errors.restricted(rows).root
        unit = (root / np.linalg.norm(root, axis=-1, keepdims=True)).reshape(-1, *root.shape[-2:])
        unit = unit[np.isfinite(unit).all((1, 2))]
        return (unit @ unit.mT).mean(0) if len(unit) else np.eye(len(rows))


def marginal_means(
    fit: Any,
    ddf: str,
    factors: Any,
    by: Any,
    at: Any,
    weights: str,
    scale: str,
    random: Any,
    name: str | None,
    slope_of: str | None,
) -> Means:
    model, frame = fit.model, fit.model.frame
    if weights not in ("equal", "proportional") or scale not in ("response", "link") or random not in (False, AVERAGE):
        raise ValueError(
            "weights is 'equal' or 'proportional', scale is 'response' or 'link', and random is False or 'average'."
        )
    if name is None and len(frame.predictors) > 1 and not hasattr(model.response, "family"):
        raise ValueError(f"Say which predictor, as in predictor={next(iter(frame.predictors))!r}.")
    if fit._batch_labels is not None and (model.wide_blocks or (random and not model.is_linear)):
        raise ValueError("These means are computed for one fit at a time. Use fits[k].")
    name = next(iter(frame.predictors)) if name is None else name
    predictor, (factors, by) = (
        choose("predictor", name, frame.predictors),
        ([own] if isinstance(own, str) else list(own or ()) for own in (factors, by)),
    )
    if len({*factors, *by}) < len(factors) + len(by):
        raise ValueError("A column can be named only once among the factors and by.")
    grid, coefficients = Grid(frame, [*by, *factors], dict(at or {}), weights == "proportional"), fit._coefficients(ddf)
    columns, offset = grid.rows(predictor)
    if slope_of is not None:
        column, mean = choose("column of the formula's fixed terms", slope_of, frame.covariates)
        if mean is None:
            raise ValueError(f"{slope_of!r} is a factor, which has no slope. Use means({slope_of!r}).")
        step = 1e-4 * (np.nanstd(column.numbers()) if column else abs(mean.numbers()[0]) + 1)
        (above, high), (below, low) = (grid.rows(predictor, (slope_of, sign * step)) for sign in (1, -1))
        columns, offset = (above - below) / (2 * step), (high - low) / (2 * step)
    own = predictor.fixed.of_columns(columns)
    rows = fit._parameters.placed(name, np.nan_to_num(own))
    rows = np.where(
        np.isnan(own).any(1, keepdims=True), np.nan, rows if isinstance(rows, np.ndarray) else rows.toarray()
    )
    if model.response.name == "ordinal" and slope_of is None:  # The latent scale, from the mean of the thresholds.
        rows[:, model.spans.thresholds] = -1 / (model.response.thresholds + 1)

    has_link = scale == "response" and hasattr(model.response, "family")
    link = {"mean": model.response.link.name, "dispersion": "log"}.get(name, "logit") if has_link else "identity"
    title = "Marginal means" if slope_of is None else f"Slopes in {slope_of}"
    undo = inverse_link(fit._fitted, name) if link != "identity" else lambda own: own
    if random and link != "identity" and predictor.is_mixed:
        with double_precision():
            coefficients, rows, offset = _averaged(fit._fitted, coefficients, grid, name, rows, offset, undo)
        title += ", averaged over the random effects"
    return Means(coefficients, rows, offset, grid.index, len(by), link, undo, title)


def _averaged(
    fitted: Fitted, coefficients: Coefficients, grid: Grid, name: str, rows: np.ndarray, offset: np.ndarray, undo: Any
) -> tuple[Coefficients, np.ndarray, np.ndarray]:
    """The links of the means over new groups, as coefficients of their own."""
    link, model = fitted.estimator.model.response.link, fitted.estimator.model
    if model.wide_blocks:
        raise ValueError("random='average' is not computed beside a fixed factor of very many levels.")
    request = Request.of(fitted, grid.table(), False, [name], True)
    function, extra = averaged(request, lambda p: undo(p[name]))
    ((key, variance),), eta = extra.items(), coefficients.values(np.nan_to_num(rows)) + offset
    apply: Any = {"mean": link.apply, "dispersion": np.log}.get(name, special.logit)
    at = lambda eta, more=0.0: apply(function({name: eta, key: variance.value + more}))
    slopes = (
        (at(eta + 1e-5) - at(eta - 1e-5))[:, None]
        / 2e-5
        * np.pad(rows, ((0, 0), (0, len(fitted.maximum.z) - rows.shape[1])))
    )
    slopes += (at(eta, 2e-6) - at(eta))[:, None] / 2e-6 * variance.coordinates
    own = Coefficients(coefficients.parameters, at(eta), Errors(np.nan_to_num(slopes) @ fitted.maximum.root))
    return own, np.where(np.isnan(rows).any(1, keepdims=True), np.nan, np.eye(len(eta))), np.zeros(len(eta))
