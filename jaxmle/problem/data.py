"""Take in arrays, pytrees and tables, without touching what the log-likelihood does not read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import field
from functools import partialmethod
from numbers import Number
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, is_traced
from jaxmle.numerics.immutable import immutable
from jaxmle.problem import trees
from jaxmle.problem.labels import as_labels, index_of, is_arrow_array, require_aligned
from jaxmle.problem.messages import nearest
from jaxmle.problem.table_reference import TableReference

Shape = tuple[int, ...]
Origin = tuple[str, Any]  # The name of an array's leaf, and its column if that leaf is a table, or else None.
Use = Callable[[Callable[[], Any]], Any]  # Runs the model on the stand-in for the data that its argument builds.


@immutable()
class Data:
    """The arrays of the data, as stored, and how to put values back in the shape that the user gave."""

    origins: list[Origin]
    arrays: list[Array]
    build: Callable[[Sequence[Array]], Any]
    index: Any = None  # of pandas data, which a column of labels given later must not contradict
    levels: Mapping[Origin, Any] = field(default_factory=dict)  # of the arrays that hold a categorical's codes
    table: TableReference = field(default_factory=TableReference)

    def by_path(self) -> "ReadAlready":
        """The arrays as data for another fit, which still refers to the same table."""
        arrays = ReadAlready(zip(self.paths, self.arrays, strict=True))
        arrays.table = self.table
        return arrays

    @property
    def names(self) -> list[str]:
        return [leaf if column is None else str(column) for leaf, column in self.origins]

    @property
    def named_levels(self) -> dict[str, Any]:
        """The categories of each array that holds codes, by its name."""
        named = zip(self.names, self.origins, strict=True)
        return {name: self.levels[origin] for name, origin in named if origin in self.levels}

    @property
    def paths(self) -> list[str]:
        return [_path(*origin) for origin in self.origins]


class ReadAlready(dict[str, Array]):
    """Arrays by their paths, with a reference to the table that they were read from. `Data.by_path` makes one."""

    table: TableReference


def _path(leaf: str, column: Any) -> str:
    return leaf if column is None else f"{leaf}.{column}".removeprefix("data.")


class UnknownColumnError(KeyError, ValueError):
    """A name that is not a column. It prints as a plain sentence, without the quotes that `KeyError` adds."""

    def __str__(self) -> str:
        return str(self.args[0])


@jax.tree_util.register_pytree_node_class
class Columns(Mapping[Any, Array]):
    """A table as the log-likelihood receives it. It is a pytree, so that it can pass through `jit` or `vmap`."""

    def __init__(self, names: Sequence[Any], read: Callable[[Any], Array]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: Any) -> Array:
        if isinstance(name, list):
            matrix = jnp.column_stack([self[column] for column in name])
            # As a slice, a lone column is told apart from a deliberate `x[:, None]` when it meets a vector.
            return matrix if len(name) > 1 else jnp.tile(matrix, 2)[:, :1]
        if not isinstance(name, str | int | tuple):
            raise TypeError("A table arrives as a mapping of columns: index it by name, or pass table.to_numpy().")
        require_column(name, self._names)
        return self._read(name)

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name not in self._names:
            raise AttributeError(f"The table arrives as a mapping of columns, and has no column {name!r}.")
        return self[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def tree_flatten(self) -> tuple[list[Array], Any]:
        """Read all the columns that hold numbers. Any other keeps its error, in case it is used."""
        arrays, reasons = [], []
        for name in self._names:
            try:
                arrays.append(self[name])
            except (ValueError, OverflowError, KeyError) as error:
                reasons.append((name, str(error)))
        return arrays, (tuple(self._names), tuple(reasons))

    @classmethod
    def tree_unflatten(cls, structure: Any, arrays: Sequence[Array]) -> "Columns":
        names, reasons = structure[0], dict(structure[1])
        readable = dict(zip((name for name in names if name not in reasons), arrays, strict=True))

        def read(name: Any) -> Array:
            if name in reasons:
                raise ValueError(reasons[name])
            return readable[name]

        return cls(names, read)


class Unreadable:
    """Stands in for an entry that holds no numbers, and says so when it is used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(self._reason)

    __getattr__ = __getitem__ = __len__ = __array__ = __jax_array__ = __neg__ = __pow__ = __rpow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def is_table(value: Any) -> bool:
    is_record_array = isinstance(value, np.ndarray) and value.dtype.names is not None
    return is_record_array or (hasattr(type(value), "columns") and hasattr(value, "shape"))


