"""Seconds for an ALS sweep between network namespaces with slow links, by exchange, beside another revision's.

    python -m benchmarks.slow_links [--against REVISION] [--link MBIT[+MS]]...

It needs root and iproute2, and for a delay Debian's vde-switch and vde-wirefilter. The scheduler and the client share
one host, and each of four workers has its own. Every link is limited in both directions, and a delay is that of each
worker's link. Plans are made after `calibrate`. It exits with 1 if the chosen exchange is clearly not the fastest.
"""

import argparse
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from spores_dask.bench.checkouts import check_out, commit_of

from .traffic import skewed_problem

_ROOT, _WORKERS = Path(__file__).parents[1], 4
_LINKS, _EXCHANGES = ("200", "50+5"), ("auto", "whole", "routed", "grid")
_NOISE = 1.15  # between two timings of one plan
# It runs on either revision. The arguments are the scheduler's address, the count of workers, and the exchanges.
_CLIENT = f"""
import json, sys, time
from typing import Any
import dask, numpy as np, scipy.sparse, spores_dask as sd
from distributed import Client, wait
from spores_dask.models.als import sweep

{inspect.getsource(skewed_problem)}

with Client(sys.argv[1], timeout=120) as client:
    client.wait_for_workers(int(sys.argv[2]), 120)
    x, u, v = skewed_problem(50_000, 33_000, 750_000, 16)
    X, U, V = sd.persist(*(sd.asarray(array, (array.shape[0] // 8, -1)) for array in (x, u, v)))
    wait([X, U, V])
    found = {{"machine": sd.calibrate()}}
    for exchange in sys.argv[3:]:
        forced = {{}} if exchange == "auto" else {{"spores.exchange": exchange}}
        with dask.config.set({{"spores.machine": found["machine"], "spores.strict": True, **forced}}):
            states, seconds = sd.iterate(sweep, (U, V, 0.0), (X, X.T, 0.1, 0.1, True, 10.0)), []
            for _ in range(3):
                start = time.perf_counter()
                loss = float(next(states)[2].compute())
                seconds.append(time.perf_counter() - start)
            plan = states.explain()
            states.close()
        chosen = next(line for line in str(plan).splitlines() if "chosen:" in line).split(":")[1].split(";")[0]
        found[exchange] = {{"seconds": min(seconds[1:]), "predicted": plan.cost_after, "loss": loss, "plan": chosen}}
    print(json.dumps(found))
"""


def sweeps(link: str, source: Path = _ROOT, exchanges: tuple[str, ...] = _EXCHANGES) -> dict[str, Any]:
    """What `calibrate` measured, and each exchange's seconds, with the package in the folder `source`."""
    from tests.namespaces import Hosts  # which asv's environments lack

    megabits, _, delay = link.partition("+")
    with tempfile.TemporaryDirectory() as folder, Hosts(_WORKERS + 1, Path(folder)) as hosts:
        if not hosts.shape(0, int(megabits))[1]:
            raise RuntimeError("This kernel cannot limit a link's rate")
        hosts.limit_sending(int(megabits))
        for host in range(1, _WORKERS + 1) if delay else ():
            hosts.delay(host, int(delay))
        # The hosts share compiled code, which only shortens the sweep that is not timed.
        cache = os.environ.get("DASK_SPORES__CACHE_DIR", f"{folder}/cache")
        python = "env", f"PYTHONPATH={source}:{_ROOT}/tests/startup", f"DASK_SPORES__CACHE_DIR={cache}", sys.executable
        address, quiet = f"tcp://{hosts.addresses[0]}:8786", {"stderr": subprocess.DEVNULL}
        hosts.start(0, *python, "-m", "dask", "scheduler", "--host", hosts.addresses[0], "--no-dashboard", **quiet)
        options = "--nthreads", "1", "--no-nanny", "--no-dashboard"
        for host in range(1, _WORKERS + 1):
            hosts.start(host, *python, "-m", "dask", "worker", address, *options, **quiet)
        client = hosts.start(0, *python, "-c", _CLIENT, address, _WORKERS, *exchanges, stdout=subprocess.PIPE)
        output = client.communicate(timeout=900)[0]
        if client.returncode:
            raise RuntimeError("The client failed")
        return json.loads(output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", metavar="REVISION", help="also time this git revision")
    parser.add_argument("--link", action="append", help=f"the default is {', '.join(_LINKS)}")
    arguments, is_fastest = parser.parse_args(), True
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    for link in arguments.link or _LINKS:
        rows = sweeps(link)
        print(f"{link}: {rows.pop('machine')}", flush=True)
        is_fastest &= rows["auto"]["seconds"] <= _NOISE * min(row["seconds"] for row in rows.values())
        if arguments.against:
            with tempfile.TemporaryDirectory() as folder:
                check_out(_ROOT, commit_of(_ROOT, arguments.against), Path(folder))
                rows[arguments.against] = sweeps(link, Path(folder), ("auto",))["auto"]
        for name, row in rows.items():
            excess = row["loss"] / rows["auto"]["loss"] - 1
            if excess < -1e-6 or (excess > 1e-6 and name in _EXCHANGES):  # an older revision's sweeps may gain less
                raise AssertionError(f"{name} reaches another loss: {row['loss']}, and not {rows['auto']['loss']}")
            print(f"  {name:8} {row['seconds']:6.2f} s, predicted {row['predicted']:6.2f} s:{row['plan']}", flush=True)
    return int(not is_fastest)


if __name__ == "__main__":
    sys.exit(main())
