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

from .columns import NUMBER, id_names, is_row_name, may_lack_last_name
from .tables import MOST_COLUMNS, check_width
from .text import HEAD_LINES, TextBlock, later_blocks, shown

_DELIMITERS = ("\t", "::", ";", "|", ",", " ")
_MARKED = re.compile(r"# |% |%%|[#%]+$")
_HINT = re.compile(rb'"?sep=([^"])"?[,;\t]*')  # Excel's, in the first line
_MARKUP = re.compile(rb'\s*((\[\s*)?\{\s*"|<[!?h])')
_BAD_VALUE = re.compile(r"(?i)|#?n/?a|nan|null|none|[?-]|\W?\d.*")
_COUNT = re.compile(r"[0-9]{1,15}")
_DOUBLED = r'"[^"]*(?:""[^"]*)*"'  # a quoted field
_ESCAPED = r'"[^"\\]*(?:\\.[^"\\]*)*"'  # the same as R's write.table and Spark write it
_FEWEST_COUNTED = 3  # with fewer rows, a line may be their count by chance


class Stated(NamedTuple):
    """What the user has said of a table's text."""

    delimiter: str | None = None
    header: bool | None = None
    decimal: str | None = None
    comments: bool | None = None
    keep_na: bool = False
    named: bool = False  # whether the user names columns, which implies a header, but not where its names belong
    blanks: bool = False  # whether a blank line above a row is a row too, in a table with gaps


class Record(NamedTuple):
    line: int  # within its block, from 0
    fields: list[str]  # none for a blank line
    marked: bool = False  # whether it begins as a comment does
    text: str = ""  # as it is written, if it has quotes


class Dialect(NamedTuple):
    delimiter: str
    width: int  # the usual number of fields in a line
    names: list[str] | None
    sample: list[Record]  # the first rows after the header
    body: int  # the first line after the header
    numeric: tuple[int, ...]  # the columns that have only numbers in the sample
    comments: bool | None  # as the user has said


def records(block: TextBlock, delimiter: str, comments: bool | None) -> Iterator[Record]:
    """Every line's fields, without spaces around them. Bytes that are not UTF-8 are carried as they are."""
    mark, end = _mark(delimiter), 0
    lines = [line.decode(errors="surrogateescape").replace(delimiter, mark) for line in block.lines()]
    lines = [line.replace("\t", " ").strip(" ") for line in lines] if mark == " " else lines
    for at, line in enumerate(lines):
        if at < end:
            continue
        marked = comments is not False and bool(_MARKED.match(line))
        if mark not in line and (len(line) > csv.field_size_limit() or not line.strip()):
            fields = [line] if line.strip() else []
        elif '"' in line:
            fields, end = _quoted(block, lines, at, mark, at + 1 if marked else len(lines))
        elif mark == " " and "  " in line:
            fields = re.split(" +", line, maxsplit=MOST_COLUMNS)
        else:
            fields = line.split(mark, MOST_COLUMNS)
        fields = [field.strip().replace(mark, delimiter) for field in fields[: MOST_COLUMNS + 1]]
        yield Record(at, fields, marked, "\n".join(lines[at:end]))


def _mark(delimiter: str) -> str:
    """One character that stands for the delimiter."""
    return delimiter if len(delimiter.encode()) == 1 else "\x1f"


def _as_written(text: str, mark: str) -> Iterator[str]:
    """The fields with their quotes, of which the csv module keeps no trace."""
    other = f"[^{re.escape(mark)}]"
    field = rf" *((?:{_DOUBLED}|{_ESCAPED})(?= *(?!{other}))|{_DOUBLED}|){other}*"
    for found in re.finditer(f"({field}){re.escape(mark)}", text + mark):
        yield found[1].strip()


def _without_quotes(field: str) -> str:
    """Quotes that do not enclose the whole field, as in `"Weird" Al`, are part of its text."""
    if re.fullmatch(_DOUBLED, field):
        return field[1:-1].replace('""', '"')
    return re.sub(r'\\(["\\])', r"\1", field[1:-1]) if re.fullmatch(_ESCAPED, field) else field


def is_quoted(record: Record, n: int, delimiter: str) -> bool:
    """Is the field at that position in quotes?"""
    return next(itertools.islice(_as_written(record.text, _mark(delimiter)), n, None), "").startswith('"')


