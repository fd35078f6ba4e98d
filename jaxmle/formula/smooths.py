"""The terms `s(...)` and `te(...)` of a formula: their options, and their columns on the fitted rows or on new ones.

A smooth is a variable whose values are its *unpenalized* columns, such as a straight line, so the fixed design holds
those like any others. Its *penalized* columns get normal effects, whose variance is the inverse of their roughness.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.formula import splines
from jaxmle.formula.expression import Expression, split_arguments
from jaxmle.formula.functions import Levels, plain
from jaxmle.formula.grammar import Node
from jaxmle.formula.levels import factorize, locate, require_known
from jaxmle.formula.splines import Spline, monomials
from jaxmle.formula.table import Column
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.coded import require_room
from jaxmle.numerics.immutable import immutable
from jaxmle.running.workers import in_threads

SMOOTHS = ("s", "te")
MOST_PENALIZED = 2_000  # columns in one predictor
_FEWEST_KNOTS = {"tp": 3, "cr": 3, "cc": 4}
_PLATE_RANKS = {1: 10, 2: 30, 3: 110}
_RUN = 2**14  # rows that stay in the cache
_FEW_POINTS = 500
_STEP = 1e-5  # of the differences that give slopes, as a share of a variable's range

Columns = Mapping[str, Column]


class SmoothInputs(NamedTuple):
    """What a smooth reads on some rows."""

    x: np.ndarray  # (rows, variables)
    by: np.ndarray | None  # (rows, curves): what each curve is multiplied by


@immutable()
class SmoothBasis:
    """What the fitted rows decided about a smooth.

    The penalized columns are the `spline` at (x - centre) / unit, less its least-squares polynomial, times `scales`.
    So the coefficients of the unpenalized columns are the polynomial that lies closest to the curve.
    """

    centre: np.ndarray
    unit: np.ndarray
    spline: Spline
    means: np.ndarray  # of the monomials in x - centre
    trend: np.ndarray  # (monomials, functions): that polynomial, in (x - centre) / unit
    scales: np.ndarray  # (functions,)
    penalties: np.ndarray  # (margins, functions): an effect's precision is the sum of these, each over a variance


@immutable()
class Smooth(Expression):
    """A smooth function of some `arguments`. With a factor for `by` it has a *curve* for each level, and else one.

    `memory` keeps its `SmoothBasis` under its tree, and the levels of a factor under that factor's.
    """

    variables: tuple[Expression, ...] = field(default=(), kw_only=True)
    by: Expression | None = field(default=None, kw_only=True)
    sizes: tuple[int, ...] = field(default=(), kw_only=True)  # k, for each margin
    kinds: tuple[str, ...] = field(default=(), kw_only=True)  # bs, likewise
    knots: tuple[float, ...] = field(default=(), kw_only=True)

    @property
    def basis(self) -> SmoothBasis:
        return self.memory[self.tree]

    @property
    def levels(self) -> pd.Index | None:
        """The levels of `by` that have a curve, or None unless it is a factor."""
        return self.memory[self.by.tree][1] if self.by and self.by.tree in self.memory else None

    @property
    def is_centred(self) -> bool:
        """Whether it averages zero over the fitted rows. A curve that multiplies a number has a level of its own."""
        return self.by is None or self.levels is not None

    @property
    def curves(self) -> list[str]:
        return [self.name] if self.levels is None else [f"{self.name}[{level}]" for level in self.levels]

    @property
    def width(self) -> int:
        """The number of its penalized columns, which are listed curve by curve."""
        return len(self.curves) * len(self.basis.scales)

    @property
    def variance_names(self) -> list[str]:
        """For each curve, the name of its variance, or of one for each margin."""
        margins = [f"[{variable.name}]" for variable in self.variables] if len(self.sizes) > 1 else [""]
        return [curve + margin for curve in self.curves for margin in margins]

    def unpenalized_names(self, curve: str) -> list[str]:
        names = [variable.name for variable in self.variables]
        products = (":".join(np.repeat(names, row)) for row in self.basis.spline.powers[self.is_centred :])
        return [f"{curve}[{product or 'Intercept'}]" for product in products]

    def learning_calls(self, within: Node | None = None) -> list[Node]:
        return [self.tree]

    def evaluate(
        self, columns: Columns, rows: pd.Index, learning: bool, is_bound: bool = False
    ) -> dict[str, np.ndarray]:
        """The unpenalized columns, by name."""
        return self.unpenalized(self.inputs(columns, rows))

    def inputs(self, columns: Columns, rows: pd.Index, learning: bool = False) -> SmoothInputs:
        """Read the variables from a table's `columns`. `rows` and `learning` are as in `Expression.evaluate`."""
        values = [self._numbers(v, v.evaluate(columns, rows, learning)) for v in self.variables]
        x = np.array(values).T
        if self.by is None:
            return SmoothInputs(x, None)
        by = self.by.evaluate(columns, rows, learning)
        if learning and isinstance(by, Levels):  # The first level of an ordered factor is the reference.
            levels = factorize(by.values)[1]
            self.memory[self.by.tree] = levels, levels[int(bool(getattr(by.values.dtype, "ordered", False))) :]
        if self.levels is None:
            return SmoothInputs(x, self._numbers(self.by, by)[:, None])
        labels = by.values if isinstance(by, Levels) else pd.Series(self._numbers(self.by, by))
        every = self.memory[self.by.tree][0]
        codes = require_known(self.by.name, labels, locate(labels, every, self.by.name), every)
        require_room(len(codes), len(every))
        return SmoothInputs(x, 1.0 * (codes[:, None] == np.arange(len(every) - len(self.levels), len(every))))

    def unpenalized(self, inputs: SmoothInputs) -> dict[str, np.ndarray]:
        basis, columns = self.basis, dict[str, np.ndarray]()
        plain = monomials(inputs.x - basis.centre, basis.spline.powers[self.is_centred :]).T
        plain = plain - basis.means[1:, None] if self.is_centred else plain
        for k, curve in enumerate(self.curves):
            values = plain if inputs.by is None else plain * inputs.by[:, k]
            columns.update(zip(self.unpenalized_names(curve), values, strict=True))
        return columns

    def penalized(self, inputs: SmoothInputs) -> np.ndarray:
        """The penalized columns, in shape (width, rows)."""
        x = (inputs.x - self.basis.centre) / self.basis.unit
        return self._finished(_evaluated(self.basis.spline, x), x, inputs.by)

    def learn(self, columns: Columns, rows: pd.Index, weights: np.ndarray | None) -> np.ndarray:
        """Build the basis on the fitted rows, which count by their `weights`, and return the `penalized` columns."""
        inputs = self.inputs(columns, rows, learning=True)
        if self.tree in self.memory:  # Another predictor has it too.
            return self.penalized(inputs)
        shares = np.full(len(rows), 1 / len(rows)) if weights is None else weights / weights.sum()
        centre, unit = shares @ inputs.x, np.ptp(inputs.x, axis=0)
        if not unit.all():
            raise ValueError(f"In {self.name}, {self.variables[unit.argmin()].name} has only one value. Leave it out.")
        unit = unit if self.tree.value == "te" else np.full_like(unit, unit.max())
        x = (inputs.x - centre) / unit
        with _blas_threads(x):
            spline = self._spline(x, (np.array(self.knots) - centre[0]) / unit[0])
        require_width(self.name, len(self.curves) * spline.is_rough.sum(), len(rows))
        functions, polynomials = _evaluated(spline, x), monomials(x, spline.powers)
        weighted = polynomials.T * shares
        trend = np.linalg.lstsq(weighted @ polynomials, weighted @ functions.T, 1e-14)[0]
        means = weighted.sum(1) * np.prod(unit**spline.powers, 1)
        self.memory[self.tree] = SmoothBasis(centre, unit, spline, means, trend, np.ones(len(functions)), means)
        functions = self._finished(functions, x, None)

        # The columns get a mean square of 1, and each variance is that which its effects add to an average row.
        squares = np.array([shares @ np.square(function) for function in functions]).clip(1e-200)
        penalties = spline.roughness / squares
        is_alone = (penalties > 0) & ((penalties > 0).sum(0) == 1)
        penalties *= (is_alone / np.where(is_alone, penalties, 1.0)).sum(1, keepdims=True)
        size = 1.0 if self.is_centred or inputs.by is None else _root_mean_square(inputs.by[:, 0], shares)
        self.memory[self.tree] = replace(self.basis, scales=1 / np.sqrt(squares) / size, penalties=penalties)
        functions *= self.basis.scales[:, None]
        return _by_curve(functions, inputs.by)

    def slopes(
        self, columns: Columns, of_variable: Callable[[Expression], Mapping[Any, np.ndarray] | None], is_penalized: bool
    ) -> np.ndarray:
        """The slopes (columns, rows) of the penalized or the unpenalized columns, given those of each variable."""
        rows = pd.RangeIndex(len(columns[self.columns[0]].values))
        x, by = self.inputs(columns, rows)

        def at(inputs: SmoothInputs) -> np.ndarray:
            if is_penalized:
                return self.penalized(inputs)
            return np.reshape([*self.unpenalized(inputs).values()], (-1, len(rows)))

        total = 0 * at(SmoothInputs(x, by))
        for variable, step in zip(self.variables, np.diag(_STEP * self.basis.unit), strict=True):
            for slope in (of_variable(variable) or {}).values():
                total += slope * (at(SmoothInputs(x + step, by)) - at(SmoothInputs(x - step, by))) / (2 * step.sum())
        for slope in ((self.by and of_variable(self.by)) or {}).values():
            total += at(SmoothInputs(x, slope[:, None]))
        return total

    def _finished(self, functions: np.ndarray, x: np.ndarray, by: np.ndarray | None) -> np.ndarray:
        """Turn the spline's `functions` (functions, rows) at `x` into the penalized columns. They are overwritten."""
        basis = self.basis
        for rows in _runs(len(x)):
            functions[:, rows] -= basis.trend.T @ monomials(x[rows], basis.spline.powers).T
            functions[:, rows] *= basis.scales[:, None]
        return _by_curve(functions, by)

    def _numbers(self, variable: Expression, value: Levels | dict[str, np.ndarray]) -> np.ndarray:
        if isinstance(value, Levels) or len(value) != 1:
            raise ValueError(
                f"In {self.name}, {variable.name} must be one column of numbers. For a curve at each level of a "
                "factor g, write g + s(x, by=g); for its random effects, (1 | g)."
            )
        return next(iter(value.values()))

    def _spline(self, x: np.ndarray, knots: np.ndarray) -> Spline:
        """The spline for the standardized points `x`, with any `knots` that the user gave, in the same units."""
        margins = []
        for k, (size, kind) in enumerate(zip(self.sizes, self.kinds, strict=True)):
            points = _distinct(x if self.tree.value == "s" else x[:, k : k + 1])
            if len(points) < size:
                names = " and ".join(
                    v.name for v in (self.variables if self.tree.value == "s" else [self.variables[k]])
                )
                is_enough = len(points) >= max(_FEWEST_KNOTS[kind], len(splines.plate_powers(points.shape[1])) + 1)
                advice = f"Lower k to at most {len(points)}" if is_enough else "Use a line or a factor instead"
                raise ValueError(
                    f"{self.name} needs k = {size} distinct values of {names}, but the data have {len(points)}. "
                    f"{advice}."
                )
            if kind == "tp" and self.tree.value == "s":
                return splines.thin_plate(points, size)
            if kind == "tp":
                margins.append(splines.plate_margin(points, size))
                continue
            if len(knots) == 2:
                if points[0, 0] < knots[0] - 1e-12 or points[-1, 0] > knots[1] + 1e-12:
                    raise ValueError(f"In {self.name}, the data must lie between the two ends that knots= gives.")
                points = _distinct(np.r_[knots, points[:, 0]][:, None])
            quantiles = np.interp(np.linspace(0, len(points) - 1, size), np.arange(len(points)), points[:, 0])
            margins.append(splines.cubic(knots if len(knots) > 2 else quantiles, kind == "cc"))
        return splines.tensor_product(margins)


