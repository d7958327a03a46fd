"""Numbers the ids of a table: first within each piece, and then across the pieces."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from .text import decode

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_SPREAD = 4  # integers that span no more than this many times their count need no hash table


def encode(column: Any) -> tuple[np.ndarray, Any]:
    """For an Arrow array, positions in another that lists its ids. A null there is an id that does not occur."""
    import pyarrow as pa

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


def number(pieces: Sequence[Sequence[Any]]) -> tuple[np.ndarray, list[int | np.ndarray]]:
    """All ids in order. And for each piece, whose lists of ids run on, their positions, as an offset if possible."""
    import pyarrow as pa

    lists = [ids for piece in pieces for ids in piece if len(ids)]
    if not lists:
        return np.empty(0, np.int64), [0] * len(pieces)
    whole = all(pa.types.is_signed_integer(ids.type) for ids in lists)
    encoded = pa.concat_arrays([ids.cast("int64") if whole else _as_bytes(ids) for ids in lists]).dictionary_encode()
    distinct = encoded.dictionary.to_numpy() if whole else _read(encoded.dictionary.to_pylist())
    ids, positions = np.unique(distinct, return_inverse=True)
    table = np.append(positions, -1).astype(np.int32)[encoded.indices.fill_null(-1).to_numpy()]
    return ids, list(map(_simplified, np.split(table, np.cumsum([sum(map(len, piece)) for piece in pieces])[:-1])))


def _as_bytes(ids: Any) -> Any:
    import pyarrow as pa

    if ids.type in (pa.binary(), pa.string(), pa.large_string()):
        return ids.cast("binary")
    return pa.array([own if isinstance(own, bytes | None) else str(own) for own in ids.to_pylist()], pa.binary())


def _read(distinct: list[bytes]) -> list[int] | list[str]:
    """Ids are integers only if none would change by it."""
    texts = [decode(own).strip() for own in distinct]
    if all(text.endswith(".0") and _INTEGER.fullmatch(text[:-2]) for text in texts):  # as a data frame saves them
        texts = [text[:-2] for text in texts]
    return list(map(int, texts)) if all(map(_INTEGER.fullmatch, texts)) else texts


def _simplified(table: np.ndarray) -> int | np.ndarray:
    used = np.flatnonzero(table >= 0)
    offsets = table[used] - used
    return int(offsets[0]) if len(used) and (offsets == offsets[0]).all() else table
