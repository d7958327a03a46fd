"""Finds what would take memory or time far beyond the machine and the inputs, before anything runs."""

import math
from collections.abc import Iterator, Sequence

from dask.utils import format_bytes, format_time, key_split

from ..lift.leftovers import ArraySize, Leftover
from ..lift.lifting import Lifting
from ..lower.parts import Part
from ..plan.machine import Machine
from ..plan.stock import leftover_seconds
from .stages import further_inputs, summarize

LONG = 30.0  # seconds
_FAR = 100  # times the inputs
_INSTEAD = "First select from it, or reduce it, as with `sum`, `max`, `topk` or `@`: that is planned without making it."


def cliffs(lifting: Lifting, parts: Sequence[Part], machine: Machine, gathered: Sequence[ArraySize]) -> Iterator[str]:
    """A message for each. `gathered` are the results that are about to be brought together."""
    memory = 2 * machine.task_memory * machine.threads / max(1, machine.workers)  # of one process
    data = [step.made for step in lifting.leftovers if not step.reads]
    far = _FAR * sum(size.nbytes for size in data)
    if impossible := [size for size in data if _is_impossible(size, memory)]:
        yield (
            f"The input of {_called(impossible[0])} is declared dense, so one chunk would take "
            f"{_bytes(impossible[0].chunk_bytes)}. If its chunks are sparse, say so where it is made, as with "
            "`meta=sparse.zeros((0, 0))`, or persist it first. If they are dense, make them smaller."
        )
        return
    for step in lifting.leftovers:
        if message := _of_step(step, lifting.reasons[step.made.name], machine, memory, far):
            yield message
            break  # those after it follow from it
    for size in gathered:
        if size.nbytes > memory and not (size.sparse or machine.is_cluster):
            yield f"The result, {_called(size)}, would take {_bytes(size.nbytes)}. {_INSTEAD}"
    for part in parts:
        yield from _of_plan(part)


def _is_impossible(size: ArraySize, memory: float) -> bool:
    return not size.sparse and len(size.shape) > 1 and size.chunk_bytes > memory


def _of_step(step: Leftover, reason: str, machine: Machine, memory: float, far: float) -> str | None:
    start = f"The step `{key_split(step.made.name)}` stays Dask's, since {reason}."
    for size in (size for size in (*step.planned, step.made) if not size.sparse and step.reads):
        is_long = size.nbytes > far and leftover_seconds(step, machine) > LONG
        if is_long or size.chunk_bytes > memory / 2:
            verb, advice = ("makes", "Give it smaller chunks.") if size is step.made else ("needs", _INSTEAD)
            return (
                f"{start} It {verb} a dense array of {_called(size)}: {_bytes(size.nbytes)}, in chunks of "
                f"{_bytes(size.chunk_bytes)}, and about {format_time(leftover_seconds(step, machine))}. {advice}"
            )
    return None


def _of_plan(part: Part) -> Iterator[str]:
    if part.lowered is None or (schedule := part.lowered.schedule).seconds < LONG or not schedule.pipeline.steps:
        return
    lifted, slowest = part.lifted, max(schedule.pipeline.steps, key=lambda step: step.seconds)
    visited = slowest.entries or math.prod(slowest.stage.sizes)
    if visited > 10 * _FAR * sum(leaf.stored for leaf in lifted.inputs):
        names = [key_split(name) for name in lifted.leaves]
        names += further_inputs(part.lowered.once, names)
        stage = max(summarize(schedule, part.lowered.templates, names, lifted.scalars, "s"), key=lambda s: s.seconds)
        yield (
            f"The best plan is predicted to take {format_time(schedule.seconds)}, since `{stage.formula}` takes "
            f"{visited:.1e} steps, and no algebra avoids them. If only a sparse array's entries matter, multiply by "
            "its mask, as in `(X != 0) * ...`. Otherwise select fewer rows. `explain` shows all the stages."
        )


def _called(size: ArraySize) -> str:
    return f"{' x '.join('?' if n is None else f'{n:,}' for n in size.shape)} cells (from `{key_split(size.name)}`)"


def _bytes(count: float) -> str:
    return format_bytes(int(count))
