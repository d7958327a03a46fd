"""What delimited text, Parquet and data frames have in common: columns that are read in batches."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
import pyarrow as pa
from pyarrow import compute

from .sources import File

Kinds = dict[int, type]  # for each column that is wanted, by position: str for ids, float for numbers
SAMPLE_ROWS = 200
MOST_COLUMNS = 2**16  # of a file
MISSING_NUMBERS = frozenset(["", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "?"])
_SAMPLE_CELLS = 200_000
_SAMPLE_CHARACTERS = 200  # of a cell
_FRAME_ROWS = 2**20  # in a part of a data frame
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Batch(NamedTuple):
    """Some rows. Numbers are Arrow's float64, and ids may be of any type. Only a table with *gaps* has nulls."""

    columns: dict[int, Any]
    where: Callable[[int], str]  # the file and the line of a row, for errors
    empty: np.ndarray | None = None  # with gaps: which lines of text have nothing in any column, wanted or not
    doubts: tuple[tuple[int, str], ...] = ()  # a column with an id that could mean a missing one, and the error for it


class NumberError(ValueError):
    """Raised when a column of numbers has a cell that is no finite number."""

    def __init__(self, message: str, column: int = -1) -> None:
        super().__init__(message)
        self.column = column  # its position


class Table(NamedTuple):
    """One file or data frame. A *part* of it is a function that gives batches, or a `Delayed` list of them."""

    name: str
    how: str  # it was read, for the user
    names: list[str] | None
    width: int
    sample: list[list[str]]  # its first rows, as text
    parts: Callable[[Kinds], list[Any]]
    indexed: tuple[int, ...] = ()  # the columns that are a data frame's index
    partition: tuple[int, ...] = ()  # and those that come from the names of folders
    texts: tuple[int, ...] = ()  # and those that a data frame or Parquet holds as text


def applied(function: Callable[[Iterable[Batch]], Any], part: Any) -> Any:
    """A part that gives the function's result in place of its batches."""
    return dask.delayed(function)(part) if dask.is_dask_collection(part) else lambda: function(part())


def is_frame(source: Any) -> bool:
    return hasattr(type(source), "columns") or hasattr(source, "collect_schema")


def check_width(name: str, width: int) -> None:
    if width > MOST_COLUMNS:
        raise ValueError(
            f"{name} has more than the limit of {MOST_COLUMNS:,} columns. Save so wide a matrix as triplets, as "
            "Matrix Market or as a sparse .npz, or with its target as svmlight."
        )


