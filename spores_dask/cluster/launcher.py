"""Starts a cluster, here or over SSH, and stops it again.

Dask's `SSHCluster` does not serve. It puts keys on a command line, and stops hosts by a signal that may never arrive.
"""

import asyncio
import ipaddress
import json
import logging
import shlex
import signal
import socket
import sys
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any, NamedTuple, TypeVar

from dask.system import CPU_COUNT
from distributed.comm import connect, get_address_host_port, unparse_host_port

from ..version import BUILD
from .credentials import Authority, Credentials, security_of
from .host import HOLD, MARK, STOP_SECONDS, Orders
from .installing import PYTHON_VERSION, Interpreter, installing
from .servers import local_cluster
from .ssh import Login, hang_up, quote_path

T = TypeVar("T")
_ADVICE = "--install puts this build there, and --python chooses another interpreter."


class Request(NamedTuple):
    hosts: Sequence[str]  # the scheduler's, and then each worker's
    workers: int | None  # for each time that a host is named
    threads: int | None
    port: int
    tls: Authority | Credentials | None  # a new authority, a site's own files, or neither
    python: str | None
    ssh_config: str | None
    install: bool


class Running(NamedTuple):
    address: str
    credentials: Credentials | None  # a client's
    workers: int
    dashboard: str | None  # on the loopback of the scheduler's host
    wait: Callable[[], Awaitable[None]]  # returns if a client shuts the cluster down, and raises if it is lost


def log(line: str) -> None:
    with suppress(OSError):  # The terminal may be gone.
        print(line, file=sys.stderr, flush=True)


def _new_credentials(request: Request) -> Credentials | None:
    return request.tls.new_credentials() if isinstance(request.tls, Authority) else request.tls


@asynccontextmanager
async def on_this_machine(request: Request) -> AsyncIterator[Running]:
    _start_resource_tracker()
    workers, threads = request.workers or CPU_COUNT, request.threads or 1
    cluster = local_cluster(
        _new_credentials(request), workers, threads, request.port, True, logging.WARNING, asynchronous=True
    )
    logging.getLogger("distributed.deploy.spec").setLevel(logging.ERROR)  # A failed start is ours to report.
    starting = asyncio.ensure_future(cluster)
    try:
        await asyncio.shield(starting)  # A cluster that is half started cannot be closed.
        scheduler = cluster.scheduler
        yield Running(
            scheduler.address, _new_credentials(request), workers, scheduler.dashboard_url, scheduler.finished
        )
    finally:
        await asyncio.wait([starting])
        logging.disable()  # Peers that vanish are no news from here on.
        if cluster.scheduler is not None and cluster.scheduler.status.name != "running":
            cluster.shutdown_scheduler = False  # or it would try to reach that scheduler
        with suppress(TimeoutError):
            await asyncio.wait_for(cluster.close(), 2 * STOP_SECONDS)


def _start_resource_tracker() -> None:
    """Starts Python's tracker of semaphores with SIGHUP blocked. A closed terminal would end it before the workers."""
    if hasattr(signal, "SIGHUP"):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        try:
            resource_tracker.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Host:
    """The launcher's end of one `host.Session`."""

    def __init__(self, login: Login, interpreter: Interpreter) -> None:
        self.login, self._interpreter = login, interpreter
        self.greeting: dict[str, Any] = {}
        self.is_joined = False  # Is it connected to the scheduler, so that it will end with it?
        self._errors: deque[str] = deque(maxlen=20)

    async def start(self, stack: AsyncExitStack) -> None:
        self.settings = await self.login.settings()
        command = quote_path(self._interpreter.path)
        if self._interpreter.code:
            command = f"env {shlex.quote(f'PYTHONPATH={self._interpreter.code}')} {command}"
        hostname = shlex.quote(self.settings["hostname"])
        self._process = await self.login.start(f"{command} -P -m spores_dask.cluster.host {hostname}")
        stack.push_async_callback(hang_up, self._process)
        self._logging = asyncio.create_task(self._read_log())
        self.greeting = await self.next_report()
        for what, remote, local in (
            ("Python", self.greeting["python"], PYTHON_VERSION),
            ("spores_dask", self.greeting["build"], BUILD),
        ):
            if remote != local:
                raise RuntimeError(f"{self.login.host} has {what} {remote}, but this machine has {local}. {_ADVICE}")

    async def send(self, orders: Orders) -> None:
        await self.login.run(f"echo {orders.encode()} > {shlex.quote(self.greeting['pipe'])}")

    async def next_report(self) -> dict[str, Any]:
        async for line in _lines(self._process.stdout):
            if line.startswith(MARK):
                report = json.loads(line.removeprefix(MARK))
                if "error" in report:
                    await self.wait()
                    raise OSError(f"{self.login.host}: {report['error']}")
                return report
        status, errors = await self.wait(), "\n".join(self._errors)
        if not self.greeting and status in (1, 2):  # Python's
            cause = errors.rpartition("\n")[2]
            raise RuntimeError(f"{self.login.host} cannot run spores_dask {BUILD} ({cause}). {_ADVICE}")
        raise self.login.failure(status, errors, self._interpreter.path)

    async def wait(self) -> int:
        """Waits for the session's end, and returns its exit status."""
        async for _ in _lines(self._process.stdout):
            pass
        await asyncio.shield(self._logging)
        return await self._process.wait()

    async def _read_log(self) -> None:
        async for line in _lines(self._process.stderr):
            self._errors.append(line)
            if self.is_joined:
                log(f"{self.login.host}: {line}")


