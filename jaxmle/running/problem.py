"""Read the arguments of a fit to one dataset."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, Numeric, is_traced
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.laplace import LatentStructure
from jaxmle.objective.likelihood import (
    Likelihood,
    Repeat,
    Traced,
    build_model,
    conditions_at,
    stand_in_params,
    trace_penalty,
    trial_call,
)
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.objective.quadrature import MOST_NODES, BlockQuadrature
from jaxmle.objective.terms import Terms
from jaxmle.policy import policy
from jaxmle.problem.constraints import Setting
from jaxmle.problem.data import Data, locating_missing_labels, read_data, widen
from jaxmle.problem.options import is_count
from jaxmle.problem.parameters import Layout, read_init, read_start, require_feasible
from jaxmle.problem.weights import read_weights, replace_weightless, require_weights
from jaxmle.solver.feasible import Conditions
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.tracing.rows import InteractionError


@immutable()
class Problem:
    """A likelihood traced on one dataset, with its starts, penalty and weights."""

    likelihood: Likelihood
    settings: list[Setting]
    starts: list[Array]  # the coordinates of `init`, and then of each further start
    data: Data
    traced: Traced
    penalty: Traced | None
    weights: Array | None
    quadrature: int  # the number of nodes; 1 is Laplace's method
    rule: BlockQuadrature | None = None
    structure: LatentStructure | None = None

    @property
    def layout(self) -> Layout:
        return self.likelihood.layout

    @property
    def model(self) -> TracedModel:
        return replace(build_model(self.layout, self.traced.terms, self.penalty), quadrature=self.rule)

    @property
    def penalty_inputs(self) -> list[Array]:
        return self.penalty.inputs(self.settings, []) if self.penalty else []

    @property
    def conditions(self) -> Conditions | None:
        return conditions_at(self.penalty, self.layout, self.settings)

    @property
    def nobs(self) -> Numeric:
        return self.traced.nobs if self.weights is None else self.weights.sum(dtype=jnp.result_type(float))

    @property
    def step_numbers(self) -> int:
        """About how many numbers one evaluation of the derivatives goes through."""
        traced = self.traced
        return max((traced.rows or 0) * traced.row_width, traced.terms.largest * min(self.layout.size, 8))

    def arguments(self) -> Arguments:
        """The model's arguments for all the rows at once."""
        arrays = {k: widen(self.data.arrays[k]) for k in self.traced.data_used}
        if self.weights is None:
            return Arguments(self.traced.inputs(self.settings, arrays), None, self.penalty_inputs, self.structure)
        rows, weights = self.traced.replaceable, widen(self.weights).astype(jnp.result_type(float))
        arrays.update(zip(rows, replace_weightless([arrays[k] for k in rows], weights), strict=True))
        placed = placed_weights(self.traced, self.traced.inputs(self.settings, arrays), weights)
        return Arguments(*placed, self.penalty_inputs, self.structure)

    def by_rule(self, nodes: int) -> "Problem":
        """The same problem, with its structure found, and its latents integrated over so many nodes. 1 is Laplace."""
        plain = replace(self, quadrature=nodes, rule=None, structure=None)
        rule, structure = find_structure(plain.model, plain.arguments(), nodes)
        if self.traced.repeats is Repeat.UNIT:
            arguments = plain.arguments()._replace(structure=structure)
            structure = with_unit_weights(plain.model, arguments, self.traced, np.asarray(self.weights, float))
        return replace(plain, rule=rule, structure=structure)

    def shared_inputs(self) -> list[Array | None]:
        """The model's inputs, with None for the arrays that have rows."""
        rows = self.traced.row_arrays
        arrays = {k: None if k in rows else widen(self.data.arrays[k]) for k in self.traced.data_used}
        return self.traced.inputs(self.settings, arrays)

    def on_rows(self, rows: Sequence[Array], weights: Array | None) -> "Problem":
        """The same problem on other rows, which must not interact."""
        arrays = dict(enumerate(self.data.arrays)) | dict(zip(self.traced.row_arrays, rows, strict=True))
        traced = self.likelihood.resize(self.traced, len(rows[0]))
        return replace(self, data=replace(self.data, arrays=list(arrays.values())), traced=traced, weights=weights)


