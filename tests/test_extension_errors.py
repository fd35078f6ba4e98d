"""A slip in writing a family or a kind of covariance is named where it is made, before any fit."""

import pytest

from jaxmle.covariances.kinds import KINDS, Kind
from jaxmle.families.links import Log
from jaxmle.families.names import FAMILIES, register
from jaxmle.families.positive import Gamma


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ({"names": "mine"}, "must be tuples"),
        ({"extra": "shape"}, "must be tuples"),
        ({"links": Log()}, "instances of Link"),
        ({"links": (Log,)}, "instances of Link"),
        ({"links": ("log",)}, "instances of Link"),
        ({"start": lambda cls, x: None}, "must be a @classmethod"),
    ],
)
def test_a_miswritten_family_is_not_registered(slip, message):
    before = dict(FAMILIES)
    with pytest.raises(TypeError, match=message):
        register(type("Mine", (Gamma,), {"names": ("mine",)} | slip))
    assert before == FAMILIES


def test_a_kind_takes_a_function_for_its_starts():
    with pytest.raises(TypeError, match="function of an Extent"):
        Kind(KINDS["exp"].correlation, {"range": 1.0}, "distances")
