"""Link functions. Each gives the logs of the mean and of its complement straight from the linear predictor."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy.special import logit, ndtri

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.elementary import log1mexp, log_cloglog, log_ndtr, log_sigmoid, softplus
from jaxmle.problem.messages import choose


@dataclass(frozen=True)
class Link:
    """The function from a mean to the linear predictor `eta`, and its inverse.

    A subclass defines `apply`, and at least one of `mean` and `log_mean`. All are elementwise.
    """

    name = ""
    symmetric = False  # whether the mean at -eta is one minus the mean at eta

    def apply(self, mean: Array) -> Array:
        """The predictor of a mean, in NumPy."""
        raise NotImplementedError

    def mean(self, eta: Array) -> Array:
        """The mean at a predictor, in JAX, as are the methods below."""
        return jnp.exp(self.log_mean(eta))

    def log_mean(self, eta: Array) -> Array:
        """log(mean)."""
        return jnp.log(self.mean(eta))

    def log_complement(self, eta: Array) -> Array:
        """log(1 - mean)."""
        return self.log_mean(-eta) if self.symmetric else log1mexp(self.log_mean(eta))


class Identity(Link):
    name = "identity"

    def apply(self, mean: Array) -> Array:
        return mean

    def mean(self, eta: Array) -> Array:
        return eta


class Log(Link):
    name = "log"

    def apply(self, mean: Array) -> Array:
        return np.log(mean)

    def log_mean(self, eta: Array) -> Array:
        return eta


class Inverse(Link):
    name = "inverse"

    def apply(self, mean: Array) -> Array:
        return 1 / mean

    def mean(self, eta: Array) -> Array:
        return 1 / eta


class Sqrt(Link):
    name = "sqrt"

    def apply(self, mean: Array) -> Array:
        return np.sqrt(mean)

    def log_mean(self, eta: Array) -> Array:
        return 2 * jnp.log(eta)  # NaN for negative eta, which would mirror every maximum


class Logit(Link):
    name = "logit"
    symmetric = True

    def apply(self, mean: Array) -> Array:
        return logit(mean)

    def mean(self, eta: Array) -> Array:
        return softplus(eta, 1)  # its first derivative, which is the logistic function

    def log_mean(self, eta: Array) -> Array:
        return log_sigmoid(eta)


class Probit(Link):
    name = "probit"
    symmetric = True

    def apply(self, mean: Array) -> Array:
        return ndtri(mean)

    def log_mean(self, eta: Array) -> Array:
        return log_ndtr(eta)


class Cloglog(Link):
    name = "cloglog"

    def apply(self, mean: Array) -> Array:
        return np.log(-np.log1p(-mean))

    def log_mean(self, eta: Array) -> Array:
        return log_cloglog(eta)

    def log_complement(self, eta: Array) -> Array:
        return -jnp.exp(eta)


def choose_link(family: str, link: str | None, links: tuple[Link, ...]) -> Link:
    """The one of a family's `links` that is named, or else the first."""
    if link is None:
        return links[0]
    return choose(f"link of the {family} family", link, {each.name: each for each in links})