async def _lines(stream: Any) -> AsyncIterator[str]:
    while not stream.at_eof():
        with suppress(ValueError):  # The stream drops a line that is longer than its buffer.
            if line := (await stream.readline()).decode(errors="replace").rstrip():
                yield line


@asynccontextmanager
async def over_ssh(request: Request) -> AsyncIterator[Running]:
    counts = Counter(request.hosts[1:] or request.hosts)
    logins = [Login(name, request.ssh_config) for name in dict.fromkeys(request.hosts)]
    if request.install:
        async with installing(request.python, log) as install:
            # The first goes alone, since the others may share its home folder.
            interpreters = [await install(logins[0]), *await _together(map(install, logins[1:]))]
    else:
        interpreters = [Interpreter(request.python or sys.executable)] * len(logins)
    head, *others = hosts = [Host(*pair) for pair in zip(logins, interpreters, strict=True)]

    def orders(host: Host, scheduler_address: str | None) -> Orders:
        tls = None
        if isinstance(request.tls, Authority):
            tls = [request.tls.certificate, request.tls.certify(host.greeting["key"])]
        elif request.tls:
            tls = list(request.tls)
        return Orders(counts[host.login.host] * (request.workers or 1), request.threads, tls, scheduler_address)

    async def join(host: Host) -> None:
        if host is not head:
            await host.send(orders(host, scheduler["address"]))
        await host.next_report()
        host.is_joined = True

    async with AsyncExitStack() as stack:
        await _together(host.start(stack) for host in hosts)
        await head.send(orders(head, None)._replace(listen_on=_scheduler_ip(head, others), port=request.port))
        scheduler = await head.next_report()
        address, credentials = _address_from_here(scheduler["address"], head.settings), _new_credentials(request)
        try:
            hold = await connect(address, **security_of(credentials).get_connection_args("client"))
        except OSError as error:
            raise ConnectionError(
                f"The scheduler started, but this machine cannot reach it at {address}: {error.__cause__ or error}"
            ) from None
        stack.push_async_callback(_stop, hold, hosts)
        await hold.write({"op": HOLD, "reply": False})
        await _together(map(join, hosts))
        workers = counts.total() * (request.workers or 1)
        with_workers = [host for host in hosts if counts[host.login.host]]
        yield Running(address, credentials, workers, scheduler["dashboard"], lambda: _watch(head, with_workers))


async def _stop(hold: Any, hosts: Sequence[Host]) -> None:
    hold.abort()
    with suppress(TimeoutError):
        await asyncio.wait_for(_together(host.wait() for host in hosts if host.is_joined), STOP_SECONDS + 5)


async def _watch(head: Host, with_workers: Sequence[Host]) -> None:
    """The cluster outlasts the loss of a host, unless that has the scheduler or the last workers."""
    ends = {asyncio.create_task(host.wait()): host for host in dict.fromkeys([head, *with_workers])}
    scheduler_end = next(iter(ends))
    try:
        while set(with_workers) & set(ends.values()):
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([scheduler_end], timeout=STOP_SECONDS)  # Hosts also end because the scheduler does.
            if scheduler_end.done():
                if scheduler_end.result() == 0:
                    return
                raise ConnectionError(f"The connection to the scheduler on {head.login.host} is lost")
            for task in done:
                log(f"The connection to {ends.pop(task).login.host} is lost, and its workers with it.")
        raise ConnectionError("The cluster has lost all of its workers")
    finally:
        for task in ends:
            task.cancel()
        await asyncio.wait(ends)


def _scheduler_ip(head: Host, others: Sequence[Host]) -> str:
    """The address at which SSH reached the scheduler's host. If that is this machine, it is the one that others see."""
    if ipaddress.ip_address(head.greeting["address"]).is_loopback:
        for host in others:
            if host.greeting["launcher"] and not ipaddress.ip_address(host.greeting["launcher"]).is_loopback:
                return host.greeting["launcher"]
    return head.greeting["address"]


def _address_from_here(address: str, settings: dict[str, str]) -> str:
    """A host behind NAT, as in a cloud, is reached at another address than the one that it listens on."""
    if "proxyjump" in settings or "proxycommand" in settings:
        return address
    ip, port = get_address_host_port(address)
    resolved = {str(place[0]) for *_, place in socket.getaddrinfo(settings["hostname"], port)}
    if ip in resolved or any(ipaddress.ip_address(other).is_loopback for other in resolved):
        return address
    return f"{address.partition('://')[0]}://{unparse_host_port(settings['hostname'], port)}"


async def _together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the jobs at once. The first failure cancels the others, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
