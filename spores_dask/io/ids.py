"""Numbers the ids of a table: first within each piece, and then across the pieces."""

import itertools
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

_INTEGER = r"(0|-?[1-9][0-9]{0,17})"
_EXPONENT = r"-?[0-9](\.[0-9]+)?[eE]\+[0-9]{1,2}"
_ROUNDED = r"^-?[0-9](\.[0-9]{1,9})?E\+[1-9][0-9]$"  # by a spreadsheet
_PADDING = 2**24  # characters; ids that would need more, and 8 times their own, are not padded to one width
_SPREAD = 8  # integers that span no more than this many times their count need no hash table


class IdRange(NamedTuple):
    """Integer ids that lie close together: position n stands for `low + n`, whether that occurs or not."""

    low: int
    occurs: np.ndarray


Listed = IdRange | list[Any]  # the ids that a piece's positions refer to. A list holds Arrow arrays, which run on.


def encode(columns: Sequence[Any]) -> tuple[np.ndarray, Listed]:
    """Positions for the ids in some Arrow arrays."""
    if sum(map(len, columns)) and all(column.type in (pa.int32(), pa.int64()) for column in columns):
        values = np.concatenate(list(map(np.from_dlpack, columns)))
        low, high = int(values.min()), int(values.max())
        if high - low < min(_SPREAD * len(values), 2**31):
            values -= low
            occurs = np.zeros(high - low + 1, bool)
            occurs[values] = True
            return values.astype(np.int32, copy=False), IdRange(low, occurs)
    encoded = [column.dictionary_encode() for column in columns]
    starts = itertools.accumulate((len(column.dictionary) for column in encoded), initial=0)
    positions = [col.indices.to_numpy().astype(np.int32) + start for col, start in zip(encoded, starts, strict=False)]
    return np.concatenate(positions or [np.empty(0, np.int32)]), [_occurring(column) for column in encoded]


def _occurring(encoded: Any) -> Any:
    """The dictionary, with null for a category that no row has."""
    occurs = np.zeros(len(encoded.dictionary), bool)
    occurs[encoded.indices.to_numpy()] = True
    return (
        encoded.dictionary if occurs.all() else encoded.dictionary.take(pa.array(np.arange(len(occurs)), mask=~occurs))
    )


def number(pieces: Sequence[Listed], given: Any, noun: str) -> tuple[np.ndarray, list[int | np.ndarray], str]:
    """The ids of an axis: those that are given, or else all in order. For each piece, where its positions go, as an
    offset or a table. And, in words, which ids are not among those given. They go to -1."""
    runs = [piece for piece in pieces if isinstance(piece, IdRange)]
    low, high = min((run.low for run in runs), default=0), max((run.low + len(run.occurs) for run in runs), default=0)
    if len(runs) == len(pieces) and high - low <= sum(len(run.occurs) for run in runs):
        occurs, places = (
            np.zeros(high - low, bool),
            [slice(run.low - low, run.low - low + len(run.occurs)) for run in runs],
        )
        for run, place in zip(runs, places, strict=True):
            occurs[place] |= run.occurs
        lists = _as_list(IdRange(low, occurs))
    else:
        listed = list(map(_as_list, pieces))
        ends = itertools.accumulate((sum(map(len, group)) for group in listed), initial=0)
        lists, places = [ids for group in listed for ids in group], [slice(*span) for span in itertools.pairwise(ends)]
    ids, table, lacks = _numbered([array for array in lists if len(array)], given, noun)
    return ids, [table[at] if lacks else _simplified(table[at]) for at in places], lacks


def _as_list(ids: Listed) -> list[Any]:
    return [pa.array(np.arange(len(ids.occurs)) + ids.low, mask=~ids.occurs)] if isinstance(ids, IdRange) else ids


def _numbered(lists: list[Any], given: Any, noun: str) -> tuple[np.ndarray, np.ndarray, str]:
    """The ids of the axis, the position of each item of the lists, and in words which have none."""
    if any(pa.types.is_floating(part.type) for part in lists) and not any(part.type == pa.string() for part in lists):
        with suppress(pa.ArrowException):  # pandas makes floats of the integers in a part that once lacked a value
            lists = [array.cast("int64") if pa.types.is_floating(array.type) else array for array in lists]
    whole = all(pa.types.is_signed_integer(array.type) for array in lists)
    if whole or any(array.type != pa.string() for array in lists) or sum(array.nbytes for array in lists) >= 2**31:
        lists = [array.cast("int64") if whole else as_text(array) for array in lists]
    encoded = compute.dictionary_encode(pa.chunked_array(lists), memory_pool=pa.system_memory_pool()).chunks
    spelled = encoded[-1].dictionary
    distinct = spelled if whole else _integers_if_unchanged(spelled)
    if given is None:
        _check_spellings(distinct, noun)
        order = np.from_dlpack(compute.sort_indices(distinct)).astype(np.intp)
        ids, positions = as_numpy(distinct.take(order)), np.empty_like(order)
        positions[order] = np.arange(len(order))
    else:
        ids, known = checked(given, noun)
        if ids.dtype.kind in "iu" and not pa.types.is_integer(distinct.type):
            distinct = compute.replace_substring_regex(distinct, r"\.0$", "")
        found = [compute.index_in(as_text(array), known) for array in (spelled, distinct)]
        if found[0].null_count and compute.string_is_ascii(known).false_count:  # a file's accents are composed
            composed = [unicodedata.normalize("NFC", text) for text in known.to_pylist()]
            found.append(compute.index_in(as_text(spelled), pa.array(composed, known.type)))
        positions = compute.coalesce(*found).fill_null(-1).to_numpy()
    lacks = ""
    if len(unknown := np.flatnonzero(positions < 0)):
        example = str(distinct[unknown[0]].as_py())[:60]
        lacks = f"{noun} lacks {len(unknown):,} of the table's {len(positions):,} ids, such as {example!r}"
        if len(unknown) == len(positions):
            raise ValueError(lacks)
    positions = np.append(positions, -1).astype(np.int32)
    return ids, np.concatenate([positions[array.indices.fill_null(-1).to_numpy()] for array in encoded]), lacks


