"""What every family shares: guards at the edges of the support, interval probabilities and quantiles."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import wraps
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmle.families.form import RegressionForm
from jaxmle.families.variates import KeyVariates, Variates
from jaxmle.numerics.elementary import log1mexp
from jaxmle.problem.messages import choose
from jaxmle.tracing.program import smooth
from jaxmle.tracing.settings import standard_settings

# A field with one of these types is a parameter that a fit estimates, within that range.
Real = Annotated[Any, -math.inf, math.inf]
Positive = Annotated[Any, 0.0, math.inf]
Probability = Annotated[Any, 0.0, 1.0]

Result = TypeVar("Result")
_NARROW = 1e-3  # an interval with less than this share of its tail is integrated, since a difference would cancel


def as_float(x: Any) -> Array:
    """Numbers, lists and columns as a floating-point JAX array."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def _compiled(method: Callable[..., Result]) -> Callable[..., Result]:
    """Accept any numbers, and compile the method as a whole rather than operation by operation."""
    jitted = jax.jit(smooth(method))

    @wraps(method)
    @standard_settings()
    def call(self: "Family", *values: Any, **named: Any) -> Result:
        return jitted(self, *map(as_float, values), **{name: as_float(value) for name, value in named.items()})

    return call


def _checked(start: Callable[..., Result]) -> Callable[..., Result]:
    """Refuse a given parameter that the family does not have."""

    @wraps(start)
    @standard_settings()
    def call(cls: type["Family"], x: Array, weights: Any = 1.0, *known: Any, **given: Any) -> Result:
        for name in given:
            choose(f"parameter of {cls.__name__}", name, {field.name: field for field in fields(cls)})
        return start(cls, x, weights, *known, **given)

    return call


