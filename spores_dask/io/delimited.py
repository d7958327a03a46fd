"""Delimited text as a `Table`. Arrow splits regular lines, and Python's csv module the others."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from .columns import NUMBER
from .dialect import Dialect, Record, Stated, check_comment, is_filled, is_quoted, records, sniff, without_counts
from .sources import File
from .tables import MISSING_NUMBERS, Batch, Kinds, NumberError, Table, as_sample, with_partition
from .text import Span, TextBlock, Words, blocks, head, is_western, later_blocks, shown, spans, split_columns

_TEXT = pa.dictionary(pa.int32(), pa.binary())
_ODD_ID = r'^\s*($|["#%])|\xef\xbb\xbf|\x1a|\x00|\x1b\$'  # needs a closer look than Arrow's
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}([%s]\d{3})+([.,].*)?$"
_SPACE = r"( |'|\xc2?\xa0|\xe2\x80\xaf)"  # between thousands, where it can mean nothing else
_BLANK_LINE = re.compile(rb"^[\r\n]|\n[\r\n]|\r\r")
_BOTH_MARKS = re.compile(r"[+-]?[1-9]\d{0,2}(?:([.,])\d{3})+(?!\1)([.,])\d+")
_WHOLE = re.compile(r"[0-9]+(\.0)?")
# What R, databases and spreadsheets write for a missing id. Plain words, such as `null` and `None`, are ids.
_NO_NAMES = frozenset(["NA", "<NA>", "NULL", "\\N", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"])
_NO_IDS = MISSING_NUMBERS | _NO_NAMES  # in a column of numbered ids
_TOTAL = re.compile(rb'(?i)[\s"]*((grand )?totals?|totaa?le?|sum|summe|somme|gesamt(ergebnis)?):?"?\s*([,;|\s]|::)')
_SCANNED_BYTES = 2**18  # so that the temporaries stay in the cache


class TextLayout(NamedTuple):
    """All that is needed to read any block of a file."""

    dialect: Dialect
    kinds: Kinds
    labels: dict[int, str]  # of the same columns, for messages
    whole_ids: bool  # are they integers in the first lines?
    missing: dict[int, frozenset[str]]  # for each column of ids, the words that may stand for a missing one
    decimal: str | None  # the mark that the user gave, or that the first lines show
    given: bool  # whether the other mark is known to group thousands
    gaps: bool  # whether a missing cell is a null, and not an error
    blanks: bool  # whether a blank line above a row is a row of nulls
    advice: str  # for a value that is no number


def text_tables(files: Sequence[File], stated: Stated, gaps: bool = False) -> Iterator[Table]:
    first = None
    for top in map(head, files):
        dialect = sniff(top, stated, first)
        dialect = dialect if gaps else without_counts(top, dialect)
        first, sample = first or dialect, as_sample([row.fields for row in dialect.sample])
        if not sample:
            if _rows_follow(top, dialect):
                raise ValueError(f"{top.file} has too many comments or blank lines above its first row")
            continue
        names = _names(top, dialect, gaps)
        if names and (any(names[dialect.width :]) or any(sample[0][len(names) :])):
            raise top.fault(dialect.sample[0].line, f"it has {len(sample[0])} fields, but the header has {len(names)}")
        width = max(n + 1 for row in (names, *sample) for n, field in enumerate(row[: dialect.width]) if field)
        how = f"delimiter {dialect.delimiter!r}, {'a' if names else 'no'} header"
        names += [""] * (width - len(names)) if names else []
        parts = partial(_parts, top, dialect, names, stated, gaps)
        yield with_partition(Table(top.file.name, how, names[:width] or None, width, sample, parts), top.file, gaps)


def _names(top: TextBlock, dialect: Dialect, needed: bool) -> list[str]:
    """The header as text. Unless it is needed, names in an unknown encoding are escaped: positions still serve."""
    names = dialect.names or []
    if not any(re.search("[\udc80-\udcff]", name) for name in names):
        return [unicodedata.normalize("NFC", name) for name in names]
    fields = dict.fromkeys(field for row in (names, *(row.fields for row in dialect.sample)) for field in row)
    listed = [_as_bytes(field) for field in fields if not field.isascii()]
    if is_western(listed):
        return [_as_bytes(name).decode("cp1252") for name in names]
    if needed:
        raise _unknown_encoding(top, listed)
    return [_as_bytes(name).decode(errors="backslashreplace") for name in names]


def _as_bytes(field: str) -> bytes:
    return field.encode(errors="surrogateescape")


def _parts(
    top: TextBlock, dialect: Dialect, names: list[str], stated: Stated, gaps: bool, kinds: Kinds
) -> list[Callable[[], Iterator[Batch]]]:
    rows, decimal = [row.fields for row in dialect.sample], stated.decimal
    columns = {n: [row[n] for row in rows if n < len(row)] for n in kinds}
    values = {n: [text for text in columns[n] if text not in MISSING_NUMBERS] for n in kinds if kinds[n] is float}
    spelled = pa.array([text for texts in values.values() for text in texts if text.isascii()], pa.string())
    for both in filter(None, map(_BOTH_MARKS.fullmatch, spelled.to_pylist())):
        decimal = decimal or both[2]
    mark = decimal or _decimal_mark(spelled)
    labels = {n: f"column {names[n]!r}" if any(names[n : n + 1]) else f"column {n}" for n in kinds}
    whole_ids = all(text.isdecimal() for n in kinds if kinds[n] is str for text in columns[n])
    ids = {n: set(columns[n]) - _NO_IDS for n in kinds if kinds[n] is str and not (gaps or stated.keep_na)}
    missing = {n: _NO_IDS if texts and all(map(_WHOLE.fullmatch, texts)) else _NO_NAMES for n, texts in ids.items()}
    advice = "If that column is not the value, give `columns`."
    if not names and not all(NUMBER.fullmatch(text) for n in values for text in columns[n][:1]):
        advice += " If this line has the columns' names, say that there is a `header`."
    blanks = gaps and (stated.blanks or dialect.width == 1)
    layout = TextLayout(
        dialect._replace(sample=[]), kinds, labels, whole_ids, missing, mark, bool(decimal), gaps, blanks, advice
    )
    body, quoted = top.offset_of(dialect.body), any("\n" in "".join(row) for row in rows)
    return [
        partial(_batches, span, layout, quoted)
        for span in ([Span(top.file, body)] if quoted else spans(top.file, body))
    ]


def _decimal_mark(texts: Any) -> str | None:
    """The mark that some number shows, by having it where it cannot group thousands."""
    for mark in ",.":
        count = compute.match_substring(texts, mark).true_count
        if count > compute.match_substring_regex(texts, _THOUSANDS % mark).true_count:
            return mark
    return None


def _batches(span: Span, layout: TextLayout, quoted: bool) -> Iterator[Batch]:
    for block in blocks(span, quoted=quoted):
        where = partial(_place, Span(span.file, block.offset), len(block.data), layout)
        columns = _regular(block, layout)
        batch = Batch(columns, where) if columns else _irregular(block, layout, where)
        columns = batch.columns
        _check_totals(block, columns, layout)
        columns |= _as_text(block, {n: column for n, column in columns.items() if column.type == _TEXT})
        yield batch


def _check_totals(block: TextBlock, columns: dict[int, Any], layout: TextLayout) -> None:
    """Raises if the file's last row calls itself a total, and has a number that is as large as one."""
    last = b"".join(block.data[-(2**12) :].rstrip(b",; \t\r\n").splitlines()[-1:])
    if not _TOTAL.match(last):
        return
    numbers = [columns[n].fill_null(0).to_numpy() for n in columns if layout.kinds[n] is float]
    summed = any(len(values) > 2 and abs(values[-1]) >= 0.999 * abs(values[:-1].sum()) > 0 for values in numbers)
    if summed and not _rows_follow(block, layout.dialect):
        cause = f"{shown(last)} looks like the total of the rows above. Delete it, or move it up if it is a row too."
        raise block.fault(_rows(block, layout)[-1].line, cause)


