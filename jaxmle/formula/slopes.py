"""Exact derivatives of a formula's variables in one column, by the chain rule.

A slope is an array, a dict of them for several columns, or None where the column has no smooth effect. A step, a test
and a level have none. At the kink of `abs`, `pmin`, `pmax` or a spline, the slope is the one as the column increases.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import special

from jaxmle.formula import curves
from jaxmle.formula.expression import Expression, split_arguments
from jaxmle.formula.functions import LEARNERS, SUMMARIES, Truth, has_levels, numbers, plain
from jaxmle.formula.grammar import Node
from jaxmle.formula.smooths import Smooth
from jaxmle.formula.table import Column

Slope = Any

# R's names and the operators, as NumPy's.
_SYNONYMS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "^": "power", "%%": "remainder"}
_SYNONYMS |= {"pmin": "minimum", "pmax": "maximum", "ifelse": "where", "abs": "absolute", "fabs": "absolute"}
_SYNONYMS |= {"I": "positive", "as.numeric": "positive", "conjugate": "positive", "float_power": "power"}
_STEPS = {"%/%", "floor_divide", "floor", "ceil", "ceiling", "rint", "trunc", "round", "around", "sign", "spacing"}
_STEPS |= {"heaviside"}


# Each function's derivative in each of its arguments.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda x, y=0.0: (1.0, 1.0),
    "subtract": lambda x, y=None: (-1.0,) if y is None else (1.0, -1.0),
    "multiply": lambda x, y: (y, x),
    "divide": lambda x, y: (1 / y, -x / y**2),
    "power": lambda x, y: (np.where(y == 0, 0.0, y * x ** (y - 1)), np.where(x == 0, 0.0, x**y * np.log(x))),
    "remainder": lambda x, y: (1.0, -np.floor_divide(x, y)),
    "fmod": lambda x, y: (1.0, -np.round((x - np.fmod(x, y)) / y)),
    "hypot": lambda x, y: (x / np.hypot(x, y), y / np.hypot(x, y)),
    "arctan2": lambda y, x: (x / (x**2 + y**2), -y / (x**2 + y**2)),
    "logaddexp": lambda x, y: (1 / (1 + np.exp(y - x)), 1 / (1 + np.exp(x - y))),
    "logaddexp2": lambda x, y: (1 / (1 + np.exp2(y - x)), 1 / (1 + np.exp2(x - y))),
    "nextafter": lambda x, y: (1.0, 0.0),
    "log": lambda x, base=np.e: (1 / (x * np.log(base)), -np.log(x) / (base * np.log(base) ** 2)),
    "log2": lambda x: (1 / (x * np.log(2)),),
    "log10": lambda x: (1 / (x * np.log(10)),),
    "log1p": lambda x: (1 / (1 + x),),
    "logit": lambda x: (1 / (x * (1 - x)),),
    **dict.fromkeys(("exp", "expm1"), lambda x: (np.exp(x),)),
    "exp2": lambda x: (np.exp2(x) * np.log(2),),
    "negative": lambda x: (-1.0,),
    "reciprocal": lambda x: (-1 / x**2,),
    "square": lambda x: (2 * x,),
    "sqrt": lambda x: (0.5 / np.sqrt(x),),
    "cbrt": lambda x: (1 / (3 * np.cbrt(x) ** 2),),
    "sin": lambda x: (np.cos(x),),
    "cos": lambda x: (-np.sin(x),),
    "tan": lambda x: (np.cos(x) ** -2,),
    "sinh": lambda x: (np.cosh(x),),
    "cosh": lambda x: (np.sinh(x),),
    "tanh": lambda x: (np.cosh(x) ** -2,),
    "arcsin": lambda x: (((1 - x) * (1 + x)) ** -0.5,),
    "arccos": lambda x: (-(((1 - x) * (1 + x)) ** -0.5),),
    "arctan": lambda x: (1 / (1 + x**2),),
    "arcsinh": lambda x: (1 / np.hypot(1, x),),
    "arccosh": lambda x: (((x - 1) * (x + 1)) ** -0.5,),
    "arctanh": lambda x: (1 / ((1 - x) * (1 + x)),),
    "sinc": lambda x: (-np.pi * np.sign(x) * special.spherical_jn(1, np.pi * abs(x)),),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: (np.pi / 180,)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: (180 / np.pi,)),
}


def slopes_of(variable: Expression, columns: Mapping[str, Column], name: str) -> dict[Any, np.ndarray] | None:
    """The derivative of each of a fitted variable's columns in the column `name`, which counts days if it has times."""
    if isinstance(variable, Smooth):
        return dict(enumerate(variable.slopes(columns, lambda inner: slopes_of(inner, columns, name), False)))
    with variable.naming_errors():
        slope = _slope(variable, variable.tree, columns, name)
    if slope is None:
        return None
    values = columns[name].values
    named = slope if isinstance(slope, dict) else {None: slope}
    named = {label: np.broadcast_to(column, len(values)) for label, column in named.items()}
    if not (is_finite := np.isfinite(list(named.values())).all(0)).all():
        raise ValueError(
            f"{variable.name} has no finite slope where {name} = {values.iloc[is_finite.argmin()]:g}. "
            "Choose another value with at=."
        )
    return named


