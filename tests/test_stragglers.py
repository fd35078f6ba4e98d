"""The last few members of a batch do not pay for the lanes of all the others."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from jaxmle.policy import using_policy
from jaxmle.tracing.batch import FEW_LANES, Batch
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.xla import Executable


def squares(centre, rows):
    return jnp.sum((rows - centre) ** 2)


def test_a_few_members_get_a_narrow_program(monkeypatch):
    rows, widths, call = np.random.default_rng(0).normal(size=(300, 5)), [], Executable.__call__
    monkeypatch.setattr(Executable, "__call__", lambda self, *a: widths.append(len(a[-1])) or call(self, *a))
    with double_precision(), using_policy(program_cost=-1, operation_cost=0):
        batch = Batch(compiled(squares), rows, True)
        for members in (np.arange(300), np.array([7, 250]), np.arange(20), np.arange(300)):
            assert_allclose(batch(members, 1.0 * members), np.square(rows[members] - members[:, None]).sum(1))
    assert widths[1:4] == [FEW_LANES] * 3
    assert widths[0] == widths[4] >= 300
