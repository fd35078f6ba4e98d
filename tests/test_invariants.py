"""Random combinations of a formula model's features, each under what must leave its fit as it is.

Those are the rows' order, a covariate's units, weights in place of repeated rows, and a batch in place of one fit.
"""

import numpy as np
import pandas as pd
import pytest
from fit_kinds import table

import jaxmle

SEEDS = range(24)
# The response, and what else each family may take.
FAMILIES = {
    "gaussian": ("y", [{"dispersion": "~ arm"}, {"var_weights": "v"}]),
    "student_t": ("y", [{"dispersion": "~ arm"}]),
    "poisson": ("count", [{"zero_inflation": "~ 1"}, {"hurdle": "~ arm"}]),
    "negative_binomial": ("count", [{"dispersion": "~ arm"}, {"hurdle": "~ 1"}]),
    "binomial": ("hits", [{"link": "probit"}, {"link": "cloglog"}]),
    "gamma": ("amount", [{"dispersion": "~ arm"}, {"var_weights": "v"}]),
    "weibull": ("amount", [{"dispersion": "~ arm"}]),
    "ordinal": ("grade", [{"link": "probit"}]),
    "lmm": ("y", [{"dispersion": "~ arm"}, {"var_weights": "v"}, {"residual": "ar1(t | g)"}, {"known_variance": "v"}]),
}
FIXED = ["x", "x + arm", "x * arm", "x + C(t)", "x + arm + offset(v / 4)", "x + poly(v, 2)"]
RANDOM = ["", "", "(1 | g)", "(x | g)", "(x || g)", "(1 | g) + (1 | h)", "ar1(t | h)"]


def combination(seed):
    """A function that fits the model to a table in which x has some `unit`; and its response."""
    rng = np.random.default_rng(seed)
    pick = lambda choices: choices[rng.integers(len(choices))]
    family, random = pick([*FAMILIES, "lmm", "lmm"]), pick(RANDOM)
    response, extras = FAMILIES[family]
    formula = " + ".join(filter(None, [f"{response} ~ {pick(FIXED)}", random]))
    options = pick([{}, *extras]) | ({"trials": "tries"} if family == "binomial" else {})
    reml, choice = bool(rng.random() < 0.3), pick(["none", "none", "fix", "penalty", "starts"])

    def fit(frame, Y=None, unit=1.0, **more):
        builder = jaxmle.lmm if family == "lmm" else jaxmle.glmm if random else jaxmle.glm
        model = builder(formula, frame.assign(x=frame["x"] / unit), *[family] * (family != "lmm"), **options, **more)
        given = {
            "none": {},
            "fix": {"fix": {"x": 0.4 * unit}},
            "penalty": {"penalty": lambda p: 5 * (p["x"] / unit) ** 2},
            "starts": {"starts": [{"x": -unit}]},
        }[choice] | {"reml": reml and choice != "penalty"}
        return model.fit(**given) if Y is None else model.fit_many(Y, **given)

    return fit, response, family == "lmm", reml and choice not in ("fix", "penalty")


def same(fit, expected, unit=1.0, shift=0.0):
    assert fit.status == expected.status
    np.testing.assert_allclose(fit.loglik - shift, expected.loglik, rtol=0, atol=1e-4)
    ours, theirs = (each.table().loc["x", ["estimate", "stderr"]] for each in (fit, expected))
    np.testing.assert_allclose(ours / unit, theirs, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model(seed):
    (fit, response, is_linear, integrates_x), frame = combination(seed), table(seed)
    expected = fit(frame)
    same(fit(frame.sample(frac=1, random_state=seed)), expected)
    same(fit(frame, unit=1e4), expected, 1e4, np.log(1e4) * integrates_x * expected.coef.index.str.contains("x").sum())
    fits = fit(frame, np.array([frame[response][::-1], frame[response]], float))
    same(fits[1], expected)
    if not is_linear:
        repeated = frame.loc[frame.index.repeat(frame["w"])].pipe(pd.DataFrame.reset_index, drop=True)
        weighted, plain = fit(frame, freq_weights="w"), fit(repeated)
        same(weighted, plain, shift=(weighted.loglik - plain.loglik) * ("poly" in repr(plain) and plain.reml))
