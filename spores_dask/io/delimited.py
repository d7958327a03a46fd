"""Delimited text as a `Table`. Arrow splits regular lines, and Python's csv module the others."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from .dialect import Dialect, records, sniff
from .sources import File
from .tables import Batch, Kinds, Table, with_partition
from .text import Block, Span, Words, blocks, encoding_of, head, shown, spans, split_columns

_TEXT = pa.dictionary(pa.int32(), pa.binary())
_ODD_ID = r'^\s*($|["#%])|\xef\xbb\xbf|\x1a'  # needs a closer look than Arrow's
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[%s]\d{3}$"
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xc5][\x80-\xbf]")  # another script, or UTF-8 in between
_ESCAPED = re.compile("[\udc80-\udcff]")  # stands for a byte that the encoding lacks
_SCANNED_BYTES = 2**18  # so that the temporaries stay in the cache


def text_tables(files: Sequence[File], delimiter: str | None, header: bool | None) -> Iterator[Table]:
    first = None
    for top in map(head, files):
        dialect = sniff(top, delimiter, header, first)
        first = first or dialect
        if dialect.records:
            names, sample = dialect.names and list(map(_name, dialect.names)), [own for _, own in dialect.records]
            if names and (any(names[dialect.width :]) or any(sample[0][len(names) :])):
                raise top.fault(
                    dialect.records[0][0], f"it has {dialect.width} fields, but the header has {len(names)}"
                )
            width = max(n + 1 for row in (names or [], *sample) for n, own in enumerate(row[: dialect.width]) if own)
            how = f"delimiter {dialect.delimiter!r}, {'a' if names else 'no'} header"
            yield with_partition(
                Table(top.file.name, how, names and names[:width], width, sample, partial(_parts, top, dialect)),
                top.file,
            )


def _name(text: str) -> str:
    data = text.encode(errors="surrogateescape")
    with suppress(UnicodeDecodeError):  # such a column can still be chosen by position
        return text if text.isascii() else data.decode(encoding_of(data))
    return shown(data)


def _parts(top: Block, dialect: Dialect, kinds: Kinds) -> list[Callable[[], Iterator[Batch]]]:
    body, multiline = top.offset_of(dialect.records[0][0]), any("\n" in "".join(own) for _, own in dialect.records)
    known = [row[n] for _, row in dialect.records for n in kinds if kinds[n] is float and n < len(row)]
    whole = all(row[n].isdecimal() for _, row in dialect.records for n in kinds if kinds[n] is str and n < len(row))
    marks = _marks(pa.array([own for own in known if own.isascii()], pa.string()), dialect.delimiter)
    read = partial(_batches, dialect=dialect._replace(records=[]), kinds=kinds, whole=whole, marks=marks)
    return (
        [partial(read, Span(top.file, body), -1)]
        if multiline
        else [partial(read, s, None) for s in spans(top.file, body)]
    )


def _marks(texts: Any, delimiter: str) -> set[str]:
    """What some numbers show: "," a decimal comma, and "." points that may mark thousands."""
    commas, thousands, points, grouped = (
        compute.match_substring_regex(texts, own).true_count for own in (",", _THOUSANDS % ",", r"\.", _THOUSANDS % ".")
    )
    facts = {",": commas > thousands, ".": delimiter == ";" and 0 < grouped == points < len(texts)}
    return {mark for mark, holds in facts.items() if holds}


def _batches(span: Span, size: Any, dialect: Dialect, kinds: Kinds, whole: bool, marks: set[str]) -> Iterator[Batch]:
    for block in blocks(span, size):
        columns = None if "." in marks else _regular(block, dialect, kinds, whole, "," if "," in marks else ".")
        columns, doubts = columns or _irregular(block, dialect, kinds, marks), list[str]()
        yield Batch(
            {n: _decoded(block, own, doubts) if own.type == _TEXT else own for n, own in columns.items()}, doubts
        )


def _regular(block: Block, dialect: Dialect, kinds: Kinds, whole: bool, decimal: str) -> dict[int, Any] | None:
    data, delimiter, names = block.data, dialect.delimiter.encode(), dialect.names
    data, delimiter = (data.replace(delimiter, b"\x1f"), b"\x1f") if len(delimiter) > 1 else (data, delimiter)
    if 0 not in kinds and (b"#" in data or b"%" in data) and re.search(rb"(?m)^[#%][ %]", data):
        return None
    for id_type in [pa.int32()] * (whole and not _has_padded_number(data)) + [_TEXT]:
        types = [{str: id_type, float: pa.float64()}.get(kinds.get(n, bool)) for n in range(dialect.width)]
        if found := split_columns(data, types, delimiter.decode(), decimal):
            columns = dict(zip(sorted(kinds), found, strict=True))
            ids = {n: own.dictionary for n, own in columns.items() if own.type == _TEXT}
            odd = any(compute.match_substring_regex(own, _ODD_ID).true_count for own in ids.values())
            again = (
                names
                and ids
                and all(
                    compute.index(own, names[n].encode(errors="surrogateescape")).as_py() >= 0 for n, own in ids.items()
                )
            )
            finite = all(np.isfinite(np.from_dlpack(columns[n])).all() for n in kinds if kinds[n] is float)
            return columns if finite and not odd and not again else None
    return None


def _has_padded_number(data: bytes) -> bool:
    """Is there a number such as 007 or -0, which is not spelled as its integer would be?"""
    for start in range(0, len(data), _SCANNED_BYTES):
        text = np.frombuffer((data[start - 1 : start] or b" ") + data[start : start + _SCANNED_BYTES + 1], np.uint8)
        digit = text - ord("0") < 10
        if ((text[1:-1] == ord("0")) & digit[2:] & ~digit[:-2] & (text[:-2] != ord("."))).any():
            return True
    return b"-" in data and re.search(rb"-0(?!\.)", data) is not None


def _irregular(block: Block, dialect: Dialect, kinds: Kinds, marks: set[str]) -> dict[int, Any]:
    lines, fields, last = [], {n: list[bytes]() for n in kinds}, max(kinds)
    width = dialect.width
    for line, row in records(block, dialect.delimiter):
        if len(row) <= last or any(row[width:]):
            raise block.fault(line, f"expected {width} fields, found {len(row)}: {shown(block.lines()[line])}")
        if row != dialect.names or all(map(str.isdecimal, row)):  # files that were joined repeat their header
            lines.append(line)
            for n, own in fields.items():
                own.append(row[n].encode(errors="surrogateescape"))
    columns = {}
    for n, own in fields.items():
        words = Words(block, pa.array(own, pa.binary()), np.array(lines, int))
        if kinds[n] is str:
            words.refuse(compute.match_substring_regex(words.texts, "^$|\n"), "an id is empty or spans lines: {}")
        columns[n] = words.texts.dictionary_encode() if kinds[n] is str else pa.array(_values(words, marks))
    return columns


def _values(words: Words, marks: set[str]) -> np.ndarray:
    texts, cause = words.texts, "the value {} is not a finite real number (is it in the right one of the `columns`?)"
    marks = marks | _marks(texts, "")
    for mark, name, doubted in ((",", "comma", "," not in marks), (".", "point", bool(marks))):
        wrong = compute.match_substring_regex(texts, _THOUSANDS % mark) if doubted else False
        words.refuse(wrong, f"the {name} in {{}} could mark decimals or thousands. Save the values without it.")
    texts = compute.replace_substring(compute.replace_substring(texts, "−", "-"), ",", ".")
    values = words.numbers(False, cause, texts.view(pa.string()))
    words.refuse(~np.isfinite(values), cause)
    return values


def _decoded(block: Block, column: Any, doubts: list[str]) -> Any:
    ids = column.dictionary.view(pa.string())
    if compute.string_is_ascii(ids).false_count:
        data = b"\n".join(column.dictionary.to_pylist())
        encoding = "utf-8" if block.file.encoding else encoding_of(data)
        texts = data.decode(encoding, "surrogateescape").split("\n")
        for own, text in (
            zip(data.split(b"\n"), texts, strict=True)
            if encoding == "Windows-1252" or _ESCAPED.search("".join(texts))
            else ()
        ):
            if _ESCAPED.search(text) or _NOT_WESTERN.search(own):
                line = len(block.data[: block.data.find(own) + 1].splitlines()) - 1
                raise block.fault(
                    line, f"{shown(own)} is in neither UTF-8 nor Windows-1252 alone. Give the `encoding`."
                )
            if not own.isascii() and not doubts:
                doubts.append(
                    f"{block.file} is not UTF-8, and is read as Windows-1252, with ids such as {text[:60]!r}. "
                    "If that is wrong, give its `encoding`."
                )
        ids = pa.array(texts, pa.string())
    return pa.DictionaryArray.from_arrays(column.indices, compute.utf8_trim_whitespace(ids), safe=False)
