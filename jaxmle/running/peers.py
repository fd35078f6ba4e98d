"""Fit together with the other processes of `jax.distributed`, each of which holds some of the rows.

Every exchange begins with a roll call, at which a process that has failed reports its error. So none waits for ever.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, Tree
from jaxmle.numerics.immutable import immutable

MESSAGE_BYTES = 1024


class PeerError(ValueError):
    """Another process could not go on."""


@immutable()
class Peers:
    """The processes that share a fit. Alone, every exchange returns what it was given."""

    count: int = 1

    @property
    def position(self) -> int:
        """The number of this process among them, from 0."""
        return jax.process_index() if self.count > 1 else 0

    def gather(self, tree: Tree) -> Tree:
        """Every process's arrays, stacked along a new first axis."""
        if self.count == 1:
            return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)
        self.roll_call()
        return _all_gather(tree)

    def share(self, item: Any) -> list[Any]:
        """Every process's item, which may be anything that pickles."""
        if self.count == 1:
            return [item]
        raw = np.frombuffer(pickle.dumps(item), np.uint8)
        lengths = self.gather(np.array(len(raw), np.int32))
        # Each new length would compile another exchange.
        padded = self.gather(np.pad(raw, (0, 2 ** int(lengths.max()).bit_length() - len(raw))))
        return [pickle.loads(row[:length].tobytes()) for row, length in zip(padded, lengths, strict=True)]

    def unless_replicated(self, digest: bytes) -> "Peers":
        """These peers, or this process alone if all hold the same data, which then count once, as elsewhere in JAX.

        `digest` is the hash of this process's data.
        """
        digests = self.gather(np.frombuffer(digest, np.uint8))
        return Peers() if (digests == digests[0]).all() else self

    def add(self, tree: Tree) -> Tree:
        """The sum of each array over the processes."""
        return tree if self.count == 1 else jax.tree.map(lambda leaf: leaf.sum(0), self.gather(tree))

    def average(self, array: Array) -> Array:
        return self.add(array) / self.count

    def all(self, holds: bool) -> bool:
        """Whether something holds in every process."""
        return bool(self.gather(np.array(holds)).all())

    def roll_call(self, error: BaseException | None = None) -> None:
        """Tell the others of this process's `error`, if any. Without one, raise `PeerError` if another has failed."""
        if self.count == 1:
            return
        message = b"" if error is None else f"{type(error).__name__}: {error}".encode()
        messages = _all_gather(np.frombuffer(message[:MESSAGE_BYTES].ljust(MESSAGE_BYTES, b"\0"), np.uint8))
        if error is None and messages.any():
            process = int(messages.any(1).argmax())
            raise PeerError(
                f"Process {process} stopped the fit. "
                + messages[process].tobytes().rstrip(b"\0").decode(errors="ignore")
            )


@contextmanager
def together(is_local: bool) -> Iterator[Peers]:
    """The peers of a fit, who are told of any error inside the block. If it `is_local`, this process is alone."""
    peers = Peers(jax.process_count() if jax.distributed.is_initialized() and not is_local else 1)
    try:
        yield peers
    except PeerError:
        raise
    except Exception as error:
        peers.roll_call(error)
        raise
    peers.roll_call()


def _all_gather(tree: Tree) -> Tree:
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(jax.tree.map(np.asarray, tree))
