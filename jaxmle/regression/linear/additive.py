"""A linear model whose only effects are those of smooths, reduced to one small matrix, so that no step sees the rows.

Decompose the penalized columns as Z = QR, and let C = Q'[X y]. With the effects' diagonal root Λ, the equations for the
columns of D = [R C] have the matrix H = I + ΛR'RΛ. They give modes M = H⁻¹ΛR'D, which leave errors E = D - RΛM. Then

    log det V = log det H,    and    E'E + M'M = [T U; U' G],

where T = Z'V⁻¹Z and U = Z'V⁻¹[X y], and G lacks only the cross-product of what Q leaves of [X y]. Nothing cancels.
V is linear in the effects' variances, so their derivatives are those in `reduction`, for a diagonal change.
"""

import numpy as np

from jaxmle.numerics.arrays import Array, pytree
from jaxmle.regression.effects.penalized_effects import Roughness
from jaxmle.regression.effects.prior import Prior
from jaxmle.regression.linear.gaussian import GramExpansion, invert


@pytree()
class AdditiveEquations:
    """A `GramSource` for one response. `fronts` and `corner` are as in `Reduced`, for a single level."""

    fronts: Array
    corner: Array
    roughness: Roughness

    def expand(self, z: Array, prior: Prior) -> GramExpansion:
        """log det V and the Gram matrix, with their derivatives in the coordinates `z`. It reads the prior's axes."""
        D, q, units = self.fronts[..., 0], len(self.fronts), prior.axes.diagonal()
        scales = self.roughness.scales(units * z, units[0])
        scaled, slopes = D[:, :q] * scales.value, units[:, None] * scales.slopes
        logdet, inverse = invert(np.eye(q) + scaled.T @ scaled)
        modes = inverse @ (scaled.T @ D)
        errors = D - scaled @ modes
        products = errors.T @ errors + modes.T @ modes
        T, U, changes = products[:q, :q], products[:q, q:], 2 * scales.value * slopes

        def curvature(weights: Array) -> Array:
            assert scales.curvature is not None
            spread = U @ weights @ U.T
            in_variances = T.diagonal() - spread.diagonal()
            of_roots = units[:, None] * scales.curvature(2 * scales.value * in_variances) * units
            return changes @ (T * (2 * spread - T)) @ changes.T + 2 * (slopes * in_variances) @ slopes.T + of_roots

        gram_slopes = -(U.T * changes[:, None]) @ U
        return GramExpansion(logdet, self.corner + products[q:, q:], changes @ T.diagonal(), gram_slopes, curvature)
