"""`choose`: schedules each candidate on the real partitions, in every orientation and layout, and takes the fastest.

Form, shardings and exchanges are thus settled together, by predicted seconds alone. Lowering only writes them out.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...ir.inputs import Input, Output
from ...ir.loops import ITERATIONS
from ...ir.sharding import Mesh, transposes
from ..cost import Rates
from ..machine import Machine
from ..planner import Candidate, Planned, Problem, timed
from .exchanges import Site
from .groups import ties_of
from .layouts import Schedule, schedules
from .loops import hoist, orientations
from .precision import narrowed
from .stages import build_pipeline


class Alternative(NamedTuple):
    name: str
    seconds: float
    memory: float
    moved: float
    link: float


class Once(NamedTuple):
    """What a loop makes before its first iteration. The copies, and then the outputs, are further inputs."""

    transposed: tuple[int, ...]  # the slots of which it makes a transposed copy
    inputs: tuple[Input, ...]  # with the further ones
    outputs: tuple[Output, ...]
    schedule: Schedule
    seconds: float  # with the copying


class Chosen(NamedTuple):
    problem: Problem
    candidate: Candidate
    schedule: Schedule
    once: Once | None
    alternatives: tuple[Alternative, ...]  # the chosen one first
    cut_short: bool
    timings: dict[str, float]


class _Way(NamedTuple):
    candidate: Candidate
    schedule: Schedule
    once: Once | None = None
    doubled: tuple[int, ...] = ()  # the slots that it reads in both orientations

    def rank(self, machine: Machine) -> tuple[float, float]:
        """The schedule's rank, with an iteration's share of the work that is done once."""
        excess, seconds = self.schedule.rank(machine)
        if self.once is None:
            return excess, seconds
        return max(excess, self.once.schedule.rank(machine)[0]), seconds + self.once.seconds / ITERATIONS

    @property
    def described(self) -> Alternative:
        schedule = self.schedule
        name = f"{self.candidate.name}, {schedule.name}"
        if self.candidate.transposed:
            name += ", on the transpose"
        if self.doubled:
            name += ", with a transposed copy"
        if schedule.is_routed:
            name += ", routed"
        return Alternative(name, schedule.seconds, schedule.memory, schedule.moved, schedule.link)


def choose(planned: Planned) -> Chosen:
    problem, timings = planned.problem, planned.timings
    with timed(timings, "lowering"):
        ways = [way for candidate in planned.candidates for way in _ways(candidate, problem)]
        ways.sort(key=lambda way: way.rank(problem.machine))
    best, alternatives = ways[0], tuple(way.described for way in ways)
    return Chosen(problem, best.candidate, best.schedule, best.once, alternatives, planned.cut_short, timings)


def _ways(candidate: Candidate, problem: Problem) -> Iterator[_Way]:
    _, inputs, outputs, machine, settings, loop = problem
    pipeline, rates = build_pipeline(candidate.extraction), Rates(machine)
    if settings.precision == "input":
        pipeline = narrowed(pipeline, outputs)
    if loop is None:
        held = frozenset(slot for slot, leaf in enumerate(inputs) if machine.holds_in_place(leaf))
        for schedule in schedules(pipeline, Site(inputs, outputs, machine, settings, Mesh(), held)):
            yield _Way(candidate, schedule)
        return
    for variant, copied, doubled in orientations(pipeline, candidate.transposed, len(inputs), loop, rates):
        copies = [dict(loop.transposed)[slot] for slot in copied]
        given = (*inputs, *copies)
        constant = loop.constant.union(range(len(inputs), len(given)))
        by_slot = loop.mesh.extended(transposes(slot, copy) for copy, slot in enumerate(copied, len(inputs)))
        mesh = by_slot.renamed(variant.leaves).extended(ties_of(variant))
        once, made, body, further = hoist(variant, given, constant, mesh, machine.loop_placement)
        first = schedules(once, Site(given, made, machine, settings._replace(exchange="auto"), mesh, frozenset()))[0]
        seconds = first.seconds * bool(made) + sum(map(rates.transpose, copies))
        before = Once(copied, (*given, *further), made, first, seconds)
        constant |= frozenset(range(len(given), len(before.inputs)))
        site = Site(before.inputs, outputs, machine, settings, mesh, constant, True)
        for schedule in schedules(body, site, by_rows=bool(doubled) and machine.is_cluster):
            yield _Way(candidate, schedule, before, doubled)
