"""`Model`, which `lmm`, `glm` and `glmm` return: a regression with its data, and the calls that fit it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula.responses import read_responses
from jaxmle.models.fit_options import FitOptions
from jaxmle.models.fits.estimator import fit_one, fit_responses
from jaxmle.models.fits.many_fits import RegressionFits
from jaxmle.models.fits.one_fit import RegressionFit
from jaxmle.models.inference.user_simulation import fit_drawn
from jaxmle.models.requirements import (
    BY_ROW,
    require_distinct_places,
    require_named,
)
from jaxmle.models.separate.estimator import fit_variants
from jaxmle.models.separate.variants import ColumnVariants, GroupVariants, Variants
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.history import recorded
from jaxmle.problem.restraints import with_conditions
from jaxmle.regression.categories import CATEGORICAL, Categorical
from jaxmle.regression.coordinates.named import read_fix
from jaxmle.regression.maximum import Method, Responses
from jaxmle.regression.specification import Specification
from jaxmle.solver.scattering import with_seed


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
        self._require_response()
        require_distinct_places(self.frame)
        penalty, starts = with_conditions(penalty, equal, nonnegative), with_seed(starts, seed)
        options = FitOptions(reml, firth, quadrature, max_steps, penalty, starts, optimizer, approximate)
        model = self._holding(fix)
        method = options.method_for(model, self._builder_name)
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
        options = FitOptions(reml, firth, quadrature, max_steps, penalty, starts, optimizer, approximate)
        if sum(given is not None for given in (Y, by, columns)) != 1:
            raise ValueError("fit_many takes one of these: many responses Y, groups by=, or changing columns=.")
        if by is None:
            require_distinct_places(self.frame)
        if Y is None:
            if offset is not None:
                raise ValueError("offset= goes with many responses Y. Here, write offset(...) in the formula.")
            self._require_response()
            model, frame = self._holding(fix), self.frame
            method = options.method_for(model, self._builder_name)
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
        method = options.method_for(model, self._builder_name)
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
        require_distinct_places(model.frame)
        return model._holding(self.fix), method

    def __repr__(self) -> str:
        family = "" if self.is_linear else f"{self.response.name}, {self.response.link.name} link, "
        return f"<{self._builder_name} {self.frame.formula!r}: {family}{self.frame.nrows:,} rows>"

    @property
    def _builder_name(self) -> str:
        return self.options["builder"].__name__

    def _require_response(self) -> None:
        if self.frame.response is None:
            raise ValueError(f"The formula {self.frame.formula!r} has no response. Add one, or call fit_many(Y).")

    def _holding(self, fix: Any) -> "Model":
        """The same model, with just the parameters that `fix` names held at their values."""
        held = read_fix(replace(self, fix={}) if self.fix else self, fix)
        return self if held == self.fix else replace(self, fix=held)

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
