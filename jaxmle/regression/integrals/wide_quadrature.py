"""Quadrature beside fixed factors of very many levels, whose coefficients w are too many to be coordinates.

Given w, the random effects fall into small blocks, and the rule gives the log-likelihood Q(z, w). The objective is its
maximum over w, which Laplace's machinery finds from the rule's slope in w. That maximum has the gradient Q_z and the
Hessian Q_zz - Q_zw Q_ww⁻¹ Q_wz. Q_ww is too large to form, so w moves only within the span of the path of the joint
mode. The error of the Hessian is then of second order in that of the path.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxmle.numerics.arrays import Array, pytree
from jaxmle.numerics.coded import dense
from jaxmle.numerics.dual import Dual
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.effects.system import System
from jaxmle.regression.integrals.blocks import EffectBlocks
from jaxmle.regression.integrals.laplace import AtMode, Modes, RegressionLaplace
from jaxmle.regression.integrals.quadrature import RegressionQuadrature
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR


@pytree("nodes")
class WideQuadrature:
    """The log-likelihood by a rule of so many `nodes`, maximized over the wide coefficients. It runs on the host."""

    laplace: RegressionLaplace  # of the random effects, followed by the wide coefficients
    random: System  # of the random effects alone
    blocks: EffectBlocks
    nodes: int

    def first_aux(self, z: Array, axes: Array) -> Aux:
        return self.laplace.first_aux(z, axes)

    @np.errstate(all="ignore")
    def at_mode(self, z: Array, aux: Aux) -> AtMode:
        """The wide coefficients that maximize the rule at `z`, and the mode of the random effects given those."""

        def slope(at: AtMode) -> Array:
            no_columns = dict.fromkeys(range(len(at.etas)), np.zeros((self.laplace.rows.count, 0)))
            rule, point, start = self._given_wide(at, aux.axes, no_columns)
            slopes = {k: Dual(rows) for k, rows in enumerate(rule.row_slopes(point, start))}
            return self.laplace.system.from_rows(slopes).value * self._is_wide

        return self.laplace.at_mode(z, aux, fixed_slope=slope)

    def evaluate(self, z: Array, aux: Aux) -> Point:
        """The value, gradient and Hessian at `z`. The value is NaN if no mode is found."""
        at, rows = self.at_mode(z, aux), self.laplace.rows
        if at.search.outcome != INTERIOR:
            return Point.undefined(len(z), aux)
        designs = {}
        for k, changes in self.laplace.system.to_rows(Dual(at.path * self._is_wide)).items():
            columns, lengths, _ = np.linalg.svd(changes.value.T, full_matrices=False)
            X = rows.designs[k]
            assert X is not None
            designs[k] = np.hstack([dense(X), columns[:, lengths > 1e-8 * lengths[0]]])
        rule, point, start = self._given_wide(at, aux.axes, designs)
        value, gradient, hessian, _ = rule.evaluate(point, start)
        is_added = np.zeros(len(gradient), bool)
        for before, after in zip(rows.spans, rule.laplace.rows.spans, strict=True):
            is_added[after.start + len(before) : after.stop] = True
        across = hessian[is_added][:, ~is_added]
        through_wide = across.T @ np.linalg.solve(hessian[is_added][:, is_added], across)
        new = Aux(aux.axes, at.through_roots, Modes(at.u, z, at.path, np.zeros((0, 0))))
        return Point(value, gradient[~is_added], hessian[~is_added][:, ~is_added] - through_wide, new)

    @property
    def _is_wide(self) -> np.ndarray:
        return np.arange(self.laplace.system.size) >= self.random.size

    def _given_wide(
        self, at: AtMode, axes: Array, designs: Mapping[int, np.ndarray]
    ) -> tuple[RegressionQuadrature, np.ndarray, Aux]:
        """The rule with the wide coefficients as offsets, its coordinates at `at`, and a warm start.

        Those coordinates measure each predictor from its value there. `designs` replace those of some predictors.
        """
        rows, covariances = self.laplace.rows, self.laplace.covariances[: len(self.random.shapes)]
        offsets = self.laplace.with_effects(rows.predictors(at.z), at.prior.duals()[0], at.u * self._is_wide)
        columns = [designs.get(k, X) for k, X in enumerate(rows.designs)]
        spans: tuple[range, ...] = ()
        for k, X in enumerate(columns):
            is_shared = k and rows.spans[k] and rows.spans[k] == rows.spans[k - 1]  # as an ordinal's thresholds are
            first = spans[-1].start if is_shared else spans[-1].stop if k else 0
            spans += (range(first, first + (1 if X is None else X.shape[1])),)
        laplace = RegressionLaplace(
            replace(rows, spans=spans, designs=columns, offsets=offsets), self.random, covariances
        )
        z = np.r_[np.zeros(spans[-1].stop), at.z[max(span.stop for span in rows.spans) :]]
        aux = laplace.first_aux(z, axes)
        aux.inner.u[:] = at.u[: self.random.size]
        return RegressionQuadrature(laplace, self.blocks, self.nodes), z, aux
