"""Flatten users' pytrees with readable names, keeping the order of their dicts."""

from collections.abc import Callable, Collection, Iterable
from numbers import Number
from typing import Any

import jax
import numpy as np

from jaxmle.problem.pickling import picklable


class _InOrder:
    """Stands in for a dict, whose keys JAX would sort, and unflattens to one."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self.entries = entries


def _flatten_in_order(node: _InOrder) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    return [(jax.tree_util.DictKey(key), value) for key, value in node.entries.items()], tuple(node.entries)


def _unflatten_to_dict(keys: tuple[Any, ...], values: Iterable[Any]) -> Any:
    return dict(zip(keys, values, strict=True))


jax.tree_util.register_pytree_with_keys(_InOrder, _flatten_in_order, _unflatten_to_dict)


@jax.tree_util.register_pytree_node_class
class _PassedThrough:
    """Stands in for a leaf that is no number, such as an activation. It has no leaves, and unflattens to that."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PassedThrough) and other.leaf is self.leaf

    def __hash__(self) -> int:
        return id(self.leaf)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PassedThrough, (picklable(self.leaf, "a function in init"),)

    def tree_flatten(self) -> tuple[tuple[()], "_PassedThrough"]:
        return (), self

    @classmethod
    def tree_unflatten(cls, itself: "_PassedThrough", _: Any) -> Any:
        return itself.leaf


def passes_through(leaf: Any) -> bool:
    """Whether a leaf of `init` is no parameter: a function, a flag, a text, a random key or any other object."""
    if isinstance(leaf, jax.Array):
        return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, bool) or not (isinstance(leaf, Number | range) or hasattr(leaf, "__array__"))


def flatten_params(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[str], list[Any], Any]:
    """As `flatten`, for a tree of parameters. The leaves that are no numbers become a part of its structure."""
    return flatten(tree, "params", is_leaf, passes_through)


def flatten_values(tree: Any, is_leaf: Callable[[Any], bool], known: Collection[str]) -> tuple[list[str], list[Any]]:
    """The names and leaves of some values for the `known` parameters. Only what is no parameter may be no number."""
    names, leaves, _ = flatten_params(tree, is_leaf)
    numeric = set(names)
    for name, leaf in zip(*flatten(tree, "params", is_leaf)[:2], strict=True):
        if name not in numeric and (name in known or not names):
            raise ValueError(f"{name} must be given as numbers, not {leaf!r}.")
    return names, leaves


def flatten(
    tree: Any, root: str, is_leaf: Callable[[Any], bool], is_static: Callable[[Any], bool] = lambda _: False
) -> tuple[list[str], list[Any], Any]:
    """The names of a tree's leaves, the leaves, and its structure.

    A list of numbers is one leaf. A name that would not begin with a key begins with `root`.
    """

    def stops(node: Any) -> bool:
        return is_leaf(node) or (isinstance(node, list) and is_array_like(node))

    def keep_order(node: Any) -> Any:
        if type(node) is dict:
            return _InOrder({key: keep_order(value) for key, value in node.items()})
        if stops(node):
            return node
        if jax.tree_util.all_leaves([node]):
            return _PassedThrough(node) if is_static(node) else node
        return jax.tree.map(keep_order, node, is_leaf=lambda child: child is not node)

    paths, structure = jax.tree_util.tree_flatten_with_path(keep_order(tree), is_leaf=stops)
    return [_name(path, root) for path, _ in paths], [leaf for _, leaf in paths], structure


def indexed(name: str, index: Iterable[Any]) -> str:
    """The name of one entry of an array, such as "cov[1,0]". A single number has an empty index, and keeps its name."""
    return f"{name}[{places}]" if (places := ",".join(map(str, index))) else name


def is_within(name: str, ancestor: str) -> bool:
    """Whether `name` is `ancestor` or lies inside it, as "beta[0]" and "beta.age" lie inside "beta"."""
    return name == ancestor or name.startswith((f"{ancestor}.", f"{ancestor}["))


def is_array_like(values: list[Any] | tuple[Any, ...]) -> bool:
    """Whether nested lists hold single values, in rows of equal length."""
    kinds = set(map(type, values))
    if kinds == {list}:
        return len(set(map(len, values))) == 1 and all(map(is_array_like, values))
    if all(issubclass(kind, Number | np.generic | str) for kind in kinds):
        return True
    return any(np.isscalar(value) for value in values) and not any(map(_is_container, values))


def _is_container(value: Any) -> bool:
    return value is not None and (
        np.ndim(value) > 0 if hasattr(value, "ndim") else not jax.tree_util.all_leaves([value])
    )


def _name(path: tuple[Any, ...], root: str) -> str:
    parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
    by_position = [isinstance(key, jax.tree_util.SequenceKey) for key in path]
    name = "".join(f"[{part}]" if flag else f".{part}" for part, flag in zip(parts, by_position, strict=True))
    return name[1:] if name.startswith(".") else root + name
