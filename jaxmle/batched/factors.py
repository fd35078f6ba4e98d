"""Fit the members of a scan whose template is a linear model of any other covariance.

They share the template's sparse system, its residual structure and its search, and differ in the columns that
Henderson's equations are solved for. So they run as many responses to one design do, compiled where that pays.
"""

from functools import cached_property
from typing import Any

import numpy as np

from jaxmle.batched.members import BatchMembers, MemberDesign
from jaxmle.numerics.immutable import immutable
from jaxmle.regression.linear.solver import LinearSolver
from jaxmle.regression.maximum import Method, Responses, Start, observed_response
from jaxmle.regression.running import Objectives
from jaxmle.regression.solve import solve_one
from jaxmle.regression.specification import Specification
from jaxmle.solver.solution import Solution, rows_of
from jaxmle.solver.status import INTERIOR


@immutable(eq=False)
class _SolverWithDesigns(LinearSolver):
    """A solver whose responses each have their own columns for the mean, which the `MemberDesign` `members` holds."""

    members: Any = None

    def _objectives_and_starts(self, y: np.ndarray) -> tuple[Objectives, np.ndarray, np.ndarray, np.ndarray]:
        objectives, *starts = super()._objectives_and_starts(y)
        objective, k = objectives.objective, self.members.varying.shape[1]
        shared, response = self.design.weighted(self.members.shared.T), self.design.weighted(y[:, 0])
        shift = np.linalg.solve(shared @ shared.T, shared @ response)
        columns = objective.source.columns
        columns[:, :k], columns[:, k:-1] = self.design.weighted(self.members.varying), shared
        columns[:, -1] = (response - shift @ shared) / objective.scale[:, None]
        objective.shift[:, :k], objective.shift[:, k:] = 0.0, shift
        return objectives, *starts  # type: ignore[return-value]


@immutable(eq=False)
class FactorsBatch:
    """The work that all members share, for their template `model`."""

    model: Specification
    method: Method

    has_independent_levels = False  # Its members must have all the template's rows.

    @property
    def is_served(self) -> bool:
        """Whether the model is solved by its columns, and holds no coefficient and no correlation."""
        model = self.model
        if model.is_reducible or model.subspaces or any(name.startswith("cor(") for name in model.fix):
            return False
        return not self._solver.design.is_additive

    def bytes_each(self, columns: int, has_rows: bool) -> int:
        """The memory for a member."""
        return 8 * (self.model.frame.nrows * (self.model.spans.size + 4) + self._solver.work)

    def start(self, members: BatchMembers) -> Solution | None:
        """The template's own fit, if the members can start from its variances.

        The search measures a range from its usual start, so a structured model keeps that.
        """
        if not self.model.is_relative:
            self._solver.surface(observed_response(self.model))  # This builds what the members share.
            return None
        solution = solve_one(self._solver)
        return solution if solution.status[0] == INTERIOR else None

    def solve(self, members: BatchMembers, start: Solution | None) -> tuple[Solution, np.ndarray]:
        """The members' maxima in the template's coordinates, and which of them are beyond doubt."""
        model, count, design = self.model, members.size, members.designs["mean"]
        solver = _SolverWithDesigns(model, self.method, members=design)
        vars(solver).update(vars(self._solver))
        responses = Responses(np.broadcast_to(np.asarray(model.frame.response), (count, model.frame.nrows)))
        near = Start() if start is None else rows_of(Start(start.z, start.axes), np.zeros(count, int))
        maximum = solver.solve(responses, 2 ** (count - 1).bit_length(), None, near)
        gain = bool(self.method.reml) * np.linalg.slogdet(design.to_template)[1]
        designs = {name: MemberDesign.same(p.fixed.matrix, count) for name, p in model.frame.predictors.items()}
        maximum = BatchMembers(designs | {"mean": design}).in_template(
            model, maximum._replace(loglik=maximum.loglik + gain)
        )
        return maximum, maximum.converged

    @cached_property
    def _solver(self) -> LinearSolver:
        return LinearSolver(self.model, self.method)
