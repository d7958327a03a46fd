"""Predictions and recommendations of the models that factor a matrix, under the ids of the user's files."""

import argparse
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..io.arrays import as_rows
from ..io.columns import choose, id_names, is_row_name
from ..io.files import find_parts, load
from ..io.formats import TABLES
from ..io.ids import as_numpy
from ..io.matrix_market import parse, read_header
from ..io.observations import read_columns
from ..io.tables import Table
from ..io.text import Span
from ..io.triplets import with_shared_header
from .observations import LEAVE_EMPTY, tables_of
from .options import columns, reading

# What a format does not even number.
_WITHOUT_IDS = {"npz": ("rows", "columns"), "zarr without ids": ("rows", "columns"), "svmlight": ("rows",)}
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,17})(\.0)?")  # the second is how a data frame saves one


class RequestedAxis(NamedTuple):
    """The row or the column of each cell that is asked for."""

    ids: np.ndarray
    places: np.ndarray  # among the ids. -1 where the line has none.


class RequestedCells(NamedTuple):
    rows: RequestedAxis
    cols: RequestedAxis
    has_ids: bool  # or else the file only numbers its rows and columns


def _read_cells(options: argparse.Namespace, fitted: Sequence[Any] | None) -> RequestedCells:
    """The cells in the order of the file's lines. `fitted` are the columns from which the fit had its ids."""
    how = reading(options)._replace(duplicates=None)
    files, kind = find_parts(options.file, how)
    if kind in TABLES:
        return _pairs(options, tables_of(options.file, how, blanks=True)[0], how.columns or fitted)
    loaded = load(options.file, "auto", how)
    if kind == "Matrix Market" and not read_header(files[0]).dense:
        # The mirror images of a symmetric file's entries come after those that it lists.
        pieces = [parse(Span(file, header.body), header) for file in files for header in [read_header(file)]]
        rows = np.concatenate([piece.rows[: piece.facts] for piece in pieces])
        cols = np.concatenate([piece.cols[: piece.facts] for piece in pieces])
    else:
        rows, cols = as_rows(loaded.matrix).tocoo().coords
    _, row_ids, col_ids = loaded.triplets()
    return RequestedCells(RequestedAxis(row_ids, rows), RequestedAxis(col_ids, cols), loaded.ids() is not None)


def _pairs(options: argparse.Namespace, tables: list[Table], wanted: Sequence[Any] | None) -> RequestedCells:
    parts = []
    for table in with_shared_header(tables):
        names = [table.names[n] if table.names and table.names[n] else n for n in _id_columns(table, wanted)]
        read = read_columns([table], dict.fromkeys(names, str))
        is_empty = read.missing(names[0]) & read.missing(names[1])  # a spreadsheet's empty row, which a fit skips
        if not (options.skip_incomplete or is_empty.all()):
            read.take(~is_empty).complete(LEAVE_EMPTY)
        parts.append(list(read.columns.values()))
    encoded = (pa.concat_arrays(texts).dictionary_encode() for texts in zip(*parts, strict=True))
    rows, cols = (RequestedAxis(as_numpy(ids.dictionary), ids.indices.fill_null(-1).to_numpy()) for ids in encoded)
    return RequestedCells(rows, cols, has_ids=True)


def _id_columns(table: Table, wanted: Sequence[Any] | None) -> Sequence[int]:
    """Where the names tell the two ids, it does not matter what further columns hold."""
    if wanted is not None:
        return choose(table, list(wanted)[:2])
    names = table.names or []
    rows = [n for n, name in enumerate(names) if is_row_name(name)]
    cols = [n for n, name in enumerate(names) for row in rows if id_names([names[row], name])]
    if len(rows) == len(cols) == 1:
        return rows + cols
    return choose(table, None)[:2]


def _positions(known: np.ndarray, wanted: Iterable[Any]) -> np.ndarray:
    """The position of each id, or -1 for an id that is not known."""
    position = {str(name): n for n, name in enumerate(known.tolist())}
    spelled = _as_integer if known.dtype.kind in "iu" else str
    return np.array([position.get(str(spelled(name)), -1) for name in wanted], int)


def _as_integer(name: Any) -> Any:
    return int(match[1]) if (match := _INTEGER.fullmatch(str(name))) else name


def _checked_positions(known: np.ndarray, wanted: np.ndarray, noun: str) -> np.ndarray:
    """The positions of the ids, with a word on those that have none."""
    positions = _positions(known, wanted)
    if len(unknown := wanted[positions < 0]):
        message = (
            f"The model does not know {len(unknown):,} of the {len(wanted):,} {noun} ids, such as {str(unknown[0])!r}"
        )
        if len(unknown) == len(wanted):
            raise ValueError(message)
        warnings.warn(f"{message}. They are predicted as {noun}s without observations.", stacklevel=1)
    return positions


