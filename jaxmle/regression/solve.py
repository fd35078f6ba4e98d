"""Fit a specification to one response, or to blocks of many on all cores."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from scipy import sparse

from jaxmle.cox.solver import CoxSolver
from jaxmle.numerics.arrays import Array
from jaxmle.placement import placed, within_memory
from jaxmle.policy import policy
from jaxmle.problem.constraints import AROUND_ZERO, NO_EDGE
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.coordinates.restriction import held_terms, unestimated_count
from jaxmle.regression.effects.posterior import Posterior
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.general.streamed import StreamedSolver
from jaxmle.regression.integrals.checked import CheckedSolver
from jaxmle.regression.linear.solver import LinearSolver
from jaxmle.regression.maximum import Method, Responses, Start, observed_response, with_response
from jaxmle.regression.search.mirrored import with_settled_signs
from jaxmle.regression.specification import Specification
from jaxmle.regression.traced.solver import TracedSolver
from jaxmle.running.blocks import block_capacity, in_blocks
from jaxmle.solver.scattering import tally
from jaxmle.solver.solution import Solution, rows_of, stacked
from jaxmle.solver.status import BOUNDARY, INVALID

Solver = GeneralSolver | LinearSolver

# Log-likelihoods closer than this are equal.
_TIE = 1e-6
# A standard deviation within this many standard errors of zero is tried there.
_DOUBTFUL = 4.0


def solver_of(model: Specification, method: Method) -> Solver:
    """Choose the solver for a model and a method."""
    if model.frame.batches:
        return StreamedSolver(model, method)
    if model.is_linear:
        return LinearSolver(model, method)
    if model.response.has_baseline:
        return CoxSolver(model, method)
    if model.response.is_traced_whole:
        return TracedSolver(model, method)
    checks_laplace = method.checks_laplace and model.effects and not method.is_approximate
    return (CheckedSolver if checks_laplace else GeneralSolver)(model, method)


@within_memory
def solve_one(solver: Solver, start: Any = None) -> Solution:
    """Fit the observed response. The result has a first axis of responses, of length 1.

    `start` is a `Start`, or a tuple of its first fields. It replaces the usual start and the method's further ones.
    """
    best = _highest(solver, observed_response(solver.model), 1, None, start and Start(*start))
    return _finished(solver, best, None)


@within_memory
def solve_many(solver: Solver, responses: Responses, batch_size: int | None = None) -> Solution:
    """Fit a batch of responses, in blocks that run in parallel. The result has a first axis of responses."""
    model, count, work = solver.model, len(responses.values), solver.work
    size = model.spans.size + 1
    bytes_each = 8 * (model.frame.nrows + work) + 8 * size**2 * (size if model.is_linear else 4)

    def block(members: slice, device: Any) -> Solution:
        in_block = Responses(*(None if part is None else np.asarray(part[members]) for part in responses))
        return _finished(solver, _highest(solver, in_block, capacity, device, None), in_block)

    with placed(count * size * work):
        capacity = block_capacity(count, bytes_each, 50 * size * (work + size**2), batch_size)
        capacity = capacity if policy().traces(count) else count
        blocks = [slice(first, min(count, first + capacity)) for first in range(0, count, capacity)]
        return in_blocks(((members, partial(block, members)) for members in blocks), count)


def wide_effects(model: Specification, posterior: Posterior) -> np.ndarray:
    """Where the wide coefficients stand among the effects."""
    return np.arange(posterior.system.spans[len(model.effects)].start, posterior.system.size)


def wide_weights(parameters: Parameters, effects: int) -> sparse.csr_array:
    """Each reported coefficient's weights on so many `effects`, of which the wide coefficients are the last."""
    of_wide = parameters.transform[:, parameters.dense :]
    return sparse.hstack([sparse.csr_array((of_wide.shape[0], effects - of_wide.shape[1])), of_wide], "csr")


