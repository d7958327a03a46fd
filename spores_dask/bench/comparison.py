"""The gate: what changed from one run to another, and which of the changes are regressions."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

from dask.utils import format_bytes, format_time

from . import intervals
from .answers import differences
from .intervals import Interval, Trend
from .results import Row, Run, verdict
from .runner import median_seconds

# The share by which each measure may grow. That of the answer is the benchmark's tolerance, unless it is given.
THRESHOLDS = {"time": 0.05, "tasks": 0, "passes": 0, "bytes": 0.01, "cost": 0.01, "left": 0, "memory": 0.5, "answer": 0}
MEASURES = (*THRESHOLDS, "data", "failure", "missing")
_BASELINE_CHANGE = 0.25  # that is worth a remark; stock Dask is never timed in turns with another run
_SHOWN_PARTS = 5  # of an answer that changed


class _Count(NamedTuple):
    """A figure of the optimized side that needs no statistics."""

    measure: str
    field: str
    label: str
    show: Callable[[Any], str]
    least: float = 0  # the smallest growth that counts
    # On a cluster the scheduler chooses where a task runs, and so what has to be moved. The same code then gives
    # figures that differ by this share and this amount:
    slack: tuple[float, float] = (0, 0)
    planned: str = ""  # the field of the plans' own figure, up to which this one may grow there


_COUNTS = (
    _Count("tasks", "planned_tasks", "tasks of the plans", "{:,}".format),
    _Count("tasks", "tasks", "tasks", "{:,}".format, slack=(0.25, 8)),
    _Count("passes", "passes", "passes over the data", "{:,}".format),
    _Count("cost", "predicted", "predicted cost", format_time, least=1e-9),
    _Count("bytes", "planned_bytes", "bytes that the plans move", format_bytes),
    _Count("bytes", "bytes_moved", "bytes moved", format_bytes, slack=(0.5, 2**20), planned="planned_bytes"),
    _Count("memory", "allocated", "allocated memory", format_bytes, least=2**24),
    _Count("memory", "peak_memory", "resident memory", format_bytes, least=2**26),
)


class Gate(NamedTuple):
    """The thresholds that a user has set, and the changes that they accept, as NAME or NAME:MEASURE."""

    thresholds: Mapping[str, float] = {}
    accepted: Sequence[str] = ()
    # Whether each benchmark of the old run has to be compared. A revision that passed the gate has none that fails, so
    # one that does has most likely lacked something in its checkout. And a new name would hide any regression.
    is_strict: bool = False

    @classmethod
    def parse(cls, thresholds: Sequence[str], accepted: Sequence[str]) -> "Gate":
        shares = {}
        for text in thresholds:
            match = re.fullmatch(r"(\w+)=(\d*\.?\d+(?:e[-+]?\d+)?)%", text)
            if not match or match[1] not in THRESHOLDS:
                raise ValueError(f"{text!r} is not a threshold such as time=10%. There are: {', '.join(THRESHOLDS)}")
            shares[match[1]] = float(match[2]) / 100
        accepted = [re.sub(r":\s+(?=\w+$)", ":", text) for text in accepted]
        for text in accepted:
            if ":" in text and text.rpartition(":")[2] not in MEASURES:
                raise ValueError(f"{text!r} is not NAME or NAME:MEASURE. The measures are: {', '.join(MEASURES)}")
        return cls(shares, accepted)

    def threshold(self, measure: str) -> float:
        return self.thresholds.get(measure, THRESHOLDS[measure])

    def accepts(self, name: str, measure: str) -> bool:
        pairs = (text.rsplit(":", 1) if ":" in text else (text, measure) for text in self.accepted)
        return any(kind == measure and fnmatchcase(name, names.replace("[", "[[]")) for names, kind in pairs)


class Finding(NamedTuple):
    """A change for the worse. It is a regression unless it is accepted."""

    measure: str
    text: str
    accepted: bool


@dataclass
class Change:
    """What became of one benchmark."""

    name: str
    before: Row | None
    after: Row | None
    obstacle: str = ""  # why the two are not compared
    time: Interval | None = None
    trend: Trend | None = None
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    plan: list[str] = field(default_factory=list)  # the difference of the plans, as a unified diff's lines

    @property
    def regressions(self) -> list[str]:
        return list(dict.fromkeys(finding.measure for finding in self.findings if not finding.accepted))


def check_alike(old: Run, new: Run) -> None:
    """Raises if the runs had different machines or shared operands. What an old run did not record is not compared."""
    fields = ["target", "processor", "workers", "threads"]
    before = {row["name"]: row for row in old["rows"]}
    if any(row["name"] in before and "failed" not in row and not row["operands"] for row in new["rows"]):
        fields.append("data")
    unlike = [name for name in fields if old[name] != new[name] and None not in (old[name], new[name])]
    if unlike:
        differences = "; ".join(f"{name}: {old[name]} in the first, {new[name]} in the second" for name in unlike)
        raise ValueError(f"The runs are not alike, and cannot be compared ({differences})")


def compare(old: Run, new: Run, gate: Gate = Gate()) -> list[Change]:  # noqa: B008
    check_alike(old, new)
    before, after = ({row["name"]: row for row in run["rows"]} for run in (old, new))
    in_turns = old.get("pair") is not None and old.get("pair") == new.get("pair") and old["rows"] != new["rows"]
    changes = []
    for name in after | before:
        a, b = before.get(name), after.get(name)
        if a and b and (old["version"] < 4) != (new["version"] < 4):
            a, b = _in_any_version(a), _in_any_version(b)
        changes.append(change := judge(name, a, b, gate, in_turns))
        if b is None and not new["complete"]:
            change.findings.append(Finding("failure", "the run ended before it", gate.accepts(name, "failure")))
    if gate.is_strict and not any(change.before for change in changes):
        for change in changes:
            text = "the revision has none of the benchmarks"
            change.findings.append(Finding("missing", text, gate.accepts(change.name, "missing")))
    return changes


def judge(name: str, a: Row | None, b: Row | None, gate: Gate, in_turns: bool) -> Change:
    """Compares a benchmark's rows. With `in_turns`, their `turns` are pairs."""
    change = Change(name, a, b)

    def find(measure: str, text: str) -> None:
        change.findings.append(Finding(measure, text, gate.accepts(name, measure)))

    if a and not a.get("agrees"):
        change.remarks.append(f"before: {_fault(a)}")
    if b and not b.get("agrees"):
        find("failure", _fault(b))
    if a is None or b is None:
        change.obstacle = "not run before" if a is None else "not run"
        if b is None and gate.is_strict:
            find("missing", "it is deleted or renamed")
    elif not a.get("agrees"):
        change.obstacle = "failed before" if "failed" in a else "differed before"
        if gate.is_strict and "failed" in a and b.get("agrees"):
            find("missing", "the revision gives nothing to compare with")
    elif not b.get("agrees"):
        change.obstacle = "fails" if "failed" in b else "differs"
    elif difference := other_data(a, b):
        change.obstacle = "other data"
        find("data", difference)
    else:
        for measure, text in (*_answer(a, b, gate), *_growth(a["optimized"], b["optimized"], gate)):
            find(measure, text)
        change.time = _time_ratio(a, b, in_turns)
        change.trend = change.time.trend(gate.threshold("time"))
        if change.trend == "slower":
            find("time", f"{change.time} times as long")
        if a["answer"] is None or b["answer"] is None:
            change.remarks.append("its answer is not compared, because one run has an earlier format")
        elif not a["answer"] and not b["answer"]:
            change.remarks.append("it returns nothing by which its answer could be compared")
        change.remarks += [*_savings(a["optimized"], b["optimized"]), *_of_stock_dask(a["baseline"], b["baseline"])]
        if a["outline"] is not None and b["outline"] is not None:
            change.plan = list(difflib.unified_diff(a["outline"], b["outline"], lineterm="", n=1))[2:]
    return change


