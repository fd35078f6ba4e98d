"""The verdict on a fit, as an integer inside JAX and as a string outside."""

from enum import StrEnum

from jaxmle.numerics.arrays import Array

INTERIOR, BOUNDARY, UNBOUNDED, UNIDENTIFIED, MAX_STEPS, STALLED, INVALID = range(7)
RUNNING = -1

# What lies behind a failure, where the solver can tell. A BOUNDARY whose cause is KINK is reported as `Status.KINK`.
UNKNOWN, KINK, SUPPORT, COLLAPSE, INNER, FLAT, ROUNDING = range(7)


class Status(StrEnum):
    """How a fit ended. `maximize` reports the position in this list: `list(Status)[code]`."""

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
