"""Read the options and the further starts of `jaxmle.fit` for a model whose `init` holds predictors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxmle.problem import trees
from jaxmle.problem.constraints import FormulaParameter, Parameter
from jaxmle.problem.messages import choose
from jaxmle.problem.parameters import read_start, require_feasible
from jaxmle.regression.coordinates.named import listed_starts, read_named_start
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.maximum import Method, Start
from jaxmle.regression.search.first_order import require_optimizer
from jaxmle.regression.solve import solver_of
from jaxmle.regression.specification import Specification
from jaxmle.running.problem import require_nodes, require_steps
from jaxmle.solver.scattering import random_starts


def flatten_init(init: Any) -> tuple[list[str], list[Any], Any]:
    return trees.flatten_params(init, lambda node: isinstance(node, Parameter | FormulaParameter))


def read_method(
    model: Specification, starts: Any, reml: Any, quadrature: int | None, penalty: Any, optimizer: Any, max_steps: int
) -> Method:
    """Check the options of `jaxmle.fit` against this model, and gather them for the solver."""
    require_optimizer(optimizer)
    if isinstance(reml, bool) and reml:
        raise ValueError(
            f"reml is no switch: it names the predictors to integrate out, of {', '.join(model.frame.predictors)}."
        )
    names = [reml] if isinstance(reml, str) else list(reml or ())
    for name in names:
        if name not in model.frame.predictors and any(name == entry.name for entry in model.response.layout[0].entries):
            raise ValueError(
                f"Beside predictor(), reml integrates out only the coefficients of formulas. Write {name!r} as "
                "predictor('~ 1'), or as predictor('~ 0 + g') if a factor indexes it."
            )
        choose("predictor for reml", name, model.frame.predictors)
    if (nodes := require_nodes(quadrature)) > 1 and not (model.effects or model.response.latents[0].size):
        raise ValueError(f"quadrature={quadrature} integrates over random terms or latent() values, and init has none.")
    return Method(
        tuple(name for name in model.frame.predictors if name in names),
        nodes,
        False,
        require_steps(max_steps),
        penalty,
        quadrature is None,
        read_further_starts(model, starts),
        optimizer,
        random_starts=random_starts(starts),
    )


def read_further_starts(model: Specification, starts: Any) -> tuple[Start, ...]:
    """The option `starts`, in the coordinates of this model."""
    return tuple(_read_start(model, start) for start in listed_starts(starts))


def _read_start(model: Specification, start: Any) -> Start:
    """A further start is shaped like `init`, and may also name any parameter as `cov` does."""
    by_name, leaves = {}, model.response.order  # type: ignore[attr-defined]
    if isinstance(start, Mapping | pd.Series):
        by_name = {
            key: value for key, value in start.items() if not any(trees.is_within(name, str(key)) for name in leaves)
        }
        start = {key: value for key, value in start.items() if key not in by_name}
    given = dict(zip(*flatten_init(start)[:2], strict=True))
    levels = {name: getattr(value, "start", value) for name, value in given.items() if name in model.frame.predictors}
    z = start_from(model, levels, {name: value for name, value in given.items() if name not in levels})
    return Start(z, None, read_named_start(model, by_name))


def start_from(model: Specification, levels: Mapping[str, Any], others: Mapping[str, Any]) -> np.ndarray:
    """The coordinates (1, size) of a start.

    `levels` gives a predictor one value for every row, or its coefficients. `others` has the remaining parameters.
    """
    response: Any = model.response
    layout, settings = response.layout
    latents = {entry.name for entry in response.latents[0].entries}  # They always start as in init.
    others = {name: values for name, values in others.items() if name not in latents}
    require_feasible(layout, settings := read_start(others, layout, settings) if others else settings, "starts")
    starts = response.starts | {name: level for name, level in levels.items() if not np.ndim(level)}
    moved = replace(model, response=replace(response, starts=starts, plain_layout=(layout, settings)))
    z = cast(GeneralSolver, solver_of(moved, Method())).usual_start()
    for name, coef in levels.items():
        predictor, design = model.frame.predictors[name], model.frame.predictors[name].fixed
        if np.ndim(coef) and not design.wide:
            if isinstance(coef, pd.Series):
                coef = coef.reindex([predictor.prefix + column for column in design.names])
            in_basis = np.linalg.lstsq(design.transform, np.nan_to_num(np.asarray(coef, float)))[0]
            z[0, model.spans.coefficients[name]] = in_basis
    return z
