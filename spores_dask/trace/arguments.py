"""The leaves of a tape, as the arguments of an executable."""

import copy
import os
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from scipy.sparse import csr_array, csr_matrix

from ..api.compute import optimize
from ..cluster.placement import of_layer
from ..compat.clusters import sent_on_purpose
from ..compat.dask_internals import meta_of, unchecked_array
from ..execute.binding import ChunkValues, chunk_values
from ..execute.executable import Argument
from ..io.arrays import asarray, empty_meta
from ..ir.inputs import Chunks, Input, rounded
from ..ir.marks import has_variables
from ..lift.layers import DTYPES, Layers, UnsupportedError
from ..lift.statistics import statistics
from ..lift.survey import Survey
from ..runtime.chunks import is_sparse
from ..runtime.csr import unchanging
from ..runtime.memo import IdentityMemo
from .checks import guarded
from .specs import have_equal_bits


class Bound(NamedTuple):
    """An array or number, as an executable takes it and as planning sees it."""

    argument: Argument
    statistics: Input | None
    chunks: Chunks
    dtype: np.dtype
    chunk_type: type


class _Copy(NamedTuple):
    """A CSR matrix as a Dask array, whose chunks are runs of its rows."""

    array: Array
    pointers: np.ndarray
    chunks: list[Any]

    def is_of(self, matrix: Any) -> bool:
        """Whether the matrix lists exactly these entries, in this order."""
        if (matrix.shape, matrix.dtype) != (self.array.shape, self.array.dtype):
            return False
        if not have_equal_bits(matrix.indptr, self.pointers):
            return False
        start = 0
        for chunk in self.chunks:
            run = slice(start, start := start + len(chunk.data))
            if not (
                have_equal_bits(matrix.data[run], chunk.data) and np.array_equal(matrix.indices[run], chunk.coords[1])
            ):
                return False
        return start == self.pointers[-1]


_copies: IdentityMemo[list[_Copy]] = IdentityMemo()  # the last, in a list
_known: IdentityMemo[tuple[Input | None, ChunkValues | None]] = IdentityMemo()
_worth_fusing: IdentityMemo[bool] = IdentityMemo()
_COPY = "spores_copy-"  # starts the name of an array that is one of `_copies`


def is_array(value: Any) -> bool:
    return isinstance(value, (Array, np.ndarray)) or is_sparse(value)


def is_worth_fusing(array: Array) -> bool:
    """A sparse or large expression, such as `X.T`, `U @ V.T` or a join, must not be computed on its own first. One that
    a loss has made from its arguments cannot be."""
    return _is_unplanned(array) and _worth_fusing.get([array.dask], partial(_is_large_expression, array), array.name)


def _is_large_expression(array: Array) -> bool:
    if has_variables(array.dask.layers):
        return True
    if array.ndim < 2 and not is_sparse(meta_of(array)):
        return False
    user = array.T  # a concatenation that nothing reads is left to Dask
    readings = Survey(user.dask, [user.name]).readings
    is_join = any(reading.moves in ("gathers", "adjoins", "concatenates") for reading in readings.values())
    return array.name in readings and (is_join or is_sparse(meta_of(array)) or array.size > 1000 * max(array.shape))


def bound(value: Any, is_private: bool = False) -> Bound:
    """The value for a lazy result, which must not see later changes to it. Nothing can change a private one."""
    if is_sparse(value):
        value = _converted(value)
    if isinstance(value, Array):
        array = planned_alone(value) if _is_unplanned(value) else value
        return Bound(*_of_dask(array), array.chunks, array.dtype, type(meta_of(array)))
    chunk = np.asarray(value) if is_private else np.array(value)
    name = f"spores-argument-{os.urandom(16).hex() if chunk.ndim else f'{chunk.dtype}-{chunk.tobytes().hex()}'}"
    return Bound(Argument(name, None, {(0,) * chunk.ndim: chunk}), *_one_chunk(chunk.shape, chunk.dtype, None))


def planned_alone(array: Array) -> Array:
    return optimize(unchecked_array(guarded(array.dask), array.name, array.chunks, meta_of(array)))[0]


def bound_in_place(matrix: Any) -> Bound:
    """A SciPy matrix, for runs that are over before anything can change it."""
    rows = unchanging(matrix if matrix.format == "csr" else matrix.tocsr())
    argument = Argument(f"spores-argument-{os.urandom(16).hex()}", None, {(0, 0): rows})
    return Bound(argument, *_one_chunk(rows.shape, rows.dtype, rounded([rows.nnz])))


def with_own_chunks(given: Bound) -> Bound:
    """The argument, with chunks that no other call has if it is the copy of a CSR matrix."""
    if not given.argument.name.startswith(_COPY):
        return given
    return bound(_of_chunks("sparse-", copy.deepcopy(given.argument.chunks), given))


def _of_chunks(prefix: str, chunks: Any, like: Any) -> Array:
    name = prefix + os.urandom(16).hex()
    layer = MaterializedLayer({(name, *index): chunk for index, chunk in chunks.items()})
    sent_on_purpose(layer, sum(chunk.nbytes for chunk in chunks.values()))
    return of_layer(layer, name, like.chunks, empty_meta(2, like.dtype, True))


def _converted(value: Any) -> Array:
    """A copy of a sparse argument. That of a CSR matrix serves again for as long as the matrix holds the same."""
    if not isinstance(value, csr_array | csr_matrix) or value.dtype.itemsize > 8:
        return asarray(value)
    known = _copies.get([value], list)
    for last in known[:1]:
        if last.is_of(value):
            return last.array
    known.clear()
    array = asarray(value)
    chunks = chunk_values(array.dask, array.name) or {}
    known[:] = [
        last := _Copy(_of_chunks(_COPY, chunks, array), value.indptr.copy(), [chunks[i] for i in sorted(chunks)])
    ]
    return last.array


def _of_dask(array: Array) -> tuple[Argument, Input | None]:
    graph, name = array.dask, array.name
    layer = graph.layers.get(name)
    if type(layer) is MaterializedLayer and not graph.dependencies[name]:
        notes = layer.collection_annotations or {}
        declared = name, notes.get("chunks"), notes.get("dtype"), notes.get("chunk_type")
        leaf, chunks = _known.get([layer], partial(_in_memory, graph, name), declared)
        if chunks is not None:
            return Argument(name, graph, chunks), leaf
    return Argument(name, graph), _statistics(graph, name)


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
def _one_chunk(shape: tuple[int, ...], dtype: np.dtype, entries: Any) -> tuple[Input, Chunks, np.dtype, type]:
    axes = tuple(axis for axis, n in enumerate(shape) if n != 1)
    leaf = Input(tuple((shape[axis],) for axis in axes), axes, len(shape), DTYPES.get(dtype, ""), entries, "memory")
    return leaf, tuple((n,) for n in shape), dtype, type(empty_meta(1, dtype, entries is not None))


def _is_unplanned(array: Array) -> bool:
    return not array.name.startswith("spores-") and bool(array.dask.dependencies.get(array.name))
