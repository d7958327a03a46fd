"""Text files as blocks of whole lines. xopen unpacks them, and chardet names their encoding."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import chardet
import pyarrow as pa
from xopen import xopen

from .sources import File

BLOCK_BYTES = 2**22
HEAD_LINES = 200  # from which a file's layout is worked out
# Left to choose among all, chardet takes one short list of Western names in seven for Cyrillic or Chinese.
_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "cp932", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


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
        """Without byte-order marks, which joined files have midway, and without the end mark of DOS."""
        return self.data.replace(b"\xef\xbb\xbf", b"").replace(b"\x1a", b"").splitlines()

    def offset_of(self, line: int) -> int:
        return self.offset + sum(map(len, self.data.splitlines(keepends=True)[:line]))

    def fault(self, line: int, cause: str) -> ValueError:
        """Earlier lines are counted only now, which keeps reading in pieces simple."""
        earlier = (own.data[: self.offset - own.offset] for own in blocks(Span(self.file, 0, self.offset)))
        return ValueError(f"{self.file}, line {sum(len(own.splitlines()) for own in earlier) + line + 1}: {cause}")


def encoding_of(data: bytes) -> str:
    return chardet.detect(data, include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def shown(data: bytes) -> str:
    return repr(data[:80].decode(errors="backslashreplace"))


@contextmanager
def _opened(file: File) -> Iterator[tuple[Any, bool]]:
    """Yields the stream, and whether it is the file's own bytes."""
    try:
        with file.open() as raw, xopen(raw, "rb", threads=0) as unpacked:
            stream: Any = unpacked
            # Where a character may hide a delimiter or a line's end, as in UTF-16, lines can be cut only in UTF-8.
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


def blocks(span: Span, size: int | None = None, quoted: bool = False) -> Iterator[Block]:
    """With `quoted`, a block does not end within quotes."""
    size, offset = size or BLOCK_BYTES, span.start
    with _opened(span.file) as (stream, plain):
        if plain and offset and span.stop:
            offset = stream.seek(offset - 1) + len(stream.readline())
        else:
            stream.read(offset)
        while data := stream.read(size if span.stop is None else max(0, min(size, span.stop - offset))):
            data += b"" if data.endswith(b"\n") else stream.readline()
            if quoted and data.count(b'"') % 2:
                data += _through_quote(stream)
            yield Block(span.file, offset, data)
            offset += len(data)


def _through_quote(stream: Any) -> bytes:
    lines = [stream.readline()]
    while lines[-1] and not lines[-1].count(b'"') % 2:
        lines.append(stream.readline())
    return b"".join(lines)


def head(file: File) -> Block:
    """The file's beginning, well past its comments."""
    parts, count = [], 0
    for block in blocks(Span(file), 2**15):
        parts.append(block.data)
        if (count := count + sum(line.lstrip()[:1] not in b"#%" for line in block.lines())) > HEAD_LINES:
            break
    return Block(file, 0, b"".join(parts))


def spans(file: File, start: int) -> list[Span]:
    """Parts that can be read independently. A compressed file is one part, and so is one whose lines end in CR."""
    with _opened(file) as (stream, plain):
        if not plain or file.size <= start + BLOCK_BYTES or stream.read(start).endswith(b"\r"):
            return [Span(file, start)]
    step = max(2 * BLOCK_BYTES, file.size // 256)
    return [Span(file, low, low + step) for low in range(start, file.size, step)]
