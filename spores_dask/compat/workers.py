"""The patch that prepares a cluster's workers for sparse chunks, when the cluster first deals with one.

Preparing them at our first call would be too late: stock Dask may have moved or spilled a chunk by then. So a client
registers a worker plugin before it first sends or fetches a sparse array or a task of ours. The scheduler gives the
plugin to every later worker before that worker's first task. Other clusters, and connecting, stay as they are.
"""

import asyncio
import functools
import inspect
import re
import weakref
from contextlib import suppress
from typing import Any

from distributed import Client, Future, WorkerPlugin
from sparse import SparseArray

from . import fill_values
from .patching import wrap_in_place

# How a pickle names this package, a module of sparse, or sparse itself (after the length of that name).
_OURS = re.compile(rb"spores_dask")
_OURS_OR_SPARSE = re.compile(rb"sp(ores_dask|arse\.numba_backend|(?<=\x06sp)arse)")

_SETUP = """
from distributed import WorkerPlugin

class Plugin(WorkerPlugin):
    def setup(self, worker):
        keep_fill_values()
        if "spores_dask" not in sys.modules:  # where it is, another thread may still be importing it
            try:
                import spores_dask  # for its other patches
            except Exception:
                pass  # our first task says so
"""

# The key is a client's stream to its scheduler. After a lost connection, the scheduler may be a new one.
_registrations: "weakref.WeakKeyDictionary[Any, asyncio.Future[str | None]]" = weakref.WeakKeyDictionary()


class _WorkerPlugin(WorkerPlugin):
    """The plugin travels as text. A worker may lack this package, and bytecode could crash one with another Python."""

    name = "spores-dask"
    idempotent = True

    def __reduce__(self) -> tuple[Any, ...]:
        source = inspect.getsource(fill_values) + _SETUP
        return eval, ("exec(source, names) or names['Plugin']()", {"source": source, "names": {}})


def prepare_every_cluster() -> None:
    send = Client._send_to_scheduler_safe

    @functools.wraps(send)
    def prepare_and_send(client: Any, message: dict[str, Any]) -> None:
        if _is_unprepared(client) and _names(message, _OURS_OR_SPARSE):
            _prepare(client)
        send(client, message)

    Client._send_to_scheduler_safe = prepare_and_send
    Client._scatter, Client._gather = _preparing(Client._scatter), _preparing(Client._gather)
    wrap_in_place(Client.persist, _prepare_and_persist)


def _prepare_and_persist(persist: Any, client: Any, collections: Any, *args: Any, **kwargs: Any) -> Any:
    """Persists the collections, after preparing the workers if they hold sparse chunks. A graph need not name sparse,
    if the user's own module makes the chunks."""
    if _is_unprepared(client) and _holds_sparse(collections):
        client.loop.add_callback(_prepare, client)
    return persist(client, collections, *args, **kwargs)


def _preparing(transfer: Any) -> Any:
    @functools.wraps(transfer)
    async def prepare_and_transfer(client: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_unprepared(client) and _holds_sparse(values):
            await asyncio.shield(_prepare(client))
        return await transfer(client, values, *args, **kwargs)

    return prepare_and_transfer


def _names(message: dict[str, Any], packages: re.Pattern[bytes]) -> bool:
    """Whether the message is a graph whose pickle names one of the packages."""
    return message["op"] == "update-graph" and bool(packages.search(message["expr_ser"].frames[0]))


def _holds_sparse(value: Any, depth: int = 3) -> bool:
    if isinstance(value, dict | list | tuple | set):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and any(_holds_sparse(item, depth - 1) for item in items)
    if isinstance(value, Future):
        return value.client is not None and isinstance(value.type, type) and issubclass(value.type, SparseArray)
    if hasattr(type(value), "__dask_graph__"):
        value = getattr(value, "_meta", None)
    return isinstance(value, SparseArray)


def _is_unprepared(client: Any) -> bool:
    if client.status != "running" or client.scheduler_comm is None:
        return False
    registration = _registrations.get(client.scheduler_comm)
    return registration is None or not registration.done()


def _prepare(client: Any) -> "asyncio.Future[str | None]":
    """Starts the registration, on the client's event loop. The client's later messages wait for its end."""
    stream = client.scheduler_comm
    if stream in _registrations:
        return _registrations[stream]
    registration = _registrations[stream] = asyncio.ensure_future(_register(client))
    comm = stream.comm
    write = comm.write

    async def write_when_ready(messages: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        if refusal := await asyncio.shield(registration):
            messages = _fail_our_graphs(client, messages, refusal)
        else:
            comm.write = write
        return await write(messages, *args, **kwargs)

    comm.write = write_when_ready
    return registration


async def _register(client: Any) -> str | None:
    """Registers the plugin. Returns the cause if the cluster refuses it, and its workers need it."""
    try:
        try:
            await client.register_plugin(_WorkerPlugin())
        except OSError:  # If only a worker has died, the scheduler has the plugin, and confirms that at once.
            await client.register_plugin(_WorkerPlugin())
    except Exception as error:
        with suppress(Exception):
            preloaded = await client.run(eval, "'spores_dask' in __import__('sys').modules", {})
            if preloaded and all(preloaded.values()):
                return None
        return repr(error)
    return None


def _fail_our_graphs(client: Any, messages: list[dict[str, Any]], refusal: str) -> list[dict[str, Any]]:
    """Returns the other messages. Work that is Dask's alone runs as it would without this package."""
    error = RuntimeError(
        f"The cluster did not take spores_dask's worker plugin ({refusal}), so it would lose the fill values of "
        "sparse chunks. Start its workers with `--preload spores_dask`."
    )
    others = []
    for message in messages:
        if _names(message, _OURS):
            for key in message["keys"] & client.futures.keys():
                client.futures[key].set_error(error, None)
        else:
            others.append(message)
    return others
