"""The sandwich of a `glmm`. Its likelihood is a sum over independent clusters, each a small model of the same kind."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmle.inference.sandwich import cluster_root
from jaxmle.inference.source import Source
from jaxmle.problem.data import read_like
from jaxmle.results.estimates import estimate
from jaxmle.results.fit import Fit
from jaxmle.running.problem import pose
from jaxmle.running.solution import first_task
from jaxmle.running.whole import run_compiled

if TYPE_CHECKING:
    from jaxmle.models.glmm.model import Glmm

MOST_EFFECTS_IN_A_CLUSTER = 200


def with_sandwich(model: "Glmm", inner: Fit, codes: np.ndarray) -> Fit:
    """The estimator's fit with the robust covariance. Its `stderr`, by which a zero variance is told, stays."""
    if inner._layout.count(integrated=True):
        raise ValueError("REML ties a glmm's clusters together, so they have no scores. Fit with reml=False.")
    source = inner._source
    solution: Any = source.solution
    root = solution.root @ cluster_root(_scores(model, source, codes) @ solution.root)
    found = estimate(inner._layout, source.problem.settings, solution._replace(root=root), source.nobs)
    return replace(inner, _estimates=inner._estimates._replace(cov=found.cov))


def _scores(model: "Glmm", source: Source, codes: np.ndarray) -> np.ndarray:
    """Clusters are padded to one shape, with rows of no weight and levels of no rows, and share one program."""
    data: dict[str, Any] = {"freq_weights": np.ones(len(codes))} | model.data | {"y": model.frame.response}
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    largest, likelihood = max(members, key=len), model.likelihood

    def of_cluster(rows: np.ndarray) -> dict[str, Any]:
        own = jax.tree.map(lambda column: column[np.resize(rows, len(largest))], data)
        own["freq_weights"][len(rows) :] = 0
        return own | {"codes": [np.unique(levels, return_inverse=True)[1] for levels in own["codes"]]}

    pairs = zip(likelihood.shapes, data["codes"], strict=True)
    shapes = tuple((width, max(len(np.unique(own[rows])) for rows in members)) for (width, _), own in pairs)
    if (effects := sum(width * count for width, count in shapes)) > MOST_EFFECTS_IN_A_CLUSTER:
        raise ValueError(
            f"robust takes at most {MOST_EFFECTS_IN_A_CLUSTER} random effects in a cluster, but one has {effects:,}."
        )
    if model.quadrature > 1 and shapes[0][1] > 1:
        raise ValueError("After quadrature, robust clusters by the grouping factor itself. Leave cluster out.")

    layout, small = source.problem.layout, replace(likelihood, shapes=shapes)
    init = small.init(layout.structure.unflatten(layout.values(source.interior, source.problem.settings)))
    problem = pose(
        small, init, of_cluster(largest), None, model.quadrature, None, None, None, False, model.quadrature == 1
    )
    start = np.concatenate([source.solution.z[: layout.outer], np.zeros(effects)])
    task = first_task(problem.model, start, problem.layout.edges(problem.settings), 0)

    def score(rows: np.ndarray) -> np.ndarray:
        own = replace(problem, data=replace(problem.data, arrays=read_like(of_cluster(rows), problem.data.origins)))
        point = run_compiled(own.model, own.arguments())(task).point
        if not np.isfinite(point.value):
            raise ValueError(f"The random effects of the cluster of row {rows[0]} have no clear mode, and so no score.")
        return point.gradient

    return np.array([score(rows) for rows in members])
