"""Recomputes, as they were written, the cells of a multiplied-out sum that lost their digits.

Three stages do it. "select" lists the cells in doubt, "recompute" evaluates them, and "settle" puts them in
place. The two lists are sparse arrays with one more axis than the sum, of length 2. With no cell in doubt
they are empty, and the stages do nothing.
"""

import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..exceptions import CancellationWarning
from .boxes import corner, extents
from .entries import Entries, keys
from .program import SINGLE, Box, Labels, Op, Stage
from .store import Store
from .vectorized import BATCH_ELEMENTS, ENTRY, Labelled, evaluate

AFFORDABLE_WORK = 4e9  # NumPy operations on single elements in one task: about five seconds
_SAMPLE = 16  # cells that are recomputed, to judge the rest, if all of them are not affordable
_NEIGHBOURS = 64  # cells of a line by which one of them is judged


class _Shares(NamedTuple):
    harmless: float  # an error, as a share of its cell
    rounding: float  # an error, as a share of the written terms' magnitudes
    cancels: float  # a cell below this share of those is small for a reason of its own


_SHARES = {"float64": _Shares(1e-7, 1e-13, 1e-4), SINGLE: _Shares(1e-3, 1e-5, 1e-2)}


def select(stage: Stage, store: Store, slab: Box, _: Box) -> Entries | None:
    """Each listed cell's value is the number of cells in doubt that it stands for."""
    cells, box = _in_doubt(*(_read(stage, op, store, slab) for op in stage.ops)), stage.box_of(stage.labels, slab)
    if not (count := len(cells)):
        return None
    cells = np.pad(cells, ((0, 0), (0, 1)))
    if count * stage.cell_work > AFFORDABLE_WORK - store.work_spent:
        sampled = min(count, _SAMPLE, max(1, int(AFFORDABLE_WORK / 16 / stage.cell_work)))
        cells = cells[np.linspace(0, count - 1, sampled).astype(int)]
    store.work_spent += len(cells) * stage.cell_work
    return Entries(cells.T.copy(), np.full(len(cells), count / len(cells)), corner(box), box)


