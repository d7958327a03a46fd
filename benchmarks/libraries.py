"""Other people's libraries, unchanged, under `enabled()`. `python -m benchmarks.libraries` prints the same as a table.

The sizes are the suite's own: stock Dask has to finish where it is the baseline.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse

import spores_dask as sd
from spores_dask.api.checking import relative_error
from spores_dask.cluster.timing import timed_in_turns, timed_median

_REPEATS = 5
Run = Callable[[], Any]


def _counts(rows: int, cols: int, density: float) -> scipy.sparse.csr_array:
    matrix = scipy.sparse.random_array((rows, cols), density=density, format="csr", rng=0)
    matrix.data = np.ceil(5 * matrix.data)
    return matrix


def _table(kind: str) -> da.Array:
    if kind == "sparse":
        return sd.asarray(_counts(20_000, 500, 0.02), (5_000, -1)).persist()
    return da.random.default_rng(0).random((100_000, 200), chunks=(12_500, -1)).persist()


def scaler(kind: str) -> Run:
    from dask_ml.preprocessing import StandardScaler

    X = _table(kind)
    return lambda: (StandardScaler().fit_transform(X) @ np.ones((X.shape[1], 10))).compute()


def truncated_svd(kind: str) -> Run:
    from dask_ml.decomposition import TruncatedSVD

    X = _table(kind)
    return lambda: TruncatedSVD(10, algorithm="randomized", random_state=0).fit(X).singular_values_


def centred_svd(kind: str) -> Run:
    X = _table(kind)
    return lambda: da.linalg.svd_compressed(X - X.mean(axis=0), 10, n_power_iter=2, seed=0)[1].compute()


def single_cell(kind: str) -> Run:
    import scanpy as sc

    counts = da.from_array(scipy.sparse.csr_matrix(_counts(60_000, 3_000, 0.03)), (10_000, -1)).persist()

    def run() -> Any:
        data = sc.AnnData(counts)
        sc.pp.normalize_total(data, target_sum=1e4)
        sc.pp.log1p(data)
        sc.pp.highly_variable_genes(data, n_top_genes=500)
        sc.pp.pca(data, 10, svd_solver="covariance_eigh")
        return abs(data.obsm["X_pca"].compute())

    return run


# For each: the library, and how to set it up.
BESIDE_STOCK: dict[str, tuple[str, Callable[[str], Run]]] = {
    "StandardScaler sparse": ("dask_ml", scaler),
    "StandardScaler dense": ("dask_ml", scaler),
    "TruncatedSVD sparse": ("dask_ml", truncated_svd),
    "TruncatedSVD dense": ("dask_ml", truncated_svd),
    "svd_compressed sparse": ("dask", centred_svd),
    "svd_compressed dense": ("dask", centred_svd),
    "scanpy csr": ("scanpy", single_cell),
}
XARRAY = ("(E**2).sum()", "(E**2).mean()", "X.std('i')", "xr.cov(X, w, 'i')", "E.isel(i=5)", "E.weighted(w).mean('i')")


def _require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise NotImplementedError(f"{library} is not installed")  # which asv takes for a skip


def _enabled(run: Run) -> Any:
    with sd.enabled():
        return run()


class BesideStock:
    params, param_names, unit = (list(BESIDE_STOCK),), ("use",), "times"

    def setup(self, use: str) -> None:
        library, prepare = BESIDE_STOCK[use]
        _require(library)
        self.run = prepare(use.split()[1])

    def track_over_stock(self, use: str) -> float:
        if relative_error(_enabled(self.run), self.run()) > 1e-4:
            raise AssertionError(f"{use} differs from stock Dask")
        seconds = timed_in_turns({"stock": self.run, "ours": lambda: _enabled(self.run)}, _REPEATS)
        return seconds["ours"] / seconds["stock"]


class Xarray:
    """At 200,000 x 100,000 with a million entries, where stock Dask does not finish."""

    params, param_names, unit = (XARRAY,), ("expression",), "seconds"

    def setup(self, expression: str) -> None:
        _require("xarray")
        import xarray as xr

        rng = np.random.default_rng(0)
        values = {"ij": _counts(200_000, 100_000, 5e-5), "ik": rng.random((200_000, 20))}
        values |= {"jk": rng.random((100_000, 20)), "i": rng.random(200_000)}
        X, U, V, w = (xr.DataArray(sd.asarray(array, 50_000), dims=list(dims)) for dims, array in values.items())
        self.names = {"xr": xr, "X": X, "w": w, "E": X - xr.dot(U, V, dim="k")}

    def track_time(self, expression: str) -> float:
        return timed_median(lambda: _enabled(eval(expression, self.names).compute), _REPEATS)


if __name__ == "__main__":
    for suite, method in ((BesideStock(), "track_over_stock"), (Xarray(), "track_time")):
        for name in suite.params[0]:
            suite.setup(name)
            print(f"{name:26} {getattr(suite, method)(name):6.3f} {suite.unit}", flush=True)
