"""A fit's log-likelihood as the user calls it: with some parameters by name, and the rest at their estimates."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, is_traced
from jaxmle.numerics.promotion import standard_promotion
from jaxmle.objective.integral import MarginalLoglik
from jaxmle.objective.rows import consecutive
from jaxmle.problem import trees
from jaxmle.problem.constraints import PositiveDefinite, Simplex
from jaxmle.problem.messages import choose
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.problem.parameters import Entry
from jaxmle.tracing.double import InFloat64

INTEGRATED = "is integrated out, so the objective does not depend on it"
# The most log-likelihood that can lie between the last point of a verified climb and its edge.
_MOST_GAIN = 1e-3


class Edge(NamedTuple):
    """A maximum on an edge, where a fit reports the limit of its log-likelihood and not the value at its last point."""

    entries: Sequence[np.ndarray]  # for each leaf, which entries lie on the edge
    loglik: float


class FitObjective:
    """A function of named values, around a log-likelihood of the leaves of `params`.

    Args:
        loglik: A callable pytree, which takes a list with an array for each leaf.
        parameters: The names and shapes of those leaves.
        estimates: A list like that of `loglik`, which supplies whatever the caller leaves out.
        unread: For some leaves by position, why each entry is no argument of `loglik`, or "" if it is one.
        edge: Where the maximum lies on an edge, if it does.
    """

    def __init__(
        self,
        loglik: MarginalLoglik,
        parameters: ParameterMap,
        estimates: Sequence[np.ndarray],
        unread: Mapping[int, Sequence[str]],
        edge: Edge | None,
    ) -> None:
        self.loglik, self._entries = loglik, parameters.layout.entries
        # All is kept in one vector, with the entries of the leaves end to end.
        self._estimates = np.concatenate([np.ravel(estimate) for estimate in estimates], dtype=float)
        spans = consecutive(entry.fixed.size for entry in self._entries)
        self._places = [np.reshape(np.array(span, int), e.shape) for span, e in zip(spans, self._entries, strict=True)]
        names, leaves, _ = trees.flatten_params(parameters.tree(self._places), lambda node: False)
        self._in_params = dict(zip(names, leaves, strict=True))
        self._in_tables = dict(zip(parameters.names, parameters.tabled(self._places), strict=True))
        self._unread = np.full(len(self._estimates), "", object)
        for k, reasons in unread.items():
            self._unread[self._places[k].ravel()] = reasons
        self.is_integrated = self._unread[parameters.tabled(self._places)] == INTEGRATED  # of each name in tables
        self._compiled = jax.jit(self._evaluate)
        self._in_float64 = lru_cache(16)(lambda places: InFloat64(partial(self._run, np.array(places, int))))
        self._edge = edge
        self._on_edge = np.flatnonzero(np.concatenate([np.ravel(marks) for marks in edge.entries]) if edge else [])

    def __call__(self, values: Any = None) -> Array:
        """The log-likelihood, where `values` maps names to values or is shaped like `params`, wholly or in part."""
        places, given = self._read({} if values is None else values)
        if not is_traced(given):
            vector = np.concatenate([np.zeros(0), *map(np.ravel, given)])
            if jax.enable_x64.value:
                return self._run(places, vector)
            # Concrete values need no float32, even inside a caller's trace.
            with jax.core.eval_context(), jax.enable_x64():
                return np.asarray(self._run(places, vector))[()]
        vector = jnp.concatenate([jnp.asarray(value, float).ravel() for value in given])
        return self._run(places, vector) if jax.enable_x64.value else self._in_float64(tuple(places.tolist()))(vector)

    @cached_property
    def _gain_to_edge(self) -> float:
        """What the log-likelihood gains between the climb's last point and its edge."""
        if self._edge is None:
            return 0.0
        with jax.core.eval_context(), jax.enable_x64(), standard_promotion():
            gain = self._edge.loglik - float(self._compiled(self.loglik, np.zeros(0, int), np.zeros(0), 0.0))
        return gain if abs(gain) < _MOST_GAIN else 0.0

    def _run(self, places: np.ndarray, vector: Array) -> Array:
        with standard_promotion():
            return self._compiled(self.loglik, places, vector, self._gain_to_edge)

    def _evaluate(self, loglik: Callable[[list[Array]], Array], places: Array, vector: Array, gain: Array) -> Array:
        """The log-likelihood with `vector` in some `places` of the estimates, plus `gain` while on the edge."""
        # A caller's jit makes constants of the data, and XLA would spend long on folding them.
        loglik = jax.lax.optimization_barrier(loglik)
        flat = jnp.asarray(self._estimates).at[places].set(vector)
        is_given = jnp.zeros(len(flat), bool).at[places].set(True)
        pairs = zip(self._entries, self._places, strict=True)
        value = loglik([_completed(entry, flat[leaf], is_given[leaf]) for entry, leaf in pairs])
        is_on_edge = jnp.array_equal(flat[self._on_edge], self._estimates[self._on_edge], equal_nan=True)
        return value + jnp.where(is_on_edge, gain, 0.0)

    def _read(self, values: Any) -> tuple[np.ndarray, list[Array]]:
        """The places of the given values among the entries of all leaves, and those values."""
        if isinstance(values, Mapping) or hasattr(values, "to_dict"):
            values = dict(values.items())
        names, arrays = trees.flatten_values(values, lambda node: False, ChainMap(self._in_params, self._in_tables))
        is_tree = self._in_params.keys() == set(names)
        is_whole = is_tree or self._in_tables.keys() <= set(names)
        places, given = [np.zeros(0, int)], []
        for name, array in zip(names, arrays, strict=True):
            value = _numbers(name, array)
            # A coefficient may share its name with a leaf, such as "mean" or "sigma".
            if name in self._in_params and (is_tree or value.ndim or name not in self._in_tables):
                place = self._in_params[name]
            elif name == "params":
                raise ValueError("objective takes a dict from parameters' names to values, or a tree like params.")
            else:
                place = choose("parameter", name, self._in_tables)
            if value.shape != place.shape:
                raise ValueError(f"For objective, {name} must have shape {place.shape}, not {value.shape}.")
            if not is_whole and place.size and all(reasons := self._unread[place.ravel()]):
                raise ValueError(f"{name} {reasons[0]}. Leave it out of the values.")
            places.append(place.ravel())
            given.append(value)
        if (repeated := np.bincount(every := np.concatenate(places)) > 1).any():
            name = next(name for name, place in zip(names, places[1:], strict=True) if repeated[place].any())
            raise ValueError(f"For objective, {name} has two values: one by its own name, and one within an array.")
        return every, given


