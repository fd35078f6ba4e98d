"""The kinds of covariance. Each is one JAX function: the correlation between two distinct times or places."""

from collections.abc import Callable, Mapping
from dataclasses import field, replace
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxmle.formula.places import Places
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import Parameter, positive, within
from jaxmle.problem.messages import choose
from jaxmle.problem.pickling import picklable
from jaxmle.tracing.program import smooth


class Extent(NamedTuple):
    """What the parameters' starts and limits may depend on."""

    places: int  # of the values of t
    spacing: float  # the usual distance between neighbours


Correlation = Callable[[Mapping[str, Array], Array, Array], Array]


@immutable()
class Kind:
    """A family of correlation matrices. A `Structure` multiplies it by standard deviations and puts it on some data.

    Attributes:
        correlation: A JAX function of the parameters by name and two places s and t, which are numbers, or in the plane
            vectors. It must be finite where they are equal. None stands for no correlation.
        init: A function from the data's `Extent` to the parameters by name, each one number with its start and limits.
            The search walks along the one named `range`, or else the last, for other maxima.
        reads: What s and t must be: any "levels", values with an "order", whole "lags", or "distances".
        per: "lag" or "pair" if the one parameter has an entry for each, of which the function sees that for s and t.
        has_variances: Whether each place has a standard deviation of its own.
        is_markov: Whether, along a line, a value depends on the others only through its two neighbours. This
            is taken on trust, and the likelihood is wrong if it is not so.
        is_stationary: Whether it depends on s - t alone. It is then taken to be 1 where they are equal.
        form: The name of a subclass of `Structure` that works out the correlations itself, as `build.py` lists them.
        options: The whole numbers that a formula may give it by name, and their values where it gives none.
        window: How many neighbours a value of a long series depends on. A fit widens it as far as it needs.
        factors: For a product, the kind along each axis.
        known: For a known covariance of the rows, their correlations.
    """

    correlation: Correlation | None
    init: Callable[[Extent], Mapping[str, Parameter]]
    reads: Literal["levels", "order", "lags", "distances"]
    per: Literal["lag", "pair"] | None = None
    has_variances: bool = False
    is_markov: bool = False
    is_stationary: bool = True
    form: str | None = None
    options: Mapping[str, int] = field(default_factory=dict, hash=False)
    window: int = 0
    factors: tuple["Kind", ...] = ()
    known: sparse.csr_array | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not callable(self.init):
            raise TypeError("A Kind's init is a function of an Extent. For a dict of starts, use jaxmle.kind.")
        choose("reads", self.reads, dict.fromkeys(["levels", "order", "lags", "distances"]))

    def is_lattice(self, places: Places) -> bool:
        """Whether it is a product of Markov chains, and the `places` are the whole of their grid."""
        pairs = zip(self.factors, (axis.points for axis in places.axes), strict=False)
        is_markov = [factor.is_markov and points.shape[1] == 1 and len(points) > 1 for factor, points in pairs]
        return bool(is_markov) and all(is_markov) and len(places.points) == np.prod(places.members.max(0) + 1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"correlation": picklable(self.correlation, "the function of a covariance's kind")}


def kind(correlation: Correlation, init: Mapping[str, Any]) -> Kind:
    """Define a covariance structure of your own.

    Args:
        correlation: A JAX function of the parameters and two times `s` and `t`, or two vectors of coordinates. It is
            multiplied by a fitted variance, and need not be 1 where they are equal.
        init: A starting number for each parameter, which may be wrapped in `positive`, `bounded` or `fixed`.

    Returns:
        An object for the `kinds=` of `lmm`, `glmm` or `predictor`, which gives it its name in formulas.
    """
    if not callable(correlation) or not isinstance(init, Mapping):
        raise TypeError("kind takes a function of (params, s, t), and a dict of starting values.")
    given = {name: value if isinstance(value, Parameter) else Parameter(value) for name, value in init.items()}
    reserved = "sd", "cor", "sigma"
    if wrong := [name for name, p in given.items() if np.ndim(p.value) or p.is_latent or name in reserved]:
        raise ValueError(
            f"Each parameter of a kind is one number, named other than sd, cor or sigma; not {wrong[0]!r}."
        )
    return Kind(correlation, _Given(tuple(given.items())), "distances", is_stationary=False)


@immutable()
class _Given:
    """An `init` that ignores the data, and unlike a closure can be pickled."""

    parameters: tuple[tuple[str, Parameter], ...]

    def __call__(self, _: Extent, /) -> dict[str, Parameter]:
        return dict(self.parameters)


def _unit(p: Mapping[str, Array], s: Array, t: Array) -> Array:
    return np.ones(())


def _equal(p: Mapping[str, Array], s: Array, t: Array) -> Array:
    return p["rho"]


def _autoregressive(p: Mapping[str, Array], s: Array, t: Array) -> Array:
    return p["rho"] ** jnp.maximum(abs(s - t), 1)


def _exponential(p: Mapping[str, Array], s: Array, t: Array) -> Array:
    return jnp.exp(-_distance(s, t) / p["range"])


@smooth
def _matern32(p: Mapping[str, Array], s: Array, t: Array) -> Array:
    r = _distance(s, t) / p["range"]
    return (1 + r) * jnp.exp(-r)


@smooth
def _matern52(p: Mapping[str, Array], s: Array, t: Array) -> Array:
    r = _distance(s, t) / p["range"]
    return (1 + r + r * r / 3) * jnp.exp(-r)


def _distance(s: Array, t: Array) -> Array:
    return jnp.sqrt(((s - t) ** 2).sum()) if s.ndim else abs(s - t)


def _nothing(_: Extent) -> dict[str, Parameter]:
    return {}


def _correlation(_: Extent) -> dict[str, Parameter]:
    return {"rho": within(0.3, -1.0, 1.0)}


def _common_correlation(extent: Extent) -> dict[str, Parameter]:
    return {"rho": within(0.3, -1 / max(1, extent.places - 1), 1.0)}


def _range(extent: Extent) -> dict[str, Parameter]:
    return {"range": positive(extent.spacing)}


# Perfect correlation, which leaves the products of the standard deviations.
SCALES_ONLY = Kind(_unit, _nothing, "order")
KINDS = {
    "us": Kind(_equal, _correlation, "levels", "pair", has_variances=True),
    "diag": Kind(None, _nothing, "levels", has_variances=True),
    "cs": Kind(_equal, _common_correlation, "levels"),
    "ar1": Kind(_autoregressive, _correlation, "lags", is_markov=True),
    "toep": Kind(_equal, _correlation, "lags", "lag"),
    "exp": Kind(_exponential, _range, "distances", is_markov=True),
    "matern32": Kind(_matern32, _range, "distances"),
    "matern52": Kind(_matern52, _range, "distances"),
    "arma": Kind(_unit, _nothing, "lags", form="arma", options={"p": 1, "q": 1}, window=16),
    "ante": Kind(_unit, _nothing, "order", has_variances=True, is_markov=True, form="ante"),
    "fa": Kind(_unit, _nothing, "levels", has_variances=True, form="fa", options={"rank": 1}),
    "rr": Kind(_unit, _nothing, "levels", has_variances=True, form="rr", options={"rank": 2}),
}
KINDS |= {f"{name}h": replace(KINDS[name], has_variances=True) for name in ("cs", "ar1", "toep")}
