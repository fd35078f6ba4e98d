"""The half of a family that a regression uses: its parameters, mean and variance at a linear predictor."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmle.families.links import Link
from jaxmle.families.support import REALS, Support


class Predicted(NamedTuple):
    """What a regression predicts for a row. The numbers broadcast against each other.

    Attributes:
        eta: The linear predictor, on the scale of `link`.
        extra: The values of the parameters that the family's `extra` names.
        trials: The trials behind a count of successes, or None for one.
        constant: The row's value of the family's `constant_term`, if there is one.
    """

    link: Link
    eta: Array
    extra: tuple[Array, ...] = ()
    trials: Array | None = None
    constant: Array | None = None

    @property
    def mean(self) -> Array:
        """The inverse link of the predictor. If a family overrides `mean_at`, this is its scale or the like."""
        return self.link.mean(self.eta)

    @property
    def log_mean(self) -> Array:
        """log(mean), without forming the mean."""
        return self.link.log_mean(self.eta)

    @property
    def log_complement(self) -> Array:
        """log(1 - mean), without forming the mean."""
        return self.link.log_complement(self.eta)

    @property
    def log_slope(self) -> Array:
        """The derivative of log(mean) in the predictor."""
        return self.slope(lambda row: row.log_mean)

    @property
    def trial_count(self) -> Any:
        """The number of trials."""
        return 1.0 if self.trials is None else self.trials

    def slope(self, function: Callable[["Predicted"], Any]) -> Any:
        """The derivative in the predictor of a function of this row."""
        return jax.jvp(lambda eta: function(self._replace(eta=eta)), (self.eta,), (jnp.ones_like(self.eta),))[1]


class RegressionForm:
    """A family as `glm` and `glmm` use it. `Family` derives from this, and a family that has no `links` ignores it.

    A family sets `links` and `extra`, and defines `variance_at`. It overrides `at` unless its parameters are the mean
    and then `extra`, `mean_at` if the predictor is not the link of its mean, and `start_predictor` if its link is
    infinite at a possible response. All four are class methods. The rest is optional.

    Attributes:
        support: The values that a response may take.
        links: The links that it takes, the default first, as in `(Log(), Identity())`.
        extra: The names of its parameters beside the mean. The first is the dispersion, which `dispersion=` models.
        dispersion_power: The dispersion goes as this power of the standard deviation that it causes: 1 for a normal's
            sigma, 2 for a factor of the variance, and -2 for a gamma's shape. It is 0 if no parameter is one.
        sigma_power: A fit's `sigma` is the dispersion to this power.
        vanishing: The parameters that give a simpler family at a limit, as a t's infinite `df` gives the normal.
        takes_trials: Whether it counts successes, in a known number of trials that its field `trials` holds.
        takes_var_weights: Whether the variance is proportional to a power of the dispersion, so weights can divide it.
        takes_firth: Whether it is an exponential family of one parameter, to which Firth's penalty applies.
        is_quasi: Whether it states only a mean and a variance up to a factor, and no distribution.
        is_normal: Whether it is the normal distribution, which under the identity link gives least squares.
        is_log_linear: Whether log(y) is the predictor plus an error, whose variance `variance_of_log_at` gives.
        peaks_at_response: Whether the predictor that makes a response likeliest is the link of that response.
        strains_laplace: Whether Laplace's method can diverge while the dispersion, and so the likelihood, is finite.
        predictor_signs: By a link's name, the sign that its predictor must keep, where a maximum may put it at zero.
            It does where the log-density is convex enough in the predictor to cancel the effects' own curvature.
    """

    support: ClassVar[Support] = REALS
    links: ClassVar[tuple[Link, ...]] = ()
    extra: ClassVar[tuple[str, ...]] = ()
    dispersion_power: ClassVar[float] = -2.0
    sigma_power: ClassVar[float] = 1.0
    vanishing: ClassVar[tuple[str, ...]] = ()
    takes_trials: ClassVar[bool] = False
    takes_var_weights: ClassVar[bool] = False
    takes_firth: ClassVar[bool] = False
    is_quasi: ClassVar[bool] = False
    is_normal: ClassVar[bool] = False
    is_log_linear: ClassVar[bool] = False
    peaks_at_response: ClassVar[bool] = True
    strains_laplace: ClassVar[bool] = False
    predictor_signs: ClassVar[Mapping[str, int]] = {}

    def _logpdf(self, x: Array) -> Array:
        """The log-density, with every constant, at values inside the support."""
        raise NotImplementedError(f"{type(self).__name__} must define _logpdf.")

    @classmethod
    def at(cls, row: Predicted) -> Self:
        """The member of the family that a row's response follows."""
        return cls(*(row.mean, *row.extra))

    @classmethod
    def logpdf_at(cls, y: Array, row: Predicted) -> Array:
        """The log-density of a response inside the support. An override keeps digits by never forming the mean."""
        return cls.at(row)._logpdf(y)

    @classmethod
    def mean_at(cls, row: Predicted) -> Array:
        """The expected response, per trial. A family whose predictor is not the link of its mean overrides this."""
        return row.mean

    @classmethod
    def variance_at(cls, row: Predicted) -> Array:
        """The variance of the response, over all its trials."""
        raise NotImplementedError(f"{cls.__name__} must define variance_at.")

    @classmethod
    def variance_of_log_at(cls, row: Predicted) -> Array:
        """The variance of log(y), in a family that `is_log_linear`."""
        raise NotImplementedError(f"{cls.__name__} must define variance_of_log_at.")

    @classmethod
    def information_at(cls, row: Predicted) -> Array:
        """Fisher's information about the predictor.

        The default is the squared slope of the mean over the variance. That is exact in an exponential family
        (McCullagh and Nelder 1989, section 2.5), and a lower bound in any other.
        """
        return (row.trial_count * row.slope(cls.mean_at)) ** 2 / cls.variance_at(row)

    @classmethod
    def predicts_mean(cls) -> bool:
        """Whether the expected response is the inverse link of the predictor, whatever the other parameters."""
        return not any("mean_at" in vars(base) for base in cls.__mro__ if base is not RegressionForm)

    # What follows runs in NumPy before the fit. `y` and `mean` have shape (responses, rows), `weights` broadcast to
    # that, and `trials` are one for each row or None.

    @classmethod
    def start_predictor(cls, link: Link, y: np.ndarray, weights: np.ndarray, trials: Any) -> np.ndarray:
        """A finite predictor near each response. The coefficients start at the least-squares fit to it."""
        return link.apply(y)

    @classmethod
    def start_extra(cls, y: np.ndarray, mean: np.ndarray, weights: np.ndarray, trials: Any) -> tuple[np.ndarray, ...]:
        """A start for each of `extra`, in shape (responses,), given the inverse link of the starting predictor.

        Those that are left off the end start at 1, or in the middle of a bounded range.
        """
        return ()

    @classmethod
    def constant_term(cls, link: Link, y: np.ndarray) -> np.ndarray | None:
        """A part of the log-density that depends on `y` alone, where `logpdf_at` gains from being given it."""
        return None

    @classmethod
    def in_support(cls, y: np.ndarray, trials: ArrayLike | None = None) -> np.ndarray:
        """Whether each response is possible."""
        return cls.support.contains(y, cls._most_successes(trials))

    @classmethod
    def require_support(cls, y: np.ndarray, column: str, family: str, trials: Any = None, rows: Any = None) -> None:
        """Raise a `ValueError` that names the first impossible value of one response. `rows` labels the rows."""
        cls.support.check(y, f"The response {column!r}", family, cls._most_successes(trials), rows)

    @classmethod
    def _most_successes(cls, trials: Any) -> Any:
        return (1.0 if trials is None else trials) if cls.takes_trials else None