def column_names(table: Any) -> list[Any]:
    if isinstance(table, np.ndarray):
        return list(table.dtype.names or ())
    names = table.column_names if hasattr(table, "column_names") else table.columns
    return names.tolist() if hasattr(names, "tolist") else list(names)


def require_column(name: Any, names: Sequence[Any]) -> None:
    if names.count(name) > 1:
        raise ValueError(f"The data have {names.count(name)} columns named {name!r}.")
    if name not in names:
        raise UnknownColumnError(f"The data have no column {name!r}. {nearest(name, names)}")


def column_of(data: Any, name: Any) -> Any:
    """The column or entry that an option such as `freq_weights=` names."""
    if not is_table(data) and not isinstance(data, Mapping):
        raise ValueError(f"{name!r} names a column, but the data are not a table or a dict.")
    require_column(name, column_names(data) if is_table(data) else list(data))
    return data[name]


def refer_to(data: Any) -> TableReference:
    """A reference through which later options can name columns of `data`. It is empty unless `data` has columns."""
    return TableReference.of(data, column_of) if is_table(data) or isinstance(data, Mapping) else TableReference()


def read_data(
    data: Any, use: Use, shape_of: Callable[[str, Shape], Shape] | None = None, is_batch: bool = False
) -> Data:
    """Flatten `data`, and find the columns that matter by calling `use` on a function that builds a stand-in.

    The stand-in's arrays have the shapes that `shape_of` gives. A lone Python integer or string stays as it is, so
    that it can size an array or choose a branch; but not in a batch, since the next one might differ.
    """
    if isinstance(data, ReadAlready):
        data, table = dict(data), data.table
    else:
        table = refer_to(data)
    names, leaves, structure = _flatten(data)
    require_aligned(zip(names, leaves, strict=True))
    tables = {name: leaf for name, leaf in zip(names, leaves, strict=True) if is_table(leaf)}
    headers = {name: column_names(table) for name, table in tables.items()}
    arrays: dict[Origin, Array] = {}
    others: dict[str, Any] = {}
    levels: dict[Origin, Any] = {}
    is_bare = jax.tree_util.treedef_is_leaf(structure)
    for name, leaf in zip(names, leaves, strict=True):
        if name in tables:
            continue
        if is_bare or is_batch or not (isinstance(leaf, str | int) or callable(leaf)):
            try:
                arrays[name, None] = _numbers_or_codes((name, None), leaf, levels)
            except (ValueError, OverflowError) as error:
                if is_bare:
                    raise
                others[name] = Unreadable(str(error))
        else:
            others[name] = leaf

    def assemble(read: Callable[[str, Any], Array]) -> Any:
        def place(name: str) -> Any:
            if name in headers:
                return Columns(headers[name], lambda column: read(name, column))
            return others[name] if name in others else read(name, None)

        return structure.unflatten(map(place, names))

    def stand_in(name: str, column: Any) -> Array:
        if column is not None and not tables[name].shape[0]:
            raise ValueError("The data are empty: the table has no rows.")
        if (name, column) not in arrays:
            arrays[name, column] = _numbers_or_codes((name, column), tables[name][column], levels)
        array = arrays[name, column]
        return jnp.zeros(
            shape_of(_path(name, column), array.shape) if shape_of else array.shape, working_type(array.dtype)
        )

    if tables:
        with locating_missing_labels(arrays):
            use(lambda: assemble(stand_in))
    if levels:
        _refuse_compared_labels(lambda read: use(lambda: assemble(read)), stand_in, levels)
    positions = {origin: k for k, origin in enumerate(arrays)}
    build = lambda values: assemble(lambda *origin: values[positions[origin]])
    return Data(list(arrays), list(arrays.values()), build, index_of(tuple(leaves)), levels, table)


