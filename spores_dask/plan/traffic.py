"""The one price of traffic: the bytes over the busiest link, and the scheduler's work for the tasks that move them.

Each way to move a value is a function that gives its `Traffic`. Extraction and scheduling both price with these.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..ir.inputs import Input
from .machine import Machine

# What a task and a dependency add to a graph, and to the scheduler's messages.
_TASK_BYTES, _EDGE_BYTES = 2000, 200
_PICK_TASKS = 2  # a pick has to spare a link the time that so many tasks take the scheduler
_DEALT_DIRECTLY = 32  # tasks. Among more, a second step spares two thirds of the pieces or more.
DEALING_HOPS = 4  # to pick, send and collect the pieces of values that one worker could have kept


class Traffic(NamedTuple):
    """Transfers that go on at the same time."""

    moved: float = 0.0  # bytes, in all
    received: float = 0.0  # by the busiest worker
    sent: float = 0.0  # by the busiest worker
    tasks: float = 0  # that only pick or add up what moves
    edges: float = 0  # dependencies between tasks
    rounds: int = 0  # of those tasks

    @property
    def link(self) -> float:
        """The bytes over the busiest link, which carries both directions at once."""
        return max(self.received, self.sent)

    def seconds(self, machine: Machine) -> float:
        return machine.transfer(self.link) + scheduling(self.tasks, self.edges, machine) + self.rounds * machine.hop


def scheduling(tasks: float, edges: float, machine: Machine) -> float:
    """The scheduler's seconds for a graph's tasks and edges, and for their bytes, which all pass its link."""
    return (tasks + edges * machine.edge) * machine.task + machine.transfer(graph_bytes(tasks, edges))


def graph_bytes(tasks: float, edges: float) -> float:
    return tasks * _TASK_BYTES + edges * _EDGE_BYTES


def together(transfers: Iterable[Traffic]) -> Traffic:
    """The traffic of several values that move side by side. One task picks from all of them."""
    moved = received = sent = tasks = edges = 0.0
    rounds = 0
    for traffic in transfers:
        moved, received, sent = moved + traffic.moved, received + traffic.received, sent + traffic.sent
        tasks, edges, rounds = max(tasks, traffic.tasks), edges + traffic.edges, max(rounds, traffic.rounds)
    return Traffic(moved, received, sent, tasks, edges, rounds)


def fetched(nbytes: float, holders: int, readers: int, machine: Machine) -> Traffic:
    """Each of `readers` workers gets so many bytes of a value that is spread over `holders` workers."""
    each = nbytes * machine.remote_share
    return Traffic(each * readers, each, each * readers / holders)


def picked(nbytes: float, holders: int, readers: int, machine: Machine) -> Traffic:
    """The same, if each reader wants other rows. Dask moves a result whole, so every pair of workers takes a task."""
    pairs = holders * readers
    return fetched(nbytes, holders, readers, machine)._replace(tasks=pairs, edges=2 * pairs, rounds=1)


def is_worth_picking(spared: float, machine: Machine) -> bool:
    """Whether a further task pays, if it picks from a result and so keeps these bytes from moving."""
    return machine.transfer(spared) > _PICK_TASKS * machine.task


def team_size(readers: int) -> int:
    return math.isqrt(readers)


def dealing_team(count: int) -> int:
    """The size of the teams through which so many tasks deal a piece to each of as many. 1 means directly."""
    return team_size(count) if count > _DEALT_DIRECTLY else 1


def dealt(nbytes: float, sources: int, targets: int, machine: Machine) -> Traffic:
    """Each of `sources` tasks deals a piece of its part of a value to each of `targets`."""
    workers, team = max(1, machine.workers), dealing_team(min(sources, targets))
    steps = 1 + (team > 1)
    pieces = steps * sources * targets / team
    return fetched(steps * nbytes / workers, workers, workers, machine)._replace(tasks=pieces, edges=2 * pieces)


def relayed(nbytes: float, pieces: int, readers: int, machine: Machine) -> Traffic:
    """All readers get all pieces, in two steps that take fewer edges. Readers form teams. Each member joins a bundle of
    the pieces, and then fetches the others' bundles."""
    team = team_size(readers)
    teams = readers // team
    first = fetched(nbytes / team, min(pieces, machine.workers), team * teams, machine)
    second = fetched(nbytes * (1 - 1 / team) / machine.remote_share, team * teams, readers, machine)
    return together([first, second])._replace(tasks=team * teams, edges=pieces * teams, rounds=1)


def scattered(nbytes: float, makers: int, machine: Machine) -> Traffic:
    """Each of `makers` workers has so many bytes of partial sums, and adds up a span of everyone's."""
    traffic = picked(nbytes, makers, makers, machine)
    return traffic._replace(tasks=traffic.tasks + makers, rounds=2)


def in_tree(nbytes: float, count: int, makers: int, fan_in: int) -> Traffic:
    """So many partial sums, which lie in order on `makers` workers, are added up `fan_in` at a time."""
    left, moved, received = count, 0.0, 0.0
    while left > 1 and makers > 1:
        remote = max(0, min(fan_in, left) - math.ceil(left / makers))
        left = math.ceil(left / fan_in)
        moved, received = moved + nbytes * remote * left, received + nbytes * remote
    return Traffic(moved, received, edges=count)


def summed(nbytes: float, machine: Machine, touched: float = 1.0) -> float:
    """The seconds of the quickest way to add up a partial sum from every worker, which has touched this share of it."""
    workers = machine.workers
    ways = in_tree(nbytes, workers, workers, 4), scattered(nbytes * touched, workers, machine)
    return min(way.seconds(machine) for way in ways)


def reach(matrix: Input, axis: int, workers: int) -> float:
    """The share of a matrix's lines along an axis that one worker's entries touch, if the other axis is dealt out.
    Unless it was measured, the entries are taken to be spread evenly, which touches the most."""
    if axis == 1 and matrix.reach is not None:
        parts, share = matrix.reach
        return 1 - (1 - share) ** (parts / workers)
    return -math.expm1(-matrix.stored / workers / matrix.shape[axis])
