"""Works out a table's delimiter and header from its first lines, or says that they do not tell.

DuckDB's sniffer always answers, and so is wrong without a word: it takes `alice,book` and `1,2,good` for headers,
and finds neither `::` nor spaces.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from statistics import mode
from typing import NamedTuple

from .columns import NUMBER, id_names, is_row_name
from .text import HEAD_LINES, Block, shown

_DELIMITERS = ("\t", "::", ";", "|", ",", " ")
_SKIPPED = re.compile(r'# |% |%%|[ \t,;|:"#%]*$')  # comments and blank rows
_MARKUP = re.compile(rb'\s*((\[\s*)?\{\s*"|<[!?h])')
_BAD_VALUE = re.compile(r"(?i)|#?n/?a|nan|null|none|[?-]|\W?\d.*")


class Record(NamedTuple):
    line: int  # within its block, from 0
    fields: list[str]


class Dialect(NamedTuple):
    delimiter: str
    width: int  # the usual number of fields in a line
    names: list[str] | None
    sample: list[Record]  # the first after the header


def records(block: Block, delimiter: str) -> Iterator[Record]:
    """Without spaces around fields. Bytes that are not UTF-8 are carried as they are."""
    mark, end = delimiter if len(delimiter.encode()) == 1 else "\x1f", 0
    lines = [own.decode(errors="surrogateescape").replace(delimiter, mark) for own in block.lines()]
    lines = [own.replace("\t", " ").strip(" ") or " " for own in lines] if mark == " " else lines
    for at, line in enumerate(lines):
        if at < end or _SKIPPED.match(line.replace("\x1f", ",")):
            continue
        if '"' in line:
            fields, end = _quoted(block, lines, at, mark)
        else:
            fields = [own for own in line.split(mark) if own or mark != " "]
        yield Record(at, [own.strip().replace(mark, delimiter) for own in fields])


def _quoted(block: Block, lines: list[str], at: int, mark: str) -> tuple[list[str], int]:
    """The fields, and the line after them. Only quotes that are closed as they should be may span lines."""
    for stop, strict in ((len(lines), True), (at + 1, False)):
        rest = (lines[n] + "\n" for n in range(at, stop))
        reader = csv.reader(rest, delimiter=mark, skipinitialspace=True, strict=strict)
        try:
            return next(reader), at + reader.line_num
        except csv.Error as error:
            cause = f"cannot split the line: {error}"
    raise block.fault(at, cause)


def sniff(top: Block, delimiter: str | None, header: bool | None, first: Dialect | None) -> Dialect:
    """`first` is the dialect of the first part, if this is a later one."""
    if b"\0" in top.data[:512] or _MARKUP.match(top.data):
        raise ValueError(f"{top.file} is not a matrix in any known `format`")
    delimiter, rows = _find_delimiter(top, [delimiter] if delimiter else list(_DELIMITERS))
    width, title = _width(rows), Record(0, [])
    while len(rows) > 1 and _is_title(rows[0].fields, rows[1].fields, width):
        title = rows.pop(0)
    names, rest = rows[0].fields, [own.fields for own in rows[1:] if len(own.fields) >= width]
    quoted = all(top.lines()[own.line].startswith(b'"') for own in (title, rows[0]))
    if (
        len(title.fields) == width - 1 > 1
        and quoted
        and delimiter in " \t"
        and header is not False
        and _has_number(names)
    ):
        return Dialect(delimiter, width, ["", *title.fields], rows)  # R writes no name above the row names
    seen = _is_header(rows[0], rest, delimiter)
    if first and first.names:  # a later part repeats the header, has one of its own, or was cut off by `split`
        seen = header = sorted(first.names) == sorted(names) or bool(seen)
    if header is not False and not seen and sum(map(bool, title.fields)) > 1 + (delimiter == " "):
        raise _doubt(top, [title, *rows], f"expected {width} fields. To skip this line, say that there is no `header`.")
    if header is None and seen is None and first is None:
        raise _doubt(top, rows, "this line could be a header or data. Say which with `header`.")
    headed = seen if header is None else header
    return Dialect(delimiter, width, names, rows[1:]) if headed else Dialect(delimiter, width, None, rows)


def _doubt(top: Block, rows: list[Record], cause: str) -> ValueError:
    lines = top.lines()
    return top.fault(rows[0].line, cause + "".join(f"\n  {n + 1}: {shown(lines[n])}" for n, _ in rows[:3]))


def _width(rows: list[Record]) -> int:
    return mode(sorted((len(fields) for _, fields in rows[len(rows) // 3 :]), reverse=True))


def _has_number(fields: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, fields))


def _find_delimiter(top: Block, candidates: list[str]) -> tuple[str, list[Record]]:
    readings = {own: list(itertools.islice(records(top, own), HEAD_LINES)) for own in candidates}
    if not all(readings.values()):
        raise ValueError(f"{top.file} is empty")
    fitting = {own for own, rows in readings.items() if _width(rows) > 1 or len(candidates) == 1}
    scores = {own: _evidence(own, readings[own], fitting - {own, " "}) for own in sorted(fitting)}
    best = [own for own, score in scores.items() if score == max(scores.values())]
    if len(best) != 1:
        cause = f"{' and '.join(map(repr, best))} could each be" if best else "expected several fields, but cannot find"
        raise _doubt(top, readings[candidates[0]], f"{cause} the delimiter. Give `delimiter`.")
    return best[0], readings[best[0]]


def _evidence(delimiter: str, rows: list[Record], rivals: set[str]) -> tuple[int, ...]:
    """What speaks for a delimiter, weightiest first. Spaces are common within fields, and tabs are not."""
    width, is_tab = _width(rows), delimiter == "\t"
    full = [fields for _, fields in rows if len(fields) >= width]
    later = full[len(full) // 3 :]
    headed = id_names(full[0]) or (not _has_number(full[0]) and all(map(_has_number, later)))
    valued = sum(_has_number(fields[2:3]) for fields in later) > 0.9 * len(later)
    clean_ids = [not any(rival in fields[n] for fields in later for rival in rivals) for n in (0, 1)]
    return headed, is_tab and clean_ids[0], valued, all(clean_ids), delimiter != " ", is_tab, len(full)


def _is_title(fields: list[str], following: list[str], width: int) -> bool:
    above_header = len(following) == width > 2 and not _has_number(following)
    misfits = any(fields[width:]) or len(fields) < width - (not following[-1])
    lone = sum(map(bool, fields)) < 1 + bool(fields[0])
    return (misfits or lone) and (above_header or not _has_number(fields))


def _is_header(top: Record, rest: list[list[str]], delimiter: str) -> bool | None:
    """None if it could be either."""
    first, rest = top.fields, [row for row in rest if row != top.fields]
    if _has_number(first):
        # pandas numbers columns that have no names. Edge lists with spaces or tabs often begin with 0 and 1.
        edges = delimiter == " " or (delimiter == "\t" and len(first) == 2)
        numbered = first == [*map(str, range(len(first)))] and not top.line and not edges
        words_above_ids = rest and not _has_number(first[:2]) and all(NUMBER.fullmatch(f) for r in rest for f in r[:2])
        return None if numbered or words_above_ids or not first[0] or id_names(first) else False
    if any(map(_BAD_VALUE.fullmatch, first[2:3])) and any(r[2] for r in rest) and not id_names(first):
        return False  # and the value is reported
    forms = [[_form(own) for own in row[:2]] for row in (first, *rest)]
    like_data = forms[0] in forms[1:] or any(own in first[:2] for row in rest for own in row[:2])
    above_numbers = bool(rest) and all(map(_has_number, rest))
    if id_names(first) or is_row_name(first[0]):
        return True if above_numbers or not like_data else None
    return False if like_data else above_numbers or None


def _form(text: str) -> str:
    """Alike for ids that differ only in their numbers, and for hashes of one length."""
    return f"{len(text)} " if re.fullmatch(r"(?=.*\d)[\w-]{10,}", text) else re.sub(r"\d+", "0", text)
