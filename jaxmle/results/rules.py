"""Put fits on one rule of quadrature. The errors of two rules do not cancel, and would pass for evidence."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from jaxmle.results.errors import FitError
from jaxmle.results.fits import Fits
from jaxmle.results.result import Result


def mixes_rules(*fits: Result) -> bool:
    """Whether some of these fits integrate their latents by different rules."""
    rules = [fit._solution.nodes for fit in fits if fit._solution.nodes is not None]
    return any((nodes != rules[0]).any() for nodes in rules)


def on_one_rule(fits: Sequence[Result]) -> tuple[Sequence[Result], list[str]]:
    """The fits by the finest of their rules, or by Laplace's if some cannot take that; and a note for each.

    Fits that cannot be made again, as after a pickle, are left as they are.
    """
    if mixes_rules(*fits):
        finest = reduce(np.maximum, [fit._solution.nodes for fit in fits if fit._solution.nodes is not None])
        for nodes, name in ((finest, "quadrature"), (np.ones_like(finest), "Laplace's method")):
            with suppress(ValueError, FitError):
                moved = [_by_rule(fit, nodes) for fit in fits]
                return moved, [
                    "" if new is old else f"refitted by {name}" for new, old in zip(moved, fits, strict=True)
                ]
    return fits, [""] * len(fits)


def _by_rule(fit: Any, nodes: np.ndarray) -> Result:
    """The fit made again by quadrature with so many `nodes`.

    Of many fits only the log-likelihoods change, which is all that a comparison reads.
    """
    solution = fit._solution
    if solution.nodes is None or (solution.nodes == nodes).all():
        return fit
    if not isinstance(fit, Fits):
        return fit._estimator.by_rule(fit._estimates, int(nodes))
    loglik = np.array(solution.loglik)
    for k in np.flatnonzero(solution.nodes != nodes):
        loglik[k] = np.nan
        with suppress(FitError):
            loglik[k] = _by_rule(fit[k], nodes[k]).loglik  # type: ignore[arg-type]
    return replace(fit, _solution=solution._replace(nodes=nodes, loglik=loglik))
