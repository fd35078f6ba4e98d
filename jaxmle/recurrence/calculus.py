"""First and second derivatives of formulas, as formulas. Those that vanish by the form are never written."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import combinations_with_replacement

import numpy as np

from jaxmle.recurrence.elements import elementwise
from jaxmle.recurrence.graph import MOVING, Graph, JaxOperation, NoFormula, Scalar, ancestors, substituted
from jaxmle.tracing.partials import forward_rule

Pairs = dict[tuple[int, int], Scalar]  # second derivatives in the operands at two positions, the lower first


def _chain(a: Scalar, b: Scalar | float) -> Scalar:
    return a.graph.apply("chain", a, b)


def _reciprocal(x: Scalar) -> Scalar:
    return x.graph.one / x


def _quotient(result: Scalar, a: Scalar, b: Scalar) -> Sequence[Scalar | float]:
    if a.value == 1:
        return 0, -a.graph.apply("whole_square", result)
    return _reciprocal(b), -(result * _reciprocal(b))


def _branches(_: Scalar, is_true: Scalar, *__: Scalar) -> Sequence[Scalar | float]:
    taken = is_true.graph.apply("real", is_true)
    return 0, taken.graph.one - taken, taken


# From the result and the operands to the partial derivative in each operand. Other operations take JAX's rules.
_RULES: dict[str, Callable[..., Sequence[Scalar | float]]] = {
    "add": lambda *_: (1, 1),
    "sub": lambda *_: (1, -1),
    "neg": lambda *_: (-1,),
    "mul": lambda _, a, b: (b, a),
    "chain": lambda _, a, b: (b, a),
    "div": _quotient,
    "square": lambda _, x: (x * 2,),
    "whole_square": lambda _, x: (x * 2,),
    "sqrt": lambda result, _: (_reciprocal(result) * 0.5,),
    "exp": lambda result, _: (result,),
    "log": lambda _, x: (_reciprocal(x),),
    "log1p": lambda _, x: (_reciprocal(x + 1),),
    "select": _branches,
    "shadow": lambda *_: (0, 1),
}


class Calculus:
    """Differentiates the nodes of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._first: dict[Scalar, dict[int, Scalar]] = {}
        self._templates: dict[Hashable, tuple[list[Scalar], Pairs]] = {}

    def first(self, node: Scalar) -> dict[int, Scalar]:
        """The partial derivatives of one operation in its moving operands, by their positions."""
        if node not in self._first:
            moving = [k for k, x in enumerate(node.operands) if x.depends & MOVING]
            if isinstance(node.detail, JaxOperation):
                partials = {k: self._by_jax(node.detail, node.operands, k) for k in moving}
            else:
                rule = _RULES[node.name](node, *node.operands) if node.name in _RULES else [0] * len(node.operands)
                partials = {k: self._graph.zero + rule[k] for k in moving}
            self._first[node] = {k: partial for k, partial in partials.items() if partial.value != 0}
        return self._first[node]

    def second(self, node: Scalar) -> Pairs:
        """Its second derivatives. They are worked out on stand-ins, since one operand may be a function of another."""
        if node.name in ("add", "sub", "neg", "select") or not self.first(node):
            return {}
        key = node.name, node.detail, tuple(x.depends & MOVING > 0 for x in node.operands)
        if key not in self._templates:
            stand_ins = [self._graph.node("operand", (), (k, flag), MOVING * flag) for k, flag in enumerate(key[2])]
            first = self.first(self._graph.node(node.name, tuple(stand_ins), node.detail, MOVING))
            slopes = dict(zip(first, self.slopes(list(first.values()), stand_ins), strict=True))
            pairs = combinations_with_replacement(first, 2)
            self._templates[key] = (
                stand_ins,
                {(i, j): slopes[i][x] for i, j in pairs if (x := stand_ins[j]) in slopes[i]},
            )
        stand_ins, second = self._templates[key]
        changes = dict(zip(stand_ins, node.operands, strict=True))
        return dict(zip(second, substituted(list(second.values()), changes), strict=True))

    def slopes(self, outputs: Sequence[Scalar], variables: Collection[Scalar]) -> list[dict[Scalar, Scalar]]:
        """The derivatives of each output in those `variables` that it depends on, in forward mode."""
        slopes = {x: {x: self._graph.one} for x in variables}
        for node in ancestors(outputs, lambda node: node in slopes or node.is_invariant):
            if node not in slopes and not node.is_invariant and any(slopes.get(x) for x in node.operands):
                slopes[node] = total = dict[Scalar, Scalar]()
                for k, partial in self.first(node).items():
                    for variable, slope in slopes.get(node.operands[k], {}).items():
                        total[variable] = total.get(variable, self._graph.zero) + _chain(partial, slope)
        return [slopes.get(node, {}) for node in outputs]

    def expansion(
        self, weights: Sequence[tuple[Scalar, Scalar]], variables: Collection[Scalar]
    ) -> tuple[dict[Scalar, Scalar], dict[Scalar, dict[Scalar, Scalar]]]:
        """The gradient and the Hessian in the `variables` of Σ weight × output, for pairs of an output and its weight.

        This is reverse mode of second order. With g and W the gradient and the Hessian in the nodes that remain, a node
        y = f(x) is eliminated by

            g[x_i] += g[y] f_i,    W[x_i, v] += W[y, v] f_i,    W[x_i, x_j] += W[y, y] f_i f_j + g[y] f_ij.
        """
        zero, active = self._graph.zero, set(variables)
        order = ancestors([output for output, _ in weights], lambda node: node in variables or node.is_invariant)
        for node in order:
            if not node.is_invariant and not active.isdisjoint(node.operands):
                active.add(node)
        gradient: dict[Scalar, Scalar] = {}
        hessian: dict[Scalar, dict[Scalar, Scalar]] = defaultdict(dict)

        def add(a: Scalar, b: Scalar, term: Scalar, is_mirrored: bool) -> None:
            """Add to an entry. A term that stands on both sides of the diagonal counts twice if it lands on it."""
            term = term * 2 if is_mirrored and a is b else term
            hessian[a][b] = hessian[b][a] = hessian[a].get(b, zero) + term

        for output, weight in weights:
            if output in active:
                gradient[output] = gradient.get(output, zero) + weight
        for node in reversed(order):
            if node in variables or node not in gradient:
                continue
            slope, row, operands = gradient.pop(node), hessian.pop(node, {}), node.operands
            first = {k: partial for k, partial in self.first(node).items() if operands[k] in active}
            diagonal, second = row.pop(node, zero), self.second(node)
            for other in row:
                del hessian[other][node]
            for k, partial in first.items():
                gradient[operands[k]] = gradient.get(operands[k], zero) + _chain(slope, partial)
                for other, entry in row.items():
                    add(operands[k], other, _chain(entry, partial), True)
            for i, j in combinations_with_replacement(first, 2):
                term = _chain(_chain(diagonal, first[i]), first[j]) + _chain(slope, second.get((i, j), zero))
                if term is not zero:
                    add(operands[i], operands[j], term, i != j)
        return gradient, hessian

    def _by_jax(self, operation: JaxOperation, operands: Sequence[Scalar], position: int) -> Scalar:
        """A partial derivative by JAX's rule, which is read with a tangent of 1."""
        graph, typed = self._graph, operation.typed
        if typed.results[0].dtype.kind != "f" or typed.given[position].dtype.kind != "f":
            return graph.zero
        rule, constants, which = forward_rule(typed, position)
        if not which:
            return graph.zero
        if any(slot.shape for slot in rule.slots):
            raise NoFormula(typed.op.name)
        values = dict(enumerate([*operands, graph.one, *(graph.constant(np.asarray(x).item()) for x in constants)]))
        values |= {k: graph.constant(float(x)) for k, x in rule.literals.items()}
        for op in rule.ops:
            values[op.outputs[0]] = elementwise(op, rule, [values[k] for k in op.inputs])
        return values[rule.outputs[0]]
