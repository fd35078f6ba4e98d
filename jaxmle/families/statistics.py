"""Weighted summaries of data, from which the families take their starting values. Rows are on the last axis."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxmle.numerics.arrays import Array, namespace


def average(x: Array, weights: Any) -> Array:
    """The weighted mean. A row of weight zero may hold anything."""
    xp = namespace(x, weights)
    weights = xp.broadcast_to(weights, x.shape)
    return xp.where(weights > 0, weights * x, 0.0).sum(-1) / weights.sum(-1)


def spread(residuals: Array, weights: Any) -> Array:
    """The root mean square, or 1 where that is zero: a fit to constant data must start in order to be diagnosed."""
    return positive_or(average(residuals**2, weights) ** 0.5, 1.0)


def mean_and_sd(x: Array, weights: Any, mean: Any = None) -> tuple[Array, Array]:
    """The weighted mean unless it is given, and the `spread` about it."""
    mean = average(x, weights) if mean is None else jnp.asarray(mean)
    return mean, spread(x - mean[..., None], weights)


def quantiles(x: Array, weights: Any, probabilities: Sequence[float]) -> list[Array]:
    """For each probability, the smallest value with that share of the weight at or below it."""
    order = jnp.argsort(x)
    cumulative = jnp.take_along_axis(jnp.broadcast_to(weights, x.shape), order, -1).cumsum(-1)
    ranks = [(cumulative < p * cumulative[..., -1:]).sum(-1, keepdims=True) for p in probabilities]
    return [jnp.take_along_axis(x, jnp.take_along_axis(order, rank, -1), -1)[..., 0] for rank in ranks]


def median_and_iqr(x: Array, weights: Any) -> tuple[Array, Array]:
    """The median and the interquartile range, or the standard deviation where ties leave no such range."""
    low, median, high = quantiles(x, weights, (0.25, 0.5, 0.75))
    return median, positive_or(high - low, mean_and_sd(x, weights)[1])


def gamma_shape(log_ratio: Array, weights: Any) -> Array:
    """Thom's (1958) estimate of a gamma shape, from the logs of the values over their means."""
    deviance = positive_or(average(namespace(log_ratio).expm1(log_ratio) - log_ratio, weights), 1.0)
    return (1 + (1 + 4 * deviance / 3) ** 0.5) / (4 * deviance)


def beta_precision(x: Array, mean: Array, weights: Any) -> Array:
    """The moment estimate of a beta distribution's alpha + beta, kept positive."""
    mean = mean + 0 * x
    return namespace(mean, weights).maximum(
        average(mean * (1 - mean), weights) / spread(x - mean, weights) ** 2 - 1, 0.1
    )


def beta_binomial_precision(x: Array, p: Array, trials: Array, weights: Any) -> Array:
    """The moment estimate of the precision, kept finite where the counts show little or no overdispersion."""
    variance = trials * p * (1 - p) + 0 * x
    share = average((x - trials * p) ** 2 - variance, weights) / positive_or(
        average(variance * (trials - 1), weights), 1.0
    )
    return 1 / namespace(share).clip(share, 0.02, 0.8) - 1


def negative_binomial_size(x: Array, mean: Array, weights: Any) -> Array:
    """The moment estimate of the size, kept finite where the counts show little or no overdispersion."""
    excess = average((x - mean) ** 2 - mean, weights)
    mean, xp = mean + 0 * x, namespace(excess)
    return positive_or(average(mean**2, weights) / xp.maximum(excess, 0.05 * average(mean, weights)), 1.0)


def positive_or(value: Array, fallback: Any) -> Array:
    """`value` where it is positive, and `fallback` where it is zero, negative or NaN."""
    return namespace(value, fallback).where(value > 0, value, fallback)
