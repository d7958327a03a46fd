"""Time textbook expressions and whole fits, on stock Dask and optimized."""

import argparse
import datetime
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

from dask.system import CPU_COUNT
from tqdm import tqdm

from ..atomic import check_outputs
from ..bench import scaling, training
from ..bench.cases import CASES, Case
from ..bench.comparison import compare
from ..bench.data import SIZES, Operands
from ..bench.own import OperandSource, include
from ..bench.results import Run, load_run, save_run, table
from ..bench.runner import BASELINE_SECONDS, measure
from ..cluster.connections import connected
from ..config import settings
from ..io.files import find_parts
from ..plan.machine import current_machine
from . import two_dasks
from .options import add_overwrite, add_reading, add_scheduler, positive, reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    size = os.environ.get("SPORES_BENCH_SIZE", "small")
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="benchmarks, or the suites expressions, fits, scaling, custom and training (default: all but training)",
    )
    parser.add_argument("--size", default=size, help=f"of the generated data: {', '.join(SIZES)} (default: {size})")
    parser.add_argument("--data", metavar="FILE", help="use this matrix instead")
    parser.add_argument(
        "--include", metavar="PY", action="append", default=[], help="run a Python file that adds benchmarks"
    )
    parser.add_argument("--repeats", type=positive, default=5, help="timed runs of each side, in turns (default: 5)")
    parser.add_argument(
        "--baseline-limit",
        type=float,
        default=BASELINE_SECONDS,
        metavar="SECONDS",
        help="skip a baseline that is predicted to take longer (default: %(default)g)",
    )
    parser.add_argument("--default", metavar="NAME,...", help="what to run if no NAME is given")
    parser.add_argument(
        "--peers", action="store_true", help="also time scikit-learn, implicit, glum and Spark, where installed"
    )
    parser.add_argument(
        "--out", metavar="PREFIX", help="writes PREFIX.json and PREFIX.html (default: bench- and the time)"
    )
    add_overwrite(parser)
    comparing = parser.add_mutually_exclusive_group()
    comparing.add_argument(
        "--dask",
        nargs=2,
        metavar=("OLD", "NEW"),
        help="run with two versions of Dask, which pip installs for the run, or with two Pythons; say what changed",
    )
    comparing.add_argument(
        "--compare",
        nargs=2,
        metavar=("OLD", "NEW"),
        help="compare two saved runs instead; exits with 1 on a regression",
    )
    add_scheduler(parser)
    add_reading(parser, "of --data: the row, the column and the value")


def run(options: argparse.Namespace) -> int:
    if options.compare:
        old, new = map(load_run, options.compare)
        text, regressed = compare(old, new)
        print(text)
        return int(regressed)
    cases, points, trains = _selected(options)
    now = datetime.datetime.now().replace(microsecond=0)
    prefix = (options.out or f"bench-{now:%Y%m%d-%H%M%S}").removesuffix(".json").removesuffix(".html")
    if options.dask:
        return two_dasks.run(options, prefix)
    check_outputs([prefix + ".json", prefix + ".html"], [options.data, *options.include], options.overwrite)
    with connected(options.scheduler):
        data, shared = "own operands", None
        if points or trains or not all(case.source for case in cases):
            if options.data:
                shared = Operands.read(options.data, **reading(options)._asdict())
            else:
                shared = Operands.generate(SIZES[options.size])
            data = (
                f"{Path(options.data).name if options.data else options.size}, {' x '.join(map(str, shared.X.shape))}"
            )
        operands_of = lru_cache(1)(OperandSource.operands)  # benchmarks in a row may share theirs
        results: Run = {
            "date": now.isoformat(),
            "data": data,
            "target": options.scheduler if options.scheduler in ("threads", "local") else "a cluster",
            "threads": current_machine(settings()).threads,
            "versions": {
                name: version(name) for name in ("spores-dask", "dask", "distributed", "sparse", "numba", "numpy")
            },
            "complete": False,
            "rows": [],
            "scaling": [],
        }
        try:
            with tqdm(total=len(cases) + len(points), file=sys.stderr) as bar:
                for case in cases:
                    bar.set_description(case.name)
                    results["rows"].append(_row(case, shared, operands_of, options))
                    save_run(results, prefix + ".json")
                    bar.update()
                for point in points:
                    bar.set_description(f"scaling in {point[0]}")
                    results["scaling"].append(scaling.measure_point(SIZES[options.size], *point, options.repeats))
                    bar.update()
            for row in _training(shared, options) if shared and trains else ():
                results.setdefault("training", []).append(row)
            results["complete"] = True
        finally:
            _finish(results, prefix)
    return int(not all(row.get("agrees") for row in results["rows"]))


def _selected(options: argparse.Namespace) -> tuple[list[Case], list[tuple[str, float]], bool]:
    if options.size not in SIZES:
        raise ValueError(f"The size must be one of {', '.join(SIZES)}, not {options.size!r}")
    if options.data:
        find_parts(options.data)
    for path in options.include:
        include(path)
    known = dict.fromkeys([*CASES, *(case.suite for case in CASES.values()), "scaling"])
    names = options.names or (options.default.split(",") if options.default else [])
    if unknown := [name for name in names if name not in (*known, "training")]:
        raise ValueError(f"There is no benchmark {unknown[0]!r}. There are: {', '.join(known)}, training")
    if options.data and "scaling" in names:
        raise ValueError("The scaling suite generates its own data, and cannot run with --data")
    wanted = set(names or known)
    points = itertools.product(scaling.DIMENSIONS, scaling.FACTORS) if "scaling" in wanted and not options.data else ()
    return [case for case in CASES.values() if wanted & {case.name, case.suite}], list(points), "training" in wanted


def _training(operands: Operands, options: argparse.Namespace) -> Iterator[dict[str, object]]:
    """Yields the measurements of training. Scaling needs clusters of several sizes, which are ours to start only on
    this machine."""
    for name in tqdm(training.FITS, "training", file=sys.stderr):
        yield training.measure_fit(name, operands)
    if options.peers and training.has_spark():
        yield training.measure_spark(operands)
    if options.scheduler == "local" and not options.data:
        counts = [count for count in training.WORKERS if count <= CPU_COUNT]
        for kind, count in tqdm(list(itertools.product(training.SCALINGS, counts)), "workers", file=sys.stderr):
            yield training.measure_scaling(kind, count, SIZES[options.size])


def _row(
    case: Case, shared: Operands | None, operands_of: Callable[[OperandSource], object], options: argparse.Namespace
) -> dict[str, object]:
    try:
        operands = operands_of(case.source) if case.source else shared
        return measure(case, operands, options.repeats, options.baseline_limit, options.peers)
    except Exception as error:  # one benchmark must not cost the others
        cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        return {"name": case.name, "suite": case.suite, "failed": " ".join(cause.split())}


def _finish(results: Run, prefix: str) -> None:
    from ..bench.report import save_with_page

    save_with_page(results, prefix)
    print(f"{results['data']}, on {results['target']} with {results['threads']} threads\n{table(results)}")
    print(f"Saved {prefix}.json and {prefix}.html")
