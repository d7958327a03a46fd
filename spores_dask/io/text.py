"""Text files as blocks of whole lines. xopen unpacks them, chardet names their encoding, and Arrow reads numbers."""

import bisect
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import chardet
import numpy as np
import pyarrow as pa
from pyarrow import compute, csv
from xopen import xopen

from .sources import File

BLOCK_BYTES = 2**22
HEAD_LINES = 200  # from which a file's layout is worked out
_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


class Span(NamedTuple):
    """The lines that begin within a range of a file's unpacked bytes."""

    file: File
    start: int = 0
    stop: int | None = None


class Block(NamedTuple):
    """Whole lines. They stay bytes, because only ids and names need to become text."""

    file: File
    offset: int
    data: bytes

    def lines(self) -> list[bytes]:
        return self.data.replace(b"\xef\xbb\xbf", b"").replace(b"\x1a", b"").splitlines()

    def offset_of(self, line: int) -> int:
        return self.offset + sum(map(len, self.data.splitlines(keepends=True)[:line]))

    def fault(self, line: int, cause: str) -> ValueError:
        """Earlier lines are counted only now, which keeps reading in pieces simple."""
        earlier = sum(
            len(b.data[: self.offset - b.offset].splitlines()) for b in blocks(Span(self.file, 0, self.offset))
        )
        return ValueError(f"{self.file}, line {earlier + line + 1}: {cause}")


class Words(NamedTuple):
    """An Arrow array of text from a block, with the line of each item."""

    block: Block
    texts: Any
    lines: np.ndarray

    def take(self, chosen: np.ndarray) -> "Words":
        return Words(self.block, self.texts.take(chosen), self.lines[chosen])

    def refuse(self, wrong: Any, cause: str) -> None:
        """Raises for the first item that is wrong. `{}` in the cause stands for it."""
        for n in np.flatnonzero(wrong)[:1]:
            raise self.block.fault(self.lines[n], cause.replace("{}", shown(self.texts[n].as_buffer().to_pybytes())))

    def numbers(self, whole: bool, cause: str, texts: Any = None) -> np.ndarray:
        """Of the words, or of `texts` that were made from them."""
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


def split_words(block: Block, comment: str) -> tuple[Words, np.ndarray]:
    """What stands between white space, and how many such words each line has."""
    lines = pa.array(block.lines(), pa.binary())
    lines = compute.replace_substring_regex(lines, f"{comment}.*", "") if comment.encode() in block.data else lines
    split = compute.ascii_split_whitespace(lines.view(pa.string()))
    words = Words(block, split.flatten(), np.from_dlpack(compute.list_parent_indices(split)))
    words = words.take(np.flatnonzero(compute.binary_length(words.texts)))
    return words, np.bincount(words.lines, minlength=len(lines))


def split_columns(data: bytes, types: list[Any], delimiter: str, decimal: str = ".") -> list[Any] | None:
    """The columns that have an Arrow type, if every line is regular. Most files need no more than this."""
    if pa.int32() in types and (b"x" in data or b"X" in data):
        return None  # Arrow would read hexadecimal integers
    wanted = {str(n): kind for n, kind in enumerate(types) if kind}
    with suppress(pa.ArrowInvalid):
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(
                column_names=list(map(str, range(len(types)))), use_threads=False, block_size=len(data) + 1
            ),
            csv.ParseOptions(delimiter=delimiter),
            csv.ConvertOptions(column_types=wanted, include_columns=[*wanted], null_values=[], decimal_point=decimal),
            memory_pool=pa.system_memory_pool(),
        )
        if b'"' not in data or len(table) > (data.count(b"\n", 0, -1) or data.count(b"\r", 0, -1)):  # no open quote
            return [own.chunk(0) if own.num_chunks == 1 else own.combine_chunks() for own in table.columns]
    return None


def encoding_of(data: bytes) -> str:
    return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def shown(data: bytes) -> str:
    return repr(data[:80].decode(errors="backslashreplace"))


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    """Yields the stream, and whether it is the file's own bytes."""
    try:
        with file.open() as raw, xopen(raw, "rb", threads=0) as stream:
            # Where a character takes several bytes, or may hide a delimiter, lines can be cut only in UTF-8.
            if file.encoding or b"\0" in stream.peek(512)[:512]:
                encoding = file.encoding or encoding_of(stream.peek(512)[:512])
                stream = io.BufferedReader(
                    pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8-sig")
                )
            yield stream, stream is raw and not file.member
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except UnicodeDecodeError as error:
        line = error.object[: error.start].rpartition(b"\n")[2][-40:] + error.object[error.start :].partition(b"\n")[0]
        raise ValueError(f"{file}: the line {shown(line)} is not {error.encoding}. Give its `encoding`.") from None
    except Exception as error:  # each decompressor has errors of its own
        raise ValueError(f"{file} is damaged or cut short, or cannot be unpacked: {error}") from None


def blocks(span: Span, size: int | None = None) -> Iterator[Block]:
    size, offset = size or BLOCK_BYTES, span.start
    with _opened(span.file) as (stream, plain):
        if plain and offset and span.stop:
            offset = stream.seek(offset - 1) + len(stream.readline())
        else:
            stream.read(offset)
        while data := stream.read(size if span.stop is None else max(0, min(size, span.stop - offset))):
            data += b"" if data.endswith(b"\n") else stream.readline()
            yield Block(span.file, offset, data)
            offset += len(data)


def head(file: File) -> Block:
    """The file's beginning, well past its comments."""
    parts, count = [], 0
    for block in blocks(Span(file), 2**15):
        parts.append(block.data)
        if (count := count + sum(line.lstrip()[:1] not in b"#%" for line in block.lines())) > HEAD_LINES:
            break
    return Block(file, 0, b"".join(parts))


def spans(file: File, start: int) -> list[Span]:
    """Parts that can be read independently. A compressed file is one part."""
    with _opened(file) as (stream, plain):
        if not plain or file.size <= start + BLOCK_BYTES or stream.read(start).endswith(b"\r"):
            return [Span(file, start)]
    step = max(2 * BLOCK_BYTES, file.size // 256)
    return [Span(file, low, low + step) for low in range(start, file.size, step)]
