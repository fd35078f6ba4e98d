"""A regression on its data, and where each of its parameters stands among the coordinates."""

from collections.abc import Mapping
from dataclasses import field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self, cast

import numpy as np

from jaxmle.covariances.build import kind_of, structure_of
from jaxmle.covariances.kinds import KINDS, Kind
from jaxmle.covariances.known import Known
from jaxmle.covariances.structure import Cells, Structure
from jaxmle.covariances.unstructured import Triangles
from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.levels import Grouping
from jaxmle.formula.places import Places
from jaxmle.formula.predictor import Grouped, GroupedDesign, GroupedPlaces, Predictor
from jaxmle.formula.syntax import StructureSyntax
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import consecutive
from jaxmle.problem.constraints import BOTH_EDGES, NO_EDGE
from jaxmle.problem.messages import choose
from jaxmle.regression.coordinates.subspace import Subspace
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.prior import Covariance
from jaxmle.regression.response import Response
from jaxmle.regression.search.ranges import Range
from jaxmle.regression.terms.base import Placement, RandomTerm
from jaxmle.regression.terms.build import Kinds, random_terms, wide_factors
from jaxmle.regression.terms.structured import StructuredTerm
from jaxmle.regression.terms.unstructured import UnstructuredTerm


class Spans(NamedTuple):
    """Where each kind of parameter stands among the coordinates z, in this order.

    A linear model's residual structure reads the coefficients of any dispersion as well as the scalars.
    """

    coefficients: dict[str, range]  # of each predictor's dense columns, in their basis
    thresholds: range  # of an ordinal response, after the first
    scalars: range  # of the family, or of a linear model's residuals
    scaled: range  # of the random terms that are not unstructured, each led by its log standard deviations
    theta: range  # of the unstructured terms: the entries of their triangular roots

    @property
    def size(self) -> int:
        return self.theta.stop


