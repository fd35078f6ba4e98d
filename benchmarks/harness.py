"""What every workload shares: timing, the check that answers agree, and the row it reports."""

import re
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WORKLOADS = {}
PATIENCE = 6.0
LOOPED_FITS = 50  # A peer that fits one dataset at a time is timed on this many, and scaled.


@dataclass
class Result:
    """Seconds for our first and warm calls and for the peer."""

    first: float
    warm: float
    peer: str = ""
    peer_seconds: float = np.nan
    note: str = ""
    holds: bool = True  # whether the workload's other conditions, such as on memory, are met


def workload(function):
    """Register a function that returns a `Result`, under its name with dashes. Each runs in a fresh process."""
    WORKLOADS[function.__name__.replace("_", "-")] = function
    return function


def timed(call, repeats=2):
    """The result of `call`, the seconds of its first run, and the least seconds of a later one.

    Other work on the machine only ever adds time, so a short call is repeated for `PATIENCE` seconds.
    """
    seconds = []
    while len(seconds) <= repeats or (repeats and sum(seconds[1:]) < PATIENCE):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return result, seconds[0], min(seconds[1:] or seconds)


def agree(ours, theirs, stderr, within=0.05):
    """Fail unless the estimates differ by at most `within` standard errors."""
    gap = np.max(np.abs(np.asarray(ours) - np.asarray(theirs)) / np.asarray(stderr))
    if not gap <= within:
        raise AssertionError(f"The answers differ by {gap:.3g} standard errors.")


def megabytes(field="VmHWM"):
    """This process's peak memory, or with "VmRSS" its present memory. Linux only."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[1]) / 1024


def reset_peak_memory():
    """Forget the peak so far, such as that of making the data, and return the present memory."""
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")
    return megabytes("VmRSS")
