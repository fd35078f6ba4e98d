"""A regression's parametric bootstrap, on columns that a function of the user's draws."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.formula.table import InputTable
from jaxmle.inference.simulation import simulated_arrays
from jaxmle.models.fits.estimator import fit_responses
from jaxmle.models.separate.estimator import fit_variants
from jaxmle.models.separate.variants import ColumnVariants
from jaxmle.problem.messages import quietly
from jaxmle.regression.maximum import Method, Responses
from jaxmle.regression.specification import Specification


def fit_drawn(
    model: Specification, options: Method, simulate: Callable[..., Any], params: Any, count: int, entropy: int
) -> Any:
    """Fit `count` simulated tables. Where only a plain response changes, they share one design."""
    model.frame.require_rows()
    variants, frame = _drawn_columns(model, simulate, params, count, entropy), model.frame
    response = frame.outcome.response if model.response.is_ready_made and model.response.is_numeric else None
    is_plain = response is not None and response.is_column and not frame.outcome.bounds and not frame.response_levels
    with quietly():  # The bootstrap counts the failures.
        if response and is_plain and variants.matrices.keys() == {response.name}:
            Y = variants.matrices[response.name][:][:, frame.kept]
            if np.isfinite(Y).all():
                return fit_responses(model, options, Responses(Y), variants.labels)
        return fit_variants(model, options, variants, None)


def _drawn_columns(
    model: Specification, simulate: Callable[..., Any], params: Any, count: int, entropy: int
) -> ColumnVariants:
    """The model's table, `count` times, with the columns that `simulate` replaces.

    It is given the columns that the model may read, at all the table's rows, with levels as their codes.
    """
    table = InputTable(model.frame.table.whole)
    columns, nrows = table.read(model.frame.columns_read if model.response.is_ready_made else table.names)
    data = {
        name: column.values.cat.codes.to_numpy(int) if column.categorical else column.numbers()
        for name, column in columns.items()
    }
    groups = {name: values for name, values in data.items() if columns[name].values.dtype.kind in "iu"}
    data |= {name: values.astype(int) for name, values in groups.items() if np.isfinite(values).all()}
    arrays = simulated_arrays(simulate, params, data, count, entropy, are_floats=True)
    if levels := [name for name in arrays if columns[name].categorical]:
        raise ValueError(f"simulate cannot replace {levels[0]}, which holds levels. Give that column as numbers.")
    labels = pd.RangeIndex(count, name="dataset")
    return ColumnVariants(model.frame.table.whole, nrows, labels, arrays, dict.fromkeys(arrays))
