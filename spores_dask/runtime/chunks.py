"""Users' chunks, of any supported type: to and from the runtime's own tiles, and under Dask's own functions.

Those functions run on SciPy's chunks as if they were arrays, where `execute.repairs` says so.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import sparse

from ..exceptions import AccuracyError
from .boxes import corner, extents, inverse
from .compiler import MALFORMED
from .csr import CsrTile
from .entries import Entries, canonical, keys
from .memo import IdentityMemo
from .program import Block, Box, Buffer, Chunk


class Tile(NamedTuple):
    """A dense piece of an array."""

    values: np.ndarray
    box: Box


SPARSE_TYPES = sparse.SparseArray, scipy.sparse.sparray, scipy.sparse.spmatrix
_CSR_TYPES = scipy.sparse.csr_array, scipy.sparse.csr_matrix
_MOST_DENSIFIED = 2**27  # cells of a chunk whose fill value the plan did not foresee
_in_order: IdentityMemo[bool] = IdentityMemo()
_listed: IdentityMemo[list[tuple[np.ndarray, np.ndarray]]] = IdentityMemo()  # the last pattern, in a list


def is_sparse(chunk: Any) -> bool:
    return isinstance(chunk, SPARSE_TYPES)


def coo(coords: np.ndarray, data: np.ndarray, shape: tuple[int, ...], fill_value: Any = None) -> sparse.COO:
    """A `COO` made without sparse's checks: the entries must be sorted row by row, without duplicates."""
    return sparse.COO(coords, data, shape=shape, sorted=True, has_duplicates=False, fill_value=fill_value)


def to_coo(chunk: Any) -> sparse.COO:
    if scipy.sparse.issparse(chunk):
        entries = chunk.tocoo(copy=True)
        entries.has_canonical_format = chunk.format == "csr" and chunk.has_canonical_format  # others may go by columns
        entries.sum_duplicates()
        return coo(np.stack(entries.coords), entries.data, entries.shape)
    return chunk.asformat("coo") if is_sparse(chunk) else sparse.COO.from_numpy(np.asarray(chunk))


def to_numpy(value: Any) -> np.ndarray:
    return np.asarray(value.todense() if is_sparse(value) else value)


def ordered_coo(chunk: Any) -> sparse.COO:
    """The chunk with its entries sorted row by row, which a `COO` made without checks need not have."""
    chunk = to_coo(chunk)
    if _in_order.get([chunk.coords], lambda: _check_order(chunk.coords, chunk.shape), chunk.shape):
        return chunk
    entries = canonical(chunk.coords, chunk.data, tuple((0, n) for n in chunk.shape))
    return coo(entries.coords, entries.data, chunk.shape, chunk.fill_value)


def known_to_be_ordered(chunk: sparse.COO) -> sparse.COO:
    """Spares the check for a chunk that we made from checked ones."""
    _in_order.get([chunk.coords], lambda: True, chunk.shape)
    return chunk


def usable(chunk: Any, box: Box) -> Any:
    """The chunk as a NumPy or sparse array that fills the box."""
    if isinstance(chunk, np.ma.MaskedArray):
        raise TypeError("a chunk is a masked array, but its Dask array declares unmasked chunks")
    if not is_sparse(chunk):
        chunk = np.asarray(chunk)
    if [n for n in chunk.shape if n != 1] != [n for n in extents(box) if n != 1]:
        raise ValueError(
            f"a chunk has shape {chunk.shape}, but its Dask array declares {extents(box)} "
            "(axes of length 1 aside). Pass the true `chunks=` to the step that made it, or, if its chunks were "
            "changed after that step, pass the array through `spores_dask.asarray`."
        )
    return chunk


