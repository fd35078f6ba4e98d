"""Gather the sums over steps and the final carries of a program into totals, each one sum of one term over steps."""

from collections.abc import Callable
from typing import NamedTuple

from jaxmle.recurrence.graph import (
    ACROSS,
    COORDINATES,
    END,
    MOVING,
    SERIES,
    STATE,
    STEP,
    Graph,
    NoFormula,
    Scalar,
    ancestors,
    substituted,
)


class Total(NamedTuple):
    """The sum of `term` over the steps from `first` to before `stop`, in each of so many `series`.

    Each state is 0 at the first step, and at every later one has the value that its update had at the step before.
    """

    term: Scalar
    updates: tuple[tuple[Scalar, Scalar], ...]  # pairs of a state and its update
    first: int
    stop: Scalar
    series: int
    is_even: bool  # whether all steps count alike, so that the first few can stand for all


class Totals:
    """Builds the totals of one trace, for a loop that runs `series_count` series side by side."""

    def __init__(self, graph: Graph, series_count: int) -> None:
        self.graph, self.series_count = graph, series_count
        self._updates: dict[Scalar, tuple[int, Callable[[], Scalar]]] = {}
        self.doubts: dict[Scalar, None] = {}  # each is true where an index is out of range, or counts from the end
        self._stop = 1

    def state(self, key: object, first: int, update: Callable[[], Scalar], is_by_series: bool) -> Scalar:
        """The state of a loop that begins at step `first`. Its `update` is only read if some total needs it."""
        state = self.graph.node("state", (), key, STATE | STEP | SERIES * is_by_series)
        self._updates[state] = first, update
        return state

    def over_steps(self, term: Scalar, count: int) -> Scalar:
        """The sum of a term over the first `count` steps."""
        if not term.depends & ACROSS:
            return self._end("sum", term, count)
        parts, rest = _linear(term, ACROSS)
        if any(part.name != "across" for _, part in parts):
            raise NoFormula("its series interact")
        by_series = self.graph.sum(factor * part.operands[0] for factor, part in parts) + rest / self.series_count
        return self.total(self._end("sum", by_series, count), self.series_count)

    def over_series(self, term: Scalar) -> Scalar:
        if not term.depends & SERIES:
            return term * self.series_count
        return self.graph.apply("across", term) if term.depends & STEP else self.total(term, self.series_count)

    def at_last(self, node: Scalar, count: int) -> Scalar:
        """What a node is at the last of `count` steps."""
        return self._end("last", node, count)

    def total(self, node: Scalar, series: int = 0) -> Scalar:
        """A function of sums and last values as an invariant node, added up over so many `series` if there are any."""
        graph = self.graph
        if node.depends & SERIES and not series:
            raise NoFormula("a series feeds its own sum back into a loop")
        parts, rest = _linear(node, END)
        sums = [(factor * part.operands[0], self._count(part)) for factor, part in parts if part.name == "sum"]
        if rest.depends & SERIES:
            sums, rest = [*sums, (rest, 1)], graph.zero
        ending = graph.sum(factor * part for factor, part in parts if part.name != "sum")
        ends = [x for x in ancestors([ending], _is_end) if _is_end(x)]
        if not sums and not ends:
            return rest * (series or 1)
        counts = [count for _, count in sums] + [self._count(x) for x in ends]
        reached = self._states([*(term for term, _ in sums), *(x.operands[0] for x in ends)])
        first, stop = min([0, *(self._updates[state][0] for state in reached)]), max(counts)

        def masked(term: Scalar, count: int) -> Scalar:
            if count < stop or graph.rows is not None:
                term = graph.select(graph.apply("lt", graph.step, graph.count(count)), term, 0)
            return graph.select(graph.apply("ge", graph.step, 0), term, 0) if first < 0 else term

        term, changes = graph.sum(masked(*pair) for pair in sums), {}
        last = max(map(self._count, ends), default=0)
        for end in ends:
            if end.name == "last" and self._count(end) < last:
                raise NoFormula("its loops end at different steps")
            changes[end] = end.operands[0]
            if end.name == "sum":  # One that is used in more than a linear way is carried as a running sum.
                running = graph.node(
                    "state", (), (end.operands, graph.count(self._count(end))), STATE | STEP | end.depends & SERIES
                )
                changes[end] = reached[running] = running + masked(end.operands[0], self._count(end))
        if ends:
            term += graph.select(
                graph.apply("eq", graph.step, graph.count(last) - 1), substituted([ending], changes)[0], 0
            )
        detail = Total(term, tuple(reached.items()), first, graph.count(stop), series or 1, not ends)
        is_moving = any(x.depends & COORDINATES for x in (term, *reached.values()))
        return graph.node("total", (), detail, COORDINATES * is_moving) + rest * (series or 1)

    def count_of_doubts(self) -> Scalar:
        """How often any of the `doubts` is true, over all steps that anything reads; or 1, if only a fit can tell."""
        graph = self.graph
        term = graph.sum(graph.apply("real", doubt) for doubt in list(self.doubts))
        if term.is_invariant or term.depends & (END | ACROSS):
            return graph.one if term.depends else term
        reached, first = self._states([term]), min([0, *(first for first, _ in self._updates.values())])
        if any(x.depends & COORDINATES for x in (term, *reached.values())):
            return graph.one
        series = self.series_count if term.depends & SERIES else 1
        return graph.node(
            "total", (), Total(term, tuple(reached.items()), first, graph.count(self._stop), series, False)
        )

    def _count(self, end: Scalar) -> int:
        assert isinstance(end.detail, int)
        return end.detail

    def _end(self, name: str, node: Scalar, count: int) -> Scalar:
        node, self._stop = self._settled(node), max(self._stop, count)
        return self.graph.node(
            name, (node,), count, END | node.depends & SERIES | COORDINATES * bool(node.depends & MOVING)
        )

    def _settled(self, node: Scalar) -> Scalar:
        """A node for use at every step. The ends of earlier loops and sums that it reads become totals."""
        if node.depends & ACROSS:
            raise NoFormula("its series interact")
        reached = ancestors([node], lambda x: x.depends & (END | STEP) != END | STEP)
        changes = {x: self.total(x) for x in reached if x.depends & (END | STEP) == END}
        return substituted([node], changes)[0] if changes else node

    def _states(self, nodes: list[Scalar]) -> dict[Scalar, Scalar]:
        """The states that these nodes need, now or through other states, with their updates."""
        updates: dict[Scalar, Scalar] = {}
        while states := [x for x in ancestors(nodes) if x.name == "state" and x not in updates]:
            nodes = [self._settled(self._updates[state][1]()) for state in states]
            updates.update(zip(states, nodes, strict=True))
        return updates