def is_filled(record: Record) -> bool:
    """Whether the line is neither a comment nor blank."""
    return not record.marked and any(record.fields)


def check_comment(block: TextBlock, record: Record, dialect: Dialect, needed: int) -> None:
    """Raises if a marked line could also be a row, which needs that many fields."""
    fields, width = record.fields, dialect.width
    if dialect.delimiter == " ":  # which stands between any words
        fits = needed <= len(fields) <= width and _fits_numbers(fields, dialect)
    else:
        fits = len(fields) >= max(needed, min(2, width)) and (not any(fields[width:]) or _has_number(fields[1:]))
    if fits and dialect.comments is None:
        raise block.fault(
            record.line,
            f"{shown(block.lines()[record.line])} could be a comment, or a row whose first column begins with "
            f"{fields[0][0]!r}. Say with `comments` whether such lines are comments.",
        )


def _fits_numbers(fields: list[str], dialect: Dialect) -> bool:
    return all(_BAD_VALUE.fullmatch(fields[n]) for n in dialect.numeric if 0 < n < len(fields))


def _quoted(block: TextBlock, lines: list[str], at: int, mark: str, limit: int) -> tuple[list[str], int]:
    """The fields, and the line after them. Only quotes that are closed as they should be may span lines."""
    for stop, strict in ((limit, True), (at + 1, False)):
        rest = (lines[n] + "\n" for n in range(at, stop))
        reader = csv.reader(rest, delimiter=mark, skipinitialspace=True, strict=strict)
        try:
            fields = next(reader)
        except csv.Error as error:
            cause = f"cannot split the line: {error}"
            continue
        # Many programs quote nothing between tabs. A quote that would swallow a row's tabs is then part of the text.
        if mark == "\t" and reader.line_num > 1 and "".join(fields).count(mark) >= lines[at].count(mark) > 0:
            return lines[at].split(mark), at + 1
        if not strict and not fields[-1].endswith("\n"):  # or else a quote is never closed
            fields = list(map(_without_quotes, _as_written(lines[at], mark)))
        return fields, at + reader.line_num
    raise block.fault(at, cause)


def sniff(top: TextBlock, stated: Stated, first: Dialect | None) -> Dialect:
    """Finds a file's dialect from its first lines. `first` is the dialect of the first part, if this is a later one."""
    if b"\0" in top.data[:512].partition(b"\n")[0] or top.data[:512].count(b"\0") > 32 or _MARKUP.match(top.data):
        raise ValueError(f"{top.file} is not a matrix in any known `format`. Save it as CSV, or pass a data frame.")
    if not stated.delimiter and (hint := _HINT.fullmatch(b"".join(top.lines()[:1]))):
        stated = stated._replace(delimiter=hint[1].decode("latin-1"))
    may_shift = stated.header is True
    if stated.named and stated.header is None:
        stated = stated._replace(header=True)
    delimiter, rows = _find_delimiter(top, stated)
    width = _width(rows)
    check_width(top.file.name, width)
    names, above, rows = _find_header(top, rows, delimiter, stated.header, may_shift, first)
    others = itertools.takewhile(
        lambda record: not rows or record.line <= rows[0].line, records(top, delimiter, stated.comments)
    )
    leading = [record for record in others if record.line > above]
    body = leading[0].line if leading else above + 1
    numeric = tuple(n for n in range(width) if rows and all(_has_number(row.fields[n : n + 1]) for row in rows[:20]))
    dialect = Dialect(delimiter, width, names, rows, body, numeric, stated.comments)
    marked = [record for record in leading if record.marked]
    if names:
        for record in marked:
            check_comment(top, record, dialect, width)
        return dialect
    # Above the first row, a comment often names the columns or gives their sizes.
    if marked and stated.header is not False and id_names(named := _unmarked(marked[-1])) and len(named) == width:
        return dialect._replace(names=named, body=marked[-1].line + 1)
    for record in marked:
        if 0 not in numeric and _fits_numbers(record.fields, dialect):
            check_comment(top, record, dialect, width)
    return dialect._replace(body=marked[-1].line + 1) if marked else dialect


def _unmarked(record: Record) -> list[str]:
    first = record.fields[0].lstrip("#% ")
    return [first, *record.fields[1:]] if first else record.fields[1:]


