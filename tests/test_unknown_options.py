"""No public function or method swallows a keyword or a value that it does not know."""

import inspect
from contextlib import suppress
from functools import cache

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm

import jaxmle
from jaxmle import families, plots
from jaxmle.families.form import RegressionForm
from jaxmle.regression.specification import Specification

matplotlib.use("agg")

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.normal(size=60), "g": np.arange(60) // 5, "t": np.arange(60) % 5, "v": 0.5})
DATA["a"], DATA["y"] = np.tile(list("pqr"), 20), np.exp(RNG.normal(size=12)[DATA["g"]] + RNG.normal(size=60) / 2)
Y, INIT = DATA["y"].to_numpy(), {"mu": 0.0, "sigma": jaxmle.positive(1.0)}


def normal(p, y):
    return norm.logpdf(y, p["mu"], p["sigma"])


OBJECTS = {
    "fit": lambda: jaxmle.fit(normal, INIT, Y),
    "fits": lambda: jaxmle.fit_many(normal, INIT, Y.reshape(2, 30)),
    "replicates": lambda: made("lmm").bootstrap(4, 0),
    "distribution": lambda: jaxmle.distribution("lognormal", Y),
    "distribution's fit": lambda: made("distribution").fit(),
    "model": lambda: jaxmle.lmm("y ~ x + a + (1 | g)", DATA),
    "lmm": lambda: made("model").fit(),
    "meta": lambda: jaxmle.lmm("y ~ x + a + (1 | g)", DATA, known_variance="v").fit(),
    "glmm": lambda: jaxmle.glmm("y ~ x + a + (1 | g)", DATA, "weibull").fit(),
    "predictor": lambda: jaxmle.fit(lambda p, d: normal(p, d["y"]), INIT | {"mu": jaxmle.predictor("~ x + a")}, DATA),
    "many": lambda: made("model").fit_many(Y[None]),
    "means": lambda: made("lmm").means("a"),
    "family": lambda: families.Normal(0.0, 1.0),
}
# Sound values for the arguments that have no default.
ARGUMENTS = {"function": lambda p: 1.0, "n": 20, "hypotheses": [0, 1, 0, 0], "variable": "x", "control": "p"}
ARGUMENTS |= {"p": 0.5, "x": np.array([1.0, 2.0]), "time": 1.0, "Y": Y[None], "lower": 0.0, "upper": 1.0}
ARGUMENTS |= {"key": jax.random.key(0), "name": "mu", "column": "g", "params": {}, "weights": [1, -1, 0]}
# Constructors and steps that results and models share with the rest of the package.
PLUMBING = {"of", "rebuild", "caveats", "on_variant", *vars(Specification), *vars(RegressionForm)}
CALLS = {
    jaxmle.fit: {"loglik": normal, "init": INIT, "data": Y},
    jaxmle.fit_many: {"loglik": normal, "init": INIT, "data": Y[None]},
    jaxmle.maximize: {"loglik": normal, "init": INIT, "data": Y},
    jaxmle.distribution: {"family": "normal", "x": Y},
    jaxmle.lmm: {"formula": "y ~ x", "data": DATA},
    jaxmle.glm: {"formula": "y ~ x", "data": DATA},
    jaxmle.glmm: {"formula": "y ~ (1 | g)", "data": DATA},
}


@cache
def made(name):
    return OBJECTS[name]()


def swallowed(function, arguments):
    """The options for which a word that means nothing is not refused. `unknown` is no option at all."""
    found = []
    for name in ["unknown", *inspect.signature(function).parameters.keys() - {"ax", "path"}]:
        with suppress(TypeError, ValueError, AttributeError):
            function(**arguments | {name: "nonsense"})
            found.append(f"{function.__name__}({name})")
    return found


def required(function, values):
    options = inspect.signature(function).parameters.values()
    return {p.name: values[p.name] for p in options if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}


@pytest.mark.parametrize("name", OBJECTS)
def test_methods(name, tmp_path):
    subject, values = made(name), ARGUMENTS | {"path": tmp_path / "fit.zip"}
    names = [key for key in dir(subject) if key[0] != "_" and inspect.isroutine(inspect.getattr_static(subject, key))]
    methods = [getattr(subject, key) for key in names if callable(getattr(type(subject), key, None))]
    public = [method for method in methods if method.__name__ not in PLUMBING]
    assert public
    assert not [fault for method in public for fault in swallowed(method, required(method, values))]


def test_functions(tmp_path):
    made("lmm").save(path := tmp_path / "fit.zip")
    assert not swallowed(jaxmle.load, {"path": path})
    assert not [fault for function, arguments in CALLS.items() for fault in swallowed(function, arguments)]
    fits = made("fit"), made("fit")
    assert not swallowed(lambda names=None: jaxmle.compare(*fits, names=names), {})
    for module in (jaxmle, families, plots):
        for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
            takes_any = inspect.getfullargspec(function).varkw is not None
            assert function in (*CALLS, jaxmle.load) or not takes_any, function.__name__


@pytest.mark.parametrize("name", plots.__all__)
def test_plots(name):
    function = getattr(plots, name)
    fit = made({"density": "distribution's fit", "forest": "meta", "survival": "glmm"}.get(name, "lmm"))
    arguments = required(function, {"fit": fit, "found": made("means"), "name": "x", "x": "x", "y": "Intercept"})
    arguments |= {"autocorrelation": {"time": DATA["t"]}, "variogram": {"places": DATA["t"]}}.get(name, {})
    assert not swallowed(function, arguments)
    matplotlib.pyplot.close("all")
