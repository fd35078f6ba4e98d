"""The marginal objective of many latents, at the cost of a few sparse factorizations.

With F the joint log-likelihood, N = -F_uu, and G = F - log det N / 2 (plus any quadrature), L(t) = G(t, u(t)) at the
mode u(t). With P the derivative of (t, u(t)) and v = N⁻¹ G_u, the implicit function theorem gives exactly

    L' = P' G'    and    L'' = P' (G + v' F_u)'' P.

Where independent units have weights, so have their terms of G; see `units`. The mode stays that of F.

The slope of log det N in N's entries is the selected inverse. On the host, the steps are NumPy's and only the
derivatives of F are programs. Under a trace the same code makes one program.
"""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.indexing import add_at, gather
from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import inverse_root
from jaxmle.objective.hessian import Pattern, index_batches, map_stacked
from jaxmle.objective.joint import Joint, changes, kernel
from jaxmle.objective.marginal import Mode
from jaxmle.objective.quadrature import BlockQuadrature, Blocks
from jaxmle.objective.units import Units, log_pivots
from jaxmle.progress import checkpoint
from jaxmle.solver.mode import CONVERGED, ModeSearch, find_mode, padded, scrambled
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR, INVALID
from jaxmle.tracing.program import Program

# In a head start, the mode's decrement may be this share of the outer one, and this much for each latent.
ROUGH_SHARE, ROUGH_MODE = 1e-3, 1e-3
# There a Hessian is kept while each decrement is less than this share of the last.
QUICK_FALL = 0.1
_DRAWN_AT_ONCE = 2**20


@jax.tree_util.register_dataclass
@immutable()
class LatentStructure:
    """A joint log-likelihood and the pattern of its Hessian in the inner coordinates.

    The programs take t, u, the model's arguments and `constants`. Where `completion` is given, it appends to u the
    sums and multipliers of `structure.sums`, which `joint` then takes.
    """

    joint: Program = field(metadata={"static": True})
    completion: Program | None = field(metadata={"static": True})
    constants: Sequence[Array]
    pattern: Pattern
    covariance: Array  # the entry of each pair of fixed effects
    blocks: Blocks | None = None  # for quadrature
    units: Units | None = None  # where independent units have weights

    def mapped(self) -> "LatentStructure":
        """For each array, whether it has an axis of datasets."""
        flags = jax.tree.map(lambda _: False, self)
        owners = self.blocks and [indices.ndim > 1 for indices in self.blocks.owners]
        units = self.units and flags.units and flags.units.with_weights(self.units.weights.ndim > 1)
        return replace(flags, blocks=flags.blocks and flags.blocks._replace(owners=owners), units=units)


