"""Lists the plans that this process runs within a block. The benchmarks count by it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .rewriting import Rewriting

_entries: Any = None


@contextmanager
def recording(entries: Any = None) -> Iterator[Any]:
    """Yields a list, or else `entries`, to which each run of a plan appends its `Rewriting`, in any thread."""
    global _entries
    outer, _entries = _entries, [] if entries is None else entries
    try:
        yield _entries
    finally:
        _entries = outer


def note(rewriting: "Rewriting | None") -> None:
    if _entries is not None and rewriting is not None:
        _entries.append(rewriting)
