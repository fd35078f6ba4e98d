"""What a saved fit holds: a report of its results, and the calls that make it again with their data."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmle.formula.table import InputTable
from jaxmle.problem import trees
from jaxmle.problem.history import Absent, PublicCall, history_of
from jaxmle.problem.messages import quietly
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.specification import Specification
from jaxmle.solver.status import reported
from jaxmle.storage.archive import write_archive
from jaxmle.storage.values import NotPlain, encoded
from jaxmle.version import __version__

# The arguments whose arrays are values of parameters, and no data.
_OF_PARAMETERS = {"init", "fix", "starts", "seed", "which"}
# The most parameters whose covariance is stored.
MOST_IN_STORED_COV = 2000


def save(result: Any, path: str | os.PathLike[str], has_data: bool) -> None:
    """Carry out `Result.save`."""
    history = history_of(result)
    if has_data and history and history[0].name in ("lmm", "glm", "glmm"):
        history = (_with_columns_in_use(history), *history[1:])
    write(path, report_of(result), history, has_data)


def write(path: str | os.PathLike[str], report: dict[str, Any], history: Any, has_data: bool) -> None:
    """Write a report and the calls behind it. An argument that is left out is marked as absent."""
    arrays: list[np.ndarray] = []

    def stored(name: str, value: Any) -> Any:
        its_arrays = list(arrays)
        with suppress(NotPlain):
            text = encoded(value, its_arrays)
            if has_data or name in _OF_PARAMETERS or not (len(its_arrays) > len(arrays) or _lists_rows(name, value)):
                arrays[:] = its_arrays
                return text
        return encoded(Absent, arrays)

    calls = [[name, {key: stored(key, value) for key, value in given.items()}] for name, given in history]
    results = {name: encoded(value, arrays) for name, value in report.items()}
    write_archive(path, {"jaxmle": __version__, "results": results, "calls": calls}, arrays)


def report_of(result: Any) -> dict[str, Any]:
    """The results that a saved fit gives without being fitted again. Those of many fits have a first axis."""
    parameters, is_one = result._parameters, result._labels is None
    is_regression = hasattr(type(result), "coef")
    report: dict[str, Any]
    report = {name: np.asarray(getattr(result, name)) for name in ("loglik", "nobs", "aic", "bic", "steps")}
    report |= {name: _plain(getattr(result, name)) for name in ("params", "stderr")}
    report |= {"status": np.asarray(reported(result._solution.status, result._solution.cause))}
    report |= {"labels": result._labels, "names": parameters.names, "columns": result._columns}
    # Where each entry of `params` stands among the names, counted from 2. A correlation's diagonal is 1.
    report["places"] = _plain(parameters.params_at(2.0 + np.arange(len(parameters.names))))
    report |= {"title": repr(result), "summary": str(result.summary()), "table": pd.DataFrame(result.table())}
    if is_regression:
        report["coef"] = result.coef
    else:
        report["df"] = result._uncertainty.parameter_df
    if is_one or result._replicate_of:
        with quietly():
            report["confint"] = pd.DataFrame(result.confint())
    if len(parameters.names) <= MOST_IN_STORED_COV and (is_one or not is_regression):
        with suppress(ValueError):  # Very many parameters may have none.
            report |= {"cov": np.asarray(result.cov), "derived_df": result._uncertainty.derived_df}
    return report


def _plain(tree: Any) -> Any:
    """A tree of parameters in dicts, lists and tuples. Any other node becomes a dict by the names of its leaves."""
    if isinstance(tree, dict):
        return {key: _plain(value) for key, value in dict.items(tree)}
    if type(tree) in (list, tuple):
        return type(tree)(map(_plain, tree))
    if tree is None or jax.tree_util.all_leaves([tree]):
        return None if trees.passes_through(tree) else np.asarray(tree)
    names, leaves, _ = trees.flatten_params(tree, lambda _: False)
    return dict(zip(names, map(np.asarray, leaves), strict=True))


def _lists_rows(name: str, value: Any) -> bool:
    """Whether an argument without arrays may still have a value for each row, as a list of labels does."""
    is_of_columns = name in ("by", "cluster", "strata", "reml") and len(list(_texts(value))) <= 3
    leaves = jax.tree.leaves(value) if isinstance(value, list | tuple | dict) else []
    return name in ("data", "x") or (
        len(leaves) > 2 and not (is_of_columns and all(isinstance(x, str) for x in leaves))
    )


def _texts(value: Any) -> Iterator[str]:
    return (item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, str))


def _with_columns_in_use(history: tuple[PublicCall, ...]) -> PublicCall:
    """The builder's call, with its table cut down to the columns that the model or a later call reads."""
    name, given = history[0]
    model = given["data"]
    if model.frame.batches:
        return PublicCall(name, {**given, "data": Absent})
    table = InputTable(model.frame.table.whole)
    named = (text for call in history[1:] for value in call.arguments.values() for text in _texts(value))
    columns = table.read(dict.fromkeys([*model.frame.columns_read, *filter(table.__contains__, named)]))[0]
    data = pd.DataFrame(
        {name: column.values.astype(object) if column.text else column.values for name, column in columns.items()}
    )
    call = PublicCall(name, {**given, "data": data if table.index is None else data.set_axis(table.index)})
    with quietly():
        is_unchanged = _have_same_data(model, model.options["builder"](**call.arguments))
    if not is_unchanged:
        raise ValueError("The data have changed since the model was built. Build it again, or save with data=False.")
    return call


def _have_same_data(model: Specification, other: Specification) -> bool:
    """The orthonormal basis of a design stands for its columns."""
    transforms = [Parameters(either).transform for either in (model, other)]
    if transforms[0].shape != transforms[1].shape or not np.array_equal(model.frame.kept, other.frame.kept):
        return False
    gap, size = (abs(matrix).sum() for matrix in (transforms[0] - transforms[1], transforms[0]))
    responses: Any = model.frame.response, other.frame.response
    return bool(gap <= 1e-9 * size) and (responses[0] is None or np.array_equal(*responses))