def read_chunk(chunk: Any, block: Block, buffer: Buffer) -> Tile | Entries | CsrTile:
    """The chunk in the buffer's format. The plan's beliefs about the chunk are checked, not trusted."""
    if (ready := _as_it_is(chunk, block, buffer)) is not None:
        return ready
    chunk = usable(chunk, block.box)
    if not (block.pattern_only or _fits(chunk, buffer.dtype)):
        raise TypeError(
            f"a chunk has dtype {chunk.dtype}, but its Dask array declares {buffer.dtype}. "
            "Pass the true `dtype=` to the step that made it."
        )
    if block.fill:
        return _from_filled(chunk, block, *block.fill)
    if buffer.sparse and is_sparse(chunk) and getattr(chunk, "fill_value", 0) == 0 and chunk.ndim:
        entries = _from_sparse(chunk, block, buffer.dtype)
        return entries._replace(data=np.ones(len(entries.data), bool)) if block.pattern_only else entries
    return _from_dense(_densified(chunk, 0) if buffer.sparse else to_numpy(chunk), block.box, buffer)


def _as_it_is(chunk: Any, block: Block, buffer: Buffer) -> Tile | Entries | CsrTile | None:
    """A chunk's tile, if it needs no conversion, as is usual. Every call reads every chunk, so that is worth knowing
    soon."""
    box, kinds = block.box, (sparse.COO, *_CSR_TYPES) if buffer.sparse else (np.ndarray,)
    if type(chunk) not in kinds or block.fill or block.pattern_only or chunk.shape != extents(box):
        return None
    if type(chunk) in _CSR_TYPES:
        is_ready = len(box) == 2 and chunk.dtype == buffer.dtype
        return CsrTile(chunk, box, partial(_from_sparse, chunk, block, buffer.dtype)) if is_ready else None
    if not buffer.sparse:
        return Tile(chunk, box) if chunk.dtype == buffer.dtype else None
    coords, data = chunk.coords, chunk.data
    if not box or chunk.fill_value != 0 or data.dtype != buffer.dtype or {type(coords), type(data)} != {np.ndarray}:
        return None
    is_ordered = _in_order.get([coords], lambda: _check_order(coords, chunk.shape), chunk.shape)
    return Entries(coords, data, corner(box), box) if is_ordered else None


def _fits(chunk: Any, dtype: str) -> bool:
    """Whether a chunk's values fit the declared dtype. Floats may be rounded to the declared precision, but integers
    must not wrap around."""
    if chunk.dtype.kind not in "iu" or np.can_cast(chunk.dtype, dtype) or np.dtype(dtype).kind not in "iu":
        return np.can_cast(chunk.dtype, dtype, "same_kind")
    values, limits = to_coo(chunk).data if is_sparse(chunk) else chunk, np.iinfo(dtype)
    return bool(limits.min <= values.min(initial=0) and values.max(initial=0) <= limits.max)


def _from_filled(chunk: Any, block: Block, fill: bytes, dtype: str) -> Entries:
    """The cells that may differ from the fill value. A chunk that has another is made dense to find them."""
    expected = np.frombuffer(fill, dtype)[0]
    if is_sparse(chunk) and np.array_equal(getattr(chunk, "fill_value", 0), expected, equal_nan=True):
        entries = _from_sparse(chunk, block, dtype)
    else:
        values = np.asarray(_densified(chunk, expected), dtype).reshape(extents(block.box))
        stored = values != expected
        entries = Entries(np.argwhere(stored).T.copy(), values[stored], corner(block.box), block.box)
    return entries._replace(data=np.ones(len(entries.data), bool)) if block.pattern_only else entries


def _densified(chunk: Any, expected_fill: Any) -> np.ndarray:
    if is_sparse(chunk) and math.prod(chunk.shape) > _MOST_DENSIFIED:
        raise AccuracyError(
            f"A sparse chunk of shape {chunk.shape} has the fill value {getattr(chunk, 'fill_value', 0)}, where the "
            f"plan expected {expected_fill}, and is too large to make dense. Give all of its array's chunks one fill "
            "value, and persist that array first or set spores.speculate to false.",
            speculate=False,
        )
    return to_numpy(chunk)


