"""The `.npz` files of SciPy and of pydata/sparse. Neither loads a pickle."""

import itertools
import math
import zipfile
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import sparse
from dask.array.core import Array

from .arrays import asarray
from .pieces import LONGEST_AXIS, Parsed, Piece, Shift
from .sources import File

_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_npz(files: Sequence[File], chunks: Any, duplicates: str) -> Array:
    """Several files are stacked by rows."""
    if len(files) > 1:
        parsed = Parsed([partial(_piece, file) for file in files], files)
    elif not _is_plain(matrix := _load(files[0])) or (matrix.format == "csr" and matrix.has_canonical_format):
        return asarray(matrix, chunks)
    else:
        parsed = Parsed([partial(_piece, files[0], matrix)], [files[0]._replace(size=0)])  # it is on the client by now
    heights, widths = zip(*parsed.facts, strict=True)
    *starts, rows = 0, *itertools.accumulate(heights)
    if len(set(widths)) > 1 or rows > LONGEST_AXIS:
        raise ValueError(
            f"{files[0]} and the other parts must have equally many columns, and at most {LONGEST_AXIS:,} rows in all"
        )
    return parsed.assemble((rows, widths[0]), chunks, list(map(Shift, starts)), duplicates)


def _is_plain(matrix: Any) -> bool:
    return matrix.ndim == 2 and getattr(matrix, "fill_value", 0) == 0


def _piece(file: File, matrix: Any = None) -> Piece:
    if not _is_plain(matrix := _load(file) if matrix is None else matrix):
        raise ValueError(f"{file}: parts must be matrices filled with 0")
    entries = matrix.asformat("coo")
    rows, cols = (positions.astype(np.int32, copy=False) for positions in entries.coords)
    return Piece(rows, cols, entries.data, matrix.shape)


def _load(file: File) -> Any:
    try:
        with file.open() as stream, np.load(stream, allow_pickle=False) as stored:
            if "shape" not in stored or "data" not in stored:
                raise ValueError(f"it holds the arrays {stored.files}")
            by_scipy, shape = "fill_value" not in stored, stored["shape"]
        if shape.max() > LONGEST_AXIS:
            raise ValueError(f"its shape {shape.tolist()} is too large: the limit is {LONGEST_AXIS:,} along each axis")
        with file.open() as stream:
            matrix = scipy.sparse.load_npz(stream) if by_scipy else _checked(sparse.load_npz(stream))
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        if matrix.dtype.kind not in "biuf":
            raise ValueError(f"its values are {matrix.dtype}, and not real numbers")
        return matrix
    except _DAMAGE as error:
        raise ValueError(f"{file} is not a sparse matrix as SciPy or sparse saves one: {error}") from None


def _checked(array: sparse.SparseArray) -> sparse.COO:
    """sparse's loader trusts the file's positions and their order."""
    if isinstance(array, sparse.GCXS) and array.compressed_axes:
        rows = math.prod(int(array.shape[axis]) for axis in array.compressed_axes)
        flat = rows, int(array.size) // max(1, rows)
        scipy.sparse.csr_array((array.data, array.indices, array.indptr), flat).check_format(full_check=True)
    entries, shape = array.asformat("coo"), tuple(map(int, array.shape))
    if entries.nnz and (entries.coords.min() < 0 or (entries.coords.max(axis=1) >= shape).any()):
        raise ValueError(f"it has entries outside its shape {shape}")
    return sparse.COO(entries.coords, entries.data, shape, fill_value=entries.fill_value)
