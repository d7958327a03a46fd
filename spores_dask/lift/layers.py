"""What all readers of layers share."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from ..compat.dask_internals import declaration, why_unsupported
from ..ir.inputs import Chunks
from ..ir.nodes import FLOAT, Ref
from .roles import call_of, first_task
from .sizes import LayerAxis, Sizes, corrected_chunks, ranked_as

if TYPE_CHECKING:
    from .pushdown import Selecting

BLOCK_LIMIT = 200_000  # chunks of an input or a result; the values in between may have any number
THIN = 100  # a dense array that is at most this wide is cheap to store
DTYPES = {
    np.dtype(name): name
    for name in (
        "bool",
        "float32",
        "float64",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
_DENSE_TYPES = ("numpy.ndarray", "numpy.matrix", "numpy.memmap")
_SPARSE_PACKAGES = ("sparse.", "scipy.sparse.")


class UnsupportedError(Exception):
    """Raised when the layer stays Dask's. The message says why."""


class MeaninglessError(ValueError):
    """Raised where NumPy raises, and Dask would give a wrong answer."""


class FilteredAxis(NamedTuple):
    """An axis: its chunks, and the masks that filter it."""

    chunks: tuple[int, ...]
    masks: frozenset[str] = frozenset()


class Described(NamedTuple):
    """The array that a layer makes, with its true chunks, and the dtype and chunk type that Dask declared. Of a hidden
    array (see `nominal`), the shape and chunks are the nominal ones."""

    shape: tuple[int, ...]
    chunks: tuple[tuple[int, ...], ...]
    dtype: str
    sparse: bool
    chunk_type: str
    filters: tuple[frozenset[str], ...] = ()  # if it is filtered, the masks of each axis
    flat: tuple[int, ...] = ()  # if it is raveled, its chunks before any filter. Its masks are then of all axes.

    @property
    def is_hidden(self) -> bool:
        return bool(self.filters or self.flat)

    def line(self, axis: int) -> FilteredAxis:
        return FilteredAxis(self.chunks[axis], self.filters[axis] if self.filters else frozenset())

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that the intermediate form has."""
        return tuple([axis for axis, n in enumerate(self.shape) if n != 1])

    @property
    def is_thin(self) -> bool:
        return math.prod(self.shape) <= THIN * max(self.shape, default=1)


class Reading(NamedTuple):
    """A recognised layer: the arrays that it is made from, and how. Labels are the arrays' axes."""

    inputs: tuple[str, ...]
    build: Callable[["Selecting", list[Ref]], Ref]
    jumps: bool = False  # can the last digit of an input change it by much, as under `floor` or a comparison?
    sums: bool = False  # if so, the order of the arithmetic under it is free anyway
    picks: bool = False  # but not if it only picks among the values, as `max` does
    typed_by_dask: bool = False  # do its chunks have the type that Dask gives them, even if nothing forces that?
    # What it does, if it computes no new values: takes, gathers, reshapes, assigns, concatenates (along the longest
    # axis) or adjoins (along another).
    moves: str = ""
    needs: tuple[str, ...] = ()  # arrays that have to be computed first: its indices
    hides: bool = False  # is it also right for hidden arrays?


