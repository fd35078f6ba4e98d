"""Laplace's approximation for many members at once, where one grouping factor has one effect for each level.

The notation is that of `regression.integrals.laplace`. A level's effect is b = λu, and it adds s·b to one
predictor of each row. Write φ(β, b) for the log-density of the level's rows, and a_k for its k-th
derivative in b. Then

    H = 1 - λ²a_2,    the mode has u = λa_1,    and the adjoint is v = λ³a_3 / 2H².

The function A = φ + v(λa_1 - u) - u²/2 - log(H)/2 is stationary in u and v, so its derivatives along the mode's path,
with v held, are those of the approximation. The rows enter them only through ψ = φ + vλ·a_1 + (λ²/2H)·a_2.

Arrays have the shape (members, rows), (members, levels) or (members, coordinates, levels).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmle.batched.rows import ByRow, RowBatch
from jaxmle.numerics.arrays import Array, namespace, repeat
from jaxmle.objective.quadrature import hermite_grid
from jaxmle.objective.rows import placed, summed
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.integrals.laplace import Modes
from jaxmle.solver.newton import Point
from jaxmle.tracing.partials import up_to_second

# The search for the modes ends with a step of at most this many standard errors, which leaves less than its cube.
_LAST_STEP = 3e-4
_MOST_STEPS = 60


class ScalarLevels(NamedTuple):
    """The levels of each member, whose effects act on the predictor `direction`."""

    direction: int
    codes: Array  # (members or 1, rows)
    size: int  # the most levels of a member
    loadings: Array | None  # (members or 1, rows): s, unless it is 1
    repeats: Array | None = None  # (members, levels): how often each level counts

    def take(self, members: Array) -> "ScalarLevels":
        some = lambda array: array if array is None or len(array) == 1 else array[members]
        return self._replace(codes=some(self.codes), loadings=some(self.loadings), repeats=some(self.repeats))


class LevelSums:
    """Moves between the rows of a `batch` and its `levels`."""

    def __init__(self, batch: RowBatch, levels: ScalarLevels) -> None:
        self.batch, self.levels, self.shape = batch, levels, (batch.shape[0], levels.size)
        self._places = (levels.codes + levels.size * np.arange(batch.shape[0])[:, None]).ravel()
        self.repeats = np.ones((1, 1)) if levels.repeats is None else levels.repeats

    def index(self, order: int, *others: int) -> tuple[int, ...]:
        """The index of a derivative of this `order` in the effects' predictor, and then in the `others`."""
        return tuple(sorted((self.levels.direction,) * order + others))

    def loaded(self, of_rows: Array, power: int) -> Array:
        return of_rows if self.levels.loadings is None or not power else of_rows * self.levels.loadings**power

    def total(self, of_rows: Array) -> Array:
        return summed(self._places, of_rows.ravel(), self.shape[0] * self.shape[1]).reshape(self.shape)

    def to_rows(self, of_levels: Array, power: int = 1) -> Array:
        """Each row's entry of its level, times a `power` of its loading."""
        return self.loaded(of_levels.ravel().take(self._places).reshape(self.batch.shape), power)

    def at(self, etas: list[Array], effects: Array, wanted: list[tuple[int, ...]]) -> ByRow:
        """The rows' derivatives once the `effects` b have been added to the predictors `etas`."""
        moved = [eta + self.to_rows(effects) if k == self.levels.direction else eta for k, eta in enumerate(etas)]
        return self.batch.derivatives(moved, wanted)

    def in_effect(self, by_row: ByRow, orders: range) -> list[Array]:
        """a_k for each of the `orders`."""
        return self._once([(by_row.get(self.index(k)), k) for k in orders], self.total, np.zeros(self.shape))

    def in_effect_and_design(self, by_row: ByRow, size: int) -> list[Array]:
        """The slopes of a_1, a_2 and a_3 in the coordinates, each in shape (members, size, levels)."""
        xp, totals = namespace(*by_row.values()), [np.zeros((self.shape[0], size, self.shape[1]))] * 3
        for k, (span, varying, shared, _) in enumerate(self.batch.directions):
            columns = [*varying.swapaxes(0, 1), *shared.T]
            through = lambda rows: placed(xp.stack([self.total(rows * x) for x in columns], -1), span, size).mT  # noqa: B023
            if columns:
                parts = self._once([(by_row.get(self.index(order, k)), order) for order in (1, 2, 3)], through, 0.0)
                totals = [total + part for total, part in zip(totals, parts, strict=True)]
        return totals

    def _once(
        self, derivatives: list[tuple[Array | None, int]], function: Callable[[Array], Array], zero: Any
    ) -> list[Array]:
        """Apply `function` to derivatives times a power of the loadings, and only once to one that is repeated."""
        keys = [(id(values), 0 if self.levels.loadings is None else power) for values, power in derivatives]
        distinct = dict(zip(keys, derivatives, strict=True))
        found = {key: zero if rows is None else function(self.loaded(rows, k)) for key, (rows, k) in distinct.items()}
        return [found[key] for key in keys]


