"""A regression's objective for a batch of responses, and how that is handed to the runner."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.batched.responses import evaluator_of
from jaxmle.policy import policy
from jaxmle.regression.linear.gaussian import LinearLoglik
from jaxmle.running.runner import Runner, evaluate_tree
from jaxmle.running.slabs import padded
from jaxmle.solver.climbing import climb_each


class Objectives(NamedTuple):
    """The objectives of several responses, stored as one pytree in which some arrays have a row per response."""

    objective: Any
    per_response: list[np.ndarray]  # those of its leaves that have a row for each response
    numbers: int  # in the widest array of one evaluation
    can_be_traced: bool = True
    suits_compiler: bool = False  # whether compiling a whole evaluation can speed up the fit of one response
    is_small: bool = True  # a large objective is traced only for an accelerator

    @property
    def mapped(self) -> Any:
        """The same tree, with True for the leaves that have a row for each response."""
        return jax.tree.map(lambda leaf: any(leaf is array for array in self.per_response), self.objective)

    def member(self, which: int) -> Any:
        """The objective of one response."""
        return jax.tree.map(lambda leaf, has_rows: leaf[which] if has_rows else leaf, self.objective, self.mapped)

    def runner(self, capacity: int, device: Any = None) -> Runner:
        """Make the runner that climbs up to `capacity` responses. Blocks of one capacity share compiled programs."""
        saving = self.suits_compiler * policy().regression_saving(self.numbers)
        if capacity == 1 and not policy().traces(1):  # One fit need not wait for JAX to look for an accelerator.
            return Runner.in_sequence(self.member, saving, device)
        can_be_traced = self.can_be_traced and (self.is_small or policy().is_accelerated())
        is_on_host = capacity > 1 and (policy().traces(capacity) or not can_be_traced)
        is_on_host = is_on_host and not (can_be_traced and policy().is_accelerated())
        each = evaluator_of(self.objective, self.per_response) if is_on_host else None
        # A linear model so small that a compiled loop vectorizes it still goes there, once repeats have paid for that.
        is_linear = can_be_traced and isinstance(self.objective, LinearLoglik)
        if each and not (is_linear and policy().loop_lanes(self.numbers) > 1):
            return Runner(block=partial(climb_each, each))
        if not policy().traces(capacity):
            return Runner.in_sequence(self.member, saving, device)
        if not can_be_traced:
            return Runner.in_sequence(self.member)
        pad = lambda leaf, has_rows: padded(leaf, leaf.dtype, capacity, capacity) if has_rows else leaf
        data, lanes = jax.tree.map(pad, self.objective, self.mapped), policy().loop_lanes(self.numbers)
        return Runner.of_block(evaluate_tree, data, self.mapped, lanes, device, each)
