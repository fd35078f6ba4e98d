"""The distribution of one row's response, given its predictors: what a regression asks of it, and a family's answers.

Throughout, `p` maps the name of each predictor and of each scalar parameter to its value in a row, and `d` maps the
name of each column of data to the row's entry. A method that takes them is JAX code for single numbers, which
`rowwise` applies to whole columns.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.families.base import Family
from jaxmle.families.censoring import Sample
from jaxmle.families.form import Predicted, RegressionForm
from jaxmle.families.links import Identity, Inverse, Link, Log, Logit, Sqrt, choose_link
from jaxmle.families.names import REGRESSION_FAMILIES, regression_family
from jaxmle.families.statistics import average
from jaxmle.families.wrappers import Conditional, ExtraZeros, Law, ZeroTruncated, as_recorded, without_zeros
from jaxmle.formula.frame import ModelFrame
from jaxmle.numerics.arrays import Array, Numeric
from jaxmle.numerics.elementary import softplus
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import Parameter, Setting, positive, within
from jaxmle.problem.parameters import Layout, read_init
from jaxmle.regression.general.limits import barrier
from jaxmle.tracing.program import Program, smooth
from jaxmle.tracing.rowwise import rowwise
from jaxmle.tracing.snapshot import take_snapshot

Named = Mapping[str, Any]
# Fits a predictor to a target on its own scale, and gives its values. Any axis of responses is first.
Project = Callable[[str, Numeric], np.ndarray]

# The wall that keeps a predictor from zero stands at this share of the predictor that fits the response.
_WALL = 1e-4
# One of each, since a traced method is cached by its object.
_IDENTITY, _LOG, _LOGIT = Identity(), Log(), Logit()


class Density(NamedTuple):
    """A row's log-density, as `Rows` takes it: from the directions, the `columns` by name, and the `shared` arrays."""

    program: Program
    columns: tuple[str, ...]
    shared: list[Array]


class Response:
    """The distribution of a row's response: a family's, a categorical one, or one that the user wrote.

    Other code asks these attributes and never tests the name, so that a new family needs no change elsewhere.

    Attributes:
        name: What summaries and errors call a ready-made family.
        link: That of the predictor "mean".
        reads: How the formula's response is read: as "numbers", "binary", "ordered", "levels" or "times".
        is_ready_made: Whether the distribution is known, rather than only a log-likelihood.
        is_numeric: Whether it is a `FamilyResponse`: a number whose predictors are its "mean", and perhaps its
            "dispersion" and the log odds of zeros.
        discrete: Whether it has probabilities rather than a density.
        is_categorical: Whether each trial ends in one of a few outcomes, so that a predictor can make one certain.
        has_thresholds: Whether ordered levels are cut from one predictor, whose intercept the thresholds replace.
        thresholds: The number of free thresholds, which the directions "lower" and "upper" pick from.
        has_baseline: Whether a baseline hazard replaces the intercept, so that the likelihood is Cox's partial one.
        has_predictor_per_level: Whether each level but the first has a predictor, and there is no one mean.
        is_kinked: Whether the log-density has a kink.
        is_traced_whole: Whether it has a `whole_loglik` of all the rows, in place of a `density` of one.
        dispersion_name: The parameter that `dispersion=` would model, if there is one.
        zeros: "zero_inflation" or "hurdle", for a model that changes the chance of zero.
        is_truncated: Whether a hurdle has no predictor, and the response no zeros.

    The attributes from `dispersion_power` on are those of the family, which `RegressionForm` describes.
    """

    name: str | None = None
    link: Link = Identity()
    reads: str = "numbers"
    is_ready_made: bool = False
    is_numeric: bool = False
    discrete: bool = False
    is_categorical: bool = False
    has_thresholds: bool = False
    thresholds: int = 0
    has_baseline: bool = False
    has_predictor_per_level: bool = False
    is_kinked: bool = False
    is_traced_whole: bool = False
    dispersion_name: str | None = None
    zeros: str | None = None
    is_truncated: bool = False

    dispersion_power: float = 0.0
    sigma_power: float = 1.0
    vanishing: tuple[str, ...] = ()
    takes_trials: bool = False
    takes_var_weights: bool = False
    takes_firth: bool = False
    is_quasi: bool = False
    is_normal: bool = False
    is_log_linear: bool = False
    peaks_at_response: bool = True
    strains_laplace: bool = False
    predictor_sign: int = 0  # that the mean's predictor must keep, where a maximum may put it at zero

    @property
    def scalars(self) -> dict[str, Parameter | float]:
        """The parameters that all rows share, as in the `init` of a fit."""
        return {}

    @property
    def layout(self) -> tuple[Layout, list[Setting]]:
        """How the `scalars` lie among the coordinates, and their starts and bounds."""
        return _layout(self)

    @property
    def latents(self) -> tuple[Layout, list[Setting]]:
        """The layout and settings of the latent() values that a user's log-likelihood takes beside its predictors."""
        return Layout(None, ()), []

    @property
    def restricts_predictor(self) -> bool:
        """Whether the mean's predictor cannot cross zero."""
        return False

    def link_of(self, predictor: str) -> Link:
        """The link whose inverse gives a predictor its own scale, such as a mean, a chance or a hazard ratio."""
        return self.link if self.has_baseline else _IDENTITY

    def whole_loglik(self) -> Any:
        """The `WholeLoglik` of a response that `is_traced_whole`."""
        raise NotImplementedError

    def density(self, predictors: tuple[str, ...], columns: tuple[str, ...]) -> Density:
        """`logpdf` as a program of these predictors, the scalars' coordinates, and these columns."""
        return _density(self, predictors, columns)

    def logpdf(self, p: Named, d: Named) -> Array:
        """The log-likelihood of one row, with every constant."""
        raise NotImplementedError

    def information(self, p: Named, d: Named) -> Array:
        """Fisher's information in one row about the predictor "mean", leaving aside zeros and censoring."""
        raise NotImplementedError

    def columns(self, frame: ModelFrame, y: np.ndarray) -> dict[str, np.ndarray]:
        """What `logpdf` reads. `y` has shape (responses, rows), and each column has that or (rows,)."""
        return {"y": y}

    def is_valid(self, frame: ModelFrame, y: np.ndarray) -> np.ndarray:
        """Whether each entry of `y` is a possible response."""
        return np.isfinite(y)

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        """Start each predictor by calling `project`, and return each response's start for scalars and thresholds.

        Here `d` has whole columns, in NumPy, and `weights` has one number for each row.
        """
        raise NotImplementedError

    def has_limit(self, name: str, is_mixed: bool) -> bool:
        """Whether the likelihood can stay finite while this predictor runs to infinity in some rows."""
        return False

    def depth(self, name: str, eta: Array, unit: Array) -> tuple[Array, Array]:
        """How far a row is on the way to that limit, and the slope of this in the predictor `eta`.

        `unit` is the spread of the response, against which a standard deviation is measured.
        """
        return abs(eta), jnp.sign(eta)


