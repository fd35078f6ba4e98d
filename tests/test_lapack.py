"""Batches of factorizations give NumPy's answers, and LAPACK never gets one that can hang it."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxmle.tracing import lapack
from jaxmle.tracing.program import flatten
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.xla import jitted, nested

A, B = np.random.default_rng(0).normal(size=(2, 5, 21, 3, 3))
POSITIVE = A @ A.mT + np.eye(3)


@pytest.mark.parametrize("unit_diagonal", [False, True])
def test_triangular_systems(unit_diagonal):
    names = ("left_side", "lower", "transpose_a")
    cases = [dict(zip(names, flags, strict=True)) for flags in itertools.product([False, True], repeat=3)]

    def solve_all(a, b):
        return [jax.lax.linalg.triangular_solve(a, b, unit_diagonal=unit_diagonal, **case) for case in cases]

    with double_precision():
        solutions = jitted(solve_all)(POSITIVE, B)
    for case, x in zip(cases, map(np.asarray, solutions), strict=True):
        a = (np.tril if case["lower"] else np.triu)(POSITIVE)
        a = np.where(np.eye(3) * unit_diagonal, 1, a.mT if case["transpose_a"] else a)
        assert_allclose(a @ x if case["left_side"] else x @ a, B, atol=1e-11)


def test_wide_batches_are_cut_wherever_they_are(monkeypatch):
    monkeypatch.setattr(lapack, "SERIAL_WORK", 1000)

    def factor(a):
        both = lambda _, __: (None, (jnp.linalg.cholesky(a), jnp.linalg.solve(a, B), jnp.linalg.eigvalsh(a)))
        return jax.lax.scan(both, None, length=1)[1]

    with double_precision():
        results, closed = jitted(factor)(POSITIVE), jax.make_jaxpr(nested(factor))(POSITIVE)
    expected = np.linalg.cholesky(POSITIVE), np.linalg.solve(POSITIVE, B), np.linalg.eigvalsh(POSITIVE)
    for ours, theirs in zip(results, expected, strict=True):
        assert_allclose(ours[0], theirs, atol=1e-12)
    programs = [body for op in flatten(closed)[0].walk() for body in op.bodies]
    shapes = [p.slots[op.inputs[0]].shape for p in programs for op in p.ops if op.name in ("cholesky", "lu", "eigh")]
    assert len(shapes) >= 3 and max(map(math.prod, shapes)) * 3 < 1000
