"""A fit's log-likelihood as the user calls it: with some parameters by name, and the rest at their estimates."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, is_traced
from jaxmle.numerics.promotion import standard_promotion
from jaxmle.objective.rows import consecutive
from jaxmle.problem import trees
from jaxmle.problem.constraints import Covariance, Simplex
from jaxmle.problem.messages import choose
from jaxmle.problem.parameters import Entry
from jaxmle.tracing.double import InFloat64

INTEGRATED = "is integrated out, so the objective does not depend on it"


class Leaf(NamedTuple):
    """One array of `params`, under its dotted `name` there."""

    name: str
    entry: Entry
    labels: Sequence[str]  # of the entries that tables list
    estimate: np.ndarray
    unread: Sequence[str] = ()  # for each entry, why it is no argument of the objective, or ""


class FitObjective:
    """A function of named values, around `loglik`: a callable pytree that takes an array for each of the `leaves`."""

    def __init__(self, loglik: Callable[[list[Array]], Array], leaves: Sequence[Leaf]) -> None:
        self._loglik, self._leaves = loglik, leaves
        self._spans = consecutive(leaf.entry.fixed.size for leaf in leaves)
        self._estimates = np.concatenate([np.ravel(leaf.estimate) for leaf in leaves], dtype=float)
        self._compiled = jax.jit(self._evaluate)
        self._in_float64 = lru_cache(16)(lambda places: InFloat64(partial(self._run, np.array(places, int))))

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

    def _run(self, places: np.ndarray, vector: Array) -> Array:
        with standard_promotion():
            return self._compiled(self._loglik, places, vector)

    def _evaluate(self, loglik: Callable[[list[Array]], Array], places: Array, vector: Array) -> Array:
        # A caller's jit makes constants of the data, and XLA would spend long on folding them.
        loglik = jax.lax.optimization_barrier(loglik)
        flat = jnp.asarray(self._estimates).at[places].set(vector)
        is_given = jnp.zeros(len(flat), bool).at[places].set(True)
        values = []
        for leaf, span in zip(self._leaves, self._spans, strict=True):
            value, given = (whole[span.start : span.stop].reshape(leaf.entry.shape) for whole in (flat, is_given))
            values.append(_completed(leaf.entry, value, given))
        return loglik(values)

    @cached_property
    def _labelled(self) -> dict[str, int]:
        """Where each parameter that tables list stands among the entries of all leaves."""
        return {
            label: span.start + position
            for leaf, span in zip(self._leaves, self._spans, strict=True)
            for label, position in zip(leaf.labels, leaf.entry.tabled, strict=True)
        }

    def _read(self, values: Any) -> tuple[np.ndarray, list[Array]]:
        """The places of the given values among the entries of all leaves, and those values."""
        if isinstance(values, Mapping) or hasattr(values, "to_dict"):
            values = dict(values.items())
        names, arrays, _ = trees.flatten(values, "params", lambda node: False)
        spans = {leaf.name: (leaf, span) for leaf, span in zip(self._leaves, self._spans, strict=True)}
        is_tree = spans.keys() == set(names)
        is_whole = is_tree or self._labelled.keys() <= set(names)
        places, given = [np.zeros(0, int)], []
        for name, array in zip(names, arrays, strict=True):
            value = _numbers(name, array)
            # A coefficient may share its name with a leaf, such as "mean" or "sigma".
            if name in spans and (is_tree or value.ndim or name not in self._labelled):
                shape, span = spans[name][0].entry.shape, np.array(spans[name][1], int)
            elif name == "params":
                raise ValueError("objective takes a dict from parameters' names to values, or a tree like params.")
            else:
                shape, span = (), np.array([choose("parameter", name, self._labelled)])
            if value.shape != shape:
                raise ValueError(f"In the values for objective, {name} must have shape {shape}, not {value.shape}.")
            if not is_whole and len(span) and (reasons := self._unread[span]).all():
                raise ValueError(f"{name} {reasons[0]}. Leave it out of the values.")
            places.append(span)
            given.append(value)
        if (repeated := np.bincount(every := np.concatenate(places)) > 1).any():
            name = next(name for name, span in zip(names, places[1:], strict=True) if repeated[span].any())
            raise ValueError(f"The values for objective give {name} twice: by its own name, and within an array.")
        return every, given

    @cached_property
    def _unread(self) -> np.ndarray:
        reasons = [reason for leaf in self._leaves for reason in leaf.unread or [""] * leaf.entry.fixed.size]
        return np.array(reasons, object)


def _numbers(name: str, value: Any) -> Array:
    if is_traced(value):
        return jnp.asarray(value)
    if np.asarray(value).dtype.kind not in "biuf":
        raise ValueError(f"In the values for objective, {name} must be a real number or an array, not {value!r}.")
    return np.asarray(value, float)


def _completed(entry: Entry, value: Array, is_given: Array) -> Array:
    """A leaf whose entries are tied, made whole from those that were given.

    An entry of a covariance sets its mirror image. The rest of a simplex keep their proportions and make up the total;
    where there is no rest, the given shares are scaled to sum to 1.
    """
    if isinstance(entry.constraint, Covariance):
        mirrored = jnp.where(is_given.mT & ~is_given, value.mT, value)
        return (mirrored + mirrored.mT) / 2
    if not isinstance(entry.constraint, Simplex):
        return value
    total = lambda which: jnp.where(which, value, 0.0).sum(-1, keepdims=True)
    is_rest = ~is_given & ~entry.fixed
    is_scaled = jnp.where(total(is_rest) > 0, is_rest, ~entry.fixed)
    has_any = is_given.any(-1, keepdims=True) & (total(is_scaled) > 0)
    return jnp.where(
        is_scaled & has_any, value * (1 - total(~is_scaled)) / jnp.where(has_any, total(is_scaled), 1), value
    )
