"""Fit resampled or simulated datasets in blocks. Each is made from its own seed when it is needed, and not kept."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmle.inference.clusters import clusters_of
from jaxmle.inference.record import CHANGED
from jaxmle.inference.sandwich import row_axis
from jaxmle.inference.source import Source
from jaxmle.inference.units import UnitSample
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.likelihood import Traced
from jaxmle.placement import within_memory
from jaxmle.problem.datasets import Datasets
from jaxmle.running.blocks import BlockEngine, block_capacity, in_blocks, in_slices
from jaxmle.running.checked import by_nodes
from jaxmle.running.cohorts import Cohort, CohortInit
from jaxmle.running.many import BlockFitter
from jaxmle.running.problem import Problem, sparse_cost, with_separate_rows
from jaxmle.running.slabs import padded
from jaxmle.running.solve import solve

# The most simulated values that exist at once.
SIMULATED_VALUES = 2**21


@immutable()
class Lazy:
    """Stands in for an array whose row k is `row(k)`. Rows are computed when a slice of them is read."""

    row: Callable[[int], np.ndarray]

    def __getitem__(self, replicates: slice) -> np.ndarray:
        return np.array([self.row(k) for k in range(replicates.start, replicates.stop)])


@immutable()
class Resampling:
    """Draws the frequency weights of each replicate, for so many `rows` with any `weights` and `clusters`."""

    entropy: int
    rows: int
    weights: np.ndarray | None
    clusters: np.ndarray | None

    def __post_init__(self) -> None:
        if self.clusters is None and self.weights is not None and (self.weights % 1).any():
            raise ValueError("The bootstrap draws each repeat of a row, so freq_weights must be whole.")

    def counts(self, replicate: int) -> np.ndarray:
        """The frequency weights of one replicate, which depend on nothing but the seed and its number."""
        rng = np.random.default_rng([self.entropy, replicate])
        if self.clusters is None and self.weights is not None:
            return rng.multinomial(round(self.weights.sum()), self.weights / self.weights.sum())
        units = self.rows if self.clusters is None else self.clusters.max() + 1
        counts = np.bincount(rng.integers(units, size=units), minlength=units)
        return (
            counts if self.clusters is None else counts[self.clusters] * (1 if self.weights is None else self.weights)
        )


def resample(source: Source, count: int, entropy: int, cluster: Any, report: Callable[..., Any]) -> Any:
    """What `report(layout, settings, solution, nobs)` gives for each replicate, which is a set of frequency weights."""
    problem = source.problem
    if source.stream:
        raise ValueError("The bootstrap draws from all the rows at once, which a stream cannot give. Use robust().")
    if problem.model.latents:
        return _resample_units(source, count, entropy, cluster, report)
    weights = None if problem.weights is None else np.asarray(problem.weights, float)
    if cluster is None:
        traced, clusters = _separate_rows(problem), None
    else:
        traced, clusters = _separate_clusters(source, cluster)

    arrays = problem.data.arrays
    views = {k: np.broadcast_to(arrays[k], (count, *arrays[k].shape)) for k in traced.row_arrays or traced.data_used}
    draws = Resampling(entropy, traced.rows or 0, weights, clusters)
    return fit_replicates(source, traced, views, Lazy(draws.counts), count, report)


@within_memory
def _resample_units(source: Source, count: int, entropy: int, cluster: Any, report: Callable[..., Any]) -> Any:
    """The bootstrap of a model with latents. Replicates share the data, and differ in the weights of the units."""
    problem, layout = source.problem, source.problem.layout
    try:
        sample = UnitSample.of(problem, cluster, "The bootstrap needs")
    except ValueError as error:
        advice = " For a parametric bootstrap, pass simulate=." * (cluster is None)
        raise ValueError(f"{error}{advice}") from None
    counts = Lazy(Resampling(entropy, len(sample.members), sample.weights, sample.clusters).counts)
    model, arguments = problem.model, problem.arguments()._replace(structure=None)
    bytes_each, work_each = sparse_cost(layout, model.terms, problem.quadrature)
    capacity = block_capacity(count, bytes_each + 8 * len(sample.members), work_each)

    def fit_block(replicates: slice, device: Any) -> Any:
        drawn = counts[replicates]
        structure = sample.structure(padded(drawn, np.float64, capacity, capacity))
        mapped = jax.tree.map(lambda _: False, arguments)._replace(structure=structure.mapped())
        engine = BlockEngine(arguments._replace(structure=structure), mapped, device)
        start, edges = (np.tile(z, (len(drawn), 1)).T for z in (source.interior, layout.edges(problem.settings)))
        solution = solve(engine, model, [start], edges, None, source.max_steps, problem.conditions)
        return report(layout, problem.settings, by_nodes(solution, problem.quadrature), drawn @ sample.nobs)

    return in_slices(count, capacity, work_each, fit_block)


@within_memory
def fit_replicates(
    source: Source, traced: Traced, arrays: dict[int, Any], weights: Any, count: int, report: Callable[..., Any]
) -> Any:
    """Fit from the original estimates. `arrays` replace some of the data's, and have a row per replicate."""
    problem, layout = source.problem, source.problem.layout
    values = layout.values(source.interior, problem.settings)
    settings = [setting._replace(start=np.asarray(v)) for setting, v in zip(problem.settings, values, strict=True)]
    data = replace(problem.data, arrays=[arrays.get(k, array) for k, array in enumerate(problem.data.arrays)])
    datasets = Datasets(data, [k in arrays for k in range(len(data.arrays))], None)
    fitter = BlockFitter(datasets, weights, problem.penalty, None, None, source.max_steps, problem.quadrature, report)
    return in_blocks(fitter.jobs(Cohort(range(count), None, False, CohortInit(layout, settings), traced), None), count)


