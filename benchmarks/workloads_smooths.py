"""Additive models beside mgcv, which is timed if `Rscript` is on the path."""

import shutil
import subprocess
import tempfile

import numpy as np
import pandas as pd
from harness import Result, agree, megabytes, timed, workload

FOUR = "y ~ s(a) + s(b) + s(c) + s(d)"


def additive_data(rows, family):
    """A gentle wave, a steep rise, a narrow bump, and a variable that has no effect."""
    rng = np.random.default_rng(0)
    a, b, c, d = rng.random((4, rows))
    eta = np.sin(5 * a) + b**3 + 1.5 * np.exp(-60 * (c - 0.3) ** 2) - 0.5
    y = {"gaussian": rng.normal, "poisson": lambda eta: rng.poisson(np.exp(eta))}.get(
        family, lambda eta: rng.logistic(size=rows) < eta
    )(eta)
    return pd.DataFrame({"a": a, "b": b, "c": c, "d": d, "y": 1.0 * y})


def beside_mgcv(formula, rows, family="gaussian", call="gam({}, method = 'REML')", within=0.3):
    """Time the fit and the tests of its smooths on each side, and check that some predictions agree."""
    import jaxmle

    frame = additive_data(rows, family)

    def ours():
        model = jaxmle.lmm(formula, frame) if family == "gaussian" else jaxmle.glm(formula, frame, family)
        (fit := model.fit(reml=True)).smooths()
        return fit

    fit, first, warm = timed(ours, 1 if rows > 10**5 else 5)
    note, is_small = f"peak {megabytes():.0f} MB", megabytes() < 2000
    if not shutil.which("Rscript"):
        return Result(first, warm, note=note, holds=is_small)
    with tempfile.NamedTemporaryFile() as file:
        frame.to_numpy().T.tofile(file.name)
        script = f"""
            suppressMessages(library(mgcv))
            x <- setNames(as.data.frame(matrix(readBin('{file.name}', 'double', {frame.size}), {rows})), c(letters[1:4], 'y'))
            seconds <- system.time(summary(fit <- {call.format(f"{formula}, {family}, x")}))[3]
            cat(seconds, unlist(predict(fit, x[1:20, ], se.fit = TRUE)))
        """  # noqa: E501
        seconds, *theirs = map(float, subprocess.check_output(["Rscript", "-"], input=script, text=True).split())
    agree(fit.predict(frame[:20], scale="link"), theirs[:20], theirs[20:], within)
    return Result(first, warm, f"mgcv's {call[:3]}", seconds, note, is_small)


@workload
def additive_small():
    """Four thin-plate smooths on 400 rows."""
    return beside_mgcv(FOUR, 400)


@workload
def additive_counts():
    """Four smooths of 1,000 counts."""
    return beside_mgcv(FOUR, 1000, "poisson")


@workload
def additive_binary():
    """Four smooths of 5,000 binary rows."""
    return beside_mgcv(FOUR, 5000, "binomial")


@workload
def additive_surfaces():
    """A thin-plate surface and a tensor product on 1,500 rows."""
    return beside_mgcv("y ~ s(a, b) + te(c, d)", 1500)


@workload
def additive_large():
    """Four smooths on 1e6 rows. The peer rounds each variable, and builds its basis on a sample."""
    return beside_mgcv(FOUR, 10**6, call="bam({}, discrete = TRUE)", within=3)


@workload
def additive_large_binary():
    """The same on 1e6 binary rows."""
    return beside_mgcv(FOUR, 10**6, "binomial", "bam({}, discrete = TRUE)", 3)
