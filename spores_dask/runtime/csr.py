"""SciPy's CSR chunks, which kernels read where they lie.

A user may change a matrix in place between calls, so a kernel checks each index as it reads it. A linear kernel takes
a row's entries in any order, and duplicates too. For any other, the job first checks that the columns ascend.
"""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..compat.machine_code import jit
from .compiler import PieceFormat
from .entries import Entries
from .program import Box, Range

_BITS = {np.dtype(np.int32): 32, np.dtype(np.int64): 64}


class RowRun(NamedTuple):
    """Consecutive rows of a CSR chunk. The first and the last pointer lie within the chunk's columns and data."""

    pointers: np.ndarray
    columns: np.ndarray
    data: np.ndarray
    width: int
    entries: int

    @property
    def format(self) -> PieceFormat:
        return PieceFormat(_BITS[self.pointers.dtype], _BITS[self.columns.dtype], checked=True)


def unchanging(matrix: Any) -> Any:
    """The matrix as the one chunk of an array, for a caller that sees to it that nothing changes it. The order of its
    columns is then checked only once."""
    chunk = copy.copy(matrix)
    chunk.ascending_runs = {}
    return chunk


class CsrTile:
    """A CSR chunk in one job. Whatever is not a kernel takes its `entries`."""

    def __init__(self, chunk: Any, box: Box, list_entries: Callable[[], Entries]) -> None:
        self.chunk, self.box, self._list_entries = chunk, box, list_entries
        self._ascending: dict[Range, bool] = getattr(chunk, "ascending_runs", {})

    @cached_property
    def entries(self) -> Entries:
        return self._list_entries()

    def rows(self, rows: Range, any_order: bool) -> RowRun | None:
        """These rows of the whole array, or None if a kernel cannot read them in place."""
        chunk, low, high = self.chunk, rows[0] - self.box[0][0], rows[1] - self.box[0][0]
        pointers, columns, data, (height, width) = chunk.indptr, chunk.indices, chunk.data, chunk.shape
        if not (0 <= low < high <= height < len(pointers) and pointers.dtype in _BITS and columns.dtype in _BITS):
            return None
        if not (pointers.flags.c_contiguous and columns.flags.c_contiguous and data.flags.c_contiguous):
            return None
        first, last = pointers.item(low), pointers.item(high)
        if not 0 <= first <= last <= min(len(columns), len(data)):
            return None
        pointers = pointers[low : high + 1]
        if not any_order:
            if rows not in self._ascending:
                self._ascending[rows] = _ascend(pointers, columns[first:last], width)
            if not self._ascending[rows]:
                return None
        return RowRun(pointers, columns, data, width, last - first)


@jit
def _ascend(pointers: np.ndarray, columns: np.ndarray, width: int) -> bool:
    """Whether each row's columns ascend within the width. `columns` begins at the first pointer."""
    descents = 0  # counted across the ends of rows too, which takes whole vectors
    for at in range(len(columns) - 1):
        descents += columns[at + 1] <= columns[at]
    for row in range(len(pointers) - 1):
        start, stop = pointers[row] - pointers[0], pointers[row + 1] - pointers[0]
        if stop < start or stop > len(columns):
            return False
        if start < stop:
            if columns[start] < 0 or columns[stop - 1] >= width:
                return False
            descents -= start > 0 and columns[start] <= columns[start - 1]
    return descents == 0
