"""Sort many datasets into cohorts, each of which shares one compiled program."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, to_host
from jaxmle.objective.likelihood import Likelihood, Traced
from jaxmle.problem.constraints import Setting
from jaxmle.problem.data import working_type
from jaxmle.problem.datasets import Datasets
from jaxmle.problem.parameters import Layout, read_init, require_feasible
from jaxmle.problem.rows import InteractionError
from jaxmle.problem.snapshot import Snapshot, take_snapshot
from jaxmle.running.compiled import compiled
from jaxmle.running.problem import with_separate_rows

# With at most this many group sizes, a function `init` sees each group as it is, at a compilation per size.
MOST_EXACT_SIZES = 8


class Start(NamedTuple):
    """`init`, read for datasets of one shape: fixed settings, or a program that computes them from a dataset."""

    layout: Layout
    settings: list[Setting] | None
    snapshot: Snapshot | None = None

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

    def for_block(self, arrays: dict[int, Array], mapped: Sequence[bool], capacity: int) -> list[Setting]:
        if self.snapshot is None:
            assert self.settings is not None
            return self.settings
        program, used, captured, _ = self.snapshot
        axes = tuple(0 if mapped[k] else None for k in used) + (None,) * len(captured)
        values = to_host(compiled(_for_each, program, axes, capacity)(*(arrays[k] for k in used), *captured))
        return [Setting._make([*values[3 * k : 3 * k + 3], entry.fixed]) for k, entry in enumerate(self.layout.entries)]


def _for_each(program: Any, axes: tuple[int | None, ...], capacity: int, *inputs: Array) -> list[Array]:
    return jax.vmap(lambda *each: program.run(each), axes or 0, axis_size=capacity)(*inputs)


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


@dataclass(frozen=True)
class Cohort:
    members: np.ndarray | range
    length: int | None  # rows of a group, padding included; None for stacked datasets
    is_padded: bool
    start: Start
    traced: Traced

    @property
    def data_used(self) -> list[int]:
        return sorted({*self.traced.data_used, *self.start.data_used})

    def cost(self, mapped: Sequence[bool]) -> tuple[int, float]:
        """For one dataset: the bytes of its data and its Newton state, and the arithmetic of one step."""
        layout, terms = self.start.layout, self.traced.terms
        numbers = sum(self.traced.types[k].size for k in self.data_used if mapped[k]) + 4 * layout.size**2 + 16
        value = sum(math.prod(terms.program.slots[k].shape) for k in terms.moving) + terms.largest
        inner = layout.size - layout.outer
        return 8 * numbers, (value + 100) * (layout.size + 1) * (4 + inner * (layout.outer + 1) ** 2) + layout.size**3


def form_cohorts(
    loglik: Callable[[Any, Any], Array], init: Any, reml: Any, datasets: Datasets, is_weighted: bool
) -> list[Cohort]:
    def read(length: int | None) -> tuple[Start, Likelihood, Traced]:
        start = read_start_for(init, reml, datasets, length)
        likelihood = Likelihood(loglik, start.layout, datasets.data.build)
        return start, likelihood, likelihood.trace(datasets.types(length))

    def exact(members: np.ndarray | None, length: int | None) -> Cohort:
        start, likelihood, traced = read(length)
        if is_weighted:
            traced = with_separate_rows(likelihood, traced, traced.rows, "freq_weights need")
        elif (
            "dot_general" in traced.terms.uses
        ):  # Where rows stay apart, a linear predictor is cheaper to differentiate.
            traced = _if_separate(likelihood, traced, traced.rows) or traced
        everyone = range(datasets.count([*traced.data_used, *start.data_used]))
        return Cohort(everyone if members is None else members, length, False, start, traced)

    def padded(members: np.ndarray, sizes: np.ndarray, length: int) -> Cohort | None:
        start, likelihood, longest = read(int(sizes.max()))
        if start.sets_the_model or (start.snapshot and len(distinct) <= MOST_EXACT_SIZES):
            return None
        if is_weighted:
            with_separate_rows(likelihood, longest, longest.rows, "freq_weights need")
        shared_rows = any(
            kind.shape[:1] == (longest.rows,) and not flag
            for kind, flag in zip(longest.types, datasets.mapped, strict=True)
        )
        if shared_rows or longest.rows != sizes.max() or not _if_separate(likelihood, longest, int(sizes.min())):
            return None
        traced = _if_separate(likelihood, longest, length)
        return traced and Cohort(members, length, True, read_start_for(init, reml, datasets, length), traced)

    if datasets.groups is None:
        return [exact(None, None)]
    sizes, cohorts = datasets.groups.sizes, []
    distinct = np.unique(sizes)
    for length, members in _split(np.where(sizes > 1, 2 ** np.ceil(np.log2(np.maximum(sizes, 8))), 1).astype(int)):
        own = sizes[members]
        if own.min() < own.max() and (cohort := padded(members, own, length)):
            cohorts.append(cohort)
        else:
            cohorts.extend(exact(members[which], size) for size, which in _split(own))
    shapes = {tuple((entry.name, entry.shape) for entry in cohort.start.layout.entries) for cohort in cohorts}
    if len(shapes) > 1:
        raise ValueError("init must give parameters of the same shapes for every dataset, whatever its size.")
    return cohorts


def _if_separate(likelihood: Likelihood, traced: Traced, rows: int | None) -> Traced | None:
    try:
        return likelihood.resize(traced, rows or 2, any_length=True)
    except InteractionError:
        return None


def _split(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = np.argsort(keys, kind="stable")
    values, firsts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, firsts[1:]), strict=True)
