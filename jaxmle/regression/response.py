"""The distribution of one row's response, given its predictors: a family, and what wraps it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.families.base import Family
from jaxmle.families.censoring import Sample, observed_loglik
from jaxmle.families.links import Identity, Link
from jaxmle.families.regression import LifetimeRegression, Regression, regression
from jaxmle.families.statistics import average
from jaxmle.formula.frame import ModelFrame
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.elementary import log1mexp, log_sigmoid, softplus
from jaxmle.problem.constraints import Parameter
from jaxmle.problem.parameters import Layout, read_init
from jaxmle.regression.limits import barrier
from jaxmle.tracing.program import Program, smooth
from jaxmle.tracing.rowwise import rowwise
from jaxmle.tracing.snapshot import take_snapshot

Named = Mapping[str, Any]
# Fits a predictor to a target on its own scale, and gives its values. Any axis of responses is first.
Project = Callable[[str, Any], np.ndarray]

# Where a wall keeps the predictor from zero: a share of the one that fits the response.
_WALL = 1e-4
# For counts this small the Poisson's short formula cancels too little to matter, and it is five times as quick.
_LOG_FACTORIALS = np.array([math.lgamma(count + 1) for count in range(1024)])


class Density(NamedTuple):
    """A row's log-density, as `Rows` takes it: from the directions, the `columns` by name, and the `shared` arrays."""

    program: Program
    columns: tuple[str, ...]
    shared: list[Array]


class Response:
    """In the JAX methods, which take single numbers, `p` has the predictors and scalars and `d` a row's columns."""

    name: str | None = None  # of a ready-made family
    link: Link = Identity()
    thresholds: int = 0  # free ones, which the directions "lower" and "upper" pick from
    discrete: bool = False
    is_quasi: bool = False
    is_kinked: bool = False
    is_ready_made: bool = False
    is_numeric: bool = False
    is_categorical: bool = False
    has_thresholds: bool = False
    has_predictor_per_level: bool = False
    is_log_linear: bool = False
    strains_laplace: bool = False
    takes_trials: bool = False
    takes_var_weights: bool = False
    vanishing: tuple[str, ...] = ()
    dispersion_name: str | None = None
    dispersion_power: float = 0.0
    sigma_power: float = 1.0
    zeros: str | None = None
    is_truncated: bool = False
    reads: str = "numbers"

    @property
    def takes_firth(self) -> bool:
        return False

    def information(self, p: Named, d: Named) -> Array:
        raise NotImplementedError

    @property
    def scalars(self) -> dict[str, Parameter]:
        return {}

    @property
    def layout(self) -> tuple[Layout, list[Any]]:
        return _layout(self)

    def density(self, predictors: tuple[str, ...], columns: tuple[str, ...]) -> Density:
        return _density(self, predictors, columns)

    def logpdf(self, p: Named, d: Named) -> Array:
        raise NotImplementedError

    def columns(self, frame: ModelFrame, y: np.ndarray) -> dict[str, np.ndarray]:
        """What `logpdf` reads. `y` has a row per response, and so may these."""
        return {"y": y}

    def is_valid(self, frame: ModelFrame, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y)

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        """Project each predictor, and give each response's start for the scalars and any thresholds."""
        raise NotImplementedError

    def has_limit(self, name: str, is_mixed: bool) -> bool:
        """Whether the likelihood can stay finite while this predictor runs to infinity in some rows."""
        return False

    def depth(self, name: str, eta: Array, unit: Array) -> tuple[Array, Array]:
        """How far each row is on the way to that limit, and the slope of this in the predictor."""
        return abs(eta), jnp.sign(eta)


