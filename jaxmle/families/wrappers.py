"""The distribution of a row's response in a regression: a family, and wrappers that each change one thing about it.

| model | distribution |
| --- | --- |
| zero inflation (Lambert 1992) | `ExtraZeros(Conditional(...), log_odds)` |
| truncation at zero | `ZeroTruncated(Conditional(...))` |
| a hurdle (Mullahy 1986) | `ExtraZeros(ZeroTruncated(Conditional(...)), log_odds)` |
| censoring, and truncation to a range | `Truncation(Censoring(inner, ...), ...)`, which `as_recorded` builds |

A family that has no zeros of its own needs no truncation, so for it a hurdle and zero inflation are the same model.
The last two wrappers have only a `logpdf`, since predictions describe the response before it was censored or truncated.
"""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.families.base import Family
from jaxmle.families.form import Predicted
from jaxmle.numerics.elementary import log1mexp, log_sigmoid, softplus
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.promotion import standard_promotion

Values = TypeVar("Values", Array, np.ndarray)


def without_zeros(y: Values) -> Values:
    """`y` with 0.5 for each zero. Every family of positive values takes that, so no unused term becomes NaN."""
    return y + 0.5 * (y == 0)


@immutable()
class Conditional:
    """A family at what a regression predicts for a row. The wrappers' methods mean the same as these."""

    family: type[Family]
    row: Predicted

    @property
    def has_zeros(self) -> bool:
        """Whether zero has a probability, rather than a density or nothing."""
        return self.family.support.has_zeros

    @property
    def member(self) -> Family:
        """The member of the family that the response follows."""
        return self.family.at(self.row)

    def logpdf(self, y: Array) -> Array:
        """The log-density or log-probability of the row's response."""
        return self.family.logpdf_at(y, self.row)

    def log_zero(self) -> Array:
        """log P(Y = 0), if the family `has_zeros`."""
        return self.family.logpdf_at(jnp.zeros(()), self.row._replace(constant=None))

    def log_tails(self, y: Array) -> tuple[Array, Array]:
        """log P(Y ≤ y) and log P(Y > y)."""
        return self.member.log_tails(y)

    def quantile(self, chance: Array) -> Array:
        """The smallest y with P(Y ≤ y) ≥ `chance`."""
        return self.member.quantile(chance)

    def mean(self) -> Array:
        """The expected response, per trial."""
        return self.family.mean_at(self.row)

    def variance(self) -> Array:
        """The variance of the response, over all its trials."""
        return self.family.variance_at(self.row)

    def share(self) -> Array | float:
        """What the wrappers multiply the family's probability of any positive response by."""
        return 1.0


@immutable()
class _Rescaled:
    """`inner` with the probability of every positive response multiplied by one factor. Zero takes what is left.

    Every moment about zero is then multiplied by that factor too, which gives the mean and the variance.
    """

    inner: "Law"

    def _factor(self) -> Array:
        raise NotImplementedError

    @property
    def row(self) -> Predicted:
        return self.inner.row

    def share(self) -> Array:
        return self.inner.share() * self._factor()

    def mean(self) -> Array:
        return self.inner.mean() * self._factor()

    def variance(self) -> Array:
        factor = self._factor()
        return factor * (self.inner.variance() + (1 - factor) * (self.row.trial_count * self.inner.mean()) ** 2)

    def log_tails(self, y: Array) -> tuple[Array, Array]:
        above = jnp.where(self._is_below_all(y), 0.0, self.inner.log_tails(y)[1] + jnp.log(self._factor()))
        return log1mexp(above), above

    def quantile(self, chance: Array) -> Array:
        chance = 1 - (1 - chance) / self._factor()
        return jnp.where(chance > 0, self.inner.quantile(jnp.where(chance > 0, chance, 0.5)), 0.0)

    def _is_below_all(self, y: Array) -> Array:
        return y < 0


@immutable()
class ZeroTruncated(_Rescaled):
    """`inner`, given that it is not zero."""

    inner: Conditional
    has_zeros = False

    def logpdf(self, y: Array) -> Array:
        return self.inner.logpdf(y) - log1mexp(self.inner.log_zero())

    def _factor(self) -> Array:
        return -1 / jnp.expm1(self.inner.log_zero())

    def _is_below_all(self, y: Array) -> Array:
        return y <= 0


@immutable()
class ExtraZeros(_Rescaled):
    """Zero with the given `log_odds`, and otherwise a draw from `inner`, which may be zero too."""

    log_odds: Array
    has_zeros = True

    def logpdf(self, y: Array) -> Array:
        takes_zero = self.inner.has_zeros or isinstance(self.inner, ZeroTruncated)
        value, at_zero = self.inner.logpdf(y if takes_zero else without_zeros(y)), self.log_odds
        if self.inner.has_zeros:
            # Factoring out the larger source of zeros keeps the other's derivatives exact.
            gap = self.log_odds - value
            at_zero = jnp.where(gap < 0, value, self.log_odds) + softplus(jnp.where(gap < 0, gap, -gap))
        return log_sigmoid(-self.log_odds) + jnp.where(y == 0, at_zero, value)

    def _factor(self) -> Array:
        return softplus(-self.log_odds, 1)  # the first derivative, which is the logistic function


Law = Conditional | ZeroTruncated | ExtraZeros


class HasDensity(Protocol):
    """A `Family`, a `Law`, or either under the wrappers below."""

    def logpdf(self, x: Array, /) -> Array: ...


@immutable()
class Censoring:
    """A row that is not exact has the probability of its bounds in place of a density."""

    inner: HasDensity
    member: Family
    columns: Mapping[str, Array]

    @standard_promotion()
    def logpdf(self, x: Array) -> Array:
        is_exact = (self.columns["exact"] > 0) | jnp.isnan(x)  # NaN marks an unusable row, and must reach the result.
        density = self.inner.logpdf(jnp.where(is_exact, x, lax.stop_gradient(self.member._centre())))
        return jnp.where(is_exact, density, _log_probability(self.member, self.columns, ""))


@immutable()
class Truncation:
    """`inner`, given that the value lies within the window outside of which it would have gone unrecorded."""

    inner: HasDensity
    member: Family
    columns: Mapping[str, Array]

    @standard_promotion()
    def logpdf(self, x: Array) -> Array:
        return self.inner.logpdf(x) - _log_probability(self.member, self.columns, "window_")


def as_recorded(inner: HasDensity, member: Callable[[], Family], columns: Mapping[str, Array]) -> HasDensity:
    """`inner`, censored and truncated as `columns` say, which `Sample.columns` lays out.

    `member` gives the distribution of `inner` as a `Family`, for its tails. It is called only if they are needed.
    """
    is_censored, is_truncated = "exact" in columns, any(name.startswith("window_") for name in columns)
    if not (is_censored or is_truncated):
        return inner
    tails = member()
    inner = Censoring(inner, tails, columns) if is_censored else inner
    return Truncation(inner, tails, columns) if is_truncated else inner


def _log_probability(member: Family, columns: Mapping[str, Array], prefix: str) -> Array | float:
    """Of the range in the columns with this prefix: from `lower` to `upper`, or to one side of an `end`, or all."""
    if prefix + "lower" in columns:
        return member.log_between(columns[prefix + "lower"], columns[prefix + "upper"])
    if prefix + "end" not in columns:
        return 0.0
    end, is_above = columns[prefix + "end"], columns[prefix + "is_above"] > 0
    below, above = member.log_tails(jnp.where(is_above, jnp.ceil(end) - 1, end) if member.support.discrete else end)
    return jnp.where(is_above, above, below)
