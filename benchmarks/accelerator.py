"""Test and time jaxmle on this machine's GPU: python benchmarks/accelerator.py [--quick] [NAME ...].

It runs the device tests, and then each job in a fresh process: on the GPU, by a plain jitted Newton's method on the
same GPU, and on the CPU. It stops starting jobs so as to end within ten minutes. `--quick` rehearses all this at tiny
sizes on a virtual device, and its times mean nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy import stats
from workloads_many import weibull

import jaxmle
from jaxmle.policy import using_policy

TESTS = Path(__file__).parents[1] / "tests"
TOTAL_SECONDS, TEST_SECONDS, JOB_SECONDS = 570, 180, 90
REPEATING_SECONDS, MOST_CALLS = 1.5, 10


class Job(NamedTuple):
    """A call of jaxmle, and the same likelihood for plain Newton steps. Of a batch, those take `lanes` at a time."""

    fit: Callable[[], Any]
    loglik: Callable[[Any, Any], Any]
    start: Any
    data: Any
    lanes: int | None = None


class Sizes(NamedTuple):
    """A job's size on a GPU and in a rehearsal. The CPU may take a share of it, and its time is then scaled up."""

    full: int
    quick: int
    cpu_share: float = 1.0
    target: float | None = None  # seconds on an H100, in float64 and once compiled


JOBS = {}


def job(*sizes, **named):
    return lambda make: JOBS.setdefault(make.__name__.replace("_", "-"), (make, Sizes(*sizes, **named)))[0]


def by_hand(loglik, start, data, lanes=None):
    fit = jaxmle.fit_many if lanes else jaxmle.fit
    return Job(lambda: fit(loglik, start, data), loglik, start, data, lanes)


def bernoulli(y, eta):
    return y * eta - jnp.logaddexp(0.0, eta)


def logistic(beta, d):
    return bernoulli(d["y"], d["X"] @ beta)


def logistic_rows(rng, *shape):
    X = rng.standard_normal(shape)
    X[..., 0] = 1
    return {"X": X, "y": 1.0 * (rng.logistic(size=shape[:-1]) < X.mean(-1))}


@job(2_000_000, 200, cpu_share=0.1, target=0.2)
def many_weibull(rng, count):
    """Two parameters from 50 values. The target is ten million fits a second."""
    x = rng.weibull(1.2, (count, 50))
    return by_hand(lambda z, x: weibull(jnp, *jnp.exp(z), x), np.zeros(2), x, count)


@job(100_000_000, 5000, cpu_share=0.02, target=1.0)
def rows_on_device(rng, rows):
    """A logistic regression of 20 columns, whose data are made where they are used."""

    @jax.jit
    def draw(key, other):
        X = jax.random.uniform(key, (rows, 20), np.float32, -2, 2).astype(float)
        return {"X": X, "y": 1.0 * (jax.random.logistic(other, (rows,)) < X.mean(1))}

    return by_hand(logistic, np.zeros(20), jax.block_until_ready(draw(*jax.random.split(jax.random.key(0)))))


@job(100_000, 30, cpu_share=0.05, target=2.0)
def logistic_scan(rng, count):
    """Markers on 10,000 rows, beside two covariates."""
    markers, shared = rng.integers(3, size=(count, 10_000), dtype=np.int8), logistic_rows(rng, 10_000, 3)
    table = pd.DataFrame({"y": shared["y"], "a": shared["X"][:, 1], "b": shared["X"][:, 2], "m": 1.0 * markers[0]})
    fit = lambda: jaxmle.glm("y ~ a + b + m", table, "binomial").fit_many(columns={"m": markers})
    return Job(fit, lambda z, m: bernoulli(shared["y"], shared["X"] @ z[:3] + z[3] * m), np.zeros(4), markers, 2000)


@job(100, 100)
def small(rng, rows):
    """This must stay on the host."""
    return by_hand(logistic, np.zeros(3), logistic_rows(rng, rows, 3))


@job(1_000_000, 2000)
def wide_rows(rng, rows):
    return by_hand(logistic, np.zeros(100), logistic_rows(rng, rows, 100))


@job(10_000_000, 5000, cpu_share=0.1)
def mixture(rng, rows):
    """Much arithmetic on few bytes."""
    loglik = lambda z, x: jax.nn.logsumexp(stats.t.logpdf(x[:, None], jnp.exp(z[6]), z[:3], jnp.exp(z[3:6])), 1)
    return by_hand(
        loglik, np.r_[0.1, 6.1, 11.9, 0, 0, 0, 1.5], rng.standard_t(5, rows) + 6 * rng.integers(3, size=rows)
    )


