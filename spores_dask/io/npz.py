"""The `.npz` files of SciPy and of pydata/sparse. Neither loads a pickle."""

import itertools
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import sparse
from dask.array.core import Array

from .arrays import asarray
from .pieces import LONGEST_AXIS, Parsed, Piece, Shift, is_for_workers
from .sources import File

_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_npz(files: Sequence[File], chunks: Any, duplicates: str) -> Array:
    """Reads a matrix from npz files. Several files are stacked by rows."""
    shapes, are_plain, by_rows = zip(*map(_described, files), strict=True)
    if len(files) == 1 and (not are_plain[0] or (by_rows[0] and not is_for_workers(files))):
        matrix = _load(files[0])
        if not are_plain[0] or matrix.has_canonical_format:
            return asarray(matrix, chunks)
    if not all(are_plain) or len({shape[1] for shape in shapes}) > 1:
        raise ValueError(f"{files[0]} and the other parts must be matrices filled with 0, with equally many columns")
    *starts, rows = 0, *itertools.accumulate(shape[0] for shape in shapes)
    if rows > LONGEST_AXIS:
        raise ValueError(f"{files[0]} and the other parts have {rows:,} rows, and the limit is {LONGEST_AXIS:,}")
    parsed = Parsed([partial(_piece, file) for file in files], files)
    return parsed.assemble((rows, shapes[0][1]), chunks, list(map(Shift, starts)), duplicates)


def _piece(file: File) -> Piece:
    entries = _load(file).asformat("coo")
    rows, cols = (positions.astype(np.int32, copy=False) for positions in entries.coords)
    return Piece(rows, cols, entries.data, None)


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    try:
        with file.open() as stream, np.load(stream, allow_pickle=False) as stored:
            yield stored
    except _DAMAGE as error:
        raise ValueError(f"{file} is not a sparse matrix as SciPy or sparse saves one: {error}") from None


def _described(file: File) -> tuple[list[int], bool, bool]:
    """The stored array's shape, whether it is a matrix filled with 0, and whether that is stored as CSR. No entry is
    read."""
    with _opened(file) as stored:
        if "shape" not in stored or "data" not in stored:
            raise ValueError(f"it holds the arrays {stored.files}")
        if (shape := stored["shape"]).max() > LONGEST_AXIS:
            raise ValueError(f"its shape {shape.tolist()} is too large: the limit is {LONGEST_AXIS:,} along each axis")
        is_csr = "format" in stored and stored["format"].item() in ("csr", b"csr")
        return list(map(int, shape)), len(shape) == 2 and bool(stored.get("fill_value", 0) == 0), is_csr


def _load(file: File) -> Any:
    with _opened(file) as stored, file.open() as stream:
        matrix = _checked(sparse.load_npz(stream)) if "fill_value" in stored else scipy.sparse.load_npz(stream)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        if matrix.dtype.kind not in "biuf":
            raise ValueError(f"its values are {matrix.dtype}, and not real numbers")
        return matrix


def _checked(array: sparse.SparseArray) -> sparse.COO:
    """The array, with its positions checked and sorted. sparse's loader trusts the file's positions and their order."""
    if isinstance(array, sparse.GCXS) and array.compressed_axes:
        rows = math.prod(int(array.shape[axis]) for axis in array.compressed_axes)
        flat = rows, int(array.size) // max(1, rows)
        scipy.sparse.csr_array((array.data, array.indices, array.indptr), flat).check_format(full_check=True)
    entries, shape = array.asformat("coo"), tuple(map(int, array.shape))
    if entries.nnz and (entries.coords.min() < 0 or (entries.coords.max(axis=1) >= shape).any()):
        raise ValueError(f"it has entries outside its shape {shape}")
    return sparse.COO(entries.coords, entries.data, shape, fill_value=entries.fill_value)
