"""What a fit says about its smooths: their degrees of freedom, their tests, their curves, and their part in means.

A curve's errors are those of its coefficients given the data, with the penalty as their prior. That allows for the
bias of smoothing, so intervals cover on average across the curve (Nychka, 1988; Marra and Wood, 2012).
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from jaxmle.formula.smooths import Smooth, SmoothInputs
from jaxmle.models.inference.coefficients import Coefficients
from jaxmle.models.inference.errors import Fitted, Weights, WideErrors
from jaxmle.numerics.coded import dense
from jaxmle.objective.rows import consecutive, placed
from jaxmle.regression.specification import Specification
from jaxmle.results.tables import Table

_COLUMNS = ["edf", "df", "statistic", "pvalue"]
_MIDPOINTS = (np.arange(48) + 0.5) / 48


class SmoothCurve(NamedTuple):
    """One curve or surface of a model: a whole smooth, or its part at one level of `by`."""

    name: str
    predictor: str
    smooth: Smooth
    number: int  # among the smooth's curves
    columns: slice  # among the predictor's penalized columns
    effects: np.ndarray  # the places of its effects among all the model's

    def unpenalized(self, model: Specification) -> tuple[list[str], np.ndarray]:
        """The names of its unpenalized columns that are not aliased, and their coefficients as weights on z."""
        design = model.frame.predictors[self.predictor].fixed
        places = [design.names.index(name) for name in self.smooth.unpenalized_names(self.smooth.curves[self.number])]
        places = [k for k in places if not design.aliased[k]]
        weights = sparse.csr_array(design.transform)[places, : design.width].toarray()
        span = model.spans.coefficients[self.predictor]
        return [design.names[k] for k in places], placed(weights, span, model.spans.size)


def curves_of(model: Specification) -> Iterator[SmoothCurve]:
    """All the curves, in the order of their effects."""
    for term, span in zip(model.terms, model.effect_spans, strict=True):
        if term.is_in_mean and not term.is_flat:
            predictor, first = model.frame.predictors[term.predictor], 0
            for smooth in predictor.syntax.smooths:
                for number, name in enumerate(smooth.curves):
                    columns = slice(first, first := first + len(smooth.basis.scales))
                    effects = np.array(span[columns])
                    yield SmoothCurve(predictor.prefix + name, term.predictor, smooth, number, columns, effects)


def smooth_table(fitted: Fitted) -> pd.DataFrame:
    """Carry out `fit.smooths()` for one fit.

    Let C be the covariance of the standardized effects given the data and the variances. An effect has 1 - C_ii
    effective degrees of freedom, and an unpenalized column has 1. The test's rank counts 1 - (C²)_ii instead.
    """
    model, maximum = fitted.solver.model, fitted.maximum
    if not (curves := list(curves_of(model))):
        raise ValueError("This model has no smooth, such as s(x).")
    index, den_df = pd.Index([curve.name for curve in curves], name="name"), np.inf
    if not maximum.converged:
        return pd.DataFrame(np.nan, index, _COLUMNS)
    posterior, places = fitted.posterior, np.concatenate([curve.effects for curve in curves])
    root, picks = (
        root_given(maximum.root, model.spans.scalars.start),
        1.0 * (places[:, None] == np.arange(posterior.system.size)),
    )
    effects_root = posterior.slopes[:, places].T @ root
    given = posterior.times(picks)[:, places]
    pairs = zip(model.terms, posterior.roots, strict=False)
    sd = np.concatenate([r.value.diagonal() for term, r in pairs if term.is_in_mean and not term.is_flat])
    scale = np.divide(1.0, sd * np.sqrt(posterior.variance), out=np.zeros(len(sd)), where=sd != 0)
    standard = (given + effects_root @ effects_root.T) * scale * scale[:, None] + np.diag(sd == 0)
    freedom, rank = (1 - standard.diagonal()).clip(0), (1 - np.square(standard).sum(1)).clip(0)
    if _estimates_scale(model):
        den_df = max(1.0, model.frame.nobs - model.estimated_rank - freedom.sum())

    rows = []
    for curve, within in zip(curves, consecutive(len(curve.effects) for curve in curves), strict=True):
        predictor, (names, weights) = model.frame.predictors[curve.predictor], curve.unpenalized(model)
        assert predictor.penalized is not None
        columns = np.vstack([*map(predictor.fixed.original, names), predictor.penalized[curve.columns]])
        sizes = np.ones(len(columns))  # These keep the products finite in extreme units.
        sizes[: len(names)] = abs(columns[: len(names)]).max(1)
        columns[: len(names)] /= sizes[: len(names), None]
        loadings = np.vstack([weights @ root, effects_root[within]]) * sizes[:, None]
        cov = loadings @ loadings.T
        cov[len(names) :, len(names) :] += given[np.ix_(within, within)]
        estimate = np.r_[weights @ maximum.z, posterior.modes[curve.effects]] * sizes
        if "freq_weights" in model.frame.columns:
            columns *= np.sqrt(model.frame.columns["freq_weights"])
        test = _test(estimate, cov, columns @ columns.T, len(names) + rank[within].sum(), den_df)
        rows.append([len(names) + freedom[within].sum(), *test])
    title = "Smooths, with approximate " + ("F tests" if np.isfinite(den_df) else "chi-square tests")
    return Table.of(pd.DataFrame(rows, index, _COLUMNS), title)


def curve_values(fitted: Fitted, curve: SmoothCurve, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A curve at the points `x` (rows, variables), and its standard errors.

    A centred curve's errors include that of the predictor's average, as Marra and Wood advise. The band of a straight
    line would otherwise have no width where it crosses zero.
    """
    model, smooth, size = fitted.solver.model, curve.smooth, fitted.posterior.system.size
    by = None if smooth.by is None else np.tile(np.eye(len(smooth.curves))[curve.number], (len(x), 1))
    inputs, (names, weights) = SmoothInputs(x, by), curve.unpenalized(model)
    plain, effects = smooth.unpenalized(inputs), np.zeros((len(x), size))
    coordinates = np.reshape([plain[name] for name in names], (-1, len(x))).T @ weights
    effects[:, curve.effects] = np.split(smooth.penalized(inputs), len(smooth.curves))[curve.number].T
    values = coordinates @ fitted.maximum.z + effects @ fitted.posterior.modes
    if smooth.is_centred:
        direction, nrows = list(model.frame.predictors).index(curve.predictor), model.frame.nrows
        shares = model.frame.columns.get("freq_weights", np.ones(nrows)) / model.frame.nobs
        average = dense(shares @ model.frame.predictors[curve.predictor].fixed.columns)
        coordinates += placed(average, model.spans.coefficients[curve.predictor], model.spans.size)
        of_rows = {k: shares * (k == direction) for k in range(len(model.frame.predictors))}
        effects += fitted.posterior.system.from_design(of_rows, None)[:, 0]
    return values, np.sqrt(fitted.variances(coordinates, sparse.csr_array(effects)))


