"""Which columns of a table hold the row id, the column id and the value."""

import itertools
import math
import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import median

from .tables import Table

Columns = Sequence[str | int] | None
NUMBER = re.compile(r"(?i)[-+−]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")
_ROLES = (
    r"(user|customer|row|source|doc|document|reviewer|visitor)(id)?|uid|i",
    r"(item|movie|film|product|col|column|target|word|term|book|song|track|artist)(id)?|isbn|iid|j",
    r"ratings?|values?|val|counts?|scores?|weights?|plays|stars|data",
)
_ENDS = r"(from|to|src|dst|node\d?|id\d)(node)?(id)?"  # of an edge. They show a header, but not which is the row.
_INDEX = r"|unnamed0|indexlevel\d|nulldaskindex"
_SERIAL = r"id|index|level0|row(index|nr|number)"  # of the lines, in the first column
_TIME = r"time(stamp)?|date"
# Other names that ids have and measurements do not. They do not say which is the row.
_KEY = (
    r".*(id|ids|idx|index|key|code|number|node|vertex)|.*(user|item|customer|product|member|follow).*|[uijrc]|sku|asin|"
    r"person|student|author|account|session|order|basket|cell|gene|feature|sample|page|tag|token|head|tail|n[or]"
)
_COUNTED = r"subject|patient|participant|respondent|case|obs.*|trial|run|step|epoch|round|period|rank|line|num|[nt]"
_MEASURE = r"scores?|weights?"  # a value's usual names that a dense table's columns have as often
_DENSE = "this looks like a dense table or like adjacency lists, which are not triplets"
_SHOWN_NAMES = 20
_FEW_ROWS = 20  # in fewer, triplets may look like anything
_SMALL = 10  # ratings and most counts are no larger, and nor is the first of some numbered ids
_LONG_ID = 10_000  # ids that reach this may begin anywhere
_PERIOD = r"year|month|week|day|hour|dt|ds|ts|.*timestamp.*|.*date"
# Seconds since 1970, from 1980 to 2039, in any unit down to nanoseconds; or a day as 20240131.
_STAMP = re.compile(r"([3-9]\d{8}|[12]\d{9})(\d{3}){0,3}(\.\d+)?|1\.\d+e\+(09|12|15|18)|(19|20)\d\d[01]\d[0-3]\d(\.0)?")
_LIST = re.compile(r"\d+([ ,;|]+\d+){2,}|\d{1,9}[ ,;|]+\d{1,2}|[\[(].*,.*[\])]|\d+:|\w+(\|[\w-]+)+")


def _plain(name: str) -> str:
    """A column's name without case, punctuation, or a type as in `user_id:token`."""
    return re.sub(r":\w+$|[\W_]", "", name[:200].lower())


def is_index(name: str) -> bool:
    return bool(re.fullmatch(_INDEX, _plain(name)))


def may_lack_last_name(names: Sequence[str], rows: list[list[str]], numbered: bool) -> bool:
    """Could a header that is one name short begin at the first column? `numbered` says that this column counts the
    lines, and that nothing else speaks for row names."""
    plain = list(map(_plain, names))
    if all(_STAMP.fullmatch(row[-1]) for row in rows) and not re.fullmatch(f"{_TIME}|{_PERIOD}", plain[-1]):
        return True
    values = [n for n, name in enumerate(plain) if re.fullmatch(_ROLES[2], name)]
    if not numbered or any(not NUMBER.fullmatch(rows[0][n]) and NUMBER.fullmatch(rows[0][n + 1]) for n in values):
        return False
    return bool(re.fullmatch("|".join([*_ROLES[:2], _ENDS, _KEY, _SERIAL, _TIME, _PERIOD, _COUNTED]), plain[0]))


def id_names(fields: Sequence[str]) -> bool:
    """Whether two of the fields are usual names of ids."""
    return len({name for name in map(_plain, fields) if re.fullmatch("|".join([*_ROLES[:2], _ENDS]), name)}) > 1


def is_row_name(name: str) -> bool:
    return len(name) > 1 and bool(re.fullmatch(_ROLES[0], _plain(name)))


def is_rating_name(name: str) -> bool:
    return bool(re.fullmatch(r".*ratings?|stars|scores?", _plain(name)))


def positions(table: Table, wanted: Sequence[str | int]) -> tuple[int, ...]:
    """The position of each column that is named. A number is a position if the table is that wide. A name is matched
    exactly if it can be, and else without regard to case and quotes."""
    names = table.names or []
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for n, name in enumerate(names):
        exact.setdefault(name, []).append(n)
        loose.setdefault(name.lower(), []).append(n)
    found: dict[int, None] = {}
    for column in wanted:
        if isinstance(column, numbers.Integral) and 0 <= column < table.width:
            matches = [int(column)]
        else:
            name = unicodedata.normalize("NFC", str(column))
            matches = exact.get(str(column)) or exact.get(name) or loose.get(name.lower().strip("'\""), [])
        if len(matches) != 1 or matches[0] in found:
            listed = str((names or [*range(table.width)])[:_SHOWN_NAMES]) + " ..." * (table.width > _SHOWN_NAMES)
            escaped = ". To read these names, give the `encoding`." * ("\\x" in listed)
            raise ValueError(
                f"{table.name}: {column!r} must name one of the `columns` {listed}, and only once{escaped}"
            )
        found[matches[0]] = None
    return tuple(found)


