"""Entries of a covariance that are put together from others, with the chain rule for their two derivatives.

Each is an `Entries`: a vector that depends on some coordinates z. They run in NumPy, or under a trace in JAX.
"""

from collections.abc import Sequence

import numpy as np

from jaxmle.covariances.precision import Entries, Jet, OfRows, expand, values
from jaxmle.linalg.indexing import gather
from jaxmle.numerics.arrays import Array, namespace, pytree
from jaxmle.objective.rows import Rows, consecutive, summed


@pytree()
class Picked:
    """The entries numbered `source` of some `inner` ones, whose coordinates are `selection @ z`."""

    inner: Rows | Entries
    selection: Array
    source: Array

    @property
    def count(self) -> int:
        return len(self.source)

    def values(self, z: Array, of_rows: OfRows) -> Array:
        return gather(values(self.inner, self.selection @ z, of_rows), self.source)

    def expand(self, z: Array) -> Jet:
        jet, selection = expand(self.inner, self.selection @ z), self.selection

        def curvature(weights: Array) -> Array:
            return selection.T @ jet.hessian(summed(self.source, weights, self.inner.count)) @ selection

        return Jet(gather(jet.value, self.source), gather(selection.T @ jet.slopes, self.source), curvature)


@pytree()
class Multiplied:
    """The products, one by one, of two sets of entries in the same coordinates."""

    first: Rows | Entries
    second: Rows | Entries

    @property
    def count(self) -> int:
        return self.first.count

    def values(self, z: Array, of_rows: OfRows) -> Array:
        return values(self.first, z, of_rows) * values(self.second, z, of_rows)

    def expand(self, z: Array) -> Jet:
        a, b = expand(self.first, z), expand(self.second, z)

        def curvature(weights: Array) -> Array:
            across = a.slopes * weights @ b.slopes.T
            return a.hessian(weights * b.value) + b.hessian(weights * a.value) + across + across.T

        return Jet(a.value * b.value, a.slopes * b.value + b.slopes * a.value, curvature)


@pytree()
class Chained:
    """Several sets of entries end to end. The coordinates of each are its one of the `selections` times z."""

    parts: Sequence[Rows | Entries]
    selections: Sequence[Array]

    @property
    def count(self) -> int:
        return sum(part.count for part in self.parts)

    def values(self, z: Array, of_rows: OfRows) -> Array:
        parts = [values(part, picks @ z, of_rows) for part, picks in zip(self.parts, self.selections, strict=True)]
        return namespace(parts).concatenate(parts)

    def expand(self, z: Array) -> Jet:
        pairs = [(expand(part, picks @ z), picks) for part, picks in zip(self.parts, self.selections, strict=True)]
        xp, spans = namespace(z, self), consecutive(part.count for part in self.parts)

        def curvature(weights: Array) -> Array:
            both = zip(pairs, spans, strict=True)
            parts = (picks.T @ jet.hessian(weights[span.start : span.stop]) @ picks for (jet, picks), span in both)
            return sum(parts, np.zeros(()))

        slopes = xp.concatenate([picks.T @ jet.slopes for jet, picks in pairs], 1)
        return Jet(xp.concatenate([jet.value for jet, _ in pairs]), slopes, curvature)


@pytree()
class LogLinear:
    """The entries exp(z @ design + offset)."""

    design: Array
    offset: Array

    @property
    def count(self) -> int:
        return len(self.offset)

    def values(self, z: Array, of_rows: OfRows) -> Array:
        return namespace(z, self).exp(z @ self.design + self.offset)

    def expand(self, z: Array) -> Jet:
        slopes = self.design * (value := namespace(z, self).exp(z @ self.design + self.offset))
        return Jet(value, slopes, lambda weights: slopes * weights @ self.design.T)


@pytree()
class Constant:
    """Entries that no coordinate changes."""

    numbers: Array

    @property
    def count(self) -> int:
        return len(self.numbers)

    def values(self, z: Array, of_rows: OfRows) -> Array:
        return self.numbers

    def expand(self, z: Array) -> Jet:
        return Jet(self.numbers, np.zeros((len(z), self.count)))
