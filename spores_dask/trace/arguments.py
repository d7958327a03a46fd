"""The arrays and numbers of one call: what tells them apart, and the layers that they become."""

import os
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from scipy.sparse import csr_array, csr_matrix

from ..api.compute import optimize
from ..compat.dask_internals import meta_of
from ..execute.binding import ChunkValues, chunk_values
from ..execute.executable import Argument
from ..io.arrays import asarray
from ..ir.inputs import Input
from ..lift.layers import DTYPES, Layers, UnsupportedError
from ..lift.statistics import statistics
from ..lift.survey import Survey
from ..runtime.chunks import is_sparse
from ..runtime.memo import IdentityMemo
from .trees import Structure, is_record, value_key

NUMBERS = {int, float, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"])}


class Unchanging(np.ndarray):
    """An argument that nothing will write to, and that need not be copied."""


class Invocation(NamedTuple):
    f: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    structure: Structure  # of `(args, kwargs)`
    given: list[Any]  # its leaves
    leaves: list[Any]  # the same, prepared

    def signature(self, fixed: frozenset[int]) -> tuple[Any, ...]:
        """All that a trace knows of the call. Of the numbers in `fixed`, that includes the values."""
        values = tuple([(at, value_key(self.leaves[at])) for at in sorted(fixed)])
        return self.structure, tuple(map(type, self.given)), tuple(map(_description, self.leaves)), values


class Bound(NamedTuple):
    """An array or number, as an executable takes it and as planning sees it."""

    argument: Argument
    statistics: Input | None


class _Copy(NamedTuple):
    """A CSR matrix as a Dask array, whose chunks are runs of its rows."""

    array: Array
    pointers: np.ndarray
    chunks: list[Any]

    def is_of(self, matrix: Any) -> bool:
        """Whether the matrix lists exactly these entries, in this order."""
        if (matrix.shape, matrix.dtype) != (self.array.shape, self.array.dtype):
            return False
        if not _have_equal_bits(matrix.indptr, self.pointers):
            return False
        start = 0
        for chunk in self.chunks:
            run = slice(start, start := start + len(chunk.data))
            if not (
                _have_equal_bits(matrix.data[run], chunk.data) and np.array_equal(matrix.indices[run], chunk.coords[1])
            ):
                return False
        return start == self.pointers[-1]


def _have_equal_bits(first: np.ndarray, second: np.ndarray) -> bool:
    bits = f"u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))


_copies: IdentityMemo[list[_Copy]] = IdentityMemo()  # the last, in a list
_known: IdentityMemo[tuple[Input | None, ChunkValues | None]] = IdentityMemo()


def is_array(value: Any) -> bool:
    return isinstance(value, (Array, np.ndarray)) or is_sparse(value)


def is_in_memory(value: Any) -> bool:
    return is_array(value) and not isinstance(value, Array)


def is_argument(value: Any) -> bool:
    return type(value) in NUMBERS or is_array(value)


def holds_arguments(value: Any) -> bool:
    """A record of settings, or one that is known by its identity, is passed as it is instead."""
    return is_record(value) and value_key(value) is None


def is_worth_fusing(value: Any) -> bool:
    """A sparse or large expression, such as `X.T` or `U @ V.T`, must not be computed on its own first."""
    if not _is_unplanned(value):
        return False
    large = value.ndim > 1 and value.size > 1000 * max(value.shape)
    return (large or is_sparse(meta_of(value))) and value.name in Survey(value.dask, [value.name]).readings


def prepared(value: Any) -> Any:
    """A number, a NumPy array, or a Dask array that needs no more planning."""
    if type(value) in NUMBERS:
        return value
    if isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
        if value.dtype.kind not in "biufc":
            raise TypeError(f"an argument has dtype {value.dtype}, which is not numeric")
        return value
    array = value if isinstance(value, Array) else _converted(value)
    return optimize(array)[0] if _is_unplanned(array) else array


def is_copied_once(value: Any) -> bool:
    """Whether calls share one copy of the argument."""
    return isinstance(value, csr_array | csr_matrix) and value.ndim == 2 and value.dtype.itemsize <= 8


def _converted(value: Any) -> Array:
    """A copy of a sparse argument. That of a CSR matrix serves again for as long as the matrix holds the same."""
    if not is_copied_once(value):
        return asarray(value)
    known = _copies.get([value], list)
    for copy in known[:1]:
        if copy.is_of(value):
            return copy.array
    known.clear()
    array = asarray(value)
    chunks = chunk_values(array.dask, array.name) or {}
    known[:] = [_Copy(array, value.indptr.copy(), [chunks[index] for index in sorted(chunks)])]
    return array


def bound(value: Any) -> Bound:
    if isinstance(value, Array):
        graph, name = value.dask, value.name
        layer = graph.layers.get(name)
        if type(layer) is MaterializedLayer and not graph.dependencies[name]:
            notes = layer.collection_annotations or {}
            declared = name, notes.get("chunks"), notes.get("dtype"), notes.get("chunk_type")
            leaf, chunks = _known.get([layer], partial(_in_memory, graph, name), declared)
            if chunks is not None:
                return Bound(Argument(name, graph, chunks), leaf)
        return Bound(Argument(name, graph), _statistics(graph, name))
    # The result is lazy, and must not see later changes to the argument.
    chunk = np.asarray(value) if isinstance(value, Unchanging) else np.array(value)
    name = f"spores-argument-{os.urandom(16).hex() if chunk.ndim else f'{chunk.dtype}-{chunk.tobytes().hex()}'}"
    return Bound(Argument(name, None, {(0,) * chunk.ndim: chunk}), _one_chunk(chunk.shape, chunk.dtype))


def _statistics(graph: HighLevelGraph, name: str) -> Input | None:
    try:
        return statistics(Layers(graph), name)
    except UnsupportedError:
        return None


def _in_memory(graph: HighLevelGraph, name: str) -> tuple[Input | None, ChunkValues | None]:
    """The statistics and the chunks of a layer of data, neither of which will change."""
    chunks = chunk_values(graph, name)
    return (None, None) if chunks is None else (_statistics(graph, name), chunks)


@lru_cache(maxsize=1024)
def _one_chunk(shape: tuple[int, ...], dtype: np.dtype) -> Input:
    axes = tuple(axis for axis, n in enumerate(shape) if n != 1)
    return Input(tuple((shape[axis],) for axis in axes), axes, len(shape), DTYPES.get(dtype, ""), None, "memory")


def _description(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, Array):
        return value.chunks, value.dtype, type(meta_of(value))
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else None


def _is_unplanned(value: Any) -> bool:
    is_derived = isinstance(value, Array) and bool(value.dask.dependencies.get(value.name))
    return is_derived and not value.name.startswith("spores-")
