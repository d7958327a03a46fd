"""The public readers. A file's format is told from its content, and docs/files.md describes each."""

import codecs
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array

from ..compat.annotated import fit_for_anndata
from .columns import Columns
from .delimited import text_tables
from .dialect import Stated
from .formats import FORMATS, TABLES, identify
from .matrix_market import read_header, read_matrix_market
from .npz import read_npz
from .observations import read_dense
from .pieces import DUPLICATES
from .sources import File, find_files
from .stored import open_cell_ranger, open_stored
from .svmlight import read_svmlight_files
from .tables import Table, frame_table, is_frame, parquet_table
from .triplets import Triplets, read_tables

_NUMBERED = ("Matrix Market", "svmlight", "npz")  # formats that have positions, and no ids
_MOST_NUMBERS = 2**26  # that are listed as the ids of an axis, unless the files have more bytes
_APPLIES_TO = {
    "delimiter": ("table",),
    "header": ("table",),
    "decimal": ("table",),
    "comments": ("table",),
    "columns": TABLES,
    "row_ids": TABLES,
    "col_ids": TABLES,
    "duplicates": (*TABLES, *_NUMBERED),
}


class ReadOptions(NamedTuple):
    """The options for reading a file. `read_triplets` describes them."""

    columns: Columns = None
    format: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    duplicates: str | None = None
    row_ids: Any = None
    col_ids: Any = None
    storage_options: dict[str, Any] | None = None
    comments: bool | None = None
    keep_na: bool = False


class Loaded(NamedTuple):
    matrix: Array
    ids: Callable[[], tuple[np.ndarray, np.ndarray] | None]  # of the rows and the columns, if the format has them
    format: str
    how: str  # it was understood, for the user
    firsts: tuple[int, int] = (0, 0)  # without ids, the numbers by which the file knows its first row and column
    has_values: bool = True  # or else each line of a table counts 1
    size: int = 0  # of the files, in bytes
    is_dense: bool = False  # whether the file has a number for each cell, so that a 0 may stand for no entry

    def triplets(self) -> Triplets:
        """Where a format has no ids, with the file's own numbers."""
        if ids := self.ids():
            return Triplets(self.matrix, *ids)
        if self.format in _NUMBERED and (longest := max(self.matrix.shape)) > max(_MOST_NUMBERS, self.size):
            raise ValueError(
                f"The matrix has {longest:,} rows or columns, nearly all of them empty, and that is too many to list "
                f"as ids: the limit is {_MOST_NUMBERS:,}. Save its entries as a table of triplets."
            )
        rows, cols = (np.arange(first, first + n) for first, n in zip(self.firsts, self.matrix.shape, strict=True))
        return Triplets(self.matrix, rows, cols)


def read_matrix(
    path: Any,
    chunks: Any = "auto",
    *,
    columns: Columns = None,
    format: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    comments: bool | None = None,
    keep_na: bool = False,
    duplicates: str | None = None,
    row_ids: Any = None,
    col_ids: Any = None,
    storage_options: dict[str, Any] | None = None,
) -> Array:
    """A matrix from Matrix Market, `.npz`, triplets, svmlight's features, h5ad, zarr or a Cell Ranger folder.

    The arguments are those of `read_triplets`. The last three formats open lazily, and Cell Ranger's has a row
    for each feature. The others are read into memory, on the cluster if they are large or have parts. The result has
    `sparse.COO` chunks, or NumPy's for Matrix Market's array form. A broken file raises a ValueError that names the
    line and the cause.
    """
    options = ReadOptions(
        columns,
        format,
        delimiter,
        header,
        decimal,
        encoding,
        duplicates,
        row_ids,
        col_ids,
        storage_options,
        comments,
        keep_na,
    )
    return fit_for_anndata(load(path, chunks, options).matrix)


def read_triplets(
    path: Any,
    chunks: Any = "auto",
    columns: Columns = None,
    *,
    format: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    comments: bool | None = None,
    keep_na: bool = False,
    duplicates: str | None = None,
    row_ids: Any = None,
    col_ids: Any = None,
    storage_options: dict[str, Any] | None = None,
) -> Triplets:
    """Reads `(matrix, row_ids, col_ids)` from a table of a row id, a column id and a value, or a stored matrix with
    ids.

    A format without ids gives the numbers by which the file knows its rows and columns.
    What can be read in two ways raises a ValueError that names the argument that settles it.

    Args:
        path: A file, a folder of parts, a glob, an fsspec URL, a list of those, or a data frame of pandas,
            Polars, Dask or Arrow. Text may be compressed.
        chunks: As for `asarray`.
        columns: The two ids and, unless each line counts 1, the value: by name, or by position from 0.
        format: "csv" for any delimited text, "parquet", "mtx", "svmlight", "npz", "h5ad", "zarr", "cellranger",
            or "dense" for a table of numbers.
        delimiter: What stands between fields. A space stands for any run of spaces and tabs.
        header: Whether each file begins with the columns' names.
        decimal: The decimal mark, "." or ",". The other may then group thousands.
        encoding: Python's name for it.
        comments: Whether lines that begin with "# ", "% " or "%%" are comments, even if they have a row's fields.
            So is a line below the header that could be the sizes of the table.
        keep_na: Whether `NA` and the like are ids even without quotes, as Namibia's code is.
        duplicates: What becomes of entries of the same cell: "sum", "mean", "last" or "error". By default they are
            added up, but are an error if the header calls them ratings, stars or scores.
        row_ids: Fixes the rows and their order. Entries with other ids are left out, and a warning counts them.
        col_ids: The same for the columns.
        storage_options: For fsspec, with a URL.
    """
    options = ReadOptions(
        columns,
        format,
        delimiter,
        header,
        decimal,
        encoding,
        duplicates,
        row_ids,
        col_ids,
        storage_options,
        comments,
        keep_na,
    )
    files, kind = find_parts(path, options)
    if kind == "svmlight" and not format:
        raise ValueError(
            f"{path} looks like svmlight, and not a table of triplets. Use read_svmlight, or give `format` as "
            '"svmlight" for its features alone, or as "csv" if it is a table.'
        )
    triplets = _load(path, files, kind, chunks, options, with_ids=True).triplets()
    return triplets._replace(matrix=fit_for_anndata(triplets.matrix))


