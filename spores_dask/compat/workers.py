"""The patch that prepares the workers of every cluster that this process connects to.

Preparing them at our first call would be too late: stock Dask may have moved or spilled a chunk by then.
So each client registers a worker plugin as it connects, and the scheduler gives it to every later worker
before that worker's first task.
"""

import asyncio
import concurrent.futures
import functools
import inspect
import warnings
from typing import Any

from distributed import Client, WorkerPlugin

from ..exceptions import OptimizerWarning
from . import fill_values

# How long a thread waits for the plugin. The event loop may in turn be waiting for an import by that thread.
_WAIT_SECONDS = 20

_SETUP = """
import logging
from distributed import WorkerPlugin

class Plugin(WorkerPlugin):
    def setup(self, worker):
        keep_fill_values()
        # A worker that closes cuts off its own heartbeat, and would log that with a traceback.
        logging.getLogger("distributed.worker").addFilter(
            lambda record: not (worker.status.name in ("closing", "closed") and "during heartbeat" in str(record.msg))
        )
        if "spores_dask" not in sys.modules:  # where it is, another thread may still be importing it
            try:
                import spores_dask  # for its other patches
            except Exception:
                pass  # our first task says so
"""


class _Plugin(WorkerPlugin):
    """Travels as text. A worker may lack this package, and bytecode could crash one with another Python."""

    name = "spores-dask"
    idempotent = True

    def __reduce__(self) -> tuple[Any, ...]:
        source = inspect.getsource(fill_values) + _SETUP
        return eval, ("exec(source, names) or names['Plugin']()", {"source": source, "names": {}})


def prepare_every_cluster() -> None:
    connect, clients = Client._ensure_connected, list(Client._instances)

    @functools.wraps(connect)
    async def connect_and_prepare(client: Any, *args: Any, **kwargs: Any) -> None:
        await connect(client, *args, **kwargs)  # also after a lost connection, perhaps to a new scheduler
        await _register(client)

    Client._ensure_connected = connect_and_prepare
    for client in clients:
        prepare_workers(client)


def prepare_workers(client: Any) -> None:
    """For a client that is connected already. One that is asynchronous cannot wait, so its messages do."""
    if client.status != "running":
        return
    ready = asyncio.run_coroutine_threadsafe(_register(client), client.loop.asyncio_loop)
    comm = client.scheduler_comm.comm
    write = comm.write

    async def write_when_ready(*args: Any, **kwargs: Any) -> Any:
        await asyncio.wait([asyncio.wrap_future(ready)])
        comm.write = write
        return await write(*args, **kwargs)

    comm.write = write_when_ready
    if not client.asynchronous:
        concurrent.futures.wait([ready], _WAIT_SECONDS)


async def _register(client: Any) -> None:
    if client.status != "running":
        return
    try:
        try:
            await client.register_plugin(_Plugin())
        except OSError:  # If only a worker has died, the scheduler has the plugin, and confirms that at once.
            await client.register_plugin(_Plugin())
    except Exception as error:
        warnings.warn(
            f"The cluster did not take spores_dask's worker plugin ({error!r}). Unless its workers start with "
            "`--preload spores_dask`, they lose the fill values of sparse chunks, and results can be wrong.",
            OptimizerWarning,
            stacklevel=1,
        )