def evaluate_laplace(levels: ScalarLevels, batch: RowBatch, members: Array, z: Array, aux: Aux) -> Point:
    """The approximation at `z` (size, members), with its gradient and exact Hessian. NaN where no mode is found."""
    xp, sums, size, last = namespace(z, aux), LevelSums(batch, levels.take(members)), len(z), aux.inner
    axis, etas, directions = aux.axes[0, 0][:, None], batch.predictors(z.T), range(len(batch.directions))
    root = axis * z[-1][:, None]  # λ
    u, is_found = _mode(sums, etas, root, (last.u + xp.clip(((z - last.z)[:, None] * last.path).sum(0), -2, 2)).T)
    lower = up_to_second(len(directions))
    f = sums.at(etas, root * u, sorted({sums.index(order, *index) for order in (0, 1, 2) for index in lower}))
    a0, a1, a2, a3, a4 = sums.in_effect(f, range(5))
    H, repeats = 1 - root**2 * a2, sums.repeats
    v = root**3 * a3 / (2 * H**2)
    first, second = v * root, root**2 / (2 * H)  # ψ's weights on a_1 and a_2
    weights = [None if levels.repeats is None else sums.to_rows(repeats + 0 * H, 0)]
    weights += [sums.to_rows(repeats * first), sums.to_rows(repeats * second, 2)]
    psi = {}
    for index in lower[1:]:
        found = ((f.get(sums.index(order, *index)), weight) for order, weight in enumerate(weights))
        if terms := [values if weight is None else values * weight for values, weight in found if values is not None]:
            psi[index] = sum(terms[1:], terms[0])
    psi_b, psi_bb = a1 + first * a2 + second * a3, a2 + first * a3 + second * a4

    # The slopes in the coordinates, with λ last: of u, of b, of a_1, of a_2 and of λ²a_2.
    (m1, m2, m3), unit, wide = sums.in_effect_and_design(f, size), np.eye(size)[-1][:, None], lambda x: x[:, None]
    du = m1 * wide(root / H) + unit * wide((a1 + root * u * a2) / H)
    db = wide(root) * du + unit * wide(u)
    da1, da2 = m1 + wide(a2) * db, m2 + wide(a3) * db
    dq = wide(root**2) * da2 + unit * wide(2 * root * a2)
    half = (wide(repeats) * (m1 + wide(first) * m2 + wide(second) * m3 + wide(psi_bb / 2) * db)) @ db.mT
    with_root = wide(psi_b) * du + wide(v) * da1 + wide(root / H) * da2 + unit * wide(a2 / H / 2)
    half = half + (wide(repeats) * with_root).sum(-1, keepdims=True) * unit.T
    hessian = batch.hessian(psi, size) + half + half.mT
    hessian = hessian + (wide(repeats / (2 * H**2)) * dq) @ dq.mT - (wide(repeats) * du) @ du.mT
    gradient = batch.gradient(psi, size) + unit.T * (repeats * (psi_b * u + v * a1 + root * a2 / H)).sum(
        1, keepdims=True
    )
    value = xp.where(is_found, (repeats * (a0 - u**2 / 2 - xp.log(H) / 2)).sum(1), np.nan)

    to_theta = 1 + unit.T * (axis - 1)
    fit_gradient, path = unit * (repeats * a1 * u * axis).sum(1), xp.moveaxis(du * to_theta[..., None], 0, -1)
    new = Aux(aux.axes, fit_gradient, Modes(u.T, z, path, last.covariance))
    return Point(value, (gradient * to_theta).T, (hessian * to_theta[:, None] * to_theta[..., None]).T, new)