def _from_dense(values: np.ndarray, box: Box, buffer: Buffer) -> Tile | Entries:
    values = np.asarray(values, buffer.dtype).reshape(extents(box))
    return sparsify(Tile(values, box)) if buffer.sparse else Tile(values, box)


def _from_sparse(chunk: Any, block: Block, dtype: str) -> Entries:
    if isinstance(chunk, sparse.GCXS) and chunk.ndim == 2 and chunk.compressed_axes == (0,):
        chunk = scipy.sparse.csr_array((chunk.data, chunk.indices, chunk.indptr), chunk.shape)  # which converts sooner
    if getattr(chunk, "format", "") == "csr" and scipy.sparse.issparse(chunk) and chunk.ndim == 2:
        coords, data = _coordinates_of_rows(chunk), chunk.data[: chunk.nnz]
    else:
        chunk = chunk if isinstance(chunk, sparse.COO) else chunk.asformat("coo")
        coords, data = np.asarray(chunk.coords), chunk.data
    data, shape = np.asarray(data, dtype), extents(block.box)
    if len(shape) != chunk.ndim:
        coords = coords[list(block.axes)]
    if _in_order.get([coords], lambda: _check_order(coords, shape), shape):
        return Entries(coords, data, corner(block.box), block.box)
    return canonical(coords, data, block.box)


def _coordinates_of_rows(chunk: Any) -> np.ndarray:
    """The coordinates of a CSR chunk's entries, for stages that cannot read it in place. They stay one array while its
    pattern does, so that what is known of them holds for later calls."""
    known = _listed.get([chunk.indptr, chunk.indices], list)
    for pointers, coords in known[:1]:
        if np.array_equal(pointers, chunk.indptr) and np.array_equal(coords[1], chunk.indices[: chunk.nnz]):
            return coords
    if chunk.indptr[0] != 0 or (np.diff(chunk.indptr) < 0).any():  # SciPy would write outside its arrays
        raise ValueError(MALFORMED)
    coords = np.stack(chunk.tocoo(copy=False).coords)
    known[:] = [(chunk.indptr.copy(), coords)]
    return coords


def _check_order(coords: np.ndarray, shape: tuple[int, ...]) -> bool:
    # Kernels index raw memory with these coordinates.
    if coords.size and (coords.min() < 0 or (coords.max(axis=1) >= shape).any()):
        raise ValueError(f"a sparse chunk of shape {shape} has entries outside that shape")
    key = keys(coords, shape, coords.shape[1])
    return bool((key[1:] > key[:-1]).all())


def sparsify(tile: Tile) -> Entries:
    stored = tile.values != 0
    return Entries(np.argwhere(stored).T.copy(), tile.values[stored], corner(tile.box), tile.box)


def densify(piece: Entries) -> np.ndarray:
    values = np.zeros(extents(piece.box), piece.data.dtype)
    values[tuple(piece.positions(axis, low) for axis, (low, _) in enumerate(piece.box))] = piece.data
    return values


def write_chunk(value: np.ndarray | Entries, chunk: Chunk) -> Any:
    """A region of a buffer as the chunk that the user's array declares."""
    written = _write(value, chunk)
    name = chunk.chunk_type.rpartition(".")[2]
    if not chunk.sparse or name in ("", "COO"):
        return written
    if chunk.chunk_type.startswith("scipy.") and written.ndim == 2:
        return getattr(scipy.sparse, name)(scipy.sparse.coo_array((written.data, tuple(written.coords)), written.shape))
    return written.asformat(name.lower()) if name in ("GCXS", "DOK") else written


