"""The fits to many variants of a table, as they come in portions, and the arrays in which they are gathered by name.

Variants may differ in their levels, and so in their parameters. The gathered arrays have a place for every name that
any variant has, with NaN where one lacks it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxmle.regression.coordinates.components import Component, plain_entry
from jaxmle.results.estimates import Estimates
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import INVALID, UNKNOWN


class Portion(NamedTuple):
    """The result for the variants at the positions `members`.

    That is one whole fit; or a batch, which has the estimates and errors of several but the rows of none; or for a
    variant whose model cannot be built, the error that says why.
    """

    members: np.ndarray
    result: Any
    criterion: np.ndarray | None = None  # the log-likelihood behind AIC, where a batch cannot tell it

    @property
    def is_fitted(self) -> bool:
        return not isinstance(self.result, ValueError)

    @property
    def is_batch(self) -> bool:
        return self.is_fitted and self.result._labels is not None


class PortionEstimates(NamedTuple):
    """What is kept of a portion. Each array has a first axis of members, or lacks it for one."""

    portion: Portion
    verdicts: dict[str, Any]
    leaves: list[tuple[Component, list[np.ndarray]]]  # the estimates, their errors and, if they have t tests, the df

    @classmethod
    def of(cls, portion: Portion) -> "PortionEstimates":
        if not portion.is_fitted:
            return cls(portion, {}, [])
        result = portion.result
        solution, estimates, named = result._solution, result._estimates, result._estimator.named
        verdicts = {name: getattr(solution, name) for name in ("status", "cause", "loglik", "steps", "nodes")}
        verdicts |= {"dispersion": solution.dispersion, "nobs": estimates.nobs, "count": result._parameter_count}
        verdicts["criterion"] = result._criterion_loglik if portion.criterion is None else portion.criterion
        leaves = {part.path: (part, arrays) for part, *arrays in zip(named.catalogue, *estimates[:2], strict=True)}
        ddf = result._errors.method()  # Naming it spares the default's check of the tests, which changes no df.
        if result.model.response.is_ready_made and (errors := result._errors.coefficients(ddf).errors).has_degrees:
            for path, (_, rows) in named.coefficients.items():
                arrays = leaves[path,][1]
                with np.errstate(all="ignore"):
                    arrays.append(np.broadcast_to(errors.degrees(rows), arrays[0].shape))
        return cls(portion, {name: value for name, value in verdicts.items() if value is not None}, [*leaves.values()])


class GatheredFits:
    """Arrays with a row for each of `count` variants, whose parameters begin as those of the `catalogue`."""

    def __init__(self, count: int, catalogue: Sequence[Component]) -> None:
        self.count, self.components = count, {part.path: part for part in catalogue}
        self.verdicts = {"status": np.full(count, INVALID, np.int8), "cause": np.full(count, UNKNOWN, np.int8)}
        self.verdicts |= {name: np.full(count, np.nan) for name in ("loglik", "count", "criterion")}
        self.verdicts |= {"steps": np.zeros(count, np.int32), "nobs": np.zeros(count)}
        self.leaves = {part.path: [self._blank(part), self._blank(part)] for part in catalogue}

    def add(self, readings: PortionEstimates) -> None:
        members = readings.portion.members
        for name, values in readings.verdicts.items():
            if name not in self.verdicts:
                self.verdicts[name] = np.ones(self.count, int) if name == "nodes" else np.full(self.count, np.nan)
            self.verdicts[name][members] = values
        for part, arrays in readings.leaves:
            places, wholes = self._places(part), self.leaves[part.path]
            wholes += [self._blank(self.components[part.path]) for _ in arrays[len(wholes) :]]
            for whole, array in zip(wholes, arrays, strict=False):
                if places is None:
                    whole[members] = array
                else:
                    whole[members[:, None], places] = np.reshape(array, (len(members), -1))

    def solution(self, parameter_count: int) -> Solution:
        """The verdicts. Variants share no coordinates, so the solution has none."""
        found, none = self.verdicts, np.zeros((self.count, 0))
        ends = found["loglik"], found["criterion"], found["status"], found["cause"], found["steps"]
        others: dict[str, Any] = {name: found.get(name) for name in ("nodes", "dispersion")}
        return Solution(none, none, none[..., None], *ends, none, none, **others)._replace(
            redundant=parameter_count - np.nan_to_num(found["count"]).astype(np.int32)
        )

    def estimates(self) -> Estimates:
        values, stderr = ([arrays[k] for arrays in self.leaves.values()] for k in (0, 1))
        pairs = list(zip(self.components.values(), values, strict=True))
        lower, upper = ([np.broadcast_to(part.limits[end], leaf.shape) for part, leaf in pairs] for end in (0, 1))
        return Estimates(values, stderr, lower, upper, None, self.verdicts["nobs"])

    @property
    def degrees(self) -> dict[str, np.ndarray]:
        """The degrees of freedom of each predictor's coefficients, if their tests have any."""
        return {path[0]: arrays[2] for path, arrays in self.leaves.items() if len(arrays) > 2}

    def _blank(self, part: Component) -> np.ndarray:
        return np.full((self.count, *part.entry.shape), np.nan)

    def _places(self, part: Component) -> np.ndarray | None:
        """Where the entries of a variant's leaf stand in the gathered one, which grows if it must; None if alike."""
        if part.path not in self.components:
            self.components[part.path], self.leaves[part.path] = part, []
        known = self.components[part.path]
        if part.names == known.names and part.entry.shape == known.entry.shape:
            return None
        places = {name: k for k, name in enumerate(dict.fromkeys([*known.names, *part.names]))}
        if known.entry.shape != (len(places),):
            added = (0, len(places) - len(known.names))
            entry = plain_entry(known.entry.name, len(places))
            entry = replace(entry, fixed=np.pad(known.entry.fixed.ravel(), added))
            limits = np.min(known.limits[0]), np.max(known.limits[1])
            self.components[part.path] = known._replace(entry=entry, names=[*places], limits=limits, scales=None)
            self.leaves[part.path] = [
                np.pad(whole.reshape(self.count, -1), ((0, 0), added), constant_values=np.nan)
                for whole in self.leaves[part.path]
            ]
        return np.array([places[name] for name in part.names], int)
