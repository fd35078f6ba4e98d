"""A hand-written model with a dense normal density in it, as the solver's `Objective`. It runs on the host.

`objective.normal_model` writes the log-likelihood as g(z, t), and `objective.dense_normal` has the derivatives of the
statistics t in the matrix C. A form Q = r'Pr also moves with r. With s = Pr and u_k = C_k s,

    Q_k = (2 r_k - u_k)'s,    Q_kl = 2 r_kl's - <ss', C_kl> + 2 (r_k - u_k)' P (r_l - u_l).

The Hessian is that of g with t made linear in z, plus each statistic's Hessian times g's slope in it. The average
information keeps only the slope in Q times 2 r_k'P r_l + u_k'P u_l of that sum.

Rows that share their mean are reduced once, to their average and a root of their scatter, so a step never sees them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxmle.linalg.threads import blas_threads
from jaxmle.objective.dense_normal import DenseNormal, RestrictedNormal, Symmetric
from jaxmle.objective.marginal import Mode
from jaxmle.objective.model import Arguments, Extras, Sums, TracedModel
from jaxmle.objective.normal_model import (
    NormalModel,
    Statistic,
    Subprogram,
    entry_slopes,
    rest_derivatives,
    run_constants,
)
from jaxmle.objective.terms import SumPart, Terms
from jaxmle.policy import policy
from jaxmle.solver.mode import scrambled
from jaxmle.solver.newton import Point
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.normal_forms import Stage


class Unsuitable(Exception):
    """The data or the point do not allow the closed form, so that JAX must differentiate the whole program."""


class _OnData:
    """A `Subprogram` on its data, as a function of all `size` coordinates."""

    def __init__(self, piece: Subprogram, inputs: Sequence[np.ndarray], size: int) -> None:
        self.coordinates, self.shape, self._size = list(piece.coordinates), piece.shape, size
        if len(self.shape) > 1 and not piece.is_linear:  # Distances, say, are computed once for both derivatives.
            constants, piece = piece.without_constants
            inputs = compiled(run_constants, constants)(inputs)
        self._jet = compiled(Subprogram.jet, piece).given(inputs)
        self._curvature = compiled(Subprogram.curvature, piece).given(inputs, calls=2)
        self._is_linear = piece.is_linear

    def jet(self, z: np.ndarray) -> tuple[np.ndarray, list[Symmetric]]:
        """The value, and its slope in each coordinate."""
        value, slopes = self._jet(z[self.coordinates])
        by_coordinate = dict(zip(self.coordinates, slopes, strict=True))
        return value, [by_coordinate.get(k) for k in range(self._size)]

    def curvature(self, z: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The Hessian of the sum of the value's entries times `weights`."""
        hessian = np.zeros((self._size, self._size))
        if not self._is_linear:
            hessian[np.ix_(self.coordinates, self.coordinates)] = self._curvature(z[self.coordinates], weights)
        return hessian


