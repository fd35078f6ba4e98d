"""Values that the user gives to parameters by name, as in `fix=` and `starts=`, and the coordinates that have them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.covariances.factors import Magnitude
from jaxmle.formula.origins import distant_origin
from jaxmle.problem.messages import choose, listing
from jaxmle.regression.coordinates.components import Component
from jaxmle.regression.coordinates.parameters import Parameters
from jaxmle.regression.coordinates.subspace import Subspace
from jaxmle.regression.maximum import VANISHED, Start
from jaxmle.regression.specification import Specification
from jaxmle.solver.scattering import RandomStarts, random_starts

# The least eigenvalue of the correlations that an unstructured term starts from.
_DEFINITE = 1e-4


def read_fix(model: Specification, fix: Any) -> dict[str, float]:
    """Check that the model can hold the values in the option `fix`, and return them by their names in `cov`."""
    held = {}
    for name, value, part in _by_name(model, {} if fix is None else fix, "fix"):
        if len(part.path) > 1 and not part.entry.constraint.holds_entries:
            raise ValueError(f"fix cannot hold {name}, whose limits depend on the other lags'. Use equal= instead.")
        is_zero = value == 0 and isinstance(part.entry.constraint, Magnitude)
        if not (_is_inside(part, name, value) or _may_rest_on_limit(part, value) or is_zero):
            lower, upper = _limits(part, name)
            raise ValueError(f"In fix, {name} must lie strictly between {lower:g} and {upper:g}, but it is {value:g}.")
        if part.coordinates is not None and not len(part.coordinates[part.names.index(name)]):
            raise ValueError(f"{name} is fixed already, by the model itself.")
        held[name] = value
    for name, predictor in model.frame.predictors.items() if held else ():
        design = predictor.fixed
        if origins := design.origins:
            intercepts = [predictor.prefix + design.names[k] for k in np.flatnonzero(origins.intercepts)]
            if held.keys() & {*intercepts, *model.threshold_names}:
                raise distant_origin(origins.number.name, "fix holds an intercept")
        for column in model.column_values(name, held):
            label = predictor.prefix + design.names[column]
            if not design.encoding.is_dense[column]:
                raise ValueError(
                    f"{label} is one of very many levels, which are solved for together, so fix cannot hold it. Put it "
                    "in an offset(), and give its rows the first level."
                )
            if design.aliased[column] or np.isnan(design.of_columns(np.eye(1, len(design.names), column))).any():
                raise ValueError(
                    f"{label} is aliased with other columns, so the data give it no value to hold. Drop the columns "
                    "that repeat it, or hold it by an offset()."
                )
    if (np.diff([held[name] for name in model.threshold_names if name in held]) <= 0).any():
        raise ValueError("In fix, the thresholds must increase.")
    return held


def read_starts(model: Specification, starts: Any) -> tuple[Start, ...]:
    """Read the option `starts`: further starts, each of which may name any of the parameters."""
    return tuple(Start(values=read_named_start(model, start)) for start in listed_starts(starts))


def listed_starts(starts: Any) -> list[Any] | RandomStarts:
    """The option `starts` as a list, unless they are random. A single start that is not in a list raises an error."""
    if isinstance(starts, Mapping | str | pd.Series) or not isinstance(starts, Iterable | None):
        raise ValueError("starts must be a list of further starting values, each a dict by name or shaped like params.")
    return random_starts(starts) or ([] if starts is None else list(starts))


def read_named_start(model: Specification, start: Any) -> dict[str, np.ndarray]:
    """Check one start, and return its values by name, each in shape (1,).

    A value that is NaN or on a limit, as in the `params` of some fits, is left out and so gets its usual start.
    """
    values: dict[str, np.ndarray] = {}
    for name, value, part in _by_name(model, start, "starts"):
        lower, upper = _limits(part, name)
        if value < lower or value > upper:
            raise ValueError(f"In starts, {name} must lie between {lower:g} and {upper:g}, but it is {value:g}.")
        if not part.entry.constraint.holds_entries:
            raise ValueError(f"In starts, {name} depends on the rest of {part.entry.name}. Give the whole array.")
        if _is_inside(part, name, value) and name not in model.fix:
            values[name] = np.array([value])
    return values


def started(model: Specification, z: np.ndarray, axes: np.ndarray | None, start: Start) -> tuple[np.ndarray, Any]:
    """Move the coordinates z (responses, size) and their axes to a start's named values, and to the held values.

    The held values of unstructured terms are left to a `Restriction`. Without `axes`, such terms stay as they are.
    """
    named = {name: float(values[0]) for name, values in (start.values or {}).items()}
    if not (values := named | dict(model.fix)):
        return z, axes
    moved = _with_coefficients(model, z, values)
    for part in Parameters(model).catalogue:
        for position, name, places in zip(part.entry.tabled, part.names, part.coordinates or (), strict=False):
            if part.setting is not None and name in values and places:
                is_zero = _may_rest_on_limit(part, values[name])
                moved[:, places] = z[:, places] + VANISHED if is_zero else _coordinate(part, position, values[name])
    if model.is_relative:  # The effects keep their size.
        moved[:, model.spans.theta] *= np.exp((z - moved)[:, model.spans.scalars.start, None])
    is_given = np.isin(np.arange(model.spans.size), named_coordinates(model, values)[0])
    for term, placement in model.placed:
        term.make_definite(moved[:, placement.span.start : placement.span.stop], is_given[placement.span])
    if model.residual:
        model.residual.make_definite(moved[:, : model.spans.scalars.stop], is_given[: model.spans.scalars.stop])
    return (moved, axes) if axes is None or not named else _with_covariances(model, moved, axes, named)


def named_coordinates(model: Specification, values: Mapping[str, float]) -> tuple[list[int], list[int]]:
    """The coordinates of scalars and covariance structures that named `values` determine.

    The second list has those among them that are standard deviations with the value zero.
    """
    if not values:
        return [], []
    pairs = [
        (places[0], _may_rest_on_limit(part, values[name]))
        for part in Parameters(model).catalogue
        for name, places in zip(part.names, part.coordinates or (), strict=False)
        if part.setting is not None and name in values and places
    ]
    return [place for place, _ in pairs], [place for place, is_zero in pairs if is_zero]


def term_values(group: str, effects: tuple[str, ...], values: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviations (k,) and correlations (k, k) of an unstructured term among `values`; NaN if absent."""
    sd = np.array([values.get(f"sd({effect}|{group})", np.nan) for effect in effects])
    cor = np.array([[values.get(f"cor({a},{b}|{group})", np.nan) for b in effects] for a in effects])
    return sd, np.fmin(cor, cor.T)