@immutable()
class FamilyResponse(Response):
    """A numeric response from a `family` under a `link`, in the wrappers that its fields and its columns ask for.

    If it `models_dispersion`, the predictor "dispersion" is the logarithm of the family's first extra parameter.
    `zeros` names the predictor of the log odds of an extra zero, or under a hurdle of any zero.
    """

    family: type[Family]
    link: Link
    models_dispersion: bool = False
    zeros: str | None = None
    is_truncated: bool = False

    is_ready_made = is_numeric = True

    @classmethod
    def of(cls, family: str, link: str | None = None, models_dispersion: bool = False) -> Self:
        """From the names of a family and of one of its links, which is otherwise its first."""
        chosen = regression_family(family)
        return cls(chosen, choose_link(family, link, chosen.links), models_dispersion)

    def __post_init__(self) -> None:
        family, name = self.family, self.family.names[0]
        shared = RegressionForm.__annotations__.keys() & Response.__annotations__.keys()
        vars(self).update(
            {trait: getattr(family, trait) for trait in shared},
            name=name,
            reads="binary" if family.takes_trials else "numbers",
            discrete=family.support.discrete,
            is_categorical=family.takes_trials,
            dispersion_name=family.extra[0] if family.extra and family.dispersion_power else None,
            takes_firth=family.takes_firth and not self.zeros,
            predictor_sign=family.predictor_signs.get(self.link.name, 0),
        )
        if self.models_dispersion and not self.dispersion_name:
            wider = (other for other, candidate in REGRESSION_FAMILIES.items() if name in candidate.holds)
            advice = next((f" The {other} family has one." for other in wider), "")
            raise ValueError(f"The {name} family has no dispersion to model.{advice}")
        if self.zeros and (family.is_quasi or family.support.lower < 0):
            raise ValueError(f"{self.zeros} needs a family of counts or of positive values, not {name}.")

    @property
    def scalars(self) -> dict[str, Parameter | float]:
        ranges, names = self.family.ranges(), self.family.extra[self.models_dispersion :]
        return {name: _parameter(*ranges.get(name, (0.0, np.inf))) for name in names}

    @property
    def restricts_predictor(self) -> bool:
        if self.link == Identity():
            return self.family.support.lower > -np.inf
        return self.link in (Inverse(), Sqrt()) or (self.link == Log() and self.takes_trials)

    @property
    def family_has_zeros(self) -> bool:
        """Whether the family itself gives zero a probability."""
        return self.family.support.has_zeros

    @property
    def mean_reads(self) -> tuple[str, ...]:
        """The predictors that the expected response depends on."""
        zeros = (self.zeros,) if self.zeros and not self.is_truncated else ()
        reads_extra = self._loses_zeros or not self.family.predicts_mean()
        return ("mean", *zeros, *(("dispersion",) if reads_extra else ()))

    def link_of(self, predictor: str) -> Link:
        return {"mean": self.link, "dispersion": _LOG}.get(predictor, _LOGIT)

    def without_extra_zeros(self, y: np.ndarray) -> np.ndarray:
        """`y`, with a harmless value for each zero that only a wrapper can explain."""
        return without_zeros(y) if self.zeros and not self.family_has_zeros else y

    def logpdf(self, p: Named, d: Named) -> Array:
        y, excess = d["y"], None
        if "wall" in d:
            # Effects can push a predictor past a link's range, at a node of quadrature or on the way to their mode. A
            # positive response has next to no density well before that. From there on a steep wall takes its place.
            is_past = (y > 0) & (p["mean"] < d["wall"])
            excess = jnp.where(is_past, 1 - p["mean"] / jnp.where(y > 0, d["wall"], 1.0), 0.0)
            p = {**p, "mean": jnp.where(is_past, d["wall"], p["mean"])}
        row = self._predicted(p, d)
        value = as_recorded(self._law(row, p), lambda: self.family.at(row), d).logpdf(y)
        value = self._weighted(value, d)
        return value if excess is None else value - excess * (1 + excess)

    def information(self, p: Named, d: Named) -> Array:
        return self._weighted(self.family.information_at(self._predicted(p, d)), d)

    def member(self, p: Named, d: Named) -> Family:
        """The member of the family, without any wrapper."""
        return self.family.at(self._predicted(p, d))

    def share(self, p: Named, d: Named) -> Numeric:
        """What the family's probabilities of anything but zero are multiplied by."""
        return self._law(self._predicted(p, d), p).share()

    def mean(self, p: Named, d: Named) -> Array:
        """The expected response, per trial. `p` needs only the predictors in `mean_reads`."""
        row = self._predicted(p, d) if "dispersion" in self.mean_reads else Predicted(self.link, p["mean"])
        return self._law(row, p).mean()

    def variance(self, p: Named, d: Named) -> Array:
        """The variance of the response, over all its trials."""
        return self._weighted(self._law(self._predicted(p, d), p).variance(), d, -1)

    def variance_of_log(self, p: Named, d: Named) -> Array:
        """The variance of log(y), if the family `is_log_linear`. It is finite however heavy the tail."""
        return self.family.variance_of_log_at(self._predicted(p, d))

    def log_tails(self, y: Array, p: Named, d: Named) -> tuple[Array, Array]:
        """log P(Y ≤ y) and log P(Y > y)."""
        return self._law(self._predicted(p, d), p).log_tails(y)

    def quantile(self, chance: Array, p: Named, d: Named) -> Array:
        """The smallest y with P(Y ≤ y) ≥ `chance`."""
        return self._law(self._predicted(p, d), p).quantile(chance)

    def columns(self, frame: ModelFrame, y: np.ndarray) -> dict[str, np.ndarray]:
        columns = {name: values for name, values in frame.columns.items() if name in ("trials", "var_weights")}
        columns["y"] = y
        if "upper" in frame.columns:
            bounds = self.sample_of(frame).columns()
            columns["y"] = np.broadcast_to(bounds.pop("x"), y.shape)
            columns |= {name: np.broadcast_to(1.0 * values, frame.nrows) for name, values in bounds.items()}
        elif (constant := self.family.constant_term(self.link, y)) is not None:
            columns["constant"] = constant
        if frame.is_mixed and self.restricts_predictor and self.family.support.lower == 0 and self.link != Log():
            # The response that has the smallest predictor: under the inverse link, that is the largest.
            typical = y.max(-1, keepdims=True) if self.link == Inverse() else np.minimum(y, y.mean(-1, keepdims=True))
            columns["wall"] = _WALL * self.link.apply(typical) + 0 * y
        return columns

    def sample_of(self, frame: ModelFrame) -> Sample:
        """The bounds and times of entry of a censored response."""
        window = frame.columns.get("entry", np.array(-np.inf)), np.array(np.inf)
        bounds = np.asarray(frame.response), frame.columns["upper"]
        return Sample(frame.response_name, self.family.support, bounds, window, None, None, None)

    def is_valid(self, frame: ModelFrame, y: np.ndarray) -> np.ndarray:
        if "upper" in frame.columns:
            return np.ones(y.shape, bool)
        in_support = self.family.in_support(self.without_extra_zeros(y), frame.columns.get("trials"))
        return in_support & (y != 0) if self.is_truncated else in_support

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        """Start the predictors by least squares on the link's scale, and the scalars by the residuals' moments."""
        family, trials, mean = self.family, d.get("trials"), rowwise(self.link.mean)
        y, is_zero, row_weights = self.without_extra_zeros(d["y"]), d["y"] == 0, weights
        shares_zeros = (
            self.family_has_zeros and not self._loses_zeros
        )  # Then half of them are taken to be the family's.
        if self.zeros:
            weights = weights * np.where(is_zero, 0.5 * shares_zeros + 1e-12, 1.0)
        target = family.start_predictor(self.link, y, weights, trials)
        if self.restricts_predictor or self.zeros:  # Least squares could start outside the predictor's range.
            typical = self.link.apply(average(mean(target), weights))[..., None]
            target = np.where(is_zero | self.restricts_predictor, typical, target)
        eta = project("mean", target)
        extra = family.start_extra(y, mean(eta), weights, trials) if family.extra else ()
        start = dict(zip(family.extra, extra, strict=False))
        if self.models_dispersion:
            project("dispersion", np.log(start.pop(family.extra[0], np.ones(1)))[..., None])
        if self.zeros and not self.is_truncated:
            share = np.clip(average(is_zero, row_weights) / (1 + shares_zeros), 0.02, 0.9)
            project(self.zeros, np.log(share / (1 - share))[..., None])
        return start

    def has_limit(self, name: str, is_mixed: bool) -> bool:
        """Extra zeros can vanish. So can the overdispersion of counts, and any noise whose place effects can take."""
        return name == "zero_inflation" or (name == "dispersion" and (self.discrete or is_mixed))

    def depth(self, name: str, eta: Array, unit: Array) -> tuple[Array, Array]:
        if name != "dispersion" or self.dispersion_power != 1:
            return super().depth(name, eta, unit)
        return softplus(2 * (jnp.log(unit) - eta)), jnp.full_like(eta, -2.0)  # A standard deviation has units.

    @property
    def _loses_zeros(self) -> bool:
        """Whether a hurdle truncates the family."""
        return self.zeros == "hurdle" and self.family_has_zeros

    def _predicted(self, p: Named, d: Named) -> Predicted:
        """Collect what determines the family's member in one row."""
        extra = [p[name] for name in self.family.extra[self.models_dispersion :]]
        if self.models_dispersion:
            extra.insert(0, jnp.exp(p["dispersion"]))
        if "var_weights" in d and extra:  # They divide the variance, and so the standard deviation by their root.
            extra[0] = extra[0] * d["var_weights"] ** (-self.dispersion_power / 2)
        return Predicted(self.link, p["mean"], tuple(extra), d.get("trials"), d.get("constant"))

    def _weighted(self, value: Array, d: Named, power: int = 1) -> Array:
        """`value` times a power of the row's weight, in a quasi family, which has no parameter for that to scale."""
        return value * d["var_weights"] ** power if self.is_quasi and "var_weights" in d else value

    def _law(self, row: Predicted, p: Named) -> Law:
        """The row's distribution: the family's member, with any truncation and extra zeros."""
        conditional = Conditional(self.family, row)
        law = ZeroTruncated(conditional) if self._loses_zeros else conditional
        return ExtraZeros(law, p[self.zeros]) if self.zeros and not self.is_truncated else law


def _parameter(lower: float, upper: float) -> Parameter | float:
    """A scalar with this range, and a start for a family that gives none."""
    if lower == -np.inf:
        return 0.0
    return positive(1.0) if upper == np.inf else within((lower + upper) / 2, lower, upper)


def barrier_column(predictor: str) -> str:
    """The name of the column that holds the rows' weights in a predictor's barrier."""
    return f"barrier of {predictor}"


@lru_cache(64)
def _layout(response: Response) -> tuple[Layout, list[Setting]]:
    if not response.scalars:
        return Layout(jax.tree.structure({}), ()), []
    return read_init(response.scalars, None, np.float64)


@lru_cache(64)
def _density(response: Response, predictors: tuple[str, ...], columns: tuple[str, ...]) -> Density:
    """Trace one row's log-density, with its frequency weight and the barriers of `general/limits.py`."""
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
    program, _, captured = take_snapshot(row, [np.zeros(())] * count, count, "The family")
    return Density(program, columns, captured)
