"""Fit a named distribution to a sample."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.families.base import Family
from jaxmle.families.censoring import Sample, read_sample
from jaxmle.families.names import FAMILIES, KNOWN_AS
from jaxmle.families.wrappers import as_recorded
from jaxmle.fitting.fit import fit
from jaxmle.fitting.fit_many import fit_many
from jaxmle.models.distributions.estimator import Origin, as_distribution
from jaxmle.models.distributions.fits import DistributionFit, DistributionFits
from jaxmle.numerics.arrays import Array, to_host
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import Constraint, Parameter, bounded, positive
from jaxmle.problem.history import recorded
from jaxmle.problem.labels import require_same_order
from jaxmle.problem.messages import choose
from jaxmle.problem.weights import (
    either_weights,
    naming_the_weights,
    read_sampling_weights,
    require_weights,
    with_unit_mean,
)
from jaxmle.results.errors import FitError
from jaxmle.solver.status import Status
from jaxmle.tracing.compiled import compiled
from jaxmle.tracing.program import smooth
from jaxmle.tracing.settings import double_precision

Columns = Mapping[str, Array]
START_ROWS = 1024  # One fit starts from this many rows, so one small program serves samples of every size.


@recorded()
def distribution(
    family: str,
    x: Any,
    *,
    truncate: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    trials: Any = None,
) -> "Distribution":
    """Build a model in which the values `x` are independent draws from one member of a family.

    Args:
        family: A lower-case name, such as "normal", "weibull", "gev" or "negative_binomial".
        x: A column of values, or `censored(lower, upper)`. For `fit_many`, it may have a row per dataset.
        truncate: `(lower, upper)`: values outside this range, ends included, would have gone unrecorded. Each end is
            one number or one per value, and may be infinite.
        freq_weights: How often each value counts.
        sampling_weights: For how many of a surveyed population each value stands. The errors are then the design's.
        trials: For the binomial or beta-binomial, the number of trials: one number or one per value. The default is 1.

    Returns:
        A model to be fitted with `.fit()` or `.fit_many()`.
    """
    kind = choose("family", family, FAMILIES, KNOWN_AS)
    if kind.takes_trials:
        trials = 1.0 if trials is None else trials
    elif trials is not None:
        raise ValueError(f"trials applies to the binomial and beta_binomial families, not to {family}.")
    weights, is_sampled = either_weights(freq_weights, sampling_weights)
    if is_sampled and not isinstance(weights, str):
        weights = with_unit_mean(read_sampling_weights(weights, x))
    with naming_the_weights(is_sampled):
        sample = read_sample(x, kind.support, truncate, trials, weights)
    is_by_row = weights is not None or any(map(np.ndim, [trials, *(() if truncate is None else truncate)]))
    on_other = None if is_by_row else partial(distribution, family, truncate=truncate, trials=trials)
    return Distribution(family, sample, on_other, is_sampled)


@immutable(eq=False, repr=False)
class Distribution:
    """A family and a sample that are ready to fit, as `distribution` returns them."""

    family: str
    _sample: Sample
    _on_other: Callable[[Any], "Distribution"] | None = None  # builds the same model for other values
    _is_sampled: bool = False  # whether the sample's weights are sampling weights

    @recorded()
    def fit(self, *, reml: Any = None, init: Mapping[str, Any] | None = None, **options: Any) -> DistributionFit:
        """Fit the family to the whole sample, and verify the maximum.

        Args:
            reml: The parameter to integrate out, such as "mu"; True means "mu".
            init: Starting values for any of the parameters, which may be wrapped: `{"df": fixed(4)}`.
            options: Any of `fix`, `penalty`, `equal`, `nonnegative`, `starts`, `seed`, `optimizer` and `max_steps`, as
                in `jaxmle.fit`.

        Returns:
            A `Fit` that also has the members of `DistributionResult`.

        Raises:
            FitError: No maximum was verified.
        """
        sample, kind = self._sample, FAMILIES[self.family]
        if len(shape := sample.bounds[0].shape) > 1:
            raise ValueError(f"{sample.name!r} has shape {shape}. fit takes one column; fit_many fits each row.")
        if sample.weights is not None:
            require_weights(sample.weights, shape[0])
        sample.check(self.family)
        columns = sample.columns()
        rows, given = _start_rows(columns), _given(kind, init)

        def start_with(given: Columns) -> dict[str, Array]:
            with double_precision():
                return to_host(compiled(_start, self.family)(rows, given))

        if isinstance(further := options.get("starts"), list | tuple) and all(isinstance(s, dict) for s in further):
            held = {k: v for k, v in given.items() if getattr((init or {})[k], "where_fixed", False)}
            options["starts"] = [start_with(given | _given(kind, chosen) | held) | chosen for chosen in further]
        start = start_with(given)
        try:
            result = fit(_LogLikelihood(kind), _init(kind, start, init), columns, **self._options(reml), **options)
        except FitError as error:
            last = as_distribution(error.fit, self._origin())
            raise error.explain(last, error.parameters, self._advice(last)) from None
        return as_distribution(result, self._origin())

    @recorded()
    def fit_many(
        self, *, by: Any = None, reml: Any = None, init: Mapping[str, Any] | None = None, **options: Any
    ) -> DistributionFits:
        """Fit many datasets at once. One with an unusable value gets the status `invalid`.

        Args:
            by: A label for each value, which parts the sample into datasets. Without it, each row of a two-dimensional
                sample is one.
            reml: The parameter to integrate out, as in `fit`.
            init: Starting values for any of the parameters, as in `fit`.
            options: The further options of `fit`, and `batch_size`, the most datasets in one block of work.

        Returns:
            A `Fits` that also has the members of `DistributionResult`.
        """
        kind, shape = FAMILIES[self.family], self._sample.bounds[0].shape
        if isinstance(by, str):
            raise ValueError(f"distribution has no table, so by takes values: pass table[{by!r}].")
        if (by is None) == (len(shape) == 1):
            raise ValueError(
                f"fit_many takes a column of values with by=, or a row per dataset without it, but x has shape {shape}."
            )
        require_same_order("by", by, self._sample.index)
        given = _given(kind, init)
        start = lambda columns: _init(kind, _start(self.family, columns, given), init)
        results = fit_many(_LogLikelihood(kind), start, self._sample.columns(), by=by, **self._options(reml), **options)
        labels: dict[str, Any] = {"labels": self._sample.index} if by is None else {}
        return as_distribution(results, self._origin(with_counts=False), **labels)

    def __repr__(self) -> str:
        return f"<Distribution: {self.family}, {self._sample.bounds[0].size:,} values>"

    def _options(self, reml: Any) -> dict[str, Any]:
        if isinstance(reml, bool):
            reml = "mu" if reml else None
        return {"reml": reml, "sampling_weights" if self._is_sampled else "freq_weights": self._sample.weights}

    def _advice(self, last: DistributionFit) -> str | None:
        """What may have kept the fit `last` from a maximum and what to try, or None to leave the general advice."""
        if self._sample.fits_one_point:
            return "One value agrees with every row, as when all are equal or all are censored on one side."
        causes = last.family.caveats(last.params)
        if self._sample.is_truncated:
            causes.append("Under truncation, the best fit can be a limit that lies outside the family.")
        if last.status == Status.MAX_STEPS and not causes:
            return None
        return " ".join([*causes, "Try another family, or start or fix a parameter with init=."])

    def _origin(self, with_counts: bool = True) -> Origin:
        sample = self._sample
        trials = None if sample.trials is None else np.unique(sample.trials)
        return Origin(self.family, trials, sample.notes(with_counts), sample if with_counts else None, self._on_other)


@immutable()
class _LogLikelihood:
    """Each value's log-likelihood as it was recorded, with any censoring and truncation."""

    family: type[Family]

    @smooth
    def __call__(self, params: Mapping[str, Array], columns: Columns) -> Array:
        member = self.family(**params, **_known(columns))
        return as_recorded(member, lambda: member, columns).logpdf(columns["x"])