def _refuse_compared_labels(
    run: Callable[[Any], Any], stand_in: Callable[[str, Any], Array], levels: Mapping[Origin, Any]
) -> None:
    """Refuse `data["arm"] == "placebo"`, which for JAX's arrays of codes is silently False.

    `run(read)` calls the model on the arrays that `read` gives. Here the codes are NumPy's, and note such a comparison.
    """
    compared = []

    def read(name: str, column: Any) -> Array:
        def compare(codes: np.ndarray, other: Any, operation: np.ufunc) -> Any:
            if isinstance(other, str):
                compared.append((name if column is None else column, other, list(levels[name, column])))
            return operation(np.asarray(codes), other)

        class Codes(np.ndarray):
            __eq__, __ne__ = partialmethod(compare, operation=np.equal), partialmethod(compare, operation=np.not_equal)

        array = stand_in(name, column)
        return np.broadcast_to(0, array.shape).view(Codes) if (name, column) in levels else array

    with suppress(Exception):  # Any other fault of the model is reported where it is traced in earnest.
        run(read)
    for column, label, labels in compared:
        code = f"its code, {labels.index(label)}" if label in labels else "a code"
        raise ValueError(
            f"{column!r} is categorical, so it arrives as the positions of its labels, and never equals {label!r}. "
            f"Compare it with {code}, or add a column of True and False to the data."
        )


@contextmanager
def locating_missing_labels(arrays: Mapping[Origin, Array]) -> Iterator[None]:
    """Turn JAX's complaint about an index of floats into an error that names the missing label behind it."""
    try:
        yield
    except TypeError as error:
        for (leaf, column), array in arrays.items():
            if "integer" not in str(error) or not isinstance(array, np.ndarray) or array.dtype.kind != "f":
                continue
            if (is_missing := np.isnan(array)).any() and not (array[~is_missing] % 1).any():
                raise ValueError(
                    f"{leaf if column is None else column!r} has a missing value (NaN) in row "
                    f"{np.argwhere(np.atleast_1d(is_missing))[0, 0]}, so it cannot serve as an index. Drop such rows."
                ) from error
        raise


def all_paths(data: Any) -> list[str]:
    """The paths of all the leaves and columns of `data`, whether or not the model reads them."""
    named = zip(*_flatten(data)[:2], strict=True)
    return [
        _path(name, column) for name, leaf in named for column in (column_names(leaf) if is_table(leaf) else [None])
    ]


def read_like(data: Any, first: Data, which: Sequence[int]) -> list[Array]:
    """From further `data` with the structure of `first`, read the arrays at the positions `which`."""
    names, values, _ = _flatten(data)
    leaves, arrays = dict(zip(names, values, strict=True)), []
    levels: dict[Origin, Any] = {}
    require_aligned(leaves.items())
    for k in which:
        name, column = origin = first.origins[k]
        require_column(name, list(leaves))
        stored = leaves[name] if column is None else column_of(leaves[name], column)
        arrays.append(_numbers_or_codes(origin, stored, levels))
        if list(levels.get(origin, ())) != list(first.levels.get(origin, ())):
            raise ValueError(
                f"{first.names[k]!r} must declare the same categories in every batch, or its codes would differ."
            )
    return arrays


