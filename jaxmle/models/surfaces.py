"""A regression's objective around its maximum, for profiles and likelihood intervals."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxmle.inference.ends import Surfaces, Work
from jaxmle.inference.profile import Surface
from jaxmle.numerics.arrays import Array, namespace, take
from jaxmle.regression.general import GeneralEstimator
from jaxmle.regression.maximum import Maximum, Responses, rows_of
from jaxmle.regression.parameters import Parameters
from jaxmle.regression.solve import Estimator, estimator_of, own_response
from jaxmle.running.blocks import in_blocks
from jaxmle.solver.newton import Point, Task, new_task

_BLOCK_NUMBERS = 2**21


def surface(estimator: Estimator, maximum: Maximum, refit: Callable[[np.ndarray, np.ndarray], Any]) -> Surface:
    """`refit` takes the coordinates and the axes."""
    maxima, model = rows_of(maximum, None), estimator.model
    objectives, task, z, axes, free = _around(estimator, own_response(model), maxima)
    objective, task, (z, axes) = objectives.member(0), take(task, 0), (z[0], axes[0])
    floor = np.zeros(len(z))  # A zero in a root is always stationary, so no climb may start there.
    counts = np.array([own.count for own in model.factors for _ in own.effects], float)[model.triangles.entries[0]]
    floor[model.spans.theta] = (
        0.05 * np.sqrt(np.minimum(1, counts / model.frame.nrows)) * np.equal(*model.triangles.entries)
    )
    whole = partial(_whole, free, z)
    return Surface(
        partial(_scaled, objective.evaluate, _unit(maximum)),
        task._replace(z=np.where(abs(task.z) < floor[free], 10 * floor[free], task.z)),
        z[free],
        lambda own: Parameters(model).tabled(whole(own), axes),
        lambda own: refit(whole(own), axes),
        floor[free],
    )


def on_surfaces(estimator: Estimator, responses: Responses, maxima: Maximum, work: Work) -> np.ndarray:
    """What `work` gives for each response, in blocks."""
    count, parameters = len(maxima.z), Parameters(estimator.model)

    def block(members: np.ndarray, device: Any) -> np.ndarray:
        own, found = (
            Responses(*(None if part is None else np.asarray(part[members]) for part in responses)),
            rows_of(maxima, members),
        )
        rule = estimator if found.nodes is None else by_rule(int(found.nodes[0]))
        objectives, task, z, axes, free = _around(rule, own, found)
        run = objectives.runner(len(members), device)
        top = run(task._replace(z=z[:, free].T)).point.value

        def evaluate(task: Task) -> Point:
            return run(task).point

        quantities = lambda own, z, axes: parameters.tabled(_whole(free, z, own), axes)
        return work(Surfaces(members, evaluate, task, top, quantities, [z, axes]))

    @cache
    def by_rule(nodes: int) -> Estimator:
        is_same = nodes == estimator.method.quadrature
        return estimator if is_same else estimator_of(estimator.model, estimator.method.by_rule(nodes))

    # The responses of a block share their rule of quadrature.
    nodes, numbers = np.ones(count) if maxima.nodes is None else maxima.nodes, estimator.work + maxima.root[0].size
    alike = (np.flatnonzero(nodes == each) for each in np.unique(nodes))
    blocks = [
        part
        for each in alike
        for part in np.array_split(each, min(len(each), 1 + len(each) * numbers // _BLOCK_NUMBERS))
    ]
    return in_blocks(((members, partial(block, members)) for members in blocks), count)


def _around(
    estimator: Estimator, responses: Responses, maxima: Maximum
) -> tuple[Any, Task, np.ndarray, np.ndarray, np.ndarray]:
    """The objectives; tasks that lie on no edge; the maxima and their principal axes; and the free coordinates."""
    model, z = estimator.model, maxima.z.copy()
    axes, z[:, model.spans.theta] = model.triangles.turned(z[:, model.spans.theta], maxima.axes)
    objectives, start = estimator.surface(responses)
    free = estimator.free if isinstance(estimator, GeneralEstimator) else np.arange(z.shape[1])
    inside = np.where((maxima.side != 0) & (model.edges != 0) & (not model.is_relative), start, z)[:, free].T
    aux = objectives.objective.first_aux(inside, np.moveaxis(axes, 0, -1))
    edges = model.edges[free, None] * (not model.is_relative)
    return objectives, new_task(inside, 0, edges, aux), z, axes, free


def _whole(free: np.ndarray, z: Array, own: Array) -> Array:
    if len(free) == len(z):
        return own
    places = np.zeros(len(z), int)
    places[free] = np.arange(len(free))
    return namespace(z, own).where(np.isin(np.arange(len(z)), free), own[places], z)


def _unit(maximum: Maximum) -> Any:
    return 1.0 if maximum.dispersion is None else maximum.dispersion


def _scaled(evaluate: Callable[..., Point], unit: Any, z: np.ndarray, aux: Any) -> Point:
    point = evaluate(z, aux)
    return Point(*jax.tree.map(lambda own: own / unit, point[:3]), point.aux)  # type: ignore[call-arg]
