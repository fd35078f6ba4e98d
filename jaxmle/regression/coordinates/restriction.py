"""A regression's objective in fewer coordinates, those that are left when some parameters are held.

The objective keeps its coordinates z, and the solver climbs in w. With J the Jacobian of z(w), and g and H the
gradient and Hessian in z, those in w are J'g and J'HJ + Σ g_k ∇²z_k. The maximum is then carried back to z, where its
covariance is singular, so that nothing downstream need know what was held.

Here theta is the last part of z: the entries of the triangular roots of the unstructured terms' covariances.
z is linear in w but for theta. w lists the linear part, then each `HeldTerm`'s tied coordinates, and lastly the theta
of the free effects, so the search for the highest maximum sees an ordinary, smaller model.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from jaxmle.covariances.unstructured import Triangles
from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import consecutive
from jaxmle.problem.constraints import NO_EDGE
from jaxmle.regression.coordinates.held_terms import HeldTerm
from jaxmle.regression.coordinates.named import named_coordinates
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.linear.moments import FLOOR
from jaxmle.regression.running import Objectives
from jaxmle.regression.search.climbs import SearchedVariances, SearchResult
from jaxmle.regression.specification import Specification
from jaxmle.solver.newton import Evaluate, Point, Task, new_task
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program
from jaxmle.tracing.snapshot import take_snapshot

# A logarithm or an inverse hyperbolic tangent of this size is clear of its edge.
_FAR_INSIDE = 3.0


class Anchor(NamedTuple):
    """What z(w) depends on beside w. It may differ by response, so it travels with the climb."""

    origin: Array  # the linear part of z at w = 0
    lengths: Array  # of the model's axes
    log_sigma: Array  # where theta is relative, the sigma at which it equals the theta of the free effects in w


@pytree("curve", "tail")
class Chart:
    """The function z(w) for one response: `anchor.origin + linear @ w`, with any `curve` for theta.

    The curve takes the last `tail` coordinates of w, the free effects' axes, and the anchor. The model's axes are
    `into @ axes @ back + constant * anchor.lengths`.
    """

    linear: Array
    into: Array
    back: Array
    constant: Array
    captured: Sequence[Array]
    curve: Program | None
    tail: int

    def axes(self, axes: Array, anchor: Anchor) -> Array:
        """The model's axes, given those of the free effects."""
        return self.into @ axes @ self.back + self.constant * anchor.lengths

    def at(self, w: Array, axes: Array, anchor: Anchor) -> Array:
        """The value of z."""
        z = anchor.origin + self.linear @ w
        if self.curve is None:
            return z
        theta = compiled(_run, self.curve)(w[len(w) - self.tail :], [axes, *anchor, *self.captured])
        return namespace(z, theta).concatenate([z[: len(z) - len(theta)], theta])

    def expand(self, w: Array, axes: Array, anchor: Anchor) -> tuple[Array, Array, Array | None]:
        """z, its Jacobian in w, and the second derivatives (theta, tail, tail) of the curve, if there is one."""
        z, xp = anchor.origin + self.linear @ w, namespace(w, axes, anchor, self.linear)
        if self.curve is None:
            return z, self.linear, None
        theta, slopes, curvatures = compiled(_expand, self.curve)(
            w[len(w) - self.tail :], [axes, *anchor, *self.captured]
        )
        first, slopes = len(z) - len(theta), xp.pad(slopes, ((0, 0), (len(w) - self.tail, 0)))
        return xp.concatenate([z[:first], theta]), xp.concatenate([self.linear[:first], slopes]), curvatures


@pytree()
class Restricted:
    """An objective as a function of w. Its warm start's `inner` pairs the wrapped objective's with the anchor."""

    objective: Any
    chart: Chart

    def evaluate(self, w: Array, aux: Aux) -> Point:
        return self._through(self.objective.evaluate, w, aux)

    def approximate(self, w: Array, aux: Aux, is_rough: bool) -> Point:
        return self._through(partial(self.objective.approximate, is_rough=is_rough), w, aux)

    def _through(self, evaluate: Evaluate, w: Array, aux: Aux) -> Point:
        """Evaluate at z(w), and carry the derivatives over to w by the chain rule."""
        inner, anchor = aux.inner
        z, jacobian, curvatures = self.chart.expand(w, aux.axes, anchor)
        if inner:
            inner = inner._replace(axes=self.chart.axes(aux.axes, anchor))
        value, gradient, hessian, inner = evaluate(z, inner)
        xp, hessian = namespace(z, gradient), jacobian.T @ hessian @ jacobian
        if curvatures is not None:
            curvature = xp.tensordot(gradient[len(z) - len(curvatures) :], curvatures, 1)
            hessian = hessian + xp.pad(curvature, (len(w) - self.chart.tail, 0))
        aux = inner._replace(axes=aux.axes, fit_gradient=inner.fit_gradient @ jacobian) if inner else aux
        return Point(value, gradient @ jacobian, hessian, aux._replace(inner=(inner, anchor)))


