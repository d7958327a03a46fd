"""Chooses the axes that a loop's tasks cut and where, and describes each input as the loop will hold it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir.inputs import Input, Output, rounded
from ..ir.nodes import Program
from ..ir.sharding import THIN, Axis, Edges, Mesh, Sharding, Tie, alike, sizes
from .machine import Machine
from .traffic import DEALING_HOPS, Traffic, fetched

_LINE_ENTRIES = 4  # the dense work for a row or column, in entries
_CELL_OPERATIONS, _COPIES = 10, 3  # in an iteration, for each cell that the loop keeps
_SNAP = 0.04  # of a task's work: a cut this near a chunk's edge moves there, which splits no chunk
_CHUNKS_PER_THREAD = 8  # of a transposed copy in one process, which show the planner its skew
_WORTH_TRANSPOSING = 0.1  # of a task's overhead: a quicker pass over a matrix gains nothing from a transposed copy


class Sample(NamedTuple):
    """A sample of a sparse matrix: the sorted rows and the sorted columns of some entries, and how many each stands
    for."""

    positions: np.ndarray
    weight: float
    # For each axis, which of some random lines along it have an entry in each of many equal bands across it.
    touches: tuple[np.ndarray, ...] = ()

    def reach(self, axis: int, edges: Edges, workers: int) -> tuple[int, float] | None:
        """The `Input.reach` along an axis, if the other is cut at these edges, and the pieces are dealt to workers."""
        if not self.touches:
            return None
        bands, parts = self.touches[axis].shape[1], min(workers, len(edges) - 1)
        ends = [edges[-(-n * (len(edges) - 1) // parts)] / edges[-1] * bands for n in range(parts + 1)]
        spans = ((math.floor(low), math.ceil(high)) for low, high in itertools.pairwise(ends))
        share = max(self.touches[axis][:, low:high].any(axis=1).mean() for low, high in spans)
        return parts, rounded([max(1, 1024 * share)])[0] / 1024

    def edges(self, axis: int, length: int, count: int, near: Sequence[int] = ()) -> Edges:
        """The edges of pieces with equal work."""
        points = np.unique([0, *self.positions[axis], *near, length])
        work = self.before(axis, points) + _LINE_ENTRIES * points
        wanted = np.linspace(0, work[-1], count + 1)
        edges = np.interp(wanted, work, points).round().astype(np.int64)
        for edge in near:
            edges[1:-1][np.abs(wanted[1:-1] - work[points.searchsorted(edge)]) < _SNAP * work[-1] / count] = edge
        return tuple(np.unique(edges).tolist())

    def before(self, axis: int, edges: Any) -> np.ndarray:
        return self.positions[axis].searchsorted(edges) * self.weight


_NO_ENTRIES = Sample(np.empty((2, 0), np.int64), 0.0)


def may_be_transposed(leaf: Input, machine: Machine) -> bool:
    """Whether a constant input is a sparse matrix of which a transposed copy could pay."""
    is_matrix = leaf.sparse and leaf.ndim == len(leaf.axes) == 2 and leaf.fill is None
    return is_matrix and leaf.stored * machine.entry > _WORTH_TRANSPOSING * machine.task


def ties_of(program: Program, leaves: Sequence[str], roots: Sequence[str], outputs: Sequence[Output]) -> Iterator[Tie]:
    """The ties among a program's values, and of those to the arrays that it reads and makes, which go by name."""
    scope = object()  # which tells this program's nodes from another's
    for at, node in enumerate(program.nodes):
        operands = (((scope, ref.node), ref.labels) for ref in node.operands)
        yield ((scope, at), range(len(node.shape))), *operands
        if node.op == "leaf":
            yield alike((scope, at), leaves[node.attr], len(node.shape))
    for name, ref, output in zip(roots, program.outputs, outputs, strict=True):
        long_axes = [axis for axis, lengths in enumerate(output.chunks) if sum(lengths) > 1]
        yield ((scope, ref.node), ref.labels), (name, long_axes)


def choose_mesh(
    kept: Mapping[str, Input], samples: Mapping[str, Sample], ties: Sequence[Tie], machine: Machine
) -> Mesh:
    """Chooses how a loop shards the arrays that it keeps.

    The largest sampled matrix gives the mesh both its axes, the longer first. Without one, the largest array gives its
    two longest, unless the second is thin. In one process nothing has to move, so any sharding will do.
    """
    if not (machine.is_cluster and kept):
        return Mesh()
    name = max(kept, key=lambda name: (name in samples, kept[name].stored))
    anchor, sample = kept[name], samples.get(name, _NO_ENTRIES)
    longest_first = sorted(range(len(anchor.shape)), key=lambda at: -anchor.shape[at])[:2]
    if not sample.weight and min((anchor.shape[at] for at in longest_first), default=0) < THIN:
        del longest_first[1:]
    uncut = Mesh(tuple(Axis(frozenset([(name, at)]), (0, anchor.shape[at])) for at in longest_first)).extended(ties)
    axes: list[Axis] = []
    for at, axis in zip(longest_first, uncut.axes, strict=True):
        if axis.dimensions:  # else the step ties it to the first
            along = [leaf for other, leaf in kept.items() if axis in uncut.axes_of(other, leaf.shape).values()]
            edges = _balanced_edges(anchor, at, sample, along, machine)
            is_shorter = anchor.shape[at] < max(anchor.shape)
            axes.append(Axis(axis.dimensions, edges, _least_sharded(len(edges) - 1, machine) if is_shorter else 0))
    return Mesh(tuple(axes))


