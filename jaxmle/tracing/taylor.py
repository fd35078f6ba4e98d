"""Run a program on truncated Taylor series in several variables, which gives all its derivatives in one pass.

A value x becomes the series x₀ + Σ c_α ε^α, over the monomials ε^α of degree 1 to some order. A product convolves the
coefficients, and a smooth function f of x₀ + r is Σ f⁽ᵏ⁾(x₀) rᵏ / k!.
Each operation thus stays a few operations, on arrays with a first axis of monomials, and a loop stays one loop.
Nesting `jax.jvp` and `jax.grad` instead multiplies the length of a loop's body by three or more for each order.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.forward import of_some
from jaxmle.tracing.loop_parts import LoopParts
from jaxmle.tracing.partials import Index, Partials
from jaxmle.tracing.program import Op, Program, body_of, flatten
from jaxmle.tracing.substitutes import apply

CHECKPOINTS = ("checkpoint", "remat2")


class Monomials:
    """The monomials of degree 1 to `order` in so many `variables`, by rising degree. (0, 0, 2) stands for ε₀² ε₂."""

    def __init__(self, variables: int, order: int) -> None:
        self.variables, self.order = variables, order
        by_degree = (itertools.combinations_with_replacement(range(variables), k + 1) for k in range(order))
        self.indices: list[Index] = list(itertools.chain.from_iterable(by_degree))
        self.number = {index: k for k, index in enumerate(self.indices)}
        self.all = frozenset(range(len(self.indices)))

    @cached_property
    def factorials(self) -> np.ndarray:
        """α! for each monomial: the ratio of a derivative to its coefficient."""
        return np.array([_factorial(index) for index in self.indices])

    @cached_property
    def factors(self) -> list[list[tuple[int, int]]]:
        """For each monomial, the ordered pairs of monomials whose product it is."""

        def pairs(index: Index) -> Iterable[tuple[int, int]]:
            for size in range(1, len(index)):
                parts = list(itertools.combinations(index, size))
                others = list(itertools.combinations(index, len(index) - size))[::-1]
                yield from ((self.number[a], self.number[b]) for a, b in zip(parts, others, strict=True))

        return [sorted(set(pairs(index))) for index in self.indices]


monomials = cache(Monomials)


class Series(NamedTuple):
    """The coefficients of a value's series without its constant, in shape (monomials, *shape).

    Only those in `support` may be other than zero, which makes a product with a parameter cheap.
    """

    coefficients: Array
    support: frozenset[int]


class Taylor(NamedTuple):
    """A value, with the rest of its series; or with None where that is zero or no result needs it."""

    value: Array
    series: Series | None = None


def run_on_series(program: Program, inputs: Sequence[Taylor], basis: Monomials, wanted: Sequence[bool]) -> list[Taylor]:
    """The program's outputs, of which those that are `wanted` come with their series."""
    jets = dict(enumerate(inputs)) | {k: Taylor(x) for k, x in program.literals.items()}
    useful = differentiated_for(program, itertools.compress(program.outputs, wanted))
    for op in program.ops:
        given = [jets[k] if k in useful else Taylor(jets[k].value) for k in op.inputs]
        moving = sum(1 << n for n, jet in enumerate(given) if jet.series)
        active = [k in useful and mask & moving > 0 for k, mask in zip(op.outputs, passes(op, program), strict=True)]
        if any(active):
            results = _rule(op, given)(op, program, given, basis, active)
        else:
            results = [Taylor(x) for x in op.bind(*(jet.value for jet in given))]
        jets.update(zip(op.outputs, results, strict=True))
    return [jets[k] for k in program.outputs]


def differentiated_for(program: Program, results: Iterable[int]) -> set[int]:
    """The values in which some of the `results` have a derivative. A solver's step size is not among them."""
    useful = set(results)
    for op in reversed(program.ops):
        masks = [mask for k, mask in zip(op.outputs, passes(op, program), strict=True) if k in useful]
        useful.update(k for n, k in enumerate(op.inputs) if any(mask >> n & 1 for mask in masks))
    return useful


