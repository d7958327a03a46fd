"""Reads parts with text ids, which the workers pass to each other as Arrow arrays."""

import faulthandler
import sys
from pathlib import Path

import spores_dask as sd
from spores_dask.cluster.connections import connected

if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # a worker that cannot send them leaves the call waiting
    for n in range(8):
        Path(sys.argv[1], f"part-{n}.csv").write_text(f"user,item,rating\nuser{n},film{n},{n + 1}\n")
    with connected("local", 2):
        X, users, films = sd.read_triplets(sys.argv[1])
        entries = X.compute()
    found = zip(users[entries.coords[0]], films[entries.coords[1]], entries.data, strict=True)
    assert set(found) == {(f"user{n}", f"film{n}", n + 1) for n in range(8)}
