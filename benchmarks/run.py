"""Time workloads beside their peers: python benchmarks/run.py [NAME ...]. With no name, all of them."""

import argparse
import importlib
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
from harness import WORKLOADS

for module in sorted(Path(__file__).parent.glob("workloads_*.py")):
    importlib.import_module(module.stem)


# The least ratios of the peer's time to ours: on the first call, and once repeated.
TARGETS = {
    "custom": (0.7, 5),
    "many-weibull": (20, 200),
    "many-gamma": (1, 5),
    "many-logistic": (8, 40),
    "many-ragged": (0.5, 2),
    "many-negbin": (12, 70),
    "large-20": (1, 3),
    "large-100": (1.3, 1.5),
    "wide-factor": (1, 1),
    "dense-reml": (0.15, 0.5),
    "lmm-million": (1.5, 3),
    "lmm-crossed": (1.5, 1.5),
    "lmm-many": (2, 5),
    "glmm-bernoulli": (0.7, 3),
    "glmm-crossed": (2, 2),
    **{f"additive-{name}": (2, 2) for name in ("small", "counts", "binary", "surfaces")},
    **dict.fromkeys(("additive-large", "additive-large-binary"), (1, 1)),
    "cox-large": (2, 2),
}


def row(name, result):
    pairs = list(
        zip((result.peer_seconds / own for own in (result.first, result.warm)), TARGETS.get(name, (0, 0)), strict=True)
    )
    ratios = "".join(f"{ratio:8.2f}x ({target:g})".ljust(17) for ratio, target in pairs)
    against = f"{result.peer:<14} {result.peer_seconds:8.3f} {ratios}" if result.peer else " " * 58
    verdict = "met" if result.holds and not any(ratio < target for ratio, target in pairs) else "MISSED"
    return f"{name:<18} {result.first:8.3f} {result.warm:8.4f}  {against} {verdict:<6} {result.note}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    names = parser.parse_args().names or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {multiprocessing.cpu_count()} cores")
    print(f"{'workload':<18} {'first, s':>8} {'warm, s':>8}  {'peer':<14} {'peer, s':>8}    ratios (targets)")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(row(name, fresh.submit(WORKLOADS[name]).result()), flush=True)


if __name__ == "__main__":
    main()
