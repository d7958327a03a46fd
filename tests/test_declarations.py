"""Arrays that are not what their layers declare, and layers that are no longer what we know."""

import functools

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse

import spores_dask as sd

from .helpers import assert_optimized, dense, optimized, random_sparse, to_dask

x = random_sparse((24, 8), 0.4)
mask, v = np.arange(24) % 3 > 0, np.arange(1.0, 9)


def enabled_compute(array):
    with sd.enabled():
        return array.compute()


def assert_right(array, expected):
    for value in (sd.compute(array)[0], enabled_compute(array)):
        np.testing.assert_allclose(dense(value), expected, strict=True)


def masked(X):
    return X[da.from_array(mask, X.chunks[:1])]


def filtered(X):
    """Declares the chunks from before the filter."""
    return X.map_blocks(lambda block: block[mask[: len(block)]], meta=X._meta)


def by_hand(X):
    Y = filtered(X)
    Y._chunks = (4,) * 4, Y.chunks[1]
    return Y


RESIZED = {
    "masked": lambda X: masked(X).compute_chunk_sizes(),
    "persisted": lambda X: masked(X).persist().compute_chunk_sizes(),
    "derived": lambda X: (masked(X) * 1).compute_chunk_sizes(),
    "filtered": lambda X: filtered(X).compute_chunk_sizes(),
    "filtered and persisted": lambda X: filtered(X).persist().compute_chunk_sizes(),
    "filtered and derived": lambda X: (filtered(X) * 1).compute_chunk_sizes(),
    "by hand": by_hand,
}


@pytest.mark.parametrize("resize", RESIZED)
def test_chunks_that_were_changed_later_are_found_and_optimized(resize):
    def results(X):
        return X.sum(), X.mean(axis=0), X @ v, X.T @ (X @ v), np.arange(16.0) @ X, ((X - v) ** 2).sum(axis=1)

    for n, expected in enumerate(results(x[mask])):  # one by one, so that each has to find the chunks itself
        assert_optimized(results(RESIZED[resize](to_dask(x, (6, 4))))[n], expected)
    X = RESIZED[resize](to_dask(x, (6, 4)))
    np.testing.assert_allclose(sd.function(lambda X: X.mean(axis=0))(X).compute(), x[mask].mean(axis=0))
    assert_right(RESIZED[resize](to_dask(x, (6, 4))), x[mask])


@pytest.mark.parametrize("chunks", [6, -1])
def test_arrays_that_dask_resizes_itself(chunks):
    D, labels = to_dask(x, (chunks, -1), "numpy"), np.arange(24) % 8
    counts, top = da.bincount(da.from_array(labels, chunks), minlength=8), da.topk(D, 3, axis=0)
    largest, first = -np.sort(-x, axis=0)[:3], np.arange(24) == 0
    two = da.reduction(D, lambda b, **_: b[:2], lambda b, **_: b[:2], axis=0, keepdims=True, dtype=float, output_size=2)
    one = D[da.from_array(first, chunks)].compute_chunk_sizes()
    for array, expected in [
        (counts.mean(), 3.0),
        (counts[0] * 2, 6),
        (counts * v, 3 * v),
        (to_dask(x, 4) @ counts, x.sum(axis=1) * 3),
        (top.mean(axis=0), largest.mean(axis=0)),
        (top * x[:3], largest * x[:3]),
        (top.T @ top, largest.T @ largest),
        (top[0] + 1, largest[0] + 1),
        (da.argtopk(da.from_array(v, 4), 3) * v[:3], np.array([7.0, 12, 15])),
        (two.mean(axis=0), x[:2].mean(axis=0)),
        (two + x[:2], 2 * x[:2]),
        (one.mean(axis=0), x[0]),
        (masked(D).sum(), x[mask].sum()),  # with sizes that are still unknown
        (da.einsum("ij,ij->", masked(D), masked(D)), (x[mask] ** 2).sum()),
        *([(D - one, x - x[0])] if chunks == -1 else []),
    ]:
        assert_right(array, expected)
    assert_optimized(counts.mean(), 3.0)
    assert_optimized(D - D.max(axis=0, keepdims=True), x - x.max(axis=0))


def test_broadcasting_within_blocks_is_not_taken_for_a_change_of_chunks():
    D, scales = to_dask(x, (6, 8), "numpy"), to_dask(np.arange(4.0)[:, None], 1, "numpy")
    scaled = da.map_blocks(np.multiply, D, scales)
    assert_right(scaled.sum() + scales.mean(), (x * np.repeat(np.arange(4.0), 6)[:, None]).sum() + 1.5)


def test_integers_that_do_not_fit_the_declared_dtype_are_refused():
    wide = da.from_delayed(dask.delayed(np.array)([1, 300]), (2,), "int8")
    with pytest.raises(TypeError, match="declares int8"):
        sd.compute(wide.sum())


