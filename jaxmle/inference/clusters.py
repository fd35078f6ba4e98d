"""Clusters of rows: reading their labels, and whether a log-likelihood whose rows interact keeps them apart."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, to_host
from jaxmle.objective.terms import Terms
from jaxmle.problem.labels import as_labels, index_of, require_distinct_spellings, require_same_order
from jaxmle.running.problem import Problem
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Op
from jaxmle.tracing.substitutes import apply


class HasColumns(Protocol):
    """A table, or a reference to one."""

    def column(self, name: str) -> Any: ...


def labels_of(cluster: Any, table: HasColumns, option: str = "cluster") -> Any:
    """The `cluster=` option, or its like, as a label for each row. It may name a column of the fit's table."""
    labels = table.column(cluster) if isinstance(cluster, str) else cluster
    if not hasattr(labels, "__len__") or isinstance(labels, str) or getattr(labels, "ndim", 1) == 0:
        raise ValueError(f"{option} must be a column's name or have a label for each row, but is {labels!r}.")
    return labels


def aligned_labels(option: str, labels: Any, rows: int, index: Any, kept: np.ndarray | None) -> Any:
    """The labels as a pandas Series: of the `rows` that were fitted, or of the table in which `kept` marks those."""
    if index is not None and (given := index_of(labels)) is not None:
        for candidate in (index, index[index.isin(given)] if kept is None else index[kept]):
            require_same_order(option, labels, candidate)
    labels = as_labels(option, labels)
    if labels.shape != (rows,) and (kept is None or labels.shape != kept.shape):
        raise ValueError(f"{option} must have one label for each of the {rows:,} rows, but has shape {labels.shape}.")
    return labels


def read_clusters(
    labels: Any, rows: int, index: Any = None, kept: np.ndarray | None = None, weights: Array | None = None
) -> np.ndarray:
    """Codes from 0 for the clusters of the `rows` rows that were fitted.

    Args:
        labels: One for each fitted row, or for each row of the table.
        index: The table's pandas index, which that of the labels must not contradict.
        kept: Which rows of the table were fitted, if not all were.
        weights: Of the fitted rows. One of no weight needs no label, and gets the code 0.
    """
    import pandas as pd

    places: range | np.ndarray
    labels, places = aligned_labels("cluster", labels, rows, index, kept), range(rows)
    if kept is not None and labels.shape == kept.shape:
        labels, places = labels[kept], np.flatnonzero(kept)
    if weights is None:
        codes, levels = pd.factorize(labels, size_hint=min(rows, 2**14))  # A small table stays in the cache.
    else:
        codes, counts = np.zeros(rows, np.intp), np.asarray(weights) > 0
        codes[counts], levels = pd.factorize(labels[counts])
    if codes.min() < 0:
        raise ValueError(f"cluster has a missing label in row {places[codes.argmin()]}.")
    require_distinct_spellings("cluster", pd.Index(levels))
    if len(levels) < 2:
        raise ValueError("cluster has one label for all rows, but it takes at least two clusters.")
    return codes


def clusters_of(problem: Problem, z: np.ndarray, cluster: Any, axis: int) -> np.ndarray:
    """The code of each of the log-likelihood's values along `axis`."""
    program, index = problem.traced.terms.program, problem.data.index
    output, labels = program.slots[program.outputs[0]], labels_of(cluster, problem.data.table)
    if (rows := problem.traced.rows) and len(labels) == rows and 2 * output.shape[axis] <= rows:
        return _clusters_of_terms(problem, z, axis, read_clusters(labels, rows, index))
    if isinstance(cluster, str) and len(labels) == rows != output.shape[axis]:
        raise ValueError(
            f"loglik returns {output.shape[axis]:,} values for {rows:,} rows, so cluster cannot name a column. "
            f"Pass a label for each value, such as data[{cluster!r}][1:] after one lag."
        )
    codes = read_clusters(labels, output.shape[axis], index, weights=problem.weights)
    if output.row_axis is None:  # Or else its rows are proved apart.
        _require_apart(problem, z, axis, codes)
    return codes


def _require_apart(problem: Problem, z: np.ndarray, axis: int, codes: np.ndarray) -> None:
    """No value of the log-likelihood, along `axis`, may rest on the rows of another cluster."""
    rows, data_rows = len(codes), problem.traced.rows
    lost = data_rows - rows if data_rows and rows < data_rows < 2 * rows else 0
    # Values that are fewer than the rows have lost the first rows to lags, or the last to leads.
    alignments = [np.pad(codes, ends, "edge") for ends in dict.fromkeys([(lost, 0), (0, lost)])]
    if not any(_keeps_apart(problem, z, axis, {rows: codes, rows + lost: labels}) for labels in alignments):
        raise ValueError(
            "Clusters must be independent, but the log-likelihood's value for a row depends on rows of other "
            "clusters, as with the risk sets of a Cox model or a recursion over one long series. Pass clusters that "
            "hold such rows together. For one series, use robust() without a cluster, or with lags."
        )


