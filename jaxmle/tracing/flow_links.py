"""Find which sources of a loop meet in an element of its results, so that the others can share a variable."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxmle.tracing import links as sets
from jaxmle.tracing.dependence import Dependence, either
from jaxmle.tracing.links import EntangledError, Links
from jaxmle.tracing.loop_parts import LoopParts, has_while
from jaxmle.tracing.operations import OpKind
from jaxmle.tracing.program import Op, Program

# The operations that Equinox adds to JAX's, of which diffrax builds its loops.
_EQUINOX = ("nonbatchable", "select_if_vmap", "vprim")


def share_variables(region: Program, count: int, most: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Give the elements of the first `count` inputs at most `most` variables, as `_colour` does, or return None."""
    links = _links(region, count)
    return None if links is None else _colour(links, most)


def _links(region: Program, count: int) -> Links | None:
    """Which elements of the first `count` inputs each element of the outputs depends on; None if that is unknown."""
    sizes = [slot.size for slot in region.slots[:count]]
    identity = sparse.eye_array(sum(sizes), dtype=bool, format="csr")
    seeds = [identity[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    try:
        results = _AnyStep(region, seeds, {}, False).outputs
    except EntangledError:
        return None
    if any(isinstance(links, EntangledError) for links in results):
        return None
    shapes = [(region.slots[k].size, sum(sizes)) for k in region.outputs]
    parts = [sparse.csr_array(s, dtype=bool) if x is None else x for x, s in zip(results, shapes, strict=True)]
    return sparse.vstack(parts, "csr")


def _colour(links: Links, most: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Colour the columns so that no row has two of one colour, or return None if that takes over `most` colours.

    Gives the colour of each column, or -1 if it is empty, and the column of each colour in each row, or the number of
    columns if there is none. Each colour goes to the columns that come first, in all their rows, among those left.
    """
    if not 0 < np.diff(links.indptr).max(initial=0) <= most:
        return None
    rows, columns = links.sorted_indices().nonzero()
    colours, picks = np.full(links.shape[1], -1, np.int32), list[np.ndarray]()
    while len(rows) and len(picks) < most:
        is_later = np.zeros(len(colours), bool)
        is_later[columns[1:][rows[1:] == rows[:-1]]] = True
        is_taken = ~is_later[columns]
        colours[columns[is_taken]] = len(picks)
        picks.append(np.full(links.shape[0], len(colours), np.int32))
        picks[-1][rows[is_taken]] = columns[is_taken]
        rows, columns = rows[~is_taken], columns[~is_taken]
    return None if len(rows) else (colours, np.array(picks))


class _AnyStep(Dependence):
    """Follows the sources through loops without telling their steps apart, and through indices of any value.

    `settled` has the links of each loop's carry when it was last read, which only grow. Inside a loop of unknown
    length, which `is_adaptive`, comparisons are not followed: a solver's choice of steps couples nothing.
    """

    def __init__(
        self, program: Program, links: Sequence[Links | None], settled: dict[int, list[Any]], is_adaptive: bool
    ) -> None:
        self._settled, self._is_adaptive = settled, is_adaptive
        super().__init__(program, links, {})

    def known(self, value: int) -> np.ndarray | None:
        slot = self.program.slots[value]
        is_index = value in self._unknown and jnp.issubdtype(slot.dtype, np.integer)
        return np.zeros(slot.shape, slot.dtype) if is_index and self._is_indexing else super().known(value)

    def _read(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        self._is_indexing = bool(op.facts.operands) or op.facts.kind is OpKind.SCATTER
        is_real = any(jnp.issubdtype(self.program.slots[k].dtype, np.inexact) for k in op.outputs)
        if op.name in ("pure_callback", "stop_gradient") or (self._is_adaptive and not is_real):
            return [None] * len(op.outputs)
        if op.name == "optimization_barrier":
            return links
        if op.name in ("scan", "while"):
            return self._loop(op, links)
        if op.facts.kind is OpKind.CALL or op.name == "cond":
            cases = [self._within(body, links[op.name == "cond" :], op) for body in op.bodies]
            if op.name == "cond" and links[0] is not None:
                cases.append([sets.stretch(links[0], (), self.program.slots[k].shape) for k in op.outputs])
            return [either(*results) for results in zip(*cases, strict=True)]
        if errors := [linked for linked in links if isinstance(linked, EntangledError)]:
            raise errors[0]
        if op.name in _EQUINOX:
            return self._by_member(op, links)
        indices = op.inputs[op.facts.operands :] if op.facts.operands else op.inputs[1:2] * self._is_indexing
        if self._unknown.isdisjoint(indices):
            return super()._read(op, links)
        if any(k in self.links for k in indices):
            raise EntangledError("it indexes by a value that depends on the sources")
        return [self._at_any_index(op, links)]

    def _at_any_index(self, op: Op, links: list[Links | None]) -> Links | None:
        """Read or write at index zero, with the elements mixed along the axes that the index runs over."""
        shapes = [self.program.slots[k].shape for k in (*op.inputs, *op.outputs)]
        if numbers := op.params.get("dimension_numbers"):
            axes = numbers.start_index_map if op.name == "gather" else numbers.scatter_dims_to_operand_dims
        else:
            window = shapes[-1 if op.name == "dynamic_slice" else 1]
            axes = [axis for axis, length in enumerate(window) if length < shapes[0][axis]]
        mixed = lambda linked: None if linked is None else sets.mix(linked, shapes[0], axes)
        if op.facts.operands == 1:
            return super()._read(op, [mixed(links[0]), *links[1:]])[0]
        return mixed(super()._read(op, links)[0])

    def _by_member(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        """Follow an operation of `_EQUINOX`: an elementwise one, or any that `vmap` has put under `vprim`."""
        shapes, results = ([self.program.slots[k].shape for k in values] for values in (op.inputs, op.outputs))
        if op.name != "vprim":
            pairs = zip(links, shapes, strict=True)
            return [sets.union([sets.stretch(x, shape, results[0]) for x, shape in pairs if x is not None])]
        members, parts = op.params["__axis_size"], []
        for linked, shape, axis in zip(links, shapes, op.params["__batch_axes"], strict=True):
            if linked is not None:
                collapsed = sets.collapse(linked, shape, [k for k in range(len(shape)) if k != axis])[0]
                parts.append(sets.stretch(collapsed, collapsed.shape[:1], (members,)))
        return [sets.stretch(sets.union(parts), (members, *[1] * (len(shape) - 1)), shape) for shape in results]

    def _within(self, body: Program, links: Sequence[Links | None], op: Op) -> list[Links | None]:
        return _AnyStep(body, links, self._settled, self._is_adaptive or has_while(op)).outputs

    def _loop(self, op: Op, links: list[Links | None]) -> list[Links | None]:
        """The links of a loop's results, by repeating its body until the links of the carry stop growing."""
        body, skipped, shared, carried = LoopParts.of(op, self.program)
        shapes, end = [self.program.slots[k].shape for k in op.inputs], skipped + shared + carried
        pairs = zip(links[end:], shapes[end:], strict=True)
        rows = [None if linked is None else sets.collapse(linked, shape, [0])[0] for linked, shape in pairs]
        carry = list(map(either, links[end - carried : end], self._settled.get(id(op), [None] * carried)))
        while True:
            results = self._within(body, [*links[skipped : end - carried], *carry, *rows], op)
            if errors := [linked for linked in results if isinstance(linked, EntangledError)]:
                raise errors[0]
            before, carry = carry, list(map(either, carry, results))
            # The work stays bounded even where the links would spread over a lattice, a step at a time.
            if any(np.diff(x.indptr).max(initial=0) > sets.MOST_LINKS_PER_ELEMENT for x in carry if x is not None):
                raise EntangledError("a loop gathers many sources in one element")
            if [getattr(x, "nnz", 0) for x in before] == [getattr(x, "nnz", 0) for x in carry]:
                break
        self._settled[id(op)] = carry
        stacked = (self.program.slots[k].shape for k in op.outputs[carried:])
        pairs = zip(results[carried:], stacked, strict=True)
        return [*carry, *(None if x is None else sets.stretch(x, shape[1:], shape) for x, shape in pairs)]
