"""Wald inference on the coefficients of a formula: tables, contrasts and tests of terms.

Everything is computed in the designs' orthonormal bases, where nothing cancels, and named in the user's.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse, special

from jaxmle.formula.hypotheses import read_hypotheses
from jaxmle.inference.leverage import MOST_MISSED
from jaxmle.models.inference.errors import Errors, Weights, WideErrors
from jaxmle.models.inference.large_terms import wald_statistic
from jaxmle.models.inference.t_tests import f_tail, t_columns
from jaxmle.models.inference.terms import type_three, type_two
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import qr_triangle
from jaxmle.problem.messages import listing
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.general.limits import Limits
from jaxmle.results.tables import Table

# For a term of more columns than this, with those that contain it, their covariance is not formed.
MOST_TESTED = 2500
# From so many on, that is also the quicker way.
_MOST_PLAIN = 200
# The reasons for which a test is left blank.
_SPANNED = "the other terms span its columns"
_SINGULAR = "its covariance is singular, as when a sandwich has too few clusters"
_AT_LIMIT = "a coefficient is infinite or undetermined"
_FAILED = "there is no maximum"
_HELD = "a coefficient is fixed"
# The share of a combination that may lie outside the held directions by rounding alone.
_ROUNDING = 1e-12


@immutable()
class Coefficients:
    """The estimates and errors of the basis coefficients, and the Wald tests that follow from them.

    Methods take `rows` of weights on those coefficients, one row for each linear combination. `parameters.transform`
    holds the rows that give the user's coefficients. With `labels`, arrays have a leading axis of responses. A
    coefficient is "held" if `fix=` gave it a value.
    """

    parameters: Parameters
    estimate: np.ndarray
    errors: Errors | WideErrors
    limits: Limits | None = None
    labels: pd.Index | None = None
    is_derived: bool = False  # `estimate` holds functions of the coefficients, such as means, so none is held
    binding: np.ndarray | None = None  # how many inequalities bind, if the fit has any conditions

    @property
    def names(self) -> list[str]:
        return self.parameters.coefficient_names

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """The user's coefficients with their tests and intervals. An aliased one is NaN, and a held one has no test."""
        tests, aliased = self.tests(self.parameters.transform, level), self.parameters.aliased
        if (is_held := self.parameters.is_held).any():
            held = np.array([self.parameters.model.fix.get(name, 0.0) for name in self.names])
            exact: dict[str, Any] = {"estimate": held, "stderr": 0.0, "lower": held, "upper": held}
            tests = {name: np.where(is_held, exact.get(name, np.nan), values) for name, values in tests.items()}
        return self.frame({name: np.where(aliased, np.nan, values) for name, values in tests.items()}, self.names)

    def values(self, rows: Weights) -> np.ndarray:
        """`rows @ estimate`, where an entry at a limit matters only to the rows that use it."""
        at_limit = np.isinf(self.estimate)
        values = (rows @ np.where(at_limit, 0.0, self.estimate).T).T
        if at_limit.any():
            direction = (rows @ (np.sign(self.estimate) * at_limit).T).T
            values = np.where((abs(rows) @ at_limit.T).T > 0, np.copysign(np.inf, direction), values)
        return self._marked(rows, values)

    def tests(self, rows: Weights, level: float = 0.95, null: Any = 0.0) -> dict[str, np.ndarray]:
        """The columns of a table for `rows @ estimate`, each tested against `null`."""
        estimate = self.values(rows)
        with np.errstate(divide="ignore", invalid="ignore"):
            stderr = np.where(np.isfinite(estimate), self.errors.stderr(rows), np.nan)
            if self.binding is not None:  # As on any edge, what a binding inequality settles has no standard error.
                stderr = np.where(self.is_settled(rows), np.where(self.binding[..., None] > 0, np.nan, 0.0), stderr)
            df = self.errors.degrees(rows) if self.errors.has_degrees else None
            stderr = np.where(self._is_held(rows), 0.0, stderr)
            return t_columns(estimate, stderr, df, level, null, self.errors.widening(rows, df))

    def contrast(self, hypotheses: Any, joint: bool = False, level: float = 0.95) -> pd.DataFrame:
        """A table of tests of linear hypotheses about the user's coefficients: a row for each, or one if `joint`."""
        labels, weights, null = read_hypotheses(hypotheses, self.names)
        if (needed := self.parameters.aliased & weights.any(axis=0)).any():
            raise ValueError(f"The coefficient {self.names[needed.argmax()]!r} is aliased, so it cannot be tested.")
        if not joint:
            table = self.frame(self.tests(weights @ self.parameters.transform, level, null), labels)
            return Table.of(
                table, f"Wald {'t' if self.errors.has_degrees else 'z'} tests, with {100 * level:g}% intervals"
            )
        independent = _independent(weights, null)
        test = self._joint_test(weights[independent] @ self.parameters.transform, null[independent])
        notes = _blank_notes({"the hypotheses": test.pop("why_blank")})
        return Table.of(self.frame(test, ["joint"]), f"Joint Wald {self._joint_name} test", notes)

    def anova(self, type: int = 2) -> pd.DataFrame:
        """A test of each term, given the others that do not contain it (type 2), or given all the others (type 3)."""
        if type not in (2, 3):
            raise ValueError(f"type must be 2 or 3, not {type!r}.")
        model = self.parameters.model
        tested_rows: dict[str, list[Weights]] = defaultdict(list)
        containing_rows: dict[str, list[Weights]] = defaultdict(list)
        for name, predictor in model.frame.predictors.items():
            for term, tested, containing in (type_two if type == 2 else type_three)(predictor.fixed):
                if any(term == smooth.name for smooth in predictor.syntax.smooths):  # Its test is in `smooths()`.
                    continue
                # A term of a multinomial has no effect if it has none on any level.
                label = term if model.response.has_predictor_per_level else predictor.prefix + term
                tested_rows[label].append(self.parameters.placed(name, tested))
                containing_rows[label] += [self.parameters.placed(name, rows) for rows in containing]
        terms = list(tested_rows)
        tests = [self._test_of_term(tested_rows[term], containing_rows[term]) for term in terms]
        names, batch = ["statistic", "df", *["den_df"] * self.errors.has_degrees, "pvalue"], self.estimate.shape[:-1]
        columns: dict[str, Any] = {
            name: np.stack([np.broadcast_to(test[name], batch) for test in tests], -1) if tests else []
            for name in names
        }
        notes = _blank_notes({term: test["why_blank"] for term, test in zip(terms, tests, strict=True)})
        return Table.of(self.frame(columns, terms), f"Type {'I' * type} Wald {self._joint_name} tests", notes)

    def frame(self, columns: Mapping[str, Any], names: Any) -> pd.DataFrame:
        """A table of `columns`, each in shape (..., names). Many fits are indexed by their label and then the name."""
        index = names if isinstance(names, pd.Index) else pd.Index(names, name="name")
        if self.labels is not None:
            outer = self.labels.to_flat_index().repeat(len(index))
            inner = index[np.tile(np.arange(len(index)), len(self.labels))]
            index = pd.MultiIndex.from_arrays([outer, *(inner.get_level_values(k) for k in range(inner.nlevels))])
        return pd.DataFrame({name: np.ravel(values) for name, values in columns.items()}, index)

    @property
    def _joint_name(self) -> str:
        return "F" if self.errors.has_degrees else "chi-square"

    @cached_property
    def _held(self) -> np.ndarray:
        """Orthonormal columns that span the combinations of the dense basis coefficients that are held."""
        return np.linalg.qr(self.parameters.dense_transform[self.parameters.is_held].T)[0]

    def _estimated(self, rows: np.ndarray) -> np.ndarray:
        """The part of each combination that is orthogonal to the held ones."""
        dense = rows[..., : self.parameters.dense]
        return np.concatenate([dense - dense @ self._held @ self._held.T, rows[..., self.parameters.dense :]], -1)

    def is_settled(self, rows: Weights) -> Any:
        """Whether the fit's conditions leave each combination no error but that of rounding."""
        if self.binding is None:
            return False
        root, reads_levels = (
            self.errors.root if isinstance(self.errors, Errors) else self.errors.fitted.maximum.root,
            False,
        )
        if self.parameters.model.wide_blocks and not self.is_derived:  # No condition reaches a wide factor's levels.
            count, rows = self.parameters.dense, sparse.csr_array(rows)
            root, rows, reads_levels = root[..., :count, :], rows[:, :count].toarray(), abs(rows[:, count:]).sum(1) > 0
        size = abs(rows).sum(-1) * abs(root).max((-2, -1), initial=0)[..., None]
        return (Errors(root).stderr(rows) <= _ROUNDING * size) & np.logical_not(reads_levels)

    def _is_held(self, rows: Weights) -> Any:
        """Whether the held values alone settle each combination."""
        if self.is_derived or not self.parameters.is_held.any():
            return False
        if sparse.issparse(rows):
            is_dense = abs(rows[:, self.parameters.dense :]).sum(1) == 0
            return is_dense & self._is_held(rows[:, : self.parameters.dense].toarray())
        return abs(self._estimated(rows)).max(-1) < _ROUNDING * abs(rows).max(-1)

    def _marked(self, rows: Weights, values: Any) -> Any:
        """`values`, with those combinations marked that a limit of the fit makes infinite or undetermined."""
        if self.limits is None:
            return values
        dense = rows[..., : self.parameters.dense]
        root = self.errors.root if isinstance(self.errors, Errors) else self.errors.fitted.maximum.root
        return self.limits.mark(dense.toarray() if sparse.issparse(dense) else dense, values, root)

    def _test_of_term(self, tested: list[Weights], containing: list[Weights]) -> dict[str, Any]:
        """Test a term, by the combinations of all these rows that are uncorrelated with the `containing` ones.

        Those combinations are made orthonormal, since Satterthwaite's joint degrees of freedom would otherwise depend
        on how the factors are coded.
        """
        count, others = sum(rows.shape[0] for rows in tested), sum(rows.shape[0] for rows in containing)
        if not count:
            return _blank(count, _SPANNED)
        model = self.parameters.model
        # Conjugate gradients give the same test far sooner, where all contrasts have the same degrees of freedom.
        is_plain = not (model.fix or self.limits) and not (
            isinstance(self.errors, WideErrors) and self.errors.is_satterthwaite and (model.effects or model.residual)
        )
        if model.wide_blocks and count + others > (min(_MOST_PLAIN, MOST_TESTED) if is_plain else MOST_TESTED):
            stacks = (sparse.vstack([tested[0][:0], *rows], "csr") for rows in (tested, containing))
            test = self._test_of_large_term(*stacks)
            if count + others > MOST_TESTED or test["why_blank"] in ("", _SINGULAR):
                return test
        stack = np.vstack([rows.toarray() if sparse.issparse(rows) else rows for rows in (*containing, *tested)])
        if self.parameters.is_held.any():  # A held column is an offset, so it is not tested, and not adjusted for.
            spanned = [
                linalg.svd(self._estimated(self._orthonormal(part)[0]), False) for part in (stack[:others], stack)
            ]
            adjusted_for, whole = (directions[lengths > 1e-9] for _, lengths, directions in spanned)
            if len(whole) < len(adjusted_for) + count:
                return _blank(count, _HELD)
            stack, others = np.vstack([adjusted_for, stack[others:]]), len(adjusted_for)
        stack = self._orthonormal(stack)[0]
        estimate, errors = self._finite @ stack.T, self.errors.restricted(stack)
        rows = np.eye(len(stack))[others:]
        if others:
            root = np.nan_to_num(errors.root)
            rows = rows - root[..., others:, :] @ np.linalg.pinv(root[..., :others, :]) @ np.eye(len(stack))[:others]
            rows = np.linalg.qr(rows.mT)[0].mT
        return self._tested((rows @ estimate[..., None])[..., 0], errors.restricted(rows), rows @ stack)

    def _test_of_large_term(self, tested: Weights, containing: Weights) -> dict[str, Any]:
        """Test a term without forming its covariance.

        The denominator's degrees of freedom are those of the term's most significant contrast.
        """
        count, errors = tested.shape[0], self.errors
        if not isinstance(errors, WideErrors):
            return _blank(count, _FAILED)
        if (sandwich := errors.fitted.wide_scores) and sandwich.scores.shape[0] <= count:
            return _blank(count, _SINGULAR)
        if not np.isfinite(self.values(tested)).all():
            return _blank(count, _AT_LIMIT)
        statistic, contrast = wald_statistic(errors, self._finite, tested, containing)
        if np.isnan(statistic):
            return _blank(count, "its covariance is singular or nearly so")
        test = {"statistic": statistic, "df": float(count), "pvalue": special.chdtrc(count, statistic), "why_blank": ""}
        if not errors.has_degrees:
            return test
        den_df = np.squeeze(errors.degrees(contrast[None] if contrast.any() else tested[[0]]))
        return test | {
            "statistic": statistic / count,
            "den_df": den_df,
            "pvalue": f_tail(count, den_df, statistic / count),
        }

    def _joint_test(self, rows: np.ndarray, null: np.ndarray) -> dict[str, Any]:
        """The test that `rows @ estimate` equals `null`, where the rows are linearly independent."""
        directions, mixing = self._orthonormal(rows)
        if self.parameters.is_held.any() and linalg.svdvals(self._estimated(directions)).min() < 1e-9:
            return {
                name: np.broadcast_to(value, self.estimate.shape[:-1])
                for name, value in _blank(len(rows), _HELD).items()
            }
        gap = np.linalg.solve(mixing.T, (self._finite @ rows.T - null)[..., None])[..., 0]
        # As in lmerTest, Satterthwaite's degrees of freedom depend on how the hypotheses are written.
        is_as_written = self.errors.has_degrees and isinstance(self.errors, Errors) and self.errors.plain is None
        written = self.errors.restricted(rows / abs(rows).max()) if is_as_written else None
        test = self._tested(gap, self.errors.restricted(directions), rows, written)
        return {name: np.broadcast_to(values, self.estimate.shape[:-1]) for name, values in test.items()}

    def _orthonormal(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Q and R, where `rows` is R' Q. Q is orthonormal once the wide columns, in the user's units, are scaled."""
        spread = np.ones(self.parameters.count)
        for name, predictor in self.parameters.model.frame.predictors.items():
            if wide := (design := predictor.fixed).wide:
                is_estimated = ~design.encoding.is_dense & ~wide.aliased
                spread[self.parameters.places[name][design.width :]] = wide.spread[is_estimated]
        directions, mixing = np.linalg.qr((rows / spread).T)
        return directions.T * spread, mixing

    @property
    def _finite(self) -> np.ndarray:
        return np.where(np.isinf(self.estimate), 0.0, self.estimate)

    def _tested(
        self, gap: np.ndarray, errors: Errors, rows: np.ndarray, written: Errors | None = None
    ) -> dict[str, Any]:
        """The joint Wald test that some combinations are zero, as its row of a table and the reason for any blank.

        `gap` (..., hypotheses) holds their estimates, and `errors` their errors. `rows` span them, and show whether
        they use a coefficient that is at a limit. Their errors as `written`, if given, set the denominator's df.
        """
        count, root = gap.shape[-1], np.nan_to_num(errors.root)
        triangle = qr_triangle(np.concatenate([root.mT, np.zeros((*gap.shape[:-1], count, count))], -2))
        # A sandwich from few clusters is singular, and cannot test as many hypotheses as it has coefficients.
        is_singular = (abs(np.diagonal(triangle, 0, -2, -1)) <= 1e-6 * np.linalg.norm(triangle, axis=-2)).any(-1)
        triangle = np.where(is_singular[..., None, None], np.eye(count), triangle)
        at_limit = (np.isinf(self.estimate) & (abs(rows) > 1e-12).any(-2)).any(-1)
        at_limit = at_limit | np.any(self._marked(rows, 0.0) != 0, -1 if self.limits else None)
        has_failed = np.isnan(gap).any(-1) | np.isnan(errors.root).all((-2, -1))
        why_blank = np.select([has_failed, at_limit, is_singular], [_FAILED, _AT_LIMIT, _SINGULAR], "")
        whitened = np.linalg.solve(triangle.mT, gap[..., None])
        statistic = np.where(why_blank != "", np.nan, (whitened**2).sum((-2, -1)))
        test: dict[str, Any] = {"statistic": statistic, "df": float(count), "why_blank": why_blank}
        if not errors.has_degrees:
            return test | {"pvalue": special.chdtrc(count, statistic)}
        den_df, scale = errors.joint_degrees()
        statistic, den_df = statistic * scale / count, written.joint_degrees()[0] if written else den_df
        test |= {"statistic": statistic, "den_df": den_df, "pvalue": f_tail(count, den_df, statistic)}
        if errors.adjusted is None:
            return test
        # Kenward and Roger's test takes over if, by its account, this one would reject too often at 5%.
        other = self._tested(gap, errors.adjusted, rows)
        with np.errstate(invalid="ignore", divide="ignore"):
            critical = special.fdtri(count, np.minimum(den_df, 1e10), 0.95) * other["statistic"] / statistic
        is_liberal = f_tail(count, other["den_df"], critical) > MOST_MISSED
        return test | {
            name: np.where(is_liberal, other[name], test[name]) for name in ("statistic", "den_df", "pvalue")
        }


def _blank(count: int, reason: str) -> dict[str, Any]:
    return {"statistic": np.nan, "df": float(count), "den_df": np.nan, "pvalue": np.nan, "why_blank": reason}


def _blank_notes(reasons: Mapping[str, Any]) -> list[str]:
    """A note for each reason that some tests are blank. `reasons` has, by test, a string for each response."""
    names = defaultdict(list)
    for name, by_response in reasons.items():
        for reason in filter(None, np.unique(by_response).tolist()):
            names[reason].append(name)
    return [f"A test of {listing(blank)} is blank where {reason}." for reason, blank in names.items()]


def _independent(weights: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Which hypotheses to keep so that none follows from the others."""
    scale = np.abs(weights).max(axis=1, keepdims=True)
    rank = np.linalg.matrix_rank(weights / scale)
    values = null[:, None] / scale
    if np.linalg.matrix_rank(np.hstack([weights / scale, values / (np.abs(values).max() or 1.0)])) > rank:
        raise ValueError("The hypotheses contradict each other.")
    return np.sort(linalg.qr((weights / scale).T, mode="r", pivoting=True)[1][:rank])
