"""The runner's shortcuts serve any objective, spare exact Hessians, and leave the answer alone."""

from collections import Counter

import numpy as np
import pytest
from likelihoods import close, logistic, logistic_by_irls, logistic_data
from scipy.special import expit

import jaxmle
from jaxmle.objective.terms import SumPart
from jaxmle.running.objective import ModelObjective
from jaxmle.running.runner import Runner
from jaxmle.solver.newton import Point, new_task
from jaxmle.solver.status import INTERIOR, INVALID

DATA = logistic_data(2000, 14)
X, MAXIMUM = DATA["X"], logistic_by_irls(DATA["X"], DATA["y"])


def sampled_hessian(z, stride):
    some = X[::stride]
    return -stride * (some.T * expit(some @ z) * expit(-some @ z)) @ some


class Logistic:
    def __init__(self, y=DATA["y"]):
        self.y, self.exact = y, 0

    def evaluate(self, z, aux, stride=1):
        self.exact += stride == 1
        eta = X @ z
        return Point(self.y @ eta - np.logaddexp(0, eta).sum(), (self.y - expit(eta)) @ X, sampled_hessian(z, stride))


class Sampled(Logistic):
    def approximate(self, z, aux, is_rough):
        return self.evaluate(z, aux, stride=4)


def test_cheap_curvature_leaves_one_or_two_exact_hessians():
    plain, sampled, task = Logistic(), Sampled(), new_task(np.zeros(14), 100)
    assert Runner.of(plain).head_start(task) is None
    run = Runner.of(sampled)
    for fit in (Runner.of(plain)(task), run(run.head_start(task))):
        assert fit.outcome == INTERIOR
        close([fit.z, np.linalg.norm(fit.root, axis=1)], MAXIMUM, rtol=1e-4, atol=1e-8)
    assert sampled.exact <= 2 < plain.exact


def test_a_batch_climbs_in_turn_and_skips_negative_budgets():
    members = [Sampled(), Sampled(1 - DATA["y"]), Sampled()]
    run = Runner.in_sequence(members.__getitem__)
    fits = run(run.head_start(new_task(np.zeros((14, 3)), 0)._replace(budget=np.int32([100, 100, -1]))))
    assert list(fits.outcome) == [INTERIOR, INTERIOR, INVALID] and members[2].exact == 0
    close(fits.z.T[:2], [MAXIMUM[0], -MAXIMUM[0]], atol=1e-8)


def test_a_challenge_gives_up_below_a_known_height_and_not_above_it():
    task = new_task(np.zeros((14, 1)), 100)
    whole = Runner.of(Logistic())(task)
    lost, won = (Runner.of(Logistic()).challenge(task, whole.point.value + gap) for gap in (50, -1))
    assert lost.steps < won.steps == whole.steps and won.point.value == whole.point.value
    assert abs(lost.point.value - whole.point.value) < 1


@pytest.mark.parametrize("whole_for_newton", [2**30, 0])
@pytest.mark.parametrize("is_sound", [True, False])
def test_one_method_gives_a_handwritten_model_a_head_start(is_sound, whole_for_newton, monkeypatch, set_policy):
    """Whole or in passes. Curvature that is not even finite costs time, and nothing else."""
    calls, evaluate = Counter(), ModelObjective.evaluate

    def approximate(self, z, aux, is_rough):
        hessian = sampled_hessian(z, 4) if is_sound else np.full((14, 14), np.nan)
        return Point(*self.model.total(self.sums, SumPart.slope, z), hessian, aux)

    set_policy(whole_for_newton=whole_for_newton)
    monkeypatch.setattr(ModelObjective, "evaluate", lambda *given: calls.update(["exact"]) or evaluate(*given))
    monkeypatch.setattr(ModelObjective, "approximate", approximate, raising=False)
    fit = jaxmle.fit(logistic, np.zeros(14), DATA)
    close([fit.params, fit.stderr], MAXIMUM, rtol=1e-4, atol=1e-8)
    assert (calls["exact"] <= 2) == is_sound
