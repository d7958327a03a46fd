"""One BLAS thread for each task, while tasks run side by side."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_running = 0
_limited: list[tuple[Any, int]] = []  # libraries, with the threads that they had


@cache
def _blas() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(library: Any, count: int) -> None:
    library.set_num_threads(count)
    # From threadpoolctl 3.8 on, OpenBLAS ignores other threads until this one lets go.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limits BLAS to one thread. The limit is process-wide, so the first task sets it and the last one lifts it."""
    global _running, _limited
    with _lock:
        if not _running:
            _limited = [(library, count) for library in _blas() if (count := library.get_num_threads() or 1) > 1]
            for library, _ in _limited:
                _set_threads(library, 1)
        _running += 1
    try:
        yield
    finally:
        with _lock:
            _running -= 1
            if not _running:
                for library, count in _limited:
                    _set_threads(library, count)
