"""Each reader's time over the fastest plain reader's of its format, and its peak memory over the matrix's bytes."""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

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
from spores_dask.cluster.timing import timed_in_turns

from . import environment


def _table(X: Any, prefix: str = "") -> Any:
    entries = X.tocoo()
    ids = [np.strings.add(prefix, coords.astype("T")).astype(object) if prefix else coords for coords in entries.coords]
    return pa.table([*ids, entries.data], ["user", "item", "rating"])


_shuffled = np.random.default_rng(0).permutation
FORMATS: dict[str, tuple[Any, Any]] = {
    "mtx": (scipy.io.mmwrite, scipy.io.mmread),
    "csv": (lambda path, X: csv.write_csv(_table(X), path), csv.read_csv),
    "text-ids.csv": (lambda path, X: csv.write_csv(_table(X, "id"), path), csv.read_csv),
    "shuffled.csv": (lambda path, X: csv.write_csv(_table(X).take(_shuffled(X.nnz)), path), csv.read_csv),
    "parquet": (lambda path, X: parquet.write_table(_table(X), path), parquet.read_table),
    "svm": (lambda path, X: dump_svmlight_file(X, [1] * X.shape[0], path), load_svmlight_file),
    "npz": (scipy.sparse.save_npz, scipy.sparse.load_npz),
}


@environment.follows_scenario
class Readers:
    params, param_names, unit = (list(FORMATS),), ("format",), "times"

    def setup_cache(self) -> None:
        """Writes into the folder in which asv then runs the series."""
        for stem, size in (("small", SIZES["tiny"]), ("large", environment.SIZE)):
            X = as_scipy(Operands.generate(size).X) / 2
            for name, (write, _) in FORMATS.items():
                write(f"{stem}.{name}", X)

    def track_time_over_plain(self, name: str) -> float:
        readers = {"plain": FORMATS[name][1], "ours": sd.read_matrix}
        seconds = timed_in_turns({side: partial(read, f"large.{name}") for side, read in readers.items()}, 7)
        return seconds["ours"] / seconds["plain"]

    def track_memory_over_matrix(self, name: str) -> float:
        sd.read_matrix(f"small.{name}")  # which loads the libraries
        before = metered(lambda: None, None)[-1]["peak_memory"]
        X, _, measures = metered(partial(sd.read_matrix, f"large.{name}"), None)
        return (measures["peak_memory"] - before) / sum(block.compute().nbytes for block in X.blocks)


@environment.follows_scenario
class Stored:
    """`write_matrix` and its folder, against SciPy's `.npz` without compression."""

    unit = "times"

    def setup(self) -> None:
        self.folder = TemporaryDirectory()
        self.X = Operands.generate(environment.SIZE).X
        self.writers = {
            "plain": partial(scipy.sparse.save_npz, f"{self.folder.name}/X.npz", as_scipy(self.X), compressed=False),
            "ours": partial(sd.write_matrix, self.X, f"{self.folder.name}/X.zarr", overwrite=True),
        }
        for write in self.writers.values():
            write()

    def teardown(self) -> None:
        self.folder.cleanup()

    def track_writing_over_plain(self) -> float:
        seconds = timed_in_turns(self.writers, 3)
        return seconds["ours"] / seconds["plain"]

    def track_opening_over_plain(self) -> float:
        plain = partial(scipy.sparse.load_npz, f"{self.folder.name}/X.npz")
        seconds = timed_in_turns({"plain": plain, "ours": partial(sd.read_matrix, f"{self.folder.name}/X.zarr")}, 7)
        return seconds["ours"] / seconds["plain"]
