"""From a solution in coordinates to estimates on the natural scale. Batch axes come first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.numerics.arrays import Array, Flag, Numeric, batch_first, namespace
from jaxmle.problem.constraints import Setting
from jaxmle.problem.parameters import Layout
from jaxmle.solver.solution import Solution, unless_failed

_ONLY_WHILE_SOLVING: dict[str, Any] = dict.fromkeys(
    ["root", "inner_variance", "fixed_effects_covariance", "factor", "blamed", "direction"]
)


class Estimates(NamedTuple):
    """A fit's parameters and errors, on their natural scale. The lists have an array for each leaf of `params`."""

    values: list[Array]
    stderr: list[Array]
    lower: list[Array]  # the limits that the constraints set
    upper: list[Array]
    cov: Array | None  # of the entries that have a coordinate, latents aside, in the order of the coordinates
    nobs: Array
    is_sparse: Flag | None = None  # True if `cov` is left to be computed from the solution's factor


def report(
    layout: Layout, settings: Sequence[Setting], solution: Solution, nobs: Numeric
) -> tuple[Solution, Estimates]:
    """What a result holds of a hand-written model's solution, and the estimates there.

    The errors are in the estimates, so that many fits need not keep them twice.
    """
    estimates = estimate(layout, settings, solution, nobs)
    return _datasets_first(solution._replace(**_ONLY_WHILE_SOLVING)), estimates


def estimate(
    layout: Layout, settings: Sequence[Setting], solution: Solution, nobs: Numeric, inner_root: Array | None = None
) -> Estimates:
    """The estimates and, by the delta method, the standard errors of a hand-written model.

    `inner_root` continues `solution.root`, where the errors of REML's fixed effects are tied to the others'.
    """
    xp, outer = namespace(solution, settings), layout.outer
    solution = _datasets_first(solution)
    if xp is np and not solution.converged.all():  # Only a maximum has standard errors.
        errors = ("root", "inner_variance", "fixed_effects_covariance")
        solution = solution._replace(
            **{name: unless_failed(getattr(solution, name), solution.converged) for name in errors}
        )
    assert solution.inner_variance is not None and solution.fixed_effects_covariance is not None
    z, side, batch = solution.z, solution.side, solution.status.shape
    values = layout.values(solution.at_edges, settings)
    # One change of the coordinates for each independent source of error.
    changes = _marginal_changes(layout, solution) if solution.root is None else xp.moveaxis(solution.root, -1, 0)
    stderr, roots = [], {}
    for k, (entry, span, setting) in enumerate(zip(layout.entries, layout.spans, settings, strict=True)):
        if entry.is_integrated or not len(entry.free):
            stderr.append(
                entry.scatter(xp.sqrt(solution.inner_variance[..., span.start - outer : span.stop - outer]), 0.0)
            )
            continue
        change = entry.constraint.push(
            entry.coordinates(z[..., span], setting), entry.scatter(changes[..., span], 0.0), setting
        )
        on_edge = entry.constraint.on_edge(entry.scatter(side[..., span], 0.0) != 0, values[k])
        if solution.binding is not None:  # An inequality that leaves an entry no error has put it on an edge.
            is_bound = np.reshape(solution.binding, (*batch, *[1] * len(entry.shape))) > 0
            on_edge = on_edge | (is_bound & ~entry.fixed & ~change.any(0))
        variance = xp.where(entry.fixed | on_edge, 1, (change**2).sum(0))  # The slope of a root at 0 would be infinite.
        stderr.append(xp.where(entry.fixed, 0, xp.where(on_edge, np.nan, xp.sqrt(variance))))
        roots[k] = entry.gather(xp.where(on_edge, np.nan, change))
    limits = [entry.constraint.limits(setting) for entry, setting in zip(layout.entries, settings, strict=True)]
    lower, upper = (
        [xp.broadcast_to(limit[end], value.shape) for limit, value in zip(limits, values, strict=True)]
        for end in (0, 1)
    )
    cov = (
        None
        if solution.root is None
        else _covariance([changes[..., :0], *roots.values()], solution.fixed_effects_covariance, inner_root)
    )
    return Estimates(values, stderr, lower, upper, cov, xp.broadcast_to(nobs, batch), True if solution.factor else None)


def _datasets_first(solution: Solution) -> Solution:
    return batch_first(solution) if solution.status.ndim else solution


def _marginal_changes(layout: Layout, solution: Solution) -> np.ndarray:
    """Changes of the coordinates that give each value its variance, for a solution that has no dense root.

    They do not give the covariances between leaves.
    """
    if (factor := solution.factor) is None:
        return np.full((1, layout.outer), np.nan)
    spans = [span for entry, span in zip(layout.entries, layout.spans, strict=True) if entry.constraint.min_ndim]
    few = np.concatenate([np.zeros(0, int), *(np.arange(s.start, s.stop) for s in spans if s.stop - s.start <= 200)])
    changes = np.zeros((1 + len(few), layout.outer))
    changes[0] = np.sqrt(factor.selected_inverse()[: layout.outer]) * (solution.side == 0)
    for span in spans:  # A simplex, say, mixes its coordinates.
        changes[0, span] = np.where(span.start in few, 0, np.nan)
    changes[1:, few] = np.linalg.cholesky(inverse_block(factor, few)).T * (solution.side[few] == 0)
    changes[:, solution.blamed] = np.nan  # A kink pins them.
    return changes


def inverse_block(factor: Factor, chosen: np.ndarray) -> np.ndarray:
    """The covariance of some coordinates, by a few solves at a time."""
    size, block = len(factor.plan.slots), np.empty((len(chosen), len(chosen)))
    for rows in np.array_split(np.arange(len(chosen)), 1 + len(chosen) * size // 2**22):
        block[rows] = factor.solve(1.0 * (chosen[rows, None] == np.arange(size)))[:, chosen]
    return block


def with_root(layout: Layout, settings: Sequence[Setting], solution: Solution, nobs: Numeric, root: Array) -> Estimates:
    """The estimates of one fit if `root @ root.T` is the covariance of its coordinates, but for latents."""
    inner = root[layout.outer :]
    assert solution.inner_variance is not None
    variance = np.concatenate([(inner**2).sum(1), solution.inner_variance[len(inner) :]])  # Latents keep theirs.
    solution = solution._replace(
        root=root[: layout.outer], inner_variance=variance, fixed_effects_covariance=inner @ inner.T
    )
    return estimate(layout, settings, solution, nobs, inner)


def _covariance(roots: list[Array], of_fixed_effects: Array, inner_root: Array | None) -> Array:
    """The covariance of the maximized entries, from their `roots` (errors, ..., entries), and of REML's effects."""
    xp = namespace(roots, of_fixed_effects)
    root = xp.moveaxis(xp.concatenate(roots, -1), 0, -1)
    between = xp.zeros((*root.shape[:-1], of_fixed_effects.shape[-1]), root.dtype)
    between = between if inner_root is None else root @ inner_root.T
    top, bottom = xp.concatenate([root @ root.mT, between], -1), xp.concatenate([between.mT, of_fixed_effects], -1)
    return xp.concatenate([top, bottom], -2)
