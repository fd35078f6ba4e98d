"""An item-response model. Five answers say little of a person, so Laplace's method needs quadrature's help."""

import jax
import numpy as np
from jax.scipy.stats import norm

import jaxmle

rng = np.random.default_rng(0)
difficulty, discrimination = np.linspace(-1, 1, 5), 1.5
correct = rng.logistic(size=(2000, 5)) < discrimination * (rng.normal(size=(2000, 1)) - difficulty)


def joint(p, correct):
    log_odds = p["discrimination"] * (p["ability"][:, None] - p["difficulty"])
    return jax.nn.log_sigmoid((2 * correct - 1) * log_odds).sum() + norm.logpdf(p["ability"]).sum()


init = {"difficulty": np.zeros(5), "discrimination": jaxmle.positive(1.0), "ability": jaxmle.latent(np.zeros(2000))}
for nodes in (1, 15):
    fit = jaxmle.fit(joint, init, correct.astype(float), quadrature=nodes)
    print(f"quadrature={nodes}: discrimination {fit.params['discrimination']:.3f}, loglik {fit.loglik:.2f}")
print(f"The first person's ability is {fit.params['ability'][0]:.2f}, give or take {fit.stderr['ability'][0]:.2f}.")
