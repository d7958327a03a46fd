"""A matrix to factor or to predict, with what its file calls the rows and columns."""

import argparse
import json
from typing import Any

import dask
import numpy as np
from dask.array.core import Array

from ..io.arrays import repeats_in
from ..io.files import find_parts, open_tables
from ..io.formats import TABLES
from ..io.observations import is_surely_dense
from ..io.sources import File
from ..io.svmlight import read_svmlight_files
from .options import reading

_TREATED = {"sum": "added up", "mean": "averaged", "last": "the last is kept"}


def is_dense_table(options: argparse.Namespace) -> bool:
    """Whether the file is a table that cannot be triplets."""
    files, kind = find_parts(options.file, how := reading(options))
    if kind not in TABLES or options.format or options.duplicates:
        return False
    if options.columns:
        return len(options.columns) > 3
    return is_surely_dense(open_tables(options.file, files[:1], kind, how, gaps=True)[0])


def read_labelled(
    files: list[File], width: int | None, fitted: bool | None, options: argparse.Namespace
) -> tuple[Array, np.ndarray, bool]:
    """X, y and the base of svmlight files. The flag says where indices start, or else the file, or else the fit."""
    zero_based = fitted if options.zero_based is None else options.zero_based
    base = "auto" if zero_based is None else zero_based
    return read_svmlight_files(files, width, "auto", base, options.duplicates, options.zero_based is None)


def count_entries(X: Array) -> int:
    return sum(dask.compute(*map(dask.delayed(_entries), X.to_delayed(optimize_graph=False).ravel())))


def summary(X: Array) -> str:
    repeats = [
        f"{n:,} more repeated a cell ({text})"
        for treatment, text in _TREATED.items()
        if (n := repeats_in(X, treatment))
    ]
    repeated = repeats[0] if repeats else "no cell is repeated"
    return f"{' x '.join(f'{n:,}' for n in X.shape)}, {count_entries(X):,} entries, {repeated}."


def _entries(chunk: Any) -> int:
    return int(getattr(chunk, "nnz", chunk.size))


def remember(model: Any, notes: dict[str, Any]) -> None:
    """Keeps with a model what it does not know of its table: the columns' roles, and their number."""
    if notes:
        model.table_ = json.dumps(notes)


def remembered(model: Any) -> dict[str, Any]:
    """What the model remembers of its training table. That is nothing after a new fit in Python, which forgets the
    file's format."""
    return json.loads(getattr(model, "table_", "{}")) if model.get_source().file_format else {}
