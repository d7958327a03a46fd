"""Which columns of a table hold the row id, the column id and the value."""

import numbers
import re
import warnings
from collections.abc import Sequence

from .tables import Table

Columns = Sequence[str | int] | None
NUMBER = re.compile(r"(?i)[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_ROLES = (
    r"(user|customer|row|source|doc|document|reviewer|visitor)(id)?|uid|i",
    r"(item|movie|film|product|col|column|target|word|term|book|song|track|artist)(id)?|isbn|iid|j",
    r"ratings?|values?|val|counts?|scores?|weights?|plays|stars|data",
)
_ENDS = r"(from|to|src|dst|node\d?|id\d)(node)?(id)?"  # of an edge. They show a header, but not which is the row.
_INDEX = r"|unnamed0|indexlevel\d|nulldaskindex"
_SERIAL = r"id|index|level0|row(index|nr|number)"  # of the lines, in the first column
_TIME = r"time(stamp)?|date"
_FEW_ROWS = 20  # in fewer, triplets may look like anything
_PERIOD = r"year|month|week|day|hour|dt|ds|ts|.*timestamp.*|.*date"
# Seconds since 1970, from 1980 to 2039, in any unit down to nanoseconds; or a day as 20240131.
_STAMP = re.compile(r"([3-9]\d{8}|[12]\d{9})(\d{3}){0,3}(\.\d+)?|1\.\d+e\+(09|12|15|18)|(19|20)\d\d[01]\d[0-3]\d(\.0)?")
_LIST = re.compile(r"\d+([ ,;|]+\d+){2,}|\d{1,9}[ ,;|]+\d{1,2}|[\[(].*,.*[\])]|\d+:|\w+(\|[\w-]+)+")


def _plain(name: str) -> str:
    """Without case, punctuation, or a type as in `user_id:token`."""
    return re.sub(r":\w+$|[\W_]", "", name.lower())


def is_index(name: str) -> bool:
    return bool(re.fullmatch(_INDEX, _plain(name)))


def id_names(fields: Sequence[str]) -> bool:
    """Are two of the fields usual names of ids?"""
    return len({own for own in map(_plain, fields) if re.fullmatch("|".join([*_ROLES[:2], _ENDS]), own)}) > 1


def is_row_name(name: str) -> bool:
    return len(name) > 1 and bool(re.fullmatch(_ROLES[0], _plain(name)))


def positions(table: Table, wanted: Sequence[str | int]) -> tuple[int, ...]:
    """A name is matched exactly if it can be, and else without regard to case."""
    found, names = [], table.names or []
    for own in wanted:
        if isinstance(own, numbers.Integral):
            matches = [int(own)] if 0 <= own < table.width else []
            if str(own) in names and (other := names.index(str(own))) != own:
                warnings.warn(
                    f"{table.name}: {own} is taken as a position from 0. The column named {own} is at {other}.",
                    stacklevel=1,
                )
        else:
            matches = [n for n, name in enumerate(names) if name == own]
            matches = matches or [n for n, name in enumerate(names) if name.lower() == str(own).lower()]
        if len(matches) != 1 or matches[0] in found:
            raise ValueError(
                f"{table.name}: {own!r} must name one of the `columns` {names or [*range(table.width)]}, and only once"
            )
        found += matches
    return tuple(found)


def choose(table: Table, wanted: Columns) -> tuple[int, ...]:
    """Those that are asked for, or that have the usual names, or else the first three if nothing speaks against it."""
    if wanted is not None:
        if isinstance(wanted, str) or len(wanted) not in (2, 3):
            raise ValueError(
                f"{table.name}: columns must be two or three of {table.names or table.width}, not {wanted}"
            )
        return positions(table, wanted)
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
    numeric, stamps = ([bool(own) and all(map(kind.fullmatch, own)) for own in columns] for kind in (NUMBER, _STAMP))
    for n in () if valued else found[2:]:
        if (
            stamps[n]
            or re.fullmatch(_PERIOD, plain[n])
            or re.search(r"(_id|_ID|Id)$", table.names[n] if table.names else "")
        ):
            return f"column {n} looks like a time or an id, and not like a value"
    for n in (n for n in range(table.width) if len(found) < 3 and plain[n] == "time"):
        if numeric[n] and not stamps[n] and any(re.search(r"[.,]\d*[1-9]", own) for own in columns[n]):
            return f"column {n} could be a point in time, or a duration that is the value"
    if sure:
        return ""
    distinct = [len({*own}) == len(own) > 2 for own in columns]
    if not valued and found[2:] and any(distinct[n] and re.fullmatch(_SERIAL, plain[n]) for n in found[:2]):
        return "one of the ids looks like a number of the lines"
    labelled = any(is_index(plain[n]) and not numeric[n] for n in range(table.width) if n not in usable)
    wide = len(usable) > 5 or (len(usable) > 3 and not any(stamps[n] for n in usable[3:]))
    fractions = [
        numeric[n] and any(re.search(r"[.,]\d*[1-9](?!\d*e)|e-", own) for own in columns[n]) for n in found[:2]
    ]
    stems = [re.sub(r"\d+", "0", plain[n]) for n in found]
    labelled |= len(stems) > 2 and stems[0] != stems[1] == stems[2]  # as in gene,sample1,sample2
    if table.names and len(table.sample) >= _FEW_ROWS and found[2:] and not re.fullmatch(_ROLES[1], plain[found[1]]):
        indexed = any(distinct[n] for n in range(found[1]))  # a line for each row, and two columns of one scale
        tops = sorted(max(abs(_number(own)) for own in columns[n]) for n in found[1:] if numeric[n])
        labelled |= indexed and len(tops) == 2 and tops[1] <= 3 * tops[0] and not id_names(plain)
    if not valued and (any(fractions) or ((wide or labelled) and all(numeric[n] for n in usable[1:]))):
        return "this looks like a dense table or like adjacency lists, which are not triplets"
    if any(2 * sum(bool(_LIST.fullmatch(own)) for own in columns[n]) > len(columns[n]) for n in found[:2]):
        return "an id looks like a list, as in adjacency lists or under a wrong `delimiter`"
    return ""


def _number(text: str) -> float:
    return float(text.replace(",", ".").replace("−", "-"))


def _doubt(table: Table, cause: str) -> ValueError:
    rows = "".join(f"\n  {str(row[:12])[:200]}" for row in [*filter(None, [table.names]), *table.sample[:3]])
    return ValueError(f"{table.name}: {cause}. Give the row id, the column id and any value as `columns`.{rows}")
