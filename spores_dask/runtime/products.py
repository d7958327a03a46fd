"""Products of two sparse arrays.

Those of matrices run row by row: sparse, dense, at a mask's entries only, or into a ranking. Those of any other rank
become one SciPy matrix product.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse

from ..compat.machine_code import jit
from .boxes import corner, extents
from .entries import Entries, canonical, keys, row_pointers
from .memo import IdentityMemo
from .program import Box, Labels, Op, RankedProduct, Stage
from .store import Store
from .top import insert, rank_lines


class CompressedRows(NamedTuple):
    """Compressed rows. `starts` may be a slice of a longer matrix's, and so need not begin at 0."""

    starts: np.ndarray
    columns: np.ndarray
    data: np.ndarray


_SCATTERED_CELLS = 2**21  # adding anywhere into a result of this size is quicker than transposing an operand
_SCANNED_SHARE = 16  # cells that are scanned and cleared in the time that one is ranked by itself
_patterns: IdentityMemo[CompressedRows] = IdentityMemo()  # whose data say where each entry lies among the pieces'


def is_matrix_product(a: Labels, b: Labels, kept: Labels) -> bool:
    return len(set(a)) == len(a) == len(set(b)) == len(b) == 2 and set(kept) == set(a) ^ set(b) and len(kept) == 2


def multiply(stage: Stage, store: Store, slab: Box, whole: Box) -> None:
    *masks, a, b = stage.loads
    target, box = store.buffers[stage.target], stage.box_of(stage.labels, slab)
    if stage.labels[0] not in a.labels and (masks or target.sparse):
        a, b = b, a
    (down,), (inner,), (across,) = ({*a.labels} - {*b.labels}, {*a.labels} & {*b.labels}, {*b.labels} - {*a.labels})
    height, depth, width = extents(stage.box_of((down, inner, across), slab))
    by_inner = not (masks or target.sparse) and a.labels[0] == inner and height * width <= _SCATTERED_CELLS
    left = _rows(stage, a, inner if by_inner else down, store, slab)
    right = _rows(stage, b, across if masks else inner, store, slab)
    if masks:
        for piece in store.pieces(masks[0].attr, box):
            values = np.empty(len(piece.data), target.dtype)
            _sample(
                piece.positions(0, box[0][0]),
                piece.positions(1, box[1][0]),
                left,
                right,
                np.zeros(depth, target.dtype),
                values,
            )
            store.tiles[stage.target].append(piece._replace(data=values))
    elif target.sparse:
        product = _as_scipy(left, (height, depth)) @ _as_scipy(right, (depth, width))
        product.sort_indices()
        coords = np.stack(
            [np.repeat(np.arange(height, dtype=product.indices.dtype), np.diff(product.indptr)), product.indices]
        )
        store.tiles[stage.target].append(Entries(coords, product.data, corner(box), box))
    else:
        order = tuple(map(stage.labels.index, (down, across)))
        out = store.target(stage.target, box, stage.box_of(stage.labels, whole), order).transpose(order)
        if not by_inner:
            _scatter(left, right, out)
        elif out.strides[0] < out.strides[1]:
            _add_outer_products(right, left, out.T)
        else:
            _add_outer_products(left, right, out)


def rank_product(step: RankedProduct, store: Store, slab: Box, whole: Box) -> None:
    (product, ranking), down = step.stages, step.row_label
    a, b = sorted(product.loads, key=lambda op: down not in op.labels)
    (inner,), (across,), top = {*a.labels} - {down}, {*product.labels} - {down}, ranking.reducer
    left, right = _rows(product, a, down, store, slab), _rows(product, b, inner, store, slab)
    box, dtype = ranking.box_of(ranking.labels, slab), store.buffers[ranking.target].dtype
    best = np.zeros((extents(box)[0], top.places, 2), dtype)
    _rank_rows(left, right, np.zeros((1, product.sizes[across]), dtype), best, top.largest, top.nan_wins)
    store.put(ranking.target, box, ranking.box_of(ranking.labels, whole), best.reshape(extents(box)), finished=True)


