"""The ends of likelihood intervals for many datasets at once, in about five evaluations each.

The idea is Venzon and Moolgavkar's (1988): the log-likelihood's quadratic model gives the best values of the other
coordinates and the profile's slope and curvature, so one Newton step moves toward the profile and along it. Where a
Hessian is costly, the one at the maximum is carried along and corrected by the changes of the gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.inference.profile import HIGHER, Surface, expand
from jaxmle.numerics.arrays import Array, batch_first, batch_last, stack, take
from jaxmle.solver.newton import Evaluate, Point, Task
from jaxmle.solver.solution import rows_of
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.snapshot import take_snapshot

MOST_STEPS = 150
# A step changes a distance from a limit by at most this factor.
GROWTH = 20.0
# How often the cut-off is corrected at the end that it gives. The correction changes slowly along a profile.
CORRECTIONS = 2
# The steps that a search may take by gradients alone, before it begins again with exact Hessians.
MOST_SECANT_STEPS = 12
# The most numbers in the Hessians of the searches that advance together.
MOST_TOGETHER = 2**20


class Surfaces(NamedTuple):
    """The log-likelihoods of some datasets. Batch axes come last in tasks and points, and first in the rest."""

    members: np.ndarray  # the positions of the datasets among those that were asked for
    evaluate: Callable[[Task], Point]
    task: Task  # from the maxima, or near them where they lie on an edge
    top: np.ndarray | None  # the maxima, unless `task` is at them
    quantities: Callable[..., Array]  # a JAX function of one dataset's coordinates and its rows of `inputs`
    inputs: list[np.ndarray]
    is_single: bool = False  # whether there is one dataset, which a batch of tasks may then hold many times
    slope: Callable[[Task], Point] | None = None  # evaluates without a Hessian, where that is much quicker

    @classmethod
    def of(cls, surface: Surface, top: Array) -> "Surfaces":
        """A batch of one dataset."""
        evaluate, slope = at_each(surface.evaluate), surface.slope and at_each(surface.slope)
        return cls(np.zeros(1, int), evaluate, *stack([(surface.task, top)]), surface.quantities, [], True, slope)


def at_each(evaluate: Evaluate) -> Callable[[Task], Point]:
    """Turn the objective of one dataset into one for a batch of its tasks."""

    return lambda task: stack([evaluate(*take((task.z, task.aux), k)) for k in range(len(task.budget))])


Work = Callable[[Surfaces], np.ndarray]  # gives a row for each dataset
# From datasets and their coordinates to a local canonical parameter and its Jacobian. Batch axes come last.
Canonical = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class _Searches(NamedTuple):
    """Each search is for the upper end of `sign` times one quantity in one dataset."""

    dataset: np.ndarray
    quantity: np.ndarray
    sign: np.ndarray


class _Place(NamedTuple):
    """The drop of the log-likelihood from its maximum and a quantity, each with two derivatives, for each search."""

    z: np.ndarray
    drop: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    value: np.ndarray
    normal: np.ndarray
    bend: np.ndarray
    aux: Any


class _Forecast(NamedTuple):
    """What the derivatives at a place predict."""

    correction: np.ndarray  # the step to the profile, at the same value of the quantity
    gain: np.ndarray  # of that step
    is_saddle: np.ndarray
    tangent: np.ndarray  # the step along the profile that adds 1 to the quantity
    bend: np.ndarray  # the quantity's second derivative along it
    slope: np.ndarray  # of the profile's drop
    curvature: np.ndarray


def likelihood_ends(
    surfaces: Surfaces,
    columns: np.ndarray,
    wanted: np.ndarray,
    reach: float,
    canonical: Canonical | None = None,
    tolerance: float = 1e-4,
) -> np.ndarray:
    """Where the root of twice the drop is `reach`: a limit if it stays below that, and NaN where the search is lost.

    `columns` has the estimates, standard errors and lower and upper limits, each in shape (datasets, quantities).
    With a `canonical` parameter the root is Barndorff-Nielsen's r*, which is much nearer to normal. The last point
    evaluated lies within `tolerance` of the profile, and the end is extrapolated from there.
    """
    columns, wanted = columns[:, surfaces.members], wanted[surfaces.members]
    task, everyone = surfaces.task, np.arange(len(wanted))
    arguments = [task.z[:, 0], *(array[0] for array in surfaces.inputs)]
    program, _, captured = take_snapshot(surfaces.quantities, arguments, len(arguments), "quantities")
    mapped = [True] * len(surfaces.inputs) + [False] * len(captured)
    expansions = Batch(compiled(expand, program), [*surfaces.inputs, *captured], mapped)

    def evaluate(which: np.ndarray, z: np.ndarray, aux: Any, by: Callable[[Task], Point] = surfaces.evaluate) -> Point:
        z, aux = batch_last((z, aux))
        return batch_first(by(take(task._replace(aux=()), which)._replace(z=z, aux=aux)))

    def place(searches: _Searches, z: np.ndarray, point: Point) -> _Place:
        quantity = (leaf * searches.sign for leaf in expansions(searches.dataset, searches.quantity, z.T))
        value, normal, bend = batch_first(tuple(quantity))
        drop = top[searches.dataset] - point.value
        return _Place(z, drop, -point.gradient, -point.hessian, value, normal, bend, point.aux)

    z, aux, is_constrained = batch_first((task.z, task.aux, task.constrained))
    point = evaluate(everyone, z, aux)
    top = point.value if surfaces.top is None else surfaces.top
    departure = canonical and _departure(canonical, z, point, top)
    # Where a coordinate is the root of a variance, zero is stationary whatever the data.
    floor = _units(point.hessian, is_constrained) / 20
    if (is_zero := (abs(z) < floor) & ~is_constrained).any():
        point = evaluate(everyone, z := np.where(is_zero, floor, z), point.aux)

    def search(searches: _Searches, slope: Callable[[Task], Point] | None) -> np.ndarray:
        """The ends that these searches find. With `slope` they take no Hessians, and give up sooner."""
        which, index, sign = searches

        def move(on: np.ndarray, here: _Place, z: np.ndarray) -> _Place:
            if slope is None:
                return place(rows_of(searches, on), z, evaluate(which[on], z, here.aux))
            new = evaluate(which[on], z, here.aux, slope)
            hessian = _corrected(here.hessian, z - here.z, -new.gradient - here.gradient, is_constrained[which[on]])
            return place(rows_of(searches, on), z, new._replace(hessian=-hessian))

        estimate, stderr, lower, upper = columns[:, which, index]
        limit, wald = np.where(sign > 0, upper, -lower), departure and (lambda on, here: departure(which[on], here))
        start = place(searches, *rows_of((z, point), which))
        return sign * _search(
            move, wald, start, sign * estimate, stderr, limit, is_constrained[which], reach, tolerance, not slope
        )

    limits = np.moveaxis(columns[2:], 0, -1)
    ends = np.where(wanted[..., None], limits, np.nan)
    is_open = wanted[..., None] & (columns[0, ..., None] != limits)
    # A search from an edge starts from no maximum, and the correction of the cut-off needs exact Hessians.
    is_near = not canonical and abs(point.value - top).max() < HIGHER
    for slope in [surfaces.slope, None] if surfaces.slope and is_near else [None]:
        for which, index, side in _groups(is_open, MOST_TOGETHER // z.shape[1] ** 2 if surfaces.is_single else 0):
            ends[which, index, side] = search(_Searches(which, index, 2 * side - 1), slope)
        is_open &= np.isnan(ends)
    return ends


def _groups(is_open: np.ndarray, most: int) -> list[np.ndarray]:
    """The datasets, quantities and sides of the searches that go together: `most`, or else one for each dataset."""
    searches = np.argwhere(is_open)
    labels = np.arange(len(searches)) // most if most else 2 * searches[:, 1] + searches[:, 2]
    return [searches[labels == label].T for label in np.unique(labels)]


def _corrected(hessian: np.ndarray, step: np.ndarray, change: np.ndarray, is_constrained: np.ndarray) -> np.ndarray:
    """The Hessians nearest to these that explain the `change` of the gradient over a `step`.

    This is Powell's symmetric update, with each coordinate in its own units. It need not keep a Hessian definite.
    """
    surprise, weighted = change - _times(hessian, step), step / _units(hessian, is_constrained) ** 2
    weighted /= np.vecdot(weighted, step)[:, None]
    half = (surprise - np.vecdot(surprise, step)[:, None] * weighted / 2)[..., None] * weighted[:, None]
    return hessian + half + half.mT


def _search(
    move: Callable[..., _Place],
    departure: Callable[..., np.ndarray] | None,
    here: _Place,
    estimate: np.ndarray,
    stderr: np.ndarray,
    limit: np.ndarray,
    is_constrained: np.ndarray,
    reach: float,
    tolerance: float,
    is_exact: bool,
) -> np.ndarray:
    """Walk up the profile of each search, and return where the drop reaches the cut-off.

    A step that does much worse than its forecast is shortened. Arrays have a row for each search.

    Args:
        move: From the searches that are still open, their places and new coordinates, to the places there.
        departure: The Wald statistic that corrects the cut-off, if that is to be corrected.
        here: The places to start from.
        limit: The quantity's upper limit, which is the answer if the profile levels off before it.
        is_exact: Whether the Hessians are. Only those can show that a profile levels off.
    """
    ends, on, share, origin = np.full(len(limit), np.nan), np.arange(len(limit)), np.ones(len(limit)), here.value
    unit = np.where(stderr > 0, stderr, np.linalg.norm(here.normal * _units(here.hessian, is_constrained), axis=1))
    is_open, cutoff = _is_usable(here), np.full(len(on), reach**2 / 2)
    corrections = np.full(len(on), CORRECTIONS if departure else 0)
    for _ in range(MOST_STEPS if is_exact else MOST_SECANT_STEPS):
        if not is_open.any():
            break
        here, on, share = rows_of((here, on, share), is_open)
        forecast = _forecast(here, is_constrained[on])
        ahead, behind, covered = limit[on] - here.value, here.value - estimate[on], abs(here.value - origin[on])
        is_on_profile = (
            (forecast.gain < tolerance / (1 if is_exact else 5))
            & (forecast.slope > 0)
            & (behind > 0)
            & ~forecast.is_saddle
        )
        is_due = is_on_profile & (abs(cutoff[on] - here.drop) < 0.05) & (corrections[on] > 0)
        if departure and len(due := on[is_due]):
            root = np.sqrt(2 * here.drop[is_due])
            shift = np.nan_to_num(np.log(departure(due, rows_of(here, is_due)) / root) / root, posinf=0, neginf=0)
            cutoff[due], corrections[due] = np.clip(reach - shift, reach / 4, reach + 2) ** 2 / 2, corrections[due] - 1
        left = cutoff[on] - here.drop + forecast.gain
        stride = _stride(forecast, left, ahead, behind, 10 * (covered + unit[on]))

        is_found = is_on_profile & (abs(left) < tolerance**0.5 / 2)
        is_found &= abs(left - stride * (forecast.slope + stride * forecast.curvature / 2)) < 1e-6
        # What the profile may still drop: before a limit that is near, or in each doubling of a long way.
        rest = ahead * (abs(forecast.slope) + ahead * abs(forecast.curvature))
        rest = np.fmin(rest, np.where(covered > 10 * unit[on], covered * abs(forecast.slope), np.inf))
        is_level = (forecast.gain < 0.1) & (rest < (cutoff[on] - here.drop) / 50)
        otherwise = np.where(is_level & is_exact, limit[on], np.nan)
        ends[on] = np.where(is_found, here.value + stride, otherwise)

        length = np.where(forecast.bend == 0, share * stride, np.log1p(forecast.bend * share * stride) / forecast.bend)
        step = share[:, None] * forecast.correction + length[:, None] * forecast.tangent
        scale = 1 / np.maximum(1, abs(step * is_constrained[on]).max(1) / np.log(2 * GROWTH))
        is_open = ~is_found & ~is_level & np.isfinite(step).all(1) & (share > 1e-8)
        if not is_open.any():
            break
        here, on, share, forecast, step, scale = rows_of((here, on, share, forecast, step, scale), is_open)
        there = move(on, here, here.z + scale[:, None] * step)
        change, taken = there.value - here.value, share * scale
        along, gain = change * (forecast.slope + change * forecast.curvature / 2), taken * (2 - taken) * forecast.gain
        is_kept = _is_usable(there) & (there.drop - here.drop < along + abs(along) - gain / 4 + 1e-7)
        share = np.where(there.drop < -HIGHER, 0, share)  # The fit is not the highest maximum, so the search is lost.
        here = jax.tree.map(lambda new, old, mask=is_kept: np.where(mask, new.T, old.T).T, there, here)
        share, is_open = np.where(is_kept, np.minimum(1, 2 * share), taken / 3 * (share > 0)), np.ones(len(on), bool)
    return ends


def _departure(canonical: Canonical, z: np.ndarray, point: Point, top: np.ndarray) -> Callable[..., np.ndarray]:
    """Fraser, Reid and Wu's (1999) Wald statistic for a place on a profile; NaN unless the maximum is at `z`."""
    centre, slopes = batch_first(canonical(np.arange(len(z)), z.T))
    volume = np.linalg.slogdet(point.hessian)[1] / 2 - np.linalg.slogdet(slopes)[1]
    volume = np.where(abs(point.value - top) < 1e-5, volume, np.nan)

    def at(which: np.ndarray, here: _Place) -> np.ndarray:
        value, slopes = batch_first(canonical(which, here.z.T))
        units = _units(here.hessian, np.zeros(1, bool))
        basis = units[..., None] * np.linalg.qr((units * here.normal)[..., None], "complete")[0]
        multiplier = np.vecdot(here.gradient, basis[..., 0]) / np.vecdot(here.normal, basis[..., 0])
        nuisance = basis[..., 1:].mT @ (here.hessian - multiplier[:, None, None] * here.bend) @ basis[..., 1:]
        moved = np.concatenate([(value - centre[which])[..., None], slopes @ basis[..., 1:]], -1)
        return np.exp(volume[which] + np.linalg.slogdet(moved)[1] - np.linalg.slogdet(nuisance)[1] / 2)

    return at


