"""Time textbook expressions and whole fits, on stock Dask and optimized."""

import argparse
import datetime
import itertools
import os
import re
import sys
from collections.abc import Iterator

from dask.system import CPU_COUNT
from dask.utils import format_time
from tqdm import tqdm

from ..atomic import check_outputs
from ..bench import scaling, training
from ..bench.cases import CASES
from ..bench.comparison import MEASURES, THRESHOLDS
from ..bench.data import SIZES, Operands
from ..bench.results import Row, Run, conditions, result_line, save_run, table
from ..bench.runner import BASELINE_SECONDS, REPEATS
from ..bench.turns import TIME_LIMIT
from ..bench.workbench import Scenario, select, workbench
from ..io.files import ReadOptions
from . import bench_gate, bench_init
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
    parser.add_argument(
        "--repeats", type=positive, help=f"timed runs of each side (default: {REPEATS}, or more if they are quick)"
    )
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
        "--out",
        metavar="PREFIX",
        help="writes PREFIX.json and PREFIX.html (default: bench- and the time); a comparison writes PREFIX.md",
    )
    add_overwrite(parser)
    comparing = parser.add_mutually_exclusive_group()
    comparing.add_argument(
        "--init", action="store_true", help="set asv up to track the included benchmarks over this repository's commits"
    )
    comparing.add_argument(
        "--against", metavar="REF", help="compare the working tree with a git revision; exits with 1 on a regression"
    )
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
    gate = parser.add_argument_group("the gate", "for --against, --dask and --compare")
    usual = ", ".join(f"{name}={share:.0%}%" for name, share in THRESHOLDS.items() if name != "answer")
    gate.add_argument(
        "--threshold",
        metavar="MEASURE=N%",
        action="append",
        default=[],
        help=f"how much a measure may grow, or the answer change (default: {usual})",
    )
    gate.add_argument(
        "--accept",
        metavar="NAME[:MEASURE]",
        action="append",
        default=[],
        help=f"let a benchmark's change pass; NAME may be *, and MEASURE is one of {', '.join(MEASURES)}",
    )
    gate.add_argument(
        "--time-limit",
        type=positive,
        default=TIME_LIMIT,
        metavar="SECONDS",
        help="how long to go on timing a benchmark that is undecided (default: %(default)g)",
    )
    add_scheduler(parser)
    add_reading(parser, "of --data: the row, the column and the value")


def run(options: argparse.Namespace) -> int:
    given = options.out and re.sub(r"\.(json|html|md)$", "", options.out)
    if options.compare:
        return bench_gate.saved_runs(options, given)
    scenario, names = scenario_of(options), options.names or (options.default.split(",") if options.default else [])
    scenario.check()
    prefix = given or f"bench-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    if options.against:
        return bench_gate.against(options, scenario, names, given)
    if options.dask:
        return bench_gate.two_dasks(options, scenario, names, prefix)
    if options.threshold or options.accept:
        raise ValueError("--threshold and --accept apply to a comparison. Give --against, --dask or --compare.")
    if options.init:
        bench_init.run(scenario, names, options.overwrite)
        return 0
    check_outputs([prefix + ".json", prefix + ".html"], [scenario.data, *scenario.include], options.overwrite)
    return _measure(scenario, names, prefix)


def scenario_of(options: argparse.Namespace) -> Scenario:
    """Each field of a scenario is the option of its name."""
    fields = {name: getattr(options, name) for name in Scenario._fields if name in options}
    read = {key: value for key, value in reading(options)._asdict().items() if value != getattr(ReadOptions(), key)}
    return Scenario(**fields, reading=read)


def _measure(scenario: Scenario, names: list[str], prefix: str) -> int:
    scenario.register()
    if scenario.data and "scaling" in names:
        raise ValueError("The scaling suite generates its own data, and cannot run with --data")
    cases, points = select(names or list(CASES), others=("scaling", "training")), []
    if "scaling" in names or not (names or scenario.data):
        points = list(itertools.product(scaling.DIMENSIONS, scaling.FACTORS))
    with workbench(scenario) as bench:
        results = bench.new_run(bool(points) or "training" in names or not all(case.source for case in cases))
        try:
            # The bar shows only on a terminal.
            with tqdm(total=len(cases) + len(points), file=sys.stderr, disable=None, leave=False) as bar:
                for case in cases:
                    bar.set_description(case.name)
                    results["rows"].append(row := bench.row(case))
                    save_run(results, prefix + ".json")
                    _log(result_line(row))
                    bar.update()
                for dimension, factor in points:
                    bar.set_description(f"scaling in {dimension}")
                    point = scaling.measure_point(scenario.dimensions, dimension, factor, scenario.repeats or REPEATS)
                    results["scaling"].append(point)
                    _log(f"scaling, {factor} times the {dimension}: {format_time(point['seconds'])}")
                    bar.update()
            for row in _training(bench.shared, scenario) if "training" in names else ():
                results.setdefault("training", []).append(row)
                _log(f"training, {row['name']}: {format_time(row['seconds'])} an iteration")
            results["complete"] = True
        finally:
            _finish(results, prefix)
    return int(not all(row.get("agrees") for row in results["rows"]))


def _log(line: str) -> None:
    tqdm.write(line, sys.stderr)


def _training(operands: Operands, scenario: Scenario) -> Iterator[Row]:
    """Yields the measurements of training. Scaling needs clusters of several sizes, which are ours to start only on
    this machine."""
    for name in training.FITS:
        yield training.measure_fit(name, operands)
    if scenario.peers and training.has_spark():
        yield training.measure_spark(operands)
    if scenario.scheduler == "local" and not scenario.data:
        counts = [count for count in training.WORKERS if count <= CPU_COUNT]
        for kind, count in itertools.product(training.SCALINGS, counts):
            yield training.measure_scaling(kind, count, scenario.dimensions)


def _finish(results: Run, prefix: str) -> None:
    from ..bench.report import save_with_page

    save_with_page(results, prefix)
    print(f"{conditions(results)}\n{table(results)}")
    print(f"Saved {prefix}.json and {prefix}.html")
