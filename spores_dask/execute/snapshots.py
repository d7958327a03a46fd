"""Ends a state's history, which the scheduler would otherwise keep, and replay from the start after a loss.

Each chunk is held twice, on different workers, by tasks without dependencies. If one is lost, Dask runs it again, and
it then fetches its replica.
"""

import uuid
from collections.abc import Sequence

from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import DataNode, Task

from ..cluster.placement import Addresses, kept, of_layer, on_workers, worker_for
from ..compat.dask_internals import meta_of
from ..ir.sharding import Sharding
from ..runtime.keeping import fetched
from ..runtime.task import Portable
from .sharding import places_of

_FETCHED = Portable(fetched)


def snapshot(state: Sequence[Array], shardings: Sequence[Sharding], addresses: Addresses) -> tuple[Array, ...]:
    """The state, and after it the replicas, which have to be held for as long as it is."""
    workers, firsts, seconds = list(dict.fromkeys(addresses)), [], []
    neighbour = dict(zip(workers, workers[1:] + workers[:1], strict=True))
    for array, sharding in zip(state, shardings, strict=True):
        names = [f"spores-{kind}-{uuid.uuid4().hex}" for kind in ("snapshot", "replica")]
        places = places_of(array.name, array.chunks, sharding)
        at = {key: worker_for(places.get(key, (0, 1)), addresses) for key in flatten(array.__dask_keys__())}
        firsts.append(_copy(array, names[0], names[1], at))
        seconds.append(_copy(array, names[1], names[0], {key: neighbour[worker] for key, worker in at.items()}))
    return tuple(kept(firsts + seconds * (len(workers) > 1)))


def _copy(array: Array, name: str, replica: str, workers: dict[tuple[object, ...], str]) -> Array:
    tasks = {
        (name, *key[1:]): Task((name, *key[1:]), _FETCHED, DataNode(None, [key, (replica, *key[1:])]))
        for key in workers
    }
    notes = on_workers({(name, *key[1:]): worker for key, worker in workers.items()})
    return of_layer(MaterializedLayer(tasks, notes), name, array.chunks, meta_of(array))