def _by_name(model: Specification, given: Any, option: str) -> Iterator[tuple[str, float, Component]]:
    """Yield each number in `given` with its name in `cov` and its component. Errors name the `option`.

    A key may be a name in `cov`, or a key of `params`, which stands for all the entries of that array.
    """
    if not isinstance(given, Mapping | pd.Series):
        what = "fix takes" if option == "fix" else "Each of starts is"
        raise ValueError(f"{what} a dict from names, as tables give them, to values, not {given!r}.")
    if not len(given):
        return
    catalogue = Parameters(model).catalogue
    by_name, by_path = {name: part for part in catalogue for name in part.names}, {p.path: p for p in catalogue}
    for key, value in given.items():
        leaves = [((key, k), v) for k, v in value.items()] if isinstance(value, Mapping) else [((key,), value)]
        for path, numbers in leaves:
            if np.asarray(numbers).dtype.kind not in "iuf":
                raise ValueError(f"In {option}, {key} must be a real number, not {numbers!r}.")
            if path in by_path and (key not in by_name or np.ndim(numbers)):
                part = by_path[path]
                if np.shape(numbers) not in ((), part.entry.shape):
                    raise ValueError(
                        f"In {option}, {key} has shape {np.shape(numbers)}, but it stands for {listing(part.names)}."
                    )
                entries = np.broadcast_to(numbers, part.entry.shape).ravel()[part.entry.tabled]
                yield from ((name, float(entry), part) for name, entry in zip(part.names, entries, strict=True))
                continue
            part = choose("parameter", ".".join(map(str, path)), by_name)
            if np.ndim(numbers):
                raise ValueError(f"In {option}, {key} must be one number, but has shape {np.shape(numbers)}.")
            yield key, float(numbers), part


