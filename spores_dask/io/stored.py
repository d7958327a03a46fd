"""Matrices that open lazily: AnnData's layout in zarr or HDF5, as `write_matrix` also writes it, and Cell Ranger's."""

import hashlib
import importlib
import itertools
import json
import math
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import scipy.sparse
import sparse
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from fsspec.implementations.zip import ZipFileSystem

from ..compat.dask_internals import make_array
from ..lift.statistics import CountedLayer
from ..runtime.boxes import ranges
from .arrays import Chunks, as_chunk, auto_chunks, chunk_count, empty_meta, is_auto, normalize, with_repeats
from .ids import as_numpy
from .matrix_market import Header, check_count, parse, read_header
from .pieces import LONGEST_AXIS
from .sources import ZARR_MARKERS, File
from .text import Span, blocks

NOTES, VERSION = "spores-dask", 1  # the attribute that `write_matrix` adds to the layout, and the version in it
Ids = Callable[[], tuple[np.ndarray, np.ndarray] | None]  # reads them only when they are wanted


def _lazy(read: Callable[..., Any], sizes: Chunks, dtype: Any, entries: Sequence[float], whole: Any = None) -> Array:
    """A lazy matrix. Each chunk is `read` of its rows and columns, and of the result of the function `whole` if there
    is one."""
    loaded, name = (f"{prefix}-{uuid.uuid4().hex}" for prefix in ("load", "read"))
    tasks: dict[Any, Any] = {loaded: Task(loaded, whole)} if whole else {}
    shared = list(map(TaskRef, tasks))
    for (i, rows), (j, cols) in itertools.product(*(enumerate(ranges(lengths)) for lengths in sizes)):
        tasks[name, i, j] = Task((name, i, j), read, rows, cols, *shared)
    graph = HighLevelGraph({name: CountedLayer(tasks, entries)}, {name: set()})
    return make_array(graph, name, sizes, empty_meta(2, np.dtype(dtype), True))


def _rechunked(X: Array, chunks: Any) -> Array:
    return X if is_auto(chunks) else X.rechunk(normalize(chunks, X.shape, X.dtype))


class StoredLayout(NamedTuple):
    """What a stored matrix says of itself. Each task checks that it still does."""

    place: str  # within the file
    form: str  # "dense", "csr" or "csc"
    shape: tuple[int, ...]
    dtype: np.dtype
    entries: int
    token: str | None  # of `write_matrix`


class UnsupportedFileError(ValueError):
    """Raised when the file is whole, but we cannot take it for the matrix that is wanted."""


def open_stored(files: Sequence[File], chunks: Any, with_ids: bool) -> tuple[Array, Ids, bool]:
    """The matrix, its ids, and whether it is stored as a dense array. `with_ids` says that the user keeps the ids,
    and so the matrix may be read only while the file has those."""
    if len(files) > 1:
        raise ValueError(f"{files[0]} and {files[1]} are each a whole matrix. Open one at a time.")
    file, notes = files[0], _notes(files[0])
    if notes and _is_as_written(file, notes):  # without zarr, which takes longer to import than all the rest
        sizes: Chunks = tuple(notes["rows"]), (notes["columns"],)
        counts, shape = notes["entries"], (sum(notes["rows"]), notes["columns"])
        layout = StoredLayout("X", "csr", shape, np.dtype(notes["dtype"]), sum(counts), notes["token"])
    else:
        with _root(file) as root:
            layout = _layout(root, _place(root))
            sizes, counts = _chunks(root, layout)
    read: Callable[..., sparse.COO] = partial(_slab, file, layout)
    read_ids = partial(_ids, file, layout, notes["ids"] if notes else ["text", "text"])
    stamp, ids = (_stamp(file), read_ids()) if with_ids else ("", None)
    if ids:
        read = partial(_with_same_ids, read, file, stamp, read_ids, _digest([axis.tolist() for axis in ids]))
    X = _lazy(read, sizes, layout.dtype, counts)
    X = with_repeats(X, notes["summed"], "sum") if notes else X
    return _rechunked(X, chunks), (lambda: ids) if with_ids else read_ids, layout.form == "dense"


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _stamp(file: File) -> str:
    """A digest of the sizes and times of the files that hold the ids."""
    if file.size:
        return file.fs.ukey(file.path)
    return _digest([file.fs.find(f"{file.path}/{frame}", detail=True) for frame in ("obs", "var", "raw/var")])


