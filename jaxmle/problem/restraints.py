"""The options `equal` and `nonnegative`, which travel through a fit together with its `penalty`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.numerics.promotion import callers_promotion
from jaxmle.problem import trees
from jaxmle.problem.pickling import picklable

OfParameters = Callable[[Any], Any]


@immutable()
class Restraints:
    """A penalty together with conditions on the parameters. Called, it is that penalty, or else zero.

    A model takes it as its penalty. It then keeps as coordinates whatever the conditions may read, and takes no
    shortcut that rests on the likelihood alone.
    """

    penalty: OfParameters | None
    equal: OfParameters | None
    nonnegative: OfParameters | None

    def __call__(self, params: Any) -> Any:
        return 0.0 if self.penalty is None else self.penalty(params)

    def conditions(self, params: Any, names: list[str]) -> Array:
        """The equalities and then the inequalities, as one vector. Their names replace the contents of `names`."""
        parts, names[:] = [jnp.zeros(0)], []
        for option, function in (("equal", self.equal), ("nonnegative", self.nonnegative)):
            with callers_promotion():
                result = () if function is None else function(params)
            for label, leaf in zip(*trees.flatten({option: result}, "", lambda _: False)[:2], strict=True):
                if (leaf := jnp.asarray(leaf)).dtype.kind not in "iuf":
                    raise ValueError(
                        f"{option} must return numbers, not {leaf.dtype} values. For a == b or a >= b, return a - b."
                    )
                parts.append(leaf.astype(float).ravel())
                names += [trees.indexed(label, k) for k in np.ndindex(leaf.shape)]
        if not names:
            raise ValueError("equal and nonnegative must return a number, an array, or a list or dict of them.")
        return jnp.concatenate(parts)


def with_conditions(penalty: Any, equal: Any, nonnegative: Any) -> Any:
    """What a model is to take as its penalty, given the three options."""
    for name, function in (("penalty", penalty), ("equal", equal), ("nonnegative", nonnegative)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function of the parameters, not {function!r}.")
    return penalty if equal is None and nonnegative is None else Restraints(penalty, equal, nonnegative)


def is_penalty(option: Any) -> bool:
    """Whether the result of `with_conditions` subtracts anything from the log-likelihood."""
    return (option.penalty if isinstance(option, Restraints) else option) is not None


def count_equalities(names: Sequence[str]) -> int:
    """How many of the `Restraints.conditions` with these names are equalities."""
    return sum(name.startswith("equal") for name in names)


def for_pickle(option: Any) -> Any:
    """The result of `with_conditions` itself if a pickle can hold it, and otherwise a copy with stand-ins."""
    if not isinstance(option, Restraints):
        return picklable(option, "the penalty")
    kept = Restraints(*(picklable(function, f"the function for {name}") for name, function in vars(option).items()))
    return option if kept == option else kept
