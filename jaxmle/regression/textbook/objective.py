"""`fit.objective` for a regression: the plain log-likelihood of `loglik.py`, put together for one fit."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from scipy import sparse

from jaxmle.cox.loglik import PartialRows
from jaxmle.formula.origins import distant_origin
from jaxmle.numerics.coded import dense
from jaxmle.objective.public import INTEGRATED, Edge, FitObjective
from jaxmle.problem.constraints import positive
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.problem.parameters import Layout, read_init
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.effects.design_blocks import DesignBlock, rows_map
from jaxmle.regression.effects.system import System, build_system
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.integrals.blocks import EffectBlocks
from jaxmle.regression.maximum import Method
from jaxmle.regression.specification import Specification
from jaxmle.regression.textbook.coefficient_map import CoefficientMap
from jaxmle.regression.textbook.loglik import IndependentRows, NormalResiduals, RegressionLoglik, RestrictedLoglik
from jaxmle.regression.textbook.natural import ConstrainedMap
from jaxmle.regression.textbook.plain_priors import Leaves
from jaxmle.regression.traced.expanded_loglik import ExpandedLoglik
from jaxmle.regression.traced.solver import TracedSolver
from jaxmle.solver.solution import Solution
from jaxmle.tracing.settings import double_precision

_ALIASED = "is aliased with other columns, so the objective does not depend on it"


@double_precision()
def regression_objective(
    model: Specification, method: Method, maximum: Solution, reported: ParameterMap, estimates: Sequence[np.ndarray]
) -> FitObjective:
    """The log-likelihood of one fit, without any penalty, as a JAX function of named values.

    `estimates` are the leaves of its `params`, which `reported` names. The rule of quadrature is that of `maximum`.
    """
    if model.frame.batches:
        raise ValueError("objective needs all the rows at once, which a stream does not hold. Fit the data in memory.")
    if model.response.is_quasi:
        raise ValueError("A quasi family has a mean and a variance but no likelihood, and so no objective.")
    for predictor in model.frame.predictors.values():
        if origins := predictor.fixed.origins:
            raise distant_origin(origins.number.name, "the intercepts leave the objective too few digits")
    assert maximum.axes is not None
    parameters, point = Parameters(model), ModelPoint(maximum.z, maximum.axes)
    components = parameters.components(point, np.zeros(len(parameters.aliased)), None)
    leaves = {component.path: k for k, component in enumerate(components)}
    of_coefficients = tuple(leaves[name,] for name in parameters.coefficients)
    nodes = 1 if maximum.nodes is None else int(maximum.nodes)
    priors = [term.plain_prior(point, place, leaves, estimates) for term, place in model.placed if not term.is_flat]
    coefficients = CoefficientMap.of(parameters, maximum, np.concatenate([estimates[k] for k in of_coefficients]))
    scalars = _scalars(model, leaves, maximum, estimates)
    unread = _unread(parameters, method if nodes == 1 else Method(), leaves)
    on_edge = [
        ~np.isfinite(values) | (values == component.limits[0]) | (values == component.limits[1])
        for component, values in zip(components, estimates, strict=True)
    ]
    edge = Edge(on_edge, float(maximum.loglik)) if maximum.side.any() else None
    if model.response.is_traced_whole:
        traced, maps = TracedSolver(model, method.by_rule(nodes)), (of_coefficients, coefficients, scalars, priors)
        return FitObjective(ExpandedLoglik.of(traced, maximum, *maps), reported, estimates, unread, edge)
    system, constant = _integrated(model, method if nodes == 1 else Method())
    loglik = RegressionLoglik(
        of_coefficients,
        coefficients,
        scalars,
        PartialRows.of(model.frame, system) if model.response.has_baseline else _response(model),
        tuple(term.direction for term in model.terms if term.is_flat),
        [rows_map(block) for block in model.wide_blocks],  # type: ignore[misc]
        priors,
        system,
        np.float64(constant),
        EffectBlocks.of(system, len(priors), system.size) if system and nodes > 1 else None,
        nodes,
    )
    if method.reml and nodes > 1:
        solver = GeneralSolver(model, method)
        joint = replace(loglik, system=solver.adjustment_system, constant=np.float64(solver.reml_constant), blocks=None)
        return FitObjective(RestrictedLoglik(loglik, joint), reported, estimates, unread, edge)
    return FitObjective(loglik, reported, estimates, unread, edge)


def _unread(parameters: Parameters, method: Method, leaves: Leaves) -> dict[int, list[str]]:
    """For each coefficient, why it is no argument of the objective, or "" if it is one."""
    unread = {
        leaves[entry.name,]: [INTEGRATED] * entry.fixed.size for entry in parameters.model.response.latents[0].entries
    }
    for name, (names, rows) in parameters.coefficients.items():
        sizes = abs(sparse.csr_array(rows))
        is_integrated = (name in method.reml) | (bool(method.reml) & (sizes[:, parameters.dense :].sum(1) > 0))
        is_integrated &= np.array([label not in parameters.model.fix for label in names], bool)
        unread[leaves[name,]] = np.where(sizes.sum(1) == 0, _ALIASED, np.where(is_integrated, INTEGRATED, "")).tolist()
    return unread


def _response(model: Specification) -> IndependentRows | NormalResiduals:
    """The conditional log-likelihood log p(y | η) of the observed response."""
    if not model.is_linear:
        # The barrier that keeps a climb short of a limit is no part of the likelihood.
        rows = GeneralSolver(model, Method(), 1e-300).observed_rows
        return IndependentRows(replace(rows, designs=jax.tree.map(dense, rows.designs), higher=()))
    frame, residual, end = model.frame, model.residual, model.spans.scalars.stop
    assert frame.response is not None
    return NormalResiduals(
        frame.response - (0.0 if frame.mean.offset is None else frame.mean.offset),
        frame.mean.fixed.matrix,
        np.zeros(frame.nrows) if model.log_scale is None else model.log_scale,
        residual.precision if residual else None,
        end - residual.size if residual else model.spans.scalars.start,
    )


def _scalars(
    model: Specification, leaves: Leaves, maximum: Solution, estimates: Sequence[np.ndarray]
) -> ConstrainedMap:
    """The map from the family's parameters, or those of a linear model's residuals, to their coordinates."""
    if residual := model.residual:
        read = residual.layout
        names = [residual.reported_name(entry) for entry in read[0].entries]
        paths = [("sigma",) if name == "sd" else ("residual", name) for name in names]
    else:
        if model.is_relative:
            read = read_init({"sigma": positive(1.0)}, None, np.float64)
        elif model.is_linear:  # The variances are known.
            read = Layout(None, ()), []
        else:
            read = model.response.layout
        paths = [(entry.name,) for entry in read[0].entries]
    return ConstrainedMap.of(read, [leaves[path] for path in paths], estimates, maximum.z[model.spans.scalars])


def _integrated(model: Specification, method: Method) -> tuple[System | None, float]:
    """The system of all that is integrated out, and what makes REML's prior flat in the user's coefficients."""
    blocks, constant = [effects.block for effects in model.effects], 0.0
    if method.reml:
        blocks += model.wide_blocks
    for name in method.reml:  # The directions that are held, or that these rows leave undetermined, are left out.
        design, space = model.frame.predictors[name].fixed, model.subspaces.get(name)
        X = design.matrix @ space.directions if space else design.matrix
        if X.size:
            blocks.append(DesignBlock(list(model.frame.predictors).index(name), X.shape[1], 1, None, X.T, is_flat=True))
        count = design.rank - design.width + X.shape[1]
        constant += (space.log_scales.sum() if space else design.log_det) + count * np.log(2 * np.pi) / 2
    if not blocks:
        return None, 0.0
    residual = model.residual
    pattern = (residual.precision.left, residual.precision.right) if residual else (None, None)
    return build_system(blocks, True, pattern), constant
