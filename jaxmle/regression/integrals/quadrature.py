"""Adaptive Gauss-Hermite quadrature over each independent block of a regression's effects.

A block's likelihood is the mean of exp f(η) over standard normal effects u. Here f is the log-density of its rows, and
their predictors are η = Xβ + Lu, with the loadings L = ZΛ. Let m be the mode of f - u'u / 2, H = I - L' f_ηη L the
negative Hessian there, and R the upper triangle with RR' = H⁻¹. Substitute u = m + Rx, and take nodes x with weights w
for the standard normal distribution (Liu and Pierce, 1994). The likelihood is then about

    det R  Σ w exp(g + x'x / 2),    where g = f(η) - u'u / 2.

One node gives Laplace's approximation. Write E for a mean over the nodes, weighted by the terms of this sum. In the
coordinates z, the logarithm of the rule has the exact gradient and Hessian

    E g_z + (log det R)_z    and    Cov g_z + E g_zz + (log det R)_zz,

where the nodes u move with m and R. Both u and η are linear in (1, x), so E g_zz needs only the moments of the rows'
first two derivatives with (1, x). The chain rule takes those back through R, H and m, by

    dR = -R Φ(R' dH R)    and    dm = H⁻¹ d(L' f_η),  with m held on the right,

in which Φ keeps the upper triangle and halves the diagonal. It runs on `Dual` numbers, whose changes are the Hessian.

Arrays have the rows or the blocks on their last axis.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.linalg.indexing import gather
from jaxmle.numerics.arrays import Array, Tree, is_traced, namespace, pytree
from jaxmle.numerics.dual import Dual, linear
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.linalg import diagonal, identity, inverse_root
from jaxmle.objective.derivatives import Derivatives
from jaxmle.objective.quadrature import hermite_grid
from jaxmle.objective.rows import summed
from jaxmle.policy import policy
from jaxmle.progress import checkpoint
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.integrals.blocks import EffectBlocks
from jaxmle.regression.integrals.laplace import AtMode, RegressionLaplace
from jaxmle.regression.integrals.stacking import StackedRows
from jaxmle.solver.newton import Point
from jaxmle.solver.status import INTERIOR
from jaxmle.tracing.partials import Index, up_to_second


@pytree("nodes")
class RegressionQuadrature:
    """The log-likelihood by a rule of so many `nodes` for each effect. `laplace` finds the modes that centre it."""

    laplace: RegressionLaplace
    blocks: EffectBlocks
    nodes: int

    def first_aux(self, z: Array, axes: Array) -> Aux:
        return self.laplace.first_aux(z, axes)

    @np.errstate(all="ignore")
    def evaluate(self, z: Array, aux: Aux) -> Point:
        """The value, gradient and Hessian at `z`. The value is NaN if no mode is found."""
        xp, at = namespace(z, aux, self.laplace.rows), self.laplace.at_mode(z, aux)
        if xp is np and at.search.outcome != INTERIOR:
            return Point.undefined(len(z), aux)
        rule = _Centred(self, at)
        value, hessian = xp.where(at.search.outcome == INTERIOR, rule.values.sum(), np.nan), rule.hessian()
        new = Aux(aux.axes, at.through_roots, aux.inner._replace(u=at.u, z=z, path=at.path))
        return Point(value, rule.scores.sum(-1), (hessian + hessian.T) / 2, new)

    @np.errstate(all="ignore")
    def scores(self, z: np.ndarray, aux: Aux) -> np.ndarray:
        """The gradient of each block's log-likelihood, in shape (blocks, coordinates)."""
        return _Centred(self, self.laplace.at_mode(z, aux)).scores.T

    def row_slopes(self, z: np.ndarray, aux: Aux) -> list[np.ndarray]:
        """The slope of the log-likelihood in each row's offset, for each predictor."""
        return [slopes.value for slopes in _Centred(self, self.laplace.at_mode(z, aux)).gradients[0]]

    @cached_property
    def node_batches(self) -> tuple[np.ndarray, np.ndarray, StackedRows]:
        """The nodes as (1, x) and their log w + x'x / 2, in equal batches; and a copy of the rows for each in a batch.

        A trace takes one node at a time, since it runs over many responses already.
        """
        rows, (x, log_weights) = self.laplace.rows, hermite_grid(self.nodes, len(self.blocks.members))
        most = 1 if is_traced(rows) else max(1, policy().run_numbers // (4 * rows.count))
        count = -(-len(x) // most)
        padding = (0, -len(x) % count)
        points = np.pad(np.c_[np.ones(len(x)), x], (padding, (0, 0))).reshape(count, -1, 1 + x.shape[1])
        log_weights = np.pad(log_weights + (x * x).sum(1) / 2, padding, constant_values=-np.inf)
        return points, log_weights.reshape(count, -1, 1), StackedRows(rows, [], points.shape[1])


class _Moments(NamedTuple):
    """Weighted means over the nodes. With a predictor that has no effects, (1, x) is only the 1."""

    first: dict[Index, Array]  # of each of the rows' first derivatives times (1, x)
    second: dict[Index, Array]  # of each second derivative times (1, x) for each of its two predictors
    nodes: Array  # of (1, x)(1, x)', in each block
    slopes: Array  # of g_z, in each block
    products: Array  # of g_z g_z', summed over the blocks


@immutable()
class _Centred:
    """The rule at the mode for some coordinates. The changes of its `Dual` numbers are along each coordinate."""

    rule: RegressionQuadrature
    at: AtMode

    @cached_property
    def values(self) -> Array:
        """The log-likelihood of each block."""
        return self._log_sums + namespace(root := self._root.value).log(diagonal(root)).sum(0)

    @cached_property
    def scores(self) -> Array:
        """The gradient of each block's log-likelihood, in shape (coordinates, blocks)."""
        root = self._root
        return self._moments.slopes + (_change(root).diagonal(0, 1, 2) / root.value.diagonal()).sum(-1)

    def hessian(self) -> Array:
        """The Hessian of the log-likelihood."""
        moments = self._moments
        return _change(self.gradients[1]) + moments.products - moments.slopes @ moments.slopes.T

    @cached_property
    def gradients(self) -> tuple[list[Dual], Dual]:
        """The gradient in the rows' predictors, and in the coordinates. They change with the nodes' weights held.

        A name that begins with `of` is a gradient.
        """
        moments, loadings, root, row = self._moments, self._loadings, self._root, self._row
        rows, directions = self.at.objective.rows, range(len(self._predictors))
        of_predictors = [self._of_predictor(k) for k in directions]
        of_frame = _einsum("ajb,jkb->akb", self._frame, Dual(-moments.nodes))
        of_frame += self._by_block(sum(_einsum("an,jn->ajn", L, of_predictors[k]) for k, L in loadings.items()))

        # From R to H, and on to the predictors at the mode.
        eye = np.eye(len(root.value))[..., None]
        upper = (_einsum("aib,ajb->ijb", root, _part(of_frame, slice(1, None))) + Dual(eye)) * self._upper
        half = _einsum("aib,ijb->ajb", root, linear(lambda x: x + x.swapaxes(-2, -3), upper))
        of_curvature = self._to_rows(_einsum("ajb,cjb->acb", half, root))  # -2 times the gradient in H
        spread = {k: _einsum("acn,cn->an", of_curvature, L) for k, L in loadings.items()}
        pairs = {(a, b): _einsum("an,an->n", loadings[a], spread[b]) * 0.5 for a in loadings for b in loadings}
        of_etas: list[Any] = [sum(weight * row(*pair, k) for pair, weight in pairs.items()) for k in directions]

        # From the mode to what determines it.
        of_mode = _part(of_frame, 0) + self._by_block(sum(_scaled(L, of_etas[k]) for k, L in loadings.items()))
        adjoint = self._to_rows(_einsum("aib,ib->ab", root, _einsum("aib,ab->ib", root, of_mode)))
        shifts = {k: _einsum("an,an->n", L, adjoint) for k, L in loadings.items()}
        of_etas = [of_etas[k] + sum(shift * row(a, k) for a, shift in shifts.items()) for k in directions]

        frame, system, size = self._frame_of_rows, self.at.objective.system, len(self.at.z)
        of_loadings = {
            k: _einsum("ajn,jn->an", frame, of_predictors[k])
            + _scaled(_part(frame, 0), of_etas[k])
            + _scaled(adjoint, row(k))
            + sum(_scaled(spread[a], row(a, k)) for a in loadings)
            for k in loadings
        }
        of_roots = system.outer(system.from_rows(of_loadings), Dual(self.rule.blocks.indicators))
        of_z = self.at.prior.gradient([linear(lambda x: x.sum(-3), x) for x in of_roots], None, 0.0, np.eye(size))
        of_rows = [of_etas[k] + _part(of_predictors[k], 0) for k in directions]
        for k in directions:
            if rows.spans[k]:
                of_z += linear(partial(rows.to_gradient, k, size=size), of_rows[k])
        return of_rows, of_z

    @cached_property
    def _changes(self) -> list[Array]:
        """The slopes of the predictors at the mode."""
        at, dz = self.at, np.eye(len(self.at.z))
        return at.predictor_changes(dz, at.prior.duals(dz)[0], Dual(at.u, at.path))

    @cached_property
    def _row(self) -> Callable[..., Dual]:
        """From some directions to the rows' derivative in them, at the mode."""
        return self.at.row_derivatives(self._changes)

    @cached_property
    def _loadings(self) -> dict[int, Dual]:
        """L for each predictor that has effects, in shape (width, rows)."""
        system, roots = self.at.objective.system, self.at.prior.duals(np.eye(len(self.at.z)))[0]
        roots = [Dual(root.value, None if root.change is None else root.change[:, None]) for root in roots]
        return system.to_rows(system.scale(roots, Dual(self.rule.blocks.indicators)))

    @cached_property
    def _upper(self) -> Any:
        """The factors by which Φ multiplies a matrix."""
        width = len(self.rule.blocks.members)
        return (np.tri(width).T - np.eye(width) / 2)[..., None]

    @cached_property
    def _root(self) -> Dual:
        """R, in shape (width, width, blocks)."""
        loadings = self._loadings
        weighted = {a: sum(_scaled(L, self._row(a, b)) for b, L in loadings.items()) for a in loadings}
        curvature = self._by_block(sum(_einsum("in,jn->ijn", L, weighted[a]) for a, L in loadings.items()))
        root = Dual(inverse_root(identity(curvature.value) - curvature.value))
        whitened = _einsum("aib,ajb->ijb", root, _einsum("acb,cjb->ajb", Dual(_change(curvature)), root))
        return Dual(root.value, _einsum("aib,ijb->ajb", root, whitened * self._upper).value)

    @cached_property
    def _frame(self) -> Dual:
        """m and R side by side, which take (1, x) to u."""
        xp, root = namespace(self.at.u, self._root.value), self._root

        def beside(u: Array, R: Any) -> Array:
            in_blocks = gather(xp.concatenate([u, xp.zeros((*u.shape[:-1], 1))], -1), self.rule.blocks.members)
            return xp.concatenate([in_blocks[..., None, :], R], -2)

        return Dual(beside(self.at.u, root.value), beside(self.at.path, root.change))

    @cached_property
    def _frame_of_rows(self) -> Dual:
        return self._to_rows(self._frame)

    @cached_property
    def _predictors(self) -> list[Dual]:
        """Each predictor's coefficients of (1, x), or of the 1 alone if it has no effects."""
        xp, predictors = namespace(self.at.u, self._root.value), []
        for k, (eta, change) in enumerate(zip(self.at.etas, self._changes, strict=True)):
            parts = [(eta[None], change[:, None])]
            if k in self._loadings:
                of_x = _einsum("an,ajn->jn", self._loadings[k], _part(self._frame_of_rows, slice(1, None)))
                parts.append((of_x.value, _change(of_x)))
            predictors.append(Dual(*(xp.concatenate(side, -2) for side in zip(*parts, strict=True))))
        return predictors

    @cached_property
    def _log_sums(self) -> Array:
        """The logarithm of the sum over the nodes, for each block."""
        xp, at_mode = namespace(self._root.value), self._by_block(Dual(self.at.derivatives[()])).value
        height = at_mode - (self._frame.value[:, 0] ** 2).sum(0) / 2  # g at the mode keeps the terms in range.
        return height + xp.log(self._summed_over_nodes(lambda _, terms, f: xp.exp(terms - height).sum(0), [()]))

    @cached_property
    def _moments(self) -> _Moments:
        xp, codes, log_sums = namespace(self._root.value), self.rule.blocks.codes, self._log_sums
        sizes, changes = [len(each.value) for each in self._predictors], [_change(each) for each in self._predictors]
        of_prior = xp.einsum("ajb,zakb->zjkb", self._frame.value, self._frame.change)  # u'u_z, a form in (1, x)
        of_prior = of_prior.reshape(len(of_prior), of_prior.shape[1] ** 2, of_prior.shape[-1])

        def of_batch(points: Array, terms: Array, f: Derivatives) -> _Moments:
            weights, squares = xp.exp(terms - log_sums), points.T[:, None] * points.T
            of_rows = gather(weights, codes)
            if xp is not np or not weights.all():  # A node may lie outside the support.
                f = f.map(lambda values: xp.where(of_rows > 0, values, 0.0))
            scores = {index[0]: values for index, values in f.items() if len(index) == 1}
            by_row: Any = sum(score * (points[:, : sizes[k]] @ changes[k]) for k, score in scores.items())
            slopes = self._by_block(Dual(by_row)).value - squares.reshape(-1, len(points)).T @ of_prior
            weighted = slopes * weights
            return _Moments(
                {(k,): points.T[: sizes[k]] @ (score * of_rows) for k, score in scores.items()},
                {
                    index: squares[: sizes[index[0]], : sizes[index[1]]] @ (values * of_rows)
                    for index, values in f.items()
                    if len(index) == 2
                },
                squares @ weights,
                weighted.sum(1),
                weighted.reshape(-1, weights.size) @ slopes.reshape(-1, weights.size).T,
            )

        return self._summed_over_nodes(of_batch, up_to_second(len(sizes)))

    def _of_predictor(self, k: int) -> Dual:
        """The gradient of E f in the coefficients of one of the `_predictors`, with the weights held."""
        first, second = self._moments[:2]
        total = Dual(first.get((k,), np.zeros((len(self._predictors[k].value), self.at.objective.rows.count))))
        for a, predictor in enumerate(self._predictors):
            if (moment := second.get((min(a, k), max(a, k)))) is not None:
                subscripts = "jin,zin->zjn" if k <= a else "ijn,zin->zjn"
                total += Dual(np.zeros(()), namespace(moment).einsum(subscripts, moment, predictor.change))
        return total

    def _summed_over_nodes(self, function: Callable[[Array, Array, Derivatives], Tree], wanted: list[Index]) -> Tree:
        """Add up a function of each batch of nodes, the logarithms of their terms, and the `wanted` derivatives."""
        (points, log_weights, rows), predictors, frame = self.rule.node_batches, self._predictors, self._frame.value

        def of_batch(points: Array, log_weights: Array) -> Tree:
            f = rows.derivatives([points[:, : len(each.value)] @ each.value for each in predictors], wanted)
            terms = self._by_block(Dual(f[()])).value - ((points @ frame) ** 2).sum(0) / 2 + log_weights
            return function(points, terms, f)

        def add(total: Tree, batch: Any) -> tuple[Tree, None]:
            return jax.tree.map(lambda a, b: a + b, total, of_batch(*batch)), None

        if is_traced(self._root.value):
            shapes = jax.eval_shape(of_batch, points[0], log_weights[0])
            zeros = jax.tree.map(lambda kind: np.zeros(kind.shape), shapes)
            return jax.lax.scan(add, zeros, (points, log_weights))[0]
        total = of_batch(points[0], log_weights[0])
        for batch in zip(points[1:], log_weights[1:], strict=True):
            checkpoint()
            total = add(total, batch)[0]
        return total

    def _by_block(self, of_rows: Any) -> Dual:
        blocks = self.rule.blocks
        return linear(lambda values: summed(blocks.codes, values, blocks.members.shape[1]), of_rows)

    def _to_rows(self, of_blocks: Dual) -> Dual:
        return linear(lambda values: gather(values, self.rule.blocks.codes), of_blocks)


def _einsum(subscripts: str, left: Dual, right: Any) -> Dual:
    """The product of two arrays, in Einstein's notation."""
    subscripts = "..." + subscripts.replace(",", ",...").replace("->", "->...")
    return linear(lambda a, b: namespace(a, b).einsum(subscripts, a, b), left, right)


def _change(dual: Dual) -> Array:
    """The changes of what depends on the coordinates."""
    assert dual.change is not None
    return dual.change


def _scaled(vectors: Dual, factors: Dual) -> Dual:
    """Each row's vector times its factor."""
    return linear(lambda a, b: a * b[..., None, :], vectors, factors)


def _part(coefficients: Dual, which: int | slice) -> Dual:
    """Some of the coefficients of (1, x)."""
    return linear(lambda x: x[..., which, :], coefficients)
