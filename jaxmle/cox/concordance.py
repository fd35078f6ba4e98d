"""Harrell's concordance: how often, of two rows at risk together, the one with the higher risk fails first."""

import numpy as np

from jaxmle.formula.frame import ModelFrame


def concordance(frame: ModelFrame, predictor: np.ndarray) -> float:
    """The share of comparable pairs that a `predictor` of the frame's rows puts in order. Its ties count a half.

    An event is compared with each row of its stratum that is at risk then and does not fail at the same time. A pair
    has the product of its rows' weights. The result is NaN if there is no such pair.
    """
    time, columns = frame.response, frame.columns
    assert time is not None
    is_event, weights = columns["upper"] == time, columns.get("freq_weights", np.ones(len(time)))
    # One whole number orders the rows by stratum and time, with a censoring after the events of the same time.
    times, places = np.unique([time, columns.get("entry", np.full(len(time), -np.inf))], return_inverse=True)
    first = np.unique(columns.get("strata", 0 * time), return_inverse=True)[1] * 2 * len(times)
    leaves, enters = first + 2 * places.reshape(2, -1) + [~is_event, np.ones(len(time), bool)]
    # The rows at risk at an event are those that leave later, less those that enter later. Other strata cancel.
    ends, signed, span = np.r_[leaves, enters], np.r_[weights, -weights], leaves.max() + 1
    ranks = np.unique(np.round(predictor / (np.ptp(predictor) or 1.0), 12), return_inverse=True)[1]

    def pairs(of_rows: np.ndarray, of_events: np.ndarray) -> float:
        """The weight of the pairs in which the row at risk has the label that the event asks for."""
        order = np.argsort(keys := np.tile(of_rows, 2) * span + ends)
        totals, wanted = np.r_[0, np.cumsum(signed[order])], of_events[is_event] * span
        after, last = np.searchsorted(keys[order], [wanted + leaves[is_event], wanted + span - 1], "right")
        return float(weights[is_event] @ (totals[last] - totals[after]))

    # A lower rank first differs from a higher one in some binary digit, where it has a 0 and the higher has a 1.
    leading = (ranks >> digit for digit in range(int(ranks.max()).bit_length()))
    ordered = sum(pairs(digits, np.where(digits % 2, digits - 1, -1)) for digits in leading)
    every = pairs(0 * ranks, 0 * ranks)
    return (ordered + pairs(ranks, ranks) / 2) / every if every > 0 else np.nan
