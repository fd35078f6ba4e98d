"""Many latents climb by rough modes and few Hessians, to the maximum that exact steps reach."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose

import jaxmle
from jaxmle.objective.joint import Joint
from jaxmle.policy import using_policy


def joint(p, y):
    return poisson.logpmf(y, jnp.exp(p["mu"] + p["u"][:, None])).sum() + norm.logpdf(p["u"], 0, p["tau"]).sum()


@pytest.mark.parametrize(("spread", "nodes"), [(0.6, 1), (0.0, 1), (1.0, 3)])
def test_a_head_start_changes_no_answer_and_spares_hessians(spread, nodes, monkeypatch):
    rng, bends, bend = np.random.default_rng(1), [], Joint.bend
    y = rng.poisson(np.exp(1 + spread * rng.normal(size=(300, 1))), (300, 4)) if spread else np.full((300, 4), 3)
    init = {"mu": 0.0, "tau": jaxmle.positive(1.0), "u": jaxmle.latent(np.zeros(300))}
    monkeypatch.setattr(Joint, "bend", lambda *given: bends.append(1) or bend(*given))
    exact = jaxmle.fit(joint, init, y, quadrature=nodes)
    of_exact = len(bends)
    with using_policy(laplace_head_start=0, side_by_side=1000):
        quick = jaxmle.fit(joint, init, y, quadrature=nodes)
    assert quick.status == exact.status == ("interior" if spread else "boundary")
    assert_allclose(quick.loglik, exact.loglik, rtol=1e-9)
    assert_allclose(quick.params["u"], exact.params["u"], atol=1e-5)
    assert_allclose(quick.stderr["mu"], exact.stderr["mu"], rtol=1e-4)
    assert not spread or len(bends) - of_exact < of_exact