def _as_scipy(rows: CompressedRows, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    span = slice(rows.starts[0], rows.starts[-1])
    return scipy.sparse.csr_array((rows.data[span], rows.columns[span], rows.starts - rows.starts[0]), shape)


def _rows(stage: Stage, op: Op, label: int, store: Store, slab: Box) -> CompressedRows:
    """An operand by the label given. It is transposed once, for all the slabs that need some."""
    box, axis, tiles = stage.box_of(op.labels, slab), op.labels.index(label), store.tiles[op.attr]
    held = box
    if axis:
        ranges = [box[1], *(tile.box[1] for tile in tiles)]
        held = box[0], (min(low for low, _ in ranges), max(high for _, high in ranges))
    dtype, key = store.buffers[stage.target].dtype, (op.attr, axis)
    if store.derived.get(key, (None,))[0] != (held, len(tiles), dtype):
        pieces = store.pieces(op.attr, held)
        lasting = pieces and all(piece.whole is None for piece in pieces)
        owners, detail = [piece.coords for piece in pieces], (held, axis, *(piece.origin for piece in pieces))
        pattern = (
            _patterns.get(owners, lambda: _compress(pieces, held, axis), detail)
            if lasting
            else _compress(pieces, held, axis)
        )
        if len(pieces) == 1:
            data = np.require(pieces[0].data, dtype, ("C", "A", "W"))  # numba would compile anew for another kind
        else:
            data = np.concatenate([np.empty(0, dtype), *(p.data for p in pieces)], dtype=dtype, casting="unsafe")
        store.derived[key] = (
            (held, len(tiles), dtype),
            pattern._replace(data=data.take(pattern.data) if len(pattern.data) else data),
        )
    rows = store.derived[key][1]
    return rows._replace(starts=rows.starts[box[axis][0] - held[axis][0] : box[axis][1] - held[axis][0] + 1])


def _compress(pieces: list[Entries], box: Box, axis: int) -> CompressedRows:
    """The pieces as compressed rows. They have no data if the entries are in order already."""
    index = np.int32 if max(extents(box)) < 2**31 else np.int64
    if len(pieces) == 1 and not axis:
        (piece,) = pieces
        starts = row_pointers(piece, box[0])
        columns = np.add(piece.coords[1], piece.origin[1] - box[1][0], dtype=index, casting="unsafe")
        return CompressedRows(starts, columns, starts[:0])
    along = [
        np.concatenate([[], *(piece.positions(n, box[n][0]) for piece in pieces)], dtype=np.int64, casting="unsafe")
        for n in (axis, 1 - axis)
    ]
    places = scipy.sparse.csr_array((np.arange(len(along[0])), along), extents((box[axis], box[1 - axis])))
    in_order = (places.data[1:] > places.data[:-1]).all()
    return CompressedRows(
        places.indptr.astype(np.int64), places.indices.astype(index), places.data[:0] if in_order else places.data
    )


@jit
def _scatter(left: CompressedRows, right: CompressedRows, out: np.ndarray) -> None:
    for i in range(len(out)):
        row = out[i]
        for at in range(left.starts[i], left.starts[i + 1]):
            factor, j = left.data[at], left.columns[at]
            for other in range(np.uint64(right.starts[j]), np.uint64(right.starts[j + 1])):
                row[np.uint64(right.columns[other])] += factor * right.data[other]


@jit
def _add_outer_products(left: CompressedRows, right: CompressedRows, out: np.ndarray) -> None:
    """`left.T @ right`"""
    for k in range(len(left.starts) - 1):
        for at in range(left.starts[k], left.starts[k + 1]):
            factor, row = left.data[at], out[left.columns[at]]
            for other in range(np.uint64(right.starts[k]), np.uint64(right.starts[k + 1])):
                row[np.uint64(right.columns[other])] += factor * right.data[other]


@jit
def _rank_rows(
    left: CompressedRows, right: CompressedRows, row: np.ndarray, best: np.ndarray, largest: bool, nan_wins: bool
) -> None:
    """Ranks each row of a sparse product. `row` begins as zeros. A row with few products is ranked by the cells that
    they reach, and the first others."""
    width, places = row.shape[1], best.shape[1]
    reached_in, reached = np.full(width, -1), np.empty(width, np.int64)
    for i in range(len(best)):
        products = 0
        for at in range(left.starts[i], left.starts[i + 1]):
            products += right.starts[left.columns[at] + 1] - right.starts[left.columns[at]]
        _scatter(CompressedRows(left.starts[i:], left.columns, left.data), right, row)
        if products * _SCANNED_SHARE > width:
            rank_lines(row, 0, best[i : i + 1], largest, nan_wins)
            row[:] = 0
            continue
        count = 0
        for at in range(left.starts[i], left.starts[i + 1]):
            for j in right.columns[right.starts[left.columns[at]] : right.starts[left.columns[at] + 1]]:
                if reached_in[j] != i:
                    reached_in[j], reached[count], count = i, j, count + 1
        for j in reached[:count]:
            insert(best[i], row[0, j], j, largest, nan_wins)
            row[0, j] = 0
        for j in range(min(width, count + places)):
            if reached_in[j] != i:
                insert(best[i], row[0, j], j, largest, nan_wins)


@jit
def _sample(
    rows: np.ndarray,
    columns: np.ndarray,
    left: CompressedRows,
    right: CompressedRows,
    spread: np.ndarray,
    out: np.ndarray,
) -> None:
    """Computes a product at some cells only. Each left row is spread out once, and each of its cells is then a gather
    along a right row."""
    begin = 0
    while begin < len(rows):
        i, end = rows[begin], begin
        for at in range(left.starts[i], left.starts[i + 1]):
            spread[left.columns[at]] = left.data[at]
        while end < len(rows) and rows[end] == i:
            total = spread.dtype.type(0)
            for at in range(np.uint64(right.starts[columns[end]]), np.uint64(right.starts[columns[end] + 1])):
                total += spread[np.uint64(right.columns[at])] * right.data[at]
            if total != total:  # perhaps of an absent entry against inf
                total = spread.dtype.type(0)
                for at in range(right.starts[columns[end]], right.starts[columns[end] + 1]):
                    if spread[right.columns[at]]:
                        total += spread[right.columns[at]] * right.data[at]
            out[end] = total
            end += 1
        for at in range(left.starts[i], left.starts[i + 1]):
            spread[left.columns[at]] = 0
        begin = end


def sparse_product(
    left: Entries,
    left_labels: Labels,
    right: Entries,
    right_labels: Labels,
    labels: Labels,
    box: Box,
    dtype: str,
) -> Entries:
    """`left * right`, summed over all but `labels`. Both are counted from the corners of their boxes."""
    shared = [label for label in left_labels if label in right_labels]
    kept = [[label for label in side if label in labels] for side in (left_labels, right_labels)]
    left_inner, right_inner, inner_count = _number(
        *(_select(side, labels, shared) for side, labels in ((left, left_labels), (right, right_labels)))
    )
    rows, row_coords = _distinct(left, left_labels, kept[0])
    columns, column_coords = _distinct(right, right_labels, kept[1])
    a = scipy.sparse.csr_array((left.data.astype(dtype), (rows, left_inner)), (row_coords.shape[1], inner_count))
    b = scipy.sparse.csr_array(
        (right.data.astype(dtype), (right_inner, columns)), (inner_count, column_coords.shape[1])
    )
    product = a @ b
    product.sort_indices()
    product = product.tocoo()
    coords = np.empty((len(labels), product.nnz), np.int64)
    for axis, label in enumerate(labels):
        if label in kept[0]:
            coords[axis] = row_coords[kept[0].index(label)][product.row]
        else:
            coords[axis] = column_coords[kept[1].index(label)][product.col]
    return canonical(coords, product.data, box)


def identity(box: Box, dtype: str) -> Entries:
    diagonal = np.arange(max(corner(box)), min(high for _, high in box))
    return Entries(np.stack([diagonal - low for low in corner(box)]), np.ones(len(diagonal), dtype), corner(box), box)


def _select(piece: Entries, labels: Labels, wanted: list[int]) -> tuple[np.ndarray, int]:
    """A key for each entry from its positions along the wanted labels, and the number of possible keys."""
    axes = [labels.index(label) for label in wanted]
    shape = [extents(piece.box)[axis] for axis in axes]
    return keys(piece.coords[axes], shape, len(piece.data)), math.prod(shape)


def _number(left: tuple[np.ndarray, int], right: tuple[np.ndarray, int]) -> tuple[np.ndarray, np.ndarray, int]:
    """Numbers both sides' keys within a range that is no longer than the data."""
    count = len(left[0])
    if left[1] <= 4 * (count + len(right[0])):
        return left[0], right[0], left[1]
    distinct, numbers = np.unique(np.concatenate([left[0], right[0]]), return_inverse=True)
    return numbers[:count], numbers[count:], len(distinct)


def _distinct(piece: Entries, labels: Labels, wanted: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """A number for each entry's positions along the wanted labels, and the positions for each number."""
    key, possible = _select(piece, labels, wanted)
    if len(wanted) == 1 and possible <= 4 * len(key):
        return key, np.arange(possible)[None]
    _, firsts, numbers = np.unique(key, return_index=True, return_inverse=True)
    return numbers, piece.coords[[labels.index(label) for label in wanted]][:, firsts]
