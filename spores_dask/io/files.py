"""The public readers. A file's format is told from its content, and docs/files.md describes each."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from dask.array.core import Array

from .dialect import Columns
from .matrix_market import BANNER, read_matrix_market
from .npz import read_npz
from .svmlight import read_svmlight_files
from .text import first_lines
from .triplets import Triplets, read_tables

PathLike = str | os.PathLike[str]
_SUFFIXES = {
    ".mtx": "Matrix Market",
    ".mm": "Matrix Market",
    ".npz": "npz",
    ".parquet": "Parquet",
    ".svm": "svmlight",
    ".libsvm": "svmlight",
    ".svmlight": "svmlight",
}
_SVMLIGHT_LINE = re.compile(r"\s*[-+.\deE]+(\s+qid:\S+)?\s+\d+:[-+.\deE]+(\s|$)", re.IGNORECASE)


def read_matrix(path: PathLike, chunks: Any = "auto") -> Array:
    """A matrix from a file or a folder of parts: Matrix Market, `.npz`, triplets, or svmlight's features.

    Text may be compressed. Entries of the same cell are added up. The result is in memory, on the
    cluster if the file is large. It has `sparse.COO` chunks, or NumPy's for Matrix Market's array form. A
    broken file raises a ValueError that names the line and the cause.
    """
    paths, kind = find_parts(path)
    if kind == "Matrix Market":
        return read_matrix_market(paths, chunks)
    if kind == "npz":
        return read_npz(paths, chunks)
    return read_svmlight(path, chunks=chunks)[0] if kind == "svmlight" else read_triplets(path, chunks).matrix


def read_triplets(path: PathLike, chunks: Any = "auto", columns: Columns = None) -> Triplets:
    """`(matrix, row_ids, col_ids)` from a CSV, TSV or Parquet table of a row id, a column id and a value.

    `columns` gives those three, or the two ids, by name or position, where the header does not tell.
    """
    paths, kind = find_parts(path)
    if kind not in ("table", "Parquet"):
        raise ValueError(f"{path} is in {kind} format, and not a table of triplets. Use read_matrix.")
    return read_tables(paths, kind == "Parquet", chunks, columns)


def read_svmlight(
    path: PathLike, n_features: int | None = None, chunks: Any = "auto", zero_based: bool | str = "auto"
) -> tuple[Array, np.ndarray]:
    """`(X, y)` from an svmlight file or a folder of parts. "auto" counts indices from 1 unless one is 0."""
    return read_svmlight_files(find_parts(path)[0], n_features, chunks, zero_based)[:2]


def find_parts(path: PathLike) -> tuple[list[Path], str]:
    """The files to read, and their format."""
    given = Path(path).expanduser()
    if not given.exists():
        raise FileNotFoundError(f"{path}: there is no such file or folder")
    if not given.is_dir():
        return [given], _format_of(given)
    paths = [part for part in given.iterdir() if part.is_file() and part.name[0] not in "._" and part.stat().st_size]
    paths.sort(key=lambda part: [int(s) if s.isdigit() else s for s in re.split(r"([0-9]+)", part.name)])
    kinds = {_format_of(part): part.name for part in paths}
    if len(kinds) != 1:
        raise ValueError(f"{path} must hold the parts of one matrix, but holds {kinds or 'no files'}")
    return paths, next(iter(kinds))


def _format_of(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return "Parquet"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith(".npy") for name in archive.namelist()):
                return "npz"
    named = next((_SUFFIXES[suffix.lower()] for suffix in path.suffixes[-2:] if suffix.lower() in _SUFFIXES), "table")
    for _, (_, line) in zip(range(50), first_lines(path), strict=False):
        if BANNER in line[:30].lower():
            return "Matrix Market"
        if _SVMLIGHT_LINE.match(line) and "," not in line.partition("#")[0]:
            return "svmlight"
    return named
