"""Boxes: a half-open range along each axis of an array."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from .program import Box, Range


def extents(box: Box) -> tuple[int, ...]:
    return tuple([high - low for low, high in box])


def corner(box: Box) -> tuple[int, ...]:
    return tuple([low for low, _ in box])


def overlap(a: Box, b: Box) -> Box | None:
    common = []
    for axis, (low, high) in enumerate(a):
        first, last = b[axis]
        if high <= first or last <= low:
            return None
        common.append((low if low > first else first, high if high < last else last))  # sooner than `max` and `min`
    return tuple(common)


def with_item(items: tuple[Any, ...], at: int, item: Any) -> tuple[Any, ...]:
    """A box or a shape, changed along one axis."""
    return (*items[:at], item, *items[at + 1 :])


def slices(box: Box, inside: Box | None = None) -> tuple[Any, ...]:
    """The index of a box, within an array that covers `inside`. The ellipsis keeps a 0-d array an array."""
    zeros = [0] * len(box) if inside is None else [low for low, _ in inside]
    return (*[slice(low - zero, high - zero) for (low, high), zero in zip(box, zeros, strict=True)], ...)


@cache
def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    """The inverse of a permutation of axes."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def ranges(sizes: Sequence[int]) -> list[Range]:
    return list(itertools.pairwise([0, *itertools.accumulate(sizes)]))


def chunk_boxes(chunks: Sequence[Sequence[int]]) -> Iterable[Box]:
    """The box of each chunk, row by row."""
    return itertools.product(*map(ranges, chunks))
