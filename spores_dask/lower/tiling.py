"""Divides a group of stages among tasks, and predicts their time, traffic and memory."""

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..config import Settings
from ..ir.inputs import Input, Output
from ..ir.loops import ITERATIONS
from ..ir.nodes import Top
from ..ir.sharding import THIN, WHOLE, Edges, Mesh, Sharding
from ..plan.machine import Machine
from ..plan.traffic import DEALING_HOPS, Traffic, fetched, in_tree, picked, reach, scattered, scheduling, together
from ..runtime.program import Box, Labels, Stage
from .groups import Group, accesses, split_axes
from .routes import Routing, routing_of
from .stages import Pipeline

MOST_TASKS = 100_000
_LEAST_TASK_SECONDS = 50e-6  # finer shards would save no memory worth having
_STREAMED_BYTES = 2**28  # of lazy input and result in one task, so that Dask can free or spill them in pieces
_CHUNK_SECONDS = 65e-6  # to check a chunk and hand it to a kernel
_COPY, _TRANSPOSE = 2.0, 6.0  # of a dense element to fresh memory, in operations
_SNAP = 0.03  # of a task's work: a cut this near a chunk's edge moves there, and saves a chunk's handling
# If no tiling fits, these multiples of the least memory are accepted for speed, within the task memory and past it.
_WITHIN_LIMIT, _PAST_LIMIT = 2, 1.2
_UNEVEN = 0.12  # entries are counted by chunk only, so a task may be this much slower than predicted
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

    def scatters(self, pipeline: Pipeline, buffer: int) -> bool:
        """Whether a partial sum is large enough to take part, where its group's sums are scattered."""
        shape, _, sparse, reducer = pipeline.buffers[buffer]
        is_plain = not sparse and not isinstance(reducer, Top) and max(shape, default=0) >= THIN
        return is_plain and self.machine.transfer(pipeline.bytes_sent(buffer)) > self.machine.task

    def holds_tiles(self, pipeline: Pipeline, buffer: int, group: Group, edges: tuple[Edges, ...]) -> bool:
        """Whether each task of a loop's grid keeps its own tile of this input."""
        if len(edges) != 2 or not pipeline.buffers[buffer].sparse or pipeline.leaves.get(buffer) not in self.fixed:
            return False
        reads = (split_axes(s, op.labels) for s in group.values() for op in s.loads if op.attr == buffer)
        is_tiled = all(None not in axes for axes in reads)
        return is_tiled and edges == _agreed_edges(next(iter(group.values())), self.mesh)


class Exchange(NamedTuple):
    """How a group's operands reach its tasks, and how their partial sums are added up."""

    is_routed: bool = False  # do only the lines move that a worker's entries touch? Else operands move whole.
    scatters: bool = False  # does each worker add up a range of the sums that are not routed? Else a tree does.


class Tiling(NamedTuple):
    """How a group is divided among tasks, and what that is predicted to cost."""

    edges: tuple[Edges, ...]  # along each split label
    seconds: float
    moved: float  # bytes between workers
    link: float  # and over the busiest link
    memory: float  # bytes in the largest task
    fan_in: int  # how many partial results one task adds up
    exchange: Exchange

    @property
    def tasks(self) -> int:
        return _count(self.edges)

    @property
    def boxes(self) -> list[Box]:
        return list(itertools.product(*map(itertools.pairwise, self.edges)))


class _Guide(NamedTuple):
    """The chunks of the largest array along one split label, and how its entries are spread."""

    edges: np.ndarray
    filled: np.ndarray  # the share of the entries before each edge
    rigid: bool  # must cuts fall on the edges?


class _Access(NamedTuple):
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


def kept_buffers(pipeline: Pipeline, group: Group) -> frozenset[int]:
    """The group's targets that are needed outside it."""
    needed = {op.attr for at, step in enumerate(pipeline.steps) if at not in group for op in step.stage.loads}
    needed.update(ref.node for ref in pipeline.outputs)
    return frozenset(stage.target for stage in group.values() if stage.target in needed)


