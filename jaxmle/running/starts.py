"""The `init` of many datasets, which may be a function of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, to_host
from jaxmle.problem.constraints import Setting
from jaxmle.problem.data import working_type
from jaxmle.problem.datasets import Datasets, without_padding
from jaxmle.problem.parameters import Layout, read_init, require_feasible
from jaxmle.problem.snapshot import Snapshot, take_snapshot
from jaxmle.running.compiled import compiled


class Start(NamedTuple):
    """`init`, read for datasets of one shape: fixed settings, or a program that computes them from a dataset."""

    layout: Layout
    settings: list[Setting] | None
    snapshot: Snapshot | None = None
    by_size: "dict[int, Start] | None" = None  # for padded groups that the function must see without padding

    @property
    def data_used(self) -> tuple[int, ...]:
        return self.snapshot.used if self.snapshot else ()

    @property
    def sets_the_model(self) -> bool:
        """Whether the data give a bound or a fixed value, and not only a start."""
        if self.snapshot is None:
            return False
        program = self.snapshot.program
        from_data = program.downstream(range(len(self.snapshot.used)))
        varies = np.reshape([k in from_data for k in program.outputs], (-1, 3))
        return bool(
            varies[:, 1:].any()
            or any(v and e.fixed.any() for v, e in zip(varies[:, 0], self.layout.entries, strict=True))
        )

    def for_block(self, arrays: dict[int, Array], datasets: Datasets, members: Any, capacity: int) -> list[Setting]:
        """The settings for a block whose `arrays` are filled up to `capacity`."""
        if self.snapshot is None:
            assert self.settings is not None
            return self.settings
        values = self._compute(arrays, datasets.mapped, capacity) if self.by_size is None else []
        for size, start in (self.by_size or {}).items():
            assert datasets.groups is not None
            unpadded = {k: without_padding(np.asarray(a), size) if datasets.mapped[k] else a for k, a in arrays.items()}
            has_size = np.resize(datasets.groups.sizes[members] == size, capacity)
            found = start._compute(unpadded, datasets.mapped, capacity)
            values = [np.where(has_size, new.T, old.T).T for new, old in zip(found, values or found, strict=True)]
        return [Setting._make([*values[3 * k : 3 * k + 3], entry.fixed]) for k, entry in enumerate(self.layout.entries)]

    def _compute(self, arrays: dict[int, Array], mapped: Sequence[bool], capacity: int) -> list[np.ndarray]:
        assert self.snapshot is not None
        program, used, captured, _ = self.snapshot
        axes = tuple(0 if mapped[k] else None for k in used) + (None,) * len(captured)
        return to_host(compiled(_for_each, program, axes, capacity)(*(arrays[k] for k in used), *captured))


def _for_each(program: Any, axes: tuple[int | None, ...], capacity: int, *inputs: Array) -> list[Array]:
    return jax.vmap(lambda _, *each: program.run(each), (0, *axes))(np.arange(capacity), *inputs)


def read_start_for(init: Any, reml: Any, datasets: Datasets, length: int | None) -> Start:
    if not callable(init):
        layout, settings = read_init(init, reml, np.float64)
        require_feasible(layout, settings)
        return Start(layout, settings)
    layouts = []

    def settings_of(*arrays: Array) -> list[Array]:
        layout, settings = read_init(init(datasets.data.build(arrays)), reml, np.float64)
        require_feasible(layout, settings)
        layouts.append(layout)
        return [array for setting in settings for array in setting[:3]]

    types = [jax.ShapeDtypeStruct(kind.shape, working_type(kind.dtype)) for kind in datasets.types(length)]
    snapshot = take_snapshot(settings_of, types, 0, "init")
    return Start(layouts[-1], None, snapshot)