@job(4_000_000, 5000)
def glm(rng, rows):
    data, names = logistic_rows(rng, rows, 20), [f"x{k}" for k in range(19)]
    table = pd.DataFrame(data["X"][:, 1:], columns=names).assign(y=data["y"])
    return Job(lambda: jaxmle.glm(f"y ~ {' + '.join(names)}", table, "binomial").fit(), logistic, np.zeros(20), data)


def grouped(rng, count):
    """A table of 20 groups of 10 rows, and `count` linear predictors with an intercept for each group."""
    table = pd.DataFrame({"x": rng.normal(size=200), "g": np.arange(200) // 10})
    return table, 1 + 0.3 * table.x.to_numpy() + rng.normal(size=(count, 20)).repeat(10, 1)


@job(200_000, 40, cpu_share=0.25)
def many_lmm(rng, count):
    table, eta = grouped(rng, count)
    Y, x = eta + rng.normal(size=eta.shape), table.x.to_numpy()

    def loglik(z, y):
        residuals, within = (y - z[0] - z[1] * x).reshape(20, 10), jnp.exp(2 * z[2])
        between, means = within + 10 * jnp.exp(2 * z[3]), residuals.mean(1)
        squares = ((residuals - means[:, None]) ** 2).sum(1) / within + 10 * means**2 / between
        return -(squares + 9 * jnp.log(within) + jnp.log(between) + 10 * np.log(2 * np.pi)) / 2

    fit = lambda: jaxmle.lmm("~ x + (1 | g)", table).fit_many(Y, reml=False)
    return Job(fit, loglik, np.array([1, 0.3, 0, -0.3]), Y, count)


@job(50_000, 16, cpu_share=0.1)
def many_glmm(rng, count):
    table, eta = grouped(rng, count)
    Y, x = rng.poisson(np.exp(eta)), table.x.to_numpy()

    def loglik(z, y):
        """Laplace's approximation, with a fixed number of Newton steps toward each group's mode."""
        y, rates, variance = y.reshape(20, 10), jnp.exp(z[0] + z[1] * x).reshape(20, 10), jnp.exp(2 * z[2])
        count, total = y.sum(1), rates.sum(1)
        step = lambda _, u: u + (count - total * jnp.exp(u) - u / variance) / (total * jnp.exp(u) + 1 / variance)
        u = jax.lax.fori_loop(0, 8, step, jnp.log((count + 0.5) / total))
        rows = stats.poisson.logpmf(y, rates * jnp.exp(u)[:, None]).sum(1)
        return rows - (u**2 / variance + jnp.log1p(variance * total * jnp.exp(u))) / 2

    fit = lambda: jaxmle.glmm("~ x + (1 | g)", table, "poisson").fit_many(Y, quadrature=1)
    return Job(fit, loglik, np.array([1, 0.3, -0.3]), Y, 10_000)


@job(3000, 150)
def gaussian_process(rng, count):
    at = rng.uniform(size=(count, 2))
    data = {"distance": np.linalg.norm(at[:, None] - at, axis=-1), "at": at}
    data["y"] = np.linalg.cholesky(np.exp(-data["distance"] / 0.1) + 0.3 * np.eye(count)) @ rng.normal(size=count)

    def loglik(z, d):
        covariance = jnp.exp(z[0] - d["distance"] / jnp.exp(z[1])) + jnp.exp(z[2]) * jnp.eye(count)
        return stats.multivariate_normal.logpdf(d["y"], jnp.full(count, z[3]), covariance)

    return by_hand(loglik, np.r_[np.log([1, 0.1, 0.3]), 0], data)


@job(3000, 150)
def spatial_lmm(rng, count):
    """The same model as a formula."""
    plain = gaussian_process(rng, count)
    table = pd.DataFrame(plain.data["at"], columns=["a", "b"]).assign(y=plain.data["y"])
    return plain._replace(fit=lambda: jaxmle.lmm("y ~ exp(a + b | 1)", table).fit(reml=False))


def plain_newton(job):
    """The maximum by full Newton steps with JAX's derivatives. It has no line search, no errors and no verdict."""

    def climb(data):
        total = lambda z: job.loglik(z, data).sum()

        def step(state):
            z, _, steps = state
            gradient = jax.grad(total)(z)
            move = jnp.linalg.solve(-jax.hessian(total)(z), gradient)
            return z + move, abs(gradient @ move), steps + 1

        return total(jax.lax.while_loop(lambda s: (s[1] > 1e-8) & (s[2] < 30), step, (job.start, np.inf, 0))[0])

    program = jax.jit((lambda data: jax.lax.map(climb, data, batch_size=job.lanes)) if job.lanes else climb)
    return lambda: np.asarray(program(job.data))


def timed(call):
    """The last result, and the seconds of the first call and of the quickest."""
    seconds = []
    while len(seconds) < 2 or (sum(seconds) < REPEATING_SECONDS and len(seconds) < MOST_CALLS):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return result, seconds[0], min(seconds)


def measure(name, where, is_quick):
    """Print the figures of one job as lines of JSON, so that a later failure loses none. Starting JAX is not timed."""
    (make, sizes), fields = JOBS[name], {}
    if where == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif is_quick:
        sys.path.insert(0, str(TESTS))
        __import__("virtual_accelerator").install()
        fields = {"fewest_to_send": 2**12, "launch_numbers": 0, "program_cost": -1, "operation_cost": 0}
    jax.config.update("jax_enable_x64", True)
    jax.block_until_ready(jax.device_put(0.0))
    share = sizes.cpu_share if where == "cpu" and not is_quick else 1
    job = make(np.random.default_rng(0), int(share * (sizes.quick if is_quick else sizes.full)))
    with using_policy(**fields):
        fit, first, warm = timed(job.fit)
    print(json.dumps({f"{where} first": first, where: warm / share, f"{where} verified": np.mean(fit.converged)}))
    if where == "gpu":
        loglik, _, plain = timed(plain_newton(job))
        is_lower = np.any(loglik > fit.loglik + 1e-4 + 1e-9 * abs(loglik))
        agrees = np.isclose(loglik, fit.loglik, rtol=1e-9, atol=1e-4).mean()
        print(json.dumps({"plain": plain, "agree": agrees, "is_lower": bool(is_lower)}))


def run(arguments, seconds, **variables):
    """Run Python for at most so many seconds. Return its output, and why it failed if it did."""
    command, environment = [sys.executable, "-u", *map(str, arguments)], os.environ | variables
    try:
        done = subprocess.run(command, capture_output=True, timeout=max(seconds, 0), env=environment)
    except subprocess.TimeoutExpired as error:
        return (error.stdout or b"").decode(), "out of time"
    return done.stdout.decode(), done.returncode and (done.stderr.decode().splitlines() or ["failed"])[-1][:200]


def faults(figures, sizes, is_quick):
    """What is amiss in one job's figures."""
    gpu = figures.get("gpu", np.nan)
    checks = {
        "unverified fits": min(figures.get("gpu verified", 1), figures.get("cpu verified", 1)) < 1,
        "a lower maximum than plain Newton's": figures.get("is_lower"),
        "plain Newton fails too often to compare": figures.get("agree", 1) < 0.5,
        "misses its target": not is_quick and gpu > (sizes.target or np.inf),
        "slower than plain Newton": not is_quick and gpu > figures.get("plain", np.inf),
    }
    return [message for message, is_amiss in checks.items() if is_amiss]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these jobs, and no tests: {', '.join(JOBS)}")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--measure", choices=["cpu", "gpu"], help=argparse.SUPPRESS)
    options, end = parser.parse_args(), time.monotonic() + TOTAL_SECONDS
    if unknown := set(options.names) - set(JOBS):
        parser.error(f"There is no job {min(unknown)}.")
    if options.measure:
        return measure(*options.names, options.measure, options.quick)
    card = (
        "a virtual device" if options.quick else run(["-c", "import jax; print(jax.devices()[0].device_kind)"], 60)[0]
    )
    if card.strip() in ("cpu", ""):
        sys.exit("JAX finds no accelerator. --quick rehearses on a virtual one.")
    print(f"{card.strip()}, {os.cpu_count()} cores, JAX {jax.__version__}", flush=True)
    has_failed = False
    if not options.names:  # The tests start a second process, so neither may take the card's whole memory.
        device = {
            "JAXMLE_TEST_DEVICE": "virtual" if options.quick else "real",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        output, has_failed = run(["-m", "pytest", "--tb=line", TESTS / "test_accelerators.py"], TEST_SECONDS, **device)
        print(output, f"The tests: {has_failed or 'passed'}", sep="")
    columns = "gpu first", "gpu", "plain", "cpu", "target", "agree"
    print("Seconds; but `agree` is the share of fits in which plain Newton reaches the same maximum.")
    print(" " * 17, *(f"{column:>9}" for column in columns), flush=True)
    for name in options.names or JOBS:
        figures, problems = {"target": JOBS[name][1].target or np.nan}, []
        for where in ("gpu", "cpu"):
            arguments = [__file__, name, "--measure", where, *["--quick"] * options.quick]
            output, failure = run(arguments, min(JOB_SECONDS, end - time.monotonic()))
            figures |= {key: value for line in output.splitlines() for key, value in json.loads(line).items()}
            problems += [f"{where}: {failure}"] if failure else []
        problems += faults(figures, JOBS[name][1], options.quick)
        cells = (f"{figures.get(column, np.nan):9.3f}".replace("nan", "  -") for column in columns)
        print(f"{name:<17}", *cells, "; ".join(problems), flush=True)
        has_failed = has_failed or problems
    sys.exit(bool(has_failed))


if __name__ == "__main__":
    main()