def read_smooth(node: Node, variable: Callable[[Node], Expression]) -> Smooth:
    """Read a call of `s` or `te`. `variable` resolves an expression against the table."""
    arguments, options = split_arguments(node)
    if unknown := options.keys() - {"k", "bs", "by", "knots"}:
        raise ValueError(f"{node.source} has no option {min(unknown)}=. A smooth takes k, bs, by and knots.")
    variables, is_tensor = tuple(map(variable, arguments)), node.value == "te"
    if not 0 < len(set(variables)) == len(variables) <= 3 + is_tensor or not all(v.columns for v in variables):
        raise ValueError(f"{node.source} takes 1 to {3 + is_tensor} different variables. Options go by name, as k=20.")
    count, by = len(variables) if is_tensor else 1, variable(options["by"]) if "by" in options else None

    def option(name: str, default: Any) -> list[Any]:
        if name not in options:
            return np.ravel(default).tolist()
        if (expression := variable(options[name])).columns:
            raise ValueError(f"In {node.source}, {name} must be a constant.")
        with expression.naming_errors():
            return np.ravel(plain(expression.value(expression.tree, {}))).tolist()

    knots, kinds = option("knots", []), option("bs", "cr" if is_tensor else "tp")
    sizes = option("k", len(knots) if len(knots) > 2 else 5 if is_tensor else _PLATE_RANKS[len(variables)])
    if not {len(kinds), len(sizes)} <= {1, count}:
        raise ValueError(f"In {node.source}, k and bs each take one value{', or one for each variable' * is_tensor}.")
    kinds, sizes = kinds * (count // len(kinds)), sizes * (count // len(sizes))
    for kind, size in zip(kinds, sizes, strict=True):
        if kind not in _FEWEST_KNOTS:
            advice = " For random effects, write (1 | g)." * (kind == "re")
            raise ValueError(f"In {node.source}, bs must be 'tp', 'cr' or 'cc', not {kind!r}.{advice}")
        if kind != "tp" and count < len(variables):
            raise ValueError(f"In {node.source}, bs={kind!r} is for one variable. For several, use te(...).")
        least = max(_FEWEST_KNOTS[kind], len(splines.plate_powers(len(variables) // count)) + 1)
        if isinstance(size, str) or size % 1 or not least <= size <= MOST_PENALIZED:
            raise ValueError(f"In {node.source}, k must be a whole number from {least} to {MOST_PENALIZED:,}.")
    require_width(node.source, int(np.prod(sizes)) - 2, 0)
    is_sorted = not any(isinstance(knot, str) for knot in knots) and (np.diff(knots) > 0).all()
    if knots and not (len(variables) == 1 and kinds != ["tp"] and len(knots) in (2, *sizes) and is_sorted):
        raise ValueError(
            f"In {node.source}, knots= goes with one variable and bs='cr' or 'cc'. It takes the two ends, or all k "
            "knots, in increasing order."
        )
    name = f"{node.value}({', '.join(v.name for v in variables)})" + (f":{by.name}" if by else "")
    columns = tuple(dict.fromkeys(column for v in (*variables, by) if v for column in v.columns))
    fields: dict[str, Any] = {"sizes": tuple(map(int, sizes)), "kinds": tuple(kinds), "knots": tuple(knots)}
    return Smooth(name, columns, node, variables=variables, by=by, **fields)


def require_width(name: str, width: int, nrows: int) -> None:
    """Refuse so many penalized columns, if they pass the limit or would not fit in memory."""
    if width > MOST_PENALIZED:
        raise ValueError(
            f"{name} would have {width:,} penalized columns, and the limit is {MOST_PENALIZED:,}. Lower k."
        )
    require_room(nrows, width)


def _evaluated(spline: Spline, x: np.ndarray) -> np.ndarray:
    """The spline's functions at `x`, in shape (functions, rows)."""
    functions = np.empty((spline.is_rough.sum(), len(x)))

    def write(rows: slice) -> None:
        functions[:, rows] = spline(x[rows]).T

    with _blas_threads(x):
        list(in_threads(write, _runs(len(x))))
    return functions


def _blas_threads(x: np.ndarray) -> AbstractContextManager[None]:
    """A spline's matrices are too narrow to gain from BLAS's threads. On few points, it starts none."""
    return blas_threads(0, x.size <= _FEW_POINTS)


def _by_curve(functions: np.ndarray, by: np.ndarray | None) -> np.ndarray:
    return functions if by is None else (by.T[:, None] * functions).reshape(by.shape[1] * len(functions), len(by))


def _runs(count: int) -> Sequence[slice]:
    return [slice(first, first + _RUN) for first in range(0, count, _RUN)]


def _distinct(x: np.ndarray) -> np.ndarray:
    """The distinct rows of standardized points, sorted. Those that differ only by rounding count once."""
    points = np.sort(x, axis=0) if x.shape[1] == 1 else x[np.lexsort(x.round(12).T[::-1])]
    return points[np.r_[True, (abs(np.diff(points, axis=0)) > 1e-12).any(1)]]


def _root_mean_square(values: np.ndarray, shares: np.ndarray) -> float:
    largest = abs(values).max()
    return float(largest * np.sqrt(shares @ np.square(values / largest))) if largest else 1.0
