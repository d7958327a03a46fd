"""The arrays that a task holds, as tiles, and the regions of them that stages read and write."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..ir.functions import identity_of, named
from ..ir.nodes import Top
from .boxes import extents, inverse, overlap, slices
from .chunks import Tile
from .entries import Entries, merge, within
from .program import Box, Buffer
from .results import rejoined
from .top import merged


def aligned_array(make: Callable[..., np.ndarray], shape: Sequence[int], dtype: str) -> np.ndarray:
    """Begins on a cache line, so that fewer of a kernel's vector loads straddle two."""
    count = math.prod(shape)
    if count < 4096:
        return make(shape, dtype)
    memory = make(count + 64, dtype)
    start = -memory.__array_interface__["data"][0] % 64 // memory.itemsize
    return memory[start : start + count].reshape(shape)


class Store:
    """A *tile* holds the values of one box of a buffer. Sparse tiles are also called *pieces*."""

    def __init__(self, buffers: dict[int, Buffer], partial: frozenset[int]) -> None:
        self.buffers = buffers
        self.partial = partial
        self.shared: dict[int, np.ndarray] = {}  # whole targets, of which this task fills a part
        self.tiles: dict[int, list[Any]] = defaultdict(list)
        self.derived: dict[tuple[int, int], Any] = {}  # other forms of a buffer, kept from slab to slab
        self.subtotals: dict[int, np.ndarray] = {}  # of staged sums, which the next slab goes on with
        self.work_spent = 0.0  # on cells that lost their digits
        self._memory: dict[Hashable, np.ndarray] = {}
        self._cleared: set[tuple[int, Box]] = set()
        # Whole operands are gathered and transposed once for all the slabs of a pass.
        self._gathered: dict[tuple[int, Box, tuple[int, ...]], np.ndarray] = {}

    def dense(self, buffer: int, box: Box) -> np.ndarray:
        if len(tiles := self.tiles[buffer]) == 1 and tiles[0].box == box:
            return tiles[0].values[...]
        if (known := self._gathered.get((buffer, box, ()))) is not None:
            return known
        touching = [(tile, part) for tile in tiles if (part := overlap(tile.box, box)) is not None]
        if len(touching) == 1 and touching[0][1] == box:
            return touching[0][0].values[slices(box, touching[0][0].box)]
        adding, (shape, _, _, reducer) = buffer in self.partial, self.buffers[buffer]
        if adding and isinstance(reducer, Top):  # rankings are merged with all their places and parts
            lines = len(box) - 1 - (reducer.places > 1)
            if (ranked := (*box[:lines], *((0, n) for n in shape[lines:]))) != box:
                return self.dense(buffer, ranked)[slices(box, ranked)]
        if not adding and (whole := rejoined((tile for tile, _ in touching), shape)) is not None:
            return whole[slices(box)]
        copies_first = adding and bool(touching) and touching[0][1] == box
        values = self._fresh(buffer, extents(box), blank=copies_first or not adding)
        for n, (tile, part) in enumerate(touching):
            if adding and (n or not copies_first):
                self.reduce_into(buffer, values[slices(part, box)], tile.values[slices(part, tile.box)])
            else:
                values[slices(part, box)] = tile.values[slices(part, tile.box)]
        return self._remember(buffer, box, (), values)

    def contiguous(self, buffer: int, box: Box, order: tuple[int, ...]) -> np.ndarray:
        """The region with its axes in `order`, laid out in that order."""
        values = self.dense(buffer, box).transpose(order)
        if (flags := values.flags).c_contiguous and flags.aligned:
            return values
        if (known := self._gathered.get((buffer, box, order))) is not None:
            return known
        return self._remember(buffer, box, order, values.copy())

    def pieces(self, buffer: int, box: Box) -> list[Entries]:
        """The region of a sparse buffer, as pieces that do not overlap."""
        pieces = within(self.tiles[buffer], box)
        if buffer in self.partial and len(pieces) > 1:
            return [merge(pieces, box, self.buffers[buffer].dtype)]
        return pieces

    def entries(self, buffer: int, box: Box) -> Entries:
        return merge(within(self.tiles[buffer], box), box, self.buffers[buffer].dtype)

    def region(self, buffer: int, box: Box) -> np.ndarray | Entries:
        return self.entries(buffer, box) if self.buffers[buffer].sparse else self.dense(buffer, box)

    def values(self, buffer: int, box: Box) -> list[np.ndarray]:
        """The stored values of a region, in no order."""
        if self.buffers[buffer].sparse:
            return [piece.data for piece in self.pieces(buffer, box)]
        return [self.dense(buffer, box)]

    def target(self, buffer: int, box: Box, whole: Box, order: tuple[int, ...], assigned: bool = False) -> np.ndarray:
        """A region to reduce into, within a tile over `whole` that is laid out in `order`. It starts as the
        reducer's identity, unless the caller is going to assign all of it."""
        if not self.tiles[buffer] and buffer in self.shared:
            self.tiles[buffer].append(Tile(self.shared[buffer][slices(whole)], whole))
        elif not self.tiles[buffer]:
            values = self._fresh(buffer, [extents(whole)[axis] for axis in order], assigned, again=True)
            self.tiles[buffer].append(Tile(values.transpose(inverse(order)), whole))
        tile = self.tiles[buffer][0]
        region = tile.values[slices(box, tile.box)]
        if buffer in self.shared and not assigned and (buffer, box) not in self._cleared:
            self._cleared.add((buffer, box))
            region[...] = self.identity(buffer)
        return region

    def put(self, buffer: int, box: Box, whole: Box, values: np.ndarray, finished: bool) -> None:
        """A slab's values for a region of the tile over `whole`. Unless they are finished, others join them."""
        if finished and box == whole and buffer not in self.shared:
            self.tiles[buffer].append(Tile(values, box))
        elif finished:
            self.target(buffer, box, whole, tuple(range(len(box))), assigned=True)[...] = values
        else:
            self.reduce_into(buffer, self.target(buffer, box, whole, tuple(range(len(box)))), values)

    def reduce_into(self, buffer: int, total: np.ndarray, values: np.ndarray) -> None:
        if isinstance(reducer := self.buffers[buffer].reducer, Top):
            total[...] = merged(total, values, reducer)
        else:
            named(reducer)(total, values, out=total)

    def identity(self, buffer: int) -> float:
        _, dtype, _, reducer = self.buffers[buffer]
        return 0 if isinstance(reducer, Top) else identity_of(reducer, dtype)

    def memory(self, key: Hashable, shape: Sequence[int], dtype: str, make: Any = np.empty) -> np.ndarray:
        """An array in the memory that this key had in the slab before. New pages cost more than the work on them."""
        count, known = math.prod(shape), self._memory.get(key)
        if known is None or len(known) < count:
            known = self._memory[key] = aligned_array(make, (count,), dtype)
        elif make is np.zeros:
            known[:count] = 0
        return known[:count].reshape(shape)

    def end_pass(self) -> None:
        self._memory.clear()

    def _fresh(self, buffer: int, shape: Sequence[int], blank: bool, again: bool = False) -> np.ndarray:
        identity, dtype = None if blank else self.identity(buffer), self.buffers[buffer].dtype
        make = np.zeros if identity == 0 else np.empty
        values = self.memory(buffer, shape, dtype, make) if again else aligned_array(make, shape, dtype)
        if identity:
            values[...] = identity
        return values

    def drop(self, buffer: int) -> None:
        self.tiles.pop(buffer, None)
        self.derived = {key: value for key, value in self.derived.items() if key[0] != buffer}
        self._gathered = {key: values for key, values in self._gathered.items() if key[0] != buffer}

    def _remember(self, buffer: int, box: Box, order: tuple[int, ...], values: np.ndarray) -> np.ndarray:
        if extents(box) == self.buffers[buffer].shape:
            self._gathered[buffer, box, order] = values
        return values
