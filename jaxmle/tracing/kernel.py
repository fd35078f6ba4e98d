"""A traced function with its two ways to run, and the count of work that chooses between them.

It runs in NumPy until the work done and foreseen would have paid for compiling it. The clock plays no part, so a
script gives the same digits on every run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.workspace import reserve
from jaxmle.policy import policy
from jaxmle.tracing.host.loops import Budget, OverBudget, budget
from jaxmle.tracing.host.plan import Plan
from jaxmle.tracing.host.translation import UnknownOperation, translate
from jaxmle.tracing.xla import Executable, tracer


@dataclass(eq=False)
class Account:
    """The work that compiling would have saved so far."""

    spent: int = 0

    @property
    def settled(self) -> int:
        """Within a job, as it was before: the blocks must not see which thread came first."""
        job = _job.get()
        return self.spent if job is None else job.spent_before.setdefault(self, self.spent)


@dataclass
class _Job:
    blocks: int
    spent_before: dict[Account, int]


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


@contextmanager
def shared_among(blocks: int) -> Iterator[None]:
    """The work inside comes in so many similar blocks, and a program compiled for one serves all."""
    token = _job.set(_Job(blocks, outer.spent_before if (outer := _job.get()) else {}))
    try:
        yield
    finally:
        _job.reset(token)


def block_count() -> int:
    return job.blocks if (job := _job.get()) else 1


class Kernel:
    """`function` at arguments of some types. Both ways take and give flat lists of arrays."""

    def __init__(self, function: Callable[..., Any], name: str, types: Sequence[Any]) -> None:
        self.closed, results = tracer(function)(*types)
        self.name, self.account = name, Account()
        self.structure: Any
        self.inputs, (self.outputs, self.structure) = self.closed.in_avals, jax.tree.flatten(results)
        self.executable = Executable(self.traced, name)
        self._splits: dict[Sequence[int], tuple[Plan, Plan]] = {}

    def traced(self, *values: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.closed.jaxpr, self.closed.consts, *values)

    @cached_property
    def plan(self) -> Plan | None:
        try:
            return translate(self.closed)
        except UnknownOperation:
            return None

    def split(self, moving: Sequence[int]) -> tuple[Plan, Plan]:
        """The plan for what the inputs `moving` leave alone, and the plan for the rest."""
        assert self.plan is not None
        if moving not in self._splits:
            self._splits[moving] = self.plan.split(moving)
        return self._splits[moving]

    def on_host(self, values: Sequence[Any], first: int = 0) -> list[np.ndarray]:
        """The inputs from number `first` on, as a plan takes them, with one lane."""
        return [np.asarray(x, kind.dtype)[..., None] for x, kind in zip(values, self.inputs[first:], strict=False)]


class Allowance:
    """How long one user of a kernel goes on in NumPy."""

    def __init__(self, kernel: Kernel, account: Account | None = None) -> None:
        self._account, self._budget = account or kernel.account, Budget(-1)
        if kernel.plan is not None:
            self._price = policy().compiling_cost(kernel.plan.operations)
            self._budget.left = (self._price - self._account.settled) / block_count()

    @property
    def is_left(self) -> bool:
        return self._budget.left >= 0

    def covers(self, plan: Plan, lanes: int = 1, calls: int = 1) -> bool:
        """Whether so many calls are to run in NumPy. Once they are not, none is."""
        if self.is_left and calls * policy().saving(plan.cost(lanes)) > self._budget.left:
            self._exhaust()
        return self.is_left

    def charge(self, plan: Plan, lanes: int = 1) -> None:
        self._budget.left -= (saving := policy().saving(plan.cost(lanes)))
        self._account.spent += saving

    def run(self, plan: Plan, lanes: int, compute: Callable[[], Any]) -> Any:
        """`compute()`, which runs the plan on so many lanes; or None, if that is not covered or its loops run long."""
        if not self.covers(plan, lanes):
            return None
        self.charge(plan, lanes)
        reserve(plan.size * lanes)
        token, before = budget.set(self._budget), self._budget.left
        try:
            with np.errstate(all="ignore"):
                return compute()
        except OverBudget:
            self._exhaust()
            return None
        finally:
            budget.reset(token)
            self._account.spent += int(before - self._budget.left)

    def _exhaust(self) -> None:
        self._budget.left = -1
        self._account.spent += self._price
