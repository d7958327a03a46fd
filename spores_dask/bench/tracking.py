"""Benchmarks as asv's series, for a user's repository and for ours.

asv runs each series in a process of its own. The first one of a benchmark measures it, and leaves the row for the
others in the folder that asv keeps for one commit.
"""

import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

from .cases import CASES, Case
from .checkouts import borrowed, check_imports, counterpart, import_paths, root_of
from .results import Row, verdict
from .runner import SIDES
from .workbench import Scenario, Workbench, failed_row, included, workbench

# Environment variables by which asv_plugin.py speaks to the suites:
CHECKOUT = "SPORES_BENCH_CHECKOUT"  # the folder of the commit that is measured
DISCOVERED = "SPORES_BENCH_DISCOVERED"  # the versions of the series, once they are discovered
# asv takes every rise for a regression. That is wrong for a speed-up, and stock Dask's time is not ours to answer for.
NOT_GATED = r".*\.track_(speedup|both_sides)"
NOT_MEASURED = math.nan  # asv shows it as "n/a"


class _Series(NamedTuple):
    title: str
    unit: str
    read: Callable[..., Any]  # of a row, and of the parameters
    sides: bool = False  # is the side a parameter?


def _time(row: Row, side: str = "optimized") -> Any:
    """The samples in the form of asv's own timings, so that it keeps their spread."""
    return {"samples": row[side]["seconds"], "number": 1} if "seconds" in row[side] else NOT_MEASURED


def _speedup(row: Row) -> float:
    return float(f"{row['speedup']:.3g}") if row["speedup"] else NOT_MEASURED


def _count(field: str) -> Callable[[Row], float]:
    return lambda row: row["optimized"][field]


_TIMES = {
    "both_sides": _Series("time beside stock Dask's", "seconds", _time, sides=True),
    "speedup": _Series("speed-up over stock Dask", "times", _speedup),
    "time": _Series("time", "seconds", _time),
}
_WORK = {
    "tasks": _Series("tasks", "tasks", _count("tasks")),
    "passes": _Series("passes over the data", "passes", _count("passes")),
    "predicted_cost": _Series("predicted cost", "seconds", _count("predicted")),
    "steps_left": _Series("steps left to Dask", "steps", lambda row: len(row["optimized"]["left"])),
    "bytes_moved": _Series("bytes moved", "bytes", _count("bytes_moved")),
    "peak_memory": _Series("peak memory", "bytes", _count("peak_memory")),
}


def with_environment(scenario: Scenario) -> Scenario:
    """The scenario with the choices of the `SPORES_BENCH_` variables, which is how asv's user can give any."""
    given = {name: os.environ.get(f"SPORES_BENCH_{name.upper()}") for name in ("size", "data", "scheduler")}
    scenario = scenario._replace(**{name: value for name, value in given.items() if value})  # type: ignore[arg-type]
    if rank := os.environ.get("SPORES_BENCH_RANK"):
        if not rank.isdecimal() or not int(rank):
            raise ValueError(f"SPORES_BENCH_RANK must be a whole number above 0, not {rank!r}")
        scenario = scenario._replace(rank=int(rank))
    files = filter(None, os.environ.get("SPORES_BENCH_INCLUDE", "").split(os.pathsep))
    scenario = scenario._replace(include=[*scenario.include, *files])
    scenario._replace(data=None).check()
    return scenario


def suffix(scenario: Scenario, usual: Scenario) -> str:
    """What the name of a series ends in, where the variables have changed its scenario. So the results of one commit at
    two sizes stand side by side."""
    parts = []
    if scenario.data != usual.data:
        parts.append(f"{Path(str(scenario.data)).name}_{digest(scenario.data)[:6]}")
    if scenario.size != usual.size:
        parts.append(scenario.size)
    if scenario.rank != usual.rank:
        parts.append(f"rank_{scenario.rank}")
    if scenario.scheduler != usual.scheduler:
        parts.append(
            f"cluster_{digest(scenario.scheduler)[:6]}" if scenario.target == "a cluster" else scenario.scheduler
        )
    return _identifier("_at_" + "_".join(parts)) if parts else ""


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def suites(package: Path, usual: Scenario, names: Sequence[str] = ()) -> dict[str, type]:
    """A class of series for each benchmark that is named, or else that the scenario's files add.

    `package` is the folder of asv's suites. The scenario's paths start beside it.
    """
    chosen = with_environment(usual)
    tracker = _Tracker(chosen, package.resolve())
    cases = [case for case in CASES.values() if case.name in names or case.suite in names] if names else included()
    check_series_names(cases)
    versions = dict.fromkeys(CASES, "") if DISCOVERED in os.environ else tracker.versions(cases)
    ending = suffix(chosen, usual)
    return {f"Suite{n}": _suite(tracker, case, versions[case.name], ending) for n, case in enumerate(cases)}


