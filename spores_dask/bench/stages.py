"""Where an optimized call spends its time: the stages of its plan, measured beside their prediction."""

import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import dask
from distributed import get_task_stream

from ..cluster.connections import current_client
from ..cluster.timing import let_cluster_forget
from ..config import settings
from ..plan.machine import current_machine
from ..report.stages import StageSummary, formula_lines
from ..runtime import stopwatch
from .tally import Tally


class _TimedCall(NamedTuple):
    seconds: float  # by the clock; the others are summed over all threads
    laps: list[stopwatch.Lap]
    spent: dict[str, float]  # on "compute" and on "transfer", by all of Dask's tasks


def time_stages(action: Callable[[], Any], tally: Tally, repeats: int) -> list[dict[str, Any]]:
    """Rows of `name`, `formulas`, `seconds` and `predicted`, from the call that takes the median time. The tally has
    the plans that a call runs."""
    calls = [_call(action) for _ in range(repeats)]
    call, threads = sorted(calls, key=lambda timed: timed.seconds)[len(calls) // 2], current_machine(settings()).threads
    marks, stages = list[Hashable](), list[StageSummary]()
    for title, runs in tally.costliest().items():
        marks += runs.marks
        for stage in runs.plan.stages:
            name = f"{stage.name} of {title}" if title else stage.name
            stages.append(stage._replace(name=name, seconds=runs.count * stage.seconds))
    rows = []
    for joined, group in _together(marks, stages, call.laps):
        laps = [lap.seconds for lap in call.laps if not joined.isdisjoint(lap.marks)]
        name = ", ".join(stage.name for stage in group if not stage.is_check) or "checks"
        row = _row(name, sum(laps) if laps else None, sum(stage.seconds for stage in group))
        rows.append(row | {"formulas": formula_lines(group)})
    if unlisted := [lap.seconds for lap in call.laps if lap.marks and set(marks).isdisjoint(lap.marks)]:
        rows.append(_row("other stages", sum(unlisted)))
    jobs, steps = (sum(lap.seconds for lap in call.laps if bool(lap.marks) == marked) for marked in (False, True))
    if jobs:
        rows.append(_row("reading chunks, joining results", jobs - steps))
    if any(runs.plan.left_to_dask for runs in tally.plans):
        predicted = threads * sum(runs.count * runs.plan.cost_left for runs in tally.plans)
        rows.append(_row("left to Dask", max(0, call.spent["compute"] - jobs), predicted or None))
    if current_client() is not None:
        rows.append(_row("transfers", call.spent["transfer"]))
    return [*rows, _row("the whole call, by the clock", call.seconds, tally.predicted("optimized") or None)]


def _row(name: str, seconds: float | None, predicted: float | None = None) -> dict[str, Any]:
    return {"name": name, "formulas": [], "seconds": seconds, "predicted": predicted}


def _together(
    marks: list[Hashable], stages: list[StageSummary], laps: list[stopwatch.Lap]
) -> Iterator[tuple[frozenset[Hashable], list[StageSummary]]]:
    """Groups the stages that are timed together. Stages have one time if they share a kernel, or if they are the same
    work in two parts of the plan. The groups that only check for cancellation come last, as one."""
    fellows = {mark: frozenset([mark]) for mark in marks}
    for fused in {lap.marks for lap in laps}:
        joined = frozenset[Hashable]().union(*(fellows.get(mark, ()) for mark in fused))
        fellows |= dict.fromkeys(joined, joined)
    working = {mark for mark, stage in zip(marks, stages, strict=True) if not stage.is_check}
    groups = [joined for joined in dict.fromkeys(fellows.values()) if not working.isdisjoint(joined)]
    if checks := frozenset(marks).difference(*groups):
        groups.append(checks)
    for joined in groups:
        yield joined, [stage for mark, stage in zip(marks, stages, strict=True) if mark in joined]


def _call(action: Callable[[], Any]) -> _TimedCall:
    client = current_client()

    def everywhere(function: Callable[[], Any]) -> list[Any]:
        return list(client.run(function).values()) if client else [function()]

    let_cluster_forget()
    everywhere(stopwatch.start)
    try:
        with _on_workers(client) if client else _on_threads() as spent:
            began = time.perf_counter()
            action()
            seconds = time.perf_counter() - began
    finally:
        laps = [lap for recorded in everywhere(stopwatch.stop) for lap in recorded]
    return _TimedCall(seconds, laps, spent)


@contextmanager
def _on_workers(client: Any) -> Iterator[dict[str, float]]:
    spent: dict[str, float] = {}
    with get_task_stream(client) as stream:
        yield spent
    spans = [span for task in stream.data for span in task["startstops"]]
    for action in ("compute", "transfer"):
        spent[action] = sum(span["stop"] - span["start"] for span in spans if span["action"] == action)


@contextmanager
def _on_threads() -> Iterator[dict[str, float]]:
    spent: dict[str, float] = {}
    with _TimingPool(current_machine(settings()).threads) as pool, dask.config.set(pool=pool):
        yield spent
    spent["compute"] = sum(pool.seconds)


class _TimingPool(ThreadPoolExecutor):
    """A thread pool that times its tasks. Dask's callbacks run in the scheduler's thread, and would count a task's wait
    for that."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.seconds: list[float] = []

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        def timed() -> Any:
            began, result = time.perf_counter(), function(*arguments, **keywords)
            self.seconds.append(time.perf_counter() - began)
            return result

        return super().submit(timed)