def _find_header(
    top: TextBlock, rows: list[Record], delimiter: str, header: bool | None, may_shift: bool, first: Dialect | None
) -> tuple[list[str] | None, int, list[Record]]:
    """The names, the last line that is no part of the rows (or -1), and the rows. With `may_shift`, the user has
    settled that a header that is one name short stands above row names."""
    width, at = _width(rows), 0
    if counts := _count_lines(top, rows, delimiter, header):
        return None, rows[counts - 1].line, rows[counts:]
    while at + 1 < len(rows) and width > 1:
        if header is not False and _has_row_names(top, rows[at:], delimiter, may_shift):
            return ["", *rows[at].fields], rows[at].line, rows[at + 1 :]
        if not (_is_title(rows[at].fields, rows[at + 1].fields, width) or _names_groups(rows[at:], width)):
            break
        at += 1
    titles, rows = rows[:at], rows[at:]
    names = rows[0].fields
    seen = _is_header(rows[0], [row.fields for row in rows[1:] if len(row.fields) >= width], delimiter)
    if first and first.names:  # a later part repeats the header, has one of its own, or was cut off by `split`
        seen = header = sorted(first.names) == sorted(names) or bool(seen)
    if not seen:
        _check_titles(top, titles, rows, delimiter, header)
    if header is None and seen is None and first is None:
        raise _doubt(top, rows, "this line could be a header or data. Say which with `header`.")
    if header and seen is False and not titles and _has_number(names):
        above = [record for record in itertools.islice(records(top, delimiter, True), rows[0].line) if record.marked]
        if above and len(named := _unmarked(above[-1])) == width and not _has_number(named):  # as NumPy writes it
            return named, above[-1].line, rows
    if seen if header is None else header:
        return names, rows[0].line, rows[1:]
    return None, titles[-1].line if titles else -1, rows


def _check_titles(
    top: TextBlock, titles: list[Record], rows: list[Record], delimiter: str, header: bool | None
) -> None:
    """Raises for a line above a table without a clear header that could be a row or the header, with fields missing."""
    begins_with_numbers = all(_has_number(row.fields[:1]) for row in rows)
    for title in titles:
        filled, width = sum(map(bool, title.fields)), _width(rows)
        found = f"expected {width} fields, found {filled}."
        if header and filled > 1:
            raise _doubt(top, [title, *rows], f"the header has {filled} names, but the rows have {width} fields.")
        if begins_with_numbers and not _has_number(title.fields[:1]):
            if header is not False and filled > 1 + (delimiter == " "):
                raise _doubt(top, [title, *rows], f"{found} To skip this line, say that there is no `header`.")
        elif len(title.fields) > 1 and not title.fields[0].startswith("sep=") and not header:
            raise _doubt(top, [title, *rows], f"{found} If this line is no part of the table, delete it.")


def _has_row_names(top: TextBlock, rows: list[Record], delimiter: str, settled: bool) -> bool:
    """Whether the first line is a header as R writes it, with no name above the row names."""
    names, rest, width = rows[0].fields, [row.fields for row in rows[1:]], _width(rows)
    if len(names) != width - 1 or not all(names) or any(len(row) != width for row in rest):
        return False
    labels, lines = [row[0] for row in rest], top.lines()
    quoted = all(lines[row.line].startswith(b'"') for row in rows[:2])
    numbered = labels == [str(n + 1) for n in range(len(labels))]
    if len(set(labels)) < len(labels) or not (quoted or any(row[-1] for row in rest)):
        return False
    if _is_header(rows[1], rest[1:], delimiter) or (width < 3 and not (quoted and numbered)):
        return False  # it is a title
    if _has_number(names) and not quoted:
        return False
    if settled or ((quoted or (numbered and width > 3)) and not may_lack_last_name(names, rest, not quoted)):
        return True
    cause = f"this line has {width - 1} fields and the next has {width}. Say with `header` whether it names all columns"
    raise _doubt(top, rows, f"{cause} but the row names in the first, as R writes it. Or add the missing name.")


