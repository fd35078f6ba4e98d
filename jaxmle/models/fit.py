"""A regression's fit to one response, and its fits to many."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, wraps
from typing import Any, Self, TypeVar

import jax
import numpy as np
import pandas as pd
from scipy import linalg

from jaxmle.inference.bootstrap import Lazy, Resampling, Simulations, generator
from jaxmle.inference.profile import Surface
from jaxmle.models import curves, diagnostics, meta, prediction
from jaxmle.models.degrees import Z
from jaxmle.models.errors import Fitted
from jaxmle.models.failures import diagnosed, explain
from jaxmle.models.result import RegressionResult
from jaxmle.models.sandwich import independent_clusters, with_sandwich
from jaxmle.models.simulation import simulate
from jaxmle.models.summary import summary
from jaxmle.models.surfaces import surface
from jaxmle.problem.messages import listing, quietly
from jaxmle.progress import progress
from jaxmle.regression.categories import Categorical
from jaxmle.regression.maximum import Maximum, Method, Responses, rows_of, stacked
from jaxmle.regression.parameters import Point
from jaxmle.regression.solve import Estimator, estimator_of, solve_many, solve_one
from jaxmle.regression.specification import Specification
from jaxmle.regression.streamed import StreamedEstimator
from jaxmle.results.errors import FitError
from jaxmle.results.estimated import frozen
from jaxmle.results.estimates import unless_failed
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits, Last, warn_of_failures
from jaxmle.results.summary import Summary
from jaxmle.solver.status import INVALID
from jaxmle.tracing.settings import double_precision

Report = TypeVar("Report")


def fit_one(model: Specification, options: Method, starts: Sequence[Any] = (None,)) -> "RegressionFit":
    """The best verified maximum from some starts, or else `FitError`."""
    with double_precision():
        estimator = estimator_of(model, options)
        found = [rows_of(solve_one(estimator, start), 0) for start in starts]
        best = max(found, key=lambda own: (own.converged, np.nan_to_num(own.objective, nan=-np.inf)))
        fit = RegressionFit.of(model, options, best, estimator)
        if fit.converged:
            return fit
        best, wide = diagnosed(fit._fitted)
        fit = RegressionFit.of(model, options, best, estimator)
        names, diagnosis, advice = explain(model, best, fit._components)
    raise FitError(fit, wide or names, diagnosis, advice)


def fit_responses(
    model: Specification, options: Method, responses: Responses, labels: pd.Index, batch_size: int | None = None
) -> "RegressionFits":
    with double_precision():
        maxima = solve_many(estimator_of(model, options), responses, batch_size)
    warn_of_failures(maxima.status)
    return RegressionFits.of_many(model, options, maxima, labels, responses)


def solve_each(models: Any, count: int, options: Method, like: Maximum | None = None) -> Maximum:
    """Models that differ in their rows are fitted in turn. One whose rows lose a coefficient has no maximum."""
    found = []
    with progress(count, " fits") as advance_bar:
        for model in models:
            X = model.frame.mean.fixed.matrix
            if like is not None and np.linalg.matrix_rank(X.T @ X, 1e-9 * len(X), hermitian=True) < X.shape[1]:
                found.append(rows_of(like._replace(status=np.array(INVALID, like.status.dtype)), None))
            else:
                found.append(solve_one(estimator_of(model, options)))
            advance_bar(1)
    return stacked(found)


def _kept_in_pickles(report: Callable[["RegressionFit"], Report]) -> Callable[["RegressionFit"], Report]:
    """A report that needs the function of a covariance's kind, and so is stored in a pickle that lacks that."""

    @wraps(report)
    def stored_or_computed(fit: "RegressionFit") -> Report:
        return (
            deepcopy(fit._pickled_reports[name]) if (name := report.__name__) in fit._pickled_reports else report(fit)
        )

    return stored_or_computed


