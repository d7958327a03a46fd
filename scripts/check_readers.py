"""Times each reader on 10 million entries beside the fastest plain reader of its format. Usage: FOLDER [FORMAT...]

The files are made in the folder, and kept for the next run.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.io
import scipy.sparse
from pyarrow import csv, parquet
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import spores_dask as sd
from spores_dask.bench.data import SIZES, Operands
from spores_dask.bench.meters import metered
from spores_dask.bench.peers import as_scipy
from spores_dask.timing import timed_in_turns


def table(X, prefix=""):
    entries = X.tocoo()
    ids = [np.strings.add(prefix, own.astype("T")).astype(object) if prefix else own for own in entries.coords]
    return pa.table([*ids, entries.data], ["user", "item", "rating"])


shuffled = np.random.default_rng(0).permutation
FORMATS = {
    "mtx": (scipy.io.mmwrite, scipy.io.mmread),
    "csv": (lambda path, X: csv.write_csv(table(X), path), csv.read_csv),
    "text-ids.csv": (lambda path, X: csv.write_csv(table(X, "id"), path), csv.read_csv),
    "shuffled.csv": (lambda path, X: csv.write_csv(table(X).take(shuffled(X.nnz)), path), csv.read_csv),
    "parquet": (lambda path, X: parquet.write_table(table(X), path), parquet.read_table),
    "svm": (lambda path, X: dump_svmlight_file(X, [1] * X.shape[0], path), load_svmlight_file),
    "npz": (scipy.sparse.save_npz, scipy.sparse.load_npz),
}


def memory_ratio(path):
    """The rise of this process's peak over the matrix's bytes. A small file loads the libraries first."""
    sd.read_matrix(path.replace("large.", "small."))
    before = metered(lambda: None, None)[-1]["peak_memory"]
    X, _, measures = metered(partial(sd.read_matrix, path), None)
    return (measures["peak_memory"] - before) / sum(block.compute().nbytes for block in X.blocks)


def main(folder, *formats):
    for name in formats or FORMATS:
        (write, read), path = FORMATS[name], str(Path(folder, f"large.{name}"))
        for size, own in (("tiny", path.replace("large.", "small.")), ("standard", path)):
            if not Path(own).exists():
                write(own, as_scipy(Operands.generate(SIZES[size]).X) / 2)
        seconds = timed_in_turns({"plain": partial(read, path), "ours": partial(sd.read_matrix, path)}, 7)
        memory = subprocess.run([sys.executable, __file__, "--memory", path], capture_output=True, text=True).stdout
        ratio = seconds["ours"] / seconds["plain"]
        print(
            f"{name:13}", *(f"{k} {v:.2f} s " for k, v in seconds.items()), f"ratio {ratio:.2f}  memory", memory, end=""
        )


if __name__ == "__main__":
    print(f"{memory_ratio(sys.argv[2]):.1f}") if sys.argv[1] == "--memory" else main(*sys.argv[1:])
