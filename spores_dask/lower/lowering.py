"""`lower`: schedules each candidate on the real partitions, and writes the best as jobs."""

import hashlib
from typing import NamedTuple

from ..ir.nodes import Program
from ..plan.extract.chosen import chosen_program
from ..plan.planner import Planned, timed
from .jobs import Template, write_jobs
from .schedule import Schedule, schedules
from .stages import build_pipeline


class Alternative(NamedTuple):
    name: str
    seconds: float
    memory: float


class Lowered(NamedTuple):
    """A program as jobs. It holds no names, so one serves many graphs."""

    templates: tuple[Template, ...]
    token: str  # equal for equal jobs
    program: Program  # as it will run
    schedule: Schedule
    alternatives: tuple[Alternative, ...]  # the chosen one first
    expanded: bool
    cut_short: bool
    timings: dict[str, float]

    @property
    def sparse_outputs(self) -> list[bool]:
        sparse = {t.result[0]: t.job.chunk.sparse for t in self.templates if t.result and t.job.chunk}
        return [sparse[number] for number in sorted(sparse)]


def lower(planned: Planned) -> Lowered:
    (_, inputs, outputs, machine, settings), candidates, cut_short, timings = planned
    with timed(timings, "lowering"):
        # The paper's cost is the last word on the algebra.
        names = list(candidates)[-1:] if settings.cost == "nonzeros" else candidates
        options = [
            (name, schedule)
            for name in names
            for schedule in schedules(build_pipeline(candidates[name]), inputs, outputs, machine, settings.layout)
        ]
        options.sort(key=lambda option: option[1].rank(machine))
        chosen, schedule = candidates[options[0][0]], options[0][1]
        templates = tuple(write_jobs(schedule, inputs, outputs, settings.kernels, not machine.is_cluster))
    outline = [(group, cut.edges, cut.fan_in) for group, cut in schedule.groups], schedule.pipeline.outputs
    return Lowered(
        templates,
        hashlib.sha256(repr((planned.problem[:3], settings.kernels, machine.is_cluster, outline)).encode()).hexdigest(),
        chosen_program(chosen),
        schedule,
        tuple(Alternative(f"{name}, {other.name}", other.seconds, other.memory) for name, other in options),
        any(option.method == "watched" for option in chosen.choice.values()),
        cut_short,
        timings,
    )
