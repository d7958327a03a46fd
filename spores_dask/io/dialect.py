"""Works out a table's delimiter and header from its first lines, or says that they do not tell.

DuckDB's sniffer always answers, and so is wrong without a word: it takes `alice,book` and `1,2,good` for headers,
and finds neither `::` nor spaces.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from statistics import mode
from typing import Any, NamedTuple

from .columns import NUMBER, id_names
from .text import HEAD_LINES, Block, shown

Record = tuple[int, list[str]]  # a line's number within its block, and its fields
_DELIMITERS = ("\t", "::", ";", "|", ",", " ")
_SKIPPED = re.compile(rb'# |% |%%|[ \t,;|:"#%]*$')


class Dialect(NamedTuple):
    delimiter: str
    width: int  # the usual number of fields in a line
    names: list[str] | None
    records: list[Record]  # the first after the header


def records(block: Block, delimiter: str, sample: bool = False) -> Iterator[Record]:
    """Without comments, blank rows and spaces around fields. Bytes that are not UTF-8 are carried as they are."""
    lines = ["\n" if _SKIPPED.match(own) else own.decode(errors="surrogateescape") + "\n" for own in block.lines()]
    if delimiter == " ":
        lines = [own.replace("\t", " ").strip() + "\n" for own in lines]
    elif len(delimiter) > 1:
        lines, delimiter = [own.replace(delimiter, "\x1f") for own in lines], "\x1f"
    if sample:  # a huge field says no more than its beginning
        lines = [re.sub(r'([^\s,;|"]{999})[^\s,;|"]+', r"\1", own) if len(own) > 999 else own for own in lines]
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for fields in reader:
            if reader.line_num > line + 1 and not sample:  # a stray quote would swallow lines
                next(csv.reader(lines[line : reader.line_num], reader.dialect, strict=True))
            if fields:
                yield line, [field.strip() for field in fields]
            line = reader.line_num
    except csv.Error as error:
        if not (sample and line):  # under a wrong delimiter, a sample may end early
            raise block.fault(line, f"a quote is not closed, or a field is too long: {error}") from None


def sniff(top: Block, delimiter: str | None, header: bool | None, first: Dialect | None) -> Dialect:
    """`first` is the dialect of the first part, if this is a later one."""
    readings = {
        d: [*itertools.islice(records(top, d, True), HEAD_LINES)] for d in [delimiter] * bool(delimiter) or _DELIMITERS
    }
    if not any(readings.values()) or b"\0" in top.data[:512] or re.match(rb'\s*(\[\s*)?\{\s*"|\s*<[!?h]', top.data):
        raise ValueError(f"{top.file} is {'not a matrix in any known `format`' if any(readings.values()) else 'empty'}")
    fitting = [d for d, rows in readings.items() if rows and _width(rows) > 1]
    scores = {d: _evidence(d, readings[d], {*fitting} - {d, " "}) for d in fitting}
    best = [d for d in fitting if scores[d] == max(scores.values())]
    if len(best) != 1:
        cause = f"{' and '.join(map(repr, best))} could each be" if best else "expected several fields, but cannot find"
        raise _doubt(top, max(readings.values(), key=len), f"{cause} the delimiter. Give `delimiter`.")
    rows, width, title = readings[best[0]], _width(readings[best[0]]), None
    while len(rows) > 1 and _is_title(rows[0][1], rows[1][1], width):
        title = rows.pop(0)
    if (
        title
        and header is not False
        and len(title[1]) == width - 1 > 1
        and (header or id_names(title[1]))
        and not id_names(rows[0][1])
    ):
        return Dialect(best[0], width, ["", *title[1]], rows)  # R writes no name above the row names
    if header is None and not (first and first.names and sorted(first.names) == sorted(rows[0][1])):
        header = _is_header(rows[0][1], [own for _, own in rows[1:] if len(own) >= width], best[0], rows[0][0])
        if header is None and first is None:
            raise _doubt(top, rows, "this line could be a header or data. Say which with `header`.")
        if not header and title and (len(title[1]) > 2 or id_names(title[1])) and all(title[1][:2]) and best != [" "]:
            raise _doubt(
                top, [title, *rows], f"this could be a title or a header that lacks {width} fields. Give `header`."
            )
        header = bool(header)
    return Dialect(best[0], width, *((None, rows) if header is False else (rows[0][1], rows[1:])))


def _doubt(top: Block, rows: list[Record], cause: str) -> ValueError:
    lines = top.lines()
    return top.fault(rows[0][0], cause + "".join(f"\n  {n + 1}: {shown(lines[n])}" for n, _ in rows[:3]))


def _width(rows: list[Record]) -> int:
    return mode(sorted((len(fields) for _, fields in rows[len(rows) // 3 :]), reverse=True))


def _has_number(fields: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, fields))


def _evidence(delimiter: str, rows: list[Record], rivals: set[str]) -> tuple[Any, ...]:
    """What speaks for a delimiter, weightiest first."""
    width = _width(rows)
    full = [fields for _, fields in rows if len(fields) >= width]
    later = full[len(full) // 3 :]
    clean = [not any(rival in fields[n] for fields in later for rival in rivals) for n in (0, 1)]
    headed = id_names(full[0]) or (not _has_number(full[0]) and all(map(_has_number, later)))
    valued = sum(_has_number(fields[2:3]) for fields in later) > 0.9 * len(later)
    return headed, delimiter == "\t" and clean[0], valued, all(clean), delimiter != " ", delimiter == "\t", len(full)


def _is_title(fields: list[str], following: list[str], width: int) -> bool:
    above_header = len(following) == width and not _has_number(following) and width > 2
    filled = len(fields) - next((n for n, own in enumerate(reversed(fields)) if own), 0)
    odd = not filled <= width <= len(fields) + (not following[-1]) or sum(map(bool, fields)) < 2 - (not fields[0])
    return odd and (above_header or not _has_number(fields))


def _is_header(first: list[str], rest: list[list[str]], delimiter: str, line: int) -> bool | None:
    """None if it could be either."""
    counting = list(map(str, range(len(first))))  # as pandas names columns that have no names
    if _has_number(first):
        numbered = first == counting and not line and delimiter != " " and (len(first) > 2 or delimiter != "\t")
        misfit = rest and not _has_number(first[:2]) and all(NUMBER.fullmatch(own) for row in rest for own in row[:2])
        return None if numbered or misfit or not first[0] or id_names(first) else False
    recurs = any(own in first[:2] for row in rest if row != first for own in row[:2])
    columns = list(zip(*(row for row in rest if row != first), strict=False))
    if id_names(first):
        return True if not recurs or any(map(_has_number, rest)) else None
    spelled = [[re.sub(r"\d+", "0", own) for own in row[:2]] for row in (first, *rest)]
    hashes = len(rest) > 1 and any(
        len(own) > 9 and {*map(len, rest)} == {len(own)} for own, rest in zip(first[:2], columns, strict=False)
    )
    if recurs or hashes or spelled[0] in spelled[1:] or re.fullmatch(r"(?i)|n/?a|null|none|[?-]", [*first, "x"][2]):
        return False  # and a bad value in it is reported
    digits = [
        all(re.search(r"\d", own) for own in column) and not re.search(r"\d", name)
        for name, column in zip(first, columns, strict=False)
    ]
    return True if any(digits) or (rest and all(map(_has_number, rest))) else None