def _in_doubt(doubts: np.ndarray, total: np.ndarray) -> np.ndarray:
    """The cells, in order. In float32, one is cleared if half of its row and half of its column have the size that it
    should have had: its error is then as small beside those as a sound cell's own."""
    flags = doubts if doubts.dtype == bool else doubts != 0
    if not flags.any():
        return np.empty((0, flags.ndim), np.int64)
    cells = _true_cells(flags[..., None])[:, :-1]
    if doubts.dtype == bool:
        return cells
    least, cleared = doubts[tuple(cells.T)], np.ones(len(cells), bool)
    for axis, length in enumerate(total.shape):
        lines = np.moveaxis(total, axis, -1)[..., :: math.ceil(length / _NEIGHBOURS)]
        index = tuple(np.delete(cells, axis, axis=1).T)
        is_few = len(cells) * length < total.size
        middles = np.sort(np.abs(lines[index] if is_few else lines), axis=-1)[..., lines.shape[-1] // 2]
        cleared &= (middles if is_few else middles[index]) >= least
    return cells[~(cleared & np.isfinite(total[tuple(cells.T)]))]


def _true_cells(flags: np.ndarray) -> np.ndarray:
    """As `np.argwhere`, which is slow for several axes, and slower against the order of memory."""
    order: Any = "F" if flags.flags.f_contiguous else "C"
    cells = np.unravel_index(np.flatnonzero(flags.ravel(order)), flags.shape, order)
    return np.stack(cells, axis=1)[np.lexsort(cells[::-1])]


def recompute(stage: Stage, store: Store, slab: Box, _: Box) -> Entries | None:
    """The slab's share of each listed cell, and of the magnitudes of its terms."""
    box = stage.box_of(stage.labels, slab)
    if not any(len(piece.data) for piece in store.pieces(stage.ops[0].attr, box)):
        return None
    cells, summed = store.entries(stage.ops[0].attr, box).coords, stage.summed
    labels, whole = stage.labels[:-1], list(stage.box_of(tuple(range(len(stage.sizes))), slab))
    positions = cells[:-1] + np.array(corner(box)[:-1], np.int64)[:, None]
    totals = np.zeros((cells.shape[1], 2))
    for ranges, step in _slices(stage, whole):
        for start in range(0, len(totals), step):
            batch = _Batch(stage, store, ranges, dict(zip(labels, positions[:, start : start + step], strict=True)))
            terms = evaluate(stage.ops, (ENTRY, *summed), batch.load).spread((ENTRY, *summed))
            terms = np.ascontiguousarray(terms, float).reshape(len(terms), -1)
            totals[start : start + step] += np.stack([terms.sum(axis=1), np.abs(terms).sum(axis=1)], axis=1)
    coords = cells.repeat(2, axis=1)
    coords[-1, 1::2] = 1
    return Entries(coords, totals.ravel(), corner(box), box)


def settle(stage: Stage, store: Store, slab: Box, _: Box) -> np.ndarray:
    """The sum, with its recomputed cells in place. Without a list of those, any doubt is a warning."""
    *others, values = stage.ops
    total = _read(stage, values, store, slab)
    if len(others) == 1:
        found = _in_doubt(doubts := _read(stage, others[0], store, slab), total)
        if doubts.dtype != bool:  # an inf or NaN among the terms most likely comes from the data
            found = found[np.isfinite(doubts[tuple(found.T)])]
        if len(found):
            _warn(f"a value of {total[tuple(found[0])]:.3g} is far smaller than the terms that add up to it", total)
        return total
    box = stage.box_of(others[0].labels, slab)
    if not any(len(piece.data) for piece in store.pieces(others[0].attr, box)):
        return total
    listed, exact = (store.entries(op.attr, box) for op in others)
    mended, cells, (right, magnitudes) = total[..., None].copy("K"), tuple(listed.coords), exact.data.reshape(-1, 2).T
    fast, shares = mended[cells], _SHARES[total.dtype.name]
    close = (np.abs(fast - right) <= shares.harmless * np.abs(right) + shares.rounding * magnitudes) & np.isfinite(
        right
    )
    # A sample speaks for the rest only if it cancels as written too. Otherwise it may be right by luck.
    typical = (close & (np.abs(right) < shares.cancels * magnitudes)) | ~np.isfinite(right)
    if (lost := ~typical & (listed.data > 1)).any():
        worst = np.argmax(np.where(lost, np.abs(fast - right), -1))
        finding = f"a value of {right[worst]:.6g} came out as {fast[worst]:.6g}"
        _warn(f"{finding}, and too many others are in doubt to check", total)
    mended[cells] = right
    return mended[..., 0]


def _warn(finding: str, total: np.ndarray) -> None:
    message = (
        f"Cancellation: {finding}. A sum was multiplied out, and some of the result may have no correct digit. "
        "Computing it as written would take long: set spores.expand to false to do that."
    ) + ' With spores.precision as "double", it has nine more digits to lose.' * (total.dtype == SINGLE)
    # On a worker, distributed's own `warn` also tells the client.
    getattr(sys.modules.get("distributed"), "warn", warnings.warn)(message, CancellationWarning, stacklevel=2)


def _read(stage: Stage, op: Op, store: Store, slab: Box) -> np.ndarray:
    return store.dense(op.attr, stage.box_of(op.labels, slab))


def _slices(stage: Stage, whole: list[tuple[int, int]]) -> Iterator[tuple[Box, int]]:
    """The ranges of all labels, in slices of the first summed one, and how many cells to take at once in each."""
    label = max(stage.summed, key=lambda n: (n in stage.split, stage.sizes[n]))
    rest = set(range(len(whole))) - {*stage.labels, label}
    widest = max(math.prod(whole[n][1] - whole[n][0] for n in op.labels if n in rest) for op in stage.ops)
    (low, high), step = whole[label], max(1, BATCH_ELEMENTS // widest)
    for start in range(low, high, step):
        end = min(high, start + step)
        yield (*whole[:label], (start, end), *whole[label + 1 :]), max(1, BATCH_ELEMENTS // widest // (end - start))


class _Batch:
    """A stage's operands for some cells, with the cells' labels folded into one axis."""

    def __init__(self, stage: Stage, store: Store, ranges: Box, cells: dict[int, np.ndarray]) -> None:
        self.stage, self.store, self.cells = stage, store, cells
        self.ranges = [
            (int(cells[n].min()), int(cells[n].max()) + 1) if n in cells else own for n, own in enumerate(ranges)
        ]

    def load(self, at: int) -> Labelled:
        op = self.stage.ops[at]
        box = tuple(self.ranges[label] for label in op.labels)
        picked = tuple(label for label in op.labels if label in self.cells)
        rest = tuple(label for label in op.labels if label not in self.cells)
        index = [self.cells[label] - self.ranges[label][0] for label in picked]
        if self.store.buffers[op.attr].sparse:
            values = self._densified(op, box, picked, rest, index)
        else:
            values = Labelled(self.store.dense(op.attr, box), op.labels).spread(picked + rest)[(*index, ...)]
        return Labelled(values, (ENTRY,) * bool(picked) + rest)

    def _densified(self, op: Op, box: Box, picked: Labels, rest: Labels, index: list[np.ndarray]) -> np.ndarray:
        shape = extents(tuple(self.ranges[label] for label in picked))
        wanted, inverse = np.unique(keys(index, shape, len(index[0]) if index else 1), return_inverse=True)
        lines = np.zeros((len(wanted), *extents(tuple(self.ranges[label] for label in rest))), op.dtype)
        for piece in self.store.pieces(op.attr, box):
            along = {label: piece.positions(axis, box[axis][0]) for axis, label in enumerate(op.labels)}
            own = keys([along[label] for label in picked], shape, len(piece.data))
            line = np.minimum(wanted.searchsorted(own), len(wanted) - 1)
            hit = wanted[line] == own
            lines[(line[hit], *(along[label][hit] for label in rest))] = piece.data[hit]
        return lines[inverse] if picked else lines[0]
