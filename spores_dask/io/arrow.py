"""The quick way to parse well-formed delimited text. A reader that gets None tries line by line."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

TEXT = "text"
_SCANNED_BYTES = 2**18  # so that the temporaries stay in the cache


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
    return list(map(single_array, table.columns))


def single_array(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def has_padded_number(data: bytes) -> bool:
    """Is there a number such as 007 or -0, which is not spelled as its integer would be?"""
    for start in range(0, len(data), _SCANNED_BYTES):
        before = data[start - 1 : start] if start else b" "
        text = np.frombuffer(before + data[start : start + _SCANNED_BYTES + 1], np.uint8)
        digit = text - ord("0") < 10
        if ((text[1:-1] == ord("0")) & digit[2:] & ~digit[:-2] & (text[:-2] != ord("."))).any():
            return True
    return b"-" in data and re.search(rb"-0(?!\.)", data) is not None