def _place(span: Span, size: int, layout: TextLayout, row: int) -> str:
    """Where a block's row is. The block is read again, so that its batch need not keep it."""
    block = next(blocks(span, size))
    return block.place(_rows(block, layout)[row].line)


def _regular(block: TextBlock, layout: TextLayout) -> dict[int, Any] | None:
    """The columns of a block, read at once, or None if any line needs a closer look."""
    (delimiter, width, names), kinds, data = layout.dialect[:3], layout.kinds, block.data
    if len(delimiter.encode()) > 1:
        data, delimiter = data.replace(delimiter.encode(), b"\x1f"), "\x1f"
    commented = 0 not in kinds and (b"#" in data or b"%" in data) and re.search(rb"(?:^|[\r\n]) *[#%]+[\s%]", data)
    if commented or (delimiter == " " and b"\t" in data) or (layout.blanks and _BLANK_LINE.search(data)):
        return None
    if _has_text_after_quotes(data, delimiter):
        return None
    unsettled = not layout.decimal and delimiter != "," and (b"," in data or b"." in data)
    for id_type in [pa.int32(), _TEXT] if layout.whole_ids and not _has_padded_number(data) else [_TEXT]:
        types = {n: id_type if kinds[n] is str else _TEXT if unsettled else pa.float64() for n in sorted(kinds)}
        if found := split_columns(data, list(map(types.get, range(width))), delimiter, layout.decimal or "."):
            break
    else:
        return None
    columns = dict(zip(types, found, strict=True))
    ids = {n: column.dictionary for n, column in columns.items() if kinds[n] is str and column.type == _TEXT}
    odd = any(compute.match_substring_regex(texts, _ODD_ID).true_count for texts in ids.values())
    odd = odd or any(_among(ids[n], layout.missing[n]).any() for n in layout.missing.keys() & ids.keys())
    if odd or (names and len(ids) == len(kinds) and all(_lists(ids[n], names[n : n + 1]) for n in ids)):
        return None
    with suppress(ValueError):
        for n in (n for n in kinds if kinds[n] is float and unsettled):  # each spelling is judged once
            words = Words(block, columns[n].dictionary, np.zeros(len(columns[n].dictionary), int))
            columns[n] = pa.array(_values(words, n, layout)).take(columns[n].indices)
        if all(np.isfinite(np.from_dlpack(columns[n])).all() for n in kinds if kinds[n] is float):
            return columns
    return None


