"""The independent units of a hand-written fit with latents, and the clusters that hold them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmle.inference.clusters import labels_of, read_clusters
from jaxmle.objective.laplace import LatentStructure
from jaxmle.objective.likelihood import Repeat
from jaxmle.running.problem import Problem

if TYPE_CHECKING:
    from jaxmle.structure.units import Division


@dataclass(frozen=True)
class UnitSample:
    """A fit's data as a sample of independent units, each a block of latents with its rows.

    The arrays have an entry for each of the `members`. Those leave out the units that hold no row of any weight.
    """

    problem: Problem
    division: "Division"
    members: np.ndarray
    weights: np.ndarray | None  # how often each counts, if that is not once
    nobs: np.ndarray  # the observations that each holds
    clusters: np.ndarray | None  # the code of the cluster that holds each, if clusters were given

    @classmethod
    def of(cls, problem: Problem, cluster: Any, who_needs: str) -> "UnitSample":
        """`cluster` is a label for each row, the name of a column, or None. `who_needs` begins an error's message."""
        from jaxmle.structure.units import EntangledError, divide  # SciPy's sparse matrices are slow to import.

        traced, data = problem.traced, problem.data
        labels = None if cluster is None else labels_of(cluster, data.table)
        # Data with values for both rows and groups have no one length, but the labels do.
        rows = traced.rows or (None if labels is None else len(labels))
        try:
            division = divide(problem.model, problem.arguments(), len(traced.settings_used), rows)
        except EntangledError as error:
            raise ValueError(f"{who_needs} latents that fall into independent blocks, but {error}.") from None

        count, of_rows, clusters = len(division.units.weights), division.of_rows, None
        if of_rows is None:
            sizes = np.full(count, np.nan_to_num(problem.nobs, nan=1.0) / count)
        else:
            sizes = np.bincount(of_rows, problem.weights, count).astype(float)
        members, is_repeated = np.flatnonzero(sizes), traced.repeats is Repeat.UNIT
        if labels is not None:
            clusters = _holding(division, labels, problem)[members]
        weights = sizes[members] if is_repeated else None
        if (len(members) if weights is None else weights.sum()) < 2:
            raise ValueError(f"{who_needs} several independent blocks of latents, but all the rows are in one.")
        nobs = np.ones(len(members)) if is_repeated else sizes[members] * np.where(np.isnan(problem.nobs), np.nan, 1)
        return cls(problem, division, members, weights, nobs, clusters)

    def structure(self, counts: np.ndarray) -> LatentStructure:
        """The structure in which the members count as often as the last axis of `counts` says."""
        # A block without rows still cancels its share of the latents' density. A row of no weight never counts.
        weights = np.full((*counts.shape[:-1], len(self.division.units.weights)), 1.0)
        if self.weights is not None:
            weights[..., self.division.of_rows] = 0
        weights[..., self.members] = counts
        return self.division.weighted(weights)

    def scores(self, z: np.ndarray, root: np.ndarray) -> np.ndarray:
        """Each member's score along the columns of `root`, at all the coordinates `z`: shape (members, columns)."""
        model, arguments = self.problem.model, self.problem.arguments()
        laplace = model.laplace(arguments._replace(structure=self.division.structure))
        assert laplace is not None
        return laplace.unit_scores(z[: model.outer], z[model.outer :], root.T)[self.members]


def _holding(division: "Division", labels: Any, problem: Problem) -> np.ndarray:
    """The code of the cluster that holds each unit, given a label for each row."""
    if (of_rows := division.of_rows) is None:
        raise ValueError(
            "cluster must have a label for each row of the data, but this log-likelihood's latents cannot be followed "
            "to such rows. Without a cluster, each block of latents is one."
        )
    codes = read_clusters(labels, len(of_rows), problem.data.index, weights=problem.weights)
    counted = np.arange(len(codes)) if problem.weights is None else np.flatnonzero(np.asarray(problem.weights))
    clusters = np.zeros(len(division.units.weights), np.intp)
    clusters[of_rows[counted]] = codes[counted]
    if len(strays := counted[clusters[of_rows[counted]] != codes[counted]]):
        last = counted[of_rows[counted] == of_rows[strays[0]]][-1]
        raise ValueError(
            f"Clusters must be independent, but rows {strays[0]} and {last} are tied by their latents and have "
            "different labels. Pass clusters that hold whole blocks of latents."
        )
    return clusters
