"""Which of 5,000 markers affect a trait, in families from two populations? The data are simulated.

The populations differ in the trait and in their allele frequencies, so least squares finds markers everywhere. A mixed
model with the kinship leaves the three that act. The plot is saved as genome_scan.png in the current folder.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxmle

rng = np.random.default_rng(0)
family, chromosome = np.arange(600) // 4, np.arange(5000) // 500
frequencies = (rng.uniform(0.2, 0.8, (5000, 1)) + rng.normal(0, 0.07, (5000, 2))).clip(0.05, 0.95)
parents = rng.binomial(2, frequencies[:, np.arange(150) % 2], (2, 5000, 150))
markers = rng.binomial(1, parents[:, :, family] / 2).sum(0).astype(np.int8)  # a row for each marker

standardized = (markers - markers.mean(1, keepdims=True)) / markers.std(1, keepdims=True)
kinship = pd.DataFrame(standardized.T @ standardized / len(markers))
trait = 0.3 * standardized[[700, 2300, 4100]].sum(0) + rng.normal(0, 0.008, 5000) @ standardized + 0.8 * (family % 2)
people = pd.DataFrame({"trait": trait + rng.normal(0, 0.7, 600), "snp": markers[0], "person": np.arange(600)})

models = {
    "Least squares": jaxmle.lmm("trait ~ snp", people),
    "With the kinship": jaxmle.lmm("trait ~ snp + (1 | person)", people, known_cov={"person": kinship}),
}
figure, axes = plt.subplots(2, 1, figsize=(8, 4.5), sharex=True, sharey=True, layout="constrained")
for ax, (name, model) in zip(axes, models.items(), strict=True):
    pvalues = model.fit_many(columns={"snp": markers}).table().xs("snp", level="name")["pvalue"]
    found = np.flatnonzero(pvalues < 0.05 / len(markers))
    print(f"{name}: {len(found)} markers pass Bonferroni's threshold, first {found[:3].tolist()}")
    ax.scatter(pvalues.index, -np.log10(pvalues), s=5, c=np.where(chromosome % 2, "C0", "0.4"))
    ax.axhline(-np.log10(0.05 / len(markers)), color="C3", linewidth=0.8)
    ax.set(title=name, ylabel="-log10 p")
axes[1].set(xlabel="chromosome", xticks=250 + 500 * np.arange(10), xticklabels=np.arange(1, 11))
figure.savefig("genome_scan.png", dpi=90)
