"""Pickle a result that refers to a function of the user's, such as a lambda, which `pickle` cannot name."""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from jaxmle.numerics.immutable import immutable


@immutable()
class LeftOut:
    """Stands in a pickle for a function that it could not hold. Calling it says so."""

    what: str

    def __call__(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"This needs {self.what}, which a pickle holds only if it is defined at the top of a module. Fit again."
        )


def picklable(function: Callable[..., Any] | None, what: str) -> Callable[..., Any] | None:
    """`function` if it can be pickled, or else a stand-in that refuses, naming it as `what`."""
    return function if can_pickle(function) else LeftOut(what)


def can_pickle(function: Callable[..., Any] | None) -> bool:
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True