def _clusters_of_terms(problem: Problem, z: np.ndarray, axis: int, codes: np.ndarray) -> np.ndarray:
    """The cluster of each value of a log-likelihood that sums its rows by group, given the cluster of each row."""
    factors = np.linspace(1, 2, codes.max() + 1)
    first, second = _responses(problem, z, axis, {len(codes): codes}, factors)
    matched = np.round((np.where(first != 0, second / first, 1) - 1) * codes.max()).clip(0, codes.max()).astype(np.intp)
    if not first.any() or (abs(second - factors[matched] * first) > 1e-7 * abs(first).max()).any():
        raise ValueError(
            "Clusters must be independent, but some value of the log-likelihood depends on rows of several clusters. "
            "Pass clusters that hold such rows together."
        )
    return matched


def slope(terms: Terms, function: Callable[[Any], Array], point: Any, direction: Any) -> Array:
    """The derivative along a direction of a function that runs `terms`, whose custom rules may only work in reverse."""
    if "custom_vjp_call" not in terms.uses:
        return jax.jvp(function, (point,), (direction,))[1]
    values, transposed = jax.vjp(function, point)
    return jax.vjp(transposed, values)[1]((direction,))[0]


def by_row(values: Array, axis: int) -> Array:
    """Sum over every axis but that of the rows."""
    values = jnp.moveaxis(values, axis, 0)
    return values.reshape(len(values), -1).sum(1)


def _keeps_apart(problem: Problem, z: np.ndarray, axis: int, codes: dict[int, np.ndarray]) -> bool:
    """Whether each value changes by the factor of its cluster alone. `codes` label the axes of each length."""
    factors = np.random.default_rng(1).uniform(1, 2, max(labels.max() for labels in codes.values()) + 1)
    first, second = _responses(problem, z, axis, codes, factors)
    return (
        not first.any() or not (abs(second - factors[codes[len(first)]] * first) > 1e-7 * np.nanmax(abs(first))).any()
    )


def _responses(
    problem: Problem, z: np.ndarray, axis: int, codes: dict[int, np.ndarray], factors: np.ndarray
) -> list[np.ndarray]:
    """The changes of the values when the rows are disturbed at random, and then with a factor for each cluster."""
    terms, rng, plain, scaled = problem.traced.terms, np.random.default_rng(0), [], []
    if not (entries := _row_entries(terms, tuple(codes))):
        return [np.zeros(1)] * 2
    for shape in (terms.program.slots[k].shape for k in entries):
        along = [length if length in codes else 1 for length in shape]
        plain.append(rng.standard_normal(shape))
        scaled.append(plain[-1] * factors[codes[max(along)]].reshape(along))
    changes, inputs = compiled(_changes, terms, entries, axis), problem.arguments().inputs
    return [to_host(changes(z, inputs, noise)) for noise in (plain, scaled)]


@lru_cache(64)
def _row_entries(terms: Terms, lengths: tuple[int, ...]) -> tuple[int, ...]:
    """The values in which rows first meet the parameters. How the data alone are lagged or centred does not matter."""
    program, count = terms.program, len(terms.spans)
    moving, data = program.downstream(range(count)), program.downstream(range(count, program.arity))
    entries, reached = dict[int, None](), set[int]()

    def has_rows(value: int) -> bool:
        shape, dtype = program.slots[value][:2]
        return sum(length in lengths for length in shape) == 1 and jax.dtypes.issubdtype(dtype, np.floating)

    for op in (op for op in program.ops if not moving.isdisjoint(op.inputs)):
        met = [k for k in op.inputs if op.name in ("scan", "while") and k in data - moving and has_rows(k)]
        is_first = not met and reached.isdisjoint(op.inputs)
        met += [k for k in op.outputs if is_first and has_rows(k)]
        entries |= dict.fromkeys(met)
        if met or not is_first:
            reached.update(op.outputs)
    return tuple(entries)


def _changes(terms: Terms, entries: tuple[int, ...], axis: int, z: Array, inputs: Any, noise: list[Array]) -> Array:
    """The derivative of each of the log-likelihood's rows when `noise` is added to the values at `entries`."""
    moving = terms.program.downstream(range(len(terms.spans)))

    def rows(shifts: list[Array]) -> Array:
        shift = dict(zip(entries, shifts, strict=True))

        def disturbed(op: Op, *values: Array) -> list[Array]:
            if moving.isdisjoint(op.inputs):
                return apply(op, *values)
            # Flags of 0 and 1 stay, since they are what tells a loop where a series ends.
            pairs = zip(op.inputs, values, strict=True)
            shifted = [v + shift[k] * jnp.tanh(v * (v - 1)) if k in shift.keys() - moving else v for k, v in pairs]
            return [v + shift[k] if k in shift else v for k, v in zip(op.outputs, apply(op, *shifted), strict=True)]

        return by_row(terms.program.run([*terms.pieces(z), *inputs], disturbed)[0], axis)

    return slope(terms, rows, [jnp.zeros_like(shift) for shift in noise], noise)