def _limits(part: Component, name: str) -> tuple[float, float]:
    position = part.entry.tabled[part.names.index(name)]
    lower, upper = (float(np.broadcast_to(limit, part.entry.shape).flat[position]) for limit in part.limits)
    return lower, upper


def _is_inside(part: Component, name: str, value: float) -> bool:
    lower, upper = _limits(part, name)
    return lower < value < upper


def _may_rest_on_limit(part: Component, value: float) -> bool:
    """A random term's standard deviation may be zero, and an unstructured term's correlation 1 or -1."""
    if len(part.path) > 1 and part.path[0] == "sd":
        return value == 0
    return part.path[0] == "cor" and len(part.path) > 1 and part.setting is None and abs(value) == 1


def _coordinate(part: Component, position: int, value: float) -> float:
    """The coordinate at which one entry of a parameter has this value. The constraint must act entry by entry."""
    assert part.setting is not None
    with np.errstate(all="ignore"):
        coordinates = part.entry.constraint.unconstrain(part.setting._replace(start=0 * part.setting.start + value))
    return float(np.ravel(coordinates)[position])


def _with_coefficients(model: Specification, z: np.ndarray, values: Mapping[str, float]) -> np.ndarray:
    """Copy z (responses, size), and give it the coefficients and thresholds among `values`.

    The other coefficients change so that the predictors move least, and the other thresholds keep their order.
    """
    z, labels, spans = z.copy(), model.threshold_names, model.spans
    if labels:  # The coordinates are the thresholds less the first.
        gaps = np.pad(z[:, spans.thresholds], ((0, 0), (1, 0)))
    for name, span in spans.coefficients.items():
        if held := model.column_values(name, values):
            z[:, span] = Subspace.holding(model.frame.predictors[name].fixed, held).nearest(z[:, span])
    if given := [k for k, label in enumerate(labels) if label in values]:
        design, span = model.frame.mean.fixed, spans.coefficients["mean"]
        targets = [values[labels[k]] for k in given]
        for coordinates, gap in zip(z, gaps, strict=True):
            cuts = gap + np.interp(gap, gap[given], targets - gap[given])
            coordinates[span.start] -= design.basis.transform[0] @ coordinates[span] + cuts[0]
            coordinates[spans.thresholds] = cuts[1:] - cuts[0]
    return z


def _with_covariances(
    model: Specification, z: np.ndarray, axes: np.ndarray, values: Mapping[str, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Give the unstructured terms the standard deviations and correlations among `values`.

    Returns z, which is changed in place, and new axes: the principal axes of the new covariances.
    """
    triangles = model.triangles
    sigma = np.exp(z[:, model.spans.scalars.start, None, None]) if model.is_relative else 1.0
    root = triangles.root(z[:, model.spans.theta], axes) * sigma
    cov = root @ root.mT
    for (term, bracket), span in zip(model.brackets, triangles.term_spans, strict=True):
        design = bracket.design
        sd, cor = term_values(term.name, design.names, values)
        if np.isnan(sd).all() and np.isnan(cor).all():
            continue
        of_user, inverse = design.transform @ cov[:, span, span] @ design.transform.T, np.linalg.inv(design.transform)
        usual = np.sqrt(np.diagonal(of_user, 0, 1, 2))
        cor = np.where(np.isnan(cor), of_user / usual[:, None] / usual[..., None], cor)
        sd, (spectrum, vectors) = np.where(np.isnan(sd), usual, sd), np.linalg.eigh(np.nan_to_num(cor))
        half = inverse @ (sd[..., None] * vectors * np.sqrt(spectrum.clip(_DEFINITE))[:, None])
        cov[:, span, span] = half @ half.mT
    axes, effects = axes.copy(), slice(triangles.size)
    lengths = np.linalg.norm(axes[:, effects, effects], axis=2, keepdims=True)
    unit, z[:, model.spans.theta] = triangles.principal_axes(cov / sigma**2 / lengths / lengths.mT)
    axes[:, effects, effects] = unit * lengths
    return z, axes
