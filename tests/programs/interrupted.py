"""Interrupts hours of work in a few tasks. The next computation needs their threads, so it shows that they ended."""

import signal
import sys
from contextlib import nullcontext

import dask
import numpy as np
from distributed import Client

import spores_dask as sd

if __name__ == "__main__":
    on_cluster = sys.argv[1] == "cluster"
    with Client(processes=False, threads_per_worker=2, dashboard_address=None) if on_cluster else nullcontext():
        U = sd.asarray(np.random.default_rng(0).random((1_000_000, 2)), -1)
        if sys.argv[1] == "direct":  # whose threads the process waits for when it ends
            total = sd.function(lambda U: np.tanh(U @ U.T).sum())(U)
        else:
            (total,) = sd.optimize(np.tanh(U @ U.T).sum())
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(3)
        try:
            total.compute()
        except KeyboardInterrupt:
            print(dask.delayed(str.upper)("interrupted").compute())