def read_svmlight(
    path: Any,
    n_features: int | None = None,
    chunks: Any = "auto",
    zero_based: bool | str = "auto",
    *,
    encoding: str | None = None,
    duplicates: str = "sum",
    storage_options: dict[str, Any] | None = None,
) -> tuple[Array, np.ndarray]:
    """Reads `(X, y)` from svmlight files. `read_triplets` describes the last arguments.

    With "auto", indices count as the file's comment says, and without such a comment from 1 unless one is 0.
    """
    options = ReadOptions(format="svmlight", encoding=encoding, duplicates=duplicates, storage_options=storage_options)
    files = find_parts(path, options)[0]
    return read_svmlight_files(files, n_features, chunks, zero_based, duplicates, follow_notes=zero_based == "auto")[:2]


def load(source: Any, chunks: Any, options: ReadOptions) -> Loaded:
    return _load(source, *find_parts(source, options), chunks, options)


def _load(
    source: Any, files: list[File], kind: str, chunks: Any, options: ReadOptions, with_ids: bool = False
) -> Loaded:
    if kind in TABLES and options.format == "dense":
        if any(value is not None for value in (options.duplicates, options.row_ids, options.col_ids)):
            raise ValueError("A dense table takes no `duplicates`, and no ids but its own")
        dense, how = read_dense(open_tables(source, files, kind, options, gaps=True), options.columns, chunks)
        return Loaded(dense.matrix, lambda: dense[1:], FORMATS["dense"], how, is_dense=True)
    if kind in TABLES:
        tables, ids = open_tables(source, files, kind, options), (options.row_ids, options.col_ids)
        triplets, how, has_values = read_tables(tables, files, chunks, options.columns, options.duplicates, ids)
        return Loaded(triplets.matrix, lambda: triplets[1:], kind, how, has_values=has_values)
    duplicates, size = options.duplicates or "sum", sum(file.size for file in files)
    if kind == "svmlight":
        X, _, zero_based = read_svmlight_files(files, None, chunks, "auto", duplicates)
        first = int(not zero_based)
        return Loaded(X, lambda: None, kind, f"svmlight, with indices from {first}", (0, first), size=size)
    if kind == "Matrix Market":
        X = read_matrix_market(files, chunks, duplicates)
        return Loaded(X, lambda: None, kind, kind, (1, 1), size=size, is_dense=read_header(files[0]).dense)
    if kind == "npz":
        return Loaded(read_npz(files, chunks, duplicates), lambda: None, kind, kind, size=size)
    X, read_ids, is_dense = (open_cell_ranger if kind == "Cell Ranger" else open_stored)(files, chunks, with_ids)
    return Loaded(X, cache(read_ids), kind, kind, is_dense=is_dense)


def open_tables(
    source: Any,
    files: list[File],
    kind: str,
    options: ReadOptions,
    gaps: bool = False,
    named: bool = False,
    blanks: bool = False,
) -> list[Table]:
    """The tables that have rows. With `gaps`, a missing cell is a null, and not an error. `Stated` has the rest."""
    if kind == "table":
        stated = Stated(
            options.delimiter, options.header, options.decimal, options.comments, options.keep_na, named, blanks
        )
        tables = list(text_tables(files, stated, gaps))
    else:
        tables = [parquet_table(file, gaps) for file in files] or [frame_table(source, gaps)]
    if not any(table.sample for table in tables):
        raise ValueError(f"{files[0] if files else 'The data frame'} has no {'rows' if gaps else 'triplets'}")
    return [table for table in tables if table.sample]


def find_parts(source: Any, options: ReadOptions = ReadOptions()) -> tuple[list[File], str]:  # noqa: B008
    """The files to read, and their format. Raises for an option that is wrong, or that would have no effect."""
    _check(options)
    if is_frame(source):
        files, kind = list[File](), "data frame"
    else:
        files = [file._replace(encoding=options.encoding) for file in find_files(source, options.storage_options)]
        files, kind = identify(files, options.format)
    for name, kinds in _APPLIES_TO.items():
        value = getattr(options, name)
        if kind not in kinds and value is not None and not (name == "duplicates" and value == "sum"):
            raise ValueError(f"`{name}` does not apply to {files[0] if files else 'this'}, which is in {kind} format")
    return files, kind


def _check(options: ReadOptions) -> None:
    if options.duplicates not in (None, *DUPLICATES):
        raise ValueError(f"duplicates must be one of {', '.join(DUPLICATES)}, not {options.duplicates!r}")
    for name in ("header", "comments"):  # to pandas, header=0 means that there is one
        if not isinstance(value := getattr(options, name), bool | None):
            raise ValueError(f"{name} must be True, False or None, not {value!r}")
    if options.decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.', ',' or None, not {options.decimal!r}")
    delimiter = options.delimiter
    if delimiter is not None and (not isinstance(delimiter, str) or not delimiter or set(delimiter) & set('"\r\n')):
        raise ValueError(f"delimiter must be some text without quotes or line breaks, not {delimiter!r}")
    try:
        "".encode(codecs.lookup(options.encoding or "utf-8").name)
    except (LookupError, TypeError):
        raise ValueError(f"encoding must be Python's name of a text encoding, not {options.encoding!r}") from None
