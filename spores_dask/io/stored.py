"""Matrices that open lazily: AnnData's layout in zarr or HDF5, as `write_matrix` also writes it, and Cell Ranger's."""

import importlib
import itertools
import json
import math
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
import sparse
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ..compat.dask_internals import make_array
from ..lift.statistics import CountedLayer
from ..runtime.boxes import ranges
from .arrays import as_chunk, is_auto, normalize
from .chunking import Chunks, auto_chunks, chunk_count
from .ids import as_numpy
from .matrix_market import Header, check_count, parse, read_header
from .metas import empty_meta
from .pieces import LONGEST_AXIS, with_repeats
from .sources import File
from .text import Span, blocks

NOTES, VERSION = "spores-dask", 1  # the attribute that `write_matrix` adds to the layout, and the version in it
Ids = Callable[[], tuple[np.ndarray, np.ndarray] | None]  # reads them only when they are wanted


def _lazy(read: Callable[..., Any], sizes: Chunks, dtype: Any, entries: Sequence[float], whole: Any = None) -> Array:
    """Each chunk is `read` of its rows and columns, and of the result of the function `whole` if there is one."""
    loaded, name = (f"{own}-{uuid.uuid4().hex}" for own in ("load", "read"))
    tasks: dict[Any, Any] = {loaded: Task(loaded, whole)} if whole else {}
    shared = list(map(TaskRef, tasks))
    for (i, rows), (j, cols) in itertools.product(*(enumerate(ranges(own)) for own in sizes)):
        tasks[name, i, j] = Task((name, i, j), read, rows, cols, *shared)
    graph = HighLevelGraph({name: CountedLayer(tasks, entries)}, {name: set()})
    return make_array(graph, name, sizes, empty_meta(2, np.dtype(dtype), True))


def _rechunked(X: Array, chunks: Any) -> Array:
    return X if is_auto(chunks) else X.rechunk(normalize(chunks, X.shape, X.dtype))


def open_stored(files: Sequence[File], chunks: Any) -> tuple[Array, Ids]:
    if len(files) > 1:
        raise ValueError(f"{files[0]} and {files[1]} are each a whole matrix. Open one at a time.")
    file = files[0]
    if (notes := _notes(file)) is not None:  # without zarr, which takes longer to import than all the rest
        sizes: Chunks = tuple(notes["rows"]), (notes["columns"],)
        X = _lazy(partial(_slab, file, 0, notes["token"]), sizes, notes["dtype"], notes["entries"])
        return _rechunked(with_repeats(X, notes["summed"], "sum"), chunks), partial(_written_ids, file, notes["ids"])
    _needs("h5py" if not file.is_zarr else "zarr", file)
    with _root(file) as root:
        X = root["X"]
        if hasattr(X, "dtype"):  # dense
            shape, dtype, axis, ends = X.shape, X.dtype, None, X.shape[1] * np.arange(X.shape[0] + 1)
        else:
            axis = ["csr_matrix", "csc_matrix"].index(X.attrs["encoding-type"])
            shape, dtype, ends = tuple(map(int, X.attrs["shape"])), X["data"].dtype, X["indptr"][:].astype(np.int64)
        if max(shape) > LONGEST_AXIS or dtype.kind not in "biuf" or len(ends) != shape[axis or 0] + 1:
            raise ValueError(f"X is {dtype} of shape {shape}, with {len(ends):,} pointers")
        sizes = auto_chunks(shape[:: -1 if axis else 1], ends[1:])
        counts = np.diff(ends[np.cumsum([0, *sizes[0]])]).tolist()
    X = _lazy(partial(_slab, file, axis, int(ends[-1])), sizes[:: -1 if axis else 1], dtype, counts)
    return _rechunked(X, chunks), partial(_annotated_ids, file)


def _needs(module: str, file: File) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"Reading {file} needs anndata: install spores-dask with its extra [anndata]") from None


def _notes(file: File) -> dict[str, Any] | None:
    try:
        notes = json.loads(file.fs.cat_file(f"{file.path}/.zattrs")).get(NOTES) if file.is_zarr else None
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"{file} is damaged: {error}") from None
    if notes and notes.get("version", 0) > VERSION:
        raise ValueError(
            f"{file} has format version {notes['version']}, which is newer than {VERSION}. Upgrade spores-dask."
        )
    if notes and (lacking := {"token", "dtype", "rows", "columns", "entries", "summed", "ids"} - notes.keys()):
        raise ValueError(f"{file} is damaged: its attribute {NOTES!r} lacks {sorted(lacking)}")
    return notes


@contextmanager
def _root(file: File) -> Iterator[Any]:
    try:
        if file.is_zarr:
            import zarr

            local = "file" in file.fs.protocol
            yield zarr.open_group(file.path if local else file.fs.get_mapper(file.path), mode="r")
        else:
            import h5py

            with file.open() as stream, h5py.File(stream) as root:
                yield root
    except (ValueError, LookupError, OSError, RuntimeError) as error:
        raise ValueError(f"{file} is damaged, or has no matrix X in AnnData's layout: {error}") from None


