"""Facts about an object, kept for as long as the object lives."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class IdentityMemo(Generic[T]):
    """A cache keyed by identity, for arrays and graph layers, which cannot be hashed.

    A stored value must not refer to its owners, or they would never be freed.
    """

    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[list[weakref.ref], T]] = {}

    def get(self, owners: Sequence[Any], make: Callable[[], T], detail: Hashable = None) -> T:
        key = (*map(id, owners), detail)
        if (known := self._values.get(key)) is not None:
            return known[1]
        value, values = make(), self._values
        watchers = [weakref.ref(owner, lambda _: values.pop(key, None)) for owner in owners]
        # Threads that both made a value get the same one. Kernels hold addresses within it, which must stay valid.
        return values.setdefault(key, (watchers, value))[1]

    def known(self, owners: Sequence[Any], detail: Hashable = None) -> T | None:
        return self._values.get((*map(id, owners), detail), (None, None))[1]

    def __len__(self) -> int:
        return len(self._values)
