"""Routed exchanges: a worker gets only the rows that its entries touch, and sends only the partial sums that it made.

A worker's *route* lists the columns of a sparse matrix that its entries touch, in order. Its tasks work in *compact*
positions, which count along the route. Each worker also owns a span of the columns, and has an *index* of the part of
every route that lies in this span. Routes and indices depend on the pattern alone, so they are worked out once.

    list     the worker's entries -> its route
    index    all routes -> the owner's index
    send     an owner's span of a dense value -> the lines of it on one route, in compact positions
    work     stages, on renumbered entries
    return   compact partial sums -> those in one owner's span
    add      what all workers returned -> the owner's span of the total

Each is an ordinary job, whose last argument is the route or the index.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .boxes import extents, with_item
from .chunks import Tile
from .entries import Entries
from .memo import IdentityMemo
from .program import Box, Fused, Job, Leg, Range, Stage
from .store import Store

Index = list[tuple[int, np.ndarray]]  # for each route, the compact position of its first line here, and those lines
_LINES = -2  # the key of a route or an index in a job's result, beside those of the buffers
_renumbered: IdentityMemo[np.ndarray] = IdentityMemo()


def worked_out(leg: Leg, store: Store, results: Sequence[Any]) -> dict[int, Any]:
    """The result of a job that lists a route, or makes an index."""
    if leg.action == "index":
        routes = [result[_LINES] for result in results]
        spans = [_within(route, leg.span) for route in routes]
        return {_LINES: [(low, route[low:high].copy()) for route, (low, high) in zip(routes, spans, strict=True)]}
    is_touched = np.zeros(leg.span[1], bool)
    is_touched[0] = True  # so that no compact array is empty
    for buffer, axis in leg.axes:
        for piece in _pieces(store, buffer):
            is_touched[piece.positions(axis)] = True
    return {_LINES: np.flatnonzero(is_touched).astype(np.int32 if len(is_touched) < 2**31 else np.int64)}


def compacted(job: Job, result: dict[int, Any]) -> Job:
    """The job with the route's length along every routed axis."""
    assert job.leg is not None
    length, buffers = len(result[_LINES]), dict(job.buffers)
    for buffer, axis in job.leg.axes:
        buffers[buffer] = buffers[buffer]._replace(shape=with_item(buffers[buffer].shape, axis, length))

    def compact(step: Any) -> Stage | Fused:
        if not isinstance(step, Stage):
            return step._replace(stages=tuple(map(compact, step.stages)))
        return step if step.routed is None else step._replace(sizes=with_item(step.sizes, step.routed, length))

    passes = tuple((work._replace(steps=tuple(map(compact, work.steps))), slabs) for work, slabs in job.passes)
    return job._replace(buffers=buffers, passes=passes)


@contextmanager
def following(job: Job, store: Store, result: dict[int, Any]) -> Iterator[None]:
    """Does the job's leg on the tiles in the store. Within the context, sparse tiles have compact positions."""
    leg, lines = job.leg, result[_LINES]
    assert leg is not None
    for n, (buffer, axis) in enumerate(leg.axes):
        if leg.action == "send":
            store.tiles[job.keep[n]] = list(_sent(store, buffer, axis, leg.span, *lines[leg.reader]))
        elif leg.action == "return":
            box = _spanning(store, buffer, axis, _within(lines, leg.span))
            store.tiles[buffer] = [Tile(store.dense(buffer, box), box)]
        elif leg.action == "add":
            store.tiles[buffer] = [_added(store, buffer, axis, leg.span, lines)]
        elif store.buffers[buffer].sparse:
            store.tiles[buffer] = [_compact(piece, axis, lines) for piece in _pieces(store, buffer)]
    yield
    for buffer, axis in leg.axes:
        if store.buffers[buffer].sparse and buffer in job.keep:
            store.tiles[buffer] = [_restored(piece, axis, lines, leg.span[1]) for piece in store.tiles[buffer]]


def _pieces(store: Store, buffer: int) -> list[Entries]:
    pieces = (tile if isinstance(tile, Entries) else tile.entries for tile in store.tiles[buffer])
    return [piece for piece in pieces if len(piece.data)]


def _sent(store: Store, buffer: int, axis: int, span: Range, start: int, lines: np.ndarray) -> Iterator[Tile]:
    """The lines, taken from one tile at a time, since joining the tiles would copy them for every reader."""
    inner = (edge for tile in store.tiles[buffer] for edge in tile.box[axis] if span[0] < edge < span[1])
    for part in itertools.pairwise(sorted({*span, *inner})):
        low, high = _within(lines, part)
        if low < high:
            box = _spanning(store, buffer, axis, part)
            values = np.moveaxis(store.dense(buffer, box), axis, 0)[lines[low:high] - part[0]]
            yield Tile(np.moveaxis(values, 0, axis), with_item(box, axis, (start + low, start + high)))


def _added(store: Store, buffer: int, axis: int, span: Range, index: Index) -> Tile:
    box = _spanning(store, buffer, axis, span)
    across = [length for at, length in enumerate(extents(box)) if at != axis]
    total = np.full((span[1] - span[0], *across), store.identity(buffer), store.buffers[buffer].dtype)
    for tile, (_, lines) in zip(store.tiles[buffer], index, strict=True):
        rows = total[at := lines - span[0]]
        store.reduce_into(buffer, rows, np.moveaxis(tile.values, axis, 0))
        total[at] = rows
    return Tile(np.moveaxis(total, 0, axis), box)


def _compact(piece: Entries, axis: int, route: np.ndarray) -> Entries:
    """The piece in compact positions. The route is in order, so its entries stay sorted."""
    low, high = _within(route, piece.box[axis])

    def renumber() -> np.ndarray:
        first, last = piece.box[axis]
        numbers = np.full(last - first, -1, route.dtype)
        numbers[route[low:high] - first] = np.arange(high - low)
        coords = piece.coords.astype(route.dtype if max(extents(piece.box)) < 2**31 else np.int64)
        coords[axis] = numbers[piece.positions(axis, first)]
        if coords[axis].min() < 0:  # kernels index raw memory with these
            raise RuntimeError("A sparse chunk has other entries than when its route was worked out. Persist it first.")
        return coords

    coords = _renumbered.get([piece.coords, route], renumber, (axis, piece.origin, piece.box))
    return Entries(coords, piece.data, with_item(piece.origin, axis, low), with_item(piece.box, axis, (low, high)))


def _restored(piece: Entries, axis: int, route: np.ndarray, length: int) -> Entries:
    """A compact piece in the positions of its array. Pieces that lay side by side still do."""
    low, high = (int(route[edge]) if edge < len(route) else length for edge in piece.box[axis])
    coords = piece.coords.astype(np.result_type(piece.coords, route))
    coords[axis] = route[piece.positions(axis)] - low
    return Entries(coords, piece.data, with_item(piece.origin, axis, low), with_item(piece.box, axis, (low, high)))


def _within(lines: np.ndarray, span: Range) -> Range:
    """The positions among sorted lines of those in the span."""
    low, high = lines.searchsorted(np.array(span, lines.dtype)).tolist()
    return low, high


def _spanning(store: Store, buffer: int, axis: int, span: Range) -> Box:
    return with_item(tuple((0, length) for length in store.buffers[buffer].shape), axis, span)