@immutable(eq=False)
class Specification:
    """Everything that defines a regression's likelihood, and nothing of how it is maximized."""

    frame: ModelFrame  # the rows: the response, and each predictor's designs
    response: Response  # the density of a row, given its predictors
    is_linear: bool = False  # whether that is normal about the mean's predictor, so that the likelihood is exact
    kinds: Kinds = field(default_factory=lambda: KINDS)
    known: Mapping[str, Known] = field(default_factory=dict)  # by grouping factor
    fix: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # held values, by their names in `cov`

    def with_frame(self, frame: ModelFrame) -> Self:
        return self if frame is self.frame else replace(self, frame=frame)

    def with_known_levels(self) -> Self:
        """The model in which each factor of known covariance has all the levels of that matrix."""
        groups = {term.group: None for predictor in self.frame.predictors.values() for term in predictor.random}
        groups |= {term.group: None for predictor in self.frame.predictors.values() for term in predictor.structured}
        for group, known in self.known.items():
            choose(f"grouping factor for {known.option}", group, groups)

        def matched(terms: tuple[Grouped, ...]) -> tuple[Grouped, ...]:
            return tuple(self.known[term.group].matched(term) if term.group in self.known else term for term in terms)

        predictors = {
            name: replace(predictor, random=matched(predictor.random), structured=matched(predictor.structured))
            for name, predictor in self.frame.predictors.items()
        }
        return replace(self, frame=replace(self.frame, predictors=predictors))

    def take(self, rows: np.ndarray, copies: np.ndarray | None = None) -> Self:
        """The model of some rows. Those with different numbers in `copies` count as rows of different groups."""
        return replace(self, frame=self.frame.take(rows, copies)).with_known_levels()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def threshold_names(self) -> list[str]:
        """The names of an ordinal model's thresholds. The first threshold is minus the intercept of its design."""
        levels = self.frame.response_levels or () if self.response.has_thresholds else ()
        return [f"{low}|{high}" for low, high in pairwise(levels)]

    def column_values(self, name: str, values: Mapping[str, float]) -> dict[int, float]:
        """Pick out of `values`, which go by their names in `cov`, one predictor's coefficients, by their columns."""
        predictor = self.frame.predictors[name]
        labels = (predictor.prefix + column for column in predictor.fixed.names) if values else ()
        by_column = {k: values[label] for k, label in enumerate(labels) if label in values}
        thresholds = self.threshold_names
        return by_column | {0: -values[thresholds[0]]} if thresholds and thresholds[0] in values else by_column

    @cached_property
    def subspaces(self) -> dict[str, Subspace]:
        """For each predictor whose coefficients are not all estimated, the directions that are."""
        spaces: dict[str, Subspace] = {}
        for name, predictor in self.frame.predictors.items():
            design, held = predictor.fixed, self.column_values(name, self.fix)
            if held:
                spaces[name] = Subspace.holding(design, held)
        return spaces

    @property
    def estimated_rank(self) -> int:
        """How many coefficients of the first predictor are neither aliased nor held."""
        return self.frame.mean.fixed.rank - len(self.column_values(next(iter(self.frame.predictors)), self.fix))

    @cached_property
    def effects(self) -> list[RandomTerm]:
        """The random terms of all predictors, with the unstructured ones first."""
        return random_terms(self.frame.predictors, self.kinds, self.known)

    @property
    def grouped(self) -> list[RandomTerm]:
        """The `effects` that belong to groups, which are all but the smooths."""
        return [term for term in self.effects if not term.is_in_mean]

    @cached_property
    def terms(self) -> list[RandomTerm]:
        """The terms of the sparse system, in its order: the `effects`, and then any fixed factors of many levels."""
        return [*self.effects, *wide_factors(self.frame.predictors)]

    @cached_property
    def placed(self) -> list[tuple[RandomTerm, Placement]]:
        """Each of the `terms`, with the place of its coordinates and its axes."""
        spans, placed = self.spans, []
        log_sigma = spans.scalars.start if self.is_relative else None
        next_free = {True: spans.theta.start, False: spans.scaled.start}
        for term, axes in zip(self.terms, consecutive(term.axis_count for term in self.terms), strict=True):
            span = range(first := next_free[term.is_unstructured], first + term.size)
            placed.append((term, Placement(span, slice(axes.start, axes.stop), spans.size, log_sigma)))
            next_free[term.is_unstructured] = span.stop
        return placed

    @property
    def blocks(self) -> list[DesignBlock]:
        """The design of each of the `terms`."""
        return [term.block for term in self.terms]

    @property
    def wide_blocks(self) -> list[DesignBlock]:
        """The designs of the wide factors: fixed factors with so many levels that they are solved for as effects."""
        return [term.block for term in self.terms if term.is_flat]

    @property
    def wide_count(self) -> int:
        """The number of coefficients of the wide factors. They are the last of the effects."""
        return sum(block.count for block in self.wide_blocks)

    @property
    def effect_spans(self) -> tuple[range, ...]:
        """Where the effects of each of the `terms` stand among all the effects."""
        return consecutive(block.width * block.count for block in self.blocks)

    @cached_property
    def covariances(self) -> list[Covariance]:
        """The prior covariance of the effects in each of the `blocks`."""
        return [term.covariance(placement) for term, placement in self.placed]

    @property
    def is_unstructured(self) -> bool:
        """Whether every random term has an unstructured covariance."""
        return all(term.is_unstructured for term in self.effects)

    @property
    def unstructured(self) -> list[tuple[UnstructuredTerm, Placement]]:
        """The terms whose coordinates are theta."""
        return [(cast(UnstructuredTerm, term), placement) for term, placement in self.placed if term.is_unstructured]

    @property
    def switched(self) -> list[tuple[RandomTerm, Placement]]:
        """The random terms that are not unstructured. The search can switch each of them off as a whole."""
        return [(term, placement) for term, placement in self.placed if term.scale_count]

    @cached_property
    def triangles(self) -> Triangles:
        """The map from theta to the roots of all the unstructured terms together."""
        return Triangles(tuple(term.widths for term, _ in self.unstructured))

    @property
    def brackets(self) -> list[tuple[UnstructuredTerm, GroupedDesign]]:
        """For each of the `triangles`, its term and its bracket in the formula."""
        return [(term, bracket) for term, _ in self.unstructured for bracket in term.parsed]

    @property
    def level_counts(self) -> np.ndarray:
        """For each effect of the unstructured terms, the number of its levels."""
        return np.array([term.count for term, _ in self.unstructured for _ in range(term.axis_count)], float)

    @property
    def sampling_variances(self) -> np.ndarray:
        """For each of those effects, about the variance with which an average level measures it, over a row's."""
        return np.minimum(1, self.level_counts / self.frame.nrows)

    def switches_and_ranges(self, first: int) -> tuple[list[range], list[Range]]:
        """The coordinates of each `switched` term, and their ranges, for an objective that lacks the `first` few."""
        spans = [range(placement.span.start - first, placement.span.stop - first) for _, placement in self.switched]
        pairs = zip(self.switched, spans, strict=True)
        return spans, [along for (term, _), span in pairs for along in term.ranges(span)]

    @cached_property
    def is_relative(self) -> bool:
        """Whether the effects' covariance is held over sigma², which a fit then profiles out."""
        frame = self.frame
        is_plain = not frame.residual and len(frame.predictors) == 1 and "known_variance" not in frame.columns
        return self.is_linear and is_plain and self.is_unstructured

    @property
    def has_known_scale(self) -> bool:
        """Whether `known_variance` gives the residuals' variances, with no dispersion to multiply them."""
        return "known_variance" in self.frame.columns and "dispersion" not in self.frame.predictors

    @property
    def is_reducible(self) -> bool:
        """Whether a linear model has independent residuals and at most one factor, so that `reduction` serves it."""
        return len(self.terms) <= 1 and not self.residual and all(term.is_reducible for term in self.terms)

    @cached_property
    def log_scale(self) -> np.ndarray | None:
        """What each row's weight or known variance adds to the logarithm of its residual's standard deviation."""
        return log_scale(self.frame.columns)

    @cached_property
    def row_scale(self) -> np.ndarray | None:
        """The factor that gives each row's residual the same variance. None if all have it, or `residual` holds it."""
        return None if self.log_scale is None or self.residual else np.exp(-self.log_scale)

    @property
    def residual_kind(self) -> Kind:
        """The kind of covariance that `residual=` names, or else that of independent rows."""
        if self.frame.residual is None:
            return replace(KINDS["diag"], has_variances=False)
        if (kind := kind_of(self.kinds, syntax := self.frame.residual.syntax)).form == "rr":
            raise ValueError(
                f"{syntax.source} is singular, which residuals cannot be. Put it in the formula, or use fa."
            )
        return kind

    @cached_property
    def residual(self) -> Structure | None:
        """A linear model's residual covariance. None if the rows are independent, with sigma profiled out or known."""
        frame = self.frame
        dispersion, has_scale = frame.predictors.get("dispersion"), "known_variance" not in frame.columns
        if not self.is_linear or self.is_relative or not (frame.residual or dispersion or has_scale):
            return None
        term = frame.residual or independent(frame.nrows)
        cells = residual_cells(term, dispersion, self.log_scale)
        return structure_of(self.residual_kind, term, cells, has_scale and not dispersion)

    @property
    def residual_span(self) -> range:
        """The coordinates of `residual`: the coefficients of any dispersion, and the scalars."""
        end = self.spans.scalars.stop
        return range(end - (self.residual.size if self.residual else 0), end)

    @property
    def structures(self) -> list[tuple[Structure, range]]:
        """The kinds of covariance of the residuals and of the terms, each with its coordinates."""
        of_terms = [(term.structure, place.span) for term, place in self.placed if isinstance(term, StructuredTerm)]
        return [(self.residual, self.residual_span), *of_terms] if self.residual else of_terms

    @cached_property
    def spans(self) -> Spans:
        widths = {name: predictor.fixed.width for name, predictor in self.frame.predictors.items()}
        scalars = self.response.layout[0].size
        if self.is_linear:
            scalars = self.residual.layout[0].size if self.residual else int(self.is_relative)
        theta = sum(term.size for term in self.effects if term.is_unstructured)
        scaled = sum(term.size for term in self.effects) - theta
        spans = consecutive([*widths.values(), self.response.thresholds, scalars, scaled, theta])
        return Spans(dict(zip(widths, spans, strict=False)), *spans[len(widths) :])

    @cached_property
    def edges(self) -> np.ndarray:
        """For each coordinate, at which of its infinities a parameter reaches a limit, as the solver codes that."""
        edges, spans = np.full(self.spans.size, NO_EDGE, np.int8), self.spans
        for name in self.constants:
            edges[spans.coefficients[name]] = BOTH_EDGES
        if spans.scalars:
            layout, settings = self.residual.layout if self.residual else self.response.layout
            edges[spans.scalars] = layout.edges(settings)
        for term, placement in self.placed:
            edges[placement.span] = term.edges
        return edges

    @cached_property
    def constants(self) -> list[str]:
        """The predictors that are an intercept alone, and so a parameter with limits, such as no extra zeros."""
        designs = {name: predictor.fixed for name, predictor in self.frame.predictors.items()}
        names = designs.keys() & {"dispersion", "zero_inflation", "hurdle"} if self.response.is_numeric else ()
        return [name for name in names if designs[name].encoding.has_intercept and designs[name].rank == 1]

    @property
    def axis_count(self) -> int:
        """The number of axes: one for each effect of an unstructured term, and a switch for each other term."""
        return sum(term.axis_count for term in self.effects)

    def axes(self, rotation: np.ndarray, units: np.ndarray | float) -> np.ndarray:
        """The axes of a start, in shape (..., axis_count, axis_count), with every switch on.

        The unstructured terms' effects come first: `rotation` (..., effects, effects) has their directions, and
        `units` (..., effects) their lengths. The diagonal then has the switch of each other term.
        """
        size = self.triangles.size
        typical = [term.typical_variance for term, _ in self.unstructured for _ in range(term.axis_count)]
        axes = np.tile(np.eye(self.axis_count), (*rotation.shape[:-2], 1, 1))
        axes[..., :size, :size] = rotation * (units / np.sqrt(typical))[..., None]
        return axes


def log_scale(columns: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """What the rows' `known_variance` and `var_weights` add to the logarithms of their standard deviations."""
    parts = [
        sign * np.log(columns[name]) / 2
        for name, sign in (("known_variance", 1), ("var_weights", -1))
        if name in columns
    ]
    return np.sum(parts, 0) if parts else None


def independent(count: int) -> GroupedPlaces:
    """The grouping for `count` independent residuals, in which each row is a group."""
    places = Places(np.zeros(1), np.zeros((1, 1)), None, False)
    syntax, grouping = StructureSyntax("the residuals", "", (), ()), Grouping((), np.zeros((count, 0), int))
    return GroupedPlaces(syntax, np.arange(count), grouping, np.zeros(count, int), places)


def residual_cells(term: GroupedPlaces, dispersion: Predictor | None, offset: np.ndarray | None) -> Cells:
    """Make each row a cell of a structure. `dispersion` predicts its log standard deviation, to which `offset` adds."""
    if dispersion is not None and dispersion.offset is not None:
        offset = dispersion.offset + (0.0 if offset is None else offset)
    return Cells(term.codes, term.slots, term.places, None if dispersion is None else dispersion.fixed.matrix, offset)