def other_data(a: Row, b: Row) -> str | None:
    """How the operands of two rows differ."""
    if a["operands"] != b["operands"]:
        return f"the operands were {a['operands'] or 'the shared ones'}, and are {b['operands'] or 'the shared ones'}"
    old, new = a.get("checksums", {}), b.get("checksums", {})
    if names := [name for name in old if new.get(name, old[name]) != old[name]]:
        return f"there are other values in {', '.join(names)}"
    return None


def _in_any_version(row: Row) -> Row:
    """The row without what format version 4 gave another meaning: it describes the plans that really ran."""
    if "failed" in row:
        return row
    if any(part.get("dtype", "").startswith("complex") for part in row["answer"] or ()):
        row = row | {"answer": None}  # which had one part, and now has two
    return row | {"outline": None, "optimized": row["optimized"] | {"predicted": None, "left": None}}


def _fault(row: Row) -> str:
    return row.get("failed") or verdict(row)


def _time_ratio(a: Row, b: Row, in_turns: bool) -> Interval:
    if in_turns and a.get("turns") and b.get("turns"):
        return intervals.by_majority([intervals.paired(*pair) for pair in zip(a["turns"], b["turns"], strict=False)])
    ratio, low, high = intervals.unpaired(a["optimized"]["seconds"], b["optimized"]["seconds"])
    # The machine itself may have been slower in one run. The benchmark may have felt all of that, or none.
    drift = intervals.unpaired(a["reference"], b["reference"]).ratio if "reference" in a and "reference" in b else 1
    return Interval(ratio, low / max(drift, 1), high / min(drift, 1))


