"""Finds which cells a layer of indexing takes, by following its tasks without their data."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, TaskRef

from ..compat import dask_internals as internal
from .indices import Positions, as_array
from .layers import UnsupportedError
from .roles import call_of

Line = dict[int, Positions]  # one axis of a result: where it runs along each axis of the source. A new axis is empty.


class Cells(NamedTuple):
    """Some cells of the array called `source`."""

    source: str
    lines: tuple[Line, ...]
    fixed: Line  # the axes of the source on which an integer picked one position


class Follower:
    """Follows indexing tasks back to the cells that they take. `chunks_of` gives the chunks of an array that the tasks
    read."""

    def __init__(self, tasks: Mapping[Any, Any], chunks_of: Callable[[str], Sequence[Sequence[int]]]) -> None:
        self.tasks, self.chunks_of = tasks, chunks_of
        self._starts: dict[str, list[list[int]]] = {}

    def cells(self, task: Any) -> Cells:
        function, args = call_of(task)
        if function is None:
            key = task.target if isinstance(task, internal.Alias) else task.key if isinstance(task, TaskRef) else task
            return self.cells(self.tasks[key]) if _is_key(key) and key in self.tasks else self.block(key)
        if function is internal.getitem and len(args) == 2:
            return indexed(self.cells(args[0]), self.data(args[1]))
        if function is internal.shuffle_getitem:
            return indexed(self.cells(args[0]), self.data(args[1])[1])
        if function is internal.shuffle_concatenate:
            return self._concatenated(args[0].args, args[2], np.argsort(self.data(args[1])[1]))
        if function is internal.vindex_slice:
            return _points(self.cells(args[0]), args[1])
        if function is internal.vindex_merge:
            return self._concatenated(args[1].args, 0, np.argsort(np.concatenate(self.data(args[0]))))
        raise UnsupportedError("it is not a recognised operation")

    def data(self, value: Any) -> Any:
        value = self.tasks.get(value.key) if isinstance(value, TaskRef) else value
        return value.value if isinstance(value, DataNode) else value

    def block(self, key: Any) -> Cells:
        if not (_is_key(key) and isinstance(key, tuple)):
            raise UnsupportedError("it is not a recognised operation")
        source, *index = key
        if source not in self._starts:
            self._starts[source] = [[0, *itertools.accumulate(sizes)] for sizes in self.chunks_of(source)]
        if len(index) != len(self._starts[source]) or any(
            n + 1 >= len(starts) for starts, n in zip(self._starts[source], index, strict=True)
        ):
            raise UnsupportedError("it indexes a raveled array")
        edges = enumerate(zip(self._starts[source], index, strict=True))
        return Cells(source, tuple({axis: range(starts[n], starts[n + 1])} for axis, (starts, n) in edges), {})

    def _concatenated(self, tasks: Sequence[Any], axis: int, order: np.ndarray) -> Cells:
        first, *_ = pieces = [self.cells(task) for task in tasks]
        line = {
            source: as_array(concatenated([p.lines[axis][source] for p in pieces]))[order]
            for source in first.lines[axis]
        }
        return first._replace(lines=(*first.lines[:axis], line, *first.lines[axis + 1 :]))


def whole(blocks: Mapping[tuple[int, ...], Cells], chunks: Sequence[Sequence[int]]) -> Cells:
    """The blocks of an array as one, if they lie on a grid."""
    first, along = next(iter(blocks.values())), [dict[int, Line]() for _ in chunks]
    for index, cells in blocks.items():
        fits = cells.source == first.source and len(cells.lines) == len(chunks) and same(cells.fixed, first.fixed)
        if not fits or not all(
            same(along[axis].setdefault(n, cells.lines[axis]), cells.lines[axis]) for axis, n in enumerate(index)
        ):
            raise UnsupportedError("it takes other cells than indexing does")
    lines = []
    for by_block, sizes, line in zip(along, chunks, first.lines, strict=True):
        parts = [by_block[n] for n in range(len(sizes))]
        if any(part.keys() != line.keys() or length(part) != size for part, size in zip(parts, sizes, strict=True)):
            raise UnsupportedError("it takes other cells than it declares")
        lines.append({axis: concatenated([part[axis] for part in parts]) for axis in line})
    return first._replace(lines=tuple(lines))


def indexed(cells: Cells, index: Any) -> Cells:
    index = index if isinstance(index, tuple) else (index,)
    picks = [part for part in index if not (part is None or isinstance(part, slice))]
    if not all(map(_is_integer, picks)) and not (len(picks) == 1 and _is_positions(picks[0])):
        raise UnsupportedError("its index is not of integers and slices, or one array")
    rest, lines, fixed = iter(cells.lines), list[Line](), dict(cells.fixed)
    for part in index:
        line = {} if part is None else next(rest)
        if _is_integer(part):
            fixed |= {axis: range(indices[part], indices[part] + 1) for axis, indices in line.items()}
        else:
            lines.append({axis: taken(indices, part) for axis, indices in line.items()})
    return Cells(cells.source, (*lines, *rest), fixed)


def _points(block: Cells, index: Sequence[Any]) -> Cells:
    parts = list(zip(block.lines, index, strict=True))
    points = {
        axis: taken(indices, part)
        for line, part in parts
        if not isinstance(part, slice)
        for axis, indices in line.items()
    }
    return block._replace(lines=(points, *(line for line, part in parts if isinstance(part, slice))))


def taken(positions: Positions, index: Any) -> Positions:
    if isinstance(index, slice):
        return positions[index]
    index = np.asarray(index, np.int64)
    return (
        positions.start + positions.step * (index % len(positions))
        if isinstance(positions, range)
        else positions[index]
    )


def concatenated(parts: Sequence[Positions]) -> Positions:
    """The concatenated positions, as a range if they are evenly spaced ranges."""
    parts = [part for part in parts if len(part)]
    ranges = [part for part in parts if isinstance(part, range)]
    if len(ranges) == len(parts):
        start, count = ranges[0][0], sum(map(len, ranges))
        step = [*ranges[0][:2], *(span[0] for span in ranges[1:2]), start + 1][1] - start
        even = range(start, start + count * step, step) if step else range(0)
        ends = list(itertools.accumulate(map(len, ranges), initial=0))
        if all(even[low:high] == span for span, (low, high) in zip(ranges, itertools.pairwise(ends), strict=True)):
            return even
    return np.concatenate(list(map(as_array, parts)))


def length(line: Line) -> int:
    return len(next(iter(line.values()), range(1)))


def same(a: Line, b: Line) -> bool:
    return a.keys() == b.keys() and all(
        indices == b[axis] if type(indices) is range is type(b[axis]) else np.array_equal(indices, b[axis])
        for axis, indices in a.items()
    )


def _is_key(value: Any) -> bool:
    return isinstance(value, str) or (type(value) is tuple and bool(value) and isinstance(value[0], str))


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _is_positions(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
