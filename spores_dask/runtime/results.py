"""Results that the threads of one process write side by side, so that nothing has to be concatenated.

Each task still returns its own part, and clears that part first. So the tasks stay correct if they are
run again, or in other processes.
"""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np

from .boxes import inverse, slices
from .memo import IdentityMemo
from .program import Box, Buffer

_RECYCLED = 2**20, 2**24  # bytes of a result whose memory is kept for the next
_spare: deque[np.ndarray] = deque(maxlen=8)
_allocated: IdentityMemo[bool] = IdentityMemo()


def allocate(buffer: Buffer, order: tuple[int, ...]) -> np.ndarray:
    """An uninitialised array, with its axes laid out in `order`."""
    shape, dtype = [buffer.shape[axis] for axis in order], np.dtype(buffer.dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    memory = _recycled(nbytes, shape, dtype) if _RECYCLED[0] <= nbytes <= _RECYCLED[1] else np.empty(shape, dtype)
    _allocated.get([memory], lambda: True)
    return memory.transpose(inverse(order))


def is_allocated(memory: Any) -> TypeGuard[np.ndarray]:
    """Whether `allocate` has made this array. No other one then has its memory, except for its views."""
    return isinstance(memory, np.ndarray) and _allocated.get([memory], lambda: False)


def _recycled(nbytes: int, shape: list[int], dtype: np.dtype) -> np.ndarray:
    """An array in memory that was used before, if there is some. Fresh pages cost a fault each, and wait for whoever
    else is mapping or freeing memory."""
    block = None
    with suppress(IndexError):  # other threads take them too
        for _ in range(len(_spare)):
            if len(block := _spare.popleft()) == nbytes:
                break
            _spare.append(block)
            block = None
    block = np.empty(nbytes, np.uint8) if block is None else block
    lease: Any = (ctypes.c_char * nbytes).from_buffer(block.data)  # which every view keeps alive
    weakref.finalize(lease, _spare.append, block).atexit = False
    return np.ndarray(shape, dtype, lease)


def rejoined(parts: Iterable[tuple[Any, Box]], shape: tuple[int, ...]) -> np.ndarray | None:
    """The allocated array of this shape, if all the parts are views of it that lie in their boxes."""
    whole = None
    for part, box in parts:
        memory = getattr(part, "base", None)
        if whole is None:
            if not is_allocated(memory):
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