def kept_by_each(pipeline: Pipeline, groups: Sequence[Group]) -> list[frozenset[int]]:
    """`kept_buffers` of all the groups, in one pass."""
    maker = {stage.target: n for n, group in enumerate(groups) for stage in group.values()}
    loads = ((n, op.attr) for n, group in enumerate(groups) for stage in group.values() for op in stage.loads)
    needed = {buffer for n, buffer in loads if maker.get(buffer) != n} | {ref.node for ref in pipeline.outputs}
    return [frozenset(stage.target for stage in group.values() if stage.target in needed) for group in groups]


class Tiler:
    """Prices the tilings of one group, each with its best exchange.

    In a loop on a cluster, all groups cut an axis at the same *agreed* edges, which are the mesh's. A buffer whose
    sharding matches the tasks then need not move.
    """

    def __init__(
        self, pipeline: Pipeline, group: Group, kept: Collection[int], site: Site, locations: Mapping[int, Location]
    ) -> None:
        inputs, outputs, machine = site.inputs, site.outputs, site.machine
        self.pipeline, self.group, self.site, self.machine, self.locations = pipeline, group, site, machine, locations
        self.leaves = {buffer: inputs[slot] for buffer, slot in pipeline.leaves.items()}
        self.results = {ref.node: (ref, out) for ref, out in zip(pipeline.outputs, outputs, strict=True)}
        first = next(iter(group.values()))
        self.sizes = [first.sizes[label] for label in first.split]
        self.agreed = _agreed_edges(first, site.mesh)
        self.routing = self._routing()
        self.guides = [self._guide(dimension) for dimension in range(len(self.sizes))]
        steps = [pipeline.steps[at] for at in group]
        self.sparse_seconds = sum(step.seconds for step in steps if step.entries)
        self.dense_seconds = sum(step.seconds for step in steps if not step.entries)
        made = {stage.target for stage in group.values()}
        self.accesses = {  # in order, so that sums over it round alike in every process
            self._access(at, b, labels, b in made): None
            for at, stage in group.items()
            for b, labels in accesses(stage)
            if b not in made or (b in kept and b == stage.target)
        }
        copying = {b: self._copying(stage, b, labels) for stage in group.values() for b, labels in accesses(stage)}
        outside = {item.buffer for item in self.accesses}
        self.dense_seconds += sum(pipeline.stored[b] * copying[b] for b in outside) * machine.element

    @property
    def likeness(self) -> Hashable:
        """All that `best` depends on. It is equal for the repeated groups of a long program."""
        guides = tuple((guide.edges.tobytes(), guide.filled.tobytes(), guide.rigid) for guide in self.guides)
        accessed = tuple(
            (*rest, self.pipeline.buffers[buffer], self.locations.get(buffer), self._role(buffer))
            for buffer, *rest in self.accesses
        )
        route = self.routing and (self.routing.axis, self.routing.sources)
        return guides, accessed, self.agreed, route, self.sparse_seconds, self.dense_seconds

    def locations_after(self, tiling: Tiling) -> dict[int, Location]:
        """Where the buffers lie once the group has run."""
        if not self.machine.is_cluster:
            return {}
        found = {buffer: at._replace(at_hand=False) if at.at_hand else at for buffer, at in self.locations.items()}
        for item in self.accesses:
            location = self._made_at(item, tiling.edges, tiling.exchange) if item.written else found.get(item.buffer)
            location = location or Location()
            if not item.written and (way := self._delivery(item, tiling.edges, tiling.exchange)) is not None:
                location = location._replace(delivered=location.delivered | {way})
            found[item.buffer] = location._replace(at_hand=tiling.tasks == 1)
        return found

    def best(self) -> Tiling:
        """The fastest tiling among those that fit in memory, or else the one that comes closest."""
        threads, ceiling = self.machine.threads, self.machine.task_memory
        if self.agreed is not None:
            offered = [self._priced(list(map(np.array, self.agreed)))[0]]
            if not self._is_forced:
                offered.append(self._priced([np.array([0, size]) for size in self.sizes])[0])
            if fitting := [tiling for tiling in offered if tiling.memory <= ceiling]:
                return min(fitting, key=lambda tiling: tiling.seconds)
        counts = sorted({1, *(2**n for n in range(threads.bit_length())), threads, 2 * threads, 4 * threads})
        tilings = [self._tiling(count) for count in (counts if self.sizes else [1])]
        if self._is_forced:
            tilings = [pair for pair in tilings if pair[0].tasks > 1] or tilings
        count = counts[-1]
        most = min(MOST_TASKS, (self.sparse_seconds + self.dense_seconds) / _LEAST_TASK_SECONDS)
        while self.sizes and count < most and not self._fits(*tilings[-1]):
            count *= 2
            tilings.append(self._tiling(count))
            if tilings[-1][0].edges == tilings[-2][0].edges:
                break
        least = min(tiling.memory for tiling, _ in tilings)
        fitting = [tiling for tiling, streamed in tilings if self._fits(tiling, streamed)]
        close = [
            tiling
            for tiling, _ in tilings
            if tiling.memory <= max(min(ceiling, _WITHIN_LIMIT * least), _PAST_LIMIT * least)
        ]
        return min(fitting or close, key=lambda tiling: tiling.seconds)

    @property
    def _is_forced(self) -> bool:
        """Whether the user asks for an exchange, which a single task would not have."""
        exchange = self.site.settings.exchange
        return self.machine.workers > 1 and exchange != "auto" and self.sparse_seconds > 0

    def _routing(self) -> Routing | None:
        """The group's routing, if it may have one. Routes repay their making only for patterns that stay."""
        exchange = self.site.settings.exchange
        if self.machine.workers < 2 or exchange not in ("auto", "routed"):
            return None
        routing = routing_of(self.pipeline, self.group, self.site.is_loop)
        stays = routing and self.site.fixed.issuperset(self.pipeline.leaves[buffer] for buffer in routing.sources)
        return routing if stays or exchange == "routed" else None

    def _access(self, at: int, buffer: int, labels: Labels, written: bool) -> _Access:
        pipeline, label = self.pipeline, self.routing.labels.get(at) if self.routing else None
        routed_axis = labels.index(label) if label in labels and not pipeline.buffers[buffer].sparse else None
        sizes = pipeline.nbytes(buffer), pipeline.bytes_sent(buffer)
        return _Access(buffer, *sizes, _axes(self.group[at], labels), self.leaves.get(buffer), written, routed_axis)

    def _role(self, buffer: int) -> Hashable:
        """All else that a buffer's traffic depends on."""
        if not self.machine.is_cluster:
            return None
        is_fixed = self.pipeline.leaves.get(buffer) in self.site.fixed
        return is_fixed, buffer in self.results, self._kept_as(buffer)

    def _kept_as(self, buffer: int) -> Sharding:
        shape, _, sparse, _ = self.pipeline.buffers[buffer]
        return self.site.mesh.sharding(buffer, shape, sparse)

    def _copying(self, stage: Stage, buffer: int, labels: Labels) -> float:
        """Operations for each element, if a loop needs a dense array's rows concatenated, cut or transposed first."""
        if self.pipeline.buffers[buffer].sparse or stage.method != "loop" or stage.iterated:
            return 0
        axes, leaf = [axis for axis in split_axes(stage, labels) if axis is not None], self.leaves.get(buffer)
        if leaf is None or not axes:
            return _COPY * (len(axes) > 1)
        if axes[0] and len(stage.split) == len(axes):
            return _TRANSPOSE
        return _COPY * any((axis in axes) == (len(chunks) == 1) for axis, chunks in enumerate(leaf.chunks) if axis)

    def _fits(self, tiling: Tiling, streamed: float) -> bool:
        return tiling.memory <= self.machine.task_memory and streamed <= _STREAMED_BYTES

    def _guide(self, dimension: int) -> _Guide:
        size, best = self.sizes[dimension], 0.0
        guide = _Guide(np.array([0, size]), np.array([0.0, 1.0]), False)
        for stage in self.group.values():
            for buffer, labels in accesses(stage):
                axis, leaf = split_axes(stage, labels)[dimension], self.leaves.get(buffer)
                weight = self.pipeline.weight(buffer)
                if axis is None or weight <= best:
                    continue
                if leaf is not None:
                    guide, best = _guide_of(leaf, axis), weight
                elif buffer in self.results:
                    ref, output = self.results[buffer]
                    edges = np.cumsum([0, *output.chunks[ref.labels[axis]]])
                    guide, best = _Guide(edges, edges / size, False), weight
        return guide

    def _edges(self, dimension: int, count: int) -> np.ndarray:
        guide = self.guides[dimension]
        total = self.sparse_seconds + self.dense_seconds
        done = (guide.filled * self.sparse_seconds + guide.edges / guide.edges[-1] * self.dense_seconds) / total
        wanted = np.linspace(0, 1, count + 1)
        after = np.clip(done.searchsorted(wanted), 1, len(done) - 1)
        nearest = np.where(wanted - done[after - 1] < done[after] - wanted, after - 1, after)
        snaps = guide.rigid | (np.abs(done[nearest] - wanted) < _SNAP / count)
        edges = np.where(snaps, guide.edges[nearest], np.interp(wanted, done, guide.edges).round())
        return np.unique([0, *edges.astype(np.int64), guide.edges[-1]])

    def _tiling(self, count: int) -> tuple[Tiling, float]:
        """A tiling into about `count` tasks, and the bytes of lazy input and result in the largest."""
        counts = [count] * len(self.sizes)
        if len(self.sizes) == 2:
            rows = min(count, max(1, round(math.sqrt(count * self.sizes[0] / self.sizes[1]))))
            counts = [rows, math.ceil(count / rows)]
        edges = [self._edges(dimension, n) for dimension, n in enumerate(counts)]
        if len(edges) == 2 and len(edges[0]) <= counts[0]:
            edges[1] = self._edges(1, math.ceil(count / (len(edges[0]) - 1)))
        return self._priced(edges)

    def _priced(self, edges: list[np.ndarray]) -> tuple[Tiling, float]:
        """The tiling with its best exchange, and the bytes of lazy input and result in its largest task."""
        bounds = tuple(tuple(along.tolist()) for along in edges)
        volumes = [np.diff(along).max() / along[-1] for along in edges]
        entries = [
            np.diff(np.interp(along, g.edges, g.filled)).max() for along, g in zip(edges, self.guides, strict=True)
        ]
        offered = [self._with_exchange(bounds, volumes, entries, exchange) for exchange in self._exchanges(bounds)]
        return min(offered, key=lambda pair: (pair[0].memory > self.machine.task_memory, pair[0].seconds))

    def _exchanges(self, edges: tuple[Edges, ...]) -> list[Exchange]:
        if min(self.machine.workers, _count(edges)) < 2:
            return [Exchange()]
        routes = (
            [False] if self.routing is None else [True] if self.site.settings.exchange == "routed" else [False, True]
        )
        sums = (item for item in self.accesses if item.written and not all(item.split))
        scatters = [False, True] if any(self.site.scatters(self.pipeline, item.buffer) for item in sums) else [False]
        return list(itertools.starmap(Exchange, itertools.product(routes, scatters)))

    def _with_exchange(
        self, edges: tuple[Edges, ...], volumes: list[float], entries: list[float], exchange: Exchange
    ) -> tuple[Tiling, float]:
        machine, tasks = self.machine, _count(edges)
        memory = streamed = handling = partial = 0.0
        for item in self.accesses:
            shares = entries if self.pipeline.buffers[item.buffer].sparse else volumes
            nbytes = item.nbytes * self._touched(item, edges, exchange)
            held = nbytes * math.prod(share for share, is_split in zip(shares, item.split, strict=True) if is_split)
            copies = _copies(item, edges)
            lazy = item.leaf is not None and item.leaf.placement == "lazy"
            chunks = math.prod(map(len, item.leaf.chunks)) if item.leaf else 1
            resident = item.leaf is not None and not lazy and all(item.split) and not machine.is_cluster
            memory += 0 if resident else held
            streamed += held if (lazy or item.written) and all(item.split) else 0
            handling += chunks * copies * _CHUNK_SECONDS
            if item.written:
                partial += held * (copies > 1 and not self._is_scattered(item, exchange))
                handling += nbytes / 8 * (copies - 1) * 2 * machine.element
            else:
                is_joined = not all(item.split) and (chunks > 1 or not item.leaf)
                handling += nbytes / 8 * copies * machine.element * is_joined

        largest = self.sparse_seconds * math.prod(entries) + self.dense_seconds * math.prod(volumes) + handling / tasks
        total = self.sparse_seconds + self.dense_seconds + handling
        rounds = math.ceil(tasks / machine.threads)
        busy = max(largest, total / tasks * rounds) + _UNEVEN * largest * (tasks > 1 and machine.threads > 1)
        fan_in, adding = _reduction(tasks, partial, machine)
        seconds, moved, link = machine.hop + scheduling(tasks, 0, machine) + busy + adding, 0.0, 0.0
        if machine.is_cluster:
            moving, moved, link = self._moving(edges, exchange, fan_in)
            seconds += moving
        return Tiling(edges, float(seconds), float(moved), float(link), float(memory), fan_in, exchange), streamed

    def _moving(self, edges: tuple[Edges, ...], exchange: Exchange, fan_in: int) -> tuple[float, float, float]:
        """The seconds that the tasks wait for their operands and their sums, the bytes moved, and those over the
        busiest link."""
        machine, tasks = self.machine, _count(edges)
        reads = {item: self._reading(item, edges, exchange) for item in self.accesses if not item.written}
        writes = [item for item in self.accesses if item.written]
        phases = [
            together(reads.values()),
            together(self._adding(item, edges, exchange, fan_in) for item in writes),
            together(self._handing_over(item, edges, exchange) for item in writes),
        ]
        seconds = sum(phase.seconds(machine) for phase in phases) + self._preparing(edges, exchange) / ITERATIONS
        if edges == self.agreed and tasks > 1 and not any(self._stays(item, edges) for item in reads):
            seconds += DEALING_HOPS * machine.hop
        # A single task joins the one before it, and finds its buffers there. They stay in the time all the same:
        # groups are tiled one by one, and would else be drawn into a single task.
        spared = together(reads[item] for item in reads if tasks == 1 and self._location(item).at_hand)
        moved, link = sum(phase.moved for phase in phases), sum(phase.link for phase in phases)
        return seconds, moved - spared.moved, max(0.0, link - spared.link)

    def _reading(self, item: _Access, edges: tuple[Edges, ...], exchange: Exchange) -> Traffic:
        machine, location, tasks, copies = self.machine, self._location(item), _count(edges), _copies(item, edges)
        holders, workers = min(location.pieces, machine.workers), min(tasks, machine.workers)
        if self._stays(item, edges):
            return Traffic(edges=tasks)
        if exchange.is_routed and item.routed_axis is not None:
            traffic = picked(item.bytes_sent * self._touched(item, edges, exchange), holders, workers, machine)
            reading = tasks * holders
        else:
            traffic = fetched(item.bytes_sent * min(copies, workers) / workers, holders, workers, machine)
            reading = max(tasks, location.pieces * copies)
        if self._delivery(item, edges, exchange) in location.delivered:
            return Traffic(edges=reading)
        if item.leaf is not None and item.leaf.placement == "memory":  # it comes from the client, by the scheduler
            traffic = traffic._replace(
                moved=traffic.moved + 2 * item.bytes_sent, sent=traffic.sent + 2 * item.bytes_sent
            )
        return traffic._replace(edges=traffic.edges + reading)

    def _adding(self, item: _Access, edges: tuple[Edges, ...], exchange: Exchange, fan_in: int) -> Traffic:
        machine, copies, regions = self.machine, _copies(item, edges), _count(edges) // _copies(item, edges)
        nbytes = item.bytes_sent * self._touched(item, edges, exchange) / regions
        if self._is_scattered(item, exchange) and copies > 1:
            makers = min(copies, machine.workers)
            each = scattered(nbytes, makers, makers, machine)
        else:
            each = in_tree(nbytes, copies, max(2, fan_in), machine)
        return each._replace(moved=each.moved * regions, tasks=each.tasks * regions, edges=each.edges * regions)

    def _handing_over(self, item: _Access, edges: tuple[Edges, ...], exchange: Exchange) -> Traffic:
        """The traffic that takes a loop's result to where the next iteration expects it."""
        if not (self.site.is_loop and item.buffer in self.results):
            return Traffic()
        wanted, location, workers = (
            self._kept_as(item.buffer),
            self._made_at(item, edges, exchange),
            self.machine.workers,
        )
        if wanted == (location.sharding if location.pieces > 1 else WHOLE):
            return Traffic()
        readers = workers if wanted.split else 1
        return fetched(item.bytes_sent / readers, min(location.pieces, workers), readers, self.machine)

    def _preparing(self, edges: tuple[Edges, ...], exchange: Exchange) -> float:
        """The seconds for working out routes, or for cutting a grid's tiles, which is done once."""
        machine, workers = self.machine, min(_count(edges), self.machine.workers)
        if exchange.is_routed and self.routing:
            entries = sum(self.pipeline.stored[buffer] for buffer in self.routing.sources)
            lists = fetched(4 * self.routing.length * self._reach(workers) * workers, workers, workers, machine)
            traffic = lists._replace(tasks=2 * workers, edges=workers**2)
        else:
            tiled = [
                item for item in self.accesses if self.site.holds_tiles(self.pipeline, item.buffer, self.group, edges)
            ]
            copies = len(edges[-1]) - 1 if tiled else 0
            entries = sum(self.pipeline.stored[item.buffer] for item in tiled) * copies
            traffic = fetched(16 * entries / workers, workers, workers, machine)
        return entries * _LISTING * machine.entry / workers + traffic.seconds(machine)

    def _location(self, item: _Access) -> Location:
        return self.locations.get(item.buffer, Location())

    def _stays(self, item: _Access, edges: tuple[Edges, ...]) -> bool:
        """Whether each task finds its part of the buffer on its own worker."""
        if item.leaf is not None and self.machine.holds_in_place(item.leaf):
            return True
        is_matched = edges == self.agreed and self._location(item).sharding == (item.axes, edges, False)
        return is_matched or self.site.holds_tiles(self.pipeline, item.buffer, self.group, edges)

    def _delivery(self, item: _Access, edges: tuple[Edges, ...], exchange: Exchange) -> Hashable:
        """What tells this way of sending a buffer to all workers from others, or None if it is not so sent."""
        if exchange.is_routed and self.routing and item.routed_axis is not None:
            return edges, self.routing.sources, self.routing.axis, item.routed_axis
        return (edges, item.axes) if edges == self.agreed and not all(item.split) else None

    def _made_at(self, item: _Access, edges: tuple[Edges, ...], exchange: Exchange) -> Location:
        tasks, copies = _count(edges), _copies(item, edges)
        if copies == 1:
            split = tuple(axis for axis in item.axes if axis is not None)
            return Location(tasks, Sharding(split, edges) if edges == self.agreed and all(item.split) else None)
        if not self._is_scattered(item, exchange):
            return Location(tasks // copies)
        kept_as = self._kept_as(item.buffer)
        return Location(min(tasks, self.machine.workers), kept_as if kept_as.split else None)

    def _is_scattered(self, item: _Access, exchange: Exchange) -> bool:
        is_routed = exchange.is_routed and item.routed_axis is not None
        return is_routed or (exchange.scatters and self.site.scatters(self.pipeline, item.buffer))

    def _touched(self, item: _Access, edges: tuple[Edges, ...], exchange: Exchange) -> float:
        """The share of a buffer's lines that one worker deals with."""
        is_routed = exchange.is_routed and item.routed_axis is not None
        return self._reach(min(_count(edges), self.machine.workers)) if is_routed else 1.0

    def _reach(self, workers: int) -> float:
        """The share of the lines on a route. A loop's constants have the pattern of a matrix that was measured."""
        assert self.routing is not None
        matrices = [self.leaves[buffer] for buffer in self.routing.sources]
        measured = [matrix for matrix in matrices if matrix.reach]
        return max(reach(matrix, self.routing.axis, workers) for matrix in measured or matrices)


def _count(edges: tuple[Edges, ...]) -> int:
    return math.prod(len(along) - 1 for along in edges)


def _copies(item: _Access, edges: tuple[Edges, ...]) -> int:
    """The number of tasks that touch each cell of the buffer."""
    return math.prod(len(along) - 1 for along, is_split in zip(edges, item.split, strict=True) if not is_split)


def _agreed_edges(stage: Stage, mesh: Mesh) -> tuple[Edges, ...] | None:
    """The edges at which a loop cuts the stage's split labels, if they all run along axes of its mesh."""
    axes = []
    for label in stage.split:
        dimensions = ((buffer, labels.index(label)) for buffer, labels in accesses(stage) if label in labels)
        if (axis := next(filter(None, (mesh.axis(at, stage.sizes[label]) for at in dimensions)), None)) is None:
            return None
        axes.append(axis.edges)
    return _grid(*axes) if len(axes) == 2 else tuple(axes) or None


def _grid(rows: Edges, columns: Edges) -> tuple[Edges, Edges] | None:
    """The grid of whole shards, with a tile for each shard of the rows, whose tiles have the shortest sides."""
    count, shards = len(rows) - 1, len(columns) - 1
    if not (widths := [n for n in range(2, min(count // 2, shards) + 1) if count % n == 0]):
        return None
    width = min(widths, key=lambda n: rows[-1] * n / count + columns[-1] / n)
    return rows[::width], tuple(columns[shards * n // width] for n in range(width + 1))


def _axes(stage: Stage, labels: Labels) -> tuple[int | None, ...]:
    return tuple(labels.index(label) if label in labels else None for label in stage.split)


def _guide_of(leaf: Input, axis: int) -> _Guide:
    edges = np.cumsum([0, *leaf.chunks[axis]])
    filled = edges / edges[-1]
    if leaf.entries is not None and leaf.stored:
        counts = np.reshape(leaf.entries, [len(chunks) for chunks in leaf.chunks])
        filled = np.cumsum([0, *np.moveaxis(counts, axis, 0).reshape(len(edges) - 1, -1).sum(axis=1)]) / leaf.stored
    # Rows of a chunk in memory can be taken for free. Other cuts copy it, or move it twice.
    return _Guide(
        edges, filled, (leaf.sparse and axis > 0) or ((axis > 0 or leaf.placement != "memory") and len(edges) > 2)
    )


def _reduction(tasks: int, nbytes: float, machine: Machine) -> tuple[int, float]:
    """The fan-in that adds up one partial result from each task soonest, and its time without that on the links."""
    if not nbytes or tasks == 1:
        return tasks, 0.0
    each = nbytes * machine.element / 8

    def seconds(fan_in: int) -> float:
        levels = math.ceil(math.log(tasks) / math.log(fan_in) - 1e-9)
        return (
            (levels - 1) * (machine.hop + fan_in * each)
            + (tasks // fan_in) * machine.task * (levels > 1)
            + fan_in * each / 2
        )

    fitting = [n for n in (4, 8, 16, 64, tasks) if n <= tasks and n * nbytes <= machine.task_memory]
    fan_in = min(fitting or [2], key=lambda n: seconds(n) + in_tree(nbytes, tasks, n, machine).seconds(machine))
    return fan_in, seconds(fan_in)
