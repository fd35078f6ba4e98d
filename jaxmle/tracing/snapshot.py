"""Trace a user's function as it is now, past every cache that JAX keeps by function identity."""

import inspect
import itertools
import re
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params
from jax.scipy import special

from jaxmle.numerics.arrays import Array, is_traced
from jaxmle.tracing.effects import require_pure
from jaxmle.tracing.equations import has_operation
from jaxmle.tracing.forgetting import forget_as_if_freed, forget_traces, functions_used_by, is_users
from jaxmle.tracing.forward import has_reverse_rules, with_forward_odeint, with_forward_rules
from jaxmle.tracing.program import Program, fingerprint, flatten
from jaxmle.tracing.substitutes import with_substitutes_inside
from jaxmle.tracing.ties import with_consistent_ties

Users = list[tuple[str, list[Jaxpr]]]  # the operations that wrap a user's code: each one's name, and the code's traces

_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
# The files whose derivative rules call a user's.
_RULE_MAKERS = [
    inspect.getfile(inspect.unwrap(maker))
    for maker in (jax.custom_jvp.defjvps, jax.lax.custom_root, with_forward_rules)
]
_NARROW = (np.float32, np.complex64)

_trace_number = jax.make_user_context()
_trace_numbers = itertools.count(1)
_truly_single: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


class Snapshot(NamedTuple):
    """`program` takes the arguments at positions `used`, then `captured`."""

    program: Program
    used: tuple[int, ...]
    captured: list[Array]


def take_snapshot(
    function: Callable[..., Array | Sequence[Array]],
    arguments: Sequence[Any],
    kept: int,
    name: str,
    is_forward: bool = False,
) -> Snapshot:
    """Trace a function of arrays. Its first `kept` arguments stay even if unread; `name` goes into errors.

    `is_forward` says that it will be differentiated in forward mode alone.
    """
    types = [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in arguments]

    def trace() -> ClosedJaxpr:
        return trace_explaining(lambda *arrays: function(*arrays), types, name)

    closed, rules = trace(), None
    require_pure(closed.jaxpr, name)
    if suspects := _maybe_rounded(closed):
        for array in suspects:
            forget_as_if_freed(array)  # JAX converts an array once, whatever the precision.
        closed = trace()
    if users := list(_users_functions(closed.jaxpr)):
        closed = _traced_afresh(trace, function, users)
    closed = with_substitutes_inside(with_forward_odeint(closed))
    if any(name in _RULES for name, _ in users) or has_reverse_rules(closed.jaxpr):
        closed, rules = _twice_differentiable(closed, kept, is_forward)
    if suspects:
        _truly_single.update({id(array.base): array.base for array in _maybe_rounded(closed)})
    for array in _constants(closed):
        forget_as_if_freed(array)  # Nor may the caller's code in single precision meet these conversions.
    program, captured = flatten(closed, lift=True)
    needed = program.needs(program.outputs)[1]
    inputs = [k for k in range(program.arity) if k < kept or k in needed]
    used = tuple(k for k in inputs if k < len(types))
    captured = [_fresh(captured[k - len(types)]) for k in inputs[len(used) :]]
    program = with_consistent_ties(replace(program, rules=rules).part(inputs, program.outputs), range(kept))
    return Snapshot(program, used, captured)


def fingerprint_now(function: Callable[..., Any], *types: Any) -> Hashable:
    """A key for what `function` computes, the values that it captures included."""
    return fingerprint(jax.make_jaxpr(lambda *arrays: function(*arrays))(*types))


def trace_explaining(function: Callable[..., Any], types: Sequence[Any], name: str) -> ClosedJaxpr:
    """`jax.make_jaxpr`, with JAX's errors about tracers put in terms of what to change."""
    try:
        return jax.make_jaxpr(function)(*types)
    except jax.errors.TracerArrayConversionError as error:
        advice = (
            "passes a parameter or the data to NumPy, SciPy or pandas, which JAX cannot differentiate. Use jax.numpy "
            "and jax.scipy instead, and jax.numpy.asarray on an array before you index it with data"
        )
        raise TypeError(f"{name} {advice}.") from error
    except jax.errors.TracerBoolConversionError as error:
        advice = (
            "branches in Python (if, while, and, or, min, max) on a parameter or the data, whose values are not "
            "known when it is compiled. Use jax.numpy.where, jax.numpy.maximum or jax.lax.cond instead"
        )
        raise TypeError(f"{name} {advice}.") from error
    except jax.errors.NonConcreteBooleanIndexError as error:
        advice = "selects with a mask, so its shapes depend on the data. Use jax.numpy.where(mask, value, 0) instead"
        raise TypeError(f"{name} {advice}.") from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        advice = (
            "needs a parameter or the data as a Python number (in float(), int(), the math module, a shape or "
            "a list index). Use jax.numpy functions and arrays instead"
        )
        raise TypeError(f"{name} {advice}.") from error
    except TypeError as error:
        if re.search(r"(got|and) (<class )?'?(list|[\w.]*Columns)\b", str(error)):
            error.add_note(
                "A table arrives as a mapping of columns, and a list of arrays as that list. For one array, pass "
                "table.to_numpy() or numpy.stack(arrays); for datasets of unequal sizes, a long table and by=."
            )
        raise


