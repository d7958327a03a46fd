"""Reads assignment through slices, lists and masks along axes. Through a mask of cells, Dask makes it a `where`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import DataNode

from ..compat import dask_internals as internal
from ..ir.nodes import Ref
from .derived import Copied, dense, name_of
from .indices import Index, as_array, literal, others
from .layers import Layers, Reading, UnsupportedError, depth_first
from .pushdown import Selecting
from .roles import call_of

_Calls = Mapping[tuple[int, ...], tuple[Any, ...]]  # for each block that changes: the block, the value and the index


def read_assignment(layers: Layers, name: str) -> Reading | None:
    if not name.startswith("setitem-") or not isinstance(layers.layers[name], MaterializedLayer):
        return None
    tasks, described = layers.layers[name].mapping, layers.describe(name)
    source, calls = None, dict[tuple[int, ...], tuple[Any, ...]]()
    for block in itertools.product(*(range(len(sizes)) for sizes in described.chunks)):
        function, args = call_of(tasks[name, *block])
        source = (args[0] if function else tasks[name, *block])[0]
        calls |= {block: args} if function is internal.setitem else {}
    if source is None or not calls or any(len(args[2]) != len(described.shape) for args in calls.values()):
        raise UnsupportedError("it is not a recognised assignment")
    number = _number(tasks, {args[1] for args in calls.values()})
    lines = [{block[axis]: args[2][axis] for block, args in calls.items()} for axis in range(len(described.shape))]
    masks = {axis: line for axis, line in enumerate(lines) if any(type(part) is tuple for part in line.values())}
    if masks and number is None:
        raise UnsupportedError("it assigns an array at positions that are not known yet")
    blocks = {axis: _positions(line, described.chunks[axis]) for axis, line in enumerate(lines) if axis not in masks}

    def build(e: Selecting, refs: list[Ref]) -> Ref:
        value = e.scalar(number, described.dtype) if number is not None else _value(e, name, calls, blocks)
        places, last = {}, {}
        for axis, parts in blocks.items():  # of a position that comes twice, the last value stays
            positions = np.concatenate(parts)
            distinct, firsts = np.unique(positions[::-1], return_index=True)
            places[axis] = literal(distinct, described.shape[axis])
            last[axis] = literal(len(positions) - 1 - firsts, len(positions)), axis
        value = e.select(value, last)
        for axis, line in masks.items():
            keys: Any = {(block,): (key, None) for block, key in line.items()}
            chosen = _copied(e, Copied(name, keys, (described.chunks[axis],)), "bool").relabel([axis])
            old = e.select(refs[0], {axis: (index, axis) for axis, index in places.items()})
            value = e.function("where", (chosen, value, old), ("bool", *[described.dtype] * 2), described.dtype)
        return _replaced(e, refs[0], list(places.items()), value, described.dtype)

    blocks_read = {key for args in calls.values() for key in (args[1], *args[2]) if type(key) is tuple}
    return Reading((source,), build, typed_by_dask=True, moves="assigns", needs=_arrays_read(layers, name, blocks_read))


def _arrays_read(layers: Layers, name: str, keys: set[Any]) -> tuple[str, ...]:
    """The other layers that the tasks of these keys lead to."""
    sources = layers.dependencies[name]
    tasks = internal.as_tasks(layers.layers[name], {key for layer in (name, *sources) for key in layers.layers[layer]})
    reached = depth_first(list(keys), lambda key: list(tasks[key].dependencies) if key in tasks else [])
    return tuple(sorted(sources.intersection(key[0] for key in reached if key not in tasks)))


def _replaced(e: Selecting, x: Ref, places: list[tuple[int, Index]], value: Ref, dtype: str) -> Ref:
    if not places:
        return value
    (axis, index), *rest = places
    parts = [(index, _replaced(e, e.select(x, {axis: (index, axis)}), rest, value, dtype))]
    if (kept := others(index)).length:
        parts.append((kept, e.select(x, {axis: (kept, axis)})))
    e.skipped.append(x)
    return e.concatenate(axis, parts, dtype)


def _number(tasks: Mapping[Any, Any], keys: set[Any]) -> Any:
    """The value, if it is one number that is known now."""
    value = tasks.get(next(iter(keys))) if len(keys) == 1 else None
    value = value.value if isinstance(value, DataNode) else value
    return value[()] if type(value) is np.ndarray and not value.ndim else None


def _positions(line: Mapping[int, Any], chunks: Sequence[int]) -> list[np.ndarray]:
    """The assigned positions in each block that changes, in order."""
    starts = [0, *itertools.accumulate(chunks)]
    return [np.atleast_1d(as_array(range(starts[n], starts[n + 1]))[line[n]]) for n in sorted(line)]


def _value(e: Selecting, name: str, calls: _Calls, blocks: Mapping[int, list[np.ndarray]]) -> Ref:
    """The assigned value, in the shape of the cells that it goes to."""
    places = [{block: n for n, block in enumerate(sorted({at[axis] for at in calls}))} for axis in blocks]
    keys = {
        tuple(place[n] for place, n in zip(places, block, strict=True)): (
            key,
            tuple(axis for axis, part in enumerate(index) if isinstance(part, int | np.integer)),
        )
        for block, (_, key, index) in calls.items()
    }
    chunks = tuple(tuple(map(len, parts)) for parts in blocks.values())
    return _copied(e, Copied(name, keys, chunks), e.layers.describe(name).dtype)


def _copied(e: Selecting, copied: Copied, dtype: str) -> Ref:
    return e.read(name_of("assigned", *copied), *dense(copied.chunks, dtype), copied)
