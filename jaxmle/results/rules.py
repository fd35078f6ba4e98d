"""Put fits on one rule of quadrature. The errors of two rules do not cancel, and would pass for evidence."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from jaxmle.results.errors import FitError
from jaxmle.results.estimated import Estimated
from jaxmle.results.fits import Fits


def mixes_rules(*fits: Estimated) -> bool:
    """Whether some of these fits integrate their latents by different rules."""
    rules = [fit._estimates.nodes for fit in fits if fit._estimates.nodes is not None]
    return any((nodes != rules[0]).any() for nodes in rules)


def on_one_rule(fits: Sequence[Estimated]) -> tuple[Sequence[Estimated], list[str]]:
    """The fits by the finest of their rules, or by Laplace's if some cannot take that; and a note for each.

    Fits that cannot be made again, as after a pickle, are left as they are.
    """
    if mixes_rules(*fits):
        finest = reduce(np.maximum, [fit._estimates.nodes for fit in fits if fit._estimates.nodes is not None])
        for nodes, name in ((finest, "quadrature"), (np.ones_like(finest), "Laplace's method")):
            with suppress(ValueError, FitError):
                moved = [_by_rule(fit, nodes) for fit in fits]
                return moved, [
                    "" if new is old else f"refitted by {name}" for new, old in zip(moved, fits, strict=True)
                ]
    return fits, [""] * len(fits)


def _by_rule(fit: Any, nodes: np.ndarray) -> Estimated:
    """Of many fits only the log-likelihoods change, which is all that a comparison reads."""
    found = fit._estimates
    if found.nodes is None or (found.nodes == nodes).all():
        return fit
    if not isinstance(fit, Fits):
        return fit._by_rule(int(nodes))
    loglik = np.array(fit._last.loglik)
    for k in np.flatnonzero(found.nodes != nodes):
        loglik[k] = np.nan
        with suppress(FitError):
            loglik[k] = fit[k]._by_rule(int(nodes[k])).loglik
    return replace(fit, _estimates=found._replace(nodes=nodes), _last=fit._last._replace(loglik=loglik))