def passes(op: Op, program: Program) -> list[int]:
    """For each output, the inputs that it has a derivative in, as the bits of a number."""
    is_real = [
        op.name != "stop_gradient" and getattr(program.slots[k].dtype, "kind", "") in ("f", "c") for k in op.outputs
    ]
    if op.name in ("scan", "while"):
        masks = [mask << LoopParts.of(op, program).skipped for mask in _closure(op, program)]
    else:
        masks = [(1 << len(op.inputs)) - 1] * len(op.outputs)
    return [mask * flag for mask, flag in zip(masks, is_real, strict=True)]


def _closure(op: Op, program: Program) -> list[int]:
    """For each output of a loop's body, the body's inputs that it has a derivative in, after any number of steps."""
    body, skipped, shared, carried = LoopParts.of(op, program)
    reach = {k: 1 << k for k in range(len(op.inputs) - skipped)}
    for inner in body.ops:
        for k, mask in zip(inner.outputs, passes(inner, body), strict=True):
            reach[k] = reduce(or_, (reach.get(x, 0) for n, x in enumerate(inner.inputs) if mask >> n & 1), 0)
    masks = [reach.get(k, 0) for k in body.outputs]
    for n in range(carried):  # Warshall's algorithm for the transitive closure
        masks = [mask | masks[n] if mask >> shared + n & 1 else mask for mask in masks]
    return [mask | (n < carried) << shared + n for n, mask in enumerate(masks)]


def _rule(op: Op, given: Sequence[Taylor]) -> Callable[..., list[Taylor]]:
    """The function below that runs an operation. Each takes the operation, its program, its inputs, the monomials,
    and which outputs are `active`, and so need a series."""
    moving = [n for n, jet in enumerate(given) if jet.series]
    if op.name in ("scan", "while"):
        return _loop
    if op.name == "cond" or op.name in CHECKPOINTS:
        return _branches
    if op.facts.is_linear(moving) or op.facts.is_corner:
        return _linear
    if all(op.facts.is_linear([n]) for n in moving):
        return _bilinear
    if op.is_elementwise and len(op.outputs) == 1:
        return _elementwise
    return _linear if _has_constant_slope(op, given) else _nested


def _has_constant_slope(op: Op, given: Sequence[Taylor]) -> bool:
    """Whether JAX's derivative of an operation does not read the inputs that move."""
    function, point, _ = _of_moving(op, given)
    slope = flatten(jax.make_jaxpr(lambda x, dx: jax.jvp(function, x, dx)[1])(point, point))[0]
    return slope.needs(slope.outputs)[1].isdisjoint(range(len(point)))


def _of_moving(op: Op, given: Sequence[Taylor]) -> tuple[Callable[..., list[Array]], list[Array], list[Series]]:
    """The operation as a function of its inputs that have a series; their values; and those series."""
    which = [n for n, jet in enumerate(given) if jet.series]
    function = of_some(partial(apply, op), which, [jet.value for jet in given])
    return function, [jet.value for jet in given if jet.series], [jet.series for jet in given if jet.series]


def _linear(op: Op, _: Program, given: Sequence[Taylor], basis: Monomials, active: Sequence[bool]) -> list[Taylor]:
    """An operation that is linear, at least near these values, acts on each coefficient as its derivative does."""
    function, point, series = _of_moving(op, given)

    def change(*coefficients: Array) -> tuple[list[Array], list[Array | None]]:
        values, changes = jax.jvp(function, point, list(coefficients))
        return values, [x if flag else None for x, flag in zip(changes, active, strict=True)]

    values, changes = jax.vmap(change, out_axes=(None, 0))(*(part.coefficients for part in series))
    support = reduce(or_, (part.support for part in series))
    return [Taylor(x, None if c is None else Series(c, support)) for x, c in zip(values, changes, strict=True)]


def _bilinear(
    op: Op, program: Program, given: Sequence[Taylor], basis: Monomials, active: Sequence[bool]
) -> list[Taylor]:
    """(a + r)(b + s) = ab + (rb + as) + rs, for a product of any kind."""
    ((value, first),) = _linear(op, program, given, basis, active)
    left, right = _of_moving(op, given)[2]
    return [Taylor(value, _sum([first, _product(lambda a, b: op.bind(a, b)[0], left, right, basis)]))]


