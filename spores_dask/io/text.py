"""Text files, plain or compressed, as blocks of whole lines."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

BLOCK_BYTES = 2**23
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_ZIP, _UTF16 = b"PK\x03\x04", (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class Span(NamedTuple):
    """The lines that begin within a range of a file's decoded bytes."""

    path: Path
    start: int
    stop: int | None = None


class Lines(NamedTuple):
    path: Path
    offset: int
    data: bytes

    def numbered(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its offset."""
        offset = self.offset
        for line in self.data.splitlines(keepends=True):
            if text := decode(line).lstrip("\ufeff").rstrip("\r\n\x1a"):
                yield from [(offset, text)] if text.strip() else []
            offset += len(line)


def decode(data: bytes) -> str:
    """UTF-8, or else what spreadsheets on Windows write."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def fault(path: Path, offset: int, cause: str) -> ValueError:
    """The error for the line at an offset. Lines are counted only now, which keeps reading in pieces simple."""
    line = 1
    for block in blocks(Span(path, 0, offset)):
        line += len(block.data[: offset - block.offset].splitlines())
    return ValueError(f"{path}, line {line}: {cause}")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            magic = file.peek(6)
            if magic.startswith(_ZIP):
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = [name for name in archive.namelist() if not name.startswith("__MACOSX") and name[-1] != "/"]
                if len(members) != 1:
                    raise ValueError(f"{path} is a zip archive of {len(members)} files. Unpack the one to read.")
                file = stack.enter_context(archive.open(members[0]))
            for start, decompress in _DECOMPRESSORS.items():
                file = stack.enter_context(decompress(file)) if magic.startswith(start) else file
            if file.peek(2).startswith(_UTF16):
                file = io.BytesIO(file.read().decode("utf-16").encode())
            yield file
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, EOFError, RuntimeError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged or cut short, or cannot be unpacked: {error}") from None


def blocks(span: Span, size: int | None = None) -> Iterator[Lines]:
    size = size or BLOCK_BYTES
    with _opened(span.path) as file:
        offset = span.start
        if offset:
            file.seek(offset - 1)
            before = file.read(1)
            offset += 0 if before == b"\n" or (before == b"\r" and span.stop is None) else len(file.readline())
        while span.stop is None or offset < span.stop:
            data = file.read(size if span.stop is None else min(size, span.stop - offset))
            if not data:
                return
            data += b"" if data.endswith(b"\n") else file.readline()
            yield Lines(span.path, offset, data)
            offset += len(data)


def first_lines(path: Path) -> Iterator[tuple[int, str]]:
    for block in blocks(Span(path, 0), 2**16):
        yield from block.numbered()


def spans(path: Path, start: int) -> list[Span]:
    """Parts that can be read independently. A compressed file is one part."""
    with path.open("rb") as file:
        head = file.read(2**16)
    size = path.stat().st_size
    if head.startswith((*_DECOMPRESSORS, _ZIP, *_UTF16)) or b"\n" not in head or size <= start + BLOCK_BYTES:
        return [Span(path, start)]
    step = max(BLOCK_BYTES, size // 256)
    return [Span(path, low, min(size, low + step)) for low in range(start, size, step)]


def parse_number(text: str, kind: type[int] | type[float]) -> Any:
    """None unless the text is a plain number. Python itself would also take `1_000`."""
    try:
        return None if "_" in text else kind(text)
    except ValueError:
        return None
