"""Sum a log-likelihood's derivatives by a sweep, where that is the cheaper way."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.workspace import reserve
from jaxmle.objective.terms import SumPart, Terms
from jaxmle.objective.work import is_swept
from jaxmle.sweep.graph import sweep_of
from jaxmle.sweep.jacobians import SweepError
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.indexing import has_indices, in_range

# The terms' inputs that follow the coordinates, and the weights of the rows.
Chunk = tuple[Sequence[Array], Array | None]


def sweeps(terms: Terms, function: Callable[..., Any]) -> bool:
    """Whether `swept` is the way to compute this function of the terms."""
    is_derivative = function in (SumPart.slope, SumPart.derivatives)
    return is_derivative and is_swept(terms) and sweep_of(terms.program, terms.spans) is not None


@np.errstate(all="ignore")
def swept(terms: Terms, function: Callable[..., Any], z: Array, chunks: Iterable[Chunk]) -> tuple[Array, ...] | None:
    """The sum over some chunks of `SumPart.slope` or `SumPart.derivatives`, or None if autodiff must give it.

    That is so where a finite value has derivatives that are not, since the order of a product can decide that.
    """
    sweep, z = sweep_of(terms.program, terms.spans), np.asarray(z)
    assert sweep is not None
    value, gradient = 0.0, np.zeros(len(z))
    half = np.zeros((len(z), len(z))) if function is SumPart.derivatives else None
    reserve(terms.largest)
    try:
        for inputs, weights in chunks:
            value += sweep.add([*terms.pieces(z), *inputs], weights, gradient, half)
            if has_indices(terms.program, len(terms.spans)) and not compiled(in_range, terms.program)(inputs):
                value = np.nan
    except SweepError:
        return None
    derivatives = [gradient] if half is None else [gradient, half + half.T]
    if np.isfinite(value) and not np.isfinite(derivatives[-1].sum() + gradient.sum()):
        return None
    return np.array(value), *derivatives