def _sample_size(width: int) -> int:
    return min(SAMPLE_ROWS, max(3, _SAMPLE_CELLS // max(1, width)))


def as_sample(rows: list[Any]) -> list[list[str]]:
    """The first rows as text, with few enough and short enough cells that any pattern is matched quickly."""
    kept = rows[: _sample_size(len(rows[0]))] if rows else []
    return [[str(cell)[:_SAMPLE_CHARACTERS] for cell in row] for row in kept]


def frame_table(frame: Any, gaps: bool = False) -> Table:
    """The table for a data frame of pandas, Polars, Arrow or Dask. None of them is imported for this."""
    frame = frame.collect() if hasattr(type(frame), "collect_schema") and hasattr(type(frame), "collect") else frame
    indexed: tuple[int, ...] = ()
    if isinstance(frame, pa.Table | pa.RecordBatch):
        for name, steps in _noted_index(frame.schema).items():
            if len(steps) == len(frame):
                frame = frame.append_column(name, _steps(steps))
        indexed = _index_positions(frame.schema, frame.column_names)
    lazy = dask.is_dask_collection(frame)
    top = _first_rows(frame) if lazy else frame.head(SAMPLE_ROWS) if _is_pandas(frame) else frame[:SAMPLE_ROWS]
    names = list(map(str, top.column_names if isinstance(top, pa.Table | pa.RecordBatch) else top.columns))
    numbered = not _is_pandas(top) or (top.index.name is None and top.index.dtype.kind in "iu")
    index = [] if numbered else [str(name or "") for name in top.index.names]
    width = len(names) + len(index)
    sample = [list(_series(top, n)) if _is_pandas(top) else column_of(top, n).to_pylist() for n in range(width)]

    def parts(kinds: Kinds) -> list[Any]:
        read = partial(_frame_batches, names=names + index, kinds=kinds, gaps=gaps)
        if lazy:
            return [dask.delayed(read)(part, f"partition {n}, ", 0) for n, part in enumerate(frame.to_delayed())]
        rows = frame.iloc if _is_pandas(frame) else frame
        return [partial(read, rows[n : n + _FRAME_ROWS], "", n) for n in range(0, len(frame), _FRAME_ROWS)]

    positions = indexed or tuple(range(len(names), len(sample)))
    texts = tuple(n for n, column in enumerate(sample) if column and isinstance(column[0], str))
    table = Table("The data frame", "a data frame", names + index, len(sample), _as_rows(sample), parts)
    return table._replace(indexed=positions, texts=texts)


def _first_rows(frame: Any) -> Any:
    """The first rows of the first partition that has any. Dask's own `head` warns of a short one."""
    for partition in frame.to_delayed():
        if len(top := partition.head(SAMPLE_ROWS).compute()):
            break
    return top


def _is_pandas(frame: Any) -> bool:
    return "pandas" in sys.modules and isinstance(frame, sys.modules["pandas"].DataFrame)


def _series(frame: Any, n: int) -> Any:
    return frame.iloc[:, n] if n < frame.shape[1] else frame.index.get_level_values(n - frame.shape[1])


def column_of(frame: Any, n: int) -> Any:
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return frame.column(n)
    return pa.array(_series(frame, n), from_pandas=True) if _is_pandas(frame) else frame.to_series(n).to_arrow()


def _as_rows(columns: list[list[Any]]) -> list[list[str]]:
    return as_sample(list(zip(*columns, strict=True)))


def _frame_batches(frame: Any, where: str, first: int, names: list[str], kinds: Kinds, gaps: bool) -> list[Batch]:
    with _reading("The data frame", [names[n] for n in kinds]):
        columns = {n: column_of(frame, n) for n in kinds}
        return [_checked(columns, names, kinds, f"The data frame, {where}", first, gaps)]


def _noted_index(schema: Any) -> dict[str, range]:
    """The named index that pandas stores as a note, and not as a column, because it counts in even steps."""
    notes = [note for note in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(note, dict)]
    return {
        str(note["name"]): range(note["start"], note["stop"], note["step"])
        for note in notes
        if note.get("kind") == "range" and note.get("name") is not None and str(note["name"]) not in schema.names
    }


def _index_positions(schema: Any, names: list[str]) -> tuple[int, ...]:
    listed = (schema.pandas_metadata or {}).get("index_columns", ())
    levels = [level if isinstance(level, str) else str(level.get("name")) for level in listed]
    return tuple(names.index(level) for level in levels if level in names)


def _steps(steps: range) -> Any:
    return pa.array(np.arange(steps.start, steps.stop, steps.step))


def _is_text(kind: Any) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
    )


def parquet_table(file: File, gaps: bool = False) -> Table:
    from pyarrow import parquet

    with _reading(file.name, None), file.open() as stream:
        stored = parquet.ParquetFile(stream)
        check_width(file.name, stored.metadata.num_columns)
        schema = stored.schema_arrow
        counts = [stored.metadata.row_group(n).num_rows for n in range(stored.num_row_groups)]
        top = next(stored.iter_batches(_sample_size(len(schema)), use_threads=False), None) if sum(counts) else None
    noted, firsts = _noted_index(schema), np.cumsum([0, *counts]).tolist()
    names = [*schema.names, *noted]

    def parts(kinds: Kinds) -> list[Any]:
        wanted = {names[n]: noted[names[n]] for n in kinds if names[n] in noted}
        for name, steps in wanted.items():
            if len(steps) != firsts[-1]:  # the note is of a frame that was cut into parts
                raise ValueError(f"{file} has lost its index {name!r}. Save the data frame after `reset_index()`.")
        return [
            partial(_row_group, file, n, firsts[n], names, kinds, wanted, gaps) for n, size in enumerate(counts) if size
        ]

    sample = []
    if top:
        index = [[*steps[: len(top)], *[None] * len(top)][: len(top)] for steps in noted.values()]
        sample = _as_rows([*(column.to_pylist() for column in top.columns), *index])
    texts = tuple(n for n, kind in enumerate(schema.types) if _is_text(kind))
    table = Table(file.name, "Parquet", names, len(names), sample, parts, _index_positions(schema, names), texts=texts)
    return with_partition(table, file, gaps)


def _row_group(
    file: File, group: int, first: int, names: list[str], kinds: Kinds, noted: dict[str, range], gaps: bool
) -> list[Batch]:
    from pyarrow import parquet

    wanted = [names[n] for n in kinds if names[n] not in noted]
    with _reading(file.name, wanted), file.open() as stream:
        table = parquet.ParquetFile(stream).read_row_group(group, wanted, use_threads=False)
        rows = slice(first, first + table.num_rows)
        columns = {n: _steps(noted[names[n]][rows]) if names[n] in noted else table[names[n]] for n in kinds}
        return [_checked(columns, names, kinds, f"{file}, ", first, gaps)]


@contextmanager
def _reading(name: str, columns: list[str] | None) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except (pa.ArrowException, OSError, OverflowError) as error:
        cause = f": cannot read the `columns` {columns}" if columns else " is damaged or cut short"
        raise ValueError(f"{name}{cause}: {error}") from None


def _row_place(source: str, first: int, row: int) -> str:
    return f"{source}row {first + row + 1}"


def _checked(columns: dict[int, Any], names: list[str], kinds: Kinds, source: str, first: int, gaps: bool) -> Batch:
    where = partial(_row_place, source, first)
    for n, column in columns.items():
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
            raise ValueError(
                f"{source}column {names[n]!r} holds {column.type}. Give one number or text in each row, or other "
                "`columns`."
            )
        column = column.cast("float64", safe=False) if kinds[n] is float else column
        if column.null_count or (pa.types.is_floating(column.type) and np.isnan(np.from_dlpack(column)).any()):
            missing = column.is_null(nan_is_null=True)
            if not gaps:
                raise ValueError(f"{where(missing.index(True).as_py())}: {names[n]!r} has no value")
            column = compute.if_else(missing, None, column) if pa.types.is_floating(column.type) else column
        if gaps and kinds[n] is float and (row := compute.is_inf(column).index(True).as_py()) >= 0:
            raise NumberError(
                f"{where(row)}: the column {names[n]!r} has {column[row]}, which is not a finite number.", n
            )
        columns[n] = column
    return Batch(columns, where)


def with_partition(table: Table, file: File, gaps: bool = False) -> Table:
    """Adds the columns that Hive keeps in the names of folders."""
    constants = {key: value for key, value in file.partition if key not in (table.names or ())}
    if not constants:
        return table
    width, values = table.width, list(constants.values())

    def parts(kinds: Kinds) -> list[Any]:
        added = {n: (values[n - width], kind) for n, kind in kinds.items() if n >= width}
        stored = table.parts({n: kind for n, kind in kinds.items() if n < width} or {0: str})
        return [partial(_with_constants, part, added, file.name, gaps) for part in stored]

    return table._replace(
        names=[*(table.names or (f"column {n}" for n in range(width))), *constants],
        width=width + len(values),
        sample=[[*row[:width], *values] for row in table.sample],
        parts=parts,
        partition=tuple(range(width, width + len(values))),
    )


def _with_constants(part: Any, added: dict[int, tuple[str, type]], name: str, gaps: bool) -> Iterator[Batch]:
    for batch in part():
        count = len(next(iter(batch.columns.values())))
        for n, (value, kind) in added.items():
            missing = value in (_HIVE_NULL, "")
            if missing and not gaps:
                raise ValueError(f"{name} is in the partition for rows that lack a value")
            with _reading(name, [value]):
                scalar = pa.scalar(None if missing else value, pa.string())
                batch.columns[n] = pa.repeat(scalar.cast("float64" if kind is float else "string"), count)
        yield batch