class SparseLaplace:
    """The marginal objective on one dataset, as a function of the outer coordinates t.

    `arrays` are the leaves of the model's arguments, and `largest` is the size of the terms' largest array. A `rule`
    adds quadrature to Laplace's method. If `traced`, the evaluation becomes part of the caller's program.
    """

    def __init__(
        self,
        structure: LatentStructure,
        arrays: Sequence[Array],
        largest: int,
        rule: BlockQuadrature | None,
        traced: bool,
    ) -> None:
        self._structure, self._pattern, self._xp = structure, structure.pattern, jnp if traced else np
        self._joint = Joint(structure.joint, [*arrays, *structure.constants], structure.pattern, largest, traced)
        self._complete = structure.completion and kernel(_run, structure.completion, self._joint.inputs, traced, 30)
        self._tangent: tuple[Array, Array, Array] | None = None  # the last t, its mode, and the mode's slopes
        self._hessian: Any = None  # the last of a head start
        self._decrement = np.inf  # of the outer coordinates there
        self._rule, self._given = rule, CorrectionInputs(structure.blocks, structure.units, self._joint.inputs)
        self._correction = (rule or structure.units) and [
            kernel(function, rule, self._given, traced) for function in (_correction_slope, _correction_change)
        ]
        self._latent_weights = None if structure.units is None else structure.units.latent_weights

    def __call__(self, t: Array, previous: Mode) -> Point:
        """L with its gradient and Hessian, and the mode as `aux`. The value is NaN where no mode is found.

        The search for the mode starts from the `previous` one.
        """
        point, hessian = self._evaluate(t, previous)
        return point._replace(hessian=hessian())

    def approximate(self, t: np.ndarray, previous: Mode, is_rough: bool) -> Point:
        """As a call, for a head start on the host: see `CheaplyCurved`.

        On the way, the mode need only be found to within a small share of the outer climb's last decrement. And the
        last Hessian serves again for as long as the decrement falls quickly.
        """
        tolerance = min(ROUGH_SHARE * self._decrement, ROUGH_MODE * len(previous.z)) if is_rough else 0.0
        point, hessian = self._evaluate(t, previous, tolerance)
        if not np.isfinite(point.value):
            return point._replace(hessian=hessian())
        if not is_rough and self._hessian is not None:
            return point._replace(hessian=self._hessian)

        def decrement() -> float:
            """Infinite unless the last Hessian is negative definite."""
            return np.fmin(np.inf, np.square(point.gradient @ inverse_root(-self._hessian)).sum())

        if self._hessian is None or not decrement() < QUICK_FALL * self._decrement < np.inf:
            self._hessian = hessian()
        self._decrement = decrement()
        return point._replace(hessian=self._hessian)

    def _evaluate(self, t: Array, previous: Mode, tolerance: float = 0.0) -> tuple[Point, Callable[[], Array]]:
        """The point without its Hessian, and a function that computes that.

        With a `tolerance`, the search for the mode ends at that decrement, and its last step is allowed for.
        """
        xp, joint, count, size = self._xp, self._joint, len(previous.z), len(t)
        search = self._find_mode(t, previous.z, max(tolerance, CONVERGED))
        unfound = xp.where(search.outcome == INVALID, np.nan, np.inf)
        if xp is np and search.outcome != INTERIOR:
            mode = Mode(search.place.u, np.full(count, unfound), np.nan * previous.covariance)
            return Point(np.array(np.nan), np.full(size, np.nan), t[:0], mode), lambda: np.full((size, size), np.nan)

        u, entries = self._completed(t, search.place.u), search.entries
        factor = Factor(self._pattern.plan, search.factor)
        inverse = factor.selected_inverse()
        added, weights, in_t, in_u = self._partial_slopes(t, u, entries, inverse)
        value, z = search.place.value + self._log_volume(factor, count) + sum(added), u[:count]
        if tolerance:
            step = search.place.step.step
            value, z = value + np.einsum("n,n", in_u[:count], step) - search.place.decrement / 2, z + step
        # A rough point needs no check, since exact steps follow.
        is_found = (search.outcome == INTERIOR) & (tolerance > 0 or self._has_all_entries(t, u, entries, factor, count))
        path = self._path(t, u, factor)
        # Quadrature changes the curvature little, and at great cost.
        correction = None if tolerance and self._latent_weights is None else self._correction

        def hessian_rows(weights: Array, adjoint: Array, dt: Array, du: Array) -> Array:
            moved = joint.change(t, u, dt, du)
            extra = correction[1](t, u, entries, dt, du, moved) if correction else (0, 0, 0)
            of_weights = self._weighted(factor.inverse_change(moved)) / -2 + extra[2]
            of_t, of_u = joint.bend(t, u, adjoint, weights, dt, du, of_weights)
            return of_t + extra[0] + xp.einsum("in,jn->ij", of_u + extra[1], path)

        def hessian() -> Array:
            axes, of_entries, of_u = np.eye(size), weights, in_u
            if self._correction and not correction:
                # The correction's slopes go with its curvature. Kept alone, they can make the Hessian indefinite.
                of_entries = inverse / -2
                of_u = joint.slope(t, u, of_entries)[1]
            by_direction = partial(hessian_rows, of_entries, factor.solve(of_u))
            rows = self._over_directions(by_direction, axes, path) if size else axes
            return (rows + rows.T) / 2

        covariance = gather(inverse, self._structure.covariance)
        mode = Mode(z, xp.where(is_found, inverse[:count], unfound), covariance)
        self._tangent = (t, mode.z, path[:, :count]) if xp is np else None
        gradient = in_t + xp.einsum("in,n->i", path, in_u)
        return Point(xp.where(is_found, value, np.nan), gradient, t[:0], mode), hessian

    def _has_all_entries(self, t: Array, u: Array, entries: Array, factor: Factor, count: int) -> Array:
        """Whether the Hessian by automatic differentiation undoes the sparse solve. If not, the pattern is short."""
        unit = self._xp.sqrt(abs(entries[:count]))
        probe = unit * scrambled(count, self._xp)
        solved = factor.solve(padded(probe, len(u)))
        residual = (self._joint.times(t, u, solved)[:count] + probe) / unit
        return abs(residual).max() < 1e-7 * abs(solved[:count] * unit).max()

    def slope(self, t: Array, u: Array) -> tuple[Array, Numeric]:
        """The gradient alone, given the mode `u`; and what quadrature adds to Laplace's value."""
        entries = self._joint.expand(t, u)[2]
        factor = factorize(self._pattern.plan, entries)
        (correction, _), _, in_t, in_u = self._partial_slopes(t, u, entries, factor.selected_inverse())
        return in_t + self._xp.einsum("in,n->i", self._path(t, u, factor), in_u), correction

    def unit_scores(self, t: np.ndarray, u: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The slope of each unit's marginal log-likelihood, before its weight, given the mode `u`.

        `directions` has a row for each change of t, and the result is in shape (units, directions).
        """
        units, entries = self._structure.units, self._joint.expand(t, u)[2]
        assert units is not None
        factor = factorize(self._pattern.plan, entries)
        inverse, of_entries = factor.selected_inverse(), units.of_latents[self._pattern.columns]
        of_joint = kernel(_correction_scores, self._rule, self._given, False, 1)

        def scores(dt: np.ndarray, du: np.ndarray) -> np.ndarray:
            moved = self._joint.change(t, u, dt, du)
            of_logdet = add_at(np.zeros((len(dt), len(units.weights))), of_entries, inverse * moved)
            return of_joint(t, u, entries, dt, du, moved) - of_logdet / 2

        return self._over_directions(scores, directions, directions @ self._path(t, u, factor)).T

    def conditional(self, t: Array, mode: Array) -> tuple["InnerCovariance", Array]:
        """The inner coordinates' conditional covariance, and the slopes of their mode."""
        u, factor = self._completed(t, mode), factorize(self._pattern.plan, self.expand(t, mode)[2])
        return InnerCovariance(factor, len(mode)), self._path(t, u, factor)[:, : len(mode)]

    def expand(self, t: Array, u: Array) -> tuple[Array, ...]:
        """The joint log-likelihood, its gradient, the entries of its information, and their diagonal."""
        value, gradient, entries = self._joint.expand(t, self._completed(t, u))
        return value, gradient, entries, entries[: len(u)]

    def _partial_slopes(
        self, t: Array, u: Array, entries: Array, inverse: Array
    ) -> tuple[tuple[Numeric, Numeric], Array, Array, Array]:
        """The two `corrections`, and the slopes of G in N's entries, in t and in u."""
        if not self._correction:
            return (0.0, 0.0), inverse / -2, *self._joint.slope(t, u, inverse / -2)
        (added_t, added_u, added_weights), added = self._correction[0](t, u, entries)
        in_t, in_u = self._joint.slope(t, u, weights := added_weights - self._weighted(inverse) / 2)
        return added, weights, in_t + added_t, in_u + added_u

    def _log_volume(self, factor: Factor, count: int) -> Array:
        """The logarithm of the Gaussian integral over the `count` inner coordinates."""
        if self._latent_weights is None:
            return (count * np.log(2 * np.pi) - factor.logdet) / 2
        return (self._latent_weights * (np.log(2 * np.pi) - log_pivots(factor))).sum() / 2

    def _weighted(self, of_entries: Array) -> Array:
        """Values for N's entries, along the last axis, each times the weight of its unit."""
        weights = self._latent_weights
        return of_entries if weights is None else of_entries * gather(weights, self._pattern.columns)

    def _path(self, t: Array, u: Array, factor: Factor) -> Array:
        """The slopes of the mode, with a row for each outer coordinate."""
        if not len(t):
            return self._xp.zeros((0, len(u)))
        return factor.solve(self._over_directions(partial(self._joint.cross_derivative, t, u), np.eye(len(t))))

    def _find_mode(self, t: Array, last: Array, converged: float) -> ModeSearch:
        """Search for the mode at `t`, from the `last` one.

        On the host it first tries where the tangent at that mode points, if the step is short enough to trust it.
        """
        pattern, expand = self._pattern, partial(self.expand, t)
        search_from = partial(find_mode, expand, pattern.plan, pattern.colour, xp=self._xp, converged=converged)
        if self._tangent and abs(t - self._tangent[0]).max(initial=0) < 1 and np.array_equal(self._tangent[1], last):
            search = search_from(last + np.einsum("i,in->n", t - self._tangent[0], self._tangent[2]), is_warm=True)
            if search.outcome == INTERIOR:
                return search
        return search_from(last)

    def _completed(self, t: Array, u: Array) -> Array:
        return self._complete(t, u) if self._complete else u

    def _over_directions(self, function: Callable[..., Array], *items: Array) -> Array:
        """Apply `function` to `items` that have a row for each direction, in batches that bound the memory."""
        count = len(items[0])
        order = index_batches(count, self._joint.most_directions)
        grouped = (
            item[order % count] if order.size > count else item.reshape(*order.shape, *item.shape[1:]) for item in items
        )
        results = map_stacked(function, *grouped, traced=self._joint.traced)
        return results.reshape(order.size, results.shape[-1])[:count]


class InnerCovariance(NamedTuple):
    """The covariance of the inner coordinates given the outer: the first `size` rows and columns of an inverse."""

    factor: Factor
    size: int

    def __call__(self, rows: Array) -> Array:
        """Multiply rows by it."""
        padding = len(self.factor.plan.slots) - rows.shape[1]
        return self.factor.solve(np.pad(rows, ((0, 0), (0, padding))))[:, : self.size]

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """So many normal vectors with this covariance, a row for each."""
        plan, draws = self.factor.plan, np.empty((count, self.size))
        at_once = max(16, _DRAWN_AT_ONCE // max(plan.length, len(plan.rows)))
        for first in range(0, count, at_once):
            checkpoint()
            noise = rng.standard_normal((min(at_once, count - first), plan.length))
            draws[first : first + at_once] = self.factor.correlate(noise)[:, : self.size]
        return draws


class CorrectionInputs(NamedTuple):
    """What the corrections read beside t, u and N's entries. `inputs` follow t and u in the joint program."""

    blocks: Blocks | None
    units: Units | None
    inputs: Sequence[Array]


def corrections(
    rule: BlockQuadrature | None, given: CorrectionInputs, t: Array, u: Array, entries: Array
) -> tuple[Numeric, Numeric]:
    """What quadrature adds to G, and what the units' weights add to F."""
    blocks, units, inputs = given
    of_rule: Numeric = 0.0
    if rule and blocks:
        weights = 1.0 if units is None else gather(units.latent_weights, blocks.members[0])
        of_rule = rule.correction(blocks, inputs, t, u, entries, weights)
    return of_rule, 0.0 if units is None else units.excess([t, u, *inputs])


def _correction_slope(rule: BlockQuadrature | None, t: Array, u: Array, entries: Array, given: CorrectionInputs) -> Any:
    """The gradient of both corrections together in t, u and the entries; and their values."""

    def total(*point: Array) -> tuple[Numeric, tuple[Numeric, Numeric]]:
        both = corrections(rule, given, *point)
        return sum(both), both

    return jax.grad(total, (0, 1, 2), has_aux=True)(t, u, entries)


def _correction_change(rule: BlockQuadrature | None, *arguments: Any) -> Any:
    """The changes of that gradient. The arguments are t, u and the entries, directions for each, and the inputs."""
    slope = lambda t, u, entries: _correction_slope(rule, t, u, entries, arguments[6])[0]
    return changes(slope, arguments[:3], arguments[3:6], True)


def _correction_scores(rule: BlockQuadrature | None, *arguments: Any) -> Array:
    """Each unit's part in the changes of the corrections, in shape (directions, units), for the same arguments.

    The corrections are linear in the weights, so a unit's part is the slope in its weight.
    """
    (t, u, entries, *directions), given = arguments[:6], arguments[6]

    def gradient(weights: Array) -> Any:
        return _correction_slope(rule, t, u, entries, given._replace(units=given.units.with_weights(weights)))[0]

    return jax.vmap(jax.vjp(gradient, given.units.weights)[1])(tuple(directions))[0]


def _run(program: Program, t: Array, u: Array, inputs: Sequence[Array]) -> Array:
    return program.run([t, u, *inputs])[0]
