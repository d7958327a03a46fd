"""What the planner knows of a program's leaves. It steers cost, and says where inf and NaN limit the algebra."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Chunks = tuple[tuple[int, ...], ...]


class Input(NamedTuple):
    """A leaf's partitions. `chunks` and `axes` cover the axes that are longer than 1."""

    chunks: Chunks
    axes: tuple[int, ...]  # where those axes are in the user's array
    ndim: int  # of that array
    dtype: str
    entries: tuple[int, ...] | None  # stored in each chunk, row by row and rounded; None if dense
    # "memory" (the client's), "cluster", "tasks" (beside those that read it), or "lazy" (entries are a guess)
    placement: str
    has_full_lines: bool = True  # may a row or column of a sparse input have no absent cell?
    fill: bytes | None = None  # what a sparse input's cells without an entry are expected to hold, if not zero
    pattern_only: bool = False  # of such an input, this one is true where it has an entry
    counted: bool = False  # a lazy input's entries are no guess, because its storage lists them
    has_inf: bool = False  # as far as is known; see `lift.non_finite`
    has_nan: bool = False
    is_finite: bool = False  # were its floats looked at, and is none of them inf or NaN?
    # Of a sparse matrix whose rows are dealt into so many parts, the share of the columns that one part touches.
    reach: tuple[int, float] | None = None
    of_facts: bool = False  # on a cluster: are its rows those of a join's keys, beside which it has to lie?

    def chunk_index(self, along_axes: tuple[int, ...]) -> tuple[int, ...]:
        """A chunk's index in the user's array."""
        known = dict(zip(self.axes, along_axes, strict=True))
        return tuple([known.get(axis, 0) for axis in range(self.ndim)])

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


def least_large(inputs: Sequence[Input]) -> int:
    """The least number of cells of a large value. A matrix or tensor is *large* if, dense, it would be bigger than any
    input is, or have its biggest shape."""
    biggest = max((leaf.stored for leaf in inputs), default=0)
    return min(biggest + 1, max((math.prod(leaf.shape) for leaf in inputs), default=0))


def rounded(counts: Any) -> tuple[int, ...]:
    """The counts, rounded to four significant bits, so that similar data shares a plan."""
    mantissas, exponents = np.frexp(np.ceil(np.asarray(counts, float)))
    return tuple(np.ldexp(np.round(mantissas * 16) / 16, exponents).astype(np.int64).tolist())
