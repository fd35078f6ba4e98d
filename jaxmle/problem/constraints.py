"""The wrappers of `init`, and the maps between natural values and unconstrained coordinates.

Every entry has one coordinate, and each edge of a constraint lies at an infinite value of one coordinate.
All maps accept leading batch axes.
"""

from dataclasses import field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Numeric, is_traced, namespace
from jaxmle.numerics.immutable import immutable

# Which infinite ends of a coordinate are edges. One AROUND_ZERO has both, and is proportional to its value near zero.
# One CHAINED has both too, and means nothing once a coordinate before it in its chain lies at its upper edge.
NO_EDGE, LOWER_EDGE, BOTH_EDGES, AROUND_ZERO, CHAINED = range(5)


class Setting(NamedTuple):
    """The starting values, the bounds and the mask of fixed entries of one parameter, each shaped like it."""

    start: Array
    lower: Array
    upper: Array
    fixed: Array


@immutable()
class Constraint:
    """The identity map, for an unconstrained parameter, and the base of the other constraints.

    The coordinates `z` are shaped like the parameter. `requirement` completes the error message "The start must ...".
    """

    requirement = "be finite"
    min_ndim = 0
    # Whether an entry can be held while the others move, whatever its coordinate.
    holds_entries = True

    def constrain(self, z: Array, setting: Setting) -> Array:
        """The natural values at the coordinates `z`."""
        return z

    def unconstrain(self, setting: Setting) -> Array:
        """The coordinates of `setting.start`. They are not finite where the start breaks the constraint."""
        return setting.start

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        """The change in the values for a small change `dz`, which may have further leading axes."""
        return dz

    def edges(self, setting: Setting) -> Numeric:
        """The code of each coordinate's edges, such as LOWER_EDGE, or one code for all."""
        return NO_EDGE

    def limits(self, setting: Setting) -> tuple[Array, Array]:
        """The range of each entry, which sets the scale of its Wald interval."""
        return setting.lower, setting.upper

    def on_edge(self, pinned: Array, values: Array) -> Array:
        """A mask of the entries that have no standard error when the coordinates `pinned` lie on an edge."""
        return pinned

    def has_coordinate(self, shape: tuple[int, ...]) -> np.ndarray:
        """A mask of the entries that have a coordinate, which is all but those that symmetry determines."""
        return np.ones(shape, bool)

    def completed(self, places: np.ndarray, vector: Array) -> Array:
        """The whole parameter from a `vector`, given the `places` in it of those entries. The others' places are -1."""
        return vector[..., places]


class Positive(Constraint):
    """Positive values, whose coordinates are their logarithms."""

    requirement = "be positive and finite"

    def constrain(self, z: Array, setting: Setting) -> Array:
        return namespace(z).exp(z)

    def unconstrain(self, setting: Setting) -> Array:
        return namespace(setting).log(setting.start)

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        return self.constrain(z, setting) * dz

    def edges(self, setting: Setting) -> Numeric:
        return BOTH_EDGES


class Bounded(Constraint):
    """Values between bounds, whose coordinate is a logit, or the logarithm of the distance from a single bound.

    Where the bounds enclose zero, the coordinate is zero there too, so that distant bounds cost no digits.
    """

    requirement = "lie strictly between its bounds"

    def constrain(self, z: Array, setting: Setting) -> Array:
        return _between_traced_once(z, Setting._make([*setting[:3], None])) if is_traced(z) else _between(z, setting)

    def unconstrain(self, setting: Setting) -> Array:
        xp, start = namespace(setting), setting.start
        lower, upper, is_centred = _reachable(setting)
        above = xp.log(xp.where(lower == -np.inf, 1, start - lower))
        below = xp.log(xp.where(upper == np.inf, 1, upper - start))
        z = xp.where(lower == -np.inf, xp.where(upper == np.inf, start, below), above - below)
        low, high = xp.where(is_centred, lower, -np.inf), xp.where(is_centred, upper, np.inf)  # Keeps slopes finite.
        z = xp.where(is_centred, xp.log1p(-start / low) - xp.log1p(-start / high), z)
        return xp.where((setting.lower < start) & (start < setting.upper), z, np.nan)

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        xp = namespace(z, setting)
        lower, upper, is_centred = _reachable(setting)
        has_lower, has_upper = xp.isfinite(lower), xp.isfinite(upper)
        has_both, has_one = has_lower & has_upper, has_lower ^ has_upper
        size = xp.where(is_centred, xp.where(has_lower, -lower, -upper), xp.where(has_upper, -1, 1))
        sign = xp.where(is_centred & has_upper, -1, 1)
        log_odds = z + xp.log(xp.where(is_centred & has_both, -lower / upper, 1))
        between = xp.where(has_both, upper - lower, 0) * _logistic(log_odds) * _logistic(-log_odds)
        return dz * xp.where(has_both, between, sign * size * xp.exp(xp.where(has_one, sign * z, 0)))

    def edges(self, setting: Setting) -> Numeric:
        xp = namespace(setting)
        lower, upper, is_centred = _reachable(setting)
        return xp.where(is_centred, AROUND_ZERO, xp.where(xp.isfinite(lower) | xp.isfinite(upper), BOTH_EDGES, NO_EDGE))


