"""Linear hypotheses about named coefficients, from equations, weights or a matrix."""

import ast
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.problem.messages import nearest


def read_hypotheses(hypotheses: Any, names: Sequence[str]) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """Labels, a matrix L and values c, such that the hypotheses are `L @ coefficients = c`."""
    if isinstance(hypotheses, pd.DataFrame):
        labelled = [(label, row.dropna().to_dict()) for label, row in hypotheses.iterrows()]
    elif isinstance(hypotheses, Mapping) and not all(
        isinstance(v, int | float | np.number) for v in hypotheses.values()
    ):
        labelled = list(hypotheses.items())
    else:
        single = isinstance(hypotheses, str | Mapping | pd.Series) or all(
            np.isscalar(v) and not isinstance(v, str) for v in hypotheses
        )
        items = [hypotheses] if single else list(hypotheses)
        labelled = [(item if isinstance(item, str) else k, item) for k, item in enumerate(items)]
    if not labelled:
        raise ValueError("contrast needs at least one hypothesis.")
    forms = np.array([_affine_form(item, names) for _, item in labelled])
    for (label, _), form in zip(labelled, forms, strict=True):
        if not np.isfinite(form).all() or not form[:-1].any():
            raise ValueError(f"The hypothesis {label!r} must give finite weights to some coefficients.")
    return [label for label, _ in labelled], forms[:, :-1], 0.0 - forms[:, -1]


def _affine_form(item: Any, names: Sequence[str]) -> np.ndarray:
    """A weight per coefficient and then a constant, whose sum the hypothesis sets to zero."""
    if isinstance(item, str):
        return _equation(item, names)
    if isinstance(item, Mapping | pd.Series):
        return sum((weight * _equation(str(name), names) for name, weight in item.items()), np.zeros(len(names) + 1))
    if np.shape(item) != (len(names),):
        raise ValueError(f"A contrast needs a weight for each of the {len(names)} coefficients, not {np.shape(item)}.")
    return np.append(np.asarray(item, np.float64), 0.0)


def _equation(text: str, names: Sequence[str]) -> np.ndarray:
    """The affine form of an equation such as "a - 2 * b = 1". A missing right side is zero."""
    if text in names:
        return np.eye(1, len(names) + 1, names.index(text))[0]
    # Names such as `a[T.x-y]` are not code. Find them, longest first and however they are spaced.
    known = {spelling: k for k, name in enumerate(names) for spelling in _in_any_order(name)}
    known |= {name: k for k, name in enumerate(names)}
    longest_first = sorted(known, key=len, reverse=True)
    order = [known[name] for name in longest_first]
    spellings = (r"\s*".join(map(re.escape, re.findall(r"\w+|\S", name))) for name in longest_first)
    pattern = r"(?<![\w.:])`?(?:" + "|".join(f"({spelling})" for spelling in spellings) + r")`?(?![\w.:\[])"
    code = re.sub(pattern, lambda match: f" _{order[(match.lastindex or 0) - 1]} ", text)
    if unknown := re.search(r"(?<![\w.])(?!_\d+\b)[^\W\d]\S*", code):
        raise ValueError(f"There is no coefficient {unknown[0]!r} in {text!r}. {nearest(unknown[0], names)}")
    sides = re.split("==?", code)
    try:
        if len(sides) == 1:
            sides.append("0")
        left, right = (_evaluate(ast.parse(side.strip(), mode="eval").body, len(names)) for side in sides)
    except (SyntaxError, ValueError):
        raise ValueError(f"{text!r} is not one linear equation in the coefficients, such as 'a - 2 * b = 1'.") from None
    return left - right


def _in_any_order(name: str) -> Iterator[str]:
    """The spellings of an interaction of up to three variables."""
    parts = re.split(r":(?![^\[(]*[\])])", name)
    return map(":".join, itertools.permutations(parts)) if len(parts) <= 3 else iter([name])


def _evaluate(node: ast.expr, size: int) -> np.ndarray:
    """The affine form of an expression in which `_k` stands for coefficient k of `size`."""
    match node:
        case ast.Name(id=name):
            return np.eye(1, size + 1, int(name[1:]))[0]
        case ast.Constant(value=int() | float() as value):
            return np.append(np.zeros(size), value)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            return _evaluate(node.operand, size) * (-1 if isinstance(node.op, ast.USub) else 1)
        case ast.BinOp():
            left, right = _evaluate(node.left, size), _evaluate(node.right, size)
            if isinstance(node.op, ast.Add | ast.Sub):
                return left + right if isinstance(node.op, ast.Add) else left - right
            if isinstance(node.op, ast.Mult) and not left[:-1].any():
                return left[-1] * right
            if isinstance(node.op, ast.Mult) and not right[:-1].any():
                return left * right[-1]
            if isinstance(node.op, ast.Div) and right[-1] and not right[:-1].any():
                return left / right[-1]
    raise ValueError("not linear")
