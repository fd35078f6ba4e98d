"""Climb among the points that meet some conditions: Newton's method on an active set.

Each trial point is first projected onto the conditions, so the objective is evaluated only where they hold. The
equalities, and the inequalities that stop the climb there, define a *face*. The solver is shown the objective on that
face. With P the projection onto its tangent, and multipliers λ that make the gradient of L + λ'c lie in that tangent,

    gradient = P ∇L    and    Hessian = P ∇²(L + λ'c) P - (I - P),

in units of the coordinates' standard errors. Steps then stay on the face, and the usual verdict applies. The root of
the covariance loses the directions off the face. The batch axis of tasks comes last, and that of faces first.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import select, stack, take
from jaxmle.numerics.linalg import uneven
from jaxmle.problem.messages import listing
from jaxmle.solver.climbing import step_each
from jaxmle.solver.feasible import Conditions, ConditionValues, Projection, pressing, project, repeated
from jaxmle.solver.newton import Climb, Point, Run, State, Task, advance
from jaxmle.solver.solution import rows_of
from jaxmle.solver.status import BOUNDARY, INTERIOR
from jaxmle.solver.verdict import Verdict

# In standard errors: an inequality this near to zero may stop the next step, and this near it lies on the boundary.
ACTIVE, ON_BOUNDARY = 3e-3, 1e-7
# The least curvature, as a share of the coordinates' own, by which distances are measured along a flat direction.
FLATTEST = 1e-6
# A product of three numbers of this size does not overflow.
HUGE = 1e90
# The moves that are tried in turn, in a coordinate's own size, from a start that cannot be projected.
KICKS = (0.1, -0.1, 1.0, -1.0, 3.0, -3.0)


class _Face(NamedTuple):
    """What is known at the last point that each climb accepted."""

    binding: np.ndarray  # (climbs, m): the inequalities that belong to the face
    units: np.ndarray  # (climbs, p): each coordinate's standard error given the others, and 0 if it is held
    basis: np.ndarray  # (climbs, p, p): by which distances are measured
    tangent: np.ndarray  # (climbs, p, p): P, in those units


class Confined:
    """A `Run` whose climbs keep to the `conditions`. The given `run` only evaluates the objective for it."""

    def __init__(self, run: Run, conditions: Conditions) -> None:
        self._run, self._conditions = run, conditions
        self._units: dict[int, np.ndarray] = {}  # of each dataset, from its last climb

    def __call__(self, task: Task) -> Climb:
        """Climb each task, with every trial point projected onto the conditions before it is evaluated."""
        if not task.budget.ndim:
            return take(Confined.__call__(self._for_one(), stack([task])), 0)
        datasets, face = task.dataset, self._first_face(task)

        def step(state: State) -> State:
            places = state.task.dataset
            now, known = state.task._replace(aux=state.point.aux, dataset=datasets[places]), rows_of(face, places)
            found = self._project(now, state.trial, known)
            if not found.is_feasible.all():  # Another inequality may cut the face off.
                off_face = self._project(now, state.trial, known._replace(binding=known.binding & False))
                found = _rows_where(found.is_feasible, found, off_face)
            z, is_feasible, _ = found
            z = np.where(is_feasible, z.T, now.z)
            point, new = self._on_face(now, z, self._run(now._replace(z=z, budget=0 * now.budget)).point)
            point = point._replace(value=np.where(is_feasible, point.value, np.nan))
            state = advance(state._replace(step=state.step._replace(step=z - now.z)), point, True)
            is_accepted = state.point.value == point.value
            for whole, part in zip(face, new, strict=True):
                whole[places[is_accepted]] = part[is_accepted]
            return state

        fit = step_each(step, task._replace(dataset=np.arange(len(datasets), dtype=datasets.dtype)))
        self._units |= {int(k): units for k, units in zip(datasets, face.units, strict=True) if units.all()}
        with np.errstate(all="ignore"):
            z, is_feasible, _ = self._project(task, fit.z, face)
            is_moved = is_feasible & (fit.outcome == INTERIOR)  # Only at a maximum was the last step not evaluated.
            return fit._replace(z=np.where(is_moved, z.T, fit.z), root=_within(face, fit.root))

    @np.errstate(all="ignore")
    def feasible_start(self, task: Task) -> np.ndarray:
        """A point near `task.z` that meets the conditions, or else `task.z`.

        Raises:
            ValueError: No dataset has such a point, or some equalities repeat each other.
        """
        if not task.budget.ndim:
            return self._for_one().feasible_start(stack([task]))[:, 0]
        fit = self._run(task._replace(budget=0 * task.budget))
        is_valid = np.isfinite(fit.point.value + fit.point.hessian.sum((0, 1)))
        face = _rows_where(is_valid, _measured(task, fit.point, self._conditions.size), self._first_face(task))
        self._units |= {int(k): units for k, units in zip(task.dataset, face.units, strict=True) if units.all()}
        found = self._project(task, task.z, face)
        at_fault, is_wanted = found.at_fault, np.isfinite(task.z).all(0)
        # A condition such as a fixed length has no slope at zero. The likelihood is the first to say which way to go.
        uphill = np.einsum("ikm,jkm,jm->im", fit.root, fit.root, fit.point.gradient)
        sizes = uneven(task.z) * np.where(task.logarithmic | (task.z == 0), 1, abs(task.z))
        for move in (uphill / np.maximum(1, abs(uphill * task.logarithmic).max(0)), *(k * sizes for k in KICKS)):
            if (found.is_feasible | ~is_wanted).all():
                break
            again = self._project(task, task.z + move * ~task.held, face)
            found = _rows_where(found.is_feasible, found, again)
            at_fault = np.where(np.isfinite(again.z).all(1, keepdims=True), again.at_fault, at_fault)
        if is_wanted.any():
            self._require_sound(task, found._replace(at_fault=at_fault), face, is_wanted)
        return np.where(found.is_feasible, found.z.T, task.z)

    @np.errstate(all="ignore")
    def binding(self, task: Task, fit: Climb) -> np.ndarray:
        """Which inequalities are zero at the end of each climb, in shape (m, *batch)."""
        if not task.budget.ndim:
            return self.binding(*stack([(task, fit)]))[:, 0]
        values, slopes, _ = self._expand(task._replace(aux=fit.point.aux), fit.z.T)
        reach = np.linalg.norm(slopes * self._first_face(task).units[:, None], axis=2)
        return ((values <= ON_BOUNDARY * reach) & ~self._conditions.is_equality).T

    def with_boundary(self, task: Task, verdict: Verdict) -> tuple[Verdict, np.ndarray]:
        """The verdict, in which a maximum where an inequality is zero lies on a boundary; and how many are zero."""
        count = np.where(verdict.converged, self.binding(task, verdict.fit).sum(0), 0)
        return verdict._replace(status=np.where(count > 0, np.int32(BOUNDARY), verdict.status)), count

    def _for_one(self) -> "Confined":
        """The same for batches of one, where `run` takes tasks without a batch axis."""
        one = Confined(lambda task: stack([self._run(take(task, 0))]), self._conditions)
        one._units = self._units
        return one

    def _first_face(self, task: Task) -> _Face:
        size, count = task.z.shape
        guess = np.nan_to_num(np.where(task.logarithmic | (task.z == 0), 1, abs(task.z)).T, nan=1)
        units = np.array([self._units.get(int(k), row) for k, row in zip(task.dataset, guess, strict=True)])
        units, eye = units * ~task.held.T, np.tile(np.eye(size), (count, 1, 1))
        return _Face(np.zeros((count, self._conditions.size), bool), units, units[..., None] * eye, eye)

    def _expand(self, task: Task, z: np.ndarray, multipliers: np.ndarray | None = None) -> ConditionValues:
        weights = np.zeros((len(z), self._conditions.size)) if multipliers is None else multipliers
        return self._conditions.expand(task.dataset, z, task.aux, weights)

    def _project(self, task: Task, z: np.ndarray, face: _Face) -> Projection:
        expand = lambda rows, z: self._expand(take(task, rows), z)
        return project(expand, z.T, face.basis, self._conditions.is_equality, face.binding, task.logarithmic.T)

    def _on_face(self, task: Task, z: np.ndarray, point: Point) -> tuple[Point, _Face]:
        """Choose the face at a feasible z, and return the objective on it."""
        is_equality, face = self._conditions.is_equality, _measured(task, point, self._conditions.size)
        values, slopes, _ = self._expand(task, z.T)
        values, slopes, gradient, units = _tamed(values), _tamed(slopes), _tamed(point.gradient.T), face.units
        normals = slopes * units[:, None]
        is_active = (values < ACTIVE * np.linalg.norm(normals, axis=2)) & ~is_equality
        for k in np.flatnonzero(is_active.any(1)):
            near, basis = is_active[k] | is_equality, face.basis[k]
            face.binding[k, near] = pressing(
                values[k, near], slopes[k, near] @ basis, gradient[k] @ basis, is_equality[near]
            )

        in_face = face.binding | is_equality
        chosen, multipliers = np.flatnonzero(in_face.any(0)), np.zeros(values.shape)
        normals = (normals * in_face[..., None])[:, chosen]
        lengths = np.linalg.norm(normals, axis=2, keepdims=True)
        lengths[lengths == 0] = 1
        inverse = np.linalg.pinv(normals / lengths, 1e-10) / lengths.mT
        multipliers[:, chosen] = -((gradient * units)[:, None] @ inverse)[:, 0]
        across = inverse @ normals
        hessian = point.hessian.T + self._expand(task, z.T, multipliers).curvature

        # A held coordinate keeps the slope and curvature of the Lagrangian, which are those of its profile.
        scale, tangent = np.where(units > 0, units, 1), np.eye(len(z)) - across
        square = scale[:, None] * scale[..., None]
        hessian = (tangent @ (hessian * square) @ tangent - across) / square
        gradient = point.gradient + (multipliers[:, None] @ slopes)[:, 0].T
        return Point(point.value, gradient, hessian.T, point.aux), face._replace(tangent=tangent)

    def _require_sound(self, task: Task, found: Projection, face: _Face, is_wanted: np.ndarray) -> None:
        """Raise if the conditions cannot be met, or if the equalities are not independent, judging by one dataset."""
        conditions, k = self._conditions, int(np.argmax(is_wanted + 1 * found.is_feasible))
        names = lambda mask: listing([conditions.name(int(place)) for place in np.flatnonzero(mask)])
        if not found.is_feasible[k]:
            fault = "contradict each other" if found.at_fault[k].sum() > 1 else "cannot be met"
            raise ValueError(
                f"The constraints on the parameters {fault}: {names(found.at_fault[k])}. No values near the start "
                "satisfy them, within the parameters' own limits and with any that are fixed."
            )
        slopes = self._expand(take(task, np.array([k])), found.z[[k]]).slopes[0, : conditions.equalities]
        if (is_repeated := repeated(slopes * face.units[k])).any():
            fault = "repeat each other" if is_repeated.sum() > 1 else "has no slope in the free parameters"
            raise ValueError(
                f"Equalities must be independent, but {names(is_repeated)} {fault} where they hold. Drop any that "
                "follows from the others or from fixed values, and write a = b as a - b, not as its square."
            )


@np.errstate(all="ignore")
def nearest_feasible(conditions: Conditions, task: Task, point: Point, top: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Move each row of `z` onto the conditions, by the least way in the curvature of one maximum: `point`, at `top`.

    An inequality that binds there stays at zero. A row that cannot be moved so becomes NaN.
    """
    task, count = stack([task]), len(z)
    face, each = _measured(task, stack([point]), conditions.size), lambda rows: np.zeros(len(rows), int)

    def expand(rows: np.ndarray, z: np.ndarray) -> ConditionValues:
        return conditions.expand(each(rows), z, take(task.aux, each(rows)), np.zeros((len(z), conditions.size)))

    values, slopes, _ = expand(np.arange(1), top[None])
    binding = values <= ON_BOUNDARY * np.linalg.norm(slopes * face.units[:, None], axis=2)
    shared = (np.broadcast_to(a, (count, *a.shape[1:])) for a in (face.basis, binding, task.logarithmic.T))
    found = project(expand, z, next(shared), conditions.is_equality, *shared)
    return np.where(found.is_feasible[:, None], found.z, np.nan)