def _has_text_after_quotes(data: bytes, delimiter: str) -> bool:
    """Could a field go on after its closing quote? Arrow would drop its quotes."""
    ends = rf"\x{ord(delimiter):02x}\r\n"
    pattern = rf'(^|[{ends}])"([^"]|"")*"[^"{ends}]'
    return b'"' in data and bool(compute.match_substring_regex(pa.array([data], pa.large_binary()), pattern).true_count)


def _among(texts: Any, words: frozenset[str]) -> np.ndarray:
    return np.asarray(compute.is_in(texts, pa.array(map(str.encode, words), pa.binary())), bool)


def _lists(ids: Any, names: list[str]) -> bool:
    trimmed = compute.ascii_trim_whitespace(ids.view(pa.string())).view(pa.binary())
    return any(compute.index(trimmed, name.encode(errors="surrogateescape")).as_py() >= 0 for name in names)


def _has_padded_number(data: bytes) -> bool:
    """Whether there is a number such as 007 or -0, which is not spelled as its integer would be."""
    for start in range(0, len(data), _SCANNED_BYTES):
        text = np.frombuffer((data[start - 1 : start] or b" ") + data[start : start + _SCANNED_BYTES + 1], np.uint8)
        digit = text - ord("0") < 10
        if ((text[1:-1] == ord("0")) & digit[2:] & ~digit[:-2] & (text[:-2] != ord("."))).any():
            return True
    return b"-" in data and re.search(rb"-0(?!\.)", data) is not None


