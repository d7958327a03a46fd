"""Divides a group of stages among tasks, and predicts their time, traffic and memory."""

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.inputs import Input
from ...runtime.program import Box, Labels, Stage
from ..machine import Machine
from ..traffic import in_tree, scheduling
from .exchanges import Cuts, Exchange, Exchanges, Location, Moves, Site, task_count
from .groups import Group, accesses, split_axes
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


class Tiling(NamedTuple):
    """How a group is divided among tasks, and what that is predicted to cost."""

    edges: Cuts  # along each split label
    seconds: float
    moved: float  # bytes between workers
    link: float  # and over the busiest link
    memory: float  # bytes in the largest task
    fan_in: int  # how many partial results one task adds up
    exchange: Exchange
    moves: Moves = Moves()  # which the schedule fills in, since alike groups share the rest

    @property
    def tasks(self) -> int:
        return task_count(self.edges)

    @property
    def boxes(self) -> list[Box]:
        return list(itertools.product(*map(itertools.pairwise, self.edges)))


class _Guide(NamedTuple):
    """The chunks of the largest array along one split label, and how its entries are spread."""

    edges: np.ndarray
    filled: np.ndarray  # the share of the entries before each edge
    rigid: bool  # must cuts fall on the edges?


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
    """Prices the tilings of one group, each with its best exchange."""

    def __init__(
        self, pipeline: Pipeline, group: Group, kept: Collection[int], site: Site, locations: Mapping[int, Location]
    ) -> None:
        self.pipeline, self.group, self.site, self.machine = pipeline, group, site, site.machine
        self.exchanges = Exchanges(pipeline, group, kept, site, locations)
        self.leaves = self.exchanges.leaves
        self.results = {ref.node: (ref, out) for ref, out in zip(pipeline.outputs, site.outputs, strict=True)}
        first = next(iter(group.values()))
        self.sizes = [first.sizes[label] for label in first.split]
        self.guides = [self._guide(dimension) for dimension in range(len(self.sizes))]
        steps = [pipeline.steps[at] for at in group]
        self.sparse_seconds = sum(step.seconds for step in steps if step.entries)
        self.dense_seconds = sum(step.seconds for step in steps if not step.entries)
        copying = {b: self._copying(stage, b, labels) for stage in group.values() for b, labels in accesses(stage)}
        outside = {item.buffer for item in self.exchanges.accesses}
        self.dense_seconds += sum(pipeline.stored[b] * copying[b] for b in outside) * self.machine.element

    @property
    def likeness(self) -> Hashable:
        """All that `best` depends on. It is equal for the repeated groups of a long program."""
        guides = tuple((guide.edges.tobytes(), guide.filled.tobytes(), guide.rigid) for guide in self.guides)
        return guides, self.exchanges.likeness, self.sparse_seconds, self.dense_seconds

    def best(self) -> Tiling:
        """The fastest tiling among those that fit in memory, or else the one that comes closest."""
        threads, ceiling = self.machine.threads, self.machine.task_memory
        if (agreed := self.exchanges.agreed) is not None:
            others = [] if self._is_forced else [tuple((0, n) for n in self.sizes), *self.exchanges.cuts_of_operands()]
            offered = [self._priced(list(map(np.array, cuts)))[0] for cuts in dict.fromkeys([agreed, *others])]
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
        offered = [
            self._with_exchange(bounds, volumes, entries, exchange) for exchange in self.exchanges.offered(bounds)
        ]
        return min(offered, key=lambda pair: (pair[0].memory > self.machine.task_memory, pair[0].seconds))

    def _with_exchange(
        self, edges: Cuts, volumes: list[float], entries: list[float], exchange: Exchange
    ) -> tuple[Tiling, float]:
        machine, tasks = self.machine, task_count(edges)
        memory = streamed = handling = partial = 0.0
        for item in self.exchanges.accesses:
            shares = entries if self.pipeline.buffers[item.buffer].sparse else volumes
            nbytes = item.nbytes * self.exchanges.touched(item, edges, exchange)
            held = nbytes * math.prod(share for share, is_split in zip(shares, item.split, strict=True) if is_split)
            copies = item.copies(edges)
            lazy = item.leaf is not None and item.leaf.placement == "lazy"
            chunks = math.prod(map(len, item.leaf.chunks)) if item.leaf else 1
            resident = item.leaf is not None and not lazy and all(item.split) and not machine.is_cluster
            memory += 0 if resident else held
            streamed += held if (lazy or item.written) and all(item.split) else 0
            handling += chunks * copies * _CHUNK_SECONDS
            if item.written:
                partial += held * (copies > 1 and not self.exchanges.is_scattered(item, edges, exchange))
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
            moving, moved, link = self.exchanges.price(edges, exchange, fan_in)
            seconds += moving
        return Tiling(edges, float(seconds), float(moved), float(link), float(memory), fan_in, exchange), streamed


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
    fan_in = min(fitting or [2], key=lambda n: seconds(n) + in_tree(nbytes, tasks, machine.workers, n).seconds(machine))
    return fan_in, seconds(fan_in)
