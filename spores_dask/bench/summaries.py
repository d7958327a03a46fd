"""A comparison of two runs as text for a terminal, and as Markdown for a pull request."""

import re
import statistics
from collections.abc import Iterator, Sequence

from dask.utils import format_time

from .comparison import Change
from .intervals import CONFIDENCE
from .results import Row, Run, aligned, conditions, short_commit, times

_HEADINGS = ("benchmark", "before", "after", f"ratio ({CONFIDENCE:.0%} interval)", "over stock Dask", "verdict")
_DIFF_LINES = 60  # of one benchmark; a comment on a pull request has a limited length


def as_text(old: Run, new: Run, changes: Sequence[Change]) -> str:
    lines = [*_about(old, new), aligned([_HEADINGS, *((change.name, *_cells(change)) for change in changes)])]
    for change in changes:
        details = [f"{prefix}{text}" for prefix, text in _details(change)]
        if change.plan:
            details += ["the plan changed:", *(f"  {line}" for line in change.plan if line[0] in "+-")]
        if details:
            lines += ["", change.name, *(f"  {line}" for line in details)]
    return "\n".join([*lines, "", _outcome(changes)])


def as_markdown(old: Run, new: Run, changes: Sequence[Change]) -> str:
    """Whatever may hold a user's text is set as code, in which neither Markdown, HTML nor a mention has effect."""
    lines = [f"### Benchmarks: {_outcome(changes)}", "", _table_row(_HEADINGS), "|---|--:|--:|--:|--:|---|"]
    for change in changes:
        *figures, said = _cells(change)
        lines.append(_table_row([_code(change.name), *figures, f"**{said}**" if change.regressions else said]))
    for change in changes:
        details = [f"- {prefix}{_code(text)}" for prefix, text in _details(change)]
        if details or change.plan:
            lines += ["", f"#### {_code(change.name)}", "", *details]
        if change.plan:
            lines += ["", *_diff(change.plan)]
    if any(change.regressions for change in changes):
        lines += ["", "To accept a change, give `--accept NAME:MEASURE`, or a commit `Bench-Accept: NAME:MEASURE`."]
    return "\n".join([*lines, "", "  \n".join(map(_code, _about(old, new))), ""])


def change_line(change: Change) -> str:
    """A change in one line, for a log."""
    before, after, ratio, _, said = _cells(change)
    return f"{change.name}: " + (f"{before} > {after}, ratio {ratio}, {said}" if ratio else said)


def _outcome(changes: Sequence[Change]) -> str:
    passed = [change for change in changes if not change.regressions]
    missing = sum(change.regressions == ["missing"] for change in changes)
    regressed, compared = len(changes) - len(passed) - missing, sum(not change.obstacle for change in changes)
    if regressed:
        first = f"{regressed} of {len(changes)} regressed"
    elif missing:
        first = "The gate fails"
    else:
        first = f"No regression in {compared}" if compared else "Nothing was compared"
    counts = {
        "missing on one side": missing,
        "undecided in time": sum(change.trend == "undecided" for change in passed),
        "not compared": sum(bool(change.obstacle) for change in passed) if compared or missing or regressed else 0,
        "with accepted changes": sum(any(finding.accepted for finding in change.findings) for change in changes),
    }
    return ", ".join([first, *(f"{count} {kind}" for kind, count in counts.items() if count)]) + "."


def _about(old: Run, new: Run) -> list[str]:
    lines = [conditions(new)]
    if old["commit"] or new["commit"]:
        lines.append(f"commit {short_commit(old) or 'unknown'} > {short_commit(new) or 'unknown'}")
    if old.get("ahead"):
        lines.append(f"The working tree lacks {old['ahead']} of the revision's commits, whose changes count too.")
    lines += [f"The {age} run was interrupted." for age, run in (("old", old), ("new", new)) if not run["complete"]]
    versions = [
        f"{name} {version} > {new['versions'][name]}"
        for name, version in old["versions"].items()
        if new["versions"].get(name, version) != version
    ]
    return [*lines, ", ".join(versions) or "The versions are the same."]


def _cells(change: Change) -> tuple[str, str, str, str, str]:
    said = change.obstacle or str(change.trend)
    if change.regressions == ["missing"]:
        said = f"MISSING: {said}"
    elif change.regressions:
        said = f"REGRESSION: {', '.join(change.regressions)}"
    elif change.findings:
        said += f"; accepted: {', '.join(dict.fromkeys(finding.measure for finding in change.findings))}"
    rows = change.before, change.after
    speedups = [times(row["speedup"]) if row and row.get("speedup") else "-" for row in rows]
    before, after = map(_time, rows)
    return before, after, str(change.time or ""), " > ".join(speedups) if set(speedups) != {"-"} else "-", said


def _time(row: Row | None) -> str:
    if row is None or "failed" in row:
        return "-"
    in_turns = [seconds for samples in row.get("turns", ()) for seconds in samples]
    return format_time(statistics.median(in_turns or row["optimized"]["seconds"]))


def _details(change: Change) -> Iterator[tuple[str, str]]:
    for finding in change.findings:
        yield f"{'accepted' if finding.accepted else 'worse'} ({finding.measure}): ", finding.text
    for remark in change.remarks:
        yield "", remark


def _table_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _diff(lines: Sequence[str]) -> list[str]:
    shown = [" ".join(line.splitlines()) for line in lines[:_DIFF_LINES]]
    if len(lines) > _DIFF_LINES:
        shown.append(f"  and {len(lines) - _DIFF_LINES} more lines")
    fence = "``" + _backticks("".join(shown))
    return [f"{fence}diff", *shown, fence]


def _code(text: str) -> str:
    text, fence = " ".join(text.split()), _backticks(text)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _backticks(text: str) -> str:
    """More backticks than the text has in a row."""
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
