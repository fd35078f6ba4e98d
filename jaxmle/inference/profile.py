"""Profile likelihoods of any smooth functions of the coordinates.

A quantity g is not held but tethered: wherever `L - (g - target)² / (2 width²)` has its maximum, no point with the
same g is higher, so that point lies exactly on the profile, and the tether's slope is the profile's. The same
solver and verdict as in a fit therefore serve every constraint, and free a nuisance parameter from its edge.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, Numeric, to_host
from jaxmle.objective.terms import with_hessian
from jaxmle.solver.bundle import settle_by_bundle
from jaxmle.solver.climbing import climb
from jaxmle.solver.confined import Confined
from jaxmle.solver.feasible import Conditions
from jaxmle.solver.newton import Evaluate, Point, Run, Task
from jaxmle.solver.status import BOUNDARY, UNIDENTIFIED
from jaxmle.solver.verdict import judge_once
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program
from jaxmle.tracing.snapshot import take_snapshot

MOST_STEPS = 200
# A gain in the log-likelihood that rounding cannot explain.
HIGHER = 1e-4
# A climb with a decrement below this has reached the highest value, whatever its verdict.
SETTLED = 1e-6
# The width of a tether as a share of a grid's range. A narrower one makes a curved valley that is slow to follow.
GRID_SLACK = 0.02
ROUNDINGS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


class Surface(NamedTuple):
    """A log-likelihood around its maximum."""

    evaluate: Evaluate  # on the host
    task: Task  # with the edges, the `aux` at the maximum, and a `z` near it that lies on no edge
    z: np.ndarray  # the maximum
    quantities: Callable[[Array], Array]  # a JAX function from coordinates to the vector of reported parameters
    refit: Callable[[np.ndarray], Any]  # the fit that is reached from other coordinates
    floor: Numeric = 0.0  # the least size of each coordinate in a start, where zero is always stationary
    rounded: Callable[[float], Evaluate] | None = None  # with any corners rounded by some share of their units
    slope: Evaluate | None = None  # evaluates without an exact Hessian, where that is much quicker
    conditions: Conditions | None = None  # that every point of a profile must meet


class Reading(NamedTuple):
    """A point of a profile. The arrays have an entry for each tethered quantity."""

    values: np.ndarray
    drop: float  # of the log-likelihood from its maximum
    slopes: np.ndarray  # of the drop
    is_sound: bool  # whether the other coordinates reached their maximum
    is_on_edge: bool
    z: np.ndarray
    aux: Any


class HigherPoint(Exception):
    """The maximum that is being profiled is not the highest."""

    def __init__(self, z: np.ndarray) -> None:
        self.z = z


class Profiler:
    """Reads points of a surface's profiles. It compiles one small program, whatever is tethered."""

    def __init__(self, surface: Surface) -> None:
        self.surface = surface
        self._program, _, self._captured = take_snapshot(surface.quantities, [surface.z], 1, "quantities")
        top = surface.evaluate(surface.z, surface.task.aux)
        self.top, self._noise = top.value, HIGHER + 1e-10 * abs(top.value)
        self.maximum = Reading(np.zeros(0), 0.0, np.zeros(0), True, False, surface.z, top.aux)

    def expand(self, index: int | Sequence[int], z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A quantity's value, gradient and Hessian; or those of several, along a first axis."""
        expansions = compiled(_expand_each, self._program)(np.array(index, np.int32, ndmin=1), z, self._captured)
        return to_host(expansions) if np.ndim(index) else tuple(leaf[0] for leaf in expansions)

    def read(self, indices: Sequence[int], targets: Array, widths: Array, start: Reading) -> Reading:
        """The point of the profile where some quantities are tethered to `targets`, by a climb from `start`."""

        def tethered(evaluate: Evaluate, z: np.ndarray, aux: Any) -> Point:
            value, gradient, hessian, aux = evaluate(z, aux)
            for quantity, slope, curvature, target, width in zip(
                *self.expand(indices, z), targets, widths, strict=True
            ):
                stretch, slope = (quantity - target) / width, slope / width
                value, gradient = value - stretch**2 / 2, gradient - stretch * slope
                hessian = hessian - np.outer(slope, slope) - stretch * curvature / width
            return Point(value, gradient, hessian, aux)

        free: Run = partial(climb, partial(tethered, self.surface.evaluate))
        run = Confined(free, self.surface.conditions) if self.surface.conditions else free

        floor, task = (
            self.surface.floor,
            self.surface.task._replace(aux=start.aux, budget=np.array(MOST_STEPS, np.int32)),
        )
        z, rounded = np.where(abs(start.z) < floor, np.copysign(floor, start.z), start.z), self.surface.rounded
        verdict = judge_once(run, task, z, False)
        is_bound = isinstance(run, Confined) and run.binding(task, verdict.fit).any()
        if (
            run is free
            and not rounded
            and not (verdict.converged or verdict.fit.blocked or verdict.fit.decrement < SETTLED)
        ):
            verdict = settle_by_bundle(run, task, verdict)  # The others may have their maximum on a kink.
        fit = verdict.fit
        if run is free and rounded and not verdict.converged:
            for share in ROUNDINGS:
                z = (fit := climb(partial(tethered, rounded(share)), task._replace(z=z))).z
            fit = fit._replace(point=tethered(self.surface.evaluate, z, fit.point.aux))
            verdict = verdict._replace(status=fit.outcome)
        values = self.expand(indices, fit.z)[0]
        stretches = (values - targets) / widths
        drop = float(self.top - fit.point.value - stretches @ stretches / 2)
        if drop < -self._noise:
            raise HigherPoint(fit.z)
        # A nuisance parameter that runs away or goes flat has still reached the highest value.
        is_sound = np.isfinite(drop) and (verdict.status <= UNIDENTIFIED or fit.decrement < SETTLED)
        # A quantity such as a variance's share has its least value where its slope vanishes.
        is_extreme = verdict.converged and (abs(stretches) > 10).any()
        is_on_edge = bool(is_extreme or is_bound or (verdict.status == BOUNDARY and verdict.side.any()))
        return Reading(values, max(drop, 0.0), -stretches / widths, bool(is_sound), is_on_edge, fit.z, fit.point.aux)

    def drops(
        self, indices: Sequence[int], targets: np.ndarray, centre: Array, ceilings: np.ndarray, limits: np.ndarray
    ) -> np.ndarray:
        """The profile at each row of `targets`, working outward from `centre`; NaN where it is lost.

        It is known to be no deeper than `ceilings`, and is not followed once it has reached them. `limits` (2,
        quantities) bound the quantities.
        """
        ranges = np.ptp(targets, axis=0)
        places, drops = (targets - centre) / ranges, np.full(len(targets), np.nan)
        visited, readings = (
            [0 * ranges],
            [self.maximum._replace(z=self.surface.task.z, values=centre, slopes=0 * ranges)],
        )
        reached = set[tuple[float, ...]]()
        for k in np.argsort((places**2).sum(1)):
            gaps = np.array(visited) - places[k]
            nearest = readings[closest := (gaps**2).sum(1).argmin()]
            ray = (ceilings[k], *np.sign(places[k]))
            if ray in reached or nearest.drop + nearest.slopes @ (targets[k] - nearest.values) > ceilings[k] - 1e-3:
                drops[k], reached = ceilings[k], reached | {ray}
                continue
            point, widths = nearest, np.clip(abs(targets[k] - limits).min(0) / 10, ranges / 1000, GRID_SLACK * ranges)
            # With a point as far again behind the nearest, the climb starts on the line through the two.
            if len(behind := np.flatnonzero(abs(gaps - 2 * gaps[closest]).max(1) < 1e-9)):
                step = nearest.z - readings[behind[0]].z
                point = point._replace(z=point.z + step) if (abs(step) < 0.1 * (1 + abs(point.z))).all() else point
            for _ in range(3):  # A tether stops short by the profile's slope times its width squared.
                point = self.read(indices, targets[k] + point.slopes * widths**2, widths, point)
                if not point.is_sound or (abs(targets[k] - point.values) < ranges / 300).all():
                    break
                widths = widths / 3
            if point.is_sound and (abs(gap := targets[k] - point.values) < ranges / 100).all():
                drops[k] = min(point.drop + point.slopes @ gap, ceilings[k])
                visited, readings = [*visited, places[k]], [*readings, point]
            elif abs(point.drop - ceilings[k]) < 1e-2:
                drops[k], reached = ceilings[k], reached | {ray}
        return drops


def _expand_each(program: Program, indices: Array, z: Array, captured: list[Array]) -> tuple[Array, Array, Array]:
    return jax.vmap(lambda index: expand(program, index, z, captured))(indices)


def expand(program: Program, index: Array, z: Array, captured: list[Array]) -> tuple[Array, Array, Array]:
    """The value, gradient and Hessian of one entry of a program's result."""

    return with_hessian(jax.value_and_grad(lambda z: jnp.asarray(program.run([z, *captured])[0])[index]), z)
