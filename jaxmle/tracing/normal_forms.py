"""Find where a program uses a matrix C as a normal density does: through log det C and forms r'C⁻¹r alone.

The search follows each factorization of a matrix that depends on the parameters, and gives a role to every value that
comes of it. An operation with no rule here ends the search there, and a program is recognized only if all that the rest
of it reads are log-determinants and forms. C is taken to be symmetric, which the caller must check on its values.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from jaxmle.tracing.host.translation import UnknownOperation, translate_program
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program

_REARRANGES = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose")


class Stage(Enum):
    """What a value is, where L is the lower Cholesky factor of C, and r any vector along one axis of an array."""

    LOWER = auto()  # L
    UPPER = auto()  # L'
    DIAGONAL = auto()  # of L
    INVERSE = auto()  # C⁻¹
    DETERMINANT = auto()
    WHITENED = auto()  # L⁻¹r
    SOLVED = auto()  # C⁻¹r
    OTHER = auto()  # anything else that comes of an LU factorization
    LOG_DIAGONAL = auto()  # numbers that add up to half of log det C
    LOGDET = auto()
    FORM = auto()  # numbers that add up to r'C⁻¹r for each r


# JAX's `slogdet` and `det`, by the names of their derivatives. Under any other name they take the general route.
_DETERMINANTS = {"_slogdet_jvp": Stage.LOGDET, "_det_jvp": Stage.DETERMINANT}


class Role(NamedTuple):
    """The part that a value plays for the `matrix` of that number.

    The vectors r lie along an `axis`. A form has them in the value numbered `residuals`, and still has the axes `kept`
    of that array. It has summed over the others.
    """

    stage: Stage
    matrix: int
    axis: int = 0
    residuals: int = -1
    kept: tuple[int, ...] = ()


class NormalForms(NamedTuple):
    """The `roles` of the values through which a program reads its matrices.

    `unsolved` is the program with each solve left out, so that a value that was C⁻¹r or L⁻¹r is r.
    """

    roles: dict[int, Role]
    unsolved: Program


def find_normal_forms(program: Program, moving: set[int]) -> NormalForms | None:
    """Read a program in which the values `moving` depend on the parameters. None if it is not of this form."""
    search = _Search(program, moving)
    try:
        for op in program.ops:
            if op.outputs[0] in moving and (role := search.role_of(op)):
                search.roles[op.outputs[-1]] = role
    except UnknownOperation:
        return None
    needed = program.needs(program.outputs, search.roles)[1]
    roles = {k: role for k, role in search.roles.items() if k in needed}
    if not roles or any(role.stage not in (Stage.LOG_DIAGONAL, Stage.LOGDET, Stage.FORM) for role in roles.values()):
        return None
    unsolved, sources = search.unsolved, {k for role in roles.values() for k in (role.matrix, role.residuals)} - {-1}
    # A matrix or a residual that itself comes of a solve would be changed by leaving that out.
    bases = {search.base(k) for k in sources} | {role.matrix for role in roles.values()}
    if not program.downstream(search.skipped).isdisjoint(bases):
        return None
    solves = {k: search.skipped[k] for k in sources if k in search.skipped}
    return NormalForms(
        {k: r._replace(residuals=solves.get(r.residuals, r.residuals)) for k, r in roles.items()}, unsolved
    )


def with_scalars_outside(program: Program) -> Program:
    """The same function with each product's scalar factors applied last, as in -(r @ s) / 2 for (-r / 2) @ s."""
    slots, ops, makers = list(program.slots), list[Op](), dict[int, Op]()

    def append(op: Op) -> None:
        is_product = op.name == "dot_general" or (op.name == "mul" and all(slots[k].shape for k in op.inputs))
        for side, operand in enumerate(op.inputs if is_product else ()):
            scaling = makers.get(operand)
            if (
                not scaling
                or scaling.name not in ("neg", "mul", "div")
                or slots[operand].dtype != slots[op.outputs[0]].dtype
            ):
                continue
            arrays = [k for k in scaling.inputs if slots[k].shape]
            if len(arrays) == 1 and (scaling.name != "div" or arrays[0] == scaling.inputs[0]):
                slots.append(slots[op.outputs[0]])
                inputs, unscaled = (arrays[0], op.inputs[1]) if side == 0 else (op.inputs[0], arrays[0]), len(slots) - 1
                append(op._replace(inputs=inputs, outputs=(unscaled,)))
                scaled = tuple(unscaled if k == arrays[0] else k for k in scaling.inputs)
                op = scaling._replace(inputs=scaled, outputs=op.outputs)
                break
        ops.append(op)
        makers[op.outputs[0]] = op

    for op in program.ops:
        append(op)
    return replace(program, slots=tuple(slots), ops=tuple(ops)).part(range(program.arity), program.outputs)


