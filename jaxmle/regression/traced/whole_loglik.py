"""A hand-written log-likelihood of predictors, traced on all the rows at once."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jaxmle.formula.frame import ModelFrame
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.likelihood import Repeat, Traced
from jaxmle.problem.constraints import Setting, Simplex
from jaxmle.problem.parameters import Layout
from jaxmle.running.problem import Problem


@immutable(eq=False)
class WholeLoglik:
    """The user's function as a `problem` whose parameters stand beside the predictors, and whose data hold those.

    `predictors` says for some of the data's arrays which predictor each is, and `columns` which column of a frame.
    """

    problem: Problem
    predictors: Mapping[int, int]
    columns: Mapping[int, str]

    def on(self, frame: ModelFrame) -> "LoglikOnRows":
        """For the rows of a frame, which may be a part or a resample of those first given."""
        problem, likelihood, traced = self.problem, self.problem.likelihood, self.problem.traced
        arrays = dict(enumerate(problem.data.arrays)) | {k: np.zeros(frame.nrows) for k in self.predictors}
        arrays |= {k: frame.columns[name] for k, name in self.columns.items()}
        if not has_latents(problem.layout):
            traced = likelihood.resize(traced, frame.nrows)
        else:
            if any(arrays[k].shape != traced.types[k].shape for k in self.predictors):
                traced = likelihood.trace(list(arrays.values()))
            traced = likelihood.with_latents_weighted(traced, None) if "freq_weights" in frame.columns else traced
        if traced.repeats is Repeat.UNIT:
            raise ValueError(
                "Beside predictor(), freq_weights repeat a row within its groups. That needs a loglik that works for "
                "any number of rows, and adds the sum over its rows to that over the latents' density. Repeat the rows."
            )
        data = {k: np.asarray(arrays[k], traced.types[k].dtype) for k in traced.data_used}
        return LoglikOnRows(traced, problem.layout, problem.settings, data, self.predictors)


@immutable(eq=False)
class LoglikOnRows:
    """The same on given rows. `layout` is that of the parameters beside the predictors, with the latents last."""

    traced: Traced
    layout: Layout
    settings: Sequence[Setting]
    data: Mapping[int, np.ndarray]
    predictors: Mapping[int, int]

    def terms(self, etas: Array | Sequence[Array], scalars: Array, latents: Array, weights: Array) -> Array:
        """The weighted log-likelihood of each row; with latents, terms of any shape that add up to the joint one.

        Args:
            etas: The value of each predictor in each row.
            scalars: The coordinates of the parameters beside the predictors, and `latents` those of the latents.
            weights: How often each row counts.
        """
        traced, outer = self.traced, self.layout.outer
        program = traced.terms.program
        parts = [
            scalars[span.start : span.stop] if span.start < outer else latents[span.start - outer : span.stop - outer]
            for span in traced.terms.spans
        ]
        pieces = [part.reshape(slot.shape) for part, slot in zip(parts, program.slots, strict=False)]
        inputs = traced.inputs(self.settings, {**self.data, **{k: etas[place] for k, place in self.predictors.items()}})
        if has_latents(self.layout):
            inputs = [*inputs[:-1], weights] if traced.repeats is Repeat.ROW_IN_GROUP else inputs
            return program.run([*pieces, *inputs])[0]
        by_row = jnp.moveaxis(program.run([*pieces, *inputs])[0], traced.output_axis or 0, 0)
        return weights * by_row.sum(range(1, by_row.ndim))


def has_latents(layout: Layout) -> bool:
    """Whether the function adds a density of latents to that of the rows, as it does even where they are held."""
    return any(entry.is_latent for entry in layout.entries)


def simplex_gauge(layout: Layout, settings: Sequence[Setting], z: Array | Sequence[Array]) -> Array | float:
    """What ties down the spare direction of each simplex, at the coordinates `z`. It is zero and flat at a maximum."""
    return sum(
        entry.constraint.gauge(entry.coordinates(jnp.asarray(z[span]), setting), setting)
        for entry, span, setting in zip(layout.entries, layout.spans, settings, strict=True)
        if isinstance(entry.constraint, Simplex) and len(entry.free)
    )
