"""Where work runs: threads, a cluster that we start and stop, or a user's, which is left running."""

import os
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from dask.utils import parse_timedelta
from distributed import Client, get_client
from distributed.comm.core import FatalCommClosedError

from ..compat.deferred import has_default_scheduler
from . import connection_files
from .connection_files import Connection, last_path
from .credentials import Authority, check_credentials, security_of
from .servers import local_cluster

CONNECT_SECONDS = 5
# Dask's table of mismatched versions, if its one row has releases of one Python, which work together.
_SAME_PYTHON = r"Mismatched versions found\n\n.*\n.*\n.*\n\| python +\| (3\.\d+\.)\S+ +(\| \1\S+ +){2}\|\n\+"


def current_client(scheduler: Any = None) -> Any:
    """The blocking `distributed.Client` that a computation would go to, or None."""
    client = any_client(scheduler)
    return None if client is None or client.asynchronous else client


def any_client(scheduler: Any = None) -> Any:
    """The current client, which unlike that of `current_client` may be asynchronous."""
    if scheduler is None and has_default_scheduler():
        return None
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
    """Calls the function on each future's value, and returns the results. Unlike `map` and `gather`, `get` frees the
    worker's thread while it waits, if we are in a task ourselves."""
    name = f"spores-{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    tasks = {(name, n): Task((name, n), function, TaskRef(future.key)) for n, future in enumerate(futures)}
    return list(client.get(tasks | {future.key: future for future in futures}, list(tasks)))


def connect(path: str | os.PathLike[str] | None = None) -> Client:
    """Returns a `distributed.Client` for a cluster that `spores-dask cluster` keeps.

    `path` is the cluster's connection file. Without it, the cluster is the last one that you started and that still
    runs. Like any client, this one becomes Dask's default, and closing it leaves the cluster running.
    """
    if isinstance(path, str) and "://" in path:
        raise ValueError(
            f"connect takes a connection file, and {path} is an address. Call it without an argument for your last "
            "cluster from `spores-dask cluster`, or use `distributed.Client(address)` for any other."
        )
    seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    return _client(connection_files.read(Path(path).expanduser() if path is not None else last_path()), seconds)


@contextmanager
def connected(target: str, workers: int | None = None) -> Iterator[Any]:
    """Runs the block on a scheduler. `target` is "threads", "local", a connection or scheduler file, or an address.
    Yields the client, or None."""
    if target == "threads":
        with dask.config.set(scheduler="threads", num_workers=workers):
            yield None
        return
    if target == "local":
        credentials = Authority().new_credentials()
        with local_cluster(credentials, workers or min(CPU_COUNT, 8)) as cluster, Client(cluster) as client:
            yield client
        return
    if (path := Path(os.path.expanduser(target))).is_file():
        connection = connection_files.read(path)
    elif ":" in target:
        connection = Connection(target)
    else:
        raise ValueError(f"{target!r} is neither threads, local, a scheduler's address nor a file that exists")
    with _client(connection, CONNECT_SECONDS) as client:
        if not client.nthreads():
            raise ConnectionError(f"The scheduler at {connection.address} has no workers")
        yield client


def _client(connection: Connection, seconds: float) -> Client:
    address = connection.address
    if connection.has_ended():
        raise ConnectionError(f"The cluster at {address} has ended")
    if connection.credentials:
        check_credentials(connection.credentials, "The connection file")
    # For a cluster that is not ours, certificates come from Dask's configuration.
    security = security_of(connection.credentials) if connection.launcher else None
    advice = "A cluster from `spores-dask cluster` admits only clients that have its connection file."
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _SAME_PYTHON)
            return _started(address, security=security, timeout=seconds)
    except FatalCommClosedError as error:
        raise ConnectionError(f"TLS with the scheduler at {address} failed: {error}. {advice}") from None
    except (OSError, ValueError) as error:
        raise ConnectionError(f"The scheduler at {address} does not answer within {seconds} s: {error}") from None
    except TypeError:  # how distributed reports missing certificates
        raise ConnectionError(f"The scheduler at {address} needs a certificate. {advice}") from None


def _started(address: str, **options: Any) -> Client:
    """A client that fails to start stays Dask's default until it is closed, so it is made in two steps."""
    client = Client.__new__(Client)
    try:
        Client.__init__(client, address, **options)
    except BaseException:
        with suppress(AttributeError):  # it failed before it had a loop
            client.close()
        raise
    return client
