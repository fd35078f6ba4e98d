"""What a regression asks of each of its random terms.

A term adds ZΛu to one linear predictor (Bates, Mächler, Bolker and Walker, 2015). Z is its design, with `width` effects
at each of `count` levels. Λ repeats one (width, width) root for each level, and u is normal with a precision Q, most
often the identity. The effects are b = Λu, listed effect by effect, with the levels running fastest.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.formula.predictor import Predictor
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import summed
from jaxmle.problem.constraints import Parameter, Setting, positive
from jaxmle.problem.parameters import Entry, Layout, read_init, require_feasible
from jaxmle.regression.coordinates.components import Component, ModelPoint, of_layout
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.prior import Covariance, TracedRoot
from jaxmle.regression.search.ranges import Range
from jaxmle.regression.textbook.natural import ConstrainedMap
from jaxmle.regression.textbook.plain_priors import Leaves, PlainPrior, ScaledPrior
from jaxmle.tracing.snapshot import take_snapshot

Parsed = TypeVar("Parsed")


class Placement(NamedTuple):
    """Where a term stands in its model."""

    span: range  # its coordinates
    axes: slice  # its rows and columns of the model's axes
    size: int  # of all the model's coordinates
    log_sigma: int | None  # the coordinate of log sigma, if the term's covariance is held relative to sigma²

    @property
    def from_end(self) -> range:
        """`span` in negative indices, which also hold in an objective that has profiled out the first coordinates."""
        return range(self.span.start - self.size, self.span.stop - self.size)


@immutable(eq=False)
class RandomTerm(ABC, Generic[Parsed]):
    """A set of effects in one predictor: their design, their covariance, and how both are reported.

    A subclass must give `block` and `loadings`. Its effects are then independent, with one standard deviation, `sd`.
    For another covariance it adds `parameters` and `root`. The other members follow from those four, and are
    overridden only for a quicker route or a better table, or to give a sparse Q by `covariance` and the block's
    `links`. Any axis of responses comes first.
    """

    name: str  # in tables, and in `params["sd"]`
    predictor: str  # the name of the predictor that it adds to
    direction: int  # that predictor's position among the model's
    parsed: Parsed  # what the formula made of the term, on the fitted rows
    number: int  # its position among the predictor's parsed terms of that class

    # Whether its coordinates are the entries of free triangular roots, as in `covariances/unstructured.py`. The search
    # finds exact zeros in those column by column, and any other term it switches off whole.
    is_unstructured: ClassVar[bool] = False
    # Whether a linear model with no other term reduces to small matrices, as in `regression/linear/reduction.py`.
    is_reducible: ClassVar[bool] = False
    # Whether its effects are fixed coefficients, which have no prior.
    is_flat: ClassVar[bool] = False
    # Whether its effects are part of the mean, and belong to no groups. Predictions and simulations then keep them.
    is_in_mean: ClassVar[bool] = False

    # The design.

    @property
    @abstractmethod
    def block(self) -> DesignBlock:
        """Z on the fitted rows. It is read often, so make it a `cached_property`."""

    @abstractmethod
    def loadings(
        self, predictor: Predictor, point: ModelPoint, placement: Placement
    ) -> tuple[sparse.csr_array, np.ndarray]:
        """Z on the rows of `predictor`, which may be new, for the fit at `point`.

        Returns:
            The rows' weights on the fitted effects, in shape (rows, width * count); and for each row the variance of
            the part that those say nothing about, such as the effect of an unseen group, whose code is -1.
        """

    @property
    def directions(self) -> tuple[int, ...]:
        """Its one `direction`; or if its effects add to several predictors, that of each effect of a level."""
        return (self.direction,)

    @property
    def groups(self) -> np.ndarray | None:
        """A code for each row, such that rows of different codes are independent. None if the term ties them all."""
        return None if self.block.links else self.block.codes

    @property
    def effect_groups(self) -> np.ndarray:
        """Which of the `groups` each effect belongs to."""
        block = self.block
        return np.tile(np.arange(block.count) * (self.groups is not None), block.width)

    def require_replicates(self, nrows: int) -> None:
        """Raise a ValueError if a linear model of so many rows could not tell the term from its residuals."""
        return

    # The covariance.

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """Those that `root` takes, with their starts and limits."""
        return {}

    def root(self, params: Mapping[str, Array]) -> Array:
        """A JAX function: `sd` times this (width, width) matrix is the root in Λ. It may be singular."""
        return jnp.eye(self.block.width)

    @cached_property
    def layout(self) -> tuple[Layout, list[Setting]]:
        """The map from its coordinates to its named parameters, of which `sd` is the first."""
        read = read_init({"sd": positive(1.0), **self.parameters}, None, np.float64)
        require_feasible(*read, f"the term for {self.name}")
        return read

    @property
    def size(self) -> int:
        """The number of its coordinates."""
        return self.layout[0].size

    @property
    def scale_count(self) -> int:
        """How many of its first coordinates are logarithms of standard deviations."""
        return 1

    @property
    def axis_count(self) -> int:
        """Its share of the model's axes: one switch, which is 1, or 0 while the search leaves the term out."""
        return 1

    @property
    def edges(self) -> np.ndarray:
        """For each coordinate, at which of its infinities a parameter reaches a limit, as the solver codes that."""
        layout, settings = self.layout
        return layout.edges(settings) if settings else np.zeros(0, np.int8)

    def covariance(self, placement: Placement) -> Covariance:
        """Λ and Q as functions of the coordinates, with the derivatives that fitting needs."""
        return Covariance(placement.from_end, placement.axes.start, root=self._traced_root)

    def plain_prior(
        self, point: ModelPoint, placement: Placement, leaves: Leaves, estimates: Sequence[np.ndarray]
    ) -> PlainPrior:
        """Λ and Q as plain JAX functions of `params`, whose arrays at `point` are `estimates`, for `fit.objective`."""
        places = [leaves[self.reported_name(entry), self.name] for entry in self.layout[0].entries]
        coordinates = ConstrainedMap.of(self.layout, places, estimates, point.z[placement.span])
        return ScaledPrior(coordinates, self.covariance(placement))

    # The start and the search.

    def level_scores(self, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each effect's score and information, from the rows' (responses, rows), in shape (width, responses, levels).

        The effects are scaled to the units of the predictor, so their spread suggests a variance for `start`.
        """
        block = self.block
        columns = np.ones((1, 1)) if block.values is None else block.values / np.sqrt(self._mean_square)
        if block.codes is None:
            return (scores @ columns.T)[None], (weights @ columns.T**2)[None]
        return totals_by_level(block.codes, columns, scores, weights)

    def start(self, variance: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """Coordinates (responses, size) at which the term adds about `variance` (width, responses) to a row.

        `unit` (responses,) is the length of its axes, if it is unstructured.
        """
        layout, settings = self.layout
        z = np.tile(layout.start(settings), (variance.shape[1], 1))
        z[:, 0] = np.log(variance.mean(0) / self._mean_square) / 2
        return z

    def informed_start(
        self, variance: np.ndarray, unit: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """The same as `start`, for a term that can do better from the rows' scores and weights (responses, rows)."""
        return self.start(variance, unit)

    def make_definite(self, z: np.ndarray, is_given: np.ndarray) -> None:
        """In its coordinates `z` (responses, size), move those that the user did not give until all are feasible."""
        return

    def ranges(self, span: range) -> Iterator[Range]:
        """Which of its coordinates, numbered as in `span`, are likely to have several maxima along them."""
        return iter(())

    def idle(self, is_zero: np.ndarray) -> np.ndarray:
        """Which of its coordinates after the first `scale_count` mean nothing, where some of those are held at zero."""
        return np.full(self.size - self.scale_count, is_zero.all())

    # The reports.

    def reported_name(self, entry: Entry) -> str:
        """The key in `params` of one of its parameters."""
        return entry.name

    def labels(self, entry: Entry) -> Sequence[object]:
        """For each number in one of its parameters, what stands before the bar in a name such as sd(x|g)."""
        return list(entry.tabled) if entry.shape else ["effect"]

    def components(self, point: ModelPoint, placement: Placement) -> Iterator[Component]:
        """Its named parameters at `point`, each an array under `params[parameter][self.name]`."""
        common_sd = list[str]()
        for part in of_layout(point, *self.layout, placement.span):
            key, is_scalar = self.reported_name(part.entry), not part.entry.shape
            names = [f"{key}({label}|{self.name})" for label in self.labels(part.entry)]
            if is_scalar:
                part = part._replace(
                    entry=replace(part.entry, fixed=part.entry.fixed[None]),
                    values=part.values[..., None],
                    spread=None if part.spread is None else part.spread[..., None],
                )
            yield part._replace(
                path=(key, self.name), names=names, vanishes=key == "sd", scales=[common_sd] * len(names)
            )
            common_sd = names if key == "sd" and is_scalar else common_sd

    @property
    def effect_names(self) -> Sequence[object]:
        """Of the effects at one level, as the user knows them."""
        return range(self.block.width) if self.block.width > 1 else ["effect"]

    def covariance_matrix(self, point: ModelPoint, placement: Placement) -> np.ndarray:
        """Among the `effect_names`, for one fit."""
        root = self._traced_root.value(point.z[placement.span])
        return root @ root.T * (point.side is None or point.side[placement.span.start] >= 0)

    @property
    def to_user(self) -> sparse.csr_array:
        """The linear map from the effects to the entries of their `table`."""
        return sparse.eye_array(self.block.width * self.block.count, format="csr")

    def table(self, values: np.ndarray) -> pd.DataFrame:
        """The effects, or their errors, with a row for each level and a column for each effect."""
        return pd.DataFrame(values.reshape(len(self.effect_names), -1).T, columns=self.effect_names)

    @cached_property
    def _mean_square(self) -> float:
        """The variance that effects of variance 1 add to an average row."""
        return 1.0 if (values := self.block.values) is None else float(np.square(values).sum(0).mean())

    @cached_property
    def _traced_root(self) -> TracedRoot:
        (layout, settings), width = self.layout, self.block.width

        def of_coordinates(z: Array) -> Array:
            params = dict(zip((entry.name for entry in layout.entries), layout.values(z, settings), strict=True))
            sd, root = params.pop("sd"), jnp.asarray(self.root(params), float)
            if root.shape != (width, width):
                raise ValueError(f"The root for {self.name} must have shape {width, width}, but has {root.shape}.")
            return sd * root

        program, _, captured = take_snapshot(of_coordinates, [np.zeros(self.size)], 1, "A term's root", True)
        return TracedRoot(program, captured)


def totals_by_level(
    codes: np.ndarray, columns: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`level_scores` for effects that multiply `columns` (width, rows) in the rows that have each of the `codes`."""
    columns, count = columns[:, None], codes.max() + 1
    return summed(codes, columns * scores, count), summed(codes, columns**2 * weights, count)
