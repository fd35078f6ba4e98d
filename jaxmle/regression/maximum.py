"""What a fit of a regression asks for, and what it finds, in the coordinates of its specification."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.regression.search import Found
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution
from jaxmle.solver.solution import rows_of as rows_of
from jaxmle.solver.solution import stacked as stacked
from jaxmle.solver.status import BOUNDARY

# The logarithm of a standard deviation, less that of its start, that stands for zero.
VANISHED = -25.0


class Start(NamedTuple):
    """Where a climb begins, with a first axis of responses. What is left out starts as usual."""

    z: np.ndarray | None = None
    axes: np.ndarray | None = None  # without them, the variances in `z` are not used
    values: Mapping[str, np.ndarray] | None = None  # by their names in `cov`; they come before `z`


class Method(NamedTuple):
    reml: tuple[str, ...] = ()  # the predictors whose coefficients are integrated out
    quadrature: int = 1
    firth: bool = False
    max_steps: int = 1000
    penalty: Callable[[Any], Any] | None = None
    checks_laplace: bool = False  # whether quadrature takes over where the estimates depend on it
    starts: tuple[Start, ...] = ()  # further ones, each for a batch of one
    optimizer: Any = None  # of optax, to run before Newton's method

    def by_rule(self, nodes: int) -> "Method":
        """The same with the effects integrated over so many nodes, whatever the data."""
        return self._replace(quadrature=nodes, checks_laplace=False)


class Responses(NamedTuple):
    """Each has a row per response. The offsets add to the first predictor's, and the weights replace `freq_weights`."""

    values: Any
    offsets: np.ndarray | None = None
    weights: Any = None


Maximum = Solution


def own_response(model: Specification) -> Responses:
    """The response in the model's own data, as a batch of one."""
    y = model.frame.response
    return Responses(np.zeros((1, 0)) if y is None else y[None])


def with_response(model: Specification, one: Responses) -> Specification:
    """The model of one response out of many."""
    frame = model.frame.with_response(one.values if one.values.size else None, one.offsets)
    return model.with_frame(frame if one.weights is None else frame.with_columns(freq_weights=one.weights))


def from_search(
    model: Specification, found: Found, start: np.ndarray, lead: np.ndarray, lead_root: np.ndarray
) -> Maximum:
    """The search ran in the last coordinates, from `start`. Those before, `lead`, have errors of their own."""
    verdict, pinned = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), found[:2])
    fit, (count, first), size = verdict.fit, lead.shape, model.spans.size
    padded = lambda own: np.pad(own, ((0, 0), (first, 0)))
    z, side, root = np.hstack([lead, fit.z]), padded(verdict.side), np.zeros((count, size, size))
    root[:, :first, :first], root[:, first:, first:] = lead_root, fit.root
    axes = fit.point.aux.axes.copy() if fit.point.aux else np.zeros((count, 0, 0))
    z[:, model.spans.theta] *= ~pinned[:, model.triangles.entries[1]]
    for term, placement in model.switched:
        span, place = placement.span, placement.axes.start
        is_off, is_scale = axes[:, place, place, None] == 0, np.arange(len(span)) < term.scale_count
        z[:, span] = np.where(is_off, padded(start)[:, span] + VANISHED * is_scale, z[:, span])
        when_off, when_on = np.where(is_scale, -1, np.nan), side[:, span]
        side[:, span] = np.where(is_off, when_off, when_on)
        axes[:, place, place] = 1.0
    root[verdict.status > BOUNDARY] = np.nan
    value, blame = fit.point.value, (padded(verdict.blamed), padded(verdict.direction))
    return Solution(z, side, root, value, value, verdict.status, verdict.cause, fit.steps, *blame, axes=axes)
