"""Time workloads beside their peers: python benchmarks/run.py [NAME ...]. With no name, all of them."""

import argparse
import importlib
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import jax
from harness import WORKLOADS

for module in sorted(Path(__file__).parent.glob("workloads_*.py")):
    importlib.import_module(module.stem)


def row(name, result):
    """One line of the report. A ratio is the peer's time over ours."""
    ratios = "".join(f"{result.peer_seconds / seconds:9.2f}x" for seconds in (result.first, result.warm))
    against = f"{result.peer:<24} {result.peer_seconds:8.3f} {ratios}" if result.peer else " " * 54
    note = result.note if result.holds else f"NOT MET: {result.note}"
    return f"{name:<22} {result.first:8.3f} {result.warm:8.4f}  {against}  {note}"


def run(name, patience):
    harness.PATIENCE = patience
    return WORKLOADS[name]()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--patience", type=float, default=harness.PATIENCE, help="seconds for which to repeat a call")
    options = parser.parse_args()
    names = options.names or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {multiprocessing.cpu_count()} cores")
    print(f"{'workload':<22} {'first, s':>8} {'warm, s':>8}  {'peer':<24} {'peer, s':>8} {'ratios':>10}")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(row(name, fresh.submit(run, name, options.patience).result()), flush=True)


if __name__ == "__main__":
    main()
