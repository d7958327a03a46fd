"""The tasks with which a loop keeps its arrays: moving, copying and transposing chunks."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import sparse

from ..compat.clusters import first_found
from .chunks import coo, is_sparse, known_to_be_ordered, ordered_coo, to_numpy, usable
from .program import Box

SAMPLED_LINES, BANDS = 512, 1024


class LostStateError(RuntimeError):
    pass


def unchanged(chunk: Any) -> Any:
    return chunk


def fetched(keys: Sequence[Any]) -> Any:
    if not (found := first_found(keys)):
        raise LostStateError("The workers that held the state of a loop, and its copy, are all gone.")
    return found[0]


def sampled(box: Box, step: int, shape: tuple[int, ...], chunk: Any) -> list[np.ndarray]:
    """The coordinates of about one entry in `step`. Given the matrix's shape, also the cells of `Sample.touches` along
    each axis that the chunk makes true."""
    coords, corner = _matrix(chunk, box).coords, np.array([[low] for low, _ in box])
    picks = np.random.default_rng(0).integers(max(1, coords.shape[1]), size=coords.shape[1] // step)
    found = [coords[:, np.sort(picks)] + corner]
    for axis, length in enumerate(shape):
        lines = np.random.default_rng(axis).choice(length, min(length, SAMPLED_LINES), replace=False) - corner[axis]
        inside = np.flatnonzero((lines >= 0) & (lines < box[axis][1] - box[axis][0]))
        numbers = np.full(box[axis][1] - box[axis][0], -1, np.int16)
        numbers[lines[inside]] = inside
        hit = coords[:, numbers[coords[axis]] >= 0]
        bands = (hit[1 - axis] + corner[1 - axis]) * BANDS // shape[1 - axis]
        found.append(np.unique(numbers[hit[axis]].astype(np.int64) * BANDS + bands).astype(np.int32))
    return found


def merged_samples(shape: tuple[int, ...], *found: list[np.ndarray]) -> list[np.ndarray]:
    """The coordinates that `sampled` gave for all chunks, and each table of `Sample.touches` as packed bits."""
    positions, *cells = (np.concatenate(parts, axis=-1) for parts in zip(*found, strict=True))
    touches = [np.zeros((min(length, SAMPLED_LINES), BANDS), bool) for length in shape]
    for table, true in zip(touches, cells, strict=True):
        table.flat[true] = True
    return [np.sort(positions, axis=1), *(np.packbits(table, axis=1) for table in touches)]


def dealt(edges: Sequence[int], boxes: Sequence[Box], *chunks: Any) -> list[scipy.sparse.csr_array]:
    """The transpose of whole rows of chunks, cut at these edges of its own rows."""
    by_rows = itertools.groupby(zip(chunks, boxes, strict=True), lambda pair: pair[1][0])
    rows = [_joined([_as_csr(_matrix(*pair)) for pair in row], 1) for _, row in by_rows]
    return dealt_on(edges, _joined(rows, 0).tocsc().T)


def dealt_on(edges: Sequence[int], *pieces: scipy.sparse.csr_array) -> list[scipy.sparse.csr_array]:
    """The pieces side by side, cut at these edges. The first of those is that of the pieces' first row."""
    whole = _joined(pieces, 1)
    return [whole[low - edges[0] : high - edges[0]] for low, high in itertools.pairwise(edges)]


def side_by_side(*pieces: scipy.sparse.csr_array) -> sparse.COO:
    whole = _joined(pieces, 1)
    coords = np.empty((2, whole.nnz), whole.indices.dtype)
    coords[0], coords[1] = (
        np.repeat(np.arange(whole.shape[0], dtype=coords.dtype), np.diff(whole.indptr)),
        whole.indices,
    )
    return known_to_be_ordered(coo(coords, whole.data, whole.shape))


def _joined(parts: Sequence[Any], axis: int) -> Any:
    return parts[0] if len(parts) == 1 else (scipy.sparse.vstack, scipy.sparse.hstack)[axis](parts, format="csr")


def _matrix(chunk: Any, box: Box) -> sparse.COO:
    chunk = usable(chunk, box)
    has_fill = is_sparse(chunk) and getattr(chunk, "fill_value", 0) != 0
    return ordered_coo(to_numpy(chunk) if has_fill else chunk)


def _as_csr(chunk: sparse.COO) -> scipy.sparse.csr_array:
    dtype = np.int32 if max(*chunk.shape, chunk.nnz) < 2**31 else np.int64
    rows, columns = chunk.coords.astype(dtype, copy=False)
    starts = np.concatenate([[0], np.bincount(rows, minlength=chunk.shape[0]).cumsum()]).astype(dtype)
    return scipy.sparse.csr_array((chunk.data, columns, starts), chunk.shape)
