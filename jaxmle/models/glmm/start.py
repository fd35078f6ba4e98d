"""A closer start for many rows of counts, where a few cheap sweeps save costly Newton steps.

Each sweep updates the coefficients, and then each effect in turn with its variance, as if all were independent and
normal given the data.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.models.glm.response import Named
from jaxmle.models.glmm.likelihood import MixedLikelihood

SWEEPS = 4
# The most that a sweep moves a coefficient or an effect, on the link's scale.
LONGEST_STEP = 2.0

# The mean and the variance at each level, and the variance among the levels.
Effect = tuple[Array, Array, Array]


def refine(likelihood: MixedLikelihood, has_intercept: bool, start: Named, data: Named) -> dict[str, Array]:
    X, counts, response = data["X"]["mean"], data.get("freq_weights", 1.0), likelihood.response
    effects = [
        (column, codes, levels)
        for (_, levels), columns, codes in zip(likelihood.shapes, likelihood.columns(data), data["codes"], strict=True)
        for column in columns
    ]

    def sweep(_: int, state: tuple[Array, list[Effect]]) -> tuple[Array, list[Effect]]:
        coef, before = state
        eta, spread = X @ coef + data["offset"].get("mean", 0.0), 0.0
        for (column, codes, _levels), (mean, variance, _prior) in zip(effects, before, strict=True):
            eta, spread = eta + column * mean[codes], spread + column**2 * variance[codes]

        def rows(eta: Array) -> tuple[Array, Array]:
            etas = {"mean": eta}
            return counts * response.logpdf(data["y"], etas, {}, data), counts * response.information(etas, {}, data)

        (_, weight), (score, weight_slope) = jax.jvp(rows, (eta,), (jnp.ones_like(eta),))
        score -= spread * weight_slope / 2  # Averaged over the effects' uncertainty.
        # The columns are orthonormal, so the gradient points about as Newton's step does.
        gradient = score @ X
        change = X @ gradient
        length = jnp.fmin(gradient @ gradient / (weight @ change**2), LONGEST_STEP / jnp.linalg.norm(gradient))
        coef, score, after = coef + length * gradient, score - length * weight * change, []
        for (column, codes, levels), (mean, _variance, prior) in zip(effects, before, strict=True):
            pull, precision = (jax.ops.segment_sum(x, codes, levels) for x in (column * score, column**2 * weight))
            variance = 1 / (precision + 1 / prior)
            step = jnp.clip(variance * (pull - mean / prior), -LONGEST_STEP, LONGEST_STEP)
            mean, score = mean + step, score - weight * column * step[codes]
            if has_intercept and np.ndim(column) == 0:
                coef, mean = coef.at[0].add(mean.mean()), mean - mean.mean()
            after.append((mean, variance, jnp.maximum(mean @ mean / (precision @ variance), prior / 2)))
        return coef, after

    diagonal = np.flatnonzero(likelihood.is_diagonal)
    first = [(jnp.zeros(e[2]), jnp.zeros(e[2]), start["root"][k] ** 2) for e, k in zip(effects, diagonal, strict=True)]
    coef, last = jax.lax.fori_loop(0, SWEEPS, sweep, (start["mean"], first))
    root = start["root"].at[diagonal].set(jnp.sqrt(jnp.stack([prior for *_, prior in last])))
    is_finite = jnp.isfinite(coef.sum() + root.sum())
    return {"mean": jnp.where(is_finite, coef, start["mean"]), "root": jnp.where(is_finite, root, start["root"])}
