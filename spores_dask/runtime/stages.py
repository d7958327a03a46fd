"""Runs one stage on one slab without a compiled kernel."""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ..ir.functions import named
from ..ir.routines import run_routine
from . import cancellation
from .boxes import corner, extents, overlap, slices
from .entries import Entries, canonical, look_up, merge, one_in_each_row, permute, shifted
from .interruption import stop_if_unwanted
from .products import identity, is_matrix_product, multiply, sparse_product
from .program import Box, Labels, Op, Range, Stage
from .store import Store
from .top import rank_dense, rank_sparse
from .vectorized import BATCH_ELEMENTS, ENTRY, LabelledArray, Memory, evaluate

_LEAST_TILE = 2**15  # cells; smaller tiles are joined sooner than a stage starts


def run_stage(stage: Stage, store: Store, slab: Box, whole: Box) -> None:
    """Adds the slab's share to the stage's target, whose tile spans the box `whole`."""
    if stage.method not in ("loop", "blas"):
        values = METHODS[stage.method](stage, store, slab, whole)
    elif stage.iterated:
        return _run_on_entries(stage, store, slab, whole)
    elif key := stage.key:
        return _run_on_entries(stage._replace(iterated=(stage.ops.index(key),)), store, slab, whole)
    else:
        values = _dense(stage, store, slab, partial(store.memory, ("product", stage.target)))
    box = stage.box_of(stage.labels, slab)
    if isinstance(values, Entries):
        store.tiles[stage.target].append(values)
    elif values is not None:
        values = np.asarray(values, store.buffers[stage.target].dtype)
        values = values if values.shape == extents(box) else np.broadcast_to(values, extents(box))
        finished = slab == whole or set(stage.split) <= set(stage.labels)
        store.put(stage.target, box, stage.box_of(stage.labels, whole), values, finished)


def _dense(stage: Stage, store: Store, slab: Box, memory: Memory = np.empty) -> np.ndarray:
    if (tiled := _tiled_label(stage, store, slab)) is not None:
        label, ranges = tiled
        parts = (_dense(stage._replace(split=(*stage.split, label)), store, (*slab, span)) for span in ranges)
        return (
            np.concatenate(list(parts), stage.labels.index(label)) if label in stage.labels else reduce(np.add, parts)
        )
    return dense_evaluator(stage, store, slab, memory)()


def dense_evaluator(stage: Stage, store: Store, slab: Box, memory: Memory = np.empty) -> Callable[[], np.ndarray]:
    """A function that evaluates a dense stage, on whatever the arrays that are in the store now hold by then."""
    rows_first = tuple(sorted(stage.labels, key=lambda n: (n not in stage.split[:1], -stage.sizes[n])))
    operands = {at: _dense_operand(stage, op, store, slab) for at, op in enumerate(stage.ops) if op.kind == "load"}
    return lambda: evaluate(stage.ops, rows_first, operands.__getitem__, stage.reducer, memory).spread(stage.labels)


def _eye(stage: Stage, store: Store, slab: Box, _: Box) -> Entries:
    return identity(stage.box_of(stage.labels, slab), store.buffers[stage.target].dtype)


def _table(stage: Stage, store: Store, slab: Box, _: Box) -> np.ndarray:
    values = stage.ops[0].attr[slice(*stage.box_of(stage.labels, slab)[0])]
    return np.arange(values.start, values.stop, values.step) if isinstance(values, range) else np.array(values)


def _one_hot(stage: Stage, store: Store, slab: Box, _: Box) -> Entries:
    return _true_cells(stage, stage.ops[-1], store, slab)


def _true_cells(stage: Stage, one_hot: Op, store: Store, slab: Box) -> Entries:
    labels = one_hot.labels
    index, box = _dense_operand(stage, stage.ops[one_hot.args[0]], store, slab), stage.box_of(labels, slab)
    (label,) = set(labels) - set(index.labels)
    (low, high), values = box[labels.index(label)], index.spread(tuple(n for n in labels if n != label))
    if labels[1:] == (label,) and max(extents(box)) < 2**31 and low <= values.min() and values.max() < high:
        return one_in_each_row(values, box)
    coords = list(np.nonzero(inside := (values >= low) & (values < high)))
    coords.insert(labels.index(label), values[inside].astype(np.int64) - low)
    return canonical(np.stack(coords), np.ones(len(coords[0]), bool), box)


