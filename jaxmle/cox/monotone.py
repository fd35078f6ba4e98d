"""Find a direction in which the partial likelihood rises for ever, where a climb has run too far to tell.

Along a direction d it never falls if, and only if, each event has the largest x'd of its risk set (Bryson and Johnson,
1981). It then rises if its slope at zero is positive. That is a linear program with a constraint for each pair of an
event and a row at risk, and only those that the answer so far breaks are ever written down.
"""

import numpy as np

from jaxmle.cox.partial import PartialLikelihood
from jaxmle.cox.risk_sets import RiskSets

# A gap in x'd below this is none, for columns of unit spread and a direction within the unit cube.
_TIED = 1e-6
_MOST_ROUNDS, _ADDED = 200, 200


def rising_direction(sets: RiskSets, X: np.ndarray) -> np.ndarray | None:
    """A combination of the columns of X along which the partial likelihood has no maximum, or None."""
    from scipy.optimize import linprog  # It is slow to import, and only a failure needs it.

    slope = sets.weights[sets.events] @ PartialLikelihood(sets, np.zeros(len(X))).schoenfeld_residuals(X)
    constraints = np.zeros((1, X.shape[1]))
    for _ in range(_MOST_ROUNDS):
        direction = linprog(-slope, -constraints, np.zeros(len(constraints)), bounds=(-1, 1)).x
        if direction is None or slope @ direction < _TIED:
            break
        # So far out, the mean of a risk set is its row with the largest x'd.
        gaps = PartialLikelihood(sets, X @ direction * 100 / _TIED).schoenfeld_residuals(X)
        if not len(broken := np.flatnonzero(gaps @ direction < -_TIED)):
            return direction
        constraints = np.vstack([constraints, gaps[broken[np.argsort(gaps[broken] @ direction)[:_ADDED]]]])
    return None


def flat_direction(sets: RiskSets, X: np.ndarray) -> np.ndarray | None:
    """A combination of the columns of X that is the same within every risk set, as a lost level's is; or None."""
    values, vectors = np.linalg.eigh(PartialLikelihood(sets, np.zeros(len(X))).information(X))
    return vectors[:, 0] if values[0] < _TIED**2 * sets.weights[sets.events].sum() else None
