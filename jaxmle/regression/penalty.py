"""An objective less a penalty on its coordinates: Firth's, or the user's own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, pytree
from jaxmle.regression.maximum import Method
from jaxmle.regression.parameters import Parameters
from jaxmle.regression.response import Response
from jaxmle.regression.specification import Specification
from jaxmle.solver.newton import Point
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program
from jaxmle.tracing.snapshot import take_snapshot


@pytree("function", "static")
class Penalized:
    """The penalty is `function(static, z, *arrays)`."""

    objective: Any
    function: Callable[..., Array]
    static: Any
    arrays: list[Any]

    def first_aux(self, z: Array, axes: Array) -> Any:
        return self.objective.first_aux(z, axes)

    def evaluate(self, z: Array, aux: Any) -> Point:
        point, penalty = self.objective.evaluate(z, aux), compiled(_expand, self.function, self.static)(z, self.arrays)
        return Point(*(own - less for own, less in zip(point, penalty, strict=False)), point.aux)  # type: ignore[call-arg]

    def slope(self, z: np.ndarray) -> np.ndarray:
        """Of the penalty."""
        return compiled(_expand, self.function, self.static)(z, self.arrays)[1]

    def penalty(self, z: np.ndarray) -> float:
        return float(compiled(_expand, self.function, self.static)(z, self.arrays)[0])


def penalized(objective: Any, model: Specification, method: Method) -> Penalized:
    frame = model.frame
    if method.penalty is None:
        arrays = [frame.mean.fixed.matrix, frame.mean.offset, *map(frame.columns.get, ("trials", "freq_weights"))]
        return Penalized(objective, _jeffreys, model.response, arrays)

    def of_coordinates(z: Array) -> Array:
        if (value := jnp.asarray(method.penalty(Parameters(model).params_at(z)), float)).size != 1:  # type: ignore[misc]
            raise ValueError(f"penalty must return a scalar, but returned shape {value.shape}. Sum it.")
        return value.sum()

    program, _, captured, _ = take_snapshot(of_coordinates, [np.zeros(model.spans.size)], 1, "penalty")
    return Penalized(objective, _run, program, captured)


def with_standard_priors(objective: Any, coordinates: np.ndarray) -> Penalized:
    return Penalized(objective, _half_squares, None, [coordinates])


def _half_squares(_: None, z: Array, coordinates: Array) -> Array:
    return (z[coordinates] ** 2).sum() / 2


def _run(program: Program, z: Array, *captured: Array) -> Array:
    return program.run([z, *captured])[0]


def _jeffreys(response: Response, z: Array, X: Array, offset: Any, trials: Any, counts: Any) -> Array:
    """Minus the logarithm of Jeffreys' prior."""
    weights = response.information({"mean": X @ z + (0.0 if offset is None else offset)}, {"trials": trials}) * (
        1.0 if counts is None else counts
    )
    return -jnp.log(jnp.diagonal(jnp.linalg.cholesky(X.T * weights @ X))).sum()


def _expand(function: Callable[..., Array], static: Any, z: Array, arrays: list[Any]) -> tuple[Array, Array, Array]:
    def slope(z: Array) -> tuple[Array, Any]:
        both = jax.value_and_grad(lambda z: function(static, z, *arrays))(z)
        return both[1], both

    hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(z)
    return value, gradient, hessian