def increment(update: Scalar, carry: Scalar) -> Scalar | None:
    """What an update adds to a carry, if it does nothing else with it."""
    if update is carry:
        return carry.graph.zero
    reads = [carry in ancestors([x], lambda node: node.number <= carry.number) for x in update.operands]
    if update.name == "select" and not reads[0]:
        if_false, if_true = (increment(x, carry) for x in update.operands[1:])
        return if_false and if_true and update.graph.select(update.operands[0], if_true, if_false)
    if (update.name, reads) not in [("add", [True, False]), ("add", [False, True]), ("sub", [True, False])]:
        return None
    rest, other = increment(update.operands[reads.index(True)], carry), update.operands[reads.index(False)]
    return rest and update.graph.apply(update.name, rest, other)


def _is_end(node: Scalar) -> bool:
    return node.name in ("last", "sum")


def _linear(node: Scalar, flag: int) -> tuple[list[tuple[Scalar, Scalar]], Scalar]:
    """Write a node as Σ factor × part + rest, where only the parts depend on what `flag` stands for."""
    parts, rest, queue = [], node.graph.zero, [(node.graph.one, node)]
    for factor, part in queue:
        is_flagged = [bool(x.depends & flag) for x in part.operands]
        if not part.depends & flag:
            rest += factor * part
        elif part.name in ("add", "sub", "neg"):
            signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[part.name]
            queue += [(factor * sign, x) for sign, x in zip(signs, part.operands, strict=True)]
        elif part.name == "mul" and not all(is_flagged):
            queue.append((factor * part.operands[is_flagged.index(False)], part.operands[is_flagged.index(True)]))
        elif part.name == "div" and not is_flagged[1]:
            queue.append((factor / part.operands[1], part.operands[0]))
        else:
            parts.append((factor, part))
    return parts, rest
