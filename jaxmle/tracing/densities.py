"""The derivatives of one row's density, as a kernel that JAX traces only if it is to be compiled."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.host.plan import Plan
from jaxmle.tracing.host.translation import UnknownOperation, translate_program
from jaxmle.tracing.kernel import Account, Kernel
from jaxmle.tracing.partials import Index, Partials, up_to_second
from jaxmle.tracing.program import Program
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.xla import MOST_PROGRAMS, tracer


@lru_cache(MOST_PROGRAMS)
def derivatives_of(program: Program, directions: int, higher: tuple[Index, ...]) -> "DensityKernel":
    """The first two in the first inputs, and some `higher` ones."""
    return DensityKernel(program, directions, [*up_to_second(directions), *higher])


class DensityKernel(Kernel):
    """It has an output for each of the `places`, which leave out the wanted derivatives that are `zeros`."""

    @double_precision()
    def __init__(self, program: Program, directions: int, wanted: Sequence[Index]) -> None:
        self._partials = Partials(program, [{k: np.ones(())} for k in range(directions)])
        self._slots, self.name, self.account, self._splits = program.slots[: program.arity], "density", Account(), {}
        self.places = {index: k for k, index in enumerate(sorted(filter(self._is_found, set(wanted))))}
        self.zeros = frozenset(wanted) - self.places.keys()

    @cached_property
    @double_precision()
    def closed(self) -> Any:  # type: ignore[override]
        return tracer(self._run)(*(jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in self._slots))[0]

    @cached_property
    def plan(self) -> Plan | None:
        if program := self._partials.scalar_program(self._slots, self.places):
            with suppress(UnknownOperation):
                return translate_program(program)
        return super().plan

    def _is_found(self, index: Index) -> bool:
        return self._partials.place(index) is not None

    def _run(self, *inputs: Array) -> list[Array]:
        return list(self._partials.run(inputs, self.places).values())
