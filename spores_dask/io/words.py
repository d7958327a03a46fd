"""Arrow splits the lines of a block and reads their numbers. What it refuses is traced back to its line."""

import bisect
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv

from .text import TextBlock, shown


class Words(NamedTuple):
    """An Arrow array of text from a block, with the line of each item."""

    block: TextBlock
    texts: Any
    lines: np.ndarray

    def take(self, chosen: np.ndarray) -> "Words":
        return Words(self.block, self.texts.take(chosen), self.lines[chosen])

    def refuse(self, wrong: Any, cause: str) -> None:
        """Raises for the first item that is wrong. `{}` in the cause stands for it."""
        for n in np.flatnonzero(wrong)[:1]:
            raise self.block.fault(self.lines[n], cause.replace("{}", shown(self.texts[n].as_buffer().to_pybytes())))

    def numbers(self, whole: bool, cause: str, texts: Any = None) -> np.ndarray:
        """The numeric values of the words, or of `texts` that were made from them."""
        texts = self.texts if texts is None else texts
        texts = compute.ascii_ltrim(texts, "+") if b"+" in self.block.data else texts
        if (values := _numbers(texts, whole)) is None:
            first = bisect.bisect(range(len(texts)), False, key=lambda n: _numbers(texts[: n + 1], whole) is None)
            self.refuse(np.arange(len(texts)) == first, cause)
        return np.from_dlpack(values)  # to_numpy would import pandas, which takes 0.2 s


def _numbers(texts: Any, whole: bool) -> Any:
    with suppress(pa.ArrowInvalid):
        # By way of decimals, 1.0 and 1e3 are exact integers, and 0x1F is none.
        plain = not whole or not compute.ascii_is_decimal(texts).false_count
        return (texts if plain else texts.cast(pa.decimal128(38, 18))).cast("int64" if whole else "float64")
    return None


def split_words(block: TextBlock, comment: str) -> tuple[Words, np.ndarray]:
    """What stands between white space, and how many such words each line has."""
    lines = pa.array(block.lines(), pa.binary())
    lines = compute.replace_substring_regex(lines, f"{comment}.*", "") if comment.encode() in block.data else lines
    split = compute.ascii_split_whitespace(lines.view(pa.string()))
    words = Words(block, split.flatten(), np.from_dlpack(compute.list_parent_indices(split)))
    words = words.take(np.flatnonzero(compute.binary_length(words.texts)))
    return words, np.bincount(words.lines, minlength=len(lines))


def split_columns(data: bytes, types: list[Any], delimiter: str, decimal: str = ".") -> list[Any] | None:
    """The columns that have an Arrow type, if every line is regular. Most files need no more than this."""
    if {pa.int32(), pa.int64()} & {*types} and (b"x" in data or b"X" in data) and (b"0x" in data or b"0X" in data):
        return None  # Arrow would read hexadecimal integers
    names = list(map(str, range(len(types))))
    wanted = {name: kind for name, kind in zip(names, types, strict=True) if kind}
    with suppress(pa.ArrowInvalid):
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=delimiter),
            csv.ConvertOptions(column_types=wanted, include_columns=[*wanted], null_values=[], decimal_point=decimal),
            memory_pool=pa.system_memory_pool(),
        )
        # A quote that is not closed swallows lines.
        if b'"' not in data or len(table) > np.count_nonzero(np.frombuffer(data, np.uint8)[:-1] == _line_end(data)):
            return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    return None


def _line_end(data: bytes) -> int:
    return ord("\n" if b"\n" in data else "\r")
