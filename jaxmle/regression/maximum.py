"""What a fit of a regression is asked to do, and how its result is put together.

Points are given in the coordinates z of the model's `Specification`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.regression.search.climbs import SearchResult
from jaxmle.regression.specification import Specification
from jaxmle.solver.scattering import RandomStarts
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import BOUNDARY

# The logarithm of a standard deviation, less that of its start, that stands for zero.
VANISHED = -25.0


class Start(NamedTuple):
    """Where a climb begins. Arrays have a first axis of responses, and whatever is left out gets its usual start."""

    z: np.ndarray | None = None  # (responses, size)
    axes: np.ndarray | None = None  # without them, the variances in `z` are not used
    values: Mapping[str, np.ndarray] | None = None  # by their names in `cov`; they override `z`


class Method(NamedTuple):
    """The options that say what is maximized, and how."""

    reml: tuple[str, ...] = ()  # the predictors whose coefficients are integrated out
    quadrature: int = 1  # nodes for each effect; 1 is Laplace's approximation
    firth: bool = False
    max_steps: int = 1000
    penalty: Callable[[Any], Any] | None = None
    checks_laplace: bool = False  # whether quadrature takes over where the estimates depend on it
    starts: tuple[Start, ...] = ()  # to try beside the usual start, each for a batch of one
    optimizer: Any = None  # of optax, to run before Newton's method
    is_approximate: bool = False  # whether the effects' log-determinant is a Monte Carlo estimate
    random_starts: RandomStarts | None = None

    def by_rule(self, nodes: int) -> "Method":
        """The same method with a fixed number of quadrature nodes, whatever the data."""
        return self._replace(quadrature=nodes, checks_laplace=False)


class Responses(NamedTuple):
    """A batch of responses to fit with one design. Each field has the shape (responses, rows).

    The offsets add to those of the first predictor, and the weights replace `freq_weights`.
    """

    values: Any
    offsets: np.ndarray | None = None
    weights: Any = None


def observed_response(model: Specification) -> Responses:
    """The response in the model's data, as a batch of one."""
    y = model.frame.response
    return Responses(np.zeros((1, 0)) if y is None else y[None])


def with_response(model: Specification, one: Responses) -> Specification:
    """The model with `one` response in its data, which is taken from a batch and has no axis of responses."""
    frame = model.frame.with_response(one.values if one.values.size else None, one.offsets)
    return model.with_frame(frame if one.weights is None else frame.with_columns(freq_weights=one.weights))


def from_search(
    model: Specification, search: SearchResult, start: np.ndarray, lead: np.ndarray, lead_root: np.ndarray
) -> Solution:
    """Build the solution, in all the coordinates and with the axis of responses first, from the end of a search.

    Args:
        model: The model that was fitted.
        search: The end of the search, which ran in the last of the coordinates.
        start: (responses, searched): where that began.
        lead: (responses, k): the estimates of the k coordinates before those, which were profiled or integrated out.
        lead_root: (responses, k, k): a root of their covariance. Their errors are taken as independent of the rest.
    """
    verdict, pinned = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), search[:2])
    fit, (count, first), size = verdict.fit, lead.shape, model.spans.size
    padded = lambda values: np.pad(values, ((0, 0), (first, 0)))
    z, side, root = np.hstack([lead, fit.z]), padded(verdict.side), np.zeros((count, size, size))
    root[:, :first, :first], root[:, first:, first:] = lead_root, fit.root
    axes = fit.point.aux.axes.copy() if fit.point.aux else np.zeros((count, 0, 0))
    z[:, model.spans.theta] *= ~pinned[:, model.triangles.entries[1]]
    for term, placement in model.switched:  # A term that was switched off is reported with its variances at zero.
        span, place = placement.span, placement.axes.start
        is_off, is_scale = axes[:, place, place, None] == 0, np.arange(len(span)) < term.scale_count
        z[:, span] = np.where(is_off, padded(start)[:, span] + VANISHED * is_scale, z[:, span])
        when_off, when_on = np.where(is_scale, -1, np.nan), side[:, span]
        side[:, span] = np.where(is_off, when_off, when_on)
        axes[:, place, place] = 1.0
    root[verdict.status > BOUNDARY] = np.nan
    value, blame = fit.point.value, (padded(verdict.blamed), padded(verdict.direction))
    return Solution(z, side, root, value, value, verdict.status, verdict.cause, fit.steps, *blame, axes=axes)