def _take(stage: Stage, store: Store, slab: Box, _: Box) -> np.ndarray:
    index, table = (_dense_operand(stage, stage.ops[at], store, slab) for at in stage.ops[-1].args)
    along, across = len(stage.labels), tuple(label for label in table.labels if label in stage.labels)
    load, labels = stage.ops[stage.ops[-1].args[1]], (along, *across)
    if len(index.labels) == 1 and stage.sizes[index.labels[0]] > stage.sizes[along]:  # rows are read many times
        rows = store.contiguous(load.attr, stage.box_of(load.labels, slab), tuple(map(load.labels.index, labels)))
        table = LabelledArray(rows, labels)
    axis = table.labels.index(along)
    values = table.values.take(index.values.astype(np.intp, copy=False), axis)
    labels = (*table.labels[:axis], *index.labels, *table.labels[axis + 1 :])
    return LabelledArray(np.asarray(values), labels).spread(stage.labels)


def _concat(stage: Stage, store: Store, slab: Box, _: Box) -> np.ndarray | None:
    *parts, positions = (stage.ops[at] for at in stage.ops[-1].args)
    (axis,), box, target = positions.labels, stage.box_of(stage.labels, slab), store.buffers[stage.target]
    whole = None if target.sparse else np.empty(extents(box), target.dtype)
    for part, span in zip(parts, itertools.pairwise([0, *itertools.accumulate(stage.ops[-1].attr)]), strict=True):
        along = next((label for label in part.labels if label not in stage.labels), axis)
        labels, place = (*stage.labels[:axis], along, *stage.labels[axis + 1 :]), (*box[:axis], span, *box[axis + 1 :])
        if store.buffers[part.attr].sparse:
            for piece in store.pieces(part.attr, stage.box_of(part.labels, slab)):
                piece = permute(piece, [part.labels.index(label) for label in labels if label in part.labels])
                piece = piece._replace(data=piece.data.astype(target.dtype, copy=False))
                store.tiles[stage.target].append(shifted(piece, axis, span[0], is_new=along == axis))
            continue
        values = _dense_operand(stage, part, store, slab).spread(labels)
        if whole is not None:
            whole[slices(place, box)] = values
        else:
            coords = np.nonzero(values := np.broadcast_to(values, extents(place)))
            listed = Entries(np.stack(coords), values[coords].astype(target.dtype), corner(place), place)
            store.tiles[stage.target].append(listed)
    return whole


def _product(stage: Stage, store: Store, slab: Box, whole: Box) -> Entries | None:
    left, right = (stage.ops[at] for at in stage.ops[-1].args)
    if is_matrix_product(left.labels, right.labels, stage.labels):
        multiply(stage, store, slab, whole)
        return None
    a, b = (store.entries(op.attr, stage.box_of(op.labels, slab)) for op in (left, right))
    box, dtype = stage.box_of(stage.labels, slab), store.buffers[stage.target].dtype
    return sparse_product(a, left.labels, b, right.labels, stage.labels, box, dtype)


def _top(stage: Stage, store: Store, slab: Box, _: Box) -> np.ndarray:
    body, *others = (stage.ops[at] for at in stage.ops[-1].args)
    labels = (*(label for label in stage.labels if label not in stage.whole_labels), len(stage.labels))
    box, dtype = stage.box_of(labels, slab), store.buffers[stage.target].dtype
    if others:
        pattern = store.entries(others[0].attr, stage.box_of(others[0].labels, slab))
        axes = list(map(others[0].labels.index, body.labels))
        values = look_up(store.pieces(body.attr, stage.box_of(body.labels, slab)), pattern, axes, body.dtype)
        fill_value, stored = (
            _dense_operand(stage, others[1], store, slab).spread(labels).astype(dtype),
            pattern.data != 0,
        )
        coords = [pattern.coords[others[0].labels.index(label)][stored] for label in labels]
        ranking = rank_sparse(coords, values[stored].astype(dtype), extents(box), fill_value, box[-1][0], stage.reducer)
    else:
        lines = _dense_operand(stage, body, store, slab).spread(labels).astype(dtype, copy=False)
        ranking = rank_dense(
            lines if lines.shape == extents(box) else np.broadcast_to(lines, extents(box)).copy(),
            box[-1][0],
            stage.reducer,
        )
    return ranking.reshape(extents(stage.box_of(stage.labels, slab)))


