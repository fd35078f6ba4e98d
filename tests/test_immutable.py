import dataclasses
import pickle
from dataclasses import dataclass, field, replace

import pytest

from jaxmle.numerics.immutable import immutable


def family_of(decorator):
    @decorator()
    class Base:
        a: int
        note: str = field(default="", compare=False, kw_only=True)
        b: tuple = ()

    @decorator()
    class Derived(Base):
        c: dict = field(default_factory=dict, hash=False, repr=False)

        def __post_init__(self):
            if self.a < 0:
                raise ValueError("negative")

    return Base, Derived


def outcome(call):
    try:
        return call()
    except (TypeError, ValueError, dataclasses.FrozenInstanceError) as error:
        return type(error)


@pytest.mark.parametrize(
    "use",
    [
        lambda base, derived: repr(derived(1, (2,), {3: 4}, note="x")),
        lambda base, derived: vars(replace(derived(b=(2,), a=1), note="y")),
        lambda base, derived: (base(1) == base(1, note="x"), base(1) == base(2), base(1) == derived(1), base(1) == 1),
        lambda base, derived: (derived(1) == derived(1, c={1: 2}), hash(derived(1, c={1: 2})), hash(base(3, (4,)))),
        lambda base, derived: derived(1).c is derived(1).c,
        lambda base, derived: base(),
        lambda base, derived: base(1, (), "x"),
        lambda base, derived: base(1, a=1),
        lambda base, derived: base(1, z=1),
        lambda base, derived: derived(-1),
        lambda base, derived: setattr(base(1), "a", 2),
        lambda base, derived: delattr(derived(1), "a"),
    ],
)
def test_a_frozen_class_behaves_as_the_standard_one(use):
    ours, standard = family_of(immutable), family_of(lambda: dataclass(frozen=True))
    assert outcome(lambda: use(*ours)) == outcome(lambda: use(*standard))


@immutable(eq=False)
class Point:
    x: float


def test_one_without_equality_goes_by_identity_and_pickles():
    copy = pickle.loads(pickle.dumps(point := Point(1.5)))
    assert copy.x == 1.5 and copy != point and len({point, copy, point}) == 2
