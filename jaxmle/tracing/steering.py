"""Let Python on the host decide what a compiled loop computes next. Batch axes come last.

A procedure that calls one function from many places, with much logic between the calls, is slow to compile. Here the
program holds only the function, in a loop. The procedure runs on a thread of the host, and each of its calls is handed
to that loop through a callback. It must compute only in NumPy, since JAX may hang if it is called while one of its
programs waits.
"""

import itertools
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, Flag, Tree, pack

# Tickets travel as floats, and float32 holds every whole number below this.
MOST_TICKETS = 2**24

Procedure = Callable[[Callable[[Any], Any], Any], Any]  # from the function and the inputs to the result


def steered(
    procedure: Procedure,
    function: Callable[[Any], Any],
    inputs: Any,
    first: Any,
    like: Tree,
    shortcut: Callable[[Any], tuple[Flag, Tree]] | None = None,
) -> Tree:
    """Run `procedure(function, inputs)` on the host from inside a trace, with its calls of `function` compiled.

    The result is shaped `like`. `first` is the argument of the procedure's first call. `shortcut` takes the reply to
    that, and says whether the result is known already, and what it is. Then the host is not called at all.
    """
    no_ticket = jnp.zeros(jax.tree.leaves(first)[0].shape[-1], np.int32)
    # Each message travels as one matrix, since every array that a loop or a branch carries adds to the compiling.
    packed, unpack = pack(order := (no_ticket, first, like))

    def serve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        ticket, argument, _ = unpack(state[1])
        report = ticket, (reply := function(argument)), inputs
        resume = partial(_resume, procedure, _blank(report), _blank(order))
        consult = lambda: jax.pure_callback(resume, packed, pack(report)[0])
        if shortcut is None:
            answer = consult()
        else:
            is_plain, result = shortcut(reply)
            answer = jax.lax.cond(is_plain & (ticket[0] == 0), lambda: pack((ticket, argument, result))[0], consult)
        return unpack(answer)[0][0] > 0, answer

    return unpack(jax.lax.while_loop(lambda state: state[0], serve, (np.True_, packed))[1])[2]


class _PausedProcedure:
    """A procedure on its own thread, which pauses at each call until the program has replied."""

    def __init__(self, procedure: Procedure, inputs: Any) -> None:
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._messages: SimpleQueue[tuple[bool, Any]] = SimpleQueue()
        threading.Thread(target=self._run, args=(procedure, inputs), daemon=True).start()
        self._messages.get()  # The program has made the first call already.

    def resume(self, reply: Any) -> tuple[bool, Any]:
        """Whether the procedure has ended, and then its result or its error, or else its next call's argument."""
        self._replies.put(reply)
        return self._messages.get()

    def _run(self, procedure: Procedure, inputs: Any) -> None:
        try:
            self._messages.put((True, procedure(self._call, inputs)))
        except Exception as error:
            self._messages.put((True, error))

    def _call(self, argument: Any) -> Any:
        self._messages.put((False, argument))
        return self._replies.get()


_paused: dict[int, _PausedProcedure] = {}
_tickets = itertools.count()


def _resume(procedure: Procedure, blank_report: Any, blank_order: Any, sent: Array) -> np.ndarray:
    """Hand a reply to the procedure that holds its ticket. Return the next argument, or the result and no ticket."""
    ticket, reply, inputs = pack(blank_report)[1](np.asarray(sent))
    if not (number := int(ticket[0])):
        number = 1 + next(_tickets) % (MOST_TICKETS - 1)
        _paused[number] = _PausedProcedure(procedure, inputs)
    has_ended, message = _paused[number].resume(reply)
    if has_ended:
        del _paused[number]
    if isinstance(message, Exception):
        raise message
    no_ticket, no_argument, no_result = blank_order
    order = (no_ticket, no_argument, message) if has_ended else (no_ticket + number, message, no_result)
    return pack(order)[0].astype(sent.dtype)


def _blank(tree: Tree) -> Tree:
    """Zeros on the host in the shapes of `tree`, which take no memory."""
    return jax.tree.map(lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape), tree)