def _with_same_ids(
    read: Callable[..., sparse.COO], file: File, stamp: str, read_ids: Ids, digest: str, *box: tuple[int, int]
) -> sparse.COO:
    """A chunk, unless the ids have changed. They are read again only if their files were touched."""
    chunk = read(*box)
    if _stamp(file) != stamp and _digest([axis.tolist() for axis in read_ids() or ()]) != digest:
        raise ValueError(f"{file} has changed since it was opened, and has other ids. Open it again.")
    return chunk


def _needs(module: str, file: File) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"Reading {file} needs anndata: install spores-dask with its extra [anndata]") from None


@contextmanager
def _folder(file: File) -> Iterator[tuple[Any, str]]:
    """The file system of a zarr group, and its path there. A group that has a size is a zip archive."""
    if not file.size:
        yield file.fs, file.path
        return
    with file.open() as stream, closing(ZipFileSystem(stream)) as archive:
        groups = [name.rpartition("/") for name in archive.zip.namelist()]
        yield archive, min((folder for folder, _, name in groups if name in ZARR_MARKERS), key=len)


def _json(file: File, name: str) -> dict[str, Any]:
    """One of zarr 2's files of metadata, or nothing."""
    try:
        with _folder(file) as (fs, path):
            return json.loads(fs.cat_file(f"{path}/{name}"))
    except (FileNotFoundError, KeyError):
        return {}
    except (ValueError, BadZipFile) as error:
        raise ValueError(f"{file} is damaged: {error}") from None


def _notes(file: File) -> dict[str, Any] | None:
    notes = _json(file, ".zattrs").get(NOTES) if file.is_zarr else None
    if notes and notes.get("version", 0) > VERSION:
        raise ValueError(
            f"{file} has format version {notes['version']}, which is newer than {VERSION}. Upgrade spores-dask."
        )
    if notes and (lacking := {"token", "dtype", "rows", "columns", "entries", "summed", "ids"} - notes.keys()):
        raise ValueError(f"{file} is damaged: its attribute {NOTES!r} lacks {sorted(lacking)}")
    return notes


def _is_as_written(file: File, notes: dict[str, Any]) -> bool:
    """Whether the notes still describe X. Other tools change X and leave them."""
    group, data = _json(file, "X/.zattrs"), _json(file, "X/data/.zarray")
    found = group.get("encoding-type"), group.get("shape"), data.get("shape"), data.get("dtype")
    shape = [sum(notes["rows"]), notes["columns"]]
    return found == ("csr_matrix", shape, [sum(notes["entries"])], np.dtype(notes["dtype"]).str)


@contextmanager
def _root(file: File) -> Iterator[Any]:
    try:
        if file.is_zarr:
            import zarr

            with _folder(file) as (fs, path):
                # A change in place leaves consolidated metadata as it was.
                store = path if "file" in fs.protocol else fs.get_mapper(path)
                yield zarr.open_group(store, mode="r", use_consolidated=False)
        elif "file" in file.fs.protocol and not file.member:  # HDF5 follows links to other files only from a path
            with _needs("h5py", file).File(file.path) as root:
                yield root
        else:
            with file.open() as stream, _needs("h5py", file).File(stream) as root:
                yield root
    except UnsupportedFileError as error:
        raise ValueError(f"{file} {error}") from None
    except BlockingIOError:
        raise ValueError(f"{file} is open for writing in another program. Close it there.") from None
    except (ValueError, LookupError, OSError, RuntimeError, BadZipFile) as error:
        raise ValueError(f"{file} is damaged or cannot be read: {error}") from None


