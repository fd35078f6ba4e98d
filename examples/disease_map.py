"""Smooth the rates of a disease over 900 areas by Leroux's model, and draw the map. The data are simulated."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import poisson
from scipy import sparse, spatial

import jaxmle

rng = np.random.default_rng(0)
centres, expected = rng.random((900, 2)), rng.gamma(2, 3, 900)
risk = np.exp(0.5 * np.sin(7 * centres[:, 0]) * np.cos(5 * centres[:, 1]))
data = {"cases": rng.poisson(expected * risk), "expected": expected}

starts, neighbours = spatial.Delaunay(centres).vertex_neighbor_vertices
adjacency = sparse.csr_array((np.ones(len(neighbours)), neighbours, starts))
field = jaxmle.gmrf([sparse.csgraph.laplacian(adjacency), sparse.eye_array(900)])


def joint(p, d):
    rows = poisson.logpmf(d["cases"], d["expected"] * jnp.exp(p["level"] + p["u"]))
    return rows.sum() + field.logpdf(p["u"], jnp.stack([p["spatial"], 1 - p["spatial"]]) / p["sd"] ** 2)


init = {
    "level": 0.0,
    "sd": jaxmle.positive(0.5),
    "spatial": jaxmle.bounded(0.5, 0, 1),
    "u": jaxmle.latent(np.zeros(900)),
}
fit = jaxmle.fit(joint, init, data)
risks = fit.derive(lambda p: p["level"] + p["u"])
print(fit.summary(), end="\n\n")
maps = {"cases over expected": data["cases"] / expected, "smoothed": np.exp(risks["estimate"].to_numpy())}
print(*(f"{name}: off by {np.std(values - risk):.2f}" for name, values in maps.items()), sep="\n")
print(f"{(risks['lower'] > 0).sum()} areas have a clearly raised risk.")

area = spatial.KDTree(centres).query(np.moveaxis(np.mgrid[0:1:400j, 0:1:400j], 0, -1))[1]
figure, axes = plt.subplots(1, 2, figsize=(8, 3.6), layout="constrained")
for ax, (name, values) in zip(axes, maps.items(), strict=True):
    image = ax.imshow(values[area.T], cmap="RdBu_r", vmin=0, vmax=2, origin="lower")
    ax.set(title=name, xticks=[], yticks=[])
figure.colorbar(image, label="relative risk")
figure.savefig("disease_map.png", dpi=90)
plt.close(figure)