def _slope(variable: Expression, node: Node, columns: Mapping[str, Column], name: str) -> Slope:
    """The derivative of the subtree at `node` in the column `name`."""
    if node.kind == "name":
        return 1.0 if node.value == name else None
    if node.kind == "constant" or node.value in SUMMARIES:
        return None
    positional, named = split_arguments(node)
    arg_slopes = {key: _slope(variable, arg, columns, name) for key, arg in [*enumerate(positional), *named.items()]}
    if all(inner is None for inner in arg_slopes.values()):
        return None
    value, function = variable.value(node, columns), _numpy_name(node.value)
    if isinstance(value, Truth) or has_levels(value) or function in _STEPS:
        return None
    if function == "positive":
        return arg_slopes[0]
    args, options = variable.arguments(node, columns)
    if node.value in LEARNERS:
        slope = _curve_slope(node.value, variable.memory[node], value, *map(plain, args), **options)
        if isinstance(slope, dict):
            return {label: column * arg_slopes[0] for label, column in slope.items()}
        return slope * arg_slopes[0]
    arg_slopes = {key: np.asarray(0.0 if inner is None else inner) for key, inner in arg_slopes.items()}
    if function in ("{", "cbind"):
        return arg_slopes
    if function == "interp":
        return _interp_slope(
            arg_slopes[0], *map(plain, args), **{key: plain(option) for key, option in options.items()}
        )
    if function == "clip":
        return _clip_slope(value, dict(enumerate(args)) | options, arg_slopes)
    return _elementwise_slope(function, value, list(map(numbers, args)), list(arg_slopes.values()))


def _numpy_name(function: str) -> str:
    name = getattr(np, function[3:]).__name__ if function.startswith("np.") else function
    return _SYNONYMS.get(name, name)


def _elementwise_slope(function: str, value: np.ndarray, x: list[np.ndarray], dx: list[np.ndarray]) -> Slope:
    """The slope of an elementwise function that has this `value` at the arguments `x`, whose slopes are `dx`."""
    if function == "where":
        return np.where(x[0] != 0, dx[1], dx[2])
    if function in ("absolute", "copysign"):
        return np.where(x[0] == 0, abs(dx[0]), np.sign(x[0]) * dx[0]) * np.copysign(1.0, value)
    if function in ("maximum", "fmax", "minimum", "fmin"):
        return _extreme_slope(1 if "max" in function else -1, value, list(zip(x, dx, strict=True)))
    # An argument that stands still adds nothing, even where its partial derivative is undefined.
    partials = _PARTIALS[function](*x)
    return sum(np.where(slope == 0, 0.0, partial * slope) for partial, slope in zip(partials, dx, strict=False))