def without_counts(top: TextBlock, dialect: Dialect) -> Dialect:
    """Leaves out a line below the header of triplets that gives their sizes, if the user calls it a comment."""
    if not dialect.names or len(dialect.sample) <= _FEWEST_COUNTED or dialect.comments is False:
        return dialect
    first, *entries = dialect.sample
    counts = [field for field in first.fields if field]
    if len(counts) not in (2, 3) or not all(map(_COUNT.fullmatch, counts)):
        return dialect
    if not _are_sizes(top, first._replace(fields=counts), entries):
        return dialect
    if dialect.comments is None:
        cause = "this line could be the sizes of what follows, or an entry. Say with `comments` whether to skip it."
        raise _doubt(top, dialect.sample, cause)
    return dialect._replace(sample=entries, body=first.line + 1)


def _count_lines(top: TextBlock, rows: list[Record], delimiter: str, header: bool | None) -> int:
    """How many of the first lines give the sizes of what follows, as above a bag of words or a list of edges."""
    width = _width(rows)
    whole = list(itertools.takewhile(lambda row: all(map(_COUNT.fullmatch, row.fields)), rows[:3]))
    short = len(list(itertools.takewhile(lambda row: len(row.fields) < width, whole)))
    if not whole or len(rows) <= max(1, short) or (width > 3 and not short):
        return 0
    counts, entries = [int(field) for row in rows[: short or 1] for field in row.fields], rows[short or 1 :]
    if short:
        if _is_header(entries[0], [row.fields for row in entries[1:] if len(row.fields) >= width], delimiter):
            return 0  # they are titles
        if header or _lines_after(top, rows[short - 1]) in counts:
            return short
        cause = f"expected {width} fields, found {len(rows[0].fields)}, and no count of the lines that follow."
        raise _doubt(top, rows, f"{cause} To skip the short lines at the top, say that there is a `header`.")
    if header is False or width < 2 or len(entries) < _FEWEST_COUNTED or not _are_sizes(top, rows[0], entries):
        return 0
    if header:
        return 1
    raise _doubt(
        top, rows, "this line could be the sizes of what follows, or an entry. Say with `header` whether to skip it."
    )


def _are_sizes(top: TextBlock, first: Record, entries: list[Record]) -> bool:
    """Whether the numbers in the first line bound the ids, and count the entries. Only if they bound them is the file
    read to its end."""
    sizes = list(map(int, first.fields))
    ids = [[field for row in entries for field in row.fields[axis : axis + 1]] for axis in (0, 1)]
    last_row, last_col = (max(map(int, filter(_COUNT.fullmatch, fields)), default=-1) for fields in ids)
    last = max(last_row, last_col)
    if last >= 0 and sizes in ([last_row + 1, last_col + 1], [last + 1, last + 1]):  # the shape alone
        return True
    counts = []
    if sizes[0] >= last:  # nodes and edges, which may be listed in both directions
        counts += [sizes[1], 2 * sizes[1]]
    if len(sizes) == 2 and sizes[1] >= last:
        counts.append(sizes[0])
    if len(sizes) == 3 and sizes[0] >= last_row and sizes[1] >= last_col:
        counts.append(sizes[2])
    if sizes[1:] in ([last_row, last_col], [last_row + 1, last_col + 1]):  # the count comes first
        counts.append(sizes[0])
    return max(counts, default=0) >= len(entries) and _lines_after(top, first) in counts


def _lines_after(top: TextBlock, record: Record) -> int:
    """The count of the file's later lines, without comments and blank lines."""
    rest = top._replace(data=top.data[top.offset_of(record.line + 1) :])
    count = 0
    for block in itertools.chain([rest], later_blocks(top)):
        if block.data.startswith(b"\n") or any(mark in block.data for mark in (b"#", b"%", b"\r", b"\n\n")):
            count += sum(line.lstrip()[:1] not in b"#%" for line in block.lines())
        else:
            count += block.data.rstrip().count(b"\n") + 1
    return count


def _doubt(top: TextBlock, rows: list[Record], cause: str) -> ValueError:
    lines = top.lines()
    return top.fault(rows[0].line, cause + "".join(f"\n  {row.line + 1}: {shown(lines[row.line])}" for row in rows[:3]))


