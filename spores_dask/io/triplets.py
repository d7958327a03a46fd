"""Tables of a row id, a column id and a value: delimited text, and Parquet."""

import csv
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array

from .arrow import TEXT, has_padded_number, parse_columns, single_array
from .dialect import Columns, Dialect, bad_value, choose_columns, find_dialect, is_skipped, parse_value, settled, split
from .ids import encode, number
from .pieces import Parsed, Piece, Shift, joined, shifted
from .text import Lines, Span, blocks, fault, spans

_ODD_ID = r'^\s*($|["#%])|\n'  # needs a closer look than Arrow's


class Triplets(NamedTuple):
    """`matrix[i, j]` is the value of `row_ids[i]` and `col_ids[j]`. The ids are sorted."""

    matrix: Array
    row_ids: np.ndarray
    col_ids: np.ndarray


def read_tables(paths: Sequence[Path], parquet: bool, chunks: Any, columns: Columns) -> Triplets:
    if parquet:
        parsers = [parser for path in paths for parser in _parquet_parsers(path, columns)]
    else:
        dialects = {path: own for path in paths if (own := find_dialect(path, columns))}
        parsers = [partial(_parse, span, own) for path, own in dialects.items() for span in spans(path, own.body)]
    if not parsers:
        raise ValueError(f"{paths[0]} has no triplets")
    parsed = Parsed(parsers, sum(path.stat().st_size for path in paths), _numbered)
    row_ids, col_ids = parsed.ids
    return Triplets(parsed.assemble((len(row_ids), len(col_ids)), chunks), row_ids, col_ids)


def _numbered(facts: Sequence[Any]) -> tuple[tuple[np.ndarray, np.ndarray], list[Shift]]:
    (row_ids, row_tables), (col_ids, col_tables) = (number(own) for own in zip(*facts, strict=True))
    return (row_ids, col_ids), [Shift(*tables) for tables in zip(row_tables, col_tables, strict=True)]


def _parse(span: Span, dialect: Dialect) -> Piece:
    pieces, lists = [], (list[Any](), list[Any]())
    for block in blocks(span):
        dialect = settled(dialect, block.data)
        piece = _parse_quickly(block, dialect) or _parse_lines(block, dialect)
        rows, cols = (shifted(own, sum(map(len, ids))) for own, ids in zip(piece, lists, strict=False))
        pieces.append(Piece(rows, cols, piece.values, None))
        for ids, own in zip(lists, piece.facts, strict=True):
            ids += own
    return joined(pieces or [_parse_lines(Lines(span.path, 0, b""), dialect)], lists)


def _parse_quickly(block: Lines, dialect: Dialect) -> Piece | None:
    from pyarrow import compute

    data, delimiter = block.data, dialect.delimiter
    if delimiter == "::":
        data, delimiter = data.replace(b"::", b"\x1f"), "\x1f"
    decimal = "," if dialect.decimal_comma and delimiter != "," else "."

    def parse(id_dtype: str) -> list[Any] | None:
        dtypes = dict(zip(dialect.columns, (id_dtype, id_dtype, "float64"), strict=False))
        table = parse_columns(data, [dtypes.get(n) for n in range(dialect.width)], delimiter, decimal)
        return table and [table[sorted(dtypes).index(n)] for n in dialect.columns]

    columns = parse("int32") if dialect.whole_ids and not has_padded_number(data) else None
    if columns is None:
        columns = parse(TEXT)
        if columns is None or any(compute.match_substring_regex(c.dictionary, _ODD_ID).true_count for c in columns[:2]):
            return None
    piece = _from_arrow(*columns)
    return piece if np.isfinite(piece.values).all() else None


def _from_arrow(rows: Any, cols: Any, values: Any = None) -> Piece:
    numbers = np.ones(len(rows)) if values is None else values.to_numpy(zero_copy_only=False).astype(float, copy=False)
    (rows, row_ids), (cols, col_ids) = encode(rows), encode(cols)
    return Piece(rows, cols, numbers, ([row_ids], [col_ids]))


def _parse_lines(block: Lines, dialect: Dialect) -> Piece:
    """The slow way, which allows stray spaces and empty rows, and says what is wrong."""
    import pyarrow as pa

    ids: tuple[dict[str, int], dict[str, int]] = {}, {}
    rows, cols, values = [], [], []
    for offset, line in block.numbered():
        if is_skipped(line):
            continue
        try:
            fields = split(line, dialect.delimiter)
        except csv.Error as error:
            raise fault(block.path, offset, str(error)) from None
        if len(fields) <= max(dialect.columns) or any(fields[dialect.width :]):
            raise fault(block.path, offset, f"expected {dialect.width} fields, found {len(fields)}: {line[:60]!r}")
        row, col, *text = (fields[n] for n in dialect.columns)
        if not row or not col:
            raise fault(block.path, offset, f"an id is empty: {line[:60]!r}")
        value = parse_value(text[0], dialect.decimal_comma) if text else 1.0
        if value is None or not math.isfinite(value):
            raise bad_value(block.path, offset, text[0])
        rows.append(ids[0].setdefault(row, len(ids[0])))
        cols.append(ids[1].setdefault(col, len(ids[1])))
        values.append(value)
    return Piece(
        np.array(rows, np.int32),
        np.array(cols, np.int32),
        np.array(values, float),
        [[pa.array(list(own), pa.string())] for own in ids],
    )


def _parquet_parsers(path: Path, wanted: Columns) -> list[Any]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    names = file.schema_arrow.names
    chosen = [names[n] for n in choose_columns(path, names, len(names), wanted)]
    counts = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
    return [partial(_parse_row_group, path, n, sum(counts[:n]), chosen) for n, count in enumerate(counts) if count]


def _parse_row_group(path: Path, group: int, first: int, names: list[str]) -> Piece:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(path).read_row_group(group, names, use_threads=False)
        columns = [single_array(table[name]) for name in names]
        for name, column in zip(names, columns, strict=True):
            if (missing := column.is_null(nan_is_null=True)).true_count:
                raise ValueError(f"{path}, row {first + missing.index(True).as_py() + 1}: {name!r} has no value")
        return _from_arrow(
            *columns[:2],
            *(c.cast("float64", safe=False) for c in columns[2:]),
        )
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path}: cannot read the columns {names}: {error}") from None
