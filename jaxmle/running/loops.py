"""Run a model with a `lax.scan` by `recurrence`, on the host, for as long as that is cheaper than compiling it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmle.numerics.arrays import Array, put, stack, take
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.model import Arguments, Extras, TracedModel
from jaxmle.objective.terms import Terms
from jaxmle.policy import policy
from jaxmle.recurrence.objective import LoopJet, LoopObjective, lacks_derivatives
from jaxmle.recurrence.program import LoopProgram, loop_program
from jaxmle.recurrence.sums import Wanted
from jaxmle.solver.climbing import EvaluateEach
from jaxmle.solver.newton import MOST_DENSE, Evaluate, Point
from jaxmle.tracing.batch import Batch
from jaxmle.tracing.compiled import USUAL_EVALUATIONS, compiled
from jaxmle.tracing.host.plan import CALL
from jaxmle.tracing.host.translation import TYPES
from jaxmle.tracing.kernel import block_count
from jaxmle.tracing.lookups import has_indices

# A point that lies this far below the highest so far is only a trial, and its derivatives do not matter.
FAR_BELOW = 50.0
# The work of a step of the solver, and of the formulas outside the loop.
SECANT_STEP = 500 * CALL


@immutable()
class Ragged:
    """Series of unequal `lengths`, each followed by padding, and a program that holds at any length."""

    program: LoopProgram
    lengths: np.ndarray


def has_loops(model: TracedModel) -> bool:
    """Whether a model is of the kind that `recurrence` reads."""
    terms = model.terms
    is_plain = not model.inner and not terms.is_rounded and not terms.program.has_effects
    is_plain = is_plain and "scan" in terms.uses and all(slot.dtype in TYPES for slot in terms.program.slots)
    return is_plain and 0 < model.outer <= MOST_DENSE


def _are_exact_as_reals(arrays: Sequence[Array]) -> bool:
    """Whether no whole number is so large that the formulas, which hold it as a real, would round it."""
    wide = (np.asarray(x) for x in arrays if np.result_type(x) in (np.int64, np.uint64))
    return all(abs(x).max(initial=0) <= 2**53 for x in wide)


class LoopRoute:
    """Evaluates a model with loops on a block of datasets: an `EvaluateEach`.

    `general` evaluates it by JAX's derivatives. It takes over once compiling would have paid, and answers wherever the
    formulas' derivatives overflow.
    """

    def __init__(
        self,
        program: LoopProgram,
        penalty: LoopObjective | None,
        arguments: Arguments,
        mapped: Any,
        general: EvaluateEach | None,
        lengths: np.ndarray | None,
    ) -> None:
        self._program, self._penalty, self._general = program, penalty, general
        self.objective = LoopObjective(program, arguments.inputs, mapped.inputs, lengths)
        count = max([1, *(len(x) for x, flag in zip(arguments.inputs, mapped.inputs, strict=True) if flag)])
        self._inputs, self._mapped = list(arguments.inputs), list(mapped.inputs)
        self._highest = np.full(count, -np.inf)

    @classmethod
    def of(
        cls,
        model: TracedModel,
        arguments: Arguments,
        mapped: Any,
        general: EvaluateEach | None,
        ragged: Ragged | None = None,
    ) -> "LoopRoute | None":
        """The route, or None if the model has no loops, cannot be read, or is better compiled."""
        if not has_loops(model) or arguments.weights is not None or not _are_exact_as_reals(arguments.inputs):
            return None
        mapped = jax.tree.map(lambda _: False, arguments) if mapped is None else mapped
        program = ragged.program if ragged else loop_program(model.terms, arguments.inputs, mapped.inputs)
        if program is None:
            return None
        penalty = None
        if model.penalty is not None:
            if (of_penalty := loop_program(model.penalty, arguments.penalty_inputs, mapped.penalty_inputs)) is None:
                return None
            penalty = LoopObjective(of_penalty, arguments.penalty_inputs, mapped.penalty_inputs)
        route = cls(program, penalty, arguments, mapped, general, ragged.lengths if ragged else None)
        return None if general and route.is_better_compiled(model.outer) else route

    def is_better_compiled(self, size: int) -> bool:
        """Whether the work done and foreseen would pay for compiling the derivatives in `size` coordinates."""
        members = np.arange(len(self._highest))
        for part, rows in self.objective.rows(members[:1]):
            # The formulas keep every state, where forward mode keeps none, and passes only those of a few series.
            has_leaner_way = size <= policy().most_forward_in_scans or part.total.series > 1
            if has_leaner_way and rows * (1 + len(part.total.updates)) > 2 * policy().working_numbers:
                return True
        loss = self._loss(self.objective.least_work(members, size, Wanted.HESSIAN), members, size)
        return self._would_pay(loss * USUAL_EVALUATIONS * block_count())

    def __call__(self, members: np.ndarray, z: np.ndarray, extras: Extras, wanted: Wanted = Wanted.HESSIAN) -> Point:
        """Evaluate the datasets `members` at their columns of `z`, by the formulas or else by JAX's derivatives."""
        if self._general and self._would_pay(0):
            return self._general(members, z, extras)
        before, places = self.objective.work, members % len(self._highest)  # Datasets may share all their arrays.
        jet = self.objective.derivatives(members, z.T, wanted)
        self._program.account.spent += self._loss(self.objective.work - before, members, len(z))
        jet = jet._replace(value=np.where(self._is_valid[places], jet.value, np.nan))
        if self._penalty is not None:
            negated = self._penalty.derivatives(members, z.T)
            jet, extras = LoopJet(*map(np.add, jet, negated)), Extras(-negated.value, None)
        point = Point(jet.value, jet.gradient.T, jet.hessian.T, extras)
        if wanted is Wanted.ROUGH_HESSIAN:
            return point
        np.fmax.at(self._highest, places, jet.value)
        which = np.flatnonzero(lacks_derivatives(jet) & (jet.value > self._highest[places] - FAR_BELOW))
        if self._general and len(which):
            return put(point, which, self._general(members[which], *take((z, extras), which)))
        return point

    @cached_property
    def _is_valid(self) -> np.ndarray:
        """For each dataset, whether no bad index reaches the log-likelihood. Only doubtful ones are looked into."""
        terms, is_valid = self._program.terms, np.ones(len(self._highest), bool)
        doubted = np.flatnonzero(is_valid & (self.objective.doubts | self._program.derives_by_index))
        if len(doubted) and has_indices(terms.program, len(terms.spans)):
            check = Batch(compiled(Terms.has_valid_indices, terms), self._inputs, self._mapped, calls=1)
            is_valid[doubted] = check(doubted)
        return is_valid

    def _loss(self, work: int, members: np.ndarray, size: int) -> int:
        """By how much an evaluation of so much `work` is costlier than a compiled one."""
        operations = sum(rows * part.operations for part, rows in self.objective.rows(members))
        is_wide = len(members) > 1 or any(part.total.series > 1 for part, _ in self.objective.rows(members))
        return max(0, work - policy().compiled_loop_cost(operations, size, is_wide))

    def _would_pay(self, foreseen: int) -> bool:
        price = policy().loop_compiling_cost(self._program.terms.program.operations)
        return self._program.account.settled + foreseen >= price


