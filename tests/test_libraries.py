"""Other people's libraries under `enabled()`: what they compute is right, and it was planned."""

from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import spores_dask as sd

from .helpers import Ran, as_if_large, dense, random_sparse

M, N = 330, 240
_rng = np.random.default_rng(0)
VALUES = {"X": random_sparse((M, N), 0.05), "U": _rng.random((M, 2)), "V": _rng.random((N, 2)), "w": _rng.random(M)}
DIMENSIONS = {"X": ("i", "j"), "U": ("i", "k"), "V": ("j", "k"), "w": ("i",)}
CENTRED = VALUES["X"] - VALUES["X"].mean(0)


@contextmanager
def planned(*never):
    """No task whose name starts so may run, and ours must."""
    with as_if_large(expand_gain=1), sd.enabled(), Ran() as ran:
        yield
    assert any(name.startswith("spores-") for name in ran.names)
    assert not [name for name in ran.names if any(step in name for step in never)]


def lazy(name):
    return sd.asarray(scipy.sparse.csr_array(VALUES[name]) if name == "X" else VALUES[name], 100)


@pytest.mark.parametrize(
    "text",
    [
        "(E**2).sum()",
        "(E**2).mean()",
        "X.std('i')",
        "E.std('i')",
        "xr.cov(X, w, 'i')",
        "E.isel(i=[5, 7], j=slice(0, 100))",
        "E.isel(i=xr.DataArray([5, 7], dims='p'), j=xr.DataArray([5, 9], dims='p'))",
        "X.weighted(w).mean('i')",
        "(E**2).weighted(w).mean('i')",
    ],
)
def test_xarray_with_its_defaults(text):
    def written(array):
        given = {name: xr.DataArray(array(name), dims=dims) for name, dims in DIMENSIONS.items()}
        return eval(text, {"xr": xr, "E": given["X"] - xr.dot(given["U"], given["V"], dim="k"), **given})

    result = written(lazy)
    with as_if_large(expand_gain=1):
        assert max(np.prod(stage.shape) * stage.density for stage in sd.explain(result.data).stages) < M * N / 4
    with planned("einsum", "sub-"):
        np.testing.assert_allclose(dense(result.compute().data), written(VALUES.get).data, atol=1e-12)


def test_dask_ml_standard_scaler():
    from dask_ml.preprocessing import StandardScaler

    with planned("moment_chunk", "truediv"):
        result = (StandardScaler().fit_transform(lazy("X").rechunk({1: N})) @ VALUES["V"]).compute()
    np.testing.assert_allclose(dense(result), CENTRED / CENTRED.std(0) @ VALUES["V"])


def test_dask_ml_truncated_svd():
    from dask_ml.decomposition import TruncatedSVD

    X = sd.asarray(scipy.sparse.csr_array(VALUES["X"] * (np.arange(N) < 6)), (100, N))
    with planned("moment_chunk"):
        model = TruncatedSVD(3, algorithm="randomized", random_state=0).fit(X)
    np.testing.assert_allclose(model.singular_values_, np.linalg.svd(VALUES["X"][:, :6])[1][:3])


def test_svd_compressed_of_a_centred_matrix():
    X = lazy("X")
    with planned("sub-"):
        values = da.linalg.svd_compressed(X - X.mean(0), 3, n_power_iter=2, seed=0)[1].compute()
    expected = da.linalg.svd_compressed(da.from_array(CENTRED, 100), 3, n_power_iter=2, seed=0)[1].compute()
    np.testing.assert_allclose(values, expected)


def test_scanpy_from_counts_to_components():
    import scanpy as sc

    def steps(counts):
        data = sc.AnnData(counts)
        sc.pp.normalize_total(data, target_sum=100)
        sc.pp.log1p(data)
        sc.pp.highly_variable_genes(data, n_top_genes=50)
        sc.pp.pca(data, 3, svd_solver="covariance_eigh")
        return data

    counts = scipy.sparse.csr_matrix(VALUES["X"])
    with dask.config.set({"spores.dense": "auto"}), sd.enabled():
        data = steps(da.from_array(counts, (100, N)))
        logged, components = dask.compute(data.X, data.obsm["X_pca"])
        assert "one pass" in sd.explain(data.X).left_to_dask[data.X.name]
    expected = steps(counts.toarray())
    assert type(logged) is type(counts)
    np.testing.assert_allclose(logged.toarray(), expected.X)
    np.testing.assert_allclose(abs(components), abs(expected.obsm["X_pca"]), atol=1e-4)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csc_array])
@pytest.mark.parametrize("text", ["np.log1p(X*2)[5:90]", "X**2+X", "(X>2).T", "X.astype('i4')-X*X"])
def test_simple_work_on_scipys_chunks_is_right_where_it_stays_scipys(text, kind):
    array = eval(text, {"np": np, "X": da.from_array(kind(VALUES["X"]), 100)})
    with dask.config.set({"spores.dense": "auto"}):
        assert bool(sd.explain(array).stages) == ("X*X" in text)
        np.testing.assert_allclose(dense(sd.compute(array)[0]), eval(text, {"np": np, **VALUES}))
