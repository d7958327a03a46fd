"""Measures beyond time: peak memory across the workers, bytes moved between them, and tasks run."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import psutil
from dask.callbacks import Callback

_SAMPLE_SECONDS = 0.005


def metered(action: Callable[[], Any], client: Any) -> tuple[Any, dict[str, int]]:
    """The action's result, and its measures. Sampling costs time, so this run is not a timed one."""
    tasks: list[Any] = []
    before, done, peak = _counters(client), threading.Event(), [0]

    def sample() -> None:
        while True:
            peak[0] = max(peak[0], sum(client.run(_resident()).values()) if client else _resident()())
            if done.wait(_SAMPLE_SECONDS * (10 if client else 1)):
                return

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        with nullcontext() if client else Callback(pretask=lambda key, *_: tasks.append(key)):
            result = action()
    finally:
        done.set()
        sampler.join()
    moved, executed = (new - old for new, old in zip(_counters(client), before, strict=True))
    return result, {"peak_memory": peak[0], "bytes_moved": moved, "tasks": executed + len(tasks)}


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