def _between(z: Array, setting: Setting) -> Array:
    """The value of a bounded parameter at its coordinate."""
    xp = namespace(z, setting)
    lower, upper, is_centred = _reachable(setting)
    has_lower, has_upper = xp.isfinite(lower), xp.isfinite(upper)
    low, high = xp.where(has_lower, lower, 0), xp.where(has_upper, upper, 0)
    distance = xp.exp(xp.where(has_lower ^ has_upper, z, 0))
    between = low * _logistic(-z) + high * _logistic(z)
    value = xp.where(has_lower, xp.where(has_upper, between, low + distance), xp.where(has_upper, high - distance, z))
    centred = _from_zero(xp.where(is_centred, z, 0), xp.where(is_centred, lower, -1), xp.where(is_centred, upper, 1))
    value = xp.where(is_centred, centred, value)
    return np.clip(value, setting.lower, setting.upper) if xp is np else value


_between_traced_once = jax.jit(_between)  # Tracing it takes longer than tracing most log-likelihoods.


def _reachable(setting: Setting) -> tuple[Array, Array, Array]:
    """The lower and upper bounds in effect, and a mask of the entries whose bounds enclose zero.

    A bound so distant that a curvature would overflow counts as infinite. An entry with no bound is not in the mask.
    """
    xp, farthest = namespace(setting), float(np.finfo(setting.start.dtype).max) ** 0.25
    lower = xp.where(setting.lower < -farthest, -np.inf, setting.lower)
    upper = xp.where(setting.upper > farthest, np.inf, setting.upper)
    return lower, upper, (lower < 0) & (upper > 0) & (xp.isfinite(lower) | xp.isfinite(upper))


def _from_zero(z: Array, lower: Array, upper: Array) -> Array:
    """The value at which log(1 - value / lower) - log(1 - value / upper) is z."""
    xp = namespace(z, lower, upper)
    selector = z if xp is np else jax.lax.stop_gradient(z)  # The formulas join smoothly, so choosing one is no kink.
    depth = xp.where(selector > 0, z, -z)
    ahead, behind = xp.where(selector > 0, upper, lower), xp.where(selector > 0, lower, upper)
    decay, size = xp.exp(-depth), xp.where(xp.isfinite(ahead), ahead, -behind)
    one_minus_decay = xp.where(abs(selector) < 1, -xp.expm1(-depth), 1 - decay)
    return size * one_minus_decay / (xp.isfinite(ahead) - decay * (size / behind))


@immutable()
class Interval(Constraint):
    """A plain logit, for a ready-made model's parameter between known limits of moderate size."""

    lower: float
    upper: float
    requirement = "lie strictly between its bounds"

    def constrain(self, z: Array, setting: Setting) -> Array:
        return self.lower + (self.upper - self.lower) * _logistic(z)

    def unconstrain(self, setting: Setting) -> Array:
        return namespace(setting).log((setting.start - self.lower) / (self.upper - setting.start))

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        return (self.upper - self.lower) * _logistic(z) * _logistic(-z) * dz

    def edges(self, setting: Setting) -> Numeric:
        return BOTH_EDGES


