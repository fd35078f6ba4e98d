"""Correct p-values for their number."""

from typing import Any

import numpy as np

METHODS = ("holm", "bonferroni", "fdr")


def adjust(pvalues: np.ndarray, method: str | None) -> np.ndarray:
    """The p-values corrected by `method`, in families along the last axis. One that is NaN does not count."""
    if method is None:
        return pvalues
    if method not in METHODS:
        raise ValueError(f"adjust must be 'holm', 'bonferroni', 'fdr' or None here, not {method!r}.")
    order, count = np.argsort(pvalues, -1), (~np.isnan(pvalues)).sum(-1, keepdims=True)
    ordered, rank = np.take_along_axis(pvalues, order, -1), np.arange(pvalues.shape[-1])
    if method == "holm":
        ordered = np.maximum.accumulate(ordered * (count - rank), -1)
    elif method == "fdr":  # Benjamini and Hochberg's
        ordered = np.fmin.accumulate((ordered * count / (rank + 1))[..., ::-1], -1)[..., ::-1]
    else:
        ordered = ordered * count
    return np.take_along_axis(np.minimum(ordered, 1), np.argsort(order, -1), -1)


def adjusted(table: Any, method: str | None, labels: Any) -> Any:
    """The table with its p-values corrected: of one fit across its rows, and of many across their `labels`."""
    if method is not None:
        pvalues = table["pvalue"].to_numpy().reshape(-1 if labels is None else len(labels), 1 if labels is None else -1)
        table["pvalue"] = adjust(pvalues.T, method).T.ravel()
        table.attrs["notes"] = [
            *table.attrs.get("notes", ()),
            f"The p-values are adjusted by {method}{'' if labels is None else ', across the datasets'}.",
        ]
    return table