def _check_spellings(ids: Any, noun: str) -> None:
    """Raises for an id that a spreadsheet has rounded. Also if all ids are whole numbers and one is there as both 7
    and 7.0, as when one part was saved as floats."""
    if pa.types.is_integer(ids.type):
        return
    for rounded in ids.filter(compute.match_substring_regex(ids, _ROUNDED))[:1].to_pylist():
        raise ValueError(
            f"The id {rounded!r} looks like a long number that a spreadsheet has rounded, which merges ids. Save that "
            f"column as text, or list the ids in `{noun}` to take them as they are."
        )
    stems = compute.utf8_slice_codeunits(ids.filter(compute.ends_with(ids, ".0")), 0, -2)
    if not len(stems) or compute.match_substring_regex(ids, rf"^{_INTEGER}(\.0)?$").false_count:
        return
    for twin in ids.filter(compute.is_in(ids, stems))[:1].to_pylist():
        raise ValueError(
            f"The table has both {twin!r} and '{twin}.0' as ids, which could be one id or two. Write them alike, or "
            f"list the ids in `{noun}`: as integers to join them, or as text to keep them apart."
        )


def checked(given: Any, noun: str) -> tuple[np.ndarray, Any]:
    """A user's ids for NumPy, and as Arrow's text, by which they are matched."""
    try:
        listed = [] if isinstance(given, str) else given.tolist() if hasattr(given, "tolist") else list(given)
        ids = pa.array([label.item() if isinstance(label, np.generic) else label for label in listed])
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError(f"{noun} must be all integers or all text: {error}") from None
    if not len(ids) or pa.types.is_nested(ids.type) or ids.null_count or len(ids.unique()) < len(ids):
        raise ValueError(f"{noun} must list some ids, each of them once")
    ids = ids if pa.types.is_integer(ids.type) or pa.types.is_string(ids.type) else _integers_if_unchanged(as_text(ids))
    return as_numpy(ids), as_text(ids)


def as_text(ids: Any) -> Any:
    if pa.types.is_dictionary(ids.type):
        return as_text(ids.dictionary).take(ids.indices)
    if ids.type in (pa.string(), pa.large_string()) or pa.types.is_integer(ids.type):
        return ids.cast(pa.large_string())
    if ids.type in (pa.binary(), pa.large_binary()):
        with suppress(pa.ArrowInvalid):
            return ids.cast(pa.large_string())
    return pa.array([None if label is None else str(label) for label in ids.to_pylist()], pa.large_string())


def as_numpy(ids: Any) -> np.ndarray:
    """The ids as a NumPy array. NumPy's usual text gives each id the room of the longest."""
    if pa.types.is_integer(ids.type):
        return ids.to_numpy().copy()
    padded = len(ids) * (compute.max(compute.utf8_length(ids)).as_py() or 0)
    return np.array(ids.to_pylist(), "T" if padded > max(_PADDING, 8 * ids.nbytes) else str)


def _integers_if_unchanged(texts: Any) -> Any:
    for ending in ("", r"\.0"):  # the second is how a data frame saves them
        pattern = f"^{_INTEGER}{ending}$"
        if not any(compute.match_substring_regex(sample, pattern).false_count for sample in (texts[:1], texts)):
            return (compute.utf8_slice_codeunits(texts, 0, -2) if ending else texts).cast("int64")
    pattern = f"^({_INTEGER}|{_EXPONENT})$"  # as NumPy saves them, and R its 100000
    if any(compute.match_substring_regex(some, pattern).false_count for some in (texts[:1], texts)):
        return texts
    with suppress(pa.ArrowInvalid):
        whole = texts.cast(pa.decimal128(38, 18)).cast("int64")
        if len(whole.unique()) == len(texts) and not compute.match_substring_regex(texts, _ROUNDED).true_count:
            return whole
    return texts


def _simplified(table: np.ndarray) -> int | np.ndarray:
    used = np.flatnonzero(table >= 0)
    offsets = table[used] - used
    return int(offsets[0]) if len(used) and (offsets == offsets[0]).all() else table
