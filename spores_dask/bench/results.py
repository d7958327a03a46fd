"""A run as versioned JSON, and as tables."""

import json
import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dask.utils import format_bytes, format_time

from ..atomic import write_atomically
from .answers import differences
from .runner import SIDES, median_seconds

FORMAT, VERSION = "spores-dask benchmarks", 4
_HEADINGS = (
    "benchmark",
    "stock Dask",
    "optimized",
    "spread",
    "speed-up",
    "memory",
    "tasks",
    "passes",
    "moved",
    "results",
)
STAGE_HEADINGS = ("stage", "measured", "predicted", "measured/predicted", "formula")
STAGE_NOTE = "Times are summed over all threads, but for the last line. Stages on one line were timed as one."
_BLAME = {
    ("baseline",): "stock Dask is wrong",
    ("optimized",): "the optimizer is wrong",
    SIDES: "both are wrong",
    (): "neither is wrong on a corner",
}
Run = dict[str, Any]
Row = dict[str, Any]


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    with write_atomically(path, overwrite=True) as file:
        file.write(json.dumps({"format": FORMAT, "version": VERSION} | run, indent=1).encode())


def load_run(path: str | os.PathLike[str]) -> Run:
    try:
        run = json.loads(Path(path).read_bytes())
        if run["format"] != FORMAT:
            raise ValueError(f"its format is {run['format']!r}")
        if run["version"] <= VERSION:
            return _checked(run)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a benchmark run: {error!r}") from None
    raise ValueError(f"{path} has format version {run['version']}, which is newer than {VERSION}. Upgrade spores-dask.")


def _checked(run: Run) -> Run:
    if run["version"] < 4:
        run |= {"commit": None, "processor": None, "workers": None}
    if missing := {"data", "target", "threads", "complete", "versions", "commit", "processor", "workers"} - run.keys():
        raise KeyError(*missing)
    for row in run["rows"] if run["version"] == 1 else ():
        if "failed" not in row:  # version 1 had no third answer, and gave a row that differs a speed-up
            row |= {"wrong": None, "speedup": row["speedup"] if row["agrees"] else None}
    for row in (row for row in run["rows"] if "failed" not in row):
        if run["version"] < 3:
            row |= {"operands": None, "outline": None, "answer": None, "tolerance": None, "stages": []}
        if missing := {"suite", "operands", "outline", "answer", "tolerance", "stages"} - row.keys():
            raise KeyError(*missing)
        for seconds in (*(row[side].get("seconds", [1]) for side in SIDES), *row.get("turns", ())):
            if not 0 < min(seconds) <= max(seconds) < math.inf:
                raise ValueError(f"{row['name']} has times that are not positive")
        if row["answer"]:
            list(differences(row["answer"], row["answer"], 0, exact=True))
    table(run)  # this and `differences` read the other fields
    return run


def spread(side: dict[str, Any]) -> float:
    """Half the range of the repeats, as a share of their median."""
    return (max(side["seconds"]) - min(side["seconds"])) / 2 / median_seconds(side)


def verdict(row: dict[str, Any]) -> str:
    """Whether the sides agree, and what the third answer says of them."""
    if row["error"] is None:
        return f"not checked: {row['baseline'].get('because', 'it returns nothing').lower()}"
    found = ("agree" if row["agrees"] else "DIFFER") + " on a corner" * bool(row["baseline"].get("skipped"))
    if row["wrong"] is None:
        return f"{found}, with no third answer"
    return found if row["agrees"] else f"{found}: {_BLAME[tuple(row['wrong'])]}"


def table_rows(run: Run) -> list[tuple[str, ...]]:
    """The rows of the results, with their headings."""
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for row in run["rows"]:
        if "failed" in row:
            rows.append((row["name"], *[""] * 8, f"FAILED: {row['failed']}"))
            continue
        skipped, ran = row["baseline"].get("skipped"), [row[side] for side in SIDES if "seconds" in row[side]]
        rows.append(
            (
                row["name"],
                skipped or format_time(median_seconds(row["baseline"])),
                format_time(median_seconds(row["optimized"])),
                f"±{spread(row['optimized']):.0%}",
                times(row["speedup"]) if row["speedup"] else "-",
                " > ".join(format_bytes(side["peak_memory"]) for side in ran),
                " > ".join(str(side["tasks"]) for side in ran),
                str(row["optimized"].get("passes", "-")),
                " > ".join(format_bytes(side["bytes_moved"]) for side in ran),
                verdict(row) + "".join(f"; {name} {format_time(seconds)}" for name, seconds in row["peers"].items()),
            )
        )
    if run["target"] == "threads":  # where nothing is moved
        return [(*row[:-2], row[-1]) for row in rows]
    return rows


