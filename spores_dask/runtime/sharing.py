"""Results that the threads of one process write side by side, so that nothing has to be concatenated.

Each task still returns its own part, and clears that part first. So the tasks stay correct if they are
run again, or in other processes.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .boxes import slices
from .memo import IdentityMemo
from .program import Box, Buffer

_allocated: IdentityMemo[bool] = IdentityMemo()


def allocate(buffer: Buffer, order: tuple[int, ...]) -> np.ndarray:
    """Uninitialised, with its axes laid out in `order`."""
    memory = np.empty([buffer.shape[axis] for axis in order], buffer.dtype)
    _allocated.get([memory], lambda: True)
    return memory.transpose(np.argsort(order))


def rejoined(parts: Iterable[tuple[Any, Box]], shape: tuple[int, ...]) -> np.ndarray | None:
    """The allocated array of this shape, if all the parts are views of it that lie in their boxes."""
    whole = None
    for part, box in parts:
        memory = getattr(part, "base", None)
        if whole is None:
            if not isinstance(memory, np.ndarray) or not _allocated.get([memory], lambda: False):
                return None
            if (whole := _view_of(memory, shape)) is None:
                return None
        expected = whole[slices(box)]
        if part.__array_interface__ != expected.__array_interface__:
            return None
    return whole


def _view_of(memory: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    if memory.shape == shape:
        return memory
    return memory.T if memory.T.shape == shape else None
