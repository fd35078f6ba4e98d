"""Every operation that runs in NumPy gives what XLA gives, at the edges too, in one lane and in several."""

import itertools
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

from jaxmle.numerics import elementary, special
from jaxmle.tracing.host import plan as plans
from jaxmle.tracing.host.translation import FUNCTIONS, WRAPPERS, UnknownOperation, translate
from jaxmle.tracing.program import flatten

LANES = 3
EDGES = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 2, -2, 0.5, -0.5, 2.5, 1e-30, 1e30, -1e30, 800, -800, 3e9])
WHOLE_EDGES = np.array([0, 1, -1, 2, -7, 7, 31, 32, 64, 200, -(2**31), 2**31 - 1], np.int32)
rng = np.random.default_rng(0)


def floats(*shape, edges=0.0):
    return np.where(
        rng.random((LANES, *shape)) < edges, rng.choice(EDGES, (LANES, *shape)), rng.normal(size=(LANES, *shape))
    )


def labels(*shape, low=-8, high=12):
    return rng.integers(low, high, (LANES, *shape))


def pairs(values):
    """All pairs of the values, in another order in each lane."""
    grid = np.array(list(itertools.product(values, values)))
    return list(np.moveaxis([rng.permutation(grid) for _ in range(LANES)], -1, 0))


def definite(*shape):
    root = floats(*shape, shape[-1] + 3)
    return root @ root.mT


def each(names, *values):
    return [getattr(lax, name)(*values) for name in names.split() if hasattr(lax, name)]


def unary(x):
    names = """abs acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh cospi erf erf_inv erfc exp
    exp2 expm1 floor is_finite log log1p log2 logistic neg one_minus_square rsqrt sign sin sinh sinpi sqrt square
    stop_gradient tan tanh"""
    return [
        *each(names, x),
        *(lax.integer_pow(x, y) for y in (-3, -1, 0, 1, 2, 5)),
        *(lax.round(x, method) for method in lax.RoundingMethod),
        *(x.astype(kind) for kind in (bool, np.int8, np.int32, np.int64, np.uint32, np.float32)),
        lax.pow(x, x.dtype.type(0.5)),
    ]


def gamma_functions(x):
    away = jnp.where((x == jnp.round(x)) & ((x <= 0) | (x == np.inf)), np.nan, x)  # XLA's versions differ there.
    return lax.lgamma(x), lax.digamma(away), *(lax.polygamma(order, abs(away)) for order in (1.0, 2.0))


def own_functions(x):
    functions = [elementary.softplus, elementary.exp_remainder, elementary.log1p_ratio, elementary.expm1_ratio]
    functions += [elementary.log1mexp, special.lgamma, lambda x, order: special.stirling_error(abs(x), order)]
    return [function(x, order) for function in functions for order in range(4)]


def binary(x, y):
    polynomials = [lax.polynomial(x, [1.0, y, 2.0])] if hasattr(lax, "polynomial") else []
    return [
        *each("add atan2 div eq ge gt le lt max min mul ne pow rem sub", x, y),
        *each("fma fmuladd", x, y, 0.25),
        *polynomials,
        lax.clamp(-1.0, x, y),
        jnp.where(x < y, x, y),
        jax.jvp(lambda x: x * x, (x,), (y,)),
    ]


def whole(i, j):
    names = """add bitwise_and bitwise_or bitwise_xor div eq lt max min mul rem shift_left shift_right_arithmetic
    shift_right_logical sub"""
    unsigned, truths = [x.astype(np.uint32) for x in (i, j)], (i > 0, j > 0)
    return [
        *each(names, i, j),
        *each(names, *unsigned),
        *each("abs bitwise_not neg sign square", i),
        *each("bitwise_and bitwise_or bitwise_xor max min eq", *truths),
        ~truths[0],
        lax.integer_pow(i, 3),
        lax.pow(jnp.full(i.shape, -1.5), j % 5 - 2),
        lax.select_n(j % 3, i, j, i + j),
        lax.bitcast_convert_type(i.astype(float), np.int64),
        i.astype(np.int8),
    ]


def reductions(x, i):
    results = [lax.sort((x, i), 1, num_keys=1), lax.sort((i % 2, x), 0, num_keys=2), x.sum(), x[:0].sum(0)]
    for values, axis in itertools.product((x, i), (0, 1)):
        results += [f(values, axis) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin)]
        results += [f(values, axis, bool(axis)) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)]
    finite = jnp.where(x < np.inf, x, 0)
    return [*results, lax.cumlogsumexp(finite, 1), (x > 0).any(0), (x > -1).all(1), lax.reduce_max(x[:0], [0])]


