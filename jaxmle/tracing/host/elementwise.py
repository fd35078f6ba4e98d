"""Operations that act on each element alone. Each takes its operands, and then its parameters by name."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxmle.numerics.elementary import power
from jaxmle.numerics.special import log_gamma

MOST_CASES = 63
# A special function of fewer numbers than this takes no longer than looking them up.
FEWEST_TABLED = 2048


def _special(name: str) -> Callable[..., np.ndarray]:
    """A function of `scipy.special`, imported on first use: that takes longer than a small model takes to fit."""
    return lambda *values: getattr(importlib.import_module("scipy.special"), name)(*values)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Divide as XLA does. Integers round toward zero, and an integer over zero has all its bits set."""
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, ~np.zeros_like(b), (a - np.fmod(a, b)) // b)


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Raise to a power. NumPy alone takes a shared exponent of 1/2 for a square root, which differs at -inf."""
    return np.power(np.where(a == -np.inf, np.inf, a) if (b == 0.5).all() else a, b, dtype=a.dtype)


def _convert(x: np.ndarray, new_dtype: np.dtype) -> np.ndarray:
    """Convert to another type. A float beyond the range of an integer type gives the nearest, and NaN gives 0."""
    if x.dtype.kind != "f" or new_dtype.kind not in "iu":
        return x.astype(new_dtype, copy=False)
    limits = np.iinfo(new_dtype)
    return np.where(x >= limits.max, limits.max, np.where(x == x, np.maximum(x, limits.min), 0).astype(new_dtype))


def condense(which: np.ndarray) -> np.ndarray:
    """A condition for `choose`, cut down to one element if it is the same throughout."""
    is_uniform = which.dtype == bool and np.count_nonzero(which) in (0, which.size)
    return which[(slice(1),) * which.ndim] if is_uniform else which


def choose(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    """Take each element from the case that `which` names. The result may only broadcast to the full shape."""
    if which.dtype != bool or len(cases) != 2:
        return _choose_by_number(which, cases)
    # Most choices guard a range that no value leaves.
    count = np.count_nonzero(which)
    return cases[0] if not count else cases[1] if count == which.size else np.where(which, cases[1], cases[0])


def _choose_by_number(which: np.ndarray, cases: Sequence[np.ndarray]) -> np.ndarray:
    """Choose among any number of cases, in halves if there are more than `np.choose` takes."""
    if len(cases) <= MOST_CASES:
        return np.choose(which, cases, mode="clip")
    half, which = len(cases) // 2, which.astype(np.intp)
    return np.where(which < half, _choose_by_number(which, cases[:half]), _choose_by_number(which - half, cases[half:]))


def _round(x: np.ndarray, rounding_method: Any) -> np.ndarray:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return np.rint(x)
    return np.where(abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _polynomial(x: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _polygamma(order: np.ndarray, x: np.ndarray) -> np.ndarray:
    result = np.full(np.broadcast_shapes(order.shape, x.shape), np.nan, x.dtype)
    for level in np.unique(order[(order >= 0) & (order % 1 == 0)]):
        result = np.where(order == level, log_gamma(int(level) + 1, x), result)
    return result


def _by_table(x: np.ndarray, formula: Callable[[int, np.ndarray], np.ndarray], order: int) -> np.ndarray:
    """`formula(order, x)`. If `x` holds many small counts, as in log(y!), that is computed once for each count."""
    is_likely = np.size(x) >= FEWEST_TABLED and x.flat[0] % 1 == 0 == x.flat[-1] % 1
    if (
        is_likely
        and 0 < (least := x.min()) <= (most := x.max()) < x.size / 4
        and ((counts := x.astype(np.intp)) == x).all()
    ):
        return np.pad(formula(order, np.arange(least, most + 1, dtype=x.dtype)), (int(least), 0))[counts]
    return formula(order, x)


def _sinpi(x: np.ndarray) -> np.ndarray:
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _cospi(x: np.ndarray) -> np.ndarray:
    whole = np.rint(x)
    return np.sin(np.pi * (0.5 - abs(x - whole))) * (1 - 2 * (whole % 2))


def _shift_right_arithmetic(x: np.ndarray, bits: np.ndarray) -> np.ndarray:
    signed = f"i{x.itemsize}"
    return (x.astype(signed) >> bits.astype(signed)).astype(x.dtype)


def _shift_right_logical(x: np.ndarray, bits: np.ndarray) -> np.ndarray:
    unsigned = f"u{x.itemsize}"
    return (x.astype(unsigned) >> bits.astype(unsigned)).astype(x.dtype)


_SAME_NAME = "abs add cbrt ceil cos cosh exp exp2 expm1 floor log log1p log2 sign sin sinh sqrt square tan tanh"

ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "acos": np.arccos,
    "acosh": np.arccosh,
    "add_any": np.add,
    "and": np.bitwise_and,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "atanh": np.arctanh,
    "bessel_i0e": _special("i0e"),
    "bessel_i1e": _special("i1e"),
    "bitcast_convert_type": lambda x, new_dtype: x.view(new_dtype),
    "clamp": lambda lower, x, upper: np.minimum(np.maximum(x, lower), upper),
    "convert_element_type": _convert,
    "cospi": _cospi,
    "digamma": partial(log_gamma, 1),
    "div": _divide,
    "eq": np.equal,
    "erf": _special("erf"),
    "erf_inv": _special("erfinv"),
    "erfc": _special("erfc"),
    "fma": lambda a, b, c: a * b + c,
    "fmuladd": lambda a, b, c: a * b + c,
    "ge": np.greater_equal,
    "gt": np.greater,
    "integer_pow": power,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lgamma": partial(_by_table, formula=log_gamma, order=0),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": np.bitwise_or,
    "polygamma": _polygamma,
    "polynomial": _polynomial,
    "pow": _power,
    "rem": _remainder,
    "round": _round,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": choose,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": _shift_right_arithmetic,
    "shift_right_logical": _shift_right_logical,
    "sinpi": _sinpi,
    "special": _by_table,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
