"""Our plain values as JSON, and back. Reading builds data and our own named tuples, and can run nothing else.

The text is a list of *records*, of which the last is the value. A record is a number, a string or null, or else a
list: a kind, and the positions of the earlier records that are its parts. Equal parts are written once, so the
text depends on the value alone.
"""

import json
import sys
from collections.abc import Callable, Hashable, Iterable
from fractions import Fraction
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from ..runtime.task import Packed

_PACKAGE = __name__.partition(".")[0]
_ATOMS = frozenset([type(None), bool, int, float, str])
_Kind = tuple[Callable[[Any], Iterable[Any]], Callable[[list[Any]], Any]]  # from a value to its parts, and back

_KINDS: dict[type, _Kind] = {
    tuple: (iter, tuple),
    list: (iter, list),
    frozenset: (lambda members: sorted(members, key=repr), frozenset),
    set: (lambda members: sorted(members, key=repr), set),
    dict: (
        lambda mapping: chain.from_iterable(mapping.items()),
        lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    ),
    range: (lambda span: (span.start, span.stop, span.step), lambda parts: range(*parts)),
    bytes: (lambda data: [data.hex()], lambda parts: bytes.fromhex(*parts)),
    Fraction: (Fraction.as_integer_ratio, lambda parts: Fraction(*parts)),
    Packed: (lambda packed: [packed.job], lambda parts: Packed(*parts)),
    np.generic: (
        lambda scalar: (scalar.tobytes(), scalar.dtype.str),
        lambda parts: np.frombuffer(parts[0], parts[1])[0],
    ),
}


def dumps(value: Any) -> bytes:
    """Raises a TypeError if the value holds a type that has no record."""
    records: list[Any] = []
    positions: dict[Any, int] = {}
    seen: dict[int, tuple[int, Any]] = {}  # each object is kept, so that no other gets its id

    def position(value: Any) -> int:
        if (known := seen.get(id(value))) is not None:
            return known[0]
        kind: type = type(value)
        key: Hashable
        if kind in _ATOMS:
            record, key = value, repr(value)  # which tells 1 from 1.0 and True, and 0.0 from -0.0
        else:
            name, parts = _described(kind)
            record = key = (name, *map(position, parts(value)))
        if (at := positions.setdefault(key, len(records))) == len(records):
            records.append(record)
        seen[id(value)] = at, value
        return at

    position(value)
    return json.dumps(records, separators=(",", ":")).encode()


def loads(text: bytes) -> Any:
    """Raises a ValueError if `dumps` cannot have written the text."""
    values: list[Any] = []
    try:
        for record in json.loads(text):
            values.append(_maker(record[0])([values[at] for at in record[1:]]) if type(record) is list else record)
        return values[-1]
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"These are not records: {error!r}") from error


def _is_ours(kind: Any) -> bool:
    is_named = isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named and kind.__module__.partition(".")[0] == _PACKAGE


@cache
def _described(kind: type) -> tuple[str, Callable[[Any], Iterable[Any]]]:
    if _is_ours(kind):
        return f"{kind.__module__.partition('.')[2]}:{kind.__qualname__}", iter
    if (listed := np.generic if issubclass(kind, np.number | np.bool_) else kind) not in _KINDS:
        raise TypeError(f"There is no record for a {kind.__name__}")
    return listed.__name__, _KINDS[listed][0]


@cache
def _maker(name: str) -> Callable[[list[Any]], Any]:
    module, _, attribute = name.rpartition(":")
    if not module:
        return {kind.__name__: make for kind, (_, make) in _KINDS.items()}[name]
    if not _is_ours(kind := getattr(sys.modules[f"{_PACKAGE}.{module}"], attribute)):
        raise ValueError(f"{name} is not one of our named tuples")
    return kind._make
