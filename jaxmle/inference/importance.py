"""Importance sampling of the integral that Laplace's method approximates, with the slope of its result.

With F the joint log-likelihood, û its mode and H = -F_uu there, a draw δ of N(0, H⁻¹) has the weight

    w = exp(F(û + δ) - F(û) + δ'Hδ / 2),

whose mean is the integral over Laplace's value. Draws come in pairs ±δ, which cancels the cubic term of F. Latents that
fall into independent blocks get a mean weight for each block, so that the weights stay even however many there are.

For the slope in the parameters, each draw moves with the mode and keeps its distribution: dδ = -H⁻¹ dH δ / 2. Then δ'Hδ
is constant, and if F is quadratic every weight stays 1, so that the slope is zero without any Monte Carlo error.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.linalg.cholesky import Factor
from jaxmle.linalg.indexing import add_at
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.integral import Integrand, MarginalLoglik
from jaxmle.objective.laplace import InnerCovariance
from jaxmle.progress import checkpoint
from jaxmle.solver.mode import find_mode
from jaxmle.solver.status import INTERIOR
from jaxmle.tracing.compiled import compiled

# The most for the draws that are evaluated at once, times the size of the largest array of F.
_AT_ONCE = 2**19
# Of the rule that integrates each block's part of the gradient along a draw.
_LINE_NODES = 6


class Correction(NamedTuple):
    """What importance sampling adds to the log-likelihood that a fit maximized."""

    value: float
    stderr: float
    effective_draws: float  # the number of equal weights that would be as precise, in the blocks that err most
    slopes: list[np.ndarray]  # of the value, in each leaf of the parameters


def importance_correction(loglik: MarginalLoglik, values: list[np.ndarray], pairs: int, entropy: int) -> Correction:
    """The correction at the parameters `values`, from so many `pairs` of draws."""
    from scipy.sparse import coo_array, csgraph  # They are slow to import.

    given = jax.tree.map(np.asarray, (loglik, values))
    (plan, kinds), places, repeats, start, is_quadratic = compiled(_outline)(given)
    if is_quadratic:
        return Correction(0.0, 0.0, 2.0 * pairs, [np.zeros(value.shape) for value in values])
    search = find_mode(compiled(_expand).given(given), plan, kinds, start, np)
    if search.outcome != INTERIOR:
        raise ValueError("The latents have no mode at the estimates, so there is no approximation to check.")
    mode, size = search.place.u, len(plan.slots)
    covariance = InnerCovariance(Factor(plan, search.factor), len(mode))
    block = csgraph.connected_components(coo_array((np.ones(len(places[0])), places), (size, size)), directed=False)[1]
    repeats, block = np.broadcast_to(repeats, size)[: len(mode)], np.unique(block[: len(mode)], return_inverse=True)[1]
    program = compiled(_expand).kernel(start, given).closed.jaxpr
    largest = max(result.aval.size for equation in program.eqns for result in equation.outvars)  # type: ignore[attr-defined]
    batches = -(-pairs // max(1, _AT_ONCE // (2 * largest)))
    sampler = partial(_Sampler, given, mode, covariance, repeats, batches, -(-pairs // batches), entropy)
    if (found := sampler(block).correction()) is None and (repeats == 1).all():
        found = sampler(0 * block).correction()
    if found is None:
        raise ValueError("With freq_weights, the joint density must be smooth and finite at every draw of the latents.")
    return found


@immutable()
class _Sampler:
    """Goes through the same draws twice, a batch at a time: for each block's total weight, and then for the slope."""

    given: tuple[MarginalLoglik, list[np.ndarray]]
    mode: np.ndarray
    covariance: InnerCovariance
    repeats: np.ndarray  # how often each latent's block counts
    batches: int
    pairs: int  # in each batch
    entropy: int
    block: np.ndarray  # of each latent

    def correction(self) -> Correction | None:
        """None if the blocks' weights do not multiply to the whole one, as where the density ends at some draws."""
        block, blocks, pairs = self.block, self.block.max() + 1, self.batches * self.pairs
        total = squares = np.full(blocks, -np.inf)
        for _, log_weights, _, is_sound in self._weighted_draws():
            if not is_sound:
                return None
            of_pairs = np.logaddexp(*np.split(log_weights, 2))
            total, squares = _log_sum(total, of_pairs), _log_sum(squares, 2 * of_pairs)
        if not np.isfinite(total).all():
            raise ValueError("The joint density is zero at every draw of the latents, so nothing can be estimated.")
        counts, shares = np.bincount(block, self.repeats) / np.bincount(block), np.exp(squares - 2 * total)
        variances = (shares - 1 / pairs).clip(0)  # of the logarithm of each block's mean weight
        value = counts @ (total - np.log(2 * pairs) + variances / 2)  # The logarithm of a mean is low by that much.
        effective = 2 / np.average(shares, weights=variances + 1e-100)

        partials = compiled(_weighted_slopes, bool(blocks > 1)).given(self.mode, self.given, calls=self.batches)
        of_rule, slopes = compiled(_less_refinement)(self.mode, self.given)
        for draws, log_weights, gradients, _ in self._weighted_draws():
            weights = np.exp(log_weights - total)[:, block] * self.repeats
            solved = self.covariance(np.where(weights > 0, weights * gradients, 0.0))
            slopes = jax.tree.map(np.add, slopes, partials(np.where(weights > 0, draws, 0.0), weights, solved))
        through_mode = compiled(_cross_slopes)(self.covariance(slopes[0][None])[0], self.mode, self.given)
        total_slopes = list(map(np.add, slopes[1], through_mode))
        return Correction(value + of_rule, np.sqrt(counts**2 @ variances), effective, total_slopes)

    def _weighted_draws(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, bool]]:
        """For each batch: the draws δ, the blocks' log weights, F_u at û + δ, and whether those weights are right."""
        rng, blocks = np.random.default_rng(self.entropy), self.block.max() + 1
        evaluate = compiled(_at_draws, bool(blocks > 1)).given(self.mode, self.given, calls=2 * self.batches)
        for _ in range(self.batches):
            checkpoint()
            draws = np.concatenate([half := self.covariance.draws(rng, self.pairs), -half])
            whole, parts, gradients = evaluate(draws)
            if blocks == 1:
                yield draws, np.where(np.isnan(whole), -np.inf, whole)[:, None], gradients, True
                continue
            log_weights = add_at(np.zeros((len(draws), blocks)), self.block, parts)
            is_sound = abs(log_weights.sum(1) - whole) < 0.05 + 0.01 * abs(log_weights).sum(1)
            yield draws, log_weights, gradients, bool(is_sound.all())


