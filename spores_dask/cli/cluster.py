"""Starts a cluster, on this machine or over SSH, and keeps it until it is stopped."""

import argparse
import asyncio
import shlex
import signal
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from ..cluster import connection_files
from ..cluster.credentials import Authority, Credentials
from ..cluster.host import site_credentials
from ..cluster.launcher import Request, Running, log, on_this_machine, over_ssh
from .options import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hosts", nargs="+", metavar="HOST", help="the scheduler's host, then each worker's; a single host runs both"
    )
    parser.add_argument(
        "--workers", type=positive, help="processes on each host (default: one for each core here, 1 over SSH)"
    )
    parser.add_argument(
        "--threads", type=positive, help="in each process (default: 1 here, its share of the cores over SSH)"
    )
    parser.add_argument(
        "--port", type=_port, default=8786, help="the scheduler's, or 0 for any that is free (default: %(default)s)"
    )
    parser.add_argument(
        "--connection-file",
        metavar="PATH",
        help="where to write the address and a client's credentials (default: in your state folder)",
    )
    parser.add_argument("--install", action="store_true", help="first put this build and its dependencies on the hosts")
    parser.add_argument(
        "--python", help="the interpreter on the hosts (default: the same path as here; with --install, from the PATH)"
    )
    parser.add_argument("--ssh-config", metavar="FILE", help="instead of ~/.ssh/config")
    security = parser.add_mutually_exclusive_group()
    security.add_argument(
        "--tls",
        nargs=3,
        metavar=("CA", "CERT", "KEY"),
        help="your own PEM files, at the same paths on every host (default: new keys for this cluster)",
    )
    security.add_argument("--insecure", action="store_true", help="no TLS: whoever reaches a port can run code as you")


def run(options: argparse.Namespace) -> None:
    for name in ("install", "python", "ssh_config"):
        if getattr(options, name) and not options.hosts:
            raise ValueError(f"--{name.replace('_', '-')} needs --hosts")
    tls: Authority | Credentials | None = None
    if options.tls:
        tls = site_credentials(*options.tls)
    elif options.insecure:
        log("With --insecure, anyone who can reach this cluster's ports can run code as you.")
    else:
        tls = Authority()
    request = Request(tls=tls, **{name: getattr(options, name) for name in Request._fields if name != "tls"})
    with suppress(asyncio.CancelledError):
        asyncio.run(_keep(request, connection_files.choose_path(options.connection_file)))


async def _keep(request: Request, path: Path) -> None:
    _cancel_on_signals()
    async with over_ssh(request) if request.hosts else on_this_machine(request) as cluster:
        with connection_files.published(path, cluster.address, cluster.credentials):
            print(_announcement(request, cluster, path), flush=True)
            await cluster.wait()
            log("The scheduler has shut down, and the cluster with it.")


def _cancel_on_signals() -> None:
    """The first signal cancels the current task. Later ones do not cut its cleaning up short, which has time limits."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()

    def cancel() -> None:
        if task is not None and not task.cancelling():
            task.cancel()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        try:
            loop.add_signal_handler(number, cancel)
        except NotImplementedError:  # on Windows, where asyncio itself cancels on Ctrl-C
            return


def _announcement(request: Request, cluster: Running, path: Path) -> str:
    workers = f"{cluster.workers} worker{'s' if cluster.workers > 1 else ''}"
    lines = [
        f"The scheduler is at {cluster.address}, with {workers}. Ctrl-C stops the cluster.",
        f"Connect with spores_dask.connect(), or with --scheduler {shlex.quote(str(path))}",
    ]
    if cluster.dashboard is None:
        lines.append("There is no dashboard, which needs bokeh: install the extra `dashboard`.")
    elif request.hosts:
        port = urlsplit(cluster.dashboard).port
        config = ["-F", request.ssh_config] if request.ssh_config else []
        tunnel = shlex.join(["ssh", *config, "-N", "-L", f"{port}:127.0.0.1:{port}", request.hosts[0]])
        lines.append(f"The dashboard is at {cluster.dashboard} on {request.hosts[0]}. To open it here, run: {tunnel}")
    else:
        lines.append(f"The dashboard is at {cluster.dashboard}")
    return "\n".join(lines)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
