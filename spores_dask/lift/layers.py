"""What all readers of layers share."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task

from ..algebra.ir import FLOAT, Ref

if TYPE_CHECKING:
    from .expressions import Expressions

BLOCK_LIMIT = 200_000  # chunks of an input or a result; the values in between may have any number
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
    """The layer stays Dask's. The message says why."""


class Described(NamedTuple):
    """The array that a layer makes, as Dask declared it."""

    shape: tuple[int, ...]
    chunks: tuple[tuple[int, ...], ...]
    dtype: str
    sparse: bool
    chunk_type: str

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that the intermediate form has."""
        return tuple([axis for axis, n in enumerate(self.shape) if n != 1])


class Reading(NamedTuple):
    """A recognised layer: the arrays that it is made from, and how. Labels are the arrays' axes."""

    inputs: tuple[str, ...]
    build: Callable[["Expressions", list[Ref]], Ref]
    jumps: bool = False  # can the last digit of an input change it by much, as under `floor` or a comparison?
    sums: bool = False  # if so, the order of the arithmetic under it is free anyway


class Layers:
    def __init__(self, graph: HighLevelGraph) -> None:
        self.layers, self.dependencies = graph.layers, graph.dependencies
        self._described: dict[str, Described] = {}

    def describe(self, name: str) -> Described:
        if name not in self._described:
            self._described[name] = _describe(getattr(self.layers.get(name), "collection_annotations", None))
        return self._described[name]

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
        return call_of(next(iter(layer.mapping.values()), None) if isinstance(layer, MaterializedLayer) else None)


def call_of(task: Any) -> tuple[Any, tuple[Any, ...]]:
    if isinstance(task, Task):
        return task.func, task.args
    if type(task) is tuple and task and callable(task[0]):
        return task[0], task[1:]
    return None, ()


def arithmetic_dtype(dtype: str) -> str | None:
    """The dtype in which sums and products with this result are computed, if we compute them."""
    return FLOAT if dtype.startswith("float") else dtype if dtype == "int64" else None


def _describe(notes: dict[str, Any] | None) -> Described:
    if not notes or "chunks" not in notes:
        raise UnsupportedError("it does not work on Dask arrays")
    kind, size = notes["chunk_type"], math.prod(notes["shape"])
    if notes["dtype"] not in DTYPES:
        raise UnsupportedError(f"dtype {notes['dtype']} is not supported")
    if kind not in _DENSE_TYPES and not kind.startswith(_SPARSE_PACKAGES):
        raise UnsupportedError(f"chunks of type {kind} are not supported")
    if size != size:
        raise UnsupportedError("chunk sizes are unknown")
    if size == 0:
        raise UnsupportedError("an array is empty")
    if any(n == 1 and len(chunks) > 1 for n, chunks in zip(notes["shape"], notes["chunks"], strict=True)):
        raise UnsupportedError("an axis of length 1 has several chunks")
    shape = tuple(map(int, notes["shape"]))
    return Described(shape, notes["chunks"], DTYPES[notes["dtype"]], kind not in _DENSE_TYPES, kind)
