"""The gamma family of positive values, and the beta family of proportions."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmle.families.base import Family, Positive
from jaxmle.families.form import Predicted
from jaxmle.families.links import Cloglog, Identity, Inverse, Log, Logit, Probit
from jaxmle.families.statistics import average, beta_precision, gamma_shape
from jaxmle.families.support import POSITIVE, PROPORTIONS
from jaxmle.families.variates import Variates
from jaxmle.numerics.incomplete import (
    log_beta_kernel,
    log_beta_tails,
    log_gamma_kernel,
    log_gamma_tails,
)
from jaxmle.numerics.special import trigamma


@dataclass(eq=False)
class Gamma(Family):
    """The gamma distribution with shape `shape` and scale `scale`.

    Its mean is `shape * scale`, and its variance is `shape * scale**2`.
    """

    shape: Positive
    scale: Positive

    names = ("gamma",)
    holds = ("exponential",)
    support = POSITIVE
    links = Log(), Inverse(), Identity()
    extra = ("shape",)
    sigma_power = -0.5  # the coefficient of variation
    takes_var_weights = True
    strains_laplace = True

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean = average(x, weights)
        shape = given.get(
            "shape", mean / given["scale"] if "scale" in given else gamma_shape(jnp.log(x / mean), weights)
        )
        return cls(shape, given.get("scale", mean / shape))

    def _centre(self) -> Array:
        return self.scale * (1 + self.shape)

    def _logpdf(self, x: Array) -> Array:
        return log_gamma_kernel(self.shape, jnp.log(x / (self.shape * self.scale))) - jnp.log(x)

    def _logpdf_outside(self, x: Array) -> ArrayLike:
        return power_law_limit(x == 0, self.shape, -jnp.log(self.scale))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return log_gamma_tails(self.shape, jnp.log(x) - jnp.log(self.scale))

    def _sample(self, draw: Variates) -> Array:
        return self.scale * draw.gamma(self.shape)

    @classmethod
    def at(cls, row: Predicted) -> Self:
        (shape,) = row.extra
        return cls(shape, row.mean / shape)

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        return log_gamma_kernel(row.extra[0], jnp.log(y) - row.log_mean) - jnp.log(y)

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        return row.mean**2 / row.extra[0]

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        return row.log_slope**2 * row.extra[0]

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        return (gamma_shape(np.log(y / mean), weights),)


@dataclass(eq=False)
class Beta(Family):
    """The beta distribution of a value between 0 and 1, with shapes `alpha` and `beta`.

    Its density is proportional to `x ** (alpha - 1) * (1 - x) ** (beta - 1)`.
    """

    alpha: Positive
    beta: Positive

    names = ("beta",)
    support = PROPORTIONS
    links = Logit(), Probit(), Cloglog()
    extra = ("precision",)  # alpha + beta
    peaks_at_response = False

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        mean = average(x, weights)
        precision = given["beta"] / (1 - mean) if "beta" in given else beta_precision(x, mean, weights)
        alpha = given.get("alpha", mean * precision)
        return cls(alpha, given.get("beta", alpha * (1 - mean) / mean))

    def _centre(self) -> Array:
        return jnp.full_like(self.alpha, 0.5)

    def _logpdf(self, x: Array) -> Array:
        return log_beta_kernel(self.alpha, self.beta, jnp.log(x / (1 - x))) - jnp.log(x * (1 - x))

    def _logpdf_outside(self, x: Array) -> ArrayLike:
        at_zero = power_law_limit(x == 0, self.alpha, jnp.log(self.beta))
        return jnp.where(x == 0, at_zero, power_law_limit(x == 1, self.beta, jnp.log(self.alpha)))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return log_beta_tails(self.alpha, self.beta, jnp.log(x / (1 - x)))

    def _sample(self, draw: Variates) -> Array:
        return draw.beta(self.alpha, self.beta)

    @classmethod
    def at(cls, row: Predicted) -> Self:
        (precision,) = row.extra
        return cls(precision * row.mean, precision * jnp.exp(row.log_complement))

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        return row.mean * (1 - row.mean) / (1 + row.extra[0])

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        """As in Ferrari and Cribari-Neto (2004)."""
        member = cls.at(row)
        return row.slope(cls.at).alpha ** 2 * (trigamma(member.alpha) + trigamma(member.beta))

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        return (beta_precision(y, mean, weights),)


def power_law_limit(at_edge: Array, power: Array, log_constant: Array) -> Array:
    """The log of constant * distance ** (power - 1) at an edge of the support, and of zero elsewhere."""
    return jnp.where(at_edge & (power <= 1), jnp.where(power == 1, log_constant, jnp.inf), -jnp.inf)
