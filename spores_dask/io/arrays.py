"""`asarray`: data in memory as a Dask array with COO or dense chunks.

It also has the chunks that "auto" gives a sparse array, and the empty arrays by which Dask knows a chunk's type.
"""

import itertools
import math
import uuid
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
import sparse
from dask.array.core import Array, normalize_chunks
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import DataNode

from ..cluster.placement import is_data
from ..compat.clusters import sent_on_purpose
from ..compat.dask_internals import make_array, meta_of, redeclare, warn_of_expression_arrays
from ..runtime.boxes import chunk_boxes, ranges, slices
from ..runtime.chunks import coo, is_sparse, known_to_be_ordered, to_coo
from ..runtime.entries import chunk_row_starts


def empty_meta(ndim: int, dtype: Any, is_sparse: bool) -> Any:
    shape = (0,) * ndim
    return coo(np.empty((ndim, 0), np.intp), np.empty(0, dtype), shape) if is_sparse else np.empty(shape, dtype)


def sparse_or_dense(values: np.ndarray, is_sparse: bool) -> Any:
    return coo(np.argwhere(values).T.copy(), values[values != 0], values.shape) if is_sparse and values.ndim else values


Chunks = tuple[tuple[int, ...], ...]
MOST_ENTRIES = 2_000_000  # in a chunk: about 32 MB
LEAST_ENTRIES = 50_000  # below this, a task costs more than its work