def _numbers(name: str, value: Any) -> Array:
    if is_traced(value):
        return jnp.asarray(value)
    if np.asarray(value).dtype.kind not in "biuf":
        raise ValueError(f"For objective, {name} must be a real number or an array, not {value!r}.")
    return np.asarray(value, float)


def _completed(entry: Entry, value: Array, is_given: Array) -> Array:
    """A leaf whose entries are tied, made whole from those that were given.

    An entry of a covariance sets its mirror image. The rest of a simplex keep their proportions and make up the total;
    where there is no rest, the given shares are scaled to sum to 1.
    """
    if isinstance(entry.constraint, PositiveDefinite):
        mirrored = jnp.where(is_given.mT & ~is_given, value.mT, value)
        return (mirrored + mirrored.mT) / 2
    if not isinstance(entry.constraint, Simplex):
        return value
    total = lambda which: jnp.where(which, value, 0.0).sum(-1, keepdims=True)
    is_rest = ~is_given & ~entry.fixed
    is_scaled = jnp.where(total(is_rest) > 0, is_rest, ~entry.fixed)
    has_any = is_given.any(-1, keepdims=True) & (total(is_scaled) > 0)
    scaled = value * (1 - total(~is_scaled)) / jnp.where(has_any, total(is_scaled), 1)
    return jnp.where(is_scaled & has_any, scaled, value)