def _place(root: Any) -> str:
    """Where the matrix is: AnnData's X, or else the file's only one."""
    if "X" in root:
        return "X"
    layers = [f"layers/{name}" for name in root["layers"]] if "layers" in root else []
    raws = [name for name in ("raw/X", "raw.X") if name in root]
    genomes = [name for name in root if _is_group(root[name]) and "barcodes" in root[name]]  # Cell Ranger's
    if len(found := layers + raws + genomes) == 1:
        return found[0]
    if not found:
        raise UnsupportedFileError(
            f"has no matrix in AnnData's layout or in Cell Ranger's. It holds {list(root)[:20]}."
        )
    raise UnsupportedFileError(
        f"has no X, and several other matrices: {found}. Save one of them as the X of an h5ad file."
    )


def _is_group(element: Any) -> bool:
    return not hasattr(element, "dtype")


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _layout(root: Any, place: str) -> StoredLayout:
    X = root[place]
    if not _is_group(X):
        form, shape, values = "dense", X.shape, X
    elif "barcodes" in X:
        form, shape, values = "csc", X["shape"][:], X["data"]
    else:
        # The first names are those of anndata before 0.7.
        form = _text(X.attrs.get("h5sparse_format", X.attrs.get("encoding-type"))).removesuffix("_matrix")
        if form not in ("csr", "csc"):
            raise UnsupportedFileError(f"has {place} encoded as {form}, which is not an array, CSR or CSC")
        shape, values = X.attrs["h5sparse_shape" if "h5sparse_shape" in X.attrs else "shape"], X["data"]
    shape, dtype = tuple(map(int, shape)), np.dtype(values.dtype)
    if len(shape) != 2 or max(shape) > LONGEST_AXIS or dtype.kind not in "biuf":
        raise UnsupportedFileError(
            f"has {place} as {dtype} of shape {shape}, and not as a real matrix of at most {LONGEST_AXIS:,} a side"
        )
    dtype = dtype.newbyteorder("=")
    dtype = np.dtype(np.float32 if dtype == np.float16 else dtype.name)  # SciPy has no float16
    return StoredLayout(place, form, shape, dtype, math.prod(values.shape), root.attrs.get(NOTES, {}).get("token"))


def _chunks(root: Any, layout: StoredLayout) -> tuple[Chunks, list[int]]:
    """The chunks, which are whole rows, or whole columns of CSC, and the entries of each chunk."""
    order = -1 if layout.form == "csc" else 1
    length, breadth = layout.shape[::order]
    ends = breadth * np.arange(length + 1) if layout.form == "dense" else root[layout.place]["indptr"][:]
    if len(ends := ends.astype(np.int64)) != length + 1:
        raise ValueError(f"{layout.place} has the shape {layout.shape}, but {len(ends):,} pointers")
    sizes = auto_chunks((length, breadth), ends[1:])
    return sizes[::order], np.diff(ends[np.cumsum([0, *sizes[0]])]).tolist()


def _unchanged(root: Any, layout: StoredLayout) -> Any:
    """The stored matrix, if it has not changed since it was opened. Its values may be new, and are read as they are
    now."""
    if layout.place not in root or _layout(root, layout.place) != layout:
        raise UnsupportedFileError("has changed since it was opened. Open it again.")
    return root[layout.place]


def _slab(file: File, layout: StoredLayout, *box: tuple[int, int]) -> sparse.COO:
    """Reads whole rows, or whole columns of CSC."""
    (low, high), (_, breadth) = box[:: -1 if layout.form == "csc" else 1]
    with _root(file) as root:
        X = _unchanged(root, layout)
        if layout.form == "dense":
            return as_chunk(scipy.sparse.csr_array(X[low:high].astype(layout.dtype, copy=False)))
        if (ends := X["indptr"][low : high + 1].astype(np.int64)).min() < 0:
            raise ValueError(f"a part of {layout.place}/indptr is missing")
        data, indices = (X[name][int(ends[0]) : int(ends[-1])] for name in ("data", "indices"))
        data = data.astype(layout.dtype, copy=False)
        slab = scipy.sparse.csr_array((data, indices, ends - ends[0]), (high - low, breadth))
        slab.check_format(full_check=True)
        if layout.token and X["indices"].fill_value == -1:  # as `write_matrix` alone leaves it
            _check_present(file, X["data"].chunks[0], int(ends[0]), int(ends[-1]))
    return as_chunk(slab.T.tocsr() if layout.form == "csc" else slab)


