"""`lower`: schedules each candidate on the real partitions, and writes the best as jobs."""

import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..ir.inputs import Input, Output
from ..ir.loops import ITERATIONS
from ..ir.nodes import Program
from ..plan.cost import Rates
from ..plan.extract.extractor import chosen_program
from ..plan.planner import Planned, Problem, timed
from .jobs import Template, write_jobs
from .loops import hoist, with_transposed_copy
from .precision import narrowed
from .schedule import Schedule, schedules
from .stages import Pipeline, build_pipeline

_MORE_TRAFFIC = 2  # times that without it, which a transposed copy may cause


class Alternative(NamedTuple):
    name: str
    seconds: float
    memory: float
    moved: float


class Once(NamedTuple):
    """What a loop makes before its first iteration. The copies, and then the outputs, are further inputs."""

    transposed: tuple[int, ...]  # the slots of which it makes a transposed copy
    inputs: tuple[Input, ...]  # with the further ones
    outputs: tuple[Output, ...]
    schedule: Schedule
    seconds: float  # with the copying
    templates: tuple[Template, ...] = ()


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
    once: Once | None = None

    @property
    def sparse_outputs(self) -> list[bool]:
        sparse = {t.result[0]: t.job.chunk.sparse for t in self.templates if t.result and t.job.chunk}
        return [sparse[number] for number in sorted(sparse)]


class _Way(NamedTuple):
    candidate: str
    schedule: Schedule
    once: Once | None

    @property
    def described(self) -> Alternative:
        copying = ", with a transposed copy" * bool(self.once and self.once.transposed)
        schedule = self.schedule
        name = f"{self.candidate}, {schedule.name}{copying}"
        return Alternative(name, schedule.seconds, schedule.memory, schedule.moved)


def lower(planned: Planned) -> Lowered:
    problem, candidates, cut_short, timings = planned
    _, inputs, outputs, machine, settings, _ = problem

    def rank(way: _Way) -> tuple[float, float]:
        excess, seconds = way.schedule.rank(machine)
        if way.once is None:
            return excess, seconds
        return max(excess, way.once.schedule.rank(machine)[0]), seconds + way.once.seconds / ITERATIONS

    with timed(timings, "lowering"):
        # The paper's cost is the last word on the algebra.
        names = list(candidates)[-1:] if settings.cost == "nonzeros" else candidates
        pipelines = {name: build_pipeline(candidates[name]) for name in names}
        if settings.precision == "input":
            pipelines = {name: narrowed(pipeline, outputs) for name, pipeline in pipelines.items()}
        ways = sorted((way for name in names for way in _ways(name, pipelines[name], problem)), key=rank)
        chosen, (_, schedule, once) = candidates[ways[0].candidate], ways[0]
        if once is not None:
            inputs = once.inputs
            once = once._replace(templates=tuple(write_jobs(once.schedule, inputs, once.outputs, settings, machine)))
        templates = tuple(write_jobs(schedule, inputs, outputs, settings, machine))
    outline = (
        [(group, sharding.edges, sharding.fan_in) for group, sharding in schedule.groups],
        schedule.pipeline.outputs,
    )
    options = settings.kernels, settings.precision, machine.is_cluster
    return Lowered(
        templates,
        hashlib.sha256(repr((problem[:3], options, outline)).encode()).hexdigest(),
        chosen_program(chosen),
        schedule,
        tuple(way.described for way in ways),
        any(option.method == "checked" for option in chosen.choice.values()),
        cut_short,
        timings,
        once,
    )


def _ways(name: str, pipeline: Pipeline, problem: Problem) -> Iterator[_Way]:
    _, inputs, outputs, machine, settings, loop = problem
    if loop is None:
        yield from (
            _Way(name, schedule, None) for schedule in schedules(pipeline, inputs, outputs, machine, settings.layout)
        )
        return
    rates, least_moved = Rates(machine), math.inf
    variants: list[tuple[Pipeline, dict[int, Input]]] = [(pipeline, {})]
    for slot, copy in loop.transposed:
        last, copies = variants[-1]
        if (transposed := with_transposed_copy(last, slot, len(inputs) + len(copies), rates)) is not None:
            variants.append((transposed, copies | {slot: copy}))
    for variant, copies in variants:
        given = (*inputs, *copies.values())
        with_copies = loop._replace(constant=loop.constant.union(range(len(inputs), len(given))))
        once, made, body, further = hoist(variant, given, with_copies, machine.loop_placement)
        first = schedules(once, given, made, machine, settings.layout, loop)[0]
        seconds = first.seconds * bool(made) + sum(map(rates.transpose, copies.values()))
        before = Once(tuple(copies), (*given, *further), made, first, seconds)
        found = schedules(body, before.inputs, outputs, machine, settings.layout, loop)
        # A copy that has the long state sent around may be quicker on a few workers, but does not scale.
        if found[0].moved <= _MORE_TRAFFIC * least_moved:
            least_moved = min(least_moved, found[0].moved)
            yield from (_Way(name, schedule, before) for schedule in found)