def asked_positions(table: Table, wanted: Sequence[str | int]) -> tuple[int, ...]:
    """The positions of columns that the user gave. Raises for a number that is also another column's name."""
    found, names = positions(table, wanted), table.names or []
    for column, n in zip(wanted, found, strict=True):
        if isinstance(column, numbers.Integral) and str(column) in names and names[n] != str(column):
            raise ValueError(
                f"{table.name}: {column} could be the position of the column {names[n]!r}, or the name of another. "
                f"""Give the `columns` by name, with quotes around a number: "'{column}'"."""
            )
    return found


def choose(table: Table, wanted: Columns) -> tuple[int, ...]:
    """The columns to read: those that are asked for, or that have the usual names, or else the first three if nothing
    speaks against it."""
    if wanted is not None:
        if isinstance(wanted, str) or len(wanted) not in (2, 3):
            listed = table.names[:_SHOWN_NAMES] if table.names else table.width
            raise ValueError(f"{table.name}: columns must be two or three of {listed}, not {wanted}")
        return asked_positions(table, wanted)
    if table.width < 2:
        raise ValueError(f"{table.name} has one column, but triplets need a row id and a column id")
    plain = list(map(_plain, table.names)) if table.names else ["?"] * table.width
    plain = [name if name != "i" or "j" in plain else "?" for name in plain]  # beside u, it is the item
    named = [next((n for n, name in enumerate(plain) if re.fullmatch(role, name)), None) for role in _ROLES]
    sure, aside = None not in named[:2], {*table.indexed, *table.partition}
    ignored = f"{_INDEX}|{_TIME}" + "|id" * sure
    if id_names(plain) and re.fullmatch(_SERIAL, plain[0]):
        ignored += f"|{plain[0]}"
    usable = [n for n in range(table.width) if n in named or not (n in aside or re.fullmatch(ignored, plain[n]))]
    if not sure and len(table.indexed) == 2 and len(usable) <= 1 + len({*named} & aside):  # as groupby leaves them
        usable = [*table.indexed, *(n for n in usable if n not in table.indexed)]
    elif not sure and any(not re.fullmatch(f"{ignored}|{_PERIOD}|id|index", plain[n]) for n in aside - {*named}):
        raise _doubt(table, "its index or its folders' names could hold an id")
    unused = [n for n in usable if n not in named]
    first_three = not sure and all(n in (None, usual) for n, usual in zip(named, usable, strict=False))
    if 0 < named.count(None) < len(unused) and not first_three:
        raise _doubt(table, "cannot tell which of the columns are the row id, the column id and the value")
    rest = iter(unused)
    chosen = [next(rest, None) if n is None else n for n in named]
    if None in chosen[:2]:
        raise _doubt(table, "triplets need a row id and a column id")
    found = tuple(n for n in chosen if n is not None)
    if cause := _objection(table, plain, found, usable, sure, named[2] is not None):
        raise _doubt(table, cause)
    return found


def _objection(
    table: Table, plain: list[str], found: tuple[int, ...], usable: list[int], sure: bool, valued: bool
) -> str:
    """Why columns that were taken by their position may not be triplets."""
    columns = [[row[n] for row in table.sample if n < len(row) and row[n]] for n in range(table.width)]
    numeric, stamps = ([bool(col) and all(map(kind.fullmatch, col)) for col in columns] for kind in (NUMBER, _STAMP))
    for n in () if valued else found[2:]:
        if (
            stamps[n]
            or re.fullmatch(_PERIOD, plain[n])
            or re.search(r"(_id|_ID|Id)$", table.names[n] if table.names else "")
        ):
            return f"column {n} looks like a time or an id, and not like a value"
    for n in (n for n in range(table.width) if len(found) < 3 and plain[n] == "time"):
        if numeric[n] and not stamps[n] and any(re.search(r"[.,]\d*[1-9]", field) for field in columns[n]):
            return f"column {n} could be a point in time, or a duration that is the value"
    if sure:
        return ""
    distinct = [len({*column}) == len(column) > 2 for column in columns]
    if not valued and found[2:] and any(distinct[n] and re.fullmatch(_SERIAL, plain[n]) for n in found[:2]):
        return "one of the ids looks like a number of the lines"
    labelled = any(is_index(plain[n]) and not numeric[n] for n in set(range(table.width)) - set(usable))
    wide = len(usable) > 5 or (len(usable) > 3 and not any(stamps[n] for n in usable[3:]))
    fractions = [numeric[n] and any(_number(text) % 1 > 0 for text in columns[n]) for n in found[:2]]
    stems = [re.sub(r"\d+", "0", plain[n]) for n in found]
    labelled |= len(stems) > 2 and stems[0] != stems[1] == stems[2]  # as in gene,sample1,sample2
    if table.names and len(table.sample) >= _FEW_ROWS and found[2:] and not re.fullmatch(_ROLES[1], plain[found[1]]):
        indexed = any(distinct[n] for n in range(found[1]))  # a line for each row, and two columns of one scale
        tops = sorted(max(abs(_number(field)) for field in columns[n]) for n in found[1:] if numeric[n])
        labelled |= indexed and len(tops) == 2 and tops[1] <= 3 * tops[0] and not id_names(plain)
    unkeyed = all(numeric[n] for n in found[1:]) and _may_be_measurements(
        table, plain, found, numeric[found[0]], valued
    )
    if unkeyed or (any(fractions) and not (valued and id_names(plain))):
        return _DENSE
    if not valued and (wide or labelled) and all(numeric[n] for n in usable[1:]):
        return _DENSE
    if any(2 * sum(bool(_LIST.fullmatch(field)) for field in columns[n]) > len(columns[n]) for n in found[:2]):
        return "an id looks like a list, as in adjacency lists or under a wrong `delimiter`"
    return ""


