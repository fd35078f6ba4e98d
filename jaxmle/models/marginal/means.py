"""Marginal means and slopes, and their adjusted comparisons."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.families.links import Identity, Link, Logit
from jaxmle.formula.levels import locate
from jaxmle.models.inference.coefficients import Coefficients
from jaxmle.models.inference.degrees import KENWARD_ROGER
from jaxmle.models.inference.errors import Errors, Fitted
from jaxmle.models.inference.smooths import with_smooths
from jaxmle.models.inference.t_tests import t_quantile, t_tail
from jaxmle.models.inference.uncertainty import RegressionUncertainty
from jaxmle.models.marginal.grid import Grid
from jaxmle.models.marginal.response_means import inverse_slope, over_groups, whole_response
from jaxmle.models.marginal.simultaneous import dunnett, studentized, tukey
from jaxmle.models.predictions.expected import AVERAGE
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import choose, listing, nearest
from jaxmle.problem.options import require_flag
from jaxmle.results.adjustment import METHODS, adjust
from jaxmle.results.tables import Table
from jaxmle.results.wald import normal_quantile
from jaxmle.solver.solution import rows_of
from jaxmle.tracing.rowwise import rowwise
from jaxmle.tracing.settings import double_precision

MOST_COMPARISONS = 50_000
_RATIOS = ("log", "logit")  # the links under which a comparison is a ratio
_NOT_ESTIMABLE = "A blank row needs a coefficient that is aliased, as when a combination of levels never occurs."
_SCALES = "response", "link", "probability"
_TWO_SIDED = "two-sided"
_SIGNS = {_TWO_SIDED: 0, "greater": 1, "less": -1}


class _Testing(NamedTuple):
    """The options that say how comparisons are tested."""

    adjust: str | None
    level: float
    null: float | None
    alternative: str


@immutable(repr=False)
class Means:
    """Marginal means or slopes, as `fit.means()` and `fit.slopes()` return them.

    `table` lists them, and `pairs`, `versus` and `contrast` compare them. Under nested factors, only the combinations
    of levels that exist are shown.
    """

    _coefficients: Coefficients
    _rows: np.ndarray  # (means, coefficients): on the link's scale, the means are rows @ coefficients + offset
    _offset: np.ndarray
    _index: pd.Index
    _by: int  # how many leading levels of the index part the means into families of comparisons
    _exists: np.ndarray  # for each mean, whether its levels of nested factors go together
    _link: Link
    _title: str
    _notes: Sequence[str]

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Return a table of the estimates, their errors, and intervals of coverage `level`.

        What the design cannot estimate is NaN.
        """
        tests = self._tests(self._rows, self._offset, level)
        del tests["statistic"], tests["pvalue"]
        if self._link.name != "identity":
            with double_precision():
                undo, slope = rowwise(self._link.mean), abs(inverse_slope(self._link, tests["estimate"]))
                lower, upper = np.sort([undo(tests["lower"]), undo(tests["upper"])], 0)
                tests |= {"estimate": undo(tests["estimate"]), "stderr": slope * tests["stderr"]}
                tests |= {"lower": lower, "upper": upper}
        return self._table(tests, self._index, self._exists, f"{self._title}, with {100 * level:g}% intervals")

    @property
    def cov(self) -> Any:
        """The covariance of the estimates, as a table, or for many fits as an array with a matrix for each."""
        means, index = self._unlinked(True), self._index[self._exists]
        rows = means._rows[self._exists]
        root = means._coefficients.errors.restricted(np.nan_to_num(rows)).root
        root = root + 0 * means._tests(rows, np.zeros(()), 0.95)["stderr"][..., None]  # NaN where the table is
        return root @ root.mT if root.ndim > 2 else pd.DataFrame(root @ root.T, index, index)

    def pairs(
        self,
        adjust: str | None = "tukey",
        level: float = 0.95,
        *,
        difference: bool = False,
        null: float | None = None,
        alternative: str = _TWO_SIDED,
    ) -> pd.DataFrame:
        """Compare every pair within each level of `by`, as a difference, or under a log or logit link as a ratio.

        Args:
            adjust: How p-values and intervals allow for the number of comparisons within a level of `by`: `"tukey"`,
                `"holm"`, `"bonferroni"`, `"fdr"` or None. Intervals under `"holm"` and `"fdr"` are Bonferroni's.
            level: The coverage of the intervals.
            difference: Give differences on the scale of the response, such as risk differences, in place of ratios.
            null: The difference or ratio to test against, such as a margin of non-inferiority. The default is none.
            alternative: `"less"` or `"greater"` gives one-sided tests and intervals. Tukey's method has two sides.

        Returns:
            A DataFrame with a row for each pair, and its estimate, standard error, test and interval.
        """
        count = len(self._levels)
        if count * (count - 1) / 2 * len(self._index) / count > MOST_COMPARISONS:
            raise ValueError(
                f"{count:,} means have over {MOST_COMPARISONS:,} pairs. Use versus, or choose levels with at=."
            )
        if adjust == "dunnett" and count > 2:
            raise ValueError("Dunnett's method compares with one control. Use versus, or adjust='tukey'.")
        return self._unlinked(difference)._paired(
            list(combinations(range(count), 2)), _Testing(adjust, level, null, alternative)
        )

    def versus(
        self,
        control: Any,
        adjust: str | None = "dunnett",
        level: float = 0.95,
        *,
        difference: bool = False,
        null: float | None = None,
        alternative: str = _TWO_SIDED,
    ) -> pd.DataFrame:
        """Compare every other level with `control`, within each level of `by`.

        Args:
            control: A level of the factor, or a tuple of levels if the means are of several factors.
            adjust: `"dunnett"`, or any of the adjustments of `pairs`.
            level: The coverage of the intervals.
            difference: Give differences on the scale of the response, such as risk differences, in place of ratios.
            null, alternative: These are as in `pairs`.

        Returns:
            A DataFrame with a row for each comparison, and its estimate, standard error, test and interval.
        """
        levels = self._levels
        place = levels.get_indexer([control])[0] if levels.nlevels > 1 else locate(pd.Series([control]), levels)[0]
        if place < 0:
            raise ValueError(f"There is no level {control!r}. {nearest(control, levels.tolist())}")
        return self._unlinked(difference)._paired(
            [(k, place) for k in range(len(levels)) if k != place], _Testing(adjust, level, null, alternative)
        )

    def contrast(
        self,
        weights: Any,
        adjust: str | None = None,
        level: float = 0.95,
        *,
        difference: bool = False,
        null: float | None = None,
        alternative: str = _TWO_SIDED,
    ) -> pd.DataFrame:
        """Test weighted sums of the means, within each level of `by`. Under a log or logit link they are ratios.

        Args:
            weights: A weight for each level, in their order or in a dict by level; or a dict of such weights by label.
            adjust: `"holm"`, `"bonferroni"`, `"fdr"` or None, as in `pairs`.
            level: The coverage of the intervals.
            difference: Give differences on the scale of the response, such as risk differences, in place of ratios.
            null, alternative: These are as in `pairs`.

        Returns:
            A DataFrame with a row for each sum, and its estimate, standard error, test and interval.
        """
        if adjust in ("tukey", "dunnett"):
            raise ValueError(f"adjust={adjust!r} is for pairs of means. Use 'holm', 'bonferroni' or 'fdr'.")
        if isinstance(weights, Mapping | pd.Series):
            weights = {1: weights} if all(map(np.isscalar, dict(weights).values())) else weights
        else:
            weights = dict(enumerate(np.atleast_2d(weights), 1))
        matrix = np.array([self._weights(label, given) for label, given in weights.items()])
        return self._unlinked(difference)._compared(
            sparse.csr_array(matrix), list(map(str, weights)), _Testing(adjust, level, null, alternative)
        )

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    @property
    def _levels(self) -> pd.Index:
        """The labels of the means within one family."""
        if self._by < self._index.nlevels:
            return self._index.droplevel(list(range(self._by))).unique()
        return self._index[:1].unique()

    def _table(self, columns: dict[str, np.ndarray], index: pd.Index, exists: np.ndarray, title: str) -> pd.DataFrame:
        columns = {name: np.reshape(values, (-1, len(index)))[:, exists] for name, values in columns.items()}
        notes = [*self._notes, *[_NOT_ESTIMABLE] * bool(np.isnan(self._rows[self._exists]).any())]
        return Table.of(self._coefficients.frame(columns, index[exists]), title, notes)

    def _tests(self, rows: np.ndarray, offset: np.ndarray, level: float) -> dict[str, np.ndarray]:
        """The columns of a table for `rows @ coefficients + offset`. A row that is not estimable gives NaN."""
        is_unknown = np.isnan(rows).any(1)
        with double_precision():
            tests = self._coefficients.tests(np.nan_to_num(rows), level, -offset)
        tests |= {name: tests[name] + offset for name in ("estimate", "lower", "upper")}
        return {name: np.where(is_unknown, np.nan, values) for name, values in tests.items()}

    def _weights(self, label: Any, given: Any) -> np.ndarray:
        """One contrast's weight for each of `_levels`."""
        levels = self._levels.tolist()
        if isinstance(given, Mapping | pd.Series):
            if unknown := [level for level in dict(given) if level not in levels]:
                raise ValueError(f"There is no level {unknown[0]!r}. {nearest(unknown[0], levels)}")
            given = [given.get(level, 0.0) for level in levels]
        weights = np.asarray(given)
        if weights.shape != (len(levels),) or weights.dtype.kind not in "iuf" or not np.isfinite(weights).all():
            names = listing(list(map(repr, levels)))
            raise ValueError(f"Contrast {label!r} needs a number for each of {names}, but has {weights.tolist()}.")
        if not weights.any():
            raise ValueError(f"The weights of contrast {label!r} are all zero.")
        return weights * 1.0

    def _unlinked(self, is_wanted: bool) -> "Means":
        """If `is_wanted`, the same means with the link undone, and their errors by the delta method."""
        require_flag("difference", is_wanted)
        if not is_wanted or self._link.name == "identity":
            return self
        plain, known = self._coefficients, np.nan_to_num(self._rows)
        eta = plain.values(known) + self._offset
        with double_precision():
            slopes = np.nan_to_num(inverse_slope(self._link, eta))
            errors = plain.errors.restricted(slopes[..., None] * known)
            estimate = np.where(np.isnan(self._rows).any(1), np.nan, rowwise(self._link.mean)(eta))
        coefficients, rows, offset = _as_coefficients(plain, estimate, errors)
        return replace(self, _coefficients=coefficients, _rows=rows, _offset=offset, _link=Identity())

    def _paired(self, pairs: Sequence[tuple[int, int]], testing: _Testing) -> pd.DataFrame:
        """The table of comparisons of some `pairs` of positions among `_levels`."""
        if not pairs:
            raise ValueError("There is one mean in each group, and so nothing to compare. Name a factor in means().")
        levels, sign = self._levels.tolist(), "/" if self._link.name in _RATIOS else "-"
        spelled = [" ".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in levels]
        entries = np.tile([1.0, -1.0], len(pairs)), np.ravel(pairs), 2 * np.arange(len(pairs) + 1)
        weights = sparse.csr_array(entries, (len(pairs), len(levels)))
        return self._compared(weights, [f"{spelled[a]} {sign} {spelled[b]}" for a, b in pairs], testing)

    def _compared(self, weights: sparse.csr_array, names: list[str], testing: _Testing) -> pd.DataFrame:
        """The table of the comparisons `weights` (comparisons, `_levels`), adjusted within each family."""
        method, level, null, alternative = testing
        if method not in ("tukey", "dunnett", *METHODS, None):
            raise ValueError(f"adjust must be 'tukey', 'dunnett', 'holm', 'bonferroni', 'fdr' or None, not {method!r}.")
        normal_quantile(level)  # Refuses a bad level.
        sign, is_ratio = choose("alternative", alternative, _SIGNS), self._link.name in _RATIOS
        sides = 1 if sign else 2
        if sign and method == "tukey" and len(names) > 1:
            raise ValueError("Tukey's method is two-sided. For one side, use versus, or adjust='holm'.")
        if null is not None and not (isinstance(null, Real) and (0 if is_ratio else -np.inf) < float(null) < np.inf):
            raise ValueError(f"null must be {'a positive ratio' if is_ratio else 'a finite difference'}, not {null!r}.")
        shape = len(self._index) // weights.shape[1], len(names)  # families and comparisons
        of_all = sparse.kron(sparse.eye_array(shape[0]), weights, "csr")
        rows = of_all @ self._rows
        tests = self._tests(rows, of_all @ self._offset, level)
        tests["error"] = tests["stderr"] * self._coefficients.errors.widening(np.nan_to_num(rows), tests.get("df"))
        tests = {name: values.reshape(*values.shape[:-1], *shape) for name, values in tests.items()}
        error = tests.pop("error")
        df = tests.get("df", np.full(tests["pvalue"].shape, np.inf))
        if null is not None:
            tests["statistic"] -= (np.log(null) if is_ratio else null) / np.where(error, error, np.nan)
        against = sign * tests["statistic"] if sign else abs(tests["statistic"])
        tests["pvalue"] = sides * t_tail(df, against)
        counts = np.isfinite(tests["statistic"]).sum(-1, keepdims=True)
        critical = t_quantile(df, 1 - (1 - level) / sides / (np.maximum(counts, 1) if method else 1))
        if method in ("tukey", "dunnett"):
            for family, contrasts in enumerate(rows.reshape(*shape, -1)):
                if (is_known := ~np.isnan(contrasts).any(1)).sum() > 1:
                    tail = (
                        tukey(len(np.unique(weights[is_known].indices)))
                        if method == "tukey"
                        else dunnett(self._correlation(contrasts[is_known]), sides)
                    )
                    tests["pvalue"][..., family, :], critical[..., family, :] = studentized(
                        tail, against[..., family, :], df[..., family, :], level, sides
                    )
        else:
            tests["pvalue"] = adjust(tests["pvalue"], method)
        tests |= {
            "lower": tests["estimate"] - (np.inf if sign < 0 else critical * error),
            "upper": tests["estimate"] + (np.inf if sign > 0 else critical * error),
        }
        if is_ratio:
            tests |= {name: np.exp(tests[name]) for name in ("estimate", "lower", "upper")}
            tests["stderr"] = tests["stderr"] * tests["estimate"]
        labels = pd.Index(names * shape[0], name="contrast")
        if self._by:
            firsts = self._index[:: weights.shape[1]].repeat(len(names))
            labels = pd.MultiIndex.from_arrays([*map(firsts.get_level_values, range(self._by)), labels])
        what = {"log": "Ratios", "logit": "Odds ratios", "identity": "Differences"}.get(
            self._link.name, f"Differences on the {self._link.name} scale"
        )
        title = f"{what}, with {100 * level:g}% intervals" + f", adjusted by {method}" * bool(method)
        if sign or null is not None:
            relation = f"{alternative} than" if sign else "other than"
            title += f". The alternative is {relation} {int(is_ratio) if null is None else null:g}"
        return self._table(tests, labels, abs(of_all) @ ~self._exists == 0, title)

    def _correlation(self, rows: np.ndarray) -> np.ndarray:
        """The correlation of some contrasts' estimates. For many fits, it is the mean of their correlations."""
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
    """Compute `fit.means()`, or with `slope_of` `fit.slopes()`. `name` is their option `predictor`."""
    model, frame = errors.model, errors.model.frame
    if weights not in ("equal", "proportional") or scale not in _SCALES or random not in (False, AVERAGE):
        raise ValueError(
            "weights is 'equal' or 'proportional', scale is 'response', 'link' or 'probability', and random is False "
            "or 'average'."
        )
    by_level = scale == "probability" or (
        scale == "response" and name is None and model.response.has_predictor_per_level
    )
    if by_level and (name is not None or not model.response.is_categorical):
        raise ValueError("scale='probability' gives the chance of each level of an ordinal or multinomial response.")
    if name is None and len(frame.predictors) > 1 and not (model.response.is_numeric or by_level):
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
    grid = Grid(frame, [*by, *factors], dict(at or {}), weights == "proportional")
    coefficients = errors.coefficients(ddf)
    link = model.response.link_of(name) if scale == "response" else Identity()
    title = "Marginal means" if slope_of is None else f"Slopes in {slope_of}"
    notes = [f"{inner} is nested in {' and '.join(outers)}." for inner, outers in grid.nests.items()]
    index, exists = grid.index, grid.exists
    if by_level:
        levels = pd.Index(frame.response_levels, name=frame.response_name or "response")
        inner = index[np.tile(np.arange(len(index)), len(levels))]
        index = pd.MultiIndex.from_arrays(
            [levels.repeat(len(index)), *map(inner.get_level_values, range(inner.nlevels))]
        )
        link, exists = Logit(), np.tile(exists, len(levels))
    if counts_zeros or by_level:
        with double_precision():
            coefficients, rows, offset = _as_coefficients(coefficients, *_of_response(errors, grid, bool(random)))
        title += " of each level's chance" if by_level else " of the whole response"
        is_averaged = random and frame.is_mixed
    else:
        rows, offset = _weights(errors, grid, name, slope_of)
        if predictor.syntax.smooths:
            if errors.method(ddf) == KENWARD_ROGER:
                raise ValueError("Kenward and Roger's method is for coefficients, and these means read a smooth.")
            of_smooths = [grid.penalized_rows(p, slope_of) * (key == name) for key, p in frame.predictors.items()]
            with double_precision():
                coefficients, rows = with_smooths(coefficients, errors.fitted(ddf)), np.hstack([rows, *of_smooths])
        if is_averaged := random and link.name != "identity" and predictor.is_mixed:
            eta = coefficients.values(np.nan_to_num(rows)) + offset
            with double_precision():
                estimate, root = over_groups(errors.fitted(), grid, name, link, eta, rows)
            coefficients, rows, offset = _as_coefficients(coefficients, estimate, root)
    title += ", averaged over the random effects" * bool(is_averaged)
    return Means(coefficients, rows, offset, index, len(by) + by_level, exists, link, title, notes)