@dataclass(eq=False)
class Family(RegressionForm):
    """A distribution at given parameter values, which broadcast against each other and the argument.

    A family is a dataclass derived from this one, and its instances are pytrees. Its fields are its parameters, typed
    `Real`, `Positive` or `Probability`. It sets `names` and `support`, and defines `start`, `_centre`, `_logpdf` and
    `_log_tails`. Quantiles and draws then follow by bisection, unless it defines `_quantile` or `_sample`.
    `RegressionForm` says what it adds for `glm` and `glmm`, and `names.py` lists it.

    Attributes:
        names: A tuple of what `family=` calls it. A regression's summary shows the first.
        holds: The names of the families that are special cases or limits of it, for likelihood-ratio tests.
        has_moving_end: Whether an end of the support moves with a parameter `shape`, and is infinite where that is 0.
    """

    names: ClassVar[tuple[str, ...]] = ()
    holds: ClassVar[tuple[str, ...]] = ()
    has_moving_end: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        def unflatten(names: tuple[str, ...], values: Any) -> "Family":
            instance = object.__new__(cls)  # JAX may pass placeholders, which must not be converted
            vars(instance).update(zip(names, values, strict=True))
            return instance

        jax.tree_util.register_pytree_node(cls, lambda self: (tuple(vars(self).values()), tuple(vars(self))), unflatten)
        if "start" in vars(cls):
            if not isinstance(vars(cls)["start"], classmethod):
                raise TypeError(f"{cls.__name__}.start must be a @classmethod.")
            cls.start = classmethod(_checked(vars(cls)["start"].__func__))  # type: ignore[method-assign, assignment]

    def __post_init__(self) -> None:
        vars(self).update({name: as_float(value) for name, value in vars(self).items()})

    @classmethod
    def ranges(cls) -> dict[str, tuple[float, float]]:
        """The range of each parameter that a fit estimates, by name."""
        return {f.name: get_args(f.type)[1:] for f in fields(cls) if get_args(f.type)}

    @classmethod
    def start(cls, x: Array, weights: Any = 1.0, **given: Any) -> Self:
        """Return a member of the family that is near the maximum likelihood fit to the values `x`.

        `weights` has a weight for each value, or one for all. Parameters that are `given` by name keep those values. It
        is JAX code, and `statistics.py` has the weighted moments that most families use.
        """
        raise NotImplementedError(f"{cls.__name__} must define start.")

    @classmethod
    def _among(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of another family's `given` parameters that this one has too."""
        return {name: value for name, value in given.items() if name in cls.ranges()}

    @classmethod
    def caveats(cls, params: Mapping[str, float]) -> list[str]:
        """What the reader of a fit that ended at these values should know."""
        return []

    @_compiled
    def logpdf(self, x: Array) -> Array:
        """Return the log-density at `x`, or for counts the log-probability. Outside the support it is `-inf`."""
        inside = self._inside(x)
        value = self._logpdf(jnp.where(inside, x, lax.stop_gradient(self._centre())))
        return self._unless_invalid(x, jnp.where(inside, value, self._logpdf_outside(x)))

    @_compiled
    def log_tails(self, x: Array) -> tuple[Array, Array]:
        """Return the pair of `logcdf` and `logsf` at `x`, for the cost of one of them."""
        x = jnp.floor(x) if self.support.discrete else x
        centre, inside = lax.stop_gradient(self._centre()), self._splits(x)
        below, above = self._log_tails(jnp.where(inside, x, centre))
        low = x < centre
        below = jnp.where(inside, below, jnp.where(low, -jnp.inf, 0.0))
        above = jnp.where(inside, above, jnp.where(low, 0.0, -jnp.inf))
        return self._unless_invalid(x, below), self._unless_invalid(x, above)

    def logcdf(self, x: ArrayLike) -> Array:
        """Return the logarithm of the chance of a value up to and including `x`."""
        return self.log_tails(x)[0]

    def logsf(self, x: ArrayLike) -> Array:
        """Return the logarithm of the chance of a value above `x`."""
        return self.log_tails(x)[1]

    @_compiled
    def log_between(self, lower: Array, upper: Array) -> Array:
        """Return the logarithm of the chance of a value from `lower` to `upper`, ends included.

        Either end may be infinite. The result stays accurate far out in a tail, and for a narrow interval.
        """
        lower, upper, *_ = jnp.broadcast_arrays(lower, upper, *jax.tree.leaves(self))
        below, above = self.log_tails(jnp.stack([jnp.ceil(lower) - 1 if self.support.discrete else lower, upper]))
        left = below[1] < above[0]
        larger, smaller = jnp.where(left, below[1], above[0]), jnp.where(left, below[0], above[1])
        gap = jnp.where(smaller == -jnp.inf, -jnp.inf, jnp.minimum(smaller - larger, 0))
        if self.support.discrete:
            return larger + log1mexp(gap)
        # A narrow interval's probability is the two-point Gauss-Legendre integral of the density.
        width = upper - lower
        room = jnp.minimum(lower - self.support.lower, self.support.upper - upper)
        narrow = (gap > -_NARROW) & (width > 0) & (width < _NARROW * room)
        lower, width = jnp.where(narrow, lower, lax.stop_gradient(self._centre())), jnp.where(narrow, width, 0.0)
        first, second = self.logpdf(jnp.stack([lower + width * (0.5 + sign / 12**0.5) for sign in (-1, 1)]))
        integrated = jnp.logaddexp(first, second) + jnp.log(jnp.where(narrow, width / 2, 1.0))
        return jnp.where(narrow, integrated, larger + log1mexp(jnp.where(narrow, -1.0, gap)))

    @_compiled
    def quantile(self, p: Array) -> Array:
        """Return the smallest value at which the distribution function reaches the probability `p`."""
        inside = (p > 0) & (p < 1)
        lowest, highest = self._ends()
        edge = jnp.where(p == 0, lowest, jnp.where(p == 1, highest, jnp.nan))
        return self._unless_invalid(p, jnp.where(inside, self._quantile(jnp.where(inside, p, 0.5)), edge))

    @standard_settings()
    def sample(self, key: Array, shape: int | tuple[int, ...] | None = None) -> Array:
        """Return random draws from the JAX key `key`, as floats. `shape` defaults to that of the parameters."""
        if shape is None:
            shape = jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves(self)))
        return self._sample(KeyVariates(key, (shape,) if isinstance(shape, int) else shape))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        """log P(X ≤ x) and log P(X > x), at values that have probability on both sides."""
        raise NotImplementedError(f"{type(self).__name__} must define _log_tails.")

    def _centre(self) -> Array:
        """A value well inside the support, such as the mean or the median.

        It stands in for those outside the support, which would make derivatives NaN.
        """
        raise NotImplementedError(f"{type(self).__name__} must define _centre.")

    def _ends(self) -> tuple[ArrayLike, ArrayLike]:
        """The ends of this member's support, which are its quantiles at 0 and 1."""
        return self.support.lower, self.support.upper

    def _inside(self, x: Array) -> Array:
        """Whether x is in this member's support."""
        return self.support.contains(x)

    def _splits(self, x: Array) -> Array:
        """Whether there is probability on both sides of x."""
        return self._inside(x) & (self.support.discrete | (x > self.support.lower))

    def _logpdf_outside(self, x: Array) -> ArrayLike:
        """The log-density outside the support. At an excluded end it may be a limit."""
        return -jnp.inf

    def _quantile(self, p: Array) -> Array:
        """The quantile, for p strictly between 0 and 1."""
        return _bisect(*lax.stop_gradient((self, p))) if self.support.discrete else _continuous_quantile(self, p)

    def _sample(self, draw: Variates) -> Array:
        """Draws. The parameters may be NumPy's or JAX's, so an override uses only arithmetic and `draw`."""
        return draw.by_quantile(self)

    def _unless_invalid(self, x: Array, value: Array) -> Array:
        """`value`, or NaN where x is NaN or a parameter is outside its range."""
        valid = ~jnp.isnan(x)
        for name, (lower, upper) in self.ranges().items():
            valid = valid & (getattr(self, name) >= lower) & (getattr(self, name) <= upper)
        return jnp.where(valid, value, jnp.nan)


