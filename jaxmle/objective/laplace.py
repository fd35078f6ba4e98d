"""The marginal objective of many latents, at the cost of a few sparse factorizations.

With F the joint log-likelihood, N = -F_uu, and G = F - log det N / 2 (plus any quadrature), L(t) = G(t, u(t)) at the
mode u(t). With P the derivative of (t, u(t)) and v = N⁻¹ G_u, the implicit function theorem gives exactly

    L' = P' G'    and    L'' = P' (G + v' F_u)'' P.

The slope of log det N in N's entries is the selected inverse. On the host, the steps are NumPy's and only the
derivatives of F are programs. Under a trace the same code makes one program.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.linalg.cholesky import Factor, factorize
from jaxmle.linalg.indexing import gather
from jaxmle.numerics.arrays import Array
from jaxmle.objective.hessian import Pattern, each, turns
from jaxmle.objective.joint import Joint, kernel
from jaxmle.objective.marginal import Mode
from jaxmle.objective.quadrature import Blocks, Quadrature, correction_change, correction_slope
from jaxmle.solver.mode import Search, find_mode, padded, scrambled
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR, INVALID
from jaxmle.tracing.program import Program


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Structure:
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

    def mapped(self) -> "Structure":
        """For each array, whether it has an axis of datasets."""
        flags = jax.tree.map(lambda _: False, self)
        owners = self.blocks and [own.ndim > 1 for own in self.blocks.owners]
        return replace(flags, blocks=flags.blocks and flags.blocks._replace(owners=owners))


class Laplace:
    """The marginal objective on one dataset, NaN where the mode is not found."""

    def __init__(
        self, structure: Structure, arrays: Sequence[Array], largest: int, rule: Quadrature | None, traced: bool
    ) -> None:
        self._structure, self._pattern, self._xp = structure, structure.pattern, jnp if traced else np
        self._joint = Joint(structure.joint, [*arrays, *structure.constants], structure.pattern, largest, traced)
        self._complete = structure.completion and kernel(_run, structure.completion, self._joint.inputs, traced, 30)
        self._tangent: tuple[Array, Array, Array] | None = None  # the last t, its mode, and the mode's slopes
        given = structure.blocks, self._joint.inputs
        self._quadrature = rule and [kernel(f, rule, given, traced) for f in (correction_slope, correction_change)]

    def __call__(self, t: Array, previous: Mode) -> Point:
        xp, joint, count, size = self._xp, self._joint, len(previous.z), len(t)
        search = self._find_mode(t, previous.z)
        unfound = xp.where(search.outcome == INVALID, np.nan, np.inf)
        if xp is np and search.outcome != INTERIOR:
            mode = Mode(search.place.u, np.full(count, unfound), np.nan * previous.covariance)
            return Point(np.float64(np.nan), np.full(size, np.nan), np.full((size, size), np.nan), mode)

        u, entries, factor = (
            self._completed(t, search.place.u),
            search.entries,
            Factor(self._pattern.plan, search.factor),
        )
        inverse = factor.selected_inverse()
        correction, weights, in_t, in_u = self._partial_slopes(t, u, entries, inverse)
        value = search.place.value - factor.logdet / 2 + count * np.log(2 * np.pi) / 2 + correction

        # The function's own Hessian must undo the sparse solve, or the pattern has missed an entry.
        unit = xp.sqrt(abs(entries[:count]))
        probe = unit * scrambled(count, xp)
        adjoint, solved = factor.solve(xp.stack([in_u, padded(probe, len(u))]))
        residual = (joint.times(t, u, solved)[:count] + probe) / unit
        is_found = (search.outcome == INTERIOR) & (abs(residual).max() < 1e-7 * abs(solved[:count] * unit).max())

        def hessian_rows(dt: Array, du: Array) -> Array:
            moved = joint.change(t, u, dt, du)
            extra = self._quadrature[1](t, u, entries, dt, du, moved) if self._quadrature else (0, 0, 0)
            of_t, of_u = joint.bend(t, u, adjoint, weights, dt, du, factor.inverse_change(moved) / -2 + extra[2])
            return of_t + extra[0] + xp.einsum("in,jn->ij", of_u + extra[1], path)

        axes = np.eye(size)
        path = self._path(t, u, factor)
        hessian = self._in_turns(hessian_rows, axes, path) if size else axes
        covariance = gather(inverse, self._structure.covariance)
        mode = Mode(u[:count], xp.where(is_found, inverse[:count], unfound), covariance)
        self._tangent = (t, mode.z, path[:, :count]) if xp is np else None
        gradient = in_t + xp.einsum("in,n->i", path, in_u)
        return Point(xp.where(is_found, value, np.nan), gradient, (hessian + hessian.T) / 2, mode)

    def slope(self, t: Array, u: Array) -> tuple[Array, Array]:
        """The gradient alone, given the mode `u`; and what quadrature adds to Laplace's value."""
        entries = self._joint.expand(t, u)[2]
        factor = factorize(self._pattern.plan, entries)
        correction, _, in_t, in_u = self._partial_slopes(t, u, entries, factor.selected_inverse())
        return in_t + self._xp.einsum("in,n->i", self._path(t, u, factor), in_u), correction

    def conditional(self, t: Array, mode: Array) -> tuple[Callable[[Array], Array], Array]:
        """A product with the inner coordinates' conditional covariance, and the slopes of their mode."""
        u, factor = self._completed(t, mode), factorize(self._pattern.plan, self.expand(t, mode)[2])
        pulls = self._in_turns(partial(self._joint.pull, t, u), np.eye(len(t))) if len(t) else np.zeros((0, len(u)))
        solve = partial(_leading_solve, factor, len(u), len(mode))
        return solve, solve(pulls)

    def expand(self, t: Array, u: Array) -> tuple[Array, ...]:
        """The joint log-likelihood, its gradient, the entries of its information, and their diagonal."""
        value, gradient, entries = self._joint.expand(t, self._completed(t, u))
        return value, gradient, entries, entries[: len(u)]

    def _partial_slopes(self, t: Array, u: Array, entries: Array, inverse: Array) -> tuple[Array, ...]:
        """Quadrature's correction, and the slopes of G in N's entries, in t and in u."""
        if not self._quadrature:
            return 0.0, inverse / -2, *self._joint.slope(t, u, inverse / -2)
        correction, (more_t, more_u, more_weights) = self._quadrature[0](t, u, entries)
        in_t, in_u = self._joint.slope(t, u, weights := more_weights - inverse / 2)
        return correction, weights, in_t + more_t, in_u + more_u

    def _path(self, t: Array, u: Array, factor: Factor) -> Array:
        """The slopes of the mode, with a row for each outer coordinate."""
        if not len(t):
            return self._xp.zeros((0, len(u)))
        return factor.solve(self._in_turns(partial(self._joint.pull, t, u), np.eye(len(t))))

    def _find_mode(self, t: Array, last: Array) -> Search:
        """On the host, from where the tangent at the last mode points, if the step is short enough to trust it."""
        search_from = partial(find_mode, partial(self.expand, t), self._pattern.plan, self._pattern.colour, xp=self._xp)
        if self._tangent and abs(t - self._tangent[0]).max(initial=0) < 1 and np.array_equal(self._tangent[1], last):
            search = search_from(last + np.einsum("i,in->n", t - self._tangent[0], self._tangent[2]), is_warm=True)
            if search.outcome == INTERIOR:
                return search
        return search_from(last)

    def _completed(self, t: Array, u: Array) -> Array:
        return self._complete(t, u) if self._complete else u

    def _in_turns(self, function: Any, *items: Array) -> Array:
        count = len(items[0])
        order = turns(count, self._joint.most_directions)
        grouped = (
            item[order % count] if order.size > count else item.reshape(*order.shape, *item.shape[1:]) for item in items
        )
        results = each(function, *grouped, traced=self._joint.traced)
        return results.reshape(order.size, results.shape[-1])[:count]


def _leading_solve(factor: Factor, size: int, count: int, rows: Array) -> Array:
    """Rows times the leading `count` columns of the inverse, which has `size`."""
    return factor.solve(np.pad(rows, ((0, 0), (0, size - rows.shape[1]))))[:, :count]


def _run(program: Program, t: Array, u: Array, inputs: Sequence[Array]) -> Array:
    return program.run([t, u, *inputs])[0]
