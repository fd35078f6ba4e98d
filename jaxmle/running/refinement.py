"""Check Laplace's approximation at a fit, and replace it by quadrature where an estimate depends on it.

The check is one Newton step on the likelihood by quadrature, from Laplace's maximum. Only a fit that this step may
move far is made again, with more and more nodes until a finer rule would leave it where it is. The same procedure
serves hand-written and formula models, and one dataset or a batch.
"""

from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from jaxmle.objective.quadrature import MOST_NODES, MOST_POINTS
from jaxmle.problem.messages import warn

# Blocks of more latents than this take too many points to check by default.
WIDEST_CHECKED = 3
# The numbers of nodes that are tried, in this order.
RULES = (7, 15, 31, 63, MOST_NODES)
# In standard errors: the shift past which Laplace's estimates are given up, and that within which a rule is exact.
TOLERATED_SHIFT, NEGLIGIBLE_SHIFT = 1.0, 0.05

AnyFit = TypeVar("AnyFit")


class Report(NamedTuple):
    """What is read from a fit. Any axis of datasets comes first, and the reported parameters last."""

    estimate: np.ndarray
    stderr: np.ndarray
    converged: np.ndarray
    has_no_maximum: np.ndarray  # whether it showed the likelihood itself to be unbounded or flat


class Integration(Protocol[AnyFit]):
    """A model whose latents fall into independent blocks. `active` marks the datasets on which to work."""

    @property
    def width(self) -> int:
        """The number of latents in the largest block."""

    def report(self, fit: AnyFit) -> Report: ...

    def step(self, fit: AnyFit, nodes: int, active: np.ndarray) -> AnyFit:
        """The fit after one Newton step on the likelihood by quadrature with so many nodes."""

    def solve(self, nodes: int, active: np.ndarray) -> AnyFit:
        """The fit by quadrature with so many nodes."""

    def select(self, condition: np.ndarray, chosen: AnyFit, otherwise: AnyFit) -> AnyFit: ...


def refined(integration: Integration[AnyFit], laplace: AnyFit, is_due: np.ndarray) -> AnyFit:
    """`laplace`, with a fit by quadrature for each dataset that `is_due` and whose estimates then move.

    One that failed takes the fit by quadrature too, since the approximation may lack the likelihood's maximum.
    """
    if not is_due.any():
        return laplace
    first = integration.report(laplace)
    exact, is_settled = _refit_until_settled(integration, laplace, is_due)
    last = integration.report(exact)
    has_moved = last.converged & (shift(first, last) > TOLERATED_SHIFT)
    is_replaced = is_due & np.where(first.converged, has_moved | last.has_no_maximum, is_settled)
    if (is_due & first.converged & ~is_settled & ~last.has_no_maximum).any():
        warn(
            "Laplace's approximation is poor here, and no rule of quadrature settles on one maximum. The latents may "
            "be too poorly measured, or their variance may have no finite estimate."
        )
    return integration.select(is_replaced, exact, laplace)


def _refit_until_settled(
    integration: Integration[AnyFit], fit: AnyFit, active: np.ndarray
) -> tuple[AnyFit, np.ndarray]:
    """Refit each active dataset with ever more nodes. Return the last fit, and whether a finer rule confirms it."""
    most = min(MOST_NODES, int(MOST_POINTS ** (1 / integration.width)))
    is_settled, has_failed = np.zeros_like(active), np.zeros_like(active)
    for nodes in sorted({min(rule, most) for rule in RULES}):
        fit = integration.select(active, integration.solve(nodes, active), fit)
        report = integration.report(fit)
        if (checked := active & report.converged).any():
            stepped = integration.step(fit, nodes + nodes // 2 + 1, checked)
            is_settled = is_settled | (checked & (shift(report, integration.report(stepped)) < NEGLIGIBLE_SHIFT))
        # A coarse rule can fail as Laplace's does, so it takes two in a row to give up.
        active, has_failed = active & ~is_settled & (report.converged | ~has_failed), ~report.converged
        if not active.any():
            break
    return fit, is_settled


def shift(before: Report, after: Report) -> np.ndarray:
    """The largest move of an estimate, in its first standard errors. NaN where `after` could not be computed."""
    with np.errstate(all="ignore"):  # A fixed parameter, or one on an edge, has no error and gives NaN.
        moves = abs(after.estimate - before.estimate) / np.where(before.stderr > 0, before.stderr, np.nan)
    return np.fmax.reduce(moves, -1, initial=np.nan)