def _rows(block: TextBlock, layout: TextLayout) -> list[Record]:
    """The lines that are rows. The others are comments, are blank, or repeat the header, as joined files do."""
    dialect, rows = layout.dialect, []
    repeated = dialect.names if dialect.width > 1 and not all(map(str.isdecimal, dialect.names or ())) else None
    for record in records(block, dialect.delimiter, dialect.comments):
        if record.marked:
            check_comment(block, record, dialect, max(layout.kinds) + 1)
        elif any(record.fields):
            if record.fields != repeated:
                rows.append(record)
        elif layout.gaps and (record.fields or layout.blanks):
            rows.append(record._replace(fields=[""] * dialect.width) if record.fields else record)
    end = len(rows)
    while end and not rows[end - 1].fields:  # a blank line may be a row, but not at the file's end
        end -= 1
    if end < len(rows) and not _rows_follow(block, dialect):
        del rows[end:]
    return [row if row.fields else row._replace(fields=[""] * dialect.width) for row in rows]


def _rows_follow(block: TextBlock, dialect: Dialect) -> bool:
    return any(
        any(map(is_filled, records(later, dialect.delimiter, dialect.comments))) for later in later_blocks(block)
    )


def _irregular(block: TextBlock, layout: TextLayout, where: Callable[[int], str]) -> Batch:
    rows, width, last = _rows(block, layout), layout.dialect.width, max(layout.kinds)
    for line, fields, *_ in rows:
        if len(fields) <= last or any(fields[width:]):
            lacking = f", and so no {layout.labels[last]}" if len(fields) <= last else ""
            raise block.fault(
                line, f"expected {width} fields, found {len(fields)}{lacking}: {shown(block.lines()[line])}"
            )
    columns, lines = {}, np.array([row.line for row in rows], int)
    for n, kind in layout.kinds.items():
        words = Words(block, pa.array([_as_bytes(row.fields[n]) for row in rows], pa.binary()), lines)
        columns[n] = _ids(words, n, layout) if kind is str else _numbers(words, n, layout)
    doubts = tuple((n, doubt) for n in layout.missing if (doubt := _doubt_of_ids(block, rows, n, layout)))
    return Batch(columns, where, np.array([not any(row.fields) for row in rows], bool), doubts)


def _doubt_of_ids(block: TextBlock, rows: list[Record], n: int, layout: TextLayout) -> str | None:
    """The error for an `NA` without quotes, which could be Namibia. Among quoted ids it is missing, and this raises."""
    delimiter = layout.dialect.delimiter
    bare = next((row for row in rows if row.fields[n] in _NO_NAMES and not is_quoted(row, n, delimiter)), None)
    if bare is None:
        return None
    subject = f"{block.place(bare.line)}: the id {bare.fields[n]!r} in {layout.labels[n]}"
    others = [row for row in rows if row.fields[n] not in _NO_NAMES]
    if others and all(is_quoted(row, n, delimiter) for row in others):
        raise ValueError(f"{subject} is missing, since the others have quotes. Fill it in, or delete the line.")
    return (
        f"{subject} could stand for a missing one. If so, fill it in, or delete the line. If it is a name, put it in "
        "quotes, or give `keep_na` as True."
    )


def _ids(words: Words, n: int, layout: TextLayout) -> Any:
    empty, label = compute.equal(words.texts, b""), layout.labels[n]
    words.refuse(compute.match_substring(words.texts, "\0"), f"{{}} in {label} has a NUL character")
    shifted = compute.match_substring(words.texts, "\x1b$")
    words.refuse(shifted, f"{{}} in {label} is not UTF-8. Give the `encoding`, such as iso2022_jp.")
    if layout.gaps:
        return compute.if_else(empty, None, words.texts).dictionary_encode()
    words.refuse(empty, f"{label} is empty")
    if layout.missing.get(n) == _NO_IDS:
        words.refuse(
            _among(words.texts, _NO_IDS), f"the id {{}} in {label} is missing. Fill it in, or delete the line."
        )
    words.refuse(compute.match_substring(words.texts, "\n"), f"the id {{}} in {label} spans lines")
    return words.texts.dictionary_encode()


