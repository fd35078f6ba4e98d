"""What a regression says of each group: its coefficients, and any function of the parameters of a row.

The errors are those of prediction. They allow for what the data leave unknown of the group's effects, and for the
errors of the coordinates, which the effects' modes follow.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.formula.table import InputTable
from jaxmle.models.inference.errors import Fitted
from jaxmle.models.predictions.expected import AVERAGE, averaged, read_random, row_index
from jaxmle.models.predictions.rows import Combination, Request
from jaxmle.numerics.arrays import Array
from jaxmle.problem.data import Columns
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.response import Named
from jaxmle.regression.specification import Specification
from jaxmle.results.wald import half_width


def group_coefficients(fitted: Fitted, parameters: Parameters, level: float) -> dict[str, pd.DataFrame]:
    """Carry out `RegressionFit.group_coefficients`."""
    model, z, tables = fitted.solver.model, fitted.maximum.z, {}
    if not any(term.origins for term, _ in model.unstructured):
        raise ValueError("group_coefficients needs a random term such as (1 + x | g).")
    predictors, spans = list(model.frame.predictors.values()), model.effect_spans
    transform, dense = sparse.csr_array(parameters.transform), parameters.dense
    for (term, _), span in zip(model.unstructured, spans, strict=False):
        if not term.origins:  # A smooth has no groups.
            continue
        brackets = [(origin.prefix, predictors[origin.direction].random[origin.number]) for origin in term.origins]
        names = [prefix + name for prefix, bracket in brackets for name in bracket.design.names]
        picks = np.repeat(1.0 * (np.array(names)[:, None] == parameters.coefficient_names), term.count, 0)
        fixed = sparse.csr_array(picks) @ transform
        coordinates = np.pad(fixed[:, :dense].toarray(), ((0, 0), (0, len(z) - dense)))
        # The coefficients of wide factors are the last of the effects.
        widths = span.start, spans[-1].stop - span.stop - (transform.shape[1] - dense)
        before, after = (sparse.csr_array((len(picks), width)) for width in widths)
        effects = sparse.hstack([before, term.to_user, after, fixed[:, dense:]], "csr")
        estimate = np.where(picks @ parameters.aliased, np.nan, coordinates @ z + effects @ fitted.posterior.modes)
        stderr = np.sqrt(fitted.variances(coordinates, effects)) + 0 * estimate
        index = pd.MultiIndex.from_product([term.parsed[0].levels.to_flat_index(), names], names=["level", "name"])
        estimate, stderr = (values.reshape(len(names), -1).T.ravel() for values in (estimate, stderr))
        tables[term.name] = _table(estimate, stderr, half_width(level, fitted.effects_df), index)
    return tables


def predict_function(
    fitted: Fitted, function: Callable[[Any, Any], Array], data: Any, random: Any, level: float
) -> pd.DataFrame:
    """Carry out `RegressionFit.predict_function`."""
    model, z, random = fitted.solver.model, fitted.maximum.z, read_random(random)
    response, (layout, settings) = model.response, model.response.layout
    if response.has_thresholds or response.latents[0].entries:
        raise ValueError("predict_function takes no model with thresholds or latent() values. Use predict or derive.")
    request, columns = Request.of(fitted, data, random is True, None, random == AVERAGE), _columns(model, data)
    # A hand-written parameter may be an array with constraints, so it is moved by its coordinates.
    places = () if response.is_ready_made else model.spans.scalars
    scalars = {f"coordinate {k}": Combination(z[k, None], np.eye(1, len(z), k)) for k in places}

    @jax.jit
    def of_rows(values: Named) -> Array:
        params: Any = dict(values)
        if not response.is_ready_made:
            coordinates = jnp.concatenate([jnp.zeros(0), *(values[name] for name in scalars)])
            params |= zip((entry.name for entry in layout.entries), layout.values(coordinates, settings), strict=True)
            params = response.tree([params[name] for name in response.order])  # type: ignore[attr-defined]
        result = jnp.asarray(function(params, columns), float)
        if result.shape not in ((), (1,), (request.count,)):
            raise ValueError(f"The function must give a number for each of {request.count} rows, not {result.shape}.")
        return jnp.broadcast_to(result, request.count)

    evaluate, variances = lambda values: np.asarray(of_rows(values)), dict[str, Combination]()
    if random == AVERAGE:
        evaluate, variances = averaged(request, evaluate)
    estimate, stderr = request.delta(evaluate, scalars | variances)
    return _table(estimate, stderr + 0 * estimate, half_width(level, fitted.effects_df), row_index(model.frame, data))


def _columns(model: Specification, data: Any) -> Columns:
    """The rows of `data`, or else the fitted ones, as a log-likelihood receives them, with labels as their codes."""
    levels, kept = getattr(model.response, "levels", {}), model.frame.kept if data is None else None
    table = InputTable(model.frame.table.whole if data is None else data)
    # A dict may hold more than columns, such as a matrix of each row's earlier doses.
    fitted = (getattr(model, "arguments", None) or [None] * 3)[2]
    given, others = fitted if data is None else data, []
    if isinstance(fitted, Mapping) and isinstance(given, Mapping):
        others = [name for name in given if name in fitted and name not in model.frame.table.whole]

    def read(name: str) -> Array:
        if name in others:
            values = np.asarray(given[name])
            return jnp.asarray(values[kept] if kept is not None and values.shape[:1] == kept.shape else values)
        column = table.read([name])[0][name]
        column = column if kept is None else column.take(kept)
        if name not in levels:
            return jnp.asarray(column.values.to_numpy() if column.values.dtype in (int, bool) else column.numbers())
        if ((codes := pd.Index(levels[name]).get_indexer(column.values)) < 0).any():
            raise ValueError(
                f"Column {name!r} has the level {column.values.iloc[codes.argmin()]!r}, which was not fitted."
            )
        return jnp.asarray(codes)

    return Columns([*dict.fromkeys([*table.names, *others])], read)


def _table(estimate: np.ndarray, stderr: np.ndarray, factor: Any, index: pd.Index | None) -> pd.DataFrame:
    ends = {"lower": estimate - factor * stderr, "upper": estimate + factor * stderr}
    return pd.DataFrame({"estimate": estimate, "stderr": stderr, **ends}, index)
