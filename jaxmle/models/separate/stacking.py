"""Ask each of many fits for a table, and stack the answers by label. A fit that failed gets rows of NaN."""

from collections.abc import Callable, Sequence
from functools import wraps
from types import MethodType
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.models.marginal.means import Means
from jaxmle.models.separate.portions import Portion
from jaxmle.numerics.immutable import immutable
from jaxmle.results.tables import Table

# Takes a batch of fits that has no rows, and marks the members that must be fitted alone to answer a question.
NeedsRows = Callable[[Any], Any]


def always(batch: Any) -> bool:
    return True


def answers(fits: Any, ask: Callable[[Any], Any], needs_rows: NeedsRows | None) -> list[tuple[np.ndarray, Any]]:
    """The positions of the members of each portion of `fits`, with what `ask` gives for that portion.

    A failed fit gives no answer, and nor does one that refuses. If none answers, the first refusal is raised.
    """

    def answer(portion: Portion) -> tuple[np.ndarray, Any]:
        has_maximum = portion.is_fitted and np.any(portion.result.converged)
        try:
            return portion.members, ask(portion.result) if has_maximum else None
        except ValueError as error:
            return portion.members, error

    found = [pair for pair in fits._estimator.in_portions(fits, answer, needs_rows) if pair[1] is not None]
    if not (given := [pair for pair in found if not isinstance(pair[1], ValueError)]):
        raise found[0][1] if found else ValueError("None of these fits has a verified maximum. See .status.")
    return given


def stacked_tables(
    fits: Any,
    ask: Callable[[Any], pd.DataFrame],
    needs_rows: NeedsRows | None = None,
    names: Sequence[str] | None = None,
) -> pd.DataFrame:
    """The tables that `ask` gives, as one with the same rows for every fit: `names`, or else all that any has."""

    def without_labels(fit: Any) -> pd.DataFrame:
        table = ask(fit)
        return table if fit._labels is None else table.droplevel(0)

    tables = answers(fits, without_labels, needs_rows)
    rows = [table.index[: len(table) // len(members)] for members, table in tables]
    inner = rows[0].append(rows[1:]).unique() if names is None else pd.Index(names, name="name")
    columns = {name: np.full((len(fits), len(inner)), np.nan) for _, table in tables for name in table}
    for (members, table), its_rows in zip(tables, rows, strict=True):
        places = members[:, None], inner.get_indexer(its_rows)
        for name, values in table.items():
            columns[name][places] = values.to_numpy().reshape(len(members), -1)
    stacked = pd.DataFrame({name: values.ravel() for name, values in columns.items()}, by_label(fits.labels, inner))
    attrs = tables[0][1].attrs
    return Table.of(stacked, attrs["title"], attrs["notes"]) if "title" in attrs else stacked


def by_label(labels: pd.Index, inner: pd.Index) -> pd.MultiIndex:
    """The index of a table with the rows `inner` for each label."""
    outer_codes, outer = pd.factorize(labels.to_flat_index(), use_na_sentinel=False)
    levels, codes = [outer], [outer_codes.repeat(len(inner))]
    for k in range(inner.nlevels):
        inner_codes, level = pd.factorize(inner.get_level_values(k), use_na_sentinel=False)
        levels, codes = [*levels, level], [*codes, np.tile(inner_codes, len(labels))]
    return pd.MultiIndex(levels, codes, names=[labels.name, *inner.names], verify_integrity=False)


@immutable(repr=False)
class MeansOfEach:
    """The marginal means or slopes of many fits, which `_means_of` computes for one at a time.

    It has the methods of `Means`, with tables that are indexed by label too.
    """

    _fits: Any
    _means_of: Callable[[Any], Any]

    def __getattr__(self, method: str) -> Callable[..., pd.DataFrame]:
        if method not in ("table", "pairs", "versus", "contrast"):
            raise AttributeError(f"The means of separate fits have no {method!r}. Use fits[k].means().")

        @wraps(of_one := getattr(Means, method))
        def stacked(self: MeansOfEach, *arguments: Any, **options: Any) -> pd.DataFrame:
            return stacked_tables(self._fits, lambda fit: of_one(self._means_of(fit), *arguments, **options), always)

        return MethodType(stacked, self)

    def __repr__(self) -> str:
        return repr(self.table())