def _check_present(file: File, step: int, low: int, high: int) -> None:
    """Raises if a file of the data is missing. zarr reads a lost file as zeros. A lost file of `indices` reads as -1,
    which SciPy refuses."""
    with _folder(file) as (fs, path):
        for n in range(low // step, math.ceil(high / step)) if high > low else ():
            if not fs.exists(f"{path}/X/data/{n}"):
                raise ValueError(f"X/data/{n} is missing")


def _ids(file: File, layout: StoredLayout, kinds: list[str | None]) -> tuple[np.ndarray, np.ndarray] | None:
    """The stored ids of the rows and the columns. `kinds` are those that were written. An axis that had no ids was
    given its positions."""
    with _root(file) as root:
        X = _unchanged(root, layout)
        if _is_group(X) and "barcodes" in X:
            names = [X["features/id" if "features" in X else "genes"][:], X["barcodes"][:]]
        else:
            frames = "obs", layout.place[:-1] + "var" if layout.place in ("raw/X", "raw.X") else "var"
            names = [_index(file, root, frame, n) for frame, n in zip(frames, layout.shape, strict=True)]
        if (counts := tuple(map(len, names))) != layout.shape:
            raise UnsupportedFileError(
                f"has {counts[0]:,} and {counts[1]:,} ids for a matrix of shape {layout.shape}. "
                "Only read_matrix, which needs no ids, can open it."
            )
        rows, cols = map(_typed, names, kinds)
    if not any(kinds) and all(np.array_equal(ids, np.arange(len(ids))) for ids in (rows, cols)):
        return None
    return rows, cols


def _index(file: File, root: Any, name: str, count: int) -> np.ndarray:
    """The index of one of AnnData's frames. Without one, anndata numbers the axis."""
    if name in root and not _is_group(root[name]):  # a record array, before anndata 0.7
        records = root[name][:]
        return records[records.dtype.names[0]]
    if name not in root or "_index" not in root[name].attrs:
        return np.arange(count)
    index = root[name][_text(root[name].attrs["_index"])]
    return np.asarray(_needs("anndata.io", file).read_elem(index)) if _is_group(index) else index[:]


def _typed(names: np.ndarray, kind: str | None) -> np.ndarray:
    """Ids that were written as integers become integers again, if they still are."""
    texts = pa.array(list(map(_text, names.tolist())), pa.large_string())
    if kind != "text":
        with suppress(pa.ArrowInvalid):
            if (numbers := texts.cast("int64")).cast(pa.large_string()).equals(texts):
                return as_numpy(numbers)
    return as_numpy(texts)


def open_cell_ranger(files: Sequence[File], chunks: Any, with_ids: bool) -> tuple[Array, Ids, bool]:
    """Features by barcodes, as the file has it. Its text cannot be entered midway, so one task parses all of it."""
    if len(files) == 1 and files[0].name.endswith(".h5"):
        return open_stored(files, chunks, with_ids)
    wanted = r"matrix\.mtx", r"(features|genes)\.tsv", r"barcodes\.tsv"
    found = [[file for file in files if re.search(rf"{stem}(\.\w+)?$", file.path)] for stem in wanted]
    if any(len(matches) != 1 for matches in found):
        names = [file.name for matches in found for file in matches]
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

    return _lazy(_cut, sizes, dtype, entries.tolist(), partial(_whole, matrix, header)), ids, False


def _whole(file: File, header: Header) -> scipy.sparse.csr_array:
    if read_header(file) != header:
        raise ValueError(f"{file} has changed since it was opened. Open it again.")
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