def chunk_count(entries: int, per_core: int = 4) -> int:
    """The number of chunks for so many entries: a few for each core, where the data allows."""
    return max(1, math.ceil(entries / MOST_ENTRIES), min(per_core * CPU_COUNT, entries // LEAST_ENTRIES))


def auto_chunks(shape: tuple[int, ...], ends: np.ndarray, per_core: int = 4) -> Chunks:
    """Chunks of whole rows, with about equally many entries in each. `ends` counts the entries up to each row's end."""
    entries = int(ends[-1]) if len(ends) else 0
    cuts = ends.searchsorted(np.linspace(0, entries, chunk_count(entries, per_core) + 1)[1:-1].astype(ends.dtype)) + 1
    rows = np.diff(np.unique([0, *cuts, shape[0]])).tolist()
    return (tuple(rows) or (0,), *((n,) for n in shape[1:]))


def sampled_chunks(shape: tuple[int, int], rows: np.ndarray, entries: int) -> Chunks:
    """Chunks like those of `auto_chunks`, from the rows of an even sample of the entries."""
    cuts = np.sort(rows)[np.linspace(0, len(rows), chunk_count(entries) + 1)[1:-1].astype(int)]
    return tuple(np.diff(np.unique([0, *cuts, shape[0]])).tolist()) or (0,), (shape[1],)


_repeats: dict[tuple[str, str], int] = {}  # by an array's name, which is all that `persist` keeps of it


def asarray(x: Any, chunks: Any = "auto") -> Array:
    """SciPy, pydata/sparse or NumPy data, or a Dask array of any of them, as a Dask array.

    Sparse data gets `sparse.COO` chunks, and duplicate entries are added up. "auto" cuts it into rows
    that hold about equally many stored entries, and leaves a Dask array's chunks as they are. Any other
    `chunks` mean what they mean to Dask.
    """
    if isinstance(x, Array):
        return _from_dask(x, chunks)
    if not is_sparse(x):
        warn_of_expression_arrays([x])
        values = np.asarray(x)
        if values.dtype.kind not in "biufc":
            raise TypeError(f"asarray needs numbers, but {type(x).__name__} gave dtype {values.dtype}")
        return _on_purpose(da.from_array(x if np.ma.isMaskedArray(x) else values, chunks=chunks, name=False), values)
    if getattr(x, "fill_value", 0) != 0 or not x.ndim:
        return _on_purpose(da.from_array(x.asformat("coo"), chunks=chunks, asarray=False, name=False), x)
    if x.ndim == 2:
        return _from_matrix(x, chunks, is_lent=False)
    whole = to_coo(x)
    sizes = auto_chunks(whole.shape, np.bincount(whole.coords[0], minlength=whole.shape[0]).cumsum())
    return _split(whole.coords, whole.data, whole.shape, sizes if is_auto(chunks) else chunks)


def lent(x: Any, chunks: Any = "auto") -> Array:
    """A NumPy array or a SciPy matrix as a Dask array that shares its values, for planned work in this process which is
    over before they can change. A plan cuts rows where it likes, so "auto" gives each core only one sparse chunk."""
    if scipy.sparse.issparse(x):
        return _from_matrix(x, chunks, is_lent=True)
    values, sizes = np.ascontiguousarray(x), normalize(chunks, x.shape, x.dtype)
    views = (values[slices(box)] for box in chunk_boxes(sizes))
    return _from_blocks(dict(zip(np.ndindex(*map(len, sizes)), views, strict=True)), sizes, x.dtype, is_sparse=False)


def with_repeats(X: Array, count: int, duplicates: str) -> Array:
    """Notes how many entries in the source of a new array repeated an earlier one's cell."""
    if count:
        _repeats[X.name, duplicates] = count
    return X


def repeats_in(X: Array, *treatments: str) -> int:
    """The count of repeated cells in the sources behind any array, where `duplicates` was one of the treatments."""
    return sum(_repeats.get((name, treatment), 0) for name in X.dask.layers for treatment in treatments)


def is_in_memory(x: Array) -> bool:
    """Whether the array's chunks are data in this process, and so neither tasks nor futures."""
    return is_data(x.dask, x.name, on_cluster=False)


def has_sparse_chunks(x: Array) -> bool:
    return is_sparse(meta_of(x))


def as_rows(x: Array) -> scipy.sparse.csr_array:
    """Computes a matrix as one SciPy array. Stored zeros stay stored."""
    blocks = np.array(x.to_delayed(optimize_graph=False))
    values = iter(dask.compute(*blocks.ravel(), optimize_graph=False, scheduler="sync" if is_in_memory(x) else None))
    return scipy.sparse.vstack([joined_row([next(values) for _ in row]) for row in blocks], format="csr")


def joined_row(chunks: Sequence[Any]) -> scipy.sparse.csr_array:
    """A row of chunks as one SciPy array, which may share the memory of a single chunk."""
    blocks = list(map(as_csr, chunks))
    return blocks[0] if len(blocks) == 1 else scipy.sparse.hstack(blocks, format="csr")


def lazy_rows(x: Array, with_values: bool = False) -> list[Array]:
    """The `indptr`, the `indices` and perhaps the `data` of `as_rows(x)`, persisted where the chunks are."""
    parts = (_row_counts, np.int64), (_columns, _index_dtype(x.shape[1:])), (_values, x.dtype)
    counts, *lists = dask.persist(
        *(
            da.blockwise(part, "i", x, "ij", concatenate=False, meta=np.empty(0, dtype))
            for part, dtype in parts[: 2 + with_values]
        )
    )
    sizes = counts.map_blocks(np.sum, keepdims=True, chunks=(1,), dtype=np.int64).compute()
    indptr = da.concatenate([da.zeros(1, dtype=np.int64), counts.cumsum(0)]).persist()
    return [indptr, *(make_array(array.dask, array.name, (tuple(sizes.tolist()),), meta_of(array)) for array in lists)]


def _values(row: list[Any]) -> np.ndarray:
    return joined_row(row).data


def _row_counts(row: list[Any]) -> np.ndarray:
    return np.diff(joined_row(row).indptr).astype(np.int64)


def _columns(row: list[Any]) -> np.ndarray:
    rows = joined_row(row)
    return rows.indices.astype(_index_dtype(rows.shape[1:]), copy=False)


def transposed(x: Array) -> Array:
    """`x.T`, by way of SciPy's counting sort, which is many times quicker than sparse's own transpose."""
    if not is_sparse(meta_of(x)):
        return x.T
    return as_sparse(da.blockwise(_transpose, "ji", x, "ij", meta=np.empty((0, 0), x.dtype)))


def as_float(x: Array, dtype: Any = np.float64) -> Array:
    """`x.astype(dtype)`, but stored zeros stay stored."""
    if x.dtype == dtype or not is_sparse(meta_of(x)):
        return x.astype(dtype)
    return as_sparse(x.map_blocks(_to_float, np.dtype(dtype), meta=np.empty((0,) * x.ndim, dtype)))


def cast_in_memory(x: Array, dtype: np.dtype) -> Array:
    """`as_float` of an array in this process's memory, computed at once."""
    if x.dtype == dtype:
        return x
    nodes = x.dask.layers[x.name].mapping.items()
    chunks = {key[1:]: node.value if isinstance(node, DataNode) else node for key, node in nodes}
    with np.errstate(over="ignore"):
        blocks = {at: _to_float(c, dtype) if is_sparse(c) else c.astype(dtype) for at, c in chunks.items()}
    return _from_blocks(blocks, x.chunks, dtype, has_sparse_chunks(x))


def _to_float(chunk: Any, kind: np.dtype) -> sparse.COO:
    entries = to_coo(chunk)
    return coo(entries.coords, entries.data.astype(kind), entries.shape, kind.type(entries.fill_value))


def as_entries(x: Array, with_zeros: bool) -> Array:
    """A matrix with COO chunks that store each cell, or each that is not zero."""
    return as_sparse(x.map_blocks(_to_entries, with_zeros, meta=np.empty((0, 0), x.dtype)))


def _to_entries(chunk: Any, with_zeros: bool) -> sparse.COO:
    values = chunk.todense() if is_sparse(chunk) else chunk
    stored = (values != 0) | with_zeros
    return as_chunk(scipy.sparse.csr_array((values[stored], stored.nonzero()), values.shape))


def as_sparse(x: Array) -> Array:
    """Declares COO chunks. Given such a meta itself, Dask would make sparse compile for seconds."""
    return make_array(x.dask, x.name, x.chunks, empty_meta(x.ndim, x.dtype, True))


def _transpose(chunk: Any) -> sparse.COO:
    return as_chunk(as_csr(chunk).tocsc().T)


def as_csr(chunk: Any) -> scipy.sparse.csr_array:
    if isinstance(chunk, sparse.SparseArray):
        chunk = _as_scipy(chunk) if chunk.fill_value == 0 else chunk.todense()
    return scipy.sparse.csr_array(chunk)


def as_chunk(rows: scipy.sparse.csr_array) -> sparse.COO:
    """Takes over the array's memory."""
    rows.sum_duplicates()
    coords = np.empty((2, rows.nnz), _index_dtype(rows.shape))
    coords[0], coords[1] = np.repeat(np.arange(rows.shape[0], dtype=coords.dtype), np.diff(rows.indptr)), rows.indices
    return coo(coords, rows.data, rows.shape)


def _from_matrix(x: Any, chunks: Any, is_lent: bool) -> Array:
    rows = as_csr(x)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    chunks = auto_chunks(rows.shape, rows.indptr[1:], 1 if is_lent else 4) if is_auto(chunks) else chunks
    sizes = normalize(chunks, rows.shape, rows.dtype)
    blocks: dict[tuple[int, ...], sparse.COO] = {}
    for i, (top, bottom) in enumerate(ranges(sizes[0])):
        span = slice(rows.indptr[top], rows.indptr[bottom])
        coords, columns = np.empty((2, span.stop - span.start), _index_dtype(rows.shape)), rows.indices[span]
        coords[0] = np.repeat(np.arange(bottom - top, dtype=coords.dtype), np.diff(rows.indptr[top : bottom + 1]))
        coords[1], data = columns, rows.data[span] if is_lent else rows.data[span].copy()
        is_within = not len(columns) or 0 <= columns.min() <= columns.max() < rows.shape[1]
        for j, block in enumerate(split_columns(coords, data, bottom - top, sizes[1])):
            blocks[i, j] = known_to_be_ordered(block) if is_within else block
        if len(sizes[1]) == 1 and len(data) >= bottom - top:  # which spares each kernel the search
            starts = np.subtract(rows.indptr[top : bottom + 1], span.start, dtype=np.int64)
            chunk_row_starts.get([blocks[i, 0].coords], starts.view)
    listed = x.nnz if getattr(x, "format", "") in ("coo", "csr", "csc") else rows.nnz
    return with_repeats(_from_blocks(blocks, sizes, rows.dtype), listed - rows.nnz, "sum")


def split_columns(coords: np.ndarray, data: np.ndarray, height: int, widths: tuple[int, ...]) -> list[sparse.COO]:
    """A row of chunks, from its sorted entries."""
    if len(widths) == 1:
        return [coo(coords, data, (height, widths[0]))]
    owner = np.cumsum(widths).searchsorted(coords[1], "right").astype(np.min_scalar_type(len(widths)))
    groups = np.split(np.argsort(owner, kind="stable"), np.bincount(owner, minlength=len(widths)).cumsum()[:-1])
    return [
        coo(
            coords.take(group, axis=1) - np.array([[0], [left]], coords.dtype),
            data[group],
            (height, right - left),
        )
        for group, (left, right) in zip(groups, ranges(widths), strict=True)
    ]


def _from_blocks(blocks: dict[tuple[int, ...], Any], chunks: Chunks, dtype: Any, is_sparse: bool = True) -> Array:
    name = f"{'sparse' if is_sparse else 'array'}-{uuid.uuid4().hex}"
    graph = HighLevelGraph({name: {(name, *index): block for index, block in blocks.items()}}, {name: set()})
    return _on_purpose(make_array(graph, name, chunks, empty_meta(len(chunks), dtype, is_sparse)), *blocks.values())


def _on_purpose(array: Array, *data: Any) -> Array:
    sent_on_purpose(array.dask.layers[array.name], sum(part.nbytes for part in data))
    return array


def _split(coords: np.ndarray, data: np.ndarray, shape: tuple[int, ...], chunks: Any) -> Array:
    sizes = normalize(chunks, shape, data.dtype)
    edges, counts = [np.cumsum([0, *lengths]) for lengths in sizes], tuple(map(len, sizes))
    owner = np.ravel_multi_index([e.searchsorted(c, "right") - 1 for e, c in zip(edges, coords, strict=True)], counts)
    order = np.argsort(owner, kind="stable")
    bounds = owner[order].searchsorted(np.arange(math.prod(counts) + 1))
    blocks = {}
    for index, (low, high) in zip(np.ndindex(counts), itertools.pairwise(bounds), strict=True):
        corner = np.array([[bounds[n]] for bounds, n in zip(edges, index, strict=True)])
        extents = tuple(lengths[n] for lengths, n in zip(sizes, index, strict=True))
        own_coords = (coords[:, order[low:high]] - corner).astype(_index_dtype(extents), order="C")
        blocks[index] = coo(own_coords, data[order[low:high]], extents)
    return _from_blocks(blocks, sizes, data.dtype)


def _from_dask(x: Array, chunks: Any) -> Array:
    redeclare(x)
    meta = meta_of(x)
    if is_sparse(meta) and not isinstance(meta, sparse.COO):
        x = as_sparse(x.map_blocks(to_coo, meta=np.empty((0,) * x.ndim, x.dtype)))
    return x if is_auto(chunks) else x.rechunk(chunks)


def _as_scipy(x: sparse.SparseArray) -> scipy.sparse.coo_array:
    entries = x.asformat("coo")
    return scipy.sparse.coo_array((entries.data, tuple(entries.coords)), shape=x.shape)


def is_auto(chunks: Any) -> bool:
    return isinstance(chunks, str) and chunks == "auto"


def normalize(chunks: Any, shape: tuple[int, ...], dtype: Any) -> Chunks:
    return tuple(tuple(map(int, sizes)) for sizes in normalize_chunks(chunks, shape, dtype=dtype))


def _index_dtype(shape: tuple[int, ...]) -> type:
    return np.int32 if max(shape) < 2**31 else np.int64