class Layers:
    """A graph's layers, and the array that each makes."""

    def __init__(self, graph: HighLevelGraph) -> None:
        self.layers, self.dependencies = graph.layers, graph.dependencies
        self.assumed: dict[str, Described] = {}  # in place of what Dask declares (see `unknowns`)
        self.unread: set[str] = set()  # those of them that have to stay leaves
        self.counted: dict[str, np.ndarray] = {}  # the values of masks, where they were needed
        self.made: dict[str, Any] = {}  # what `chunk_types` has worked out
        self._described: dict[str, Described] = {}

    @cached_property
    def _corrected(self) -> dict[LayerAxis, Sizes]:
        return corrected_chunks(self.layers)

    @property
    def has_unknowns(self) -> bool:
        """Whether the graph has arrays of unknown size, or raveled ones."""
        shapes = (declaration(layer).get("shape", ()) for layer in self.layers.values())
        if None in self._corrected.values() or math.isnan(sum(map(sum, shapes))):
            return True
        return any(str(name).startswith("reshape-") for name in self.layers)

    def describe(self, name: str) -> Described:
        if name in self.assumed:
            return self.assumed[name]
        if name not in self._described:
            self._described[name] = _describe(*self._declared(name))
        return self._described[name]

    def described_as(self, name: str, chunks: Chunks) -> Described:
        return _describe(chunks, *self._declared(name)[1:])

    def is_hidden(self, name: str) -> bool:
        return name in self.assumed and self.assumed[name].is_hidden

    def forget(self) -> None:
        self.assumed, self.unread = {}, set()

    def sizes(self, name: str) -> tuple[Sizes, ...]:
        """An array's chunk sizes along each axis that Dask declares."""
        return tuple(None if sizes is None or math.isnan(sum(sizes)) else sizes for sizes in self._declared(name)[0])

    def grid(self, name: str) -> tuple[int, ...]:
        return tuple(map(len, declaration(self.layers[name])["chunks"]))

    def keys(self, name: str) -> tuple[tuple[Any, ...], ...]:
        return tuple(itertools.product([name], *map(range, self.grid(name))))

    def unchunked(self, name: str) -> str:
        """The array with the same values that this one is a rechunking of."""
        while is_rechunk(name) and len(self.dependencies[name]) == 1:
            name = self.only_dependency(name)
        return name

    def _declared(self, name: str) -> tuple[tuple[Any, ...], Any, str]:
        if reason := why_unsupported():
            raise UnsupportedError(reason)
        if not (notes := declaration(self.layers.get(name))):
            raise UnsupportedError("it does not work on Dask arrays")
        chunks = tuple([self._corrected.get((name, axis), sizes) for axis, sizes in enumerate(notes["chunks"])])
        return ranked_as(self.layers, self.dependencies, name, chunks)

    def check_blocks(self, name: str) -> None:
        if math.prod(map(len, self.describe(name).chunks)) > BLOCK_LIMIT:
            raise UnsupportedError(f"an input or a result has more than {BLOCK_LIMIT:,} chunks")

    def only_dependency(self, name: str) -> str:
        if len(self.dependencies[name]) != 1:
            raise UnsupportedError("it is not a recognised operation")
        return next(iter(self.dependencies[name]))

    def first_call(self, name: str) -> tuple[Any, tuple[Any, ...]]:
        """The function and arguments of a materialized layer's first task, or None and nothing."""
        layer = self.layers[name]
        return call_of(first_task(layer) if isinstance(layer, MaterializedLayer) else None)


def is_rechunk(name: str) -> bool:
    """Whether the layer is a rechunking. Its tasks vary with the chunks, so only its name identifies it."""
    return name.startswith(("rechunk-merge-", "rechunk-p2p-"))


def is_sparse_type(chunk_type: str) -> bool:
    return chunk_type.startswith(_SPARSE_PACKAGES)


def arithmetic_dtype(dtype: str) -> str | None:
    """The dtype in which sums and products with this result are computed, if we compute them."""
    return FLOAT if dtype.startswith("float") else dtype if dtype == "int64" else None


def _describe(chunks: tuple[Any, ...], dtype: np.dtype, kind: str) -> Described:
    if dtype not in DTYPES:
        raise UnsupportedError(f"dtype {dtype} is not supported")
    if kind not in _DENSE_TYPES and not is_sparse_type(kind):
        raise UnsupportedError(f"chunks of type {kind} are not supported")
    if None in chunks or math.isnan(size := math.prod(shape := tuple(map(sum, chunks)))):
        raise UnsupportedError("chunk sizes are unknown")
    if size == 0:
        raise UnsupportedError("an array is empty")
    if any(n == 1 and len(sizes) > 1 for n, sizes in zip(shape, chunks, strict=True)):
        raise UnsupportedError("an axis of length 1 has several chunks")
    return Described(tuple(map(int, shape)), chunks, DTYPES[dtype], kind not in _DENSE_TYPES, kind)


def depth_first(roots: Sequence[Any], sources: Any) -> list[Any]:
    """The names in depth-first order, each after its sources, found without recursion."""
    order, seen, stack = [], set(), [(name, False) for name in reversed(roots)]
    while stack:
        name, finished = stack.pop()
        if finished:
            order.append(name)
        elif name not in seen:
            seen.add(name)
            stack.append((name, True))
            stack += [(source, False) for source in reversed(sources(name))]
    return order