def _elementwise(
    op: Op, program: Program, given: Sequence[Taylor], basis: Monomials, _: Sequence[bool]
) -> list[Taylor]:
    """Taylor's formula f(x + r) = Σ ∂^β f(x) r^β / β!, in which r^β is a product of the inputs' series."""
    jets = dict(zip(op.inputs, given, strict=True))
    moving = {n: jet.series for n, jet in enumerate(jets.values()) if jet.series}
    seeds = [{n: np.ones((), part.coefficients.dtype)} for n, part in moving.items()]
    indices, series = monomials(len(moving), basis.order).indices, list(moving.values())
    partials = Partials(program.part(list(jets), op.outputs), seeds)
    derivatives = partials.run([jet.value for jet in jets.values()], [(), *indices])
    rank = len(program.slots[op.outputs[0]].shape)

    @cache
    def power(index: Index) -> Series | None:
        coefficients, support = series[index[-1]]
        last = Series(lax.expand_dims(coefficients, range(1, rank + 2 - coefficients.ndim)), support)
        return last if len(index) == 1 else (lower := power(index[:-1])) and _product(lax.mul, lower, last, basis)

    terms = []
    for index in indices:
        if (derivative := derivatives[index]) is not None and (factor := power(index)):
            scale = lax.expand_dims(derivative / _factorial(index), [0])
            terms.append(Series(lax.mul(scale, factor.coefficients), factor.support))
    value = derivatives[()]
    assert value is not None
    return [Taylor(value, _sum(terms))]


def _nested(op: Op, _: Program, given: Sequence[Taylor], basis: Monomials, active: Sequence[bool]) -> list[Taylor]:
    """Any other operation: JAX differentiates it, as a function of the variables of its inputs' polynomials."""
    function, point, series = _of_moving(op, given)
    padding = [(basis.variables,) * (basis.order - len(index)) for index in basis.indices]
    factors = np.array([index + rest for index, rest in zip(basis.indices, padding, strict=True)])

    def derivatives(order: int, variables: Array) -> list[Any]:
        """The active outputs' arrays of derivatives, for each order up to `order`."""
        if order:
            slopes, lower = jax.jacfwd(lambda x: ((y := derivatives(order - 1, x))[-1], y), has_aux=True)(variables)
            return [*lower, slopes]
        powers = reduce(lax.mul, jnp.append(variables, 1)[factors.T])
        changes = [jnp.tensordot(powers, part.coefficients, 1).astype(part.coefficients.dtype) for part in series]
        return [list(itertools.compress(function(*map(jnp.add, point, changes)), active))]

    def gathered(arrays: Sequence[Array]) -> Series:
        by_degree = (np.array(list(indices)).T for _, indices in itertools.groupby(basis.indices, len))
        rows = jnp.concatenate([x[..., *index] for x, index in zip(arrays, by_degree, strict=True)], -1)
        return Series(jnp.moveaxis(rows / basis.factorials.astype(rows.dtype), -1, 0), basis.all)

    results = map(gathered, zip(*derivatives(basis.order, jnp.zeros(basis.variables))[1:], strict=True))
    return [Taylor(x, next(results) if flag else None) for x, flag in zip(function(*point), active, strict=True)]


def _branches(op: Op, _: Program, given: Sequence[Taylor], basis: Monomials, active: Sequence[bool]) -> list[Taylor]:
    if op.name in CHECKPOINTS:
        return _unpacked(_run_body(body_of(op.params), given, basis, active), basis)
    branches = [partial(_run_body, branch, given[1:], basis, active) for branch in op.params["branches"]]
    return _unpacked(lax.switch(given[0].value, branches), basis)


