"""Lets a task read a value by its key, without Dask knowing it as a dependency."""

from collections.abc import Sequence
from typing import Any

from distributed import get_worker
from distributed.utils import sync
from distributed.utils_comm import gather_from_workers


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