def _measured(task: Task, point: Point, count: int) -> _Face:
    """A face with no conditions yet, and the units and the basis that the objective's curvature gives."""
    information, is_free = _tamed(-point.hessian.T), ~task.held.T
    curvature = np.maximum(abs(np.diagonal(information, 0, 1, 2)), 0.25 * task.logarithmic.T)
    units = is_free * np.where(curvature > 1 / HUGE, curvature, 1) ** -0.5
    sizes, vectors = np.linalg.eigh(information * units[:, None] * units[..., None])
    basis = units[..., None] * vectors / np.sqrt(np.maximum(abs(sizes), FLATTEST))[:, None]
    return _Face(np.zeros((len(units), count), bool), units, basis, np.zeros(basis.shape))


def _within(face: _Face, root: np.ndarray) -> np.ndarray:
    """The root (p, p, climbs) of the covariance on each face. It has a column of zeros for each lost direction."""
    scale = np.where(face.units > 0, face.units, 1)[..., None]
    is_free = np.diagonal(face.tangent, 0, 1, 2) * (face.units > 0)
    left, sizes, _ = np.linalg.svd(_tamed(face.tangent @ (root.transpose(2, 0, 1) / scale)))
    sizes = sizes * (np.arange(len(root)) < is_free.sum(1, keepdims=True).round())
    return (scale * (is_free > 1e-14)[..., None] * left * sizes[:, None]).transpose(1, 2, 0)


def _tamed(array: np.ndarray) -> np.ndarray:
    """Finite stand-ins at a wild trial point, where LAPACK would raise. The solver still sees the true values."""
    return np.nan_to_num(array).clip(-HUGE, HUGE)


def _rows_where(condition: np.ndarray, chosen: Any, otherwise: Any) -> Any:
    """Choose between two records whose batch axis is first."""
    transposed = lambda tree: jax.tree.map(np.transpose, tree)
    return transposed(select(condition, transposed(chosen), transposed(otherwise)))
