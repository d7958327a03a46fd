"""The `.npz` files of SciPy and of pydata/sparse. Neither loads a pickle."""

import itertools
import math
import zipfile
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import sparse
from dask.array.core import Array

from .arrays import asarray
from .pieces import LONGEST_AXIS, Parsed, Piece, Shift

_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_npz(paths: Sequence[Path], chunks: Any) -> Array:
    """Several files are stacked by rows."""
    parts = list(map(_load, paths))
    plain = all(part.ndim == 2 and getattr(part, "fill_value", 0) == 0 for part in parts)
    if len(parts) == 1 and (not plain or parts[0].format == "csr"):
        return asarray(parts[0], chunks)
    if not plain or len({part.shape[1] for part in parts}) > 1:
        raise ValueError(f"{paths[0].parent}: its parts must be matrices filled with 0, and have equally many columns")
    *starts, rows = 0, *itertools.accumulate(part.shape[0] for part in parts)
    if rows > LONGEST_AXIS:
        raise ValueError(f"{paths[0].parent}: its parts have {rows:,} rows, and the limit is {LONGEST_AXIS:,}")
    parsed = Parsed([partial(_piece, part) for part in parts], nbytes=0)
    return parsed.assemble((rows, parts[0].shape[1]), chunks, list(map(Shift, starts)))


def _piece(matrix: Any) -> Piece:
    entries = matrix.asformat("coo")
    rows, cols = (positions.astype(np.int32, copy=False) for positions in entries.coords)
    return Piece(rows, cols, entries.data, None)


def _load(path: Path) -> Any:
    try:
        with np.load(path, allow_pickle=False) as stored:
            if "shape" not in stored or "data" not in stored:
                raise ValueError(f"it holds the arrays {stored.files}")
            by_scipy, shape = "fill_value" not in stored, stored["shape"]
        if shape.max() > LONGEST_AXIS:
            raise ValueError(f"its shape {shape.tolist()} is too large: the limit is {LONGEST_AXIS:,} along each axis")
        matrix = scipy.sparse.load_npz(path) if by_scipy else _checked(sparse.load_npz(path))
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        if matrix.dtype.kind not in "biuf":
            raise ValueError(f"its values are {matrix.dtype}, and not real numbers")
        return matrix
    except _DAMAGE as error:
        raise ValueError(f"{path} is not a sparse matrix as SciPy or sparse saves one: {error}") from None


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
