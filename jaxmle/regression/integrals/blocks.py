"""A regression's effects as small independent blocks, which quadrature can integrate one at a time."""

from collections.abc import Sequence

import numpy as np

from jaxmle.linalg.blocks import Partition, small_blocks
from jaxmle.numerics.arrays import Array, pytree
from jaxmle.numerics.dual import Dual
from jaxmle.regression.effects.system import System


@pytree()
class EffectBlocks:
    """A partition of the effects in which each row depends on one block alone.

    The levels of one grouping factor are such blocks, and so are the levels of the outermost of nested factors.
    """

    partition: Partition
    members: Array  # the effects of each block, in shape (width, blocks), as in `Partition`
    codes: Array  # the block of each row

    @classmethod
    def of(cls, system: System | None, terms: int, widest: int) -> "EffectBlocks | None":
        """Find the blocks of the first `terms`, with the system's other effects held.

        There are none unless those terms' part of u is standard normal, and no block exceeds `widest` effects.
        """
        if system is None or not system.diagonal[: (size := system.spans[terms - 1].stop)].all():
            return None
        maps = [z_map for z_map in system.indexed[:terms] if z_map]
        if len(maps) < terms:
            return None
        inside = slice(None) if size == system.size else (system.left < size) & (system.right < size)
        if (partition := small_blocks(system.left[inside], system.right[inside], size, widest)) is None:
            return None
        return cls(partition, partition.members, partition.block[maps[0].index[0]])

    @property
    def indicators(self) -> Array:
        """For each place in a block, ones at the effects that stand there: (width, effects)."""
        return 1.0 * (self.partition.place == np.arange(len(self.members))[:, None])

    @staticmethod
    def loadings(system: System, roots: Sequence[Dual], indicators: Array) -> dict[int, Array]:
        """For each predictor that has effects, its slopes in the u of each row's block: (width, ..., rows)."""
        return {k: slopes.value for k, slopes in system.to_rows(system.scale(roots, Dual(indicators))).items()}