def is_additive(program: Program, value: int, moving: set[int]) -> bool:
    """Whether the result is a constant combination of a value's entries, plus something that is free of them."""
    reached = program.downstream([value])
    for op in program.needs(program.outputs, [value])[0]:
        if not reached.isdisjoint(op.inputs):
            places = [k for k, number in enumerate(op.inputs) if number in moving]
            if not op.facts.is_linear(places):
                return False
    return True


def source_of_rows(program: Program, value: int, moving: set[int]) -> int:
    """The earliest value from which this one comes by rearranging, broadcasting and adding constants."""
    for op in reversed(program.ops):
        if op.outputs[0] == value and op.name in (*_REARRANGES, "add", "sub", "neg"):
            sources = [k for k in op.inputs if k in moving]
            value = sources[0] if len(sources) == 1 else value
    return value


class _Search:
    """The roles found so far, and the rule for each kind of operation."""

    def __init__(self, program: Program, moving: set[int]) -> None:
        self.program, self.moving, self.roles = program, moving, dict[int, Role]()
        self.skipped: dict[int, int] = {}  # for the result of each solve, its right side
        self._variable = program.downstream(range(program.arity))

    @property
    def unsolved(self) -> Program:
        ops = [op._replace(inputs=tuple(map(self._right_side, op.inputs))) for op in self.program.ops]
        self.skipped = {k: self._right_side(k) for k in self.skipped}
        return replace(self.program, ops=tuple(ops))

    def base(self, value: int) -> int:
        """The value of which this one is a rearrangement, once the solves are left out."""
        op = self.program.makers.get(value := self._right_side(value))
        return self.base(op.inputs[0]) if op and self._rearranges(op) else value

    def role_of(self, op: Op) -> Role | None:
        """The role of an operation's last result, or None if it has none."""
        given, name = [self.roles.get(k) for k in op.inputs], op.name
        if name in ("cholesky", "lu") and self._is_matrix(op.inputs[0]):
            factor = Role(Stage.LOWER if name == "cholesky" else Stage.OTHER, self._matrix(op.inputs[0]))
            self.roles |= dict.fromkeys(op.outputs, factor)
            return factor
        if (stage := _DETERMINANTS.get(op.jax_rule_name)) and self._is_matrix(op.inputs[0]):
            self.roles |= dict.fromkeys(op.outputs, Role(Stage.OTHER, 0))
            return Role(stage, self._matrix(op.inputs[0]))
        if name == "custom_linear_solve":
            return self._linear_solve(op)
        if not (role := next(filter(None, given), None)):
            return None
        if name == "triangular_solve":
            return self._triangular_solve(op, given[0])
        if role.stage in (Stage.LOWER, Stage.UPPER):
            return self._of_root(op, role)
        if name == "log" and role.stage in (Stage.DIAGONAL, Stage.DETERMINANT):
            return role._replace(stage=Stage.LOG_DIAGONAL if role.stage is Stage.DIAGONAL else Stage.LOGDET)
        if name == "reduce_sum" and role.stage is Stage.LOG_DIAGONAL:
            return role
        if name == "reduce_sum" and role.stage is Stage.FORM:
            return role._replace(kept=tuple(a for k, a in enumerate(role.kept) if k not in op.params["axes"]))
        if self._rearranges(op) and role.stage in (Stage.WHITENED, Stage.SOLVED):
            return None if (axis := self._moved_axis(op, role.axis)) is None else role._replace(axis=axis)
        if self._rearranges(op) and role.stage is Stage.INVERSE and name == "transpose":
            return role
        if name == "dot_general" and role.stage is Stage.INVERSE:
            return self._times_inverse(op, given)
        return self._product(op, given) if role.stage in (Stage.WHITENED, Stage.SOLVED) else None

    def _of_root(self, op: Op, role: Role) -> Role | None:
        """An operation that only picks entries of L is run on their numbers, to see which it picks."""
        (source, *others) = (k for k in op.inputs if k in self._variable)
        chooser = self.program.makers.get(op.inputs[0])
        is_by_platform = op.name == "cond" and chooser is not None and chooser.name == "platform_index"
        picks = op.facts.kind is OpKind.MOVE or op.name == "select_n" or is_by_platform
        if others or not picks or len(op.outputs) > 1:
            return None
        lower = np.tril(self._labels(source))
        result = self._run(self.program, [source], op.outputs[0], lower if role.stage is Stage.LOWER else lower.T)
        known = {Stage.LOWER: lower, Stage.UPPER: lower.T, Stage.DIAGONAL: lower.diagonal()}
        return next((role._replace(stage=s) for s, entries in known.items() if np.array_equal(result, entries)), None)

    def _triangular_solve(self, op: Op, root: Role | None) -> Role | None:
        is_lower, is_left = op.params["lower"], op.params["left_side"]
        if not root or root.stage is not (Stage.LOWER if is_lower else Stage.UPPER) or op.params["unit_diagonal"]:
            return None
        return self._by_root(op, root, 0 if is_left else 1, (is_lower != bool(op.params["transpose_a"])) == is_left)

    def _by_root(self, op: Op, root: Role, axis: int, is_first: bool) -> Role | None:
        """A solve along an axis of the last input: with L if it `is_first`, and then with L'."""
        whitened = Role(Stage.WHITENED, root.matrix, axis)
        if self.roles.get(op.inputs[-1]) != (None if is_first else whitened):
            return None
        self.skipped[op.outputs[0]] = op.inputs[-1]
        return whitened if is_first else whitened._replace(stage=Stage.SOLVED)

    def _linear_solve(self, op: Op) -> Role | None:
        """`jnp.linalg.solve` and its like. The first body multiplies by the matrix, and so says along which axis."""
        matrix, right, (product, *rest) = op.inputs[0], op.inputs[-1], op.bodies[0].ops or [op]
        is_plain = op.params["const_lengths"].matvec == len(op.outputs) == 1 and product.name == "dot_general"
        if not is_plain or product.inputs != (0, 1) or not self._is_matrix(matrix):
            return None
        (_, (axis, *more)), (batch, _) = product.params["dimension_numbers"]
        if more or batch or len(self._shape(right)) > 2 or [later.name for later in rest] != ["transpose"] * axis:
            return None
        if (root := self.roles.get(matrix)) or right in self.roles:
            by_lu = self.roles.get(op.inputs[2])  # With an option such as `assume_a`, it might read one triangle only.
            if root and root.stage in (Stage.LOWER, Stage.UPPER) and by_lu and by_lu.stage is Stage.OTHER:
                return self._by_root(op, root, axis, root.stage is Stage.LOWER)
            return None
        may_be_identity = right not in self._variable and self._shape(right) == self._shape(matrix)
        if may_be_identity and np.array_equal(self._run(self.program, [], right), np.eye(self._shape(right)[0])):
            return Role(Stage.INVERSE, self._matrix(matrix))
        self.skipped[op.outputs[0]] = right
        return Role(Stage.SOLVED, self._matrix(matrix), axis)

    def _times_inverse(self, op: Op, given: Sequence[Role | None]) -> Role | None:
        """C⁻¹ times an array along its first axis, or an array along its last axis times C⁻¹."""
        (summed, (batch, _)), side = op.params["dimension_numbers"], int(given[0] is not None)
        role, shape = given[1 - side], self._shape(op.inputs[side])
        if not role or given[side] or batch or tuple(summed[side]) != (axis := 0 if side else len(shape) - 1,):
            return None
        self.skipped[op.outputs[0]] = op.inputs[side]
        return Role(Stage.SOLVED, role.matrix, axis)

    def _product(self, op: Op, given: Sequence[Role | None]) -> Role | None:
        """The square of L⁻¹r, or r times C⁻¹r: entry by entry, or summed as well."""
        is_square = op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2)
        if not (is_square or op.name in ("mul", "dot_general")):
            return None
        role, (left, right) = next(filter(None, given)), (op.inputs[0], op.inputs[-1])
        if role.stage is Stage.WHITENED and not (given[0] and given[-1] and given[0][:2] == given[-1][:2]):
            return None
        if role.stage is Stage.SOLVED and (given[0] and given[-1]):
            return None
        vector = left if given[0] else right
        is_single = math.prod(self._shape(vector)) == self._shape(vector)[role.axis]
        if is_single and math.prod(self._shape(op.outputs[0])) == 1:  # It may be a row times a column.
            return Role(Stage.FORM, role.matrix, role.axis, vector) if self._are_alike(left, right) else None
        if self._shape(left) != self._shape(right) or (given[0] and given[-1] and given[0] != given[-1]):
            return None
        kept = tuple(range(len(self._shape(left))))
        if op.name == "dot_general":
            (summed, also_summed), (kept, also_kept) = op.params["dimension_numbers"]
            if summed != also_summed or kept != also_kept or len(summed) + len(kept) < len(self._shape(left)):
                return None
        if not self._are_alike(left, right) or list(kept) != sorted(kept):
            return None
        return Role(Stage.FORM, role.matrix, role.axis, left, tuple(kept))

    def _are_alike(self, left: int, right: int) -> bool:
        """Whether two values would have the same entries, in order, if the solves were left out."""
        if left == right or (base := self.base(left)) != self.base(right):
            return left == right
        program, labels = self.unsolved, self._labels(base)
        first, second = (self._run(program, [base], self._right_side(k), labels).ravel() for k in (left, right))
        return np.array_equal(first, second)

    def _moved_axis(self, op: Op, axis: int) -> int | None:
        """Where a rearrangement puts an axis, or None if it splits that or merges it with another."""
        if op.name == "transpose":
            return list(op.params["permutation"]).index(axis)
        old, new = self._shape(op.inputs[0]), self._shape(op.outputs[0])
        same = (k for k in range(len(new)) if new[k] == old[axis] and math.prod(new[:k]) == math.prod(old[:axis]))
        return next(same, None)

    def _matrix(self, value: int) -> int:
        """The matrix before it was transposed or made symmetric, neither of which changes a symmetric one."""
        op = self.program.makers.get(value)
        if op and op.name in ("transpose", "stop_gradient") and op.inputs[0] not in self.roles:
            # An LU factorization inside a solve has no derivative. Anywhere else, one that is stopped must stay so.
            is_for_solve = all(user.name == "lu" for user in self.program.ops if value in user.inputs)
            return self._matrix(op.inputs[0]) if op.name == "transpose" or is_for_solve else value
        if op and op.name == "div" and np.array_equal(self.program.literals.get(op.inputs[1], 0), 2):
            total = self.program.makers.get(op.inputs[0])
            mirror = self.program.makers.get(total.inputs[-1]) if total else None
            if total and mirror and (total.name, mirror.name, mirror.inputs) == ("add", "transpose", total.inputs[:1]):
                return self._matrix(total.inputs[0])
        return value

    def _is_matrix(self, value: int) -> bool:
        shape, slot = self._shape(value), self.program.slots[value]
        return value in self.moving and len(shape) == 2 and shape[0] == shape[1] > 1 and slot.dtype == np.float64

    def _rearranges(self, op: Op) -> bool:
        if op.name not in _REARRANGES or (op.name == "reshape" and op.params["dimensions"]):
            return False
        old, new = self.program.slots[op.inputs[0]], self.program.slots[op.outputs[0]]
        return math.prod(old.shape) == math.prod(new.shape) and old.dtype == new.dtype

    def _right_side(self, value: int) -> int:
        return self._right_side(self.skipped[value]) if value in self.skipped else value

    def _shape(self, value: int) -> tuple[int, ...]:
        return self.program.slots[value].shape

    def _labels(self, value: int) -> np.ndarray:
        return np.arange(1.0, 1 + math.prod(self._shape(value))).reshape(self._shape(value))

    @staticmethod
    def _run(program: Program, inputs: Sequence[int], output: int, *values: np.ndarray) -> np.ndarray:
        return translate_program(program.part(inputs, [output]))(*(x[..., None] for x in values))[0][..., 0]
