"""The random variates that families draw from: JAX's for a key, and NumPy's, which need no compiling, for a seed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.rowwise import rowwise


class KeyVariates:
    """JAX's variates. Each call gives new draws of the one `shape`, to which its parameters broadcast."""

    def __init__(self, key: Array, shape: tuple[int, ...]) -> None:
        self._key, self._shape = key, shape

    def _next(self) -> Array:
        self._key, key = jax.random.split(self._key)
        return key

    def by_quantile(self, family: Any) -> Array:
        """The family's quantiles of uniform draws."""
        least = jnp.finfo(jnp.result_type(float)).eps / 2
        return family._quantile(jax.random.uniform(self._next(), self._shape, minval=least))

    def gamma(self, shape: Array) -> Array:
        """Of scale 1."""
        return jax.random.gamma(self._next(), shape, self._shape)

    def beta(self, alpha: Array, beta: Array) -> Array:
        return jax.random.beta(self._next(), alpha, beta, self._shape)

    def t(self, df: Array) -> Array:
        return jax.random.t(self._next(), df, self._shape)

    def binomial(self, trials: Array, p: Array) -> Array:
        return jax.random.binomial(self._next(), trials, p, self._shape)

    def poisson(self, mu: Array) -> Array:
        # JAX samples in single precision, which distorts large means. There a Cornish-Fisher expansion is closer.
        large, root, z = mu > 1000, jnp.sqrt(mu), jax.random.normal(self._next(), self._shape)
        expansion = jnp.floor(mu + root * z + (2 + z**2) / 6 - z * (2 + z**2) / (72 * root))
        return jnp.where(large, expansion, jax.random.poisson(self._next(), jnp.where(large, 0.0, mu), self._shape))


class SeedVariates:
    """The same, for a family that holds NumPy arrays. A parameter outside its range gives NaN."""

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        self._rng, self._shape = rng, shape

    def by_quantile(self, family: Any) -> Array:
        return rowwise(type(family)._quantile)(family, self._rng.uniform(2.0**-53, 1, self._shape))

    def gamma(self, shape: Array) -> Array:
        return self._rng.standard_gamma(shape, self._shape)

    def beta(self, alpha: Array, beta: Array) -> Array:
        return self._rng.beta(np.maximum(alpha, 1e-300), np.maximum(beta, 1e-300), self._shape)

    def t(self, df: Array) -> Array:
        return self._rng.standard_t(df, self._shape)

    def binomial(self, trials: Array, p: Array) -> Array:
        is_valid = (p >= 0) & (p <= 1)
        draws = self._rng.binomial(trials.astype(np.int64), np.where(is_valid, p, 0), self._shape)
        return np.where(is_valid, draws, np.nan)

    def poisson(self, mu: Array) -> Array:
        is_drawn = (mu >= 0) & (mu < 1e18)  # Past that the noise is a billionth of the mean.
        undrawn = np.where(mu < 0, np.nan, mu)
        return np.where(is_drawn, self._rng.poisson(np.where(is_drawn, mu, 0), self._shape), undrawn)


Variates = KeyVariates | SeedVariates