def _forecast(here: _Place, is_constrained: np.ndarray) -> _Forecast:
    """Newton's method across the quantity's level set, with the Hessian of the Lagrangian."""
    units = _units(here.hessian, is_constrained)
    gradient, normal, square = units * here.gradient, units * here.normal, units[:, None] * units[..., None]
    across = np.nan_to_num(normal / np.vecdot(normal, normal)[:, None])
    hessian = square * (here.hessian - np.vecdot(gradient, across)[:, None, None] * here.bend)
    outer = across[:, None] * normal[..., None]
    within = np.eye(units.shape[1]) - outer
    values, vectors = np.linalg.eigh(np.nan_to_num(within @ hessian @ within + outer))
    vectors, sizes, is_convex = within @ vectors, np.maximum(abs(values), 1e-9), values < -1e-7
    descent = -_times(vectors.mT, gradient)
    lengths = np.maximum(abs(descent) / sizes, is_convex / 2)
    moves = np.copysign(lengths, descent)
    tangent = units * (across - _times(vectors, _times(vectors.mT, _times(hessian, across)) / sizes))
    slope, bend = np.vecdot(here.gradient, tangent), np.vecdot(tangent, _times(here.bend, tangent))
    curvature = np.vecdot(tangent, _times(here.hessian, tangent)) - slope * bend
    gain = np.vecdot(moves, descent - values * moves / 2)
    return _Forecast(
        units * _times(vectors, moves), gain, np.asarray(is_convex.any(1)), tangent, bend, slope, curvature
    )


