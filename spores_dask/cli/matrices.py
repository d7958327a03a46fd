"""A matrix to factor or to predict, with what its file calls the rows and columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.array.core import Array

from ..io.files import find_parts, read_matrix, read_triplets
from ..io.svmlight import read_svmlight_files
from .options import columns

TABLES = ("table", "Parquet")


def read_with_ids(path: str, named: Sequence[Any] | None) -> tuple[Array, np.ndarray, np.ndarray, str]:
    """The matrix, its row ids, its column ids and the file's format. Outside tables, ids are the file's own numbers."""
    paths, kind = find_parts(path)
    if kind in TABLES:
        return *read_triplets(path, columns=columns(named)), kind
    if kind == "svmlight":
        X, _, zero_based = read_svmlight_files(paths, None, "auto", "auto")
        first_row, first_col = 0, int(not zero_based)
    else:
        X = read_matrix(path)
        first_row = first_col = int(kind == "Matrix Market")
    return X, first_row + np.arange(X.shape[0]), first_col + np.arange(X.shape[1]), kind
