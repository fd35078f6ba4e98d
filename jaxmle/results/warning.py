"""Warnings that point at the user's line, however deep in the package they arise."""

import inspect
import itertools
import traceback
import warnings

from jaxmle.problem.program import OWN_FOLDER


def warn(message: str) -> None:
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    warnings.warn(message, stacklevel=1 + len(list(itertools.takewhile(lambda f: f.startswith(OWN_FOLDER), frames))))
