"""The derivatives of one row's density, as a kernel that JAX traces only if it is to be compiled."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.flow_sources import with_flows
from jaxmle.tracing.host.plan import HostPlan
from jaxmle.tracing.host.translation import UnknownOperation, translate_program
from jaxmle.tracing.kernel import Account, Kernel
from jaxmle.tracing.partials import Index, Partials, up_to_second
from jaxmle.tracing.program import Program
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.xla import MOST_PROGRAMS, tracer


@lru_cache(MOST_PROGRAMS)
def derivatives_of(program: Program, directions: int, higher: tuple[Index, ...]) -> "DensityKernel":
    """Return a kernel for a density and its derivatives in the first `directions` inputs, which are scalars.

    It has those of the first and second order, and the `higher` ones that are listed.
    """
    return DensityKernel(program, directions, [*up_to_second(directions), *higher])


class DensityKernel(Kernel):
    """A kernel whose outputs are the `wanted` derivatives of a program for one row.

    `places` gives the position of each derivative among the outputs. Those that are always zero have no output, and are
    listed in `zeros`.
    """

    @double_precision()
    def __init__(self, program: Program, directions: int, wanted: Sequence[Index]) -> None:
        program = with_flows(program, directions, range(directions))
        self._partials = Partials(program, [{k: np.ones(())} for k in range(directions)])
        self._slots = program.slots[: program.arity]
        self.name = "density"
        self.account = Account()
        self._splits = {}
        self.places = {index: k for k, index in enumerate(sorted(filter(self._is_nonzero, set(wanted))))}
        self.zeros = frozenset(wanted) - self.places.keys()

    @cached_property
    @double_precision()
    def closed(self) -> ClosedJaxpr:  # type: ignore[override]
        return tracer(self._run)(*(slot.abstract for slot in self._slots))[0]

    @cached_property
    def plan(self) -> HostPlan | None:
        """The derivatives as NumPy calls, built without a trace where every value is a scalar."""
        if program := self._partials.scalar_program(self._slots, self.places):
            with suppress(UnknownOperation):
                return translate_program(program)
        return super().plan

    def _is_nonzero(self, index: Index) -> bool:
        return self._partials.place(index) is not None

    def _run(self, *inputs: Array) -> list[Array | None]:
        return list(self._partials.run(inputs, self.places).values())