def _lapack(stage: Stage, store: Store, slab: Box, _: Box) -> np.ndarray:
    loads, labels = [stage.ops[at] for at in stage.ops[-1].args], tuple(range(len(stage.sizes)))
    operands = [_dense_operand(stage, op, store, slab).spread(labels).astype(op.dtype, copy=False) for op in loads]
    return run_routine(stage.ops[-1].attr, operands, [op.labels[0] for op in loads[2:]])[..., 0, 0]


# The stages that are no loop. Each gives the slab's values, or None if it has stored them itself.
METHODS: dict[str, Callable[[Stage, Store, Box, Box], np.ndarray | Entries | None]] = {
    "eye": _eye,
    "table": _table,
    "one_hot": _one_hot,
    "take": _take,
    "concat": _concat,
    "product": _product,
    "top": _top,
    "lapack": _lapack,
    "select": cancellation.select,
    "recompute": cancellation.recompute,
    "patch": cancellation.patch,
}


def _tiled_label(stage: Stage, store: Store, slab: Box) -> tuple[int, list[Range]] | None:
    """A label along which a product's operand lies in large tiles, and their ranges. Joining them costs a pass."""
    if stage.method != "blas":
        return None
    op = max(stage.loads, key=lambda op: math.prod(stage.sizes[label] for label in op.labels))
    box = stage.box_of(op.labels, slab)
    fixed = {*stage.split, *stage.whole_labels}
    for axis, label in enumerate(op.labels):
        if label not in fixed and op.labels.count(label) == 1 and op.attr not in store.partial:
            ranges = sorted({tile.box[axis] for tile in store.tiles[op.attr] if overlap(tile.box, box) is not None})
            added = math.prod(extents(stage.box_of(stage.labels, slab)))
            if len(ranges) > 1 and math.prod(extents(box)) > len(ranges) * max(_LEAST_TILE, added):
                return label, list(itertools.pairwise(sorted({edge for span in ranges for edge in span})))
    return None


def _target(stage: Stage, store: Store, slab: Box, whole: Box) -> np.ndarray:
    boxes = (stage.box_of(stage.labels, box) for box in (slab, whole))
    return store.target(stage.target, *boxes, tuple(range(len(stage.labels))))  # type: ignore[call-arg, arg-type]


def _dense_operand(stage: Stage, op: Op, store: Store, slab: Box) -> LabelledArray:
    values = store.dense(op.attr, stage.box_of(op.labels, slab))
    distinct = tuple(dict.fromkeys(op.labels))
    if distinct != op.labels:
        values = np.einsum(values, [distinct.index(label) for label in op.labels], list(range(len(distinct))))
    return LabelledArray(values, distinct)


def iterated_pieces(stage: Stage, store: Store, slab: Box) -> list[Entries]:
    """The entries that the stage visits: those of its iterated operand, or their union if it has several."""
    first = stage.ops[stage.iterated[0]]
    labels = stage.iterated_labels
    if first.kind == "one_hot":
        return [_true_cells(stage, first, store, slab)]
    if len(stage.iterated) == 1:
        pieces = store.pieces(first.attr, stage.box_of(first.labels, slab))
        return pieces if labels == first.labels else [_diagonal(piece, first.labels) for piece in pieces]
    patterns = [
        permute(piece._replace(data=np.ones(len(piece.data), bool)), [op.labels.index(n) for n in labels])
        for op in (stage.ops[at] for at in stage.iterated)
        for piece in store.pieces(op.attr, stage.box_of(op.labels, slab))
    ]
    return [merge(patterns, stage.box_of(labels, slab), "bool")]


def _diagonal(piece: Entries, labels: Labels) -> Entries:
    on = np.ones(len(piece.data), bool)
    for axis, label in enumerate(labels):
        on &= piece.positions(axis) == piece.positions(labels.index(label))
    kept = Entries(piece.coords[:, on], piece.data[on], piece.origin, piece.box)
    return permute(kept, [labels.index(label) for label in dict.fromkeys(labels)])


def aligned(stage: Stage, op: Op, piece: Entries, store: Store, slab: Box) -> np.ndarray:
    """The values of a sparse operand at the piece's entries."""
    if len(stage.iterated) == 1 and op == stage.ops[stage.iterated[0]]:
        return piece.data
    axes = [stage.iterated_labels.index(label) for label in op.labels]
    return look_up(store.pieces(op.attr, stage.box_of(op.labels, slab)), piece, axes, op.dtype)


