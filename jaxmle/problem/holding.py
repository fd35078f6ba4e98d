"""Apply `fix=` to a hand-written model, by wrapping the entries of `init` that it names in `fixed`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array, namespace
from jaxmle.problem import trees
from jaxmle.problem.constraints import Parameter, PositiveDefinite, Simplex, fixed
from jaxmle.problem.messages import choose
from jaxmle.problem.parameters import read_init


def with_held(init: Any, fix: Mapping[str, Any] | None, values: Sequence[Array] | None = None) -> Any:
    """A copy of `init` in which the leaves and entries that `fix` names are held at its values.

    Any `values`, one for each leaf, replace the starts. `init` may be traced, as it is where `fit_many` computes it
    from each dataset.
    """
    if not isinstance(fix, Mapping | None):
        raise ValueError("fix takes a dict from names, as tables give them, to values.")
    if not fix and values is None:
        return init
    _, leaves, structure = trees.flatten_params(init, lambda node: isinstance(node, Parameter))
    layout, settings = read_init(init, None, np.float64)
    unmatched, parameters = dict(fix or {}), []
    for k, (leaf, entry, setting) in enumerate(zip(leaves, layout.entries, settings, strict=True)):
        start, is_held, given = setting.start, np.zeros(entry.shape, bool), np.zeros(entry.shape)
        if values is not None:
            with np.errstate(all="ignore"):  # An estimate on an edge is no start.
                coordinates = entry.constraint.unconstrain(setting._replace(start=np.asarray(values[k], float)))
            is_outside = ~np.isfinite(coordinates) & ~entry.fixed
            start = np.where(is_outside.any() if entry.constraint.min_ndim else is_outside, start, values[k])
        if entry.name in unmatched:
            given[...], is_held[...] = _numbers(entry.name, unmatched.pop(entry.name), entry.shape), True
        for position in entry.tabled if any(trees.is_within(str(name), entry.name) for name in unmatched) else ():
            if (label := entry.label(position)) in unmatched:
                given.flat[position], is_held.flat[position] = _numbers(label, unmatched.pop(label), ()), True
        xp = namespace(start)
        start, is_held = xp.where(is_held, given, start), is_held | entry.fixed
        if isinstance(entry.constraint, PositiveDefinite):
            start = xp.tril(start) + xp.tril(start, -1).mT
        if isinstance(entry.constraint, Simplex):
            # The free entries are rescaled to the probability that the held ones leave.
            remainder = 1 - (start * is_held).sum(-1, keepdims=True)
            free_total = (start * ~is_held + 1e-300).sum(-1, keepdims=True)
            start = xp.where(is_held, start, start * remainder / free_total)
        parameter = replace(leaf if isinstance(leaf, Parameter) else Parameter(leaf), value=start)
        parameters.append(fixed(parameter, is_held) if is_held.any() else parameter)
    for name in unmatched:
        choose("parameter", name, {entry.label(k): None for entry in layout.entries for k in entry.tabled[:1000]})
    return structure.unflatten(parameters)


def still_integrated(reml: Any, fix: Mapping[str, Any] | None) -> Any:
    """The option `reml`, without the names that `fix` holds."""
    if not isinstance(fix, Mapping) or not isinstance(reml, Iterable):
        return reml
    return [name for name in ([reml] if isinstance(reml, str) else reml) if name not in fix] or None


def _numbers(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(np.asarray(value, float), shape)
    except (TypeError, ValueError):
        wanted = f"a number, or an array of shape {shape}" if shape else "a number"
        raise ValueError(f"In fix, the value of {name} must be {wanted}, not {value!r}.") from None
