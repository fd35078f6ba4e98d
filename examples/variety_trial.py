"""Which lines of wheat yield best, and at which sites? A simulated trial at eight sites, by REML."""

import numpy as np
import pandas as pd

import jaxmle

# Each site grows about three quarters of 60 lines, in two plots. The last three sites are dry, and rank them otherwise.
rng, sites = np.random.default_rng(1), list("ABCDEFGH")
loadings = np.array([[0.6, 0.5, 0.7, 0.5, 0.6, 0.4, 0.3, 0.4], [0.0, -0.1, 0.1, -0.2, 0.0, 0.5, 0.6, 0.4]])
true = pd.DataFrame(rng.normal(size=(60, 2)) @ loadings + rng.normal(0, 0.25, (60, 8)), columns=sites)
cells = true.rename_axis(index="line", columns="site").stack().rename("effect").reset_index()
trial = pd.concat([cells.sample(frac=0.75, random_state=1)] * 2, ignore_index=True)
trial["tonnes"] = rng.normal(np.where(trial["site"] > "E", 4, 6) + trial["effect"], 0.3)

terms = {"alike": "(1 | line) + (1 | line:site)"} | {f"fa{k}": f"fa(site | line, rank={k})" for k in (1, 2, 3)}
fits = {name: jaxmle.lmm(f"tonnes ~ site + {term}", trial).fit() for name, term in terms.items()}
aic = pd.Series({name: fit.aic for name, fit in fits.items()})
print("AIC:", aic.round(1).to_string(), f"The least is that of {aic.idxmin()}.", sep="\n", end="\n\n")

fit = fits[aic.idxmin()]
cov = fit.random_cov["line"]
sd = np.sqrt(np.diag(cov))
print("The genetic correlations between sites:", (cov / sd / sd[:, None]).round(2), sep="\n", end="\n\n")

# Every line has a prediction at every site, including those that did not grow it.
effects = fit.random_effects["line"]
print("The best line at each site:", effects.idxmax().to_dict())
is_grown = pd.crosstab(trial["line"], trial["site"]).reindex_like(true).fillna(0).to_numpy() > 0
accuracy = np.corrcoef(effects.to_numpy()[~is_grown], true.to_numpy()[~is_grown])[0, 1]
print(f"Where a line was not grown, its prediction and its true effect correlate by {accuracy:.2f}.")