def emit(stage: Stage, piece: Entries, values: np.ndarray, slab: Box) -> Entries:
    """A piece of a sparse target, from one row of `values` for each visited entry."""
    iterated_labels = stage.iterated_labels
    if stage.labels == iterated_labels:
        return piece._replace(data=values)
    dense = [label for label in stage.labels if label not in iterated_labels]
    box = tuple(
        piece.box[iterated_labels.index(label)] if label in iterated_labels else edges
        for label, edges in zip(stage.labels, stage.box_of(stage.labels, slab), strict=True)
    )
    grid: Any = np.indices(values.shape, sparse=True)
    coords = np.empty((len(box), *values.shape), np.int64)
    for axis, label in enumerate(stage.labels):
        if label in iterated_labels:
            coords[axis] = piece.positions(iterated_labels.index(label), box[axis][0])[grid[0]]
        else:
            coords[axis] = grid[1 + dense.index(label)]
    return canonical(coords.reshape(len(box), -1), values.ravel(), box)


def _run_on_entries(stage: Stage, store: Store, slab: Box, whole: Box) -> None:
    iterated_labels, target = stage.iterated_labels, store.buffers[stage.target]
    dense = tuple(label for label in stage.labels if label not in iterated_labels)
    widest = max(math.prod(stage.sizes[n] for n in op.labels if n not in iterated_labels) for op in stage.ops)
    step = max(1, BATCH_ELEMENTS // widest)
    out = None if target.sparse else _target(stage, store, slab, whole)
    for piece in iterated_pieces(stage, store, slab):
        batches = _EntryBatches(stage, piece, store, slab)
        shape = (len(piece.data), *extents(stage.box_of(dense, slab)))
        emitted = np.empty(shape if out is None else 0, target.dtype)
        for start in range(0, len(piece.data), step):
            stop_if_unwanted()
            batch = slice(start, start + step)
            values = batches.evaluate(batch, dense)
            if out is None:
                emitted[batch] = values
            else:
                batches.scatter(batch, values, out)
        if out is None:
            store.tiles[stage.target].append(emit(stage, piece, emitted, slab))


class _EntryBatches:
    """A sparse stage on runs of one piece's entries, with the iterated labels folded into one axis."""

    def __init__(self, stage: Stage, piece: Entries, store: Store, slab: Box) -> None:
        self.stage, self.piece = stage, piece
        corners = stage.box_of(stage.iterated_labels, slab)
        self.positions = {
            label: piece.positions(axis, corners[axis][0]) for axis, label in enumerate(stage.iterated_labels)
        }
        self.operands = {
            at: LabelledArray(aligned(stage, op, piece, store, slab), (ENTRY,))
            if op.kind == "one_hot" or store.buffers[op.attr].sparse
            else _dense_operand(stage, op, store, slab)
            for at, op in enumerate(stage.ops)
            if op.kind in ("load", "one_hot")
        }

    def evaluate(self, batch: slice, dense: Labels) -> np.ndarray:
        labels = (ENTRY, *dense)
        values = evaluate(
            self.stage.ops, labels, lambda at: self._gather(self.operands[at], batch), self.stage.reducer
        ).spread(labels)
        return np.broadcast_to(values, (len(self.piece.data[batch]), *values.shape[1:]))

    def scatter(self, batch: slice, values: np.ndarray, out: np.ndarray) -> None:
        view, index, _ = self._index(LabelledArray(out, self.stage.labels), batch)
        reducer: Any = named(self.stage.reducer)
        if index:
            reducer.at(view, index, values.astype(out.dtype, copy=False))
        else:
            reducer(view, reducer.reduce(values, 0, out.dtype), out=view)

    def _gather(self, operand: LabelledArray, batch: slice) -> LabelledArray:
        if operand.labels == (ENTRY,):
            return LabelledArray(operand.values[batch], operand.labels)
        view, index, rest = self._index(operand, batch)
        return LabelledArray(view[index], (ENTRY, *rest)) if index else operand

    def _index(self, array: LabelledArray, batch: slice) -> tuple[np.ndarray, tuple[np.ndarray, ...], Labels]:
        visited = tuple(label for label in array.labels if label in self.positions)
        rest = tuple(label for label in array.labels if label not in self.positions)
        return array.spread(visited + rest), tuple(self.positions[label][batch] for label in visited), rest
