"""The response of a Cox model: times to an event, with any strata, and the columns that a baseline hazard absorbs."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from jaxmle.cox.partial import PartialLikelihood
from jaxmle.cox.risk_sets import RiskSets
from jaxmle.families.links import Log, choose_link
from jaxmle.formula.design import Design, spread_rows
from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.levels import group_rows, require_known
from jaxmle.formula.predictor import Variables, read_new_rows
from jaxmle.numerics.immutable import immutable
from jaxmle.policy import policy
from jaxmle.problem.messages import listing
from jaxmle.regression.coordinates.subspace import Subspace
from jaxmle.regression.response import Named, Project, Response

# A column is absorbed if less than this share of its mean square varies within risk sets, given the earlier columns.
_ABSORBED = 1e-11


@immutable()
class ProportionalHazards(Response):
    """A row's hazard is exp(predictor) times that of its stratum, which may be any function of time.

    The design keeps its intercept, so that its basis is centred. No coefficient is reported for it.
    """

    name = "cox"
    link = Log()
    reads = "times"
    is_ready_made = has_baseline = True

    @classmethod
    def of(cls, frame: ModelFrame, link: str | None) -> tuple[ModelFrame, Self]:
        """Return the frame with its `strata` among the columns and absorbed columns aliased, and the response."""
        choose_link(cls.name, link, (cls.link,))
        if not frame.outcome.bounds or frame.outcome.response is None or frame.outcome.response.tree.value != "Surv":
            raise ValueError(
                f"A Cox model's response is Surv(time, event) or Surv(entry, time, event), not {frame.response_name}."
            )
        if not frame.mean.fixed.encoding.has_intercept:
            raise ValueError("The baseline hazard of a Cox model is its intercept, so its formula cannot remove one.")
        if not np.isfinite(frame.columns["upper"]).any():
            raise ValueError(f"{frame.response_name} has no event, and a Cox model learns only from events.")
        if (strata := strata_of(frame)) is not None:
            frame = frame.with_columns(strata=strata)
        return _without_absorbed(frame), cls()

    def note(self, frame: ModelFrame) -> str:
        """What a summary says of the events."""
        events = (
            np.isfinite(frame.columns["upper"]) * (1 if frame.is_sampled else frame.columns.get("freq_weights", 1))
        ).sum()
        strata = f" in {frame.columns['strata'].max() + 1:,} strata" if "strata" in frame.columns else ""
        return f"{events:,.10g} events{strata}, with Efron's ties. The coefficients are log hazard ratios."

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        """The coefficients undo what they can of any offset."""
        project("mean", 0.0)
        return {}


def strata_of(frame: ModelFrame, data: Any = None) -> np.ndarray | None:
    """The code of each row's stratum, in `data` or the fitted rows, with -1 if missing. None if there are no strata."""
    if not (factors := [variable for variable in frame.mean.syntax.variables(False) if variable.is_strata]):
        return None
    columns = {name: frame.covariates[name].column for factor in factors for name in factor.columns}
    fitted = Variables(columns, np.ones(len(next(iter(columns.values())).values), bool), False)
    codes, grouping = group_rows([fitted.labels(factor) for factor in factors])
    if data is None:
        return codes
    new = read_new_rows(data, factors)
    codes = grouping.locate({factor.name: new.labels(factor) for factor in factors})
    name, labels = ":".join(factor.name for factor in factors), new.labels(factors[-1])
    return spread_rows(require_known(name, labels, codes, grouping.labels), new.kept, -1)


def risk_sets(frame: ModelFrame, weights: np.ndarray | None = None, rows: Any = slice(None)) -> RiskSets:
    """The risk sets of a frame's `rows`. Any `weights` replace its own, as a bootstrap's do."""
    columns = {name: values[rows] for name, values in frame.columns.items()}
    return RiskSets.of(
        np.asarray(frame.response)[rows],
        np.isfinite(columns["upper"]),
        columns.get("entry"),
        columns.get("strata"),
        columns.get("freq_weights") if weights is None else weights[rows],
        (weights is not None or "freq_weights" in columns) and not frame.is_sampled,
    )


def sampled_rows(frame: ModelFrame) -> np.ndarray | None:
    """A sample of the rows, or None if they are too few for that to pay. Small strata are taken whole."""
    if (count := policy().regression_sample_rows(frame.nrows, frame.mean.fixed.width)) is None:
        return None
    strata = frame.columns.get("strata", np.zeros(1, int))
    units = strata if 100 * int(strata.max()) > frame.nrows else np.arange(frame.nrows)
    rows = np.flatnonzero((np.random.default_rng(0).random(frame.nrows) < count / frame.nrows)[units])
    return rows if 0 < 2 * len(rows) < frame.nrows else None


def _without_absorbed(frame: ModelFrame) -> ModelFrame:
    """Alias the columns that the baseline hazards and earlier columns determine, as one of the strata would be."""
    sample = sampled_rows(frame)
    if sample is not None and not _absorbed(frame, sample).any():  # All the rows can only tell more.
        return frame
    design = frame.mean.fixed
    if not len(columns := np.flatnonzero(~design.aliased)[_absorbed(frame, slice(None))]):
        return frame
    names = listing([design.names[k] for k in columns], 40)
    note = f"The same within every risk set, given the earlier columns, so not estimated: {names}."
    mean = replace(frame.mean, fixed=_dropping(design, columns))
    return replace(frame, predictors={"mean": mean}, notes=(*frame.notes, note))


def _absorbed(frame: ModelFrame, rows: Any) -> np.ndarray:
    """Which columns of the basis have no information beyond the earlier ones', by Cholesky's elimination."""
    X = frame.mean.fixed.matrix[rows]
    at = PartialLikelihood(risk_sets(frame, None, rows), np.zeros(len(X)))
    information, scale = at.information(X), at.expected @ X**2 + at.expected.sum()
    root, is_absorbed = np.zeros_like(information), np.zeros(len(information), bool)
    for k in range(1, len(information)):
        rest = information[k:, k] - root[k:, :k] @ root[k, :k]
        is_absorbed[k] = rest[0] <= _ABSORBED * scale[k]
        root[k:, k] = 0.0 if is_absorbed[k] else rest / np.sqrt(rest[0])
    return is_absorbed


def _dropping(design: Design, columns: np.ndarray) -> Design:
    """The design with some of the user's `columns` aliased. New rows may have any values in them."""
    basis, directions = design.basis, Subspace.holding(design, dict.fromkeys(columns.tolist(), 0.0)).directions
    directions[0], directions[:, 0], directions[0, 0] = 0.0, 0.0, 1.0  # The intercept stays exactly as it was.
    dropped = np.arange(len(design.names))[:, None] == columns
    basis = replace(
        basis,
        rotation=basis.rotation @ directions * ~dropped.any(1, keepdims=True),
        aliased=basis.aliased | dropped.any(1),
        relations=np.hstack([basis.relations, dropped]),
        slack=np.r_[basis.slack, np.full(len(columns), 1e150)],
    )
    return replace(design, columns=design.matrix @ directions, basis=basis)
