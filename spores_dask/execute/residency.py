"""Keeps each task's shard of a large sparse input on one worker, from one call to the next.

Left alone, a task pulls the chunks that other workers hold, the scheduler soon drops those spare copies, and the next
call pulls them again. A resident shard is an ordinary task whose result is the list of one job's chunks. We hold its
future, so it stays where it is, and Dask can make it again if its worker dies.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from cachetools import LRUCache
from dask.array.core import Array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from distributed import futures_of

from ..cluster.connections import client_of
from ..compat.clusters import free_stranded_tasks
from ..runtime.memo import IdentityMemo

KEPT_SHARDINGS = 3  # for each input; every one may hold a second copy of it

Shard = tuple[Any, ...]  # the keys of the chunks of one input that one job reads
_resident_shards: IdentityMemo[LRUCache[object, dict[Shard, Any]]] = IdentityMemo()
_copies: IdentityMemo[dict[Hashable, Array]] = IdentityMemo()
_lock = threading.Lock()


def resident_shards(graph: HighLevelGraph, name: str, shards: tuple[Shard, ...]) -> dict[Shard, Any]:
    """A future for each shard of the chunks of a persisted layer."""
    layer = graph.layers[name]
    client = client_of(layer[shards[0][0]])
    if client is None or client.asynchronous:  # which cannot say here which workers it has
        return {}
    with _lock:
        known = _resident_shards.get([layer], lambda: LRUCache(KEPT_SHARDINGS), client.id)
        if shards not in known or any(future.status in ("error", "cancelled") for future in known[shards].values()):
            known[shards] = _submit(client, layer, shards)
        return known[shards]


def held_copy(layer: Any, client: Any, how: Hashable, make: Callable[[], Array]) -> Array:
    """A loop's copy of a persisted layer, kept for the next loop over the same data."""
    known = _copies.get([layer], dict, client.id)
    if how not in known or any(future.status in ("error", "cancelled") for future in futures_of(known[how])):
        known.clear()
        known[how] = make()
    return known[how]


def _submit(client: Any, layer: Any, shards: tuple[Shard, ...]) -> dict[Shard, Any]:
    free_stranded_tasks(client)
    workers = [address for address, threads in sorted(client.nthreads().items()) for _ in range(threads)]
    return {
        keys: client.submit(
            list,
            [layer[key] for key in keys],
            key=f"spores-shard-{tokenize(keys)}",
            workers=[workers[n * len(workers) // len(shards)]] if workers else None,
            allow_other_workers=bool(workers),
        )
        for n, keys in enumerate(shards)
    }