@dataclass(frozen=True, eq=False, repr=False)
class RegressionFit(RegressionResult, Fit):
    """`params` has a vector per predictor, such as `mean`; the scalars; and `sd` and `cor` by grouping factor."""

    _pickled_reports: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    @classmethod
    def of(cls, model: Specification, options: Method, maximum: Maximum, estimator: Estimator | None = None) -> Self:
        fit = cls(*cls._parts(model, options, maximum), model=model, _options=options, _maximum=maximum)
        # A large estimator is not worth its memory, unless the table will need its factorization.
        estimator = (
            None if maximum.nodes is not None and options.checks_laplace and not model.wide_blocks else estimator
        )
        vars(fit).update({"_estimator": estimator} if estimator and (estimator.work < 1e5 or model.wide_blocks) else {})
        return fit

    @property
    @_kept_in_pickles
    def random_cov(self) -> Mapping[str, pd.DataFrame]:
        """The covariance of a level's random effects, for each grouping factor or structured term."""
        model, found = self.model, {}
        for own in model.factors:
            cov = linalg.block_diag(
                *(root @ root.T for root, _, _ in self._parameters.term_roots(Point.of(self._maximum), own))
            )
            found[own.name] = pd.DataFrame(cov, own.effects, own.effects)
        pairs = zip(model.fields, model.spans.fields, strict=True)
        structured = {term.name: partial(self._table_of, term.structure, span) for term, span in pairs}
        return _LazyTables(found | structured) if structured else found

    @property
    @_kept_in_pickles
    def residual_cov(self) -> pd.DataFrame:
        """The covariance of the residuals among the times or places of `residual=`, for a row of weight 1."""
        if not self.model.frame.residual or not (structure := self.model.residual):
            raise ValueError("residual_cov is for an lmm with residual=. Independent residuals have sigma.")
        return self._table_of(
            structure, range(self.model.spans.scalars.stop - structure.size, self.model.spans.scalars.stop)
        )

    @property
    @_kept_in_pickles
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """The conditional modes, for each grouping factor: a row per level and a column per effect."""
        return self._effect_tables(lambda posterior, rows: rows @ posterior.modes)

    @property
    @_kept_in_pickles
    def random_stderr(self) -> dict[str, pd.DataFrame]:
        """The standard deviations of the random effects given the data and the parameters, shaped like them."""
        return self._effect_tables(lambda posterior, rows: np.sqrt(posterior.variances(rows)))

    @cached_property
    def fitted(self) -> np.ndarray:
        """The expected response of each row kept, with its random effects; with `trials`, the chance of a success."""
        return frozen(np.asarray(self.predict()))

    @property
    def residuals(self) -> np.ndarray:
        """The response minus `fitted`; with `trials`, as a proportion. See also `residual_table`."""
        frame = self.model.frame
        if self._family is None or isinstance(self.model.response, Categorical):
            raise ValueError("residuals needs a numeric response with an expected value. Try residual_table().")
        with np.errstate(invalid="ignore"):
            return np.asarray(frame.response) / frame.columns.get("trials", 1.0) - self.fitted

    def predict(
        self,
        data: Any = None,
        random: bool | str = True,
        *,
        interval: str | None = None,
        level: float = 0.95,
        scale: str = "response",
        predictor: str | None = None,
        trials: Any = None,
        var_weights: Any = None,
        known_variance: Any = None,
    ) -> Any:
        """The expected response for each row of `data`, or for the fitted rows; if categorical, by level.

        Args:
            random: Whether to use the effects of each row's groups, and what its neighbours say of its residual. Those
                of an unseen group are zero. `"average"` averages over new groups.
            interval: `"confidence"` for the expected response or `"prediction"` for a new one, which with
                `random=False` comes from new groups. Either gives a table with `estimate`, `lower` and `upper`.
            scale: `"link"` gives the linear predictor instead.
            predictor: One predictor alone, such as `"zero_inflation"` for the chance of an extra zero.
            trials: For a prediction interval, those of the new rows: a number or an array. So too the other two.
        """
        sides = {"trials": trials, "var_weights": var_weights, "known_variance": known_variance}
        with double_precision():
            return prediction.predict(self._fitted, data, random, interval, level, scale, predictor, sides)

    def quantile(
        self,
        p: Any,
        data: Any = None,
        random: bool | str = True,
        *,
        level: float = 0.95,
        trials: Any = None,
        var_weights: Any = None,
    ) -> pd.DataFrame:
        """Quantiles of the response for each row, such as the median lifetime, with errors and intervals.

        The options are those of `predict`. With `random="average"` they are quantiles of all new groups together.
        """
        sides = {"trials": trials, "var_weights": var_weights}
        with double_precision():
            return curves.quantiles(self._fitted, p, data, random, level, sides)

    def survival(
        self,
        time: Any,
        data: Any = None,
        random: bool | str = True,
        *,
        level: float = 0.95,
        trials: Any = None,
        var_weights: Any = None,
    ) -> pd.DataFrame:
        """The chance that the response exceeds each `time`, for each row, with errors and intervals. See `predict`."""
        sides = {"trials": trials, "var_weights": var_weights}
        with double_precision():
            return curves.survival(self._fitted, time, data, random, level, sides)

    def simulate(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """New responses with new random effects, in shape `(n, nobs)`. A seed is an integer or a JAX key.

        Nothing is censored. A categorical response is drawn as its levels if they are numbers, or else their positions.
        """
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"The number of simulations must be a positive whole number, not {n!r}.")
        self._require_maximum("simulate")
        drawn, levels = self._draw(int(n), seed), np.array(self.model.frame.response_levels)
        return (
            levels[drawn.astype(int)] * 1.0
            if isinstance(self.model.response, Categorical) and levels.dtype.kind in "biuf"
            else drawn
        )

    def residual_table(self, seed: Any = 0) -> pd.DataFrame:
        """Each row's `response`, `pearson`, `deviance` and `quantile` residuals.

        The last are standard normal if the model holds. They are random at a step, and in a `glmm`.
        """
        with double_precision():
            return diagnostics.residual_table(self._fitted_as_modelled, generator(seed))

    def check(self, n: int = 1000, seed: Any = 0) -> pd.DataFrame:
        """Tests for overdispersion and for excess zeros, against `n` responses simulated from the fit."""
        self._require_maximum("be checked")
        with double_precision():
            return diagnostics.check(self._fitted_as_modelled, n, generator(seed))

    def r2(self) -> pd.Series:
        """Nakagawa's `marginal` and `conditional` R², and the `icc`: the groups' share of the unexplained.

        An `lmm` that is ordinary or weighted least squares has the usual R² for both.
        """
        self._require_maximum("have an R²")
        with double_precision():
            return diagnostics.explained_shares(self._fitted)

    def heterogeneity(self, level: float = 0.95) -> pd.Series:
        """A meta-analysis's `tau`, Cochran's `Q` with its test, `I2`, and the interval for a new study."""
        self._require_maximum("report its heterogeneity")
        with double_precision():
            return meta.heterogeneity(self._fitted, level)

    def summary(self, *, ddf: str | None = None) -> Summary:
        """A report: text in a terminal, HTML in a notebook."""
        return summary(self, ddf)

    def refit(self, data: Any = None, fix: Any = None) -> Self:
        """The same model and options, on other data. Only a fit with `predictor` has parameters to `fix`."""
        return self.model.rebuild(self, data, fix)  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._pickled_reports or not self.converged or not self._has_unpicklable_kind:
            return state
        names = ["random_cov", "random_effects", "random_stderr", *["residual_cov"] * bool(self.model.frame.residual)]
        return state | {"_pickled_reports": {name: getattr(self, name) for name in names}}

    def __repr__(self) -> str:
        return f"<Fit of {self.model.frame.formula!r} by {self._method}: {self.status}, loglik {self.loglik:.8g}>"

    @property
    def _fitted_as_modelled(self) -> Fitted:
        """With the errors that the model itself implies, which is what a check of the model takes."""
        return (self._refitted(self._options) if self._sandwich_note else self)._fitted_by(Z)

    def _draw(self, count: int, seed: Any) -> np.ndarray:
        with double_precision():
            return simulate(self._fitted, count, generator(seed))

    def _table_of(self, structure: Any, span: range) -> pd.DataFrame:
        with double_precision():
            table = (
                structure.table(self._maximum.z[span]) * (self._maximum.side[span][: structure.scale_count] >= 0).any()
                if structure.scale_count
                else structure.table(self._maximum.z[span])
            )
        return pd.DataFrame(table, structure.cells.places.labels, structure.cells.places.labels)

    def _effect_tables(self, compute: Any) -> dict[str, pd.DataFrame]:
        tables = {}
        for k, own in enumerate(self.model.effects):
            rows, values = own.to_user, np.full(own.to_user.shape[0], np.nan)
            if self.converged:
                with double_precision():
                    posterior = self._fitted.posterior
                    shape = rows.shape[0], posterior.system.size
                    values = compute(
                        posterior,
                        type(rows)((rows.data, rows.indices + posterior.system.spans[k].start, rows.indptr), shape),
                    )
            tables[own.name] = own.table(values)
        return tables

    @property
    def _usual_bootstrap(self) -> str:
        is_dependent = bool(self.model.effects or self.model.frame.residual or self._options.firth)
        return "parametric" if is_dependent and self._family else "resample"

    def _refitted(self, options: Method) -> Self:
        return fit_one(self.model, options)  # type: ignore[return-value]

    def _surface(self) -> Surface:
        self._require_own_data()

        def refit(z: np.ndarray, axes: np.ndarray) -> "RegressionFit":
            return self.of(self.model, self._options, rows_of(solve_one(self._estimator, (z[None], axes[None])), 0))

        return surface(self._estimator, self._maximum, refit)

    def _sandwich(self, cluster: Any) -> tuple[Self, int | None]:
        self._require_own_data()
        plain = self._fitted_as_modelled
        if isinstance(self._estimator, StreamedEstimator) and cluster is None:
            return self.of(self.model, self._options, self._estimator.sandwich(plain.maximum)), None
        codes = independent_clusters(self.model, cluster)
        maximum, wide_scores = with_sandwich(plain, codes)
        robust = replace(self.of(self.model, self._options, maximum, plain.estimator), _wide_scores=wide_scores)
        return robust, None if codes is None else codes.max() + 1

    def _resampled(self, count: int, entropy: int, cluster: Any) -> Fits:
        self._require_own_data()
        model, frame, options = self.model, self.model.frame, self._rule
        codes, weights = independent_clusters(model, cluster), frame.columns.get("freq_weights")
        if options.firth:
            raise ValueError("Firth's penalty belongs to the rows that were fitted. Use method='parametric'.")
        if codes is None and weights is not None and (weights % 1).any():
            raise ValueError("The bootstrap draws each repeat of a row, so freq_weights must be whole.")
        # A replicate keeps no rows of its own, and predicts the original ones.
        responses = Responses(np.broadcast_to(y := self._own_responses.values, (count, y.shape[1])))
        if model.is_linear or model.blocks:
            draws = Resampling(entropy, frame.nrows, None, codes)
            if codes is None and weights is not None:
                draws = Resampling(entropy, frame.nrows, weights, None)
                model = model.with_frame(
                    replace(frame, columns={k: v for k, v in frame.columns.items() if k != "freq_weights"})
                )
            maxima = solve_each(
                (_drawn(model, draws.counts(k)) for k in range(count)),
                count,
                options,
                self._refitted(options)._maximum if self._sandwich_note else self._maximum,
            )
        else:
            counts = Lazy(lambda k: Resampling(entropy, frame.nrows, weights, codes).counts(k) * 1.0)
            maxima = solve_many(self._estimator, responses._replace(weights=counts))
        return RegressionFits.of_many(self.model, options, maxima, pd.RangeIndex(count, name="dataset"), responses)

    def _simulated(self, count: int, entropy: int) -> Fits:
        if self.model.frame.columns.keys() & {"freq_weights", "upper"}:
            raise ValueError(
                "A parametric bootstrap needs a row for each observation, and has no model of censoring. Repeat the "
                "weighted rows, or use method='resample'."
            )
        responses = Simulations.of(self._draw, count, self.model.frame.nrows, entropy)
        maxima = stacked([solve_many(self._estimator, Responses(Y)) for Y in responses.blocks()])
        labels = pd.RangeIndex(count, name="dataset")
        return RegressionFits.of_many(
            self.model, self._rule, rows_of(maxima, slice(count)), labels, Responses(responses)
        )


