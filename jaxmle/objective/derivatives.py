"""The derivatives of each row's function, where one that is zero is told from one that was never computed."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxmle.numerics.arrays import Array
from jaxmle.tracing.partials import Index


class MissingDerivativeError(LookupError):
    """A route asked for a derivative that was not computed. This is a fault in the route, never in the user's model."""

    def __init__(self, index: Index) -> None:
        super().__init__(f"The derivative in the directions {index} was not computed, so it cannot be taken for zero.")


class Derivatives(dict[Index, Array]):
    """A value for each row, by the sorted directions of differentiation. The empty index is the function itself.

    The dict holds those that were computed. `zeros` lists those that vanish for all inputs, by the function's form.
    Asking for any other, in any way, raises `MissingDerivativeError`.
    """

    def __init__(self, computed: Mapping[Index, Array], zeros: Collection[Index]) -> None:
        super().__init__(computed)
        self.zeros = zeros

    def get(self, index: Index, zero: Any = None) -> Any:  # type: ignore[override]
        """The derivative, or `zero` if it vanishes."""
        return zero if index in self.zeros else self[index]

    def map(self, function: Callable[[Array], Array]) -> "Derivatives":
        """Apply a linear `function` to each derivative. Those that vanish stay so."""
        return Derivatives({index: function(values) for index, values in self.items()}, self.zeros)

    def __missing__(self, index: Index) -> Array:
        if index in self.zeros:
            raise KeyError(f"The derivative in the directions {index} is zero, and has no array. Use get.")
        raise MissingDerivativeError(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return Derivatives, (dict(self), self.zeros)
