"""The chunks that "auto" gives a sparse array."""

import math

import numpy as np
from dask.system import CPU_COUNT

Chunks = tuple[tuple[int, ...], ...]
MOST_ENTRIES = 2_000_000  # in a chunk: about 32 MB
LEAST_ENTRIES = 50_000  # below this, a task costs more than its work


def chunk_count(entries: int) -> int:
    """The number of chunks for so many entries: a few for each core, where the data allows."""
    return max(1, math.ceil(entries / MOST_ENTRIES), min(4 * CPU_COUNT, entries // LEAST_ENTRIES))


def auto_chunks(shape: tuple[int, ...], ends: np.ndarray) -> Chunks:
    """Chunks of whole rows, with about equally many entries in each. `ends` counts the entries up to each row's end."""
    entries = int(ends[-1]) if len(ends) else 0
    cuts = ends.searchsorted(np.linspace(0, entries, chunk_count(entries) + 1)[1:-1].astype(ends.dtype)) + 1
    rows = np.diff(np.unique([0, *cuts, shape[0]])).tolist()
    return (tuple(rows) or (0,), *((n,) for n in shape[1:]))


def sampled_chunks(shape: tuple[int, int], rows: np.ndarray, entries: int) -> Chunks:
    """Chunks like those of `auto_chunks`, from the rows of an even sample of the entries."""
    cuts = np.sort(rows)[np.linspace(0, len(rows), chunk_count(entries) + 1)[1:-1].astype(int)]
    return tuple(np.diff(np.unique([0, *cuts, shape[0]])).tolist()) or (0,), (shape[1],)