def _slab(file: File, axis: int | None, token: Any, *box: tuple[int, int]) -> sparse.COO:
    """Whole rows, or whole columns if `axis` is 1. The token is what shows that the file is still the same."""
    (low, high), (_, breadth) = box[:: -1 if axis else 1]
    with _root(file) as root:
        X = root["X"]
        if axis is None:
            return as_chunk(scipy.sparse.csr_array(X[low:high]))
        if token != (root.attrs.get(NOTES, {}).get("token") if isinstance(token, str) else X["data"].shape[0]):
            raise ValueError("it has changed since it was opened")
        if (ends := X["indptr"][low : high + 1]).min() < 0:
            raise ValueError("a part of X/indptr is missing")
        data, indices = (X[own][int(ends[0]) : int(ends[-1])] for own in ("data", "indices"))
        slab = scipy.sparse.csr_array((data, indices, ends - ends[0]), (high - low, breadth))
        slab.check_format(full_check=True)
        if isinstance(token, str) and file.is_zarr:
            _check_present(file, X["data"].chunks[0], int(ends[0]), int(ends[-1]))
    return as_chunk(slab.T.tocsr() if axis else slab)


def _check_present(file: File, step: int, low: int, high: int) -> None:
    """zarr reads a lost file as zeros. A lost file of `indices` reads as -1, which SciPy refuses."""
    for n in range(low // step, math.ceil(high / step)) if high > low else ():
        if not file.fs.exists(f"{file.path}/X/data/{n}"):
            raise ValueError(f"X/data/{n} is missing")


def _written_ids(file: File, kinds: list[str | None]) -> tuple[np.ndarray, np.ndarray] | None:
    if not any(kinds):
        return None
    with _root(file) as root:
        texts = [pa.array(root[f"{axis}/_index"][:].tolist(), pa.large_string()) for axis in ("obs", "var")]
    rows, cols = (
        as_numpy(own if kind == "text" else own.cast("int64")) for own, kind in zip(texts, kinds, strict=True)
    )
    return rows, cols


def _annotated_ids(file: File) -> tuple[np.ndarray, np.ndarray]:
    read = _needs("anndata.io", file).read_elem
    with _root(file) as root:
        rows, cols = (read(root[axis][root[axis].attrs["_index"]]) for axis in ("obs", "var"))
    return as_numpy(pa.array(list(map(str, rows)), pa.string())), as_numpy(pa.array(list(map(str, cols)), pa.string()))


def open_cell_ranger(files: Sequence[File], chunks: Any) -> tuple[Array, Ids]:
    """Features by barcodes, as the file has it. Its text cannot be entered midway, so one task parses all of it."""
    wanted = r"matrix\.mtx", r"(features|genes)\.tsv", r"barcodes\.tsv"
    found = [[file for file in files if re.search(rf"{own}(\.\w+)?$", file.path)] for own in wanted]
    if any(len(own) != 1 for own in found):
        names = [file.name for own in found for file in own]
        raise ValueError(f"A Cell Ranger folder has one each of matrix.mtx, features.tsv and barcodes.tsv, not {names}")
    (matrix,), (features,), (barcodes,) = found
    header = read_header(matrix)
    if header.dense:
        raise ValueError(f"{matrix} has to be in coordinate form")
    height = math.ceil(header.shape[0] / chunk_count(header.entries)) or 1
    dtype = [*header.dtypes, "float64"][2]
    sizes = normalize((height, -1) if is_auto(chunks) else chunks, header.shape, dtype)
    density = header.entries / max(1, math.prod(header.shape))  # only the total of the entries is known
    entries = density * np.outer(sizes[0], sizes[1]).ravel()

    def ids() -> tuple[np.ndarray, np.ndarray]:
        return _first_fields(features, header.shape[0]), _first_fields(barcodes, header.shape[1])

    return _lazy(_cut, sizes, dtype, entries.tolist(), partial(_whole, matrix, header)), ids


def _whole(file: File, header: Header) -> scipy.sparse.csr_array:
    piece = parse(Span(file, header.body), header)
    check_count(file, header, piece.facts)
    return scipy.sparse.coo_array((piece.values, (piece.rows, piece.cols)), header.shape).tocsr()


def _cut(rows: tuple[int, int], cols: tuple[int, int], whole: scipy.sparse.csr_array) -> sparse.COO:
    return as_chunk(whole[slice(*rows), slice(*cols)])


def _first_fields(file: File, count: int) -> np.ndarray:
    ids = [line.partition(b"\t")[0] for block in blocks(Span(file)) for line in block.lines() if line.strip()]
    if len(ids) != count:
        raise ValueError(f"{file} has {len(ids):,} lines, but the matrix needs {count:,}")
    return as_numpy(pa.array(ids, pa.string()))