def _weights(
    errors: RegressionUncertainty, grid: Grid, name: str, slope_of: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each mean's or slope's weights on the basis coefficients, NaN if it is not estimable, and its offset."""
    model, predictor = errors.model, errors.model.frame.predictors[name]
    columns, offset = grid.rows(predictor, slope_of)
    if model.response.has_baseline:  # It holds the intercept, and the effect of any aliased column that varies.
        columns[:, 0] = np.nan if np.ptp(columns[:, predictor.fixed.aliased], axis=0).any() else 0.0
    weights = predictor.fixed.of_columns(columns)
    rows = errors.parameters.placed(name, np.nan_to_num(weights))
    rows = rows if isinstance(rows, np.ndarray) else rows.toarray()
    if model.response.has_thresholds and slope_of is None:  # The latent scale, from the mean of the thresholds.
        rows[:, model.spans.thresholds] = -1 / (model.response.thresholds + 1)
    rows[np.isnan(weights).any(1) | ~grid.exists] = np.nan
    return rows, offset


def _of_response(errors: RegressionUncertainty, grid: Grid, is_averaged: bool) -> tuple[np.ndarray, np.ndarray]:
    """The link of each mean of the whole response, or of a level's chance, and a root of their covariance."""
    if errors.labels is None:
        (eta,), (root,) = whole_response([errors.fitted()], grid, is_averaged)
        return eta, root
    members = [Fitted(errors.solver(), rows_of(errors.solution, k)) for k in range(len(errors.labels))]
    eta, root = whole_response(members, grid, is_averaged)
    return np.where(errors.solution.converged[:, None], eta, np.nan), root


def _as_coefficients(
    plain: Coefficients, estimate: np.ndarray, errors: Errors | np.ndarray
) -> tuple[Coefficients, np.ndarray, np.ndarray]:
    """Treat estimates as coefficients, with rows and offsets that pick each. `errors` may be a covariance's root."""
    count = estimate.shape[-1]
    is_unknown = np.isnan(estimate).reshape(-1, count).all(0)
    if not isinstance(errors, Errors):
        errors = (
            plain.errors.derived(errors) if isinstance(plain.errors, Errors) else Errors(errors, None, plain.errors.df)
        )
    known = np.where(is_unknown, 0.0, estimate)
    coefficients = Coefficients(plain.parameters, known, errors, labels=plain.labels, is_derived=True)
    return coefficients, np.where(is_unknown[:, None], np.nan, np.eye(count)), np.zeros(count)
