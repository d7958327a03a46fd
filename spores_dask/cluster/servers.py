"""Dask's scheduler and workers as we start them, and a cluster of them on this machine.

Dask gives each of them a web server that asks for no certificate, and that shows logs and the names of tasks.
Ours have none, except for a dashboard that only those who know its address can open.
"""

import errno
import importlib.util
import logging
import secrets
import signal
from typing import Any, Self

import distributed
from distributed.system import MEMORY_LIMIT
from tornado.web import Application

from .credentials import Credentials, security_of

LOOPBACK = "127.0.0.1"


class Scheduler(distributed.Scheduler):
    def __init__(self, host: str, port: int, credentials: Credentials | None, dashboard: bool) -> None:
        self._place = f"port {port} of {host}"
        self._has_dashboard = dashboard and importlib.util.find_spec("bokeh") is not None
        self._prefix = f"/{secrets.token_hex(16)}/"
        super().__init__(
            host=f"[{host}]" if ":" in host else host,
            port=port,
            protocol="tls" if credentials else "tcp",
            security=security_of(credentials),
            dashboard=self._has_dashboard,
            dashboard_address=f"{LOOPBACK}:0",
            http_prefix=self._prefix,
        )

    @property
    def dashboard_url(self) -> str | None:
        if not self._has_dashboard:
            return None
        return f"http://{LOOPBACK}:{self.http_server.port}{self._prefix}status"

    async def start(self) -> Self:
        try:
            return await super().start()
        except RuntimeError as error:  # how distributed wraps any cause
            cause = error.__cause__
            if not isinstance(cause, OSError):
                raise
            if cause.errno == errno.EADDRINUSE:
                raise OSError(f"The scheduler's {self._place} is in use. Choose another with --port.") from None
            raise OSError(f"The scheduler cannot listen on {self._place}: {cause}") from None

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        if not self._has_dashboard:
            return
        super().start_http_server(*args, **kwargs)
        find_page, no_pages = self.http_application.find_handler, Application()

        # Without this, `/` and `/sitemap.json` would give the secret prefix away.
        def find_handler(request: Any, **options: Any) -> Any:
            if secrets.compare_digest(request.path[: len(self._prefix)].encode(), self._prefix.encode()):
                return find_page(request, **options)
            return no_pages.find_handler(request, **options)

        self.http_application.find_handler = find_handler


class Worker(distributed.Worker):
    """A worker in a process of its own, under a nanny."""

    def __init__(self, *args: Any, silence_logs: int, **kwargs: Any) -> None:
        print_logs_from(silence_logs)
        # A terminal signals all of its processes. The nanny's process hears that too, and stops this one in order.
        for name in ("SIGINT", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: None)
        logging.getLogger("distributed.worker").addFilter(self._is_news)
        super().__init__(*args, **kwargs)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _is_news(self, record: logging.LogRecord) -> bool:
        """A worker that closes cuts off its own heartbeat, and would log that with a traceback."""
        return not ("during heartbeat" in str(record.msg) and self.status.name in ("closing", "closed"))


def print_logs_from(level: int) -> None:
    """Sets the level for the rest of this process. Dask's `silence_logs` ends before a server has closed."""
    for handler in logging.getLogger("distributed").handlers:
        handler.setLevel(level)


def nanny_options(
    host: str, credentials: Credentials | None, workers: int, threads: int, log_level: int
) -> dict[str, Any]:
    """The options of each `distributed.Nanny` on a machine that has `workers` of them."""
    return {
        "worker_class": Worker,
        "host": f"[{host}]" if ":" in host else host,
        "security": security_of(credentials),
        "nthreads": threads,
        "memory_limit": MEMORY_LIMIT // workers,
        "silence_logs": log_level,
    }


def local_cluster(
    credentials: Credentials | None,
    workers: int,
    threads: int = 1,
    port: int = 0,
    dashboard: bool = False,
    log_level: int = logging.ERROR,
    asynchronous: bool = False,
) -> distributed.SpecCluster:
    """A cluster on loopback. It is Dask's `LocalCluster`, but that takes no other class of scheduler."""
    scheduler = {"host": LOOPBACK, "port": port, "credentials": credentials, "dashboard": dashboard}
    options = nanny_options(LOOPBACK, credentials, workers, threads, log_level)
    nanny = {"cls": distributed.Nanny, "options": options}
    return distributed.SpecCluster(
        scheduler={"cls": Scheduler, "options": scheduler},
        workers=dict.fromkeys(range(workers), nanny),
        worker=nanny,
        security=security_of(credentials),
        silence_logs=log_level,
        asynchronous=asynchronous,
    )
