"""Where values lie among the tasks and workers of a cluster.

A `Sharding` says it for one value. A `Mesh` gives the shardings of all of a loop's values, so that values which share
an axis are cut alike, and their shards meet on one worker.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .inputs import Chunks

THIN = 256  # an axis shorter than this is not worth cutting
Edges = tuple[int, ...]
Dimension = tuple[Hashable, int]  # a value, and the number of one of its axes among those that are longer than 1
Tie = Iterable[tuple[Hashable, Sequence[int]]]  # values with a label for each dimension; equal labels are one axis


class Sharding(NamedTuple):
    """Where a value lies: in shards along the axes `split`, or else whole, on one worker or on all.

    Shards along two axes are the tiles of a grid. With a `route`, a shard is a set of lines and not a range: those that
    one worker's entries of a sparse input touch.
    """

    split: tuple[int, ...] = ()
    edges: tuple[Edges, ...] = ()  # along each of those axes
    is_replicated: bool = False
    route: int | None = None  # the slot of that input

    def chunks(self, shape: tuple[int, ...]) -> Chunks:
        """The chunks of an array that has one for each shard."""
        edges = dict(zip(self.split, self.edges, strict=True))
        return tuple(sizes(edges.get(axis, (0, length))) for axis, length in enumerate(shape))

    def place(self, cell: Sequence[int]) -> tuple[int, int]:
        """The number of the shard that holds a cell, and the count of shards."""
        number, count = 0, 1
        for axis, edges in zip(self.split, self.edges, strict=True):
            number = number * (len(edges) - 1) + bisect.bisect(edges[1:-1], cell[axis])
            count *= len(edges) - 1
        return number, count


WHOLE, REPLICATED = Sharding(), Sharding(is_replicated=True)


class Axis(NamedTuple):
    """An axis that a loop's tasks cut. It is known by the dimensions that run along it."""

    dimensions: frozenset[Dimension]
    edges: Edges
    least_cells: float = 0  # of a value that is sharded along it


class Mesh(NamedTuple):
    """The axes that a loop's tasks cut. A value that has several is sharded along the first."""

    axes: tuple[Axis, ...] = ()
    width: int = 1  # of the grid on which a pass runs, if it is cut along two axes

    def grid(self, rows: Edges, columns: Edges) -> tuple[Edges, Edges] | None:
        """The edges of the grid's tiles, if these axes allow its width. A tile spans whole shards, and there is one
        for each shard of the rows."""
        if self.width not in grid_widths(rows, columns):
            return None
        shards = len(columns) - 1
        return rows[:: self.width], tuple(columns[shards * n // self.width] for n in range(self.width + 1))

    def axis(self, dimension: Dimension, length: int) -> Axis | None:
        """The axis along which a dimension runs. One that is tied to none takes the first of its length, since a step
        that is left to Dask hides its ties."""
        as_long = [axis for axis in self.axes if axis.edges[-1] == length]
        tied = [axis for axis in as_long if dimension in axis.dimensions]
        return next(iter(tied or as_long), None)

    def axes_of(self, value: Hashable, shape: tuple[int, ...]) -> dict[int, Axis | None]:
        """The axis at each position of the shape that is longer than 1."""
        positions = [at for at, length in enumerate(shape) if length > 1]
        return {at: self.axis((value, n), shape[at]) for n, at in enumerate(positions)}

    def sharding(self, value: Hashable, shape: tuple[int, ...], sparse: bool = False) -> Sharding:
        """Where the loop keeps a value. A sparse one is sharded by rows or not at all."""
        along = self.axes_of(value, shape[:1] if sparse else shape)
        for axis, (at, found) in itertools.product(self.axes, along.items()):
            if found is axis and len(axis.edges) > 2 and math.prod(shape) >= axis.least_cells:
                return Sharding((at,), (axis.edges,))
        return WHOLE

    def extended(self, ties: Iterable[Tie]) -> "Mesh":
        """The mesh with all the dimensions that are tied to its own. Axes that are tied together become the first."""
        if not self.axes:
            return self
        neighbours: dict[Dimension, list[list[Dimension]]] = defaultdict(list)
        for tie in ties:
            by_label: dict[int, list[Dimension]] = defaultdict(list)
            for value, labels in tie:
                for n, label in enumerate(labels):
                    by_label[label].append((value, n))
                    neighbours[value, n].append(by_label[label])
        axes, taken = [], set[Dimension]()
        for axis in self.axes:
            found, pending = set[Dimension](), list(axis.dimensions - taken)
            while pending:
                if (dimension := pending.pop()) not in found:
                    found.add(dimension)
                    pending += itertools.chain.from_iterable(neighbours[dimension])
            taken |= found
            axes.append(axis._replace(dimensions=frozenset(found)))
        return self._replace(axes=tuple(axes))

    def renamed(self, old_names: Mapping[Any, Hashable]) -> "Mesh":
        """The mesh of just these values, each given by its new name and its old one."""
        new_names = defaultdict(list)
        for new, old in old_names.items():
            new_names[old].append(new)
        axes = []
        for axis in self.axes:
            dimensions = frozenset((new, n) for old, n in axis.dimensions for new in new_names[old])
            axes.append(axis._replace(dimensions=dimensions))
        return self._replace(axes=tuple(axes))


def grid_widths(rows: Edges, columns: Edges) -> list[int]:
    count = len(rows) - 1
    return [width for width in range(2, min(count // 2, len(columns) - 1) + 1) if count % width == 0]


def sizes(edges: Edges) -> tuple[int, ...]:
    return tuple(high - low for low, high in itertools.pairwise(edges))


def alike(first: Hashable, second: Hashable, rank: int) -> Tie:
    """The tie of two values that have the same axes."""
    return (first, range(rank)), (second, range(rank))


def transposes(first: Hashable, second: Hashable) -> Tie:
    """The tie of a matrix and its transpose."""
    return (first, (0, 1)), (second, (1, 0))