def _numbers_or_codes(origin: Origin, values: Any, levels: dict[Origin, Any]) -> Array:
    """The values as numbers. A categorical of labels gives its codes, and adds its categories to `levels`.

    A categorical of numbers, such as doses, gives those numbers.
    """
    leaf, column = origin
    name = leaf if column is None else str(column)
    kind = getattr(values, "dtype", getattr(values, "type", ""))
    if str(kind).lower().startswith(("categor", "dictionary", "enum")):
        labels = as_labels(name, values).astype("category").cat
        if labels.categories.dtype.kind not in "biuf" and not all(map(_is_number, labels.categories)):
            levels[origin] = labels.categories
            return labels.codes.to_numpy(np.int64)
    return as_numbers(name, values)


def _is_number(label: Any) -> bool:
    return isinstance(label, Number)


def _flatten(data: Any) -> tuple[list[str], list[Any], Any]:
    is_numbers = type(data) is tuple and trees.is_array_like(data)
    return trees.flatten(list(data) if is_numbers else data, "data", is_table)


def working_type(dtype: Any) -> Any:
    """The widest type of the same kind that the current precision allows."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return dtype
    kind = {"b": bool, "i": int, "u": int, "c": complex}.get(np.dtype(dtype).kind, float)
    return jnp.result_type(kind)


def widen(array: Array) -> Array:
    """The array in its `working_type`. One that is traced or on one device stays there; others come to the host."""
    dtype = working_type(array.dtype)
    if is_traced(array) or (isinstance(array, jax.Array) and len(array.devices()) == 1):
        return array if array.dtype == dtype else array.astype(dtype)
    return np.asarray(array, dtype).view()  # Through a view, JAX cannot reuse a float32 copy that it holds.


def as_numbers(name: str, values: Any) -> Array:
    """An array of numbers in which missing values are NaN, without a copy where there is one already."""
    if isinstance(values, jax.Array):
        return values
    if isinstance(values, list) and is_traced(values):
        return jnp.asarray(values)
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf" and values.mask.any():
        return np.where(values.mask, np.nan, values.data)
    arrow_type = values.type if is_arrow_array(values) else getattr(getattr(values, "dtype", 0), "pyarrow_dtype", None)
    # NumPy would read a null in an Arrow dictionary as its last value.
    if hasattr(arrow_type, "index_type"):
        values = as_labels(name, values)
    array = np.asarray(values)
    if array.dtype.kind in "biufc" or jax.dtypes.issubdtype(array.dtype, np.floating):
        return array
    if array.dtype.kind in "mM":
        raise ValueError(f"{name!r} holds dates or durations. Convert it to numbers, such as days since a start.")
    if array.dtype.kind != "O":
        array = np.array(values, object)
    import pandas as pd

    missing = pd.isna(array)
    kinds = set(map(type, array[~missing]))
    if array.ndim == 1 and kinds and kinds <= {np.ndarray, list} and len(set(map(np.shape, array))) == 1:
        return as_numbers(name, np.stack(list(array)))
    if not all(issubclass(kind, Number | np.bool_) for kind in kinds):
        raise ValueError(_why_not_numbers(name, array, missing))
    exact = np.array(array.tolist()) if not missing.any() else array
    return exact if exact.dtype.kind != "O" else np.where(missing, np.nan, array).astype(float)


def _why_not_numbers(name: str, array: np.ndarray, missing: np.ndarray) -> str:
    """The error message for an array of objects, which quotes the first entry that is not a number."""
    import pandas as pd

    if not array.ndim:
        return f"{name!r} is a {type(array.item()).__name__}, not an array of numbers."
    flat = array.ravel()
    unparsed = np.flatnonzero(pd.to_numeric(pd.Series(flat).astype(str), errors="coerce").isna() & ~missing.ravel())
    if not len(unparsed):
        return f"{name!r} holds numbers stored as text. Convert it first, for example with pandas.to_numeric."
    row = np.unravel_index(unparsed[0], array.shape)[0]
    return (
        f"{name!r} holds {flat[unparsed[0]]!r} in row {row}, which is not a number. Read the column as numbers (mind "
        "decimal commas, units and marks for missing values), or make it categorical, to get its codes."
    )
