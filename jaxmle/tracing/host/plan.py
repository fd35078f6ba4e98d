"""A list of NumPy calls on numbered values, and what running it costs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from jaxmle.numerics.immutable import immutable

# Work is counted in arithmetic operations on one number, of which a core does about three in a nanosecond.
# A call from Python costs this many.
CALL = 3000
# Numbers in a typical array of all lanes together: few enough for a core's cache, and enough to hide the calls.
LANE_NUMBERS = 2**15
# An array of up to this many numbers in one lane counts as small.
NARROW = 16


class HostStep(NamedTuple):
    """One call in a plan, with the numbers of the values that it reads and writes, and its cost."""

    function: Callable[..., Any]  # returns a list, unless there is one output
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    size: int = 1  # of its largest result, in one lane
    work: int = 0  # in one lane
    calls: int = 1  # from Python
    operations: int = 1  # how many a compiler would have to compile
    in_blas: int = 0  # the part of its work that no compiler would save


@immutable()
class HostPlan:
    """A function as a list of NumPy calls on numbered values.

    It takes and returns arrays with a last axis of *lanes*: independent evaluations, such as datasets or rows.
    """

    steps: Sequence[HostStep]
    inputs: Sequence[int]
    outputs: Sequence[int]
    constants: dict[int, np.ndarray]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        values = self.constants.copy()
        values.update(zip(self.inputs, inputs, strict=True))
        for function, read, output, dead in self._schedule:
            if type(output) is int:
                values[output] = function(*read(values))
            else:
                values.update(zip(output, function(*read(values)), strict=True))
            for k in dead:
                del values[k]
        return [values[k] for k in self.outputs]

    def cost(self, lanes: int = 1) -> int:
        """The work of running this many lanes, with the overhead of Python's calls."""
        return self.work * lanes + CALL * self.calls * -(-lanes // self.lanes)

    @cached_property
    def work(self) -> int:
        return sum(step.work for step in self.steps)

    @cached_property
    def calls(self) -> int:
        return sum(step.calls for step in self.steps)

    @cached_property
    def read(self) -> set[int]:
        """The values that some step reads."""
        return {k for step in self.steps for k in step.inputs}

    @cached_property
    def operations(self) -> int:
        return sum(step.operations for step in self.steps)

    @cached_property
    def size(self) -> int:
        """The numbers in the largest array of one lane."""
        return max([1, *(step.size for step in self.steps)])

    @cached_property
    def lanes(self) -> int:
        """How many lanes to run at once. A few wide arrays may leave the cache, if the many narrow ones need that."""
        typical = sum(step.size for step in self.steps) // max(1, len(self.steps))
        return max(1, LANE_NUMBERS // max(1, typical, self.size // 16))

    def downstream(self, sources: Iterable[int]) -> set[int]:
        reached = set(sources)
        for step in self.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return reached

    def part(self, given: Sequence[int], outputs: Sequence[int]) -> "HostPlan":
        """The plan that computes `outputs` from `given`, which may be any of the values."""
        needed, known, steps = set(outputs), set(given), []
        for step in reversed(self.steps):
            if any(k in needed and k not in known for k in step.outputs):
                steps.append(step)
                needed.update(step.inputs)
        return HostPlan(steps[::-1], given, outputs, {k: x for k, x in self.constants.items() if k in needed})

    def split(self, moving: Sequence[int]) -> tuple["HostPlan", "HostPlan"]:
        """Split into the work that does not depend on the inputs `moving`, and the rest.

        The second plan takes the inputs `moving`, and then the results of the first.
        """
        return self._split(self.downstream(moving), moving)

    @cached_property
    def narrow_start(self) -> tuple["HostPlan", "HostPlan"]:
        """The steps on small arrays that come first, which suit any number of lanes; and the rest, on their results."""
        return self._split(self.downstream(k for step in self.steps if step.size > NARROW for k in step.outputs), ())

    def _split(self, late: set[int], moving: Sequence[int]) -> tuple["HostPlan", "HostPlan"]:
        used = {k for step in self.steps if step.outputs[0] in late for k in step.inputs} | set(self.outputs)
        early = sorted(used - late - self.constants.keys())
        others = [k for k in self.inputs if k not in late]
        return self.part(others, early), self.part([*moving, *early], self.outputs)

    def folded(self, largest: int) -> "HostPlan":
        """The same plan with what depends on no input computed now, if that takes at most `largest` numbers."""
        constants, steps = dict(self.constants), []
        for step in self.steps:
            if step.size <= largest and step.calls < 100 and all(k in constants for k in step.inputs):
                results = step.function(*(constants[k] for k in step.inputs))
                constants.update(zip(step.outputs, results if len(step.outputs) > 1 else [results], strict=True))
            else:
                steps.append(step)
        return replace(self, steps=steps, constants=constants).part(self.inputs, self.outputs)

    @cached_property
    def _schedule(self) -> list[tuple[Any, ...]]:
        """Each step with the values to drop after it, so that the next arrays take their place in the cache."""
        schedule, alive = [], {*self.outputs, *self.constants, *self.inputs}
        for function, inputs, outputs, *_ in reversed(self.steps):
            dead = tuple({*inputs, *outputs} - alive)
            alive.update(inputs)
            schedule.append((function, _reader(inputs), outputs[0] if len(outputs) == 1 else outputs, dead))
        return schedule[::-1]


def _reader(keys: tuple[int, ...]) -> Callable[[dict[int, Any]], Any]:
    if len(keys) == 1:
        (key,) = keys
        return lambda values: (values[key],)
    return itemgetter(*keys) if keys else lambda _: ()
