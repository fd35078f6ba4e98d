"""The fit of a Cox model, whose curves, residuals and checks rest on its estimated baseline hazards."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.cox.concordance import concordance
from jaxmle.models.fits.one_fit import RegressionFit
from jaxmle.models.predictions.curves import read_chances, read_times
from jaxmle.models.predictions.expected import require_known_sides
from jaxmle.models.predictions.hazards import Curves, proportionality
from jaxmle.numerics.immutable import immutable
from jaxmle.tracing.settings import double_precision


@immutable(eq=False, repr=False)
class CoxFit(RegressionFit):
    """The fit of a Cox model. Its coefficients are log hazard ratios, and `predict` gives a row's hazard ratio."""

    @property
    def residuals(self) -> np.ndarray:
        """The martingale residuals. Each is the row's event, 1 or 0, less its cumulative hazard while at risk."""
        return np.asarray(self.residual_table()["martingale"])

    def survival(
        self, time: Any, data: Any = None, random: bool | str = True, *, level: float = 0.95, **sides: Any
    ) -> pd.DataFrame:
        """Estimate the chance that each row has had no event by `time`.

        The curve steps at the event times of the row's stratum, and stays level after the last. Its intervals are
        symmetric in its logarithm.

        Args:
            time: A time, or several.
            data, random, level: These are as in `RegressionFit.quantile`.
            sides: A Cox model has no trials or variance weights, so those options are refused.

        Returns:
            A table indexed by row and `time`, with the columns `estimate`, `stderr`, `lower` and `upper`.
        """
        times = pd.Index(read_times(time), name="time")
        return self._table_of_curves(
            lambda curves: curves.survival(times.to_numpy(), level), times, data, random, sides
        )

    def quantile(
        self, p: Any, data: Any = None, random: bool | str = True, *, level: float = 0.95, **sides: Any
    ) -> pd.DataFrame:
        """Find the first event time at which each row's `survival` is at most 1 - `p`, or NaN if it never is.

        The interval holds the times at which that of `survival` covers 1 - `p`. There is no standard error.

        Args:
            p: A probability strictly between 0 and 1, or several.
            data, random, level: These are as in `RegressionFit.quantile`.
            sides: A Cox model has no trials or variance weights, so those options are refused.

        Returns:
            A table indexed by row and `p`, with the columns `estimate`, `stderr`, `lower` and `upper`.
        """
        chances = pd.Index(read_chances(p), name="p")
        return self._table_of_curves(
            lambda curves: curves.quantiles(chances.to_numpy(), level), chances, data, random, sides
        )

    def check(self, n: int = 1000, seed: Any = 0) -> pd.DataFrame:
        """Test that the hazard ratios do not change with time, and return a table with a row for each term and for all.

        Nothing is simulated, so `n` and `seed` have no effect.
        """
        self._require_maximum("be checked")
        with double_precision():
            return proportionality(self._fitted_as_modelled)

    def simulate(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """Raise a `ValueError` for any `n` and `seed`, since the baseline hazard is unknown after the last event."""
        raise ValueError("A Cox model gives no distribution of the times to simulate from. Fit the weibull family.")

    def concordance(self) -> float:
        """Return Harrell's C: how often, of two rows at risk together, the one with the higher hazard fails first.

        Pairs are formed within strata and count by their weights, and equal hazards count a half. The hazards include
        any frailties. Guessing scores 0.5.
        """
        self._require_maximum("have a concordance")
        return concordance(self.model.frame, np.asarray(self.predict(scale="link")))

    def r2(self) -> pd.Series:
        """Raise a `ValueError`, since the model gives the times no variance."""
        raise ValueError("A Cox model gives the times no variance, so it has no R². Use concordance().")

    def _table_of_curves(
        self, read: Callable[[Curves], np.ndarray], points: pd.Index, data: Any, random: Any, sides: dict[str, Any]
    ) -> pd.DataFrame:
        """The table of what is `read` from the rows' curves at some times or chances."""
        if unknown := sides.keys() - {"trials", "var_weights"}:
            raise TypeError(f"There is no option {min(unknown)}=.")
        require_known_sides(self.model, sides)
        self._require_maximum("have survival curves")
        report = lambda fitted: (curves := Curves(fitted, data, random)).table(points, read(curves))
        with double_precision():
            return self._errors.with_effects(report, random)
