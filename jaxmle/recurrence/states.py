"""Find the states of a loop at every step.

States that feed one another form a block, and the blocks are found in turn. One that is affine in itself, as a GARCH
variance or a Kalman filter's mean is, takes one banded solve. Any other is stepped through by `stepping`.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from jaxmle.recurrence.bands import Band
from jaxmle.recurrence.calculus import Calculus
from jaxmle.recurrence.graph import Formula, Scalar, ancestors, is_given, substituted
from jaxmle.recurrence.panels import Panel, shape_of
from jaxmle.recurrence.stepping import SteppedBlock


class StateBlock(Protocol):
    """Some states that feed one another. `formula` computes what they need from elsewhere."""

    formula: Formula

    def find(self, panel: Panel) -> int:
        """Add the states to the panel's values, and return the work that it took."""


def reads(updates: Mapping[Scalar, Scalar]) -> dict[Scalar, set[Scalar]]:
    """For each state, the states that it depends on, through any number of steps."""
    reached = {state: {x for x in ancestors([update], is_given) if x in updates} for state, update in updates.items()}
    for middle in updates:
        for others in reached.values():
            if middle in others:
                others |= reached[middle]
    return reached


def blocks_of(updates: Mapping[Scalar, Scalar], calculus: Calculus) -> list[StateBlock]:
    """The blocks of the states, each after those that it reads."""
    reached, members = reads(updates), dict[frozenset[Scalar], list[Scalar]]()
    for state, others in reached.items():
        members.setdefault(frozenset({state, *others}), []).append(state)
    blocks: list[StateBlock] = []
    for _, states in sorted(members.items(), key=lambda pair: len(pair[0])):
        theirs = [updates[state] for state in states]
        blocks.append(
            AffineBlock(states, theirs, calculus) if _is_affine(states, theirs) else SteppedBlock(states, theirs)
        )
    return blocks


def _is_affine(states: Sequence[Scalar], updates: Sequence[Scalar]) -> bool:
    reached = set(states)
    for node in ancestors(updates, is_given):
        if any(moves := [x in reached for x in node.operands]):
            is_scaled = (node.name, moves) in [("mul", [True, False]), ("mul", [False, True]), ("div", [True, False])]
            if not (is_scaled or node.name in ("add", "neg", "sub") or (node.name == "select" and not moves[0])):
                return False
            reached.add(node)
    return True


class AffineBlock:
    """States x whose updates are A x + b, where A and b do not depend on them."""

    def __init__(self, states: Sequence[Scalar], updates: Sequence[Scalar], calculus: Calculus) -> None:
        self._states, slopes = states, calculus.slopes(updates, states)
        entries = {(i, states.index(x)): slope for i, row in enumerate(slopes) for x, slope in row.items()}
        at_zero = substituted(updates, dict.fromkeys(states, states[0].graph.zero))
        self._places, self.formula = list(entries), Formula([*at_zero, *entries.values()], is_given)

    def find(self, panel: Panel) -> int:
        size = len(self._states)
        found = np.zeros((size, *panel.shape))
        for pieces in panel.runs():
            last = np.zeros(())
            for piece in pieces:
                shape, values = shape_of(piece), self.formula(panel.reader(piece), is_guarded=True)
                right = np.empty((1, *shape[:2], shape[2] + 1, size))
                right[0, :, :, 0] = last
                for k in range(size):
                    right[0, :, :, 1:, k] = values[k]
                (x,) = Band(zip(self._places, values[size:], strict=True), shape, size).solve(right)
                found[(slice(None), *piece)], last = np.moveaxis(x[:, :, :-1], -1, 0), x[:, :, -1]
        panel.values.update(zip(self._states, found, strict=True))
        return found[0].size * (len(self.formula.inner) + 30 * size)
