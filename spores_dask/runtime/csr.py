"""SciPy's CSR chunks, which kernels read where they lie.

Kernels index raw memory, and a user may change a matrix in place between calls. So each job checks the rows that it is
about to read, which also brings them into the cache.
"""

import copy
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


def unchanging(matrix: Any) -> Any:
    """The matrix as the one chunk of an array, for a caller that sees to it that nothing changes it. Its rows are then
    checked only once."""
    chunk = copy.copy(matrix)
    chunk.checked_runs = {}
    return chunk


class CsrTile:
    """A CSR chunk in one job. Whatever is not a kernel takes its `entries`."""

    def __init__(self, chunk: Any, box: Box, list_entries: Callable[[], Entries]) -> None:
        self.chunk, self.box, self._list_entries = chunk, box, list_entries
        self._runs: dict[Range, RowRun | None] = getattr(chunk, "checked_runs", {})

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
        if columns.dtype != np.int32:
            wide, columns = columns, np.empty(len(columns), np.int32)
            descents = _narrow(wide, columns)
        else:
            descents = _descents(columns)
        if not _rebase_and_check(pointers, columns, width, descents):
            return None
        return RowRun(pointers, columns, _plain(chunk.data[first:last]))


def _plain(values: np.ndarray) -> np.ndarray:
    return values if values.flags.c_contiguous and values.flags.aligned else values.copy()


@jit
def _descents(columns: np.ndarray) -> int:
    """The count of columns that do not exceed the one before, across the ends of rows too."""
    descents = 0
    for at in range(len(columns) - 1):
        descents += columns[at + 1] <= columns[at]
    return descents


@jit
def _narrow(wide: np.ndarray, columns: np.ndarray) -> int:
    """Copies the columns, and counts as `_descents` does in the same pass. Gives -1 if one does not fit."""
    if not len(wide):
        return 0
    columns[0], bits, descents = wide[0], wide[0], 0
    for at in range(len(wide) - 1):
        columns[at + 1] = wide[at + 1]
        bits |= wide[at + 1]
        descents += wide[at + 1] <= wide[at]
    return -1 if bits >> 31 else descents


@jit
def _rebase_and_check(pointers: np.ndarray, columns: np.ndarray, width: int, descents: int) -> bool:
    """Makes the pointers count from 0, and returns whether each row's columns ascend within the width."""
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