class _Linear(NamedTuple):
    """The part of w that z follows linearly, in all the model's coordinates."""

    columns: np.ndarray  # (size, k): the change of z for each
    rows: np.ndarray  # (k, size): what reads each from z
    places: np.ndarray  # (k,): the coordinate that each is, or for a mixture the first of its predictor


@immutable(eq=False)
class Restriction:
    """Moves a fit to the coordinates w and back, for an objective whose coordinates are `free` among the model's.

    If nothing is held, each method returns what it is given. With `is_absolute`, the free effects' theta is not
    relative to sigma, so that sigma reaches zero alone; the objective then has sigma for a coordinate.
    """

    model: Specification
    free: np.ndarray
    is_absolute: bool = False

    @cached_property
    def is_empty(self) -> bool:
        """Whether w is the same as the objective's coordinates."""
        if not (self.model.fix or self.model.subspaces or self.is_absolute):
            return True
        return not self.is_absolute and len(self.edges) == len(self.free)

    @cached_property
    def terms(self) -> list[HeldTerm]:
        return held_terms(self.model)

    @cached_property
    def edges(self) -> np.ndarray:
        """For each coordinate of w, at which of its infinities a parameter reaches a limit."""
        parts = [self.model.edges[self._linear.places], *(term.edges for term in self.terms)]
        return np.concatenate([*parts, np.full(self._triangles.count, NO_EDGE)]).astype(np.int8)

    def whole(self, w: Array, z: Array, axes: Array, *anchor: Array) -> tuple[Array, Array]:
        """All the model's coordinates and the axes, as JAX functions of w. Any that w lacks are those of `z`."""
        if anchor:
            w, axes = self.chart.at(w, axes, Anchor(*anchor)), self.chart.axes(axes, Anchor(*anchor))
        if len(self.free) == len(z):
            return w, axes
        if not len(self.free):
            return z, axes
        places = np.zeros(len(z), int)
        places[self.free] = np.arange(len(self.free))
        return namespace(z, w).where(np.isin(np.arange(len(z)), self.free), w[places], z), axes

    def objectives(self, objectives: Objectives) -> Objectives:
        """The objectives as functions of w."""
        if self.is_empty:
            return objectives
        return objectives._replace(objective=Restricted(objectives.objective, self.chart))

    def task(self, objective: Any, z: np.ndarray, axes: np.ndarray, is_start: bool = True) -> Task:
        """Make tasks in w, with no budget yet, that start from the model's coordinates z (responses, size) and axes.

        `objective` is the unrestricted one. Unless `is_start`, z has the held values, and is not moved off its zeros.
        """
        inner = objective.first_aux(z[:, self.free].T, np.moveaxis(axes, 0, -1))
        if self.is_empty:
            return new_task(z[:, self.free].T, 0, self.model.edges[self.free, None], inner)
        model, linear, count = self.model, z @ self._linear.rows.T, len(z)
        lengths = np.linalg.norm(axes, axis=2)
        for span in model.triangles.term_spans:  # Held values mix a term's axes, so those need a common length.
            lengths[:, span] = np.exp(np.log(lengths[:, span]).mean(1, keepdims=True))
        lengths[:, model.triangles.size :] = 1.0
        root = model.triangles.root(z[:, model.spans.theta], axes / lengths[:, None])
        counts = [term.count for term, _ in model.brackets]
        floors = [is_start * FLOOR * min(1, levels / model.frame.nrows) for levels in counts]
        pairs = zip(self.terms, model.triangles.term_spans, floors, strict=True)
        nearest = [term.nearest(root[:, span, span], floor) for term, span, floor in pairs]
        cov = np.zeros((count, self._triangles.size, self._triangles.size))
        for span, (_, conditional) in zip(self._free_spans, nearest, strict=True):
            cov[:, span, span] = conditional
        unit, theta = self._triangles.principal_axes(cov, np.repeat(floors, [len(term.free) for term in self.terms]))
        free_axes = np.tile(np.eye(len(self._free_axes)), (count, 1, 1))
        free_axes[:, : unit.shape[1], : unit.shape[1]] = unit
        free_axes *= lengths[:, None, self._free_axes]

        w = np.hstack([linear, *(coordinates for coordinates, _ in nearest), theta]).T
        log_sigma = z[:, model.spans.scalars.start] if self.is_absolute else np.zeros(count)
        origin = z - linear @ self._linear.columns.T
        origin[:, model.spans.theta] = 0.0
        anchor = Anchor(origin[:, self.free].T, lengths.T, log_sigma)
        free_axes = np.moveaxis(free_axes, 0, -1)
        aux = inner._replace(axes=free_axes, fit_gradient=0 * w) if inner else Aux(free_axes, 0 * w, None)
        return new_task(w, 0, self.edges[:, None], aux._replace(inner=(inner, anchor)))

    def inside(self, w: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Move a maximum w (coordinates, responses) off its edges. Its linear part is read from z (responses, size)."""
        if self.is_empty:
            return z[:, self.free].T
        first, w = len(self._linear.places), w.copy()
        is_log = np.concatenate([np.zeros(0, bool), *(term.is_log for term in self.terms)])[:, None]
        tied, is_bounded = slice(first, first + len(is_log)), self.edges[first : first + len(is_log), None] != NO_EDGE
        w[:first] = self._linear.rows @ z.T
        w[tied] = np.where(is_bounded, w[tied].clip(-_FAR_INSIDE, np.where(is_log, np.inf, _FAR_INSIDE)), w[tied])
        return w

    @property
    def floor(self) -> np.ndarray:
        """The least size of each coordinate of w in a start, since a zero on a root's diagonal is stationary."""
        model, (rows, columns) = self.model, self._triangles.entries
        counts = model.level_counts
        diagonal = 0.05 * np.sqrt(np.minimum(1, counts[self._free_axes[rows]] / model.frame.nrows)) * (rows == columns)
        return np.r_[np.zeros(len(self.edges) - len(rows)), diagonal]

    def variances(self, variances: SearchedVariances) -> SearchedVariances:
        """Describe the variances of the smaller model to the search, given those of the whole one."""
        if self.is_empty:
            return variances
        places = self._linear.places
        within = lambda span: range(*np.searchsorted(places, [span.start + self._shift, span.stop + self._shift]))
        effects, has_all_variances = self._free_axes[: self._triangles.size], len(self.edges) == len(self.free)
        ranges = [
            along._replace(place=place.start, scales=within(along.scales))
            for along in variances.ranges
            if (place := within(range(along.place, along.place + 1)))
        ]
        return variances._replace(
            triangles=self._triangles,
            counts=variances.counts[effects],
            sampling=variances.sampling[effects],
            structured=[within(variances.structured[k]) for k in self._switched_terms],
            ranges=ranges,
            can_be_noiseless=variances.can_be_noiseless and len(self.edges) == self._triangles.count > 0,
            hidden=variances.hidden if has_all_variances and not self.is_absolute else None,
            noise=within(variances.noise),
        )

    def lifted(self, search: SearchResult) -> SearchResult:
        """Carry the end of a search from w back to the objective's coordinates. Its derivatives stay those in w."""
        if self.is_empty:
            return search
        verdict, chart, size = search.verdict, self.chart, len(self.free)
        fit, count, bounded = verdict.fit, len(verdict.status), len(self._linear.places)
        w, (inner, anchor) = fit.z.copy(), fit.point.aux.inner
        w[len(w) - self._triangles.count :] *= ~search.pinned[self._triangles.entries[1]]
        axes, anchor = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), (fit.point.aux.axes, anchor))
        z, jacobian = anchor.origin + w.T @ chart.linear.T, np.broadcast_to(chart.linear, (count, size, len(w)))
        if chart.curve is not None:
            z, jacobian = compiled(_with_jacobians)(chart, w.T, axes, anchor)
            if verdict.side[bounded:].any():  # A correlation on its edge is exactly 1 or -1.
                w[bounded:] = np.where(verdict.side[bounded:] == 0, w[bounded:], verdict.side[bounded:] * 1e3)
                z = compiled(_with_jacobians)(chart, w.T, axes, anchor)[0]
        if inner:
            axes = chart.into @ axes @ chart.back + chart.constant * anchor.lengths[:, None]
            inner = inner._replace(axes=np.moveaxis(axes, 0, -1))
        root = np.pad(jacobian @ np.moveaxis(fit.root, -1, 0), ((0, 0), (0, 0), (0, size - len(w))))
        side = np.tile(self._held[1][:, None], count)
        np.add.at(side, self._linear.places, verdict.side[:bounded])
        verdict = verdict._replace(
            fit=fit._replace(z=np.array(z.T), root=np.moveaxis(root, 0, -1), point=fit.point._replace(aux=inner)),
            side=side[self.free],
            blamed=np.einsum("mzw,wm->zm", abs(jacobian) > 1e-12, verdict.blamed),
            direction=np.einsum("mzw,wm->zm", jacobian, verdict.direction),
        )
        return search._replace(verdict=verdict, pinned=np.zeros((self.model.triangles.size, count), bool))

    @cached_property
    def chart(self) -> Chart:
        """The function z(w). It is linear unless a term has tied effects or theta is absolute."""
        model, count = self.model, self._triangles.count
        size, of_terms = model.axis_count, [term.directions for term in self.terms]
        directions = linalg.block_diag(*of_terms, np.eye(len(model.switched))) if size else np.zeros((0, 0))
        back, is_constant = np.eye(size)[self._free_axes], ~np.isin(np.arange(size), self._free_axes)
        is_constant[model.triangles.size :] &= ~np.array(self._held[2], bool)

        linear = np.zeros((model.spans.size, len(self.edges)))
        linear[:, : len(self._linear.places)] = self._linear.columns
        is_free = np.isin(model.triangles.entries, self._free_axes).all(0)
        linear[model.spans.theta.start + np.flatnonzero(is_free), len(self.edges) - count :] = np.eye(count)
        parts = linear[self.free], directions[:, self._free_axes], back, directions * is_constant
        if not model.triangles.size or not (self.is_absolute or any(term.tied for term in self.terms)):
            return Chart(*parts, [], None, 0)
        tail = len(self.edges) - int((self._linear.places < model.spans.scalars.start).sum())
        shapes = [(tail,), (len(back), len(back)), (len(self.free),), (size,), ()]
        program, _, captured = take_snapshot(self._theta, [np.zeros(shape) for shape in shapes], len(shapes), "fix")
        return Chart(*parts, captured, program, tail)

    def _theta(self, tail: Array, axes: Array, origin: Array, lengths: Array, log_sigma: Array) -> Array:
        """The model's theta, from the coordinates of w that follow the coefficients."""
        model, triangles, count = self.model, self._triangles, self._triangles.count
        of_free = triangles.root(tail[len(tail) - count :], np.eye(triangles.size))
        sizes = [len(term.edges) for term in self.terms]
        tied_spans, entries = consecutive(sizes, len(tail) - count - sum(sizes)), []
        for term, span, free, coordinates in zip(
            self.terms, model.triangles.term_spans, self._free_spans, tied_spans, strict=True
        ):
            length, tied = lengths[span.start], len(term.tied)
            root = jnp.pad(of_free[free, free], ((tied, 0), (0, 0)))
            if tied:
                rotation, unit = axes[free, free] / length, length * jnp.exp(log_sigma)
                first_columns = term.first_columns(tail[coordinates.start : coordinates.stop], rotation, unit)
                root = jnp.hstack([first_columns, root])
            entries.append(jnp.pad(root, (0, len(term.transform) - len(root)))[np.tril_indices(len(term.transform))])
        is_sigma_free = self.is_absolute and model.spans.scalars.start in self._linear.places
        return jnp.concatenate(entries) * (jnp.exp(log_sigma - tail[0]) if is_sigma_free else 1.0)

    @cached_property
    def _held(self) -> tuple[list[int], np.ndarray, list[bool]]:
        """What is held among the scalars and the structured terms.

        Returns the held coordinates; each coordinate's side, which is -1 for a zero and NaN for one that this leaves
        without meaning; and for each structured term, whether it is left out.
        """
        model, side, is_off = self.model, np.zeros(self.model.spans.size), []
        held, zeros = named_coordinates(model, model.fix)
        for term, placement in model.switched:
            is_zero = np.isin(placement.span[: term.scale_count], zeros)
            is_off.append(bool(is_zero.all()))
            idle = list(np.array(placement.span[term.scale_count :], int)[term.idle(is_zero)])
            held, side[idle] = held + idle, np.nan
        side[zeros] = -1
        return held, side, is_off

    @cached_property
    def _linear(self) -> _Linear:
        model, spaces = self.model, self.model.subspaces
        unit, columns, places = np.eye(model.spans.size), [], []
        for name, span in model.spans.coefficients.items():
            if name in spaces and span[0] in self.free:
                columns.append(unit[:, span] @ spaces[name].directions)
                places += [span.start] * columns[-1].shape[1]
            else:
                places += (kept := [k for k in span if k in self.free])
                columns.append(unit[:, kept])
        labels, mean = model.threshold_names, model.spans.coefficients.get("mean", range(0))
        thresholds = [k for k, label in zip(model.spans.thresholds, labels[1:], strict=True) if label in model.fix]
        rest = np.setdiff1d(self.free, self._held[0] + thresholds)
        rest = rest[(model.spans.thresholds.start <= rest) & (rest < model.spans.theta.start)]
        rows = np.hstack([*columns, unit[:, rest]]).T
        follows = rows.T.copy()
        if thresholds:  # A threshold is its coordinate less the intercept.
            follows[thresholds] = model.frame.mean.fixed.basis.transform[0] @ follows[mean]
        return _Linear(follows, rows, np.r_[places, rest].astype(int))

    @property
    def _shift(self) -> int:
        """How far the structures' coordinates move from their positions in the objective to those in the model."""
        return self.model.spans.size - len(self.free)

    @cached_property
    def _triangles(self) -> Triangles:
        """The map from the last coordinates of w to the roots of the free effects."""
        return Triangles(tuple((len(term.free),) for term in self.terms if term.free))

    @cached_property
    def _free_spans(self) -> list[slice]:
        """Where each term's free effects stand among all the free effects."""
        return [slice(span.start, span.stop) for span in consecutive(len(term.free) for term in self.terms)]

    @cached_property
    def _switched_terms(self) -> list[int]:
        """The structured terms that the search may switch off: those with no standard deviation held above zero."""
        (held, side, is_off), model = self._held, self.model
        scales = [placement.span[: term.scale_count] for term, placement in model.switched]
        return [
            k for k, span in enumerate(scales) if not is_off[k] and not any(i in held and not side[i] for i in span)
        ]

    @cached_property
    def _free_axes(self) -> np.ndarray:
        """Which of the model's axes are those of the smaller model."""
        triangles = self.model.triangles
        pairs = zip(self.terms, triangles.term_spans, strict=True)
        effects = [k for term, span in pairs for k in range(span.start, span.stop)[term.within]]
        return np.array(effects + [triangles.size + k for k in self._switched_terms], int)