def _separate_rows(problem: Problem) -> Traced:
    """The fit's terms with their rows marked, so that they can be weighted; or a `ValueError` if rows interact.

    Only the user's function can show how it treats other numbers of rows, so it is traced again. The numbers that it
    captures may have changed since the fit, and are taken from then.
    """
    then = problem.traced
    if problem.weights is not None:
        return then
    now = problem.likelihood.trace(then.types)
    if now[:3] != then[:3]:
        raise ValueError(CHANGED)
    return with_separate_rows(problem.likelihood, now, now.rows, "The bootstrap needs")._replace(captured=then.captured)


def _separate_clusters(source: Source, cluster: Any) -> tuple[Traced, np.ndarray]:
    """Terms that can be weighted by cluster, and the cluster of each of their values.

    Rows that interact within their cluster are never altered: the weights fall on the log-likelihood's values.
    """
    problem, traced = source.problem, source.problem.traced
    try:
        traced = _separate_rows(problem)
    except ValueError:
        if traced.is_total or not traced.data_used:
            raise
    program = traced.terms.program
    if (axis := program.slots[output := program.outputs[0]].row_axis) is not None:
        return traced, clusters_of(replace(problem, traced=traced), source.solution.z, cluster, axis)
    axis = row_axis(source) % len(program.slots[output].shape)
    codes = clusters_of(problem, source.solution.z, cluster, axis)
    marked = program.with_row_axes([axis if k == output else None for k in range(len(program.slots))])
    return traced._replace(terms=replace(traced.terms, program=marked), has_rows=(False,) * len(traced.types)), codes


@immutable()
class Simulations:
    """Responses from `simulate(count, seed)`, indexed as an array with a row for each would be."""

    simulate: Callable[[int, Any], np.ndarray]
    entropy: int
    block: int
    members: np.ndarray
    ndim = 2

    @classmethod
    def of(cls, simulate: Callable[[int, Any], np.ndarray], count: int, rows: int, entropy: int) -> "Simulations":
        blocks = -(-count * rows // SIMULATED_VALUES)
        return cls(simulate, entropy, -(-count // blocks), np.arange(count))

    def blocks(self) -> Iterator[np.ndarray]:
        """Blocks of one shape, and so of one program; the last may run past the last response."""
        return map(self._block, range(self.members.max() // self.block + 1))

    def __getitem__(self, which: Any) -> Any:
        members = self.members[which]
        if members.ndim:
            return replace(self, members=members)
        return self._block(members // self.block)[members % self.block].copy()

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.concatenate(list(self.blocks()))[self.members]

    def _block(self, number: int) -> np.ndarray:
        return self.simulate(self.block, [self.entropy, number])
