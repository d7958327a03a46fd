"""Numbers the ids of a table: first within each piece, and then across the pieces."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

_INTEGER = r"(0|-?[1-9][0-9]{0,17})"
_PADDING = 2**24  # characters; ids that would need more, and 8 times their own, are not padded to one width
_SPREAD = 4  # integers that span no more than this many times their count need no hash table


def encode(column: Any) -> tuple[np.ndarray, Any]:
    """For an Arrow array, positions in another that lists its ids. A null there is an id that does not occur."""
    if pa.types.is_signed_integer(column.type) and len(values := column.to_numpy()):
        low, high = int(values.min()), int(values.max())
        if high - low < min(_SPREAD * len(values), 2**31) and values.itemsize >= 4:
            positions, absent = (
                (values - low if low else values).astype(np.int32, copy=False),
                np.ones(high - low + 1, bool),
            )
            absent[positions] = False
            return positions, pa.array(np.arange(len(absent)) + low, mask=absent)
    encoded = column.dictionary_encode()
    return encoded.indices.to_numpy().astype(np.int32, copy=False), encoded.dictionary


def number(pieces: Sequence[Sequence[Any]], given: Any, noun: str) -> tuple[np.ndarray, list[int | np.ndarray], bool]:
    """The ids of an axis: those that are given, or else all in order. For each piece, whose lists of ids run on,
    their positions, as an offset if possible. And whether some are left out, at position -1."""
    lists = [ids for piece in pieces for ids in piece if len(ids)] or [pa.array([], pa.int64())]
    whole = all(pa.types.is_signed_integer(ids.type) for ids in lists)
    encoded = pa.concat_arrays([ids.cast("int64") if whole else as_text(ids) for ids in lists]).dictionary_encode()
    distinct = encoded.dictionary if whole else _integers_if_unchanged(encoded.dictionary)
    if given is None:
        order = np.from_dlpack(compute.sort_indices(distinct)).astype(np.intp)
        ids, positions = as_numpy(distinct.take(order)), np.empty_like(order)
        positions[order] = np.arange(len(order))
    else:
        ids, known = checked(given, noun)
        found = (compute.index_in(as_text(own), known) for own in (encoded.dictionary, distinct))
        positions = compute.coalesce(*found).fill_null(-1).to_numpy()
    if len(unknown := np.flatnonzero(positions < 0)):
        example = str(distinct[unknown[0]].as_py())[:60]
        message = f"{noun} lacks {len(unknown):,} of the table's {len(positions):,} ids, such as {example!r}"
        if len(unknown) == len(positions):
            raise ValueError(message)
        warnings.warn(f"{message}. Their entries are left out.", stacklevel=5)
    table = np.append(positions, -1).astype(np.int32)[encoded.indices.fill_null(-1).to_numpy()]
    tables = np.split(table, np.cumsum([sum(map(len, piece)) for piece in pieces])[:-1])
    return ids, [own if len(unknown) else _simplified(own) for own in tables], bool(len(unknown))


def checked(given: Any, noun: str) -> tuple[np.ndarray, Any]:
    """A user's ids for NumPy, and as Arrow's text, by which they are matched."""
    try:
        listed = [] if isinstance(given, str) else given.tolist() if hasattr(given, "tolist") else list(given)
        ids = pa.array([own.item() if isinstance(own, np.generic) else own for own in listed])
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
    return pa.array([None if own is None else str(own) for own in ids.to_pylist()], pa.large_string())


def as_numpy(ids: Any) -> np.ndarray:
    """NumPy's usual text gives each id the room of the longest."""
    if pa.types.is_integer(ids.type):
        return ids.to_numpy().copy()
    padded = len(ids) * (compute.max(compute.utf8_length(ids)).as_py() or 0)
    return np.array(ids.to_pylist(), "T" if padded > max(_PADDING, 8 * ids.nbytes) else str)


def _integers_if_unchanged(texts: Any) -> Any:
    for ending in ("", r"\.0"):  # the second is how a data frame saves them
        pattern = f"^{_INTEGER}{ending}$"
        if not any(compute.match_substring_regex(own, pattern).false_count for own in (texts[:1], texts)):
            return (compute.utf8_slice_codeunits(texts, 0, -2) if ending else texts).cast("int64")
    return texts


def _simplified(table: np.ndarray) -> int | np.ndarray:
    used = np.flatnonzero(table >= 0)
    offsets = table[used] - used
    return int(offsets[0]) if len(used) and (offsets == offsets[0]).all() else table
