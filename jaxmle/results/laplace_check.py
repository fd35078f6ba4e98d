"""How far a fit's approximate integral over its latents is from the exact one, and what that does to the estimates."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmle.inference.importance import importance_correction
from jaxmle.numerics.arrays import Array, Flag, Numeric
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import PositiveDefinite
from jaxmle.problem.messages import warn
from jaxmle.problem.options import is_count

if TYPE_CHECKING:
    import pandas as pd

# With fewer effective draws, the weights that were seen say little about those that were not.
FEWEST_EFFECTIVE = 100
FEWEST_DRAWS = 20
_UNEVEN = (
    "The importance weights are too uneven to trust: they are worth {:,.0f} of the {:,} draws. Take more. If that "
    "does not help, too many latents are tied together for this check: try a part of the data, or bootstrap(simulate=)."
)


@immutable(eq=False, repr=False)
class LaplaceCheck:
    """The result of `check_laplace`. Of many fits, each member has a first axis of datasets, with NaN after a failure.

    Attributes:
        loglik: The marginal log-likelihood at the estimates, by importance sampling.
        stderr: Its Monte Carlo error.
        shift: How many standard errors each estimate would move if that were maximized, by one Newton step.
        effective_draws: How many draws of equal weight would be as precise as the `draws` that were taken.
        draws: The number of draws that were taken.
        fitted_loglik: The fit's own log-likelihood, to set beside `loglik`.
    """

    loglik: Array
    stderr: Numeric
    shift: "pd.Series | pd.DataFrame"
    effective_draws: Numeric
    draws: int
    fitted_loglik: Array

    @property
    def reliable(self) -> Flag:
        """Whether the weights are even enough for the rest to be trusted."""
        return self.effective_draws >= min(FEWEST_EFFECTIVE, self.draws / 2)

    def __repr__(self) -> str:
        if np.ndim(self.loglik):
            table = self.shift.add_prefix("shift ").assign(change=self.loglik - self.fitted_loglik, stderr=self.stderr)
            return f"Importance sampling with {self.draws:,} draws\n{table.assign(reliable=self.reliable).round(3)}"
        lines = [
            f"Importance sampling with {self.draws:,} draws, worth {self.effective_draws:,.0f} of equal weight",
            f"log-likelihood: {self.loglik:.3f} ± {self.stderr:.3f}, where the fit has {self.fitted_loglik:.3f}",
            f"The estimates would move by so many standard errors:\n{(self.shift.round(3) + 0).to_string()}",
        ]
        return "\n".join(lines + [_UNEVEN.format(self.effective_draws, self.draws)] * (not self.reliable))


def checked_by_sampling(result: Any, draws: int, entropy: int) -> LaplaceCheck:
    """The check of one fit or of each of many, with a warning if it cannot be trusted."""
    import pandas as pd

    if not is_count(draws, FEWEST_DRAWS):
        raise ValueError(f"draws must be a whole number of at least {FEWEST_DRAWS}, not {draws!r}.")
    if result._sandwich:
        raise ValueError("check_laplace takes the model at its word, which robust() does not. Check the original fit.")
    if not result._solution.status.ndim:
        check = _of_one(result, draws, entropy)
        if not check.reliable:
            warn(_UNEVEN.format(check.effective_draws, draws))
        return check
    checks = {k: _of_one(result[k], draws, entropy) for k in np.flatnonzero(result.converged).tolist()}
    gathered = lambda name: np.array([getattr(checks.get(k), name, np.nan) for k in range(len(result))])
    shifts = pd.DataFrame({k: check.shift for k, check in checks.items()}).T.reindex(range(len(result)))
    shifts = shifts[[name for name in result._parameters.names if name in shifts]].set_axis(result.labels)
    check = LaplaceCheck(
        gathered("loglik"), gathered("stderr"), shifts, gathered("effective_draws"), draws, result.loglik
    )
    if uneven := (result.converged & ~check.reliable).sum():
        warn(
            f"For {uneven:,} of {len(result):,} datasets the importance weights are too uneven to trust: see .reliable."
        )
    return check


def _of_one(fit: Any, draws: int, entropy: int) -> LaplaceCheck:
    """The check of one fit. The shift is one Newton step along the slope of the sampled correction."""
    import pandas as pd

    fit._require_maximum("have its integral checked")
    parameters, loglik = fit._parameters, fit._objective.loglik
    if not loglik.has_integral:
        raise ValueError("This model has no latents or random effects, so there is no approximation to check.")
    found = importance_correction(loglik, list(fit._estimates.values), -(-draws // 2), entropy)
    slopes = [  # An entry of a symmetric matrix moves with its mirror image.
        slope + np.triu(slope, 1).mT if isinstance(entry.constraint, PositiveDefinite) else slope
        for entry, slope in zip(parameters.layout.entries, found.slopes, strict=True)
    ]
    stderr, is_maximized = fit._columns[1], ~fit._objective.is_integrated
    gradient = np.where((stderr > 0) & is_maximized, parameters.tabled(slopes), 0.0)
    step = np.nan_to_num(fit._uncertainty.covariance()) @ gradient if gradient.any() else gradient
    shift = pd.Series(step / np.where(stderr == 0, 1, stderr), parameters.names, name="shift")[is_maximized]
    return LaplaceCheck(fit.loglik + found.value, found.stderr, shift, found.effective_draws, draws, fit.loglik)