def check_series_names(cases: Sequence[Case]) -> None:
    """Raises if two benchmarks would share their series."""
    owners: dict[str, str] = {}
    for case in cases:
        if (owner := owners.setdefault(_identifier(case.name), case.name)) != case.name:
            raise ValueError(f"asv would call both {owner!r} and {case.name!r} {_identifier(owner)}. Rename one.")


def checked(row: Row) -> Row:
    """The row, unless it has to fail its series."""
    if "failed" in row:
        raise RuntimeError(f"{row['name']}: {row['failed']}")
    if not row["agrees"]:
        raise AssertionError(f"{row['name']}: {verdict(row)}")
    return row


def remembered(name: str, measure: Callable[[], Row]) -> Row:
    """A row that is measured once for all the series that share a `setup_cache`, in whose folder they run."""
    path = Path(f"{digest(name)}.json").absolute()
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


class _Tracker:
    """Measures the benchmarks of the commit that asv has checked out, or else those of the working tree."""

    def __init__(self, scenario: Scenario, package: Path) -> None:
        self.package, folder = package, package.parent
        self.scenario, self.folder, self.trees = scenario.anchored(folder), folder, None
        if checkout := os.environ.get(CHECKOUT):
            self.trees = root, tree = root_of(folder), Path(checkout).resolve()
            self.scenario = self.scenario._replace(
                include=[str(borrowed(file, root, tree)) for file in self.scenario.include]
            )
            self.folder = counterpart(folder, root, tree)
            self.folder.mkdir(parents=True, exist_ok=True)
        elif self.scenario.include:
            sys.path[:0] = import_paths(root_of(folder), root_of(folder))
        with chdir(self.folder):
            self.scenario.register()

    def versions(self, cases: Sequence[Case]) -> dict[str, str]:
        with chdir(self.folder), workbench(self.scenario) as bench:
            return {case.name: _version(bench, case) for case in cases}

    def row(self, case: Case) -> Row:
        with chdir(self.folder), workbench(self.scenario) as bench:
            version = _version(bench, case)
            if version != _UNKNOWN and version not in os.environ.get(DISCOVERED, version).split():
                return {"unlike": True}
            row = bench.row(case)
        try:
            if self.trees:
                check_imports(*self.trees, allowed=self.package)  # asv's suites are the same for all commits
        except ImportError as error:
            return failed_row(case.name, case.suite, error)
        return row


_UNKNOWN = "unknown"


def _version(bench: Workbench, case: Case) -> str:
    """asv joins results only if their versions are equal. It tells machines apart itself."""
    conditions = bench.conditions()
    try:
        data = bench.data_of(case)
    except Exception:  # the benchmark's series will fail with this error, and the others are still found
        return _UNKNOWN
    return digest(case.name, data, conditions["target"], conditions["workers"], conditions["threads"])


def _suite(tracker: _Tracker, case: Case, version: str, ending: str) -> type:
    def setup_cache(self: Any) -> None:
        """Makes asv keep a folder for the rows."""

    def method(key: str, series: _Series) -> Callable[..., Any]:
        def track(self: Any, *parameters: str) -> Any:
            row = remembered(case.name, lambda: tracker.row(case))
            if "unlike" in row:
                print("This commit has other operands than the series, and is left out.")
                return NOT_MEASURED
            return series.read(checked(row), *parameters)

        # The site has a section for each first part of a name, in alphabetical order. So it opens on the times.
        group = _identifier(case.name if key in _TIMES else f"work_of_{case.name}")
        vars(track).update(
            benchmark_name=f"{group}.track_{key}{ending}",
            pretty_name=series.title + ending.replace("_", " "),
            pretty_source=f"# {_identifier(case.name)}: {series.title}",
            unit=series.unit,
            params=[list(SIDES)] if series.sides else [],
            param_names=["side"] if series.sides else [],
        )
        return track

    vars(setup_cache)["pretty_source"] = ""
    methods = {f"track_{key}": method(key, series) for key, series in (_TIMES | _WORK).items()}
    return type("Suite", (), {"version": version, "setup_cache": setup_cache, **methods})


def _identifier(text: str) -> str:
    """asv makes file names and HTML of a series' name."""
    return re.sub(r"\W", "_", text)
