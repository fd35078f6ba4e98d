"""`lmm`: reads a formula, reduces its designs, and fits one response or many."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxmle.formula.frame import ModelFrame, model_frame
from jaxmle.formula.predictor import RandomTerm
from jaxmle.formula.responses import read_responses
from jaxmle.models.lmm.failures import explain_failure
from jaxmle.models.lmm.reduction import Reduction
from jaxmle.models.lmm.results import LmmFit, LmmFits
from jaxmle.models.lmm.solve import Solved, solve_many, solve_one
from jaxmle.models.mixed.factors import Factor, check_identifiable, group_terms
from jaxmle.results.fits import warn_of_failures
from jaxmle.running.problem import require_steps
from jaxmle.solver.status import INVALID
from jaxmle.tracing.settings import double_precision


def lmm(formula: str, data: Any, *, var_weights: Any = None) -> "Lmm":
    """A linear mixed model, to be fitted with `.fit()` or `.fit_many(Y)`.

    Args:
        formula: Such as `"y ~ x + (1 + x | g)"`. Random terms are optional. It is evaluated as code.
        data: A pandas, polars or Arrow table, or a dict of columns. Incomplete rows are dropped.
        var_weights: What each row's residual variance is divided by: a column's name or an array.
    """
    frame = model_frame(formula, data, columns={"var_weights": var_weights})
    factors, fixed = group_terms(frame.mean.random), frame.mean.fixed
    for factor in factors.values():
        check_identifiable(factor)
    if fixed.rank >= frame.nrows:
        raise ValueError(f"{fixed.rank:,} coefficients for {frame.nrows:,} rows leave nothing to estimate sigma from.")
    if frame.response is not None and _is_constant(_less_offset(frame, frame.response)):
        less = "" if frame.mean.offset is None else ", less the offset,"
        raise ValueError(f"The response {frame.response_name!r}{less} is constant, so it has no variance to explain.")
    weights = frame.columns.get("var_weights")
    reduction = Reduction(fixed.matrix, list(factors.values()), None if weights is None else weights / weights.mean())
    return Lmm(frame, factors, reduction)


@dataclass(frozen=True, repr=False)
class Lmm:
    """A linear mixed model and its own copy of the data."""

    frame: ModelFrame
    factors: dict[str, Factor]
    reduction: Reduction

    def fit(self, *, reml: bool = True, max_steps: int = 1000) -> LmmFit:
        """Maximize the restricted likelihood, or with `reml=False` the likelihood, and verify the maximum."""
        if self.frame.response is None:
            raise ValueError(f"The formula {self.frame.formula!r} has no response. Add one, or call fit_many(Y).")
        with double_precision():
            y = _less_offset(self.frame, self.frame.response)
            solved = solve_one(self.reduction, y, _read_method(reml), require_steps(max_steps))
        fit = LmmFit.of(self, self._with_constants(solved, reml), reml)
        if not fit.converged:
            raise explain_failure(fit)
        return fit

    def fit_many(
        self, Y: Any, *, offset: Any = None, reml: bool = True, max_steps: int = 1000, batch_size: int | None = None
    ) -> LmmFits:
        """Fit each row of `Y` as the response. One that fails gets its status and NaN estimates.

        Args:
            Y: A row per response, and a column per row of the data or per row kept. A table's index gives the labels.
            offset: Added to the formula's offset: one row for all responses, or shaped like `Y`.
            batch_size: The most responses in one block of work.

        The other options are those of `fit`.
        """
        frame, Y, labels, own = read_responses(self.frame, Y, offset)
        model = replace(self, frame=frame)
        with double_precision():
            values = _less_offset(model.frame, Y if own is None else Y - own)
            if (is_invalid := ~np.isfinite(values).all(axis=1) | _is_constant(values)).any():
                values = np.where(is_invalid[:, None], 0.0, values)
            solved = solve_many(self.reduction, values, _read_method(reml), require_steps(max_steps), batch_size)
        solved = solved._replace(
            status=np.where(is_invalid, INVALID, solved.status), loglik=np.where(is_invalid, np.nan, solved.loglik)
        )
        warn_of_failures(solved.status)
        return LmmFits.of_many(model, self._with_constants(solved, reml), reml, labels, Y, own)

    @property
    def mean_weight(self) -> float:
        return float(np.mean(self.frame.columns.get("var_weights", 1.0)))

    @property
    def weights(self) -> np.ndarray:
        """The variance weights over their mean."""
        return np.broadcast_to(
            self.frame.columns.get("var_weights", 1.0) / np.float64(self.mean_weight), self.frame.nrows
        )

    @property
    def term_spans(self) -> list[tuple[RandomTerm, slice]]:
        """Each random term, in the formula's order of factors, and where its effects stand in the reduction."""
        terms = [term for factor in self.reduction.factors for term in factor.terms]
        pairs = zip(terms, self.reduction.layout.term_spans, strict=True)
        return sorted(pairs, key=lambda pair: list(self.factors).index(pair[0].group))

    def __repr__(self) -> str:
        return f"<lmm {self.frame.formula!r}: {self.frame.nrows:,} rows>"

    def _with_constants(self, solved: Solved, reml: bool) -> Solved:
        """The density is of the unweighted rows, and REML's prior is flat in the user's coefficients."""
        scale = self.reduction.row_scale
        constant = reml * self.frame.mean.fixed.log_det + (0.0 if scale is None else np.log(scale).sum())
        return solved._replace(loglik=solved.loglik + constant)


def _less_offset(frame: ModelFrame, y: np.ndarray) -> np.ndarray:
    return y if frame.mean.offset is None else y - frame.mean.offset


def _is_constant(y: np.ndarray) -> np.ndarray:
    return (y == y[..., :1]).all(axis=-1)


def _read_method(reml: Any) -> bool:
    if not isinstance(reml, bool | np.bool_):
        raise ValueError(f"In lmm, reml is True or False, not {reml!r}.")
    return bool(reml)
