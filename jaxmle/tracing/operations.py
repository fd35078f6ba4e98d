"""The one table of what is known about each of JAX's primitives. One that it lacks may do anything."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple


class OpKind(Enum):
    """Which elements of the inputs an element of the result depends on."""

    ELEMENTWISE = auto()
    MOVE = auto()  # copies elements
    REDUCTION = auto()
    ALONG_AXIS = auto()  # all those along one axis, which it keeps
    PRODUCT = auto()
    MATRIX = auto()  # all those of one matrix in a batch
    SCATTER = auto()
    CALL = auto()  # runs one body once
    CONTROL = auto()  # a loop or a branch
    EFFECT = auto()  # shows its inputs to the user, and computes nothing
    OTHER = auto()


class Operation(NamedTuple):
    """The facts about one of JAX's primitives that the analyses of programs rely on."""

    kind: OpKind = OpKind.OTHER
    is_corner: bool = False  # it can put a kink or a jump into a function of its inputs
    linear_in: tuple[slice, ...] = ()  # the sets of inputs in which it is jointly linear
    shows_mixing: bool = False  # its inputs' shapes set its result's, and it can mix rows only by removing their axis
    axes: str | None = None  # the parameter that names the axes along which it works
    operands: int | None = None  # how many inputs come before its indices
    is_view: bool = False  # it is cheaper to redo than to store
    is_costly: bool = False  # it takes many times as long as a multiplication
    integrates: bool = False  # what is run in its place sums over a new axis, of quadrature nodes

    @property
    def runs_at_any_shape(self) -> bool:
        """Whether a trace of the operation on single numbers serves for arrays of any shape."""
        return self.kind is OpKind.ELEMENTWISE and not self.integrates

    def is_linear(self, moving: Sequence[int]) -> bool:
        """Whether it is linear in the inputs at these positions together."""
        return any(set(moving) <= set(range(max(moving, default=0) + 1)[inputs]) for inputs in self.linear_in)


_ALL, _FIRST, _SECOND, _LATER = slice(None), slice(1), slice(1, 2), slice(1, None)
_UNKNOWN = Operation()
_TABLE: dict[str, Operation] = {}


def operation(name: str) -> Operation:
    return _TABLE.get(name, _UNKNOWN)


def _add(names: str, kind: OpKind | None = None, **facts: Any) -> None:
    """Enter the primitives in `names` with their kind; or, with no kind, add facts to their entries."""
    for name in names.split():
        _TABLE[name] = Operation(kind, **facts) if kind else _TABLE[name]._replace(**facts)


_add(
    """acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    bitcast_convert_type cbrt clz complex conj cos cosh cospi digamma eq erf_inv exp2 fma fmuladd igamma igamma_grad_a
    igammac imag integer_pow is_finite lgamma log2 name ne nextafter not one_minus_square or polygamma polynomial
    population_count real reduce_precision regularized_incomplete_beta rsqrt shift_left shift_right_arithmetic
    shift_right_logical sin sinh sinpi special sqrt square stage stop_gradient tan tanpi xor zeta""",
    OpKind.ELEMENTWISE,
)
_add("erf erfc exp expm1 log log1p logistic pow tanh", OpKind.ELEMENTWISE, is_costly=True)
_add("abs ceil clamp floor ge gt le le_to lt lt_to max min rem round sign", OpKind.ELEMENTWISE, is_corner=True)
_add("add add_any convert_element_type copy neg sub", OpKind.ELEMENTWISE, linear_in=(_ALL,))
_add("mul", OpKind.ELEMENTWISE, linear_in=(_FIRST, _SECOND))
_add("div", OpKind.ELEMENTWISE, linear_in=(_FIRST,))
_add("select_n", OpKind.ELEMENTWISE, linear_in=(_LATER,))

_add("pad reshape tile", OpKind.MOVE, linear_in=(_ALL,))
_add("rev", OpKind.MOVE, linear_in=(_ALL,), axes="dimensions")
_add("gather", OpKind.MOVE, linear_in=(_ALL,), operands=1)
_add("dynamic_update_slice", OpKind.MOVE, linear_in=(_ALL,), operands=2)
_add("dynamic_slice", OpKind.MOVE, linear_in=(_ALL,), operands=1)
_add("broadcast_in_dim concatenate slice split", OpKind.MOVE, linear_in=(_ALL,))
_add("squeeze stack transpose unstack", OpKind.MOVE, linear_in=(_ALL,), shows_mixing=True)
_add("scatter scatter-add", OpKind.SCATTER, linear_in=(_ALL,))
_add("scatter-max scatter-min scatter-mul scatter-sub", OpKind.SCATTER)

_add("reduce_and reduce_or reduce_prod", OpKind.REDUCTION, axes="axes", shows_mixing=True)
_add("reduce_sum", OpKind.REDUCTION, axes="axes", shows_mixing=True, linear_in=(_ALL,))
_add("argmax argmin reduce_max reduce_min", OpKind.REDUCTION, axes="axes", shows_mixing=True, is_corner=True)
_add("cumlogsumexp cumprod", OpKind.ALONG_AXIS, axes="axis")
_add("cumsum", OpKind.ALONG_AXIS, axes="axis", linear_in=(_ALL,))
_add("cummax cummin", OpKind.ALONG_AXIS, axes="axis", is_corner=True)
_add("sort", OpKind.OTHER, axes="dimension", is_corner=True)
_add("top_k", OpKind.OTHER, is_corner=True, shows_mixing=True)
_add("iota", OpKind.OTHER)
_add("conv_general_dilated", OpKind.OTHER, linear_in=(_FIRST, _SECOND))

_add("dot_general", OpKind.PRODUCT, linear_in=(_FIRST, _SECOND), shows_mixing=True)
_add("cholesky eigh lu lu_pivots_to_permutation qr svd", OpKind.MATRIX)
_add("triangular_solve", OpKind.MATRIX, linear_in=(_LATER,), shows_mixing=True)

_add("checkpoint custom_jvp_call custom_vjp_call remat2", OpKind.CALL)
_add("cond custom_linear_solve scan while", OpKind.CONTROL)
_add("after_effects", OpKind.OTHER, linear_in=(_ALL,))  # see `flatten`
_add("check debug_callback debug_print", OpKind.EFFECT)

_add("optimization_barrier", OpKind.OTHER, shows_mixing=True)

_add("igamma igammac regularized_incomplete_beta", integrates=True)
_add("broadcast_in_dim convert_element_type iota reshape squeeze stop_gradient transpose", is_view=True)

ELEMENTWISE = frozenset(name for name, facts in _TABLE.items() if facts.kind is OpKind.ELEMENTWISE)
