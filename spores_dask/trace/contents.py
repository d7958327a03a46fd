"""Digests of arrays' contents, which are the same in any chunks and on any cluster."""

import uuid
from collections.abc import Sequence
from typing import Any

import dask
import numpy as np
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from ..config import suspended
from ..runtime.boxes import chunk_boxes
from ..runtime.chunks import is_sparse, to_coo
from ..runtime.program import Box
from ..runtime.task import Portable
from .fingerprints import digest

_PIECE = 2**16  # cells that are mixed at a time, within the processor's cache


def contents_of(arrays: Sequence[Array]) -> list[str]:
    """A digest of each array's dtype, shape and cells. The chunks are read where they lie."""
    name, tasks, keys = f"spores-contents-{uuid.uuid4().hex}", {}, []
    for at, array in enumerate(arrays):
        blocks = list(zip(flatten(array.__dask_keys__()), chunk_boxes(array.chunks), strict=True))
        keys.append([(name, at, n) for n in range(len(blocks))])
        for key, (source, box) in zip(keys[-1], blocks, strict=True):
            tasks[key] = Task(key, _CHECKSUM, box, array.shape, array.dtype, TaskRef(source))
    if not tasks:
        return []
    graph = HighLevelGraph.from_collections(name, MaterializedLayer(tasks), arrays)
    with suspended():
        sums = dask.base.get_scheduler(cls=Array)(dict(graph), keys)
    return [
        digest([array.dtype.name, list(map(int, array.shape)), sum(parts) % 2**64])
        for array, parts in zip(arrays, sums, strict=True)
    ]


def checksum(box: Box, shape: tuple[int, ...], dtype: np.dtype, chunk: Any) -> int:
    """The sum of a hash of each stored cell's position and bits, so that the chunks' sums add up to the array's."""
    extents = [high - low for low, high in box]
    if is_sparse(chunk) and getattr(chunk, "fill_value", 0) == 0 and chunk.ndim == len(box) > 0:
        entries = to_coo(chunk)
        values, coords = entries.data, entries.coords
    else:
        values, coords = np.ma.filled(chunk.todense() if is_sparse(chunk) else chunk).reshape(-1), None
    values, total = np.asarray(values, dtype), 0
    if dtype.kind in "fc" and values.real.itemsize > 8:  # long doubles have bytes of padding
        values = values.astype(complex)
    for start in range(0, len(values), _PIECE):
        piece = np.ascontiguousarray(values[start : start + _PIECE])
        if coords is None:
            places: Any = np.unravel_index(np.arange(start, start + len(piece)), extents) if box else ()
        else:
            places = coords[:, start : start + _PIECE]
        hashes = np.zeros(len(piece), np.uint64)
        for place, (low, _), length in zip(places, box, shape, strict=True):
            hashes = hashes * np.uint64(length) + place.astype(np.uint64) + np.uint64(low)
        for word in piece.view(f"u{min(piece.itemsize, 8)}").reshape(len(piece), -1).T:
            hashes = _mixed(hashes) ^ word
        total += int(_mixed(hashes).sum())
    return total


def _mixed(words: np.ndarray) -> np.ndarray:
    """One step of the generator SplitMix64. Checkpoints hold its results, so it must not change."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


_CHECKSUM = Portable(checksum)