def result_line(row: Row) -> str:
    """A row in one line, for a log."""
    if "failed" in row:
        return f"{row['name']}: FAILED: {row['failed']}"
    baseline = row["baseline"].get("skipped") or format_time(median_seconds(row["baseline"]))
    speedup = f", {times(row['speedup'])}" if row["speedup"] else ""
    optimized = format_time(median_seconds(row["optimized"]))
    return f"{row['name']}: {baseline} > {optimized}{speedup}, {verdict(row)}"


def conditions(run: Run) -> str:
    """Where a run was made, and on what."""
    workers = f"{_count(run['workers'], 'worker')} and " if run["workers"] else ""
    processor = f" ({run['processor']})" if run["processor"] else ""
    return f"{run['data']}, on {run['target']} with {workers}{_count(run['threads'], 'thread')}{processor}"


def short_commit(run: Run) -> str | None:
    if not run["commit"]:
        return None
    commit, _, changes = run["commit"].partition("+")
    return commit[:8] + (" with changes" if changes else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def training_rows(run: Run) -> list[tuple[str, ...]]:
    """The rows of the training table, with their headings if there are any."""
    rows: list[tuple[str, ...]] = []
    for row in run.get("training", ()):
        sizes = ("-" if row[key] is None else format_bytes(row[key]) for key in ("bytes_moved", "client_memory"))
        rows.append((row["name"], str(row["threads"]), format_time(row["seconds"]), *sizes))
    return rows and [("training", "threads", "an iteration", "moved in it", "client's peak"), *rows]


def stage_rows(row: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for stage in row.get("stages", ()):
        seconds, predicted, (first, *others) = stage["seconds"], stage["predicted"], stage["formulas"] or [""]
        shown = ("-" if duration is None else format_time(duration) for duration in (seconds, predicted))
        rows.append((stage["name"], *shown, f"{seconds / predicted:.1f}" if seconds and predicted else "-", first))
        rows += [("", "", "", "", formula) for formula in others]
    return rows


def summary(run: Run) -> list[str]:
    """A sentence for each baseline. Rows that differ count in none."""
    rows, lines = [row for row in run["rows"] if row.get("agrees")], []
    if speedups := [row["speedup"] for row in rows if row["speedup"]]:
        skipped = len(rows) - len(speedups)
        note = f" Stock Dask was skipped for {skipped} more." * bool(skipped)
        lines.append(f"Speed-up over the same source on stock Dask: {spread_of(speedups)}.{note}")
    if ratios := [min(row["peers"].values()) / median_seconds(row["optimized"]) for row in rows if row["peers"]]:
        lines.append(f"Speed-up over each fit's fastest specialised library, on one machine: {spread_of(ratios)}.")
    for row in rows:
        lines += [f"  {row['name']}: {name}'s {setting}" for name, setting in row.get("peer_settings", {}).items()]
    for row in run["rows"]:
        if row.get("tolerance") and row["tolerance"] < (row["error"] or 0) < 1e300:
            lines.append(f"{row['name']}: the sides are {row['error']:.1e} apart, and may be {row['tolerance']:.0e}.")
    return lines


def spread_of(ratios: Sequence[float]) -> str:
    if len(ratios) == 1:
        return times(ratios[0])
    middle, mean = statistics.median(ratios), statistics.geometric_mean(ratios)
    return (
        f"median {times(middle)} of {len(ratios)}, from {times(min(ratios))} to {times(max(ratios))}, "
        f"geometric mean {times(mean)}"
    )


def times(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:.2g}x"


def table(run: Run) -> str:
    """A run's results as text, with the stages of a user's own benchmarks."""
    tables = table_rows(run) * bool(run["rows"] or "training" not in run), training_rows(run)
    text = "\n".join(["\n\n".join(aligned(rows) for rows in tables if rows), *summary(run)])
    staged = [row for row in run["rows"] if row["suite"] != "expressions" and row.get("stages")]
    for row in staged:
        text += f"\n\n{title(row)}\n{aligned([STAGE_HEADINGS, *stage_rows(row)])}"
    return text + f"\n{STAGE_NOTE}" * bool(staged)


def title(row: dict[str, Any]) -> str:
    return f"{row['name']}, on {row['operands']}" if row["operands"] else row["name"]


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)).rstrip() for row in rows)
