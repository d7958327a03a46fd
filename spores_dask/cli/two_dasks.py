"""`spores-dask bench --dask OLD NEW`: the same benchmarks in two Pythons, one after the other."""

import argparse
import datetime
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ..atomic import check_outputs
from ..bench.comparison import changed_times, compare
from ..bench.environments import check_choice, python_for
from ..bench.results import Run, load_run
from ..bench.runner import SIDES, median_seconds

_AGES = ("old", "new")
_PASSED_ON = (
    "size",
    "data",
    "repeats",
    "baseline_limit",
    "default",
    "scheduler",
    "format",
    "delimiter",
    "decimal",
    "encoding",
    "duplicates",
)


def run(options: argparse.Namespace, prefix: str) -> int:
    if options.scheduler not in ("threads", "local"):
        raise ValueError("--dask needs --scheduler threads or local, because a running cluster has one version of Dask")
    for choice in options.dask:
        check_choice(choice)
    prefixes = [f"{prefix}-{side}" for side in _AGES]
    files = [stem + suffix for stem in prefixes for suffix in (".json", ".html")]
    check_outputs(files, [options.data, *options.include], options.overwrite)
    with tempfile.TemporaryDirectory(prefix="spores-dask-") as folder:
        pythons = []
        for side, choice in zip(_AGES, options.dask, strict=True):
            print(f"Setting up {choice}", file=sys.stderr)
            pythons.append(python_for(choice, Path(folder, side)))
        sides = list(zip(options.dask, pythons, prefixes, strict=True))
        old, new = (_run_in(*side, options.names, options) for side in sides)
        # The machine's load drifts between two runs. So a time that changed is taken again, in the other order.
        if doubtful := changed_times(old, new):
            for (choice, python, stem), results in zip(sides[::-1], (new, old), strict=True):
                _add_times(
                    results, _run_in(choice, python, tempfile.mkdtemp(dir=folder) + "/again", doubtful, options), stem
                )
    text, regressed = compare(old, new, same_answers=True)
    print(f"{new['data']}, on {new['target']} with {new['threads']} threads\n{text}\nSaved {', '.join(files)}")
    return int(regressed or not old["complete"] or not new["complete"])


def _add_times(results: Run, again: Run, prefix: str) -> None:
    from ..bench.report import save_with_page

    rows = {row["name"]: row for row in results["rows"]}
    for more in (more for more in again["rows"] if more.get("agrees")):
        row = rows[more["name"]]
        for side in (side for side in SIDES if "seconds" in row[side]):
            row[side]["seconds"] += more[side].get("seconds", [])
        row["speedup"] = row["speedup"] and median_seconds(row["baseline"]) / median_seconds(row["optimized"])
    save_with_page(results, prefix)


def _run_in(choice: str, python: str, prefix: str, names: list[str], options: argparse.Namespace) -> Run:
    # No shell reads these, and in this form no value is taken for a flag.
    flags = [f"--{name.replace('_', '-')}={arg}" for name in _PASSED_ON if (arg := getattr(options, name)) is not None]
    flags += [f"--include={path}" for path in options.include]
    flags += [f"--{name}" for name in ("peers", "overwrite") if getattr(options, name)]
    if options.header is not None:
        flags.append("--header" if options.header else "--no-header")
    if options.columns:
        flags += ["--columns", *options.columns]
    command = [python, "-P", "-m", "spores_dask", "bench", *flags, f"--out={prefix}.json", "--", *names]
    print(f"Running with {choice}", file=sys.stderr)
    began = datetime.datetime.now().replace(microsecond=0).isoformat()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        try:
            child.wait()
        except KeyboardInterrupt:  # from a terminal it has the signal too, and saves its run and stops its cluster
            with suppress(subprocess.TimeoutExpired):
                child.wait(10)
            child.terminate()
            raise
    if Path(f"{prefix}.json").exists() and (results := load_run(f"{prefix}.json"))["date"] >= began:
        if not results["complete"]:
            print(f"The run with {choice} ended early, with exit code {child.returncode}", file=sys.stderr)
        return results
    raise RuntimeError(f"The run with {choice} ended with exit code {child.returncode}, before any benchmark was done")