def _mode(sums: LevelSums, etas: list[Array], root: Array, start: Array) -> tuple[Array, Array]:
    """Each level's mode u, and whether all of a member's were found.

    Halley's steps are kept within the interval on whose ends the slope has changed sign, or else halve it. From
    outside the density's support they go halfway back to the last point inside.
    """
    xp, wanted = namespace(root, start), [sums.index(order) for order in (1, 2, 3)]

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        u, low, high, decrement, count, inside = state
        a1, a2, a3 = sums.in_effect(sums.at(etas, root * u, wanted), range(1, 4))
        slope, H = root * a1 - u, xp.maximum(1 - root**2 * a2, 1e-2)
        low, high = xp.where(slope > 0, u, low), xp.where(slope < 0, u, high)
        newton, reach = slope / H, 2 + abs(u) / 2
        trial = u + xp.clip(newton / xp.maximum(1 - newton * root**3 * a3 / (2 * H), 0.4), -reach, reach)
        trial = xp.where((trial < low) | (trial > high), (low + high) / 2, trial)
        is_inside = xp.isfinite(trial)
        decrement = xp.where(is_inside, slope * newton, xp.where(u == inside, np.nan, np.inf)).max(1)
        return (
            xp.where(is_inside, trial, (u + inside) / 2),
            low,
            high,
            decrement,
            count + 1,
            xp.where(is_inside, u, inside),
        )

    def is_running(state: tuple[Array, ...]) -> Array:
        return (state[3] > _LAST_STEP**2).any() & (state[4] < _MOST_STEPS)

    edge = xp.full(start.shape, np.inf)
    first: tuple[Array, ...] = start, -edge, edge, edge[:, 0], xp.zeros((), int), 0 * start
    u, _, _, decrement, *_ = repeat(is_running, step, first)
    return u, decrement <= _LAST_STEP**2


def check_laplace(
    nodes: int, levels: ScalarLevels, batch: RowBatch, members: Array, z: Array, aux: Aux
) -> tuple[Array, Array]:
    """What `regression.integrals.checked` asks at a maximum `z`, with a last axis of members.

    The results are the size of the next terms in Laplace's expansion, and the gradient by quadrature of so many
    `nodes`. By Fisher's identity that is the posterior mean of the joint gradient, taken along the mode's path.
    """
    xp, sums, etas, mode = (
        namespace(z, aux),
        LevelSums(batch, levels.take(members)),
        batch.predictors(z.T),
        aux.inner.u.T,
    )
    axis, first = aux.axes[0, 0][:, None], [(k,) for k in range(len(batch.directions))]
    root = axis * z[-1][:, None]
    top, _, a2, a3, a4 = sums.in_effect(sums.at(etas, root * mode, [sums.index(k) for k in range(5)]), range(5))
    sd = (1 - root**2 * a2) ** -0.5
    error = (abs(a4) * (root * sd) ** 4 / 8 + 5 / 24 * (a3 * (root * sd) ** 3) ** 2).sum(1)
    mass = in_root = in_effect = xp.zeros_like(mode)
    scores: ByRow = {}
    for (x,), log_weight in zip(*hermite_grid(nodes, 1), strict=True) if nodes else ():
        f = sums.at(etas, root * (u := mode + sd * x), [(), *first])
        a0, a1 = sums.in_effect(f, range(2))
        weight = xp.exp(a0 - top + (x**2 + mode**2 - u**2) / 2 + log_weight)
        mass, in_root, in_effect = mass + weight, in_root + weight * a1 * u, in_effect + weight * (root * a1 - u)
        of_rows = sums.to_rows(weight, 0)
        scores = {index: scores.get(index, 0.0) + of_rows * f[index] for index in first if index in f}
    if not nodes:
        return error, 0 * z
    total = sums.to_rows(mass, 0)
    gradient = batch.gradient({index: values / total for index, values in scores.items()}, len(z)).T
    gradient = gradient + np.eye(len(z))[:, -1:] * (axis * in_root / mass).sum(1)
    return error, gradient + (aux.inner.path * (in_effect / mass).T).sum(1)
