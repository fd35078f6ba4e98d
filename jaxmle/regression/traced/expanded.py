"""A hand-written log-likelihood with each predictor written out as Xβ + offset + ZΛu, as one model with latents.

Its outer coordinates are the regression's. Its inner ones are the coefficients that REML integrates out, then the
effects u of each random term, then the user's latents. JAX differentiates the whole, and the pattern of the inner
Hessian is discovered from the program, just as for a model that is written wholly by hand.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, pytree
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.laplace import SparseLaplace
from jaxmle.objective.marginal import Mode
from jaxmle.objective.model import Arguments, Extras, TracedModel
from jaxmle.objective.rows import consecutive
from jaxmle.objective.terms import SumPart, Terms
from jaxmle.regression.effects.design_blocks import rows_maps
from jaxmle.regression.effects.prior import Aux
from jaxmle.regression.specification import Specification
from jaxmle.regression.textbook.plain_priors import plain_precision, plain_root
from jaxmle.regression.traced.whole_loglik import LoglikOnRows, has_latents, simplex_gauge
from jaxmle.running.problem import find_structure
from jaxmle.running.whole import WholeEngine
from jaxmle.solver.newton import Point
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import Program
from jaxmle.tracing.snapshot import take_snapshot

if TYPE_CHECKING:
    from jaxmle.structure.units import Division

# Gives the coordinates in one of a specification's spans.
Coordinates = Callable[[range], Array]

_LOG_2PI = np.log(2 * np.pi)


class InnerMode(NamedTuple):
    """The `Mode` of the inner coordinates, as the warm start of a regression's objective."""

    z: Array
    variance: Array
    covariance: Array

    @property
    def u(self) -> Array:
        """With the coefficients that REML integrates out last, where a regression looks for them."""
        return np.roll(self.z, -len(self.covariance), 0)


