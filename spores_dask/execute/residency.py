"""Keeps each task's shard of a large sparse input on one worker, from one call or loop to the next.

Left alone, a task pulls the chunks that other workers hold, the scheduler soon drops those spare copies, and the next
call pulls them again. A resident shard is the result of an ordinary task. We hold its future, so it stays where it is,
and Dask can make it again if its worker dies.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import LRUCache
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from distributed import futures_of

from ..cluster.connections import client_of
from ..cluster.placement import worker_addresses, worker_for
from ..runtime.memo import IdentityMemo

KEPT_SHARDINGS = 3  # for each input; every one may hold a second copy of it

Shard = tuple[Any, ...]  # the keys of the chunks of one input that one job reads
Held = TypeVar("Held")
_residents: IdentityMemo[LRUCache[Hashable, Any]] = IdentityMemo()
_lock = threading.Lock()


def resident(layer: Any, client: Any, sharding: Hashable, make: Callable[[], Held]) -> Held:
    """A persisted layer in some sharding, kept for as long as the layer lives. `make` gives anything that holds the
    shards' futures, and is called again if one of them has failed."""
    with _lock:
        known = _residents.get([layer], lambda: LRUCache(KEPT_SHARDINGS), client.id)
        held = known.get(sharding)
    if held is None or any(future.status in ("error", "cancelled") for future in futures_of(held)):
        held = make()  # which may wait for the cluster, and so must not hold the lock
        with _lock:
            known[sharding] = held
    return held


def resident_shards(graph: HighLevelGraph, name: str, shards: tuple[Shard, ...]) -> dict[Shard, Any]:
    """For each shard of a persisted layer, the future of the list of its chunks."""
    layer = graph.layers[name]
    client = client_of(layer[shards[0][0]])
    if client is None or client.asynchronous:  # which cannot say here which workers it has
        return {}
    return resident(layer, client, shards, lambda: _submit(client, layer, shards))


def _submit(client: Any, layer: Any, shards: tuple[Shard, ...]) -> dict[Shard, Any]:
    addresses = worker_addresses(client)
    return {
        keys: client.submit(
            list,
            [layer[key] for key in keys],
            key=f"spores-shard-{tokenize(keys)}",
            workers=[worker_for((n, len(shards)), addresses)] if addresses else None,
            allow_other_workers=bool(addresses),
        )
        for n, keys in enumerate(shards)
    }