def _answer(a: Row, b: Row, gate: Gate) -> Iterator[tuple[str, str]]:
    if a["answer"] is None or b["answer"] is None:
        return
    # The old tolerance holds, or a change could loosen its own check.
    tolerance, exact = gate.thresholds.get("answer", a["tolerance"]), "answer" not in gate.thresholds
    for text in islice(differences(a["answer"], b["answer"], tolerance, exact), _SHOWN_PARTS):
        yield "answer", text


def _has_grown(count: _Count, a: Row, b: Row, threshold: float) -> bool:
    old, new = a.get(count.field), b.get(count.field)
    if old is None or new is None:
        return False
    if a["bytes_moved"]:  # which on a cluster the result itself always is
        share, amount = count.slack
        old = max(old, a.get(count.planned, 0)) * (1 + share) + amount
    return new > old * (1 + threshold) and new - old >= count.least


def _count_line(count: _Count, a: Row, b: Row) -> str:
    return f"{count.label}: {count.show(a[count.field])} > {count.show(b[count.field])}"


def _growth(a: Row, b: Row, gate: Gate) -> Iterator[tuple[str, str]]:
    for count in _COUNTS:
        if _has_grown(count, a, b, gate.threshold(count.measure)):
            yield count.measure, _count_line(count, a, b)
    if a.get("left") is not None and b.get("left") is not None:
        # Steps are counted by their reasons, so that one which is only renamed is not new.
        before, after = (Counter(step.split(": ", 1)[-1] for step in side["left"]) for side in (a, b))
        if (after - before).total() > gate.threshold("left") * before.total():
            steps = Counter[str](b["left"]) - Counter[str](a["left"])
            yield from (("left", f"newly left to Dask: {step}") for step in steps)


def _savings(a: Row, b: Row) -> list[str]:
    return [_count_line(count, a, b) for count in _COUNTS if _has_grown(count, b, a, THRESHOLDS[count.measure])]


def _of_stock_dask(a: Row, b: Row) -> Iterator[str]:
    if a.get("skipped") or b.get("skipped"):
        if a.get("skipped") != b.get("skipped"):
            yield f"stock Dask: {' > '.join(row.get('skipped') or format_time(median_seconds(row)) for row in (a, b))}"
        return
    if (trend := intervals.unpaired(a["seconds"], b["seconds"]).trend(_BASELINE_CHANGE)) in ("slower", "faster"):
        yield f"stock Dask is {trend}: {format_time(median_seconds(a))} > {format_time(median_seconds(b))}"
    if a["tasks"] != b["tasks"]:
        yield f"stock Dask's tasks: {a['tasks']:,} > {b['tasks']:,}"
