"""Step through a recurrence that is not affine: in Python's own numbers, or for many series at once in NumPy.

Most filters forget their start, so a long series is cut into segments that run side by side from a guess. Each then
runs again from the end of the one before, until it meets its earlier path. So every state that is kept follows from
the one before it, to rounding; if the paths do not meet, the series is run whole. The derivatives are found later,
along the whole path, and rely on no forgetting.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import repeat

import numpy as np

from jaxmle.progress import checkpoint
from jaxmle.recurrence.graph import STEP, Formula, Scalar, ancestors, function_of, is_given
from jaxmle.recurrence.panels import Panel
from jaxmle.tracing.host.plan import CALL

# The work of one operation on Python's numbers, and of one on NumPy's arrays apart from their length.
IN_PYTHON, IN_NUMPY = 60, CALL // 2
# Steps in a segment, between two comparisons of paths, and in one call of the stepping function.
SEGMENT, BETWEEN_CHECKS, STRETCH = 192, 16, 256
# Paths have met when every state agrees to this relative difference.
MET = 2e-14

Stepper = Callable[..., list]  # from the feeds of each step, the states and the fixed feeds to all the updates in a row

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">"}
_FOR_ARRAYS = {name: f"{{0}} {sign} {{1}}" for name, sign in (_SIGNS | {"ge": ">="}).items()}
_FOR_ARRAYS |= {"neg": "-{0}", "square": "{0} * {0}", "stop_gradient": "{0}", "shadow": "{0}"}
_FOR_NUMBERS = _FOR_ARRAYS | {
    "select": "{2} if {0} else {1}",
    "real": "1.0 if {0} else 0.0",
    "and": "bool({0} and {1})",
    "or": "bool({0} or {1})",
    "not": "not {0}",
    "abs": "abs({0})",
    "is_finite": "{0} - {0} == 0",
}
_FOR_NUMBERS |= dict.fromkeys(["max", "reduce_max"], "{1} if {0} < {1} or {1} != {1} else {0}")
_FOR_NUMBERS |= dict.fromkeys(["min", "reduce_min"], "{1} if {0} > {1} or {1} != {1} else {0}")
_MATH: dict[str, Callable[..., float]] = {
    name: getattr(math, name)
    for name in ("atan", "cos", "erf", "erfc", "exp", "expm1", "log", "log1p", "pow", "sin", "sqrt", "tanh")
}
_MATH["logistic"] = lambda x: 1 / (1 + math.exp(-x))
_MATH["rsqrt"] = lambda x: 1 / math.sqrt(x)


class SteppedBlock:
    """States that are found a step at a time. All that does not depend on them, the *feeds*, is computed beforehand."""

    def __init__(self, states: Sequence[Scalar], updates: Sequence[Scalar]) -> None:
        self._states, self._updates, reached = states, updates, set(states)
        for node in ancestors(updates, is_given):
            if not reached.isdisjoint(node.operands):
                reached.add(node)
        # The second operand of a shadow only serves derivatives.
        needed = set(updates)
        for node in reversed(order := ancestors(updates, lambda node: node not in reached)):
            if node in needed and node in reached:
                needed.update(node.operands[: 1 if node.name == "shadow" else None])
        self._inner = [node for node in order if node in needed and node in reached and node.operands]
        feeds = [node for node in order if node in needed and node not in reached]
        self._by_step, self._fixed = [x for x in feeds if x.depends & STEP], [x for x in feeds if not x.depends & STEP]
        self.formula = Formula([*self._by_step, *self._fixed], is_given)
        self.is_steppable = not any(node.name == "table" or node.is_bits for node in needed)
        self._number_work = sum(
            IN_PYTHON if x.name in _FOR_NUMBERS or x.name in _MATH else 2 * CALL for x in self._inner
        )

    def find(self, panel: Panel) -> int:
        """Add the states to the panel, by the cheapest of three ways: in segments, across series, or one by one."""
        *lanes, steps = panel.shape
        count, size = math.prod(lanes), len(self._states)
        feeds = [
            np.zeros((*lanes, steps if x.depends & STEP else 1), bool if _is_truth(x) else float)
            for x in self.formula.outputs
        ]
        for pieces in panel.runs():
            for piece in pieces:
                for feed, values in zip(feeds, self.formula(panel.reader(piece)), strict=True):
                    feed[piece if feed.shape[-1] > 1 else piece[:2]] = values
        by_step = [x.reshape(count, steps) for x in feeds[: len(self._by_step)]]
        fixed = [x.reshape(count) for x in feeds[len(self._by_step) :]]
        found, lengths = np.zeros((size, count, steps + 1)), panel.steps.repeat(panel.series)
        in_python, in_numpy = int(lengths.sum()) * self._number_work, steps * self._array_work(count)
        is_done, work = self._in_segments(by_step, fixed, lengths, found, min(in_python, in_numpy) // 2)
        if not is_done and in_numpy < in_python:
            across = [np.ascontiguousarray(x.T) for x in by_step]
            found[:, :, 1:] = self._across(across, list(found[:, :, 0]), fixed, 0, steps).transpose(1, 2, 0)
            work += in_numpy
        elif not is_done:
            for k, length in enumerate(lengths):
                work += self._alone([x[k, :length] for x in by_step], [x[k] for x in fixed], found[:, k, : length + 1])
        panel.values.update(zip(self._states, found[:, :, :-1].reshape(size, *panel.shape), strict=True))
        return work + count * steps * (len(self.formula.inner) + 3 * size)

    def _array_work(self, lanes: int) -> int:
        return len(self._inner) * (IN_NUMPY + 2 * lanes)

    def _alone(self, by_step: list[np.ndarray], fixed: list[np.ndarray], found: np.ndarray) -> int:
        """Fill in one series' states, (states, steps + 1), and return the work. A fixed point ends the stepping."""
        size, steps = len(found), found.shape[1] - 1
        steady = max([0, *(np.flatnonzero(x != x[-1]).max(initial=-1) + 1 for x in by_step)])
        for first in range(0, steps, STRETCH):
            checkpoint()
            stop = min(steps, first + STRETCH)
            rows, others = [x[first:stop] for x in by_step], [*found[:, first], *fixed]
            try:
                updates = self._for_numbers(
                    _steps([x.tolist() for x in rows], stop - first), *(x.item() for x in others)
                )
            except (ArithmeticError, ValueError):  # Python raises where NumPy's numbers become infinite or NaN.
                updates = self._for_scalars(_steps(rows, stop - first), *others)
            found[:, first + 1 : stop + 1] = np.reshape(updates, (-1, size)).T
            if stop > steady and (found[:, stop] == found[:, stop - 1]).all():
                found[:, stop:] = found[:, stop, None]
                break
        return stop * self._number_work

    def _across(
        self, by_step: list[np.ndarray], states: list[np.ndarray], fixed: list[np.ndarray], first: int, stop: int
    ) -> np.ndarray:
        """The updates (steps, states, lanes) from step `first` to before `stop`, for feeds (steps, lanes)."""
        updates = np.empty((stop - first, len(states), len(states[0])))
        for start in range(first, stop, BETWEEN_CHECKS):
            checkpoint()
            end = min(stop, start + BETWEEN_CHECKS)
            results = self._for_arrays(_steps([x[start:end] for x in by_step], end - start), *states, *fixed)
            for row, result in zip(
                updates[start - first : end - first].reshape(len(results), -1), results, strict=True
            ):
                row[:] = result
            states = list(updates[end - first - 1])
        return updates

    def _in_segments(
        self, by_step: list[np.ndarray], fixed: list[np.ndarray], lengths: np.ndarray, found: np.ndarray, budget: int
    ) -> tuple[bool, int]:
        """Try to fill in the states (states, series, steps + 1) by segments. Return whether that held, and the work."""
        size, count, steps = len(found), len(lengths), found.shape[2] - 1
        segments = -(-steps // SEGMENT)
        each_step = self._array_work(count * segments)
        is_steady = all((x[:, SEGMENT:] == x[:, -1:]).all() for x in by_step)
        if (work := SEGMENT * each_step) * 1.25 > budget or (
            is_steady and count * IN_PYTHON < 4 * each_step / len(self._inner)
        ):
            return False, 0
        padded = (np.pad(x, ((0, 0), (0, -steps % SEGMENT)), "edge") for x in by_step)
        cut = [np.ascontiguousarray(x.reshape(-1, SEGMENT).T) for x in padded]
        guess = self._across([x.T for x in by_step], list(found[:, :, 0]), fixed, 0, 1)[0]
        fixed, begins = [x.repeat(segments) for x in fixed], np.tile(np.arange(segments) * SEGMENT, count)
        starts = np.where(begins > 0, guess.repeat(segments, 1), 0)
        path = self._across(cut, list(starts), fixed, 0, SEGMENT)
        is_joined = (begins > 0) & (begins < lengths.repeat(segments))
        while (is_apart := is_joined & ~_have_met(starts, ends := np.roll(path[-1], 1, 1))).any():
            starts = states = np.where(is_apart, ends, starts)
            for first in range(0, SEGMENT, BETWEEN_CHECKS):
                if (work := work + BETWEEN_CHECKS * each_step) > budget:
                    return False, work
                old, new = (
                    path[first : first + BETWEEN_CHECKS],
                    self._across(cut, list(states), fixed, first, first + BETWEEN_CHECKS),
                )
                has_met, states = _have_met(old[-1], new[-1]), new[-1]
                np.copyto(old, new, where=is_apart)
                if not (is_apart := is_apart & ~has_met).any():
                    break
        found[:, :, 1:] = path.transpose(1, 2, 0).reshape(size, count, -1)[:, :, :steps]
        return True, work

    @cached_property
    def _for_numbers(self) -> Stepper:
        return self._stepper(
            _FOR_NUMBERS, lambda x: _MATH.get(x.name) or partial(_on_numbers, function_of(x.name, x.detail))
        )

    @cached_property
    def _for_scalars(self) -> Stepper:
        return self._stepper(_FOR_NUMBERS, lambda x: function_of(x.name, x.detail))

    @cached_property
    def _for_arrays(self) -> Stepper:
        return self._stepper(_FOR_ARRAYS, lambda x: function_of(x.name, x.detail))

    def _stepper(self, templates: dict[str, str], function: Callable[[Scalar], Callable[..., object]]) -> Stepper:
        """Write the loop as Python source, since interpreting the nodes would take ten times as long.

        The source holds only the numbers of nodes and the `templates`. Any other operation calls its `function`.
        """

        def names(nodes: Iterable[Scalar]) -> str:
            return "".join(f"v{node.number}, " for node in nodes)

        lines = [f"def run(steps, {names([*self._states, *self._fixed])}):", "    updates = []"]
        lines.append(f"    for ({names(self._by_step)}) in steps:")
        namespace: dict[str, Callable[..., object]] = {}
        for node in self._inner:
            if node.name in templates:
                expression = templates[node.name].format(*(f"v{x.number}" for x in node.operands))
            else:
                namespace[f"f{node.number}"], expression = function(node), f"f{node.number}({names(node.operands)})"
            lines.append(f"        v{node.number} = {expression}")
        lines += [
            f"        updates += ({names(self._updates)})",
            f"        {names(self._states)} = {names(self._updates)}",
        ]
        exec("\n".join([*lines, "    return updates"]), namespace)
        return namespace["run"]  # type: ignore[return-value]


def _steps(feeds: Sequence[Iterable[object]], count: int) -> Iterable[tuple[object, ...]]:
    return zip(*feeds, strict=True) if feeds else repeat((), count)


def _on_numbers(function: Callable[..., np.ndarray], *numbers: float) -> float:
    return np.asarray(function(*map(np.float64, numbers))).item()


def _is_truth(node: Scalar) -> bool:
    return node.name in ("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or")


def _have_met(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For states (states, lanes), the lanes in which they all agree."""
    return ((abs(a - b) < MET * abs(b)) | (a == b) | (np.isnan(a) & np.isnan(b))).all(0)
