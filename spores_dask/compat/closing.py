"""The patch that lets data be rescued from a cluster that is about to close. Dask has no hook for that."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from distributed import Client
from distributed.deploy import Cluster

from .private import patching
from .wrapping import wrap_in_place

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
