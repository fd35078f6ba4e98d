"""What any mixed model can say about its groups, once it has their effects' conditional distribution."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.predictor import read_new_rows
from jaxmle.inference.sandwich import read_clusters
from jaxmle.models.linear import combine_errors
from jaxmle.models.mixed.effects import Conditional
from jaxmle.models.mixed.factors import Factor, group_terms, parents


class Groups:
    """`model` has a `frame` and `factors`."""

    model: Any

    @cached_property
    def roots(self) -> dict[str, np.ndarray]:
        """For each factor, a square root of the covariance of a level's effects."""
        raise NotImplementedError

    @cached_property
    def conditional(self) -> Conditional:
        raise NotImplementedError

    @property
    def _is_known(self) -> bool:
        raise NotImplementedError

    def effect_errors(self) -> dict[str, pd.DataFrame]:
        return self._tables(lambda: np.sqrt(self.conditional.variance(self._to_user.T)))

    def with_new_effects(self, responses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Add, in place, another draw of all the effects to each row."""
        count = len(responses)
        for name, factor in self.model.factors.items():
            effects = self.roots[name] @ rng.standard_normal((count, factor.width, factor.count))
            responses += effects.reshape(count, -1) @ factor.spread(factor.columns())
        return responses

    def error_variance(self, fixed: np.ndarray, factors: Mapping[str, Factor], cov: np.ndarray) -> np.ndarray:
        """Of the prediction's error. A fitted group's effects offset part of the coefficients' error."""
        total = np.zeros(len(fixed))
        for name, factor in factors.items():
            total += np.where(factor.codes < 0, np.square(self.roots[name].T @ factor.columns()).sum(axis=0), 0.0)
        if any((factor.codes >= 0).any() for factor in factors.values()):
            rows = self.conditional.design(factors)
            fixed = fixed - rows.T @ self.conditional.modes(self.model.frame.mean.fixed.matrix)
            total += self.conditional.variance(rows)
        return total + combine_errors(fixed, cov) ** 2

    def new_groups(self, data: Any) -> dict[str, Factor]:
        """The random terms for rows that each come from a new group, and so need no grouping column."""
        terms = list(self.model.frame.mean.random)
        if data is not None and terms:
            syntax = self.model.frame.mean.syntax
            variables = [*syntax.variables(False), *(v for term in syntax.random for part in term.terms for v in part)]
            values = read_new_rows(data, variables)
            terms = [replace(term, design=term.design.at(values, values.kept)) for term in terms]
        return group_terms([replace(term, codes=np.full(len(term.design.matrix), -1)) for term in terms])

    @cached_property
    def _to_user(self) -> sparse.csr_array:
        return self.conditional.per_level(
            {name: linalg.block_diag(*(t.design.transform for t in f.terms)) for name, f in self.model.factors.items()}
        )

    def _tables(self, compute: Any) -> dict[str, pd.DataFrame]:
        values = self.conditional.effects(compute()) if self.model.factors and self._is_known else {}
        return {
            name: pd.DataFrame(values.get(name, np.nan), factor.terms[0].levels, factor.effects)
            for name, factor in self.model.factors.items()
        }


def independent_clusters(frame: ModelFrame, factors: list[Factor], cluster: Any) -> np.ndarray | None:
    """The codes of the given clusters, or of the outermost factor. None if the rows are independent."""
    if cluster is None and not factors:
        return None
    named = {factor.name: factor for factor in factors}
    if cluster is None or (isinstance(cluster, str) and cluster in named):
        outer = min(factors, key=lambda factor: factor.count) if cluster is None else named[cluster]
    else:
        codes = read_clusters(cluster, frame.nrows)
        outer = Factor("cluster", codes, codes.max() + 1, ())
    for factor in factors:
        if not np.array_equal(parents(factor, outer)[factor.codes], outer.codes):
            raise ValueError(
                f"Clusters must be independent, but levels of {factor.name!r} span several levels of {outer.name!r}. "
                "Pass clusters that hold whole levels of every grouping factor, or use a parametric bootstrap."
            )
    return outer.codes
