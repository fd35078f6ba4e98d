"""A regression on its data, and where each of its parameters stands among the coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmle.covariances.kinds import KINDS, Kind
from jaxmle.covariances.known import Known
from jaxmle.covariances.structure import Cells, Structure
from jaxmle.covariances.unstructured import Triangles
from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.levels import Grouping
from jaxmle.formula.places import Places
from jaxmle.formula.predictor import StructuredTerm
from jaxmle.formula.syntax import StructureSyntax
from jaxmle.objective.rows import consecutive
from jaxmle.problem.constraints import BOTH_EDGES, NO_EDGE
from jaxmle.problem.messages import choose
from jaxmle.regression.effects import Effects, Factor, Field
from jaxmle.regression.prior import Covariance
from jaxmle.regression.response import Response
from jaxmle.regression.subspace import Subspace
from jaxmle.regression.system import Block


class Spans(NamedTuple):
    """The coordinates, in this order. The residuals' structure takes in the coefficients of any dispersion."""

    coefficients: dict[str, range]  # of each predictor's dense columns, in their basis
    thresholds: range
    scalars: range
    fields: tuple[range, ...]
    theta: range

    @property
    def size(self) -> int:
        return self.theta.stop


@dataclass(frozen=True, eq=False)
class Specification:
    """If `is_linear`, the response is normal with the mean's predictor for its mean, and the likelihood is exact."""

    frame: ModelFrame
    response: Response
    is_linear: bool = False
    kinds: Mapping[str, Kind] = field(default_factory=lambda: KINDS)
    known: Mapping[str, Known] = field(default_factory=dict)
    is_part: bool = field(default=False, kw_only=True)  # of a table, so that some columns may be redundant in it
    fix: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # held values, by their names in `cov`

    def with_frame(self, frame: ModelFrame) -> Self:
        return self if frame is self.frame else replace(self, frame=frame)

    def with_known_levels(self) -> Self:
        """A factor of known covariance takes the levels of that matrix."""
        groups = {term.group: None for predictor in self.frame.predictors.values() for term in predictor.random}
        for group, known in self.known.items():
            choose(f"grouping factor for {known.option}", group, groups)
        predictors = {
            name: replace(
                own, random=tuple(self.known[t.group].matched(t) if t.group in self.known else t for t in own.random)
            )
            for name, own in self.frame.predictors.items()
        }
        return replace(self, frame=replace(self.frame, predictors=predictors))

    def take(self, rows: np.ndarray, copies: np.ndarray | None = None) -> Self:
        return replace(self, frame=self.frame.take(rows, copies)).with_known_levels()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def threshold_names(self) -> list[str]:
        """Of an ordinal model. The first threshold is minus the intercept of its design."""
        levels = self.frame.response_levels or () if self.response.has_thresholds else ()
        return [f"{low}|{high}" for low, high in pairwise(levels)]

    def column_values(self, name: str, values: Mapping[str, float]) -> dict[int, float]:
        """Of some `values` by their names in `cov`, those of one predictor's coefficients, by their columns."""
        predictor = self.frame.predictors[name]
        labels = (predictor.prefix + column for column in predictor.fixed.names) if values else ()
        found = {k: values[label] for k, label in enumerate(labels) if label in values}
        first = next(iter(self.threshold_names), None)
        return found | {0: -values[first]} if first in values else found

    @cached_property
    def subspaces(self) -> dict[str, Subspace]:
        """For each predictor whose coefficients are not all estimated, the directions that are."""
        found = {}
        for name, predictor in self.frame.predictors.items():
            if (held := self.column_values(name, self.fix)) or self.is_part:
                space = Subspace.holding(design := predictor.fixed, held)
                space = space.determined_by(design.matrix) if self.is_part else space
                found |= {name: space} if len(space.log_scales) < design.width else {}
        return found

    @property
    def estimated_rank(self) -> int:
        """How many coefficients of the first predictor are neither aliased nor held."""
        return self.frame.mean.fixed.rank - len(self.column_values(next(iter(self.frame.predictors)), self.fix))

    @cached_property
    def factors(self) -> list[Factor]:
        found = []
        for direction, (name, predictor) in enumerate(self.frame.predictors.items()):
            for group in dict.fromkeys(term.group for term in predictor.random):
                terms = tuple(term for term in predictor.random if term.group == group)
                found.append(Factor(predictor.prefix + group, name, direction, terms, self.known.get(group)))
                if group in self.known and sum(found[-1].widths) > 1:
                    raise ValueError(
                        f"{self.known[group].option} is for one effect at each level, as in (1 | {group})."
                    )
        return found

    @cached_property
    def fields(self) -> list[Field]:
        """One goes by the name of its groups, unless that is taken."""
        found: list[Field] = []
        for direction, (name, predictor) in enumerate(self.frame.predictors.items()):
            for number, term in enumerate(predictor.structured):
                is_taken = predictor.prefix + term.group in [own.name for own in self.factors] + [
                    own.name for own in found
                ]
                label = predictor.prefix + (term.syntax.source if is_taken else term.group)
                found.append(Field(label, name, direction, term, number, self.kinds[term.syntax.kind]))
        return found

    @property
    def effects(self) -> list[Effects]:
        return [*self.factors, *self.fields]

    @cached_property
    def triangles(self) -> Triangles:
        return Triangles(tuple(factor.widths for factor in self.factors))

    @cached_property
    def wide_blocks(self) -> list[Block]:
        return [
            Block(
                direction, own.count, 1, own.codes, None if (own.values == 1).all() else own.values[None], is_flat=True
            )
            for direction, predictor in enumerate(self.frame.predictors.values())
            for own in predictor.fixed.indicators
        ]

    @property
    def is_relative(self) -> bool:
        """Whether the effects' covariance is held over sigma², which a fit then profiles out."""
        frame = self.frame
        is_plain = not frame.residual and len(frame.predictors) == 1 and "known_variance" not in frame.columns
        return self.is_linear and is_plain and not self.fields

    @cached_property
    def log_scale(self) -> np.ndarray | None:
        """What each row's weight or known variance adds to the logarithm of its residual's standard deviation."""
        return log_scale(self.frame.columns)

    @cached_property
    def residual(self) -> Structure | None:
        """Of a linear model, unless its residuals are independent and their variances known up to a factor."""
        frame = self.frame
        dispersion, has_scale = frame.predictors.get("dispersion"), "known_variance" not in frame.columns
        if not self.is_linear or self.is_relative or not (frame.residual or dispersion or has_scale):
            return None
        term = frame.residual or independent(frame.nrows)
        kind = self.kinds[term.syntax.kind] if frame.residual else replace(KINDS["diag"], has_variances=False)
        return Structure(kind, term, residual_cells(term, dispersion, self.log_scale), has_scale and not dispersion)

    @cached_property
    def spans(self) -> Spans:
        widths = {name: predictor.fixed.width for name, predictor in self.frame.predictors.items()}
        scalars = self.response.layout[0].size
        if self.is_linear:
            scalars = self.residual.layout[0].size if self.residual else int(self.is_relative)
        fields = [own.structure.size for own in self.fields]
        spans = consecutive([*widths.values(), self.response.thresholds, scalars, *fields, self.triangles.count])
        count = len(widths)
        return Spans(
            dict(zip(widths, spans, strict=False)), spans[count], spans[count + 1], spans[count + 2 : -1], spans[-1]
        )

    @cached_property
    def edges(self) -> np.ndarray:
        """A predictor that is an intercept alone is the logarithm of a parameter. No extra zeros, say, is its edge."""
        edges, spans = np.full(self.spans.size, NO_EDGE, np.int8), self.spans
        for name in self.constants:
            edges[spans.coefficients[name]] = BOTH_EDGES
        layouts = [
            self.residual.layout if self.residual else self.response.layout,
            *(own.structure.layout for own in self.fields),
        ]
        for (layout, settings), span in zip(layouts, (spans.scalars, *spans.fields), strict=True):
            edges[span] = layout.edges(settings) if span else ()
        return edges

    @cached_property
    def constants(self) -> list[str]:
        designs = {name: predictor.fixed for name, predictor in self.frame.predictors.items()}
        names = designs.keys() & {"dispersion", "zero_inflation", "hurdle"} if self.response.is_numeric else ()
        return [name for name in names if designs[name].encoding.has_intercept and designs[name].rank == 1]

    @cached_property
    def covariances(self) -> list[Covariance]:
        """Of the random blocks, and then of the wide ones."""
        size, found = self.spans.size, []
        entries = consecutive((Triangles((own.widths,)).count for own in self.factors), self.spans.theta.start - size)
        for factor, back, axes in zip(self.factors, entries, self.triangles.spans, strict=True):
            precision = factor.known.precision if factor.known else None
            found.append(Covariance(back, axes.start, Triangles((factor.widths,)), None, precision))
        for axis, (own, span) in enumerate(zip(self.fields, self.spans.fields, strict=True), self.triangles.size):
            parts = (own.structure.matrix, None) if own.has_root else (None, own.structure.precision)
            found.append(Covariance(range(span.start - size, span.stop - size), axis, None, *parts))
        return found + [Covariance()] * len(self.wide_blocks)

    @property
    def blocks(self) -> list[Block]:
        return [own.block for own in self.effects] + self.wide_blocks

    def axes(self, rotation: np.ndarray, units: np.ndarray | float) -> np.ndarray:
        """With all structured terms switched on. `units` are those of each effect. Batch axes come first."""
        size, count = self.triangles.size, len(self.fields)
        known = [own.known.typical if own.known else 1.0 for own in self.factors for _ in range(sum(own.widths))]
        axes = np.tile(np.eye(size + count), (*rotation.shape[:-2], 1, 1))
        axes[..., :size, :size] = rotation * (units / np.sqrt(known))[..., None]
        return axes


def log_scale(columns: Mapping[str, Any]) -> np.ndarray | None:
    parts = [
        sign * np.log(columns[name]) / 2
        for name, sign in (("known_variance", 1), ("var_weights", -1))
        if name in columns
    ]
    return np.sum(parts, 0) if parts else None


def independent(count: int) -> StructuredTerm:
    """Rows that are each a group of their own."""
    places = Places(np.zeros(1), np.zeros((1, 1)), None, False)
    syntax, grouping = StructureSyntax("the residuals", "", (), ()), Grouping((), np.zeros((count, 0), int))
    return StructuredTerm(syntax, np.arange(count), grouping, np.zeros(count, int), places)


def residual_cells(term: StructuredTerm, dispersion: Any, offset: np.ndarray | None) -> Cells:
    if dispersion is not None and dispersion.offset is not None:
        offset = dispersion.offset + (0.0 if offset is None else offset)
    return Cells(term.codes, term.slots, term.places, dispersion and dispersion.fixed.matrix, offset)