class _Residuals:
    """The vectors of one form, scaled by the roots of their `weights`, so that the form is a plain sum over them.

    Those that move are `offset` plus a linear map of `piece`. The `constant` ones stand for the scatter of many.
    """

    def __init__(self, form: Statistic, weights: np.ndarray, inputs: Sequence[np.ndarray], size: int) -> None:
        assert form.residuals is not None
        self._axis, self._shape, self._map, self._offset = form.role.axis, form.residuals.shape, None, 0.0
        spread = weights.reshape([length if a in form.role.kept else 1 for a, length in enumerate(self._shape)])
        weights = self._rows(np.broadcast_to(spread, self._shape))
        if not (weights[:, 0] >= 0).all() or (self._axis in form.role.kept and (weights != weights[:, :1]).any()):
            raise Unsuitable
        self._roots, self.constant = np.sqrt(weights[:, :1]), np.zeros((0, weights.shape[1]))
        self.piece: _OnData | None = _OnData(form.residuals, inputs, size)
        if not form.residuals.coordinates:
            self.constant, self.piece = _reduced(self._roots * self._rows(self.piece.jet(np.zeros(size))[0])), None
        elif form.mean and form.spread:
            self._share_mean(form.mean, form.spread, inputs, size)
        self.moving = 0 if self.piece is None else len(weights) if self._map is None else 1
        if self.moving * weights.shape[1] * size > policy().most_normal_slopes:
            raise Unsuitable

    def _share_mean(self, mean: Subprogram, spread: Subprogram, inputs: Sequence[np.ndarray], size: int) -> None:
        """Reduce the vectors, if all take the same entries of the `mean`. Numbering those shows which."""
        labels = np.arange(1.0, 1 + math.prod(mean.shape))
        rows, moved = (
            self._rows(compiled(Subprogram.jet, spread)(np.zeros(0), [at.reshape(mean.shape), *inputs])[0])
            for at in (0 * labels, labels)
        )
        if not (abs((moved := moved - rows) - (picks := np.rint(moved[0]))) < 1e-3).all():
            return
        total = np.linalg.norm(self._roots)
        average = self._roots[:, 0] ** 2 @ rows / total**2
        self.constant, self.piece = _reduced(self._roots * (rows - average)), _OnData(mean, inputs, size)
        self._map, self._offset = total * np.sign(picks) * (labels[:, None] == abs(picks)), total * average

    def jet(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The vectors that move (count, n), and their slopes (coordinates, count, n)."""
        assert self.piece is not None
        value, slopes = self.piece.jet(z)
        vectors = self._offset + self._forward(value)
        return vectors, np.array([0 * vectors if slope is None else self._forward(slope) for slope in slopes])

    def curvature(self, z: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The Hessian of the sum of the moving vectors' entries times `weights`."""
        assert self.piece is not None
        if self._map is not None:
            return self.piece.curvature(z, (weights @ self._map.T).reshape(self.piece.shape))
        others = [length for axis, length in enumerate(self._shape) if axis != self._axis]
        return self.piece.curvature(z, np.moveaxis((self._roots * weights).reshape(*others, -1), -1, self._axis))

    def _forward(self, value: np.ndarray) -> np.ndarray:
        return self._roots * self._rows(value) if self._map is None else value.reshape(1, -1) @ self._map

    def _rows(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self._axis, -1).reshape(-1, self._shape[self._axis])


class _Form(NamedTuple):
    """Some vectors' share in the statistic of this number: s, r_k and u_k. Constant vectors have no `residuals`."""

    statistic: int
    normal: DenseNormal
    scores: np.ndarray
    slopes: np.ndarray
    moved: np.ndarray
    residuals: _Residuals | None


class NormalObjective:
    """The objective of a `model` whose terms have these `pieces`. Making it may raise `Unsuitable`.

    `sums` evaluates the penalty, and the whole program at any point that is unsuitable.
    """

    def __init__(self, model: TracedModel, pieces: NormalModel, arguments: Arguments, sums: Sums) -> None:
        self._model, self._pieces, self._sums = model, pieces, sums
        size, (inputs, weights) = model.outer + model.inner, arguments[:2]
        self._matrices = {k: _OnData(piece, inputs, size) for k, piece in pieces.matrices.items()}
        self._rest: Callable[..., tuple[np.ndarray, ...]] = compiled(rest_derivatives, pieces).given(inputs, weights)
        if pieces.is_linear:  # One pass over the rows then serves every step.
            at_zero, slope, zeros = self._rest(np.zeros(len(pieces.rest.coordinates) + len(pieces.statistics)))
            self._rest = lambda x: (at_zero + slope @ x, slope, zeros)
        if not compiled(Terms.has_valid_indices, model.terms)(inputs):
            raise Unsuitable
        # An array of many entries is replaced by copies of their average, with the weights that g gives them.
        shares = [np.ones(statistic.shape) for statistic in pieces.statistics]
        if any(share.size > 1 for share in shares):
            slopes = compiled(entry_slopes, pieces)(np.zeros(len(pieces.rest.coordinates)), inputs, weights)
            shares = [slope / slope.sum() if slope.size > 1 else np.ones(slope.shape) for slope in slopes]
        self._statistics: list[_Residuals | float] = []  # a form's vectors, or the multiple of a log-determinant
        for statistic, share in zip(pieces.statistics, shares, strict=True):
            if statistic.role.stage is Stage.FORM:
                self._statistics.append(_Residuals(statistic, share, inputs, size))
            elif (share == share.flat[0]).all():
                self._statistics.append(share.flat[0] / (1 if statistic.role.stage is Stage.LOGDET else 2))
            else:
                raise Unsuitable
        forms = {k: form for k, form in enumerate(self._statistics) if isinstance(form, _Residuals)}
        if pieces.restricted is not None and forms[pieces.restricted].moving != 1:
            raise Unsuitable
        self._vectors = sum(form.moving + len(form.constant) for form in forms.values())

    def evaluate(self, z: np.ndarray, aux: Extras) -> Point:
        return self._evaluate(z, aux, True)

    @cached_property
    def approximate(self) -> Callable[[np.ndarray, Extras, bool], Point] | None:
        """The same with the average information in place of the Hessian, where that costs much less."""
        side = self._pieces.side
        is_cheaper = side >= policy().fewest_for_average_information and 0 < 4 * self._vectors < side
        return (lambda z, aux, is_rough: self._evaluate(z, aux, False)) if is_cheaper else None

    def _evaluate(self, z: np.ndarray, aux: Extras, is_exact: bool) -> Point:
        try:
            with blas_threads(self._pieces.side, False), np.errstate(all="ignore"):
                point = self._expand(z if aux.mode is None else np.r_[z, aux.mode.z], aux.mode, is_exact)
        except Unsuitable:
            return self._model.evaluate(self._sums, z, aux)
        penalty, mode = None, point.aux
        if self._model.penalty is not None:
            negated = self._sums.penalty(SumPart.derivatives, z if mode is None else np.r_[z, mode.z])
            penalty, outer = -negated[0], slice(len(z))
            point = Point(
                point.value - penalty, point.gradient + negated[1][outer], point.hessian + negated[2][outer, outer]
            )
        return point._replace(aux=Extras(penalty, mode))

    def _expand(self, z: np.ndarray, mode: Mode | None, is_exact: bool) -> Point:
        """The log-likelihood in the outer coordinates, from all of them. `aux` is the fixed effects' mode, if any."""
        pieces, outer, size = self._pieces, self._model.outer, len(z)
        normals = {k: self._factorized(matrix, z) for k, matrix in self._matrices.items()}
        if not all(np.isfinite(normal.logdet) for normal in normals.values()):
            if not pieces.is_by_cholesky:
                raise Unsuitable
            return Point.undefined(outer, mode)
        values, slopes = np.zeros(len(self._statistics)), np.zeros((len(self._statistics), size))
        forms, restricted = list[_Form](), None
        for k, (statistic, known) in enumerate(zip(pieces.statistics, self._statistics, strict=True)):
            normal = normals[statistic.role.matrix]
            if not isinstance(known, _Residuals):
                values[k], slopes[k] = known * normal.logdet, known * normal.logdet_slopes
                continue
            sets = list[tuple[DenseNormal, np.ndarray, np.ndarray, _Residuals | None]]()
            if len(known.constant):
                sets.append((normal, known.constant, np.zeros(()), None))
            if known.moving:
                vectors, of_vectors = known.jet(z)
                if k == pieces.restricted:
                    restricted = RestrictedNormal(normal, design := -of_vectors[outer:, 0])
                    if not restricted.information.rounding < 1e-6:  # The general route says which are not identified.
                        raise Unsuitable
                    shift = restricted.coefficients(vectors[0])
                    z, vectors, normal = np.r_[z[:outer], z[outer:] + shift], vectors - shift @ design, restricted
                sets.append((normal, vectors, of_vectors, known))
            for normal, vectors, of_vectors, residuals in sets:
                moved = normal.slopes_times(scores := normal.solve(vectors))
                values[k] += np.vdot(scores, vectors)
                slopes[k] += np.tensordot(2 * of_vectors - moved, scores, 2)
                forms.append(_Form(k, normal, scores, of_vectors, moved, residuals))

        read = list(pieces.rest.coordinates)
        value, of_rest, hessian = self._rest(np.r_[z[read], values])
        jacobian, weights = np.vstack([np.eye(size)[read], slopes]), of_rest[len(read) :]
        gradient, hessian = of_rest @ jacobian, jacobian.T @ hessian @ jacobian
        of_logdets: dict[tuple[int, DenseNormal], float] = defaultdict(float)  # by the matrix's number and its factor
        for statistic, known, weight in zip(pieces.statistics, self._statistics, weights, strict=True):
            if not isinstance(known, _Residuals):
                of_logdets[statistic.role.matrix, normals[statistic.role.matrix]] += known * weight
        if restricted is not None and pieces.restricted is not None:
            whole = normals[matrix := pieces.statistics[pieces.restricted].role.matrix]
            value = value - restricted.information.logdet / 2
            gradient = gradient + (whole.logdet_slopes - restricted.logdet_slopes) / 2
            of_logdets[matrix, whole] += 0.5
            of_logdets[matrix, restricted] -= 0.5
            covariance = restricted.information.precision / (-2 * weights[pieces.restricted])
            mode = Mode(z[outer:], covariance.diagonal().copy(), covariance)
        if is_exact:
            hessian = hessian + self._curvature(z, forms, weights, of_logdets)
        for form in () if is_exact else forms:
            of_mean = 2 * form.normal.products(form.slopes) if form.residuals else 0.0
            hessian = hessian + weights[form.statistic] * (form.normal.products(form.moved) + of_mean)
        return Point(np.asarray(value), gradient[:outer], (hessian + hessian.T)[:outer, :outer] / 2, mode)

    def _curvature(
        self, z: np.ndarray, forms: list[_Form], weights: np.ndarray, of_logdets: dict[tuple[int, DenseNormal], float]
    ) -> np.ndarray:
        """The sum of the forms' Hessians times their `weights`, and of the log-determinants' times theirs."""
        hessian, of_entries = np.zeros((len(z), len(z))), dict.fromkeys(self._matrices, np.zeros(()))
        for (matrix, normal), weight in of_logdets.items():
            if abs(weight) > 1e-14:
                hessian -= weight * normal.traces
                of_entries[matrix] = of_entries[matrix] + weight * normal.precision
        for k, normal, scores, slopes, moved, residuals in forms:
            matrix = self._pieces.statistics[k].role.matrix
            hessian += 2 * weights[k] * normal.products(slopes - moved)
            hessian += residuals.curvature(z, 2 * weights[k] * scores) if residuals else 0
            of_entries[matrix] = of_entries[matrix] - weights[k] * scores.T @ scores
        return hessian + sum(
            self._matrices[k].curvature(z, np.broadcast_to(entries, self._matrices[k].shape))
            for k, entries in of_entries.items()
        )

    def _factorized(self, matrix: _OnData, z: np.ndarray) -> DenseNormal:
        value, slopes = matrix.jet(z)
        slopes = [None if slope is None else np.ascontiguousarray(slope) for slope in slopes]
        left, right = np.split(scrambled(2 * len(value)), 2)
        for each in (value, *(slope for slope in slopes if slope is not None)):
            # For a symmetric matrix the two orders of a product agree, to the rounding of its terms.
            first, second = each @ right, each @ left
            if abs(left @ first - right @ second) > 1e-11 * (abs(first) + abs(second)).sum():
                raise Unsuitable
        return DenseNormal(value, slopes, kept=True)


def _reduced(vectors: np.ndarray) -> np.ndarray:
    """No more vectors than each has entries, with the same sum of outer products as these."""
    if len(vectors) <= vectors.shape[1]:
        return vectors
    if not np.isfinite(scatter := vectors.T @ vectors).all():
        raise Unsuitable
    scale = np.sqrt(np.where(scatter.diagonal() > 0, scatter.diagonal(), 1))
    values, axes = np.linalg.eigh(scatter / scale / scale[:, None])
    return (axes * np.sqrt(values.clip(0))).T * scale