def _highest(solver: Solver, responses: Responses, capacity: int, device: Any, start: Start | None) -> Solution:
    """The highest verified maximum from all the starts, for each response of a block."""
    count = len(responses.values)
    further = jax.tree.map(lambda leaf: np.repeat(leaf, count, 0), () if start else solver.method.starts)
    best = solver.solve(responses, capacity, device, start or Start())
    for other in (solver.solve(responses, capacity, device, point) for point in further):
        best = _chosen(_is_better(other, best), other, best)
    if not start:
        best = _from_structures_starts(solver, best, lambda point: solver.solve(responses, capacity, device, point))
    counts = None
    if solver.method.random_starts and not start:
        best, counts = _from_random_starts(solver, best, lambda point: solver.solve(responses, capacity, device, point))
    best = _with_tied_zeros(solver, best, responses, capacity, device)._replace(starts=counts)
    best = with_settled_signs(solver.model, solver.method, best)
    if solver.model.fix:
        best = best._replace(
            redundant=np.full(count, unestimated_count(solver.model))
            + (0 if best.redundant is None else best.redundant)
        )
    return best


def _from_structures_starts(solver: Solver, first: Solution, solve: Callable[[Start], Solution]) -> Solution:
    """The highest maximum from the `other_starts` that the model's structures propose for the `first` one found."""
    if not solver.model.structures:
        return first
    best, stderr = first, np.where(first.side == 0, np.linalg.norm(first.root, axis=-1), np.inf)
    for structure, span in solver.model.structures:
        is_on = ~np.isnan(first.side[:, span]).any(1) & np.isfinite(first.objective)
        for is_due, places, values in structure.other_starts(first.z[:, span], stderr[:, span]):
            if (is_due := is_due & is_on).any():
                z = first.z.copy()
                z[:, span.start + places] = values
                other = solve(Start(z, first.axes))
                best = _chosen(is_due & _is_better(other, best), other, best)
    return best


def _from_random_starts(solver: Solver, first: Solution, solve: Callable[[Start], Solution]) -> tuple[Solution, Array]:
    """The highest maximum from starts drawn around the `first` one found, and the `tally` of all the climbs."""
    assert solver.method.random_starts is not None
    model, best, ends = solver.model, first, [(first.objective, first.converged)]
    centre = np.where((first.side == 0) & first.converged[:, None], first.z, 0.0).T
    is_logarithmic = ~np.isin(model.edges, (NO_EDGE, AROUND_ZERO))[:, None]
    for z in solver.method.random_starts.around(
        centre, centre, first.root.transpose(1, 2, 0), model.frame.nobs, is_logarithmic
    ):
        other = solve(Start(z.T, first.axes))
        best = _chosen(_is_better(other, best), other, best)
        ends.append((other.objective, other.converged))
    return best, tally(*map(np.array, zip(*ends, strict=True))).T


def _with_tied_zeros(
    solver: Solver, best: Solution, responses: Responses, capacity: int, device: Any, after: str = ""
) -> Solution:
    """Try at zero each standard deviation that a held correlation ties to another, where it is not clear of zero.

    The search cannot, since the correlation loses its meaning there. Only names that sort `after` are tried, so that
    each set of zeros is fitted once.
    """
    model = solver.model
    tied = [name for term in held_terms(model) for name in term.names] if model.fix else []
    for name in sorted(name for name in tied if name not in model.fix and name > after):
        parameters, point = Parameters(model), ModelPoint.of(best)
        with np.errstate(all="ignore"):
            parts = parameters.components(point, np.zeros((len(best.z), len(parameters.coefficient_names))), None)
            part = next(part for part in parts if name in part.names)
            assert part.spread is not None
            position = part.names.index(name)
            sd, stderr = part.values[:, position], np.linalg.norm(part.spread, axis=0)[:, position]
        if (best.converged & (sd > _DOUBTFUL * stderr) & (stderr > 0)).all():
            continue
        smaller = solver_of(replace(model, fix={**model.fix, name: 0.0}), solver.method)
        other = smaller.solve(responses, capacity, device, Start())
        other = _with_tied_zeros(smaller, other, responses, capacity, device, name)
        is_zero = other.converged & ~(best.objective > other.objective + _TIE)
        best = _chosen(is_zero, other._replace(status=np.full_like(other.status, BOUNDARY)), best)
    return best