def _loop(op: Op, program: Program, given: Sequence[Taylor], basis: Monomials, active: Sequence[bool]) -> list[Taylor]:
    """The same loop, which also carries the series of each value that moves and that an active output rests on."""
    _, skipped, shared, carried = LoopParts.of(op, program)
    masks, end = _closure(op, program), skipped + shared + carried
    moving = sum(1 << n for n, jet in enumerate(given[skipped:]) if jet.series)
    useful = reduce(or_, itertools.compress(masks, active))
    has_series = [masks[n] & moving > 0 and useful >> shared + n & 1 > 0 for n in range(carried)]
    constants, start = given[skipped : end - carried], _packed(given[end - carried : end], has_series, basis)

    def step(carry: list[Any], rows: Sequence[Any] = ()) -> tuple[list[Any], list[Any]]:
        body = op.params["jaxpr" if op.name == "scan" else "body_jaxpr"]
        inputs = [*constants, *_unpacked([*carry, *rows], basis)]
        results = _run_body(body, inputs, basis, [*has_series, *active[carried:]])
        return results[:carried], results[carried:]

    if op.name == "scan":
        rows = [(x, series and series.coefficients.swapaxes(0, 1)) for x, series in given[end:]]
        carry, stacked = lax.scan(step, start, rows, op.params["length"], op.params["reverse"])
        return _unpacked([*carry, *((x, c if c is None else c.swapaxes(0, 1)) for x, c in stacked)], basis)

    def goes_on(carry: list[Any]) -> Array:
        test = op.params["cond_jaxpr"]
        return jax.core.eval_jaxpr(test.jaxpr, test.consts, *(x for x, _ in [*given[:skipped], *carry]))[0]

    def advance(state: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
        """Under `vmap` the test has the leading axes of the values, and a member that has finished keeps its own."""
        flags, old = state

        def chosen(first: int, new: Array, old: Array) -> Array:
            return lax.select(lax.broadcast_in_dim(flags, new.shape, range(first, first + flags.ndim)), new, old)

        new = step(old)[0]
        if flags.ndim:
            pairs = zip(new, old, strict=True)
            new = [(chosen(0, x, y), c if c is None else chosen(1, c, d)) for (x, c), (y, d) in pairs]
        return goes_on(new), new

    return _unpacked(lax.while_loop(lambda state: state[0].any(), advance, (goes_on(start), start))[1], basis)


def _run_body(closed: Any, inputs: Sequence[Taylor], basis: Monomials, wanted: Sequence[bool]) -> list[Any]:
    body, captured = flatten(closed)
    return _packed(run_on_series(body, [*inputs, *map(Taylor, captured)], basis, wanted), wanted, basis)


def _packed(jets: Sequence[Taylor], wanted: Sequence[bool], basis: Monomials) -> list[Any]:
    """Pairs of arrays for JAX to carry: each value, and its coefficients if they are `wanted`, even where zero."""

    def coefficients(value: Array, series: Series | None) -> Array:
        return series.coefficients if series else jnp.zeros((len(basis.all), *value.shape), value.dtype)

    values = [jnp.asarray(jet.value, jnp.result_type(jet.value)) for jet in jets]
    return [(x, coefficients(x, j.series) if flag else None) for x, j, flag in zip(values, jets, wanted, strict=True)]


def _unpacked(pairs: Sequence[Any], basis: Monomials) -> list[Taylor]:
    return [Taylor(x, None if coefficients is None else Series(coefficients, basis.all)) for x, coefficients in pairs]


def _product(multiply: Callable[..., Array], left: Series, right: Series, basis: Monomials) -> Series | None:
    """The truncated product of two series, or None if all of it lies past the order."""
    factors = [[(a, b) for a, b in pairs if a in left.support and b in right.support] for pairs in basis.factors]
    if not (width := max(map(len, factors))):
        return None
    table = np.array([pairs + [(-1, -1)] * (width - len(pairs)) for pairs in factors], np.int32).reshape(-1, 2).T
    terms = jax.vmap(multiply)(
        *(_rows(part.coefficients, index) for part, index in zip((left, right), table, strict=True))
    )
    terms = lax.select(lax.broadcast_in_dim(table[0] >= 0, terms.shape, [0]), terms, lax.full_like(terms, 0))
    total = terms if width == 1 else lax.reduce_sum(lax.reshape(terms, (len(factors), width, *terms.shape[1:])), [1])
    return Series(total, frozenset(k for k, pairs in enumerate(factors) if pairs))


def _rows(array: Array, index: np.ndarray) -> Array:
    numbers = lax.GatherDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
    return lax.gather(array, index.clip(0)[:, None], numbers, (1, *array.shape[1:]), mode="promise_in_bounds")


def _sum(terms: Iterable[Series | None]) -> Series | None:
    if not (present := list(filter(None, terms))):
        return None
    coefficients, supports = zip(*present, strict=True)
    return Series(reduce(lax.add, coefficients), reduce(or_, supports))


def _factorial(index: Index) -> int:
    return math.prod(math.factorial(index.count(variable)) for variable in set(index))
