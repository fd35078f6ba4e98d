"""Tell the inputs of a `scan` or a `while_loop` apart: those that all steps share, those carried, and those scanned."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxmle.tracing.program import Op, Program


class LoopParts(NamedTuple):
    """A loop's body, and the counts of its inputs.

    A while loop's first `skipped` inputs serve only its test. The body takes the rest: the `shared` ones, then those
    `carried` from step to step, and in a scan one slice of each other input. Its first outputs are the next carry.
    """

    body: Program
    skipped: int
    shared: int
    carried: int

    @classmethod
    def of(cls, op: Op, program: Program) -> "LoopParts":
        if op.name == "while":
            body = op.signature["body_jaxpr"][0]  # type: ignore[index]
            return cls(body, op.params["cond_nconsts"], op.params["body_nconsts"], len(op.outputs))
        # Only the shapes tell the kinds of argument apart on every version of JAX: what is scanned loses an axis.
        body, slots = op.bodies[0], program.slots
        whole = sum(slots[k].shape == slot.shape for k, slot in zip(op.inputs, body.slots, strict=False))
        carried = sum(slots[k].shape == body.slots[n].shape for k, n in zip(op.outputs, body.outputs, strict=True))
        return cls(body, 0, whole - carried, carried)

    @property
    def carry(self) -> range:
        """The positions of the carried values among the body's inputs."""
        return range(self.shared, self.shared + self.carried)

    def reached_from(self, inputs: Iterable[int]) -> set[int]:
        """Some of the body's `inputs`, together with the carried ones that depend on them after any number of steps."""
        reached = set(inputs)
        while True:
            values = self.body.downstream(reached)
            if not (new := {n for n, k in zip(self.carry, self.body.outputs, strict=False) if k in values} - reached):
                return reached
            reached |= new


def has_while(op: Op) -> bool:
    """Whether an operation is, or holds, a loop of unknown length."""
    return op.name == "while" or any(has_while(inner) for body in op.bodies for inner in body.ops)
