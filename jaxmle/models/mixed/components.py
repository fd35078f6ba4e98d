"""Standard deviations and correlations of random effects, by name, and how a summary shows them."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmle.formula.predictor import RandomTerm
from jaxmle.problem.messages import listing


class Component(NamedTuple):
    """Some variance parameters, along the last axis. `spread` is NaN for those on an edge."""

    names: list[str]
    values: np.ndarray
    spread: np.ndarray
    limits: tuple[float, float]


class TermCovariance(NamedTuple):
    """A random term's covariance, as a root with a row for each of the user's effects."""

    term: RandomTerm
    root: np.ndarray
    spread: np.ndarray

    @property
    def rank(self) -> np.ndarray:
        return (self.root != 0).any(axis=-2).sum(axis=-1)

    def components(self) -> tuple[Component, Component]:
        """The standard deviations and the correlations."""
        effects, group = self.term.design.names, self.term.group
        sd = np.linalg.norm(self.root, axis=-1)
        second, first = np.tril_indices(len(effects), -1)
        with np.errstate(all="ignore"):
            unit, change = (self.root / sd[..., None])[..., None, :, :], self.spread / sd[..., None, :, None]
            growth = (change * unit).sum(axis=-1)
            turn = (change - growth[..., None] * unit) @ unit.mT
        cor = (unit @ unit.mT)[..., 0, first, second]
        is_edge = (self.rank[..., None] == 1) | (np.abs(cor) >= 1)
        cor_spread = np.where(is_edge[..., None, :], np.nan, (turn + turn.mT)[..., first, second])
        pairs = [f"cor({effects[a]},{effects[b]}|{group})" for a, b in zip(first, second, strict=True)]
        return (
            Component([f"sd({effect}|{group})" for effect in effects], sd, growth * sd[..., None, :], (0.0, np.inf)),
            Component(pairs, np.where(is_edge, np.sign(cor), cor), cor_spread, (-1.0, 1.0)),
        )


def by_kind(terms: list[TermCovariance]) -> OrderedDict[str, OrderedDict[str, Component]]:
    """The standard deviations, `sd`, and any correlations, `cor`, by grouping factor."""
    result: OrderedDict[str, OrderedDict[str, Component]] = OrderedDict()
    for group in dict.fromkeys(own.term.group for own in terms):
        kinds = zip(*(own.components() for own in terms if own.term.group == group), strict=True)
        for kind, parts in zip(("sd", "cor"), kinds, strict=True):
            lists, values, spreads, limits = zip(*parts, strict=True)
            if names := [name for part in lists for name in part]:
                joined = Component(names, np.concatenate(values, -1), np.concatenate(spreads, -1), limits[0])
                result.setdefault(kind, OrderedDict())[group] = joined
    return result


def group_covariance(terms: list[TermCovariance], group: str) -> np.ndarray:
    """Of all the effects of one level."""
    roots = [own.root for own in terms if own.term.group == group]
    width, first = sum(root.shape[-1] for root in roots), 0
    cov = np.zeros((*roots[0].shape[:-2], width, width))
    for root in roots:
        span = slice(first, first := first + root.shape[-1])
        cov[..., span, span] = root @ root.mT
    return cov


def variance_table(terms: list[TermCovariance], sigma: float | None) -> pd.DataFrame:
    """As lme4 prints them: a row per effect, with its correlations with the term's earlier effects."""
    labels, rows, last = [], [], None
    for own in terms:
        sd, cor = own.components()
        for k, effect in enumerate(own.term.design.names):
            is_first, last = own.term.group != last, own.term.group
            labels.append(own.term.group * is_first)
            earlier = cor.values[k * (k - 1) // 2 :][:k]
            shown = " ".join(f"{value:5.2f}" if np.isfinite(value) else "    ." for value in earlier)
            rows.append([len(own.term.levels) if is_first else "", effect, sd.values[k] ** 2, sd.values[k], shown])
    if sigma is not None:
        labels.append("Residual")
        rows.append(["", "", sigma**2, sigma, ""])
    table = pd.DataFrame(rows, labels, ["levels", "effect", "variance", "sd", "correlation"])
    table["correlation"] = table["correlation"].str.ljust(table["correlation"].str.len().max())
    return table.loc[:, (table != "").any()]


def singularity(own: TermCovariance) -> str | None:
    sd, cor = own.components()
    if own.rank == len(sd.names):
        return None
    pairs = zip(
        [*sd.names, *cor.names], [*sd.values, *cor.values], [*(sd.values == 0), *(abs(cor.values) == 1)], strict=True
    )
    edges = listing([f"{name} = {value:g}" for name, value, is_edge in pairs if is_edge])
    what = edges or f"the covariance for {own.term.group} has rank {own.rank} of {len(sd.names)}"
    return f"Singular fit: {what}. The standard errors are conditional on that."
