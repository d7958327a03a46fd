"""Positions along an axis. A plan depends on how many there are, and never on what they are."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

Positions = range | np.ndarray


@dataclass(frozen=True)
class Index:
    """An index along one axis. Either the `positions` are known, and count from 0, or the Dask array called `layer`
    will hold them."""

    token: str
    length: int
    size: int  # of the axis
    positions: Positions | None = field(default=None, compare=False)
    layer: str | None = None

    @property
    def takes_all(self) -> bool:
        return isinstance(self.positions, range) and self.positions == range(self.size)


def literal(positions: Positions, size: int) -> Index:
    if not isinstance(positions, range):
        positions = np.ascontiguousarray(positions, np.int64)
        steps = np.diff(positions)
        if len(positions) == 1 or (len(steps) and steps[0] == 1 and (steps == 1).all()):
            positions = range(positions[0], positions[-1] + 1)
    if isinstance(positions, range):
        positions = range(positions[0], positions[0] + 1) if len(positions) == 1 else positions
        return Index(f"{positions.start}:{len(positions)}:{positions.step}/{size}", len(positions), size, positions)
    return Index(
        f"{hashlib.blake2b(positions.data, digest_size=16).hexdigest()}/{size}", len(positions), size, positions
    )


def lazy(layer: str, length: int, size: int) -> Index:
    return Index(f"{layer}/{size}", length, size, layer=layer)


def as_array(positions: Positions) -> np.ndarray:
    return np.arange(positions.start, positions.stop, positions.step) if isinstance(positions, range) else positions


def known(index: Index) -> np.ndarray:
    assert index.positions is not None
    return as_array(index.positions)


def others(index: Index) -> Index:
    """The positions that a known index does not take."""
    is_left = np.ones(index.size, bool)
    is_left[known(index)] = False
    return literal(np.flatnonzero(is_left), index.size)


def overlap(index: Index, part: Index) -> tuple[Index, Index]:
    """Where a known index takes the positions of a part: the places in the one, and in the other."""
    if index == part:
        return (literal(range(index.length), index.length),) * 2
    place = np.full(part.size, -1)
    place[known(part)] = np.arange(part.length)
    found = place[known(index)]
    return literal(np.flatnonzero(found >= 0), index.length), literal(found[found >= 0], part.length)


def within(index: Index, places: Index) -> Index:
    """Some of a known index's positions."""
    return literal(known(index)[known(places)], index.size)
