"""A matrix to factor or to predict, with what its file calls the rows and columns."""

import json
from typing import Any

import dask
from dask.array.core import Array

from ..io.pieces import repeats_in

_TREATED = {"sum": "added up", "mean": "averaged", "last": "the last is kept"}


def summary(X: Array) -> str:
    entries = sum(dask.compute(*map(dask.delayed(_entries), X.to_delayed(optimize_graph=False).ravel())))
    repeats = [f"{n:,} more repeated a cell ({text})" for own, text in _TREATED.items() if (n := repeats_in(X, own))]
    repeated = repeats[0] if repeats else "no cell is repeated"
    return f"{' x '.join(f'{n:,}' for n in X.shape)}, {entries:,} entries, {repeated}."


def _entries(chunk: Any) -> int:
    return int(getattr(chunk, "nnz", chunk.size))


def remember(model: Any, notes: dict[str, Any]) -> None:
    """Keeps with a model what it does not know of its table: the columns' roles, and their number."""
    if notes:
        model.table_ = json.dumps(notes)


def remembered(model: Any) -> dict[str, Any]:
    """Nothing after a new fit in Python, which forgets the file's format."""
    return json.loads(getattr(model, "table_", "{}")) if model.get_source().file_format else {}
