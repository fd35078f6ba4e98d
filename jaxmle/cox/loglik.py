"""`fit.objective` for a Cox model: the partial likelihood in plain JAX. Its derivatives are the tests' oracle."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.cox.response import risk_sets
from jaxmle.cox.risk_sets import Chains, RiskSets
from jaxmle.formula.frame import ModelFrame
from jaxmle.linalg.plan import Plan
from jaxmle.linalg.symbolic import analyse
from jaxmle.numerics.arrays import Array, pytree
from jaxmle.objective.integral import Integrand
from jaxmle.regression.effects.system import System


@pytree()
class PartialRows:
    """The log partial likelihood, in the place of a regression's log p(y | η). `plan` factorizes the frailties' H."""

    X: Array
    offset: Array
    sets: RiskSets
    chains: Chains
    plan: Plan | None

    @classmethod
    def of(cls, frame: ModelFrame, system: System | None) -> Self:
        offset = np.zeros(frame.nrows) if frame.mean.offset is None else frame.mean.offset
        left, right = _dense_pattern(system.size if system else 0)
        plan = analyse(left, right, system.size) if system else None
        return cls(frame.mean.fixed.matrix, offset, sets := risk_sets(frame), sets.adding_chains, plan)

    def at(self, z: Array) -> tuple[list[Array], None]:
        """The predictor, without any frailties."""
        return [self.X @ z + self.offset], None

    def terms(self, etas: Sequence[Array], _: None) -> Array:
        """The log partial likelihood, as `partial.py` defines it, in one term."""
        sets, chains, terms = self.sets, self.chains, self.sets.terms
        log_risks, count = etas[0] + jnp.log(sets.weights), len(sets.times)

        def carry(total: Array, link: tuple[Array, Array]) -> tuple[Array, Array]:
            return (jnp.where(link[0], jnp.logaddexp(total, link[1]), link[1]),) * 2

        joining = _log_sums(log_risks[chains.rows], chains.links, len(chains.times))
        others = _log_sums(jax.lax.scan(carry, jnp.zeros(()), (chains.continues, joining))[1], chains.times, count)
        failing = _log_sums(log_risks[sets.events], sets.event_times, count)
        log_denominators = jnp.logaddexp(others[terms.times], jnp.log(terms.shares) + failing[terms.times])
        return (sets.weights * etas[0])[sets.events].sum() - terms.weights @ log_denominators

    def integrand(self, joint: Integrand) -> Integrand:
        """What Laplace's method integrates, given the `joint` log-likelihood with the frailties."""
        assert self.plan is not None
        return FrailtyJoint(joint, self.plan)


@pytree()
class FrailtyJoint(Integrand):
    """A regression's `joint` log-likelihood where every pair of effects may interact, so JAX gives all of H."""

    joint: Integrand
    plan: Plan

    def slope(self, u: Array) -> tuple[Array, Array]:
        return self.joint.slope(u)

    def information(self, u: Array) -> Array:
        left, right = _dense_pattern(len(u))
        return -jax.jacfwd(lambda u: self.slope(u)[1])(u)[left, right] * (1 + (left != right))

    def pattern(self) -> tuple[Plan, Array]:
        return self.plan, self.joint.pattern()[1]


def _dense_pattern(size: int) -> np.ndarray:
    """The rows and columns of a diagonal, and then of the entries below it, which stand for those above too."""
    return np.hstack([np.diag_indices(size), np.tril_indices(size, -1)])


def _log_sums(logs: Array, groups: Array, count: int) -> Array:
    """The logarithm of each group's sum of exponentials. An empty group has a very low one, with no slope."""
    top = jnp.maximum(jax.ops.segment_max(jax.lax.stop_gradient(logs), groups, count), -1e300)
    total = jax.ops.segment_sum(jnp.exp(logs - top[groups]), groups, count)
    return top + jnp.log(jnp.where(total > 0, total, 1.0))
