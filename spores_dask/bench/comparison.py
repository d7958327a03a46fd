"""What changed from one saved run to another: times beyond the noise, plans, answers and failures."""

import difflib
from collections.abc import Iterator
from typing import Any

from dask.utils import format_time

from .answers import distance
from .results import Run, aligned, verdict
from .runner import SIDES, median_seconds

NOISE = 0.25  # a change of less than this share is never a regression
_STEADY = "within the noise"
Row = dict[str, Any]


def compare(old: Run, new: Run, same_answers: bool = False) -> tuple[str, bool]:
    """The changes as text, and whether one is a regression. With `same_answers`, a changed answer is one too."""
    before, after = ({row["name"]: row for row in run["rows"]} for run in (old, new))
    common = [name for name in after if name in before]
    shared = any(not after[name].get("operands") and "failed" not in after[name] for name in common)
    if old["target"] != new["target"] or (old["data"] != new["data"] and shared):
        raise ValueError(
            f"The runs differ: one is {old['data']} on {old['target']}, the other {new['data']} on {new['target']}"
        )
    if not common and (new["complete"] or not before):
        raise ValueError("The runs have no benchmark in common")
    lines, notes = [("benchmark", "before", "after", "ratio", "verdict")], []
    for name in common:
        lines.append((name, *_judged(before[name], after[name], same_answers)))
        if remarks := list(_notes(before[name], after[name])):
            notes += ["", name, *(f"  {line}" for line in remarks)]
    outcome = "not run" if new["complete"] else "REGRESSION: the run ended before it"
    lines += [(name, "", "", "", outcome) for name in before if name not in after]
    lines += [(name, "", "", "", "not run before") for name in after if name not in before]
    versions = [
        f"{name} {version} > {new['versions'][name]}"
        for name, version in old["versions"].items()
        if new["versions"].get(name, version) != version
    ]
    text = "\n".join([", ".join(versions) or "The versions are the same.", aligned(lines), *notes])
    return text, any(line[-1].startswith("REGRESSION") for line in lines)


def changed_times(old: Run, new: Run) -> list[str]:
    """The benchmarks that give the same answer as before, in another time on either side."""
    before, names = {row["name"]: row for row in old["rows"] if row.get("agrees")}, []
    for b in (row for row in new["rows"] if row.get("agrees") and row["name"] in before):
        a = before[b["name"]]
        timed = (side for side in SIDES if "seconds" in a[side] and "seconds" in b[side])
        if not _answer_change(a, b) and any(_trend(a[side], b[side]) != _STEADY for side in timed):
            names.append(b["name"])
    return names


def _judged(a: Row, b: Row, same_answers: bool) -> tuple[str, str, str, str]:
    if "failed" in a and "failed" in b:
        return "", "", "", "fails in both"
    if not b.get("agrees"):
        return "", "", "", "REGRESSION: failed or wrong"
    if not a.get("agrees"):
        return "", "", "", "failed before" if "failed" in a else "differed before"
    if a["operands"] != b["operands"]:
        return "", "", "", "other operands"
    first, second = median_seconds(a["optimized"]), median_seconds(b["optimized"])
    trend, changed = _trend(a["optimized"], b["optimized"]), bool(_answer_change(a, b))
    regressed = trend == "slower" or (changed and same_answers)
    outcome = "REGRESSION: " * regressed + "another answer, " * changed + trend
    return format_time(first), format_time(second), f"{second / first:.2f}", outcome


def _trend(a: Row, b: Row) -> str:
    """Whether a time has risen, fallen or stayed. A change counts if the medians are a quarter apart, and no repeats
    overlap."""
    ratio = median_seconds(b) / median_seconds(a)
    if ratio > 1 + NOISE and min(b["seconds"]) > max(a["seconds"]):
        return "slower"
    return "faster" if 1 / ratio > 1 + NOISE and max(b["seconds"]) < min(a["seconds"]) else _STEADY


def _answer_change(a: Row, b: Row) -> float:
    """The change in a benchmark's answer. It is 0 within the tolerance, and where a run is too old to have its
    answers."""
    if not (a["answer"] and b["answer"]):
        return 0
    change = distance(a["answer"], b["answer"])
    return change if change > max(a["tolerance"], b["tolerance"]) else 0


def _notes(a: Row, b: Row) -> Iterator[str]:
    first, second = (None if row.get("agrees") else row.get("failed") or verdict(row) for row in (a, b))
    faults = {"in both": first} if first == second else {"before": first, "after": second}
    yield from (f"{when}: {fault}" for when, fault in faults.items() if fault)
    if "failed" in a or "failed" in b:
        return
    if a["operands"] != b["operands"]:
        yield f"operands: {a['operands'] or 'the shared ones'} > {b['operands'] or 'the shared ones'}"
        return
    if change := _answer_change(a, b):
        yield (
            f"the answer changed by about {change:.1e} of its size" if change < 1e300 else "the answer's shape changed"
        )
    yield from _of_stock_dask(a["baseline"], b["baseline"])
    if a["outline"] is not None and b["outline"] is not None and a["outline"] != b["outline"]:
        yield "the plan changed:"
        yield from (f"  {line}" for line in difflib.ndiff(a["outline"], b["outline"]) if line[0] in "+-")


def _of_stock_dask(a: Row, b: Row) -> Iterator[str]:
    if a.get("skipped") or b.get("skipped"):
        if a.get("skipped") != b.get("skipped"):
            yield f"stock Dask: {' > '.join(row.get('skipped') or format_time(median_seconds(row)) for row in (a, b))}"
        return
    if (trend := _trend(a, b)) != _STEADY:
        doubt = " (timed once, so its noise is unknown)" * (1 in (len(a["seconds"]), len(b["seconds"])))
        yield f"stock Dask is {trend}: {format_time(median_seconds(a))} > {format_time(median_seconds(b))}{doubt}"
    if a["tasks"] != b["tasks"]:
        yield f"stock Dask's tasks: {a['tasks']:,} > {b['tasks']:,}"
