"""Find the structure of a model's latents on given data: the sparse pattern of their Hessian, or their blocks.

The joint objective is traced as one program. Its input 0 is the outer coordinates, which the fit maximizes over, and
its input 1 is the inner ones, which are integrated out. A *reading* is the `Dependence` of that program on input 1.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxmle.linalg.blocks import Partition
from jaxmle.linalg.ordering import incidence
from jaxmle.linalg.symbolic import TooLargeError
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.laplace import LatentStructure
from jaxmle.objective.model import Arguments, TracedModel, Whole
from jaxmle.objective.quadrature import MOST_POINTS, BlockQuadrature, Blocks
from jaxmle.objective.terms import SumPart
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.structure.colouring import coloured_pattern, numbered
from jaxmle.structure.logarithms import with_logarithms_cancelled
from jaxmle.structure.rewriting import simplified
from jaxmle.structure.sums import Lagrangian, lagrangian
from jaxmle.tracing.compiled import MOST_PROGRAMS
from jaxmle.tracing.dependence import Dependence
from jaxmle.tracing.links import EntangledError, Links, couplings
from jaxmle.tracing.program import Program, flatten

# Each colour costs a pass over the terms, for each parameter and Newton step. This many take several minutes.
MOST_WORK, FEW_COLOURS = 2**29, 64


@immutable()
class Split:
    """Stands for the vector of all coordinates. Joined, the outer ones would be differentiated with the inner."""

    outer: Array
    inner: Array

    def __len__(self) -> int:
        return len(self.outer) + len(self.inner)

    def __getitem__(self, span: slice) -> Array:
        size, (start, stop, _) = len(self.outer), span.indices(len(self))
        return self.outer[span] if start < size else self.inner[start - size : stop - size]


def discover(
    model: TracedModel, arguments: Arguments, nodes: int, mapped: Arguments | None
) -> tuple[BlockQuadrature | None, LatentStructure | None]:
    """Return the quadrature rule, if there are several `nodes`, and the structure of the latents' Hessian.

    The structure is None if the Hessian is to be treated as dense. With `mapped`, one structure serves every dataset
    along the marked first axes. A `ValueError` says why a model is too dense for either.
    """
    size = model.outer + model.inner
    try:
        joint = model if model.inner else model.all_inner
        return structure_of(*traced_joint(joint, arguments, mapped), joint.fixed_effects, model.terms.largest, nodes)
    except (EntangledError, TooLargeError) as error:
        if nodes > 1:
            raise ValueError(
                f"quadrature={nodes} needs latents that fall into small independent blocks, but in this model {error}. "
                "Use quadrature=1, Laplace's approximation."
            ) from None
        if size > MOST_DENSE and model.inner:
            raise ValueError(
                f"The Hessian of the {model.latents:,} latent values is too dense: {error}. A model without structure "
                f"may have at most {MOST_DENSE:,} parameters and latent values. Write it so that each term holds a few "
                "latents: for a series, make the states latent, not their increments."
            ) from None
        return None, None


def structure_of(
    program: Program,
    constants: list[Array],
    arrays: list[Array],
    flags: list[bool],
    fixed_effects: int,
    largest: int,
    nodes: int,
) -> tuple[BlockQuadrature | None, LatentStructure]:
    """As `discover`, for what `traced_joint` gives. The program's `largest` array has so many numbers.

    It raises an `EntangledError` or a `TooLargeError` if there is no structure to use.
    """
    program, effects, (inner,) = with_logarithms_cancelled(program), np.arange(fixed_effects), program.slots[1].shape
    joint, completion, sums = lagrangian(program) if nodes == 1 else Lagrangian(program, None, 0)
    size = inner + 2 * sums
    readings, which = _read(joint if nodes > 1 else _differentiated(joint), len(effects), arrays, constants, flags)
    graph = couplings([pair for reading in readings for pair in reading.pairs.values()], size)
    if nodes > 1:
        return _by_blocks(nodes, program, constants, graph, readings, which)

    # Without its sums, an intrinsic field's information is singular. One latent of each waits for them.
    summed = [linked[linked < inner][-1:] for linked in (graph[[k]].indices for k in range(size - sums, size))]
    last = np.concatenate([effects, np.arange(inner, size), *summed])
    if len(effects):
        dense = incidence(effects.repeat(size), np.tile(np.arange(size), len(effects)), graph.shape)
        graph = graph + dense + dense.T
    pattern, i, j = coloured_pattern(graph, last, sums)
    if pattern.colours > FEW_COLOURS and pattern.colours * largest > MOST_WORK:
        raise EntangledError(
            f"finding its entries takes {pattern.colours:,} passes over {largest:,} terms, and the "
            f"limit for their product is {MOST_WORK:,}"
        )
    return None, LatentStructure(joint, completion, constants, pattern, numbered(i, j, effects[:, None], effects))


def read_joint(
    model: TracedModel, arguments: Arguments, mapped: Arguments | None
) -> tuple[Program, list[Array], list[Dependence]]:
    """The joint objective as a program, its constants, and a reading of its latents for each distinct dataset."""
    bare, flags = arguments._replace(structure=None), mapped and mapped._replace(structure=None)
    program, constants, arrays, is_mapped = traced_joint(replace(model, quadrature=None), bare, flags)
    return program, constants, _read(program, 0, arrays, constants, is_mapped)[0]


def traced_joint(
    model: TracedModel, arguments: Arguments, mapped: Arguments | None
) -> tuple[Program, list[Array], list[Array], list[bool]]:
    """`_joint` for one dataset, then the arrays of the arguments, and whether each has an axis of datasets."""
    model = replace(model, terms=replace(model.terms, first_latent=model.outer))
    if any(_loops_freely(t.differentiable, t.moving) for t in (model.terms, model.penalty) if t):
        raise EntangledError("it has a while_loop, which JAX cannot differentiate in reverse as it can a scan")
    arrays, tree = jax.tree.flatten(arguments)
    flags = [False] * len(arrays) if mapped is None else jax.tree.leaves(mapped)
    types = tuple(jax.ShapeDtypeStruct(a.shape[flag:], a.dtype) for a, flag in zip(arrays, flags, strict=True))
    return *_joint(model, tree, types), arrays, flags


def _read(
    program: Program, fixed_effects: int, arrays: list[Array], constants: list[Array], flags: Sequence[bool]
) -> tuple[list[Dependence], np.ndarray | None]:
    """A reading for each distinct dataset, and which one each dataset has. Fixed effects are not followed."""
    (size,) = program.slots[1].shape
    latents = np.arange(fixed_effects, size, dtype=np.int32)
    seed = incidence(latents, latents, (size, size))
    arrays = [np.asarray(array) if flag else array for array, flag in zip(arrays, flags, strict=True)]

    def read(dataset: int) -> Dependence:
        data = [array[dataset] if flag else array for array, flag in zip(arrays, flags, strict=True)]
        return Dependence(program, [None, seed], dict(enumerate([*data, *constants], 2)))

    readings, which = [read(0)], None
    if varying := [array for k, array in enumerate(arrays) if flags[k] and k + 2 in readings[0].consulted]:
        seen: dict[bytes, int] = {}
        twins = [seen.setdefault(b"".join(a[k].tobytes() for a in varying), k) for k in range(len(varying[0]))]
        distinct, which = np.unique(twins, return_inverse=True)
        readings += map(read, distinct[1:])
    return readings, which


def _differentiated(program: Program) -> Program:
    """What derivatives pass through. The rest, such as the shift inside a logsumexp, becomes unknown inputs."""
    moving = program.downstream([1])
    frozen = [op.outputs[0] for op in program.ops if op.name == "stop_gradient" and op.outputs[0] in moving]
    return program.part([*range(program.arity), *frozen], program.outputs)


def _by_blocks(
    nodes: int, program: Program, constants: list[Array], graph: Links, readings: list[Dependence], which: Array | None
) -> tuple[BlockQuadrature, LatentStructure]:
    """Divide the latents into independent blocks, and the program into their terms and the rest, for quadrature."""
    block = csgraph.connected_components(graph, directed=False)[1]
    partition = Partition.of(block)
    if nodes ** (width := partition.width) > MOST_POINTS:
        raise EntangledError(
            f"{width:,} of them depend on one another, which would take {nodes}^{width} points; "
            f"the limit is {MOST_POINTS:,}"
        )
    members = partition.members
    pattern, i, j = coloured_pattern(graph, np.arange(0), 0)
    values, by_reading = _summands(readings, block)
    owners = [blocks_of[0] if which is None else np.stack(blocks_of)[which] for blocks_of in by_reading]
    inputs = list(range(program.arity))
    others = [k for k in inputs if k != 1]  # The tail sees the latents only as a summand.
    rule = BlockQuadrature(nodes, program.part(inputs, values), program.part([*others, *values], program.outputs))
    blocks = Blocks(members, numbered(i, j, members[:, None], members), owners)
    return rule, LatentStructure(program, None, constants, pattern, np.zeros((0, 0), np.int32), blocks)


def _loops_freely(program: Program, moving: Container[int]) -> bool:
    """Whether derivatives pass through a loop of unknown length."""
    ops = [op for op in program.ops if op.outputs[0] in moving and not op.name.startswith("custom_")]
    return any(op.name == "while" or any(_loops_freely(b, range(len(b.slots))) for b in op.bodies) for op in ops)


@lru_cache(MOST_PROGRAMS)
def _joint(model: TracedModel, tree: Any, types: tuple[Any, ...]) -> tuple[Program, list[Array]]:
    """The joint objective as one program of the outer and the inner coordinates, the arguments and some constants."""

    def total(t: Array, u: Array, *arrays: Array) -> Array:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return model.total(Whole(model, tree.unflatten(arrays)), SumPart.value, Split(t, u))  # type: ignore[arg-type]

    coordinates = (jax.ShapeDtypeStruct((size,), float) for size in (model.outer, model.inner))
    program, constants = flatten(jax.make_jaxpr(total)(*coordinates, *types))
    return simplified(program), constants


def _summands(readings: Sequence[Dependence], block: np.ndarray) -> tuple[list[int], list[list[np.ndarray]]]:
    """Find the last values whose elements each belong to one block. `block` has the block of each latent.

    Returns the numbers of those values and, for each value and each reading, the block of every element.
    """
    program = readings[0].program
    blocks_by_links: dict[int, np.ndarray | None] = {}

    def owners(value: int) -> list[np.ndarray]:
        """The block of each element, for every reading in which no element has several."""
        size = program.slots[value].size
        results = []
        for reading in readings:
            links = reading.links.get(value)
            if id(links) not in blocks_by_links:
                blocks_by_links[id(links)] = element_blocks(links, block)
            if links is None:
                results.append(np.zeros(size, np.int32))
            elif (blocks := blocks_by_links[id(links)]) is not None:
                results.append(blocks)
        return results

    moving = {k for reading in readings for k in reading.links}
    curved = {k for reading in readings for k in reading.curved}
    local, summands = {1}, set()
    for op in program.ops:
        if moving.isdisjoint(op.outputs):
            continue
        inputs = moving.intersection(op.inputs)
        if inputs <= local and all(len(owners(k)) == len(readings) for k in op.outputs):
            local.update(op.outputs)
        elif op.outputs[0] in curved and op.name != "dot_general":
            raise EntangledError(f"their terms are added up inside `{op.name}`, rather than returned from it")
        else:
            summands |= inputs & local
    values = sorted(summands | local.intersection(program.outputs))
    return values, [owners(k) for k in values]


def element_blocks(links: Links, block: np.ndarray) -> np.ndarray | None:
    """The block of each element of an array with these links, or None if some element depends on several blocks."""
    if not sparse.issparse(links):
        return None
    counts, blocks = np.diff(links.indptr), block[links.indices]
    owner = np.append(blocks, np.int32(0))[links.indptr[:-1]]
    return owner if np.array_equal(np.repeat(owner, counts), blocks) else None
