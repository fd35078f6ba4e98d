"""What a result may ask of the model that it came from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from jaxmle.inference.draws import Draws
from jaxmle.inference.ends import Work
from jaxmle.inference.meat import RobustOptions
from jaxmle.inference.profile import Surface
from jaxmle.inference.record import DataIdentity
from jaxmle.numerics.arrays import Array
from jaxmle.problem.parameter_map import ParameterMap
from jaxmle.results.estimates import Estimates
from jaxmle.results.uncertainty import Sandwich, Uncertainty
from jaxmle.solver.solution import Solution

NO_DATA = "This needs the data, which a bootstrap's replicates do not keep. Use the original fit."


class Estimator(ABC):
    """A model with its data and its options, for one dataset or for many. It can fit them again in other ways.

    A result holds one, with the `Solution` that it found and the `Estimates` there. Everything that differs between
    kinds of model is here, so that `Fit` and `Fits` are written once. A method that fits again returns a new result,
    or raises `FitError`; one that the model or a pickle of it cannot serve raises `ValueError` with the reason.
    """

    # What the model is.

    @property
    @abstractmethod
    def parameters(self) -> ParameterMap: ...

    @property
    @abstractmethod
    def method(self) -> str:
        """The name of the method, such as REML, for titles."""

    @property
    @abstractmethod
    def is_penalized(self) -> bool: ...

    @property
    @abstractmethod
    def has_conditions(self) -> bool:
        """Whether the fit was given `equal` or `nonnegative`."""

    @property
    def is_sampled(self) -> bool:
        """Whether the rows have sampling weights, so that the objective is a pseudo-likelihood."""
        return False

    @property
    def family(self) -> str | None:
        """The name of a ready-made model's family."""
        return None

    @property
    def description(self) -> dict[str, str]:
        """What may tell a ready-made model from others in a comparison."""
        return {"family": self.family} if self.family else {}

    @property
    def labels(self) -> Any:
        """The pandas index of many datasets, unless they go by position."""
        return None

    @property
    def levels(self) -> Mapping[str, Any] | None:
        """The labels of each categorical column that the likelihood reads as codes."""
        return None

    @property
    def is_least_squares(self) -> bool:
        return False

    def criterion_loglik(self, solution: Solution) -> Array:
        """The log-likelihood that AIC and BIC are of."""
        return solution.loglik

    def notes(self, params: Any) -> list[str]:
        """What a summary should say of the model at these estimates."""
        return []

    @abstractmethod
    def objective(self, solution: Solution, estimates: Estimates) -> Callable[[Any], Array]:
        """One dataset's log-likelihood, as a JAX function of values for some of the parameters."""

    # Results.

    @abstractmethod
    def result(self, solution: Solution, estimates: Estimates, **fields: Any) -> Any:
        """The kind of `Fit` that the model has, or of `Fits` for a solution with an axis of datasets."""

    @abstractmethod
    def take(self, solution: Solution, estimates: Estimates, which: Any) -> tuple[Self, Solution, Estimates]:
        """The estimator, the solution and the estimates of one of many datasets, or of some."""

    @abstractmethod
    def uncertainty(self, solution: Solution, estimates: Estimates, sandwich: Sandwich | None) -> Uncertainty: ...

    @abstractmethod
    def for_pickle(self, solution: Solution) -> tuple[Self, bool]:
        """What a pickle can hold of it, and whether that has lost the means to compute likelihood intervals."""

    # Comparisons.

    @property
    @abstractmethod
    def identity(self) -> DataIdentity:
        """Tells whether two log-likelihoods are of the same data."""

    def why_not_within(self, full: "Estimator") -> str | None:
        """What shows that a larger ready-made model does not hold this one, though its family does."""
        return None

    def problem(self, member: int | None) -> Any:
        """The `Problem` of the dataset, or of one of many, if the likelihood is the user's own and still at hand."""
        return None

    # Fitting again.

    @abstractmethod
    def refit(self, solution: Solution, estimates: Estimates, data: Any, fix: Mapping[str, Any] | None) -> Any:
        """Fit again to other data, or with some parameters held."""

    def by_ml(self) -> Any:
        """The fit without REML, or None if there is no such other fit."""
        return None

    @abstractmethod
    def by_rule(self, estimates: Estimates, nodes: int) -> Any:
        """Fit again with the latents integrated over so many nodes."""

    def usual_bootstrap(self) -> str:
        return "resample"

    @abstractmethod
    def resampled(self, solution: Solution, count: int, entropy: int, cluster: Any) -> Any:
        """Fit `count` draws of the rows or clusters, with replacement."""

    @abstractmethod
    def simulated(self, solution: Solution, estimates: Estimates, count: int, entropy: int) -> Any:
        """Fit `count` datasets that are drawn from the fitted model."""

    @abstractmethod
    def simulated_by(self, simulate: Callable[..., Any], params: Any, count: int, entropy: int) -> Any:
        """Fit `count` datasets that the user's `simulate(key, params, data)` draws."""

    # Inference at the solution.

    @abstractmethod
    def surface(self, solution: Solution) -> Surface:
        """One dataset's objective around its maximum, for profiles."""

    @abstractmethod
    def on_surfaces(self, solution: Solution, which: np.ndarray, work: Work) -> np.ndarray:
        """What `work` gives for the datasets at the positions `which`, on the objective that was maximized."""

    @abstractmethod
    def with_sandwich(
        self, solution: Solution, estimates: Estimates, options: RobustOptions
    ) -> tuple[Solution, Estimates, Sandwich]:
        """The solution and estimates with robust errors, and their `Sandwich`. `solution` has the model's errors."""

    @abstractmethod
    def draws(
        self, solution: Solution, estimates: Estimates, uncertainty: Uncertainty, count: int, rng: np.random.Generator
    ) -> Draws:
        """Draw from the normal approximation of one fit, or of many that have no latents."""

    def derive_with_latents(
        self, solution: Solution, robust: Estimates | None, function: Callable[[Any], Any], bias_correct: bool
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The names, values and standard errors of a function of `params`, for one fit that has latents in those.

        `robust` are the estimates, if their errors are a sandwich's.
        """
        raise NotImplementedError
