"""Lists the plans that this process runs within a block. The benchmarks count by it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .rewriting import Rewriting

_entries: "list[Rewriting] | None" = None


@contextmanager
def recording() -> Iterator["list[Rewriting]"]:
    """Yields a list that gains an entry for each run of a plan, in any thread."""
    global _entries
    outer, _entries = _entries, []
    try:
        yield _entries
    finally:
        _entries = outer


def note(rewriting: "Rewriting | None") -> None:
    if _entries is not None and rewriting is not None:
        _entries.append(rewriting)
