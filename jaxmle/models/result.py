"""What one fit of a regression shares with many: its coefficients, their tests, and its variances."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self, cast

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.inference.columns import NOT_READ
from jaxmle.inference.ends import Work
from jaxmle.inference.nesting import spans
from jaxmle.inference.record import Identity, Mark, mark
from jaxmle.models.coefficients import Coefficients
from jaxmle.models.degrees import KENWARD_ROGER, KNAPP_HARTUNG, SATTERTHWAITE, Z, read_ddf, with_errors
from jaxmle.models.errors import Errors, Fitted, WideErrors, WideScores
from jaxmle.models.kenward_roger import as_errors, kenward_roger
from jaxmle.models.means import Means, marginal_means
from jaxmle.models.nesting import why_not_nested
from jaxmle.models.surfaces import on_surfaces
from jaxmle.numerics.arrays import Array
from jaxmle.problem.messages import choose
from jaxmle.problem.options import require_flag
from jaxmle.problem.pickling import can_pickle, picklable
from jaxmle.regression.linear import LinearEstimator
from jaxmle.regression.maximum import Maximum, Method, Responses, rows_of
from jaxmle.regression.parameters import Component, Parameters, Point
from jaxmle.regression.solve import Estimator, estimator_of, own_response
from jaxmle.regression.specification import Specification
from jaxmle.results.adjustment import adjusted
from jaxmle.results.estimated import MOST_IN_COV, Estimated, frozen
from jaxmle.results.estimates import Estimates
from jaxmle.results.wald import exponentiated
from jaxmle.tracing.settings import double_precision


def basis_coefficients(parameters: Parameters, maximum: Maximum) -> tuple[np.ndarray, np.ndarray]:
    """Their estimates, and their share of the errors of the coordinates."""
    estimate, root = maximum.at_edges[..., : parameters.dense], maximum.root[..., : parameters.dense, :]
    if maximum.wide is None or maximum.wide_root is None:
        return estimate, root
    return np.concatenate([estimate, maximum.wide], -1), np.concatenate([root, maximum.wide_root], -2)


def components_of(parameters: Parameters, maximum: Maximum) -> tuple[list[Component], np.ndarray]:
    """With the variance that each coefficient has beside its spread."""
    (estimate, root), transform = basis_coefficients(parameters, maximum), parameters.transform
    with np.errstate(all="ignore"):
        values = Coefficients(parameters, estimate, Errors(root), maximum.limits).values(transform)
        values, spread = np.where(parameters.aliased, np.nan, values), np.moveaxis(root, -1, 0)
        spread = (
            (transform @ spread.reshape(-1, parameters.count).T).T.reshape(*spread.shape[:-1], -1)
            if parameters.count
            else spread[..., :0] @ transform.T
        )
        more = (
            0 * values
            if maximum.wide_variance is None
            else (transform[:, parameters.dense :].power(2) @ maximum.wide_variance.T).T
        )
        return parameters.components(Point.of(maximum), values, np.where(np.isfinite(values), spread, np.nan)), more


def estimates_of(
    parameters: Parameters, components: list[Component], more: np.ndarray, maximum: Maximum, nobs: Any
) -> Estimates:
    stderr, first = [], 0
    for own in components:
        assert own.spread is not None
        scale = abs(own.spread).max(0, initial=np.finfo(float).tiny)  # Keeps the variance finite in extreme units.
        stderr.append(scale * np.linalg.norm(own.spread / scale, axis=0))
    for path, (names, _) in parameters.coefficients.items() if maximum.wide is not None else ():
        k = [own.path for own in components].index((path,))
        stderr[k] = np.sqrt(stderr[k] ** 2 + more[..., first : (first := first + len(names))])
    lower, upper = ([np.broadcast_to(own.limits[end], own.values.shape) for own in components] for end in (0, 1))
    nobs, values = np.broadcast_to(nobs, maximum.status.shape), [own.values for own in components]
    return Estimates(
        values, stderr, lower, upper, None, maximum.loglik, nobs, maximum.status, maximum.steps, maximum.cause
    )._replace(nodes=maximum.nodes)


@dataclass(frozen=True, eq=False, repr=False)
class RegressionResult(Estimated):
    """It holds its model and so its data, and can always fit them again.

    `ddf` is `"z"`; in a linear model `"satterthwaite"`, the default, or `"kenward-roger"`; or in a meta-analysis with
    a random term `"knapp-hartung"`, its default.
    """

    model: Specification = field(kw_only=True)
    _options: Method = field(kw_only=True)
    _maximum: Maximum = field(kw_only=True)  # its errors are without Knapp and Hartung's factor
    _wide_scores: WideScores | None = field(default=None, kw_only=True)

    @property
    def coef(self) -> Any:
        """The coefficients of every predictor by name, NaN where aliased. Many fits have a row per response."""
        names = self._parameters.coefficient_names
        leaves = dict(zip((own.path for own in self._components), self._estimates.values, strict=True))
        values = np.concatenate([leaves[path,] for path in self._parameters.coefficients], -1)
        return pd.Series(values, names) if values.ndim == 1 else pd.DataFrame(values, self._batch_labels, names)

    @property
    def sigma(self) -> Any:
        """The residual standard deviation of a row of weight 1, or the family's `size`, `precision`, `phi` or `shape`.

        For a gamma it is the coefficient of variation, and for a quasi family the root of the dispersion. It is 1 for
        a family that has none, and NaN where `dispersion=` makes it differ by row.
        """
        ones, family = np.ones_like(self.loglik), getattr(self.model.response, "family", None)
        if family is not None and "dispersion" in self.model.frame.predictors:
            return ones * np.nan
        if self._maximum.dispersion is not None:
            return np.sqrt(self._maximum.dispersion)
        name = family.extra[0] if family and family.extra else "sigma"
        return self.params[name] ** (-0.5 if self._family == "gamma" else 1) if name in self.params else ones * 1.0

    @property
    def reml(self) -> bool:
        """Whether the coefficients were integrated out."""
        return bool(self._options.reml)

    @property
    def kept(self) -> np.ndarray:
        """Which rows of the data were fitted."""
        self.model.frame.require_rows()
        return frozen(self.model.frame.kept)

    def table(
        self, level: float = 0.95, *, ddf: str | None = None, exponentiate: bool = False, adjust: str | None = None
    ) -> pd.DataFrame:
        """The coefficients, with standard errors, Wald tests of zero and Wald intervals: t where the model allows.

        A fit with `predictor` lists its other parameters too.

        Args:
            exponentiate: Give odds or rate ratios, with their errors and intervals.
            adjust: Correct the p-values by `"fdr"`, `"holm"` or `"bonferroni"`: of many fits, across the responses.
        """
        table = (
            Estimated.table(self._tested_by(ddf), level)
            if self._family is None
            else self._each(lambda own: own._coefficients(ddf).table(level))
        )
        return adjusted(exponentiated(table, exponentiate), adjust, self._batch_labels)

    def confint(
        self,
        level: float = 0.95,
        method: str | None = None,
        *,
        names: str | Sequence[str] | None = None,
        ddf: str | None = None,
    ) -> pd.DataFrame:
        """Intervals for the coefficients, the family's parameters, the standard deviations and the correlations.

        By default and by `"wald"`, those of the coefficients are `table()`'s. The default for a parameter near its
        limit comes from the criterion that was maximized. A `"profile"` is of the likelihood, even after REML.
        """
        if ddf is not None and method in ("profile", "percentile"):
            raise ValueError(f"ddf is for Wald intervals, so it does not go with method={method!r}.")
        ends = super(RegressionResult, self._tested_by(ddf)).confint(level, method, names=names)
        has_degrees = self.model.is_linear or self._maximum.dispersion is not None
        if has_degrees and (
            method == "wald" or not (method or (self._replicate_of and self._batch_labels is not None))
        ):
            own, count = (
                self.table(level, ddf=ddf)[["lower", "upper"]].to_numpy(),
                len(self._parameters.coefficient_names),
            )
            own, chosen = own.reshape(self.loglik.size, count, 2), np.array(self._chosen(names))
            ends.loc[np.tile(chosen < count, len(own))] = own[:, chosen[chosen < count]].reshape(-1, 2)
        return ends

    def contrast(
        self,
        hypotheses: Any,
        *,
        joint: bool = False,
        level: float = 0.95,
        ddf: str | None = None,
        adjust: str | None = None,
    ) -> pd.DataFrame:
        """Wald tests of linear hypotheses, such as `"a - b = 0"` or a list of them, singly or jointly."""
        require_flag("joint", joint)
        return adjusted(
            self._each(lambda own: own._coefficients(ddf).contrast(hypotheses, joint, level)),
            adjust,
            self._batch_labels,
        )

    def anova(self, type: int = 2, *, ddf: str | None = None, adjust: str | None = None) -> pd.DataFrame:
        """A Wald test of each term, given the others that do not contain it, or given all (`type=3`)."""
        return adjusted(self._each(lambda own: own._coefficients(ddf).anova(type)), adjust, self._batch_labels)

    def means(
        self,
        factors: Any = (),
        by: Any = (),
        *,
        at: Any = None,
        weights: str = "equal",
        scale: str = "response",
        random: Any = False,
        predictor: str | None = None,
        ddf: str | None = None,
    ) -> Means:
        """Marginal means for the levels of one factor or several, within each level of `by`.

        Args:
            at: A value, or a list of them, for any column. Other numbers are held at their means.
            weights: How the other factors are averaged: `"equal"`, or `"proportional"` to their rows.
            scale: `"link"` leaves the link as it is.
            random: `"average"` averages the expected response over the random effects, which are otherwise zero.
            predictor: The name of a predictor other than the first, such as `"zero_inflation"`.
        """
        return marginal_means(self, ddf, factors, by, at, weights, scale, random, predictor, None)

    def slopes(
        self,
        variable: str,
        factors: Any = (),
        by: Any = (),
        *,
        at: Any = None,
        weights: str = "equal",
        predictor: str | None = None,
        ddf: str | None = None,
    ) -> Means:
        """The slopes of a predictor in a numeric `variable`, averaged as in `means`."""
        return marginal_means(self, ddf, factors, by, at, weights, "link", False, predictor, variable)

    def __getstate__(self) -> dict[str, Any]:
        """A likelihood, a kind or a penalty of the user's may be lost, and then the default intervals are kept."""
        state = {own.name: getattr(self, own.name) for own in fields(self)}
        if self._family is None or self._has_unpicklable_kind:
            state |= self._intervals_to_pickle()
        return state | {"_options": self._options._replace(penalty=picklable(self._options.penalty, "the penalty"))}

    @property
    def _has_unpicklable_kind(self) -> bool:
        return not all(can_pickle(kind.correlation) for kind in self.model.kinds.values())

    @classmethod
    def _parts(
        cls, model: Specification, options: Method, maximum: Maximum, nobs: Any = None
    ) -> tuple[Any, Estimates, bool]:
        """The layout, the estimates, and whether they are penalized."""
        parameters, maximum = Parameters(model), with_errors(model, maximum)[0]
        components, more = components_of(parameters, maximum)
        with np.errstate(all="ignore"):
            found = estimates_of(parameters, components, more, maximum, model.frame.nobs if nobs is None else nobs)
        return parameters.layout(components), found, options.firth or options.penalty is not None

    @cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self.model)

    @cached_property
    def _components(self) -> list[Component]:
        return components_of(self._parameters, with_errors(self.model, self._maximum)[0])[0]

    @cached_property
    def _estimator(self) -> Estimator:
        return estimator_of(self.model, self._rule)

    @property
    def _rule(self) -> Method:
        """The options, with the quadrature that was used in place of the default. Of many fits, their finest."""
        nodes = self._maximum.nodes
        return self._options if nodes is None else self._options.by_rule(int(nodes.max(initial=1)))

    @property
    def _batch_labels(self) -> pd.Index | None:
        return None

    @property
    def _own_responses(self) -> Responses:
        return own_response(self.model)

    def _members(self) -> Sequence[Any]:
        """The single fits."""
        return [self]

    def _each(self, table: Any) -> pd.DataFrame:
        """A table of all the fits at once, or where their errors are not arrays, of each in turn."""
        if self._batch_labels is None or not self.model.wide_blocks:
            return table(self)
        return pd.concat(list(map(table, self._members())), keys=self._batch_labels.to_flat_index())

    def _coefficients(self, ddf: str | None = None) -> Coefficients:
        method = read_ddf(self.model, ddf, bool(self._sandwich_note))
        maximum, df = with_errors(self.model, self._maximum, method)[0], self._fixed_df(method)
        estimate, root = basis_coefficients(self._parameters, maximum)
        estimate = np.where(maximum.converged[..., None] | (self._batch_labels is None), estimate, np.nan)
        is_satterthwaite = method == SATTERTHWAITE and df is None
        errors: Errors | WideErrors = Errors(root, maximum.cov_spread if is_satterthwaite else None, df)
        if maximum.wide_variance is not None and maximum.converged:
            errors = WideErrors(self._fitted_by(method), self._parameters.dense, df, is_satterthwaite)
        if method == KENWARD_ROGER:
            errors = as_errors(Errors(root), *self._kenward_roger)
        return Coefficients(self._parameters, estimate, errors, maximum.limits, self._batch_labels)

    def _fixed_df(self, method: str | None) -> Any:
        """The degrees of freedom that all tests of the coefficients share, if they do; None for z tests too."""
        if method == Z:
            return None
        if self._cluster_df is not None:
            return self._cluster_df
        is_robust_linear = self.model.is_linear and self._sandwich_note
        if method == KNAPP_HARTUNG or is_robust_linear or self._maximum.dispersion is not None:
            return self.model.frame.nobs - self.model.frame.mean.fixed.rank
        return None

    def _tested_by(self, ddf: str | None) -> Self:
        """Under `ddf="z"`, the fit without its clusters' degrees of freedom."""
        is_normal = read_ddf(self.model, ddf, bool(self._sandwich_note)) == Z and self._cluster_df is not None
        return replace(self, _cluster_df=None) if is_normal else self

    @property
    def _derived_df(self) -> np.ndarray | None:
        if read_ddf(self.model, None, bool(self._sandwich_note)) == KNAPP_HARTUNG:
            return np.full(1, self._fixed_df(KNAPP_HARTUNG))
        return super()._derived_df

    @property
    def _parameter_df(self) -> np.ndarray | None:
        """A linear model's variances keep their own errors beside a sandwich."""
        return None if self.model.is_linear else self._derived_df

    @property
    def _fitted(self) -> Fitted:
        return self._fitted_by(read_ddf(self.model, None, bool(self._sandwich_note)))

    def _fitted_by(self, method: str | None) -> Fitted:
        if method not in self._known_fitted:
            maximum, factor = with_errors(self.model, self._maximum, method)
            # Without a wide factor the effects are all random, and their conditional variance takes no factor.
            scale = factor if self.model.wide_blocks else 1.0
            scale, df = scale if maximum.dispersion is None else maximum.dispersion, self._fixed_df(method)
            df = np.inf if method == Z and self.model.is_linear else df
            self._known_fitted[method] = Fitted(self._estimator, maximum, df, scale, self._wide_scores)
        return self._known_fitted[method]

    @cached_property
    def _known_fitted(self) -> dict[str | None, Fitted]:
        return {}

    @cached_property
    def _kenward_roger(self) -> list[np.ndarray]:
        if not self.model.is_linear or self.model.wide_blocks:
            raise ValueError("Kenward and Roger's method is for lmm, without a fixed factor of very many levels.")
        if not self.reml:
            raise ValueError("Kenward and Roger's method is for REML fits. Refit with reml=True.")
        if self._sandwich_note:
            raise ValueError("Kenward and Roger's method takes the model at its word, which robust() does not.")
        batch, estimator = self._maximum.status.shape, cast(LinearEstimator, self._estimator)
        with double_precision():
            found = [
                kenward_roger(estimator, rows_of(self._maximum, k if batch else ())) for k in range(self.loglik.size)
            ]  # type: ignore[arg-type]
        return [np.reshape(own, (*batch, *own[0].shape)) for own in zip(*found, strict=True)]

    def _tree(self, leaves: Sequence[Any]) -> Any:
        tree = super()._tree(leaves)
        if self._family is not None:
            return tree
        own = self.model.response.tree(tree[0])  # type: ignore[attr-defined]
        return own | {name: more for name, more in tree[1].items() if name not in own} if isinstance(own, dict) else own

    def _params_at(self, vector: Array, latents: Sequence[Array] = ()) -> Any:
        """A parameter also goes by its name in tables."""
        params = super()._params_at(vector)
        return _WithNames(params, self._names(), vector) if isinstance(params, dict) else params

    def _names(self) -> list[str]:
        return [name for own in self._components for name in own.names]

    def _covariance(self) -> np.ndarray:
        if (count := len(self._names())) > MOST_IN_COV or (self.model.wide_blocks and self._batch_labels is not None):
            raise ValueError(
                f"This fit has {count:,} parameters, too many for a full covariance. Use table or contrast."
            )
        spreads = [own.spread for own in self._components]
        spread = np.moveaxis(self._tabled(spreads, spreads[0].shape[: 1 + self._maximum.status.ndim]), 0, -1)  # type: ignore[union-attr, arg-type]
        cov = spread @ spread.mT
        if isinstance(errors := self._coefficients().errors, WideErrors):
            places = [
                self._names().index(names[0]) + np.arange(len(names))
                for names, _ in self._parameters.coefficients.values()
                if names
            ]
            own = np.ix_(*[np.concatenate(places)] * 2)
            cov[own] = errors.among(self._parameters.transform, self._fitted) + 0 * cov[own]
        return cov

    def _scales_of(self, index: int) -> list[int]:
        scales = [each for own in self._components for each in own.scales or [[]] * len(own.names)][index]
        return [self._names().index(name) for name in scales]

    def _on_surfaces(self, which: np.ndarray, work: Work, quantities: Any = None) -> np.ndarray:
        self._require_own_data()
        responses = Responses(*(None if own is None else own[which] for own in self._own_responses))
        maxima = rows_of(self._maximum, None if self._batch_labels is None else which)
        return on_surfaces(self._estimator, responses, maxima, work)

    def _unprofiled(self) -> np.ndarray:
        """The coefficients that are found with the effects, or that a hand-written model integrates out."""
        parameters, lacking = self._parameters, set()
        for path, (names, rows) in parameters.coefficients.items():
            is_wide = abs(sparse.csr_array(rows)[:, parameters.dense :]).sum(1) > 0
            lacking |= {name for name, flag in zip(names, is_wide, strict=True) if flag or path in self._options.reml}
        return np.array([name in lacking for name in self._names()], bool)

    @property
    def _dimension(self) -> int:
        return self.model.spans.size

    @property
    def _vanishing(self) -> Collection[str]:
        own = [
            name
            for own in self._components
            if own.vanishes
            for name in own.names[: 1 if own.coordinates is None else None]
        ]
        return set(own)

    @property
    def _parameter_count(self) -> Array:
        model = self.model
        count = model.spans.size + sum(block.count for block in model.wide_blocks)
        gauges = model.response.layout[0].size - model.response.layout[0].degrees_of_freedom
        redundant = 0 if self._maximum.redundant is None else self._maximum.redundant[()]
        return np.nan if self._is_penalized else count - gauges - redundant

    @property
    def _is_least_squares(self) -> bool:
        return self.model.is_relative and not self.model.effects

    @property
    def _criterion_loglik(self) -> Array:
        """Least squares has the likelihood's own maximum in closed form. REML's would depend on the columns' units."""
        if not (self._is_least_squares and self.reml):
            return self.loglik
        frame, log_scale = self.model.frame, self.model.log_scale
        with np.errstate(divide="ignore"):
            log_variance = 2 * np.log(self.sigma) + np.log1p(-frame.mean.fixed.rank / frame.nrows)
        return -frame.nrows * (np.log(2 * np.pi) + log_variance + 1) / 2 - (0 if log_scale is None else log_scale.sum())

    @property
    def _method(self) -> str:
        options = self._options
        name = (
            "REML"
            if options.reml
            else "quasi-likelihood"
            if self._maximum.dispersion is not None
            else "maximum likelihood"
        )
        name = "Firth's penalized likelihood" if options.firth else f"penalized {name}" if self._is_penalized else name
        return name + self._integration

    @property
    def _family(self) -> str | None:
        return self.model.response.name

    @property
    def _description(self) -> dict[str, str]:
        options = getattr(self.model, "options", {}).items()
        written = {name: f"{name} {text}" for name, text in options if isinstance(text, str) and name != "formula"}
        return {"formula": self.model.frame.formula} | written | super()._description

    def _why_not_within(self, full: Estimated) -> str | None:
        if not isinstance(full, RegressionResult):
            return None
        if self._family is None and full._family is None and not _reads_all(full.model, self.model):
            return NOT_READ
        own, theirs = (fit._own_responses.offsets for fit in (self, full))
        gaps = np.atleast_2d((0.0 if own is None else own) - (0.0 if theirs is None else theirs))
        return why_not_nested(self.model, full.model, gaps[abs(gaps).max(1) > 1e-12][:10])

    @property
    def _identity(self) -> Identity:
        self._require_own_data()
        if self._maximum.dispersion is not None:
            raise ValueError("A quasi family has no likelihood to compare. Test its terms with anova() or contrast().")
        frame, options = self.model.frame, self._options
        batches, read = frame.batches, getattr(self.model.response, "read", None)

        def marked(name: str, values: np.ndarray) -> Mark:
            return Mark((batches.nrows,), batches.column_hashes[name]) if batches else mark(values)

        arrays = (
            {name: mark(values) for name, values in read.items()}
            if read
            else {"the response": marked("response", np.squeeze(np.asarray(self._own_responses.values)))}
        )
        arrays |= {
            name: marked(name, frame.columns[name]) for name in ("trials", "upper", "entry") if name in frame.columns
        }
        is_censored = False if self._family else None
        if "upper" in frame.columns:
            is_censored = batches.is_censored if batches else bool((frame.columns["upper"] != frame.response).any())
        designs = [frame.predictors[name].fixed for name in options.reml]
        integrated = tuple(
            (mark(own.matrix), own.log_det, *(mark(part.codes) for part in own.indicators))
            for own in designs
            if own.rank
        )
        return Identity(
            arrays,
            (marked("freq_weights", frame.columns["freq_weights"]),) if "freq_weights" in frame.columns else (),
            integrated or None,
            self.model.response.discrete if self._family else None,
            is_censored,
        )

    def _by_ml(self) -> Self:
        self._require_own_data()
        return self._refitted(self._options._replace(reml=())) if self._options.reml else self

    def _by_rule(self, nodes: int) -> Self:
        self._require_own_data()
        self.model.frame.require_rows()
        return self._refitted(self._options.by_rule(nodes))

    def _refitted(self, options: Method) -> Self:
        raise NotImplementedError


def _reads_all(full: Any, null: Any) -> bool:
    """With `predictor`: whether each column that the smaller `loglik` reads is in the larger, or in its formulas."""
    known, designs = set(map(mark, full.response.read.values())), full.frame.predictors.values()
    lacking = [values for values in null.response.read.values() if mark(values) not in known]
    return not lacking or spans([predictor.fixed.matrix for predictor in designs], lacking)


@jax.tree_util.register_pytree_with_keys_class
class _WithNames(dict[str, Any]):
    def __init__(self, params: dict[str, Any], names: list[str], vector: Array) -> None:
        super().__init__(params)
        self._names, self._vector = names, vector

    def __missing__(self, name: str) -> Array:
        return self._vector[choose("parameter", name, {each: k for k, each in enumerate(self._names)})]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [(jax.tree_util.DictKey(name), value) for name, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Any, values: Any) -> Any:
        return dict(zip(names, values, strict=True))
