"""Derivatives of a sum over rows that depends on the parameters through a few numbers per row.

Most likelihoods see a handful of scalars and linear predictors. Differentiating each row in those alone, and
assembling X'WX, costs far less than differentiating the whole sum once per parameter.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.program import Op, Program
from jaxmle.tracing.substitutes import apply

# Each pair of directions is traced separately, so more would compile slower than they run faster.
MOST_DIRECTIONS = 5


class Predictor(NamedTuple):
    """The product of a design and some coordinates."""

    coordinates: range
    is_transposed: bool


@dataclass(frozen=True)
class Directions:
    """A program cut in two where the parameters enter the rows."""

    designs: Program  # from the other inputs to the design of each predictor
    rows: Program  # from the windows, the predictors and the other inputs to the log-likelihood
    windows: tuple[range, ...]  # the coordinates in each value that the rows use directly
    predictors: tuple[Predictor, ...]

    @property
    def scalars(self) -> list[int]:
        return sorted({coordinate for window in self.windows for coordinate in window})

    def derivatives(
        self, z: Array, inputs: Sequence[Array], weigh: Callable[[Array], Array]
    ) -> tuple[Array, Array, Array]:
        """The value, gradient and Hessian. `weigh` turns the program's output into one weighted value per row."""
        scalars = self.scalars
        designs = [
            x.T if p.is_transposed else x for x, p in zip(self.designs.run(inputs, apply), self.predictors, strict=True)
        ]
        etas = [x @ z[p.coordinates.start : p.coordinates.stop] for x, p in zip(designs, self.predictors, strict=True)]

        def rows(*point: Array) -> Array:
            shapes = (slot.shape for slot in self.rows.slots)
            windows = [
                _assemble([point[scalars.index(k)] for k in w], s) for w, s in zip(self.windows, shapes, strict=False)
            ]
            return weigh(self.rows.run([*windows, *point[len(scalars) :], *inputs], apply)[0])

        value, first, second = _partials(rows, [*(z[k] for k in scalars), *etas])
        bases = [None] * len(scalars) + designs
        gradient = jnp.concatenate(
            [_cross(basis, weights, None)[:, 0] for basis, weights in zip(bases, first, strict=True)]
        )
        blocks = {(a, b): _cross(bases[a], weights, bases[b]) for (a, b), weights in second.items()}
        order = range(len(bases))
        hessian = jnp.block([[blocks[a, b] if a <= b else blocks[b, a].T for b in order] for a in order])
        coordinates = scalars + [k for predictor in self.predictors for k in predictor.coordinates]
        return (
            _sum(value),
            _collect(gradient, coordinates, len(z)),
            _collect(_collect(hessian, coordinates, len(z)).T, coordinates, len(z)),
        )


def find_directions(program: Program, spans: Sequence[range]) -> Directions | None:
    """Cut a program whose first inputs hold the coordinates `spans`, if that leaves few enough directions."""
    moving = program.downstream(range(len(spans)))
    windows = dict(enumerate(spans))
    for op in program.ops:
        if (
            op.name == "slice"
            and op.inputs[0] in windows
            and len(op.params["start_indices"]) == 1
            and op.params["strides"] in (None, (1,))
        ):
            windows[op.outputs[0]] = windows[op.inputs[0]][
                op.params["start_indices"][0] : op.params["limit_indices"][0]
            ]
    products = {op.outputs[0]: found for op in program.ops if (found := _as_product(op, program, windows, moving))}
    needed = program.needs(program.outputs, [*windows, *products])[1]
    used = [k for k in windows if k in needed and len(windows[k])]
    others = range(len(spans), program.arity)
    directions = Directions(
        designs=program.part(others, [design for design, _ in products.values()]),
        rows=program.part([*used, *products, *others], program.outputs),
        windows=tuple(windows[k] for k in used),
        predictors=tuple(predictor for _, predictor in products.values()),
    )
    is_complete = all(len(windows[k]) for k in windows if k in needed)
    return directions if is_complete and 0 < len(directions.scalars) + len(products) <= MOST_DIRECTIONS else None


def _as_product(op: Op, program: Program, windows: dict[int, range], moving: set[int]) -> tuple[int, Predictor] | None:
    if op.name != "dot_general" or program.slots[op.outputs[0]].row_axis is None:
        return None
    for design, vector in (op.inputs, op.inputs[::-1]):
        shapes = [len(program.slots[k].shape) for k in (design, vector, op.outputs[0])]
        if (
            vector in windows
            and design not in moving
            and shapes == [2, 1, 1]
            and not op.params["dimension_numbers"][1][0]
        ):
            return design, Predictor(windows[vector], program.slots[design].row_axis == 1)
    return None


def _assemble(entries: list[Array], shape: tuple[int, ...]) -> Array:
    return (entries[0] if math.prod(shape) == 1 else jnp.stack(entries)).reshape(shape)


def _partials(
    function: Callable[..., Array], point: list[Array]
) -> tuple[Array, list[Array], dict[tuple[int, int], Array]]:
    """A function's value and its first and second derivatives in each argument, row by row, in forward mode."""

    def along(k: int, inner: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *at: jax.jvp(lambda x: inner(*at[:k], x, *at[k + 1 :]), (at[k],), (jnp.ones_like(at[k]),))

    first, second = {}, {}
    for a, b in combinations_with_replacement(range(len(point)), 2):
        (value, first[a]), (_, second[a, b]) = along(b, along(a, function))(*point)
    return value, list(first.values()), second


def _cross(left: Array | None, weights: Array, right: Array | None) -> Array:
    """left' diag(weights) right, where None is a column of ones."""
    if left is None:
        return _sum(weights).reshape(1, 1) if right is None else (weights @ right)[None]
    return (left.T @ weights)[:, None] if right is None else (left.T * weights) @ right


def _sum(values: Array) -> Array:
    """As a product, which XLA vectorizes on a CPU where it does not a reduction."""
    return values.ravel() @ jnp.ones(values.size, values.dtype)


def _collect(entries: Array, coordinates: list[int], size: int) -> Array:
    """Add up the rows of `entries` by coordinate."""
    if sorted(coordinates) == list(range(size)):
        return entries if coordinates == sorted(coordinates) else entries[np.argsort(coordinates)]
    return (np.arange(size)[:, None] == coordinates).astype(entries.dtype) @ entries
