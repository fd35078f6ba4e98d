"""The values that data of each family may take, and the error for those they may not."""

import math
from typing import Any

import numpy as np

from jaxmle.numerics.immutable import immutable


@immutable()
class Support:
    """The values that data may take, whatever the parameters.

    Attributes:
        description: Completes "the family takes ..." in an error.
        lower, upper: The ends, which are excluded unless `includes_lower`.
        discrete: Whether the values are whole numbers.
        has_zeros: Whether zero has a probability, rather than a density or nothing.
    """

    description: str
    lower: float = -math.inf
    upper: float = math.inf
    includes_lower: bool = False
    discrete: bool = False
    has_zeros: bool = False

    def contains(self, x: Any, trials: Any = None) -> Any:
        """Whether each value is possible, for NumPy and JAX arrays alike. `trials` caps a count."""
        inside = (x >= self.lower if self.includes_lower else x > self.lower) & (x < self.upper)
        if trials is not None:
            inside = inside & (x <= trials) & (trials % 1 == 0)
        return inside & (x == x.round()) if self.discrete else inside

    def check(self, x: np.ndarray, name: str, family: str, trials: Any = None, rows: Any = None) -> None:
        """Raise a `ValueError` that names the first value outside the support. `rows` labels the rows."""
        bad = np.flatnonzero(~self.contains(x, trials))
        if bad.size == 0:
            return
        first = bad[0]
        value = f"{x[first]:.15g}"
        if trials is not None:
            value += f" out of {np.broadcast_to(trials, x.shape)[first]:.15g}"
        others = f" ({bad.size} rows are outside the support)" if bad.size > 1 else ""
        row = first if rows is None else np.asarray(rows)[first]
        raise ValueError(f"{name} is {value} in row {row}, but the {family} family takes {self.description}{others}.")


REALS = Support("finite numbers")
POSITIVE = Support("positive numbers", 0.0)
NONNEGATIVE = Support("zero and positive numbers", 0.0, includes_lower=True)
AMOUNTS = Support("zero and positive numbers", 0.0, includes_lower=True, has_zeros=True)
PROPORTIONS = Support("numbers strictly between 0 and 1", 0.0, 1.0)
COUNTS = Support("whole numbers from 0", 0.0, includes_lower=True, discrete=True, has_zeros=True)
SUCCESSES = Support(
    "whole numbers from 0 to `trials`, which is 1 unless given", 0.0, includes_lower=True, discrete=True, has_zeros=True
)
FRACTIONS = Support("numbers from 0 to 1", 0.0, math.nextafter(1.0, 2.0), includes_lower=True)
