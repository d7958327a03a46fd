"""Tables of a row id, a column id and a value: delimited text, and Parquet."""

import csv
import itertools
import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array

from .arrow import TEXT, parse_columns
from .layout import Columns, Layout, choose_columns, find_layout, is_skipped, parse_value, split
from .pieces import Parsed, Piece, Shift, joined
from .text import Block, Span, blocks, decode, fault, spans

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class Triplets(NamedTuple):
    """`matrix[i, j]` is the value of `row_ids[i]` and `col_ids[j]`. The ids are sorted."""

    matrix: Array
    row_ids: np.ndarray
    col_ids: np.ndarray


def read_tables(paths: Sequence[Path], parquet: bool, chunks: Any, columns: Columns) -> Triplets:
    if parquet:
        parsers = [parser for path in paths for parser in _parquet_parsers(path, columns)]
    else:
        layouts = {path: find_layout(path, columns) for path in paths}
        parsers = [partial(_parse, span, own) for path, own in layouts.items() for span in spans(path, own.body)]
    if not parsers:
        raise ValueError(f"{paths[0]} has no triplets")
    parsed = Parsed(parsers, sum(path.stat().st_size for path in paths))
    (row_ids, row_tables), (col_ids, col_tables) = (_number(own) for own in zip(*parsed.facts, strict=True))
    shifts = [Shift(*tables) for tables in zip(row_tables, col_tables, strict=True)]
    return Triplets(parsed.assemble((len(row_ids), len(col_ids)), chunks, shifts), row_ids, col_ids)


def _number(lists: Sequence[list[Any]]) -> tuple[np.ndarray, list[np.ndarray]]:
    """All the ids, and for each list their positions. Ids are integers only if none would change by it."""
    distinct = list(set().union(*lists))
    texts = [decode(own).strip() if isinstance(own, bytes) else str(own) for own in distinct]
    if all(text.endswith(".0") and _INTEGER.fullmatch(text[:-2]) for text in texts):  # as a data frame saves them
        texts = [text[:-2] for text in texts]
    ids, positions = np.unique(
        list(map(int, texts)) if all(map(_INTEGER.fullmatch, texts)) else texts, return_inverse=True
    )
    position = dict(zip(distinct, positions.tolist(), strict=True))
    return ids, [np.fromiter(map(position.__getitem__, own), np.int32, len(own)) for own in lists]


def _parse(span: Span, layout: Layout) -> Piece:
    pieces, row_ids, col_ids = [], list[Any](), list[Any]()
    for block in itertools.chain(blocks(span), [Block(span.path, 0, b"")]):
        piece = _parse_quickly(block, layout) or _parse_lines(block, layout)
        pieces.append(Piece(piece.rows + len(row_ids), piece.cols + len(col_ids), piece.values, None))
        row_ids += piece.facts[0]
        col_ids += piece.facts[1]
    return joined(pieces, (row_ids, col_ids))


def _parse_quickly(block: Block, layout: Layout) -> Piece | None:
    dtypes = dict(zip(layout.columns, (TEXT, TEXT, "float64"), strict=False))
    data, delimiter = (
        (block.data.replace(b"::", b"\x1f"), "\x1f") if layout.delimiter == "::" else (block.data, layout.delimiter)
    )
    table = parse_columns(
        data,
        [dtypes.get(n) for n in range(layout.width)],
        delimiter,
        "," if layout.decimal_comma and delimiter != "," else ".",
    )
    if table is None:
        return None
    piece = _from_arrow(*(table[sorted(dtypes).index(n)] for n in layout.columns))
    odd = any(not own.strip() or own.lstrip()[:1] in b'"#%' or b"\n" in own for ids in piece.facts for own in ids)
    return None if odd or not np.isfinite(piece.values).all() else piece


def _from_arrow(rows: Any, cols: Any, values: Any = None) -> Piece:
    numbers = np.ones(len(rows)) if values is None else values.to_numpy(zero_copy_only=False).astype(float, copy=False)
    return Piece(
        rows.indices.to_numpy(),
        cols.indices.to_numpy(),
        numbers,
        (rows.dictionary.to_pylist(), cols.dictionary.to_pylist()),
    )


def _parse_lines(block: Block, layout: Layout) -> Piece:
    """The slow way, which allows stray spaces and empty rows, and says what is wrong."""
    ids: tuple[dict[str, int], dict[str, int]] = {}, {}
    rows, cols, values = [], [], []
    for offset, line in block.lines():
        if is_skipped(line):
            continue
        try:
            fields = split(line, layout.delimiter)
        except csv.Error as error:
            raise fault(block.path, offset, str(error)) from None
        if len(fields) <= max(layout.columns) or any(fields[layout.width :]):
            raise fault(block.path, offset, f"expected {layout.width} fields, found {len(fields)}: {line[:60]!r}")
        row, col, *text = (fields[n] for n in layout.columns)
        if not row or not col:
            raise fault(block.path, offset, f"an id is empty: {line[:60]!r}")
        value = parse_value(text[0], layout.decimal_comma) if text else 1.0
        if value is None or not math.isfinite(value):
            raise fault(block.path, offset, f"the value {text[0][:60]!r} is not a finite real number")
        rows.append(ids[0].setdefault(row, len(ids[0])))
        cols.append(ids[1].setdefault(col, len(ids[1])))
        values.append(value)
    return Piece(
        np.array(rows, np.int32),
        np.array(cols, np.int32),
        np.array(values, float),
        (list(ids[0]), list(ids[1])),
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
        columns = [table[name].combine_chunks() for name in names]
        for name, column in zip(names, columns, strict=True):
            if (missing := column.is_null(nan_is_null=True).index(True).as_py()) >= 0:
                raise ValueError(f"{path}, row {first + missing + 1}: {name!r} has no value")
        return _from_arrow(
            *(c.dictionary_encode() for c in columns[:2]),
            *(c.cast("float64", safe=False) for c in columns[2:]),
        )
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path}: cannot read the columns {names}: {error}") from None