def held_terms(model: Specification) -> list[HeldTerm]:
    """Each unstructured term, with what the model holds of it."""
    return [HeldTerm.of(term.name, bracket.design, model.fix) for term, bracket in model.brackets]


def needs_sigma(model: Specification) -> bool:
    """Whether the held values keep a linear model's sigma from being profiled out."""
    if not (model.is_relative and model.fix):
        return False
    return bool(named_coordinates(model, model.fix)[0]) or any(term.tied for term in held_terms(model))


def unestimated_count(model: Specification) -> int:
    """How many of a model's coordinates are held, mean nothing beside a held zero, or are undetermined by its rows."""
    if not (model.fix or model.subspaces):
        return 0
    return model.spans.size - len(Restriction(model, np.arange(model.spans.size)).edges)


def _run(curve: Program, tail: Array, others: list[Array]) -> Array:
    return curve.run([tail, *others])[0]


def _expand(curve: Program, tail: Array, others: list[Array]) -> tuple[Array, Array, Array]:
    """The curve's theta, with its first and second derivatives in `tail`."""

    def with_slopes(tail: Array) -> tuple[Array, tuple[Array, Array]]:
        slopes, theta = jax.jacfwd(lambda tail: (_run(curve, tail, others),) * 2, has_aux=True)(tail)
        return slopes, (theta, slopes)

    curvatures, (theta, slopes) = jax.jacfwd(with_slopes, has_aux=True)(tail)
    return theta, slopes, curvatures


def _with_jacobians(chart: Chart, w: Array, axes: Array, anchor: Anchor) -> tuple[Array, Array]:
    """z and its Jacobian for each response, along a first axis."""
    return jax.vmap(chart.at)(w, axes, anchor), jax.vmap(jax.jacfwd(chart.at))(w, axes, anchor)
