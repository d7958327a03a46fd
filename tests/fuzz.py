"""Compares many random programs with NumPy, and goes on after a failure."""

import argparse
import sys
import traceback
from collections import Counter

from spores_dask.cluster.connections import connected

from .random_expressions import check

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=10_000)
    parser.add_argument("first_seed", type=int, nargs="?", default=1000)
    parser.add_argument("--scheduler", default="threads", help="or local, for worker processes")
    parser.add_argument("--compiled", type=int, default=10, metavar="N", help="every Nth seed compiles all its stages")
    parser.add_argument("--precision", default="double", help="or input, with mostly float32 operands")
    options, ways = parser.parse_args(), Counter()
    with connected(options.scheduler):
        for seed in range(options.first_seed, options.first_seed + options.count):
            try:
                ways[check(seed, "never" if seed % options.compiled else "always", options.precision)] += 1
            except Exception:
                ways["FAILED"] += 1
                traceback.print_exc(limit=-3)
            if ways.total() % 500 == 0 or ways.total() == options.count:
                print(f"{ways.total()} programs: {dict(ways)}", flush=True)
    sys.exit(bool(ways["FAILED"]))