class Simplex(Constraint):
    """A softmax, whose spare direction `gauge` ties down, so that any entry can reach zero alone."""

    requirement = "be positive and sum to 1 along the last axis"
    min_ndim = 1

    def constrain(self, z: Array, setting: Setting) -> Array:
        mass, total = self._mass(z, setting)
        return self._share(setting) * mass / total

    def unconstrain(self, setting: Setting) -> Array:
        xp = namespace(setting)
        sums_to_one = abs(setting.start.sum(-1, keepdims=True) - 1) < 1e-2
        feasible = sums_to_one & (setting.start >= 0).all(-1, keepdims=True)
        share = xp.where(setting.fixed, 0, setting.start).sum(-1, keepdims=True)
        return xp.where(feasible, xp.log(xp.where(setting.fixed, 1, setting.start / share)), np.nan)

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        mass, total = self._mass(z, setting)
        return self.constrain(z, setting) * (dz - (mass * dz).sum(-1, keepdims=True) / total)

    def edges(self, setting: Setting) -> Numeric:
        return LOWER_EDGE

    def on_edge(self, pinned: Array, values: Array) -> Array:
        return pinned | (values == 1)

    def gauge(self, z: Array, setting: Setting) -> Array:
        """A penalty on the logarithm of the softmax's denominator. It is zero at the maximum and moves no value."""
        return (namespace(z).log(self._mass(z, setting)[1]) ** 2).sum() / 2

    def _mass(self, z: Array, setting: Setting) -> tuple[Array, Array]:
        """The softmax's numerators, which are zero for fixed entries, and its denominator."""
        xp = namespace(z, setting)
        mass = xp.where(setting.fixed, 0, xp.exp(z))
        return mass, mass.sum(-1, keepdims=True) + setting.fixed.all(-1, keepdims=True)

    def _share(self, setting: Setting) -> Array:
        """The probability that the fixed entries leave to the free ones."""
        return 1 - namespace(setting).where(setting.fixed, setting.start, 0).sum(-1, keepdims=True)