def is_run_on_host(model: TracedModel, arguments: Arguments) -> bool:
    """Whether a model on one dataset takes a `LoopRoute`."""
    route = LoopRoute.of(model, arguments, None, None)
    return route is not None and not route.is_better_compiled(model.outer)


class OneSeries:
    """A `LoopRoute` on one dataset, as the solver's `Sloped` objective."""

    def __init__(self, route: LoopRoute, model: TracedModel) -> None:
        self._route, self._only = route, np.zeros(1, int)
        gradient, rough, hessian = (
            route.objective.least_work(self._only, model.outer, wanted) + SECANT_STEP
            for wanted in (Wanted.GRADIENT, Wanted.ROUGH_HESSIAN, Wanted.HESSIAN)
        )
        is_costly = hessian >= policy().price_of_secants * gradient and not model.is_kinked
        self.hessian_price, self.rough_price = is_costly * hessian / gradient, rough / gradient

    @classmethod
    def of(cls, model: TracedModel, arguments: Arguments, general: Evaluate) -> "OneSeries | None":
        """As `LoopRoute.of`, where `general` evaluates the one dataset."""
        route = LoopRoute.of(model, arguments, None, lambda _, *point: stack([general(*take(point, 0))]))
        return cls(route, model) if route else None

    def evaluate(self, z: Array, aux: Extras, wanted: Wanted = Wanted.HESSIAN) -> Point:
        return take(self._route(self._only, *stack([(z, aux)]), wanted), 0)

    def slope(self, z: Array, aux: Extras) -> Point:
        return self.evaluate(z, aux, Wanted.GRADIENT)._replace(hessian=np.zeros(0))

    def rough_hessian(self, z: Array, aux: Extras) -> Array:
        return self.evaluate(z, aux, Wanted.ROUGH_HESSIAN).hessian
