"""Text files as blocks of whole lines, and those lines as words and numbers.

xopen unpacks a file, chardet names its encoding, and Arrow splits the lines and reads their numbers. What Arrow refuses
is traced back to its line.
"""

import bisect
import io
import re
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
LONGEST_LINE = 2**25  # bytes
_HEAD_BYTES = 2**20  # beyond these, a few lines have to do
_FEWEST_HEAD_LINES = 4
_MOST_HEAD_LINES = 50_000  # with comments and blank lines
_LINE_END = re.compile(rb"[\r\n]")
_NO_ROW = re.compile(rb'\s*[#%]( |%|$)|[\s,;|:"]*$')
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Windows-1252 and its likeliest rivals. Left to choose among all, chardet takes Western names for Greek or Thai.
_NARROW = ("cp1252", "cp1250", "iso8859-2", "cp1251", "cp1257", "mac-roman", "cp850", "cp932", "gb18030", "cp949")
_LATIN = ("cp1250", "iso8859-2", "cp1257")  # the rivals that share most of its letters, as in José and Müller
# What Windows-1252 makes of Turkish letters, of Polish ń and of a Mac's í. chardet cannot tell these from Western text.
_UNCLEAR = re.compile("[ðþýÐÞÝ]|[ñÑ](?![aeiouáéíóúAEIOUÁÉÍÓÚ])|[a-z](?<!qu|ll|un)(?<=\\w\\w)\u2019[agnoz]")
_MIXED = 0.6  # chardet scores one language at a time, so names from several reach only this share of a rival's score
_DISPUTED = 0.4  # and a few words with rare letters only this share


class Span(NamedTuple):
    """The lines that begin within a range of a file's unpacked bytes."""

    file: File
    start: int = 0
    stop: int | None = None


class TextBlock(NamedTuple):
    """A block of whole lines. They stay bytes, because only ids and names need to become text."""

    file: File
    offset: int
    data: bytes

    def lines(self) -> list[bytes]:
        """The block's lines, without byte-order marks, which joined files have midway, and without the end mark of
        DOS."""
        return self.data.replace(b"\xef\xbb\xbf", b"").replace(b"\x1a", b"").splitlines()

    def offset_of(self, line: int) -> int:
        return self.offset + sum(map(len, self.data.splitlines(keepends=True)[:line]))

    def place(self, line: int) -> str:
        """The file and the line's number in it. Earlier lines are counted only now, which keeps reading simple."""
        earlier = sum(len(block.data.splitlines()) for block in blocks(Span(self.file, 0, self.offset)))
        return f"{self.file}, line {earlier + line + 1}"

    def fault(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.place(line)}: {cause}")


def _likely_encodings(data: bytes, candidates: tuple[str, ...]) -> list[tuple[str, float]]:
    """The candidates that chardet allows, with their scores, the best first."""
    ranked = chardet.detect_all(data, ignore_threshold=True, include_encodings=candidates, compat_names=False)
    return [(found["encoding"], found["confidence"]) for found in ranked if found["encoding"]]


def is_western(texts: list[bytes]) -> bool:
    """Whether chardet reads these texts, none of which is ASCII, as Windows-1252 does.

    Words on which two encodings agree would outvote one `Wałęsa`, so the others also have to pass by themselves.
    """
    data = b" ".join(texts)
    western = data.decode("cp1252", "replace")
    if "\ufffd" in western or _UNCLEAR.search(western) or not data.decode(errors="ignore").isascii():  # partly UTF-8
        return False
    if not _wins(texts, _NARROW, _MIXED if len(texts) > 2 else 1):
        return False
    words = [word for word in dict.fromkeys(data.split()) if not word.isascii()]
    for rival in _LATIN:
        disputed = [word for word in words if word.decode(rival, "replace") != word.decode("cp1252")]
        if disputed and not _wins(disputed, ("cp1252", rival), _DISPUTED):
            return False
    return True