SQUARE_SPELLINGS = """
X*X; X**2; X*D; D*X; (X-D)*D; (X-D)**2; np.multiply(X,X); X.T*X; X[:4,:4]*X[4:,4:]; X+1; X-v; 2*X; X+X; X/(D+1)
np.exp(X); np.where(X>2,X,D); X@X; X@v; X.dot(D); np.einsum('ij,ij->i',X,X); X.sum(); (X*X).sum(0); X.mean(1)
X.max(0); X[:,2]*v; (X*1j)*X
"""


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csr_array])
def test_scipy_chunks_that_are_declared_dense(kind):
    values = {"X": x[:8], "D": x[8:16] + 1, "v": v}
    sources = [
        da.from_delayed(dask.delayed(kind)(x[:8]), (8, 8), float),
        da.from_array(x[:8], 4).map_blocks(kind, meta=np.empty((0, 0))),
    ]
    spellings = [text.strip() for text in SQUARE_SPELLINGS.strip().replace("\n", ";").split(";")]
    expected = [eval(text, {"np": np, **values}) for text in spellings]
    for X, options in zip([*sources, sources[0]], [{}, {}, {"spores.operator-limit": 1}], strict=True):
        arrays = [
            eval(text, {"np": da, "X": X, "D": da.from_array(values["D"], X.chunks), "v": v}) for text in spellings
        ]
        with dask.config.set({"spores.dense": "auto", **options}):
            results = [sd.compute(array)[0] for array in arrays]
            np.testing.assert_array_equal(dense(enabled_compute(X * X)), x[:8] ** 2)
        for text, result, right in zip(spellings, results, expected, strict=True):
            np.testing.assert_allclose(dense(result), right, err_msg=text, strict=True)


def test_scipy_chunks_of_unknown_size_are_multiplied_elementwise():
    X = to_dask(x[:8], 8, "csr_matrix").map_blocks(lambda block: block, chunks=(np.nan, 8))
    np.testing.assert_array_equal(dense(sd.compute(X * X)[0]), x[:8] ** 2)


def test_dense_work_that_cannot_hold_scipy_chunks_is_untouched():
    D = da.random.random((8, 8), chunks=4)[1:] * da.from_array(x[:7], 4)
    with dask.config.set({"spores.dense": "auto"}):
        assert sd.optimize(D)[0] is D


def test_scipy_chunks_beside_an_intercept_are_planned_as_sparse():
    design = da.concatenate([to_dask(x, (6, 8), "csr_matrix"), da.ones((24, 1), chunks=6)], axis=1)
    with dask.config.set({"spores.dense": "auto"}):
        assert_optimized(design.dot(np.arange(9.0)), x @ np.arange(8.0) + 8)


def test_a_layer_that_is_no_longer_recognised_stays_dasks(monkeypatch):
    X = to_dask(x, 4)
    monkeypatch.setattr(da.routines, "_matmul", functools.partial(da.routines._matmul))
    product = (X * 3) @ da.from_array(x[:8], 4)
    assert any(name.startswith("matmul") for name in sd.explain(product * 2).left_to_dask)
    np.testing.assert_allclose(optimized(product * 2)[0], 6 * x @ x[:8])
    total = X.sum(axis=0)
    del total.dask.layers[total.name].collection_annotations["chunk_type"]
    assert total.name in sd.explain(total * 2).left_to_dask
    np.testing.assert_allclose(dense(sd.compute(total * 2)[0]), 2 * x.sum(axis=0))


TYPED_SPELLINGS = """
X*D; X-D; X+1; X.sum(0); X@D.T; X@X.T; X>D; X>D-4; X-D.mean(); X.sum()*D; np.where(X!=0,D,0); np.where(D>3,X,1)
np.where(D>0,X,np.nan); (X-D)[2:9]*2; X.max(0)*2; np.einsum('ij,kj->ik',D,X); X.map_blocks(densified,meta=v)*2
np.where(np.einsum('ij,kj->ik',D>0,X)>0,np.einsum('ij,kj->ik',D,X)/np.einsum('ij,kj->ik',D>0,X),np.nan)
"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_under_enabled_a_result_has_the_chunk_type_that_stock_dask_gives():
    """The last spelling is how xarray-regrid applies its weights. Dask declares many of these wrongly."""
    X, D = to_dask(x[:12], (6, 8)), to_dask(x[12:] + 1, (6, 8), "numpy")
    names = {"np": da, "X": X, "D": D, "v": v, "densified": sparse.COO.todense}
    kinds = set()
    for text in TYPED_SPELLINGS.strip().replace("\n", ";").split(";"):
        array = eval(text, names)
        stock, result = array.compute(), enabled_compute(array)
        assert array.name not in sd.explain(array).left_to_dask and type(result) is type(stock), text
        np.testing.assert_allclose(dense(result), dense(stock), err_msg=text)
        kinds.add(type(stock))
    assert kinds == {np.ndarray, sparse.COO}


def test_gcxs_stays_gcxs_under_enabled_though_dask_declares_coo():
    doubled = enabled_compute(to_dask(x, -1, "gcxs") * 2)
    assert type(doubled) is sparse.GCXS and (doubled.todense() == 2 * x).all()
