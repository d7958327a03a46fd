"""Finds the sparse pieces whose values are all 1, as a category's are, so that kernels need not read them.

Finding out takes a pass, and a user may change values in place between calls. So it is done only where the caller
promises that they stay the same for many calls.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import numpy as np

from .memo import IdentityMemo

_GLANCE = 64  # values, which rule out most arrays
_known: ContextVar[IdentityMemo[bool] | None] = ContextVar("spores_ones", default=None)


@contextmanager
def unchanging_values() -> Iterator[None]:
    """Promises that no sparse chunk's values change within the context. Tasks in other processes do not learn of it."""
    token = _known.set(IdentityMemo())
    try:
        yield
    finally:
        _known.reset(token)


def promise() -> object | None:
    """What stands for the promise in force, if there is one."""
    return _known.get()


def are_ones(arrays: Iterable[np.ndarray]) -> bool:
    """Whether the arrays are known to hold nothing but 1."""
    known = _known.get()
    return known is not None and all(known.get([values], partial(_holds_ones, values)) for values in arrays)


def _holds_ones(values: np.ndarray) -> bool:
    return bool((values[:_GLANCE] == 1).all() and (values == 1).all())
