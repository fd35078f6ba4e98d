"""What a fit remembers of its data, without copying anything large."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.hashing import checksum, content_hash
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.likelihood import Traced
from jaxmle.problem.parameters import Layout

COPIED_BYTES, SAMPLED_VALUES = 2**17, 512

CHANGED = "The data, or something else that loglik reads, have changed since this fit. Fit again."


class Mark(NamedTuple):
    """Stands for the contents of an array. A design is a matrix that the likelihood only multiplies by."""

    shape: tuple[int, ...]
    digest: bytes
    is_design: bool = False


def mark(array: Array, is_design: bool = False) -> Mark:
    """The `Mark` of an array. Whole numbers get the mark of the same values as floats.

    A design is not what tells two datasets apart, so only some of its rows are hashed.
    """
    kind = float if getattr(array.dtype, "kind", "O") in "biuf" else None
    return Mark(array.shape, content_hash(_sampled(array, is_design), kind), is_design)


def _sampled(array: Array, is_design: bool) -> Array:
    return array[:: 1 + array.size // SAMPLED_VALUES] if is_design else array


class DataIdentity(NamedTuple):
    """Tells whether two log-likelihoods are of the same thing."""

    arrays: Mapping[str, Mark]
    weights: tuple[Mark, ...] = ()  # how often each row counts, and which dataset it belongs to
    fixed_effects: Any = None  # what REML integrated out
    is_discrete: bool | None = None
    is_censored: bool | None = None
    stream: bytes | None = None  # the hash of all its batches; `arrays` are those of the first
    risk_sets: Mark | None = None  # of a partial likelihood


class Kept(NamedTuple):
    """An array that later changes cannot reach unnoticed: a copy, or the caller's own with its checksum.

    A hash of a large array would slow its fit, so that waits until a comparison asks for the mark.
    """

    array: Any  # a NumPy or JAX array, or None for weights that were not given
    then: bytes | None  # the checksum when it was kept, unless it was copied
    is_design: bool

    @classmethod
    def of(cls, array: Any, is_design: bool = False) -> "Kept":
        """A JAX array, which cannot change, is kept as it is, and so is None."""
        if not isinstance(array, np.ndarray):
            return cls(array, None, is_design)
        if array.nbytes <= COPIED_BYTES:
            return cls(array.copy(), None, is_design)
        return cls(array, checksum(_sampled(array, is_design)), is_design)

    @property
    def mark(self) -> Mark:
        if self.then is not None and self.has_changed:
            return Mark(self.array.shape, self.then, self.is_design)
        return mark(self.array, self.is_design)

    @property
    def has_changed(self) -> bool:
        return self.then is not None and self.then != checksum(_sampled(self.array, self.is_design))


def require_unchanged(arrays: Iterable[Kept]) -> None:
    if any(kept.has_changed for kept in arrays):
        raise ValueError(CHANGED)


def keep_inputs(traced: Traced, arrays: Sequence[Array]) -> tuple[dict[int, Kept], list[Kept]]:
    """The arrays of the data that a traced function reads, by number, and the arrays that it captured."""
    program = traced.terms.program
    used_otherwise = {k for op in program.ops if op.name != "dot_general" for k in op.inputs}
    kept = [
        Kept.of(array, len(program.slots[slot].shape) > 1 and slot not in used_otherwise)
        for slot, array in _data_slots(traced, arrays).items()
    ]
    return dict(zip(traced.data_used, kept, strict=False)), kept[len(traced.data_used) :]


def fixed_effects_of(layout: Layout, traced: Traced, data: Mapping[int, Kept], captured: Sequence[Kept]) -> Any:
    """The size of what REML integrates out, and the arrays that multiply or index it."""
    if not (count := layout.count(integrated=True)):
        return None
    program, spans = traced.terms.program, traced.terms.spans
    integrated = {k for k, span in enumerate(spans) if layout.outer <= span.start < layout.outer + count}
    mean = program.downstream(integrated) - program.downstream(set(range(len(spans))) - integrated)
    products = [op for op in program.ops if op.name in ("dot_general", "gather", "mul") and op.outputs[0] in mean]
    needed = program.needs([k for op in products for k in op.inputs if k not in mean], mean)[1]
    kept = {slot: design for slot, design in _data_slots(traced, data, captured).items() if slot in needed}
    return count, frozenset(mark(design.array) for design in kept.values() if np.ndim(design.array))


def _data_slots(traced: Traced, data: Any, captured: Sequence[Any] | None = None) -> dict[int, Any]:
    """The data and the captured arrays, by their positions among the inputs of the program."""
    inputs = [*(data[k] for k in traced.data_used), *(traced.captured if captured is None else captured)]
    return dict(enumerate(inputs, len(traced.terms.spans) + len(traced.settings_used)))


@immutable()
class Record:
    """A result's way back to its problem. Both functions take the position of one of many datasets, or None.

    A pickle keeps only the identity, since it can hold neither a traced function nor the caller's arrays.
    """

    identify: Callable[[Any], DataIdentity]
    recall: Callable[[Any], Any]
    members: Any = None

    @classmethod
    def without_source(cls, identity: DataIdentity, reason: str) -> "Record":
        def refuse(_: Any) -> Any:
            raise ValueError(reason)

        return cls(lambda _: identity, refuse)

    @property
    def identity(self) -> DataIdentity:
        return self.identify(self.members if np.ndim(self.members) == 0 else None)

    @property
    def source(self) -> Any:
        """A `Source`."""
        return self.recall(self.members)

    def __getitem__(self, which: Any) -> "Record":
        return self if self.members is None else replace(self, members=self.members[which])

    def __deepcopy__(self, _: Any) -> "Record":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        reason = "This needs the log-likelihood and the data, which a pickle of a fit does not hold. Fit again."
        return Record.without_source, (self.identity, reason)
