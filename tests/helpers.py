import dask
import dask.array as da
import numpy as np
import scipy.sparse
import sparse
from dask.callbacks import Callback

import spores_dask as sd

FORMATS = {
    "coo": sparse.COO.from_numpy,
    "gcxs": sparse.GCXS.from_numpy,
    "csr_array": scipy.sparse.csr_array,
    "csc_array": scipy.sparse.csc_array,
    "csr_matrix": scipy.sparse.csr_matrix,
    "numpy": np.asarray,
}


class Ran(Callback):
    """The names of the tasks that ran on this process's threads."""

    def __init__(self):
        self.names = set()

    def _pretask(self, key, *_):
        self.names.add(key[0] if isinstance(key, tuple) else key)


def as_if_large(kernels="never", **options):
    """A machine so slow that small arrays get the rewrites and the cuts that large ones would."""
    machine = {"threads": 3, "entry": 1e-4, "element": 1e-4, "multiply-add": 1e-4}
    given = {"machine": machine, "kernels": kernels, "ilp-time-limit": 0.02, **options}
    return dask.config.set({f"spores.{key.replace('_', '-')}": value for key, value in given.items()})


def dense(value):
    if scipy.sparse.issparse(value):
        return value.toarray()
    return np.asarray(value.todense() if isinstance(value, sparse.SparseArray) else value)


def random_sparse(shape, density=0.2, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(1, 6, shape) * (rng.random(shape) < density) * 1.0


def to_dask(values, chunks, kind="coo"):
    return da.from_array(FORMATS[kind](values), chunks=chunks, asarray=False, name=False).persist()


def saved(folder, content, name="data"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def cells_of(source, **options):
    """A table's entries, by their ids."""
    matrix, rows, cols = sd.read_triplets(source, **options)
    entries = matrix.compute()
    ids = zip(rows[entries.coords[0]].tolist(), cols[entries.coords[1]].tolist(), strict=True)
    return dict(zip(ids, entries.data.tolist(), strict=True))


def optimized(*arrays):
    """The values of the arrays, after checking that our own tasks make them, chunk by chunk, as declared."""
    results = sd.optimize(*arrays)
    get = dask.base.get_scheduler() or dask.get
    blocks = get(
        dict(dask.highlevelgraph.HighLevelGraph.merge(*(r.dask for r in results))),
        [list(dask.core.flatten(r.__dask_keys__())) for r in results],
    )
    values = []
    for before, after, computed in zip(arrays, results, blocks, strict=True):
        assert after.name.startswith("spores-"), sd.explain(before).left_to_dask
        assert (after.shape, after.dtype, after.chunks) == (before.shape, before.dtype, before.chunks)
        whole = np.empty(after.shape, after.dtype)
        for block, place in zip(computed, da.core.slices_from_chunks(after.chunks), strict=True):
            assert isinstance(block, sparse.COO) == isinstance(after._meta, sparse.COO)
            assert (block.shape, block.dtype) == (whole[place].shape, after.dtype)
            whole[place] = dense(block)
        values.append(whole)
    return values


def assert_optimized(array, expected, rtol=1e-9):
    (value,) = optimized(array)
    assert value.shape == np.shape(expected)
    scale = np.abs(np.nan_to_num(np.asarray(expected, float), posinf=0, neginf=0)).max(initial=1)
    np.testing.assert_allclose(value, expected, rtol=rtol, atol=rtol * scale)