def _stride(
    forecast: _Forecast, left: np.ndarray, ahead: np.ndarray, behind: np.ndarray, most: np.ndarray
) -> np.ndarray:
    """How far to move the quantity for a further drop of `left`; not at all while the profile is far off."""
    mean_slope = (forecast.slope + np.sqrt(np.maximum(0, forecast.slope**2 + 2 * forecast.curvature * left))) / 2
    stride = np.where(mean_slope > 0, left / mean_slope, np.inf)
    stride = np.where((left < 0) & (forecast.slope <= 0) & (behind > 0), -behind / 2, stride)
    nearly = 1 - 1 / GROWTH
    stride = np.clip(np.maximum(stride, -nearly * behind), -most, np.minimum(most, nearly * ahead))
    bent = forecast.bend * stride
    return np.where(forecast.gain > 2, 0, stride / np.maximum(1, np.maximum(bent / GROWTH, -bent / nearly)))


def _units(hessian: np.ndarray, is_constrained: np.ndarray) -> np.ndarray:
    """The standard error of each coordinate given the others, which near an edge says nothing."""
    return np.maximum(abs(np.diagonal(hessian, 0, 1, 2)), np.where(is_constrained, 0.25, 1e-200)) ** -0.5


def _is_usable(place: _Place) -> np.ndarray:
    return place.normal.any(1) & np.isfinite(sum(part.reshape(len(part), -1).sum(1) for part in place[:-1]))


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("mij,mj->mi", matrices, vectors)
