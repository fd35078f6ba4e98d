"""How much of each of 200 traits is inherited? One kinship matrix serves them all. The data are simulated."""

import numpy as np
import pandas as pd

import jaxmle

rng = np.random.default_rng(0)
families = np.repeat(rng.normal(size=(100, 2000)), 5, axis=0)
markers = (families + rng.normal(size=families.shape)) / np.sqrt(2 * 2000)
traits = np.sqrt(0.4) * rng.normal(size=(200, 2000)) @ markers.T + np.sqrt(0.6) * rng.normal(size=(200, 500))

model = jaxmle.lmm(
    "~ (1 | animal)", {"animal": np.arange(500)}, known_cov={"animal": pd.DataFrame(markers @ markers.T)}
)
shares = model.fit_many(traits).derive(lambda p: 1 / (1 + (p["sigma"] / p["sd(Intercept|animal)"]) ** 2))
print(f"The heritability averages {shares['estimate'].mean():.2f}, with a spread of {shares['estimate'].std():.2f}")
print(f"and a typical standard error of {shares['stderr'].median():.2f}.")
