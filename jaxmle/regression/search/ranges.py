"""Look along the range of a field for maxima other than the one found. The axis of responses comes last.

A weak field's likelihood often has several: a smooth field under much noise, a rough one with no noise at all, and one
that only a few close pairs support. A climb finds whichever is nearest, so the profile of the range is walked instead.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmle.covariances.structure import Structure
from jaxmle.numerics.arrays import take
from jaxmle.solver.newton import Run, Task

# In the logarithm of the range: a stride, how far the walk goes past the scales of the data, and how far it goes from
# the start of a parameter whose meaning is unknown.
STRIDE, MARGIN, BLIND_REACH = 0.6, 1.0, 4.0
# In log-likelihood below the highest maximum: where a walk ends, and the lowest peak that is worth a climb.
DEEP, PROMISING = 6.0, 0.5
# A log standard deviation is kept within this of its start, since a climb from far below is slow to return.
FADED = 1.5


class Range(NamedTuple):
    """A coordinate of a structure that says how far its correlation reaches."""

    place: int
    scales: range  # the coordinates of the structure's standard deviations
    across: float  # what moves it from its start to the extent of a group; infinite if that is unknown
    other_starts: tuple[float, ...]  # changes of its start, the likeliest to lead to another maximum first


def ranges_of(structure: Structure, span: range) -> Iterator[Range]:
    """For a structure whose coordinates are `span`. Any parameter of a user's kind may be a range."""
    for member, reads in structure.parts:
        scales = span[: structure.scale_count]
        if structure.term.syntax.by and member.scale_count:
            scales = span[reads[member.scale_count - 1] :][:1] if member.scale_count == 1 else range(0)
        for along in ranges_of(member, range(member.size)):
            yield along._replace(place=span[reads[along.place]], scales=scales)
    if structure.parts or structure.kind.form == "ante":
        return
    kind, (near, far), scales = structure.kind, structure.distances, span[: structure.scale_count]
    if not kind.is_stationary:
        yield from (Range(place, scales, np.inf, ()) for place in span[len(scales) :])
    elif kind.correlation and kind.reads != "levels" and not kind.per:
        across = np.log(far / near)
        others = (across - np.log(3), -3.0 if kind.reads == "lags" else -1.0, 1.0)
        shapes = [entry.name for entry in structure.layout[0].entries if len(entry.free) and entry.name != "sd"]
        if "ar" in shapes:
            yield Range(span[len(scales)], scales, across, () if kind.options["q"] else others)
        elif shapes and not kind.form and ("range" in shapes or "range" not in structure.parameters):
            yield Range(span[shapes.index("range") - len(shapes) if "range" in shapes else -1], scales, across, others)


def other_peaks(
    run: Run, task: Task, along: Range, z: np.ndarray, is_peak: np.ndarray, height: np.ndarray, plateau: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Walk both ways from `z`, and yield the members that have a promising peak with the points to climb from.

    `task` has the usual start, and `is_peak` says whether `z` is the maximum found. Its log-likelihood is `height`, and
    no peak below `plateau`, such as the fit without the field, is of interest.
    """
    place, reach = along.place, BLIND_REACH if np.isinf(along.across) else along.across + MARGIN
    is_scale = task.logarithmic & ~task.held & (np.arange(len(z)) != place)[:, None]
    task = task._replace(held=task.held | (np.arange(len(z)) == place)[:, None], budget=0 * task.budget)
    for heading in (-1, 1):
        which, here = np.arange(len(height)), z.copy()
        here[place] -= heading * STRIDE / 2 * ~is_peak
        last, was_rising = np.where(is_peak, height, -np.inf), ~is_peak
        while len(which):
            behind = np.where(is_scale, np.maximum(here, task.z - FADED), here)[:, which]
            ahead = behind + heading * STRIDE * (np.arange(len(z)) == place)[:, None]
            end = run(take(task, which)._replace(z=ahead))
            # One evaluation a stride: the profile and its slope are foretold from a Newton step in the others.
            step = np.einsum("ikm,jkm,jm->im", end.root, end.root, end.point.gradient)
            step /= np.maximum(1, abs(step).max(0))
            value = end.point.value + (step * end.point.gradient).sum(0) / 2
            slope = heading * (end.point.gradient[place] + (end.point.hessian[place] * step).sum(0))
            is_last = heading * (end.z[place] - task.z[place, which]) > reach
            is_rising = slope > 0
            is_passed = (was_rising[which] | (value > last[which])) & (~is_rising | is_last | (value < last[which]))
            is_passed &= np.maximum(value, last[which]) > np.maximum(height - PROMISING, plateau + 1e-4)[which]
            if is_passed.any():
                yield which[is_passed], np.where(value > last[which], end.z, behind)[:, is_passed]
            here[:, which], last[which], was_rising[which] = end.z + step, value, is_rising
            at_best = 2 * value - end.point.value  # The longer the step, the less sure its gain.
            which = which[~is_last & ((at_best > height[which] - DEEP) | is_rising)]
