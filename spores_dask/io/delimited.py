"""Delimited text as a `Table`. Arrow splits regular lines, and Python's csv module the others."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from .dialect import Dialect, records, sniff
from .sources import File
from .tables import Batch, Kinds, Table, with_partition
from .text import Block, Span, blocks, encoding_of, head, shown, spans
from .words import Words, split_columns

_TEXT = pa.dictionary(pa.int32(), pa.binary())
_ODD_ID = r'^\s*($|["#%])|\xef\xbb\xbf|\x1a'  # needs a closer look than Arrow's
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}([%s]\d{3})+([.,].*)?$"
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|[\x81\x8d\x8f\x90\x9d]")
_SCANNED_BYTES = 2**18  # so that the temporaries stay in the cache


class Layout(NamedTuple):
    """All that is needed to read any block of a file."""

    dialect: Dialect
    kinds: Kinds
    whole_ids: bool  # are they integers in the first lines?
    decimal: str | None  # the mark that the user gave, or that the first lines show
    given: bool  # whether it was the user, so that the other mark is known to group thousands


def text_tables(
    files: Sequence[File], delimiter: str | None, header: bool | None, decimal: str | None
) -> Iterator[Table]:
    first = None
    for top in map(head, files):
        dialect = sniff(top, delimiter, header, first)
        first, names, sample = first or dialect, list(map(_name, dialect.names or ())), [*dict(dialect.sample).values()]
        if not sample:
            continue
        if names and (any(names[dialect.width :]) or any(sample[0][len(names) :])):
            raise top.fault(dialect.sample[0].line, f"it has {len(sample[0])} fields, but the header has {len(names)}")
        width = max(n + 1 for row in (names, *sample) for n, own in enumerate(row[: dialect.width]) if own)
        how = f"delimiter {dialect.delimiter!r}, {'a' if names else 'no'} header"
        parts = partial(_parts, top, dialect, decimal)
        names += [""] * (width - len(names)) if names else []
        yield with_partition(Table(top.file.name, how, names[:width] or None, width, sample, parts), top.file)


def _name(text: str) -> str:
    data = text.encode(errors="surrogateescape")
    with suppress(UnicodeDecodeError):  # such a column can still be chosen by position
        return text if text.isascii() else data.decode(encoding_of(data))
    return shown(data)


def _parts(top: Block, dialect: Dialect, decimal: str | None, kinds: Kinds) -> list[Callable[[], Iterator[Batch]]]:
    ids, values = (
        [row[n] for _, row in dialect.sample for n in kinds if kinds[n] is kind and n < len(row)]
        for kind in (str, float)
    )
    mark = decimal or _decimal_mark(pa.array(filter(str.isascii, values), pa.string()))
    layout = Layout(dialect._replace(sample=[]), kinds, all(map(str.isdecimal, ids)), mark, bool(decimal))
    body, quoted = top.offset_of(dialect.sample[0].line), any("\n" in "".join(row) for _, row in dialect.sample)
    return [
        partial(_batches, own, layout, quoted) for own in ([Span(top.file, body)] if quoted else spans(top.file, body))
    ]


def _decimal_mark(texts: Any) -> str | None:
    """The mark that some number shows, by having it where it cannot group thousands."""
    for mark in ",.":
        count = compute.match_substring(texts, mark).true_count
        if count > compute.match_substring_regex(texts, _THOUSANDS % mark).true_count:
            return mark
    return "." if count == len(texts) > 0 else None


def _batches(span: Span, layout: Layout, quoted: bool) -> Iterator[Batch]:
    for block in blocks(span, quoted=quoted):
        columns, doubts = _regular(block, layout) or _irregular(block, layout), list[str]()
        yield Batch(
            {n: _as_text(block, own, doubts) if own.type == _TEXT else own for n, own in columns.items()}, doubts
        )


def _regular(block: Block, layout: Layout) -> dict[int, Any] | None:
    """None if any line needs a closer look."""
    (delimiter, width, names, _), kinds, data = layout.dialect, layout.kinds, block.data
    if len(delimiter.encode()) > 1:
        data, delimiter = data.replace(delimiter.encode(), b"\x1f"), "\x1f"
    commented = 0 not in kinds and (b"#" in data or b"%" in data) and re.search(rb"(?:^|[\r\n])[#%][ %]", data)
    if commented or (delimiter == " " and b"\t" in data):
        return None
    unsettled = not layout.decimal and (delimiter == ";" or (delimiter != "," and b"," in data))
    for id_type in [pa.int32(), _TEXT] if layout.whole_ids and not _has_padded_number(data) else [_TEXT]:
        types = {n: id_type if kinds[n] is str else _TEXT if unsettled else pa.float64() for n in sorted(kinds)}
        if found := split_columns(data, list(map(types.get, range(width))), delimiter, layout.decimal or "."):
            break
    else:
        return None
    columns = dict(zip(types, found, strict=True))
    ids = {n: own.dictionary for n, own in columns.items() if kinds[n] is str and own.type == _TEXT}
    odd = any(compute.match_substring_regex(own, _ODD_ID).true_count for own in ids.values())
    if odd or (names and len(ids) == len(kinds) and all(_lists(ids[n], names[n : n + 1]) for n in ids)):
        return None
    with suppress(ValueError):
        for n in (n for n in kinds if kinds[n] is float and unsettled):  # each spelling is judged once
            words = Words(block, columns[n].dictionary, np.zeros(len(columns[n].dictionary), int))
            columns[n] = pa.array(_values(words, layout)).take(columns[n].indices)
        if all(np.isfinite(np.from_dlpack(columns[n])).all() for n in kinds if kinds[n] is float):
            return columns
    return None


def _lists(ids: Any, names: list[str]) -> bool:
    trimmed = compute.ascii_trim_whitespace(ids.view(pa.string())).view(pa.binary())
    return any(compute.index(trimmed, own.encode(errors="surrogateescape")).as_py() >= 0 for own in names)


def _has_padded_number(data: bytes) -> bool:
    """Is there a number such as 007 or -0, which is not spelled as its integer would be?"""
    for start in range(0, len(data), _SCANNED_BYTES):
        text = np.frombuffer((data[start - 1 : start] or b" ") + data[start : start + _SCANNED_BYTES + 1], np.uint8)
        digit = text - ord("0") < 10
        if ((text[1:-1] == ord("0")) & digit[2:] & ~digit[:-2] & (text[:-2] != ord("."))).any():
            return True
    return b"-" in data and re.search(rb"-0(?!\.)", data) is not None


def _irregular(block: Block, layout: Layout) -> dict[int, Any]:
    (delimiter, width, names, _), last = layout.dialect, max(layout.kinds)
    # Files that were joined repeat their header.
    rows = [own for own in records(block, delimiter) if own.fields != names or all(map(str.isdecimal, names))]
    for line, row in rows:
        if len(row) <= last or any(row[width:]):
            raise block.fault(line, f"expected {width} fields, found {len(row)}: {shown(block.lines()[line])}")
    columns, lines = {}, np.array([own.line for own in rows], int)
    for n, kind in layout.kinds.items():
        words = Words(block, pa.array([row[n].encode(errors="surrogateescape") for _, row in rows], pa.binary()), lines)
        if kind is str:
            words.refuse(compute.match_substring_regex(words.texts, "^$|\n"), "an id is empty or spans lines: {}")
        columns[n] = words.texts.dictionary_encode() if kind is str else pa.array(_values(words, layout))
    return columns


def _values(words: Words, layout: Layout) -> np.ndarray:
    texts, decimal = compute.replace_substring(words.texts, "−", "-"), layout.decimal
    if not layout.given and decimal != ",":
        decimal = "," if (own := _decimal_mark(texts)) == "," else decimal or own
    for mark, name in ((",", "comma"), (".", "point")):
        if mark != (decimal or ("." if layout.dialect.delimiter != ";" else None)):
            grouped = compute.match_substring_regex(texts, _THOUSANDS % mark)
            if not layout.given:
                words.refuse(grouped, f"the {name} in {{}} could mark decimals or thousands. Give the `decimal` mark.")
            texts = compute.if_else(grouped, compute.replace_substring(texts, mark, ""), texts)
    cause = "the value {} is not a finite real number. If it is not meant as one, give `columns` or `header`."
    values = words.numbers(False, cause, compute.replace_substring(texts, ",", ".").view(pa.string()))
    words.refuse(~np.isfinite(values), cause)
    return values


def _as_text(block: Block, column: Any, doubts: list[str]) -> Any:
    """Only the distinct ids that are not ASCII need decoding. Those that Windows-1252 would garble are refused."""
    ids = column.dictionary.view(pa.string())
    if not block.file.encoding and (chosen := compute.invert(compute.string_is_ascii(ids))).true_count:
        listed = column.dictionary.filter(chosen).to_pylist()
        encoding = encoding_of(data := b"\n".join(listed))
        texts = data.decode(encoding, "surrogateescape")
        if not encoding.lower().startswith("utf-8") or re.search("[\udc80-\udcff]", texts):
            odd = next(filter(_NOT_WESTERN.search, listed), None if encoding == "Windows-1252" else listed[0])
            if odd:
                line = len(block.data[: block.data.find(odd) + 1].splitlines()) - 1
                raise block.fault(line, f"ids such as {shown(odd)} are not all UTF-8 or Western. Give the `encoding`.")
            doubts.append(
                f"{block.file} is not UTF-8, and is read as Windows-1252, with ids such as "
                f"{texts.splitlines()[0][:60]!r}. If that is wrong, give its `encoding`."
            )
        ids = compute.replace_with_mask(ids, chosen, pa.array(texts.split("\n"), pa.string()))
    ids = compute.utf8_trim_whitespace(ids, memory_pool=pa.system_memory_pool())
    return pa.DictionaryArray.from_arrays(column.indices, ids, safe=False)
