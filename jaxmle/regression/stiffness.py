"""Derivatives of log det H where the rows far outweigh the prior, as when the effects dwarf the residuals.

Sums over Z'WZ then cancel, and the Hessian's errors grow as the square of H's largest entry. But to stretch a root Λ is
the same as to shrink its prior precision, which is the identity. So along Λ's long axes, that is what is changed.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.linalg.cholesky import inverse_root
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.dual import Dual, linear

# The errors show from this entry of H on.
STIFF = 1e4


class LongAxes(NamedTuple):
    """Of one block. Its entries of H come in cells, of which `is_level` marks those of a level with itself."""

    root: Dual
    inverse: Array  # of the root, but zero along axes so short that the rows say next to nothing of them
    is_level: Array

    @classmethod
    def of(cls, root: Dual, weight: Array, is_level: Array) -> "LongAxes":
        """`weight` is the largest entry of Z'WZ, or zero for a block to be left alone."""
        scaled = root.value.T * weight
        gram = scaled @ root.value
        whitener = inverse_root((gram + (1 / STIFF + 1e-12 * gram.trace()) * np.eye(len(gram)))[None])[0]
        return cls(root, whitener @ (whitener.T @ scaled), is_level)

    @property
    def turn(self) -> Dual:
        """I - E, where the root changes by ΛE. It turns the inverse of H with the prior changed into that of H."""
        return Dual(np.eye(len(self.inverse)), None if self.root.change is None else -self.inverse @ self.root.change)

    @property
    def remaining(self) -> Dual:
        """The root, with only its change along the short axes."""
        return linear(lambda root, turn: root @ turn, self.root, self.turn)

    @property
    def prior(self) -> Dual:
        """The block's entries of the prior precision, with the change that stands in for the rest."""
        square = linear(lambda left, right: left.mT @ right, self.turn, self.turn)
        return linear(lambda own: (own[..., None] * self.is_level).reshape(*own.shape[:-2], -1), square)

    def refined(self, slope: Dual, inverse: Dual) -> Dual:
        """Λ' times the slope of log det H in Λ is twice the sum of I - H⁻¹ over the levels."""
        width = len(self.inverse)
        total = linear(lambda flat: flat.reshape(*flat.shape[:-1], width, width, -1) @ self.is_level, inverse)
        excess = (Dual(self.is_level.sum() * np.eye(width)) - total) * 2.0
        excess -= linear(lambda root, own: root.mT @ own, self.root, slope)
        return slope + linear(lambda own: self.inverse.T @ own, excess)
