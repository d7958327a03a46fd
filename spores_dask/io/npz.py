"""The `.npz` files of SciPy and of pydata/sparse. Neither loads a pickle."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import sparse
from dask.array.core import Array

from .arrays import asarray
from .pieces import LONGEST_AXIS


def read_npz(paths: Sequence[Path], chunks: Any) -> Array:
    """Several files are stacked by rows."""
    parts = list(map(_load, paths))
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"{paths[0].parent}: its parts have different numbers of columns")
    if len(parts) > 1:
        parts = [
            scipy.sparse.vstack([p if scipy.sparse.issparse(p) else p.to_scipy_sparse() for p in parts], format="csr")
        ]
    return asarray(parts[0], chunks)


def _load(path: Path) -> Any:
    try:
        with np.load(path, allow_pickle=False) as stored:
            if "shape" not in stored or "data" not in stored:
                raise ValueError(f"it holds the arrays {stored.files}")
            by_scipy, shape = "format" in stored, stored["shape"]
        if shape.max() > LONGEST_AXIS:
            raise ValueError(f"its shape {shape.tolist()} is too large: the limit is {LONGEST_AXIS:,} along each axis")
        matrix = scipy.sparse.load_npz(path) if by_scipy else sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        if matrix.dtype.kind not in "biuf":
            raise ValueError(f"its values are {matrix.dtype}, and not real numbers")
        return matrix
    except (ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a sparse matrix as SciPy or sparse saves one: {error}") from None
