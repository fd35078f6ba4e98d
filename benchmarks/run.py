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


def row(name, result):
    ratio = result.peer_seconds / result.warm
    is_met = result.holds and not ratio < result.target
    against = f"{result.peer:<14} {result.peer_seconds:8.3f} {ratio:7.1f}x" if result.peer else " " * 32
    target = f"{result.target:5g}x" if result.target > 0 else " " * 6
    verdict = "met" if is_met else "MISSED"
    return f"{name:<18} {result.first:8.3f} {result.warm:8.4f}  {against} {target} {verdict:<6} {result.note}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    names = parser.parse_args().names or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {multiprocessing.cpu_count()} cores")
    print(f"{'workload':<18} {'first, s':>8} {'warm, s':>8}  {'peer':<14} {'peer, s':>8} {'ratio':>8} {'target':>6}")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(row(name, fresh.submit(WORKLOADS[name]).result()), flush=True)


if __name__ == "__main__":
    main()
