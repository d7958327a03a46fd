"""Textbook expressions from several fields, each with an answer by hand in SciPy that stays sparse.

X and Y are m x n and sparse, A is a sparse n x n graph, and T a sparse m x n x p tensor.
"""

from types import SimpleNamespace

import dask.array as da
import numpy as np
import scipy.sparse as sp
import sparse

import spores_dask as sd

RANK, DEPTH = 8, 30


def operands(m, n, entries):
    """The same data for SciPy, and as Dask arrays with ragged chunks."""
    rng = np.random.default_rng(0)

    def scattered(*shape):
        drawn = [(size * rng.random(entries) ** 1.5).astype(int) for size in shape]
        cells = np.sort(np.ravel_multi_index(drawn, shape))
        cells = cells[np.diff(cells, prepend=-1) > 0]  # np.unique takes seconds
        return sp.coo_array((rng.integers(1, 6, len(cells)) * 1.0, np.unravel_index(cells, shape)), shape=shape)

    def ragged(size):
        return tuple(np.diff(np.unique([0, size, *(size * np.array([0.07, 0.3, 0.34, 0.8])).astype(int)])).tolist())

    shapes = {
        "U": (m, RANK),
        "V": (n, RANK),
        "F": (n, RANK),
        "C": (DEPTH, RANK),
        "S": (RANK, RANK),
        "a": m,
        "w": m,
        "b": n,
        "v": n,
    }
    data = {name: rng.random(shape) for name, shape in shapes.items()}
    data |= {
        "X": scattered(m, n).tocsr(),
        "Y": scattered(m, n).tocsr(),
        "A": scattered(n, n).tocsr(),
        "T": scattered(m, n, DEPTH),
    }
    arrays = {
        name: sd.asarray(value, tuple(ragged(size) if size in (m, n) else (size,) for size in value.shape)).persist()
        for name, value in data.items()
    }
    return data, arrays


def by_hand_names(data):
    d = SimpleNamespace(**data)
    i, j = d.X.nonzero()
    ti, tj, tk = d.T.coords
    at = (d.U[i] * d.V[j]).sum(1)
    extra = {
        "i": i,
        "j": j,
        "x": d.X.data,
        "uv": at,
        "ti": ti,
        "tj": tj,
        "tk": tk,
        "m": d.X.shape[0],
        "n": d.X.shape[1],
    }
    like = lambda values: sp.csr_array((values, (i, j)), d.X.shape)  # noqa: E731
    cp = (d.U[ti] * d.V[tj] * d.C[tk]).sum(1)
    return {
        **data,
        **extra,
        "like": like,
        "cp": cp,
        "np": np,
        "sp": sp,
        "gram": lambda P, Q: ((P.T @ P) * (Q.T @ Q)).sum(),
    }


def as_written(name, arrays, module=da):
    m, n = arrays["X"].shape
    return eval(EXPRESSIONS[name][0], {**arrays, "np": module, "m": m, "n": n, "eye": lambda: _eye(module, n)})


