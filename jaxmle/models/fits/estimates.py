"""From a regression's solution to the estimates and standard errors of the parameters that it reports."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jaxmle.models.inference.coefficients import Coefficients
from jaxmle.models.inference.degrees import with_errors
from jaxmle.models.inference.errors import Errors
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.regression.coordinates.components import Component, ModelPoint
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.results.estimates import Estimates
from jaxmle.solver.solution import Solution


def basis_coefficients(parameters: Parameters, maximum: Solution) -> tuple[np.ndarray, np.ndarray]:
    """The estimates of the basis coefficients, dense and then wide, and their rows of the root of the covariance."""
    estimate, root = maximum.at_edges[..., : parameters.dense], maximum.root[..., : parameters.dense, :]
    if maximum.wide is None or maximum.wide_root is None:
        return estimate, root
    return np.concatenate([estimate, maximum.wide], -1), np.concatenate([root, maximum.wide_root], -2)


def components_of(parameters: Parameters, maximum: Solution) -> tuple[list[Component], np.ndarray]:
    """The leaves of `params` with their spreads, and the variance that each coefficient has beside its spread.

    That further variance is zero but for the levels of a wide factor, which are uncertain even given the coordinates.
    """
    (estimate, root), transform = basis_coefficients(parameters, maximum), parameters.transform
    with np.errstate(all="ignore"):
        values = Coefficients(parameters, estimate, Errors(root), maximum.limits).values(transform)
        values, spread = np.where(parameters.aliased, np.nan, values), np.moveaxis(root, -1, 0)
        if parameters.count:
            spread = (transform @ spread.reshape(-1, parameters.count).T).T.reshape(*spread.shape[:-1], -1)
        else:
            spread = spread[..., :0] @ transform.T
        wide_variance = 0 * values if maximum.wide_variance is None else maximum.wide_variance
        return parameters.components(
            ModelPoint.of(maximum), values, np.where(np.isfinite(values), spread, np.nan)
        ), wide_variance


def estimates_of(parameters: Parameters, maximum: Solution, nobs: Any) -> Estimates:
    """Each leaf's estimates and limits, with the standard errors that the model reports by default."""
    components, wide_variance = components_of(parameters, with_errors(parameters.model, maximum)[0])
    stderr, first = [], 0
    for part in components:
        assert part.spread is not None
        scale = abs(part.spread).max(0, initial=np.finfo(float).tiny)  # Keeps the variance finite in extreme units.
        stderr.append(scale * np.linalg.norm(part.spread / scale, axis=0))
    for path, (names, _) in parameters.coefficients.items() if maximum.wide is not None else ():
        k = [part.path for part in components].index((path,))
        stderr[k] = np.sqrt(stderr[k] ** 2 + wide_variance[..., first : (first := first + len(names))])
    if maximum.binding is not None:
        stderr = _unless_settled(parameters, maximum, components, stderr)
    lower, upper = ([np.broadcast_to(part.limits[end], part.values.shape) for part in components] for end in (0, 1))
    nobs, values = np.broadcast_to(nobs, maximum.status.shape), [part.values for part in components]
    return Estimates(values, stderr, lower, upper, None, nobs)


def _unless_settled(
    parameters: Parameters, maximum: Solution, components: list[Component], stderr: list[np.ndarray]
) -> list[np.ndarray]:
    """Where conditions leave only an error of rounding, put 0; or NaN if an inequality binds, as on any edge."""
    assert maximum.binding is not None
    estimate, root = basis_coefficients(parameters, maximum)
    coefficients, errors = Coefficients(parameters, estimate, Errors(root), binding=maximum.binding), []
    for part, of_part in zip(components, stderr, strict=True):
        is_settled = of_part < 1e-11 * abs(part.values)
        if len(part.path) == 1 and part.path[0] in parameters.coefficients:
            is_settled = coefficients.is_settled(parameters.coefficients[part.path[0]][1]) & np.isfinite(of_part)
        is_bound = np.reshape(maximum.binding, (*maximum.status.shape, *[1] * len(part.entry.shape))) > 0
        errors.append(np.where(is_settled & ~part.entry.fixed, np.where(is_bound, np.nan, 0.0), of_part))
    return errors


def parameter_map(parameters: Parameters, reml: Collection[str], components: Sequence[Component] = ()) -> ParameterMap:
    """The names and layout of the reported parameters. `reml` names the predictors that are integrated out.

    Any `components` replace the model's, for fits that have further levels among them.
    """
    model = parameters.model
    components = list(components or parameters.catalogue)
    unprofiled = set[str]()  # The coefficients that are found with the effects.
    for predictor, (names, rows) in parameters.coefficients.items():
        if predictor in reml:
            unprofiled.update(name for name in names if name not in model.fix)
        elif model.wide_blocks:
            unprofiled.update(np.array(names, object)[abs(sparse.csr_array(rows)[:, parameters.dense :]).sum(1) > 0])
    scalars = model.response.layout[0]
    count = model.spans.size + sum(block.count for block in model.wide_blocks) - model.response.has_baseline
    # Of a predictor for extra zeros, the intercept alone runs to a limit.
    vanishing = {
        name for part in components if part.vanishes for name in part.names[: 1 if part.coordinates is None else None]
    }
    return ParameterMap(
        parameters.layout(components),
        model.spans.size,
        count - scalars.size + scalars.degrees_of_freedom,
        [name for part in components for name in part.names],
        unprofiled,
        vanishing,
        {name: sds for part in components for name, sds in zip(part.names, part.scales or (), strict=False) if sds},
        getattr(model.response, "structure", None),
    )
