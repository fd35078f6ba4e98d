"""`glm`: builds the objective of a regression and hands it to the estimator."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.families.regression import Regression, regression
from jaxmle.fitting.fit import fit
from jaxmle.fitting.fit_many import fit_many
from jaxmle.formula.frame import ModelFrame, model_frame
from jaxmle.formula.responses import read_responses
from jaxmle.models.glm.failures import blame, explain_bad_start
from jaxmle.models.glm.likelihood import Likelihood
from jaxmle.models.glm.limits import barrier_weights
from jaxmle.models.glm.reporting import Report
from jaxmle.models.glm.response import Response
from jaxmle.models.glm.results import GlmFit, GlmFits
from jaxmle.results.errors import FitError
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits
from jaxmle.running.problem import require_steps
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.settings import double_precision

# The start is taken from at most this many rows, or 20 per coefficient.
_START_ROWS = 4_000


def glm(
    formula: str,
    data: Any,
    family: str = "gaussian",
    *,
    link: str | None = None,
    trials: Any = None,
    freq_weights: Any = None,
    var_weights: Any = None,
    dispersion: str | None = None,
    zero_inflation: str | None = None,
) -> "Glm":
    """A regression of independent rows, to be fitted with `.fit()` or `.fit_many(Y)`.

    Args:
        formula: Such as `"y ~ x * group + offset(log(exposure))"`. It is evaluated as code.
        data: A pandas, polars or Arrow table, or a dict of columns. Incomplete rows are dropped.
        family: `gaussian`, `binomial`, `poisson`, `negative_binomial`, `gamma`, `beta` or `student_t`.
        link: The name of a link other than the family's default.
        trials: The number of trials behind each binomial count: a column's name or an array, as are the weights.
        freq_weights: How often each row counts.
        var_weights: What each row's variance is divided by.
        dispersion: A formula `"~ ..."` for the logarithm of the family's `sigma`, `size`, `shape` or `precision`.
        zero_inflation: A formula `"~ ..."` for the log odds of an extra zero.
    """
    columns = {"trials": trials, "freq_weights": freq_weights, "var_weights": var_weights}
    frame, response = read_regression(formula, data, regression(family, link), dispersion, zero_inflation, columns)
    for predictor in frame.predictors.values():
        if predictor.random:
            source = predictor.syntax.random[0].source
            raise ValueError(f"glm takes no random term such as {source}. Use lmm or glmm.")
    return Glm(frame, response)


def read_regression(
    formula: str,
    data: Any,
    family: Regression,
    dispersion: str | None,
    zero_inflation: str | None,
    columns: dict[str, Any],
) -> tuple[ModelFrame, Response]:
    formulas = {"dispersion": dispersion, "zero_inflation": zero_inflation}
    frame = model_frame(formula, data, predictors=formulas, columns=columns, binary=family.takes_trials)
    empty = {name for name, p in frame.predictors.items() if not (p.fixed.names or p.random) and p.offset is None}
    if "zero_inflation" in empty:
        frame = replace(frame, predictors={name: p for name, p in frame.predictors.items() if name != "zero_inflation"})
    response = Response(family, dispersion is not None, "zero_inflation" in frame.predictors)
    if "dispersion" in empty:
        raise ValueError(
            f"dispersion={dispersion!r} asks for no residual variation, which jaxmle does not fit. For one "
            f"{family.extra[0]} in all rows, leave dispersion out; for a known one, write '~ 0 + offset(log(known))'."
        )
    check_response(frame, response)
    return frame, response


def check_response(frame: ModelFrame, response: Response) -> None:
    family, trials = response.family, frame.columns.get("trials")
    rows = None if frame.kept.all() else np.flatnonzero(frame.kept)
    if "var_weights" in frame.columns:
        family.weighted(jnp.ones(1), *[1.0] * len(family.extra))  # Raises for a family that has no variance to divide.
    if trials is not None and not family.takes_trials:
        raise ValueError(f"trials are for the binomial family, not {family.name}. For exposure, use an offset.")
    if trials is not None and (trials % 1).any():
        row = np.flatnonzero(trials % 1)[0]
        raise ValueError(f"trials must be whole, but are {trials[row]:g} in row {np.flatnonzero(frame.kept)[row]}.")
    if frame.response is not None:
        family.check(response.without_extra_zeros(frame.response), frame.response_name, trials, rows)


@dataclass(frozen=True, repr=False)
class Glm:
    """A regression and its own copy of the data."""

    frame: ModelFrame
    response: Response
    report_type: ClassVar[type[Report]] = Report
    fit_type: ClassVar[type[GlmFit]] = GlmFit
    fits_type: ClassVar[type[GlmFits]] = GlmFits

    def fit(self, *, reml: bool = False, firth: bool = False, max_steps: int = 1000) -> GlmFit:
        """Maximize the likelihood, and verify the maximum.

        Args:
            reml: Integrate the mean's coefficients out, which removes their bias from the dispersion.
            firth: Penalize by Jeffreys' prior, which keeps binomial and Poisson estimates finite under separation.
            max_steps: The most steps that Newton's method may take.
        """
        if self.frame.response is None:
            raise ValueError(f"The formula {self.frame.formula!r} has no response. Add one, or call fit_many(Y).")
        data, options = self.data | {"y": self.frame.response}, self._options(reml, firth, max_steps)
        start = self._start(data)
        try:
            inner = self._maximize(start, data, options)
        except FitError as error:
            raise error.explain(self.fit_type.of(self, error.fit), *self._blame(error)) from None
        except ValueError as error:
            if (message := explain_bad_start(self.frame, self.response)) is None:
                raise
            raise ValueError(message) from error
        return self.fit_type.of(self, inner)

    def fit_many(
        self,
        Y: Any,
        *,
        offset: Any = None,
        reml: bool = False,
        firth: bool = False,
        max_steps: int = 1000,
        batch_size: int | None = None,
    ) -> GlmFits:
        """Fit each row of `Y` as the response. One that fails gets its status and NaN estimates.

        Args:
            Y: A row per response, and a column per row of the data or per row kept. A table's index gives the labels.
            offset: Added to the formula's offset: one row for all responses, or shaped like `Y`.
            batch_size: The most responses in one block of work.

        The other options are those of `fit`.
        """
        frame, Y, labels, own = read_responses(self.frame, Y, offset)
        model = replace(self, frame=frame)
        if firth and own is not None:
            raise ValueError("firth=True needs the same offset for every response.")
        with np.errstate(invalid="ignore"):
            is_valid = self.response.family.in_support(self.response.without_extra_zeros(Y), self.data.get("trials"))
        data = model._for_start(model.data, slice(None))
        axes = jax.tree.map(lambda _: None, data) | {"y": 0}
        data["y"] = Y if is_valid.all() else np.where(is_valid, Y, np.nan)
        if own is not None:
            data["offset"]["mean"], axes["offset"]["mean"] = own + data["offset"].get("mean", 0.0), 0
        options = model._options(reml, firth, max_steps) | {"in_axes": axes, "batch_size": batch_size}
        return self.fits_type.of_many(model, model._maximize_many(data, options), labels, Y, own)

    @property
    def likelihood(self) -> Likelihood:
        designs = {name: predictor.fixed for name, predictor in self.frame.predictors.items() if name != "mean"}
        constants = (name for name, design in designs.items() if design.encoding.has_intercept and design.rank == 1)
        return Likelihood(self.response, frozenset(constants))

    @property
    def data(self) -> dict[str, Any]:
        """What the likelihood reads, the response aside."""
        predictors, constants = self.frame.predictors, self.likelihood.constants
        return {name: values for name, values in self.frame.columns.items() if name != "freq_weights"} | {
            "X": {name: predictor.fixed.matrix for name, predictor in predictors.items() if name not in constants},
            "offset": {name: p.offset for name, p in predictors.items() if p.offset is not None},
            "barrier": self.barrier,
        }

    @property
    def barrier(self) -> dict[str, np.ndarray]:
        """The rows' weights in the barrier, for each predictor that can reach a limit in some of them."""
        likelihood, counts = self.likelihood, self.frame.columns.get("freq_weights", 1.0)
        return {
            name: barrier_weights(predictor.fixed.matrix, counts)
            for name, predictor in self.frame.predictors.items()
            if likelihood.has_limit(name) and name not in likelihood.constants
        }

    def __repr__(self) -> str:
        family = self.response.family
        kind = type(self).__name__.lower()
        return f"<{kind} {self.frame.formula!r}: {family.name}, {family.link.name} link, {self.frame.nrows:,} rows>"

    def _maximize(self, start: dict[str, Any], data: dict[str, Any], options: dict[str, Any]) -> Fit:
        return fit(self.likelihood, self.likelihood.init(start), data, **options)

    def _maximize_many(self, data: dict[str, Any], options: dict[str, Any]) -> Fits:
        likelihood = self.likelihood
        return fit_many(likelihood, lambda dataset: likelihood.init(likelihood.start(dataset)), data, **options)

    def _start(self, data: dict[str, Any]) -> dict[str, Any]:
        size = max(_START_ROWS, 20 * self.frame.mean.fixed.rank)
        rows = (
            np.random.default_rng(0).integers(self.frame.nrows, size=size)
            if self.frame.nrows > 2 * size
            else slice(None)
        )
        with double_precision():
            return jax.device_get(compiled(type(self.likelihood).start, self.likelihood)(self._for_start(data, rows)))

    def _blame(self, error: FitError) -> tuple[list[str], str]:
        return blame(self.frame, self.response, error)

    def _for_start(self, data: dict[str, Any], rows: slice | np.ndarray) -> dict[str, Any]:
        data = jax.tree.map(lambda array: array[rows], data)
        weights = np.ones(len(data["X"]["mean"]))
        for column in self.frame.columns.values():
            weights *= column[rows]
        return data | {"start_weights": weights}

    def _options(self, reml: bool, firth: bool, max_steps: int) -> dict[str, Any]:
        weights = self.frame.columns.get("freq_weights")
        reml = reml and self.frame.mean.fixed.rank > 0
        options = {"reml": "mean" if reml else None, "freq_weights": weights, "max_steps": require_steps(max_steps)}
        if not firth:
            return options
        if reml or not self.response.takes_firth:
            raise ValueError("firth=True is for the binomial and poisson families, without zero_inflation or reml.")
        return options | {
            "penalty": partial(self.likelihood.firth_penalty, self.data, 1.0 if weights is None else weights)
        }