def _least_sharded(shards: int, machine: Machine) -> float:
    """The cells from which a value that all workers read costs less in shards than on one worker, whose link would
    carry every copy."""
    workers = machine.workers
    spared = fetched(8, 1, workers, machine).seconds(machine) - fetched(8, workers, workers, machine).seconds(machine)
    dealing = Traffic(tasks=shards, edges=shards**2, rounds=DEALING_HOPS)
    return dealing.seconds(machine) / spared if spared > 0 else math.inf


def by_rows(matrix: Input, sample: Sample, machine: Machine) -> Sharding:
    """The sharding of a matrix whose rows are dealt to tasks in equal shares of work."""
    return Sharding((0,), (_balanced_edges(matrix, 0, sample, [matrix], machine),))


def _balanced_edges(anchor: Input, axis: int, sample: Sample, along: Sequence[Input], machine: Machine) -> Edges:
    """The edges along one of the anchor's axes. The arrays `along` it set the count of tasks."""
    cells = sum(leaf.stored * (1 + leaf.sparse) for leaf in along)
    near = list(itertools.accumulate(anchor.chunks[axis]))[:-1]
    return sample.edges(min(axis, 1), anchor.shape[axis], task_count(cells, machine), near)


def task_count(cells: float, machine: Machine) -> int:
    """The scheduler starts tasks one by one, so the count that ends soonest grows with the root of the work."""
    work = cells * _CELL_OPERATIONS * machine.element / machine.task
    count = max(1, int(min(machine.threads, work, 2 * math.sqrt(work))))
    if count > machine.workers > 0:
        count -= count % machine.workers
    elif count < machine.workers:
        count -= count % 2 ** max(0, count.bit_length() - 3)  # which leaves divisors for a grid
    return count * max(1, math.ceil(8 * _COPIES * cells / count / machine.task_memory))


def beside_tasks(leaf: Input, sharding: Sharding, machine: Machine, keeps_chunks: bool) -> Input:
    """An input as the loop will hold it. With `keeps_chunks`, chunks are only split, and never joined, which would copy
    them."""
    chunks = sharding.chunks(leaf.shape)
    if not keeps_chunks:
        entries = None if leaf.entries is None else rounded([leaf.stored / len(chunks[0])] * len(chunks[0]))
        return leaf._replace(chunks=chunks, entries=entries, placement=machine.loop_placement)
    pairs = zip(leaf.chunks, chunks, strict=True)
    finer = tuple(sizes(tuple(sorted({0, *itertools.accumulate(a), *itertools.accumulate(b)}))) for a, b in pairs)
    if leaf.entries is not None and finer != leaf.chunks:
        counts = np.reshape(leaf.entries, [len(lengths) for lengths in leaf.chunks]).astype(float)
        for axis, (old, new) in enumerate(zip(leaf.chunks, finer, strict=True)):
            owners = np.searchsorted(np.cumsum(old), np.cumsum(new))
            shares = np.divide(new, np.take(old, owners))
            counts = np.moveaxis(np.moveaxis(counts, axis, -1)[..., owners] * shares, -1, axis)
        leaf = leaf._replace(entries=rounded(counts.ravel()))
    return leaf._replace(chunks=finer, placement=machine.loop_placement)


def with_reach(matrix: Input, sample: Sample, sharding: Sharding, machine: Machine) -> Input:
    """A matrix that is sharded by rows, with the share of its columns that one worker touches."""
    return matrix._replace(reach=sample.reach(1, sharding.edges[0], machine.workers)) if sharding.split else matrix


def transposed_copy(leaf: Input, sample: Sample, columns: Axis | None, machine: Machine) -> Input:
    """The transposed copy of a matrix whose columns run along that axis of the mesh, or along none."""
    height, width = leaf.shape[::-1]
    count = machine.threads * (1 if machine.is_cluster else _CHUNKS_PER_THREAD)
    edges = columns.edges if columns else sample.edges(1, height, count)
    entries = rounded(np.diff(sample.before(1, edges)))
    chunks, reach = (sizes(edges), (width,)), sample.reach(0, edges, machine.workers)
    return leaf._replace(chunks=chunks, entries=entries, placement=machine.loop_placement, reach=reach)
