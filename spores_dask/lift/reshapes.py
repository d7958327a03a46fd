"""Reads a `reshape` that merges or splits some axes. One that ravels them all is in `nominal`."""

import math
from collections.abc import Iterator

import numpy as np
from dask.utils import M

from ..ir.nodes import Ref
from .indices import literal
from .layers import Described, Layers, Reading, UnsupportedError
from .pushdown import Selecting

_LONGEST = 2**24  # positions of the axes that are merged or split, which are listed
_NEW = 200  # plus the axis, a label for each of the result's


def read_reshape(layers: Layers, name: str) -> Reading | None:
    if layers.first_call(name)[0] is not M.reshape:
        return None
    source = layers.only_dependency(name)
    before, after = layers.describe(source), layers.describe(name)
    groups = list(_groups(before, after))
    if all(len(old) == len(new) == 1 for old, new in groups):
        return None
    if any(len(old) + len(new) > 2 and math.prod(old.values()) > _LONGEST for old, new in groups):
        raise UnsupportedError(f"it reshapes axes with more than {_LONGEST:,} positions")

    def build(e: Selecting, refs: list[Ref]) -> Ref:
        x = refs[0]
        e.skipped.append(x)
        for old, new in groups:
            label = next(iter(old))
            if len(old) > 1:
                grid = np.indices(tuple(old.values())).reshape(len(old), -1)
                x = e.take(x, {axis: (literal(index, old[axis]), label) for axis, index in zip(old, grid, strict=True)})
            x = e.unflattened(x, label, {_NEW + axis: size for axis, size in new.items()})
        return Ref(x.node, tuple(label - _NEW for label in x.labels))

    return Reading((source,), build, typed_by_dask=True, moves="reshapes")


def _groups(before: Described, after: Described) -> Iterator[tuple[dict[int, int], dict[int, int]]]:
    """The shortest runs of axes that hold the same cells, each with its sizes."""
    left, right = list(before.axes), list(after.axes)
    while left:
        old, new = {left[0]: before.shape[left.pop(0)]}, dict[int, int]()
        while (cells := math.prod(old.values())) != math.prod(new.values()):
            side, axes, shape = (
                (old, left, before.shape) if cells < math.prod(new.values()) else (new, right, after.shape)
            )
            axis = axes.pop(0)
            side[axis] = shape[axis]
        yield old, new