def _is_better(new: Solution, old: Solution) -> np.ndarray:
    """For each response, whether `new` is verified where `old` is not, or else is higher."""
    is_higher = (new.objective > old.objective + _TIE) | (old.status == INVALID)
    return np.where(new.converged == old.converged, is_higher, new.converged)


def _chosen(condition: np.ndarray, new: Solution, old: Solution) -> Solution:
    return jax.tree.map(lambda a, b: np.where(condition, a.T, b.T).T, new, old)


def _finished(solver: Solver, maximum: Solution, responses: Responses | None) -> Solution:
    """Add what must be computed one response at a time: wide coefficients, and Pearson's dispersion.

    `responses` is None for the observed one.
    """
    model, parts = solver.model, []
    if not model.wide_blocks and not model.response.is_quasi:
        return maximum
    parameters = Parameters(model)
    for k in range(len(maximum.z)):
        fit = rows_of(maximum, k)
        rule = solver.method.by_rule(1 if fit.nodes is None else int(fit.nodes))
        if responses is not None or rule.quadrature != solver.method.quadrature:
            solver = solver_of(model if responses is None else with_response(model, rows_of(responses, k)), rule)
        posterior = cast(Posterior, solver.posterior(fit)) if fit.converged else None
        if model.wide_blocks:
            count, reported = parameters.count - parameters.dense, parameters.transform.shape[0]
            wide: list[Array] = [np.full(shape, np.nan) for shape in (count, (count, fit.root.shape[1]), reported)]
            if posterior:
                places = wide_effects(model, posterior)
                variances = posterior.variances(wide_weights(parameters, posterior.system.size))
                wide = [posterior.modes[places], posterior.slopes[:, places].T @ fit.root, variances]
            fit = fit._replace(wide=wide[0], wide_root=wide[1], wide_variance=wide[2])
        if isinstance(solver, GeneralSolver) and model.response.is_quasi:
            df_resid = residual_df(model, fit)
            dispersion = solver.pearson_squares(fit, posterior) / df_resid if fit.converged and df_resid else np.nan
            fit = _with_dispersion(fit, dispersion)
        parts.append(rows_of(fit, None))
    return stacked(parts)


def residual_df(model: Specification, maximum: Solution) -> float:
    """The observations less the free coefficients of the first predictor."""
    return model.frame.nobs - model.estimated_rank + coefficient_equalities(model, maximum)


def coefficient_equalities(model: Specification, maximum: Solution) -> int:
    """How many of the user's equalities tie coefficients, and so lower the rank of their errors."""
    count = 0 if maximum.binding is None else int(np.max(np.asarray(maximum.redundant))) - unestimated_count(model)
    if count <= 0:
        return 0
    places = [k for span in model.spans.coefficients.values() for k in span]
    held = sum(len(model.column_values(name, model.fix)) for name in model.frame.predictors)
    rank = np.max(np.linalg.matrix_rank(np.nan_to_num(maximum.root[..., places, :]), rtol=1e-9)) if places else 0
    return int(np.clip(len(places) - held - rank, 0, count))


def _with_dispersion(maximum: Solution, dispersion: float) -> Solution:
    """Scale a quasi-likelihood fit's covariance by its dispersion. It has no log-likelihood, so that becomes NaN."""
    powers = {"root": 0.5, "wide_root": 0.5, "wide_variance": 1.0}
    changed = {
        name: value * dispersion**power
        for name, power in powers.items()
        if (value := getattr(maximum, name)) is not None
    }
    return maximum._replace(**changed, dispersion=np.asarray(dispersion), loglik=np.asarray(np.nan))
