"""A run as versioned JSON, as a table, and beside another run."""

import json
import os
import statistics
from pathlib import Path
from typing import Any

from dask.utils import format_bytes, format_time

from ..io.atomic import write_atomically
from .runner import SIDES, median_seconds

FORMAT, VERSION = "spores-dask benchmarks", 2
NOISE = 0.25  # a change of less than this share is never a regression
HEADINGS = ("benchmark", "unoptimized", "optimized", "spread", "speed-up", "memory", "tasks", "results")
_BLAME = {
    ("baseline",): "stock Dask is wrong",
    ("optimized",): "the optimizer is wrong",
    SIDES: "both are wrong",
    (): "neither is wrong on a corner",
}
Run = dict[str, Any]


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    with write_atomically(path, overwrite=True) as file:
        file.write(json.dumps({"format": FORMAT, "version": VERSION, **run}, indent=1).encode())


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
    if missing := {"data", "target", "complete"} - run.keys():
        raise KeyError(*missing)
    for row in run["rows"] if run["version"] == 1 else ():
        if "failed" not in row:  # version 1 had no third answer, and gave a row that differs a speed-up
            row |= {"wrong": None, "speedup": row["speedup"] if row["agrees"] else None}
    table_rows(run)  # which reads every field of every row
    return run


def spread(side: dict[str, Any]) -> float:
    """Half the range of the repeats, as a share of their median."""
    return (max(side["seconds"]) - min(side["seconds"])) / 2 / median_seconds(side)


def verdict(row: dict[str, Any]) -> str:
    """Whether the sides agree, and what the third answer says of them."""
    found = ("agree" if row["agrees"] else "DIFFER") + " on a corner" * bool(row["baseline"].get("skipped"))
    if row["wrong"] is None:
        return f"{found}, with no third answer"
    return found if row["agrees"] else f"{found}: {_BLAME[tuple(row['wrong'])]}"


def table_rows(run: Run) -> list[tuple[str, ...]]:
    rows = []
    for row in run["rows"]:
        if "failed" in row:
            rows.append((row["name"], *[""] * 6, f"FAILED: {row['failed']}"))
            continue
        skipped, ran = row["baseline"].get("skipped"), [row[side] for side in SIDES if "seconds" in row[side]]
        rows.append(
            (
                row["name"],
                skipped or format_time(median_seconds(row["baseline"])),
                format_time(median_seconds(row["optimized"])),
                f"±{spread(row['optimized']):.0%}",
                f"{row['speedup']:.1f}x" if row["speedup"] else "-",
                " > ".join(format_bytes(side["peak_memory"]) for side in ran),
                " > ".join(str(side["tasks"]) for side in ran),
                verdict(row) + "".join(f"; {name} {format_time(seconds)}" for name, seconds in row["peers"].items()),
            )
        )
    return rows


def training_rows(run: Run) -> list[tuple[str, ...]]:
    """With their headings, if there are any."""
    rows: list[tuple[str, ...]] = []
    for row in run.get("training", ()):
        sizes = ("-" if row[key] is None else format_bytes(row[key]) for key in ("bytes_moved", "client_memory"))
        rows.append((row["name"], str(row["threads"]), format_time(row["seconds"]), *sizes))
    return rows and [("training", "threads", "an iteration", "moved in it", "client's peak"), *rows]


def table(run: Run) -> str:
    tables = [HEADINGS, *table_rows(run)] * bool(run["rows"] or "training" not in run), training_rows(run)
    text = "\n\n".join(_aligned(rows) for rows in tables if rows)
    speedups = [row["speedup"] for row in run["rows"] if row.get("speedup")]
    return text + (f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(speedups):.1f}x" if speedups else "")


def compare(old: Run, new: Run) -> tuple[str, bool]:
    """A table, and whether anything broke or got slower beyond the noise: by a quarter, and in every repeat."""
    if (old["data"], old["target"]) != (new["data"], new["target"]):
        raise ValueError(
            f"The runs differ: one is {old['data']} on {old['target']}, the other {new['data']} on {new['target']}"
        )
    before = {row["name"]: row for row in old["rows"] if "failed" not in row}
    lines = [("benchmark", "before", "after", "ratio", "verdict")]
    for row in (row for row in new["rows"] if row["name"] in before):
        if not row.get("agrees"):
            lines.append((row["name"], "", "", "", "REGRESSION: failed or wrong"))
            continue
        if not before[row["name"]]["agrees"]:
            lines.append((row["name"], "", "", "", "differed before"))
            continue
        a, b = before[row["name"]]["optimized"], row["optimized"]
        ratio = median_seconds(b) / median_seconds(a)
        slower = ratio > 1 + NOISE and min(b["seconds"]) > max(a["seconds"])
        faster = 1 / ratio > 1 + NOISE and max(b["seconds"]) < min(a["seconds"])
        outcome = "REGRESSION" if slower else "faster" if faster else "within the noise"
        lines.append(
            (
                row["name"],
                format_time(median_seconds(a)),
                format_time(median_seconds(b)),
                f"{ratio:.2f}",
                outcome,
            )
        )
    if len(lines) == 1:
        raise ValueError("The runs have no benchmark in common")
    outcome = "not run" if new["complete"] else "REGRESSION: the run ended before it"
    lines += [(name, "", "", "", outcome) for name in before if all(row["name"] != name for row in new["rows"])]
    return _aligned(lines), any(line[-1].startswith("REGRESSION") for line in lines)


def _aligned(rows: list[Any]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)).rstrip() for row in rows)
