"""What the planner knows of a program's leaves. It steers cost, and never correctness."""

import math
from typing import NamedTuple

Chunks = tuple[tuple[int, ...], ...]


class Input(NamedTuple):
    """A leaf's partitions. `chunks` and `axes` cover the axes that are longer than 1."""

    chunks: Chunks
    axes: tuple[int, ...]  # where those axes are in the user's array
    dtype: str
    entries: tuple[int, ...] | None  # stored in each chunk, row by row and rounded; None if dense
    home: str  # "memory" (the client's), "cluster", or "lazy" (not computed yet, so entries are a guess)
    has_full_lines: bool = True  # may a row or column of a sparse input have no absent cell?

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.chunks))

    @property
    def sparse(self) -> bool:
        return self.entries is not None

    @property
    def stored(self) -> int:
        return math.prod(self.shape) if self.entries is None else sum(self.entries)


class Output(NamedTuple):
    """The array that the user is to get."""

    chunks: Chunks
    dtype: str
    sparse: bool | None = None  # None leaves the chunk type to the algebra
    chunk_type: str = ""  # the class that Dask declared for the chunks, if it has to be kept
