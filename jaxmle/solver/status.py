"""The verdict on a fit, as an integer inside JAX and as a string outside."""

from enum import StrEnum

from jaxmle.numerics.arrays import Array

INTERIOR, BOUNDARY, UNBOUNDED, UNIDENTIFIED, MAX_STEPS, STALLED, INVALID = range(7)
RUNNING = -1

# What lies behind a failure, where the solver can tell. A BOUNDARY whose cause is KINK is reported as `Status.KINK`.
UNKNOWN, KINK, SUPPORT, COLLAPSE, INNER, FLAT, ROUNDING = range(7)


class Status(StrEnum):
    """The verdict on a fit. Each member equals its name in lower case, so `fit.status == "boundary"` works.

    `maximize` reports a verdict by its position, which `list(Status)[code]` turns into a member.

    Attributes:
        INTERIOR: The fit is at a maximum inside the constraints.
        BOUNDARY: It is at a maximum on the edge of a constraint, such as a zero variance.
        UNBOUNDED: The likelihood has no finite maximum, as under separation.
        UNIDENTIFIED: The likelihood stays level in some direction.
        MAX_STEPS: No maximum was reached in the steps allowed.
        STALLED: No step improves the likelihood, but no maximum could be verified.
        INVALID: The data or the start cannot be used.
        KINK: The fit is at a maximum on a corner of the likelihood, such as a median.
    """

    INTERIOR = "interior"
    BOUNDARY = "boundary"
    UNBOUNDED = "unbounded"
    UNIDENTIFIED = "unidentified"
    MAX_STEPS = "max_steps"
    STALLED = "stalled"
    INVALID = "invalid"
    KINK = "kink"

    def __repr__(self) -> str:
        return repr(self.value)


def reported(code: Array, cause: Array) -> Array:
    """Turn the solver's code and cause into the position in `Status` that a user sees."""
    return code + ((code == BOUNDARY) & (cause == KINK)) * (len(Status) - 1 - BOUNDARY)
