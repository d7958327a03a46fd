"""Takes nested containers apart into leaves and a hashable structure, and puts them together again."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinMethodType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Predicate = Callable[[Any], bool]
_CONTAINERS = frozenset({tuple, list, dict, OrderedDict})
_EQUAL_IF_SAME = frozenset({type(None), bool, int, str, bytes, range})
_DEEPEST_KEY = 8  # ends the walk through objects that refer to each other


class Constant:
    """What is neither a leaf nor a container. It stays in the structure, where `key` tells it from others."""

    __slots__ = ("hash", "key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.key = value, value_key(value) or id(value)
        self.hash = hash(self.key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and self.key == other.key


class TreeNode(NamedTuple):
    kind: type
    labels: tuple[str | Constant, ...] | None  # keys or attribute names; None for a sequence
    children: tuple["Structure", ...]


Structure = int | Constant | TreeNode  # an int is a leaf's position


def is_record(value: Any) -> bool:
    """A named tuple, a dataclass or a namespace."""
    if isinstance(value, tuple):
        return hasattr(value, "_fields") and not getattr(value, "__dict__", None)
    return type(value) is SimpleNamespace or dataclasses.is_dataclass(type(value))


def flatten(
    value: Any, is_leaf: Predicate, opens: Predicate = is_record, shares: bool = True
) -> tuple[list[Any], Structure]:
    """Looks into tuples, lists, dicts, and the records that `opens` accepts. With `shares`, an array that comes twice
    is one leaf."""
    leaves: dict[int, tuple[int, Any]] = {}
    structure = _flatten(value, is_leaf, opens, leaves, (), shares)
    return [leaf for _, leaf in leaves.values()], structure


def _flatten(
    item: Any, is_leaf: Predicate, opens: Predicate, leaves: dict[int, Any], inside: tuple[int, ...], shares: bool
) -> Structure:
    kind = type(item)
    if kind not in _CONTAINERS and is_leaf(item):
        is_number = issubclass(kind, (int, float, np.generic))  # two of which may be one object by accident
        return leaves.setdefault(-len(leaves) if is_number or not shares else id(item), (len(leaves), item))[0]
    if id(item) in inside or not (kind in _CONTAINERS or opens(item)):
        return Constant(item)
    labels, parts, inside = None, item, (*inside, id(item))
    if not isinstance(item, (tuple, list)):
        named = item if kind in (dict, OrderedDict) else attributes(item)
        labels, parts = tuple([key if type(key) is str else Constant(key) for key in named]), named.values()
    return TreeNode(kind, labels, tuple([_flatten(part, is_leaf, opens, leaves, inside, shares) for part in parts]))


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return leaves[structure]
    if isinstance(structure, Constant):
        return structure.value
    kind: Any = structure.kind
    parts = [unflatten(child, leaves) for child in structure.children]
    if structure.labels is None:
        return parts if kind is list else tuple.__new__(kind, parts)
    named = zip([key if isinstance(key, str) else key.value for key in structure.labels], parts, strict=True)
    if kind in (dict, OrderedDict):
        return kind(named)
    record = kind.__new__(kind)  # its `__init__` has run already, and may check or convert
    for name, part in named:
        object.__setattr__(record, name, part)
    return record


def fixed_parts(structure: Structure) -> Iterator[Any]:
    """The constants, and the classes of the containers."""
    if isinstance(structure, Constant):
        yield structure.value
    elif isinstance(structure, TreeNode):
        yield structure.kind
        for child in structure.children:
            yield from fixed_parts(child)


def paths(structure: Structure) -> Iterator[str]:
    """The path to each leaf, as in `[0]['w']`."""
    if isinstance(structure, int):
        yield ""
    elif isinstance(structure, TreeNode):
        for label, child in zip(structure.labels or range(len(structure.children)), structure.children, strict=True):
            yield from (f"[{getattr(label, 'value', label)!r}]{rest}" for rest in paths(child))


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to everything in nested tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)([mapped(function, item) for item in value])
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)


def attributes(value: Any) -> dict[str, Any]:
    """The attributes in a value's `__dict__` and its slots."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else dict(state or {})


def value_key(value: Any, depth: int = 0) -> tuple[Any, ...] | None:
    """A key that is equal for values that can stand for each other, unlike 1 and 1.0, or 0.0 and -0.0.

    None for what has no hash, such as a list or an array, and for what holds one.
    """
    kind = type(value)
    if kind in _EQUAL_IF_SAME or kind.__hash__ is object.__hash__ or kind in (MethodType, BuiltinMethodType):
        return kind, value
    if kind in (float, complex):
        return kind, repr(value)
    if issubclass(kind, np.generic):
        return kind, value.dtype, value.tobytes()
    # A tracer has no value to hash, and `==` on a Dask collection gives no answer.
    if kind.__hash__ is None or depth > _DEEPEST_KEY or value.__class__ is not kind or hasattr(kind, "__dask_graph__"):
        return None
    parts = value if isinstance(value, tuple) else attributes(value).values()
    keys = [value_key(part, depth + 1) for part in parts]
    return None if None in keys or not _is_hashable(value) else (kind, value, *keys)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except (TypeError, ValueError):
        return False
    return True
