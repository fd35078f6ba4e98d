"""The public calls that led to a model or a fit. A saved fit stores them, in place of any class of jaxmle's."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

Signature = ParamSpec("Signature")
Made = TypeVar("Made")


class Absent:
    """Stands for an argument that was given, and is not kept."""


class PublicCall(NamedTuple):
    """A function of jaxmle's, or a method of what the call before returned, and the arguments that it was given."""

    name: str
    arguments: Mapping[str, Any]


def history_of(made: Any) -> tuple[PublicCall, ...]:
    """The calls that made a model or a result, or none if they are unknown. A pickle of a result has none."""
    return vars(made).get("_history", ())


def with_history(made: Made, source: Any, call: PublicCall) -> Made:
    """Note that `call` made this from a `source`, or from nothing if that is None."""
    before = () if source is None else history_of(source)
    vars(made)["_history"] = (*before, call) if before or source is None else ()
    return made


def recorded(*not_kept: str) -> Callable[[Callable[Signature, Made]], Callable[Signature, Made]]:
    """Decorate a public function or method, so that its result knows the call, but for the arguments `not_kept`."""

    def decorate(function: Callable[Signature, Made]) -> Callable[Signature, Made]:
        positions = cache(lambda: list(inspect.signature(function).parameters))

        @wraps(function)
        def call(*args: Signature.args, **kwargs: Signature.kwargs) -> Made:
            made, given = function(*args, **kwargs), dict(zip(positions(), args, strict=False)) | kwargs
            given = {name: Absent if name in not_kept and value is not None else value for name, value in given.items()}
            return with_history(made, given.pop("self", None), PublicCall(function.__name__, given))

        return call

    return decorate


def recorded_builder(builder: Callable[Signature, Made]) -> Callable[Signature, Made]:
    """As `recorded`, for `lmm` and its like. The model stands in for the `data`, since it refers to them already."""
    record = recorded("data")(builder)

    @wraps(builder)
    def call(*args: Signature.args, **kwargs: Signature.kwargs) -> Made:
        ((name, given),) = history_of(model := record(*args, **kwargs))
        return with_history(model, None, PublicCall(name, {**given, "data": copy.copy(model)}))

    return call


def after_refit(made: Made, source: Any, data: Any, fix: Any) -> Made:
    """Record a refit. One to other `data` is recorded as if the first call had had those."""
    calls = [*history_of(source), PublicCall("refit", {"fix": fix})]
    if data is not None:
        name, given = calls[0]
        new = {"x": data} if name == "distribution" else {}
        new = new if "data" not in given or given["data"] is Absent else {"data": made.model}  # type: ignore[attr-defined]
        calls[0] = PublicCall(name, {**given, **new})
    # A member of many fits has no call of its own to give other data to.
    is_known = len(calls) > 1 and (data is None or all(call.name != "__getitem__" for call in calls))
    vars(made)["_history"] = tuple(calls) * is_known
    return made