@immutable(eq=False)
class ExpandedModel:
    """The joint log-likelihood of a specification. Its first inputs are the axes, the lead and the rows' weights.

    Attributes:
        free: The specification's coordinates that are the outer ones here. The others, which REML integrates
            out, are measured from a given point, the lead.
        directions: In which REML moves the lead: (lead, inner coefficients).
        nodes: Of the rule of quadrature. 1 is Laplace's method.
    """

    specification: Specification
    loglik: LoglikOnRows
    free: np.ndarray
    directions: np.ndarray
    nodes: int

    @property
    def model(self) -> TracedModel:
        """The joint log-likelihood as a program, with its numbers of outer and inner coordinates."""
        return self._structured[0]

    @cached_property
    def latent_start(self) -> np.ndarray:
        """The coordinates of the user's latents, as `init` gives them."""
        layout = self.loglik.layout
        return layout.start(self.loglik.settings)[layout.outer :]

    @cached_property
    def weights(self) -> np.ndarray:
        """How often each row counts."""
        frame = self.specification.frame
        return np.asarray(frame.columns.get("freq_weights", np.ones(frame.nrows)), float)

    def arguments(self, axes: Array, lead: Array, weights: Array | None = None) -> Arguments:
        """For some axes and a lead. With the user's latents, `weights` of rows say how often their unit counts."""
        given = self._structured[1]
        if weights is not None and has_latents(self.loglik.layout):
            counts = np.ones(len(self.division.units.weights))
            counts[self.row_units] = weights
            given, weights = given._replace(structure=self.division.weighted(counts)), None
        return given._replace(inputs=[axes, lead, self.weights if weights is None else weights, *given.inputs[3:]])

    @cached_property
    def division(self) -> "Division":
        """Into independent units, each a block of effects and latents with its rows; or an error that says why not."""
        from jaxmle.structure.units import EntangledError, divide  # SciPy's sparse matrices are slow to import.

        try:
            if not self.model.latents:
                raise EntangledError("all of them are held, and their density belongs to no row")
            if series := [term.name for term in self.specification.effects if term.block.links]:
                raise EntangledError(f"the effects of {series[0]!r} have one precision matrix")
            division = divide(*self._structured, 0, self.specification.frame.nrows)
            if division.of_rows is None:
                raise EntangledError("they cannot be followed to the rows of the data")
        except EntangledError as error:
            raise ValueError(f"This needs latents that fall into independent blocks, but {error}.") from None
        return division

    @property
    def row_units(self) -> np.ndarray:
        """The unit of the `division` that holds each row."""
        return np.asarray(self.division.of_rows)

    def predictors(self, coefficients: Coordinates, effects: Sequence[Array] = ()) -> list[Array]:
        """Each predictor in each row. `effects` has Λu for each random term, in shape (width, levels)."""
        model, etas = self.specification, []
        for predictor, span in zip(model.frame.predictors.values(), model.spans.coefficients.values(), strict=True):
            eta = predictor.fixed.matrix @ coefficients(span)
            etas.append(eta if predictor.offset is None else eta + predictor.offset)
        for block, values in zip(model.blocks, effects, strict=False):
            for direction, z_map in rows_maps(block).items():
                etas[direction] += z_map.gather(values.ravel())
        return etas

    def roots(self, coordinates: Coordinates, axes: Array) -> list[Array]:
        """The root in Λ of each random term."""
        model = self.specification
        roots = []
        for (_, placement), covariance in zip(model.placed, model.covariances, strict=True):
            z, its_axes = coordinates(placement.span), axes[placement.axes, placement.axes]
            triangles = covariance.triangles
            root = triangles.root(z, its_axes) if triangles else its_axes[0, 0] * plain_root(covariance, z)
            roots.append(root if covariance.roughness is None else covariance.roughness.root(root, its_axes[0, 0]))
        return roots

    def root_slopes(self, z: np.ndarray, axes: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each root (width, width), with its slopes in all the coordinates `z`: (coordinates, width, width)."""
        flat = lambda z, axes: jnp.concatenate([root.ravel() for root in self.roots(spans_of(z), axes)])
        values, slopes = with_slopes(flat, z, axes)
        widths = [block.width for block in self.specification.blocks]
        return [
            (values[span].reshape(width, width), slopes[:, span].reshape(-1, width, width))
            for width, span in zip(widths, consecutive(width**2 for width in widths), strict=True)
        ]

    @cached_property
    def _structured(self) -> tuple[TracedModel, Arguments]:
        """The joint log-likelihood, traced, and its arguments with the structure of the inner coordinates."""
        model, dense = self.specification, self.directions.shape[1]
        size = model.axis_count
        shapes = [(len(self.free),), (dense,), *((block.width, block.count) for block in model.blocks)]
        pieces = [np.zeros(shape) for shape in (*shapes, self.latent_start.shape)]
        # Axes without zeros, so that the pattern holds however they turn.
        inputs = [np.ones((size, size)), np.zeros(len(self.directions)), self.weights]
        given = [piece for piece in pieces if piece.size]

        def joint(*arrays: Array) -> Array:
            remaining = iter(arrays)
            t, coefficients, *u, latents = [next(remaining) if piece.size else piece for piece in pieces]
            return self._joint(t, coefficients, u, latents, *remaining)

        program, _, captured = take_snapshot(joint, [*given, *inputs], len(given) + len(inputs), "loglik")
        spans = tuple(consecutive(piece.size for piece in given))
        traced = TracedModel(
            Terms(program, spans), None, len(self.free), dense, spans[-1].stop - len(self.free) - dense
        )
        arguments = Arguments([*inputs, *captured], None, [])
        rule, structure = find_structure(traced, arguments, self.nodes) if traced.latents else (None, None)
        return replace(traced, quadrature=rule), arguments._replace(structure=structure)

    def _joint(
        self, t: Array, inner: Array, u: Sequence[Array], latents: Array, axes: Array, lead: Array, weights: Array
    ) -> Array:
        """The user's function plus the log-density of u. `inner` moves the `lead`, and `t` is all that is outer."""
        model = self.specification
        integrated = np.setdiff1d(np.arange(model.spans.size), self.free)
        lead = lead + self.directions @ inner if len(inner) else lead

        def coordinates(span: range) -> Array:
            """Outer and inner coordinates are never joined, or they would be differentiated together."""
            values, places = (lead, integrated) if span.start in integrated else (t, self.free)
            return values[(first := np.searchsorted(places, span.start)) : first + len(span)]

        effects = [root @ values for root, values in zip(self.roots(coordinates, axes), u, strict=True)]
        scalars = coordinates(model.spans.scalars)
        total = self.loglik.terms(self.predictors(coordinates, effects), scalars, latents, weights).sum()
        for (_, placement), covariance, values in zip(model.placed, model.covariances, u, strict=True):
            if (precision := covariance.precision) is None:
                total -= (values**2 + _LOG_2PI).sum() / 2
                continue
            prior = plain_precision(precision, coordinates(placement.span))
            squares = (prior.entries * values.ravel()[precision.left] * values.ravel()[precision.right]).sum()
            total -= (squares + prior.logdet + values.size * _LOG_2PI) / 2
        # The caller adds the constant of REML's flat prior.
        return total - len(inner) * _LOG_2PI / 2 - simplex_gauge(self.loglik.layout, self.loglik.settings, scalars)


@pytree("expanded")
class ExpandedObjective:
    """The marginal log-likelihood of an expanded model, as the solver's `Objective`, with a regression's `Aux`."""

    expanded: ExpandedModel
    lead: Array
    weights: Array | None

    def first_aux(self, z: Array, axes: Array) -> Aux:
        """Batch axes come last."""
        model, latents = self.expanded.model, self.expanded.latent_start
        start = np.r_[np.zeros(model.inner - len(latents)), latents]
        inner = np.multiply.outer(start, np.ones(z.shape[1:]))
        return Aux(axes, 0 * z, InnerMode(inner, 0 * inner, np.zeros((model.fixed_effects,) * 2 + z.shape[1:])))

    def evaluate(self, z: Array, aux: Aux) -> Point:
        model, (engine, laplace) = self.expanded.model, self._along(aux.axes)
        point = model.evaluate(engine, z, Extras(None, Mode(*aux.inner) if model.inner else None), laplace=laplace)
        if not model.inner:
            return point._replace(aux=aux)
        mode, slope = InnerMode(*point.aux.mode), aux.fit_gradient
        if self.expanded.specification.triangles.count:
            slope = engine.rows(SumPart.slope, np.r_[z, mode.z])[1][: len(z)]
        return point._replace(aux=Aux(aux.axes, slope, mode))

    def _along(self, axes: np.ndarray) -> tuple[WholeEngine, SparseLaplace | None]:
        """The axes change only between climbs, so what has been prepared for them is kept until they do."""
        if (last := vars(self).get("_last")) is None or not np.array_equal(last[0], axes):
            model, arguments = self.expanded.model, self.expanded.arguments(np.array(axes), self.lead, self.weights)
            vars(self)["_last"] = last = np.array(axes), WholeEngine(model, arguments), model.laplace(arguments)
        return last[1:]


def spans_of(z: Array) -> Coordinates:
    """For a vector of all the coordinates."""
    return lambda span: z[span.start : span.stop]


def with_slopes(function: Callable[..., Array], z: np.ndarray, *others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vector `function(z, *others)`, and its slopes with a row for each entry of `z`."""
    program, _, captured = take_snapshot(function, [z, *others], 1 + len(others), "loglik")
    return compiled(_with_slopes, program)(z, [*others, *captured])


def _with_slopes(program: Program, z: Array, others: list[Array]) -> tuple[Array, Array]:
    slopes, values = jax.jacfwd(lambda z: (program.run([z, *others])[0],) * 2, has_aux=True)(z)
    return values, slopes.T
