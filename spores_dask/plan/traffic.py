"""The one price of traffic: the bytes over the busiest link, and the scheduler's work for the tasks that move them.

Each way to move a value is a function that gives its `Traffic`. Extraction and scheduling both price with these.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..ir.inputs import Input
from .machine import Machine

# What a task and a dependency add to a graph, and to the scheduler's messages. See `benchmarks.cost_model`.
TASK_BYTES, EDGE_BYTES = 2000, 200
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
    return (tasks + edges * machine.edge) * machine.task + machine.transfer(tasks * TASK_BYTES + edges * EDGE_BYTES)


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


def scattered(nbytes: float, makers: int, owners: int, machine: Machine) -> Traffic:
    """Each of `makers` workers has so many bytes of partial sums, and each of `owners` adds up a range of them."""
    traffic = picked(nbytes * makers / owners, makers, owners, machine)
    return traffic._replace(tasks=traffic.tasks + owners, rounds=2)


def in_tree(nbytes: float, count: int, fan_in: int, machine: Machine) -> Traffic:
    """So many partial sums are added up, `fan_in` at a time. Those of one worker come first."""
    workers, inputs, left = min(count, machine.workers), 0, count
    while left > 1 and workers > 1:
        after = math.ceil(left / fan_in)
        inputs += math.ceil(min(left, workers) / min(after, workers)) - 1
        left = after
    each = nbytes * machine.remote_share
    return Traffic(each * max(0, workers - 1), each * inputs, 0, 0, count)


def summed(nbytes: float, machine: Machine) -> Traffic:
    """The cheaper way to add up a partial sum from every worker."""
    workers = machine.workers
    ways = in_tree(nbytes, workers, 4, machine), scattered(nbytes, workers, workers, machine)
    return min(ways, key=lambda way: way.seconds(machine))


def reach(matrix: Input, axis: int, workers: int) -> float:
    """The share of a matrix's lines along an axis that one worker's entries touch, if the other axis is dealt out.
    Unless it was measured, the entries are taken to be spread evenly, which touches the most."""
    if axis == 1 and matrix.reach is not None:
        parts, share = matrix.reach
        return 1 - (1 - share) ** (parts / workers)
    return -math.expm1(-matrix.stored / workers / matrix.shape[axis])
