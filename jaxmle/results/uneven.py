"""The results of datasets whose numbers of latents differ. Together they are padded with NaN to the largest shapes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxmle.problem.parameters import Layout
from jaxmle.results.estimates import Estimates
from jaxmle.solver.solution import Solution


def widest(layouts: Sequence[Layout]) -> Layout | None:
    """The layout with room for the latents of each of the `layouts`, or None if their shapes are all the same."""
    shapes = {tuple(entry.shape for entry in layout.entries) for layout in layouts}
    if len(shapes) == 1:
        return None
    entries = (
        replace(entry, fixed=np.zeros(np.max(its_shapes, 0).astype(int), bool)) if entry.is_latent else entry
        for entry, *its_shapes in zip(layouts[0].entries, *shapes, strict=True)
    )
    return Layout(layouts[0].structure, tuple(entries))


def resized(layout: Layout, solution: Solution, estimates: Estimates) -> tuple[Solution, Estimates]:
    """The same results with their latents padded, or cut back, to those of `layout`."""
    batch = solution.status.shape

    def to_shape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        common, whole = tuple(map(slice, np.minimum(batch + shape, array.shape))), np.full(batch + shape, np.nan)
        whole[common] = array[common]
        return whole

    leaves = (
        [to_shape(leaf, entry.shape) for leaf, entry in zip(part, layout.entries, strict=True)]
        for part in estimates[:4]
    )
    return solution._replace(z=to_shape(solution.z, (layout.size,))), Estimates._make([*leaves, *estimates[4:]])
