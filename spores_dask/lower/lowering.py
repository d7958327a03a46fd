"""`lower`: writes the chosen schedule as jobs."""

import hashlib
from typing import NamedTuple

from ..ir.nodes import Program
from ..plan.planner import timed
from ..plan.schedule.choice import Alternative, Chosen, Once
from ..plan.schedule.layouts import Schedule
from .jobs import Template, write_jobs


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
    once: Once | None
    once_templates: tuple[Template, ...]

    @property
    def sparse_outputs(self) -> list[bool]:
        sparse = {t.result[0]: t.job.chunk.sparse for t in self.templates if t.result and t.job.chunk}
        return [sparse[number] for number in sorted(sparse)]


def lower(chosen: Chosen) -> Lowered:
    problem, schedule, once = chosen.problem, chosen.schedule, chosen.once
    machine, settings = problem.machine, problem.settings
    with timed(chosen.timings, "lowering"):
        templates, once_templates = write_jobs(schedule), write_jobs(once.schedule) if once else []
    outline = (
        [(group, tiling.edges, tiling.fan_in, tiling.moves) for group, tiling in schedule.groups],
        schedule.pipeline.outputs,
        schedule.pipeline.leaves,
        once and once.transposed,
    )
    options = settings.kernels, settings.precision, settings.tuning, machine.workers
    return Lowered(
        tuple(templates),
        hashlib.sha256(repr((problem[:3], options, outline)).encode()).hexdigest(),
        chosen.candidate.program,
        schedule,
        chosen.alternatives,
        any(option.method == "checked" for option in chosen.candidate.extraction.choice.values()),
        chosen.cut_short,
        chosen.timings,
        once,
        tuple(once_templates),
    )
