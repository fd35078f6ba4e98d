"""The expected information of a linear mixed model whose residuals have one variance, and which variances it hides.

The parameters are the entries of the effects' covariance over sigma², in which V is linear, and lastly log sigma². In
them the information is minus half the Hessian of log det V + log det X'V⁻¹X, so no n x n matrix is needed.
"""

from collections.abc import Sequence

import numpy as np

from jaxmle.covariances.precision import Jet, root_of
from jaxmle.regression.gaussian import Expansion, Source, invert
from jaxmle.regression.prior import Covariance, Prior, Varying

# The share of its own information below which a direction has none.
FLAT = 1e-10


def linear_prior(covariances: Sequence[Covariance], psi: np.ndarray) -> Prior:
    """At a covariance `psi` that is definite. A unit of each entry is the product of its two standard deviations."""
    size = -min(own.from_end.start for own in covariances)
    prior = Prior.at(covariances, np.zeros(size), psi)
    roots = list(prior.roots)
    for k, own in enumerate(covariances):
        if own.triangles and own.axis is not None:
            width, span = own.triangles.size, slice(own.axis, own.axis + own.triangles.size)
            units = own.triangles.root(np.eye(own.triangles.count), np.eye(width))
            sd = np.sqrt(psi.diagonal()[span])
            jet = Jet(psi[span, span].ravel(), (np.maximum(units, units.mT) * sd * sd[:, None]).reshape(len(units), -1))
            roots[k] = Varying(roots[k].span, root_of(jet, width))
    return prior._replace(roots=roots)


def expected_information(expansion: Expansion, p: int, dof: float, reml: bool) -> tuple[np.ndarray, np.ndarray]:
    """And the size that each parameter's would have if the `p` fixed effects took none of it."""
    inverse = invert(expansion.gram[:p, :p])[1]
    moved = inverse @ expansion.gram_slopes[:, :p, :p]
    among = np.einsum("iab,jba->ij", moved, moved)
    hessian = expansion.curvature(reml * np.pad(inverse, (0, len(expansion.gram) - p))) - reml * among
    slopes = expansion.logdet_slopes + reml * np.trace(moved, 0, 1, 2)
    information = np.block([[-hessian, slopes[:, None]], [slopes[None], np.full((1, 1), dof)]]) / 2
    return information, np.sqrt(abs(information.diagonal()) + np.r_[among.diagonal(), 0] + FLAT**2)


def unidentified(
    source: Source, covariances: Sequence[Covariance], psi: np.ndarray, dof: float, reml: bool
) -> np.ndarray:
    """Which parameters take part in a direction in which no response has any information."""
    prior = linear_prior(covariances, psi)
    expansion = source.expand(np.zeros(prior.size), prior)
    information, scale = expected_information(expansion, len(expansion.gram), dof, reml)
    values, vectors = np.linalg.eigh(information / scale / scale[:, None])
    return np.square(vectors[:, values < FLAT]).sum(axis=1) > 1e-6
