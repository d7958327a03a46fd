"""Small expressions that users brought to Dask and its neighbours, rewritten in our own words.

CASES maps a name to a function that returns (Dask array, the right NumPy value). A name's number is
the public report that it models; "own" cases came up in our own runs.
"""

import dask.array as da
import numpy as np
import scipy.sparse as sp
import sparse

CASES = {}
COO, GCXS = sparse.COO.from_numpy, sparse.GCXS.from_numpy


def case(func):
    CASES[func.__name__] = func
    return func


def counts(kind=COO, chunks=(4, 4), shape=(12, 8), seed=0):
    """A count matrix, about 30% full with no empty row: (Dask array, NumPy array)."""
    rng = np.random.default_rng(seed)
    a = rng.integers(1, 6, shape) * (rng.random(shape) < 0.3) * 1.0
    rows = np.arange(shape[0])
    a[rows, rows % shape[1]] = 2
    return da.from_array(kind(a), chunks=chunks, asarray=False), a


def positive(shape, chunks=4, seed=1):
    """A dense array with entries in [0.1, 1.1): (Dask array, NumPy array)."""
    a = np.random.default_rng(seed).random(shape) + 0.1
    return da.from_array(a, chunks=chunks), a


@case
def dask_3732_square_dot():
    (A, a), (B, b) = positive((12, 12)), positive((12, 12), seed=2)
    return A.dot(B), a @ b


@case
def dask_3776_dot_with_scaled_self():
    A, a = positive((12, 12), 3)
    return A.dot(A * 2), a @ (a * 2)


@case
def dask_6874_long_contraction_matmul():
    (A, a), (B, b) = positive((60, 4)), positive((60, 3), seed=2)
    return A.T @ B, a.T @ b


@case
def dask_6916_long_contraction_dot_csr():
    X, x = counts(sp.csr_matrix, shape=(60, 8))
    B, b = positive((60, 3))
    return da.dot(X.T, B), x.T @ b


@case
def dask_11880_csr_array_row_sums():
    # X.sum(axis=1) cannot be built, so this is the usual way round it.
    X, x = counts(sp.csr_array)
    return X @ da.ones(8, chunks=4), x.sum(axis=1)


@case
def dask_6820_dot_csr_matrix():
    (X, x), (Y, y) = counts(sp.csr_matrix), counts(sp.csr_matrix, shape=(8, 4), seed=2)
    return da.dot(X, Y), x @ y


@case
def dask_2586_permutation_times_inverse():
    p = np.eye(20)[np.random.default_rng(0).permutation(20)]
    P = da.from_array(COO(p), chunks=20, asarray=False)
    return da.dot(P, P.T), np.eye(20)


@case
def dask_4523_coo_mean():
    X, x = counts()
    return X.mean(axis=0), x.mean(axis=0)


@case
def dask_7169_coo_var():
    X, x = counts()
    return X.var(), x.var()


@case
def dask_5008_concatenate_csr():
    (X, x), (Y, y) = counts(sp.csr_matrix), counts(sp.csr_matrix, seed=2)
    return da.concatenate([X, Y], axis=1), np.hstack([x, y])


@case
def daskml_827_intercept_column_csr():
    X, x = counts(sp.csr_matrix, (4, 8))
    B, b = positive(9, 9)
    design = da.concatenate([X, da.ones((12, 1), chunks=(4, 1))], axis=1)
    return design.dot(B), x @ b[:8] + b[8]


@case
def daskml_152_weighted_row_sums():
    A, a = positive((4, 40))
    b = positive(40, seed=2)[1]
    return (A * b).sum(axis=1), a @ b


@case
def scanpy_2856_scale_rows_csr():
    X, x = counts(sp.csr_matrix, (4, 8))
    totals = x.sum(axis=1, keepdims=True)
    return X / da.from_array(totals, chunks=(4, 1)), x / totals


@case
def scanpy_3226_gram_csr():
    X, x = counts(sp.csr_matrix, (4, 8))
    return X.T @ X, x.T @ x


@case
def sparse_460_subtract_dense_row():
    X, x = counts()
    V, v = positive(8)
    return X - V, x - v


@case
def sparse_306_multiply_broadcast_both_ways():
    X, x = counts()
    V, v = positive(3)
    return X[:, :, None] * V, x[:, :, None] * v


@case
def xarray_9934_eager_sparse_on_the_left():
    x = counts()[1]
    V, v = positive((8, 3))
    return da.tensordot(COO(x), V, axes=1), x @ v


@case
def own_csr_matrix_square():
    X, x = counts(sp.csr_matrix)
    return X**2, x**2


@case
def own_csr_array_column():
    X, x = counts(sp.csr_array)
    return X[:, 2], x[:, 2]


@case
def own_gcxs_gram():
    X, x = counts(GCXS)
    return X.T @ X, x.T @ x


@case
def own_ridge_normal_matrix():
    X, x = counts()
    return X.T @ X + da.eye(8, chunks=4), x.T @ x + np.eye(8)


@case
def own_poisson_log_term():
    # log is negative in the top blocks and positive below: fills of -0.0 and 0.0.
    X, x = counts()
    u, (V, v) = positive((12, 3))[1], positive((8, 3), seed=2)
    u = u * np.repeat([0.01, 100, 100], 4)[:, None]
    return (X * da.log(da.from_array(u, chunks=4) @ V.T)).sum(), (x * np.log(u @ v.T)).sum()


@case
def own_masked_als_gradient_csr_array():
    X, x = counts(sp.csr_array)
    (U, u), (V, v) = positive((12, 3)), positive((8, 3), seed=2)
    return ((X != 0) * (U @ V.T - X)) @ V, ((x != 0) * (u @ v.T - x)) @ v


@case
def own_loss_at_exact_fit():
    # Expanding the square cancels large terms here; the true loss is 0.
    u = positive((12, 1))[1] * 1e6 * (np.arange(12) % 2)[:, None]
    v = positive((8, 1), seed=2)[1] * (np.arange(8) % 2)[:, None]
    X = da.from_array(COO(u @ v.T), chunks=4, asarray=False)
    U, V = da.from_array(u, chunks=4), da.from_array(v, chunks=4)
    return ((X - U @ V.T) ** 2).sum(), np.float64(0)
