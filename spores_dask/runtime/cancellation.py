"""Recomputes, as they were written, the cells of a multiplied-out sum that lost their digits.

Three stages do it. "select" lists the suspect cells, "recompute" evaluates them, and "patch" puts them in place. The
two lists are sparse arrays with one more axis than the sum, of length 2. With no suspect cell they are empty, and the
stages do nothing.

A cell may also be small because its written terms cancel, as a gradient's do at a minimum. Computing it as written
would gain no digit. So a long recomputation *clears* a cell as soon as the terms that it has seen prove that.
"""

import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from dask.utils import format_time

from ..exceptions import AccuracyError, CancellationWarning
from .boxes import corner, extents
from .entries import Entries, keys
from .interruption import stop_if_unwanted
from .program import SINGLE, Box, Labels, Op, Stage
from .store import Store
from .vectorized import BATCH_ELEMENTS, ENTRY, LabelledArray, evaluate

LOST_BELOW = 1e-7  # a cell below this share of its terms has kept fewer than nine digits
SINGLE_LOST_BELOW = 1e-4  # in float32, which leaves three digits
# The work of one task, in NumPy operations on single elements.
_WORK_PER_SECOND = 8e8
_QUICK_WORK = 2e8  # is done in full
_LONG_WORK = 4e9  # comes with a warning
_HOPELESS_WORK = 3e12  # is refused: it takes an hour
# A cell is cleared if its written terms seem to reach the first share of the multiplied-out ones, and are proved
# to reach the second.
_LIKELY_SHARE, _PROVED_SHARE = 1e-3, 1e-6
_FIRST_SLICE = 4  # positions along a summed label
_NEIGHBOURS = 64  # cells of a line by which one of them is judged


def select(stage: Stage, store: Store, slab: Box, _: Box) -> Entries | None:
    """The suspect cells, each with the magnitude of its terms. That is NaN for a cell whose inf or NaN is a term's."""
    magnitudes, total = (_read(stage, op, store, slab) for op in stage.ops)
    cells = _suspect_cells(magnitudes, total)
    if not len(cells):
        return None
    index, box = tuple(cells.T), stage.box_of(stage.labels, slab)
    listed = np.where(np.isinf(total[index]), np.nan, magnitudes[index]).astype(float).reshape(-1)
    return Entries(np.pad(cells, ((0, 0), (0, 1))).T.copy(), listed, corner(box), box)


