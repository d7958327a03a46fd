"""Ends a state's history, which the scheduler would otherwise keep, and replay from the start after a loss.

Each chunk is held twice, on different workers, by tasks without dependencies. If one is lost, Dask runs it again, and
it then fetches its replica.
"""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task

from ..cluster.placement import Addresses, computed, kept, of_layer, on_workers, worker_for
from ..compat.dask_internals import meta_of
from ..ir.sharding import Sharding
from ..runtime.keeping import fetched
from ..runtime.task import Portable
from .sharding import places_of

_FETCHED = Portable(fetched)


def snapshot(state: Sequence[Array], shardings: Sequence[Sharding], addresses: Addresses) -> tuple[Array, ...]:
    """The state, and after it the replicas, which have to be held for as long as it is."""
    firsts, seconds, neighbour = [], [], _neighbours(addresses)
    for array, sharding in zip(state, shardings, strict=True):
        names = [f"spores-{kind}-{uuid.uuid4().hex}" for kind in ("snapshot", "replica")]
        places = places_of(array.name, array.chunks, sharding)
        at = {key: worker_for(places.get(key, (0, 1)), addresses) for key in flatten(array.__dask_keys__())}
        firsts.append(_copy(array, names[0], names[1], at))
        seconds.append(_copy(array, names[1], names[0], {key: neighbour[worker] for key, worker in at.items()}))
    return tuple(kept(firsts + seconds * (len(neighbour) > 1)))


def replicated(workers: Mapping[Any, str], addresses: Addresses) -> list[Any]:
    """A future for a copy of each key's value on that key's worker, and after them those of the replicas."""
    names, neighbour = [f"spores-{kind}-{uuid.uuid4().hex}" for kind in ("snapshot", "replica")], _neighbours(addresses)
    firsts = {key: ((names[0], n), (names[1], n), workers[key]) for n, key in enumerate(workers)}
    layers = {names[0]: _fetching(firsts)}
    if len(neighbour) > 1:
        layers[names[1]] = _fetching({key: (b, a, neighbour[worker]) for key, (a, b, worker) in firsts.items()})
    graph = HighLevelGraph(layers, {name: set() for name in layers})
    return computed(graph, [key for layer in layers.values() for key in layer])


def _neighbours(addresses: Addresses) -> dict[str, str]:
    workers = list(dict.fromkeys(addresses))
    return dict(zip(workers, workers[1:] + workers[:1], strict=True))


def _copy(array: Array, name: str, replica: str, workers: dict[tuple[object, ...], str]) -> Array:
    copies = {key: ((name, *key[1:]), (replica, *key[1:]), worker) for key, worker in workers.items()}
    return of_layer(_fetching(copies), name, array.chunks, meta_of(array))


def _fetching(copies: Mapping[Any, tuple[Any, Any, str]]) -> MaterializedLayer:
    """The tasks that copy values. For each value's key it is given the copy's key, the other copy's, and a worker."""
    tasks = {key: Task(key, _FETCHED, DataNode(None, [source, other])) for source, (key, other, _) in copies.items()}
    return MaterializedLayer(tasks, on_workers({key: worker for key, _, worker in copies.values()}))