def _users_functions(jaxpr: Jaxpr) -> Iterator[tuple[str, list[Jaxpr]]]:
    """The operations that wrap users' code, such as `jit` and `scan`, with the traces of that code."""
    for equation in jaxpr.eqns:
        name, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
        rules = [equation.params[_RULES[name]]] if name in _RULES else []
        if any(map(_is_users, bodies + rules)) or any(_hides_users(rule, *bodies) for rule in rules):
            yield name, list(filter(_is_users, bodies))
        for body in bodies:
            yield from _users_functions(body)


def _is_users(traced: Any) -> bool:
    return is_users(traced.debug_info.func_filename)


def _hides_users(rule: Any, body: Jaxpr) -> bool:
    """Whether a rule that JAX or jaxmle wrote calls a user's, as those of `defjvps` and `custom_root` do."""
    if any(isinstance(getattr(module, body.debug_info.func_name, None), jax.custom_jvp) for module in (nn, special)):
        return False  # JAX itself uses `defjvps` for `relu`, `logit` and a few more.
    return rule.debug_info.func_filename in _RULE_MAKERS


def _traced_afresh(trace: Callable[[], ClosedJaxpr], function: Callable[..., Any], users: Users) -> ClosedJaxpr:
    """Trace again, without JAX's cached traces of the user's inner functions.

    It tries ever stronger means, until a trace goes through the same functions as the last, and each anew.
    """
    functions = list(functions_used_by(function))
    for forget in (forget_traces, forget_as_if_freed):
        for used in functions:
            forget(used)
        before, users = users, list(_users_functions((closed := trace()).jaxpr))
        names = [
            [body.debug_info.func_src_info for _, bodies in trace_users for body in bodies]
            for trace_users in (before, users)
        ]
        if names[0] == names[1] and _origins(users).keys().isdisjoint(_origins(before)):
            return closed
    with _trace_number(next(_trace_numbers)):  # JAX has traced nothing in this context, but keeps what it does.
        return trace()


def _origins(functions: Users) -> dict[int, Any]:
    """Where each equation was made, by identity. Two traces share one only if JAX reused it, globals and all."""
    tracebacks = (
        equation.source_info.traceback for _, bodies in functions for body in bodies for equation in body.eqns
    )
    return {id(traceback): traceback for traceback in tracebacks}


def _twice_differentiable(closed: ClosedJaxpr, count: int, is_forward: bool) -> tuple[ClosedJaxpr, Hashable]:
    """Return a form of the jaxpr that has second derivatives in its first `count` inputs, and a key for its rules.

    A custom derivative rule runs only when it is used, so the key comes from tracing the second derivative.
    """

    def curvature(closed: ClosedJaxpr, is_forward: bool) -> ClosedJaxpr:
        def of_arguments(captured: list[Array], *arguments: Array) -> Any:
            def value(*moving: Array) -> Array:
                return jax.core.eval_jaxpr(closed.jaxpr, captured, *moving, *arguments[count:])[0].sum()

            slope = (lambda *at: jax.jvp(value, at, at)[1]) if is_forward else jax.grad(value, range(count))
            return jax.jvp(slope, arguments[:count], arguments[:count])[1]

        return jax.make_jaxpr(of_arguments)(closed.consts, *closed.in_avals)

    # A function with a `while_loop` anywhere is differentiated in forward mode, even if a rule covers the loop.
    if has_reverse_rules(closed.jaxpr) and not is_forward and not has_operation(closed.jaxpr, "while"):
        with suppress(RuntimeError, TypeError, ValueError):  # Forward over reverse is quicker, where it works.
            traced = curvature(closed, False)
            if not any(op.name == "custom_lin" for op in flatten(traced)[0].walk()):
                return closed, fingerprint(traced)
    closed = with_forward_rules(closed)
    try:
        return closed, fingerprint(curvature(closed, True))
    except (RuntimeError, TypeError, ValueError):  # The fit will name the operation.
        return closed, object()


def _maybe_rounded(closed: ClosedJaxpr) -> list[Any]:
    """The captured arrays that may be the float32 copy of a float64 array, made for a `jit` in single precision."""
    if jnp.result_type(float) != np.float64:
        return []
    arrays = (value for value in _constants(closed) if isinstance(value, np.ndarray) and value.base is not None)
    return [array for array in arrays if array.dtype in _NARROW and id(array.base) not in _truly_single]


def _constants(value: Any) -> Iterator[Any]:
    """Yield the arrays that a jaxpr captured, and those of the `jit` calls in it."""
    if isinstance(value, ClosedJaxpr):
        yield from value.consts
        for equation in value.jaxpr.eqns:
            if equation.primitive.name == "jit":
                yield from _constants(equation.params["jaxpr"])


def _fresh(value: Array) -> Array:
    """A plain view, which does not keep JAX's record of the array's precision alive."""
    return value if is_traced(value) or isinstance(value, jax.Array) else np.asarray(value).view()