def _width(rows: list[Record]) -> int:
    return mode(sorted((len(row.fields) for row in rows[len(rows) // 3 :]), reverse=True))


def _has_number(fields: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, fields))


def _find_delimiter(top: TextBlock, stated: Stated) -> tuple[str, list[Record]]:
    candidates = [stated.delimiter] if stated.delimiter else list(_DELIMITERS)
    readings = {
        mark: list(itertools.islice(filter(is_filled, records(top, mark, stated.comments)), HEAD_LINES))
        for mark in candidates
    }
    if not all(readings.values()):
        if next(later_blocks(top), None):
            raise ValueError(f"{top.file} has too many comments or blank lines above its first row")
        if any(record.marked for record in records(top, candidates[0], stated.comments)):
            raise ValueError(f"{top.file} is empty but for comments. If those are rows, say that it has no `comments`.")
        raise ValueError(f"{top.file} is empty")
    fitting = {mark for mark, rows in readings.items() if _width(rows) > 1 or len(candidates) == 1}
    if not fitting and stated.header:  # one column
        return candidates[0], readings[candidates[0]]
    scores = {mark: _evidence(mark, readings[mark], fitting - {mark, " "}) for mark in sorted(fitting)}
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) != 1:
        cause = f"{' and '.join(map(repr, best))} could each be" if best else "expected several fields, but cannot find"
        raise _doubt(top, readings[candidates[0]], f"{cause} the delimiter. Give `delimiter`.")
    return best[0], readings[best[0]]


def _evidence(delimiter: str, rows: list[Record], rivals: set[str]) -> tuple[int, ...]:
    """What speaks for a delimiter, weightiest first. Spaces are common within fields, and tabs are not."""
    width, is_tab = _width(rows), delimiter == "\t"
    full = [row.fields for row in rows if len(row.fields) >= width]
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


def _names_groups(rows: list[Record], width: int) -> bool:
    """Whether the first line is a spreadsheet's row of merged cells above the header."""
    if len(rows) < 3:
        return False
    groups, names, data = (row.fields[:width] for row in rows[:3])
    if len(names) < width or not all(names[1:]) or _has_number(groups + names) or id_names(groups):
        return False
    above_numbers = any(NUMBER.fullmatch(b) and not _BAD_VALUE.fullmatch(a) for a, b in zip(names, data, strict=False))
    return above_numbers and (id_names(names) or not all(groups[1:]))


def _is_header(top: Record, rest: list[list[str]], delimiter: str) -> bool | None:
    """Whether the first line is a header, or None if it could be either."""
    first, rest = top.fields, [row for row in rest if row != top.fields]
    if _has_number(first):
        # pandas numbers columns that have no names. Edge lists with spaces or tabs often begin with 0 and 1.
        edges = delimiter == " " or (delimiter == "\t" and len(first) == 2)
        numbered = first == [*map(str, range(len(first)))] and not top.line and not edges
        words_above_ids = rest and not _has_number(first[:2]) and all(NUMBER.fullmatch(f) for r in rest for f in r[:2])
        numbered |= bool(rest) and _is_scale(first[1:]) and not any(_is_scale(row[1:]) for row in rest[:3])
        return None if numbered or words_above_ids or not first[0] or id_names(first) else False
    if any(map(_BAD_VALUE.fullmatch, first[2:3])) and any(r[2] for r in rest) and not id_names(first):
        return False  # and the value is reported
    forms = [[_form(field) for field in row[:2]] for row in (first, *rest)]
    like_data = forms[0] in forms[1:] or any(field in first[:2] for row in rest for field in row[:2])
    above_numbers = bool(rest) and all(map(_has_number, rest))
    if id_names(first) or is_row_name(first[0]):
        return True if above_numbers or not like_data else None
    return False if like_data else above_numbers or None


def _is_scale(fields: list[str]) -> bool:
    """Are they years, or several whole numbers in equal steps, as name the columns of a wide table?"""
    if len(fields) < 2 or not all(map(_COUNT.fullmatch, fields)):
        return False
    numbers = list(map(int, fields))
    steps = {b - a for a, b in itertools.pairwise(numbers)}
    are_years = all(1900 <= number < 2100 for number in numbers) and max(steps) <= 10
    return min(steps) > 0 and (are_years or (len(steps) == 1 and len(numbers) > 2))


def _form(text: str) -> str:
    """The form of a text, which is alike for ids that differ only in their numbers, and for hashes of one length."""
    return f"{len(text)} " if re.fullmatch(r"(?=.*\d)[\w-]{10,}", text) else re.sub(r"\d+", "0", text)
