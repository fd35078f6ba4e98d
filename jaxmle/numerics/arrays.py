"""Code that runs unchanged on NumPy arrays on the host and on JAX arrays inside a trace."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxmle.numerics.immutable import immutable

# An array on the host, or the JAX tracer that stands in for it. Code that runs on both keeps to what they share, and
# is type-checked against NumPy's interface. A value that may also be a single number is `Numeric`.
Array: TypeAlias = np.ndarray
Numeric: TypeAlias = np.ndarray | np.number | np.bool_ | float
Flag: TypeAlias = np.ndarray | np.bool_ | bool  # one truth value, or an array of them
Integer: TypeAlias = np.ndarray | np.integer | int  # one count, index or code, or an array of them
Tree = TypeVar("Tree")

ALIGNMENT = 64  # JAX takes a host array that starts on this boundary without copying it.
_HOST_TYPES = frozenset({np.ndarray, np.float64, np.bool_, np.int32, np.int64, bool, int, float, type(None)})


@dataclass_transform(frozen_default=True)
def pytree(*static: str) -> Callable[[type[Tree]], type[Tree]]:
    """Make a frozen dataclass that can pass through a trace. The `static` fields are structure, and key the caches."""

    def register(cls: type[Tree]) -> type[Tree]:
        record: Any = immutable(eq=False)(cls)
        return jax.tree_util.register_dataclass(
            record, [f.name for f in fields(record) if f.name not in static], static
        )

    return register


def is_traced(*trees: object) -> bool:
    """Whether any leaf of these pytrees is a JAX tracer, so that the code is being compiled or differentiated."""
    if _HOST_TYPES.issuperset(map(type, trees)):  # This is called at every step, so plain arrays are not flattened.
        return False
    leaves = jax.tree_util.tree_leaves(trees)
    return not _HOST_TYPES.issuperset(map(type, leaves)) and any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def namespace(*trees: object) -> Any:
    """`jax.numpy` under a trace and NumPy otherwise, since every eager JAX operation costs a compilation."""
    return np if _HOST_TYPES.issuperset(map(type, trees)) or not is_traced(trees) else jnp


def repeat(condition: Callable[[Tree], Flag], body: Callable[[Tree], Tree], state: Tree) -> Tree:
    """Apply `body` to `state` while `condition` holds, in a compiled loop under a trace and in Python otherwise."""
    if is_traced(state):
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def select(condition: Flag, chosen: Tree, otherwise: Tree) -> Tree:
    """Choose between two pytrees whose batch axes come last."""
    xp = namespace(condition, chosen, otherwise)
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), chosen, otherwise)


def to_host(tree: Tree) -> Tree:
    return jax.tree.map(np.asarray, tree)


def stack(members: Sequence[Tree]) -> Tree:
    """Make a batch on the host from pytrees of one structure. Its axis comes last."""
    if len(members) == 1:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[..., None], members[0])
    return jax.tree.map(lambda *leaves: np.stack(leaves, -1), *members)


def batch_first(tree: Tree) -> Tree:
    """Move the batch axis of each array from last, where the solver has it, to first, where results have it."""
    return jax.tree.map(lambda leaf: namespace(leaf).moveaxis(leaf, -1, 0), tree)


def batch_last(tree: Tree) -> Tree:
    """Undo `batch_first`."""
    return jax.tree.map(lambda leaf: namespace(leaf).moveaxis(leaf, 0, -1), tree)


def take(tree: Tree, which: Integer | slice) -> Tree:
    """Select some members of a batch from each array of `tree`, whose batch axis comes last."""
    if isinstance(which, np.ndarray) and which.dtype != bool:  # Indexing would put that axis first in memory.
        return jax.tree.map(lambda leaf: leaf.take(which, -1) if leaf.flags.c_contiguous else leaf[..., which], tree)
    return jax.tree.map(lambda leaf: leaf[..., which], tree)


def put(tree: Tree, which: Array, part: Tree) -> Tree:
    """A copy of a host batch with some members replaced."""

    def merge(whole: np.ndarray, new: np.ndarray) -> np.ndarray:
        whole = whole.copy()
        whole[..., which] = new
        return whole

    return jax.tree.map(merge, tree, part)


def pack(tree: Tree) -> tuple[Any, Callable[[Array], Tree]]:
    """A batch as one matrix of floats with a row per member, so that one operation moves it, and the way back."""
    xp, (leaves, structure) = namespace(tree), jax.tree.flatten(tree)
    sizes = [math.prod(leaf.shape[:-1]) for leaf in leaves]

    def unpack(matrix: Array) -> Tree:
        parts = namespace(matrix).split(matrix.T, np.cumsum(sizes)[:-1])
        shaped = (part.reshape(*leaf.shape[:-1], len(matrix)) for part, leaf in zip(parts, leaves, strict=True))
        return jax.tree.unflatten(structure, [x.astype(leaf.dtype) for x, leaf in zip(shaped, leaves, strict=True)])

    rows = [xp.asarray(leaf, float).reshape(size, leaf.shape[-1]) for leaf, size in zip(leaves, sizes, strict=True)]
    return xp.concatenate(rows).T, unpack


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate an array that JAX can take without copying it.

    It is a view of memory of the same dtype, since SciPy would copy a view of an array with many more elements.
    """
    size, itemsize = math.prod(shape), np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT // itemsize, dtype)
    return memory[-memory.ctypes.data % ALIGNMENT // itemsize :][:size].reshape(shape)
