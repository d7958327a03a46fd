"""The ways in which a group's operands can reach its tasks, and its partial sums be added up, each with its traffic.

An operand moves whole, is *relayed*, or is *routed*. A sum is added in a tree, is *scattered*, or is routed.
`plan.traffic` describes and prices each. On a grid they apply within one row or column of it.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from ...config import Settings
from ...ir.inputs import Input, Output
from ...ir.loops import ITERATIONS
from ...ir.nodes import Top
from ...ir.sharding import THIN, WHOLE, Edges, Mesh, Sharding
from ...runtime.program import Labels, Stage
from .. import traffic
from ..machine import Machine
from ..traffic import Traffic
from .groups import Group, accesses, split_axes
from .routes import Routing, routing_of
from .stages import Pipeline

Cuts = tuple[Edges, ...]  # along each split label of a group
_LISTING = 25  # entry visits to list an entry's line and renumber it, or to cut it out for a grid


class Location(NamedTuple):
    """Where a buffer lies when a group comes to read it."""

    pieces: int = 1  # the chunks or the results of tasks that hold it
    sharding: Sharding | None = None  # if those are known to lie on the workers of its shards
    delivered: frozenset[Hashable] = frozenset()  # how earlier groups have had it sent to all workers
    at_hand: bool = False  # was it read or made by the group before, in a single task?


class Site(NamedTuple):
    """Where a pipeline is to run, and what it finds there."""

    inputs: Sequence[Input]
    outputs: Sequence[Output]
    machine: Machine
    settings: Settings
    mesh: Mesh  # which knows the pipeline's buffers
    fixed: frozenset[int]  # the slots of inputs that stay on their workers, unchanged, from one run to the next
    is_loop: bool = False

    def location_of_input(self, buffer: int, slot: int) -> Location:
        leaf = self.inputs[slot]
        sharding = self.mesh.sharding(buffer, leaf.shape, leaf.sparse) if leaf.placement == "tasks" else None
        return Location(math.prod(map(len, leaf.chunks)), sharding)


class Exchange(NamedTuple):
    """The ways that a group takes, for all the buffers that allow them."""

    routes: bool = False
    relays: bool = False
    scatters: bool = False


class Moves(NamedTuple):
    """An exchange, spelt out for a group's buffers. The other operands move whole, and the other sums in a tree."""

    routing: Routing | None = None
    relayed: tuple[int, ...] = ()
    scattered: tuple[int, ...] = ()
    tiled: tuple[int, ...] = ()  # inputs of which each task of a grid keeps its own tile


class Access(NamedTuple):
    """A buffer that a group reads from outside, or makes for others."""

    buffer: int
    nbytes: float
    bytes_sent: float
    axes: tuple[int | None, ...]  # along which each split label cuts it
    leaf: Input | None
    written: bool
    routed_axis: int | None  # if it is dense, and a route could serve it

    @property
    def split(self) -> tuple[bool, ...]:
        return tuple(axis is not None for axis in self.axes)

    def copies(self, cuts: Cuts) -> int:
        """The number of tasks that touch each cell."""
        return math.prod(len(edges) - 1 for edges, is_split in zip(cuts, self.split, strict=True) if not is_split)

    def share(self, cuts: Cuts, workers: int) -> float:
        """The share of the cells that one worker's tasks touch. Those follow each other, row by row of a grid."""
        share, run = 1.0, math.ceil(task_count(cuts) / workers)
        for edges, is_split in zip(cuts[::-1], self.split[::-1], strict=True):
            count = len(edges) - 1
            if is_split:
                share *= min(run, count) / count
            run = math.ceil(run / count)
        return share


def task_count(cuts: Cuts) -> int:
    return math.prod(len(edges) - 1 for edges in cuts)


