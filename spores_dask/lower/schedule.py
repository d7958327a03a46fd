"""Makes the physical choices for a pipeline, by predicted time: its layout, and what to recompute."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..cost.machine import Machine
from ..ir.inputs import Input, Output
from ..ir.loops import Loop
from .cuts import Sharder, Sharding, kept_by_each
from .groups import LAYOUTS, SPLIT_ABOVE, Group, group_steps, split_axes
from .stages import Pipeline
from .unsharing import unshare

_OTHER_LAYOUT = 1.1  # rows suit the way that chunks are stored, so another layout has to be clearly better


class Schedule(NamedTuple):
    """A pipeline's groups in order, each with its sharding. The *layout* says along which axes groups are split."""

    pipeline: Pipeline
    groups: tuple[tuple[Group, Sharding], ...]
    layout: str
    recomputes: bool
    seconds: float
    memory: float  # of the largest task
    held: float  # bytes of the largest value that is kept between tasks, results aside

    @property
    def moved(self) -> float:
        return sum(sharding.moved for _, sharding in self.groups)

    @property
    def name(self) -> str:
        return ("in a grid" if self.layout == "grid" else f"by {self.layout}") + ", recomputing" * self.recomputes

    def fits(self, machine: Machine) -> bool:
        return self.memory <= machine.task_memory and self.held <= machine.task_memory * machine.threads

    def rank(self, machine: Machine) -> tuple[float, float]:
        """The key that orders schedules, best first: first what fits in memory, then what is fast."""
        excess = max(1, self.memory / machine.task_memory, self.held / machine.task_memory / machine.threads)
        return math.ceil(math.log2(excess)), self.seconds * (1 if self.layout == "rows" else _OTHER_LAYOUT)


def schedules(
    pipeline: Pipeline,
    inputs: Sequence[Input],
    outputs: Sequence[Output],
    machine: Machine,
    only: str,
    loop: Loop | None = None,
) -> list[Schedule]:
    """The ways to run the pipeline, best first. `only` is a layout, or "auto"."""
    layouts: tuple[str, ...] = LAYOUTS if any(step.seconds > SPLIT_ABOVE for step in pipeline.steps) else LAYOUTS[:1]
    if only != "auto":
        layouts = (only,)
    found = [_schedule(pipeline, inputs, outputs, machine, layout, False, loop) for layout in layouts]
    if (unshared := unshare(pipeline)) is not None:
        found += [_schedule(unshared, inputs, outputs, machine, layout, True, loop) for layout in layouts]
    return sorted(found, key=lambda schedule: schedule.rank(machine))


def _schedule(
    pipeline: Pipeline,
    inputs: Sequence[Input],
    outputs: Sequence[Output],
    machine: Machine,
    layout: str,
    recomputes: bool,
    loop: Loop | None,
) -> Schedule:
    groups, beside, at_hand = [], dict[int, int](), set[int]()
    for buffer, slot in pipeline.leaves.items():
        if (
            loop
            and inputs[slot].placement == "tasks"
            and (axis := loop.sharded_axis(inputs[slot].shape, inputs[slot].sparse)) is not None
        ):
            beside[buffer] = axis
    grouped, shardings = group_steps(pipeline, layout), dict[Hashable, Sharding]()
    kept_by = kept_by_each(pipeline, grouped)
    for group, buffers in zip(grouped, kept_by, strict=True):
        sharder = Sharder(pipeline, group, buffers, inputs, outputs, machine, loop, beside, at_hand)
        if (likeness := sharder.likeness) not in shardings:
            shardings[likeness] = sharder.best()
        groups.append((group, sharding := shardings[likeness]))
        at_hand = at_hand | {item.buffer for item in sharder.traffic} if sharding.tasks == 1 else set()
        if sharding.edges == (sharder.agreed,):
            axes = ((stage.target, split_axes(stage, stage.labels)[0]) for stage in group.values())
            beside |= {buffer: axis for buffer, axis in axes if axis is not None}
    results = {ref.node for ref in pipeline.outputs}
    kept = [pipeline.nbytes(b) for buffers in kept_by for b in buffers - results]
    # Groups of one task share a task. A value that is kept is written to fresh memory, and read again.
    singles = sum(sharding.tasks == 1 for _, sharding in groups)
    shared = max(0, singles - 1 - (len(groups) - singles)) * (machine.task + machine.hop)
    chunks = sum(math.prod(map(len, output.chunks)) for output in outputs)
    seconds = (
        sum(sharding.seconds for _, sharding in groups) - shared + sum(kept) / 4 * machine.element / machine.threads
    )
    seconds += machine.call + machine.hop + chunks * machine.task
    memory = max((sharding.memory for _, sharding in groups), default=0)
    return Schedule(pipeline, tuple(groups), layout, recomputes, seconds, memory, max(kept, default=0))
