"""Times the jobs of this process and their steps, between `start` and `stop`. The benchmarks read it."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import wraps
from typing import Any, NamedTuple

from .program import Fused, Stage


class Lap(NamedTuple):
    """The seconds of the stages that ran as one step, by their marks. A whole job has none."""

    marks: tuple[Hashable, ...]
    seconds: float


_laps: list[Lap] | None = None


def start() -> None:
    global _laps
    _laps = []


def stop() -> list[Lap]:
    global _laps
    laps, _laps = _laps, None
    return laps or []


def is_running() -> bool:
    return _laps is not None


def mark(stage: Stage) -> Hashable:
    """What tells a stage from the others of its plan, in any process."""
    return stage.target, stage.sizes, tuple((op.kind, op.args, op.labels) for op in stage.ops)


def timed_job(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def timed(*arguments: Any) -> Any:
        if (laps := _laps) is None:
            return run(*arguments)
        began, result = time.perf_counter(), run(*arguments)
        laps.append(Lap((), time.perf_counter() - began))
        return result

    return timed


def timed_steps(steps: Iterable[Stage | Fused]) -> Iterable[Stage | Fused]:
    """The steps, timed if the stopwatch runs. A step lasts until the next is asked for."""
    return steps if (laps := _laps) is None else _timed(steps, laps)


def _timed(steps: Iterable[Stage | Fused], laps: list[Lap]) -> Iterator[Stage | Fused]:
    for step in steps:
        began = time.perf_counter()
        yield step
        seconds = time.perf_counter() - began
        laps.append(Lap(tuple(map(mark, [step] if isinstance(step, Stage) else step.stages)), seconds))
