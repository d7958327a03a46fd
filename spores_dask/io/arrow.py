"""The quick way to parse well-formed delimited text. A reader that gets None tries line by line."""

from collections.abc import Sequence
from typing import Any

TEXT = "text"


def parse_columns(data: bytes, dtypes: Sequence[str | None], delimiter: str, decimal: str = ".") -> list[Any] | None:
    """Arrow arrays of the columns that have a dtype. Text comes dictionary-encoded, as bytes."""
    import pyarrow as pa
    from pyarrow import csv

    if TEXT not in dtypes and (b"x" in data or b"X" in data):
        return None  # Arrow would read hexadecimal integers
    names = list(map(str, range(len(dtypes))))
    types = {
        name: pa.dictionary(pa.int32(), pa.binary()) if dtype == TEXT else pa.type_for_alias(dtype)
        for name, dtype in zip(names, dtypes, strict=True)
        if dtype
    }
    try:
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=delimiter, quote_char='"' if TEXT in dtypes else False),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[], decimal_point=decimal),
            memory_pool=pa.system_memory_pool(),
        )
    except pa.ArrowInvalid:
        return None
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
