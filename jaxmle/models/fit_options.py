"""The options of `Model.fit` and `Model.fit_many`, and the check that they suit a model."""

from typing import Any, NamedTuple

import numpy as np

from jaxmle.problem.options import require_flag
from jaxmle.regression.coordinates.named import read_starts
from jaxmle.regression.effects.iterated import why_not_iterable
from jaxmle.regression.maximum import Method
from jaxmle.regression.search.first_order import require_optimizer
from jaxmle.regression.specification import Specification
from jaxmle.running.problem import require_nodes, require_steps
from jaxmle.solver.scattering import random_starts


class FitOptions(NamedTuple):
    """The options as the user gave them, with any conditions joined to `penalty` and the seed to `starts`."""

    reml: Any
    firth: bool
    quadrature: int | None
    max_steps: int
    penalty: Any
    starts: Any
    optimizer: Any
    approximate: bool

    def method_for(self, model: Specification, builder: str) -> Method:
        """Check the options against a model of the function named `builder`, and gather them for the solver."""
        reml, firth, quadrature, max_steps, penalty, starts, optimizer, approximate = self
        if not isinstance(reml, bool | np.bool_ | None):
            raise ValueError(f"In {builder}, reml is True or False, not {reml!r}.")
        reml = model.is_linear if reml is None else reml
        if require_flag("firth", firth) and (reml or model.effects or not model.response.takes_firth):
            raise ValueError(
                "firth=True is for a glm of the binomial or poisson family, without zero_inflation, hurdle or reml."
            )
        if firth and model.wide_blocks:
            encoding = model.frame.mean.fixed.encoding
            raise ValueError(
                f"firth=True needs a dense design, and the factor of {encoding.names[encoding.is_dense.argmin()]} "
                "has too many levels for one. Shrink its levels with a random term instead, in glmm."
            )
        if model.response.has_baseline and (reml or approximate or require_nodes(quadrature) > 1):
            option = "reml" if reml else "approximate" if approximate else "quadrature"
            raise ValueError(
                f"A Cox model takes no {option}=. Its risk sets tie all the effects together, and only its frailties "
                "are integrated out, by Laplace's method."
            )
        if (nodes := require_nodes(quadrature)) > 1 and (model.is_linear or not model.effects):
            raise ValueError(f"quadrature={quadrature} integrates over the random effects of a glmm.")
        if require_flag("approximate", approximate) and (reason := why_not_iterable(model)):
            raise ValueError(f"approximate=True is for crossed random factors, and not for this model: {reason}.")
        if approximate and nodes > 1:
            raise ValueError("approximate=True estimates Laplace's approximation, so it takes no quadrature.")
        if reml and model.response.is_quasi:
            raise ValueError("A quasi family has no likelihood for reml to integrate.")
        integrated = tuple(model.frame.predictors)[: 1 if model.response.is_numeric else None]
        is_empty = not model.is_linear and not model.frame.mean.fixed.rank
        integrated = integrated if reml and not is_empty else ()
        require_optimizer(optimizer)
        steps, further = require_steps(max_steps), read_starts(model, starts)
        return Method(
            integrated,
            nodes,
            firth,
            steps,
            penalty,
            quadrature is None,
            further,
            optimizer,
            bool(approximate),
            random_starts(starts),
        )
