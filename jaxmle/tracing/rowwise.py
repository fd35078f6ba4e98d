"""Apply a JAX function of single numbers to every row. It is traced once, whatever the number of rows."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, is_traced, namespace
from jaxmle.progress import checkpoint
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.host.plan import HostPlan
from jaxmle.tracing.kernel import Allowance, Kernel, account_of
from jaxmle.tracing.program import flatten
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.xla import MOST_PROGRAMS, Executable


def rowwise(function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
    """Vectorize `function`, with its first arguments bound. The others are pytrees of arrays that broadcast."""

    @double_precision()
    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        leaves = [np.asarray(leaf, float) for leaf in leaves]
        shape = np.broadcast_shapes(*(leaf.shape for leaf in leaves))
        kernel = compiled(function, *static).kernel(*jax.tree.unflatten(structure, [np.zeros(())] * len(leaves)))
        flat = [leaf.ravel() if leaf.size == 1 else np.broadcast_to(leaf, shape).ravel() for leaf in leaves]
        results = Rowwise(kernel, len(flat), [], [], int(np.prod(shape)))(flat, range(len(kernel.outputs)))
        return kernel.structure.unflatten([result.T.reshape(shape + result.shape[:-1]) for result in results])

    return call


class Rowwise:
    """Evaluates a kernel for one row on each of `count` rows, and expects about `calls` calls.

    The kernel takes `moving` numbers that change from call to call, then a row of each of the `columns`, and then the
    arrays that are `shared` by all rows.
    """

    def __init__(
        self, kernel: Kernel, moving: int, columns: Sequence[Array], shared: Sequence[Array], count: int, calls: int = 1
    ) -> None:
        self._kernel, self._moving, self._count = kernel, range(moving), count
        self._columns, self._shared, self._calls = columns, shared, calls
        self._allowance: Allowance | None = None
        self._prepared: dict[int, list[np.ndarray]] = {}

    def __call__(self, moving: Sequence[Array], outputs: Sequence[int], among: Sequence[int] = ()) -> list[Array]:
        """Return the results numbered `outputs`, with the rows last. Each of `moving` has shape (count,) or (1,).

        If they are `among` more that another call wants, one compiled program serves both calls.
        """
        if is_traced(moving, self._columns, self._shared):
            return self._stretched(_across_rows(self._kernel, self._axes, tuple(outputs)), moving)
        if self._allowance is None:
            # Each number of rows has its own account, since compiled code would serve only one.
            self._allowance = Allowance(self._kernel, account_of(self._kernel, self._count))
            if self._allowance.is_left:
                self._allowance.covers(_part(self._kernel, self._moving, tuple(outputs)), self._count, self._calls)
        if self._allowance.is_left:
            plan = _part(self._kernel, self._moving, tuple(outputs))
            if (results := self._allowance.run(plan, self._count, partial(self._in_numpy, plan, moving))) is not None:
                return results
        with double_precision():
            computed = self._stretched(_executable(self._kernel, self._axes, every := tuple(among or outputs)), moving)
            return [np.asarray(computed[every.index(k)]) for k in outputs]

    @property
    def _axes(self) -> tuple[int | None, ...]:
        return (0,) * (len(self._moving) + len(self._columns)) + (None,) * len(self._shared)

    def _stretched(self, function: Callable[..., Any], moving: Sequence[Array]) -> list[Array]:
        """Call a vectorized kernel, with each of `moving` broadcast to all the rows."""
        return function(*(namespace(x).broadcast_to(x, self._count) for x in moving), *self._columns, *self._shared)

    def _in_numpy(self, plan: HostPlan, moving: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run a plan on a chunk of rows at a time. What the data alone determine is kept for each chunk."""
        prepare, evaluate = self._kernel.split(self._moving)
        step = min(2**14, 8 * evaluate.lanes)
        results: list[np.ndarray] = []
        for first in range(0, max(1, self._count), step):
            rows = slice(first, first + step)
            if first not in self._prepared:
                columns = (np.moveaxis(column[rows], 0, -1) for column in self._columns)
                self._prepared[first] = prepare(*columns, *(np.asarray(x)[..., None] for x in self._shared))
            parts = plan(*(x if len(x) == 1 else x[rows] for x in moving), *self._prepared[first])
            if self._count <= step:
                return [x if x.shape[-1] == self._count else x.repeat(self._count, -1) for x in parts]
            results = results or [np.empty((*x.shape[:-1], self._count), x.dtype) for x in parts]
            for whole, part in zip(results, parts, strict=True):
                whole[..., rows] = part
            checkpoint()
        return results


@lru_cache(4 * MOST_PROGRAMS)
def _part(kernel: Kernel, moving: range, outputs: tuple[int, ...]) -> HostPlan:
    """The plan for some of a kernel's outputs, without the work that does not depend on the `moving` inputs."""
    plan = kernel.split(moving)[1]
    return plan.part(plan.inputs, [plan.outputs[k] for k in outputs])


@lru_cache(MOST_PROGRAMS)
def _across_rows(kernel: Kernel, axes: tuple[int | None, ...], outputs: tuple[int, ...]) -> Callable[..., Any]:
    program, constants = flatten(kernel.closed)
    program = program.part(range(program.arity), [program.outputs[k] for k in outputs])
    return jax.vmap(lambda *inputs: program.run([*inputs, *constants]), axes, -1)


@lru_cache(MOST_PROGRAMS)
def _executable(kernel: Kernel, axes: tuple[int | None, ...], outputs: tuple[int, ...]) -> Executable:
    return Executable(_across_rows(kernel, axes, outputs), kernel.name, is_hot=True)