def _as_known(known: np.ndarray, axis: RequestedAxis) -> np.ndarray:
    """Each line's id, as an integer if the model's are integers, and None where the line has none."""
    spelled = _as_integer if known.dtype.kind in "iu" else str
    return np.array([*map(spelled, axis.ids.tolist()), None], object)[axis.places]


def with_gaps(values: np.ndarray, usable: np.ndarray) -> list[Any]:
    """The values of the usable lines, and None for the others."""
    filled = np.full(len(usable), None, object)
    filled[usable] = values
    return filled.tolist()


def _ids(model: Any, named: Sequence[str], as_positions: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ids of the rows and of the columns. Where the model has none, positions stand in. The user has `named` some
    rows or columns, and may have meant ids that the model was never told."""
    source, ids, unnamed = model.get_source(), [], []
    axes = {"rows": (source.row_ids, model.row_factors_), "columns": (source.col_ids, model.col_factors_)}
    advice = "To use ids, run `spores-dask fit` on a table, or save the model from Python after its set_source."
    for noun, (known, factors) in axes.items():
        if known is None and noun in named and not as_positions:
            raise ValueError(
                f"The model has no ids for its {noun}. If you mean positions from 0, give --positions. {advice}"
            )
        ids.append(np.arange(len(factors)) if known is None else known)
        if known is None or noun in _WITHOUT_IDS.get(source.file_format, ()):
            unnamed.append(noun)
    if unnamed and not as_positions:
        message = f"The model has no ids for its {' and '.join(unnamed)}, so they are positions from 0. {advice}"
        warnings.warn(message, stacklevel=1)
    return ids[0], ids[1]


def predicted_cells(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    """The lines of ALS and PNMF."""
    fitted = model.get_source().id_columns
    rows, cols, has_ids = _read_cells(options, None if fitted is None else columns(fitted.tolist()))
    row_ids, col_ids = _ids(model, ("rows", "columns") * has_ids, options.positions)
    if has_ids:
        row_at, col_at = _checked_positions(row_ids, rows.ids, "row"), _checked_positions(col_ids, cols.ids, "column")
    elif (shape := (len(rows.ids), len(cols.ids))) != (len(row_ids), len(col_ids)):
        raise ValueError(f"{options.file} has shape {shape}, but the model was fitted to {len(row_ids), len(col_ids)}")
    else:
        if not (np.array_equal(rows.ids, row_ids) and np.array_equal(cols.ids, col_ids)):
            warnings.warn(
                f"{options.file} does not number its rows and columns as the model does. They are matched by position, "
                "and the output names them as the model does.",
                stacklevel=1,
            )
        row_at, col_at = map(np.arange, shape)
        rows, cols = rows._replace(ids=row_ids), cols._replace(ids=col_ids)
    usable = (rows.places >= 0) & (cols.places >= 0)
    values = model.predict_cells(row_at[rows.places[usable]], col_at[cols.places[usable]])
    yield "row", "column", "prediction"
    yield from zip(_as_known(row_ids, rows), _as_known(col_ids, cols), with_gaps(values, usable), strict=True)


def predicted_pairs(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    """The lines of a recommender."""
    rows, cols, _ = _read_cells(options, model.columns)
    users, items = _as_known(model.user_ids_, rows), _as_known(model.item_ids_, cols)
    usable = (rows.places >= 0) & (cols.places >= 0)
    values = model.predict(users[usable], items[usable])
    yield "user", "item", "prediction"
    yield from zip(users, items, with_gaps(values, usable), strict=True)


def recommendations(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    """The lists of ALS and PNMF."""
    wanted, count = options.rows, options.recommend or 10
    row_ids, col_ids = _ids(model, ["rows"] * bool(wanted), options.positions)
    rows = np.arange(len(row_ids)) if wanted is None else _positions(row_ids, wanted)
    if wanted and (rows < 0).any():
        raise ValueError(f"The model knows no row with the id {wanted[rows.argmin()]!r}")
    found = model.recommend(
        rows, count, return_scores=True, exclude_seen=None if options.seen is None else not options.seen
    )
    yield "row", "rank", "column", "score"
    for row, cols, scores in zip(row_ids[rows].tolist(), *found, strict=True):
        best = zip(col_ids[cols[cols >= 0]].tolist(), scores.tolist(), strict=False)
        yield from ((row, rank, column, score) for rank, (column, score) in enumerate(best, 1))
