"""Several traits of related animals, and effects that are correlated across predictors."""

import numpy as np
import pandas as pd
from harness import Result, agree, timed, workload
from scipy import sparse

TRAITS, ANIMALS = 4, 2000
GENETIC = 0.6 * np.eye(TRAITS) + 0.4


def fitted_traits(rng, root, share, **known):
    """Time a fit to traits whose kinship has this `root`, of which a `share` is recorded; and check its variances."""
    import jaxmle

    values = root @ rng.normal(size=(root.shape[1], TRAITS)) @ np.linalg.cholesky(GENETIC).T
    values += rng.multivariate_normal(np.arange(TRAITS), 1.2 * np.eye(TRAITS) - 0.2, len(root))
    animal, trait = np.divmod(np.arange(values.size), TRAITS)
    table = pd.DataFrame({"animal": animal, "trait": np.array(list("abcd"))[trait], "y": values.ravel()})
    table = table.assign(age=rng.normal(size=len(root))[animal]).sample(frac=share, random_state=0)
    formula, residual = "y ~ trait * age + us(trait | animal)", "us(trait | animal)"
    fit, first, warm = timed(lambda: jaxmle.lmm(formula, table, residual=residual, **known).fit(), repeats=1)
    agree(fit.params["sd"]["animal"], 1.0, fit.stderr["sd"]["animal"], within=4)
    return first, warm


def genomic(share):
    """With a kinship from the markers of 100 families, beside its one eigendecomposition."""
    rng = np.random.default_rng(0)
    markers = rng.normal(size=(ANIMALS, 3000)) + rng.normal(size=(100, 3000))[np.arange(ANIMALS) % 100]
    markers = (markers - markers.mean(0)) / 6000**0.5
    kinship = markers @ markers.T
    first, warm = fitted_traits(rng, markers, share, known_cov={"animal": pd.DataFrame(kinship)})
    return Result(first, warm, "numpy eigh", timed(lambda: np.linalg.eigh(kinship), repeats=0)[1])


@workload
def four_traits():
    """Four traits of 2,000 animals with a dense kinship."""
    return genomic(1.0)


@workload
def four_traits_gaps():
    """The same with a tenth of the records missing."""
    return genomic(0.9)


@workload
def four_traits_pedigree():
    """The same with a pedigree's sparse inverse: five generations, each from 20 sires and 200 dams."""
    rng, size = np.random.default_rng(0), ANIMALS // 5
    young = np.arange(size, ANIMALS)
    parents = (young // size - 1) * size + np.stack([rng.integers(20, size=len(young)), 200 + young % 200])
    inherited = sparse.coo_array((np.full(parents.size, 0.5), (np.tile(young, 2), parents.ravel())), (ANIMALS,) * 2)
    whitening = sparse.diags_array(np.where(np.arange(ANIMALS) < size, 1, 2**0.5)) @ (
        sparse.eye_array(ANIMALS) - inherited
    )
    known = {"animal": (whitening.T @ whitening, np.arange(ANIMALS))}
    return Result(*fitted_traits(rng, np.linalg.inv(whitening.toarray()), 0.9, known_precision=known))


@workload
def correlated_curves():
    """A nonlinear mixed model of 500 subjects, whose three parameters are correlated."""
    import jax.numpy as jnp
    from jax.scipy.stats import norm

    import jaxmle

    rng, subject, time = np.random.default_rng(0), np.repeat(np.arange(500), 10), np.tile(np.arange(10.0), 500)
    truth = {"top": 5.0, "middle": 4.0, "log_rate": 0.0}
    values = rng.multivariate_normal(list(truth.values()), 0.05 * np.eye(3) + 0.04, 500)[subject]
    curve = lambda p, time, xp: p["top"] / (1 + xp.exp(xp.exp(p["log_rate"]) * (p["middle"] - time)))
    y = rng.normal(curve(dict(zip(truth, values.T, strict=True)), time, np), 0.2)
    init = {name: jaxmle.predictor("~ (1 | a | subject)", value + 0.3) for name, value in truth.items()}
    loglik = lambda p, d: norm.logpdf(d["y"], curve(p, d["time"], jnp), p["sigma"])
    table = pd.DataFrame({"subject": subject, "time": time, "y": y})
    fit, first, warm = timed(lambda: jaxmle.fit(loglik, init | {"sigma": jaxmle.positive(0.5)}, table), repeats=1)
    agree(fit.coef, list(truth.values()), fit.table()["stderr"][fit.coef.index], within=4)
    return Result(first, warm)
