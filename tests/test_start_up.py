"""What the first fit in a process does not wait for, and what importing leaves as it was."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from likelihoods import compilations

import jaxmle


def test_first_fits_need_no_devices_and_few_of_scipys_modules():
    code = """
import gc, sys, jax, numpy as np, scipy.sparse
before = set(sys.modules)
import jaxmle
jax.local_devices = None
rng = np.random.default_rng(0)
x, g = rng.normal(size=40_000), np.arange(40_000) % 50
jaxmle.fit(lambda b, x: -(x - b) ** 2, 0.0, x).table()
data = {"x": x, "g": g, "y": rng.poisson(np.exp(0.3 * x + rng.normal(0, 0.3, 50)[g]))}
jaxmle.lmm("y ~ x + (1 | g)", data).fit().table()
jaxmle.glmm("y ~ x + (1 | g)", data, "poisson").fit().table()
slow = {"formulaic", "scipy.optimize", "scipy.stats", "scipy.interpolate", "scipy.sparse.linalg"}
print(gc.isenabled(), "lmm" in vars(jaxmle), *slow & (set(sys.modules) - before))
"""
    assert subprocess.check_output([sys.executable, "-c", code], encoding="utf-8").split() == ["True", "True"]


def test_what_a_program_has_frozen_or_disabled_stays_so():
    code = "import gc; gc.freeze(); import jaxmle; gc.disable(); jaxmle.compare; "
    code += "print(gc.get_freeze_count() > 0, gc.isenabled())"
    assert subprocess.check_output([sys.executable, "-c", code], encoding="utf-8").split() == ["True", "False"]


@pytest.mark.parametrize("tier", [None], indirect=True)
def test_thousands_of_small_regressions_are_not_compiled(tier):
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(6000, 210, 5)), "y": rng.integers(2, size=(6000, 210)) * 1.0}
    loglik = lambda b, d: d["y"] * (eta := d["X"] @ b) - jnp.logaddexp(0.0, eta)
    with compilations() as compiled:
        assert jaxmle.fit_many(loglik, np.zeros(5), data).converged.all()
    assert not compiled
