"""Many datasets, stacked along an axis or as the groups of long data, read a block at a time."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.problem import trees
from jaxmle.problem.data import Data, Shape, Use, all_paths, column_of, is_table, read_data
from jaxmle.problem.labels import as_labels, index_of, require_distinct_spellings, require_same_order
from jaxmle.problem.table_reference import TableReference

if TYPE_CHECKING:
    import pandas as pd


@immutable()
class Groups:
    """The datasets within long data, one for each label.

    Dataset k has the rows `order[firsts[k]:][:sizes[k]]`.
    """

    labels: "pd.Index"
    order: np.ndarray
    firsts: np.ndarray
    sizes: np.ndarray

    def rows_of(self, member: int) -> np.ndarray:
        """The rows of one group."""
        return self.order[self.firsts[member] :][: self.sizes[member]]

    def rows(self, members: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the groups `members`, padded to one `length`, and a mask of those that are not padding.

        Both have shape (members, length). A shorter group repeats its rows evenly, in order.
        """
        within = np.arange(length) * self.sizes[members, None] // length
        return self.order[self.firsts[members, None] + within], np.diff(within, prepend=-1) > 0


def without_padding(rows: Array, size: int) -> Array:
    """Undo `Groups.rows` for a group of `size` rows."""
    return rows[-(-np.arange(size) * len(rows) // size)]


@immutable()
class Datasets:
    """The data of `fit_many`. `mapped` says which arrays differ by dataset; stacked ones have that axis first."""

    data: Data
    mapped: list[bool]
    groups: Groups | None

    def types(self, length: int | None) -> list[jax.ShapeDtypeStruct]:
        """The shapes and types of one dataset's arrays. It has `length` rows if it is a group."""
        rows = () if self.groups is None else (length,)
        pairs = zip(self.data.arrays, self.mapped, strict=True)
        return [
            jax.ShapeDtypeStruct((*rows, *a.shape[1:]) if is_mapped else a.shape, a.dtype) for a, is_mapped in pairs
        ]

    def count(self, used: Sequence[int]) -> int:
        """The number of datasets, on which all the stacked arrays at the positions `used` must agree."""
        if self.groups is not None:
            return len(self.groups.sizes)
        lengths = {self.data.names[k]: len(self.data.arrays[k]) for k in used if self.mapped[k]}
        if len(set(lengths.values())) != 1:
            reason = (
                ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
                or "loglik reads no stacked array"
            )
            raise ValueError(
                f"fit_many needs one number of datasets along axis 0, but {reason}. "
                "Mark shared arrays with None in in_axes."
            )
        if not (count := next(iter(lengths.values()))):
            raise ValueError("The data are empty: there are no datasets.")
        return count


def read_datasets(data: Any, by: Any, in_axes: Any, use: Use) -> Datasets:
    """Read the data of `fit_many` as the groups that `by` names, or else as arrays stacked along `in_axes`.

    `use` finds the columns that the model reads, as in `read_data`.
    """
    groups = None if by is None else read_groups(by, data)
    axis_of = read_axes(in_axes, data)

    def is_mapped(name: str, shape: Shape) -> bool:
        return axis_of(name) is not None and bool(shape)

    def shape_of(name: str, shape: Shape) -> Shape:
        """The shape that an array has in one dataset, taking the largest if they are groups."""
        if groups is None:
            return tuple(np.delete(np.array(shape), axis_of(name) or 0).tolist()) if is_mapped(name, shape) else shape
        is_long = is_mapped(name, shape) and shape[0] == len(groups.order)
        return (int(groups.sizes.max()), *shape[1:]) if is_long else shape

    read = read_data(data, use, shape_of)
    named = list(zip(read.paths, read.arrays, strict=True))
    mapped = [is_mapped(name, a.shape) and (groups is None or len(a) == len(groups.order)) for name, a in named]
    if groups is not None and not any(mapped):
        raise ValueError(f"by has {len(groups.order)} labels, but no array of the data has that many rows.")
    arrays = [
        np.moveaxis(np.asarray(a), axis_of(name) or 0, 0) if flag else a
        for (name, a), flag in zip(named, mapped, strict=True)
    ]

    def datasets_first(name: str) -> Any:
        column = read.table.column(name)
        return np.moveaxis(column, axis_of(name) or 0, 0) if np.ndim(column) > 1 else column

    table = TableReference(datasets_first)
    return Datasets(Data(read.origins, arrays, read.build, table=table), mapped, groups)


def read_axes(in_axes: Any, data: Any) -> Callable[[str], int | None]:
    """A function from an array's path to its dataset axis, which is None if the datasets share the array.

    `in_axes` is a prefix of the data's structure; what it leaves out is stacked along axis 0.
    """
    names, axes, structure = trees.flatten(
        tuple(in_axes) if isinstance(in_axes, list) else in_axes, "data", lambda node: node is None
    )
    if not all(isinstance(axis, int | None) for axis in axes):
        raise ValueError(f"in_axes must hold None for a shared array and an axis for a stacked one, not {in_axes!r}.")
    paths = [] if jax.tree_util.treedef_is_leaf(structure) else all_paths(data)
    for name in names if paths else ():
        if not any(trees.is_within(path, name) for path in paths):
            raise ValueError(f"in_axes names {name!r}, but the data hold {', '.join(map(repr, paths[:12]))}.")

    def axis_of(path: str) -> int | None:
        covers = (jax.tree_util.treedef_is_leaf(structure) or trees.is_within(path, name) for name in names)
        return next((axis for axis, applies in zip(axes, covers, strict=True) if applies), 0)

    return axis_of


def read_groups(by: Any, data: Any) -> Groups:
    """Group the rows by `by`, which is a column, the name of one, or a list of either. The groups are sorted."""
    import pandas as pd

    parts = list(by) if _lists_columns(by, data) else [by]
    names = [part if isinstance(part, str) else getattr(part, "name", None) or None for part in parts]
    factors = []
    for part in parts:
        name, column = (repr(part), column_of(data, part)) if isinstance(part, str) else ("by", part)
        require_same_order(name, column, index_of(data))
        codes, levels = pd.factorize(as_labels(name, column), sort=True)
        if not len(codes):
            raise ValueError("The data are empty: they have no rows.")
        if codes.min() < 0:
            raise ValueError(f"{name} has a missing label in row {codes.argmin()}. Drop or label such rows.")
        require_distinct_spellings(name, levels)
        factors.append((codes, levels))
    codes, labels = factors[0][0], pd.Index(factors[0][1], name=names[0] or "dataset")
    if len(factors) > 1:
        combinations = pd.MultiIndex([levels for _, levels in factors], [codes for codes, _ in factors])
        codes, labels = combinations.factorize(sort=True)
        labels = labels.set_names(names)
    sizes = np.bincount(codes)
    return Groups(labels, np.argsort(codes, kind="stable"), np.cumsum(sizes) - sizes, sizes)


def _lists_columns(by: Any, data: Any) -> bool:
    """Whether `by` holds columns or their names, rather than one label per row."""
    if not isinstance(by, list | tuple) or not by:
        return False
    if hasattr(by[0], "shape") and np.ndim(by[0]):
        return True
    paths = all_paths(data) if is_table(data) or isinstance(data, dict) else []
    return len(by) <= len(paths) and any(label in paths for label in by) and len(set(by)) == len(by)
