"""A traced function with its two ways to run, and the count of work that chooses between them.

It runs in NumPy until the work done and foreseen would have paid for compiling it. The clock plays no part, so a
script gives the same digits on every run.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.context import assigned
from jaxmle.numerics.workspace import reserve
from jaxmle.policy import policy
from jaxmle.tracing.host.loops import Budget, OverBudget, budget
from jaxmle.tracing.host.plan import HostPlan
from jaxmle.tracing.host.translation import UnknownOperation, translate
from jaxmle.tracing.xla import MOST_PROGRAMS, Executable, tracer


@dataclass(eq=False)
class Account:
    """The work that compiling would have saved so far."""

    spent: int = 0

    @property
    def settled(self) -> int:
        """The work spent before the current job began, so that no block's route depends on which thread came first."""
        job = _job.get()
        return self.spent if job is None else job.spent_before.setdefault(self, self.spent)


def account_of(*key: Hashable) -> Account:
    """The one account of all the calls that would share a compiled program, which `key` identifies."""
    with _opening:
        return _accounts(key)


_opening, _accounts = threading.Lock(), lru_cache(2 * MOST_PROGRAMS)(lambda _: Account())


@dataclass
class _Job:
    """Work that is shared among similar blocks, with what each account had spent when the job first read it."""

    blocks: int
    spent_before: dict[Account, int]


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


def shared_among(blocks: int) -> AbstractContextManager[object]:
    """Declare that the work inside comes in this many similar blocks, so that one compilation serves them all."""
    return assigned(_job, _Job(blocks, outer.spent_before if (outer := _job.get()) else {}))


def block_count() -> int:
    return job.blocks if (job := _job.get()) else 1


class Kernel:
    """A function traced at arguments of some types, which runs in NumPy by `plan` or compiled by `executable`.

    Both take and give flat lists of arrays. `inputs` and `outputs` are their types, and `structure` is the pytree of
    the results.
    """

    def __init__(self, function: Callable[..., Any], name: str, types: Sequence[Any]) -> None:
        self.closed, results = tracer(function)(*types)
        self.name, self.account = name, Account()
        self.inputs = self.closed.in_avals
        self.outputs, self.structure = jax.tree.flatten(results)
        self.executable = Executable(self.traced, name)
        self._splits: dict[Sequence[int], tuple[HostPlan, HostPlan]] = {}

    def traced(self, *values: Any) -> list[Any]:
        """Replay the recorded operations on flat inputs, as part of another trace."""
        return jax.core.eval_jaxpr(self.closed.jaxpr, self.closed.consts, *values)

    @cached_property
    def plan(self) -> HostPlan | None:
        """The function as NumPy calls, or None if it has an operation that only XLA can run."""
        try:
            return translate(self.closed)
        except UnknownOperation:
            return None

    def split(self, moving: Sequence[int]) -> tuple[HostPlan, HostPlan]:
        """Return a plan for the work that does not depend on the inputs numbered `moving`, and a plan for the rest."""
        assert self.plan is not None
        if moving not in self._splits:
            self._splits[moving] = self.plan.split(moving)
        return self._splits[moving]

    def on_host(self, values: Sequence[Any], first: int = 0) -> list[np.ndarray]:
        """Convert the inputs from number `first` on to the form that a plan takes, with a last axis of length 1."""
        return [np.asarray(x, kind.dtype)[..., None] for x, kind in zip(values, self.inputs[first:], strict=False)]


class Allowance:
    """The work that one caller of a kernel may still do in NumPy, before compiling becomes the cheaper way.

    `unsaved` is any work in each lane that a compiled call would have to do as well.
    """

    def __init__(self, kernel: Kernel, account: Account | None = None, unsaved: int = 0) -> None:
        self._account, self._budget, self._unsaved = account or kernel.account, Budget(-1), unsaved
        if kernel.plan is not None:
            self._price = policy().compiling_cost(kernel.plan.operations)
            self._budget.left = (self._price - self._account.settled) / block_count()

    @property
    def is_left(self) -> bool:
        return self._budget.left >= 0

    def covers(self, plan: HostPlan, lanes: int = 1, calls: int = 1) -> bool:
        """Whether the allowance pays for this many calls of a plan. After one refusal it pays for none."""
        if self.is_left and calls * self._saving(plan, lanes) > self._budget.left:
            self._exhaust()
        return self.is_left

    def charge(self, plan: HostPlan, lanes: int = 1) -> None:
        """Record one call of a plan, by the work that compiling would have saved."""
        self._budget.left -= (saving := self._saving(plan, lanes))
        self._account.spent += saving

    def run(self, plan: HostPlan, lanes: int, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, which runs the plan on this many lanes.

        The result is None if the allowance does not cover the call, or runs out inside a loop.
        """
        if not self.covers(plan, lanes):
            return None
        self.charge(plan, lanes)
        reserve(plan.size * lanes)
        before = self._budget.left
        try:
            with assigned(budget, self._budget), np.errstate(all="ignore"):
                return compute()
        except OverBudget:
            self._exhaust()
            return None
        finally:
            self._account.spent += int(before - self._budget.left)

    def _saving(self, plan: HostPlan, lanes: int) -> int:
        return policy().saving(plan.cost(lanes) - self._unsaved * lanes)

    def _exhaust(self) -> None:
        self._budget.left = -1
        self._account.spent += self._price