def _log_sum(total: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Add rows of `terms` to a `total`, all as logarithms."""
    top = np.maximum(total, terms.max(0)).clip(-1e300)
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(total - top) + np.exp(terms - top).sum(0))


# The programs. Their last argument holds the log-likelihood and the leaves of its parameters.
Given = tuple[MarginalLoglik, list[Array]]


def _outline(given: Given) -> tuple[object, ...]:
    """What the host must know of the integrand."""
    joint, start = given[0].joint(given[1])
    return joint.pattern(), joint.places(), joint.repeats(), start, joint.is_quadratic


def _expand(u: Array, given: Given) -> tuple[Array, ...]:
    return given[0].joint(given[1])[0].expand(u)


def _slope(joint: Integrand, u: Array) -> tuple[Array, Array]:
    """F and F_u, as functions of the latents alone."""
    value, gradient = joint.slope(joint.complete(u))
    return value, gradient[: len(u)]


def _gains(joint: Integrand, u: Array, draw: Array) -> Array:
    """Each latent's part of F(u + δ) - F(u), as the integral of its part of δ'F_u along the way.

    The parts of an independent block add up to the change in that block's terms, whatever the form of F.
    """
    nodes, weights = np.polynomial.legendre.leggauss(_LINE_NODES)
    return draw * (weights / 2 @ jax.vmap(lambda share: _slope(joint, u + share * draw)[1])((nodes + 1) / 2))


def _at_draws(has_blocks: bool, draws: Array, u: Array, given: Given) -> tuple[Array, Array | None, Array]:
    """For each draw: its log weight, each latent's part of that if there are blocks, and F_u."""
    joint = given[0].joint(given[1])[0]

    def at(draw: Array) -> tuple[Array, Array | None, Array]:
        (top, _), (_, bend) = jax.jvp(partial(_slope, joint), (u,), (draw,))
        value, gradient = _slope(joint, u + draw)
        parts = _gains(joint, u, draw) - draw * bend / 2 if has_blocks else None
        return value - top - draw @ bend / 2, parts, gradient

    return jax.vmap(at)(draws)


def _weighted_slopes(
    has_blocks: bool, draws: Array, weights: Array, solved: Array, u: Array, given: Given
) -> tuple[Array, list[Array]]:
    """The weighted slopes of the log weights, in the mode and in the parameters.

    `weights` has that of each latent's block. With a = H⁻¹ (weights F_u) in `solved`, the draw's own motion adds the
    slope of a'F_uu δ / 2.
    """

    def total(u: Array, values: list[Array]) -> Array:
        joint = given[0].joint(values)[0]

        def of_draw(draw: Array, weights: Array, solved: Array) -> Array:
            (top, _), (_, bend) = jax.jvp(partial(_slope, joint), (u,), (draw,))
            gain = weights @ _gains(joint, u, draw) if has_blocks else weights[0] * (_slope(joint, u + draw)[0] - top)
            return gain + solved @ bend / 2

        return jax.vmap(of_draw)(draws, weights, solved).sum()

    return jax.grad(total, (0, 1))(u, given[1])


def _less_refinement(u: Array, given: Given) -> tuple[Array, tuple[Array, list[Array]]]:
    """Minus what the fit's own quadrature has added to Laplace's value already, and the slopes of that."""

    def negated(u: Array, values: list[Array]) -> Array:
        joint = given[0].joint(values)[0]
        return -jnp.asarray(joint.refinement(u := joint.complete(u), joint.information(u)))

    return jax.value_and_grad(negated, (0, 1))(u, given[1])


def _cross_slopes(solved: Array, u: Array, given: Given) -> list[Array]:
    """F_tu times a vector. If that is H⁻¹ times a slope in the mode, this is the slope as the mode follows t."""
    return jax.grad(lambda values: solved @ _slope(given[0].joint(values)[0], u)[1])(given[1])
