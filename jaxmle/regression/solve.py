"""Fit a specification to one response, or to blocks of many on all cores."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from jaxmle.numerics.arrays import Array
from jaxmle.policy import policy
from jaxmle.regression.checked import CheckedEstimator
from jaxmle.regression.general import GeneralEstimator
from jaxmle.regression.linear import LinearEstimator
from jaxmle.regression.maximum import Maximum, Method, Responses, own_response, rows_of, stacked, with_response
from jaxmle.regression.posterior import Posterior
from jaxmle.regression.specification import Specification
from jaxmle.regression.streamed import StreamedEstimator
from jaxmle.running.blocks import block_capacity, in_blocks

Estimator = GeneralEstimator | LinearEstimator


def estimator_of(model: Specification, method: Method) -> Estimator:
    if model.frame.batches:
        return StreamedEstimator(model, method)
    if model.is_linear:
        return LinearEstimator(model, method)
    return (CheckedEstimator if method.checks_laplace and model.effects else GeneralEstimator)(model, method)


def solve_one(estimator: Estimator, start: Any = None) -> Maximum:
    """With a leading axis of 1. `start` replaces the usual one."""
    return _finished(estimator, estimator.solve(own_response(estimator.model), 1, None, start), None)


def solve_many(estimator: Estimator, responses: Responses, batch_size: int | None = None) -> Maximum:
    model, count, work = estimator.model, len(responses.values), estimator.work
    size = model.spans.size + 1
    capacity = block_capacity(
        count,
        8 * (model.frame.nrows + work) + 8 * size**2 * (size if model.is_linear else 4),
        50 * size * (work + size**2),
        batch_size,
    )
    capacity = capacity if policy().traces(count) else count

    def block(members: slice, device: Any) -> Maximum:
        own = Responses(*(None if part is None else np.asarray(part[members]) for part in responses))
        return _finished(estimator, estimator.solve(own, capacity, device), own)

    blocks = [slice(first, min(count, first + capacity)) for first in range(0, count, capacity)]
    return in_blocks(((members, partial(block, members)) for members in blocks), count)


def wide_effects(model: Specification, posterior: Posterior) -> np.ndarray:
    """Where the wide coefficients stand among the effects."""
    return np.arange(posterior.system.spans[len(model.effects)].start, posterior.system.size)


def _finished(estimator: Estimator, maximum: Maximum, responses: Responses | None) -> Maximum:
    """Add what each response needs its own rows for: wide coefficients, and Pearson's dispersion."""
    model, parts = estimator.model, []
    if not model.wide_blocks and not model.response.is_quasi:
        return maximum
    for k in range(len(maximum.z)):
        own, alone = rows_of(maximum, k), estimator
        if responses is not None:
            alone = estimator_of(with_response(model, rows_of(responses, k)), estimator.method)
        posterior = alone.posterior(own) if own.converged else None
        if model.wide_blocks:
            count = sum(block.count for block in model.wide_blocks)
            found: list[Array] = [np.full(shape, np.nan) for shape in (count, (count, own.root.shape[1]), count)]
            if posterior:
                places = wide_effects(model, posterior)
                variances = posterior.variances(sparse.eye_array(posterior.system.size, format="csr")[places])
                found = [posterior.modes[places], posterior.slopes[:, places].T @ own.root, variances]
            own = own._replace(wide=found[0], wide_root=found[1], wide_variance=found[2])
        if isinstance(alone, GeneralEstimator) and model.response.is_quasi:
            free = alone.model.frame.nobs - model.frame.mean.fixed.rank
            own = _with_dispersion(
                own, alone.pearson_squares(own, posterior) / free if own.converged and free else np.nan
            )
        parts.append(rows_of(own, None))
    return stacked(parts)


def _with_dispersion(maximum: Maximum, dispersion: float) -> Maximum:
    """A quasi-likelihood is no likelihood, and its covariance is scaled."""
    scaled = {"root": 0.5, "wide_root": 0.5, "wide_variance": 1.0}
    changed = {
        name: own * dispersion**power for name, power in scaled.items() if (own := getattr(maximum, name)) is not None
    }
    return maximum._replace(**changed, dispersion=np.asarray(dispersion), loglik=np.asarray(np.nan))