class PositiveDefinite(Constraint):
    """A positive definite matrix, whose coordinates are its Cholesky factor with the logarithm of the diagonal."""

    requirement = "be a symmetric positive definite matrix"
    min_ndim = 2
    holds_entries = False

    def constrain(self, z: Array, setting: Setting) -> Array:
        factor = self._factor(z)
        return factor @ factor.mT

    def unconstrain(self, setting: Setting) -> Array:
        xp = namespace(setting)
        rest, columns = setting.start, []  # `rest` is the Schur complement of the columns factored so far.
        scale = xp.sqrt(xp.diagonal(rest, axis1=-2, axis2=-1))
        symmetric = abs(rest - rest.mT) <= 1e-5 * scale[..., None] * scale[..., None, :]
        for k in range(rest.shape[-1]):  # NumPy's Cholesky raises for the whole batch; this gives NaN.
            columns.append(rest[..., k] / xp.sqrt(rest[..., k, k, None]))
            rest = rest - columns[-1][..., None] * columns[-1][..., None, :]
        factor, eye = xp.tril(xp.stack(columns, -1)), self._eye(rest)
        return xp.where(symmetric, xp.where(eye, xp.log(xp.where(eye, factor, 1)), factor), np.nan)

    def push(self, z: Array, dz: Array, setting: Setting) -> Array:
        xp, factor = namespace(z, dz), self._factor(z)
        half = xp.where(self._eye(z), factor * dz, dz) @ factor.mT
        return half + half.mT

    def edges(self, setting: Setting) -> Numeric:
        return np.where(self._eye(setting.start), LOWER_EDGE, NO_EDGE)

    def limits(self, setting: Setting) -> tuple[Array, Array]:
        return namespace(setting).where(self._eye(setting.start), 0, setting.lower), setting.upper

    def on_edge(self, pinned: Array, values: Array) -> Array:
        singular = namespace(pinned).any(pinned, -1)
        rows = singular[..., None] & self.has_coordinate(values.shape[-2:])
        return rows | rows.mT

    def has_coordinate(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.tril(np.ones(shape, bool))

    def completed(self, places: np.ndarray, vector: Array) -> Array:
        return vector[..., np.maximum(places, places.mT)]

    def _factor(self, z: Array) -> Array:
        xp, eye = namespace(z), self._eye(z)
        return xp.where(eye, xp.exp(xp.where(eye, z, 0)), z)

    def _eye(self, matrix: Array) -> np.ndarray:
        return np.eye(matrix.shape[-1], dtype=bool)


def _logistic(z: Array) -> Array:
    return 1 / (1 + np.exp(-z)) if namespace(z) is np else jax.nn.sigmoid(z)


@jax.tree_util.register_dataclass
@immutable()
class Parameter:
    """An entry of `init` with what its wrappers say about it."""

    value: Any
    lower: Any = -np.inf
    upper: Any = np.inf
    constraint: Constraint = field(default=Constraint(), metadata={"static": True})
    where_fixed: Any = field(default=False, metadata={"static": True})
    is_latent: bool = field(default=False, metadata={"static": True})


@immutable(eq=False)
class FormulaParameter:
    """An entry of `init` that a formula gives for each row. `predictor` makes one, and describes the fields."""

    formula: str
    start: float
    known_cov: Any
    known_precision: Any
    kinds: Any


def predictor(
    formula: str, start: float = 0.0, *, known_cov: Any = None, known_precision: Any = None, kinds: Any = None
) -> FormulaParameter:
    """Make an entry of `init` a linear predictor, so that the log-likelihood receives a value for each row.

    The data must be a table, and the fit has the methods of a regression. A predictor has no link, so the
    log-likelihood applies one if it needs to.

    Args:
        formula: A formula without a response, such as `"~ soil + (1 | tree)"`.
        start: The starting value in every row.
        known_cov, known_precision, kinds: These are as in `lmm`.
    """
    if np.ndim(start) or not np.isfinite(start):
        raise ValueError(f"A predictor's start is one finite number, its value in every row, not {start!r}.")
    return FormulaParameter(formula, float(start), known_cov, known_precision, kinds)


def has_predictors(init: Any) -> bool:
    return any(isinstance(leaf, FormulaParameter) for leaf in jax.tree.leaves(init))


def _wrap(value: Any) -> Parameter:
    if isinstance(value, FormulaParameter):
        raise ValueError("A predictor takes no constraint. Apply a link, such as jax.numpy.exp, in the log-likelihood.")
    return value if isinstance(value, Parameter) else Parameter(value)


def constrained(value: Any, constraint: Constraint, lower: Any = -np.inf, upper: Any = np.inf) -> Parameter:
    """An entry of `init` under a constraint. `value` may already be `fixed` or `latent`."""
    parameter = _wrap(value)
    if parameter.constraint != Constraint():
        raise ValueError(
            "A parameter takes one constraint. For a lower and an upper limit, use bounded(). For ordered positive "
            "values, use ordered(v, lower=0)."
        )
    return replace(parameter, constraint=constraint, lower=lower, upper=upper)


def positive(value: Any) -> Parameter:
    """Mark an entry of `init` as above zero throughout. It starts at `value`, a number or an array."""
    return constrained(value, Positive(), lower=0.0)


def bounded(value: Any, lower: Any, upper: Any) -> Parameter:
    """Mark an entry of `init` as lying between `lower` and `upper`, which may be arrays and may be infinite.

    It starts at `value`, a number or an array that lies strictly between them.
    """
    return constrained(value, Bounded(), -np.inf if lower is None else lower, np.inf if upper is None else upper)


def within(value: Any, lower: float, upper: float) -> Parameter:
    """A parameter between the finite limits that a ready-made model knows, on a plain logit scale."""
    return constrained(value, Interval(lower, upper), lower, upper)


def simplex(value: Any) -> Parameter:
    """Mark an entry of `init` as probabilities that sum to 1 along the last axis. It starts at `value`.

    It suits the weights of a mixture, or a whole transition matrix.
    """
    return constrained(value, Simplex(), 0.0, 1.0)


def covariance(value: Any) -> Parameter:
    """Mark an entry of `init` as a positive definite matrix, or a stack of them. It starts at `value`."""
    return constrained(value, PositiveDefinite())


def fixed(value: Any, where: Any = True) -> Parameter:
    """Hold an entry of `init` at `value`, wholly or where the mask `where` is true.

    What is held has a standard error of 0, and does not count in AIC. `value` may be wrapped in a constraint, which the
    other entries then keep.
    """
    parameter, mask = _wrap(value), np.asarray(where)
    if mask.dtype != bool:
        raise ValueError(f"fixed(where=) takes a mask of True and False, not {mask.dtype} values.")
    return replace(parameter, where_fixed=_nested_tuples((mask | np.asarray(parameter.where_fixed)).tolist()))


def latent(value: Any) -> Parameter:
    """Mark an entry of `init` as random effects or hidden states, which the fit integrates out.

    The log-likelihood must include their density. `value` gives their shape and their start, usually zeros. The fit's
    `params` hold their conditional mode.
    """
    return replace(_wrap(value), is_latent=True)


def _nested_tuples(mask: Any) -> Any:
    """A mask is static under `jit`, so it must be hashable."""
    return tuple(map(_nested_tuples, mask)) if isinstance(mask, list) else mask