def moves(x, y):
    return [
        x[1:, ::2, :1],
        x[::-1].T,
        lax.reshape(x, (6, 10), (2, 0, 1)),
        jnp.concatenate([x, y[None], jnp.ones((1, 4, 5))]),
        jnp.stack([y, x[0]], 1),
        jnp.unstack(x, axis=1),
        jnp.split(x, [1, 3], 2),
        jnp.tile(y, (2, 3)),
        lax.pad(x, y[0, 0], [(1, -1, 0), (-2, 2, 2), (0, 0, 1)]),
        lax.broadcasted_iota(np.int32, (2, 3, 4), 1),
        jnp.diagonal(y),
        jnp.tril(y),
    ]


def late_broadcasts(x, y):
    """A choice that all elements make alike returns one case as it is, whatever its shape."""
    chosen = jnp.where(x > -100, y[0], x)
    wide = lax.broadcast_in_dim(chosen, (2, 3, 5, 4), (1, 3)) * lax.broadcast_in_dim(y, (2, 3, 5, 4), (3,))
    return chosen, chosen.sum(0), wide, wide[1].sum(1), lax.broadcast_in_dim(y[:1] * 2, (3, 2), (0,)) + 1


def gathers(x, i, j):
    results = [lax.dynamic_slice(x, (i[0], j[0], 1), (2, 3, 1), allow_negative_indices=False)]
    for get in (partial(lambda place, mode: place.get(mode=mode), mode=mode) for mode in ("clip", "fill")):
        results += [get(x.at[i]), get(x.at[:, i]), get(x.at[i, :2, j]), get(x.at[i[:, None], j]), get(x.at[i[0]])]
    results += [
        x[i],
        x[i[:0]],
        jnp.take_along_axis(x[0], i[:4, None], 1),
        jnp.take(i, j),
        x.at[i].get(fill_value=7.0, mode="fill"),
    ]
    return [*results, jax.vmap(lambda a, b: lax.dynamic_slice(x, (a, 0, b), (2, 4, 3)))(i, j)]


def scatters(x, i, j, y):
    results = [lax.dynamic_update_slice(x, y[:2, :3, None], (i[0], j[0], 1))]
    for mode, name in itertools.product(("clip", "drop"), ("add", "subtract", "multiply", "min", "max")):
        results += [getattr(x.at[i, :, j], name)(y, mode=mode), getattr(x[0].T.at[i, :3], name)(y[:, :3], mode=mode)]
    results += [x.at[i[0]].set(1.0), x.at[:, j[0], 1:].set(y[:3]), x.at[:, :, 2].set(y[:3]), x[0, 0].at[i].add(1.0)]
    windows = lambda x: jax.vmap(lambda a, b: lax.dynamic_slice(x, (a, 0, b), (2, 4, 3)))(i, j)
    rows = lambda x: jnp.take_along_axis(x, i[:4, None], 1)
    return [*results, jax.grad(lambda x: (windows(x) ** 2).sum())(x), jax.grad(lambda x: rows(x).sum())(x[0])]


def products(a, b, v):
    subscripts = ["ijk,ikl->ijl", "ijk,lkm->jlmi", "ijk,ikl->lj", "ijk,ikj->i"]
    return [
        *(jnp.einsum(each, a, b) for each in subscripts),
        a @ v,
        v @ b,
        v @ v,
        lax.dot_general(v, a, (((), ()), ((), ()))),
        *(jnp.dot(kind, v) for kind in (v > 0, (9 * v).astype(int), v.astype(np.float32))),
        lax.dot_general(a[:, :, :0], b[:, :0], (((2,), (1,)), ((0,), (0,)))),
        (3 * a).astype(int) @ (3 * v).astype(int),
    ]


def factorizations(a, b):
    flags = ("left_side", "lower", "transpose_a", "unit_diagonal")
    options = [dict(zip(flags, each, strict=True)) for each in itertools.product([False, True], repeat=4)]
    values, vectors = jnp.linalg.eigh(a)
    return [
        jnp.linalg.cholesky(a),
        jnp.linalg.cholesky(a.at[0, 1, 1].set(-1.0)),
        *(lax.linalg.triangular_solve(a, b if own["left_side"] else b.mT, **own) for own in options),
        lax.linalg.lu(b),
        lax.linalg.lu(b.mT.at[..., 0].set(0.0)),
        jnp.linalg.solve(a, b),
        jnp.linalg.slogdet(a),
        linalg.cho_solve(linalg.cho_factor(a[0]), b[0]),
        values,
        abs(vectors),
        jnp.linalg.eigvalsh(a.at[0, 1, 0].set(np.nan)),
    ]


