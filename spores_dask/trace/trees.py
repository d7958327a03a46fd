"""Takes nested containers apart into leaves and a structure, and puts them together again."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

_CONTAINERS = frozenset({tuple, list, dict, OrderedDict})


class Constant(NamedTuple):
    """What is neither a leaf nor a container."""

    value: Any


class TreeNode(NamedTuple):
    kind: type
    labels: tuple[Any, ...] | None  # keys or attribute names; None for a sequence
    children: tuple["Structure", ...]


Structure = int | Constant | TreeNode  # an int is a leaf's position


def is_record(value: Any) -> bool:
    """A named tuple, a dataclass or a namespace."""
    if isinstance(value, tuple):
        return hasattr(value, "_fields") and not getattr(value, "__dict__", None)
    return type(value) is SimpleNamespace or dataclasses.is_dataclass(type(value))


def flatten(value: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Structure]:
    """Looks into tuples, lists, dicts and records."""
    leaves: list[Any] = []
    return leaves, _flatten(value, is_leaf, leaves, ())


def _flatten(item: Any, is_leaf: Callable[[Any], bool], leaves: list[Any], inside: tuple[int, ...]) -> Structure:
    kind = type(item)
    if kind not in _CONTAINERS and is_leaf(item):
        leaves.append(item)
        return len(leaves) - 1
    if id(item) in inside or not (kind in _CONTAINERS or is_record(item)):
        return Constant(item)
    labels, parts, inside = None, item, (*inside, id(item))
    if not isinstance(item, (tuple, list)):
        named = item if kind in (dict, OrderedDict) else attributes(item)
        labels, parts = tuple(named), named.values()
    return TreeNode(kind, labels, tuple([_flatten(part, is_leaf, leaves, inside) for part in parts]))


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return leaves[structure]
    if isinstance(structure, Constant):
        return structure.value
    kind: Any = structure.kind
    parts = [unflatten(child, leaves) for child in structure.children]
    if structure.labels is None:
        return parts if kind is list else tuple.__new__(kind, parts)
    named = zip(structure.labels, parts, strict=True)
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
            yield from (f"[{label!r}]{rest}" for rest in paths(child))


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to everything in nested tuples, lists and dicts."""
    if (kind := type(value)) is tuple or kind is list:
        return kind([mapped(function, item) if type(item) in _CONTAINERS else function(item) for item in value])
    if kind is dict:
        return {key: mapped(function, item) for key, item in value.items()} if value else {}
    return function(value)


def attributes(value: Any) -> dict[str, Any]:
    """The attributes in a value's `__dict__` and its slots."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else dict(state or {})
