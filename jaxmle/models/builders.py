"""`lmm`, `glm` and `glmm`, which read a formula, its data and its options into a `Model` that is ready to fit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.covariances.kinds import Kind
from jaxmle.covariances.known import read_known
from jaxmle.covariances.known_rows import variances_of, with_known_rows
from jaxmle.cox.frailty import require_few_frailties
from jaxmle.cox.response import ProportionalHazards
from jaxmle.formula.batches import streamed_frame
from jaxmle.formula.frame import ModelFrame, model_frame
from jaxmle.formula.responses import read_responses
from jaxmle.models.fit import fit_one, fit_responses
from jaxmle.models.many_fits import RegressionFits
from jaxmle.models.one_fit import RegressionFit
from jaxmle.models.requirements import (
    BY_ROW,
    frame_with_weights,
    require_estimable,
    require_named,
    require_usable_response,
)
from jaxmle.models.separate_estimator import fit_variants
from jaxmle.models.user_simulation import fit_drawn
from jaxmle.models.variants import ColumnVariants, GroupVariants, Variants
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.history import recorded, recorded_builder
from jaxmle.problem.options import require_flag
from jaxmle.problem.restraints import with_conditions
from jaxmle.problem.weights import NO_SAMPLED_GROUPS, NO_SAMPLED_STREAM
from jaxmle.regression.categories import CATEGORICAL, Categorical
from jaxmle.regression.first_order import require_optimizer
from jaxmle.regression.iterated import why_not_iterable
from jaxmle.regression.maximum import Method, Responses
from jaxmle.regression.named import read_fix, read_starts
from jaxmle.regression.response import FamilyResponse, Response
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.build import read_kinds
from jaxmle.running.problem import require_nodes, require_steps
from jaxmle.running.streams import Stream
from jaxmle.solver.scattering import random_starts, with_seed
from jaxmle.tracing.settings import double_precision

_OF_FRAME: dict[str, Any] = CATEGORICAL | {ProportionalHazards.name: ProportionalHazards}
# Other packages' names for the options, and what to write here instead.
_INSTEAD = {
    "weights": "var_weights= divides each row's variance, freq_weights= repeats rows, sampling_weights= is for a "
    "survey, and trials= is for counts",
    "offset": "write offset(...) in the formula",
    "ziformula": "use zero_inflation=",
    "dispformula": "use dispersion=",
    "correlation": "use residual=, as in residual='ar1(time | id)'",
    "REML": "pass reml= to fit()",
    "reml": "pass it to fit()",
    "nAGQ": "pass quadrature= to fit()",
    "vi": "use known_variance=",
}


@recorded_builder
def lmm(
    formula: str,
    data: Any,
    *,
    var_weights: Any = None,
    sampling_weights: Any = None,
    residual: str | None = None,
    dispersion: str | None = None,
    known_variance: Any = None,
    known_cov: Mapping[str, Any] | None = None,
    known_precision: Mapping[str, Any] | None = None,
    kinds: Mapping[str, Kind] | None = None,
    **unknown: Any,
) -> "Model":
    """Build a linear mixed model, to be fitted with `.fit()` or `.fit_many()`.

    Args:
        formula: The response and the terms, such as `"y ~ x + (1 + x | g) + ar1(week | g)"`. Random terms are optional.
        data: A pandas, polars or Arrow table, or a dict of columns. Incomplete rows are dropped.
        var_weights: What each row's residual variance is divided by: a column's name or an array.
        sampling_weights: As in `glm`, whose gaussian model this then is. They go with no random term.
        residual: The residuals' covariance, such as `"us(visit | id)"` or `"ar1(time | 1)"`.
        dispersion: A formula `"~ ..."` for the logarithm of `sigma`.
        known_variance: Each row's residual variance, as in a meta-analysis: a column's name or an array. Or their
            covariance, as a dense or sparse matrix over the rows of `data`.
        known_cov: Maps a grouping factor to a DataFrame, labelled by level, to which the covariance of its effects is
            proportional.
        known_precision: The same for the inverse of that matrix, given as a pair: a SciPy sparse matrix and its labels.
        kinds: Maps names to covariance structures made with `kind`, so that the formula can use them.
        unknown: Any other option is refused, with advice where another option or model does that job.

    Returns:
        A `Model`.
    """
    options, structures = _options(lmm, locals()), read_kinds(kinds)
    if sampling_weights is not None and known_variance is not None:
        raise ValueError("known_variance weights the rows already, so it takes no sampling_weights.")
    if sampling_weights is not None:
        if residual is not None:
            raise ValueError(NO_SAMPLED_GROUPS)
        weights = {"var_weights": var_weights, "sampling_weights": sampling_weights}
        return glm(formula, data, dispersion=dispersion, **weights)
    columns = {"var_weights": var_weights, "known_variance": variances_of(known_variance)}
    frame = model_frame(
        formula, data, predictors={"dispersion": dispersion}, columns=columns, residual=residual, kinds=structures
    )
    frame, of_rows = with_known_rows(frame, known_variance)
    response, structures = FamilyResponse.of("gaussian", None, dispersion is not None), {**structures, **of_rows}
    return _built(Model(frame, response, True, structures, read_known(known_cov, known_precision), options))


@recorded_builder
def glm(
    formula: str,
    data: Any,
    family: str = "gaussian",
    *,
    link: str | None = None,
    trials: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    var_weights: Any = None,
    dispersion: str | None = None,
    zero_inflation: str | None = None,
    hurdle: str | None = None,
    **unknown: Any,
) -> "Model":
    """Build a regression of independent rows, to be fitted with `.fit()` or `.fit_many()`.

    Args:
        formula: The response and the terms, such as `"y ~ x * group + offset(log(exposure))"` or
            `"Surv(time, event) ~ x"`.
        data: A pandas, polars or Arrow table, a dict of columns, or a `stream` of them. Incomplete rows are dropped.
        family: The response's distribution, such as `gaussian`, `binomial`, `poisson`, `negative_binomial`, `gamma`,
            `ordinal`, `weibull` or `cox`.
        link: The name of a link other than the family's default.
        trials: The number of trials behind each binomial count: a column's name or an array, as are the weights.
        freq_weights: How often each row counts.
        sampling_weights: For how many of a surveyed population each row stands. The errors are then the design's.
        var_weights: What each row's variance is divided by.
        dispersion: A formula `"~ ..."` for the logarithm of the family's first parameter, such as `sigma` or `size`.
        zero_inflation: A formula `"~ ..."` for the log odds of an extra zero.
        hurdle: A formula `"~ ..."` for the log odds of any zero. The other rows follow the family truncated at zero,
            and with `"~ 0"` all do.
        unknown: Any other option is refused, with advice where another option or model does that job.

    Returns:
        A `Model`.
    """
    model = _generalized(formula, data, _options(glm, locals()))
    for predictor in model.frame.predictors.values():
        if predictor.is_mixed:
            source = (predictor.syntax.random or predictor.syntax.structured)[0].source
            raise ValueError(f"glm takes no random term such as {source}. Use lmm or glmm.")
    return _built(model)


@recorded_builder
def glmm(
    formula: str,
    data: Any,
    family: str = "gaussian",
    *,
    link: str | None = None,
    trials: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    var_weights: Any = None,
    dispersion: str | None = None,
    zero_inflation: str | None = None,
    hurdle: str | None = None,
    known_cov: Mapping[str, Any] | None = None,
    known_precision: Mapping[str, Any] | None = None,
    kinds: Mapping[str, Kind] | None = None,
    **unknown: Any,
) -> "Model":
    """Build a generalized linear mixed model, to be fitted with `.fit()` or `.fit_many()`.

    Any of its formulas may have random terms as in `lmm`, and at least one must.

    Args:
        formula: The response and the terms, such as `"y ~ x + (1 + x | subject) + (1 | item)"`.
        data: A pandas, polars or Arrow table, or a dict of columns. Incomplete rows are dropped.
        family: The response's distribution, as in `glm`. A quasi family has no likelihood, and is refused.
        link: The name of a link other than the family's default.
        trials: The number of trials behind each binomial count: a column's name or an array, as are the weights.
        freq_weights: How often each row counts. A repeated row stays in its groups.
        sampling_weights: Refused, since random terms would need a weight for each stage of sampling.
        var_weights: What each row's variance is divided by.
        dispersion: A formula `"~ ..."` for the logarithm of the family's first parameter, such as `sigma` or `size`.
        zero_inflation: A formula `"~ ..."` for the log odds of an extra zero.
        hurdle: A formula `"~ ..."` for the log odds of any zero. The other rows follow the family truncated at zero.
        known_cov: Maps a grouping factor to a DataFrame, labelled by level, to which the covariance of its effects is
            proportional.
        known_precision: The same for the inverse of that matrix, given as a pair: a SciPy sparse matrix and its labels.
        kinds: Maps names to covariance structures made with `kind`, so that the formulas can use them.
        unknown: Any other option is refused, with advice where another option or model does that job.

    Returns:
        A `Model`.
    """
    model = _generalized(formula, data, _options(glmm, locals()))
    if not (model.frame.is_mixed or model.frame.has_smooths):
        raise ValueError(f"The formula {formula!r} has no random term, such as (1 | group). Add one, or use glm.")
    if model.response.is_quasi:
        raise ValueError(f"{family} has no likelihood to integrate. Use negative_binomial_1 or beta_binomial.")
    return _built(model)


@immutable(eq=False, repr=False)
class Model(Specification):
    """A regression that is ready to fit, as `lmm`, `glm` and `glmm` return it. It holds a copy of its data.

    Call `fit` or `fit_many` on it, as often as you like. Its other members are internal to jaxmle.
    """

    options: Mapping[str, Any] = field(default_factory=dict)  # the builder, and its arguments but for the data

    @recorded()
    def fit(
        self,
        *,
        reml: bool | None = None,
        firth: bool = False,
        quadrature: int | None = None,
        fix: Mapping[str, Any] | None = None,
        penalty: Callable[[Any], Any] | None = None,
        equal: Callable[[Any], Any] | None = None,
        nonnegative: Callable[[Any], Any] | None = None,
        starts: Iterable[Mapping[str, Any]] | int | None = None,
        seed: Any = 0,
        optimizer: Any = None,
        max_steps: int = 1000,
        approximate: bool = False,
    ) -> RegressionFit:
        """Maximize the likelihood, and verify the maximum.

        Args:
            reml: Whether to integrate the mean's coefficients out, so that they do not bias the variances. That is the
                default in `lmm` alone.
            firth: Penalize a `glm` by Jeffreys' prior, which keeps the estimates finite under separation.
            quadrature: In a `glmm` whose effects fall into small independent blocks, the Gauss-Hermite nodes for each.
                1 is Laplace's method. By default that is checked, and replaced if an estimate depends on it.
            fix: Values at which to hold some parameters, by their names in `cov`, such as `{"sd(Intercept|g)": 0}`.
            penalty: A scalar JAX function of the parameters, subtracted once. It reads them as in `derive`.
            equal: A smooth function of the same, whose values must all be zero.
            nonnegative: The same, for values that must not be below zero.
            starts: Further starts, each of which names any of the parameters; or how many to draw around the usual
                maximum. The best verified maximum wins.
            seed: An integer or a JAX key, from which any random starts are drawn.
            optimizer: An optax optimizer to run first. Newton's method finishes from its best point.
            max_steps: The most steps that the optimizer, and then Newton's method, may take.
            approximate: For crossed factors too large to factorize, estimate their log-determinant by random probes.
                The fit has a `monte_carlo_error`, and is the same on every run.

        Returns:
            A `RegressionFit`, or for the family `cox` a `CoxFit`.

        Raises:
            FitError: No maximum was verified. The message names the parameters at fault and says what to try.
        """
        if self.frame.response is None:
            raise ValueError(f"The formula {self.frame.formula!r} has no response. Add one, or call fit_many(Y).")
        penalty, starts = with_conditions(penalty, equal, nonnegative), with_seed(starts, seed)
        model = self._holding(fix)
        method = model._method(reml, firth, quadrature, max_steps, penalty, starts, optimizer, approximate)
        return fit_one(model, method)

    @recorded()
    def fit_many(
        self,
        Y: Any = None,
        *,
        by: Any = None,
        columns: Mapping[str, Any] | None = None,
        offset: Any = None,
        reml: bool | None = None,
        firth: bool = False,
        quadrature: int | None = None,
        fix: Mapping[str, Any] | None = None,
        penalty: Callable[[Any], Any] | None = None,
        equal: Callable[[Any], Any] | None = None,
        nonnegative: Callable[[Any], Any] | None = None,
        starts: Iterable[Mapping[str, Any]] | int | None = None,
        seed: Any = 0,
        optimizer: Any = None,
        max_steps: int = 1000,
        approximate: bool = False,
        batch_size: int | None = None,
    ) -> RegressionFits:
        """Fit the model to many responses, to each group of rows, or once for each version of a column.

        Give one of `Y`, `by` and `columns`. A fit that fails gets its status and NaN estimates.

        Args:
            Y: A row per response, and a column per row of the data or per row kept. A table's index gives the labels.
            by: A column's name, a list of them, or one label per row. Each group gets the fit that it would get alone,
                with its own levels, scales and knots.
            columns: Maps a column's name to a matrix with a row per fit, which replaces that column wherever it is
                used. It may hold small integers and be memory-mapped. A NaN drops its row from that fit alone.
            offset: With `Y`, added to the formula's offset: one row for all responses, or shaped like `Y`.
            reml, firth, quadrature, fix, penalty, equal, nonnegative, starts, seed, optimizer, max_steps, approximate:
                These are as in `fit`, and apply to every fit.
            batch_size: The most fits in one block of work.

        Returns:
            A `RegressionFits`, with a member for each response, group or version.
        """
        self.frame.require_rows()
        penalty, starts = with_conditions(penalty, equal, nonnegative), with_seed(starts, seed)
        if sum(given is not None for given in (Y, by, columns)) != 1:
            raise ValueError("fit_many takes one of these: many responses Y, groups by=, or changing columns=.")
        if Y is None:
            if offset is not None:
                raise ValueError("offset= goes with many responses Y. Here, write offset(...) in the formula.")
            if self.frame.response is None:
                raise ValueError(f"The formula {self.frame.formula!r} has no response. Add one, or call fit_many(Y).")
            model, frame = self._holding(fix), self.frame
            method = model._method(reml, firth, quadrature, max_steps, penalty, starts, optimizer, approximate)
            if by is None:
                return fit_variants(model, method, ColumnVariants.read(columns, frame), batch_size)
            return fit_variants(model, method, GroupVariants.read(by, frame.table.whole, len(frame.kept)), batch_size)
        if "upper" in self.frame.columns:
            raise ValueError("fit_many takes one number for each row, so it cannot censor. Fit each response alone.")
        frame, Y, labels, offsets = read_responses(self.frame, Y, offset)
        if firth and offsets is not None:
            raise ValueError("firth=True needs the same offset for every response.")
        model = self.with_frame(frame)
        if isinstance(self.response, Categorical):
            model, Y = model._with_levels_of(Y)
        model = model._holding(fix)
        method = model._method(reml, firth, quadrature, max_steps, penalty, starts, optimizer, approximate)
        return fit_responses(model, method, Responses(Y, offsets), labels, batch_size)

    def rebuild(self, fit: RegressionFit, data: Any, fix: Any) -> RegressionFit:
        """Fit again with the options of `fit`, to the same data or to new `data`. This carries out `fit.refit`.

        What was held stays held, unless `fix` gives it another value.
        """
        model, method = self, fit._estimator.options
        if data is not None:
            require_named(self.options)
            if self.frame.mean.has_extra_offset:
                raise ValueError("The offset= of fit_many belongs to the old rows. To refit, put it in the formula.")
            options = dict(self.options)
            builder = options.pop("builder")
            model = builder(data=data, **options)
        return model.fit(
            reml=bool(method.reml),
            firth=method.firth,
            quadrature=None if method.checks_laplace else method.quadrature,
            fix={**self.fix, **read_fix(model, fix)},
            penalty=method.penalty,
            starts=method.random_starts
            or [{name: value.item() for name, value in start.values.items()} for start in method.starts],
            optimizer=method.optimizer,
            max_steps=method.max_steps,
            approximate=method.is_approximate,
        )

    _fit_drawn = fit_drawn  # carries out `fit.bootstrap(simulate=)`

    def on_variant(self, variants: Variants, member: int, method: Method, table: Any = None) -> tuple["Model", Method]:
        """The model built again for one of the `variants`, or for a stand-in `table`, and the options of its fit."""
        options = dict(self.options)
        options |= {name: variants.by_row(options[name], member) for name in BY_ROW if name in options}
        options |= {"known_cov": self.known, "known_precision": None} if self.known else {}
        model = options.pop("builder")(data=variants.table(member) if table is None else table, **options)
        return model._holding(self.fix), method

    def __repr__(self) -> str:
        family = "" if self.is_linear else f"{self.response.name}, {self.response.link.name} link, "
        return f"<{self.options['builder'].__name__} {self.frame.formula!r}: {family}{self.frame.nrows:,} rows>"

    def _holding(self, fix: Any) -> "Model":
        """The same model, with just the parameters that `fix` names held at their values."""
        held = read_fix(replace(self, fix={}) if self.fix else self, fix)
        return self if held == self.fix else replace(self, fix=held)

    def _method(
        self,
        reml: Any,
        firth: bool,
        quadrature: int | None,
        max_steps: int,
        penalty: Any,
        starts: Any,
        optimizer: Any,
        approximate: bool,
    ) -> Method:
        """Check the options of a fit against this model, and gather them for the solver."""
        if not isinstance(reml, bool | np.bool_ | None):
            raise ValueError(f"In {self.options['builder'].__name__}, reml is True or False, not {reml!r}.")
        reml = self.is_linear if reml is None else reml
        if require_flag("firth", firth) and (reml or self.effects or not self.response.takes_firth):
            raise ValueError(
                "firth=True is for a glm of the binomial or poisson family, without zero_inflation, hurdle or reml."
            )
        if firth and self.wide_blocks:
            encoding = self.frame.mean.fixed.encoding
            raise ValueError(
                f"firth=True needs a dense design, and the factor of {encoding.names[encoding.is_dense.argmin()]} "
                "has too many levels for one. Shrink its levels with a random term instead, in glmm."
            )
        if self.response.has_baseline and (reml or approximate or require_nodes(quadrature) > 1):
            option = "reml" if reml else "approximate" if approximate else "quadrature"
            raise ValueError(
                f"A Cox model takes no {option}=. Its risk sets tie all the effects together, and only its frailties "
                "are integrated out, by Laplace's method."
            )
        if (nodes := require_nodes(quadrature)) > 1 and (self.is_linear or not self.effects):
            raise ValueError(f"quadrature={quadrature} integrates over the random effects of a glmm.")
        if require_flag("approximate", approximate) and (reason := why_not_iterable(self)):
            raise ValueError(f"approximate=True is for crossed random factors, and not for this model: {reason}.")
        if approximate and nodes > 1:
            raise ValueError("approximate=True estimates Laplace's approximation, so it takes no quadrature.")
        if reml and self.response.is_quasi:
            raise ValueError("A quasi family has no likelihood for reml to integrate.")
        integrated = tuple(self.frame.predictors)[: 1 if self.response.is_numeric else None]
        is_empty = not self.is_linear and not self.frame.mean.fixed.rank
        integrated = integrated if reml and not is_empty else ()
        require_optimizer(optimizer)
        steps, further = require_steps(max_steps), read_starts(self, starts)
        return Method(
            integrated,
            nodes,
            firth,
            steps,
            penalty,
            quadrature is None,
            further,
            optimizer,
            bool(approximate),
            random_starts(starts),
        )

    def _with_levels_of(self, Y: np.ndarray) -> tuple["Model", np.ndarray]:
        """The model with the categories of many responses `Y`, and `Y` recoded as positions among those.

        On the way in, `Y` holds the levels themselves if they are numbers, or else their positions.
        """
        frame = self.frame
        if frame.response_levels is None:
            frame = replace(frame, response_levels=tuple(np.unique(Y[np.isfinite(Y)]).tolist()))
        levels = np.array(frame.response_levels)
        if levels.dtype.kind in "biuf":
            Y = pd.Index(levels * 1.0).get_indexer(Y.ravel()).reshape(Y.shape) * 1.0
        if self.frame.response_levels is not None:
            return self, Y
        frame, response = CATEGORICAL[self.options["family"]].of(frame, self.options["link"])
        return replace(self, frame=frame, response=response), Y


def _options(builder: Callable[..., Model], given: dict[str, Any]) -> dict[str, Any]:
    """The builder and its arguments but for the data, from its `locals()`. An unknown option is refused with advice."""
    for name in given["unknown"]:
        advice = _INSTEAD.get(name) or ("use lmm" if name in ("residual", "known_variance") else None)
        raise TypeError(f"{builder.__name__} has no option {name}={f': {advice}' if advice else ''}.")
    return {"builder": builder} | {name: value for name, value in given.items() if name not in ("data", "unknown")}


def _generalized(formula: str, data: Any, options: dict[str, Any]) -> Model:
    """The model of `glm` or `glmm`, before its response is checked."""
    family, link, kinds = options["family"], options["link"], read_kinds(options.get("kinds"))
    # The response's family, or None for one that is built once its rows are known.
    numeric = None if isinstance(family, str) and family in _OF_FRAME else FamilyResponse.of(family, link)
    formulas = {name: options[name] for name in ("dispersion", "zero_inflation", "hurdle")}
    columns = {name: options[name] for name in ("trials", "freq_weights", "var_weights")}
    reads = (numeric or _OF_FRAME[family]).reads
    build = partial(model_frame, formula, predictors=formulas, columns=columns, response=reads, kinds=kinds)

    def check_batch(batch: ModelFrame) -> None:
        if numeric:
            zeros = [name for name in ("zero_inflation", "hurdle") if options[name]]
            model = Specification(batch, _with_zeros(numeric, batch, *zeros[:1]))
            if require_usable_response(model) is not batch:
                raise ValueError("The response is a proportion, but a stream takes counts of successes.")

    if isinstance(data, Stream):
        if (numeric or _OF_FRAME[family]).has_baseline:
            raise ValueError("A Cox model sorts all its rows by time, which a stream does not allow. Pass a table.")
        if options["sampling_weights"] is not None:
            raise ValueError(NO_SAMPLED_STREAM)
        frame = streamed_frame(data.batches, {"mean": formula} | formulas, columns, build, check_batch)
    else:
        frame = frame_with_weights(partial(build, data), data, columns, options["sampling_weights"])
    empty = {name for name, predictor in frame.predictors.items() if predictor.is_empty}
    dropped = empty & {"zero_inflation", "hurdle"}
    frame = replace(frame, predictors={name: p for name, p in frame.predictors.items() if name not in dropped})
    zeros = [name for name in ("zero_inflation", "hurdle") if name in frame.predictors]
    zeros += ["hurdle"] * ("hurdle" in empty)
    if len(zeros) > 1:
        raise ValueError("A hurdle explains every zero, which leaves none for zero_inflation. Give one of them.")
    response: Response
    if numeric:
        response = _with_zeros(replace(numeric, models_dispersion=options["dispersion"] is not None), frame, *zeros)
    elif unused := [name for name in (*formulas, "trials", "var_weights") if options[name] is not None]:
        raise ValueError(f"The {family} family takes no {unused[0]}. For counts of equal rows, use freq_weights.")
    else:
        frame, response = _OF_FRAME[family].of(frame, link)
    return Model(
        frame, response, False, kinds, read_known(options.get("known_cov"), options.get("known_precision")), options
    )


def _with_zeros(response: FamilyResponse, frame: ModelFrame, zeros: str | None = None) -> FamilyResponse:
    """The response with extra zeros of the kind `zeros`: `"zero_inflation"`, `"hurdle"` or None.

    A formula `~ 0` adds no zeros. Under a hurdle, the family is then still truncated at zero.
    """
    if zeros and (zeros not in frame.predictors or frame.predictors[zeros].is_empty):
        is_truncated = zeros == "hurdle" and response.family_has_zeros
        return replace(response, zeros=zeros, is_truncated=True) if is_truncated else response
    return replace(response, zeros=zeros)


def _built(model: Model) -> Model:
    """Finish a builder's model, and refuse one whose response or terms cannot be fitted."""
    model = model.with_frame(require_usable_response(model))
    model = model.with_known_levels() if model.known else model
    with double_precision():
        require_estimable(model)
        if model.response.has_baseline:
            require_few_frailties(model.blocks, model.frame.nrows)
    return model