@dataclass(frozen=True)
class FamilyResponse(Response):
    """`zeros` names the predictor of the log odds of an extra zero, or under a hurdle of any zero.

    A hurdle that `is_truncated` has no predictor, and no zeros.
    """

    family: Regression
    models_dispersion: bool = False
    zeros: str | None = None
    is_truncated: bool = False

    def __post_init__(self) -> None:
        family = self.family
        vars(self).update(name=family.name, link=family.link, discrete=family.discrete, is_quasi=family.is_quasi)
        vars(self).update(
            is_ready_made=True,
            is_numeric=True,
            is_categorical=family.takes_trials,
            is_log_linear=isinstance(family, LifetimeRegression),
            strains_laplace=family.name == "gamma",
            takes_trials=family.takes_trials,
            takes_var_weights=type(family).weighted is not Regression.weighted,
            vanishing=family.vanishing,
            dispersion_name=family.extra[0] if family.extra else None,
            dispersion_power=family.power,
            sigma_power=-0.5 if family.name == "gamma" else 1.0,
            reads="binary" if family.takes_trials else "numbers",
        )
        if self.models_dispersion and not family.extra:
            other = " The negative_binomial family has one." if family.name == "poisson" else ""
            raise ValueError(f"The {family.name} family has no dispersion to model.{other}")
        if self.zeros and (family.is_quasi or family.in_support(-np.ones(1)).all()):
            raise ValueError(f"{self.zeros} needs a family of counts or of positive values, not {family.name}.")

    @classmethod
    def of(cls, family: str, link: str | None = None, models_dispersion: bool = False) -> "FamilyResponse":
        return cls(regression(family, link), models_dispersion)

    @property
    def peaks_at_response(self) -> bool:
        return self.name not in ("negative_binomial_1", "beta_binomial", "beta")

    def information(self, p: Named, d: Named) -> Array:
        return self.family.information(p["mean"], *self.extra(p, d), trials=d.get("trials"))

    def variance_of_log(self, p: Named, d: Named) -> Array:
        family, extra = self.family, self.extra(p, d)
        at_shape_one = {"lognormal": 1.0, "loglogistic": np.pi**2 / 3}.get(family.name, np.pi**2 / 6)
        return at_shape_one * (extra[0] if extra else 1.0) ** (2 * family.power) + 0 * p["mean"]

    @property
    def scalars(self) -> dict[str, Parameter]:
        return dict(list(self.family.parameters().items())[self.models_dispersion :])

    @property
    def restricts_predictor(self) -> bool:
        """Whether the mean's predictor cannot cross zero."""
        link, support = self.link.name, self.family.support
        is_capped = link == "log" and self.family.takes_trials
        return link in ("inverse", "sqrt") or (link == "identity" and support.lower > -np.inf) or is_capped

    @property
    def takes_firth(self) -> bool:
        return self.name in ("binomial", "poisson") and not self.zeros

    @property
    def has_own_zeros(self) -> bool:
        return self.discrete or self.name == "tweedie"

    def without_extra_zeros(self, y: Any) -> Any:
        """`y`, with a harmless value for each zero that the family cannot explain."""
        return y + 0.5 * (y == 0) if self.zeros and not self.has_own_zeros else y

    def logpdf(self, p: Named, d: Named) -> Array:
        def plain(y: Array) -> Array:
            return self.family.logpdf(y, eta, *self.extra(p, d), trials=d.get("trials"))

        y, eta = d["y"], p["mean"]
        excess: Array = 0.0
        if "wall" in d:
            # Effects can push a predictor past a link's range, at a node of quadrature or on the way to their mode. A
            # positive response has next to no density well before that. From there on a steep wall takes its place.
            is_past = (y > 0) & (eta < d["wall"])
            excess, eta = (
                jnp.where(is_past, 1 - eta / jnp.where(y > 0, d["wall"], 1.0), 0.0),
                jnp.where(is_past, d["wall"], eta),
            )
        is_censored = any(name.startswith(("exact", "window_")) for name in d)
        if is_censored:
            value = observed_loglik(self.member(p, d), plain, y, d)
        elif "log_factorial" in d:
            value = y * eta - jnp.exp(eta) - d["log_factorial"]
        else:
            value = plain(self.without_extra_zeros(y))
        value -= excess * (1 + excess)
        if not self.zeros:
            return value
        if self.has_own_zeros and self.zeros == "hurdle":
            value -= log1mexp(plain(jnp.zeros(())))
        if self.is_truncated:
            return value
        at_zero = log_odds = p[self.zeros]
        if self.has_own_zeros and self.zeros != "hurdle":
            # Factoring out the larger source of zeros keeps the other's derivatives exact.
            gap = log_odds - value
            at_zero = jnp.where(gap < 0, value, log_odds) + softplus(jnp.where(gap < 0, gap, -gap))
        return log_sigmoid(-log_odds) + jnp.where(y == 0, at_zero, value)

    def columns(self, frame: ModelFrame, y: np.ndarray) -> dict[str, np.ndarray]:
        own = {name: values for name, values in frame.columns.items() if name in ("trials", "var_weights")} | {"y": y}
        if "upper" in frame.columns:
            laid_out = self.sample_of(frame).columns()
            own |= {"y": np.broadcast_to(laid_out.pop("x"), y.shape)} | {
                k: np.broadcast_to(1.0 * v, frame.nrows) for k, v in laid_out.items()
            }
        elif (self.name, self.link.name) == ("poisson", "log") and not (y >= len(_LOG_FACTORIALS)).any():
            own["log_factorial"] = _LOG_FACTORIALS.take(y.astype(np.intp), mode="clip")
        if frame.is_mixed and self.restricts_predictor and self.family.support.lower == 0 and self.link.name != "log":
            typical = (
                y.max(-1, keepdims=True) if self.link.name == "inverse" else np.minimum(y, y.mean(-1, keepdims=True))
            )
            own["wall"] = _WALL * self.link.apply(typical) + 0 * y
        return own

    def sample_of(self, frame: ModelFrame) -> Sample:
        """A censored response."""
        window = frame.columns.get("entry", np.array(-np.inf)), np.array(np.inf)
        bounds = np.asarray(frame.response), frame.columns["upper"]
        return Sample(frame.response_name, self.family.support, bounds, window, None, None, None)

    def is_valid(self, frame: ModelFrame, y: np.ndarray) -> np.ndarray:
        if "upper" in frame.columns:
            return np.ones(y.shape, bool)
        in_support = self.family.in_support(self.without_extra_zeros(y), frame.columns.get("trials"))
        return in_support & (y != 0) if self.is_truncated else in_support

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        """Least squares on the link's scale, and moments of what is left."""
        family, trials, mean = self.family, d.get("trials"), rowwise(self.link.mean)
        y, is_zero, every = self.without_extra_zeros(d["y"]), d["y"] == 0, weights
        if self.zeros:
            weights = weights * np.where(is_zero, 0.5 * (self.has_own_zeros and self.zeros != "hurdle") + 1e-12, 1.0)
        target = family.start_eta(y, weights, trials)
        if self.restricts_predictor or self.zeros:  # Least squares could start outside the predictor's range.
            typical = self.link.apply(average(mean(target), weights))[..., None]
            target = np.where(is_zero | self.restricts_predictor, typical, target)
        eta = project("mean", target)
        start = (
            dict(zip(family.extra, family.start_extra(y, mean(eta), weights, trials), strict=True))
            if family.extra
            else {}
        )
        if self.models_dispersion:
            project("dispersion", np.log(start.pop(family.extra[0]))[..., None])
        if self.zeros and not self.is_truncated:
            share = np.clip(average(is_zero, every) / (1 + (self.has_own_zeros and self.zeros != "hurdle")), 0.02, 0.9)
            project(self.zeros, np.log(share / (1 - share))[..., None])
        return start

    def has_limit(self, name: str, is_mixed: bool) -> bool:
        """The effects can take the place of any family's noise, in rows that have effects of their own."""
        return name == "zero_inflation" or (name == "dispersion" and (self.discrete or is_mixed))

    def depth(self, name: str, eta: Array, unit: Array) -> tuple[Array, Array]:
        if name != "dispersion" or self.family.extra[0] != "sigma":
            return super().depth(name, eta, unit)
        return softplus(2 * (jnp.log(unit) - eta)), jnp.full_like(eta, -2.0)  # sigma has units.

    def extra(self, p: Named, d: Named) -> tuple[Any, ...]:
        extra = (*([jnp.exp(p["dispersion"])] if self.models_dispersion else []), *(p[name] for name in self.scalars))
        return self.family.weighted(d["var_weights"], *extra) if "var_weights" in d else extra

    def member(self, p: Named, d: Named) -> Family:
        """The family alone."""
        return self.family.at(p["mean"], *self.extra(p, d), trials=d.get("trials"))

    def share(self, p: Named, d: Named) -> Array:
        """What the family's probabilities of anything but zero are multiplied by."""
        kept = softplus(-p[self.zeros], 1) if self.zeros and not self.is_truncated else 1.0
        if self.zeros != "hurdle" or not self.has_own_zeros:
            return kept
        return kept / -jnp.expm1(
            self.family.logpdf(jnp.zeros(()), p["mean"], *self.extra(p, d), trials=d.get("trials"))
        )

    @property
    def mean_reads(self) -> tuple[str, ...]:
        """The predictors that the expected response depends on."""
        is_plain = type(self.family).expected is Regression.expected and not (
            self.zeros == "hurdle" and self.has_own_zeros
        )
        zeros = (self.zeros,) if self.zeros and not self.is_truncated else ()
        return ("mean", *zeros, *(() if is_plain else ("dispersion",)))

    def mean(self, p: Named, d: Named) -> Array:
        """The expected response, per trial."""
        extra = self.extra(p, d) if "dispersion" in self.mean_reads else ()
        return self.family.expected(p["mean"], *extra) * self.share(p, d)

    def variance(self, p: Named, d: Named) -> Array:
        extra, trials, share = self.extra(p, d), d.get("trials", 1.0), self.share(p, d)
        own, mean = (
            self.family.variance(p["mean"], *extra, trials=d.get("trials")),
            self.family.expected(p["mean"], *extra),
        )
        return share * (own + (1 - share) * (trials * mean) ** 2)

    def log_tails(self, y: Array, p: Named, d: Named) -> tuple[Array, Array]:
        below, above = self.member(p, d).log_tails(y)
        if not self.zeros:
            return below, above
        above = jnp.where((y < 0) | ((y == 0) & self.is_truncated), 0.0, above + jnp.log(self.share(p, d)))
        return log1mexp(above), above

    def quantile(self, chance: Array, p: Named, d: Named) -> Array:
        if not self.zeros:
            return self.member(p, d).quantile(chance)
        chance = 1 - (1 - chance) / self.share(p, d)
        return jnp.where(chance > 0, self.member(p, d).quantile(jnp.where(chance > 0, chance, 0.5)), 0.0)


