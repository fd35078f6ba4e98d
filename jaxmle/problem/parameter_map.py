"""The parameters that a fit reports: their names, their places in `params` and in tables, and what each is."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import choose, listing
from jaxmle.problem.parameters import Layout
from jaxmle.problem.trees import is_within


@immutable(eq=False)
class ParameterMap:
    """Relates `params`, which has a leaf for each entry of `layout`, to the flat list of parameters in tables.

    Tables list the entries of the leaves one after another, without the latent ones.
    """

    layout: Layout
    dimension: int  # the number of the objective's coordinates
    count: int  # the number of free parameters, for AIC
    labels: Sequence[str] | None = None  # the names in tables, unless they are those of the leaves
    unprofiled: Collection[str] = ()  # those that are no coordinates of the objective, beside integrated leaves
    vanishing: Collection[str] = ()  # those that a smaller ready-made model leaves out by putting them at a limit
    scales: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a correlation's two standard deviations
    init_structure: Any = None  # with `predictor`: the first leaves take this shape, and the variances stand beside

    @classmethod
    def of(cls, layout: Layout, vanishing: Collection[str] = ()) -> "ParameterMap":
        """The map of a model whose parameters are the leaves of `init`."""
        return cls(layout, layout.outer, layout.degrees_of_freedom, vanishing=vanishing)

    @cached_property
    def names(self) -> list[str]:
        if self.labels is not None:
            return list(self.labels)
        return [entry.label(position) for entry in self.layout.entries for position in entry.tabled]

    @property
    def is_fixed(self) -> np.ndarray:
        return self.tabled([entry.fixed for entry in self.layout.entries])

    @property
    def is_unprofiled(self) -> np.ndarray:
        """A mask of the parameters that have no profile, since they are not coordinates of the objective."""
        integrated = self.tabled([np.full(entry.shape, entry.is_integrated) for entry in self.layout.entries])
        return integrated | np.array([name in self.unprofiled for name in self.names], bool)

    def scales_of(self, index: int) -> list[int]:
        """Where the standard deviations stand without which the parameter at `index` means nothing."""
        return [self.names.index(name) for name in self.scales.get(self.names[index], ())] if self.scales else []

    def chosen(self, names: str | Sequence[str] | None) -> list[int]:
        """The positions in tables of the parameters `names`, or of all. The name of an array stands for its entries."""
        if names is None:
            return list(range(len(self.names)))
        chosen = []
        for name in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
            within = [k for k, label in enumerate(self.names) if isinstance(name, str) and is_within(label, name)]
            if not within:
                raise ValueError(f"There is no parameter {name!r}. The parameters are {listing(self.names)}.")
            chosen += [self.names.index(name)] if name in self.names else within
        return chosen

    def tabled(self, leaves: Sequence[Array]) -> Array:
        """The entries that tables list, along a last axis. The leaves may have further axes in front."""
        parts = [
            leaf.reshape(*leaf.shape[:batch], math.prod(leaf.shape[batch:]))[..., entry.tabled]
            for entry, leaf in zip(self.layout.entries, leaves, strict=True)
            for batch in [leaf.ndim - len(entry.shape)]
        ]
        return namespace(parts).concatenate(parts, -1)

    def tree(self, leaves: Sequence[Any]) -> Any:
        """Assemble `params` from its leaves."""
        tree = self.layout.structure.unflatten(leaves)
        if self.init_structure is None:
            return tree
        params, variances = self.init_structure.unflatten(tree[0]), tree[1]
        if not isinstance(params, dict):
            return params
        return params | {name: group for name, group in variances.items() if name not in params}

    def leaves_at(self, vector: Array, latents: Sequence[Array] = ()) -> list[Any]:
        """The inverse of `tabled`, given the leaves that are latent."""
        leaves, first, remaining = [], 0, iter(latents)
        for entry in self.layout.entries:
            places, positions = np.full(entry.shape, -1), entry.tabled
            places.flat[positions] = np.arange(first, first + len(positions))
            first += len(positions)
            leaves.append(next(remaining, None) if entry.is_latent else entry.constraint.completed(places, vector))
        return leaves

    def params_at(self, vector: Array, latents: Sequence[Array] = ()) -> Any:
        """`params` with the values that tables list taken from a vector. In a dict, they also go by those names."""
        params = self.tree(self.leaves_at(vector, latents))
        return ByName(params, self.names, vector) if isinstance(params, dict) else params


@jax.tree_util.register_pytree_with_keys_class
class ByName(dict[str, Any]):
    """`params`, in which any other key is looked up among the `names` of the entries of `vector`."""

    def __init__(self, params: dict[str, Any], names: list[str], vector: Array) -> None:
        super().__init__(params)
        self._names, self._vector = names, vector

    def __missing__(self, name: str) -> Array:
        return self._vector[choose("parameter", name, {label: k for k, label in enumerate(self._names)})]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [(jax.tree_util.DictKey(name), value) for name, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Any, values: Any) -> Any:
        return dict(zip(names, values, strict=True))