def _write(value: np.ndarray | Entries, chunk: Chunk) -> Any:
    is_laid_out = bool(chunk.shape) and chunk.axes == tuple(range(len(chunk.shape)))
    if is_laid_out and isinstance(value, np.ndarray) and not chunk.sparse:
        return value.astype(chunk.dtype, copy=False)
    repeated = any(n > 1 for axis, n in enumerate(chunk.shape) if axis not in chunk.axes)
    if isinstance(value, Entries):
        if chunk.sparse and not repeated:
            return _to_coo(value, chunk)
        value = densify(value)
    values = value.transpose(inverse(chunk.axes)).astype(chunk.dtype, copy=False)
    values = values.reshape([n if axis in chunk.axes else 1 for axis, n in enumerate(chunk.shape)])
    if repeated:
        values = np.broadcast_to(values, chunk.shape).copy()
    if not chunk.shape:
        return sparse.COO.from_numpy(values) if chunk.sparse else values[()]
    if chunk.sparse:
        return _to_coo(sparsify(Tile(values, tuple((0, n) for n in chunk.shape))), chunk, range(values.ndim))
    return values


def _to_coo(piece: Entries, chunk: Chunk, axes: Any = None) -> sparse.COO:
    axes = list(chunk.axes if axes is None else axes)
    coords, data = piece.coords, piece.data.astype(chunk.dtype, copy=False)
    if axes != list(range(len(chunk.shape))):
        coords = np.zeros((len(chunk.shape), len(data)), np.int64)
        coords[axes] = piece.coords
        coords, data = canonical(coords, data, tuple((0, n) for n in chunk.shape))[:2]
    if not data.all():
        coords, data = coords.compress(data != 0, axis=1), data[data != 0]
    return coo(coords, data, chunk.shape)


def on_arrays(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a function with SciPy's matrices converted to arrays. SciPy's matrices take `*` and `**` for matrix
    products, and NumPy takes them for single objects."""
    arguments = tuple(np.asarray(given) if isinstance(given, np.matrix) else given for given in arguments)
    kinds = [type(given) for given in arguments if scipy.sparse.issparse(given)]
    if not kinds:
        return function(*arguments, **keywords)
    if len(kinds) == 2 and function in (operator.add, operator.sub) and arguments[0].shape == arguments[1].shape:
        return kinds[0](function(*arguments))
    if len(kinds) == 1 and (mapped := _on_stored(function, arguments, keywords)) is not None:
        return mapped
    try:
        result = function(*(to_coo(given) if is_sparse(given) else given for given in arguments), **keywords)
    except ValueError:  # how sparse refuses a result that is dense
        return function(*(to_numpy(given) if is_sparse(given) else given for given in arguments), **keywords)
    if not is_sparse(result) or result.ndim != 2 or "keepdims" in keywords:  # a reduction goes on in COO
        return result
    if result.fill_value != 0:
        return result.todense()
    return kinds[0](scipy.sparse.coo_array((result.data, tuple(result.coords)), result.shape))


def _on_stored(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The quick way for an elementwise function of one compressed matrix and of numbers, if it keeps zeros."""
    chunk = next(filter(scipy.sparse.issparse, arguments))
    if "axis" in keywords or chunk.format not in ("csr", "csc") or not chunk.has_canonical_format:
        return None
    if not all(given is chunk or np.isscalar(given) for given in arguments):
        return None

    def of(values: np.ndarray) -> np.ndarray:
        return function(*(values if given is chunk else given for given in arguments), **keywords)

    with np.errstate(all="ignore"):
        if of(np.zeros(1, chunk.dtype)).any():
            return None
    return type(chunk)((of(chunk.data), chunk.indices.copy(), chunk.indptr.copy()), chunk.shape)


def as_vector(chunk: Any, keep_sparse: bool) -> Any:
    """A chunk as a vector. SciPy's types keep two axes, or turn to another type, where indexing should drop one."""
    if not (scipy.sparse.issparse(chunk) or isinstance(chunk, np.matrix)):
        return chunk
    values = to_numpy(chunk).ravel()
    return sparse.COO.from_numpy(values) if keep_sparse else values
