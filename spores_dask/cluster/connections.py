"""Where work runs: threads, a cluster that we start and stop, or a user's, which is left running."""

import json
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from distributed import Client, LocalCluster, get_client

CONNECT_SECONDS = 5


def current_client(scheduler: Any = None) -> Any:
    """The blocking `distributed.Client` that a computation would go to, or None."""
    client = any_client(scheduler)
    return None if client is None or client.asynchronous else client


def any_client(scheduler: Any = None) -> Any:
    """As `current_client`, but it may be asynchronous."""
    try:
        owner = getattr(dask.base.get_scheduler(scheduler=scheduler), "__self__", None)
    except ValueError:  # Dask raises it again, in its own words, when it computes
        return None
    except RuntimeError:  # how Dask refuses an asynchronous client, or the want of any
        try:
            owner = scheduler if isinstance(scheduler, Client) else get_client()
        except ValueError:
            return None
    return owner if isinstance(owner, Client) else None


def client_of(future: Any) -> Any:
    """A future that was pickled, as in the arguments of a task, has lost its client. Dask then takes the current."""
    return future.client or any_client()


def call_on_each(client: Any, function: Callable[[Any], Any], futures: Sequence[Any]) -> list[Any]:
    """Unlike `map` and `gather`, `get` frees the worker's thread while it waits, if we are in a task ourselves."""
    name = f"spores-{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    tasks = {(name, n): Task((name, n), function, TaskRef(future.key)) for n, future in enumerate(futures)}
    return list(client.get(tasks | {future.key: future for future in futures}, list(tasks)))


@contextmanager
def connected(target: str, workers: int | None = None) -> Iterator[Any]:
    """`target` is "threads", "local", a scheduler's address or a scheduler file. Yields the client, or None."""
    if target == "threads":
        with dask.config.set(scheduler="threads", num_workers=workers):
            yield None
        return
    if target == "local":
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "silence_logs": logging.ERROR}
        with (
            LocalCluster(n_workers=workers or min(CPU_COUNT, 8), dashboard_address="127.0.0.1:0", **options) as cluster,
            Client(cluster) as client,
        ):
            yield client
        return
    address = _address(target)
    try:
        client = Client(address, timeout=CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"The scheduler at {address} does not answer within {CONNECT_SECONDS} s: {error}"
        ) from None
    except TypeError as error:  # how distributed reports missing certificates
        raise ConnectionError(f"Cannot connect to {address}: {error}. See docs/clusters.md for TLS.") from None
    with client:
        if not client.nthreads():
            raise ConnectionError(f"The scheduler at {address} has no workers")
        yield client


def _address(target: str) -> str:
    if not Path(target).is_file():
        if ":" not in target:
            raise ValueError(f"{target!r} is neither threads, local, a scheduler's address nor a scheduler file")
        return target
    try:
        return json.loads(Path(target).read_text())["address"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{target} is not a scheduler file") from None
