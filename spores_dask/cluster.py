"""Where work runs: threads, a cluster that we start and stop, or a user's, which is left as it is."""

import importlib
import json
import logging
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT

CONNECT_SECONDS = 5

_prepared: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def current_client(scheduler: Any = None) -> Any:
    """The `distributed.Client` that a computation would go to, or None."""
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    try:
        owner = getattr(dask.base.get_scheduler(scheduler=scheduler), "__self__", None)
    except (RuntimeError, ValueError):  # Dask raises it again, in its own words, when it computes
        return None
    return owner if isinstance(owner, distributed.Client) else None


def prepare_workers(client: Any, addresses: Iterable[str]) -> None:
    """Imports this package on each worker once, so that it keeps fill values (`runtime.transfer`).

    A task cannot do that: the scheduler may move a chunk to it first, from a worker that has run none.
    """

    def load() -> None:  # pickled by value; a worker that lacks the package says so in its first task
        with suppress(ImportError):
            importlib.import_module("spores_dask")

    done = _prepared.setdefault(client, set())
    if not client.asynchronous and (new := set(addresses) - done):
        client.run(load, workers=list(new), on_error="ignore")
        done |= new


@contextmanager
def connected(target: str, workers: int | None = None) -> Iterator[Any]:
    """`target` is "threads", "local", a scheduler's address or a scheduler file. Yields the client, or None."""
    if target == "threads":
        with dask.config.set(scheduler="threads", num_workers=workers):
            yield None
        return
    from distributed import Client, LocalCluster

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
