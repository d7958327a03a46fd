"""`write_matrix`: AnnData's CSR layout in zarr, written by Dask tasks."""

import itertools
import os
import uuid
from pathlib import Path
from typing import Any

import dask
import numpy as np

from ..atomic import write_folder_atomically
from .arrays import asarray, joined_row, repeats_in
from .ids import checked
from .pieces import LONGEST_AXIS
from .sources import ZARR_MARKERS
from .stored import NOTES, VERSION
from .triplets import Triplets

STEP = 2**18  # entries in one of zarr's files. A Dask chunk reads at most two such that it does not need whole.
_STEPS_IN_TASK = 8


def write_matrix(
    X: Any, path: str | os.PathLike[str], *, row_ids: Any = None, col_ids: Any = None, overwrite: bool = False
) -> None:
    """Stores a matrix as a zarr folder that `read_matrix` opens lazily, and that anndata reads too.

    `X` is anything that `asarray` takes, or `read_triplets`' result, whose ids are then kept. It is computed
    once, a row of chunks at a time. The folder appears whole or not at all. On a cluster, the workers
    have to share the client's file system.
    """
    import zarr

    if "://" in os.fspath(path):
        raise ValueError(f"{path}: only a folder on a file system can be written atomically. Write one, and copy it.")
    if isinstance(X, Triplets):
        X, row_ids, col_ids = (
            X.matrix,
            *(carried if given is None else given for carried, given in ((X.row_ids, row_ids), (X.col_ids, col_ids))),
        )
    X = asarray(X)
    X = X.compute_chunk_sizes() if np.isnan(X.shape).any() else X
    if X.ndim != 2 or X.dtype.kind not in "biuf" or max(X.shape) > LONGEST_AXIS:
        raise ValueError(
            f"write_matrix needs a real matrix of at most {LONGEST_AXIS:,} a side, not {X.dtype} {X.shape}"
        )
    ids = [
        None if labels is None else checked(labels, noun)[0]
        for labels, noun in ((row_ids, "row_ids"), (col_ids, "col_ids"))
    ]
    if any(labels is not None and len(labels) != n for labels, n in zip(ids, X.shape, strict=True)):
        raise ValueError(f"row_ids and col_ids must have one id for each row and column of the shape {X.shape}")
    dtype = np.dtype(np.float32) if X.dtype == np.float16 else X.dtype  # which SciPy lacks
    with write_folder_atomically(path, overwrite, ZARR_MARKERS) as (draft, scratch):
        # Where a chunk's entries go depends on the counts of all before it, so they wait on disk for those.
        rows = enumerate(zip(X.chunks[0], X.to_delayed(), strict=True))
        counts = dask.compute(
            *(dask.delayed(_stage)(scratch, n, (height, X.shape[1]), dtype, *chunks) for n, (height, chunks) in rows)
        )
        ends = np.cumsum([0, *counts])
        total, root = int(ends[-1]), zarr.open_group(draft, mode="w", zarr_format=2)
        group = _group(root, "X", "csr_matrix", "0.1.0", shape=list(map(int, X.shape)))
        for name, kind, fill in (("data", dtype, 0), ("indices", np.int32, -1)):
            group.create_array(name, shape=(total,), chunks=(min(STEP, total or 1),), dtype=kind, fill_value=fill)
        edges = [*range(0, total, STEP * _STEPS_IN_TASK), total]
        dask.compute(*(dask.delayed(_store)(draft, scratch, ends, *span) for span in itertools.pairwise(edges)))
        staged = [np.load(scratch / f"indptr-{n}.npy")[1:].astype(np.int64) + ends[n] for n in range(len(counts))]
        pointers = np.concatenate([[0], *staged]).astype(np.int32 if total < 2**31 else np.int64)
        group.create_array("indptr", data=pointers, chunks=(min(STEP, len(pointers)),), fill_value=-1)
        for axis, labels, n in zip(("obs", "var"), ids, X.shape, strict=True):
            frame = _group(root, axis, "dataframe", "0.2.0", **{"_index": "_index", "column-order": []})
            index = frame.create_array("_index", shape=(n,), chunks=(min(STEP, n or 1),), dtype=str)
            index[:] = (np.arange(n) if labels is None else labels).astype("T")
            index.attrs.update({"encoding-type": "string-array", "encoding-version": "0.2.0"})
        notes = {
            "version": VERSION,
            "token": uuid.uuid4().hex,
            "dtype": dtype.name,
            "rows": list(map(int, X.chunks[0])),
            "columns": int(X.shape[1]),
            "entries": list(counts),
            "summed": repeats_in(X, "sum"),
            "ids": [None if labels is None else "integer" if labels.dtype.kind == "i" else "text" for labels in ids],
        }
        root.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0", NOTES: notes})


def _group(root: Any, name: str, kind: str, version: str, **attributes: Any) -> Any:
    return root.create_group(name, attributes={"encoding-type": kind, "encoding-version": version, **attributes})


def _stage(scratch: Path, n: int, shape: tuple[int, int], dtype: np.dtype, *chunks: Any) -> int:
    if not scratch.is_dir():
        raise OSError(f"A worker cannot see {scratch.parent}. write_matrix needs a file system that all share.")
    rows = joined_row([chunk.astype(dtype) if chunk.dtype == np.float16 else chunk for chunk in chunks])
    if rows.shape != shape or not np.can_cast(rows.dtype, dtype, "same_kind"):
        raise ValueError(f"A row of chunks is {rows.dtype} {rows.shape}, but its Dask array declares {dtype} {shape}")
    for name in ("data", "indices", "indptr"):
        draft = scratch / f"{uuid.uuid4().hex}.npy"  # a task may run twice
        np.save(draft, getattr(rows, name))
        draft.replace(scratch / f"{name}-{n}.npy")
    return int(rows.nnz)


def _store(draft: Path, scratch: Path, ends: np.ndarray, low: int, high: int) -> None:
    """Writes the entries from `low` to `high`. No two tasks write to the same one of zarr's files."""
    import zarr

    staged = range(ends.searchsorted(low, "right") - 1, ends.searchsorted(high))
    for name in ("data", "indices"):
        parts = [np.load(scratch / f"{name}-{n}.npy", "r")[max(0, low - ends[n]) : high - ends[n]] for n in staged]
        array = zarr.open_array(draft / "X" / name, mode="r+", zarr_format=2)
        # Files of zeros are written too, so that a lost one can be told.
        zarr.Array(zarr.AsyncArray(array.metadata, array.store_path, {"write_empty_chunks": True}))[low:high] = (
            np.concatenate(parts)
        )
