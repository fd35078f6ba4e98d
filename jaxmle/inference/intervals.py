"""Find where a profile likelihood has fallen far enough, or that it never does."""

from typing import NamedTuple

import numpy as np

from jaxmle.inference.profile import Profiler, Reading

MOST_READINGS = 60
# A tether's width as a share of the distance covered: wide enough for easy climbs, narrow enough to aim with.
SLACK = 0.03
# On a logarithmic scale: the longest stride, and the distance that counts as having reached a limit.
LONGEST_STRIDE, FARTHEST = 3.0, 25.0


class Scale(NamedTuple):
    """Spreads the range between two limits over the whole line, increasing toward `end`."""

    begin: float
    end: float

    @property
    def is_logarithmic(self) -> bool:
        return bool(np.isfinite(self).any())

    @property
    def sign(self) -> float:
        return np.sign(self.end - self.begin)

    def position(self, value: float) -> float:
        if not self.is_logarithmic:
            return self.sign * value
        behind, ahead = self._distances(value)
        return np.log(behind if np.isfinite(self.begin) else 1) - np.log(ahead if np.isfinite(self.end) else 1)

    def value(self, position: float) -> float:
        if np.isfinite(self).all():
            return self.begin / (1 + np.exp(position)) + self.end / (1 + np.exp(-position))
        if np.isfinite(self.begin):
            return self.begin + self.sign * np.exp(position)
        return self.end - self.sign * np.exp(-position) if np.isfinite(self.end) else self.sign * position

    def unit(self, value: float) -> float:
        """The change in the value for a unit of position."""
        return self.sign / (1 / self._distances(value)).sum() if self.is_logarithmic else self.sign

    def _distances(self, value: float) -> np.ndarray:
        return np.maximum(0, self.sign * np.array([value - self.begin, self.end - value]))


def interval(
    profiler: Profiler,
    index: int,
    estimate: float,
    stderr: float,
    lower: float,
    upper: float,
    reach: float,
    known: tuple[float, float],
) -> tuple[float, float]:
    """Where the root of twice the drop is `reach`: a limit if it stays below that, NaN if the profile is lost.

    Only the ends that are NaN in `known` are searched for.
    """
    pairs = zip(known, (Scale(upper, lower), Scale(lower, upper)), strict=True)
    ends = (_end(profiler, index, estimate, stderr, scale, reach) if np.isnan(end) else end for end, scale in pairs)
    return next(ends), next(ends)


def _end(profiler: Profiler, index: int, estimate: float, stderr: float, scale: Scale, reach: float) -> float:
    """Newton's method on the root of twice the drop, which is nearly linear, within a bracket once there is one."""
    if estimate == scale.end:
        return scale.end
    origin, interior = scale.position(estimate), profiler.surface.task.z
    longest = LONGEST_STRIDE if scale.is_logarithmic else np.inf
    if np.isfinite(origin) and stderr > 0:
        stride = min(reach * stderr / abs(scale.unit(estimate)) / 2, longest)
        aim, visited = origin + stride, {origin: profiler.maximum}
    else:  # From an edge, which has no standard error.
        first, gradient, _ = profiler.expand(index, interior)
        stride = 1.0 if scale.is_logarithmic else np.linalg.norm(gradient) / 2 or 1.0
        aim = origin + stride if np.isfinite(origin) else scale.position(float(first))
        visited = {aim: profiler.maximum._replace(z=interior)}
    inside, outside, previous, last_slope = origin, np.inf, np.nan, 0.0
    farthest = aim + (FARTHEST if scale.is_logarithmic else 1e8 * stride)
    nearness = abs(scale.end - estimate) / 3 if np.isfinite(estimate) else 0.0

    for _ in range(MOST_READINGS):
        wanted = scale.value(aim)
        span = aim - origin if np.isfinite(origin) else 1.0
        width = SLACK * abs(scale.unit(wanted)) * (min(span, 1.0) if scale.is_logarithmic else span)
        nearest = visited[min(visited, key=lambda position: abs(position - aim))]
        point = profiler.read([index], np.array([wanted + last_slope * width**2]), np.array([width]), nearest)
        value, root = point.values[0], np.sqrt(2 * point.drop)
        here, slope = scale.position(value), point.slopes[0] * scale.unit(value) / root
        if root < reach and (wanted - value) * scale.sign > 10 * width:  # Another constraint may stop it short.
            return value if point.is_on_edge else np.nan
        if point.is_sound and abs(root - reach) < 1e-4 and slope > 0:
            return scale.value(here + (reach - root) / slope)
        if point.is_sound or root < reach:
            visited[here] = point
            inside, outside = (here, outside) if root < reach else (inside, here)
        else:
            here, outside, slope = aim, aim, np.nan
        if outside - inside < 1e-9 * span:
            return value if point.is_sound else np.nan
        if root < reach and slope < 0:
            _seek_higher_maximum(profiler, point)

        is_level = root > 1e-3 and abs(root - previous) < 1e-4 * root and stride >= min(longest, span / 4)
        is_at_limit = here > farthest or abs(scale.end - value) < 1e-9 * abs(value)
        if outside == np.inf and not is_at_limit and abs(scale.end - value) < nearness:
            is_at_limit, nearness = _accepts_limit(profiler, index, scale.end, point, reach), 0.0
        if outside == np.inf and (is_level or is_at_limit):
            return scale.end
        aim, previous = here + (reach - root) / slope if slope > 0 else np.nan, root
        if np.isfinite(outside - inside):
            aim = aim if inside < aim < outside else (inside + outside) / 2
        elif not abs(aim - here) < (stride := min(2 * stride, longest)):
            aim = here + np.copysign(stride, reach - root if outside == np.inf else -1)
        # A tether stops short by the profile's slope times its width squared, so the next aims that much further.
        last_slope = point.slopes[0] if point.is_sound and abs(scale.value(aim) - value) < 10 * width else 0.0
    return np.nan


def _accepts_limit(profiler: Profiler, index: int, limit: float, near: Reading, reach: float) -> bool:
    """Whether the profile is still within `reach` at the limit itself, which is read in one go.

    A standard deviation is smooth in its coordinates there, but not on the way.
    """
    width = 1e-4 * abs(limit - near.values)
    point = profiler.read([index], np.array([limit]), width, near)
    return bool(abs(limit - point.values) < 1e-3 * width and 2 * point.drop < reach**2)


def _seek_higher_maximum(profiler: Profiler, point: Reading) -> None:
    """The profile rises again, so let go of the tether. A higher point raises `HigherPoint`."""
    profiler.read([], np.zeros(0), np.zeros(0), point)