def _may_be_measurements(table: Table, plain: list[str], found: tuple[int, ...], numeric: bool, valued: bool) -> bool:
    """Whether the numbers that would be the column ids could be measurements. `numeric` is whether the row ids are
    numbers.

    Names speak first. Where they say nothing, triplets show by listing a cell once where chance would repeat it.
    """
    cells = [(row[found[0]], row[found[1]]) for row in table.sample if len(row) > max(found[:2])]
    names = [plain[n] for n in found]
    is_key = [bool(re.fullmatch("|".join([*_ROLES[:2], _ENDS, _KEY]), name)) for name in names[:2]]
    if is_key[1] or not cells:
        return False
    same_row, same_col, same_cell = map(_equal_pairs, (*zip(*cells, strict=True), cells))
    many = len(cells) >= _FEW_ROWS
    if not same_cell and same_row * same_col >= 5 * math.comb(len(cells), 2) > 0:
        return False
    if all(name == "?" or name.isdecimal() for name in names):
        is_grouped = not same_cell and any(map(_is_grouped, zip(*cells, strict=True)))
        return not is_grouped and _are_unlike_entries(table, found, numeric, same_cell)
    if is_key[0] and names[0] != "r" and (same_row or len(cells) < 3):  # r may be red
        return False
    lettered = all(len(name) <= 2 for name in names[:2])
    if len(found) < 3 or (valued and found[2] > found[1] and (lettered or not re.fullmatch(_MEASURE, names[2]))):
        return many and same_cell > 0 and not (lettered and valued)
    return many or ((numeric or (is_key[0] and not same_row)) and not lettered)


def _is_grouped(ids: Sequence[str]) -> bool:
    """Do equal ids follow one another, with at least two lines to an id on average?"""
    return len(list(itertools.groupby(ids))) == len(set(ids)) <= len(ids) / 2


def _are_unlike_entries(table: Table, found: tuple[int, ...], numeric: bool, repeats: int) -> bool:
    """Of columns without names. Ids begin near 0 or are long, and whole values are small beside them."""
    rows = [row for row in table.sample if len(row) > max(found) and all(row[n] for n in found)]
    columns = [[_number(row[n]) for row in rows] for n in found[0 if numeric else 1 :]]
    if len(rows) < _FEW_ROWS:
        return len(rows) > 2 and len(columns) == table.width == 3 and all(min(sizes) > _SMALL for sizes in columns)
    *axes, values = columns
    if table.width != 3 or len(found) < 3 or len(set(values)) == 1 or any(value % 1 for value in values):
        return numeric and repeats > 1 and all(min(ids) > _SMALL and max(ids) < 5 * min(ids) for ids in columns[:2])
    if any(min(ids) > max(1, max(ids) / 10) and max(ids) < _LONG_ID for ids in axes):
        return True
    usual = median(map(abs, values))
    return usual > _SMALL or 2 * usual >= min(map(median, axes))


def _equal_pairs(items: Sequence[object]) -> int:
    return sum(math.comb(count, 2) for count in Counter(items).values())


def _number(text: str) -> float:
    return float(text.replace(",", ".").replace("−", "-"))


def _doubt(table: Table, cause: str) -> ValueError:
    rows = "".join(f"\n  {str(row[:12])[:200]}" for row in [*filter(None, [table.names]), *table.sample[:3]])
    advice = (
        'Give the row id, the column id and any value as `columns`, or give `format` as "dense" for a table of numbers'
    )
    return ValueError(f"{table.name}: {cause}. {advice}.{rows}")
