"""What delimited text, Parquet and data frames have in common: columns that are read in batches."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
import pyarrow as pa

from .sources import File

Kinds = dict[int, type]  # for each column that is wanted, by position: str for ids, float for numbers
SAMPLE_ROWS = 200
_FRAME_ROWS = 2**20  # in a part of a data frame
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Batch(NamedTuple):
    """Some rows, without missing values. Numbers are Arrow's float64, and ids may be of any type."""

    columns: dict[int, Any]
    doubts: list[str]  # for the client to warn of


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
    texts: tuple[int, ...] = ()  # and those that a data frame holds as text


def applied(function: Callable[[Iterable[Batch]], Any], part: Any) -> Any:
    """A part that gives the function's result in place of its batches."""
    return dask.delayed(function)(part) if dask.is_dask_collection(part) else lambda: function(part())


def is_frame(source: Any) -> bool:
    return hasattr(type(source), "columns") or hasattr(source, "collect_schema")


def frame_table(frame: Any) -> Table:
    """Of pandas, Polars, Arrow or Dask. None of them is imported for this."""
    frame = frame.collect() if hasattr(type(frame), "collect_schema") and hasattr(type(frame), "collect") else frame
    lazy = dask.is_dask_collection(frame)
    top = _first_rows(frame) if lazy else frame.head(SAMPLE_ROWS) if _is_pandas(frame) else frame[:SAMPLE_ROWS]
    names = list(map(str, top.column_names if isinstance(top, pa.Table | pa.RecordBatch) else top.columns))
    numbered = not _is_pandas(top) or (top.index.name is None and top.index.dtype.kind in "iu")
    index = [] if numbered else [str(name or "") for name in top.index.names]
    width = len(names) + len(index)
    sample = [list(_series(top, n)) if _is_pandas(top) else column_of(top, n).to_pylist() for n in range(width)]

    def parts(kinds: Kinds) -> list[Any]:
        read = partial(_frame_batches, names=names + index, kinds=kinds)
        if lazy:
            return [dask.delayed(read)(own, f"partition {n}, ", 0) for n, own in enumerate(frame.to_delayed())]
        rows = frame.iloc if _is_pandas(frame) else frame
        return [partial(read, rows[n : n + _FRAME_ROWS], "", n) for n in range(0, len(frame), _FRAME_ROWS)]

    positions = tuple(range(len(names), len(sample)))
    texts = tuple(n for n, own in enumerate(sample) if own and isinstance(own[0], str))
    table = Table("The data frame", "a data frame", names + index, len(sample), _as_rows(sample), parts)
    return table._replace(indexed=positions, texts=texts)


def _first_rows(frame: Any) -> Any:
    """Of the first partition that has any. Dask's own `head` warns of a short one."""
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
    return [list(map(str, row)) for row in zip(*columns, strict=True)]


def _frame_batches(frame: Any, where: str, first: int, names: list[str], kinds: Kinds) -> list[Batch]:
    with _reading("The data frame", [names[n] for n in kinds]):
        return [_checked({n: column_of(frame, n) for n in kinds}, names, kinds, f"The data frame, {where}", first)]


def parquet_table(file: File) -> Table:
    from pyarrow import parquet

    with _reading(file.name, None), file.open() as stream:
        stored = parquet.ParquetFile(stream)
        schema, counts = (
            stored.schema_arrow,
            [stored.metadata.row_group(n).num_rows for n in range(stored.num_row_groups)],
        )
        top = next(stored.iter_batches(SAMPLE_ROWS, use_threads=False), None) if sum(counts) else None
    names, listed = schema.names, (schema.pandas_metadata or {}).get("index_columns", ())
    firsts = np.cumsum([0, *counts]).tolist()

    def parts(kinds: Kinds) -> list[Any]:
        return [partial(_row_group, file, n, firsts[n], names, kinds) for n, count in enumerate(counts) if count]

    sample = _as_rows([own.to_pylist() for own in top.columns]) if top else []
    index = tuple(names.index(own) for own in listed if own in names)
    return with_partition(Table(file.name, "Parquet", names, len(names), sample, parts, index), file)


def _row_group(file: File, group: int, first: int, names: list[str], kinds: Kinds) -> list[Batch]:
    from pyarrow import parquet

    wanted = [names[n] for n in kinds]
    with _reading(file.name, wanted), file.open() as stream:
        table = parquet.ParquetFile(stream).read_row_group(group, wanted, use_threads=False)
        return [_checked({n: table[names[n]] for n in kinds}, names, kinds, f"{file}, ", first)]


@contextmanager
def _reading(name: str, columns: list[str] | None) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except (pa.ArrowException, OSError, OverflowError) as error:
        cause = f": cannot read the `columns` {columns}" if columns else " is damaged or cut short"
        raise ValueError(f"{name}{cause}: {error}") from None


def _checked(columns: dict[int, Any], names: list[str], kinds: Kinds, where: str, first: int) -> Batch:
    for n, own in columns.items():
        if isinstance(own, pa.ChunkedArray):
            own = own.chunk(0) if own.num_chunks == 1 else own.combine_chunks()
        if pa.types.is_nested(own.type) or isinstance(own.type, pa.BaseExtensionType):
            raise ValueError(
                f"{where}column {names[n]!r} holds {own.type}. Give one number or text in each row, or other `columns`."
            )
        columns[n] = own = own.cast("float64", safe=False) if kinds[n] is float else own
        if own.null_count or (pa.types.is_floating(own.type) and np.isnan(np.from_dlpack(own)).any()):
            raise ValueError(
                f"{where}row {first + own.is_null(nan_is_null=True).index(True).as_py() + 1}: {names[n]!r} has no value"
            )
    return Batch(columns, [])


def with_partition(table: Table, file: File) -> Table:
    """Adds the columns that Hive keeps in the names of folders."""
    constants = {key: value for key, value in file.partition if key not in (table.names or ())}
    if not constants:
        return table
    width, values = table.width, list(constants.values())

    def parts(kinds: Kinds) -> list[Any]:
        added = {n: (values[n - width], kind) for n, kind in kinds.items() if n >= width}
        stored = table.parts({n: kind for n, kind in kinds.items() if n < width} or {0: str})
        return [partial(_with_constants, part, added, file.name) for part in stored]

    return table._replace(
        names=[*(table.names or (f"column {n}" for n in range(width))), *constants],
        width=width + len(values),
        sample=[[*row[:width], *values] for row in table.sample],
        parts=parts,
        partition=tuple(range(width, width + len(values))),
    )


def _with_constants(part: Any, added: dict[int, tuple[str, type]], name: str) -> Iterator[Batch]:
    for batch in part():
        count = len(next(iter(batch.columns.values())))
        for n, (value, kind) in added.items():
            if value in (_HIVE_NULL, ""):
                raise ValueError(f"{name} is in the partition for rows that lack a value")
            with _reading(name, [value]):
                batch.columns[n] = pa.repeat(pa.scalar(value).cast("float64" if kind is float else "string"), count)
        yield batch