def _clip_slope(value: np.ndarray, given: Mapping[Any, Any], arg_slopes: Mapping[Any, np.ndarray]) -> np.ndarray:
    """The slope of `np.clip`, as a maximum and then a minimum. Both mappings go by position or keyword."""
    lower, upper = (
        [(numbers(given[key]), arg_slopes[key]) for key in keys if given.get(key) is not None]
        for keys in ((0, 1, "a_min", "min"), (2, "a_max", "max"))
    )
    raised = np.max(np.broadcast_arrays(*(x for x, _ in lower)), 0)
    return _extreme_slope(-1, value, [(raised, _extreme_slope(1, raised, lower)), *upper])


def _extreme_slope(sign: int, value: np.ndarray, candidates: list[tuple[Any, Any]]) -> np.ndarray:
    """The slope of the maximum of (value, slope) `candidates`, or with a `sign` of -1 of their minimum.

    Among ties, the steepest in that direction decides.
    """
    return sign * np.max([np.where(x == value, sign * slope, -np.inf) for x, slope in candidates], 0)


def _interp_slope(
    dx: np.ndarray, x: np.ndarray, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> np.ndarray:
    """The slope of `np.interp` at `x`, on the piece that `x` enters when it moves by `dx`."""
    if period is not None:
        x, xp = x % abs(period), np.mod(xp, abs(period))
        xp, fp = np.sort(xp), np.asarray(fp)[np.argsort(xp)]
        xp, fp = np.r_[xp[-1] - abs(period), xp, xp[0] + abs(period)], np.r_[fp[-1], fp, fp[0]]
    piece = np.where(dx < 0, np.searchsorted(xp, x, "left"), np.searchsorted(xp, x, "right"))
    return np.r_[0.0, np.diff(fp) / np.diff(xp), 0.0][piece] * dx


def _curve_slope(
    function: str, state: curves.LearnedState, value: Any, x: np.ndarray, *args: Any, **options: Any
) -> Slope:
    """The derivative of a scale, polynomial or spline in its argument `x`, with the labels of its `value`."""
    from scipy.interpolate import BSpline, CubicSpline

    if "unit" in state:
        return 1 / state["unit"]
    if function == "poly":
        return dict(zip(value, _polynomial_slopes(state, x, value), strict=True))
    knots = np.asarray(state["knots"])
    inside = np.clip(x, knots[0], knots[-1])
    if function == "ns":
        slopes = BSpline(knots, state["coefficients"], 3)(inside, 1)
    elif function == "bs":
        degree = int((knots == knots[0]).sum()) - 1
        slopes = BSpline(knots, np.eye(len(knots) - degree - 1)[:, list(value)], degree)(x, 1)
    else:  # A cubic spline with natural or periodic ends is fixed by its values at the knots.
        at_knots = np.column_stack(list(LEARNERS[function](state, knots, *args, **options).values()))
        if function == "cc":
            slopes = CubicSpline(knots, np.vstack([at_knots[:-1], at_knots[0]]), bc_type="periodic")(x, 1)
        else:
            slopes = CubicSpline(knots, at_knots, bc_type="natural")(inside, 1)
    if options.get("extrapolation") in ("clip", "zero"):
        slopes = slopes * (x == inside)[:, None]
    return dict(zip(value, slopes.T, strict=True))


def _polynomial_slopes(state: curves.LearnedState, x: np.ndarray, value: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    """The derivatives of `poly`'s columns: of raw powers, or else by differentiating the three-term recurrence."""
    if not state:
        return [(k + 1) * x**k for k in range(len(value))]
    a, b = state["recurrence"]
    columns, slopes = [1 / b[0], *value.values()], [0 * x, 0 * x]
    for k in range(len(value)):
        slopes.append((columns[k] + (x - a[k]) * slopes[-1] - b[k] * slopes[-2]) / b[k + 1])
    return slopes[2:]