class SmoothErrors(WideErrors):
    """The errors of the basis coefficients, any wide ones among them, followed by the effects of all the smooths."""

    def split(self, rows: Weights) -> tuple[np.ndarray, sparse.csr_array]:
        rows, (places, size) = sparse.csr_array(rows), _effects_in_mean(self.fitted.solver.model)
        coordinates = np.pad(rows[:, : self.dense].toarray(), ((0, 0), (0, len(self.fitted.maximum.z) - self.dense)))
        return coordinates, rows[:, self.dense :] @ sparse.eye_array(size, format="csr")[places]


def with_smooths(plain: Coefficients, fitted: Fitted) -> Coefficients:
    """The coefficients of one fit, with the effects of its smooths after them."""
    first, df = plain.parameters.dense, plain.errors.df
    places = _effects_in_mean(plain.parameters.model)[0][len(plain.estimate) - first :]
    errors = SmoothErrors(fitted, first, df, plain.errors.has_degrees and df is None)
    return replace(
        plain, estimate=np.r_[plain.estimate, fitted.posterior.modes[places]], errors=errors, is_derived=True
    )


def _effects_in_mean(model: Specification) -> tuple[np.ndarray, int]:
    """The places of the wide coefficients and then the smooths' effects, and the number of all effects."""
    pairs = sorted(zip(model.terms, spans := model.effect_spans, strict=True), key=lambda pair: not pair[0].is_flat)
    return np.concatenate([span for term, span in pairs if term.is_in_mean]), spans[-1].stop


def root_given(root: np.ndarray, first: int) -> np.ndarray:
    """From a root of the coordinates' covariance, one of their covariance given those from `first` on."""
    root = np.nan_to_num(root, posinf=0.0, neginf=0.0)
    rest = root[first:] / np.linalg.norm(root[first:], axis=1, keepdims=True).clip(np.finfo(float).tiny)
    root = root - root @ np.linalg.pinv(rest, 1e-10) @ rest
    root[first:] = 0.0
    return root


def _estimates_scale(model: Specification) -> bool:
    """Whether one estimated parameter scales all the errors, so that the tests are F tests."""
    if len(model.frame.predictors) > 1 or "known_variance" in model.frame.columns:
        return False
    return model.is_linear or bool(model.response.dispersion_name and not model.response.discrete)


def _test(estimate: np.ndarray, cov: np.ndarray, gram: np.ndarray, rank: float, den_df: float) -> list[float]:
    """Wood's (2013) test that a curve is zero: its degrees of freedom, its statistic and its p-value.

    The curve's values on the rows, whose columns have the cross-product `gram`, are split into principal components d
    of variance 1. With k and f the whole and the fractional part of `rank`, the statistic is

        d_1² + ... + d_k² + f d_{k+1}² ± 2 c d_k d_{k+1},    where c² = f (1 - f) / 2.

    That gives it the mean and the variance of a chi-square on `rank` degrees of freedom. The sign is arbitrary, so both
    are averaged. Under the null it is a chi-square on k + 1, times the mean of the form's eigenvalues in a random
    direction.
    """
    values, vectors = np.linalg.eigh(gram)
    half = vectors * np.sqrt(values.clip(0))
    variances, axes = np.linalg.eigh(half.T @ cov @ half)
    if not (count := int((variances > 1e-13 * variances[-1]).sum())) or rank < 1e-8:
        return [0.0, 0.0, 1.0]  # The curve is zero.
    d = np.r_[(estimate @ half @ axes)[::-1][:count] / np.sqrt(variances[::-1][:count]), 0.0]
    k, f = int((rank := float(np.clip(rank, 1, count))) // 1), rank % 1
    statistic = d[:k] @ d[:k] + f * d[k] ** 2
    both = statistic + np.array([-1, 1]) * np.sqrt(2 * f * (1 - f)) * d[k - 1] * d[k]
    in_plane = (1 + f + np.sqrt(1 - f**2) * np.cos(np.pi * _MIDPOINTS)) / 2
    outside = _MIDPOINTS[:, None] ** (2 / (k - 1)) if k > 1 else 0.0
    ratios = both.clip(0)[:, None, None] / (outside + (1 - outside) * in_plane)
    if np.isinf(den_df):
        return [rank, statistic, special.chdtrc(k + 1, ratios).mean()]
    return [rank, statistic / rank, special.fdtrc(k + 1, den_df, ratios / (k + 1)).mean()]
