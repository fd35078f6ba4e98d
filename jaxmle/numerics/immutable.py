"""Frozen dataclasses that are quick to define.

The standard library writes the source of each dataclass's methods and compiles it, which takes ten times as long as
collecting the fields. With hundreds of classes, that would be half of the time to import the package. These classes
have the same fields, so `replace` and `fields` work on them, but their methods are closures.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform

Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable(*, eq: bool = True, repr: bool = True, kw_only: bool = False) -> Callable[[Class], Class]:
    """Stand in for `dataclass(frozen=True)`, with the same options. Subclasses must use this decorator too."""

    def define(cls: Class) -> Class:
        dataclass(init=False, repr=False, eq=False, kw_only=kw_only)(cls)
        methods: dict[str, Any] = {"__init__": _initializer(cls), "__setattr__": _refuse, "__delattr__": _refuse}
        methods |= (_comparisons(cls) if eq else {}) | ({"__repr__": _describe} if repr else {})
        for name, method in methods.items():
            if vars(cls).get(name) is None:
                setattr(cls, name, method)
        return cls

    return define


def _initializer(cls: type) -> Callable[..., None]:
    members = sorted(fields(cls), key=lambda member: bool(member.kw_only) or not member.init)
    positional = [member.name for member in members if member.init and not member.kw_only]
    defaults: list[tuple[str, Any, Any]] = [(member.name, member.default, member.default_factory) for member in members]
    has_check = hasattr(cls, "__post_init__")

    def initialize(self: Any, /, *args: Any, **kwargs: Any) -> None:
        values = self.__dict__
        values.update(zip(positional, args))  # noqa: B905
        for name, default, factory in defaults[len(args) :]:
            if (value := kwargs.pop(name, default)) is MISSING:
                if factory is MISSING:
                    raise TypeError(f"{cls.__name__} needs a value for {name!r}")
                value = factory()
            values[name] = value
        if kwargs or len(args) > len(positional):
            raise TypeError(f"{cls.__name__} has no field left for {list(kwargs) or args[len(positional) :]}")
        if has_check:
            self.__post_init__()

    return initialize


def _comparisons(cls: type) -> dict[str, Callable[..., Any]]:
    """`__eq__` and `__hash__`, which go by the tuple of the fields that take part."""

    def getter(names: list[str]) -> Callable[[object], tuple[Any, ...]]:
        return attrgetter(*names) if len(names) > 1 else lambda self: tuple(getattr(self, name) for name in names)

    compared = getter([member.name for member in fields(cls) if member.compare])
    hashed = getter([member.name for member in fields(cls) if (member.compare if member.hash is None else member.hash)])
    return {
        "__eq__": lambda self, other: (
            compared(self) == compared(other) if type(other) is type(self) else NotImplemented
        ),
        "__hash__": lambda self: hash(hashed(self)),
    }


def _describe(self: Any) -> str:
    shown = ", ".join(f"{member.name}={getattr(self, member.name)!r}" for member in fields(self) if member.repr)
    return f"{type(self).__qualname__}({shown})"


def _refuse(self: object, name: str, *value: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r} of a {type(self).__name__}")
