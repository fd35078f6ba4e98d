"""The `init` of many datasets, which may be a function of each."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, select, to_host
from jaxmle.problem import trees
from jaxmle.problem.constraints import Parameter, Setting
from jaxmle.problem.data import working_type
from jaxmle.problem.datasets import Datasets, without_padding
from jaxmle.problem.parameters import Layout, read_init, require_feasible, setting_arrays
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.snapshot import Snapshot, take_snapshot


class CohortInit(NamedTuple):
    """`init`, read for datasets of one shape: fixed settings, or a program that computes them from a dataset."""

    layout: Layout
    settings: list[Setting] | None
    snapshot: Snapshot | None = None
    by_size: "dict[int, CohortInit] | None" = None  # for padded groups that the function must see without padding
    seen: tuple[int, ...] = ()  # the arrays that a function may have read, if it was called and not traced

    @property
    def data_used(self) -> tuple[int, ...]:
        return self.snapshot.used if self.snapshot else self.seen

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
        """The settings for a block whose `arrays` are padded to `capacity` datasets. Computed ones have a row each."""
        if self.snapshot is None:
            assert self.settings is not None
            return self.settings
        starts = self.by_size or {0: self}
        snapshots = [start.snapshot for start in starts.values() if start.snapshot]
        programs = tuple(
            (size, snapshot.program, snapshot.used) for size, snapshot in zip(starts, snapshots, strict=True)
        )
        sizes = np.resize(datasets.groups.sizes[members] if datasets.groups and self.by_size else 0, capacity)
        compute = compiled(_settings_by_dataset, programs, tuple(datasets.mapped))
        values = to_host(compute(sizes, arrays, [snapshot.captured for snapshot in snapshots]))
        return self.layout.settings_from(values)


def _settings_by_dataset(
    programs: Sequence[Any],
    mapped: Sequence[bool],
    sizes: Array,
    arrays: dict[int, Array],
    captured: Sequence[Any],
) -> list[Array]:
    """Each dataset's settings, from the program for its size. Size 0 stands for the dataset as it is."""

    def of_one(actual_size: Array, arrays: dict[int, Array]) -> list[Array]:
        values = None
        for (size, program, used), constants in zip(programs, captured, strict=True):
            inputs = [without_padding(arrays[k], size) if size and mapped[k] else arrays[k] for k in used]
            computed = program.run([*inputs, *constants])
            values = select(actual_size == size, computed, values or computed)
        return values or []

    return jax.vmap(of_one, (0, {k: 0 if mapped[k] else None for k in arrays}))(sizes, arrays)


def is_computed(init: Any) -> bool:
    """Whether `init` is a function of the dataset. A module can be called too, but is a tree of parameters."""
    return callable(init) and (jax.tree_util.all_leaves([init]) or isinstance(init, jax.tree_util.Partial))


def read_start_for(init: Any, reml: Any, datasets: Datasets, length: int | None) -> CohortInit:
    """Read `init`. If it is a function of a dataset, trace it on one of `length` rows."""
    if not is_computed(init):
        layout, settings = read_init(init, reml, np.float64)
        require_feasible(layout, settings)
        return CohortInit(layout, settings)
    layouts = []

    def settings_of(*arrays: Array) -> list[Array]:
        layout, settings = read_init(init(datasets.data.build(arrays)), reml, np.float64)
        require_feasible(layout, settings)
        layouts.append(layout)
        return setting_arrays(settings)

    types = [jax.ShapeDtypeStruct(kind.shape, working_type(kind.dtype)) for kind in datasets.types(length)]
    snapshot = take_snapshot(settings_of, types, 0, "init")
    return CohortInit(layouts[-1], None, snapshot)


def follows_length(init: Any, reml: Any, datasets: Datasets) -> bool:
    """Whether the shapes of `init` differ between the shortest group and the longest."""
    assert datasets.groups is not None
    shapes, lengths = set(), np.unique(datasets.groups.sizes).tolist()
    for length in {*lengths[:2], lengths[-1]} if is_computed(init) and len(lengths) > 1 else ():
        with suppress(IndexError, TypeError, ValueError):  # Such a group is found out when it is fitted.
            shapes.add(tuple(entry.shape for entry in read_start_for(init, reml, datasets, length).layout.entries))
    return len(shapes) > 1


def starts_from_values(init: Any, reml: Any, datasets: Datasets) -> list[tuple[np.ndarray, CohortInit]]:
    """Call a function `init` on each group, if it has latents and cannot be traced, as where it counts the subjects.

    Returns the groups that have the same size and the same settings, with those; or nothing for any other `init`.
    """
    groups, data = datasets.groups, datasets.data
    assert groups is not None

    def read(member: int) -> tuple[Layout, list[Setting]]:
        rows, pairs = groups.rows_of(member), zip(data.arrays, datasets.mapped, strict=True)
        return read_init(init(data.build([a[rows] if flag else a for a, flag in pairs])), reml, np.float64)

    try:
        if is_computed(init):
            read_start_for(init, reml, datasets, int(groups.sizes.max()))
        return []
    except (IndexError, ValueError):
        return []
    except TypeError:
        if not any(entry.is_latent for entry in read(int(groups.sizes.argmax()))[0].entries):
            return []
    layouts, alike = dict[Hashable, Layout](), dict[Hashable, tuple[list[int], CohortInit]]()
    for member, size in enumerate(groups.sizes):
        layout, settings = read(member)
        layout = layouts.setdefault(tuple((e.name, e.shape, e.fixed.tobytes()) for e in layout.entries), layout)
        key = size, layout, *(array.tobytes() for array in setting_arrays(settings))
        alike.setdefault(key, ([], CohortInit(layout, settings, seen=tuple(range(len(data.arrays))))))[0].append(member)
    return [(np.array(members), start) for members, start in alike.values()]


def starts_of(starts: Any, layout: Layout, members: int | slice | np.ndarray) -> Any:
    """Further starts, in which a value that has an axis of datasets is cut to some members."""
    if not isinstance(starts, list | tuple):
        return starts
    return [
        structure.unflatten([np.asarray(leaf)[members] if differs else leaf for leaf, differs in values])
        for structure, values in _by_dataset(starts, layout)
    ]


def require_one_start_each(starts: Any, layout: Layout, count: int) -> None:
    """Refuse further starts whose axis of datasets does not have the length `count`."""
    for _, values in _by_dataset(starts, layout) if isinstance(starts, list | tuple) else ():
        if lengths := {len(leaf) for leaf, differs in values if differs} - {count}:
            raise ValueError(f"In starts, an array has {lengths.pop():,} rows, but there are {count:,} datasets.")


def _by_dataset(starts: Sequence[Any], layout: Layout) -> Iterator[tuple[Any, list[tuple[Any, bool]]]]:
    """For each start: its tree structure, and each of its values with whether that has an axis of datasets."""
    ranks = {entry.name: len(entry.shape) for entry in layout.entries}
    for start in starts:
        names, leaves, structure = trees.flatten_params(start, lambda node: isinstance(node, Parameter))
        values = [leaf.value if isinstance(leaf, Parameter) else leaf for leaf in leaves]
        pairs = zip(names, values, strict=True)
        yield structure, [(value, np.ndim(value) - 1 == ranks.get(name)) for name, value in pairs]
