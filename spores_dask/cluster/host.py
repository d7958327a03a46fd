"""The process that a launcher starts on each host over SSH. It runs the host's scheduler and nannies.

It reports on its standard output, and reads its `Orders` from a named pipe in a private folder. It makes its own key,
which never leaves the host: the launcher gets the public half, and the orders bring the certificate.

It needs no signal to end, which sshd does not pass on for root. It ends when its output can no longer be written, and
when its connection to the scheduler breaks. The scheduler in turn ends when its connection to the launcher breaks.
"""

import asyncio
import base64
import json
import logging
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from typing import Any, NamedTuple

import dask
import psutil
from dask.system import CPU_COUNT
from distributed import Nanny
from distributed.comm import CommClosedError, connect, get_address_host

from ..version import BUILD
from .credentials import Credentials, check_credentials, new_key_pair, security_of
from .servers import Scheduler, nanny_options, print_logs_from

MARK = "spores-dask report: "  # A login script may print other lines.
HOLD = "spores_hold"  # The scheduler runs for as long as the connection that sent this stays open.
STOP_SECONDS = 10
_ORDERS_SECONDS = 600


class Orders(NamedTuple):
    """What a host is to run. It holds no secret, since it passes through a command line."""

    workers: int
    threads: int | None
    tls: list[str] | None  # the fields of `Credentials`, without the key unless that is a site's own file
    scheduler_address: str | None  # None on the scheduler's host, which uses the next two
    listen_on: str | None = None
    port: int = 0

    def encode(self) -> str:
        return base64.b64encode(json.dumps(self._asdict()).encode()).decode()


class Session:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._output = os.dup(1)
        os.dup2(2, 1)  # What tasks print goes with the logs.
        self._scheduler: Scheduler | None = None
        self._nannies: list[Nanny] = []
        self._stopping = asyncio.Event()

    async def run(self, hostname: str) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        tasks = [asyncio.create_task(job) for job in (self._serve(hostname), self._watch_output())]
        for task in tasks:
            task.add_done_callback(lambda _: self._stopping.set())
        await self._stopping.wait()
        logging.disable()  # Peers that vanish are no news from here on.
        for task in tasks:
            task.cancel()
        servers = [*self._nannies, *filter(None, [self._scheduler])]
        if servers:
            await asyncio.wait([asyncio.create_task(server.close()) for server in servers], timeout=STOP_SECONDS)

    def _report(self, **fields: Any) -> None:
        os.write(self._output, f"\n{MARK}{json.dumps(fields)}\n".encode())

    async def _watch_output(self) -> None:
        with suppress(OSError):
            while True:
                await asyncio.sleep(0.5)
                os.write(self._output, b"\n")

    async def _serve(self, hostname: str) -> None:
        try:
            private_key, public_key = new_key_pair()
            orders = await self._receive_orders(hostname, public_key)
            await self._obey(orders, _credentials(orders, private_key))
        except Exception as error:
            cause = f" ({error.__cause__!r})" if error.__cause__ else ""
            with suppress(OSError):
                self._report(error=f"{error}{cause}" or repr(error))

    async def _receive_orders(self, hostname: str, public_key: str) -> Orders:
        path = os.path.join(self._folder, "orders")
        os.mkfifo(path, 0o600)
        reader = asyncio.StreamReader()
        with open(path, "r+b", buffering=0) as pipe:
            loop = asyncio.get_running_loop()
            transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
            if connection := os.environ.get("SSH_CONNECTION"):
                launcher, _, address, _ = connection.split()
            else:
                launcher, address = None, socket.gethostbyname(hostname)
            python = "{}.{}".format(*sys.version_info)
            self._report(build=BUILD, python=python, pipe=path, key=public_key, address=address, launcher=launcher)
            try:
                line = await asyncio.wait_for(reader.readline(), _ORDERS_SECONDS)
            finally:
                transport.close()
        return Orders(**json.loads(base64.b64decode(line)))

    async def _obey(self, orders: Orders, credentials: Credentials | None) -> None:
        address = orders.scheduler_address
        if orders.listen_on:
            self._scheduler = Scheduler(orders.listen_on, orders.port, credentials, dashboard=True)
            self._scheduler.handlers[HOLD] = self._hold
            await self._scheduler
            address = self._scheduler.address
            self._report(address=address, dashboard=self._scheduler.dashboard_url)
        try:
            lifeline = await connect(address, **security_of(credentials).get_connection_args("worker"))
        except OSError as error:
            raise OSError(f"It cannot reach the scheduler at {address}: {error.__cause__ or error}") from None
        ip = get_address_host(lifeline.local_address)
        for _ in range(orders.workers):
            threads = orders.threads or max(1, CPU_COUNT // orders.workers)
            options = nanny_options(ip, credentials, orders.workers, threads, logging.WARNING)
            self._nannies.append(Nanny(address, **options))
        await asyncio.gather(*self._nannies)
        self._report(ready=True)
        with suppress(CommClosedError):
            await lifeline.read()

    async def _hold(self, comm: Any) -> None:
        with suppress(CommClosedError):
            await comm.read()
        self._stopping.set()


def _credentials(orders: Orders, private_key: str) -> Credentials | None:
    if orders.tls is None:
        return None
    authority, certificate, *key_file = orders.tls
    if not key_file:
        return Credentials(authority, certificate, private_key)
    return site_credentials(authority, certificate, *key_file)


def site_credentials(authority: str, certificate: str, key: str) -> Credentials:
    """Checks the files that `--tls` names."""
    credentials = Credentials(*map(os.path.abspath, (authority, certificate, key)))
    check_credentials(credentials, "--tls")
    return credentials


def main() -> None:
    print_logs_from(logging.WARNING)
    if parent := dask.config.get("temporary-directory", None):
        os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="spores-dask-", dir=parent, ignore_cleanup_errors=True) as folder:
        dask.config.set({"temporary-directory": folder})
        asyncio.run(Session(folder).run(sys.argv[1]))
        _end_descendants()


def _end_descendants() -> None:
    """Kills workers that did not close in time. Python's tracker is left to remove their semaphores, and then ends."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if not any("resource_tracker" in word for word in process.cmdline()):
                process.kill()


if __name__ == "__main__":
    main()