class Exchanges:
    """The exchanges of one group.

    In a loop on a cluster, all groups cut an axis at the same *agreed* edges, which are the mesh's, and tasks keep to
    their workers. A buffer whose sharding matches the tasks then need not move.
    """

    def __init__(
        self, pipeline: Pipeline, group: Group, kept: Collection[int], site: Site, locations: Mapping[int, Location]
    ) -> None:
        self.pipeline, self.group, self.site, self.locations = pipeline, group, site, locations
        self.machine = site.machine
        self.leaves = {buffer: site.inputs[slot] for buffer, slot in pipeline.leaves.items()}
        self.results = {ref.node for ref in pipeline.outputs}
        self.agreed = _agreed_cuts(next(iter(group.values())), site.mesh)
        self.routing = self._routing()
        made = {stage.target for stage in group.values()}
        self.accesses = {  # in order, so that sums over it round alike in every process
            self._access(at, buffer, labels, buffer in made): None
            for at, stage in group.items()
            for buffer, labels in accesses(stage)
            if buffer not in made or (buffer in kept and buffer == stage.target)
        }
        self.reads = [item for item in self.accesses if not item.written]
        self.writes = [item for item in self.accesses if item.written]

    @property
    def likeness(self) -> Hashable:
        """All that the prices depend on."""
        accessed = tuple(
            (*rest, self.pipeline.buffers[buffer], self.locations.get(buffer), self._role(buffer))
            for buffer, *rest in self.accesses
        )
        return accessed, self.agreed, self.routing and (self.routing.axis, self.routing.sources)

    def cuts_of_operands(self) -> list[Cuts]:
        """The cuts at which the tasks would find an operand on their own workers."""
        return [cuts for item in self.reads if (cuts := self._cuts_of(item))]

    def offered(self, cuts: Cuts) -> list[Exchange]:
        if self._workers(cuts) < 2:
            return [Exchange()]
        routes = [False, True] if self.routing else [False]
        if self.routing and self.site.settings.exchange == "routed":
            routes = [True]
        relays = [False, True] if any(self._can_relay(item, cuts) for item in self.reads) else [False]
        scatters = [False, True] if any(self._can_scatter(item, cuts) for item in self.writes) else [False]
        return list(itertools.starmap(Exchange, itertools.product(routes, relays, scatters)))

    def moves(self, cuts: Cuts, exchange: Exchange) -> Moves:
        reads = [item for item in self.reads if not self._is_routed(item, exchange)]
        writes = [item for item in self.writes if not self._is_routed(item, exchange)]
        return Moves(
            self.routing if exchange.routes else None,
            tuple(sorted({item.buffer for item in reads if exchange.relays and self._can_relay(item, cuts)})),
            tuple(sorted({item.buffer for item in writes if self.is_scattered(item, cuts, exchange)})),
            tuple(sorted({item.buffer for item in reads if self._holds_tiles(item, cuts)})),
        )

    def price(self, cuts: Cuts, exchange: Exchange, fan_in: int) -> tuple[float, float, float]:
        """The seconds that the tasks wait for their operands and their sums, the bytes moved, and those over the
        busiest link."""
        machine, tasks = self.machine, task_count(cuts)
        reads = {item: self._reading(item, cuts, exchange) for item in self.reads}
        phases = [
            traffic.together(reads.values()),
            traffic.together(self._adding(item, cuts, exchange, fan_in) for item in self.writes),
            traffic.together(self._handing_over(item, cuts, exchange) for item in self.writes),
        ]
        seconds = sum(phase.seconds(machine) for phase in phases) + self._preparing(cuts, exchange) / ITERATIONS
        if self.agreed and tasks > 1 and not any(self._stays(item, cuts) for item in reads):
            seconds += traffic.DEALING_HOPS * machine.hop
        # A single task joins the one before it, and finds its buffers there. They stay in the time all the same:
        # groups are tiled one by one, and would else be drawn into a single task.
        spared = traffic.together(reads[item] for item in reads if tasks == 1 and self._location(item).at_hand)
        moved, link = sum(phase.moved for phase in phases), sum(phase.link for phase in phases)
        return seconds, moved - spared.moved, max(0.0, link - spared.link)

    def locations_after(self, cuts: Cuts, exchange: Exchange) -> dict[int, Location]:
        """Where the buffers lie once the group has run."""
        if not self.machine.is_cluster:
            return {}
        found = {buffer: at._replace(at_hand=False) if at.at_hand else at for buffer, at in self.locations.items()}
        for item in self.accesses:
            location = self._made_at(item, cuts, exchange) if item.written else found.get(item.buffer, Location())
            if not item.written and (way := self._delivery(item, cuts, exchange)) is not None:
                location = location._replace(delivered=location.delivered | {way})
            found[item.buffer] = location._replace(at_hand=task_count(cuts) == 1)
        return found

    def is_scattered(self, item: Access, cuts: Cuts, exchange: Exchange) -> bool:
        """Whether each worker adds up a span of the sum."""
        return self._is_routed(item, exchange) or (exchange.scatters and self._can_scatter(item, cuts))

    def touched(self, item: Access, cuts: Cuts, exchange: Exchange) -> float:
        """The share of a buffer's lines that one worker deals with."""
        return self._reach(self._workers(cuts)) if self._is_routed(item, exchange) else 1.0

    def _routing(self) -> Routing | None:
        """The group's routing, if it may have one. Routes repay their making only for patterns that stay."""
        exchange = self.site.settings.exchange
        if self.machine.workers < 2 or exchange not in ("auto", "routed"):
            return None
        routing = routing_of(self.pipeline, self.group, self.site.is_loop)
        stays = routing and self.site.fixed.issuperset(self.pipeline.leaves[buffer] for buffer in routing.sources)
        return routing if stays or exchange == "routed" else None

    def _access(self, at: int, buffer: int, labels: Labels, written: bool) -> Access:
        pipeline, label = self.pipeline, self.routing.labels.get(at) if self.routing else None
        routed_axis = labels.index(label) if label in labels and not pipeline.buffers[buffer].sparse else None
        axes = tuple(labels.index(split) if split in labels else None for split in self.group[at].split)
        sizes = pipeline.nbytes(buffer), pipeline.bytes_sent(buffer)
        return Access(buffer, *sizes, axes, self.leaves.get(buffer), written, routed_axis)

    def _role(self, buffer: int) -> Hashable:
        """All else that a buffer's traffic depends on."""
        if not self.machine.is_cluster:
            return None
        return self.pipeline.leaves.get(buffer) in self.site.fixed, buffer in self.results, self._kept_as(buffer)

    def _reading(self, item: Access, cuts: Cuts, exchange: Exchange) -> Traffic:
        machine, location, tasks, workers = self.machine, self._location(item), task_count(cuts), self._workers(cuts)
        holders = min(location.pieces, machine.workers)
        if self._stays(item, cuts):
            return Traffic(edges=tasks)
        if self._is_routed(item, exchange):
            moving = traffic.picked(item.bytes_sent * self.touched(item, cuts, exchange), holders, workers, machine)
            edges = tasks * holders
        elif exchange.relays and self._can_relay(item, cuts):
            moving = traffic.relayed(item.bytes_sent, location.pieces, workers, machine)
            edges = tasks * traffic.team_size(workers)
        else:
            moving = traffic.fetched(item.bytes_sent * item.share(cuts, workers), holders, workers, machine)
            edges = max(tasks, location.pieces * item.copies(cuts))
        if self._delivery(item, cuts, exchange) in location.delivered:
            return Traffic(edges=edges)
        if item.leaf is not None and item.leaf.placement == "memory":  # it comes from the client, by the scheduler
            moving = moving._replace(moved=moving.moved + 2 * item.bytes_sent, sent=moving.sent + 2 * item.bytes_sent)
        return moving._replace(edges=moving.edges + edges)

    def _adding(self, item: Access, cuts: Cuts, exchange: Exchange, fan_in: int) -> Traffic:
        if (copies := item.copies(cuts)) == 1:
            return Traffic()
        regions, workers = task_count(cuts) // copies, self._workers(cuts)
        nbytes = item.bytes_sent * self.touched(item, cuts, exchange) / regions
        makers = min(copies, max(1, round(item.share(cuts, workers) * workers)))  # of one region
        if self.is_scattered(item, cuts, exchange):
            each = traffic.scattered(nbytes, makers, self.machine)
        else:
            each = traffic.in_tree(nbytes, copies, makers, max(2, fan_in))
            beside = (
                other.bytes_sent / task_count(cuts) * other.copies(cuts) for other in self.writes if other != item
            )
            if traffic.is_worth_picking(sum(beside), self.machine):
                each = each._replace(tasks=copies, edges=each.edges + copies)
        return each._replace(moved=each.moved * regions, tasks=each.tasks * regions, edges=each.edges * regions)

    def _handing_over(self, item: Access, cuts: Cuts, exchange: Exchange) -> Traffic:
        """The traffic that takes a loop's result to where the next iteration expects it."""
        if not (self.site.is_loop and item.buffer in self.results):
            return Traffic()
        wanted, location = self._kept_as(item.buffer), self._made_at(item, cuts, exchange)
        if wanted == (location.sharding if location.pieces > 1 else WHOLE):
            return Traffic()
        holders, readers = min(location.pieces, self.machine.workers), self._workers(wanted.edges)
        return traffic.fetched(item.bytes_sent / readers, holders, readers, self.machine)

    def _preparing(self, cuts: Cuts, exchange: Exchange) -> float:
        """The seconds for working out routes, or for cutting a grid's tiles, which is done once."""
        machine, workers = self.machine, self._workers(cuts)
        if exchange.routes and self.routing:
            entries = sum(self.pipeline.stored[buffer] for buffer in self.routing.sources)
            lists = traffic.fetched(4 * self.routing.length * self._reach(workers) * workers, workers, workers, machine)
            moving = lists._replace(tasks=2 * workers, edges=workers**2)
        else:
            tiled = {item.buffer for item in self.reads if self._holds_tiles(item, cuts)}
            entries = sum(self.pipeline.stored[buffer] * (len(cuts[1]) - 1) for buffer in sorted(tiled))
            moving = traffic.fetched(16 * entries / workers, workers, workers, machine)
        return entries * _LISTING * machine.entry / workers + moving.seconds(machine)

    def _made_at(self, item: Access, cuts: Cuts, exchange: Exchange) -> Location:
        if self.is_scattered(item, cuts, exchange):
            kept_as = self._kept_as(item.buffer)
            return Location(self._workers(cuts), kept_as if kept_as.split else None)
        split = tuple(axis for axis in item.axes if axis is not None)
        sharding = Sharding(split, tuple(itertools.compress(cuts, item.split))) if self.agreed and split else None
        return Location(task_count(cuts) // item.copies(cuts), sharding)

    def _delivery(self, item: Access, cuts: Cuts, exchange: Exchange) -> Hashable:
        """What tells this way of sending a buffer to all workers from others, or None if it is not so sent."""
        if self.routing and self._is_routed(item, exchange):
            return cuts, self.routing.sources, self.routing.axis, item.routed_axis
        if self.agreed and item.copies(cuts) > 1:
            return cuts, item.axes, exchange.relays and self._can_relay(item, cuts)
        return None

    def _stays(self, item: Access, cuts: Cuts) -> bool:
        """Whether each task finds its part of the buffer on its own worker."""
        if item.leaf is not None and self.machine.holds_in_place(item.leaf):
            return True
        return (self.agreed is not None and self._cuts_of(item) == cuts) or self._holds_tiles(item, cuts)

    def _cuts_of(self, item: Access) -> Cuts | None:
        """The edges of the buffer's shards, if those run along the group's split labels."""
        sharding = self._location(item).sharding
        return sharding.edges if sharding and sharding.split == item.axes else None

    def _holds_tiles(self, item: Access, cuts: Cuts) -> bool:
        buffer = item.buffer
        if len(cuts) != 2 or cuts != self.agreed or not self.pipeline.buffers[buffer].sparse:
            return False
        loads = ((stage, op) for stage in self.group.values() for op in stage.loads if op.attr == buffer)
        is_tiled = all(None not in split_axes(stage, op.labels) for stage, op in loads)
        return is_tiled and self.pipeline.leaves.get(buffer) in self.site.fixed

    def _can_relay(self, item: Access, cuts: Cuts) -> bool:
        team, is_whole = traffic.team_size(self._workers(cuts)), not any(item.split)
        return is_whole and self._is_plain(item) and 1 < team <= self._location(item).pieces

    def _can_scatter(self, item: Access, cuts: Cuts) -> bool:
        is_large = self.machine.transfer(item.bytes_sent) > self.machine.task
        return is_large and item.copies(cuts) > 1 and self._is_plain(item)

    def _is_plain(self, item: Access) -> bool:
        """Whether the buffer can be dealt out in spans of a long axis."""
        shape, _, sparse, reducer = self.pipeline.buffers[item.buffer]
        return not sparse and not isinstance(reducer, Top) and max(shape, default=0) >= THIN

    def _is_routed(self, item: Access, exchange: Exchange) -> bool:
        return exchange.routes and item.routed_axis is not None

    def _reach(self, workers: int) -> float:
        """The share of the lines on a route. A loop's constants have the pattern of a matrix that was measured."""
        assert self.routing is not None
        matrices = [self.leaves[buffer] for buffer in self.routing.sources]
        measured = [matrix for matrix in matrices if matrix.reach]
        return max(traffic.reach(matrix, self.routing.axis, workers) for matrix in measured or matrices)

    def _workers(self, cuts: Cuts) -> int:
        return min(task_count(cuts), self.machine.workers)

    def _location(self, item: Access) -> Location:
        return self.locations.get(item.buffer, Location())

    def _kept_as(self, buffer: int) -> Sharding:
        shape, _, sparse, _ = self.pipeline.buffers[buffer]
        return self.site.mesh.sharding(buffer, shape, sparse)


def _agreed_cuts(stage: Stage, mesh: Mesh) -> Cuts | None:
    """The edges at which a loop cuts the stage's split labels, if they all run along axes of its mesh."""
    axes = []
    for label in stage.split:
        dimensions = ((buffer, labels.index(label)) for buffer, labels in accesses(stage) if label in labels)
        if (axis := next(filter(None, (mesh.axis(at, stage.sizes[label]) for at in dimensions)), None)) is None:
            return None
        axes.append(axis.edges)
    return mesh.grid(*axes) if len(axes) == 2 else tuple(axes) or None