def _wins(texts: list[bytes], candidates: tuple[str, ...], share: float) -> bool:
    """Does the Western reading score above that share of any other? Many encodings agree on `é`."""
    data = b" ".join([b"", *texts, b""])
    scores = {True: 0.0, False: 0.0}
    for encoding, score in _likely_encodings(data, candidates):
        agrees = data.decode(encoding, "replace") == data.decode("cp1252")
        scores[agrees] = max(scores[agrees], score)
    return scores[True] > scores[False] * share


def shown(data: bytes) -> str:
    return repr(data[:80].decode(errors="backslashreplace"))


@contextmanager
def _opened(file: File) -> Iterator[tuple[Any, bool]]:
    """Yields the stream, and whether it is the file's own bytes."""
    try:
        with file.open() as raw, xopen(raw, "rb", threads=0) as unpacked:
            stream: Any = unpacked
            # Where a character may hide a delimiter or a line's end, as in UTF-16, lines can be cut only in UTF-8.
            encoding, top = file.encoding, stream.peek(512)[:512]
            if not encoding and b"\0" in top:
                encoding = next((name for name, _ in _likely_encodings(top, ("utf-8", *_WIDE)) if name in _WIDE), None)
            if encoding:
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


def blocks(span: Span, size: int | None = None, quoted: bool = False) -> Iterator[TextBlock]:
    """Yields a span in blocks of whole lines. With `quoted`, a block does not end within quotes."""
    size, offset = size or BLOCK_BYTES, span.start
    with _opened(span.file) as (stream, plain):
        if plain and offset:
            stream.seek(offset - 1)
            offset += len(_rest_of_line(stream, stream.read(1)))
        else:
            for skipped in range(0, offset, BLOCK_BYTES):
                stream.read(min(BLOCK_BYTES, offset - skipped))
        while data := stream.read(size if span.stop is None else max(0, min(size, span.stop - offset))):
            if len(rest := _rest_of_line(stream, data)) > LONGEST_LINE:
                break
            data += rest
            if quoted and data.count(b'"') % 2:
                data += _through_quote(stream)
            yield TextBlock(span.file, offset, data)
            offset += len(data)
        else:
            return
    cause = f"the line is longer than the limit of {LONGEST_LINE // 2**20} MB"
    raise TextBlock(span.file, offset, data).fault(len(data.splitlines()) - 1, cause)


def _rest_of_line(stream: Any, before: bytes) -> bytes:
    """What completes the last line of `before`, or a little more than the longest line if it goes on."""
    parts, size = [before], 0
    while not parts[-1].endswith((b"\r", b"\n")) and size <= LONGEST_LINE and (ahead := stream.peek(2**16)):
        end = _LINE_END.search(ahead)
        parts.append(stream.read(end.end() if end else len(ahead)))
        size += len(parts[-1])
    if parts[-1].endswith(b"\r") and stream.peek(1).startswith(b"\n"):
        parts.append(stream.read(1))
    return b"".join(parts[1:])


def _through_quote(stream: Any) -> bytes:
    data = bytearray()
    while len(data) <= LONGEST_LINE and (line := _rest_of_line(stream, b"")):
        data += line
        if line.count(b'"') % 2:
            break
    return bytes(data)


def head(file: File) -> TextBlock:
    """The file's beginning, well past its comments."""
    parts, lines, rows = [], 0, 0
    for block in blocks(Span(file), 2**15):
        parts.append(block.data)
        lines += len(found := block.lines())
        rows += sum(not _NO_ROW.match(line) for line in found)
        size = block.offset + len(block.data)
        enough = HEAD_LINES if size < _HEAD_BYTES else _FEWEST_HEAD_LINES
        if rows > enough or lines > _MOST_HEAD_LINES or size > 2 * LONGEST_LINE:
            break
    return TextBlock(file, 0, b"".join(parts))


def later_blocks(block: TextBlock) -> Iterator[TextBlock]:
    return blocks(Span(block.file, block.offset + len(block.data)))


def spans(file: File, start: int) -> list[Span]:
    """Parts that can be read independently. A compressed file is one part."""
    with _opened(file) as (_, plain):
        if not plain or file.size <= start + BLOCK_BYTES:
            return [Span(file, start)]
    step = max(2 * BLOCK_BYTES, file.size // 256)
    return [Span(file, low, low + step) for low in range(start, file.size, step)]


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
