"""What we need of a cluster, and distributed has no hook for.

- Data is rescued from a cluster that is about to close.
- A task leaves a preferred worker that is gone. Once it has found no worker at all, as when all are restarting or
  paused, Dask would offer it to the preferred one alone, and wait for ever.
- A task of ours is not stolen from its preferred worker. Many small tasks wait there, which Dask takes for an
  imbalance, and each theft would move a large operand.
- A task reads a value by its key, without Dask knowing it as a dependency.
- In our own calls, only a graph that is large by accident brings Dask's warning. Data from the client's memory goes by
  way of the scheduler on purpose: only then can Dask restore it when a worker dies.
"""

import asyncio
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import dask
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes
from distributed import Client, SchedulerPlugin, get_worker
from distributed.deploy import Cluster
from distributed.utils import sync
from distributed.utils_comm import gather_from_workers

from .patching import patching, wrap_in_place

# Is given a test of whether a client is about to lose its futures.
Rescue = Callable[[Callable[[Any], bool]], None]

_PATIENCE_SECONDS = 30  # for a value to arrive, besides the time of its bytes
_SLOWEST_BYTES_PER_SECOND = 1e6
_POLL_SECONDS = 0.5


@functools.cache
def before_closing(rescue: Rescue) -> None:
    """Has `rescue` called, from now on, before a client or a cluster closes, or workers are restarted."""
    with patching("Closing a cluster will lose the models' arrays that are still on it"):
        wrap_in_place(Client.close, functools.partial(_close_client, rescue))
        for method in (Cluster.close, Client.shutdown, Client.restart, Client.restart_workers):
            wrap_in_place(method, functools.partial(_end_workers, rescue))


def _close_client(rescue: Rescue, stock: Any, client: Any, *args: Any, **options: Any) -> Any:
    if getattr(client, "cluster", None) is not None:  # which it closes too, if it started it
        return _end_workers(rescue, stock, client, *args, **options)
    if client.status == "running" and not client.asynchronous:
        rescue(lambda other: other is client)
    return stock(client, *args, **options)


def _end_workers(rescue: Rescue, stock: Any, owner: Any, *args: Any, **options: Any) -> Any:
    if (scheduler := _scheduler_id(owner)) and not _is_closed(owner) and not owner.asynchronous:
        rescue(lambda client: _scheduler_id(client) == scheduler)
    return stock(owner, *args, **options)


def _is_closed(owner: Any) -> bool:
    return getattr(owner.status, "name", owner.status) == "closed"


def _scheduler_id(owner: Any) -> str | None:
    """The id of a client's or a cluster's scheduler, as last heard. Its address can be spelled in many ways."""
    identity = getattr(owner, "_scheduler_identity" if isinstance(owner, Client) else "scheduler_info", None)
    return identity.get("id") if identity else None


def result_in_time(future: Any, nbytes: int) -> Any:
    """A future's result, of at most so many bytes. Raises where Dask would wait for ever for a worker."""
    seconds = _PATIENCE_SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND
    return future.client.sync(_result_while_workers_remain, future, callback_timeout=seconds)


async def _result_while_workers_remain(future: Any) -> Any:
    result = asyncio.ensure_future(future.result())
    try:
        while not result.done():
            if not await future.client.nthreads():
                raise RuntimeError("its workers have all gone")
            await asyncio.wait([result], timeout=_POLL_SECONDS)
        return result.result()
    finally:
        result.cancel()


_SOURCE = """
from distributed import SchedulerPlugin

class Plugin(SchedulerPlugin):
    idempotent = True

    def start(self, scheduler):
        self.tasks, self.bound = scheduler.tasks, set()

    def transition(self, key, start, finish, *args, **kwargs):
        if start == "processing" and key in self.bound:
            self.bound.remove(key)
            self.tasks[key].loose_restrictions = True
        if finish == "processing" and (task := self.tasks[key]).loose_restrictions:
            if task.prefix.name.startswith("spores") and task.processing_on.address in (task.worker_restrictions or ()):
                self.bound.add(key)
                task.loose_restrictions = False
        if finish == "no-worker" and self.tasks[key].loose_restrictions:
            self.tasks[key].worker_restrictions = None
"""
_prepared: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _SchedulerPlugin(SchedulerPlugin):
    """Travels as text, since the scheduler need not have this package."""

    name = "spores-dask"
    idempotent = True

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(source, names) or names['Plugin']()", {"source": _SOURCE, "names": {}})


def free_stranded_tasks(client: Any) -> None:
    if client not in _prepared:
        client.register_plugin(_SchedulerPlugin())
        _prepared.add(client)


async def _from_another_worker(worker: Any, key: Any) -> dict[Any, Any]:
    who_has = await worker.scheduler.who_has(keys=[key])
    return (await gather_from_workers(who_has, worker.rpc, who=worker.address))[0]


def first_found(keys: Sequence[Any]) -> list[Any]:
    """The value of the first key that some worker has now, in a list that is otherwise empty."""
    worker = get_worker()
    for key in keys:
        try:
            return [worker.data[key]]
        except KeyError:
            if found := sync(worker.loop, _from_another_worker, worker, key):
                return list(found.values())
    return []


_THRESHOLD = "distributed.admin.large-graph-warning-threshold"
_SLACK = 1.01  # for what pickling adds


def sent_on_purpose(layer: Any, nbytes: int) -> None:
    layer.spores_nbytes = nbytes


def bytes_on_purpose(graph: HighLevelGraph) -> int:
    return sum(getattr(layer, "spores_nbytes", 0) for layer in graph.layers.values())


def allowing_arrays(arrays: Sequence[Any]) -> Any:
    """A context in which a graph may hold these arrays' values, also in float64 if they have a narrower dtype."""
    return allowing(sum(array.size * max(8, array.dtype.itemsize) for array in arrays))


def allowing(nbytes: int) -> Any:
    """A context in which a graph may be this much larger."""
    return dask.config.set(
        {_THRESHOLD: parse_bytes(dask.config.get(_THRESHOLD)) + int(nbytes * _SLACK)} if nbytes else {}
    )
