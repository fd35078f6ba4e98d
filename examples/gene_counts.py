"""Which of 2,000 genes respond to a treatment? A negative binomial test of each, with false discovery control."""

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

import jaxmle

# Forty libraries of unequal size. The first 200 genes change threefold, and many genes are barely expressed.
rng = np.random.default_rng(0)
samples = pd.DataFrame({"treated": np.repeat([0, 1], 20), "library": rng.uniform(0.5, 2, 40)})
fold = np.concatenate([rng.choice([1 / 3, 3], 200), np.ones(1800)])
means = rng.lognormal(2, 3, (2000, 1)) * fold[:, None] ** samples["treated"].to_numpy() * samples["library"].to_numpy()
counts = pd.DataFrame(rng.negative_binomial(5, 5 / (5 + means)), index=[f"gene{k}" for k in range(2000)])

# Genes with no counts, in one group or in both, have no finite estimate. Warnings count them.
null = jaxmle.glm("~ 1 + offset(log(library))", samples, "negative_binomial").fit_many(counts)
full = jaxmle.glm("~ treated + offset(log(library))", samples, "negative_binomial").fit_many(counts)
print(full.summary(), end="\n\n")

# Unlike a Wald test, the likelihood ratio also tests a gene that is silent in one group only.
genes = pd.DataFrame({"mean": counts.mean(axis=1), "log2 fold": full.coef["treated"] / np.log(2), "true fold": fold})
genes["pvalue"] = jaxmle.compare(null, full)["pvalue"]
genes = genes.dropna(subset="pvalue")
genes["adjusted"] = false_discovery_control(genes["pvalue"])
print(genes.nsmallest(5, "adjusted"), end="\n\n")

found = genes[genes["adjusted"] < 0.05]
print(f"Of {len(genes):,} genes tested, {len(found)} have an adjusted p-value below 0.05.")
print(f"{(found['true fold'] == 1).sum()} of those are false discoveries.")
