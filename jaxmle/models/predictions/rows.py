"""A fit's linear predictors on any rows, as combinations of its coordinates and its effects."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import sparse

from jaxmle.formula.predictor import GroupedPlaces, Predictor
from jaxmle.models.inference.errors import Fitted
from jaxmle.numerics.coded import Coded, Matrix, dense
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import placed
from jaxmle.regression.coordinates.components import ModelPoint
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.linear.solver import LinearSolver
from jaxmle.regression.specification import Specification, log_scale, residual_cells
from jaxmle.regression.terms.base import RandomTerm

# The step of the differences that give a function's slopes, in standard errors of its argument.
_STEP = 1e-4


class Combination(NamedTuple):
    """Some estimates, one for each row, and how they err to first order.

    The error is a weighted sum of the errors of the fit's coordinates and of its effects, plus independent noise.
    """

    value: np.ndarray  # (rows,)
    coordinates: Matrix  # (rows, coordinates)
    effects: sparse.csr_array | None = None  # (rows, effects)
    noise: Any = 0.0  # its variance: one number, or one for each row

    def variance(self, fitted: Fitted) -> np.ndarray:
        if not isinstance(self.coordinates, Coded):
            return fitted.variances(self.coordinates, self.effects) + self.noise
        total = np.zeros(len(self.value)) if self.effects is None else fitted.variances_given(self.effects)
        for rows, loadings in self.coordinates.products(fitted.maximum.root):
            if self.effects is not None:
                loadings += self.effects[rows] @ fitted.effects_root
            total[rows] += np.vecdot(loadings, loadings)
        return total + self.noise


@immutable()
class Request:
    """The rows at which a fit is to be evaluated: their designs, and any places in the residual structure.

    `columns` holds their trials and weights. Unless `uses_groups`, the fitted random effects are left out.
    """

    fitted: Fitted
    predictors: Mapping[str, Predictor]
    residual: GroupedPlaces | None
    columns: Mapping[str, Any]
    uses_groups: bool = True

    @classmethod
    def of(
        cls, fitted: Fitted, data: Any, random: bool, only: Collection[str] | None = None, new_groups: bool = False
    ) -> "Request":
        """The rows of `data`, or the fitted rows if it is None, for all the predictors or `only` some.

        `random` uses the fitted effects. With `new_groups`, the random terms are read even without it, for the variance
        that they add.
        """
        frame = fitted.solver.model.frame
        if data is None:
            frame.require_rows()
            predictors = {
                name: predictor for name, predictor in frame.predictors.items() if only is None or name in only
            }
            return cls(fitted, predictors, frame.residual, frame.columns, random)
        return cls(fitted, *frame.at(data, random or new_groups, only, random), {}, random)

    @property
    def model(self) -> Specification:
        return self.fitted.solver.model

    @property
    def count(self) -> int:
        return len(next(iter(self.predictors.values())).fixed.columns)

    def value(self, name: str) -> np.ndarray:
        """One predictor's value in each row, with any limit that its coefficients have reached."""
        predictor, maximum = self.predictors[name], self.fitted.maximum
        value = predictor.fixed.columns @ maximum.at_edges[self.model.spans.coefficients[name]]
        if self.model.response.has_baseline:  # The baseline hazard holds the intercept.
            value = value - Parameters(self.model).origin @ maximum.z
        if (effects := self.effects(name)) is not None:
            value = value + (effects @ self.fitted.posterior.modes if maximum.converged else np.nan)
        return value if predictor.offset is None else value + predictor.offset

    def values(self) -> dict[str, Any]:
        """All the predictors and the scalars, as a response's methods take them."""
        model, z = self.model, self.fitted.maximum.at_edges
        layout, settings = model.response.layout
        scalars = {}
        if not model.is_linear:
            names = (entry.name for entry in layout.entries)
            scalars = dict(zip(names, layout.values(z[model.spans.scalars], settings), strict=True))
        thresholds = {f"threshold {k}": z[place] for k, place in enumerate(model.spans.thresholds)}
        return {name: self.value(name) for name in self.predictors} | scalars | thresholds

    def scalars(self) -> dict[str, Combination]:
        """The thresholds and a family's scalar parameters, with their errors. Those of a user are left out."""
        model, z, values = self.model, self.fitted.maximum.z, replace(self, predictors={}).values()
        # Each one's coordinate, and its slope in that.
        places: dict[str, Any] = {f"threshold {k}": (place, 1.0) for k, place in enumerate(model.spans.thresholds)}
        if model.response.is_ready_made and not model.is_linear:
            layout, settings = model.response.layout
            for entry, setting, place in zip(layout.entries, settings, model.spans.scalars, strict=False):
                places[entry.name] = place, entry.constraint.push(z[place], np.array(1.0), setting)
        return {name: Combination(values[name], slope * np.eye(1, len(z), k)) for name, (k, slope) in places.items()}

    def effects(self, name: str) -> sparse.csr_array | None:
        """The weights of one predictor's rows on the fit's effects, or None if it uses none."""
        return self._effects(name, False)[0]

    def combination(self, name: str, adds_groups: bool = False) -> Combination:
        """One predictor with its errors. With `adds_groups`, rows with no fitted effects get new ones' variance."""
        X, span, size = self.predictors[name].fixed.columns, self.model.spans.coefficients[name], self.model.spans.size
        coordinates = (
            replace(X, rotation=placed(X.rotation, span, size)) if isinstance(X, Coded) else placed(X, span, size)
        )
        if self.model.response.has_baseline:
            coordinates = dense(coordinates) - Parameters(self.model).origin
        return Combination(self.value(name), coordinates, *self._effects(name, adds_groups))

    def group_variance(self, name: str) -> Any:
        """The variance that new groups would add to a predictor, for each row, or 0 if it has no random term."""
        return Request(self.fitted, self.predictors, None, {}, False)._effects(name, True)[1]

    def group_covariance(self, first: str, second: str) -> np.ndarray | None:
        """The covariance that new groups would add between two predictors, for each row. None if no tag joins them."""
        return replace(self, uses_groups=False)._unseen_covariance(first, second)

    def residual_variance(self) -> tuple[Any, np.ndarray]:
        """In a linear model, the weights on the fitted residuals that predict each row's, and the variance left."""
        model, z, offset = self.model, self.fitted.maximum.z, log_scale(self.columns)
        if (structure := model.residual) is None:
            sigma2 = cast(LinearSolver, self.fitted.solver).variance(self.fitted.maximum)
            return None, sigma2 * np.exp(2 * (0.0 if offset is None else offset)) + np.zeros(self.count)
        term = self.residual or structure.term
        cells = residual_cells(term, self.predictors.get("dispersion"), offset)
        if not self.residual:
            cells = cells._replace(codes=np.zeros(self.count, int), slots=np.zeros(self.count, int))
        cells = cells if self.uses_groups and self.residual else cells._replace(codes=np.full(self.count, -1))
        weights, variance = structure.krige(z[model.residual_span], cells, True)
        return weights if weights.nnz else None, variance

    def delta(
        self, function: Callable[[dict[str, Any]], np.ndarray], extra: Mapping[str, Combination] = {}
    ) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate a function of `values()` and `extra`, which gives the rows first, and its delta-method errors."""
        estimate, columns = self.linearized(function, extra)
        errors = [np.sqrt(column.variance(self.fitted)) for column in columns]
        return estimate, np.transpose(errors).reshape(estimate.shape)

    def linearized(
        self, function: Callable[[dict[str, Any]], np.ndarray], extra: Mapping[str, Combination] = {}
    ) -> tuple[np.ndarray, list[Combination]]:
        """Evaluate a function of `values()` and `extra`, which gives the rows first, and say how each column errs.

        The slopes are central differences. Each row must depend only on its entries of the arguments.
        """
        fitted, values = self.fitted, self.values()
        parts = {name: self.combination(name) for name in self.predictors} | dict(extra) | self.scalars()
        values |= {name: part.value for name, part in extra.items()}
        estimate, slopes = function(values), {}
        for name, part in parts.items():
            step = _STEP * np.sqrt(part.variance(fitted))
            step = np.where((step > 0) & np.isfinite(part.value), np.minimum(step, 1e-3), 0.0)
            change = function(values | {name: part.value + step}) - function(values | {name: part.value - step})
            slopes[name] = np.where(step > 0, change.T / (2 * step), 0.0).reshape(-1, self.count)
        columns, pairs = [], combinations(self.predictors if self.uses_groups else (), 2)
        joined = {pair: shared for pair in pairs if (shared := self._unseen_covariance(*pair)) is not None}
        for k in range(estimate.size // self.count):
            terms = [(slopes[name][k], part) for name, part in parts.items()]
            effects = [sparse.diags_array(slope) @ part.effects for slope, part in terms if part.effects is not None]
            coordinates: Any = sum(slope[:, None] * dense(part.coordinates) for slope, part in terms)
            noise = sum(slope**2 * part.noise for slope, part in terms)
            noise = noise + 2 * sum(slopes[a][k] * slopes[b][k] * shared for (a, b), shared in joined.items())
            columns.append(Combination(estimate, coordinates, sum(effects[1:], effects[0]) if effects else None, noise))
        return estimate, columns

    def _unseen_covariance(self, first: str, second: str) -> np.ndarray | None:
        """The covariance between two predictors of the effects that no fitted row shares, if a tag joins them."""
        point, parts = ModelPoint(self.fitted.maximum.z, self.fitted.maximum.axes), []
        predictors = [self.predictors[name] for name in (first, second)]
        predictors = predictors if self.uses_groups else [predictor.ungrouped() for predictor in predictors]
        for term, placement in self.model.unstructured:
            if self._adds_to(term, first) and self._adds_to(term, second):
                parts.append(np.vecdot(*(term.unseen_root(predictor, point, placement) for predictor in predictors)))
        return np.sum(parts, 0) if parts else None

    def _adds_to(self, term: RandomTerm, name: str) -> bool:
        return list(self.model.frame.predictors).index(name) in term.directions

    @cached_property
    def _known_effects(self) -> dict[tuple[str, bool], tuple[Any, Any]]:
        return {}

    def _effects(self, name: str, adds_groups: bool) -> tuple[Any, Any]:
        if (name, adds_groups) not in self._known_effects:
            self._known_effects[name, adds_groups] = self._loadings(name, adds_groups)
        return self._known_effects[name, adds_groups]

    def _loadings(self, name: str, adds_groups: bool) -> tuple[Any, Any]:
        """The rows' weights on all the effects, or None; and the variance of those that no fitted row shares."""
        model, predictor, maximum = self.model, self.predictors[name], self.fitted.maximum
        noise: Any = 0.0
        parts = [sparse.csr_array((self.count, block.width * block.count)) for block in model.blocks]
        reads_random = predictor.is_mixed and (self.uses_groups or adds_groups)
        if reads_random and not self.uses_groups:
            predictor = predictor.ungrouped()
        is_used = False
        for k, (term, placement) in enumerate(model.placed):
            if self._adds_to(term, name) and (term.is_in_mean or reads_random):
                parts[k], unshared = term.loadings(predictor, ModelPoint(maximum.z, maximum.axes), placement)
                noise = noise if term.is_in_mean else noise + unshared
                is_used |= term.is_in_mean or self.uses_groups
        return sparse.hstack(parts, "csr") if is_used else None, noise