def _suspect_cells(magnitudes: np.ndarray, total: np.ndarray) -> np.ndarray:
    """The cells, in order. In float32, one is cleared if half of its row and half of its column have the size that it
    should have had: its error is then as small beside those as a sound cell's own."""
    if magnitudes.max() == 0:
        return np.empty((0, magnitudes.ndim), np.int64)
    cells = _true_cells((magnitudes != 0)[..., None])[:, :-1]
    if magnitudes.dtype != SINGLE:
        return cells
    least, cleared = SINGLE_LOST_BELOW * magnitudes[tuple(cells.T)], np.ones(len(cells), bool)
    for axis, length in enumerate(total.shape):
        lines = np.moveaxis(total, axis, -1)[..., :: math.ceil(length / _NEIGHBOURS)]
        index = tuple(np.delete(cells, axis, axis=1).T)
        is_few = len(cells) * length < total.size
        middles = np.sort(np.abs(lines[index] if is_few else lines), axis=-1)[..., lines.shape[-1] // 2]
        cleared &= (middles if is_few else middles[index]) >= least
    return cells[~(cleared & np.isfinite(total[tuple(cells.T)]))]


def _true_cells(flags: np.ndarray) -> np.ndarray:
    """The positions of the true cells. `np.argwhere` is slow for several axes, and slower against the order of
    memory."""
    order: Any = "F" if flags.flags.f_contiguous else "C"
    cells = np.unravel_index(np.flatnonzero(flags.ravel(order)), flags.shape, order)
    return np.stack(cells, axis=1)[np.lexsort(cells[::-1])]


def recompute(stage: Stage, store: Store, slab: Box, task: Box) -> Entries | None:
    """The slab's share of each listed cell, and 1 if that share was left unfinished."""
    box = stage.box_of(stage.labels, slab)
    if not any(len(piece.data) for piece in store.pieces(stage.ops[0].attr, box)):
        return None
    listed = store.entries(stage.ops[0].attr, box)
    positions = listed.coords[:-1] + np.array(corner(box)[:-1], np.int64)[:, None]
    whole = stage.box_of(tuple(range(len(stage.sizes))), slab)
    slabs = math.prod(extents(task)) / math.prod(extents(slab))
    task_work = stage.cell_work * _share(stage, whole) * slabs  # for each cell of this slab
    count = len(listed.data)
    is_routed = stage.routed is not None  # it sees only some terms, which can clear a cell but not compute it
    is_quick = count * task_work <= _QUICK_WORK and not is_routed
    totals, magnitudes, is_open, seen = np.zeros(count), np.zeros(count), np.ones(count, bool), 0.0
    if count * task_work > _LONG_WORK and not is_routed and not _reads_inf(stage, store, slab):
        is_open = ~np.isnan(listed.data)  # a NaN of the data spreads in any order of the terms
    for ranges, batch_cells in _slices(stage, whole, is_quick):
        if not is_quick:
            is_cleared = magnitudes >= listed.data * max(_PROVED_SHARE, _LIKELY_SHARE * seen)
            is_open &= np.isfinite(totals) & ~is_cleared
        cells = np.flatnonzero(is_open)
        if not len(cells):
            break
        for start in range(0, len(cells), batch_cells):
            stop_if_unwanted()
            batch = cells[start : start + batch_cells]
            terms = _terms(stage, store, ranges, positions[:, batch])
            totals[batch] += terms.sum(axis=1)
            magnitudes[batch] += np.abs(terms).sum(axis=1)
        seen += _share(stage, ranges)
        if not is_routed:
            _spend(store, len(cells) * stage.cell_work * _share(stage, ranges), len(cells) * task_work)
    if is_routed:
        if not (np.isfinite(totals) & (magnitudes >= listed.data * _PROVED_SHARE)).all():
            raise AccuracyError(
                "A sum was multiplied out, and lost its digits to cancellation. Computing it again as written needs "
                "whole operands, so set spores.exchange to 'whole'.",
                exchange="whole",
            )
        is_open[:] = False
    coords = listed.coords.repeat(2, axis=1)
    coords[-1, 1::2] = 1
    return Entries(coords, np.stack([totals, ~is_open], axis=1).ravel(), corner(box), box)


def patch(stage: Stage, store: Store, slab: Box, _: Box) -> np.ndarray:
    """The sum, with its recomputed cells in place. Without a list of those, any suspect cell is an error."""
    *others, values = stage.ops
    total = _read(stage, values, store, slab)
    if len(others) == 1:
        magnitudes = _read(stage, others[0], store, slab)
        for cell in map(tuple, _suspect_cells(magnitudes, total)):
            if np.isfinite(magnitudes[cell]):  # an inf or NaN among the terms comes from the data
                raise AccuracyError(
                    f"A sum was multiplied out, and a value of {total[cell]:.3g} lost its digits to cancellation. "
                    "Set spores.expand to false to compute it as written.",
                    expand=False,
                )
        return total
    box = stage.box_of(others[0].labels, slab)
    if not any(len(piece.data) for piece in store.pieces(others[0].attr, box)):
        return total
    listed, recomputed = (store.entries(op.attr, box) for op in others)
    written, unfinished = recomputed.data.reshape(-1, 2).T
    is_known = (unfinished == 0) | ~np.isfinite(written)
    mended = total[..., None].copy("K")
    mended[tuple(listed.coords[:, is_known])] = written[is_known]
    return mended[..., 0]


def _terms(stage: Stage, store: Store, ranges: Box, positions: np.ndarray) -> np.ndarray:
    """The written terms within the ranges, in a row for each cell."""
    labels = (ENTRY, *stage.summed)
    batch = _Batch(stage, store, ranges, dict(zip(stage.labels[:-1], positions, strict=True)))
    terms = evaluate(stage.ops, labels, batch.load).spread(labels)
    return np.ascontiguousarray(terms, float).reshape(len(terms), -1)


def _share(stage: Stage, ranges: Box) -> float:
    """The part of a cell's terms that lies within the ranges."""
    return math.prod(extents(ranges)[label] / stage.sizes[label] for label in stage.summed)


def _reads_inf(stage: Stage, store: Store, slab: Box) -> bool:
    return any(
        np.isinf(values).any()
        for op in stage.loads[1:]
        for values in store.values(op.attr, stage.box_of(op.labels, slab))
    )


def _spend(store: Store, work: float, expected: float) -> None:
    """Counts the task's work, and speaks up when that becomes long."""
    was_long = store.work_spent > _LONG_WORK
    store.work_spent += work
    if was_long or store.work_spent <= _LONG_WORK:
        return
    finding = (
        "A sum was multiplied out, and lost its digits to cancellation. Computing it again as written takes about "
        f"{format_time(max(expected, store.work_spent) / _WORK_PER_SECOND)} in each task."
    )
    if expected > _HOPELESS_WORK:
        raise AccuracyError(f"{finding} Set spores.expand to false to have the written sum planned and run.")
    # On a worker, distributed's own `warn` also tells the client.
    getattr(sys.modules.get("distributed"), "warn", warnings.warn)(finding, CancellationWarning, stacklevel=2)


def _read(stage: Stage, op: Op, store: Store, slab: Box) -> np.ndarray:
    return store.dense(op.attr, stage.box_of(op.labels, slab))


def _slices(stage: Stage, whole: Box, is_quick: bool) -> Iterator[tuple[Box, int]]:
    """The ranges of all labels, in slices of one summed label, and how many cells to take at once in each. Unless the
    work is quick, the slices begin short, since most cells are cleared by their first terms."""
    label = max(stage.summed, key=lambda n: (n in stage.split, stage.sizes[n]))
    rest = set(range(len(whole))) - {*stage.labels, label}
    widest = max(math.prod(whole[n][1] - whole[n][0] for n in op.labels if n in rest) for op in stage.ops)
    (start, high), longest = whole[label], max(1, BATCH_ELEMENTS // widest)
    length = longest if is_quick else min(_FIRST_SLICE, longest)
    while start < high:
        end = min(high, start + length)
        yield (*whole[:label], (start, end), *whole[label + 1 :]), max(1, longest // max(end - start, 16))
        start, length = end, min(2 * length, longest)


class _Batch:
    """A stage's operands for some cells, with the cells' labels folded into one axis."""

    def __init__(self, stage: Stage, store: Store, ranges: Box, cells: dict[int, np.ndarray]) -> None:
        self.stage, self.store, self.cells = stage, store, cells
        self.ranges = [
            (int(cells[n].min()), int(cells[n].max()) + 1) if n in cells else span for n, span in enumerate(ranges)
        ]

    def load(self, at: int) -> LabelledArray:
        op = self.stage.ops[at]
        box = tuple(self.ranges[label] for label in op.labels)
        picked = tuple(label for label in op.labels if label in self.cells)
        rest = tuple(label for label in op.labels if label not in self.cells)
        index = [self.cells[label] - self.ranges[label][0] for label in picked]
        if self.store.buffers[op.attr].sparse:
            values = self._densified(op, box, picked, rest, index)
        else:
            values = LabelledArray(self.store.dense(op.attr, box), op.labels).spread(picked + rest)[(*index, ...)]
        return LabelledArray(values, (ENTRY,) * bool(picked) + rest)

    def _densified(self, op: Op, box: Box, picked: Labels, rest: Labels, index: list[np.ndarray]) -> np.ndarray:
        shape = extents(tuple(self.ranges[label] for label in picked))
        wanted, inverse = np.unique(keys(index, shape, len(index[0]) if index else 1), return_inverse=True)
        lines = np.zeros((len(wanted), *extents(tuple(self.ranges[label] for label in rest))), op.dtype)
        for piece in self.store.pieces(op.attr, box):
            along = {label: piece.positions(axis, box[axis][0]) for axis, label in enumerate(op.labels)}
            entry_keys = keys([along[label] for label in picked], shape, len(piece.data))
            line = np.minimum(wanted.searchsorted(entry_keys), len(wanted) - 1)
            hit = wanted[line] == entry_keys
            lines[(line[hit], *(along[label][hit] for label in rest))] = piece.data[hit]
        return lines[inverse] if picked else lines[0]
