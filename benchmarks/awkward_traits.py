"""Count false failures, lower maxima and coverage for correlated predictors and for traits with a kinship.

awkward_traits.py [COUNT]
"""

import sys
import warnings
from collections import Counter

import numpy as np
import pandas as pd
from jax.scipy.stats import norm
from scipy import linalg, optimize

import jaxmle


def awkward_root(rng, size):
    """The root of a covariance that may be singular, have a variance of zero, or be zero altogether."""
    root = rng.normal(size=(size, size)) / size**0.5 + 0.5 * np.eye(size)
    root[:, rng.choice([1, size, size]) :] = 0
    root[0] *= rng.choice([0, 1, 1, 1])
    return root * rng.choice([0, 0.4, 1, 1, 1])


def dense_maximum(y, X, terms, rng):
    """The highest restricted log-likelihood, from a few starts, of V = sum of (Z L L' Z') * K over the terms (Z, K)."""
    spans = np.cumsum([0, *(Z.shape[1] ** 2 for Z, _ in terms)])

    def deviance(z):
        halves = [Z @ z[a:b].reshape(Z.shape[1], -1) for (Z, _), a, b in zip(terms, spans, spans[1:], strict=False)]
        try:
            root = np.linalg.cholesky(sum(half @ half.T * K for half, (_, K) in zip(halves, terms, strict=True)))
        except np.linalg.LinAlgError:
            return 1e10, 0 * z
        inverse = linalg.cho_solve((root, True), np.eye(len(y)))
        F = X.T @ inverse @ X
        P = inverse - inverse @ X @ np.linalg.solve(F, X.T @ inverse)
        slope = 2 * (P - np.outer(P @ y, P @ y))
        gradient = [(Z.T @ (slope * K) @ half).ravel() for half, (Z, K) in zip(halves, terms, strict=True)]
        return 2 * np.log(root.diagonal()).sum() + np.linalg.slogdet(F)[1] + y @ P @ y, np.concatenate(gradient)

    least = min(optimize.minimize(deviance, rng.normal(size=spans[-1]), jac=True).fun for _ in range(3))
    return -(least + (len(y) - X.shape[1]) * np.log(2 * np.pi)) / 2


def traits(rng):
    """Two or three traits in any units, of uneven families, with records missing and a kinship that may be singular."""
    count, size = rng.choice([30, 60]), rng.choice([2, 2, 3])
    family = rng.geometric(0.15, count)
    markers = rng.normal(size=(count, rng.choice([20, 100])))
    markers = (markers + 1.2 * rng.normal(size=(family.max() + 1, markers.shape[1]))[family]) / markers.shape[1] ** 0.5
    K, units = markers @ markers.T / 2, 10.0 ** rng.choice([0, 0, 0, -2, 3], size)
    effects = markers @ rng.normal(size=(markers.shape[1], size)) @ awkward_root(rng, size).T / 2**0.5
    values = effects + rng.normal(size=(count, size)) @ (np.eye(size) + rng.choice([0, 0.7]))
    animal, trait = np.divmod(np.flatnonzero(rng.random(values.size) < rng.choice([1, 0.9, 0.7])), size)
    y, Z = values[animal, trait], np.eye(size)[trait]
    data = pd.DataFrame({"animal": animal, "trait": trait, "y": y * units[trait]})
    highest = dense_maximum(y, Z, [(Z, K[np.ix_(animal, animal)]), (Z, animal[:, None] == animal)], rng)
    options = {"residual": "us(trait | animal)", "known_cov": {"animal": pd.DataFrame(K)}}
    model = jaxmle.lmm("y ~ 0 + C(trait) + us(trait | animal)", data, **options)
    return model.fit, highest - np.log(units[trait]).sum() + np.log(units).sum(), effects * units


def joined_line(rng):
    """A line whose intercept and slope are two predictors with a tag, in few and uneven groups."""
    g = np.repeat(np.arange(count := rng.choice([6, 20])), rng.geometric(0.3, count) + 1)
    x, unit = rng.normal(rng.choice([0, 2]), size=len(g)), rng.choice([1, 1, 1e3])
    effects, Z = rng.normal(size=(count, 2)) @ awkward_root(rng, 2).T, np.column_stack([np.ones(len(g)), x])
    y = rng.normal((Z * effects[g]).sum(1), 0.5)
    highest = dense_maximum(y, Z, [(Z, g[:, None] == g), (Z[:, :1], np.eye(len(g)))], rng) - np.log(unit)
    init = dict.fromkeys("ab", jaxmle.predictor("~ (1 | p | g)")) | {"sigma": jaxmle.positive(1.0)}
    data = pd.DataFrame({"g": g, "x": x * unit, "y": y})
    return lambda: jaxmle.fit(line, init, data, reml=["a", "b"]), highest, effects / [1, unit]


def line(p, d):
    return norm.logpdf(d["y"], p["a"] + p["b"] * d["x"], p["sigma"])


def main(count):
    warnings.simplefilter("ignore")
    for make in (traits, joined_line):
        counts, coefficients, groups = Counter(), [], []
        for seed in range(count):
            fit, highest, effects = make(np.random.default_rng(seed))
            try:
                fit = fit()
            except jaxmle.FitError as error:
                counts["failed"] += 1
                print(make.__name__, seed, f"{highest - error.fit.loglik:.3g} below:", str(error)[:150])
                continue
            counts[str(fit.status)] += 1
            if fit.loglik < highest - 1e-3:
                counts["lower"] += 1
                print(make.__name__, seed, f"{highest - fit.loglik:.3g} below")
            table, (by_group,) = fit.table().loc[fit.coef.index], fit.group_coefficients().values()
            coefficients += list((table["lower"] < 0) & (table["upper"] > 0))
            groups.append(((by_group["lower"] <= effects.ravel()) & (effects.ravel() <= by_group["upper"])).mean())
        print(make.__name__, dict(counts), f"95% intervals cover {np.mean(coefficients):.3f} of coefficients, and")
        print(f"{np.mean(groups):.3f} of groups' coefficients")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
