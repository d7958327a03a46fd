"""Turns tables of a row id, a column id and a value into a matrix."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array

from .columns import Columns, choose, id_names, is_rating_name
from .ids import encode, number
from .pieces import Parsed, Piece, Shift
from .sources import File
from .tables import Batch, Table, applied


class Triplets(NamedTuple):
    """A matrix with its ids. `matrix[i, j]` is the value of `row_ids[i]` and `col_ids[j]`. The ids are sorted, unless
    they were given."""

    matrix: Array
    row_ids: np.ndarray
    col_ids: np.ndarray


def read_tables(
    tables: list[Table],
    files: Sequence[File],
    chunks: Any,
    columns: Columns,
    duplicates: str | None,
    ids: tuple[Any, Any],
) -> tuple[Triplets, str, bool]:
    """The triplets, in words how the tables were understood, and whether they have values."""
    choices = _choices(tables, columns)
    parsers = [
        applied(partial(_piece, chosen, [axis is not None for axis in ids]), part)
        for table, chosen in zip(tables, choices, strict=True)
        for part in table.parts(dict(zip(chosen, (str, str, float), strict=False)))
    ]
    parsed = Parsed(parsers, files, partial(_numbered, ids))
    row_ids, col_ids, count, lacks = parsed.ids
    names = tables[0].names
    if duplicates is None:  # counts add up, but a 4 and a 5 make no 9
        duplicates = "error" if names and any(is_rating_name(names[n]) for n in choices[0][2:]) else "sum"
    matrix = parsed.assemble((len(row_ids), len(col_ids)), chunks, (), duplicates, (row_ids, col_ids))
    if lacks:
        warnings.warn(f"{lacks}. {count - parsed.used:,} of the table's {count:,} entries are left out.", stacklevel=4)
    labels = [repr(tables[0].names[n]) if tables[0].names else f"column {n}" for n in choices[0]]
    values = f"values from {labels[2]}" if labels[2:] else "each line counts 1"
    roles = f"rows from {labels[0]}, columns from {labels[1]}, {values}"
    return Triplets(matrix, row_ids, col_ids), f"{tables[0].how}; {roles}", len(labels) > 2


def _numbered(given: tuple[Any, Any], facts: Sequence[Any]) -> tuple[Any, list[Shift]]:
    """The ids of both axes, the count of entries and what the given ids lack; and where each piece's entries go."""
    *lists, counts = zip(*facts, strict=True)
    (row_ids, col_ids), tables, lacks = zip(*map(number, lists, given, ("row_ids", "col_ids")), strict=True)
    summary = row_ids, col_ids, sum(counts), ", and ".join(filter(None, lacks))
    return summary, [Shift(rows, cols, any(lacks)) for rows, cols in zip(*tables, strict=True)]


def with_shared_header(tables: list[Table]) -> list[Table]:
    """The tables, with the first one's header for those that lack one. `split` leaves the header in the first part."""
    first = tables[0]
    return [
        table._replace(names=first.names) if not table.names and table.width == first.width else table
        for table in tables
    ]


def _choices(tables: list[Table], columns: Columns) -> list[tuple[int, ...]]:
    """Each part's columns. Parts that have the same names are judged together, on all their samples."""
    if columns is not None:
        return [choose(table, columns) for table in with_shared_header(tables)]
    groups: dict[Any, Table] = {}
    for table in tables:
        known = groups.setdefault((*(table.names or ()), table.width), table._replace(sample=[]))
        known.sample.extend(table.sample[: max(1, 1000 // len(tables))])
    chosen = {key: choose(table, None) for key, table in groups.items()}
    (first_key, first), *others = groups.items()
    for key, other in others:
        if first.names and other.names:
            a, b = (
                [table.names[n] for n in picked if table.names]
                for table, picked in ((first, chosen[first_key]), (other, chosen[key]))
            )
            alike = a == b or (len(a) == len(b) and id_names(a) and id_names(b))
        else:
            alike = chosen[key] == chosen[first_key]
        if not alike:
            raise ValueError(
                f"{first.name} has the columns {first.names or first.width}, and {other.name} has "
                f"{other.names or f'{other.width} without a header'}. If they are parts of one table, give `columns`."
            )
    return [chosen[(*(table.names or ()), table.width)] for table in tables]


def _piece(chosen: tuple[int, ...], listed: list[bool], batches: Iterable[Batch]) -> Piece:
    """The piece that some batches hold. Its facts are the row ids and the column ids that its positions refer to, and
    its count of entries. `listed` says for each axis whether the user gave its ids, which leaves none in doubt."""
    batches = list(batches)
    for n, doubt in (doubt for batch in batches for doubt in batch.doubts):
        if not listed[chosen.index(n)]:
            raise ValueError(doubt)
    # Each column is dropped once it is joined, which matters where one piece is the whole file.
    (rows, row_ids), (cols, col_ids) = (encode([batch.columns.pop(n) for batch in batches]) for n in chosen[:2])
    values = [np.from_dlpack(batch.columns.pop(n)) for n in chosen[2:] for batch in batches] or [np.ones(len(rows))]
    facts = row_ids, col_ids, len(rows)
    return Piece(rows, cols, values[0] if len(values) == 1 else np.concatenate(values), facts)
