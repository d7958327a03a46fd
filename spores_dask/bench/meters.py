"""Measures beyond time: peak memory across the workers, bytes moved between them, and tasks run."""

import ctypes
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import psutil
from dask.callbacks import Callback

_SAMPLE_SECONDS, _CLUSTER_SECONDS = 0.005, 0.05  # between samples of memory, here and on workers


def metered(action: Callable[[], Any], client: Any) -> tuple[Any, float, dict[str, int]]:
    """The action's result, its seconds, and its measures. Sampling adds a little to the seconds."""
    tasks: list[Any] = []
    if client:
        client.run(_trimmer())
    else:
        _trimmer()()
    before, done, peak = _counters(client), threading.Event(), [0]

    def sample() -> None:
        began = time.perf_counter()
        while True:
            peak[0] = max(peak[0], sum(client.run(_resident()).values()) if client else _resident()())
            # Asking workers slows them, and a long run's seconds count, so they are asked ever more rarely.
            if done.wait(max(_CLUSTER_SECONDS, (time.perf_counter() - began) / 10) if client else _SAMPLE_SECONDS):
                return

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        with nullcontext() if client else Callback(pretask=lambda key, *_: tasks.append(key)):
            start = time.perf_counter()
            result, seconds = action(), time.perf_counter() - start
    finally:
        done.set()
        sampler.join()
    moved, executed = (new - old for new, old in zip(_counters(client), before, strict=True))
    return result, seconds, {"peak_memory": peak[0], "bytes_moved": moved, "tasks": executed + len(tasks)}


@contextmanager
def tracing_memory(client: Any) -> Iterator[dict[str, int | None]]:
    """Yields a dict that ends with "allocated": the most that Python and NumPy held at once, of what they allocated in
    the block. Unlike the resident size, that owes nothing to earlier work. Tracing would slow a user's workers, so on a
    cluster it is None."""
    found: dict[str, int | None] = {"allocated": None}
    if client is not None or tracemalloc.is_tracing():
        yield found
        return
    tracemalloc.start()
    try:
        yield found
        found["allocated"] = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def bytes_sent(client: Any) -> int:
    """The bytes that all workers have sent so far, also to the client."""
    return _counters(client)[0]


def _trimmer() -> Callable[[], None]:
    def trim() -> None:
        """Has glibc give back freed memory, which would else count towards the next peak."""
        if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
            library.malloc_trim(0)

    return trim


def _resident() -> Callable[[], int]:
    # Local functions travel by value, and so leave nothing on a user's workers.
    return lambda: psutil.Process().memory_info().rss


def _counters(client: Any) -> tuple[int, int]:
    if client is None:
        return 0, 0
    counts = client.run(
        lambda dask_worker: (dask_worker.transfer_outgoing_bytes_total, dask_worker.state.executed_count)
    )
    return sum(moved for moved, _ in counts.values()), sum(executed for _, executed in counts.values())
