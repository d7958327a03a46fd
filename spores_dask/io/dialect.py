"""Works out, from its first lines, how a table of triplets was saved."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .text import fault, first_lines, parse_number

Columns = Sequence[str | int] | None
_DELIMITERS = ("::", "\t", ";", "|", ",", " ")
_SAMPLE = 200
_NAMES = (
    r"(user|customer|row|source|doc|document|reviewer|visitor)(id)?|uid|i",
    r"(item|movie|film|product|col|column|target|word|term|book|song|track|artist)(id)?|isbn|iid|j",
    r"ratings?|values?|val|counts?|scores?|weights?|plays|stars|data",
)
_NEVER_USED = r"|unnamed0|indexlevel0|time(stamp)?|date"  # a data frame's index, or a time
_SPACED_DECIMAL = re.compile(r"\S +\S+ .*\d,\d")  # three fields, the last with a decimal comma
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SURELY_DECIMAL = re.compile(rb",(\d{1,2}|\d{4,})(?![\d,])")


class Dialect(NamedTuple):
    delimiter: str
    width: int  # fields in a line
    columns: tuple[int, ...]  # of the row id, the column id and, if there is one, the value
    decimal_comma: bool | None  # None if the first lines hold whole numbers only
    whole_ids: bool  # are the first lines' ids all integers?
    body: int  # the offset of the first triplet


def split(line: str, delimiter: str) -> list[str]:
    if delimiter == "::":
        line, delimiter = line.replace("::", "\x1f"), "\x1f"
    line = line.strip() if delimiter == " " else line
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def is_skipped(line: str) -> bool:
    return line.startswith(("# ", "% ", "%%")) or not line.strip(' \t,;|:"#%')


def parse_value(text: str, decimal_comma: bool | None) -> float | None:
    return parse_number((text.replace(",", ".") if decimal_comma else text).replace("−", "-"), float)


def choose_columns(path: Path, names: Sequence[str] | None, width: int, wanted: Columns) -> tuple[int, ...]:
    """Those that are asked for, or that have the usual names, or else the first three."""
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names or ()]
    if wanted is not None:
        found = [n if isinstance(n, int) else _position(n, names or ()) for n in wanted]
        if len(set(found)) != len(found) or len(found) not in (2, 3) or not all(0 <= n < width for n in found):
            raise ValueError(
                f"{path}: columns must be two or three of {list(names or range(width))}, not {list(wanted)}"
            )
        return tuple(found)
    named = [next((n for n, name in enumerate(plain) if re.fullmatch(pattern, name)), None) for pattern in _NAMES]
    ignored = _NEVER_USED if None in named[:2] else f"{_NEVER_USED}|id"
    usable = [n for n in range(width) if n in named or not (plain and re.fullmatch(ignored, plain[n]))]
    unused = [n for n in usable if n not in named]
    first_three = None in named[:2] and all(n in (None, usual) for n, usual in zip(named, usable, strict=False))
    if 0 < named.count(None) < len(unused) and not first_three:
        raise ValueError(
            f"{path}: cannot tell which of the columns {list(names or ())} are the row id, the column id and the "
            "value. Name them with `columns`."
        )
    rest = iter(unused)
    chosen = [next(rest, None) if n is None else n for n in named]
    if None in chosen[:2]:
        raise ValueError(
            f"{path}: triplets need a row id and a column id, but the columns are {list(names or range(width))}"
        )
    return tuple(n for n in chosen if n is not None)


def _position(name: str, names: Sequence[str]) -> int:
    return next((n for n, own in enumerate(names) if own.lower() == name.lower()), -1)


def find_dialect(path: Path, wanted: Columns) -> Dialect | None:
    """None if the file has a header, and nothing more."""
    lines = list(itertools.islice(((at, line) for at, line in first_lines(path) if not is_skipped(line)), _SAMPLE))
    if not lines or "\0" in lines[0][1]:
        raise ValueError(f"{path} is {'not a matrix in any known format' if lines else 'empty'}")
    try:
        delimiter, width = _find_delimiter(path, lines)
        rows = [(at, split(line, delimiter)) for at, line in lines]
    except csv.Error as error:
        raise ValueError(f"{path} is not a table: {error}") from None
    while len(rows) > 1 and _is_title(rows[0][1], rows[1][1], width):
        rows.pop(0)  # a title
    names = rows.pop(0)[1] if _is_header(rows[0][1], [fields for _, fields in rows[1:]]) else None
    if not rows:
        return None
    if names and len(names) != width:
        raise fault(path, rows[0][0], f"it has {width} fields, but the header has {len(names)}")
    columns = choose_columns(path, names, width, wanted)
    commas = [(at, f[n]) for at, f in rows for n in columns[2:] if len(f) > n and "," in f[n]]
    if commas and all(_THOUSANDS.fullmatch(text) for _, text in commas):
        raise bad_value(path, *commas[0])
    points = any("." in f[n] for _, f in rows for n in columns[2:] if len(f) > n)
    decimal_comma = bool(commas) if commas or points or delimiter == "," else None
    whole_ids = all(f[n].isdecimal() for _, f in rows for n in columns[:2] if len(f) > n)
    return Dialect(delimiter, width, columns, decimal_comma, whole_ids, rows[0][0])


def settled(dialect: Dialect, data: bytes) -> Dialect:
    """The dialect of some later lines, which may be the first to show a decimal comma."""
    found = dialect.decimal_comma is None and b"," in data and _SURELY_DECIMAL.search(data)
    return dialect._replace(decimal_comma=True) if found else dialect


def bad_value(path: Path, offset: int, text: str) -> ValueError:
    if _THOUSANDS.fullmatch(text):
        return fault(
            path, offset, f"the comma in {text!r} could mark decimals or thousands. Save the values without it."
        )
    return fault(path, offset, f"the value {text[:60]!r} is not a finite real number")


def _find_delimiter(path: Path, lines: list[tuple[int, str]]) -> tuple[str, int]:
    later = [line for _, line in lines[len(lines) // 3 :]]
    for delimiter in _DELIMITERS:
        widths = Counter(len(split(line, delimiter)) for line in later)
        width = max(widths, key=lambda n: (widths[n], n))
        decimal = delimiter == "," and width == 2 and all(_SPACED_DECIMAL.search(line) for line in later)
        if width > 1 and not decimal and 2 * (len(later) - widths[1]) >= len(later):
            return delimiter, width
    raise fault(path, lines[0][0], f"expected a row id, a column id and a value, found {lines[0][1][:60]!r}")


def _has_number(fields: Sequence[str]) -> bool:
    return any(parse_value(field, True) is not None for field in fields)


def _is_header(first: list[str], rest: list[list[str]]) -> bool:
    """A first line of data with a bad value is no header, and has to be reported."""
    if _has_number(first):
        return False
    if any(
        re.fullmatch(pattern, re.sub(r"[\W_]", "", name.lower()))
        for name in first[:3]
        for pattern in _NAMES[:2]
        if len(name) > 1
    ):
        return True
    recurs = any(fields[n] == first[n] for fields in rest for n in (0, 1) if len(fields) > 1)
    alike = (
        all(re.sub(r"\d+", "0", first[n]) == re.sub(r"\d+", "0", rest[0][n]) for n in (0, 1))
        if rest and len(rest[0]) > 1
        else False
    )
    return not (recurs or alike) and (not rest or _has_number(rest[0]))


def _is_title(fields: list[str], following: list[str], width: int) -> bool:
    above_header = len(following) == width and not _has_number(following) and width > 2
    return (len(fields) != width and (above_header or not _has_number(fields))) or sum(map(bool, fields)) < 2
