"""The covariance of a regression's effects, where the user's latents are integrated out beside them."""

import numpy as np
import pandas as pd

from jaxmle.inference.latents import DenseCovariance
from jaxmle.linalg.cholesky import factorize
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.laplace import InnerCovariance
from jaxmle.objective.model import Arguments, TracedModel
from jaxmle.regression.effects.system import System

# The most numbers in the columns of the inverse that are solved for at once.
_AT_ONCE = 2**22


@immutable()
class MarginalFactor:
    """Stands in a `Posterior` for the factor of the effects' information, with the latents eliminated.

    The effects of `system` lead the inner coordinates of `model`, so their covariance is the leading block of that of
    all. `times` multiplies rows by the latter, and `z` has all the model's coordinates, with the inner at their mode.
    """

    system: System
    times: InnerCovariance | DenseCovariance
    model: TracedModel
    arguments: Arguments
    z: np.ndarray

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """Rows, along the last axis, times the effects' covariance."""
        flat = np.pad(rows.reshape(-1, size := self.system.size), ((0, 0), (0, self.model.inner - size)))
        return self.times(flat)[:, :size].reshape(rows.shape)

    def selected_inverse(self) -> np.ndarray:
        """The covariance at each of the system's entries. Those outside the model's pattern take a solve each."""
        left, right = self.system.left, self.system.right
        found = np.full(len(left), np.nan)
        if (structure := self.arguments.structure) and (laplace := self.model.laplace(self.arguments)):
            pattern, entries = structure.pattern, laplace.expand(*np.split(self.z, [self.model.outer]))[2]
            key = lambda i, j: np.maximum(i, j).astype(np.int64) * pattern.size + np.minimum(i, j)
            places = pd.Index(key(pattern.sources % pattern.size, pattern.columns)).get_indexer(key(left, right))
            found = np.where(places < 0, np.nan, factorize(pattern.plan, entries).selected_inverse()[places])
        columns = np.unique(right[lacking := np.isnan(found)])
        for some in np.array_split(columns, 1 + len(columns) * self.model.inner // _AT_ONCE) if len(columns) else ():
            chosen, solved = (
                lacking & np.isin(right, some),
                self.solve(1.0 * (some[:, None] == np.arange(self.system.size))),
            )
            found[chosen] = solved[np.searchsorted(some, right[chosen]), left[chosen]]
        return found
