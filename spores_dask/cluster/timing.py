"""Wall-clock times of calls, on threads or on a cluster."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .connections import current_client

Key = TypeVar("Key")
_RELEASE_SECONDS = 0.06  # a client sends its messages in batches, every 10 ms


def let_cluster_forget() -> None:
    """Waits until the cluster has dropped the released results. A result stays on a cluster for a moment after its last
    use, and would be found there, not computed."""
    if (client := current_client()) is not None:
        time.sleep(_RELEASE_SECONDS)
        client.nthreads()  # answered after the release


def seconds_of(action: Callable[[], Any], settle: bool = True) -> float:
    if settle:
        let_cluster_forget()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def timed_median(action: Callable[[], Any], repeats: int, settle: bool = True) -> float:
    return timed_in_turns({None: action}, repeats, settle)[None]


def timed_in_turns(actions: Mapping[Key, Callable[[], Any]], repeats: int, settle: bool = True) -> dict[Key, float]:
    """The median time of each action, after a round to warm up."""
    return {key: statistics.median(times[1:]) for key, times in samples_in_turns(actions, repeats + 1, settle).items()}


def samples_in_turns(
    actions: Mapping[Key, Callable[[], Any]], repeats: int, settle: bool = True
) -> dict[Key, list[float]]:
    """The order changes from round to round, because a call inherits the last one's memory."""
    seconds: dict[Key, list[float]] = {key: [] for key in actions}
    shuffler = random.Random(0)
    for _ in range(repeats):
        for key in shuffler.sample(list(actions), len(actions)):
            seconds[key].append(seconds_of(actions[key], settle))
    return seconds