def barrier_column(predictor: str) -> str:
    """The name of the column that holds the rows' weights in a predictor's barrier."""
    return f"barrier of {predictor}"


@lru_cache(64)
def _layout(response: Response) -> tuple[Layout, list[Any]]:
    return (
        read_init(response.scalars, None, np.float64) if response.scalars else (Layout(jax.tree.structure({}), ()), [])
    )


@lru_cache(64)
def _density(response: Response, predictors: tuple[str, ...], columns: tuple[str, ...]) -> Density:
    constraints = {entry.name: entry.constraint for entry in response.layout[0].entries}
    directions = (*predictors, *constraints)

    @smooth
    def row(*numbers: Array) -> Array:
        d, p = dict(zip(columns, numbers[len(directions) :], strict=True)), dict(zip(directions, numbers, strict=False))
        p |= {name: constraint.constrain(p[name], None) for name, constraint in constraints.items()}  # type: ignore[arg-type]
        value = response.logpdf(p, d)
        for name in predictors:
            if (weight := d.get(barrier_column(name))) is not None:
                value -= weight * barrier(response.depth(name, p[name], d["unit"])[0])
        return value * d["freq_weights"] if "freq_weights" in d else value

    count = len(directions) + len(columns)
    program, _, captured, _ = take_snapshot(row, [np.zeros(())] * count, count, "The family")
    return Density(program, columns, captured)