def _bisect(family: Family, p: Array) -> Array:
    """The smallest float x with P(X ≤ x) ≥ p. Floats are ordered as their bits are, so no bracket is needed."""
    p, *_ = jnp.broadcast_arrays(p.astype(jnp.result_type(p, *jax.tree.leaves(family))), *jax.tree.leaves(family))
    precision = jnp.finfo(p.dtype)
    slack = 1e-12 * family.support.discrete  # so that rounding does not step past an exact probability
    log_below, log_above = jnp.log(p) - slack, jnp.log1p(-p) + slack
    to_float = lambda bits: jnp.sign(bits) * lax.bitcast_convert_type(jnp.abs(bits), p.dtype)

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low & high) + ((low ^ high) >> 1)
        below, above = family.log_tails(to_float(middle))
        reached = jnp.where(p < 0.5, below >= log_below, above <= log_above)
        return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

    infinity = lax.bitcast_convert_type(jnp.full_like(p, jnp.inf), f"int{precision.bits}")
    root = to_float(lax.fori_loop(0, precision.bits, halve, (-infinity, infinity))[1])
    return jnp.floor(root) + 0.0 if family.support.discrete else root


_continuous_quantile = jax.custom_jvp(_bisect)


@_continuous_quantile.defjvp
@standard_settings()
def _quantile_tangent(primals: tuple[Family, Array], tangents: tuple[Family, Array]) -> tuple[Array, Array]:
    """The quantile and its tangent: F(x) = p gives dx = (dp - dF) / f(x), with dF taken from the smaller tail."""
    (family, p), (family_tangent, p_tangent) = primals, tangents
    x = _continuous_quantile(family, p)
    log_tail, change = jax.jvp(lambda f: jnp.where(p < 0.5, *f.log_tails(x)), (family,), (family_tangent,))
    log_density = family.logpdf(x)
    return x, p_tangent * jnp.exp(-log_density) - jnp.where(p < 0.5, change, -change) * jnp.exp(log_tail - log_density)
