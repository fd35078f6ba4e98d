"""What errors and warnings share: lists of names, the nearest spelling, and the line to point at."""

import difflib
import inspect
import itertools
import re
import traceback
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

from jaxmle.numerics.context import assigned
from jaxmle.tracing.program import PACKAGE_FOLDER

Choice = TypeVar("Choice")

_is_quiet = ContextVar("is_quiet", default=False)


def quietly() -> AbstractContextManager[object]:
    """Silence `warn` for this work alone. `warnings.catch_warnings` would change the filters of every thread."""
    return assigned(_is_quiet, True)


def warn(message: str) -> None:
    """Issue a warning that points at the user's line, however deep in the package it arises."""
    if _is_quiet.get():
        return
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    warnings.warn(
        message, stacklevel=1 + len(list(itertools.takewhile(lambda f: f.startswith(PACKAGE_FOLDER), frames)))
    )


def listing(names: list[str], most: int = 8) -> str:
    """The names as a phrase such as "a, b and c". Those beyond the first `most` are only counted."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def nearest(name: object, choices: Iterable[Any]) -> str:
    """A sentence that suggests the choice spelled most like `name`, or lists the first few."""
    by_spelling = {spelling(choice): choice for choice in choices}
    if close := difflib.get_close_matches(spelling(name), by_spelling, n=1, cutoff=0.65):
        return f"Did you mean {by_spelling[close[0]]!r}?"
    return f"The choices are {listing([repr(choice) for choice in by_spelling.values()], 16)}."


def spelling(name: object) -> str:
    """A name without the case and separators that people vary."""
    return re.sub(r"[\s.-]+", "_", str(name).strip().casefold())


def choose(what: str, name: object, choices: Mapping[str, Choice], known_as: Mapping[str, str] | None = None) -> Choice:
    """`choices[name]`, or a `ValueError` that suggests the nearest. `known_as` maps other programs' names to ours."""
    if isinstance(name, str) and name in choices:
        return choices[name]
    meant = (known_as or {}).get(spelling(name), name)
    raise ValueError(f"There is no {what} named {name!r}. {nearest(meant, choices)}")
