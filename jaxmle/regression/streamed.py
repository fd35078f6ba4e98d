"""Fit a regression whose rows come in batches. Its frame holds a sample of them, which gives the start."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.objective.rows import Rows
from jaxmle.regression.general import GeneralEstimator
from jaxmle.regression.independent import Independent
from jaxmle.regression.maximum import Maximum
from jaxmle.regression.posterior import Posterior
from jaxmle.regression.running import Objectives
from jaxmle.solver.newton import Point


@dataclass(frozen=True, eq=False)
class StreamedEstimator(GeneralEstimator):
    def parts(self) -> Iterator[GeneralEstimator]:
        frame = self.model.frame
        assert frame.batches is not None
        for own in frame.batches.frames(frame):
            yield GeneralEstimator(self.model.with_frame(own), self.method, self.gap * own.nrows / frame.batches.nrows)

    def pearson_squares(self, maximum: Maximum, posterior: Posterior | None) -> float:
        return sum(own.pearson_squares(maximum, None) for own in self.parts())

    def sandwich(self, maximum: Maximum) -> Maximum:
        """HC0."""
        products, cov = 0.0, maximum.root @ maximum.root.T / (1.0 if maximum.dispersion is None else maximum.dispersion)
        for own in self.parts():
            rows = own.own_rows
            scores = cov @ rows.slopes(rows.derivatives(rows.predictors(maximum.z)), len(cov))
            products += scores / own.model.frame.columns.get("freq_weights", 1.0) @ scores.T
        values, vectors = np.linalg.eigh(products)
        return maximum._replace(root=vectors * np.sqrt(values.clip(0)))

    def _objectives(self, rows: Rows, own: list[np.ndarray], lead: np.ndarray) -> Objectives:
        if self.method.reml or self.method.firth:
            raise ValueError("A stream takes neither reml nor firth, whose effect fades with the number of rows.")
        return Objectives(_OverBatches(self.parts), [], rows.count, False)


@dataclass(frozen=True)
class _OverBatches:
    parts: Callable[[], Iterator[GeneralEstimator]]

    def first_aux(self, z: Array, axes: Array) -> Any:
        return ()

    def evaluate(self, z: Array, aux: Any) -> Point:
        sums: list[Any] = [0.0] * 3
        for own in self.parts():
            sums = [total + part for total, part in zip(sums, Independent(own.own_rows).evaluate(z, ()), strict=False)]
        return Point(*sums)
