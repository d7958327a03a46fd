"""An AnnData holds a matrix from our readers in SciPy's CSR chunks, because anndata and scanpy take no COO chunks."""

import math
import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import scipy.sparse
import sparse
from dask.array.core import Array

from .dask_internals import meta_of
from .patching import patching, wrap_in_place

_read: set[str] = set()  # the names of the readers' arrays


def fit_for_anndata(X: Array) -> Array:
    """Returns a reader's array, and notes that an AnnData may hold it, or one made from it, in other chunks."""
    _read.add(X.name)
    _install()
    return X


@cache
def _install() -> None:
    """Patches anndata now, or else when it is imported, which takes a second."""
    if "anndata" in sys.modules:
        _patch()
    else:
        sys.meta_path.insert(0, _PatchOnImport)


class _PatchOnImport:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "anndata" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _patch()

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _patch() -> None:
    with patching("scanpy will not take the matrices that spores_dask reads"):
        from anndata._core.storage import coerce_array  # which X and each layer pass

        wrap_in_place(coerce_array, _coerce_array)


def _coerce_array(stock: Callable[..., Any], value: Any, **options: Any) -> Any:
    return stock(_in_csr_chunks(value) if _is_ours(value) else value, **options)


def _is_ours(value: Any) -> bool:
    """Whether the array is a sparse matrix that comes from one of our readers. Any other array stays as it is."""
    if not (isinstance(value, Array) and value.ndim == 2 and isinstance(meta_of(value), sparse.COO)):
        return False
    return not _read.isdisjoint(value.dask.layers)


def _in_csr_chunks(X: Array) -> Array:
    if X.numblocks[1] > 1:  # scanpy needs whole rows
        X = X.rechunk((math.ceil(X.shape[0] / X.npartitions), -1))
    return X.map_blocks(_as_csr, meta=scipy.sparse.csr_matrix((0, 0), dtype=X.dtype))


def _as_csr(chunk: Any) -> scipy.sparse.csr_matrix:
    if isinstance(chunk, sparse.SparseArray):
        chunk = chunk.asformat("coo").to_scipy_sparse() if chunk.fill_value == 0 else chunk.todense()
    return scipy.sparse.csr_matrix(chunk, copy=True)  # scanpy changes chunks in place
