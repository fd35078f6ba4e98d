"""The `Estimator` of a hand-written log-likelihood, on one dataset or on many."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, cast

import jax
import numpy as np

from jaxmle.inference.bootstrap import fit_replicates, resample
from jaxmle.inference.draws import Draws, in_coordinates, likelihood_draws, semidefinite_root, settings_at
from jaxmle.inference.ends import Surfaces, Work
from jaxmle.inference.latents import NormalApproximation
from jaxmle.inference.meat import RobustOptions, SandwichKind
from jaxmle.inference.members import RecordOfMany
from jaxmle.inference.objective import likelihood_objective
from jaxmle.inference.profile import Surface
from jaxmle.inference.record import DataIdentity, Record
from jaxmle.inference.sandwich import sandwich_root
from jaxmle.inference.simulation import simulated_arrays
from jaxmle.inference.source import Source
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.laplace import InnerCovariance
from jaxmle.problem import trees
from jaxmle.problem.data import Columns, widen
from jaxmle.problem.labels import as_labels
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.problem.parameters import Layout
from jaxmle.results.errors import FitError
from jaxmle.results.estimates import Estimates, estimate, inverse_block, report, with_root
from jaxmle.results.estimator import NO_DATA, Estimator
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits
from jaxmle.results.uncertainty import MOST_IN_COV, Sandwich, Uncertainty
from jaxmle.results.uneven import resized
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.solver.solution import Solution, rows_of
from jaxmle.tracing.settings import double_precision


@immutable(eq=False)
class LikelihoodEstimator(Estimator):
    """`record` leads back to the traced likelihood and the data. A bootstrap's replicates have none."""

    layout: Layout
    is_penalized: bool = False
    record: Record | None = None
    levels: Mapping[str, Any] | None = None
    labels: Any = None
    has_conditions: bool = False
    latents: NormalApproximation | None = None  # in a pickle, what `derive` would take from the likelihood
    is_sampled: bool = False
    layouts: np.ndarray | None = None  # of each dataset, if their latents differ in number and `layout` is padded

    @cached_property
    def parameters(self) -> ParameterMap:
        return ParameterMap.of(self.layout)

    @property
    def method(self) -> str:
        name = "REML" if self.layout.count(integrated=True) else f"maximum {'pseudo-' * self.is_sampled}likelihood"
        return f"penalized {name}" if self.is_penalized else name

    @property
    def kept_record(self) -> Record:
        if self.record is None:
            raise ValueError(NO_DATA)
        return self.record

    @property
    def source(self) -> Source:
        """One dataset's problem and whole solution, once it is checked that the data have not changed."""
        return self.kept_record.source

    @property
    def dense_source(self) -> Source:
        if self.layout.outer > MOST_DENSE:
            raise ValueError(
                f"This needs a dense Hessian, and so at most {MOST_DENSE:,} parameters; the fit has "
                f"{self.layout.outer:,}. For the levels of a factor, use predictor()."
            )
        return self.source

    def objective(self, solution: Solution, estimates: Estimates) -> Callable[[Any], Array]:
        return likelihood_objective(self.source, estimates.values)

    def result(self, solution: Solution, estimates: Estimates, **fields: Any) -> Any:
        return (Fits if solution.status.ndim else Fit)(self, solution, estimates, **fields)

    def take(self, solution: Solution, estimates: Estimates, which: Any) -> tuple[Self, Solution, Estimates]:
        some, layouts = rows_of((solution, estimates), which), None if self.layouts is None else self.layouts[which]
        taken = replace(self, record=self.record and self.record[which], labels=None, layouts=None)
        if some[0].status.ndim:
            return replace(taken, labels=self.result(solution, estimates).labels[which], layouts=layouts), *some
        return (taken, *some) if layouts is None else (replace(taken, layout=layouts), *resized(layouts, *some))

    def uncertainty(self, solution: Solution, estimates: Estimates, sandwich: Sandwich | None) -> Uncertainty:
        return _Observed(sandwich, self, estimates)

    def for_pickle(self, solution: Solution) -> tuple[Self, bool]:
        has_latents = any(entry.is_latent for entry in self.layout.entries)
        if has_latents and self.latents is None and not solution.status.ndim and solution.converged:
            # If the data have changed, or are in other processes, the copy's `derive` refuses as this one's does.
            with suppress(ValueError), double_precision():
                return replace(self, latents=NormalApproximation.of(self.dense_source)), True
        return replace(self), self.record is not None

    @property
    def identity(self) -> DataIdentity:
        return self.kept_record.identity

    def problem(self, member: int | None) -> Any:
        with suppress(ValueError, FitError):
            source = (self.kept_record if member is None else self.kept_record[member]).source
            return source.stream.first_batch if source.stream else source.problem

    def refit(self, solution: Solution, estimates: Estimates, data: Any, fix: Mapping[str, Any] | None) -> Any:
        with double_precision():
            source = self.source
        return source.call.again(source, estimates.values, data, fix)

    def by_rule(self, estimates: Estimates, nodes: int) -> Any:
        source = self.source
        call = source.call._replace(quadrature=nodes)
        return call.again(source, estimates.values, None, None)

    def resampled(self, solution: Solution, count: int, entropy: int, cluster: Any) -> Any:
        if self.is_sampled and cluster is None:  # A row is drawn whole, with its weight.
            cluster = np.arange(self.source.problem.traced.rows or 0)
        return self.of_replicates().result(*resample(self.dense_source, count, entropy, cluster, report))

    def simulated(self, solution: Solution, estimates: Estimates, count: int, entropy: int) -> Any:
        raise ValueError(
            "A parametric bootstrap needs a model that can simulate, which a log-likelihood alone cannot. "
            "Pass simulate=, a function of (key, params, data) that returns new data."
        )

    def simulated_by(self, simulate: Callable[..., Any], params: Any, count: int, entropy: int) -> Any:
        source = self.dense_source
        if source.stream:
            raise ValueError("simulate needs all the rows at once, which a stream cannot give.")
        problem, used = source.problem, source.problem.traced.data_used
        arrays: list[Any] = [widen(array) if k in used else None for k, array in enumerate(problem.data.arrays)]
        data = problem.data.build(arrays)
        if isinstance(data, Columns):
            data = {column: array for (_, column), array in zip(problem.data.origins, arrays, strict=True)}
        drawn = simulated_arrays(simulate, params, data, count, entropy)
        names, leaves, _ = trees.flatten(data, "data", lambda _: False)
        places = {id(array): k for k, array in enumerate(arrays)}
        new = {places[id(leaf)]: drawn[name] for name, leaf in zip(names, leaves, strict=True) if name in drawn}
        weights = (
            problem.weights
            if problem.weights is None
            else np.broadcast_to(problem.weights, (count, len(problem.weights)))
        )
        return self.of_replicates().result(*fit_replicates(source, problem.traced, new, weights, count, report))

    def of_replicates(self) -> Self:
        """The estimator of a bootstrap's fits, which keep no data."""
        return replace(self, record=None, latents=None)

    def surface(self, solution: Solution) -> Surface:
        def refit(source: Source) -> Fit:
            found = source.solution._replace(nodes=solution.nodes)
            parts = report(self.layout, source.problem.settings, found, source.nobs)
            return replace(self, record=source.record).result(*parts)

        return self.dense_source.surface(self.parameters.tabled, refit)

    def on_surfaces(self, solution: Solution, which: np.ndarray, work: Work) -> np.ndarray:
        record, quantities = self.kept_record, self.parameters.tabled
        if not isinstance(record, RecordOfMany):
            return work(Surfaces.of(record.source.surface(quantities, lambda _: None), solution.objective))
        members, top = np.atleast_1d(record.members), np.atleast_1d(solution.objective)
        z = np.atleast_2d(solution.at_edges)
        return record.keeper.on_surfaces(members[which], z[which], top[which], quantities, work)

    def with_sandwich(
        self, solution: Solution, estimates: Estimates, options: RobustOptions
    ) -> tuple[Solution, Estimates, Sandwich]:
        if solution.status.ndim:
            return solution, *self._with_sandwiches(solution, estimates, options)
        source = self.dense_source
        root, design, leverage = sandwich_root(source, options, self.is_sampled)
        found = with_root(self.layout, source.problem.settings, source.solution, source.nobs, root)
        if leverage:  # Its contrasts are of the entries that tables list, whose slopes need few digits.
            steps = 1e-4 * np.pad(leverage.root, ((0, len(z := source.solution.z) - leverage.size), (0, 0))).T
            tabled = lambda z: self.parameters.tabled(self.layout.values(z, source.problem.settings))
            leverage = replace(leverage, root=np.nan_to_num(tabled(z + steps) - tabled(z - steps)).T)
        return solution, estimates._replace(stderr=found.stderr, cov=found.cov), Sandwich.of(design, leverage)

    def draws(
        self, solution: Solution, estimates: Estimates, uncertainty: Uncertainty, count: int, rng: np.random.Generator
    ) -> Draws:
        layout = self.layout
        if estimates.cov is not None:
            latents = self._approximation if layout.count(integrated=True, latent=True) else None
            return likelihood_draws(layout, solution, estimates, latents, count, rng)
        if not estimates.is_sparse or (factor := self.source.solution.factor) is None:
            raise ValueError(f"With more than {MOST_DENSE:,} parameters and no sparse Hessian, there are no draws.")
        z = solution.at_edges + InnerCovariance(factor, layout.outer).draws(rng, count)
        return Draws(layout.values(z, settings_at(layout, estimates)), None)

    def derive_with_latents(
        self, solution: Solution, robust: Estimates | None, function: Callable[[Any], Any], bias_correct: bool
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        approximation = self._approximation
        if robust is not None:
            root = in_coordinates(self.layout, solution, robust, semidefinite_root(np.asarray(robust.cov)))
            approximation = replace(approximation, root=root)
        return approximation.derive(function, bias_correct)

    @property
    def _approximation(self) -> NormalApproximation:
        return self.latents or NormalApproximation.of(self.dense_source)

    def _with_sandwiches(
        self, solution: Solution, estimates: Estimates, options: RobustOptions
    ) -> tuple[Estimates, Sandwich]:
        """Of many datasets: all at once for HC0 by rows, and otherwise in turn."""
        record, which = cast(RecordOfMany, self.kept_record), np.flatnonzero(solution.converged & ~solution.is_on_kink)
        stderr, cov = jax.tree.map(lambda leaf: np.where(leaf == 0, 0, np.nan), (estimates.stderr, estimates.cov))
        kind, members = SandwichKind.of(options, self.is_sampled), {}

        def store(places: Any, found: Estimates) -> None:
            for whole, part in zip([*stderr, cov], [*found.stderr, found.cov], strict=True):
                whole[(places, *map(slice, np.asarray(part).shape[np.ndim(places) :]))] = part

        is_plain = kind == SandwichKind(is_sampled=self.is_sampled) and self.layout.size == self.layout.outer
        if is_plain and len(which) and not self.has_conditions:
            at = solution.at_edges[which]
            store(which, record.keeper.sandwiches(record.members[which], at, estimate, self.is_sampled))
            df = np.maximum(np.round(estimates.nobs) - 1.0, 1) if self.is_sampled else None
            return estimates._replace(stderr=stderr, cov=cov), Sandwich(kind, None, df)
        for k in which:
            rows = record.keeper.rows_of(record.members[k])
            select = partial(_labels_of_rows, rows)
            its_options = options if rows is None else options.with_labels(select)
            member, its_solution, its_estimates = self.take(solution, estimates, k)
            _, found, members[k] = member.with_sandwich(its_solution, its_estimates, its_options)
            store(k, found)
        return estimates._replace(stderr=stderr, cov=cov), Sandwich.of_many(kind, members, len(solution.status))


def _labels_of_rows(rows: Any, labels: Any) -> np.ndarray:
    return as_labels("cluster", labels).to_numpy()[rows]


@immutable(eq=False)
class _Observed(Uncertainty):
    """From the covariance that the estimates hold, or for very many parameters from their sparse information."""

    estimator: LikelihoodEstimator
    estimates: Estimates

    def covariance(self) -> np.ndarray:
        layout = self.estimator.layout
        cov = self._from_factor() if self.estimates.cov is None else self.estimates.cov
        # Fixed entries take their zeros from one more row and column.
        rows = layout.tabled_places
        return np.pad(cov, [(0, 0)] * (cov.ndim - 2) + [(0, 1)] * 2)[..., rows[:, None], rows]

    def _from_factor(self) -> Array:
        layout, is_sparse = self.estimator.layout, bool(self.estimates.is_sparse)
        if layout.outer > (most := MOST_IN_COV if is_sparse else MOST_DENSE):
            raise ValueError(
                f"This fit has {layout.outer:,} parameters, too many for a full covariance (at most {most:,})."
                + f" It would take {8e-9 * layout.outer**2:,.1f} GB. Use stderr, or derive." * is_sparse
            )
        source = self.estimator.source
        assert source.solution.factor is not None
        root = np.linalg.cholesky(inverse_block(source.solution.factor, np.arange(layout.outer)))
        root[source.solution.blamed] = np.nan  # A kink pins them.
        dense = source.solution._replace(root=root * (source.solution.side == 0)[:, None])
        return np.asarray(estimate(layout, source.problem.settings, dense, source.nobs).cov)
