"""New responses from a fitted regression, with new random effects."""

from collections.abc import Iterator
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.families.base import Family
from jaxmle.families.variates import SeedVariates
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.predictions.rows import Request
from jaxmle.numerics.arrays import Array
from jaxmle.regression.categories import Categorical
from jaxmle.regression.effects.design_blocks import rows_maps
from jaxmle.regression.effects.prior import Prior
from jaxmle.regression.linear.equations import factor_of
from jaxmle.regression.response import FamilyResponse, Named
from jaxmle.tracing.rowwise import rowwise

_MOST_REDRAWS = 1000


def simulate(fitted: Fitted, count: int, rng: np.random.Generator, given: Named | None = None) -> np.ndarray:
    """Draw `count` responses for each fitted row, in shape (count, rows).

    The random effects are new, unless the predictors are `given`. Categories are drawn as their positions. A row with
    `freq_weights` gets a column for each repeat.
    """
    model, z = fitted.solver.model, fitted.maximum.z
    frame, response = model.frame, model.response
    if not response.is_ready_made or fitted.maximum.dispersion is not None:
        raise ValueError(
            "Simulating needs a distribution, which a log-likelihood alone or a quasi family does not give."
        )
    request = Request.of(fitted, None, False)
    p, d = dict(given or request.values()), frame.row_settings
    for name, added in () if given else _new_effects(fitted, count, rng):
        p[name] = p[name] + added
    if model.is_linear and (structure := model.residual):
        precision = structure.precision
        entries = precision.expand(z[model.residual_span]).value[precision.source]
        factor = factor_of(precision.left, precision.right, entries)
        return p["mean"] + factor.correlate(rng.standard_normal((count, factor.plan.length)))
    if model.is_linear:
        return p["mean"] + np.sqrt(request.residual_variance()[1]) * rng.standard_normal((count, frame.nrows))

    p = {
        name: np.broadcast_to(values, (count, frame.nrows)) if name in frame.predictors else values
        for name, values in p.items()
    }
    if (weights := frame.columns.get("freq_weights")) is not None and not frame.is_sampled:
        if (weights % 1).any():
            raise ValueError("simulate draws a response for each repeat of a row, so freq_weights must be whole.")
        p, d = jax.tree.map(lambda leaf: np.repeat(leaf, weights.astype(int), -1) if np.ndim(leaf) else leaf, (p, d))
    if isinstance(response, Categorical):
        below = np.cumsum(rowwise(type(response).probabilities, response)(p, d), -1)[..., :-1]
        return (below < rng.random((*below.shape[:-1], 1))).sum(-1).astype(float)
    assert isinstance(response, FamilyResponse)
    with np.errstate(all="ignore"):
        return _from_family(response, p, d, rng)


def _from_family(response: FamilyResponse, p: Named, d: Named, rng: np.random.Generator) -> np.ndarray:
    """Draws from the family at the predictors `p` and the rows' settings `d`, with any extra zeros or hurdle."""
    shape, member = p["mean"].shape, rowwise(FamilyResponse.member, response)(p, d)
    draws = np.array(member._sample(SeedVariates(rng, shape)))
    if not response.zeros:
        return draws
    is_zero = rng.logistic(size=shape) < p.get(response.zeros, -np.inf)
    if response.zeros == "hurdle" and response.family_has_zeros:
        redrawn = (draws == 0) & ~is_zero
        draws[redrawn] = _positive(jax.tree.map(lambda leaf: leaf[redrawn], member), int(redrawn.sum()), rng)
    return np.where(is_zero, 0.0, draws)


def _positive(member: Family, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws given that they are not zero. A zero is drawn again, and those that persist come from the quantiles."""
    draws, left = np.zeros(count), np.arange(count)
    for _ in range(_MOST_REDRAWS):
        if not len(left):
            return draws
        draws[left] = new = member._sample(SeedVariates(rng, left.shape))
        member, left = jax.tree.map(itemgetter(new == 0), member), left[new == 0]
    if len(left):
        draws[left] = rowwise(_quantile_past_zero)(member, rng.random(len(left)))
    return draws


def _quantile_past_zero(member: Family, share: Array) -> Array:
    past = member.quantile(1 - (1 - share) * jnp.exp(member.logsf(0.0)))
    return jnp.maximum(past, 1.0) if member.support.discrete else past


def _new_effects(fitted: Fitted, count: int, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Yield for each random term each predictor's name, and what new effects add to it, in shape (count, rows)."""
    model, maximum = fitted.solver.model, fitted.maximum
    prior = Prior.at(model.covariances, maximum.z, maximum.axes)
    sigma = np.exp(maximum.z[model.spans.scalars.start]) if model.is_relative else 1.0
    precisions = iter(prior.precisions)
    for term, root in zip(model.effects, prior.duals()[0], strict=False):
        if term.is_in_mean:
            continue
        block = term.block
        if block.links:
            factor = factor_of(*block.links, next(precisions).dual(None).value)
            u = factor.correlate(rng.standard_normal((count, factor.plan.length))).reshape(count, block.width, -1)
        else:
            u = rng.standard_normal((count, block.width, block.count))
        for direction, z_map in rows_maps(block).items():
            yield list(model.frame.predictors)[direction], sigma * z_map.gather((root.value @ u).reshape(count, -1))