def pose(
    loglik: Callable[[Any, Any], Array],
    init: Any,
    data: Any,
    reml: str | Iterable[str] | None,
    quadrature: int,
    freq_weights: Any,
    penalty: Callable[[Any], Array] | None,
    starts: Iterable[Any] | None,
    is_batch: bool = False,
    is_dense: bool = False,
) -> Problem:
    """Check the arguments of `fit` or `maximize`, read the data, and trace the log-likelihood on them.

    `is_batch` says that `data` is one batch of a stream, and `is_dense` that the caller cannot use a sparse structure.
    """
    require_function(loglik)
    layout, settings = read_init(init, reml, jnp.result_type(float))
    require_feasible(layout, settings)
    require_small_enough(layout)
    require_quadrature(quadrature, layout)
    read = read_data(data, trial_call(loglik, lambda _: stand_in_params(layout)), is_batch=is_batch)
    likelihood = Likelihood(loglik, layout, read.build)
    with locating_missing_labels(dict(zip(read.origins, read.arrays, strict=True))):
        traced, weights = likelihood.trace(read.arrays), None
    of_penalty = trace_penalty(penalty, layout)
    if of_penalty and of_penalty.conditions:
        require_small_enough(layout, "A fit with equal or nonnegative")
    if freq_weights is not None:
        weights, traced = read_weights(freq_weights, data), for_weights(likelihood, traced, of_penalty)
        require_weights(weights, traced.rows)
    starts = read_starts(starts, layout, settings)
    problem = Problem(likelihood, settings, starts, read, traced, of_penalty, weights, quadrature)
    if is_batch or is_dense or is_traced(starts, read.arrays, traced.captured, weights):
        if traced.repeats is Repeat.UNIT and not is_batch:
            raise ValueError("maximize takes no freq_weights that repeat a row's latent() values. Use fit or fit_many.")
        return problem
    has_structure = seeks_structure(layout, quadrature) or layout.outer > MOST_DENSE or traced.repeats is Repeat.UNIT
    return problem.by_rule(quadrature) if has_structure else problem


def for_weights(likelihood: Likelihood, traced: Traced, penalty: Traced | None) -> Traced:
    """The terms in the form that frequency weights need, or an error that says why they have none."""
    if not likelihood.layout.count(integrated=True, latent=True):
        return with_separate_rows(likelihood, traced, traced.rows, "freq_weights need")
    if traced.rows is None:
        raise ValueError(
            "With latent() values, freq_weights need data whose arrays all have a value for each row. Let loglik "
            "capture any array with a value for each group."
        )
    return likelihood.with_latents_weighted(traced, penalty)


def placed_weights(traced: Traced, inputs: list[Any], weights: Any) -> tuple[list[Any], Any]:
    """The `inputs` and `weights` of a model's `Arguments`. Weights of whole units go into its structure instead."""
    if traced.repeats is Repeat.ROW:
        return inputs, weights
    return [*inputs[:-1], weights] if traced.repeats is Repeat.ROW_IN_GROUP else inputs, None


def with_unit_weights(
    model: TracedModel, arguments: Arguments, traced: Traced, weights: np.ndarray, mapped: Arguments | None = None
) -> LatentStructure:
    """The structure in which each row and its latents count as often as the last axis of `weights` says."""
    from jaxmle.structure.units import EntangledError, divide  # SciPy's sparse matrices are slow to import.

    try:
        division = divide(model, arguments, len(traced.settings_used), traced.rows, mapped)
        if division.of_rows is None or np.bincount(division.of_rows).max() > 1:
            raise EntangledError("its rows share latents")
        if division.has_loose_terms:
            raise EntangledError("it has a term of the parameters alone, which may or may not be repeated")
    except EntangledError as error:
        raise ValueError(
            "With latent() values, freq_weights repeat a row either with latents of its own, or within its group. The "
            f"first does not fit this model: {error}. The second needs a loglik that works for any number of rows "
            "without counting them, and adds the sum over its rows to that over the latents' density."
        ) from None
    of_units = np.ones((*weights.shape[:-1], len(division.units.weights)))
    of_units[..., division.of_rows] = weights
    return division.weighted(of_units)


def seeks_structure(layout: Layout, quadrature: int) -> bool:
    """Whether to look for sparsity among the latents: for quadrature, or because they are too many to be dense."""
    return quadrature > 1 or layout.count(integrated=True, latent=True) > policy().most_dense_latents


def sparse_cost(layout: Layout, terms: Terms, nodes: int) -> tuple[int, float]:
    """For one dataset whose latents have a structure: the bytes of its Newton state, and the arithmetic of one step."""
    return 8 * (8 * layout.size + 4 * layout.outer**2), 400 * terms.largest * (layout.outer + 1) * nodes


