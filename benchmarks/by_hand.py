"""Each expression as an expert would write it for one machine: best algebra, one pass over CSR, all cores, no Dask.

This is the practical floor that a plan is measured against.
"""

from typing import Any

import numba
import numpy as np

from spores_dask.bench.cases import EPS, REG

kernel = numba.njit(parallel=True, fastmath={"reassoc", "contract"})
DOT, RESIDUAL, RATIO, LOG = range(4)


def _csr(X: Any) -> Any:
    """CSR arrays, and one row range of equal weight for each thread."""
    bounds = np.searchsorted(X.indptr, np.linspace(0, X.nnz, numba.get_num_threads() + 1))
    bounds[-1] = X.shape[0]
    return bounds, X.indptr, X.indices, X.data


@numba.njit(inline="always", fastmath={"reassoc", "contract"})
def _dot(a: Any, b: Any) -> Any:
    total = 0.0
    for r in range(a.size):
        total += a[r] * b[r]
    return total


@numba.njit(inline="always", fastmath={"reassoc", "contract"})
def _add_scaled(out: Any, scale: Any, a: Any) -> Any:
    for r in range(a.size):
        out[r] += scale * a[r]


@kernel
def _sampled_sum(bounds: Any, indptr: Any, indices: Any, data: Any, U: Any, V: Any, how: Any) -> Any:
    total = 0.0
    for t in numba.prange(bounds.size - 1):
        for i in range(bounds[t], bounds[t + 1]):
            for p in range(indptr[i], indptr[i + 1]):
                x, uv = data[p], _dot(U[i], V[indices[p]])
                total += x * np.log(uv + 1) if how == LOG else x * (x - 2 * uv)
    return total


@kernel
def _sampled_product(bounds: Any, indptr: Any, indices: Any, data: Any, U: Any, V: Any, how: Any) -> Any:
    out = np.zeros_like(U)
    for t in numba.prange(bounds.size - 1):
        for i in range(bounds[t], bounds[t + 1]):
            for p in range(indptr[i], indptr[i + 1]):
                x, row = data[p], V[indices[p]]
                if how == RESIDUAL:
                    x = _dot(U[i], row) - x
                elif how == RATIO:
                    x = x / (_dot(U[i], row) + EPS)
                _add_scaled(out[i], x, row)
    return out


@kernel
def _vector_chain(bounds: Any, indptr: Any, indices: Any, data: Any, w: Any, v: Any) -> Any:
    out = np.zeros((bounds.size - 1, v.size))
    for t in numba.prange(bounds.size - 1):
        for i in range(bounds[t], bounds[t + 1]):
            total = 0.0
            for p in range(indptr[i], indptr[i + 1]):
                total += data[p] * v[indices[p]]
            total *= w[i]
            for p in range(indptr[i], indptr[i + 1]):
                out[t, indices[p]] += total * data[p]
    return out


@kernel
def _matrix_chain(bounds: Any, indptr: Any, indices: Any, data: Any, V: Any, P: Any, shift: Any, softmax: Any) -> Any:
    out = np.zeros((bounds.size - 1, V.shape[0], V.shape[1]))
    for t in numba.prange(bounds.size - 1):
        q = np.empty(V.shape[1])
        for i in range(bounds[t], bounds[t + 1]):
            for r in range(q.size):
                q[r] = shift[r]
            for p in range(indptr[i], indptr[i + 1]):
                _add_scaled(q, data[p], V[indices[p]])
            if softmax:
                total = _dot(q, P[i])
                for r in range(q.size):
                    q[r] = P[i, r] * (q[r] - total)
            for p in range(indptr[i], indptr[i + 1]):
                _add_scaled(out[t, indices[p]], data[p], q)
    return out


def als_loss(d: Any) -> Any:
    return _sampled_sum(*_csr(d.X), d.U, d.V, DOT) + ((d.U.T @ d.U) * (d.V.T @ d.V)).sum()


def als_gradient(d: Any) -> Any:
    return d.U @ (d.V.T @ d.V) - _sampled_product(*_csr(d.X), d.U, d.V, DOT)


def als_masked_gradient(d: Any) -> Any:
    return _sampled_product(*_csr(d.X), d.U, d.V, RESIDUAL) + REG * d.U


def pnmf_update(d: Any) -> Any:
    return d.U * _sampled_product(*_csr(d.X), d.U, d.V, RATIO) / d.V.sum(axis=0)


def pnmf_objective(d: Any) -> Any:
    return d.U.sum(axis=0) @ d.V.sum(axis=0) - _sampled_sum(*_csr(d.X), d.U, d.V, LOG)


def glm_hessian_product(d: Any) -> Any:
    return _vector_chain(*_csr(d.X), d.w, d.v).sum(axis=0) + REG * d.v


glm_hessian_first = glm_hessian_product


def mlr_hessian_product(d: Any) -> Any:
    return _matrix_chain(*_csr(d.X), d.V, d.P, np.zeros(d.V.shape[1]), True).sum(axis=0)


def centred_power_step(d: Any) -> Any:
    mean = (d.X.T @ np.ones(d.X.shape[0])) / d.X.shape[0]
    return _matrix_chain(*_csr(d.X), d.V, d.P, -(mean @ d.V), False).sum(axis=0)