def loops(p, x, i):
    def step(carry, row):
        level, count, _ = carry
        level = jnp.where(row[0] > 5, 0.0, level * jnp.tanh(p) + jnp.exp(row))
        return (level, count + 1, row[1]), (level @ p + count, row * 2, p[0])

    def halve(state):
        return state[0] / 2, state[1] + p

    return [
        *(lax.scan(step, (p, 0, 1.0), x, reverse=reverse) for reverse in (False, True)),
        jax.hessian(lambda p: lax.scan(lambda c, row: (jnp.sin(c * p + row), c @ row), p, x)[1].sum())(p),
        lax.map(lambda row: row @ p, x),
        lax.fori_loop(0, 3, lambda k, total: total + x[k] * p, p),
        lax.while_loop(lambda state: state[0] > 1, halve, (abs(i[0]), x[0])),
        jax.vmap(lambda n: lax.while_loop(lambda state: state[0] > 1, halve, (abs(n), x[0])))(i),
        lax.switch(i[0].astype(int), [jnp.sin, jnp.cos, lambda p: x[0]], p),
        lax.cond(p[0] > 0, lambda: x.sum(), lambda: 1.0),
        jax.checkpoint(jax.nn.relu)(x),
    ]


WIDE = np.r_[EDGES, 3 * rng.normal(size=12)]
CASES = {
    "unary": (unary, [pairs(WIDE)[0][:, :200]]),
    "single precision": (unary, [floats(100).astype(np.float32)]),
    "gamma": (gamma_functions, [pairs(WIDE)[0][:, :200]]),
    "special": (own_functions, [np.c_[floats(60), 0.01 * floats(20), np.tile(EDGES[:11], (LANES, 1))]]),
    "binary": (binary, pairs(WIDE)),
    "whole": (whole, pairs(WHOLE_EDGES)),
    "reductions": (
        reductions,
        [np.where(labels(60, 5) > 9, rng.choice(EDGES[:8], (LANES, 60, 5)), floats(60, 5)), labels(60, 5)],
    ),
    "moves": (moves, [floats(3, 4, 5, edges=0.2), floats(4, 5, edges=0.2)]),
    "late broadcasts": (late_broadcasts, [floats(3, 4), floats(4)]),
    "gathers": (gathers, [floats(3, 4, 5, edges=0.2), labels(7), labels(7)]),
    "scatters": (scatters, [floats(3, 4, 5), labels(7), labels(7, low=-1, high=6), floats(7, 4, edges=0.05)]),
    "products": (products, [floats(3, 4, 4), floats(3, 4, 4), floats(4)]),
    "products with NaN": (lambda a, v: [a @ v, v @ a.T, a @ a.T], [floats(9, 4, edges=0.1), floats(4, edges=0.1)]),
    "factorizations": (factorizations, [definite(2, 11) / 14 + np.eye(11), floats(2, 11, 3)]),
    "loops": (loops, [floats(2), floats(7, 2), 1.0 * labels(4)]),
}


@cache
def traced(name):
    function, arguments = CASES[name]
    with jax.enable_x64():
        return jax.make_jaxpr(function)(*(x[0] for x in arguments))


@pytest.mark.parametrize("name", CASES)
def test_numpy_agrees_with_xla(name, monkeypatch):
    monkeypatch.setattr(plans, "LANE_NUMBERS", 12)  # So that a scan takes several stretches.
    closed, arguments = traced(name), CASES[name][1]
    tolerance = 1e-5 if name == "single precision" else 1e-9
    with jax.enable_x64(), np.errstate(all="ignore"):
        plan, reference = translate(closed), jax.jit(partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts))
        for varies, order in itertools.product(itertools.product([False, True], repeat=len(arguments)), "CK"):
            given = [
                np.array(np.moveaxis(x if flag else x[:1], 0, -1), order=order)
                for x, flag in zip(arguments, varies, strict=True)
            ]
            found = plan(*given)
            for lane in range(LANES if any(varies) else 1):
                expected = reference(*(x[lane * flag] for x, flag in zip(arguments, varies, strict=True)))
                for k, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                    ours = ours[..., lane % ours.shape[-1]]
                    assert (k, ours.shape, ours.dtype) == (k, theirs.shape, theirs.dtype)
                    if ours.dtype.kind == "f":
                        np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 1e3, err_msg=f"result {k}")
                    else:
                        np.testing.assert_array_equal(ours, theirs, err_msg=f"result {k}")


def test_every_operation_has_a_case():
    with jax.enable_x64():
        seen = {op.name for name in CASES for op in flatten(traced(name), WRAPPERS)[0].walk()}
    newer = {"cospi", "fma", "fmuladd", "log2", "one_minus_square", "polynomial", "sinpi", "stack", "unstack"}
    assert set(FUNCTIONS) - seen <= {"empty", "empty2"} | (newer if jax.__version_info__ < (0, 12, 2) else set())


@pytest.mark.parametrize(
    "function",
    [
        jnp.fft.rfft,
        lambda x: x.astype(jnp.bfloat16) + 1,
        lambda x: x.at[0].apply(jnp.sin),
        lambda x: lax.scan(lambda c, v: (lax.nextafter(c, v), c), x[0], x),
        lambda x: (jax.debug.print("{}", x), x)[1],
    ],
)
def test_what_is_not_known_is_left_to_xla(function):
    with pytest.raises(UnknownOperation):
        translate(jax.make_jaxpr(function)(np.ones(4, np.float32)))