def find_structure(
    model: TracedModel, arguments: Arguments, quadrature: int, mapped: Arguments | None = None
) -> tuple[BlockQuadrature | None, LatentStructure | None]:
    """The rule of quadrature and the sparse structure of the inner coordinates. Either may be None."""
    from jaxmle.structure.discovery import discover  # SciPy's sparse matrices are slow to import.

    return discover(model, arguments, quadrature, mapped)


def require_nodes(quadrature: int | None) -> int:
    """Check the `quadrature` argument, and return the nodes of the first fit. None starts from Laplace's method."""
    if quadrature is None:
        return 1
    if not is_count(quadrature, 1, MOST_NODES):
        raise ValueError(f"quadrature must be a whole number of nodes from 1 to {MOST_NODES}, not {quadrature!r}.")
    return int(quadrature)


def require_quadrature(quadrature: int, layout: Layout) -> None:
    """Refuse quadrature for a model that has no latents, or that uses REML."""
    require_nodes(quadrature)
    if quadrature > 1 and not layout.count(integrated=True, latent=True):
        raise ValueError(f"quadrature={quadrature} integrates over latent() values, and init has none.")
    if quadrature > 1 and layout.count(integrated=True):
        raise ValueError(
            f"quadrature={quadrature} needs latents that fall into small independent blocks, but the fixed effects "
            "that reml integrates out tie them together. Drop reml, or use quadrature=1."
        )


def read_starts(
    starts: Iterable[Any] | None, layout: Layout, settings: list[Setting], check: bool = True, count: int | None = None
) -> list[Array]:
    """The coordinates of `init` and of each further start, which may have an axis of `count` datasets."""
    if isinstance(starts, dict) or not isinstance(starts, Iterable | None):
        raise ValueError("starts must be a list of further starting values, each shaped like init.")
    further = [read_start(start, layout, settings, count) for start in (() if starts is None else starts)]
    for number, moved in enumerate(further if check else ()):
        if all(setting.start.shape == entry.shape for setting, entry in zip(moved, layout.entries, strict=True)):
            require_feasible(layout, moved, f"starts[{number}]")
    return [layout.start(point) for point in (settings, *further)]


def with_separate_rows(likelihood: Likelihood, traced: Traced, rows: int | None, who_needs: str) -> Traced:
    """The terms for any `rows` rows, or an error that says what needs them and why there are none."""
    try:
        if traced.is_total:
            raise InteractionError("it returns a total")
        return likelihood.resize(traced, rows or 2, any_length=True)
    except InteractionError as error:
        raise ValueError(
            f"{who_needs} a log-likelihood that returns one value per row, from rows that do not interact, but {error}."
        ) from None


def require_function(loglik: Any) -> None:
    if not callable(loglik):
        raise TypeError(f"loglik must be a function of (params, data), not a {type(loglik).__name__}.")


def require_small_enough(layout: Layout, dense_for: str | None = None) -> None:
    """Refuse what would need too large a dense matrix; `dense_for` names a caller that has no other way."""
    latents = layout.count(integrated=True, latent=True)
    dense = layout.size - latents * seeks_structure(layout, 1)
    if layout.size > layout.outer and dense > MOST_DENSE:
        raise ValueError(
            f"With latent() or reml=, a model may have at most {MOST_DENSE:,} parameters, since their Hessian is "
            f"dense. This one has {dense:,}."
        )
    if dense_for and layout.outer > MOST_DENSE:
        raise ValueError(
            f"{dense_for} takes at most {MOST_DENSE:,} parameters, and this model has {layout.outer:,}. Use fit."
        )


def require_dense(layout: Layout, quadrature: int) -> None:
    """Refuse what `maximize` cannot integrate. Under the caller's trace there are no data to find a structure in."""
    require_small_enough(layout, "maximize")
    if quadrature > 1:
        raise ValueError("maximize integrates densely, by Laplace's method alone. For quadrature, use fit or fit_many.")
    if layout.size > MOST_DENSE:
        raise ValueError(
            f"maximize integrates densely, and takes at most {MOST_DENSE:,} parameters and latent values. "
            f"This model has {layout.size:,}. Use fit or fit_many."
        )


def require_steps(max_steps: int) -> int:
    """Check `max_steps`, and cap it to fit a 32-bit counter."""
    if not is_count(max_steps, 0):
        raise ValueError(f"max_steps must be a whole number that is not negative, not {max_steps!r}.")
    return min(int(max_steps), 2**31 - 2)
