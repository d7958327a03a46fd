"""The patch that lets data be rescued from a cluster that is about to close. Dask has no hook for that."""

import functools
from collections.abc import Callable
from typing import Any

from distributed import Client
from distributed.deploy import Cluster


@functools.cache
def before_closing(rescue: Callable[[str], None]) -> None:
    """From now on, `rescue` is given the scheduler's address before a client or a cluster closes or restarts."""
    for kind, name in ((Client, "close"), (Client, "shutdown"), (Client, "restart"), (Cluster, "close")):
        setattr(kind, name, _after(rescue, getattr(kind, name)))


def _after(rescue: Callable[[str], None], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def closing(owner: Any, *args: Any, **options: Any) -> Any:
        connection = getattr(owner, "scheduler" if isinstance(owner, Client) else "scheduler_comm", None)
        if connection is not None and not owner.asynchronous:
            rescue(connection.address)
        return method(owner, *args, **options)

    return closing
