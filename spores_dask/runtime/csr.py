"""SciPy's CSR chunks, which kernels read where they lie.

Kernels index raw memory, and a user may change a matrix in place between calls. So each job checks the rows that it is
about to read, which also brings them into the cache.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..compat.machine_code import jit
from .entries import Entries
from .program import Box, Range


class RowRun(NamedTuple):
    """Consecutive rows of a CSR chunk, in a kernel's dtypes."""

    pointers: np.ndarray  # from 0
    columns: np.ndarray
    data: np.ndarray


class CsrTile:
    """A CSR chunk in one job. Whatever is not a kernel takes its `entries`."""

    def __init__(self, chunk: Any, box: Box, list_entries: Callable[[], Entries]) -> None:
        self.chunk, self.box, self._list_entries = chunk, box, list_entries
        self._runs: dict[Range, RowRun | None] = {}

    @cached_property
    def entries(self) -> Entries:
        return self._list_entries()

    def rows(self, rows: Range) -> RowRun | None:
        """These rows of the whole array. None unless they are the tile's, with ascending columns within its shape."""
        if rows not in self._runs:
            self._runs[rows] = self._checked(rows[0] - self.box[0][0], rows[1] - self.box[0][0])
        return self._runs[rows]

    def _checked(self, low: int, high: int) -> RowRun | None:
        chunk, (height, width) = self.chunk, self.chunk.shape
        if not (0 <= low < high <= height < len(chunk.indptr)):
            return None
        pointers = chunk.indptr[low : high + 1].astype(np.int64)
        first, last = int(pointers[0]), int(pointers[-1])
        if not 0 <= first <= last <= min(len(chunk.indices), len(chunk.data)):
            return None
        columns = _plain(chunk.indices[first:last])
        if not _rebase_and_check(pointers, columns, width):
            return None
        return RowRun(pointers, columns.astype(np.int32, copy=False), _plain(chunk.data[first:last]))


def _plain(values: np.ndarray) -> np.ndarray:
    return values if values.flags.c_contiguous and values.flags.aligned else values.copy()


@jit
def _rebase_and_check(pointers: np.ndarray, columns: np.ndarray, width: int) -> bool:
    """Makes the pointers count from 0, and returns whether each row's columns ascend within the width."""
    descents = 0
    for at in range(len(columns) - 1):  # across the ends of rows too, so that the loop takes whole vectors
        descents += columns[at + 1] <= columns[at]
    first, pointers[0] = pointers[0], 0
    for row in range(len(pointers) - 1):
        pointers[row + 1] -= first
        start, stop = pointers[row], pointers[row + 1]
        if stop < start or stop > len(columns):
            return False
        if start < stop:
            if columns[start] < 0 or columns[stop - 1] >= width:
                return False
            descents -= start > 0 and columns[start] <= columns[start - 1]
    return descents == 0
