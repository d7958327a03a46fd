"""Starts a Dask cluster and keeps it until Ctrl-C: on this machine, or on the listed hosts over SSH."""

import argparse
import signal
import sys
import threading
from typing import Any

from dask.system import CPU_COUNT
from distributed import LocalCluster, Security, SSHCluster


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/cluster", description=__doc__)
    parser.add_argument("--hosts", nargs="+", metavar="HOST", help="the scheduler's host, then each worker's")
    parser.add_argument(
        "--workers", type=int, help="processes on each host (default: one for each core here, 1 over SSH)"
    )
    parser.add_argument("--threads", type=int, help="in each process")
    parser.add_argument("--port", type=int, default=8786, help="the scheduler's (default: %(default)s)")
    parser.add_argument("--python", help="the interpreter on the hosts, with spores-dask installed (default: as here)")
    parser.add_argument("--ssh-config", metavar="FILE", help="instead of ~/.ssh/config")
    parser.add_argument(
        "--tls", nargs=3, metavar=("CA", "CERT", "KEY"), help="PEM files, at the same paths on every host"
    )
    return parser.parse_args()


def start(options: argparse.Namespace) -> Any:
    security = None
    if options.tls:
        ca, cert, key = options.tls
        roles = ("client", "scheduler", "worker")
        files = {f"tls_{role}_{kind}": path for role in roles for kind, path in (("cert", cert), ("key", key))}
        security = Security(tls_ca_file=ca, require_encryption=True, **files)
    common = {"protocol": "tls" if security else "tcp"}
    if not options.hosts:
        sizes = {"n_workers": options.workers or CPU_COUNT, "threads_per_worker": options.threads or 1}
        local = {"host": "127.0.0.1", "scheduler_port": options.port, "dashboard_address": "127.0.0.1:0"}
        return LocalCluster(security=security, **sizes, **local, **common)
    if security is None:
        print("Without --tls, anyone who can reach these hosts can run code on them.", file=sys.stderr)
    else:
        # SSHCluster hands its configuration to the hosts, and reads its own client's from it.
        import dask

        roles_config = {role: {"cert": cert, "key": key} for role in roles}
        dask.config.set({"distributed.comm.require-encryption": True, "distributed.comm.default-scheme": "tls"})
        dask.config.set(
            {"distributed.comm.tls": dask.config.get("distributed.comm.tls") | {"ca-file": ca, **roles_config}}
        )
    return SSHCluster(
        options.hosts,
        connect_options={"config": [options.ssh_config]} if options.ssh_config else {},
        scheduler_options={
            "host": options.hosts[0],
            "port": options.port,
            "dashboard_address": "127.0.0.1:0",
            **common,
        },
        worker_options={
            "n_workers": options.workers or 1,
            "nthreads": options.threads,
            "dashboard_address": "127.0.0.1:0",
            **common,
        },
        remote_python=options.python,
    )


if __name__ == "__main__":
    stop = threading.Event()
    try:
        cluster = start(parse())
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"The cluster did not start: {error}")
    with cluster:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        print(f"The scheduler is at {cluster.scheduler_address}. Ctrl-C stops the cluster.", flush=True)
        stop.wait()
