"""Evaluate one function for any members of a batch, such as the datasets of `fit_many`.

Members are evaluated side by side, each in one *lane*: a position along the last axis of every array. The function runs
in NumPy until compiling would have paid, and then compiled for a fixed number of lanes.
"""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import jax
import numpy as np

from jaxmle.policy import policy
from jaxmle.progress import checkpoint
from jaxmle.tracing.compiled import USUAL_EVALUATIONS, Compiled
from jaxmle.tracing.kernel import Allowance, Kernel, account_of
from jaxmle.tracing.tuning import run_tuned, without_wrappers
from jaxmle.tracing.xla import MOST_PROGRAMS, Executable

# NumPy's inner loops run along a dataset's longest axis if that has this length, and otherwise across the lanes.
LONG_AXIS = 128
# The work of gathering one number of the members' data for a compiled call. NumPy reads them where they lie.
COPYING = 4
# The lanes of a second program, for the few members that go on long after the others.
FEW_LANES = 16

_choosing = threading.Lock()
_numpy_threads = threading.Semaphore(2)  # More would only compete for Python's lock.


class Batch:
    """Evaluates `function(*first, last)` for chosen members of a batch.

    `last` is a pytree of arrays that stay the same from call to call. `mapped` has a flag for each, which is true if
    its first axis runs over the members. `calls` is the number of calls to expect.
    """

    def __init__(
        self, function: Compiled, last: Any, mapped: Any, device: Any = None, calls: int = USUAL_EVALUATIONS
    ) -> None:
        self._function, self._device, self._calls = function, device, calls
        self._arrays, self._structure = jax.tree.flatten(last)
        self._mapped = jax.tree.leaves(mapped)
        self._arrays = [np.asarray(x) if flag else x for x, flag in zip(self._arrays, self._mapped, strict=True)]
        self._kernel: Kernel | None = None
        self._prepared: list[np.ndarray] | None = None
        self._compiled: tuple[int, bool, Executable] | None = None
        self._idle_work = self.work_in_numpy = 0

    def __call__(self, members: np.ndarray, *first: Any) -> Any:
        """Evaluate the members with these numbers. `first` and the results have a last axis that runs over them."""
        moving, count = jax.tree.leaves(first), len(members)
        if self._kernel is None:
            pairs = zip(self._arrays, self._mapped, strict=True)
            last = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) if flag else x for x, flag in pairs]
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), first)
            self._kernel = self._function.kernel(*types, jax.tree.unflatten(self._structure, last))
            self._allowance = Allowance(
                self._kernel, unsaved=COPYING * sum(x.size for x in compress(last, self._mapped))
            )
            if self._allowance.is_left:
                self._allowance.covers(self._kernel.split(range(len(moving)))[1], count, self._calls)
        kernel, results = self._kernel, None
        if self._allowance.is_left:
            plan = kernel.split(range(len(moving)))[1]
            self.work_in_numpy += plan.cost(count)
            with _numpy_threads:
                results = self._allowance.run(plan, count, partial(self._in_numpy, kernel, members, moving))
        return kernel.structure.unflatten(self._in_xla(kernel, members, moving) if results is None else results)

    def _in_numpy(self, kernel: Kernel, members: np.ndarray, moving: list[np.ndarray]) -> list[np.ndarray]:
        """Run the steps on small arrays for all the members at once, and the rest a few lanes at a time."""
        prepare, evaluate = kernel.split(range(len(moving)))
        if self._prepared is None:
            arrays = zip(self._arrays, self._mapped, kernel.inputs[len(moving) :], strict=True)
            typed = [(np.asarray(x, kind.dtype), flag) for x, flag, kind in arrays]
            longest = max((n for x, flag in typed if flag for n in x.shape[1:]), default=1)
            is_across = longest < min(LONG_AXIS, evaluate.lanes)
            self._prepared = prepare(*(_laid_out(x, is_across) if flag else x[..., None] for x, flag in typed))
        start, rest = evaluate.narrow_start
        results = _empty_results(kernel, len(members))
        prepared = dict(zip(prepare.outputs, self._prepared, strict=True))
        # A wide array stays where it is until its lanes are run.
        narrow = {k: _of_members(x, members) for k, x in prepared.items() if k in start.read}
        values = dict(zip(start.outputs, start(*moving, *(narrow.get(k, x) for k, x in prepared.items())), strict=True))
        passes = -(-len(members) // rest.lanes)
        for lanes in _stretches(len(members), -(-len(members) // max(1, passes))):
            parts = []
            for k, x in values.items():
                if k in prepared:
                    parts.append(_of_members(prepared[k], members[lanes]))
                else:
                    parts.append(x[..., lanes] if x.shape[-1] > 1 else x)
            for whole, part in zip(results, rest(*parts), strict=True):
                whole[..., lanes] = part
        return results

    def _in_xla(self, kernel: Kernel, members: np.ndarray, moving: list[np.ndarray]) -> list[np.ndarray]:
        """Run the compiled program, which has a fixed width. The last member fills any lanes left over."""
        is_first = self._compiled is None
        self._compiled = width, is_resident, executable = self._compiled or self._send(
            kernel, len(moving), len(members)
        )
        if len(members) <= 2 * FEW_LANES <= width // 4 and kernel.plan is not None and not is_resident:
            # A narrower program is compiled once idle lanes have cost as much, or if these few wore out the allowance.
            cost, price = kernel.plan.cost(width), policy().compiling_cost(kernel.plan.operations)
            lost = price if is_first and self.work_in_numpy else cost - policy().saving(cost)
            account, self._idle_work = account_of(kernel, "idle lanes"), self._idle_work + lost
            width = FEW_LANES if account.settled + self._idle_work >= price else width
            account.spent += lost
        results = _empty_results(kernel, len(members))
        for lanes in _stretches(len(members), width):
            places = np.minimum(np.arange(lanes.start, lanes.start + width), lanes.stop - 1)
            pairs = zip(self._arrays, self._mapped, strict=True)
            data = [x.take(members[places], 0) if flag and not is_resident else x for x, flag in pairs]
            chosen = members[places] if is_resident else None
            parts = executable(self._true, chosen, *(x.take(places, -1) for x in moving), *data)
            for whole, part in zip(results, parts, strict=True):
                whole[..., lanes] = np.asarray(part)[..., : lanes.stop - lanes.start]
        return results

    def _send(self, kernel: Kernel, moving: int, count: int) -> tuple[int, bool, Executable]:
        """Put the data on the device. Return the lanes in a call, whether the members' data are there, and the program.

        An accelerator keeps all the data and picks its lanes itself. A CPU is handed them, so that one program serves
        batches of every size.
        """
        device, is_resident = self._device or policy().devices()[0], policy().is_accelerated()
        pairs = list(zip(self._arrays, self._mapped, strict=True))
        self._arrays = [x if flag and not is_resident else jax.device_put(x, device) for x, flag in pairs]
        self._true, self._prepared = jax.device_put(np.True_, device), None
        with _choosing:  # Or each thread would compile its own.
            largest, executable = _across_lanes(kernel, moving, tuple(self._mapped))
        width = policy().call_lanes(largest)
        if is_resident:
            width = min(width, next((len(x) for x, flag in pairs if flag), count))
        return width, is_resident, executable


@lru_cache(MOST_PROGRAMS)
def _across_lanes(kernel: Kernel, moving: int, mapped: Sequence[bool]) -> tuple[int, Executable]:
    """Return the numbers in one lane's widest array, and the program for all lanes, which may pick `chosen` members."""
    program, constants = without_wrappers(kernel.closed)
    largest = max(slot.size for slot in program.slots)
    axes = None, *[-1] * moving, *(0 if flag else None for flag in mapped)
    in_lanes = jax.vmap(lambda opaque_true, *values: run_tuned(program, [*values, *constants], opaque_true), axes, -1)

    def batched(opaque_true: Any, chosen: Any, *values: Any) -> Any:
        pairs = zip(values, axes[1:], strict=True)
        return in_lanes(opaque_true, *(x[chosen] if axis == 0 and chosen is not None else x for x, axis in pairs))

    return largest, Executable(batched, kernel.name, is_hot=kernel.plan is not None)


def _empty_results(kernel: Kernel, count: int) -> list[np.ndarray]:
    return [np.empty((*kind.shape, count), kind.dtype) for kind in kernel.outputs]


def _stretches(count: int, width: int) -> Iterator[slice]:
    """Cut `count` lanes into slices of at most `width`, and allow an interruption before each."""
    for first in range(0, count, max(1, width)):
        checkpoint()
        yield slice(first, min(first + width, count))


def _laid_out(x: np.ndarray, is_across: bool) -> np.ndarray:
    """Move the members from the first axis to the last. They are adjacent in memory if `is_across`."""
    x, lanes = np.moveaxis(x, 0, -1), x.ndim - 1
    order = sorted(range(lanes), key=lambda axis: x.shape[axis] if x.shape[axis] < 16 else np.inf)
    order = [*order, lanes] if is_across else [lanes, *order]
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order).tolist())


def _of_members(x: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Select the lanes of some members, and keep their order in memory. A single lane is shared by all."""
    if x.shape[-1] == 1:
        return x
    if len(members) and members[-1] - members[0] == len(members) - 1 and (np.diff(members) == 1).all():
        return x[..., members[0] : members[-1] + 1]
    order = sorted(range(x.ndim), key=lambda axis: -x.strides[axis])
    return x.transpose(order).take(members, order.index(x.ndim - 1)).transpose(np.argsort(order).tolist())
