"""Derivatives of a sum over rows that depends on the parameters through a few numbers per row.

Most likelihoods see a handful of scalars and linear predictors. Differentiating each row in those alone, and
assembling X'WX, costs far less than differentiating the whole sum once per parameter.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.policy import policy
from jaxmle.tracing.partials import Index, Partials, up_to_second
from jaxmle.tracing.program import Op, Program
from jaxmle.tracing.substitutes import apply


class LinearPredictor(NamedTuple):
    """The product of a design and some coordinates. A design `is_transposed` if it has a row per coordinate."""

    coordinates: range
    is_transposed: bool


@immutable()
class Directions:
    """A program cut in two where the parameters enter the rows.

    A direction is a number in which each row is differentiated: first the `scalars`, and then the `predictors`. A
    window is a run of coordinates that the program reads as one array.
    """

    designs: Program  # from the other inputs to the design of each predictor
    rows: Program  # from the windows, the predictors and the other inputs to the log-likelihood
    windows: tuple[range, ...]  # the coordinates in each value that the rows use directly
    predictors: tuple[LinearPredictor, ...]

    @property
    def scalars(self) -> list[int]:
        """The coordinates that the rows read directly, and not through a design."""
        return sorted({coordinate for window in self.windows for coordinate in window})

    @cached_property
    def partials(self) -> Partials:
        """The rows' derivatives in each direction."""
        slots, count = self.rows.slots, len(self.windows)
        seeds = [
            {
                k: (np.array(w) == scalar).reshape(slots[k].shape).astype(slots[k].dtype)
                for k, w in enumerate(self.windows)
                if scalar in w
            }
            for scalar in self.scalars
        ]
        seeds += [{k: np.ones((), slots[k].dtype)} for k in range(count, count + len(self.predictors))]
        return Partials(self.rows, seeds)

    def derivatives(
        self, z: Array, inputs: Sequence[Array], weigh: Callable[[Array], Array]
    ) -> tuple[Array, Array, Array]:
        """The value, gradient and Hessian. `weigh` turns the program's output into one weighted value per row."""
        converted = (lax.convert_element_type(x, z.dtype) for x in self.designs.run(inputs, apply))
        pairs = zip(converted, self.predictors, strict=True)
        # With a row for each coefficient, the long sums run along memory wherever the schedule lays them out so.
        designs = [x if predictor.is_transposed else lax.transpose(x, (1, 0)) for x, predictor in pairs]
        etas = [_dot(x, _window(z, p.coordinates), 0) for x, p in zip(designs, self.predictors, strict=True)]
        windows = [
            lax.reshape(_window(z, w), slot.shape) for w, slot in zip(self.windows, self.rows.slots, strict=False)
        ]
        indices = up_to_second(len(self.scalars) + len(etas))
        by_row = self.partials.run_factored([*windows, *etas, *inputs], indices)
        bases = [None] * len(self.scalars) + designs
        sums: dict[tuple[int, ...], Array] = {}

        def cross(index: Index) -> Array:
            """The block of the gradient or the Hessian that the rows' derivatives with this index give."""
            left, right = bases[index[0]], bases[index[1]] if len(index) > 1 else None
            if index not in by_row:
                return np.zeros([1 if x is None else len(x) for x in (left, right)], z.dtype)
            rows, factor = by_row[index]
            if (key := (id(left), id(rows), id(right))) not in sums:
                sums[key] = _cross(left, weigh(rows), right)
            return (
                sums[key] if factor is None else lax.mul(sums[key], lax.convert_element_type(factor, sums[key].dtype))
            )

        spans = [*(range(k, k + 1) for k in self.scalars), *(predictor.coordinates for predictor in self.predictors)]
        order = sorted(range(len(bases)), key=lambda a: spans[a].start)
        gradient = lax.concatenate([cross((a,)) for a in order], 0)
        blocks = {index: cross(index) for index in indices if len(index) == 2}
        blocks |= {(b, a): x if x.size == 1 else lax.transpose(x, (1, 0)) for (a, b), x in blocks.items() if a < b}
        hessian = lax.concatenate([lax.concatenate([blocks[a, b] for b in order], 1) for a in order], 0)
        coordinates = [k for a in order for k in spans[a]]
        gradient = lax.reshape(gradient, (len(coordinates),))
        if coordinates != list(range(len(z))):  # Some are unread, or read twice.
            adds = (np.arange(len(z))[:, None] == coordinates).astype(z.dtype)
            gradient, hessian = adds @ gradient, adds @ hessian @ adds.T
        value, factor = by_row[()]
        return _sum(weigh(value if factor is None else lax.mul(value, factor))), gradient, hessian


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
    products = {op.outputs[0]: product for op in program.ops if (product := _as_product(op, program, windows, moving))}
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
    is_few = 0 < len(directions.scalars) + len(products) <= policy().most_row_directions
    return directions if is_complete and is_few else None


def _as_product(
    op: Op, program: Program, windows: dict[int, range], moving: set[int]
) -> tuple[int, LinearPredictor] | None:
    """If `op` multiplies a constant design by a window: the design's number in the program, and the predictor."""
    if op.name != "dot_general":
        return None
    for design, vector in (op.inputs, op.inputs[::-1]):
        shapes = [len(program.slots[k].shape) for k in (design, vector, op.outputs[0])]
        if (
            vector in windows
            and design not in moving
            and shapes == [2, 1, 1]
            and program.slots[op.outputs[0]].dtype == program.slots[vector].dtype
            and not op.params["dimension_numbers"][1][0]
            and (program.slots[op.outputs[0]].row_axis is not None or _stays_apart(program, op.outputs[0]))
        ):
            summed = op.params["dimension_numbers"][0][op.inputs.index(design)]
            return design, LinearPredictor(windows[vector], tuple(summed) == (0,))
    return None


def _stays_apart(program: Program, vector: int) -> bool:
    """Whether each element of `vector` reaches only the same element of the output."""
    reached, shape = program.downstream([vector]), program.slots[vector].shape
    ops = [op for op in program.ops if op.outputs[0] in reached and op.outputs[0] != vector]
    return all(op.is_elementwise and program.slots[op.outputs[0]].shape == shape for op in ops)


# These use `lax`, since each function of `jax.numpy` is traced on its own at every new shape.


def _window(z: Array, coordinates: range) -> Array:
    return lax.slice(z, (coordinates.start,), (coordinates.stop,))


def _dot(left: Array, right: Array, axis: int = 1) -> Array:
    """The sum over an axis of `left` and the last of `right`."""
    return lax.dot_general(left, right, (((axis,), (right.ndim - 1,)), ((), ())))


def _cross(left: Array | None, weights: Array, right: Array | None) -> Array:
    """left diag(weights) right', where None is a row of ones."""
    if left is None:
        sums = _sum(weights) if right is None else _dot(right, weights)
        return lax.reshape(sums, (1, sums.size))
    if right is None:
        return lax.reshape(_dot(left, weights), (len(left), 1))
    return _dot(lax.mul(left, lax.broadcast_in_dim(weights, (1, len(weights)), (1,))), right)


def _sum(values: Array) -> Array:
    return lax.reduce_sum(values, tuple(range(np.ndim(values))))
