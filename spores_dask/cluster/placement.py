"""Computes arrays and keeps their chunks, on a cluster each on a chosen worker."""

import time
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import dask
import distributed
import numpy as np
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode
from distributed.worker import thread_state

from ..compat.clusters import allowing, bytes_on_purpose, free_stranded_tasks
from ..compat.dask_internals import make_array, meta_of
from ..compat.patches import check_clusters_keep_fill_values
from ..runtime.chunks import SPARSE_TYPES
from .connections import current_client

Addresses = tuple[str, ...]  # a worker's address for each thread of the cluster
Place = tuple[int, int]  # a task's number among those that run side by side, and their count
_RECOUNT_AFTER = 2.0  # seconds for which a cluster's workers are taken to stay
# Dask would open a span for each graph, and every worker would keep its metrics for ever.
_SPAN = {"name": ("spores-dask",), "ids": (uuid.uuid4().hex,)}
_workers: "weakref.WeakKeyDictionary[Any, tuple[float, dict[str, dict[str, Any]]]]" = weakref.WeakKeyDictionary()


def workers_of(client: Any) -> dict[str, dict[str, Any]]:
    """The scheduler's facts about each worker. Every plan for a cluster begins here."""
    check_clusters_keep_fill_values()
    asked, workers = _workers.get(client, (0.0, {}))
    if not workers or time.monotonic() - asked > _RECOUNT_AFTER:
        workers = _ask(client)
        _workers[client] = time.monotonic(), workers
    return workers


def recount(client: Any) -> None:
    _workers.pop(client, None)


def _ask(client: Any) -> dict[str, dict[str, Any]]:
    """Asks the scheduler for its workers. An asynchronous client cannot be asked. It gives the totals that it last
    heard, which are shared out."""
    info = client.scheduler_info(n_workers=-1)
    if (count := info.get("n_workers", 0)) <= len(listed := info.get("workers", {})):
        return dict(listed)
    each = {"nthreads": max(1, info["total_threads"] // count), "memory_limit": info["total_memory"] / count}
    return dict.fromkeys(map(str, range(count)), each)


def worker_addresses(client: Any) -> Addresses:
    if not client:
        return ()
    free_stranded_tasks(client)
    workers = workers_of(client)
    return tuple(address for address in sorted(workers) for _ in range(workers[address]["nthreads"]))


def worker_for(place: Place, addresses: Addresses) -> str:
    return addresses[place[0] * len(addresses) // place[1]]


def pinned(places: Mapping[Any, Place], addresses: Addresses) -> dict[str, Any]:
    """Annotations that send each key to its own worker, or to any worker if that one is gone."""
    return on_workers({key: worker_for(place, addresses) for key, place in places.items()}) if addresses else {}


def on_workers(workers: dict[Any, str]) -> dict[str, Any]:
    return {"workers": workers.get, "allow_other_workers": True} if workers else {}


def computed(graph: HighLevelGraph, keys: Sequence[Any]) -> list[Any]:
    """The values of the keys, or on a cluster their finished futures."""
    if (client := current_client()) is None:
        get = dask.base.get_scheduler(cls=Array)
        return list(get({key: task for layer in graph.layers.values() for key, task in layer.items()}, list(keys)))
    span = nullcontext() if "span" in dask.get_annotations() else dask.annotate(span=_SPAN)
    with span, allowing(bytes_on_purpose(graph)):
        futures = client.get(graph, list(keys), sync=False)
    wait_for(futures)
    return futures


def wait_for(futures: Sequence[Any]) -> None:
    """Waits until the futures have finished, and raises a task's error.

    Each is awaited on its own client. `distributed.wait` would use the default one.
    """
    with _thread_given_up():
        for future in reversed(futures):  # once the last has finished, few others are left to wait for
            if future.status != "finished":
                future.exception()
    for future in futures:
        if future.status in ("error", "cancelled"):
            future.result()


@contextmanager
def _thread_given_up() -> Iterator[None]:
    """A context in which a task does not count against its worker's threads, of which there may be no other."""
    has_seceded = False
    if getattr(thread_state, "key", None):
        with suppress(KeyError):  # it has left the pool already, as under `worker_client`
            distributed.secede()
            has_seceded = True
    try:
        yield
    finally:
        if has_seceded:
            distributed.rejoin()


def kept(arrays: Sequence[Array]) -> list[Array]:
    """Persists the arrays. Unlike `dask.persist`, it waits, raises a task's error, and does not optimize."""
    keys = [list(flatten(array.__dask_keys__())) for array in arrays]
    graph = HighLevelGraph.merge(*(array.dask for array in arrays))
    values = iter(computed(graph, [key for group in keys for key in group]))
    layers = [MaterializedLayer(dict(zip(group, values, strict=False))) for group in keys]
    return [of_layer(layer, a.name, a.chunks, meta_of(a)) for layer, a in zip(layers, arrays, strict=True)]


def of_layer(layer: MaterializedLayer, name: str, chunks: Any, meta: Any, *sources: Array) -> Array:
    graph = HighLevelGraph.merge(HighLevelGraph({name: layer}, {name: set()}), *(source.dask for source in sources))
    graph.dependencies[name] = {source.name for source in sources}
    return make_array(graph, name, chunks, meta)


def is_data(graph: HighLevelGraph, name: str, on_cluster: bool) -> bool:
    layer = graph.layers[name]
    if graph.dependencies[name] or not isinstance(layer, MaterializedLayer):
        return False
    values = (node.value if isinstance(node, DataNode) else node for node in layer.mapping.values())
    if on_cluster:
        return all(isinstance(value, distributed.Future) for value in values)
    return all(isinstance(value, (np.ndarray, np.generic, *SPARSE_TYPES)) for value in values)