def _numbers(words: Words, n: int, layout: TextLayout) -> Any:
    missing = _among(words.texts, MISSING_NUMBERS)
    if not layout.gaps:
        words.refuse(missing, f"the value {{}} in {layout.labels[n]} is missing. Fill it in, or delete the line.")
    values = np.zeros(len(missing))
    values[~missing] = _values(words.take(np.flatnonzero(~missing)), n, layout)
    return pa.array(values, mask=missing if missing.any() else None)


def _values(words: Words, n: int, layout: TextLayout) -> np.ndarray:
    texts, decimal, label = compute.replace_substring(words.texts, "−", "-"), layout.decimal, layout.labels[n]
    if (
        spaced := compute.match_substring_regex(texts, rf"^[+-]?[1-9]\d{{0,2}}({_SPACE}\d{{3}})+([.,]\d*)?$")
    ).true_count:
        texts = compute.if_else(spaced, compute.replace_substring_regex(texts, _SPACE, ""), texts)
    if not layout.given and decimal != ",":
        decimal = "," if (shows := _decimal_mark(texts)) == "," else decimal or shows
    if not decimal and layout.dialect.delimiter == ",":  # which those who write thousands with points do not use
        decimal = "."
    for mark, name in ((",", "comma"), (".", "point")):
        if mark != decimal:
            grouped = compute.match_substring_regex(texts, _THOUSANDS % mark)
            if not layout.given:
                doubt = f"the {name} in {{}} in {label} could mark decimals or thousands. Give the `decimal` mark."
                both = compute.match_substring(texts, "." if mark == "," else ",")
                words.refuse(compute.and_not(grouped, both), doubt)
            texts = compute.if_else(grouped, compute.replace_substring(texts, mark, ""), texts)
    if layout.gaps:
        cause = f"the {label} has {{}}, which is not a finite number."
    else:
        cause = f"the value {{}} in {label} is not a finite real number. {layout.advice}"
    try:
        values = words.numbers(False, cause, compute.replace_substring(texts, ",", ".").view(pa.string()))
        words.refuse(~np.isfinite(values), cause)
    except ValueError as error:
        raise NumberError(str(error), n) from None
    return values


def _as_text(block: TextBlock, columns: dict[int, Any]) -> dict[int, Any]:
    """Columns of bytes as text, with accents composed. Only distinct ids that are not ASCII need the work."""
    ids = {n: column.dictionary.view(pa.string()) for n, column in columns.items()}
    chosen = {n: compute.invert(compute.string_is_ascii(texts)) for n, texts in ids.items()}
    listed = {n: columns[n].dictionary.filter(mask).to_pylist() for n, mask in chosen.items() if mask.true_count}
    joined = [data for some in listed.values() for data in some]
    encoding = "utf-8"
    try:
        pa.array(joined, pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        if not is_western(joined):
            raise _unknown_encoding(block, joined) from None
        encoding = "cp1252"
    for n, some in listed.items():
        texts = unicodedata.normalize("NFC", b"\0".join(some).decode(encoding)).split("\0")
        ids[n] = compute.replace_with_mask(ids[n], chosen[n], pa.array(texts, pa.string()))
    trim = partial(compute.utf8_trim_whitespace, memory_pool=pa.system_memory_pool())
    return {n: pa.DictionaryArray.from_arrays(columns[n].indices, trim(ids[n]), safe=False) for n in columns}


def _unknown_encoding(block: TextBlock, texts: list[bytes]) -> ValueError:
    odd = next(data for data in texts if data.decode(errors="ignore").encode() != data)
    line = len(block.data[: max(0, block.data.find(odd.partition(b'"')[0])) + 1].splitlines()) - 1
    cause = f"{shown(odd)} is not UTF-8, and the text does not tell what it is. Give the `encoding`: Excel's is cp1252"
    return block.fault(line, f"{cause} in Western Europe and America, cp1250 in Central Europe, or mac_roman on a Mac.")
