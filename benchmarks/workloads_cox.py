"""Cox regression. The peer is R's `coxph`, where `Rscript` is on the path."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Result, agree, timed, workload

COXPH = """
library(survival)
d <- as.data.frame(matrix(readBin("{path}", "double", {size}), ncol = length(names <- c({names})), byrow = TRUE))
names(d) <- names
cat(system.time(fit <- coxph({formula}, d))[["elapsed"]], coef(fit))
"""


def survival_data(rows, columns, groups=1):
    """Continuous times, of which a third are censored, with an entry before each and a frailty for each group."""
    rng = np.random.default_rng(0)
    X, g = rng.normal(size=(rows, columns)), rng.integers(groups, size=rows)
    event = rng.exponential(np.exp(-X @ np.linspace(-0.3, 0.3, columns) - rng.normal(0, 0.5, groups)[g]))
    time = 1e-3 + np.minimum(event, censoring := rng.exponential(2, rows))
    frame = pd.DataFrame(X).add_prefix("x").assign(time=time, event=1.0 * (event < censoring), g=g)
    return frame.assign(entry=0.99 * time * rng.random(rows)), " + ".join(frame.columns[:columns])


def beside_coxph(response):
    import jaxmle

    frame, terms = survival_data(1_000_000, 20)
    formula = f"{response} ~ {terms}"
    table, first, warm = timed(lambda: jaxmle.glm(formula, frame, "cox").fit().table(), 1)
    if not (rscript := shutil.which("Rscript")):
        return Result(first, warm)
    with tempfile.TemporaryDirectory() as folder:
        frame.to_numpy(float).tofile(path := Path(folder, "rows"))
        names = ", ".join(f'"{name}"' for name in frame)
        script = COXPH.format(path=path.as_posix(), size=frame.size, names=names, formula=formula)
        printed = subprocess.run([rscript, "-"], input=script, capture_output=True, text=True, check=True).stdout
    seconds, *coefficients = map(float, printed.split())
    agree(table["estimate"], coefficients, table["stderr"])
    return Result(first, warm, "coxph", seconds)


@workload
def cox_large():
    """A Cox model of 1,000,000 rows and 20 columns."""
    return beside_coxph("Surv(time, event)")


@workload
def cox_late_entry():
    """The same with a different time of entry for each row."""
    return beside_coxph("Surv(entry, time, event)")


@workload
def cox_frailty():
    """A Cox model of 10,000 rows and 3 columns, with frailties for 100 groups."""
    import jaxmle

    frame, terms = survival_data(10_000, 3, 100)
    _, first, warm = timed(lambda: jaxmle.glmm(f"Surv(time, event) ~ {terms} + (1 | g)", frame, "cox").fit(), 1)
    return Result(first, warm)
