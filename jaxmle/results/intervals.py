"""The default intervals: Wald's, or the likelihood's for an estimate on a limit or near one."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxmle.inference.ends import likelihood_ends
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import warn
from jaxmle.results.estimator import Estimator
from jaxmle.results.wald import cautious_ends, is_weak, normal_quantile, wald_ends
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.solver.solution import Solution
from jaxmle.tracing.settings import double_precision

# The most for the number of likelihood intervals times the square of the number of parameters.
_MOST_WORK = 10**6


@immutable()
class Intervals:
    """Ends have the shape (..., parameters, 2), after any axis of datasets. `chosen` are positions in tables."""

    estimator: Estimator
    solution: Solution
    columns: np.ndarray  # the estimates, standard errors, lower limits and upper limits of all that tables list
    df: np.ndarray | None
    has_likelihood: bool  # False after a sandwich, and for a bootstrap's replicates

    def weak(self, level: float) -> np.ndarray:
        """Which estimates lie too near a limit for Wald's interval."""
        solution, is_dense = self.solution, self.estimator.parameters.dimension <= MOST_DENSE
        has_errors = (solution.converged & ~solution.is_on_kink)[..., None] & is_dense
        return is_weak(*self.columns, level) & has_errors  # type: ignore[call-arg]

    def default(self, level: float, chosen: list[int]) -> np.ndarray:
        return self.profiled(level, chosen, self.weak(level), True)

    def profiled(self, level: float, chosen: list[int], wanted: np.ndarray, is_default: bool = False) -> np.ndarray:
        """The likelihood's intervals where `wanted`. Any other, or one that is lost, is NaN unless `is_default`."""
        columns, scales_of = self.columns, self.estimator.parameters.scales_of
        scales = {k: of_k for k in chosen if (of_k := scales_of(k))}
        ends, fallback = (
            find(columns, level, self.df) * (1 if is_default else np.nan) for find in (wald_ends, cautious_ends)
        )

        def profile(indices: list[int]) -> None:
            if (now := wanted & np.isin(np.arange(wanted.shape[-1]), indices)).any():
                found = self.of_likelihood(columns, now, level)
                ends[now] = np.where(np.isnan(found), fallback, found)[now]

        profile([index for k in chosen for index in scales.get(k, [k])])
        for k, deviations in scales.items():  # Where one of those can be zero, the correlation can be anything.
            is_free = (ends[..., deviations, 0] == 0).any(-1)
            ends[..., k, :] = np.where(is_free[..., None], np.moveaxis(columns[2:, ..., k], 0, -1), ends[..., k, :])
            wanted[..., k] &= ~is_free
        profile(list(scales))
        return ends[..., chosen, :]

    def of_likelihood(
        self, columns: np.ndarray, wanted: np.ndarray, level: float, find: Callable[..., np.ndarray] | None = None
    ) -> np.ndarray:
        """The likelihood's intervals for the quantities in `columns`, and NaN where they are not to be had.

        `find` replaces `likelihood_ends` for quantities other than the parameters, and is first told the datasets.
        """
        shape, wanted = (*wanted.shape, 2), wanted.reshape(-1, wanted.shape[-1])
        ends, which = np.full((*wanted.shape, 2), np.nan), np.flatnonzero(wanted.any(1))
        if not len(which) or not self.has_likelihood:
            return ends.reshape(shape)
        if wanted.sum(1).max() * self.estimator.parameters.dimension**2 > _MOST_WORK:
            warn("Too many estimates lie near a limit to profile them all, so their intervals are rough. Pass names=.")
            return ends.reshape(shape)
        work = partial(
            partial(find, which) if find else likelihood_ends,
            columns=columns.reshape(4, *wanted.shape)[:, which],
            wanted=wanted[which],
            reach=normal_quantile(level),
        )
        try:
            with double_precision():
                ends[which] = self.estimator.on_surfaces(self.solution, which, work)
        except ValueError as error:
            warn(f"These intervals come from the standard errors alone, and are rough. {error}")
        return ends.reshape(shape)
