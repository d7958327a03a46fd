"""Keeps each task's shard of a large sparse input on one worker, from one call or loop to the next.

Left alone, a task pulls the chunks that other workers hold, the scheduler soon drops those spare copies, and the next
call pulls them again. A resident shard is the result of an ordinary task. We hold its future, so it stays where it is,
and Dask can make it again if its worker dies.
"""

import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

from cachetools import LRUCache
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed import Future, futures_of

from ..cluster.connections import client_of
from ..cluster.placement import Addresses, pinned, worker_addresses, worker_for
from ..lower.jobs import Template
from ..runtime.memo import IdentityMemo
from ..runtime.task import run_task

KEPT_SHARDINGS = 3  # for each input; every one may hold a second copy of it
_KEPT_PROGRAMS = 16  # whose routes are kept for each input

Shard = tuple[Any, ...]  # the keys of the chunks of one input that one job reads
Held = TypeVar("Held")
_residents: IdentityMemo[LRUCache[Hashable, Any]] = IdentityMemo()
_results: "weakref.WeakValueDictionary[Hashable, Future]" = weakref.WeakValueDictionary()
_shared: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


def resident(layer: Any, client: Any, sharding: Hashable, make: Callable[[], Held], most: int = KEPT_SHARDINGS) -> Held:
    """A persisted layer in some sharding, kept for as long as the layer lives. `make` gives anything that holds the
    shards' futures, and is called again if one of them has failed."""
    with _lock:
        known = _residents.get([layer], lambda: LRUCache(most), (client.id, most))
        held = known.get(sharding)
    if held is None or _is_missing(held):
        held = make()  # which may wait for the cluster, and so must not hold the lock
        with _lock:
            known[sharding] = held
    return cast(Held, held)


def shared(client: Any, identity: Hashable, make: Callable[[], Held]) -> Held:
    """An array that several steps keep on the workers, made only once. It goes when the last of them lets it go."""
    if _is_missing(held := _shared.get((client.id, identity))):
        held = _shared[client.id, identity] = make()
    return cast(Held, held)


def _is_missing(held: Any) -> bool:
    return held is None or any(future.status in ("error", "cancelled") for future in futures_of(held))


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


def resident_results(
    graph: HighLevelGraph, templates: Sequence[Template], leaves: Sequence[str], addresses: Addresses
) -> dict[int, Future]:
    """The futures of the jobs that can be kept from run to run, such as routes, by their positions. There are none
    unless all that they read is on a cluster."""
    wanted = {at: template for at, template in enumerate(templates) if template.resident}
    chunks = {(leaves[slot], *index) for template in wanted.values() for slot, index in template.chunks}
    sources = {key: getattr(graph.layers.get(key[0]), "mapping", {}).get(key) for key in chunks}
    if not sources or not all(isinstance(source, Future) for source in sources.values()):
        return {}
    if (client := client_of(next(iter(sources.values())))) is None or client.asynchronous:
        return {}
    addresses, tasks = addresses or worker_addresses(client), dict[int, Task]()
    for at, template in wanted.items():
        reads = [(leaves[slot], *index) for slot, index in template.chunks] + [tasks[n].key for n in template.after]
        key = (
            f"spores-{template.kind}",
            hashlib.blake2b(repr((template.resident, reads, addresses)).encode(), digest_size=16).hexdigest(),
        )
        tasks[at] = Task(key, run_task, template.packed, (), *map(TaskRef, reads))

    def submit() -> dict[Any, Future]:
        # Programs share what is equal. A key that the scheduler knows must not be sent as a task again.
        known = {task.key: _results.get((client.id, task.key)) for task in tasks.values()}
        held = {key: f for key, f in known.items() if f is not None and f.status not in ("error", "cancelled")}
        if missing := {task.key: task for task in tasks.values() if task.key not in held}:
            places = {tasks[at].key: template.place for at, template in wanted.items() if template.place}
            layer = MaterializedLayer(sources | held | missing, pinned(places, addresses) or None)
            futures = client.get(
                HighLevelGraph({"spores-resident": layer}, {"spores-resident": set()}), list(missing), sync=False
            )
            held |= dict(zip(missing, futures, strict=True))
            _results.update({(client.id, key): held[key] for key in missing})
        return held

    layer, keys = graph.layers[min(str(key[0]) for key in chunks)], tuple(task.key for task in tasks.values())
    held = resident(layer, client, keys, submit, _KEPT_PROGRAMS)
    return {at: held[task.key] for at, task in tasks.items()}