def _eye(module, n):
    return da.eye(n, chunks=max(1, n // 4)) if module is da else np.eye(n)


def to_numpy(data):
    return {
        k: sparse.COO.from_scipy_sparse(v).todense() if k in "XYA" else v.toarray() if k == "T" else v
        for k, v in data.items()
    }


EXPRESSIONS = {
    # Recommender systems
    "biased_loss": (
        "((X - 3.0 - a[:, None] - b - U @ V.T) ** 2).sum()",
        "(x * x).sum() - 2 * x @ (3 + a[i] + b[j] + uv) + gram(np.c_[U, a + 3, np.ones(m)], np.c_[V, np.ones(n), b])",
    ),
    "implicit_loss": (
        "((1 + 10 * X) * ((X > 0) - U @ V.T) ** 2).sum()",
        "gram(U, V) + ((1 + 10 * x) * (1 - uv) ** 2 - uv**2).sum()",
    ),
    "three_factor_core_gradient": ("U.T @ (U @ S @ V.T - X) @ V", "U.T @ U @ S @ (V.T @ V) - U.T @ (X @ V)"),
    "soft_impute": ("np.where(X != 0, X, U @ V.T) @ V", "U @ (V.T @ V) + like(x - uv) @ V"),
    # Graphs
    "laplacian_smoothness": (
        "np.trace(F.T @ (np.diag(A.sum(axis=1)) - A) @ F)",
        "A.sum(axis=1) @ (F * F).sum(1) - (F * (A @ F)).sum()",
    ),
    "modularity": (
        "((A - np.outer(A.sum(1), A.sum(0)) / A.sum()) * (F @ F.T)).sum() / A.sum()",
        "((F * (A @ F)).sum() - (A.sum(1) @ F) @ (A.sum(0) @ F) / A.sum()) / A.sum()",
    ),
    "pagerank_step": (
        "(0.85 * A / (A.sum(axis=1, keepdims=True) + 1) + 0.15 / n * np.ones_like(b)[:, None] * np.ones_like(b)).T @ v",
        "0.85 * A.T @ (v / (A.sum(1) + 1)) + 0.15 / n * v.sum()",
    ),
    "graph_convolution": (
        "((A + eye()) / np.sqrt(np.outer(A.sum(1) + 1, A.sum(1) + 1))) @ F @ S",
        "(lambda s: s * (A @ (s * F) + s * F) @ S)(1 / np.sqrt(A.sum(1) + 1)[:, None])",
    ),
    "edge_lengths": (
        "(A * ((F[:, None, :] - F[None, :, :]) ** 2).sum(axis=2)).sum()",
        "(lambda r, c: A.data @ ((F[r] - F[c]) ** 2).sum(1))(*A.nonzero())",
    ),
    # Kernel methods
    "linear_kernel_ridge": ("(X @ X.T + 0.5 * np.diag(w)) @ a", "X @ (X.T @ a) + 0.5 * w * a"),
    "quadratic_kernel": (
        "((U @ V.T + 1) ** 2) @ v",
        "((U @ (V.T * v @ V)) * U).sum(1) + 2 * U @ (V.T @ v) + v.sum()",
    ),
    "sampled_gaussian_kernel": (
        "(X * np.exp(-((U**2).sum(1)[:, None] + (V**2).sum(1) - 2 * U @ V.T) / 2)).sum(axis=1)",
        "like(x * np.exp(-((U[i] - V[j]) ** 2).sum(1) / 2)).sum(1)",
    ),
    # Statistics
    "standardized_covariance": (
        "(lambda Z: Z.T @ Z @ V / m)((X - X.mean(0)) / np.sqrt((X**2).mean(0) - X.mean(0) ** 2 + 1))",
        "(lambda mu, s: s * (X.T @ (X @ (s * V)) / m - np.outer(mu, mu @ (s * V))))"
        "(X.mean(0), 1 / np.sqrt((X * X).mean(0) - X.mean(0) ** 2 + 1)[:, None])",
    ),
    "chi_squared": (
        "(lambda E: ((X - E) ** 2 / E).sum())(np.outer(a + 1, b + 1))",
        "(x * x / (a[i] + 1) / (b[j] + 1)).sum() - 2 * x.sum() + (a + 1).sum() * (b + 1).sum()",
    ),
    "distance_of_two_matrices": (
        "np.linalg.norm(X - Y - U @ V.T)",
        "np.sqrt(((X - Y) ** 2).sum() - 2 * (U * ((X - Y) @ V)).sum() + gram(U, V))",
    ),
    # Text and embeddings
    "glove_loss": (
        "(np.minimum(X / 4, 1) ** 0.75 * (U @ V.T + a[:, None] + b - np.log(1 + X)) ** 2).sum()",
        "(np.minimum(x / 4, 1) ** 0.75 * (uv + a[i] + b[j] - np.log(1 + x)) ** 2).sum()",
    ),
    "softmax_of_counts": (
        "(np.exp(X) / np.exp(X).sum(axis=1, keepdims=True)) @ V",
        "(like(np.expm1(x)) @ V + V.sum(0)) / (like(np.expm1(x)).sum(1) + n)[:, None]",
    ),
    # Tensors
    "cp_loss": (
        "((T - np.einsum('ir,jr,kr->ijk', U, V, C)) ** 2).sum()",
        "T.data @ (T.data - 2 * cp) + ((U.T @ U) * (V.T @ V) * (C.T @ C)).sum()",
    ),
    "cp_gradient": (
        "np.einsum('ijk,jr,kr->ir', np.einsum('ir,jr,kr->ijk', U, V, C) - T, V, C)",
        "U @ ((V.T @ V) * (C.T @ C)) - sp.csr_array((T.data, (ti, np.arange(T.nnz))), (m, T.nnz)) @ (V[tj] * C[tk])",
    ),
}
