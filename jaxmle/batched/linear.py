"""Fit the members of a batch whose template is a linear model with at most one grouping factor.

Members that have the template's rows share its decomposition by level, and with a kinship its eigenvectors. Each of
their columns is then rotated once, and all else is arithmetic on a few cross-products.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from jaxmle.batched.members import BatchMembers
from jaxmle.batched.pooled import PooledGaussian, PooledLevels, level_classes, pooled_products
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import summed
from jaxmle.regression.coordinates.named import started
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.effects.levels import LevelQR, Rotation
from jaxmle.regression.linear.errors import linear_solution
from jaxmle.regression.linear.moments import FLOOR
from jaxmle.regression.maximum import Method, Start, from_search
from jaxmle.regression.search.climbs import SearchedVariances, SearchResult
from jaxmle.regression.search.steps import Search
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.unstructured import UnstructuredTerm
from jaxmle.running.runner import Runner
from jaxmle.solver.climbing import climb_each
from jaxmle.solver.newton import new_task
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import INTERIOR
from jaxmle.solver.verdict import Verdict, judge

# Past this ratio of a level's variance to its sampling variance, or this rounding error in the log-likelihood, the
# cross-products here are too coarse, and the single fit takes over.
_LARGEST_RATIO, _MOST_ROUNDING = 1e6, 1e-8
# The ends of a grid of variances: a share of a level's sampling variance, and a multiple of a row's.
_FINEST, _COARSEST = 0.02, 100.0


@immutable(eq=False)
class LinearBatch:
    """The work that all members share, for their template `model`."""

    model: Specification
    method: Method

    @property
    def is_served(self) -> bool:
        """Whether the model has one reducible factor or none, and holds nothing or the effects' whole covariance."""
        model = self.model
        if not (model.is_relative and model.is_reducible):
            return False
        if not model.fix:
            return True
        variances = {name for part in Parameters(model).catalogue if len(part.path) > 1 for name in part.names}
        is_inside = all(value != 0 and (abs(value) < 0.999 or "cor(" not in name) for name, value in model.fix.items())
        return model.fix.keys() - {"sigma"} == variances and is_inside and model.triangles.size <= 2

    @property
    def has_independent_levels(self) -> bool:
        """Whether members can have rows of their own."""
        return not self.model.known

    def bytes_each(self, columns: int, has_rows: bool) -> int:
        """The memory for a member that has so many `columns` of its own, and perhaps its rows."""
        width, q = self.model.frame.mean.fixed.width + 1, self.model.triangles.size
        classes = (
            0 if not q else min(self._term.count, self.model.frame.nrows) if has_rows else self._classes[1].shape[0]
        )
        return (
            8 * (columns + (width + 3 * q) * has_rows) * self.model.frame.nrows + 8 * (q * q * classes + 8) * width**2
        )

    @property
    def bytes_drawn(self) -> int:
        """The memory for a bootstrap's replicate, which shares the products of its levels."""
        levels = sum(block.count * block.width**4 for block in self.model.blocks)
        return 8 * (self.model.frame.nrows + 2 * levels + 8 * self.model.spans.size**2)

    def bytes_with_gaps(self, gaps: int) -> int:
        """The memory for a member that lacks so many of the template's rows."""
        if self.has_independent_levels:
            return self.bytes_each(1, True)
        width = self.model.spans.size + gaps
        return 8 * width * (self.model.frame.nrows + width * self._classes[1].shape[0])

    def start(self, members: BatchMembers) -> Solution:
        """The fit of one member without its varying columns, from which all can start."""
        design = members.designs["mean"]
        levels, _, scale = self._on_shared_rows(BatchMembers({"mean": design._replace(varying=design.varying[:, :0])}))
        dof = np.full(1, self.model.frame.nrows - bool(self.method.reml) * design.shared.shape[1])
        objective = PooledGaussian(levels, self.model.triangles, scale, dof, bool(self.method.reml))
        outcome, first = self._search(objective, None, self.model.frame.nrows), self.model.spans.theta.start
        return from_search(self.model, outcome, outcome.verdict.fit.z.T, np.zeros((1, first)), np.eye(first))

    def solve(self, members: BatchMembers, start: Solution | None) -> tuple[Solution, np.ndarray]:
        """The members' maxima in the template's coordinates, and which of them are beyond doubt."""
        model, is_reml, design = self.model, bool(self.method.reml), members.designs["mean"]
        nrows, p = members.total(np.ones(model.frame.nrows)), design.to_template.shape[1]
        is_apart = members.present is not None and self.has_independent_levels
        reduce = self._on_separate_rows if is_apart or members.rows is not None else self._on_shared_rows
        levels, shift, scale = (reduce if members.repeats is None else self._on_drawn_rows)(members)
        objective = PooledGaussian(levels, model.triangles, scale, nrows - is_reml * p, is_reml)
        if model.fix:
            objective, outcome = self._with_held(objective)
        else:
            outcome = self._search(objective, start, nrows.mean())
        fit = outcome.verdict.fit
        maximum, aux = linear_solution(model, outcome, fit.z.T, shift, scale, objective.dof), fit.point.aux
        constant = members.total(np.log(self._row_scale))
        if is_reml:  # The prior is flat in the user's coefficients.
            constant = constant + model.frame.mean.fixed.log_det + np.linalg.slogdet(design.to_template)[1]
        root = model.triangles.root(maximum.z[:, model.spans.theta], maximum.axes)
        ratio = (root**2).sum((1, 2)) * (levels.triangles**2).sum((0, 1)).max(-1, initial=0)
        is_sure = maximum.converged & ~outcome.is_level & (ratio < _LARGEST_RATIO) & (aux.rounding < _MOST_ROUNDING)
        is_sure &= (nrows > p) & (scale > 1e-6 * abs(shift).max(-1, initial=0))
        if model.terms and self.has_independent_levels:  # The single fit refuses too few levels, or too many.
            count = levels.counts.sum(-1)
            is_sure &= (count > 1.5) & (count * model.triangles.size < nrows - 0.5)
        return members.in_template(model, maximum._replace(loglik=maximum.loglik + constant)), is_sure

    def _search(self, objective: PooledGaussian, start: Solution | None, nrows: float) -> SearchResult:
        """Climb from the variances of `start`, or else from a guess, and search as a single fit does."""
        model, triangles, count = self.model, self.model.triangles, len(objective.scale)
        counts = np.full(triangles.size, objective.levels.counts.sum(-1).max())
        sampling, (rows, columns) = np.minimum(1, counts / nrows), triangles.entries
        axes, theta = self._unit_axes, np.sqrt(0.7 / max(1, triangles.size)) * (rows == columns)[None]
        if start is not None:
            axes, theta = triangles.in_principal_axes(start.z[:, model.spans.theta], start.axes)
            theta = np.maximum(theta, np.sqrt(FLOOR * sampling[rows]) * (rows == columns))
        z, axes = np.repeat(theta.T, count, 1), np.repeat(np.moveaxis(axes, 0, -1), count, -1)
        task = new_task(z, self.method.max_steps, 0, objective.first_aux(z, axes))
        variances = SearchedVariances(triangles, counts, sampling, (), (), True, True, lambda: False)
        search = Search(Runner(block=partial(climb_each, objective.evaluate)), task, variances, None)
        if triangles.size == 1:
            search.is_open &= ~self._is_only_peak(objective, search.best.verdict, sampling[0])
        return search.finish()

    def _is_only_peak(self, objective: PooledGaussian, verdict: Verdict, sampling: float) -> np.ndarray:
        """Whether a maximum in one variance needs no further search, since the likelihood falls away on both sides.

        It is evaluated from zero to far above a row's variance, which costs less than one more climb.
        """
        grid = np.r_[
            0, np.geomspace(_FINEST * sampling, _COARSEST, 4 + int(np.log(_COARSEST / _FINEST / sampling) / 2))
        ]
        slopes = np.diff(objective.heights(grid * self._unit_axes[0, 0, 0] ** 2))
        variance = verdict.fit.z[0, :, None] ** 2
        falls = np.where(grid[1:] <= variance, slopes > 0, (grid[:-1] < variance) | (slopes < 0)).all(1)
        return falls & (verdict.status == INTERIOR) & (variance[:, 0] > grid[1] / 10) & (variance[:, 0] < grid[-1])

    def _with_held(self, objective: PooledGaussian) -> tuple[PooledGaussian, SearchResult]:
        """Maximize over log sigma, unless that is held too, and state the outcome in log sigma and theta."""
        model, count = replace(self.model, fix={}), len(objective.scale)
        values = Start(values={name: np.array([value]) for name, value in self.model.fix.items()})
        z, axes = started(model, np.ones((1, model.spans.size)), self._unit_axes, values)
        log_sigma, is_held = z[0, model.spans.scalars.start], "sigma" in self.model.fix
        objective = objective._replace(held=(held := z[0, model.spans.theta] * np.exp(log_sigma)))
        z = np.full((1, count), log_sigma) if is_held else np.log(objective.scale)[None]
        aux = objective.first_aux(z, np.repeat(np.moveaxis(axes, 0, -1), count, -1))
        task = new_task(z, self.method.max_steps, model.edges[model.spans.scalars.start], aux, is_held)
        verdict = judge(partial(climb_each, objective.evaluate), task)
        fit, no = verdict.fit, np.zeros(count, bool)
        theta, below = held[:, None] * np.exp(-fit.z), ((0, model.triangles.count), (0, 0))
        root = np.pad(np.vstack([np.ones_like(fit.z), -theta])[:, None] * fit.root, ((0, 0), *below))
        verdict = verdict._replace(
            fit=fit._replace(z=np.vstack([fit.z, theta]), root=root),
            **{name: np.pad(getattr(verdict, name), below) for name in ("side", "blamed", "direction")},
        )
        return objective, SearchResult(
            verdict, np.zeros((model.triangles.size, count), bool), verdict.side[0] != 0, no, no
        )

    def _on_shared_rows(self, members: BatchMembers) -> tuple[PooledLevels, np.ndarray, np.ndarray]:
        """The data of members that have the template's rows, or lack a few.

        Like the next two methods, it also returns the `shift` of each member's coefficients and the `scale` of its
        response, which the data hold as (y - X @ shift) / scale.
        """
        design, count, nrows = members.designs["mean"], members.size, self.model.frame.nrows
        fixed, shift, scale = self._with_response(design.shared, count)
        varying, dropped = design.varying * self._row_scale if self._is_weighted else design.varying, 0
        if members.present is not None:
            member, row = np.nonzero(~members.present)
            place = np.arange(len(row)) - np.searchsorted(member, member)
            indicators = np.zeros((count, dropped := int(place.max()) + 1, nrows))
            indicators[member, place, row] = 1.0
            varying = np.concatenate([indicators, varying], 1)
        k, q, width = varying.shape[1], self.model.triangles.size, varying.shape[1] + fixed.shape[1]
        flat, corner = varying.reshape(count * k, nrows), np.empty((count, width, width))
        corner[:, :k, :k], corner[:, k:, k:] = varying @ varying.mT, fixed.T @ fixed
        corner[:, :k, k:] = (flat @ fixed).reshape(count, k, width - k)
        corner[:, k:, :k] = corner[:, :k, k:].mT
        unused = np.arange(dropped)  # A member that lacks fewer rows has empty indicators, which this makes harmless.
        corner[:, unused, unused] = 1.0
        shift = np.pad(shift, ((0, 0), (k - dropped, 0)))
        if not q:
            return PooledLevels.without_levels(corner), shift, scale

        (triangles, shares), of_varying = self._classes, self._levels.coordinates(flat.T)
        products = pooled_products(
            shares, self._levels.coordinates(fixed), of_varying.reshape(q, shares.shape[1], count, k)
        )
        corner -= np.einsum("maajuv->muv", products)
        levels = triangles[:, :, None], np.asarray(shares.sum(1))[None], products.reshape(count, -1, width**2), corner
        return PooledLevels(*levels, dropped=dropped), shift, scale

    def _on_separate_rows(self, members: BatchMembers) -> tuple[PooledLevels, np.ndarray, np.ndarray]:
        """The data of members whose rows differ. Each level is a class, and a row that is absent has no weight."""
        design, count, q = members.designs["mean"], members.size, self.model.triangles.size
        weights = members.of_rows(self._row_scale) * (1.0 if members.present is None else members.present)
        shared = np.broadcast_to(design.shared.T, (count, *design.shared.T.shape))
        X, y = np.concatenate([design.varying, shared], 1) * weights[:, None], members.of_rows(self._response) * weights
        shift = np.linalg.solve(X @ X.mT, X @ y[..., None]).mT
        y = y - (shift @ X)[:, 0]
        scale = np.sqrt((y**2).mean(1)) + np.finfo(float).tiny
        columns = np.concatenate([X, (y / scale[:, None])[:, None]], 1)
        corner, width = columns @ columns.mT, columns.shape[1]
        if not q:
            return PooledLevels.without_levels(corner), shift[:, 0], scale
        codes, most = members.level_codes(self._term.codes, self._term.count)
        Z = np.stack(
            [np.broadcast_to(members.of_rows(column) * weights, y.shape).ravel() for column in self._term.columns]
        )
        levels = LevelQR((codes + most * np.arange(count)[:, None]).ravel(), count * most, Z)
        C = levels.coordinates(columns.mT.reshape(-1, width)).reshape(q, count, most, width).swapaxes(0, 1)
        corner -= (flat := C.reshape(count, -1, width)).mT @ flat
        triangles = np.ascontiguousarray(levels.triangle.mT).reshape(q, q, count, most)
        products = (C[:, :, None, :, :, None] * C[:, None, :, :, None]).reshape(count, -1, width**2)
        return PooledLevels(triangles, np.sign(abs(triangles).sum((0, 1))), products, corner), shift[:, 0], scale

    def _on_drawn_rows(self, members: BatchMembers) -> tuple[PooledLevels, np.ndarray, np.ndarray]:
        """The data of a bootstrap's replicates, in which all the rows of a level are drawn equally often."""
        columns, shift, scale = self._with_response(members.designs["mean"].shared, members.size)
        width, repeats = columns.shape[1], members.repeats
        assert repeats is not None
        if not self.model.terms:
            corner = np.stack([repeats @ (columns * column[:, None]) for column in columns.T], 1)
            return PooledLevels.without_levels(corner), shift, scale
        codes, (C, left) = self._term.codes, self._levels.split(columns)
        repeats = 1.0 * repeats[:, np.unique(codes, return_index=True)[1]]
        within = np.concatenate([summed(codes, left.T * column, self._term.count) for column in left.T])
        products = (C[:, None, :, :, None] * C[:, :, None]).reshape(1, -1, width**2)
        triangles, corner = self._levels.triangle.mT[:, :, None].copy(), (repeats @ within.T).reshape(-1, width, width)
        return PooledLevels(triangles, repeats, products, corner, repeats), shift, scale

    def _with_response(self, shared: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weighted rows of [X y] for the `shared` columns, and for `count` members y's shift and scale."""
        X, y = shared * self._row_scale[:, None], self._response * self._row_scale
        shift = np.linalg.solve(X.T @ X, y @ X)
        scale = np.sqrt(np.mean((y := y - X @ shift) ** 2)) + np.finfo(float).tiny
        return np.column_stack([X, y / scale]), np.tile(shift, (count, 1)), np.full(count, scale)

    @property
    def _term(self) -> UnstructuredTerm:
        return self.model.unstructured[0][0]

    @property
    def _is_weighted(self) -> bool:
        return self.model.log_scale is not None

    @cached_property
    def _row_scale(self) -> np.ndarray:
        """The factor that gives each row's residual the same variance."""
        return np.ones(self.model.frame.nrows) if self.model.row_scale is None else self.model.row_scale

    @cached_property
    def _response(self) -> np.ndarray:
        frame = self.model.frame
        return np.asarray(frame.response) - (0.0 if frame.mean.offset is None else frame.mean.offset)

    @property
    def _unit_axes(self) -> np.ndarray:
        """Axes (1, q, q) whose length is a typical row's standard deviation over sigma."""
        return self.model.axes(np.eye(self.model.triangles.size)[None], np.mean(self._row_scale**2) ** -0.5)

    @cached_property
    def _levels(self) -> LevelQR | Rotation:
        term = self._term
        return term.decoupled(LevelQR(term.codes, term.count, term.columns * self._row_scale))

    @cached_property
    def _classes(self) -> tuple[np.ndarray, np.ndarray | sparse.csr_array]:
        return level_classes(self._levels.triangle * np.sqrt(self._term.typical_variance))