def _known(columns: Columns) -> dict[str, Array]:
    return {"trials": columns["trials"]} if "trials" in columns else {}


def _given(family: type[Family], chosen: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    """The user's values that the other starts must suit. The fit itself refuses those that are unusable."""
    values = {name: np.asarray(getattr(value, "value", value)) for name, value in (chosen or {}).items()}
    return {
        name: value.astype(float)
        for name, (lower, upper) in family.ranges().items()
        if (value := values.get(name)) is not None and value.dtype.kind in "iuf" and not value.ndim
        if lower < value < upper
    }


def _start(family: str, columns: Columns, given: Columns) -> dict[str, Array]:
    """Starting values from the family's rule for them, around those that the user has `given`."""
    x, weights = columns["x"], columns.get("weights", 1.0)
    if "weights" in columns:  # A row that does not count may hold anything.
        x = jnp.where(weights > 0, x, x[jnp.argmax(weights)])
    member = FAMILIES[family].start(x, weights, **_known(columns), **given)
    return {name: getattr(member, name) for name in member.ranges()}


def _start_rows(columns: Columns) -> dict[str, np.ndarray]:
    """Evenly spaced rows and the two extremes, which the start's support must cover, padded with rows of weight 0."""
    x, weights = columns["x"], np.broadcast_to(columns.get("weights", 1.0), columns["x"].shape)
    rows = np.flatnonzero(weights)
    if not len(rows):
        raise ValueError("The data are empty: all freq_weights are zero.")
    if len(rows) > START_ROWS:
        spaced = np.linspace(0, len(rows) - 1, START_ROWS - 3).astype(int)
        rows = rows[np.r_[spaced, x[rows].argmin(), x[rows].argmax(), weights[rows].argmax()]]
    counts, rows = np.arange(START_ROWS) < len(rows), np.resize(rows, START_ROWS)
    known = {name: np.broadcast_to(values, x.shape)[rows] for name, values in _known(columns).items()}
    return {"x": x[rows], "weights": weights[rows] * counts, **known}


def _init(family: type[Family], start: Columns, chosen: Mapping[str, Any] | None) -> dict[str, Any]:
    """`start` under the user's choices, each within its range unless the user gave it another constraint."""
    ranges = family.ranges()
    init: dict[str, Any] = dict(start)
    for name, value in (chosen or {}).items():
        choose("parameter", name, ranges)
        init[name] = value
    for name, (lower, upper) in ranges.items():
        value = init[name]
        if isinstance(value, Parameter) and (value.constraint != Constraint() or value.where_fixed is True):
            continue
        if lower > -np.inf:
            init[name] = positive(value) if upper == np.inf else bounded(value, lower, upper)
    return {name: init[name] for name in ranges}