def _drawn(model: Specification, counts: np.ndarray) -> Specification:
    """Each copy of a cluster has groups of its own."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return model.take(rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows])


class _LazyTables(Mapping[str, pd.DataFrame]):
    """Tables by name, some of which are computed only when read, since a long series has no room for its covariance."""

    def __init__(self, tables: Mapping[str, pd.DataFrame | Callable[[], pd.DataFrame]]) -> None:
        self._tables = tables

    def __getitem__(self, name: str) -> pd.DataFrame:
        return table() if callable(table := self._tables[name]) else table

    def __contains__(self, name: object) -> bool:
        return name in self._tables

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        return f"<Covariance tables for {listing(list(map(repr, self)))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True, eq=False, repr=False)
class RegressionFits(RegressionResult, Fits):
    """Fits of one regression to many responses or groups of rows. `fits[k]` and `fits.loc[label]` are whole fits."""

    _responses: Responses = field(kw_only=True)
    _groups: np.ndarray | None = field(default=None, kw_only=True)  # the rows of each, if they differ

    @classmethod
    def of_many(
        cls,
        model: Specification,
        options: Method,
        maxima: Maximum,
        labels: pd.Index,
        responses: Responses,
        groups: Any = None,
    ) -> Self:
        nobs = (
            None
            if groups is None
            else np.array(
                [model.frame.columns.get("freq_weights", np.ones(model.frame.nrows))[rows].sum() for rows in groups]
            )
        )
        layout, found, is_penalized = cls._parts(model, options, maxima, nobs)
        last = Last(found.values, found.loglik)
        found = found._replace(**dict(zip(("values", "loglik"), unless_failed(last, maxima.converged), strict=True)))
        return cls(
            layout,
            found,
            is_penalized,
            last,
            labels,
            RegressionFit,
            model=model,
            _options=options,
            _maximum=maxima,
            _responses=responses,
            _groups=groups,
        )

    @property
    def random_cov(self) -> dict[str, np.ndarray]:
        """For each grouping factor, each response's covariance of a level's random effects."""
        found = {}
        for own in self.model.factors:
            found[own.name] = cov = np.zeros((len(self), len(own.effects), len(own.effects)))
            for root, _, span in (terms := list(self._parameters.term_roots(Point.of(self._maximum), own))):
                place = slice(span.start - terms[0][2].start, span.stop - terms[0][2].start)
                cov[:, place, place] = root @ root.mT
        found |= {
            own.name: np.array([fit.random_cov[own.name] for fit in self._members()]) for own in self.model.fields
        }
        return unless_failed(found, self.converged)

    @property
    def residual_cov(self) -> np.ndarray:
        """Each response's covariance of the residuals."""
        return unless_failed(np.array([fit.residual_cov for fit in self._members()]), self.converged)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, str):
            return super().__getitem__(which)
        maxima, groups = rows_of(self._maximum, which), None if self._groups is None else self._groups[which]
        responses = Responses(*(None if own is None else own[which] for own in self._responses))
        if maxima.status.ndim:
            result: Any = self.of_many(self.model, self._options, maxima, self.labels[which], responses, groups)
        else:
            frame = self.model.frame.with_response(
                np.asarray(responses.values) if self._family else None, responses.offsets
            )
            model = self.model.with_frame(frame) if groups is None else self.model.take(groups)
            if not maxima.converged:
                maxima = maxima._replace(z=maxima.z * np.nan, loglik=maxima.loglik * np.nan)
            result = RegressionFit.of(model, self._options, maxima)
        df, ends = jax.tree.map(lambda leaf: leaf[which], (self._cluster_df, self._pickled_ends))
        notes = {"_replicate_of": self._replicate_of, "_sandwich_note": self._sandwich_note}
        return replace(result, **notes, _cluster_df=df, _pickled_ends=ends)

    @property
    def _batch_labels(self) -> pd.Index:
        return self.labels

    @property
    def _own_responses(self) -> Responses:
        return self._responses

    def _members(self) -> Sequence[Any]:
        return list(self)

    def _sandwiches(self, which: np.ndarray, cluster: Any) -> Self:
        if self.model.wide_blocks:
            raise ValueError("Beside a fixed factor of very many levels, use fits[k].robust().")
        plain = self._refitted(self._options) if self._sandwich_note else self
        found = {k: replace(plain, _sandwich_note="", _cluster_df=None)[k]._sandwich(cluster) for k in which}
        if not found:
            return self
        # With few clusters a root has few columns, and the number may differ by group.
        width = max(fit._maximum.root.shape[1] for fit, _ in found.values())
        roots, df = np.full((*self._maximum.z.shape, width), np.nan), np.full(len(self), np.nan)
        for k, (fit, clusters) in found.items():
            roots[k] = np.pad(root := fit._maximum.root, ((0, 0), (0, width - root.shape[1])))
            df[k] = np.nan if clusters is None else clusters - 1
        maxima = self._maximum._replace(root=roots, moves=None, cov_spread=None, residual_squares=None)
        robust = self.of_many(self.model, self._options, maxima, self.labels, self._responses, self._groups)
        return replace(robust, _cluster_df=None if np.isnan(df).all() else df)

    def _on_surfaces(self, which: np.ndarray, work: Any, quantities: Any = None) -> np.ndarray:
        if self._groups is None:
            return super()._on_surfaces(which, work)
        alone = lambda place: lambda surfaces: work(surfaces._replace(members=np.array([place])))
        return np.concatenate([self[k]._on_surfaces(np.zeros(1, int), alone(place)) for place, k in enumerate(which)])

    def _refitted(self, options: Method) -> Self:
        with double_precision(), quietly():
            if self._groups is None:
                maxima = solve_many(
                    estimator_of(self.model, options),
                    self._responses._replace(values=np.asarray(self._responses.values)),
                )
            else:
                maxima = solve_each(map(self.model.take, self._groups), len(self), options)
        return self.of_many(self.model, options, maxima, self.labels, self._responses, self._groups)
