"""Revise the verdicts of some members of a batch with code that handles one dataset. Batch axes come last."""

from collections.abc import Callable

import numpy as np

from jaxmle.numerics.arrays import Array, put, stack, take
from jaxmle.solver.newton import Run, Task
from jaxmle.solver.verdict import Verdict


def each_member(
    revise: Callable[[Run, Task, Verdict], Verdict], run: Run, task: Task, verdict: Verdict, chosen: Array
) -> Verdict:
    """The verdicts, with those that are `chosen` replaced by what `revise` makes of each. It runs on the host."""
    if not chosen.any():
        return verdict
    with np.errstate(all="ignore"):
        if not np.ndim(chosen):
            return revise(run, task, verdict)
        which = np.flatnonzero(chosen)
        run_one = lambda one: take(run(stack([one])), 0)
        return put(verdict, which, stack([revise(run_one, take(task, k), take(verdict, k)) for k in which]))
