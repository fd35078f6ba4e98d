"""Derivatives of log det H where the rows far outweigh the prior, as when the effects dwarf the residuals.

Here H = I + Λ'AΛ with A = Z'WZ, as in `system`. When Λ is large, sums over A cancel, and the Hessian's errors grow as
the square of H's largest entry. But to stretch Λ is the same as to shrink the prior precision, which is the identity.
If Λ changes by ΛE, then to first order H becomes

    (I + E)' K (I + E),    where K = (I - E)'(I - E) + Λ'AΛ,    and its inverse is (I - E) K⁻¹ (I - E)'.

The change of K does not involve A, so nothing cancels in it. E = Λ⁻¹dΛ exists only along the axes in which Λ is long.
Along the others the root itself is changed, which does no harm there.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.linalg.cholesky import inverse_root
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.dual import Dual, linear

# The errors show from this entry of H on.
STIFF = 1e4


class LongAxes(NamedTuple):
    """The split of a change in one block's root into its parts along the long axes and along the short ones."""

    root: Dual  # Λ, in shape (width, width)
    inverse: Array  # of the root, but zero along axes so short that the rows say next to nothing of them
    is_level: Array  # for each cell of the block's part of H, 1 if it pairs a level with itself

    @classmethod
    def of(cls, root: Dual, weight: Array, is_level: Array) -> "LongAxes":
        """Find the long axes. `weight` is the largest entry of Z'WZ, or zero for a block that is to be left alone."""
        scaled = root.value.T * weight
        gram = scaled @ root.value
        whitener = inverse_root((gram + (1 / STIFF + 1e-12 * gram.trace()) * np.eye(len(gram)))[None])[0]
        return cls(root, whitener @ (whitener.T @ scaled), is_level)

    @property
    def congruence(self) -> Dual:
        """I - E, whose value is the identity and whose change is -E."""
        return Dual(np.eye(len(self.inverse)), None if self.root.change is None else -self.inverse @ self.root.change)

    @property
    def remaining(self) -> Dual:
        """The root, with only its change along the short axes."""
        return linear(lambda root, congruence: root @ congruence, self.root, self.congruence)

    @property
    def prior(self) -> Dual:
        """The block's entries of (I - E)'(I - E), whose change stands in for the root's along the long axes."""
        square = linear(lambda left, right: left.mT @ right, self.congruence, self.congruence)
        return linear(lambda matrix: (matrix[..., None] * self.is_level).reshape(*matrix.shape[:-2], -1), square)

    def refined(self, slope: Dual, inverse: Dual) -> Dual:
        """Correct the `slope` of log det H in the root along the long axes, given the block's entries of H⁻¹.

        It uses the identity that Λ' times the slope is twice the sum of I - H⁻¹ over the levels.
        """
        width = len(self.inverse)
        total = linear(lambda flat: flat.reshape(*flat.shape[:-1], width, width, -1) @ self.is_level, inverse)
        excess = (Dual(self.is_level.sum() * np.eye(width)) - total) * 2.0
        excess -= linear(lambda left, right: left.mT @ right, self.root, slope)
        return slope + linear(lambda matrix: self.inverse.T @ matrix, excess)
